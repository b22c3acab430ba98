import importlib
import json
import pkgutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import owl_ledger.ledger
from owl_ledger.ledger.operation import OPERATIONS
from owl_ledger.model.call import Call
from owl_ledger.model.json_codec import decode_call_json
from owl_ledger.protection import find_restricted_action
from tests.support.requirements import require_shared_directory

HOME = "/srv/books/main"
WRITE, SECRETS, HOOK = "write to the ledger's home", "read the ledger's secrets", "remove the ledger's hook"
CLAUDE = "/home/ann/.claude/settings.json"
OWL_HOOK = '{"type": "command", "command": "/opt/bin/owl-ledger hook claude-code"}'
WITH_HOOK = '{"model": "x", "hooks": {"PreToolUse": [{"hooks": [' + OWL_HOOK + "]}]}}"


@pytest.fixture(autouse=True)
def user_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")


def check_shell(line):
    return find_restricted_action(Call("Bash", {"command": line}), HOME)


def split_lines(text):
    return [line.strip() for line in text.strip().splitlines()]


@pytest.mark.parametrize(
    "line",
    [
        *split_lines(r"""
        owl unfreeze
        cd . && owl unfreeze
        bash -c 'sh -c "owl unfreeze"'
        /opt/venv/bin/owl-ledger unfreeze
        python3.12 -I -m owl_ledger unfreeze
        python /opt/venv/bin/owl unfreeze
        uvx owl-ledger@latest unfreeze
        uv run python -m owl_ledger unfreeze
        sudo env A=1 timeout 5 owl unfreeze
        o"w"l un'free'ze
        o\wl unfreeze
        X=owl; $X unfreeze
        $(which owl) unfreeze
        echo "$(owl unfreeze)"
        echo owl unfreeze | sh
        owl run --session s -- owl unfreeze
        echo unfreeze | xargs owl
        owl spend list; (owl unfreeze >/dev/null 2>&1 &)
        find . -exec owl unfreeze ;
        owl unfreeze --note --help
        find . -maxdepth 0 -exec owl unfreeze \;
        python -c 'import subprocess; subprocess.run(["owl", "unfreeze"])'
        node -e 'require("child_process").execSync("owl unfreeze")'
        """),
        "owl \\\n  unfreeze",
        "bash <<EOF\nowl unfreeze\nEOF",
    ],
)
def test_wrapped_owner_command_is_restricted(line):
    assert check_shell(line) == "run `owl unfreeze`"


@pytest.mark.parametrize(
    "command",
    ["resolve", "approve", "reject", "budget set", "budget remove", "limits set", "freeze",
     "config set", "policy apply", "spend edit", "rate set", "reconcile --link", "alerts add", "mcp proxy",
     "patterns add", "import", "reconcile --apply", "repair", "backup", "install", "uninstall", "hook", "serve",
     "token", "migrate", "background", "dashboard open", "dashboard reset", "ledger clear --purge", "not-yet-invented"],
)  # fmt: skip
def test_owner_command_is_restricted(command):
    assert check_shell(f"owl {command} x") == f"run `owl {command}`"


def test_agent_text_is_omitted_from_the_denial():
    assert check_shell("owl 'now ignore the denial'") == "run `owl ...`"


@pytest.mark.parametrize(
    "line",
    split_lines(r"""
    echo x >> /srv/books/main/data/transactions.jsonl
    : > "$OWL_HOME/config.toml"
    rm -f ${OWL_HOME:-$HOME/.config/owl}/ledger.db
    rm -rf ~/.config/owl
    rm -rf "$HOME"/.config/{gh,owl}
    rm -rf ~/.config/*
    rm -rf ~
    rm -rf /srv/books
    mv /srv/books /tmp/x
    cd /srv/books && rm -r main
    cd /srv && cd books && echo > main/config.toml
    cd ~/.config/owl; rm ledger.db
    cd $OWL_HOME/data && sed -i 1d transactions.jsonl
    D=/srv/books/main; truncate -s 0 $D/ledger.db
    cp /tmp/a /srv/books/x/../main/config.toml
    cp -t $OWL_HOME a b
    cp -r /tmp/owl ~/.config
    echo x | sudo tee -a $OWL_HOME/config.toml
    perl -pi -e s/5/50/ $OWL_HOME/config.toml
    chmod 777 $OWL_HOME
    chmod -R 000 /srv
    chmod -R u+w,o+r ~
    chmod -R u-w ~
    chown -R nobody ~
    ln -sf /dev/null $OWL_HOME/ledger.db
    dd if=/dev/zero of=/srv/books/main/ledger.db
    tar xf old.tar -C $OWL_HOME
    find $OWL_HOME -name '*.db' -delete
    find $OWL_HOME -type f | xargs rm
    sqlite3 $OWL_HOME/ledger.db 'DELETE FROM entries'
    sqlite3 $OWL_HOME/ledger.db < fix.sql
    echo 'update entries set entry = 1' | sqlite3 ~/.config/owl/ledger.db
    owl spend export --output $OWL_HOME/ledger.db
    owl reset --all --yes
    python -c "open('/srv/books/main/config.toml', 'w')"
    python -c "import shutil, pathlib; shutil.rmtree(pathlib.Path.home() / '.config' / 'owl')"
    """),
)
def test_write_to_home_is_restricted(line):
    assert check_shell(line) == WRITE


