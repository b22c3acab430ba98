"""Read-only integrity checks. `runner.audit_ledger` runs them all."""
