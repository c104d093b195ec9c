"""Keep AI-agent rules and skills in Git, and admit only those that change an outcome."""

__version__ = "0.2.0"
