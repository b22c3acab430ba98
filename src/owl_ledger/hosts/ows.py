"""An Open Wallet Standard executable policy: the wallet asks before each signature and reports no outcome."""

import os
from hashlib import sha256
from typing import Final, override

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.detect.parsing.fields import try_parse_json
from owl_ledger.detect.protocols.transaction import DecodedTransaction
from owl_ledger.detect.protocols.typed_data import decode_typed_data
from owl_ledger.detect.registry.chains import is_testnet, resolve_chain
from owl_ledger.hosts.signature_keys import (
    compute_authorization_keys,
    compute_broadcast_fingerprint,
    compute_transaction_key,
)
from owl_ledger.ledger.events import CallReport
from owl_ledger.ledger.wallet_signatures import SIGNING_TOOL_NAME
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import JsonObject, decode_json, get_object, get_string
from owl_ledger.model.payment import CallAnalysis, DuplicateKeys, Intent, Payment, ResultAnalysis
lazy from owl_ledger.detect.protocols.evm_transaction import decode_evm_transaction
lazy from owl_ledger.detect.protocols.solana_transaction import decode_solana_transaction

_RULE_ID: Final = "ows"


class _SigningClient(LedgerClient):
    """The call's arguments are the wallet's policy context."""

    @override
    def analyze_call(self, call: Call) -> tuple[Call, CallAnalysis]:
        chain_id, wallet_id = get_string(call.args, "chain_id")[:100], get_string(call.args, "wallet_id")[:100]
        transaction = _decode_request(call.args, chain_id)
        legs = transaction.legs or tuple(Payment(payee=grantee) for grantee in transaction.grantees)
        legs = tuple(leg._replace(service=leg.payee or "OWS", test=is_testnet(leg.chain)) for leg in legs)
        is_purchase = "typed_data" in call.args
        intent_type = "grant" if not transaction.legs else "request" if is_purchase else "transfer"
        fingerprint = sha256(ascii((_RULE_ID, wallet_id, chain_id, transaction.terms)).encode()).hexdigest()
        intent = Intent(_RULE_ID, legs, intent_type) if legs else None  # type: ignore[arg-type]
        keys = DuplicateKeys(similar=_compute_shared_keys(call.args, transaction))
        return call, CallAnalysis({"wallet": wallet_id, "chain": chain_id}, fingerprint, intent, keys)


def handle_event(client: LedgerClient, event: JsonObject) -> JsonObject:
    """Return the policy result for the policy context `event`. An allowed payment is recorded as pending."""
    client, call_id = _SigningClient(backend=client.backend), os.urandom(8).hex()
    run_id, session = os.environ.get("OWL_RUN_ID", ""), os.environ.get("OWL_RUN_SESSION", "")
    # Like an HTTP request, a signature belongs to the enclosing `owl run` and to the host call that is running.
    call = Call(SIGNING_TOOL_NAME, event, call_id=call_id, is_session_implicit=not session, is_http=True)
    call = call._replace(session=session or (f"run-{run_id}" if run_id else f"ows-{call_id}"), proxy_run=run_id)
    call, analysis = client.analyze_call(call)
    if analysis.intent is None:
        return {"allow": True}
    decision = client.before(call, analysis)
    if decision.verdict != "allow":
        return {"allow": False, "reason": decision.reason}
    legs = () if analysis.intent.intent_type == "grant" else analysis.intent.expected
    outcome = ResultAnalysis(tuple(leg._replace(status="pending") for leg in legs))
    call = (decision.host_call or call)._replace(args=analysis.args)
    report = CallReport(call, analysis.fingerprint, analysis.intent, Result("Signed."), outcome, keys=analysis.keys)
    client.backend.record_result(report)
    return {"allow": True}


def _compute_shared_keys(context: JsonObject, transaction: DecodedTransaction) -> tuple[str, ...]:
    """Return the duplicate keys that the `owl run` proxy gives the same payment."""
    if typed_json := get_string(get_object(context, "typed_data"), "raw_json"):
        return tuple(compute_authorization_keys(get_object(try_parse_json(typed_json), "message").get("nonce")))
    raw_hex = get_string(get_object(context, "transaction"), "raw_hex")
    is_evm = get_string(context, "chain_id").startswith("eip155:")
    return compute_transaction_key(transaction.terms, raw_hex if is_evm else None), compute_broadcast_fingerprint(
        transaction.terms
    )


def _decode_request(context: JsonObject, chain_id: str) -> DecodedTransaction:
    """The context does not say whether its bytes are a transaction, a hash or a message, so only text is exempt."""
    raw_hex = get_string(get_object(context, "transaction"), "raw_hex")
    typed_json, chain = get_string(get_object(context, "typed_data"), "raw_json"), resolve_chain(chain_id)
    try:
        if typed_json:
            return decode_typed_data(decode_json(typed_json), chain)
        raw = bytes.fromhex(raw_hex)
        if raw and _is_text(raw):
            return DecodedTransaction((), "")
        if chain_id.startswith("eip155:"):
            return decode_evm_transaction(raw, chain)
        if chain_id.startswith("solana:"):
            return decode_solana_transaction(raw, chain or "solana")
    except Exception:  # Malformed, of a newer type, or the extra "proxy" with its decoders is not installed.
        pass
    terms = sha256(ascii((raw_hex, typed_json)).encode()).hexdigest()
    return DecodedTransaction((Payment(chain=chain, is_amount_ambiguous=True),), terms)


def _is_text(raw: bytes) -> bool:
    """JSON is excluded, because some chains sign transactions in it."""
    text = "".join(raw.decode(errors="surrogateescape").split())
    return text.isprintable() and not text.startswith("{")
