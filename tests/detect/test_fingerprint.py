import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.model.call import Call
from owl_ledger.model.payment import Pattern
from tests.support.detection import ADDRESS, make_shell_call

STRIPE = "curl https://api.stripe.com/v1/charges"


def compute_fingerprint(call):
    call = make_shell_call(call) if isinstance(call, str) else call if isinstance(call, Call) else Call("pay", call)
    return analyze_call(call).fingerprint


@pytest.mark.parametrize(
    ("first", "retry"),
    [
        ({"to": ADDRESS, "amount": 5}, {"amount": "5.00", "to": ADDRESS.lower()}),
        ({"amount": 5, "nonce": 1, "idempotencyKey": "a"}, {"amount": 5.0, "nonce": 2, "idempotencyKey": "b"}),
        ({"amount": 5, "request_id": "a"}, {"amount": 5, "request_id": "b", "_meta": {"progressToken": 3}}),
        ({"url": "u", "maxAmount": 1, "timeout": 5}, {"url": "u", "maxAmount": 2, "timeout": 60}),
        ({"body": '{"a": 1, "idempotency_key": "x"}'}, {"body": '{"idempotency_key":"y","a":1}'}),
        ({"headers": ["Idempotency-Key: a"], "id": 1}, {"headers": ["Idempotency-Key: b"], "id": 1}),
        (Call("Bash", {"command": "./job", "description": "a"}), Call("Bash", {"command": "./job ", "timeout": 9})),
        (f"{STRIPE} -d amount=5 -d currency=usd", f"{STRIPE}  -s --max-time 9 -d 'currency=usd&amount=5' | jq ."),
        (f"{STRIPE} -d amount=5 -H 'Idempotency-Key: a'", f"{STRIPE} -H 'idempotency-key: b' -d amount=5"),
        ("cast send <address> --value 1ether", "timeout 60 cast send --value=1ether '<address>' --gas-price 9 2>&1"),
        ("node job.js --idempotency-key 1", "node  ./job.js --idempotency-key=2 2>&1 | grep 'x' | tail -5"),
        ({"id": 1, "idempotencyToken": "a"}, {"id": 1, "idem_key": "b"}),
        ("npx awal@2 send 5 <address>", "sleep 5; bash -c 'npx awal@latest send 5.0 <address> --json'"),
    ],
)
def test_retry_has_same_fingerprint(first, retry):
    assert compute_fingerprint(first) == compute_fingerprint(retry)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"amount": 5}, {"amount": 50}),
        ({"amount": 5}, Call("send", {"amount": 5})),
        ({"invoice": "1.10"}, {"invoice": "1.1"}),
        ({"request_id": "a"}, {"request_id": "b"}),
        ({"token": "inv_8f3a9b2c7d1e4f60aa"}, {"token": "inv_8f3a9b2c7d1e4f60ab"}),
        ({"gas": "10"}, {"gas": "20"}),
        ("node job.js 'a | tail 1'", "node job.js 'a | tail 2'"),
        ({"otp": "123456"}, {"otp": "654321"}),
        ({"signed_transaction": "0x02f8" + "ab" * 100}, {"signed_transaction": "0x02f8" + "cd" * 100}),
        ("cast publish 0x02f8" + "ab" * 100, "cast publish 0x02f8" + "cd" * 100),
        ("cd a && ./pay.sh", "cd b && ./pay.sh"),
        ("./pay.sh < a.csv", "./pay.sh < b.csv"),
        ("AMOUNT=5 ./pay.sh", "AMOUNT=6 ./pay.sh"),
        ("./pay.sh --to ann --to bob", "./pay.sh --to cat --to bob"),
        (f"{STRIPE} -d @a.txt", f"{STRIPE} -d @b.txt"),
        (f"{STRIPE} -d amount=5 -H 'Stripe-Account: a'", f"{STRIPE} -d amount=5 -H 'Stripe-Account: b'"),
        (f"echo amount=5 > f; {STRIPE} -d @f", f"echo amount=6 > f; {STRIPE} -d @f"),
        (Call("Bash", {"command": "./job", "workdir": "a"}), Call("Bash", {"command": "./job", "workdir": "b"})),
    ],
)
def test_distinct_payments_have_distinct_fingerprints(one, other):
    assert compute_fingerprint(one) != compute_fingerprint(other)


def test_fingerprint_excludes_secrets():
    assert compute_fingerprint("./pay.sh --password hunter2") == compute_fingerprint("./pay.sh --password letmein")


@pytest.mark.parametrize("call", [Call("widget", {"n": 1}), make_shell_call("./job  --n 1")])
def test_patterns_do_not_change_fingerprint(call):
    assert analyze_call(call, [Pattern(call.tool)]).fingerprint == compute_fingerprint(call)
