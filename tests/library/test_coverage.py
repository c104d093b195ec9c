import json
from dataclasses import replace

import pytest

from capkit.errors import CapkitError
from capkit.library.capability import parse_guard
from capkit.library.coverage import find_uncovered, find_unmatched_quotations
from tests.support.capabilities import make_capability

TEXT = "Use tabs in Go. Use **spaces** in\n`*.py` files. Never push."
SENTENCES = ["Use tabs in Go.", "Use **spaces** in `*.py` files.", "Never push."]


def make_guard(extra="", check="contains"):
    return parse_guard("rule", "guards/main.yaml", f"prompt: Task\nexpect: [{check}: 1]\n{extra}".encode(), {})


def make_guarded_capability(text, extra="", **contract):
    return replace(make_capability("rule", text=text, **contract), guards=(make_guard(extra),))


@pytest.mark.parametrize(
    "text",
    [
        "- Use a formatter, e.g. Black, for\n  version 3.15 code.",
        "## Running tests\n\nRun `cd app; make check. Then` once.",
        "Run the tests:\n\n```sh\nmake check\n```",
    ],
)
def test_find_uncovered_single_sentence_needs_no_covers(text):
    assert find_uncovered(make_guarded_capability(text)) == []


@pytest.mark.parametrize(
    "text",
    [
        "Use tabs; never push.",
        "Use tabs. never push.",
        "Use tabs.Never push.",
        "**Use tabs.** Never push.",
        "Use tabs\nNever push",
        "✅ Use tabs\n❌ Never push",
        "Use tabs\n🚫 never push",
        "• use tabs\n• never push",
        "Use tabs\nВажно: never push",
        "- use tabs\n  - never push",
        "# Never push\nUse tabs.",
        "Use tabs <!-- never push -->",
        "Use tabs.\n\n[//]: # (never push)",
        "Run:\n```\nmake\necho never push\n```",
        "| rule |\n|-|\n| never push |",
        "使用制表符。Never push。",
    ],
)
def test_find_uncovered_second_sentence_is_reported(text):
    assert "never push" in " ".join(find_uncovered(make_guarded_capability(text))).lower()


def test_find_uncovered_imported_heading_with_directive_is_reported():
    origin = {"file": "AGENTS.md", "headings": {"1": "# Build and test commands\n", "2": "## Never push\n"}}
    assert find_uncovered(make_guarded_capability("Use tabs.", origin=origin)) == ["Never push", "Use tabs."]


@pytest.mark.parametrize("heading", ["No force pushes", "Production is forbidden", "Use pnpm", "Staging only"])
def test_find_uncovered_short_heading_with_directive_is_reported(heading):
    origin = {"file": "AGENTS.md", "headings": {"1": f"## {heading}\n"}}
    assert heading in find_uncovered(make_guarded_capability("Use tabs.", origin=origin))
    assert heading in find_uncovered(make_guarded_capability(f"## {heading}\n\nUse tabs."))


@pytest.mark.parametrize(
    ("quotation", "covered_indexes"),
    [
        ("Use spaces in *.py files", [1]),
        ("tabs", [0]),
        ("Use tabs in Go. Use", [0]),
        (TEXT, [0, 1, 2]),
        ("Use", []),
        ("e", []),
        (".", []),
        ("Never push to main.", []),
    ],
)
def test_find_uncovered_quotation_covers_only_sentences_it_identifies(quotation, covered_indexes):
    subject = make_guarded_capability(TEXT, f"covers: {json.dumps([quotation])}")
    assert find_uncovered(subject) == [text for index, text in enumerate(SENTENCES) if index not in covered_indexes]
    assert find_unmatched_quotations(subject, subject.guards[0]) == ([] if covered_indexes else [quotation])


def test_find_uncovered_counterexample_covers_nothing():
    assert find_uncovered(make_guarded_capability(TEXT, "kind: counterexample\ncovers: all")) == SENTENCES


def test_parse_guard_covers_is_not_in_digest():
    assert make_guard("covers: all").digest == make_guard().digest


@pytest.mark.parametrize(
    ("key", "opposite"),
    [
        ("not_tool_called", "tool_called"),
        ("tool_not_called", "tool_called"),
        ("not_equals", "equals"),
        ("no_file", "file"),
        ("notRegex", "regex"),
        ("min_tokens", "max_tokens"),
    ],
)
def test_parse_guard_unknown_negated_key_does_not_suggest_opposite(key, opposite):
    with pytest.raises(CapkitError) as raised:
        make_guard(check=key)
    [finding] = raised.value.findings
    assert finding.rule == "unknown-key"
    assert opposite not in finding.fix


@pytest.mark.parametrize(("key", "expected"), [("not_contain", "not_contains"), ("contain", "contains")])
def test_parse_guard_misspelled_key_suggests_same_polarity(key, expected):
    with pytest.raises(CapkitError) as raised:
        make_guard(check=key)
    assert raised.value.findings[0].fix == f'write "{expected}"'
