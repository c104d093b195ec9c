"""Run the comparisons and the series of shared trials that the audit and the gate need."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from capkit.admission.evaluation import ReplayFunction, report_invalid_results
from capkit.errors import Finding
from capkit.library.capability import Capability, Guard
from capkit.replay.arms import get_task_key
from capkit.replay.comparison import (
    Comparison,
    ComparisonResult,
    Question,
    ReplayFailure,
    plan_guard_comparisons,
    serialize_result,
)
from capkit.replay.experiment import attach_failure, compute_arm_stats, has_too_many_errors
from capkit.replay.guard_lint import find_invalid_checks
from capkit.replay.runner import Replayer
from capkit.replay.runs import RunRequest, RunResult
from capkit.replay.store import TrialRecord, iter_stored_trials, open_trial_store
from capkit.replay.trial import Trial, sum_known_costs
from capkit.state.staleness import SECONDS_PER_DAY
lazy from capkit.ledger.bodies import ResultRecord

type CapabilitySet = tuple[Capability, ...]


class GuardCase(NamedTuple):
    """One guard on one agent."""

    guard: Guard
    agent: str


class TaskKey(NamedTuple):
    """Identifies the comparisons that can share runs. It is the same on every machine."""

    task: str
    agent: str


class ReplayAbortedError(Exception):
    """A control failed, the agent could not run, or a spending cap was reached, so there is no verdict."""

    def __init__(self, results: Sequence[ComparisonResult]) -> None:
        super().__init__(results[0].cause)
        self.results = results


@dataclass(frozen=True, slots=True)
class ComparisonRunner:
    """Runs comparisons through `replay`, and raises `ReplayAbortedError` if one is aborted."""

    replay: ReplayFunction
    agents: tuple[str, ...]

    def run_question(
        self, question: Question, subject: Capability, cases: Iterable[GuardCase], library: CapabilitySet
    ) -> list[ComparisonResult]:
        comparisons = [Comparison(subject, *case, library, question) for case in cases]
        return raise_if_aborted(self.replay(comparisons)) if comparisons else []

    def find_failing_cases(
        self, subject: Capability, cases: Iterable[GuardCase], library: CapabilitySet
    ) -> list[GuardCase]:
        """Screen `cases` with a few trials without `subject`, and return those that fail. This is not a verdict."""
        results = self.run_question("screen", subject, cases, library)
        return [GuardCase(item.comparison.guard, item.comparison.agent) for item in results if not has_passed(item)]


class GradedRun(NamedTuple):
    run: RunResult
    # The run as graded for one guard.
    trial: Trial


@dataclass(eq=False)
class TrialSeries:
    """The numbered runs of one task on one agent. Each run is graded for the guards of all `comparisons`."""

    comparisons: Sequence[Comparison]
    # Returns the capabilities that the agent receives in the run with an index.
    get_library: Callable[[int], CapabilitySet]
    # Every capability that holds one of the guards, or that a run may lack.
    known_capabilities: CapabilitySet
    # Series with different streams share no runs. Ordinary comparisons use the empty string.
    stream: str = ""
    measures_cost: bool = False
    first_index: int = 0
    results: list[RunResult] = field(default_factory=list)
    # Why no more runs can be added.
    failure: ReplayFailure | None = None
    # The runs of the last round that come after the failure.
    discarded: list[RunResult] = field(default_factory=list)

    def build_request(self, offset: int, guards: Sequence[Guard]) -> RunRequest:
        """Return the request for the run that comes `offset` runs after the next one."""
        index = self.first_index + len(self.results) + offset
        library, first = self.get_library(index), self.comparisons[0]
        return RunRequest(
            first.agent,
            tuple(dict.fromkeys(guards)),
            library,
            index,
            self.stream,
            withheld=exclude_capabilities(self.known_capabilities, library),
            needs_full_run=self.measures_cost,
            question=first.question,
        )

    def list_graded_runs(self, guard: Guard) -> list[GradedRun]:
        """Return the runs that passed or failed `guard`, in index order, each with its grade."""
        graded = ((result, result.outcomes.get(guard)) for result in self.results)
        return [GradedRun(result, trial) for result, trial in graded if trial and not trial.error]

    def add_result(self, result: RunResult) -> None:
        # A cap takes the lowest precedence, because it says nothing about the harness.
        if result.failure and (self.failure is None or self.failure.kind == "cap"):
            self.failure = result.failure
        if self.failure:
            self.discarded.append(result)
            return
        self.results.append(result)
        # Retrying or skipping many errors would bias the sample.
        errors = [*_list_errors(item) for item in self.results]
        if errors and has_too_many_errors([len(errors)], len(self.results)):
            self.failure = errors[-1].with_prefix("trials ended in errors")


def _list_errors(result: RunResult) -> list[ReplayFailure]:
    """Return the retried errors of the run `result`, and the first error of its checks."""
    check_errors = [trial.error for trial in result.outcomes.values() if trial.error]
    return [*result.errors, *check_errors[:1]]


class RunDemand(NamedTuple):
    """The number of further runs that `guard` needs from `series`."""

    series: TrialSeries
    guard: Guard
    run_count: int
    # Whether to grade `guard` on the runs that other guards need, even if it needs none itself.
    is_always_graded: bool = False


def extend_series(replayer: Replayer, demands: Iterable[RunDemand]) -> bool:
    """Run the largest of `demands` on each series, and grade it for all their guards. Return False if none is left."""
    demands_by_series: defaultdict[TrialSeries, list[RunDemand]] = defaultdict(list)
    for demand in demands:
        if (demand.run_count or demand.is_always_graded) and not demand.series.failure:
            demands_by_series[demand.series].append(demand)
    requests = {
        series.build_request(offset, [demand.guard for demand in group]): series
        for series, group in demands_by_series.items()
        for offset in range(max(demand.run_count for demand in group))
    }
    for result in replayer.run_trials(list(requests)) if requests else ():
        requests[result.request].add_result(result)
    for series in demands_by_series:
        if series.failure and series.failure.kind != "cap":
            _exclude_new_runs(replayer, series, series.failure.cause)
    return bool(requests)


def _exclude_new_runs(replayer: Replayer, series: TrialSeries, reason: str) -> None:
    """Exclude the runs of `series` that this command made. A rerun would count them without the errors between them."""
    start_times = {
        result.trial.started for result in (*series.results, *series.discarded) if result.is_new and result.trial
    }
    records = [record for record in iter_stored_trials(replayer.repo) if record.trial.started in start_times]
    _exclude_trials(replayer, records, reason)


def summarize_trials(
    comparison: Comparison,
    with_runs: Sequence[GradedRun],
    without_runs: Sequence[GradedRun],
) -> ComparisonResult:
    """Return an inconclusive result with the counts and cost of the graded runs of each arm."""
    runs = [*with_runs, *without_runs]
    with_arm, without_arm = (compute_arm_stats([trial for _, trial in arm]) for arm in (with_runs, without_runs))
    return ComparisonResult(
        comparison,
        "inconclusive",
        with_arm,
        without_arm,
        runs=len(runs),
        new_runs=sum(result.is_new for result, _ in runs),
        cost=sum_known_costs(trial.cost for _, trial in runs),
        model=next((trial.model for _, trial in reversed(runs) if trial.model), None),
        commands_from_answer=any(trial.commands_from_answer for _, trial in runs),
        # A request has no series id, but the start time identifies its run as well.
        run_ids=frozenset((hash(trial.started), run.request.index) for run, trial in runs),
    )


def serialize_results(results: Iterable[ComparisonResult]) -> list[ResultRecord]:
    """Return `results` in the ledger's format. A run that several of them share counts toward the first one's cost."""
    records, counted_runs = [], set[tuple[int, int]]()
    for result in results:
        records.append(serialize_result(result))
        if shared_count := len(result.run_ids & counted_runs):
            records[-1]["shared_runs"] = shared_count
        counted_runs |= result.run_ids
    return records


def report_series_failure(comparison: Comparison, failure: ReplayFailure) -> ComparisonResult:
    return attach_failure(ComparisonResult(comparison, "inconclusive" if failure.kind == "cap" else "invalid"), failure)


def plan_subject_comparisons(
    subjects: Iterable[Capability], library: CapabilitySet, agents: Sequence[str]
) -> list[Comparison]:
    """Return a comparison for each valid guard and counterexample of `subjects` on each of `agents`."""
    planned = (*plan_guard_comparisons(subject, library, agents) for subject in subjects)
    return [item for item in planned if item.guard.runs_task and not find_invalid_checks(item.guard)]


def get_comparison_task(comparison: Comparison) -> TaskKey:
    return TaskKey(get_task_key(comparison.guard), comparison.agent)


def group_by_task(comparisons: Iterable[Comparison]) -> dict[TaskKey, list[Comparison]]:
    groups: defaultdict[TaskKey, list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        groups[get_comparison_task(comparison)].append(comparison)
    return dict(groups)


def has_passed(result: ComparisonResult) -> bool:
    """Return whether the guard passed often enough in `result`, which is a screen or a confirming run."""
    return result.verdict == "no-effect"


def is_capped(result: ComparisonResult) -> bool:
    return result.failure_kind == "cap"


def has_broken_guard(result: ComparisonResult) -> bool:
    return result.failure_kind == "guard"


def is_aborted(result: ComparisonResult) -> bool:
    return result.verdict == "invalid" or is_capped(result)


def raise_if_aborted(results: list[ComparisonResult]) -> list[ComparisonResult]:
    """Return `results`, or raise `ReplayAbortedError` if one is invalid or was stopped by a cap."""
    if aborted := list(filter(is_aborted, results)):
        raise ReplayAbortedError(aborted)
    return results


def report_aborted_results(results: Sequence[ComparisonResult]) -> Iterator[Finding]:
    yield from report_invalid_results(results)
    if capped := next(filter(is_capped, results), None):
        fix = "run it again to continue, or raise --max-runs or policy.max_cost"
        yield Finding("", 1, "unfinished", f"the audit is unfinished: {capped.cause}", fix, "undecided")


def exclude_capabilities(library: Iterable[Capability], excluded: Iterable[Capability]) -> CapabilitySet:
    names = {capability.id for capability in excluded}
    return tuple(capability for capability in library if capability.id not in names)


def run_controls(replayer: Replayer, comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return the `comparisons` whose guards pass verification. Raise `ReplayAbortedError` if another control fails."""
    failures = replayer.run_controls(comparisons)
    raise_if_aborted([result for result in failures.values() if not has_broken_guard(result)])
    return [item for item in comparisons if item not in failures]


