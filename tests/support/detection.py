"""Run detection on a call and its result, and format the payments as short strings."""

import json
from base64 import b64encode

from owl_ledger.detect.engine import analyze_call, analyze_result
from owl_ledger.detect.rules.examples import format_payment
from owl_ledger.model.call import Call, Result

HASH = "0x" + "5c" * 32
ADDRESS = "0x" + "7aB1" * 10
PUBKEY = "9SB9qgYYBXx66zGhFparjUFiUe9BU47uWRJceEY7J4au"
SIGNATURE = "3TyU" * 22
# 2,500 sat. Only its amount and its payment hash are real fields.
INVOICE = "lnbc25u1pvjluezpp5qqqsyqcyq5rqwzqfqqqsyqcyq5rqwzqfqqqsyqcyq5rqwzqfqypq" + "q" * 110
PAYMENT_HASH = "0001020304050607080900010203040506070809000102030405060708090102"
_PLACEHOLDERS = {
    "<hash>": HASH,
    "<txid>": HASH[2:],
    "<address>": ADDRESS,
    "<pubkey>": PUBKEY,
    "<signature>": SIGNATURE,
    "<invoice>": INVOICE,
    "<INVOICE>": INVOICE.upper(),
    "<payment-hash>": PAYMENT_HASH,
    "<receipt>": b64encode(json.dumps({"success": True, "transaction": HASH, "network": "base"}).encode()).decode(),
}


def expand_placeholders(text):
    for placeholder, value in _PLACEHOLDERS.items():
        text = text.replace(placeholder, value)
    return text


def make_shell_call(command):
    return Call("Bash", {"command": expand_placeholders(command)})


def run_detection(call, value, patterns=(), **result):
    value = expand_placeholders(value) if isinstance(value, str) else value
    return analyze_result(call, Result(value, **result), analyze_call(call, patterns), patterns)


def summarize_payments(call, value, patterns=(), **result):
    analysis = run_detection(call, value, patterns, **result)
    return [
        *map(format_payment, analysis.payments),
        *(f"earlier {format_payment(payment)}" for payment in analysis.lookups),
    ]
