"""Detect stale capabilities: those with an invalidation trigger that changed since they were last proven.

This module never runs a command trigger. It uses the outputs that the caller passes, or those that were last
saved for the working tree.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypedDict

from capkit.errors import Finding, FindingLevel
from capkit.git.repository import Repository
from capkit.git.tree import Blob, read_working_tree
from capkit.library.capability import Capability
from capkit.library.graph import find_reachable, get_edge_targets, reverse_edges, sort_topologically
from capkit.library.layout import (
    CAPABILITIES_DIRECTORY,
    LEDGER_DIRECTORY,
    filter_by_glob,
    is_glob,
    matches_any_glob,
    normalize_glob,
)
from capkit.state.snapshot import BUILT_STATES, Snapshot
from capkit.storage import CorruptRecordError, decode_record, hash_json, write_atomically

COMMAND_OUTPUTS_FORMAT = 1

# Admission itself writes these, so a glob that covered them would trip on every decision.
_MANAGED_PATH = re.compile(
    rf"^({CAPABILITIES_DIRECTORY}|{LEDGER_DIRECTORY}|\.(agents|claude|cursor)/(skills|rules)|\.github/instructions)/"
    r"|(^|/)(AGENTS|CLAUDE|GEMINI|copilot-instructions)\.md$"
)

SECONDS_PER_DAY = 86_400

# Changing these contract keys does not invalidate dependents.
_METADATA_KEYS = (
    "evidence",
    "owner",
    "rationale",
    "scope",
    "status",
    "margin",
    "retention",
    "derived_from",
    "supersedes",
)

_REASON_TEMPLATES = {
    "file": "{} changed",
    "command": "the output of `{}` changed",
    "model": "the configured agents changed",
    "expires": "it expired after {}",
    "capability": "{}, or something that it relies on, changed",
}


class _CommandOutputsRecord(TypedDict):
    format: int
    outputs: dict[str, str]


def get_command_outputs_path(repo: Repository) -> Path:
    # Not shared between linked worktrees, where one command can give different output.
    return repo.git_dir / "capkit" / "commands.json"


def load_command_outputs(repo: Repository) -> dict[str, str]:
    """Return the saved output hash of each command trigger. A missing or corrupt file counts as empty."""
    try:
        record = decode_record(get_command_outputs_path(repo).read_bytes(), _CommandOutputsRecord)
        return record["outputs"] if record["format"] == COMMAND_OUTPUTS_FORMAT else {}
    except FileNotFoundError, CorruptRecordError:
        return {}


def save_command_outputs(repo: Repository, outputs: Mapping[str, str]) -> None:
    saved = load_command_outputs(repo)
    if not outputs.items() <= saved.items():
        write_atomically(
            get_command_outputs_path(repo),
            json.dumps({"format": COMMAND_OUTPUTS_FORMAT, "outputs": {**saved, **outputs}}).encode(),
        )


class Trigger(NamedTuple):
    # file, command, model, expires or capability
    kind: str
    subject: str


def get_triggers(capability: Capability) -> list[Trigger]:
    declared = [
        Trigger(kind, str(subject))
        for item in capability.contract.get("invalidation_triggers", ())
        for kind, subject in item.items()
    ]
    return declared + [Trigger("capability", name) for name in get_edge_targets(capability)]


class TriggerFiles:
    """The files behind a snapshot's `file` triggers. Each glob is matched and hashed once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._tree = snapshot.tree
        self._patterns = {
            trigger.subject
            for capability in snapshot.library.capabilities.values()
            for trigger in get_triggers(capability)
            if trigger.kind == "file"
        }
        self._hashes: dict[str, str] = {}

    def list_paths(self, pattern: str) -> list[str]:
        return filter_by_glob(pattern, self._unmanaged_paths if is_glob(pattern) else self._all_paths)

    def hash_files(self, pattern: str) -> str:
        if pattern not in self._hashes:
            self._hashes[pattern] = hash_json({path: self._files[path].id for path in self.list_paths(pattern)})
        return self._hashes[pattern]

    @cached_property
    def _files(self) -> Mapping[str, Blob]:
        # A new file counts before `git add`, so that adding it does not change the answer.
        excluded_paths = sorted(self._tree.excluded_paths)
        untracked_paths = {path for pattern in self._patterns for path in filter_by_glob(pattern, excluded_paths)}
        if not untracked_paths:
            return self._tree.files
        working_files = read_working_tree(self._tree.repo, untracked_paths.__contains__).files
        return {path: working_files[path] for path in untracked_paths & working_files.keys()} | dict(self._tree.files)

    @cached_property
    def _all_paths(self) -> list[str]:
        return sorted(self._files)

    @cached_property
    def _unmanaged_paths(self) -> list[str]:
        return [path for path in self._all_paths if not _MANAGED_PATH.search(path)]


