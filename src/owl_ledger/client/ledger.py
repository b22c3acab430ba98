"""Ledger: the public Python interface."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self, overload

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.model.call import Call, Decision, Result
from owl_ledger.model.record import PaymentRecord
lazy from owl_ledger.client.declaration import Declaration
lazy from owl_ledger.client.decorator import wrap_function


class Ledger:
    """The guard and the ledger at `$OWL_SERVER`, or else in `home` or `$OWL_HOME`. Threads may share one."""

    def __init__(self, home: str | os.PathLike[str] | None = None, *, clock: Callable[[], float] | None = None) -> None:
        self._client = LedgerClient(home, clock=clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def before(self, call: Call) -> Decision:
        """Check `call`. If it may pay and the verdict is not "deny", its reservation is on disk."""
        return self._client.before(call)

    def after(self, call: Call, result: Result) -> list[PaymentRecord]:
        """Log `call`, and return the payment records that it added."""
        return self._client.after(call, result)

    def prompt(self, session: str, text: str) -> None:
        """Start a turn. `text` is the user's request, which the following payments record."""
        self._client.prompt(session, text)

    def close(self) -> None:
        """Sign and sync all entries."""
        self._client.close()

    @overload
    def guard[F: Callable[..., Any]](self, function: F, /) -> F: ...

    @overload
    def guard[F: Callable[..., Any]](
        self,
        /,
        *,
        session: str | Callable[[], str] = "",
        name: str = "",
        agent: str = "",
        skill: str = "",
        pays: Declaration | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Callable[[F], F]: ...

    def guard(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        session: str | Callable[[], str] = "",
        name: str = "",
        agent: str = "",
        skill: str = "",
        pays: Declaration | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Callable[..., Any]:
        """Guard and log a function, sync or async. A denial raises PaymentBlocked, and the function does not run.

        `session` may be a function that returns the current session. By default the process is the session.
        `pays` is True, or a function from the tool's arguments to an ExpectedPayment, or to None if nothing is paid.
        """

        def decorate_tool(tool: Callable[..., Any]) -> Callable[..., Any]:
            tool_name = name or getattr(tool, "__name__", type(tool).__name__)
            template = Call(tool_name, None, agent=agent, skill=skill, tags=dict(tags) if tags else None)
            return wrap_function(self._client, tool, template, session, pays)

        return decorate_tool if function is None else decorate_tool(function)


def get_client(ledger: Ledger) -> LedgerClient:
    return ledger._client
