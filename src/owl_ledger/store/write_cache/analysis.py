"""Derive from a statement's text which partitions of which tables its result depends on.

The grammar is a conservative subset of SQL. A statement outside it has no dependencies, and runs in PostgreSQL.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Final, Literal, NamedTuple

from owl_ledger.store.write_cache.tables import (
    AGGREGATE_TABLES,
    COMPLETE_TABLES,
    HISTORY_COLUMNS,
    PARTITION_COLUMNS,
    load_table_schemas,
)

type Operand = int | str  # A parameter's index, or a literal.


_TABLE_REFERENCE: Final = r"\w+(?: \w+)?"
_QUERY_BLOCK: Final = re.compile(
    rf"(?:SELECT (?P<columns>.*?) FROM|DELETE FROM|UPDATE) (?P<tables>{_TABLE_REFERENCE}?"
    rf"(?: (?:CROSS )?JOIN {_TABLE_REFERENCE}(?: ON \w+\.\w+ = \w+\.\w+)?)*)(?: SET (?P<assignments>.*?))?"
    r"(?: WHERE (?P<condition>.*?))?(?: ORDER BY [\w., ]+?)?(?: LIMIT \S+)?"
)
_INSERT: Final = re.compile(r"INSERT INTO (\w+) VALUES \(([?\d, ]+)\)( ON CONFLICT .*)?")
_UNSUPPORTED: Final = re.compile(r"""--|/\*|["\[;]|\b(?:WITH|BETWEEN|LEFT|RETURNING|EXCEPT|INTERSECT|GROUP|LIKE)\b""")


class Dependency(NamedTuple):
    """The rows of `table` that a statement can read or modify.

    `match_type` is "all"; "equal" or "range", for values of `column`; "any", for one row whose `column` is not NULL;
    or "tail", for the last entry and, with an operand, the entries from that seq on.
    """

    table: str
    match_type: Literal["all", "equal", "range", "any", "tail"]
    column: str = ""
    operands: tuple[Operand, ...] = ()


class StatementPlan(NamedTuple):
    tables: frozenset[str]  # Every table whose name occurs, if only as a column's.
    dependencies: tuple[Dependency, ...] | None  # None if the statement must run in PostgreSQL.
    insert_table: str = ""  # Set if the parameters are exactly one row of this table.
    conflict_clause: str = ""


class _UnsupportedStatementError(Exception):
    pass


@lru_cache(maxsize=1000)
def analyze_statement(sql: str) -> StatementPlan:
    text = " ".join(sql.split())
    tables = frozenset(load_table_schemas().keys() & re.findall(r"\w+", text))
    if _UNSUPPORTED.search(text) or re.search(r"[^\w.:-]", "".join(re.findall(r"'([^']*)'", text))):
        return StatementPlan(tables, None)
    if insert := _INSERT.fullmatch(text):
        return _analyze_insert(tables, insert[1], insert[2].split(", "), insert[3] or "")
    indexes = count()
    text = re.sub(r"\?(\d*)", lambda match: f"?{int(match[1]) - 1 if match[1] else next(indexes)}", text)
    try:
        dependencies = [dependency for block in _split_query_blocks(text) for dependency in _analyze_block(*block)]
    except _UnsupportedStatementError:
        return StatementPlan(tables, None)
    return StatementPlan(tables, tuple(dict.fromkeys(dependencies)) or None)


def _analyze_insert(tables: frozenset[str], table: str, values: list[str], conflict_clause: str) -> StatementPlan:
    schema = load_table_schemas().get(table)
    if schema is None or len(values) != len(schema.column_types) or re.search(r"\?|SELECT", conflict_clause):
        return StatementPlan(tables, None)
    if table in COMPLETE_TABLES:
        return StatementPlan(tables, (Dependency(table, "all"),))
    if set(values) != {"?"}:
        return StatementPlan(tables, None)
    if column := PARTITION_COLUMNS.get(table):
        operand = list(schema.column_types).index(column)
        return StatementPlan(tables, (Dependency(table, "equal", column, (operand,)),), table)
    if table == "entries":
        return (
            StatementPlan(tables, None)
            if conflict_clause
            else StatementPlan(tables, (Dependency(table, "tail"),), table)
        )
    if conflict_clause.endswith("DO NOTHING") or not conflict_clause or table in AGGREGATE_TABLES:
        return StatementPlan(tables, (), table, conflict_clause)
    return StatementPlan(tables, None)


