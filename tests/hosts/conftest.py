import os

import pytest

from tests.support.requirements import BIN


@pytest.fixture
def isolated_environment(monkeypatch):
    """Remove the machine's own hosts from PATH and the environment."""
    monkeypatch.setenv("PATH", str(BIN))
    for name in list(os.environ):
        if name.startswith(("CLAUDE_", "CODEX_", "GEMINI_", "OPENCLAW_", "OPENCODE_", "PI_")):
            monkeypatch.delenv(name)
