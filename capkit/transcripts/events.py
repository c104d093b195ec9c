"""The event model that every transcript format is converted to, and the helpers that the readers share."""

import contextlib
import json
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, ClassVar, Literal

import msgspec


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `input` excludes tokens read from or written to a cache."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0

    @property
    def total(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.output

    def __add__(self, other: Usage) -> Usage:
        return Usage(*(first + second for first, second in self._pair_counts(other)))

    def subtract_earlier(self, earlier: Usage) -> Usage | None:
        """Return the increase since the running total `earlier`, or None if the total was reset."""
        differences = [first - second for first, second in self._pair_counts(earlier)]
        return Usage(*differences) if min(differences) >= 0 else None

    def max_per_field(self, other: Usage) -> Usage:
        return Usage(*map(max, self._pair_counts(other)))

    def _pair_counts(self, other: Usage) -> tuple[tuple[int, int], ...]:
        return (
            (self.input, other.input),
            (self.cache_read, other.cache_read),
            (self.cache_write, other.cache_write),
            (self.output, other.output),
        )


# "refusal" is a tool call that the user rejected; its text is the user's reason. "undo" is the client's undo command.
# "look" is a read or a search, and "tool" is any other tool call.
type EventKind = Literal["user", "agent", "run", "edit", "look", "tool", "refusal", "interrupt", "undo"]


class FileEdit(msgspec.Struct, frozen=True):
    """The text that one tool call replaced in the file `path`. None means that the transcript does not record it."""

    path: str
    old_text: str | None = None
    new_text: str | None = None


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """One message, tool call or user action. Inbox episodes store this struct, so its encoded keys are fixed."""

    kind: EventKind
    # The same in every file that repeats this event, and different for every other event.
    id: str
    # `:12` for a line, `#3` for a position in a document.
    location: str = msgspec.field(name="place")
    # The message text, or the tool output.
    text: str = ""
    # A tool call's command, file or query.
    target: str = ""
    # None if the format does not record the status.
    failed: bool | None = None
    # ISO 8601 or Unix seconds. Few timestamps are used, so callers parse them with `parse_timestamp`.
    time: str | float | None = None
    # The location of a tool call, if `location` is that of its result.
    call_location: str = ""
    # For an `edit` event. Not redacted. An episode stores only the changed lines, redacted.
    edits: tuple[FileEdit, ...] = ()


class ResponseUsage(msgspec.Struct, frozen=True):
    """The token usage and cost of one model response. Responses with the same `id` are counted once."""

    id: str
    usage: Usage
    model: str = ""
    cost: Decimal | None = None
    # For a subagent, which replays its ancestors' history: what identifies the response in any of their sessions. Its
    # id there is `SESSION/POSITION`.
    position: str = ""
    # True if another item already counts this response. The id is still recorded, to deduplicate later copies.
    is_duplicate: bool = False


class SessionTotal(msgspec.Struct, frozen=True):
    """The session total that the client reports. It overlaps `ResponseUsage` items and is never added to them."""

    usage: Usage
    cost: Decimal | None = None


class SessionStart(msgspec.Struct, frozen=True):
    """Marks that the following items belong to `session`."""

    session: str
    # For a subagent that has a session of its own: the sessions above it that its file names, nearest first.
    ancestors: tuple[str, ...] = ()


def resolve_ancestors(session: str, known_ancestors: Mapping[str, Sequence[str]]) -> list[str]:
    """Return all sessions above `session`, given those that each file names. The last is the topmost."""
    lineage = [session]
    for member in lineage:
        lineage += [ancestor for ancestor in known_ancestors.get(member, ()) if ancestor not in lineage]
    return sorted(lineage[1:], key=lambda ancestor: not known_ancestors.get(ancestor))


class Incident(msgspec.Struct, frozen=True):
    """A correction, failure or revert that may justify a capability. Its text is not redacted."""

    kind: str
    note: str
    event: Event
    # A URL or commit id. Empty if the source is the transcript file itself.
    source: str = ""
    episode: tuple[Event, ...] = ()


type TranscriptItem = Event | ResponseUsage | SessionTotal | SessionStart | Incident


def parse_timestamp(time: str | float | None) -> datetime | None:
    """Return `time` (ISO 8601 or Unix seconds) in UTC, or None if it is missing or invalid."""
    if time is None:
        return None
    try:
        parsed = datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time, UTC)
        return parsed.astimezone(UTC)
    except ValueError, TypeError, OverflowError, OSError:
        return None


type JsonRecord = Mapping[str, Any]

_TOOL_NAMES_BY_KIND: Mapping[EventKind, str] = {
    "run": "bash shell shell_command exec_command run_shell_command local_shell execute_bash bash_command terminal "
    "run_terminal_cmd run_command powershell",
    "edit": "edit multiedit write notebookedit replace write_file edit_file create_file apply_patch patch create "
    "insert str_replace_editor str_replace_based_edit_tool",
    "look": "read grep glob ls list read_file read_many_files list_directory search_file_content grep_search open "
    "find_file search_dir search_file view",
}
_KIND_BY_TOOL_NAME = {name: kind for kind, names in _TOOL_NAMES_BY_KIND.items() for name in names.split()}
_TARGET_KEYS = ("file_path", "filePath", "absolute_path", "notebook_path", "pattern", "query", "path", "filename")
_EXIT_CODE = re.compile(
    r"(?:^Exit code:? |^Process exited with code |<returncode>|\"(?:exit_code|returncode)\": ?)(-?\d+)",
    re.MULTILINE | re.IGNORECASE,
)


