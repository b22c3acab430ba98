"""The dashboard as an ASGI application."""

from urllib.parse import parse_qs

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from owl_ledger.model.errors import LedgerError, NotFoundError
from owl_ledger.rpc.errors import get_http_status
from owl_ledger.web import legacy_api
from owl_ledger.web.auth import set_cookie, sign_in
from owl_ledger.web.config import DashboardConfig
from owl_ledger.web.pages import activity, budgets, manual_entry, overview, patterns, payment_detail, payments, review
from owl_ledger.web.pages.approval_link import build_link_route
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View, build_error_response, build_route, build_unauthorized_response, read_body
from owl_ledger.web.security import SecurityMiddleware

VIEW_MODULES = (overview, payments, payment_detail, manual_entry, review, budgets, activity, patterns, legacy_api)


def _raise_not_found(request: RequestContext) -> Response:
    raise NotFoundError("not found" if request.path.startswith("/api/") else "There is no such page.")


def _sign_out(request: RequestContext) -> Response:
    response = RedirectResponse("/", 303)
    set_cookie(request.http, response, "token", "", 0)
    return response


def _handle_server_error(request: Request, _: Exception) -> Response:
    return build_error_response(request, 500, "internal server error")


def create_app(config: DashboardConfig) -> Starlette:
    async def sign_in_with_form(request: Request) -> Response:
        try:
            token = parse_qs((await read_body(request)).decode(errors="replace")).get("token", [""])[0].strip()
            redirect = await run_in_threadpool(sign_in, config, request, token)
        except LedgerError as error:
            return build_error_response(request, get_http_status(error), str(error))
        return redirect or build_unauthorized_response(config, request, is_token_invalid=True)

    views = [view for module in VIEW_MODULES for view in module.VIEWS]
    views += [View(method, "/{path:path}", _raise_not_found) for method in ("GET", "POST", "PUT", "PATCH", "DELETE")]
    routes = [
        Mount("/static", StaticFiles(packages=[("owl_ledger.web", "static")])),
        build_link_route(config),
        Route("/sign-in", sign_in_with_form, methods=["POST"]),
        build_route(config, View("POST", "/sign-out", _sign_out)),
        *(build_route(config, view) for view in views),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(SecurityMiddleware, config.allowed_hosts)],
        exception_handlers={Exception: _handle_server_error},
    )
