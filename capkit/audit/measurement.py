"""Measure the effect of many capabilities with the same runs. This is the audit's first phase.

Each run of a shared task includes each capability under test with probability 1/2, and is graded for every guard. A
guard reads the runs with and without its capability in index order, under the ordinary stopping rule.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import Struct

from capkit.audit.queries import (
    CapabilitySet,
    GradedRun,
    RunDemand,
    TrialSeries,
    exclude_capabilities,
    extend_series,
    group_by_task,
    has_broken_guard,
    is_aborted,
    report_series_failure,
    serialize_results,
    summarize_trials,
)
from capkit.audit.report import ResultRecord
from capkit.library.capability import Capability
from capkit.replay.comparison import Comparison, ComparisonResult, Verdict, has_pooled_verdict
from capkit.replay.masks import draw_mask
from capkit.replay.runner import Replayer
from capkit.replay.stopping import PassCounts, StoppingConfig, build_stopping_config, compute_gain_interval, find_saving
from capkit.storage import hash_json

# With fewer capabilities on a task, leaving out one at a time takes no more runs than masks.
MIN_MASKED_COUNT = 3

# After this many trials per arm, an undecided guard stops if a verdict would not change what happens next: it passes
# without the capability, which a confirming run then tests, or it mostly fails with it, which needs a repair.
_MIN_UNDECIDED_TRIALS = 10
# A guard appears to pass without the capability, or with a substitute for it, at this pass rate.
_PASSING_RATE = 0.85
# It mostly fails if its passes favour the lower of these rates by this log likelihood ratio.
_FAILING_RATE, _WORKING_RATE, _FAILING_LOG_RATIO = 0.3, 0.65, 1.5
# A false `harms` starts expensive checks and many guards can have one, so all runs must show it by this ratio.
_HARM_LOG_RATIO = 4.5
# The log likelihood ratio that shows a substitute, beyond the logarithm of the number of capabilities searched.
_SUBSTITUTE_LOG_RATIO = 2.5
# The search for a substitute needs at most this many runs without the subject.
_MAX_SUBSTITUTE_RUNS = 16
# A gain is clear if it exceeds the margin by this much.
_CLEAR_GAIN_SURPLUS = 0.1

type _GradedRuns = Sequence[GradedRun]


class Measurement(Struct, frozen=True, omit_defaults=True):
    """The effect of one capability on one of its guards, on one agent."""

    capability: str
    record: ResultRecord
    # The capabilities with which the guard passes in the absence of this one, most likely first.
    substitutes: tuple[str, ...] = ()
    has_clear_gain: bool = False
    # Whether the guard appears to pass without this capability, although `record` has no such verdict.
    may_be_redundant: bool = False
    # Why the guard failed its verification, which needs no model.
    guard_defect: str = ""


class MeasurementOutcome(NamedTuple):
    measurements: list[Measurement]
    # The results that are invalid, or that a cap stopped.
    aborted: list[ComparisonResult]


def measure_effects(
    replayer: Replayer,
    comparisons: Sequence[Comparison],
    unmasked_ids: Collection[str] = (),
) -> MeasurementOutcome:
    """Decide `comparisons`, which have one library. The capabilities in `unmasked_ids` are in every mask."""
    effects = compare_with_masks(replayer, comparisons, unmasked_ids)
    aborted = [item.result for item in effects if is_aborted(item.result) and not has_broken_guard(item.result)]
    margin = replayer.config.policy.margin
    decided = [item for item in effects if item.result not in aborted]
    records = serialize_results(item.result for item in decided)
    return MeasurementOutcome(
        [item.to_measurement(record, margin) for item, record in zip(decided, records, strict=True)], aborted
    )


class Effect(NamedTuple):
    result: ComparisonResult
    substitutes: tuple[str, ...] = ()
    # The gain in pass rate over all runs, including those after the verdict. None if there are no such runs.
    overall_gain: float | None = None
    passes_without: bool = False

    def has_clear_gain(self, margin: float) -> bool:
        """Return whether the capability helps by so much, with no substitute, that new trials will show it again."""
        result = self.result
        gain = compute_observed_gain(result) if self.overall_gain is None else self.overall_gain
        is_large = gain >= min(margin + _CLEAR_GAIN_SURPLUS, 1) and result.with_arm.passed_at_least_half
        return result.verdict == "helps" and is_large and not self.substitutes

    def to_measurement(self, record: ResultRecord, margin: float) -> Measurement:
        result = self.result
        return Measurement(
            result.comparison.subject.id,
            record,
            self.substitutes,
            has_clear_gain=self.has_clear_gain(margin),
            may_be_redundant=self.passes_without or bool(self.substitutes),
            guard_defect=result.cause if has_broken_guard(result) else "",
        )


def compute_observed_gain(result: ComparisonResult) -> float:
    new, old = result.with_arm, result.without_arm
    return new.passes / new.trials - old.passes / old.trials if new.trials and old.trials else 0


def compare_with_masks(
    replayer: Replayer, comparisons: Sequence[Comparison], unmasked_ids: Collection[str] = ()
) -> list[Effect]:
    """Return the effect of each of `comparisons`, using masks on each task that enough of their subjects share."""
    effects = {item: Effect(result) for item, result in replayer.run_controls(comparisons).items()}
    maskable = [
        item
        for item in comparisons
        if item not in effects and item.subject.id not in unmasked_ids and not has_pooled_verdict(item.subject)
    ]
    groups = [group for group in group_by_task(maskable).values() if len(_list_subjects(group)) >= MIN_MASKED_COUNT]
    experiments = [
        _MaskedExperiment(
            item, build_stopping_config(item, replayer.config.policy, replayer.settings, replayer.repo), series
        )
        for series in map(_create_masked_series, groups)
        for item in series.comparisons
    ]
    while extend_series(replayer, [experiment.get_demand() for experiment in experiments]):
        pass
    effects |= {experiment.comparison: experiment.summarize_effect() for experiment in experiments}
    rejected = [item.comparison for item in experiments if item.has_only_judge_rejections()]
    judge_failures = replayer.run_judge_controls(rejected) if rejected else []
    direct = [item for item in comparisons if item not in effects]
    effects |= {result.comparison: Effect(result) for result in (*judge_failures, *replayer.run_comparisons(direct))}
    return [effects[item] for item in comparisons]


def _list_subjects(comparisons: Iterable[Comparison]) -> CapabilitySet:
    return tuple(dict.fromkeys(item.subject for item in comparisons))


def _create_masked_series(comparisons: Sequence[Comparison]) -> TrialSeries:
    masked = _list_subjects(comparisons)
    fixed = exclude_capabilities(comparisons[0].library, masked)
    seed = hash_json(sorted((subject.id, subject.text) for subject in masked))
    return TrialSeries(
        comparisons, lambda index: (*fixed, *draw_mask(masked, seed, index)), masked, "mask", measures_cost=True
    )


class _MaskedExperiment:
    """Decides one comparison from the runs of a masked series."""

    def __init__(self, comparison: Comparison, stopping: StoppingConfig, series: TrialSeries) -> None:
        self.comparison, self._stopping, self._series = comparison, stopping, series
        self._counts = PassCounts()
        self._verdict: Verdict | None = None
        self._passes_without = False

    def get_demand(self) -> RunDemand:
        """Read the new runs, and return a lower bound on the number of further runs that the comparison needs."""
        with_runs, without_runs = self._read_runs()
        if self._verdict is None and not self._find_substitutes(without_runs):
            target = self._stopping.rule.get_earliest_stop(self._counts)
            run_count = max(target - len(with_runs), 0) + max(target - len(without_runs), 0)
        elif self._verdict == "harms":
            run_count = 2 if self._decide_harm(with_runs, without_runs) is None else 0
        else:
            run_count = 2 if self._verdict == "helps" and self._may_have_substitute(without_runs) else 0
        # A guard with a verdict is still graded, for `overall_gain`, unless that costs a call of the judge.
        is_graded = run_count > 0 or not self.comparison.guard.needs_judge
        return RunDemand(self._series, self.comparison.guard, run_count, is_graded)

    def summarize_effect(self) -> Effect:
        with_runs, without_runs = self._read_runs()
        substitutes, failure = self._find_substitutes(without_runs), self._series.failure
        if failure and (failure.kind != "cap" or self.get_demand().run_count):
            return Effect(report_series_failure(self.comparison, failure))
        overall_gain = _compute_pass_rate(with_runs) - _compute_pass_rate(without_runs)
        verdict, count = self._verdict or "inconclusive", self._counts.trials
        # An early verdict that the later runs contradict is withdrawn, which can only lower the error rates.
        is_contradicted = verdict == "helps" and overall_gain < self._stopping.margin / 3
        if is_contradicted or (verdict == "harms" and not self._decide_harm(with_runs, without_runs)):
            verdict = "inconclusive"
        result = summarize_trials(self.comparison, with_runs[:count], without_runs[:count])
        interval = None if verdict == "inconclusive" else compute_gain_interval(self._stopping.rule, self._counts)
        saving = find_saving([trial for _, trial in with_runs], [trial for _, trial in without_runs])
        masked_count = len(self._series.known_capabilities)
        result = replace(result, verdict=verdict, interval=interval, saving=saving, masked_count=masked_count)
        return Effect(result, substitutes, overall_gain, self._passes_without)

    def has_only_judge_rejections(self) -> bool:
        trials = [trial for _, trial in self._series.list_graded_runs(self.comparison.guard)]
        return any(trial.rejected_by_judge for trial in trials) and not any(trial.passed for trial in trials)

    def _read_runs(self) -> tuple[_GradedRuns, _GradedRuns]:
        """Return the runs with and without the subject, and apply the stopping rule to each new pair of them."""
        runs, subject = self._series.list_graded_runs(self.comparison.guard), self.comparison.subject
        with_runs = [item for item in runs if subject not in item.run.request.withheld]
        without_runs = [item for item in runs if subject in item.run.request.withheld]
        while self._verdict is None and self._counts.trials < min(len(with_runs), len(without_runs)):
            index, with_passes, without_passes = self._counts
            self._counts = PassCounts(
                index + 1,
                with_passes + with_runs[index].trial.passed,
                without_passes + without_runs[index].trial.passed,
            )
            self._verdict = self._stopping.rule.decide_verdict(self._counts)
            if self._verdict is None and self.comparison.question == "gain" and index + 1 >= _MIN_UNDECIDED_TRIALS:
                self._passes_without = self._passes_in_both_arms()
                self._verdict = "inconclusive" if self._passes_without or self._fails_in_both_arms() else None
        return with_runs, without_runs

    def _decide_harm(self, with_runs: _GradedRuns, without_runs: _GradedRuns) -> bool | None:
        """Return whether all runs bear out the verdict `harms`, or None if more are needed."""
        if _compute_pass_rate(without_runs) - _compute_pass_rate(with_runs) < self._stopping.margin * 2 / 3:
            return False
        grades = ([trial.passed for _, trial in runs] for runs in (with_runs, without_runs))
        is_exhausted = min(len(with_runs), len(without_runs)) >= self._stopping.rule.budget
        return is_exhausted or _compute_split_log_ratio(*grades) >= _HARM_LOG_RATIO or None

    def _passes_in_both_arms(self) -> bool:
        trials, with_passes, without_passes = self._counts
        return min(with_passes, without_passes) >= _PASSING_RATE * trials

    def _fails_in_both_arms(self) -> bool:
        trials, with_passes, without_passes = self._counts
        failing, working = (
            compute_log_likelihood(with_passes, trials, rate) for rate in (_FAILING_RATE, _WORKING_RATE)
        )
        may_harm = without_passes - with_passes >= self._stopping.margin * trials
        return failing - working >= _FAILING_LOG_RATIO and not may_harm

    def _split_by_others(self, without_runs: _GradedRuns) -> dict[Capability, tuple[list[bool], list[bool]]]:
        """Return, for each other masked capability, the grades of the `without_runs` that had it and that lacked it."""
        others = exclude_capabilities(self._series.known_capabilities, [self.comparison.subject])
        grades = [(set(result.request.withheld), trial.passed) for result, trial in without_runs]
        return {
            other: (
                [passed for withheld, passed in grades if other not in withheld],
                [passed for withheld, passed in grades if other in withheld],
            )
            for other in others
        }

    def _find_substitutes(self, without_runs: _GradedRuns) -> tuple[str, ...]:
        """Return the ids of the capabilities that make the guard pass, if one of them explains its failures."""
        passes = sum(trial.passed for _, trial in without_runs)
        if self.comparison.question != "gain" or passes in (0, len(without_runs)):
            return ()
        splits = self._split_by_others(without_runs)
        scores = {
            other.id: _compute_split_log_ratio(present, absent)
            for other, (present, absent) in splits.items()
            if present and sum(present) / len(present) >= max(_PASSING_RATE, passes / len(without_runs))
        }
        is_significant = max(scores.values(), default=0) >= math.log(len(splits)) + _SUBSTITUTE_LOG_RATIO
        return tuple(sorted(scores, key=lambda name: (-scores[name], name))) if is_significant else ()

    def _may_have_substitute(self, without_runs: _GradedRuns) -> bool:
        """Return whether more runs could show a substitute: one is neither shown nor refuted by a failure."""
        if len(without_runs) >= _MAX_SUBSTITUTE_RUNS or self._find_substitutes(without_runs):
            return False
        splits = self._split_by_others(without_runs).values()
        return any(sum(present) >= _PASSING_RATE * len(present) for present, _ in splits)


def _compute_pass_rate(runs: _GradedRuns) -> float:
    return sum(trial.passed for _, trial in runs) / len(runs) if runs else 0


def _compute_split_log_ratio(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Return the log likelihood ratio of a pass rate for each of the two samples to one rate for both."""
    separate = sum(compute_max_log_likelihood(sum(grades), len(grades)) for grades in (first, second))
    return separate - compute_max_log_likelihood(sum(first) + sum(second), len(first) + len(second))


def compute_log_likelihood(passes: int, trials: int, rate: float) -> float:
    terms = ((passes, rate), (trials - passes, 1 - rate))
    return sum(count * math.log(max(probability, 1e-12)) for count, probability in terms if count)


def compute_max_log_likelihood(passes: int, trials: int) -> float:
    return compute_log_likelihood(passes, trials, passes / trials) if trials else 0
