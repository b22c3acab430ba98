"""The owner's rule files in the home's `rules/` directory.

They are compiled when one changes, and cached in `rule-cache.json`. A file that becomes invalid keeps its last valid
version. Compiled files travel to a server's agents as patterns.
"""

import os
from contextlib import suppress
from functools import lru_cache
from typing import Final, NamedTuple
lazy from zlib import crc32

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.log import get_logger
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import decode_json, encode_json
from owl_ledger.model.payment import Pattern
from owl_ledger.store import state
from owl_ledger.store.home import Home
lazy from owl_ledger.detect.rules.compiler import MAX_FILE_BYTES, compile_rule_file, encode_rule_file
lazy from owl_ledger.detect.rules.loader import INDEX_PATH
lazy from owl_ledger.detect.rules.schema import RuleFile
lazy from owl_ledger.store.files import get_file_signature, write_atomically

MAX_RULE_FILES: Final = 200
RULES_DIRECTORY: Final = "rules"
_CACHE_FILE: Final = "rule-cache.json"


class CompiledRules(NamedTuple):
    version: int = 0
    patterns: tuple[Pattern, ...] = ()
    errors: tuple[str, ...] = ()  # Each names a file and a line.


_NO_RULES: Final = CompiledRules()


def get_patterns_version(context: LedgerContext) -> int:
    """Return a number that changes with the result of `load_active_patterns`. It is not monotonic."""
    return state.get_patterns_version(context.db) + (load_user_rules(context.home).version << 20)


def load_active_patterns(context: LedgerContext) -> tuple[Pattern, ...]:
    """Return the owner's patterns, the community's, and the owner's rule files."""
    stored = (state.load_stored_patterns(context.db, key) for key in ("patterns", "community_patterns"))
    return *(pattern for patterns in stored for pattern in patterns), *load_user_rules(context.home).patterns


def list_rule_paths(home: Home) -> list[str]:
    directory = f"{home.path}/{RULES_DIRECTORY}"
    if not (os.access(directory, os.F_OK) and os.path.isdir(directory)):
        return []
    names = sorted(os.listdir(directory))
    return [os.path.join(directory, name) for name in names if name.endswith(".toml") and name[0] != "."]


def read_rule_file(path: str) -> RuleFile:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    return compile_rule_file(os.path.basename(path).removesuffix(".toml"), path, data)


def load_user_rules(home: Home) -> CompiledRules:
    if not (paths := list_rule_paths(home)):
        return _NO_RULES
    return _load_compiled_rules(home.get_path(_CACHE_FILE), tuple(paths), " ".join(map(get_file_signature, paths)))


@lru_cache(maxsize=8)
def _load_compiled_rules(cache_path: str, paths: tuple[str, ...], signature: str) -> CompiledRules:
    signature += get_file_signature(INDEX_PATH)  # An upgrade may change the compiled form.
    cached_signature, files, errors = "", {}, []
    with suppress(OSError, InvalidInputError, ValueError, TypeError), open(cache_path, "rb") as file:
        cached_signature, files, errors = decode_json(file.read())
    if cached_signature != signature:
        files, errors = _compile_files(paths, files)
        with suppress(OSError):
            write_atomically(cache_path, encode_json([signature, files, errors]).encode())
    patterns = tuple(Pattern(name, provider_rules=compiled) for name, compiled in files.items())
    return CompiledRules(crc32("".join(files.values()).encode()), patterns, tuple(errors))


def _compile_files(paths: tuple[str, ...], previous: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    files = {}
    errors = [f"{path}:1: More than {MAX_RULE_FILES} rule files." for path in paths[MAX_RULE_FILES:][:1]]
    for path in paths[:MAX_RULE_FILES]:
        name = os.path.basename(path)
        try:
            files[name] = encode_rule_file(read_rule_file(path))
        except InvalidInputError as error:
            if name in previous:
                files[name] = previous[name]
            errors.append(f"{error} {'Its last valid version applies.' if name in files else 'It is not loaded.'}")
    for message in errors:
        get_logger(__name__).warning(message)
    return files, errors
