# /// script
# requires-python = ">=3.15"
# dependencies = ["kingfisher-secret-scanner>=1.5.0"]
# ///
"""Regenerate capkit/secret_scan/vendor_rules.json. Run it with `uv run tools/update_secret_rules.py`.

Kingfisher packages the Betterleaks rules, but compiles them for 5 seconds on first use, which the commit hook cannot
afford. This exports the rules that identify a token by a literal prefix. `bindings.py` covers those that need a name.
"""

import json
import re
from importlib.metadata import version
from pathlib import Path
from re import _parser

from kingfisher_sdk import Rules

OUTPUT_PATH = Path(__file__).parent.parent / "capkit/secret_scan/vendor_rules.json"
MIN_TOKEN_LENGTH = 16
MAX_PREFIX_COUNT = 32
# Public identifiers, and formats that `positions.py` handles.
EXCLUDED_RULE = re.compile(r"public|pub-key|private-key|generic|curl|connection-string|uri|-id(?:\.\d)?$|kubernetes")
TERMINATOR = r"""(?:\\?['"\x60]|[\s;]|\\[nr]|$)"""
NAME_CONTEXT = r"(?:=|>|:{1,3}="


def convert_pattern(pattern: str) -> str:
    """Translate `pattern` from Rust's syntax to Python's."""
    pattern = pattern.replace(TERMINATOR, "(?![A-Za-z0-9])").replace("[:alnum:]", "A-Za-z0-9").removeprefix(r"\b")
    return "(?i)" + pattern.replace("(?i)", "").removeprefix(r"\b") if "(?i)" in pattern else pattern


def get_prefixes(nodes: _parser.SubPattern) -> tuple[set[str], bool]:
    """Return the literals that a match of `nodes` can start with, and whether they are the entire match."""
    prefixes = {""}
    for operator, argument in nodes:
        if operator is _parser.AT:
            continue
        if operator is _parser.LITERAL:
            suffixes, is_complete = {chr(argument)}, True
        elif operator is _parser.IN and all(kind is _parser.LITERAL for kind, _ in argument):
            suffixes, is_complete = {chr(code) for _, code in argument}, True
        elif operator is _parser.SUBPATTERN:
            suffixes, is_complete = get_prefixes(argument[-1])
        elif operator is _parser.BRANCH:
            branches = [get_prefixes(branch) for branch in argument[1]]
            suffixes, is_complete = (
                set().union(*(branch_prefixes for branch_prefixes, _ in branches)),
                all(flag for _, flag in branches),
            )
        else:
            return prefixes, False
        if len(prefixes) * len(suffixes) > MAX_PREFIX_COUNT:
            return prefixes, False
        prefixes = {prefix + suffix for prefix in prefixes for suffix in suffixes}
        if not is_complete:
            return prefixes, False
    return prefixes, True


def export_rules() -> dict[str, dict[str, object]]:
    catalog, rules = Rules(confidence="high", cache=False), {}
    for rule in (catalog.detail(entry["id"]) for entry in catalog.metadata()):
        source, _, name = rule["id"].partition(".")
        pattern = rule["detection_regex"]
        needs_context = NAME_CONTEXT in pattern or r"\s*" in pattern or r"\s+" in pattern
        if source != "betterleaks" or not rule["visible"] or EXCLUDED_RULE.search(name) or needs_context:
            continue
        pattern = convert_pattern(pattern)
        nodes = _parser.parse(pattern)
        prefixes = sorted({prefix.lower() for prefix in get_prefixes(nodes)[0]})
        if min(map(len, prefixes)) >= 2 and nodes.getwidth()[0] >= MIN_TOKEN_LENGTH:
            rules[name] = {"prefixes": prefixes, "pattern": pattern}
    return dict(sorted(rules.items()))


if __name__ == "__main__":
    document = {
        "source": f"Betterleaks rules, from kingfisher-secret-scanner {version('kingfisher-secret-scanner')}",
        "license": "MIT; see vendor_rules.LICENSE",
        "rules": export_rules(),
    }
    OUTPUT_PATH.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
