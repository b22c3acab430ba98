"""Spend Ledger's recorded answers, after an import of its file. docs/moving-in.md lists each difference."""

import json
from decimal import Decimal

from owl_ledger.cli.legacy_scripts import query_log
from owl_ledger.model.errors import InvalidInputError
from tests.support.accounting import run_import
from tests.support.requirements import require_shared_directory

TOTAL_KEYS = ("total", "currency", "grand_total")
ADDED_KEYS = ("review", "amendments", "totals", "unknown_amounts", "refund", "unverified")


def omit_keys(value, names):
    """Groups are ordered by their sums, so they are compared by name."""
    if isinstance(value, list):
        items = [omit_keys(item, names) for item in value]
        return {item["name"]: item for item in items} if items and "name" in items[0] else items
    if isinstance(value, dict) and "value" not in value:
        return {name: omit_keys(item, names) for name, item in value.items() if name not in names}
    return value


def test_recorded_queries_return_the_same_output(capfd):
    originals = require_shared_directory() / "originals"
    run_import(originals / "transactions.jsonl")
    runs = json.loads((originals / "query-outputs.json").read_text())["runs"]
    refused = []
    for run in runs:
        try:
            status = query_log(run["args"])
        except InvalidInputError:
            refused.append(run["args"])
            continue
        stdout, stderr = capfd.readouterr()
        assert (status, stderr) == (run["exit"], run["stderr"]), run["args"]
        actual, expected = (json.loads(text or "null") for text in (stdout, run["stdout"]))
        assert omit_keys(actual, TOTAL_KEYS + ADDED_KEYS) == omit_keys(expected, TOTAL_KEYS), run["args"]
        assert "--verify" not in run["args"] or actual == expected
    assert (len(runs), refused) == (23, [["--from", "not-a-date"]])


def test_totals_exclude_only_unspent_records(capfd):
    source = require_shared_directory() / "originals/transactions.jsonl"
    run_import(source)
    spent = {}
    for record in map(json.loads, source.read_bytes().splitlines()):
        value, currency = Decimal(str(record["amount"]["value"])), record["amount"]["currency"]
        if value > 0 and record["status"] != "unverified" and record["failure_type"] != "pre_payment":
            spent[currency] = spent.get(currency, 0) + value
    query_log(["--summary", "monthly"])
    assert {code: Decimal(total) for code, total in json.loads(capfd.readouterr().out)["totals"].items()} == spent
