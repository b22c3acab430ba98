// pay.cjs CLIENT URL: for each line `PAYEE_NUMBER CENTS` on stdin, pay and print `paid` or the error.
const { randomBytes, randomInt } = require("node:crypto");
const [clientName, baseUrl] = process.argv.slice(2);
const USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913";
const createAccount = () => require("viem/accounts").privateKeyToAccount(`0x${"7c".repeat(32)}`);

async function payWithViem(createTransport, payee, cents) {
  const viem = require("viem");
  const client = viem.createWalletClient({ account: createAccount(), transport: createTransport(viem) });
  const args = [`0x${payee.padStart(2, "a").repeat(20)}`, BigInt(cents) * 10_000n];
  const data = viem.encodeFunctionData({ abi: viem.erc20Abi, functionName: "transfer", args });
  const fees = { gas: 60_000n, maxFeePerGas: 9n, maxPriorityFeePerGas: 1n, nonce: randomInt(1e9), chainId: 8453 };
  const serializedTransaction = await client.account.signTransaction({ to: USDC, data, ...fees });
  await client.sendRawTransaction({ serializedTransaction });
}

const clients = {
  async stripe(payee, cents) {
    const { hostname: host, port } = new URL(baseUrl);
    const stripe = require("stripe")("sk_live_Zq7madeUp4Lw9Xk2", { host, port });
    await stripe.transfers.create({ amount: cents, currency: "usd", destination: `acct_${payee}` });
  },
  async x402(payee, cents) {
    const { wrapFetchWithPayment, x402Client } = require("@x402/fetch");
    const { ExactEvmScheme } = require("@x402/evm");
    const client = new x402Client().register("eip155:8453", new ExactEvmScheme(createAccount()));
    client.setSpendControls(false);
    const response = await wrapFetchWithPayment(fetch, client)(`${baseUrl}/x402?item=${payee}&units=${cents}0000`);
    if (!response.ok) throw new Error(await response.text());
  },
  viem: (...payment) => payWithViem((viem) => viem.http(`${baseUrl}/rpc`), ...payment),
  viemWebSocket: (...payment) => payWithViem((viem) => viem.webSocket(baseUrl), ...payment),
  async solana(payee, cents) {
    const kit = require("@solana/kit");
    const token = require("@solana-program/token");
    const authority = await kit.createKeyPairSignerFromPrivateKeyBytes(Buffer.alloc(32, 7));
    const mint = "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v";
    const tokenProgram = token.TOKEN_PROGRAM_ADDRESS;
    const [source] = await token.findAssociatedTokenPda({ mint, owner: authority.address, tokenProgram });
    const destination = kit.getAddressDecoder().decode(Buffer.alloc(32, Number(payee)));
    const transfer = token.getTransferInstruction({ source, destination, authority, amount: BigInt(cents) * 10_000n });
    const lifetime = { blockhash: kit.getBase58Decoder().decode(randomBytes(32)), lastValidBlockHeight: 9n };
    const message = kit.pipe(
      kit.createTransactionMessage({ version: 0 }),
      (draft) => kit.setTransactionMessageFeePayerSigner(authority, draft),
      (draft) => kit.setTransactionMessageLifetimeUsingBlockhash(lifetime, draft),
      (draft) => kit.appendTransactionMessageInstruction(transfer, draft),
    );
    const signed = kit.getBase64EncodedWireTransaction(await kit.signTransactionMessageWithSigners(message));
    await kit.createSolanaRpc(`${baseUrl}/rpc`).sendTransaction(signed, { encoding: "base64" }).send();
  },
};

(async () => {
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    await clients[clientName](...line.split(" ")).then(
      () => console.log("paid"),
      (error) => console.log("error:", JSON.stringify(error.message)),
    );
  }
  process.exit();
})();
