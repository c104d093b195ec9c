"""Find the retirement candidates that can be removed together without breaking any guard.

If a retained capability makes a removed one's guard pass, the guard is transferred to it.
"""

import bisect
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from capkit.admission.change import describe_renewal
from capkit.admission.evaluation import check_baseline_results, sort_by_similarity
from capkit.audit.criteria import (
    find_untested_harm,
    get_record_case,
    list_cases_to_confirm,
    list_decided_records,
    shows_harm,
)
from capkit.audit.measurement import Measurement
from capkit.audit.queries import CapabilitySet, GuardCase, exclude_capabilities, plan_subject_comparisons
from capkit.audit.retirement_proof import CasesByCapability, RetirementProof
from capkit.git.objects import store_blobs
from capkit.git.tree import Blob, Tree
from capkit.library.capability import Capability, Guard, remove_covers
from capkit.library.layout import GUARDS_DIRECTORY
from capkit.library.loader import read_capability
from capkit.replay.comparison import Comparison, ComparisonResult, serialize_result
lazy from capkit.ledger.bodies import ResultRecord


class GuardTransfer(NamedTuple):
    owner: Capability
    guard: Guard


class NewGuardOwner(NamedTuple):
    capability: Capability
    # The guard's results with and without the new owner.
    results: list[ComparisonResult]


def can_accept_guards(new_owner: Capability, transfers: Iterable[GuardTransfer]) -> bool:
    """Return whether the fixtures of `transfers`, which keep their paths, conflict with no file of `new_owner`."""
    files = dict(new_owner.files)
    for transfer in transfers:
        fixture = _get_fixture_files(transfer.owner, transfer.guard)
        present = {name: blob for name, blob in files.items() if transfer.guard.has_data_file(name)}
        if present and (present != fixture or present.keys() & new_owner.bundled_files.keys()):
            return False
        files |= fixture
    return True


def add_transferred_guards(tree: Tree, new_owner: Capability, transfers: Sequence[GuardTransfer]) -> Capability:
    """Return `new_owner` with each guard of `transfers` that it lacks, copied without `covers`."""
    files, known = dict(new_owner.files), {guard.digest for guard in new_owner.guards}
    for owner, guard in transfers:
        if guard.digest not in known:
            known.add(guard.digest)
            name = f"{owner.id}-{guard.name}"
            while f"{GUARDS_DIRECTORY}/{name}.yaml" in files or f"{GUARDS_DIRECTORY}/{name}.yml" in files:
                name += "-again"
            files[f"{GUARDS_DIRECTORY}/{name}.yaml"] = _copy_guard_blob(tree, owner, guard)
            files |= _get_fixture_files(owner, guard)
    tasks = {**capability.tasks for capability in (*(owner for owner, _ in transfers), new_owner)}
    return read_capability(new_owner.id, files, replace(tree, files=files).read_many(files), tasks)


def _copy_guard_blob(tree: Tree, owner: Capability, guard: Guard) -> Blob:
    name = posixpath.relpath(guard.path, owner.directory)
    if not (guard.covers or guard.covers_all):
        return owner.files[name]
    data = replace(tree, files=owner.files).read_many([name])[name]
    return store_blobs(tree.repo, {name: remove_covers(data, guard.path)})[name]


def _get_fixture_files(owner: Capability, guard: Guard) -> dict[str, Blob]:
    return {name: blob for name, blob in owner.files.items() if guard.has_data_file(name)}


