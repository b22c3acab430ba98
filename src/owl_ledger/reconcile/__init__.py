"""Compare the ledger with an external record: a statement, an export, or a blockchain node."""
