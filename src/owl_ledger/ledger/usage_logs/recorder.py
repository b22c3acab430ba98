"""Record each line of the usage log as a payment, exactly once."""

from hashlib import sha256

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import load_policy
from owl_ledger.ledger.records import build_record, generate_payment_id
from owl_ledger.ledger.usage_logs import SERVICE
from owl_ledger.ledger.usage_logs.call_matching import join_lines
from owl_ledger.ledger.usage_logs.clawrouter import CURRENCY, MAX_NAME_LENGTH, UsageLine, is_tool_tier
from owl_ledger.ledger.usage_logs.positions import LogPosition, build_positions_prefix
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import format_decimal, parse_amount
from owl_ledger.model.record import PaymentRecord
from owl_ledger.model.timestamps import parse_timestamp
from owl_ledger.store.payments import find_by_idempotency_keys
from owl_ledger.store.rows import to_index_key
from owl_ledger.store.state import load_state

MAX_BATCH_LINES = 10_000


@operation("reporter", name="record_usage")
def record_usage(context: LedgerContext, place: str, name: str, position: LogPosition, usages: list[UsageLine]) -> int:
    """Store `usages` and their file's `position` in one transaction. Return the number of new lines."""
    if len(usages) > MAX_BATCH_LINES or max(map(len, (position.tail, position.version))) > MAX_NAME_LENGTH:
        raise InvalidInputError(f"The usage log batch exceeds the limit of {MAX_BATCH_LINES} lines.")
    lines = {str(line["idempotency_key"]): line for line in map(_build_usage_record, usages)}
    key = f"{build_positions_prefix(context.token_name, place)}:{to_index_key(name)}"
    with context.open_transaction() as transaction:
        for record in find_by_idempotency_keys(transaction.db, list(lines)):
            if "usage_log" in record:  # An agent can give any key to a payment that it makes.
                lines.pop(str(record["idempotency_key"]), None)
        unmatched = join_lines(transaction, list(lines.values()), load_policy(transaction.db))
        ids: set[str] = set()
        for line in unmatched:
            line["id"] = generate_payment_id(transaction, line["timestamp"], ids)
            ids.add(line["id"])
        if unmatched:
            transaction.append_payments(unmatched)
        if load_state(transaction.db, key).get(key) != list(position):
            transaction.append({"entry": "mark", "timestamp": transaction.timestamp, "state": {key: list(position)}})
    return len(lines)


def _build_usage_record(usage: UsageLine) -> PaymentRecord:
    model, tier, route = map(to_index_key, (usage.model, usage.tier, usage.route))
    timestamp = parse_timestamp(usage.timestamp, "A usage log timestamp")
    cost = parse_amount(usage.cost, "A usage log cost")
    if not cost:
        raise InvalidInputError("A usage log line with a cost of 0 is not a payment.")
    # The key includes the cost, so a forged cheaper line cannot suppress this one.
    key = sha256(ascii((usage.key, timestamp, format_decimal(cost))).encode()).hexdigest()[:32]
    record = build_record(
        "",
        timestamp,
        {
            "service": {"url": None, "name": SERVICE, "category": None if is_tool_tier(tier) else "inference"},
            "amount": {"value": format_decimal(cost), "currency": CURRENCY, "chain": None},
            "idempotency_key": f"clawrouter-log-{key}",
            "execution_time_ms": usage.latency_ms,
            "failure_type": "post_payment" if usage.failed else None,
            "status": "failed" if usage.failed else "confirmed",
            "source": "log",
            "usage_log": {"model": model, "tier": tier, "route": route},
        },
    )
    record["context"]["tool_args_summary"] = route or model
    return record
