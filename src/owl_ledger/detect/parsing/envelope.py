"""Unwrap a result: shell output, MCP content blocks, or either encoded as a JSON string."""

from contextlib import suppress
from typing import Final

from owl_ledger.model.call import Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, encode_json
from owl_ledger.model.json_normalize import normalize_json

_ENVELOPE_MARKERS: Final = ('"content"', '"stdout"', '"type"', '"_meta"', '"structuredContent"')
_MCP_KEYS: Final = frozenset(
    {"content", "structuredContent", "structured_content", "isError", "is_error", "_meta", "meta", "details", "type"}
    | {"resultType", "result_type"}
)
_BLOCK_TYPES: Final = ("text", "image", "audio", "resource", "resource_link", "input_text", "output_text")
_EXIT_CODE_PREFIX: Final = "Exit code "


class Envelope:
    __slots__ = ("data", "exit_code", "is_error", "meta", "text")

    def __init__(self, result: Result) -> None:
        self.text = ""
        self.data: Json = None  # The structured result, if any.
        self.meta: JsonObject = {}  # MCP's `_meta`.
        self.is_error = result.is_error
        self.exit_code = 0
        self._unwrap_value(result.value)
        if self.text.startswith(_EXIT_CODE_PREFIX):
            code, _, rest = self.text[len(_EXIT_CODE_PREFIX) :].partition("\n")
            if code.isascii() and code.isdigit() and len(code) < 5:
                self.exit_code, self.text = int(code), rest

    def to_text(self) -> str:
        return self.text if self.text or self.data is None else encode_json(self.data)

    def _unwrap_value(self, value: Json) -> None:
        if isinstance(value, str):
            value = _decode_envelope(value)
        if isinstance(value, str):
            self.text = value
        elif _is_block_list(value):
            self.text = _join_block_text(value)
        elif not isinstance(value, dict):
            self.data = value
        elif isinstance(value.get("stdout"), str):
            self.text = "\n".join(str(value[key]) for key in ("stdout", "stderr") if value.get(key))
            self.is_error = self.is_error or value.get("interrupted") is True
            self._read_exit_code(value)
        elif _is_mcp_result(value):
            self._unwrap_mcp_result(value)
        else:
            self.data = value

    def _unwrap_mcp_result(self, value: JsonObject) -> None:
        content, meta = value.get("content") or [], value.get("_meta") or value.get("meta")
        self.text = content if isinstance(content, str) else _join_block_text(content)
        self.data = value.get("structuredContent") or value.get("structured_content")
        self.meta = meta if isinstance(meta, dict) else {}
        self.is_error = self.is_error or value.get("isError") is True or value.get("is_error") is True
        if isinstance(value.get("details"), dict):
            self._read_exit_code(value["details"])

    def _read_exit_code(self, fields: JsonObject) -> None:
        for key in ("exitCode", "exit_code", "returncode"):
            if type(fields.get(key)) is int:
                self.exit_code = fields[key]


def _decode_envelope(text: str) -> Json:
    start = text[:200]
    if start[:1] == '"' or (start[:1] in "{[" and any(key in start for key in _ENVELOPE_MARKERS)):
        with suppress(InvalidInputError):
            value = decode_call_json(text)
            if isinstance(value, str) or _is_block_list(value) or _is_mcp_result(value) or "stdout" in value:
                return normalize_json(value)
    return text


def _is_block_list(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def _is_block(block: Json) -> bool:
    return isinstance(block, dict) and block.get("type") in _BLOCK_TYPES


def _is_mcp_result(value: Json) -> bool:
    if not isinstance(value, dict):
        return False
    content = value.get("content")
    if content is None:
        return "structuredContent" in value
    return _is_block_list(content) or ((content == [] or isinstance(content, str)) and _MCP_KEYS.issuperset(value))


def _join_block_text(blocks: list[JsonObject]) -> str:
    parts = (block["resource"] if isinstance(block.get("resource"), dict) else block for block in blocks)
    return "\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))


def is_error_result(envelope: Envelope, *, is_content: bool) -> bool:
    """Return whether the tool reported an error. With `is_content`, the text is not inspected."""
    if envelope.is_error or envelope.exit_code:
        return True
    if is_content:
        return False
    data, start = envelope.data, envelope.text[:60].lstrip()
    if data is None and start[:1] == "{" and len(envelope.text) < 8192:
        with suppress(InvalidInputError):
            data = decode_call_json(envelope.text)
    if isinstance(data, dict):
        is_refused = data.get("ok") is False or data.get("success") is False or data.get("status") == "error"
        return is_refused or bool(data.get("error"))
    name, colon, _ = start.partition(":")
    if colon and name.isidentifier() and name.lower().endswith(("error", "exception")):
        return True
    return start.startswith(("MCP error ", "Error executing ", "Error calling ", "Failed to ", "Traceback (most"))
