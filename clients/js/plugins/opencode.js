// OpenCode's plugin. A throw in `tool.execute.before` blocks the call, and a plugin cannot ask the user.
import { HostGuard, setBounded } from "./support.js";

const NON_PAYING_TOOLS = [
  ...["read", "write", "edit", "multiedit", "patch", "apply_patch", "glob", "grep", "list", "lsp"],
  ...["todowrite", "todoread", "task", "skill", "question", "webfetch", "websearch"],
];
const RULE_DENIAL = "The user has specified a rule which prevents you from using this specific tool call.";

/** @param {{ client: any }} input */
export default async function createHooks({ client }) {
  const guard = new HostGuard("opencode", NON_PAYING_TOOLS, (message) => {
    client.app.log({ body: { service: "owl-ledger", level: "error", message } }).catch(() => {});
  });
  /** @type {Map<string, string>} By session id. */
  const rootSessions = new Map();
  /** @type {Map<string, string>} By session id. */
  const models = new Map();
  /** @type {Map<string, string>} The call key of each open permission request. */
  const permissionCalls = new Map();

  /** @type {string[]} Longest first. */
  let mcpServers = [];

  /** @param {string} tool OpenCode names an MCP tool SERVER_TOOL, which hides where the server's name ends. */
  const qualifyToolName = (tool) => {
    const server = !NON_PAYING_TOOLS.includes(tool) && mcpServers.find((name) => tool.startsWith(`${name}_`));
    return server ? `mcp__${server}__${tool.slice(server.length + 1)}` : tool;
  };

  /** @type {(sessionId: string) => Promise<string>} A subagent shares the session of its root. */
  const findRootSession = async (sessionId) => {
    if (!rootSessions.has(sessionId)) {
      const parentId = (await client.session.get({ path: { id: sessionId } })).data?.parentID;
      setBounded(rootSessions, sessionId, parentId ? await findRootSession(parentId) : sessionId);
    }
    return rootSessions.get(sessionId) ?? sessionId;
  };

  /** @type {Record<string, (input: any, output: any) => Promise<void>>} */
  const hooks = {
    async config({ mcp = {} }) {
      mcpServers = Object.keys(mcp).map((name) => name.replace(/[^\w-]/g, "_"));
      mcpServers.sort((first, second) => second.length - first.length);
    },
    async "chat.message"({ sessionID }, { message, parts }) {
      if (message.model) setBounded(models, sessionID, `${message.model.providerID}/${message.model.modelID}`);
      const texts = parts.flatMap((/** @type {any} */ part) => (part.synthetic ? [] : (part.text ?? [])));
      if (texts.length && (await findRootSession(sessionID)) === sessionID) {
        await guard.ledger.prompt(sessionID, texts.join("\n"));
      }
    },
    async "tool.execute.before"({ tool, sessionID, callID }, { args }) {
      const session = await findRootSession(sessionID);
      const callId = `${sessionID}:${callID}`;
      const reason = await guard.checkCall({
        tool: qualifyToolName(tool),
        args,
        session,
        callId,
        agent: models.get(sessionID),
      });
      if (reason) throw new Error(reason);
    },
    async "tool.execute.after"({ tool, sessionID, callID }, output) {
      const call = guard.takeCall(`${sessionID}:${callID}`);
      if (output?.content) return void (await call?.recordResult(output, { isError: output.isError })); // MCP.
      const { exit, outputPath } = output?.metadata ?? {};
      // `exit` is null after a timeout or an abort.
      const shellFields = { isError: exit === null, exit_code: exit, output_file: outputPath };
      await call?.recordResult(output?.output, tool === "bash" ? shellFields : {});
    },
    async event({ event: { type, properties } }) {
      if (type === "permission.asked" && properties.tool) {
        setBounded(permissionCalls, properties.id, `${properties.sessionID}:${properties.tool.callID}`);
      } else if (type === "permission.replied" && properties.reply === "reject") {
        await guard.takeCall(permissionCalls.get(properties.requestID) ?? "")?.cancel("The user rejected the call.");
      } else if (type === "message.part.updated" && properties.part.state?.status === "error") {
        // A tool that throws gets no `tool.execute.after`. Only for `bash` is the message never the tool's own.
        const { tool, sessionID, callID, state } = properties.part;
        const call = guard.takeCall(`${sessionID}:${callID}`);
        const isRefused = tool === "bash" && state.error.startsWith(RULE_DENIAL);
        await (isRefused ? call?.cancel(RULE_DENIAL) : call?.recordResult(state.error, { isError: true }));
      } else if (type === "session.idle") {
        await guard.ledger.endTurn();
      }
    },
  };
  return hooks;
}
