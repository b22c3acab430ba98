"""Parse a result as JSON, JSON embedded in text, labelled lines or an HTTP response."""

import json
import re
from decimal import Decimal
from functools import cached_property
from typing import Final

from owl_ledger.detect.parsing.envelope import Envelope
from owl_ledger.detect.parsing.fields import JsonNodes, normalize_keys, walk_objects
from owl_ledger.detect.parsing.identifiers import make_word_set, to_snake_case
from owl_ledger.model.json_codec import Json, JsonObject, encode_json

_DECODER: Final = json.JSONDecoder(parse_float=Decimal, parse_constant=str, strict=False)
_MESSAGE_KEYS: Final = ("message", "msg", "text", "result", "output", "summary", "response", "data", "detail", "note")
_PAYMENT_CONTAINER_KEYS: Final = make_word_set(
    """data result results response output body payload details info summary payment transaction tx txn transfer
    receipt settlement charge payout refund withdrawal order purchase booking reservation trade swap execution header
    confirmation attributes raw metadata x402 l402 mpp value ok success checkout intent outcome json captures
    meta payments batch bill invoice costs totals pricing prices receipts"""
)
# A string, a bare key or a constant, as Python and Node print them.
_LOOSE_TOKEN: Final = (
    r""""[^"\n]{0,2000}"|(?:\b\w{1,20}\()?(?<![\w])'([^'\n]{0,2000})'\)?|\b([A-Za-z_]\w{0,60})(?=: )"""
    r"|\b(True|False|None|undefined)\b|\b(\d{1,80})n\b"
)
_CONSTANTS: Final = {"True": "true", "False": "false", "None": "null", "undefined": "null"}
_LABELLED_LINE: Final = (
    r"(?m)^([ \t]{0,40})[^\w\n]{0,8}([A-Za-z][\w ()+-]{0,40}?)"  # Indentation, a bullet, the label.
    r"""[*`'"]{0,2}(?::[*]{0,2}(?: +|$)| {2,}|\t| ?= ?)(.*)"""
)
# `to: bob, amount: 5` within a line, and `Payment(id='1', amount=5)`.
_INLINE_LABEL: Final = (
    r"""(?<=[(,|] )(\w{2,30})(?:=|: )['"]?([^\s,'"()|]{1,200}(?: [A-Z]{3,5}\b)?)"""
    r"""|(?<=[( ])(\w{2,30})=['"]?([^\s,'"()]{1,200})"""
)


