"""Admit and record the payments of one run, and join a client's retries to their first attempt."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Final, override

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.detect.action import HEURISTIC_RULE_ID
from owl_ledger.detect.engine import analyze_result
from owl_ledger.detect.fingerprint import fingerprint_call
from owl_ledger.detect.parsing.fields import normalize_keys
from owl_ledger.detect.parsing.http_requests import parse_request_arguments
from owl_ledger.detect.protocols.json_rpc import RPC_RULE_ID, detect_rpc_payment
from owl_ledger.hosts.http_proxy.requests import HttpRequest, HttpResponse, get_payment_credential
from owl_ledger.hosts.signature_keys import compute_broadcast_fingerprint, find_broadcast_keys, find_credential_keys
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import PaymentBlocked
from owl_ledger.model.payment import CallAnalysis, DuplicateKeys, Intent
from owl_ledger.model.redact import redact_json, sanitize_url

# The only headers that select another payment. SDKs vary the others between attempts.
_ACCOUNT_HEADERS: Final = ("stripe_account", "stripe_context", "paypal_auth_assertion", "x_razorpay_account")
_RECEIPT_HEADERS: Final = (
    "payment-response", "x-payment-response", "payment-receipt", "payment-required", "content-type",
)  # fmt: skip
_MAX_RETRY_KEYS: Final = 10_000
_MAX_PENDING_REFERENCES: Final = 64
_INTERRUPTED: Final = "Error: the request timed out or its connection closed before the response."


@dataclass(eq=False)
class OpenPayment:
    """One forwarded request. A retry has the `call` and the call id of the first attempt."""

    call: Call
    analysis: CallAnalysis
    retry_key: str | None
    is_retry: bool = False
    start_time: float = field(default_factory=time.monotonic)


class _HttpLedgerClient(LedgerClient):
    @override
    def analyze_call(self, call: Call) -> tuple[Call, CallAnalysis]:
        """Store only the method and URL, and fingerprint only what identifies the payment."""
        call, analysis = super().analyze_call(call)
        action = parse_request_arguments(normalize_keys(call.args))
        assert action
        legs = analysis.intent.expected if analysis.intent else ()
        if detection := detect_rpc_payment(action):
            fingerprint = compute_broadcast_fingerprint(detection.signed_terms)
            keys = find_broadcast_keys(action)
        else:
            account = [action.headers.get(name) for name in _ACCOUNT_HEADERS]
            terms = ascii(
                [action.name, action.origin, account, [(leg.amount, leg.currency, leg.payee) for leg in legs]]
            )
            body = call.args["body"] if not action.fields else None
            fingerprint = fingerprint_call(call.tool, redact_json(action.fields or body), is_shell=False, terms=terms)
            keys = find_credential_keys(get_payment_credential(call.args["headers"]) or "")
        args = {"method": call.args["method"], "url": sanitize_url(call.args["url"])}
        return call, analysis._replace(args=args, fingerprint=fingerprint, keys=DuplicateKeys(similar=tuple(keys)))


class PaymentTracker:
    """Call methods that use the ledger through `submit`, so that a locked ledger delays only payments."""

    def __init__(self, session: str, run_id: str) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._client = _HttpLedgerClient()
        self._session, self._run_id = session, run_id
        self._in_flight: set[OpenPayment] = set()
        self._retryable: dict[str, OpenPayment] = {}
        self._pending_references: tuple[str, ...] = ()

    def submit[*Arguments, T](self, method: Callable[[*Arguments], T], *arguments: *Arguments) -> Future[T]:
        """After `close`, the future never completes, so nothing more is forwarded before the process exits."""
        try:
            return self._executor.submit(method, *arguments)
        except RuntimeError:
            return Future()

    def is_ledger_request(self, request: HttpRequest) -> bool:
        """Return whether `request` goes to the ledger's own server, and so only describes a payment."""
        server_url = self._client.context.server_url
        return bool(server_url and request.url.startswith(f"{server_url.rstrip('/')}/v1/"))

    def admit_payment(self, call: Call) -> OpenPayment:
        """Reserve `call`, or join it to its first attempt. Raise PaymentBlocked if it must not be forwarded."""
        call, analysis = self._client.analyze_call(self._add_context(call))
        retry_key = _compute_retry_key(call, analysis)
        if first := self._retryable.get(retry_key or ""):
            call = first.call._replace(args=call.args)
            payment = OpenPayment(call, analysis._replace(fingerprint=first.analysis.fingerprint), retry_key, True)
        else:
            decision = self._client.before(call, analysis)
            if decision.verdict != "allow":
                raise PaymentBlocked(decision.reason, decision.id)
            payment = OpenPayment(decision.host_call or call, analysis, retry_key)
            if retry_key:
                self._retryable[retry_key] = OpenPayment(payment.call._replace(args=None), analysis, retry_key)
                if len(self._retryable) > _MAX_RETRY_KEYS:
                    del self._retryable[next(iter(self._retryable))]
        self._in_flight.add(payment)
        return payment

    def record_response(self, payment: OpenPayment, response: HttpResponse, is_delivered: bool = True) -> None:
        """`is_delivered` is False if the client has disconnected, and may therefore retry."""
        result = _build_result(response)
        outcomes = analyze_result(payment.call, result, payment.analysis).payments
        is_declined = all(outcome.failure_type == "pre_payment" for outcome in outcomes)
        if payment.is_retry and is_declined and response.headers.get("idempotent-replayed") != "true":
            self._in_flight.discard(payment)  # The retry was rejected, which says nothing about the first attempt.
            return
        self._report(payment, result)
        is_settled = is_delivered and all(outcome.status != "unknown" for outcome in outcomes)
        if is_declined or (is_settled and not _is_reusable(payment.analysis.intent)):
            self._retryable.pop(payment.retry_key or "", None)
        pending = (outcome for outcome in outcomes if outcome.status in ("pending", "unknown"))
        references = filter(None, (outcome.tx_hash or outcome.confirmation_id for outcome in pending))
        self._pending_references = (*references, *self._pending_references)[:_MAX_PENDING_REFERENCES]

    def record_interruption(self, payment: OpenPayment) -> None:
        self._report(payment, Result(_INTERRUPTED, is_error=True))

    def cancel_payment(self, payment: OpenPayment) -> None:
        """Release a payment of which no byte was forwarded."""
        if payment.is_retry or any(
            other.is_retry and other.retry_key == payment.retry_key for other in self._in_flight
        ):
            self._in_flight.discard(payment)
        else:
            self._retryable.pop(payment.retry_key or "", None)
            self._report(payment, Result("The proxy could not connect to the server.", ran=False))

    def has_pending_reference(self, request: HttpRequest) -> bool:
        """Return whether `request` names a payment of this run whose outcome is open. Any thread may call this."""
        return any(text in request.url or text.encode() in request.body for text in self._pending_references)

    def record_lookup(self, call: Call, response: HttpResponse) -> None:
        call, analysis = self._client.analyze_call(self._add_context(call))
        result = _build_result(response)
        lookups = analyze_result(call, result, analysis).lookups
        if final := [lookup for lookup in lookups if lookup.status in ("confirmed", "failed")]:
            self._client.after(call, result, analysis)
            references = {lookup.tx_hash or lookup.confirmation_id for lookup in final}
            self._pending_references = tuple(text for text in self._pending_references if text not in references)

    def close(self) -> None:
        """Record each payment that still has no response as unknown."""
        self._executor.shutdown()
        for payment in list(self._in_flight):
            self.record_interruption(payment)
        self._client.close()

    def _add_context(self, call: Call) -> Call:
        return call._replace(
            session=self._session or f"run-{self._run_id}",
            call_id=os.urandom(8).hex(),
            is_session_implicit=not self._session,
            proxy_run=self._run_id,
            is_http=True,
        )

    def _report(self, payment: OpenPayment, result: Result) -> None:
        self._in_flight.discard(payment)
        duration_ms = round((time.monotonic() - payment.start_time) * 1000)
        self._client.after(payment.call, result._replace(duration_ms=duration_ms), payment.analysis)


