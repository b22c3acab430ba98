"""The demo's steps. Each is checked against the mock's transfer count, and a mismatch ends the demo."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable
from importlib.util import find_spec
from typing import Final, Literal

import click
import httpx2

from owl_ledger.cli.demo.mock_stripe import MockStripe, run_mock_stripe
from owl_ledger.client.ledger import Ledger, get_client
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import iterate_payments
from owl_ledger.model.errors import LedgerError, PaymentBlocked
from owl_ledger.model.json_codec import Json
from owl_ledger.model.query import PaymentQuery

type DemoOutcome = Literal["paid", "timed out", "blocked"]

_SESSION: Final = "demo"
_REQUEST: Final = "Pay this week's three invoices"
_SILENT_SCRIPT: Final = """
import sys, urllib.request
for attempt in range(2):
    try:
        urllib.request.urlopen(sys.argv[1] + "/v1/transfers", b"amount=1200&currency=usd&destination=acct_florist")
    except OSError:
        pass
"""
_TIMEOUT_SECONDS, _SHORT_TIMEOUT_SECONDS = 60, 0.5


def run_scenario(run_command: Callable[..., object]) -> None:
    """`run_command` runs an `owl` command as the owner, and returns a true value if it fails."""
    click.secho("Owl Ledger guards what an AI agent pays.", bold=True)
    _print_message("", "A scripted agent pays a mock of Stripe's API on this machine. No money moves.")
    with run_mock_stripe() as mock, Ledger() as ledger, httpx2.Client(base_url=mock.base_url, trust_env=False) as http:
        _Scenario(ledger, mock, http, run_command).run_steps()


class _Scenario:
    def __init__(self, ledger: Ledger, mock: MockStripe, http: httpx2.Client, run: Callable[..., object]) -> None:
        self._ledger, self._mock, self._http, self._run = ledger, mock, http, run

        @ledger.guard(session=_SESSION, agent="demo/scripted")
        def stripe_create_transfer(destination: str, amount_cents: int, currency: str) -> Json:
            form = {"destination": destination, "amount": amount_cents, "currency": currency}
            timeout = _TIMEOUT_SECONDS if mock.is_responding else _SHORT_TIMEOUT_SECONDS
            return http.post("/v1/transfers", data=form, timeout=timeout).json()

        self._create_transfer = stripe_create_transfer

    def run_steps(self) -> None:
        _print_heading("1. The owner sets a budget, and asks the agent to pay three invoices")
        self._run_command("budget", "set", "100", "USD", "--per", "session", "--rate", "USDC=1")
        self._ledger.prompt(_SESSION, _REQUEST)
        self._attempt_transfer("acct_printer", 4900, "paid", transfer_count=1)

        _print_heading("2. The agent loses its context, and pays the same invoice again")
        self._attempt_transfer("acct_printer", 4900, "blocked", transfer_count=1, reason="Duplicate payment blocked")

        _print_heading("3. Stripe takes the second payment but never answers, and the agent retries")
        self._mock.is_responding = False
        self._attempt_transfer("acct_courier", 1850, "timed out", transfer_count=2)
        self._attempt_transfer("acct_courier", 1850, "blocked", transfer_count=2, reason="outcome is unknown")

        _print_heading("4. The third invoice would exceed the budget")
        self._attempt_transfer("acct_caterer", 7500, "blocked", transfer_count=2, reason="budget")
        get_client(self._ledger).end_turn()
        expected_payments = [("49", "confirmed"), ("18.5", "unknown")]
        attempt_count = 5
        if find_spec("mitmproxy"):
            _print_heading("5. A script pays the florist twice and prints nothing. `owl run` sees its requests")
            self._run_silent_script()
            expected_payments.append(("12", "confirmed"))
            attempt_count += 2

        _print_heading(f"{len(expected_payments) + 3}. The owner reads the ledger, and verifies it")
        self._run_command("spend", "list")
        with LedgerContext() as context:
            payments = [(row["amount"]["value"], row["status"]) for row in iterate_payments(context, PaymentQuery())]
        _require_condition(payments == expected_payments, f"the ledger has {payments}")
        self._run_command("verify")

        summary = f"Stripe made {len(payments)} transfers, and the ledger has each."
        click.secho(f"\nThe agent tried to pay {attempt_count} times. {summary}", bold=True)

    def _run_silent_script(self) -> None:
        click.secho("$ owl run -- python pay_florist.py", fg="yellow")
        script_command = [sys.executable, "-c", _SILENT_SCRIPT, self._mock.base_url]
        command = [sys.executable, "-m", "owl_ledger", "run", "--session", _SESSION, "--", *script_command]
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        process = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        reason = process.stderr.removeprefix("owl-ledger: ")
        _print_message("owl", reason, "red")
        _require_condition(process.returncode == 0 and "Duplicate payment" in reason, f"`owl run` printed {reason!r}")
        self._check_transfer_count(3)

    def _attempt_transfer(
        self, payee: str, cents: int, expected: DemoOutcome, *, transfer_count: int, reason: str = ""
    ) -> None:
        _print_message("agent", f"Transfer {cents // 100}.{cents % 100:02} USD to {payee}.")
        outcome: DemoOutcome
        try:
            outcome, text = "paid", f"Paid: {self._create_transfer(payee, cents, 'usd')['id']}."
        except httpx2.TimeoutException:
            outcome, text = "timed out", "No answer: the request timed out."
        except PaymentBlocked as refusal:
            outcome, text = "blocked", refusal.reason
        speaker, color = ("owl", "red") if outcome == "blocked" else ("stripe", "cyan")
        _print_message(speaker, text, color)
        _require_condition(outcome == expected and reason in text, f"this call was {outcome}: {text}")
        self._check_transfer_count(transfer_count)

    def _check_transfer_count(self, expected_count: int) -> None:
        """Query over HTTP, so that the mock has finished every earlier request."""
        self._mock.is_responding = True
        count = len(self._http.get("/v1/transfers", timeout=_TIMEOUT_SECONDS).json()["data"])
        _require_condition(count == expected_count, f"Stripe made {count} transfers, not {expected_count}")
        _print_message("check", f"Transfers that Stripe has made: {count}.", "green")

    def _run_command(self, *arguments: str) -> None:
        click.secho(f"$ owl {shlex.join(arguments)}", fg="yellow")
        _require_condition(not self._run(*arguments), f"`owl {arguments[0]}` failed")


def _require_condition(condition: bool, description: str) -> None:
    if not condition:
        raise LedgerError(f"The demo failed a check, which is a bug in Owl Ledger: {description}")


def _print_heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _print_message(speaker: str, text: str, color: str | None = None) -> None:
    margin = f"  {speaker:<8}" if speaker else ""
    width = max(min(shutil.get_terminal_size((100, 24)).columns, 110) - len(margin), 30)
    lines = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    click.echo(click.style(margin, fg=color) + f"\n{' ' * len(margin)}".join(lines))
