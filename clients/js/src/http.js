import { setTimeout as sleep } from "node:timers/promises";
import { serializeEvent } from "./json.js";

const MAX_BODY_BYTES = 8 * 1024 * 1024;
const TRUNCATED_STRING_LENGTH = 64 * 1024;
const RETRY_DELAYS_MS = [0, 200, 1000];

/** Sends events to `owl serve`. A retry has the same Idempotency-Key, so it counts once. */
export class HttpTransport {
  #url;
  #token;
  #timeoutMs;

  /**
   * @param {string} server
   * @param {string | undefined} token
   */
  constructor(server, token, timeoutMs = 5000) {
    const url = URL.parse(server.trim());
    const isLoopback = /^(localhost|127(\.\d+){3}|\[::1\])$/.test(url?.hostname ?? "");
    if (!url || !(url.protocol === "https:" || (url.protocol === "http:" && isLoopback))) {
      throw new TypeError("The server must be an https:// URL, or an http:// URL of a loopback address.");
    }
    this.#url = url.href.replace(/\/$/, "");
    this.#token = token?.trim() ?? "";
    this.#timeoutMs = timeoutMs;
  }

  /**
   * @param {string} json
   * @param {string} event
   * @returns {Promise<any>}
   */
  async send(json, event) {
    const isOversized = Buffer.byteLength(json) > MAX_BODY_BYTES;
    const body = isOversized ? serializeEvent(JSON.parse(json), TRUNCATED_STRING_LENGTH) : json;
    const headers = {
      Authorization: `Bearer ${this.#token}`,
      "Content-Type": "application/json",
      "Idempotency-Key": crypto.randomUUID(),
    };
    let cause = "";
    for (const delayMs of RETRY_DELAYS_MS) {
      if (delayMs) await sleep(delayMs);
      try {
        const signal = AbortSignal.timeout(this.#timeoutMs);
        const url = `${this.#url}/v1/${event}`;
        const response = await fetch(url, { method: "POST", headers, body, signal, redirect: "error" });
        const text = await response.text();
        if (response.ok) return JSON.parse(text);
        cause = `HTTP ${response.status} ${text.slice(0, 300)}`;
        if (response.status < 500 && response.status !== 429) break;
      } catch (error) {
        cause = String(/** @type {Error} */ (error).cause ?? error);
      }
    }
    throw new Error(`${this.#url}: ${cause}`);
  }

  async close() {}
}
