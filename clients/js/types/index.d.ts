/** What a call will pay. An omitted `amount` is unknown. */
export interface ExpectedPayment {
  /** In major units. Prefer a string: "12.50". */
  amount?: string | number | bigint;
  currency?: string;
  payee?: string;
  /** An invoice or order number. */
  reference?: string;
}

/** `true`: it pays an amount that is not declared. `false` or `null`: it does not pay. */
export type Declaration = boolean | ExpectedPayment | ExpectedPayment[] | null;

export interface LedgerOptions {
  /** The URL of `owl serve`. Default: `OWL_SERVER`. Without it, a local `owl-ledger` process is started. */
  server?: string;
  /** Default: `OWL_TOKEN`. */
  token?: string;
  /** The local ledger's directory. Default: `OWL_HOME`. */
  home?: string;
  /** The local program. Default: `owl-ledger` on the PATH. */
  command?: string;
  /** The timeout of each attempt to reach the ledger. Default: 12,000 locally and 5,000 for a server. */
  timeoutMs?: number;
  /** Receives each warning. Default: `console.error`. */
  onWarning?: (message: string) => void;
}

export interface GuardOptions<Args extends unknown[] = unknown[]> {
  /** Duplicates are blocked within a session. Default: this process. */
  session?: string | (() => string | undefined);
  /** Replaces detection. A function receives the call's arguments, and returns nothing if that call does not pay. */
  pays?: Declaration | ((...args: Args) => Declaration | undefined | Promise<Declaration | undefined>);
  agent?: string;
  skill?: string;
  tags?: Record<string, string>;
  /** Asks the owner about a call that needs approval. Without it, the call is blocked until `owl approve`. */
  onAsk?: (reason: string, id: string | undefined) => boolean | Promise<boolean>;
}

export interface Call extends Omit<GuardOptions, "pays"> {
  tool: string;
  args?: unknown;
  /** Default: a random id. */
  callId?: string;
  pays?: Declaration;
  /** How the tool describes itself, as in MCP's `tools/list`. */
  toolInfo?: { description?: string; inputSchema?: unknown; annotations?: unknown };
}

/** A line of `transactions.jsonl`. */
export interface PaymentRecord {
  id: string;
  status: "confirmed" | "pending" | "unverified" | "unknown" | "failed";
  amount: { value: string | null; currency: string | null; chain: string | null };
  context: { session_key?: string; user_request?: string | null; tags?: Record<string, string> };
  [field: string]: unknown;
}

/** An allowed call. Its methods return the records that they added, and never reject. */
export interface GuardedCall {
  recordResult(result: unknown, options?: { isError?: boolean }): Promise<PaymentRecord[]>;
  recordError(error: unknown): Promise<PaymentRecord[]>;
  /** Report that the call never started, which allows a retry. */
  cancel(reason: string): Promise<PaymentRecord[]>;
}

/** The call did not run. Show `message` to the model. */
export class PaymentBlocked extends Error {
  constructor(reason: string, id?: string, options?: ErrorOptions);
  /** The argument of `owl approve` or `owl resolve`. It is undefined if the ledger was unavailable. */
  readonly id: string | undefined;
}

type IsAnyOrNever<Value> = 0 extends 1 & Value ? true : [Value] extends [never] ? true : false;
type Guarded<Value> = [Value, IsAnyOrNever<Value>] extends [AsyncGenerator, false] ? Value : Promise<Awaited<Value>>;

export class Ledger implements AsyncDisposable {
  constructor(options?: LedgerOptions);
  /** Wrap a tool. A denial rejects with PaymentBlocked, and `tool` does not run. */
  guard<Args extends unknown[], Value>(
    name: string,
    tool: (...args: Args) => Value,
    options?: GuardOptions<Args>,
  ): (...args: Args) => Guarded<Value>;
  /** Check and reserve a call that you run yourself, or reject with PaymentBlocked. */
  startCall(call: Call): Promise<GuardedCall>;
  /** Record the user's request behind the payments that follow. */
  prompt(session: GuardOptions["session"], text: string): Promise<void>;
  /** Sign a checkpoint. */
  endTurn(): Promise<void>;
  /** Wait for pending events, sign a checkpoint, and stop the local process. */
  close(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}
