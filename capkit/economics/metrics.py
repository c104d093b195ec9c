"""Compute the metrics of a task family and of the library.

A family has trends, the six compounding conditions, payback and the learning compression ratio (LCR), which is the
share of the baseline cost that was saved: `(baseline - cost) / baseline`. The library has artifact entropy: the share
of capabilities that overlap, conflict, are stale or have similar goals.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
lazy import statistics

from capkit.economics.costs import ZERO, BaselineSeries, BaselineSource, CostedOccurrence, ReplayCost
from capkit.economics.telemetry import format_amount
from capkit.library.capability import Capability

MIN_OCCURRENCES = 5

# One-sided normal critical values. The fall in cost is the main claim, so it is tested at 5%, the others at 10%.
_Z_95, _Z_90 = 1.645, 1.282
_MAX_AMBIGUITY_GROWTH = Decimal("1.25")
# Student's t at 97.5%, for 1 to 10 degrees of freedom.
_T_CRITICAL_VALUES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

_UNKNOWN_COST_FIXES = {
    "baseline": "record it, or record occurrences from before the admission",
    "direct": "record it, or set `policy.rates.million_tokens`",
    "labour": "record it, or set `policy.rates.intervention`",
    "maintenance": "record it, as 0 where there was none",
    "recovery": "record it, or set `policy.rates.error`",
}


@dataclass(frozen=True, slots=True)
class Trend:
    # The means of the two halves. The middle value of an odd series is in neither.
    earlier: Decimal
    later: Decimal
    # Spearman's correlation with the order, in standard errors. Negative when the series falls.
    score: float


def compute_trend(series: Sequence[Decimal]) -> Trend:
    """Return the trend of `series`, which must have at least two values."""
    half = len(series) // 2
    score = 0.0
    if len(set(series)) > 1:
        score = (
            statistics.correlation(list(map(float, series)), range(len(series)), method="ranked")
            * (len(series) - 1) ** 0.5
        )
    return Trend(statistics.mean(series[:half]), statistics.mean(series[-half:]), score)


@dataclass(frozen=True, slots=True)
class CompoundingCondition:
    name: str
    claim: str
    # None if the records are insufficient.
    holds: bool | None
    evidence: str


def evaluate_conditions(rows: Sequence[CostedOccurrence], unpriced_runs: int = 0) -> tuple[CompoundingCondition, ...]:
    occurrences = [row.occurrence for row in rows]
    return (
        _evaluate_trend_condition("cost", "direct cost falls", _get_direct_costs(rows), _create_decrease_test(_Z_95)),
        _evaluate_trend_condition(
            "interventions",
            "human interventions fall, or there are none",
            [occurrence.interventions for occurrence in occurrences],
            lambda trend: trend.earlier == trend.later == 0 or _create_decrease_test(_Z_90)(trend),
        ),
        _evaluate_trend_condition(
            "time",
            "elapsed time falls",
            [occurrence.seconds for occurrence in occurrences],
            _create_decrease_test(_Z_90),
        ),
        _evaluate_trend_condition(
            "errors", "the error rate does not rise", [occurrence.error for occurrence in occurrences], _is_not_rising
        ),
        _evaluate_maintenance_condition(rows, unpriced_runs),
        _evaluate_trend_condition(
            "ambiguity", "ambiguity stays bounded", [occurrence.ambiguity for occurrence in occurrences], _is_bounded
        ),
    )


def _get_direct_costs(rows: Sequence[CostedOccurrence]) -> Sequence[Decimal | int | None]:
    """Return the direct costs of `rows`, or their token counts if no row has a direct cost."""
    if any(row.direct is not None for row in rows):
        return [row.direct for row in rows]
    return [row.occurrence.tokens for row in rows]


def _evaluate_trend_condition(
    name: str, claim: str, series: Sequence[Decimal | float | None], test: Callable[[Trend], bool]
) -> CompoundingCondition:
    known = [Decimal(str(value)) for value in series if value is not None]
    if len(known) < MIN_OCCURRENCES:
        return CompoundingCondition(name, claim, None, f"{len(known)} recorded, {MIN_OCCURRENCES} needed")
    trend = compute_trend(known)
    is_satisfied = test(trend)
    evidence = f"mean {format_amount(trend.earlier)}, then {format_amount(trend.later)}"
    if not is_satisfied and trend.later < trend.earlier:
        evidence += ", with no steady trend that way"
    return CompoundingCondition(name, claim, is_satisfied, evidence)


def _create_decrease_test(min_score: float) -> Callable[[Trend], bool]:
    return lambda trend: trend.later < trend.earlier and trend.score <= -min_score


def _is_not_rising(trend: Trend) -> bool:
    return trend.later <= trend.earlier and trend.score < _Z_90


def _is_bounded(trend: Trend) -> bool:
    return trend.later <= trend.earlier * _MAX_AMBIGUITY_GROWTH or trend.score < _Z_90


def _evaluate_maintenance_condition(rows: Sequence[CostedOccurrence], unpriced_runs: int) -> CompoundingCondition:
    name, claim = "maintenance", "maintenance stays below the savings"
    savings = [saving for row in rows if (saving := row.saving) is not None]
    if not savings:
        return CompoundingCondition(name, claim, None, "the savings are unknown")
    saved, upkeep = sum(savings, ZERO), sum((row.upkeep for row in rows), ZERO)
    evidence = f"spent {format_amount(upkeep)}, saved {format_amount(saved)}"
    if upkeep >= saved and len(savings) == len(rows):
        return CompoundingCondition(name, claim, False, evidence)
    if unpriced_runs or any(row.total is None or row.baseline is None for row in rows):
        return CompoundingCondition(name, claim, None, f"{evidence}, and some costs are unknown")
    return CompoundingCondition(name, claim, True, evidence)


@dataclass(frozen=True, slots=True)
class Payback:
    uses: int
    saved: Decimal | None
    upkeep: Decimal | None
    # Saved for each unit of upkeep.
    yield_: Decimal | None = None
    # The share of the total cost that is upkeep.
    factory_tax: Decimal | None = None
    # The number of uses whose mean saving covers the upkeep so far.
    break_even: int | None = None
    # The share of the saving of a use that was lost from the earlier half of the uses to the later.
    depreciation: Decimal | None = None


def compute_family_payback(rows: Sequence[CostedOccurrence], unpriced_runs: int) -> Payback:
    complete = _filter_fully_priced(rows)
    upkeep = sum((row.upkeep for row in complete), ZERO) if complete and not unpriced_runs else None
    return _compute_payback(len(rows), [(row, 1) for row in complete], upkeep)


def compute_capability_payback(uses: Sequence[CostedOccurrence], replays: ReplayCost) -> Payback:
    """Return the payback of a capability. A row of `uses` with several capabilities is split evenly among them."""
    shared = [(row, len(row.occurrence.capabilities)) for row in _filter_fully_priced(uses)]
    manual_cost = sum(((row.maintenance or ZERO) / count for row, count in shared), ZERO)
    # Exclude the replay share of the uses that are not fully priced.
    replay_cost = replays.cost * len(shared) / len(uses) if shared else replays.cost
    return _compute_payback(len(uses), shared, None if replays.unpriced_runs else manual_cost + replay_cost)


def _filter_fully_priced(rows: Sequence[CostedOccurrence]) -> list[CostedOccurrence]:
    return [row for row in rows if row.baseline is not None and row.total is not None]


def _compute_payback(uses: int, shared: Sequence[tuple[CostedOccurrence, int]], upkeep: Decimal | None) -> Payback:
    savings = [(row.saving or ZERO) / count for row, count in shared]
    if not savings:
        return Payback(uses, None, upkeep or None)
    saved, depreciation = sum(savings, ZERO), None
    if len(savings) >= MIN_OCCURRENCES and (trend := compute_trend(savings)).earlier > 0:
        depreciation = max(1 - trend.later / trend.earlier, ZERO)
    if upkeep is None:
        return Payback(uses, saved, None, depreciation=depreciation)
    total = upkeep + sum(((row.running or ZERO) / count for row, count in shared), ZERO)
    return Payback(
        uses,
        saved,
        upkeep,
        yield_=saved / upkeep if upkeep else None,
        factory_tax=upkeep / total if total else None,
        break_even=math.ceil(round(upkeep * len(savings) / saved, 12)) if saved > 0 else None,
        depreciation=depreciation,
    )


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    rows: Sequence[CostedOccurrence]
    # The number of rows with both a baseline and a total cost. The sums and the LCR cover only those.
    priced: int
    baseline: Decimal | None
    cost: Decimal | None
    lcr: Decimal | None
    interval: tuple[float, float] | None
    baseline_source: BaselineSource | None
    conditions: tuple[CompoundingCondition, ...]
    payback: Payback
    notes: tuple[str, ...]

    @property
    def compounding(self) -> bool:
        return all(condition.holds for condition in self.conditions)

    @property
    def failed(self) -> list[str]:
        return [condition.name for condition in self.conditions if condition.holds is False]

    @property
    def enough_data(self) -> bool:
        return self.priced >= MIN_OCCURRENCES

    @property
    def verdict(self) -> str:
        if self.compounding:
            return "compounding"
        return "not compounding" if self.failed and len(self.rows) >= MIN_OCCURRENCES else "too little data"


def assess_family(name: str, series: BaselineSeries, unpriced_runs: int = 0) -> Family:
    rows = series.rows
    pairs = [(row.baseline, total) for row in rows if row.baseline is not None and (total := row.total) is not None]
    baseline, cost = (
        sum((row_baseline for row_baseline, _ in pairs), ZERO),
        sum((row_cost for _, row_cost in pairs), ZERO),
    )
    return Family(
        name,
        rows,
        len(pairs),
        baseline if pairs else None,
        cost if pairs else None,
        (baseline - cost) / baseline if baseline else None,
        _compute_lcr_interval([(float(row_baseline), float(row_cost)) for row_baseline, row_cost in pairs], series)
        if baseline
        else None,
        series.source,
        evaluate_conditions(rows, unpriced_runs),
        compute_family_payback(rows, unpriced_runs),
        tuple(_iter_notes(rows, len(pairs), unpriced_runs)),
    )


def _compute_lcr_interval(pairs: Sequence[tuple[float, float]], series: BaselineSeries) -> tuple[float, float] | None:
    """Return the 95% interval of the LCR of (baseline, cost) `pairs`, including the error of an estimated baseline."""
    count = len(pairs)
    if count < 2 or series.shared_error is None:
        return None
    baseline = sum(row_baseline for row_baseline, _ in pairs)
    ratio = sum(row_cost for _, row_cost in pairs) / baseline
    residual_variance = (
        count / (count - 1) * sum((row_cost - ratio * row_baseline) ** 2 for row_baseline, row_cost in pairs)
    )
    standard_error = math.sqrt(residual_variance + (ratio * count * series.shared_error) ** 2) / baseline
    degrees_of_freedom = min(count, series.sample or count) - 1
    margin = standard_error * (
        _T_CRITICAL_VALUES[degrees_of_freedom - 1]
        if degrees_of_freedom <= len(_T_CRITICAL_VALUES)
        else 1.96 + 2.37 / degrees_of_freedom + 3.1 / degrees_of_freedom**2
    )
    return 1 - ratio - margin, min(1.0, 1 - ratio + margin)


def _iter_notes(rows: Sequence[CostedOccurrence], priced_count: int, unpriced_runs: int) -> Iterator[str]:
    if priced_count < MIN_OCCURRENCES:
        yield f"too little data: {MIN_OCCURRENCES} occurrences with all their costs are needed, not {priced_count}"
    unknown = Counter(name for row in rows for name in _UNKNOWN_COST_FIXES if getattr(row, name) is None)
    for name, count in unknown.items():
        yield f"{name} is unknown for {count} of {len(rows)}, which the LCR leaves out: {_UNKNOWN_COST_FIXES[name]}"
    if unpriced_runs:
        yield f"{unpriced_runs} replay runs have no price, so the LCR is too high: set `policy.rates.run`"


# The minimum Jaccard index of two similar word sets.
SIMILARITY_THRESHOLD = 0.7

_MAX_NEIGHBOURS = 200


@dataclass(frozen=True, slots=True)
class Entropy:
    size: int
    # Each maps a capability to another capability that has that relation to it.
    overlap: Mapping[str, str]
    conflict: Mapping[str, str]
    weak_differentiation: Mapping[str, str]
    staleness: Sequence[str]

    @property
    def shares(self) -> dict[str, float]:
        parts = ("overlap", "conflict", "staleness", "weak_differentiation")
        return {part: len(getattr(self, part)) / max(self.size, 1) for part in parts}

    @property
    def score(self) -> float:
        return len({*self.overlap, *self.conflict, *self.staleness, *self.weak_differentiation}) / max(self.size, 1)


def compute_entropy(built: Sequence[Capability], stale: Container[str]) -> Entropy:
    names = {capability.id for capability in built}
    conflict = {}
    for capability in built:
        for other in names.intersection(capability.get_edges("conflicts_with")):
            conflict[capability.id], conflict[other] = other, capability.id
    # The router never selects an always-loaded capability, so its description need not be distinctive.
    on_demand = [capability for capability in built if capability.load == "on-demand"]
    return Entropy(
        len(built),
        overlap=find_similar_texts({capability.id: capability.text for capability in built}),
        conflict=conflict,
        weak_differentiation=find_similar_texts(
            {
                capability.id: " ".join((capability.goal, *capability.contract.get("triggers", ())))
                for capability in on_demand
            }
        ),
        staleness=[capability.id for capability in built if capability.id in stale],
    )


def find_similar_texts(texts: Mapping[str, str]) -> dict[str, str]:
    """Map each key of `texts` to another key whose word set is similar, if there is one."""
    words = {name: frozenset(re.findall(r"\w+", text.casefold())) for name, text in texts.items()}
    frequency = Counter(chain.from_iterable(words.values()))
    rank = {word: index for index, word in enumerate(sorted(sorted(frequency), key=frequency.__getitem__))}
    names_by_word: dict[str, list[str]] = defaultdict(list)
    similar: dict[str, str] = {}
    for name, text_words in words.items():
        # Prefix filter: two similar sets must share one of their rarest words, so only those are indexed.
        rarest = sorted(text_words, key=rank.__getitem__)[: len(text_words) - _count_unindexed_words(text_words)]
        neighbours = Counter(chain.from_iterable(names_by_word[word][-_MAX_NEIGHBOURS:] for word in rarest))
        # A word whose index entry was truncated may be shared with any neighbour.
        uncounted = sum(len(names_by_word[word]) > _MAX_NEIGHBOURS for word in rarest)
        for other, shared_count in neighbours.most_common(_MAX_NEIGHBOURS):
            if not (name in similar and other in similar) and _are_similar(
                text_words, words[other], shared_count + uncounted
            ):
                similar.setdefault(name, other)
                similar.setdefault(other, name)
        for word in rarest:
            names_by_word[word].append(name)
    return similar


def _count_unindexed_words(words: frozenset[str]) -> int:
    """Return how many of the most frequent `words` the prefix filter excludes from the index."""
    return math.floor(SIMILARITY_THRESHOLD * len(words)) - 1


def _are_similar(first: frozenset[str], second: frozenset[str], rare_shared: int) -> bool:
    def meets_threshold(shared: int) -> bool:
        return shared / (len(first) + len(second) - shared) >= SIMILARITY_THRESHOLD

    # They share at most `rare_shared` rare words. Beside those, they can share only the common words of one of them.
    max_shared = min(
        rare_shared + max(_count_unindexed_words(first), _count_unindexed_words(second), 0), len(first), len(second)
    )
    return meets_threshold(max_shared) and meets_threshold(len(first & second))
