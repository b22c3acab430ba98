"""The review queue, the list of refused calls, and the owner's decisions on both."""

from typing import Final

from starlette.responses import Response

from owl_ledger.guard.violations import APPROVABLE_CODES
from owl_ledger.ledger.manual_entry import parse_typed_money
from owl_ledger.ledger.queries import get_payment_details, list_running_calls
from owl_ledger.ledger.review import approve_call, reject_call, resolve_payment, set_merchant_ownership
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.money import Money
from owl_ledger.model.record import get_service_name
from owl_ledger.reports.overview import load_recent_refusals
from owl_ledger.web.formatting import build_payment_path, format_count
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View

_MAX_BATCH_SIZE: Final = 500
# Decision -> the noun of its items, and its confirmation message.
_MESSAGES: Final = {
    "approve": ("call", "Approved {}. Ask the agent to try again."),
    "reject": ("call", "Rejected {}."),
    "paid": ("payment", "Marked {} as paid."),
    "not-paid": ("payment", "Marked {} as not paid."),
    "mine": ("service", "Charges at {} now count as income."),
    "not-mine": ("service", "Charges at {} stay spending."),
}


def show_review(request: RequestContext, status: int = 200, error: str = "") -> Response:
    return request.render_page("review.html", status, error=error, running=list_running_calls(request.context))


def show_refusals(request: RequestContext) -> Response:
    recent = load_recent_refusals(request.context, request.time_formatter.today)
    return request.render_page("refusals.html", recent=recent, approvable=APPROVABLE_CODES)


def _parse_amounts(request: RequestContext) -> dict[str, Money]:
    """Return the amounts of the fields `amount:ID`, by id."""
    amounts = {}
    for name in request.form:
        if name.startswith("amount:") and (text := request.get_form_field(name)):
            if len(text.split()) != 2:
                raise InvalidInputError(f"{text[:60]!r} is not an amount with its currency, such as 5 USDC.")
            amounts[name.removeprefix("amount:")] = parse_typed_money(*text.split())
    return amounts


def _decide_item(request: RequestContext, decision: str, item_id: str, amount: Money | None) -> None:
    """The field `version:ID` identifies the state that the page showed. The ledger refuses any other."""
    context, version = request.context, request.get_form_field(f"version:{item_id}")
    if decision in ("mine", "not-mine"):
        service = get_service_name(get_payment_details(context, item_id)["payment"])
        set_merchant_ownership(context, service, decision == "mine")
    elif decision in ("approve", "reject") and version:
        (approve_call if decision == "approve" else reject_call)(context, item_id, version=version)
    elif decision in ("paid", "not-paid") and version.isdecimal() and len(version) < 10:
        is_forced = request.get_form_field("force") == "yes"
        resolve_payment(context, item_id, decision == "paid", amount, int(version), is_forced)
    else:
        raise InvalidInputError("The form has no valid `version` for this item. Reload the page.")


def apply_decision(request: RequestContext) -> Response:
    """A row's button sends `DECISION ID`. A bulk button sends `DECISION`, for the checked `id` fields."""
    decision, _, row_id = str(request.form.get("decision", "")).partition(" ")
    item_ids = [row_id] if row_id else list(dict.fromkeys(map(str, request.form.getlist("id"))))
    if decision not in _MESSAGES or len(item_ids) > _MAX_BATCH_SIZE:
        raise InvalidInputError(f"Give one of {', '.join(_MESSAGES)} as the decision, for up to {_MAX_BATCH_SIZE} ids.")
    noun, message = _MESSAGES[decision]
    decided_count = 0
    try:
        if not item_ids:
            raise InvalidInputError("Select the items that this decision is for.")
        amounts = _parse_amounts(request) if decision == "paid" else {}
        if not row_id and amounts.keys() - set(item_ids):
            raise InvalidInputError("A payment has an amount typed but is not selected. Select it or clear the amount.")
        for item_id in item_ids:
            _decide_item(request, decision, item_id, amounts.get(item_id))
            decided_count += 1
    except LedgerError as error:
        progress = f"{message.format(format_count(decided_count, noun))} The rest are unchanged. "
        return show_review(request, 400, f"{progress if decided_count else ''}{error}")
    paths = {"payment": build_payment_path(item_ids[0]), "stopped": "/stopped"}
    path = paths.get(request.get_form_field("back"), "/review")
    return request.redirect_with_flash(path, message.format(format_count(decided_count, noun)))


VIEWS = (
    View("GET", "/review", show_review),
    View("GET", "/stopped", show_refusals),
    View("POST", "/review", apply_decision, "owner", "/review"),
)
