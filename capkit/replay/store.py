"""Store every run once, with its grades, in one SQLite database, which concurrent commands can share."""

import contextlib
import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
lazy import sqlite3

import msgspec
from msgspec import Struct
lazy from filelock import FileLock

from capkit.agents.answers import strip_reasoning
from capkit.agents.protocol import ToolCall
from capkit.agents.registry import get_agent_kind
from capkit.errors import UndecidedError
from capkit.git.repository import Repository
from capkit.replay.comparison import Comparison, FailureKind, ReplayFailure
from capkit.replay.graders import Grade, RunEvidence
from capkit.replay.text_checks import parse_json_answer
from capkit.replay.trial import Trial, TrialJob, sum_known_costs
from capkit.storage import CorruptRecordError, convert_record, decode_record, hash_bytes, open_database
from capkit.transcripts.events import Usage

_PROGRAM_NOT_STARTED = re.compile(r"run: .* \(exit 12[67]: ", re.DOTALL)
# Their stored trials do not show whether the answer was cut off or a later turn, or whether commands lacked PATH.
_CODING_AGENTS = ("claude-code", "codex", "gemini")


class _ToolCallRecord(Struct):
    name: str
    arguments: str
    result: str
    is_wrapper: bool = False


class _UsageRecord(Struct):
    input: int
    cache_read: int
    cache_write: int
    output: int


class _ErrorRecord(Struct, rename={"kind": "trouble"}):
    kind: FailureKind
    cause: str
    fix: str
    pending: bool


class _TrialRecord(Struct):
    started: float
    seconds: float
    answer: str
    tool_calls: list[_ToolCallRecord]
    usage: _UsageRecord | None
    cost: Decimal | None
    known_cost: Decimal
    model: str | None
    # Required: with a default of None, a record that lost this key would decode as a pass.
    failed_check: str | None
    error: _ErrorRecord | None
    retry: bool
    assumed_cost: Decimal = Decimal()
    grader_version: int = 0
    rejected_by_judge: bool | None = None
    commands: tuple[str, ...] = ()
    commands_from_answer: bool = False
    # Empty in a trial of 0.2.0 or earlier, whose only grade is `failed_check`.
    grades: dict[str, Grade] = {}
    evidence: RunEvidence | None = None
    ended_early: bool = False
    is_applicable: bool = True


def encode_trial(trial: Trial) -> str:
    usage, error = trial.usage, trial.error
    record = _TrialRecord(
        started=trial.started,
        seconds=trial.seconds,
        answer=trial.answer,
        tool_calls=[
            _ToolCallRecord(call.name, call.arguments, call.result, call.is_wrapper) for call in trial.tool_calls
        ],
        usage=_UsageRecord(usage.input, usage.cache_read, usage.cache_write, usage.output) if usage else None,
        cost=trial.cost,
        known_cost=trial.known_cost,
        model=trial.model,
        failed_check=trial.failed_check,
        error=_ErrorRecord(error.kind, error.cause, error.fix, error.pending) if error else None,
        retry=trial.retry,
        assumed_cost=trial.assumed_cost,
        grader_version=trial.grader_version,
        rejected_by_judge=trial.rejected_by_judge,
        commands=trial.commands,
        commands_from_answer=trial.commands_from_answer,
        grades=dict(trial.grades),
        evidence=trial.evidence,
        ended_early=trial.ended_early,
        is_applicable=trial.is_applicable,
    )
    # msgspec's encoder rejects the lone surrogates that an answer can contain.
    return json.dumps(msgspec.to_builtins(record))


def decode_trial(body: str) -> Trial:
    """Raise CorruptRecordError if `body` is not JSON, lacks a key or has a value of the wrong type."""
    record = decode_record(body, _TrialRecord)
    usage, error = record.usage, record.error
    if record.rejected_by_judge is None:
        # Earlier releases stored the kind of the failed check only as a prefix of `failed_check`.
        record.rejected_by_judge = (record.failed_check or "").startswith("judge:")
    return Trial(
        started=record.started,
        seconds=record.seconds,
        answer=record.answer,
        tool_calls=tuple(
            ToolCall(call.name, call.arguments, call.result, call.is_wrapper) for call in record.tool_calls
        ),
        usage=Usage(usage.input, usage.cache_read, usage.cache_write, usage.output) if usage else None,
        cost=record.cost,
        known_cost=record.known_cost,
        model=record.model,
        failed_check=record.failed_check,
        error=ReplayFailure(error.kind, error.cause, error.fix, error.pending) if error else None,
        retry=record.retry,
        assumed_cost=record.assumed_cost,
        grader_version=record.grader_version,
        rejected_by_judge=record.rejected_by_judge,
        commands=record.commands,
        commands_from_answer=record.commands_from_answer,
        grades=record.grades,
        evidence=record.evidence,
        ended_early=record.ended_early,
        is_applicable=record.is_applicable,
    )


