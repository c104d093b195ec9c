"""Aggregate occurrences, stored trials and rates into totals per task family and per capability.

Family totals can be shared with the team through the ledger. The occurrences stay local.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Final

from capkit.economics.costs import (
    ArmTotals,
    CostedOccurrence,
    GuardArmTotals,
    ReplayCost,
    RunSpend,
    add_baselines,
    allocate_replays,
    cost_occurrence,
    price_replays,
)
from capkit.economics.metrics import Family, Payback, assess_family, compute_capability_payback
from capkit.economics.telemetry import Occurrence, group_by_family, normalize_family_name, read_occurrences
from capkit.errors import RefusedError
from capkit.git.repository import Repository
from capkit.ledger.entry import Entry
from capkit.library.config import Rates
from capkit.recording.writer import PendingEntry, check_recording_preconditions, record_decisions
from capkit.redaction import redact
from capkit.replay.store import iter_stored_trials
from capkit.replay.trial import Trial
from capkit.state.snapshot import Snapshot
lazy from capkit.ledger.bodies import SummarizeBody, SummaryRecord

SUMMARY_OPERATION: Final = "summarize"


@dataclass(frozen=True, slots=True)
class CapabilityEvidence:
    """The replay costs, guard results and admission time of each capability, by id."""

    spends: Mapping[str, Sequence[RunSpend]] = field(default_factory=dict)
    arms: Mapping[str, GuardArmTotals] = field(default_factory=dict)
    # The Unix time of each capability's first admission.
    admitted: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Accounts:
    unit: str
    families: Sequence[Family]
    capabilities: Mapping[str, Payback]
    replays: Mapping[str, ReplayCost]


def compute_accounts(occurrences: Iterable[Occurrence], evidence: CapabilityEvidence, rates: Rates) -> Accounts:
    """Convert `occurrences` to one unit with `rates`, and assess each family and capability."""
    replays = {name: price_replays(spends, rates) for name, spends in evidence.spends.items()}
    costed = {
        name: [cost_occurrence(occurrence, rates) for occurrence in family_occurrences]
        for name, family_occurrences in group_by_family(occurrences).items()
    }
    families = []
    uses: dict[str, list[CostedOccurrence]] = defaultdict(list)
    for name, rows in allocate_replays(costed, replays).items():
        used_capabilities = {capability for row in rows for capability in row.occurrence.capabilities}
        unpriced_runs = sum(
            replays[capability].unpriced_runs for capability in used_capabilities if capability in replays
        )
        family = assess_family(name, add_baselines(rows, evidence.admitted, evidence.arms, rates), unpriced_runs)
        families.append(family)
        for row in family.rows:
            for capability in row.occurrence.capabilities:
                uses[capability].append(row)
    capabilities = {
        name: compute_capability_payback(_sort_by_time(uses[name]), replays.get(name, ReplayCost()))
        for name in sorted(uses.keys() | replays.keys())
    }
    return Accounts(rates.unit, families, capabilities, replays)


def _sort_by_time(rows: list[CostedOccurrence]) -> list[CostedOccurrence]:
    return sorted(rows, key=lambda row: row.occurrence.time.timestamp() if row.occurrence.time else 0)


@dataclass(frozen=True, slots=True)
class StoredReplays:
    """The trials in this clone's trial store."""

    spends: Mapping[str, Sequence[RunSpend]]
    # The newest set of trials of a capability's own guard, by `capability/guard` and arm, then by agent.
    latest: Mapping[tuple[str, str], Mapping[str, Sequence[Trial]]]

    def get_arm_trials(self, capability: str, guard: str, arm: str) -> Mapping[str, Sequence[Trial]]:
        return self.latest.get((f"{capability}/{guard}", arm), {})


def read_stored_replays(repo: Repository) -> StoredReplays:
    spends: dict[str, list[RunSpend]] = defaultdict(list)
    latest: dict[tuple[str, str], dict[str, list[Trial]]] = defaultdict(dict)
    newest_series: dict[tuple[str, str, str], int] = {}
    for stored in iter_stored_trials(repo, include_shared=True):
        trial, label = stored.trial, stored.label
        # A trial that failed before the agent responded has no cost.
        if not stored.is_shared and (trial.error is None or trial.usage):
            spends[label.capability].append(RunSpend(1, trial.cost, trial.usage.total if trial.usage else None))
        is_capability_guard = label.question in ("gain", "loss", "trigger") and label.guard.startswith(
            f"{label.capability}/"
        )
        if is_capability_guard and stored.number is not None:
            series = newest_series.setdefault((label.guard, label.arm, stored.agent), stored.series)
            if series == stored.series:
                latest[label.guard, label.arm].setdefault(stored.agent, []).append(trial)
    return StoredReplays(dict(spends), dict(latest))


def read_accounts(snapshot: Snapshot, replays: StoredReplays) -> Accounts:
    """Compute the accounts from the telemetry store, `replays` and the ledger of `snapshot`."""
    entries = snapshot.ledger.entries
    admitted = {
        entry.body["capability"]: entry.time for entry in reversed(entries) if entry.body["operation"] == "admit"
    }
    # The ledger may repeat runs in the trial store, so use only the source with more runs.
    ledger_spends = _collect_ledger_spends(entries)
    spends = {
        name: max(replays.spends.get(name, ()), ledger_spends.get(name, ()), key=_count_runs)
        for name in {*replays.spends, *ledger_spends} & snapshot.states.keys()
    }
    evidence = CapabilityEvidence(spends, _collect_guard_arm_totals(snapshot, replays), admitted)
    return compute_accounts(read_occurrences(snapshot.repo), evidence, snapshot.config.policy.rates)


