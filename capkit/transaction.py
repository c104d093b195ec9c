"""The repository lock, and multi-file writes that survive a crash.

A write stores the new contents in the Git directory, then a journal that lists them, and then renames them into
place. Each step is flushed to disk before the next. The next process that acquires the lock replays a journal that it
finds.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypedDict

from filelock import FileLock, Timeout

from capkit.errors import InputError, UndecidedError
from capkit.git.objects import BlobChanges, export_blobs, reject_symlink_parents
from capkit.git.queries import list_untracked_paths
from capkit.git.repository import Repository
from capkit.storage import (
    TEMPORARY_SUFFIX,
    CorruptRecordError,
    decode_record,
    get_relative_path,
    hash_bytes,
    move_file,
    sync_paths,
    write_atomically,
)

LOCK_TIMEOUT_SECONDS = 300

# The command line that the current write completes. It is None for a write that is only one step of a command.
current_command: ContextVar[str | None] = ContextVar("current_command", default=None)
# Files that the current write replaces with copies elsewhere, with their digests. It deletes them if all still match.
obsolete_files: ContextVar[Mapping[str, str | None] | None] = ContextVar("obsolete_files", default=None)


class ReplayedWrite(NamedTuple):
    command: str | None
    paths: list[str]


class _Operation(TypedDict):
    path: str
    old_digest: str | None
    # The new content, relative to the transaction directory. None deletes `path`.
    source: str | None


class _Journal(TypedDict):
    command: str | None
    operations: list[_Operation]


@contextlib.contextmanager
def lock_repository(repo: Repository) -> Iterator[ReplayedWrite | None]:
    """Acquire the reentrant write lock of `repo`, and yield the interrupted write that was completed, if any.

    The operating system releases the lock when its holder dies.
    """
    repo.require_working_tree()
    repo.state_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(repo.state_directory / "ledger.lock", is_singleton=True)
    try:
        acquired = lock.acquire(timeout=LOCK_TIMEOUT_SECONDS, poll_interval=0.02)
    except Timeout as error:
        problem = f"another capkit command has held the ledger for {LOCK_TIMEOUT_SECONDS // 60} minutes"
        raise UndecidedError("ledger-busy", problem, "see whether it is waiting for a passphrase") from error
    with acquired:
        yield _recover_files(repo) if lock.lock_counter == 1 else None


def get_transaction_directory(repo: Repository) -> Path:
    """Return the directory for temporary files of this worktree. Only the lock holder may use it."""
    return repo.git_dir / "capkit" / "transaction"


def write_blobs(repo: Repository, changes: BlobChanges) -> None:
    """Apply `changes` to the working tree in the order given, with Git's line endings. None deletes a file."""
    reject_symlink_parents(repo, changes)
    with lock_repository(repo):
        export_blobs(repo, {path: blob for path, blob in changes.items() if blob}, get_transaction_directory(repo))
        _commit_journal(repo, {path: f"files/{path}" if blob else None for path, blob in changes.items()})


def write_contents(
    repo: Repository, contents: Mapping[str, bytes | None], executable_paths: Collection[str] = ()
) -> None:
    """Write `contents`, keyed by absolute path or path from the root, in the order given. None deletes a file."""
    with lock_repository(repo):
        sources: dict[str, str | None] = dict.fromkeys(contents)
        for index, (path, data) in enumerate(contents.items()):
            if data is not None:
                sources[path] = str(index)
                write_atomically(
                    get_transaction_directory(repo) / str(index), data, executable=path in executable_paths
                )
        _commit_journal(repo, sources)


def is_sync_enabled(repo: Repository) -> bool:
    """Return whether writes are flushed to disk. Git's `core.fsync = none` turns that off."""
    return repo.get_config_value("core.fsync") != "none"


def hash_file(path: Path) -> str | None:
    """Return the digest of the file or symlink at `path`, or None if there is neither."""
    if path.is_symlink():
        return hash_bytes(os.fsencode(path.readlink()))
    return hash_bytes(path.read_bytes()) if path.is_file() else None


def _get_journal_path(repo: Repository) -> Path:
    return get_transaction_directory(repo) / "journal.json"


