"""Detection results. Tuples are serialized by position, so new fields are only appended."""

from decimal import Decimal
from typing import Any, Final, Literal, NamedTuple

from owl_ledger.model.json_codec import Json
from owl_ledger.model.money import Money

PaymentKind = Literal["payment", "swap", "refund"]
PaymentStatus = Literal["confirmed", "unverified", "pending", "unknown", "failed"]
FailureType = Literal["pre_payment", "post_payment"]
# transfer: money to a payee. request: pay-per-request. grant: an allowance or a signature, checked only against a
# freeze and payee lists. watch: a community pattern matched, so the call is logged for review and never guarded.
IntentType = Literal["transfer", "request", "grant", "watch"]

# Marks a reference that may be an invoice number or an attempt's id: it matches a replay, and never rules one out.
UNTYPED_REFERENCE_PREFIX: Final = "ref "
DECLARED_RULE_ID: Final = "declared"


class Payment(NamedTuple):
    """One expected or observed payment. A field that neither the call nor its result provides is None."""

    status: PaymentStatus = "unknown"
    kind: PaymentKind = "payment"
    failure_type: FailureType | None = None
    amount: Decimal | None = None  # Major units. Never a cap or an estimate.
    currency: str | None = None
    chain: str | None = None
    payee: str | None = None  # An address, an account or a seller's host.
    service: str | None = None  # The grouping key of reports: a provider, a seller's host, or the payee.
    url: str | None = None  # Without credentials or query.
    category: str | None = None
    tx_hash: str | None = None
    confirmation_id: str | None = None  # The provider's id.
    is_id_shared: bool = False  # `confirmation_id` may belong to several payments, so it never merges records.
    idempotency_key: str | None = None
    receipt_url: str | None = None
    cap: Money | None = None  # The call's own maximum, or the largest interpretation of an ambiguous amount.
    is_amount_ambiguous: bool = False  # The call has an unparsable amount ("all"): no default price may replace it.
    test: bool = False
    charge: bool = False  # Debits a card and credits the API key's account, so it may be the owner's income.
    is_unconfirmed_success: bool = False  # With status "unknown": the call succeeded without confirming a payment.
    reference: str | None = None  # An invoice or order number, from its own field or a memo.
    repeat_count: int | None = 1  # The iteration count of an enclosing loop; None if the call does not determine it.
    upper_bound: Decimal | None = None  # The maximum in `currency`, where the charge may exceed `amount`.
    has_receipt: bool = False  # An x402, MPP or L402 receipt confirms it.
    other_references: str | None = None  # Numbers that `reference` takes precedence over, such as an invoice's order.


class Intent(NamedTuple):
    """The payments that a call's name and arguments predict."""

    rule: str  # The id of the matching rule.
    expected: tuple[Payment, ...]  # One for each leg; never empty.
    intent_type: IntentType = "transfer"


class DuplicateKeys(NamedTuple):
    """Keys that match a call to earlier payments where the fingerprint differs."""

    legacy: tuple[str, ...] = ()  # Only looked up: earlier fingerprints, and the keys of other scripts on the line.
    similar: tuple[str, ...] = ()  # One for each command; equal for every rewrite of that command.
    tools: tuple[str, ...] = ()  # The tool, or each program of a command line, without arguments.
    repeat_count: int | None = 1  # How often the command line runs one command; None if it does not determine that.


class CallAnalysis(NamedTuple):
    args: Json  # Redacted.
    fingerprint: str  # 64 hex digits, equal for a retry of the same call.
    intent: Intent | None = None
    keys: DuplicateKeys = DuplicateKeys()
    actions: Any = None  # Detection's own parse of the call, reused for the result. Never serialized.


class ResultAnalysis(NamedTuple):
    payments: tuple[Payment, ...] = ()  # Empty for a call with an intent only if no money moved.
    lookups: tuple[Payment, ...] = ()  # Outcomes of earlier payments, by hash or id. They amend and never add.
    failed: bool = False  # The tool returned an error, regardless of the host's flag.


class Pattern(NamedTuple):
    """A user or community rule for a tool."""

    tool_name_pattern: str  # RE2, unanchored, case-insensitive.
    description: str = ""
    category: str | None = None
    amount_path: str | None = None  # Dotted, such as "args.total" or "result.charge.amount".
    payee_path: str | None = None
    currency: str | None = None  # A code, or a dotted path to one.
    added_at: str = ""
    community: bool = False  # From the community feed, and not adopted.
    provider_rules: str = ""  # A compiled rule file as JSON. `tool_name_pattern` is then the file name.
