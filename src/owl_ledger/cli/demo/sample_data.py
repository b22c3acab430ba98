"""Generate a month of demo spending by running simulated tool calls through the real guard on a simulated clock."""

import random
from decimal import Decimal
from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger import patterns, policy
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.model.money import parse_money
from owl_ledger.model.payment import Pattern
from owl_ledger.model.policy import Budget
from owl_ledger.model.record import PaymentRecord
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from owl_ledger.reports.sample_marker import mark_as_sample

_DAY_COUNT: Final = 30
# The request, its skill, and the USDC price of each paid resource.
_RESEARCH_TASKS: Final = (
    ("Brief me on yesterday's markets", "market-brief", {"quotes.example.com": "0.25", "news.example.com": "0.40"}),
    ("Find contacts at this week's new leads", "lead-research", {"contacts.example.com": "1.20"}),
    ("Compare our prices with the three main rivals", "price-watch", {"scrape.example.com": "0.35"}),
    ("Draw a header image for the newsletter", "newsletter", {"images.example.com": "0.80"}),
    ("Summarise the latest quarterly filings", "market-brief", {"filings.example.com": "0.95"}),
)
# Days before today -> the request, the merchant and the price in cents.
_PURCHASES: Final = {
    27: ("Renew the domain for a year", "domains", 1898),
    22: ("Order more shipping labels", "office", 3450),
    16: ("Top up the GPU credits", "compute", 5000),
    11: ("Buy the icon set that we picked", "assets", 2900),
    6: ("Order a toner cartridge", "office", 4271),
    2: ("Top up the GPU credits", "compute", 5000),
    0: ("Order two boxes of envelopes", "office", 1840),
}
_TRANSLATOR, _DESIGNER = "0x" + "5a17c0de" * 5, "0x" + "d351a9e4" * 5


class _SimulatedAgent:
    """Makes calls as a host would, and advances the simulated clock."""

    def __init__(self, context: LedgerContext) -> None:
        self._end_time = self._unix_time = context.get_unix_time()
        self._session = self._skill = ""
        self.random = random.Random(7)
        self.client = LedgerClient(context.home.path, clock=lambda: self._unix_time)

    def set_time_before_end(self, days: int, hours: float) -> None:
        self._unix_time = self._end_time - days * DAY - hours * HOUR - self.random.uniform(0, 10 * MINUTE)

    def start_session(self, request: str, skill: str = "") -> None:
        self._session, self._skill = f"sample-{self.generate_hex(4)}", skill
        self.client.prompt(self._session, request)
        self.call_tool("Read", {"file_path": "notes/today.md"}, "Three items are open.")

    def generate_hex(self, size: int) -> str:
        return self.random.randbytes(size).hex()

    def call_tool(self, tool: str, args: Json, result: Json, *, is_error: bool = False) -> list[PaymentRecord]:
        call = Call(tool, args, self._session, f"call-{self.generate_hex(6)}", "sample/assistant", self._skill)
        self._unix_time += self.random.uniform(2, 20)
        if self.client.before(call).verdict != "allow":
            return []
        self._unix_time += self.random.uniform(0.3, 2)
        return self.client.after(call, Result(result, is_error))

    def fetch_paid_resource(self, host: str, price: str, path: str) -> None:
        payment = {"success": True, "transactionHash": f"0x{self.generate_hex(32)}"}
        receipt = {"protocol": "x402", "network": "base", "price": f"${price}", "payment": payment}
        blocks = [
            {"type": "text", "text": encode_json(block)} for block in ({"results": self.random.randint(3, 40)}, receipt)
        ]
        self.call_tool("mcp__agentcash__fetch", {"url": f"https://{host}/v1/{path}"}, {"content": blocks})

    def send_transfer(self, to: str, amount: str, *, times_out: bool = False) -> list[PaymentRecord]:
        args = {"wallet": "main", "chain": "base", "token": "USDC", "amount": amount, "to": to}
        result = (
            "Request timed out" if times_out else f"signature: 0x{self.generate_hex(32)}\nmessage: Transfer complete"
        )
        return self.call_tool("mp_token_transfer", args, result, is_error=times_out)

    def complete_checkout(self, merchant: str, cents: int, cart: str) -> None:
        order = {"id": f"ord_{self.generate_hex(4)}", "permalink_url": f"https://{merchant}.example.com/orders/{cart}"}
        totals = [{"type": "total", "amount": cents}]
        result = {"id": cart, "status": "completed", "currency": "usd", "totals": totals, "order": order}
        command = f"curl -s -X POST https://{merchant}.example.com/checkout_sessions/{cart}/complete -d @payment.json"
        self.call_tool("Bash", {"command": command}, encode_json(result))


