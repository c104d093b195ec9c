"""Append, commit and verify ledger entries."""
