"""Detect incidents in transcript events."""
