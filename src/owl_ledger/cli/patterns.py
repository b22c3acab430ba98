"""`owl patterns`: manage patterns and rule files, and explain the detection of a call."""

import os
import re
import sys

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line, print_table
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError, LedgerError, UsageError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, decode_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.payment import Pattern
lazy from owl_ledger.detect.engine import analyze_call, explain_call
lazy from owl_ledger.detect.parsing.identifiers import split_identifier, split_tool_name
lazy from owl_ledger.detect.rules.compiler import compile_rule_file, encode_rule_file
lazy from owl_ledger.detect.rules.draft import draft_rule_file
lazy from owl_ledger.detect.rules.examples import check_rule_file, format_findings, list_matching_rules
lazy from owl_ledger.detect.rules.loader import select_user_rule_files
lazy from owl_ledger.detect.rules.schema import RuleFile
lazy from owl_ledger.detect.shell import get_command_line
lazy from owl_ledger.ledger.community_api import get_submission_url
lazy from owl_ledger.ledger.community_feed import read_fetch_status, refresh_feed
lazy from owl_ledger.ledger.patterns import (
    ID_LOOKUP_HINT,
    add_pattern,
    adopt_pattern,
    encode_pattern,
    find_matching_calls,
    list_patterns,
    load_logged_call,
    remove_pattern,
    set_community_feed,
    submit_pattern,
)
lazy from owl_ledger.ledger.queries import iterate_activity
lazy from owl_ledger.ledger.rule_files import RULES_DIRECTORY, list_rule_paths, load_user_rules, read_rule_file
lazy from owl_ledger.ledger.settings_editor import get_masked_settings
lazy from owl_ledger.ledger.tool_calls import get_changed_patterns
lazy from owl_ledger.model.query import ActivityQuery
lazy from owl_ledger.model.redact import redact_json, redact_text, sanitize_url
lazy from owl_ledger.store.files import write_atomically

_MAX_LISTED_TOOLS = 5
_MAX_LISTED_CALLS = 20
_MAX_SCANNED_CALLS = 5000
_ID_PATTERN = r"[0-9]+|txn_[0-9]+_\w+|call_[0-9a-f]{12}"
_HOOK_FIELDS = {"tool_name": "tool", "tool_input": "args", "tool_response": "result"}
pattern_argument = click.argument("text", metavar="PATTERN")


@click.group("patterns")
def patterns() -> None:
    """Name tools that pay, write rule files, and test the detection of a call."""


@patterns.command("add")
@pattern_argument
@click.option("--description", default="", help="What the tool is.")
@click.option("--category", help="The category of its payments.")
@click.option("--amount", metavar="PATH", help="Where the amount is, in major units: args.total, result.charge.amount.")
@click.option("--currency", metavar="CODE|PATH", help="The currency, or where it is.")
@click.option("--payee", metavar="PATH", help="Where the payee is.")
@click.pass_obj
def run_add(
    context: LedgerContext,
    text: str,
    description: str,
    category: str | None,
    amount: str | None,
    currency: str | None,
    payee: str | None,
) -> None:
    """Treat the tools whose name matches as paying.

    PATTERN is an RE2 expression. It matches any part of a tool's name, in any case.

    \b
      owl patterns add 'acme_order$' --amount args.total --currency USD
    """
    add_pattern(context, Pattern(text, description, category, amount, payee, currency))
    print_line(f"Added {text}. {_format_past_matches(context, text)}")


def _format_past_matches(context: LedgerContext, text: str) -> str:
    by_tool = find_matching_calls(context, text, 1).by_tool
    tools = [f"{tool} ({calls})" for tool, calls in by_tool.items()]
    more = f" and {len(tools) - _MAX_LISTED_TOOLS} more" if len(tools) > _MAX_LISTED_TOOLS else ""
    return (
        f"Logged calls that match: {', '.join(tools[:_MAX_LISTED_TOOLS])}{more}."
        if tools
        else "No logged call matches."
    )


@patterns.command("list")
@add_json_option
@click.pass_obj
def run_list(context: LedgerContext, as_json: bool) -> None:
    """Show your patterns, then the community's."""
    listed = list_patterns(context)
    if as_json:
        print_json([encode_pattern(pattern) for pattern in listed])
        return
    if listed:
        print_table(("PATTERN", "FROM", "AMOUNT", "CURRENCY", "PAYEE", "DESCRIPTION"), map(_build_table_row, listed))
    else:
        print_line("There are no patterns. Add one with `owl patterns add PATTERN`.")
    rules = load_user_rules(context.home)
    if rules.patterns:
        print_line(f"Rule files: {', '.join(pattern.tool_name_pattern for pattern in rules.patterns)}")
    for error in rules.errors:
        print_line(error)
    if (fetch := read_fetch_status(context.home)) and fetch.error:
        print_line(f"The community list could not be refreshed at {fetch.at}: {fetch.error}")


