"""Load ephemeral and personal capabilities. They are stored inside .git, and only the router serves them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import Path

from capkit.errors import Finding, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.repository import Repository
from capkit.git.tree import FILE, SYMLINK, Tree
from capkit.library.capability import PRIVATE_SCOPES, Capability
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONTRACT_FILE, GUARDS_DIRECTORY, TASKS_DIRECTORY
from capkit.library.loader import MAX_CAPABILITY_BYTES, read_library
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import get_current_date, get_triggers, has_expired


@dataclass(frozen=True, slots=True)
class PersonalLibrary:
    capabilities: Mapping[str, Capability] = field(default_factory=dict)
    in_use: Mapping[str, Capability] = field(default_factory=dict)
    # Why the other capabilities are unused. These are notes, so that personal drafts never fail a command.
    findings: tuple[Finding, ...] = ()

    def get_state(self, name: str) -> str:
        return self.in_use[name].scope if name in self.in_use else "unused"

    def find_capability(self, name: str) -> Capability | None:
        """Return the capability `name`, or None if it does not exist. Raise if it exists but cannot be parsed."""
        if name not in self.capabilities:
            findings = (
                candidate for candidate in self.findings if f"/{CAPABILITIES_DIRECTORY}/{name}/" in f"{candidate.path}/"
            )
            raise_if_blocking(replace(finding, level="error") for finding in findings)
        return self.capabilities.get(name)


def get_personal_directory(repo: Repository) -> Path:
    return repo.state_directory / CAPABILITIES_DIRECTORY


def list_personal_paths(repo: Repository) -> list[Path]:
    return [get_personal_directory(repo), *sorted(get_personal_directory(repo).rglob("*"))]


def format_personal_directory(repo: Repository, name: str) -> str:
    """Return the directory of `name` relative to the repository root, or absolute in a linked worktree."""
    directory = get_personal_directory(repo) / name
    return (directory.relative_to(repo.root) if directory.is_relative_to(repo.root) else directory).as_posix()


def read_personal_library(snapshot: Snapshot) -> PersonalLibrary:
    repo = snapshot.repo
    if not get_personal_directory(repo).is_dir():
        return PersonalLibrary()
    personal_tree = _store_personal_tree(repo)
    # A personal guard refers to the project's tasks, so that promoting it does not change its meaning.
    tasks = dict.fromkeys(personal_tree.list_files_under(TASKS_DIRECTORY)) | snapshot.tree.list_files_under(
        TASKS_DIRECTORY
    )
    library = read_library(personal_tree.with_changes(tasks))
    capabilities = {
        name: replace(capability, parent_directory=format_personal_directory(repo, name))
        for name, capability in library.capabilities.items()
    }
    problems = {name: list(_check_usable(snapshot, capability)) for name, capability in capabilities.items()}
    in_use = {
        name: capability
        for name, capability in capabilities.items()
        if capability.reaches_agents and not problems[name]
    }
    findings = [
        replace(finding, path=format_personal_directory(repo, finding.path.partition("/")[2]))
        for finding in library.findings
    ]
    findings += [*group for group in problems.values()]
    return PersonalLibrary(capabilities, in_use, tuple(replace(finding, level="note") for finding in findings))


def check_scope_location(repo: Repository, capability: Capability) -> Iterator[Finding]:
    """Yield a finding if `capability`, which is in the shared capabilities/ directory, has a private scope."""
    if capability.scope in PRIVATE_SCOPES:
        problem = f"{capability.id} has {capability.scope} scope, but {CAPABILITIES_DIRECTORY}/ is shared"
        directory = format_personal_directory(repo, capability.id)
        fix = f"move the directory to {directory}, or remove `scope` to propose it to the project"
        yield Finding(capability.path, capability.get_line("scope"), "misplaced-scope", problem, fix)


def check_private_scope(capability: Capability) -> Iterator[Finding]:
    name = capability.id
    if capability.reaches_agents and not capability.get_guards("guard"):
        fix = f"add {capability.directory}/{GUARDS_DIRECTORY}/main.yaml"
        yield Finding(capability.path, 1, "no-guard", f"{name} is not used: it has no guard", fix)
    if capability.scope == "personal" and not capability.inline_receipts:
        fix = f"run `capkit observe NOTE --kind KIND --source SOURCE --pattern {name}`, then `capkit promote {name}`"
        problem = f"at personal scope, {name} needs one receipt under `evidence.receipts`"
        yield Finding(capability.path, capability.get_line("scope"), "too-few-receipts", problem, fix)


def _check_usable(snapshot: Snapshot, capability: Capability) -> Iterator[Finding]:
    name, path = capability.id, capability.path
    if name in snapshot.library.capabilities:
        yield Finding(
            path, 1, "exists", f"your own {name} is not used: the project has that id", "rename your directory"
        )
    if capability.scope not in PRIVATE_SCOPES:
        problem = f"{name} is not used: {capability.scope} scope belongs under {CAPABILITIES_DIRECTORY}/"
        yield Finding(
            path, capability.get_line("scope"), "misplaced-scope", problem, "write `scope: ephemeral`, or move it"
        )
    yield from check_private_scope(capability)
    if any(map(has_expired, get_triggers(capability))) or _is_ephemeral_expired(snapshot, capability):
        fix = f"keep it with `capkit promote {name}`, edit it, or delete its directory"
        yield Finding(path, 1, "expired", f"{name} has expired and is not used", fix)


def _is_ephemeral_expired(snapshot: Snapshot, capability: Capability) -> bool:
    modified_time = datetime.fromtimestamp(
        (get_personal_directory(snapshot.repo) / capability.id / CONTRACT_FILE).stat().st_mtime, UTC
    )
    days = (date.fromisoformat(get_current_date()) - modified_time.date()).days
    return capability.scope == "ephemeral" and days > snapshot.config.policy.ephemeral_days


def _store_personal_tree(repo: Repository) -> Tree:
    """Store the personal files as a tree. Symlinks are preserved, so that the loader rejects them.

    No ref reaches these blobs, so they are never pushed or cloned.
    """
    contents: dict[str, dict[str, bytes]] = defaultdict(dict)
    for path in list_personal_paths(repo)[1:]:
        name = path.relative_to(repo.state_directory).as_posix()
        if path.is_symlink():
            contents[SYMLINK][name] = os.fsencode(path.readlink())
        elif path.is_file():
            with path.open("rb") as file:
                contents[FILE][name] = file.read(MAX_CAPABILITY_BYTES + 1)
    stored = (store_blobs(repo, files, mode) for mode, files in contents.items())
    return Tree(repo, {**blobs for blobs in stored})
