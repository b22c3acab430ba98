"""Tuples are sent and spooled by position, so a released field may be renamed but never moved."""

from typing import get_args, get_type_hints

from owl_ledger.server.registry import load_operations

RELEASED_FIELDS = {
    "ActivityQuery": "since tool wallet chain status",
    "AdmissionRequest": "call fingerprint intent restricted_action",
    "ApiToken": "name role created revoked",
    "ArchiveResult": "calls archive",
    "Budget": "limit per agent service skill rates assume swaps",
    "Call": "tool args session call_id agent skill can_ask is_proxied",
    "CallReport": "call fingerprint intent result analysis loaded_skill timestamp delivery_id",
    "Decision": "verdict reason id host_call",
    "Intent": "rule expected intent_type",
    "JsonlChunk": "text next_entry",
    "Limits": "ask_above ask_new_payee allowed_payees refused_payees per_minute",
    "LogPosition": "offset tail version",
    "Money": "value currency",
    "Page": "items cursor",
    "Pattern": "tool_name_pattern description category amount_path payee_path currency added_at community",
    "PatternMatches": "calls by_tool latest",
    "PatternSet": "version patterns",
    "Payment": "status kind failure_type amount currency chain payee service url category tx_hash "
    "confirmation_id is_id_shared idempotency_key receipt_url cap is_amount_ambiguous test "
    "charge is_unconfirmed_success",
    "PaymentQuery": "starts ends service skill text status source bucket currency tool session agent review",
    "Policy": "budgets limits frozen own_merchants other_merchants",
    "Problem": "check message entry repairable",
    "Result": "value is_error duration_ms ran running",
    "ResultAnalysis": "payments lookups failed",
    "SpooledDenial": "request request_id reason timestamp",
    "SpooledEvent": "report turn denial",
    "SpooledTurn": "session request",
    "Sum": "group bucket currency amount payments unpriced first_seq",
    "UsageLine": "key timestamp cost model tier route latency_ms failed",
    "VerificationResult": "valid problems advice entries unsigned broken_at total key can_sign repairs",
}


def iterate_tuple_types(annotation):
    is_tuple = hasattr(annotation, "_fields")
    if is_tuple:
        yield annotation
    for child in get_type_hints(annotation).values() if is_tuple else get_args(annotation):
        yield from iterate_tuple_types(child)


def test_released_fields_keep_their_positions():
    annotations = [hint for item in load_operations().values() for hint in get_type_hints(item.function).values()]
    fields = {item.__name__: item._fields for annotation in annotations for item in iterate_tuple_types(annotation)}
    for name, released_fields in RELEASED_FIELDS.items():
        assert list(fields[name][: len(released_fields.split())]) == released_fields.split(), name
