"""How often the inbox offers a paraphrase, and holds back a contradiction or an unrelated note.

python -m benchmarks.matching tuning|tuning-2|held-out
"""

import sys
from collections import Counter
from pathlib import Path

from capkit.inbox.matching import PatternNamer, suggest_patterns
from capkit.library.capability import Receipt


def main(name: str) -> None:
    right, total, merged = Counter(), Counter(), 0
    for line in (Path(__file__).parent / "labels" / f"pairs-{name}.tsv").read_text().splitlines():
        label, first, second = line.split("\t")
        known = [Receipt("correction", "review", first, "known")]
        merged += label != "same" and PatternNamer(known, ()).find_identical_note(second) is not None
        is_right = bool(suggest_patterns(second, known)) == (label == "same")
        total[label] += 1
        right[label] += is_right
        if not is_right and name != "held-out":
            print(f"wrong: {line}")
    for label in total:
        print(f"{label}: {right[label]} of {total[label]}")
    print(
        f"accuracy: {right.total()} of {total.total()} ({right.total() / total.total():.1%}); wrongly merged: {merged}"
    )


if __name__ == "__main__":
    main(sys.argv[1])
