"""capkit's hooks beside the real husky, lefthook and Git LFS, in both install orders."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.project import Project
from tests.support.real_programs import require_tool
from tests.support.rules import RULE
from tests.support.team import clone_remote, commit_all, run_command, try_git, write_script

RELEASED_HOOKS = Path(__file__).parent / "hooks_0_2_0"
LEFTHOOK_CONFIG = """\
pre-commit:
  commands:
    log: {run: 'echo %s >> "$HOME/log"'}
pre-push:
  commands:
    log: {run: 'echo push >> "$HOME/log"'}
"""


@pytest.fixture
def hook_managers(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{require_tool('agents') / 'node_modules/.bin'}")


def run_commands(project, commands):
    for command in commands.split("; "):
        result = run_command(project, *command.split())
        assert result.status == 0, result.output


def pop_log(home):
    lines = (home / "log").read_text().split()
    (home / "log").unlink()
    return lines


def commit_change(project):
    project.write("README.md", project.read("README.md") + "Another line.\n")
    result = commit_all(project)
    assert result.status == 0, result.output


def assert_hooks_reject_unguarded_rule(project):
    project.write_rule("unguarded", RULE)
    assert "no-guard" in commit_all(project).reported_rules
    project.commit()
    result = try_git(project, "push", "origin", "HEAD:main")
    assert result.status == 1 and "no-guard" in result.reported_rules


def install_released_hooks(directory):
    """Reproduce what `capkit hook install` of 0.2.0 did in an unshared hooks `directory`."""
    backup_directory = directory.with_name(f"{directory.name}.before-capkit")
    backup_directory.mkdir()
    script = (RELEASED_HOOKS / "pre-commit").read_text()
    for name in ("pre-commit", "pre-merge-commit", "pre-push"):
        if (directory / name).exists():
            (directory / name).rename(backup_directory / name)
        write_script(directory / name, script.replace("pre-commit", name))


@pytest.mark.parametrize(
    "library_directory",
    ["$(git config core.hooksPath)", "$(git rev-parse --git-path hooks)", '$(dirname "$0")'],
)
@pytest.mark.parametrize(
    "commands",
    [
        "git config core.hooksPath githooks; capkit hook install",
        "capkit hook install; git config core.hooksPath githooks",
    ],
)
def test_tracked_hooks_path_team_hook_finds_library_and_blocks(project, commands, library_directory):
    write_script(project.root / "githooks/pre-commit", f'. "{library_directory}/lib.sh"\nrefuse')
    project.write("githooks/lib.sh", 'refuse() { echo "the team says no"; exit 1; }\n')
    project.commit()
    run_commands(project, commands)

    command = ["git", "commit", "--allow-empty", "-m", "Work"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True, timeout=30)

    assert (result.returncode, result.stderr) == (1, "the team says no\n")
    project.write("githooks/lib.sh", "refuse() { :; }\n")
    project.write_rule("unguarded", RULE)
    assert "no-guard" in commit_all(project).reported_rules


def test_user_hook_other_repository_keeps_its_hooks_path(project, home):
    other = Project.create(home / "other")
    body = f'unset GIT_INDEX_FILE; git -C "{other.root}" config core.hooksPath > "$HOME/log"; true'
    write_script(project.root / ".git/hooks/pre-commit", body)
    project.run_capkit("hook", "install", status=0)

    commit_change(project)

    assert pop_log(home) == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("commands", "directory"),
    [
        ("capkit hook install; husky", ".husky"),
        ("husky; capkit hook install; husky", ".husky"),
        ("capkit hook install; husky tools/husky", "tools/husky"),
    ],
)
def test_husky_either_order_both_hooks_run(project, remote, home, hook_managers, commands, directory):
    project.write(f"{directory}/pre-commit", 'echo husky >> "$HOME/log"\n')
    run_commands(project, commands)

    commit_change(project)

    assert pop_log(home) == ["husky"]
    assert_hooks_reject_unguarded_rule(project)


@pytest.mark.heavy
@pytest.mark.parametrize("commands", ["lefthook install; capkit hook install", "capkit hook install; lefthook install"])
def test_lefthook_config_edit_and_reinstall_both_hooks_run(project, remote, home, hook_managers, commands):
    project.write("lefthook.yml", LEFTHOOK_CONFIG % "first")
    run_commands(project, commands)
    commit_change(project)
    assert pop_log(home) == ["first"]

    project.write("lefthook.yml", LEFTHOOK_CONFIG % "second")
    os.utime(project.root / "lefthook.yml", (1, 1))
    commit_change(project)
    assert pop_log(home) == ["second"]

    run_commands(project, "lefthook install; capkit hook install; lefthook install; lefthook install")
    commit_change(project)
    project.run_git("push", "-q")
    assert pop_log(home) == ["second", "push"]
    assert_hooks_reject_unguarded_rule(project)


@pytest.mark.heavy
def test_lefthook_install_after_staging_commit_is_still_checked(project_with_hooks, hook_managers):
    project_with_hooks.write("lefthook.yml", "pre-commit: {}\n")
    project_with_hooks.write_rule("unguarded", RULE)
    for path in project_with_hooks.root.rglob("*.*"):
        # Git rewrites an index whose entries are as new as the index itself.
        os.utime(path, (1, 1))
    assert commit_all(project_with_hooks).status == 1
    run_commands(project_with_hooks, "lefthook install")

    result = try_git(project_with_hooks, "commit", "-m", "Work")

    assert result.status == 1 and "no-guard" in result.reported_rules


@pytest.mark.parametrize(
    "commands",
    [
        "git lfs install --skip-repo; capkit hook install",
        "git lfs install; capkit hook install",
        "capkit hook install; git lfs install --skip-repo",
        "capkit hook install; git lfs install --force; capkit hook install",
        "git lfs track *.bin; capkit hook install; git lfs install; git lfs update",
        "git lfs install --skip-repo; touch .pre-commit-config.yaml; capkit hook install",
    ],
)
def test_git_lfs_either_order_push_uploads_object_once(project, remote, commands):
    if not shutil.which("git-lfs"):
        pytest.skip("git-lfs is not installed")
    run_commands(project, f"{commands}; git lfs track *.bin")
    project.write("model.bin", b"weights")
    commit_change(project)

    result = try_git(project, "push", env=os.environ | {"GIT_TRACE": "1"})

    assert result.status == 0 and result.stderr.count("exec: git-lfs pre-push") == 1, result.output
    assert [path.read_bytes() for path in remote.root.glob("lfs/objects/*/*/*")] == [b"weights"]
    assert_hooks_reject_unguarded_rule(project)


@pytest.mark.parametrize(
    ("own_hook", "commands"), [(None, "pre-commit install"), ("post-commit", "git add -A; pre-commit install")]
)
def test_pre_commit_framework_adopted_later_both_hooks_run(project, remote, own_hook, commands):
    if own_hook:
        write_script(project.root / ".git/hooks" / own_hook, "true")
    project.run_capkit("hook", "install", status=0)
    hook = "{id: own, name: the framework ran, entry: 'true', language: system, always_run: true}"
    project.write(".pre-commit-config.yaml", f"repos:\n- repo: local\n  hooks:\n  - {hook}\n")

    run_commands(project, commands)

    assert commit_all(project).output.count("the framework ran") == 1
    assert_hooks_reject_unguarded_rule(project)


@pytest.mark.heavy
def test_husky_installed_later_with_nothing_staged_commit_is_checked(project_with_hooks, home, hook_managers):
    project_with_hooks.write(".husky/pre-commit", 'echo husky >> "$HOME/log"\n')
    run_commands(project_with_hooks, "husky")
    project_with_hooks.write_rule("unguarded", RULE)
    project_with_hooks.run_git("add", "capabilities")

    assert "no-guard" in try_git(project_with_hooks, "commit", "-m", "Work").reported_rules
    assert pop_log(home) == ["husky"]


@pytest.mark.parametrize("change", ["git config core.hooksPath ../elsewhere", "rm .git/hooks/pre-push"])
def test_hooks_disabled_later_are_reported_until_reinstalled(project_with_hooks, remote, change):
    assert project_with_hooks.run_capkit("list", status=0).stderr == ""

    run_commands(project_with_hooks, change)

    for command in ("check", "list", "build"):
        assert "[hooks-inactive]" in project_with_hooks.run_capkit(command, "--json", status=0).stderr
    assert project_with_hooks.run_capkit("doctor", "--offline", "--json", status=1).rules == {"hooks"}
    project_with_hooks.run_capkit("hook", "install", status=0)
    assert project_with_hooks.run_capkit("list", status=0).stderr == ""
    assert_hooks_reject_unguarded_rule(project_with_hooks)


def test_hooks_added_after_install_are_forwarded(project, home):
    write_script(project.root / ".git/hooks/post-commit", "true")
    project.run_capkit("hook", "install", status=0)
    for name in ("pre-commit", "reference-transaction"):
        write_script(project.root / ".git/hooks" / name, f'echo {name} >> "$HOME/log"')

    commit_change(project)

    assert set(pop_log(home)) == {"pre-commit", "reference-transaction"}


def test_overwritten_overlay_hook_is_moved_and_replaced_hook_is_kept(project, home):
    write_script(project.root / ".git/hooks/pre-commit", "echo original")
    overlay = Path(project.run_capkit("hook", "install", "--json", status=0).json["folder"])
    write_script(overlay / "pre-commit", 'echo overwritten >> "$HOME/log"')
    with (overlay / "commit-msg").open("a") as file:
        file.write('echo appended >> "$HOME/log"\n')

    commit_change(project)

    assert pop_log(home) == ["overwritten", "appended"]
    assert "original" in project.read(".git/hooks/pre-commit.replaced-1")


def test_moved_clone_hooks_run_without_reinstall(project_with_hooks, remote, tmp_path):
    assert_hooks_reject_unguarded_rule(Project(project_with_hooks.root.rename(tmp_path / "moved [1]")))


@pytest.mark.parametrize("hooks_path", [None, "untracked-hooks"])
def test_install_over_released_hooks_restores_user_hook(project, remote, home, hooks_path):
    directory = project.root / ".git" / (hooks_path or "hooks")
    if hooks_path:
        project.run_git("config", "core.hooksPath", directory)
    write_script(directory / "pre-commit", 'echo user >> "$HOME/log"')
    install_released_hooks(directory)

    project.run_capkit("hook", "install", status=0)
    commit_change(project)

    assert pop_log(home) == ["user"]
    assert [path.name for path in directory.iterdir()] == ["pre-commit"]
    assert_hooks_reject_unguarded_rule(project)


@pytest.mark.heavy
def test_install_over_released_hooks_displaced_by_lefthook_repairs_both(project, remote, home, hook_managers):
    project.write("lefthook.yml", LEFTHOOK_CONFIG % "lefthook")
    run_commands(project, "lefthook install")
    install_released_hooks(project.root / ".git/hooks")

    run_commands(project, "lefthook install; capkit hook install; lefthook install")
    commit_change(project)

    assert pop_log(home) == ["lefthook"]
    assert_hooks_reject_unguarded_rule(project)


@pytest.mark.heavy
@pytest.mark.parametrize("is_adopted_later", [False, True])
def test_push_directly_after_lefthook_install_runs_both_hooks(project, remote, home, hook_managers, is_adopted_later):
    if is_adopted_later:
        project.run_capkit("hook", "install", status=0)
    project.write("lefthook.yml", LEFTHOOK_CONFIG % "commit")
    project.write_rule("unguarded", RULE)
    project.commit()
    if not is_adopted_later:
        project.run_capkit("hook", "install", status=0)

    for _ in range(2):
        run_commands(project, "lefthook install")
        result = try_git(project, "push")

        assert result.status == 1 and "no-guard" in result.reported_rules, result.output
        assert pop_log(home) == ["push"]
    assert project.run_git("status", "--porcelain") == ""
    project.run_capkit("hook", "uninstall", status=0)
    assert not list(project.root.glob("*lefthook-local*"))


@pytest.mark.parametrize(
    ("path", "content"),
    [("lefthook.yml", "rc: ~/.lefthookrc\n"), (".lefthook-local.yml", "{}\n"), ("lefthook-local.toml", "")],
)
def test_install_with_user_lefthook_settings_overrides_nothing(project, path, content):
    project.write("lefthook.yml", "{}\n")
    project.write(path, content)
    expected = {file: file.read_bytes() for file in project.root.glob("*lefthook*")}

    project.run_capkit("hook", "install", status=0)

    assert {file: file.read_bytes() for file in project.root.glob("*lefthook*")} == expected


@pytest.mark.heavy
@pytest.mark.parametrize("is_pulled", [False, True])
@pytest.mark.parametrize(
    ("command", "path", "content"),
    [
        ("husky", ".husky/pre-commit", 'echo manager >> "$HOME/log"\n'),
        ("lefthook install", "lefthook.yml", LEFTHOOK_CONFIG % "manager"),
    ],
    ids=["husky", "lefthook"],
)
def test_manager_adopted_after_framework_both_hooks_run(
    project, remote, home, hook_managers, command, path, content, is_pulled
):
    project.write(".pre-commit-config.yaml", "repos: []\n")
    project.write(".git/info/attributes", "*.png binary")
    project.commit()
    run_commands(project, "git push; capkit hook install; pre-commit install")
    if is_pulled:
        teammate = clone_remote(remote, "teammate")
        teammate.write(path, content)
        teammate.commit()
        teammate.run_git("push", "-q")
        project.run_git("pull", "-q")
    else:
        project.write(path, content)
    run_commands(project, command)

    commit_change(project)

    assert pop_log(home) == ["manager"]
    assert project.read(path) == content and project.run_git("show", f"HEAD:{path}") == content.strip()
    assert project.read(".git/info/attributes") == "*.png binary"
    assert_hooks_reject_unguarded_rule(project)
