"""`owl policy export` and `apply`."""

from owl_ledger.guard.budgets import build_budget_scope
from owl_ledger.ledger.approvals import build_recurring_approval_state, list_recurring_approvals
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.patterns import encode_pattern
from owl_ledger.ledger.policy import load_policy, log_owner_action
from owl_ledger.ledger.policy_file import PolicyDocument, diff_policies, format_policy, parse_policy
from owl_ledger.ledger.settings import LEDGER_SETTINGS, LEDGER_SETTINGS_KEY
from owl_ledger.store import budget_counters
from owl_ledger.store.state import load_state, load_stored_patterns
from owl_ledger.store.store import Transaction


def load_policy_document(context: LedgerContext) -> PolicyDocument:
    db, settings = context.db, context.load_settings()
    policy, patterns = load_policy(db), load_stored_patterns(db, "patterns")
    values = {name: getattr(settings, name) for name in LEDGER_SETTINGS}
    return PolicyDocument(values, policy.limits, list(policy.budgets), patterns, list_recurring_approvals(db))


@operation("viewer", name="export_policy")
def export_policy(context: LedgerContext) -> str:
    """Return the policy as TOML."""
    return format_policy(load_policy_document(context))


@operation("owner", name="apply_policy", is_slow=True)
def apply_policy(context: LedgerContext, text: str, dry_run: bool = False) -> list[str]:
    """Replace the policy with the TOML `text` in one signed entry. Return the removed and added rules."""
    document = parse_policy(text)
    with context.open_transaction() as transaction:
        current = load_policy_document(context)
        changes = diff_policies(current, document._replace(settings=current.settings | document.settings))
        if changes and not dry_run:
            store_policy_document(context, transaction, document)
    return changes


def store_policy_document(context: LedgerContext, transaction: Transaction, document: PolicyDocument) -> None:
    db, now = transaction.db, transaction.timestamp
    added_times = {pattern.tool_name_pattern: pattern.added_at for pattern in load_stored_patterns(db, "patterns")}
    patterns = (item._replace(added_at=added_times.get(item.tool_name_pattern, now)) for item in document.patterns)
    state = {
        "budgets": [budget.to_json() for budget in document.budgets],
        "limits": document.limits.to_json(),
        "patterns": list(map(encode_pattern, patterns)),
        LEDGER_SETTINGS_KEY: load_state(db, LEDGER_SETTINGS_KEY).get(LEDGER_SETTINGS_KEY, {}) | document.settings,
        **build_recurring_approval_state(db, document.recurring_approvals),
    }
    log_owner_action(transaction, "policy apply", state)
    zone = context.load_settings().zone
    for budget in document.budgets:
        scope = build_budget_scope(budget, now, "", zone)
        if scope and scope.start_time:  # Create the counter now, so that no hook waits for the scan.
            budget_counters.read_counter(db, scope, persist=True)
