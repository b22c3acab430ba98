import asyncio
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from owl_ledger import PaymentBlocked
from tests.support.builders import list_payments, make_address, make_tx_hash

ALICE, BOB = make_address(), make_address()


def sum_amounts():
    return sum(Decimal(record["amount"]["value"]) for record in list_payments())


def make_guarded_sender(ledger, sent, error=None):
    @ledger.guard(session="run-42")
    def send_usdc(to, amount, memo=None):
        sent.append(amount)
        if error:
            raise error
        return {"tx_hash": make_tx_hash()}

    return send_usdc


def test_duplicate_is_blocked_for_positional_and_keyword_arguments(ledger):
    sent = []
    send_usdc = make_guarded_sender(ledger, sent)
    assert "tx_hash" in send_usdc(ALICE, "5")
    with pytest.raises(PaymentBlocked, match="Duplicate payment blocked") as blocked:
        send_usdc(amount=Decimal("5.00"), to=ALICE, memo=None)
    assert (sent, blocked.value.id in blocked.value.reason) == (["5"], True)
    assert list(inspect.signature(send_usdc).parameters) == ["to", "amount", "memo"]


@pytest.mark.parametrize(
    ("error", "status", "runs"),
    [
        (TimeoutError("timed out"), "unknown", 1),
        (KeyboardInterrupt(), "unknown", 1),
        (ValueError("insufficient funds"), "failed", 2),
    ],
)
def test_exception_propagates_and_only_decline_releases_reservation(ledger, error, status, runs):
    sent = []
    send_usdc = make_guarded_sender(ledger, sent, error)
    for _ in range(2):
        with pytest.raises((type(error), PaymentBlocked)):
            send_usdc(ALICE, "5")
    assert (list_payments()[0]["status"], len(sent)) == (status, runs)


def test_call_with_invalid_signature_reserves_nothing(ledger):
    send_usdc = make_guarded_sender(ledger, [])
    with pytest.raises(TypeError):
        send_usdc(ALICE, "5", colour="red")
    assert list_payments() == []
    send_usdc(ALICE, "5")


def test_async_calls_race_and_a_cancelled_one_is_unknown(ledger):
    @ledger.guard
    async def send_usdc(to, amount, seconds=0.01):
        await asyncio.sleep(seconds)
        return {"tx_hash": make_tx_hash()}

    async def run_calls():
        results = await asyncio.gather(*(send_usdc(ALICE, "5") for _ in range(4)), return_exceptions=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(send_usdc(BOB, "5", 60), 0.2)
        return results

    assert sum(isinstance(result, PaymentBlocked) for result in asyncio.run(run_calls())) == 3
    assert [record["status"] for record in list_payments()] == ["confirmed", "unknown"]


def test_method_fingerprint_ignores_instance_identity(ledger):
    class Wallet:
        @ledger.guard(session=lambda: "s1")
        def send_usdc(self, to, amount):
            return {"tx_hash": make_tx_hash()}

    first, second = Wallet(), Wallet()
    first.send_usdc(ALICE, "5")
    with pytest.raises(PaymentBlocked, match="Duplicate"):
        second.send_usdc(ALICE, "5")


def test_object_arguments_are_compared_by_attributes(ledger):
    class Invoice:
        def __init__(self, number):
            self.number = number

        @ledger.guard
        def pay_invoice(self):
            return {"status": "paid"}

    @ledger.guard
    def purchase(invoice):
        return {"status": "paid"}

    for pay in (purchase, Invoice.pay_invoice):
        invoices = [Invoice(number) for number in (1, 2, 1)]
        pay(invoices[0]), pay(invoices[1])
        with pytest.raises(PaymentBlocked, match="Duplicate"):
            pay(invoices[2])


def test_nested_guarded_call_reuses_outer_reservation_once(ledger):
    sent = []
    send_usdc = make_guarded_sender(ledger, sent)

    @ledger.guard(session="run-42")
    def pay_vendor(to, amount, currency):
        receipt = send_usdc(to, amount)
        with pytest.raises(PaymentBlocked):
            send_usdc(to, amount)
        raise ValueError(f"invalid address in {len(receipt)} receipt")

    for error in (ValueError, PaymentBlocked):
        with pytest.raises(error):
            pay_vendor(ALICE, "5", "USDC")
    assert (sent, sum_amounts(), len(list_payments())) == (["5"], 5, 1)


def test_payee_is_read_from_instance_attribute(ledger):
    class Account:
        def __init__(self, to):
            self.to = to

        @ledger.guard
        def send_usdc(self, amount):
            return {"tx_hash": make_tx_hash()}

    Account(ALICE).send_usdc("1"), Account(BOB).send_usdc("1")
    assert [record["payee"] for record in list_payments()] == [ALICE, BOB]


def test_threads_share_a_ledger(ledger):
    sent = []
    send_usdc = make_guarded_sender(ledger, sent)
    with ThreadPoolExecutor(8) as pool:
        for number in range(80):
            pool.submit(send_usdc, ALICE, number % 10 + 1)
    assert sorted(sent) == list(range(1, 11))
    assert sum_amounts() == 55


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_child_shares_the_guard(ledger):
    send_usdc = make_guarded_sender(ledger, [])
    send_usdc(ALICE, "1")
    child = os.fork()
    if child == 0:
        try:
            send_usdc(ALICE, "2")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    with pytest.raises(PaymentBlocked):
        send_usdc(ALICE, "2")


@pytest.mark.sqlite_only
def test_ordinary_call_imports_no_slow_module(ledger):
    make_guarded_sender(ledger, [])(ALICE, "5")
    code = """
import sys
from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
ledger, call = LedgerClient(), Call("Bash", {"command": "git log -n 5 | head"}, "s1", "c1")
ledger.before(call), ledger.after(call, Result("commit 1")), ledger.close(sign=False)
print(*sys.modules)
"""
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "apsw" in loaded
    assert not loaded & {"click", "msgspec", "tree_sitter", "nacl", "re2", "tomllib", "dataclasses", "datetime"}


@pytest.mark.sqlite_only
def test_ledger_exposes_only_documented_methods(ledger):
    assert [name for name in dir(ledger) if name[0] != "_"] == ["after", "before", "close", "guard", "prompt"]
