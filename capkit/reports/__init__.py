"""Render the library report, the capability graph, and results for CI systems and pull requests."""
