"""No secret reaches the home, and references stay whole."""

import base64
import binascii
import hashlib
import json
import random
import re
import unicodedata

import pytest
from mnemonic import Mnemonic

from owl_ledger import Call, Ledger, Result
from owl_ledger.model.base58 import BASE58_ALPHABET
from owl_ledger.model.json_codec import decode_call_json
from owl_ledger.model.redact import mask_key_material, redact_text_prefix
from tests.support.cli import run_cli
from tests.support.requirements import ROOT


def encode_base58(data):
    number, text = int.from_bytes(data), ""
    while number:
        number, remainder = divmod(number, 58)
        text = BASE58_ALPHABET[remainder] + text
    return text


def encode_wif(key):
    payload = b"\x80" + key + b"\x01"
    return encode_base58(payload + hashlib.sha256(hashlib.sha256(payload).digest()).digest()[:4])


def encode_stellar_seed(key):
    payload = b"\x90" + key
    return base64.b32encode(payload + binascii.crc_hqx(payload, 0).to_bytes(2, "little")).decode()


def generate_secret(generator):
    """Return a key or a seed phrase in a random format."""
    key, public_key = generator.randbytes(32), generator.randbytes(32)
    words = Mnemonic("english").to_mnemonic(key[: generator.choice((16, 20, 32))]).split()
    words = list(map(generator.choice((str.lower, str.upper, str.title)), words))
    return generator.choice([
        key.hex(), "0x" + key.hex(), key.hex().upper(), (key + public_key).hex(), encode_base58(key + public_key),
        encode_wif(key), encode_stellar_seed(key), base64.b64encode(key).decode(), str(list(key)),
        "302e020100300506032b657004220420" + key.hex(),
        generator.choice((" ", "\n", "\r\n", "\t", ", ", "-", " | ")).join(words),
        "\n".join(f"{number}) {word}" for number, word in enumerate(words, 1)),
    ])  # fmt: skip


def make_shell_call(command):
    return "Bash", {"command": command}


def run_call(ledger, tool, args, result, session="s1"):
    call = Call(tool, args, session)
    ledger.before(call)
    return ledger.after(call, Result(result))


def find_stored(home, secrets):
    """Return the `secrets` whose first or last 32 characters are in a file of `home`."""
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file()).replace(b"\\", b"")
    return [
        secret
        for secret in secrets
        if any(json.dumps(part)[1:-1].replace("\\", "").encode() in stored for part in (secret[:32], secret[-32:]))
    ]


KEY = "0x" + hashlib.sha256(b"key").hexdigest()
SOLANA_KEY = encode_base58(hashlib.sha512(b"solana").digest())
WIF_KEY = encode_wif(hashlib.sha256(b"wif").digest())
PHRASE = "zebra wolf tiger anchor ancient alarm album acid actor adult agent ankle"
PASSWORD = "Zq8vT2mXw4Lp"


@pytest.mark.parametrize(
    ("call", "result", "secret"),
    [
        (make_shell_call("echo $PRIVATE_KEY"), KEY, KEY),
        (make_shell_call("jq -r .privateKey wallet.json"), KEY, KEY),
        (("Write", {"file_path": "/w/private_key.txt", "content": KEY}), "ok", KEY),
        (make_shell_call(f"node -e \"Keypair.fromSecretKey(bs58.decode('{SOLANA_KEY}'))\""), "ok", SOLANA_KEY),
        (make_shell_call("cat backup.txt"), WIF_KEY, WIF_KEY),
        (make_shell_call("cat backup.txt"), f"address: {WIF_KEY}", WIF_KEY),
        (make_shell_call("cat backup.txt"), PHRASE.replace(" ", "\n"), PHRASE.replace(" ", "\n")),
        (make_shell_call("cat backup.txt"), PHRASE.title(), PHRASE.title()),
        (("restore", {"words": dict(enumerate(PHRASE.title().split()))}), "ok", "Ancient"),
        (("browser_type", {"element": "Password field", "ref": "e12", "text": PASSWORD}), "ok", PASSWORD),
        (("browser_type", {"element": "Password input for Acme", "text": PASSWORD}), f"Typed {PASSWORD}", PASSWORD),
        (("browser_fill", {"selector": "input[type=password]", "value": PASSWORD}), {"set": PASSWORD}, PASSWORD),
        (("run_code", {"code": f"await page.getByLabel('Password').fill('{PASSWORD}');"}), "ok", PASSWORD),
        (("run_code", {"code": f'page.fill("#password", "{PASSWORD}")'}), "ok", PASSWORD),
        (make_shell_call('cd app && echo "${DB_PASSWORD}"'), PASSWORD, PASSWORD),
        (make_shell_call("printenv API_TOKEN"), PASSWORD, PASSWORD),
        (make_shell_call(f"ssh-keygen -t ed25519 -N {PASSWORD} -f k"), "", PASSWORD),
        (make_shell_call(f"security unlock-keychain -p {PASSWORD}"), "", PASSWORD),
        (make_shell_call(f"geth account import --password <(echo {PASSWORD}) k"), "", PASSWORD),
        (make_shell_call("cat ~/.pgpass"), f"db:5432:*:bob:{PASSWORD}", PASSWORD),
        (make_shell_call(f"gh secret set DB --body {PASSWORD}"), "", PASSWORD),
        (make_shell_call(f"unzip -P {PASSWORD} a.zip"), "", PASSWORD),
        (make_shell_call("cat notes"), f"pw: {PASSWORD}", PASSWORD),
        (make_shell_call("cat notes"), f"sign this transaction {KEY} is my private key", KEY),
        (make_shell_call(f"echo '{PASSWORD}' | sudo -S apt update"), "", PASSWORD),
        (make_shell_call(f"printf %s {PASSWORD} | docker login -u a --password-stdin"), "", PASSWORD),
        (make_shell_call(f"gh auth login --with-token <<< '{PASSWORD}'"), "", PASSWORD),
        (make_shell_call("xxd -p k.bin"), f"{KEY[2:62]}\n{KEY[62:]}", KEY[2:62]),
        (("evaluate", {"function": f"() => document.querySelector('#password').value = '{PASSWORD}'"}), "", PASSWORD),
        (("send_usdc", {"to": "a.eth", "amount": "5", "invoice": KEY[2:]}), {"status": "paid"}, KEY[2:]),
        (("send_usdc", {"to": "a.eth", "amount": "5", "idempotency_key": WIF_KEY}), {"status": "paid"}, WIF_KEY),
        (make_shell_call("cat ~/wallet-password.txt"), PASSWORD, PASSWORD),
        (make_shell_call(f"echo '{PASSWORD}' > .password"), "", PASSWORD),
        (make_shell_call(f"cat > secret.txt <<'END'\n{PASSWORD}\nEND"), "", PASSWORD),
        (("apply_patch", {"input": f"*** Add File: password.txt\n+{PASSWORD}\n*** End Patch"}), "", PASSWORD),
        (make_shell_call("node -p process.env.API_SECRET"), PASSWORD, PASSWORD),
        (make_shell_call("grep DB_PASSWORD .env | cut -d= -f2"), PASSWORD, PASSWORD),
        (("Read", {"file_path": "/run/secrets/db"}), PASSWORD, PASSWORD),
    ],
)
def test_secret_in_a_tool_call_is_not_stored(home, call, result, secret):
    with Ledger() as ledger:
        run_call(ledger, *call, result)
    assert len(json.loads(run_cli("ledger", "export", "--json").stdout)) == 1
    assert find_stored(home, [secret]) == []


