"""Classify a key by the kind of secret that it holds, and mask the value."""

from functools import lru_cache
from typing import Final, Literal
lazy from hashlib import sha256

from owl_ledger.model.base58 import BASE58_ALPHABET

REDACTED: Final = "[REDACTED]"
MAX_KEY_LENGTH: Final = 80

SecretKind = Literal[
    "secret",
    "phrase",  # A secret of several words.
    "header",  # A secret, optionally after its scheme. An object under this key holds payment fields.
    "login",  # user:password
    "code",  # A one-time code.
    "signed",  # A signed transaction.
    "card",
    "number",  # A card number if it passes the Luhn check.
    "token",  # A secret or an asset: the value decides.
    "key",  # A secret or an id.
    "signer",  # A private key, or more often an address or a name.
    "signature",  # A secret or a transaction's id.
    "endpoint",  # A URL whose path may hold a key.
    "public",  # An amount or an id: never a card number.
]
ALWAYS_SECRET_KINDS: Final = ("secret", "phrase")


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Final words that name only a value's encoding or location.
_ENCODING_SUFFIXES: Final = _make_word_set(
    "hex base58 b58 base64 b64 bytes pem json string str raw value field header plain confirmation"
)
_KIND_SUFFIXES: Final[tuple[tuple[SecretKind, tuple[str, ...]], ...]] = (
    ("phrase", ("mnemonic", "mnemonics", "mnemonicphrase", "mnemonicwords", "seedphrase", "seedwords",
                "recoveryphrase", "secretphrase", "backupphrase", "walletseed", "cipherseed")),
    ("secret", ("password", "passwords", "passwd", "passphrase", "passcode", "secret", "secrets", "preimage",
                "credential", "credentials", "macaroon", "apikey", "apikeys", "privatekey", "privatekeys", "privkey",
                "secretkey", "accesskey", "signingkey", "signerkey", "adminkey", "masterkey", "authkey", "walletkey",
                "encryptionkey", "subscriptionkey", "licensekey", "accesstoken", "refreshtoken", "authtoken",
                "apitoken", "bottoken", "sessiontoken", "bearertoken", "securitytoken", "secrettoken",
                "privatetoken", "owltoken", "securitycode", "cardcode", "pincode", "passkey", "secretkeybase",
                "paymentsignature",
                "unlocktoken", "telegramtoken", "githubtoken", "slacktoken", "discordtoken", "amzsignature")),
    ("endpoint", ("rpc", "rpcurl", "rpcendpoint", "nodeurl", "providerurl", "webhook", "webhookurl")),
    ("header", ("authorization", "cookie", "cookies", "xpayment")),
    ("signed", ("signedtx", "signedtxn", "signedtransaction", "signedpayload", "signedxdr")),
    ("card", ("cardnumber", "cardno", "cardnum", "ccnumber")),
    ("code", ("otpcode", "verificationcode", "mfacode", "2facode", "twofactorcode", "onetimecode", "smscode")),
)  # fmt: skip
_KIND_BY_LAST_WORD: Final[dict[str, SecretKind]] = {
    "pw": "secret",
    "pass": "secret", "pwd": "secret", "cvc": "secret", "cvv": "secret", "cvc2": "secret", "cvv2": "secret",
    "pin": "secret", "jwt": "secret", "wif": "secret", "creds": "secret", "bearer": "secret",
    "auth": "header", "otp": "code", "totp": "code", "card": "number", "pan": "number",
    "token": "token", "key": "key", "keypair": "key", "seed": "key", "pk": "key", "sk": "key",
    "signer": "signer", "wallet": "signer",
    "signature": "signature", "signatures": "signature", "sig": "signature",
}  # fmt: skip
# Qualifiers that make "token" an asset or a cursor, and "key" public or an id.
_PUBLIC_QUALIFIERS: Final = _make_word_set(
    "idempotency idempotence idempotent dedup dedupe deduplication request client public pub publishable pix session "
    "cache object partition sort primary foreign page next continuation cursor from to in out input output sell buy "
    "src source dst dest destination base quote fee gas native recipient payee receiver tx transaction random"
)
_PUBLIC_VALUE_WORDS: Final = _make_word_set(
    "amount amounts value price total balance wei units lamports sats msat fee gas nonce cost quantity limit required "
    "id ids ref reference hash invoice order tracking account iban to recipient payee timestamp time"
)
_SECRET_ARGUMENT_COMMANDS: Final = ("walletpassphrase", "encryptwallet", "importprivkey")
_AUTH_SCHEMES: Final = _make_word_set("bearer basic digest token payment l402 lsat apikey bot")
_WIDGET_WORDS: Final = _make_word_set("input textbox textarea box text entry the your enter")
_PASSWORD_WORDS: Final = _make_word_set("password passwd passphrase passcode cvc cvv mnemonic")
_EMPTY_LITERALS: Final = _make_word_set("true false null none nil undefined")
_KEY_PREFIXES: Final = ("sk_test_", "sk_live_", "rk_test_", "rk_live_")
_HEX: Final = "0123456789abcdefABCDEF"


