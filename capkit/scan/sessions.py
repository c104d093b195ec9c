"""Evaluate checks on recorded sessions. Results are cached, so a repeated scan reads only new and changed files."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
lazy from concurrent.futures import ProcessPoolExecutor

from msgspec import Struct

from capkit.cache import get_or_compute_many, make_cache_key
from capkit.errors import Finding, InputError
from capkit.git.repository import Repository
from capkit.grading.evaluator import RuleOutcome, RuleResult, evaluate_check, evaluate_rule
from capkit.grading.run import AgentRun
from capkit.library.layout import matches_any_glob
from capkit.redaction import redact_and_elide, redact_personal_data
from capkit.scan.checks import SessionCheck, add_wrapper_commands
from capkit.transcripts.events import Event, SessionStart, parse_timestamp, resolve_ancestors
from capkit.transcripts.reader import (
    TranscriptFile,
    find_repository_transcripts,
    find_transcript_files,
    is_exo_log,
    list_root_directories,
    list_worktree_roots,
)

_MAX_COMMAND_LENGTH = 400
_MIN_BYTES_PER_WORKER = 24 * 2**20
_ACTION_KINDS = frozenset({"run", "edit"})


class Violation(Struct, frozen=True, array_like=True):
    """Where a session violates a check. `command` and `detail` are redacted."""

    source: str
    command: str
    detail: str
    # The same in every session that repeats the event, as a resumed session does.
    event_id: str


class SessionResult(Struct, frozen=True, array_like=True):
    id: str
    format: str
    # Unix time. The file's modification time if the transcript has no timestamps.
    start_time: float
    # Both are keyed by the index of the check. A check that is not in `outcomes` is `not_applicable`.
    outcomes: dict[int, RuleOutcome]
    violations: dict[int, Violation]


class _GroupResult(Struct, frozen=True, array_like=True):
    sessions: list[SessionResult]
    findings: list[Finding]


@dataclass(slots=True)
class _Recording:
    """The actions of one session, without their output. A subagent's file adds to its parent's session."""

    format: str = ""
    # The directory that each of its files started in, as an ordered set.
    directories: dict[str, None] = field(default_factory=dict)
    start_time: float | None = None
    has_gaps: bool = False
    paths: list[Path] = field(default_factory=list)
    # By event id. Each `location` is prefixed with the path of its file.
    actions: dict[str, Event] = field(default_factory=dict)
    last_events: dict[Path, Event] = field(default_factory=dict)

    def find_final_event(self) -> Event:
        """Return the latest event of all files, without its content and with the path in its `location`."""

        def get_unix_time(path: Path) -> float:
            time = parse_timestamp(self.last_events[path].time)
            return time.timestamp() if time else 0

        path = max(self.last_events, key=get_unix_time)
        event = self.last_events[path]
        return Event(event.kind, event.id, f"{path}{event.location}")


def evaluate_sessions(
    repo: Repository, paths: Sequence[Path], checks: Sequence[SessionCheck]
) -> tuple[list[SessionResult], list[Finding]]:
    """Return the outcomes of `checks` for the sessions at `paths`, or else the repository's, oldest first.

    A file that cannot be read gives a finding, which is an error only if the file is in `paths`.
    """
    stamps = {str(path): _get_stamp(path) for path in list_session_files(repo, paths)}
    starts = get_or_compute_many(
        repo,
        "session-starts",
        SessionStart,
        stamps,
        lambda names: {name: _read_session_start(Path(name)) for name in names},
    )
    ancestors = {start.session: start.ancestors for start in starts.values()}
    groups: dict[str, list[str]] = defaultdict(list)
    for name, start in starts.items():
        groups[[start.session or name, *resolve_ancestors(start.session, ancestors)][-1]].append(name)
    roots = [str(root) for root in list_worktree_roots(repo)] if groups else []
    checks = add_wrapper_commands(repo, checks) if groups else checks
    context = make_cache_key(roots, [check.key for check in checks])
    results = get_or_compute_many(
        repo,
        "session-results",
        _GroupResult,
        {group: make_cache_key(context, [stamps[name] for name in names]) for group, names in groups.items()},
        lambda missing: _evaluate_groups({group: list(map(Path, groups[group])) for group in missing}, checks, roots),
    )
    named_paths = {str(path.absolute()) for path in paths}
    findings = [
        finding if finding.path in named_paths else replace(finding, level="note")
        for result in results.values()
        for finding in result.findings
    ]
    sessions = [session for result in results.values() for session in result.sessions]
    return sorted(sessions, key=lambda session: (session.start_time, session.id)), findings


def list_session_files(repo: Repository, paths: Sequence[Path]) -> Iterator[Path]:
    """Yield transcripts only. The functions that `mine` uses also yield repositories and test reports."""
    for named_path in paths:
        if not named_path.exists():
            raise InputError("unreadable", "the path does not exist", "check the path", path=str(named_path))
    discovered: Iterable[Path] = (
        [file for path in paths if path.is_dir() for file in find_transcript_files(path)]
        if paths
        else find_repository_transcripts(repo)
    )
    yield from (path.absolute() for path in paths if not path.is_dir())
    yield from (
        path.absolute() for path in discovered if is_exo_log(path) or (path.is_file() and path.suffix != ".xml")
    )


def _get_stamp(path: Path) -> str:
    status = path.stat()
    return make_cache_key(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _read_session_start(path: Path) -> SessionStart:
    """Return the start of the session that the first event in `path` belongs to. Its id is "" if that is unreadable."""
    start = SessionStart("")
    try:
        for item in TranscriptFile(path).iter_items():
            if isinstance(item, SessionStart):
                start = item
            elif isinstance(item, Event):
                break
    except InputError:
        return SessionStart("")
    return start


def _evaluate_groups(
    groups: Mapping[str, Sequence[Path]], checks: Sequence[SessionCheck], roots: Sequence[str]
) -> dict[str, _GroupResult]:
    """Evaluate each group of files, in several processes if they are large enough to repay starting them."""
    evaluate_group = functools.partial(_evaluate_group, checks=checks, roots=roots)
    total_bytes = sum(path.stat().st_size for paths in groups.values() for path in paths)
    worker_count = min(os.process_cpu_count() or 1, len(groups), total_bytes // _MIN_BYTES_PER_WORKER)
    if worker_count < 2:
        return dict(zip(groups, map(evaluate_group, groups, groups.values(), strict=True), strict=True))
    with ProcessPoolExecutor(worker_count) as executor:
        chunk_size = -(-len(groups) // (worker_count * 16))
        return dict(
            zip(groups, executor.map(evaluate_group, groups, groups.values(), chunksize=chunk_size), strict=True)
        )


def _evaluate_group(
    root_session: str, paths: Sequence[Path], checks: Sequence[SessionCheck], roots: Sequence[str]
) -> _GroupResult:
    recordings: dict[str, _Recording] = defaultdict(_Recording)
    findings: list[Finding] = []
    for path in paths:
        try:
            findings += _read_recordings(path, root_session, recordings)
        except InputError as error:
            findings += [replace(finding, path=str(path)) for finding in error.findings]
    sessions = [
        _evaluate_recording(session_id, recording, checks, roots)
        for session_id, recording in recordings.items()
        if recording.last_events
    ]
    return _GroupResult(sessions, findings)


def _read_recordings(path: Path, root_session: str, recordings: Mapping[str, _Recording]) -> Iterator[Finding]:
    """Add the sessions in `path` to `recordings`, and yield a finding if the file has damaged records.

    A subagent is added to `root_session`.
    """
    transcript, recording, needs_start_time = TranscriptFile(path), _Recording(), True
    for item in transcript.iter_items():
        if isinstance(item, SessionStart):
            recording, needs_start_time = recordings[root_session if item.ancestors else item.session], True
            recording.format = transcript.format
            recording.paths.append(path)
        elif isinstance(item, Event):
            recording.last_events[path] = item
            # A damaged last line is a record that is still being written, which leaves no gap.
            recording.has_gaps |= transcript.damaged > 0
            if needs_start_time and (time := parse_timestamp(item.time)):
                recording.start_time = min(recording.start_time or time.timestamp(), time.timestamp())
                needs_start_time = False
            if item.kind in _ACTION_KINDS:
                location = f"{path}{item.call_location or item.location}"
                recording.actions.setdefault(item.id or location, replace(item, text="", location=location))
    recording.directories[transcript.directory] = None
    if transcript.damaged:
        problem = f"{transcript.damaged} damaged records were skipped, the first at {transcript.first_damaged_location}"
        yield Finding(str(path), 1, "damaged-records", problem, "checks that they could affect are `unknown`", "note")


def _evaluate_recording(
    session_id: str, recording: _Recording, checks: Sequence[SessionCheck], roots: Sequence[str]
) -> SessionResult:
    events = list(recording.actions.values())
    if len(set(recording.paths)) > 1 and all(times := [parse_timestamp(event.time) for event in events]):
        events = [event for _, event in sorted(zip(times, events, strict=True), key=lambda pair: pair[0] or 0)]
    directories = list(filter(None, recording.directories))
    root_directories = list_root_directories(roots, directories)
    run = AgentRun(events, root_directories=root_directories, is_complete=not recording.has_gaps)
    outcomes: dict[int, RuleOutcome] = {}
    violations: dict[int, Violation] = {}
    final_event = recording.find_final_event()
    # A session that does not end with the agent's answer is still running or was interrupted.
    unfinished_run = None if final_event.kind == "agent" else replace(run, is_complete=False)
    for index, check in enumerate(checks):
        result = _evaluate_session_check(check, run, "".join(directories[:1]))
        if unfinished_run and _is_pending_requirement(result, unfinished_run):
            result = RuleResult("unknown")
        if result.outcome != "not_applicable":
            outcomes[index] = result.outcome
        if result.outcome == "violated":
            violations[index] = _describe_violation(result, final_event)
    start_time = recording.start_time or min(map(os.path.getmtime, recording.paths))
    return SessionResult(session_id, recording.format, start_time, outcomes, violations)


def _is_pending_requirement(result: RuleResult, unfinished_run: AgentRun) -> bool:
    """Return True if `result` is a violation that a later command or edit could still resolve."""
    check = result.check
    if result.outcome != "violated" or not check or check.kind == "not":
        return False
    return evaluate_check(check.kind, check.value, unfinished_run).holds is None


def _evaluate_session_check(check: SessionCheck, run: AgentRun, working_directory: str) -> RuleResult:
    result = evaluate_rule(check.when, check.expect, run)
    is_command_missing = result.outcome == "violated" and result.check and result.check.kind != "not"
    # The required command may be in a damaged record, or inside a task or script.
    if is_command_missing and (not run.is_complete or _has_run_wrapper(check, run)):
        return RuleResult("unknown")
    if not check.paths or result.outcome == "not_applicable":
        return result
    # A rule for some paths applies if the session started or edited there. A command has no path of its own, so a
    # violation is certain only if the session worked nowhere else.
    start_path = run.get_relative_path(f"{working_directory}/-") if working_directory else None
    if start_path not in (None, "-") and matches_any_glob(str(start_path), check.paths):
        return result
    in_scope = [matches_any_glob(change.path, check.paths) for change in run.changes]
    if not any(in_scope):
        return RuleResult("not_applicable")
    is_certain = all(in_scope) or (result.event is not None and result.event.kind == "edit")
    return result if result.outcome != "violated" or is_certain else RuleResult("unknown")


def _has_run_wrapper(check: SessionCheck, run: AgentRun) -> bool:
    return bool(check.wrapper_regex and evaluate_check("command", {"regex": check.wrapper_regex}, run).holds)


@functools.lru_cache(maxsize=32)
def _redact_excerpt(text: str) -> str:
    return redact_and_elide(text, _MAX_COMMAND_LENGTH)


def _describe_violation(result: RuleResult, final_event: Event) -> Violation:
    event = result.event or final_event
    command = _redact_excerpt(result.command or event.target)
    # The detail quotes the command. Redacting the parts separately lets the cache serve both.
    parts = result.detail.split(result.command) if result.command else [result.detail]
    detail = command.join(map(_redact_excerpt, parts))
    return Violation(redact_personal_data(event.location), command, detail, event.id)
