"""Add items to the inbox: receipts that a person files, and drafts that are mined or that an agent reports.

A draft does not count as a sighting until a person accepts it.
"""

import secrets
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path

from capkit.errors import Finding, FindingLevel, InputError, UndecidedError
from capkit.git.repository import Repository
from capkit.grading.run import AgentRun
from capkit.inbox.matching import PatternNamer, PatternSuggestion, suggest_patterns, validate_pattern_name
from capkit.inbox.patterns import Inbox, Pattern, read_inbox
from capkit.inbox.store import CommandDiscovery, Episode, Filing, InboxStore, ReceiptDraft, get_current_time
from capkit.library.capability import RECEIPT_KINDS, Receipt
from capkit.mining.miner import SessionAggregator, TranscriptSession, find_incidents
from capkit.redaction import redact, redact_and_elide
from capkit.state.queries import redact_receipt
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_json
from capkit.transcripts.events import Event, FileEdit, Incident, Usage, parse_timestamp
from capkit.transcripts.reader import (
    TranscriptFile,
    find_repository_transcripts,
    find_transcript_files,
    list_root_directories,
    list_worktree_roots,
)

MAX_NOTE_LENGTH = 10_000
MAX_SOURCE_LENGTH = 2_000
# Suggestions take quadratic time, so only this many filings of a batch get them.
_MAX_FILINGS_WITH_SUGGESTIONS = 50
_MAX_DRAFT_NOTE_LENGTH = 4000
_MAX_EVENT_LENGTH = 1500
_MAX_EXCERPT_LENGTH = 400
_EVENT_PREFIXES = frozendict(run="$", refusal="refused", user="user:", agent="agent:")


@dataclass(frozen=True, slots=True)
class Observation:
    receipt: Receipt
    pattern: Pattern
    # False if the pattern had this source already.
    counted: bool
    # The number of sightings that admission requires.
    required_sightings: int
    suggestions: tuple[PatternSuggestion, ...]
    notes: tuple[Finding, ...]


def record_observation(
    snapshot: Snapshot, note: str, kind: str, source: str, pattern: str | None = None
) -> Observation:
    """File a receipt in this clone. Without `pattern`, it joins a pattern with the same note or starts a new one."""
    receipt = validate_receipt(note, kind, source)
    inbox = read_inbox(snapshot)
    with inbox.store.acquire_lock():
        filing = Filing(
            id=secrets.token_hex(8),
            kind=receipt.kind,
            source=receipt.source,
            note=receipt.note,
            pattern="",
            seen=get_current_time(),
            filed=get_current_time(),
        )
        return file_receipts(inbox, [filing], pattern)[0]


def validate_receipt(note: str, kind: str, source: str) -> Receipt:
    """Validate the fields and return a redacted receipt with an empty pattern."""
    validate_text("note", note, MAX_NOTE_LENGTH, "describe what went wrong in a sentence or two")
    validate_text("source", source, MAX_SOURCE_LENGTH, "give a reference, such as a URL or a commit")
    if kind not in RECEIPT_KINDS:
        raise InputError("bad-kind", f'"{kind}" is not a kind of receipt', f"use one of: {', '.join(RECEIPT_KINDS)}")
    receipt = redact_receipt(Receipt(kind, source.strip(), note.strip(), ""))
    if not receipt.sighting:
        raise InputError(
            "empty-source", "the source contains no identifying text", "give a reference, such as a URL or a commit"
        )
    return receipt


