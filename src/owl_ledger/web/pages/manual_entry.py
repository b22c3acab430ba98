"""The form that logs a payment which no hook saw."""

from starlette.responses import Response

from owl_ledger.ledger.manual_entry import log_payment, parse_typed_money, parse_typed_timestamp
from owl_ledger.model.errors import DuplicateRecordError, InvalidInputError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.web.formatting import build_payment_path
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View


def show_form(request: RequestContext) -> Response:
    return request.render_page("manual_entry.html")


def _parse_payment_form(request: RequestContext) -> JsonObject:
    def get_field(name: str) -> str | None:
        return request.get_form_field(name) or None

    if not get_field("service"):
        raise InvalidInputError("Name the service that was paid.")
    money = parse_typed_money(request.get_form_field("amount"), request.get_form_field("currency"))
    when, now = request.get_form_field("when"), request.context.get_timestamp()
    return {
        "timestamp": parse_typed_timestamp(when, now, request.time_formatter.zone) if when else None,
        "service": {"url": None, "name": get_field("service"), "category": None},
        "amount": {"value": f"{money.value:f}", "currency": money.currency, "chain": get_field("chain")},
        "context": {"user_request": get_field("purpose"), "skill": get_field("skill")},
        **{name: get_field(name) for name in ("status", "tx_hash", "confirmation_id", "receipt_url")},
    }


def submit_form(request: RequestContext) -> Response:
    try:
        record = log_payment(request.context, _parse_payment_form(request))
    except (InvalidInputError, DuplicateRecordError) as error:
        return request.render_page("manual_entry.html", 400, error=str(error))
    return request.redirect_with_flash(build_payment_path(record["id"]), "The payment is logged.")


VIEWS = (View("GET", "/log", show_form, "owner"), View("POST", "/log", submit_form, "owner", "/payments"))
