"""The rows of OWL's `ledger.db`, as tool calls."""

from hashlib import sha256
from pathlib import Path
from typing import Final

from owl_ledger.importers.call_replay import HistoricalCall, HistoricalCalls
from owl_ledger.importers.jsonl_reader import FileImport
from owl_ledger.importers.sqlite_reader import ExternalDatabase
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, decode_call_json
from owl_ledger.model.timestamps import normalize_timestamp

_SESSION_NAME: Final = "owl"  # OWL has no sessions.


def read_owl_database(path: Path, file_import: FileImport) -> HistoricalCalls:
    with ExternalDatabase(path) as database:
        bytes_per_row = path.stat().st_size // max(database.count_owl_rows(), 1)
        for row in database.iterate_owl_rows():
            file_import.report_progress(bytes_per_row)
            timestamp = normalize_timestamp(row.timestamp)
            if timestamp is None:
                file_import.report_damage(
                    row.id, f"has the time {row.timestamp[:40]!r}, which can't be read", "it is left out", "Row"
                )
                continue
            call_id = "owl_" + sha256(ascii(row[:4]).encode()).hexdigest()[:24]
            call = Call(row.tool, _parse_arguments(row.args), _SESSION_NAME, call_id, row.agent)
            yield HistoricalCall(
                call, Result(row.result, is_error=row.status == "error"), timestamp, timestamp, owl_row_id=row.id
            )


def _parse_arguments(text: str) -> Json:
    try:
        return decode_call_json(text)
    except InvalidInputError:
        return text
