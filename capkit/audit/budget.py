"""Estimate what an audit costs and saves, order its tasks by that, and store its progress for the next command."""

import json
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import msgspec
from msgspec import Struct, field

from capkit.admission.value import compute_token_cost
from capkit.agents.registry import get_agent_kind, get_build_target
from capkit.audit.measurement import MIN_MASKED_COUNT, Measurement
from capkit.audit.queries import TaskKey, get_comparison_task, group_by_task
from capkit.audit.report import AuditRow, ResultRecord, get_arm_counts
from capkit.audit.retirement_proof import get_regression_trials
from capkit.economics.costs import convert_cost
from capkit.git.repository import Repository
from capkit.instructions.inline import estimate_request_tokens
from capkit.library.capability import Capability
from capkit.replay.comparison import Comparison
from capkit.replay.runner import CostEstimate, Replayer
from capkit.replay.store import open_trial_store
from capkit.state.staleness import SECONDS_PER_DAY
from capkit.storage import CorruptRecordError, decode_record, hash_bytes

# Before any trial, an estimate assumes that this share of the capabilities can be retired.
EXPECTED_RETIRED_SHARE = 1 / 3
# The price and duration of a run until one is measured, for agents with tools and without.
_ASSUMED_PRICES = {True: Decimal("0.18"), False: Decimal("0.02")}
_ASSUMED_SECONDS = {True: 60, False: 5}
_CONTROL_RUNS = 2
# Mean run counts from `benchmarks.audit`: per arm of a direct comparison, and for the screens of one task.
_DIRECT_ARM_RUNS, _SCREEN_RUNS = 10, 15
# The mean length of a confirming run at pass rates of 100% and 97%, and its growth with the log of the guard count.
_CLEAN_CONFIRMATION_RUNS, _NOISY_CONFIRMATION_RUNS, _CONFIRMATION_GROWTH = 46, 71, 14
_MASKED_BASE_RUNS, _MASKED_GROWTH = 18, 9

_CHECKPOINT_NAME = "audit"


def estimate_measurement_runs(subject_count: int) -> float:
    if subject_count < MIN_MASKED_COUNT:
        return _DIRECT_ARM_RUNS * (subject_count + 1)
    return _MASKED_BASE_RUNS + _MASKED_GROWTH * math.log(subject_count)


def estimate_confirmation_runs(guard_count: float, *, has_failures: bool = True) -> float:
    """Return the mean runs that confirm `guard_count` guards on one task. A count below 1 is a probability."""
    noisy_runs = _NOISY_CONFIRMATION_RUNS + _CONFIRMATION_GROWTH * math.log(max(guard_count, 1))
    return min(guard_count, 1) * (_SCREEN_RUNS + (noisy_runs if has_failures else _CLEAN_CONFIRMATION_RUNS))


