"""`owl budget`, `limits`, `freeze`, `unfreeze`, `observe` and `enforce`."""

from collections.abc import Sequence

import click

from owl_ledger.cli.arguments import parse_money_argument
from owl_ledger.cli.output import add_json_option, print_json, print_line, print_table
from owl_ledger.ledger import policy
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.manual_entry import parse_typed_currency
from owl_ledger.model.errors import NotFoundError, UsageError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import Money, format_decimal, parse_amount
from owl_ledger.model.policy import Budget, Limits

_FREEZE_LIMITATIONS = """It can't stop spending that is not a recognized tool call:
  - ClawRouter's proxy, which pays for model requests by itself. Stop it, or empty its wallet.
  - Calls that are running now, and programs that an agent has already started outside `owl run`.
  - A script that has never paid before and shows no sign of paying, and agents without the hook."""
_OBSERVING_NOTICE = "The guard is observing, so budgets and limits stop nothing. Run `owl enforce` to apply them."


@click.group("budget")
def budget_group() -> None:
    """Spending limits. A call that would exceed one waits for your approval."""


def _parse_rate(text: str) -> Money:
    currency, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"The rate {text!r} must be written as CURRENCY=VALUE, such as USDC=1.")
    return Money(parse_amount(value, f"The rate of {currency}"), parse_typed_currency(currency))


@budget_group.command("set", context_settings={"ignore_unknown_options": True})  # So that -5 is refused as an amount.
@click.argument("amount")
@click.argument("currency")
@click.option(
    "--per", required=True, metavar="PERIOD", help="call, session, day, week, month, or a rolling 1h, 24h, 7d."
)
@click.option("--agent", default="", help="Only this agent, by its whole name.")
@click.option("--service", default="", help="Only this service, by its whole name in `owl spend list`.")
@click.option("--skill", default="", help="Only this skill, by its whole name.")
@click.option("--tool", default="", help="Only this tool; * matches any text.")
@click.option("--payee", default="", help="Only this address, account or host; * matches any text.")
@click.option("--rate", "rates", multiple=True, metavar="EUR=1.1", help="Count another currency, at this much a unit.")
@click.option("--no-stablecoins", is_flag=True, help="In a USD budget, don't count USDC and USDT at 1.")
@click.option("--assume", metavar="AMOUNT", help="Hold this much for a call with an unknown price.")
@click.option("--exclude-swaps", is_flag=True, help="Swaps don't use this budget.")
@add_json_option
@click.pass_obj
def set_budget(
    context: LedgerContext,
    /,
    amount: str,
    currency: str,
    per: str,
    rates: Sequence[str],
    no_stablecoins: bool,
    assume: str | None,
    exclude_swaps: bool,
    as_json: bool,
    **scope_names: str,
) -> None:
    """Add a budget, or replace the one with the same currency, period and scope.

    Example: owl budget set 20 USD --per 24h --assume 0.10
    """
    if per.endswith("M") and per[:-1].isdigit():
        raise UsageError(f"--per {per} is ambiguous: write {per.lower()} for minutes, or month, or days such as 90d.")
    requested = Budget(
        Money(parse_amount(amount, "The budget's amount"), parse_typed_currency(currency)),
        per,
        rates=tuple(map(_parse_rate, rates)),
        assume=None if assume is None else parse_amount(assume, "--assume"),
        swaps=not exclude_swaps,
        stablecoins=not no_stablecoins,
        **scope_names,
    )
    budget = policy.set_budget(context, requested)
    if as_json:
        print_json(budget.to_json())
        return
    print_line(f"Set the budget {budget.id}: {budget}.")
    if budget.per.endswith("m"):
        print_line(f"The unit of {budget.per} is minutes. For a month, use --per month or --per 30d.")
    if budget.rates:
        conversions = ", ".join(f"{rate.currency} at {format_decimal(rate.value)}" for rate in budget.rates)
        is_default = len(budget.rates) > len(requested.rates)
        print_line(f"It counts {conversions}." + (" Change that with --rate or --no-stablecoins." * is_default))
    current = policy.get_policy(context)
    currencies = sorted({money.currency for other in current.budgets for money in (other.limit, *other.rates)})
    if current.is_observing:
        print_line(_OBSERVING_NOTICE)
    else:
        print_line(f"A payment in any currency but {', '.join(currencies)} now waits for your approval.")


@budget_group.command("list")
@click.option("--session", default="", help="For budgets per session. Without it, the last one that paid.")
@add_json_option
@click.pass_obj
def list_budgets(context: LedgerContext, session: str, as_json: bool) -> None:
    """Show what is used, held by running calls, and left of each budget."""
    run_maintenance(context)
    statuses = policy.get_budget_status(context, session)
    if as_json:
        print_json(statuses)
        return
    if statuses:
        rows = (
            (*(status[key] for key in ("id", "name", "used", "held", "left")), _format_budget_notes(status))
            for status in statuses
        )
        print_table(("ID", "BUDGET", "USED", "HELD", "LEFT", "NOTES"), rows, right=("USED", "HELD", "LEFT"))
    else:
        print_line("No budget is set. Set one with: owl budget set 20 USD --per day")
    current = policy.get_policy(context)
    if current.frozen:
        print_line("Payments are frozen.")
    if current.is_observing:
        print_line(_OBSERVING_NOTICE)


def _format_budget_notes(status: JsonObject) -> str:
    notes = (
        *(f"{currency} at {rate}" for currency, rate in status["rates"].items()),
        status["assume"] and f"assumes {status['assume']}",
        not status["swaps"] and "excludes swaps",
        status["session"] and f"session {status['session']}",
        not status["has_matched"] and "has matched no payment",
    )
    return ", ".join(note for note in notes if note)


