"""Receipts and challenges of x402 and MPP."""

import re
from binascii import Error as NotBase64
from binascii import a2b_base64
from itertools import pairwise
from typing import Final

from owl_ledger.detect.outcome.classifier import apply_outcome, is_connection_failure
from owl_ledger.detect.outcome.declines import TIMEOUT_PHRASES
from owl_ledger.detect.outcome.keywords import Outcome
from owl_ledger.detect.parsing.amounts import convert_to_major_units
from owl_ledger.detect.parsing.fields import format_scalar, normalize_keys, select_values, try_parse_json
from owl_ledger.detect.parsing.identifiers import contains_any
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import find_node_hash, is_hash
from owl_ledger.detect.registry.assets import resolve_asset
from owl_ledger.detect.registry.chains import resolve_chain
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.money import to_decimal
from owl_ledger.model.payment import Payment

_RECEIPT_HEADER_PATTERN: Final = (
    r"""(?i)payment[-_](?:response|receipt)\\?["']?\]?(?::|=| =>) ?\[?\\?["']?(eyJ[\w+/=-]+)"""
)
_CHALLENGE_HEADER_PATTERN: Final = r"""(?i)payment[-_]required\\?["']?: ?\\?["']?(eyJ[\w+/=-]+)"""
_MISSING_PAYMENT_PATTERN: Final = r"(?i)(?:x-payment|payment-signature) header is required|payment required"
_META_RECEIPT_KEYS: Final = ("x402/payment-response", "x402.payment-response", "org.paymentauth/receipt")
# A decline with one of these reasons moved nothing. After any other, the transfer may still confirm.
_DECLINE_REASONS: Final = (
    "insufficient", "signature", "expired", "valid_before", "valid_after", "revert", "transaction_failed", "mismatch",
    "invalid_payload", "invalid_scheme", "invalid_network", "invalid_x402_version", "invalid_payment_requirements",
    "unsupported", "authorization_value", "simulation_failed", "allowance_required", "verification-failed",
    "invalid-challenge", "malformed", "no matching payment requirements",
)  # fmt: skip


def decode_header_object(value: Json) -> JsonObject:
    """Return `value` as an object, decoding base64 or base64url JSON. Return {} if it is invalid."""
    if isinstance(value, str):
        try:
            value = try_parse_json(a2b_base64(value.replace("-", "+").replace("_", "/") + "=="))
        except NotBase64, ValueError:
            return {}
    value = normalize_keys(value)
    return value if isinstance(value, dict) else {}


def select_first_text(tree: Json, *paths: str) -> str | None:
    return next((text for path in paths for value in select_values(tree, path) if (text := format_scalar(value))), None)


def apply_atomic_amount(base: Payment, units: str | None, asset_name: str | None, network: str | None) -> Payment:
    chain = resolve_chain(network) if network else None
    asset, number = resolve_asset(asset_name or "", chain), to_decimal(units)
    amount = None if number is None else convert_to_major_units(number, asset.decimals)
    return base._replace(amount=amount, currency=asset.symbol, chain=chain or asset.chain)


def find_receipts(output: Output) -> list[JsonObject]:
    headers = [output.meta[key] for key in _META_RECEIPT_KEYS if key in output.meta]
    if not headers and "eyJ" in output.text:
        headers = list(dict.fromkeys(re.findall(_RECEIPT_HEADER_PATTERN, output.text)))
    receipts = list(map(decode_header_object, headers)) or _find_decoded_receipts(output)
    return [receipt for receipt in receipts if "success" in receipt or "reference" in receipt]


def _find_decoded_receipts(output: Output) -> list[JsonObject]:
    """Return receipt headers that a client printed after decoding them."""
    if "payment-response" not in output.text.lower():
        return []
    headers = [node for path, node in output.nodes[:50] if path and path[-1].endswith("payment_response")]
    for label, value in pairwise(output.segments):
        if isinstance(label, str) and label.rstrip(": \n").lower().endswith("payment-response"):
            headers.append(normalize_keys(value))
    return [receipt for receipt in headers if isinstance(receipt, dict) and is_hash(str(receipt.get("transaction")))]


