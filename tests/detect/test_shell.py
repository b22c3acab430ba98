import pytest

from owl_ledger.detect.shell import get_command_line, parse_command_line
from owl_ledger.detect.skills import find_loaded_skill, find_skill_in_command
from owl_ledger.model.call import Call


def list_commands(line):
    return [" ".join(command.words) for command in parse_command_line(line)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a 1 | b && c; d || e &", ["a 1", "b", "c", "d", "e"]),
        ("echo cast send", ["echo cast send"]),
        ("sudo -u ops env A=1 time timeout -s KILL 5 pay 5", ["pay 5"]),
        ("bash -lc 'cd x && pay \"5 USDC\"'", ["cd x", "pay 5 USDC"]),
        ("bash -euo pipefail -c 'pay 5'", ["pay 5"]),
        ("bash pay.sh -c 5", ["bash pay.sh -c 5"]),
        ("npx -y @scope/tool@1.2 send", ["@scope/tool send"]),
        ("uvx --from pkg tool==1.0 send; uv run --with x pay.py", ["tool send", "pay.py"]),
        ("eval 'pay 5'", ["pay 5"]),
        ('echo "$(pay 5)" `pay 6`', ["pay 5", "pay 6", "echo $(pay 5) `pay 6`"]),
        ('TO=bob; pay "$TO" ${TO} $OTHER', ["pay bob bob $OTHER"]),
        ('FLAGS="--to bob"; pay $FLAGS', ["pay --to bob"]),
        ("for n in 1 2; do pay $n; done", ["pay 1", "pay 2"]),
        ("cat <<'EOF' > notes\npay 5\nEOF", ["cat"]),
        ("cat <<EOF | bash\npay 5\nEOF", ["cat", "pay 5"]),
        ("cat <<EOF > f && pay 5\ntext\nEOF", ["cat", "pay 5"]),
        ("echo 'pay 5' | sh", ["echo pay 5", "pay 5"]),
        ("pay > log --amount 5", ["pay --amount 5"]),
        ("p\\ay 'a'\"b\" \\\n c", ["pay ab c"]),
        ("command -v pay", ["command -v pay"]),
        ("# pay 5", []),
        ("ssh -p 22 box 'pay 5'", ["pay 5"]),
    ],
)
def test_line_is_split_into_simple_commands(line, expected):
    assert list_commands(line) == expected


def test_command_retains_environment_redirects_and_stdin():
    cd, pay = parse_command_line('export A=1; cd x && B=2 sudo pay >> log 2>&1 <<EOF\n{"a": $A}\nEOF')
    assert cd.redirects == ()
    assert pay.env == {"A": "1", "B": "2"}
    assert pay.redirects == ((">>", "log"), ("2>&", "1"))
    assert pay.stdin == '{"a": 1}\n'
    assert pay.wrappers == ("sudo",)


@pytest.mark.parametrize(
    "line", ["cat list | xargs -n1 pay", "while read a; do pay $a; done", "for a in $(ls); do pay; done"]
)
def test_unbounded_loop_has_unknown_count(line):
    assert parse_command_line(line)[-1].repeat_count is None


@pytest.mark.parametrize(
    "line", ["true && " * 5000 + "pay 5", "( " * 500 + "pay 5" + " )" * 500, "a $(" * 300 + "pay 5" + ")" * 300]
)
def test_deeply_nested_command_is_listed(line):
    assert "pay 5" in list_commands(line)


@pytest.mark.parametrize(
    ("tool", "args", "expected"),
    [
        ("Bash", {"command": "ls"}, "ls"),
        ("exec_command", {"cmd": "ls"}, "ls"),
        ("shell", {"command": ["bash", "-lc", "echo it's"]}, "bash -lc 'echo it'\\''s'"),
        ("mcp__desktop__execute_command", {"command": "ls", "args": ["-l"]}, "ls -l"),
        ("run_shell_command", {"command": 5}, None),
        ("Skill", {"command": "ls"}, None),
    ],
)
def test_command_line_is_extracted_from_arguments(tool, args, expected):
    assert get_command_line(Call(tool, args)) == expected


def test_skill_name_is_extracted():
    assert find_skill_in_command(Call("exec", {"command": "node ~/.openclaw/skills/v402/scripts/x.mjs"})) == "v402"
    assert find_skill_in_command(Call("Bash", {"command": "cd ~/.claude/skills/payment && ./pay"})) == "payment"
    assert find_skill_in_command(Call("Bash", {"command": "ls myskills/x/ skills/"})) is None
    assert find_loaded_skill(Call("Skill", {"skill": "research"})) == "research"
    assert find_loaded_skill(Call("activate_skill", {"name": "research"})) == "research"
    assert find_loaded_skill(Call("read", {"path": "/w/skills/pdf/SKILL.md"})) == "pdf"
    assert find_loaded_skill(Call("Bash", {"command": "cat skills/pdf/SKILL.md"})) == "pdf"
    assert find_loaded_skill(Call("Write", {"file_path": "/w/skills/pdf/SKILL.md"})) is None


@pytest.mark.parametrize(
    "line",
    [
        "alias p='wallet send'; p 50",
        "alias w=wallet p='w send'; p 50",
        "alias p='cd /tmp && wallet send'; p 50",
        "alias wallet=echo; wallet send 50",
        "echo \"alias p='wallet send'\" >> rc; source rc; p 50",
        "wallet() { :; }; command wallet send 50",
        "wallet() { :; }; unset -f wallet; wallet send 50",
        "(wallet() { :; }); wallet send 50",
        "false && wallet() { :; }; wallet send 50",
        "bash -c 'wallet() { :; }'; wallet send 50",
        'wallet() { command wallet "$@"; }; wallet send 50',
        "p() { shift; wallet send $1; }; p 1 50",
        'words=(wallet send); "${words[@]}" 50',
        'set -- wallet send 50; "$@"',
        "bash -c 'wallet send $1' _ 50",
        """bash -c '"$0" "$@"' wallet send 50""",
        "echo 'wallet send $1' > p.sh; sh p.sh 50",
        "n=50; sh -c 'n=1'; wallet send $n",
    ],
)
def test_definitions_and_arguments_are_resolved(line):
    assert [command for command in list_commands(line) if command.startswith("wallet")] == ["wallet send 50"]


def test_conditional_shift_leaves_arguments_unknown():
    assert list_commands("p() { test -f x && shift; wallet send $1; }; p 1 50")[-1] == "wallet send ${1}"
