"""Parse and build the JSON-RPC messages that the proxy inspects."""

from collections.abc import Container, Hashable
from typing import Final
lazy from json import JSONDecoder

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, encode_json, get_object, get_string
from owl_ledger.model.json_normalize import normalize_json

_PAYMENT_KEYS: Final = ("x402/payment", "x402.payment", "org.paymentauth/credential")
_SERVER_INFO: Final = "io.modelcontextprotocol/serverInfo"


def parse_messages(line: bytes) -> tuple[list[JsonObject], bool]:
    """Return the messages of `line`, and whether it is a batch. The peer rejects invalid messages, not the proxy."""
    try:
        value = decode_call_json(line)
    except InvalidInputError:
        return [], False
    is_batch = isinstance(value, list)
    return [item if isinstance(item, dict) else {} for item in (value if is_batch else [value])], is_batch


def remove_batch_items(line: bytes, indexes: Container[int]) -> bytes:
    """Return the batch without the items at `indexes`. The other items keep their bytes."""
    text, decoder, retained = line.decode(errors="surrogateescape"), JSONDecoder(strict=False, parse_int=str), []
    position, index = text.index("["), 0
    while text[position] != "]":
        start = _skip_whitespace(text, position + 1)
        end = decoder.raw_decode(text, start)[1]
        if index not in indexes:
            retained.append(text[start:end])
        position, index = _skip_whitespace(text, end), index + 1
    return f"[{','.join(retained)}]\n".encode(errors="surrogateescape") if retained else b""


def _skip_whitespace(text: str, position: int) -> int:
    while text[position].isspace():
        position += 1
    return position


def normalize_request_id(request_id: Json) -> Hashable:
    return encode_json(normalize_json(request_id)) if isinstance(request_id, dict | list) else request_id


def get_payment_metadata(params: JsonObject) -> JsonObject:
    """Return the payment keys of the request's `_meta`. Its other keys differ between retries."""
    meta = get_object(params, "_meta")
    return {key: meta[key] for key in _PAYMENT_KEYS if key in meta}


def get_server_name(result: JsonObject) -> str:
    return get_string(get_object(result, "serverInfo") or get_object(get_object(result, "_meta"), _SERVER_INFO), "name")


def format_rpc_error(error: Json) -> str:
    """Format a JSON-RPC error as MCP clients display it."""
    fields = error if isinstance(error, dict) else {"message": error}
    data = f"\n{encode_json(normalize_json(fields['data']))}" if fields.get("data") is not None else ""
    return f"MCP error {fields.get('code')}: {fields.get('message')}{data}"


def build_denial_response(request_id: Json, reason: str) -> JsonObject:
    result = {"content": [{"type": "text", "text": reason}], "isError": True, "resultType": "complete"}
    return {"jsonrpc": "2.0", "id": normalize_json(request_id), "result": result}
