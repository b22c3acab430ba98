import hashlib
import json
import sys
import time
from types import SimpleNamespace

import pytest

from owl_ledger import Ledger
from owl_ledger.importers import batch_writer
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.patterns import list_patterns
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import parse_money
from tests.support.accounting import (
    count_entries,
    encode_hash_chain,
    format_record_amount,
    has_valid_hash_chain,
    log_dated_payment,
    make_spend_ledger_record,
    run_import,
)
from tests.support.builders import list_payments, record_payment
from tests.support.cli import invoke_cli
from tests.support.requirements import require_shared_directory


@pytest.fixture
def write_log(tmp_path):
    def write(lines):
        path = tmp_path / "any name"
        path.write_bytes(b"".join(lines))
        return path

    return write


@pytest.fixture
def read_mirror(home):
    return (home / "data/transactions.jsonl").read_bytes


def count_imported(*args):
    return sum(summary["added"] for summary in run_import(*args))


def test_original_file_imports_byte_for_byte(read_mirror):
    source = require_shared_directory() / "originals/transactions.jsonl"
    assert count_imported(source) == 25
    assert read_mirror().startswith(source.read_bytes())
    assert has_valid_hash_chain(read_mirror())
    assert [format_record_amount(record) for record in list_payments() if record.get("review")] == [
        "4999 usd",
        "0 USDC",
        "0 unknown",
    ]
    entries = count_entries()
    assert (count_imported(source), count_entries()) == (0, entries)
    with LedgerContext() as ledger:
        assert verify_ledger(ledger).problems == []


def test_number_literals_are_preserved(write_log, read_mirror):
    lines = list(
        encode_hash_chain(map(make_spend_ledger_record, range(3)), lambda line: line.replace('"0.25"', "0.000001"))
    )
    run_import(write_log(lines))
    assert read_mirror() == b"".join(lines)


def test_dry_run_writes_nothing(write_log, home):
    path = write_log(encode_hash_chain(map(make_spend_ledger_record, range(3))))
    assert "Would add 3;" in invoke_cli("import", path, "--dry-run").stdout
    assert not home.exists()
    log_dated_payment("1 USD")
    entries = count_entries()
    assert (count_imported(path, "--dry-run"), count_entries()) == (3, entries)


def test_reimport_adds_only_appended_lines(write_log):
    duplicate = make_spend_ledger_record(0, id="same", tx_hash=None)
    records = [
        duplicate,
        make_spend_ledger_record(1, id="same"),
        duplicate,
        *map(make_spend_ledger_record, range(2, 1200)),
        duplicate,
        make_spend_ledger_record(1, id=7, tx_hash=None),
    ]
    lines = list(encode_hash_chain(records))
    assert [count_imported(write_log(lines[:count])) for count in (1, 3, 3, 700, len(lines), len(lines))] == [
        1,
        2,
        0,
        697,
        503,
        0,
    ]
    assert [record.get("original_id", record["id"]) for record in list_payments()] == [
        record["id"] for record in records
    ]


