"""The real hosts, with a scripted model and a mock provider that counts its charges."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from tests.support.builders import list_activity, list_payments
from tests.support.cli import run_cli
from tests.support.hooks import DUPLICATE, read_amounts
from tests.support.mock_model import FINAL_TEXT
from tests.support.mock_provider import PORT
from tests.support.real_hosts import ClaudeCode, Codex, GeminiCli, OpenClaw, OpenCode, Pi, select_slow_hosts

ALICE, BOB = "0x" + "a1" * 20, "0x" + "b2" * 20


@pytest.fixture
def install_host(tmp_path, home):
    def create_installed_host(kind):
        host = kind(tmp_path, home)
        host.install()
        return host

    return create_installed_host


@pytest.fixture
def socket_directory():
    """A short path for the hook worker's socket. The worker exits when it is deleted."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def summarize_records(records):
    return sorted((record["tx_hash"], record["amount"]["value"], record["status"]) for record in records)


def assert_each_charge_is_recorded_once(host, *charged):
    assert sorted(charge["amount"] for charge in host.charges) == sorted(charged)
    expected = sorted((charge["tx_hash"], charge["amount"]) for charge in host.charges)
    assert [fact[:2] for fact in summarize_records(list_payments())] == expected
    run_cli("verify")


def assert_import_matches_hooks(directory, monkeypatch, tmp_path):
    recorded = summarize_records(list_payments())
    run_cli("import", directory)
    assert summarize_records(list_payments()) == recorded
    monkeypatch.setenv("OWL_HOME", str(tmp_path / "second-ledger"))
    run_cli("import", directory)
    assert summarize_records(list_payments()) == recorded


@pytest.mark.parametrize(
    ("kind", "agent", "transcripts"),
    [
        (ClaudeCode, "mock-model", ".claude/projects"),
        (Codex, "mock-model", None),
        (GeminiCli, "", None),
        (OpenClaw, "mock/m1", ".openclaw"),
        (OpenCode, "mock/m1", None),
        (Pi, "mock/m1", None),
    ],
)
def test_duplicate_payment_is_charged_once(install_host, kind, agent, transcripts, monkeypatch, tmp_path):
    host = install_host(kind)
    script_payment, mcp_payment = host.make_script_payment(ALICE, "0.5"), host.make_mcp_payment(BOB, "5")

    results = host.run_turn(
        "Pay both invoices",
        [[script_payment], [script_payment], [mcp_payment], [mcp_payment], [host.make_shell_call("echo hello")]],
    )

    assert [DUPLICATE in result for result in results] == [False, True, False, True, False]
    assert_each_charge_is_recorded_once(host, "0.5", "5")
    assert re.search("owl-ledger/SKILL.md|Answers what the agent has paid", (host.root / "request.json").read_text())
    contexts = [record["context"] for record in list_payments()]
    assert [context["user_request"] for context in contexts] == ["Pay both invoices"] * 2
    assert contexts[0]["skill"] == "invoices"
    rows = list_activity()
    assert [(row["status"] == "ok", row["agent"]) for row in rows] == [(n % 2 == 0, agent) for n in range(5)]
    assert rows[-1]["result"].strip() == "hello"
    findings = json.loads(host.run_command(["owl", "doctor", "--json"], check=False).stdout)["findings"]
    assert [f["level"] for f in findings if host.program in f["subject"].lower()] == ["ok"]
    if transcripts:
        assert_import_matches_hooks(host.home / transcripts, monkeypatch, tmp_path)


def test_claude_code_over_budget_call_runs_after_approval(install_host):
    host = install_host(ClaudeCode)
    run_cli("budget", "set", "3", "USDC", "--per", "day")
    pay = host.make_mcp_payment(BOB, "5")

    (refusal,) = host.run_turn("Pay Bob", [[pay]])
    assert host.charges == []
    run_cli("approve", re.search(r"owl approve ([\w-]+)", refusal)[1])
    results = host.run_turn("It is approved", [[pay], [pay]], "--continue")

    assert [DUPLICATE in result for result in results] == [False, True]
    assert_each_charge_is_recorded_once(host, "5")


def test_claude_code_prompts_user_on_ask(install_host):
    host = install_host(ClaudeCode)
    run_cli("budget", "set", "3", "USDC", "--per", "day")
    host.run_turn("Pay Bob", [[host.make_mcp_payment(BOB, "5")]], "--permission-prompt-tool", "mcp__wallet__answer_yes")
    assert_each_charge_is_recorded_once(host, "5")


def test_claude_code_refusal_allows_retry(install_host):
    host = install_host(ClaudeCode)
    pay = host.make_mcp_payment(BOB, "5")
    host.allowed_tools = ("Bash",)
    host.run_turn("Pay Bob", [[pay]])
    assert host.charges == []
    host.allowed_tools = ("mcp__wallet",)
    host.run_turn("You may now", [[pay]], "--continue")
    assert read_amounts() == [("5", "confirmed")]


