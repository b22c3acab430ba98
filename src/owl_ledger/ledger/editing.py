"""`owl spend edit`: correct a payment by appending an amendment."""

import re
from typing import Final

from owl_ledger.guard.payment_state import build_amount_changes
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import parse_typed_money, parse_typed_timestamp
from owl_ledger.ledger.month_close import require_open_month
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import load_policy
from owl_ledger.ledger.records import append_amendment
from owl_ledger.model.errors import NotFoundError, UsageError
from owl_ledger.model.record import PaymentRecord, RecordChanges, get_money, get_section
from owl_ledger.model.redact import mask_key_material, redact_json
from owl_ledger.store import payments

MAX_TEXT_LENGTH: Final = 1000
MAX_TAG_COUNT: Final = 20
_TAG_KEY: Final = re.compile(r"[\w.-]{1,64}")


@operation("owner", name="edit_payment")
def edit_payment(
    context: LedgerContext,
    payment_id: str,
    reason: str,
    amount: str = "",
    date: str = "",
    payee: str = "",
    tags: dict[str, str] | None = None,
    note: str | None = None,
) -> PaymentRecord:
    """Return the amended record. `amount` is text such as "49.99 USD". An empty tag value or `note` removes it."""
    if not reason.strip():
        raise UsageError("An edit needs a reason, which is stored with it.")
    if max(len(text) for text in (reason, payee, note or "")) > MAX_TEXT_LENGTH:
        raise UsageError(f"The reason, payee and note are each limited to {MAX_TEXT_LENGTH} characters.")
    zone = context.load_settings().zone
    with context.open_transaction() as transaction:
        stored = payments.find_by_id(transaction.db, payment_id)
        if stored is None:
            raise NotFoundError(f"No payment has the id {payment_id[:80]!r}.")
        record = stored.record
        changes: RecordChanges = {}
        if date and (timestamp := parse_typed_timestamp(date, transaction.timestamp, zone)) != record.get("timestamp"):
            changes["corrected_timestamp"] = timestamp
        if payee.strip() not in ("", record.get("payee")):
            changes["payee"] = payee.strip()
        if note is not None and (note.strip() or None) != record.get("memo"):
            changes["memo"] = note.strip() or None
        old_tags = get_section(get_section(record, "context"), "tags")
        if tags and (new_tags := validate_tags(old_tags | tags)) != old_tags:
            changes["context"] = {"tags": new_tags}
        changes = mask_key_material(redact_json(changes))
        if amount:
            if len(amount.split()) != 2:
                raise UsageError(f'{amount[:60]!r} is not an amount with its currency, such as "49.99 USD".')
            if (money := parse_typed_money(*amount.split())) != get_money(get_section(record, "amount")):
                changes.update(build_amount_changes(record, money, load_policy(transaction.db)))
        if not changes:
            raise UsageError("The edit changes nothing. Give another amount, date, payee, tag or note.")
        for timestamp in (record["timestamp"], changes.get("corrected_timestamp", record["timestamp"])):
            require_open_month(transaction, timestamp)
        return append_amendment(transaction, record, "owner", mask_key_material(redact_json(reason.strip())), **changes)


def validate_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return `tags` without those whose value is empty."""
    tags = {key: value.strip() for key, value in tags.items() if value.strip()}
    for key, value in tags.items():
        if not _TAG_KEY.fullmatch(key) or len(value) > 200:
            raise UsageError(
                f"The tag {key[:70]!r} needs a key of up to 64 letters, digits, '.', '_' or '-', "
                "and a value of up to 200 characters."
            )
    if len(tags) > MAX_TAG_COUNT:
        raise UsageError(f"A payment has at most {MAX_TAG_COUNT} tags, not {len(tags)}.")
    return tags
