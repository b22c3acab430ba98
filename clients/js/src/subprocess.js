import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

const MAX_ATTEMPTS = 2;

/**
 * @typedef {{ command: string, args: string[], env?: NodeJS.ProcessEnv }} Launch
 * @typedef {{ line: string, attemptCount: number, resolve(response: any): void, reject(error: Error): void }} Request
 */

/** Sends events to one `owl-ledger hook` process, which responds in order. It is restarted after a crash or timeout. */
export class SubprocessTransport {
  /** @type {import("node:child_process").ChildProcessWithoutNullStreams | undefined} */
  #child;
  /** @type {NodeJS.Timeout | undefined} */
  #timer;
  /** @type {Request[]} */
  #queue = [];
  #getLaunch;
  #timeoutMs;

  /**
   * @param {() => Launch} getLaunch Called at each start.
   * @param {(message: string) => void} warn
   */
  constructor(getLaunch, warn, timeoutMs = 12_000) {
    this.#getLaunch = getLaunch;
    this.#timeoutMs = timeoutMs;
    this.warn = warn;
  }

  /**
   * @param {string} json
   * @returns {Promise<any>}
   */
  send(json) {
    return new Promise((resolve, reject) => {
      const line = `${json}\n`;
      this.#queue.push({ line, resolve, reject, attemptCount: 0 });
      // Written without waiting for earlier responses, so that a result survives an immediate process.exit().
      if (this.#child) this.#child.stdin.write(line);
      else this.#startChild();
      if (this.#queue.length === 1) this.#resetTimer();
    });
  }

  /** Call when no event is pending. */
  async close() {
    const child = this.#child;
    this.#child = undefined;
    if (!child) return;
    const timer = setTimeout(() => child.kill("SIGKILL"), this.#timeoutMs);
    await new Promise((resolve) => child.on("close", resolve).stdin.end());
    clearTimeout(timer);
  }

  #startChild() {
    try {
      const { command, args, env } = this.#getLaunch();
      // Detached, so that Ctrl-C in the terminal does not interrupt it before it records its input.
      const child = spawn(command, args, { env: { ...process.env, ...env }, detached: true });
      child.on("error", (error) => this.#handleFailure(child, error.message));
      child.on("close", (code, signal) => this.#handleFailure(child, `${command} exited with ${signal ?? code}`));
      child.stdin.on("error", () => {}); // "close" follows.
      createInterface({ input: child.stderr }).on("line", (line) => this.warn(line));
      createInterface({ input: child.stdout }).on("line", (line) => this.#handleLine(child, line));
      for (const handle of [child, child.stdin, child.stdout, child.stderr]) /** @type {any} */ (handle).unref?.();
      this.#child = child;
      for (const { line } of this.#queue) child.stdin.write(line);
    } catch (error) {
      this.#handleFailure(this.#child, String(error));
    }
  }

  /** @type {(child: unknown, line: string) => void} */
  #handleLine = (child, line) => {
    if (child !== this.#child || !line.startsWith("{")) return;
    let response;
    try {
      response = JSON.parse(line);
    } catch {
      return; // A partial line of a process that was killed.
    }
    const request = this.#queue.shift();
    if (response.error) request?.reject(new Error(response.error));
    else request?.resolve(response);
    this.#resetTimer();
  };

  // The timer also keeps the event loop alive while a response is pending.
  #resetTimer() {
    clearTimeout(this.#timer);
    if (!this.#queue.length) return;
    const onTimeout = () => this.#handleFailure(this.#child, `no response within ${this.#timeoutMs} ms`);
    this.#timer = setTimeout(onTimeout, this.#timeoutMs);
  }

  /** @type {(child: unknown, cause: string) => void} */
  #handleFailure = (child, cause) => {
    if (child !== this.#child) return;
    if (this.#child?.pid) this.#child.kill("SIGKILL");
    this.#child = undefined;
    const [request] = this.#queue;
    if (request && ++request.attemptCount >= MAX_ATTEMPTS) this.#queue.shift()?.reject(new Error(cause));
    if (this.#queue.length) this.#startChild();
    this.#resetTimer();
  };
}
