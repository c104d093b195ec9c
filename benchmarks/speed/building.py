"""Writing 1,000 skills for two targets from nothing, beside ruler."""

import shutil
from pathlib import Path

from benchmarks.speed.projects import clear_cache, create_library, write_skills
from benchmarks.speed.stopwatch import CAPKIT, print_timing, print_timing_header, run_program

_RULER = ("ruler", "apply", "--agents", "claude,cursor", "--local-only", "--no-mcp")


def run_benchmark(corpus: Path) -> None:
    root = create_library(corpus, 1000, 3000)
    print_timing_header()
    run_program(root, CAPKIT, "check")
    print_timing("`capkit build`", root, CAPKIT, "build", before=lambda: _delete_output(root))
    print_timing(
        "`capkit build`, no cache", root, CAPKIT, "build", before=lambda: (_delete_output(root), clear_cache(root))
    )
    assert _count_skill_files(root) == 2000
    run_program(root, "git", "update-index", "--refresh")
    print_timing("`capkit build`, nothing to write", root, CAPKIT, "build")

    theirs = Path.home() / "ruled"
    write_skills(corpus, theirs / ".ruler" / "skills", 1000)
    (theirs / ".ruler" / "AGENTS.md").write_text("Follow the skills.\n")
    if print_timing("ruler", theirs, *_RULER, before=lambda: _delete_output(theirs)):
        assert _count_skill_files(theirs) == 2000
        print_timing("ruler, nothing to write", theirs, *_RULER)


def _delete_output(root: Path) -> None:
    for name in (".agents", ".claude", ".cursor"):
        shutil.rmtree(root / name, ignore_errors=True)


def _count_skill_files(root: Path) -> int:
    return sum(".ruler" not in file.parts for file in root.glob(".*/skills/*/SKILL.md"))