@budget_group.command("remove")
@click.argument("name", metavar="[ID|CURRENCY]", default="")
@click.option("--per", metavar="PERIOD", help="Selects among several.")
@click.pass_obj
def remove_budget(context: LedgerContext, name: str, per: str | None) -> None:
    """Remove one budget.

    Example: owl budget remove usd:day
    """
    period = per and policy.parse_period(per)
    budgets = [budget for budget in policy.get_policy(context).budgets if period in (None, budget.per)]
    matches = [budget for budget in budgets if budget.id == name.casefold()]
    matches = matches or [budget for budget in budgets if name.upper() in ("", budget.limit.currency)]
    if not matches:
        raise NotFoundError("No budget matches that. `owl budget list` shows each budget's id.")
    if len(matches) > 1 or not (name or per):
        raise UsageError(f"Say which budget to remove: {', '.join(budget.id for budget in matches)}.")
    print_line(f"Removed the budget of {policy.remove_budget(context, matches[0].id)}.")


@click.group("limits")
def limits_group() -> None:
    """Amount thresholds, payee lists and the rate limit. All are off until set."""


@limits_group.command("set")
@click.option("--ask-above", multiple=True, metavar='"50 USD"', help="Ask above this amount; one for each currency.")
@click.option("--ask-new-payee", is_flag=True, help="Ask before the first payment to a payee.")
@click.option("--allow-payee", multiple=True, metavar="NAME", help="Once there is one, ask for any other payee.")
@click.option("--refuse-payee", multiple=True, metavar="NAME", help="Never pay this payee.")
@click.option("--per-minute", type=int, metavar="N", help="At most so many payments a minute.")
@click.pass_obj
def set_limits(
    context: LedgerContext,
    ask_above: tuple[str, ...],
    ask_new_payee: bool,
    allow_payee: tuple[str, ...],
    refuse_payee: tuple[str, ...],
    per_minute: int | None,
) -> None:
    """Add limits to those in force. A NAME is an address, a host or a service, with * for any text.

    Example: owl limits set --ask-above "50 USD" --refuse-payee "*.example.net"
    """
    limits = Limits(tuple(map(parse_money_argument, ask_above)), ask_new_payee, allow_payee, refuse_payee, per_minute)
    if limits == Limits():
        raise click.UsageError("Give at least one limit to set.")
    _print_limits(policy.add_limits(context, limits))


@limits_group.command("unset")
@click.option("--ask-above", is_flag=True, help="Stop asking above an amount.")
@click.option("--ask-new-payee", is_flag=True, help="Stop asking for new payees.")
@click.option("--payee", multiple=True, metavar="NAME", help="Remove this name from both lists.")
@click.option("--per-minute", is_flag=True, help="Remove the rate limit.")
@click.pass_obj
def unset_limits(
    context: LedgerContext, ask_above: bool, ask_new_payee: bool, payee: Sequence[str], per_minute: bool
) -> None:
    """Turn limits off."""
    _print_limits(policy.remove_limits(context, ask_above, ask_new_payee, list(payee), per_minute))


@limits_group.command("show")
@add_json_option
@click.pass_obj
def show_limits(context: LedgerContext, as_json: bool) -> None:
    """Show the limits in force."""
    current = policy.get_policy(context)
    if as_json:
        print_json({**current.limits.to_json(), "frozen": current.frozen, "observing": current.is_observing})
        return
    _print_limits(current.limits)
    print_line(f"Frozen: {'yes' if current.frozen else 'no'}")
    if current.is_observing:
        print_line(_OBSERVING_NOTICE)


def _print_limits(limits: Limits) -> None:
    print_line(f"Ask above: {', '.join(map(str, limits.ask_above)) or 'off'}")
    print_line(f"Ask for a new payee: {'on' if limits.ask_new_payee else 'off'}")
    print_line(f"Allowed payees: {', '.join(limits.allowed_payees) or 'any'}")
    print_line(f"Refused payees: {', '.join(limits.refused_payees) or 'none'}")
    print_line(f"Payments a minute: {limits.per_minute or 'any number'}")


@click.command("freeze")
@click.pass_obj
def freeze_payments(context: LedgerContext) -> None:
    """Deny every call that may pay, until `owl unfreeze`."""
    policy.set_frozen(context, True)
    print_line("Frozen: every call that may pay, allow or sign is denied until `owl unfreeze`. Other calls run.")
    click.echo(_FREEZE_LIMITATIONS)


@click.command("unfreeze")
@click.pass_obj
def unfreeze_payments(context: LedgerContext) -> None:
    """Let payments run again."""
    print_line("Payments may run again." if policy.set_frozen(context, False) else "Payments were not frozen.")


@click.command("observe")
@click.pass_obj
def start_observing(context: LedgerContext) -> None:
    """Record what the guard would stop, and let it run."""
    policy.set_observing(context, True)
    print_line("Observing: duplicates and payments over a limit are recorded and NOT stopped. A freeze still applies.")
    print_line("`owl spend review` shows what would have been stopped. Run `owl enforce` to stop it.")


@click.command("enforce")
@click.pass_obj
def start_enforcing(context: LedgerContext) -> None:
    """Stop duplicates and apply limits again. This is the default."""
    was_observing = policy.set_observing(context, False)
    print_line("Enforcing: duplicates are stopped and limits apply." if was_observing else "Already enforcing.")
