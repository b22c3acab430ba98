// Pi's extension.
import { HostGuard } from "./support.js";

const NON_PAYING_TOOLS = ["read", "write", "edit", "grep", "find", "ls", "tool_search"];
const WRAPPER_TOOL = "codemode"; // Its nested calls get their own events.

/** @param {{ on(name: string, handler: (event: any, ctx: any) => unknown): void, getAllTools(): any[] }} pi */
export default function registerExtension(pi) {
  /** @type {(message: string) => void} */
  let warn = console.error;
  const guard = new HostGuard("pi", NON_PAYING_TOOLS, (message) => warn(message));

  pi.on("before_agent_start", async ({ prompt }, ctx) => {
    warn = ctx.hasUI ? ctx.ui.notify.bind(ctx.ui) : console.error;
    if (prompt) await guard.ledger.prompt(ctx.sessionManager.getSessionId(), prompt);
  });

  pi.on("tool_call", async ({ toolName, toolCallId, input }, ctx) => {
    if (toolName === WRAPPER_TOOL) return;
    const tool = NON_PAYING_TOOLS.includes(toolName)
      ? undefined
      : pi.getAllTools().find(({ name }) => name === toolName);
    const reason = await guard.checkCall({
      tool: toolName,
      args: input,
      callId: toolCallId,
      session: ctx.sessionManager.getSessionId(),
      agent: ctx.model && `${ctx.model.provider}/${ctx.model.id}`,
      toolInfo: tool && { description: tool.description, inputSchema: tool.parameters, annotations: tool.annotations },
      onAsk: ctx.hasUI ? (message) => ctx.ui.confirm("Owl Ledger is holding a payment", message) : undefined,
    });
    return reason && { block: true, reason };
  });

  pi.on("tool_result", async ({ toolCallId, content, structuredContent, details, isError }) => {
    const call = guard.takeCall(toolCallId);
    if (typeof structuredContent?.output === "string" && "exit_code" in structuredContent) {
      const { output, exit_code, full_output_path } = structuredContent;
      await call?.recordResult(output, { isError, exit_code, output_file: full_output_path });
    } else if (details?.server && structuredContent?.content) {
      await call?.recordResult(structuredContent, { isError }); // An MCP result, without its `_meta`.
    } else if (structuredContent) {
      await call?.recordResult({ content, structuredContent }, { isError });
    } else {
      await call?.recordResult(content.flatMap((/** @type {any} */ block) => block.text ?? []).join("\n"), { isError });
    }
  });

  // Only a call without a tool_result is still open here. It has no duration if another extension blocked it.
  pi.on("tool_execution_end", async ({ toolCallId, durationMs }) => {
    const call = guard.takeCall(toolCallId);
    if (durationMs === undefined) await call?.cancel("Pi did not run the call.");
    else await call?.recordError(new Error("the call was interrupted"));
  });

  pi.on("agent_settled", () => guard.ledger.endTurn());
}
