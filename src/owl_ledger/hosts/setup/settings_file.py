"""Atomic, reversible edits of a host's files."""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Final, NamedTuple

from owl_ledger.hosts.setup.json_editor import patch_json
from owl_ledger.model.errors import ConfigurationError, InvalidInputError
from owl_ledger.model.json_codec import MAX_BYTES, Json, JsonObject
from owl_ledger.store.files import write_atomically

type SettingsEdit = Callable[[JsonObject], None]

_EMPTY_SETTINGS: Final = "{}\n"


class SettingsFile(NamedTuple):
    path: Path
    parse: Callable[[str], Json] = json.loads

    @property
    def backup_path(self) -> Path:
        return get_backup_path(self.path)

    def read(self) -> JsonObject:
        return self._parse_settings(read_text(self.path))

    def install_edit(self, add: SettingsEdit, remove: SettingsEdit) -> bool:
        """Apply `add`, and return whether the file changed. Back up the file if `remove` finds nothing in it."""
        text = read_text(self.path)
        edited = self._render_edit(text, add)
        if edited == text:
            return False
        if text is None:
            self.backup_path.unlink(missing_ok=True)
        elif self._render_edit(text, remove) == _default_if_blank(text):
            write_text(self.backup_path, text, like=self.path)
        write_text(self.path, edited)
        return True

    def revert_edit(self, add: SettingsEdit, remove: SettingsEdit) -> bool:
        text = read_text(self.path)
        if text is None or (edited := self._render_edit(text, remove)) == _default_if_blank(text):
            return False
        original = read_text(self.backup_path)
        with contextlib.suppress(ConfigurationError):
            if original is not None and self._render_edit(original, add) == text:
                edited = original
        if original is None and edited == _EMPTY_SETTINGS and not self.path.is_symlink():
            self.path.unlink()
        else:
            write_text(self.path, edited)
        if edited == original:
            self.backup_path.unlink()
        return True

    def validate_edit(self, edit: SettingsEdit) -> None:
        """Raise ConfigurationError if `edit` cannot be applied."""
        self._render_edit(read_text(self.path), edit)

    def apply_edit(self, edit: SettingsEdit) -> None:
        write_text(self.path, self._render_edit(read_text(self.path), edit))

    def _parse_settings(self, text: str | None) -> JsonObject:
        try:
            value = self.parse(_default_if_blank(text).removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise build_settings_error(self.path, f"it can't be parsed ({error})") from None
        if not isinstance(value, dict):
            raise build_settings_error(self.path, "it must hold one JSON object")
        return value

    def _render_edit(self, text: str | None, edit: SettingsEdit) -> str:
        old = self._parse_settings(text)
        try:
            new = copy.deepcopy(old)
            edit(new)
        except (InvalidInputError, RecursionError) as error:
            raise build_settings_error(self.path, str(error)) from None
        return patch_json(_default_if_blank(text), old, new)


def get_backup_path(path: Path) -> Path:
    return path.with_name(path.name + ".owl-backup")


def _default_if_blank(text: str | None) -> str:
    return text if text and text.strip("\ufeff \t\r\n") else _EMPTY_SETTINGS


def build_settings_error(path: Path, cause: str) -> ConfigurationError:
    return ConfigurationError(f"{path} was not modified: {cause}. Correct it, then run the command again.")


def ensure_section(settings: JsonObject, key: str, empty: Json) -> Json:
    """Return the object or list at `key`, inserting `empty` if it is missing."""
    if not isinstance(settings.setdefault(key, empty), type(empty)):
        raise InvalidInputError(f'"{key}" must be {"a list" if isinstance(empty, list) else "an object"}')
    return settings[key]


def read_text(path: Path) -> str | None:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise build_settings_error(path, f"it is larger than {MAX_BYTES >> 20} MiB")
        return path.read_bytes().decode()
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise build_settings_error(path, "it is not UTF-8 text") from None
    except OSError as error:
        raise build_settings_error(path, f"it can't be read ({error.strerror})") from None


def write_text(path: Path, text: str, like: Path | None = None) -> None:
    """Replace the file atomically, with the mode and owner of `like` (default: `path`). Follow a symbolic link."""
    target, like = path.resolve(), like or path
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        status = like.stat() if like.exists() else None
        write_atomically(str(target), text.encode(), mode=status.st_mode & 0o777 if status else 0o600)
        if status:
            with contextlib.suppress(PermissionError):
                os.chown(target, status.st_uid, status.st_gid)
    except OSError as error:
        raise build_settings_error(path, f"it can't be written ({error.strerror})") from None


def read_resource(name: str) -> str:
    return resources.files("owl_ledger.hosts").joinpath(name).read_bytes().decode()


def find_stale_files(files: Mapping[Path, str]) -> list[Path]:
    return [path for path, text in files.items() if read_text(path) != text]


def write_files(files: Mapping[Path, str]) -> list[Path]:
    changed = find_stale_files(files)
    for path in changed:
        write_text(path, files[path])
    return changed


def delete_files(files: Mapping[Path, str], root: Path) -> bool:
    """Delete `files`, and the directories below `root` that become empty. Return whether any file existed."""
    existing = [path for path in files if path.exists()]
    for path in existing:
        path.unlink()
        with contextlib.suppress(OSError):
            for directory in path.relative_to(root).parents[:-1]:
                (root / directory).rmdir()
    return bool(existing)
