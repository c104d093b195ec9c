import pickle

import pytest

from capkit.agents.protocol import Attempt, CheckError, ToolCall
from capkit.git.tree import File
from capkit.library.capability import Check
from capkit.replay.agent_pool import AgentPool
from capkit.replay.arms import LeakDetector
from capkit.replay.graders import CheckSet, Grader, collect_evidence
from capkit.replay.text_checks import compile_schema
from capkit.replay.trial import Trial, TrialJob, run_trial
from capkit.replay.workspace import WorkspaceFiles, create_trial_directories
from capkit.transcripts.events import Usage
from tests.support.replay import run_single_trial

FILES = {
    "notes.txt": File("100644", b"\xef\xbb\xbfport 8443\r\n"),
    "tool.sh": File("100755", b"#!/bin/sh\nexit 0\n"),
}
CALL = ToolCall("Bash", '{"command": "echo \\"hi\\""}')


def find_failure(kind, value, answer="Use make check.\n", timeout=30, **reported):
    attempt = Attempt(answer, 0, **reported)
    agent_pool = AgentPool()
    with agent_pool.workspaces.open_workspace(WorkspaceFiles.from_files(FILES)) as workspace:
        evidence = collect_evidence(attempt, workspace, has_tools=True)
        grader = Grader(agent_pool, "", "", attempt, evidence, workspace, timeout)
        grade = grader.grade_check_sets([CheckSet("guard", (Check(kind, value),))])["guard"]
    if grade.error:
        raise CheckError(grade.error.cause, grade.error.fix)
    return grade.failed_check


@pytest.mark.parametrize(
    ("kind", "holds", "fails"),
    [
        ("contains", "make check\n", "Make check"),
        ("not_contains", "pytest", "make"),
        ("equals", "Use make check.", "make check"),
        ("regex", r"(?i)^use .*\.$", "^make"),
        ("file", "notes.txt", "absent.txt"),
        ("file", {"path": "absent.txt", "exists": False}, {"path": "notes.txt", "exists": False}),
        ("file", {"path": "notes.txt", "equals": "port 8443"}, {"path": "notes.txt", "not_contains": "8443"}),
        ("file", {"path": "notes.txt", "regex": r"^port \d+$"}, {"path": ".", "contains": "notes"}),
        ("run", "./tool.sh && grep -q 8443 notes.txt", "grep -q 80 notes.txt"),
        ("tool_called", "bash", "Read"),
        ("tool_called", {"name": "Bash", "contains": 'echo "hi"'}, {"name": "Bash", "contains": "make"}),
        ("max_tool_calls", 1, 0),
        ("max_tokens", 15, 14),
    ],
)
def test_check_each_kind_passes_and_fails(kind, holds, fails):
    reported = {"tool_calls": (CALL,), "usage": Usage(input=5, cache_read=5, output=5)}

    assert find_failure(kind, holds, **reported) is None
    assert find_failure(kind, fails, **reported).startswith(f"{kind}: ")


@pytest.mark.parametrize(
    ("answer", "holds"),
    [('{"a": 1}', True), ('```json\n{"a": 1}\n```', True), ("{}", False), ("a: 1", False), ("[" * 10**5, False)],
    ids=range(5),
)
def test_json_schema_check_validates_answer(answer, holds):
    assert (find_failure("json_schema", {"type": "object", "required": ["a"]}, answer) is None) == holds


def test_compile_schema_external_reference_is_rejected(stub, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    for address in (f"{stub.url}/schema.json", (tmp_path / "schema.json").as_uri()):
        with pytest.raises(ValueError, match="never fetches"):
            compile_schema({"$ref": address})


@pytest.mark.parametrize(("kind", "value"), [("max_tokens", 9), ("max_tool_calls", 9), ("tool_called", "Bash")])
def test_check_unreported_data_is_error(kind, value):
    with pytest.raises(CheckError, match="does not report"):
        find_failure(kind, value)


@pytest.mark.parametrize(("kind", "value"), [("regex", r"^(a|aa)+\1$"), ("run", "sleep 60")])
def test_check_nonterminating_times_out(monkeypatch, kind, value):
    monkeypatch.setattr("capkit.replay.text_checks.REGEX_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(CheckError, match="timed out"):
        find_failure(kind, value, "a" * 200 + "b", timeout=0.2)


def test_run_check_receives_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-0123456789")

    assert find_failure("run", 'test -z "$OPENAI_API_KEY"') is None


def test_file_check_escaping_symlink_fails(tmp_path):
    (tmp_path / "outside").write_text("text")
    agent = f"command:ln -s '{tmp_path}/outside' link; echo done"

    assert "leads out" in run_single_trial(AgentPool(), agent, "Go", (Check("file", "link"),), files={}).failed_check


def test_workspace_omits_escaping_paths(tmp_path):
    symlinks = {"inner": "notes.txt", "absolute": str(tmp_path), "up": "..", "deep/here": "..", "chain": "deep/here/.."}
    files = FILES | {name: File("120000", target.encode()) for name, target in symlinks.items()}
    files |= dict.fromkeys(("absolute/planted", "../planted", ".git/config"), FILES["notes.txt"])

    with create_trial_directories(files) as (workspace, _):
        assert {path.name for path in workspace.rglob("*") if path.is_symlink()} == {"inner", "here"}
        assert not any(
            path.exists() for path in (tmp_path / "planted", workspace.parent / "planted", workspace / ".git")
        )


def test_trial_and_job_survive_pickling():
    job = TrialJob(
        "command:cat notes.txt",
        "Go",
        files=WorkspaceFiles.from_files(FILES),
        check_sets=(CheckSet("guard", (Check("contains", "8443"),)),),
    )

    assert (
        pickle.loads(pickle.dumps(run_trial(*pickle.loads(pickle.dumps((AgentPool(), job))))))
        .select_grade("guard")
        .passed
    )


@pytest.mark.parametrize(
    ("trial", "leaks"),
    [
        (Trial(0, answer="Use `make check` here."), False),
        (Trial(0, tool_calls=(ToolCall("Read", "", "4\tUse `make check` here."),)), True),
        (Trial(0, answer="from sqlalchemy.orm import declarative_base, sessionmaker"), False),
        (Trial(0, answer="Well: never   push while the nightly\nmigration is still running."), True),
    ],
)
def test_leak_detector_finds_quoted_prose_only(trial, leaks):
    notes = "- never push while the nightly migration is still running.\n"
    notes += "```python\nfrom sqlalchemy.orm import declarative_base, sessionmaker\n```\n"

    assert (
        bool(LeakDetector("Use `make check` here.\n", {"notes.md": notes}).find_leak(trial, TrialJob("", "Go")))
        == leaks
    )


def test_leak_detector_ignores_restated_prompt():
    rule, prompt = "The staging server listens on port 8443.", "Which port does the staging server listen on?"
    trial = Trial(0, answer=rule)
    assert LeakDetector(rule, {}, "8443").find_leak(trial, TrialJob("", prompt)) is None
    assert LeakDetector(rule, {}, "8443").find_leak(trial, TrialJob("", prompt), unprompted=True)
    assert LeakDetector(rule, {}, "8443").find_leak(trial, TrialJob("", "Where do I send requests?"))