def extract_receipt_payments(output: Output, expected: Payment, asset: str | None = None) -> list[Payment]:
    """A receipt names no asset, so its amount counts only where the signed payment gave `asset`."""
    receipts = find_receipts(output)
    has_failed = len(receipts) == 1 and ((output.http_status or 0) >= 400 or (output.is_error and bool(output.meta)))
    payments = []
    for receipt in receipts:
        if payment := _apply_receipt(receipt, expected, asset):
            is_success = receipt.get("success") is True or receipt.get("status") == "success"
            outcome = (
                ("lost" if has_failed else "paid")
                if is_success
                else _classify_error_reason(select_first_text(receipt, "error_reason", "error"))
            )
            payments.append(apply_outcome(payment, outcome))
    return payments


def _apply_receipt(receipt: JsonObject, expected: Payment, asset: str | None) -> Payment | None:
    reference, network = (
        select_first_text(receipt, "transaction", "reference", "tx_hash"),
        select_first_text(receipt, "network", "method"),
    )
    payment = expected._replace(chain=expected.chain or (resolve_chain(network) if network else None))
    charged = select_first_text(receipt, "amount") if receipt.get("success") is True else None
    if to_decimal(charged) == 0:
        return None
    if charged and asset:
        payment = apply_atomic_amount(payment, charged, asset, network or payment.chain)
    if "channel_id" in receipt or receipt.get("intent") == "session":
        is_closing = "tx_hash" in receipt and "units" not in receipt  # It settles what was already counted.
        return None if is_closing else payment._replace(confirmation_id=reference, is_id_shared=True)
    if reference and is_hash(reference):
        return payment._replace(tx_hash=reference)
    return payment._replace(confirmation_id=reference)


def classify_missing_receipt(output: Output) -> Outcome:
    if is_connection_failure(output):
        return "rejected"
    errors = [decode_header_object(header) for header in re.findall(_CHALLENGE_HEADER_PATTERN, output.text)[-1:]]
    errors += [node for _, node in output.nodes if _is_protocol_error(node)][-1:]
    status = output.http_status
    if errors and status in (None, 402):
        return _classify_error_reason(select_first_text(errors, "error", "type"))
    if status == 402 or "-32043" in output.text:
        return _classify_error_reason(output.text[-2000:].rpartition("\n\n")[2])
    return "unknown" if output.is_error or (status or 0) >= 400 else "silent"


def is_unpaid_challenge(output: Output) -> bool:
    """Whether the output ends with a challenge for a request that carried no payment.

    A client may log the challenge and then pay, and a 402 for any other reason may answer a signed payment.
    """
    if (
        "402" not in output.text
        or find_receipts(output)
        or contains_any(output.free_text.lower(), ("paid", "paying", "signed"))
    ):
        return False
    headers = [decode_header_object(header) for header in re.findall(_CHALLENGE_HEADER_PATTERN, output.text)]
    challenges = headers or [node for _, node in output.nodes[:20] if "x402_version" in node]
    is_final_response = output.http_status == 402 or (output.http_status is None and len(output.segments) <= 1)
    has_no_trailing_text = (
        not output.segments or not isinstance(output.segments[-1], str) or output.text.count("\n\n") == 1
    )
    errors = [node["error"] for node in (*challenges, *(r for _, r in output.nodes[:20])) if node.get("error")]
    is_unpaid = bool(errors) and all(re.fullmatch(_MISSING_PAYMENT_PATTERN, str(error)[:100]) for error in errors)
    is_inconclusive = (
        contains_any(output.free_text.lower(), TIMEOUT_PHRASES) or find_node_hash(output.nodes[:20]) is not None
    )
    return len(challenges) == 1 and is_final_response and has_no_trailing_text and is_unpaid and not is_inconclusive


def _is_protocol_error(node: JsonObject) -> bool:
    return "x402_version" in node or "paymentauth" in str(node.get("type"))


def _classify_error_reason(reason: str | None) -> Outcome:
    reason = (reason or "").lower().replace("payment-signature", "")  # The header name contains "signature".
    if "settlement_pending" in reason:
        return "pending"
    return (
        "rejected"
        if contains_any(reason, _DECLINE_REASONS) and not contains_any(reason, ("timeout", "timed"))
        else "unknown"
    )
