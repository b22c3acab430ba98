"""One call from admission to result, for code that wraps the call itself."""

import os
import time
from collections.abc import Callable
from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import PaymentBlocked
from owl_ledger.model.payment import CallAnalysis

type SessionSource = str | Callable[[], str]

PROCESS_SESSION: Final = f"python-{os.urandom(6).hex()}"

# A framework raises these to suspend a run. Their text is the tool's question, and says nothing about a payment.
_SUSPENSION_TYPES: Final = frozenset(("GraphBubbleUp", "ApprovalRequired", "CallDeferred", "SkipToolExecution"))


def assign_session(call: Call, source: SessionSource) -> Call:
    """Set the session to `source`, else to the call's own, else to this process."""
    if session := source() if callable(source) else source:
        return call._replace(session=str(session), is_session_implicit=False)
    return call if call.session else call._replace(session=PROCESS_SESSION, is_session_implicit=True)


class GuardedCall:
    """The constructor checks and reserves the call, or raises PaymentBlocked."""

    def __init__(self, client: LedgerClient, call: Call, analysis: CallAnalysis | None = None) -> None:
        self._client = client
        self._call, self._analysis = (call, analysis) if analysis else client.analyze_call(call)
        self.decision = client.before(self._call, self._analysis)
        if self.decision.verdict == "deny":
            raise PaymentBlocked(self.decision.reason, self.decision.id)
        if self.decision.host_call:
            self._call, self._analysis = client.analyze_call(self.decision.host_call)
        self.on_result: Callable[[], None] | None = None
        self._start_time = time.perf_counter()

    def record_result(self, value: object, *, is_error: bool = False) -> None:
        duration_ms = round((time.perf_counter() - self._start_time) * 1000)
        self._client.after(self._call, Result(value, is_error, duration_ms), self._analysis)
        if self.on_result:
            self.on_result()

    def record_unknown_outcome(self) -> None:
        self._client.after(self._call, Result("Error: the call was interrupted.", is_error=True), self._analysis)

    def record_error(self, error: BaseException) -> None:
        if not _SUSPENSION_TYPES.isdisjoint(error_type.__name__ for error_type in type(error).__mro__):
            self.record_unknown_outcome()
            return
        # An SDK error may carry the API's response, which shows whether money moved.
        body = getattr(error, "json_body", None)
        self.record_result(body if isinstance(body, dict) else f"Error: {type(error).__name__}: {error}", is_error=True)

    def cancel_reservation(self, reason: str) -> None:
        """Report that the call never started, which allows a retry."""
        self._client.after(self._call, Result(reason, ran=False), self._analysis)
