import re
import shlex
import subprocess

from owl_ledger.hosts.setup.settings_file import read_resource
from tests.support.hooks import PAID, TRANSFER, read_amounts, send_hook_events


def test_skill_commands_are_allowed_and_succeed():
    skill = read_resource("skill/SKILL.md")
    table = skill.partition("| Question |")[2].partition("\n\n")[0]
    commands = [*re.findall(r"`([^`]+)`", table), re.search(r"```text\n(.*)\n", skill)[1]]
    assert len(commands) > 10
    send_hook_events("stream", {"event": "after", "tool": "send_usdc", "args": TRANSFER, "result": PAID})
    for command in commands:
        assert send_hook_events("stream", {"event": "before", "tool": "Bash", "args": {"command": command}}) == [
            {"decision": "allow"}
        ]
        if shlex.split(command)[0] != "dashboard.sh":
            subprocess.run(command, shell=True, check=True, capture_output=True)
    assert read_amounts() == [("5", "confirmed"), ("0.05", "confirmed")]
