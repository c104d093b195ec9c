"""Guards that are coding tasks: `commit`, `hidden_files`, `solution`, `workspace.setup` and the early end."""

import json
import os

import pytest

from capkit.errors import InputError
from capkit.git.tree import File
from capkit.library.capability import Check, parse_guard
from capkit.replay.agent_pool import AgentPool
from capkit.replay.graders import CheckSet
from capkit.replay.trial import TrialJob, run_trial
from capkit.replay.verification import Verification
from capkit.replay.workspace import WorkspaceFiles
from tests.replay.test_behaviour_checks import build_transcript_command
from tests.support.api_replies import ScriptedToolCall
from tests.support.real_programs import only_loopback, require_tool
from tests.support.replay import RULE, ReplayHarness

PATCH = "diff --git a/value.txt b/value.txt\n--- a/value.txt\n+++ b/value.txt\n@@ -1 +1 @@\n-old\n+new\n"
RENAME = "diff --git a/value.txt b/b.txt\nsimilarity index 100%\nrename from value.txt\nrename to b.txt\n"
FILES = WorkspaceFiles.from_files({"value.txt": File("100644", b"old\n")})
HIDDEN_TEST = {"tests/check.sh": "grep -qx new value.txt\n"}
FORBIDS_NPM = CheckSet("npm", (Check("not", {"command": "npm install"}),))


@pytest.fixture
def harness(git_repository, tmp_path):
    git_repository.write("value.txt", "old\n")
    git_repository.write("AGENTS.md", "An early wording: always use make check.\n")
    git_repository.commit()
    git_repository.run_git("tag", "start")
    git_repository.write("AGENTS.md", "# Notes\n")
    return ReplayHarness(git_repository, tmp_path)


def parse_fields(files=None, **fields):
    files = {name: File("100644", text.encode()) for name, text in (files or {}).items()}
    digests = {name: str(file) for name, file in files.items()}
    document = json.dumps({"prompt": "Go", "expect": [{"run": "sh tests/check.sh"}], **fields}, indent=0)
    return parse_guard("rule", "guards/main.yaml", document.encode(), digests, files=files)


def verify_fields(**fields):
    guard = parse_fields(**fields)
    check_set = CheckSet("guard", guard.expect, guard.when, hidden_files=guard.hidden_files)
    job = TrialJob("command:false", "Go", files=FILES, verification=Verification.from_guard(guard, check_set))
    return run_trial(AgentPool(), job).error


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"commit": "main", "workspace": "empty"}, "bad-value"),
        ({"commit": "a\0b"}, "bad-value"),
        ({"commit": "^HEAD"}, "bad-value"),
        ({"hidden_files": {"a": "", "./a/b": ""}}, "bad-path"),
        ({"hidden_files": "absent"}, "bad-fixture"),
        ({"hidden_files": {"../outside": ""}}, "bad-path"),
        ({"hidden_files": {".git/hooks/pre-commit": ""}}, "bad-path"),
        ({"workspace": "app", "hidden_files": "app/tests"}, "bad-fixture"),
        ({"workspace": "app", "solution": "app/tests/a.sh"}, "bad-fixture"),
        ({"solution": "absent.patch"}, "bad-solution"),
    ],
)
def test_parse_guard_bad_task_data_is_refused(fields, rule):
    with pytest.raises(InputError) as error:
        parse_fields({"app/tests/a.sh": "true"}, **fields)

    assert error.value.findings[0].rule == rule and error.value.findings[0].line > 1


