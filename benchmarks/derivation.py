"""Print the share of rules in a corpus of instruction files for which a check is derived."""

import argparse
import json
import time
import zlib
from collections import Counter
from pathlib import Path

from capkit.grading.derivation import derive_checks
from capkit.instructions.splitter import split_markdown

KINDS = ("agents-md", "claude-rules", "copilot-instructions", "mdc")
TUNING_REPOSITORIES = (
    "astral-sh+uv",
    "chenrui333+codex-docs",
    "jlowin+fastmcp",
    "modelcontextprotocol+python-sdk",
    "pydantic+pydantic-ai",
)


def get_split(kind: str, path: Path) -> str:
    """Return the split of `path`, which starts with its repository. Cursor rules are split by file name."""
    is_tuning = zlib.crc32(path.name.encode()) % 2 == 0 if kind == "mdc" else path.parts[0] in TUNING_REPOSITORIES
    return "tuning" if is_tuning else "held-out"


def measure_kind(kind: str, options: argparse.Namespace) -> Counter[str]:
    """Count the rules of `kind`, those with a strict check, and those with a strict or an advisory check."""
    directory, counts = options.corpus / kind, Counter[str]()
    for path in sorted(directory.rglob("*.md*")):
        if not path.is_file() or get_split(kind, path.relative_to(directory)) != options.split:
            continue
        for section in split_markdown(path.read_text(encoding="utf-8") + "\n"):
            text, headings = section.body.text, [heading.text for heading in section.headings]
            strict, checks = (derive_checks(text, headings, include_advisory=flag) for flag in (False, True))
            counts.update(rules=1, strict=bool(strict), any=bool(checks))
            for check in checks if options.list else ():
                expect = json.dumps([{item.kind: item.value} for item in check.expect])
                level = "strict" if check in strict else "advisory"
                print(
                    f"{path.relative_to(options.corpus)}:{section.body.number}",
                    level,
                    repr(check.sentence),
                    expect,
                    sep="\t",
                )
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.derivation", description=__doc__)
    parser.add_argument("corpus", type=Path, help=f"a directory with KIND/REPOSITORY/, for the kinds {KINDS}")
    parser.add_argument("split", choices=("tuning", "held-out"))
    parser.add_argument("--list", action="store_true", help="print each derived check, for labelling")
    options = parser.parse_args()
    for kind in KINDS:
        start = time.process_time()
        counts = measure_kind(kind, options)
        print(
            f"{kind}: {counts['rules']} rules, {counts['strict']} with a strict check, {counts['any']} with any check,"
            f" {time.process_time() - start:.1f} CPU seconds"
        )


if __name__ == "__main__":
    main()
