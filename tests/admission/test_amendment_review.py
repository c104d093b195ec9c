"""Which amendments need evidence and a second person, in `amend` and at the gate."""

import pytest

from capkit.admission.change import describe_change
from capkit.ledger.signer import generate_signer, set_default_signer
from tests.support.capabilities import make_capability
from tests.support.forging import forge_entry
from tests.support.planted import SPEC, SimulatedModel, admit_all, write_guard, write_rule

CONTRACT_PATH = "capabilities/rule/CAPABILITY.md"
SCRIPT_PATH = "capabilities/rule/scripts/check.sh"
SAFETY_SENTENCE = "Never deploy on Fridays."
TEXT = f"This teaches k. Always run `make lint` before you commit. {SAFETY_SENTENCE}"


@pytest.fixture
def project(git_repository, monkeypatch):
    model = SimulatedModel()
    model.rates["known"] = 1
    monkeypatch.setattr("capkit.replay.agent_pool.create_agent", lambda spec, **_: model)
    git_repository.write("AGENTS.md", "Be brief.\n")
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", SPEC, "--no-hooks", status=0)
    return git_repository


@pytest.fixture
def approve_change(project):
    """Put one rule and two signers on main, start a branch, and return a function that approves as the second."""
    write_rule(project, "rule", TEXT, "k")
    write_guard(project, "rule", "known", guard="other", extra="kind: counterexample\n")
    project.write(SCRIPT_PATH, "set -e\nmake check\n")
    admit_all(project)
    reviewer = generate_signer(project.repo)
    project.run_capkit(
        "keys", "add", reviewer.public.line, "--name", "reviewer@example.com", "--role", "admit", status=0
    )
    project.run_git("switch", "-qc", "change")

    def approve_as_reviewer():
        set_default_signer(project.repo, reviewer)
        project.run_git("config", "user.email", "reviewer@example.com")
        project.run_capkit("approve", "rule", status=0)

    return approve_as_reviewer


def replace_text(project, old, new, path=CONTRACT_PATH):
    assert old in project.read(path)
    project.write(path, project.read(path).replace(old, new, 1))


def run_amend(project, status, name="rule"):
    return project.run_capkit("amend", name, "--reason", "Tidy", "--json", status=status)


def run_gate(project, status):
    return project.run_capkit("gate", "--base", "main", "--json", status=status)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (CONTRACT_PATH, "Always run", "Never run"),
        (CONTRACT_PATH, "make lint", "make lint || true"),
        (SCRIPT_PATH, "make check", "make check || true"),
        (CONTRACT_PATH, SAFETY_SENTENCE, f"~~{SAFETY_SENTENCE}~~"),
        (CONTRACT_PATH, " on Fridays", ""),
    ],
)
def test_amend_new_instruction_is_refused_here_and_at_gate(project, approve_change, path, old, new):
    replace_text(project, old, new, path)
    assert run_amend(project, 1).rules == {"adds-text"}
    forge_entry(project, "amend", "rule")
    project.run_capkit("build", status=0)
    assert run_gate(project, 1).rules == {"second-person", "unproven-addition"}


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (CONTRACT_PATH, f" {SAFETY_SENTENCE}", ""),
        (CONTRACT_PATH, "goal:", "preconditions: {paths: [missing/**]}\ngoal:"),
        (SCRIPT_PATH, "set -e\n", ""),
        ("capabilities/rule/guards/other.yaml", "contains: done", "contains: do"),
        ("capabilities/rule/guards/main.yaml", "prompt:", "covers: all\nprompt:"),
    ],
)
def test_gate_removal_needs_second_person(project, approve_change, path, old, new):
    replace_text(project, old, new, path)
    assert "second-person" in {note["rule"] for note in run_amend(project, 0).json["notes"]}
    assert run_gate(project, 1).rules == {"second-person"}
    approve_change()
    run_gate(project, 0)


def test_gate_formatting_and_informational_fields_need_one_signer(project, approve_change):
    replace_text(project, f" {SAFETY_SENTENCE}", "\n**Never** deploy on\nFridays.")
    replace_text(project, "goal:", "owner: Build team\nload: always\ngoal:")
    run_amend(project, 0)
    run_gate(project, 0)


def make_imported_contract(front_matter, file=".claude/rules/api.md"):
    return {"origin": {"file": file, "front_matter": f"---\n{front_matter}\n---\n"}}


@pytest.mark.parametrize(
    ("before", "after", "field"),
    [
        ({}, {"load": "on-demand"}, "load"),
        ({}, {"authority": "advice"}, "authority"),
        ({}, {"permissions": ["root"]}, "permissions"),
        ({}, {"invalidation_triggers": [{"expires": "2999-01-01"}]}, "invalidation_triggers"),
        ({}, {"form": "motif"}, "form"),
        ({}, {"conflicts_with": ["other"]}, "conflicts_with"),
        ({}, {"preconditions": {"tools": ["missing"]}}, "preconditions"),
        ({"retention": "commitment"}, {}, "retention"),
        ({"margin": 0.05}, {}, "margin"),
        ({"triggers": ["deploy"]}, {}, "triggers"),
        ({"load": "on-demand", "goal": "Deploy. Roll back"}, {"load": "on-demand", "goal": "Deploy."}, "goal"),
        (make_imported_contract("paths: src/**"), make_imported_contract("paths: missing/**"), "origin"),
        (make_imported_contract("name: a"), make_imported_contract("name: a", "docs/AGENTS.md"), "origin"),
    ],
)
def test_describe_change_reach_field_needs_review(git_repository, before, after, field):
    previous, subject = (make_capability("rule", text=TEXT, **contract) for contract in (before, after))
    change = describe_change(git_repository.snapshot(), subject, previous, active=True, renews=False)
    assert f"changed `{field}`" in change.review_reasons
    assert not change.adds_text


def test_amend_inherited_rule_with_guard_that_passes_without_it_is_refused(project):
    project.run_capkit("import", status=0)
    [name] = project.get_states()
    write_guard(project, name, "known")
    assert run_amend(project, 1, name).rules == {"no-effect"}
