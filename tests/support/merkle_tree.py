"""A tree in memory, and the key that the published vectors use."""

from owl_ledger.proof.checkpoint import sign_checkpoint
from owl_ledger.proof.note import Signer
from owl_ledger.proof.receipt import ProvenEntry, sign_receipt
from owl_ledger.proof.tree import Frontier, hash_leaf, prove_inclusion

SIGNER = Signer("example.com/owl-test", bytes(range(32)))


class MemoryTree:
    def __init__(self, leaves):
        self.leaves = list(leaves)
        self.stored = {}
        frontier = Frontier()
        self.roots = [frontier.compute_root()]
        for index, data in enumerate(self.leaves):
            self.stored[0, index] = hash_leaf(data)
            for level, position, node in frontier.append(hash_leaf(data)):
                self.stored[level, position] = node
            self.roots.append(frontier.compute_root())

    @classmethod
    def from_size(cls, size):
        return cls(b'{"n":%d}' % index for index in range(size))

    def read_hash(self, level, index):
        return self.stored[level, index]

    def create_checkpoint(self):
        return sign_checkpoint(SIGNER, len(self.leaves), self.roots[-1])

    def create_receipt(self, *positions):
        size = len(self.leaves)
        entries = [
            ProvenEntry(position, self.leaves[position].decode(), prove_inclusion(position, size, self.read_hash))
            for position in positions
        ]
        return sign_receipt(SIGNER, entries, self.create_checkpoint())
