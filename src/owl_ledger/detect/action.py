"""An action is one operation of a call: a tool invocation, a shell command, or an HTTP request."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Final, Literal, NamedTuple

from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.shell.command import Command
from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.payment import IntentType, Payment


class DetectedAction(NamedTuple):
    action: Action
    detection: Detection | None

    @property
    def has_expected_payments(self) -> bool:
        """Whether the call itself predicts a payment or a grant."""
        return self.detection is not None and bool(self.detection.expected)

    @property
    def has_rule(self) -> bool:
        return self.detection is not None and self.detection.rule != HEURISTIC_RULE_ID


HEURISTIC_RULE_ID: Final = "general"


class Action(NamedTuple):
    form: Literal["tool", "command", "request"]
    name: str  # A tool without its server, a program without its directory, or a request's method and path.
    fields: JsonObject  # Arguments, flags or body, with keys in snake case.
    origin: str = ""  # The MCP server, the program's path, or the request's host.
    words: tuple[str, ...] = ()  # A command's arguments as typed.
    operands: tuple[str, ...] = ()  # Arguments that are neither flags nor flag values.
    headers: Mapping[str, str] = MappingProxyType({})  # Names in snake case.
    env: Mapping[str, str] = MappingProxyType({})
    url: str | None = None
    unparsed_bodies: tuple[str, ...] = ()  # Request bodies that yield no fields: `@order.json`, XML.
    has_server_prefix: bool = False  # In `mcp_SERVER_TOOL`, `name` may start with part of the server name.
    needs_success: bool = False  # It follows `&&`.
    repeat_count: int | None = 1  # An upper bound from enclosing loops; None if the call does not determine it.
    max_attempts: int = 1  # A client's own retries may each pay, and leave one output.
    is_output_hidden: bool = False  # Its standard output is redirected, filtered or captured.
    has_other_steps: bool = False  # Another command of the line may have printed an error or a status.
    command: Command | None = None
    tool_info: Json = None  # The tool's own description, input schema and annotations.

    def encode_input(self) -> str:
        """Return the text in which to look for a value that a result only echoes."""
        return encode_json([self.fields, self.operands, self.name])


class Detection(NamedTuple):
    """The classification of an action by a protocol, a rule or the heuristics, and the parser of its output."""

    rule: str
    reason: str
    # None: only the output can show a payment. "lookup": the output reports earlier payments.
    intent_type: IntentType | Literal["lookup"] | None
    expected: tuple[Payment, ...]
    parse_output: Callable[[Output], list[Payment]]
    signed_terms: str = ""  # The amount and payee of a signed payment, which redaction removes from the arguments.
    last_line: str | None = None  # A regex for the last output line, to split the output of several commands.
    is_inferred: bool = False  # The heuristics produced `expected`, so a test chain in it may be an ignored flag.
    needs_evidence: bool = False  # The call looks like a dry run: it is guarded, but recorded only with evidence.

    @property
    def is_guarded(self) -> bool:
        return self.intent_type is not None and bool(self.expected)


def mark_unverified(payments: list[Payment]) -> list[Payment]:
    """Mark payments found by heuristics or a pattern for the owner's review."""
    return [
        payment._replace(status="unverified") if payment.status in ("confirmed", "pending") else payment
        for payment in payments
    ]


def ignore_output(_output: Output) -> list[Payment]:
    return []
