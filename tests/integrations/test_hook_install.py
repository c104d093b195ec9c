"""Whatever hooks a clone had keep running beside capkit's."""

import pytest

from tests.support.project import Project
from tests.support.rules import RULE
from tests.support.team import commit_all, run_command, try_git, write_script

# As husky's do, it depends on its own name and on a file beside it.
USER_HOOK = '. "$(dirname "$0")/shared.sh"'
SHARED = 'echo "$(basename "$0") $1 $(cat | cut -d" " -f3)" >> "$HOME/ran"; [ ! -e "$HOME/block" ]'


def use_default_directory(project, home):
    return project.root / ".git/hooks"


def use_external_directory(project, home):
    project.run_git("config", "core.hooksPath", home / "hooks")
    return home / "hooks"


def use_global_directory(project, home):
    project.run_git("config", "--global", "core.hooksPath", "~/hooks")
    return home / "hooks"


def use_tracked_directory(project, home):
    project.run_git("config", "core.hooksPath", ".husky")
    return project.root / ".husky"


def use_generated_directory(project, home):
    project.write(".husky/_/.gitignore", "*\n")
    project.run_git("config", "core.hooksPath", ".husky/_")
    return project.root / ".husky/_"


def write_user_hooks(directory):
    for name in ("pre-commit", "pre-push", "post-commit"):
        write_script(directory / name, USER_HOOK)
    (directory / "shared.sh").write_text(SHARED)


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def assert_refuses_an_unguarded_rule(project):
    project.write_rule("tests", RULE)
    assert "[no-guard]" in commit_all(project).output


@pytest.mark.parametrize(
    "configure_hooks",
    [
        use_default_directory,
        use_external_directory,
        use_global_directory,
        use_tracked_directory,
        use_generated_directory,
    ],
)
def test_existing_hooks_receive_input_and_block(project, remote, home, configure_hooks):
    directory = configure_hooks(project, home)
    write_user_hooks(directory)
    project.commit()
    (home / "ran").unlink()
    before = read_files(directory)

    for _ in range(2):
        project.run_capkit("init", status=0)

    assert project.run_git("status", "--porcelain") == ""
    assert read_files(directory) == before
    project.run_git("commit", "--allow-empty", "-m", "Work")
    project.run_git("push", "origin", "main:a", "main:b")
    ran = (home / "ran").read_text().split()
    assert ran == ["pre-commit", "post-commit", "pre-push", "origin", "refs/heads/a", "refs/heads/b"]
    (home / "block").touch()
    assert try_git(project, "commit", "--allow-empty", "-m", "Work").status == 1
    assert try_git(project, "push", "origin", "main:c").status == 1
    assert (home / "ran").read_text().split()[len(ran) :] == ["pre-commit", "pre-push", "origin", "refs/heads/c"]
    (home / "block").unlink()
    assert_refuses_an_unguarded_rule(project)

    project.run_capkit("hook", "uninstall", status=0)
    assert read_files(directory) == before
    assert commit_all(project).status == 0


@pytest.mark.parametrize("configure_hooks", [use_default_directory, use_tracked_directory])
def test_hooks_check_linked_worktree(project, home, tmp_path, configure_hooks):
    write_user_hooks(configure_hooks(project, home))
    project.commit()
    linked = Project(tmp_path / "linked")
    project.run_git("worktree", "add", "-q", linked.root)

    linked.run_capkit("init", status=0)

    assert_refuses_an_unguarded_rule(linked)
    assert_refuses_an_unguarded_rule(project)


def test_moved_clone_runs_user_hooks(project, home, tmp_path):
    write_user_hooks(use_global_directory(project, home))
    project.run_capkit("init", status=0)
    moved = Project(project.root.rename(tmp_path / "moved [1]"))
    (home / "block").touch()
    assert try_git(moved, "commit", "--allow-empty", "-m", "Work").status == 1

    (home / "block").unlink()
    moved.run_capkit("hook", "install", status=0)
    assert_refuses_an_unguarded_rule(moved)


def test_install_preserves_relative_symlink_hook(project):
    write_script(project.root / "scripts/lint", "echo linted; exit 1")
    (project.root / ".git/hooks/pre-commit").symlink_to("../../scripts/lint")
    project.run_capkit("init", status=0)
    assert "linted" in commit_all(project).output
    assert "capkit" not in project.read("scripts/lint")


def test_install_conflicting_hook_is_refused(project):
    project.write(".pre-commit-config.yaml", "repos: []\n")
    hook = project.root / ".git/hooks/pre-commit"
    write_script(hook, "echo first")
    project.run_capkit("init", status=0)
    write_script(hook, "echo second")

    assert project.run_capkit("hook", "install", "--json", status=1).rules == {"hook-in-the-way"}
    assert "second" in hook.read_text() and "first" in project.read(".git/hooks.before-capkit/pre-commit")


@pytest.mark.parametrize("order", ["capkit pre-commit capkit", "pre-commit capkit pre-commit"])
def test_pre_commit_framework_either_order_both_hooks_run(project, home, order):
    write_user_hooks(use_default_directory(project, home))
    hook = "{id: own, name: the framework ran, entry: 'true', language: system, always_run: true}"
    project.write(".pre-commit-config.yaml", f"repos:\n- repo: local\n  hooks:\n  - {hook}\n")
    for tool in order.split():
        assert (
            run_command(project, *(("capkit", "init") if tool == "capkit" else ("pre-commit", "install"))).status == 0
        )

    result = commit_all(project)

    assert result.status == 0 and result.output.count("the framework ran") == 1
    assert (home / "ran").read_text().split() == ["pre-commit", "post-commit"]
    assert_refuses_an_unguarded_rule(project)
