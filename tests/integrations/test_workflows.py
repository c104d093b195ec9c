import importlib.metadata
import json
import os
import re
import shutil

import pytest

from capkit.integrations.github_actions import AGENT_PACKAGES, find_installed_source, list_install_commands
from capkit.library.config import Config
from tests.support.project import Project
from tests.support.real_programs import require_tool
from tests.support.rules import RULE
from tests.support.runner import CHECKOUT, WorkflowRunner, read_jobs, read_steps
from tests.support.team import add_remote, run_command

GATE, AUDIT = ".github/workflows/capkit-gate.yml", ".github/workflows/capkit-audit.yml"
COMMIT = "0123456789abcdef" * 2 + "01234567"
SOURCE = f"git+https://example.com/team/capkit.git@{COMMIT}"
FROM_GIT = {"vcs_info": {"vcs": "git", "commit_id": COMMIT}}


def test_init_commits_only_missing_workflows(git_repository):
    git_repository.run_git("branch", "-M", "trunk")
    git_repository.write(AUDIT, "# Ours\n")

    git_repository.run_capkit("init", "--no-hooks", status=0)

    assert git_repository.run_git("ls-files", ".github") == GATE and git_repository.read(AUDIT) == "# Ours\n"
    assert 'branches: ["trunk"]' in git_repository.read(GATE) and str(CHECKOUT) not in git_repository.read(GATE)


def test_init_symlinked_github_directory_writes_no_workflows(git_repository, home):
    (git_repository.root / ".github").symlink_to(home)
    assert git_repository.run_capkit("init", "--no-hooks", "--json", status=0).json["workflows"] == []
    assert not (home / "workflows").exists()


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"url": "https://example.com/team/capkit.git", **FROM_GIT}, SOURCE),
        ({"url": "https://name:password@example.com/team/capkit.git?token=1", **FROM_GIT}, SOURCE),
        ({"url": "ssh://git@example.com/team/capkit.git", **FROM_GIT}, None),
        ({"url": "file:///home/maintainer/capkit", **FROM_GIT}, None),
        ({"url": "https://example.com/${{secrets.KEY}}", **FROM_GIT}, None),
        ({"url": "file:///home/maintainer/capkit", "dir_info": {}}, None),
    ],
)
def test_find_installed_source_returns_only_pinned_https(tmp_path, monkeypatch, record, source):
    (tmp_path / "git_capkit-1.dist-info").mkdir()
    (tmp_path / "git_capkit-1.dist-info/direct_url.json").write_text(json.dumps(record))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.metadata.MetadataPathFinder().invalidate_caches()
    assert find_installed_source() == source


def test_list_install_commands_covers_each_agent():
    pip, npm = list_install_commands(Config(("codex:x", "command:echo", "openai:x"), judge="local"))
    assert "ctranslate2" in pip and "capkit" not in pip.partition(" install ")[2]
    assert npm.endswith(f"--no-fund {AGENT_PACKAGES['codex']}")
    assert all(package in (CHECKOUT / "Makefile").read_text() for package in AGENT_PACKAGES.values())


@pytest.fixture
def workflows(project):
    """Ours, the action, and those that capkit writes, with a source and without."""
    (project.root / AUDIT).unlink()
    project.run_capkit("ci", "workflows", "--source", "capkit", status=2, rule="bad-source")
    project.run_capkit("ci", "workflows", "--source", SOURCE, status=0)
    shutil.copy(CHECKOUT / ".github/workflows/test.yml", project.root / ".github/workflows")
    shutil.copy(CHECKOUT / "action.yml", project.root)
    return project


def test_workflows_pass_actionlint(workflows):
    env = os.environ | {"PATH": f"{require_tool('actionlint') / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    result = run_command(workflows, "actionlint", "-verbose", env=env)
    assert result.status == 0 and "0 errors in 3 files" in result.output, result.output


def test_workflows_pass_pedantic_zizmor(workflows):
    result = run_command(workflows, "zizmor", "--offline", "--persona", "pedantic", "--strict-collection", ".")
    assert result.status == 0 and result.output.count("completed") == 4, result.output


@pytest.fixture
def runner(remote, tmp_path):
    runner = WorkflowRunner(tmp_path / "runner", remote)
    runner.context["secrets.CAPKIT_CACHE_KEY"] = "some random text"
    return runner


def open_pull_request(project):
    project.run_git("switch", "-qc", "change")
    project.admit_rule("tests", RULE, "make check")
    project.run_git("push", "-q", "origin", "change")
    head = project.run_git("rev-parse", "HEAD")
    return "pull_request", {"pull_request": {"base": {"ref": "main"}, "head": {"sha": head}}}, head


@pytest.mark.heavy
def test_gate_job_rerun_reuses_cached_trials(project, runner, agent):
    steps, event = read_steps(project.root / GATE), open_pull_request(project)
    agent.behave(knows="make check")
    assert runner.run(steps, *event).status == 1
    agent.behave()

    rerun = runner.run(steps, *event)

    assert rerun.status == 1 and "title=capkit no-effect::" in rerun.stdout
    assert [file.name for file in runner.artifacts] == ["capkit-gate.xml"]


@pytest.mark.heavy
def test_gate_job_invalid_cache_hmac_is_ignored(project, runner, agent):
    steps, event = read_steps(project.root / GATE), open_pull_request(project)
    assert runner.run(steps, *event).status == 0
    runner.context["secrets.CAPKIT_CACHE_KEY"] = "the real secret"
    agent.behave(knows="make check")

    result = runner.run(steps, *event)

    assert result.status == 1 and "are ignored" in result.stdout and "[no-effect]" in result.stdout


def test_ci_needs_reads_base_config(project, runner):
    project.run_git("switch", "-qc", "other")
    project.write("capkit.yaml", "format: 1\nagents: [codex]\n")
    project.commit()
    assert project.run_capkit("ci", "needs", "--base", "main", status=0).stdout == ""
    assert "npm install" in project.run_capkit("ci", "needs", status=0).stdout


def test_gate_github_event_selects_base(project, remote, tmp_path, monkeypatch):
    old = project.run_git("rev-parse", "main")
    _, _, new = open_pull_request(project)
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))

    def run_gate(name, **event):
        monkeypatch.setenv("GITHUB_EVENT_NAME", name)
        (tmp_path / "event.json").write_text(json.dumps(event))
        return project.run_capkit("gate", "--github", "--json")

    assert (
        run_gate("merge_group", merge_group={"base_sha": old, "head_sha": new}).json["results"][0]["verdict"] == "helps"
    )
    assert run_gate("push", before=old, after=new).status == 0
    assert run_gate("push", before="0" * 40, after=new).status == 0
    assert "entry-removed" in run_gate("push", before=new, after=old).rules
    assert run_gate("push", before=COMMIT, after=old).rules == {"unknown-revision"}
    assert run_gate("pull_request_target").rules == run_gate("push").rules == {"bad-event"}


