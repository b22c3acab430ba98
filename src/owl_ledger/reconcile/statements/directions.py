"""Whether each row of a bank's table is a debit or a credit. Banks sign payments negative, and many cards positive."""

import re
from itertools import pairwise
from typing import Final, NamedTuple

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.reconcile.model import Direction, StatementRow
from owl_ledger.reconcile.statements.amounts import SignedAmount
from owl_ledger.reconcile.statements.columns import ColumnRoles, find_unassigned_columns, follows_balance
from owl_ledger.reconcile.statements.dates import is_date
from owl_ledger.reconcile.statements.table import Column, Table
from owl_ledger.reconcile.statements.vocabulary import PATTERNS, MeaningTable
from owl_ledger.reconcile.vendors import find_first_word

OWN_TRANSFER_REASON: Final = "an exchange or a transfer between own accounts"
_SIDES: Final[dict[str | None, str]] = {
    "debit": "debit",
    "fee": "debit",
    "transfer": "transfer",
    "credit": "credit",
    "refund": "credit",
}
_IBAN: Final = re.compile(r"[A-Z]{2}\d\d ?[A-Z\d]{4}( ?\d){7,26}")
_MAX_MARKER_LENGTH: Final = 20
_MIN_PAYEE_COUNT: Final = 5  # No card has refunds from this many vendors beside hardly any purchases.


class DirectionEvidence(NamedTuple):
    table: Table
    roles: ColumnRoles
    meanings: MeaningTable
    amounts: list[SignedAmount]
    balances: list[SignedAmount | None]
    descriptions: list[str]

    def get_sides(self, column: Column) -> list[str]:
        return [_SIDES.get(meaning, "") for meaning in self.meanings.find_meanings(column.cells)]


def infer_sides(evidence: DirectionEvidence, spent: str | None) -> tuple[list[str], bool]:
    """Return "debit", "credit", "transfer" or "" (undetermined) for each row, and whether the sign is only assumed."""
    table, roles, amounts = evidence.table, evidence.roles, evidence.amounts
    if all(amount.side for amount in amounts):
        return [amount.side for amount in amounts], False
    has_negatives = any(amount.value < 0 for amount in amounts)
    if roles["direction"]:
        column = table.get_column_at(roles["direction"][0])
        if any(column.cells) and (not has_negatives or all(evidence.get_sides(column))):
            return _read_direction_column(evidence, column), False
    if not has_negatives and any(amount.side for amount in amounts):
        return _complete_sides([amount.side for amount in amounts]), False
    marker_column = _find_marker_column(evidence)
    type_column = marker_column or table.get_column_at(next(iter(roles["type"]), None))
    sides = [amount.side or side for amount, side in zip(amounts, evidence.get_sides(type_column), strict=True)]
    if not has_negatives and marker_column:
        return _read_direction_column(evidence, marker_column), False
    if not has_negatives and not spent:
        return _infer_unsigned_sides(evidence, type_column, sides), False
    if not spent and all(amount.value <= 0 for amount in amounts):
        are_all_credits = all(map(_is_card_credit, evidence.descriptions))
        return [side or ("credit" if are_all_credits else "debit") for side in sides], False
    spent = spent or _infer_sign(evidence, sides)
    if not has_negatives and spent == "positive":
        return [side or "debit" for side in sides], False
    return ["debit" if (amount.value < 0) == (spent != "positive") else "credit" for amount in amounts], not spent


def _read_direction_column(evidence: DirectionEvidence, column: Column) -> list[str]:
    sides = evidence.get_sides(column)
    for index, (cell, side) in enumerate(zip(column.cells, sides, strict=True)):
        if cell and not side:
            raise column.build_error(
                index, f"which is not a known direction. Give --meaning '{cell[:40]}=debit' or =credit"
            )
    sides = _complete_sides(sides)
    signs = [(side, amount.value < 0) for side, amount in zip(sides, evidence.amounts, strict=True) if amount.value]
    # Where one side has both signs, its rarer sign may be a reversal.
    counts = {sign: signs.count(sign) for sign in set(signs)}
    conflicts = {(side, minus) for (side, minus), count in counts.items() if counts.get((side, not minus), 0) >= count}
    return [
        "" if (side, amount.value < 0) in conflicts else side
        for side, amount in zip(sides, evidence.amounts, strict=True)
    ]


def _complete_sides(sides: list[str]) -> list[str]:
    """If only one side is ever marked, unmarked rows have the other side."""
    default = {frozenset({"credit", ""}): "debit", frozenset({"debit", ""}): "credit"}.get(frozenset(sides), "")
    return [side or default for side in sides]


def _find_marker_column(evidence: DirectionEvidence) -> Column | None:
    """Return an unlabelled column that has only direction markers."""
    for index in find_unassigned_columns(evidence.table, evidence.roles):
        column = evidence.table.get_column_at(index)
        values = set(column.cells) - {""}
        sides = {_SIDES.get(evidence.meanings.find_meaning(value), "") for value in list(values)[:50]}
        # One letter alone, such as C for "cleared", proves nothing.
        if sides and sides <= {"debit", "credit"} and (len(sides) == 2 or min(map(len, values)) > 1):
            return column
    return None


