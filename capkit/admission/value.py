"""Estimate whether a pattern or capability saves more than it costs, from receipts, trials and telemetry."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property

from capkit.economics.accounts import Accounts, StoredReplays, read_accounts, read_stored_replays
from capkit.economics.costs import ZERO, BaselineSeries, CostedOccurrence, ReplayCost, convert_cost
from capkit.economics.metrics import MIN_OCCURRENCES, Family, assess_family
from capkit.economics.telemetry import format_amount, normalize_family_name
from capkit.errors import Finding, InputError
from capkit.inbox.patterns import Inbox, Pattern, Sighting, read_inbox
from capkit.instructions.inline import estimate_request_tokens
from capkit.library.capability import Capability, deduplicate_receipts
from capkit.library.config import Policy
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import SECONDS_PER_DAY
lazy from capkit.ledger.bodies import PredictionRecord, ResultRecord

# A shorter observation period would extrapolate two sightings on one day into a very high rate.
MIN_OBSERVATION_DAYS = 30

# The defaults for rates that `policy.rates` does not set.
_MISTAKE_DOLLARS, _HOUR_DOLLARS, _MILLION_TOKENS_DOLLARS, _RUN_DOLLARS = map(Decimal, ("10", "60", "3", "0.02"))
_DEFAULT_RUN_COUNT = 12
_COST_INPUTS = ("creation", "verification", "maintenance", "tokens", "failure")


@dataclass(frozen=True, slots=True)
class ValueInput:
    # None where no rate converts it into the team's unit.
    value: Decimal | None
    measured: bool
    reason: str


@dataclass(frozen=True, slots=True)
class LessonFacts:
    """The observations about a pattern or a capability."""

    # How often it was seen, and over how many days. None if the sightings have no dates.
    sightings: int
    days: float | None
    request_tokens: int | None = None
    # The recorded uses with complete costs, and the number of days that they span.
    usage: Family | None = None
    usage_days: float | None = None
    # The trials of its guards, as (passes, trials) with it and without.
    arms: tuple[tuple[int, int], tuple[int, int]] | None = None
    replays: ReplayCost = field(default_factory=ReplayCost)
    stated_confidence: float | None = None


@dataclass(frozen=True, slots=True)
class ValueEstimate:
    unit: str
    horizon_days: int
    inputs: dict[str, ValueInput]
    benefit: Decimal | None
    cost: Decimal | None
    net: Decimal | None

    @property
    def answer(self) -> str:
        if self.net is None:
            return "unknown"
        return "worth keeping" if self.net > 0 else "not worth keeping"


def estimate_value(facts: LessonFacts, policy: Policy) -> ValueEstimate:
    recurrences, saving, verification = (
        _estimate_recurrences(facts, policy),
        _estimate_saving(facts, policy),
        _estimate_verification_cost(facts, policy),
    )
    expected = recurrences.value or ZERO
    probability = Decimal(1 - math.exp(-expected))
    count = expected / probability if probability else ZERO
    inputs = {
        "recurrence": ValueInput(probability, recurrences.measured, recurrences.reason),
        "saving": ValueInput(
            _multiply_optional(saving.value, count),
            saving.measured and recurrences.measured,
            f"if it recurs, {format_amount(count)} times {format_amount(saving.value)}: {saving.reason}",
        ),
        "confidence": _estimate_confidence(facts, policy),
        "creation": _estimate_labour_cost(policy.value.creation_minutes, "to write and review it", policy),
        "verification": verification,
        "maintenance": _estimate_maintenance_cost(facts, expected, verification, policy),
        "tokens": _estimate_token_cost(facts, policy),
        "failure": _estimate_failure_cost(saving, expected, policy),
    }
    benefit = _multiply_optional(inputs["saving"].value, probability * (inputs["confidence"].value or ZERO))
    costs = [inputs[name].value for name in _COST_INPUTS]
    cost = None if None in costs else sum(filter(None, costs), ZERO)
    net = None if benefit is None or cost is None else benefit - cost
    return ValueEstimate(policy.rates.unit, policy.value.horizon_days, inputs, benefit, cost, net)


def _estimate_recurrences(facts: LessonFacts, policy: Policy) -> ValueInput:
    """Estimate the number of recurrences over the horizon at the observed rate."""
    count, days, label = facts.sightings, facts.days, "sightings"
    if facts.usage:
        count, days, label = facts.usage.priced, facts.usage_days, "uses"
    horizon = policy.value.horizon_days
    observed_days = max(horizon if days is None else days, MIN_OBSERVATION_DAYS)
    measured = count > 1 and days is not None and days >= MIN_OBSERVATION_DAYS
    # The first occurrence only starts the observation period, so it counts as a half.
    expected = Decimal(max(count - 0.5, 0) * horizon / observed_days)
    return ValueInput(
        expected, measured, f"{label}: {count}, {'over' if measured else 'taken as over'} {observed_days:.0f} days"
    )


def _estimate_saving(facts: LessonFacts, policy: Policy) -> ValueInput:
    if usage := facts.usage:
        saved = sum((row.saving or ZERO for row in usage.rows), ZERO)
        return ValueInput(saved / usage.priced, True, f"the mean saving of {usage.priced} recorded uses")
    for name, rate in (("error", policy.rates.error), ("intervention", policy.rates.intervention)):
        if rate is not None:
            return ValueInput(rate, False, f"one mistake at policy.rates.{name}")
    return ValueInput(_convert_dollars(_MISTAKE_DOLLARS, policy), False, f"one mistake at ${_MISTAKE_DOLLARS}")


def _estimate_confidence(facts: LessonFacts, policy: Policy) -> ValueInput:
    if facts.usage:
        return ValueInput(Decimal(1), True, "the recorded saving already counts the times that it did not help")
    if facts.arms:
        # One pass and one failure are added to each arm, so that a short perfect run does not look certain.
        with_rate, without_rate = (Decimal(passes + 1) / (trials + 2) for passes, trials in facts.arms)
        counts = "{}/{} with it and {}/{} without".format(*facts.arms[0], *facts.arms[1])
        return ValueInput(max(with_rate - without_rate, ZERO), True, f"the gain in pass rate: {counts}")
    if facts.stated_confidence is not None:
        return ValueInput(Decimal(str(facts.stated_confidence)), False, "its `evidence.confidence`")
    return ValueInput(policy.value.confidence, False, "policy.value.confidence, as it has no trials")


def _estimate_labour_cost(minutes: Decimal, purpose: str, policy: Policy) -> ValueInput:
    hourly_rate = _convert_dollars(_HOUR_DOLLARS, policy) if policy.rates.hour is None else policy.rates.hour
    return ValueInput(
        _multiply_optional(hourly_rate, minutes / 60),
        False,
        f"{format_amount(minutes)} minutes {purpose}, at {format_amount(hourly_rate)} an hour",
    )


def _estimate_verification_cost(facts: LessonFacts, policy: Policy) -> ValueInput:
    replays = facts.replays
    if replays.runs and not replays.unpriced_runs:
        return ValueInput(replays.cost, True, f"{replays.runs} replay runs")
    runs = replays.runs or _DEFAULT_RUN_COUNT
    run_cost = _convert_dollars(_RUN_DOLLARS, policy) if policy.rates.run is None else policy.rates.run
    return ValueInput(_multiply_optional(run_cost, runs), False, f"{runs} replay runs at {format_amount(run_cost)}")


def _estimate_maintenance_cost(
    facts: LessonFacts, expected: Decimal, verification: ValueInput, policy: Policy
) -> ValueInput:
    audits = Decimal(policy.value.horizon_days) / policy.evidence_days
    manual_cost = _estimate_labour_cost(policy.value.maintenance_minutes, "of upkeep", policy)
    if usage := facts.usage:
        mean = sum((row.maintenance or ZERO for row in usage.rows), ZERO) / usage.priced
        manual_cost = ValueInput(mean * expected, True, f"{format_amount(mean)} recorded for each use")
    replays = _multiply_optional(verification.value, audits)
    total = None if replays is None or manual_cost.value is None else replays + manual_cost.value
    return ValueInput(
        total, manual_cost.measured and verification.measured, f"{manual_cost.reason}; audits: {format_amount(audits)}"
    )


def compute_token_cost(tokens: int, policy: Policy) -> Decimal | None:
    """Return what `tokens` on every request cost over the policy's horizon, or None if no rate applies."""
    request_count = policy.value.requests_per_day * policy.value.horizon_days
    return _multiply_optional(_get_token_price(policy), tokens * request_count / 1_000_000)


