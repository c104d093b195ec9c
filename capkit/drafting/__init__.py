"""Have a model draft rules and guards."""
