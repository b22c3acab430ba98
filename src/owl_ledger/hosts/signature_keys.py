"""Duplicate keys of signed content: equal before a wallet signs it and when a program sends it."""

from binascii import a2b_base64
from contextlib import suppress

from owl_ledger.detect.action import Action
from owl_ledger.detect.fingerprint import hash_json
from owl_ledger.detect.parsing.fields import walk_objects
from owl_ledger.detect.protocols.evm import decode_raw_transaction
from owl_ledger.detect.protocols.json_rpc import RPC_RULE_ID, detect_rpc_payment, find_rpc_calls
from owl_ledger.detect.protocols.receipts import decode_header_object
from owl_ledger.ledger.wallet_signatures import SIGNATURE_KEY_PREFIX
from owl_ledger.model.json_codec import Json
lazy from owl_ledger.detect.protocols.solana_transaction import decode_solana_transaction


def compute_broadcast_fingerprint(terms: str) -> str:
    return hash_json([RPC_RULE_ID, terms])


def compute_transaction_key(terms: str, raw_text: Json = None) -> str:
    """The terms of an EVM transaction name no sender, so its nonce is added from `raw_text`."""
    transaction = decode_raw_transaction(raw_text) if isinstance(raw_text, str) else None
    return SIGNATURE_KEY_PREFIX + hash_json([terms, transaction and str(transaction.nonce)])[:32]


def compute_authorization_keys(nonce: Json) -> list[str]:
    """Return the key of an EIP-3009 or Permit2 message, or none if `nonce` is not an integer."""
    try:
        return [compute_transaction_key(f"authorization {int(str(nonce), 0):x}")]
    except ValueError:
        return []


def find_broadcast_keys(action: Action) -> list[str]:
    """Return a key for each transaction of a JSON-RPC request."""
    return [
        compute_transaction_key(detection.signed_terms, parameters[0])
        for call in find_rpc_calls(action.fields)
        if isinstance(parameters := call.get("params"), list) and parameters
        if (detection := detect_rpc_payment(action._replace(fields=call))) and detection.intent_type == "transfer"
    ]


def find_credential_keys(credential: str) -> list[str]:
    """Return the keys of the authorization or the Solana transaction in an x402 or MPP header."""
    keys = []
    for _, node in walk_objects([decode_header_object(credential.rpartition(" ")[2]).get("payload")]):
        if "from" in node:
            keys += compute_authorization_keys(node.get("nonce"))
        if isinstance(text := node.get("transaction"), str):
            with suppress(Exception):  # Malformed, or another chain's transaction.
                keys.append(compute_transaction_key(decode_solana_transaction(a2b_base64(text), "solana").terms))
    return keys
