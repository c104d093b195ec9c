"""Compare English text without a model."""
