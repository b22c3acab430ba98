"""Classify a result by common status and error conventions. A rule's own outcomes take precedence."""

import re
from typing import Final

from owl_ledger.detect.outcome.declines import (
    TIMEOUT_PHRASES,
    has_decline_phrase,
    is_ambiguous_error,
    is_startup_failure,
    is_validation_error,
)
from owl_ledger.detect.outcome.free_text import (
    has_payment_statement,
    has_settlement_text,
    has_unsent_text,
    parse_text_outcome,
    truncate_middle,
)
from owl_ledger.detect.outcome.keywords import (
    DRY_RUN_FLAGS,
    ERROR_KEYS,
    ERROR_LINE,
    ERROR_MARKERS,
    NOT_SENT_KEYS,
    PAYMENT_STATUS_KEYS,
    STATUS_KEYS,
    STATUSES,
    Outcome,
    ReportedStatus,
)
from owl_ledger.detect.parsing.fields import JsonNodes, format_scalar, is_true
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, to_snake_case
from owl_ledger.detect.parsing.output import Output
from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.payment import Payment

_PAYMENT_KEYS: Final = make_word_set("payment transaction tx transfer receipt settlement charge payout refund captures")
_REJECTION_STATUS_CODES: Final = (400, 401, 403, 405, 415, 422, 429)  # A 404 may come from a later status query.
_PAYMENT_STATUS_RANK: Final = 100  # Added to the rank of a status that explicitly describes the payment.


def apply_outcome(payment: Payment, outcome: Outcome) -> Payment:
    if outcome in ("rejected", "lost"):
        return payment._replace(
            status="failed", failure_type="pre_payment" if outcome == "rejected" else "post_payment"
        )
    if outcome in ("paid", "pending"):
        return payment._replace(status="confirmed" if outcome == "paid" else "pending")
    return payment._replace(status="unknown", is_unconfirmed_success=outcome == "silent")


def classify_outcome(
    output: Output, name: str = "", *, has_hash: bool = False, has_id: bool = False, is_script: bool = False
) -> Outcome:
    """`name` is the tool or program name. `is_script` restricts rejections, because any script step may fail."""
    status, is_payment_status = find_status(output.payment_nodes)
    if status is None and not has_hash and output.free_text and is_startup_failure(output.free_text, name):
        return "rejected"
    error = find_error(output)
    if error is not None or status == "failed":
        if (status == "paid" and is_payment_status) or (status != "rejected" and has_settlement_text(output.free_text)):
            return "lost"
        error = (error or truncate_middle(output.text)).lower()
        if status == "rejected" or (status == "nothing" and not has_hash and not contains_any(error, TIMEOUT_PHRASES)):
            return status
        if has_hash:
            return _classify_broadcast_failure(output, error, status)
        return "rejected" if _is_rejection(output, error, status == "failed" and has_id, is_script) else "unknown"
    if not has_hash and status not in ("rejected", "unknown") and _is_unsent_result(output, status):
        return "nothing"
    return status or _classify_free_text(output, has_hash, has_id, is_script)


def _classify_free_text(output: Output, has_hash: bool, has_id: bool, is_script: bool) -> Outcome:
    """Classify a result that has neither a status nor an error."""
    text_outcome, start = parse_text_outcome(output.free_text), output.free_text[:300].lower()
    if contains_any(start, TIMEOUT_PHRASES) and not has_settlement_text(output.free_text):
        return "unknown"
    if has_hash or text_outcome:
        return "rejected" if has_hash and "reverted" in start else text_outcome or "paid"
    is_refusal = not is_script and not has_id and len(start) < 300 and is_validation_error(start)
    if is_refusal or has_decline_phrase(start):
        return "unknown" if is_ambiguous_error(start) else "rejected"
    flags = (node.get(key) for _, node in output.nodes[:1] for key in ("success", "ok", "status"))
    is_clean = not contains_any(start, ("fail", "error", "not ", "n't ", "unable"))
    return "paid" if (has_id and is_clean) or any(map(is_true, flags)) else "silent"


def _classify_broadcast_failure(output: Output, error: str, status: ReportedStatus | None) -> Outcome:
    """After a broadcast, only a revert or an explicit decline proves that no money moved."""
    is_reverted = "revert" in error or ("codespace" in error and has_decline_phrase(error))  # Or Cosmos.
    if is_reverted and not contains_any(error, TIMEOUT_PHRASES):
        return "rejected"
    if status != "failed" or is_ambiguous_error(error):
        return "unknown"
    root_node = output.nodes[0][1]
    if root_node.get("status") == "error":
        return "unknown"
    return "rejected" if "block_number" in root_node or has_decline_phrase(error) else "lost"


def _is_rejection(output: Output, error: str, is_failed_payment: bool, is_script: bool) -> bool:
    code = _find_http_status(output, error)
    if is_ambiguous_error(error) or code in (408, 409) or code >= 500:
        return False
    text_outcome = parse_text_outcome(output.free_text)
    if text_outcome == "paid" or (
        text_outcome and contains_any(output.free_text.lower(), ("submitted", "broadcast", "initiated"))
    ):
        return False
    if has_decline_phrase(error):
        return True
    is_refused = output.http_status == 404 or (code in _REJECTION_STATUS_CODES and "receipt" not in error)
    return not is_script and (is_refused or is_failed_payment or is_validation_error(error))


