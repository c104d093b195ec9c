"""Test whether retired capabilities help again, and restore one."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from capkit.admission.admit import DecisionOutcome, admit_capabilities
from capkit.admission.candidate import require_unused_id
from capkit.admission.evaluation import ReplayFunction, report_invalid_results
from capkit.audit.apply import require_verified_ledger
from capkit.audit.auditor import build_audit_row
from capkit.audit.criteria import find_guard_defects, format_pass_counts, select_decisive_record
from capkit.audit.queries import (
    ReplayAbortedError,
    is_capped,
    plan_subject_comparisons,
    prepare_audit_trials,
    serialize_results,
)
from capkit.audit.report import Advice, AuditReport, AuditRow
from capkit.documents.schema import find_closest_match
from capkit.errors import CapkitError, Finding, InputError, UndecidedError
from capkit.library.capability import Capability
from capkit.recording.writer import get_capability_blobs
from capkit.replay.comparison import BENEFICIAL_VERDICTS, Comparison, ComparisonResult
from capkit.replay.runner import Replayer
from capkit.state.snapshot import REMOVED_STATES, Snapshot, find_version
from capkit.transaction import write_blobs


def find_retired_version(snapshot: Snapshot, name: str) -> Capability:
    """Return `name` as it was retired, or the newest earlier version if a squash merge dropped that commit."""
    if snapshot.states.get(name) not in REMOVED_STATES:
        suggestion = find_closest_match(
            name, (other for other, state in snapshot.states.items() if state in REMOVED_STATES)
        )
        fix = f'write "{suggestion}"' if suggestion else "`capkit list` shows the states"
        raise InputError("not-retired", f"{name} is {snapshot.states.get(name, 'unknown')}, not retired", fix)
    digests = [snapshot.recorded_states[name].digest]
    for entry in reversed(snapshot.ledger.entries):
        digests_by_id = entry.body.get("capabilities", {entry.body.get("capability"): entry.body.get("digest")})
        digests += filter(None, [digests_by_id.get(name)])
    *newer, oldest = dict.fromkeys(digests)
    for digest in newer:
        with contextlib.suppress(UndecidedError):
            return find_version(snapshot.repo, name, digest)
    return find_version(snapshot.repo, name, oldest)


def add_restored_candidate(snapshot: Snapshot, name: str) -> Snapshot:
    """Return `snapshot` with the retired capability `name` added as a candidate, without writing files."""
    snapshot.require_valid_ledger()
    version = find_retired_version(snapshot, name)
    require_unused_id(snapshot.repo, name)
    # A shared task that still exists keeps its current content, which other capabilities were proven on.
    files = {path: snapshot.tree.files.get(path, blob) for path, blob in version.repository_files.items()}
    return Snapshot(snapshot.tree.with_changes(files))


def restore_capability(restored: Snapshot, name: str, replayer: Replayer, *, commit: bool) -> DecisionOutcome:
    outcome = admit_capabilities(restored, [name], _create_repeating_replay(replayer), commit=commit)
    if outcome.recorded:
        return outcome
    fix = f"to work on it first, run `capkit restore {name} --candidate`"
    note = Finding("", 1, "still-retired", f"{name} stays retired", fix, "note")
    return replace(outcome, findings=[*outcome.findings, note])


def restore_candidate(restored: Snapshot, name: str) -> list[str]:
    files = get_capability_blobs(restored.get_capability(name))
    write_blobs(restored.repo, files)
    return list(files)


def audit_retired(snapshot: Snapshot, names: Sequence[str], replayer: Replayer) -> AuditReport:
    """Test the retired capabilities in `names`, or all, as additions to the library. Advise "restore" if one helps."""
    require_verified_ledger(snapshot)
    versions, notes = [find_retired_version(snapshot, name) for name in dict.fromkeys(names)], []
    for name in [] if names else [name for name, state in snapshot.states.items() if state in REMOVED_STATES]:
        try:
            versions.append(find_retired_version(snapshot, name))
        except CapkitError as error:
            notes += [replace(finding, level="note") for finding in error.findings]
    testable = [item for item in versions if item.reaches_agents and not find_guard_defects(item, snapshot.config)]
    results = _create_repeating_replay(replayer)(
        plan_subject_comparisons(testable, snapshot.built, snapshot.config.agents)
    )
    rows = [
        _build_retired_row(snapshot, version, [item for item in results if item.comparison.subject is version])
        for version in versions
    ]
    capped = list(dict.fromkeys(result.comparison.subject.id for result in results if is_capped(result)))
    return AuditReport(
        rows, [*report_invalid_results(results), *notes], capped, replayer.budget.runs, replayer.budget.cost
    )


def _create_repeating_replay(replayer: Replayer) -> ReplayFunction:
    """Return a replay function that does not reuse the trials that admitted or retired a capability."""

    def replay_comparisons(comparisons: Sequence[Comparison]) -> list[ComparisonResult]:
        # `run_comparisons` reports a failed control again, without repeating it.
        with contextlib.suppress(ReplayAbortedError):
            prepare_audit_trials(replayer, comparisons)
        return replayer.run_comparisons([replace(comparison, repeat=True) for comparison in comparisons])

    return replay_comparisons


def _build_retired_row(snapshot: Snapshot, version: Capability, results: Sequence[ComparisonResult]) -> AuditRow:
    return replace(
        build_audit_row(snapshot, version, _derive_restore_advice(version, results)),
        evidence=serialize_results(results),
    )


def _derive_restore_advice(version: Capability, results: Sequence[ComparisonResult]) -> Advice:
    if not results:
        return Advice("leave", "it has no guard that can be run")
    records = serialize_results(results)
    record = select_decisive_record(records)
    result = results[records.index(record)]
    if result.verdict in ("invalid", "inconclusive"):
        return Advice("review", result.cause, result.verdict)
    if result.verdict in BENEFICIAL_VERDICTS:
        return Advice("restore", f"{format_pass_counts(record)}; run `capkit restore {version.id}`", result.verdict)
    return Advice("leave", format_pass_counts(record), result.verdict)
