"""Usage: full_disk.py REPOSITORY DISK. Run each command on the small file system DISK when it is full.

Exit with an error if any data is lost.
"""

import shutil
import sys
from pathlib import Path

from tests.support.command_sweep import assert_no_traceback, run_every_command
from tests.support.project import Project

PAGE_BYTES = 4096
WRITING_COMMANDS = (
    ("import",),
    ("admit", "style"),
    ("retire", "tests", "--reason", "Done"),
)


def run_when_full(project, *words, free=0):
    filler = project.root.parent / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(project.root).free - free))
    try:
        return project.run_capkit(*words)
    finally:
        filler.unlink()


def read_instruction_lines(project):
    files = (project.root / "AGENTS.md", *project.root.glob("capabilities/*/CAPABILITY.md"))
    return {line for file in files for line in file.read_text(encoding="utf-8").splitlines()}


def run_with_increasing_space(source, disk, words):
    """After each failure, space is freed and the command is run again."""
    for free in (pages * PAGE_BYTES for pages in (2, 6, 9, 12, 14, 256)):
        project = Project(shutil.copytree(source.root, disk / "project"))
        outcome = run_when_full(project, *words, "--json", free=free)
        assert_no_traceback([*words, "--json"], outcome)
        if outcome.status:
            assert words[0] == "retire" or read_instruction_lines(project) >= read_instruction_lines(source), (
                words,
                free,
            )
            project.run_capkit(*words, status=0)
        project.run_capkit("verify", status=0)
        project.run_capkit("check", status=0)
        assert "Keep this line." in read_instruction_lines(project)
        shutil.rmtree(project.root)
        if not outcome.status:
            return
    raise AssertionError(f"{words} never had enough space")


if __name__ == "__main__":
    source, disk = Project(Path(sys.argv[1])), Path(sys.argv[2])
    outcomes = run_every_command(source, disk, run=run_when_full)
    assert outcomes["retire"].status == outcomes["observe"].status == 2
    for words in WRITING_COMMANDS:
        run_with_increasing_space(source, disk, words)
