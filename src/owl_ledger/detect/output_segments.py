"""Split the output of a command line, and assign the segments to its actions."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from owl_ledger.detect.action import DetectedAction
from owl_ledger.detect.parsing.fields import normalize_keys
from owl_ledger.detect.parsing.identifiers import contains_any
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import find_node_hash, find_text_hashes
from owl_ledger.model.json_codec import Json

_RESPONSE_START: Final = r"(?=HTTP/[\d.]{1,3} [2-5]\d\d\b)"
_RECEIPT_START: Final = r"(?im)^(?=(?:x-)?payment-re(?:sponse|ceipt): )"
_CONFIRMATION_LINE: Final = r"(?m)^[^\w\n]{0,4}(?:Transaction|Payment|Transfer) confirmed\b(?=\W{0,3}$)"
_ERROR_TERMINATOR: Final = r"(?i)^\W{0,3}(?:error\b(?! message)|curl: \()"
_PAYMENT_LINE: Final = r"(?i)^\W{0,3}(?:paid|sent|transferred|charged) \W?\d"


class Assignment(NamedTuple):
    segments: Sequence[Output]  # One for each run of the action that left output.
    is_certain: bool  # No other step can have printed them. Only then may they release a reservation.


def assign_output(actions: Sequence[DetectedAction], output: Output) -> list[Assignment]:
    payers = [detected for detected in actions if detected.has_expected_payments]
    is_visible = not any(detected.action.is_output_hidden for detected in payers)
    is_repeated = any(detected.action.repeat_count != 1 for detected in payers)
    documents = output.documents if len(actions) > 1 and is_visible and not is_repeated else []
    if len(documents) == len(actions) and not contains_any(output.free_text, ("HTTP/", "eyJ", "0x")):
        return [Assignment([output.wrap_segment(item, is_last=item is documents[-1])], True) for item in documents]
    if not payers:
        return [Assignment([output], False)] * len(actions)
    has_other_steps = any(detected.action.has_other_steps for detected in payers)
    if len(payers) == 1 and not is_repeated:
        assignments = [Assignment([output], not has_other_steps)]
    else:
        segments = split_output(output, payers[0].detection.last_line if payers[0].detection else None)
        if len(payers) < len(segments) == len(actions) and is_visible and not is_repeated:
            return [Assignment([segment], True) for segment in segments]
        groups = _distribute_segments(payers, segments)
        is_complete = all(
            len(group) == (payer.action.repeat_count or len(group)) or (not group and payer.action.needs_success)
            for payer, group in zip(payers, groups, strict=True)
        )
        # A script without a rule may succeed silently, which shifts every later segment.
        is_ordered = len(segments) >= len(payers) or all(payer.has_rule for payer in payers)
        is_certain = is_complete and is_ordered and is_visible and not has_other_steps
        assignments = [Assignment(group, is_certain) for group in groups]
    remaining = iter(assignments)
    return [next(remaining) if detected.has_expected_payments else Assignment((), False) for detected in actions]


def _distribute_segments(payers: Sequence[DetectedAction], segments: list[Output]) -> list[list[Output]]:
    repeated = [index for index, payer in enumerate(payers) if payer.action.repeat_count != 1]
    surplus = len(segments) - len(payers)
    if len(repeated) == len(payers):  # The body of one loop.
        return [segments[index :: len(payers)] for index in range(len(payers))]
    if surplus > 0 and len(repeated) == 1:
        start, end = repeated[0], repeated[0] + surplus + 1
        return [*([item] for item in segments[:start]), segments[start:end], *([item] for item in segments[end:])]
    if surplus > 0:
        segments = [segment for segment in segments if _has_transaction_hash(segment)]
    groups: list[list[Output]] = [[] for _ in payers]
    pairs = zip(groups, payers, strict=True)
    open_groups = [group for group, payer in pairs if len(segments) >= len(payers) or not payer.action.is_output_hidden]
    for index, segment in enumerate(segments if open_groups else ()):
        open_groups[min(index, len(open_groups) - 1)].append(segment)
    return groups


def _has_transaction_hash(segment: Output) -> bool:
    return bool(find_node_hash(segment.nodes[:20]) or find_text_hashes(segment.free_text))


def split_output(output: Output, last_line: str | None = None) -> list[Output]:
    """Return one segment for each payment attempt in `output`."""
    segments = _find_segments(output, last_line)
    return [output.wrap_segment(segment, is_last=index == len(segments)) for index, segment in enumerate(segments, 1)]


def _find_segments(output: Output, last_line: str | None) -> Sequence[Json]:
    text = output.text
    if "HTTP/" in text and len(responses := re.split(_RESPONSE_START, text)[1:]) > 1:
        return responses
    if "eyJ" in text and len(receipts := re.split(_RECEIPT_START, text)[1:]) > 1:
        return receipts
    if output.documents and (last_line is None or not output.free_text.strip()):
        groups = (
            _split_text(item, None) if isinstance(item, str) else _split_document(item)
            for item in (output.segments if output.text.strip() and output.segments else output.documents)
        )
        return [segment for group in groups for segment in group]
    return _split_text(text, last_line) or _split_at_confirmations(text)


def _split_document(document: Json) -> list[Json]:
    """An array of objects with distinct transaction hashes has one segment for each object."""
    rows = normalize_keys(document) if isinstance(document, list) else []
    hashes = {find_node_hash([((), row)]) if isinstance(row, dict) else None for row in rows}
    return rows if len(hashes) == len(rows) > 1 and None not in hashes else [document]


def _split_at_confirmations(text: str) -> list[str]:
    """Without hashes, a "Transaction confirmed" line may end each payment, or a "Paid 5 USD" line may be one."""
    separator = re.search(_CONFIRMATION_LINE, text) if text.count("confirmed") > 1 else None
    if separator is None:
        lines = [line for line in text.split("\n")[:10_000] if re.match(_PAYMENT_LINE, line)] if "\n" in text else []
        return lines if len({line.split()[0] for line in lines}) == 1 and len(lines) > 1 else [text]
    *parts, last, rest = text.split(separator[0])
    return [*(part + separator[0] for part in parts), last + separator[0] + rest]


def _split_text(text: str, last_line: str | None) -> list[str]:
    """A segment ends at a line with a new hash or an error. Trailing lines belong to the last segment."""
    segments: list[list[str]] = []
    lines: list[str] = []
    seen_hashes: set[str] = set()
    previous_hashes: set[str] = set()
    for line in text.split("\n"):
        lines.append(line)
        hashes = set(find_text_hashes(line)) - seen_hashes if last_line is None else set()
        if not hashes and segments and last_line is None and any(item in line for item in previous_hashes):
            segments[-1] += lines  # A later status of the same transaction.
            lines = []
        elif hashes or re.search(last_line or _ERROR_TERMINATOR, line):
            seen_hashes |= hashes
            previous_hashes = hashes
            segments.append(lines)
            lines = []
    if segments:
        segments[-1] += lines
    return ["\n".join(segment) for segment in segments]
