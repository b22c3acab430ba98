"""Collect the payments in a call's output. A reservation is released only by the paying step's own rejection."""

import re
from collections.abc import Sequence
from typing import Final

from owl_ledger.detect.action import DetectedAction, Detection, mark_unverified
from owl_ledger.detect.live_mode import resolve_test_mode
from owl_ledger.detect.outcome.classifier import apply_outcome
from owl_ledger.detect.outcome.declines import is_host_message, is_startup_failure
from owl_ledger.detect.output_segments import Assignment, assign_output, split_output
from owl_ledger.detect.parsing.http_requests import find_url, split_url
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.registry.chains import is_testnet
from owl_ledger.detect.rules.matcher import extract_provider_object
from owl_ledger.model.payment import Payment
lazy from owl_ledger.detect.heuristics.result_only import is_read_operation, parse_paid_response
lazy from owl_ledger.detect.protocols.receipts import extract_receipt_payments

_HEADER_OUTPUT_FLAGS: Final = make_word_set("-i -I -D -v -S --include --verbose --dump-header")
_RECEIPT_KEYS: Final = ("payment_response", "payment_receipt")
_RECEIPT_MARKERS: Final = ("eyJ", "-RESPONSE", "-Response", "-response")
_PAID_RESPONSE_MARKERS: Final = (
    "x402", "Paid", "Charged", '"payment"', '"settlement"', "payment_made", "paymentMade", "payment_details",
    "paymentDetails", "payment_proof", "paymentProof",
)  # fmt: skip
_RECEIPT_LINE: Final = r"(?im)^(?:x-)?payment-response: "
# Name substrings of tools that return stored text, which may quote a receipt.
_CONTENT_TOOL_SUBSTRINGS: Final = (
    "read", "file", "doc", "search", "page", "mail", "message", "log", "issue", "history", "note",
)  # fmt: skip
_MAX_SHARED_OUTPUT_PARSES: Final = 8  # Limits how many actions parse the same unassigned output.


def extract_payments(actions: Sequence[DetectedAction], output: Output) -> tuple[list[Payment], list[Payment]]:
    """Return the call's own payments, and the earlier payments that it looked up."""
    payments: list[Payment] = []
    lookups: list[Payment] = []
    has_failed, parse_count = False, 0
    for detected, assignment in zip(actions, assign_output(actions, output), strict=True):
        detection, segments = detected.detection, assignment.segments
        if detection and detection.expected:
            if segments or not (has_failed and detected.action.needs_success):
                payments += _extract_expected_payments(detected, detection, assignment, output)
                has_failed = assignment.is_certain and bool(segments) and segments[-1].is_error
        elif segments and (segments[0] is not output or (not payments and parse_count < _MAX_SHARED_OUTPUT_PARSES)):
            parse_count += segments[0] is output
            if detection and detection.intent_type == "lookup" and not output.meta:
                lookups += detection.parse_output(segments[0])
            else:
                payments += _extract_unexpected_payments(detected, segments[0])
    return payments + _extract_unassigned_receipts(actions, output, payments), lookups


def _extract_expected_payments(
    detected: DetectedAction, detection: Detection, assignment: Assignment, output: Output
) -> list[Payment]:
    """Return the outcome of every run. A run without its own output is unknown, and keeps its repeat count."""
    action, segments = detected.action, assignment.segments
    may_pay = detection.intent_type in ("transfer", "request")
    is_binding = may_pay and not detection.needs_evidence
    payments: list[Payment] = []
    missing_count = action.repeat_count and max(action.repeat_count - len(segments), 0)
    if missing_count is None and segments and not (action.is_output_hidden or output.is_error):
        missing_count = 0
    for segment in segments:
        parsed = _parse_expected_output(detected, detection, segment)
        is_own_output = assignment.is_certain or is_startup_failure(segment.free_text, action.name)
        if (is_from_host := is_host_message(segment.text)) or not is_own_output:
            # Another step, or an earlier run, may have printed the rejection after this one paid.
            parsed = [
                apply_outcome(item, "unknown")._replace(failure_type=None) if _is_unproven_rejection(item) else item
                for item in parsed
            ]
            if not parsed and (is_binding or (may_pay and is_from_host and segment.is_error)):
                parsed = [apply_outcome(leg, "unknown" if output.is_error else "silent") for leg in detection.expected]
        payments += [_copy_reference(resolve_test_mode(item, segment, detection), detection) for item in parsed]
    if action.repeat_count is None and payments and payments[-1].status == "unknown" and not payments[-1].tx_hash:
        return [*payments[:-1], payments[-1]._replace(repeat_count=None)]
    if missing_count != 0 and is_binding:
        is_silent = action.is_output_hidden and not output.is_error
        legs = (leg._replace(repeat_count=missing_count) for leg in detection.expected)
        payments += [
            apply_outcome(resolve_test_mode(leg, None, detection), "silent" if is_silent else "unknown") for leg in legs
        ]
    return payments


def _is_unproven_rejection(payment: Payment) -> bool:
    return payment.failure_type == "pre_payment" and (payment.tx_hash is None or payment.chain == "lightning")


def _copy_reference(payment: Payment, detection: Detection) -> Payment:
    legs = [leg for leg in detection.expected[:100] if len(detection.expected) == 1 or leg.payee == payment.payee]
    return payment._replace(reference=legs[0].reference) if len(legs) == 1 and not payment.reference else payment


