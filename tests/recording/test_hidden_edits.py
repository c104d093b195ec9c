"""Edits hidden by assume-unchanged or skip-worktree are preserved."""

import pytest

from tests.support.rules import OTHER, RULE

PRIVATE = "Answer me in French.\n"
CONTRACT = "capabilities/tests/CAPABILITY.md"


@pytest.fixture(params=["--assume-unchanged", "--skip-worktree"])
def hide_local_edit(request, project, cached_setup):
    @cached_setup
    def admit_first_rule():
        project.admit_rule("tests", RULE, "make check")

    def edit(path):
        project.run_git("update-index", request.param, path)
        project.write(path, project.read(path) + PRIVATE)

    return edit


def test_build_keeps_hidden_edit_uncommitted(project, hide_local_edit):
    hide_local_edit("AGENTS.md")
    project.admit_rule("port", OTHER, "8443")

    assert PRIVATE in project.read("AGENTS.md")
    assert OTHER in project.read("AGENTS.md")
    committed = project.run_git("show", "HEAD:AGENTS.md")
    assert OTHER in committed
    assert PRIVATE.strip() not in committed
    assert not project.run_git("status", "--porcelain")


def test_retire_keeps_hidden_edit(project, hide_local_edit):
    hide_local_edit(CONTRACT)
    assert project.run_capkit("retire", "tests", "--reason", "Gone", "--json", status=1).rules == {"uncommitted-text"}
    assert PRIVATE in project.read(CONTRACT)


def test_record_sparse_checkout_deletes_nothing(project):
    project.admit_rule("tests", RULE, "make check")
    project.run_git("sparse-checkout", "set", "ledger")
    assert not (project.root / CONTRACT).exists()
    assert project.get_states() == {"tests": "active"}
