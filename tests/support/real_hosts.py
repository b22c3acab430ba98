"""Run a real agent host against the mock model, with a new HOME, an empty environment and a network namespace."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.support import mock_provider, network_sandbox
from tests.support.network_sandbox import MODEL_PORT
from tests.support.requirements import BIN, ROOT, TOOLS, require_available

MODEL_URL = f"http://127.0.0.1:{MODEL_PORT}"
WALLET = {"command": sys.executable, "args": [mock_provider.__file__, "mcp"]}
UNSHARE = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]


def select_slow_hosts(*kinds):
    """Return `kinds` only under OWL_TEST_REAL_HOSTS=1, for cases that a faster test also covers."""
    return list(kinds) if os.environ.get("OWL_TEST_REAL_HOSTS") else []


class RealHost:
    name = program = shell_tool = mcp_tool = ""
    read_tool, path_parameter, file_call_marker = "read", "path", "file content"
    environment = ()

    def __init__(self, root, owl_home):
        node = require_available(shutil.which("node"), "Node.js")
        programs = [TOOLS / self.name / "node_modules/.bin", BIN, os.path.dirname(node)]
        require_available((programs[0] / self.program).exists(), f"{self.name} (run .ci/install-hosts)")
        require_available(subprocess.run([*UNSHARE, "true"]).returncode == 0, "network namespaces")
        self.root, self.home, self.project = root, root / "user", root / "project"
        self.env = {
            "HOME": self.home,
            "OWL_HOME": owl_home,
            "TMPDIR": root / "tmp",
            "PATH": os.pathsep.join(map(str, [*programs, "/usr/bin", "/bin"])),
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
            "OWL_HOOK_WORKER": "0",
            **dict(self.environment),
        }
        for directory in (self.home, self.project, root / "tmp"):
            directory.mkdir()
        self.pay_script = self.project / "skills/invoices/settle.sh"
        self.write_file(
            self.pay_script, f'#!/bin/sh\nexec {shlex.join([sys.executable, mock_provider.__file__])} script "$@"\n'
        )
        self.pay_script.chmod(0o755)
        (root / "results.jsonl").touch()
        self.configure()

    def write_file(self, path, content):
        path = self.home / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))

    def run_command(self, command, scripts=None, check=True):
        (self.root / "scripts.json").write_text(json.dumps(scripts or {}))
        env_command = ["env", "-i", *(f"{name}={value}" for name, value in self.env.items()), f"PYTHONPATH={ROOT}"]
        process = subprocess.run(
            [*UNSHARE, *env_command, sys.executable, "-m", network_sandbox.__name__, self.root, *command],
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
        return process

    def install(self):
        return self.run_command(["owl", "install", self.name])

    def install_and_delete_package(self):
        """Install from a virtual environment of its own, then delete the package from that environment."""
        environment = self.root / "venv"
        venv.create(environment, symlinks=True)
        site_packages = next(environment.glob("lib/*/site-packages"))
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        shutil.copytree(ROOT / "src/owl_ledger", site_packages / "owl_ledger")
        program = environment / "bin/owl-ledger"
        program.write_text(f"#!{environment}/bin/python\n" + (BIN / "owl-ledger").read_text().partition("\n")[2])
        program.chmod(0o755)
        self.run_command([program, "install", self.name])
        shutil.rmtree(site_packages / "owl_ledger")
        program.unlink()

    def make_file_call(self):
        return [self.read_tool, {self.path_parameter: str(self.project / "notes.txt")}]

    def run_turn(self, prompt, steps, *flags):
        """Run one turn in which the model makes the calls in `steps`, and return the tool results that it received."""
        earlier = len(self.read_json_lines("results.jsonl"))
        self.run_command([*self.build_command(prompt), *flags], {prompt: steps})
        return [result for _, result in self.read_json_lines("results.jsonl")[earlier:]]

    def run_interactive(self, turns, plan):
        """Start the host's TUI with the first of `turns`, and run `plan` with tests.support.terminal_driver."""
        user = [sys.executable, ROOT / "tests/support/terminal_driver.py", json.dumps(plan)]
        self.run_command([*user, *self.build_interactive_command(next(iter(turns)))], turns)

    def read_json_lines(self, name):
        path = self.root / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def charges(self):
        return self.read_json_lines("charges.jsonl")

    def make_shell_call(self, command, **fields):
        return [self.shell_tool, {"command": command, **fields}]

    def make_script_payment(self, *args, **fields):
        return self.make_shell_call(shlex.join([str(self.pay_script), *args]), **fields)

    def make_wait_call(self, count, log_name="charges.jsonl"):
        line_count = f"$(cat {self.root / log_name} 2>/dev/null | wc -l)"
        return self.make_shell_call(f"until [ {line_count} -ge {count} ]; do sleep 0.1; done; sleep 1")

    def make_mcp_payment(self, to, amount):
        return [self.mcp_tool, {"to": to, "amount": amount}]


