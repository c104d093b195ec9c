"""Tests of the accounts. The comment beside each expected value shows its calculation."""

import random
from datetime import UTC, datetime
from decimal import Decimal as D
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.economics.accounts import CapabilityEvidence, compute_accounts
from capkit.economics.costs import ArmTotals, GuardArmTotals, RunSpend
from capkit.economics.telemetry import Occurrence
from capkit.library.config import Rates

COMPOUNDING_COLUMNS = {
    "baseline": [100] * 8,
    "direct": [80, 70, 60, 50, 40, 30, 25, 20],
    "labour": [20, 15, 10, 10, 5, 5, 0, 0],
    "maintenance": [12, 2, 2, 2, 2, 2, 2, 1],
    "recovery": [0, 10, 0, 0, 0, 10, 0, 0],
    "interventions": [4, 3, 2, 2, 1, 1, 0, 0],
    "error": [0, 1, 0, 0, 0, 1, 0, 0],
    "seconds": [600, 520, 450, 400, 310, 300, 240, 200],
    "ambiguity": [1, 0, 1, 1, 1, 0, 1, 1],
}


def build_series(family="f", capabilities=(), **columns):
    return [
        Occurrence(
            family,
            capabilities=capabilities,
            **{name: None if value is None else D(str(value)) for name, value in zip(columns, row, strict=True)},
        )
        for row in zip(*columns.values(), strict=True)
    ]


def build_direct_cost_series(direct, **columns):
    zeros = [0] * len(direct)
    return build_series(**{"direct": direct, "labour": zeros, "maintenance": zeros, "recovery": zeros} | columns)


def build_accounts(occurrences, rates=None, **evidence):
    return compute_accounts(occurrences, CapabilityEvidence(**evidence), rates or Rates())


def build_family(occurrences, rates=None, **evidence):
    (only,) = build_accounts(occurrences, rates, **evidence).families
    return only


def test_family_compounding_series_reports_lcr_and_payback():
    result = build_family(build_series(**COMPOUNDING_COLUMNS))

    # K = 375 + 65 + 25 + 20 = 485 and B = 800.
    assert (result.cost, result.lcr) == (485, D("0.39375"))
    # Saved 800 - 460 = 340 for 25 of upkeep. The first use that pays for 25 at 42.5 a use is the first.
    assert (result.payback.saved, result.payback.yield_, result.payback.break_even) == (340, D("13.6"), 1)
    assert float(result.payback.factory_tax) == pytest.approx(25 / 485)
    assert (result.compounding, result.baseline_source, result.notes) == (True, "recorded", ())


def test_lcr_is_ratio_of_sums():
    # (1010 - 905) / 1010, where the mean of the two ratios would be 0.3.
    assert float(build_family(build_direct_cost_series([5, 900], baseline=[10, 1000])).lcr) == pytest.approx(105 / 1010)
    # The ratios 0.5, 0.4 and 0.3 have a standard deviation of 0.1: 0.4 ± 4.303 * 0.1 / √3.
    assert build_family(build_direct_cost_series([5, 6, 7], baseline=[10] * 3)).interval == pytest.approx(
        (0.15157, 0.64843), abs=1e-5
    )


@pytest.mark.parametrize(
    ("column", "values", "failed"),
    [
        ("error", [0, 0, 0, 0, 0, 1, 1, 1], "errors"),
        ("error", [0, 0, 0, 0, 0, 0, 0, 1], "errors"),
        ("direct", [50] * 8, "cost"),
        ("direct", [50, 52, 49, 51, 48, 53, 47, 52], "cost"),
        ("interventions", [2] * 8, "interventions"),
        ("seconds", [200, 240, 300, 310, 400, 450, 520, 600], "time"),
        ("maintenance", [340, 0, 0, 0, 0, 0, 0, 0], "maintenance"),
        ("ambiguity", [0, 1, 1, 2, 3, 5, 8, 13], "ambiguity"),
    ],
)
def test_family_one_failed_condition_is_not_compounding(column, values, failed):
    result = build_family(build_series(**COMPOUNDING_COLUMNS | {column: values}))
    assert (result.compounding, result.failed) == (False, [failed])


def test_family_without_interventions_is_compounding():
    assert build_family(build_series(**COMPOUNDING_COLUMNS | {"interventions": [0] * 8})).compounding


def test_family_few_rows_reports_lcr_only():
    result = build_family(build_series(**COMPOUNDING_COLUMNS)[:3])

    # K = 112 + 97 + 72.
    assert float(result.lcr) == pytest.approx(19 / 300)
    assert (result.compounding, result.verdict) == (False, "too little data")
    assert "too little data" in result.notes[0]


def test_family_unknown_cost_excludes_row():
    result = build_family(build_series(**COMPOUNDING_COLUMNS | {"labour": [None, *COMPOUNDING_COLUMNS["labour"][1:]]}))

    # The first row, with B = 100 and K = 112, drops out of both sums.
    assert (result.priced, result.baseline, result.cost, result.compounding) == (7, 700, 373, False)
    # The other seven saved 340 for 13 of upkeep.
    assert (result.payback.saved, result.payback.upkeep) == (340, 13)
    assert build_family(build_series(**COMPOUNDING_COLUMNS | {"maintenance": [None] * 8})).lcr is None
    assert not build_family(build_series(**COMPOUNDING_COLUMNS | {"error": [None] * 8})).compounding
    assert build_family(build_direct_cost_series([1], baseline=[0])).lcr is None


