"""Check inline code (`python -c`, `node -e`, a notebook cell) by pattern search."""

import re
from typing import Final

from owl_ledger.protection.cli_allowlist import check_owl_command
from owl_ledger.protection.paths import (
    READS_SECRETS,
    REMOVES_HOOK,
    SECRET_FILES,
    WRITES_HOME,
    ProtectedPaths,
    has_hook_keyword,
)

_PACKAGE_IMPORT: Final = r"(?:import|from|import_module\(|__import__\(|run_module\()[\s'\"]{0,9}owl_ledger"
# An allowlist of the modules without owner operations, so that a new or moved module is restricted by default.
_OWNER_API: Final = (
    r"owl_ledger\.(?!model\b|detect\b|proof\b|hosts\.frameworks\b)[a-z]|run_module"
    r"|from owl_ledger import \(?\s?(?:[A-Z]\w+, ?){0,9}[a-z]"
    r"|\.(?:(?:un)?freeze|approve|reject|resolve(?!\(\))|repair|purge|(?:set|remove)_(?:budget|limit))"
)
_SUBPROCESS_CALL: Final = r"subprocess|system\b|popen|exec|spawn"
_OWL_ARGUMENTS: Final = r"['\"/]owl(?:[-_]ledger)?(?=[ '\"])([-\w '\",\[]{1,200})"
_FILE_WRITE: Final = (
    r"(?i)\b(?:write|append|copy|rm)(?:_text|_bytes|File|tree|dir)?(?:Sync)?\((?!\))"
    r"|(?:unlink|remove|rename|truncate|chmod|move)"
    r"(?:Sync)?\b|,\s?(?:mode=)?['\"](?:[wax]b?\+?|rb?\+)['\"]"
)
MODIFYING_SQL: Final = (
    r"(?i)\b(?:insert\s+(?:or|into)|replace\s+into|update\s+\S+\s+set|update\s+or|delete\s+from|vacuum|reindex"
    r"|(?:drop|alter|create)\s+(?:table|index|trigger|view|unique|virtual)|pragma\s+\w+\s*=)"
    r"|(?:^|\s)\.(?:import|restore|read)\s"
)
_MAX_STRINGS: Final = 2000


def check_inline_code(code: str, protected_paths: ProtectedPaths) -> str | None:
    if re.search(_PACKAGE_IMPORT, code) and re.search(_OWNER_API, code):
        return "call the ledger's code as its owner"
    if re.search(_SUBPROCESS_CALL, code):
        for match in re.finditer(_OWL_ARGUMENTS, code):
            if action := check_owl_command(tuple(re.findall(r"[-\w]+", match[1]))):
                return action
    paths = _extract_paths(code)
    write_call = re.search(_FILE_WRITE, code.replace("stdout.write", ""))
    if "OWL_HOME" in code or any(map(protected_paths.is_in_home, paths)):
        if any(name in code for name in SECRET_FILES):
            return READS_SECRETS
        if write_call or re.search(MODIFYING_SQL, code):
            return WRITES_HOME
    if (
        write_call
        and any(map(protected_paths.is_settings_file, paths))
        and (has_hook_keyword(_strip_paths(code)) or _has_delete_call(code))
    ):
        return REMOVES_HOOK
    return None


def _extract_paths(code: str) -> list[str]:
    joined = re.sub(r"['\"] ?[/,] ?['\"](?![rwax]b?\+?['\"]|utf)", "/", code)  # ".config" / "owl"
    strings = (text for text in re.split(r"['\"`]", joined) if ("/" in text or "." in text) and "(" not in text)
    return list(dict.fromkeys(text.removeprefix("file:").partition("?")[0] for text in strings))[:_MAX_STRINGS]


def _strip_paths(code: str) -> str:
    return " ".join(text for text in re.split(r"['\"`]", code) if not text.startswith(("/", "~")))


def _has_delete_call(code: str) -> bool:
    return any(call in code for call in ("unlink", "os.remove", "rmSync"))
