import hashlib

import pytest

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.tree import (
    Frontier,
    check_inclusion,
    compute_root,
    list_subtrees,
    prove_inclusion,
)
from tests.support.merkle_tree import MemoryTree

# Certificate Transparency's test vectors (transparency-dev/merkle, Apache-2.0).
LEAVES = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"]
ROOTS = [
    "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
    "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125",
    "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
    "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    "4e3bbb1f7b478dcfe71fb631631519a3bca12c9aefca1612bfce4c13a86264d4",
    "76e67dadbcdf1e10e1b74ddc608abd2f98dfb16fbce75277b5232a127f2087ef",
    "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
    "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
]
TREE = MemoryTree.from_size(70)
SIZES = range(1, len(TREE.roots))


def compute_reference_root(leaves):
    if len(leaves) == 1:
        return hashlib.sha256(b"\0" + leaves[0]).digest()
    half = 1
    while half * 2 < len(leaves):
        half *= 2
    return hashlib.sha256(
        b"\1" + compute_reference_root(leaves[:half]) + compute_reference_root(leaves[half:])
    ).digest()


def flip_first_bit(value):
    return bytes([value[0] ^ 1]) + value[1:]


def generate_corrupt_proofs(proof):
    for position, value in enumerate(proof):
        yield [*proof[:position], flip_first_bit(value), *proof[position + 1 :]]
    if proof:
        yield proof[:-1]
        yield [proof[0] + b"\0", *proof[1:]]
    yield [*proof, bytes(32)]


def test_roots_and_proofs_match_the_published_vectors():
    tree = MemoryTree(map(bytes.fromhex, LEAVES))
    assert [root.hex() for root in tree.roots] == ROOTS
    assert [step.hex()[:8] for step in prove_inclusion(5, 8, tree.read_hash)] == ["bc1a0643", "ca854ea1", "d37ee418"]


def test_every_root_matches_the_rfc_definition():
    for size in SIZES:
        assert TREE.roots[size] == compute_root(size, TREE.read_hash) == compute_reference_root(TREE.leaves[:size])


def test_loaded_frontier_appends_without_mutating_its_copy():
    for size in range(len(TREE.leaves)):
        frontier = Frontier(size, [TREE.read_hash(*position) for position in list_subtrees(size)])
        copy = frontier.copy()
        frontier.append(TREE.read_hash(0, size))
        assert (frontier.compute_root(), copy.compute_root()) == (TREE.roots[size + 1], TREE.roots[size])


def test_a_frontier_with_a_hash_missing_is_refused():
    with pytest.raises(VerificationError, match="2 top hashes, not 1"):
        Frontier(3, [bytes(32)])


def test_inclusion_check_accepts_only_valid_proofs():
    for size in SIZES:
        for index in range(size):
            proof, leaf, root = prove_inclusion(index, size, TREE.read_hash), TREE.read_hash(0, index), TREE.roots[size]
            check_inclusion(proof, index, leaf, size, root)
            invalid_arguments = [
                (corrupt_proof, index, leaf, size, root) for corrupt_proof in generate_corrupt_proofs(proof)
            ]
            invalid_arguments += [(proof, other, leaf, size, root) for other in (index - 1, index + 1, size)]
            invalid_arguments += [
                (proof, index, flip_first_bit(leaf), size, root),
                (proof, index, leaf, size, flip_first_bit(root)),
            ]
            for arguments in invalid_arguments:
                with pytest.raises(VerificationError):
                    check_inclusion(*arguments)


def test_extending_by_a_batch_equals_appending_each_leaf():
    leaves = [TREE.read_hash(0, index) for index in range(len(TREE.leaves))]
    for start in range(40):
        for end in range(start, len(leaves), 3):
            frontier = Frontier(start, [TREE.read_hash(*position) for position in list_subtrees(start)])
            appended = frontier.copy()
            expected = [node for leaf in leaves[start:end] for node in appended.append(leaf)]
            levels = frontier.extend(leaves[start:end])
            assert [(level, *node) for level, first, hashes in levels for node in enumerate(hashes, first)] == sorted(
                expected
            )
            assert frontier.compute_root() == TREE.roots[end]


def test_proof_reads_logarithmic_hash_count():
    reads = []
    size = 10**12 + 12345
    proof = prove_inclusion(7, size, lambda *position: reads.append(position) or bytes(32))
    assert len(proof) == 40
    assert len(reads) < 80