class RemovalSearch:
    """Narrows `removals` to a set that passes the screens of `proof`. The list only shrinks, so the search ends."""

    def __init__(
        self,
        proof: RetirementProof,
        candidates: Sequence[Capability],
        measurements: Mapping[str, Sequence[Measurement]],
    ) -> None:
        """Start with all `candidates` removed. Of candidates that substitute for each other, the first is retained."""
        self._proof = proof
        self.removals = list(candidates)
        # The with/without results of each candidate, by id.
        self.records = {subject.id: list_decided_records(measurements[subject.id]) for subject in candidates}
        self._substitutes = {
            subject.id: [*item.substitutes for item in measurements[subject.id]] for subject in candidates
        }
        # Why each retained candidate was retained, by id.
        self.retention_reasons: dict[str, str] = {}

    @property
    def retained(self) -> CapabilitySet:
        return exclude_capabilities(self._proof.library, self.removals)

    def retain_capability(self, subject: Capability, reason: str) -> None:
        self.removals.remove(subject)
        self.retention_reasons[subject.id] = reason

    def list_cases(self, subjects: Iterable[Capability]) -> CasesByCapability:
        """Return the guards that must pass without each of `subjects`."""
        config = self._proof.config
        return {subject: list_cases_to_confirm(subject, self.records[subject.id], config) for subject in subjects}

    def retain_needed(self) -> None:
        """Screen all removals at once, and retain the needed ones individually, since one may replace several."""
        while needed := self._find_needed(self.removals):
            restored_ids: set[str] = set()
            for subject in [subject for subject in self.removals if subject in needed]:
                # The masks already show which of the restored capabilities can replace a subject with substitutes.
                substitutes = self._substitutes[subject.id]
                if not restored_ids.isdisjoint(substitutes):
                    continue
                if reason := (needed if substitutes else self._find_needed([subject])).get(subject):
                    self.retain_capability(subject, reason)
                    restored_ids.add(subject.id)
            if not restored_ids:
                break
        if self._retain_harmless():
            self.retain_needed()

    def retain_regression_causes(self) -> None:
        """Retain removals until no guard of the library regresses."""
        while objection := self._proof.check_regressions(self.list_cases(self.removals), self.retained):
            self.retain_capability(objection.subject, objection.reason)
            self.retain_needed()

    def _find_needed(self, subjects: Sequence[Capability]) -> dict[Capability, str]:
        """Return the reason for each of `subjects` whose guards fail without the removals."""
        proof, retained = self._proof, self.retained
        needed = {item.subject: item.reason for item in proof.screen_removals(self.list_cases(subjects), retained)}
        passing = self.list_cases(subject for subject in subjects if subject not in needed)
        return needed | {item.subject: item.reason for item in proof.check_covers(passing, retained)}

    def _retain_harmless(self) -> bool:
        """Repeat each comparison that showed harm, without the removals. Return whether one no longer shows it."""
        comparisons = [
            item
            for item in plan_subject_comparisons(self.removals, self.retained, self._proof.config.agents)
            if shows_harm(self._select_records(item))
        ]
        for result in self._proof.run_comparisons(comparisons):
            subject = result.comparison.subject
            reason = (
                find_untested_harm(result) if result.verdict == "harms" else "it does no harm once the others are gone"
            )
            if reason:
                self.retain_capability(subject, reason)
                return True
            records = self.records[subject.id]
            records[records.index(self._select_records(result.comparison)[0])] = serialize_result(result)
        return False

    def _select_records(self, comparison: Comparison) -> list[ResultRecord]:
        case = comparison.name, comparison.agent
        return [record for record in self.records[comparison.subject.id] if get_record_case(record) == case]

    def find_new_owners(self, preferred: Sequence[Capability]) -> dict[GuardTransfer, NewGuardOwner]:
        """Return the one retained capability that makes each removed guard pass, where there is one.

        The search starts with the substitutes that the masks showed, then with `preferred`.
        """
        proof, retained = self._proof, self.retained
        failing: defaultdict[GuardTransfer, list[GuardCase]] = defaultdict(list)
        for result in proof.find_failing_cases(self.list_cases(self.removals), ()) if retained else ():
            comparison = result.comparison
            failing[GuardTransfer(comparison.subject, comparison.guard)].append(
                GuardCase(comparison.guard, comparison.agent)
            )
        candidates = {item: self._find_owner_candidate(item.owner, cases, preferred) for item, cases in failing.items()}
        results = proof.run_comparisons(
            [
                Comparison(candidate, guard, agent, retained, former_owner=owner)
                for (owner, guard), candidate in candidates.items()
                for agent in proof.config.agents
            ]
        )
        new_owners = {
            transfer: NewGuardOwner(candidate, [item for item in results if item.comparison.guard is transfer.guard])
            for transfer, candidate in candidates.items()
        }
        return {
            transfer: new_owner
            for transfer, new_owner in new_owners.items()
            if not check_baseline_results(describe_renewal(new_owner.capability), new_owner.results)
        }

    def _find_owner_candidate(
        self, owner: Capability, cases: Sequence[GuardCase], preferred: Sequence[Capability]
    ) -> Capability:
        retained = {capability.id: capability for capability in self.retained}
        if substitute := next((retained[name] for name in self._substitutes[owner.id] if name in retained), None):
            return substitute
        ordered = sorted(sort_by_similarity(owner, retained.values()), key=lambda item: item not in preferred)

        def is_sufficient(count: int) -> bool:
            return not self._proof.find_failing_cases({owner: cases}, tuple(ordered[:count]))

        return ordered[0 if is_sufficient(1) else bisect.bisect_left(range(1, len(ordered)), True, key=is_sufficient)]