def file_receipts(inbox: Inbox, filings: Sequence[Filing], pattern: str | None) -> list[Observation]:
    """Assign the redacted `filings` to patterns and store them. The caller must hold the inbox lock."""
    known_receipts = inbox.receipts
    used_names = {*inbox.patterns, *inbox.snapshot.states}
    if pattern is not None:
        validate_pattern_name(pattern)
        # A name that was merged into another pattern resolves to that pattern.
        new_names = (
            new.pattern
            for old, new in inbox.moved_receipts.items()
            if old.pattern == pattern and pattern not in used_names
        )
        pattern = next(new_names, pattern)
    namer = PatternNamer(
        [*known_receipts, *(item.receipt for item in inbox.filings)],
        used_names | {old.pattern for old in inbox.moved_receipts},
    )
    filed: list[tuple[Receipt, tuple[PatternSuggestion, ...]]] = []
    for filing in filings:
        name = pattern or filing.pattern or namer.find_identical_note(filing.note)
        suggestions = (
            suggest_patterns(filing.note, known_receipts)
            if not name and len(filed) < _MAX_FILINGS_WITH_SUGGESTIONS
            else ()
        )
        named_filing = replace(filing, pattern=name or namer.create_pattern_name(filing.note))
        inbox.store.write_record(named_filing)
        known_receipts.append(named_filing.receipt)
        filed.append((named_filing.receipt, suggestions))
    patterns, previous_receipts = inbox.reload().patterns, set(inbox.receipts)
    new_receipts = {receipt for reloaded in patterns.values() for receipt in reloaded.receipts} - previous_receipts
    notes = tuple(inbox.store.damaged.values())
    return [
        Observation(item, patterns[item.pattern], item in new_receipts, inbox.required_sightings, suggestions, notes)
        for item, suggestions in filed
    ]


def validate_text(field_name: str, text: str, max_length: int, fix: str) -> None:
    if not text.strip():
        raise InputError(f"empty-{field_name}", f"the {field_name} is empty", fix)
    if len(text) > max_length:
        raise InputError(
            f"long-{field_name}", f"the {field_name} has {len(text):,} characters; the limit is {max_length:,}", fix
        )


def queue_draft(
    repo: Repository, note: str, kind: str, source: str, excerpt: str = "Reported by an agent.", pattern: str = ""
) -> ReceiptDraft:
    """Queue a reported incident as a draft. A repeated report returns the existing draft, even if it was dropped."""
    receipt = validate_receipt(note, kind, source)
    draft_id = hash_json([receipt.sighting, receipt.note])[:16]
    store = InboxStore(repo)
    with store.acquire_lock():
        draft = store.find_record(ReceiptDraft, draft_id)
        if draft is None:
            draft = ReceiptDraft(
                id=draft_id,
                kind=kind,
                source=receipt.source,
                note=receipt.note,
                excerpt=excerpt,
                pattern=pattern,
                seen=get_current_time(),
                filed=get_current_time(),
            )
            store.write_record(draft)
        return draft


@dataclass(slots=True)
class MiningResult:
    # Every draft in the input, by id, and the ids of the newly queued ones.
    drafts: dict[str, ReceiptDraft] = field(default_factory=dict)
    added: set[str] = field(default_factory=set)
    transcripts: list[TranscriptFile] = field(default_factory=list)
    # Unreadable files: an error for an explicit path, and a note for a file found in a directory.
    refused: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    worktree_roots: Sequence[str] = ()
    sessions: list[TranscriptSession] = field(default_factory=list)

    @property
    def usage(self) -> Usage:
        return sum((session.usage for session in self.sessions), Usage())


def mine_drafts(repo: Repository, paths: Sequence[Path] = ()) -> MiningResult:
    """Queue a draft for each incident in `paths`, or in the transcripts and history of `repo` if `paths` is empty."""
    result, aggregator, store = MiningResult(), SessionAggregator(), InboxStore(repo)
    result.worktree_roots = list(map(str, list_worktree_roots(repo)))
    explicit_paths = set(paths)
    for path in _list_input_paths(repo, paths):
        transcript = TranscriptFile(path)
        try:
            for session, incident in find_incidents(transcript, aggregator):
                _queue_incident(store, result, transcript, session, incident)
        except InputError as error:
            level: FindingLevel = "error" if path in explicit_paths else "note"
            result.refused += [replace(finding, path=str(path), level=level) for finding in error.findings]
        except MemoryError as error:
            fix = "split the file, or export it as JSON Lines; the drafts so far are kept"
            raise UndecidedError(
                "out-of-memory", "capkit ran out of memory while reading this file", fix, path=str(path)
            ) from error
        else:
            result.transcripts.append(transcript)
    if not result.transcripts:
        result.refused = [replace(finding, level="error") for finding in result.refused]
    result.notes = [
        *(_report_damaged_records(transcript) for transcript in result.transcripts if transcript.damaged),
        *store.damaged.values(),
    ]
    result.sessions = [
        replace(
            session,
            task=redact_and_elide(session.task, _MAX_EXCERPT_LENGTH),
            path=_format_display_path(Path(session.path), repo),
        )
        for session in aggregator.collect_sessions()
    ]
    return result


