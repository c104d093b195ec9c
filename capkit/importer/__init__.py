"""Import existing instruction files as capabilities."""
