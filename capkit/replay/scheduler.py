"""Schedule trial jobs in parallel within the caps on runs and cost.

All state is updated on the calling thread; only the jobs run on other threads.
"""

import queue
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from decimal import Decimal
from typing import Protocol

from capkit.agents.protocol import format_token_cap
from capkit.replay.comparison import ReplayFailure, SpendingCaps
from capkit.replay.trial import Trial, TrialExecutor, TrialJob

# On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
POLL_INTERVAL_SECONDS = 0.25


class BudgetTracker:
    """Enforces `caps` for one command. Running jobs count toward them, so parallel jobs cannot exceed them."""

    def __init__(self, caps: SpendingCaps) -> None:
        self.caps = caps
        self.runs = 0
        self.cost = Decimal()
        # What the calls of unknown cost count toward the cap.
        self.assumed_cost = Decimal()
        self._running_counts: Counter[str] = Counter()
        self._max_costs: defaultdict[str, Decimal] = defaultdict(Decimal)
        # The agents and kinds of job for which a cost has been observed.
        self._priced_keys: set[tuple[str, str]] = set()

    def count_affordable_runs(self, agent: str) -> int:
        """Return how many more runs of `agent` the caps allow, each at its highest cost so far."""
        runs, price = self.caps.runs - self.runs, self._max_costs[agent]
        return max(min(runs, int((self.caps.cost - self._get_committed_cost()) / price)) if price else runs, 0)

    def find_cap_failure(self, job: TrialJob) -> ReplayFailure | None:
        """Return a failure if `job` would exceed a cap even if the running jobs cost nothing."""
        resume_hint = "run this again to resume from the stored trials, or raise"
        runs, cost, note = self.caps
        if self.runs + job.max_model_calls > runs:
            return ReplayFailure("cap", f"the cap of {runs} runs was reached{note}", f"{resume_hint} policy.max_runs")
        if self.cost + self.assumed_cost + self._max_costs[job.agent] > cost:
            cap = f"${cost}"
            if self.assumed_cost:
                cap = f"{format_token_cap(max(cost - self.cost, Decimal()))} for a model with no known price"
            return ReplayFailure("cap", f"the cap of {cap} was reached{note}", f"{resume_hint} policy.max_cost")
        return None

    def must_wait(self, job: TrialJob) -> bool:
        """Return whether `job` must wait for the running jobs.

        Each running job reserves its agent's maximum observed cost. A job with no observed cost runs alone.
        """
        if not self._running_counts.total():
            return False
        if self._get_committed_cost() + self._max_costs[job.agent] > self.caps.cost:
            return True
        is_free = (
            (job.agent, "control") in self._priced_keys and not self._max_costs[job.agent] and job.max_model_calls == 1
        )
        return _get_price_key(job) not in self._priced_keys and not is_free

    def record_start(self, job: TrialJob) -> None:
        self.runs += job.max_model_calls
        self._running_counts[job.agent] += 1

    def record_finish(self, job: TrialJob, trial: Trial) -> None:
        self._running_counts[job.agent] -= 1
        self.cost += trial.known_cost
        self.assumed_cost += trial.assumed_cost
        self._max_costs[job.agent] = max(self._max_costs[job.agent], trial.known_cost + trial.assumed_cost)
        if not trial.error:
            self._priced_keys.add(_get_price_key(job))

    def _get_committed_cost(self) -> Decimal:
        reserved = sum(self._max_costs[agent] * count for agent, count in self._running_counts.items())
        return self.cost + self.assumed_cost + reserved


def _get_price_key(job: TrialJob) -> tuple[str, str]:
    return job.agent, "grading" if job.stored_trial else "trial" if job.check_sets else "control"


class JobSource(Protocol):
    """Owns the state that a set of jobs reads and changes."""

    def get_next_job(self, budget: BudgetTracker) -> TrialJob | None:
        """Return a job that is certain to be needed and that `budget` allows now. It counts as started."""

    def record_trial(self, job: TrialJob, trial: Trial) -> None: ...


@dataclass(frozen=True, slots=True)
class Scheduler:
    executor: Executor
    trial_executor: TrialExecutor
    budget: BudgetTracker
    jobs: int

    def run_until_idle(self, source: JobSource, show_progress: Callable[[], None]) -> None:
        """Run the jobs of `source`, at most `jobs` at a time, until it has no more."""
        running: dict[Future[Trial], TrialJob] = {}
        finished: queue.SimpleQueue[Future[Trial]] = queue.SimpleQueue()
        try:
            while True:
                while len(running) < self.jobs and (job := source.get_next_job(self.budget)):
                    self.budget.record_start(job)
                    show_progress()
                    future = self.executor.submit(self.trial_executor.run_job, job)
                    running[future] = job
                    future.add_done_callback(finished.put)
                if not running:
                    return
                future = _wait_for_next(finished)
                job = running.pop(future)
                self.budget.record_finish(job, future.result())
                source.record_trial(job, future.result())
                show_progress()
        except BaseException:
            self._cancel_jobs(running)
            raise

    def _cancel_jobs(self, running: Iterable[Future[Trial]]) -> None:
        pending = {future for future in running if not future.cancel()}
        # A trial may be between two processes when it is cancelled, so `stop` is repeated.
        while pending:
            self.trial_executor.stop()
            pending = wait(pending, POLL_INTERVAL_SECONDS).not_done
        self.trial_executor.resume()


def _wait_for_next(finished: queue.SimpleQueue[Future[Trial]]) -> Future[Trial]:
    while True:
        try:
            return finished.get(timeout=POLL_INTERVAL_SECONDS)
        except queue.Empty:
            continue
