"""Check each command of a command line, tracking the working directory."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from owl_ledger.detect.shell import parse_command_line, quote_word
from owl_ledger.detect.shell.command import Command
from owl_ledger.protection.cli_allowlist import OWL_PROGRAMS, check_owl_command
from owl_ledger.protection.file_tools import check_patch
from owl_ledger.protection.inline_code import MODIFYING_SQL, check_inline_code
from owl_ledger.protection.paths import (
    READS_SECRETS,
    REMOVES_HOOK,
    UNKNOWN_DIRECTORY,
    ProtectedPaths,
    has_hook_disabling_setting,
    has_hook_keyword,
)

CheckResults = Iterator[str | None]

_REMOVE_PROGRAMS: Final = ("rm", "rmdir", "unlink", "shred", "trash", "trash-put", "srm")
_PERMISSION_PROGRAMS: Final = ("chmod", "chown", "chgrp", "chattr", "setfacl")
_OVERWRITE_PROGRAMS: Final = ("tee", "sponge", "truncate", "gzip", "xz", "bzip2")
_EDIT_PROGRAMS: Final = ("touch", "mkdir", "vi", "vim", "nvim", "nano", "ed", "ex", "emacs", "patch")
_COPY_PROGRAMS: Final = ("cp", "mv", "ln", "install", "rsync", "scp")
_ARCHIVE_PROGRAMS: Final = ("tar", "zip", "7z")
_FILTER_PROGRAMS: Final = ("sed", "gsed", "perl", "jq", "yq", "awk", "gawk", "grep")
_METADATA_PROGRAMS: Final = (
    "echo",
    "printf",
    "ls",
    "stat",
    "test",
    "[",
    "du",
    "wc",
    "file",
    "find",
    "realpath",
    "dirname",
)
_SEARCH_PROGRAMS: Final = ("grep", "egrep", "rg")
_INTERPRETERS: Final = ("python", "pypy", "node", "deno", "bun", "ruby", "perl", "php")
_INSTALLERS: Final = ("pip", "pip3", "pipx", "uv", "poetry", "pdm", "conda", "brew")
_OUTPUT_FLAGS: Final = ("-o", "-O", "--output", "--out", "--output-document", "of")
_HARMLESS_MODE: Final = r"u\+[rwxX]+|u=rw[xX]|[ugoa]*\+[xX]|[go]+(-[rwxX]+|=)|0?700"
_CURRENT_USER: Final = r"\$\{?(USER|UID|LOGNAME)\}?|(\$\(|`)(whoami|id -un?)[)`]"
_REMOVAL_VERBS: Final = frozenset(("disable", "uninstall", "remove", "delete"))
_MAX_EXPANSIONS: Final = 64


def check_command_line(line: str, home: str, directory: str) -> str | None:
    return next(filter(None, _CommandLineChecker(ProtectedPaths(home, directory)).check_line(line)), None)


class _CommandLineChecker:
    def __init__(self, paths: ProtectedPaths) -> None:
        self.paths = paths
        self.previous_command = Command((), {})
        # True after a filter that does not touch hooks has read a settings file, as in `jq ... > new; mv`.
        self.is_unrelated_edit = False

    def check_line(self, line: str) -> CheckResults:
        for command in parse_command_line(line):
            yield from self.check_command(command)
            self.previous_command = command

    def check_command(self, command: Command) -> CheckResults:
        program, words = _resolve_program(command)
        operands = [path for word in words if word and not word.startswith("-") for path in _expand_braces(word)]
        if "xargs" in command.wrappers:
            operands += [word for word in self.previous_command.words[1:] if not word.startswith("-")]
        yield from self.check_redirects(command, program, operands)
        if program in ("cd", "pushd", "popd"):
            self.paths.change_directory(
                operands[0] if operands else UNKNOWN_DIRECTORY if words or program != "cd" else "~"
            )
        elif program in OWL_PROGRAMS:
            yield check_owl_command((*words, *(command.stdin or "").split()) if "xargs" in command.wrappers else words)
        elif program == "find":
            yield from self.check_find(words)
        elif program in ("apply_patch", "applypatch", "patch"):
            yield from check_patch("\n".join((*words, command.stdin or "")), self.paths)
        elif program.startswith(_INTERPRETERS):
            yield from (check_inline_code(code, self.paths) for code in _extract_inline_code(command))
        yield _check_uninstall(program, words)
        yield from self.check_file_writes(program, words, operands, command.stdin)
        if program not in _METADATA_PROGRAMS:
            yield from self.check_file_reads(program, words, operands)

    def check_redirects(self, command: Command, program: str, operands: list[str]) -> CheckResults:
        if program in _FILTER_PROGRAMS and any(map(self.paths.is_settings_file, operands)):
            script = " ".join(word for word in operands if not self.paths.is_settings_file(word))
            self.is_unrelated_edit = not has_hook_keyword(script)
            if program in ("jq", "yq") and has_hook_disabling_setting(script):
                yield REMOVES_HOOK
        content = " ".join(command.words[1:]) if program in ("echo", "printf") else command.stdin
        for operator, target in command.redirects:
            if operator.endswith(">>"):
                yield self.paths.check_edit(target, "", content or "")
            elif ">" not in operator:
                yield self.paths.check_read(target)
            elif not (operator.endswith("&") and (target.isdigit() or target == "-")):
                yield self.paths.check_overwrite(target, content)

    def check_find(self, words: tuple[str, ...]) -> CheckResults:
        roots = words[: next((index for index, word in enumerate(words) if word[:1] in "-(!"), len(words))] or (".",)
        # A name-filtered search from an ancestor of the home targets other files.
        is_narrow = any(word in ("-name", "-iname", "-path", "-regex", "-empty") for word in words)
        exec_arguments = next((words[index + 1 :] for index, word in enumerate(words) if word.startswith("-exec")), ())
        for root in roots[:_MAX_EXPANSIONS]:
            matched_path = root if self.paths.is_in_home(root) or not is_narrow else UNKNOWN_DIRECTORY
            if "-delete" in words:
                yield self.paths.check_removal(matched_path)
            if exec_arguments and "find" not in exec_arguments:  # Nested searches would multiply the roots.
                yield from self.check_line(
                    " ".join(quote_word(matched_path if word == "{}" else word) for word in exec_arguments)
                )

    def check_file_writes(
        self, program: str, words: tuple[str, ...], operands: list[str], stdin: str | None
    ) -> CheckResults:
        paths = self.paths
        if program in _REMOVE_PROGRAMS:
            yield from map(paths.check_removal, operands)
        elif program in _PERMISSION_PROGRAMS:
            is_recursive = _has_flag(words, "R", "--recursive") and not _is_harmless_access_change(program, words)
            yield from map(paths.check_removal if is_recursive else paths.check_change, operands[1:])
        elif program == "tee" and _has_flag(words, "a", "--append"):
            yield from (paths.check_edit(path, "", stdin or "") for path in operands)
        elif program in _OVERWRITE_PROGRAMS:
            yield from (self.check_overwrite(path, stdin) for path in operands if not _is_flag_value(path, words))
        elif program in _EDIT_PROGRAMS:
            yield from map(paths.check_change, operands)
        elif program in _COPY_PROGRAMS and len(operands) > 1:
            yield from self.check_copy(program, words, operands)
        elif program in _FILTER_PROGRAMS and program != "grep" and _has_flag(words, "i", "--in-place"):
            for path in operands[1:]:
                yield (
                    REMOVES_HOOK
                    if paths.is_settings_file(path) and not self.is_unrelated_edit
                    else paths.check_change(path)
                )
        elif program in ("sqlite3", "sqlite", "duckdb") and not {"-readonly", "--readonly"} & set(words):
            statements = "\n".join((*operands, stdin or ""))
            is_sql_unknown = stdin is None and len(operands) == 1  # They come from a file or a pipe.
            if is_sql_unknown or re.search(MODIFYING_SQL, statements):
                files = (path for path in operands if " " not in path or "/" in path[:2])
                yield from (paths.check_change(path.removeprefix("file:")) for path in files)
        elif program == "unzip" or (program == "tar" and words and "x" in words[0].replace("--exclude", "")):
            yield from map(paths.check_change, _find_flag_values(words, ("-C", "-d", "--directory")) or ["."])
        if program in ("curl", "wget", "dd", "sort", *OWL_PROGRAMS):
            yield from (paths.check_overwrite(path, None) for path in _find_flag_values(words, _OUTPUT_FLAGS))

    def check_copy(self, program: str, words: tuple[str, ...], operands: list[str]) -> CheckResults:
        target = (_find_flag_values(words, ("-t", "--target-directory")) or operands)[-1]
        for source in operands:
            if source != target:
                yield self.check_overwrite(target, None)
                yield self.check_overwrite(f"{target}/{source.rstrip('/').rpartition('/')[2]}", None)
                if program == "mv":
                    yield self.paths.check_removal(source)
        if "--delete" in words:
            yield self.paths.check_removal(target)

    def check_overwrite(self, path: str, content: str | None) -> str | None:
        return self.paths.check_change(path) if self.is_unrelated_edit else self.paths.check_overwrite(path, content)

    def check_file_reads(self, program: str, words: tuple[str, ...], operands: list[str]) -> CheckResults:
        for path in operands[1:] if program in _SEARCH_PROGRAMS else operands:
            yield self.paths.check_read(path.rpartition("=")[2].removeprefix("@"))
            if (
                program in _COPY_PROGRAMS + _ARCHIVE_PROGRAMS
                and self.paths.is_home(path)
                and not _is_flag_value(path, words)
            ):
                yield READS_SECRETS


def _resolve_program(command: Command) -> tuple[str, tuple[str, ...]]:
    """Return the program and its arguments, resolving `python -m`, `python PATH/owl` and `$(which owl)`."""
    program, words = command.program, command.words[1:]
    if program.startswith(("$(", "`")):
        program = program.strip("$()` ").rpartition(" ")[2]
    if program.startswith(("python", "pypy")):
        for index, word in enumerate(words):
            if word.startswith("-m"):
                module, *rest = (word[2:], *words[index + 1 :]) if word[2:] else (*words[index + 1 :], "")
                return "owl" if module.partition(".")[0] == "owl_ledger" else module, tuple(filter(None, rest))
            if not word.startswith("-") and ("", *words)[index] not in ("-W", "-X"):
                is_owl = word.rpartition("/")[2] in OWL_PROGRAMS
                return ("owl", words[index + 1 :]) if is_owl else (program, words)
    return program, words


def _extract_inline_code(command: Command) -> list[str]:
    pairs = pairwise(command.words)
    arguments = [code for flag, code in pairs if flag in ("eval", "--eval") or (flag[:1] == "-" and flag[-1] in "cepr")]
    return [*arguments, command.stdin] if command.stdin else arguments


def _check_uninstall(program: str, words: tuple[str, ...]) -> str | None:
    """Check for removal through a package manager or a host's own command."""
    has_package_name = any(
        word.lower().replace("_", "-").partition("[")[0].partition("=")[0] == "owl-ledger" for word in words
    )
    if program in _INSTALLERS and has_package_name and {"uninstall", "remove"} & set(words):
        return "uninstall the ledger"
    if program in ("openclaw", "gemini", "ows") and has_package_name and _REMOVAL_VERBS & set(words):
        return REMOVES_HOOK
    if program == "openclaw" and "config" in words and {"set", "unset"} & set(words) and words[-1] != "true":
        plugin_keys = ("plugins", "plugins.enabled", "plugins.entries", "plugins.load", "plugins.load.paths")
        return REMOVES_HOOK if any(word in plugin_keys or "owl-ledger" in word for word in words) else None
    return None


