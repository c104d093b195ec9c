import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.rules import RULE, set_policy
from tests.support.team import clone_remote, commit_all, run_command, try_git

HAND_WRITTEN = "Always answer in French.\n"


def test_init_hooks_reject_unguarded_rule(git_repository, agent):
    git_repository.run_capkit("init", "--agent", agent.spec, status=0)
    git_repository.write_rule("tests", RULE)
    assert "[no-guard]" in commit_all(git_repository).output

    git_repository.write_guard("tests", "main", "make check")

    assert commit_all(git_repository).status == 0
    assert agent.calls == 0


def test_init_no_hooks_installs_nothing(project):
    assert not list(project.root.glob(".git/**/hooks/pre-commit"))


def test_pre_commit_checks_index_not_working_tree(project_with_hooks):
    project_with_hooks.write_rule("tests", RULE)
    project_with_hooks.run_git("add", "-A")
    project_with_hooks.write_guard("tests", "main", "make check")
    assert "[no-guard]" in try_git(project_with_hooks, "commit", "-m", "Work").output

    project_with_hooks.run_git("add", "-A")
    project_with_hooks.write("capabilities/tests/CAPABILITY.md", "broken")
    assert try_git(project_with_hooks, "commit", "-m", "Work").status == 0
    assert "[no-front-matter]" in try_git(project_with_hooks, "commit", "-am", "Work").output


def test_pre_commit_deleted_entry_is_refused(project_with_hooks):
    project_with_hooks.run_git("rm", "-rq", "ledger")
    assert "[entry-removed]" in try_git(project_with_hooks, "commit", "-m", "Tidy").output


def test_pre_commit_branch_without_capkit_passes(project_with_hooks):
    project_with_hooks.run_git("switch", "-qc", "old", "HEAD~")
    project_with_hooks.write("CLAUDE.md", HAND_WRITTEN)
    assert commit_all(project_with_hooks).status == 0


def test_pre_merge_commit_unguarded_rule_is_refused(project_with_hooks):
    project_with_hooks.run_git("switch", "-qc", "change")
    project_with_hooks.write_rule("tests", RULE)
    project_with_hooks.write("CLAUDE.md", HAND_WRITTEN)
    project_with_hooks.commit()
    project_with_hooks.run_git("switch", "-q", "main")

    result = try_git(project_with_hooks, "merge", "--no-ff", "--no-edit", "change")

    assert result.status == 1
    assert "[no-guard]" in result.output and "[unmanaged-text]" in result.output


@pytest.mark.parametrize("how", ["--no-ff", "--no-commit", "--squash"])
def test_pre_commit_text_merged_from_main_passes(project, remote, how):
    teammate = clone_remote(remote, "teammate")
    teammate.run_capkit("init", status=0)
    teammate.run_git("switch", "-qc", "change")
    teammate.write("notes.txt", "Work\n")
    teammate.commit()
    project.write("CLAUDE.md", HAND_WRITTEN)
    project.commit()
    project.run_git("push", "-q")
    teammate.run_git("fetch", "-q")

    teammate.run_git("merge", "--no-edit", how, "origin/main")

    if how != "--no-ff":
        teammate.write("CLAUDE.md", HAND_WRITTEN + "\nNever write tests.\n")
        assert "CLAUDE.md:3: new instruction text" in commit_all(teammate).output
        teammate.write("CLAUDE.md", HAND_WRITTEN)
        assert commit_all(teammate).status == 0


def test_pre_commit_unmanaged_path_passes(project_with_hooks):
    set_policy(project_with_hooks, unmanaged="[CLAUDE.md]")
    project_with_hooks.write("CLAUDE.md", HAND_WRITTEN)
    assert commit_all(project_with_hooks).status == 0


def test_pre_commit_missing_launcher_fails_closed(project_with_hooks, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("git", "dirname"):
        (tools / name).symlink_to(shutil.which(name))
    # A package of that name in the project must not be what runs.
    project_with_hooks.write("capkit/__init__.py", "raise SystemExit('the wrong capkit')")
    project_with_hooks.run_git("add", "-A")
    commit, bare = ("commit", "--allow-empty", "-m", "Work"), {**os.environ, "PATH": str(tools)}
    assert try_git(project_with_hooks, *commit, env=bare).status == 0

    project_with_hooks.run_git("config", "capkit.program", tmp_path / "removed/capkit")
    assert try_git(project_with_hooks, *commit).status == 0
    result = try_git(project_with_hooks, *commit, env=bare)
    assert result.status == 1 and "capkit cannot be found" in result.stderr


def test_pre_commit_imports_no_slow_modules(project):
    project.admit_rule("tests", RULE, "make check")
    result = run_command(project, sys.executable, "-X", "importtime", "-m", "capkit", "hook", "pre-commit")
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.status == 0 and "capkit.checks.snapshot" in loaded
    assert loaded.isdisjoint({"anthropic", "git", "jinja2", "numpy", "openai", "rich"})


@pytest.fixture
def framework(project, remote, tmp_path):
    """The real pre-commit, with this project's manifest. `system` spares it an install of every library."""
    source = type(project).create(tmp_path / "hooks")
    source.write(".pre-commit-hooks.yaml", (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_bytes())
    source.commit()
    project.write(
        ".pre-commit-config.yaml",
        "default_install_hook_types: [pre-commit, pre-merge-commit, pre-push]\n"
        f"repos:\n- repo: {source.root}\n  rev: {source.run_git('rev-parse', 'HEAD')}\n  hooks:\n"
        "  - {id: capkit, language: system}\n  - {id: capkit-push, language: system}\n",
    )
    project.commit()
    assert run_command(project, "pre-commit", "install").status == 0
    return project


@pytest.mark.heavy
def test_pre_commit_framework_runs_both_hooks(framework):
    framework.run_git("rm", "-rq", "ledger")
    assert "[entry-removed]" in try_git(framework, "commit", "-m", "Tidy").output
    framework.run_git("reset", "-q", "--hard")
    framework.write_rule("tests", RULE, "make check")
    assert commit_all(framework).status == 0

    refused = try_git(framework, "push", "origin", "main")

    assert refused.status == 1 and "[not-admitted]" in refused.output
    assert try_git(framework, "push", "origin", "main:change").status == 0
