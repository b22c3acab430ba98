"""Convert an HTTP request to the tool call that detection reads."""

import re
import zlib
from base64 import b64encode
from compression import zstd
from functools import lru_cache
from hashlib import sha256
from typing import Final, NamedTuple
from urllib.parse import urlencode
lazy from email import message_from_bytes, policy

from owl_ledger.detect.action import HEURISTIC_RULE_ID
from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.parsing.fields import try_parse_json
from owl_ledger.detect.protocols.json_rpc import SEND_METHODS
from owl_ledger.detect.protocols.l402 import find_challenge_invoices, parse_payment_hash
from owl_ledger.detect.protocols.receipts import decode_header_object
from owl_ledger.model.call import Call
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_json, encode_json

TOOL_NAME: Final = "http_request"
MAX_BODY_BYTES: Final = 8 * 1024 * 1024
TOO_LARGE: Final = f"Payment blocked: the request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
# Above this size, only a payment endpoint's body and a transaction are parsed.
_MAX_ORDINARY_BODY_BYTES: Final = 16 * 1024
_READ_METHODS: Final = ("GET", "HEAD", "OPTIONS")
_MAX_CHALLENGES: Final = 4096
_TRANSACTION_MARKER: Final = re.compile(rf'"(?i:method)"\s{{0,40}}:\s{{0,40}}"(?:{SEND_METHODS})"'.encode())
_PROBE_BODY: Final = {"amount": "100", "currency": "usd", "destination": "acct_1", "confirm": "true"}
_CLIENT_HEADER_NAMES: Final = ("user-agent", "stripe-version", "square-version", "adyen-library-name")


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: dict[str, str]  # Names in lower case.
    body: bytes


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: str


def normalize_url(url: str) -> str:
    """Decode the percent-encoded characters that mean the same decoded (RFC 3986, section 6.2.2.2)."""
    return re.sub(r"(?i)%(2[de]|3[0-9]|[46][1-9a-f]|[57][0-9a]|5f)", lambda match: chr(int(match[1], 16)), url)


def get_payment_credential(headers: dict[str, str]) -> str | None:
    """Return the header value that carries an x402, MPP or L402 payment."""
    authorization = headers.get("authorization", "")
    is_payment_scheme = authorization.lower().startswith(("payment ", "l402 ", "lsat "))
    return (
        headers.get("payment-signature") or headers.get("x-payment") or (authorization if is_payment_scheme else None)
    )


def has_payment_credential(request: HttpRequest) -> bool:
    return get_payment_credential(request.headers) is not None


def has_transaction_marker(body: bytes) -> bool:
    return body[:1024].lstrip()[:1] in b"[{" and _TRANSACTION_MARKER.search(body) is not None


def parse_rpc_ids(message: bytes) -> frozenset[str]:
    document = try_parse_json(message)
    items = document if isinstance(document, list) else [document]
    return frozenset(repr(item["id"]) for item in items if isinstance(item, dict) and "id" in item)


def is_payment_endpoint(request: HttpRequest) -> bool:
    """Return whether `request` would pay with a suitable body."""
    if has_payment_credential(request):
        return True
    headers = tuple((name, request.headers[name]) for name in _CLIENT_HEADER_NAMES if name in request.headers)
    return _probe_endpoint(request.method, request.url.partition("?")[0], headers)


@lru_cache(maxsize=1024)
def _probe_endpoint(method: str, url: str, headers: tuple[tuple[str, str], ...]) -> bool:
    def find_rule(body: JsonObject) -> str | None:
        arguments = {"method": method, "url": url, "headers": dict(headers), "body": body}
        intent = analyze_call(Call(TOOL_NAME, arguments)).intent
        return intent.rule if intent else None

    # The heuristics take a complete payment for one at any URL, and a bare amount only where the path says so.
    return find_rule({"amount": "100"}) is not None or find_rule(_PROBE_BODY) not in (None, HEURISTIC_RULE_ID)


