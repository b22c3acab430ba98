"""Find transaction hashes and provider ids in a result."""

import re
from typing import Final

from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar, format_scalar
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.lightning import compute_payment_hash
from owl_ledger.model.base58 import BASE58_ALPHABET

_HEX: Final = "0123456789abcdefABCDEF"
_HASH_KEYS: Final = (
    "transaction_hash", "tx_hash", "txhash", "txn_hash", "txid", "tx_id", "txn_id", "tx_signature", "payment_hash",
    "transaction_signature", "transaction_id", "signature", "hash", "transaction", "tx", "digest", "tx_digest",
    "transaction_hashes", "tx_hashes", "signatures", "transaction_digest", "swap_tx_hash", "swap_hash", "user_op_hash",
    "result",
)  # fmt: skip
# Under these keys any long token is a hash, because encodings differ between chains.
_EXPLICIT_HASH_KEYS: Final = make_word_set(
    """transaction_hash tx_hash txhash txn_hash txid tx_id txn_id tx_signature payment_hash digest tx_digest
    transaction_digest"""
)
_EXPLORER_KEYS: Final = make_word_set("transaction_url tx_url explorer_url explorer_link explorer transaction_link")
_HASH_IN_TEXT: Final = r"(?<![\w+])(?:(?:0x)?[0-9a-fA-F]{64}|[1-9A-HJ-NP-Za-km-z]{86,88})(?![\w=+])"
# Labels of 32-byte values that are not the transaction hash.
_UNRELATED_HASH_LABELS: Final = (
    "block", "approv", "key", "secret", "image", "event", "nonce", "topic", "root", "data", "sha256", "seed", "salt",
    "channel", "address", "pool", "request id", "order", "checksum",
)  # fmt: skip
_KEY_LABELS: Final = (
    "signer",
    "account",
    "wallet",
    "loaded",
    "using",
    "import",
    "priv",
    "pk",
    "env",
    "invalid",
    "bad ",
)
_NON_TRANSACTION_HASH_LABELS: Final = ("blockhash", "block hash", "approv", "sha256", "sha-256", "checksum", "key")
_ID_KEYS: Final = (
    "refund_id", "merchant_refund_id", "payout_id", "transfer_id", "transaction_id", "payment_id", "charge_id",
    "withdrawal_id", "confirmation_id", "confirmation_number", "confirmation_code", "confirmation", "psp_reference",
    "order_id", "order_number", "receipt_id", "receipt_number", "purchase_id", "booking_id", "reservation_id",
    "trade_id", "txn_id", "tx_id", "txid", "transfer_code", "payout_batch_id", "refid", "transaction_reference",
    "payment_intent_id", "id", "reference_id", "reference_number", "reference", "ref", "invoice_id", "batch_id", "uuid",
    "request_id", "wd_id", "ord_id", "action_id", "orderid", "guid", "sid", "oid", "conversation_id",
)  # fmt: skip
_UNIQUE_ID_KEYS: Final = (*_ID_KEYS[: _ID_KEYS.index("confirmation_id")], "psp_reference")
_PAYMENT_ID_LABELS: Final = make_word_set(
    """pi ch py re tr po pay pout rfnd trf tx txn payment payments payment_intent charge transfer transaction payout
    refund withdrawal capture captures"""
)
_ID_IN_TEXT: Final = (
    r"(?i)\b(?:confirmation|order|receipt|reference|ref|payment|transaction|transfer|refund|booking|charge|id|tx)"
    r"(?: (?:id|number|code|no\.?))?(?: is)?[:# *`]{1,5}"
    r"((?=[\w-]{0,60}\d)[a-z0-9][\w-]{3,80})\b(?![.,]\d| (?-i:[A-Z]{3,5})\b)"
)


def is_hash(text: str) -> bool:
    digits = text.removeprefix("0x")
    return not digits.strip(_HEX) if len(digits) == 64 else 86 <= len(text) <= 88 and not text.strip(BASE58_ALPHABET)


def find_output_hash(output: Output, nodes: JsonNodes | None = None) -> str | None:
    if by_preimage := compute_payment_hash(output.text):
        return by_preimage
    return find_node_hash(output.nodes if nodes is None else nodes) or next(
        iter(find_text_hashes(output.free_text)), None
    )


def find_node_hash(nodes: JsonNodes) -> str | None:
    for path, node in nodes:
        if path and contains_any(path[-1], ("block", "approv")):
            continue
        for key in _HASH_KEYS:
            value = node.get(key)
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, str) and _is_hash_field(key, value):
                return value
        for key in _EXPLORER_KEYS.intersection(node):
            if is_hash(value := str(node[key]).partition("/tx/")[2].partition("?")[0]):
                return value
    return None


