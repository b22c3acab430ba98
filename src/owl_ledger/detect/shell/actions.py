"""Convert simple commands to actions, and compute the fingerprint of a paying command line."""

import re
from collections.abc import Iterator, Sequence
from typing import Final

from owl_ledger.detect.action import Action
from owl_ledger.detect.fingerprint import canonicalize_json, get_location_arguments, hash_json
from owl_ledger.detect.outcome.declines import has_decline_phrase, is_validation_error
from owl_ledger.detect.parsing.fields import normalize_keys, set_form_field
from owl_ledger.detect.parsing.http_requests import (
    HTTP_CLIENTS,
    merge_body_fields,
    parse_headers,
    parse_request_command,
)
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, split_identifier
from owl_ledger.detect.shell import quote_word
from owl_ledger.detect.shell.command import READ_ONLY_PROGRAMS, Command
from owl_ledger.detect.shell.invocation import INTERPRETERS, is_interpreter, resolve_invocation, split_flags
from owl_ledger.model.json_codec import Json, JsonObject
lazy from owl_ledger.detect.shell.loops import multiply_counts
lazy from owl_ledger.detect.shell.parser import parse_commands

_BUILD_WORDS: Final = make_word_set("test tests spec unittest lint build")
# Flags that change only how a command prompts, waits or prints.
_PRESENTATION_FLAGS: Final = make_word_set("yes y force json format quiet verbose no_wait async pretty")
_SILENT_PROGRAMS: Final = make_word_set("cd pushd popd export set unset sleep wait true false exit date mkdir seq :")
_SCHEDULERS: Final = make_word_set("parallel retry repeat entr at batch crontab hyperfine nodemon pm2")
_GIT_EXEC_WORDS: Final = make_word_set("foreach --exec -x")
_PROCESS_FUNCTIONS: Final = ("subprocess", "system", "exec", "spawn", "popen")
_MAX_WRAPPER_WORDS: Final = 10
_MAX_STRING_LITERALS: Final = 50


def build_action(command: Command) -> Action | None:
    """Return None for a command that cannot pay: a read-only program, a filter or a build task."""
    if command.program in HTTP_CLIENTS:
        action = parse_request_command(command)
    elif (words := resolve_invocation(command)) and not (words[0].startswith("owl_ledger.") and "-m" in command.words):
        name = words[0].rpartition("/")[2]
        action = parse_flags(Action("command", name, {}, words[0], words[1:], env=command.env), frozenset())
        if command.stdin and command.stdin.lstrip().startswith("{"):
            merge_body_fields(action.fields, command.stdin.strip())
        action = _build_mcporter_action(action) if name == "mcporter" else action
    else:
        return None
    if action is None:
        return None
    is_redirected = any(operator.lstrip("1&") in (">", ">>", ">|") for operator, _ in command.redirects)
    is_quiet = not {"-q", "--quiet", "-o", "--output"}.isdisjoint(command.words)
    return action._replace(
        repeat_count=command.repeat_count
        if action.repeat_count == 1
        else multiply_counts(command.repeat_count, action.repeat_count),
        needs_success=command.needs_success,
        is_output_hidden=command.is_captured or is_redirected or is_quiet,
    )


def has_build_name(action: Action) -> bool:
    """Return whether a command is named like a test or a build: `run_tests.sh`, `tests/pay.py`, `forge test`."""
    tokens = split_identifier(action.name.rpartition(".")[0] or action.name)
    is_in_test_directory = action.origin.rpartition("/")[0].rpartition("/")[2] in ("test", "tests", "__tests__")
    return is_in_test_directory or not _BUILD_WORDS.isdisjoint((*tokens[:1], *tokens[-1:], *action.words[:1]))


def parse_flags(action: Action, switches: frozenset[str]) -> Action:
    """Return `action` with its words split into fields, headers and operands."""
    fields: JsonObject = {}
    headers = {}
    flags, operands = split_flags(action.words, switches)
    for key, value in flags:
        if key in ("h", "header", "headers") and ":" in value:
            headers.update(parse_headers(normalize_keys(value)))
        elif key == "d" and "=" in value and value[:1] != "{":
            merge_body_fields(fields, value)
        else:
            set_form_field(fields, key, value)
    return action._replace(fields=fields, operands=tuple(operands), headers=headers)


def _build_mcporter_action(action: Action) -> Action | None:
    """Convert `mcporter call SERVER.TOOL key=value` to a call of that tool."""
    if action.operands[:1] != ("call",) or len(action.operands) < 2:
        return None
    server, _, tool = action.operands[1].partition("(")[0].rpartition(".")
    fields = dict(action.fields)
    merge_body_fields(fields, fields.pop("args", None))
    for operand in action.operands[2:]:
        name, colon, value = operand.partition(":")
        if colon:
            set_form_field(fields, name, value)
    return Action("tool", tool, fields, server)


