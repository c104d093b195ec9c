"""An audit retires only the text that a guard tested."""

import json

import pytest

from capkit.ledger.signer import generate_signer, set_default_signer
from tests.support.planted import admit_all, forge_audit_retirement, write_guard, write_rule

TESTED = "Indent with four spaces."
UNTESTED = "Never run `wipe_db.sh` against production."


@pytest.fixture(autouse=True)
def known_task(model):
    model.rates["d"] = 1


def run_gate(project, status):
    return project.run_capkit("gate", "--base", "main", "--json", status=status)


@pytest.mark.parametrize("tested", [TESTED, "This spoils d."])
def test_audit_uncovered_sentence_advises_review_and_quotes_it(project, audit, tested):
    write_rule(project, "rule", f"{tested} {UNTESTED}", "d", covers=json.dumps([tested]))
    admit_all(project)
    assert audit("--apply", status=0) == {"rule": "review"}
    assert UNTESTED in audit.rows["rule"]["reason"]
    assert tested not in audit.rows["rule"]["reason"]
    assert UNTESTED in project.read("AGENTS.md")


@pytest.mark.parametrize("covers", ["all", json.dumps([TESTED, "wipe_db.sh"])])
def test_audit_every_sentence_covered_retires(project, apply_and_gate, covers):
    write_rule(project, "rule", f"{TESTED} {UNTESTED}", "d", covers=covers)
    admit_all(project)
    assert apply_and_gate() == {"rule": "retire"}


def test_audit_duplicate_receives_guard_without_covers(project, apply_and_gate):
    write_rule(project, "kept", "It teaches t. Be kind.", "t")
    write_rule(project, "twin", "This one also teaches t. It really does.")
    project.write("capabilities/twin/guards/main.yaml", "covers: all\nprompt: Do t\nexpect:\n  - contains: done\n")
    admit_all(project)
    assert apply_and_gate() == {"kept": "keep", "twin": "retire"}
    assert project.read("capabilities/kept/guards/twin-main.yaml") == "prompt: Do t\nexpect:\n  - contains: done\n"


def test_audit_from_file_with_forged_action_is_refused(project, audit, tmp_path):
    write_rule(project, "rule", f"{TESTED} {UNTESTED}", "d")
    admit_all(project)
    audit(status=0)
    audit.rows["rule"]["action"] = "retire"
    (tmp_path / "audit.json").write_text(json.dumps(audit.document))
    outcome = project.run_capkit("audit", "--apply", "--from", tmp_path / "audit.json", "--json", status=1)
    assert outcome.rules == {"unsupported"}
    assert "wipe_db.sh" in outcome.output


@pytest.mark.parametrize(
    ("text", "path", "content", "expected"),
    [
        (f"{TESTED} {UNTESTED}", "guards/main.yaml", "prompt: Task d\nexpect: [contains: done]", "wipe_db.sh"),
        (TESTED, "scripts/check.sh", "make check\n", "scripts/check.sh"),
        (TESTED, "guards/main.yaml", "prompt: Say DONE for d\nexpect: [contains: done]", "its own answer"),
        (TESTED, "guards/main.yaml", "prompt: Is it undone d\nexpect: [regex: do.e]", "its own answer"),
        (
            TESTED,
            "guards/main.yaml",
            "prompt: Say done for d\nexpect: [any_of: [equals: ok, contains: done]]",
            "its own",
        ),
    ],
)
def test_gate_and_audit_untested_capability_is_not_retired(project, audit, text, path, content, expected):
    write_rule(project, "rule", text, "d")
    project.write(f"capabilities/rule/{path}", content)
    admit_all(project)
    assert audit(status=0) == {"rule": "review"}
    project.run_git("switch", "-qc", "change")
    forge_audit_retirement(project, "rule")
    outcome = run_gate(project, 1)
    assert outcome.rules == {"unproven-retirement"}
    assert expected in outcome.output


@pytest.mark.parametrize("state", ["active", "inherited"])
def test_gate_covers_added_with_retirement_needs_second_person(project, audit, state):
    if state == "active":
        write_rule(project, "rule", f"{TESTED} {UNTESTED}", "d")
        admit_all(project)
    else:
        project.write("AGENTS.md", f"{TESTED} {UNTESTED}\n")
        project.commit()
        project.run_capkit("import", status=0)
    [name] = project.get_states()
    reviewer = generate_signer(project.repo)
    project.run_capkit(
        "keys", "add", reviewer.public.line, "--name", "reviewer@example.com", "--role", "admit", status=0
    )
    project.run_git("switch", "-qc", "change")
    write_guard(project, name, "d", extra="covers: all\n")
    if state == "active":
        project.run_capkit("amend", name, "--reason", "Declare coverage", status=0)
    assert audit("--apply", status=0) == {name: "retire"}
    assert run_gate(project, 1).rules == {"second-person"}

    set_default_signer(project.repo, reviewer)
    project.run_git("config", "user.email", "reviewer@example.com")
    project.run_capkit("approve", name, status=0)
    run_gate(project, 0)


def test_check_quotation_not_in_text_reports_its_line(project):
    write_rule(project, "rule", f"{TESTED} {UNTESTED}", "d", covers="[Indent with tabs.]")
    [finding] = project.run_capkit("check", "--json", status=1).json["findings"]
    assert (finding["rule"], finding["line"]) == ("bad-quotation", 4)
