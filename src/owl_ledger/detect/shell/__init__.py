"""Recognize shell tools and extract their command line."""

from functools import lru_cache
from typing import Final

from owl_ledger.detect.parsing.identifiers import make_word_set
from owl_ledger.model.call import Call
lazy from owl_ledger.detect.shell.command import Command
lazy from owl_ledger.detect.shell.parser import parse_commands

# In lower case, without separators or an MCP server's prefix.
_SHELL_TOOLS: Final = make_word_set(
    """bash sh zsh shell exec execcommand executecommand executebash executeshell executeshellcommand runshell
    runshellcommand runcommand runbash runterminalcmd runterminalcommand runinterminal shellcommand shellexec
    shellexecute shelltool bashtool localshell containerexec terminal startprocess launchprocess powershell
    monitor"""
)
_COMMAND_KEYS: Final = ("command", "cmd", "commands", "CommandLine", "script", "input")


@lru_cache(maxsize=1024)
def is_shell_tool(tool: str) -> bool:
    name = tool.lower().rpartition("__")[2].rpartition(":")[2]
    if name.startswith("mcp_"):
        name = name[4:].partition("_")[2]
    return name.replace("_", "").replace("-", "").replace(".", "") in _SHELL_TOOLS


def get_command_line(call: Call) -> str | None:
    """Return the command line of a shell call, or None for any other call."""
    if not is_shell_tool(call.tool):
        return None
    args = call.args
    if not isinstance(args, dict):
        return _join_arguments(args)
    for key in _COMMAND_KEYS:
        if key in args:
            value = args[key]
            if key == "commands" and isinstance(value, list):
                return "\n".join(map(str, value))
            line, rest = _join_arguments(value), args.get("args")
            return f"{line} {_join_arguments(rest)}" if line and rest and isinstance(rest, list) else line
    return None


def _join_arguments(value: object) -> str | None:
    if isinstance(value, list):
        return " ".join(quote_word(str(word)) for word in value)
    return value if isinstance(value, str) else None


def quote_word(word: str) -> str:
    """Quote `word` for a POSIX shell. Unlike shlex.quote, this compiles no regex."""
    if word and word.isprintable() and not any(character in word for character in " '\"\\$`;&|<>(){}*?#!"):
        return word
    return "'" + word.replace("'", "'\\''") + "'"


def parse_command_line(line: str) -> list[Command]:
    """Return the simple commands of `line` in execution order, without wrappers such as `sudo` and `bash -c`."""
    return list(parse_commands(line))
