"""The `Occurrence` record, which is one execution of a task, and its uncommitted SQLite store in `.git/capkit/`."""

import contextlib
import functools
import hashlib
import json
import marshal
import secrets
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from copy import replace
from datetime import UTC, datetime
from decimal import Decimal
from itertools import batched
from operator import attrgetter
from pathlib import Path
from typing import Any
lazy import sqlite3
lazy import tempfile

from msgspec import Struct

from capkit.agents.protocol import compute_cost
from capkit.errors import InputError
from capkit.git.repository import Repository
from capkit.mining.miner import TranscriptSession
from capkit.storage import CorruptRecordError, convert_record, decode_record, hash_bytes, hash_json, open_database

COST_FIELDS = ("baseline", "direct", "labour", "maintenance", "recovery")
MEASURE_FIELDS = ("interventions", "error", "seconds", "ambiguity")
NUMERIC_FIELDS = (*COST_FIELDS, *MEASURE_FIELDS, "dollars", "tokens", "labour_minutes")
_get_numbers = attrgetter(*NUMERIC_FIELDS)


class Occurrence(Struct, frozen=True):
    """The costs and measures of one execution of a task. None means unknown, which differs from zero."""

    family: str
    # The command that logged it: record, mine, run or mcp.
    source: str = "record"
    # Logging the same source and id again replaces the earlier record.
    id: str | None = None
    time: datetime | None = None
    capabilities: tuple[str, ...] = ()

    # In the team's cost unit, and used as given.
    baseline: Decimal | None = None
    direct: Decimal | None = None
    labour: Decimal | None = None
    maintenance: Decimal | None = None
    recovery: Decimal | None = None

    # In other units. Policy rates convert these where a cost above is unknown.
    dollars: Decimal | None = None
    tokens: Decimal | int | None = None
    labour_minutes: Decimal | None = None

    interventions: Decimal | int | None = None
    # 1 for an error or a rollback, 0 for none.
    error: Decimal | int | None = None
    seconds: Decimal | float | None = None
    # The number of unresolved choices, such as the capabilities that the router could not decide between.
    ambiguity: Decimal | int | None = None


@functools.lru_cache(maxsize=4096)
def normalize_family_name(name: str) -> str:
    """Return `name` without differences of case, Unicode form and trailing periods."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def group_by_family(occurrences: Iterable[Occurrence]) -> dict[str, list[Occurrence]]:
    """Group `occurrences` by family, in time order, under each family's most frequent spelling."""
    families: dict[str, list[Occurrence]] = {}
    for occurrence in occurrences:
        families.setdefault(normalize_family_name(occurrence.family), []).append(occurrence)
    return {
        Counter(occurrence.family for occurrence in series).most_common(1)[0][0]: _sort_by_time(series)
        for _, series in sorted(families.items())
    }


def _sort_by_time(series: list[Occurrence]) -> list[Occurrence]:
    """Sort `series` by time. An occurrence without a time stays after its predecessor."""
    timestamp, timestamped = float("-inf"), []
    for occurrence in series:
        timestamp = occurrence.time.timestamp() if occurrence.time else timestamp
        timestamped.append((timestamp, occurrence))
    return [occurrence for _, occurrence in sorted(timestamped, key=lambda pair: pair[0])]


def format_amount(value: Decimal | float | None) -> str:
    if value is None:
        return "unknown"
    if abs(float(value)) >= 100:
        return f"{value:,.0f}"
    return f"{Decimal(f'{value:.3g}').normalize():f}"


def format_percent(share: Decimal | float | None) -> str:
    return "unknown" if share is None else f"{round(share * 100):,}%"


TELEMETRY_FORMAT = 1
_SPOOL_BATCH_ROWS = 500

# `key` is null for an occurrence with neither an id nor a time. `batch` identifies the import of such a row.
_CREATE_TABLE = """CREATE TABLE IF NOT EXISTS occurrences (
    position INTEGER PRIMARY KEY, key TEXT UNIQUE, batch TEXT, family TEXT NOT NULL, record TEXT NOT NULL)"""
_UPSERT_OCCURRENCE = """INSERT INTO occurrences (key, batch, family, record) VALUES (?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET family = excluded.family, record = excluded.record"""


