"""EVM transactions, and ERC-20 transfers in their call data and receipt logs."""

from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.detect.parsing.amounts import parse_amount_literal
from owl_ledger.detect.parsing.fields import JsonNodes, format_scalar
from owl_ledger.model.json_codec import Json

_TRANSFER_SELECTOR: Final = "0xa9059cbb"
_TRANSFER_FROM_SELECTOR: Final = "0x23b872dd"
# approve, increaseAllowance, setApprovalForAll and permit.
GRANT_SELECTORS: Final = ("0x095ea7b3", "0x39509351", "0xa22cb465", "0xd505accf")
TRANSFER_TOPIC: Final = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef"
# By EIP-2718 transaction type, the index of `to` in the RLP list. `value` and `data` follow it.
_RECIPIENT_INDEXES: Final = {0: 3, 1: 4, 2: 5, 3: 5, 4: 5}


class TokenTransfer(NamedTuple):
    payee: str
    units: Decimal
    token: str | None = None  # None for call data, where the token is the transaction's `to`.


class EvmTransaction(NamedTuple):
    chain_id: int | None
    nonce: int | None
    to: str | None
    value: Decimal  # In wei.
    data: str


def parse_transaction(value: Json) -> EvmTransaction | None:
    """Parse a serialized transaction, or an object with `to`, `value` and `data`."""
    if not isinstance(value, dict):
        return decode_raw_transaction(value) if isinstance(value, str) else None
    wei = parse_amount_literal(value.get("value") or 0)
    if wei is None or not wei.is_integer:
        return None
    return EvmTransaction(None, None, format_scalar(value.get("to")), wei.value, str(value.get("data") or "0x"))


def decode_raw_transaction(text: str) -> EvmTransaction | None:
    """Decode a signed or unsigned transaction from hexadecimal RLP. Return None if it is malformed."""
    try:
        data = bytes.fromhex(text.removeprefix("0x"))
        version = data[0] if data[0] < 0xC0 else 0
        (payload,) = _split_rlp_items(data[1:] if version else data)
        items = _split_rlp_items(payload)
        if version == 3 and len(items) in (4, 5):  # The network form of a blob transaction wraps the signed one.
            items = _split_rlp_items(items[0])
        to, value, calldata = items[_RECIPIENT_INDEXES[version] :][:3]
    except ValueError, LookupError:
        return None
    if len(to) not in (0, 20) or any(len(item) > 32 for item in (value, *items[:2], *([] if version else items[6:7]))):
        return None
    chain_id = int.from_bytes(items[0]) if version else _decode_legacy_chain_id(items[6:])
    nonce, recipient = int.from_bytes(items[1 if version else 0]), f"0x{to.hex()}" if to else None
    return EvmTransaction(chain_id, nonce, recipient, Decimal(int.from_bytes(value)), f"0x{calldata.hex()}")


def _decode_legacy_chain_id(signature: list[bytes]) -> int | None:
    """EIP-155: `v` is the chain id before signing, and twice the chain id plus 35 or 36 after."""
    recovery_id = int.from_bytes(signature[0]) if signature else 0
    if not any(signature[1:]):
        return recovery_id or None
    return (recovery_id - 35) // 2 if recovery_id >= 37 else None


def _split_rlp_items(data: bytes) -> list[bytes]:
    """Return the payload of each consecutive RLP item. Raise ValueError if the last is truncated."""
    items, offset = [], 0
    while offset < len(data):
        prefix = data[offset]
        start, length = (offset, 1) if prefix < 0x80 else (offset + 1, prefix & 0x3F)
        if length > 55:
            start, length = start + length - 55, int.from_bytes(data[start : start + length - 55])
        offset = start + length
        if offset > len(data):
            raise ValueError(f"RLP item of length {length} is truncated.")
        items.append(data[start:offset])
    return items


def decode_transfer_calldata(data: Json) -> TokenTransfer | None:
    lengths = {_TRANSFER_SELECTOR: 138, _TRANSFER_FROM_SELECTOR: 202}
    # Contracts ignore trailing bytes, which wallets use for attribution.
    if not isinstance(data, str) or len(data) < (end := lengths.get(data[:10].lower(), len(data) + 1)):
        return None
    units = _parse_uint256(data[end - 64 : end])
    return None if units is None else TokenTransfer("0x" + data[end - 104 : end - 64].lower(), units)


def decode_transfer_logs(nodes: JsonNodes) -> list[TokenTransfer]:
    """Return the token transfers from the transaction's sender."""
    sender = next((str(node["from"]).lower()[-40:] for _, node in nodes if "from" in node), None)
    transfers = []
    for _, log in nodes:
        topics = log.get("topics")
        if isinstance(topics, list) and len(topics) == 3 and topics[0] == TRANSFER_TOPIC:
            units = _parse_uint256(str(log.get("data")))
            if units and str(topics[1]).lower()[-40:] == sender:
                transfers.append(TokenTransfer("0x" + str(topics[2]).lower()[-40:], units, str(log.get("address"))))
    return transfers


def _parse_uint256(digits: str) -> Decimal | None:
    try:
        return Decimal(int(digits, 16)) if len(digits) <= 66 and digits.isalnum() else None
    except ValueError:
        return None