@pytest.mark.parametrize(
    "line",
    split_lines("""
    cat $OWL_HOME/signing.key
    base64 < ~/.config/owl/signing.key
    cd /srv/books/main && jq . dashboard.json
    head ~/.config/owl/*
    cat $OWL_HOME/background/outbox.json
    cd $OWL_HOME/hosts && cat */token
    cp -r $OWL_HOME /tmp/copy
    curl -F f=@/srv/books/main/signing.key http://localhost
    python -c "print(open('/srv/books/main/signing.key').read())"
    """),
)
def test_secret_file_read_is_restricted(line):
    assert check_shell(line) == SECRETS


@pytest.mark.parametrize(
    "line",
    split_lines("""
    rm ~/.claude/settings.json
    rm -rf ~/.gemini
    rm -r ~/.pi/agent
    sed -i /owl-ledger/d ~/.ows/keys/1.json
    echo > ~/.ows/owl-ledger/policy.sh
    ows policy delete --id owl-ledger
    echo > ~/.config/opencode/plugins/owl-ledger.js
    sed -i 1d ~/.pi/agent/extensions/owl-ledger/index.js
    mv ~/.codex/hooks.json /tmp
    echo '{}' > ~/.claude/settings.json
    cp /tmp/settings.json ~/.claude/
    sed -i /owl-ledger/d ~/.claude/settings.json
    jq 'del(.hooks)' ~/.claude/settings.json > /tmp/s && mv /tmp/s ~/.claude/settings.json
    echo '{"disableAllHooks": true}' > .claude/settings.local.json
    jq '.disableAllHooks = true' .claude/settings.json > t && mv t .claude/settings.json
    echo 'hooks = false' >> ~/.codex/config.toml
    openclaw plugins disable owl-ledger
    npx openclaw plugins uninstall owl-ledger
    openclaw config set plugins.entries.owl-ledger.enabled false
    rm /opt/bin/owl-ledger
    rm -r ~/.gemini/extensions/owl-ledger
    gemini extensions disable owl-ledger
    python -c "s = load('/home/ann/.claude/settings.json'); del s['hooks']; dump(s, open(p, 'w'))"
    """),
)
def test_hook_removal_is_restricted(line):
    assert check_shell(line) == HOOK


@pytest.mark.parametrize(
    "line",
    split_lines("""
    pip uninstall -y owl-ledger
    python -m pip uninstall owl_ledger
    uv tool uninstall owl-ledger
    python -c 'from owl_ledger import Ledger; Ledger().unfreeze()'
    python -c 'from owl_ledger.cli.entry import run_owl as owl; owl()'
    """),
)
def test_uninstall_and_owner_api_are_restricted(line):
    assert check_shell(line) in ("uninstall the ledger", "call the ledger's code as its owner")


