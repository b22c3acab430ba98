"""The budgets page, and the freeze and enforcement switches."""

from typing import Final

from starlette.responses import Response

from owl_ledger.ledger import policy
from owl_ledger.ledger.manual_entry import parse_typed_money
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.policy import PERIODS, SCOPE_NAMES, Budget
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View

_PERIOD_OPTIONS: Final = (
    *((period, period.capitalize()) for period in PERIODS),
    *(("1h", "Rolling hour"), ("24h", "Rolling 24 hours"), ("7d", "Rolling 7 days"), ("30d", "Rolling 30 days")),
)


def show_budgets(request: RequestContext, status: int = 200, error: str = "") -> Response:
    budgets, limits = policy.get_budget_status(request.context), policy.get_policy(request.context).limits
    return request.render_page(
        "budgets.html", status, error=error, budgets=budgets, limits=limits, periods=_PERIOD_OPTIONS
    )


def _parse_budget_form(request: RequestContext) -> Budget:
    limit = parse_typed_money(request.get_form_field("amount"), request.get_form_field("currency"))
    agent, service, skill, tool, payee = map(request.get_form_field, SCOPE_NAMES)
    per = request.get_form_field("per")
    budget = policy.validate_budget(Budget(limit, per, agent, service, skill, tool=tool, payee=payee))
    # The form has no fields for rates or the assumed price, so keep those of the existing budget.
    existing = (old for old in policy.get_policy(request.context).budgets if old.id == budget.id)
    return next(existing, budget)._replace(limit=limit)


def set_budget(request: RequestContext) -> Response:
    try:
        budget = policy.set_budget(request.context, _parse_budget_form(request))
    except InvalidInputError as error:
        return show_budgets(request, 400, str(error))
    return request.redirect_with_flash("/budgets", f"The budget is {budget}.")


def remove_budget(request: RequestContext) -> Response:
    budget_id = request.get_form_field("id")
    budget = next((budget for budget in policy.get_policy(request.context).budgets if budget.id == budget_id), None)
    if budget and not request.is_confirmed:
        consequence = f"The budget of {budget} will no longer limit any payment."
        return request.render_confirmation("Remove this budget?", consequence, "Remove budget", "/budgets")
    removed = policy.remove_budget(request.context, budget_id)
    return request.redirect_with_flash("/budgets", f"Removed the budget of {removed}.")


def _parse_switch(request: RequestContext, name: str) -> bool:
    if request.get_form_field(name) not in ("yes", "no"):
        raise InvalidInputError(f"The field `{name}` must be yes or no.")
    return request.get_form_field(name) == "yes"


def set_freeze(request: RequestContext) -> Response:
    is_frozen = _parse_switch(request, "frozen")
    policy.set_frozen(request.context, is_frozen)
    return request.redirect_with_flash("/budgets", "" if is_frozen else "Agents may pay again.")


def set_observing(request: RequestContext) -> Response:
    is_observing = _parse_switch(request, "observing")
    if is_observing and not request.is_confirmed:
        consequence = "Duplicates and payments over a budget or limit will run. Only a freeze will stop a payment."
        return request.render_confirmation("Stop enforcing?", consequence, "Only observe", "/budgets")
    policy.set_observing(request.context, is_observing)
    return request.redirect_with_flash("/budgets", "" if is_observing else "The guard is enforcing again.")


VIEWS = (
    View("GET", "/budgets", show_budgets),
    View("POST", "/budgets", set_budget, "owner", "/budgets"),
    View("POST", "/budgets/remove", remove_budget, "owner", "/budgets"),
    View("POST", "/freeze", set_freeze, "owner", "/budgets"),
    View("POST", "/observe", set_observing, "owner", "/budgets"),
)
