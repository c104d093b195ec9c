"""Run a task family's rounds under each benchmark condition, in a temporary repository."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from capkit.agents.registry import validate_agent_spec
from capkit.agents.sandbox import copy_sandbox_settings, load_sandbox
from capkit.bench.conditions import (
    AppendEverything,
    ConditionResult,
    CostUnit,
    GatedMemory,
    NoMemory,
    Score,
    TaskResult,
    compute_scores,
    select_cost_unit,
)
from capkit.bench.scenario import BenchFamily, BenchTask, create_temporary_project
from capkit.documents.encoding import decode_text
from capkit.documents.schema import parse_document_with_schema
from capkit.errors import InputError, UndecidedError
from capkit.git.repository import Repository
from capkit.library.layout import CONFIG_FILE
from capkit.replay.agent_pool import AgentPool
from capkit.replay.arms import ArmBuilder, Variant, sort_loaded
from capkit.replay.trial import MAX_ATTEMPTS, Trial, TrialJob, run_trial
from capkit.state.snapshot import Snapshot

# A task runs as the without arm of this capability, so the agent gets only the condition's library.


def run_rounds(
    family: BenchFamily, snapshot: Snapshot, agent_pool: AgentPool, on_round: Callable[[int], None]
) -> list[ConditionResult]:
    """Run `family` under all conditions. They alternate each round, so that model drift affects them equally."""
    agent, arms = snapshot.config.agents[0], ArmBuilder(snapshot.tree, snapshot.config, agent_pool)
    task_results: dict[NoMemory, list[TaskResult]] = {
        NoMemory(): [],
        AppendEverything(): [],
        GatedMemory(snapshot.repo): [],
    }
    for number in range(1, family.rounds + 1):
        on_round(number)
        for memory, tasks in task_results.items():
            for task in family.list_round_tasks(number):
                job = arms.build_task_arm(agent, [task.guard], Variant(sort_loaded(memory.library))).job
                job = replace(job, check_sets=(arms.get_check_set(task.guard),), judge=arms.judge, needs_full_run=True)
                tasks.append(
                    TaskResult(number, task.id, _attempt_until_passed(agent_pool, job, task, family.max_attempts))
                )
                if tasks[-1].corrections:
                    memory.learn_lesson(task, number)
            if number % family.audit_every == 0:
                memory.run_audit(number)
        _check_caps(_collect_results(task_results), snapshot)
    return _collect_results(task_results)


def _attempt_until_passed(agent_pool: AgentPool, job: TrialJob, task: BenchTask, max_attempts: int) -> list[Trial]:
    attempts = [_run_attempt(agent_pool, job)]
    corrected_job = replace(job, prompt=f"{task.lesson.strip()}\n\n{job.prompt}")
    while not attempts[-1].passed and len(attempts) < max_attempts:
        attempts.append(_run_attempt(agent_pool, corrected_job))
    return attempts


def _run_attempt(agent_pool: AgentPool, job: TrialJob) -> Trial:
    """Run `job`, retrying on a transient agent error. An agent error is not a task failure, so raise if it persists."""
    attempt_count = 1
    while (trial := run_trial(agent_pool, job).select_grade(job.check_sets[0].key)).error:
        if not trial.retry or attempt_count == MAX_ATTEMPTS:
            raise UndecidedError("agent-failed", trial.error.cause, trial.error.fix)
        attempt_count += 1
    return trial


def _collect_results(task_results: dict[NoMemory, list[TaskResult]]) -> list[ConditionResult]:
    return [
        ConditionResult(
            memory.name,
            tasks,
            memory.list_upkeep_trials(),
            [capability.text.strip() for capability in memory.library],
            memory.events,
        )
        for memory, tasks in task_results.items()
    ]


def _check_caps(results: Sequence[ConditionResult], snapshot: Snapshot) -> None:
    trials, policy = (
        [trial for result in results for trial in (*result.attempts, *result.upkeep)],
        snapshot.config.policy,
    )
    dollars = sum((trial.known_cost for trial in trials), Decimal())
    assumed_cost = sum(trial.assumed_cost for trial in trials)
    if len(trials) > policy.max_runs or dollars + assumed_cost > policy.max_cost:
        problem = f"the benchmark exceeded its cap, after {len(trials)} runs and ${dollars:.2f}"
        problem += f", plus ${assumed_cost:.2f} assumed for a model with no known price" if assumed_cost else ""
        raise UndecidedError("over-cap", problem, "use fewer rounds, or raise policy.max_runs or policy.max_cost")


@dataclass(frozen=True, slots=True)
class BenchResult:
    model: str | None
    unit: CostUnit
    scores: list[Score]


def run_bench(family: BenchFamily, agent: str, correction_cost: int, on_round: Callable[[int], None]) -> BenchResult:
    validate_agent_spec(agent)
    # The benchmark's agent stands for the team's agent, so its verdicts may retire capabilities even if it is `local`.
    user_repo = _find_user_repository()
    policy = _read_user_policy(user_repo) | {"local_retires": True}
    sandbox = load_sandbox(user_repo)
    with create_temporary_project(agent, policy, family.project) as snapshot:
        copy_sandbox_settings(sandbox, snapshot.repo)
        agent_pool = AgentPool(snapshot.config.policy.environment, sandbox)
        try:
            results = run_rounds(family, snapshot, agent_pool, on_round)
        finally:
            agent_pool.cancel()
    return BenchResult(
        results[0].attempts[0].model, select_cost_unit(results), compute_scores(results, correction_cost)
    )


def _find_user_repository() -> Repository | None:
    try:
        return Repository.discover()
    except InputError:
        return None


def _read_user_policy(repo: Repository | None) -> dict[str, Any]:
    """Return the `policy` section of the configuration in `repo`, or an empty one if there is none."""
    if repo is None or not (file := repo.root / CONFIG_FILE).is_file():
        return {}
    return dict(
        parse_document_with_schema(decode_text(file.read_bytes(), CONFIG_FILE), "config", CONFIG_FILE).value.get(
            "policy", {}
        )
    )
