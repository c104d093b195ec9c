"""Evaluate a branch against its base."""
