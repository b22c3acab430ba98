from owl_ledger.detect.action import Detection, ignore_output
from owl_ledger.detect.outcome.classifier import apply_outcome
from owl_ledger.detect.parsing.fields import select_values
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.receipts import (
    apply_atomic_amount,
    classify_missing_receipt,
    decode_header_object,
    extract_receipt_payments,
    find_receipts,
    select_first_text,
)
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import EXACT, to_decimal
from owl_ledger.model.payment import Payment


def detect_mpp_payment(credential: JsonObject, base: Payment) -> Detection:
    request = decode_header_object(next(select_values(credential, "challenge.request"), None))
    method, currency = select_first_text(credential, "challenge.method"), select_first_text(request, "currency")
    action, proof = select_first_text(credential, "payload.action"), select_first_text(credential, "payload.type")
    if action == "close" or proof == "proof":
        return Detection("mpp", "closing a channel, or a signature alone, moves nothing new", None, (), ignore_output)
    network = select_first_text(request, "method_details.chain_id") or (None if method == "stripe" else method)
    base = base._replace(payee=select_first_text(request, "recipient") or base.payee)
    price = apply_atomic_amount(
        base, select_first_text(request, "amount"), "BTC" if currency == "sat" else currency, network
    )
    is_session = select_first_text(credential, "challenge.intent") == "session"
    expected = (
        price._replace(amount=None)
        if is_session
        else price._replace(is_amount_ambiguous=bool(request) and not price.amount)
    )
    # The transfer preceded this request, so a decline does not reverse it.
    is_prepaid = proof == "hash" or select_first_text(credential, "payload.preimage") is not None

    def parse_output(output: Output) -> list[Payment]:
        receipts = find_receipts(output)
        if not receipts:
            outcome = classify_missing_receipt(output)
            return [apply_outcome(expected, "lost" if is_prepaid and outcome == "rejected" else outcome)]
        if action in ("open", "topUp") and not any(receipt.get("units") for receipt in receipts):
            return []
        payments = extract_receipt_payments(
            output, _compute_session_charge(price, receipts[-1]) if is_session else price
        )
        return [payment for payment in payments if payment.amount != 0]

    terms = f"{select_first_text(request, 'amount')} {base.payee}".lower()
    return Detection("mpp", "it carries an MPP payment credential", "request", (expected,), parse_output, terms)


def _compute_session_charge(unit_price: Payment, receipt: JsonObject) -> Payment:
    """Return the charge for one request. The receipt's other amounts are cumulative."""
    units = to_decimal(receipt.get("units"))
    if units is None or unit_price.amount is None:
        return unit_price._replace(amount=None)
    return unit_price._replace(amount=EXACT.multiply(units, unit_price.amount))