def _split_query_blocks(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each SELECT, innermost first, with its parentheses collapsed, and whether only its existence matters."""
    while match := re.search(r"\(([^()]*)\)", text):
        prefix, content = text[: match.start()], match[1]
        if content.startswith("SELECT "):
            yield from ((block, prefix.endswith("EXISTS ")) for block in content.split(" UNION ALL "))
            content = ""
        elif re.search(r"\b(?:SELECT|FROM)\b", content):
            raise _UnsupportedStatementError
        text = f"{prefix}[{re.sub(r'[ \[\]]', '', content)}]{text[match.end() :]}"
    yield from ((block, False) for block in text.split(" UNION ALL "))


def _analyze_block(text: str, is_existence_test: bool) -> list[Dependency]:
    if text.startswith("SELECT ") and " FROM " not in text:
        return []
    block = _QUERY_BLOCK.fullmatch(text)
    if (
        block is None
        or text.count(" FROM ") > (not text.startswith("UPDATE "))
        or " UNION " in text
        or "CASE" in (block["condition"] or "")
    ):
        raise _UnsupportedStatementError
    references = [part.partition(" ON ")[0].split() for part in re.split(" (?:CROSS )?JOIN ", block["tables"])]
    aliases = {reference[0]: reference[-1] for reference in references}
    table, condition = references[0][0], block["condition"] or ""
    branches = [branch.split(" AND ") for branch in condition.split(" OR ")]
    is_read, is_join = block["columns"] is not None, len(references) > 1
    prefix = re.escape(f"{aliases[table]}.") if is_join else rf"(?:{aliases[table]}\.)?"
    if len(aliases) < len(references):
        raise _UnsupportedStatementError
    if table in COMPLETE_TABLES:
        # Only the entries of open reservations are loaded.
        if len(branches) == 1 and f"{aliases.get('entries')}.seq = {aliases.get('holds')}.seq" in branches[0]:
            del aliases["entries"]
        if COMPLETE_TABLES.issuperset(aliases):
            return [Dependency(name, "all") for name in aliases]
    elif table in HISTORY_COLUMNS and is_read:  # Without a row of this table, an inner join has none.
        column = condition.removesuffix(" IS NOT NULL")
        if (
            is_existence_test
            and column in HISTORY_COLUMNS[table]
            and text == f"SELECT 1 FROM {table} WHERE {condition}"
        ):
            return [Dependency(table, "any", column)]
        return [_find_key_condition(table, HISTORY_COLUMNS[table], prefix, terms) for terms in branches]
    elif table in PARTITION_COLUMNS and not is_join:
        column = PARTITION_COLUMNS[table]
        if bounds := re.fullmatch(rf"{column} > \?(\d+) AND {column} < \?(\d+)", condition):
            return [Dependency(table, "range", column, (int(bounds[1]), int(bounds[2])))]
        if not re.search(rf"\b{column} =", block["assignments"] or ""):
            return [_find_key_condition(table, (column,), prefix, terms) for terms in branches]
    elif table == "entries" and is_read and not is_join:
        if not condition and re.fullmatch(r"(?:max\[seq\] \+ 1|max\[seq\]|coalesce\[maxseq\+1,0\])", block["columns"]):
            return [Dependency(table, "tail")]
        if len(branches) == 1 and (start := re.fullmatch(r"seq >= \?(\d+)", branches[0][0])):
            return [Dependency(table, "tail", "", (int(start[1]),))]
    raise _UnsupportedStatementError


def _find_key_condition(table: str, columns: tuple[str, ...], prefix: str, terms: list[str]) -> Dependency:
    """Find among the `terms` of a conjunction one that restricts a column in `columns` to fixed values."""
    pattern = rf"{prefix}({'|'.join(columns)}) (?:= (\?\d+|'[^']*')|IN \[((?:\?\d+,)*\?\d+)\])"
    for term in terms:
        if match := re.fullmatch(pattern, term):
            operands = (match[2] or match[3]).split(",")
            values = tuple(int(text[1:]) if text[0] == "?" else text[1:-1] for text in operands)
            return Dependency(table, "equal", match[1], values)
    raise _UnsupportedStatementError