def classify_key(name: str) -> SecretKind | None:
    """Return the kind of value under a key, flag, variable or header called `name`, or None."""
    return _classify_key_cached(name) if len(name) <= MAX_KEY_LENGTH else None


@lru_cache(maxsize=4096)
def _classify_key_cached(name: str) -> SecretKind | None:
    words = split_key(name)
    if not words or name == "PWD" or (words[0] in ("has", "is", "no", "use", "needs", "requires") and len(words) > 1):
        return None
    is_public_value = not _PUBLIC_VALUE_WORDS.isdisjoint(words[-2:])
    while len(words) > 1 and (words[-1] in _ENCODING_SUFFIXES or words[-1].isdigit()):
        words.pop()
    joined = "".join(words)
    for suffix_kind, suffixes in _KIND_SUFFIXES:
        if joined.endswith(suffixes):
            return suffix_kind
    if joined in ("paymentsignature", "payment") and ("-" in name or "header" in name.lower()) and name[0] != "-":
        return "header"
    kind = _KIND_BY_LAST_WORD.get(words[-1])
    if kind in ("token", "key", "signature", "signer") and not _PUBLIC_QUALIFIERS.isdisjoint(words[-3:-1]):
        return "public"
    return kind or ("public" if is_public_value else "number" if joined == "number" else None)


def split_key(name: str) -> list[str]:
    letters, last = [], ""
    for letter in name:
        if letter.isupper() and last.islower():
            letters.append(" ")
        letters.append(letter if letter.isalnum() else " ")
        last = letter
    return "".join(letters).lower().split()


@lru_cache(maxsize=1024)
def _classify_label_cached(label: str) -> SecretKind | None:
    words = [word for word in split_key(label) if word not in _WIDGET_WORDS]
    return classify_key(" ".join(words)) or (None if _PASSWORD_WORDS.isdisjoint(words) else "secret")


def classify_input_label(label: str) -> SecretKind | None:
    """Classify a form field by its description or selector, such as "Password input" or `input[type=password]`."""
    return _classify_label_cached(label[:200])


def classify_next_argument(word: str, *, is_pair: bool) -> SecretKind | None:
    """Return the kind of the value after `word` in an argument list or a name-value pair."""
    if word in ("-u", "--user"):
        return "login"
    if word in _SECRET_ARGUMENT_COMMANDS:
        return "secret"
    if (is_pair or word[:1] == "-") and " " not in word and "=" not in word:
        return classify_key(word)
    return None


def mask_value(kind: SecretKind, value: str) -> str | None:
    """Return the mask for `value`, or None if it is not a secret."""
    if _is_placeholder(value):
        return None
    if kind == "header":
        scheme, _, rest = value.partition(" ")
        if rest and scheme.lower() in _AUTH_SCHEMES:
            return f"{scheme} {mask_value('secret', rest) or rest}"
        # Stripe's and PayPal's ids of a card's authorisation.
        is_id = value.startswith("iauth_") or (len(value) == 17 and value.isalnum() and value.isupper())
        return None if is_id else mask_secret(value)
    if kind == "login":
        user, colon, password = value.partition(":")
        if not colon or password.isdigit():  # A user alone, or a uid and gid.
            return None
        return f"{user}:{mask_value('secret', password) or password}" if password else mask_value("secret", user)
    if kind in ("card", "number"):
        digits = value.replace(" ", "").replace("-", "")
        is_named = kind == "card" and len(digits) >= 12 and digits.isdigit()
        return mask_card_number(digits) if is_named or is_card_number(digits) else None
    if kind == "code":
        return mask_with_digest(value, 3)
    if kind == "signed":
        return mask_with_digest(value, 16)
    if kind == "key":
        return mask_with_digest(value, 3) if _is_key_material(value) else None
    if kind == "signer":
        digits = value.removeprefix("0x")
        return mask_with_digest(value, 3) if len(digits) == 64 and not digits.strip(_HEX) else None
    if kind == "token":
        return None if _is_asset(value) else mask_secret(value)
    if kind == "signature":
        return REDACTED if _is_spendable_signature(value) else None
    return mask_secret(value) if kind in ALWAYS_SECRET_KINDS else None


