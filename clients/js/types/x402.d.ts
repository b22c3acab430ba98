import type { GuardOptions, Ledger } from "./index.js";

type HookName = "onBeforePaymentCreation" | "onAfterPaymentCreation" | "onPaymentCreationFailure" | "onPaymentResponse";

/** Add the hooks to an `x402Client`, after any of your own, and return it. */
export function guardClient<Client extends Record<HookName, (hook: never) => unknown>>(
  ledger: Ledger,
  client: Client,
  options?: Omit<GuardOptions, "pays">,
): Client;

/** Wrap the result of `wrapFetchWithPayment`, so that the hooks see each request's body, timeout and receipt. */
export function trackFetch(
  fetchWithPayment: (input: string | URL | Request, init?: RequestInit) => Promise<Response>,
): typeof fetch;
