"""Budgets, limits and the other settings that the owner stores in the ledger."""

from decimal import Decimal
from typing import Final, Literal, NamedTuple
lazy from fnmatch import fnmatchcase

from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import Money, format_decimal
from owl_ledger.model.timestamps import MAX_TIMESTAMP

Period = Literal["call", "session", "day", "week", "month"]
PERIODS: Final[tuple[Period, ...]] = ("call", "session", "day", "week", "month")
SCOPE_NAMES: Final = ("agent", "service", "skill", "tool", "payee")

# Sums by currency. Swaps have separate keys, because a budget may exclude them.
BudgetUsage = dict[str, Decimal]


def build_usage_key(currency: str, *, is_swap: bool) -> str:
    return f"swap:{currency}" if is_swap else currency


def is_listed(patterns: tuple[str, ...], *names: str | None) -> bool:
    """Whether one of `names` matches one of `patterns`, ignoring case. `*` matches any text."""
    return bool(patterns) and any(
        fnmatchcase(_normalize_name(name), _normalize_name(pattern)) for name in names if name for pattern in patterns
    )


def _normalize_name(name: str) -> str:
    """Remove whitespace, a `0x` prefix, and a URL's scheme, port, path and trailing dot."""
    name = "".join(name.casefold().split())
    if "://" in name:
        name = name.partition("://")[2].partition("/")[0]
    host, colon, port = name.rpartition(":")
    return (host if colon and port.isdigit() and "." in host else name).rstrip(".").removeprefix("0x")


class SpendAttributes(NamedTuple):
    """The attributes of a payment that select its budgets."""

    timestamp: str
    session: str
    agent: str
    service: str
    skill: str
    tool: str
    payee: str | None


class BudgetCharge(NamedTuple):
    attributes: SpendAttributes
    money: Money | None  # The amount or its hold; None if both are unknown.
    currency: str | None  # May be known where `money` is not.
    is_swap: bool = False
    is_count_unknown: bool = False  # `money` is the amount of one iteration of a loop.


class BudgetScope(NamedTuple):
    """The payments that a budget sums. Names are lowercase, and an empty one matches everything."""

    session: str = ""
    end_time: str = MAX_TIMESTAMP
    start_time: str = ""
    agent: str = ""
    service: str = ""
    skill: str = ""
    tool: str = ""
    payee: str = ""
    window_seconds: int = 0  # If set, `start_time` advances with the clock.

    def includes_spend(self, spend: SpendAttributes) -> bool:
        return (
            self.start_time <= spend.timestamp < self.end_time
            and self.session in ("", spend.session)
            and self.agent in ("", spend.agent.casefold())
            and self.service in ("", spend.service.casefold())
            and self.skill in ("", spend.skill.casefold())
            and (not self.tool or is_listed((self.tool,), spend.tool, spend.tool.rpartition("__")[2]))
            and (not self.payee or is_listed((self.payee,), spend.payee, spend.service))
        )


class Budget(NamedTuple):
    limit: Money
    per: str  # One of PERIODS, or the duration of a rolling window, such as "24h".
    agent: str = ""
    service: str = ""
    skill: str = ""
    rates: tuple[Money, ...] = ()  # The value of one unit of each other currency.
    assume: Decimal | None = None  # The hold for a call with an unknown price.
    swaps: bool = True
    tool: str = ""
    payee: str = ""
    stablecoins: bool = True  # When a USD budget is set, USDC and USDT get a default rate of 1.

    @property
    def id(self) -> str:
        """Setting a budget with the same id replaces it."""
        names = (f"{label}={name}" for label, name in self.scope_names.items() if name)
        return ":".join((self.limit.currency.lower(), self.per, *names))

    @property
    def scope_names(self) -> dict[str, str]:
        return {label: getattr(self, label) for label in SCOPE_NAMES}

    @property
    def name_scope(self) -> BudgetScope:
        """The scope without a period or session."""
        return BudgetScope("", MAX_TIMESTAMP, "", self.agent, self.service, self.skill, self.tool, self.payee)

    def __str__(self) -> str:
        names = "".join(f" for {label} {name}" for label, name in self.scope_names.items() if name)
        return f"{self.limit} {'a' if self.per in PERIODS else 'in any'} {self.per}{names}"

    def get_rate(self, currency: str) -> Decimal | None:
        if currency == self.limit.currency:
            return Decimal(1)
        return next((rate.value for rate in self.rates if rate.currency == currency), None)

    def to_json(self) -> JsonObject:
        return {
            "id": self.id,
            "limit": format_decimal(self.limit.value),
            "currency": self.limit.currency,
            "per": self.per,
            **self.scope_names,
            "rates": _encode_amounts(self.rates),
            "assume": None if self.assume is None else format_decimal(self.assume),
            "swaps": self.swaps,
            "stablecoins": self.stablecoins,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Budget:
        return cls(
            Money(Decimal(data["limit"]), data["currency"]),
            data["per"],
            rates=_decode_amounts(data["rates"]),
            assume=None if data["assume"] is None else Decimal(data["assume"]),
            swaps=data["swaps"],
            stablecoins=data.get("stablecoins", False),
            **{label: data.get(label, "") for label in SCOPE_NAMES},
        )


class Limits(NamedTuple):
    ask_above: tuple[Money, ...] = ()
    ask_new_payee: bool = False
    allowed_payees: tuple[str, ...] = ()
    refused_payees: tuple[str, ...] = ()
    per_minute: int | None = None

    def to_json(self) -> JsonObject:
        return {
            "ask_above": _encode_amounts(self.ask_above),
            "ask_new_payee": self.ask_new_payee,
            "allowed_payees": self.allowed_payees,
            "refused_payees": self.refused_payees,
            "per_minute": self.per_minute,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Limits:
        return cls(
            _decode_amounts(data["ask_above"]),
            data["ask_new_payee"],
            tuple(data["allowed_payees"]),
            tuple(data["refused_payees"]),
            data["per_minute"],
        )


def _encode_amounts(amounts: tuple[Money, ...]) -> dict[str, str]:
    return {money.currency: format_decimal(money.value) for money in amounts}


def _decode_amounts(amounts: dict[str, str]) -> tuple[Money, ...]:
    return tuple(Money(Decimal(value), currency) for currency, value in amounts.items())


class Policy(NamedTuple):
    budgets: tuple[Budget, ...] = ()
    limits: Limits = Limits()
    frozen: bool = False
    own_merchants: tuple[str, ...] = ()  # Services whose card charges are the owner's income.
    other_merchants: tuple[str, ...] = ()  # Services whose card charges the owner has marked as spending.
    is_observing: bool = False  # Violations are recorded, and only a freeze denies a payment.

    def has_budget_for(self, currency: str) -> bool:
        return any(budget.get_rate(currency) is not None for budget in self.budgets)
