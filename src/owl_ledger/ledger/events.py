"""A call as it reaches the ledger: analyzed, redacted and truncated. Nothing else is stored, spooled or sent.

Field order is the format of the wire and of spool files: only append.
"""

from hashlib import sha256
from typing import Final, NamedTuple

from owl_ledger.detect.engine import analyze_result
from owl_ledger.detect.prefilter import is_ledger_denial
from owl_ledger.detect.shell import get_command_line
from owl_ledger.detect.skills import find_loaded_skill
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.payment import CallAnalysis, DuplicateKeys, Intent, Pattern, ResultAnalysis
from owl_ledger.model.redact import redact_text_prefix
from owl_ledger.model.redact.tool_call import redact_call_arguments, redact_call_result

MAX_RESULT_CHARACTERS: Final = 2000
DEFAULT_SESSION: Final = "default"
_MAX_TAGS: Final = 20
_MAX_TAG_KEY_CHARACTERS: Final = 64
_MAX_TAG_CHARACTERS: Final = 200
_NO_PAYMENTS: Final = ResultAnalysis()

_last_redaction: tuple[CallAnalysis, Call, Call] | None = None


class AdmissionRequest(NamedTuple):
    """A call that is about to run."""

    call: Call
    fingerprint: str
    intent: Intent | None = None
    restricted_action: str | None = None  # An action of the call that only the owner may take.
    keys: DuplicateKeys = DuplicateKeys()


class CallReport(NamedTuple):
    """A call that has ended, continues in the background, or never started."""

    call: Call
    fingerprint: str
    intent: Intent | None
    result: Result  # Its value is a string.
    analysis: ResultAnalysis
    loaded_skill: str | None = None
    timestamp: str = ""  # Empty for the current time.
    delivery_id: str = ""  # Distinguishes a resent report from an identical one, if the call has no id.
    keys: DuplicateKeys = DuplicateKeys()


def normalize_call(call: Call) -> Call:
    tags = None if call.tags is None else _normalize_tags(call.tags)
    return call._replace(args=normalize_json(call.args), session=call.session or DEFAULT_SESSION, tags=tags)


def _normalize_tags(tags: object) -> dict[str, str] | None:
    """Truncate and redact tags. An invalid label never fails a call."""
    items = list(tags.items())[:_MAX_TAGS] if isinstance(tags, dict) else []
    texts = {str(key)[:_MAX_TAG_KEY_CHARACTERS]: str(value) for key, value in items if key and value not in (None, "")}
    return {key: redact_text_prefix(value, _MAX_TAG_CHARACTERS) for key, value in texts.items()} or None


def _redact_call(call: Call, analysis: CallAnalysis) -> Call:
    global _last_redaction
    last = _last_redaction
    if last is None or last[0] is not analysis or last[1] is not call:  # `after` usually follows its `before`.
        redacted_call = call._replace(args=redact_call_arguments(analysis), pays=None, tool_info=None)
        last = _last_redaction = analysis, call, redacted_call
    return last[2]


def build_admission_request(call: Call, analysis: CallAnalysis, restricted_action: str | None) -> AdmissionRequest:
    redacted_call = _redact_call(call, analysis)
    return AdmissionRequest(redacted_call, analysis.fingerprint, analysis.intent, restricted_action, analysis.keys)


def build_call_report(
    call: Call, result: Result, analysis: CallAnalysis, patterns: tuple[Pattern, ...] = ()
) -> CallReport:
    """Analyze the complete `result` of a normalized `call`, and keep a redacted prefix of it."""
    value, is_error, duration_ms, ran, running = result
    value = normalize_json(value)
    result_analysis = _NO_PAYMENTS
    if is_error and isinstance(value, str) and is_ledger_denial(value):
        ran = False  # Some hosts report a denial as the call's result.
    if ran:
        result_analysis = analyze_result(call, Result(value, is_error, duration_ms, ran, running), analysis, patterns)
    command, payments = get_command_line(call) or call.tool, result_analysis.payments + result_analysis.lookups
    text = redact_call_result(value, MAX_RESULT_CHARACTERS, command, call.args, analysis, payments)
    return CallReport(
        _redact_call(call, analysis),
        analysis.fingerprint,
        analysis.intent,
        Result(text, is_error, duration_ms, ran, running),
        result_analysis,
        find_loaded_skill(call) if ran and not is_error else None,
        keys=analysis.keys,
    )


def compute_call_key(token: str, call: Call, fingerprint: str, delivery_id: str = "") -> str:
    """Return the stored key of one call. A host's call id is unique only within its session."""
    return sha256(ascii((token, call.session, call.call_id or delivery_id, fingerprint)).encode()).hexdigest()[:32]


def compute_arguments_key(args: Json) -> str:
    """Hash the arguments that both a host's hook and the MCP proxy see. Only the proxy sees `_meta`."""
    if isinstance(args, dict):
        args = sorted([item for item in args.items() if item[0] != "_meta"])
    return sha256(encode_json(args).encode()).hexdigest()[:32]


def is_same_tool(host_name: str, proxy_name: str) -> bool:
    """Hosts prefix a tool's name with its server's, and replace the characters that a model's API rejects."""
    names = (host_name, proxy_name.rpartition("__")[2])
    host_name, proxy_name = (name.replace("-", "_").replace(".", "_") for name in names)
    return host_name == proxy_name or host_name.endswith(f"_{proxy_name}")
