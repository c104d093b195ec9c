"""The criteria for retiring a capability, shared by the audit, `audit --from` and the gate.

Also selects the capabilities to audit, and derives advice from their results. Nothing here runs a trial.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from capkit.admission.change import get_recorded_version
from capkit.agents.registry import get_agent_kind
from capkit.audit.measurement import Measurement
from capkit.audit.queries import GuardCase
from capkit.audit.report import Advice, get_arm_counts
from capkit.errors import Finding, InputError
from capkit.instructions.inline import estimate_request_tokens, get_origin_file, list_fragment_imports
from capkit.instructions.targets import AGENTS_FILE
from capkit.library.capability import Capability
from capkit.library.config import Config
from capkit.library.coverage import find_uncovered
from capkit.library.graph import reverse_edges
from capkit.library.layout import CONTRACT_FILE
from capkit.replay.boundaries import ERROR_RATE, get_margin
from capkit.replay.comparison import (
    BENEFICIAL_VERDICTS,
    ComparisonResult,
    Verdict,
    passes_at_least_half,
)
from capkit.replay.guard_lint import lint_guards, may_pass_when_idle
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import SECONDS_PER_DAY
lazy from capkit.ledger.bodies import ResultRecord

_QUESTION_BY_GUARD_KIND = {"guard": "gain", "counterexample": "loss"}
_MAX_QUOTATIONS = 20

# Helping on one guard justifies keeping a capability, so it outranks "inconclusive" and "no-effect" on another.
_VERDICT_PRECEDENCE = ("invalid", "harms", "helps", "cheaper", "inconclusive", "no-effect")

# A confirming run shows that a guard fails less often than this without the capability.
_MAX_FAILURE_RATE = 0.1
_CONFIRMATION_FAILURES, _CONFIRMATION_DECAY = 5, 1
# The gate's test allows more failures for each doubling of the guard count, so that its chance of refusing any honest
# retirement of a branch stays constant.
_GATE_FAILURES, _GATE_FAILURES_PER_DOUBLING, _GATE_DECAY = 10, 2, 0.7


@dataclass(frozen=True, slots=True)
class PassRateTest:
    """A sequential test on one arm. It accepts after `min_trials[f]` trials with f failures, and rejects when
    `min_trials` has no element for the number of failures.
    """

    min_trials: tuple[int, ...]

    def decide_acceptance(self, passes: int, trials: int) -> bool | None:
        """Return whether the test accepts, or None if it needs more trials."""
        failures = trials - passes
        if failures >= len(self.min_trials):
            return False
        return trials >= self.min_trials[failures] or None

    def count_next_trials(self, passes: int, trials: int) -> int:
        """Return how many trials an undecided test starts together. Some are wasted only if it then rejects."""
        failures = trials - passes
        return min(self.min_trials[failures] - trials, max(len(self.min_trials) - failures, passes // 2))


# A cheap filter that proves nothing. It accepts a pass rate of 97% in 99.9% of cases, and one of 30% in 4%.
SCREEN_TEST = PassRateTest((3, 6, 9))


@functools.cache
def design_pass_rate_test(failure_rate: float, max_failures: int, decay: float) -> PassRateTest:
    """Return a test that accepts with probability at most `ERROR_RATE` if trials fail at `failure_rate` or more.

    The error rate is divided among the failure counts up to `max_failures`, in shares that fall by `decay`.
    """
    weights = [decay**failures for failures in range(max_failures + 1)]
    # The probability of each failure count among the sequences that are still undecided.
    undecided, min_trials = [1.0] + [0.0] * max_failures, list[int]()
    trials, accepted = 0, 0.0
    while (failures := len(min_trials)) <= max_failures:
        trials += 1
        undecided = [
            same * (1 - failure_rate) + fewer * failure_rate
            for same, fewer in zip(undecided, [0.0, *undecided], strict=False)
        ]
        if accepted + undecided[failures] <= ERROR_RATE * sum(weights[: failures + 1]) / sum(weights):
            accepted, undecided[failures] = accepted + undecided[failures], 0
            min_trials.append(trials)
    return PassRateTest(tuple(min_trials))


def get_max_failure_rate(subject: Capability, config: Config) -> float:
    return min(_MAX_FAILURE_RATE, get_margin(subject, config.policy))


def get_confirmation_test(subject: Capability, config: Config) -> PassRateTest:
    return design_pass_rate_test(get_max_failure_rate(subject, config), _CONFIRMATION_FAILURES, _CONFIRMATION_DECAY)


def get_gate_test(subject: Capability, config: Config, guard_count: int) -> PassRateTest:
    """Return the gate's test for one of `guard_count` guards. It tolerates twice the audit's failure rate."""
    max_failures = _GATE_FAILURES + _GATE_FAILURES_PER_DOUBLING * math.ceil(math.log2(guard_count))
    return design_pass_rate_test(2 * get_max_failure_rate(subject, config), max_failures, _GATE_DECAY)


def find_guard_defects(subject: Capability, config: Config) -> list[Finding]:
    """Return findings for guards that cannot fail or that the agents cannot affect. These show no effect for any
    text.
    """
    return [
        finding for finding in lint_guards(subject, config) if finding.level == "error" or finding.rule == "needs-tools"
    ]


def find_retirement_exemption(subject: Capability, config: Config) -> Advice | None:
    """Return advice if no result can justify retiring `subject`, and otherwise None."""
    if subject.is_commitment:
        return Advice("keep", "it is a commitment")
    if not subject.get_guards("guard"):
        return Advice("guard", "it has no guard")
    if defects := find_guard_defects(subject, config):
        return Advice("repair", defects[0].problem, diagnosis="broken-guard")
    if subject.has_draft_guard:
        return Advice("review", f"its guard is a draft: edit it, or run `capkit draft --accept {subject.id}`")
    if not any(_can_justify_retirement(agent, config) for agent in config.agents):
        return Advice("review", "the local model retires nothing unless policy.local_retires is set")
    if leak := next((finding for finding in lint_guards(subject, config) if finding.rule == "answer-in-prompt"), None):
        return Advice("review", f"in {leak.path} {leak.problem}")
    if guard := next(filter(may_pass_when_idle, subject.get_guards("guard")), None):
        return Advice("review", f"an agent that does nothing may pass {guard.path}: add a check that the task was done")
    if uncovered := find_uncovered(subject):
        quotations = ", ".join(f'"{text}"' for text in uncovered[:_MAX_QUOTATIONS])
        remainder = f" and {len(uncovered) - _MAX_QUOTATIONS} more" if len(uncovered) > _MAX_QUOTATIONS else ""
        return Advice("review", f"no guard's `covers` lists {quotations}{remainder}")
    return None


def get_record_case(record: ResultRecord) -> tuple[str, str]:
    """Return the guard name and the agent of `record`."""
    return record["guard"], record["agent"]


def shows_harm(records: Iterable[ResultRecord]) -> bool:
    return any(record["verdict"] == "harms" for record in records)


def find_untested_harm(result: ComparisonResult) -> str | None:
    """Return why the verdict `harms` in `result` justifies no retirement, or None.

    A trial fails if `when` does not hold, so a rule that makes the agent avoid that situation also gets `harms`.
    """
    new, old = result.with_arm, result.without_arm
    if result.verdict != "harms" or 2 * (new.inapplicable_count - old.inapplicable_count) <= old.passes - new.passes:
        return None
    return (
        f"{result.comparison.guard.name} passes less often only because its `when` does not hold "
        f"in {new.inapplicable_count}/{new.trials} runs with it: use a task that needs the rule"
    )


def list_cases_to_confirm(subject: Capability, records: Sequence[ResultRecord], config: Config) -> list[GuardCase]:
    """Return the guards of `subject` that must pass without it.

    If `records` show harm, that exempts the guards that it harms and those that mostly fail in both arms.
    """
    exempt = {
        get_record_case(record)
        for record in (records if shows_harm(records) else ())
        if record["verdict"] == "harms"
        or ((record["question"], record["verdict"]) == ("gain", "no-effect") and not _passes_with_subject(record))
    }
    cases = (GuardCase(guard, agent) for agent in config.agents for guard in subject.get_guards("guard"))
    return [case for case in cases if (f"{subject.id}/{case.guard.name}", case.agent) not in exempt]


def find_retirement_blocker(records: Sequence[ResultRecord], config: Config) -> str | None:
    """Return why the with/without results in `records` rule out a retirement, or None if they do not."""
    for record in sorted(records, key=lambda record: record["verdict"] not in BENEFICIAL_VERDICTS):
        case, verdict = f"{_get_guard_name(record)} with {record['agent']}", record["verdict"]
        if verdict in BENEFICIAL_VERDICTS or "saving" in record:
            return f"it {'helps' if verdict == 'helps' else 'lowers the cost'} on {case}"
        if verdict not in ("harms", "no-effect"):
            return f"the result of {case} is {verdict}"
    harmed = {record["agent"] for record in records if record["verdict"] == "harms"}
    if harmed and not any(_can_justify_retirement(agent, config) for agent in harmed):
        return "only the local model shows the harm"
    return None


def find_missing_proof(subject: Capability, records: Sequence[ResultRecord], config: Config) -> str | None:
    """Return the first retirement criterion that `subject` and `records` do not meet, or None if all are met."""
    if exemption := find_retirement_exemption(subject, config):
        return exemption.reason
    if blocker := find_retirement_blocker(records, config):
        return blocker
    tested = {get_record_case(record) for record in records if record["question"] == "loss"}
    for guard, agent in itertools.product(subject.get_guards("counterexample"), config.agents):
        if (f"{subject.id}/{guard.name}", agent) not in tested:
            return f"the result of {guard.name} with {agent} is missing"
    confirmed = {get_record_case(record) for record in records if _is_confirmation(record, subject, config)}
    for guard, agent in list_cases_to_confirm(subject, records, config):
        if (f"{subject.id}/{guard.name}", agent) not in confirmed:
            return f"no confirming run shows that {guard.name} passes without it on {agent}"
    return None


def _is_confirmation(record: ResultRecord, subject: Capability, config: Config) -> bool:
    """Return whether `record` is a confirming run whose counts are significant, whatever its verdict claims."""
    passes, trials = get_arm_counts(record, "without")
    rate, test = get_max_failure_rate(subject, config), get_confirmation_test(subject, config)
    if record["question"] != "confirm" or not 0 <= passes <= trials <= test.min_trials[-1]:
        return False
    tail = (
        math.comb(trials, count) * rate**count * (1 - rate) ** (trials - count) for count in range(trials - passes + 1)
    )
    return sum(tail) <= ERROR_RATE


def _can_justify_retirement(agent: str, config: Config) -> bool:
    return get_agent_kind(agent) != "local" or config.policy.local_retires


def select_audit_subjects(snapshot: Snapshot, names: Sequence[str]) -> list[Capability]:
    """Return the capabilities in `names`, or all built ones, by token cost weighted by evidence age, descending."""
    named = snapshot.get_capabilities(names)
    built = set(snapshot.built)
    for subject in named:
        if subject not in built:
            state = snapshot.states[subject.id] if subject.reaches_agents else "evidence"
            problem = f"no agent is given {subject.id} ({state}), so there is nothing to audit"
            raise InputError("not-built", problem, "`capkit list` shows the states", path=subject.path)
    now, lifetime = time.time(), snapshot.config.policy.evidence_days

    def compute_priority(subject: Capability) -> float:
        age = max(now - snapshot.get_deciding_entry(subject.id).time, 0) // SECONDS_PER_DAY
        days = lifetime if snapshot.recorded_states[subject.id].state == "inherited" else age
        return (estimate_request_tokens(subject) + 1) * (1 + 3 * min(days / lifetime, 1))

    return sorted(named or snapshot.built, key=compute_priority, reverse=True)


def was_proven_cheaper(snapshot: Snapshot, name: str) -> bool:
    """Return whether the ledger of `snapshot` has a `cheaper` result for the capability `name`."""
    bodies = (entry.body for entry in snapshot.ledger.entries if entry.body.get("capability") == name)
    return any(record["verdict"] == "cheaper" for body in bodies for record in body.get("results", ()))


def has_only_gained_guards(previous: Capability, subject: Capability) -> bool:
    """Return whether `subject` differs from `previous` only by added guards and changed or deleted draft guards."""
    reviewed = {guard.digest for guard in previous.guards if not guard.is_draft}
    is_unchanged = (previous.files[CONTRACT_FILE], previous.bundled_files) == (
        subject.files[CONTRACT_FILE],
        subject.bundled_files,
    )
    return is_unchanged and reviewed <= {guard.digest for guard in subject.guards}


class RetirementEligibility:
    """Decides from the ledger and the dependency graph which capabilities an audit may change."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._ledger_matches: dict[str, bool] = {}

    def is_inherited(self, subject: Capability) -> bool:
        return self._snapshot.recorded_states[subject.id].state == "inherited"

    def matches_ledger(self, subject: Capability) -> bool:
        """Return whether `subject` is the recorded version, ignoring guards added to an inherited capability."""
        if self._snapshot.states[subject.id] != "edited":
            return True
        if subject.id not in self._ledger_matches:
            previous = get_recorded_version(self._snapshot, subject.id) if self.is_inherited(subject) else None
            self._ledger_matches[subject.id] = previous is not None and has_only_gained_guards(previous, subject)
        return self._ledger_matches[subject.id]

    def find_exemption(self, subject: Capability) -> Advice | None:
        if not self.matches_ledger(subject):
            return Advice("review", f"it was edited: run `capkit amend {subject.id}` or `capkit admit {subject.id}`")
        if dependents := self._dependents.get(subject.id):
            return Advice("keep", f"it is needed by {', '.join(sorted(dependents))}")
        return self._imports.find_exemption(subject) or find_retirement_exemption(subject, self._snapshot.config)

    def is_required_by_others(self, subject: Capability) -> bool:
        """Return whether another capability depends on `subject`, or loads only through its `@` import."""
        return bool(self._dependents.get(subject.id) or self._imports.find_exemption(subject))

    @cached_property
    def _imports(self) -> ImportAnalyzer:
        return ImportAnalyzer(self._snapshot)

    @cached_property
    def _dependents(self) -> dict[str, list[str]]:
        return reverse_edges({capability.id: capability for capability in self._snapshot.built})


