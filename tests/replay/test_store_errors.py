"""The trial store keeps every field of a trial, and is moved to a backup only when it is corrupt."""

import contextlib
import dataclasses
import sqlite3
from decimal import Decimal

import pytest

from capkit.agents.protocol import ToolCall
from capkit.errors import CapkitError
from capkit.grading.run import FileChange
from capkit.replay.comparison import ReplayFailure
from capkit.replay.graders import Grade, RunEvidence, WorkspaceChanges
from capkit.replay.store import TrialLabel, get_trial_store_path, iter_stored_trials, open_trial_store
from capkit.replay.trial import Trial
from capkit.transcripts.events import Event, FileEdit, Usage

TRIAL = Trial(
    started=1.5,
    seconds=2.5,
    answer="café \ud800",
    tool_calls=(ToolCall("shell", "ls", "a.txt", is_wrapper=True),),
    usage=Usage(1, 2, 3, 4),
    cost=Decimal("0.10"),
    known_cost=Decimal("0.07"),
    model="model-1",
    failed_check="contains",
    error=ReplayFailure("error", "timeout", "retry", True),
    retry=True,
    assumed_cost=Decimal("0.02"),
    grader_version=7,
    rejected_by_judge=True,
    commands=("ls",),
    commands_from_answer=True,
    is_applicable=False,
    ended_early=True,
    grades={"key": Grade("contains", True, False, ReplayFailure("error", "unknown", "retry"), True, "leak")},
    evidence=RunEvidence(
        True,
        True,
        (Event("edit", "", ":1", target="a.txt", failed=False, edits=(FileEdit("a.txt"),)),),
        False,
        ("/work",),
        WorkspaceChanges((FileChange("a.txt", ["new"], ["old"]),), "+new"),
    ),
)


def add_trial(repo):
    with open_trial_store(repo) as store:
        series = store.get_or_create_series("key", "guard", "agent", "prompt", {}, fresh=False)
        store.add_trial(series, None, TrialLabel("tests", "tests/main", "admission", "with"), TRIAL)


def test_store_round_trips_every_trial_field(git_repository):
    for value in (TRIAL, TRIAL.usage, TRIAL.error, *TRIAL.tool_calls):
        for field in dataclasses.fields(value):
            assert getattr(value, field.name) != field.default, f"set {field.name} in TRIAL and map it in store.py"

    add_trial(git_repository.repo)

    assert [record.trial for record in iter_stored_trials(git_repository.repo)] == [TRIAL]


def test_store_reads_trial_with_unknown_key(git_repository):
    add_trial(git_repository.repo)
    with contextlib.closing(
        sqlite3.connect(get_trial_store_path(git_repository.repo), isolation_level=None)
    ) as database:
        database.execute("UPDATE trials SET body = json_set(body, '$.added_later', 1)")

    assert [record.trial for record in iter_stored_trials(git_repository.repo)] == [TRIAL]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA query_only = ON", "readonly"),
        ("CREATE TEMP TRIGGER reject BEFORE INSERT ON trials BEGIN SELECT RAISE(ABORT, 'rejected'); END", "rejected"),
        (None, "too big"),
    ],
    ids=["read-only", "constraint", "size-limit"],
)
def test_store_is_kept_after_error_other_than_corruption(git_repository, monkeypatch, statement, message):
    repo = git_repository.repo
    add_trial(repo)
    connect = sqlite3.connect

    def connect_with_fault(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute(statement or "SELECT * FROM trials").fetchall()
        if statement is None:
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 200)
        return database

    with monkeypatch.context() as patch, pytest.raises(CapkitError) as raised:
        patch.setattr(sqlite3, "connect", connect_with_fault)
        add_trial(repo)

    [finding] = raised.value.findings
    assert (finding.rule, message in finding.problem) == ("trial-store", True)
    assert list(get_trial_store_path(repo).parent.glob("damaged-*")) == []
    assert len(list(iter_stored_trials(repo))) == 1
