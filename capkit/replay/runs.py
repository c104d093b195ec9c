"""Look up, regrade and record the runs that guards share. A run is a task, an agent, a library variant and an index."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import NamedTuple

from capkit.library.capability import Capability, Guard
from capkit.replay.agent_pool import AgentPool
from capkit.replay.arms import Arm, ArmBuilder, Variant, get_task_key, sort_loaded
from capkit.replay.comparison import ReplayFailure, ReplaySettings
from capkit.replay.graders import CheckSet, Grade, needs_diff
from capkit.replay.store import TrialLabel, TrialStore, find_grading_defect, merge_grades
from capkit.replay.trial import MAX_ATTEMPTS, Trial, TrialJob, run_trial
from capkit.storage import hash_json

# An arm's key and a stream.
type SeriesKey = tuple[str, str]


@dataclass(frozen=True, slots=True, eq=False)
class RunRequest:
    """One run of a task under a variant of the library."""

    agent: str
    # The guards to grade, all on one task.
    guards: tuple[Guard, ...]
    # Exactly what the agent receives.
    library: tuple[Capability, ...]
    index: int
    # Separates runs with equal inputs. Those of the stream "" are shared with the arms of comparisons.
    stream: str = ""
    # The capabilities that the output must not quote. Each of `guards` belongs to one of these, or of `library`.
    withheld: tuple[Capability, ...] = ()
    # Never end the run early, so that it measures cost.
    needs_full_run: bool = False
    question: str = "gain"


@dataclass(frozen=True, slots=True)
class RunResult:
    request: RunRequest
    # None with `failure`.
    trial: Trial | None = None
    # The run as graded for each guard. It omits the guards for which a stored run cannot be graded.
    outcomes: Mapping[Guard, Trial] = field(default_factory=dict)
    failure: ReplayFailure | None = None
    # The agent's errors before the run succeeded.
    errors: tuple[ReplayFailure, ...] = ()
    # Whether this call made the run.
    is_new: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class RunSource:
    """The numbered runs of one arm, as one guard reads them."""

    arm: Arm
    stream: str
    check_set: CheckSet
    label: TrialLabel
    # The arm's key in the trial store of 0.2.0 and earlier.
    legacy_key: str = ""
    needs_full_run: bool = False

    @property
    def series_key(self) -> SeriesKey:
        return self.arm.key, f"{self.stream} full" if self.needs_full_run else self.stream


class RunReference(NamedTuple):
    source: RunSource
    number: int

    @property
    def key(self) -> tuple[SeriesKey, int]:
        """Equal for all guards that share the run."""
        return self.source.series_key, self.number


class Outcome(NamedTuple):
    """A finished run, as graded for one guard."""

    # None if the run does not count for this guard. With an error and no `retry`, the guard can get no verdict.
    trial: Trial | None
    # The agent's errors before the last attempt.
    errors: tuple[ReplayFailure, ...] = ()
    is_new: bool = False


@dataclass(slots=True)
class ReplaySession:
    """What the replays of one command share."""

    settings: ReplaySettings
    agent_pool: AgentPool
    judge: str
    # By the key in the store, so that `fresh` starts one new series for each.
    series_ids: dict[str, int] = field(default_factory=dict)
    # The agents that cannot be run.
    outages: dict[str, ReplayFailure] = field(default_factory=dict)

    def get_series_id(self, store: TrialStore, arm: Arm, stream: str) -> int:
        """Return the id of the series of `arm` and `stream`."""
        job, key = arm.job, self.get_store_key(arm.key, stream)
        if key not in self.series_ids:
            self.series_ids[key] = store.get_or_create_series(
                key, self.settings.purpose, job.agent, job.prompt, arm.instruction_files, fresh=self.settings.fresh
            )
        return self.series_ids[key]

    def get_store_key(self, arm_key: str, stream: str) -> str:
        return hash_json([self.settings.purpose, arm_key, stream])


@dataclass(slots=True)
class _Series:
    id: int
    trials: dict[int, Trial]
    # A diff is not stored if it is large or has a secret. Regrading only the others would bias the sample.
    has_all_diffs: bool
    new_numbers: set[int] = field(default_factory=set)
    failed_attempts: defaultdict[int, list[Trial]] = field(default_factory=lambda: defaultdict(list))
    # By check key and number.
    outcomes: dict[tuple[str, int], Outcome] = field(default_factory=dict)


class RunTable:
    """The runs that one replay reads. It loads a series from `store` on first use, and saves each run as it ends."""

    def __init__(self, session: ReplaySession, store: TrialStore) -> None:
        self.store, self._session = store, session
        self._series: dict[SeriesKey, _Series] = {}
        self._subscriptions: defaultdict[SeriesKey, dict[str, RunSource]] = defaultdict(dict)
        self._regradable: dict[tuple[SeriesKey, str], bool] = {}

    def subscribe(self, sources: Iterable[RunSource]) -> None:
        """Make every run of each source's series gradable for its checks, whichever guard starts the run."""
        for source in sources:
            self._subscriptions[source.series_key].setdefault(source.check_set.key, source)

    def get_series_id(self, source: RunSource) -> int:
        return self._get_series(source).id

    def get_outcome(self, source: RunSource, number: int) -> Outcome | None:
        """Return the outcome of run `number` for the checks of `source`, or None if it needs a job."""
        series, key = self._get_series(source), (source.check_set.key, number)
        if key not in series.outcomes and (outcome := self._find_outcome(series, source, number)):
            series.outcomes[key] = outcome
        return series.outcomes.get(key)

    def get_run(self, source: RunSource, number: int) -> Trial | None:
        """Return run `number` of the series of `source` if it has finished without an error of the agent."""
        return self._get_series(source).trials.get(number)

    def create_job(self, reference: RunReference) -> TrialJob:
        """Return the job that runs the agent or, if the run exists, that has a judge grade it."""
        source, job, judge = reference.source, reference.source.arm.job, self._session.judge
        if stored := self._get_series(source).trials.get(reference.number):
            return replace(job, files=None, check_sets=(source.check_set,), judge=judge, stored_trial=stored)
        check_sets = {item.key: item for item in (source.check_set, *job.check_sets)}
        needs_full_run = source.needs_full_run
        for key, other in self._subscriptions[source.series_key].items():
            if key not in check_sets and other.check_set.judge_call_count and self._can_regrade(other):
                # A judge costs money, so it grades the run only when that guard needs it.
                needs_full_run = True
            else:
                check_sets[key] = other.check_set
        has_judge = any(item.judge_call_count for item in check_sets.values())
        return replace(
            job, check_sets=tuple(check_sets.values()), judge=judge if has_judge else "", needs_full_run=needs_full_run
        )

    def record_trial(self, reference: RunReference, trial: Trial) -> None:
        """Save `trial`, the result of the job that `create_job` returned for `reference`."""
        source, number = reference
        series = self._get_series(source)
        if number in series.trials:
            self._add_grades(series, number, trial)
        elif trial.error:
            self.store.add_trial(series.id, None, source.label, trial)
            series.failed_attempts[number].append(trial)
        else:
            if self.store.add_trial(series.id, number, source.label, trial):
                series.new_numbers.add(number)
            else:
                trial = self.store.get_counted_trials(series.id).get(number, trial)
            series.trials[number] = trial

    def has_new_runs(self, source: RunSource) -> bool:
        return bool(self._get_series(source).new_numbers)

    def exclude_runs(self, source: RunSource, failure: ReplayFailure, *, include_stored: bool, is_shared: bool) -> None:
        """Keep the new runs of `source`, and with `include_stored` all, from counting for its checks again.

        Unless `is_shared`, new runs and those of a leak count for no guard.
        """
        series = self._get_series(source)
        numbers = set(series.trials if include_stored else series.new_numbers)
        excluded = set() if is_shared else numbers if failure.kind == "leak" else series.new_numbers
        self.store.exclude_trials(series.id, excluded, failure.cause)
        grading = Trial(0, cost=Decimal(), grades={source.check_set.key: Grade(None, exclusion_reason=failure.cause)})
        for number in numbers - excluded:
            self.store.add_grades(series.id, number, grading)

    def _get_series(self, source: RunSource) -> _Series:
        key = source.series_key
        if key not in self._series:
            self._series[key] = self._load_series(source)
        return self._series[key]

    def _load_series(self, source: RunSource) -> _Series:
        session, store, stream = self._session, self.store, source.series_key[1]
        if source.legacy_key:
            keys = (session.get_store_key(key, stream) for key in (source.legacy_key, source.arm.key))
            store.migrate_series(next(keys), next(keys), source.check_set.key)
        series_id = session.get_series_id(store, source.arm, stream)
        stored, job = store.get_counted_trials(series_id), replace(source.arm.job, check_sets=(source.check_set,))
        if defect := next(filter(None, (find_grading_defect(trial, job) for trial in stored.values())), None):
            # Replacing only the affected trials would bias the sample toward the other answers.
            store.exclude_trials(series_id, stored, defect)
            stored = {}
        trials = {
            number: replace(
                trial, grades={key: item for key, item in trial.grades.items() if not _has_setup_error(item)}
            )
            for number, trial in stored.items()
        }
        if any(trial.ended_early for trial in trials.values()):
            # Regrading only the runs that finished would bias the sample.
            trials = {number: replace(trial, evidence=None) for number, trial in trials.items()}
        has_all_diffs = all(trial.evidence and trial.evidence.changes is not None for trial in trials.values())
        return _Series(series_id, trials, has_all_diffs)

    def _find_outcome(self, series: _Series, source: RunSource, number: int) -> Outcome | None:
        check_set, trial, failed = source.check_set, series.trials.get(number), series.failed_attempts.get(number, [])
        errors = tuple(attempt.error for attempt in failed if attempt.error)
        if trial is None:
            is_fatal = failed and (len(failed) == MAX_ATTEMPTS or not failed[-1].retry)
            return Outcome(replace(failed[-1], retry=False), errors[:-1]) if is_fatal else None
        if check_set.key not in trial.grades:
            has_diff = series.has_all_diffs and trial.evidence and trial.evidence.changes is not None
            lacks_diff = needs_diff(check_set.leaf_checks) and not has_diff
            if trial.evidence is None or lacks_diff or not self._can_regrade(source):
                return Outcome(None)
            if check_set.judge_call_count:
                return None
            grading = run_trial(self._session.agent_pool, self.create_job(RunReference(source, number)))
            trial = self._add_grades(series, number, grading)
        if trial.grades[check_set.key].exclusion_reason:
            return Outcome(None)
        return Outcome(trial.select_grade(check_set.key), errors, number in series.new_numbers)

    def _add_grades(self, series: _Series, number: int, grading: Trial) -> Trial:
        self.store.add_grades(series.id, number, grading)
        series.trials[number] = merge_grades(series.trials[number], grading)
        return series.trials[number]

    def _can_regrade(self, source: RunSource) -> bool:
        key = source.series_key, source.check_set.key
        if key not in self._regradable:
            self._regradable[key] = source.check_set.can_regrade(source.arm.job.files)
        return self._regradable[key]


