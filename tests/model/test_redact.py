import base64
import copy
import json
import re
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from owl_ledger.model.json_codec import decode_call_json, encode_json
from owl_ledger.model.redact import (
    is_key_export_command,
    mask_key_material,
    matching,
    redact_json,
    redact_json_prefix,
    redact_text,
    redact_text_prefix,
    sanitize_url,
)
from tests.support.requirements import require_shared_directory

KEY = "Zq7madeUp4Lw9Xk2Vb8Nc3Rt"
HEX = "9f3c" * 16
ADDRESS = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
MINT = "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v"
SOLANA_TX = MINT * 2
SEED = "legal winner thank year wave sausage worth useful legal winner thank yellow"
SIGNED_EVM = "0x02f8b1" + "a1c5" * 88
SIGNED_SOLANA = base64.b64encode(b"\x01" + bytes(range(214))).decode()
X402 = base64.b64encode(json.dumps({"x402Version": 1, "payload": {"signature": "0x" + HEX * 2}}).encode()).decode()
RECEIPT = base64.b64encode(json.dumps({"success": True, "transaction": "0x" + HEX, "payer": ADDRESS}).encode()).decode()
PLACEHOLDER_IDS = "(bc1q|csmrpd_|k3|GB)madeup"  # In the reference cases, every other "madeup" is in a secret.
KEY_PAIR = [(37 * n + 11) % 256 for n in range(64)]