class AuditPlanner:
    """Estimates the runs that the tasks of `comparisons` need. Only the capabilities in `retirable` can save tokens."""

    def __init__(
        self,
        replayer: Replayer,
        comparisons: Sequence[Comparison],
        retirable: Collection[Capability],
        protected: Sequence[Comparison],
    ) -> None:
        """`protected` has a comparison for each guard of the whole library, which a retirement must not break."""
        self._replayer, self._comparisons, self._retirable = replayer, comparisons, set(retirable)
        self.tasks = group_by_task(comparisons)
        groups = group_by_task(protected).values()
        # The more guards a task has, the likelier one of them fails by chance and extends the screen.
        trials = get_regression_trials(replayer.config.policy, len(groups))
        self._regression_runs = round(trials * sum(1 + math.log(len(group)) for group in groups))

    def estimate_task_runs(self, task: TaskKey) -> float:
        subjects = {item.subject for item in self.tasks[task]}
        confirmation_runs = estimate_confirmation_runs(EXPECTED_RETIRED_SHARE * len(subjects & self._retirable))
        return estimate_measurement_runs(len(subjects)) + confirmation_runs

    def estimate_removal_runs(self, nominated: Iterable[Measurement]) -> float:
        """Return the runs that the removals need once the measurements `nominated` have proposed them."""
        records = {(item.record["guard"], item.record["agent"]): item.record for item in nominated}
        groups = group_by_task(item for item in self._comparisons if (item.name, item.agent) in records).values()

        def has_failures(group: Sequence[Comparison]) -> bool:
            return any(len(set(get_arm_counts(records[item.name, item.agent], "with"))) > 1 for item in group)

        runs = sum(estimate_confirmation_runs(len(group), has_failures=has_failures(group)) for group in groups)
        # A screen that needs most of the budget may continue in the next command, so that it serves more removals.
        return runs + (min(self._regression_runs, self.count_affordable_runs() // 2) if groups else 0)

    def estimate_conclusion_runs(self, task_count: int) -> int:
        """Return the runs to reserve for the checks that follow confirming runs on `task_count` tasks."""
        return self._regression_runs + _SCREEN_RUNS * task_count

    def count_affordable_runs(self) -> int:
        return min(map(self._replayer.budget.count_affordable_runs, self._replayer.config.agents))

    def list_task_groups(self, unsettled_ids: Collection[str]) -> list[list[TaskKey]]:
        """Return the tasks of `unsettled_ids`, by the tokens that they can save per run, descending.

        Each group completes the guards of the capabilities on its first task.
        """
        subjects = {
            task: list(dict.fromkeys(item.subject for item in group if item.subject.id in unsettled_ids))
            for task, group in self.tasks.items()
        }
        tasks_by_subject: dict[Capability, dict[TaskKey, None]] = {}
        for item in self._comparisons:
            tasks_by_subject.setdefault(item.subject, {})[get_comparison_task(item)] = None

        def compute_tokens_per_run(task: TaskKey) -> float:
            retirable = (subject for subject in subjects[task] if subject in self._retirable)
            tokens = sum((estimate_request_tokens(item) + 1) / len(tasks_by_subject[item]) for item in retirable)
            return tokens / self.estimate_task_runs(task)

        groups: list[list[TaskKey]] = []
        seen: set[TaskKey] = set()
        for task in sorted(subjects, key=compute_tokens_per_run, reverse=True):
            related = dict.fromkeys([*tasks_by_subject[subject] for subject in subjects[task]])
            if group := [other for other in related if other not in seen]:
                groups.append(group)
                seen.update(group)
        return groups

    def estimate_audit(self, unmeasured_ids: Collection[str], nominated: Sequence[Measurement]) -> AuditEstimate:
        """Estimate all phases for `unmeasured_ids`, and the later phases for the capabilities of `nominated`."""
        replayer, policy = self._replayer, self._replayer.config.policy
        tasks = [*group for group in self.list_task_groups(unmeasured_ids)]
        unsettled_ids = {*unmeasured_ids, *(item.capability for item in nominated)}
        retirable = [subject for subject in self._retirable if subject.id in unsettled_ids]
        removal_runs = self.estimate_removal_runs(nominated) or (self._regression_runs if retirable else 0)
        runs, cost, capped_cost, seconds, is_price_measured = 0, Decimal(), Decimal(), 0.0, True
        for agent in replayer.config.agents if self.tasks else ():
            task_runs = sum(self.estimate_task_runs(task) for task in tasks if task.agent == agent)
            agent_runs = round(_CONTROL_RUNS + task_runs + removal_runs / len(replayer.config.agents))
            has_tools = get_build_target(agent) is not None
            price = Decimal() if get_agent_kind(agent) == "local" else replayer.get_mean_price(agent)
            is_price_measured &= price is not None
            runs += agent_runs
            agent_cost = agent_runs * (_ASSUMED_PRICES[has_tools] if price is None else price)
            cost += agent_cost
            # A `command` agent reports no cost, so only `policy.max_runs` limits it.
            capped_cost += 0 if get_agent_kind(agent) == "command" else agent_cost
            run_seconds = replayer.get_mean_seconds(agent) or _ASSUMED_SECONDS[has_tools]
            seconds += agent_runs * run_seconds / replayer.get_job_count(agent)
        tokens = sum(map(estimate_request_tokens, retirable))
        return AuditEstimate(
            replayer.estimate_cost([*self.tasks[task] for task in tasks]),
            runs,
            cost,
            is_price_measured,
            seconds / 3600,
            max(math.ceil(runs / policy.max_runs), math.ceil(capped_cost / policy.max_cost) if policy.max_cost else 1),
            tokens,
            compute_token_cost(tokens, policy),
            convert_cost(cost, None, policy.rates),
            policy.rates.unit,
            policy.value.horizon_days,
        )


@dataclass(frozen=True, slots=True)
class AuditEstimate:
    # The range for direct with/without tests of the same guards.
    bounds: CostEstimate
    runs: int
    # In US dollars.
    cost: Decimal
    is_price_measured: bool
    hours: float
    # How many commands the caps divide the audit into.
    command_count: int
    # The tokens per request of all capabilities that could be retired.
    max_tokens_saved: int
    # What those tokens cost over `horizon_days`, and what the audit costs, in `unit`. None if no rate applies.
    max_saving: Decimal | None
    cost_in_unit: Decimal | None
    unit: str
    horizon_days: int

    @property
    def expected_tokens_saved(self) -> int:
        return round(self.max_tokens_saved * EXPECTED_RETIRED_SHARE)

    @property
    def expected_saving(self) -> Decimal | None:
        return None if self.max_saving is None else self.max_saving * Decimal(EXPECTED_RETIRED_SHARE)

    @property
    def costs_more_than_saving(self) -> bool:
        return self.max_saving is not None and self.cost_in_unit is not None and self.cost_in_unit > self.max_saving


class AuditProgress(Struct):
    """What earlier commands of one audit have settled and measured."""

    # The Unix time of its first command.
    started: float
    # A digest of the capkit version, the configuration, and the identities of the agents.
    environment: str
    # The digests of the built capabilities by id, and a digest of all tracked files, at its last command.
    library: dict[str, str]
    tree: str
    models: dict[str, list[str | None]] = field(default_factory=dict)
    rows: list[AuditRow] = field(default_factory=list)
    # The measurements whose later phases a cap has stopped.
    pending: list[Measurement] = field(default_factory=list)
    is_finished: bool = False


class ConfirmationAttempt(Struct):
    """A confirming run that failed or is unfinished. Starting it again would void its error rate."""

    record: ResultRecord
    started: float
    # A digest of the library in which the audit that began it found the capability.
    library: str
    is_rejected: bool
    # Short digests of the agent, the guard and each loaded text of an unfinished run. Its passes depend on them.
    inputs: tuple[str, ...] = ()


class Checkpoint(Struct):
    # By the capability ids that the command named, joined with spaces.
    audits: dict[str, AuditProgress] = field(default_factory=dict)
    # By guard name and agent, joined with a space.
    confirmations: dict[str, ConfirmationAttempt] = field(default_factory=dict)

    def discard_other_models(self, models: Mapping[str, Collection[str | None]]) -> None:
        """Discard the confirming runs of a model that its agent no longer reports, according to `models`."""
        self.confirmations = {
            key: attempt
            for key, attempt in self.confirmations.items()
            if attempt.record["model"] in models.get(attempt.record["agent"], [attempt.record["model"]])
        }


def load_checkpoint(repo: Repository, evidence_days: int) -> Checkpoint:
    """Return the stored checkpoint without the parts older than `evidence_days`, or an empty one if it is unusable."""
    with open_trial_store(repo) as store:
        digest, _, body = (store.get_checkpoint(_CHECKPOINT_NAME) or "").partition("\n")
    try:
        checkpoint = decode_record(body, Checkpoint) if digest == hash_bytes(body.encode()) else Checkpoint()
    except CorruptRecordError:
        # Another version of capkit wrote it. The audit derives the same results from the stored trials again.
        return Checkpoint()
    oldest = time.time() - evidence_days * SECONDS_PER_DAY
    return Checkpoint(
        {key: progress for key, progress in checkpoint.audits.items() if progress.started >= oldest},
        {key: attempt for key, attempt in checkpoint.confirmations.items() if attempt.started >= oldest},
    )


def save_checkpoint(repo: Repository, checkpoint: Checkpoint) -> None:
    """Store `checkpoint` as JSON, after a line with a digest that detects corruption."""
    body = json.dumps(msgspec.to_builtins(checkpoint))
    with open_trial_store(repo) as store:
        store.set_checkpoint(_CHECKPOINT_NAME, f"{hash_bytes(body.encode())}\n{body}")
