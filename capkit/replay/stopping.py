"""Decide when a comparison stops, and with which verdict. A rule receives only outcomes, in trial order."""

import bisect
import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

lazy import numpy as np

from capkit.cache import get_or_compute, make_cache_key
from capkit.git.repository import Repository
from capkit.library.config import Policy
from capkit.replay.boundaries import (
    ERROR_RATE,
    SequentialTestDesign,
    StoppingRegions,
    Thresholds,
    calibrate_thresholds,
    compute_exact_interval,
    compute_stopping_regions,
    get_margin,
    list_stopping_probabilities,
)
from capkit.replay.comparison import Comparison, CostMetric, ReplaySettings, Saving, Verdict
lazy from capkit.replay.boundaries import FloatArray
lazy from capkit.replay.trial import Trial

# The results of `calibrate_thresholds` for the default policy, which a test verifies.
PRECOMPUTED_THRESHOLDS = {
    SequentialTestDesign(margin=0.3, budget=60): Thresholds(4.6, 3.75),
    SequentialTestDesign(margin=0.2, budget=60): Thresholds(4.9, 4.25),
    **{
        SequentialTestDesign(margin=0.3, budget=60, alpha=ERROR_RATE / 2**power): Thresholds(effect, 3.8)
        for power, effect in enumerate((5.55, 7.15, 7.9, 9.75, 10.35, 12.3), 1)
    },
}

_MAX_EXACT_BUDGET = 100
TRIGGER_LEAD = 3
_Z_95 = 1.96

# A neighbour passes its screen with this many passes in a row, or with one failure in each further block.
SCREEN_TRIALS = 5
_MAX_SCREEN_FAILURES = 2

# `cheaper` needs proof that the pass rate falls by less than this.
_CHEAPER_MARGIN = 0.2
# A smaller saving does not count, however certain. Timings need a minimum because load on the machine shifts them.
_MIN_SAVING_FRACTION, _MIN_SAVING_SECONDS = 0.05, 0.25
# Of each arm. The time of the exact test grows with the fourth power of this number.
_MAX_RANKED_RUNS = 60
# The ratio of the list prices of output and input tokens.
_OUTPUT_TOKEN_WEIGHT = 5

# The stakes that `PooledRule` averages over, as fractions of the largest that cannot lose everything.
_STAKE_FRACTIONS = (0.15, 0.3, 0.5, 0.7, 0.9)


class PassCounts(NamedTuple):
    trials: int = 0
    with_passes: int = 0
    without_passes: int = 0


class StoppingRule(Protocol):
    @property
    def budget(self) -> int:
        """The maximum number of trials per arm."""

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        """Return the verdict for `counts`, or None if more trials are needed."""

    def get_earliest_stop(self, counts: PassCounts) -> int:
        """Return the lowest trial count at which the rule could stop. Every trial up to it is certain to be needed."""


@dataclass(frozen=True, slots=True)
class GainRule:
    """The sequential test of `boundaries` for a gain in pass rate."""

    design: SequentialTestDesign
    # The repository whose cache stores the thresholds, which take seconds to compute.
    repo: Repository | None = None

    @property
    def budget(self) -> int:
        return self.design.budget

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        if regions := _get_stopping_regions(self, counts.trials):
            cell = counts.with_passes, counts.without_passes
            if regions.helps[cell]:
                return "helps"
            if regions.harms[cell]:
                return "harms"
            if regions.no_effect[cell]:
                return "no-effect"
        return "inconclusive" if counts.trials >= self.budget else None

    def get_earliest_stop(self, counts: PassCounts) -> int:
        trials, with_passes, without_passes = counts
        for extra in range(1, self.budget - trials):
            regions = _get_stopping_regions(self, trials + extra)
            if regions and any(
                cells[with_passes : with_passes + extra + 1, without_passes : without_passes + extra + 1].any()
                for cells in regions
            ):
                return trials + extra
        return self.budget


@dataclass(frozen=True, slots=True)
class LargeFixedRule:
    """A fixed-size test with binomial bounds.

    At a given mean, a sum of Bernoulli variables has its heaviest tails when all have equal rates (Hoeffding,
    1956).
    """

    design: SequentialTestDesign

    @property
    def budget(self) -> int:
        return self.design.budget

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        if counts.trials < self.budget:
            return None
        sample_size, lead = 2 * counts.trials, counts.with_passes - counts.without_passes
        if _compute_binomial_cdf(counts.trials + lead, sample_size, 0.5) <= self.design.alpha:
            return "harms"
        if _compute_binomial_cdf(counts.trials + lead, sample_size, (1 + self.design.margin) / 2) <= self.design.beta:
            return "no-effect"
        return (
            "helps"
            if _compute_binomial_cdf(counts.trials - lead, sample_size, 0.5) <= self.design.alpha
            else "inconclusive"
        )

    def get_earliest_stop(self, counts: PassCounts) -> int:
        return self.budget


