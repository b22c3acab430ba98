import random
from decimal import Decimal

import pytest

from owl_ledger import Result
from owl_ledger.guard.budgets import compute_period_bounds
from owl_ledger.ledger import policy
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.review import approve_call, resolve_payment
from owl_ledger.ledger.settings import Settings
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Limits, is_listed
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from tests.support.agent import ALICE, BOB, DECLINED, TIMED_OUT, ScriptedAgent
from tests.support.builders import make_address, make_success_result, make_tx_hash

BODY_ONLY = Result('{"price": 187.2}')


def make_unique_transfer(agent, amount, /, **fields):
    return agent.make_transfer(amount, to=make_address(), **fields)


def make_x402_call(agent, path, flags=""):
    return agent.make_call("Bash", {"command": f"npx awal x402 pay https://data.example.com/{path} {flags}"})


def test_budget_sum_is_exact_at_the_limit(agent):
    agent.set_budget("5 USDC")
    for _ in range(50):
        agent.run_call(make_unique_transfer(agent, 0.1))
    assert agent.get_budget_amounts() == [("5", "0", "0")]
    decision = agent.ledger.before(make_unique_transfer(agent, "0.000001", can_ask=True))
    assert decision.verdict == "ask"
    assert "5 USDC a day" in decision.reason
    assert "0 USDC is left" in decision.reason


def test_usage_includes_unknown_and_earlier_payments(agent):
    agent.run_call(make_unique_transfer(agent, "1"))
    agent.run_call(make_unique_transfer(agent, "2"), TIMED_OUT)
    agent.run_call(make_unique_transfer(agent, "50"), DECLINED)
    running = make_unique_transfer(agent, "4")
    agent.ledger.before(running)
    agent.set_budget("10 USDC")
    assert agent.get_budget_amounts() == [("3", "4", "3")]
    assert (
        agent.probe_verdict(make_unique_transfer(agent, "3")),
        agent.probe_verdict(make_unique_transfer(agent, "3.01")),
    ) == ("allow", "ask")
    agent.ledger.after(running, DECLINED)
    assert agent.get_budget_amounts() == [("3", "0", "7")]


def test_manual_entry_cannot_reduce_usage(agent):
    agent.set_budget("5 USDC")
    agent.run_call(make_unique_transfer(agent, "5"))
    log_payment(agent.context, {"kind": "refund", "amount": {"value": "5", "currency": "USDC"}})
    log_payment(agent.context, {"amends": agent.list_payments()[0]["id"], "status": "failed"})
    assert agent.get_budget_amounts() == [("5", "0", "0")]


def test_budget_change_applies_to_open_connections(agent):
    agent.run_call(make_unique_transfer(agent, "5"))
    other = ScriptedAgent(agent.clock)
    budget = other.set_budget("5 USDC")
    assert agent.probe_verdict(make_unique_transfer(agent, "1")) == "ask"
    policy.remove_budget(other.context, budget.id)
    other.ledger.close()
    assert agent.probe_verdict(make_unique_transfer(agent, "1")) == "allow"


def test_other_currency_counts_only_at_configured_rate(agent):
    agent.set_budget("10 USD", stablecoins=False)
    assert "No budget covers USDC" in agent.ledger.before(make_unique_transfer(agent, "1")).reason
    agent.set_budget("10 USD", rates=["2 USDC"])
    agent.run_call(make_unique_transfer(agent, "4"))
    assert agent.get_budget_amounts() == [("8", "0", "2")]
    assert agent.probe_verdict(make_unique_transfer(agent, "1.01")) == "ask"


