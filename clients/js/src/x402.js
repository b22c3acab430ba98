import { AsyncLocalStorage } from "node:async_hooks";
import { hash } from "node:crypto";
import { PaymentBlocked } from "./ledger.js";

/**
 * @import { GuardedCall } from "../types/index.js"
 * @typedef {{ url: string, digest?: string, openCalls: Set<GuardedCall>, denial?: PaymentBlocked }} TrackedRequest
 */

const INTERRUPTED = new Error("the call was interrupted");
/** @type {AsyncLocalStorage<TrackedRequest>} */
const currentRequest = new AsyncLocalStorage();

/** @type {typeof import("../types/x402.js").guardClient} */
export function guardClient(ledger, client, options = {}) {
  /** @type {WeakMap<object, GuardedCall>} By the selected offer, and after signing by the payload. */
  const calls = new WeakMap();
  const deniedContexts = new WeakSet();
  /** @type {Record<string, (context: any) => Promise<unknown>>} */
  const hooks = {
    async onBeforePaymentCreation(context) {
      const request = currentRequest.getStore();
      try {
        const call = await ledger.startCall({ ...options, tool: "x402_request", args: buildArgs(context, request) });
        calls.set(context.selectedRequirements, call);
        request?.openCalls.add(call);
      } catch (error) {
        if (!(error instanceof PaymentBlocked)) throw error;
        deniedContexts.add(context);
        if (request) request.denial = error;
        return { abort: true, reason: error.message };
      }
    },
    async onAfterPaymentCreation(context) {
      const call = calls.get(context.selectedRequirements);
      if (!call) return;
      calls.delete(context.selectedRequirements);
      calls.set(context.paymentPayload, call);
      // Without trackFetch, nothing reports a timeout. A receipt amends this record.
      if (!currentRequest.getStore()) await call.recordError(INTERRUPTED);
    },
    async onPaymentCreationFailure(context) {
      if (deniedContexts.has(context)) return; // Its offer may belong to a concurrent call that was allowed.
      const call = takeCall(context.paymentPayload) ?? takeCall(context.selectedRequirements);
      // A payload that was signed may have reached another hook.
      await (context.paymentPayload ? call?.recordError(INTERRUPTED) : call?.cancel(String(context.error)));
    },
    async onPaymentResponse({ paymentPayload, settleResponse, paymentRequired }) {
      const call = takeCall(paymentPayload);
      if (settleResponse) await recordReceipt(call, settleResponse);
      else
        await (paymentRequired
          ? call?.recordResult(paymentRequired, { isError: true })
          : call?.recordError(INTERRUPTED));
    },
  };

  /** @param {object} key */
  function takeCall(key) {
    const call = calls.get(key);
    calls.delete(key);
    if (call) currentRequest.getStore()?.openCalls.delete(call);
    return call;
  }

  for (const [name, hook] of Object.entries(hooks)) /** @type {any} */ (client)[name](hook);
  return client;
}

/** @type {typeof import("../types/x402.js").trackFetch} */
export function trackFetch(fetchWithPayment) {
  return async (input, init) => {
    const request = new Request(input, init);
    /** @type {TrackedRequest} */
    const tracked = { url: request.url, digest: await hashBody(request), openCalls: new Set() };
    let receipt;
    try {
      const response = await currentRequest.run(tracked, fetchWithPayment, request);
      receipt = parseReceipt(response.headers.get("X-PAYMENT-RESPONSE")); // No hook receives a version 1 receipt.
      return response;
    } catch (error) {
      throw tracked.denial ?? error;
    } finally {
      for (const call of tracked.openCalls)
        await (receipt ? recordReceipt(call, receipt) : call.recordError(INTERRUPTED));
    }
  };
}

/** @param {Request} request */
async function hashBody(request) {
  if (!request.body) return undefined;
  const body = Buffer.from(await request.clone().arrayBuffer()).toString("latin1");
  const boundary = request.headers.get("Content-Type")?.split("boundary=")[1]; // Random for each attempt.
  return hash("sha256", boundary ? body.replaceAll(boundary, "") : body).slice(0, 32);
}

/**
 * Describe the request that the client is about to send, without its signature.
 * @param {any} context
 * @param {TrackedRequest | undefined} request
 */
function buildArgs({ paymentRequired, selectedRequirements: offer }, request) {
  const url = request?.url ?? offer.resource ?? paymentRequired.resource?.url ?? `x402://${offer.payTo}`;
  const unsignedPayload = JSON.stringify({ accepted: { amount: offer.maxAmountRequired, ...offer } });
  const headers = { "PAYMENT-SIGNATURE": Buffer.from(unsignedPayload).toString("base64") };
  return { url, headers, body: request?.digest && { digest: request.digest } };
}

/** @param {string | null} header */
function parseReceipt(header) {
  try {
    return JSON.parse(Buffer.from(header ?? "", "base64").toString());
  } catch {
    return undefined;
  }
}

/** @type {(call: GuardedCall | undefined, receipt: unknown) => Promise<unknown> | undefined} */
const recordReceipt = (call, receipt) =>
  call?.recordResult({ content: [], _meta: { "x402/payment-response": receipt } });
