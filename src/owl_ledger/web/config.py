"""The interface between the pages and their server: the local dashboard process or `owl serve`."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import Role

_ROLE_RANKS: Final[dict[Role, int]] = {"agent": 0, "viewer": 1, "owner": 2}


class Principal(NamedTuple):
    name: str
    role: Role  # An agent reads payments, a viewer also reads activity, and an owner also writes.
    cookie_token: str = ""  # Stored in the cookie in place of an expiring token.

    def has_role(self, role: Role) -> bool:
        return _ROLE_RANKS[self.role] >= _ROLE_RANKS[role]


class DashboardConfig(NamedTuple):
    identify_token: Callable[[str], Principal | None]  # Called on every request.
    open_ledger: Callable[[Principal], AbstractContextManager[LedgerContext]]
    allowed_hosts: Collection[str] | None  # Lowercase, without ports. None allows any Host header.
    sign_in_command: str  # The command that issues an owner token.
