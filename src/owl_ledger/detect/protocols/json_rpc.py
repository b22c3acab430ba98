"""JSON-RPC requests that broadcast a blockchain transaction or look up its outcome."""

import re
from binascii import a2b_base64
from hashlib import sha256
from typing import Final

from owl_ledger.detect.action import Action, Detection, ignore_output
from owl_ledger.detect.outcome.classifier import apply_outcome, is_connection_failure
from owl_ledger.detect.outcome.keywords import Outcome
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.transaction import DecodedTransaction
from owl_ledger.model.base58 import decode_base58
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.payment import Payment
lazy from owl_ledger.detect.protocols.evm_transaction import decode_evm_call, decode_evm_transaction
lazy from owl_ledger.detect.protocols.solana_transaction import decode_solana_transaction

RPC_RULE_ID: Final = "json-rpc"
SEND_METHODS: Final = r"(?:eth|wallet|mev|personal)_send\w{1,40}|send(?:Transaction|Bundle|rawtransaction)"
# A simulation has all the fields of a payment.
_READ_METHODS: Final = r"(?:eth_(?!sign)|net_|web3_|debug_|trace_|pm_|get|simulate)\w+|\w+_(?:estimate|simulate|get)\w+"
_LOOKUP_METHODS: Final = ("eth_getTransactionReceipt", "getSignatureStatuses")
_SOLANA_TEST_HOSTS: Final = {"api.devnet.solana.com": "solana-devnet", "api.testnet.solana.com": "solana-testnet"}
_MAX_BASE58_LENGTH: Final = 8192
_ALREADY_ACCEPTED: Final = r"already known|known transaction|already been processed|already imported"
# Errors of go-ethereum's transaction pool and of Solana's preflight check: the node did not accept the transaction.
_NOT_ACCEPTED: Final = (
    r"insufficient (funds|lamports|balance)|intrinsic gas too low|underpriced|invalid sender|nonce too (low|high)"
    r"|exceeds block gas limit|less than block base fee|exceeds the configured cap|invalid chain id"
    r"|simulation failed|blockhash not found|signature verification fail"
)


def find_rpc_calls(fields: JsonObject) -> list[JsonObject]:
    """Return the calls in a single or batched request body."""
    items = fields.get("items")
    calls = items if isinstance(items, list) and "method" not in fields else [fields]
    return [call for call in calls if isinstance(call, dict) and isinstance(call.get("method"), str)]


def detect_rpc_payment(action: Action) -> Detection | None:
    calls = [call for call in find_rpc_calls(action.fields) if "params" in call]
    sends = [(call, _decode_call(call, action.origin)) for call in calls if re.fullmatch(SEND_METHODS, call["method"])]
    if not sends:
        if not calls or not all(re.fullmatch(_READ_METHODS, call["method"]) for call in calls):
            return None
        lookups = [call for call in calls if call["method"] in _LOOKUP_METHODS]
        reason = "it reads from a node"
        return Detection(RPC_RULE_ID, reason, "lookup", (), lambda output: _parse_lookups(lookups, output))

    def parse_output(output: Output) -> list[Payment]:
        responses = _index_responses(output)
        return [
            _apply_response(leg, responses.get(repr(call.get("id"))), output)
            for call, transaction in sends
            for leg in transaction.legs
        ]

    terms = " ".join(transaction.terms for _, transaction in sends)
    if legs := tuple(leg for _, transaction in sends for leg in transaction.legs):
        return Detection(RPC_RULE_ID, "it broadcasts a signed transaction", "transfer", legs, parse_output, terms)
    grants = tuple(Payment(payee=grantee) for _, transaction in sends for grantee in transaction.grantees)
    reason = "its transaction transfers nothing"
    return Detection(RPC_RULE_ID, reason, "grant" if grants else None, grants, ignore_output, terms)


def _decode_call(call: JsonObject, host: str) -> DecodedTransaction:
    method, parameters = call["method"], call["params"]
    try:
        if method.startswith("eth_sendRawTransaction"):
            return decode_evm_transaction(bytes.fromhex(parameters[0].removeprefix("0x")))
        if method == "eth_sendTransaction":
            fields = parameters[0]
            data = (fields.get("input") or fields.get("data") or "0x").lower()
            return decode_evm_call(Payment(), fields["to"].lower(), int(fields.get("value") or "0", 16), data)
        if method == "sendTransaction":
            is_base64 = len(parameters) > 1 and (parameters[1] or {}).get("encoding") == "base64"
            raw = a2b_base64(parameters[0]) if is_base64 else decode_base58(parameters[0][:_MAX_BASE58_LENGTH])
            return decode_solana_transaction(raw, _SOLANA_TEST_HOSTS.get(host, "solana"))
    except Exception:  # Malformed, of a newer type, or the extra "proxy" with its decoders is not installed.
        pass
    digest = sha256(ascii(parameters).encode()).hexdigest()[:32]
    leg = Payment(service=host, idempotency_key=f"raw:{digest}", is_amount_ambiguous=True)
    return DecodedTransaction((leg,), digest)


def _index_responses(output: Output) -> dict[str, JsonObject]:
    items = (item for document in output.documents for item in (document if isinstance(document, list) else [document]))
    return {repr(item.get("id")): item for item in items if isinstance(item, dict)}


def _apply_response(leg: Payment, response: JsonObject | None, output: Output) -> Payment:
    if response is None:
        return apply_outcome(leg, "rejected" if is_connection_failure(output) else "unknown")
    result, error = response.get("result"), str(response.get("error")).lower()
    if isinstance(result, str):
        return apply_outcome(leg._replace(tx_hash=leg.tx_hash or result), "pending")
    if isinstance(result, dict):  # eth_sendRawTransactionSync returns the receipt.
        return apply_outcome(leg, _classify_status(result) or "pending")
    if re.search(_ALREADY_ACCEPTED, error):
        return apply_outcome(leg, "pending")
    return apply_outcome(leg, "rejected" if re.search(_NOT_ACCEPTED, error) else "unknown")


def _parse_lookups(calls: list[JsonObject], output: Output) -> list[Payment]:
    responses = _index_responses(output)
    statuses: list[tuple[Json, Json]] = []
    for call in calls:
        result, subject = responses.get(repr(call.get("id")), {}).get("result"), (call["params"] or [None])[0]
        if isinstance(result, dict):
            statuses += (
                zip(subject, result.get("value") or (), strict=False) if type(subject) is list else [(subject, result)]
            )
    outcomes = ((tx_hash, _classify_status(status)) for tx_hash, status in statuses if isinstance(status, dict))
    return [apply_outcome(Payment(tx_hash=str(tx_hash)), outcome) for tx_hash, outcome in outcomes if outcome]


def _classify_status(status: JsonObject) -> Outcome | None:
    """Return the outcome that an EVM receipt or a Solana signature status states."""
    if status.get("confirmation_status") in ("confirmed", "finalized"):
        return "rejected" if status.get("err") else "paid"
    return "paid" if status.get("status") == "0x1" else "rejected" if status.get("status") == "0x0" else None
