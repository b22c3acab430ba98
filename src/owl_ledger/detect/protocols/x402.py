from owl_ledger.detect.action import Detection
from owl_ledger.detect.outcome.classifier import apply_outcome
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.receipts import (
    apply_atomic_amount,
    classify_missing_receipt,
    extract_receipt_payments,
    find_receipts,
    select_first_text,
)
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import Money
from owl_ledger.model.payment import Payment


def detect_x402_payment(payload: JsonObject, base: Payment) -> Detection:
    units = select_first_text(payload, "accepted.amount", "payload.authorization.value")
    network = select_first_text(payload, "accepted.network", "network")
    payee = select_first_text(payload, "accepted.pay_to", "payload.authorization.to")
    base = base._replace(
        payee=payee or base.payee, idempotency_key=select_first_text(payload, "extensions.payment_identifier.info.id")
    )
    scheme = select_first_text(payload, "accepted.scheme", "scheme")

    def apply_price(offer: JsonObject, units: str | None) -> Payment:
        payment = apply_atomic_amount(base, units, select_first_text(offer, "asset"), network)
        if scheme != "upto" or payment.amount is None or payment.currency is None:
            return payment
        return payment._replace(amount=None, cap=Money(payment.amount, payment.currency))

    def parse_output(output: Output) -> list[Payment]:
        # Version 1 names no asset, but the challenge that it answers may be in the same output.
        offer = payload.get("accepted") or _find_accepted_offer(output, network, payee)
        expected = apply_price(offer, units or select_first_text(offer, "max_amount_required"))
        if not find_receipts(output):
            return [apply_outcome(expected, classify_missing_receipt(output))]
        payments = extract_receipt_payments(output, expected, select_first_text(offer, "asset"))
        return [_mark_batch_commitment(payment) for payment in payments] if scheme == "batch-settlement" else payments

    expected = apply_price(payload.get("accepted") or {}, units)
    if units and expected.amount is None and expected.cap is None:
        # Version 1 is nearly always payments in USDC, so the reservation assumes it.
        estimate = apply_atomic_amount(base, units, None if "accepted" in payload else "USDC", network)
        expected = expected._replace(
            is_amount_ambiguous=True, cap=Money(estimate.amount, "USDC") if estimate.amount else None
        )
    return Detection(
        "x402", "it carries a signed x402 payment", "request", (expected,), parse_output, f"{units} {payee}".lower()
    )


def _mark_batch_commitment(payment: Payment) -> Payment:
    """In a batch, the receipt names a commitment, and the transfer settles later."""
    if payment.status != "confirmed":
        return payment
    reference = payment.tx_hash or payment.confirmation_id
    return payment._replace(status="pending", tx_hash=None, confirmation_id=reference, is_id_shared=True)


def _find_accepted_offer(output: Output, network: str | None, payee: str | None) -> JsonObject:
    offers = [
        node
        for path, node in output.nodes
        if path[-1:] == ("accepts",)
        and node.get("network") == network
        and (payee is None or str(node.get("pay_to")).lower() == payee.lower())
    ]
    return offers[0] if len({str(offer.get("asset")) for offer in offers}) == 1 else {}
