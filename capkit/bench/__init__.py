"""Run the benchmark and the demo."""
