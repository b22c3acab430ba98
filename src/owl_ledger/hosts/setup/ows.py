"""Install the guard as an executable policy of the Open Wallet Standard, and attach it to every API key."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Final, override

from owl_ledger.hosts.setup.installer import Diagnostic, HostInstaller, find_owl_program
from owl_ledger.hosts.setup.settings_file import (
    build_settings_error,
    delete_files,
    find_stale_files,
    read_text,
    write_files,
    write_text,
)
from owl_ledger.model.errors import InvalidInputError, UnavailableError
from owl_ledger.model.json_codec import JsonObject, decode_json, encode_json
from owl_ledger.store.home import Home

_POLICY_ID: Final = "owl-ledger"


class OwsInstaller(HostInstaller):
    name, title, program = "ows", "Open Wallet Standard", "ows"
    required_module = "solders"
    activation_hint = f"Give each new API key the policy too: ows key create ... --policy {_POLICY_ID}"

    def __init__(self) -> None:
        self.directory = Path.home() / ".ows"
        self._policy_path = self.directory / "policies" / f"{_POLICY_ID}.json"
        self._script_path = self.directory / "owl-ledger" / "policy.sh"

    @override
    def is_installed(self) -> bool:
        return self._policy_path.exists()

    @override
    def install(self) -> list[str]:
        if find_spec(self.required_module) is None:
            raise UnavailableError('The wallet policy needs the extra "proxy". In a clone, run: pip install ".[proxy]"')
        keys = self._load_keys()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        changes = [f"Wrote {path}." for path in write_files(self._build_files())]
        self._script_path.chmod(0o700)
        for path, key in keys.items():
            if _POLICY_ID not in key["policy_ids"]:
                # Last, because the wallet stops at the first denial and this policy records what it allows.
                write_text(path, encode_json(key | {"policy_ids": [*key["policy_ids"], _POLICY_ID]}, indent=True))
                changes.append(f"Attached the policy to the API key {key.get('name')!r}.")
        return changes

    @override
    def uninstall(self) -> bool:
        for path, key in self._load_keys().items():  # A key that names a missing policy cannot sign.
            if _POLICY_ID in key["policy_ids"]:
                policy_ids = [policy_id for policy_id in key["policy_ids"] if policy_id != _POLICY_ID]
                write_text(path, encode_json(key | {"policy_ids": policy_ids}, indent=True))
        return delete_files(dict.fromkeys((self._policy_path, self._script_path), ""), self.directory)

    @override
    def find_problems(self) -> list[Diagnostic]:
        keys = self._load_keys().values()
        problems = [
            self.build_failure(f"The API key {key.get('name')!r} signs without the policy.")
            for key in keys
            if _POLICY_ID not in key["policy_ids"]
        ]
        if find_stale_files(self._build_files()):
            problems.append(self.build_failure("Its policy was changed, or belongs to another installation or home."))
        return problems

    def _build_files(self) -> dict[Path, str]:
        """The wallet runs the executable without arguments, so a script supplies them."""
        command = shlex.join(["env", f"OWL_HOME={Home().path}", find_owl_program(), "hook", "ows"])
        policy = {"id": _POLICY_ID, "name": "Owl Ledger", "version": 1, "created_at": "1970-01-01T00:00:00Z"}
        policy |= {"rules": [], "executable": str(self._script_path), "action": "deny"}
        return {self._script_path: f"#!/bin/sh\nexec {command}\n", self._policy_path: encode_json(policy, indent=True)}

    def _load_keys(self) -> dict[Path, JsonObject]:
        keys = {}
        for path in sorted(self.directory.glob("keys/*.json")):
            try:
                keys[path] = key = decode_json(read_text(path) or "")
            except InvalidInputError as error:
                raise build_settings_error(path, str(error)) from None
            if not isinstance(key, dict) or not isinstance(key.get("policy_ids"), list):
                raise build_settings_error(path, "it has no list `policy_ids`")
        return keys
