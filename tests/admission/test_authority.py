import pytest

from capkit.instructions.render import AUTHORITY_PREFACES
from tests.support.forging import forge_entry
from tests.support.inbox import run_observe
from tests.support.rules import RULE, set_policy

STRICT = "{constraint: {receipts: 3, guards: 2, fields: [owner]}}"


def get_refusal(project, *command):
    return project.run_capkit(*command, "--json", status=1)


@pytest.mark.parametrize("level", ["evidence", "advice", "routing", "constraint"])
def test_admit_default_policy_accepts_any_authority(project, level):
    project.admit_rule("tests", RULE, "make check", contract=f"authority: {level}\nform: tool\n")

    built = project.read("AGENTS.md") if (project.root / "AGENTS.md").exists() else ""
    assert RULE not in built if level == "evidence" else f"{AUTHORITY_PREFACES[level]}\n{RULE}\n" in built


def test_admit_and_gate_enforce_authority_requirements(project, agent):
    set_policy(project, authority=STRICT)
    project.run_git("switch", "-q", "-c", "work")
    project.write_rule("tests", RULE, "make check", contract="authority: constraint\n")
    project.write_guard("tests", "copy", "make check")

    problems = [finding["problem"] for finding in get_refusal(project, "admit", "tests").json["findings"]]
    assert [problem.partition("`: ")[2] for problem in problems] == [
        "receipts: 2 of 3",
        "guards: 1 of 2",
        "`owner` is missing",
    ]
    assert agent.calls == 0
    forge_entry(project, "admit", "tests")
    assert get_refusal(project, "gate", "--base", "main").rules == {"weak-authority"}


def test_amend_authority_or_evidence_change_is_checked(project):
    set_policy(project, authority="{constraint: {receipts: 3, fields: [owner]}}")
    project.admit_rule("tests", RULE, "make check")
    project.run_git("switch", "-q", "-c", "work")
    project.write_rule("tests", RULE, contract="authority: constraint\nowner: maintainers\n")
    # The gate cannot see a receipt that waits locally, and only `admit` signs it.
    run_observe(project, "Ran pytest", "review 9", "tests")
    assert get_refusal(project, "amend", "tests", "--reason", "It matters").rules == {"weak-authority"}
    project.run_capkit("admit", "tests", status=0)
    project.run_capkit("gate", "--base", "main", status=0)

    project.write_rule("tests", RULE, contract="authority: constraint\n")
    assert get_refusal(project, "amend", "tests", "--reason", "Tidy").rules == {"weak-authority"}


def test_amend_raised_authority_must_help(project, agent):
    project.admit_rule("tests", RULE, "make check", contract="authority: advice\n")
    project.run_git("switch", "-q", "-c", "work")
    agent.behave(knows="make check")
    project.write_rule("tests", RULE, contract="authority: constraint\n")

    assert get_refusal(project, "amend", "tests", "--reason", "It matters", "--fresh").rules == {"no-effect"}
    forge_entry(project, "amend", "tests")
    assert get_refusal(project, "gate", "--base", "main").rules == {"no-effect"}


def test_amend_metadata_under_stricter_policy_passes(project):
    project.admit_rule("tests", RULE, "make check", contract="authority: constraint\n")
    set_policy(project, authority=STRICT)
    project.write_rule("tests", RULE, contract="authority: constraint\nstatus: verified\n")

    project.run_capkit("amend", "tests", "--reason", "Seen to hold", status=0)

    reasons = project.run_capkit("policy", "tests", "--json", status=0).json["authority"]["reasons"]
    assert "it falls short: `owner` is missing" in reasons
