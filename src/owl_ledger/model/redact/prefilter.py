"""Select the scanners that could match a text, with substring tests only."""

from typing import Final

from owl_ledger.model.redact.matching import contains_any

type SecretSpan = tuple[int, int, str]  # Start index, end index and mask.

# Every key that `classify_key` treats as sensitive contains one of these.
KEY_MARKERS: Final = (
    "key", "token", "secret", "pass", "pw", "auth", "cred", "cookie", "sig", "seed", "phrase", "mnemonic",
    "preimage", "macaroon", "card", "cv", "pin", "otp", "jwt", "wif", "code", "x-payment", "x_payment", "bearer",
    "pk",
)  # fmt: skip
_UNDERSCORE_MARKERS: Final = (
    "k_live_", "k_test_", "whsec_", "_secret_", "owl_", "wlt_", "spt_", "vt_", "tok_", "token_", "ghp_", "gho_",
    "ghu_", "ghs_", "ghr_", "github_pat_", "npm_", "hf_",
)  # fmt: skip
_STDIN_MARKERS: Final = ("sudo ", "pass", "secret", "token", "key")
_LOGIN_FLAGS: Final = (
    " -u", "--user", " -p", "\t-p", " -P ", " -N ", " -a ", " -b ", " --body ", " -U", " -w ", " -k ", " -hp",
    "--proxy-user", "keytool", "jarsigner",
)  # fmt: skip
_POSITIONAL_PASSWORD_MARKERS: Final = (
    "htpasswd", "rabbitmqctl", "wpa_pass", "mysqladmin", "sqlplus", "vault login", " auth ", "identified by",
    "password '",
)  # fmt: skip
_DASH_MARKERS: Final = ("sk-", "xox", "glpat-", "pypi-", "sq0", "-----BEGIN")
_PREFIX_MARKERS: Final = (
    "eyJ", "AKIA", "ASIA", "AIza", "EAAA", "prv", "nsec1", "cnon:", "ccof:", ":AA", "cashu", "suiprivkey", "SG.",
)  # fmt: skip
_PREFIX_AND_DASH_MARKERS: Final = _PREFIX_MARKERS + _DASH_MARKERS

_LOWER: Final = b"abcdefghijklmnopqrstuvwxyz"
_DIGITS: Final = b"0123456789"


def _build_translation_table(*groups: tuple[bytes, bytes]) -> bytes:
    """Return a table that maps each byte of a group to the group's letter, and any other byte to a dot."""
    table = bytearray(b"." * 256)
    for members, letter in groups:
        for member in members:
            table[member] = letter[0]
    return bytes(table)


_CHARACTER_CLASSES: Final = _build_translation_table(
    (_LOWER, b"a"), (_DIGITS, b"0"), (b" ", b" "), (b"-", b"-"), (b",", b",")
)
_BASE64: Final = _build_translation_table((_LOWER + _LOWER.upper() + _DIGITS + b"+/_-", b"a"))
MIN_SECRET_TEXT_LENGTH: Final = 7
MIN_BLOB_LENGTH: Final = 120
MIN_PHRASE_WORDS: Final = 12
_ALPHANUMERIC: Final = _build_translation_table((_LOWER + _LOWER.upper() + _DIGITS, b"a"))
_LETTERS: Final = bytes(byte | 32 if 97 <= byte | 32 <= 122 else 32 for byte in range(256))
_IDEOGRAPHIC_SPACE: Final = "\u3000".encode()
_WORD_CLASSES: Final = _build_translation_table(
    (_LOWER + _LOWER.upper(), b"a"), (bytes(range(128, 256)), b"u"), (b" \n\t", b" ")
)
_PHRASE_WORD_LENGTHS: Final = frozenset(range(3, 9))
_MAX_PREFILTERED_WORDS: Final = 2000  # Testing more takes longer than loading the word list.


def split_ascii_words(text: str) -> list[bytes]:
    """Return the runs of ASCII letters in lower case. The letter of an escaped line break or tab is not one."""
    data = text.encode("ascii", "replace")
    if "\\" in text:
        data = data.replace(b"\\n", b" ").replace(b"\\r", b" ").replace(b"\\t", b" ")
    return data.translate(_LETTERS).split()


def can_hold_seed_phrase(words: list[bytes]) -> bool:
    """Return whether `words`, from `split_ascii_words`, may include twelve in a row of three to eight letters."""
    if not MIN_PHRASE_WORDS <= len(words) <= _MAX_PREFILTERED_WORDS:
        return len(words) > _MAX_PREFILTERED_WORDS
    return b"\1" * MIN_PHRASE_WORDS in bytes(map(_PHRASE_WORD_LENGTHS.__contains__, map(len, words)))


