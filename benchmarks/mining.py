"""Measure the precision and recall of the corrections that `capkit mine` drafts.

python -m benchmarks.mining DIRECTORY tuning|held-out

DIRECTORY contains one JSON Lines transcript per session, and `labels.tsv` with the columns `file`, `line` and `label`.
In file name order, the sessions belong alternately to the tuning half and the held-out half.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

_FIRST_INDEX_BY_HALF = frozendict({"tuning": 0, "held-out": 1})


def mine_correction_locations(paths: list[Path]) -> set[str]:
    """Return `FILE:LINE` for each correction that `capkit mine` drafts from `paths`."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["git", "init", "-q"], cwd=directory, check=True)
        command = [sys.executable, "-m", "capkit", "mine", "--json", *paths]
        drafts = json.loads(subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout)["receipts"]
    return {Path(draft["source"].rpartition(" (")[0]).name for draft in drafts if draft["kind"] == "correction"}


def print_scores(directory: Path, half: str) -> None:
    paths = sorted(directory.glob("*.jsonl"))[_FIRST_INDEX_BY_HALF[half] :: 2]
    with (directory / "labels.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if directory / row["file"] in paths]
    labels = {f"{row['file']}:{row['line']}": row["label"] for row in rows}
    expected = {location for location, label in labels.items() if label == "correction"}
    drafted = mine_correction_locations(paths)
    scored = drafted & labels.keys()
    correct_count = len(scored & expected)
    print(f"{len(paths)} sessions, {len(labels)} labelled prompts, {len(expected)} corrections")
    print(f"{correct_count} correct of {len(scored)} drafts; {len(drafted - scored)} more drafts have no label")
    print(
        f"precision {correct_count / max(len(scored), 1):.0%}, recall {correct_count / len(expected):.0%}, "
        f"F1 {2 * correct_count / (len(scored) + len(expected)):.2f}"
    )


if __name__ == "__main__":
    print_scores(Path(sys.argv[1]).resolve(), sys.argv[2])
