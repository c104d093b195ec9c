"""The base and the result of a merge, and the difference between their libraries.

The difference is computed from content, so what a branch's entries claim cannot hide a change.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from capkit.admission.change import (
    CapabilityChange,
    ChangeSet,
    Supersession,
    describe_change,
    get_recorded_version,
    plan_changes,
)
from capkit.errors import Finding
from capkit.git.queries import has_uncommitted_changes
from capkit.git.repository import Repository
from capkit.git.tree import Tree, compute_merge_tree, read_commit_tree
from capkit.importer.sources import check_inherited
from capkit.ledger.entry import Entry
from capkit.library.capability import Capability, Receipt
from capkit.library.config import Config
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY
from capkit.state.snapshot import Snapshot, exclude_removed


@dataclass(frozen=True, eq=False)
class MergeContext:
    base_commit: str
    head_commit: str
    base: Snapshot
    result: Snapshot
    # Receipts that exist only in the author's clone. They count before a push, and never in CI.
    unpublished: tuple[Receipt, ...] = ()

    @classmethod
    def from_branch(cls, repo: Repository, base: str, head: str) -> MergeContext:
        base_commit, head_commit = repo.resolve_commit(base), repo.resolve_commit(head)
        repo = repo.without_cache()
        result = compute_merge_tree(repo, base_commit, head_commit)
        return cls._from_result(base_commit, head_commit, result)

    @classmethod
    def from_push(cls, repo: Repository, old: str | None, new: str) -> MergeContext:
        """Compare `new` with `old` directly, since a merge would hide what a force push drops. A first push is its
        own base.
        """
        ids = repo.resolve_commit(old if old and old.strip("0") else new), repo.resolve_commit(new)
        return cls._from_result(*ids, read_commit_tree(repo.without_cache(), ids[1]))

    @classmethod
    def _from_result(cls, base_commit: str, head_commit: str, result: Tree) -> MergeContext:
        base = Snapshot(read_commit_tree(result.repo, base_commit), base_commit=base_commit)
        return cls(base_commit, head_commit, base, replace(base, tree=result, branch_commit=head_commit))

    @property
    def repo(self) -> Repository:
        return self.base.repo

    @property
    def introduces_capkit(self) -> bool:
        return CONFIG_FILE not in self.base.tree.files and not self.base.ledger.recorded

    @property
    def config(self) -> Config:
        """The configuration that the gate applies: that of the base, or of the branch if the base has none."""
        return self.base.config if CONFIG_FILE in self.base.tree.files else self.result.config

    def report_uncommitted_changes(self) -> list[Finding]:
        """Note uncommitted changes, which a passing gate does not cover."""
        is_checked_out = self.repo.find_commit("HEAD") == self.head_commit
        if not (
            is_checked_out and has_uncommitted_changes(self.repo, CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY, CONFIG_FILE)
        ):
            return []
        problem = (
            f"uncommitted changes to {CAPABILITIES_DIRECTORY}/, {LEDGER_DIRECTORY}/ or {CONFIG_FILE} were not judged"
        )
        return [Finding("", 1, "uncommitted", problem, "commit them, and run the gate again", "note")]

    def list_new_entries(self, name: str, *operations: str) -> list[Entry]:
        """Return the entries that the branch adds for the capability `name` with one of `operations`."""
        return [entry for entry in self._new_entries.get(name, ()) if entry.operation in operations]

    @cached_property
    def _new_entries(self) -> Mapping[str, list[Entry]]:
        entries_by_id = defaultdict(list)
        for entry in self.result.ledger.entries:
            if entry.path not in self.base.tree.files:
                body = entry.body
                for name in body["capabilities"] if body["operation"] == "inherit" else [body.get("capability", "")]:
                    entries_by_id[name].append(entry)
        return entries_by_id


@dataclass(frozen=True, slots=True)
class LibraryDiff:
    changes: list[CapabilityChange] = field(default_factory=list)
    # The base's versions of the capabilities that agents no longer get, or that are removed from quarantine.
    removals: list[Capability] = field(default_factory=list)
    # Imported from text that the base's agents already loaded.
    imports: list[Capability] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def diff_libraries(merge: MergeContext) -> LibraryDiff:
    result = merge.result
    diff = LibraryDiff(removals=_list_removals(merge))
    subjects = [subject for subject in result.library.capabilities.values() if _needs_evaluation(merge, subject)]
    imported_ids = [subject.id for subject in subjects if merge.list_new_entries(subject.id, "inherit")]
    import_findings = check_inherited(merge.base, result, imported_ids) if imported_ids else []
    for subject in subjects:
        import_errors = [finding for finding in import_findings if finding.path.startswith(f"{subject.directory}/")]
        if subject.id in imported_ids and exclude_removed(merge.base.recorded_states.get(subject.id)):
            problem, fix = f"{subject.id} is in the library already, and cannot be imported", "drop that entry"
            diff.findings.append(Finding(subject.path, 1, "not-inherited", problem, fix))
            continue
        if result.states[subject.id] == "quarantined" and result.recorded_states[subject.id].digest != subject.digest:
            problem = f"this branch records, quarantines and edits {subject.id}, so the gate cannot evaluate it"
            fix = "restore the recorded version, and edit it after this branch is merged"
            diff.findings.append(Finding(subject.path, 1, "edited", problem, fix, needs_signature=True))
            continue
        if import_errors and result.states[subject.id] != "edited" and not _is_recorded_as_proven(merge, subject):
            diff.findings.extend(import_errors)
            continue
        if subject.id in imported_ids and not import_errors:
            diff.imports.append(subject)
            previous: Capability | None = subject
        else:
            previous = get_recorded_version(merge.base, subject.id)
        diff.changes.append(_describe_merge_change(merge, subject, previous))
    return diff


def check_recorded(merge: MergeContext, change: CapabilityChange) -> Iterator[Finding]:
    """Report `change` if no ledger entry records it."""
    subject = change.subject
    state = merge.result.states[subject.id]
    if not merge.result.is_unrecorded(subject.id):
        return
    admit_fix = f"a key with the admit role runs `capkit admit {subject.id}`"
    amend_fix = f"a key with the admit role runs `capkit amend {subject.id} --reason WHY`"
    if state == "candidate":
        yield Finding(
            subject.path, 1, "not-admitted", f"{subject.id} has not been admitted", admit_fix, needs_signature=True
        )
        return
    for guard in change.dropped_guards:
        problem = "this guard was changed or removed with no signed amendment"
        yield Finding(guard.path, 1, "guard-changed", problem, amend_fix, needs_signature=True)
    if change.reaches_agents or not change.dropped_guards:
        problem = f"{subject.id} was edited since its last entry"
        yield Finding(
            subject.path, 1, "edited", problem, admit_fix if change.adds_text else amend_fix, needs_signature=True
        )


def is_unrecorded_on_base(merge: MergeContext, subject: Capability) -> bool:
    """Return whether the base has the same unrecorded version. The gate refuses it without running trials."""
    before = merge.base.library.capabilities.get(subject.id)
    is_unrecorded = merge.result.is_unrecorded(subject.id)
    return is_unrecorded and before is not None and before.digest == subject.digest


def _needs_evaluation(merge: MergeContext, subject: Capability) -> bool:
    state, before = merge.result.states[subject.id], merge.base.recorded_states.get(subject.id)
    if state == "quarantined":
        # Lifting a quarantine trusts the quarantined version, so that version is evaluated now.
        return (
            before is None
            or not exclude_removed(before)
            or before.digest != merge.result.recorded_states[subject.id].digest
        )
    return before is None or (before.state, before.digest) != (state, subject.digest) or _is_renewed(merge, subject)


def _is_renewed(merge: MergeContext, subject: Capability) -> bool:
    return bool(merge.list_new_entries(subject.id, "admit", "confirm"))


def _is_recorded_as_proven(merge: MergeContext, subject: Capability) -> bool:
    """Return whether the ledger records `subject` as proven. An inherited capability is not, even in quarantine."""
    before, after = merge.base.recorded_states.get(subject.id), merge.result.recorded_states.get(subject.id)
    if after and after.state == "quarantined":
        return _is_renewed(merge, subject) or (before is not None and before.state == "active")
    return after is None or after.state != "inherited"


def _describe_merge_change(merge: MergeContext, subject: Capability, previous: Capability | None) -> CapabilityChange:
    before, active = merge.base.recorded_states.get(subject.id), _is_recorded_as_proven(merge, subject)
    returns = before is not None and before.state == "quarantined"
    renews = active and (_is_renewed(merge, subject) or before is None or before.state != "active")
    return describe_change(merge.result, subject, previous, active=active, renews=renews, returns=returns)


def plan_merge_changes(
    merge: MergeContext, changes: Sequence[CapabilityChange], supersessions: Sequence[Supersession] = ()
) -> ChangeSet:
    """Plan `changes` on the merge result, under the policy of the base."""
    return plan_changes(
        merge.result,
        changes,
        local_receipts=merge.unpublished,
        config=merge.config,
        supersessions=supersessions,
        lifts_quarantine=False,
    )


def _list_removals(merge: MergeContext) -> list[Capability]:
    base, retained_ids = merge.base, {capability.id for capability in merge.result.built}
    retained_ids |= {
        name for name, state in base.states.items() if state == merge.result.states.get(name) == "quarantined"
    }
    removed_ids = [
        name
        for name, recorded in base.recorded_states.items()
        if exclude_removed(recorded) and name not in retained_ids
    ]
    versions = (get_recorded_version(base, name) for name in removed_ids)
    return [version for version in versions if version and version.reaches_agents]
