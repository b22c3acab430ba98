"""Serialized EVM transactions: legacy (EIP-155), 2930, 1559, 4844 and 7702."""

from functools import lru_cache
from hashlib import sha256
from typing import Any, Final

from Crypto.Hash import keccak
from ecdsa import SECP256k1  # type: ignore[import-untyped]
from ecdsa.ellipticcurve import PointJacobi  # type: ignore[import-untyped]
from ethereum_rlp import rlp

from owl_ledger.detect.protocols.evm import GRANT_SELECTORS, decode_transfer_calldata
from owl_ledger.detect.protocols.transaction import DecodedTransaction, build_transfer
from owl_ledger.detect.registry.chains import resolve_chain
from owl_ledger.model.payment import Payment

# By transaction type: the index of `to`, which `value` and `data` follow, and the field count before the signature.
_LAYOUTS: Final = {0: (3, 6), 1: (4, 8), 2: (5, 9), 3: (5, 11), 4: (5, 10)}


@lru_cache(maxsize=16)  # Recovering the sender takes milliseconds, and one request is analyzed several times.
def decode_evm_transaction(raw: bytes, default_chain: str | None = None) -> DecodedTransaction:
    """Decode a signed or unsigned transaction. Malformed input raises."""
    transaction_type = 0 if raw[0] >= 0xC0 else raw[0]
    prefix = raw[:1] if transaction_type else b""
    fields: Any = rlp.decode(raw[len(prefix) :])
    if transaction_type == 3 and not isinstance(fields[0], bytes):  # The network form appends the blobs.
        fields = fields[0]
    to_index, field_count = _LAYOUTS[transaction_type]
    signed_fields, signature = list(fields[:field_count]), [int.from_bytes(item) for item in fields[field_count:]]
    parity, r, s = signature or (0, 0, 0)
    chain_id, nonce = int.from_bytes(fields[0]), int.from_bytes(fields[1 if transaction_type else 0])
    if not transaction_type:
        # EIP-155: `v` is the chain id before signing, and 35 + 2 * chain id + parity afterwards.
        chain_id, parity = (parity, 0) if not r else divmod(parity - 35, 2) if parity >= 35 else (0, parity - 27)
        signed_fields += [chain_id.to_bytes((chain_id.bit_length() + 7) // 8), b"", b""] if chain_id else []
    base = Payment(chain=resolve_chain(str(chain_id)) if chain_id else default_chain)
    if r:
        sender = _recover_sender(_hash_keccak(prefix + rlp.encode(signed_fields)), parity, r, s)
        tx_hash = "0x" + _hash_keccak(prefix + rlp.encode(fields)).hex()
        base = base._replace(tx_hash=tx_hash, idempotency_key=f"evm:{chain_id}:{sender}:{nonce}")
    to, value, data = fields[to_index : to_index + 3]
    transaction = decode_evm_call(base, "0x" + to.hex() if to else None, int.from_bytes(value), "0x" + data.hex())
    delegates = tuple("0x" + authorization[1].hex() for authorization in fields[9]) if transaction_type == 4 else ()
    return transaction._replace(grantees=transaction.grantees + delegates)


def decode_evm_call(base: Payment, to: str | None, value: int, data: str) -> DecodedTransaction:
    legs = [build_transfer(base, to, value, "native")] if value else []
    if transfer := decode_transfer_calldata(data):
        legs += [build_transfer(base, transfer.payee, int(transfer.units), to or "")] if transfer.units else []
        return DecodedTransaction(tuple(legs), f"{base.chain} {to} {value} {transfer.payee} {transfer.units}")
    terms = f"{base.chain} {to} {value} {sha256(data.encode()).hexdigest()[:32]}"
    if data[:10] in GRANT_SELECTORS:
        spender_end = 138 if data[:10] == "0xd505accf" else 74  # permit() names the owner first.
        return DecodedTransaction(tuple(legs), terms, ("0x" + data[spender_end - 40 : spender_end],))
    if not legs and to and data != "0x":  # Any other contract call may move tokens.
        legs = [base._replace(payee=to, is_amount_ambiguous=True)]
    return DecodedTransaction(tuple(legs), terms)


def _hash_keccak(data: bytes) -> bytes:
    return keccak.new(data=data, digest_bits=256).digest()


def _recover_sender(digest: bytes, parity: int, r: int, s: int) -> str:
    """SEC 1, section 4.1.6: the public key is (sR - zG) / r."""
    order = SECP256k1.order
    point, inverse = PointJacobi.from_bytes(SECP256k1.curve, bytes([2 + parity]) + r.to_bytes(32)), pow(r, -1, order)
    public_key = point.mul_add(s * inverse % order, SECP256k1.generator, -int.from_bytes(digest) * inverse % order)
    return "0x" + _hash_keccak(public_key.to_bytes("raw"))[-20:].hex()
