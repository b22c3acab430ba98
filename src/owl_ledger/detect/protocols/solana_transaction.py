"""Serialized Solana transactions: SOL and SPL token transfers."""

from decimal import Decimal
from hashlib import sha256
from typing import Final

from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import VersionedTransaction

from owl_ledger.detect.business_reference import find_business_reference
from owl_ledger.detect.protocols.transaction import DecodedTransaction, build_transfer
from owl_ledger.detect.registry.chains import TOKENS
from owl_ledger.model.money import to_major_units
from owl_ledger.model.payment import Payment

_SYSTEM_PROGRAM: Final = "11111111111111111111111111111111"
_TOKEN_PROGRAMS: Final = ("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA", "TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb")
_ASSOCIATED_TOKEN_PROGRAM: Final = "ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL"
_MEMO_PROGRAMS: Final = ("MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr", "Memo1UhkJRfHyvLMcVucJwxXeuD728EqVDDwQDxFMNo")
_NON_PAYING_PROGRAMS: Final = (
    *_MEMO_PROGRAMS,
    _ASSOCIATED_TOKEN_PROGRAM,
    "ComputeBudget111111111111111111111111111111",
)
# Instruction number to the index of the destination account. The amount follows the number.
_SYSTEM_TRANSFERS: Final = {0: 1, 2: 1, 5: 1, 11: 2}  # CreateAccount, Transfer, WithdrawNonce, TransferWithSeed.
_ADVANCE_NONCE: Final = 4
_TOKEN_TRANSFER, _TOKEN_TRANSFER_CHECKED = 3, 12
_TOKEN_GRANTS: Final = {4: 1, 13: 2}  # Approve and ApproveChecked, to the index of the delegate.
_TOKEN_MAINTENANCE: Final = (1, 5, 16, 17, 18, 22)  # InitializeAccount 1 to 3, Revoke, SyncNative, ImmutableOwner.


def decode_solana_transaction(raw: bytes, chain: str) -> DecodedTransaction:
    """Decode a transaction of any version. Malformed input raises."""
    transaction = VersionedTransaction.from_bytes(raw)
    base, signature = Payment(chain=chain), transaction.signatures[0]
    if signature != Signature.default():
        base = base._replace(tx_hash=str(signature), idempotency_key=f"solana:{str(signature)[:32]}")
    keys = dict(enumerate(map(str, transaction.message.account_keys)))
    # An account from an address lookup table is not in the transaction, and is None here.
    instructions = [
        (keys[instruction.program_id_index], [keys.get(index) for index in instruction.accounts], instruction.data)
        for instruction in transaction.message.instructions
    ]
    owners = {accounts[1]: accounts[2] for program, accounts, _ in instructions if program == _ASSOCIATED_TOKEN_PROGRAM}
    memos = [{"memo": data.decode(errors="replace")} for program, _, data in instructions if program in _MEMO_PROGRAMS]
    base = base._replace(reference=find_business_reference(memos))
    legs: list[Payment] = []
    grantees, terms, unknown_program = [], [base.reference or ""], None
    for program, accounts, data in instructions:
        number = int.from_bytes(data[: 4 if program == _SYSTEM_PROGRAM else 1], "little")
        is_token = program in _TOKEN_PROGRAMS
        if program in _NON_PAYING_PROGRAMS or (program, number) == (_SYSTEM_PROGRAM, _ADVANCE_NONCE):
            continue
        terms.append(repr((program, accounts, data)))
        if program == _SYSTEM_PROGRAM and number in _SYSTEM_TRANSFERS:
            lamports = int.from_bytes(data[4:12], "little")
            legs += [build_transfer(base, accounts[_SYSTEM_TRANSFERS[number]], lamports, "SOL")] if lamports else []
        elif is_token and number in (_TOKEN_TRANSFER, _TOKEN_TRANSFER_CHECKED):
            legs += _decode_token_transfer(base, program, accounts, data, owners)
        elif is_token and number in _TOKEN_GRANTS:
            grantees.append(accounts[_TOKEN_GRANTS[number]] or program)
        elif not (is_token and number in _TOKEN_MAINTENANCE):
            unknown_program = unknown_program or program
    if unknown_program:
        legs.append(base._replace(payee=unknown_program, is_amount_ambiguous=True))
    return DecodedTransaction(tuple(legs), sha256("".join(terms).encode()).hexdigest()[:32], tuple(grantees))


def _decode_token_transfer(
    base: Payment, program: str, accounts: list[str | None], data: bytes, owners: dict[str | None, str | None]
) -> list[Payment]:
    units, is_checked = int.from_bytes(data[1:9], "little"), data[0] == _TOKEN_TRANSFER_CHECKED
    mint = accounts[1] if is_checked else _find_mint(program, accounts[0], accounts[2])
    destination = accounts[2 if is_checked else 1]
    leg = build_transfer(base, owners.get(destination, destination), units, mint or "")
    if leg.amount is None and is_checked:  # The program verifies these decimals against the mint.
        leg = leg._replace(amount=to_major_units(Decimal(units), data[9]), is_amount_ambiguous=False)
    return [leg] if units else []


def _find_mint(program: str, source: str | None, owner: str | None) -> str | None:
    """Return the known mint for which `source` is the associated token account of `owner`."""
    for token in TOKENS if owner else ():
        if token.chain.startswith("solana"):
            seeds = [bytes(Pubkey.from_string(address)) for address in (owner or "", program, token.address)]
            if str(Pubkey.find_program_address(seeds, Pubkey.from_string(_ASSOCIATED_TOKEN_PROGRAM))[0]) == source:
                return token.address
    return None
