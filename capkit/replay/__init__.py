"""Run guards with and without a capability, and turn the trials into verdicts."""
