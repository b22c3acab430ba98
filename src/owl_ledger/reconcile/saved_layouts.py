"""Parse options that the owner saved by name, in the home's layouts.json."""

from pathlib import Path

import msgspec

from owl_ledger.model.errors import ConfigurationError, UsageError
from owl_ledger.reconcile.model import ParseOptions
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home


class _SavedLayout(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    currency: str | None = None
    date_order: str | None = None
    decimal_mark: str | None = None
    spent: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    meanings: tuple[tuple[str, str], ...] = ()
    wallet: str | None = None
    chain: str | None = None
    encoding: str = ParseOptions().encoding
    sheet: str | None = None


def _load_layouts(home: Home) -> dict[str, _SavedLayout]:
    path = Path(home.get_path("layouts.json"))
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, _SavedLayout]) if path.exists() else {}
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigurationError(f"{path} can't be read: {error}.") from None


def apply_saved_layout(home: Home, name: str, options: ParseOptions) -> ParseOptions:
    """Return the options saved as `name`, overridden by those that `options` sets."""
    layouts = _load_layouts(home)
    if name not in layouts:
        raise UsageError(f"No layout is saved as {name[:60]!r}. Saved layouts: {', '.join(layouts) or 'none'}.")
    saved, defaults = layouts[name], ParseOptions()
    unset = {
        field: getattr(saved, field)
        for field in saved.__struct_fields__
        if getattr(options, field) == getattr(defaults, field)
    }
    return options._replace(**unset)._replace(
        columns=(*options.columns, *(column for column in saved.columns if column[0] not in dict(options.columns))),
        meanings=saved.meanings + options.meanings,
    )


def save_layout(home: Home, name: str, options: ParseOptions) -> None:
    layout = _SavedLayout(**{field: getattr(options, field) for field in _SavedLayout.__struct_fields__})
    content = msgspec.json.format(msgspec.json.encode(_load_layouts(home) | {name: layout}))
    write_atomically(home.get_path("layouts.json"), [content, b"\n"])
