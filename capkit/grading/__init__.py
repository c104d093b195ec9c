"""Evaluate `command` and `diff` checks on an agent run, which is a trial or a recorded session."""