@pytest.mark.parametrize(
    ("scope", "inside", "outside"),
    [
        ({"agent": "Buyer"}, {"agent": "buyer"}, {"agent": "other"}),
        ({"tool": "send_*"}, {"tool": "mcp__wallet__send_usdc"}, {"tool": "transfer_usdc"}),
        ({"skill": "tips"}, {"skill": "tips"}, {}),
        ({"per": "session"}, {"session": "s1"}, {"session": "s2"}),
    ],
)
def test_budget_counts_only_payments_in_scope(agent, scope, inside, outside):
    agent.set_budget("5 USDC", **scope)
    agent.run_call(make_unique_transfer(agent, "5", **outside))
    agent.run_call(make_unique_transfer(agent, "3", **inside))
    assert (
        agent.probe_verdict(make_unique_transfer(agent, "2", **inside)),
        agent.probe_verdict(make_unique_transfer(agent, "3", **inside)),
    ) == ("allow", "ask")


def test_service_budget_does_not_cover_other_services(agent):
    agent.set_budget("1 USDC", service="data.example.com")
    assert agent.probe_verdict(make_unique_transfer(agent, "5000")) == "allow"
    agent.set_budget("1 USD")
    assert agent.probe_verdict(make_unique_transfer(agent, "5000")) == "ask"


def test_approval_applies_to_new_session_but_not_higher_cap(agent):
    agent.set_budget("1 USDC")
    approve_call(agent.context, agent.ledger.before(make_x402_call(agent, "a", "--max-amount 2000000")).id)
    assert agent.probe_verdict(make_x402_call(agent, "a", "--max-amount 95000000")) == "ask"
    assert agent.probe_verdict(make_x402_call(agent, "a", "--max-amount 2000000")._replace(session="s2")) == "allow"


def test_hold_is_retained_for_uncovered_settlement_currency(agent):
    agent.set_budget("1 USD", assume="0.4", stablecoins=False)
    for merchant in ("First", "Second"):
        receipt = {"status": "paid", "amount": "0.4", "currency": "USDC", "tx_hash": make_tx_hash()}
        agent.run_call(agent.make_call("purchase", {"item": "a", "merchant": merchant}), Result(receipt))
    assert (agent.get_budget_amounts(), agent.get_totals()["unverified"]) == ([("0.8", "0", "0.2")], {"USDC": "0.8"})


@pytest.mark.parametrize("first", ["manual entry", "unknown after 15 minutes"])
def test_hold_is_retained_for_uncovered_amendment_currency(agent, first):
    agent.set_budget("1 USD", assume="0.4", stablecoins=False)
    call, reference = agent.make_call("purchase", {"item": "a"}), make_tx_hash()
    agent.ledger.before(call)
    if first == "manual entry":
        log_payment(agent.context, {"tx_hash": reference})
    else:
        agent.advance_clock(15 * MINUTE)
        run_maintenance(agent.context)
    agent.ledger.after(call, Result({"status": "paid", "amount": "0.4", "currency": "USDC", "tx_hash": reference}))
    assert (agent.get_budget_amounts(), agent.get_totals()["unverified"]) == ([("0.4", "0", "0.6")], {"USDC": "0.4"})


def test_capture_does_not_use_budget_again(agent):
    def stripe(path, data):
        return agent.make_call("Bash", {"command": f"curl https://api.stripe.com/v1/payment_intents{path} {data}"})

    intent = {"id": "pi_3OaQ1xLkdIwHu7ix0", "object": "payment_intent", "amount": 900, "currency": "usd"}
    agent.set_budget("10 USD")
    agent.run_call(
        stripe("", "-d amount=900 -d currency=usd -d confirm=true"), Result(intent | {"status": "requires_capture"})
    )
    agent.run_call(stripe(f"/{intent['id']}/capture", "-X POST"), Result(intent | {"status": "succeeded"}))
    assert agent.get_budget_amounts() == [("9", "0", "1")]


@pytest.mark.parametrize("name", ["EVIL.example.com:443", "evil.example.com.", "https://evil.example.com/x", BOB[2:]])
def test_payee_list_matches_normalized_names(name):
    assert is_listed(("evil.example.com", BOB), name)
    assert not is_listed(("example.com", ALICE), name)


