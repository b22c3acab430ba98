"""Status and error keyword tables."""

from typing import Final, Literal

from owl_ledger.detect.parsing.identifiers import make_word_set

# rejected: no money moved. lost: the service failed after the payment. silent: success without confirmation.
Outcome = Literal["paid", "pending", "rejected", "lost", "unknown", "silent", "nothing"]
ReportedStatus = Outcome | Literal["failed"]  # "failed" alone does not determine whether money moved.

_STATUS_WORDS: Final[dict[ReportedStatus, str]] = {
    "paid": """success succeeded successful paid confirmed complete completed settled finalized finalised captured sent
        processed executed filled done ok mined refunded posted transferred booked purchased closed fulfilled
        tes_success included""",
    "pending": """pending submitted processing queued enqueued scheduled broadcast broadcasted in_progress initiated
        accepted new open received created in_transit authorized authorised approved in_flight unconfirmed awaiting
        placed partially_filled requires_action requires_capture requires_approval waiting live matched
        complete_in_progress sent_for""",
    "rejected": "declined rejected reverted denied refused canceled cancelled blocked insufficient expired invalid tec",
    "failed": "failed failure error errored fail",
    "unknown": "timeout timed_out unknown",
    "nothing": """dry_run simulated simulation preview draft quote quoted unsigned prepared unpaid requires_payment
        requires_payment_method requires_confirmation confirmation_required needs_confirmation awaiting_confirmation
        pending_confirmation payment_required awaiting_payment pending_payment payer_action_required otp
        awaiting_signature pending_signature free duplicate_ignored ready_for_payment""",
}
STATUSES: Final = {word: status for status, words in _STATUS_WORDS.items() for word in words.split()}
PAYMENT_STATUS_KEYS: Final = (
    "payment_status", "transaction_status", "tx_status", "transfer_status", "confirmation_status",
    "financial_status", "refund_status", "payout_status",
)  # fmt: skip
STATUS_KEYS: Final = (
    *PAYMENT_STATUS_KEYS, "order_status", "batch_status", "result_code", "engine_result", "transaction_result",
    "status", "state", "outcome", "result",
)  # fmt: skip
ERROR_KEYS: Final = make_word_set(
    "error errors err error_message error_code exception failure_message failure_reason codespace"
)
ERROR_LINE: Final = (
    r"(?im)^[^\w\n]{0,6}(?:\[?[\w.]{0,40}(?:error|exception)\b(?!s?:? (?:0|none|null|false)\b)|fatal|panic|traceback"
    r"|failed\b(?!: 0)|unable to|could not|couldn't|cannot|curl: \("
    r"|[a-z](?:[\w#-]{0,66} ){1,4}(?:failed|error)\b(?!: (?:0|none|null))|[^\n]{0,60}: HTTP [45]\d\d\b)|[❌✗✖]"
)
ERROR_MARKERS: Final = (
    "error", "exception", "fatal", "panic", "traceback", "fail", "unable", "could", "cannot", "curl", "http ",
    "❌", "✗", "✖",
)  # fmt: skip

# Fields of a result that sent nothing: a dry run, an unsigned transaction, or a hosted payment page.
DRY_RUN_FLAGS: Final = make_word_set(
    "dry_run dryrun simulated simulation preview requires_confirmation confirmation_required needs_confirmation"
)
NOT_SENT_KEYS: Final = make_word_set(
    """unsigned_transaction unsigned_tx serialized_transaction swap_transaction signed_transaction signed_tx psbt
    checkout_url payment_url payment_link authorization_url hosted_url confirmation_token confirmation_url invoice_url
    pay_url pay_address qr_code init_point accepts recent_blockhash safe_tx_hash transfer_intent"""
)
