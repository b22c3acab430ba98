"""OWL's rows and the hosts' transcripts. tests/hosts/ imports what the real hosts write; these are the rarer shapes."""

import hashlib
import json
import time
from compression import zstd
from contextlib import closing

import apsw
import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.activity import load_current_turn
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import get_activity_stats
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.timestamps import format_timestamp
from tests.support.accounting import (
    count_entries,
    encode_hash_chain,
    format_record_amount,
    make_spend_ledger_record,
    run_import,
)
from tests.support.builders import list_payments
from tests.support.requirements import require_shared_directory

CALL_TIME = "2026-03-01T12:00:00.000Z"
TRANSFER_ARGS = {"to": "0x" + "12" * 20, "amount": "5"}
SUCCESS_TEXT = json.dumps({"status": "success"})
RECEIPT = "Amount: 7 USDC\nTransaction confirmed\nTransaction hash: 0x" + "7e" * 32
CALL_ID = "toolu_01A09q90qw90lq917835lq9"


def count_calls():
    with LedgerContext() as context:
        return get_activity_stats(context)["total"]


def encode_jsonl(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


@pytest.fixture
def write_transcript(tmp_path):
    def write(entries, name="session.jsonl"):
        path = tmp_path / "history" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(entries if isinstance(entries, bytes) else encode_jsonl(entries))
        return path

    return write


def create_owl_database(path):
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute((require_shared_directory() / "originals/owl-ledger.sql").read_text()).fetchall()
    return path


def test_owl_rows_import_as_calls_with_payments(tmp_path, home):
    source = create_owl_database(tmp_path / "ledger.db")
    original = source.read_bytes()
    run_import(source)
    transfers = [record for record in list_payments() if record["context"]["tool_name"] == "mp_token_transfer"]
    assert [(record["timestamp"], format_record_amount(record), record["failure_type"]) for record in transfers] == [
        ("2026-03-02T10:20:00.000Z", "25.5 USDC", None),
        ("2026-03-05T14:00:00.000Z", "9000 USDC", "pre_payment"),
    ]
    entries = count_entries()
    assert (run_import(source)[0]["added"], count_entries(), count_calls(), source.read_bytes()) == (
        0,
        entries,
        15,
        original,
    )
    assert not any(b"MADE-UP-TOKEN" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_owl_rows_in_home_database_are_not_duplicated(home):
    home.mkdir()
    source = create_owl_database(home / "ledger.db")
    count = run_import(source)[0]["payments"]
    assert count > 0
    assert (run_import(source)[0]["added"], len(list_payments()), count_calls()) == (0, count, 15)


def make_claude_entry(kind, content, at=CALL_TIME, session="s1", **fields):
    return {"type": kind, "message": {"content": content}, "timestamp": at, "sessionId": session, **fields}


def make_claude_call(tool, args, text, call_id=CALL_ID, at=CALL_TIME, session="s1", is_error=False, **fields):
    result = {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": is_error}
    return [
        make_claude_entry("assistant", [{"type": "tool_use", "id": call_id, "name": tool, "input": args}], at, session),
        make_claude_entry("user", [result], at, session, **fields),
    ]


def test_subagent_payment_inherits_user_request(write_transcript):
    path = write_transcript([make_claude_entry("user", "pay the invoice", promptId="p1")])
    brief = make_claude_entry("user", "a brief", promptId="p1", isSidechain=True)
    write_transcript(
        [brief, *make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT, isSidechain=True)],
        "session/subagents/agent-1.jsonl",
    )
    run_import(path)
    (paid,) = list_payments()
    assert (paid["timestamp"], paid["context"]["user_request"], paid["source"]) == (
        CALL_TIME,
        "pay the invoice",
        "import",
    )


def test_forked_session_is_deduplicated(write_transcript):
    write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT))
    path = write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT, session="fork"), "fork.jsonl")
    run_import(path.parent)
    assert (len(list_payments()), count_calls()) == (1, 1)


