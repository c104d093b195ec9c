"""Determine what earlier builds may have written, so that outdated output is not taken for a manual edit.

No file in the repository records this. It is derived from the earlier versions of each capability in Git, and from a
journal in .git of the output that Git has no version for.
"""

import contextlib
import dataclasses
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypedDict

from capkit.cache import get_or_compute_many
from capkit.errors import CapkitError
from capkit.git.repository import Repository
from capkit.git.tree import Tree, read_head_tree
from capkit.instructions.render import CopiedFile, Fragment, LibraryExport
from capkit.instructions.targets import get_output_locations
from capkit.library.capability import Capability
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY
from capkit.library.loader import Library, read_library
from capkit.state.snapshot import BUILT_STATES, Snapshot
from capkit.storage import CorruptRecordError, decode_record, write_atomically
lazy from capkit.state.versions import list_versions, read_versions

# While one of these exists, a conflict can hold the output of that commit.
_INCOMING_HEADS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REBASE_HEAD")


class Journal(TypedDict):
    fragments: dict[str, list[Fragment]]
    copies: dict[str, list[CopiedFile]]
    # The files that may not have been written yet.
    pending_paths: list[str]


def _get_journal_path(repo: Repository) -> Path:
    return repo.git_dir / "capkit" / "built.json"


def _read_journal(repo: Repository) -> Journal:
    # Without the journal, a build refuses to overwrite the output that it listed.
    with contextlib.suppress(OSError, CorruptRecordError):
        return decode_record(_get_journal_path(repo).read_bytes(), Journal)
    return {"fragments": {}, "copies": {}, "pending_paths": []}


def write_journal(tree: Tree, export: LibraryExport, pending_paths: Collection[str] = ()) -> None:
    """Record the output in `export` that Git cannot reproduce: that of unrecorded versions, and untracked files.

    The files `pending_paths` are yet to be written, so they keep their entries in case of an interruption.
    """
    old = _read_journal(tree.repo)
    history = get_output_history(tree)
    edited_ids = _list_edited_ids(history.snapshot) & history.uncommitted_ids

    def select[T: (Fragment, CopiedFile)](
        items: Iterable[tuple[str, T]], kept: Mapping[str, list[T]]
    ) -> dict[str, list[T]]:
        selected = defaultdict(list, {path: list(kept[path]) for path in kept if path in pending_paths})
        for path, item in items:
            if item.id in edited_ids or path not in tree.files or path in tree.untracked:
                selected[path] += [] if item in selected[path] else [item]
        return selected

    fragments = ((path, item) for path, file in export.files.items() for item in file.fragments.values())
    new = Journal(
        fragments=select(fragments, old["fragments"]),
        copies=select(export.copies.items(), old["copies"]),
        pending_paths=[],
    )
    new["pending_paths"] = sorted({*new["fragments"], *new["copies"]}.intersection(pending_paths))
    if new != old:
        data = json.dumps({"format": 1, **new}, default=dataclasses.asdict)
        write_atomically(_get_journal_path(tree.repo), data.encode())


def _list_edited_ids(snapshot: Snapshot) -> set[str]:
    """Return the built capabilities whose directory is not the recorded version, or is missing."""
    capabilities = snapshot.library.capabilities
    return {
        name
        for name, recorded in snapshot.recorded_states.items()
        if recorded.state in BUILT_STATES and (name not in capabilities or capabilities[name].digest != recorded.digest)
    }


def _list_built_ids(snapshot: Snapshot) -> set[str]:
    return {name for name, recorded in snapshot.recorded_states.items() if recorded.state in BUILT_STATES}


@lru_cache(maxsize=4)
def get_output_history(tree: Tree) -> OutputHistory:
    return OutputHistory(_read_snapshot(tree))


def _read_snapshot(tree: Tree) -> Snapshot:
    """Return a snapshot in which a corrected capability has its own digest, and not that of its recorded version."""
    return Snapshot(tree, preloaded_library=read_library(tree) if CONFIG_FILE in tree.files else Library({}, {}))


