"""The OpenAPI document, generated from the operations' types."""

import inspect
from importlib.metadata import version
from typing import Annotated, Any, Final, Literal

import msgspec

from owl_ledger.ledger.operation import ALLOWED_ROLES, Role
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.rpc.codec import BODY_TOO_LARGE_MESSAGE, OPERATIONS_PATH, REQUEST_ID_HEADER, get_cached_type_hints
from owl_ledger.server.registry import load_operations
from owl_ledger.server.routes import MAX_REQUEST_ID_CHARACTERS
from owl_ledger.server.validation import build_argument_struct


class _Call(msgspec.Struct, kw_only=True):
    tool: Annotated[str, msgspec.Meta(min_length=1)]
    args: Any = None
    session: str = ""
    call_id: str = ""
    agent: str = ""
    skill: str = ""
    pays: Annotated[Any, msgspec.Meta(description="true, false, or {amount, currency, payee, reference}.")] = None
    tags: dict[str, str] | None = None
    tool_info: Annotated[Any, msgspec.Meta(description="{description, inputSchema, annotations}.")] = None
    implicit_session: bool = False


class Before(_Call, kw_only=True):
    """May this call run? If it may pay and the answer is not "deny", it is reserved."""

    can_ask: bool = False


class After(_Call, kw_only=True):
    """The call has ended. With `ran` false the host never ran it; with `running` more output may follow."""

    result: Any = None
    is_error: bool = False
    duration_ms: int | None = None
    ran: bool = True
    running: bool = False


class Prompt(msgspec.Struct):
    """A turn starts: `text` is the user's request behind the payments that follow."""

    session: str = ""
    text: str = ""


class EndTurn(msgspec.Struct):
    """Sign what the turn logged."""


class Answer(msgspec.Struct):
    """`id` is the argument of `owl approve` and `owl resolve`."""

    decision: Literal["allow", "deny", "ask"]
    reason: str = ""
    id: str | None = None


class Added(msgspec.Struct):
    """The payment records that this call added."""

    payments: list[JsonObject]


class Health(msgspec.Struct):
    status: Literal["ok"]
    version: str


class Error(msgspec.Struct):
    """Programs match `code`, never the message."""

    error: str
    code: str


_EVENTS: Final = {
    "before": (Before, Answer),
    "after": (After, Added),
    "prompt": (Prompt, JsonObject),
    "end_turn": (EndTurn, JsonObject),
}
_ERRORS: Final = {
    "400": "The request can't be used as given.",
    "401": "The token is missing, wrong or revoked.",
    "403": "The token's role may not do this.",
    "404": "What the request names is not there.",
    "409": "The ledger refuses it as things stand.",
    "413": BODY_TOO_LARGE_MESSAGE,
    "429": "The token has passed the limit of requests a second.",
    "503": "The ledger can't be reached or written. Try again.",
}
_REQUEST_ID: Final = {
    "name": REQUEST_ID_HEADER,
    "in": "header",
    "description": "A new value for each event, and the same one when you send it again: it then counts once, "
    "and a `before` gets its first answer.",
    "schema": {"type": "string", "maxLength": MAX_REQUEST_ID_CHARACTERS},
}
_API_DESCRIPTION: Final = (
    "`/v1/before` and `/v1/after` stand on both sides of a tool call. If `before` gives no answer, don't run a call "
    f"that may pay. `{OPERATIONS_PATH}` is what `owl` itself speaks; its tuples are arrays."
)


def _describe_content(schema: Json, text: str) -> JsonObject:
    return {"description": text, "content": {"application/json": {"schema": schema}}}


def _describe_post(
    name: str, text: str, roles: tuple[Role, ...], request_schema: Json, response_schema: Json
) -> JsonObject:
    return {
        "operationId": name,
        "description": f"{text}\n\nRoles: {', '.join(roles)}.".strip(),
        "requestBody": {"required": True, **_describe_content(request_schema, "The arguments.")},
        "responses": {
            "200": _describe_content(response_schema, "Done."),
            **{s: {"$ref": f"#/components/responses/{s}"} for s in _ERRORS},
        },
    }


def build_openapi_document() -> JsonObject:
    types: list[Any] = [Error, Health, *(struct for pair in _EVENTS.values() for struct in pair)]
    for name, (function, *_) in load_operations().items():
        types += [build_argument_struct(name, function), get_cached_type_hints(function)["return"]]
    type_schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = iter(type_schemas)
    error, health = next(schemas), next(schemas)
    responses = {
        "200": _describe_content(health, "The database responds."),
        "503": _describe_content(error, _ERRORS["503"]),
    }
    paths: JsonObject = {"/health": {"get": {"operationId": "health", "security": [], "responses": responses}}}
    for event, (struct, _) in _EVENTS.items():
        post = _describe_post(event, struct.__doc__ or "", ALLOWED_ROLES["reporter"], next(schemas), next(schemas))
        paths[f"/v1/{event}"] = {"post": post | {"tags": ["events"], "parameters": [_REQUEST_ID]}}
    for name, (function, roles, _) in load_operations().items():
        request_schema, response_schema = next(schemas), {"type": "object", "properties": {"result": next(schemas)}}
        post = _describe_post(name, inspect.getdoc(function) or "", roles, request_schema, response_schema)
        paths[OPERATIONS_PATH + name] = {"post": post | {"tags": ["operations"]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Owl Ledger", "version": version("owl-ledger"), "description": _API_DESCRIPTION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {status: _describe_content(error, text) for status, text in _ERRORS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
