"""An open ledger database and its write transaction."""

import os
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Final, NamedTuple

from owl_ledger.log import get_logger
from owl_ledger.model.errors import LedgerError, UnavailableError, VerificationError
from owl_ledger.model.json_codec import decode_stored_json, encode_json
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.proof.hash_chain import GENESIS_HASH, hash_line
from owl_ledger.proof.tree import Frontier, hash_leaf
from owl_ledger.store.activity_projection import (
    BATCH_SIZE,
    can_defer,
    get_batch_start,
    insert_activity_rows,
    load_pending_rows,
)
from owl_ledger.store.binding import get_database_url
from owl_ledger.store.database import Database, count_entries
from owl_ledger.store.files import fsync_path
from owl_ledger.store.home import Home
from owl_ledger.store.projection import project_entry
from owl_ledger.store.rows import UNSIGNED_KINDS, get_entry_kind
from owl_ledger.store.schema import MIGRATIONS
lazy from owl_ledger.model.entries import Entry
lazy from owl_ledger.model.record import Amendment, PaymentRecord
lazy from owl_ledger.store.closed_months import flag_adjustments
lazy from owl_ledger.store.jsonl_mirror import extend_mirror, load_synced_length
lazy from owl_ledger.store.payment_projection import project_amendment, project_payments
lazy from owl_ledger.store.rebuild import reproject_entries
lazy from owl_ledger.store.signing import CheckpointSigner, create_key
lazy from owl_ledger.store.sqlite import SqliteDatabase

type Clock = Callable[[], float]

_ADD_ENTRY: Final = "INSERT INTO entries VALUES (?, ?, ?, ?)"
_FIRST_ENTRY: Final = "SELECT body FROM entries WHERE seq = 0 AND kind = 'created'"
_GET_HEAD: Final = "SELECT (SELECT max(seq) + 1 FROM entries), checkpoint, file_bytes, next_prev_hash FROM head"
_SET_HEAD: Final = """
    INSERT INTO head VALUES (1, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET checkpoint = excluded.checkpoint, file_bytes = excluded.file_bytes, next_prev_hash = excluded.next_prev_hash"""
_MAX_BUFFERED_BYTES: Final = 1 << 20  # Larger writes are read back for the mirror, in constant memory.


class Head(NamedTuple):
    checkpoint: str = ""
    file_bytes: int = 0
    next_prev_hash: str = GENESIS_HASH


def open_database(home: Home, *, read_only: bool = False) -> Database:
    """Open the home's PostgreSQL database, or else its SQLite file."""
    url = get_database_url(home)
    if not url:
        is_read_only_copy = os.path.exists(home.database) and not os.access(home.path, os.W_OK)
        return SqliteDatabase(home, read_only=read_only or is_read_only_copy)
    try:
        from owl_ledger.store.postgres import PostgresDatabase
    except ImportError:
        raise UnavailableError('OWL_DATABASE_URL needs psycopg: run `pip install ".[postgres]"` in a clone.') from None
    return PostgresDatabase(url, read_only=read_only)


def check_schema_version(db: Database) -> int:
    version = db.get_schema_version()
    if version > len(MIGRATIONS):
        raise UnavailableError(
            f"This ledger has format {version}, and this version of Owl Ledger reads up to {len(MIGRATIONS)}. "
            "It was left untouched: upgrade Owl Ledger to open it."
        )
    return version


