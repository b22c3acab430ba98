from owl_ledger.detect.action import Action, Detection
from owl_ledger.detect.parsing.http_requests import split_url
from owl_ledger.detect.protocols.mpp import detect_mpp_payment
from owl_ledger.detect.protocols.receipts import decode_header_object
from owl_ledger.detect.protocols.x402 import detect_x402_payment
from owl_ledger.model.payment import Payment


def detect_signed_payment(action: Action) -> Detection | None:
    headers, meta = action.headers, action.fields.get("meta")
    meta = meta if isinstance(meta, dict) else {}
    authorization = headers.get("authorization", "")
    seller = split_url(action.url)[0] if action.url else action.origin or action.name
    base = Payment(payee=seller, service=seller, url=action.url)
    if payload := headers.get("payment_signature") or headers.get("x_payment") or meta.get("x402_payment"):
        return detect_x402_payment(decode_header_object(payload), base)
    if authorization[:8].lower() == "payment ":
        return detect_mpp_payment(decode_header_object(authorization[8:].strip()), base)
    if credential := meta.get("org_paymentauth_credential"):
        return detect_mpp_payment(decode_header_object(credential), base)
    return None
