"""Apply stopping rules to shared runs, and decide which run starts next.

An experiment reads its runs from a `RunTable` in index order, so the order in which they finish cannot affect it.
"""

import heapq
import math
import statistics
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from capkit.redaction import redact_secrets
from capkit.replay.arms import LeakDetector, get_task_key
from capkit.replay.boundaries import ERROR_RATE
from capkit.replay.comparison import ArmStats, Comparison, ComparisonResult, ReplayFailure, Saving, Verdict
from capkit.replay.graders import needs_commands
from capkit.replay.runs import Outcome, RunReference, RunSource, RunTable, SeriesKey
from capkit.replay.scheduler import BudgetTracker
from capkit.replay.stopping import (
    SCREEN_TRIALS,
    TRIGGER_LEAD,
    PairCounts,
    PassCounts,
    PooledRule,
    ScreenRule,
    StoppingConfig,
    compute_gain_interval,
    estimate_remaining_trials,
    find_saving,
)
from capkit.replay.store import AttemptKey
from capkit.replay.trial import MAX_ATTEMPTS, Trial, TrialJob, sum_known_costs

_NEIGHBOUR_BUDGET_FAILURE = ReplayFailure(
    "budget", "the budget for neighbours was exhausted before a verdict", "raise policy.neighbour_runs"
)
# Cost is compared when the pass rates give `no-effect`. A saving that is likely but not proven is compared again
# after twice and three times as many trials. The levels add up to less than ERROR_RATE.
_COST_LOOK_COUNT, _COST_ALPHA = 3, 0.015
_MAX_SAMPLE_LENGTH = 4000


class ReadRun(NamedTuple):
    reference: RunReference
    trial: Trial
    is_new: bool


class ArmReader:
    """Reads the runs of one arm for one guard, in index order. It skips those that have no grade for that guard."""

    def __init__(self, name: str, source: RunSource) -> None:
        self.name, self.source = name, source
        self.runs: list[ReadRun] = []
        self.errors: list[ReplayFailure] = []
        # Whether there were MAX_ATTEMPTS consecutive errors, or an error that cannot be retried.
        self.has_fatal_error = False
        # Whether a run had an outcome that the checks cannot decide.
        self.has_undecided_run = False
        self._next_number = self._consecutive_errors = 0
        self._pass_counts = [0]

    def get_source(self, number: int) -> RunSource | None:
        """Return the source of run `number`, or None if that run belongs to the other arm."""
        return self.source

    def list_sources(self) -> list[RunSource]:
        return [self.source]

    def read_runs(self, table: RunTable, count: int) -> bool:
        """Read until there are `count` runs or a fatal error. Return False if the next run has not finished."""
        while len(self.runs) < count and not self.has_fatal_error:
            number, source = self._next_number, self.get_source(self._next_number)
            if (outcome := table.get_outcome(source, number) if source else Outcome(None)) is None:
                return False
            self._next_number += 1
            self.errors += outcome.errors
            if (trial := outcome.trial) is None or source is None:
                continue
            if trial.error:
                self.errors.append(trial.error)
                self._consecutive_errors += 1
                self.has_fatal_error = not trial.retry or self._consecutive_errors == MAX_ATTEMPTS
                self.has_undecided_run |= trial.retry and trial.error.kind == "error"
            else:
                self._consecutive_errors = 0
                self._pass_counts.append(self._pass_counts[-1] + trial.passed)
                self.runs.append(ReadRun(RunReference(source, number), trial, outcome.is_new))
        return True

    def iter_pending(self, table: RunTable, count: int) -> Iterator[tuple[int, RunReference]]:
        """Yield the unfinished runs among those needed to reach `count`, each with its position in this arm."""
        number, position = self._next_number, len(self.runs)
        while position < count and not self.has_fatal_error:
            if source := self.get_source(number):
                if (outcome := table.get_outcome(source, number)) is None:
                    yield position, RunReference(source, number)
                position += outcome is None or outcome.trial is not None
            number += 1

    def count_passes(self, count: int) -> int:
        """Return the passes among the first `count` runs."""
        return self._pass_counts[min(count, len(self.runs))]

    def list_trials(self, count: int | None = None) -> list[Trial]:
        return [run.trial for run in self.runs[:count]]


