"""Payments that only the HTTP request itself shows."""

from owl_ledger.detect.action import Action, Detection
lazy from owl_ledger.detect.protocols.json_rpc import detect_rpc_payment
lazy from owl_ledger.detect.protocols.l402 import detect_l402_payment


def detect_wire_payment(action: Action) -> Detection | None:
    if "www_authenticate" in action.headers:
        return detect_l402_payment(action)
    return detect_rpc_payment(action) if "params" in action.fields or "items" in action.fields else None
