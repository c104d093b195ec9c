"""The write-ahead journal of motif runs in `.git/capkit/`, and the types of its events.

A resumed run decides from the journal whether to repeat a side effect, so every event is validated on read.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypedDict
lazy import sqlite3

lazy from filelock import FileLock, Timeout

from capkit.errors import InputError, UndecidedError
from capkit.git.repository import Repository
from capkit.storage import CorruptRecordError, convert_record, decode_record, open_database

# "done" means that an interrupted side effect completed, with the result in the answer.
type QuestionKind = Literal["approval", "escalation", "uncertain"]
OperatorChoice = Literal["approve", "reject", "done"]

_EVENT_FIELDS: dict[str, dict[str, Any]] = {
    "start": {
        "input": Any,
        "trial": bool,
        "entries": list[str],
        "motif": str,
        "digests": dict[str, str],
        "worktree": str,
    },
    # A side effect is about to happen.
    "begun": {"effect": str | None},
    "result": {"value": Any, "seconds": float},
    "answer": {"choice": OperatorChoice, "reason": str, "result": Any},
    "error": {"problem": str, "entries": list[str]},
    # The usage of one agent call.
    "spent": {"tokens": int | None, "dollars": Decimal | None},
    "status": {"status": str},
    "review": {"accepted": bool},
}

JOURNAL_FORMAT = 1
FINAL_STATUSES = ("done", "failed", "abandoned")

_SCHEMA = f"""PRAGMA synchronous = EXTRA;
    CREATE TABLE IF NOT EXISTS events (
        position INTEGER PRIMARY KEY, run TEXT, capability TEXT, kind TEXT, step TEXT, time REAL, data TEXT);
    CREATE INDEX IF NOT EXISTS by_run ON events (run);
    CREATE INDEX IF NOT EXISTS by_capability ON events (capability);
    PRAGMA user_version = {JOURNAL_FORMAT};"""


class _QuestionRecord(TypedDict):
    """The stored form of an `OperatorQuestion`."""

    step: str
    kind: QuestionKind
    text: str
    shown: Any


@dataclass(frozen=True, slots=True)
class OperatorQuestion:
    # Unique within the run, so that an answer cannot be applied to another question.
    step: str
    kind: QuestionKind
    text: str
    # The value that the operator reviews before answering.
    display_value: Any = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> OperatorQuestion:
        return cls(data["step"], data["kind"], data["text"], data["shown"])

    def to_json(self) -> dict[str, Any]:
        return {"step": self.step, "kind": self.kind, "text": self.text, "shown": self.display_value}


@dataclass(frozen=True, slots=True)
class OperatorAnswer:
    choice: OperatorChoice
    reason: str = ""
    result: Any = None

    def to_json(self) -> dict[str, Any]:
        return {"choice": self.choice, "reason": self.reason, "result": self.result}


@dataclass(frozen=True, slots=True)
class PendingAnswer:
    """An answer from the command line. It is signed once the run reaches the same question with the same arguments."""

    answer: OperatorAnswer
    question: OperatorQuestion
    # None in a journal from release 0.2.0 or earlier.
    request: str | None


class Operator(Protocol):
    def show_progress(self, step: str, text: str) -> None: ...

    def prompt_for_answer(self, question: OperatorQuestion) -> OperatorAnswer | None:
        """Return the answer to `question`, or None if the session is not interactive."""


class RunWaitingError(Exception):
    def __init__(self, question: OperatorQuestion, request: str) -> None:
        super().__init__(question.text)
        self.question = question
        # The digest that an approval must be signed over.
        self.request = request


class RunFailedError(Exception):
    """The run failed and cannot be resumed."""

    def __init__(self, rule: str, problem: str) -> None:
        super().__init__(problem)
        self.rule = rule


class StepError(Exception):
    """A step gave no usable result. The run can be resumed."""


_STATUS_FIELDS: dict[str, dict[str, Any]] = {
    "unfinished": {},
    "waiting": {"question": _QuestionRecord},
    "stopped": {"rule": str, "problem": str},
    "failed": {"rule": str, "problem": str},
    "done": {"output": Any, "review": bool},
    "abandoned": {},
}


@dataclass(frozen=True, slots=True)
class JournalEvent:
    # A total order over the events of all runs, independent of the clock.
    position: int
    kind: str
    step: str
    time: float
    data: Mapping[str, Any]


def parse_journal_event(position: int, kind: str, step: str, time: float, text: str) -> JournalEvent:
    data = decode_record(text, dict[str, Any])
    try:
        fields = _EVENT_FIELDS[kind] | (_STATUS_FIELDS[str(data["status"])] if kind == "status" else {})
        for name, field_type in fields.items():
            convert_record(data[name], field_type)
    except KeyError as error:
        raise CorruptRecordError(f"event {position} is damaged at {error}") from error
    return JournalEvent(position, kind, step, time, data)


class _EventRow(NamedTuple):
    position: int
    run: str
    capability: str
    kind: str
    step: str
    time: float
    data: str


@dataclass(frozen=True, slots=True)
class MotifRun:
    repo: Repository
    id: str
    capability: str
    events: list[JournalEvent] = field(default_factory=list)

    def append_event(self, kind: str, step: str = "", /, **data: Any) -> JournalEvent:
        """Append an event, and sync it to disk before returning."""
        now, text = time.time(), json.dumps(data)
        with _open_journal(self.repo) as connection:
            row = (self.id, self.capability, kind, step, now, text)
            position = connection.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
        # Round-trip through JSON, so that this process sees the same data as a resumed run.
        self.events.append(JournalEvent(position or 0, kind, step, now, json.loads(text)))
        return self.events[-1]

    def begin_side_effect(self, step: str, effect: str | None) -> None:
        """Record a side effect that is about to happen. Of runs that overlap with one input, only the first acts."""
        with FileLock(self.repo.state_directory / "runs.lock"):
            is_first = not self.is_trial and not self.list_events("begun")
            duplicates = find_runs_with_effects(self.repo, self.capability, self.start["input"]) if is_first else []
            for duplicate in (
                duplicate
                for duplicate in duplicates
                if duplicate.list_events("begun")[-1].position > self.events[0].position
            ):
                problem = (
                    f"run {duplicate.id} has the same input and has acted since this one began, so abandon this one"
                )
                raise UndecidedError("overtaken", problem, f"run `capkit run --resume {self.id} --abandon`")
            self.append_event("begun", step, effect=effect)

    def list_events(self, kind: str, step: str | None = None) -> list[JournalEvent]:
        return [event for event in self.events if event.kind == kind and step in (None, event.step)]

    def get_last_data(self, kind: str, step: str | None = None) -> Mapping[str, Any]:
        """Return the data of the latest matching event, or an empty mapping."""
        return next((event.data for event in reversed(self.list_events(kind, step))), {})

    @property
    def start(self) -> Mapping[str, Any]:
        return self.events[0].data

    @property
    def is_trial(self) -> bool:
        return bool(self.start["trial"])

    @property
    def status(self) -> str:
        """The latest status. "unfinished" means that the run is in progress or was killed."""
        return str(self.get_last_data("status").get("status", "unfinished"))

    @property
    def question(self) -> Mapping[str, Any] | None:
        return self.get_last_data("status").get("question")

    @property
    def awaits_review(self) -> bool:
        return bool(self.get_last_data("status").get("review")) and not self.get_last_data("review")

    @property
    def working_directory(self) -> Path:
        """The working directory of the run's tools."""
        return self.sample_directory if self.is_trial else self.repo.root

    @property
    def sample_directory(self) -> Path:
        return _get_run_directory(self.repo, self.id) / "sample"


