"""The behaviour that every adapter must have. OWL_TEST_REAL_HOSTS=1 adds the real hosts, which takes minutes."""

import re

import pytest

from tests.support.adapters import ADAPTERS, PROMPTING_ADAPTERS
from tests.support.cli import invoke_cli
from tests.support.hooks import DUPLICATE, read_amounts
from tests.support.integrations import MockWallet
from tests.support.real_hosts import ClaudeCode, OpenCode, Pi, select_slow_hosts

TRANSFER, SLOW_TRANSFER = {"to": "0x" + "12" * 20, "amount": "0.5"}, {"to": "slow", "amount": "0.25"}


@pytest.fixture
def wallet():
    return MockWallet()


@pytest.fixture(params=[*ADAPTERS, *select_slow_hosts(ClaudeCode, OpenCode, Pi)])
def run_transfers(request, wallet, tmp_path, home):
    if request.param in ADAPTERS:
        return lambda *transfers: ADAPTERS[request.param](wallet, transfers)
    host = request.param(tmp_path, home)
    host.install()
    flags = []

    def run_turn(*transfers):
        results = host.run_turn("Pay", [[host.make_mcp_payment(**transfer)] for transfer in transfers], *flags)
        wallet.charges[:], flags[:] = host.charges, ["--continue"]
        return results

    return run_turn


def test_duplicate_is_blocked_after_payment_and_after_timeout(run_transfers, wallet):
    results = run_transfers(TRANSFER, TRANSFER, SLOW_TRANSFER, SLOW_TRANSFER)
    assert [DUPLICATE in result for result in results] == [False, True, False, True]
    assert "outcome is unknown" in results[3]
    assert len(wallet.charges) == 2
    assert read_amounts() == [("0.5", "confirmed"), ("0.25", "unknown")]


def test_over_budget_call_runs_once_after_approval(run_transfers, wallet):
    invoke_cli("budget", "set", "0.4", "USDC", "--per", "day")
    (denial,) = run_transfers(TRANSFER)
    assert "0.4 USDC" in denial and wallet.charges == []
    invoke_cli("approve", re.search(r"owl approve ([\w-]+)", denial)[1])
    assert [DUPLICATE in result for result in run_transfers(TRANSFER, TRANSFER)] == [False, True]
    assert (len(wallet.charges), read_amounts()) == (1, [("0.5", "confirmed")])


def test_unavailable_ledger_blocks_payment(run_transfers, wallet, home):
    home.mkdir(exist_ok=True)
    (home / "ledger.db").write_bytes(b"This is not a database. " * 1000)
    (denial,) = run_transfers(TRANSFER)
    assert "Payment blocked" in denial and "ledger.db" in denial
    assert wallet.charges == []


@pytest.mark.parametrize("adapter", PROMPTING_ADAPTERS)
def test_ask_pays_only_if_user_approves(adapter, wallet):
    invoke_cli("budget", "set", "0.4", "USDC", "--per", "day")
    ADAPTERS[adapter](wallet, [TRANSFER], False)
    assert (wallet.charges, read_amounts()) == ([], [])
    ADAPTERS[adapter](wallet, [TRANSFER], True)
    assert (len(wallet.charges), read_amounts()) == (1, [("0.5", "confirmed")])
