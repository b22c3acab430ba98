"""Codex silently skips a hook until config.toml has the hash of its definition, which `codex app-server` computes."""

import json
import subprocess
import threading
from pathlib import Path
from typing import Final

import tomlkit
from tomlkit.exceptions import TOMLKitError

from owl_ledger.hosts.setup.settings_file import build_settings_error, get_backup_path, read_text, write_text
from owl_ledger.model.json_codec import Json, JsonObject

_TIMEOUT_SECONDS: Final = 20


def list_hooks(directory: Path) -> list[JsonObject] | None:
    """Return the hooks that Codex loads in `directory`, or None if `codex app-server` fails."""
    requests = [
        {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "owl-ledger", "version": "1"}}},
        {"id": 2, "method": "hooks/list", "params": {"cwds": [str(directory)]}},
    ]
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(["codex", "app-server"], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as codex:
            assert codex.stdin and codex.stdout
            timer = threading.Timer(_TIMEOUT_SECONDS, codex.terminate)
            timer.start()
            try:
                codex.stdin.write("".join(json.dumps(request) + "\n" for request in requests).encode())
                codex.stdin.flush()
                response = next(reply for reply in map(json.loads, codex.stdout) if reply.get("id") == 2)
                return list(response["result"]["data"][0]["hooks"])
            finally:
                timer.cancel()
                codex.terminate()
    except OSError, ValueError, LookupError, StopIteration:
        return None


def is_trusted(hook: JsonObject) -> bool:
    return hook.get("trustStatus") in ("trusted", "managed") and hook.get("enabled") is not False


def read_config(path: Path) -> Json:
    try:
        return tomlkit.parse(read_text(path) or "")
    except TOMLKitError as error:
        raise build_settings_error(path, f"it can't be parsed ({error})") from None


def trust_hooks(path: Path, hooks: list[JsonObject]) -> bool:
    untrusted = [hook for hook in hooks if not is_trusted(hook)]
    if not untrusted:
        return False
    text = _strip_trust_tables(path, untrusted)
    for hook in untrusted:
        text += _format_trust_table(hook)
    try:
        tomlkit.parse(text)
    except TOMLKitError:  # An inline `hooks = {...}` table cannot be extended; the caller reports the manual step.
        return False
    if (before := read_text(path)) is not None and not get_backup_path(path).exists():
        write_text(get_backup_path(path), before, like=path)
    write_text(path, text)
    return True


def remove_trust(path: Path, hooks: list[JsonObject]) -> None:
    text, original = _strip_trust_tables(path, hooks), read_text(get_backup_path(path))
    if not text and original is None:
        path.unlink(missing_ok=True)
    elif text != read_text(path):
        write_text(path, text)
    if text == original:
        get_backup_path(path).unlink()


def _format_trust_table(hook: JsonObject) -> str:
    key, digest = (tomlkit.string(hook[field]).as_string() for field in ("key", "currentHash"))
    return f"\n[hooks.state.{key}]\ntrusted_hash = {digest}\n"


def _strip_trust_tables(path: Path, hooks: list[JsonObject]) -> str:
    """Return the config without the trust tables of `hooks`: textually if unchanged, otherwise with tomlkit."""
    read_config(path)
    text = read_text(path) or ""
    for hook in hooks:
        before, table, after = text.partition(_format_trust_table(hook))
        if table and after.lstrip()[:1] in ("", "["):
            text = before + after
    config: Json = tomlkit.parse(text)
    remaining_keys = [hook["key"] for hook in hooks if hook["key"] in config.get("hooks", {}).get("state", {})]
    for key in remaining_keys:
        del config["hooks"]["state"][key]
    return tomlkit.dumps(config) if remaining_keys else text
