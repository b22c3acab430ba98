// `owl install` copies this directory and ../src into a host, so that a plugin still runs if the Python package is gone.
import { readFileSync } from "node:fs";
import { Ledger, PaymentBlocked } from "../src/ledger.js";
import { SubprocessTransport } from "../src/subprocess.js";

/** @import { Call, GuardedCall } from "../types/index.js" */

const MAX_MAP_SIZE = 10_000;

/**
 * Return the process-wide transport to `owl-ledger hook HOST`. A host may load its plugin several times.
 * @param {string} host
 * @param {(message: string) => void} warn
 * @returns {SubprocessTransport}
 */
export function getTransport(host, warn) {
  const getLaunch = () => {
    const { command, env } = JSON.parse(readFileSync(new URL("../launch.json", import.meta.url), "utf8"));
    return { command, env, args: ["hook", host] };
  };
  const registry = /** @type {any} */ (globalThis);
  const key = Symbol.for(`owl-ledger.transport.${host}`);
  registry[key] ??= new SubprocessTransport(getLaunch, warn);
  return Object.assign(registry[key], { warn });
}

/** @type {(host: string, error: unknown) => string} */
export const formatFailure = (host, error) =>
  `Owl Ledger failed (${/** @type {Error} */ (error).message}), so tools that can pay are blocked. ` +
  `The owner can reinstall Owl Ledger and run \`owl install ${host}\`, or delete the host's owl-ledger plugin.`;

/** Set `key`, and evict the oldest item past MAX_MAP_SIZE: some calls never get a result. */
export const setBounded = /** @type {<K, V>(map: Map<K, V>, key: K, value: V) => void} */ (
  (map, key, value) => {
    map.set(key, value);
    if (map.size > MAX_MAP_SIZE) map.delete(/** @type {any} */ (map.keys().next().value));
  }
);

/** The open calls of a host that reports a call and its result in separate events. */
export class HostGuard {
  /** @type {Map<string, GuardedCall>} */
  #calls = new Map();
  #host;
  #nonPayingTools;

  /**
   * @param {string} host
   * @param {string[]} nonPayingTools These still run if the ledger fails.
   * @param {(message: string) => void} warn
   */
  constructor(host, nonPayingTools, warn) {
    this.#host = host;
    this.#nonPayingTools = nonPayingTools;
    this.ledger = new Ledger({ transport: getTransport(host, warn), onWarning: warn });
  }

  /**
   * Return the reason to block `call`, or undefined.
   * @param {Call & { callId: string }} call
   */
  async checkCall(call) {
    try {
      setBounded(this.#calls, call.callId, await this.ledger.startCall(call));
    } catch (error) {
      if (error instanceof PaymentBlocked && !error.cause) return error.message;
      if (!this.#nonPayingTools.includes(call.tool)) {
        return formatFailure(this.#host, /** @type {Error} */ (error).cause ?? error);
      }
    }
  }

  /**
   * @param {string} callId
   * @returns {(GuardedCall & { recordResult(result: unknown, fields: object): unknown }) | undefined}
   */
  takeCall(callId) {
    const call = this.#calls.get(callId);
    this.#calls.delete(callId);
    return call;
  }
}