class FormatReader(ABC):
    """Converts the records of one file, in order. A malformed record may raise; the caller counts it as damaged."""

    name: ClassVar[str]

    def __init__(self, session: str) -> None:
        # A hash of the first records, until a record supplies the session id.
        self.session = session
        # The directory that the session started in. Empty until a record supplies it.
        self.directory = ""
        # The tool calls that have no result yet, by id, oldest first.
        self.pending_calls: dict[str, PendingToolCall] = {}
        # The commit that the session started from. Few formats record it.
        self.commit = ""

    @staticmethod
    @abstractmethod
    def matches_format(record: JsonRecord) -> bool: ...

    @abstractmethod
    def read_record(self, record: JsonRecord, location: str) -> Iterable[TranscriptItem]: ...

    def qualify_id(self, raw_id: object) -> str:
        """Return `raw_id`, prefixed with the session id unless it is long enough to be globally unique.

        A long id stays the same in a resumed session. A short one, such as `call_0`, is unique only in its
        session.
        """
        return raw_id if isinstance(raw_id, str) and len(raw_id) >= 20 else f"{self.session}/{raw_id}"


@dataclass(slots=True)
class PendingToolCall:
    """A tool call whose result has not been read yet."""

    kind: EventKind = "tool"
    target: str = ""
    edits: tuple[FileEdit, ...] = ()
    location: str = ""

    @classmethod
    def from_arguments(cls, tool: object, arguments: object) -> PendingToolCall:
        kind = _KIND_BY_TOOL_NAME.get(str(tool).lower(), "tool")
        decoded = decode_embedded_json(arguments)
        if not isinstance(decoded, dict):
            return cls(kind, extract_text(decoded))
        if kind == "run":
            return cls(
                kind, format_command_line(decoded.get("command") or decoded.get("cmd") or decoded.get("keystrokes"))
            )
        target = next((str(decoded[key]) for key in _TARGET_KEYS if key in decoded), str(tool))
        if kind == "edit" and decoded.get("command") != "view":
            return cls(kind, target, _parse_edit_arguments(target, decoded))
        return cls("look" if decoded.get("command") == "view" else kind, target)

    def to_event(
        self, event_id: str, location: str, output: str, failed: bool | None = None, time: Any = None
    ) -> Event:
        """Return the event for this call. If `failed` is None, look for an exit code in `output`."""
        if failed is None and self.kind == "run":
            match = _EXIT_CODE.search(output[:300]) or _EXIT_CODE.search(output[-300:])
            failed = match[1] != "0" if match else None
        return Event(self.kind, event_id, location, output, self.target, failed, time, self.location, self.edits)


def _parse_edit_arguments(path: str, arguments: JsonRecord) -> tuple[FileEdit, ...]:
    def get_text(replacement: JsonRecord, *keys: str) -> str | None:
        return next((replacement[key] for key in keys if isinstance(replacement.get(key), str)), None)

    replacements = arguments["edits"] if isinstance(arguments.get("edits"), list) else [arguments]
    return tuple(
        FileEdit(
            path,
            get_text(replacement, "old_string", "oldString", "old_str"),
            get_text(replacement, "new_string", "newString", "new_str", "content", "file_text"),
        )
        for replacement in replacements
        if isinstance(replacement, dict)
    )


def decode_embedded_json(value: object) -> Any:
    """Decode `value` if it is a string that contains a JSON object or array. Otherwise return it unchanged."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return json.loads(value)
        except ValueError:
            return value
    return value


def extract_text(content: object) -> str:
    """Return the text of `content`: a string, a content part, or a list of parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(filter(None, map(extract_text, content)))
    if isinstance(content, dict) and content.get("type") not in ("reasoning", "thinking", "tool_result"):
        return extract_text(content.get("text") or content.get("content"))
    return ""


def parse_tool_output(result: object) -> tuple[str, bool | None]:
    """Return the output text of `result` and its failure flag, which is None without an exit code."""
    decoded = decode_embedded_json(result)
    if not isinstance(decoded, dict) or not decoded.keys() & {"output", "stdout", "stderr", "exit_code"}:
        return extract_text(result), None
    code = decoded.get("exit_code", (decoded.get("metadata") or {}).get("exit_code"))
    return extract_text([decoded.get(key) for key in ("output", "stdout", "stderr")]), is_failure_code(code)


def is_failure_code(code: object) -> bool | None:
    return None if code is None else code != 0


def format_command_line(command: object) -> str:
    """Return `command` as shell text, without the `sh -c` wrapper that a client adds."""
    if isinstance(command, list):
        is_wrapped = len(command) == 3 and command[1] in ("-c", "-lc")
        return str(command[2]) if is_wrapped else shlex.join(map(str, command))
    line = extract_text(command).strip()
    if re.match(r"\S*sh -l?c ", line):
        with contextlib.suppress(ValueError):
            if len(words := shlex.split(line)) == 3:
                return words[2]
    return line


def get_token_count(counts: JsonRecord, *keys: str) -> int:
    """Return the first non-zero value of `keys` in `counts`, or 0."""
    for key in keys:
        if counts.get(key):
            return max(int(counts[key]), 0)
    return 0


def split_cached_usage(prompt: int, cache_read: int, cache_write: int, output: int) -> Usage:
    """Return usage with cached tokens subtracted from `prompt`, unless `prompt` is too small to include them."""
    cached_tokens = cache_read + cache_write
    return Usage(prompt - cached_tokens if prompt >= cached_tokens else prompt, cache_read, cache_write, output)


def parse_dollars(amount: object) -> Decimal | None:
    return Decimal(str(amount)) if isinstance(amount, int | float) and 0 <= amount < 1e9 else None
