"""Find transcript files, detect their format, and read them into events."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from capkit.errors import InputError
from capkit.git.repository import Repository, list_worktrees
from capkit.storage import hash_bytes, hash_json
from capkit.transcripts.claude import ClaudeCodeReader
from capkit.transcripts.codex import CodexReader
from capkit.transcripts.events import FormatReader, PendingToolCall, SessionStart, TranscriptItem
from capkit.transcripts.gemini import GeminiReader
from capkit.transcripts.otel import OpenTelemetryReader
from capkit.transcripts.other_agents import AtifReader, ChatReader, ExoReader, OpencodeReader, SweAgentReader
from capkit.transcripts.project_history import ReviewsReader, find_reverts, read_failed_tests

MAX_RECORD_BYTES = 128 * 2**20

# Replaces a line longer than MAX_RECORD_BYTES. It is invalid JSON, so it is counted as a damaged record.
_OVERSIZED_LINE = b"too long"
_decode_json = msgspec.json.Decoder().decode


def iter_json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each record in `path`. An invalid line yields None; a list yields its items."""
    with path.open("rb", buffering=2**20) as file:
        prefix = file.read(3)
        if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError("not-utf-8", "the file is UTF-16", "save it as UTF-8", path=str(path))
        start = 3 if prefix == codecs.BOM_UTF8 else 0
        file.seek(start)
        is_json_lines = _is_json_lines(file)
        file.seek(start)
        if is_json_lines:
            for number, line in enumerate(_iter_lines(file), 1):
                if not line.isspace():
                    yield f":{number}", _parse_line(line)
        else:
            yield from _iter_document_records(file, path)


def _is_json_lines(file: BinaryIO) -> bool:
    """Return True if `file` is JSON Lines. The first lines may be damaged, so any unindented object counts."""
    lines = (line for line in islice(_iter_lines(file), 50) if not line.isspace())
    first = next(lines, b"")
    if first is _OVERSIZED_LINE or (first.rstrip().endswith((b"{", b"[")) and len(first) < 80):
        return False
    return isinstance(_parse_line(first), dict) or any(line.startswith(b"{") and _parse_line(line) for line in lines)


def _iter_lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(MAX_RECORD_BYTES):
        is_too_long = len(line) == MAX_RECORD_BYTES
        yield _OVERSIZED_LINE if is_too_long else line
        while is_too_long and line and not line.endswith(b"\n"):
            line = file.readline(2**20)


def _parse_line(line: bytes) -> Any:
    try:
        return _decode_json(line)
    except ValueError, msgspec.DecodeError, RecursionError:
        pass
    # Clients truncate text inside a surrogate pair, which only the slower standard parser accepts.
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return None


def _iter_document_records(file: BinaryIO, path: Path) -> Iterator[tuple[str, Any]]:
    if path.stat().st_size > MAX_RECORD_BYTES:
        problem = (
            f"the file is not JSON Lines, and the limit for a single JSON document is {MAX_RECORD_BYTES >> 20} MiB"
        )
        raise InputError("too-large", problem, "split it, or export it as JSON Lines", path=str(path))
    try:
        values = list(_iter_concatenated_values(file.read().decode().rstrip()))
    except (ValueError, RecursionError) as error:
        line = error.lineno if isinstance(error, json.JSONDecodeError) else 1
        fix = "pass a transcript or a report; docs/mining.md lists the formats"
        raise InputError("not-json", f"the file is not JSON: {error}", fix, path=str(path), line=line) from error
    # `gh api --paginate --slurp` writes a list of pages, each of which is a list.
    records = _flatten_lists(_flatten_lists(values))
    for number, record in enumerate(records, 1):
        yield f"#{number}" if len(records) > 1 else "", record


def _flatten_lists(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _iter_concatenated_values(text: str) -> Iterator[Any]:
    """Yield each JSON value in `text`. `gh api --paginate` concatenates one document per page."""
    position = 0
    while position < len(text):
        while text[position].isspace():
            position += 1
        value, position = json.JSONDecoder().raw_decode(text, position)
        yield value


_TRANSCRIPT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".xml", ".jsonl.zst", ".jsonl.gz")
_SKIPPED_DIRECTORIES = frozenset((".git", ".venv", "venv", "node_modules", "tool-results"))


