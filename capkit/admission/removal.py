"""Remove a capability by decision: retire it, quarantine it, or supersede it with others."""

from collections.abc import Collection, Iterator, Sequence

from capkit.admission.change import ChangeSet, Supersession, get_recorded_version
from capkit.admission.evaluation import ReplayFunction, report_invalid_results
from capkit.errors import Finding, FindingLevel, raise_if_blocking
from capkit.instructions.build import find_dangling_links
from capkit.instructions.render import LibraryExport
from capkit.library.capability import Capability
from capkit.library.graph import find_dependents
from capkit.recording.writer import (
    CommitResult,
    PendingEntry,
    check_recording_preconditions,
    get_capability_deletions,
    record_decisions,
)
from capkit.replay.comparison import Comparison, ComparisonResult, serialize_result
from capkit.state.snapshot import BUILT_STATES, Snapshot, exclude_removed
lazy from capkit.ledger.bodies import SupersedeBody


def retire_capabilities(snapshot: Snapshot, names: Sequence[str], reason: str, *, commit: bool) -> CommitResult:
    check_recording_preconditions(snapshot, "retire")
    subjects = _load_removable(snapshot, names)
    decisions = [
        PendingEntry(
            f"Retire {subject.id}",
            {
                "operation": "retire",
                "basis": "decision",
                "reason": reason,
                "capability": subject.id,
                "digest": snapshot.recorded_states[subject.id].digest,
            },
            get_capability_deletions(subject) | _get_symlink_removals(snapshot, subject),
        )
        for subject in subjects
    ]
    return record_decisions(snapshot.repo, decisions, commit=commit)


def quarantine_capabilities(snapshot: Snapshot, names: Sequence[str], reason: str, *, commit: bool) -> CommitResult:
    check_recording_preconditions(snapshot, "quarantine")
    subjects = _load_removable(snapshot, [snapshot.get_capability(name).id for name in names])
    raise_if_blocking(
        Finding(subject.path, 1, "unchanged", f"{subject.id} is already quarantined", "`capkit reverify` lifts that")
        for subject in subjects
        if snapshot.states[subject.id] == "quarantined"
    )
    decisions = [
        PendingEntry(
            f"Quarantine {subject.id}",
            {
                "operation": "quarantine",
                "reason": reason,
                "capability": subject.id,
                "digest": snapshot.recorded_states[subject.id].digest,
            },
        )
        for subject in subjects
    ]
    return record_decisions(snapshot.repo, decisions, commit=commit)


def check_dependents(snapshot: Snapshot, removed_ids: Collection[str]) -> Iterator[Finding]:
    capabilities = snapshot.library.capabilities
    for name in removed_ids:
        dependents = [
            other
            for other in find_dependents(capabilities, name)
            if other not in removed_ids and snapshot.states[other] in BUILT_STATES
        ]
        if dependents:
            problem = f"{name} is needed by {', '.join(dependents)}"
            fix = "name those in the same command, or amend them first to drop the dependency"
            yield Finding(capabilities[dependents[0]].path, 1, "has-dependents", problem, fix)


def _load_removable(snapshot: Snapshot, names: Sequence[str]) -> list[Capability]:
    subjects = {}
    for name in names:
        # The directory may have been deleted already, with no entry.
        deleted = name not in snapshot.library.capabilities and name not in snapshot.library.unreadable
        subject = (get_recorded_version(snapshot, name) if deleted else None) or snapshot.get_capability(name)
        subjects[subject.id] = subject
    raise_if_blocking(
        Finding(subject.path, 1, "not-admitted", f"{name} was never admitted", "delete its directory instead")
        for name, subject in subjects.items()
        if not exclude_removed(snapshot.recorded_states.get(name))
    )
    raise_if_blocking(check_dependents(snapshot, subjects))
    return list(subjects.values())


def _get_symlink_removals(snapshot: Snapshot, subject: Capability) -> dict[str, None]:
    """Remove the symlinks to the output of `subject` that have been dangling since its quarantine."""
    if snapshot.recorded_states[subject.id].state != "quarantined":
        return {}
    output_paths = LibraryExport(snapshot.tree, snapshot.config.targets, [subject]).files
    return dict.fromkeys(find_dangling_links(snapshot.tree, snapshot.tree, output_paths))


