"""Prometheus metrics, and JSON log lines for denials and failed sign-ins."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import get_policy
from owl_ledger.ledger.queries import sum_payments
from owl_ledger.model.call import Call, Decision
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.store.database import Database, count_entries
from owl_ledger.store.refusals import find_by_id

DECISIONS: Final = Counter("owl_decisions", "Decisions of this server.", ("verdict", "cause"))
FAILED_SIGN_INS: Final = Counter("owl_failed_sign_ins", "Requests with a missing, invalid or insufficient token.")
SPOOLED_EVENTS: Final = Counter("owl_spooled_events", "Events that agents delivered late, from their spools.")
LOCK_WAIT_SECONDS: Final = Histogram("owl_lock_wait_seconds", "Time that tool calls waited for the write lock.")
BATCH_SIZE: Final = Histogram("owl_batch_size", "Requests in one commit.", buckets=(1, 2, 4, 8, 16, 32, 64))
BATCH_RETRIES: Final = Counter("owl_batch_retries", "Batches that were rolled back and run again.", ("cause",))

_MAX_SIGN_IN_LINES_PER_SECOND: Final = 20  # Anyone can cause one, without a token.
_sign_in_window = [0, 0]  # The current second, and its line count.


def measure_lock_waits(db: Database) -> None:
    """Make `db` report the duration of each `begin_write`."""
    begin_write = db.begin_write

    def begin_timed_write(*, durable: bool, short_timeout: bool = False) -> None:
        with LOCK_WAIT_SECONDS.time():
            begin_write(durable=durable, short_timeout=short_timeout)

    db.begin_write = begin_timed_write  # type: ignore[method-assign]


class DecisionEvent(NamedTuple):
    verdict: str
    causes: list[str]
    token: str
    tool: str
    session: str
    id: str | None


def describe_decision(context: LedgerContext, call: Call, decision: Decision) -> DecisionEvent:
    causes: list[str] = []
    if decision.verdict != "allow":
        refusal = find_by_id(context.db, decision.id) if decision.id else None
        # Without a refusal, the id is that of a payment with an unknown outcome.
        causes = list(refusal["rules"]) if refusal else ["unknown" if decision.id else "ledger"]
    return DecisionEvent(decision.verdict, causes, context.token_name, call.tool[:200], call.session[:200], decision.id)


def report_decision(event: DecisionEvent) -> None:
    DECISIONS.labels(event.verdict, event.causes[0] if event.causes else "none").inc()
    if event.verdict != "allow":
        _write_log_line("denial", event._asdict())


def report_failed_sign_in(path: str, status: int, client_address: str) -> None:
    FAILED_SIGN_INS.inc()
    if (second := int(time.monotonic())) != _sign_in_window[0]:
        _sign_in_window[:] = second, 0
    _sign_in_window[1] += 1
    if _sign_in_window[1] <= _MAX_SIGN_IN_LINES_PER_SECOND:
        _write_log_line("failed_sign_in", {"path": path, "status": status, "client": client_address})


def _write_log_line(event_name: str, fields: dict[str, object]) -> None:
    with suppress(OSError):
        sys.stderr.write(json.dumps({"time": format_timestamp(time.time()), "event": event_name, **fields}) + "\n")


def render_metrics(context: LedgerContext) -> bytes:
    ledger_registry = CollectorRegistry()
    ledger_registry.register(_LedgerCollector(context))
    return generate_latest(REGISTRY) + generate_latest(ledger_registry)


class _LedgerCollector:
    """Gauges of the whole ledger, which are equal on every server."""

    def __init__(self, context: LedgerContext) -> None:
        self._context = context

    def collect(self) -> Iterator[GaugeMetricFamily]:
        context = self._context
        spend = GaugeMetricFamily("owl_spend", "Total of all payments.", labels=("currency", "bucket"))
        for total in sum_payments(context, PaymentQuery()):
            if total.currency:
                spend.add_metric((total.currency, total.bucket), float(total.amount))  # The format has only floats.
        yield spend
        yield GaugeMetricFamily("owl_entries", "Entries in the ledger.", count_entries(context.db))
        yield GaugeMetricFamily("owl_frozen", "1 if payments are frozen.", get_policy(context).frozen)
        spool_depth = 0
        with suppress(OSError):
            spool_depth = len(os.listdir(context.home.spool))
        yield GaugeMetricFamily("owl_spool_depth", "Events in the spool of this server's home.", spool_depth)