def _build_table_row(pattern: Pattern) -> tuple[str | None, ...]:
    paths = (pattern.amount_path, pattern.currency, pattern.payee_path)
    return pattern.tool_name_pattern, "community" if pattern.community else "you", *paths, pattern.description


@patterns.command("remove")
@pattern_argument
@click.pass_obj
def run_remove(context: LedgerContext, text: str) -> None:
    """Remove one of your patterns. The payments that it found stay."""
    remove_pattern(context, text)
    print_line(f"Removed {text}.")


@patterns.command("adopt")
@pattern_argument
@click.pass_obj
def run_adopt(context: LedgerContext, text: str) -> None:
    """Make a community pattern yours, so that its matches are guarded."""
    adopt_pattern(context, text)
    print_line(f"Adopted {text}: its calls are now guarded, and use budgets. {_format_past_matches(context, text)}")


@patterns.command("submit")
@pattern_argument
@click.option("--yes", is_flag=True, help="Send it without asking.")
@click.pass_obj
def run_submit(context: LedgerContext, text: str, yes: bool) -> None:
    """Offer one of your patterns to the community list.

    This sends the pattern, its description and category, and the hash of a random id for this install.
    """
    address = sanitize_url(get_submission_url())
    if not yes:
        click.confirm(f"Send {text!r}, with its description and category, to {address}?", abort=True)
    submit_pattern(context, text)
    print_line(f"Sent {text} to {address}.")


@patterns.command("community")
@click.argument("switch", type=click.Choice(("on", "off", "refresh")))
@click.pass_obj
def run_community(context: LedgerContext, switch: str) -> None:
    """Fetch the community's patterns daily, stop, or fetch them now.

    A match is logged for your review. It blocks nothing and uses no budget until you adopt the pattern.
    """
    if switch != "refresh":
        set_community_feed(context, switch == "on")
        print_line(f"Community patterns are {switch}.")
    elif not get_masked_settings(context)["community_patterns"]:
        raise LedgerError("Community patterns are off. Turn them on with `owl patterns community on`.")
    if switch != "off":
        try:
            print_line(f"Patterns in the list: {refresh_feed(context)}. `owl patterns list` shows them.")
        except LedgerError as error:
            raise LedgerError(f"{error} The last good list stays, and this is tried again in an hour.") from None


@patterns.command("test")
@click.argument("subject", metavar="TOOL|ID|CALL")
@click.argument("arguments", required=False)
@click.option("--result", help="What the tool returned, as text or JSON.")
@add_json_option
@click.pass_obj
def run_test(context: LedgerContext, subject: str, arguments: str | None, result: str | None, as_json: bool) -> None:
    """Say which rule fires for a call and why, or why none does. Nothing is recorded.

    Give a tool and its arguments, a shell command, the id of a logged call or of a payment, or the call as JSON
    (- reads it).

    \b
      owl patterns test acme_order '{"total": "12.50"}'
      owl patterns test 'stripe charges create --amount 500'
      owl patterns test '{"tool": "acme_order", "args": {}, "result": "ok"}'
      owl patterns test 1042
    """
    call, call_result = _resolve_call(context, subject, arguments)
    _, known = get_changed_patterns(context, -1) or (0, ())
    lines = explain_call(call, call_result if result is None else Result(result), known).split("\n")
    if as_json:
        intent = analyze_call(call, known).intent
        is_guarded = intent is not None and intent.intent_type != "watch"
        print_json({"tool": call.tool, "rule": intent and intent.rule, "guarded": is_guarded, "why": lines})
        return
    for line in lines:
        print_line(line)


@patterns.command("draft")
@click.argument("subject", metavar="TOOL|ID|CALL")
@click.argument("arguments", required=False)
@click.option("--result", help="What the tool returned, as text or JSON.")
@click.option("--save", is_flag=True, help="Write it to the home's rules directory, where it applies at once.")
@click.pass_obj
def run_draft(context: LedgerContext, subject: str, arguments: str | None, result: str | None, save: bool) -> None:
    """Draft a rule file from a call, and list the logged calls that it would have matched.

    The call is given as for `owl patterns test`. Check the draft's amount, unit and currency.

    \b
      owl patterns draft 1042 --save
    """
    call, logged_result = _resolve_call(context, subject, arguments)
    call = call._replace(args=redact_json(call.args))
    provider, text = draft_rule_file(call, logged_result if result is None else Result(redact_text(result)))
    if save:
        _require_local_rules(context)
        path = os.path.join(context.home.create_directory(RULES_DIRECTORY), f"{provider}.toml")
        _, known = get_changed_patterns(context, -1) or (0, ())
        is_matched = any(rule.startswith(provider) for rule in list_matching_rules(call, known))
        if os.path.lexists(path) and not is_matched:  # Another tool of the same provider gets a file of its own.
            path = f"{path.removesuffix('.toml')}-{'-'.join(split_identifier(split_tool_name(call.tool)[1]))}.toml"
        if os.path.lexists(path):
            raise LedgerError(f"{path} exists. Omit --save, and copy the draft's rule into it.")
        write_atomically(path, text.encode())
        click.echo(f"Wrote {path}.", err=True)
    for line in text.splitlines():
        print_line(line)
    for line in _format_logged_matches(context, compile_rule_file(provider, "draft", text.encode())):
        print_line(f"# {line}")