@pytest.mark.parametrize("cleared", [False, True])
def test_hook_recorded_call_is_skipped_across_sessions(write_transcript, cleared):
    with LedgerClient() as ledger:
        ledger.after(Call("send_usdc", TRANSFER_ARGS, "agent:main:main#2", CALL_ID), Result(SUCCESS_TEXT))
        if cleared:
            archive_activity(ledger.context, None, False)
    run_import(
        write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT, at=format_timestamp(time.time())))
    )
    assert (len(list_payments()), count_calls()) == (1, 1)


def test_unique_call_id_matches_regardless_of_timestamp(write_transcript):
    with LedgerClient() as ledger:
        ledger.after(Call("send_usdc", TRANSFER_ARGS, "s1", "toolu_1"), Result(SUCCESS_TEXT))
    run_import(write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT, "toolu_1")))
    assert (len(list_payments()), count_calls()) == (1, 1)


def test_spend_ledger_record_matches_transcript_call(write_transcript):
    input_hash = hashlib.sha256(json.dumps(TRANSFER_ARGS, separators=(",", ":")).encode()).hexdigest()
    write_transcript(
        b"".join(
            encode_hash_chain(
                [make_spend_ledger_record(0, tx_hash=None, timestamp=CALL_TIME, context={"input_hash": input_hash})]
            )
        ),
        "z.jsonl",
    )
    run_import(write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT)).parent)
    assert [record["source"] for record in list_payments()] == ["auto"]
    with LedgerClient() as ledger:
        assert "Duplicate payment blocked" in ledger.before(Call("send_usdc", TRANSFER_ARGS, "s1", "next")).reason


def test_reused_call_id_is_a_separate_call(write_transcript):
    times = (CALL_TIME, CALL_TIME.replace(":00.000", ":09.000"))
    path = write_transcript(
        [entry for at in times for entry in make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT, "call_0", at)]
    )
    assert [run_import(path)[0]["payments"] for _ in range(2)] == [2, 0]


@pytest.mark.parametrize(
    ("text", "fields", "statuses"),
    [
        ("No.", {"toolDenialKind": "user-rejected"}, []),
        ("PreToolUse:send_usdc hook error: Duplicate payment blocked", {}, []),
        ("The user doesn't want to proceed", {"permissionDecision": {"decision": "accept"}}, ["unknown"]),
        ("Rejected", {"toolDenialKind": "user-rejected", "toolCallEnded": "stopped_during_run"}, ["unknown"]),
        ("MCP error -32001: Request timed out", {}, ["unknown"]),
    ],
)
def test_only_interrupted_calls_import_as_unknown(write_transcript, text, fields, statuses):
    run_import(write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, text, is_error=True, **fields)))
    assert [record["status"] for record in list_payments()] == statuses


def test_missing_result_is_unknown_until_reimport(write_transcript):
    entries = make_claude_call(
        "send_usdc", TRANSFER_ARGS, json.dumps({"status": "confirmed", "tx_hash": "0x" + "7e" * 32})
    )
    path = write_transcript(encode_jsonl(entries)[:-20])
    assert "unfinished" in run_import(path)[0]["notes"][0]
    assert ([record["status"] for record in list_payments()], run_import(path)[0]["added"]) == (["unknown"], 0)
    run_import(write_transcript(entries))
    assert ([record["status"] for record in list_payments()], count_calls()) == (["confirmed"], 1)


def test_background_receipt_is_taken_from_later_read(write_transcript):
    started = {"stdout": "", "backgroundTaskId": "b1"}
    read_result = {"file": {"filePath": "/gone/tasks/b1.output", "content": RECEIPT}}
    entries = make_claude_call("Bash", {"command": "./settle.sh"}, "", toolUseResult=started)
    run_import(
        write_transcript(
            entries
            + make_claude_call("Read", {"file_path": "b1.output"}, RECEIPT, f"{CALL_ID}2", toolUseResult=read_result)
        )
    )
    assert [(format_record_amount(record), record["context"]["tool_name"]) for record in list_payments()] == [
        ("7 USDC", "Bash")
    ]


def test_import_preserves_current_turn(write_transcript):
    with LedgerClient() as ledger:
        ledger.prompt("s1", "today's request")
        run_import(
            write_transcript(
                [
                    make_claude_entry("user", "an old request"),
                    *make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT),
                ]
            )
        )
        with ledger.context.open_transaction() as transaction:
            assert load_current_turn(transaction, "s1")["request"] == "today's request"


