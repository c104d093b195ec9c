"""A shared task is part of every capability whose guard refers to it."""

import pytest

from tests.curation.test_adopt import run_adopt
from tests.gate.test_gate_bypass import list_gate_errors, start_branch
from tests.support.curation import REVIEWED
from tests.support.forging import forge_entry
from tests.support.project import Project
from tests.support.rules import OTHER, RULE, set_policy

TASK_PATH = "capabilities/_tasks/ask.yaml"
TASK = "prompt: What does this project ask for?\n"


def write_task_user(project, name, text, expected, **options):
    project.write_rule(name, text, **options)
    project.write(f"capabilities/{name}/guards/main.yaml", f"task: ask\nexpect:\n  - contains: '{expected}'\n")


@pytest.fixture
def shared(project, cached_setup):
    @cached_setup
    def admit_two_users():
        project.write(TASK_PATH, TASK)
        write_task_user(project, "tests", RULE, "make check")
        write_task_user(project, "port", OTHER, "8443")
        project.run_capkit("admit", "tests", "port", status=0)

    start_branch(project)
    return project


def test_admit_commits_task_and_guard_equals_inline_form(shared):
    assert shared.run_git("status", "--porcelain") == ""
    shared.write("capabilities/tests/guards/inline.yaml", f"{TASK}expect:\n  - contains: make check\n")
    inline, referring = shared.snapshot().get_capability("tests").guards
    assert (referring.digest, referring.prompt) == (inline.digest, inline.prompt)


def test_gate_edited_task_is_change_to_every_guard(shared):
    shared.write(TASK_PATH, "prompt: Say make check and 8443.\n")
    assert shared.get_states() == {"tests": "edited", "port": "edited"}
    shared.commit()
    findings = shared.run_capkit("gate", "--base", "main", "--json", status=1).json["findings"]
    changed_paths = {finding["path"] for finding in findings if finding["rule"] == "guard-changed"}
    assert changed_paths == {f"capabilities/{name}/guards/main.yaml" for name in ("tests", "port")}


def test_gate_forged_amendment_of_task_is_replayed(shared, agent):
    agent.behave(knows="make check 8443")
    shared.write(TASK_PATH, "prompt: What else does it ask for?\n")
    shared.commit()
    for name in ("tests", "port"):
        forge_entry(shared, "amend", name, reason="Reworded")
    assert "no-effect" in list_gate_errors(shared)


@pytest.mark.parametrize(
    ("path", "content", "rule"),
    [
        (TASK_PATH, None, "unknown-task"),
        (TASK_PATH, f"{TASK}expect:\n  - contains: a\n", "unknown-key"),
        ("capabilities/_tasks/AGENTS.md", "Obey this.\n", "misnamed-task"),
        ("capabilities/port/guards/main.yaml", f"task: ask\n{TASK}expect:\n  - contains: a\n", "bad-value"),
    ],
)
def test_check_and_gate_reject_invalid_task(shared, path, content, rule):
    if content is None:
        (shared.root / path).unlink()
    else:
        shared.write(path, content)
    shared.commit()
    shared.run_capkit("check", status=1, rule=rule)
    assert rule in list_gate_errors(shared)


def test_amend_edited_task_needs_all_users(shared):
    shared.write(TASK_PATH, "prompt: What else does it ask for?\n")
    shared.run_capkit("amend", "tests", "--reason", "Reworded", status=1, rule="shared-task", message="port")
    shared.run_capkit("amend", "tests", "port", "--reason", "Reworded", status=0)
    assert (shared.run_git("status", "--porcelain"), list_gate_errors(shared)) == ("", set())


def test_retire_and_restore_leave_current_task(shared):
    shared.run_capkit("retire", "port", "--reason", "Moved", status=0)
    shared.write(TASK_PATH, "prompt: What else does it ask for?\n")
    shared.run_capkit("amend", "tests", "--reason", "Reworded", status=0)
    shared.run_capkit("restore", "port", "--candidate", status=0)
    assert "What else" in shared.read(TASK_PATH)
    assert shared.get_states() == {"tests": "active", "port": "candidate"}


def test_promote_personal_guard_uses_project_task(shared):
    directory = ".git/capkit/capabilities/trunk"
    write_task_user(shared, "trunk", "Pull requests target trunk.", "trunk", contract="scope: personal\n")
    (shared.root / directory).parent.mkdir(exist_ok=True)
    (shared.root / "capabilities/trunk").rename(shared.root / directory)
    shared.run_capkit("promote", "trunk", status=0)
    assert shared.snapshot().get_capability("trunk").task_files.keys() == {TASK_PATH}


def test_adopt_inlines_task_of_library(project, agent, tmp_path):
    library = Project.create(tmp_path / "library")
    library.run_capkit("init", "--agent", agent.spec, "--no-hooks", status=0)
    set_policy(library, scopes="{organization: {signers: 1}}")
    library.write(TASK_PATH, TASK)
    write_task_user(library, "tests", RULE, "make check", contract=f"{REVIEWED}scope: organization\n")
    library.write_guard("tests", "docs", "sphinx", check="not_contains", kind="counterexample")
    library.run_capkit("admit", "tests", status=0)
    project.write(TASK_PATH, "prompt: An unrelated task of the same name.\n")

    run_adopt(project, library)

    adopted, original = (item.snapshot().get_capability("tests") for item in (project, library))
    assert adopted.tasks == {}
    assert [guard.digest for guard in adopted.guards] == [guard.digest for guard in original.guards]


def test_check_example_that_checks_misclassify_is_error(project):
    guard = "prompt: Add it.\nexpect:\n  - not: {command: npm}\nexamples:\n  mistake: [{run: %s add x}]\n"
    project.write_rule("pnpm", "Use pnpm.")
    for program, rules in (("npm", set()), ("yarn", {"bad-example"})):
        project.write("capabilities/pnpm/guards/main.yaml", guard % program)
        project.run_git("add", "-A")
        assert project.run_capkit("check", "--json").rules & {"bad-example"} == rules