def format_event(event: Event) -> str:
    """Format `event` for an excerpt."""
    heading = " ".join(filter(None, (_EVENT_PREFIXES.get(event.kind, event.kind), event.target)))
    return f"{heading}\n{event.text}".strip() if event.target else f"{heading} {event.text}".strip()


def _list_input_paths(repo: Repository, paths: Sequence[Path]) -> Iterator[Path]:
    expanded_paths = (file for path in paths for file in (find_transcript_files(path) if path.is_dir() else [path]))
    paths_by_target: dict[Path, Path] = {}
    for path in expanded_paths if paths else find_repository_transcripts(repo):
        paths_by_target.setdefault(path.resolve(), path)
    return iter(paths_by_target.values())


def _queue_incident(
    store: InboxStore, result: MiningResult, transcript: TranscriptFile, session_id: str, incident: Incident
) -> None:
    if incident.kind == "discovery":
        if not _record_discovery(store, session_id, incident):
            return
        note = f"The agent searched the project again to find {incident.note}"
        incident = replace(incident, kind="rediscovery", note=note)
    event = incident.event
    draft_id = hash_json([incident.kind, event.id, event.target, event.text if incident.kind == "correction" else ""])[
        :12
    ]
    if draft_id in result.drafts:
        return
    draft = store.find_record(ReceiptDraft, draft_id)
    if draft is None:
        path = _format_display_path(transcript.path, store.repo)
        root_directories = list_root_directories(result.worktree_roots, [transcript.directory])
        events = tuple(_redact_event(item, root_directories) for item in incident.episode)
        event_index = incident.episode.index(event)
        draft = ReceiptDraft(
            id=draft_id,
            kind=incident.kind,
            # The path is not unique across machines, so the source includes the draft id.
            source=redact(incident.source or f"{path}{event.location} ({draft_id})"),
            note=redact_and_elide(incident.note, _MAX_DRAFT_NOTE_LENGTH),
            excerpt="\n".join(
                redact_and_elide(format_event(excerpt_event), _MAX_EXCERPT_LENGTH)
                for excerpt_event in events[max(event_index - 2, 0) : event_index + 1]
            ),
            seen=parse_timestamp(event.time) or get_current_time(),
            filed=get_current_time(),
        )
        started = parse_timestamp(incident.episode[0].time)
        store.write_record(Episode(id=draft_id, events=events, started=started, commit=transcript.commit))
        store.write_record(draft)
        result.added.add(draft_id)
    result.drafts[draft_id] = draft


def _record_discovery(store: InboxStore, session_id: str, incident: Incident) -> bool:
    """Record the discovery `incident` if it is new. Return True if another session made it first."""
    discovery = CommandDiscovery(
        id=hash_json(incident.note)[:24], session=hash_json(session_id), event=hash_json(incident.event.id)
    )
    first_discovery = store.find_record(CommandDiscovery, discovery.id)
    if first_discovery is None:
        store.write_record(discovery)
    return (
        first_discovery is not None
        and first_discovery.session != discovery.session
        and first_discovery.event != discovery.event
    )


def _redact_event(event: Event, root_directories: Sequence[str]) -> Event:
    """Return the redacted `event`. Its edits keep their changed lines, and a path relative to `root_directories`."""
    edits = tuple(
        FileEdit(redact(change.path), _redact_lines(change.removed), _redact_lines(change.added))
        for change in AgentRun([event], root_directories=root_directories).changes
    )
    text, target = (redact_and_elide(text, _MAX_EVENT_LENGTH) for text in (event.text, event.target))
    return Event(event.kind, "", redact(event.location), text, target, event.failed, edits=edits)


def _redact_lines(lines: Sequence[str] | None) -> str | None:
    return None if lines is None else redact_and_elide("\n".join(lines), _MAX_EVENT_LENGTH)


def _format_display_path(path: Path, repo: Repository) -> str:
    absolute_path = path.resolve()
    return redact(
        (absolute_path.relative_to(repo.root) if absolute_path.is_relative_to(repo.root) else absolute_path).as_posix()
    )


def _report_damaged_records(transcript: TranscriptFile) -> Finding:
    location = transcript.first_damaged_location
    line = int(location[1:]) if location.startswith(":") else 1
    problem = f"damaged records were skipped: {transcript.damaged:,}"
    return Finding(str(transcript.path), line, "damaged-lines", problem, "", "note")
