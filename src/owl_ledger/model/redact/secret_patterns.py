"""Find secrets in text by their format. Every pattern reads each character a bounded number of times."""

from binascii import a2b_base64
from collections.abc import Callable, Iterator
from typing import Final

from owl_ledger.model.redact.key_value_scanner import scan_key_value_pairs
from owl_ledger.model.redact.matching import compile_pattern, find_matches
from owl_ledger.model.redact.password_arguments import scan_password_arguments, scan_piped_passwords
from owl_ledger.model.redact.prefilter import MIN_BLOB_LENGTH, SecretSpan
from owl_ledger.model.redact.sensitive_keys import (
    REDACTED,
    classify_key,
    is_card_number,
    mask_card_number,
    mask_secret,
    mask_value,
    mask_with_digest,
)

# The start of a word, also after an escaped line break or a percent-encoded sign.
_WORD_START: Final = r"(?:(?<![A-Za-z0-9_])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_UNDERSCORED: Final = (
    r"(?:[sr]k_(?:live|test)_|whsec_|owl_(?=[0-9a-f]{64})|wlt_|spt_)[\w-]{4,}+"
    r"|(?:gh[pousr]_|github_pat_)\w{16,}+|(?:npm|hf)_[A-Za-z0-9]{30,}+"
    r"|(?:vt|tok|token)_(?=[A-Za-z]{0,40}+\d)[A-Za-z0-9]{8,}+(?!_)"
)
_UNDERSCORED_TRIGGER: Final = "(?:[sr]k_(?:live|test)|whsec|owl|wlt|spt|gh[pousr]|github_pat|npm|hf|vt|tok|token)_"
_CLIENT_SECRET: Final = r"_secret_(?=[a-z0-9]{0,40}+[A-Z]|[a-z]{0,40}+\d)([A-Za-z0-9]{6,}+)"
_PREFIXED: Final = (
    r"(?:sk-(?=[A-Za-z_-]{0,60}+\d|ant-|proj-)|xox[a-z]-|glpat-|pypi-Ag|sq0(?:atp|csp)-|AIza)[\w-]{16,}+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|EAAA[\w-]{56,64}+(?![\w+/=-])|c(?:non|cof):[\w-]{8,}+|\d{6,12}+:AA[\w-]{20,}+"
    r"|(?:[xyzt]prv|nsec1|suiprivkey1)[A-Za-z0-9]{50,}+|SG\.[\w-]{20,}+\.[\w-]{20,}+|cashu[AB][\w+/=-]{40,}+"
    r"|(?<!-)eyJ[\w-]{8,}+\.[\w-]{2,}+(?:\.[\w-]*+){0,3}"
)
_PREFIXED_TRIGGER: Final = (
    r"sk-|xox|glpat-|pypi-|sq0|AIza|AKIA|ASIA|EAAA|c(?:non|cof):|[\d?]{6,12}:AA|[xyzt]prv|nsec1|suiprivkey1|SG\.|cashu"
    r"|eyJ"
)
_PEM: Final = (
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:[^-]++|-(?!----))*+(?:-----END [A-Z0-9 ]{0,50}-----)?"
)
_URL: Final = (
    r":(?:\\{0,15}+/){2}(?:([^\s/:@\"'\\\[]{0,200}+)"
    r"(?::(?!\d{1,5}[/?#])([^\s@\"'\\]{0,300}+(?:@[^\s@/?#\"'\\]{0,100}+(?=@)){0,5}+))?@)?"
    r"([\w.:-]{1,260}+)((?:\\{0,15}+/[\w%=~.+@-]*+)*+)"
)
# Hosts whose paths hold the key: blockchain nodes and webhooks.
_PATH_KEY_HOSTS: Final = (
    "rpc", "alchemy", "infura", "quiknode", "quicknode", "chainstack", "p2pify", "getblock", "blastapi", "nodereal",
    "tenderly", "helius", "dwellir", "moralis", "nownodes", "mainnet", "sepolia", "hook", "hc-ping",
)  # fmt: skip
_PATH_KEY: Final = r"/(?!0x|[a-z]{2,4}_)([\w-]{16,}+)"
_SEPARATOR: Final = r"(?:\\++n|[\s\\\"',]){1,60}+"
_LABELLED: Final = (
    rf"(?:[Nn]ame|[Kk]ey)[\\\"']{{0,16}}+:{_SEPARATOR}([\w-]{{3,80}}+){_SEPARATOR}"
    rf"[Vv]alue[\\\"']{{0,16}}+:{_SEPARATOR}([^\n\\\"',}}]++)"
)
_LABELLED_TRIGGER: Final = r"(?:[Nn]ame|[Kk]ey)[\\\"']*:[^:]+[Vv]alue"
_WALLET_KEY: Final = r"(?:Wallet\([\\\"']{1,16}+|wallet (?:address|import) )(0x[0-9a-fA-F]{64})"
_FORM_INPUT: Final = (
    r"""\.(?:(?:fill|type|send_keys)\((?:[^(),\n]{1,200}+, ?)?|value ?= ?)\\*+(["'])([^\n]{1,200}?)\\*+\1(?!\w|,)"""
)
_CARD: Final = (
    r"(?:(?<![\w.+/-])|(?<=\\n))"
    r"(?:[2-6]\d{12,18}+|(?<![A-Z]{2}\d\d )[2-6]\d{3}([ -])"
    r"(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5}))(?![\w-]|\.\d)"
)
_CARD_TRIGGER: Final = r"[2-6][\d?]{3}(?:[\d?]{9}|[ -][\d?]{4})"
_WORD_LIST: Final = r"\b(?:1\. )?[a-z]{3,8}+(?:(?:\"?, \"?|(?:\s|\\n){1,9}+\d\d?\. )[a-z]{3,8}+\b){11,}+"
_WORD_LIST_TRIGGER: Final = r"\b(?:1\. )?[a-z]{3,8}(?:(?:\"?, \"?|(?:[\0- ?]|\\n){1,9}[\d?]{1,2}\. )[a-z]{3,8}){11}"
_PHRASE: Final = r"(?:(?<![\w\\])|(?<=\\n))[a-z]{3,8}+(?: [a-z]{3,8}+\b){11,}+"
_PHRASE_TRIGGER: Final = r"[a-z]{3,8}(?: [a-z]{3,8}){11}"
_BLOB: Final = rf"(?<![\w+/-])[\w+/-]{{{MIN_BLOB_LENGTH},}}+=?=?"
_BLOB_TRIGGER: Final = rf"[\w+/?-]{{{MIN_BLOB_LENGTH}}}"
_PRECEDING_KEY: Final = r"(?<![\w-])([\w-]++)[^A-Za-z0-9]{0,8}$"
# Common in sentences of short words, and none of them in BIP 39's English list.
_STOP_WORDS: Final = frozenset(
    ("the", "and", "for", "with", "from", "are", "was", "were", "not", "but", "has", "had", "its", "your", "our",
     "their", "them", "which", "would", "should", "could", "been", "does", "than", "these", "those", "each", "some",
     "how", "his", "her", "she", "out", "new", "get", "per", "via", "please", "files", "after")
)  # fmt: skip