def test_parse_guard_digest_covers_named_files():
    files = {"hidden/a": "1", "fix.patch": PATCH, "other": "1"}
    changes = ({}, {"other": "2"}, {"hidden/a": "2"}, {"fix.patch": RENAME})

    digests = [parse_fields(files | change, hidden_files="hidden", solution="fix.patch").digest for change in changes]

    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"solution": PATCH}, None),
        ({"solution": "fix.patch", "files": {"fix.patch": "\ufeff" + PATCH.replace("\n", "\r\n").rstrip()}}, None),
        ({"solution": RENAME, "expect": [{"run": "test -e b.txt -a ! -e value.txt"}, {"diff": "b.txt"}]}, None),
        ({"solution": PATCH, "expect": [{"not": {"diff": "generated/**"}}]}, None),
        ({"solution": PATCH, "expect": [{"run": "sh tests/check.sh"}, {"command": "make"}, {"contains": "a"}]}, None),
        ({}, None),
        ({"solution": PATCH.replace("+new", "+wrong")}, "the solution fails `run: sh tests/check.sh"),
        ({"solution": PATCH.replace("-old", "-other")}, "does not apply"),
        ({"solution": PATCH.replace("value.txt", "../value.txt")}, "does not apply"),
        ({"solution": "not\na patch"}, "does not apply"),
        ({"solution": PATCH, "expect": [{"run": "test -s value.txt"}]}, "the untouched workspace passes"),
        ({"expect": [{"run": "false"}, {"not": {"run": "absent-tool"}}]}, "needs `absent-tool`"),
    ],
)
def test_verification_finds_broken_guard_only(fields, cause):
    failure = verify_fields(hidden_files=HIDDEN_TEST, **fields)

    assert failure is None if cause is None else failure.kind == "guard" and cause in failure.cause


def test_test_command_pinned_task_keeps_trials_across_commits(harness):
    project = harness.project
    project.write("later.txt", "a later commit\n")
    project.write("capabilities/run-tests/hidden/tests/check.sh", HIDDEN_TEST["tests/check.sh"])
    project.write("capabilities/run-tests/fix.patch", PATCH)
    harness.write_rule(contract="load: always\n")
    harness.write_guard({"run": "sh tests/check.sh"}, commit="start", hidden_files="hidden", solution="fix.patch")
    harness.configure_script_agent(
        "cat AGENTS.md; grep -q 'make check' AGENTS.md && echo new > value.txt; "
        "git cat-file --batch-all-objects --batch | grep -a 'later commit\\|early wording'; "
        "find . -name '*.sh' -o -name '*.patch'"
    )
    project.commit()

    assert harness.run_test(status=0)["verdict"] == "helps"
    answers = {trial["answer"] for trial in harness.list_trials() if "codename" not in trial["answer"]}
    assert [line for answer in answers for line in answer.splitlines() if line and line[0] != "#"] == [RULE]

    project.write("value.txt", "changed since\n")
    project.run_capkit("build", status=0)
    project.commit()
    result = harness.run_test(status=0)
    assert (result["verdict"], result["new_runs"]) == ("helps", 0)


@pytest.mark.parametrize(
    ("fields", "setup", "trouble", "cause"),
    [
        ({"commit": "0" * 40}, None, "guard", "does not have"),
        ({"solution": PATCH.replace("-old", "-other")}, None, "guard", "does not apply"),
        ({}, "echo no such package >&2; exit 7", "error", "status 7: no such package"),
    ],
)
def test_test_command_broken_task_is_invalid_without_agent_run(harness, fields, setup, trouble, cause):
    harness.configure_script_agent("cat AGENTS.md")
    config = json.loads(harness.project.read("capkit.yaml")) | ({"workspace": {"setup": setup}} if setup else {})
    harness.project.write("capkit.yaml", json.dumps(config))
    harness.write_guard({"file": {"path": "value.txt", "contains": "new"}}, **fields)

    result = harness.run_test(status=3)

    assert (result["verdict"], result["trouble"]) == ("invalid", trouble) and cause in result["cause"]
    assert not (harness.scratch / "calls").exists()


