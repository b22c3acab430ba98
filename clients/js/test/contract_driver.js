// Runs payments through one JavaScript adapter for tests/hosts/test_contract.py. It reads a JSON request from argv,
// and prints what the model would read and the provider's charges. The payee "slow" is charged and then times out.
import { once } from "node:events";
import { createServer } from "node:http";
import { Ledger } from "owl-ledger";

/** @typedef {{ to: string, amount: string }} Transfer */
/** @type {{ adapter: string, transfers: Transfer[], approval?: boolean, plugin?: string }} */
const { adapter, transfers, approval, plugin = "" } = JSON.parse(process.argv[2]);
const options = { session: "s1", onAsk: approval === undefined ? undefined : () => approval };
const ledger = new Ledger();
/** @type {string[]} */
const charges = [];
const createHash = () => `0x${crypto.getRandomValues(Buffer.alloc(32)).toString("hex")}`;

/** @param {Transfer} transfer */
async function sendUsdc({ to, amount }) {
  charges.push(amount);
  if (to === "slow") throw new DOMException("The operation was aborted due to timeout", "TimeoutError");
  return { status: "confirmed", amount, currency: "USDC", tx_hash: createHash() };
}

/** @param {(transfer: Transfer) => Promise<unknown>} pay */
async function runTransfers(pay) {
  const results = [];
  for (const transfer of transfers) results.push(await pay(transfer).then((value) => JSON.stringify(value), String));
  return results;
}

async function runAiSdk() {
  const [{ generateText, stepCountIs, tool }, { MockLanguageModelV4 }, { z }, { guardTools }] = await Promise.all([
    import("ai"),
    import("ai/test"),
    import("zod"),
    import("owl-ledger/ai"),
  ]);
  const calls = transfers.map((transfer, index) => {
    return { type: "tool-call", toolCallId: `c${index}`, toolName: "send_usdc", input: JSON.stringify(transfer) };
  });
  const responses = [...calls, { type: "text", text: "Done." }].map((part) => {
    const usage = { inputTokens: {}, outputTokens: {} };
    return { content: [part], finishReason: { unified: "text" in part ? "stop" : "tool-calls" }, usage, warnings: [] };
  });
  const model = new MockLanguageModelV4({ doGenerate: /** @type {any} */ (responses) });
  const send_usdc = tool({ inputSchema: z.object({ to: z.string(), amount: z.string() }), execute: sendUsdc });
  const tools = guardTools(ledger, { send_usdc }, options);
  await generateText({ model, tools, prompt: "Pay the invoice", stopWhen: stepCountIs(20) });
  const messages = model.doGenerateCalls.at(-1)?.prompt ?? [];
  return messages.filter(({ role }) => role === "tool").map(({ content }) => JSON.stringify(content));
}

/** @param {{ version: 1 | 2, isTracked: boolean }} variant */
async function runX402({ version, isTracked }) {
  const [{ wrapFetchWithPayment, x402Client }, { registerExactEvmScheme }, accounts, owl] = await Promise.all([
    import("@x402/fetch"),
    import("@x402/evm/exact/client"),
    import("viem/accounts"),
    import("owl-ledger/x402"),
  ]);
  const encodeHeader = (/** @type {object} */ value) => btoa(JSON.stringify(value));
  const timeout = new AbortController();
  const seller = createServer((request, response) => {
    const [, to, amount] = String(request.url).split("/");
    const [url, price] = [`https://seller.example${request.url}`, String(Number(amount) * 1e6)];
    const token = { asset: "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", extra: { name: "USD Coin", version: "2" } };
    const offer = { scheme: "exact", payTo: `0x${"12".repeat(20)}`, maxTimeoutSeconds: 60, ...token };
    if (request.headers["payment-signature"] || request.headers["x-payment"]) {
      charges.push(amount);
      if (to === "slow") return timeout.abort(new DOMException("timeout", "TimeoutError"));
      const receipt = encodeHeader({ success: true, transaction: createHash(), network: "eip155:8453" });
      return response.writeHead(200, { [version === 1 ? "X-PAYMENT-RESPONSE" : "PAYMENT-RESPONSE"]: receipt }).end();
    }
    if (version === 1) {
      const accepts = [{ ...offer, network: "base", maxAmountRequired: price, resource: url, description: "" }];
      return response.writeHead(402).end(JSON.stringify({ x402Version: 1, accepts }));
    }
    const accepts = [{ ...offer, network: "eip155:8453", amount: price }];
    response.writeHead(402, { "PAYMENT-REQUIRED": encodeHeader({ x402Version: 2, resource: { url }, accepts }) }).end();
  });
  await once(seller.listen(Number(process.env.SELLER_PORT), "127.0.0.1"), "listening");
  const client = new x402Client();
  registerExactEvmScheme(client, { signer: accounts.privateKeyToAccount(accounts.generatePrivateKey()) });
  const fetchWithPayment = wrapFetchWithPayment(fetch, owl.guardClient(ledger, client, options));
  const pay = isTracked ? owl.trackFetch(fetchWithPayment) : fetchWithPayment;
  return runTransfers(async ({ to, amount }) => {
    const init = timeout.signal.aborted ? {} : { signal: timeout.signal };
    return (await pay(`http://127.0.0.1:${process.env.SELLER_PORT}/${to}/${amount}`, init)).status;
  });
}

async function runOpenCodePlugin() {
  const client = { app: { log: async () => {} }, session: { get: async () => ({ data: {} }) } };
  const hooks = await (await import(plugin)).default({ client });
  await hooks.config({ mcp: { wallet: {} } });
  return runTransfers(async (args) => {
    const call = { tool: "wallet_send_usdc", sessionID: "s1", callID: crypto.randomUUID() };
    await hooks["tool.execute.before"](call, { args });
    const result = await sendUsdc(args).catch(async (error) => {
      const part = { ...call, state: { status: "error", error: error.message } };
      await hooks.event({ event: { type: "message.part.updated", properties: { part } } });
      throw error;
    });
    await hooks["tool.execute.after"](call, { content: [{ type: "text", text: JSON.stringify(result) }] });
    return result;
  });
}

async function runPiExtension() {
  const handlers = new Map();
  (await import(plugin)).default({ on: handlers.set.bind(handlers), getAllTools: () => [] });
  const ui = { confirm: options.onAsk };
  const ctx = { hasUI: Boolean(options.onAsk), ui, sessionManager: { getSessionId: () => "s1" } };
  return runTransfers(async (input) => {
    const call = { toolName: "send_usdc", toolCallId: crypto.randomUUID(), input };
    const response = await handlers.get("tool_call")(call, ctx);
    if (response?.block) return response.reason;
    const text = await sendUsdc(input).then(JSON.stringify, String);
    await handlers.get("tool_result")({ ...call, content: [{ text }], isError: input.to === "slow" });
    return text;
  });
}

/** @type {Record<string, () => Promise<string[]>>} */
const ADAPTERS = {
  guard: () => runTransfers(ledger.guard("send_usdc", sendUsdc, options)),
  ai: runAiSdk,
  x402: () => runX402({ version: 2, isTracked: false }),
  "x402-v1": () => runX402({ version: 1, isTracked: true }),
  opencode: runOpenCodePlugin,
  pi: runPiExtension,
};
const results = await ADAPTERS[adapter]();
await ledger.close();
process.stdout.write(JSON.stringify({ results, charges }), () => process.exit());
