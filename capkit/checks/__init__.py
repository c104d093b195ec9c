"""Run the checks that need no model."""