def prepare_audit_trials(replayer: Replayer, comparisons: Sequence[Comparison]) -> dict[str, list[str | None]]:
    """Run the controls of `comparisons`, and return the model names that each agent reports.

    Also exclude the stored audit trials that have expired, or that another model made.
    """
    started, days = time.time(), replayer.config.policy.evidence_days
    run_controls(replayer, comparisons)
    records = [record for record in iter_stored_trials(replayer.repo) if record.purpose == "audit"]
    models: dict[str, list[str | None]] = {}
    for record in (record for record in records if record.trial.started >= started and not record.trial.error):
        models[record.agent] = list(dict.fromkeys([*models.get(record.agent, ()), record.trial.model]))
    expired = [record for record in records if record.trial.started < started - days * SECONDS_PER_DAY]
    _exclude_trials(replayer, expired, f"it is more than {days} days old")
    others = [record for record in records if record.agent in models and record.trial.model not in models[record.agent]]
    _exclude_trials(replayer, others, "the agent now reports another model")
    return models


def _exclude_trials(replayer: Replayer, records: Sequence[TrialRecord], reason: str) -> None:
    numbers = defaultdict(list)
    for record in records:
        if record.number is not None:
            numbers[record.series].append(record.number)
    if numbers:
        with open_trial_store(replayer.repo) as store:
            for series, trial_numbers in numbers.items():
                store.exclude_trials(series, trial_numbers, reason)
