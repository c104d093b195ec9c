"""Compute the stopping boundaries of the sequential test, their exact error rates, and exact intervals.

The statistic is the log likelihood ratio of "gains at least the margin" against "gains nothing", each at its
maximum-likelihood base rate. Arrays are indexed [passes in the with arm, passes in the without arm].
"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

lazy import numpy as np
lazy from numpy.typing import NDArray

from capkit.library.capability import Capability
from capkit.library.config import Policy

# With fewer trials per arm, even perfect separation (all pass with, all fail without) has a probability above 5%.
MIN_TRIALS = 3
ERROR_RATE = 0.05

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
# The thresholds fall by this fraction over the budget, so that few runs end undecided.
_THRESHOLD_DECAY = 0.5
_THRESHOLD_GRID = [step / 20 for step in range(10, 1000)]
# Error rates are computed on a grid of base rates. The safety factor covers the rates between grid points.
_BASE_RATE_COUNT, _SAFETY_FACTOR = 101, 0.99
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, slots=True)
class SequentialTestDesign:
    """The parameters of a test: the smallest gain that matters (`margin`) and the maximum trials per arm (`budget`)."""

    margin: float
    budget: int
    # The probability of a false `helps`, and of a false `harms`.
    alpha: float = ERROR_RATE
    # The probability of a false `no-effect`.
    beta: float = ERROR_RATE
    # Decide only once, after `budget` trials.
    fixed: bool = False

    @property
    def looks(self) -> list[int]:
        """The trial counts at which the test may stop: each one up to 60, then in steps of 10% to speed up
        calibration.
        """
        looks = [self.budget if self.fixed else min(MIN_TRIALS, self.budget)]
        while looks[-1] < self.budget:
            looks.append(min(self.budget, looks[-1] + (1 if looks[-1] < 60 else looks[-1] // 10)))
        return looks


def get_margin(capability: Capability, policy: Policy) -> float:
    """Return the margin for `capability`, whose contract can lower the margin of `policy` but not raise it."""
    return min(policy.margin, float(capability.contract.get("margin", policy.margin)))


class Thresholds(NamedTuple):
    effect: float
    no_effect: float


class StoppingRegions(NamedTuple):
    helps: BoolArray
    harms: BoolArray
    no_effect: BoolArray


def compute_stopping_regions(design: SequentialTestDesign, thresholds: Thresholds, trials: int) -> StoppingRegions:
    """Return the pass counts at which the test stops with each verdict after `trials` trials per arm."""
    statistic, gain = _compute_statistic(design.margin, trials)
    scale = 1 - _THRESHOLD_DECAY * trials / design.budget
    helps = (statistic >= thresholds.effect * scale) & (gain > 0) & (trials >= MIN_TRIALS)
    # Perfect separation is the most frequent result, so it may use up to a third of alpha to stop early.
    helps[trials, 0] |= 0.25**trials <= design.alpha / 3
    no_effect = (statistic <= -thresholds.no_effect * scale) & ~helps.T
    if trials < design.budget:
        # "Gains less than the margin" is true of a harmful rule too, so the test continues after a large loss.
        no_effect &= gain > -design.margin
    return StoppingRegions(helps, helps.T, no_effect)


def calibrate_thresholds(design: SequentialTestDesign) -> Thresholds:
    """Return the lowest thresholds that keep each error rate within the limits of `design` at every base rate."""
    compute_errors = _create_error_calculator(design)

    def find_min_threshold(is_sufficient: Callable[[float], bool], start: float) -> float:
        if is_sufficient(start):
            return start
        index = bisect.bisect_left(_THRESHOLD_GRID, True, lo=_THRESHOLD_GRID.index(start), key=is_sufficient)
        return _THRESHOLD_GRID[index]

    def raise_thresholds(low: Thresholds) -> Thresholds:
        effect = find_min_threshold(
            lambda value: compute_errors(low._replace(effect=value))[0] <= design.alpha * _SAFETY_FACTOR, low.effect
        )
        no_effect = find_min_threshold(
            lambda value: compute_errors(Thresholds(effect, value))[1] <= design.beta * _SAFETY_FACTOR, low.no_effect
        )
        return Thresholds(effect, no_effect)

    # Raising either threshold lets more paths reach the other, so iterate to a fixed point.
    thresholds = Thresholds(_THRESHOLD_GRID[0], _THRESHOLD_GRID[0])
    while (higher := raise_thresholds(thresholds)) != thresholds:
        thresholds = higher
    return thresholds


def list_stopping_probabilities(design: SequentialTestDesign, thresholds: Thresholds) -> list[FloatArray]:
    """Return for each look the probability that the test stops there, given the pass counts that it would have."""
    probabilities, paths = [], np.ones((1, 1))
    for before, trials in zip([0, *design.looks], design.looks, strict=False):
        transition = _build_transition_matrix(before, trials)
        paths = transition @ paths @ transition.T
        stops = np.logical_or.reduce(compute_stopping_regions(design, thresholds, trials)) | (trials == design.budget)
        combinations = np.exp(_compute_log_combinations(trials))
        probabilities.append(paths * stops / np.outer(combinations, combinations))
        paths *= ~stops
    return probabilities


def compute_exact_interval(stopping_probabilities: Sequence[FloatArray], gain: float) -> tuple[float, float]:
    """Return the 95% confidence interval for a test that stopped with the observed `gain`.

    It holds each difference of pass rates at which, for some base rate, the test stops with a gain at least as
    extreme as `gain` with a probability above 2.5%. The bounds are rounded outward to the grid of rates.
    """
    upper_tail, lower_tail = np.zeros((2, _BASE_RATE_COUNT, _BASE_RATE_COUNT))
    for stopping in stopping_probabilities:
        trials = len(stopping) - 1
        masses, passes = _compute_binomial_masses(trials), np.arange(trials + 1)
        excess = np.subtract.outer(passes, passes) / trials - gain
        upper_tail += masses @ (stopping * (excess >= -_ROUNDING_TOLERANCE)) @ masses.T
        lower_tail += masses @ (stopping * (excess <= _ROUNDING_TOLERANCE)) @ masses.T
    rates, step = np.linspace(0, 1, _BASE_RATE_COUNT, retstep=True)
    differences = np.subtract.outer(rates, rates)
    low, high = (
        differences[upper_tail > ERROR_RATE / 2].min() - step,
        differences[lower_tail > ERROR_RATE / 2].max() + step,
    )
    return round(max(float(low), -1.0), 2), round(min(float(high), 1.0), 2)


def _compute_log_combinations(trials: int) -> FloatArray:
    log_factorials = np.array([math.lgamma(count + 1) for count in range(trials + 1)])
    log_combinations: FloatArray = log_factorials[-1] - log_factorials - log_factorials[::-1]
    return log_combinations


@functools.lru_cache(maxsize=128)
def _compute_binomial_masses(trials: int) -> FloatArray:
    """Return the probability of each pass count in `trials` trials, indexed [rate on the grid, passes]."""
    passes, rate = np.arange(trials + 1), np.linspace(0, 1, _BASE_RATE_COUNT).clip(1e-12, 1 - 1e-12)[:, None]
    log_masses = _compute_log_combinations(trials) + passes * np.log(rate) + (trials - passes) * np.log1p(-rate)
    # Subnormal numbers make the matrix products slow.
    masses: FloatArray = np.where(log_masses > -100, np.exp(log_masses), 0)
    return masses


def _create_error_calculator(design: SequentialTestDesign) -> Callable[[Thresholds], tuple[float, float]]:
    """Return a function from thresholds to the maximum probabilities of a false effect and of a false `no-effect`."""
    looks = design.looks
    transitions = [_build_transition_matrix(before, after) for before, after in zip([0, *looks], looks, strict=False)]
    equal, lower = np.linspace(0, 1, _BASE_RATE_COUNT), np.linspace(0, 1 - design.margin, _BASE_RATE_COUNT)
    probabilities = [
        [_compute_path_probabilities(rates, n) for rates in (equal, lower + design.margin, lower)] for n in looks
    ]

    @functools.cache
    def compute_errors(thresholds: Thresholds) -> tuple[float, float]:
        paths = np.ones((1, 1))
        helps, harms, no_effect = np.zeros((3, _BASE_RATE_COUNT))
        for trials, transition, (same, better, worse) in zip(looks, transitions, probabilities, strict=True):
            paths = transition @ paths @ transition.T
            regions = compute_stopping_regions(design, thresholds, trials)
            helps += (same @ (paths * regions.helps) * same).sum(axis=1)
            harms += (same @ (paths * regions.harms) * same).sum(axis=1)
            no_effect += (better @ (paths * regions.no_effect) * worse).sum(axis=1)
            paths *= ~(regions.helps | regions.harms | regions.no_effect)
        return float(max(helps.max(), harms.max())), float(no_effect.max())

    return compute_errors


def _build_transition_matrix(before: int, after: int) -> FloatArray:
    """Return the number of pass/fail sequences from each pass count at `before` trials to each at `after` trials."""
    matrix = np.zeros((after + 1, before + 1))
    for passes in range(after - before + 1):
        matrix += float(math.comb(after - before, passes)) * np.eye(after + 1, before + 1, -passes)
    return matrix


def _compute_path_probabilities(rates: FloatArray, trials: int) -> FloatArray:
    passes, rate = np.arange(trials + 1), np.clip(rates, 0, 1)[:, None]
    probabilities: FloatArray = rate**passes * (1 - rate) ** (trials - passes)
    return probabilities


@functools.lru_cache(maxsize=256)
def _compute_statistic(margin: float, trials: int) -> tuple[FloatArray, FloatArray]:
    """Return the statistic and the observed gain for every pair of pass counts."""
    passes = np.arange(trials + 1, dtype=np.float64)

    def compute_log_likelihood(count: FloatArray, rate: FloatArray | float) -> FloatArray:
        bounded = np.clip(rate, 1e-12, 1 - 1e-12)
        likelihood: FloatArray = count * np.log(bounded) + (trials - count) * np.log1p(-bounded)
        return likelihood

    with_arm, without_arm = passes[:, None], passes[None, :]
    gain = (with_arm - without_arm) / trials
    unconstrained = compute_log_likelihood(with_arm, with_arm / trials) + compute_log_likelihood(
        without_arm, without_arm / trials
    )
    pooled = (with_arm + without_arm) / (2 * trials)
    at_zero = compute_log_likelihood(with_arm, pooled) + compute_log_likelihood(without_arm, pooled)
    fits = (
        compute_log_likelihood(with_arm, base + margin) + compute_log_likelihood(without_arm, base)
        for base in np.linspace(0, 1 - margin, 29)
    )
    at_margin = functools.reduce(np.maximum, fits)
    return np.where(gain >= margin, unconstrained, at_margin) - np.where(gain <= 0, unconstrained, at_zero), gain