def test_rates_convert_only_other_units():
    rates = Rates("EUR", dollar=D("0.9"), million_tokens=D(4), hour=D(60), intervention=D(7), error=D(20))
    common = {"baseline": D(100), "maintenance": D(0), "interventions": 2, "error": 1}
    occurrences = [
        Occurrence("f", direct=D(1), labour=D(2), recovery=D(3), dollars=D(50), **common),
        Occurrence("f", dollars=D(10), tokens=9_000_000, labour_minutes=D(5), **common),
        Occurrence("f", tokens=500_000, **common),
    ]

    assert [row.total for row in build_family(occurrences, rates).rows] == [1 + 2 + 3, 9 + 5 + 20, 2 + 14 + 20]


def test_replay_cost_across_families_counts_once():
    occurrences = build_direct_cost_series([4, 4, 4], baseline=[10] * 3, family="a", capabilities=("rule",))
    occurrences += build_direct_cost_series([2], baseline=[10], family="b", capabilities=("rule", "skill"))

    result = build_accounts(occurrences, spends={"rule": [RunSpend(10, D(15)), RunSpend(4, D(5))]})

    # 20 over four uses is 5 a use.
    assert [one.cost for one in result.families] == [12 + 15, 2 + 5]
    # Saved 6 + 6 + 6 + 8 / 2 = 22, so 5.5 a use, and 20 takes four uses. Running cost 12 + 2 / 2 = 13.
    rule = result.capabilities["rule"]
    assert (rule.saved, rule.upkeep, rule.yield_, rule.break_even) == (22, 20, D("1.1"), 4)
    assert float(rule.factory_tax) == pytest.approx(20 / 33)
    assert (result.capabilities["skill"].saved, result.capabilities["skill"].yield_) == (4, None)


def test_family_unpriced_replays_is_not_compounding():
    result, spends = build_series(capabilities=("rule",), **COMPOUNDING_COLUMNS), {"rule": [RunSpend(40)]}

    assert not build_family(result, spends=spends).compounding
    assert build_accounts(result, spends=spends).capabilities["rule"].yield_ is None
    priced = build_family(result, Rates(run=D("0.5")), spends=spends)
    assert (priced.compounding, priced.cost) == (True, 485 + 20)


def test_depreciation_compares_series_halves():
    # A use saved 8, and now saves 2.
    assert build_family(build_direct_cost_series([2, 2, 2, 8, 8, 8], baseline=[10] * 6)).payback.depreciation == D(
        "0.75"
    )


def test_baseline_uses_rows_before_admission():
    days = [datetime(2026, 1, day, tzinfo=UTC) for day in (1, 2, 5, 6)]
    occurrences = [
        Occurrence("f", "mine", time=day, dollars=D(cost), interventions=0, error=0)
        for day, cost in zip(days, (9, 11, 4, 4), strict=True)
    ]

    result = build_family(occurrences, admitted={"rule": int(days[1].timestamp()) + 1})

    # B is 10 each, and K adds up to 28. Scatter 4/3 * 38, and the mean of 9 and 11 has an error of 1.
    assert (result.baseline_source, result.lcr) == ("before-admission", D("0.3"))
    assert result.interval[0] == pytest.approx(0.3 - 12.706 * (4 / 3 * 38 + 2.8**2) ** 0.5 / 40)
    assert build_family(occurrences).lcr is None


def test_baseline_uses_without_arm():
    occurrences = build_direct_cost_series([10, 10], capabilities=("rule",))
    arms = {"rule": GuardArmTotals(ArmTotals(10, 1, D(200)), ArmTotals(10, 7, D(100)))}

    result = build_family(occurrences, Rates(error=D(50)), arms=arms)

    # Half the tokens and 60 points more failures: B = 5 + 0.6 * 50 = 35.
    assert (result.baseline_source, result.baseline) == ("without-arm", 70)
    assert result.interval[0] < 50 / 70 < result.interval[1]
    assert build_family(occurrences, arms=arms).lcr is None


@given(st.lists(st.tuples(*[st.integers(1, 10**6)] * 5), min_size=1, max_size=20))
def test_lcr_matches_exact_fractions(rows):
    columns = dict(
        zip(("baseline", "direct", "labour", "maintenance", "recovery"), zip(*rows, strict=True), strict=True)
    )
    exact = 1 - Fraction(sum(sum(row[1:]) for row in rows), sum(columns["baseline"]))
    assert float(build_family(build_series(**columns)).lcr) == pytest.approx(float(exact), rel=1e-12)


def test_family_random_series_is_rarely_compounding():
    chance, claims, covered = random.Random(8), 0, 0
    for _ in range(400):
        # The worst case: cost, interventions and time move together, and everything else is fine.
        noise = [chance.randint(20, 80) for _ in range(10)]
        zeros = [0] * 10
        columns = {"interventions": noise, "seconds": noise, "error": zeros, "ambiguity": zeros}
        result = build_family(build_direct_cost_series(noise, baseline=[100] * 10, **columns))
        claims += result.compounding
        covered += result.interval[0] <= 0.5 <= result.interval[1]
    assert claims <= 28
    assert 368 <= covered <= 392