def find_custom_hash(nodes: JsonNodes) -> str | None:
    """Find a hash under a tool-specific key such as `normalized_hash`."""
    named = ((key, value) for _, node in nodes[:5] for key, value in node.items() if key.endswith("_hash"))
    candidates = (
        value
        for key, value in named
        if not contains_any(key, (*_UNRELATED_HASH_LABELS, "safe", "content", "file", "sign"))
    )
    return next(
        (value for value in candidates if isinstance(value, str) and is_hash(value) and value.strip("0x")), None
    )


def _is_hash_field(key: str, value: str) -> bool:
    is_token = 6 <= len(value) <= 130 and value.isascii() and value.isalnum() and (len(value) > 30 or value[:2] == "0x")
    is_named = key in _EXPLICIT_HASH_KEYS or (key == "hash" and len(value) in (43, 44))
    return bool(value.strip("0x")) and (is_hash(value) or (is_token and is_named))


def find_text_hashes(text: str) -> list[str]:
    """Return the labelled hashes, or else the unlabelled ones. A private key has the same format, so labels decide."""
    labelled, unlabelled = list[str](), list[str]()
    for match in re.finditer(_HASH_IN_TEXT, text) if len(text) >= 64 else ():
        label = text[max(match.start() - 32, 0) : match.start()].rpartition("\n")[2].rpartition(". ")[2].lower()
        is_labelled = contains_any(label[-16:], ("tx", "transaction", "hash", "signature"))
        excluded_labels = _NON_TRANSACTION_HASH_LABELS if is_labelled else _UNRELATED_HASH_LABELS + _KEY_LABELS
        # A transaction has no hash before it is sent.
        is_premature = not label.strip() and re.match(
            r"(?i)\s*\n[^\n]{0,40}\b(?:sent|paid|sending)\b", text[match.end() : match.end() + 60]
        )
        line_start = text[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2].lower()
        is_echo = not is_labelled and contains_any(line_start, ("error", "exception"))  # Errors quote bad arguments.
        if match[0].strip("0x") and not is_premature and not is_echo and not contains_any(label, excluded_labels):
            (labelled if is_labelled else unlabelled).append(match[0])
    return labelled or unlabelled


def find_confirmation_id(nodes: JsonNodes, free_text: str, call_text: str, name: tuple[str, ...]) -> str | None:
    """Return the provider's payment id. `call_text` is the serialized call, and `name` its name tokens."""
    ids = [
        text
        for _, node in sorted(nodes[:20], key=lambda item: "jsonrpc" in item[1] or not item[0])
        for key in _ID_KEYS
        if key in node and not isinstance(node[key], bool) and not (key == "id" and "jsonrpc" in node)
        if (text := format_scalar(node[key])) and len(text) <= 120 and " " not in text
    ]
    # The id of what the call created, perhaps with the provider's prefix: `checkout_id`, `cf_transfer_id`.
    ids += [
        text
        for _, node in nodes[:3]
        for key, value in node.items()
        if key.endswith("_id") and not isinstance(value, bool) and (text := format_scalar(value))
        if len(text) <= 120 and " " not in text and _is_named_after(key, name)
    ]
    ids += [text for text in re.findall(_ID_IN_TEXT, free_text[:20_000]) if text[:2] != "0x"] if free_text else []
    # An id from the call identifies the payment only under the call's own noun: `payout_id` in `send_payout`.
    nouns = [f"{noun}_id" for noun in ("refund", "payout", "transfer", "payment") if noun in name][:1]
    nouns += ["id"] if "capture" in name or "fund" in name else []
    new_ids = (text for text in ids if len(text) < 4 or text not in call_text)
    return next(new_ids, None) or find_scalar(nodes[:3], tuple(nouns))


def _is_named_after(key: str, name: tuple[str, ...]) -> bool:
    noun = key.split("_")[-2]
    return noun in name or f"{noun}s" in name


def is_unique_id(text: str, nodes: JsonNodes) -> bool:
    """Return whether the id belongs to exactly one payment. An order or a booking may have several."""
    for path, node in nodes[:20] if len(text) >= 4 else ():
        # A bare `id` may be a customer id, unless its prefix, object type or path indicates a payment.
        labels = (text.rpartition("_")[0].partition("_")[0], str(node.get("object")), *path[-1:])
        keys = _UNIQUE_ID_KEYS if _PAYMENT_ID_LABELS.isdisjoint(labels) else (*_UNIQUE_ID_KEYS, "id")
        if any(format_scalar(node.get(key)) == text for key in keys):
            return True
    return False


def find_receipt_url(nodes: JsonNodes) -> str | None:
    link = find_scalar(
        nodes, ("receipt_url", "explorer_url", "explorer_link", "explorer", "tx_url", "transaction_link")
    )
    return link if link and link.startswith("http") else None
