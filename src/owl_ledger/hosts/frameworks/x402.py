"""The `x402` client: check a payment before it is signed, and record it from the seller's receipt.

The client calls no hook after a timeout, for a version 1 receipt, or for an MCP call. So its transports are wrapped,
and a payment that is still open when its request returns or raises is settled there.
"""

import inspect
import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from hashlib import sha256
from importlib import import_module
from typing import Any, Final, Unpack
from weakref import finalize

from x402 import AbortResult, x402Client, x402ClientSync
from x402.schemas.hooks import (
    PaymentCreatedContext,
    PaymentCreationContext,
    PaymentCreationFailureContext,
    PaymentResponseContext,
)

from owl_ledger.client.guarded_call import GuardedCall
from owl_ledger.client.ledger import Ledger
from owl_ledger.hosts.frameworks.adapter import FrameworkAdapter, GuardOptions
from owl_ledger.model.call import Call
from owl_ledger.model.errors import PaymentBlocked
from owl_ledger.model.json_codec import JsonObject, encode_json
from owl_ledger.model.json_normalize import normalize_json

_RECEIPT_KEY: Final = "x402/payment-response"
_TRANSPORT_METHODS: Final = (
    ("x402.http.clients.httpx", "x402AsyncTransport", "handle_async_request"),
    ("x402.http.clients.requests", "x402HTTPAdapter", "send"),
    ("x402.mcp.client", "x402MCPSession", "call_tool"),
    ("x402.mcp.client", "x402MCPClientSync", "call_tool"),
    ("x402.mcp.client_async", "x402MCPClient", "call_tool"),
)

_request_digest: ContextVar[str | None] = ContextVar("request_digest", default=None)
_current_request: ContextVar[_TransportRequest | None] = ContextVar("current_request", default=None)


def guard_client[C: (x402Client, x402ClientSync)](ledger: Ledger, client: C, **options: Unpack[GuardOptions]) -> C:
    """Add the hooks, after any of your own, and return `client`. The default session is this process."""
    _wrap_transports()
    hooks = _PaymentHooks(FrameworkAdapter(ledger, **options))
    client.on_before_payment_creation(hooks.admit_payment).on_after_payment_creation(hooks.handle_signature)
    client.on_payment_creation_failure(hooks.handle_signing_failure).on_payment_response(hooks.handle_response)
    return client


def paying_for(request: object) -> AbstractContextManager[object]:
    """Distinguish requests to one URL, for example by their bodies. The client's hooks see only the URL."""
    return _request_digest.set(_compute_digest(request))


def _compute_digest(request: object) -> str:
    return sha256(json.dumps(normalize_json(request), sort_keys=True, default=str).encode()).hexdigest()[:32]


class _TransportRequest:
    def __init__(self, mcp_arguments: object) -> None:
        self.mcp_arguments = mcp_arguments
        self.open_calls: dict[int, GuardedCall] = {}
        self.response: Any = None


class _PaymentHooks:
    """Open calls are keyed by the identity of the selected offer, which every hook receives."""

    def __init__(self, adapter: FrameworkAdapter) -> None:
        self._adapter = adapter
        self._manual_calls: dict[int, GuardedCall] = {}  # Payloads that the program creates and sends itself.

    def _get_open_calls(self) -> dict[int, GuardedCall]:
        return request.open_calls if (request := _current_request.get()) else self._manual_calls

    def admit_payment(self, context: PaymentCreationContext) -> AbortResult | None:
        offer = context.selected_requirements
        try:
            self._get_open_calls()[id(offer)] = self._adapter.start_call(_build_call(context))
        except PaymentBlocked as refusal:
            return AbortResult(refusal.reason)
        if _current_request.get() is None:
            finalize(offer, self._manual_calls.pop, id(offer), None)
        return None

    def handle_signature(self, context: PaymentCreatedContext) -> None:
        if guarded_call := self._manual_calls.get(id(context.selected_requirements)):
            guarded_call.record_unknown_outcome()  # Nothing will report a timeout. A receipt amends this record.

    def handle_signing_failure(self, context: PaymentCreationFailureContext) -> None:
        if guarded_call := self._get_open_calls().pop(id(context.selected_requirements), None):
            guarded_call.cancel_reservation(f"Error: {context.error}")

    def handle_response(self, context: PaymentResponseContext) -> None:
        guarded_call = self._get_open_calls().pop(id(context.requirements), None)
        if guarded_call and context.settle_response:
            _record_receipt(guarded_call, context.settle_response)
        elif guarded_call:
            guarded_call.record_result(
                context.payment_required and _dump_model(context.payment_required), is_error=True
            )


@cache
def _wrap_transports() -> None:
    for module_name, class_name, method_name in _TRANSPORT_METHODS:
        with suppress(ImportError):  # Each transport is an optional extra of x402.
            transport_class = getattr(import_module(module_name), class_name)
            setattr(transport_class, method_name, _wrap_transport_method(getattr(transport_class, method_name)))


def _wrap_transport_method(method: Callable[..., Any]) -> Callable[..., Any]:
    def get_mcp_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if method.__name__ != "call_tool":
            return None
        return args[2] if len(args) > 2 else kwargs.get("arguments", kwargs.get("args"))

    @wraps(method)
    async def send_async(*args: Any, **kwargs: Any) -> Any:
        with _track_request(get_mcp_arguments(args, kwargs)) as request:
            request.response = await method(*args, **kwargs)
        return request.response

    @wraps(method)
    def send_sync(*args: Any, **kwargs: Any) -> Any:
        with _track_request(get_mcp_arguments(args, kwargs)) as request:
            request.response = method(*args, **kwargs)
        return request.response

    return send_async if inspect.iscoroutinefunction(method) else send_sync


@contextmanager
def _track_request(mcp_arguments: object) -> Iterator[_TransportRequest]:
    request = _TransportRequest(mcp_arguments)
    try:
        with _current_request.set(request):
            yield request
    finally:
        for guarded_call in request.open_calls.values():
            if len(request.open_calls) == 1 and (receipt := _find_receipt(request.response)):
                _record_receipt(guarded_call, receipt)
            else:
                guarded_call.record_unknown_outcome()


def _find_receipt(response: Any) -> Any:
    if not hasattr(response, "headers"):
        return getattr(response, "payment_response", None)
    with suppress(ValueError):
        return json.loads(b64decode(response.headers.get("X-PAYMENT-RESPONSE", "")))
    return None


def _record_receipt(guarded_call: GuardedCall, receipt: Any) -> None:
    receipt = _dump_model(receipt) if hasattr(receipt, "model_dump") else receipt
    guarded_call.record_result({"content": [], "_meta": {_RECEIPT_KEY: receipt}})


def _build_call(context: PaymentCreationContext) -> Call:
    """Describe the request that the client is about to send, without its signature."""
    offer = _dump_model(context.selected_requirements)
    url = offer.get("resource") or _dump_model(context.payment_required).get("resource", {}).get("url")
    unsigned_payload = encode_json({"accepted": {"amount": offer.get("maxAmountRequired"), **offer}})
    headers = {"PAYMENT-SIGNATURE": b64encode(unsigned_payload.encode()).decode()}
    args = {"url": url or f"x402://{offer['payTo']}", "headers": headers}
    request, digest = _current_request.get(), _request_digest.get()
    if digest is None and request and request.mcp_arguments:
        digest = _compute_digest(request.mcp_arguments)
    args |= {"body": {"digest": digest}} if digest else {}
    return Call("x402_request", args, call_id="" if request else os.urandom(8).hex())


def _dump_model(model: Any) -> JsonObject:
    fields: JsonObject = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    return fields
