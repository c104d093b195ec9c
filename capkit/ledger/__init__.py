"""Decode ledger entries, verify their signatures, and resolve which keys are trusted."""
