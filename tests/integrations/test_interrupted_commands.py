"""A rerun completes `propose`, `hook install` and `ci workflows` after a kill at any write step."""

import shutil

import pytest

from tests.integrations.test_hook_managers import install_released_hooks
from tests.recording.test_interruption import describe_result
from tests.support.crash_states import capture_crash_states
from tests.support.rules import RULE
from tests.support.team import commit_all, write_script


def assert_rerun_completes(project, tmp_path, describe_state, *arguments):
    states = capture_crash_states(project, tmp_path / "states", *arguments)
    expected = describe_result(project), describe_state(project)
    assert len(states) >= 2
    for index, state in enumerate(states):
        state.run_capkit(*arguments, status=0)
        assert (describe_result(state), describe_state(state)) == expected, f"killed before write step {index}"


def describe_branches(project):
    return project.run_git("for-each-ref", "--format=%(HEAD) %(refname) %(tree)", "refs/heads")


def describe_hooks(project):
    result = commit_all(project)
    assert "no-guard" in result.reported_rules and "user hook ran" in result.output, result.output
    return sorted(path.relative_to(project.root) for path in project.root.glob(".git/hooks*/*"))


@pytest.mark.parametrize("is_update", [False, True])
def test_propose_rerun_after_kill_switches_to_complete_branch(project, tmp_path, is_update):
    if is_update:
        project.write_rule("tests", f"Please: {RULE}", "make check")
        project.run_capkit("propose", "tests", "--no-replay", "--no-push", status=0)
    project.write_rule("tests", RULE, "make check", receipts=0)
    for source in ("CI run 41", "review 7"):
        project.run_capkit("observe", "Ran pytest", "--kind", "revert", "--source", source, "--pattern", "tests")

    assert_rerun_completes(project, tmp_path, describe_branches, "propose", "tests", "--no-replay", "--no-push")


@pytest.mark.parametrize("mode", ["direct", "upgrade"])
def test_hook_install_rerun_after_kill_runs_all_hooks(project, tmp_path, monkeypatch, mode):
    # Each further forwarder adds only equivalent crash states.
    monkeypatch.setattr(
        "capkit.integrations.hook_install._FORWARDED_HOOKS", ("pre-commit", "pre-merge-commit", "pre-push")
    )
    write_script(project.root / ".git/hooks/pre-commit", '. "$(dirname "$0")/library.sh"')
    project.write(".git/hooks/library.sh", "echo user hook ran\n")
    project.write_rule("unguarded", RULE)
    if mode == "direct":
        project.write(".pre-commit-config.yaml", "repos: []\n")
    else:
        install_released_hooks(project.root / ".git/hooks")

    assert_rerun_completes(project, tmp_path, describe_hooks, "hook", "install")


@pytest.mark.parametrize("options", [(), ("--upgrade",)])
def test_ci_workflows_rerun_after_kill_writes_all_files(project, tmp_path, request, options):
    shutil.rmtree(project.root / ".github")
    if options:
        shutil.copytree(request.path.with_name("workflows_0_2_0"), project.root / ".github/workflows")

    assert_rerun_completes(project, tmp_path, describe_branches, "ci", "workflows", *options)