class ImportAnalyzer:
    """Detects capabilities whose `@FILE` import is what makes agents load other capabilities."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def find_exemption(self, subject: Capability) -> Advice | None:
        files = self._origin_files.intersection(list_fragment_imports(self._snapshot.tree, subject))
        return Advice("keep", f"it pulls in the rules of {', '.join(sorted(files))}") if files else None

    @cached_property
    def _origin_files(self) -> set[str]:
        return {get_origin_file(capability) or AGENTS_FILE for capability in self._snapshot.built}


def list_decided_records(measurements: Iterable[Measurement]) -> list[ResultRecord]:
    """Return the records of `measurements`, except those of guards that only a confirming run can decide."""
    return [item.record for item in measurements if not item.may_be_redundant]


def derive_advice(measurements: Sequence[Measurement], config: Config, exemption: Advice | None) -> Advice:
    """Return advice from one capability's `measurements`. "retire" is provisional until the removal is tested."""
    if broken := next((item for item in measurements if item.guard_defect), None):
        return Advice(
            "repair", f"guard {_get_guard_name(broken.record)}: {broken.guard_defect}", "invalid", "broken-guard"
        )
    records = list_decided_records(measurements)
    record = select_decisive_record(records) if records else None
    verdict = cast("Verdict", record["verdict"]) if record else "no-effect"
    counts = format_pass_counts(record or measurements[0].record)
    if not record and measurements[0].substitutes:
        counts = f"it is redundant with {measurements[0].substitutes[0]}"
    saves_cost = any("saving" in item.record for item in measurements)
    if record and verdict == "harms":
        harm = f"it makes {_get_guard_name(record)} pass less often ({counts})"
        blocker = exemption.reason if exemption else find_retirement_blocker(records, config)
        blocker = blocker or ("runs cost more without it" if saves_cost else None)
        return Advice("review", f"{harm}, but {blocker}", verdict) if blocker else Advice("retire", harm, verdict)
    if failing := find_failing_record(records):
        problem = f"guard {_get_guard_name(failing)} mostly fails even with it ({format_pass_counts(failing)})"
        return Advice("repair", problem, verdict)
    if verdict == "helps":
        return Advice("keep", counts, verdict)
    if saves_cost:
        return Advice("keep", f"{counts}, and runs cost more without it", "cheaper")
    if verdict == "inconclusive":
        return Advice(
            "review", f"undecided after {counts}: make the guard more specific, or raise policy.trials", verdict
        )
    if len(records) < len(measurements):
        verdict = "inconclusive"
    if exemption:
        return replace(exemption, reason=f"{counts}, but {exemption.reason}", verdict=verdict)
    return Advice("retire", counts, verdict)