def _simulate_research(agent: _SimulatedAgent, request: str, skill: str, prices: dict[str, str]) -> None:
    agent.start_session(request, skill)
    agent.call_tool("WebSearch", {"query": request.lower()}, "10 results")
    for host, price in prices.items():
        for page in range(agent.random.randint(1, 3)):
            agent.fetch_paid_resource(host, price, f"search/{page + 1}")
    if agent.random.random() < 0.08:  # A duplicate request.
        agent.fetch_paid_resource(host, price, "search/1")
    agent.call_tool("Write", {"file_path": f"reports/{skill}.md", "content": "..."}, "Written.")


def _simulate_purchase(agent: _SimulatedAgent, request: str, merchant: str, cents: int) -> None:
    agent.start_session(request, "purchasing")
    agent.call_tool("WebFetch", {"url": f"https://{merchant}.example.com/cart"}, "1 item in the cart")
    agent.complete_checkout(merchant, cents, f"cs_{agent.generate_hex(4)}")


def _simulate_duplicate_invoice(agent: _SimulatedAgent, amount: str) -> None:
    agent.start_session("Pay the translator's invoice", "invoices")
    agent.call_tool("Read", {"file_path": "invoices/translation.txt"}, f"Due: {amount} USDC on Base")
    for _ in range(3):
        agent.send_transfer(_TRANSLATOR, amount)


def _simulate_timeout(agent: _SimulatedAgent, amount: str) -> list[PaymentRecord]:
    agent.start_session("Send the designer the deposit for the new logo", "invoices")
    agent.call_tool("mp_token_balance_list", {"wallet": "main", "chain": "base"}, "USDC 412.60")
    return [record for _ in range(2) for record in agent.send_transfer(_DESIGNER, amount, times_out=True)]


def _simulate_booking(agent: _SimulatedAgent) -> None:
    agent.start_session("Book a meeting room for Thursday morning", "scheduling")
    agent.call_tool("reserve_room", {"venue": "rooms.example.com", "hours": 2}, {"room": "Birch", "total": "24.00"})


def _add_booking_pattern(agent: _SimulatedAgent) -> None:
    agent.set_time_before_end(_DAY_COUNT, 0)
    pattern = Pattern("reserve_room", "Books a meeting room", "office", "result.total", "args.venue", "USD")
    patterns.add_pattern(agent.client.context, pattern)


def _set_budgets(agent: _SimulatedAgent) -> None:
    """Called last, so that no earlier simulated call is held by a budget."""
    agent.set_time_before_end(0, 0.3)
    policy.set_budget(agent.client.context, Budget(parse_money("40 USDC"), "day"))
    policy.set_budget(agent.client.context, Budget(parse_money("150 USDC"), "week"))
    policy.set_budget(agent.client.context, Budget(parse_money("300 USD"), "month", assume=Decimal(50)))
    agent.start_session("Pay the designer the rest of the fee", "invoices")
    agent.send_transfer(_DESIGNER, "120")


def _simulate_day(agent: _SimulatedAgent, days_ago: int) -> None:
    tasks = [_RESEARCH_TASKS[0], *agent.random.sample(_RESEARCH_TASKS[1:], agent.random.randint(1, 3))]
    for number, task in enumerate(tasks):
        agent.set_time_before_end(days_ago, 4 - number * 0.6)
        _simulate_research(agent, *task)
    agent.set_time_before_end(days_ago, 1.8)
    if days_ago in _PURCHASES:
        _simulate_purchase(agent, *_PURCHASES[days_ago])
    agent.set_time_before_end(days_ago, 1.2)
    if days_ago in (24, 10, 1):
        _simulate_duplicate_invoice(agent, str(12 + days_ago // 4))
    if days_ago == 18:
        for record in _simulate_timeout(agent, "10"):
            resolve_payment(agent.client.context, record["id"], True)
    if days_ago == 8:
        fields = {"service": {"name": "Conference ticket"}, "amount": {"value": "65", "currency": "USD"}}
        log_payment(agent.client.context, fields)
    if days_ago == 1:
        _simulate_booking(agent)
    if days_ago == 0:
        _simulate_timeout(agent, "25")


def generate_sample_month(context: LedgerContext) -> None:
    """Add 30 days of payments up to now, and mark the home as demo data."""
    mark_as_sample(context.home)
    agent = _SimulatedAgent(context)
    with agent.client:
        _add_booking_pattern(agent)
        for days_ago in reversed(range(_DAY_COUNT)):
            _simulate_day(agent, days_ago)
        _set_budgets(agent)
    verify_ledger(context)
