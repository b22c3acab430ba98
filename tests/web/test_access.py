import re
import time
from unittest import mock

from owl_ledger.ledger.queries import get_entry_count
from owl_ledger.model.call import Call, Result
from owl_ledger.web import app
from owl_ledger.web.local_tokens import build_owner_link, build_view_link
from tests.support.dashboard import make_numbered_transfer, run_transfer

VIEWS = [view for module in app.VIEW_MODULES for view in module.VIEWS]


def build_view_path(view, payment_id="x"):
    return re.sub(r"\{.*\}", payment_id, view.path)


def test_every_route_requires_token(dashboard):
    for token in (None, "wrong", "9999999999-" + "0" * 40):
        with dashboard.create_client(token) as client:
            for view in VIEWS:
                response = client.request(view.method, build_view_path(view))
                assert (response.status_code, "owl dashboard open" in response.text) == (401, True), view


def test_view_token_cannot_write_or_read_activity(dashboard, context, owner_client, ledger):
    ledger.after(Call("Read", {"file_path": "private-plan.md"}, "s1"), Result("private plan"))
    payment_id = run_transfer(ledger, make_numbered_transfer(1))["id"]
    entry_count = get_entry_count(context)
    with dashboard.create_client(dashboard.tokens.view) as client:
        for view in VIEWS:
            response = client.request(view.method, build_view_path(view, payment_id))
            assert response.status_code == (200 if view.method == "GET" and view.role == "agent" else 403), view
            assert "private" not in response.text, view
    assert get_entry_count(context) == entry_count
    assert "private-plan.md" in owner_client.get(f"/payments/{payment_id}").text


def test_link_token_sets_cookie_without_downgrading_role(dashboard):
    with dashboard.create_client() as client:
        response = client.get("/payments", params={"q": "a b", "token": dashboard.tokens.view})
        assert (response.status_code, response.headers["location"]) == (303, "/payments?q=a+b")
        assert {"HttpOnly", "SameSite=lax", "Max-Age=34560000"} <= set(response.headers["set-cookie"].split("; "))
        assert "View only" in client.get("/").text
        client.get(build_owner_link(dashboard.home, dashboard.port))
        assert list(client.cookies.values()) == [dashboard.tokens.owner]
        client.get(build_view_link(dashboard.home, dashboard.port))
        assert "Full rights" in client.get("/").text
        redirect = client.get(f"{dashboard.url}//example.invalid/?token={dashboard.tokens.view}")
        assert redirect.headers["location"] == "/example.invalid/"


def test_owner_link_expires_while_form_sign_in_works(dashboard):
    with mock.patch("time.time", return_value=time.time() - 601):
        old = build_owner_link(dashboard.home, dashboard.port)
    with dashboard.create_client() as client:
        assert "has expired" in client.get(old).text
        assert client.post("/sign-in", data={"token": "é"}).status_code == 401
        assert (
            "Full rights" in client.post("/sign-in", data={"token": dashboard.tokens.owner}, follow_redirects=True).text
        )
        assert client.post("/sign-out", follow_redirects=True).status_code == 401


def test_cross_origin_requests_are_rejected(dashboard, owner_client, context):
    entry_count = get_entry_count(context)
    for headers in (
        {"Host": "example.invalid"},
        {"Host": f"127.0.0.1.example.invalid:{dashboard.port}"},
        {"Origin": "https://example.invalid"},
        {"Origin": f"http://127.0.0.1:{dashboard.port + 1}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert owner_client.get("/api/transactions", headers=headers).status_code == 403, headers
        assert owner_client.post("/freeze", data={"frozen": "yes"}, headers=headers).status_code == 403, headers
    assert get_entry_count(context) == entry_count
    followed = owner_client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})
    assert followed.status_code == 200
    assert "script-src 'self';" in followed.headers["content-security-policy"]
    assert "unsafe" not in followed.headers["content-security-policy"]
    assert not [name for name in followed.headers if name.startswith("access-control")]


def test_invalid_input_returns_400_with_cause(owner_client):
    for path, cause in {
        "/payments?from=soon": "not a date",
        "/payments?cursor=x": "not the cursor",
        "/spending/service?cursor=x": "whole number",
        "/spending/day?cursor=x": "whole number",
        "/activity?status=fine": "ok or error",
        "/tools?try=(": "(",
        "/export/payments.csv?to=never": "is not a date",
    }.items():
        response = owner_client.get(path)
        assert (response.status_code, cause in response.text) == (400, True), path
    for path in ("/payments?from=0001-01-01&to=9999-12-31", "/spending/day?from=0001-01-01&to=9999-12-31&q=%00%ff"):
        assert owner_client.get(path).status_code == 200
    for path in ("/log", "/review", "/budgets", "/freeze", "/tools"):
        assert owner_client.post(path, content=b"form_key=1&\xff=%ff&&").status_code == 400, path
    assert owner_client.get("/payments/none").status_code == owner_client.get("/nowhere").status_code == 404
    assert owner_client.post("/api/transactions", content=b" " * (2 * 1024 * 1024 + 1)).status_code == 413