def test_invalid_line_aborts_directory_import(write_transcript):
    write_transcript(make_claude_call("send_usdc", TRANSFER_ARGS, SUCCESS_TEXT), "a.jsonl")
    write_transcript(b'{"not": "a transcript"}\n', "history.jsonl")
    path = write_transcript(encode_jsonl([make_claude_entry("user", "hi")]) + b"{oops\n", "b.jsonl")
    with pytest.raises(InvalidInputError, match=r"b\.jsonl: Line 2"):
        run_import(path.parent)
    assert count_calls() == 0
    assert run_import(path.parent, "--accept-damage")[0]["payments"] == 1


def make_openclaw_entry(role, **fields):
    return {"type": "message", "timestamp": CALL_TIME, "message": {"role": role, **fields}}


def make_openclaw_call(tool, args, text, call_id=CALL_ID, **details):
    content = [{"type": "text", "text": text}]
    return [
        make_openclaw_entry(
            "assistant", content=[{"type": "toolCall", "id": call_id, "name": tool, "arguments": args}]
        ),
        make_openclaw_entry("toolResult", toolCallId=call_id, toolName=tool, content=content, details=details),
    ]


OPENCLAW_ENTRIES = [
    {"type": "session", "id": "abc"},
    make_openclaw_entry("user", content="settle up"),
    *make_openclaw_call(
        "exec", {"command": "./settle.sh"}, "Command still running", status="running", sessionId="cove"
    ),
    *make_openclaw_call(
        "process", {"action": "poll"}, RECEIPT, f"{CALL_ID}2", status="completed", sessionId="cove", aggregated=RECEIPT
    ),
    *make_openclaw_call(
        "send_usdc", TRANSFER_ARGS, "Blocked", f"{CALL_ID}3", status="blocked", deniedReason="plugin-before-tool-call"
    ),
]


def get_only_payment():
    (paid,) = list_payments()
    assert (format_record_amount(paid), paid["context"]["tool_name"], paid["context"]["user_request"]) == (
        "7 USDC",
        "exec",
        "settle up",
    )
    return paid


def test_openclaw_session_key_is_read_from_index(write_transcript):
    write_transcript(json.dumps({"agent:main:main": {"sessionId": "abc"}}).encode(), "sessions.json")
    run_import(write_transcript(OPENCLAW_ENTRIES, "abc.jsonl").parent)
    assert get_only_payment()["context"]["session_key"] == "agent:main:main"


@pytest.mark.parametrize("is_cold", [False, True])
def test_openclaw_zstd_archives_are_imported(write_transcript, is_cold):
    cold = [
        {"kind": "header", "sessionId": "abc"},
        *({"kind": "event", "row": {"event_json": json.dumps(e)}} for e in OPENCLAW_ENTRIES),
    ]
    run_import(
        write_transcript(
            zstd.compress(encode_jsonl(cold if is_cold else OPENCLAW_ENTRIES)), "abc.jsonl.reset.2026-03-02.zst"
        ).parent
    )
    assert get_only_payment()["context"]["session_key"] == "abc"


@pytest.mark.parametrize(("reset_at", "session"), [(-1, "agent:main:main"), (99, "agent:main:main~1")])
def test_openclaw_database_is_not_modified(tmp_path, reset_at, session):
    path = tmp_path / "openclaw-agent.sqlite"
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute("""PRAGMA journal_mode = WAL;
            CREATE TABLE session_windows (session_id, session_key, created_at);
            CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd);
            INSERT INTO session_windows VALUES ('abc', 'agent:main:main', 1)""").fetchall()
        rows = [(seq, zstd.compress(json.dumps(entry).encode())) for seq, entry in enumerate(OPENCLAW_ENTRIES)]
        connection.executemany("INSERT INTO transcript_events VALUES ('abc', ?, NULL, ?)", rows)
        connection.execute("INSERT INTO transcript_events VALUES ('abc', ?, ?, NULL)", (reset_at, '{"type":"reset"}'))
    run_import(tmp_path)
    assert get_only_payment()["context"]["session_key"] == session
    assert list(tmp_path.iterdir()) == [path]
