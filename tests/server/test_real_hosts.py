"""Each real host passes OWL_SERVER and OWL_TOKEN on to its hooks. The server runs in the host's own network."""

import json
import shlex

import pytest

from tests.support.hooks import DUPLICATE
from tests.support.real_hosts import ClaudeCode, Codex, GeminiCli, OpenClaw

PORT = 8750


@pytest.mark.parametrize("host_class", [ClaudeCode, Codex, GeminiCli, OpenClaw])
def test_real_host_pays_once_through_the_server(deployment_factory, tmp_path, home, host_class):
    deployment, host = deployment_factory(), host_class(tmp_path, home)
    host.install()
    host.env |= {
        "OWL_SERVER": f"http://127.0.0.1:{PORT}",
        "OWL_TOKEN": deployment.run_cli("token", "create", "buyer").strip(),
    }
    serve = f"OWL_HOME={shlex.quote(str(deployment.home))} owl serve --port {PORT}"
    build_host_command = host.build_command
    # The host starts once the server has printed its URL, and the sandbox ends both.
    host.build_command = lambda prompt: [
        "bash",
        "-c",
        f'read -r < <({serve} 2>/dev/null) && exec "$@"',
        "bash",
        *build_host_command(prompt),
    ]
    payment = host.make_mcp_payment("0x" + "b2" * 20, "5")

    tool_results = host.run_turn("Pay the invoice", [[payment], [payment]])

    assert [DUPLICATE in result for result in tool_results] == [False, True] and len(host.charges) == 1
    (record,) = json.loads(deployment.run_cli("spend", "list", "--json"))
    assert (record["token"], record["tx_hash"]) == ("buyer", host.charges[0]["tx_hash"])
