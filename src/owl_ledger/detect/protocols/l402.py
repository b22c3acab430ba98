"""L402: a macaroon with the preimage of a paid Lightning invoice."""

import re
from hashlib import sha256

from owl_ledger.detect.action import Action, Detection
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.lightning import find_invoice
from owl_ledger.model.payment import Payment


def parse_payment_hash(authorization: str) -> str | None:
    """Return the hash of the preimage in an L402 Authorization header."""
    match = re.fullmatch(r"(?i)(?:L402|LSAT) +\S+:([0-9a-f]{64})", authorization.strip())
    return sha256(bytes.fromhex(match[1])).hexdigest() if match else None


def find_challenge_invoices(header: str) -> dict[str, str]:
    """Return the invoices in a WWW-Authenticate header by payment hash."""
    invoices = {text: find_invoice(text) for text in re.findall(r"(?i)\bln[a-z0-9]{20,}", header)}
    return {invoice.payment_hash: text for text, invoice in invoices.items() if invoice and invoice.payment_hash}


def detect_l402_payment(action: Action) -> Detection | None:
    """Without the challenge, which `owl run` adds as a header, the token is an earlier purchase that is reused."""
    payment_hash = parse_payment_hash(action.headers.get("authorization", ""))
    invoice = find_invoice(action.headers.get("www_authenticate", ""))
    if invoice is None or payment_hash is None or invoice.payment_hash != payment_hash:
        return None
    payment = Payment(
        amount=invoice.amount,
        currency="BTC",
        chain="lightning",
        payee=action.origin,
        service=action.origin,
        url=action.url,
        tx_hash=payment_hash,
        test=invoice.test,
    )

    def parse_output(output: Output) -> list[Payment]:
        # The preimage proves payment, whatever the seller answers.
        if (output.http_status or 0) >= 400:
            return [payment._replace(status="failed", failure_type="post_payment")]
        return [payment._replace(status="confirmed")]

    return Detection("l402", "it carries a paid L402 token", "request", (payment,), parse_output, str(invoice.amount))
