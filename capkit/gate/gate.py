"""Evaluate a merge in three phases, from the least to the most expensive.

1. Integrity: the ledger only grows, and the configuration is signed.
2. Static checks: the content and the signatures of the changes, with no model call and no command.
3. Replay: invalidation triggers, changed capabilities, retirements and supersessions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from capkit.admission.approvals import apply_waiver, check_scripts_signed
from capkit.admission.change import CapabilityChange, Supersession
from capkit.admission.evaluation import evaluate_changes
from capkit.admission.invalidation import check_invalidation_triggers
from capkit.admission.removal import evaluate_supersessions
from capkit.admission.requirements import check_requirements, check_scopes
from capkit.audit.queries import exclude_capabilities
from capkit.checks.references import check_references
from capkit.checks.snapshot import (
    check_config,
    check_config_signed,
    check_settings_signed,
    check_snapshot,
    downgrade_findings,
    is_warning_only,
)
from capkit.errors import CapkitError, Finding, filter_blocking
from capkit.gate.approvals import check_second_person
from capkit.gate.diff import (
    LibraryDiff,
    MergeContext,
    check_recorded,
    diff_libraries,
    is_unrecorded_on_base,
    plan_merge_changes,
)
from capkit.gate.removals import (
    RetirementClaims,
    find_proposed_supersessions,
    find_recorded_supersessions,
    find_retirement_claims,
    is_approved_with_successor,
    replay_retirements,
    share_activation_runs,
)
from capkit.git.tree import Tree
from capkit.instructions.bypass import check_bypass
from capkit.instructions.lint import check_size_limits
from capkit.ledger.history import check_append_only, check_commits
from capkit.library.capability import Capability
from capkit.library.config import Config
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY, get_capability_directory
from capkit.replay.comparison import ComparisonResult
from capkit.replay.runner import Replayer
from capkit.replay.workspace import find_agent_files, pin_agent_files
from capkit.state.staleness import find_stale_capabilities

type ReplayFactory = Callable[[Tree, Config], Replayer]


@dataclass(frozen=True, slots=True)
class GateResult:
    findings: list[Finding]
    results: list[ComparisonResult] = field(default_factory=list)
    diff: LibraryDiff = field(default_factory=LibraryDiff)


@dataclass(frozen=True, slots=True)
class _Removals:
    retirements: RetirementClaims
    supersessions: list[Supersession]


def evaluate_merge(merge: MergeContext, start_replay: ReplayFactory | None) -> GateResult:
    """Run the gate on `merge`. If `start_replay` is None, skip the replay phase."""
    policy_trees = [merge.result.tree if merge.introduces_capkit else merge.base.tree]
    try:
        result = _run_phases(merge, start_replay)
    except CapkitError as error:
        if not is_warning_only(policy_trees):
            raise
        return GateResult(downgrade_findings(error.findings))
    if filter_blocking(result.findings) and is_warning_only(policy_trees):
        return replace(result, findings=downgrade_findings(result.findings))
    return result


def _run_phases(merge: MergeContext, start_replay: ReplayFactory | None) -> GateResult:
    if findings := _check_integrity(merge):
        return GateResult(findings)

    snapshot_findings = check_snapshot(merge.result, strict=True)
    if merge.result.library.unreadable:
        return GateResult(snapshot_findings)
    diff = diff_libraries(merge)
    removals = _Removals(find_retirement_claims(merge), find_recorded_supersessions(merge))
    content_findings = list(dict.fromkeys([*snapshot_findings, *_check_content(merge, diff)]))
    static_findings = [*content_findings, *_check_authorization(merge, diff, removals)]
    static_findings += check_references(merge.base.tree, merge.result)

    # Only content errors prevent a replay, so a contributor with no key gets the verdict too.
    refused_paths = {finding.path for finding in filter_blocking(content_findings)}
    # An error outside the library, such as a refused instruction file, would invalidate both arms.
    if start_replay is None or not all(path.startswith(f"{CAPABILITIES_DIRECTORY}/") for path in refused_paths):
        return GateResult(static_findings, diff=diff)
    changes = [
        change
        for change in diff.changes
        if refused_paths.isdisjoint(change.subject.repository_files)
        and not is_unrecorded_on_base(merge, change.subject)
    ]
    replay_findings, results = _replay_merge(merge, changes, removals, start_replay)
    return GateResult([*static_findings, *replay_findings], results, diff)


def _check_integrity(merge: MergeContext) -> list[Finding]:
    """Check the ledger and the configuration. Every later check depends on both."""
    base, result = merge.base, merge.result
    findings = [
        *check_append_only(base.tree, base.ledger, result.tree, result.ledger),
        *result.ledger.findings,
        *check_commits(merge.repo, merge.base_commit, merge.head_commit),
    ]
    if CONFIG_FILE not in result.tree.files and not merge.introduces_capkit:
        return [*findings, Finding(CONFIG_FILE, 1, "config-removed", f"the branch removes {CONFIG_FILE}", "restore it")]
    return findings or check_config(result) or list(check_config_signed(result))


def _check_content(merge: MergeContext, diff: LibraryDiff) -> Iterator[Finding]:
    base, result = merge.base, merge.result
    yield from diff.findings
    yield from check_requirements(plan_merge_changes(merge, diff.changes))
    yield from check_bypass(base, result, merge.config.policy.unmanaged)
    yield from check_size_limits(base, result.tree, result.config, result.built)


def _check_authorization(merge: MergeContext, diff: LibraryDiff, removals: _Removals) -> Iterator[Finding]:
    """Report each change or removal that lacks a ledger entry, a signature or an approval."""
    for change in diff.changes:
        yield from check_recorded(merge, change)
    yield from check_scopes(plan_merge_changes(merge, diff.changes))
    if not merge.introduces_capkit:
        yield from check_scripts_signed(merge.base, merge.result)
        yield from check_settings_signed(merge.base, merge.result, merge.config.policy)
    yield from removals.retirements.findings
    unproven_removals = [
        removed
        for removed in _list_manual_removals(merge, diff)
        if removed.id not in removals.retirements.names
        and not is_approved_with_successor(removed, removals.supersessions, diff.changes)
    ]
    unreviewed = exclude_capabilities(removals.retirements.unreviewed, unproven_removals)
    yield from check_second_person(merge, diff, [*unproven_removals, *unreviewed])


def _replay_merge(
    merge: MergeContext, changes: Sequence[CapabilityChange], removals: _Removals, start_replay: ReplayFactory
) -> tuple[list[Finding], list[ComparisonResult]]:
    findings = check_invalidation_triggers(merge.base, merge.result)
    replayer = start_replay(_build_workspace_tree(merge), replace(merge.config, targets=merge.result.config.targets))
    change_set = plan_merge_changes(merge, changes, find_proposed_supersessions(merge, changes))
    evaluation = evaluate_changes(change_set, share_activation_runs(merge, changes, replayer))
    for subject in change_set.subjects:
        findings += apply_waiver(merge.result, subject, evaluation.findings[subject.id], evaluation.results[subject.id])
    retirement_findings, retirement_results = replay_retirements(
        merge, removals.retirements.subjects, change_set.library, replayer
    )
    supersession_findings, supersession_results = evaluate_supersessions(
        [*removals.supersessions, *change_set.supersessions], change_set, replayer.run_comparisons
    )
    return (
        [*findings, *retirement_findings, *supersession_findings],
        [*evaluation.all_results, *retirement_results, *supersession_results],
    )


def _list_manual_removals(merge: MergeContext, diff: LibraryDiff) -> Iterator[Capability]:
    """Yield the removals in `diff`, except quarantines of stale capabilities, which the gate itself requests."""
    result = merge.result
    quarantined = {removed.id for removed in diff.removals if result.states.get(removed.id) == "quarantined"}
    if quarantined:
        new_entries = result.tree.list_files_under(LEDGER_DIRECTORY).keys() - merge.base.tree.files.keys()
        # Use the base's triggers, or the branch could add one that has already tripped.
        base_files = {
            path: blob
            for name in quarantined
            for path, blob in merge.base.tree.list_files_under(get_capability_directory(name)).items()
        }
        tree = result.tree.with_changes(dict.fromkeys(new_entries) | base_files)
        quarantined &= find_stale_capabilities(replace(result, tree=tree)).keys()
    return (removed for removed in diff.removals if removed.id not in quarantined)


def _build_workspace_tree(merge: MergeContext) -> Tree:
    """Return the merge result with the base's agent scripts and settings, so that a branch cannot select its judge."""
    if merge.introduces_capkit:
        return merge.result.tree.with_changes(find_agent_files(merge.base.tree, merge.config))
    return pin_agent_files(merge.result.tree, merge.base.tree, merge.config)
