"""One policy file, obeyed by two real servers on PostgreSQL."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from owl_ledger.alerts.destinations import add_destination
from owl_ledger.ledger.policy import get_budget_status
from owl_ledger.ledger.policy_apply import apply_policy, export_policy
from owl_ledger.ledger.policy_replay import replay_history
from owl_ledger.ledger.settings_editor import set_setting
from owl_ledger.ledger.tokens import create_token
from owl_ledger.rpc.errors import ForbiddenError
from tests.support.builders import make_success_result, make_transfer_call, record_payment
from tests.support.receiver import HttpReceiver, wait_until
from tests.support.server import Deployment


@pytest.fixture
def deployment(tmp_path, postgres):
    deployment = Deployment(tmp_path, postgres.create_schema())
    for _ in range(2):
        deployment.start_server()
    yield deployment
    deployment.close()
    shutil.rmtree(deployment.home / "background", ignore_errors=True)


def format_budget(limit, agent=""):
    return f'[[budget]]\nlimit = "{limit} USDC"\nper = "24h"\nagent = "{agent}"\n'


def test_twenty_tokens_stop_at_their_own_limits_under_fleet_budget(deployment):
    limits = {f"buyer-{number}": 1 + number % 4 for number in range(20)}
    agent_budgets = "".join(format_budget(limit, name) for name, limit in limits.items())
    apply_policy(deployment.owner, format_budget(52) + agent_budgets)
    tokens = {name: create_token(deployment.owner, name) for name in (*limits, "unlimited")}

    def pay_until_stopped(name, server):
        with ledgers[name, server.url] as ledger:
            for paid_count in range(60):
                call = make_transfer_call("1", agent="somebody else")
                if ledger.before(call).verdict != "allow":
                    return paid_count
                ledger.after(call, make_success_result())
        return None

    servers = deployment.servers
    ledgers = {(name, item.url): deployment.open_ledger(tokens[name], item.url) for name in tokens for item in servers}
    with ThreadPoolExecutor(8) as pool:
        futures = {name: [pool.submit(pay_until_stopped, name, server) for server in servers] for name in limits}
    assert {name: sum(future.result() for future in pair) for name, pair in futures.items()} == limits
    assert pay_until_stopped("unlimited", servers[1]) == 52 - sum(limits.values())
    assert {status["left"] for status in get_budget_status(deployment.owner)} == {"0"}
    report = replay_history(deployment.owner, format_budget(1, "buyer-3"))
    assert (report["calls"], [call["agent"] for call in report["stopped"]]) == (52, ["buyer-3"] * 3)


def test_agent_cannot_apply_policy_and_link_works_on_either_server(deployment):
    agent, webhook = deployment.open_ledger(), HttpReceiver()
    with pytest.raises(ForbiddenError):
        apply_policy(agent.context, "[limits]")
    apply_policy(deployment.owner, format_budget(1))
    assert '"1 USDC"' in export_policy(deployment.open_ledger(deployment.create_token("viewer")).context)
    set_setting(deployment.owner, "public_url", deployment.servers[1].url)
    add_destination(deployment.owner, webhook.alert_url)
    call = make_transfer_call("5")
    assert agent.before(call).verdict == "deny"
    (link,) = re.findall(r"http://\S+", wait_until(webhook.list_messages)[0]["message"])
    webhook.close()
    form = {"decision": "approve", "version": re.search(r'"version" value="(\w+)"', deployment.http.get(link).text)[1]}
    assert deployment.http.post(link, data=form).status_code == 200
    record_payment(agent, call)
    assert deployment.http.post(link.replace(deployment.servers[1].url, deployment.url), data=form).status_code == 410