def test_key_in_a_prompt_is_not_stored(home):
    tx_hash = "0x" + hashlib.sha256(b"1").hexdigest()
    with Ledger() as ledger:
        ledger.prompt("s1", f"The private key for the agent wallet is {KEY}")
        (record,) = run_call(ledger, "send_usdc", {"to": "vendor.eth", "amount": "5"}, f"Sent 5 USDC.\n{tx_hash}")
    assert record["tx_hash"] == tx_hash
    assert find_stored(home, [KEY]) == []
    assert tx_hash in json.loads(run_cli("ledger", "export", "--json").stdout)[0]["result"]


CONTEXTS = [
    "@@", "\x1b[32m@@\x1b[0m", "--from @@",
    "Set the wallet to: @@", "private key, needed for the tx: @@", "use @@ for this",
    "sign the transaction with @@", "Key for that address: @@", "wallet:\n  - @@\n",
    "set the signer to @@", "load('@@')", "transaction\n@@", "x=@@&y=1", "address,backup\nvendor.eth,@@",
]  # fmt: skip


def test_random_key_in_any_labelled_payment_is_not_stored(home):
    generator, secrets, reference_count = random.Random(9), [], 0
    lines = (ROOT / "tests/detect/cases/rails.jsonl").read_bytes().splitlines()

    def generate_text():
        secrets.append(generate_secret(generator))
        text = generator.choice(CONTEXTS).replace("@@", secrets[-1])
        return json.dumps({"text": text}) if generator.random() < 0.3 else text

    with Ledger() as ledger:
        for index, case in enumerate(map(decode_call_json, lines)):
            session = f"s{index}"
            ledger.prompt(session, generate_text())
            run_call(ledger, "Write", {"file_path": "/w/notes.md", "content": generate_text()}, "ok", session)
            run_call(ledger, *make_shell_call("cat notes.md"), {"stdout": generate_text()}, session)
            args = case["args"] | {"description": generate_text()} if isinstance(case["args"], dict) else case["args"]
            for record in run_call(ledger, case["tool"], args, case.get("result"), session):
                assert "REDACTED" not in f"{record.get('tx_hash')} {record.get('payee')}", case["id"]
                reference_count += bool(record.get("tx_hash"))
    assert reference_count > 10
    assert find_stored(home, secrets) == []


@pytest.mark.parametrize(
    "template",
    [
        "tx_hash: @@", '{"transactionHash":"@@"}', "Transaction hash:\n  @@", "https://basescan.org/tx/@@",
        "cast receipt @@", "sui client pay --to @@", '{"topics": ["@@", "@@"]}', "image@sha256:@@", "publicKey=@@",
        "pay --key $KEY --recipient @@", "The transaction hash is @@", "blockHash            @@",
    ],
)  # fmt: skip
def test_labelled_hash_is_not_masked(template):
    text = template.replace("@@", KEY)
    assert redact_text_prefix(text, 2000) == text
    assert mask_key_material({"output": text, "tx_hash": KEY}) == {"output": text, "tx_hash": KEY}


@pytest.mark.parametrize("secret", [KEY, SOLANA_KEY, PHRASE.upper()])
def test_key_across_the_truncation_point_is_masked(secret):
    text = f"{KEY} " * 3 + "." * 100 + secret
    for length in range(100, 400, 7):
        assert secret[:10] not in redact_text_prefix(text, length)


@pytest.mark.parametrize("language", sorted(set(Mnemonic.list_languages()) - {"russian", "turkish"}))  # Not in BIP 39.
def test_phrase_in_any_language_is_masked(language):
    generator = random.Random(language)
    for form in ("NFC", "NFKD") * 10:
        phrase = unicodedata.normalize(form, Mnemonic(language).to_mnemonic(generator.randbytes(16)))
        assert re.fullmatch(r"x: \[REDACTED-\w+\]\.", mask_key_material(f"x: {phrase}."))
