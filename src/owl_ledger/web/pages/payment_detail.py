"""The page of one payment, its edit form and its receipt."""

import re

from starlette.responses import Response

from owl_ledger.detect.registry.chains import build_explorer_url, resolve_chain
from owl_ledger.ledger import receipts
from owl_ledger.ledger.editing import edit_payment
from owl_ledger.ledger.queries import get_payment_details
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.record import PaymentRecord, get_section
from owl_ledger.web.formatting import build_payment_path
from owl_ledger.web.request_context import RequestContext, build_attachment_headers
from owl_ledger.web.routing import View


def _build_explorer_url(payment: PaymentRecord) -> str | None:
    chain, tx_hash = get_section(payment, "amount").get("chain"), payment.get("tx_hash")
    return build_explorer_url(resolve_chain(str(chain)), str(tx_hash)) if chain and tx_hash else None


def show_payment(request: RequestContext, status: int = 200, error: str = "") -> Response:
    details = get_payment_details(request.context, request.http.path_params["id"])
    if not request.principal.has_role("viewer"):  # Tool calls are activity, which the view token cannot read.
        details |= {"calls_before": [], "call": None}
    explorer = _build_explorer_url(details["payment"])
    return request.render_page("payment_detail.html", status, error=error, **details, explorer=explorer)


def _parse_tags(text: str) -> dict[str, str]:
    tags = {}
    for line in filter(str.strip, text.splitlines()):
        key, separator, value = line.partition("=")
        if not separator:
            raise InvalidInputError(f"The tag {line[:60]!r} must be written as KEY=VALUE, one on each line.")
        tags[key.strip()] = value
    return tags


def submit_edit(request: RequestContext) -> Response:
    """Apply only what differs from the `old_` fields, so that a stale page does not revert another edit."""
    payment_id, get_field = request.http.path_params["id"], request.get_form_field
    try:
        old_tags, tags = _parse_tags(get_field("old_tags")), _parse_tags(get_field("tags"))
        edit_payment(
            request.context,
            payment_id,
            get_field("reason"),
            amount=get_field("amount"),
            date=get_field("date"),
            payee=get_field("payee"),
            tags={key: tags.get(key, "") for key in old_tags | tags if tags.get(key) != old_tags.get(key)},
            note=None if get_field("note") == get_field("old_note") else get_field("note"),
        )
    except LedgerError as error:
        return show_payment(request, 400, str(error))
    return request.redirect_with_flash(build_payment_path(payment_id), "The payment is amended.")


def download_receipt(request: RequestContext) -> Response:
    payment_id = request.http.path_params["id"]
    headers = build_attachment_headers(f"receipt-{re.sub(r'[^A-Za-z0-9_-]', '_', payment_id[:80])}.txt")
    return Response(receipts.create_receipt(request.context, payment_id), headers=headers)


VIEWS = (
    View("GET", "/payments/{id:path}", show_payment),
    View("POST", "/payments/{id:path}", submit_edit, "owner", "/payments"),
    View("GET", "/receipts/{id:path}", download_receipt),
)
