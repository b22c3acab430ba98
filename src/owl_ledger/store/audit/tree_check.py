"""Rehash every entry and compare the Merkle root with the signed checkpoint.

Only entry bodies are authoritative. If they produce the signed root, a mismatched stored hash is repairable.
If not, the stored hashes locate the modified entry.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from itertools import islice
from typing import Final

from owl_ledger.model.errors import UnavailableError, VerificationError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json
from owl_ledger.proof.checkpoint import Checkpoint, open_checkpoint
from owl_ledger.proof.note import Verifier
from owl_ledger.proof.tree import Frontier, hash_leaf
from owl_ledger.store.anchors import ANCHOR, ARCHIVABLE_KINDS
from owl_ledger.store.audit.problems import MAX_PROBLEMS_PER_CHECK, Problem, format_value, raise_unless_corruption
from owl_ledger.store.database import Database, Row
from owl_ledger.store.rows import LINE_KINDS, UNSIGNED_KINDS
from owl_ledger.store.signing import LOWEST_STORED_LEVEL

type LineConsumer = Callable[[list[int], list[bytes]], None]

_KIND_PREFIX: Final = '{"entry":"'
_BATCH_SIZE: Final = 256
_SELECT_NODES: Final = "SELECT position, hash FROM nodes WHERE level = ? AND position >= ? AND position < ?"


class TreeCheck:
    """One pass over the entries. `on_lines` receives the seqs and bytes of each batch of payment lines."""

    def __init__(
        self,
        db: Database,
        verifier: Verifier | None,
        trusted_checkpoints: Collection[Checkpoint] = (),
        on_lines: LineConsumer = lambda seqs, lines: None,
    ) -> None:
        self.problems: list[Problem] = []
        self.entry_count = 0
        self.payment_count = 0
        self.checkpoint: Checkpoint | None = None
        self.is_complete = False  # The scan reached the last entry.
        self.archives: dict[str, str | None] = {}  # Archive paths by SHA-256 digest.
        self.repairs: list[JsonObject] = []
        self._db, self._verifier, self._trusted = db, verifier, trusted_checkpoints
        self._roots: dict[int, bytes | None] = {item.size: None for item in trusted_checkpoints}
        self._mismatched_leaves: list[int] = []
        self._mismatched_nodes: list[tuple[int, int]] = []
        self._missing_bodies = bytearray()  # 1 for each NULL body that no `clear` entry has covered yet.
        self._archivable_count = 0
        self._anchors: set[int] = set()
        self._open_checkpoint()
        self._signed_size = self.checkpoint.size if self.checkpoint else 0
        self._scan_entries(on_lines)
        self._report_tree_problems()
        self._check_trusted_checkpoints()

    def _add_problem(self, check: str, message: str, entry: int | None = None, *, repairable: bool = False) -> None:
        similar_count = sum(item.check == check and item.repairable == repairable for item in self.problems)
        if similar_count < MAX_PROBLEMS_PER_CHECK:
            self.problems.append(Problem(check, message, entry, repairable))

    def _open_checkpoint(self) -> None:
        try:
            notes = self._db.fetch_all("SELECT checkpoint FROM head")
        except UnicodeDecodeError:
            notes = []
        if len(notes) != 1 or not notes[0][0] or not isinstance(notes[0][0], str):
            cause = "is missing from" if len(notes) < 2 else "is not the only row of"
            self._add_problem("checkpoint", f"The signed checkpoint {cause} the table head.")
        elif self._verifier:
            try:
                self.checkpoint = open_checkpoint(notes[0][0], self._verifier)
                self._roots[self.checkpoint.size] = None
            except VerificationError as error:
                self._add_problem("checkpoint", f"The checkpoint in the table head is invalid. {error}")

    def _scan_entries(self, on_lines: LineConsumer) -> None:
        tree = Frontier()
        with closing(self._db.iterate_rows("SELECT * FROM entries ORDER BY seq")) as rows:
            while True:
                if tree.size in self._roots:
                    self._roots[tree.size] = tree.compute_root()
                # A batch ends at each size whose root is needed.
                batch_size = min((_BATCH_SIZE, *(size - tree.size for size in self._roots if size > tree.size)))
                leaves: list[bytes] = []
                is_intact = self._scan_batch(islice(rows, batch_size), tree.size, leaves, on_lines)
                self._check_nodes(tree.extend(leaves))
                self.entry_count = tree.size
                if not is_intact or len(leaves) < batch_size:
                    self.is_complete = is_intact
                    return

    def _scan_batch(self, rows: Iterable[Row], first_seq: int, leaves: list[bytes], on_lines: LineConsumer) -> bool:
        """Append the hash of each entry to `leaves`. Return False at an entry that is missing or unreadable."""
        line_seqs, lines, signed_size = [], [], self._signed_size
        try:
            for expected_seq, (seq, kind, body, stored_leaf) in enumerate(rows, first_seq):
                if seq != expected_seq:
                    message = f"Entry {expected_seq} is missing: the next seq is {seq}."
                    self._add_problem("entries", message, expected_seq)
                    return False
                if body is None:
                    leaf = b"" + stored_leaf  # Raises TypeError for a value of another type.
                    self._check_missing_body(seq, kind)
                else:
                    data = body.encode()
                    leaf = hash_leaf(data)
                    if leaf != stored_leaf and (
                        len(self._mismatched_leaves) < MAX_PROBLEMS_PER_CHECK or seq >= signed_size
                    ):
                        self._mismatched_leaves.append(seq)
                    if body.startswith(_KIND_PREFIX):
                        self._check_entry(seq, kind, body)
                    else:
                        line_seqs.append(seq)
                        lines.append(data)
                        if kind != "payment" or seq >= signed_size:
                            self.payment_count -= kind == "amendment"
                            self._check_kind(seq, kind, kind if kind in LINE_KINDS else "payment")
                leaves.append(leaf)
        except AttributeError, LookupError, TypeError, ValueError:
            seq = first_seq + len(leaves)
            self._add_problem("entries", f"Entry {seq} was changed, and can't be read.", seq)
            return False
        finally:
            self.payment_count += len(lines)
            on_lines(line_seqs, lines)
        return True

    def _check_missing_body(self, seq: int, kind: object) -> None:
        self._missing_bodies += bytes(seq - len(self._missing_bodies)) + b"\1"
        self._archivable_count += 1
        if kind not in ARCHIVABLE_KINDS:
            self._add_problem(
                "entries", f"Entry {seq} ({format_value(kind)}) has no text, and only activity is ever cleared.", seq
            )

    def _check_entry(self, seq: int, stored_kind: object, body: str) -> None:
        kind = body[len(_KIND_PREFIX) : body.index('"', len(_KIND_PREFIX))]
        if kind != stored_kind or seq >= self._signed_size:
            self._check_kind(seq, stored_kind, kind)
        if kind in ARCHIVABLE_KINDS:
            self._archivable_count += 1
        elif kind == "clear":
            entry = decode_stored_json(body)
            self.archives[entry["sha256"]] = entry["archive"]
            for start, end in entry["spans"]:
                self._missing_bodies[start:end] = bytes(len(self._missing_bodies[start:end]))
        elif kind == "repair":
            self.repairs.append(decode_stored_json(body))
        elif kind == ANCHOR and decode_stored_json(body)["lasting"] <= seq - self._archivable_count:
            self._anchors.add(seq)
        elif kind == "created" and self._verifier and decode_stored_json(body)["key"] != str(self._verifier):
            recorded_key = format_value(decode_stored_json(body)["key"])
            self._add_problem(
                "key", f"Entry {seq} says that this ledger's key is {recorded_key}, not {self._verifier}.", seq
            )

    def _check_kind(self, seq: int, stored_kind: object, kind: str) -> None:
        if kind != stored_kind:
            message = (
                f"In the row for entry {seq}, entries.kind is {format_value(stored_kind)}, but its text gives {kind!r}."
            )
            self._add_problem("tables", message, seq, repairable=True)
        if self.checkpoint and seq >= self._signed_size and kind not in UNSIGNED_KINDS:
            self._add_problem(
                "unsigned", f"Entry {seq} ({kind}) lies past the checkpoint, and should have been signed.", seq
            )

    def _check_nodes(self, levels: list[tuple[int, int, list[bytes]]]) -> None:
        """Compare the stored nodes, up to the checkpoint, with the result of `Frontier.extend`."""
        for level, first_position, hashes in levels[LOWEST_STORED_LEVEL - 1 :]:
            positions = range(first_position, min(first_position + len(hashes), self._signed_size >> level))
            try:
                rows = self._db.fetch_all(_SELECT_NODES, (level, positions.start, positions.stop))
            except (UnavailableError, ValueError) as error:  # A corrupt cache does not invalidate the entries.
                raise_unless_corruption(error)
                rows = []
            stored: dict[int, bytes] = dict(rows)
            for position, node in zip(positions, hashes, strict=False):
                if stored.get(position) != node and len(self._mismatched_nodes) < MAX_PROBLEMS_PER_CHECK:
                    self._mismatched_nodes.append((position << level, ((position + 1) << level) - 1))

    def _report_tree_problems(self) -> None:
        checkpoint = self.checkpoint
        is_root_valid = checkpoint is not None and self._roots[checkpoint.size] == checkpoint.root
        for seq in self._mismatched_leaves:
            if is_root_valid and seq < self._signed_size:
                self._add_problem(
                    "tree", f"In the row for entry {seq}, entries.leaf is not its hash.", seq, repairable=True
                )
            else:
                self._add_problem("entries", f"Entry {seq} was changed: its text doesn't match its hash.", seq)
        if self.is_complete and (seq := self._missing_bodies.find(1)) >= 0:
            self._add_problem("entries", f"The text of entry {seq} was removed, and no clearing accounts for it.", seq)
        if checkpoint is None or not self.is_complete:
            return
        if self.entry_count < checkpoint.size:
            message = (
                f"The ledger has {self.entry_count} entries, but was signed at {checkpoint.size}: its tail was cut."
            )
            self._add_problem("entries", message, self.entry_count)
        elif is_root_valid:
            self._report_node_problems(checkpoint.size)
        elif not self._mismatched_leaves:
            first, last = self._mismatched_nodes[0] if self._mismatched_nodes else (0, checkpoint.size - 1)
            self._add_problem(
                "tree", f"Entries {first} to {last} don't match the signed checkpoint: one was changed or moved."
            )

    def _report_node_problems(self, size: int) -> None:
        for first, last in self._mismatched_nodes:
            message = f"The table nodes has a wrong hash, or none, for entries {first} to {last}."
            self._add_problem("tree", message, repairable=True)
        expected = sum(size >> level for level in range(LOWEST_STORED_LEVEL, size.bit_length()))
        try:
            has_extra_nodes = self._db.fetch_all("SELECT count(*) FROM nodes")[0][0] > expected
        except UnavailableError as error:  # `check_storage` reports it.
            raise_unless_corruption(error)
            return
        if has_extra_nodes:
            self._add_problem("tree", "The table nodes has a row that the entries don't give.", repairable=True)

    def _check_trusted_checkpoints(self) -> None:
        for _, size, root in self._trusted:
            if self._roots[size] is None:
                message = f"The ledger has {self.entry_count} of the {size} trusted entries: it was rolled back."
            elif self._roots[size] != root:
                message = f"The first {size} entries differ from the trusted checkpoint: history was rewritten."
            elif size - 1 not in self._anchors:
                message = (
                    f"Entry {size - 1} is not a valid anchor for the entries before it: more than activity "
                    "was cleared, or the trusted checkpoint didn't come from `owl checkpoint`."
                )
            else:
                continue
            self._add_problem("kept_checkpoint", message)