def _parse_expected_output(detected: DetectedAction, detection: Detection, output: Output) -> list[Payment]:
    if detected.has_rule or not detection.intent_type:
        return detection.parse_output(output)
    if detected.action.form == "command" and len(detection.expected) == 1 and detection.intent_type == "transfer":
        segments = split_output(output)
        runs = (
            [_parse_heuristic_output(detected, detection, segment) for segment in segments] if len(segments) > 1 else []
        )
        if _has_multiple_payments(runs) and (detection.expected[0].amount is None or _are_separate_receipts(segments)):
            return [payment for run in runs for payment in run]
    return _parse_heuristic_output(detected, detection, output)


def _parse_heuristic_output(detected: DetectedAction, detection: Detection, output: Output) -> list[Payment]:
    payments = extract_provider_object(detected.action, output)
    return detection.parse_output(output) if payments is None else payments


def _are_separate_receipts(segments: Sequence[Output]) -> bool:
    """An approval and a transfer also print two hashes, so each segment must report a payment of its own."""
    texts = [segment.text.lower() for segment in segments]
    return all(contains_any(text, ("sent", "paid", "confirmed", "success")) and "approv" not in text for text in texts)


def _extract_unassigned_receipts(
    actions: Sequence[DetectedAction], output: Output, payments: list[Payment]
) -> list[Payment]:
    """Return the payments of a script that shares its output with a paying command."""
    scripts = (item for item in actions if item.detection and not item.has_rule and item.detection.intent_type is None)
    script = next((item for item in scripts if item.action.form == "command"), None)
    if script is None or not any(detected.has_expected_payments for detected in actions):
        return []
    recorded_hashes = {None, *(payment.tx_hash for payment in payments)}
    candidates = (_extract_unexpected_payments(script, segment) for segment in split_output(output))
    return [payment for group in candidates for payment in group if payment.tx_hash not in recorded_hashes]


def _extract_unexpected_payments(detected: DetectedAction, output: Output) -> list[Payment]:
    action, detection = detected
    if payments := _extract_receipt_payments(detected, output):
        payments = [payment._replace(has_receipt=True) for payment in payments]
    elif detection and (detected.has_rule or detection.intent_type == "lookup"):
        payments = detection.parse_output(output) if detection.intent_type != "lookup" else []
    else:
        segments = split_output(output) if action.form == "command" else [output]
        runs = [_parse_unexpected_output(detected, segment) for segment in segments]
        if len(runs) != 1 and not _has_multiple_payments(runs):
            runs = [_parse_unexpected_output(detected, output)]
        payments = [payment for run in runs for payment in run]
        if not payments and _can_be_paid_response(detected, output):
            payments = parse_paid_response(action, output)
    return [payment._replace(test=payment.test or is_testnet(payment.chain)) for payment in payments]


def _can_be_paid_response(detected: DetectedAction, output: Output) -> bool:
    is_page = detected.action.form == "request" and not detected.action.name.startswith("POST ")
    has_marker = contains_any(output.text, _PAID_RESPONSE_MARKERS)
    is_search = "search" in detected.action.name.lower() and bool(
        output.documents
    )  # The payment is a field, not a hit.
    return has_marker and not is_page and (is_search or not _is_quoted_content(detected, output))


def _parse_unexpected_output(detected: DetectedAction, output: Output) -> list[Payment]:
    action, detection = detected
    is_stored_data = action.form != "command" and (_is_quoted_content(detected, output) or is_read_operation(action))
    payments = None if is_stored_data else extract_provider_object(action, output)
    if payments is None:
        return detection.parse_output(output) if detection else []
    call_text = str((action.fields, action.words))  # An id from the arguments belongs to an earlier payment.
    settled = (payment for payment in payments if payment.status in ("confirmed", "pending"))
    return mark_unverified([payment for payment in settled if (payment.confirmation_id or "\0") not in call_text])


def _has_multiple_payments(runs: list[list[Payment]]) -> bool:
    paid = [run[0] for run in runs if run and run[0].status in ("unverified", "confirmed", "pending")]
    return len([payment for payment in paid if payment.amount is not None or payment.tx_hash]) > 1


def _extract_receipt_payments(detected: DetectedAction, output: Output) -> list[Payment]:
    """Parse x402 and MPP receipts of a client that signs its payments internally."""
    if not output.meta and not (
        contains_any(output.text, _RECEIPT_MARKERS) and _has_response_headers(detected, output)
    ):
        return []
    action = detected.action
    url = find_url(action)
    seller = split_url(url)[0] if url else action.origin if action.form == "tool" else None
    return extract_receipt_payments(output, Payment(url=url, payee=seller or None))


def _has_response_headers(detected: DetectedAction, output: Output) -> bool:
    """A page or a file may quote a receipt, so only the response's own headers count."""
    if detected.action.form == "request":
        return not _HEADER_OUTPUT_FLAGS.isdisjoint(detected.action.words)
    if detected.action.form == "command":
        return not detected.has_rule
    headers = (node for path, node in output.nodes[:20] if path[-1:] == ("headers",))
    if any(contains_any(" ".join(node), _RECEIPT_KEYS) for node in headers) or (
        detected.detection and not detected.has_rule
    ):
        return True
    text = output.text.partition("\n\n")[0] if output.text.startswith("HTTP/") else output.text
    url = str(detected.action.fields.get("url", ""))
    is_page = url.endswith((".md", ".txt", ".html")) or (url and not text.startswith("HTTP/"))
    return not is_page and not _is_quoted_content(detected, output) and re.search(_RECEIPT_LINE, text) is not None


def _is_quoted_content(detected: DetectedAction, output: Output) -> bool:
    return "```" in output.text or contains_any(detected.action.name.lower(), _CONTENT_TOOL_SUBSTRINGS)
