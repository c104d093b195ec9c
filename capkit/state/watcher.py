"""Detect from file metadata, without starting Git, that the files of a snapshot may have changed."""

import os
import posixpath
import time
from collections.abc import Iterable, Iterator
from itertools import cycle, islice

from capkit.library.capability import Capability
from capkit.library.graph import sort_topologically
from capkit.library.layout import (
    CAPABILITIES_DIRECTORY,
    CONFIG_FILE,
    LEDGER_DIRECTORY,
    filter_by_glob,
    get_literal_prefix,
    is_glob,
)
from capkit.state.personal import list_personal_paths
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import get_command_outputs_path, get_current_date, get_triggers

# `has_changed` checks at most this many of the capabilities' paths in each call.
SCAN_BATCH_SIZE = 400
# File times come from a coarse clock, so a file modified this soon before a read may have changed during it.
_CLOCK_TICK_NS = 20_000_000

type _FileStat = tuple[int, int, int] | None


class SnapshotWatcher:
    def __init__(self, snapshot: Snapshot, start_time_ns: int) -> None:
        """Record the metadata of the files of `snapshot`. `start_time_ns` is the time just before it was read."""
        self._capabilities = snapshot.library.capabilities
        self._root = f"{snapshot.repo.root}{os.sep}"
        self._date = get_current_date()
        self._files = sorted([*snapshot.tree.files, *snapshot.tree.excluded_paths])
        self._paths_by_pattern: dict[str, list[str]] = {}
        # Every decision adds to the ledger, and every commit, merge or checkout writes the index.
        self._critical_paths = [str(snapshot.repo.index_file), str(get_command_outputs_path(snapshot.repo))]
        self._critical_paths += [self._root + path for path in (CONFIG_FILE, CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY)]
        self._critical_paths += map(str, list_personal_paths(snapshot.repo))
        self._path_groups = {
            name: list(self._iter_path_groups(capability)) for name, capability in self._capabilities.items()
        }
        capability_paths = self._list_watched_paths(self._capabilities)
        self._file_stats = {path: _stat_file(path) for path in (*self._critical_paths, *capability_paths)}
        self._scan_cycle, self._batch_size = cycle(capability_paths), min(SCAN_BATCH_SIZE, len(capability_paths))
        read_interval = range(start_time_ns - _CLOCK_TICK_NS, time.time_ns() + 1)
        self._changed = any(
            stat[0] in read_interval or stat[1] in read_interval for stat in self._file_stats.values() if stat
        )

    def has_changed(self) -> bool:
        return get_current_date() != self._date or self._check_paths(
            [*self._critical_paths, *islice(self._scan_cycle, self._batch_size)]
        )

    def have_capabilities_changed(self, names: Iterable[str]) -> bool:
        """Return whether `names` or their dependencies changed. Unlike `has_changed`, check all their files at once."""
        return self._check_paths(self._list_watched_paths(sort_topologically(self._capabilities, names)))

    def _check_paths(self, paths: Iterable[str]) -> bool:
        self._changed = self._changed or any(_stat_file(path) != self._file_stats[path] for path in paths)
        return self._changed

    def _list_watched_paths(self, names: Iterable[str]) -> list[str]:
        # Many capabilities can share the long list of one glob.
        groups = {id(group): group for name in names for group in self._path_groups[name]}
        return list(dict.fromkeys(path for group in groups.values() for path in group))

    def _iter_path_groups(self, capability: Capability) -> Iterator[list[str]]:
        yield self._include_parent_directories(f"{capability.directory}/{file}" for file in capability.files)
        patterns = [subject for kind, subject in get_triggers(capability) if kind == "file"]
        for pattern in (*patterns, *capability.contract.get("preconditions", {}).get("files", ())):
            if pattern not in self._paths_by_pattern:
                self._paths_by_pattern[pattern] = self._list_pattern_paths(pattern)
            yield self._paths_by_pattern[pattern]

    def _list_pattern_paths(self, pattern: str) -> list[str]:
        """Return the files that match `pattern`, and the directories in which a new match could appear."""
        prefix = get_literal_prefix(pattern)
        nested_files = filter_by_glob(f"{prefix}*/**", self._files) if is_glob(pattern) else []
        return self._include_parent_directories(
            [prefix, *filter_by_glob(pattern, self._files), *map(posixpath.dirname, nested_files)]
        )

    def _include_parent_directories(self, paths: Iterable[str]) -> list[str]:
        all_paths: set[str] = set()
        for path in paths:
            while path not in all_paths:
                all_paths.add(path)
                path = posixpath.dirname(path)
        return [self._root + path for path in sorted(all_paths)]


def _stat_file(path: str) -> _FileStat:
    try:
        status = os.lstat(path)
    except OSError, ValueError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size
