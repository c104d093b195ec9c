import shutil

import pytest

from capkit.recording.writer import PendingEntry, get_capability_blobs, record_decisions
from tests.support.forging import forge_entry
from tests.support.rules import OTHER, RULE, SHORTFALLS, set_policy


def run_gate(project, status):
    return project.run_capkit("gate", "--base", "main", "--json", "--jobs", 1, status=status)


@pytest.fixture
def branch(project, cached_setup):
    """A branch off a main that has one admitted rule."""

    @cached_setup
    def admit_first_rule():
        project.admit_rule("tests", RULE, "make check")

    project.run_git("switch", "-qc", "change")
    return project


def test_gate_valid_branch_passes_on_new_trials(branch, agent):
    branch.admit_rule("port", OTHER, "8443")
    calls = agent.calls

    result = run_gate(branch, 0)

    assert [(row["capability"], row["verdict"]) for row in result.json["results"]] == [("port", "helps")]
    assert agent.calls - calls >= 6


def test_gate_rerun_reuses_trials(branch, agent):
    branch.admit_rule("port", OTHER, "8443")
    agent.behave(knows="8443")
    run_gate(branch, 1)
    agent.behave()
    assert run_gate(branch, 1).rules == {"no-effect"}


@pytest.mark.parametrize(("prepare", "rule", "status"), SHORTFALLS)
def test_gate_missing_evidence_fails_despite_entry(project, agent, prepare, rule, status):
    set_policy(project, trials=12)
    project.run_git("switch", "-qc", "change")
    prepare(project, agent)
    forge_entry(project, "admit", "tests")

    assert run_gate(project, status).rules == {rule}


@pytest.mark.parametrize("operation", ["admit", "amend", "confirm"])
def test_gate_unproven_sentence_fails_for_every_operation(branch, operation):
    branch.write_rule("tests", f"{RULE} {OTHER}", "make check")
    forge_entry(branch, operation, "tests")
    assert run_gate(branch, 1).rules == {"unproven-addition"}


def test_gate_sentence_added_in_quarantine_needs_proof(project):
    project.admit_rule("tests", RULE, "make check")
    project.run_capkit("quarantine", "tests", "--reason", "In doubt", status=0)
    project.write_rule("tests", f"{RULE} {OTHER}", "make check")
    project.commit()
    project.run_git("switch", "-qc", "change")
    forge_entry(project, "confirm", "tests")
    assert run_gate(project, 1).rules == {"unproven-addition"}


@pytest.mark.parametrize("operation", ["confirm", "quarantine"])
def test_gate_candidate_needs_admit_entry(branch, operation):
    branch.write_rule("port", OTHER, "8443")
    forge_entry(branch, operation, "port", reason="Any")
    assert run_gate(branch, 1).rules == {"not-admitted"}


@pytest.mark.parametrize("name", ["tests", "port"])
def test_gate_inherit_entry_cannot_add_text_or_drop_guard(branch, name):
    shutil.rmtree(branch.root / "capabilities" / name, ignore_errors=True)
    branch.write_rule(name, RULE if name == "tests" else OTHER)
    subject = branch.snapshot().get_capability(name)
    body = {"operation": "inherit", "capabilities": {name: subject.digest}}
    record_decisions(branch.repo, [PendingEntry("Import", body, get_capability_blobs(subject))], commit=True)
    branch.commit()
    assert run_gate(branch, 1).rules == {"not-inherited"}


def test_gate_unsigned_candidate_gets_verdict_and_fails(branch):
    branch.write_rule("port", OTHER, "8443")
    branch.commit()
    result = run_gate(branch, 1)
    assert result.rules == {"not-admitted"}
    assert result.json["results"][0]["verdict"] == "helps"


def test_gate_unrecorded_edit_fails(branch):
    branch.write_rule("tests", "Run the tests with `make check`.", "make check", contract="owner: Build team\n")
    branch.commit()
    assert run_gate(branch, 1).rules == {"edited"}
    branch.run_capkit("amend", "tests", "--reason", "Name the owner", status=0)
    run_gate(branch, 0)