def is_exo_log(directory: Path) -> bool:
    return directory.name == "events" and directory.absolute().parent.parent.name in ("conversations", "threads")


def find_transcript_files(directory: Path) -> Iterator[Path]:
    """Yield the possible transcripts under `directory`. A repository or an Exo log is yielded as a directory."""
    if (directory / ".git").exists():
        yield directory
    for parent, subdirectories, files in os.walk(directory):
        subdirectories[:] = sorted(set(subdirectories) - _SKIPPED_DIRECTORIES)
        if is_exo_log(Path(parent)):
            yield Path(parent)
        else:
            paths = (Path(parent, name) for name in sorted(files) if name.endswith(_TRANSCRIPT_SUFFIXES))
            yield from (path for path in paths if path.is_file() and not path.name.endswith(".meta.json"))


def list_worktree_roots(repo: Repository) -> list[Path]:
    return list(dict.fromkeys([*list_worktrees(repo), repo.root]))


def list_root_directories(roots: Sequence[str], session_directories: Iterable[str]) -> list[str]:
    """Return the worktree `roots`, and each of `session_directories` that is the root of another checkout."""
    return [*roots, *(item for item in session_directories if item and _is_other_checkout(item, roots))]


def _is_other_checkout(directory: str, roots: Sequence[str]) -> bool:
    """Return True unless `directory` is inside one of `roots`. Claude Code keeps temporary worktrees in a checkout."""
    path = Path(directory)
    return path.parent.match(".claude/worktrees") or not any(map(path.is_relative_to, roots))


def find_repository_transcripts(repo: Repository) -> Iterator[Path]:
    """Yield the root of `repo`, for its history, and the sessions started in any of its working trees."""
    roots = list_worktree_roots(repo)
    yield repo.root
    yield from _find_claude_code_transcripts(roots)
    for directory in ("sessions", "archived_sessions"):
        rollouts = find_transcript_files(_get_agent_home("CODEX_HOME", ".codex") / directory)
        yield from (path for path in rollouts if _was_started_in(path, roots))
    yield from _find_gemini_transcripts(roots)
    yield from (path for root in roots for path in find_transcript_files(root / ".exo") if path.is_dir())


def _find_claude_code_transcripts(roots: list[Path]) -> Iterator[Path]:
    # The directory name is the path with dashes, so `app-old` and `app/old` collide. The recorded `cwd` decides.
    names = tuple(re.sub("[^A-Za-z0-9]", "-", str(root))[:200] for root in roots)
    for home in (_get_agent_home("CLAUDE_CONFIG_DIR", ".claude"), Path.home() / ".config" / "claude"):
        for project in sorted(home.glob("projects/*")):
            if project.name.startswith(names):
                yield from (
                    path
                    for path in find_transcript_files(project)
                    if _was_started_in(path, roots, default=project.name in names)
                )


def _find_gemini_transcripts(roots: list[Path]) -> Iterator[Path]:
    hashes = {hash_bytes(os.fsencode(root)) for root in roots}
    for project in sorted(_get_agent_home("GEMINI_CLI_HOME", "").glob(".gemini/tmp/*")):
        marker = project / ".project_root"
        if project.name in hashes or (
            marker.is_file() and _is_inside_any(os.fsdecode(marker.read_bytes()).strip(), roots)
        ):
            yield from find_transcript_files(project / "chats")


def _get_agent_home(variable: str, default_name: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default_name)


def _was_started_in(path: Path, roots: list[Path], *, default: bool = False) -> bool:
    """Return True if the session at `path` started inside one of `roots`, or `default` if it records no `cwd`."""
    try:
        for _, record in islice(iter_json_records(path), 50):
            body = record.get("payload", record) if isinstance(record, dict) else None
            if isinstance(body, dict) and isinstance(body.get("cwd"), str):
                return _is_inside_any(body["cwd"], roots)
    except InputError, OSError:
        return default
    return default


def _is_inside_any(directory: str, roots: list[Path]) -> bool:
    return Path(directory).is_absolute() and any(Path(directory).resolve().is_relative_to(root) for root in roots)


