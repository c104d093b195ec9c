"""The stopping rule's error rates, computed exactly. Only `decide` is shared with the code that calibrates it."""

import collections
import dataclasses
import functools
import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.agents.protocol import ToolCall
from capkit.library.config import Policy
from capkit.replay.boundaries import SequentialTestDesign, calibrate_thresholds
from capkit.replay.stopping import (
    PRECOMPUTED_THRESHOLDS,
    AllPassRule,
    LossRule,
    PairCounts,
    PassCounts,
    PooledRule,
    ScreenRule,
    TriggerRule,
    build_neighbour_config,
    compute_gain_interval,
    create_gain_rule,
    find_saving,
)
from capkit.replay.trial import Trial
from capkit.transcripts.events import Usage

DEFAULT = SequentialTestDesign(0.3, 60)
VERDICTS = ("helps", "harms", "no-effect", "inconclusive")
TABLE = [(1, 0), (0.9, 0.1), (0.95, 0.3), (1, 0.6), (0.8, 0.3), (1, 0.7), (0.65, 0.35)]
TABLE += [(1, 1), (0.95, 0.95), (0.8, 0.8), (0.5, 0.5)]


@functools.cache
def list_terminal_states(rule):
    """Every place where the rule stops, with the number of orders of passes and fails that end there."""
    result, active = [], {(0, 0): 1}
    for trials in range(1, rule.budget + 1):
        reached = {}
        for (a, b), ways in active.items():
            for cell in ((a, b), (a + 1, b), (a, b + 1), (a + 1, b + 1)):
                reached[cell] = reached.get(cell, 0) + ways
        verdicts = {cell: rule.decide_verdict(PassCounts(trials, *cell)) for cell in reached}
        result += [(trials, *cell, reached[cell], verdict) for cell, verdict in verdicts.items() if verdict]
        active = {cell: ways for cell, ways in reached.items() if not verdicts[cell]}
    assert not active
    *numbers, verdicts = zip(*result, strict=True)
    return (*(np.array(column, dtype=float) for column in numbers), np.array(verdicts))


def compute_probabilities(rule, rate, base):
    n, a, b, ways, _ = list_terminal_states(rule)
    return ways * rate**a * (1 - rate) ** (n - a) * base**b * (1 - base) ** (n - b)


def compute_outcomes(rule, rate, base):
    chance, (trials, *_, verdicts) = compute_probabilities(rule, rate, base), list_terminal_states(rule)
    assert chance.sum() == pytest.approx(1)
    return {verdict: chance[verdicts == verdict].sum() for verdict in VERDICTS} | {"runs": 2 * chance @ trials}


@pytest.mark.parametrize(
    "design",
    [
        DEFAULT,
        SequentialTestDesign(0.3, 3),
        SequentialTestDesign(0.3, 12),
        SequentialTestDesign(0.1, 80),
        SequentialTestDesign(0.9, 20),
        SequentialTestDesign(0.5, 60, alpha=0.001, beta=0.1),
        *(SequentialTestDesign(0.3, trials, fixed=True) for trials in (1, 2, 3, 10, 40, 101)),
    ],
    ids=str,
)
def test_gain_rule_error_rates_are_bounded(design):
    rule = create_gain_rule(design)
    for share in np.linspace(0, 1, 141 if design.budget <= 60 else 15):
        equal = compute_outcomes(rule, share, share)
        assert max(equal["helps"], equal["harms"]) <= design.alpha
        base = share * (1 - design.margin)
        assert compute_outcomes(rule, min(base + design.margin, 1), base)["no-effect"] <= design.beta


def test_gain_rule_error_rate_peaks_at_boundary():
    rates = np.linspace(0, 1, 21)
    for rate, base in ((rate, base) for rate in rates for base in rates):
        result = compute_outcomes(create_gain_rule(DEFAULT), rate, base)
        wrong = {"helps": rate <= base, "harms": rate >= base, "no-effect": rate - base >= 0.3}
        assert all(result[verdict] <= 0.05 for verdict in wrong if wrong[verdict])


@pytest.mark.parametrize(
    ("rate", "base", "verdict", "runs"),
    [(1, 0, "helps", 6), (0, 1, "harms", 6), (1, 1, "no-effect", 20), (0, 0, "no-effect", 20)],
)
def test_gain_rule_large_effect_stops_early(rate, base, verdict, runs):
    result = compute_outcomes(create_gain_rule(DEFAULT), rate, base)
    assert (result[verdict], result["runs"]) == (1, runs)


