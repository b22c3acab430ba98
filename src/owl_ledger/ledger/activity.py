"""Write the activity log: one entry for each tool call, and one for each turn."""

from hashlib import sha256
from typing import Final, Unpack

from owl_ledger.ledger.events import compute_arguments_key
from owl_ledger.model.call import Call
from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.store.rows import build_turn_key
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction
lazy from owl_ledger.model.entries import ActivityDetails, ActivityEntry, Delivery, TurnEntry

MAX_ARGUMENT_BYTES: Final = 64 * 1024
MAX_REQUEST_LENGTH: Final = 1000
_TRUNCATION_LENGTHS: Final = (MAX_ARGUMENT_BYTES, 2000, 200)


def log_call(
    transaction: Transaction,
    call: Call,
    delivery: Delivery,
    result_text: str,
    is_error: bool,
    timestamp: str = "",
    **details: Unpack[ActivityDetails],
) -> None:
    arguments = call.args if isinstance(call.args, dict) else {}
    entry: ActivityEntry = {
        "entry": "activity",
        "timestamp": timestamp or transaction.timestamp,
        "tool": call.tool,
        "args": call.args,
        "result": result_text,
        "wallet": _format_label(arguments.get("wallet") or arguments.get("from_wallet")),
        "chain": _format_label(arguments.get("chain") or arguments.get("from_chain")),
        "status": "error" if is_error else "ok",
        "agent": call.agent,
        "session": call.session,
        "delivery": delivery,
    }
    entry.update(details)  # type: ignore[typeddict-item]
    if call.call_id:
        entry["call_id"] = call.call_id
    if call.is_proxied:
        entry["inner_key"] = compute_arguments_key(call.args)
    body = encode_json(entry)
    if len(body) > MAX_ARGUMENT_BYTES // 4:  # A character takes up to four bytes.
        entry["args"] = truncate_arguments(call.args)
        body = encode_json(entry)
    transaction.append(entry, body)


def _format_label(value: Json) -> str:
    return str(value)[:200] if isinstance(value, str | int) else ""


def truncate_arguments(args: Json) -> Json:
    """Fit `args` into MAX_ARGUMENT_BYTES by truncating its long strings or, failing that, its JSON text."""
    for max_length in _TRUNCATION_LENGTHS:
        truncated = _truncate_strings(args, max_length)
        if len(encode_json(truncated).encode()) <= MAX_ARGUMENT_BYTES:
            return truncated
    return {"cut": _truncate_with_digest(encode_json(args), MAX_ARGUMENT_BYTES // 8)}


def _truncate_strings(value: Json, length: int) -> Json:
    if isinstance(value, dict):
        return {name: _truncate_strings(item, length) for name, item in value.items()}
    if isinstance(value, list):
        return [_truncate_strings(item, length) for item in value]
    return _truncate_with_digest(value, length) if isinstance(value, str) and len(value) > 2 * length else value


def _truncate_with_digest(text: str, length: int) -> str:
    digest = sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{text[:length]}… [cut: {len(text)} characters, sha256:{digest}]"


def load_current_turn(transaction: Transaction, session: str) -> TurnEntry:
    key = build_turn_key(transaction.token_name, session)
    empty_turn: TurnEntry = {"entry": "turn", "timestamp": "", "session": session, "request": None, "skill": None}
    return load_state(transaction.db, key).get(key) or empty_turn


def log_turn(transaction: Transaction, session: str, request: str | None, skill: str | None = None) -> None:
    """Record the user's `request`, and the `skill` that was last loaded for it."""
    transaction.append(
        {"entry": "turn", "timestamp": transaction.timestamp, "session": session, "request": request, "skill": skill}
    )
