"""Snapshots: the configuration, library, ledger and capability states of one tree.

Every command starts from a snapshot. Most read only the cached `LedgerSummary`, because the ledger grows without
bound.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Literal, NamedTuple

from capkit.cache import get_or_compute, get_or_compute_many
from capkit.documents.schema import find_closest_match
from capkit.errors import ExitCode, Finding, InputError, UndecidedError, raise_if_blocking
from capkit.git.repository import Repository, iter_commits, list_default_refs
from capkit.git.tree import EXECUTABLE, FILE, Tree, read_working_tree
from capkit.ledger.entry import Entry
from capkit.library.capability import Capability
from capkit.library.config import Config, read_config
from capkit.library.layout import (
    CAPABILITIES_DIRECTORY,
    CONFIG_FILE,
    LEDGER_DIRECTORY,
    get_capability_directory,
    is_capkit_path,
    parse_capability_id,
)
from capkit.library.loader import Library, read_library
from capkit.storage import hash_bytes
lazy from capkit.ledger.chain import Ledger, read_ledger
lazy from capkit.state.repository_index import RenameIndex
lazy from capkit.state.versions import (
    classify_version,
    find_versions,
    follow_relocation,
    get_reference_directories,
    read_versions,
)
lazy from capkit.text.edits import EditKind, RenamePredicate

type State = Literal["candidate", "inherited", "active", "edited", "quarantined", "superseded", "retired"]

BUILT_STATES: tuple[State, ...] = ("inherited", "active", "edited")
REMOVED_STATES: tuple[State, ...] = ("superseded", "retired")

_STATE_BY_OPERATION: Mapping[str, State] = {"admit": "active", "retire": "retired", "supersede": "superseded"}

# By the kind of trigger, and then by its subject.
type DependencyHashes = Mapping[str, Mapping[str, str]]


class RecordedState(NamedTuple):
    state: State
    # The digest of the last accepted version. A quarantine keeps it, even if the directory has changed.
    digest: str
    entry_id: str


def derive_recorded_states(entries: Iterable[Entry]) -> dict[str, RecordedState]:
    recorded_states: dict[str, RecordedState] = {}
    for entry in entries:
        recorded_states.update(list(iter_state_changes(entry, recorded_states)))
    return recorded_states


def exclude_removed(recorded_state: RecordedState | None) -> RecordedState | None:
    """Return `recorded_state`, or None if the capability is retired or superseded."""
    return recorded_state if recorded_state and recorded_state.state not in REMOVED_STATES else None


def derive_state(recorded_state: RecordedState | None, digest: str) -> State:
    """Return the state of a capability whose directory exists with `digest`."""
    current = exclude_removed(recorded_state)
    if current is None:
        return "candidate"
    return current.state if current.state == "quarantined" or current.digest == digest else "edited"


def iter_state_changes(
    entry: Entry, recorded_states: Mapping[str, RecordedState]
) -> Iterator[tuple[str, RecordedState]]:
    body = entry.body
    if body["operation"] == "inherit":
        for name, digest in body["capabilities"].items():
            yield name, RecordedState("inherited", digest, entry.id)
    elif body["operation"] in ("admit", "retire", "supersede"):
        yield body["capability"], RecordedState(_STATE_BY_OPERATION[body["operation"]], body["digest"], entry.id)
    # These operations have no effect on a candidate.
    elif body["operation"] in ("amend", "confirm", "quarantine") and (
        previous := exclude_removed(recorded_states.get(body["capability"]))
    ):
        if body["operation"] == "quarantine":
            yield body["capability"], previous._replace(state="quarantined", entry_id=entry.id)
        elif body["operation"] == "confirm":
            yield body["capability"], RecordedState("active", body["digest"], entry.id)
        elif previous.state in BUILT_STATES:
            yield body["capability"], RecordedState(previous.state, body["digest"], entry.id)


class LedgerSummary(NamedTuple):
    findings: tuple[Finding, ...]
    recorded_states: Mapping[str, RecordedState]
    # The hashes of each capability's triggers when it was last proven.
    dependency_hashes: Mapping[str, DependencyHashes]
    # The number of receipts in each capability's last admission.
    receipt_counts: Mapping[str, int]
    # The digest of the configuration that was signed last.
    config_digest: str | None


def summarize_ledger(ledger: Ledger) -> LedgerSummary:
    entries = ledger.entries
    configs = (entry.body["config"] for entry in reversed(entries) if entry.body["operation"] in ("init", "configure"))
    admissions = (entry.body for entry in entries if entry.body["operation"] == "admit")
    receipts = {body["capability"]: len(body["receipts"]) for body in admissions}
    return LedgerSummary(
        ledger.findings,
        derive_recorded_states(entries),
        _collect_dependency_hashes(entries),
        receipts,
        next(configs, None),
    )


def _collect_dependency_hashes(entries: Iterable[Entry]) -> dict[str, DependencyHashes]:
    dependency_hashes: dict[str, DependencyHashes] = {}
    for entry in entries:
        if entry.body["operation"] in ("admit", "confirm", "amend"):
            name, hashes = entry.body["capability"], entry.body.get("relies_on", {})
            # An amendment proves no gain, so it can add a trigger but cannot update an existing hash.
            previous_hashes = dependency_hashes.get(name, {}) if entry.operation == "amend" else {}
            dependency_hashes[name] = {
                kind: {**hashes.get(kind, {}), **previous_hashes.get(kind, {})}
                for kind in {**hashes, **previous_hashes}
            }
    return dependency_hashes


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An immutable view of `tree`. Each part is parsed on first use, unless it is passed as a `preloaded_` field."""

    tree: Tree
    # The gate's base, and the head of its branch. Without them, `tree` succeeds HEAD.
    base_commit: str | None = field(default=None, kw_only=True)
    branch_commit: str | None = field(default=None, kw_only=True)
    preloaded_config: Config | None = field(default=None, kw_only=True, repr=False)
    preloaded_library: Library | None = field(default=None, kw_only=True, repr=False)
    preloaded_summary: LedgerSummary | None = field(default=None, kw_only=True, repr=False)

    @classmethod
    def from_working_tree(cls, repo: Repository) -> Snapshot:
        return cls(read_working_tree(repo, is_capkit_path))

    @property
    def repo(self) -> Repository:
        return self.tree.repo

    def without_cache(self) -> Snapshot:
        return Snapshot(replace(self.tree, repo=self.repo.without_cache())) if self.repo.trusts_cache else self

    def reuse_from(self, previous: Snapshot | None) -> Snapshot:
        """Return a snapshot of this tree that shares the library and summary of `previous` if their files are equal."""
        if previous is None or previous.repo != self.repo:
            return self

        def is_unchanged(directory: str) -> bool:
            return previous.tree.list_files_under(directory) == self.tree.list_files_under(directory)

        shared = replace(self, preloaded_summary=previous.summary if is_unchanged(LEDGER_DIRECTORY) else None)
        if not is_unchanged(CAPABILITIES_DIRECTORY):
            return shared
        shared = replace(shared, preloaded_library=previous.library)
        # The ledger decides which capabilities are corrections.
        is_current = shared.preloaded_summary or not (shared._unrecorded_digests or previous._unrecorded_digests)
        return shared if is_current else self

    @cached_property
    def config(self) -> Config:
        if self.preloaded_config:
            return self.preloaded_config
        if CONFIG_FILE not in self.tree.files:
            raise InputError("not-set-up", f"this repository has no {CONFIG_FILE}", "run `capkit init`")
        if self.tree.files[CONFIG_FILE].mode not in (FILE, EXECUTABLE):
            raise InputError("link", f"{CONFIG_FILE} cannot be a symlink", "replace it with a copy", path=CONFIG_FILE)
        return read_config(self.tree)

    @cached_property
    def library(self) -> Library:
        """The capabilities. One that is only a correction of its recorded version has that version's digest."""
        if self.preloaded_library:
            return self.preloaded_library
        library = self._stored_library
        corrected = {
            name: replace(capability, digest=self.recorded_states[name].digest, corrected_digest=capability.file_digest)
            for name, kind in self.edit_kinds.items()
            if kind == EditKind.CORRECTION and (capability := library.capabilities[name])
        }
        return (
            replace(library, capabilities=frozendict({**library.capabilities, **corrected})) if corrected else library
        )

    @cached_property
    def _stored_library(self) -> Library:
        return self.preloaded_library or read_library(self.tree)

    @cached_property
    def _unrecorded_digests(self) -> Mapping[str, tuple[str, str]]:
        """The recorded and the actual digest of each capability whose files differ from its recorded version."""
        return {
            name: (recorded.digest, capability.file_digest)
            for name, capability in self._stored_library.capabilities.items()
            if (recorded := exclude_removed(self.recorded_states.get(name)))
            and recorded.digest != capability.file_digest
        }

    @cached_property
    def edit_kinds(self) -> Mapping[str, EditKind]:
        """For each capability that differs from its recorded version only by corrections and removals, which it is."""
        capabilities = self._stored_library.capabilities
        keys = {name: f"{name} {old} {new}" for name, (old, new) in self._unrecorded_digests.items()}

        def classify_uncached(names: list[str]) -> dict[str, EditKind]:
            kinds = {}
            for name, recorded in self.find_recorded_versions(names).items():
                version = follow_relocation(recorded, capabilities[name], self.renames.paths)
                kinds[name] = classify_version(
                    self.repo, version, capabilities[name], self.get_rename_predicate(recorded)
                )
            # A later rename can turn new text into a correction, so that result is not cached.
            return {name: kind for name, kind in kinds.items() if kind != EditKind.NEW_TEXT}

        return get_or_compute_many(self.repo, "edit-kinds", EditKind, keys, classify_uncached) if keys else {}

    @cached_property
    def renames(self) -> RenameIndex:
        return RenameIndex(self.tree, self.base_commit or "HEAD")

    def get_rename_predicate(self, capability: Capability) -> RenamePredicate:
        """Return the function that decides whether a path or command in the text of `capability` became another."""
        find_since = partial(self._find_recording_commit, capability.id, self.base_commit or "HEAD")
        return lambda old, new: self.renames.is_renamed(
            old, new, directories=get_reference_directories(capability), find_since=find_since
        )

    def find_recorded_versions(self, names: Iterable[str]) -> dict[str, Capability]:
        """Return the last recorded version of each of `names` that Git history has.

        A squash merge discards a version that its branch recorded and then corrected. The version that the gate let
        into the default branch with that entry stands in for it.
        """
        digests = {name: self.recorded_states[name].digest for name in names}
        revisions = list(filter(None, [self.base_commit, self.branch_commit])) or ["HEAD", "MERGE_HEAD"]
        versions = find_versions(self.repo, digests, revisions)
        missing = digests.keys() - versions.keys()
        if missing and (merged_revision := self.base_commit or next(iter(list_default_refs(self.repo)), None)):
            names_by_commit = defaultdict(list)
            for name in missing:
                if commit := self._find_recording_commit(name, merged_revision):
                    names_by_commit[commit].append(name)
            for commit, merged_names in names_by_commit.items():
                versions |= read_versions(self.repo, merged_names, commit)
        return versions

    def _find_recording_commit(self, name: str, revision: str) -> str | None:
        """Return the commit in the history of `revision` that added the entry for the recorded version of `name`."""
        path = self._version_entry_paths.get(name)
        return self._find_adding_commit(revision, path) if path else None

    @cached_property
    def _find_adding_commit(self) -> Callable[[str, str], str | None]:
        @cache
        def find_commit(revision: str, path: str) -> str | None:
            commits = list(iter_commits(self.repo, revision, path)) if self.repo.find_commit(revision) else []
            return commits[-1].id if commits else None

        return find_commit

    @cached_property
    def _version_entry_paths(self) -> Mapping[str, str]:
        """By id, the path of the entry that last changed the recorded digest."""
        states: dict[str, RecordedState] = {}
        paths = {}
        for entry in self.ledger.entries:
            for name, recorded in list(iter_state_changes(entry, states)):
                if name not in states or states[name].digest != recorded.digest:
                    paths[name] = entry.path
                states[name] = recorded
        return paths

    @cached_property
    def ledger(self) -> Ledger:
        return read_ledger(self.tree)

    @cached_property
    def summary(self) -> LedgerSummary:
        """The cached summary of the ledger. Prefer it to `ledger`, which decodes every entry."""
        if self.preloaded_summary:
            return self.preloaded_summary
        files = self.tree.list_files_under(LEDGER_DIRECTORY)
        key = hash_bytes(os.fsencode("\0".join([*files, *chain.from_iterable(files.values())])))
        return get_or_compute(self.repo, "summary", LedgerSummary, key, lambda: summarize_ledger(self.ledger))

    @property
    def recorded_states(self) -> Mapping[str, RecordedState]:
        return self.summary.recorded_states

    def is_unrecorded(self, name: str) -> bool:
        """Return whether capability `name` is a candidate or edited, so that no entry covers its current version."""
        return self.states.get(name) in ("candidate", "edited")

    def require_valid_ledger(self) -> None:
        """Raise if the ledger has a blocking finding, because an invalid entry can hide a decision."""
        raise_if_blocking(self.summary.findings)

    def get_deciding_entry(self, name: str) -> Entry:
        """Return the entry that set the recorded state of the capability `name`."""
        return self.ledger.by_id[self.recorded_states[name].entry_id]

    @cached_property
    def states(self) -> Mapping[str, State]:
        """The state of every readable capability, and of every one that was removed by a decision."""
        removed = {
            name: recorded_state.state
            for name, recorded_state in self.recorded_states.items()
            if recorded_state.state in REMOVED_STATES
        }
        present = {
            name: derive_state(self.recorded_states.get(name), capability.digest)
            for name, capability in self.library.capabilities.items()
        }
        return frozendict(sorted((removed | present).items()))

    @cached_property
    def built(self) -> tuple[Capability, ...]:
        """The capabilities that agents receive. An unreadable one raises, because omitting it would delete its text."""
        for name, findings in self.library.unreadable.items():
            if name in self.recorded_states and self.recorded_states[name].state in BUILT_STATES:
                raise_if_blocking(findings, ExitCode.INPUT_ERROR)
        return tuple(
            capability
            for name, capability in self.library.capabilities.items()
            if self.states[name] in BUILT_STATES and capability.reaches_agents
        )

    def get_capability(self, name: str) -> Capability:
        """Return the capability that `name`, an id or a path, identifies. Raise if it is unknown or unreadable."""
        name = parse_capability_id(name)
        raise_if_blocking(self.library.unreadable.get(name, ()), ExitCode.INPUT_ERROR)
        if name not in self.library.capabilities:
            suggestion = find_closest_match(name, self.library.capabilities)
            fix = f'write "{suggestion}"' if suggestion else "`capkit list` shows the ids"
            raise InputError("unknown-capability", f'there is no capability "{name}"', fix)
        return self.library.capabilities[name]

    def get_capabilities(self, names: Iterable[str]) -> list[Capability]:
        """Return the capabilities that `names` identify, in order and without duplicates."""
        return list(dict.fromkeys(map(self.get_capability, names)))


def find_version(repo: Repository, name: str, digest: str, revision: str = "HEAD") -> Capability:
    """Return the version of `name` that has `digest`, from the index or the history of `revision`."""
    if version := find_versions(repo, {name: digest}, [revision]).get(name):
        return version
    raise make_version_missing_error(name)


def make_version_missing_error(name: str) -> UndecidedError:
    problem = f"the version of {name} that the ledger names is not in this clone's history"
    fix = "run `git fetch --unshallow`; if it was never committed, restore that version and commit it"
    return UndecidedError("version-missing", problem, fix, path=get_capability_directory(name))
