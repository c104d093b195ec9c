"""`scan` with 100 rules that all have a check, on copies of real sessions."""

import os
import shutil
import subprocess
from itertools import product
from pathlib import Path

from benchmarks.speed.stopwatch import CAPKIT, print_header, print_row, time_program

_PROGRAMS = ("git", "go", "npm", "make", "docker", "cargo", "gh", "kubectl", "pnpm", "uv")
_ARGUMENTS = ("stash", "clean", "install", "test", "build")


def run_benchmark(corpus: Path) -> None:
    root = _create_repository()
    shortened = sorted((corpus / "sessions").rglob("*.jsonl"))
    largest = max((corpus / "transcripts-claude-code").rglob("*.jsonl"), key=lambda file: file.stat().st_size)
    print_header("Sessions", "MB read", "MB/s", "Peak MB", "Repeated scan, s")
    for title, samples, megabytes in (
        ("40 with shortened tool output", shortened, 100),
        ("40 with shortened tool output", shortened, 400),
        ("The corpus's largest", [largest], 400),
    ):
        directory = _write_copies(samples, megabytes)
        size = sum(file.stat().st_size for file in directory.iterdir()) / 10**6
        first, repeated = (time_program(root, CAPKIT, "scan", directory, runs=1) for _ in range(2))
        print_row(title, f"{size:.0f}", f"{size / first.wall:.0f}", f"{first.megabytes:.0f}", f"{repeated.wall:.2f}")
        shutil.rmtree(directory)


def _create_repository() -> Path:
    root = Path.home() / "scanned"
    root.mkdir()
    commands = [" ".join(words) for words in product(_PROGRAMS, _ARGUMENTS)]
    rules = [
        *(f"- Never run `{command} --force`.\n" for command in commands[:45]),
        *(f"- Run `{command}` before `git commit`.\n" for command in commands[5:]),
        *(f"- Do not edit `generated{number}/`.\n" for number in range(10)),
    ]
    (root / "AGENTS.md").write_text("".join(rules))
    environment = os.environ | {"GIT_AUTHOR_DATE": "2020-01-01T00:00:00Z"}
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add rules"]):
        subprocess.run(["git", *arguments], cwd=root, env=environment, check=True)
    return root


def _write_copies(samples: list[Path], megabytes: int) -> Path:
    """Write `megabytes` of copies of `samples`, each with its own session id and tool call ids."""
    directory = Path.home() / "sessions"
    directory.mkdir()
    contents = [sample.read_bytes() for sample in samples]
    for copy in range(-(-megabytes * 10**6 // sum(map(len, contents)))):
        for index, content in enumerate(contents):
            for prefix in (b'"sessionId": "', b'"sessionId":"', b'"toolu_'):
                content = content.replace(prefix, prefix + b"%d" % copy)
            (directory / f"{copy}-{index}.jsonl").write_bytes(content)
    return directory
