"""Redact the arguments and the result of a tool call, using what the call says about them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Final

from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.model.payment import CallAnalysis, Payment
from owl_ledger.model.redact import is_key_export_command, mask_key_material, redact_json_prefix, redact_text_prefix
from owl_ledger.model.redact.matching import contains_any
from owl_ledger.model.redact.prefilter import KEY_MARKERS
from owl_ledger.model.redact.sensitive_keys import MAX_KEY_LENGTH, REDACTED, classify_key

_PATH_KEYS: Final = ("file_path", "filePath", "path", "absolute_path", "target_file", "filename")
_CONTENT_KEYS: Final = frozenset(
    ("content", "contents", "file_text", "text", "old_string", "new_string", "oldText", "newText", "old_str", "new_str")
)
_SCRIPT_KEYS: Final = frozenset(("command", "input", "patch"))
_DATA_EXTENSIONS: Final = ("", "txt", "json", "yaml", "yml", "bak", "b64", "hex")
_SECRET_KINDS: Final = ("secret", "phrase", "token", "key")
_FILE_READERS: Final = ("cat", "head", "tail", "less", "more", "base64", "xxd", "strings", "jq", "yq", "cut", "tr")
# Text that `echo`, a here-document or a patch writes to the file `path`.
_FILE_WRITES: Final = (
    r"\b(?:echo|printf) (?P<text>[^\n>|;&$]{1,500})(?= >|>) ?>>? ?[\"']?(?P<path>[\w./~-]{1,200})",
    r">>? ?[\"']?(?P<path>[\w./~-]{1,200})[\"']? <<-? ?[\"']?(?P<end>\w+)[\"']?\n(?P<text>(?s:.){1,4000}?)\n(?P=end)",
    r"<<-? ?[\"']?(?P<end>\w+)[\"']? >>? ?[\"']?(?P<path>[\w./~-]{1,200})[\"']?\n(?P<text>(?s:.){1,4000}?)\n(?P=end)",
    r"\*\*\* (?:Add|Update) File: (?P<path>[^\n]{1,200})\n(?P<text>(?:[-+ @][^\n]*+\n?)++)",
)
_PRINTED_VARIABLE: Final = r"(?:print\(|log\(|-p [\"']?)(?:os\.(?:environ|getenv)(?:\.get)?|process\.env)\W{1,4}(\w+)"
_MIN_ECHOED_LENGTH: Final = 6


def redact_call_arguments(analysis: CallAnalysis) -> Json:
    """Return the arguments to store. `analysis.args` still has the key-like values that its fingerprint needs."""
    args = mask_key_material(analysis.args, _collect_references(analysis.intent.expected) if analysis.intent else ())
    if type(args) is not dict:
        return args
    if _has_secret_path(args):
        return {key: REDACTED if key in _CONTENT_KEYS or key == "edits" else value for key, value in args.items()}
    for key in args.keys() & _SCRIPT_KEYS:
        text = args[key]
        if type(text) is str and (">" in text or "*** " in text) and _has_key_marker(text):
            for pattern in _FILE_WRITES:
                text = re.sub(pattern, _mask_secret_file_write, text)
            args = args | {key: text}
    return args


def _mask_secret_file_write(match: re.Match[str]) -> str:
    if not _is_secret_file(match["path"]):
        return match[0]
    return match.string[match.start() : match.start("text")] + REDACTED + match.string[match.end("text") : match.end()]


def redact_call_result(
    value: Json, length: int, command: str, args: Json, analysis: CallAnalysis, payments: Sequence[Payment]
) -> str:
    """Return the first `length` characters of the result `value` to store.

    `command` is the call's command line, or else its tool's name. `args` are its unredacted arguments.
    """
    if value is None:
        return ""
    is_secret_output = _is_secret_output if " " in command or len(command) > MAX_KEY_LENGTH else _is_secret_tool_output
    if is_secret_output(command) or _has_secret_path(args):
        return REDACTED
    if args != analysis.args and (secrets := set(_iterate_masked_strings(args, analysis.args))):
        value = value if isinstance(value, str) else encode_json(value)
        for secret in secrets:  # Tools often echo their input.
            value = value.replace(secret, REDACTED).replace(encode_json(secret)[1:-1], REDACTED)
    redact_prefix = redact_text_prefix if isinstance(value, str) else redact_json_prefix
    return redact_prefix(value, length, _collect_references(payments) if payments else ())


def _is_secret_output(command: str) -> bool:
    return is_key_export_command(command) or _is_secret_printed(command)


_is_secret_tool_output: Final = lru_cache(maxsize=256)(_is_secret_output)


def _collect_references(payments: Iterable[Payment]) -> set[str]:
    values = (value for payment in payments for value in (payment.tx_hash, payment.confirmation_id, payment.payee))
    return {value.lower().removeprefix("0x") for value in values if value}


def _iterate_masked_strings(original: Json, redacted: Json) -> Iterator[str]:
    if type(original) is str:
        if redacted == REDACTED and len(original) >= _MIN_ECHOED_LENGTH:
            yield original
    elif type(original) is type(redacted) and isinstance(original, dict | list):
        pairs = (original.values(), redacted.values()) if isinstance(original, dict) else (original, redacted)
        for original_item, redacted_item in zip(*pairs, strict=False):
            yield from _iterate_masked_strings(original_item, redacted_item)


def _has_key_marker(text: str) -> bool:
    return contains_any(text.lower(), KEY_MARKERS)


def _has_secret_path(args: Json) -> bool:
    if type(args) is not dict or args.keys().isdisjoint(_PATH_KEYS):
        return False
    path = next(filter(None, map(args.get, _PATH_KEYS)), None)
    return type(path) is str and _has_key_marker(path) and _is_secret_file(path)


def _is_secret_file(path: str) -> bool:
    directory, _, name = path.rpartition("/")
    stem, _, extension = name.lstrip(".").partition(".")
    if extension.endswith(("key", "secret")) or name == ".pgpass" or directory == "/run/secrets":
        return True
    return extension in _DATA_EXTENSIONS and classify_key(stem) in _SECRET_KINDS


def _is_secret_printed(command: str) -> bool:
    """Return whether `command` prints a variable, file or JSON field whose name is a secret's."""
    if not _has_key_marker(command):
        return False
    if "env" in command and any(classify_key(name) in _SECRET_KINDS for name in re.findall(_PRINTED_VARIABLE, command)):
        return True
    has_column_filter = "cut " in command or "awk " in command
    for separator in "|&;(":
        command = command.replace(separator, "\n")
    for line in command.splitlines():
        program, *words = [word.strip("\"'`)") for word in line.removeprefix("sudo ").split()] or [""]
        if program in ("echo", "printf"):
            names = [word.partition("$")[2].strip("{}") for word in words]
        elif program in ("printenv", "jq", "yq") or (program == "grep" and has_column_filter):
            names = [word.rpartition(".")[2] for word in words]
        else:
            names = []
        if any(classify_key(name) in _SECRET_KINDS for name in names if name):
            return True
        if program in _FILE_READERS and any(map(_is_secret_file, words)):
            return True
    return False
