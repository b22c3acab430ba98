"""LedgerClient: analyze and redact a call in the agent's process, then delegate to a backend."""

import os
from collections.abc import Callable
from typing import Final, Self

from owl_ledger.client.backend import Backend, LocalBackend
from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.shell import get_command_line
from owl_ledger.ledger import tool_calls
from owl_ledger.ledger.activity import MAX_REQUEST_LENGTH
from owl_ledger.ledger.context import HomeSource, LedgerContext
from owl_ledger.ledger.events import DEFAULT_SESSION, build_admission_request, build_call_report, normalize_call
from owl_ledger.log import get_logger
from owl_ledger.model.call import Call, Decision, Result
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.payment import CallAnalysis, Pattern
from owl_ledger.model.record import PaymentRecord
from owl_ledger.model.redact import redact_text_prefix
from owl_ledger.protection import find_restricted_action
lazy from owl_ledger.client.declaration import build_unpriced_intent, parse_declaration
lazy from owl_ledger.client.remote_backend import RemoteBackend

_CHILD_RUN_COMMANDS: Final = ("owl run ", "owl-ledger run ", "ows sign ", "ows pay ")


class LedgerClient:
    """The interface of every host adapter. Threads may share one."""

    def __init__(
        self, home: HomeSource = None, *, clock: Callable[[], float] | None = None, backend: Backend | None = None
    ) -> None:
        if backend is None:
            context = LedgerContext(home, clock=clock)
            backend = RemoteBackend(context) if context.server_url else LocalBackend(context)
        self.backend, self.context = backend, backend.context
        self._patterns: tuple[Pattern, ...] = ()
        self._has_fetched_patterns = False
        self._run_id = os.environ.get("OWL_RUN_ID", "")
        pairs = (pair.partition("=") for pair in os.environ.get("OWL_TAGS", "").split(","))
        self._tags = {key.strip(): value.strip() for key, _, value in pairs if key.strip()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def analyze_call(self, call: Call) -> tuple[Call, CallAnalysis]:
        """Return the normalized call and its analysis. Pass both to `before` and `after` to analyze only once."""
        call, self._patterns = normalize_call(self._apply_environment(call)), self.backend.load_patterns()
        if call.pays is None:
            return call, analyze_call(call, self._patterns)
        declared = parse_declaration(call)
        analysis = analyze_call(call, self._patterns, declared)
        intent = build_unpriced_intent(call, analysis.intent) if call.pays is True else declared
        return call, analysis if intent is analysis.intent else analysis._replace(intent=intent)

    def _apply_environment(self, call: Call) -> Call:
        if self.context.token_name:  # A server's environment does not describe its callers.
            return call
        if not call.proxy_run and (run_id := self._run_id or _find_child_run(call)):
            call = call._replace(proxy_run=run_id)
        if self._tags:
            call = call._replace(tags=self._tags | (call.tags if isinstance(call.tags, dict) else {}))
        return call

    def preview_call(self, call: Call, analysis: CallAnalysis) -> Decision:
        """Return the decision that `before` would give, without a reservation."""
        return tool_calls.preview_call(self.context, build_admission_request(call, analysis, None))

    def before(self, call: Call, analysis: CallAnalysis | None = None) -> Decision:
        """Check `call`. If it may pay and the verdict is not "deny", its reservation is on disk."""
        if analysis is None:
            call, analysis = self.analyze_call(call)
        request = build_admission_request(call, analysis, find_restricted_action(call, self.context.home.path))
        decision = self.backend.admit_call(request)
        if decision is None:
            self._has_fetched_patterns = True
            return self.before(call)
        if decision.host_call:
            return decision._replace(host_call=decision.host_call._replace(args=call.args))
        return decision

    def after(self, call: Call, result: Result, analysis: CallAnalysis | None = None) -> list[PaymentRecord]:
        """Log `call`, and return the payment records that it added."""
        # `before` may have fetched a pattern that `analysis` lacks.
        if analysis is None or (self._has_fetched_patterns and analysis.intent is None):
            try:
                call, analysis = self.analyze_call(call)
            except InvalidInputError:  # The call has run, so an invalid declaration must not lose its record.
                call, analysis = self.analyze_call(call._replace(pays=True))
        report = build_call_report(call, result, analysis, self._patterns)
        if self.context.request_id and report.result.ran:  # A retried request is recorded once.
            report = report._replace(delivery_id=self.context.request_id)
        records = self.backend.record_result(report)
        if records is None:
            self._has_fetched_patterns = True
            return self.after(call, result)
        return records

    def prompt(self, session: str, text: str) -> None:
        """Start a turn. `text` is the user's request, which the following payments record."""
        self.backend.start_turn(session or DEFAULT_SESSION, redact_text_prefix(text, MAX_REQUEST_LENGTH))

    def end_turn(self) -> None:
        """Sign the entries that the turn logged."""
        self.backend.end_turn()

    def find_call(self, session: str, call_id: str) -> Call | None:
        """Return a call that was reported as running, so that its later output can be passed to `after`."""
        try:
            return self.backend.find_call(session or DEFAULT_SESSION, call_id)
        except LedgerError as error:
            get_logger(__name__).warning(str(error))
            return None

    def close(self, *, sign: bool = True) -> None:
        self.backend.close(sign=sign)


def _find_child_run(call: Call) -> str:
    """Return "*" for a shell command that starts `owl run`, whose id is not known yet, or an OWS wallet."""
    command_line = get_command_line(call) or ""
    for command in _CHILD_RUN_COMMANDS if command_line else ():
        if command in command_line and not all(text[-1:].isalnum() for text in command_line.split(command)[:-1]):
            return "*"
    return ""
