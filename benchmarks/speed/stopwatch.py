"""Timing a program from start to exit."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

CAPKIT = Path(sys.executable).with_name("capkit")

# A child's peak memory starts at its parent's, so a process that holds nothing starts it and reports on it.
_REPORTER = """
import os, sys, time
started = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timing(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def run_program(directory: Path, *command: object, stdin: str = "", exits: Sequence[int] = (0,)) -> str:
    """Any other exit status stops the benchmark, so that a quick failure is never taken for speed."""
    result = subprocess.run(list(map(str, command)), cwd=directory, input=stdin, capture_output=True, text=True)
    if result.returncode not in exits:
        raise RuntimeError(
            f"{command} exited with {result.returncode}:\n{result.stdout[-2000:]}{result.stderr[-2000:]}"
        )
    return result.stdout


def time_program(
    directory: Path, *command: object, before: Callable[[], object] = lambda: None, runs: int | None = None, **options
) -> Timing:
    """The median of several runs. `before` sets each one up and is not timed."""
    timings = []
    for _ in range(runs or int(os.environ["BENCHMARK_RUNS"])):
        before()
        with tempfile.NamedTemporaryFile("r") as report:
            run_program(directory, sys.executable, "-S", "-c", _REPORTER, report.name, *command, **options)
            timings.append(Timing(*map(float, report.read().split())))
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_timing_header() -> None:
    print_header("Work", "Wall s", "CPU s", "MB")


def print_timing(title: str, directory: Path, *command: object, **options) -> Timing | None:
    """Times a command and prints its row. A peer that is not installed has no timing."""
    if not shutil.which(str(command[0])):
        print_row(title, "not installed", "", "")
        return None
    timing = time_program(directory, *command, **options)
    print_row(title, f"{timing.wall:.2f}", f"{timing.cpu:.2f}", f"{timing.megabytes:.0f}")
    return timing
