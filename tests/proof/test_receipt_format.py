import pytest

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.checkpoint import open_checkpoint
from owl_ledger.proof.receipt import open_receipt
from tests.support.merkle_tree import SIGNER, MemoryTree

TREE = MemoryTree.from_size(11)
RECEIPT = TREE.create_receipt(3, 9)
TEXT = SIGNER.verifier.open_note(RECEIPT)


def test_receipt_round_trips_entries_and_checkpoint():
    entries, checkpoint = open_receipt(RECEIPT, SIGNER.verifier)
    assert [entry[:2] for entry in entries] == [(3, '{"n":3}'), (9, '{"n":9}')]
    assert checkpoint == open_checkpoint(TREE.create_checkpoint(), SIGNER.verifier)


def test_single_entry_with_unicode_line_separators_round_trips():
    text = '{"note":"a\u2028b\x85c — é"}'
    assert open_receipt(MemoryTree([text.encode()]).create_receipt(0), SIGNER.verifier).entries == [(0, text, [])]


def test_removed_amendment_invalidates_the_signature():
    blocks = RECEIPT.split("\n\n")
    del blocks[2]
    with pytest.raises(VerificationError, match="doesn't match"):
        open_receipt("\n\n".join(blocks), SIGNER.verifier)


def test_modified_receipt_fails_even_when_signed_again():
    for index, character in enumerate(TEXT[:-1]):
        changed = TEXT[:index] + ("x" if character != "x" else "y") + TEXT[index + 1 :]
        with pytest.raises(VerificationError):
            open_receipt(SIGNER.sign_note(changed), SIGNER.verifier)


@pytest.mark.parametrize(
    ("receipt", "cause"),
    [
        (TREE.create_checkpoint(), "not a receipt"),
        (TREE.create_receipt(), "lacks its entries"),
        (TREE.create_receipt(9, 3), "out of order"),
        (TREE.create_receipt(3, 3), "repeated"),
    ],
    ids=["checkpoint", "empty", "reordered", "repeated"],
)
def test_a_bad_receipt_is_refused_with_its_cause(receipt, cause):
    with pytest.raises(VerificationError, match=cause):
        open_receipt(receipt, SIGNER.verifier)


def test_receipt_is_rejected_as_a_checkpoint():
    with pytest.raises(VerificationError, match="not a checkpoint"):
        open_checkpoint(RECEIPT, SIGNER.verifier)