# The key, batch, family and record.
type _Row = tuple[str | None, str | None, str, str]


def log_occurrences(repo: Repository, occurrences: Iterable[Occurrence], *, keep_family: bool = False) -> None:
    """Store `occurrences`. One with an id replaces its earlier record, but keeps its family if `keep_family`."""
    with _open_transaction(repo) as connection:
        for occurrence in occurrences:
            key = _get_id_key(occurrence)
            earlier = connection.execute("SELECT record FROM occurrences WHERE key = ?", (key,)).fetchone()
            family = _decode_occurrence(earlier[0]).family if earlier and keep_family else occurrence.family
            connection.execute(
                _UPSERT_OCCURRENCE,
                (key, None, normalize_family_name(family), _encode_occurrence(replace(occurrence, family=family))),
            )


def import_occurrences(repo: Repository, occurrences: Iterable[Occurrence]) -> int:
    """Store the `occurrences` of one file atomically, except those imported before. Return the number added."""
    batch = secrets.token_hex(8)
    unkeyed_counts: Counter[bytes] = Counter()
    # The rows are spooled to disk, and the store is locked only after the last one has been validated.
    with tempfile.TemporaryFile() as spool:
        chunk_sizes = [
            spool.write(marshal.dumps(rows))
            for rows in batched(_encode_rows(occurrences, batch, unkeyed_counts), _SPOOL_BATCH_ROWS, strict=False)
        ]
        spool.seek(0)
        with _open_transaction(repo) as connection:
            initial_count = _count_rows(connection)
            # Keys are hashes, so inserts touch their index at random. The default cache is 2 MiB.
            connection.execute("PRAGMA cache_size = -131072")
            imported_counts = _count_previously_imported(connection, unkeyed_counts)
            rows = (row for size in chunk_sizes for row in marshal.loads(spool.read(size)))
            connection.executemany(_UPSERT_OCCURRENCE, _skip_imported(rows, imported_counts))
            return _count_rows(connection) - initial_count


def _encode_rows(occurrences: Iterable[Occurrence], batch: str, unkeyed_counts: Counter[bytes]) -> Iterator[_Row]:
    """Yield the row of each of `occurrences`, and count those without a key in `unkeyed_counts`."""
    duplicate_counts: Counter[bytes] = Counter()
    for occurrence in occurrences:
        record, key = _encode_occurrence(occurrence), _get_id_key(occurrence)
        if occurrence.time or key is None:
            counts, record_hash = duplicate_counts if occurrence.time else unkeyed_counts, _hash_record(record)
            counts[record_hash] = count = counts.get(record_hash, 0) + 1
            key = key or (hash_bytes(f"{count} {record}".encode()) if occurrence.time else None)
        yield key, None if key else batch, normalize_family_name(occurrence.family), record


def _skip_imported(rows: Iterable[_Row], imported_counts: Counter[bytes]) -> Iterator[_Row]:
    for row in rows:
        if imported_counts and imported_counts[record_hash := _hash_record(row[-1])]:
            imported_counts[record_hash] -= 1
        else:
            yield row


def read_occurrences(repo: Repository) -> list[Occurrence]:
    """Return all stored occurrences in insertion order."""
    if not _get_store_path(repo).exists():
        return []
    with _open_transaction(repo) as connection:
        return [
            _decode_occurrence(record)
            for (record,) in connection.execute("SELECT record FROM occurrences ORDER BY position")
        ]


def delete_family(repo: Repository, family: str) -> int:
    with _open_transaction(repo) as connection:
        return connection.execute("DELETE FROM occurrences WHERE family = ?", (normalize_family_name(family),)).rowcount


def _count_previously_imported(connection: sqlite3.Connection, record_counts: Counter[bytes]) -> Counter[bytes]:
    """Count the rows of earlier imports that overlap `record_counts` by more than half.

    A smaller overlap is ignored, because unrelated files can share a few rows.
    """
    batch_sizes: Counter[str] = Counter()
    shared_counts: dict[str, Counter[bytes]] = defaultdict(Counter)
    for batch, record in connection.execute("SELECT batch, record FROM occurrences WHERE batch IS NOT NULL"):
        batch_sizes[batch] += 1
        if (record_hash := _hash_record(record)) in record_counts:
            shared_counts[batch][record_hash] += 1
    imported_counts: Counter[bytes] = Counter()
    size = record_counts.total()
    for batch, shared in shared_counts.items():
        overlap = sum(min(count, record_counts[record_hash]) for record_hash, count in shared.items())
        if 2 * overlap > min(batch_sizes[batch], size):
            imported_counts.update(shared)
    return imported_counts


