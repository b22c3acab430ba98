"""The server's pool of open ledgers. Each acts for one token at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from owl_ledger.client.backend import LocalBackend
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger import tool_calls
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.events import AdmissionRequest, CallReport
from owl_ledger.ledger.operation import Role
from owl_ledger.model.call import Call, Decision
from owl_ledger.model.payment import Pattern
from owl_ledger.model.record import PaymentRecord
from owl_ledger.server.monitoring import DecisionEvent, describe_decision
from owl_ledger.server.validation import MAX_TEXT_CHARACTERS, sanitize_call
from owl_ledger.store.home import Home
from owl_ledger.store.signing import CheckpointSigner

_MAX_IDLE_CONNECTIONS: Final = 10


class ServerBackend(LocalBackend):
    """Raises where LocalBackend would spool or decide offline, so that the HTTP client can retry."""

    last_decision: DecisionEvent | None = None

    def load_patterns(self) -> tuple[Pattern, ...]:
        changed = tool_calls.get_changed_patterns(self.context, self._pattern_set.version)
        self._pattern_set = changed or self._pattern_set
        return self._pattern_set.patterns

    def admit_call(self, request: AdmissionRequest) -> Decision:
        return self.admit_validated_call(request._replace(call=self._sanitize_call(request.call)))

    def admit_validated_call(self, request: AdmissionRequest) -> Decision:
        decision = tool_calls.admit_call(self.context, request)
        self.last_decision = describe_decision(self.context, request.call, decision)
        return decision

    def record_result(self, report: CallReport) -> list[PaymentRecord]:
        return tool_calls.record_result(self.context, report._replace(call=self._sanitize_call(report.call)))

    def start_turn(self, session: str, user_request: str) -> None:
        tool_calls.start_turn(self.context, session[:MAX_TEXT_CHARACTERS], user_request)

    def end_turn(self) -> None:
        tool_calls.sign_checkpoint(self.context)

    def _sanitize_call(self, call: Call) -> Call:
        return sanitize_call(call, self.context.token_name)


def set_caller(context: LedgerContext, token_name: str, role: Role) -> None:
    context.token_name, context.visible_token = token_name, token_name if role == "agent" else None
    context.request_id, context.on_write_begin = "", None


def check_health(client: LedgerClient) -> None:
    """Raise unless the database responds and this server has its signing key."""
    client.context.db.get_schema_version()
    client.context.store.begin_transaction(client.context.get_unix_time)  # Takes no lock until it is entered.


class LedgerPool:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._signer = CheckpointSigner(home)
        self._idle_clients: list[LedgerClient] = []

    def create_client(self) -> LedgerClient:
        return LedgerClient(backend=ServerBackend(LedgerContext(self.home, signer=self._signer)))

    @contextmanager
    def acquire_client(self) -> Iterator[LedgerClient]:
        try:
            client = self._idle_clients.pop()
        except IndexError:
            client = self.create_client()
        try:
            yield client
        finally:
            set_caller(client.context, "", "owner")
            if len(self._idle_clients) < _MAX_IDLE_CONNECTIONS:
                self._idle_clients.append(client)
            else:
                client.close(sign=False)

    @contextmanager
    def acquire_context(self, token_name: str = "", role: Role = "owner") -> Iterator[LedgerContext]:
        with self.acquire_client() as client:
            set_caller(client.context, token_name, role)
            yield client.context

    def close(self) -> None:
        while self._idle_clients:
            self._idle_clients.pop().close()