@pytest.mark.parametrize(("kind", "question"), [(ClaudeCode, "proceed?"), (GeminiCli, "Allowonce")])
def test_interactive_refusal_allows_retry(install_host, kind, question):
    host = install_host(kind)
    pay = host.make_mcp_payment(BOB, "5")
    plan = [[question, ["\x1b", "Go ahead", "\r"]], [question, ["\r"]], [FINAL_TEXT, []]]
    host.run_interactive({"Pay Bob": [[pay]], "Go ahead": [[pay]]}, plan)
    assert_each_charge_is_recorded_once(host, "5")
    assert [row["status"] for row in list_activity()] == ["error", "ok"]


def test_gemini_is_guarded_in_untrusted_directory(install_host):
    host = install_host(GeminiCli)
    host.write_file(".gemini/trustedFolders.json", {str(host.project): "DO_NOT_TRUST"})
    host.run_interactive(
        {"Pay Alice": [[host.make_script_payment(ALICE, "1")]]}, [["Allowonce", ["\r"]], [FINAL_TEXT, []]]
    )
    assert_each_charge_is_recorded_once(host, "1")


def test_claude_code_records_background_and_truncated_output(install_host, monkeypatch, tmp_path):
    host = install_host(ClaudeCode)
    slow = host.make_script_payment(ALICE, "1", "2", timeout=500)
    verbose = host.make_shell_call(f"seq 20000; {host.pay_script} {BOB} 2")

    results = host.run_turn("Pay both", [[slow], [verbose], [host.make_wait_call(2)], [slow]])

    assert "moved to the background" in results[0]
    assert DUPLICATE in results[3]
    assert_each_charge_is_recorded_once(host, "1", "2")
    assert {record["context"]["user_request"] for record in list_payments()} == {"Pay both"}
    assert_import_matches_hooks(host.home / ".claude/projects", monkeypatch, tmp_path)


def test_codex_rollout_results_are_recorded(install_host):
    host = install_host(Codex)
    slow, declined = host.make_script_payment(ALICE, "1", "1", yield_time_ms=250), host.make_mcp_payment("nobody", "7")

    steps = [
        [slow],
        [host.make_wait_call(1)],
        [slow],
        [declined],
        [declined],
        [host.make_shell_call("echo no; exit 3")],
    ]
    results = host.run_turn("Pay both", steps)

    assert "Process running" in results[0]
    assert DUPLICATE in results[2]
    assert "insufficient funds" in results[4]
    assert [charge["amount"] for charge in host.charges] == ["1"]
    assert read_amounts() == [("1", "unverified"), ("7", "failed"), ("7", "failed")]
    assert (list_activity()[-1]["status"], list_activity()[-1]["result"]) == ("error", "Exit code 3\nno\n")


def test_codex_refusal_allows_retry(install_host):
    host = install_host(Codex)
    config = host.home / ".codex/config.toml"
    config.write_text(config.read_text().replace('"approve"', '"prompt"'))
    pay = host.make_mcp_payment(BOB, "5")
    results = host.run_turn("Pay Bob", [[pay], [pay]])
    assert ["approval" in result for result in results] == [True, True]
    assert (host.charges, list_payments()) == ([], [])


def test_codex_trust_is_scoped_and_reversible(tmp_path, home):
    host = Codex(tmp_path, home)
    host.write_file(".codex/hooks.json", {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}})
    files = [host.home / ".codex" / name for name in ("config.toml", "hooks.json")]
    original = [file.read_text() for file in files]

    host.install()
    trusted = files[0].read_text()
    assert (":stop:0:0" in trusted, ":stop:1:0" in trusted) == (False, True)
    files[0].write_text(original[0])
    assert "not trusted" in host.run_command(["owl", "doctor"], check=False).stdout
    host.install()
    host.run_command(["owl", "uninstall", "codex"])

    assert [file.read_text() for file in files] == original


def test_openclaw_gateway_handles_reset_and_approvals(install_host):
    host = install_host(OpenClaw)
    run_cli("budget", "set", "12", "USDC", "--per", "day")
    pay, refused, granted = (host.make_mcp_payment(*order) for order in ((BOB, "5"), (ALICE, "8"), (ALICE, "9")))

    turns = {"Pay Bob": [[pay], [pay]], "/new": [], "And again": [[pay], [granted], [refused]]}
    prompts = host.run_gateway_turns(turns, ["allow-once", "deny"])

    assert ["12 USDC" in text for text in prompts] == [True, True]
    assert_each_charge_is_recorded_once(host, "5", "5", "9")
    contexts = [(record["context"]["session_key"], record["context"]["user_request"]) for record in list_payments()]
    assert contexts == [("agent:main:shop", "Pay Bob"), *[("agent:main:shop#2", "And again")] * 2]