def test_gain_rule_uses_third_of_fixed_test_trials():
    power = compute_outcomes(create_gain_rule(DEFAULT), 0.65, 0.35)["helps"]

    def fixed_power(trials):
        rule, cells = create_gain_rule(SequentialTestDesign(0.3, trials, fixed=True)), range(trials + 1)
        chance = [math.comb(trials, count) * 0.65**count * 0.35 ** (trials - count) for count in cells]
        helps = ((a, b) for a in cells for b in range(a) if rule.decide_verdict(PassCounts(trials, a, b)) == "helps")
        return sum(chance[a] * chance[trials - b] for a, b in helps)

    fixed_runs = 2 * next(trials for trials in range(1, 100) if fixed_power(trials) >= power)
    mean_runs = np.mean([compute_outcomes(create_gain_rule(DEFAULT), *rates)["runs"] for rates in TABLE])

    assert power > 0.88
    assert mean_runs <= fixed_runs / 3


def test_precomputed_thresholds_equal_calibration():
    assert {design: calibrate_thresholds(design) for design in PRECOMPUTED_THRESHOLDS} == PRECOMPUTED_THRESHOLDS


@pytest.mark.parametrize("design", [DEFAULT, SequentialTestDesign(0.3, 7, fixed=True)], ids=str)
def test_gain_interval_covers_true_gain_95_percent_of_the_time(design):
    rule = create_gain_rule(design)
    # Between the points of the grid that the interval is computed on.
    rates = [0, *np.linspace(0.003, 0.997, 28), 1]
    low, high = np.array(
        [
            compute_gain_interval(rule, PassCounts(*map(int, end)))
            for end in zip(*list_terminal_states(rule)[:3], strict=True)
        ]
    ).T
    covered = [
        compute_probabilities(rule, rate, base)[(low <= rate - base) & (rate - base <= high)].sum()
        for rate in rates
        for base in rates
    ]
    assert min(covered) >= 0.95


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=60, max_size=60), st.integers(0, 5))
def test_rules_never_stop_before_earliest_stop(pairs, which):
    gain = create_gain_rule(DEFAULT)
    rule = (
        gain,
        LossRule(gain),
        create_gain_rule(SequentialTestDesign(0.3, 9, fixed=True)),
        TriggerRule(60),
        AllPassRule(3),
        ScreenRule(),
    )[which]
    counts, promised = PassCounts(), 0
    for passed, base_passed in pairs:
        promised = max(promised, rule.get_earliest_stop(counts))
        assert promised > counts.trials
        counts = PassCounts(counts.trials + 1, counts.with_passes + passed, counts.without_passes + base_passed)
        if rule.decide_verdict(counts):
            break
    assert counts.trials == promised


def test_docs_table_matches_computed_figures():
    manual = (Path(__file__).parents[2] / "docs" / "replay.md").read_text()
    for rate, base in [*TABLE, (0, 1), (0.3, 0.9)]:
        result = compute_outcomes(create_gain_rule(DEFAULT), rate, base)
        shares = " | ".join(f"{result[verdict]:.3f}" for verdict in VERDICTS)
        assert f"| {rate:.2f}, {base:.2f} | {shares} | {result['runs']:.1f} |" in manual


def compute_neighbour_outcomes(rule, rate, base):
    """Return the exact probability of each verdict of a screen that, if it does not pass, is followed by `rule`."""
    outcomes, screen = dict.fromkeys(VERDICTS, 0.0), ScreenRule()
    # By the passes of each arm, and the verdicts of the screen and the test. The test rereads the screen's trials.
    active = {(0, 0, None, None): 1.0}
    for trials in range(1, rule.budget + 1):
        reached = collections.defaultdict(float)
        for (a, b, screened, tested), chance in active.items():
            for passed, base_passed in itertools.product((0, 1), repeat=2):
                step = (rate if passed else 1 - rate) * (base if base_passed else 1 - base)
                if step:
                    reached[a + passed, b + base_passed, screened, tested] += chance * step
        active = collections.defaultdict(float)
        for (a, b, screened, tested), chance in reached.items():
            counts = PassCounts(trials, a, b)
            state = screened or screen.decide_verdict(counts), tested or rule.decide_verdict(counts)
            if state[0] == "no-effect" or all(state):
                outcomes["no-effect" if state[0] == "no-effect" else state[1]] += chance
            else:
                active[a, b, *state] += chance
    assert sum(outcomes.values()) == pytest.approx(1)
    return outcomes