def test_seller_host_is_new_payee_only_once(agent):
    agent.run_call(make_x402_call(agent, "a"), BODY_ONLY)
    resolve_payment(agent.context, agent.list_payments()[0]["id"], paid=True)
    policy.set_limits(agent.context, Limits(ask_new_payee=True))
    other = agent.make_call("Bash", {"command": "npx awal x402 pay https://other.example.com/a"})
    assert (agent.probe_verdict(make_x402_call(agent, "b")), agent.probe_verdict(other)) == ("allow", "ask")


def test_per_call_budget_ignores_history(agent):
    agent.set_budget("5 USDC", per="call")
    agent.run_call(make_unique_transfer(agent, "5"))
    assert (
        agent.probe_verdict(make_unique_transfer(agent, "5")),
        agent.probe_verdict(make_unique_transfer(agent, "5.01")),
    ) == ("allow", "ask")


@pytest.mark.parametrize(
    ("per", "now", "zone", "bounds"),
    [
        ("day", "2026-03-08T12:00", "America/New_York", ("2026-03-08T05:00", "2026-03-09T04:00")),
        ("day", "2026-11-01T06:30", "America/New_York", ("2026-11-01T04:00", "2026-11-02T05:00")),
        ("day", "2026-09-06T12:00", "America/Santiago", ("2026-09-06T04:00", "2026-09-07T03:00")),
        ("week", "2026-03-08T19:00", "Asia/Kolkata", ("2026-03-08T18:30", "2026-03-15T18:30")),
        ("month", "2026-12-31T10:00", "UTC", ("2026-12-01T00:00", "2027-01-01T00:00")),
    ],
)
def test_period_bounds_use_configured_time_zone(per, now, zone, bounds):
    assert compute_period_bounds(per, f"{now}:00.000Z", Settings(zone).zone) == tuple(
        f"{each}:00.000Z" for each in bounds
    )


def test_payment_counts_in_period_of_admission(agent):
    agent.set_budget("5 USDC")
    agent.clock.set_time("2026-03-10T23:59:59")
    late = make_unique_transfer(agent, "5")
    agent.ledger.before(late)
    agent.advance_clock(2)
    agent.run_call(make_unique_transfer(agent, "5"))
    agent.ledger.after(late, make_success_result())
    assert agent.get_budget_amounts() == [("5", "0", "0")]


def test_unknown_price_fallback_order(agent):
    agent.set_budget("1 USDC")
    assert agent.probe_verdict(make_x402_call(agent, "a")) == "ask"
    agent.set_budget("1 USDC", assume="0.1")
    (record,) = agent.run_call(make_x402_call(agent, "a"), BODY_ONLY)
    assert (record["amount"]["value"], agent.get_budget_amounts()) == (None, [("0.1", "0", "0.9")])
    resolve_payment(agent.context, record["id"], True, parse_money("0.25 USDC"))
    assert agent.get_budget_amounts() == [("0.25", "0", "0.75")]
    agent.ledger.before(make_x402_call(agent, "a")._replace(session="s2"))
    assert agent.get_budget_amounts() == [("0.25", "0.25", "0.5")]
    agent.ledger.before(make_x402_call(agent, "c", "--max-amount 400000"))
    assert agent.get_budget_amounts() == [("0.25", "0.65", "0.1")]
    agent.set_budget("1 USDC")
    assert "can't be held" in agent.ledger.before(make_x402_call(agent, "another-resource")).reason


def test_swap_uses_budget_unless_excluded(agent):
    swap = agent.make_call(
        "mp_token_swap", {"chain": "base", "from_token": "USDC", "from_amount": 10, "to_token": "ETH"}
    )
    agent.set_budget("5 USDC")
    assert agent.probe_verdict(swap) == "ask"
    agent.set_budget("5 USDC", swaps=False)
    agent.run_call(swap)
    assert agent.get_budget_amounts() == [("0", "0", "5")]


