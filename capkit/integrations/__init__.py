"""Integrate with Git hooks, GitHub Actions and pull requests."""
