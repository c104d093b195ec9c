"""The timings in docs/speed.md. `python -m benchmarks` runs them."""
