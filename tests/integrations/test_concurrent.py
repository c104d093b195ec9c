"""Two pull requests from the same main, merged by each of GitHub's three merge methods."""

import pytest

from tests.support.rules import OTHER, RULE
from tests.support.team import clone_remote, try_git


def merge_branch(forge, branch):
    forge.run_git("merge", "--no-ff", "--no-edit", f"origin/{branch}")


def squash_branch(forge, branch):
    forge.run_git("merge", "--squash", f"origin/{branch}")
    forge.run_git("commit", "-m", f"Squash {branch}")


def rebase_branch(forge, branch):
    forge.run_git("switch", "-q", "--detach", f"origin/{branch}")
    forge.run_git("rebase", "--force-rebase", "main")
    forge.run_git("switch", "-qC", "main")


def open_pull_request(project, name, text, expect):
    project.run_git("switch", "-qc", name, "origin/main")
    project.admit_rule(name, text, expect)
    project.run_git("push", "-q", "origin", name)


def run_gate(forge, branch, status=0):
    forge.run_git("fetch", "-q")
    return forge.run_capkit("gate", "--base", "origin/main", "--head", f"origin/{branch}", "--json", status=status)


def gate_and_merge(forge, merge_method, branch):
    run_gate(forge, branch)
    merge_method(forge, branch)
    forge.run_git("push", "-q", "origin", "main")
    forge.run_capkit("verify", status=0)
    forge.run_capkit("build", "--check", status=0)


def assert_all_active(remote, names):
    fresh = clone_remote(remote, "fresh")
    fresh.run_capkit("verify", status=0)
    assert fresh.get_states() == dict.fromkeys(names, "active")
    assert RULE in fresh.read("AGENTS.md") and OTHER in fresh.read("AGENTS.md")


@pytest.mark.parametrize("merge_method", [merge_branch, squash_branch, rebase_branch])
def test_concurrent_pull_requests_merge_without_conflict(project, remote, merge_method):
    project.write("AGENTS.md", "# Shop\n\n## Tests\n\nKeep them fast.\n\n## Staging\n\nIt resets daily.\n")
    project.commit()
    project.admit_rule("lint", "Lint with `ruff check`.", "ruff check")
    project.run_git("push", "-q")
    remote.run_capkit("hook", "install", status=0)
    open_pull_request(project, "staging", OTHER, "8443")
    open_pull_request(project, "tests", RULE, "make check")
    forge = clone_remote(remote, "forge")

    gate_and_merge(forge, merge_method, "staging")
    gate_and_merge(forge, merge_method, "tests")

    assert_all_active(remote, ["lint", "staging", "tests"])
    project.run_git("switch", "-q", "main")
    project.run_git("pull", "-q")
    assert len(project.snapshot().ledger.heads) == 2
    project.run_capkit("retire", "lint", "--reason", "The next entry joins the ends", status=0)
    assert len(project.snapshot().ledger.heads) == 1


@pytest.mark.parametrize(
    ("merge_method", "update"), [(merge_branch, "merge"), (squash_branch, "merge"), (rebase_branch, "rebase")]
)
def test_build_resolves_generated_text_conflict(project, remote, merge_method, update, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "true")
    # Both branches create AGENTS.md.
    open_pull_request(project, "address", OTHER, "8443")
    open_pull_request(project, "tests", RULE, "make check")
    forge = clone_remote(remote, "forge")
    gate_and_merge(forge, merge_method, "address")
    assert run_gate(forge, "tests", status=1).rules == {"merge-conflict"}
    project.run_capkit("hook", "install", status=0)
    project.run_git("fetch", "-q")
    assert try_git(project, update, "origin/main").status == 1
    assert project.run_git("diff", "--name-only", "--diff-filter=U") == "AGENTS.md"

    project.run_capkit("build", status=0)
    project.run_git("add", "AGENTS.md")
    project.run_git(update, "--continue")
    project.run_git("push", "-q", "--force", "origin", "tests")

    gate_and_merge(forge, merge_method, "tests")
    assert_all_active(remote, ["address", "tests"])
