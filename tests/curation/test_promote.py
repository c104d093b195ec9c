import json
import os

import pytest

from capkit.admission.maturity import TextVersion, classify_maturity
from capkit.api import Capkit
from capkit.curation.promote import replace_scope
from tests.support.curation import REVIEWED, add_to_contract, create_active_capability, create_reviewed_capability
from tests.support.forging import forge_entry
from tests.support.rules import RULE, set_policy

PERSONAL_CONTRACT = ".git/capkit/capabilities/tests/CAPABILITY.md"
TASK = "run the tests with make"
UNMET_SCOPE_RULES = {"too-few-counterexamples", "too-few-failure-modes", "permission-review"}


def create_ephemeral_capability(project):
    project.run_capkit(
        "new", "tests", "--ephemeral", "--text", RULE, "--prompt", "How?", "--contains", "make check", status=0
    )


def file_receipt(project, source):
    project.run_capkit(
        "observe", "Ran pytest", "--kind", "correction", "--source", source, "--pattern", "tests", status=0
    )


def get_refusal_rules(project, *arguments):
    return project.run_capkit(*arguments, "--json", status=1).rules


def test_promote_ephemeral_reaches_project_scope(project):
    create_ephemeral_capability(project)
    assert project.get_states() == {"tests": "ephemeral"}
    assert get_refusal_rules(project, "promote", "tests", "--to", "project") == {"one-step"}
    assert get_refusal_rules(project, "promote", "tests") == {"too-few-receipts"}

    file_receipt(project, "review 1")
    project.run_capkit("promote", "tests", status=0)
    personal = project.read(PERSONAL_CONTRACT)
    assert get_refusal_rules(project, "promote", "tests") == {"too-few-receipts"}
    project.run_capkit("build", status=0)
    assert (project.get_states(), project.read(PERSONAL_CONTRACT)) == ({"tests": "personal"}, personal)
    assert project.run_git("status", "--porcelain") == ""

    file_receipt(project, "review 2")
    project.run_capkit("promote", "tests", status=0)
    assert project.get_states() == {"tests": "active"}
    assert RULE in project.read("AGENTS.md")
    assert not (project.root / PERSONAL_CONTRACT).exists()
    assert project.run_git("status", "--porcelain") == ""


def test_route_personal_capability_until_expiry(project):
    kit = Capkit(project.root, telemetry=False)
    assert kit.route(TASK).selected == []
    create_ephemeral_capability(project)

    assert kit.route(TASK).selected == ["tests"]
    assert RULE in kit.read("tests").text
    assert RULE in project.run_capkit("show", "tests", status=0).stdout
    assert project.run_capkit("show", "tests", "--json").json["state"] == "ephemeral"
    assert RULE in project.run_capkit("route", "--hook", stdin=json.dumps({"prompt": TASK})).stdout

    os.utime(project.root / PERSONAL_CONTRACT, (0, 0))
    assert kit.route(TASK).selected == []
    assert project.get_states() == {"tests": "unused"}
    assert project.run_capkit("show", "tests").stdout.startswith("tests: unused\n")


def test_check_private_scope_in_library_names_correct_directory(project):
    project.write_rule("tests", RULE, "make check", contract="scope: personal\n")

    for command in (["check"], ["admit", "tests"], ["promote", "tests"]):
        [finding] = project.run_capkit(*command, "--json", status=1, rule="misplaced-scope").json["findings"]
        assert ".git/capkit/capabilities/tests" in finding["fix"]


def test_scope_edit_without_requirements_is_refused(project):
    create_active_capability(project, "tests", RULE, "make check")
    assert get_refusal_rules(project, "promote", "tests") == UNMET_SCOPE_RULES
    project.run_git("switch", "-qc", "change")
    add_to_contract(project, "tests", "scope: organization")

    assert get_refusal_rules(project, "amend", "tests", "--reason", "Wider") == UNMET_SCOPE_RULES
    assert get_refusal_rules(project, "admit", "tests") == UNMET_SCOPE_RULES
    forge_entry(project, "amend", "tests")
    assert get_refusal_rules(project, "gate", "--base", "main") == UNMET_SCOPE_RULES


