from base64 import b64decode, b64encode

import pytest

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.checkpoint import Checkpoint, open_checkpoint, sign_checkpoint
from owl_ledger.proof.note import Signer, Verifier
from tests.support.merkle_tree import SIGNER

KEY = "example.com/owl-test+68a7df8b+AQOhB7/zzhC+HXDdGOdLwJln5NYwm6UNXx3chmQSVTG4"
ROOT = bytes.fromhex("5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328")
TEXT = "example.com/owl-test\n8\nXcnaeacGWamtVZy3Ad7ZoqudgjqtL0lgz+Nw7/RgQyg=\n"
SIGNATURE = (
    "— example.com/owl-test "
    "aKffi/VQo4ev9y6l2/YgBjo1mtNMEC3nYA6a8i6AStzmDHqZ6wA1V3YIWoCX3ZwJ4MYfOV7+1QY8W5OOUCrzBGYzggI=\n"
)
COSIGNATURE = (
    "— example.com/witness-test "
    "O/XfJwAAAABlU/EAZ3pbdI401fywcmcC2Kr2P0whFfUFbxGmReyGuvMHvkPHUhLlQ72ncXwSV2qqLVZTmexkoO+13tP91GZrcoceAA==\n"
)
NOTE = f"{TEXT}\n{SIGNATURE}"


def test_specification_example_verifies():
    verifier = Verifier.parse("example.com/foo+530d903a+AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k")
    signature = "Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXppzi2ONncAlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM="
    text = "This is an example message.\n"
    assert verifier.open_note(f"{text}\n— example.com/foo {signature}\n") == text


def test_key_and_checkpoint_match_the_vector_byte_for_byte():
    assert str(SIGNER.verifier) == str(Verifier.parse(KEY + "\n")) == KEY
    assert sign_checkpoint(SIGNER, 8, ROOT) == NOTE


@pytest.mark.parametrize("lines", [SIGNATURE + COSIGNATURE, COSIGNATURE * 99 + SIGNATURE])
def test_signatures_by_other_keys_are_ignored(lines):
    assert open_checkpoint(f"{TEXT}\n{lines}", Verifier.parse(KEY)) == Checkpoint("example.com/owl-test", 8, ROOT)


def test_moving_signed_text_into_the_signature_is_refused():
    first_line, _, remainder = TEXT.partition("\n")
    signature = b64decode(SIGNATURE.split()[-1]) + first_line.encode() + b"\n"
    with pytest.raises(VerificationError, match="doesn't match"):
        SIGNER.verifier.open_note(f"{remainder}\n— example.com/owl-test {b64encode(signature).decode()}\n")


def test_a_change_to_any_character_is_refused():
    for index, character in enumerate(NOTE):
        for other in ("", chr(ord(character) ^ 1), character * 2):
            with pytest.raises(VerificationError):
                open_checkpoint(NOTE[:index] + other + NOTE[index + 1 :], SIGNER.verifier)


@pytest.mark.parametrize(
    ("note", "cause"),
    [
        ("", "not a signed note"),
        (TEXT, "not a signed note"),
        (NOTE.replace("\n", "\r\n"), "not a signed note"),
        ("\ud800" + NOTE, "not a signed note"),
        (f"{TEXT}\n{COSIGNATURE}", "not signed by the key"),
        (NOTE + COSIGNATURE * 100, "limit of 100"),
        (NOTE + SIGNATURE.replace("VQo4", "VQo5"), "doesn't match"),
        (NOTE + "— other AAAA\n", "too short"),
        (NOTE + "— other é\n", "not valid base64"),
        (NOTE + "- other AAAAAAAA\n", "not a dash"),
        (Signer("example.com/owl-test", bytes(32)).sign_note(TEXT), "not signed by the key"),
        (SIGNER.sign_note("example.com/owl-test\n8\n"), "not a checkpoint"),
        (SIGNER.sign_note(TEXT + "\nmore\n"), "not a checkpoint"),
        (SIGNER.sign_note(TEXT.replace("owl-test", "other")), "another ledger"),
        (SIGNER.sign_note("example.com/owl-test\n8\nAAAA\n"), "not 32 bytes"),
        *[
            (SIGNER.sign_note(TEXT.replace("\n8\n", f"\n{size}\n")), "not a whole number")
            for size in ("08", "-8", "+8", " 8", "٨", "²", "8.0", 2**63, "9" * 5000)
        ],
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_checkpoint_is_refused_with_its_cause(note, cause):
    with pytest.raises(VerificationError, match=cause):
        open_checkpoint(note, SIGNER.verifier)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("", "not a verifier key"),
        (KEY.replace("68a7df8b", "68a7df8c"), "damaged"),
        (KEY.replace("owl-test", "owl-best"), "damaged"),
        (KEY.replace("owl-test", "owl test"), "name"),
        (KEY[:-4], "32 bytes"),
        (KEY[:-1], "base64"),
        ("example.com/witness-test+3bf5df27+BCmsuuFBvMrwsi4alNNNC8c2HlJtC/4SyJeUvJMilm3X", "not an Ed25519"),
    ],
)
def test_a_bad_key_is_refused_with_its_cause(key, cause):
    with pytest.raises(VerificationError, match=cause):
        Verifier.parse(key)