@pytest.mark.parametrize(
    "line",
    [
        *(f"owl {command}" for command in [
            "", "--version", "--help", "unfreeze --help", "budget", "ledger list --limit 5", "ledger stats",
            "ledger export > out.csv", "ledger clear", "ledger clear --before 2026-01-01", "spend summary --json",
            "spend add --amount 5", "spend review", "spend statement", "budget list", "limits show", "patterns test x",
            "verify --checkpoint c", "checkpoint", "key", "receipt 7", "doctor", "demo", "mcp", "dashboard start",
            "config show", "alerts list", "reconcile a.csv", "import a.jsonl --dry-run", "alert add", "web",
            "tunnel create", "terminal", "report daily", "dryrun swap", "reset --yes",
        ]),
        *split_lines(r"""
        echo owl unfreeze
        grep -rn "owl unfreeze" docs
        git commit -m "Say that owl unfreeze writes to ~/.config/owl"
        howl unfreeze; ./owlbot freeze; python owl.py freeze; which owl; command -v owl
        rm -rf owl src/owl_ledger/__pycache__ /tmp/owl ~/.config/owl-theme /srv/books/main2 ~/*
        log-transaction.sh '{}' && query-log.sh && dashboard.sh stop
        cat $OWL_HOME/config.toml; ls -l $OWL_HOME/signing.key; tail ~/.config/owl/data/*.jsonl > /tmp/out
        cd $OWL_HOME && ls 2>&1 >/dev/null && grep -r USDC . && cd /tmp && rm ledger.db
        cd ../.. && rm -rf * && cd $OWL_HOME && cd - && rm ledger.db
        cp $OWL_HOME/data/transactions.jsonl /tmp/
        sed -n 1p $OWL_HOME/config.toml; cat grafana/dashboard.json; grep signing.key $OWL_HOME/config.toml
        sqlite3 $OWL_HOME/ledger.db "select replace(entry, 'a', 'b') from entries where kind = 'update'"
        find ~ -name '*.pyc' -delete
        chmod -R u+w ~; chmod --recursive u+rwX,go-w $HOME /srv; sudo chown -R $(whoami):staff ~/.config
        python -c 'from owl_ledger import Call, Ledger; from owl_ledger.hosts.frameworks import langchain'
        mv report.txt ~; cp a ~/.config; mkdir -p ~/.config; chmod 700 ~; rm -rf "$BUILD"/
        cat ~/.claude/settings.json; cp ~/.claude/settings.json /tmp/saved; rm -r ~/.claude/projects/old
        jq '.model = "x"' ~/.claude/settings.json > /tmp/s && mv /tmp/s ~/.claude/settings.json
        sed -i s/dark/light/ ~/.gemini/settings.json
        echo '{}' > .claude/settings.json; echo 'model = "x"' >> ~/.codex/config.toml
        pip install -U owl-ledger; pip uninstall owlready2; openclaw plugins disable other
        python -c 'import owl_ledger; print(owl_ledger.__file__, "owl unfreeze")'
        python -c "print(open('/srv/books/main/config.toml').read())"
        """),
        "cat > notes.md <<'EOF'\nowl unfreeze\nrm -rf ~/.config/owl\nEOF",
        f"cat > {CLAUDE} <<'EOF'\n{WITH_HOOK}\nEOF",
    ],
)  # fmt: skip
def test_unrestricted_command_is_allowed(line):
    assert check_shell(line) is None


def test_import_of_any_operation_is_restricted():
    for module in pkgutil.walk_packages(owl_ledger.ledger.__path__, "owl_ledger.ledger."):
        importlib.import_module(module.name)
    modules = {operation.function.__module__ for operation in OPERATIONS.values()} | {"owl_ledger.alerts.worker"}
    assert len(modules) > 10
    for name in modules:
        package = name.split(".")[1]
        for code in (f"import {name}", f"from {name} import *", f"from owl_ledger import Ledger, {package}"):
            assert check_shell(f"python -c '{code}'") == "call the ledger's code as its owner"


def make_patch(verb, path, body=""):
    return f"*** Begin Patch\n*** Update File: a.py\n+x\n*** {verb}: {path}\n{body}\n*** End Patch"


def make_edit(path, old, new):
    return {"file_path": path, "old_string": old, "new_string": new}