# Detection tries these in order, so the least specific formats are last.
READERS: tuple[type[FormatReader], ...] = (
    ClaudeCodeReader,
    CodexReader,
    GeminiReader,
    OpencodeReader,
    AtifReader,
    ExoReader,
    OpenTelemetryReader,
    SweAgentReader,
    ChatReader,
    ReviewsReader,
)
_MAX_DETECTION_RECORDS = 200
_MALFORMED_RECORD_ERRORS = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError)


@dataclass(slots=True)
class TranscriptFile:
    """A file, Exo log or repository to read. `iter_items` sets the fields other than `path`."""

    path: Path
    format: str = ""
    # The directory that the session started in, if the records so far name it.
    directory: str = ""
    # The commit that the session started from, if the format records it.
    commit: str = ""
    damaged: int = 0
    first_damaged_location: str = ""
    # The oldest tool call that has no result at the end of the file.
    pending_call: PendingToolCall | None = None

    def iter_items(self) -> Iterator[TranscriptItem]:
        """Detect the format and yield the items in order. Raise `InputError` if the input cannot be read."""
        try:
            yield from self._dispatch_by_file_type()
        except OSError as error:
            problem = f"the file cannot be read: {error.strerror or error}"
            raise InputError(
                "unreadable", problem, "check the path and its permissions", path=str(self.path)
            ) from error

    def _dispatch_by_file_type(self) -> Iterator[TranscriptItem]:
        if self.path.is_dir() and not is_exo_log(self.path):
            self.format = "git-history"
            return find_reverts(Repository.discover(self.path))
        if self.path.is_file() and self._read_prefix().startswith(b"<"):
            self.format = "junit"
            return read_failed_tests(self.path)
        return self._iter_json_items()

    def _read_prefix(self) -> bytes:
        with self.path.open("rb") as file:
            prefix = file.read(200)
        if prefix.startswith((b"\x28\xb5\x2f\xfd", b"\x1f\x8b", b"PK\x03\x04")):
            raise InputError("compressed", "the file is compressed", "decompress it first", path=str(self.path))
        return prefix.lstrip(b"\xef\xbb\xbf \t\r\n")

    def _iter_json_items(self) -> Iterator[TranscriptItem]:
        records = self._iter_exo_records() if self.path.is_dir() else iter_json_records(self.path)
        first_records: list[tuple[str, Any]] = []
        reader_class = self._detect_reader(records, first_records)
        reader = reader_class(hash_json([record for _, record in first_records])[:16])
        self.format = reader_class.name
        yield SessionStart(reader.session)
        for location, record in chain(first_records, records):
            try:
                yield from reader.read_record(record, location)
                self.directory, self.commit = reader.directory, reader.commit
            except _MALFORMED_RECORD_ERRORS:
                self.damaged += 1
                self.first_damaged_location = self.first_damaged_location or location
        self.pending_call = next(iter(reader.pending_calls.values()), None)

    def _detect_reader(
        self, records: Iterator[tuple[str, Any]], first_records: list[tuple[str, Any]]
    ) -> type[FormatReader]:
        """Return the reader class for `records`, and append each consumed record to `first_records`."""
        reader_class = None
        for location, record in records:
            first_records.append((location, record))
            if not reader_class and isinstance(record, dict):
                reader_class = next((candidate for candidate in READERS if candidate.matches_format(record)), None)
            # A bare chat log has no session id, and many begin with the same system message.
            needs_more_records = (
                reader_class is ChatReader and isinstance(record, dict) and record.get("role") in ("system", "user")
            )
            if (reader_class and not needs_more_records) or len(first_records) == _MAX_DETECTION_RECORDS:
                break
        if reader_class:
            return reader_class
        # The export of a pull request that has no reviews is an empty list.
        if not first_records and self.path.is_file() and self._read_prefix().startswith(b"["):
            return ReviewsReader
        problem = "the JSON matches no supported transcript format" if first_records else "the file contains no records"
        fix = "pass a transcript or a report; docs/mining.md lists the formats"
        raise InputError("unknown-format" if first_records else "empty-file", problem, fix, path=str(self.path))

    def _iter_exo_records(self) -> Iterator[tuple[str, Any]]:
        for file in sorted(self.path.glob("*.json")):
            try:
                yield from ((f"/{file.name}", record) for _, record in iter_json_records(file))
            except InputError:
                yield f"/{file.name}", None