def find_grading_defect(trial: Trial, job: TrialJob | None = None) -> str | None:
    """Return why the grade of `trial` cannot be reused, or None. With `job`, its agent and checks are examined too."""
    if trial.grader_version > 0:
        return None
    failed_check = trial.failed_check or ""
    if strip_reasoning(trial.answer) != trial.answer:
        return "an earlier capkit graded inline reasoning as the answer"
    if failed_check.endswith("(the answer is not JSON)") and _is_json_answer(trial.answer):
        return "an earlier capkit rejected valid JSON in a code fence"
    if _PROGRAM_NOT_STARTED.match(failed_check):
        return "an earlier capkit scored a missing program as a failed check"
    if job and get_agent_kind(job.agent) in _CODING_AGENTS:
        return "an earlier capkit could run or read this agent program incorrectly"
    if job and get_agent_kind(job.agent) == "command":
        return "an earlier capkit ran this command without a sandbox, so it could read the capability in the checkout"
    checks = [*check_set.expect for check_set in job.check_sets] if job else []
    if job and get_agent_kind(job.agent) == "openai" and any(check.kind == "max_tokens" for check in checks):
        return "an earlier capkit did not count separately reported reasoning tokens"
    return None


def _is_json_answer(answer: str) -> bool:
    try:
        parse_json_answer(answer)
    except ValueError:
        return False
    return True


STORE_FORMAT = 2

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
-- The trials of one set of inputs. The newest series with a key is the one that a rerun continues.
CREATE TABLE IF NOT EXISTS series (id INTEGER PRIMARY KEY, key TEXT, purpose TEXT, agent TEXT, prompt TEXT, given TEXT);
CREATE INDEX IF NOT EXISTS series_by_key ON series (key);
CREATE TABLE IF NOT EXISTS texts (digest TEXT PRIMARY KEY, text TEXT);
-- `number` is null for a trial that never counts: an error, a control, or one that `set_aside` explains.
CREATE TABLE IF NOT EXISTS trials (
    id INTEGER PRIMARY KEY, series INTEGER, number INTEGER, capability TEXT, guard TEXT, question TEXT, arm TEXT,
    set_aside TEXT, body TEXT, UNIQUE (series, number)
);
CREATE INDEX IF NOT EXISTS trials_by_capability ON trials (capability);
-- The guards that used a trial, each with the key of its grade. The label in `trials` is that of the guard that paid.
CREATE TABLE IF NOT EXISTS labels (
    trial INTEGER, capability TEXT, guard TEXT, question TEXT, arm TEXT, check_key TEXT,
    PRIMARY KEY (capability, guard, arm, trial)
) WITHOUT ROWID;
-- One row for each set of series that a comparison used. `spoiled` counts the runs that ended as invalid.
CREATE TABLE IF NOT EXISTS attempts (
    topic TEXT, guard TEXT, guard_digest TEXT, series TEXT, spoiled INTEGER DEFAULT 0,
    PRIMARY KEY (topic, guard, series)
);
CREATE TABLE IF NOT EXISTS checkpoints (name TEXT PRIMARY KEY, body TEXT NOT NULL);
PRAGMA user_version = {STORE_FORMAT};
"""
_SELECT_TRIALS = """
SELECT trials.id AS id, series, purpose, agent, number, set_aside, body, 0 AS is_shared,
    trials.capability AS capability, trials.guard, trials.question, trials.arm, coalesce(check_key, '')
FROM trials JOIN series ON series.id = trials.series LEFT JOIN labels
ON (labels.capability, labels.guard, labels.arm, trial) = (trials.capability, trials.guard, trials.arm, trials.id)
"""
_SELECT_SHARED_TRIALS = """
SELECT trials.id, series, purpose, agent, number, set_aside, body, 1,
    labels.capability, labels.guard, labels.question, labels.arm, check_key