# A text, with @@ where the secret goes.
SECRET_TEMPLATES = [
    *((text, "hunter2x") for text in [
        "mysql -u root -p@@ shop", "sshpass -p @@ ssh host", "redis-cli -h db -a @@ ping", "pay --password @@ --to bob",
        "mysqldump -h db \\\n  -p@@ shop", "mysql -p'@@' shop", "sshpass -p@@ ssh h", "mongosh -u bob -p @@",
        "sqlcmd -S db -U sa -P @@", "ldapsearch -x -D cn=a -w @@", "mosquitto_pub -u bob -P @@ -t a",
        "unrar x -p@@ a.rar",
        "curl -sSu bob:@@ https://a.example", "curl --proxy-user bob:@@ a.example", "curl -U bob:@@ a.example",
        "http -a bob:@@ a.example", "smbclient //h/s -U bob%@@", "lftp -u bob,@@ h", "openssl enc -aes256 -k @@",
        "openssl rsa -passin pass:@@", "keytool -list -storepass @@", "htpasswd -bc .htpasswd bob @@",
        "htpasswd -nb bob @@", "rabbitmqctl add_user bob @@", "wpa_passphrase 'my net' @@", "vault login @@",
        "mysqladmin -u root password @@", "sqlplus bob/@@@db", "redis-cli AUTH @@", "redis-cli auth bob @@",
        "CREATE USER bob IDENTIFIED BY '@@';", "ALTER ROLE bob WITH PASSWORD '@@';", "az login -u bob -p @@",
        "security add-generic-password -a bob -s db -w @@", "ipmitool -U a -P @@ power on",
        "pay --password='@@ and more'", "bitcoin-cli -rpcpassword=@@ getbalance", "PGPASSWORD=@@ psql",
        "bitcoin-cli walletpassphrase @@ 60", 'bitcoin-cli walletpassphrase "@@" 60',
        "curl -u bob:@@ https://a.example",
        "curl --user 'bob:@@' https://a.example", "postgres://bob:@@@db.example/shop", "redis://:@@@db:6379",
        "https://bob:p@ss@@@a.example/", "db:\n  password: two words @@\n", "password: |\n  @@\n", "my password is @@.",
        "{'password': '@@'}", "login(user='bob', password='@@')", "<password>@@</password>", "user=bob&pass=@@&x=1",
        '["pay", "--password", "@@"]', '{"password": "a\\"b @@"}', "**Password:** @@", "Server=db;Pwd=@@;",
        "pay --password a,b)@@", "export DB_PASS=@@", '{"name": "DB_PASSWORD", "value": "@@"}', "password => '@@'",
        "https://a.example/?key=@@", "https://a.example/?token=@@", "pay --token @@", "Cookie: a=b; sid=@@",
        'curl -H "Authorization: Bearer @@"', "Authorization: Digest user=bob, response=@@",
    ]),
    *((text, KEY) for text in [
        "sk_live_@@", "rk_test_@@", "whsec_@@", "wlt_@@", "spt_@@", "vt_@@", "token_@@", "ghp_@@",
        "sk-ant-@@", "xoxb-@@", "cnon:@@", "pi_3Txok4_secret_@@", "curl -u @@: https://a.example", "use Bearer @@",
        "curl -H 'X-Api-Key: @@'", "Authorization: Basic @@", "Authorization: L402 abc:@@", "PAYMENT-SIGNATURE: @@",
        "X-PAYMENT: @@", "HELIUS_KEY=@@ node pay.js", "GITHUB_TOKEN=@@", '{"accessToken":"@@"}', "API key: @@",
        "https://base-mainnet.g.alchemy.com/v2/@@", "https://a.quiknode.pro/@@/", "--rpc-url https://n.example/@@",
        "https://rpc.example/?api-key=@@", "https://hooks.slack.com/services/T1/B2/@@", "https://@@@github.com/a/b",
        "https://discord.com/api/webhooks/123/@@", "https://api.telegram.org/bot123456789:AA@@/sendMessage",
        "-----BEGIN EC PRIVATE KEY-----\n@@\n-----END EC PRIVATE KEY-----", "-----BEGIN PRIVATE KEY-----\n@@",
        "eyJhbGciOiJIUzI1NiJ9.eyJhIjoxfQ.@@", '{"credential":{"a":{"b":"@@"}}}', "tgram://123456789:AA@@/42",
        "nostr+walletconnect://abc?relay=wss://r.example&secret=@@", "https:\\/\\/bob:@@@a.example\\/",
    ]),
    *((text, HEX) for text in [
        "cast send --private-key 0x@@", "PRIVATE_KEY=0x@@", "Private key: 0x@@", "Private Key:\n0x@@", "PK=0x@@",
        "my private key is @@", "Account.from_key('0x@@')", 'new ethers.Wallet("0x@@")', "preimage: @@",
        '{"payment_preimage": "@@"}', '{"signature":"0x@@' + "1b" * 33 + '"}', "cast wallet address 0x@@",
        "BLOCKRUN_WALLET_KEY=0x@@", '{"privateKeyHex":"@@"}', "secret key 0x@@", "Private key (hex): @@",
    ]),
    *((text, SEED) for text in ["@@", "--mnemonic '@@'", "Seed phrase: @@", "restore the wallet from @@, then pay"]),
    *((text, "4242424242424242") for text in ["pay with @@ today", "-d card[number]=@@", '{"number": @@}', "@@"]),
    *((text, "737") for text in ["-d 'card[cvc]=@@'", "card%5Bcvc%5D=@@", '{"cvc": @@}', "CVV @@", "--cvc @@"]),
    ("@@", SEED.replace(" ", ", ")), ("@@", " ".join(f"{n}. {word}" for n, word in enumerate(SEED.split(), 1))),
    ("Authorization: Key @@", KEY), ("curl -s -b 'sid=@@'", KEY), ("X-Amz-Signature=@@", HEX),
    ("https://a.example/key/@@/pay", KEY), ('password = """@@"""', KEY), ("TOKEN=@@", "abcdefghijkl"),
    ("Card: @@", "4242 4242 4242 4242"), ("amex @@", "3782-822463-10005"), ("otp=@@", "702456"),
    ("cast publish @@", SIGNED_EVM), ("sent:\n@@", SIGNED_SOLANA), ("@@", X402), ("@@", json.dumps(KEY_PAIR)),
    (f"Signers (Pubkey=Signature):\n {ADDRESS}=@@", SOLANA_TX), ("mnemonic:\n@@", SEED.replace(" ", "\n")),
]  # fmt: skip

