"""Estimate the cost of comparisons and run them: first the controls, then as many runs as each one needs."""

import contextlib
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

from capkit.agents.protocol import compute_cost, format_token_cap
from capkit.agents.registry import get_agent_kind, get_build_target
from capkit.errors import ExitCode, RefusedError, raise_if_blocking
from capkit.git.tree import Tree
from capkit.library.capability import Guard
from capkit.library.config import Config, Policy
from capkit.replay.agent_pool import AgentPool
from capkit.replay.arms import ArmBuilder, get_task_key
from capkit.replay.comparison import (
    Comparison,
    ComparisonResult,
    ReplayFailure,
    ReplaySettings,
    SpendingCaps,
    has_pooled_verdict,
)
from capkit.replay.controls import Control, ControlGroup, ControlRegistry
from capkit.replay.experiment import (
    ArmReader,
    ComparisonArms,
    Experiment,
    ExperimentGroup,
    NeighbourCheck,
    NeighbourExperiment,
    PooledExperiment,
    RequestedRun,
    RunConsumer,
    attach_failure,
    count_screening_runs,
    finish_experiments,
    has_only_judge_rejections,
)
from capkit.replay.guard_lint import find_invalid_checks
from capkit.replay.masks import MIN_MASKED_RUNS, NOISY_MASKED_RUNS, MaskedReader, MaskedTask, group_maskable
from capkit.replay.runs import ReplaySession, RunRequest, RunResult, RunSource, RunTable, build_request_sources
from capkit.replay.scheduler import BudgetTracker, JobSource, Scheduler
from capkit.replay.stopping import (
    SCREEN_TRIALS,
    PassCounts,
    StoppingConfig,
    build_neighbour_config,
    build_stopping_config,
)
from capkit.replay.store import TrialLabel, TrialStore, open_trial_store
from capkit.replay.trial import LocalExecutor, Trial, TrialExecutor
from capkit.replay.workspace import UnknownCommitError
from capkit.storage import hash_json
from capkit.transcripts.events import Usage

_PRICE_SAMPLE_SIZE = 50
_MAX_PROGRESS_ROWS = 10

_SKIPPED_NEIGHBOUR = ReplayFailure(
    "budget", "the budget for neighbours does not cover it", "raise policy.neighbour_runs"
)


@dataclass(frozen=True, slots=True)
class CostEstimate:
    """The range of runs and cost, excluding controls. Stored trials reduce both."""

    min_runs: int
    max_runs: int
    # Based on each agent's recent trials. None until every paid agent has a trial with a known cost.
    min_cost: Decimal | None
    max_cost: Decimal | None
    cost_cap: Decimal
    # The caps that apply to the agents, as text. Set where the price is unknown.
    cap_descriptions: tuple[str, ...] = ()


def estimate_cost(
    configs: Mapping[Comparison, StoppingConfig],
    masked_groups: Sequence[Sequence[Comparison]],
    policy: Policy,
    judge: str,
    store: TrialStore,
) -> CostEstimate:
    """Estimate the runs and cost of the comparisons in `configs`, from the prices of recent trials in `store`."""
    min_runs, max_runs = (min(runs, policy.max_runs) for runs in _estimate_runs(configs, masked_groups, policy))
    paid_agents = {comparison.agent for comparison in configs if not _is_free(comparison, judge)}
    prices = [
        _compute_mean_price(store, agent) if agent in paid_agents else Decimal()
        for agent in {item.agent for item in configs}
    ]
    known_prices = [price for price in prices if price is not None]
    if not known_prices or len(known_prices) < len(prices):
        agents = {item.agent for item in configs} | {judge for item in configs if item.guard.needs_judge}
        caps = {_describe_cap(agent, policy) for agent in agents if get_agent_kind(agent) != "local"}
        return CostEstimate(min_runs, max_runs, None, None, policy.max_cost, tuple(sorted(caps)))
    min_cost, max_cost = (
        min(cost, policy.max_cost) for cost in (min_runs * min(known_prices), max_runs * max(known_prices))
    )
    return CostEstimate(min_runs, max_runs, min_cost, max_cost, policy.max_cost)