def check_triggers(snapshot: Snapshot) -> list[Finding]:
    """Return a finding for each trigger that is invalid or matches no file."""
    files = TriggerFiles(snapshot)
    return [
        Finding(capability.path, capability.get_line("invalidation_triggers"), "bad-trigger", problem, fix, level)
        for capability in snapshot.library.capabilities.values()
        for trigger in get_triggers(capability)
        for problem, fix, level in _validate_trigger(capability, trigger, files)
    ]


def _validate_trigger(
    capability: Capability, trigger: Trigger, files: TriggerFiles
) -> Iterator[tuple[str, str, FindingLevel]]:
    kind, subject = trigger
    if kind == "expires":
        try:
            date.fromisoformat(subject)
        except ValueError:
            yield f"{subject} is not a date", "write it as year-month-day, such as 2030-12-31", "error"
    elif kind == "file" and matches_any_glob(normalize_glob(subject), ["..", LEDGER_DIRECTORY]):
        yield (
            f'{capability.id} cannot rely on "{subject}"',
            f"name a file in the repository, outside {LEDGER_DIRECTORY}/",
            "error",
        )
    elif kind == "file" and not files.list_paths(subject):
        fix = "write the path from the repository's root; files that Git ignores do not count"
        yield f'"{subject}" matches no file, so only a new file would make {capability.id} stale', fix, "note"


@dataclass(frozen=True, slots=True)
class Staleness:
    # The change at the root, and the stale capability through which it reaches this one.
    cause: Trigger
    reason: str
    via: str | None = None


def get_current_date() -> str:
    return datetime.now(UTC).date().isoformat()


def has_expired(trigger: Trigger) -> bool:
    return trigger.kind == "expires" and get_current_date() > trigger.subject


