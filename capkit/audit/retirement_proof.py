"""Prove that a set of capabilities can be retired together. The audit and the gate both use these steps.

1. `run_pass_rate_tests`: each guard passes nearly always without the removals.
2. `check_covers`: each guard also passes with only the capabilities that always load with the removed one.
3. `check_regressions`: no other guard of the library regresses.

The gate runs them once, through `prove_removals`. The audit retains each capability with an objection, and repeats.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from capkit.audit.criteria import (
    SCREEN_TEST,
    PassRateTest,
    find_retirement_blocker,
    find_untested_harm,
    format_pass_counts,
    get_gate_test,
    list_cases_to_confirm,
)
from capkit.audit.measurement import compute_log_likelihood, compute_max_log_likelihood, compute_observed_gain
from capkit.audit.queries import (
    CapabilitySet,
    GradedRun,
    GuardCase,
    RunDemand,
    TrialSeries,
    exclude_capabilities,
    extend_series,
    get_comparison_task,
    group_by_task,
    has_passed,
    plan_subject_comparisons,
    raise_if_aborted,
    report_series_failure,
    run_controls,
    serialize_results,
    summarize_trials,
)
from capkit.instructions.inline import LoadAnalyzer, get_origin_file
from capkit.library.capability import Capability
from capkit.library.config import Policy
from capkit.replay.boundaries import MIN_TRIALS
from capkit.replay.comparison import Comparison, ComparisonResult, Question, Verdict, serialize_result
from capkit.replay.experiment import attach_failure
from capkit.replay.runner import Replayer
lazy from capkit.ledger.bodies import ResultRecord

type CasesByCapability = Mapping[Capability, Sequence[GuardCase]]

_NARROWER_COVER_REASON = "what covers for it is loaded by other agents or at other times"

# The regression screen is designed for a loss from this pass rate or more. It detects others with less power.
_MIN_PROTECTED_RATE = 0.8
# It passes a guard on to a full comparison at this log likelihood ratio, or after this many trials in one arm.
_SUSPECT_LOG_RATIO, _MAX_SCREEN_TRIALS = 4.5, 40
_RATE_GRID_SIZE = 16


class Objection(NamedTuple):
    """The reason why `subject` cannot be retired."""

    subject: Capability
    reason: str


class TrialProgress(NamedTuple):
    """The state of a pass rate test that an earlier command began."""

    passes: int = 0
    trials: int = 0
    next_index: int = 0


class _PassRateExperiment:
    """Applies `test` to the runs of `series`, in index order."""

    def __init__(self, comparison: Comparison, test: PassRateTest, series: TrialSeries, start: TrialProgress) -> None:
        self._comparison, self._test, self._series, self._progress = comparison, test, series, start
        self._used_runs: list[GradedRun] = []

    def decide_acceptance(self) -> bool | None:
        """Read the new runs, and return whether the test accepts, or None if it needs more."""
        for item in self._series.list_graded_runs(self._comparison.guard)[len(self._used_runs) :]:
            passes, trials, _ = self._progress
            if self._test.decide_acceptance(passes, trials) is not None:
                break
            self._progress = TrialProgress(passes + item.trial.passed, trials + 1, item.run.request.index + 1)
            self._used_runs.append(item)
        return self._test.decide_acceptance(self._progress.passes, self._progress.trials)

    def get_demand(self) -> RunDemand:
        is_undecided = self.decide_acceptance() is None
        run_count = self._test.count_next_trials(self._progress.passes, self._progress.trials) if is_undecided else 0
        return RunDemand(self._series, self._comparison.guard, run_count)

    def summarize_result(self) -> ComparisonResult:
        """Return `no-effect` if the test accepts, and otherwise `inconclusive`, with `more_runs` if it is undecided."""
        verdict: Verdict = "no-effect" if self.decide_acceptance() else "inconclusive"
        result, (passes, trials, next_index) = summarize_trials(self._comparison, (), self._used_runs), self._progress
        without_arm, more_runs = replace(result.without_arm, passes=passes, trials=trials), self.get_demand().run_count
        result = replace(result, verdict=verdict, without_arm=without_arm, runs=next_index, more_runs=more_runs or None)
        if (failure := self._series.failure) and failure.kind != "cap":
            return attach_failure(replace(result, verdict="invalid", more_runs=None), failure)
        return attach_failure(result, failure) if failure and more_runs else result


class _RegressionScreen:
    """Looks for a lower pass rate of one guard in the series `after` than in `before`. It gives no verdict."""

    def __init__(
        self, comparison: Comparison, before: TrialSeries, after: TrialSeries, margin: float, min_trials: int
    ) -> None:
        self.comparison, self.is_suspect = comparison, False
        self._before, self._after, self._margin, self._min_trials = before, after, margin, min_trials
        self._grades: dict[TrialSeries, list[bool]] = {before: [], after: []}

    def get_demand(self) -> RunDemand:
        guard = self.comparison.guard
        while series := self._select_next_series():
            grades, runs = self._grades[series], series.list_graded_runs(guard)
            if len(runs) == len(grades):
                missing = self._min_trials - len(grades) if series is self._after else 1
                return RunDemand(series, guard, max(missing, 1))
            grades.append(runs[len(grades)].trial.passed)
        return RunDemand(self._after, guard, 0)

    def _select_next_series(self) -> TrialSeries | None:
        before, after = self._grades[self._before], self._grades[self._after]
        if len(after) < self._min_trials:
            return self._after
        # One failure before the removals is too little to dismiss a guard as failing already.
        if len(before) == 1:
            return self._before
        log_ratio = compute_no_loss_log_ratio(before, after, self._margin)
        # This is the ratio after `min_trials` passes, which therefore end the screen.
        if log_ratio >= -self._min_trials * math.log1p(-self._margin) - 1e-9:
            return None
        if log_ratio <= -_SUSPECT_LOG_RATIO or max(len(before), len(after)) >= _MAX_SCREEN_TRIALS:
            self.is_suspect = True
            return None
        # A high rate after the removals, or a low one before them, can end the screen without the other series.
        passes_after, passed_before = 3 * sum(after) >= 2 * len(after), 2 * sum(before) > len(before)
        return self._after if passes_after or (passed_before and len(before) >= len(after)) else self._before


def compute_no_loss_log_ratio(before: Sequence[bool], after: Sequence[bool], margin: float) -> float:
    """Return the log likelihood ratio of "no lower pass rate" to "lower by at least `margin`" for the two samples."""
    old, new = (sum(before), len(before)), (sum(after), len(after))
    if old[0] * new[1] > new[0] * old[1]:
        no_loss = compute_max_log_likelihood(old[0] + new[0], old[1] + new[1])
    else:
        no_loss = compute_max_log_likelihood(*old) + compute_max_log_likelihood(*new)
    lowest = max(_MIN_PROTECTED_RATE, margin)
    rates = (lowest + (1 - lowest) * step / _RATE_GRID_SIZE for step in range(_RATE_GRID_SIZE + 1))
    return no_loss - max(
        compute_log_likelihood(*old, rate) + compute_log_likelihood(*new, min(new[0] / new[1], rate - margin))
        for rate in rates
    )


def get_regression_trials(policy: Policy, task_count: int) -> int:
    """Return how many passes clear a guard, such that `task_count` tasks need half of `policy.neighbour_runs`."""
    return max(min(policy.neighbour_runs // (2 * max(task_count, 1)), MIN_TRIALS), 1)


class RetirementProof:
    """The steps of the proof. In each step, `retained` is `library` without the removals."""

    def __init__(
        self, replayer: Replayer, load_analyzer: LoadAnalyzer, library: CapabilitySet, guard_owners: CapabilitySet
    ) -> None:
        """The guards of `guard_owners` must not regress."""
        self.config, self.library = replayer.config, library
        self._replayer, self._load_analyzer, self._guard_owners = replayer, load_analyzer, guard_owners
        # The results that decided `prove_removals`.
        self.results: list[ComparisonResult] = []

    def prove_removals(self, removals: Sequence[Capability], cheaper: Sequence[Capability]) -> list[Objection]:
        """Run all steps with the gate's test, and return the objections of the first step that has any.

        The removals in `cheaper` were admitted for their lower cost, which a pass rate cannot refute.
        """
        retained = exclude_capabilities(self.library, removals)
        cases = {subject: list_cases_to_confirm(subject, (), self.config) for subject in removals}
        comparisons = plan_pass_rate_tests(cases, retained, "confirm")
        tests = {item: get_gate_test(item.subject, self.config, len(comparisons)) for item in comparisons}
        results = raise_if_aborted(self.run_pass_rate_tests(tests))
        self.results += filter(has_passed, results)
        objections = self._check_harm([item for item in results if not has_passed(item)], retained)
        passed = {item.comparison.guard for item in results if has_passed(item)}
        cases = {subject: [case for case in group if case.guard in passed] for subject, group in cases.items()}
        objections = objections or self._check_savings(cheaper, retained) or self.check_covers(cases, retained)
        return objections or list(filter(None, [self.check_regressions(cases, retained)]))

    def _check_harm(self, failures: Sequence[ComparisonResult], retained: CapabilitySet) -> list[Objection]:
        """Object to the subject of each of the failed tests `failures`, unless its harm exempts that guard."""
        subjects = dict.fromkeys(item.comparison.subject for item in failures)
        results = self.run_comparisons(plan_subject_comparisons(subjects, retained, self.config.agents))
        # A test for a gain often stops at `no-effect` before it shows a moderate loss.
        undetected = {
            replace(item.comparison, question="loss"): item
            for item in results
            if item.comparison.question == "gain"
            and item.verdict in ("no-effect", "inconclusive")
            and compute_observed_gain(item) <= 0
        }
        for loss in self.run_comparisons(list(undetected)):
            if loss.verdict == "harms":
                results[results.index(undetected[loss.comparison])] = loss
        self.results += results
        objections: dict[Capability, Objection] = {}
        for failure in failures:
            subject, guard, agent = failure.comparison.subject, failure.comparison.guard, failure.comparison.agent
            subject_results = [item for item in results if item.comparison.subject is subject]
            records = serialize_results(subject_results)
            untested = next(filter(None, map(find_untested_harm, subject_results)), None)
            blocker = find_retirement_blocker(records, self.config) or untested
            if GuardCase(guard, agent) in list_cases_to_confirm(subject, records, self.config):
                self.results.append(failure)
                reason = "; ".join(filter(None, [format_failed_test(serialize_result(failure)), blocker]))
                objections.setdefault(subject, Objection(subject, reason))
            elif blocker:
                objections.setdefault(subject, Objection(subject, blocker))
        return list(objections.values())

    def _check_savings(self, subjects: Sequence[Capability], retained: CapabilitySet) -> list[Objection]:
        results = self.run_comparisons(plan_subject_comparisons(subjects, retained, self.config.agents))
        savings = {item.comparison.subject: item for item in results if item.verdict == "cheaper"}
        self.results += savings.values()
        return [Objection(subject, "runs cost more without it") for subject in savings]

    def run_comparisons(self, comparisons: Sequence[Comparison]) -> list[ComparisonResult]:
        return raise_if_aborted(self._replayer.run_comparisons(comparisons))

    def run_pass_rate_tests(
        self,
        tests: Mapping[Comparison, PassRateTest],
        *,
        stream: str = "",
        progress: Mapping[Comparison, TrialProgress] = frozendict(),
        is_budget_low: Callable[[], bool] = lambda: False,
    ) -> list[ComparisonResult]:
        """Run each test on exactly the library of its comparison, continuing from its `progress`.

        Once `is_budget_low` and all tests of some subject have accepted, the others are left undecided.
        """
        raise_if_aborted(list(self._replayer.run_controls(list(tests)).values()))
        starts = {item: progress.get(item, TrialProgress()) for item in tests}
        groups: defaultdict[Hashable, list[Comparison]] = defaultdict(list)
        for item in tests:
            groups[get_comparison_task(item), item.library, starts[item].next_index].append(item)
        experiments: dict[Comparison, _PassRateExperiment] = {}
        for group in groups.values():
            series = self._create_series(group, group[0].library, stream, starts[group[0]].next_index)
            experiments |= {item: _PassRateExperiment(item, tests[item], series, starts[item]) for item in group}

        def has_accepted_subject() -> bool:
            unaccepted = {item.subject for item in tests if not experiments[item].decide_acceptance()}
            return any(item.subject not in unaccepted for item in tests)

        while not (is_budget_low() and has_accepted_subject()):
            if not extend_series(self._replayer, [experiment.get_demand() for experiment in experiments.values()]):
                break
        return [experiments[item].summarize_result() for item in tests]

    def _create_series(
        self, comparisons: Sequence[Comparison], library: CapabilitySet, stream: str = "", first_index: int = 0
    ) -> TrialSeries:
        known = tuple(dict.fromkeys([*self.library, *(item.subject for item in comparisons)]))
        return TrialSeries(comparisons, lambda _: library, known, stream, first_index=first_index)

    def find_failing_cases(self, cases: CasesByCapability, library: CapabilitySet) -> list[ComparisonResult]:
        """Screen `cases` with a few trials on `library`, and return the results that fail. This is not a verdict."""
        return self._find_failing_screens(plan_pass_rate_tests(cases, library, "screen"))

    def _find_failing_screens(self, screens: Sequence[Comparison]) -> list[ComparisonResult]:
        results = raise_if_aborted(self.run_pass_rate_tests(dict.fromkeys(screens, SCREEN_TEST)))
        return [result for result in results if not has_passed(result)]

    def screen_removals(self, cases: CasesByCapability, retained: CapabilitySet) -> list[Objection]:
        """Predict the confirming runs with a few trials. A search uses this to save runs; it proves nothing."""
        failures = self.find_failing_cases(cases, retained)
        return [Objection(item.comparison.subject, format_failed_test(serialize_result(item))) for item in failures]

    def check_covers(self, cases: CasesByCapability, retained: CapabilitySet) -> list[Objection]:
        """Object if a guard fails with only those `retained` capabilities that always load with its subject.

        A duplicate in CLAUDE.md, or one scoped to some paths, makes a guard pass but cannot replace a rule in
        AGENTS.md.
        """
        load_scopes = {subject: (get_origin_file(subject), subject.load, subject.paths) for subject in cases}
        examples = {scope: subject for subject, scope in load_scopes.items()}
        coloaded = {
            scope: self._load_analyzer.filter_always_coloaded(subject, retained) for scope, subject in examples.items()
        }
        failures = self._find_failing_screens(
            [
                *plan_pass_rate_tests({subject: cases[subject]}, coloaded[scope], "screen")
                for subject, scope in load_scopes.items()
                if len(coloaded[scope]) < len(retained)
            ]
        )
        self.results += failures
        return list(dict.fromkeys(Objection(result.comparison.subject, _NARROWER_COVER_REASON) for result in failures))

    def check_regressions(self, tested: CasesByCapability, retained: CapabilitySet) -> Objection | None:
        """Object to the removal that causes the first regression. `tested` has each removal's own guards, to skip."""
        removals, skipped = list(tested), {*cases for cases in tested.values()}
        if not removals:
            return None
        comparisons = plan_subject_comparisons(self._guard_owners, retained, self.config.agents)
        for suspect in self._screen_regressions(
            [item for item in comparisons if (item.guard, item.agent) not in skipped]
        ):
            # The screen selected this guard by its trials, so the comparison uses new ones.
            if self._is_loss(self._compare_with_restored(removals, suspect, repeat=True)):
                cause, result = self._find_regression_cause(removals, suspect)
                self.results.append(result)
                return Objection(cause, f"{suspect.name} needs it ({format_pass_counts(serialize_result(result))})")
        return None

    def _screen_regressions(self, comparisons: Sequence[Comparison]) -> list[Comparison]:
        groups, policy = group_by_task(run_controls(self._replayer, comparisons)).values(), self.config.policy
        pairs = [
            (self._create_series(item, self.library), self._create_series(item, item[0].library)) for item in groups
        ]
        screens = [
            _RegressionScreen(item, before, after, policy.margin, get_regression_trials(policy, len(groups)))
            for before, after in pairs
            for item in after.comparisons
        ]
        while extend_series(self._replayer, [screen.get_demand() for screen in screens]):
            pass
        all_series = [*pair for pair in pairs]
        raise_if_aborted(
            [report_series_failure(item.comparisons[0], item.failure) for item in all_series if item.failure]
        )
        return [screen.comparison for screen in screens if screen.is_suspect]

    def _find_regression_cause(
        self, removals: Sequence[Capability], suspect: Comparison
    ) -> tuple[Capability, ComparisonResult]:
        """Bisect for the shortest prefix of `removals` that restores the pass rate, and return its last element."""

        def restores_pass_rate(count: int) -> bool:
            return self._is_loss(self._compare_with_restored(removals[:count], suspect))

        index = bisect.bisect_left(range(1, len(removals)), True, key=restores_pass_rate)
        return removals[index], self._compare_with_restored(removals[: index + 1], suspect)

    def _compare_with_restored(
        self, group: Sequence[Capability], suspect: Comparison, *, repeat: bool = False
    ) -> ComparisonResult:
        """Compare the guard of `suspect` on its library with and without the capabilities in `group`."""
        comparison = replace(
            suspect,
            subject=group[-1],
            question="gain",
            companions=tuple(group[:-1]),
            repeat=repeat,
            former_owner=suspect.subject,
        )
        [result] = self.run_comparisons([comparison])
        return result

    def _is_loss(self, result: ComparisonResult) -> bool:
        """Return whether `result` shows a regression. An undecided large loss counts, as a removal must be safe."""
        is_large = compute_observed_gain(result) >= self.config.policy.margin / 2
        return result.verdict == "helps" or (result.verdict == "inconclusive" and is_large)


def plan_pass_rate_tests(cases: CasesByCapability, library: CapabilitySet, question: Question) -> list[Comparison]:
    return [Comparison(subject, *case, library, question) for subject, group in cases.items() for case in group]


def format_failed_test(record: ResultRecord) -> str:
    return f"unconfirmed: {record['guard'].partition('/')[2]} passed only {format_pass_counts(record)} it"
