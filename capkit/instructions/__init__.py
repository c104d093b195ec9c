"""Discover, build and check the instruction files that agents read."""
