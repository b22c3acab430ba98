"""Fuzz targets: each has seed inputs and a check that must hold for any input."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from owl_ledger.detect.parsing.envelope import Envelope
from owl_ledger.detect.pipeline import run_call_detectors, run_result_detectors
from owl_ledger.detect.protocols.lightning import find_invoice
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import VerificationError
from owl_ledger.model.json_codec import encode_json
from owl_ledger.model.money import to_decimal
from owl_ledger.model.redact import redact_json
from owl_ledger.proof.checkpoint import open_checkpoint, sign_checkpoint
from owl_ledger.proof.note import Verifier
from owl_ledger.proof.receipt import open_receipt
from tests.support.merkle_tree import SIGNER, MemoryTree

TREE = MemoryTree.from_size(11)
CHECKPOINT_TEXT = SIGNER.verifier.open_note(TREE.create_checkpoint())
RECEIPT_TEXT = SIGNER.verifier.open_note(TREE.create_receipt(3, 10))


class FuzzTarget(NamedTuple):
    check: Callable[[str], object]
    seeds: list[str]


def sign_if_valid(text):
    """Mutations never forge a signature, so sign them to reach the code behind it."""
    try:
        return SIGNER.sign_note(text)
    except ValueError:
        return text


def check_note(text):
    with suppress(VerificationError):
        assert str(Verifier.parse(text)) == text.strip()
    with suppress(VerificationError):
        assert SIGNER.verifier.open_note(text) == CHECKPOINT_TEXT
    with suppress(VerificationError):
        _, size, root = open_checkpoint(sign_if_valid(text), SIGNER.verifier)
        assert text.startswith(SIGNER.verifier.open_note(sign_checkpoint(SIGNER, size, root)))


def check_receipt(text):
    with suppress(VerificationError):
        for entry in open_receipt(sign_if_valid(text), SIGNER.verifier).entries:
            assert entry.text.encode() == TREE.leaves[entry.position]


def run_detection(tool, args, output):
    """Call the pipeline directly, since the engine catches exceptions. Every payment must be storable."""
    call = Call(tool, args)
    analysis = run_call_detectors(call, redact_json(args), None)
    payments, _ = run_result_detectors(call, Envelope(Result(output)), analysis, None)
    for payment in (*(analysis.intent.expected if analysis.intent else ()), *payments):
        assert payment.amount is None or to_decimal(payment.amount) == payment.amount
        encode_json(payment).encode()
    return payments


def check_header(text):
    """`text` is a request header, then the response. Text in «» is base64-encoded after mutation."""
    for _ in range(2):
        text = re.sub("«([^«»]*)»", lambda match: base64.b64encode(match[1].encode(errors="replace")).decode(), text)
    header, _, response = text.partition("\n")
    name, _, value = header.partition(": ")
    return run_detection("http_request", {"url": "https://api.example.com/data", "headers": {name: value}}, response)


def check_invoice(text):
    invoice = find_invoice(text)
    if invoice:
        assert invoice.payment_hash is None or re.fullmatch("[0-9a-f]{64}", invoice.payment_hash)
        assert invoice == find_invoice(text.lower())
    return run_detection("pay_invoice", {"invoice": text}, '{"status":"SUCCEEDED","preimage":"%s"}' % ("ab" * 32))


PAYEE, HASH, USDC = "0x" + "12" * 20, "0x" + "ab" * 32, "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
OFFER = f'"scheme":"exact","network":"eip155:8453","amount":"10000","asset":"{USDC}","payTo":"{PAYEE}"'
PAYLOAD = f'"payload":{{"signature":"0x00","authorization":{{"to":"{PAYEE}","value":"10000","nonce":"0x01"}}}}'
SETTLED = f'HTTP/2 200\nPayment-Response: «{{"success":true,"transaction":"{HASH}","network":"base","amount":"9"}}»'
REQUEST = f'"request":"«{{"amount":"300","currency":"usd","recipient":"{PAYEE}","methodDetails":{{"chainId":4217}}}}»"'
RECEIPT = f'HTTP/2 200\nPayment-Receipt: «{{"method":"tempo","status":"success","reference":"{HASH}","units":2}}»'
OPEN = '"payload":{"action":"open"}'
HEADERS = [
    f'PAYMENT-SIGNATURE: «{{"x402Version":2,"accepted":{{{OFFER}}},{PAYLOAD}}}»\n{SETTLED}',
    f'X-PAYMENT: «{{"x402Version":1,"network":"base",{PAYLOAD}}}»\n{{"accepts":[{{{OFFER}}}]}}\n{SETTLED}',
    f'X-PAYMENT: «{{"network":"base",{PAYLOAD}}}»\nHTTP/1.1 402\nPayment-Required: «{{"error":"expired"}}»',
    f'Authorization: Payment «{{"challenge":{{"method":"stripe","intent":"charge",{REQUEST}}}}}»\n{RECEIPT}',
    f'Authorization: Payment «{{"challenge":{{"intent":"session",{REQUEST}}},{OPEN}}}»\n{RECEIPT}',
]
# A timestamp, a description, the payment hash, then a placeholder signature.
INVOICE_DATA = "1pvjluez" + "dqzxy" + "pp5" + "qpzry9x8gf2tv" * 4 + "s3jn54khce6mu" * 8
INVOICES = [f"lnbc2500u{INVOICE_DATA}", f"lightning:LNTB20M{INVOICE_DATA.upper()}", f"lnbcrt{INVOICE_DATA}"]

TARGETS = {
    "headers": FuzzTarget(check_header, HEADERS),
    "invoices": FuzzTarget(check_invoice, INVOICES),
    "notes": FuzzTarget(check_note, [TREE.create_checkpoint(), CHECKPOINT_TEXT, str(SIGNER.verifier)]),
    "receipts": FuzzTarget(
        check_receipt, [RECEIPT_TEXT, SIGNER.verifier.open_note(TREE.create_receipt(0)), TREE.create_receipt(3)]
    ),
}