@dataclass(frozen=True, slots=True)
class LossRule:
    """The test `gain` with the arms swapped."""

    gain: StoppingRule

    @property
    def budget(self) -> int:
        return self.gain.budget

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        verdict = self.gain.decide_verdict(_swap_arms(counts))
        return "harms" if verdict == "helps" else "helps" if verdict == "harms" else verdict

    def get_earliest_stop(self, counts: PassCounts) -> int:
        return self.gain.get_earliest_stop(_swap_arms(counts))


@dataclass(frozen=True, slots=True)
class TriggerRule:
    """A one-arm test on passes minus failures. A lead of 3 has an error rate of 1/28 at a pass rate of 1/4 or 3/4."""

    budget: int
    fixed: bool = False

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        lead, is_exhausted = 2 * counts.with_passes - counts.trials, counts.trials >= self.budget
        if abs(lead) >= TRIGGER_LEAD and (is_exhausted or not self.fixed):
            return "helps" if lead > 0 else "harms"
        return "inconclusive" if is_exhausted else None

    def get_earliest_stop(self, counts: PassCounts) -> int:
        required = TRIGGER_LEAD - abs(2 * counts.with_passes - counts.trials)
        return self.budget if self.fixed else min(self.budget, counts.trials + required)


@dataclass(frozen=True, slots=True)
class AllPassRule:
    """A one-arm test that gives `no-effect` if all `budget` trials of the without arm pass."""

    budget: int

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        if counts.trials < self.budget:
            return None
        return "no-effect" if counts.without_passes == counts.trials else "inconclusive"

    def get_earliest_stop(self, counts: PassCounts) -> int:
        return self.budget


