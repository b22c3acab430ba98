import { HttpTransport } from "./http.js";
import { serializeEvent } from "./json.js";
import { SubprocessTransport } from "./subprocess.js";

/**
 * @import * as Types from "../types/index.js"
 * @typedef {(event: string, fields?: object, callJson?: string) => Promise<any>} Report
 */

const PROCESS_SESSION = `node-${crypto.randomUUID().slice(-12)}`;
const AsyncGeneratorFunction = async function* () {}.constructor;

export class PaymentBlocked extends Error {
  name = "PaymentBlocked";

  /**
   * @param {string} reason
   * @param {string} [id]
   * @param {ErrorOptions} [options]
   */
  constructor(reason, id, options) {
    super(reason, options);
    this.id = id;
  }
}

/** @implements {Types.Ledger} */
export class Ledger {
  #transport;
  #warn;
  #isSigned = true;
  /** @type {Set<Promise<unknown>>} */
  #pending = new Set();

  /** @param {Types.LedgerOptions & { transport?: SubprocessTransport }} options */
  constructor({ server = process.env.OWL_SERVER, token = process.env.OWL_TOKEN, ...options } = {}) {
    const { home, command = "owl-ledger", timeoutMs, onWarning = console.error } = options;
    const launch = { command, args: ["hook", "stream"], env: { ...(home && { OWL_HOME: home }) } };
    if (server === "") Object.assign(launch.env, { OWL_SERVER: "" });
    this.#warn = onWarning;
    this.#transport =
      options.transport ??
      (server?.trim()
        ? new HttpTransport(server, token, timeoutMs)
        : new SubprocessTransport(() => launch, onWarning, timeoutMs));
  }

  /**
   * @param {string} name
   * @param {(...args: any[]) => any} tool
   * @param {Types.GuardOptions<any>} options
   * @returns {any}
   */
  guard(name, tool, options = {}) {
    if (typeof name !== "string" || !name || typeof tool !== "function") {
      throw new TypeError("guard(name, tool) requires a non-empty string and a function.");
    }
    return wrapTool(tool, async (...args) => {
      const isObject = args.length === 1 && typeof args[0] === "object" && !Array.isArray(args[0]);
      const pays = await evaluateDeclaration(options.pays, args);
      return this.startCall({ ...options, tool: name, args: isObject ? args[0] : { args }, pays });
    });
  }