def _mask_token(secret: str) -> str:
    """A card token keeps a digest, because it may be the only difference between two charges."""
    return mask_with_digest(secret, 8) if secret.startswith(("tok", "cnon:", "ccof:")) else mask_secret(secret)


def _scan_underscore_tokens(text: str) -> Iterator[SecretSpan]:
    for match in find_matches(f"(?=[srwognhvt]){_WORD_START}(?:{_UNDERSCORED})", _UNDERSCORED_TRIGGER, text):
        yield match.start(), match.end(), _mask_token(match[0])
    if "_secret_" in text:  # The id before it stays.
        for match in compile_pattern(_CLIENT_SECRET).finditer(text):
            yield match.start(1), match.end(1), REDACTED


def _scan_prefixed_tokens(text: str) -> Iterator[SecretSpan]:
    for match in find_matches(f"(?:{_WORD_START}|(?<=/bot))(?:{_PREFIXED})", _PREFIXED_TRIGGER, text):
        yield match.start(), match.end(), _mask_token(match[0])
    if "PRIVATE KEY" in text:
        for match in compile_pattern(_PEM).finditer(text):
            yield match.start(), match.end(), REDACTED


def _scan_urls(text: str) -> Iterator[SecretSpan]:
    for url in compile_pattern(_URL).finditer(text):
        user, password, host, path = url.groups()
        if password and mask_value("secret", password):
            yield url.start(1), url.end(2), REDACTED
        elif user and len(user) >= 16 and not password and mask_value("secret", user):
            yield url.start(1), url.end(1), REDACTED
        if len(path) <= 16:
            continue
        before = text[max(0, url.start() - 24) : url.start()]
        url_context = (before.lower() if "rpc" in before.lower()[-18:] else "") + host.lower() + path[:16]
        is_keyed = any(marker in url_context for marker in _PATH_KEY_HOSTS)
        if is_keyed or "key/" in path:
            for part in compile_pattern(_PATH_KEY).finditer(text, url.start(4), url.end(4)):
                is_lookup = text.endswith(("/tx", "/address", "/account", "/token", "/block"), 0, part.start())
                is_key_position = (is_keyed and not is_lookup) or text.endswith("key", 0, part.start())
                if is_key_position and (host == "hooks.slack.com" or not _is_slug(part[1])):
                    yield part.start(1), part.end(1), REDACTED