class Store:
    def __init__(self, home: Home, db: Database, checkpoint_signer: CheckpointSigner | None = None) -> None:
        self.home = home
        self.db = db
        self.unsynced_mirror_length = 0  # The mirror's length, if this process appended since its last sync.
        self._checkpoint_signer = checkpoint_signer
        self._may_write = db.is_local

    @property
    def checkpoint_signer(self) -> CheckpointSigner:
        if self._checkpoint_signer is None:
            self._checkpoint_signer = CheckpointSigner(self.home)
        return self._checkpoint_signer

    def apply_migrations(self, clock: Clock) -> None:
        """Migrate the schema. A new ledger starts with a signed entry that names its key."""
        if check_schema_version(self.db) == len(MIGRATIONS):
            return
        self.db.initialize()
        with Transaction(self, clock) as transaction:
            version = check_schema_version(self.db)  # Another process may have migrated while this one waited.
            for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
                self.db.apply_migration(script, number)
            if version == 0:
                self._require_no_mirror()
                transaction.start_tree()
                transaction.append(
                    {"entry": "created", "timestamp": transaction.timestamp, "key": str(create_key(self.home).verifier)}
                )
            elif version < len(MIGRATIONS):
                reproject_entries(self.db)

    def _require_no_mirror(self) -> None:
        """Refuse to create an empty ledger next to recorded payments: it would reset duplicates and budgets."""
        path = self.home.transactions
        if self.db.is_local and os.path.exists(path) and os.path.getsize(path):
            raise UnavailableError(
                f"{path} has payments, but {self.home.database} has no ledger. Restore a backup with `owl restore`, "
                "or move that file out of the home and read it into a new ledger with `owl import`."
            )

    def begin_transaction(self, clock: Clock, token_name: str = "", *, durable: bool = True) -> Transaction:
        if not self._may_write:
            self._require_key()
        # A non-durable write is an ordinary call's. On a server it keeps the long timeout, because it queues there.
        return Transaction(self, clock, token_name, durable=durable, short_timeout=not (durable or token_name))

    def _require_key(self) -> None:
        """Refuse a writer without the signing key: its unsigned entries would block all later payments."""
        key = next((decode_stored_json(body)["key"] for (body,) in self.db.fetch_all(_FIRST_ENTRY)), None)
        if key and not (
            os.access(self.home.signing_key, os.R_OK) and str(self.checkpoint_signer.signer.verifier) == key
        ):
            raise UnavailableError(
                f"{self.home.signing_key} is not the key of the ledger in this database, so nothing was written. "
                "Copy signing.key and signing.pub from the home that first used the database, or set OWL_HOME to it. "
                "From another machine, an owner needs only OWL_SERVER and OWL_TOKEN."
            )
        self._may_write = True

    def sync_mirror(self, clock: Clock) -> None:
        """Sync the mirror and record its length. A shorter file then proves truncation, not a crash."""
        length, self.unsynced_mirror_length = self.unsynced_mirror_length, 0
        fsync_path(self.home.transactions)
        with Transaction(self, clock, durable=False) as transaction:
            recorded_length = load_synced_length(self.db)
            if recorded_length == 0:
                fsync_path(os.path.dirname(self.home.transactions))
            if length > recorded_length and transaction.get_integrity_error() is None:
                transaction.append(
                    {"entry": "mark", "timestamp": transaction.timestamp, "state": {"file_synced_bytes": length}}
                )