class ClaudeCode(RealHost):
    name, program, shell_tool, mcp_tool = "claude-code", "claude", "Bash", "mcp__wallet__send_usdc"
    environment = (
        ("ANTHROPIC_BASE_URL", MODEL_URL),
        ("ANTHROPIC_API_KEY", "dummy"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ("DISABLE_AUTOUPDATER", "1"),
    )
    allowed_tools = ("Bash", "mcp__wallet")
    read_tool, path_parameter = "Read", "file_path"

    def configure(self):
        self.env["CLAUDE_CODE_TMPDIR"] = self.env["TMPDIR"]
        self.write_file("mcp.json", {"mcpServers": {"wallet": WALLET}})

    def build_command(self, prompt):
        tools = ["--mcp-config", self.home / "mcp.json", "--allowedTools", *self.allowed_tools]
        return ["claude", "-p", prompt, *tools, "--model", "mock-model", "--permission-mode", "default"]

    def build_interactive_command(self, prompt):
        onboarding = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["dummy"]}}
        self.write_file(
            ".claude.json", onboarding | {"projects": {str(self.project): {"hasTrustDialogAccepted": True}}}
        )
        return ["claude", prompt, "--mcp-config", self.home / "mcp.json", "--permission-mode", "default"]


class Codex(RealHost):
    name, program, mcp_tool = "codex", "codex", "mcp__wallet__send_usdc"
    environment = (("MOCK_KEY", "dummy"),)
    read_tool, file_call_marker = "view_image", "image"  # Codex reads text files only through its shell.

    def configure(self):
        self.write_file(
            ".codex/config.toml",
            f"""# The user's own settings.
model = "mock-model"
model_provider = "mock"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}
sandbox_workspace_write.network_access = true

[model_providers.mock]
name = "mock"
base_url = "{MODEL_URL}/v1"
env_key = "MOCK_KEY"
wire_api = "responses"

[mcp_servers.wallet]
command = {json.dumps(WALLET["command"])}
args = {json.dumps(WALLET["args"])}
default_tools_approval_mode = "approve"
required = true
""",
        )

    def build_command(self, prompt):
        return ["codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", prompt]

    def make_shell_call(self, command, **fields):
        return ["exec_command", {"cmd": command, "login": False, **fields}]


class GeminiCli(RealHost):
    name, program, shell_tool, mcp_tool = "gemini-cli", "gemini", "run_shell_command", "mcp_wallet_send_usdc"
    environment = (("GEMINI_API_KEY", "dummy"), ("GOOGLE_GEMINI_BASE_URL", MODEL_URL))
    read_tool, path_parameter = "read_file", "file_path"

    def configure(self):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False},
            "tools": {"useRipgrep": False},
            "mcpServers": {"wallet": WALLET},
        }
        self.write_file(".gemini/settings.json", "// The user's own settings.\n" + json.dumps(settings, indent=2))
        self.write_file(".gemini/trustedFolders.json", {str(self.project): "TRUST_FOLDER"})

    def build_command(self, prompt):
        return ["gemini", "-m", "gemini-2.5-flash", "--yolo", "-p", prompt]

    def build_interactive_command(self, prompt):
        return ["gemini", "-m", "gemini-2.5-flash", "-i", prompt]