class OutputHistory:
    """The output of every version that the files of `snapshot` may hold.

    It covers only capabilities in the ledger of `snapshot`. Any other text is hand-written there.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        # By path and ID, with the version in `snapshot` first.
        self.fragments: dict[str, dict[str, list[Fragment]]] = defaultdict(dict)
        self.copies: dict[str, list[CopiedFile]] = defaultdict(list)
        # The output of the library of `snapshot`. None if it has no valid configuration.
        self.export: LibraryExport | None = None
        self._built: tuple[Capability, ...] = ()
        self._committed_ids: set[str] = set()
        # The paths that HEAD builds a capability into, if they may differ from those in `export`.
        self._committed_paths: dict[str, set[str]] = {}
        self._earlier: list[Capability] = []
        # The built capabilities that differ from their version in HEAD.
        self.uncommitted_ids: set[str] = set()
        self._journaled: set[tuple[str, str]] = set()
        self._has_ledger = CONFIG_FILE in snapshot.tree.files and snapshot.summary.config_digest is not None
        if self._has_ledger:
            built_ids, capabilities = _list_built_ids(snapshot), snapshot.library.capabilities.values()
            self._built = tuple(item for item in capabilities if item.id in built_ids and item.reaches_agents)
            self.export = self._add_export(snapshot, self._built)
            self._add_committed_versions()
            self._add_journal()

    @cached_property
    def head(self) -> Tree:
        """The tree of HEAD. It is empty for a tree with no ledger, such as a fixture."""
        return read_head_tree(self.snapshot.repo, cached=True) if self._has_ledger else Tree(self.snapshot.repo, {})

    @property
    def unmanaged(self) -> Sequence[str]:
        return self.snapshot.config.policy.unmanaged if self.export else ()

    @cached_property
    def incoming_heads(self) -> list[str]:
        return [name for name in _INCOMING_HEADS if (self.snapshot.repo.git_dir / name).exists()]

    def reuse_export(self, targets: tuple[str, ...], capabilities: Iterable[Capability]) -> LibraryExport:
        """Return the output of `capabilities` for `targets`, which is `export` if they are those of `snapshot`."""
        library = tuple(capabilities)
        is_same = len(library) == len(self._built) and all(
            (ours.id, ours.text, ours.contract, ours.files) == (theirs.id, theirs.text, theirs.contract, theirs.files)
            for ours, theirs in zip(self._built, library, strict=True)
        )
        if self.export and is_same and targets == self.snapshot.config.targets:
            return self.export
        return LibraryExport(self.snapshot.tree, targets, library)

    def was_built_into(self, path: str, name: str) -> bool:
        """Return whether an earlier build put the capability `name` into `path`, so that its absence is an edit."""
        if (path, name) in self._journaled:
            return True
        return name in self._committed_ids and path in self._committed_paths.get(name, (path,))

    def is_last_build(self, path: str, name: str) -> bool:
        """Return whether the journal shows that the current version of the capability `name` was written to `path`."""
        if self.export is None or path in self._journal["pending_paths"]:
            return False
        if path in self.export.copies:
            return self.export.copies[path] in self._journal["copies"].get(path, ())
        return self.fragments[path][name][0] in self._journal["fragments"].get(path, ())

    @cached_property
    def _journal(self) -> Journal:
        return _read_journal(self.snapshot.repo)

    def get_recorded_text(self, name: str) -> str | None:
        """Return the text of the version of `name` that the ledger records, if that is imported and can be found."""
        version = self._recorded_versions.get(name)
        return version.text if version and "origin" in version.contract else None

    @cached_property
    def _recorded_versions(self) -> dict[str, Capability]:
        states = self.snapshot.recorded_states if self._built else {}
        versions = (*self._earlier, *self._built)
        return {item.id: item for item in versions if item.id in states and item.digest == states[item.id].digest}

    def _add_export(self, snapshot: Snapshot, capabilities: Collection[Capability]) -> LibraryExport | None:
        try:
            export = LibraryExport(snapshot.tree, snapshot.config.targets, capabilities)
        except CapkitError:
            return None
        for path, file in export.files.items():
            for fragment in file.fragments.values():
                self._add_fragment(path, fragment)
        for path, copy in export.copies.items():
            self.copies[path].append(copy)
        return export

    def _add_fragment(self, path: str, fragment: Fragment) -> None:
        versions = self.fragments[path].setdefault(fragment.id, [])
        if fragment not in versions:
            versions.append(fragment)

    def _add_committed_versions(self) -> None:
        own = self.snapshot
        changed_directories = {path.partition("/")[0] for path in self.head.list_changed_paths(own.tree)}
        head = Snapshot(
            self.head,
            preloaded_library=read_library(self.head) if CAPABILITIES_DIRECTORY in changed_directories else own.library,
            preloaded_summary=None if LEDGER_DIRECTORY in changed_directories else own.summary,
        )
        # A repair withdraws entries without deleting them, and with them the record of their capabilities.
        has_all_entries = (
            head.preloaded_summary or self.head.list_files_under(LEDGER_DIRECTORY).keys() <= own.tree.files.keys()
        )
        self._committed_ids = {name for name in _list_built_ids(head) if has_all_entries or name in own.recorded_states}
        has_moved = self._has_other_locations(head)
        current = {name: own.library.capabilities.get(name) for name in _list_built_ids(own)}
        changed = [
            version
            for name, version in head.library.capabilities.items()
            if name in self._committed_ids
            and (has_moved or not (item := current.get(name)) or item.files != version.files)
        ]
        if changed and (export := self._add_export(head, changed)):
            self._committed_paths = {version.id: set() for version in changed}
            for path, file in export.files.items():
                for name in file.fragments:
                    self._committed_paths[name].add(path)
        earlier = [
            *_find_earlier_versions(own, _list_edited_ids(own)).values(),
            *_find_earlier_versions(head, _list_edited_ids(head) & self._committed_ids).values(),
        ]
        for name in self.incoming_heads:
            earlier += ([version] for version in read_versions(own.repo, own.recorded_states, name).values())
        self._earlier = [version for versions in earlier for version in versions]
        self.uncommitted_ids = {
            version.id for version in changed if current.get(version.id)
        } | current.keys() - self._committed_ids
        # Two versions of a capability cannot be in one export.
        for depth in range(max(map(len, earlier), default=0)):
            pending = [versions[depth] for versions in earlier if depth < len(versions)]
            while pending:
                batch = {version.id: version for version in pending}
                self._add_export(own, batch.values())
                pending = [version for version in pending if batch[version.id] is not version]

    def _has_other_locations(self, head: Snapshot) -> bool:
        """Return whether `head` builds into other files than `snapshot`, as it does after a change of `targets`."""
        if self.export is None or not self._committed_ids or head.tree.files == self.snapshot.tree.files:
            return False
        try:
            targets = head.config.targets
        except CapkitError:
            return False
        return (
            targets != self.snapshot.config.targets or get_output_locations(head.tree, targets) != self.export.locations
        )

    def _add_journal(self) -> None:
        journal, live_ids = self._journal, self._committed_ids | _list_built_ids(self.snapshot)

        def applies(path: str, name: str) -> bool:
            # The journal outlives a checkout, after which a tracked file can have the same text as hand-written.
            return name in live_ids or (name in self.snapshot.recorded_states and path not in self.head.files)

        for path, fragments in journal["fragments"].items():
            for fragment in (fragment for fragment in fragments if applies(path, fragment.id)):
                self._add_fragment(path, fragment)
                self._journaled.update([] if path in self.head.files else [(path, fragment.id)])
        for path, copies in journal["copies"].items():
            self.copies[path] += (copy for copy in copies if applies(path, copy.id))


def _find_earlier_versions(snapshot: Snapshot, names: Collection[str]) -> Mapping[str, list[Capability]]:
    """Return the staged and committed versions of each of `names`, back to the one that the ledger records."""
    capabilities, recorded = snapshot.library.capabilities, snapshot.recorded_states

    def search(unknown_names: list[str]) -> dict[str, list[Capability]]:
        digests = {name: recorded[name].digest for name in unknown_names}
        return {name: list(found.values()) for name, found in list_versions(snapshot.repo, digests, ["HEAD"]).items()}

    keys = {
        name: f"{name} {recorded[name].digest} {name in capabilities and capabilities[name].digest}" for name in names
    }
    return get_or_compute_many(snapshot.repo, "earlier-versions", list[Capability], keys, search) if keys else {}
