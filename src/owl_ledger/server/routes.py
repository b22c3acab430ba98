"""Authorize and dispatch requests under /v1. These functions run in worker threads."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple, cast

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.hosts.stream import handle_event
from owl_ledger.ledger.operation import ALLOWED_ROLES, Role
from owl_ledger.ledger.tokens import ApiToken, authenticate_token
from owl_ledger.ledger.tool_calls import get_changed_patterns
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, encode_json
from owl_ledger.rpc.codec import OPERATIONS_PATH, encode_value
from owl_ledger.rpc.errors import ForbiddenError, StalePatternsError, UnauthorizedError
from owl_ledger.server.batch import BatchTransaction
from owl_ledger.server.ledger_pool import ServerBackend, set_caller
from owl_ledger.server.monitoring import SPOOLED_EVENTS, DecisionEvent, render_metrics
from owl_ledger.server.registry import load_operations
from owl_ledger.server.validation import parse_arguments, parse_json_object

EVENTS: Final = ("before", "after", "prompt", "end_turn")
MAX_REQUEST_ID_CHARACTERS: Final = 200
UNAUTHORIZED_MESSAGE: Final = (
    "The server refused the token: it is missing, invalid, revoked or expired, or belongs to another ledger."
)


class ApiRoute(NamedTuple):
    roles: tuple[Role, ...]
    handler: Callable[[LedgerClient, bytes], JsonObject]
    is_on_call_path: bool


class ApiRequest(NamedTuple):
    secret: str
    request_id: str
    patterns_version: str
    body: bytes = b""


def build_routes() -> dict[str, ApiRoute]:
    routes = {f"/v1/{name}": ApiRoute(ALLOWED_ROLES["reporter"], partial(_handle_event, name), True) for name in EVENTS}
    for name, (function, roles, is_on_call_path) in load_operations().items():
        routes[OPERATIONS_PATH + name] = ApiRoute(roles, partial(_handle_operation, name, function), is_on_call_path)
    return routes


def _handle_event(name: str, client: LedgerClient, body: bytes) -> JsonObject:
    return handle_event(client, parse_json_object(body) | {"event": name})


def _handle_operation(name: str, function: Callable[..., Any], client: LedgerClient, body: bytes) -> JsonObject:
    arguments = parse_arguments(name, function, body, client.context.token_name)
    if name == "admit":  # Through the backend, which describes the decision for the metrics.
        return {"result": encode_value(cast("ServerBackend", client.backend).admit_validated_call(*arguments.values()))}
    result = function(client.context, **arguments)
    if name == "record_waiting":
        SPOOLED_EVENTS.inc(len(arguments["events"]))
    return {"result": encode_value(result)}


def authorize_request(roles: tuple[Role, ...], request: ApiRequest, client: LedgerClient) -> None:
    _authorize_token(roles, _authenticate_request(request, client), client)


def _authenticate_request(request: ApiRequest, client: LedgerClient) -> ApiToken:
    token = authenticate_token(client.context, request.secret)
    if token is None:
        raise UnauthorizedError(UNAUTHORIZED_MESSAGE)
    return token


def _authorize_token(roles: tuple[Role, ...], token: ApiToken, client: LedgerClient) -> None:
    if token.role not in roles:
        required = " or ".join(roles)
        raise ForbiddenError(f"The token {token.name} has the role {token.role}, and this needs the role {required}.")
    set_caller(client.context, token.name, token.role)


def handle_metrics(request: ApiRequest, client: LedgerClient) -> bytes:
    authorize_request(ALLOWED_ROLES["viewer"], request, client)
    return render_metrics(client.context)


def _has_stale_patterns(request: ApiRequest, client: LedgerClient) -> bool:
    is_number = request.patterns_version.isdecimal() and len(request.patterns_version) < 20
    return not is_number or get_changed_patterns(client.context, int(request.patterns_version)) is not None


def handle_request(route: ApiRoute, request: ApiRequest, client: LedgerClient) -> tuple[bytes, DecisionEvent | None]:
    """Return the response body, and a decision to report once it is committed."""
    batch = cast("BatchTransaction | None", client.context.batch_transaction)
    verified_headers = batch.verified_headers if batch else {}
    headers = (request.secret, request.patterns_version)
    token = verified_headers.get(headers) or _authenticate_request(request, client)
    _authorize_token(route.roles, token, client)
    if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
        raise InvalidInputError(f"Idempotency-Key is longer than the limit of {MAX_REQUEST_ID_CHARACTERS} characters.")
    if headers not in verified_headers and request.patterns_version and _has_stale_patterns(request, client):
        raise StalePatternsError("The ledger's patterns have changed since this call was analyzed.")
    verified_headers[headers] = token
    client.context.request_id = request.request_id
    backend = cast("ServerBackend", client.backend)
    backend.last_decision = None
    return encode_json(route.handler(client, request.body)).encode(), backend.last_decision
