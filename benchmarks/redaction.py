"""Measure secret detection: `python -m benchmarks.redaction [CORPUS_DIRECTORY]`."""

import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from capkit.redaction import redact
from tests.support.secret_forms import (
    ALPHANUMERIC,
    CREDENTIAL_FORMS,
    PASSWORD_FORMS,
    SYMBOLS,
    TOKEN_FORMS,
    generate_value,
    is_leaked,
)

SAMPLE_COUNT = 2000
CASES = {
    "passwords with symbols, 12 characters": (PASSWORD_FORMS, ALPHANUMERIC + SYMBOLS, 12),
    "passwords with symbols, 20 characters": (PASSWORD_FORMS, ALPHANUMERIC + SYMBOLS, 20),
    "commands and calls, symbols, 12 characters": (CREDENTIAL_FORMS, ALPHANUMERIC + SYMBOLS, 12),
    "commands and calls, alphanumeric, 10 characters": (CREDENTIAL_FORMS, ALPHANUMERIC, 10),
    "alphanumeric passwords, 10 characters": (PASSWORD_FORMS, ALPHANUMERIC, 10),
    "hexadecimal tokens, 32 characters": (TOKEN_FORMS, "0123456789abcdef", 32),
    "alphanumeric tokens, 24 characters": (TOKEN_FORMS, ALPHANUMERIC, 24),
    "no context, alphanumeric, 20 characters": (["it printed <V> twice"], ALPHANUMERIC, 20),
    "no context, Base64, 40 characters": (["it printed <V> twice"], ALPHANUMERIC + "+/", 40),
    "no context, symbols, 12 characters": (["it printed <V> twice"], ALPHANUMERIC + SYMBOLS, 12),
    "no context, symbols, 20 characters": (["it printed <V> twice"], ALPHANUMERIC + SYMBOLS, 20),
}


def find_leaks(forms: list[str], alphabet: str, length: int, seed: int = 0) -> Iterator[str]:
    generator = random.Random(seed)
    for index in range(SAMPLE_COUNT):
        form, value = forms[index % len(forms)], generate_value(generator, alphabet, length)
        if is_leaked(value, form, output := redact(form.replace("<V>", value))):
            yield output


def read_texts(path: Path) -> Iterator[str]:
    """Yield the content of an instruction file, or each string of a JSON Lines transcript."""
    if path.suffix in (".md", ".mdc"):
        yield path.read_text(errors="replace")
    elif path.suffix == ".jsonl":
        for line in path.read_text(errors="replace").split("\n"):
            stack = [json.loads(line)] if line.startswith("{") and line.endswith("}") else []
            while stack:
                item = stack.pop()
                if isinstance(item, str):
                    yield item
                elif isinstance(item, dict | list):
                    stack += item.values() if isinstance(item, dict) else item


def measure_corpus(directory: Path) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    start_time, character_count = time.process_time(), 0
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        kind = "transcripts" if path.suffix == ".jsonl" else "instruction files"
        for text in read_texts(path):
            character_count += len(text)
            counts[kind, "lines"] += text.count("\n") + 1
            counts[kind, "redactions"] += redact(text).count("[secret]") - text.count("[secret]")
    for kind in ("instruction files", "transcripts"):
        print(f"{kind}: {counts[kind, 'redactions']} redactions in {counts[kind, 'lines']} lines")
    print(f"{character_count / (time.process_time() - start_time) / 1e6:.1f} million characters per CPU second")


if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name}: {len(list(find_leaks(*case)))} of {SAMPLE_COUNT} leaked, in {len(case[0])} forms")
    if len(sys.argv) > 1:
        measure_corpus(Path(sys.argv[1]))
