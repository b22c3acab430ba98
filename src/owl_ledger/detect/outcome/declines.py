"""Decide whether an error proves that no money moved. That releases the reservation, so ambiguity means no."""

import re
from typing import Final

from owl_ledger.detect.parsing.identifiers import contains_any

TIMEOUT_PHRASES: Final = ("timed out", "timeout", "time out", "deadline exceeded", "unable to confirm", "not confirmed")
# With one of these, the payment may have succeeded regardless of the rest of the error.
_AMBIGUOUS_PHRASES: Final = (
    *TIMEOUT_PHRASES, "could not confirm", "connection reset", "econnreset", "hang up", "connection closed",
    "connection aborted", "broken pipe", "may have", "might have", "in flight", "in_flight", "in transition",
    "already known", "underpriced", "nonce too low", "internal server", "internal error", "bad gateway",
    "service unavailable", "block height exceeded", "no response", "invalid json", "invalid response",
    "output validation", "output schema", "unexpected token", "for receipt", "get receipt", "transactionreceipt",
    "transaction receipt", "attempts", "retries", "waiting for", "after payment", "after paying",
    "already been processed", "interrupted", "already in progress", "connection refused", "econnrefused", "on hold",
    "held for", "under review", "for review", "queued", "polling", "after broadcast", "after sending",
    "unknown error", "status unknown", "unknown status", "state unknown", "status is unknown", "outcome", "aborted",
    "killed", "allowed tokens", "truncated", "partial", "already sent", "remaining recipients", "step 2",
    "while fetching", "while checking", "while confirming", "while verifying", "fetch status", "check status",
    "get status", "follow-up", "after transfer", "after the", "after submi", "confirmations", "not mined",
)  # fmt: skip
# A shortage or an excess declines a payment only if the resource is money, and not memory, disk space or output.
_SHORTAGE: Final = (
    r"(?:insufficient|not ?enough|have enough|exceeds)(?![\w ]{0,25}(?:permission|privilege|scope|memory|space|disk"
    r"|storage|quota|length|size|characters|bytes|context|rate limit|values to|arguments))"
)
_HOST_MESSAGE: Final = (
    r"^\W*(?:error: )?(?:duplicate payment blocked|payment blocked:|call blocked:)"
    r"|(?<!payment )\b(?:request|tool|call|task|operation|execution) (?:was |has been )?cancel"
    r"|\b(?:response|result|output)\b.{0,40}"
    r"(?:exceeds (?:the )?max\w* (?:allowed )?(?:tokens|length|size)|too (?:large|long))"
)
_SHORTAGE_MARKERS: Final = ("insufficient", "enough", "exceeds")
# Phrases specific to a declined payment.
_DECLINE_PHRASES: Final = (
    "underfunded", "unfunded", "balance too low", "balance is not sufficient", "decline", "over the limit",
    "spending limit", "budget exceeded", "no record of a prior credit",
    "simulation failed", "revert", "no route", "no_route", "unable to find a path", "set of paths",
    "failed to estimate gas",
    "gas estimation failed", "cannot estimate gas", "invalid address", "invalid recipient", "invalid amount",
    "invalid destination", "invalid account", "invalid iban", "invalid invoice", "invalid api key", "invalid_request",
    "invalid card", "account not found", "recipient not found", "payee not found", "unknown recipient",
    "wallet not found", "invoice expired", "quote has expired",
    "quotation has expired", "invoice is expired", "already paid", "card has expired", "expired_card",
    "user rejected", "user denied", "by policy", "policy violation",
    "not authenticated", "not logged in", "please log", "wallet is locked", "out of stock", "sold out",
    "nothing was charged", "not been charged", "no payment was", "no funds were", "-32602", "daily limit",
    "not resolve ens", "no wallet", "transfer cancel", "payment cancel", "transaction cancel",
)  # fmt: skip
# Generic failures. They reject a payment only together with one of `_INPUT_NAMES`.
_VALIDATION_PHRASES: Final = (
    "invalid", "validation", "not found", "not_found", "does not", "doesn't", "must be", "required", "missing",
    "not available", "not allowed", "not supported", "unsupported", "not permitted", "unauthorized", "denied",
    "rejected", "refused", "blocked", "not configured", "not set", "no such", "too low", "too small", "too high",
    "too large", "minimum", "maximum", "exceed the", "limit exceeded", "limit reached", "expired", "disabled", "frozen",
    "suspended", "not a valid", "incorrect", "not in ", "unknown", "resolve", "is empty", "not active", "do not have",
)  # fmt: skip
_INPUT_NAMES: Final = (
    "recipient", "payee", "beneficiary", "destination", "address", "account", "iban", "card", "wallet", "amount",
    "currency", "token", "asset", "chain", "network", "invoice", "payment method", "argument", "parameter", "input",
    "user", "customer", "merchant", "order", "cart", "product", "item", "flight", "seat", "quote", "bill", "api key",
    "private key", "private_key", "daily", "monthly", "refund", "payout", "domain", "payment request",
)  # fmt: skip
# Failures while parsing or storing the response of a completed payment.
_POST_PAYMENT_PHRASES: Final = (
    "receipt", "response", "transaction not found", "no such file", "errno", "enoent", "eacces", "permissionerror",
    "keyerror", "indexerror", "attributeerror", "lookuperror", "invalidoperation", "invalid literal", "isoformat",
    "jsondecode", "database", "notif", "email", "positional argument", "keyword argument", "callback", "cache",
    "serializ", "by user", "output", "result", "exceeds", "mcp server", "session", "traceback", "returned",
    "json.parse", "unexpected", "undefined",
)  # fmt: skip
# A step that follows a payment failed, so even a decline phrase does not describe the payment.
_FOLLOW_UP_FAILURE: Final = (
    r"(?:to|not|n't) (?:save|update|mark|record|log(?! ?in)|write|store|notify|e-?mail|sync|upload|archive)\b"
    r"|(?:confirmation|receipt) (?:e-?mail|sms|message)|(?:webhook|notification) (?:failed|error)|sqlite|declined to "
    r"|^traceback[^\0]*error: invalid"
)
_NOT_FOUND_PHRASES: Final = ("not found", "no such file", "permission denied", "can't open file", "cannot find module")
_SIGNATURE_ERROR_PHRASES: Final = ("positional argument", "keyword argument", "keyword-only argument")
_USAGE_PHRASES: Final = (
    "usage:", "unrecognized arguments", "unknown option", "unexpected argument", "required option",
    "arguments are required",
)  # fmt: skip


