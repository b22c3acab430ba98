"""A refusal in the format that makes the program's client show the reason and not retry."""

from owl_ledger.detect.parsing.fields import try_parse_json
from owl_ledger.model.json_codec import JsonObject, encode_json


def build_refusal(request_body: bytes, reason: str) -> tuple[int, bytes]:
    """Return the HTTP status and the JSON body that answer `request_body`."""
    document = try_parse_json(request_body)
    calls = document if isinstance(document, list) else [document]
    calls = [call for call in calls if isinstance(call, dict) and "jsonrpc" in call]
    if calls:
        errors = [_build_rpc_error(call, reason) for call in calls]
        return 200, encode_json(errors if isinstance(document, list) else errors[0]).encode()
    # Stripe and Razorpay read `error`, Square `errors`, PayPal and Adyen the top level. SDKs retry 409, 429 and 5xx.
    body = {
        "error": {"type": "invalid_request_error", "code": "payment_blocked", "message": reason, "description": reason},
        "errors": [{"category": "INVALID_REQUEST_ERROR", "code": "FORBIDDEN", "detail": reason}],
        "name": "PAYMENT_BLOCKED",
        "message": reason,
    }
    return 403, encode_json(body).encode()


def _build_rpc_error(call: JsonObject, reason: str) -> JsonObject:
    # viem tries its next transport after -32603, and @solana/kit discards the message of -32003.
    code = -32003 if "_" in str(call.get("method")) else -32603
    return {"jsonrpc": "2.0", "id": call.get("id"), "error": {"code": code, "message": reason}}
