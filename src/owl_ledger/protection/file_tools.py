"""Check file tools, under the names and arguments that hosts and MCP servers give them."""

import re
from collections.abc import Iterator
from typing import Final

from owl_ledger.model.call import Call
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.protection.inline_code import check_inline_code
from owl_ledger.protection.paths import ProtectedPaths

_PATH_KEYS: Final = ("file_path", "filePath", "path", "paths", "file", "filename", "absolute_path", "target_file",
                 "notebook_path", "include", "source", "src")  # fmt: skip
_DESTINATION_KEYS: Final = ("destination", "dest", "dst")
_CONTENT_KEYS: Final = ("content", "contents", "file_text", "text")
_OLD_TEXT_KEYS: Final = ("old_string", "oldString", "old_str", "oldText", "old_text")
_NEW_TEXT_KEYS: Final = (
    "new_string",
    "newString",
    "new_str",
    "newText",
    "new_text",
    "insert_text",
    "code_edit",
    *_CONTENT_KEYS,
)
_EDIT_VERBS: Final = frozenset(("edit", "editor", "replace", "patch", "append", "insert", "update", "modify"))
_WRITE_VERBS: Final = frozenset(("write", "create", "save", "mkdir", "touch", "truncate", "chmod"))
_REMOVE_VERBS: Final = frozenset(("delete", "remove", "rm", "unlink", "trash", "move", "rename", "mv"))
_LIST_VERBS: Final = frozenset(("glob", "ls", "list", "info", "stat", "tree"))
_EXECUTE_VERBS: Final = frozenset(("python", "ipython", "repl", "run", "exec", "execute", "interpreter"))
_PATCH_FILE: Final = r"(?m)^(?:\*\*\* (Add File|Update File|Delete File|Move to): |\+\+\+ (?:b/)?)([^\t\r\n]+)"


def check_file_tool(call: Call, home: str, directory: str) -> str | None:
    paths = ProtectedPaths(home, directory)
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", call.tool.rpartition("__")[2])}
    args = call.args if isinstance(call.args, dict) else {"input": call.args}
    return next(filter(None, _check_arguments(words, args, paths)), None)


def check_patch(patch: str, paths: ProtectedPaths) -> Iterator[str | None]:
    """Check a patch in Codex's and OpenClaw's format, or a unified diff."""
    pieces = re.split(_PATCH_FILE, patch)[1:]
    previous = ""
    for verb, path, body in zip(pieces[::3], map(str.strip, pieces[1::3]), pieces[2::3], strict=True):
        lines = body.splitlines()
        old, new = ("\n".join(line[1:] for line in lines if line[:1] in (" ", sign)) for sign in "-+")
        if verb == "Delete File":
            yield paths.check_removal(path)
        elif verb == "Move to":
            yield paths.check_removal(previous) or paths.check_overwrite(path, None)
        else:
            yield paths.check_overwrite(path, new) if verb == "Add File" else paths.check_edit(path, old, new)
        previous = path


def _check_arguments(words: set[str], args: JsonObject, paths: ProtectedPaths) -> Iterator[str | None]:
    if "patch" in words:
        for patch in _collect_strings(args, ("input", "patch", "command")):
            yield from check_patch(patch, paths)
    if words & _EXECUTE_VERBS:
        yield from (check_inline_code(code, paths) for code in _collect_strings(args, ("code", "input")))
    # An editor tool may select its operation with `command`.
    verb = args.get("command") or args.get("mode")
    if verb in ("view", "create", "append"):
        words = {verb}
    for path in _collect_strings(args, _PATH_KEYS):
        if words & _REMOVE_VERBS:
            yield paths.check_removal(path)
        elif words & _EDIT_VERBS:
            edits = args["edits"] if isinstance(args.get("edits"), list) else []
            for edit in (args, *edits):
                yield paths.check_edit(
                    path,
                    "\n".join(_collect_strings(edit, _OLD_TEXT_KEYS)),
                    "\n".join(_collect_strings(edit, _NEW_TEXT_KEYS)),
                )
        elif words & _WRITE_VERBS:
            yield paths.check_overwrite(path, "\n".join(_collect_strings(args, _CONTENT_KEYS)))
        elif not words & _LIST_VERBS:
            yield paths.check_read(path)
    if words & {"move", "rename", "copy", "mv", "cp"}:
        yield from (paths.check_overwrite(path, None) for path in _collect_strings(args, _DESTINATION_KEYS))


def _collect_strings(args: Json, keys: tuple[str, ...]) -> list[str]:
    values = [args.get(key) for key in keys] if isinstance(args, dict) else []
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, str) and item]
