"""A tool call as a host reports it, and the guard's decision. Field order is the wire format: only append."""

from typing import Any, Literal, NamedTuple

from owl_ledger.model.json_codec import Json

Verdict = Literal["allow", "deny", "ask"]
ViolationCode = Literal[
    "duplicate",
    "running",
    "unknown",
    "running_elsewhere",
    "unknown_elsewhere",
    "similar",
    "same_reference",
    "replay",
    "budget",
    "uncovered",
    "unpriced",
    "large",
    "new_payee",
    "unlisted_payee",
    "refused_payee",
    "rate",
    "frozen",
    "rejected",
    "similar_rejected",
    "owner_only",
    "ledger",
]


class ExpectedPayment(NamedTuple):
    """A payment that a tool is about to make, as the owner's code declares it."""

    amount: Any = None  # Major units: a Decimal, an integer or a numeric string. None if unknown.
    currency: str | None = None
    payee: str | None = None
    reference: str | int | None = None  # An invoice or order number.


class Call(NamedTuple):
    tool: str
    args: Json  # Usually an object; a shell call has {"command": "..."}.
    session: str = ""
    call_id: str = ""  # Correlates `after` with `before`. Without it, they match by session, tool and arguments.
    agent: str = ""  # The agent's name, or provider/model where the host has no name for it.
    skill: str = ""
    can_ask: bool = False  # The host shows an "ask" verdict to the user.
    is_proxied: bool = False  # Seen by a proxy below a host, whose own hook may report the same call.
    is_session_implicit: bool = False  # No caller named the session: it is a process or a framework's run id.
    proxy_run: str = ""  # The id of the `owl run` whose proxy carries this call's traffic.
    is_http: bool = False  # An HTTP request that the `owl run` proxy intercepted.
    tags: dict[str, str] | None = None
    # The client analyzes these two fields and clears them, so they are never stored or sent.
    pays: Any = None  # The declaration: True, False, or one or more ExpectedPayment. None leaves it to detection.
    tool_info: Json = None  # {"description", "inputSchema", "annotations"}, as the tool describes itself.


class Result(NamedTuple):
    value: Json = None  # Text, an object, MCP content blocks, or None.
    is_error: bool = False  # The host's flag, which does not prove that no money moved.
    duration_ms: int | None = None
    ran: bool = True  # False if the host never started the call.
    running: bool = False  # The call continues in the background, and `value` is its partial output.


class Decision(NamedTuple):
    verdict: Verdict  # Never "ask" unless the call has `can_ask`.
    reason: str = ""
    id: str | None = None  # The argument of `owl approve` and `owl resolve`.
    host_call: Call | None = None  # For a proxied call that a hook already reserved: the call to pass to `after`.


ALLOW = Decision("allow")