@dataclass(frozen=True, slots=True, eq=False)
class ComparisonArms:
    comparison: Comparison
    # One for each name in `comparison.arms`.
    readers: Sequence[ArmReader]
    # None if the without arm withholds nothing.
    leak_detector: LeakDetector | None
    # Earlier attempts at the same question have the same topic.
    topic: str
    masked_count: int = 0

    def count_passes(self, trials: int) -> PassCounts:
        passes = {item.name: item.count_passes(trials) for item in self.readers}
        return PassCounts(trials, passes.get("with", 0), passes.get("without", 0))

    def get_attempt_key(self, table: RunTable) -> AttemptKey:
        comparison, series_ids = self.comparison, (table.get_series_id(reader.source) for reader in self.readers)
        series = " ".join([*map(str, series_ids), comparison.guard.digest])
        return AttemptKey(self.topic, comparison.name, comparison.guard.digest, series)


class RunConsumer(ABC):
    """Something that needs runs. `ExperimentGroup` calls it, and it calls nothing but the `RunTable`."""

    # Why it got no further runs.
    cap_failure: ReplayFailure | None = None

    @abstractmethod
    def advance(self, table: RunTable) -> Iterable[RunReference]:
        """Read the finished runs, and return the unfinished ones that are certain to be needed."""

    def count_max_runs(self) -> int:
        """Return the most runs that it can still need."""
        return 0


class RequestedRun(RunConsumer):
    """One run, graded for each of `sources`."""

    def __init__(self, sources: Collection[RunSource], number: int) -> None:
        self._references = [RunReference(source, number) for source in sources]

    def advance(self, table: RunTable) -> Iterable[RunReference]:
        return [item for item in self._references if table.get_outcome(*item) is None]


