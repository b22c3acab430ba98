"""The registry of operations: functions that run on the local ledger or, through RPC, on its server.

An operation's `name` and its parameter names are the wire protocol. NamedTuples are sent by position.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Final, Literal, NamedTuple, cast

from owl_ledger.ledger.context import LedgerContext

Role = Literal["agent", "viewer", "owner"]
type Access = Role | Literal["reporter"]
type OperationFunction[**P, R] = Callable[Concatenate[LedgerContext, P], R]

# An operation open to agents must respect `token_name` and `visible_token`, or return only the rules that bind them.
ALLOWED_ROLES: Final[dict[Access, tuple[Role, ...]]] = {
    "reporter": ("agent", "owner"),  # Writes on behalf of an agent.
    "agent": ("agent", "viewer", "owner"),  # Reads only.
    "viewer": ("viewer", "owner"),
    "owner": ("owner",),
}


class Operation(NamedTuple):
    function: Callable[..., Any]
    roles: tuple[Role, ...]
    is_on_call_path: bool


OPERATIONS: dict[str, Operation] = {}


def operation[**P, R](
    access: Access, *, name: str, is_slow: bool = False, is_on_call_path: bool = False
) -> Callable[[OperationFunction[P, R]], OperationFunction[P, R]]:
    """Register an operation.

    `is_slow` lengthens the client's timeout, for work that may read every entry. `is_on_call_path` selects the
    server's threads for short requests that a tool call waits for.
    """

    def register_function(function: OperationFunction[P, R]) -> OperationFunction[P, R]:
        OPERATIONS[name] = Operation(function, ALLOWED_ROLES[access], is_on_call_path)

        @wraps(function)
        def dispatch_operation(context: LedgerContext, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if not context.server_url:
                with context.lock:
                    return function(context, *args, **kwargs)
            result = context.rpc_client.call_operation(name, function, args, kwargs, is_slow=is_slow)
            if context.home.get_database_identity() is None:  # One command does not rebind a home with a ledger.
                context.save_server_url()
            return cast("R", result)

        return cast("OperationFunction[P, R]", dispatch_operation)

    return register_function