FROM labels JOIN trials ON trials.id = trial JOIN series ON series.id = trials.series
WHERE (labels.capability, labels.guard, labels.arm) != (trials.capability, trials.guard, trials.arm)
"""


class TrialLabel(NamedTuple):
    """Identifies a comparison and an arm that used a trial."""

    capability: str
    guard: str
    question: str
    # `with` or `without`, or for a control `canary with`, `canary without` or `judge`.
    arm: str
    # The key of its grade. Empty for a control.
    check_key: str = ""

    @classmethod
    def from_comparison(cls, comparison: Comparison, arm: str, check_key: str = "") -> TrialLabel:
        return cls(comparison.subject.id, comparison.name, comparison.question, arm, check_key)


@dataclass(frozen=True, slots=True)
class TrialRecord:
    """A stored run, as graded for the guard of `label`."""

    id: int
    # Trials of one series had the same inputs. A later series has a higher number.
    series: int
    purpose: str
    agent: str
    label: TrialLabel
    number: int | None
    exclusion_reason: str | None
    trial: Trial
    # The run was made for another guard, and its cost counts there.
    is_shared: bool = False


@dataclass(frozen=True, slots=True)
class AttemptKey:
    """Identifies an attempt at a verdict. Earlier attempts match by the guard's name or by its digest."""

    name: str
    guard: str
    guard_digest: str
    series: str


class _Row(NamedTuple):
    id: int
    series: int
    purpose: str
    agent: str
    number: int | None
    exclusion_reason: str | None
    body: str
    is_shared: int
    capability: str
    guard: str
    question: str
    arm: str
    check_key: str


class TrialStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def find_series(self, key: str) -> int | None:
        (latest_id,) = self._execute("SELECT max(id) FROM series WHERE key = ?", key).fetchone()
        return int(latest_id) if latest_id else None

    def migrate_series(self, legacy_key: str, key: str, check_key: str) -> None:
        """Continue under `key` the series that an earlier release stored for the one guard with `check_key`."""
        if self.find_series(key) or not (series := self.find_series(legacy_key)):
            return
        with self._open_transaction():
            for number, trial in self.get_counted_trials(series).items():
                grades = {check_key: Grade(trial.failed_check, trial.rejected_by_judge)}
                self._replace_trial(series, number, replace(trial, grades=grades))
            self._execute("UPDATE series SET key = ? WHERE id = ?", key, series)

    def get_or_create_series(
        self, key: str, purpose: str, agent: str, prompt: str, instruction_files: Mapping[str, str], *, fresh: bool
    ) -> int:
        with self._open_transaction():
            if not fresh and (latest_id := self.find_series(key)):
                return latest_id
            digests = {name: hash_bytes(json.dumps(text).encode()) for name, text in instruction_files.items()}
            for name, text in instruction_files.items():
                self._execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", digests[name], json.dumps(text))
            row = key, purpose, agent, json.dumps(prompt), json.dumps(digests)
            return self._execute("INSERT INTO series VALUES (NULL, ?, ?, ?, ?, ?)", *row).lastrowid or 0

    def get_counted_trials(self, series: int) -> dict[int, Trial]:
        rows = self._execute("SELECT number, body FROM trials WHERE series = ? AND number NOT NULL", series)
        return {number: decode_trial(body) for number, body in convert_record(rows.fetchall(), list[tuple[int, str]])}

    def add_trial(
        self, series: int, number: int | None, label: TrialLabel, trial: Trial, exclusion_reason: str | None = None
    ) -> bool:
        """Insert `trial`. Return False if another command inserted `number` first; it is then stored uncounted."""
        if grade := trial.grades.get(label.check_key):
            trial = replace(trial, failed_check=grade.failed_check, rejected_by_judge=grade.rejected_by_judge)
        row = series, number, *label[:4], exclusion_reason, encode_trial(trial)
        with self._open_transaction():
            cursor = self._execute("INSERT OR IGNORE INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
            if cursor.rowcount and label.check_key:
                self._execute("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?)", cursor.lastrowid, *label)
        if not cursor.rowcount:
            self.add_trial(series, None, label, trial, "another command ran this trial first")
        return bool(cursor.rowcount)

    def add_grades(self, series: int, number: int, grading: Trial) -> None:
        """Add the grades and the cost of `grading` to a trial. Only an exclusion replaces a pass or a failure."""
        with self._open_transaction():
            query = "SELECT body FROM trials WHERE series = ? AND number = ?"
            for (body,) in convert_record(self._execute(query, series, number).fetchall(), list[tuple[str]]):
                self._replace_trial(series, number, merge_grades(decode_trial(body), grading))

    def add_labels(self, labels: Iterable[tuple[int, int, TrialLabel]]) -> None:
        """Record that each label used the trial with the given series and number."""
        statement = "INSERT OR REPLACE INTO labels SELECT id, ?, ?, ?, ?, ? FROM trials WHERE series = ? AND number = ?"
        with self._open_transaction():
            for series, number, label in labels:
                self._execute(statement, *label, series, number)

    def exclude_trials(self, series: int, numbers: Collection[int], reason: str) -> None:
        statement = "UPDATE trials SET number = NULL, set_aside = ? WHERE series = ? AND number = ?"
        with self._open_transaction():
            for number in numbers:
                self._execute(statement, reason, series, number)

    def record_attempt(self, key: AttemptKey) -> None:
        row = key.name, key.guard, key.guard_digest, key.series
        self._execute("INSERT OR IGNORE INTO attempts VALUES (?, ?, ?, ?, 0)", *row)

    def invalidate_attempt(self, key: AttemptKey) -> None:
        statement = "UPDATE attempts SET spoiled = spoiled + 1 WHERE topic = ? AND guard = ? AND series = ?"
        self._execute(statement, key.name, key.guard, key.series)

    def count_earlier_attempts(self, key: AttemptKey) -> int:
        query = "SELECT series, guard_digest, spoiled FROM attempts WHERE topic = ? AND (guard = ? OR guard_digest = ?)"
        raw_rows = self._execute(query, key.name, key.guard, key.guard_digest).fetchall()
        rows = convert_record(raw_rows, list[tuple[str, str, int]])
        # Earlier releases did not end `series` with the digest.
        attempts = {f"{series.removesuffix(f' {digest}')} {digest}" for series, digest, _ in rows}
        return len(attempts - {key.series}) + sum(invalid_count for *_, invalid_count in rows)

    def iter_trials(
        self, *, capability: str | None = None, agent: str | None = None, include_shared: bool = False
    ) -> Iterator[TrialRecord]:
        """Iterate over the matching trials, newest first, including controls and errors.

        With `include_shared`, a run appears once for each guard that used it, and otherwise once.
        """
        filters = {name: value for name, value in (("capability", capability), ("agent", agent)) if value}
        conditions = " AND ".join(f"{name} = ?" for name in filters) or "1"
        rows = f"{_SELECT_TRIALS} UNION ALL {_SELECT_SHARED_TRIALS}" if include_shared else _SELECT_TRIALS
        query = f"SELECT * FROM ({rows}) WHERE {conditions} ORDER BY id DESC"
        return map(_decode_row, self._execute(query, *filters.values()))

    def list_trial_uses(self, trial_id: int) -> list[TrialRecord]:
        """Return the trial `trial_id` as graded for each guard that used it, starting with the one that paid."""
        query = f"SELECT * FROM ({_SELECT_TRIALS} UNION ALL {_SELECT_SHARED_TRIALS}) WHERE id = CAST(? AS INTEGER)"
        return list(map(_decode_row, self._execute(f"{query} ORDER BY is_shared", str(trial_id))))

    def get_trial_inputs(self, trial_id: int) -> tuple[str, dict[str, str]]:
        """Return the prompt of trial `trial_id`, and its instructions by file name."""
        query = "SELECT prompt, given FROM series WHERE id = (SELECT series FROM trials WHERE id = ?)"
        prompt, digests = self._execute(query, trial_id).fetchone()
        instruction_files = {name: self._get_text(key) for name, key in decode_record(digests, dict[str, str]).items()}
        return decode_record(prompt, str), instruction_files

    def get_checkpoint(self, name: str) -> str | None:
        row = self._execute("SELECT body FROM checkpoints WHERE name = ?", name).fetchone()
        return str(row[0]) if row else None

    def set_checkpoint(self, name: str, body: str) -> None:
        """Store a command's progress under `name`. It is deleted and cached with the trials that it derives from."""
        self._execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", name, body)

    def serialize_database(self) -> bytes:
        return self._database.serialize()

    def _replace_trial(self, series: int, number: int, trial: Trial) -> None:
        self._execute("UPDATE trials SET body = ? WHERE series = ? AND number = ?", encode_trial(trial), series, number)

    def _get_text(self, key: str) -> str:
        (text,) = convert_record(self._execute("SELECT text FROM texts WHERE digest = ?", key).fetchone(), list[str])
        return decode_record(text, str)

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        # SQLite refuses the lone surrogates that a file name or an error message can contain.
        parameters = [value.encode(errors="replace").decode() if isinstance(value, str) else value for value in values]
        return self._database.execute(statement, parameters)

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[None]:
        with self._database:
            self._execute("BEGIN IMMEDIATE")
            yield


def merge_grades(trial: Trial, grading: Trial) -> Trial:
    """Return `trial` with the grades and the cost of `grading`, the result of grading it again."""
    grades = dict(trial.grades)
    for key, grade in grading.grades.items():
        if key not in grades or grades[key].error or grade.exclusion_reason:
            grades[key] = grade
    return replace(
        trial,
        grades=grades,
        cost=sum_known_costs([trial.cost, grading.cost]),
        known_cost=trial.known_cost + grading.known_cost,
        assumed_cost=trial.assumed_cost + grading.assumed_cost,
        commands=trial.commands or grading.commands,
        commands_from_answer=trial.commands_from_answer or grading.commands_from_answer,
    )


def get_trial_store_path(repo: Repository) -> Path:
    return repo.state_directory / "trials" / "trials.sqlite"


@contextlib.contextmanager
def open_trial_store(repo: Repository) -> Iterator[TrialStore]:
    path = get_trial_store_path(repo)
    try:
        with open_database(path, autocommit=True) as database:
            with FileLock(path.with_suffix(".lock")):
                _initialize_database(database, path)
            yield TrialStore(database)
    except (sqlite3.Error, CorruptRecordError) as error:
        if not _is_corruption(error):
            fix = "check its permissions and the free disk space, then run this again; if it is damaged, move it away"
            raise UndecidedError("trial-store", f"cannot use the trial store {path}: {error}", fix) from error
        backup = path.with_name(f"damaged-{time.time_ns()}.sqlite")
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").replace(f"{backup}{suffix}")
        problem = f"the trial store was damaged ({error}), and was moved to {backup}"
        raise UndecidedError("trial-store", problem, "run this again; it starts with new trials") from error


def iter_stored_trials(repo: Repository, *, include_shared: bool = False) -> Iterator[TrialRecord]:
    """Yield every trial of `repo`, newest first. Only those with a `number` count toward a verdict."""
    if get_trial_store_path(repo).exists():
        with open_trial_store(repo) as store:
            yield from store.iter_trials(include_shared=include_shared)


def _initialize_database(database: sqlite3.Connection, path: Path) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > STORE_FORMAT:
        raise UndecidedError("trial-store", f"a newer capkit wrote the trial store {path}", "upgrade capkit")
    # Format 2 only adds tables.
    if version < STORE_FORMAT:
        database.executescript(_SCHEMA)
    # A killed command loses nothing. A power failure can lose the last trials, but cannot corrupt the file.
    database.execute("PRAGMA synchronous = NORMAL")


def _is_corruption(error: sqlite3.Error | CorruptRecordError) -> bool:
    # The low byte of an extended result code is its primary code. Errors raised by the Python module have no code.
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, CorruptRecordError) or primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _decode_row(values: tuple[Any, ...]) -> TrialRecord:
    row = convert_record(values, _Row)
    trial, number, exclusion_reason = decode_trial(row.body), row.number, row.exclusion_reason
    if grade := trial.grades.get(row.check_key):
        trial = trial.select_grade(row.check_key)
        if grade.exclusion_reason or grade.error:
            number, exclusion_reason = None, exclusion_reason or grade.exclusion_reason
    label = TrialLabel(row.capability, row.guard, row.question, row.arm, row.check_key)
    return TrialRecord(
        row.id, row.series, row.purpose, row.agent, label, number, exclusion_reason, trial, bool(row.is_shared)
    )
