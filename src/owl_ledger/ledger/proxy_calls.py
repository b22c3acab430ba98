"""Count a payment once when both a host's hook and a proxy see it.

The MCP proxy sees the same call as the hook, and shares its reservation. The `owl run` proxy sees HTTP requests that
the host's call makes: each has its own reservation, which takes over one leg of the host's.
"""

from collections.abc import Sequence
from typing import Final

from owl_ledger.guard.approvals import CallPrice, compute_call_price
from owl_ledger.guard.violations import DUPLICATE_CODES
from owl_ledger.ledger.events import compute_arguments_key, is_same_tool
from owl_ledger.ledger.reservations import get_unit_price
from owl_ledger.model.call import Call, ViolationCode
from owl_ledger.model.entries import Reservation
from owl_ledger.model.money import EXACT, ZERO
from owl_ledger.model.payment import Payment
from owl_ledger.model.record import Leg, PaymentRecord, encode_money, get_money
from owl_ledger.store import payments, reservations
from owl_ledger.store.reservation_projection import PROXY_RUN_PREFIX
from owl_ledger.store.store import Transaction

ANY_PROXY_RUN: Final = "*"  # The host call starts `owl run` itself, so the run has no id yet.
_NONCE_KEY_PREFIX: Final = "evm:"  # Of the idempotency key `evm:CHAIN:SENDER:NONCE`.


def find_mcp_host_call(transaction: Transaction, call: Call) -> Reservation | None:
    """Return the hook's reservation for `call`, unless it has been joined: a second proxied call is a duplicate."""
    for reservation in reservations.find_by_key(
        transaction.db, compute_arguments_key(call.args), transaction.token_name
    ):
        if reservation["entry"] == "reserve" and is_same_tool(reservation["context"]["tool_name"] or "", call.tool):
            return reservation
    return None


def build_host_call(reservation: Reservation) -> Call:
    """Return the call under which the MCP proxy reports the result of a reservation that it joined."""
    tool, agent = reservation["context"]["tool_name"] or "", reservation["context"]["agent"] or ""
    return Call(tool, None, reservation["session"], reservation["call_id"], agent, is_proxied=True)


def find_http_host_call(transaction: Transaction, call: Call, payment: Payment) -> Reservation | None:
    """Return the newest running host call that could have sent `call`, preferring one that expects `payment`."""
    for run_id in (call.proxy_run, ANY_PROXY_RUN):
        candidates = reservations.find_by_key(transaction.db, PROXY_RUN_PREFIX + run_id, transaction.token_name)
        if candidates:
            return max(reversed(candidates), key=lambda host: _find_leg_index(host["legs"], payment) is not None)
    return None


def _find_leg_index(legs: Sequence[Leg], payment: Payment) -> int | None:
    """Prefer a leg with the same amount, then one with the same payee or service, then one with no amount."""
    names = {name.casefold() for name in (payment.payee, payment.service) if name}
    scores = [
        (
            (amount := get_money(leg["amount"])) is not None and amount.value == payment.amount,
            not names.isdisjoint(((leg.get("payee") or "").casefold(), leg["service"]["name"].casefold())),
            amount is None,
        )
        for leg in legs
    ]
    return scores.index(max(scores)) if any(map(any, scores)) else None


def build_child_key(host: Reservation) -> str:
    """Return the duplicate key of the payments that the proxy recorded during `host`."""
    return f"host:{host['id']}"


def take_over_host_leg(
    transaction: Transaction, host: Reservation, child: Reservation, payment: Payment
) -> frozenset[ViolationCode]:
    """Move one expected payment from `host` to `child`. Return the violation codes that were approved for it."""
    child["keys"].append(build_child_key(host))
    index = _find_leg_index(host["legs"], payment)
    if index is None:
        return frozenset()
    leg, unit_price = host["legs"][index], get_unit_price(host["legs"][index])
    child["keys"] += host["keys"] + host["leg_keys"][index]
    approved_price = CallPrice(
        {unit_price.currency: str(unit_price.value)} if unit_price else {}, compute_call_price([leg]).is_unbounded
    )
    if leg not in host.setdefault("proxied_legs", []):
        host["proxied_legs"].append(leg)
    repeat_count = leg.get("repeat_count", 1)
    if repeat_count == 1:
        del host["legs"][index], host["leg_keys"][index]
    elif repeat_count:
        leg["repeat_count"] = repeat_count - 1
        if unit_price:
            total = EXACT.multiply(unit_price.value, repeat_count - 1)
            leg["budget_hold"] = encode_money(unit_price._replace(value=total))
    host["entry"] = "join"
    transaction.append(host)
    codes = frozenset[ViolationCode](
        host.get("waived", ()) if compute_call_price(child["legs"]).is_within(approved_price) else ()
    )
    return codes if codes.isdisjoint(DUPLICATE_CODES) else codes.union(DUPLICATE_CODES)


def find_replaced_transaction(transaction: Transaction, leg: Leg) -> PaymentRecord | None:
    """Return the record with the sender and nonce of `leg`. A chain mines at most one of the two."""
    key = leg.get("idempotency_key") or ""
    candidates = payments.find_by_idempotency_key(transaction.db, key) if key.startswith(_NONCE_KEY_PREFIX) else ()
    records = (record for _, record in candidates if record.get("token", "") == transaction.token_name)
    return next((record for record in records if record.get("source") == "auto"), None)


def mark_replacement(transaction: Transaction, leg: Leg) -> None:
    """If `leg` replaces a recorded transaction in the same currency, reserve only its excess over that one."""
    record = find_replaced_transaction(transaction, leg)
    amount, replaced_amount = get_money(leg["amount"]), record and get_money(record["amount"])
    if record and amount and replaced_amount and amount.currency == replaced_amount.currency:
        excess = amount._replace(value=max(EXACT.subtract(amount.value, replaced_amount.value), ZERO))
        leg["replaces"], leg["budget_hold"], leg["hold_stays"] = record["id"], encode_money(excess), True
