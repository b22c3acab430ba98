"""The tools of `owl mcp`. Method names, signatures and docstrings are public: the model reads them.

Each method returns its text blocks. None exposes an owner-only operation.
"""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from owl_ledger.hosts.mcp.pagination import PageFormatter, create_formatter, create_list_reader, render_page
from owl_ledger.ledger import queries
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.policy import get_budget_status, get_policy
from owl_ledger.ledger.verification import serialize_verification, verify_ledger
from owl_ledger.model.errors import InvalidInputError, VerificationError
from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.money import parse_currency
from owl_ledger.model.payment import PaymentKind, PaymentStatus
from owl_ledger.model.query import ActivityQuery
from owl_ledger.reports import spending
from owl_ledger.reports.export import encode_activity_csv, encode_json_array
from owl_ledger.reports.filters import build_activity_query, build_payment_query

Cursor = Annotated[str, Field(description="From the note under the previous page.")]
Limit = Annotated[int, Field(description="How many of the newest rows; -1 for all.")]
ActivitySince = Annotated[str, Field(description="From this ISO date or time on. UTC unless it has an offset.")]
Since = Annotated[
    str, Field(description="From this ISO date or time on. In the ledger's time zone unless it has an offset.")
]
Until = Annotated[str, Field(description="Up to and including this ISO date or time.")]
Substring = Annotated[str, Field(description="Part of its name, in any case.")]

_JSON_FORMATTER = create_formatter(encode_json_array)


def _format_json(value: Json) -> list[str]:
    return [encode_json(value, indent=True)]