class Experiment(RunConsumer):
    """Runs one comparison until its stopping rule decides."""

    def __init__(self, members: Sequence[ComparisonArms], config: StoppingConfig) -> None:
        self.members, self.config = members, config
        self.verdict: Verdict | None = None
        self.failure: ReplayFailure | None = None
        # The number of trials per arm that have been evaluated, and the most that may be.
        self.position, self.trial_limit = 0, math.inf
        # The counts at which `config.rule` stopped.
        self._stop_counts: PassCounts | None = None
        self._saving: Saving | None = None

    @property
    def readers(self) -> list[ArmReader]:
        return [*member.readers for member in self.members]

    @property
    def active_readers(self) -> list[ArmReader]:
        return self.readers

    @property
    def counts(self) -> PassCounts:
        return self.members[0].count_passes(self.position)

    def advance(self, table: RunTable) -> Iterable[RunReference]:
        while self.verdict is None and self.position < self.trial_limit:
            readers = self.active_readers
            if False in [reader.read_runs(table, self.position + 1) for reader in readers]:
                target = int(min(self.get_target(), self.trial_limit))
                arms = (reader.iter_pending(table, target) for reader in readers)
                return (reference for _, reference in heapq.merge(*arms, key=lambda item: item[0]))
            if not self.position and any(reader.runs for reader in readers):
                for member in self.members:
                    table.store.record_attempt(member.get_attempt_key(table))
            if failure := self._find_error_failure() or self._find_leak():
                self.verdict, self.failure = "invalid", failure
            else:
                self.position += 1
                self._evaluate_trials()
        return []

    def get_target(self) -> int:
        """Return the number of trials per arm that is certain to be needed."""
        if self._stop_counts is None:
            return self.config.rule.get_earliest_stop(self.counts)
        if self._saving is None:
            return self._get_next_cost_look(self.position + 1)
        assert self.config.loss_rule is not None
        return self.config.loss_rule.get_earliest_stop(self.counts)

    def count_max_runs(self) -> int:
        return sum(
            max(self.config.rule.budget - len(reader.runs), 0) * (1 + reader.source.check_set.judge_call_count)
            for reader in self.readers
        )

    def list_results(self, table: RunTable) -> list[ComparisonResult]:
        return [self._summarize_member(member, table) for member in self.members]

    def _evaluate_trials(self) -> None:
        counts = self.counts
        if self._stop_counts is None:
            verdict = self.config.rule.decide_verdict(counts)
            self._stop_counts = counts if verdict else None
            if verdict != "no-effect" or self.config.loss_rule is None:
                self.verdict = verdict
                return
        self.verdict = self._evaluate_cost()

    def _evaluate_cost(self) -> Verdict | None:
        """After `no-effect` on the pass rates, return `cheaper` or `no-effect`, or None if more trials are needed."""
        assert self._stop_counts is not None and self.config.loss_rule is not None
        member, position = self.members[0], self.position
        if self._saving is None:
            if position < self._get_next_cost_look(position):
                return None
            with_trials, without_trials = (reader.list_trials(position) for reader in member.readers)
            if (saving := find_saving(with_trials, without_trials, ERROR_RATE)) is None:
                return "no-effect"
            if saving.p_value > _COST_ALPHA:
                is_last_look = position >= min(_COST_LOOK_COUNT * self._stop_counts.trials, self.config.rule.budget)
                return "no-effect" if is_last_look else None
            self._saving = saving
        verdicts = (self.config.loss_rule.decide_verdict(member.count_passes(count + 1)) for count in range(position))
        if (loss_verdict := next(filter(None, verdicts), None)) is None:
            return None
        is_no_worse = loss_verdict in ("no-effect", "helps") and 2 * self.counts.with_passes >= position
        return "cheaper" if is_no_worse else "no-effect"

    def _get_next_cost_look(self, min_trials: int) -> int:
        assert self._stop_counts is not None
        step = self._stop_counts.trials
        return min(math.ceil(min_trials / step) * step, self.config.rule.budget)

    def _find_leak(self) -> ReplayFailure | None:
        for member in self.members:
            runs = member.readers[-1].runs
            if member.leak_detector and self.position < len(runs):
                reference, trial, _ = runs[self.position]
                if leak := member.leak_detector.find_leak(trial, reference.source.arm.job):
                    return leak
        return None

    def _find_error_failure(self) -> ReplayFailure | None:
        """Return a failure if there are too many errors. Retrying until a trial succeeds biases the sample."""
        for member in self.members:
            readers = sorted(member.readers, key=lambda reader: (reader.has_fatal_error, len(reader.errors)))
            best, worst = readers[0], readers[-1]
            error_counts, finished_count = (
                [len(item.errors) for item in readers],
                sum(len(item.runs) for item in readers),
            )
            if worst.has_fatal_error or has_too_many_errors(error_counts, finished_count):
                if best.runs and not best.errors:
                    return worst.errors[-1].for_single_arm(worst.name)
                return worst.errors[-1].with_prefix("trials ended in errors")
        return None

    def _compute_interval(self) -> tuple[float, float] | None:
        interval = compute_gain_interval(self.config.rule, self._stop_counts) if self._stop_counts else None
        if interval is None:
            return None
        # The comparison of costs may have added trials since the rule stopped.
        trials, with_passes, without_passes = self.counts
        gain = round((with_passes - without_passes) / trials, 2)
        return min(interval[0], gain), max(interval[1], gain)

    def _list_used_runs(self, reader: ArmReader) -> list[ReadRun]:
        """Return the runs that the result rests on or, if it is invalid, those that this command paid for."""
        return [run for run in reader.runs if run.is_new] if self.verdict == "invalid" else reader.runs[: self.position]

    def _summarize_member(self, member: ComparisonArms, table: RunTable) -> ComparisonResult:
        used_runs = {reader: self._list_used_runs(reader) for reader in member.readers}
        runs = {
            (table.get_series_id(run.reference.source), run.reference.number): run
            for reader_runs in used_runs.values()
            for run in reader_runs
        }
        trials = [run.trial for run in runs.values()]
        result = ComparisonResult(
            member.comparison,
            self.verdict or "inconclusive",
            runs=len(trials),
            new_runs=sum(run.is_new for run in runs.values()),
            cost=sum_known_costs(trial.cost for trial in trials),
            model=next((trial.model for trial in reversed(trials) if trial.model), None),
            earlier_attempts=table.store.count_earlier_attempts(member.get_attempt_key(table)),
            commands_from_answer=any(trial.commands_from_answer for trial in trials)
            and needs_commands(member.comparison.guard.leaf_checks),
            saving=self._saving if self.verdict == "cheaper" else None,
            masked_count=member.masked_count,
            run_ids=frozenset(runs),
        )
        if result.verdict != "invalid":
            stats = {
                reader.name: compute_arm_stats([run.trial for run in reader_runs], len(reader.errors))
                for reader, reader_runs in used_runs.items()
            }
            with_arm, without_arm = (stats.get(arm, ArmStats()) for arm in ("with", "without"))
            result = replace(result, with_arm=with_arm, without_arm=without_arm, interval=self._compute_interval())
        if result.verdict == "inconclusive":
            failure = self.failure or (None if self.verdict else self.cap_failure) or self._build_budget_failure()
            return attach_failure(replace(result, more_runs=self._estimate_remaining_runs()), failure)
        return attach_failure(result, self.failure) if self.failure else result

    def _estimate_remaining_runs(self) -> int | None:
        counts, spec = self.counts, self.members[0].comparison.spec
        if spec.stopping_rule == "all-pass":
            return self.config.rule.budget - counts.trials if counts.without_passes == counts.trials else None
        if spec.stopping_rule == "trigger":
            return max(TRIGGER_LEAD - abs(2 * counts.with_passes - counts.trials), 1)
        return 2 * estimate_remaining_trials(counts, self.config.margin, loss=spec.direction == "loss")

    def _build_budget_failure(self) -> ReplayFailure:
        if self.members[0].comparison.spec.stopping_rule == "all-pass":
            cause = "the task still fails in some trials without it"
            return ReplayFailure("budget", cause, "read the failures in `capkit trials`")
        fix = "make the guard more specific, or raise policy.trials; a rerun continues these trials"
        return ReplayFailure("budget", f"{self.position} trials per arm did not decide", fix)