def _is_slug(name: str) -> bool:
    return all(word.isalpha() or word.isdigit() or len(word) < 4 for word in name.replace("_", "-").split("-"))


def _scan_labelled_values(text: str) -> Iterator[SecretSpan]:
    """Find a header or variable in the form {"name": ..., "value": ...}."""
    for match in find_matches(_LABELLED, _LABELLED_TRIGGER, text):
        if (kind := classify_key(match[1])) and (mask := mask_value(kind, match[2])):
            yield match.start(2), match.end(2), mask


def _scan_named_values(text: str) -> Iterator[SecretSpan]:
    yield from scan_key_value_pairs(text)
    if 'alue"' in text or "alue\\" in text or "alue'" in text or "alue:" in text:
        yield from _scan_labelled_values(text)


def _scan_wallet_keys(text: str) -> Iterator[SecretSpan]:
    for match in find_matches(_WALLET_KEY, r"Wallet\(|wallet (?:address|import) ", text):
        yield match.start(1), match.end(1), REDACTED


def _scan_card_numbers(text: str) -> Iterator[SecretSpan]:
    for match in find_matches(_CARD, _CARD_TRIGGER, text):
        digits = match[0].replace(" ", "").replace("-", "")
        if not is_card_number(digits):
            continue
        before = text[max(0, match.start() - 50) : match.start()]
        name = compile_pattern(_PRECEDING_KEY).search(before)
        kind = classify_key(name[1]) if name else None
        # One in ten large amounts of atomic units passes a card's check digit.
        is_amount = digits.endswith("00000") or len(digits) > 16 or text.startswith((" wei", " units"), match.end())
        follows_address = name is not None and len(name[1]) >= 32
        if (
            kind in ("card", "number")
            or match[1]
            or not (kind == "public" or is_amount or follows_address or len(digits) < 14)
        ):
            # A mask that replaces a JSON number needs quotes, escaped like those of its key.
            key_end = compile_pattern(r'(\\*+"): ?$').search(before)
            quote = key_end[1] if key_end else ""
            yield match.start(), match.end(), quote + mask_card_number(digits) + quote


def _scan_seed_word_lists(text: str) -> Iterator[SecretSpan]:
    """Find numbered or comma-separated phrases. Only 12 or 24 words count, since other word lists are common."""
    for run in find_matches(_WORD_LIST, _WORD_LIST_TRIGGER, text):
        words = compile_pattern("[a-z]++").findall(run[0].replace("\\n", " "))
        if len(words) in (12, 24) and _STOP_WORDS.isdisjoint(words):
            yield run.start(), run.end(), mask_with_digest(" ".join(words), 3)


