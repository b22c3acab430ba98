"""Route a request to its view: authentication, role check, body limit and error responses."""

from collections.abc import Callable
from typing import Final, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.operation import Role
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.reports.sample_marker import is_sample
from owl_ledger.rpc.errors import PayloadTooLargeError, get_http_status
from owl_ledger.web.auth import authenticate_request, sign_in
from owl_ledger.web.config import DashboardConfig, Principal
from owl_ledger.web.form_keys import FormReplayError, claim_submission
from owl_ledger.web.rendering import render_template
from owl_ledger.web.request_context import REFRESH_HEADER, RequestContext, build_json_response

MAX_BODY_BYTES: Final = 2 * 1024 * 1024


class View(NamedTuple):
    method: str
    path: str
    handler: Callable[[RequestContext], Response]
    role: Role = "agent"
    replay_path: str = ""  # Set for a form that writes: the redirect target of a resubmission.


def build_error_response(request: Request, status: int, message: str) -> Response:
    if request.scope["path"].startswith("/api/"):
        return build_json_response({"error": message}, status)
    return render_template("error.html", status, message=message)


def build_unauthorized_response(config: DashboardConfig, request: Request, *, is_token_invalid: bool) -> Response:
    if request.scope["path"].startswith("/api/"):
        response = build_json_response(
            {"error": f"Send a bearer token, or sign in with `{config.sign_in_command}`."}, 401
        )
    else:
        response = render_template(
            "sign_in.html", 401, command=config.sign_in_command, is_token_invalid=is_token_invalid
        )
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise PayloadTooLargeError(f"The request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise InvalidInputError("The client disconnected before it sent the whole request body.") from None
    return bytes(body)


def build_route(config: DashboardConfig, view: View) -> Route:
    async def handle_endpoint(request: Request) -> Response:
        try:
            return await _handle_request(config, view, request)
        except LedgerError as error:
            return build_error_response(request, get_http_status(error), str(error))

    return Route(view.path, handle_endpoint, methods=[view.method])


async def _handle_request(config: DashboardConfig, view: View, request: Request) -> Response:
    if view.method == "GET" and "token" in request.query_params:
        redirect = await run_in_threadpool(sign_in, config, request, request.query_params["token"])
        return redirect or build_unauthorized_response(config, request, is_token_invalid=True)
    principal = await run_in_threadpool(authenticate_request, config, request)
    if principal is None:
        return build_unauthorized_response(config, request, is_token_invalid=False)
    if not principal.has_role(view.role):
        allowed = "payments" if principal.role == "agent" else "the ledger"
        return build_error_response(
            request, 403, f"You may only view {allowed}. For full rights, run `{config.sign_in_command}`."
        )
    return await run_in_threadpool(_call_handler, config, view, request, principal, await read_body(request))


def _call_handler(config: DashboardConfig, view: View, request: Request, principal: Principal, body: bytes) -> Response:
    with config.open_ledger(principal) as context:
        # Background refreshes never write, and a demo home never imports real payments.
        if REFRESH_HEADER not in request.headers and not is_sample(context.home):
            run_maintenance(context)
        request_context = RequestContext(config, request, principal, context, body)
        return _handle_form(view, request_context) if view.replay_path else view.handler(request_context)


def _handle_form(view: View, request: RequestContext) -> Response:
    if not request.get_form_field("form_key"):
        raise InvalidInputError("The form has no `form_key`. Reload its page and submit it again.")
    try:
        with claim_submission(request.context, request.path, request.body):
            return view.handler(request)
    except FormReplayError:
        return request.redirect_with_flash(view.replay_path, "That form was already submitted, so it was not repeated.")