def _estimate_runs(
    configs: Mapping[Comparison, StoppingConfig], masked_groups: Sequence[Sequence[Comparison]], policy: Policy
) -> tuple[int, int]:
    """Return the least and the most runs. Arms with the same task and library count once."""
    masked = {*group for group in masked_groups}
    min_counts: Counter[Hashable] = Counter()
    max_counts: Counter[Hashable] = Counter()
    for comparison, config in configs.items():
        keys = [_get_variant_key(comparison, arm) for arm in comparison.arms]
        if comparison.question == "neighbour":
            min_counts[keys[0]] = max(min_counts[keys[0]], SCREEN_TRIALS)
            max_counts[comparison.subject] = policy.neighbour_runs
            continue
        min_trials = 0 if comparison in masked else config.rule.get_earliest_stop(PassCounts())
        for key in keys:
            min_counts[key], max_counts[key] = (
                max(min_counts[key], min_trials),
                max(max_counts[key], config.rule.budget),
            )
    # Every masked guard may turn out to need its own arms.
    max_runs = max_counts.total() + NOISY_MASKED_RUNS * len(masked_groups)
    return min(min_counts.total() + MIN_MASKED_RUNS * len(masked_groups), max_runs), max_runs


def _get_variant_key(comparison: Comparison, arm: str) -> Hashable:
    """Return a key that is equal for arms that share their runs, without building them."""
    is_in_library = comparison.subject in comparison.library
    is_library = is_in_library == (arm == "with") and not (comparison.previous or comparison.companions)
    task = get_task_key(comparison.guard) if comparison.guard.runs_task else comparison.guard
    variant = None if is_library else (comparison.subject, comparison.previous, arm)
    return comparison.agent, task, comparison.library, comparison.get_series_suffix(arm), variant


def _describe_cap(agent: str, policy: Policy) -> str:
    """Return the cap that limits `agent`: dollars if it has a price, else tokens if it reports them, else runs."""
    kind, _, model = agent.partition(":")
    if kind == "command":
        return f"{policy.max_runs:,} runs"
    provider = kind if kind in ("openai", "anthropic") else None
    if kind == "claude-code" or compute_cost(Usage(input=1, output=1), model, provider):
        return f"${policy.max_cost:.2f}"
    token_cap = format_token_cap(policy.max_cost)
    return token_cap if model else f"${policy.max_cost:.2f} or, with no list price, {token_cap}"


def _is_free(comparison: Comparison, judge: str) -> bool:
    """Return whether both the agent of `comparison` and, if it needs one, `judge` are local models."""
    return get_agent_kind(comparison.agent) == "local" and (
        get_agent_kind(judge) == "local" or not comparison.guard.needs_judge
    )


def _list_recent_trials(store: TrialStore, agent: str) -> list[Trial]:
    counted = (stored.trial for stored in store.iter_trials(agent=agent) if stored.number is not None)
    return list(itertools.islice(counted, _PRICE_SAMPLE_SIZE))


def _compute_mean_price(store: TrialStore, agent: str) -> Decimal | None:
    costs = [trial.cost for trial in _list_recent_trials(store, agent) if trial.cost is not None]
    return statistics.mean(costs) if costs else None


@dataclass(frozen=True, slots=True)
class ProgressSnapshot:
    """The state of a replay, for a progress display."""

    # None for runs that were requested one by one.
    estimate: CostEstimate | None
    started_runs: int
    cost: Decimal
    # Whether controls are running.
    is_checking: bool
    # Both are 0 while no comparison is running.
    experiment_count: int
    decided_count: int
    # The first undecided comparisons.
    rows: tuple[tuple[Comparison, PassCounts], ...]


type ProgressCallback = Callable[[ProgressSnapshot], None]


