"""Spend Ledger's `log-transaction.sh` and `query-log.sh`, with its flags, output and exit codes."""

import sys
from typing import Final

from owl_ledger.cli.output import print_bytes, print_json
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.model.errors import DuplicateRecordError
from owl_ledger.model.json_codec import MAX_BYTES, decode_json
from owl_ledger.reports.filters import build_utc_payment_query
lazy from owl_ledger.ledger.manual_entry import log_payment
lazy from owl_ledger.ledger.verification import verify_ledger
lazy from owl_ledger.reports.export import export_payments_json
lazy from owl_ledger.reports.spending import summarize_groups, summarize_periods

_USAGE: Final = "Usage: log-transaction.sh '<json>', or pipe the JSON in. The input is empty."
_VALUE_FLAGS: Final = ("--from", "--to", "--service", "--skill", "--summary")
_BOOLEAN_FLAGS: Final = ("--by-service", "--by-skill", "--verify")


def _report_failure(message: str) -> int:
    print(message, file=sys.stderr)
    return 1


def log_transaction(argv: list[str]) -> int:
    text = argv[0] if argv else b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MAX_BYTES + 1)
    if not text.strip() and len(text) <= MAX_BYTES:
        return _report_failure(_USAGE)
    if len(argv) > 1:
        return _report_failure("log-transaction.sh takes one JSON object: put it in single quotes, or pipe it in.")
    with LedgerContext() as context:
        try:
            print_json(log_payment(context, decode_json(text)))
        except DuplicateRecordError as error:
            print(error, file=sys.stderr)
            print_json(None)
    return 0


def query_log(argv: list[str]) -> int:
    flags: dict[str, str] = {}
    arguments = iter(argv)
    for flag in arguments:
        if flag not in _VALUE_FLAGS + _BOOLEAN_FLAGS:
            return _report_failure(f"Unknown option: {flag}")
        value = next(arguments, None) if flag in _VALUE_FLAGS else flag
        if value is None:
            return _report_failure(f"{flag} needs a value.")
        flags[flag] = value
    with LedgerContext() as context:
        return _print_verification(context) if "--verify" in flags else _print_report(context, flags)


def _print_verification(context: LedgerContext) -> int:
    result = verify_ledger(context)
    print_json({"valid": result.valid, "brokenAt": result.broken_at, "total": result.total})
    return (
        0 if result.valid else _report_failure("The ledger fails its check. `owl verify` says where, and what to do.")
    )


def _print_report(context: LedgerContext, flags: dict[str, str]) -> int:
    query = build_utc_payment_query(
        flags.get("--from"), flags.get("--to"), service=flags.get("--service"), skill=flags.get("--skill")
    )
    run_maintenance(context)
    if flags.get("--summary"):
        print_json(summarize_periods(context, query, flags["--summary"], is_utc=True))
    elif "--by-service" in flags or "--by-skill" in flags:
        print_json(summarize_groups(context, query, "service" if "--by-service" in flags else "skill"))
    else:
        print_bytes(export_payments_json(context, query))
    return 0
