"""Find the invoice or order number of a payment, in its own field or in a memo."""

import re
from collections.abc import Iterable
from typing import Final

from owl_ledger.detect.parsing.fields import format_scalar
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.payment import UNTYPED_REFERENCE_PREFIX

_KEY_SUFFIXES: Final = ("_id", "_number", "_no", "_num", "_ref", "_reference", "")
_DOCUMENTS: Final = ("invoice", "bill", "purchase_order", "po", "order")
_REFERENCE_KEYS: Final = tuple(document + suffix for document in _DOCUMENTS for suffix in _KEY_SUFFIXES)
_INVOICE_KEY_SUFFIXES: Final = (
    "invoices", "invoice_ids", "invoice_numbers", "order_ids", "_invoice_id", "_invoice_number", "_invoice_no",
)  # fmt: skip
_MAX_LISTED_REFERENCES: Final = 50
_UNTYPED_KEYS: Final = ("reference", "reference_number", "payment_reference", "memo", "note")
_TRANSLATED_INVOICE_WORDS: Final = ("rechnung", "facture", "factura", "factuur", "faktura", "fattura", "fatura")
_MEMO_WORDS: Final = make_word_set(
    """memo note notes comment description subject message reason purpose reference ref remark remarks narration
    narrative remittance label text details operand path"""
)
_MAX_REFERENCE_LENGTH: Final = 64  # Longer values are Lightning invoices or documents.
# "order 2 pizzas" and "bill 150.00" contain no reference, so only an invoice accepts a short bare number.
_MEMO_REFERENCE: Final = (
    r"(?i)(?<![a-z])(?:invoices?(?:\W{0,3}(?:no|nr|number|id)\b)?[\s#:./]{1,4}"
    r"|(?:order|bill|po)(?:\W{0,3}(?:(?:no|nr|number|id)\b|#)[\s#:.]{0,4}|[\s:/]{1,2}(?=[\w-]{3}))"
    r"|(?=(?:inv|invoice|ord|order|po|bill)[-_]?\d)|(?=inv[-_])|inv\.? #?)"
    r"((?=[\w-]{0,40}\d)[a-z0-9][\w-]{0,50}(?:/\d[\d/]{0,20})?)(?![\w-]|[.,]\d)"
)
_LIST_SEPARATOR: Final = r"(?:,? (?:and|&|\+) |, ?)#?"
_INVOICE_LIST: Final = rf"(?i)invoices[\s#:]{{1,4}}[\w-]{{1,50}}+(?:{_LIST_SEPARATOR}[\w-]{{1,50}}+)++"


def find_business_reference(nodes: Iterable[JsonObject]) -> str | None:
    """Return the reference of the first node that has one. Keys are in snake case."""
    untyped = None
    for node in nodes:
        invoice_keys = (key for key in node if key.endswith(_INVOICE_KEY_SUFFIXES))
        for key in (*filter(node.__contains__, _REFERENCE_KEYS), *invoice_keys):
            if texts := _list_reference_texts(node[key]):
                references = (parse_memo_reference(text) if " " in text else text for text in texts)
                return ", ".join(filter(None, references)) or None
        if reference := parse_memo_reference(_join_memos(node)):
            return reference
        for key in filter(node.__contains__, _UNTYPED_KEYS):
            text = format_scalar(node[key]) or ""
            if re.fullmatch(r"#?(?=\D*\d)[\w/-]{4,40}", text) and ("reference" in key or text[0] == "#"):
                untyped = untyped or UNTYPED_REFERENCE_PREFIX + text
    return untyped


def find_other_references(nodes: Iterable[JsonObject], reference: str) -> str | None:
    """Return the order and invoice numbers in `nodes` other than `reference`, which takes precedence over them."""
    texts = []
    for node in nodes:
        texts += [
            text for key in filter(node.__contains__, _REFERENCE_KEYS) for text in _list_reference_texts(node[key])
        ]
        texts += [match[1] for match in _match_memo_references(_join_memos(node))]
    others = dict.fromkeys(text for text in texts if " " not in text and text not in reference.split(", "))
    return ", ".join(list(others)[:_MAX_LISTED_REFERENCES]) or None


def _join_memos(node: JsonObject) -> str:
    return " ; ".join(
        [value for key, value in node.items() if isinstance(value, str) and not _MEMO_WORDS.isdisjoint(key.split("_"))]
    )


def _list_reference_texts(value: Json) -> list[str]:
    """`value` is a number, an object with one, or a list of either."""
    items = value[:_MAX_LISTED_REFERENCES] if isinstance(value, list) else [value]
    scalars = (item.get("number") or item.get("id") if isinstance(item, dict) else item for item in items)
    texts = ((format_scalar(scalar) or "").strip() for scalar in scalars)
    return [text for text in texts if len(text) <= _MAX_REFERENCE_LENGTH and re.search(r"\d", text) and "$" not in text]


def parse_memo_reference(memo: str) -> str | None:
    """Return every invoice number, separated by a comma and a space, or else the first order or bill number."""
    matches = _match_memo_references(memo)
    invoices = dict.fromkeys([match[1] for match in matches if match[0].lower().startswith("inv")])
    return ", ".join(invoices) or (matches[0][1] if matches else None)


def _match_memo_references(memo: str) -> list[re.Match[str]]:
    memo = memo[:2000]
    if contains_any(memo.lower(), _TRANSLATED_INVOICE_WORDS):
        memo = re.sub(rf"(?i)\b(?:{'|'.join(_TRANSLATED_INVOICE_WORDS)})\b", "invoice", memo.replace(" n°", " no"))
    if not contains_any(memo.lower().replace("post", ""), ("inv", "ord", "bill", "po")):  # A path has "POST".
        return []
    memo = re.sub(_INVOICE_LIST, lambda match: re.sub(_LIST_SEPARATOR, " invoice ", match[0]), memo)
    memo = re.sub(r"(?i)\b([a-z]{1,10}-\d[\w-]{0,30}) invoice\b(?![\s#:]*[\w-]{0,40}\d)", r"invoice \1", memo)
    return list(re.finditer(_MEMO_REFERENCE, memo))