def _get_token_price(policy: Policy) -> Decimal | None:
    rate = policy.rates.million_tokens
    return _convert_dollars(_MILLION_TOKENS_DOLLARS, policy) if rate is None else rate


def _estimate_token_cost(facts: LessonFacts, policy: Policy) -> ValueInput:
    tokens = policy.value.rule_tokens if facts.request_tokens is None else facts.request_tokens
    requests, token_price = policy.value.requests_per_day, _get_token_price(policy)
    return ValueInput(
        compute_token_cost(tokens, policy),
        False,
        f"{tokens} on each of {format_amount(requests)} requests a day, at {format_amount(token_price)} a million",
    )


def _estimate_failure_cost(saving: ValueInput, expected: Decimal, policy: Policy) -> ValueInput:
    if saving.measured:
        return ValueInput(ZERO, True, "recovery is already in the recorded saving")
    failure_rate = policy.value.misleads
    return ValueInput(
        _multiply_optional(saving.value, expected * failure_rate),
        False,
        f"it misleads {format_amount(failure_rate)} times for each recurrence",
    )


def _convert_dollars(dollars: Decimal, policy: Policy) -> Decimal | None:
    return convert_cost(dollars, None, policy.rates)


def _multiply_optional(value: Decimal | None, factor: Decimal | int) -> Decimal | None:
    return None if value is None else value * factor


