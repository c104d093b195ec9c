"""How often two pull requests conflict in what `capkit build` writes: python benchmarks/building.py [--pairs 500]"""

import argparse
import random
import subprocess
import tempfile
from pathlib import Path

from capkit.instructions.document import Document, insert_fragments, locate_versions
from capkit.instructions.render import Fragment


def add_rules(text: str, present: list[str], added: list[str]) -> str:
    """Return `text`, which has the rules `present`, with the rules `added`."""
    fragments = {name: Fragment(name, f"The text of {name}.\n") for name in (*present, *added)}
    document = Document(text)
    matches = locate_versions(document, {name: [fragments[name]] for name in present})
    located = {match.span: fragments[name] for name, match in matches.items()}
    return "".join(insert_fragments(document, located, [fragments[name] for name in added]))


def measure_conflicts(directory: Path, pair_count: int) -> None:
    """Run Git's own three-way merge of AGENTS.md, where each side adds one rule."""
    generator = random.Random(1)
    for size in (0, 5, 20, 50, 200):
        conflict_count = damaged_count = 0
        for _ in range(pair_count):
            ours, theirs, *names = (f"rule-{number}" for number in generator.sample(range(10**9), size + 2))
            base = add_rules("", [], names)
            versions = {
                "ours": add_rules(base, names, [ours]),
                "base": base,
                "theirs": add_rules(base, names, [theirs]),
            }
            for name, text in versions.items():
                (directory / name).write_text(text)
            merged = subprocess.run(
                ["git", "merge-file", "-p", *versions], cwd=directory, capture_output=True, text=True
            )
            conflict_count += merged.returncode > 0
            expected = sorted(f"The text of {name}." for name in (*names, ours, theirs))
            damaged_count += (
                not merged.returncode and sorted(merged.stdout.removesuffix("\n").split("\n\n")) != expected
            )
        print(f"{size} rules: {conflict_count / pair_count:.1%} conflict; {damaged_count} clean merges lack a rule")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure_conflicts(Path(scratch), options.pairs)
