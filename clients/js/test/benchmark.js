// Prints the median time that `guard` adds to a call, as JSON. It writes to the ledger in OWL_HOME.
import { Ledger } from "owl-ledger";

const ledger = new Ledger();

/** @type {(name: string, tool: (args: any) => unknown, buildArgs: (index: number) => object, count: number) => Promise<number>} */
const measureMedianMs = async (name, tool, buildArgs, count) => {
  const durations = [];
  for (let index = 0; index < count; index++) {
    const guardedTool = ledger.guard(name, tool, { session: `s${index}` });
    const startTime = performance.now();
    await guardedTool(buildArgs(index));
    durations.push(performance.now() - startTime);
  }
  return durations.sort((first, second) => first - second)[count >> 1];
};

const searchNotes = () => ({ notes: ["Tidy the parser", "Release 0.1"] });
const sendUsdc = () => ({
  status: "confirmed",
  tx_hash: `0x${crypto.getRandomValues(Buffer.alloc(32)).toString("hex")}`,
});
const ordinary_ms = await measureMedianMs("search_notes", searchNotes, (index) => ({ query: `note ${index}` }), 3000);
const payment_ms = await measureMedianMs("send_usdc", sendUsdc, (index) => ({ to: `v${index}.eth`, amount: "1" }), 300);
await ledger.close();
console.log(JSON.stringify({ ordinary_ms, payment_ms }));