class Replayer:
    """Runs the replays of one command. The spending caps, the controls and `fresh` apply across its calls."""

    def __init__(
        self,
        tree: Tree,
        config: Config,
        settings: ReplaySettings,
        progress: ProgressCallback | None = None,
        executor: Executor | None = None,
        trial_executor: TrialExecutor | None = None,
    ) -> None:
        repo, policy = tree.repo, config.policy
        self.repo, self.config, self.settings = repo, config, settings
        self.budget = BudgetTracker(SpendingCaps(policy.max_runs, policy.max_cost))
        self.agent_pool = AgentPool.from_config(repo, config, tree)
        self._trial_executor = trial_executor or LocalExecutor(self.agent_pool)
        self._progress, self._executor = progress, executor
        self.arm_builder = ArmBuilder(tree, config, self.agent_pool, self._trial_executor)
        self._session = ReplaySession(settings, self.agent_pool, self.arm_builder.judge)
        self._controls = ControlRegistry(self.arm_builder, policy.timeout)
        self._verifications: dict[Hashable, ReplayFailure | None] = {}
        self._estimate: CostEstimate | None = None

    def estimate_cost(self, comparisons: Sequence[Comparison]) -> CostEstimate:
        configs, policy = self._build_stopping_configs(comparisons), self.config.policy
        with open_trial_store(self.repo) as store:
            return estimate_cost(configs, self._group_maskable(configs), policy, self.arm_builder.judge, store)

    def get_identity(self, agent: str) -> str:
        return self._trial_executor.get_identity(agent)

    def get_job_count(self, agent: str) -> int:
        """Return how many runs of `agent` are made in parallel."""
        return self.settings.jobs or self._trial_executor.get_default_job_count(agent)

    def get_mean_price(self, agent: str) -> Decimal | None:
        """Return the mean cost of the recent runs of `agent`, or None if none has a known cost."""
        with open_trial_store(self.repo) as store:
            return _compute_mean_price(store, agent)

    def get_mean_seconds(self, agent: str) -> float | None:
        with open_trial_store(self.repo) as store:
            trials = _list_recent_trials(store, agent)
        return statistics.fmean(trial.seconds for trial in trials) if trials else None

    def run_comparisons(self, comparisons: Sequence[Comparison]) -> list[ComparisonResult]:
        """Return the result of each of `comparisons`. At a cap, the earlier ones are finished first."""
        if not comparisons:
            return []
        configs = self._build_stopping_configs(comparisons)
        self._estimate = self.estimate_cost(comparisons) if self._progress else None
        results: dict[Comparison, ComparisonResult] = {}
        for agent in dict.fromkeys(comparison.agent for comparison in configs):
            results |= self.run_controls([item for item in configs if item.agent == agent])
            remaining = {
                item: config for item, config in configs.items() if item.agent == agent and item not in results
            }
            with open_trial_store(self.repo) as store:
                results |= self._run_experiments(agent, remaining, RunTable(self._session, store))
        self._estimate = None
        return [
            results.get(item) or attach_failure(ComparisonResult(item, "inconclusive"), _SKIPPED_NEIGHBOUR)
            for item in comparisons
        ]

    def run_controls(self, comparisons: Sequence[Comparison]) -> dict[Comparison, ComparisonResult]:
        """Run the controls of `comparisons`, and return a result for each one whose controls did not pass."""
        self._require_sandbox((item.agent, item.guard) for item in comparisons)
        failures = {item: failure for item in comparisons if (failure := self._verify_guard(item))}
        comparisons = [item for item in comparisons if item not in failures]
        broken = {item: attach_failure(ComparisonResult(item, "invalid"), failures[item]) for item in failures}
        return broken | self._run_required_controls(self._controls.get_required_controls(comparisons))

    def run_judge_controls(self, comparisons: Sequence[Comparison]) -> list[ComparisonResult]:
        """Run only the judge's controls, and return a result for each comparison whose controls did not pass."""
        controls = {
            item: [*self._controls.get_judge_controls(item), self._controls.get_positive_control(item)]
            for item in comparisons
        }
        return list(self._run_required_controls(controls).values())

    def run_trials(self, requests: Sequence[RunRequest]) -> list[RunResult]:
        """Make the runs of `requests` that are not stored, in the order given. This runs no controls."""
        self._require_sandbox((request.agent, guard) for request in requests for guard in request.guards)
        with open_trial_store(self.repo) as store:
            return self._run_requests(requests, RunTable(self._session, store))

    def _run_jobs(self, agent: str, source: JobSource, experiments: Sequence[Experiment] = ()) -> None:
        jobs = self.get_job_count(agent)
        with contextlib.nullcontext(self._executor) if self._executor else ThreadPoolExecutor(jobs) as executor:
            scheduler = Scheduler(executor, self._trial_executor, self.budget, jobs)
            scheduler.run_until_idle(source, lambda: self._show_progress(source, experiments))

    def _show_progress(self, source: JobSource, experiments: Sequence[Experiment]) -> None:
        if self._progress:
            undecided = [item for item in experiments if item.verdict is None]
            rows = tuple((item.members[0].comparison, item.counts) for item in undecided[:_MAX_PROGRESS_ROWS])
            counts = isinstance(source, ControlGroup), len(experiments), len(experiments) - len(undecided)
            self._progress(ProgressSnapshot(self._estimate, self.budget.runs, self.budget.cost, *counts, rows))

    def _require_sandbox(self, cases: Iterable[tuple[str, Guard]]) -> None:
        """Raise if there is no sandbox, and an agent or a guard among `cases` starts a program on this machine."""
        for agent, guard in cases if isinstance(self._trial_executor, LocalExecutor) else ():
            specs = [agent, *([self.arm_builder.judge] if guard.needs_judge else [])]
            if any(map(get_build_target, specs)) or any(check.kind == "run" for check in guard.leaf_checks):
                self.agent_pool.sandbox.require_backend()
                return

    def _build_stopping_configs(self, comparisons: Sequence[Comparison]) -> dict[Comparison, StoppingConfig]:
        """Return the stopping rule of each of `comparisons`, omitting the neighbours that the budget cannot reach.

        Raise for an invalid check, or a trial count above the cap.
        """
        policy = self.config.policy
        guards = dict.fromkeys(comparison.guard for comparison in comparisons)
        raise_if_blocking((finding for guard in guards for finding in find_invalid_checks(guard)), ExitCode.INPUT_ERROR)
        if 2 * (self.settings.trials or 0) > policy.max_runs:
            problem = f"{self.settings.trials} trials per arm are more than the cap of {policy.max_runs} runs allows"
            raise RefusedError("over-cap", problem, "lower --trials, or raise policy.max_runs in capkit.yaml")
        configs, neighbours = {}, defaultdict(list)
        for item in comparisons:
            if item.question == "neighbour":
                neighbours[item.subject.id].append(item)
            else:
                configs[item] = build_stopping_config(item, policy, self.settings, self.repo)
        for group in neighbours.values():
            tasks = {item: (item.agent, get_task_key(item.guard)) for item in group}
            reached_tasks = set(list(dict.fromkeys(tasks.values()))[: count_screening_runs(policy.neighbour_runs)])
            reached = [item for item in group if tasks[item] in reached_tasks]
            configs |= dict.fromkeys(reached, build_neighbour_config(len(reached), policy, self.repo))
        return configs

    def _group_maskable(self, comparisons: Iterable[Comparison]) -> list[list[Comparison]]:
        return group_maskable(comparisons) if self.settings.uses_masks and not self.settings.trials else []

    def _verify_guard(self, comparison: Comparison) -> ReplayFailure | None:
        """Return why the guard of `comparison` cannot give a verdict. This calls no model."""
        try:
            job = self.arm_builder.build_verification_job(comparison)
        except UnknownCommitError as error:
            return ReplayFailure("guard", str(error), error.findings[0].fix)
        if job is None or job.files is None or job.verification is None:
            return None
        key = job.files.base.id, job.verification.key
        if key not in self._verifications:
            self._verifications[key] = self._trial_executor.run_job(job).error
        return self._verifications[key]

    def _run_required_controls(
        self, controls: Mapping[Comparison, Sequence[Control]]
    ) -> dict[Comparison, ComparisonResult]:
        unfinished = [control for required in controls.values() for control in required if control.probe]
        if unfinished and (probe := unfinished[0].probe):
            with open_trial_store(self.repo) as store:
                self._run_jobs(probe.arm.job.agent, ControlGroup(unfinished, self._session, store))
        results = {}
        for item, required in controls.items():
            failures = [failure for control in required if (failure := control.get_failure(item))]
            if failure := min(failures, key=lambda failure: failure.kind == "cap", default=None):
                result = ComparisonResult(item, "inconclusive" if failure.kind == "cap" else "invalid")
                results[item] = attach_failure(result, failure)
        return results

    def _run_requests(self, requests: Sequence[RunRequest], table: RunTable) -> list[RunResult]:
        sources = {request: build_request_sources(self.arm_builder, request) for request in requests}
        table.subscribe(source for request in requests for source in sources[request].values())
        consumers = {request: RequestedRun(sources[request].values(), request.index) for request in requests}
        for agent in dict.fromkeys(request.agent for request in requests):
            agent_consumers = (consumers[item] for item in consumers if item.agent == agent)
            self._run_jobs(agent, ExperimentGroup(agent_consumers, table, self.get_job_count(agent)))
        results = [self._get_run_result(item, sources[item], table, consumers[item].cap_failure) for item in requests]
        table.store.add_labels(
            (table.get_series_id(source), result.request.index, source.label)
            for result in results
            for guard, source in sources[result.request].items()
            if guard in result.outcomes
        )
        return results

    def _get_run_result(
        self,
        request: RunRequest,
        sources: Mapping[Guard, RunSource],
        table: RunTable,
        cap_failure: ReplayFailure | None,
    ) -> RunResult:
        outcomes = {guard: table.get_outcome(source, request.index) for guard, source in sources.items()}
        if cap_failure and None in outcomes.values():
            return RunResult(request, failure=cap_failure)
        source, first = sources[request.guards[0]], outcomes[request.guards[0]]
        if (trial := table.get_run(source, request.index)) is None:
            error = first and first.trial and first.trial.error
            return RunResult(request, failure=error.with_prefix("trials ended in errors") if error else None)
        for capability in request.withheld:
            detector = self.arm_builder.get_leak_detector(capability, capability.guards)
            if leak := detector.find_leak(trial, source.arm.job):
                table.exclude_runs(source, leak, include_stored=True, is_shared=False)
                return RunResult(request, failure=leak)
        graded = {guard: outcome for guard, outcome in outcomes.items() if outcome and outcome.trial}
        trials = {guard: outcome.trial for guard, outcome in graded.items() if outcome.trial}
        _, errors, is_new = next(iter(graded.values()), (None, (), False))
        return RunResult(request, trial, trials, errors=errors, is_new=is_new)

    def _run_experiments(
        self, agent: str, configs: Mapping[Comparison, StoppingConfig], table: RunTable
    ) -> dict[Comparison, ComparisonResult]:
        experiments: list[Experiment] = []
        remaining = dict(configs)
        # Each masked task is finished before the next one starts, so that a cap leaves verdicts.
        for group in self._group_maskable(configs):
            task = MaskedTask(group, self.arm_builder)
            independent = {item: remaining.pop(item) for item in self._select_independent(task, table)}
            experiments += self._run_experiment_group(agent, independent, task, table)
        experiments += self._run_experiment_group(agent, remaining, None, table)
        for experiment in filter(has_only_judge_rejections, experiments):
            comparison = experiment.members[0].comparison
            control = self._controls.get_positive_control(comparison)
            if result := self._run_required_controls({comparison: [control]}).get(comparison):
                experiment.verdict, experiment.failure = result.verdict, control.failure
        return finish_experiments(experiments, table)

    def _run_experiment_group(
        self, agent: str, configs: Mapping[Comparison, StoppingConfig], masked_task: MaskedTask | None, table: RunTable
    ) -> list[Experiment]:
        experiments, consumers = self._create_experiments(configs, masked_task, table)
        self._run_jobs(agent, ExperimentGroup(consumers, table, self.get_job_count(agent)), experiments)
        for check in (item for item in consumers if isinstance(item, NeighbourCheck)):
            for neighbour in check.experiments:
                neighbour.cap_failure = check.cap_failure
        return experiments

    def _select_independent(self, task: MaskedTask, table: RunTable) -> list[Comparison]:
        """Make the first runs of `task`, and return the comparisons whose guards no other subject affects."""
        results: list[RunResult] = []
        for count in (MIN_MASKED_RUNS, NOISY_MASKED_RUNS):
            results += self._run_requests([task.get_request(index) for index in range(len(results), count)], table)
            # Separate arms show which subject a failure belongs to.
            if any(result.failure for result in results):
                return []
            if not task.is_noisy(results):
                break
        return [item for item in task.comparisons if not task.has_interference(item, results)]

    def _create_experiments(
        self,
        configs: Mapping[Comparison, StoppingConfig],
        masked_task: MaskedTask | None,
        table: RunTable,
    ) -> tuple[list[Experiment], list[RunConsumer]]:
        """Return an experiment for each verdict that `configs` needs, and the consumers that run them."""
        groups: defaultdict[Hashable, list[ComparisonArms]] = defaultdict(list)
        for comparison in configs:
            member = self._build_comparison_arms(comparison, masked_task)
            table.subscribe(reader.source for reader in member.readers)
            groups[_get_group_key(comparison)].append(member)
        experiments: list[Experiment] = []
        consumers: list[RunConsumer] = []
        for members in groups.values():
            config = configs[members[0].comparison]
            if members[0].comparison.question == "neighbour":
                neighbours = [NeighbourExperiment(member, config) for member in members]
                experiments += neighbours
                consumers.append(NeighbourCheck(neighbours, self.config.policy.neighbour_runs))
                continue
            if len(members) > 1:
                experiments.append(PooledExperiment(members, config, is_fixed=self.settings.trials is not None))
            else:
                experiments.append(Experiment(members, config))
            consumers.append(experiments[-1])
        return experiments, consumers

    def _build_comparison_arms(self, comparison: Comparison, masked_task: MaskedTask | None) -> ComparisonArms:
        builder, subject, previous, guard = self.arm_builder, comparison.subject, comparison.previous, comparison.guard
        detector = None
        if comparison.spec.withholds_subject and "without" in comparison.arms:
            detector = builder.get_leak_detector(subject, (guard,), comparison.companions)
        topic = [self.settings.purpose, comparison.agent, subject.id, comparison.question, previous and previous.digest]
        readers: list[ArmReader] = []
        if masked_task:
            readers += [MaskedReader(name, masked_task, comparison) for name in comparison.arms]
            return ComparisonArms(comparison, readers, detector, hash_json([*topic, "mask"]), len(masked_task.subjects))
        for name, (arm, check_set) in zip(comparison.arms, builder.build_arms(comparison), strict=True):
            label = TrialLabel.from_comparison(comparison, name, check_set.key)
            legacy_key = builder.compute_legacy_key(guard, arm, check_set)
            readers.append(
                ArmReader(name, RunSource(arm, comparison.get_series_suffix(name), check_set, label, legacy_key))
            )
        return ComparisonArms(comparison, readers, detector, hash_json(topic))


def _get_group_key(comparison: Comparison) -> Hashable:
    """Return a key that is equal for the neighbours of one subject, and for the guards that get a pooled verdict."""
    subject, guard = comparison.subject, comparison.guard
    if comparison.question == "neighbour":
        return subject.id
    if comparison.question == "gain" and has_pooled_verdict(subject) and guard.capability == subject.id:
        # A guard for one sentence must not prove another.
        return subject, comparison.library, comparison.previous, comparison.companions, frozenset(guard.covers)
    return comparison