def test_testnet_payment_uses_no_budget(agent):
    agent.set_budget("1 EUR")
    agent.run_call(agent.make_call("send_usdc", {"to": ALICE, "amount": "50", "network": "base-sepolia"}))
    assert (agent.get_budget_amounts(), agent.get_totals()["test"]) == ([("0", "0", "1")], {"USDC": "50"})


def test_approval_waives_only_displayed_violations(agent):
    agent.run_call(agent.make_transfer("3"))
    approve_call(agent.context, agent.ledger.before(agent.make_transfer("3")).id, HOUR)
    agent.set_budget("7 USDC", per="month")
    agent.run_call(agent.make_transfer("3"))
    agent.advance_clock(HOUR)
    refusal = agent.ledger.before(agent.make_transfer("3"))
    assert "budget" in refusal.reason
    approve_call(agent.context, refusal.id)
    agent.run_call(agent.make_transfer("3"))
    agent.advance_clock(DAY)
    assert agent.probe_verdict(agent.make_transfer("3")) == "deny"


def test_amount_threshold_requires_approval(agent):
    policy.set_limits(agent.context, Limits(ask_above=(parse_money("5 USDC"),)))
    calls = (
        make_unique_transfer(agent, "5"),
        make_unique_transfer(agent, "5.01"),
        make_unique_transfer(agent, "1", tool="send_sol"),
        make_x402_call(agent, "a"),
    )
    assert [agent.probe_verdict(call) for call in calls] == ["allow", "ask", "ask", "ask"]


def test_manual_entry_does_not_make_payee_known(agent):
    agent.run_call(agent.make_transfer("1"))
    log_payment(agent.context, {"payee": BOB, "amount": {"value": "1", "currency": "USDC"}})
    policy.set_limits(agent.context, Limits(ask_new_payee=True))
    assert (agent.probe_verdict(agent.make_transfer("2")), agent.probe_verdict(agent.make_transfer("2", BOB))) == (
        "allow",
        "ask",
    )


def test_payee_lists(agent):
    policy.set_limits(agent.context, Limits(allowed_payees=(ALICE.upper(), "*.example.com"), refused_payees=(BOB,)))
    calls = (
        agent.make_transfer(),
        make_x402_call(agent, "a"),
        make_unique_transfer(agent, "1"),
        agent.make_transfer(to=BOB),
    )
    assert [agent.probe_verdict(call) for call in calls] == ["allow", "allow", "ask", "deny"]


def test_rate_limit(agent):
    policy.set_limits(agent.context, Limits(per_minute=2))
    agent.run_call(make_unique_transfer(agent, "1"))
    agent.ledger.before(make_unique_transfer(agent, "1"))
    assert agent.probe_verdict(make_unique_transfer(agent, "1")) == "deny"
    agent.advance_clock(MINUTE)
    assert agent.probe_verdict(make_unique_transfer(agent, "1")) == "allow"


def test_freeze_denies_only_payments_and_allowances(agent):
    line = f'cast send 0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913 "approve(address,uint256)" {BOB} 1000000'
    calls = (
        agent.make_transfer(),
        agent.make_call("Bash", {"command": line}),
        agent.make_call("Bash", {"command": "ls"}),
    )
    policy.set_frozen(agent.context, True)
    assert [agent.probe_verdict(call) for call in calls] == ["deny", "deny", "allow"]
    policy.set_frozen(agent.context, False)
    assert [agent.probe_verdict(call) for call in calls] == ["allow", "allow", "allow"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("timezone = ", "not valid TOML"),
        ('timezone = "Mars/Olympus"', "Mars/Olympus"),
        ("time_zone = 'UTC'", "not a setting"),
        ("repeat_tools = 'send_usdc'", "must be a list"),
    ],
)
def test_invalid_settings_deny_only_payments(agent, home, text, cause):
    agent.run_call(agent.make_transfer("1"))
    (home / "config.toml").write_text(text)
    decision = agent.ledger.before(agent.make_transfer())
    assert (decision.verdict, cause in decision.reason, "config.toml" in decision.reason) == ("deny", True, True)
    assert agent.probe_verdict(agent.make_call("Read", {"file_path": "a.txt"})) == "allow"