def _is_reusable(intent: Intent | None) -> bool:
    """Clients rebroadcast a transaction and reuse an L402 token after success, and neither can pay again."""
    return intent is not None and intent.rule in (RPC_RULE_ID, "l402")


def _compute_retry_key(call: Call, analysis: CallAnalysis) -> str | None:
    """Return a key that two requests share only if at most one of them can move money."""
    intent = analysis.intent
    if intent is None or intent.rule == HEURISTIC_RULE_ID:  # An unknown provider may ignore idempotency keys.
        return None
    if intent.rule == "l402":
        return intent.expected[0].tx_hash
    credential = get_payment_credential(call.args["headers"])
    keys = [credential] if credential else [leg.idempotency_key for leg in intent.expected]
    if not all(keys):
        return None
    # A provider scopes idempotency keys to an account. A transaction is the same on any node.
    account = None if intent.rule == RPC_RULE_ID else call.args["headers"].get("authorization")
    return sha256(ascii((analysis.fingerprint, keys, account)).encode()).hexdigest()


def _build_result(response: HttpResponse) -> Result:
    """Format `response` as `curl --include` prints it, without the headers that say nothing about a payment."""
    headers = "".join(f"{name}: {response.headers[name]}\n" for name in _RECEIPT_HEADERS if name in response.headers)
    return Result(f"HTTP/1.1 {response.status}\n{headers}\n{response.body}", is_error=response.status >= 400)