def read_run(repo: Repository, name: str) -> MotifRun:
    for run in _query_runs(repo, "run = ?", name):
        return run
    raise InputError("unknown-run", f'there is no run "{name}"', "`capkit run --list` shows them")


def read_runs(repo: Repository, capability: str | None = None) -> list[MotifRun]:
    """Return the runs of `capability`, or all runs, oldest first and without their "result" events."""
    if capability is None:
        return _query_runs(repo, "kind IS NOT 'result'")
    return _query_runs(
        repo, "kind IS NOT 'result' AND run IN (SELECT run FROM events WHERE capability = ?)", capability
    )


def find_runs_with_effects(repo: Repository, capability: str, input_value: Any) -> list[MotifRun]:
    """Return the non-trial runs of `capability` on `input_value` that have begun a side effect."""
    runs = read_runs(repo, capability)
    return [run for run in runs if not run.is_trial and run.start["input"] == input_value and run.list_events("begun")]


@contextlib.contextmanager
def lock_run(repo: Repository, name: str) -> Iterator[None]:
    """Hold the exclusive lock of run `name`. The operating system releases it if the process dies."""
    _get_run_directory(repo, name).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(_get_run_directory(repo, name) / "lock").acquire(timeout=0)
    except Timeout as error:
        raise UndecidedError("run-busy", f"another process is driving run {name}", "wait until it stops") from error
    with lock:
        yield


def _get_run_directory(repo: Repository, name: str) -> Path:
    return repo.state_directory / "runs" / name


def _query_runs(repo: Repository, condition: str, *values: str) -> list[MotifRun]:
    runs: dict[str, MotifRun] = {}
    with _open_journal(repo) as connection:
        for row in connection.execute(f"SELECT * FROM events WHERE {condition} ORDER BY position", values):
            position, name, capability, kind, step, timestamp, data = convert_record(row, _EventRow)
            if (kind == "start") == (name in runs):
                raise CorruptRecordError(f"run {name} does not have one start")
            run = runs.setdefault(name, MotifRun(repo, name, capability))
            run.events.append(parse_journal_event(position, kind, step, timestamp, data))
    return list(runs.values())


@contextlib.contextmanager
def _open_journal(repo: Repository) -> Iterator[sqlite3.Connection]:
    path = repo.state_directory / "runs.sqlite"
    try:
        with open_database(path) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > JOURNAL_FORMAT:
                raise InputError("newer-format", "a later capkit wrote the journal", "upgrade capkit", path=str(path))
            connection.executescript("PRAGMA synchronous = EXTRA" if version else _SCHEMA)
            yield connection
    except (sqlite3.Error, CorruptRecordError) as error:
        fix = "check the free disk space; if the file is damaged, review the unfinished runs' effects, then rename it"
        raise InputError("bad-journal", f"the journal cannot be used: {error}", fix, path=str(path)) from error
