import json
import shutil
import time
from pathlib import Path

import pytest

from owl_ledger import Call, Result
from owl_ledger.alerts.destinations import add_destination
from owl_ledger.ledger import patterns
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.queries import iterate_payments
from owl_ledger.ledger.settings_editor import set_setting
from owl_ledger.model.payment import Pattern
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.rpc.errors import ForbiddenError
from tests.support.receiver import wait_until
from tests.support.server import Deployment


@pytest.fixture
def deployment(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.start_server()
    yield deployment
    deployment.close()
    shutil.rmtree(deployment.home / "background", ignore_errors=True)


def test_client_usage_log_is_recorded_once(deployment, capsys):
    agent = deployment.open_ledger()
    call = Call("blockrun_stock_price", {"symbol": "EXMP"}, "s1", "c1")
    agent.before(call)
    agent.after(call, Result({"price": 1}))
    lines = [{"tier": "PARTNER", "cost": 0.001}, {"tier": "SIMPLE", "cost": 0.123456789012}]
    log_directory = Path.home() / ".openclaw/blockrun/logs"
    log_directory.mkdir(parents=True)
    (log_directory / "usage-2026-01-01.jsonl").write_text(
        "".join(json.dumps({"timestamp": format_timestamp(time.time()), **line}) + "\n" for line in lines)
    )
    run_maintenance(deployment.open_ledger(deployment.create_token("viewer")).context)
    agent.prompt("s1", "hello")
    run_maintenance(deployment.owner)
    assert [record["amount"]["value"] for record in iterate_payments(deployment.owner, PaymentQuery())] == [
        "0.001",
        "0.123456789012",
    ]
    assert capsys.readouterr().err == ""


def test_server_patterns_and_alerts_require_owner_role(deployment, receiver_factory):
    agent, webhook = deployment.open_ledger(), receiver_factory()
    for change in (
        lambda context: add_destination(context, webhook.alert_url),
        lambda context: patterns.add_pattern(context, Pattern("acme")),
        lambda context: set_setting(context, "repeat_tools", ["feed"]),
    ):
        with pytest.raises(ForbiddenError):
            change(agent.context)
        change(deployment.owner)
    agent.prompt("s1", "hello")
    agent.after(Call("acme", {}, "s1", "c1"), Result("done"))
    assert agent.before(Call("acme", {}, "s1", "c2")).verdict == "deny"
    assert "(agent agent" in wait_until(webhook.list_messages)[0]["message"]
    assert patterns.find_matching_calls(deployment.owner, "acme").calls == 2
    assert not Path(agent.context.home.get_path("background")).exists()
