"""Evaluate and record one change to the library."""
