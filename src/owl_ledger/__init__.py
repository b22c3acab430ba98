"""A payment guard and tamper-evident ledger for AI agents."""

from owl_ledger.model.errors import LedgerError, PaymentBlocked
lazy from owl_ledger.client.ledger import Ledger
lazy from owl_ledger.model.call import Call, Decision, ExpectedPayment, Result

__all__ = ["Call", "Decision", "ExpectedPayment", "Ledger", "LedgerError", "PaymentBlocked", "Result"]
