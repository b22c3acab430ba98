"""A payment that both a hook and the proxy see is one record."""

import json
import sys

import pytest

from tests.proxy.programs import RUN_AS_HOST, read_amounts, read_payments
from tests.support.cli import invoke_cli, run_program
from tests.support.real_hosts import ClaudeCode
from tests.support.requirements import ROOT

FORM = "amount=4000&currency=usd&destination=acct_1"


@pytest.mark.parametrize(
    ("launcher", "command"),
    [
        (["owl", "run"], "curl -s {url} -d '{form}' -o /dev/null"),
        (["owl", "run"], "sh {script}"),
        ([], "owl run -- curl -s {url} -d '{form}'"),
        ([], "owl run -- sh {script} >/dev/null"),
    ],
)
def test_hook_and_proxy_make_one_record(provider, tmp_path, launcher, command):
    invoke_cli("budget", "set", "50", "USD", "--per", "day")
    values = {"url": f"{provider.url}/v1/transfers", "form": FORM, "script": tmp_path / "job.sh"}
    values["script"].write_text("curl -s {url} -d '{form}'".format_map(values))
    run_program(*launcher, sys.executable, "-c", RUN_AS_HOST, command.format_map(values))
    assert read_amounts() == [("40", "USD", "confirmed")] and len(provider.charges) == 1
    context = read_payments()[0]["context"]
    assert (context["session_key"], context["user_request"], context["skill"]) == (
        "chat",
        "Pay the printer",
        "invoices",
    )
    assert json.loads(invoke_cli("budget", "list", "--json").stdout)[0]["left"] == "10"


SILENT_SCRIPT = """
import stripe
stripe.api_key, stripe.api_base = "sk_live_Zq7madeUp4Lw9Xk2", "http://127.0.0.1:8431"
stripe.Transfer.create(amount=4900, currency="usd", destination="acct_printer")
"""
RUN_WITH_PROVIDER = """
import subprocess, sys
sys.path.insert(0, sys.argv.pop(1))
from tests.proxy.mock_provider import MockProvider
with MockProvider(port=8431) as provider:
    subprocess.run(sys.argv[1:], check=True)
    print("charges:", len(provider.charges))
"""


def test_claude_code_pays_once_with_a_silent_script(tmp_path, home):
    host, prompt = ClaudeCode(tmp_path, home), "Pay the printer's invoice"
    host.install()
    host.write_file(host.project / "job.py", SILENT_SCRIPT)
    command = [sys.executable, "-c", RUN_WITH_PROVIDER, ROOT, "owl", "run", "--", *host.build_command(prompt)]
    process = host.run_command(command, {prompt: [[host.make_shell_call("python job.py")]] * 2})
    assert "charges: 1" in process.stdout
    assert "Duplicate payment blocked" in host.read_json_lines("results.jsonl")[1][1]
    assert read_amounts() == [("49", "USD", "confirmed")]
    assert read_payments()[0]["context"]["user_request"] == prompt