@pytest.mark.heavy
def test_audit_job_artifact_can_be_applied(project, remote, runner, agent):
    project.admit_rule("tests", RULE, "make check")
    project.run_git("push", "-q")
    agent.behave(knows="make check")

    jobs, event = read_jobs(project.root / AUDIT), ("schedule", {}, project.run_git("rev-parse", "HEAD"))

    [result] = runner.run_jobs(jobs, *event)["audit"]

    assert result.status == 1, result.output
    assert "retire" in (runner.temp / "summary.md").read_text() and runner.work.run_git("status", "--porcelain") == ""
    project.run_capkit("audit", "--apply", "--from", *runner.artifacts)
    assert project.get_states() == {"tests": "retired"}


@pytest.mark.heavy
def test_audit_job_failed_or_missing_shard_fails(project, remote, runner, agent):
    project.admit_rule("tests", RULE, "make check")
    project.run_git("push", "-q")
    agent.behave(fails=True)
    jobs, event = read_jobs(project.root / AUDIT), ("schedule", {}, project.run_git("rev-parse", "HEAD"))

    outcomes = runner.run_jobs(jobs, *event)
    runner.context["needs.confirmation.result"] = "success"
    missing = runner.run(jobs["audit"]["steps"], *event)

    [failed] = outcomes.pop("audit")
    assert {name: [result.status for result in results] for name, results in outcomes.items()} == {
        "shard": [3, 0, 0, 0]
    }
    assert failed.status == 3 and "A shard did not finish" in failed.stdout
    assert missing.status == 3 and "no file is given for shard 1/4" in missing.output and not runner.artifacts


@pytest.mark.parametrize("source", ["", "capkit", "git+https://example.com/capkit.git@main"])
def test_gate_job_unpinned_source_reports_fix(project, runner, source):
    runner.installs, runner.context["vars.CAPKIT_SOURCE"] = True, source
    result = runner.run(read_steps(project.root / GATE), "push", {}, "main")
    assert result.status == 2 and "Set the repository variable CAPKIT_SOURCE" in result.stdout


def test_action_from_checkout_is_refused(runner):
    runner.installs, runner.env = True, {"GITHUB_WORKSPACE": str(CHECKOUT)}
    result = runner.run(read_steps(CHECKOUT / "action.yml"), "push", {}, "main")
    assert result.status == 2 and "must not judge it" in result.stdout


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["workflow", "action"])
def test_gate_job_installs_capkit_and_passes(project, runner, kind):
    project.write("venv.py", "raise SystemExit('the branch chose its judge')")
    source = f"git+{CHECKOUT.as_uri().replace('//', '//localhost', 1)}@{Project(CHECKOUT).run_git('rev-parse', 'HEAD')}"
    project.commit()
    runner.installs = True
    runner.borrow_libraries()
    runner.context |= {"vars.CAPKIT_SOURCE": source, "inputs.command": "gate"}
    steps = read_steps(project.root / GATE)
    if kind == "action":
        steps = [{"uses": "actions/checkout"}, *read_steps(CHECKOUT / "action.yml")]

    result = runner.run(steps, *open_pull_request(project))

    assert result.status == 0 and "tests: helps" in result.stdout, result.output
    assert [file.name for file in runner.artifacts] == ["capkit-gate.xml"]


@pytest.mark.heavy
@pytest.mark.parametrize("is_fork", [False, True])
def test_gitlab_recipe_evaluates_merge_request(project, remote, is_fork):
    recipe = re.search(r"## GitLab CI.*?```yaml\n(.*?)```", (CHECKOUT / "docs/ci.md").read_text(), re.DOTALL)[1]
    script = "\n".join(
        re.findall(r"^    - (.*)", recipe.partition("  script:\n")[2].partition("  after_script")[0], re.M)
    )
    open_pull_request(project)
    env = os.environ | {"CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main", "CAPKIT_CACHE_KEY": "some random text"}
    if is_fork:
        fork = add_remote(project, "fork")
        project.run_git("push", "-q", "fork", "change:main")
        project.run_git("remote", "set-url", "origin", fork.root)
        env |= {"CI_PROJECT_URL": str(fork.root), "CI_MERGE_REQUEST_PROJECT_URL": str(remote.root)}

    result = run_command(project, "bash", "-ec", script, env=env)

    assert result.status == 0 and "tests: helps" in result.stdout, result.output
    assert (project.root / "capkit-gate.xml").exists()
