"""The review queue: calls pending approval and unresolved payments, with the commands that decide each."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, Final

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import get_policy
from owl_ledger.ledger.queries import get_payment_page, list_refusals
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.leg_summary import format_leg_total, format_payees
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import Leg, PaymentRecord, get_section, get_service_name
from owl_ledger.reports.formatting import format_record_amount

_REASONS: Final = {
    "unknown": "Nobody knows whether it was paid.",
    "unverified": "It looks like a payment, but no rule confirms it.",
    "watched": "Only a community pattern matched, so its tool is not guarded until you run `owl patterns adopt`.",
}


def load_review_queue(context: LedgerContext, limit: int = 200, *, include_observed: bool = True) -> list[JsonObject]:
    """Return the newest `limit` items of each kind.

    Each has `id`, `kind` (held, unknown, unverified, flagged, shop or observed), `timestamp`, `service`, `payee`,
    `agent`, the total `amount` as text, `why`, `tool`, `commands`, and the refusal or payment itself as `item`.
    """
    queue = [_build_approval_item(refusal) for refusal in list_refusals(context, limit=limit, held_only=True)]
    for kind in ("unknown", "unverified", "flagged"):
        queue += [_build_resolution_item(kind, record) for record in _load_unreviewed_payments(context, kind, limit)]
    charges_by_service = {
        get_service_name(record).casefold(): record
        for record in reversed(_load_unreviewed_payments(context, "charge", limit))
    }
    queue += map(_build_merchant_item, charges_by_service.values())
    if include_observed and get_policy(context).is_observing:
        observed = (refusal for refusal in list_refusals(context, limit=limit) if refusal["state"] == "observed")
        queue += (
            _build_item("observed", refusal, refusal["legs"], f"It ran, but would be stopped: {refusal['cause']}")
            for refusal in observed
        )
    return queue


def _load_unreviewed_payments(context: LedgerContext, kind: str, limit: int) -> list[PaymentRecord]:
    return get_payment_page(context, PaymentQuery(review=kind), limit=limit).items


def _build_item(kind: str, item: Mapping[str, Any], legs: Sequence[Leg], reason: str, *commands: str) -> JsonObject:
    return {
        "id": item["id"],
        "kind": kind,
        "timestamp": item["timestamp"],
        "service": ", ".join(dict.fromkeys(map(get_service_name, legs))) or "unknown",
        "payee": format_payees(legs) or "unknown",
        "agent": get_section(item, "context").get("agent") or item.get("token"),
        "amount": format_leg_total(legs) if kind in ("held", "observed") else format_record_amount(item),
        "why": reason,
        "tool": get_section(item, "context").get("tool_name"),
        "commands": list(commands),
        "item": item,
    }


def _build_approval_item(refusal: JsonObject) -> JsonObject:
    commands = (f"owl {verb} {refusal['id']}" for verb in ("approve", "reject"))
    return _build_item("held", refusal, refusal["legs"], refusal["cause"], *commands)


def _build_resolution_item(kind: str, record: PaymentRecord) -> JsonObject:
    resolve = f"owl resolve {shlex.quote(str(record['id']))}"
    paid = f'{resolve} --paid --amount "AMOUNT CURRENCY"' if record.get("review") else f"{resolve} --paid"
    reason = _REASONS["watched" if record.get("watched") else kind] if kind != "flagged" else ""
    return _build_item(kind, record, [record], str(record.get("review") or reason), paid, f"{resolve} --not-paid")


def _build_merchant_item(record: PaymentRecord) -> JsonObject:
    command = f"owl shop {shlex.quote(get_service_name(record))}"
    reason = "Charges here count as spending. If this is your own shop, they are income."
    return _build_item("shop", record, [record], reason, f"{command} --mine", f"{command} --not-mine")
