"""A bank's or a card's table."""

from sys import intern
from typing import cast

from owl_ledger.reconcile.model import ParsedRows, ParseOptions, RowOutcome, StatementRow
from owl_ledger.reconcile.statements.amounts import (
    SignedAmount,
    has_only_integral_currencies,
    match_amount,
    parse_amounts,
    parse_currencies,
    parse_currency_label,
    require_amounts,
)
from owl_ledger.reconcile.statements.columns import OUTCOMES, TEXT_ROLES, ColumnRoles, assign_roles, split_label_unit
from owl_ledger.reconcile.statements.dates import parse_dates
from owl_ledger.reconcile.statements.directions import DirectionEvidence, classify_row, infer_sides, is_sign_disputed
from owl_ledger.reconcile.statements.table import Column, Table
from owl_ledger.reconcile.statements.units import UnitConverter
from owl_ledger.reconcile.statements.vocabulary import (
    COLUMN_LABELS,
    PATTERNS,
    MeaningTable,
    StatementLayout,
    find_labels,
    normalize_label,
)


def parse_bank_table(table: Table, layout: StatementLayout, options: ParseOptions) -> ParsedRows:
    meanings = MeaningTable(options, layout)
    roles = assign_roles(table, layout, options, meanings)
    amount_indexes = _select_amount_columns(table, roles)
    _drop_non_transactions(table, roles, amount_indexes, layout, meanings)

    def get_column(role: str) -> Column:
        return table.get_column_at(next(iter(roles[role]), None), f"the {role}")

    date_options = options._replace(date_order=options.date_order or layout.date_order)
    dates = parse_dates(_coalesce_columns(table, roles["date"]), date_options)
    currency_column, default_currency = _select_currency_source(table, roles, amount_indexes[0], options)
    amount_columns = [table.get_column_at(index) for index in amount_indexes]
    balance_column = get_column("balance")
    *parsed_amounts, fees, balances = parse_amounts(
        *amount_columns,
        get_column("fee"),
        balance_column._replace(cells=[cell if match_amount(cell) else "" for cell in balance_column.cells]),
        mark=options.decimal_mark,
        is_integral=has_only_integral_currencies(currency_column, default_currency),
    )
    if amount_indexes[0] in roles["debit"]:
        parsed_amounts = [_merge_debit_and_credit(amount_columns[0], *parsed_amounts)]
    amounts = require_amounts(amount_columns[0], parsed_amounts[0])
    currencies = parse_currencies(currency_column, amounts, default_currency)
    texts = _load_text_columns(table, roles)
    descriptions = [_join_texts(texts, TEXT_ROLES, index) for index in range(len(table.rows))]
    evidence = DirectionEvidence(table, roles, meanings, amounts, balances, descriptions)
    sides, is_sign_assumed = infer_sides(evidence, options.spent or layout.spent)
    statuses, types, references = get_column("status"), get_column("type").cells, get_column("reference")
    pending_flags = [cell.lower() in ("true", "yes", "1") for cell in get_column("pending").cells]
    outcomes = _parse_outcomes(statuses, meanings)
    exchanges, fee_currencies = _coalesce_columns(table, roles["exchange"]).cells, get_column("fee_currency").cells
    result = ParsedRows([], table.skipped, [], is_sign_assumed, is_sign_assumed and is_sign_disputed(evidence))
    accounts, counter_accounts = get_column("account").cells, get_column("counter_account").cells
    amount_units, fee_units = UnitConverter(amount_columns[0]), UnitConverter(get_column("fee"))
    for index, line in enumerate(table.lines):
        party_roles = ("counterparty", "payer" if sides[index] == "credit" else "payee")
        row = StatementRow(
            line,
            dates[index].day,
            _join_texts(texts, (*party_roles, "description"), index) or descriptions[index] or types[index],
            *amount_units.convert_amount(index, amounts[index].value.copy_abs(), currencies[index]),
            outcome="pending" if pending_flags[index] else outcomes[index] or "pending",
            references=_get_references(references, index),
            instant=dates[index].instant,
            counterparty=next((cells[index] for role in party_roles for cells in texts[role] if cells[index]), ""),
            question="" if outcomes[index] else format_status_question(statuses.cells[index]),
            account=intern(accounts[index]),
            counter_account=counter_accounts[index],
        )
        type_meaning = meanings.find_meaning(types[index]) if types[index] else None
        result.rows.append(classify_row(row, sides[index], "transfer" if exchanges[index] else type_meaning))
        if (fee := fees[index]) and fee.value and row.outcome != "failed":
            fee_currency = fee_currencies[index].upper() or fee.currency or currencies[index]
            result.fees.append(row.build_fee(*fee_units.convert_amount(index, fee.value, fee_currency)))
    return result


def format_status_question(status: str) -> str:
    return f"its status {status[:40]!r} is unknown; give --meaning '{status[:40]}=settled', =pending or =failed"


def _select_amount_columns(table: Table, roles: ColumnRoles) -> list[int]:
    """Return the index of the amount column, or those of the debit and credit columns."""
    sides = roles["debit"][:1] + roles["credit"][:1]
    single = (roles["billing_amount"] or roles["amount"])[:1]
    has_values = len(sides) == 2 and any(_coalesce_columns(table, sides).cells)
    return sides if roles["debit"] and (not single or (has_values and not roles["billing_amount"])) else single


