"""A content-addressed cache in .git/capkit/cache, which is always safe to delete.

Each type of result has a namespace: a directory of immutable segment files, each named by its checksum and the
version of the code. Writers never share a file, so they need no lock. A segment that is corrupt, or was written
by other code, is ignored.
"""

import contextlib
import functools
import os
import threading
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from msgspec import MsgspecError, Raw, msgpack

from capkit import __version__
from capkit.git.repository import Repository
from capkit.storage import get_resource_directory, hash_bytes, write_atomically

MAX_SEGMENT_FILES = 16
# A smaller namespace is never compacted because of its size.
MIN_COMPACTION_BYTES = 2**20


def make_cache_key(*parts: object) -> str:
    return hash_bytes(repr(parts).encode())


def get_or_compute_many[T](
    repo: Repository,
    namespace: str,
    result_type: type[T],
    keys: Mapping[str, str],
    compute: Callable[[list[str]], Mapping[str, T]],
) -> dict[str, T]:
    """Return a result for each name in `keys`, which maps it to a key that covers all inputs of its result.

    `compute` receives the names that are not cached, and may omit those that have no result. Results are shared
    between callers, so they must not be mutated.
    """
    store = _open_namespace(
        repo.state_directory / "cache" / namespace if repo.trusts_cache else None, namespace, cast(Any, result_type)
    )
    results = store.get_many(keys)
    if len(results) < len(keys):
        computed = compute([name for name in keys if name not in results])
        store.put_many({keys[name]: value for name, value in computed.items()})
        results |= computed
    return {name: results[name] for name in keys if name in results}


def get_or_compute[T](repo: Repository, namespace: str, result_type: type[T], key: str, compute: Callable[[], T]) -> T:
    """Return the result cached under `key` in `namespace`. On a miss, call `compute` and cache its result."""
    return get_or_compute_many(repo, namespace, result_type, {key: key}, lambda _: {key: compute()})[key]


class _CacheNamespace:
    def __init__(self, directory: Path | None, result_type: Any) -> None:
        """Load the valid segments in `directory`. If it is None, results are cached only in memory."""
        self._directory = directory
        self._decode: Callable[[Raw], Any] = msgpack.Decoder(result_type).decode
        self._lock = threading.Lock()
        # A large namespace keeps at most twice this many records.
        self._max_request_size = 0
        # Decoded results, least recently used first.
        self._used: dict[str, Any] = {}
        self._stored: dict[str, Raw] = {}
        self._segment_paths: list[Path] = []
        with contextlib.suppress(OSError):
            self._segment_paths = list(directory.iterdir()) if directory else []
        for file in self._segment_paths:
            with contextlib.suppress(OSError, MsgspecError):
                if _get_segment_name(data := file.read_bytes()) == file.name:
                    self._stored |= msgpack.decode(data, type=dict[str, Raw])

    def get_many(self, keys: Mapping[str, str]) -> dict[str, Any]:
        results = {}
        with self._lock, contextlib.suppress(MsgspecError):
            self._max_request_size = max(self._max_request_size, len(keys))
            for name, key in keys.items():
                if key in self._used:
                    results[name] = self._used[key] = self._used.pop(key)
                elif key in self._stored:
                    results[name] = self._used[key] = self._decode(self._stored[key])
        return results

    def put_many(self, values: Mapping[str, Any]) -> None:
        with self._lock:
            self._used |= values
            if len(self._used) > 2 * self._max_request_size:
                self._used = dict(list(self._used.items())[-self._max_request_size :])
            if self._directory and (records := _encode_values(values)):
                self._stored |= records
                # With a full disk or a read-only .git, the results are computed again by the next process.
                with contextlib.suppress(OSError):
                    self._write_segment(self._directory, records)

    def _write_segment(self, directory: Path, records: dict[str, Raw]) -> None:
        """Write `records` as a segment. First compact a namespace that is outdated, too large or fragmented."""
        is_full = (
            len(self._stored) > 2 * self._max_request_size
            and sum(map(len, self._stored.values())) > MIN_COMPACTION_BYTES
        )
        if len(records) == len(self._stored) or is_full or len(self._segment_paths) >= MAX_SEGMENT_FILES:
            records = {key: raw for key, raw in self._stored.items() if key in self._used}
            for file in self._segment_paths:
                file.unlink(missing_ok=True)
            self._stored, self._segment_paths = records, []
        data = msgpack.encode(records)
        self._segment_paths.append(directory / _get_segment_name(data))
        write_atomically(self._segment_paths[-1], data)


@functools.lru_cache(maxsize=64)
def _open_namespace(directory: Path | None, name: str, result_type: Any) -> _CacheNamespace:
    """Return the process-wide namespace. `name` distinguishes those whose `directory` is None."""
    return _CacheNamespace(directory, result_type)


def _encode_values(values: Mapping[str, Any]) -> dict[str, Raw]:
    encoded = {}
    for key, value in values.items():
        # MessagePack cannot encode a very large integer or a lone surrogate. Such a result is not persisted.
        with contextlib.suppress(OverflowError, UnicodeError, RecursionError):
            encoded[key] = Raw(msgpack.encode(value))
    return encoded


def _get_segment_name(data: bytes) -> str:
    return f"{_get_code_version()}-{len(data)}-{zlib.crc32(data):08x}"


@functools.cache
def _get_code_version() -> str:
    """Hash the version and the source files' modification times. In a checkout, code changes within one version."""
    files = []
    for root in (Path(__file__).parent, get_resource_directory("schemas")):
        for directory, subdirectories, names in os.walk(root):
            subdirectories[:] = sorted(name for name in subdirectories if name != "__pycache__")
            files += [f"{directory}/{name}" for name in sorted(names) if name.endswith((".py", ".json"))]
    return make_cache_key(__version__, list(map(os.path.getmtime, files)))[:16]
