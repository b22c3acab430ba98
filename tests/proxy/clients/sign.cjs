// sign.cjs: create an OWS wallet and API key, then sign what each line of stdin describes and print the outcome.
const ows = require("@open-wallet-standard/core");
const wallet = ows.createWallet("treasury", "passphrase");
const { token } = ows.createApiKey("agent", [wallet.id], [], "passphrase");
console.log("ready");
require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const [method, chain, payload] = JSON.parse(line);
    try {
      ows[method]("treasury", chain, payload, token);
      console.log("signed");
    } catch (error) {
      console.log(JSON.stringify(error.message));
    }
  });
