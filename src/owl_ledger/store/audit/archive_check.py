"""Check an archive file: each entry against its leaf hash, and the file against its signed digest."""

from collections.abc import Container, Iterator
from hashlib import sha256

from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.proof.tree import hash_leaf
from owl_ledger.store.audit.problems import CORRUPTION_ERRORS, Problem
from owl_ledger.store.database import Database


def check_archive(db: Database, path: str, signed_digests: Container[str]) -> Iterator[Problem]:
    digest = sha256()
    with open(path, "rb") as file:
        for line_number, line in enumerate(file, start=1):
            digest.update(line)
            if not _is_in_tree(db, line):
                yield Problem("archive", f"Line {line_number} of the archive {path} is not an entry of this ledger.")
                return
    if digest.hexdigest() not in signed_digests:
        yield Problem("archive", f"The archive {path} matches no signed digest: lines were changed or removed.")


def _is_in_tree(db: Database, line: bytes) -> bool:
    try:
        item = decode_stored_json(line.decode())
        if "owl" in item:  # A row of OWL's table has no leaf.
            return True
        leaves = db.fetch_all("SELECT leaf FROM entries WHERE seq = ?", (int(item["seq"]),))
        return leaves == [(hash_leaf(item["entry"].encode()),)]
    except CORRUPTION_ERRORS:
        return False
