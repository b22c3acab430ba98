// Run by tests/hosts/test_js_client.py, once with a local ledger and once with a server.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { tool } from "ai";
import { Ledger, PaymentBlocked } from "owl-ledger";
import { guardTools } from "owl-ledger/ai";
import { z } from "zod";

const DUPLICATE = { name: "PaymentBlocked", message: /^Duplicate payment blocked/ };
const ledger = new Ledger();
after(() => ledger.close());

const createTransfer = () => ({ to: `0x${crypto.getRandomValues(Buffer.alloc(20)).toString("hex")}`, amount: "5" });
const sendUsdc = async (/** @type {object} */ _transfer) => ({ status: "confirmed" });

test("concurrent duplicates pay once", async () => {
  const [pay, transfer] = [ledger.guard("send_usdc", sendUsdc), createTransfer()];
  const outcomes = await Promise.allSettled(Array.from({ length: 8 }, () => pay(transfer)));
  assert.equal(outcomes.filter(({ status }) => status === "fulfilled").length, 1);
});

test("declared payment is recorded exactly and blocks its duplicate", async () => {
  const call = { tool: "order_prints", args: { count: 3 }, pays: { amount: "12.30", currency: "USD", payee: "Lab" } };
  const [record] = await (await ledger.startCall({ ...call, tags: { team: "art" } })).recordResult({ ok: true });
  assert.deepEqual(
    [Number(record.amount.value), record.amount.currency, record.context.tags],
    [12.3, "USD", { team: "art" }],
  );
  await assert.rejects(ledger.startCall(call), DUPLICATE);
});

test("declaration function receives positional arguments and may return nothing", async () => {
  const orderPrints = ledger.guard("order_prints", (/** @type {number} */ count) => count, {
    pays: (count) => (count ? { amount: count * 2, currency: "USD", payee: "Studio" } : undefined),
  });
  assert.deepEqual([await orderPrints(0), await orderPrints(0), await orderPrints(7)], [0, 0, 7]);
  await assert.rejects(orderPrints(7), DUPLICATE);
});

test("invalid declaration blocks the call", async () => {
  const pay = ledger.guard("order_prints", assert.fail, { pays: { amount: "-1", currency: "USD" } });
  await assert.rejects(pay(), { name: "PaymentBlocked", message: /pays\.amount/ });
});

test("provider rejection is rethrown and allows a retry", async () => {
  const raw = { type: "card_error", code: "card_declined", message: "Your card was declined." };
  for (const error of [new Error("insufficient funds"), Object.assign(new Error("Failed"), { raw })]) {
    const [pay, transfer] = [ledger.guard("send_usdc", async (_) => Promise.reject(error)), createTransfer()];
    for (const _ of [1, 2]) await assert.rejects(pay(transfer), (thrown) => thrown === error);
  }
});

test("nested denial does not release the outer call", async () => {
  const [inner, transfer, outerTransfer] = [ledger.guard("send_usdc", sendUsdc), createTransfer(), createTransfer()];
  await inner(transfer);
  const outer = ledger.guard("send_usdc", async (_) => inner(transfer));
  await assert.rejects(outer(outerTransfer), DUPLICATE);
  await assert.rejects(outer(outerTransfer), { message: /outcome is unknown/ });
});

test("non-JSON values and mutated arguments are recorded", async () => {
  const result = { status: "confirmed", gas: 1n, logs: new Map([["a", new Set([1])]]), text: "x ".repeat(5e6) };
  Object.assign(result, { self: result, date: new Date(Number.NaN) });
  Object.defineProperty(result.logs, "bad", { enumerable: true, get: assert.fail });
  const transfer = createTransfer();
  const pay = ledger.guard(
    "send_usdc",
    async (/** @type {object} */ args) => Object.assign(args, { amount: "6" }) && result,
  );
  assert.equal(await pay({ ...transfer }), result);
  await assert.rejects(pay(transfer), { message: /already executed/ });
});

test("abandoned generator is unknown", async () => {
  const pay = ledger.guard("send_usdc", async function* (/** @type {object} */ _transfer) {
    yield* ["Sending", { status: "confirmed" }];
  });
  const [abandoned, completed] = [createTransfer(), createTransfer()];
  for await (const _ of pay(abandoned)) break;
  assert.equal((await Array.fromAsync(pay(completed))).length, 2);
  await assert.rejects(pay(abandoned).next(), { message: /outcome is unknown/ });
  await assert.rejects(pay(completed).next(), { message: /already executed/ });
});

test("AI SDK tool accepts a typed declaration", async () => {
  const orderPrints = tool({ inputSchema: z.object({ count: z.number() }), execute: async () => "ok" });
  const pays = { orderPrints: (/** @type {{ count: number }} */ { count }) => ({ amount: count, currency: "EUR" }) };
  const { execute } = guardTools(ledger, { orderPrints }, { pays }).orderPrints;
  const runTool = async () => execute?.({ count: 9 }, /** @type {any} */ ({}));
  assert.equal(await runTool(), "ok");
  await assert.rejects(runTool(), DUPLICATE);
  assert.throws(() => guardTools(ledger, {}, { pays }), /orderPrints/);
});

test("unreachable ledger runs only calls declared not to pay", async () => {
  await using server = createServer(() => {}).listen(0, "127.0.0.1");
  await once(server, "listening");
  const url = `http://127.0.0.1:${/** @type {any} */ (server.address()).port}`;
  const failingLedgers = [{ server: "", command: "/missing/owl" }, { server: "", command: "sleep" }, { server: url }];
  const assertBlocked = async (/** @type {object} */ options) => {
    await using failing = new Ledger({ ...options, timeoutMs: 50, onWarning() {} });
    const blocked = assert.rejects(failing.guard("lookup", assert.fail)(), PaymentBlocked);
    assert.equal(await failing.guard("lookup", () => 1, { pays: false })(), 1);
    await blocked;
  };
  await Promise.all(failingLedgers.map(assertBlocked));
  server.closeAllConnections();
});

test("plain HTTP is rejected outside loopback", () => {
  assert.throws(() => new Ledger({ server: "http://ledger.invalid" }), /https/);
});