  /** @param {Types.Call} call */
  async startCall({ tool, args, callId = crypto.randomUUID(), pays, agent, skill, tags, toolInfo, ...options }) {
    const session = resolveSession(options.session);
    const fields = { tool, args, session, agent, skill, tags, call_id: callId, tool_info: toolInfo };
    const declaration = { pays: pays === null ? false : pays, implicit_session: session === PROCESS_SESSION };
    // Serialized once, because the tool may modify its arguments and `after` must match `before`.
    const callJson = serializeEvent(Object.assign(fields, declaration));
    let response;
    try {
      response = await this.#send("before", { can_ask: Boolean(options.onAsk) }, callJson);
    } catch (cause) {
      if (declaration.pays === false) return new GuardedCall(this.#report, callJson);
      const message = /** @type {Error} */ (cause).message;
      throw new PaymentBlocked(`Payment blocked: Owl Ledger could not check the call (${message}).`, undefined, {
        cause,
      });
    }
    const call = new GuardedCall(this.#report, callJson);
    if (response.decision === "allow") return call;
    if (response.decision === "ask") {
      let isApproved = false;
      try {
        isApproved = (await options.onAsk?.(response.reason, response.id)) === true;
      } finally {
        if (!isApproved) await call.cancel("The owner did not approve the call.");
      }
      if (isApproved) return call;
    }
    throw new PaymentBlocked(
      response.reason ?? "Payment blocked: the response has no decision.",
      response.id ?? undefined,
    );
  }

  /** @type {Types.Ledger["prompt"]} */
  async prompt(session, text) {
    await this.#report("prompt", { session: resolveSession(session), text });
  }

  async endTurn() {
    await this.#report("end_turn");
  }

  async close() {
    await Promise.allSettled(this.#pending);
    if (!this.#isSigned) await this.endTurn();
    await this.#transport.close();
  }

  [Symbol.asyncDispose]() {
    return this.close();
  }

  /** @type {Report} */
  #send = (event, fields, callJson) => {
    const json = serializeEvent({ ...fields, event });
    const merged = callJson ? `${json.slice(0, -1)},${callJson.slice(1)}` : json;
    const response = this.#transport.send(merged, event).finally(() => this.#pending.delete(response));
    this.#pending.add(response);
    this.#isSigned = event === "end_turn";
    return response;
  };

  /**
   * Never rejects: a ledger failure must not replace a tool's result. An unreported reservation becomes unknown.
   * @type {Report}
   */
  #report = (event, fields, callJson) =>
    this.#send(event, fields, callJson).catch((error) =>
      this.#warn(`Owl Ledger did not record "${event}": ${error.message}`),
    );
}

/** @implements {Types.GuardedCall} */
class GuardedCall {
  #report;
  #callJson;
  #startTime = performance.now();

  /**
   * @param {Report} report
   * @param {string} callJson
   */
  constructor(report, callJson) {
    this.#report = report;
    this.#callJson = callJson;
  }

  /**
   * @param {unknown} result
   * @param {{ isError?: boolean } & Record<string, unknown>} options Other keys are added to the event.
   */
  async recordResult(result, { isError = false, ...extraFields } = {}) {
    const outcome = { result, is_error: isError, duration_ms: performance.now() - this.#startTime };
    return (await this.#report("after", Object.assign(outcome, extraFields), this.#callJson))?.payments ?? [];
  }

  /** @param {any} error An SDK error may have the API's error object in `raw`, which shows whether money moved. */
  recordError(error) {
    const result = error?.raw?.type ? { error: error.raw } : `Error: ${error?.message ? error : serializeEvent(error)}`;
    return this.recordResult(result, { isError: true });
  }

  /** @param {string} reason */
  cancel(reason) {
    return this.recordResult(reason, { isError: true, ran: false });
  }
}

/**
 * Wrap `tool` so that `startCall` precedes it and its outcome is recorded. A generator's result is its last item.
 * @param {(...args: any[]) => any} tool
 * @param {(...args: any[]) => Promise<Types.GuardedCall>} startCall
 * @returns {(this: unknown, ...args: any[]) => any}
 */
export function wrapTool(tool, startCall) {
  if (tool instanceof AsyncGeneratorFunction) {
    return async function* (...args) {
      const call = await startCall(...args);
      /** @type {() => Promise<unknown>} */
      let recordOutcome = () => call.recordError(new Error("the call was interrupted"));
      try {
        let lastItem;
        for await (lastItem of tool.apply(this, args)) yield lastItem;
        recordOutcome = call.recordResult.bind(call, lastItem);
      } catch (error) {
        recordOutcome = () => call.recordError(error);
        throw error;
      } finally {
        await recordOutcome();
      }
    };
  }
  return async function (...args) {
    const call = await startCall(...args);
    let result;
    try {
      result = await tool.apply(this, args);
    } catch (error) {
      // A nested guard's denial does not show what this tool paid before it.
      await call.recordError(error instanceof PaymentBlocked ? new Error("the call was interrupted") : error);
      throw error;
    }
    await call.recordResult(result);
    return result;
  };
}

/**
 * @param {Types.GuardOptions<any>["pays"]} pays
 * @param {unknown[]} args
 */
export async function evaluateDeclaration(pays, args) {
  return typeof pays === "function" ? ((await pays(...args)) ?? false) : pays;
}

/** @param {Types.GuardOptions["session"]} session */
function resolveSession(session) {
  return (typeof session === "function" ? session() : session) || PROCESS_SESSION;
}
