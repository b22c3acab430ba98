// Forwards OpenClaw's events to `owl-ledger hook openclaw`, which makes every decision.
import { serializeEvent } from "../src/json.js";
import { formatFailure, getTransport } from "./support.js";

// The fields to forward from each event. Some events also carry the whole conversation.
const OBSERVED_FIELDS = {
  after_tool_call: ["toolName", "params", "toolCallId", "runId", "result", "error", "durationMs"],
  message_received: ["content", "sessionKey"],
  before_model_resolve: ["prompt"],
  model_call_started: ["runId", "provider", "model"],
  subagent_spawned: ["childSessionKey"],
  after_compaction: [],
  session_end: ["reason", "sessionKey"],
  agent_end: [],
};
const CALL_FIELDS = ["toolName", "params", "toolCallId", "runId", "toolKind"];
const CONTEXT_FIELDS = ["sessionKey", "sessionId", "requesterSessionKey", "requester"];
// These run if the ledger fails. The nested calls of the tool_* wrappers get their own events.
const NON_PAYING_TOOLS = [
  ...["read", "write", "edit", "apply_patch", "grep", "find", "ls", "memory_search", "memory_get", "message"],
  ...["web_search", "session_status", "tool_call", "tool_describe", "tool_search", "tool_search_code"],
];
// Longer than the transport's two attempts. After it, the host blocks the call.
const TIMEOUT_MS = 60_000;

/** @type {(source: any, keys: string[]) => object} */
const pickFields = (source, keys) => Object.fromEntries(keys.map((key) => [key, source?.[key]]));

export default {
  id: "owl-ledger",
  name: "Owl Ledger",
  /** @param {{ logger?: Console, on(hook: string, handler: (event: any, ctx: any) => unknown, options?: object): void }} api */
  register(api) {
    const transport = getTransport("openclaw", (message) => (api.logger ?? console).error(`Owl Ledger: ${message}`));
    /** @type {(hook: string, event: unknown, keys: string[], ctx: unknown) => Promise<any>} */
    const sendEvent = (hook, event, keys, ctx) =>
      transport.send(serializeEvent({ hook, event: pickFields(event, keys), ctx: pickFields(ctx, CONTEXT_FIELDS) }));
    /** @type {(...args: Parameters<typeof sendEvent>) => void} */
    const reportEvent = (...args) =>
      void sendEvent(...args).catch((error) => transport.warn(`${args[0]} was not recorded: ${error.message}`));

    api.on(
      "before_tool_call",
      async (event, ctx) => {
        const response = await sendEvent("before_tool_call", event, CALL_FIELDS, ctx).catch((error) => ({
          block: !NON_PAYING_TOOLS.includes(event.toolName),
          blockReason: formatFailure("openclaw", error),
        }));
        if (response.requireApproval) {
          response.requireApproval.onResolution = (/** @type {string} */ outcome) => {
            if (!outcome.startsWith("allow")) reportEvent("approval_refused", event, CALL_FIELDS, ctx);
          };
        }
        return response.block || response.requireApproval ? response : undefined;
      },
      { timeoutMs: TIMEOUT_MS },
    );
    for (const [hook, keys] of Object.entries(OBSERVED_FIELDS)) {
      api.on(hook, (event, ctx) => reportEvent(hook, event, keys, ctx));
    }
  },
};
