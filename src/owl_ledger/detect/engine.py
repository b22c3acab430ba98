"""Entry points of detection. An ordinary call ends at the prefilter, and only other calls load the pipeline."""

from collections.abc import Sequence

from owl_ledger.detect import fingerprint
from owl_ledger.detect.parsing.envelope import Envelope, is_error_result
from owl_ledger.detect.prefilter import (
    can_call_pay,
    can_result_show_payment,
    classify_tool,
    is_ledger_denial,
    is_ledger_tool,
)
from owl_ledger.detect.rules.loader import select_user_rule_files
from owl_ledger.detect.shell import get_command_line
from owl_ledger.detect.shell.command import is_read_only
from owl_ledger.log import get_logger
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import Json
from owl_ledger.model.payment import CallAnalysis, DuplicateKeys, Intent, Pattern, Payment, ResultAnalysis
from owl_ledger.model.redact import redact_json
lazy from owl_ledger.detect.duplicate_keys import build_script_keys, build_tool_keys
lazy from owl_ledger.detect.explanation import format_explanation
lazy from owl_ledger.detect.outcome.classifier import apply_outcome, classify_outcome
lazy from owl_ledger.detect.parsing.output import Output
lazy from owl_ledger.detect.patterns import find_pattern
lazy from owl_ledger.detect.pipeline import analyze_declared_call, run_call_detectors, run_result_detectors
lazy from owl_ledger.detect.shell.lexer import split_command_line


def analyze_call(call: Call, patterns: Sequence[Pattern] = (), declared: Intent | None = None) -> CallAnalysis:
    args, line = redact_json(call.args), get_command_line(call)
    if declared and line is None and (analysis := analyze_declared_call(call, args, declared)):
        return analysis
    pattern, intent = _find_call_pattern(call, patterns), None
    rule_files = _select_rule_files(call, line, patterns)
    if pattern or rule_files or call.pays or can_call_pay(call, line):
        try:
            return run_call_detectors(call, args, pattern, rule_files)
        except Exception:  # Fail closed: the call is guarded with an unknown amount.
            get_logger(__name__).exception("Detection failed for a call, so it is guarded with an unknown amount.")
            intent = Intent("unreadable", _build_unknown_payments(call))
    digest = fingerprint.fingerprint_call(call.tool, args, is_shell=line is not None)
    return CallAnalysis(args, digest, intent, _build_ordinary_keys(call, args, line))


def _build_ordinary_keys(call: Call, redacted_args: Json, line: str | None) -> DuplicateKeys:
    if line is None:
        return DuplicateKeys() if classify_tool(call.tool) == "content" else build_tool_keys(call.tool, redacted_args)
    if is_read_only(line):
        return DuplicateKeys()
    return build_script_keys(split_command_line(get_command_line(Call(call.tool, redacted_args)) or ""))


def analyze_result(
    call: Call, result: Result, analysis: CallAnalysis, patterns: Sequence[Pattern] = ()
) -> ResultAnalysis:
    envelope, line = Envelope(result), get_command_line(call)
    failed = is_error_result(envelope, is_content=line is not None or classify_tool(call.tool) == "content")
    rule_files = _select_rule_files(call, line, patterns)
    if (
        analysis.intent is None
        and not rule_files
        and not can_result_show_payment(call, line, envelope, may_pay=analysis.actions is not None)
    ):
        return ResultAnalysis(failed=failed)
    if not result.ran or is_ledger_denial(envelope.text):
        return ResultAnalysis(failed=True)
    expected = analysis.intent.expected if analysis.intent else ()
    try:
        payments, lookups = run_result_detectors(
            call, envelope, analysis, _find_call_pattern(call, patterns), rule_files
        )
    except Exception:  # Fail closed: every expected payment has the status "unknown".
        get_logger(__name__).exception("Detection failed for a result, so its payment has an unknown outcome.")
        payments, lookups = expected or _build_unknown_payments(call), ()
    if result.running:
        confirmed = tuple(
            payment
            for payment in payments
            if payment.status in ("confirmed", "unverified") and (payment.tx_hash or payment.confirmation_id)
        )
        counts = [leg.repeat_count for leg in expected]
        is_complete = None not in counts and len(confirmed) >= sum(filter(None, counts))
        return ResultAnalysis(confirmed if is_complete else ())
    return ResultAnalysis(payments, lookups, failed or any(payment.status == "failed" for payment in payments))


def analyze_repeated_script(expected: Sequence[Payment], result: Result) -> tuple[Payment, ...]:
    """Return the outcome of a script that has paid before and whose output shows no payment this time."""
    envelope = Envelope(result)
    outcome = classify_outcome(Output.from_envelope(envelope), is_script=True)
    if outcome == "nothing" or not result.ran or is_ledger_denial(envelope.text):
        return ()
    prior = expected[0] if expected else Payment()
    payment = Payment(kind=prior.kind, currency=prior.currency, service=prior.service, test=prior.test)
    if outcome in ("paid", "pending"):
        outcome = "silent"  # The success may belong to another step.
    elif outcome == "lost" or (outcome == "rejected" and prior.repeat_count != 1):
        outcome = "unknown"
    return (apply_outcome(payment._replace(repeat_count=prior.repeat_count), outcome),)


def explain_call(call: Call, result: Result | None = None, patterns: Sequence[Pattern] = ()) -> str:
    """Describe which rule matched and why, or why none did."""
    analysis = analyze_call(call, patterns)
    result_analysis = analyze_result(call, result, analysis, patterns) if result is not None else None
    rule_files = _select_rule_files(call, get_command_line(call), patterns)
    return format_explanation(call, _find_call_pattern(call, patterns), rule_files, analysis, result_analysis)


def _build_unknown_payments(call: Call) -> tuple[Payment, ...]:
    return (Payment(service=call.tool[:100], is_amount_ambiguous=True),)


def _find_call_pattern(call: Call, patterns: Sequence[Pattern]) -> Pattern | None:
    if not patterns or is_ledger_tool(call.tool):
        return None
    return find_pattern(call.tool, patterns)


def _select_rule_files(call: Call, line: str | None, patterns: Sequence[Pattern]) -> tuple[str, ...]:
    if not patterns or is_ledger_tool(call.tool):
        return ()
    return select_user_rule_files(call.tool, line, call.args, patterns)
