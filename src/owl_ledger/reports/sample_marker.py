"""The marker file of a home that holds generated demo data."""

import os
from typing import Final

from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home

_MARKER_FILE: Final = "MADE-UP-DATA"


def mark_as_sample(home: Home) -> None:
    home.create_directory()
    write_atomically(home.get_path(_MARKER_FILE), b"The spending in this ledger is made up. No money moved.\n")


def is_sample(home: Home) -> bool:
    return os.path.exists(home.get_path(_MARKER_FILE))