def can_print_outcome(command: Command) -> bool:
    """Return whether the output of `command` could be mistaken for the outcome of another command's payment."""
    is_filter = (command.is_piped or command.is_captured) and not resolve_invocation(command)
    if command.program in ("echo", "printf") or (is_filter and is_interpreter(command.program)):
        text = " ".join(command.words).lower()
        return has_decline_phrase(text) or is_validation_error(text) or contains_any(text, ("dry", "nothing", "paid"))
    return bool(command.words) and command.program not in _SILENT_PROGRAMS and not is_filter


def find_embedded_commands(command: Command) -> Iterator[Sequence[Command]]:
    """Yield each interpretation of `command` as a program that runs its arguments, its input or inline code."""
    program, arguments = command.program.rstrip("0123456789."), command.words[1:]
    if program in INTERPRETERS or program in ("awk", "gawk", "bun", "deno"):
        yield parse_process_calls("\n".join((*arguments, command.stdin or "")))
    if program == "git" and "alias." in " ".join(arguments[:_MAX_WRAPPER_WORDS]):  # `alias.NAME=!COMMAND`
        for line in (f'{word.partition("!")[2]} "$1"' for word in arguments[:_MAX_WRAPPER_WORDS] if "!" in word):
            yield [inner._replace(repeat_count=None) for inner in parse_commands(line)]
    is_git_loop = program == "git" and not _GIT_EXEC_WORDS.isdisjoint(arguments)
    if (
        not arguments
        or (command.is_read_only and not is_git_loop)
        or program in HTTP_CLIENTS
        or program in INTERPRETERS
    ):
        return
    stdin = re.sub(r"(?m)^(?:[\d*/,-]+ ){5}", "", command.stdin or "") if program == "crontab" else command.stdin or ""
    lines = ["\n".join(text for text in (*arguments, stdin) if " " in text and text[0] not in "{[")]
    for index, word in enumerate(arguments[:_MAX_WRAPPER_WORDS]):
        if word[:1] not in "-0123456789" and " " not in word:
            lines.append(" ".join(map(quote_word, arguments[index:])))
    if program == "parallel":  # It replaces `{}` with each input, which may be the payee.
        lines = [line.replace("{}", "input1") for line in lines]
    repeat_count = None if program in _SCHEDULERS or is_git_loop else command.repeat_count
    for line in filter(None, lines):
        yield [
            inner._replace(repeat_count=multiply_counts(inner.repeat_count, repeat_count), redirects=command.redirects)
            for inner in parse_commands(line)
        ]


def is_scheduled_script(outer: Command, inner: Command) -> bool:
    """Return whether `inner` is an interpreter that a program such as `parallel` or `crontab` runs."""
    return outer.program in _SCHEDULERS and is_interpreter(inner.program)


def parse_process_calls(code: str) -> list[Command]:
    """Return the commands in the string literals of `code`, if it starts a process. Their count is unknown."""
    if not contains_any(code.lower(), _PROCESS_FUNCTIONS):
        return []
    literal = r"""(?:"[^"\n]*"|'[^'\n]*'|`[^`\n]*`)"""
    lines = []
    for text in re.findall(rf"{literal}(?:\s*,\s*\[?{literal})*", code[:100_000])[:_MAX_STRING_LITERALS]:
        words = [word[1:-1] for word in re.findall(literal, text)]
        lines.append(words[0] if len(words) == 1 else " ".join(map(quote_word, words)))
    return [command._replace(repeat_count=None) for line in lines if " " in line for command in parse_commands(line)]


def fingerprint_paying_line(tool: str, line: str, args: Json, terms: str) -> str:
    """Hash the redacted `line`, ignoring spacing, quoting, wrappers and flag order. The output must not change."""
    commands = [
        command for command in parse_commands(line, is_literal=True) if command.words and command.program != "sleep"
    ]
    while commands and commands[-1].program in READ_ONLY_PROGRAMS:  # Output filters such as `| jq .`
        commands.pop()
    return hash_json([tool, list(map(_canonicalize_command, commands)) or line, get_location_arguments(args), terms])


def _canonicalize_command(command: Command) -> Json:
    action = build_action(command)
    inputs = [target for operator, target in command.redirects if operator == "<"]
    context = [canonicalize_json(command.env), canonicalize_json((command.stdin or "").strip()), inputs]
    if action is None or (action.form == "command" and has_build_name(action)):
        return [command.words, *context]
    fields = action.fields
    if action.form == "command":
        dropped = _PRESENTATION_FLAGS | ({"i"} if action.name == "stripe" else set())  # Its idempotency key.
        fields = {name: value for name, value in fields.items() if name not in dropped or not isinstance(value, str)}
    operands = canonicalize_json([*action.operands, *action.unparsed_bodies], "amount")
    headers = canonicalize_json(dict(action.headers), "headers")
    return [action.origin.removeprefix("./"), action.name, canonicalize_json(fields), headers, operands, *context]
