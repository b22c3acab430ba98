"""Attribute a call to a skill."""

from typing import Final

from owl_ledger.detect.shell import get_command_line
from owl_ledger.model.call import Call

_SKILL_TOOLS: Final = frozenset({"skill", "activate_skill", "load_skill", "use_skill"})
_NAME_KEYS: Final = ("skill", "name", "skill_name", "command")
_PATH_KEYS: Final = ("file_path", "path", "absolute_path", "filePath", "target_file")
_FILE_VIEWERS: Final = ("cat ", "sed -n", "head ", "less ", "bat ", "nl ")
_MAX_NAME_LENGTH: Final = 128


def find_skill_in_command(call: Call) -> str | None:
    """Return NAME from a `skills/NAME/` path in a shell command."""
    command = get_command_line(call)
    return _find_skill_name(command) if command else None


def find_loaded_skill(call: Call) -> str | None:
    """Return the skill that `call` loads through the host's skill tool or by reading its SKILL.md."""
    args, tool = call.args, call.tool.lower()
    if not isinstance(args, dict):
        return None
    if tool in _SKILL_TOOLS:
        names = (args[key].strip().lstrip("/") for key in _NAME_KEYS if isinstance(args.get(key), str))
        return next((name[:_MAX_NAME_LENGTH] for name in names if name), None)
    if "read" in tool or "view" in tool:
        path = next((args[key] for key in _PATH_KEYS if isinstance(args.get(key), str)), "")
    else:
        path = get_command_line(call) or ""
        if "/SKILL.md" not in path or not any(viewer in path for viewer in _FILE_VIEWERS):
            return None
    directory, separator, _ = path.replace("\\", "/").partition("/SKILL.md")
    return _find_skill_name(directory[max(directory.rfind("skills/") - 1, 0) :]) if separator else None


def _find_skill_name(text: str) -> str | None:
    start = text.find("skills/")
    while start >= 0:
        end = start + len("skills/")
        name = text[end : end + _MAX_NAME_LENGTH].partition("/")[0]
        for delimiter in " \t\n'\";&|)":
            name = name.partition(delimiter)[0]
        if (start == 0 or text[start - 1] in "/ \t\n'\"=(") and name[:1].isalnum() and not name.endswith(".md"):
            return name
        start = text.find("skills/", end)
    return None
