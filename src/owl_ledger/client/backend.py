"""The Backend protocol, its local implementation, and the decision when the ledger is unavailable."""

import os
from contextlib import suppress
from typing import Final, Protocol

from owl_ledger.ledger import tool_calls
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.events import AdmissionRequest, CallReport
from owl_ledger.ledger.maintenance import flush_spool, notify_worker, run_maintenance
from owl_ledger.ledger.spool_reserve import allocate_reserve, get_lost_marker_path
from owl_ledger.log import get_logger
from owl_ledger.model.call import ALLOW, Call, Decision
from owl_ledger.model.errors import LedgerError, UnavailableError
from owl_ledger.model.payment import Pattern
from owl_ledger.model.record import PaymentRecord
from owl_ledger.store.files import write_atomically
lazy from owl_ledger.ledger.spool import spool_report, spool_turn

SPOOL_BACKLOG_MESSAGE: Final = "Earlier results are still being recorded; try again in a moment."


class Backend(Protocol):
    """Where a LedgerClient sends analyzed and redacted calls."""

    context: LedgerContext

    def load_patterns(self) -> tuple[Pattern, ...]: ...

    def admit_call(self, request: AdmissionRequest) -> Decision | None:
        """Return None if the patterns have changed and the call must be analyzed again."""

    def record_result(self, report: CallReport) -> list[PaymentRecord] | None:
        """Return the records added, or None if the call must be analyzed again."""

    def start_turn(self, session: str, user_request: str) -> None: ...

    def end_turn(self) -> None: ...

    def find_call(self, session: str, call_id: str) -> Call | None: ...

    def close(self, *, sign: bool) -> None: ...


class LocalBackend(Backend):
    """Writes to the database directly, and spools what cannot be written."""

    def __init__(self, context: LedgerContext) -> None:
        self.context = context
        self._pattern_set = tool_calls.PatternSet()

    def load_patterns(self) -> tuple[Pattern, ...]:
        try:
            changed = tool_calls.get_changed_patterns(self.context, self._pattern_set.version)
        except LedgerError:
            changed = None
        self._pattern_set = changed or self._pattern_set
        return self._pattern_set.patterns

    def admit_call(self, request: AdmissionRequest) -> Decision:
        may_pay = can_pay(self.context, request)
        try:
            if may_pay:
                require_complete_history(self.context, request)
            decision = tool_calls.admit_call(self.context, request)
        except Exception as error:
            return decide_offline(request, error, may_pay=may_pay)
        if decision.id:
            notify_worker(self.context)
        return decision

    def record_result(self, report: CallReport) -> list[PaymentRecord]:
        mark_paying_script(self.context, report)
        try:
            records = tool_calls.record_result(self.context, report)
        except LedgerError as error:
            spool_report(self.context, report, error)
            return []
        if records:
            notify_worker(self.context)
        return records

    def start_turn(self, session: str, user_request: str) -> None:
        try:
            run_maintenance(self.context, in_hook=True)
            require_empty_spool(self.context)  # Otherwise a spooled prompt would later replace this one.
            tool_calls.start_turn(self.context, session, user_request)
        except LedgerError as error:
            spool_turn(self.context, session, user_request, error)

    def end_turn(self) -> None:
        try:
            flush_spool(self.context)
            tool_calls.sign_checkpoint(self.context)
        except LedgerError as error:
            get_logger(__name__).warning(str(error))

    def find_call(self, session: str, call_id: str) -> Call | None:
        return tool_calls.find_background_call(self.context, session, call_id)

    def close(self, *, sign: bool) -> None:
        self.context.close(sign=sign)


def can_pay(context: LedgerContext, request: AdmissionRequest) -> bool:
    """Return whether the call may pay, as far as is known without reading the ledger."""
    if request.intent is not None and request.intent.intent_type != "watch":
        return True
    return os.access(f"{context.home.paid_scripts}/{request.fingerprint}", os.F_OK)


def mark_paying_script(context: LedgerContext, report: CallReport) -> None:
    """Create the marker file that `can_pay` reads, for a call that only its result shows to pay."""
    if report.analysis.payments and not report.intent:
        with suppress(OSError, LedgerError):
            directory = context.home.create_directory(context.home.paid_scripts)
            write_atomically(os.path.join(directory, report.fingerprint), b"")


def require_empty_spool(context: LedgerContext) -> None:
    """The guard cannot check a payment while earlier results are still in the spool."""
    if not flush_spool(context):
        raise UnavailableError(SPOOL_BACKLOG_MESSAGE)


def require_complete_history(context: LedgerContext, request: AdmissionRequest) -> None:
    """Raise if an earlier result that may make `request` a duplicate is not in the ledger."""
    if os.access(context.home.spool, os.F_OK):
        with context.lock:
            context.is_payment_waiting = True
            try:
                require_empty_spool(context)
            finally:
                context.is_payment_waiting = False
    if os.access(path := get_lost_marker_path(context.home, request.fingerprint), os.F_OK):
        raise UnavailableError(
            f"This call paid earlier, and that result was lost. The owner must log that payment, then delete {path}."
        )
    allocate_reserve(context.home)


def decide_offline(request: AdmissionRequest, error: Exception, *, may_pay: bool) -> Decision:
    """Decide after any exception, including our own bugs: a host may run a call whose hook crashed."""
    if not isinstance(error, LedgerError):
        get_logger(__name__).error("Admission failed.", exc_info=error)
    if request.restricted_action:
        return Decision("deny", tool_calls.format_owner_only_reason(request.restricted_action))
    return tool_calls.build_error_denial(error) if may_pay else ALLOW
