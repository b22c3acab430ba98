"""Parse the result of a call whose owner declared its payments."""

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.amount_units import AmountContext
from owl_ledger.detect.heuristics.call_classifier import PaymentCandidate
from owl_ledger.detect.heuristics.legs import Leg
from owl_ledger.detect.heuristics.name_classifier import NameClassification
from owl_ledger.detect.heuristics.result_parser import parse_candidate_result
from owl_ledger.detect.outcome.classifier import find_status, is_dry_run_result
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.receipts import extract_receipt_payments, find_receipts
from owl_ledger.detect.rules.matcher import extract_provider_object
from owl_ledger.model.payment import Intent, Payment


def parse_declared_result(action: Action, intent: Intent, output: Output) -> list[Payment]:
    """A normal return confirms the declared legs. Only a provider object overrides a declared amount."""
    leg, is_single = intent.expected[0], len(intent.expected) == 1
    if is_single and (payments := extract_provider_object(action, output)):
        return [_merge_declaration(payment, leg) for payment in payments]
    if is_single and find_receipts(output):
        return extract_receipt_payments(output, leg)
    context = AmountContext((), (), [])
    candidate = PaymentCandidate(
        action, NameClassification("pay", True, "declared"), context, tuple(map(Leg, intent.expected))
    )
    payments = parse_candidate_result(candidate, output)
    if not payments and not is_dry_run_result(output) and find_status(output.payment_nodes)[0] != "nothing":
        return [expected._replace(is_unconfirmed_success=True) for expected in intent.expected]
    return [
        payment._replace(status="confirmed", is_unconfirmed_success=False)
        if payment.is_unconfirmed_success
        else payment
        for payment in payments
    ]


def _merge_declaration(payment: Payment, declared: Payment) -> Payment:
    if payment.amount is None:
        payment = payment._replace(amount=declared.amount, currency=declared.currency or payment.currency)
    return payment._replace(payee=declared.payee or payment.payee, reference=declared.reference)
