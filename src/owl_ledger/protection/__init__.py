"""Self-protection: block agent calls that would disable or modify the ledger.

This is not a sandbox: it cannot see a script on disk or a command that is built at run time.
This module is the prefilter, which passes nearly every call without loading a parser.
"""

from functools import lru_cache
from typing import Final

from owl_ledger.detect.shell import get_command_line
from owl_ledger.model.call import Call
lazy from owl_ledger.protection.file_tools import check_file_tool
lazy from owl_ledger.protection.shell import check_command_line

# Arguments that hold a path, a patch or a program.
_PATH_KEYS: Final = frozenset(
    ("file_path", "filePath", "path", "paths", "file", "filename", "absolute_path", "target_file", "notebook_path",
     "source", "destination", "src", "dst", "dest", "workdir", "cwd", "dir_path", "directory", "include",
     "command", "input", "patch", "code")
)  # fmt: skip
_MARKERS: Final = (".config", ".claude", ".codex", ".gemini", "openclaw", ".pi/", ".ows")
_RECURSIVE_COMMAND_MARKERS: Final = ("rm ", "mv ", "chmod ", "chown ", "-delete", "trash", "rsync ")


def find_restricted_action(call: Call, home: str) -> str | None:
    """Return a description of the owner-only action that `call` would perform, or None."""
    try:
        line = get_command_line(call) or _find_owl_command_line(call)
        directory = _get_working_directory(call)
        if line is None:
            if not _has_argument_marker(call, home):
                return None
            return check_file_tool(call, home, directory)
        if not _has_command_marker(f"{line} {directory}" if directory else line, home):
            return None
        return check_command_line(line, home, directory)
    except Exception:  # Only a call that matched the prefilter can fail here, so deny it.
        return "do something near the ledger that can't be checked"


def _find_owl_command_line(call: Call) -> str | None:
    """A shell tool can have any name, so any tool whose command is `owl` counts as one."""
    if type(call.args) is dict and ("command" in call.args or "cmd" in call.args):
        line = get_command_line(Call("shell", call.args)) or ""
        if line.partition(" ")[0].rpartition("/")[2] in ("owl", "owl-ledger"):
            return line
    return None


def _get_working_directory(call: Call) -> str:
    """Return the working directory in the arguments of `call`, or ""."""
    args = call.args
    if type(args) is not dict:
        return ""
    directory = args.get("workdir") or args.get("cwd") or args.get("dir_path") or args.get("directory")
    return directory if type(directory) is str else ""


@lru_cache(maxsize=8)
def _split_home_path(home: str) -> tuple[str, str]:
    """Return the first component of `home`, and the last two."""
    parts = home.lower().strip("/").split("/")
    return "/" + parts[0], "/".join(parts[-2:])


def _has_marker(text: str, home: str) -> bool:
    if "owl" in text and "owl" in text.replace("nowl", "").replace("lowl", ""):  # knowledge, slowly
        return True
    for marker in _MARKERS:
        if marker in text:
            return True
    return _split_home_path(home)[1] in text


def _has_command_marker(line: str, home: str) -> bool:
    text = line.lower()
    if '"' in text or "'" in text or "\\" in text:
        text = text.replace("\\\n", "").replace('"', "").replace("'", "").replace("\\", "")
    if _has_marker(text, home):
        return True
    first, last = _split_home_path(home)
    if "~" in text or "$home" in text or "${home" in text or first in text or " /" in text:
        # An ancestor of the home may be removed, or entered on the way to it.
        for marker in _RECURSIVE_COMMAND_MARKERS:
            if marker in text:
                return True
        return last.rpartition("/")[2] in text
    return False


def _has_argument_marker(call: Call, home: str) -> bool:
    if type(call.args) is not dict:
        return type(call.args) is str and _has_marker(call.args.lower(), home)
    for key, value in call.args.items():
        if key in _PATH_KEYS:
            text = (value if type(value) is str else str(value)).lower()
            if _has_marker(text, home) or len(text) < 3 or home.lower().startswith(text) or text[0] == "~":
                return True
    return False
