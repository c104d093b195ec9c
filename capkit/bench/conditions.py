"""The benchmark's three conditions, which differ in how they store lessons, and their scores.

A lesson is the instruction that a person gives to correct a failed task. Upkeep is the agent runs that a
condition spends on validating its lessons.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from capkit.admission.admit import admit_capabilities
from capkit.admission.candidate import write_candidate
from capkit.audit.apply import apply_audit_plan, plan_audit_changes
from capkit.audit.session import run_audit
from capkit.bench.scenario import BenchTask
from capkit.errors import ExitCode, UndecidedError, filter_blocking, raise_if_blocking
from capkit.git.remote import TemporaryRepository
from capkit.git.repository import Repository
from capkit.inbox.intake import record_observation
from capkit.library.capability import Capability
from capkit.library.layout import get_capability_directory
from capkit.replay.comparison import Comparison, ComparisonResult, ReplaySettings
from capkit.replay.runner import Replayer
from capkit.replay.store import iter_stored_trials
from capkit.replay.trial import Trial, sum_known_costs
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_bytes

type CostUnit = Literal["tokens", "runs"]


class NoMemory:
    """The baseline condition, which stores no lesson, and the base class of the others."""

    name = "none"

    def __init__(self) -> None:
        self.library: Sequence[Capability] = ()
        # A log of its decisions.
        self.events: list[str] = []

    def learn_lesson(self, task: BenchTask, round_number: int) -> None:
        """Handle the lesson of `task`, which failed in round `round_number`."""

    def run_audit(self, round_number: int) -> None:
        pass

    def list_upkeep_trials(self) -> list[Trial]:
        """Return the trials that were spent on validating lessons."""
        return []


class AppendEverything(NoMemory):
    """The condition that appends each distinct lesson to an instruction file, and never removes one."""

    name = "append"

    def learn_lesson(self, task: BenchTask, round_number: int) -> None:
        if all(capability.text != task.lesson for capability in self.library):
            name = f"lesson-{len(self.library):05}"
            lesson = Capability(name, hash_bytes(task.lesson.encode()), {"goal": name}, task.lesson)
            self.library = (*self.library, lesson)


class GatedMemory(NoMemory):
    """The condition that runs capkit's receipts, admission and audit in the temporary repository `repo`."""

    name = "capkit"

    def __init__(self, repo: Repository) -> None:
        super().__init__()
        self._repo = repo

    def learn_lesson(self, task: BenchTask, round_number: int) -> None:
        source = f"bench round {round_number} {task.id}"
        record_observation(Snapshot.from_working_tree(self._repo), task.lesson, "failed-check", source, task.id)
        if any(
            (capability.id, capability.text.strip()) == (task.id, task.lesson.strip()) for capability in self.library
        ):
            return
        shutil.rmtree(self._repo.root / get_capability_directory(task.id), ignore_errors=True)
        write_candidate(self._repo, task.id, {"goal": f"Get {task.id} right"}, task.lesson, {"main": task.fields})
        snapshot = Snapshot.from_working_tree(self._repo)
        replayer = Replayer(snapshot.tree, snapshot.config, ReplaySettings())
        outcome = admit_capabilities(
            snapshot, [task.id], lambda comparisons: _replay_or_raise(replayer, comparisons), commit=True
        )
        rules = ", ".join(sorted({finding.rule for finding in filter_blocking(outcome.findings)}))
        self.events.append(f"round {round_number}: {task.id} {'admitted' if outcome.recorded else f'refused: {rules}'}")
        if not outcome.recorded:
            TemporaryRepository(self._repo.root).discard_changes()
        self.library = Snapshot.from_working_tree(self._repo).built

    def run_audit(self, round_number: int) -> None:
        snapshot = Snapshot.from_working_tree(self._repo)
        report = run_audit(snapshot, [], Replayer(snapshot.tree, snapshot.config, ReplaySettings("audit")))
        raise_if_blocking(report.findings, ExitCode.UNDECIDED)
        apply_audit_plan(snapshot, plan_audit_changes(snapshot, report.rows), commit=True)
        self.events += [f"round {round_number}: audit says {row.action} {row.capability}" for row in report.rows]
        self.library = Snapshot.from_working_tree(self._repo).built

    def list_upkeep_trials(self) -> list[Trial]:
        return [stored.trial for stored in iter_stored_trials(self._repo)]


