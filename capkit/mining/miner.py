"""Scan transcript files for incidents, and total the usage of each session.

A response or event that several files repeat is counted once.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from capkit.mining.incidents import IncidentDetector
from capkit.transcripts.events import (
    Event,
    Incident,
    ResponseUsage,
    SessionStart,
    SessionTotal,
    Usage,
    parse_timestamp,
    resolve_ancestors,
)
from capkit.transcripts.reader import TranscriptFile


@dataclass(slots=True)
class TranscriptSession:
    id: str
    format: str
    path: str
    # The first prompt, not yet redacted.
    task: str = ""
    model: str = ""
    started: datetime | None = None
    ended: datetime | None = None
    # Corrections, refused tool calls and interruptions.
    interventions: int = 0
    # Tool calls that failed.
    errors: int = 0
    summed_usage: Usage = field(default_factory=Usage)
    reported_usage: Usage = field(default_factory=Usage)
    summed_cost: Decimal | None = None
    reported_cost: Decimal | None = None

    @property
    def usage(self) -> Usage:
        return self.summed_usage.max_per_field(self.reported_usage)

    @property
    def cost(self) -> Decimal | None:
        """The cost in dollars, if the transcript records it."""
        return self.summed_cost if self.reported_cost is None else self.reported_cost

    @property
    def seconds(self) -> float | None:
        return (self.ended - self.started).total_seconds() if self.started and self.ended else None

    def extend_time_range(self, *times: str | float | None) -> None:
        if known := [time for time in (self.started, self.ended, *map(parse_timestamp, times)) if time]:
            self.started, self.ended = min(known), max(known)

    def set_reported_total(self, total: SessionTotal) -> None:
        self.reported_usage = self.reported_usage.max_per_field(total.usage)
        if total.cost is not None:
            self.reported_cost = max(total.cost, self.reported_cost or total.cost)


class SessionAggregator:
    def __init__(self) -> None:
        self.sessions: dict[str, TranscriptSession] = {}
        # Keyed by hash, to save memory, because only these collections grow with the input.
        self._output_tokens_by_response: dict[int, int] = {}
        self._counted_event_hashes: set[int] = set()
        self.ancestors: dict[str, tuple[str, ...]] = {}
        self._subagent_responses: defaultdict[str, list[ResponseUsage]] = defaultdict(list)

    def collect_sessions(self) -> list[TranscriptSession]:
        """Return the sessions, after counting each response of a subagent that is not a copy of an ancestor's."""
        lineages = {name: resolve_ancestors(name, self.ancestors) for name in self._subagent_responses}
        for name in sorted(lineages.keys() & self.sessions.keys(), key=lambda name: (len(lineages[name]), name)):
            for response in self._subagent_responses.pop(name):
                keys = {ancestor: hash(f"{ancestor}/{response.position}") for ancestor in lineages[name]}
                is_copy = any(key in self._output_tokens_by_response for key in keys.values())
                self._count_usage(self.sessions[name], replace(response, is_duplicate=response.is_duplicate or is_copy))
                # If an ancestor's file is missing, any of these responses may be that ancestor's.
                for ancestor in keys.keys() - self.sessions.keys():
                    self._output_tokens_by_response.setdefault(keys[ancestor], response.usage.output)
        return list(self.sessions.values())

    def add_usage(self, session: TranscriptSession, response: ResponseUsage) -> None:
        if response.position:
            # The ancestors' files may be read later.
            self._subagent_responses[session.id].append(response)
        else:
            self._count_usage(session, response)

    def _count_usage(self, session: TranscriptSession, response: ResponseUsage) -> None:
        key, output_tokens = hash(response.id), response.usage.output
        counted_tokens = self._output_tokens_by_response.get(key)
        if response.is_duplicate:
            counted_tokens = output_tokens
        if counted_tokens is None:
            session.summed_usage += response.usage
            session.model = response.model or session.model
            if response.cost is not None:
                session.summed_cost = (session.summed_cost or 0) + response.cost
        elif output_tokens > counted_tokens:
            # A streamed response is recorded several times, with an increasing output count.
            session.summed_usage += Usage(output=output_tokens - counted_tokens)
        self._output_tokens_by_response[key] = max(output_tokens, counted_tokens or 0)

    def count_problem(self, session: TranscriptSession, event: Event) -> None:
        """Count `event` once, as an error if it failed and otherwise as an intervention."""
        if hash(event.id) not in self._counted_event_hashes:
            self._counted_event_hashes.add(hash(event.id))
            if event.failed:
                session.errors += 1
            else:
                session.interventions += 1


class SessionScanner:
    """Processes the consecutive items of one session in one file."""

    def __init__(self, session: TranscriptSession, aggregator: SessionAggregator) -> None:
        self.session, self.aggregator, self.detector = session, aggregator, IncidentDetector()
        self.first_time: str | float | None = None
        self.last_time: str | float | None = None
        self.is_empty = True

    def process_item(self, item: Event | ResponseUsage | SessionTotal) -> None:
        self.is_empty = False
        if isinstance(item, ResponseUsage):
            self.aggregator.add_usage(self.session, item)
        elif isinstance(item, SessionTotal):
            self.session.set_reported_total(item)
        else:
            self._process_event(item)

    def finish_session(self) -> Iterator[Incident]:
        if not self.is_empty:
            self.aggregator.sessions[self.session.id] = self.session
        self.session.extend_time_range(self.first_time, self.last_time)
        if self.detector.task and not self.session.task:
            self.session.task = self.detector.task.text
        return self.detector.pop_remaining()

    def _process_event(self, event: Event) -> None:
        if event.time:
            self.first_time, self.last_time = self.first_time or event.time, event.time
        detector = self.detector
        was_stopped, prompt_count = detector.was_stopped, detector.prompt_count
        detector.process_event(event)
        # A refusal, the interruption that follows it and the correction after both are one intervention.
        has_intervened = event.kind in ("refusal", "interrupt") or (
            detector.prompt_count > prompt_count and detector.was_corrected
        )
        if event.failed or (has_intervened and not was_stopped):
            self.aggregator.count_problem(self.session, event)


def find_incidents(transcript: TranscriptFile, aggregator: SessionAggregator) -> Iterator[tuple[str, Incident]]:
    """Yield the session id and incident for each incident in `transcript`, and add its sessions to `aggregator`."""
    scanner = SessionScanner(TranscriptSession("", "", ""), aggregator)
    for item in transcript.iter_items():
        if isinstance(item, SessionStart):
            aggregator.ancestors[item.session] = item.ancestors
            if item.session != scanner.session.id:
                yield from ((scanner.session.id, incident) for incident in scanner.finish_session())
                session = aggregator.sessions.get(item.session) or TranscriptSession(
                    item.session, transcript.format, str(transcript.path)
                )
                scanner = SessionScanner(session, aggregator)
        elif isinstance(item, Incident):
            yield "", item
        else:
            scanner.process_item(item)
            if scanner.detector.confirmed:
                yield from ((scanner.session.id, incident) for incident in scanner.detector.pop_completed())
    yield from ((scanner.session.id, incident) for incident in scanner.finish_session())
