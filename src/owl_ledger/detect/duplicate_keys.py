"""Keys that every rewrite of a call shares. They are coarser than the fingerprint, so a match asks the owner.

Every ordinary call computes them, so this module loads no parser. All inputs are redacted.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Final

from owl_ledger.detect.fingerprint import canonicalize_json, fingerprint_call, hash_json
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, to_snake_case
from owl_ledger.detect.shell.command import Command
from owl_ledger.detect.shell.invocation import INTERPRETERS, resolve_invocation, split_flags
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.payment import DuplicateKeys
lazy from owl_ledger.detect.business_reference import parse_memo_reference
lazy from owl_ledger.detect.parsing.http_requests import HTTP_CLIENTS

# Options that change how a call connects, waits or prints, and not what it pays.
_TRANSPORT_KEYS: Final = make_word_set(
    """meta rpc rpc_url rpc_endpoint rpc_host rpcserver node node_url api_url api_base base_url server proxy facilitator
    facilitator_url config config_file env_file profile output o out format log log_file log_level retry retries
    attempt attempts is_retry retry_count max_attempts retry_delay timeout_sec max_time wait confirmations commitment
    gas gas_prices fee fees priority speed urgent yes y force json quiet q verbose v vv vvv debug pretty silent async
    color headers header h user_agent recv_window"""
)
_CLIENT_ID_KEYS: Final = make_word_set(
    """client_order_id new_client_order_id client_oid cl_ord_id cloid order_link_id userref client_id client_token
    client_reference client_reference_id client_request_id attempt_id dedupe_key uuid request_uuid
    request_key client_ref client_uuid client_nonce dedup_key dedupe_id deduplication_id retry_id"""
)
# With an amount, a size or a URL, these do not identify the payment.
_REQUEST_ID_KEYS: Final = make_word_set("request_id x_request_id timestamp deadline expires_at ref_id external_id")
_NOTE_KEYS: Final = make_word_set("note notes memo comment reason remark remarks justification explanation")
_TRANSFER_NOTE_KEYS: Final = _NOTE_KEYS | make_word_set("description message subject label purpose context metadata")
_INCIDENTAL_KEYS: Final = (_TRANSPORT_KEYS | _CLIENT_ID_KEYS | _NOTE_KEYS) - {"q", "json", "output", "format"}
_ORDER_TERMS: Final = ("side", "symbol", "quantity", "qty", "size", "amount", "notional", "price", "account")
_PAYMENT_VARIABLES: Final = ("amount", "recipient", "payee", "invoice", "order", "vendor")
_MAX_COMMANDS: Final = 100
_MAX_DEPTH: Final = 20


def build_tool_keys(tool: str, args: Json) -> DuplicateKeys:
    """Return the keys of a tool call without an intent. Without incidental arguments, its fingerprint suffices."""
    if not isinstance(args, dict) or _INCIDENTAL_KEYS.isdisjoint(map(to_snake_case, args)):
        return DuplicateKeys((), (), (tool,))
    essential = {key: value for key, value in args.items() if to_snake_case(key) not in _INCIDENTAL_KEYS}
    return DuplicateKeys((), (fingerprint_call(tool, essential, is_shell=False),) if essential else (), (tool,))


def build_script_keys(commands: Sequence[Command]) -> DuplicateKeys:
    """Return the keys of the scripts in `commands`, any of which may turn out to pay."""
    counts: Counter[str] = Counter()
    programs, is_unbounded = [], False
    for command in commands:
        words = resolve_invocation(command) if command.program not in HTTP_CLIENTS else ()
        loads_environment = command.program in ("source", ".") and contains_any(
            "".join(words[:1]), ("env", "activate", "rc")
        )
        if words and not loads_environment and len(counts) < _MAX_COMMANDS:
            counts[hash_command(command)] += command.repeat_count or 1
            is_unbounded |= command.repeat_count is None
            programs += [] if words[0] in INTERPRETERS else [words[0].rpartition("/")[2]]
    repeat_count = None if is_unbounded else max(counts.values(), default=1)
    return DuplicateKeys((), tuple(counts), tuple(dict.fromkeys(programs)), repeat_count)


def hash_command(command: Command, terms: str = "", *, is_transfer: bool = False, is_paying: bool = False) -> str:
    """Hash a script and its arguments, without its directory, interpreter, wrappers and transport flags.

    With `is_paying`, switches and an endpoint beside an operand are ignored too, since they cannot name a payment.
    """
    script, *arguments = resolve_invocation(command) or command.words
    flags, operands = split_flags(arguments, ("retry",))
    fields: JsonObject = {
        name: value
        for name, value in command.env.items()
        if name == "TO" or contains_any(name.lower(), _PAYMENT_VARIABLES)
    }
    ignored_names = ("endpoint", "host") if operands else ()
    for name, value in sorted(
        flag for flag in flags if not is_paying or (flag[1] != "true" and flag[0] not in ignored_names)
    ):
        fields[name] = f"{fields.get(name, '')}{_strip_directory(value)}"
    inputs = [target for operator, target in command.redirects if operator == "<" and target != "/dev/null"]
    fields["operands"] = list(map(_strip_directory, (*operands, *inputs)))
    if script in INTERPRETERS:
        fields["code"] = "".join((*command.words[2:], command.stdin or ""))
    elif command.stdin and "xargs" not in command.wrappers and "{" in command.stdin:
        fields["stdin"] = command.stdin.strip()
    name = script.rpartition("/")[2]
    stem, _, suffix = name.rpartition(".")
    is_module = ("-m", script) in pairwise(command.words)  # `-m jobs.pay` runs `jobs/pay.py`.
    return hash_arguments(suffix if is_module else stem or name, fields, terms, is_transfer=is_transfer)


def hash_arguments(name: str, args: Json, terms: str = "", *, is_transfer: bool = False) -> str:
    """Hash a tool name and its arguments, ignoring case, spacing, notes, client ids and transport options."""
    canonical = canonicalize_json(args)
    if isinstance(canonical, dict) and not contains_any(name.lower(), ("request", "approv", "confirm", "accept")):
        canonical = {key: value for key, value in canonical.items() if to_snake_case(key) != "request_id"} or canonical
    normalized = _normalize_value(canonical, _TRANSFER_NOTE_KEYS if is_transfer else _NOTE_KEYS, 0)
    return hash_json([to_snake_case(name), normalized or _normalize_value(canonical, frozenset(), 0), terms])[:32]


def _strip_directory(word: str) -> str:
    return word.rpartition("/")[2] if word.startswith(("/", "./", "../", "~/")) else word


def _normalize_value(value: Json, note_keys: frozenset[str], depth: int) -> Json:
    if isinstance(value, str):
        return _normalize_text(value)
    if depth > _MAX_DEPTH or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_normalize_value(item, note_keys, depth + 1) for item in value]
    fields = {to_snake_case(key): item for key, item in value.items() if item and item not in ("false", "GET")}
    if "side" in fields and "symbol" in fields:  # An exchange order.
        fields = {key: item for key, item in fields.items() if contains_any(key, _ORDER_TERMS)}
    has_terms = contains_any(" ".join(fields), ("amount", "quantity", "qty", "size", "notional", "url"))
    normalized = {}
    for key, item in fields.items():
        is_transport = key in _TRANSPORT_KEYS or key.startswith(("no_", "skip_", "max_fee"))
        if key in note_keys:
            if isinstance(item, str) and (reference := parse_memo_reference(item)):
                normalized["memo_reference"] = reference.lower()
        elif not (
            (is_transport and depth == 0 and not (key == "json" and item != "true"))
            or key in _CLIENT_ID_KEYS
            or (has_terms and key in _REQUEST_ID_KEYS)
        ):
            is_body = key in ("body", "data", "json") and note_keys is _NOTE_KEYS  # A seller's input is content.
            normalized[key] = _normalize_value(item, frozenset() if is_body else note_keys, depth + 1)
    return normalized


def _normalize_text(text: str) -> str:
    if len(text) > 2000:
        return text
    text = "".join(text.lower().split()).removeprefix("$")
    if text.startswith(("http://", "https://")):
        address, _, query = text.partition("://")[2].partition("#")[0].partition("?")
        return f"{address.replace(':443/', '/', 1).rstrip('/')}?{'&'.join(sorted(query.split('&')))}"
    return text.rstrip("0").rstrip(".") if "." in text and text.replace(".", "", 1).isdigit() else text