def _hash_record(record: str) -> bytes:
    return hashlib.blake2b(record.encode(), digest_size=15).digest()


def _get_id_key(occurrence: Occurrence) -> str | None:
    if occurrence.id is None:
        return None
    # Imported ids are unique only within a family, while a session id is unique across families.
    return hash_json([occurrence.source, occurrence.family if occurrence.source == "record" else "", occurrence.id])


def _encode_occurrence(occurrence: Occurrence) -> str:
    """Return canonical JSON for `occurrence`, independent of how its numbers and times were written."""
    members = [
        f'"{name}": "{(value if isinstance(value, Decimal) else Decimal(str(value))).normalize():f}"'
        for name, value in zip(NUMERIC_FIELDS, _get_numbers(occurrence), strict=True)
        if value is not None
    ]
    members += _encode_labels(occurrence.family, occurrence.source, occurrence.capabilities)
    if occurrence.time:
        members.append(f'"time": "{occurrence.time.astimezone(UTC).isoformat()}"')
    # The same text as `json.dumps` with sorted keys, which stored keys are hashes of.
    members.sort()
    return f"{{{', '.join(members)}}}"


@functools.lru_cache(maxsize=4096)
def _encode_labels(family: str, source: str, capabilities: tuple[str, ...]) -> tuple[str, ...]:
    labels = {"family": family, "source": source, "capabilities": capabilities}
    return tuple(f'"{name}": {json.dumps(value)}' for name, value in labels.items())


def _decode_occurrence(text: str) -> Occurrence:
    record = decode_record(text, dict[str, Any])
    if mismatched_keys := (record.keys() - {"time", *NUMERIC_FIELDS}) ^ {"family", "source", "capabilities"}:
        raise CorruptRecordError(f"a record has the wrong keys: {', '.join(sorted(mismatched_keys))}")
    return convert_record(record, Occurrence)


def _count_rows(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT count(*) FROM occurrences").fetchone()[0])


def _get_store_path(repo: Repository) -> Path:
    return repo.state_directory / "telemetry.sqlite"


@contextlib.contextmanager
def _open_transaction(repo: Repository) -> Iterator[sqlite3.Connection]:
    """Open the store in an immediate transaction, which blocks other writers."""
    path = _get_store_path(repo)
    try:
        with open_database(path) as connection:
            connection.execute("BEGIN IMMEDIATE")
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > TELEMETRY_FORMAT:
                raise InputError("newer-format", "a newer capkit wrote this store", "upgrade capkit", path=str(path))
            if not version:
                connection.execute(_CREATE_TABLE)
                connection.execute(f"PRAGMA user_version = {TELEMETRY_FORMAT}")
            yield connection
    except (sqlite3.Error, CorruptRecordError) as error:
        fix = "check the free disk space; if the file is damaged, move it away and record again"
        raise InputError("telemetry-store", f"cannot use the telemetry store: {error}", fix, path=str(path)) from error


def log_sessions(repo: Repository, sessions: Iterable[TranscriptSession], family: str | None) -> None:
    """Store `sessions` as occurrences. A session mined before is replaced, and keeps its family if `family` is None."""
    if occurrences := [_convert_session(session, family or "sessions") for session in sessions]:
        log_occurrences(repo, occurrences, keep_family=not family)


def _convert_session(session: TranscriptSession, family: str) -> Occurrence:
    usage = session.usage
    return Occurrence(
        family,
        "mine",
        f"{session.format} {session.id}",
        session.started,
        dollars=compute_cost(usage, session.model) if session.cost is None else session.cost,
        tokens=usage.total or None,
        # The cost of recovering from a failed tool call is already in the session's tokens and interventions.
        recovery=Decimal(0),
        interventions=session.interventions,
        error=min(session.errors, 1),
        seconds=session.seconds,
    )
