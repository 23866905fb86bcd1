"""Private training, accounting, bounds and the ledger. A site imports it without the audit."""
