"""Classical reconstruction, which needs no weights."""