def _has_setup_error(grade: Grade) -> bool:
    """Return whether `grade` has an error that says nothing about the run, such as a missing program or an outage."""
    return grade.error is not None and (not grade.retry or grade.error.kind == "outage")


def build_request_sources(arm_builder: ArmBuilder, request: RunRequest) -> dict[Guard, RunSource]:
    """Return the source from which each guard of `request` reads its run."""
    loaded, task_key = sort_loaded(request.library), get_task_key(request.guards[0])
    inlined = tuple(
        item
        for item in loaded
        if item.load != "always" and any(guard.runs_task and get_task_key(guard) == task_key for guard in item.guards)
    )
    unloaded = (item for item in request.library if not item.reaches_agents)
    variant = Variant(loaded, inlined, (*request.withheld, *unloaded))
    arm, loaded_ids = arm_builder.build_task_arm(request.agent, request.guards, variant), {item.id for item in loaded}
    sources = {}
    for guard in request.guards:
        check_set, arm_name = arm_builder.get_check_set(guard), "with" if guard.capability in loaded_ids else "without"
        label = TrialLabel(
            guard.capability, f"{guard.capability}/{guard.name}", request.question, arm_name, check_set.key
        )
        sources[guard] = RunSource(arm, request.stream, check_set, label, needs_full_run=request.needs_full_run)
    return sources
