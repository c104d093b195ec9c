"""What ten times the capabilities and ten times the entries cost."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.commands import TASK
from benchmarks.speed.projects import clear_cache, create_library, stage_an_edit, undo_edits
from benchmarks.speed.stopwatch import CAPKIT, Timing, print_header, print_row, time_program


def run_benchmark(corpus: Path) -> None:
    print_header("Work", "Small: CPU s", "Large: CPU s", "Times", "Small: MB", "Large: MB", "Times")
    roots = create_library(corpus, 1000, 10_000), create_library(corpus, 10_000, 100_000)
    for (title, small), (_, large) in zip(*map(_iter_timings, roots), strict=True):
        seconds = f"{small.cpu:.2f}", f"{large.cpu:.2f}", f"{large.cpu / small.cpu:.1f}"
        memory = f"{small.megabytes:.0f}", f"{large.megabytes:.0f}", f"{large.megabytes / small.megabytes:.1f}"
        print_row(title, *seconds, *memory)


def _iter_timings(root: Path) -> Iterator[tuple[str, Timing]]:
    def time_once(*arguments: str) -> Timing:
        return time_program(root, CAPKIT, *arguments, runs=1)

    clear_cache(root)
    yield "`check`, no cache", time_once("check")
    stage_an_edit(root)
    yield "Commit hook, one changed", time_once("hook", "pre-commit")
    undo_edits(root)
    yield "`verify`", time_once("verify")
    yield "`build`, nothing to write", time_once("build")
    yield "`route`, the first time", time_once("route", TASK)
    yield "`route`", time_once("route", TASK)
    yield "`list`", time_once("list")
    yield "`quarantine` (one append)", time_once("quarantine", "skill-5", "--reason", "Being reworked")
