"""Parse the capabilities and the configuration of one tree."""