def _infer_unsigned_sides(evidence: DirectionEvidence, type_column: Column, sides: list[str]) -> list[str]:
    """Without signs or markers a row is a payment, unless something in the file suggests both directions."""
    amounts = evidence.amounts
    if any(amount.has_plus_sign for amount in amounts):
        return [
            "credit" if amount.has_plus_sign else side or "debit" for amount, side in zip(amounts, sides, strict=True)
        ]
    for index, (cell, side) in enumerate(zip(type_column.cells, sides, strict=True)):
        if cell and not side:
            reason = f"and the amounts have no sign. Give --meaning '{cell[:40]}=debit' or =credit"
            raise type_column.build_error(index, f"{reason}, or --spent positive if every row is a payment")
    if not any(sides):
        _reject_unread_direction(evidence)
    is_income = [any(map(PATTERNS["income"].search, row)) for row in evidence.table.rows]
    are_all_income = all(is_income)

    def infer_side(description: str, may_be_income: bool) -> str:
        if are_all_income or _is_card_credit(description):
            return "credit"
        return "" if may_be_income else "debit"

    return [side or infer_side(evidence.descriptions[index], is_income[index]) for index, side in enumerate(sides)]


def _is_card_credit(description: str) -> bool:
    return bool(PATTERNS["refund"].search(description) or PATTERNS["card_repayment"].search(description))


def _infer_balance_sign(evidence: DirectionEvidence) -> int:
    """Return 1 if each amount is added to the running balance, -1 if it is subtracted, and otherwise 0."""
    balances = [balance.value for balance in evidence.balances if balance]
    if len(balances) != len(evidence.amounts):
        return 0
    return sum(
        sign for sign in (1, -1) if follows_balance([sign * amount.value for amount in evidence.amounts], balances)
    )


def _is_balance_a_debt(evidence: DirectionEvidence) -> bool:
    """A positive balance may be funds or a card's debt. An always negative one is a debt, which spending lowers."""
    return all(balance and balance.value < 0 for balance in evidence.balances)


def _is_subtracted_from_funds(evidence: DirectionEvidence) -> bool:
    """Return whether each amount is subtracted from a non-negative balance, in a file without a card's repayment."""
    return (
        all(balance and balance.value >= 0 for balance in evidence.balances)
        and _infer_balance_sign(evidence) < 0
        and not any(map(PATTERNS["card_repayment"].search, evidence.descriptions))
    )


def _is_bank_account(evidence: DirectionEvidence) -> bool:
    rows = (*evidence.table.title_rows, *evidence.table.rows[:100])
    return bool(evidence.roles["bank_account"]) or any(_IBAN.fullmatch(cell) for row in rows for cell in row)


def _reject_unread_direction(evidence: DirectionEvidence) -> None:
    table, roles = evidence.table, evidence.roles
    problem = "" if table.header else "the file has no header"
    if _is_bank_account(evidence):
        problem = "a bank account's statement lists money in both directions"
    for index in find_unassigned_columns(table, roles):
        column = table.get_column_at(index)
        values = set(column.cells)
        is_binary = len(values) == 2 and (len(column.cells) > 2 or max(map(len, values)) < 4)
        is_credit_marker = len(values) == 1 and evidence.meanings.find_meaning(column.cells[0]) == "credit"
        is_code = all(len(value) <= _MAX_MARKER_LENGTH and not is_date(value) for value in values)
        if (is_binary or is_credit_marker) and is_code and sum(map(str.isdigit, "".join(values))) <= 2:
            problem = f"{column.name} ({', '.join(map(repr, sorted(values)))}) may give the direction"
    steps = {
        (after.value > before.value, abs(after.value - before.value) == amount.value)
        for (before, after), pair in zip(pairwise(evidence.balances), pairwise(evidence.amounts), strict=True)
        if before and after
        for amount in pair
    }
    if {(True, True), (False, True)} <= steps:
        problem = "the balance both rises and falls"
    elif _infer_balance_sign(evidence) > 0 and (_is_balance_a_debt(evidence) or not _is_card_account(evidence)):
        problem = "the balance rises with them, as it does with deposits"
    if problem:
        raise InvalidInputError(
            f"The amounts have no sign, and {problem}. Give --column direction=NAME (and --meaning VALUE=debit for "
            "its values), or --spent positive if every row is a payment, or --spent negative if none is."
        )


