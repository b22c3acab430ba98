import { evaluateDeclaration, wrapTool } from "./ledger.js";

/** @type {typeof import("../types/ai.js").guardTools} */
export function guardTools(ledger, tools, { pays = {}, ...options } = {}) {
  /** @type {unknown} */
  let recordedMessage;

  /** @type {(name: string, tool: any) => object} */
  const guardTool = (name, tool) => {
    if (typeof tool.execute !== "function") return tool; // The provider or the application runs it.
    const toolInfo = { description: typeof tool.description === "string" ? tool.description : undefined };
    const isGenerator = tool.execute[Symbol.toStringTag] === "AsyncGeneratorFunction";
    /** @type {(...args: unknown[]) => Promise<unknown>} */
    const runToCompletion = async (...args) => {
      const output = await tool.execute(...args);
      return output?.[Symbol.asyncIterator] ? (await Array.fromAsync(output)).at(-1) : output;
    };
    const execute = wrapTool(isGenerator ? tool.execute : runToCompletion, async (input, { messages = [] } = {}) => {
      const session = typeof options.session === "function" ? options.session() : options.session;
      const message = messages.findLast((/** @type {{ role: string }} */ { role }) => role === "user");
      if (message && message !== recordedMessage) {
        recordedMessage = message;
        await ledger.prompt(session, getMessageText(message));
      }
      const declaration = await evaluateDeclaration(/** @type {any} */ (pays)[name], [input]);
      return ledger.startCall({ ...options, session, tool: name, args: input, pays: declaration, toolInfo });
    });
    return { ...tool, execute };
  };
  const entries = Object.entries(tools).map(([name, tool]) => [name, guardTool(name, tool)]);
  const unknownName = Object.keys(pays).find((name) => !Object.hasOwn(tools, name));
  if (unknownName) throw new TypeError(`pays names "${unknownName}", which is not in the tool set.`);
  return Object.fromEntries(entries);
}

/** @param {{ content: string | { text?: string }[] }} message */
function getMessageText({ content }) {
  return typeof content === "string" ? content : content.flatMap((part) => part.text ?? []).join("\n");
}
