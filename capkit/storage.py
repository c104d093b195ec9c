"""File primitives: content hashes, atomic writes, SQLite connections, and validation of stored records."""

import contextlib
import errno
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal
lazy import shutil
lazy import sqlite3

import msgspec

TEMPORARY_SUFFIX = ".capkit-partial"
DATABASE_TIMEOUT_SECONDS = 60
_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_json(value: object) -> str:
    return hash_bytes(_CANONICAL_ENCODER.encode(value).encode())


def write_atomically(
    path: Path | str,
    data: bytes,
    *,
    executable: bool = False,
    temporary_directory: Path | None = None,
    durable: bool = False,
) -> None:
    """Replace `path` atomically, through a temporary file in `temporary_directory` or beside `path`.

    With `durable`, the new content also survives a power failure.
    """
    # A build calls this thousands of times, and pathlib would take a quarter of its time.
    directory = temporary_directory or os.path.dirname(path) or "."
    opener = functools.partial(os.open, mode=0o777 if executable else 0o666)
    while True:
        os.makedirs(directory, exist_ok=True)
        temporary_path = f"{directory}/.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
        try:
            with open(temporary_path, "xb", opener=opener) as file:
                file.write(data)
            try:
                sync_paths([Path(temporary_path)] if durable else ())
                move_file(temporary_path, path)
                return sync_paths([Path(path).parent] if durable else ())
            except FileNotFoundError:
                # Retry only if another process took the temporary file for a leftover and deleted it.
                if os.path.lexists(temporary_path):
                    raise
        except BaseException:
            Path(temporary_path).unlink(missing_ok=True)
            raise


def sync_paths(paths: Iterable[Path]) -> None:
    """Flush each file and directory in `paths` to disk. A symlink is flushed with its directory."""
    is_posix = os.name == "posix"
    for path in paths:
        # Windows cannot open a directory, and flushes only a file that is open for writing.
        if path.is_file(follow_symlinks=False) or (is_posix and path.is_dir(follow_symlinks=False)):
            descriptor = os.open(path, os.O_RDONLY if is_posix else os.O_RDWR)
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network file systems do not support it.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
            finally:
                os.close(descriptor)


def move_file(source: Path | str, target: Path | str) -> None:
    """Replace `target` with `source` atomically, creating its parent directories."""
    directory, name = os.path.split(target)
    os.makedirs(directory or ".", exist_ok=True)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A linked worktree can be on another file system than its Git directory.
        temporary_path = os.path.join(directory, f".{name}{TEMPORARY_SUFFIX}")
        shutil.copy(source, temporary_path, follow_symlinks=False)
        os.replace(temporary_path, target)
        os.unlink(source)


def get_relative_path(path: Path, start: Path) -> Path:
    """Return `path` relative to `start`, or unchanged if the two are on different Windows drives."""
    return Path(os.path.relpath(path, start)) if path.drive.lower() == start.drive.lower() else path


def get_resource_directory(name: str) -> Path:
    """Return the bundled directory `name`. It is inside the package in a wheel, and beside it in a checkout."""
    package_directory = Path(__file__).parent
    return package_directory / name if (package_directory / name).is_dir() else package_directory.parent / name


@contextlib.contextmanager
def open_database(path: Path, *, autocommit: bool = False) -> Iterator[sqlite3.Connection]:
    """Connect to the SQLite database at `path`, creating it and its parent directories if needed.

    An open transaction is committed when the block ends, and rolled back if it raises. With `autocommit`, statements
    start no implicit transaction. The caller handles `sqlite3.Error`, because each store recovers differently.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    isolation_level: Literal["DEFERRED"] | None = None if autocommit else "DEFERRED"
    connection = sqlite3.connect(path, timeout=DATABASE_TIMEOUT_SECONDS, isolation_level=isolation_level)
    with contextlib.closing(connection), connection:
        yield connection


class CorruptRecordError(Exception):
    """A stored record is invalid. Each store catches this and reports its own path and recovery step."""


def decode_record[T](text: str | bytes, record_type: type[T]) -> T:
    """Parse the JSON `text` as a value of `record_type`, or raise `CorruptRecordError`."""
    try:
        # msgspec's own parser rejects lone surrogates, which a file name or an agent's answer can contain.
        value = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptRecordError("a record is not JSON") from error
    return convert_record(value, record_type)


def convert_record[T](value: Any, record_type: type[T]) -> T:
    """Validate `value` and convert it to `record_type`, or raise `CorruptRecordError`."""
    try:
        return msgspec.convert(value, record_type)
    except ValueError as error:
        raise CorruptRecordError(f"a record has the wrong shape: {error}") from error
