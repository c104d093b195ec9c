"""Convert the costs of an occurrence to one unit, and estimate its baseline.

The baseline is what the occurrence would have cost without the learned capabilities.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import takewhile
from typing import Literal
lazy import statistics

from capkit.economics.telemetry import Occurrence
from capkit.library.config import Rates

type BaselineSource = Literal["recorded", "before-admission", "without-arm"]

ZERO = Decimal(0)


@dataclass(frozen=True, slots=True)
class RunSpend:
    """The cost of a group of `runs` agent runs. `dollars` and `tokens` are None if unknown."""

    runs: int
    dollars: Decimal | None = None
    tokens: int | None = None


@dataclass(frozen=True, slots=True)
class ReplayCost:
    """The total cost of the replays of one capability."""

    cost: Decimal = ZERO
    runs: int = 0
    unpriced_runs: int = 0


@dataclass(frozen=True, slots=True)
class CostedOccurrence:
    """An occurrence with its costs in the team's unit."""

    occurrence: Occurrence
    baseline: Decimal | None
    direct: Decimal | None
    labour: Decimal | None
    recovery: Decimal | None
    maintenance: Decimal | None
    # Its share of the replays of the capabilities that it used.
    replays: Decimal = ZERO

    @property
    def running(self) -> Decimal | None:
        """The cost of doing the task, excluding `upkeep`."""
        if self.direct is None or self.labour is None or self.recovery is None:
            return None
        return self.direct + self.labour + self.recovery

    @property
    def upkeep(self) -> Decimal:
        """The known maintenance cost plus the share of replay costs."""
        return (self.maintenance or ZERO) + self.replays

    @property
    def total(self) -> Decimal | None:
        """The running cost plus `upkeep`, or None if a component is unknown."""
        running = self.running
        return None if running is None or self.maintenance is None else running + self.upkeep

    @property
    def saving(self) -> Decimal | None:
        """The baseline minus the running cost, excluding `upkeep`."""
        running = self.running
        return None if running is None or self.baseline is None else self.baseline - running


def convert_cost(dollars: Decimal | None, tokens: Decimal | int | None, rates: Rates) -> Decimal | None:
    """Return the cost of `dollars` or `tokens` in the unit of `rates`, or None if no rate applies."""
    per_dollar = Decimal(1) if rates.dollar is None and rates.unit == "USD" else rates.dollar
    by_price, by_tokens = _apply_rate(dollars, per_dollar), _apply_rate(tokens, rates.million_tokens, per=1_000_000)
    # A model that is free to call still has a cost where the team puts a rate on tokens.
    return _get_first_known(by_price or None, by_tokens, by_price if per_dollar is not None else None)


def price_replays(spends: Sequence[RunSpend], rates: Rates) -> ReplayCost:
    costs = [
        _get_first_known(convert_cost(spend.dollars, spend.tokens, rates), _apply_rate(spend.runs, rates.run))
        for spend in spends
    ]
    unpriced = sum(spend.runs for spend, cost in zip(spends, costs, strict=True) if cost is None)
    return ReplayCost(sum(filter(None, costs), ZERO), sum(spend.runs for spend in spends), unpriced)


def cost_occurrence(occurrence: Occurrence, rates: Rates) -> CostedOccurrence:
    by_minutes = _apply_rate(occurrence.labour_minutes, rates.hour, per=60)
    return CostedOccurrence(
        occurrence,
        occurrence.baseline,
        direct=_get_first_known(occurrence.direct, convert_cost(occurrence.dollars, occurrence.tokens, rates)),
        labour=_get_first_known(
            occurrence.labour, by_minutes, _apply_rate(occurrence.interventions, rates.intervention)
        ),
        recovery=_get_first_known(occurrence.recovery, _apply_rate(occurrence.error, rates.error)),
        # A mined session or a motif run has no maintenance cost. Its share of the replays is added later.
        maintenance=_get_first_known(occurrence.maintenance, None if occurrence.source == "record" else ZERO),
    )


def allocate_replays(
    families: Mapping[str, Sequence[CostedOccurrence]], replay_costs: Mapping[str, ReplayCost]
) -> dict[str, list[CostedOccurrence]]:
    """Divide each capability's replay cost evenly among its uses in all `families`, so that it is counted once."""
    uses = Counter(name for rows in families.values() for row in rows for name in row.occurrence.capabilities)
    shares = {name: replay_costs[name].cost / count for name, count in uses.items() if name in replay_costs}
    return {
        family: [
            replace(row, replays=sum((shares.get(name, ZERO) for name in row.occurrence.capabilities), ZERO))
            for row in rows
        ]
        for family, rows in families.items()
    }


def _apply_rate(amount: Decimal | int | None, rate: Decimal | None, per: int = 1) -> Decimal | None:
    if amount == 0:
        return ZERO
    return None if amount is None or rate is None else amount * rate / per