def can_hold_translated_phrase(text: str) -> bool:
    """Return whether `text` has twelve words in a row, each of three or more characters or not in ASCII."""
    if text.isascii() and " " not in text and "\n" not in text and "\t" not in text:
        return False
    words = text.encode(errors="replace").replace(_IDEOGRAPHIC_SPACE, b" ").translate(_WORD_CLASSES)
    words = words.replace(b" a ", b".").replace(b" aa ", b".").replace(b"  ", b".")
    return b" " * (MIN_PHRASE_WORDS - 1) in words.translate(None, b"au")


def can_hold_private_key(text: str) -> bool:
    data = text.encode("ascii", "replace")
    if b"a" * 50 in data.translate(_ALPHANUMERIC):
        return True
    if "=" in text and b"a" * 43 + b"." in data.translate(_BASE64):
        return True
    return text.count(",") > 30 and b"[" + b"," * 31 + b"]" in data.translate(None, _DIGITS + b" \n\\n")


def select_scanners(text: str) -> list[str]:
    """Return keys of `secret_patterns.SCANNERS`."""
    length = len(text)
    scanners: list[str] = []
    if length < MIN_SECRET_TEXT_LENGTH:
        return scanners
    if " " in text or "=" in text or ":" in text or "(" in text or ">" in text or "," in text:
        lower = text.lower()
        if contains_any(lower, KEY_MARKERS):
            scanners.append("name")
        if ("(" in text and ("fill(" in text or "type(" in text or "send_keys(" in text)) or ".value" in text:
            scanners.append("form")
        is_piped = "|" in text and ("echo " in text or "printf " in text)
        if (is_piped or ("<" in text and ("<<<" in text or "<(" in text))) and contains_any(lower, _STDIN_MARKERS):
            scanners.append("stdin")
        if "allet" in text and "0x" in text:
            scanners.append("wallet")
        if ":" in text and ("://" in text or ":\\" in text):
            scanners.append("url")
        if can_hold_password_argument(text, lower):
            scanners.append("login")
    if "_" in text and contains_any(text, _UNDERSCORE_MARKERS):
        scanners.append("underscore")
    if length >= 13:
        _add_format_scanners(text, scanners)
    return scanners


def can_hold_password_argument(text: str, lower: str) -> bool:
    if "-" in text and (contains_any(text, _LOGIN_FLAGS) or ("u " in text and "curl" in text)):
        return True
    return contains_any(lower, _POSITIONAL_PASSWORD_MARKERS)


def _has_long_number(classes: str) -> bool:
    """Return whether a word starts with 13 digits, also after an escaped line break. Those in a hash do not count."""
    digits = "0" * 13
    return digits in classes and (
        classes.startswith(digits) or any(start + digits in classes for start in (".", " ", ",", ".a"))
    )


def _add_format_scanners(text: str, scanners: list[str]) -> None:
    data = text.encode("ascii", "replace")
    classes = data.translate(_CHARACTER_CLASSES).decode()
    if "0000" in classes and (
        _has_long_number(classes) or "0000 0000" in classes or "0000-0000-0000" in classes or "0000-000000" in classes
    ):
        scanners.append("card")
    if len(text) < 20:
        return
    if contains_any(text, _PREFIX_AND_DASH_MARKERS if "-" in text else _PREFIX_MARKERS):
        scanners.append("prefix")
    if len(text) < 47:  # Twelve words of three letters.
        return
    if classes.count(" ") >= 11:
        words = classes.replace("  ", "..").replace(" a ", "...").replace(" aa ", "....").replace("a" * 9, ".")
        if words.encode().translate(None, b"a").find(b" " * 11) >= 0:
            scanners.append("phrase")
    if "12. " in text or ("," in text and (classes.count("a, a") >= 11 or classes.count("a., .a") >= 11)):
        scanners.append("word list")
    if len(text) >= MIN_BLOB_LENGTH:
        if data.translate(_BASE64).find(b"a" * MIN_BLOB_LENGTH) >= 0:
            scanners.append("blob")
        if "000," in classes and data.translate(_CHARACTER_CLASSES, _DIGITS + b" \n\\n").find(b"," * 63) >= 0:
            scanners.append("bytes")
        if "=Signature)" in text:
            scanners.append("signers")
