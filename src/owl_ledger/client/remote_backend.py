"""RemoteBackend: two round trips per call, one retry, and a circuit breaker for a server that times out.

The home's `server/` has `patterns.json`, a cache, and `silent`, whose modification time is the last timeout.
Deleting either loses no record.
"""

import os
import time
from contextlib import suppress
from typing import Final

from owl_ledger.client.backend import (
    SPOOL_BACKLOG_MESSAGE,
    Backend,
    can_pay,
    decide_offline,
    mark_paying_script,
    require_complete_history,
)
from owl_ledger.ledger import spool
from owl_ledger.ledger.activity import MAX_ARGUMENT_BYTES, truncate_arguments
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.events import AdmissionRequest, CallReport
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.spool_reserve import allocate_reserve
from owl_ledger.ledger.tool_calls import PatternSet
from owl_ledger.log import get_logger
from owl_ledger.model.call import ALLOW, Call, Decision
from owl_ledger.model.errors import LedgerError, UnavailableError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, encode_json
from owl_ledger.model.payment import Pattern
from owl_ledger.model.record import PaymentRecord
from owl_ledger.rpc.client import HOOK_TIMEOUT_SECONDS, use_hook_timeout
from owl_ledger.rpc.codec import PATTERNS_VERSION_HEADER, REQUEST_ID_HEADER, decode_value
from owl_ledger.rpc.errors import StalePatternsError, TransportError
from owl_ledger.store.files import write_atomically

# Hosts give a hook about ten seconds. A payment gets two attempts of this length, after the spool is flushed.
PAYMENT_TIMEOUT_SECONDS: Final = 2.5
CIRCUIT_OPEN_SECONDS: Final = 15
_SPOOL_TIMEOUT_SECONDS: Final = 0.2  # The time that an ordinary call spends on a backlog.
_STATE_DIRECTORY: Final = "server"
_ENCODED_ALLOW: Final = list(ALLOW)


def _truncate_call(call: Call) -> Call:
    is_small = len(encode_json(call.args)) <= MAX_ARGUMENT_BYTES // 4  # A character takes up to four bytes.
    return call if is_small else call._replace(args=truncate_arguments(call.args))


