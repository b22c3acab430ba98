"""The last step for every detected payment: normalize names, remove secrets and placeholders, and bound lengths."""

from typing import Final

from owl_ledger.detect.parsing.identifiers import make_word_set, split_alphanumeric
from owl_ledger.detect.registry.chains import normalize_address
from owl_ledger.model.payment import Payment
from owl_ledger.model.redact import mask_key_in_payee, mask_key_material, redact_text, sanitize_url

_MAX_TEXT_LENGTH: Final = 300
_MAX_INPUT_LENGTH: Final = 3000
_PLACEHOLDER_WORDS: Final = make_word_set(
    """pending processing queued submitted unknown none null nil undefined n a na tbd tba ok success true false not
    available assigned yet placeholder todo mock test dummy redacted id tx txn transaction"""
)


def sanitize_payment(payment: Payment, tool: str | None) -> Payment:
    """`tool` is the service of a payment that has neither a service nor a payee."""
    payee = _sanitize_name(payment.payee)
    if payee:
        payee = payee.lower() if "@" in payee or payee.lower().endswith((".eth", ".sol")) else normalize_address(payee)
    return payment._replace(
        amount=payment.amount or None,
        payee=payee,
        service=_sanitize_name(payment.service) or payee or (tool and tool[:_MAX_TEXT_LENGTH]),
        url=payment.url and mask_key_material(sanitize_url(payment.url[:_MAX_INPUT_LENGTH])),
        receipt_url=payment.receipt_url and _sanitize_receipt_url(payment.receipt_url[:_MAX_INPUT_LENGTH]),
        tx_hash=None if _is_placeholder(payment.tx_hash or "") else payment.tx_hash,
        confirmation_id=_sanitize_id(payment.confirmation_id),
        # A key such as $(uuidgen) differs on each run.
        idempotency_key=None if "$" in (payment.idempotency_key or "") else _sanitize_id(payment.idempotency_key),
        reference=_sanitize_id(payment.reference, label=""),
        other_references=payment.other_references and _sanitize_id(payment.other_references, label=""),
    )


def _sanitize_text(text: str | None) -> str | None:
    return redact_text(text[:_MAX_INPUT_LENGTH]).strip()[:_MAX_TEXT_LENGTH] if text else None


def _sanitize_name(text: str | None) -> str | None:
    return _sanitize_text(text and mask_key_in_payee(text[:_MAX_INPUT_LENGTH]))


def _sanitize_id(text: str | None, label: str = "id") -> str | None:
    """Under the `label` "id" a hash stays whole, and only a key with a checksum or a seed phrase is masked."""
    if not text or _is_placeholder(text):
        return None
    # One long number in ten passes the Luhn check, and masking it would make distinct ids equal.
    if text.replace("-", "").isdigit():
        return text[:_MAX_TEXT_LENGTH]
    return _sanitize_text(str(mask_key_material(text[:_MAX_INPUT_LENGTH], label=label)))


def _is_placeholder(text: str) -> bool:
    return all(
        word in _PLACEHOLDER_WORDS or not word.strip("0x") for word in split_alphanumeric(text[:_MAX_TEXT_LENGTH])
    )


def _sanitize_receipt_url(url: str) -> str:
    cluster = next((query for query in ("?cluster=devnet", "?cluster=testnet") if url.endswith(query)), "")
    return sanitize_url(url) + cluster