def _get_first_known(*costs: Decimal | None) -> Decimal | None:
    return next((cost for cost in costs if cost is not None), None)


@dataclass(frozen=True, slots=True)
class ArmTotals:
    trials: int
    failures: int
    # The mean token count per trial, if the agent reports usage.
    tokens: Decimal | None


@dataclass(frozen=True, slots=True)
class GuardArmTotals:
    """The stored trials of one capability's guards."""

    with_arm: ArmTotals
    without_arm: ArmTotals


@dataclass(frozen=True, slots=True)
class BaselineSeries:
    rows: Sequence[CostedOccurrence]
    source: BaselineSource | None
    # The standard error of a baseline estimate that all rows share. None if it cannot be computed.
    shared_error: float | None = 0.0
    # The number of observations behind that estimate.
    sample: int | None = None


def add_baselines(
    rows: Sequence[CostedOccurrence], admitted: Mapping[str, int], arms: Mapping[str, GuardArmTotals], rates: Rates
) -> BaselineSeries:
    """Set the baseline of `rows` from the best available source.

    `admitted` maps each capability to the time of its first admission.
    """
    if any(row.baseline is not None for row in rows):
        return BaselineSeries(rows, "recorded")
    return (
        _estimate_from_pre_admission(rows, admitted)
        or _estimate_from_without_arm(rows, arms, rates)
        or BaselineSeries(rows, None)
    )


def _estimate_from_pre_admission(
    rows: Sequence[CostedOccurrence], admitted: Mapping[str, int]
) -> BaselineSeries | None:
    """Use the mean running cost of the rows before the first admission as the baseline, if there are any."""
    used = {name for row in rows for name in row.occurrence.capabilities}
    first_admission_time = min((time for name, time in admitted.items() if name in used or not used), default=None)

    def is_before(row: CostedOccurrence) -> bool:
        occurrence = row.occurrence
        if occurrence.time and first_admission_time is not None:
            return not occurrence.capabilities and occurrence.time.timestamp() < first_admission_time
        return not occurrence.capabilities

    earlier_rows = list(takewhile(is_before, rows))
    costs = [cost for row in earlier_rows if (cost := row.running) is not None]
    if not costs or len(earlier_rows) == len(rows):
        return None
    mean = statistics.mean(costs)
    standard_error = float(statistics.stdev(costs)) / len(costs) ** 0.5 if len(costs) > 1 else None
    return BaselineSeries([replace(row, baseline=mean) for row in rows], "before-admission", standard_error, len(costs))


def _estimate_from_without_arm(
    rows: Sequence[CostedOccurrence], arms: Mapping[str, GuardArmTotals], rates: Rates
) -> BaselineSeries | None:
    """Estimate each baseline from the token ratio and the extra failure rate of the "without" trials."""
    tested = [
        arms[name]
        for name in sorted({capability for row in rows for capability in row.occurrence.capabilities} & arms.keys())
    ]
    if not tested or rates.error is None:
        return None
    estimates = [_estimate_row_baseline(row, arms, rates.error) for row in rows]
    variance = max(
        _compute_failure_variance(pair.with_arm) + _compute_failure_variance(pair.without_arm) for pair in tested
    )
    sample = min(pair.with_arm.trials + pair.without_arm.trials for pair in tested)
    return BaselineSeries(estimates, "without-arm", float(rates.error) * variance**0.5, sample)


def _estimate_row_baseline(
    row: CostedOccurrence, arms: Mapping[str, GuardArmTotals], error_cost: Decimal
) -> CostedOccurrence:
    used, running = [arms[name] for name in row.occurrence.capabilities if name in arms], row.running
    if running is None or row.direct is None or (row.occurrence.capabilities and not used):
        return row
    extra = [
        row.direct * (_compute_token_ratio(pair) - 1)
        + error_cost * (_compute_failure_rate(pair.without_arm) - _compute_failure_rate(pair.with_arm))
        for pair in used
    ]
    # Effects measured one at a time may overlap, so they are averaged and never added.
    return replace(row, baseline=max(Decimal(0), running + (statistics.mean(extra) if extra else 0)))


def _compute_token_ratio(pair: GuardArmTotals) -> Decimal:
    return (
        pair.without_arm.tokens / pair.with_arm.tokens
        if pair.without_arm.tokens and pair.with_arm.tokens
        else Decimal(1)
    )


def _compute_failure_rate(arm: ArmTotals) -> Decimal:
    return Decimal(arm.failures) / arm.trials


def _compute_failure_variance(arm: ArmTotals) -> float:
    # Add one failure and one pass, so that a small sample without failures has a non-zero variance.
    rate = (arm.failures + 1) / (arm.trials + 2)
    return rate * (1 - rate) / (arm.trials + 2)