def test_promote_organization_scope_requires_two_signers(project, switch_user, agent):
    create_reviewed_capability(project)
    project.run_git("switch", "-qc", "change")
    for _ in range(2):
        assert get_refusal_rules(project, "promote", "tests") == {"too-few-signers"}
    assert project.snapshot().get_capability("tests").scope == "project"

    switch_user("reviewer")
    project.run_capkit("promote", "tests", status=0)
    assert project.snapshot().get_capability("tests").scope == "organization"
    project.run_capkit("gate", "--base", "main", status=0)
    assert agent.calls == 0

    add_to_contract(project, "tests", "owner: platform")
    assert get_refusal_rules(project, "amend", "tests", "--reason", "An owner") == {"too-few-signers"}
    forge_entry(project, "amend", "tests")
    assert get_refusal_rules(project, "gate", "--base", "main") == {"too-few-signers"}

    add_to_contract(project, "tests", "status: verified")
    project.run_capkit("approve", "tests", status=0)
    switch_user("maintainer")
    project.run_capkit("amend", "tests", "--reason", "A status", status=0)
    project.run_capkit("gate", "--base", "main", status=0)


def test_promote_with_permissions_requires_admin(project, switch_user):
    set_policy(project, scopes="{organization: {signers: 1}}")
    switch_user("reviewer")
    create_reviewed_capability(project, REVIEWED.replace("permissions: []", "permissions: [network]"))

    assert get_refusal_rules(project, "promote", "tests") == {"needs-admin"}
    switch_user("maintainer")
    project.run_capkit("promote", "tests", status=0)


def test_promote_secret_or_address_is_refused_by_scope(project):
    set_policy(project, scopes="{organization: {signers: 1}, ecosystem: {counterexamples: 1, failure_modes: 1}}")
    create_reviewed_capability(project, text=f"{RULE}\nLog in with password=hunter2345.")
    refused = project.run_capkit("promote", "tests", "--json", status=1)
    assert refused.rules == {"not-redacted"}
    assert "hunter2345" not in refused.output

    create_reviewed_capability(project, f"{REVIEWED}owner: maintainer@example.com\n")
    project.run_capkit("promote", "tests", status=0)
    assert get_refusal_rules(project, "promote", "tests") == {"not-redacted"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("\ufeff---\r\ngoal: G # why\r\n---\r\nText", "---\ngoal: G # why\nscope: ecosystem\n---\nText"),
        ("---\nscope: project # for now\ngoal: G\n---\n", "---\nscope: ecosystem # for now\ngoal: G\n---\n"),
        ("---\ngoal: G\n---", "---\ngoal: G\nscope: ecosystem\n---"),
    ],
)
def test_replace_scope_changes_only_scope_line(before, after):
    assert replace_scope(before.encode(), "CAPABILITY.md", "ecosystem").decode() == after


@pytest.mark.parametrize(
    ("history", "stage"),
    [
        ({3: "a b c d e f"}, "new"),
        ({40: "a b c d e f"}, "settling"),
        ({200: "a b c d e f", 1: "a b c\nd e f"}, "settled"),
        ({200: "a b c d e f", 5: "a b c d e x"}, "settling"),
        ({200: "a b c d e f", 50: "a b c d e x", 5: "a b c d y x"}, "rewriting"),
        ({200: "a b c d e f", 100: "u v w"}, "settled"),
    ],
)
def test_classify_maturity_uses_word_changes_and_age(history, stage):
    versions = [TextVersion(-days * 86_400, text) for days, text in history.items()]
    assert classify_maturity(versions, 0).stage == stage


def test_show_maturity_ignores_contract_changes(project):
    def get_stage():
        return project.run_capkit("show", "tests", "--json", status=0).json["maturity"]["stage"]

    create_active_capability(project, "tests", RULE, "make check")
    create_active_capability(project, "tests", RULE, "make check", contract="owner: platform\n")
    assert get_stage() == "new"
    create_active_capability(project, "tests", "Before a push, `make check` has to be green.", "make check")
    assert get_stage() == "rewriting"
