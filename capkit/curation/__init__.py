"""Merge, promote and adopt capabilities."""