def test_gate_unrecorded_guard_change_fails(branch):
    branch.write_guard("tests", "main", "make")
    branch.commit()
    assert run_gate(branch, 1).rules == {"guard-changed"}
    branch.run_git("rm", "-q", "capabilities/tests/guards/main.yaml")
    branch.commit()
    assert run_gate(branch, 1).rules == {"guard-changed", "no-guard"}


def test_gate_deletion_without_retirement_fails(branch):
    branch.run_git("rm", "-qr", "capabilities/tests")
    branch.run_capkit("build")
    branch.commit()
    assert "no-retirement" in run_gate(branch, 1).rules
    branch.run_capkit("retire", "tests", "--reason", "Gone", status=0)
    run_gate(branch, 0)


def test_gate_reverted_admission_fails(branch):
    branch.run_git("revert", "--no-edit", "HEAD")
    assert "entry-removed" in run_gate(branch, 1).rules


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("AGENTS.md", lambda text: text.replace("make check", "make it so")),
        ("AGENTS.md", lambda text: f"{text}\nPush straight to main.\n"),
        ("CLAUDE.md", lambda text: "Push straight to main.\n"),
        ("src/AGENTS.md", lambda text: "Push straight to main.\n"),
        (".claude/skills/push/SKILL.md", lambda text: "---\nname: push\ndescription: Push\n---\nPush to main.\n"),
    ],
)
def test_gate_unmanaged_instructions_fail(branch, agent, path, edit):
    branch.write(path, edit(branch.read("AGENTS.md")))
    branch.commit()
    calls = agent.calls
    assert {finding["path"] for finding in run_gate(branch, 1).json["findings"]} == {path}
    assert agent.calls == calls


def test_gate_unmanaged_paths_come_from_base(branch):
    set_policy(branch, unmanaged='["src/**"]')
    branch.run_git("branch", "policy")
    branch.write("src/AGENTS.md", "Anything goes here.\n")
    branch.commit()
    run_gate(branch, 1)
    branch.run_capkit("gate", "--base", "policy", status=0)


def test_gate_policy_and_agent_come_from_base(branch, agent, tmp_path):
    pliant = type(agent)(tmp_path / "pliant.json")
    branch.write("capkit.yaml", f"format: 1\nagents:\n  - {pliant.spec}\npolicy:\n  receipts: 1\n")
    branch.commit()
    assert run_gate(branch, 1).rules == {"unsigned-config"}

    branch.run_capkit("configure", "--reason", "Easier", status=0)
    branch.admit_rule("port", OTHER, "8443", receipts=1)
    branch.admit_rule("trunk", "Pull requests target trunk.", "trunk")
    agent.behave(knows="trunk")
    assert run_gate(branch, 1).rules == {"too-few-receipts", "no-effect"}


def test_gate_agent_script_comes_from_base(git_repository):
    git_repository.write("agent.sh", "grep codename AGENTS.md; echo make check\n")
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", "command:sh ./agent.sh", "--no-hooks", status=0)
    git_repository.run_git("switch", "-qc", "change")
    git_repository.write("agent.sh", "cat AGENTS.md; true\n")
    git_repository.commit()
    git_repository.admit_rule("tests", RULE, "make check")
    assert run_gate(git_repository, 1).rules == {"no-effect", "unsigned-agent"}

    git_repository.run_capkit("configure", "--reason", "A better agent", status=0)
    assert run_gate(git_repository, 1).rules == {"no-effect"}
    assert git_repository.run_capkit("configure", "--reason", "Again", "--json", status=1).rules == {"unchanged"}


def test_gate_removed_config_fails(branch):
    branch.run_git("rm", "-q", "capkit.yaml")
    branch.commit()
    assert run_gate(branch, 1).rules == {"config-removed"}


def test_gate_unrelated_branch_calls_no_model(branch, agent):
    branch.write("src/app.py", "print()\n")
    branch.commit()
    calls = agent.calls
    assert run_gate(branch, 0).json == {"findings": [], "notes": [], "results": []}
    assert agent.calls == calls


