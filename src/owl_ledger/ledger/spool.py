"""The on-disk retry queue: one file for each event that could not be recorded.

A file is named TIME.json for the local ledger, and TIME.DIGEST.json for a server, after the token's digest. Agents
may share a home, and a result sent with another token would be counted in addition to its own reservation.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Final, NamedTuple

lazy import msgspec

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.events import AdmissionRequest, CallReport
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.spool_reserve import SLOT_BYTES, mark_result_lost, write_from_reserve
from owl_ledger.ledger.tool_calls import record_result, start_turn
from owl_ledger.log import get_logger
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.json_codec import decode_call_json, encode_json
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
lazy from owl_ledger.ledger.cancellation import cancel_request
lazy from owl_ledger.rpc.client import HOOK_TIMEOUT_SECONDS

_BATCH_FILES: Final = 25
_BATCH_BYTES: Final = 100_000


class SpooledTurn(NamedTuple):
    session: str
    request: str


class SpooledDenial(NamedTuple):
    """A call that the client denied because the server did not respond. The server may have reserved it."""

    request: AdmissionRequest
    request_id: str
    reason: str
    timestamp: str


class SpooledEvent(NamedTuple):
    """Exactly one field is set."""

    report: CallReport | None = None
    turn: SpooledTurn | None = None
    denial: SpooledDenial | None = None


@operation("reporter", name="record_waiting")
def record_spooled_events(context: LedgerContext, events: list[SpooledEvent]) -> None:
    """Record a client's spooled events, in order."""
    for report, turn, denial in events:
        if report:
            record_result(context, report)
        if turn:
            start_turn(context, *turn)
        if denial and denial.request_id:
            with context.open_transaction() as transaction:
                transaction.request_id = denial.request_id
                cancel_request(transaction, denial.request, denial.reason, denial.timestamp)


def assign_delivery_id(report: CallReport, delivery_id: str) -> CallReport:
    """Make `report` idempotent. A call that never ran is identified by its denial instead."""
    return report._replace(delivery_id=report.delivery_id or delivery_id) if report.result.ran else report


def spool_report(context: LedgerContext, report: CallReport, cause: LedgerError) -> None:
    report = report._replace(timestamp=report.timestamp or context.get_timestamp())
    event = SpooledEvent(assign_delivery_id(report, os.urandom(16).hex()))
    _spool_and_warn(context, event, f"The result of {report.call.tool!r}", cause)


def spool_turn(context: LedgerContext, session: str, user_request: str, cause: LedgerError) -> None:
    _spool_and_warn(context, SpooledEvent(turn=SpooledTurn(session, user_request)), "The prompt", cause)


def _spool_and_warn(context: LedgerContext, event: SpooledEvent, subject: str, cause: LedgerError) -> None:
    try:
        spool_event(context, event)
    except (OSError, LedgerError) as error:
        get_logger(__name__).warning(f"{subject} was not recorded. {cause} Spooling it failed too: {error}")
    else:
        get_logger(__name__).warning(f"{cause} {subject} waits in {context.home.spool}.")


def spool_event(context: LedgerContext, event: SpooledEvent) -> None:
    suffix = f".{context.rpc_client.token_digest}.json" if context.server_url else ".json"
    path = os.path.join(context.home.spool, f"{time.time_ns():020d}-{os.urandom(4).hex()}{suffix}")
    try:
        _write_spool_file(context.home, path, encode_json(event).encode())
    except OSError, LedgerError:
        report = event.report
        if not (report and (report.intent or report.analysis.payments)):
            raise
        data = encode_json(event).encode()
        if len(data) > SLOT_BYTES:  # The analysis and the fingerprint describe the payment without the arguments.
            call, result = report.call._replace(args={"truncated": True}), report.result._replace(value="")
            data = encode_json(SpooledEvent(report._replace(call=call, result=result))).encode()
        with suppress(OSError, LedgerError):
            if write_from_reserve(context.home, path, data):
                return
        if not report.intent:  # A call with an intent has a reservation, which expires to "unknown".
            mark_result_lost(context.home, report.fingerprint)
        raise