@dataclass(frozen=True, slots=True)
class ScreenRule:
    """A one-arm test that the with arm passes more than half of the time: `no-effect` at 5/5, 9/10 or 13/15.

    A pass rate that was halved is at most 50%, and gets `no-effect` less than 4% of the time.
    """

    budget: int = SCREEN_TRIALS * (1 + _MAX_SCREEN_FAILURES)

    def decide_verdict(self, counts: PassCounts) -> Verdict | None:
        required = SCREEN_TRIALS * (1 + counts.trials - counts.with_passes)
        if counts.trials == required:
            return "no-effect"
        is_block_end = counts.trials % SCREEN_TRIALS == 0 or counts.trials >= self.budget
        return "inconclusive" if is_block_end and required > self.budget else None

    def get_earliest_stop(self, counts: PassCounts) -> int:
        return min(self.budget, (counts.trials // SCREEN_TRIALS + 1) * SCREEN_TRIALS)


class PairCounts(NamedTuple):
    """Pairs of trials of one task each. Only the with arm passed in `wins`, and only the without arm in `losses`."""

    pairs: int = 0
    wins: int = 0
    losses: int = 0


@dataclass(frozen=True, slots=True)
class PooledRule:
    """A test of the mean gain over several tasks, applied after each round of one pair on every task.

    It bets on each pair. By the inequality of the arithmetic and geometric means, the wealth after whole rounds is a
    supermartingale whatever the tasks' own pass rates, so Ville's inequality bounds the error at any stopping time.
    """

    margin: float
    # The maximum number of pairs, over all tasks.
    budget: int

    def decide_verdict(self, counts: PairCounts) -> Verdict | None:
        swapped, threshold = PairCounts(counts.pairs, counts.losses, counts.wins), -math.log(ERROR_RATE)
        if _compute_log_wealth(counts, 0) >= threshold:
            return "helps"
        if _compute_log_wealth(swapped, 0) >= threshold:
            return "harms"
        is_exhausted = counts.pairs >= self.budget
        # "Gains less than the margin" is true of a harmful rule too, so the test continues after a large loss.
        is_large_loss = counts.losses - counts.wins >= self.margin * counts.pairs
        if _compute_log_wealth(swapped, -self.margin) >= threshold and (is_exhausted or not is_large_loss):
            return "no-effect"
        return "inconclusive" if is_exhausted else None

    def compute_interval(self, counts: PairCounts) -> tuple[float, float]:
        """Return the 95% confidence interval of the mean gain, which is valid after any round."""
        threshold, gains = -math.log(ERROR_RATE / 2), [step / 100 for step in range(-99, 101)]

        def find_lower_bound(counts: PairCounts) -> float:
            index = bisect.bisect(gains, False, key=lambda gain: _compute_log_wealth(counts, gain) < threshold)
            return gains[index - 1] if index else -1.0

        return find_lower_bound(counts), -find_lower_bound(PairCounts(counts.pairs, counts.losses, counts.wins))


def _compute_log_wealth(counts: PairCounts, gain: float) -> float:
    """Return the log of the evidence that the mean gain exceeds `gain`."""
    outcomes = ((1, counts.wins), (-1, counts.losses), (0, counts.pairs - counts.wins - counts.losses))
    logs = [
        sum(count * math.log1p(fraction * (difference - gain) / max(1 + gain, 0.01)) for difference, count in outcomes)
        for fraction in _STAKE_FRACTIONS
    ]
    return max(logs) + math.log(statistics.fmean(math.exp(value - max(logs)) for value in logs))


def create_gain_rule(design: SequentialTestDesign, repo: Repository | None = None) -> StoppingRule:
    return LargeFixedRule(design) if design.fixed and design.budget > _MAX_EXACT_BUDGET else GainRule(design, repo)


def compute_gain_interval(rule: StoppingRule, counts: PassCounts) -> tuple[float, float] | None:
    """Return the 95% confidence interval of the gain when `rule` stopped at `counts`, or None for a one-arm rule."""
    if isinstance(rule, LossRule):
        interval = compute_gain_interval(rule.gain, _swap_arms(counts))
        return interval and (-interval[1], -interval[0])
    if not isinstance(rule, GainRule | LargeFixedRule):
        return None
    return _compute_interval(rule, (counts.with_passes - counts.without_passes) / counts.trials)


@functools.lru_cache(maxsize=1024)
def _compute_interval(rule: GainRule | LargeFixedRule, gain: float) -> tuple[float, float]:
    return compute_exact_interval(_get_stopping_probabilities(rule), gain)


@functools.lru_cache(maxsize=8)
def _get_stopping_probabilities(rule: GainRule | LargeFixedRule) -> list[FloatArray]:
    if isinstance(rule, LargeFixedRule):
        return [np.ones((rule.budget + 1, rule.budget + 1))]
    return list_stopping_probabilities(rule.design, get_thresholds(rule.design, rule.repo))


def find_saving(
    with_trials: Sequence[Trial], without_trials: Sequence[Trial], alpha: float = ERROR_RATE
) -> Saving | None:
    """Return the saving of the with arm, if an exact one-sided rank test shows one at the level `alpha`.

    Only passing runs are ranked. So an agent that gives up saves nothing, and a rule that stopped on the pass counts
    does not bias the test. Cost is in tokens or, for an agent that reports none, in tool calls or seconds.
    """
    arms = [[trial for trial in trials if not trial.error] for trials in (with_trials, without_trials)]
    has_partial_runs = any(trial.ended_early for trials in arms for trial in trials)
    if has_partial_runs or not all(any(trial.passed for trial in trials) for trials in arms):
        return None
    has_tokens = all(trial.usage and trial.usage.total for trials in arms for trial in trials)
    metrics: tuple[CostMetric, ...] = ("tokens",) if has_tokens else ("tool_calls", "seconds")
    for metric in metrics:
        with_costs, without_costs = ([_measure_cost(item, metric) for item in trials if item.passed] for trials in arms)
        baseline = statistics.fmean(without_costs)
        saved = baseline - statistics.fmean(with_costs)
        min_saved = max(_MIN_SAVING_FRACTION * baseline, _MIN_SAVING_SECONDS if metric == "seconds" else 0)
        with_mean, without_mean = (statistics.fmean(_measure_cost(item, metric) for item in trials) for trials in arms)
        # Expensive failures can outweigh what the passing runs save.
        if saved > min_saved and with_mean < without_mean:
            p_value = len(metrics) * _compute_rank_p_value(
                with_costs[:_MAX_RANKED_RUNS], without_costs[:_MAX_RANKED_RUNS]
            )
            if p_value <= alpha:
                return Saving(metric, saved / baseline, p_value)
    return None


def _measure_cost(trial: Trial, metric: CostMetric) -> float:
    if metric == "tokens" and trial.usage:
        # Cached input counts in full, because which arm finds the cache warm depends on the order of the runs.
        return trial.usage.total + (_OUTPUT_TOKEN_WEIGHT - 1) * trial.usage.output
    return trial.seconds if metric == "seconds" else trial.tool_call_count


def _compute_rank_p_value(lower: Sequence[float], higher: Sequence[float]) -> float:
    """Return the exact p-value of the Mann-Whitney test, with ties, that `lower` is stochastically below `higher`."""
    if len(lower) > len(higher):
        return _compute_rank_p_value([-value for value in higher], [-value for value in lower])
    values = sorted([*lower, *higher])
    # Twice the midrank, which is an integer.
    ranks = {value: bisect.bisect_left(values, value) + bisect.bisect_right(values, value) for value in values}
    observed = sum(ranks[value] for value in lower)
    # The number of subsets of `values`, indexed [size, sum of ranks].
    subsets = np.zeros((len(lower) + 1, observed + 1))
    subsets[0, 0] = 1
    for rank in (ranks[value] for value in values if ranks[value] <= observed):
        subsets[1:, rank:] += subsets[:-1, :-rank]
    return float(subsets[-1].sum() / math.comb(len(values), len(lower)))


def estimate_remaining_trials(counts: PassCounts, margin: float, *, loss: bool = False) -> int:
    """Estimate the further trials per arm that a verdict needs if the pass rates in `counts` stay constant."""
    trials, with_passes, without_passes = _swap_arms(counts) if loss else counts
    # Add-one smoothing avoids a variance of zero when all trials of an arm agree.
    rate, base = (with_passes + 1) / (trials + 2), (without_passes + 1) / (trials + 2)
    distance = max(abs(rate - base), abs(margin - (rate - base)))
    required = (2.5 / distance) ** 2 * (rate * (1 - rate) + base * (1 - base))
    return max(math.ceil(required) - trials, 1 + trials // 10)


@functools.cache
def get_thresholds(design: SequentialTestDesign, repo: Repository | None = None) -> Thresholds:
    if repo is None or design in PRECOMPUTED_THRESHOLDS:
        return PRECOMPUTED_THRESHOLDS.get(design) or calibrate_thresholds(design)
    return get_or_compute(repo, "thresholds", Thresholds, make_cache_key(design), lambda: calibrate_thresholds(design))


@functools.lru_cache(maxsize=1024)
def _get_stopping_regions(rule: GainRule, trials: int) -> StoppingRegions | None:
    return (
        compute_stopping_regions(rule.design, get_thresholds(rule.design, rule.repo), trials)
        if trials in rule.design.looks
        else None
    )


def _swap_arms(counts: PassCounts) -> PassCounts:
    return PassCounts(counts.trials, counts.without_passes, counts.with_passes)


def _compute_binomial_cdf(successes: int, sample_size: int, probability: float) -> float:
    def compute_log_probability(count: int) -> float:
        log_combinations = math.lgamma(sample_size + 1) - math.lgamma(count + 1) - math.lgamma(sample_size - count + 1)
        return log_combinations + count * math.log(probability) + (sample_size - count) * math.log1p(-probability)

    return sum(math.exp(compute_log_probability(count)) for count in range(successes + 1))


def compute_wilson_interval(passes: int, trials: int) -> tuple[float, float, float]:
    """Return the pass rate and the bounds of its 95% Wilson score interval."""
    centre = (passes + _Z_95**2 / 2) / (trials + _Z_95**2)
    half_width = _Z_95 * math.sqrt(passes * (trials - passes) / trials + _Z_95**2 / 4) / (trials + _Z_95**2)
    return passes / trials, centre - half_width, centre + half_width


@dataclass(frozen=True, slots=True)
class StoppingConfig:
    rule: StoppingRule
    margin: float
    # For a gain: the test that the with arm passes no worse, which `cheaper` needs.
    loss_rule: StoppingRule | None = None


def build_stopping_config(
    comparison: Comparison, policy: Policy, settings: ReplaySettings, repo: Repository
) -> StoppingConfig:
    """Return the stopping rule of `comparison`, which is not that of a neighbour."""
    spec, margin = comparison.spec, get_margin(comparison.subject, policy)
    design = SequentialTestDesign(margin, settings.trials or policy.trials, fixed=settings.trials is not None)
    if spec.stopping_rule == "trigger":
        return StoppingConfig(TriggerRule(design.budget, design.fixed), margin)
    if spec.stopping_rule == "all-pass":
        return StoppingConfig(AllPassRule(spec.budget or design.budget), margin)
    rule = create_gain_rule(replace(design, alpha=spec.alpha or design.alpha), repo)
    if spec.direction != "gain":
        return StoppingConfig(LossRule(rule) if spec.direction == "loss" else rule, margin)
    loss_rule = LossRule(create_gain_rule(replace(design, margin=min(margin, _CHEAPER_MARGIN)), repo))
    return StoppingConfig(rule, margin, loss_rule)


def build_neighbour_config(guard_count: int, policy: Policy, repo: Repository | None) -> StoppingConfig:
    """Return the stopping rule for each of `guard_count` neighbours, once it has failed its screen."""
    # Bonferroni correction. The count is rounded up to a power of two, so that few designs need calibration.
    alpha = ERROR_RATE / 2 ** max(guard_count - 1, 0).bit_length()
    design = SequentialTestDesign(policy.margin, policy.trials, alpha=alpha)
    return StoppingConfig(LossRule(create_gain_rule(design, repo)), design.margin)
