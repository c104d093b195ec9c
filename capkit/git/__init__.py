"""Git operations. No other package builds Git arguments or starts Git."""