def _infer_sign(evidence: DirectionEvidence, sides: list[str]) -> str | None:
    """Return the sign of outgoing money: from the rows' types, a debt's balance, the kind of account or the text."""
    negatives = [amount.value < 0 for amount in evidence.amounts]
    type_votes = [
        minus == (side == "debit") for side, minus in zip(sides, negatives, strict=True) if side in ("debit", "credit")
    ]
    if type_sign := _select_majority_sign(type_votes):
        return type_sign
    if _is_balance_a_debt(evidence) and (balance_sign := _infer_balance_sign(evidence)):
        return "negative" if balance_sign > 0 else "positive"
    rows = list(zip(evidence.descriptions, negatives, strict=True))
    repayment_count = sum(minus and bool(PATTERNS["card_repayment"].search(text)) for text, minus in rows)
    has_card_repayments = 3 * repayment_count >= negatives.count(True) > 0
    # A card's statement may have a value date or an IBAN too.
    if _is_bank_account(evidence) and not has_card_repayments and not _is_card_account(evidence):
        if not _is_subtracted_from_funds(evidence):
            return "negative"
        # The negative purchases of a card are also subtracted from a positive balance, its debt.
        return "positive" if negatives.count(False) > negatives.count(True) else None
    keyword_sign = _select_majority_sign(
        [not minus for text, minus in rows if _is_card_credit(text) or (not minus and PATTERNS["income"].search(text))]
    )
    # An account holder may pay a refund, and a bank's row may name a card's repayment.
    if keyword_sign == "positive" and (negatives.count(True) > negatives.count(False) or _is_bank_account(evidence)):
        are_all_credits = all(_is_card_credit(text) for text, minus in rows if minus)
        is_contradicted = _is_bank_account(evidence) and negatives.count(True) >= negatives.count(False)
        return "positive" if has_card_repayments and are_all_credits and not is_contradicted else None
    if keyword_sign == "negative" and negatives.count(False) > negatives.count(True):
        # A vendor's name on a card's statement may contain a keyword.
        has_vendors = not all(PATTERNS["unnamed_payment"].fullmatch(text) for text, minus in rows if minus)
        return "negative" if has_vendors and not _is_card_account(evidence) else None
    return keyword_sign or _infer_sign_from_hints(rows, _is_card_account(evidence))


def _infer_sign_from_hints(rows: list[tuple[str, bool]], is_card: bool) -> str | None:
    """`rows` are (description, is_negative). Hints are weak, so they never turn most rows into credits."""
    hint_votes = [
        minus == is_debit
        for text, minus in rows
        if (is_debit := bool(PATTERNS["debit_hint"].search(text))) != bool(PATTERNS["credit_hint"].search(text))
    ]
    hint_sign = _select_majority_sign(hint_votes)
    if hint_sign == "positive" and not is_card:  # A shop's bank account receives "POS" and "purchase" rows.
        return None
    debit_count = sum(minus == (hint_sign == "negative") for _, minus in rows)
    return hint_sign if 2 * debit_count >= len(rows) + is_card else None


def _is_card_account(evidence: DirectionEvidence) -> bool:
    rows = (*evidence.table.title_rows, evidence.table.header)
    return any(PATTERNS["card_account"].search(cell) for row in rows for cell in row)


def is_sign_disputed(evidence: DirectionEvidence) -> bool:
    """Return whether the negative rows may be a card's credits, in a file where no type or keyword gives the sign.

    The number of rows of each sign is no evidence by itself: a card may have two refunds and one purchase.
    """
    rows = list(zip(evidence.descriptions, evidence.amounts, strict=True))
    negative_texts = [text for text, amount in rows if amount.value < 0]
    positive_texts = [text for text, amount in rows if amount.value > 0]
    vendors = set(positive_texts)  # A card shows a refund under its purchase's description.
    credit_count = sum(
        bool(PATTERNS["unnamed_payment"].fullmatch(text))
        or any(PATTERNS[name].search(text) for name in ("refund", "card_repayment", "credit_hint"))
        for text in negative_texts
    )
    if 3 * credit_count >= len(negative_texts):
        return True
    payees = set(map(find_first_word, negative_texts)).difference(map(find_first_word, positive_texts))
    if len(payees) >= _MIN_PAYEE_COUNT and len(negative_texts) > 3 * len(positive_texts):
        return False
    if _is_card_account(evidence) or vendors.issuperset(negative_texts):
        return not (_is_bank_account(evidence) and len(negative_texts) > len(positive_texts))
    # The balance of a card that shows purchases as positive also rises with them.
    return _infer_balance_sign(evidence) <= 0 or len(negative_texts) < len(positive_texts)


def _select_majority_sign(votes_for_negative: list[bool]) -> str | None:
    negative_count, positive_count = votes_for_negative.count(True), votes_for_negative.count(False)
    return (
        "negative"
        if negative_count > 3 * positive_count
        else "positive"
        if positive_count > 3 * negative_count
        else None
    )


def classify_row(row: StatementRow, side: str, meaning: str | None = None) -> StatementRow:
    """Return `row` with its direction and category, given its `side` and the `meaning` of its transaction type."""
    text = row.description
    direction: Direction = "out"
    if side == "credit":
        is_refund = meaning == "refund" or PATTERNS["refund"].search(text) or PATTERNS["credit_refund"].search(text)
        direction = "refund" if is_refund else "in"
    if "transfer" in (side, meaning) or PATTERNS["own_transfer"].search(text):
        return row._replace(direction=direction, exclusion_reason=OWN_TRANSFER_REASON)
    if not side:
        return row._replace(
            question=row.question or "its direction is not clear; --spent or --column direction= states it"
        )
    return row._replace(direction=direction, category="fee" if meaning == "fee" and side == "debit" else "payment")
