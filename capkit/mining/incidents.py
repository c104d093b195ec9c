"""Detect corrections, failed checks, reverts and repeated searches in the events of one session."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from capkit.mining.commands import (
    CHECK_PURPOSES,
    ClassifiedCommand,
    CommandFailure,
    classify_script,
    find_failure,
    is_read_only,
    strip_file_arguments,
)
from capkit.transcripts.corrections import extract_typed_text, is_correction
from capkit.transcripts.events import Event, Incident

_EVENTS_BEFORE, _EVENTS_AFTER = 12, 6
# In a prompt: the user asks for a failure, or already knows of one.
_EXPECTED_FAILURE = re.compile(
    r"\b(?:failing tests?|tests? (?:that|which) fails?|(?:which|what) tests? (?:are )?fail|should fail|tdd|tests? first"
    r"|reproduce|(?:see|watch|confirm) (?:it|them) fail)",
    re.IGNORECASE,
)
# In a reply: the agent attributes a failure to something other than its change.
_EXPLAINED_FAILURE = re.compile(
    r"\b(?:pre-?existing|flaky|flake|unrelated to|not (?:related to|caused by)"
    r"|fails? (?:as expected|on (?:main|master)))",
    re.IGNORECASE,
)
_ENVIRONMENT_SETUP = re.compile(r"\b(?:install|sync|migrate|generate|codegen|up|start|bootstrap|setup|submodule)\b")
# A variable assignment, or a change to a subdirectory, in front of a command.
_COMMAND_PREFIX = re.compile(r"(?<!\S)(?:[A-Z][A-Z\d_]+=[^\s$(]+|cd \w[\w./-]* &&)(?= \w)")
_PROJECT_DOCUMENTATION = re.compile(
    r"makefile|justfile|taskfile|package\.json|pyproject|tox\.ini|readme|contributing|workflows|scripts/|docs/"
    r"|compose|help$",
    re.IGNORECASE,
)


@dataclass(slots=True)
class PendingIncident:
    """An incident whose episode may still receive events."""

    kind: str
    note: str
    event: Event
    episode: list[Event]

    def to_incident(self) -> Incident:
        return Incident(self.kind, self.note, self.event, "", tuple(self.episode))


@dataclass(slots=True)
class _UnresolvedFailure:
    """A failed check that has not passed since."""

    failure: CommandFailure
    incident: PendingIncident
    # True if a file was edited after the check last ran.
    edited: bool = False
    repeated: bool = False
    # The last command since the failure that installs, generates or starts something.
    setup_command: str = ""

    def describe_workaround(self, command: ClassifiedCommand, script: str) -> str:
        """Return how `command`, which passed in `script`, avoided the failure without an edit, or an empty string.

        A rerun of a flaky test, or of a subset of the tests, is not a workaround.
        """
        if self.edited:
            return ""
        failed_command = self.failure.commands[0]
        failed_prefixes = _COMMAND_PREFIX.findall(self.incident.event.target)
        new_prefixes = [item for item in _COMMAND_PREFIX.findall(script) if item not in failed_prefixes]
        has_same_scope = self.failure.kind == "generic" or command.arguments == failed_command.arguments
        if (self.failure.kind == "misuse" and command.text != failed_command.text) or (
            has_same_scope and (new_prefixes or command.program != failed_command.program)
        ):
            return f"; `{' '.join([*new_prefixes, command.text])}` worked"
        return f"; it passed after `{self.setup_command}`" if self.setup_command else ""


class IncidentDetector:
    """Consumes the events of one session in order.

    A "discovery" incident becomes a draft only if a second session has the same one.
    """

    def __init__(self) -> None:
        self.task: Event | None = None
        self.prompt: Event | None = None
        self.prompt_count = 0
        self.recent_events: deque[Event] = deque(maxlen=_EVENTS_BEFORE)
        self.open_episodes: list[tuple[PendingIncident, int]] = []
        self.failures_by_purpose: dict[str, _UnresolvedFailure] = {}
        self.confirmed: list[PendingIncident] = []
        self.confirmed_notes: set[str] = set()
        self.recent_reads: deque[Event] = deque(maxlen=8)
        self.has_acted = self.has_edited = self.was_stopped = self.was_corrected = False
        self.event_count = 0

    def process_event(self, event: Event) -> None:
        if event.kind == "user":
            event = replace(event, text=extract_typed_text(event.text))
            if not event.text:
                return
        self.event_count += 1
        self.recent_events.append(event)
        if self.open_episodes:
            for incident, _ in self.open_episodes:
                incident.episode.append(event)
            self.open_episodes = [
                (incident, last_event_number)
                for incident, last_event_number in self.open_episodes
                if last_event_number > self.event_count
            ]
        if event.kind == "user":
            self._process_prompt(event)
        else:
            self.has_acted = True
            self._process_action(event)

    def pop_completed(self) -> Iterator[Incident]:
        """Remove and yield the confirmed incidents whose episodes are complete."""
        while self.confirmed and not any(incident is self.confirmed[0] for incident, _ in self.open_episodes):
            yield self.confirmed.pop(0).to_incident()

    def pop_remaining(self) -> Iterator[Incident]:
        self._confirm_unresolved_failures()
        self._detect_search_result()
        self.open_episodes.clear()
        return self.pop_completed()

    def _process_prompt(self, event: Event) -> None:
        previous_event = self.recent_events[-2] if len(self.recent_events) > 1 else event
        is_answer = previous_event.kind == "agent" and previous_event.text.rstrip().endswith("?")
        self.was_corrected = self.has_acted and is_correction(
            event.text, after_stop=self.was_stopped, after_question=is_answer
        )
        if self.was_corrected:
            self._confirm_unresolved_failures()
            self._confirm_incident(self._start_incident("correction", event.text, event))
        self._detect_search_result()
        self.task, self.prompt, self.was_stopped = self.task or event, event, False
        self.prompt_count += 1
        self.recent_reads.clear()

    def _confirm_unresolved_failures(self) -> None:
        # A single failure followed by an edit was probably fixed, even if the check did not run again.
        for purpose, unresolved in list(self.failures_by_purpose.items()):
            if unresolved.repeated or not unresolved.edited:
                self._confirm_incident(self.failures_by_purpose.pop(purpose).incident)

    def _detect_search_result(self) -> None:
        """Report a discovery if the turn ended after at least three reads and no other action."""
        targets = sorted({read.target for read in self.recent_reads})
        if len(targets) >= 3 and not any(target in self._get_prompt_text() for target in targets):
            self._confirm_incident(
                self._start_incident(
                    "discovery", f"what it had found before in {', '.join(targets)}", self.recent_reads[-1]
                )
            )

    def _process_action(self, event: Event) -> None:
        if event.failed is False:
            self.was_stopped = False
        if event.kind in ("refusal", "interrupt"):
            self.was_stopped = not event.text
            if reason := extract_typed_text(event.text):
                self.was_corrected = True
                self._confirm_incident(self._start_incident("correction", reason, event))
        elif event.kind == "undo":
            self._confirm_incident(
                self._start_incident(
                    "revert", f"The user undid the agent's work on: {self._get_prompt_text()[:200]}", event
                )
            )
        elif event.kind == "edit" and not event.failed:
            self._record_edit()
        elif event.kind == "look" or (event.kind == "run" and is_read_only(event.target)):
            self.recent_reads.append(event)
        elif event.kind == "run":
            self._process_script(event)
        elif event.kind == "agent" and self.failures_by_purpose and _EXPLAINED_FAILURE.search(event.text):
            self.failures_by_purpose = {
                purpose: unresolved
                for purpose, unresolved in self.failures_by_purpose.items()
                if unresolved.failure.kind == "misuse" or purpose == "gate"
            }

    def _record_edit(self) -> None:
        self.has_edited = True
        self.recent_reads.clear()
        for unresolved in self.failures_by_purpose.values():
            unresolved.edited = True

    def _process_script(self, event: Event) -> None:
        commands = classify_script(event.target)
        if any(command.writes_files for command in commands):
            self._record_edit()
        failure = find_failure(commands, event.text, event.failed)
        for command in commands:
            if failure and command in failure.commands:
                # The later commands either did not run or have an unknown result.
                self._process_failure(event, failure)
                break
            if failure or not event.failed:
                self._process_success(event, command)

    def _process_failure(self, event: Event, failure: CommandFailure) -> None:
        purpose = failure.commands[0].purpose
        if purpose not in CHECK_PURPOSES:
            self._confirm_incident(self._start_incident("failed-check", failure.description, event))
        elif unresolved := self.failures_by_purpose.get(purpose):
            unresolved.edited, unresolved.repeated = False, True
        elif failure.kind == "misuse" or purpose != "test" or not _EXPECTED_FAILURE.search(self._get_prompt_text()):
            incident = self._start_incident("failed-check", failure.description, event)
            self.failures_by_purpose[purpose] = _UnresolvedFailure(failure, incident)

    def _process_success(self, event: Event, command: ClassifiedCommand) -> None:
        if command.purpose == "undo":
            # An undo that the user requested is part of their correction.
            if self.has_edited and not self.was_corrected:
                note = f"The agent undid its own work with `{command.text}`"
                self._confirm_incident(self._start_incident("revert", note, event))
        elif unresolved := self.failures_by_purpose.pop(command.purpose, None):
            workaround = unresolved.describe_workaround(command, event.target)
            # Editing code until its checks pass is ordinary work, so only these cases are reported.
            if workaround or unresolved.failure.kind == "misuse" or command.purpose == "gate":
                unresolved.incident.note += workaround
                self._confirm_incident(unresolved.incident)
        elif command.purpose in (*CHECK_PURPOSES, "other"):
            for unresolved in self.failures_by_purpose.values():
                unresolved.edited |= command.purpose == "format"
                if command.purpose == "other" and _ENVIRONMENT_SETUP.search(command.text):
                    unresolved.setup_command = command.text
            self._detect_command_discovery(event, command)

    def _detect_command_discovery(self, event: Event, command: ClassifiedCommand) -> None:
        """Report a discovery if the agent read the project's documentation to find `command`."""
        reads = self.recent_reads
        has_searched = len(reads) >= 2 and any(_PROJECT_DOCUMENTATION.search(read.target) for read in reads)
        if has_searched and command.program != "git" and command.text not in self._get_prompt_text():
            self._confirm_incident(self._start_incident("discovery", f"`{strip_file_arguments(command)}`", event))
        reads.clear()

    def _get_prompt_text(self) -> str:
        return self.prompt.text if self.prompt else ""

    def _start_incident(self, kind: str, note: str, event: Event) -> PendingIncident:
        context_events = (self.task, None if self.prompt is self.task else self.prompt, event)
        earlier = [
            context_event
            for context_event in context_events
            if context_event and context_event not in self.recent_events
        ]
        incident = PendingIncident(kind, note, event, [*earlier, *self.recent_events])
        self.open_episodes.append((incident, self.event_count + _EVENTS_AFTER))
        return incident

    def _confirm_incident(self, incident: PendingIncident) -> None:
        """Confirm `incident`, unless this session already has one with the same note."""
        if incident.note not in self.confirmed_notes:
            self.confirmed_notes.add(incident.note)
            self.confirmed.append(incident)