def _scan_seed_phrases(text: str) -> Iterator[SecretSpan]:
    """Find runs of twelve or more short words without a stop word. The digest distinguishes similar memos."""
    for run in find_matches(_PHRASE, _PHRASE_TRIGGER, text):
        start = position = run.start()
        count = 0
        for word in [*run[0].split(" "), "the"]:
            if word in _STOP_WORDS:
                if count >= 12:
                    yield start, position - 1, mask_with_digest(text[start : position - 1], 3)
                start, count = position + len(word) + 1, 0
            else:
                count += 1
            position += len(word) + 1


def _scan_signed_blobs(text: str) -> Iterator[SecretSpan]:
    """Find signed transactions and payment headers, which any holder can submit."""
    for match in find_matches(_BLOB, _BLOB_TRIGGER, text):
        start = match.start() + text.endswith("\\", 0, match.start())
        blob = text[start : match.end()]
        if blob.startswith("eyJ") and _has_signed_payload(blob):
            yield start, match.end(), REDACTED
        elif _is_signed_transaction(blob):
            yield start, match.end(), mask_with_digest(blob, 16)


def _has_signed_payload(blob: str) -> bool:
    letters = blob.rstrip("=").replace("-", "+").replace("_", "/").encode("ascii", "ignore")
    decoded = a2b_base64(letters[: len(letters) // 4 * 4])
    return b'"payload"' in decoded


def _is_signed_transaction(blob: str) -> bool:
    evm, bitcoin = r"0x(?:0[1-4])?f[89a][0-9a-f]{180}", r"0[12]000000(?:0001)?(?!00)[0-9a-f]{180}"
    solana = r"A[Q-Za-v][A-Za-z0-9+/]{198,1642}+={0,2}$"  # One or two signatures, in a packet of 1,232 bytes.
    return compile_pattern(f"{evm}|{bitcoin}|{solana}|cHNidP8").match(blob) is not None


def _scan_byte_arrays(text: str) -> Iterator[SecretSpan]:
    for match in compile_pattern(
        r"\[(?:(?:\s|\\n){0,20}+\d{1,3}+,){63}(?:\s|\\n){0,20}+\d{1,3}+(?:\s|\\n){0,20}+\]"
    ).finditer(text):
        yield match.start(), match.end(), REDACTED


def _scan_offline_signatures(text: str) -> Iterator[SecretSpan]:
    """Find the signatures that `solana --sign-only` prints after each signer's address."""
    for match in compile_pattern(r"=([1-9A-HJ-NP-Za-km-z]{80,90}+)").finditer(text):
        yield match.start(1), match.end(1), REDACTED


def _scan_form_input(text: str) -> Iterator[SecretSpan]:
    """Find the text that browser automation code types into a password field."""
    for match in compile_pattern(_FORM_INPUT).finditer(text):
        line = text[max(0, match.start() - 100) : match.start(2)].replace("\\n", "\n").rpartition("\n")[2]
        if any(word in line.rpartition(";")[2].lower() for word in ("password", "passwd", "passphrase", "cvc", "cvv")):
            yield match.start(2), match.end(2), REDACTED


SCANNERS: Final[dict[str, Callable[[str], Iterator[SecretSpan]]]] = {
    "name": _scan_named_values,
    "form": _scan_form_input,
    "wallet": _scan_wallet_keys,
    "url": _scan_urls,
    "stdin": scan_piped_passwords,
    "login": scan_password_arguments,
    "underscore": _scan_underscore_tokens,
    "prefix": _scan_prefixed_tokens,
    "card": _scan_card_numbers,
    "phrase": _scan_seed_phrases,
    "word list": _scan_seed_word_lists,
    "blob": _scan_signed_blobs,
    "bytes": _scan_byte_arrays,
    "signers": _scan_offline_signatures,
}
