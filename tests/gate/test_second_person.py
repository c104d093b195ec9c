import pytest

from capkit.ledger.signer import find_signer, generate_signer, set_default_signer
from tests.support.rules import OTHER, RULE, set_policy


@pytest.fixture
def switch_user(project, cached_setup):
    """Main has one rule and two people who may admit. Calling this switches between them, on a branch."""

    @cached_setup
    def admit_first_rule():
        project.write("Makefile", "check:\n")
        project.commit()
        project.admit_rule("tests", RULE, "make check", contract="invalidation_triggers:\n  - file: Makefile\n")

    signers = {"maintainer": find_signer(project.repo), "reviewer": generate_signer(project.repo)}
    line = signers["reviewer"].public.line
    project.run_capkit("keys", "add", line, "--name", "reviewer@example.com", "--role", "admit", status=0)
    project.run_git("switch", "-qc", "change")

    def switch_signer(person):
        set_default_signer(project.repo, signers[person])
        project.run_git("config", "user.email", f"{person}@example.com")

    return switch_signer


def list_gate_errors(project):
    return project.run_capkit("gate", "--base", "main", "--json").rules


def admit_as_author(project):
    project.admit_rule("port", OTHER, "8443")
    return "port"


def retire_as_author(project):
    project.run_capkit("retire", "tests", "--reason", "Gone", status=0)
    return "tests"


def quarantine_as_author(project):
    project.run_capkit("quarantine", "tests", "--reason", "In the way", status=0)
    return "tests"


def undo_as_author(project):
    project.run_capkit(
        "ledger", "undo", project.snapshot().recorded_states["tests"].entry_id, "--reason", "Gone", status=0
    )
    return "tests"


def make_amendment(field):
    def apply_amendment(project):
        path = "capabilities/tests/CAPABILITY.md"
        project.write(path, project.read(path).replace("---\n", f"---\n{field}\n", 1))
        project.run_capkit("amend", "tests", "--reason", "Only the contract", status=0)
        return "tests"

    return apply_amendment


@pytest.mark.parametrize(
    "decide",
    [
        admit_as_author,
        retire_as_author,
        quarantine_as_author,
        undo_as_author,
        make_amendment("retention: commitment"),
        make_amendment("authority: evidence"),
    ],
)
def test_gate_self_signed_decision_needs_approval(project, switch_user, decide):
    name = decide(project)
    assert list_gate_errors(project) == {"second-person"}
    assert project.run_capkit("approve", name, "--json", status=1).rules == {"own-decision"}

    switch_user("reviewer")
    project.run_capkit("approve", name, status=0)

    assert list_gate_errors(project) == set()


def test_gate_other_authors_candidate_needs_one_signature(project, switch_user):
    project.write_rule("port", OTHER, "8443")
    project.commit()
    switch_user("reviewer")
    project.run_capkit("admit", "port", status=0)
    assert list_gate_errors(project) == set()


def test_gate_second_git_address_is_same_person(project, switch_user):
    project.run_git("config", "user.email", "maintainer-at-home@example.com")
    admit_as_author(project)
    assert list_gate_errors(project) == {"second-person"}


def test_gate_approval_excludes_later_version(project, switch_user):
    admit_as_author(project)
    switch_user("reviewer")
    project.run_capkit("approve", "port", status=0)
    switch_user("maintainer")
    project.write_guard("port", "main", "844")
    project.run_capkit("amend", "port", "--reason", "Looser", status=0)
    assert list_gate_errors(project) == {"second-person"}


def test_gate_stale_quarantine_needs_no_approval(project, switch_user):
    project.write("Makefile", "verify:\n")
    project.commit()
    assert list_gate_errors(project) == {"stale", "dead-reference"}
    quarantine_as_author(project)
    assert list_gate_errors(project) == set()


def test_gate_second_person_policy_comes_from_base(project, switch_user):
    set_policy(project, second_person="false")
    project.run_git("branch", "policy")
    admit_as_author(project)
    assert list_gate_errors(project) == {"second-person"}
    project.run_capkit("gate", "--base", "policy", status=0)


def test_gate_quarantined_admission_needs_approval(project, switch_user):
    admit_as_author(project)
    project.run_capkit("quarantine", "port", "--reason", "Until next week", status=0)
    assert list_gate_errors(project) == {"second-person"}


def test_gate_retirement_from_quarantine_needs_approval(project, switch_user):
    quarantine_as_author(project)
    project.run_git("branch", "-f", "main")
    retire_as_author(project)
    assert list_gate_errors(project) == {"second-person"}


@pytest.mark.parametrize("trigger", ["expires: 2001-01-01", "file: README.md"])
def test_gate_quarantine_by_new_trigger_needs_approval(project, switch_user, trigger):
    path = "capabilities/tests/CAPABILITY.md"
    project.write(path, project.read(path).replace("file: Makefile", trigger))
    project.commit()
    quarantine_as_author(project)
    assert list_gate_errors(project) == {"second-person"}


def test_gate_admission_signature_does_not_approve_removal(project, switch_user):
    switch_user("reviewer")
    project.run_capkit("approve", "tests", status=0)
    switch_user("maintainer")
    retire_as_author(project)
    assert list_gate_errors(project) == {"second-person"}


def test_gate_removal_signature_does_not_approve_admission(project, switch_user):
    admit_as_author(project)
    switch_user("reviewer")
    project.run_capkit("quarantine", "port", "--reason", "I disagree", status=0)
    switch_user("maintainer")
    project.run_capkit("reverify", "port", status=0)
    assert list_gate_errors(project) == {"second-person"}


def test_gate_import_signature_does_not_approve_later_version(project, switch_user):
    project.write("AGENTS.md", f"Be brief.\n\n{project.read('AGENTS.md')}")
    project.commit()
    project.run_git("branch", "-f", "main")
    switch_user("reviewer")
    project.run_capkit("import", status=0)
    [name] = project.get_states().keys() - {"tests"}
    switch_user("maintainer")
    project.write_rule(name, OTHER, "8443")
    project.run_capkit("admit", name, status=0)
    assert list_gate_errors(project) == {"second-person"}