def test_amounts_over_28_digits_are_exact(agent):
    large = "1" + "0" * 40
    agent.set_budget(f"{large}.000000000000000001 USDC")
    log_payment(agent.context, {"amount": {"value": large, "currency": "USDC"}})
    log_payment(agent.context, {"amount": {"value": Decimal("1e-18"), "currency": "usdc"}})
    assert agent.get_totals()["totals"] == {"USDC": f"{large}.000000000000000001"}
    assert agent.get_budget_amounts()[0][2] == "0"


def test_usd_budget_counts_dollar_stablecoins_unless_given_another_rate(agent):
    assert agent.set_budget("10 USD", rates=["0.5 USDT"]).to_json()["rates"] == {"USDT": "0.5", "USDC": "1"}
    agent.run_call(make_unique_transfer(agent, "4"))
    assert agent.get_budget_amounts() == [("4", "0", "6")]


def test_payee_budget_counts_only_that_payee_and_reports_whether_it_has_matched(agent):
    agent.set_budget("5 USDC", payee=ALICE.upper())
    agent.run_call(agent.make_transfer("50", BOB))
    assert not policy.get_budget_status(agent.context)[0]["has_matched"]
    agent.run_call(agent.make_transfer("3"))
    assert [agent.probe_verdict(agent.make_transfer(amount)) for amount in ("2", "2.5")] == ["allow", "ask"]
    agent.advance_clock(DAY)
    assert policy.get_budget_status(agent.context)[0]["has_matched"]


def test_rolling_window_does_not_reset_at_midnight(agent):
    agent.set_budget("5 USDC", per="24h")
    agent.clock.set_time("2026-03-10T23:59:00")
    agent.run_call(make_unique_transfer(agent, "5"))
    agent.advance_clock(DAY - 1)
    assert agent.probe_verdict(make_unique_transfer(agent, "1")) == "ask"
    agent.advance_clock(1)
    assert agent.probe_verdict(make_unique_transfer(agent, "5")) == "allow"


@pytest.mark.parametrize("seed", range(3))
def test_rolling_window_matches_reference_sum(agent, seed):
    rng, payments = random.Random(seed), []
    agent.set_budget("20 USDC", per="1h")
    for _ in range(80):
        agent.advance_clock(rng.choice([0, 1, 60, 600, 600, 1200, -300, 2400, 5000]))
        amount, now = rng.randrange(1, 9), agent.clock()
        used = sum(value for time, value in payments if time > now - HOUR)
        assert agent.get_budget_amounts()[0][0] == str(used)
        call = make_unique_transfer(agent, str(amount))
        assert (agent.ledger.before(call).verdict == "allow") == (used + amount <= 20)
        if used + amount <= 20:
            agent.ledger.after(call, make_success_result())
            payments.append((now, amount))
    assert verify_ledger(agent.context).problems == []


def test_admission_reads_no_more_rows_with_more_open_reservations(agent, monkeypatch):
    def count_rows_read(reservation_count):
        for _ in range(reservation_count):
            agent.ledger.before(make_unique_transfer(agent, "1"))
        agent.run_call(make_unique_transfer(agent, "1"))  # Signing reads each new entry once.
        fetch_all, rows = agent.context.db.fetch_all, []
        with monkeypatch.context() as patch:
            patch.setattr(
                agent.context.db, "fetch_all", lambda *args: (result := fetch_all(*args), rows.extend(result))[0]
            )
            agent.run_call(make_unique_transfer(agent, "1"))
        return len(rows)

    agent.set_budget("1000 USDC")
    policy.set_limits(agent.context, Limits(per_minute=1000))
    count_rows_read(0)
    assert count_rows_read(10) + 30 > count_rows_read(100)