def test_crlf_and_blank_lines_are_accepted(write_log, read_mirror):
    lines = list(encode_hash_chain(map(make_spend_ledger_record, range(3))))
    run_import(write_log([b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n\r\n") for line in lines)]))
    assert read_mirror() == b"".join(lines)


def modify_line(lines):
    return [*lines[:600], lines[600].replace(b"0.25", b"0.01"), *lines[601:]]


@pytest.mark.parametrize(
    ("damage", "message", "stored", "flagged"),
    [
        (modify_line, "Line 602 breaks the chain: it or line 601", 700, 2),
        (lambda lines: lines[:5] + lines[6:], "Line 6 breaks the chain", 699, 2),
        (lambda lines: lines[1:], "Line 1 breaks the chain", 699, 1),
        (lambda lines: [*lines[:-1], lines[-1][:90]], "Line 700 is torn", 699, 0),
        (lambda lines: [*lines[:-1], lines[-2][:90] + lines[-1]], "Line 700 can't be read", 700, 0),
        (lambda lines: [*lines, b'{"entry":"owner","id":1,"prev_hash":""}\n'], "Line 701 is not a payment", 700, 0),
        (lambda lines: lines + lines, "Line 701 breaks the chain", 700, 1),
    ],
)
def test_corruption_aborts_import_without_accept_damage(write_log, read_mirror, damage, message, stored, flagged):
    path = write_log(damage(list(encode_hash_chain(map(make_spend_ledger_record, range(700))))))
    with pytest.raises(InvalidInputError, match=message):
        run_import(path)
    assert list_payments() == []
    (summary,) = run_import(path, "--accept-damage")
    assert (len(list_payments()), summary["for_review"]) == (stored, flagged)
    assert message.lower() in summary["notes"][0]
    assert has_valid_hash_chain(read_mirror())
    assert count_imported(path, "--accept-damage") == 0


def make_tool_record(tool, value, currency="USDC", chain=None, **fields):
    amount = {"value": value, "currency": currency, "chain": chain}
    return make_spend_ledger_record(0, context={"tool_name": tool}, amount=amount, **fields)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (make_tool_record("paypal", "[object Object]"), "not a number"),
        (make_tool_record("exec", "4999", "usd", tx_hash="pi_3MtwBwLkdIwHu7ix"), "cents"),
        (make_tool_record("exec", "4999", "usd", service={"name": "api.stripe.com"}), "cents"),
        (
            make_tool_record("exec", "1.00") | {"context": {"tool_args_summary": "x402 GET u --max-amount 1.00"}},
            "--max-amount",
        ),
        (make_spend_ledger_record(0, amount={"currency": "USD"}), "no amount"),
        (make_tool_record("agent-wallet-cli", "1.00", tx_hash=None), "--max-amount"),
        (make_tool_record("send_sol", "0.5"), "sends SOL"),
        (make_tool_record("pay", "1", timestamp="soon"), "time"),
        (make_tool_record("stripe", "4999", "jpy"), None),
        (make_tool_record("stripe", "50", "usd", source="manual"), None),
        (make_tool_record("pay", "0", status="failed", failure_type="pre_payment"), None),
    ],
)
def test_defective_amounts_are_flagged_for_review(write_log, record, reason):
    run_import(write_log(encode_hash_chain([record])))
    (stored,) = list_payments()
    assert stored["amount"] == record["amount"]
    assert reason in stored["review"] if reason else "review" not in stored


def test_imported_secrets_are_redacted(write_log, read_mirror):
    service = {"url": "https://bob:hunter2hunter2@shop.example/v1%22,%22api_key%22:%22abcd1234efgh5678", "name": "shop"}
    path = write_log(encode_hash_chain([make_spend_ledger_record(0, service=service), make_spend_ledger_record(1)]))
    assert (count_imported(path), count_imported(path)) == (2, 0)
    assert b"hunter2" not in read_mirror()
    assert b"abcd1234" not in read_mirror()
    assert has_valid_hash_chain(read_mirror())


def test_payment_recorded_by_both_hooks_counts_once(write_log):
    args = {"to": "0x" + "12" * 20, "amount": "5"}
    with_hash = make_spend_ledger_record(0)
    with Ledger() as ledger:
        ledger.after(Call("send_usdc", args | {"amount": "1"}, "s"), Result({"tx_hash": with_hash["tx_hash"]}))
        (seen,) = ledger.after(Call("send_usdc", args, "s"), Result({"status": "success"}))
    input_hash = hashlib.sha256(json.dumps(args, separators=(",", ":")).encode()).hexdigest()
    hashless = make_spend_ledger_record(
        1, tx_hash=None, timestamp=seen["timestamp"], context={"input_hash": input_hash}
    )
    assert count_imported(write_log(encode_hash_chain([with_hash, hashless, hashless | {"id": "a second one"}]))) == 1


def test_mirror_file_imports_with_amendments(write_log, read_mirror, monkeypatch, tmp_path):
    run_import(write_log(encode_hash_chain([make_tool_record("stripe", "4999", "usd"), make_spend_ledger_record(1)])))
    with LedgerContext() as ledger:
        resolve_payment(ledger, list_payments()[0]["id"], True, parse_money("49.99 USD"))
    before, path = list_payments(), write_log([read_mirror()])
    monkeypatch.setenv("OWL_HOME", str(tmp_path / "new"))
    assert (count_imported(path), count_imported(path), list_payments()) == (2, 0, before)


def test_tracked_tools_become_patterns(write_log):
    names = ("acme_.*", "acme_.*", "(?!x)y", ".*")
    path = write_log(
        [json.dumps([{"tool_name_pattern": name, "category": "data"} for name in names], indent=2).encode()]
    )
    (summary,) = run_import(path)
    assert (summary["added"], len(summary["notes"]), count_imported(path)) == (2, 2, 0)
    with LedgerContext() as context:
        assert [(each.tool_name_pattern, each.category) for each in list_patterns(context)] == [
            ("acme_.*", "data"),
            ("(?!x)y", "data"),
        ]


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "empty"), (b'{"a":1}\n', "takes"), (bytes(range(256)), "takes")]
)
def test_unsupported_file_aborts_import(write_log, tmp_path, content, message):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        run_import(write_log(encode_hash_chain([make_spend_ledger_record(0)])), tmp_path / "other")
    assert list_payments() == []


@pytest.fixture
def run_between_batches(monkeypatch):
    """Make each batch one transaction, and call a function during the pause after it."""
    monkeypatch.setattr(batch_writer, "BATCH_SECONDS", 0)
    return lambda function: monkeypatch.setattr(
        batch_writer, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: function())
    )


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_agents_pay_during_import(store, write_log, run_between_batches, options):
    path, live_records = write_log(encode_hash_chain(map(make_spend_ledger_record, range(450)))), []
    with Ledger() as ledger:
        record_payment(ledger)
        run_between_batches(lambda: live_records.append(record_payment(ledger)))
        assert count_imported(path, *options) == 450
    assert (len(live_records), len(list_payments())) == (9, 10 if options else 460)
    with LedgerContext() as context:
        assert verify_ledger(context).problems == []


def test_interrupted_import_resumes_without_duplicates_or_lost_flags(write_log, run_between_batches):
    records = [make_tool_record("send_sol", "0.5"), *map(make_spend_ledger_record, range(1, 250))]
    path = write_log(encode_hash_chain(records))
    run_between_batches(sys.exit)
    invoke_cli("import", path)
    assert len(list_payments()) == 50
    run_between_batches(lambda: None)
    assert count_imported(path) == 200
    assert [record["id"] for record in list_payments()] == [record["id"] for record in records]
    assert "sends SOL" in list_payments()[0]["review"]


def test_concurrent_imports_of_one_file_add_each_record_once(write_log, run_between_batches):
    path = write_log(encode_hash_chain(map(make_spend_ledger_record, range(250))))

    def run_second_import():
        run_between_batches(lambda: None)
        assert count_imported(path) == 200

    run_between_batches(run_second_import)
    assert (count_imported(path), len(list_payments())) == (50, 250)


def test_amendment_without_its_payment_aborts_before_any_write(write_log):
    amendment = {"id": "amd_1", "amends": "txn_missing", "status": "failed"}
    with pytest.raises(InvalidInputError, match="Line 201 amends a payment"):
        run_import(write_log(encode_hash_chain([*map(make_spend_ledger_record, range(200)), amendment])))
    assert list_payments() == []
