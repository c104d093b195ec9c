"""Run one audit command: as many batches of tasks as the budget can finish, continuing the earlier commands.

A batch goes through all phases of `Auditor` before the next one starts, so a cap leaves finished advice behind.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from capkit.audit.apply import require_verified_ledger
from capkit.audit.auditor import (
    ACTIVATION_REMARK,
    Auditor,
    Confirmation,
    Selection,
    build_audit_row,
    group_by_capability,
)
from capkit.audit.budget import AuditEstimate, AuditPlanner, AuditProgress, load_checkpoint, save_checkpoint
from capkit.audit.criteria import RetirementEligibility, select_audit_subjects
from capkit.audit.diagnosis import find_untestable_advice, run_static_checks
from capkit.audit.measurement import Measurement
from capkit.audit.queries import (
    ReplayAbortedError,
    TaskKey,
    group_by_task,
    is_capped,
    plan_subject_comparisons,
    prepare_audit_trials,
    report_aborted_results,
)
from capkit.audit.report import Advice, AuditReport, AuditRow
from capkit.replay.comparison import Comparison, ComparisonResult, ReplaySettings
from capkit.replay.dask_worker import get_code_version
from capkit.replay.runner import ProgressCallback, Replayer
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_json
lazy from capkit.replay.dask_client import open_cluster_executor


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditOptions:
    # Overrides `policy.max_runs`.
    max_runs: int | None = None
    # The address of a Dask cluster. None runs the trials on this machine.
    scheduler: str | None = None
    jobs: int | None = None
    fresh: bool = False


@contextlib.contextmanager
def open_audit_replayer(
    snapshot: Snapshot, options: AuditOptions, progress: ProgressCallback | None = None
) -> Iterator[Replayer]:
    policy = snapshot.config.policy
    config = replace(snapshot.config, policy=replace(policy, max_runs=options.max_runs or policy.max_runs))
    settings = ReplaySettings("audit", options.jobs, fresh=options.fresh)
    with open_cluster_executor(options.scheduler, snapshot.tree, config) as executor:
        yield Replayer(snapshot.tree, config, settings, progress, trial_executor=executor)


def run_audit(snapshot: Snapshot, names: Sequence[str], replayer: Replayer) -> AuditReport:
    """Audit the capabilities in `names`, or all built ones."""
    return AuditSession(snapshot, names, replayer).run_audit()


def run_offline_audit(snapshot: Snapshot, names: Sequence[str]) -> AuditReport:
    """Run only the static checks on the capabilities in `names`, or on all built ones."""
    require_verified_ledger(snapshot)
    subjects, untested = select_audit_subjects(snapshot, names), Advice("review", "not tested")
    rows = [build_audit_row(snapshot, item, find_untestable_advice(snapshot, item) or untested) for item in subjects]
    return AuditReport(_sort_by_tokens(rows), run_static_checks(snapshot, subjects, online=False))


def describe_environment(snapshot: Snapshot, replayer: Replayer) -> dict[str, str]:
    """Return the versions and digests, besides the library's, on which the results of an audit depend."""
    agents = [*snapshot.config.agents, *filter(None, [snapshot.config.judge])]
    identities = hash_json(list(map(replayer.get_identity, agents)))
    return {"capkit": get_code_version(), "config": snapshot.config.digest, "agents": identities}


def hash_tracked_files(snapshot: Snapshot) -> str:
    return hash_json({path: blob.id for path, blob in snapshot.tree.files.items()})


