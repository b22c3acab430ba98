"""A real dashboard on a free port, and ledgers to show on it."""

import json
import threading
from contextlib import contextmanager
from unittest import mock

import httpx2
import uvicorn

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger import policy
from owl_ledger.ledger.records import build_record
from owl_ledger.model.call import Call, Result
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from owl_ledger.model.timestamps import HOUR, format_timestamp
from owl_ledger.store.home import Home
from owl_ledger.web import process
from owl_ledger.web.app import create_app
from owl_ledger.web.local_server import build_local_config
from owl_ledger.web.local_tokens import load_or_create_tokens
from tests.support.postgres import find_free_port
from tests.support.receiver import wait_until

HTML_PAYLOAD = '<script>document.title="taken"</script><img src=x onerror=alert(1)>'
PAGE_PATHS = (
    *("/", "/payments", "/spending/service", "/spending/skill", "/spending/tool", "/spending/day"),
    *("/spending/payee", "/spending/agent", "/spending/tag", "/spending/tag?key=project"),
    *("/log", "/review", "/stopped", "/budgets", "/activity", "/tools"),
)


class RunningDashboard:
    def __init__(self, home, port):
        self.home, self.port, self.url = home, port, f"http://127.0.0.1:{port}"
        self.tokens = load_or_create_tokens(home)

    def create_client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx2.Client(base_url=self.url, headers=headers, trust_env=False, verify=False, timeout=60)


@contextmanager
def serve_in_process(path):
    home = Home(path)
    with mock.patch.dict("os.environ", SPEND_LEDGER_PORT=str(find_free_port())):
        server, _ = process.start_server(home)
    try:
        yield RunningDashboard(home, server.port)
    finally:
        process.stop_server(home)


@contextmanager
def serve_in_thread(home):
    """Serve in this process, so that monkeypatches apply."""
    dashboard = RunningDashboard(home, find_free_port())
    server = uvicorn.Server(uvicorn.Config(create_app(build_local_config(home)), port=dashboard.port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield dashboard
    finally:
        server.should_exit = True
        thread.join()


def make_numbered_transfer(number, amount="5", session="s1"):
    args = {"wallet": "main", "chain": "base", "token": "USDC", "amount": amount, "to": f"0x{number:040x}"}
    return Call("mp_token_transfer", args, session)


def run_transfer(ledger, call, result=None):
    """Run a transfer through the guard. Returns its record, or None if it was refused."""
    if ledger.before(call).verdict != "allow":
        return None
    receipt = f"signature: 0x{call.args['to'][2:]:a>64}\nmessage: Transfer complete"
    return ledger.after(call, Result(result or receipt))[0]


def populate_edge_cases(path):
    """Long names, many currencies, markup, and records of any shape, as imports bring them."""
    with LedgerClient(path) as ledger:
        now = ledger.context.get_unix_time()
        prices = (("1234567.89", "USD"), ("980000", "JPY"), ("0.000000000000000001", "ETH"), ("19.99", "EUR"))
        prices += (("0.00012345", "BTC"), ("0.001", "USDC"), ("3.141592653", "SOL"), (None, "USDC"), ("7", None))
        names = (HTML_PAYLOAD, "=SUM(1,2)", "a-very-long-name-" * 20, "\u202egnp.exe", "支払いサービス", *"abcdefghij")
        states = ({}, {}, {"status": "pending"}, {"status": "unknown"}, {}, {"status": "unverified"}, {"test": True})
        states += ({"kind": "refund"}, {"status": "failed"}, {"kind": "swap"}, {"charge": True}, {}, {})
        records = []
        for number in range(900):
            (value, currency), name = prices[number % len(prices)], names[number % len(names)]
            context = {"user_request": f"{name} " * 30, "skill": name, "tool_name": name, "session_key": name}
            fields = {"service": {"name": name}, "amount": {"value": value, "currency": currency}, "context": context}
            fields |= {"receipt_url": "javascript:alert(1)", "payee": name, **states[number % len(states)]}
            records.append(build_record(f"crowd/{number}?", format_timestamp(now - 60 - number * HOUR), fields))
        malformed = {
            "service": "text",
            "amount": {"value": {"a": 1}},
            "context": [],
            "status": 7,
            "tx_hash": ["\ud800"],
        }
        records += [
            build_record("odd", "soon", malformed),
            build_record("early", "0001-01-01T00:00:00Z", {"review": HTML_PAYLOAD}),
        ]
        with ledger.context.open_transaction() as transaction:
            transaction.append_payments(records)
        for limit, per in (("10 USDC", "day"), ("5 USD", "week"), ("100000000 JPY", "month"), ("50 USDC", "call")):
            policy.set_budget(ledger.context, Budget(parse_money(limit), per))
        policy.set_budget(ledger.context, Budget(parse_money("1 ETH"), "session", service=names[2]))
        ledger.prompt("s1", HTML_PAYLOAD)
        ledger.after(
            Call(HTML_PAYLOAD, {"text": HTML_PAYLOAD * 400, "wallet": HTML_PAYLOAD}, "s1"),
            Result(json.dumps([HTML_PAYLOAD]), True),
        )
        for number in range(1, 7):
            run_transfer(ledger, make_numbered_transfer(number))
        policy.set_frozen(ledger.context, True)