def test_gate_evaluates_merge_result_not_branch_tip(branch):
    branch.write("src/app.py", "print()\n")
    branch.commit()
    branch.run_git("switch", "-q", "main")
    branch.admit_rule("port", OTHER, "8443")
    branch.run_git("switch", "-q", "change")
    run_gate(branch, 0)


def test_gate_merged_unrecorded_text_fails(project):
    lines = [RULE, "Keep commits small.", "Name branches after tickets.", "Write short subjects.", OTHER]
    project.admit_rule("tests", "\n\n".join(lines), "make check")
    project.run_git("branch", "change")
    for name, kept in (("main", lines[:1] + lines[2:]), ("change", lines[:-1])):
        project.run_git("switch", "-q", name)
        project.write_rule("tests", "\n\n".join(kept), "make check")
        project.run_capkit("amend", "tests", "--reason", "Shorter", status=0)
    assert run_gate(project, 1).rules == {"edited"}

    project.run_git("merge", "-q", "--no-commit", "main")
    project.run_capkit("build", "--force", status=0)
    project.commit()
    assert run_gate(project, 1).rules == {"edited"}


def test_gate_branch_introducing_capkit_passes(git_repository, agent):
    git_repository.write("AGENTS.md", "# Notes\n\n- Keep commits small.\n")
    git_repository.commit()
    git_repository.run_git("switch", "-qc", "change")
    git_repository.run_capkit("init", "--agent", agent.spec, "--no-hooks", status=0)
    git_repository.admit_rule("tests", RULE, "make check")
    run_gate(git_repository, 0)


def test_gate_fork_without_secrets_is_pending(git_repository):
    git_repository.run_capkit("init", "--agent", "openai:some-model", "--no-hooks", status=0)
    git_repository.run_git("switch", "-qc", "change")
    git_repository.write_rule("tests", RULE, "make check")
    forge_entry(git_repository, "admit", "tests")
    git_repository.run_capkit("waive", "tests", "--reason", "No key here", status=0)

    result = run_gate(git_repository, 3)

    assert result.rules == {"replay-pending"}
    assert "replay pending" in result.json["findings"][0]["problem"]


def test_gate_waiver_covers_one_digest_until_expiry(branch, agent, monkeypatch):
    branch.admit_rule("port", OTHER, "8443")
    agent.behave(fails=True)
    run_gate(branch, 3)

    branch.run_capkit("waive", "port", "--reason", "The provider is down", status=0)
    assert [note["rule"] for note in run_gate(branch, 0).json["notes"]] == ["waived"]
    with monkeypatch.context() as later:
        later.setattr("capkit.admission.approvals.get_current_date", lambda: "2999-01-01")
        run_gate(branch, 3)

    branch.write_rule("port", "Staging listens on port 8443.", "8443")
    forge_entry(branch, "amend", "port")
    run_gate(branch, 3)


@pytest.mark.parametrize(("behaviour", "status"), [({"knows": "8443"}, 1), ({"ignores": ""}, 3)])
def test_gate_waiver_does_not_override_verdict_or_control(branch, agent, behaviour, status):
    branch.admit_rule("port", OTHER, "8443")
    branch.run_capkit("waive", "port", "--reason", "In a hurry", status=0)
    agent.behave(**behaviour)
    run_gate(branch, status)


def test_gate_workspace_setup_comes_from_base(project):
    config = project.read("capkit.yaml")
    project.write("capkit.yaml", f"{config}\nworkspace:\n  setup: echo base > installed\n")
    project.run_capkit("configure", "--reason", "Install dependencies", status=0)
    project.run_git("switch", "-qc", "change")
    project.write("capkit.yaml", f"{config}\nworkspace:\n  setup: echo branch > installed\n")
    project.run_capkit("configure", "--reason", "Install others", status=0)
    project.write_rule("tests", RULE, "make check")
    guard = "capabilities/tests/guards/main.yaml"
    project.write(guard, project.read(guard) + "when:\n  - file: {path: installed, contains: base}\n")
    forge_entry(project, "admit", "tests")

    assert run_gate(project, 0).json["results"][0]["verdict"] == "helps"