PUBLIC_TEXTS = [
    "0.000000000000000001", "0.4242424242424242", f"pay --token {ADDRESS} --amount 5", "pay --token USDC.e",
    f"token: {MINT}", "token=usd-coin", '{"token":"1INCH"}', "token: 0x2::sui::SUI", f"tx_hash: 0x{HEX}",
    f"Signature: {SOLANA_TX}", f"signature: 0x{HEX}", f"payment_hash={HEX}", f"PAYMENT-RESPONSE: {RECEIPT}",
    f"Idempotency-Key: {KEY}", f"--idempotency-key {KEY}", f"publicKey={MINT}", f"pix_key={KEY}",
    "--value 4242424242424242", '{"amount": 4242424242424242}', "order_id=4242424242424242",
    f"cast send {ADDRESS} 'transfer(address,uint256)' {ADDRESS} 4242424242424242", "max_tokens=4096",
    'curl -u "$STRIPE_KEY:" -H "Authorization: Bearer $TOKEN"', "cast send --private-key $PRIVATE_KEY --value 1",
    "https://api.stripe.com/v1/payment_intents/pi_3Txok4JQIxTJWP0BjjSkOMdW/confirm", "payment_method=pm_card_visa",
    f"https://sepolia.etherscan.io/tx/0x{HEX}", f"https://explorer.mainnet.example/tx/{SOLANA_TX}", "PWD=/home/bob",
    "the password is wrong", "lint\tpass\t1m33s", "docker run -u 1000:1000 app", "git push -u origin main:main",
    "lnbc25u1p" + "qpzry9x8gf2tvdw0s3jn54khce6mua7l" * 8, "token_type=Bearer expires_in=300", "token_symbol2: WETH",
    "please send the money back to them once they have paid for the first order that they made last week",
    "http://localhost:8080/users/@bob", "solana transfer --keypair ~/id.json", '{"password": null}',
    "--sig 'pay(uint256)'",
    f'{{"authorization":{{"to":"{ADDRESS}","value":"5000"}}}}', "solana-program/token-2022:clients/cli",
    "https://www.paypal.com/checkoutnow?token=4YFTFM2P7G9UWS6FG", "pay --password-stdin --amount 5",
    "GB29 4242 4242 4242 4242 19", "https://x402.mainnet.example/api/report-2026-q3-final", "token: cbBTC2",
    '{"authorization": "0VF52814937998046"}', "https://a.example/hooks/pi_3Txok4JQIxTJWP0BjjSkOMdW",
]  # fmt: skip


@pytest.mark.parametrize(("template", "secret"), SECRET_TEMPLATES)
def test_secret_is_redacted_at_any_json_nesting_depth(template, secret):
    text = template.replace("@@", secret, 1)
    for _ in range(3):
        redacted = redact_text(text)
        assert secret[:12] not in redacted and secret[-6:] not in redacted
        assert redact_text(redacted) == redacted
        text = json.dumps({"text": text})


@pytest.mark.parametrize("text", PUBLIC_TEXTS)
def test_payment_identifiers_are_not_redacted(text):
    assert redact_text(text) == text


def test_only_secrets_are_redacted_from_a_command():
    command = f"curl https://a.example -u sk_test_{KEY}: -d card[cvc]=737 -d amount=5 -H 'Authorization: Bearer {KEY}'"
    assert redact_text(command) == (
        "curl https://a.example -u sk_test_[REDACTED]: -d card[cvc]=[REDACTED] -d amount=5"
        " -H 'Authorization: Bearer [REDACTED]'"
    )


@pytest.mark.parametrize(
    "text", ["login(password=abc,amount=5)", "{password:abc,amount:5}", "x --password=abc;amount 5"]
)
def test_an_unquoted_password_ends_before_the_next_field(text):
    assert redact_text(text) == text.replace("abc", "[REDACTED]")


def test_embedded_json_remains_valid():
    text = json.dumps({"cvc": 737, "number": 4242424242424242, "secretKey": [1, 2], "amount": 5})
    redacted = {"cvc": "[REDACTED]", "number": "[REDACTED-4242]", "secretKey": "[REDACTED]", "amount": 5}
    assert json.loads(redact_text(text)) == redacted
    assert json.loads(json.loads(redact_text(json.dumps(text)))) == redacted


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ({"a": [{"b": {"apiKey": "abc"}}]}, "abc"),
        ({"card": {"number": 4242424242424242}}, "42424242"),
        ({"card_number": "1234567812345678"}, "12345678"),
        ({"card": {"cvc": 737}}, "737"),
        ({"credentials": {"user": "bob", "word": "abc"}}, "abc"),
        ({"headers": [["X-Api-Key", "abc"]]}, "abc"),
        ({"env": [{"name": "DB_PASSWORD", "value": "abc"}]}, "abc"),
        ({"argv": ["pay", "--password", "abc"]}, "abc"),
        ({"argv": ["curl", "-u", "bob:abc"]}, "abc"),
        ({"argv": ["bitcoin-cli", "walletpassphrase", "abc", "60"]}, "abc"),
        ({"rpcUrl": f"https://node.example/{KEY}"}, KEY),
        ({"auth": ["bob", "abc"]}, "abc"),
        ({"source_id": f"ccof:{KEY}"}, KEY),
        ({"words": SEED.split()}, "sausage"),
        ({"wallet": KEY_PAIR}, "11,48,85"),
        ({"signatures": [{str(n): byte for n, byte in enumerate(KEY_PAIR)}]}, '"1":48'),
        ({f"sk_live_{KEY}": 1}, KEY),
    ],
)
def test_structure_is_redacted_without_mutating_the_input(value, secret):
    before = copy.deepcopy(value)
    assert secret in encode_json(value)
    assert secret not in encode_json(redact_json(value))
    assert redact_json(redact_json(value)) == redact_json(value)
    assert value == before


