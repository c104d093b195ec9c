"""Run one trial: the agent's attempt, then the checks of every guard on its task. Jobs and trials can be pickled."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Protocol

import msgspec

from capkit.agents.protocol import (
    AgentError,
    AgentTimeoutError,
    Attempt,
    CheckError,
    Task,
    ToolCall,
    Transcript,
    get_assumed_cost,
)
from capkit.grading.run import AgentRun
from capkit.replay.agent_pool import AgentPool
from capkit.replay.comparison import ReplayFailure
from capkit.replay.graders import CheckSet, Grade, Grader, RunEvidence, collect_evidence, needs_commands
from capkit.replay.verification import Verification
from capkit.replay.workspace import WorkspaceFiles
from capkit.replay.workspace_pool import Workspace
from capkit.transcripts.events import Usage

# Increment it when a fix changes grades, and describe the affected trials in `find_grading_defect`.
GRADER_VERSION = 1
# The number of consecutive errors after which a trial is not tried again.
MAX_ATTEMPTS = 3


@dataclass(frozen=True, slots=True, eq=False)
class TrialJob:
    agent: str
    prompt: str
    instructions: str = ""
    # None where neither the agent nor a check needs a workspace.
    files: WorkspaceFiles | None = None
    # One for each guard that the run is graded for. A control has none.
    check_sets: tuple[CheckSet, ...] = ()
    judge: str = ""
    timeout: float = 300
    # The agent must finish even if every check is decided, because the run measures cost or is graded again later.
    needs_full_run: bool = False
    # Grade this run, and do not run the agent.
    stored_trial: Trial | None = None
    # Verify a guard, and do not run the agent. The result has only `error`.
    verification: Verification | None = None

    @property
    def max_model_calls(self) -> int:
        """The maximum number of agent and judge calls."""
        return (self.stored_trial is None) + sum(check_set.judge_call_count for check_set in self.check_sets)


@dataclass(frozen=True, slots=True)
class Trial:
    """One agent run. `select_grade` sets `failed_check` and its details, and so `passed`, for one guard."""

    # Unix time.
    started: float
    seconds: float = 0
    answer: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage | None = None
    # Includes the judge's calls. None if any part is unknown.
    cost: Decimal | None = None
    # The sum of the known parts of the cost.
    known_cost: Decimal = field(default_factory=Decimal)
    model: str | None = None
    failed_check: str | None = None
    # With an error the trial neither passed nor failed.
    error: ReplayFailure | None = None
    retry: bool = False
    # What the calls of unknown cost count toward `policy.max_cost`.
    assumed_cost: Decimal = field(default_factory=Decimal)
    grader_version: int = GRADER_VERSION
    rejected_by_judge: bool = False
    # False if `failed_check` is one of the guard's `when` checks.
    is_applicable: bool = True
    # The shell commands that the agent ran or, with `commands_from_answer`, the shell code blocks of its answer.
    commands: tuple[str, ...] = ()
    commands_from_answer: bool = False
    # By `CheckSet.key`.
    grades: Mapping[str, Grade] = field(default_factory=dict)
    # None if the run cannot be graded again.
    evidence: RunEvidence | None = None
    # The agent was terminated once its checks were decided, so its usage and time are only lower bounds.
    ended_early: bool = False

    @property
    def passed(self) -> bool:
        return self.error is None and self.failed_check is None

    @property
    def tool_results(self) -> str:
        return "\n".join(call.result for call in self.tool_calls)

    @property
    def tool_call_count(self) -> int:
        return sum(not call.is_wrapper for call in self.tool_calls)

    @property
    def reports_tool_calls(self) -> bool:
        return bool(self.tool_calls or (self.evidence and self.evidence.has_tools and self.evidence.reports_tool_calls))

    def select_grade(self, key: str) -> Trial:
        """Return this run with the outcome of the check set `key`. A run that ended in an error has no grades."""
        if self.error:
            return self
        grade = self.grades[key]
        return replace(
            self,
            failed_check=grade.failed_check,
            rejected_by_judge=grade.rejected_by_judge,
            is_applicable=grade.is_applicable,
            error=grade.error,
            retry=grade.retry,
        )


def run_trial(agent_pool: AgentPool, job: TrialJob) -> Trial:
    """Run `job`. An error of the agent is returned in `Trial.error`, and one of a check in its grade.

    For `job.stored_trial`, the result has only the new grades and their cost.
    """
    if job.stored_trial:
        return _regrade_trial(agent_pool, job, job.stored_trial)
    if job.verification:
        return Trial(time.time(), error=_verify_guard(agent_pool, job, job.verification))
    trial, billed_attempts, grader = Trial(time.time()), [], None
    try:
        with contextlib.ExitStack() as cleanup:
            attempt, workspace = _run_agent(agent_pool, job, cleanup)
            billed_attempts.append(attempt)
            trial = Trial(
                trial.started,
                attempt.seconds,
                attempt.answer,
                attempt.tool_calls or (),
                attempt.usage,
                model=attempt.model,
                ended_early=attempt.ended_early,
            )
            evidence = collect_evidence(attempt, workspace, has_tools=agent_pool.get_agent(job.agent).opens_files)
            grader = Grader(agent_pool, job.judge, job.prompt, attempt, evidence, workspace, job.timeout)
            if job.check_sets and not attempt.ended_early:
                trial = replace(
                    trial, evidence=msgspec.structs.replace(evidence, changes=grader.get_storable_changes())
                )
            trial = _add_grades(trial, grader, job.check_sets)
            if workspace:
                workspace.require_free_space()
    except AgentError as error:
        if error.billed:
            billed_attempts.append(error.billed)
            trial = replace(trial, usage=error.billed.usage)
        is_task_timeout = isinstance(error, AgentTimeoutError) and any(item.expect for item in job.check_sets)
        is_guard_error = isinstance(error, CheckError) or is_task_timeout
        failure = ReplayFailure("error" if is_guard_error else "outage", error.problem, error.fix, error.no_credentials)
        trial = replace(trial, error=failure, retry=error.retry, grades={})
    return _set_costs(trial, [*billed_attempts, *(grader.judge_attempts if grader else ())])


def sum_known_costs(costs: Iterable[Decimal | None]) -> Decimal | None:
    """Return the sum of `costs`, or None if there are none or one is unknown."""
    values = list(costs)
    return sum(filter(None, values), Decimal()) if values and None not in values else None


def _regrade_trial(agent_pool: AgentPool, job: TrialJob, stored: Trial) -> Trial:
    assert stored.evidence is not None
    tool_calls = stored.tool_calls if stored.evidence.reports_tool_calls else None
    attempt = Attempt(stored.answer, stored.seconds, tool_calls, stored.usage)
    grader = Grader(agent_pool, job.judge, job.prompt, attempt, stored.evidence, None, job.timeout)
    trial = _add_grades(Trial(time.time(), cost=Decimal()), grader, job.check_sets)
    return _set_costs(trial, grader.judge_attempts) if grader.judge_attempts else trial


def _add_grades(trial: Trial, grader: Grader, check_sets: Sequence[CheckSet]) -> Trial:
    has_tools = grader.evidence.has_tools
    if has_tools or any(needs_commands(check_set.leaf_checks) for check_set in check_sets):
        trial = replace(trial, commands=grader.commands, commands_from_answer=not has_tools)
    return replace(trial, grades=grader.grade_check_sets(check_sets))


def _set_costs(trial: Trial, billed_attempts: Sequence[Attempt]) -> Trial:
    costs = [attempt.cost for attempt in billed_attempts]
    return replace(
        trial,
        cost=sum_known_costs(costs),
        known_cost=sum(filter(None, costs), Decimal()),
        assumed_cost=sum(map(get_assumed_cost, billed_attempts), Decimal()),
    )


def _verify_guard(agent_pool: AgentPool, job: TrialJob, verification: Verification) -> ReplayFailure | None:
    assert job.files is not None
    try:
        with agent_pool.workspaces.open_workspace(job.files) as workspace:
            return verification.find_failure(workspace, job.timeout)
    except AgentError as error:
        return ReplayFailure("error", error.problem, error.fix)


def _run_agent(agent_pool: AgentPool, job: TrialJob, cleanup: contextlib.ExitStack) -> tuple[Attempt, Workspace | None]:
    """Run the agent in a workspace that `cleanup` closes. A retry after a rate limit gets a new one."""

    def run_once() -> tuple[Attempt, Workspace | None]:
        cleanup.close()
        workspace = None
        if job.files is not None:
            workspace = cleanup.enter_context(agent_pool.workspaces.open_workspace(job.files))
        if not workspace or not agent_pool.get_agent(job.agent).opens_files:
            return agent_pool.run_attempt(job.agent, Task(job.prompt, job.instructions, timeout=job.timeout)), workspace
        task = Task(job.prompt, timeout=job.timeout, is_decided=_create_stop_condition(job, workspace))
        with workspace.mount() as mount:
            task = replace(task, workspace=workspace.path, home=workspace.create_scratch_directory(), mount=mount)
            return agent_pool.run_attempt(job.agent, task), workspace

    return agent_pool.get_backoff(job.agent).call(run_once)


def _create_stop_condition(job: TrialJob, workspace: Workspace) -> Callable[[Transcript], bool] | None:
    """Return the test of whether a transcript decides every check set of `job`, or None if it must run to its end."""
    check_sets, roots = job.check_sets, [str(workspace.path)]
    if job.needs_full_run or not check_sets or not all(needs_commands(item.leaf_checks) for item in check_sets):
        return None

    def is_decided(transcript: Transcript) -> bool:
        run = AgentRun(transcript.events, root_directories=roots, is_complete=False)
        return all(check_set.is_decided_by(run) for check_set in check_sets)

    return is_decided


class TrialExecutor(Protocol):
    """Runs jobs on this machine or on a cluster."""

    def get_identity(self, spec: str) -> str:
        """Return the identity of the agent `spec` on the machines that run the jobs."""

    def get_default_job_count(self, spec: str) -> int:
        """Return the default number of parallel jobs for the agent `spec`."""

    def run_job(self, job: TrialJob) -> Trial:
        """Run `job`. This is called from several threads concurrently."""

    def stop(self) -> None:
        """Cancel the running jobs, and start none until `resume` is called."""

    def resume(self) -> None: ...


@dataclass(frozen=True, slots=True)
class LocalExecutor:
    agent_pool: AgentPool

    def get_identity(self, spec: str) -> str:
        return self.agent_pool.get_agent(spec).get_identity()

    def get_default_job_count(self, spec: str) -> int:
        return self.agent_pool.get_agent(spec).jobs

    def run_job(self, job: TrialJob) -> Trial:
        return run_trial(self.agent_pool, job)

    def stop(self) -> None:
        self.agent_pool.is_stopped = True
        self.agent_pool.cancel()

    def resume(self) -> None:
        self.agent_pool.is_stopped = False