def _replay_or_raise(replayer: Replayer, comparisons: Sequence[Comparison]) -> list[ComparisonResult]:
    """Replay `comparisons`. Raise `UndecidedError` on an agent error, which would otherwise count as a refusal."""
    results = replayer.run_comparisons(comparisons)
    for result in results:
        if result.failure_kind == "error":
            raise UndecidedError("agent-failed", result.cause, result.fix)
    return results


@dataclass(frozen=True, slots=True)
class TaskResult:
    """The attempts at one task in one round. Each attempt after the first followed a correction."""

    round: int
    task: str
    attempts: Sequence[Trial]

    @property
    def corrections(self) -> int:
        return sum(not attempt.passed for attempt in self.attempts)


@dataclass(frozen=True, slots=True)
class ConditionResult:
    condition: str
    task_results: Sequence[TaskResult]
    upkeep: Sequence[Trial]
    lessons: Sequence[str]
    events: Sequence[str]

    @property
    def attempts(self) -> list[Trial]:
        return [attempt for task in self.task_results for attempt in task.attempts]


@dataclass(frozen=True, slots=True)
class Score:
    condition: str
    tasks: int
    first_try: int
    accepted: int
    corrections: int
    task_cost: int
    upkeep_cost: int
    total_cost: int
    dollars: Decimal | None
    # The fraction of the baseline condition's total cost that this condition saves.
    lcr: float
    # The cost of one correction above which this condition is cheaper than each other one. None where it never is.
    cheaper_above: dict[str, float | None]
    lessons: Sequence[str]
    events: Sequence[str]
    corrections_by_round: Sequence[int]
    task_cost_by_round: Sequence[int]


def select_cost_unit(results: Sequence[ConditionResult]) -> CostUnit:
    """Return "tokens" if every completed trial in `results` reports token usage, and otherwise "runs"."""
    trials = [trial for result in results for trial in (*result.attempts, *result.upkeep)]
    return "tokens" if all(trial.usage for trial in trials if not trial.error) else "runs"


def compute_scores(results: Sequence[ConditionResult], correction_cost: int) -> list[Score]:
    """Return a score for each of `results`, the first of which is the baseline. Each correction adds
    `correction_cost`.
    """
    unit = select_cost_unit(results)

    def sum_cost(trials: Sequence[Trial]) -> int:
        return len(trials) if unit == "runs" else sum(trial.usage.total for trial in trials if trial.usage)

    run_costs = {result.condition: sum_cost(result.attempts) + sum_cost(result.upkeep) for result in results}
    correction_counts = {result.condition: sum(task.corrections for task in result.task_results) for result in results}
    totals = {name: run_costs[name] + correction_cost * correction_counts[name] for name in run_costs}
    baseline = totals[results[0].condition]
    scores = []
    for result in results:
        name = result.condition
        rounds = [
            [task for task in result.task_results if task.round == number]
            for number in range(1, result.task_results[-1].round + 1)
        ]
        scores.append(
            Score(
                name,
                tasks=len(result.task_results),
                first_try=sum(task.attempts[0].passed for task in result.task_results),
                accepted=sum(task.attempts[-1].passed for task in result.task_results),
                corrections=correction_counts[name],
                task_cost=sum_cost(result.attempts),
                upkeep_cost=sum_cost(result.upkeep),
                total_cost=totals[name],
                dollars=sum_known_costs(trial.cost for trial in (*result.attempts, *result.upkeep)),
                lcr=(baseline - totals[name]) / (baseline or 1),
                cheaper_above={
                    other: _compute_break_even_cost(
                        run_costs[name] - run_costs[other], correction_counts[other] - correction_counts[name]
                    )
                    for other in run_costs
                    if other != name
                },
                lessons=result.lessons,
                events=result.events,
                corrections_by_round=[sum(task.corrections for task in tasks) for tasks in rounds],
                task_cost_by_round=[sum(sum_cost(task.attempts) for task in tasks) for tasks in rounds],
            )
        )
    return scores


def _compute_break_even_cost(extra_cost: int, corrections_saved: int) -> float | None:
    if corrections_saved > 0:
        return max(extra_cost / corrections_saved, 0)
    return 0 if corrections_saved == 0 and extra_cost < 0 else None
