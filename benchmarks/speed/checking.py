"""The commit hook and `check`, beside three linters on the same 1,000 skills."""

import json
from pathlib import Path

from benchmarks.speed import peers
from benchmarks.speed.projects import clear_cache, create_library, iter_skills, stage_an_edit, undo_edits, write_skills
from benchmarks.speed.stopwatch import CAPKIT, print_timing, print_timing_header, run_program
from capkit.documents.yaml_parser import dump_yaml

_SCHEMA = {
    "type": "object",
    "required": ["name", "description"],
    "properties": {
        "name": {"type": "string", "maxLength": 64, "pattern": "^[a-z0-9]+(-[a-z0-9]+)*$"},
        "description": {"type": "string", "maxLength": 1024},
    },
}
_SKILLS_REF = """
import pathlib, skills_ref
assert len([skills_ref.validate(folder) for folder in pathlib.Path(".claude/skills").iterdir()]) == 1000
"""


def run_benchmark(corpus: Path) -> None:
    root = create_library(corpus, 1000, 3000)
    print_timing_header()
    run_program(root, CAPKIT, "check")
    print_timing("Commit hook, one changed", root, CAPKIT, "hook", "pre-commit", before=lambda: stage_an_edit(root))
    undo_edits(root)
    print_timing("`capkit check`, no cache", root, CAPKIT, "check", before=lambda: clear_cache(root))

    theirs = Path.home() / "linted"
    write_skills(corpus, theirs / ".claude" / "skills", 1000)
    run_program(theirs, "git", "init", "-q")
    # The corpus has no bundled files, so skillsaw finds dangling links.
    print_timing("skillsaw", theirs, "skillsaw", "lint", ".", exits=(0, 1))
    print_timing("skills-ref, in one process", theirs, peers.PEERS_DIRECTORY / "python/bin/python", "-c", _SKILLS_REF)
    files = {
        f"{name}.yaml": dump_yaml({"name": name, "description": description})
        for name, description, _ in iter_skills(corpus, 1000)
    }
    for name, text in (files | {"schema.json": json.dumps(_SCHEMA)}).items():
        (theirs / name).write_text(text)
    command = ("check-jsonschema", "--schemafile", "schema.json", *files)
    print_timing("check-jsonschema, front matter only", theirs, *command)