def _collect_ledger_spends(entries: Iterable[Entry]) -> dict[str, list[RunSpend]]:
    spends: dict[str, list[RunSpend]] = defaultdict(list)
    for entry in entries:
        if "capability" not in entry.body:
            continue
        for result in entry.body.get("results", ()):
            cost = Decimal(str(result["cost"])) if isinstance(result.get("cost"), int | float) else None
            runs = result.get("runs", 0)
            unshared_runs = max(runs - result.get("shared_runs", 0), 0)
            spends[entry.body["capability"]].append(
                RunSpend(unshared_runs, cost * unshared_runs / runs if cost and runs else cost)
            )
    return spends


def _count_runs(spends: Sequence[RunSpend]) -> int:
    return sum(spend.runs for spend in spends)


def _collect_guard_arm_totals(snapshot: Snapshot, replays: StoredReplays) -> dict[str, GuardArmTotals]:
    arm_totals = {}
    for name, capability in snapshot.library.capabilities.items():
        with_trials, without_trials = (
            [
                trial
                for guard in capability.get_guards("guard")
                for agent in snapshot.config.agents
                for trial in replays.get_arm_trials(name, guard.name, arm).get(agent, ())
            ]
            for arm in ("with", "without")
        )
        if with_trials and without_trials:
            arm_totals[name] = GuardArmTotals(_compute_arm_totals(with_trials), _compute_arm_totals(without_trials))
    return arm_totals


def _compute_arm_totals(trials: Sequence[Trial]) -> ArmTotals:
    tokens = [trial.usage.total for trial in trials if trial.usage]
    failures = sum(not trial.passed for trial in trials)
    return ArmTotals(len(trials), failures, Decimal(sum(tokens)) / len(tokens) if tokens else None)


@dataclass(frozen=True, slots=True)
class SharedSummary:
    """One signer's latest summary of one family."""

    person: str
    summary: SummaryRecord


@dataclass(frozen=True, slots=True)
class TeamTotal:
    family: str
    unit: str
    people: int
    occurrences: int
    lcr: Decimal | None
    # The number of people for whom the family is compounding.
    compounding: int


def share_summaries(snapshot: Snapshot, *, commit: bool) -> list[SummaryRecord]:
    """Record and return the family summaries that changed since the signer last shared them."""
    signer = check_recording_preconditions(snapshot, SUMMARY_OPERATION)
    accounts = read_accounts(snapshot, read_stored_replays(snapshot.repo))
    if not accounts.families:
        raise RefusedError(
            "nothing-recorded", "there are no occurrences to summarize", "run `capkit record FILE` first"
        )
    signed = {
        shared.summary["family"]: shared.summary
        for shared in _list_latest_summaries(snapshot)
        if shared.person == signer.name
    }
    summaries = [_serialize_family(family, accounts.unit) for family in accounts.families]
    changed = [summary for summary in summaries if summary != signed.get(summary["family"])]
    if changed:
        body: SummarizeBody = {"operation": SUMMARY_OPERATION, "summaries": changed}
        record_decisions(snapshot.repo, [PendingEntry("Summarize task costs", body)], commit=commit)
    return changed


def compute_team_totals(snapshot: Snapshot) -> list[TeamTotal]:
    """Sum the latest summary of every signer, per family and unit."""
    families: dict[tuple[str, str], list[SummaryRecord]] = {}
    for shared in _list_latest_summaries(snapshot):
        families.setdefault((normalize_family_name(shared.summary["family"]), shared.summary["unit"]), []).append(
            shared.summary
        )
    totals = []
    for (_, unit), summaries in sorted(families.items()):
        baseline = sum(Decimal(summary["baseline"] or 0) for summary in summaries)
        cost = sum(Decimal(summary["cost"] or 0) for summary in summaries)
        occurrences = sum(summary["occurrences"] for summary in summaries)
        compounding = sum(summary["compounding"] for summary in summaries)
        lcr = Decimal(baseline - cost) / baseline if baseline else None
        totals.append(TeamTotal(summaries[0]["family"], unit, len(summaries), occurrences, lcr, compounding))
    return totals


def _list_latest_summaries(snapshot: Snapshot) -> list[SharedSummary]:
    latest = {}
    for entry in snapshot.ledger.entries:
        for summary in entry.body["summaries"] if entry.body["operation"] == SUMMARY_OPERATION else ():
            person = snapshot.ledger.get_signer_name(entry)
            latest[person, normalize_family_name(summary["family"])] = SharedSummary(person, summary)
    return list(latest.values())


def _serialize_family(family: Family, unit: str) -> SummaryRecord:
    return {
        "family": redact(family.name),
        "unit": unit,
        "occurrences": len(family.rows),
        "baseline": None if family.baseline is None else f"{family.baseline:f}",
        "cost": None if family.cost is None else f"{family.cost:f}",
        "baseline_source": family.baseline_source,
        "compounding": family.compounding,
        "failed": family.failed,
    }
