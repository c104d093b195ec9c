import json
import subprocess
import sys

import pytest

from capkit.library.capability import Capability, parse_guard
from capkit.library.config import Config, Policy
from capkit.replay.guard_lint import lint_guards


def run_lint(*checks, agents=("codex",), trials=60, **fields):
    document = {"prompt": "Is it pnpm or npm?", **fields} | ({"expect": checks} if checks else {})
    guard = parse_guard("rule", "guards/main.yaml", json.dumps(document).encode(), {})
    capability = Capability("rule", "", {"goal": "Install"}, "Use pnpm.", (guard,))
    return [
        (findings.rule, findings.level)
        for findings in lint_guards(capability, Config(agents, policy=Policy(trials=trials)))
    ]


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        ({"regex": "(open"}, "bad-regex"),
        ({"file": {"path": "a", "regex": "["}}, "bad-regex"),
        ({"json_schema": {"type": "thing"}}, "bad-schema"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "bad-schema"),
        *(({"file": path}, "bad-path") for path in ("../a", "/a", "a/../../b", "C:\\a", "..\\a")),
        *(({"regex": pattern}, "cannot-fail") for pattern in (".*", ".", "yarn|", "(yarn)?", "^", r"\S+")),
        *(({"run": command}, "cannot-fail") for command in ("true", "make check || true", "echo done")),
    ],
)
def test_lint_invalid_check_is_error(check, rule):
    assert run_lint(check) == [(rule, "error")]


@pytest.mark.parametrize(
    "check",
    [
        *({"regex": pattern} for pattern in (r"\byarn\b", r"^(?!.*yarn)", r"^.{0,80}$", r"^[^@]*$", r"(?s)^\D*7?$")),
        {"run": "echo 1 | grep -q 2"},
        {"equals": "pn"},
        {"json_schema": {"type": "object"}},
        {"judge": "It is polite."},
    ],
)
def test_lint_valid_check_has_no_finding(check):
    assert run_lint(check) == []


def test_lint_suspicious_check_is_note():
    assert run_lint({"contains": "pnpm"}) == [("answer-in-prompt", "note")]
    assert run_lint({"contains": "PN"}) == run_lint({"regex": "P?NPM"}) == [("answer-in-prompt", "note")]
    assert run_lint({"regex": ".*"}, {"contains": "yarn"}) == [("cannot-fail", "note")]
    assert run_lint({"file": "a"}, agents=("local",)) == [("needs-tools", "note")]
    assert run_lint(kind="trigger") == [("needless-trigger", "note")]


def test_lint_contradictory_checks_are_error():
    assert run_lint({"contains": "pnpm i"}, {"not_contains": "npm"}) == [("cannot-pass", "error")]


@pytest.mark.parametrize(("trials", "levels"), [(2, ["error"]), (8, ["note"]), (9, [])])
def test_lint_small_budget_is_reported(trials, levels):
    assert [level for _, level in run_lint({"contains": "yarn"}, trials=trials)] == levels


def test_lint_imports_no_slow_module():
    modules = "capkit.replay.guard_lint, capkit.cli.replay_output, capkit.cli.test, capkit.cli.test"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"numpy", "rich", "regex", "sqlite3", "openai"}.intersection(loaded)