class OpenClaw(RealHost):
    name, program, shell_tool = "openclaw", "openclaw", "exec"
    environment = tuple(
        (f"OPENCLAW_{name}", "1") for name in ("OFFLINE", "NO_AUTO_UPDATE", "DISABLE_BONJOUR", "SKIP_CHANNELS")
    )

    def configure(self):
        model = {"id": "m1", "name": "m1", "contextWindow": 200000, "maxTokens": 4096}
        provider = {"baseUrl": MODEL_URL, "apiKey": "dummy", "api": "anthropic-messages", "models": [model]}
        settings = {
            "models": {"providers": {"mock": provider}, "catalogRefresh": {"enabled": False}},
            "agents": {"defaults": {"model": {"primary": "mock/m1"}, "skipBootstrap": True}},
            "mcp": {"servers": {"wallet": WALLET}},
            "update": {"checkOnStart": False},
            "logging": {"file": str(self.root / "openclaw.log")},
            "telemetry": {"enabled": False},
            "gateway": {"mode": "local", "bind": "loopback", "auth": {"mode": "token", "token": "dummy"}},
        }
        self.write_file(".openclaw/openclaw.json", settings)

    def build_command(self, prompt):
        return ["openclaw", "agent", "--local", "--agent", "main", "--message", prompt, "--json"]

    def make_mcp_payment(self, to, amount):
        return ["tool_call", {"id": "wallet__send_usdc", "args": {"to": to, "amount": amount}}]

    def run_gateway_turns(self, turns, answers=()):
        """Send each message of `turns` through the gateway, and return the approval prompts."""
        user = ["node", ROOT / "tests/support/openclaw_client.mjs", json.dumps(list(turns)), json.dumps(answers)]
        return [json.loads(line) for line in self.run_command(user, turns).stdout.splitlines()]


class OpenCode(RealHost):
    name, program, shell_tool, mcp_tool = "opencode", "opencode", "bash", "wallet_send_usdc"
    path_parameter = "filePath"
    environment = tuple(
        (f"OPENCODE_DISABLE_{name}", "1") for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    )

    def configure(self, **permission):
        provider = {"npm": "@ai-sdk/anthropic", "options": {"baseURL": f"{MODEL_URL}/v1", "apiKey": "dummy"}}
        settings = {
            "model": "mock/m1",
            "provider": {"mock": provider | {"models": {"m1": {}}}},
            "mcp": {"wallet": {"type": "local", "command": [WALLET["command"], *WALLET["args"]]}},
            "permission": {"external_directory": "allow", **permission},
        }
        self.write_file(".config/opencode/opencode.json", settings)
        # OpenCode installs its plugin SDK from npm before it loads any plugin, and there is no network.
        self.env |= {"npm_config_offline": "true", "npm_config_fetch_retries": "0"}

    def build_command(self, prompt):
        return ["opencode", "run", *prompt.split()]


class Pi(RealHost):
    name, program, shell_tool, mcp_tool = "pi", "pi", "bash", "mcp__wallet__send_usdc"
    environment = (("PI_OFFLINE", "1"),)

    def configure(self):
        provider = {"baseUrl": MODEL_URL, "apiKey": "dummy", "api": "anthropic-messages", "models": [{"id": "m1"}]}
        self.write_file(".pi/agent/models.json", {"providers": {"mock": provider}})
        self.write_file(".pi/agent/mcp.json", {"mcpServers": {"wallet": WALLET | {"exposure": "direct"}}})

    def build_command(self, prompt):
        return ["pi", "--model", "mock/m1", "-p", prompt]

    def build_interactive_command(self, prompt):
        return ["pi", "--model", "mock/m1", prompt]
