"""The page behind an alert's link. The link is its only credential, and it exposes nothing but its own call."""

from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from owl_ledger.ledger.approval_links import (
    LINK_PATH_PREFIX,
    LinkExpiredError,
    decide_linked_refusal,
    load_linked_refusal,
)
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.rpc.errors import get_http_status
from owl_ledger.web.config import DashboardConfig, Principal
from owl_ledger.web.formatting import TimeFormatter
from owl_ledger.web.rendering import render_template
from owl_ledger.web.routing import read_body


def _handle_link(config: DashboardConfig, token: str, body: bytes | None) -> Response:
    with config.open_ledger(Principal("", "owner")) as context:
        refusal = load_linked_refusal(context, token)
        form = dict(parse_qsl((body or b"").decode(errors="replace")))
        decision = form.get("decision")
        if body is not None:
            if decision not in ("approve", "reject") or not form.get("version"):
                raise InvalidInputError("The form needs a `decision` of approve or reject, and a `version`.")
            decide_linked_refusal(context, token, form["version"], is_approved=decision == "approve")
        time_formatter = TimeFormatter(context.get_timestamp(), context.load_settings().zone)
    return render_template("approval_link.html", 200, refusal=refusal, decision=decision, time_formatter=time_formatter)


def build_link_route(config: DashboardConfig) -> Route:
    async def handle_request(request: Request) -> Response:
        try:
            body = await read_body(request) if request.method == "POST" else None
            return await run_in_threadpool(_handle_link, config, request.path_params["token"], body)
        except LedgerError as error:
            status = 410 if isinstance(error, LinkExpiredError) else get_http_status(error)
            return render_template("error.html", status, message=str(error), is_public=True)

    return Route(LINK_PATH_PREFIX + "{token:path}", handle_request, methods=["GET", "POST"])