def mask_secret(secret: str) -> str:
    """Return the mask, keeping a prefix that distinguishes a test key from a live key."""
    return secret[:8] + REDACTED if secret.startswith(_KEY_PREFIXES) else REDACTED


def mask_card_number(digits: str) -> str:
    return f"[REDACTED-{digits[-4:]}]"


def mask_with_digest(secret: str, length: int) -> str:
    """Return a mask with `length` hex digits of the hash of `secret`, which may distinguish two payments.

    Three digits leave hundreds of candidates even for a six-digit code.
    """
    if secret.startswith(_KEY_PREFIXES):
        return mask_secret(secret)
    return f"[REDACTED-{sha256(secret.encode(errors='replace')).hexdigest()[:length]}]"


def is_card_number(digits: str) -> bool:
    if not (13 <= len(digits) <= 19 and digits.isascii() and digits.isdigit() and digits[0] in "23456"):
        return False
    doubled = sum(int("0246813579"[int(digit)]) for digit in digits[-2::-2])
    return (doubled + sum(map(int, digits[::-2]))) % 10 == 0


def _is_placeholder(value: str) -> bool:
    """Return whether `value` is empty, already masked, or a shell variable."""
    if len(value) > 200:
        return False
    if value[:1] == "$":
        name = value[1:].strip("{}:")
        return (name.isidentifier() and name.isupper()) or value.startswith("$(cat ")
    unprefixed = value[8:] if value.startswith(_KEY_PREFIXES) else value
    is_mask = unprefixed.startswith(REDACTED[:-1]) and unprefixed.find("]") == len(unprefixed) - 1
    return is_mask or not value.strip() or value.lower() in _EMPTY_LITERALS


def _is_address(value: str) -> bool:
    if value.startswith("0x"):
        return len(value) == 42
    return 32 <= len(value) <= 44 and not value.strip(BASE58_ALPHABET) and not value.islower()


def _is_asset(value: str) -> bool:
    """Return whether `value` is a token symbol, name or contract address."""
    if _is_address(value) or (value.startswith("0x") and len(value) <= 66) or "::" in value:
        return True
    if value.startswith(("eip155:", "solana:", "ibc/", "factory/", "0.0.")) or value.endswith(".near"):
        return True
    symbol, colon, issuer = value.partition(":")
    if value.isupper() and len(issuer if colon else symbol) == 56:  # Stellar.
        return True
    if len(value) <= 5 or (len(value) == 6 and not value.islower()) or (value.isupper() and len(value) <= 8):
        return True
    words = value.lower().replace("-", " ").replace(".", " ").replace(":", " ").split()
    return len(value) <= 24 and all(word.isalpha() and len(word) <= 10 and "secret" not in word for word in words)


def _is_key_material(value: str) -> bool:
    """Return whether `value` is random enough to be a key, and is not an address, a path or a UUID."""
    if value.count(" ") in (11, 23) and value.replace(" ", "").isalpha():  # A seed phrase.
        return True
    if _is_address(value) or " " in value or "." in value or value[0] in "/~":
        return False
    longest = max(value[:200].replace("_", "-").replace("/", "-").split("-"), key=len)
    return len(longest) >= 16 and not longest.isalpha() and not longest.isdigit()


def _is_spendable_signature(value: str) -> bool:
    """Return whether `value` authorizes a payment, unlike a transaction id or a function signature."""
    digits = value.removeprefix("0x")
    if len(value) < 20 or " " in value or "(" in value or "..." in value:
        return False
    if not digits.strip(_HEX):
        return len(digits) > 64
    return len(value) > 90 or not value.isalnum()
