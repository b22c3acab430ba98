"""Parse Spend Ledger's `transactions.jsonl`, check its hash chain, and recognize its known defects."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from owl_ledger.detect.registry.assets import FIAT_DECIMALS
from owl_ledger.importers.jsonl_reader import FileImport, iterate_lines
from owl_ledger.ledger.manual_entry import MAX_RECORD_BYTES
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_json
from owl_ledger.model.money import to_decimal
from owl_ledger.model.record import (
    STATUSES,
    get_currency,
    get_section,
    get_service_name,
    is_failed_before_payment,
)
from owl_ledger.model.redact import mask_key_material, redact_json
from owl_ledger.model.timestamps import parse_datetime
from owl_ledger.proof.hash_chain import GENESIS_HASH, hash_line


def find_defect(record: Mapping[str, Any]) -> str | None:
    """Return why `record` needs review, or None."""
    if "guard" in record or is_failed_before_payment(record):  # Only Owl Ledger writes `guard`.
        return None
    if parse_datetime(record.get("timestamp")) is None:
        return "Its time can't be read, so it counts in no period."
    if record.get("status") not in (*STATUSES, "success"):
        return "Its status is not one that the ledger knows."
    amount = get_section(record, "amount")
    if "value" not in amount:
        return "It has no amount."
    value = amount["value"]
    if value is None:
        return None
    number = to_decimal(str(value).removeprefix("-"))
    if number is None:
        return f"Its amount was stored as {str(value)[:40]!r}, which is not a number."
    if not number:
        return "Spend Ledger wrote 0 where it found no amount."
    return _find_amount_defect(record, str(value), get_currency(amount)) if record.get("source") == "auto" else None


def _find_amount_defect(record: Mapping[str, Any], value: str, currency: str | None) -> str | None:
    context = get_section(record, "context")
    tool, reference = str(context.get("tool_name")).lower(), str(record.get("tx_hash"))
    is_stripe = "stripe" in f"{tool} {get_service_name(record).lower()}" or reference.startswith(("pi_", "ch_"))
    if is_stripe and value.isdigit() and FIAT_DECIMALS.get(currency or ""):
        return f"Stripe counts in cents, and Spend Ledger stored its {value} as whole {currency}."
    if tool in ("send_sol", "sol_transfer") and currency == "USDC":
        return "Spend Ledger wrote USDC where a call named no currency, and this tool sends SOL."
    cap = re.search(r"--max-amount[ =]+([\d.]+)", str(context.get("tool_args_summary")))
    # A misparsed result also lacks the chain or the hash.
    is_misparsed = tool == "agent-wallet-cli" and not (
        record.get("tx_hash") and get_section(record, "amount").get("chain")
    )
    if is_misparsed or (cap and cap[1] == value):
        return "Spend Ledger stored this tool's --max-amount, or its price in atomic units, as the amount."
    return None


class RecordLine(NamedTuple):
    number: int
    text: bytes  # Without the line terminator.
    record: JsonObject  # Redacted.
    is_linked: bool  # Whether `prev_hash` is the hash of the previous line.
    is_redacted: bool
    has_defect: bool


def is_record(entry: Json) -> bool:
    return isinstance(entry, dict) and "prev_hash" in entry and "id" in entry


def read_record_lines(path: Path, file_import: FileImport) -> Iterator[RecordLine]:
    expected, previous_number = GENESIS_HASH, 0
    with path.open("rb") as file:
        for number, line in iterate_lines(file, file_import.report_progress):
            text = full_line = line.rstrip(b"\r\n")
            record, problem = _parse_record(text)
            if problem and not line.endswith(b"\n"):
                file_import.report_damage(number, "is torn, as after a crash", "it is left out")
            elif problem:
                # A record appended after a truncated write is at the end of the line.
                text = text[max(text.rfind(b'{"id":'), 0) :]
                record, suffix_problem = _parse_record(text)
                file_import.report_damage(
                    number, problem, "it is left out" if suffix_problem else "the record at its end is kept"
                )
            is_linked = record is not None and record["prev_hash"] == expected
            if not problem and not is_linked:
                suspects = f"it or line {previous_number}" if previous_number else "it"
                description = f"breaks the chain: {suspects} was edited or reformatted, or lines were removed"
                file_import.report_damage(number, description, "both are imported, and put up for review")
            if record is not None:
                redacted = mask_key_material(redact_json(record))
                has_defect = "amends" not in record and find_defect(redacted) is not None
                yield RecordLine(number, text, redacted, is_linked, redacted != record, has_defect)
            expected, previous_number = hash_line(full_line), number


def _parse_record(text: bytes) -> tuple[JsonObject | None, str]:
    """Return the record, or None and a description of the problem."""
    if len(text) > MAX_RECORD_BYTES:
        return None, f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
    try:
        record = decode_json(text)
    except InvalidInputError as error:
        return None, f"can't be read ({str(error).removeprefix('The input is ').rstrip('.')})"
    if not is_record(record) or record["id"] in (None, "") or not _is_storable(record):
        return None, "is not a payment record"
    return record, ""


def _is_storable(record: JsonObject) -> bool:
    """Check the fields that the store reserves and whose types it relies on."""
    if "entry" in record or "amendments" in record:
        return False
    if "amends" in record and not (isinstance(record["amends"], str) and isinstance(record.get("context", {}), dict)):
        return False
    if "guard" not in record:
        return True
    calls = record["guard"]
    return isinstance(calls, list) and ("status" in record or "amends" in record) and all(map(_is_guarded_call, calls))


def _is_guarded_call(call: Json) -> bool:
    keys = call.get("keys") if isinstance(call, dict) and "session" in call else None
    return isinstance(keys, list) and bool(keys) and all(isinstance(key, str) and key.isascii() for key in keys)
