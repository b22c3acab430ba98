"""Write a long import in short transactions, so that hooks get the write lock between them."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Final

from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.model.errors import VerificationError
from owl_ledger.store.store import Transaction

# With its commit, a batch holds the lock for less than the 100 ms that an ordinary call waits.
BATCH_SECONDS: Final = 0.04
# Several times the interval at which a waiting writer polls the lock.
_PAUSE_SECONDS: Final = 0.005


class _EmptyBatch(Exception):
    """Rolls back the markers of a batch that added nothing."""


class BatchWriter:
    def __init__(self, open_transaction: Callable[[], Transaction]) -> None:
        self.open_transaction = open_transaction
        self.has_written = False

    def write_items[T](self, items: Iterable[T], write_item: Callable[[Transaction, T], object]) -> None:
        """Call `write_item` for each item, and commit every BATCH_SECONDS."""
        remaining = iter(items)
        for first_item in remaining:
            with suppress(_EmptyBatch), self.open_transaction() as transaction:
                if error := transaction.get_integrity_error():
                    raise VerificationError(f"{error} The import stopped. Run `owl verify`.")
                # The alert worker skips the entries between the two markers.
                log_owner_action(transaction, "import", {})
                initial_count, deadline = transaction.entry_count, time.monotonic() + BATCH_SECONDS
                for item in chain([first_item], remaining):
                    write_item(transaction, item)
                    if time.monotonic() >= deadline:
                        break
                if transaction.entry_count == initial_count:
                    raise _EmptyBatch
                log_owner_action(transaction, "import done", {})
                self.has_written = True
            if time.monotonic() >= deadline:
                time.sleep(_PAUSE_SECONDS)
