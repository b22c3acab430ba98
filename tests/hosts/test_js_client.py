import contextlib
import re
import shutil
from pathlib import Path

import pytest

from tests.support.adapters import JS_CLIENT, NODE, require_js_client
from tests.support.cli import run_cli, run_program
from tests.support.hooks import DUPLICATE, read_amounts
from tests.support.server import Deployment


@pytest.mark.parametrize("transport", ["subprocess", "http"])
def test_node_suite_passes(transport, tmp_path, monkeypatch):
    require_js_client()
    with contextlib.closing(Deployment(tmp_path)) as deployment:
        if transport == "http":
            deployment.start_server()
            monkeypatch.setenv("OWL_TOKEN", deployment.create_token())
            monkeypatch.setenv("OWL_SERVER", deployment.url)
        output = run_program(NODE, "--test-reporter=tap", "test/ledger.test.js", cwd=JS_CLIENT).stdout
    assert re.search(r"# pass [1-9]\d+\n# fail 0", output), output


def test_readme_example_blocks_duplicate_from_packed_tarball(tmp_path):
    require_js_client()
    npm = [shutil.which("npm"), "--offline", "--no-audit", "--no-update-notifier"]
    (tmp_path / "package.json").write_text('{"type": "module"}')
    tarball = run_program(*npm, "pack", JS_CLIENT, cwd=tmp_path).stdout.split()[-1]
    run_program(*npm, "install", f"./{tarball}", cwd=tmp_path)
    readme = Path(tmp_path, "node_modules/owl-ledger/README.md").read_text()
    (tmp_path / "example.js").write_text(re.search(r"(?s)```js\n(.*?)```", readme)[1])

    payment_line, denial_line = run_program(NODE, "example.js", cwd=tmp_path).stdout.splitlines()

    assert payment_line.startswith("Paid 5 USDC") and denial_line.startswith(DUPLICATE)
    assert read_amounts() == [("5", "confirmed")]
    run_cli("verify")
