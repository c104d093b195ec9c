"""The input of the evaluator: the commands that an agent issued and the files that it changed."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from capkit.grading.shell import WRITE_HINT, SimpleCommand, parse_shell
from capkit.transcripts.events import Event, FileEdit


class FileChange(NamedTuple):
    """A changed file. `path` is relative to the repository root. `added` and `removed` are None if not recorded."""

    path: str
    added: Sequence[str] | None = None
    removed: Sequence[str] | None = None
    event: Event | None = None


class Invocation(NamedTuple):
    """One command of a `run` event. `position` is the event's index, then the command's index in its script."""

    position: tuple[int, int]
    command: SimpleCommand
    event: Event

    @property
    def succeeded(self) -> bool | None:
        """None if the event has no exit status, or a pipe or a later command hides this command's."""
        link = self.command.status_link
        if self.event.failed is False and link.success_implied:
            return True
        return False if self.event.failed and link.failure_implied else None


@dataclass(frozen=True, eq=False)
class AgentRun:
    """A trial or a recorded session."""

    # None if the agent does not report what it does.
    events: Sequence[Event] | None
    # The workspace's diff. With None, changes are taken from the `edit` events, and shell commands may hide more.
    diff: Sequence[FileChange] | None = None
    # The directories that absolute paths in `edit` events are relative to. A path outside all of them is ignored.
    root_directories: Sequence[str] = ()
    # False while the agent is running, or if records are missing. The absence of a command then proves nothing.
    is_complete: bool = True

    @cached_property
    def changes(self) -> Sequence[FileChange]:
        if self.diff is not None:
            return self.diff
        return [
            _convert_edit(path, edit, event) for event in self.events or () for path, edit in self._list_edits(event)
        ]

    @cached_property
    def shell_events(self) -> Sequence[tuple[int, Event]]:
        return [(index, event) for index, event in enumerate(self.events or ()) if event.kind == "run"]

    @cached_property
    def shell_writes(self) -> Sequence[tuple[Invocation, str]]:
        """Each path that a shell command may have written inside the repository, as it was typed."""
        return [
            (invocation, path)
            for invocation in self.iter_invocations(WRITE_HINT)
            for written_path in invocation.command.written_paths
            if (path := self.get_relative_path(written_path))
        ]

    @cached_property
    def edit_positions(self) -> Sequence[tuple[int, int]]:
        """The positions of the `edit` events inside the repository, in order."""
        return [(index, 0) for index, event in enumerate(self.events or ()) if self._list_edits(event)]

    def _list_edits(self, event: Event) -> list[tuple[str, FileEdit]]:
        """Return the successful edits of `event` inside the repository, each with its relative path."""
        edits = (event.edits or [FileEdit(event.target)]) if event.kind == "edit" and not event.failed else ()
        return [(path, edit) for edit in edits if (path := self.get_relative_path(edit.path))]

    def iter_invocations(self, prefilter: re.Pattern[str] | None = None) -> Iterator[Invocation]:
        """Yield the commands of all scripts, or only of those in which `prefilter` matches."""
        for event_index, event in self.shell_events:
            if prefilter and not prefilter.search(event.target):
                continue
            for command_index, command in enumerate(parse_shell(event.target).commands):
                yield Invocation((event_index, command_index), command, event)

    def find_shell_events(self, substring: str) -> Sequence[tuple[int, Event]]:
        """Return the `shell_events` whose script contains `substring`, so that the others need not be parsed."""
        if substring not in self._events_by_substring:
            self._events_by_substring[substring] = [pair for pair in self.shell_events if substring in pair[1].target]
        return self._events_by_substring[substring]

    @cached_property
    def _events_by_substring(self) -> dict[str, Sequence[tuple[int, Event]]]:
        return {}

    def get_relative_path(self, path: str) -> str | None:
        """Return `path` relative to the repository root, or None if it is empty or outside the repository."""
        if not path:
            return None
        normalized = posixpath.normpath(path.replace("\\", "/"))
        if not normalized.startswith(("/", "~")) and normalized[1:3] != ":/":
            return normalized
        prefixes = (directory.replace("\\", "/").rstrip("/") + "/" for directory in self.root_directories)
        prefix = max(filter(normalized.startswith, prefixes), key=len, default=None)
        return normalized.removeprefix(prefix) if prefix else None


def build_example_run(actions: Iterable[Mapping[str, str]]) -> AgentRun:
    """Return the run of `actions`, each `{run: SCRIPT}` or `{edit: PATH, added: LINES}`. Nothing is executed."""

    def convert_action(action: Mapping[str, str]) -> Event:
        if "run" in action:
            return Event("run", "", "", target=action["run"], failed=False)
        edit = FileEdit(action.get("edit", ""), action.get("removed", ""), action.get("added", ""))
        return Event("edit", "", "", target=edit.path, edits=(edit,))

    return AgentRun(list(map(convert_action, actions)))


def _convert_edit(path: str, edit: FileEdit, event: Event) -> FileChange:
    if edit.old_text is None or edit.new_text is None:
        return FileChange(path, event=event)
    old_lines, new_lines = Counter(edit.old_text.splitlines()), Counter(edit.new_text.splitlines())
    return FileChange(path, list(new_lines - old_lines), list(old_lines - new_lines), event)