@pytest.mark.parametrize("count", [1, 8, 64])
def test_neighbour_check_halved_pass_rate_matches_docs(count):
    manual = (Path(__file__).parents[2] / "docs" / "replay.md").read_text()
    rule = build_neighbour_config(count, Policy(), None).rule
    outcomes = [compute_neighbour_outcomes(rule, base / 2, base) for base in (1, 0.9, 0.8, 0.7)]
    cells = [f"{item['harms']:.1%}, {item['no-effect']:.1%}" for item in outcomes]

    assert min(item["harms"] for item in outcomes[:2]) >= 0.95
    assert max(item["no-effect"] for item in outcomes) <= 0.05
    assert f"| {count} | {' | '.join(cells)} |" in manual


@pytest.mark.parametrize(
    ("rates", "wrong"),
    [
        ([(0.5, 0.5)] * 2, "helps"),
        ([(0.9, 0.1), (0.1, 0.9), (0.5, 0.5)], "harms"),
        ([(1, 0.4), (0.5, 0.5)], "no-effect"),
    ],
)
def test_pooled_rule_unequal_tasks_keep_error_rates(rates, wrong):
    rule, generator, error_count, miss_count = PooledRule(0.3, 60 * len(rates)), random.Random(0), 0, 0
    for _ in range(200):
        counts = PairCounts()
        while not (counts.pairs and (verdict := rule.decide_verdict(counts))):
            gains = [(generator.random() < rate) - (generator.random() < base) for rate, base in rates]
            counts = PairCounts(
                counts.pairs + len(gains), counts.wins + gains.count(1), counts.losses + gains.count(-1)
            )
        low, high = rule.compute_interval(counts)
        error_count += verdict == wrong
        miss_count += not low <= np.mean([rate - base for rate, base in rates]) <= high

    assert error_count <= 10 and miss_count <= 10


def make_trials(costs, **fields):
    return [Trial(0, usage=Usage(input=cost), **fields) for cost in costs]


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.lists(st.integers(3, 6), min_size=2, max_size=4))
def test_find_saving_p_value_equals_permutation_test(lower, higher):
    def count_inversions(chosen):
        others = [value for index, value in enumerate(costs) if index not in chosen]
        return sum(np.sign(costs[index] - value) for index in chosen for value in others)

    costs = [*lower, *higher]
    statistics = [count_inversions(chosen) for chosen in itertools.combinations(range(len(costs)), len(lower))]
    saving = find_saving(make_trials(lower), make_trials(higher), alpha=1)

    if np.mean(lower) < 0.94 * np.mean(higher):
        assert saving.p_value == pytest.approx(np.mean([value <= statistics[0] for value in statistics]))


@pytest.mark.parametrize(
    "with_trials",
    [
        make_trials([50] * 10, ended_early=True),
        make_trials([50] * 10, failed_check="gave up"),
        make_trials([50] * 9) + make_trials([900], failed_check="looped"),
        make_trials([97] * 10),
    ],
    ids=["ended early", "failed", "expensive failure", "negligible"],
)
def test_find_saving_misleading_costs_give_none(with_trials):
    assert find_saving(make_trials([50] * 10), make_trials([100] * 10)).fraction == 0.5
    assert find_saving(with_trials, make_trials([100] * 10)) is None


@pytest.mark.parametrize(
    ("fields", "metric"),
    [({"seconds": 9, "tool_calls": ()}, "tool_calls"), ({"seconds": 4}, "seconds"), ({"seconds": 8.9}, None)],
)
def test_find_saving_without_tokens_uses_tool_calls_or_time(fields, metric):
    baseline = Trial(0, seconds=9, tool_calls=(ToolCall("shell", "ls"),))

    saving = find_saving([dataclasses.replace(baseline, **fields)] * 10, [baseline] * 10)

    assert (saving and saving.metric) == metric
