"""Run `capkit bench` on the local model once for each seed, and print the mean and standard deviation.

python -m benchmarks.bench_seeds [--seeds N...] [--family FILE]

A seed fixes the sampler. Canaries and the order within a batch stay random, so a run is not exactly repeatable.
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

import ctranslate2

from capkit.bench.runner import run_bench
from capkit.bench.scenario import DEFAULT_FAMILY_FILE, read_bench_family

_ROWS = {
    "Right at the first try": "first_try",
    "Corrections": "corrections",
    "Tokens on tasks": "task_cost",
    "Tokens on replays": "upkeep_cost",
    "Tokens in all": "total_cost",
}


def format_spread(values: list[int]) -> str:
    return f"{statistics.mean(values):,.0f}" + (f" ± {statistics.stdev(values):,.0f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bench_seeds", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--family", type=Path, default=DEFAULT_FAMILY_FILE)
    options = parser.parse_args()
    family, scores = read_bench_family(options.family), defaultdict(list)
    for seed in options.seeds:
        ctranslate2.set_random_seed(seed)
        started = time.process_time()
        for score in run_bench(family, "local", 0, lambda _: None).scores:
            scores[score.condition].append(score)
            print(f"seed {seed}, {score.condition}:", *(getattr(score, name) for name in _ROWS.values()))
        print(f"seed {seed}: {time.process_time() - started:.0f} CPU seconds", flush=True)
    print(f"\n| | {' | '.join(scores)} |\n|---{'|--:' * len(scores)}|")
    for title, name in _ROWS.items():
        cells = (format_spread([getattr(score, name) for score in column]) for column in scores.values())
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