class RequestInspector:
    """Remembers 402 challenges, because an L402 or x402 version 1 credential does not state its own price."""

    def __init__(self) -> None:
        self._challenges: dict[str, Json] = {}  # Offers by URL, and invoices by payment hash.

    def remember_challenge(self, url: str, response: HttpResponse) -> None:
        self._challenges |= find_challenge_invoices(response.headers.get("www-authenticate", ""))
        document = try_parse_json(response.body)
        if isinstance(document, dict) and isinstance(offers := document.get("accepts"), list):
            self._challenges[url] = [offer for offer in offers if isinstance(offer, dict)]
        while len(self._challenges) > _MAX_CHALLENGES:
            del self._challenges[next(iter(self._challenges))]

    def build_payment_call(self, request: HttpRequest) -> Call | None:
        """Return the call for `request` if it may pay. Raise InvalidInputError if a payment's body is unreadable."""
        if request.method in _READ_METHODS and not (
            request.body or "?" in request.url or has_payment_credential(request)
        ):
            return None
        is_endpoint = has_payment_credential(request) or (bool(request.body) and is_payment_endpoint(request))
        try:
            request = request._replace(body=_decompress_body(request))
            is_endpoint = is_endpoint or has_transaction_marker(request.body)
            if not is_endpoint and len(request.body) > _MAX_ORDINARY_BODY_BYTES:
                return None
            call = self.build_call(request)
        except InvalidInputError as error:
            if is_endpoint:
                raise InvalidInputError(f"the request's body cannot be read. {error}") from None
            return None
        intent, body = analyze_call(call).intent, call.args["body"]
        if intent and intent.rule == HEURISTIC_RULE_ID and not is_endpoint and isinstance(body, dict | list):
            # At other paths, arrays hold data about payments: a model's transcript, log events, database rows.
            body = {key: item for key, item in body.items() if type(item) is not list} if type(body) is dict else None
            intent = analyze_call(call._replace(args=call.args | {"body": body})).intent
        return call if intent else None

    def build_call(self, request: HttpRequest) -> Call:
        headers = dict(request.headers)
        if invoice := self._challenges.get(parse_payment_hash(headers.get("authorization", "")) or ""):
            headers["www-authenticate"] = invoice
        if "x-payment" in headers:
            headers["x-payment"] = self._add_accepted_offer(request.url, headers["x-payment"])
        try:
            body = _parse_body(request)
        except InvalidInputError:
            if not has_payment_credential(request):
                raise
            body = {"sha256": sha256(request.body).hexdigest()}  # Purchased processing of any file.
        return Call(TOOL_NAME, {"method": request.method, "url": request.url, "headers": headers, "body": body})

    def _add_accepted_offer(self, url: str, header: str) -> str:
        """Return an x402 version 1 `header` with the offer that it answers, as version 2 has it."""
        credential = decode_header_object(header)
        payload = credential.get("payload")
        authorization = payload.get("authorization") if isinstance(payload, dict) else None
        signed: JsonObject = authorization if isinstance(authorization, dict) else {}
        offers = [
            offer
            for offer in self._challenges.get(url, ())
            if offer.get("network") == credential.get("network")
            and str(signed.get("to", offer.get("payTo"))).lower() == str(offer.get("payTo")).lower()
        ]
        if "accepted" in credential or len({str(offer.get("asset")) for offer in offers}) != 1:
            return header
        accepted = offers[0] | {"amount": signed.get("value") or offers[0].get("maxAmountRequired")}
        return b64encode(encode_json(credential | {"accepted": accepted}).encode()).decode()


def _decompress_body(request: HttpRequest) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding == "identity" or not request.body:
        return request.body
    if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
        raise InvalidInputError(f"Content-Encoding {encoding[:40]!r} is not supported.")
    decompressor = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(32 + zlib.MAX_WBITS)
    try:
        body = decompressor.decompress(request.body, MAX_BODY_BYTES)
    except (zlib.error, zstd.ZstdError) as error:
        raise InvalidInputError(f"It is not valid {encoding}: {error}.") from None
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidInputError(f"Its {encoding} data is truncated or expands past {MAX_BODY_BYTES >> 20} MiB.")
    return body


def _parse_body(request: HttpRequest) -> Json:
    """Return JSON as a value, multipart fields as a query string would give them, and anything else as text."""
    content_type = request.headers.get("content-type", "")
    if not request.body:
        return None
    if content_type.lower().startswith("multipart/form-data"):
        header = f"Content-Type: {content_type}\r\n\r\n".encode(errors="replace")
        parts = list(message_from_bytes(header + request.body, policy=policy.HTTP).iter_parts())
        if not parts:
            raise InvalidInputError("It is not valid multipart/form-data.")
        fields = (part for part in parts if not part.get_filename())
        return urlencode(
            [(str(part.get_param("name", "", "content-disposition")), part.get_payload()) for part in fields]
        )
    if "json" in content_type.lower() or request.body.lstrip()[:1] in b"[{":
        return decode_json(request.body)
    try:
        return request.body.decode()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"It is not UTF-8 text (byte {error.start}).") from None
