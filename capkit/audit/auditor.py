"""The phases of an audit. Each takes and returns serializable values, so a shard can call one on part of the work.

1. `measure_effects` compares each guard with and without its capability, on shared runs.
2. `select_removals` nominates capabilities, and screens their removal.
3. `confirm_removals` runs the guards of the removals on new trials of the library without them.
4. `conclude_audit` checks the remaining guards, and returns the advice. `apply` records it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import Struct, structs

from capkit.audit.budget import ConfirmationAttempt
from capkit.audit.criteria import (
    RetirementEligibility,
    derive_advice,
    find_activating_agent,
    format_pass_counts,
    get_confirmation_test,
    get_record_case,
    was_proven_cheaper,
)
from capkit.audit.diagnosis import diagnose_failures
from capkit.audit.measurement import Measurement, MeasurementOutcome, measure_effects
from capkit.audit.queries import (
    CapabilitySet,
    GuardCase,
    exclude_capabilities,
    has_passed,
    is_capped,
    plan_subject_comparisons,
    raise_if_aborted,
    serialize_results,
)
from capkit.audit.removal import GuardTransfer, NewGuardOwner, RemovalSearch, can_accept_guards
from capkit.audit.report import Advice, AuditRow, ResultRecord, get_arm_counts
from capkit.audit.retirement_proof import RetirementProof, TrialProgress, format_failed_test, plan_pass_rate_tests
from capkit.checks.snapshot import check_capability
from capkit.errors import filter_blocking
from capkit.instructions.inline import LoadAnalyzer, estimate_request_tokens, get_origin_file
from capkit.instructions.targets import AGENTS_FILE
from capkit.library.capability import Capability
from capkit.replay.comparison import (
    BENEFICIAL_VERDICTS,
    Comparison,
    ComparisonResult,
    plan_guard_comparisons,
)
from capkit.replay.runner import Replayer
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_json

type MeasurementsByCapability = dict[str, list[Measurement]]

ACTIVATION_REMARK = "; it can become active"
_INPUT_DIGEST_LENGTH = 10


class Selection(Struct, frozen=True):
    """The output of `select_removals`."""

    measurements: list[Measurement]
    # The with/without results of each capability to remove, by id.
    removals: dict[str, list[ResultRecord]]
    # Why each of the other nominees is retained, by id.
    retention_reasons: dict[str, str]
    # The ids of the nominees that were retained because a guard fails without them.
    needed_ids: list[str]


class Confirmation(Struct, frozen=True):
    """The confirming run of one guard on one agent."""

    capability: str
    record: ResultRecord
    # None if the budget ended first.
    is_accepted: bool | None


class Conclusion(NamedTuple):
    rows: list[AuditRow]
    # The measurements of the nominees whose confirming runs are unfinished.
    pending: list[Measurement]


class Auditor:
    """Runs the phases on the built library of `snapshot`, less the retirements among the `settled` rows."""

    def __init__(
        self,
        snapshot: Snapshot,
        replayer: Replayer,
        attempts: dict[str, ConfirmationAttempt],
        settled: Iterable[AuditRow] = (),
    ) -> None:
        """`attempts` has the failed and unfinished confirming runs, and `confirm_removals` updates it."""
        self._snapshot, self._replayer, self._config, self._attempts = snapshot, replayer, replayer.config, attempts
        self._eligibility = RetirementEligibility(snapshot)
        retirements = {row.capability: row for row in settled if row.action == "retire"}
        self._guard_recipients = {*row.new_guard_owners.values() for row in retirements.values()}
        self.library = tuple(capability for capability in snapshot.built if capability.id not in retirements)
        self._capabilities = {capability.id: capability for capability in self.library}
        self._library_digest = hash_json({capability.id: capability.digest for capability in self.library})
        load_analyzer = LoadAnalyzer(snapshot.tree, self._config.targets)
        self._proof = RetirementProof(replayer, load_analyzer, self.library, snapshot.built)

    def measure_effects(self, comparisons: Sequence[Comparison]) -> MeasurementOutcome:
        return self._measure_in_library(comparisons, self.library)

    def _measure_in_library(self, comparisons: Sequence[Comparison], library: CapabilitySet) -> MeasurementOutcome:
        # A direct comparison runs until it decides on the cost too, and never splits a dependency from its dependents.
        unmasked_ids = {
            item.subject.id
            for item in comparisons
            if self._eligibility.is_required_by_others(item.subject)
            or was_proven_cheaper(self._snapshot, item.subject.id)
        }
        return measure_effects(self._replayer, [replace(item, library=library) for item in comparisons], unmasked_ids)

    def _remeasure_capabilities(self, names: Iterable[str], library: CapabilitySet) -> MeasurementsByCapability:
        subjects = [self._capabilities[name] for name in names]
        outcome = self._measure_in_library(plan_subject_comparisons(subjects, library, self._config.agents), library)
        raise_if_aborted(outcome.aborted)
        return group_by_capability(outcome.measurements)

    def derive_advice(self, measurements: MeasurementsByCapability) -> dict[str, Advice]:
        def find_exemption(name: str) -> Advice | None:
            if name in self._guard_recipients:
                return Advice("keep", "it takes over the guard of a retired capability")
            return self._eligibility.find_exemption(self._capabilities[name])

        return {name: derive_advice(group, self._config, find_exemption(name)) for name, group in measurements.items()}

    def select_removals(self, measurements: Sequence[Measurement]) -> Selection:
        """Nominate capabilities by their `measurements`, and narrow them to a set whose guards pass without it."""
        evidence = group_by_capability(measurements)
        advice = self.derive_advice(evidence)
        # A harmful capability may be why another's guard fails in both arms, or in half of the masks.
        if harmful := [name for name, item in advice.items() if (item.action, item.verdict) == ("retire", "harms")]:
            unclear = [name for name, item in advice.items() if _is_unclear(item, evidence[name])]
            library = exclude_capabilities(self.library, (self._capabilities[name] for name in harmful))
            for name, group in self._remeasure_capabilities(unclear, library).items():
                evidence[name] = group if advice[name].verdict == "helps" else list(map(_withdraw_weak_gain, group))
            advice = self.derive_advice(evidence)
        nominees = [self._capabilities[name] for name, item in advice.items() if item.action == "retire"]
        search = RemovalSearch(self._proof, sorted(nominees, key=self._get_retention_rank), evidence)
        # A run that failed in this very library is repeated from its stored trials, so the others keep theirs.
        for comparison in plan_pass_rate_tests(search.list_cases(nominees), (), "confirm"):
            attempt = self._get_attempt(comparison)
            is_final = attempt and attempt.is_rejected and attempt.library != self._library_digest
            if attempt and is_final and comparison.subject in search.removals:
                search.retain_capability(comparison.subject, _format_rejection(attempt.record))
        rejected_ids = set(search.retention_reasons)
        search.retain_needed()
        return Selection(
            [*group for group in evidence.values()],
            {subject.id: search.records[subject.id] for subject in search.removals},
            search.retention_reasons,
            [name for name in search.retention_reasons if name not in {*rejected_ids, *harmful}],
        )

    def _get_retention_rank(self, subject: Capability) -> tuple[bool, bool, int, str]:
        is_narrow = subject.load != "always" or get_origin_file(subject) not in ("", AGENTS_FILE)
        return is_narrow, self._eligibility.is_inherited(subject), estimate_request_tokens(subject), subject.id

    def _get_attempt(self, comparison: Comparison) -> ConfirmationAttempt | None:
        return None if self._replayer.settings.fresh else self._attempts.get(_format_attempt_key(comparison))

    def _resume_search(self, selection: Selection) -> RemovalSearch:
        removals = [self._capabilities[name] for name in selection.removals]
        search = RemovalSearch(self._proof, removals, group_by_capability(selection.measurements))
        search.records |= {name: list(records) for name, records in selection.removals.items()}
        search.retention_reasons |= selection.retention_reasons
        return search

    def plan_confirmations(self, selection: Selection) -> list[Comparison]:
        search = self._resume_search(selection)
        return plan_pass_rate_tests(search.list_cases(search.removals), search.retained, "confirm")

    def confirm_removals(
        self, comparisons: Sequence[Comparison], is_budget_low: Callable[[], bool] = lambda: False
    ) -> list[Confirmation]:
        """Run `comparisons`, some or all of `plan_confirmations`.

        Once `is_budget_low` and some capability is confirmed, the rest stay undecided, so that it can be applied.
        """
        results = self._proof.run_pass_rate_tests(
            {item: get_confirmation_test(item.subject, self._config) for item in comparisons},
            stream="confirm",
            progress={item: self._resume_confirmation(item) for item in comparisons},
            is_budget_low=is_budget_low,
        )
        counted = [self._discard_passes(result) if result.verdict == "invalid" else result for result in results]
        confirmations = list(map(self._record_confirmation, counted, serialize_results(counted), strict=True))
        raise_if_aborted([result for result in results if not is_capped(result)])
        raise_if_aborted(results)
        return confirmations

    def _discard_passes(self, result: ComparisonResult) -> ComparisonResult:
        """Return what stands of the invalid confirming run `result`: its rejection, or else only its failures."""
        arm, test = result.without_arm, get_confirmation_test(result.comparison.subject, self._config)
        if test.decide_acceptance(arm.passes, arm.trials) is False:
            return replace(result, verdict="inconclusive")
        failures = replace(arm, passes=0, trials=arm.trials - arm.passes)
        return replace(result, verdict="inconclusive", without_arm=failures, more_runs=test.min_trials[0])

    def _resume_confirmation(self, comparison: Comparison) -> TrialProgress:
        """Return the counts from which the confirming run of `comparison` continues.

        Earlier failures always count. Earlier passes do not once the agent, the guard or a loaded text has changed.
        """
        if (attempt := self._get_attempt(comparison)) is None:
            return TrialProgress()
        passes, trials = get_arm_counts(attempt.record, "without")
        if not set(attempt.inputs) <= set(self._hash_inputs(comparison)):
            passes, trials = 0, trials - passes
        return TrialProgress(passes, trials, attempt.record["runs"])

    def _hash_inputs(self, comparison: Comparison) -> tuple[str, ...]:
        texts = (capability.text for capability in comparison.library)
        inputs = (self._replayer.get_identity(comparison.agent), comparison.guard.digest, *texts)
        return tuple(hash_json(item)[:_INPUT_DIGEST_LENGTH] for item in inputs)

    def _record_confirmation(self, result: ComparisonResult, record: ResultRecord) -> Confirmation:
        key = _format_attempt_key(result.comparison)
        is_accepted = None if result.more_runs else has_passed(result)
        earlier, is_fresh = self._attempts.get(key), self._replayer.settings.fresh
        if earlier:
            record["earlier_attempts"] = earlier.record["earlier_attempts"] + is_fresh
            record["model"] = record["model"] or earlier.record["model"]
        if earlier and not is_fresh:
            started, library = earlier.started, earlier.library
        else:
            started, library = time.time(), self._library_digest
        if not is_accepted and result.without_arm.trials:
            inputs = self._hash_inputs(result.comparison) if is_accepted is None else ()
            self._attempts[key] = ConfirmationAttempt(record, started, library, is_accepted is False, inputs)
        elif earlier and is_fresh:
            # Later commands read the accepted run from the trial store, and need only the number of attempts.
            self._attempts[key] = ConfirmationAttempt({**record, "without": [0, 0], "runs": 0}, started, library, False)
        return Confirmation(result.comparison.subject.id, record, is_accepted)

    def conclude_audit(self, selection: Selection, confirmations: Sequence[Confirmation]) -> Conclusion:
        """Retain the unconfirmed removals, check the library that results, and advise on each measured capability."""
        search, evidence = self._resume_search(selection), group_by_capability(selection.measurements)
        for item in sorted(confirmations, key=lambda item: item.is_accepted is None):
            if not item.is_accepted and (subject := self._capabilities[item.capability]) in search.removals:
                search.retain_capability(subject, "" if item.is_accepted is None else _format_rejection(item.record))
        pending_ids = {name for name, reason in search.retention_reasons.items() if not reason}
        if len(search.removals) < len(selection.removals):
            search.retain_needed()
        needed = [self._capabilities[name] for name in selection.needed_ids]
        new_owners = self._settle_removals(search, needed)
        recipients = list(dict.fromkeys(new_owner.capability for new_owner in new_owners.values()))
        evidence |= self._compare_directly([*needed, *recipients], search)
        advice = self.derive_advice(evidence)
        # A nominee that was needed may be redundant again, with a substitute whose removal is undecided.
        pending_ids |= {item.id for item in needed if pending_ids and advice[item.id].action == "retire"}
        pending_ids -= {recipient.id for recipient in recipients}
        advice |= diagnose_failures(self._replayer, search.retained, evidence, advice)
        activations = self._select_activations(evidence, advice, new_owners, search.retained)
        rows = [
            _add_transfers(
                replace(
                    self._build_row(name, advice.get(name), evidence.get(name, ()), search, confirmations),
                    activates=name in activations,
                ),
                self._capabilities[name],
                new_owners,
            )
            for name in dict.fromkeys([*evidence, *(recipient.id for recipient in recipients)])
            if name not in pending_ids
        ]
        return Conclusion(rows, [item for item in selection.measurements if item.capability in pending_ids])

    def _build_row(
        self,
        name: str,
        advice: Advice | None,
        measurements: Sequence[Measurement],
        search: RemovalSearch,
        confirmations: Sequence[Confirmation],
    ) -> AuditRow:
        """Return the row of the capability `name`. `advice` is None for a recipient of guards that has none itself."""
        subject, advice = self._capabilities[name], advice or Advice("keep", "")
        records = [item.record for item in measurements]
        confirmed = sorted((item.record for item in confirmations if item.capability == name), key=get_record_case)
        if subject in search.removals:
            records = search.records[name]
            reason = "; ".join([advice.reason, *map(_format_confirmation, confirmed[:1])])
            advice = replace(advice, reason=reason, verdict="harms" if advice.verdict == "harms" else "no-effect")
        elif advice.action == "retire":
            reason = search.retention_reasons.get(name, "a removed rule hid its result: run the audit again")
            advice = replace(advice, action="review", reason=reason)
        return replace(build_audit_row(self._snapshot, subject, advice), evidence=[*records, *confirmed])

    def _settle_removals(
        self, search: RemovalSearch, needed: Sequence[Capability]
    ) -> dict[GuardTransfer, NewGuardOwner]:
        """Retain removals until no guard regresses and each guard that needs a new owner has one. Return those."""
        while True:
            search.retain_regression_causes()
            new_owners = search.find_new_owners(needed)
            for transfer, (recipient, _) in new_owners.items():
                received = [other for other, assigned in new_owners.items() if assigned.capability is recipient]
                if not (self._eligibility.matches_ledger(recipient) and can_accept_guards(recipient, received)):
                    reason = f"{recipient.id} covers for it, but is edited or has a conflicting fixture"
                    search.retain_capability(transfer.owner, reason)
                    search.retain_needed()
                    break
            else:
                return new_owners

    def _compare_directly(self, subjects: Sequence[Capability], search: RemovalSearch) -> MeasurementsByCapability:
        """Measure `subjects` without masks in the library that `search` retains, if that lacks any capability."""
        subjects = list(dict.fromkeys(subjects)) if search.removals else []
        comparisons = plan_subject_comparisons(subjects, search.retained, self._config.agents)
        outcome = measure_effects(self._replayer, comparisons, {subject.id for subject in subjects})
        raise_if_aborted(outcome.aborted)
        return group_by_capability(outcome.measurements)

    def _select_activations(
        self,
        evidence: MeasurementsByCapability,
        advice: Mapping[str, Advice],
        new_owners: Mapping[GuardTransfer, NewGuardOwner],
        retained: CapabilitySet,
    ) -> set[str]:
        """Return the ids of the inherited capabilities that help on all their guards, and pass them in `retained`."""
        recipients = {new_owner.capability for new_owner in new_owners.values()}
        eligible = [item for item in retained if (item.id in advice or item in recipients) and self._can_activate(item)]
        cases: dict[Capability, list[GuardCase]] = {}
        for subject in eligible:
            if subject in recipients and not subject.guards:
                cases[subject] = []
            elif agent := find_activating_agent(evidence.get(subject.id, ())):
                cases[subject] = [GuardCase(guard, agent) for guard in subject.get_guards("guard")]
        planned = (*plan_guard_comparisons(subject, retained, self._config.agents) for subject in cases)
        triggers = self._proof.run_comparisons([item for item in planned if not item.guard.runs_task])
        failures = [*self._proof.find_failing_cases(cases, retained), *(i for i in triggers if i.verdict != "helps")]
        return {subject.id for subject in cases.keys() - {result.comparison.subject for result in failures}}

    def _can_activate(self, subject: Capability) -> bool:
        if not self._eligibility.is_inherited(subject) or subject.has_draft_guard:
            return False
        return self._eligibility.matches_ledger(subject) and not filter_blocking(
            check_capability(self._snapshot, subject)
        )


def _is_unclear(advice: Advice, measurements: Sequence[Measurement]) -> bool:
    """Return whether `advice` rests on a failing guard, an undecided one or a weak gain."""
    if advice.verdict == "helps" and not any(item.has_clear_gain for item in measurements):
        return True
    return advice.action == "repair" or (advice.action, advice.verdict) == ("review", "inconclusive")


def _withdraw_weak_gain(measurement: Measurement) -> Measurement:
    """Make a weak `helps` inconclusive, so that a second measurement does not double the chance of a false one."""
    if measurement.record["verdict"] != "helps" or measurement.has_clear_gain:
        return measurement
    return structs.replace(measurement, record={**measurement.record, "verdict": "inconclusive"})


def group_by_capability(measurements: Iterable[Measurement]) -> MeasurementsByCapability:
    """Group `measurements` in an order that is independent of how tasks were divided among batches or shards."""
    groups: defaultdict[str, list[Measurement]] = defaultdict(list)
    for item in sorted(measurements, key=lambda item: get_record_case(item.record)):
        groups[item.capability].append(item)
    return dict(groups)


def build_audit_row(snapshot: Snapshot, subject: Capability, advice: Advice) -> AuditRow:
    state, tokens = snapshot.states[subject.id], estimate_request_tokens(subject)
    reason = advice.reason
    if advice.action in ("keep", "repair") and advice.verdict and subject.has_draft_guard:
        reason += "; its guard is a draft"
    return AuditRow(
        subject.id, advice.verdict, advice.action, reason, tokens, state, subject.digest, diagnosis=advice.diagnosis
    )


def _add_transfers(row: AuditRow, subject: Capability, new_owners: Mapping[GuardTransfer, NewGuardOwner]) -> AuditRow:
    """Return `row` with the guards that `subject` gives or receives in `new_owners`, and a remark on its activation."""
    transferred = {guard.name: item.capability.id for (owner, guard), item in new_owners.items() if owner is subject}
    received = {transfer: item for transfer, item in new_owners.items() if item.capability is subject}
    records = serialize_results([*item.results for item in received.values()])
    if records and row.verdict in (None, "no-effect"):
        best = next(record for record in records if record["verdict"] in BENEFICIAL_VERDICTS)
        row = replace(row, action="keep", reason=format_pass_counts(best), verdict="helps", diagnosis=None)
    remarks = [f"{name} covers for it" for name in dict.fromkeys(transferred.values())]
    if received:
        remarks.append(f"it takes over the guards of {', '.join(dict.fromkeys(owner.id for owner, _ in received))}")
    reason = "; ".join([row.reason, *remarks]) + (ACTIVATION_REMARK if row.activates else "")
    return replace(row, reason=reason, evidence=[*row.evidence, *records], new_guard_owners=transferred)


def _format_attempt_key(comparison: Comparison) -> str:
    return f"{comparison.name} {comparison.agent}"


def _format_confirmation(record: ResultRecord) -> str:
    return f"confirmed by {format_pass_counts(record)}"


def _format_rejection(record: ResultRecord) -> str:
    return f"{format_failed_test(record)}; --fresh starts a new confirming run"
