"""An open ledger: its home, store, clock and caller. Every operation takes one."""

import atexit
import os
import time
from _thread import RLock
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from owl_ledger.ledger.settings import LEDGER_SETTINGS_KEY, Settings, load_settings
from owl_ledger.ledger.spool_reserve import allocate_reserve
from owl_ledger.log import get_logger, set_log_directory
from owl_ledger.model.errors import LedgerError
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.store.binding import bind_database, bind_server, require_unbound_home
from owl_ledger.store.database import Database
from owl_ledger.store.home import Home
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Store, Transaction, open_database
lazy from owl_ledger.rpc.client import RpcClient
lazy from owl_ledger.store.idle_store import IdleStore
lazy from owl_ledger.store.signing import CheckpointSigner

type HomeSource = Home | str | os.PathLike[str] | None

_open_contexts: set[LedgerContext] = set()


class LedgerContext:
    def __init__(
        self,
        home: HomeSource = None,
        *,
        clock: Callable[[], float] | None = None,
        signer: CheckpointSigner | None = None,
    ) -> None:
        """A server's contexts share one `signer`, so that none verifies what another has just signed."""
        self.home = home if isinstance(home, Home) else Home(home)
        self.server_url = self.home.location.server_url or None
        self.request_id = ""  # On a server, the request's idempotency key.
        self.token_name = ""  # On a server, the name of the caller's token.
        self.visible_token: str | None = None  # On a server, the only token whose entries the caller may read.
        self.on_write_begin: Callable[[Transaction], None] | None = None  # Runs once the write lock is held.
        self.batch_transaction: Transaction | None = None  # On a server, shared by the requests of one commit.
        self.lock = RLock()  # One connection serves every thread.
        self.is_payment_waiting = False  # Ordinary writes then wait for the lock as long as a payment does.
        self.idle_store: IdleStore | None = None  # In the hook worker, it keeps the store open after `close`.
        self.has_written = False
        self._clock, self._signer = clock, signer
        self._store: Store | None = None
        self._database_identity: tuple[int, bool] | None = None
        self._rpc_client: RpcClient | None = None
        set_log_directory(self.home.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def get_unix_time(self) -> float:
        return self._clock() if self._clock else time.time()

    def get_timestamp(self) -> str:
        return format_timestamp(self.get_unix_time())

    def load_settings(self) -> Settings:
        """Return `config.toml`, overridden by the settings in a local ledger if it can be read."""
        settings = load_settings(self.home.config)
        if not self.server_url:
            with self.lock, suppress(LedgerError):
                return settings.apply_overrides(load_state(self.db, LEDGER_SETTINGS_KEY).get(LEDGER_SETTINGS_KEY, {}))
        return settings

    @property
    def store(self) -> Store:
        """Opened or created on first use. A failure is retried on the next access."""
        if self._store is None:
            store = self.idle_store.acquire_store(self.home) if self.idle_store else None
            store = store or Store(self.home, open_database(self.home), self._signer)
            try:
                if not store.db.is_local and store.db.get_schema_version() == 0:
                    require_unbound_home(self.home)
                store.apply_migrations(self.get_unix_time)
            except BaseException:
                store.db.close()
                raise
            self._store, self._database_identity = store, self.home.get_database_identity()
            _open_contexts.add(self)
            allocate_reserve(self.home)
            if not store.db.is_local and self._database_identity is None:
                bind_database(self.home)
        return self._store

    @property
    def rpc_client(self) -> RpcClient:
        if self._rpc_client is None:
            self._rpc_client = RpcClient(self.home.location.server_url, self.home.location.api_token)
        return self._rpc_client

    @property
    def db(self) -> Database:
        return self.store.db

    def save_server_url(self) -> None:
        """Bind the home to the server that has just responded. A read-only home stays unbound."""
        with suppress(OSError, LedgerError):
            bind_server(self.home)

    def open_transaction(self, *, durable: bool = True) -> Transaction:
        store = self._store
        can_reopen = durable and not self.batch_transaction
        if can_reopen and store and store.db.is_local and self._database_identity != self.home.get_database_identity():
            store.db.close()  # The home was moved, deleted or restored: write to the file that is there now.
            self._store = None
        transaction = self.store.begin_transaction(self.get_unix_time, self.token_name, durable=durable)
        if self.is_payment_waiting:
            transaction = Transaction(self.store, self.get_unix_time, durable=durable, short_timeout=False)
        transaction = self.batch_transaction or transaction
        transaction.token_name = self.token_name
        if not (self.has_written or self.db.is_local):
            bind_database(self.home)
        self.has_written = True
        transaction.request_id, transaction.on_begin = self.request_id, self.on_write_begin
        return transaction

    def close(self, *, sign: bool = True) -> None:
        """Sync all writes. A hook passes `sign=False`, which defers the signature to the end of the turn."""
        if self._rpc_client:
            self._rpc_client.close()
        with self.lock:
            store = self._store
            if store is None:
                return
            try:
                if store.unsynced_mirror_length:
                    store.sync_mirror(self.get_unix_time)
                if sign and self.has_written:
                    with self.open_transaction() as transaction:
                        transaction.must_sign = True
            except (LedgerError, OSError) as error:
                get_logger(__name__).warning(f"{error} The entries are stored, and the next writer will sign them.")
            finally:
                self._store, self.has_written = None, False
                _open_contexts.discard(self)
                if self.idle_store:
                    self.idle_store.release_store(store)
                else:
                    store.db.close()


def _close_all_contexts(*, sign: bool) -> None:
    for context in list(_open_contexts):
        context.idle_store = None
        context.close(sign=sign)


atexit.register(_close_all_contexts, sign=True)
# A connection that crosses a fork can corrupt the database. Each process reopens its own on first use.
os.register_at_fork(before=lambda: _close_all_contexts(sign=False))