def is_ambiguous_error(error: str) -> bool:
    """`error` is in lower case, in every function of this module."""
    return contains_any(error, _AMBIGUOUS_PHRASES) or re.search(_FOLLOW_UP_FAILURE, error) is not None


def is_host_message(text: str) -> bool:
    """Return whether `text` may replace the tool's result: a size limit, a cancellation or a denial look-alike."""
    start = text[:300].lower()
    return (
        contains_any(start, ("exceeds", "blocked", "too l", "cancel")) and re.search(_HOST_MESSAGE, start) is not None
    )


def has_decline_phrase(error: str) -> bool:
    has_shortage = contains_any(error, _SHORTAGE_MARKERS) and re.search(_SHORTAGE, error) is not None
    return has_shortage or contains_any(error, _DECLINE_PHRASES)


def is_validation_error(error: str) -> bool:
    start = error[:400]
    return (
        contains_any(start, _VALIDATION_PHRASES)
        and contains_any(start, _INPUT_NAMES)
        and not contains_any(error, _POST_PAYMENT_PHRASES)
    )


def is_startup_failure(output: str, name: str) -> bool:
    """Return whether the first output line reports that `name` is missing or has invalid arguments."""
    first_line, name = output.lstrip()[:2000].partition("\n")[0].lower(), name.lower()
    if not name:
        return False
    unquoted = first_line[:200].replace("'", "").replace("`", "")
    if contains_any(unquoted, (f"invalid tool {name}", f"unknown tool: {name}", f"tool {name} is not allowed")):
        return True
    if contains_any(first_line, _NOT_FOUND_PHRASES):
        return (
            re.search(rf"(?<![\w.-]){re.escape(name)}(?:['\"]|: (?:command|not|no such|permission)|$)", first_line)
            is not None
        )
    if contains_any(first_line, _SIGNATURE_ERROR_PHRASES):
        return contains_any(first_line, (f"{name}() ", "invoke() "))  # The tool function or its framework wrapper.
    prefix = first_line.partition(":")[0]
    return contains_any(first_line, _USAGE_PHRASES) and (
        prefix in ("error", name) or (prefix == "usage" and name in first_line)
    )