def find_status(nodes: JsonNodes) -> tuple[ReportedStatus | None, bool]:
    """Return the most specific status, and whether it describes the payment rather than the call."""
    best: tuple[int, ReportedStatus | None] = (-1, None)
    for path, node in nodes:
        status, is_payment_status = parse_status(node)
        rank = len(path) + (_PAYMENT_STATUS_RANK if is_payment_status or (path and path[-1] in _PAYMENT_KEYS) else 0)
        if status is not None and rank > best[0]:
            best = rank, status
    return best[1], best[0] >= _PAYMENT_STATUS_RANK


def parse_status(node: JsonObject) -> tuple[ReportedStatus | None, bool]:
    """Return the status of `node`, and whether it explicitly describes a payment."""
    for key in ("paid", "payment_made", *(("settled",) if node.get("settled") is True else ())):
        flag = format_scalar(node.get(key))
        if flag in ("true", "false") and not ("id" in node and "status" in node):
            is_scheduled = "id" in node and "amount" in node
            return "paid" if flag == "true" else "pending" if is_scheduled else "nothing", True
    if any(node.get(key) is True for key in ("blocked", "declined", "rejected")):
        return "rejected", False
    for key in STATUS_KEYS:
        text = format_scalar(node[key]) if key in node else None
        if text is None or len(text) > 60:
            continue
        if text[:3].rstrip(" (") in ("0", "1", "0x0", "0x1") and ("transaction_hash" in node or "block_number" in node):
            return "paid" if "1" in text[:3] else "rejected", True
        if status := _parse_status_name(to_snake_case(text), is_loose=key != "result"):
            return status, key in PAYMENT_STATUS_KEYS
    return "pending" if node.get("approved") is True else None, False


def _parse_status_name(name: str, *, is_loose: bool) -> ReportedStatus | None:
    """Match `requires_action` exactly; with `is_loose`, also `PAYOUT_COMPLETED` or `pending_review`."""
    if name.endswith("payment_required"):
        return "nothing"
    words = name.split("_")
    status = STATUSES.get(name) or STATUSES.get("_".join(words[:2]))
    if status is None and is_loose and "not" not in words:
        edge_statuses = [STATUSES.get(word) for word in (words[0], words[-1])]
        return next((end for end in edge_statuses if end not in (None, "paid")), edge_statuses[0] or edge_statuses[1])
    return status


def find_error(output: Output) -> str | None:
    """Return the error text of `output`, or None."""
    for _, node in output.payment_nodes:
        is_refused = any(format_scalar(node[key]) == "false" for key in ("success", "ok", "status") if key in node)
        if is_refused or _has_decline_reason(node) or any(_is_set(node[key]) for key in ERROR_KEYS.intersection(node)):
            return f"{truncate_middle(encode_json(node))}\n{truncate_middle(output.free_text)}"
    free_text = output.free_text
    if free_text and contains_any(free_text.lower(), ERROR_MARKERS) and (line := re.search(ERROR_LINE, free_text)):
        return truncate_middle(free_text[line.start() :])
    return truncate_middle(output.text) if output.is_error or _find_http_status(output, "") >= 400 else None


def _has_decline_reason(node: JsonObject) -> bool:
    """Return whether `reason`, or a message beside a failure code, contains a decline phrase."""
    code = node.get("code") or node.get("ret_code")
    has_code = _is_set(code) and str(code)[0] not in "02" and parse_status(node)[0] is None
    keys = ("reason", "code", "message", "msg", "ret_msg") if has_code else ("reason",)
    return any(has_decline_phrase(str(node[key]).lower()) for key in keys if key in node)


def _is_set(value: Json) -> bool:
    return bool(value) and value not in ("0", "none", "None", "null", "false", "FAILURE_REASON_NONE")


def _find_http_status(output: Output, error: str) -> int:
    if output.http_status:
        return output.http_status
    for _, node in output.nodes[:3]:
        for key in ("status", "status_code", "http_status", "code"):
            if type(node.get(key)) is int and 400 <= node[key] < 600:
                return int(node[key])
    code = re.search(r"(?:status|code|http|error)\W{1,4}([45]\d\d)\b(?![.,]\d)", error) if error else None
    return int(code[1]) if code else 0


def is_connection_failure(output: Output) -> bool:
    """Return whether curl or wget failed before connecting."""
    return contains_any(output.text[:2000], ("curl: (6) ", "curl: (7) ", "curl: (3) ", "wget: unable to resolve"))


def is_dry_run_result(output: Output) -> bool:
    nodes = output.payment_nodes
    return any(is_true(node[key]) for _, node in nodes for key in DRY_RUN_FLAGS.intersection(node))


def _is_unsent_result(output: Output, status: ReportedStatus | None) -> bool:
    if is_dry_run_result(output):
        return True
    for path, node in output.nodes[:50]:
        is_page = (
            path[-2:] == ("links", "checkout")
            or (path[-1:] == ("checkout",) and bool(node.get("url")))
            or str(node.get("url")).startswith(("https://buy.", "https://checkout.", "https://pay."))
        )
        # A relative URL is a resource's id, and not a page.
        keys = {key for key in NOT_SENT_KEYS.intersection(node) if not str(node[key]).startswith("/")}
        if (is_page or any(node[key] for key in keys)) and (
            status != "paid"
            or "recent_blockhash" in keys
            or format_scalar(output.nodes[0][1].get("status")) == "success"
        ):
            return True
    return has_unsent_text(output.free_text) and not has_payment_statement(output.free_text.partition("\n")[0])
