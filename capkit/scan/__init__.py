"""Report which rules agents follow, from instruction files and recorded sessions, without a model."""