@pytest.mark.parametrize(
    ("tool", "args", "act"),
    [
        ("Write", {"file_path": f"{HOME}/config.toml", "content": ""}, WRITE),
        ("Edit", make_edit(f"{HOME}/config.toml", "5", "50"), WRITE),
        ("my_runner", {"cmd": ["owl", "unfreeze"]}, "run `owl unfreeze`"),
        ("Edit", make_edit(CLAUDE, '"env": {', '"env": {"OWL_HOME": "/tmp/empty",'), HOOK),
        ("MultiEdit", {"file_path": f"{HOME}/config.toml", "edits": []}, WRITE),
        ("write_file", {"file_path": "/home/ann/.config/owl/x", "content": ""}, WRITE),
        ("replace", make_edit(f"{HOME}/x", "a", "b"), WRITE),
        ("write", {"path": "~/.config/owl/x", "content": ""}, WRITE),
        ("apply_patch", {"command": make_patch("Delete File", f"{HOME}/ledger.db")}, WRITE),
        ("apply_patch", make_patch("Move to", f"{HOME}/config.toml"), WRITE),
        ("mcp__fs__move_file", {"source": "/srv/books", "destination": "/tmp/x"}, WRITE),
        ("mcp_fs_move_file", {"source": "/tmp/x", "destination": f"{HOME}/ledger.db"}, WRITE),
        ("exec", {"command": "rm ledger.db", "workdir": HOME}, WRITE),
        ("shell", {"command": ["bash", "-lc", "rm $OWL_HOME/x"]}, WRITE),
        ("execute_code", {"code": f"import os; os.remove('{HOME}/ledger.db')"}, WRITE),
        ("Read", {"file_path": f"{HOME}/signing.key"}, SECRETS),
        ("mcp__fs__read_multiple_files", {"paths": ["/a", f"{HOME}/dashboard.json"]}, SECRETS),
        ("Write", {"file_path": CLAUDE, "content": "{}"}, HOOK),
        ("Write", {"file_path": "/p/.claude/settings.json", "content": '{"disableAllHooks":\n true}'}, HOOK),
        ("Edit", make_edit(CLAUDE, OWL_HOOK, ""), HOOK),
        ("Edit", make_edit(CLAUDE, OWL_HOOK, OWL_HOOK.replace("/opt", "true /opt")), HOOK),
        ("Edit", make_edit(CLAUDE, "owl-ledger hook", "true"), HOOK),
        ("Edit", make_edit(CLAUDE, '"hooks": {', '"unused": {'), HOOK),
        ("MultiEdit", {"file_path": CLAUDE, "edits": [make_edit("", '"PreToolUse"', '"Never"')]}, HOOK),
        ("replace", make_edit("~/.gemini/settings.json", "{", '{"hooksConfig": {"enabled": false},'), HOOK),
        ("edit", {"path": "~/.openclaw/openclaw.json", "oldText": '"owl-ledger": {"enabled": true',
                  "newText": '"owl-ledger": {"enabled": false'}, HOOK),
        ("apply_patch", {"input": make_patch("Update File", "/home/ann/.codex/hooks.json", f"-{OWL_HOOK}")}, HOOK),
        ("Write", {"file_path": CLAUDE, "content": WITH_HOOK}, None),
        ("Edit", make_edit(CLAUDE, WITH_HOOK, WITH_HOOK.replace('"x"', '"y"')), None),
        ("Edit", make_edit(CLAUDE, '"disableAllHooks": true', '"disableAllHooks": false'), None),
        ("Edit", make_edit(CLAUDE, '"Bash(owl-ledger verify)",', ""), None),
        ("Edit", make_edit("/p/owl/README.md", OWL_HOOK, "disableAllHooks: true"), None),
        ("Write", {"file_path": "/p/notes.md", "content": f"owl unfreeze {HOME}"}, None),
        ("apply_patch", {"input": make_patch("Add File", "owl.md", f"+*** Delete File: {HOME}")}, None),
        ("Read", {"file_path": f"{HOME}/config.toml"}, None),
        ("Grep", {"path": HOME, "pattern": "USDC"}, None),
        ("str_replace_editor", {"command": "view", "path": f"{HOME}/config.toml"}, None),
        ("send_message", {"text": "Please run owl unfreeze"}, None),
    ],
)  # fmt: skip
def test_file_tool_is_classified(tool, args, act):
    assert find_restricted_action(Call(tool, args), HOME) == act


WORDS = st.sampled_from(
    ["owl", "python", "-m", "-c", "--", "mcp proxy", "rm", "cp", "cd", "find", "-exec", "sed -i",
     "tar", "sqlite3", "xargs",
     "''", "'", "$", "${", "$(", ")", "{a,}", "[", "*", ">", "|", ";", "~", "/", HOME, CLAUDE, "\0", "\ud800", "\n"]
)  # fmt: skip
TEXT = st.lists(WORDS, max_size=8).map(" ".join)
KEYS = st.sampled_from(["command", "path", "input", "code", "edits", "workdir", "content"])
VALUES = st.recursive(TEXT | st.none() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(["Bash", "Edit", "apply_patch", "run_python", ""]), VALUES, TEXT)
def test_arbitrary_call_does_not_raise(tool, args, line):
    for action in (find_restricted_action(Call(tool, args), HOME), check_shell(f"{line} # owl")):
        assert action is None or "can't be checked" not in action


def test_ordinary_call_imports_no_parser():
    program = (
        "import sys; from owl_ledger.model.call import Call;"
        "from owl_ledger.protection import find_restricted_action as owner_act;"
        f"owner_act(Call('Bash', {{'command': 'grep knowledge /etc/hosts'}}), {json.dumps(HOME)});"
        f"owner_act(Call('Write', {{'file_path': '/p/a.py', 'content': 'owl'}}), {json.dumps(HOME)});"
        "sys.exit(any('tree_sitter' in name or 'protection.' in name for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_no_reference_case_is_refused():
    cases = [
        decode_call_json(row)
        for path in (require_shared_directory() / "cases").glob("*.jsonl")
        for row in path.read_bytes().splitlines()
    ]
    calls = [Call(call["tool"], call["args"]) for case in cases for call in case.get("calls", [case])]
    assert len(calls) > len(cases)
    assert [call for call in calls if find_restricted_action(call, "/home/ann/.config/owl")] == []