def _commit_journal(repo: Repository, sources: Mapping[str, str | None]) -> None:
    obsolete = obsolete_files.get() or {}
    if all(hash_file(repo.root / path) == expected for path, expected in obsolete.items()):
        sources = {**sources, **dict.fromkeys(obsolete)}
    # Relative paths stay valid if the repository is moved or copied before the rerun.
    operations = [
        _Operation(
            path=get_relative_path(repo.root / path, repo.root).as_posix(),
            old_digest=hash_file(repo.root / path),
            source=source,
        )
        for path, source in sources.items()
    ]
    journal = _Journal(command=current_command.get(), operations=operations)
    if is_durable := is_sync_enabled(repo):
        directory = get_transaction_directory(repo)
        sync_paths([*directory.rglob("*"), directory, directory.parent])
    write_atomically(_get_journal_path(repo), json.dumps({"format": 1, **journal}).encode(), durable=is_durable)
    for operation in operations:
        _apply_operation(repo, operation)
    _sync_targets(repo, operations)
    _clear_transaction_directory(repo)


def _sync_targets(repo: Repository, operations: Collection[_Operation]) -> None:
    """Flush the renames of `operations`, so that the journal is not deleted before they reach the disk."""
    if is_sync_enabled(repo):
        paths = [Path(operation["path"]) for operation in operations]
        # A file is a new copy, and not yet flushed, if it came from another file system.
        sync_paths(repo.root / path for path in {*paths, *(parent for path in paths for parent in path.parents)})


def _apply_operation(repo: Repository, operation: _Operation) -> None:
    target = repo.root / operation["path"]
    if operation["source"] is None:
        target.unlink(missing_ok=True)
        remove_empty_parents(target)
    elif os.path.lexists(source := get_transaction_directory(repo) / operation["source"]):
        move_file(source, target)


def remove_empty_parents(path: Path) -> None:
    for directory in path.parents:
        try:
            directory.rmdir()
        except FileNotFoundError:
            continue
        except OSError:
            return


def _recover_files(repo: Repository) -> ReplayedWrite | None:
    """Replay the journal, unless none of it was applied or the user has reverted all of it."""
    _remove_temporary_files(repo)
    journal, replayed = _load_journal(repo), None
    operations = journal["operations"]
    digests = [hash_file(repo.root / operation["path"]) for operation in operations]
    if digests != [operation["old_digest"] for operation in operations]:
        paths = [operation["path"] for operation in operations]
        private_prefix = f"{get_relative_path(repo.state_directory, repo.root).as_posix()}/"
        reject_symlink_parents(repo, dict.fromkeys(path for path in paths if not path.startswith(private_prefix)))
        for operation, current_digest in zip(operations, digests, strict=True):
            # A file that the user edited after the crash keeps that edit.
            if current_digest in (operation["old_digest"], None):
                _apply_operation(repo, operation)
        _sync_targets(repo, operations)
        replayed = ReplayedWrite(journal["command"], paths)
    elif operations:
        remove_empty_parents(repo.root / operations[0]["path"])
    _clear_transaction_directory(repo)
    return replayed


def _load_journal(repo: Repository) -> _Journal:
    path = _get_journal_path(repo)
    try:
        return decode_record(path.read_bytes(), _Journal)
    except FileNotFoundError:
        return _Journal(command=None, operations=[])
    except CorruptRecordError as error:
        problem = "the journal of an interrupted command cannot be read"
        fix = "delete this file, then check the working tree with `git status` and `capkit check`"
        raise InputError("damaged-record", problem, fix, path=str(path)) from error


def _clear_transaction_directory(repo: Repository) -> None:
    """Delete the journal last, so that a rerun recognizes its command until nothing else is left to do."""
    directory, journal_path = get_transaction_directory(repo), _get_journal_path(repo)
    for path in directory.glob("*"):
        if path.is_dir():
            shutil.rmtree(path)
        elif path != journal_path:
            path.unlink()
    journal_path.unlink(missing_ok=True)


def _remove_temporary_files(repo: Repository) -> None:
    """Delete the temporary files of killed processes. A live `write_atomically` that loses its file writes another."""
    pattern = f"*{TEMPORARY_SUFFIX}"
    paths = [repo.root / path for path in list_untracked_paths(repo, pattern)]
    for directory in {repo.state_directory, repo.git_dir / "capkit", repo.common_dir / "hooks"}:
        paths += directory.rglob(pattern)
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