def _is_harmless_access_change(program: str, words: tuple[str, ...]) -> bool:
    """Return whether the mode or owner in `words` neither locks the user out nor lets other users read or write."""
    setting = next((word for word in words if not re.fullmatch(r"-[RvcfhHLP]+|--[\w-]*", word)), "")
    if program == "chmod":
        return all(re.fullmatch(_HARMLESS_MODE, clause) for clause in setting.split(","))
    return program == "chown" and re.fullmatch(_CURRENT_USER, setting.partition(":")[0]) is not None


def _has_flag(words: tuple[str, ...], letter: str, name: str) -> bool:
    return any(word.startswith(name) or (word[:1] == "-" and word[1:2] != "-" and letter in word[:4]) for word in words)


def _find_flag_values(words: tuple[str, ...], flags: tuple[str, ...]) -> list[str]:
    separate_values = [value for flag, value in pairwise(words) if flag in flags and flag[0] == "-"]
    return separate_values + [
        word.partition("=")[2] for word in words if "=" in word and word.partition("=")[0] in flags
    ]


def _is_flag_value(word: str, words: tuple[str, ...]) -> bool:
    """Return whether `word` is a size or a working directory, and not an operand."""
    return word in _find_flag_values(words[:8], ("-s", "-C"))


def _expand_braces(word: str) -> list[str]:
    """Expand `a/{b,c}` to `a/b` and `a/c`."""
    head, _, rest = word.rpartition("{")
    choices, closed, tail = rest.partition("}")
    if not closed or "," not in choices or head.endswith("$") or " " in word:
        return [word]
    return [head + choice + tail for choice in choices.split(",")[:_MAX_EXPANSIONS]]
