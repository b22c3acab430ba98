"""Signed notes with Ed25519 (c2sp.org/signed-note).

A note is a text that ends in a newline, an empty line, then a line for each signature:
`— NAME BASE64(key id, signature)`. A verifier key is `NAME+HEX(key id)+BASE64(0x01, public key)`.
"""

from binascii import a2b_base64, b2a_base64
from hashlib import sha256

from nacl.bindings.crypto_sign import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import BadSignatureError

from owl_ledger.model.errors import VerificationError

KEY_BYTES = 32
MAX_SIGNATURES = 100
_ED25519 = b"\1"
_KEY_ID_BYTES = 4
_SIGNATURE_BYTES = 64
_DASH = "— "
_CONTROLS = frozenset(map(chr, range(0x20))) - {"\n"}


def encode_base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def decode_base64(text: str, field_name: str) -> bytes:
    """Accept only the canonical encoding, so that no character can change undetected."""
    try:
        return a2b_base64(text, strict_mode=True, canonical=True)
    except ValueError:
        raise VerificationError(f"{field_name} is not valid base64.") from None


def _is_name(name: str) -> bool:
    return name.split() == [name] and "+" not in name and _is_note_text(name)


def _is_note_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return _CONTROLS.isdisjoint(text)


def split_note(note: str) -> tuple[str, list[tuple[str, bytes]]]:
    """Return the text, and the name and bytes of each signature, without verifying them."""
    text, separator, lines = note.rpartition("\n\n")
    if not separator or not lines.endswith("\n") or not _is_note_text(note):
        raise VerificationError("This is not a signed note: expected a text, an empty line and a signature line.")
    if lines.count("\n") > MAX_SIGNATURES:
        raise VerificationError(f"The note has more than the limit of {MAX_SIGNATURES} signatures.")
    signatures = []
    for line in lines[:-1].split("\n"):
        name, _, encoded = line.removeprefix(_DASH).partition(" ")
        if not line.startswith(_DASH) or not _is_name(name):
            raise VerificationError("A signature line of the note is not a dash, a name and a signature.")
        signature = decode_base64(encoded, "A signature of the note")
        if len(signature) <= _KEY_ID_BYTES:
            raise VerificationError("A signature of the note is too short.")
        signatures.append((name, signature))
    return text + "\n", signatures


class Verifier:
    """A public key with its name. `str` gives the verifier key that `parse` reads."""

    def __init__(self, name: str, public_key: bytes) -> None:
        if not _is_name(name):
            raise VerificationError("A key's name can't be empty, or hold a space or a plus sign.")
        if len(public_key) != KEY_BYTES:
            raise VerificationError(f"An Ed25519 key has {KEY_BYTES} bytes, not {len(public_key)}.")
        self.name = name
        self.key_id = sha256(name.encode() + b"\n" + _ED25519 + public_key).digest()[:_KEY_ID_BYTES]
        self._public_key = public_key

    @classmethod
    def parse(cls, key_text: str) -> Verifier:
        parts = key_text.strip().split("+", 2)
        if len(parts) != 3:
            raise VerificationError("This is not a verifier key: expected NAME+ID+KEY, as `owl key` prints it.")
        name, key_id, encoded = parts
        key = decode_base64(encoded, "The verifier key")
        if key[:1] != _ED25519:
            raise VerificationError("The verifier key is not an Ed25519 key.")
        verifier = cls(name, key[1:])
        if key_id != verifier.key_id.hex():
            raise VerificationError("The verifier key is damaged: its id doesn't match its name and key.")
        return verifier

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{encode_base64(_ED25519 + self._public_key)}"

    def open_note(self, note: str) -> str:
        """Return the note's text if this key signed it. Signatures by other keys are ignored."""
        text, signatures = split_note(note)
        own_signatures = [
            raw[_KEY_ID_BYTES:] for name, raw in signatures if name == self.name and raw.startswith(self.key_id)
        ]
        if not own_signatures:
            raise VerificationError(f"The note is not signed by the key {self.name}+{self.key_id.hex()}.")
        if not all(self._is_valid_signature(signature, text.encode()) for signature in own_signatures):
            raise VerificationError(f"The signature of {self.name} doesn't match the note's text.")
        return text

    def _is_valid_signature(self, signature: bytes, message: bytes) -> bool:
        """libsodium verifies a concatenation, so a signature of another length would shift the message."""
        try:
            return crypto_sign_open(signature + message, self._public_key) == message
        except BadSignatureError:
            return False


class Signer:
    def __init__(self, name: str, seed: bytes) -> None:
        if len(seed) != KEY_BYTES:
            raise VerificationError(f"An Ed25519 key has {KEY_BYTES} bytes, not {len(seed)}.")
        public_key, self._private_key = crypto_sign_seed_keypair(seed)
        self.verifier = Verifier(name, public_key)

    def sign_note(self, text: str) -> str:
        """Return `text` as a signed note."""
        if not text.endswith("\n") or not _is_note_text(text):
            raise ValueError("a note's text ends in a newline, and has no other control character")
        signature = self.verifier.key_id + crypto_sign(text.encode(), self._private_key)[:_SIGNATURE_BYTES]
        return f"{text}\n{_DASH}{self.verifier.name} {encode_base64(signature)}\n"
