"""`owl serve`: the ledger's operations and the dashboard over HTTP."""
