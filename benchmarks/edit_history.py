"""Replay real edits of instruction files through `sync` and the gate, and compare the outcomes with labels.

python -m benchmarks.edit_history DIRECTORY [--import]

DIRECTORY has one directory for each project, with a history.jsonl that lists the versions. Each edit starts from a new
repository with the previous version, which is hand-written or, with --import, inherited.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from click.testing import CliRunner

from capkit.cli import cli
from capkit.text.edits import EditKind, classify_markdown_edit

type Files = Mapping[str, str]

_LABELS_FILE = Path(__file__).parent / "labels" / "edit-history.tsv"
# A file that became a symlink to the other instruction file has no sample.
_SYMLINK = "\0"


def iter_edits(directory: Path) -> Iterator[tuple[str, Files, Files]]:
    """Yield the commit id and the files before and after each commit of one project that changes a text."""
    records = map(json.loads, (directory / "history.jsonl").read_text().splitlines())
    files: dict[str, str] = {}
    for commit, group in itertools.groupby(records, lambda record: record["commit"][:8]):
        before = dict(files)
        for record in group:
            sample = directory / (record.get("file") or "")
            files[record["path"]] = sample.read_text() if sample.is_file() else _SYMLINK
        if before and set(files.values()) - {_SYMLINK} != set(before.values()) - {_SYMLINK}:
            yield commit, before, dict(files)


def run_git(*arguments: str) -> None:
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def run_capkit(*arguments: str) -> dict:
    return json.loads(CliRunner().invoke(cli, [*arguments, "--json"], catch_exceptions=False).stdout)


def write_files(files: Files) -> None:
    for name, text in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if text == _SYMLINK:
            path.symlink_to(next(other for other in files if other != name))
        else:
            path.write_text(text)


def commit_all() -> None:
    run_git("add", "-A")
    run_git("commit", "-q", "--allow-empty", "-m", "Edit")


def replay_edit(before: Files, after: Files, rename: list[str], *, imports: bool) -> tuple[str, set[str]]:
    """Return the outcome of the edit in the empty current directory, and the rules by which the gate refuses it."""
    run_git("init", "-q", "-b", "main")
    write_files(before)
    write_files(dict.fromkeys(rename[:1], "The file that the commit renames.\n"))
    commit_all()
    run_capkit("init", "--agent", "command:false", "--no-hooks")
    if imports:
        run_capkit("import")
    run_git("switch", "-qc", "edit")
    write_files(after)
    if rename:
        Path(rename[1]).parent.mkdir(parents=True, exist_ok=True)
        run_git("mv", *rename)
    run_capkit("sync")
    commit_all()
    rules = {finding["rule"] for finding in run_capkit("gate", "--base", "main")["findings"]}
    if rules - {"edited", "no-retirement"}:
        return "new-text", rules
    # The gate lets hand-written text be deleted, so only the classifier tells that from a correction.
    kinds = {classify_markdown_edit(before[name], after[name]).kind for name in before}
    return "removal" if rules or EditKind.REMOVAL in kinds else "correction", rules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--import", dest="imports", action="store_true")
    options = parser.parse_args()
    rows = (line.split("\t") for line in _LABELS_FILE.read_text().splitlines() if not line.startswith("#"))
    labels = {commit: (label, rename) for commit, label, *rename in rows}
    counts: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as home:
        Path(home, ".gitconfig").write_text("[user]\nname = M\nemail = m@example.com\n[maintenance]\nauto = false\n")
        os.environ["HOME"] = home
        for project in sorted(options.directory.resolve().iterdir()):
            for commit, before, after in iter_edits(project):
                label, rename = labels.get(commit, ("new-text", []))
                with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                    outcome, rules = replay_edit(before, after, rename, imports=options.imports)
                counts[label, outcome] += 1
                if "new-text" not in (label, outcome) or label != outcome:
                    print(f"{project.name} {commit}: labelled {label}, classed {outcome} {sorted(rules)}", flush=True)
    for (label, outcome), count in sorted(counts.items()):
        print(f"labelled {label}, classed {outcome}: {count}")


if __name__ == "__main__":
    main()