class PooledExperiment(Experiment):
    """Gives one verdict on the mean gain over the tasks of `members`. A task passes if all its guards do."""

    def __init__(self, members: Sequence[ComparisonArms], config: StoppingConfig, *, is_fixed: bool) -> None:
        super().__init__(members, config)
        self._members_by_task = defaultdict(list)
        for member in members:
            self._members_by_task[get_task_key(member.comparison.guard)].append(member)
        self._rule = PooledRule(config.margin, config.rule.budget * len(self._members_by_task))
        self._is_fixed = is_fixed
        self._pair_counts = PairCounts()

    def get_target(self) -> int:
        return self.config.rule.budget if self._is_fixed else self.position + 1

    def list_results(self, table: RunTable) -> list[ComparisonResult]:
        names = tuple(member.comparison.name for member in self.members)
        return [replace(result, pooled_guards=names) for result in super().list_results(table)]

    def _evaluate_trials(self) -> None:
        pairs, wins, losses = self._pair_counts
        for members in self._members_by_task.values():
            with_passed, without_passed = (
                all(member.readers[arm].runs[self.position - 1].trial.passed for member in members) for arm in (0, 1)
            )
            pairs, wins, losses = (
                pairs + 1,
                wins + (with_passed > without_passed),
                losses + (with_passed < without_passed),
            )
        self._pair_counts = PairCounts(pairs, wins, losses)
        if not self._is_fixed or pairs >= self._rule.budget:
            self.verdict = self._rule.decide_verdict(self._pair_counts)

    def _compute_interval(self) -> tuple[float, float] | None:
        return self._rule.compute_interval(self._pair_counts) if self.position else None

    def _estimate_remaining_runs(self) -> int | None:
        return None


class NeighbourExperiment(Experiment):
    """Screens a neighbour's guard on the with arm alone, and tests both arms if the screen does not pass."""

    def __init__(self, member: ComparisonArms, config: StoppingConfig) -> None:
        super().__init__([member], config)
        self.trial_limit, self.is_screening = 0, True
        self._screen = ScreenRule(min(ScreenRule().budget, config.rule.budget))

    @property
    def active_readers(self) -> list[ArmReader]:
        return self.readers[:1] if self.is_screening else self.readers

    @property
    def pass_rate(self) -> float:
        """Of the with arm so far, and 1 before its first trial."""
        return statistics.fmean([trial.passed for trial in self.readers[0].list_trials()] or [1])

    def get_target(self) -> int:
        return self._screen.get_earliest_stop(self.counts) if self.is_screening else super().get_target()

    def count_max_runs(self) -> int:
        return self._screen.budget - self.position if self.is_screening else super().count_max_runs()

    def _evaluate_trials(self) -> None:
        if not self.is_screening:
            super()._evaluate_trials()
        elif (verdict := self._screen.decide_verdict(self.counts)) == "inconclusive":
            self.is_screening, self.position, self.trial_limit = False, 0, 0
        else:
            self.verdict = verdict

    def _list_used_runs(self, reader: ArmReader) -> list[ReadRun]:
        # The screen may have read more runs of the with arm than the test has.
        return reader.runs if reader.name == "with" and self.verdict != "invalid" else super()._list_used_runs(reader)

    def _estimate_remaining_runs(self) -> int | None:
        return self.get_target() - self.position if self.is_screening else super()._estimate_remaining_runs()


