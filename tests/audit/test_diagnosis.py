import re
from pathlib import Path

import pytest

from tests.support.planted import admit_all, write_rule
from tests.support.transcripts import build_claude_session, encode_json_lines


@pytest.mark.parametrize(
    ("text", "rate", "obeys_prompt", "expected"),
    [
        ("Be careful.", 0.3, False, "ignored"),
        ("Answer with done.", 0, False, "ignored"),
        ("Be careful.", 0, True, "ignored"),
        ("Be careful.", 0, False, "broken-guard"),
        ("This teaches k.", 0, False, None),
    ],
)
def test_audit_failing_guard_is_diagnosed(project, model, audit, text, rate, obeys_prompt, expected):
    model.rates["k"], answer = rate, model.answer
    model.answer = lambda system, prompt: "done" if obeys_prompt and text in prompt else answer(system, prompt)
    write_rule(project, "rule", text, "k")
    admit_all(project)

    assert audit(status=0) == {"rule": "repair" if expected else "keep"}
    assert audit.rows["rule"]["diagnosis"] == expected


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ("expect: [contains: fail, command: make lint]", "ignored"),
        ("expect: [contains: fail, command: make lnit]", "broken-guard"),
        ("when: [contains: commit]\nexpect: [command: make lint]", "broken-guard"),
    ],
)
def test_audit_diagnosis_uses_only_failing_checks(project, audit, checks, expected):
    write_rule(project, "rule", "Run `make lint` first.")
    project.write("capabilities/rule/guards/main.yaml", f"prompt: Task k\n{checks}\n")
    admit_all(project)

    audit(status=0)

    assert audit.rows["rule"]["diagnosis"] == expected


def test_audit_table_shows_text_location_sessions_and_next_step(project, tmp_path):
    write_rule(project, "rule", "Never run `npm install`.")
    project.write("capabilities/rule/guards/main.yaml", "prompt: Task k\nexpect: [contains: npm]\n")
    admit_all(project)
    line = project.read("AGENTS.md").splitlines().index("Never run `npm install`.") + 1
    session = Path.home() / ".claude/projects" / re.sub(r"[^A-Za-z0-9]", "-", str(project.root)) / "first.jsonl"
    session.parent.mkdir(parents=True)
    records = build_claude_session("first", ["user: Add a package", "run: npm install left-pad"], str(project.root))
    session.write_text(encode_json_lines(records).replace("2026-03-01", "2099-03-01"))

    output = project.run_capkit("audit", "--output", tmp_path / "audit.md", status=0).stdout

    for text in (output, (tmp_path / "audit.md").read_text().replace("\\", "")):
        assert f"AGENTS.md:{line}" in text and "Never run" in text and "0 followed, 1 violated" in text
        assert "Reword it" in text and "hook" in text and "capkit retire" in text


def test_audit_unfailable_guard_is_broken_without_model(project, model, audit):
    write_rule(project, "rule", "This teaches a.")
    project.write_guard("rule", "main", ".*", check="regex")
    admit_all(project)

    audit(status=0)

    assert (audit.rows["rule"]["diagnosis"], model.calls) == ("broken-guard", 0)