class RemoteBackend(Backend):
    def __init__(self, context: LedgerContext) -> None:
        self.context = context
        self._circuit_path = context.home.get_path(_STATE_DIRECTORY, "silent")
        self._patterns_path = context.home.get_path(_STATE_DIRECTORY, "patterns.json")
        self._pattern_set = self._load_cached_patterns()  # The server rejects a request that names a stale version.
        allocate_reserve(context.home)

    def _load_cached_patterns(self) -> PatternSet:
        with suppress(OSError, LedgerError, TypeError, ValueError), open(self._patterns_path, "rb") as file:
            server_url, version, patterns = decode_call_json(file.read())
            if server_url == self.context.server_url:
                return PatternSet(version, tuple(Pattern(*fields) for fields in patterns))
        return PatternSet()

    def load_patterns(self) -> tuple[Pattern, ...]:
        return self._pattern_set.patterns

    def admit_call(self, request: AdmissionRequest) -> Decision | None:
        request = request._replace(call=_truncate_call(request.call))
        request_id = self.context.request_id or os.urandom(16).hex()
        may_pay = can_pay(self.context, request)
        try:
            if may_pay:
                require_complete_history(self.context, request)
            headers = {REQUEST_ID_HEADER: request_id}
            response = self._send_with_pattern_version("admit", {"attempt": request}, headers, is_payment=may_pay)
            decision: Decision = ALLOW if response == _ENCODED_ALLOW else decode_value(Decision, response)
            self.context.has_written |= may_pay or decision.verdict != "allow"
        except StalePatternsError:
            return None
        except Exception as error:
            decision = decide_offline(request, error, may_pay=may_pay)
        if decision.verdict == "deny" and decision.id is None:  # The server may have reserved it before the failure.
            denial = spool.SpooledDenial(request, request_id, decision.reason, self.context.get_timestamp())
            with suppress(OSError, LedgerError):
                spool.spool_event(self.context, spool.SpooledEvent(denial=denial))
        return decision

    def record_result(self, report: CallReport) -> list[PaymentRecord] | None:
        report = spool.assign_delivery_id(report._replace(call=_truncate_call(report.call)), os.urandom(16).hex())
        is_payment = bool(report.intent or report.analysis.payments)
        mark_paying_script(self.context, report)
        self.context.has_written = True
        try:
            self._send_backlog(is_payment=is_payment)
            return list(self._send_with_pattern_version("record", {"report": report}, {}, is_payment=is_payment))
        except StalePatternsError:
            return None
        except LedgerError as error:
            spool.spool_report(self.context, report, error)
            return []

    def start_turn(self, session: str, user_request: str) -> None:
        try:
            self._send_backlog(is_payment=False)
            self._send_request("start_turn", {"session": session, "request": user_request})
        except LedgerError as error:
            spool.spool_turn(self.context, session, user_request, error)
            return
        self.context.has_written = True
        with use_hook_timeout():
            run_maintenance(self.context, in_hook=True)

    def end_turn(self) -> None:
        self.context.has_written = False
        try:
            self._require_closed_circuit()
            self._deliver_spool(HOOK_TIMEOUT_SECONDS)
            self._send_request("sign_now", {})
        except LedgerError as error:
            get_logger(__name__).warning(str(error))

    def find_call(self, session: str, call_id: str) -> Call | None:
        call: Call | None = spool.find_spooled_call(self.context, session, call_id) or decode_value(
            Call, self._send_request("background_call", {"session": session, "call_id": call_id})
        )
        return call

    def close(self, *, sign: bool) -> None:
        if sign and self.context.has_written:
            self.end_turn()
        self.context.close()

    def _send_backlog(self, *, is_payment: bool) -> None:
        """Deliver spooled events first, because a later event may depend on them."""
        if os.access(self.context.home.spool, os.F_OK):
            if not is_payment:
                self._require_closed_circuit()
            if not self._deliver_spool(HOOK_TIMEOUT_SECONDS if is_payment else _SPOOL_TIMEOUT_SECONDS):
                raise UnavailableError(SPOOL_BACKLOG_MESSAGE)

    def _deliver_spool(self, timeout_seconds: float) -> bool:
        try:
            return spool.deliver_events(self.context, timeout_seconds)
        except TransportError as error:
            self._open_circuit(error)
            raise

    def _send_with_pattern_version(
        self, name: str, arguments: JsonObject, headers: dict[str, str], *, is_payment: bool
    ) -> Json:
        """Send an analyzed call. On StalePatternsError, fetch the current patterns and re-raise."""
        headers = headers | {PATTERNS_VERSION_HEADER: str(self._pattern_set.version)}
        try:
            return self._send_request(name, arguments, headers, is_payment=is_payment)
        except StalePatternsError:
            response = self._send_request("changed_patterns", {"known_version": -1}, is_payment=True)
            self._pattern_set = decode_value(PatternSet, response)
            self._write_state_file(self._patterns_path, encode_json([self.context.server_url, *self._pattern_set]))
            raise

    def _send_request(
        self, name: str, arguments: JsonObject, headers: dict[str, str] | None = None, *, is_payment: bool = False
    ) -> Json:
        """Send an idempotent request, with one retry. A payment ignores the circuit breaker."""
        if not is_payment:
            self._require_closed_circuit()
        rpc_client = self.context.rpc_client
        timeout_seconds = PAYMENT_TIMEOUT_SECONDS if is_payment else HOOK_TIMEOUT_SECONDS
        try:
            try:
                result = rpc_client.send_request(name, arguments, timeout_seconds, headers)
            except TransportError as error:
                if error.timed_out and not is_payment:
                    raise
                result = rpc_client.send_request(name, arguments, timeout_seconds, headers)
        except TransportError as error:
            self._open_circuit(error)
            raise
        self.context.save_server_url()
        if is_payment and os.access(self._circuit_path, os.F_OK):
            with suppress(OSError):
                os.unlink(self._circuit_path)
        return result

    def _open_circuit(self, error: TransportError) -> None:
        if error.timed_out:  # A refused connection fails immediately, so it is retried on every call.
            self._write_state_file(self._circuit_path, self.context.rpc_client.origin)

    def _require_closed_circuit(self) -> None:
        if not os.access(self._circuit_path, os.F_OK):
            return
        try:
            with open(self._circuit_path, "rb") as file:
                opened_at, origin = os.fstat(file.fileno()).st_mtime, file.read().decode(errors="replace")
        except OSError:
            return
        if abs(time.time() - opened_at) < CIRCUIT_OPEN_SECONDS and origin == self.context.rpc_client.origin:
            raise TransportError(f"A request to {origin} timed out in the last {CIRCUIT_OPEN_SECONDS} seconds.")

    def _write_state_file(self, path: str, text: str) -> None:
        with suppress(OSError, LedgerError):  # A read-only home only costs extra round trips.
            self.context.home.create_directory(_STATE_DIRECTORY)
            write_atomically(path, text.encode())