def _write_spool_file(home: Home, path: str, data: bytes) -> None:
    for is_last_attempt in (False, False, True):
        home.create_directory("spool")
        try:
            write_atomically(path, data)
            break
        except FileNotFoundError:  # Another process removed the empty directory.
            if is_last_attempt:
                raise


def find_spooled_call(context: LedgerContext, session: str, call_id: str) -> Call | None:
    """Return a background call whose report is still in the spool."""
    with suppress(OSError, InvalidInputError, TypeError):
        for data in (data for batch in _read_batches(_list_spool_files(context)) for data in batch.values()):
            if fields := SpooledEvent(*decode_call_json(data)).report:
                report = CallReport(*fields)  # Its own fields are still arrays.
                call, result = Call(*report.call), Result(*report.result)
                if result.running and (call.session, call.call_id) == (session, call_id):
                    return call
    return None


def deliver_events(context: LedgerContext, timeout_seconds: float) -> bool:
    """Record spooled events, oldest first. Return False if the timeout leaves some undelivered."""
    deadline = time.monotonic() + timeout_seconds
    with suppress(OSError):  # Another process is delivering or spooling, or another token's files remain.
        for batch in _read_batches(_list_own_files(context)):
            if time.monotonic() > deadline:
                return False
            _deliver_batch(context, batch)
        os.rmdir(context.home.spool)  # Callers test for the directory, which is cheaper than listing it.
    return True


def _list_spool_files(context: LedgerContext) -> dict[str, str]:
    """Map each file's path, oldest first, to its token's digest or to ""."""
    names = sorted(name for name in os.listdir(context.home.spool) if name.endswith(".json"))
    return {os.path.join(context.home.spool, name): name.removesuffix(".json").partition(".")[2] for name in names}


def _list_own_files(context: LedgerContext) -> list[str]:
    if context.token_name:  # The spool in a server's home does not belong to its caller.
        return []
    digests = _list_spool_files(context)
    if not context.server_url:
        return [path for path, digest in digests.items() if not digest]
    rpc_client, foreign_digests = context.rpc_client, []
    if other_digests := list(set(digests.values()) - {"", rpc_client.token_digest}):
        foreign_digests = rpc_client.send_request("tokens_of_others", {"digests": other_digests}, HOOK_TIMEOUT_SECONDS)
    return [path for path, digest in digests.items() if digest and digest not in foreign_digests]


def _read_batches(paths: Iterable[str]) -> Iterator[dict[str, bytes]]:
    batch: dict[str, bytes] = {}
    for path in paths:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            batch[path] = file.read()
        if len(batch) == _BATCH_FILES or sum(map(len, batch.values())) > _BATCH_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch


def _deliver_batch(context: LedgerContext, batch: dict[str, bytes]) -> None:
    try:
        _record_events(context, list(batch.values()))
    except InvalidInputError as error:
        for path, data in batch.items():
            if len(batch) == 1:
                _quarantine_file(context, path, error)
            else:
                _deliver_batch(context, {path: data})
        return
    for path in batch:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _record_events(context: LedgerContext, file_contents: list[bytes]) -> None:
    events = [decode_call_json(data) for data in file_contents]
    if context.server_url:
        context.rpc_client.send_request("record_waiting", {"events": events}, HOOK_TIMEOUT_SECONDS)
        return
    try:
        typed_events = msgspec.convert(events, list[SpooledEvent])
    except msgspec.ValidationError as error:
        raise InvalidInputError(str(error)) from None
    record_spooled_events(context, typed_events)


def _quarantine_file(context: LedgerContext, path: str, error: InvalidInputError) -> None:
    new_path = os.path.join(context.home.create_directory("unreadable"), os.path.basename(path))
    os.replace(path, new_path)
    get_logger(__name__).warning(f"A spool file is invalid, and was moved to {new_path}: {error}")
