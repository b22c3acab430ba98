"""EIP-712 messages that move tokens or let another address move them."""

from hashlib import sha256
from typing import Final

from owl_ledger.detect.protocols.transaction import DecodedTransaction, build_transfer
from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.payment import Payment

_AUTHORIZATIONS: Final = ("TransferWithAuthorization", "ReceiveWithAuthorization")  # EIP-3009.
_PERMIT2_TRANSFERS: Final = ("PermitTransferFrom", "PermitWitnessTransferFrom")
_PERMITS: Final = ("Permit", "PermitSingle", "PermitBatch")


def decode_typed_data(document: JsonObject, chain: str | None) -> DecodedTransaction:
    """Decode an EIP-712 document. An unknown type is a payment of unknown amount, and malformed input raises.

    The terms include the nonce, because the message does not say what it buys.
    """
    message, base = document["message"], Payment(chain=chain)
    terms = sha256(encode_json([document["domain"], message]).encode()).hexdigest()[:32]
    contract, primary_type = document["domain"].get("verifyingContract"), document["primaryType"]
    if primary_type in _PERMITS:
        return DecodedTransaction((), terms, (message["spender"].lower(),))
    if primary_type in _AUTHORIZATIONS:
        leg = build_transfer(base, message["to"].lower(), _parse_uint(message["value"]), contract)
    elif primary_type in _PERMIT2_TRANSFERS:
        payee, permitted = message.get("witness", {}).get("to", message["spender"]), message["permitted"]
        leg = build_transfer(base, payee.lower(), _parse_uint(permitted["amount"]), permitted["token"])
    else:
        leg = base._replace(payee=contract and contract.lower(), is_amount_ambiguous=True)
    return DecodedTransaction((leg,), terms)


def _parse_uint(value: Json) -> int:
    text = str(value)
    number = int(text, 16) if text.startswith("0x") else int(text)
    if not 0 <= number < 2**256:
        raise ValueError(f"{text[:80]} is not a uint256.")
    return number
