"""The checks of `owl doctor`. Every warning and failure has a fix."""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from owl_ledger.alerts.destinations import list_destinations
from owl_ledger.hosts.setup.installer import PROGRAM, Diagnostic, HostInstaller, find_owl_program
from owl_ledger.hosts.setup.spend_ledger import check_log_variable
from owl_ledger.hosts.state_files import StateFiles
from owl_ledger.ledger import queries
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.policy import get_budget_status, get_policy
from owl_ledger.ledger.queries import get_integrity_error
from owl_ledger.ledger.rule_files import load_user_rules
from owl_ledger.ledger.spool_reserve import list_lost_markers
from owl_ledger.ledger.verification import load_last_verification
from owl_ledger.ledger.worker_launcher import find_start_failure
from owl_ledger.log import list_logged_errors
from owl_ledger.model.errors import LedgerError
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import get_section
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.store.home import Home

_MAX_LISTED_TOOLS: Final = 5


def run_checks(context: LedgerContext, hosts: Sequence[HostInstaller]) -> list[Diagnostic]:
    mode_diagnostics = list(_check_file_modes(context.home))  # Before opening the ledger changes any file.
    diagnostics = [diagnostic for host in hosts if host.is_present() for diagnostic in _check_host(host, context.home)]
    try:
        diagnostics = diagnostics or [_diagnose_missing_host(context)]
        diagnostics += _check_ledger(context)
        diagnostics += _check_unknown_payments(context)
        diagnostics += _check_worker(context.home)
        diagnostics += _check_budgets(context)
        diagnostics += () if context.server_url else _check_alerts(context)
    except LedgerError as error:
        text = f"Every payment is being denied. {error}"
        diagnostics.append(Diagnostic("failure", "Ledger", text, "Correct the cause, then run `owl verify`"))
    return [
        *diagnostics,
        *_check_rule_files(context.home),
        *_check_error_log(context.home),
        *mode_diagnostics,
        *_check_path(),
        _check_proxy_extra(),
        *check_log_variable(),
    ]


def _check_host(host: HostInstaller, home: Home) -> list[Diagnostic]:
    try:
        if not host.is_installed():
            return [host.build_failure("It is on this machine, and its calls are not guarded.")]
        problems = host.find_problems()
        if step := host.get_manual_step():
            problems.append(
                host.build_failure("Its hook is installed, but not trusted yet.", step[0].upper() + step[1:])
            )
    except LedgerError as error:
        return [host.build_failure(str(error), f"Correct the file, then run `owl install {host.name}`")]
    if any(problem.level == "failure" for problem in problems):
        return problems
    last_run_time = StateFiles(home, host.name).get_last_hook_run()
    if last_run_time is None:
        fix = f"Restart {host.title} and have it run a tool"
        return [
            Diagnostic("warning", host.title, f"Installed, but its hook has never fired for {home.path}.", fix),
            *problems,
        ]
    return [
        Diagnostic("ok", host.title, f"Installed; its hook last fired at {format_timestamp(last_run_time)[:19]}Z."),
        *problems,
    ]


def _diagnose_missing_host(context: LedgerContext) -> Diagnostic:
    if context.server_url:  # An agent's token can't read the team's activity.
        return Diagnostic("warning", "Hosts", "No agent host was found on this machine.", "owl install HOST")
    if queries.get_activity_stats(context)["total"]:
        return Diagnostic("ok", "Hosts", "No agent host is on this machine; calls reach the ledger in another way.")
    return Diagnostic("failure", "Hosts", "No agent host was found, and the log has no call.", "owl install HOST")


def _check_ledger(context: LedgerContext) -> Iterator[Diagnostic]:
    if integrity_error := get_integrity_error(context):
        yield Diagnostic("failure", "Ledger", f"Every payment is being denied. {integrity_error}", "owl verify")
    elif not context.server_url and (verification := load_last_verification(context.home)) and not verification.valid:
        yield Diagnostic("failure", "Ledger", f"It failed its last verification, at {verification.at}.", "owl verify")
    else:
        yield Diagnostic("ok", "Ledger", "It can be written, and its last checkpoint holds.")


