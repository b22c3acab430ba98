"""Import other tools' files into the ledger."""