class NeighbourCheck(RunConsumer):
    """Divides `run_budget` among the neighbours of one subject. A run that several of them read counts once.

    Runs are granted in rounds, and a round starts when the one before it has finished, so that no grant depends on
    timing. Neighbours with the lowest pass rate come first, and then those earliest in `experiments`.
    """

    def __init__(self, experiments: Sequence[NeighbourExperiment], run_budget: int) -> None:
        self.experiments = experiments
        self._remaining_runs = run_budget
        self._follow_up_runs = run_budget - count_screening_runs(run_budget)
        self._granted_counts: Counter[SeriesKey] = Counter()
        self._pending_count = 0
        series_count = len({item.readers[0].source.series_key for item in experiments})
        # If not every screen fits, one run of each task still finds a guard that now always fails.
        self._first_grant = SCREEN_TRIALS if SCREEN_TRIALS * series_count <= count_screening_runs(run_budget) else 1

    def advance(self, table: RunTable) -> Iterable[RunReference]:
        while not (pending := [*item.advance(table) for item in self.experiments]):
            if not (undecided := [item for item in self.experiments if item.verdict is None]):
                break
            self._grant_runs(undecided)
        self._pending_count = len({reference.key for reference in pending})
        return pending

    def count_max_runs(self) -> int:
        return self._remaining_runs + self._pending_count

    def _grant_runs(self, undecided: Sequence[NeighbourExperiment]) -> None:
        reserved_runs, has_granted = 0, False
        for experiment in sorted(undecided, key=lambda item: item.pass_rate):
            is_suspect, target = experiment.pass_rate < 1, experiment.get_target()
            if experiment.is_screening and not experiment.position:
                target = min(target, self._first_grant)
            keys = {reader.source.series_key for reader in experiment.active_readers}
            runs = sum(max(target - self._granted_counts[key], 0) for key in keys)
            if not runs or runs + reserved_runs + (0 if is_suspect else self._follow_up_runs) <= self._remaining_runs:
                self._remaining_runs -= runs
                self._granted_counts |= dict.fromkeys(keys, target)
                experiment.trial_limit, has_granted = target, True
            elif not has_granted:
                experiment.verdict, experiment.failure = "inconclusive", _NEIGHBOUR_BUDGET_FAILURE
                continue
            # A later neighbour gets no run that an earlier one may need to reach its verdict.
            reserved_runs += experiment.count_max_runs() if is_suspect else 0


class ExperimentGroup:
    """The job source for `consumers`, and the only object that changes them and `table`.

    Earlier consumers come first. A later one starts a run only if the caps also cover the most that the earlier ones
    can need, so a cap leaves finished verdicts, and the same ones for any number of parallel jobs.
    """

    def __init__(self, consumers: Iterable[RunConsumer], table: RunTable, job_count: int) -> None:
        self._table, self._job_count = table, job_count
        # The first runs that each unfinished consumer waits for. None if one of those runs has finished since.
        self._pending: dict[RunConsumer, dict[tuple[SeriesKey, int], RunReference] | None] = dict.fromkeys(consumers)
        self._waiting: defaultdict[tuple[SeriesKey, int], set[RunConsumer]] = defaultdict(set)
        self._running: dict[TrialJob, RunReference] = {}

    def get_next_job(self, budget: BudgetTracker) -> TrialJob | None:
        running_keys, reserved_runs = {reference.key for reference in self._running.values()}, 0
        for consumer in list(self._pending):
            if not (pending := self._get_pending(consumer)):
                continue
            if reference := next((item for key, item in pending.items() if key not in running_keys), None):
                job = self._table.create_job(reference)
                if failure := budget.find_cap_failure(job):
                    consumer.cap_failure = failure
                    continue
                can_starve = reserved_runs and reserved_runs + job.max_model_calls > budget.count_affordable_runs(
                    job.agent
                )
                if can_starve or budget.must_wait(job):
                    return None
                self._running[job] = reference
                return job
            reserved_runs += consumer.count_max_runs()
        return None

    def record_trial(self, job: TrialJob, trial: Trial) -> None:
        reference = self._running.pop(job)
        self._table.record_trial(reference, trial)
        for consumer in self._waiting.pop(reference.key, ()):
            if consumer in self._pending:
                self._pending[consumer] = None

    def _get_pending(self, consumer: RunConsumer) -> dict[tuple[SeriesKey, int], RunReference]:
        if (pending := self._pending[consumer]) is None:
            pending = self._pending[consumer] = {}
            for reference in consumer.advance(self._table):
                pending.setdefault(reference.key, reference)
                self._waiting[reference.key].add(consumer)
                if len(pending) == self._job_count:
                    break
        if not pending:
            del self._pending[consumer]
        return pending