class ValueEstimator:
    """Estimate values for one snapshot. Each store is read once, on first use."""

    def __init__(self, snapshot: Snapshot, *, ignore_damaged_telemetry: bool = False) -> None:
        self.snapshot = snapshot
        self._ignore_damaged_telemetry = ignore_damaged_telemetry
        self._telemetry_findings: list[Finding] = []
        self.policy = snapshot.config.policy

    @cached_property
    def inbox(self) -> Inbox:
        return read_inbox(self.snapshot)

    def list_patterns(self, subject: Capability) -> list[Pattern]:
        return [self.inbox.patterns[name] for name in dict.fromkeys(subject.patterns) if name in self.inbox.patterns]

    def list_sightings(self, subject: Capability) -> list[Sighting]:
        cited = {
            sighting.receipt: sighting for pattern in self.list_patterns(subject) for sighting in pattern.sightings
        }
        return [cited[receipt] for receipt in deduplicate_receipts(cited)]

    def count_failures(self, subject: Capability) -> int:
        """Count the sightings that occurred although agents had `subject`."""
        flagged = (pattern for pattern in self.list_patterns(subject) if subject.id in pattern.capabilities)
        return len(deduplicate_receipts(sighting.receipt for pattern in flagged for sighting in pattern.failures))

    def estimate_pattern(self, pattern: Pattern) -> ValueEstimate:
        return estimate_value(
            LessonFacts(len(pattern.sightings), _count_observed_days(pattern.sightings, datetime.now(UTC))), self.policy
        )

    def estimate_capability(self, subject: Capability, results: Sequence[ResultRecord] = ()) -> ValueEstimate:
        """Estimate the value of `subject`. `results` take precedence over those in the ledger."""
        sightings, usage = self.list_sightings(subject), self.get_usage(subject)
        # Sightings stop once a rule works, although the task still occurs, so count only until the admission.
        until = self._admission_times.get(subject.id) or datetime.now(UTC)
        before = [
            sighting for sighting in sightings if sighting.admitted or not sighting.seen or sighting.seen <= until
        ]
        times = [row.occurrence.time for row in usage.rows if row.occurrence.time] if usage else []
        results = results or self._signed_results.get(subject.id, ())
        facts = LessonFacts(
            len(before),
            _count_observed_days(before, until),
            estimate_request_tokens(subject) if subject.reaches_agents else 0,
            usage,
            _count_days(min(times), datetime.now(UTC)) if usage and len(times) == usage.priced else None,
            _sum_recorded_arms(results) or self._sum_stored_arms(subject),
            self._accounts.replays.get(subject.id, ReplayCost()),
            subject.contract.get("evidence", {}).get("confidence"),
        )
        return estimate_value(facts, self.policy)

    def build_prediction(self, subject: Capability, results: Sequence[ResultRecord]) -> PredictionRecord:
        """Return the `prediction` field of an admit entry, which a later review compares with the outcome."""
        value = self.estimate_capability(subject, results)
        benefit, cost, net = (
            None if amount is None else f"{amount:.4f}" for amount in (value.benefit, value.cost, value.net)
        )
        return {
            "unit": value.unit,
            "horizon_days": value.horizon_days,
            "benefit": benefit,
            "cost": cost,
            "net": net,
            "assumed": [name for name, item in value.inputs.items() if not item.measured],
        }

    def get_usage(self, subject: Capability) -> Family | None:
        """Return the recorded uses that name `subject`, or that name no capability and have one of its patterns as
        their family.
        """
        keys = [("capability", subject.id), *(("family", name) for name in dict.fromkeys(subject.patterns))]
        rows = [row for key in keys for row in self._uses.get(key, ())]
        return assess_family(subject.id, BaselineSeries(rows, "recorded")) if len(rows) >= MIN_OCCURRENCES else None

    def describe_measured_loss(self, subject: Capability) -> str | None:
        """Describe the loss if the uses of `subject` cost significantly more than their baseline."""
        usage = self.get_usage(subject)
        if usage is None or not _has_significant_loss(usage):
            return None
        # The error of an estimated baseline is included only in the confidence interval of the entire family.
        if any(normalize_family_name(row.occurrence.family) in self._inconclusive_families for row in usage.rows):
            return None
        cost = f"{format_amount(usage.cost)} {self.policy.rates.unit}"
        return f"{usage.priced} recorded uses cost {cost} against a baseline of {format_amount(usage.baseline)}"

    def check_loss(self, subject: Capability, reason: str | None) -> Iterator[Finding]:
        """Report a measured loss, as a note if `reason` overrides it, and note a telemetry store that is unreadable."""
        if subject.reaches_agents and (loss := self.describe_measured_loss(subject)):
            problem = f"telemetry has measured a loss for {subject.id}: {loss}"
            fix = "" if reason else f"reduce its cost, or give a reason: `capkit admit {subject.id} --reason WHY`"
            yield Finding(subject.path, 1, "measured-loss", problem, fix, "note" if reason else "error")
        yield from self._telemetry_findings

    @cached_property
    def _replays(self) -> StoredReplays:
        return read_stored_replays(self.snapshot.repo)

    @cached_property
    def _accounts(self) -> Accounts:
        replays = self._replays
        try:
            return read_accounts(self.snapshot, replays)
        except InputError as error:
            if not self._ignore_damaged_telemetry:
                raise
            self._telemetry_findings = [replace(finding, level="note") for finding in error.findings]
            return Accounts(self.policy.rates.unit, (), {}, {})

    @cached_property
    def _families(self) -> list[Family]:
        """The families with a measured baseline. A baseline from the without arm is only an estimate."""
        families = self._accounts.families
        return [family for family in families if family.baseline_source in ("recorded", "before-admission")]

    @cached_property
    def _inconclusive_families(self) -> set[str]:
        estimated = (family for family in self._families if family.baseline_source != "recorded")
        return {normalize_family_name(family.name) for family in estimated if not _has_significant_loss(family)}

    @cached_property
    def _uses(self) -> Mapping[tuple[str, str], list[CostedOccurrence]]:
        uses = defaultdict(list)
        for family in self._families:
            by_family = [("family", normalize_family_name(family.name))] if family.baseline_source == "recorded" else []
            for row in family.rows:
                if row.baseline is not None and row.total is not None:
                    for key in [("capability", name) for name in row.occurrence.capabilities] or by_family:
                        # Replay costs are counted under verification.
                        uses[key].append(replace(row, replays=ZERO))
        return uses

    @cached_property
    def _admission_times(self) -> Mapping[str, datetime]:
        return {
            entry.body["capability"]: datetime.fromtimestamp(entry.time, UTC)
            for entry in reversed(self.snapshot.ledger.entries)
            if entry.body["operation"] == "admit"
        }

    @cached_property
    def _signed_results(self) -> Mapping[str, Sequence[ResultRecord]]:
        bodies = (entry.body for entry in self.snapshot.ledger.entries if "capability" in entry.body)
        return {
            body["capability"]: results for body in bodies if _sum_recorded_arms(results := body.get("results", ()))
        }

    def _sum_stored_arms(self, subject: Capability) -> tuple[tuple[int, int], tuple[int, int]] | None:
        with_arm, without_arm = (
            [
                bool(trial.passed)
                for guard in subject.get_guards("guard")
                for agent in self.snapshot.config.agents
                for trial in self._replays.get_arm_trials(subject.id, guard.name, arm).get(agent, ())
            ]
            for arm in ("with", "without")
        )
        return (
            ((sum(with_arm), len(with_arm)), (sum(without_arm), len(without_arm))) if with_arm and without_arm else None
        )


def _has_significant_loss(usage: Family) -> bool:
    return usage.interval[1] < 0 if usage.interval else usage.baseline == 0 and bool(usage.cost)


def _sum_recorded_arms(results: Iterable[ResultRecord]) -> tuple[tuple[int, int], tuple[int, int]] | None:
    gains = [
        (with_counts, without_counts)
        for result in results
        if (result.get("question"), result.get("against")) == ("gain", "nothing")
        and (with_counts := result.get("with"))
        and (without_counts := result.get("without"))
    ]
    with_arm, without_arm = (
        (sum(gain[arm][0] for gain in gains), sum(gain[arm][1] for gain in gains)) for arm in (0, 1)
    )
    return (with_arm, without_arm) if gains else None


def _count_observed_days(sightings: Sequence[Sighting], until: datetime) -> float | None:
    dates = [sighting.seen for sighting in sightings if sighting.seen]
    return _count_days(min(dates), until) if dates else None


def _count_days(since: datetime, until: datetime) -> float:
    return max(until.timestamp() - since.timestamp(), 0) / SECONDS_PER_DAY
