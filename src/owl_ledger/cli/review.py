"""`owl resolve`, `approve`, `reject`, `dismiss` and `shop`."""

import click

from owl_ledger.cli.arguments import parse_money_argument
from owl_ledger.cli.output import add_json_option, print_json, print_line
from owl_ledger.ledger import review
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.model.record import get_service_name
from owl_ledger.model.timestamps import parse_duration, parse_timestamp
from owl_ledger.reports.formatting import format_record_amount


def _require_exactly_one(first: bool, second: bool, flags: str) -> bool:
    if first == second:
        raise click.UsageError(f"Give one of {flags}.")
    return first


@click.command("resolve")
@click.argument("item_id", metavar="[ID]", required=False)
@click.option("--paid", is_flag=True, help="The money moved.")
@click.option("--not-paid", is_flag=True, help="It did not, so the call may run again.")
@click.option("--amount", metavar='"5 USDC"', help="What was really paid.")
@click.option("--force", is_flag=True, help="With --not-paid: override a result that shows a payment.")
@click.option("--service", help="Instead of ID: every open payment to a service with this in its name.")
@click.option("--before", metavar="DATE", help="Instead of ID: every open payment before this ISO date.")
@add_json_option
@click.pass_obj
def resolve_payment(
    context: LedgerContext,
    item_id: str | None,
    paid: bool,
    not_paid: bool,
    amount: str | None,
    force: bool,
    service: str | None,
    before: str | None,
    as_json: bool,
) -> None:
    """Say whether an unknown or unverified payment went through.

    \b
    Examples:
      owl resolve txn_1772323200_8907 --paid --amount "5 USDC"
      owl resolve --service api.example.com --before 2026-03-01 --not-paid
    """
    paid = _require_exactly_one(paid, not_paid, "--paid and --not-paid")
    _require_exactly_one(bool(item_id), bool(service or before), "an ID, and --service or --before")
    if amount is not None and not (item_id and paid):
        raise click.UsageError("--amount goes with one ID and --paid.")
    if force and (paid or not item_id):
        raise click.UsageError("--force goes with one ID and --not-paid.")
    money = None if amount is None else parse_money_argument(amount)
    cutoff = "" if before is None else parse_timestamp(before, "--before")
    run_maintenance(context)
    records = (
        [review.resolve_payment(context, item_id, paid, money, force=force)]
        if item_id
        else review.resolve_payments(context, paid, service or "", cutoff)
    )
    if as_json:
        print_json(records[0] if item_id else records)
        return
    for record in records:
        print_line(
            f"{record['id']}: {format_record_amount(record)} to {get_service_name(record)} was {record['resolved']}."
        )
    if not item_id:
        print_line(f"Resolved {len(records)}.")


@click.command("approve")
@click.argument("item_id", metavar="ID")
@click.option("--every", metavar="1h", help="Let it repeat this often, until `owl reject ID`. Budgets still apply.")
@click.option("--any-query", is_flag=True, help="With --every: cover the same URL with any query.")
@add_json_option
@click.pass_obj
def approve_call(context: LedgerContext, item_id: str, every: str | None, any_query: bool, as_json: bool) -> None:
    """Let a held or blocked call run once, within 24 hours.

    The agent must make the same call again. Given the id of an unverified payment, this confirms it.
    """
    result = review.approve_call(
        context, item_id, None if every is None else parse_duration(every), any_query=any_query
    )
    if as_json:
        print_json(result)
    elif result["done"] == "confirmed":
        print_line(f"Confirmed the payment {item_id}. To let its call repeat, approve it again.")
    elif every:
        subject = "each query of its URL" if any_query else "the same call"
        print_line(f"Approved {item_id}: {subject} may run every {every}, until `owl reject {item_id}`.")
    else:
        print_line(f"Approved {item_id}: the same call may run once, within 24 hours.")


@click.command("reject")
@click.argument("item_id", metavar="ID")
@add_json_option
@click.pass_obj
def reject_call(context: LedgerContext, item_id: str, as_json: bool) -> None:
    """Deny a call for 24 hours in every session, and revoke its approvals.

    Given the id of an unverified payment, this dismisses it as no payment at all.
    """
    result = review.reject_call(context, item_id)
    if as_json:
        print_json(result)
    elif result["done"] == "dismissed":
        print_line(f"Dismissed {item_id}: it is in no total, and its call may run again.")
    else:
        print_line(f"Rejected {item_id}: that call is denied in every session for 24 hours, unless you approve it.")


@click.command("dismiss")
@click.argument("payment_id", metavar="ID")
@click.pass_obj
def dismiss_tool(context: LedgerContext, payment_id: str) -> None:
    """Stop guarding every call of the tool that made a payment.

    A tool that has returned an x402, MPP or L402 receipt is guarded for any arguments. The payment stays recorded.
    """
    tools = ", ".join(review.dismiss_tool(context, payment_id))
    print_line(f"Dismissed {tools}: its other calls are not guarded, until it returns another receipt.")


@click.command("shop")
@click.argument("service")
@click.option("--mine", is_flag=True, help="Its charges are my income, and use no budget.")
@click.option("--not-mine", is_flag=True, help="Its charges are spending.")
@click.pass_obj
def set_merchant_ownership(context: LedgerContext, service: str, mine: bool, not_mine: bool) -> None:
    """Say whether card charges at a service are your own shop's.

    No call shows whose card it is, so a charge is spending until you say. Earlier charges are amended.
    """
    is_own = _require_exactly_one(mine, not_mine, "--mine and --not-mine")
    amended_count = review.set_merchant_ownership(context, service, is_own)
    print_line(
        f"Charges at {service} count as {'collected' if is_own else 'spent'}. Earlier ones amended: {amended_count}."
    )
