"""A month's statement as one self-contained, printable HTML page."""

from collections.abc import Iterator
from datetime import date

from jinja2 import Environment, PackageLoader, StrictUndefined

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import describe_time_zone, load_time_zone
from owl_ledger.ledger.receipts import create_checkpoint, load_public_key
from owl_ledger.model.local_time import get_month_range
from owl_ledger.model.money import format_amount
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import SECONDARY_BUCKETS
from owl_ledger.reports.conversion import describe_rates, load_rate_table, round_amount
from owl_ledger.reports.export_rows import iterate_export_rows
from owl_ledger.reports.formatting import format_local_time, format_payee, format_record_amount, format_status
from owl_ledger.reports.spending import format_amounts, summarize_groups, summarize_total


def render_statement(
    context: LedgerContext, month: str, currency: str | None = None, *, include_requests: bool = True
) -> Iterator[bytes]:
    """`month`, such as 2026-03, is in the ledger's time zone. With `currency`, amounts are also converted to it."""
    query = PaymentQuery(*get_month_range(month))
    zone, rates = load_time_zone(context), load_rate_table(context, currency)
    environment = Environment(
        loader=PackageLoader("owl_ledger.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.globals.update(
        format_amount=format_amount,
        format_amounts=format_amounts,
        format_record_amount=format_record_amount,
        format_status=format_status,
        format_time=lambda timestamp: format_local_time(timestamp, zone),
        describe_rates=describe_rates,
        format_payee=format_payee,
        round_amount=round_amount,
    )
    review_queries = [query._replace(review=reason) for reason in ("unknown", "unverified", "flagged")]
    page = environment.get_template("statement.html").stream(
        title=f"{date.fromisoformat(query.starts):%B %Y}",
        zone_name=describe_time_zone(context),
        created_at=context.get_timestamp(),
        include_requests=include_requests,
        target=rates and rates.target,
        totals=summarize_total(context, query, currency),
        secondary_buckets=SECONDARY_BUCKETS,
        services=summarize_groups(context, query, "service", currency),
        unresolved=(
            row for review_query in review_queries for row in iterate_export_rows(context, review_query, rates)
        ),
        payments=iterate_export_rows(context, query, rates),
        checkpoint=create_checkpoint(context),
        key=load_public_key(context),
    )
    page.enable_buffering(2000)
    return (text.encode(errors="backslashreplace") for text in page)