class LedgerTools:
    def __init__(self, context: LedgerContext) -> None:
        self._context = context

    def _refresh_context(self) -> LedgerContext:
        run_maintenance(self._context)
        return self._context

    def _render_activity(self, query: ActivityQuery, format_rows: PageFormatter, cursor: str, limit: int) -> list[str]:
        return render_page(
            partial(queries.get_activity_page, self._refresh_context(), query), format_rows, cursor, limit
        )

    def owl_ledger_query(
        self,
        limit: Limit = 20,
        tool: str = "",
        wallet: str = "",
        chain: str = "",
        since: ActivitySince = "",
        status: Literal["ok", "error"] | None = None,
        cursor: Cursor = "",
    ) -> list[str]:
        """List logged tool calls, newest first. Names must match exactly. For payments, use owl_spend_list."""
        query = build_activity_query(since, tool=tool, wallet=wallet, chain=chain, status=status)
        return self._render_activity(query, _JSON_FORMATTER, cursor, limit)

    def owl_ledger_stats(self, since: ActivitySince = "") -> list[str]:
        """Count logged tool calls and errors, by tool and by chain."""
        return _format_json(queries.get_activity_stats(self._refresh_context(), build_activity_query(since).since))

    def owl_ledger_export(
        self, format: Literal["json", "csv"], limit: Limit = -1, since: ActivitySince = "", cursor: Cursor = ""
    ) -> list[str]:
        """Export logged tool calls as JSON or CSV, newest first. A long export comes in pages."""
        format_rows = create_formatter(encode_activity_csv) if format == "csv" else _JSON_FORMATTER
        return self._render_activity(build_activity_query(since), format_rows, cursor, limit)

    def owl_ledger_clear(
        self, before: Annotated[str, Field(description="Only calls before this ISO date or time.")] = ""
    ) -> list[str]:
        """Move logged tool calls to an archive file. Payments stay, and a blocked payment stays blocked."""
        archive_activity(self._context, before or None)
        return [f"Cleared entries before {before}" if before else "Ledger cleared"]

    def owl_spend_list(
        self,
        limit: Limit = 20,
        since: Since = "",
        until: Until = "",
        service: Substring = "",
        skill: Substring = "",
        status: PaymentStatus | None = None,
        currency: str = "",
        session: str = "",
        search: Annotated[str, Field(description="Part of a payee or request, or a whole id or hash.")] = "",
        cursor: Cursor = "",
    ) -> list[str]:
        """List payments, newest first, each once. Don't add them up: owl_spend_summary has exact totals."""
        query = build_payment_query(
            since, until, service=service, skill=skill, status=status, currency=currency, session=session, text=search
        )
        return render_page(
            partial(queries.get_payment_page, self._refresh_context(), query),
            _JSON_FORMATTER,
            cursor,
            limit,
            report_remaining=True,
        )

    def owl_spend_summary(
        self,
        by: Literal["day", "week", "month", "service", "skill", "tool", "agent", "payee"] = "month",
        since: Since = "",
        until: Until = "",
        service: Substring = "",
        skill: Substring = "",
        session: str = "",
        cursor: Cursor = "",
    ) -> list[str]:
        """Total spending per currency, overall and for each group. Periods are in the ledger's time zone.

        `totals` is what was spent. Unknown, unverified, test, swap and refund sums stand beside it, not in it.
        `unknown_amounts` counts payments that are in no sum. Never add one currency to another.
        """
        query = build_payment_query(since, until, service=service, skill=skill, session=session)
        context = self._refresh_context()
        if by not in ("day", "week", "month"):
            groups = spending.summarize_groups(context, query, by)
        else:
            periods = spending.summarize_periods(context, query, "daily" if by == "day" else f"{by}ly")["periods"]
            groups = [{"name": name, **periods[name]} for name in sorted(periods, reverse=True)]
        rows = [{key: value for key, value in row.items() if key not in ("total", "currency")} for row in groups]
        totals = spending.compute_totals(queries.sum_payments(context, query))
        return render_page(
            create_list_reader(rows), lambda page: encode_json({**totals, "groups": page}, indent=True), cursor, -1
        )

    def owl_spend_log(
        self,
        amount: Annotated[str, Field(description='In major units, as text: "12.50", not cents.')],
        currency: Annotated[str, Field(description="Such as USD or USDC.")],
        service: Annotated[str, Field(description="Who was paid.")],
        url: str = "",
        chain: str = "",
        tx_hash: str = "",
        idempotency_key: str = "",
        confirmation_id: str = "",
        receipt_url: str = "",
        timestamp: Annotated[str, Field(description="An ISO date or time. Without it, now.")] = "",
        status: PaymentStatus = "confirmed",
        kind: PaymentKind = "payment",
        skill: str = "",
        user_request: Annotated[str, Field(description="What it was for.")] = "",
    ) -> list[str]:
        """Record a payment that was already made and that owl_spend_list doesn't show. This pays nothing.

        It can't be undone, and a hash or key that another payment has is refused.
        """
        if not service.strip():
            raise InvalidInputError("service is empty: name who was paid.")
        fields: JsonObject = {
            "service": {"url": url or None, "name": service, "category": None},
            "amount": {"value": amount, "currency": parse_currency(currency), "chain": chain or None},
            "context": {"skill": skill or None, "user_request": user_request or None},
            "tx_hash": tx_hash,
            "idempotency_key": idempotency_key,
            "confirmation_id": confirmation_id,
            "receipt_url": receipt_url,
        }
        return _format_json(
            log_payment(self._refresh_context(), fields | {"timestamp": timestamp, "status": status, "kind": kind})
        )

    def owl_spend_verify(self) -> list[str]:
        """Check that nothing in the ledger was changed, removed or reordered. A failed check is an error."""
        verification = verify_ledger(self._context)
        texts = _format_json(serialize_verification(verification))
        if not verification.valid:
            raise VerificationError(f"The ledger fails its check. Tell the owner.\n{texts[0]}")
        return texts

    def owl_spend_budget(
        self, session: Annotated[str, Field(description="For a budget per session. Else the last that paid.")] = ""
    ) -> list[str]:
        """Show each budget with what is used, held and left, the other limits, and whether payments are frozen.

        Only the owner can change these.
        """
        context = self._refresh_context()
        policy = get_policy(context)
        budgets = get_budget_status(context, session)
        return _format_json({"frozen": policy.frozen, "budgets": budgets, "limits": policy.limits.to_json()})