def _coalesce_columns(table: Table, indexes: list[int]) -> Column:
    """Return the first non-empty cell of each row among the columns at `indexes`."""
    first, *others = [table.get_column_at(index) for index in indexes or [None]]  # type: ignore[list-item]
    for other in others:
        first = first._replace(
            cells=[cell or fallback for cell, fallback in zip(first.cells, other.cells, strict=True)]
        )
    return first


def _drop_non_transactions(
    table: Table, roles: ColumnRoles, amount_indexes: list[int], layout: StatementLayout, meanings: MeaningTable
) -> None:
    dates, amounts = _coalesce_columns(table, roles["date"]).cells, _coalesce_columns(table, amount_indexes).cells
    text_indexes = [index for role in (*TEXT_ROLES, "type") for index in roles[role]]
    texts = [table.get_column_at(index).cells for index in text_indexes]
    reasons = {}
    previous_row = None
    for index, (row, date, amount) in enumerate(zip(table.rows, dates, amounts, strict=True)):
        if any(cells[index] and PATTERNS["balance"].fullmatch(cells[index]) for cells in texts):
            reasons[index] = "a balance"
        elif date and not date[0].isdigit() and meanings.find_meaning(date) == "pending":
            reasons[index] = "pending, without a date"
        elif date and amount:
            previous_row = row
        elif layout.has_blank_amounts and not amount:
            reasons[index] = "an annotation of another row"
        elif previous_row and not date and not amount and not any(map(PATTERNS["summary"].match, row)):
            for column_index in roles["description"]:
                if column_index < min(len(row), len(previous_row)) and row[column_index]:
                    previous_row[column_index] = f"{previous_row[column_index]} {row[column_index]}"[:1000]
                    reasons[index] = "the description of the previous row, continued"
    table.drop_rows(reasons)
    table.drop_summary_rows(
        _coalesce_columns(table, roles["date"]).cells, _coalesce_columns(table, amount_indexes).cells
    )


def _select_currency_source(
    table: Table, roles: ColumnRoles, amount_index: int, options: ParseOptions
) -> tuple[Column, str | None]:
    """Return the currency column, and the currency of rows that name none."""
    units = [split_label_unit(label)[1] for label in table.header] or [""] * table.column_count
    if units[amount_index] and "currency" not in dict(options.columns):
        return table.get_column_at(None, "the currency"), units[amount_index]
    if amount_index in roles["billing_amount"]:
        # Beside a foreign price, a plain "Currency" column describes that price.
        indexes = roles["billing_currency"] or ([] if roles["amount"] else roles["currency"])
    else:
        indexes = roles["currency"] or roles["billing_currency"]
    nearest = min(indexes, key=lambda index: (abs(index - amount_index), index < amount_index), default=None)
    stated = [units[index] for index in roles["balance"]] + [
        parse_currency_label(cells[1]) or ""
        for cells in table.title_rows
        if len(cells) > 1 and find_labels([normalize_label(cells[0])], COLUMN_LABELS["currency"])
    ]
    return table.get_column_at(nearest, "the currency"), next(filter(None, stated), options.currency)


def _merge_debit_and_credit(
    column: Column, debits: list[SignedAmount | None], credits: list[SignedAmount | None] | None = None
) -> list[SignedAmount | None]:
    """Return one amount for each row, with its side. A value with its column's rarer sign is a reversal."""
    credits = credits or [None] * len(debits)
    are_debits_negative, are_credits_negative = (
        sum(1 if amount.value < 0 else -1 for amount in amounts if amount and amount.value) > 0
        for amounts in (debits, credits)
    )
    merged: list[SignedAmount | None] = []
    for index, (debit, credit) in enumerate(zip(debits, credits, strict=True)):
        if debit and debit.value and credit and credit.value:
            raise column.build_error(index, "and the credit column has an amount too")
        if debit and debit.value:
            merged.append(debit._replace(side="debit" if (debit.value < 0) == are_debits_negative else "credit"))
        elif credit and credit.value:
            is_reversal = (credit.value < 0) != are_credits_negative
            merged.append(credit._replace(side="transfer" if is_reversal else "credit"))
        else:
            merged.append((zero := debit or credit) and zero._replace(side="credit"))
    return merged


def _load_text_columns(table: Table, roles: ColumnRoles) -> dict[str, list[list[str]]]:
    """Return the cells of each text column by role. A constant column, such as the account's name, sorts last."""
    texts = {role: [table.get_column_at(index).cells for index in roles[role]] for role in TEXT_ROLES}
    for columns in texts.values():
        columns.sort(key=lambda cells: len(cells) > 1 and len(set(cells)) == 1)
    return texts


def _join_texts(texts: dict[str, list[list[str]]], roles: tuple[str, ...], index: int) -> str:
    parts: list[str] = []
    for role in roles:
        for cells in texts[role]:
            if cells[index] and not any(cells[index] in part for part in parts):
                parts.append(cells[index])
    return " ".join(parts)


def _parse_outcomes(column: Column, meanings: MeaningTable) -> list[RowOutcome | None]:
    """Return None for an unknown status. Raise InvalidInputError if every status is unknown."""
    known = (meanings.find_meaning(cell) if cell else "settled" for cell in column.cells)
    outcomes = [cast("RowOutcome", meaning) if meaning in OUTCOMES else None for meaning in known]
    if outcomes and not any(outcomes):
        raise column.build_error(0, f"and {format_status_question(column.cells[0])}")
    return outcomes


def _get_references(column: Column, index: int) -> tuple[str, ...]:
    cell = column.cells[index]
    is_row_number = cell.isdigit() and len(cell) < 6 and normalize_label(column.name) == "id"
    return (cell,) if cell and not is_row_number else ()