def _check_unknown_payments(context: LedgerContext) -> Iterator[Diagnostic]:
    run_maintenance(context)
    unknown_counts = Counter(
        str(get_section(record, "context").get("tool_name")) if record.get("no_result") else ""
        for record in queries.iterate_payments(context, PaymentQuery(review="unknown"))
    )
    if unknown_counts:
        text = f"Payments with an unknown outcome, whose duplicates are blocked: {unknown_counts.total()}."
        yield Diagnostic("warning", "Payments", text, "owl spend review")
    del unknown_counts[""]
    if unknown_counts:
        tools = ", ".join(f"{tool} ({count})" for tool, count in unknown_counts.most_common(_MAX_LISTED_TOOLS))
        fix = "Run `owl install` again, or put an MCP server behind `owl mcp proxy`, which sees every result"
        yield Diagnostic("warning", "Results", f"No result ever arrived for calls of {tools}.", fix)


def _check_worker(home: Home) -> Iterator[Diagnostic]:
    if error := find_start_failure(home):
        text = f"The background worker cannot start, so no alert is sent. {error}"
        yield Diagnostic("failure", "Worker", text, "Correct the cause, or reinstall owl-ledger")


def _check_rule_files(home: Home) -> Iterator[Diagnostic]:
    for error in load_user_rules(home).errors:
        yield Diagnostic("failure", "Rules", error, "Correct the file, then run `owl patterns check`")


def _check_error_log(home: Home) -> Iterator[Diagnostic]:
    for path in list_lost_markers(home):
        text = "A script paid while the disk was full, and its result was lost."
        yield Diagnostic("failure", "Spool", text, f"Record the payment with `owl spend log`, then delete {path}")
    if lines := list_logged_errors(home.path):
        text = f"Internal errors in the last 7 days: {len(lines)}. The latest: {lines[-1]}"
        fix = f"Report {home.get_path('errors.log')}, which has no call data, and check `owl spend review`"
        yield Diagnostic("warning", "Errors", text, fix)


def _check_budgets(context: LedgerContext) -> Iterator[Diagnostic]:
    policy = get_policy(context)
    if policy.is_observing:
        text = "The guard is only observing: duplicates and payments over a budget run."
        yield Diagnostic("warning", "Guard", text, "owl enforce")
    for status in get_budget_status(context):
        if status.get("has_matched") is False:
            text = f"No call has matched the scope of the budget {status['name']}."
            yield Diagnostic("warning", "Budget scope", text, "Compare its scope with `owl spend list`")
    if policy.frozen:
        yield Diagnostic("warning", "Budget", "Spending is frozen, so every payment is denied.", "owl unfreeze")
    if policy.budgets:
        yield Diagnostic("ok", "Budget", f"{'; '.join(map(str, policy.budgets))}.")
    else:
        text = "There is no budget: duplicates are blocked, but spending has no limit."
        yield Diagnostic("warning", "Budget", text, "owl budget set 20 USD --per day")


def _check_alerts(context: LedgerContext) -> Iterator[Diagnostic]:
    for destination in list_destinations(context):
        if destination["error"] and destination["waiting"]:
            text = f"Messages wait for {destination['address']} ({destination['id']}): {destination['error']}."
            yield Diagnostic("warning", "Alerts", text, f"owl alerts test {destination['id']}")


def _check_file_modes(home: Home) -> Iterator[Diagnostic]:
    paths = (home.path, home.database, f"{home.database}-wal", home.transactions, home.config, home.signing_key)
    exposed_paths = [path for path in paths if os.path.exists(path) and os.stat(path).st_mode & 0o077]
    if exposed_paths:
        text = f"Other users have access to {', '.join(exposed_paths)}."
        yield Diagnostic("failure", "Files", text, f"chmod go-rwx {shlex.join(exposed_paths)}")
    else:
        yield Diagnostic("ok", "Files", f"{home.path} is private.")


def _check_proxy_extra() -> Diagnostic:
    if find_spec("mitmproxy") is None:
        text = 'A script that pays without printing is not seen. `owl run` sees it: pip install ".[proxy]" in a clone.'
    else:
        text = (
            "`owl run` is available. It does not see processes that clear their environment (sudo, docker), python -I, "
            "Node's http2 or an explicit undici dispatcher, gRPC, or runtimes that ignore proxy variables."
        )
    return Diagnostic("ok", "Proxy", text)


def _check_path() -> Iterator[Diagnostic]:
    expected_path, resolved_path = Path(find_owl_program()).resolve().with_name("owl"), shutil.which("owl")
    fix = f"Put {expected_path.parent} first on the PATH, or use {PROGRAM} wherever a message says owl"
    if resolved_path is None:
        yield Diagnostic("warning", "Command", "`owl` is not on the PATH.", fix)
    elif Path(resolved_path).resolve() != expected_path:
        yield Diagnostic("warning", "Command", f"Another owl, {resolved_path}, is ahead of this one on the PATH.", fix)