@patterns.command("check")
@click.argument("paths", metavar="[FILE]...", nargs=-1, type=click.Path(dir_okay=False))
@click.pass_obj
def run_check(context: LedgerContext, paths: tuple[str, ...]) -> None:
    """Validate rule files, run their examples, and list the logged calls that they match.

    With no FILE, this checks every file in the home's rules directory.
    """
    if not paths:
        _require_local_rules(context)
    installed = load_user_rules(context.home).patterns if paths else ()
    rule_files, problems = [], []
    for path in paths or list_rule_paths(context.home):
        try:
            rule_files.append((path, read_rule_file(path)))
        except InvalidInputError as error:
            problems.append(str(error))
    if not rule_files and not problems:
        print_line(f"There are no rule files in {context.home.get_path(RULES_DIRECTORY)}.")
    for path, rule_file in rule_files:
        others = [*installed, *(_build_rule_pattern(other) for _, other in rule_files)]
        failures = check_rule_file(rule_file, [_build_rule_pattern(rule_file), *others])
        problems += [f"{path}: {failure}" for failure in failures]
        print_line(f"{path}: {len(rule_file.examples)} examples, {len(failures)} problems.")
        for line in _format_logged_matches(context, rule_file):
            print_line(line)
    for problem in problems:
        print_line(problem)
    if problems:
        raise LedgerError("The check failed.")


def _require_local_rules(context: LedgerContext) -> None:
    if context.home.location.server_url:
        raise LedgerError("This home reports to a server. Put rule files in the rules directory of the server's home.")


def _build_rule_pattern(rule_file: RuleFile) -> Pattern:
    return Pattern(rule_file.provider, provider_rules=encode_rule_file(rule_file))


def _format_logged_matches(context: LedgerContext, rule_file: RuleFile) -> list[str]:
    known, lines = [_build_rule_pattern(rule_file)], []
    for row in iterate_activity(context, ActivityQuery(), limit=_MAX_SCANNED_CALLS):
        call, result = _parse_activity_row(row)
        if select_user_rule_files(call.tool, get_command_line(call), call.args, known):
            rule_id = next(iter(list_matching_rules(call, known)), "")
            if rule_id.startswith(f"{rule_file.provider}."):
                findings = format_findings(call, result, known) if result else ["not run"]
                lines.append(f"  {row['id']} {call.tool}, {rule_id}: {'; '.join(findings) or 'no payment'}")
    return [f"Logged calls that match, of the last {_MAX_SCANNED_CALLS}: {len(lines)}", *lines[:_MAX_LISTED_CALLS]]


def _parse_activity_row(row: JsonObject) -> tuple[Call, Result | None]:
    has_run = row.get("delivery") not in ("denied", "not_run")
    result = Result(row["result"], row["status"] == "error") if has_run else None
    return Call(row["tool"], _parse_stored_arguments(row["args"])), result


def _resolve_call(context: LedgerContext, subject: str, arguments: str | None) -> tuple[Call, Result | None]:
    if arguments is not None:
        is_json = arguments.lstrip().startswith("{")
        return Call(subject, normalize_json(decode_json(arguments)) if is_json else {"command": arguments}), None
    if subject == "-" or subject.lstrip().startswith("{"):
        return _parse_event(sys.stdin.buffer.read() if subject == "-" else subject)
    if re.fullmatch(_ID_PATTERN, subject):
        return _parse_activity_row(load_logged_call(context, subject))
    if len(subject.split()) > 1:
        return Call("Bash", {"command": subject}), None
    click.echo(f"Read as a tool's name, with no arguments. {ID_LOOKUP_HINT}", err=True)
    return Call(subject, {}), None


def _parse_event(text: bytes | str) -> tuple[Call, Result | None]:
    """Parse a stream event or a host's hook payload."""
    payload = normalize_json(decode_json(text))
    event = (
        {_HOOK_FIELDS.get(name, name): value for name, value in payload.items()} if isinstance(payload, dict) else {}
    )
    if not isinstance(event.get("tool"), str):
        raise UsageError('The call must be a JSON object with "tool", and perhaps "args" and "result".')
    call_result = Result(event["result"], event.get("is_error") is True) if "result" in event else None
    return Call(event["tool"], event.get("args", {})), call_result


def _parse_stored_arguments(args: Json) -> Json:
    """OWL's rows store arguments as text, which may be truncated."""
    try:
        return normalize_json(decode_call_json(args)) if isinstance(args, str) else args
    except InvalidInputError:
        return args