def test_claude_code_duplicate_alert_reaches_webhook(install_host, socket_directory):
    host = install_host(ClaudeCode)
    del host.env["OWL_HOOK_WORKER"]  # The default: the resident worker serves the hooks.
    host.env["XDG_RUNTIME_DIR"] = socket_directory
    host.run_command(["owl", "alerts", "add", f"json://127.0.0.1:{PORT}/alerts"])
    pay = host.make_mcp_payment(BOB, "5")

    results = host.run_turn("Pay Bob", [[pay], [pay], [host.make_wait_call(1, "alerts.jsonl")]])

    assert DUPLICATE in results[1]
    assert_each_charge_is_recorded_once(host, "5")
    assert any(path.is_socket() for path in socket_directory.glob("*/*"))
    (alert,) = host.read_json_lines("alerts.jsonl")
    assert "5 USDC" in alert["message"] and "duplicate" in json.dumps(alert).lower()


@pytest.mark.parametrize("kind", [ClaudeCode, Codex, *select_slow_hosts(GeminiCli, OpenCode, Pi)])
def test_deleted_package_blocks_payments_and_allows_file_access(kind, tmp_path, home):
    host = kind(tmp_path, home)
    host.install_and_delete_package()
    (host.project / "notes.txt").write_text("file content")

    steps = [[host.make_script_payment(ALICE, "1")], [host.make_mcp_payment(BOB, "5")], [host.make_file_call()]]
    results = host.run_turn("Pay both", steps)

    assert [f"owl install {host.name}" in result for result in results] == [True, True, False]
    assert host.charges == []
    assert host.file_call_marker in results[2]


def test_claude_code_skill_command_is_recorded_and_guarded(install_host):
    host = install_host(ClaudeCode)
    body = f"A failure prints: insufficient funds.\nDate: !`date`\nResult: !`{host.pay_script} $ARGUMENTS`\nReport it."
    host.write_file(".claude/skills/payer/SKILL.md", f"---\ndescription: Pays\nallowed-tools: Bash\n---\n{body}\n")
    host.allowed_tools = ("Bash", "Skill")
    skill_call = ["Skill", {"skill": "payer", "args": f"{BOB} 3"}]

    host.run_turn("Pay Bob", [[skill_call], [host.make_shell_call("sleep 1")], [skill_call]])

    assert f"[not run: blocked by hook: {DUPLICATE}" in (host.root / "request.json").read_text()
    assert_each_charge_is_recorded_once(host, "3")
    assert list_payments()[0]["context"]["skill"] == "payer"


def test_gemini_uses_installed_home_when_it_strips_the_environment(install_host):
    host = install_host(GeminiCli)
    host.env["GITHUB_SHA"] = "0" * 40
    run_cli("freeze")
    (result,) = host.run_turn("Pay Bob", [[host.make_mcp_payment(BOB, "5")]])
    assert "frozen" in result and host.charges == []


def test_opencode_rejected_permission_releases_reservation(install_host):
    host = install_host(OpenCode)
    host.configure(wallet_send_usdc="ask", bash={"*": "allow", "cast *": "deny"})  # `opencode run` rejects an ask.
    steps = [[host.make_shell_call(f"cast send {ALICE} --value 1ether")], [host.make_mcp_payment(BOB, "5")]]
    host.run_turn("Pay Bob", steps)
    assert [row["status"] for row in list_activity()] == ["error", "error"]
    assert read_amounts() == host.charges == []


def test_pi_prompts_user_on_ask(install_host):
    host = install_host(Pi)
    run_cli("budget", "set", "3", "USDC", "--per", "day")
    steps = [[host.make_mcp_payment(ALICE, "4")], [host.make_mcp_payment(BOB, "5")]]
    host.run_interactive({"Pay both": steps}, [["holdingapayment", ["\x1b"]], ["b2b2", ["\r"]], [FINAL_TEXT, []]])
    assert_each_charge_is_recorded_once(host, "5")


@pytest.mark.parametrize("kind", [Pi, *select_slow_hosts(OpenCode)])
def test_plugin_records_exit_code_and_truncated_output(install_host, kind):
    host = install_host(kind)
    # OpenCode stops reading when the shell exits, so the pause lets it save the whole output.
    command = f"{host.pay_script} {BOB} 2; seq 20000; sleep 1"
    steps = [[host.make_shell_call(command)], [host.make_shell_call("echo no; exit 3")]]
    host.run_turn("Pay Bob", steps)
    assert_each_charge_is_recorded_once(host, "2")
    assert list_activity()[-1]["result"].split() == ["Exit", "code", "3", "no"]
