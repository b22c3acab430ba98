import type { Declaration, GuardOptions, Ledger } from "./index.js";

type ToolInput<Tool> = Tool extends { execute?: (input: infer Input, options: never) => unknown } ? Input : never;

export interface GuardToolsOptions<Tools> extends Omit<GuardOptions, "pays"> {
  /** Declarations by tool name. A function receives the tool's input. */
  pays?: { [Name in keyof Tools]?: Declaration | GuardOptions<[ToolInput<Tools[Name]>]>["pays"] };
}

/** Return a copy of an AI SDK tool set in which each `execute` is guarded. The model reads a denial as a tool error. */
export function guardTools<Tools extends Record<string, object>>(
  ledger: Ledger,
  tools: Tools,
  options?: GuardToolsOptions<Tools>,
): Tools;