class Transaction:
    """Stores, projects and signs its entries atomically."""

    def __init__(
        self, store: Store, clock: Clock, token_name: str = "", *, durable: bool = True, short_timeout: bool = False
    ) -> None:
        self.store = store
        self.db = store.db
        self.token_name = token_name  # On a server, the caller's token.
        self.request_id = ""  # The client's idempotency key.
        self.on_begin: Callable[[Transaction], None] | None = None  # Runs under the lock; an exception rolls back.
        self.must_sign = False
        self._clock = clock
        self._durable, self._short_timeout = durable, short_timeout
        self._entry_count = self._first_seq = self._committed_count = -1
        self._may_have_pending_activity = store.db.is_local
        self._has_deferred_activity = False
        self._head: Head | None = None
        self._signed_frontier: Frontier | None = None
        self._new_lines = b""

    def __enter__(self) -> Transaction:
        self.db.begin_write(durable=self._durable, short_timeout=self._short_timeout)
        self.unix_time = self._clock()  # Read under the lock, so that entries are in timestamp order.
        self.timestamp = format_timestamp(self.unix_time)
        if self.on_begin:
            try:
                self.on_begin(self)
            except BaseException:
                self.db.rollback()
                raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if error_type is not None:
            self.db.rollback()
            return
        try:
            ends_batch = self._entry_count // BATCH_SIZE > self._committed_count // BATCH_SIZE
            if ends_batch or (self.must_sign and not self._has_deferred_activity):
                self._project_pending_activity(self.entry_count)
            if self.must_sign:
                self.sign_checkpoint()
            self.db.commit()
        except BaseException:
            self.db.rollback()
            raise
        if self.must_sign and self.db.is_local and self.head.file_bytes:
            self._extend_mirror()

    @property
    def entry_count(self) -> int:
        if self._entry_count < 0:
            self.cache_entry_count(count_entries(self.db))
        return self._entry_count

    def cache_entry_count(self, entry_count: int) -> None:
        """Cache a count that another statement of this transaction has read."""
        if self._entry_count < 0:
            self._entry_count = self._first_seq = self._committed_count = entry_count

    @property
    def head(self) -> Head:
        if self._head is None:
            rows = self.db.fetch_all(_GET_HEAD)
            self._head = Head._make(rows[0][1:]) if rows else Head()
            if rows:
                self.cache_entry_count(rows[0][0] or 0)
        return self._head

    def start_tree(self) -> None:
        self._signed_frontier = Frontier()

    def append(self, entry: Entry, body: str | None = None) -> int:
        """Append a non-payment entry and return its seq. Its first key is `entry`; `body` is its encoded JSON."""
        if self.token_name:
            entry["token"], body = self.token_name, None
        if self.request_id and (self.token_name or "refusal" in entry or entry["entry"] in ("reserve", "join")):
            entry["request_id"], body = self.request_id, None  # A repeated request finds its decision by this.
        kind, seq, body = entry["entry"], self.entry_count, body or encode_json(entry)
        self.db.execute(_ADD_ENTRY, (seq, kind, body, hash_leaf(body.encode())))
        self._entry_count += 1
        if kind != "activity":
            project_entry(self.db, seq, entry)
        elif self.db.is_local and can_defer(entry):
            self._may_have_pending_activity = self._has_deferred_activity = True
        else:
            self._project_pending_activity(seq)
            project_entry(self.db, seq, entry)
        if kind not in UNSIGNED_KINDS:
            self.must_sign = True
        return seq

    def _project_pending_activity(self, end_seq: int) -> None:
        if self._may_have_pending_activity:
            insert_activity_rows(self.db, load_pending_rows(self.db, get_batch_start(self._committed_count), end_seq))
            self._may_have_pending_activity = False

    def append_payments(self, records: Sequence[PaymentRecord], bodies: Sequence[str | None] = ()) -> None:
        """Append records with unique ids, and set their `prev_hash`.

        `bodies` are imported lines. One that already matches the hash chain is stored byte for byte.
        """
        project_payments(self.db, self._append_lines(records, bodies))

    def append_amendment(self, amendment: Amendment) -> None:
        project_amendment(self.db, *self._append_lines([amendment])[0])

    def _append_lines[Line: (PaymentRecord, Amendment)](
        self, records: Sequence[Line], bodies: Sequence[str | None] = ()
    ) -> list[tuple[int, Line]]:
        checkpoint, file_bytes, prev_hash = self.head
        numbered_records, entries = list(enumerate(records, start=self.entry_count)), []
        adjustments = flag_adjustments(self.db, records)
        for index, ((seq, record), body) in enumerate(
            zip(numbered_records, bodies or [None] * len(records), strict=True)
        ):
            if body is None or record.get("prev_hash") != prev_hash or self.token_name or index in adjustments:
                record["prev_hash"] = prev_hash
                if self.token_name:
                    record.setdefault("token", self.token_name)
                body = encode_json(record)
            line = body.encode()
            entries.append((seq, get_entry_kind(record), body, hash_leaf(line)))
            prev_hash = hash_line(line)
            file_bytes += len(line) + 1
            self._new_lines = self._new_lines + line + b"\n" if len(records) < 16 else b""
        if len(self._new_lines) > _MAX_BUFFERED_BYTES:
            self._new_lines = b""
        self.db.execute_many(_ADD_ENTRY, entries)
        self._entry_count += len(entries)
        self._head = Head(checkpoint, file_bytes, prev_hash)
        self.must_sign = True
        return numbered_records

    def _load_signed_frontier(self) -> Frontier:
        if self._signed_frontier is None:
            if not self.head.checkpoint:
                raise VerificationError("The signed checkpoint is missing.")
            size = self._first_seq if self._entry_count >= 0 else self.entry_count
            self._signed_frontier = self.store.checkpoint_signer.verify_checkpoint(self.db, self.head.checkpoint, size)
        return self._signed_frontier

    def get_integrity_error(self) -> str | None:
        """Return the reason why the ledger cannot be signed, or None."""
        try:
            self.store.checkpoint_signer.verify_unsigned_entries(
                self.db, self._load_signed_frontier().size, self._first_seq
            )
        except VerificationError as error:
            return str(error)
        return None

    def sign_checkpoint(self) -> bool:
        """Sign all entries. If the last checkpoint is invalid, keep the entries unsigned and return False."""
        head, is_signed = self.head, True
        try:
            frontier = self._load_signed_frontier()
            if self.entry_count == frontier.size:
                return True
            head = head._replace(
                checkpoint=self.store.checkpoint_signer.sign_entries(self.db, frontier, self._first_seq)
            )
            self._signed_frontier, self._first_seq = None, self.entry_count
        except VerificationError as error:
            get_logger(__name__).warning(
                f"{error} Nothing more is signed, and new payments are denied. Run `owl verify`."
            )
            is_signed = False
        self._head = head
        self.db.execute(_SET_HEAD, head)
        return is_signed

    def _extend_mirror(self) -> None:
        try:
            if extend_mirror(self.store.home, self.db, self.entry_count, self.head.file_bytes, self._new_lines):
                self.store.unsynced_mirror_length = self.head.file_bytes
        except (OSError, LedgerError) as error:  # The entries are committed, so the caller has not failed.
            get_logger(__name__).warning(
                f"{self.store.home.transactions} was not brought up to date. {error}. Run `owl verify`."
            )