def finish_experiments(experiments: Sequence[Experiment], table: RunTable) -> dict[Comparison, ComparisonResult]:
    """Return the results of `experiments`, label the runs that they used, and exclude those of the invalid ones."""
    subjects = {item: (item.members[0].comparison.subject.id, item.members[0].comparison.agent) for item in experiments}
    leaks = {subjects[item]: item.failure for item in experiments if item.failure and item.failure.kind == "leak"}
    for experiment in (item for item in experiments if subjects[item] in leaks):
        experiment.verdict, experiment.failure = "invalid", leaks[subjects[experiment]]
    valid_runs = [
        run for item in experiments if item.verdict != "invalid" for reader in item.readers for run in reader.runs
    ]
    used_series = {run.reference.source.series_key for run in valid_runs}
    table.store.add_labels(
        (table.get_series_id(source), number, source.label)
        for item in experiments
        # There can be hundreds of unharmed neighbours.
        if not (isinstance(item, NeighbourExperiment) and item.verdict == "no-effect")
        for reader in item.readers
        for (source, number), _, _ in reader.runs
    )
    for experiment in experiments:
        if experiment.verdict != "invalid" or (failure := experiment.failure) is None:
            continue
        sources = [*reader.list_sources() for reader in experiment.readers]
        include_stored = failure.kind in ("leak", "judge") or any(item.has_undecided_run for item in experiment.readers)
        for source in dict.fromkeys(sources):
            table.exclude_runs(
                source, failure, include_stored=include_stored, is_shared=source.series_key in used_series
            )
        for member in experiment.members if include_stored or any(map(table.has_new_runs, sources)) else ():
            table.store.record_attempt(key := member.get_attempt_key(table))
            table.store.invalidate_attempt(key)
    return {result.comparison: result for item in experiments for result in item.list_results(table)}


def has_only_judge_rejections(experiment: Experiment) -> bool:
    trials = [*reader.list_trials() for reader in experiment.readers]
    was_rejected = any(trial.rejected_by_judge for trial in trials)
    return experiment.verdict != "invalid" and was_rejected and not any(trial.passed for trial in trials)


def count_screening_runs(run_budget: int) -> int:
    """Return the part of `run_budget` for neighbours that have not failed. A quarter is kept for those that have."""
    return run_budget - run_budget // 4


def has_too_many_errors(error_counts: Sequence[int], finished_count: int) -> bool:
    """Return whether the arms' `error_counts` are too high or too unequal for a verdict on `finished_count` runs."""
    is_unbalanced = max(error_counts) - min(error_counts) > 2 + finished_count // 50
    return is_unbalanced or sum(error_counts) > 4 + finished_count // 10


def attach_failure(result: ComparisonResult, failure: ReplayFailure) -> ComparisonResult:
    return replace(
        result, failure_kind=failure.kind, cause=redact_secrets(failure.cause), fix=failure.fix, pending=failure.pending
    )


def compute_arm_stats(trials: Sequence[Trial], error_count: int = 0) -> ArmStats:
    passes = sum(trial.passed for trial in trials)
    typical = next((trial for trial in trials if trial.passed == (2 * passes > len(trials))), Trial(0))
    sample = redact_secrets(typical.answer[: 2 * _MAX_SAMPLE_LENGTH])[:_MAX_SAMPLE_LENGTH]
    failed_check = typical.failed_check and redact_secrets(typical.failed_check)
    # The runs that finished are no fair sample if others did not.
    full_runs = () if any(trial.ended_early for trial in trials) else trials
    return ArmStats(
        passes,
        len(trials),
        error_count,
        sample,
        failed_check,
        tokens=_compute_mean([trial.usage.total for trial in full_runs if trial.usage]),
        tool_calls=_compute_mean([trial.tool_call_count for trial in full_runs if trial.reports_tool_calls]),
        seconds=_compute_mean([trial.seconds for trial in full_runs]),
        inapplicable_count=sum(not trial.is_applicable for trial in trials),
    )


def _compute_mean(values: Sequence[float]) -> float | None:
    return round(statistics.fmean(values), 2) if values else None
