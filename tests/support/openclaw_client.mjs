// A client of a test's own OpenClaw gateway: starts it, sends each message in turn, and answers approvals.
// Arguments: the messages and the answers, as two JSON lists. Prints each approval's text.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

const [messages, answers] = process.argv.slice(2).map((list) => JSON.parse(list));
const gateway = spawn("openclaw", ["gateway", "run"], { stdio: ["ignore", "pipe", "inherit"] });
process.on("exit", () => gateway.kill("SIGKILL"));
await new Promise((ready) => {
  createInterface({ input: gateway.stdout }).on("line", (line) => line.includes("[gateway] ready") && ready());
});

const socket = new WebSocket("ws://127.0.0.1:18789");
const waiting = new Map();
const expect = (name) => new Promise((resolve) => waiting.set(name, resolve));

async function call(method, params) {
  const id = crypto.randomUUID();
  socket.send(JSON.stringify({ type: "req", id, method, params }));
  const reply = await expect(id);
  if (!reply.ok) throw new Error(`${method}: ${JSON.stringify(reply.error)}`);
}

socket.addEventListener("message", ({ data }) => {
  const { type, id, event, payload, ...reply } = JSON.parse(data);
  if (type === "res") waiting.get(id)(reply);
  if (event === "chat" && ["final", "error"].includes(payload.state)) waiting.get(payload.runId)?.();
  if (event === "plugin.approval.requested") {
    console.log(JSON.stringify(payload.request.description));
    call("plugin.approval.resolve", { id: payload.id, decision: answers.shift() });
  }
});

await once(socket, "message"); // The challenge.
await call("connect", {
  minProtocol: 4,
  maxProtocol: 4,
  client: { id: "gateway-client", version: "1", platform: "linux", mode: "backend" },
  role: "operator",
  scopes: ["operator.admin", "operator.approvals"],
  caps: ["approvals"],
  auth: { token: "dummy" },
});
for (const message of messages) {
  const idempotencyKey = crypto.randomUUID();
  const finished = expect(idempotencyKey);
  await call("chat.send", { sessionKey: "agent:main:shop", message, idempotencyKey });
  await finished;
}
await new Promise((done) => setTimeout(done, 500)); // After-events are not awaited.
process.exit(0);
