"""Parse outcomes from unstructured text."""

import re
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set

_SETTLED_VERBS: Final = make_word_set(
    """confirmed paid succeeded success successful successfully settled charged complete completed finalized
    purchased bought mined"""
)
_SENT_VERBS: Final = make_word_set(
    """sent transferred swapped bridged executed processed booked placed refunded withdrew deposited donated tipped
    sold zapped staked made registered renewed rented ordered funded"""
)
_PENDING_VERBS: Final = make_word_set("pending scheduled queued")
_STARTED_VERBS: Final = _PENDING_VERBS | make_word_set("submitted initiated broadcast broadcasted created accepted")
_OUTCOME_VERBS: Final = _SETTLED_VERBS | _SENT_VERBS | _STARTED_VERBS
_AMOUNT_VERBS: Final = make_word_set("paid sent transferred charged swapped refunded")
_NEGATIONS: Final = (
    "not ", "n't ", "never ", "no ", "fail", "will ", "would ", "unable", "already ", "until ", "once ", "if ", " be ",
    "last ", "total ", "previous", "but ", "git ", ", or ",
)  # fmt: skip
_MONEY_NOUNS: Final = (
    "transaction", "payment", "transfer", "tx", "charge", "purchase", "payout", "swap", "refund", "checkout",
)  # fmt: skip
_UNSENT_PHRASES: Final = (
    "dry run", "dry-run", "would send", "would pay", "would transfer", "simulation only", "nothing to pay",
    "no payment required", "no payment needed", "no payment was", "nothing was paid", "nothing was charged",
    "nothing was sent", "no payments due", "nothing due", "already paid", "unsigned transaction", "not broadcast",
    "please confirm", "confirmation required", "requires confirmation", "to confirm, ", "confirm=true", "confirm: true",
    "one-time password", "otp ", "verification code", "to complete the p", "to complete your p", "checkout url",
    "payment link", "scan the qr", "scan this qr",
)  # fmt: skip
_PAID_IN_PERSON: Final = (
    r"\b(?:pay|payable|payment|due|cash) (?:at|on|upon) (?:the )?"
    r"(?:hotel|property|arrival|check.?in|pick.?up|delivery|counter|venue|restaurant)"
)
_PARTLY_PAID: Final = r"\b(?:(?:pre)?paid|charged|deposit|fees?|tax|balance|remain|rest\b|option|extra)"
_UNRELATED_SUBJECTS: Final = ("approv", "simulat", "receiv", "incoming", "last ", "previous")
_ON_CHAIN: Final = (" in block", " in slot")
_WINDOW_LENGTH: Final = 20_000


class _VerbMatch(NamedTuple):
    word: str
    before: str  # The preceding text of its sentence, in lower case.
    after: str


def truncate_middle(text: str) -> str:
    """Keep the start and end of a long text, which contain its outcome."""
    return text if len(text) < 2 * _WINDOW_LENGTH else f"{text[:_WINDOW_LENGTH]}\n{text[-_WINDOW_LENGTH:]}"


def _find_outcome_verbs(free_text: str) -> Iterator[_VerbMatch]:
    lower = free_text.lower()
    for match in re.finditer(r"[a-z]{4,12}", lower) if lower else ():
        if match[0] in _OUTCOME_VERBS:
            before = lower[max(match.start() - 120, 0) : match.start()].rpartition("\n")[2].rpartition(". ")[2]
            after = lower[match.end() : match.end() + 20].lstrip("*")
            if not contains_any(before[-24:], _NEGATIONS) and not after.startswith(
                (": false", ": no", ": 0\n", "=false")
            ):
                yield _VerbMatch(match[0], before, after)


def parse_text_outcome(free_text: str) -> Literal["paid", "pending"] | None:
    verbs = list(_find_outcome_verbs(free_text))
    if any(word not in _STARTED_VERBS and not before.endswith(("request ", "email ")) for word, before, _ in verbs):
        return (
            "pending"
            if any(word in _PENDING_VERBS for word, _, _ in verbs) and not any(map(_is_settlement, verbs))
            else "paid"
        )
    return "pending" if verbs else None


def has_settlement_text(free_text: str) -> bool:
    """Return whether the text states settlement: "Transaction confirmed", but not "Transaction sent"."""
    return any(map(_is_settlement, _find_outcome_verbs(free_text)))


def _is_settlement(verb: _VerbMatch) -> bool:
    if verb.word not in _SETTLED_VERBS or contains_any(
        verb.before, ("approv", "simulat", "prepar", "signed", "creat", "submit")
    ):
        return False
    has_money_subject = verb.word in ("paid", "charged") or contains_any(verb.before[-80:], _MONEY_NOUNS)
    return has_money_subject or verb.after.startswith(_ON_CHAIN)


def has_payment_statement(free_text: str) -> bool:
    """Return whether a sentence reports a new payment: "Payment sent", "Paid 5 USDC", but not "Invoice 7: paid"."""
    return any(map(_is_payment_statement, _find_outcome_verbs(free_text)))


def _is_payment_statement(verb: _VerbMatch) -> bool:
    subject = verb.before.removesuffix("successfully ").rpartition("]")[2]
    if verb.word in _AMOUNT_VERBS and not any(map(str.isalpha, subject)):
        return any(map(str.isdigit, verb.after[:8]))
    if verb.word in ("charged", "refunded") and subject.endswith(("has been ", "card was ")):
        return True
    has_money_subject = contains_any(verb.before[-80:], _MONEY_NOUNS) or verb.after.startswith(_ON_CHAIN)
    return has_money_subject and verb.word not in _STARTED_VERBS and not contains_any(subject, _UNRELATED_SUBJECTS)


def is_payable_in_person(text: str) -> bool:
    """Return whether the text has a phrase such as "pay at the hotel" and mentions no prepayment."""
    text = truncate_middle(text).lower().replace("_", " ")
    if not contains_any(text, (" at ", " on ", " upon ")) or not re.search(_PAID_IN_PERSON, text):
        return False
    return not re.search(_PARTLY_PAID, text) and not has_settlement_text(text.replace('"', "\n"))


def has_unsent_text(free_text: str) -> bool:
    return (
        bool(free_text)
        and contains_any(truncate_middle(free_text).lower(), _UNSENT_PHRASES)
        and not has_settlement_text(free_text)
    )