class AuditSession:
    """Owns the state of one audit command."""

    def __init__(self, snapshot: Snapshot, names: Sequence[str], replayer: Replayer) -> None:
        require_verified_ledger(snapshot)
        self._snapshot, self._replayer, agents = snapshot, replayer, snapshot.config.agents
        self._subjects = select_audit_subjects(snapshot, names)
        self._untestable = {
            item.id: advice for item in self._subjects if (advice := find_untestable_advice(snapshot, item))
        }
        testable = [subject for subject in self._subjects if subject.id not in self._untestable]
        self.comparisons = plan_subject_comparisons(testable, snapshot.built, agents)
        eligibility = RetirementEligibility(snapshot)
        self.planner = AuditPlanner(
            replayer,
            self.comparisons,
            [subject for subject in testable if not eligibility.find_exemption(subject)],
            plan_subject_comparisons(snapshot.built, (), agents),
        )
        self.checkpoint = load_checkpoint(snapshot.repo, snapshot.config.policy.evidence_days)
        self._audit_key = " ".join(sorted(set(names)))
        self._progress = self._resume_progress()
        # The model names that each agent reports today.
        self.models: dict[str, list[str | None]] = {}
        # The results that ended this command early.
        self.aborted: list[ComparisonResult] = []

    def _resume_progress(self) -> AuditProgress:
        """Return the stored progress that is still valid. A finished audit holds only for the same files."""
        snapshot = self._snapshot
        library = {capability.id: capability.digest for capability in snapshot.built}
        environment = hash_json(describe_environment(snapshot, self._replayer))
        current = AuditProgress(time.time(), environment, library, hash_tracked_files(snapshot))
        stored = self.checkpoint.audits.get(self._audit_key)
        if stored is None or self._replayer.settings.fresh or stored.environment != environment:
            return current
        if stored.is_finished and stored.tree != current.tree:
            return current
        unchanged_ids = {name for name, digest in library.items() if stored.library.get(name) == digest}
        current.started, current.models = stored.started, stored.models
        current.pending = [item for item in stored.pending if item.capability in unchanged_ids]
        for row in (row for row in stored.rows if row.capability in unchanged_ids):
            state = snapshot.states[row.capability]
            if state != row.state and row.action in ("keep", "repair"):
                reason = row.reason.removesuffix(ACTIVATION_REMARK)
                current.rows.append(replace(row, state=state, reason=reason, activates=False))
            # Advice that changes the library holds only for the library that it was tested in.
            elif state == row.state and (stored.library == library or not (row.action == "retire" or row.activates)):
                current.rows.append(row)
        return current

    def discard_progress(self) -> None:
        self._progress.started, self._progress.rows, self._progress.pending = time.time(), [], []

    def create_auditor(self) -> Auditor:
        return Auditor(self._snapshot, self._replayer, self.checkpoint.confirmations, self._progress.rows)

    def estimate_audit(self) -> AuditEstimate:
        pending = self._progress.pending
        unmeasured_ids = self._list_unsettled_ids() - {item.capability for item in pending}
        return self.planner.estimate_audit(unmeasured_ids, self._filter_nominated(self.create_auditor(), pending))

    def run_controls(self, comparisons: Sequence[Comparison]) -> bool:
        """Test the harness on `comparisons`, and discard the results of other models. Return whether it works."""
        # A judge needs controls for each rubric, so those wait for the batch that uses them.
        probes = [item for item in comparisons if not item.guard.needs_judge] or list(comparisons)
        try:
            self.models = prepare_audit_trials(self._replayer, probes)
        except ReplayAbortedError as error:
            self.aborted += error.results
            return False
        self.checkpoint.discard_other_models(self.models)
        if not has_same_models(self._progress.models, self.models):
            self.discard_progress()
        self._progress.models = self.models
        return True

    def run_audit(self) -> AuditReport:
        if self.run_controls(self.comparisons):
            self.audit_batches()
        return self.build_report()

    def audit_batches(self) -> None:
        """Settle batches until none is left, or a cap or a failure ends the command."""
        while not self.aborted and self._list_unsettled_ids():
            auditor = self.create_auditor()
            self.settle_batch(auditor, self._progress.pending or self._measure_batch(auditor))

    def _list_unsettled_ids(self) -> set[str]:
        return {item.subject.id for item in self.comparisons} - {row.capability for row in self._progress.rows}

    def _measure_batch(self, auditor: Auditor) -> list[Measurement]:
        """Measure tasks in order of priority, for as long as the budget can also confirm their nominees."""
        planner, unsettled_ids = self.planner, self._list_unsettled_ids()
        groups, measured = planner.list_task_groups(unsettled_ids), list[Measurement]()
        # The first group runs alone, and shows the price of a run.
        tasks: list[TaskKey] = groups.pop(0)
        while tasks:
            # Settled capabilities stay in the masks, so that the stored runs of an unfinished task remain usable.
            comparisons = [item for task in tasks for item in planner.tasks[task] if item.subject in auditor.library]
            outcome = auditor.measure_effects(comparisons)
            self.aborted += outcome.aborted
            measured += [item for item in outcome.measurements if item.capability in unsettled_ids]
            nominated = self._filter_nominated(auditor, measured)
            if self.aborted:
                # The nominees of an unfinished task wait for the others, with which they share a confirming run.
                measured = [item for item in measured if item not in nominated or item not in outcome.measurements]
                break
            available = planner.count_affordable_runs() - planner.estimate_removal_runs(nominated)
            tasks = []
            while groups and (available := available - sum(map(planner.estimate_task_runs, groups[0]))) >= 0:
                tasks += groups.pop(0)
        return self._filter_complete(measured)

    def _filter_complete(self, measurements: Sequence[Measurement]) -> list[Measurement]:
        """Return the `measurements` of the capabilities that have one for each of their comparisons."""
        cases = {(item.record["guard"], item.record["agent"]) for item in measurements}
        incomplete_ids = {item.subject.id for item in self.comparisons if (item.name, item.agent) not in cases}
        return [item for item in measurements if item.capability not in incomplete_ids]

    def _filter_nominated(self, auditor: Auditor, measurements: Sequence[Measurement]) -> list[Measurement]:
        advice = auditor.derive_advice(group_by_capability(measurements))
        return [item for item in measurements if advice[item.capability].action == "retire"]

    def settle_batch(
        self,
        auditor: Auditor,
        measurements: list[Measurement],
        selection: Selection | None = None,
        confirmations: Sequence[Confirmation] | None = None,
    ) -> None:
        """Run the remaining phases on `measurements`. Shards may have produced `selection` and `confirmations`."""
        progress = self._progress
        progress.pending = measurements
        if self._has_invalid_results():
            return
        self.save_progress()
        try:
            selection = selection or auditor.select_removals(measurements)
            if confirmations is None:
                comparisons = auditor.plan_confirmations(selection)
                reserve = self.planner.estimate_conclusion_runs(len(group_by_task(comparisons)))
                confirmations = auditor.confirm_removals(
                    comparisons, lambda: self.planner.count_affordable_runs() <= reserve
                )
                # A failed confirming run must stand even if the command is interrupted.
                self.save_progress()
            rows, progress.pending = auditor.conclude_audit(selection, confirmations)
            progress.rows = _merge_rows(progress.rows, rows)
        except ReplayAbortedError as error:
            self.aborted += error.results
        self.save_progress()

    def _has_invalid_results(self) -> bool:
        return not all(map(is_capped, self.aborted))

    def save_progress(self) -> None:
        """Store the checkpoint. An invalid result discards its batch, and a failed control every batch."""
        progress, failure_kinds = self._progress, {result.failure_kind for result in self.aborted}
        progress.is_finished = not self._list_unsettled_ids()
        if failure_kinds <= {"cap", "outage", "error"}:
            pending = [] if self._has_invalid_results() else progress.pending
            self.checkpoint.audits[self._audit_key] = structs.replace(progress, pending=pending)
        else:
            self.checkpoint.audits.pop(self._audit_key, None)
        save_checkpoint(self._snapshot.repo, self.checkpoint)

    def build_report(self) -> AuditReport:
        snapshot, budget = self._snapshot, self._replayer.budget
        rows = {row.capability: row for row in self._progress.rows}
        pending = group_by_capability(self._progress.pending)
        for name, advice in self.create_auditor().derive_advice(pending).items():
            row = build_audit_row(snapshot, snapshot.get_capability(name), advice)
            rows[name] = replace(row, evidence=[item.record for item in pending[name]])
        unconfirmed_ids = {
            name
            for name, row in rows.items()
            if row.action == "retire" and (name in pending or self._has_invalid_results())
        }
        for name in unconfirmed_ids:
            reason = f"{rows[name].reason}, but the audit ended before its removal was tested"
            rows[name] = replace(rows[name], action="review", reason=reason, new_guard_owners={})
        invalid = {item.comparison.subject.id: item.cause for item in self.aborted if not is_capped(item)}
        not_reached = []
        for subject in self._subjects:
            if subject.id in unconfirmed_ids or subject.id not in {*rows, *invalid, *self._untestable}:
                not_reached.append(subject.id)
            if subject.id not in rows or subject.id in invalid:
                cause = invalid.get(subject.id)
                advice = Advice("review", cause, "invalid") if cause else Advice("review", "not reached")
                rows[subject.id] = build_audit_row(snapshot, subject, self._untestable.get(subject.id, advice))
        findings = [*report_aborted_results(self.aborted), *run_static_checks(snapshot, self._subjects, online=True)]
        return AuditReport(_sort_by_tokens(list(rows.values())), findings, not_reached, budget.runs, budget.cost)


def has_same_models(recorded: Mapping[str, Sequence[str | None]], current: Mapping[str, Sequence[str | None]]) -> bool:
    """Return whether each agent in `recorded` still reports one of its recorded model names."""
    return all(not set(models).isdisjoint(current.get(agent, models)) for agent, models in recorded.items())


def _merge_rows(earlier: Sequence[AuditRow], later: Sequence[AuditRow]) -> list[AuditRow]:
    """Return the rows of both batches. A recipient of guards in both keeps the evidence for all of them."""
    rows = {row.capability: row for row in earlier}
    for row in later:
        evidence = rows[row.capability].evidence if row.capability in rows else []
        rows[row.capability] = replace(row, evidence=[*evidence, *row.evidence])
    return list(rows.values())


def _sort_by_tokens(rows: Sequence[AuditRow]) -> list[AuditRow]:
    return sorted(rows, key=lambda row: (-row.tokens, row.capability))