def check_supersessions(change_set: ChangeSet) -> Iterator[Finding]:
    """Report each superseded capability that is also changed, has an unrecorded edit, or has dependents."""
    library = change_set.snapshot.library
    changed_ids = {subject.id for subject in change_set.subjects}
    superseded = [supersession.superseded for supersession in change_set.supersessions]
    for old in superseded:
        if old.id in changed_ids:
            problem = f"{old.id} is superseded by another capability in this command"
            yield Finding(old.path, 1, "superseded", problem, "omit it from the command, or from `supersedes`")
        elif library.capabilities.get(old.id, old).digest != old.digest or old.id in library.unreadable:
            problem = f"{old.id} was edited since its last entry, and superseding it would drop that edit"
            yield Finding(old.path, 1, "edited", problem, "move the edit to its successor, and discard it here")
    yield from check_dependents(change_set.snapshot, [old.id for old in superseded])


def evaluate_supersessions(
    supersessions: Sequence[Supersession], change_set: ChangeSet, replay: ReplayFunction
) -> tuple[list[Finding], list[ComparisonResult]]:
    """Replay the guards of each superseded capability against its successors in the library of `change_set`."""
    findings: list[Finding] = []
    comparisons = []
    for supersession in supersessions:
        old = supersession.superseded
        if not old.reaches_agents:
            continue
        successors = [successor for successor in supersession.successors if successor in change_set.library]
        if not successors:
            findings.append(_report_unproven(old, old.path, "none of its successors reaches agents"))
            continue
        guards = [guard for guard in old.guards if guard.runs_task]
        if not guards:
            problem = f"{old.id} has no guard, so nothing shows that {successors[0].id} replaces it"
            findings.append(Finding(old.path, 1, "superseded-unguarded", problem, "compare the two texts", "note"))
        comparisons += [
            Comparison(successors[0], guard, agent, change_set.library, "loss", old, tuple(successors[1:]))
            for guard in guards
            for agent in change_set.config.agents
        ]
    results = replay(comparisons) if comparisons else []
    return [*findings, *(report_invalid_results(results) or _check_results(results))], results


def build_supersede_entry(supersession: Supersession, results: Sequence[ComparisonResult]) -> PendingEntry:
    old, successor_ids = supersession.superseded, [successor.id for successor in supersession.successors]
    body: SupersedeBody = {
        "operation": "supersede",
        "capability": old.id,
        "digest": old.digest,
        "by": successor_ids,
        "reason": f"Replaced by {', '.join(successor_ids)}",
        "results": [serialize_result(result) for result in results if result.comparison.previous is old],
    }
    return PendingEntry(f"Supersede {old.id}", body, get_capability_deletions(old))


def _check_results(results: Sequence[ComparisonResult]) -> Iterator[Finding]:
    passed_guards = {result.comparison.guard for result in results if result.with_arm.passes}
    for result in results:
        guard, old, name = result.comparison.guard, result.comparison.previous, result.comparison.name
        assert old is not None
        after, before = result.with_arm, result.without_arm
        counts = f"({after.passes}/{after.trials} now, {before.passes}/{before.trials} before)"
        if result.verdict == "harms":
            yield _report_unproven(old, guard.path, f"{name} passes less often {counts}")
        elif result.verdict == "inconclusive":
            yield _report_unproven(old, guard.path, f"{name} is inconclusive {counts}: {result.cause}", "undecided")
        elif guard.kind == "guard" and guard not in passed_guards:
            yield _report_unproven(old, guard.path, f"{name} never passes, so it is no evidence {counts}")


def _report_unproven(old: Capability, path: str, reason: str, level: FindingLevel = "error") -> Finding:
    fix = f"add the missing instruction to the successor, or run `capkit retire {old.id} --reason WHY` to drop it"
    return Finding(path, 1, "unproven-supersession", f"{old.id} cannot be superseded: {reason}", fix, level)