def test_payment_fields_are_not_redacted():
    fields = {
        "token": "USDC", "from_token": KEY, "amount": "4242424242424242", "fee": Decimal("0.10"), "key": "report.pdf",
        "idempotencyKey": KEY, "has_password": "yes", "authorization": {"to": ADDRESS, "value": "4242424242424242"},
        "tokens": [{"token": MINT}], "signature": SOLANA_TX, "secret": None, "seed": 42,
    }  # fmt: skip
    assert redact_json(fields) == fields


def test_redacted_object_keys_do_not_collide():
    assert list(redact_json({f"wlt_{KEY}": 1, f"wlt_{KEY}x": 2}).values()) == [1, 2]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("otp", "702456", "859064"),
        ("source", f"tok_1{KEY}", f"tok_2{KEY}"),
        ("memo", SEED, SEED.replace("yellow", "green")),
        ("card", "4242424242424242", "5555555555554444"),
        ("tx", SIGNED_EVM, SIGNED_EVM + "00"),
    ],
)
def test_distinct_secrets_have_distinct_masks(name, first, second):
    assert redact_json({name: first}) != redact_json({name: second})


def test_payment_header_mask_ignores_the_signature():
    assert redact_json({"X-PAYMENT": X402}) == redact_json({"X-PAYMENT": X402[:-8]})


@pytest.mark.parametrize(("template", "secret"), SECRET_TEMPLATES)
def test_secret_across_the_truncation_point_is_redacted(template, secret):
    text = ".\n" * 50 + template.replace("@@", secret, 1) + "\n." * 2000
    redacted_text = redact_text_prefix(text, len(text))
    for length in range(text.index(secret) + 1, text.index(secret) + len(secret), 7):
        assert redact_text_prefix(text, length) == redacted_text[:length]


def test_json_prefix_equals_prefix_of_full_redaction():
    value = {"password": "x" * 500, "stdout": f"ok sk_live_{KEY} " * 100, "rows": list(range(500))}
    for length in (10, 50, 60, 200, 5000):
        assert redact_json_prefix(value, length) == encode_json(redact_json(value))[:length]


def test_secret_longer_than_the_scan_limit_is_redacted():
    text = "key follows\n-----BEGIN PRIVATE KEY-----\n" + KEY * 100_000
    assert redact_text_prefix(text, 2000) == "key follows\n[REDACTED]"
    assert redact_text_prefix("plain", 2000) == "plain"


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://bob:pw@a.example:8443/v1/data?key=1#top", "https://a.example:8443/v1/data"),
        ("https://bob:p/w#1@a.example/v1", "https://a.example/v1"),
        (f"https://mainnet.infura.io/v3/{KEY}", "https://mainnet.infura.io/v3/[REDACTED]"),
        ("https://a.example/@bob?mail=a@b.example", "https://a.example/@bob"),
        ('https://a.example/x","api_key":"abc"', "https://a.example/x"),
        ("http://[::1]:80/x?y", "http://[::1]:80/x"),
        ("bob:pw@a.example/x?next=https://b.example", "a.example/x"),
        ("", ""),
    ],
)
def test_sanitize_url_removes_credentials_and_query(url, public):
    assert sanitize_url(url) == public


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["mysql", "-u", "root", "-phunter2x", "shop"], ["mysql", "-u", "root", "-p[REDACTED]", "shop"]),
        (["/usr/bin/sshpass", "-p", "two words", "ssh"], ["/usr/bin/sshpass", "-p", "[REDACTED]", "ssh"]),
    ],
)
def test_password_in_an_argument_list_is_masked(words, expected):
    assert redact_json(words) == expected