def select_decisive_record(records: Sequence[ResultRecord]) -> ResultRecord:
    return min(records, key=lambda record: _VERDICT_PRECEDENCE.index(record["verdict"]))


def format_pass_counts(record: ResultRecord) -> str:
    counts = {"with": get_arm_counts(record, "with"), "without": get_arm_counts(record, "without")}
    return ", ".join(f"{passes}/{trials} {arm}" for arm, (passes, trials) in counts.items() if trials)


def find_failing_record(records: Sequence[ResultRecord]) -> ResultRecord | None:
    """Return a record whose guard mostly fails with the capability: on any agent or, if it helps, on all agents."""
    gains = [record for record in records if record["question"] == "gain"]
    helps = any(record["verdict"] == "helps" for record in records)
    passing = {record["guard"] for record in gains if helps and _passes_with_subject(record)}
    return next((item for item in gains if not _passes_with_subject(item) and item["guard"] not in passing), None)


def find_activating_agent(measurements: Sequence[Measurement]) -> str | None:
    """Return an agent on which each guard in one capability's `measurements` has a clear gain."""
    others = [item.record for item in measurements if item.record["question"] != "gain"]
    if shows_harm(item.record for item in measurements) or any(item["verdict"] == "inconclusive" for item in others):
        return None
    gains = [item for item in measurements if item.record["question"] == "gain"]
    unproven_agents = {item.record["agent"] for item in gains if not item.has_clear_gain}
    return next((item.record["agent"] for item in gains if item.record["agent"] not in unproven_agents), None)


def _passes_with_subject(record: ResultRecord) -> bool:
    return passes_at_least_half(record.get("with"))


def _get_guard_name(record: ResultRecord) -> str:
    return record["guard"].partition("/")[2]