class StalenessChecker:
    """Compare the recorded hash of each trigger with its current hash.

    `commands` maps each command trigger to the hash of its output. A missing command is treated as unchanged.
    """

    def __init__(self, snapshot: Snapshot, commands: Mapping[str, str] | None = None) -> None:
        self._snapshot = snapshot
        self._capabilities = snapshot.library.capabilities
        self._in_use = {
            name: capability for name, capability in self._capabilities.items() if snapshot.states[name] in BUILT_STATES
        }
        self._commands = commands or {}
        self._files = TriggerFiles(snapshot)
        self._recorded = {
            name: {Trigger(kind, subject): value for kind in hashes for subject, value in hashes[kind].items()}
            for name, hashes in snapshot.summary.dependency_hashes.items()
        }

    def hash_dependencies(self, capability: Capability) -> dict[str, dict[str, str]]:
        """Return the `relies_on` field for a new entry about `capability`."""
        record: dict[str, dict[str, str]] = {}
        for trigger in get_triggers(capability):
            record.setdefault(trigger.kind, {})[trigger.subject] = self._compute_trigger_hash(
                capability.id, trigger, self._capability_hashes
            )
        return record

    def get_recorded_hashes(self, name: str) -> Mapping[Trigger, str]:
        return self._recorded.get(name, {})

    @cached_property
    def tripped(self) -> dict[str, list[Trigger]]:
        """The changed or expired triggers of each built capability that has any."""
        triggers_by_id = {
            name: [trigger for trigger in get_triggers(capability) if self.has_tripped(name, trigger)]
            for name, capability in self._in_use.items()
        }
        return {name: triggers for name, triggers in triggers_by_id.items() if triggers}

    def propagate_staleness(self, tripped: Mapping[str, list[Trigger]]) -> dict[str, Staleness]:
        """Return the root cause for each capability in `tripped` and each of its transitive dependents."""
        reached = find_reachable(reverse_edges(self._in_use), tripped).keys() | tripped.keys()
        stale: dict[str, Staleness] = {}
        for name in sort_topologically(self._in_use, sorted(reached)):
            direct_triggers = [
                trigger
                for trigger in tripped.get(name, ())
                if trigger.kind != "capability" or trigger.subject not in stale
            ]
            if direct_triggers:
                stale[name] = Staleness(direct_triggers[0], self._format_reason(name, direct_triggers[0]))
            elif via := next((other for other in get_edge_targets(self._in_use[name]) if other in stale), None):
                stale[name] = Staleness(stale[via].cause, stale[via].reason, via)
        return stale

    def has_tripped(self, name: str, trigger: Trigger) -> bool:
        if trigger.kind == "expires":
            return has_expired(trigger)
        return self.get_recorded_hashes(name).get(trigger) != self._compute_trigger_hash(
            name, trigger, self._capability_hashes
        )

    def _format_reason(self, name: str, trigger: Trigger) -> str:
        if trigger.kind != "expires" and trigger not in self.get_recorded_hashes(name):
            return f"the ledger has no hash of {trigger.subject} for {name}"
        return _REASON_TEMPLATES[trigger.kind].format(trigger.subject)

    def _compute_trigger_hash(self, name: str, trigger: Trigger, capability_hashes: Mapping[str, str]) -> str:
        match trigger:
            case ("file", pattern):
                return self._files.hash_files(pattern)
            case ("command", command):
                return self._commands.get(command, self.get_recorded_hashes(name).get(trigger, ""))
            case ("model", model):
                agents = sorted(self._snapshot.config.agents)
                return hash_json([spec for spec in agents if model in (spec, spec.partition(":")[2])] or agents)
            case ("capability", other):
                return capability_hashes.get(other, "missing")
        return trigger.subject

    @cached_property
    def _capability_hashes(self) -> dict[str, str]:
        """A hash of each capability that has dependents, which includes the hashes of its own triggers.

        So after the middle of a chain is proven again, its dependents stay stale until they are proven too.
        """
        capability_hashes: dict[str, str] = {}
        # The gate also queries edges that an amendment has removed.
        recorded = [subject for hashes in self._recorded.values() for kind, subject in hashes if kind == "capability"]
        names = sort_topologically(self._capabilities, [*reverse_edges(self._capabilities), *recorded])
        # A correction does not invalidate the dependents.
        corrected = [name for name in names if self._capabilities[name].is_corrected]
        recorded_versions = self._snapshot.find_recorded_versions(corrected) if corrected else {}
        for name in names:
            capability = recorded_versions.get(name, self._capabilities[name])
            triggers = sorted(trigger for trigger in set(get_triggers(capability)) if trigger.kind != "expires")
            values = [(*trigger, self._compute_trigger_hash(name, trigger, capability_hashes)) for trigger in triggers]
            capability_hashes[name] = hash_json([_get_semantic_content(capability), values])
        return capability_hashes


def find_stale_capabilities(snapshot: Snapshot, commands: Mapping[str, str] | None = None) -> dict[str, Staleness]:
    """Return the stale capabilities, dependencies first. `commands` has the command triggers' output hashes."""
    checker = StalenessChecker(snapshot, commands)
    return checker.propagate_staleness(checker.tripped)


def find_stale_offline(snapshot: Snapshot) -> dict[str, Staleness]:
    """Return the stale capabilities, using the saved outputs of command triggers instead of running them."""
    return find_stale_capabilities(snapshot, load_command_outputs(snapshot.repo))


def trace_staleness(stale: Mapping[str, Staleness], name: str) -> list[str]:
    """Return the path from the root cause to `name`, such as ["Makefile", "build-summary", "release"]."""
    path = [name]
    while via := stale[path[-1]].via:
        path.append(via)
    kind, subject = stale[name].cause
    return [subject if kind in ("file", "capability") else f"{kind}: {subject}", *reversed(path)]


def format_stale_reason(stale: Mapping[str, Staleness], name: str) -> str:
    return f"{stale[name].reason} ({' -> '.join(trace_staleness(stale, name))})"


def _get_semantic_content(capability: Capability) -> object:
    skipped = (*_METADATA_KEYS, "invalidation_triggers")
    contract = {key: value for key, value in capability.contract.items() if key not in skipped}
    # The ledger holds hashes of everything after the front matter.
    return [contract, "\n" * capability.has_blank_line + capability.text, capability.bundled_files]
