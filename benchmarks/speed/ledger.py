"""`verify` and one append on a long ledger, beside Git's own check of the same signatures."""

import os
from pathlib import Path

from benchmarks.speed.projects import create_library
from benchmarks.speed.stopwatch import CAPKIT, print_timing, print_timing_header, run_program
from capkit.git.repository import Repository
from capkit.state.snapshot import Snapshot

ENTRIES, GIT_SAMPLE = 10_000, 200


def run_benchmark(corpus: Path) -> None:
    root = create_library(corpus, 10, ENTRIES)
    print_timing_header()
    ours = print_timing(f"`capkit verify`, {ENTRIES:,} entries", root, CAPKIT, "verify")
    log = _prepare_git_log(root)
    assert run_program(root, *log).split() == ["G"] * GIT_SAMPLE
    gits = print_timing(f"`git log --format=%G?`, the first {GIT_SAMPLE}", root, *log)
    print_timing("One append (`capkit keys rotate`)", root, CAPKIT, "keys", "rotate")
    print(f"\nFor each entry, verify is {gits.wall / GIT_SAMPLE / (ours.wall / ENTRIES):.0f} times as fast as Git.")


def _prepare_git_log(root: Path) -> tuple[str, ...]:
    """The command that checks the first entries, once they are in a repository of their own."""
    entries = Snapshot.from_working_tree(Repository.discover(root)).ledger.recorded[:GIT_SAMPLE]
    signers = Path.home() / "signers"
    signers.write_text(run_program(root, CAPKIT, "keys", "export"))
    git = ("git", f"--git-dir={Path.home() / 'entries.git'}", "-c", f"gpg.ssh.allowedSignersFile={signers}")
    run_program(root, *git, "init", "-q", "--bare", "--object-format=sha256")
    run_program(root, *git, "hash-object", "-w", "-t", "tree", os.devnull)
    run_program(root, *git, "hash-object", "-w", "-t", "commit", *(entry.path for entry in entries))
    return (*git, "log", "--format=%G?", entries[-1].id)
