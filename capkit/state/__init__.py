"""Derive the state of each capability from the ledger and the library."""
