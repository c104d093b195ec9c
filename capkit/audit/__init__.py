"""Re-test the library and retire what has no effect."""
