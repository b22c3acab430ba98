"""Programs that only run another command: `sudo`, `npx`, `bash -c`."""

from itertools import takewhile
from typing import Final

from owl_ledger.detect.shell.command import Command
lazy from owl_ledger.detect.shell.loops import multiply_counts

_NODE_OPTIONS: Final = "-p --package --registry --cache -w --workspace --prefix"
_UV_OPTIONS: Final = (
    "--from --with -w --with-requirements -p --python --project --directory --env-file --extra --group --package"
)
# Each wrapper, and its flags that take a value.
_WRAPPERS: Final = {
    "sudo": "-u -g -h -p -C -D -R -T -U --user --group --chdir",
    "doas": "-u -C",
    "env": "-u -C --unset --chdir",
    "time": "-f -o --format --output",
    "timeout": "-s -k --signal --kill-after",
    "gtimeout": "-s -k --signal --kill-after",
    "nice": "-n --adjustment",
    "ionice": "-c -n",
    "stdbuf": "-i -o -e",
    "flock": "-w -E --timeout",
    "nohup": "",
    "setsid": "",
    "command": "",
    "builtin": "",
    "exec": "-a",
    "caffeinate": "-t -w",
    "xargs": "-I -n -P -L -d -a -E -s --max-args --max-procs --delimiter --arg-file",
    "watch": "-n --interval",
    "npx": _NODE_OPTIONS,
    "pnpx": _NODE_OPTIONS,
    "bunx": _NODE_OPTIONS,
    "npm exec": _NODE_OPTIONS,
    "npm x": _NODE_OPTIONS,
    "pnpm dlx": _NODE_OPTIONS,
    "pnpm exec": _NODE_OPTIONS,
    "yarn dlx": _NODE_OPTIONS,
    "yarn exec": _NODE_OPTIONS,
    "bun x": _NODE_OPTIONS,
    "uvx": _UV_OPTIONS,
    "uv run": _UV_OPTIONS,
    "uv tool run": _UV_OPTIONS,
    "pipx run": "--spec --python",
    "poetry run": "",
    "pipenv run": "",
    "pdm run": "",
    "bundle exec": "",
    "conda run": "-n -p --name --prefix",
    "dotenv": "-e -f -c -v",
    "dotenvx run": "-f -e",
    "op run": "--env-file",
    "doppler run": "-p -c --project --config",
    "docker exec": "-e -u -w --env --user --workdir",
    "docker compose exec": "-e -u -w --env --user --workdir",
    "ssh": "-i -p -l -o -F -J -L -R",
}
_FIRST_WORDS: Final = frozenset(name.split()[0] for name in _WRAPPERS)
# These take a duration, a lock file, a container or a host before the command.
_ONE_OPERAND: Final = frozenset({"timeout", "gtimeout", "flock", "docker exec", "docker compose exec", "ssh"})
_PACKAGE_RUNNERS: Final = (_NODE_OPTIONS, _UV_OPTIONS)
_EXEC_FLAGS: Final = {"find": ("-exec", "-execdir", "-ok", "-okdir"), "fd": ("-x", "--exec", "-X", "--exec-batch")}
_MAX_WRAPPERS: Final = 60
SHELLS: Final = frozenset({"bash", "sh", "zsh", "dash", "ksh", "ash", "fish"})


def expand_wrappers(command: Command, *, is_literal: bool = False) -> list[Command]:
    """Return `command` without its wrappers, followed by each command that it runs as `find -exec` does."""
    for _ in range(_MAX_WRAPPERS):
        if (inner := _unwrap_command(command)) is None:
            break
        appends_input = command.program == "xargs" and not any(word.startswith(("-I", "-i")) for word in command.words)
        command = inner
        if appends_input and not (is_literal or inner.stdin or inner.is_read_only):
            command = inner._replace(words=(*inner.words, "${1}"))  # A rule may need the operand that xargs appends.
    commands = [command]
    exec_flags = () if is_literal else _EXEC_FLAGS.get(command.program, ())
    for index in [index for index, word in enumerate(command.words) if word in exec_flags][:_MAX_WRAPPERS]:
        words = tuple(takewhile(lambda word: word not in (";", "+"), command.words[index + 1 :]))
        executed = command._replace(words=words, wrappers=(*command.wrappers, command.program), repeat_count=None)
        commands += expand_wrappers(executed, is_literal=True)
    return commands


def _unwrap_command(command: Command) -> Command | None:
    if command.program not in _FIRST_WORDS:
        return None
    spellings = (" ".join((command.program, *command.words[1:length])) for length in (3, 2, 1))
    name = next((spelling for spelling in spellings if spelling in _WRAPPERS), None)
    if name is None or (name == "command" and command.words[1:2] in (("-v",), ("-V",))):
        return None
    words, env = _skip_options(name, command.words[name.count(" ") + 1 :])
    if not words:
        return None
    if _WRAPPERS[name] in _PACKAGE_RUNNERS:
        words = (_strip_version(words[0]), *words[1:])
    elif name in ("ssh", "watch", "env", "flock") and " " in words[0] and words[0][0] != "/":
        words = ("sh", "-c", " ".join(words))
    repeat_count = None if name == "watch" else command.repeat_count
    if name == "xargs":
        has_other_input = any(
            word.startswith(("-a", "--arg-file", "-d", "--delimiter")) for word in command.words[: -len(words)]
        )
        repeat_count = None if has_other_input else multiply_counts(repeat_count, command.input_count)
    return command._replace(
        words=words,
        env={**command.env, **env},
        wrappers=(*command.wrappers, name),
        repeat_count=repeat_count,
    )


def _skip_options(wrapper: str, words: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, str]]:
    with_value, operands = _WRAPPERS[wrapper].split(), int(wrapper in _ONE_OPERAND)
    env, index = {}, 0
    while index < len(words):
        word = words[index]
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            index += word in with_value
        elif equals and name.isidentifier() and not value.startswith("=") and wrapper not in ("ssh", "watch"):
            env[name] = value
        elif operands:
            operands -= 1
        else:
            break
        index += 1
    return words[index:], env


def _strip_version(package: str) -> str:
    return package[:1] + package[1:].partition("@")[0].partition("==")[0]


def get_nested_line(command: Command) -> str | None:
    """Return the command line that `eval`, `bash -c` or a shell reading standard input runs."""
    if command.program == "eval":
        return " ".join(command.words[1:])
    if command.program not in SHELLS and command.program != "su":
        return None
    words = command.words[1:]
    for index, word in enumerate(words):
        if word.startswith("-") and not word.startswith("--") and "c" in word:
            return next((line for line in words[index + 1 :] if not line.startswith("-")), None)
        if not word.startswith("-") and command.program != "su" and not words[index - 1].endswith("o"):
            return None
    return command.stdin