@pytest.mark.parametrize(
    "command",
    ["mysql -u root -p shop", "mysql -P 3306 -h db", "ssh -p 2222 host", "mkdir -p build", "docker run -p 80:80 mongo",
     "docker run --name mysql -p 3306:3306 mysql", "docker run --name mongo -p 27017:27017 mongo",
     "vault login -method=oidc", "htpasswd -c .htpasswd bob", "find /var/lib/mysql -print",
     "sshpass -e ssh -p 22 host"],
)  # fmt: skip
def test_option_that_is_no_password_is_kept(command):
    assert redact_text(command) == command
    assert redact_json(command.split()) == command.split()


def test_long_text_is_redacted_alike_with_and_without_re2(monkeypatch):
    padding = "An ordinary line, café.\n" * 200
    texts = [padding + text.replace("@@", secret) + "\n" + padding for text, secret in SECRET_TEMPLATES]
    outputs = []
    for import_cost in (0, float("inf")):
        monkeypatch.setattr(matching, "_IMPORT_COST_CHARACTERS", import_cost)
        outputs.append([mask_key_material(redact_text(text)) for text in texts])
    assert outputs[0] == outputs[1]
    assert all(map(str.__ne__, texts, outputs[0], strict=True))


def test_key_export_commands_are_recognized():
    assert is_key_export_command("npx mppx account export") and is_key_export_command("mcp__moonpay__wallet_export")
    assert not is_key_export_command("owl spend export")


FRAGMENTS = [
    "password", "--token", "key", "Authorization", "Bearer", "mnemonic", "cvc", "otp",
    " ", " ", "=", ":", '"', "'", "\\",
    "\n", "{", "}", "[", "]", ",", "://", "@", "/", " -u ", "sk_test_", "eyJ", "İ", "\ud800", "$", KEY, SEED, X402,
    "4242424242424242",
]  # fmt: skip


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_redaction_is_idempotent(text):
    redacted = redact_json({text: text})
    assert redact_json(redacted) == redacted
    assert len(redact_text_prefix(text, 20)) <= 20
    assert "?" not in sanitize_url(text)


@pytest.mark.parametrize(
    "unit",
    ["key=", 'token:"', "secret:[", "://a:", "eyJ", "sk-", "4", "abc ", "-----BEGIN PRIVATE KEY",
     "mysql -u ", "\\", "[111,",
     "_secret_", "token=a", "seed phrase: abc ", "auth=\\'"],
)  # fmt: skip
def test_repetitive_input_is_scanned_in_linear_time(unit):
    # A pattern that read the rest of the text at each repeat would run into the suite's time limit.
    assert KEY not in redact_text(unit * (200_000 // len(unit)) + f"\nsk_live_{KEY}")


def test_ordinary_call_imports_no_scanner():
    program = (
        "import sys; from owl_ledger.model.redact import redact_json as redact;"
        "redact({'command': 'git status --short', 'file_path': '/src/main.py'});"
        "sys.exit('owl_ledger.model.redact.key_value_scanner' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_reference_cases_keep_payment_fields_after_redaction():
    cases = [
        decode_call_json(line)
        for path in (require_shared_directory() / "cases").glob("*.jsonl")
        for line in path.read_bytes().splitlines()
    ]
    assert cases
    for case in cases:
        call = [case.get("args"), case.get("result")]
        text, redacted = encode_json(call), encode_json(redact_json(call))
        assert not re.search("made-?up", re.sub(PLACEHOLDER_IDS, "", redacted)), case["id"]
        for payment in case.get("expect", []):
            for field in filter(None, (payment["amount"], payment["currency"], payment["ref"])):
                is_named_token = f'token\\":\\"{field}' in text  # The record gets it from the unredacted result.
                assert field in redacted or field not in text or is_named_token, case["id"]


def test_api_token_is_redacted_but_tool_name_is_not():
    assert redact_text(f"owl_ledger_stats with owl_{'ab12' * 16}") == "owl_ledger_stats with [REDACTED]"


@pytest.mark.parametrize(
    "value",
    [
        {"paymentSignature": "ab" * 32},
        {"field": "card number", "value": "4012888888881881"},
        {"selector": "#password", "value": "hunter2x"},
    ],
)
def test_form_value_is_classified_by_its_label(value):
    assert list(value.values())[-1] not in encode_json(redact_json(value))