class Output:
    def __init__(self, text: str, data: Json = None, *, is_error: bool = False, exit_code: int = 0) -> None:
        self.is_error = is_error or exit_code != 0
        self.exit_code = exit_code
        self.meta: JsonObject = {}
        self._text = re.sub(r"\x1b\[[\d;]{0,20}m", "", text) if "\x1b" in text else text
        if "\r" in text:
            self._text = self._text.replace("\r\n", "\n")
        self._data = data

    @classmethod
    def from_envelope(cls, envelope: Envelope) -> Output:
        output = cls(envelope.text, envelope.data, is_error=envelope.is_error, exit_code=envelope.exit_code)
        output.meta = envelope.meta
        return output

    @cached_property
    def text(self) -> str:
        return self._text if self._text or self._data is None else encode_json(self._data)

    @cached_property
    def segments(self) -> list[Json]:
        """The JSON values in the text, and the text between them, in order."""
        segments = _split_json_segments(self._text)
        if len(segments) == 1 and "{" in self._text and isinstance(segments[0], str):
            relaxed_segments = _split_json_segments(_to_strict_json(self._text))
            if any(not isinstance(segment, str) for segment in relaxed_segments):
                return relaxed_segments
        return segments

    @cached_property
    def documents(self) -> list[Json]:
        """The JSON values. MCP structured content duplicates the text, so it is used only if the text has none."""
        values = [segment for segment in self.segments if not isinstance(segment, str)]
        return normalize_keys(values or ([self._data] if isinstance(self._data, dict | list) else []))  # type: ignore[no-any-return]

    @cached_property
    def free_text(self) -> str:
        """The text outside JSON, and the message fields inside it."""
        parts = [segment for segment in self.segments if isinstance(segment, str)]
        for document in self.documents:
            if isinstance(document, dict):
                parts += [document[key] for key in _MESSAGE_KEYS if isinstance(document.get(key), str)]
            else:
                parts += [item for item in document if isinstance(item, str)]
        return "\n".join(parts)

    @cached_property
    def trees(self) -> list[Json]:
        """The JSON values, followed by the labelled lines as one object."""
        labels = _parse_labels(self.free_text) if self.free_text else None
        return [*self.documents, labels] if labels else self.documents

    @cached_property
    def nodes(self) -> JsonNodes:
        return walk_objects(self.trees)

    @cached_property
    def payment_nodes(self) -> JsonNodes:
        """The nodes that may describe the payment rather than a fee, a balance, a party or an item."""
        return [item for item in self.nodes if all(map(_is_payment_container, item[0]))]

    @cached_property
    def http_status(self) -> int | None:
        """The status code of the last response whose headers are in the output."""
        codes = re.findall(r"(?m)^(?:< | {2})?HTTP/[\d.]+ (\d{3})\b", self._text) if "HTTP/" in self._text else None
        if codes:
            return int(codes[-1])
        responses = (node for node in self.documents[-1:] if isinstance(node, dict) and "headers" in node)
        statuses = (response.get("status", response.get("status_code")) for response in responses)
        return next((status for status in statuses if type(status) is int), None)

    def wrap_segment(self, segment: Json, *, is_last: bool) -> Output:
        """Return one segment as an Output. Only the last segment inherits the exit code and error flag."""
        text, data = (segment, None) if isinstance(segment, str) else ("", segment)
        return Output(text, data, is_error=self.is_error and is_last, exit_code=self.exit_code if is_last else 0)


def _is_payment_container(key: str) -> bool:
    return key.rpartition("_")[2] in _PAYMENT_CONTAINER_KEYS or key in ("payment_proof", "payment_used", "payment_made")


def _split_json_segments(text: str) -> list[Json]:
    segments: list[Json] = []
    offset = 0
    # A failed decode costs time proportional to its error position. This budget keeps the total linear.
    work_budget = 20 * len(text) + 100_000
    for opening in re.finditer(r'\[\s{0,40}\{\s{0,80}"|\{\s{0,80}"', text) if '"' in text else ():
        start = opening.start()
        if start < offset:
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, ArithmeticError, RecursionError) as error:
            work_budget -= getattr(error, "pos", len(text)) + 1000
            if work_budget < 0:
                break
            continue
        segments += [text[offset:start], value]
        offset = end
    segments.append(text[offset:])
    return [segment for segment in segments if not isinstance(segment, str) or (segment and not segment.isspace())]


def _to_strict_json(text: str) -> str:
    def convert_token(token: re.Match[str]) -> str:
        string = token[1] if token[1] is not None else token[2]
        return json.dumps(string) if string is not None else _CONSTANTS.get(token[0], token[4] or token[0])

    start, end = text.find("{"), text.rfind("}") + 1
    return text[:start] + re.sub(_LOOSE_TOKEN, convert_token, text[start:end]) + text[end:] if start < end else text


def _parse_labels(text: str) -> JsonObject:
    """`Amount: 5 USDC`, YAML, Markdown lists and two-column tables, nested by their indentation."""
    root: JsonObject = {}
    parents = [(-1, root)]
    for indentation, label, value in re.findall(_LABELLED_LINE, text):
        while len(indentation) <= parents[-1][0]:
            parents.pop()
        key, node = to_snake_case(label), parents[-1][1]
        if value := value.strip().strip("*`'\",").strip():
            if key not in node or key == "status":  # A later status replaces an earlier one.
                node[key] = value
        else:
            node[key] = {}
            parents.append((len(indentation), node[key]))
    if "=" in text or ", " in text or "| " in text:
        for groups in re.findall(_INLINE_LABEL, text):
            root.setdefault(to_snake_case(groups[0] or groups[2]), groups[1] or groups[3])
    return root