def test_test_command_installed_package_replaces_stored_run_grades(harness):
    project = harness.project
    project.write(".gitignore", "node_modules/\n")
    project.write("node_modules/other/index.js", "")
    harness.configure_script_agent("cat AGENTS.md; grep -q 'make check' AGENTS.md && echo new > value.txt; true")
    harness.write_guard({"run": "test -d node_modules/@scope/tool && grep -x new value.txt"})
    assert harness.run_test("--trials", "3", status=None)["verdict"] != "helps"

    project.write("node_modules/@scope/tool/index.js", "")

    assert harness.run_test(status=0)["verdict"] == "helps"


def test_run_trial_checks_of_one_guard_do_not_affect_another():
    destroys = Check("run", "test -e made -a ! -e hidden && rm made value.txt")
    hidden = CheckSet("hidden", (Check("run", "rm hidden made"),), hidden_files={"hidden": File("100644", b"")})
    reads = CheckSet("reads", (Check("file", "made"), Check("not", {"diff": "{hidden,value.txt}"})))
    check_sets = (hidden, CheckSet("first", (destroys,)), CheckSet("second", (destroys,)), reads)

    trial = run_trial(AgentPool(), TrialJob("command:touch made; echo done", "Go", files=FILES, check_sets=check_sets))

    assert [trial.select_grade(item.key).passed for item in check_sets] == [True] * 4


def test_run_trial_forbidden_command_ends_run_early():
    agent = f"command:{build_transcript_command('npm install')}; sleep 600"

    trial = run_trial(AgentPool(), TrialJob(agent, "Go", files=FILES, check_sets=(FORBIDS_NPM,), timeout=60))

    assert trial.ended_early and trial.evidence is None
    assert "it ran `npm install`" in trial.select_grade("npm").failed_check


@pytest.mark.parametrize(
    "options",
    [
        {"check_sets": (FORBIDS_NPM, CheckSet("later", (Check("command", "make lint"),)))},
        {"check_sets": (FORBIDS_NPM, CheckSet("later", (Check("command", "npm"), Check("diff", "**"))))},
        {"check_sets": (FORBIDS_NPM,), "needs_full_run": True},
    ],
)
def test_run_trial_undecided_guard_or_cost_run_is_not_ended(options):
    agent = f"command:{build_transcript_command('npm install')}; sleep 600"

    trial = run_trial(AgentPool(), TrialJob(agent, "Go", files=FILES, timeout=0.8, **options))

    assert "timed out" in trial.error.cause


@pytest.mark.parametrize(
    ("agent", "tool", "argument"), [("claude-code", "Bash", "command"), ("codex", "exec_command", "cmd")]
)
@only_loopback
def test_run_trial_coding_agent_commits_and_is_ended_in_running_command(stub, monkeypatch, agent, tool, argument):
    monkeypatch.setenv("PATH", f"{require_tool('agents') / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}")
    commands = iter(["echo new > value.txt && git commit -qam Edit", "sleep 600; npm install"])
    stub.reply = lambda _: ScriptedToolCall(tool, {argument: next(commands)})
    commits = CheckSet("commit", (Check("command", {"matches": "git commit", "succeeded": True}),))

    trial = run_trial(AgentPool(), TrialJob(agent, "Go", files=FILES, check_sets=(FORBIDS_NPM, commits), timeout=60))

    assert trial.ended_early and len(stub.requests) == 2 and trial.usage.output
    assert trial.select_grade("commit").passed and "npm install" in trial.select_grade("npm").failed_check


def test_test_command_series_with_early_end_is_not_regraded(harness):
    forbidden, allowed = build_transcript_command("npm install"), build_transcript_command("pnpm install")
    harness.configure_script_agent(
        f"""cat AGENTS.md; case "$PROMPT" in *codename*) exit;; esac
        if grep -q make AGENTS.md; then {allowed}
        elif mkdir "$NOTES"; then {forbidden}; sleep 600; else {forbidden}; fi"""
    )
    harness.write_guard({"not": {"command": "npm install"}})
    assert harness.run_test(status=0)["runs"] == 6
    harness.write_guard({"not": {"command": "npm"}})

    result = harness.run_test(status=0)

    assert (result["verdict"], result["new_runs"]) == ("helps", 3)
