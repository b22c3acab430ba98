"""Find the script that a command runs, and split its arguments. No parser is loaded."""

from collections.abc import Container, Sequence
from typing import Final

from owl_ledger.detect.parsing.identifiers import make_word_set, split_identifier, to_snake_case
from owl_ledger.detect.shell.command import READ_ONLY_PROGRAMS, Command
from owl_ledger.detect.shell.wrappers import SHELLS

INTERPRETERS: Final = SHELLS | make_word_set("python pypy node nodejs tsx ts-node ruby perl php source . pwsh")
_RUNNERS: Final = make_word_set(
    "npm pnpm yarn bun deno make just task mise rake go cargo gradle gradlew mvn dotnet uv poetry"
)
_BUILD_TASKS: Final = make_word_set(
    "test tests spec unittest pytest e2e build lint check typecheck fmt format vet clippy compile bench coverage "
    "install ci add remove mock fixture fixtures docs tool"
)
_CONTAINERS: Final = ("docker", "docker-compose", "podman", "kubectl")
_INLINE_CODE_FLAGS: Final = ("-c", "-e", "-p", "--eval", "-")
_OPTIONS_WITH_VALUE: Final = ("-r", "--require", "--import", "--loader", "--env-file", "-W", "-X", "-C", "-f", "-o")
_SWITCHES: Final = make_word_set(
    "yes y json force quiet q verbose v help dry_run dryrun simulate confirm broadcast wait async testnet devnet "
    "mainnet live sandbox debug execute pretty silent version all sign_only"
)


def is_interpreter(program: str) -> bool:
    """`program` may end with a version, as `python3.15` does."""
    return program.rstrip("0123456789.") in INTERPRETERS


def resolve_invocation(command: Command) -> tuple[str, ...]:
    """Return the script and its arguments: `python -u pay.py 5` gives `pay.py 5`, and inline code the interpreter.

    The result is empty for a read-only program, a filter or a build task.
    """
    if not command.words or command.is_read_only:
        return ()
    program, words = command.program.rstrip("0123456789.") or ".", command.words
    if program in _CONTAINERS and {"run", "exec"}.isdisjoint(words[1:3]):
        return ()
    if program not in INTERPRETERS and program not in _RUNNERS:
        return words
    for index, word in enumerate(words[1:], 1):
        if (
            word == "--check" or (word == "-n" and program in SHELLS) or (word, program) == ("-l", "php")
        ):  # A syntax check.
            return ()
        if word in _INLINE_CODE_FLAGS and program in INTERPRETERS and program not in SHELLS:
            return () if command.is_piped and word != "-" else (program,)
        if word[:1] != "-" and words[index - 1] not in _OPTIONS_WITH_VALUE and word not in ("run", "run-script"):
            script = tuple(argument for argument in words[index:] if argument != "--")
            is_build_task = program in _RUNNERS and not _BUILD_TASKS.isdisjoint(split_identifier(word))
            is_exempt = is_build_task or word == "json.tool" or Command(script, {}).is_read_only
            has_amount = word not in READ_ONLY_PROGRAMS and any(map(_is_amount_option, script[1:]))
            return () if is_exempt and not has_amount else script
    return (program,) if program in INTERPRETERS else ()


def _is_amount_option(word: str) -> bool:
    return word.lower().startswith(("--amount", "amount="))


def split_flags(words: Sequence[str], switches: Container[str] = ()) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the (name, value) pairs and the operands. A flag consumes the next word unless it is a switch."""
    flags, operands, index = [], [], 0
    while index < len(words):
        word, index = words[index], index + 1
        name, equals, value = word.partition("=")
        if word[:1] != "-" or not word.strip("-0123456789."):
            if equals and name.replace("-", "_").isidentifier():
                flags.append((name, value))
            else:
                operands.append(word)
            continue
        key = to_snake_case(name)
        if not equals:
            following = words[index] if index < len(words) else "--"
            is_switch = key in _SWITCHES or key in switches or key.startswith(("no_", "allow_", "skip_", "vv"))
            has_value = following in ("true", "false") or not (is_switch or (following[:1] == "-" and following != "-"))
            value, index = (following, index + 1) if has_value else ("true", index)
        flags.append((key, value))
    return flags, operands
