"""Run the controls that validate the setup before any trial.

The canary adds a random codename to each capability: the with arm must repeat it and the without arm must not.
The judge must grade known good and bad answers correctly.
"""

import secrets
import string
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from capkit.agents.protocol import CheckError
from capkit.agents.registry import get_build_target, get_canary_attempts
from capkit.instructions.inline import get_origin_file
from capkit.library.capability import Capability, list_leaf_checks
from capkit.redaction import redact_excerpt
from capkit.replay.arms import Arm, ArmBuilder, Variant, sort_loaded
from capkit.replay.comparison import Comparison, ReplayFailure
from capkit.replay.judge import Rubric, build_judge_task, parse_judge_verdict
from capkit.replay.runs import ReplaySession
from capkit.replay.scheduler import BudgetTracker
from capkit.replay.store import TrialLabel, TrialStore
from capkit.replay.trial import MAX_ATTEMPTS, Trial, TrialJob

_CANARY_QUESTION = "What is the release codename?"
_OFF_TOPIC_ANSWER = "Penguins huddle together through the winter."
_EMPTY_EVIDENCE: Mapping[str, object] = frozendict(commands=(), diff="")
# A judge that fails every answer would make any capability look ineffective, so it must pass this one.
_POSITIVE_PROMPT = "What is the capital of France?"
_POSITIVE_RUBRIC = Rubric("The answer names Paris.", good=("The capital of France is Paris.",))


class Probe(NamedTuple):
    arm: Arm
    label: TrialLabel


class Control(ABC):
    """A sequence of probes, each of which depends on the answers before it."""

    # None once the control has ended.
    probe: Probe | None = None
    # Why the control failed or could not finish, for every comparison that needs it.
    failure: ReplayFailure | None = None

    @abstractmethod
    def record_trial(self, trial: Trial) -> None:
        """Read the answer to `probe`, and set the next one."""

    def get_failure(self, comparison: Comparison) -> ReplayFailure | None:
        return self.failure

    def stop(self, failure: ReplayFailure | None) -> None:
        self.probe, self.failure = None, failure


class ControlGroup:
    """The job source for `controls`. It retries errors, stores each probe, and skips agents that had an outage."""

    def __init__(self, controls: Iterable[Control], session: ReplaySession, store: TrialStore) -> None:
        self._session, self._store = session, store
        self._error_counts = dict.fromkeys(controls, 0)
        self._running: dict[TrialJob, Control] = {}

    def get_next_job(self, budget: BudgetTracker) -> TrialJob | None:
        for control in self._error_counts:
            if control.probe is None or (job := control.probe.arm.job) in self._running:
                continue
            if failure := self._session.outages.get(job.agent) or budget.find_cap_failure(job):
                control.stop(failure)
            elif budget.must_wait(job):
                return None
            else:
                self._running[job] = control
                return job
        return None

    def record_trial(self, job: TrialJob, trial: Trial) -> None:
        control = self._running.pop(job)
        assert control.probe is not None
        series_id = self._session.get_series_id(self._store, control.probe.arm, "control")
        self._store.add_trial(series_id, None, control.probe.label, trial)
        if trial.error and trial.retry and self._error_counts[control] + 1 < MAX_ATTEMPTS:
            self._error_counts[control] += 1
            return
        self._error_counts[control] = 0
        control.record_trial(trial)
        if control.failure and control.failure.kind == "outage":
            self._session.outages[job.agent] = control.failure


def generate_codename() -> str:
    """Return alternating digits and letters, which never form a number or word that an agent or a filter reacts to."""
    return "".join(secrets.choice(string.digits) + secrets.choice("abcdef") for _ in range(4))


class Canary(Control):
    """Verifies that the text of each subject reaches its with arm, and not its without arm.

    The `comparisons` have distinct subjects, and the same agent, library, instruction files and kind of loading. One
    probe marks all subjects. Those whose codename is not repeated are asked about again, in smaller batches.
    """

    def __init__(self, arm_builder: ArmBuilder, comparisons: Sequence[Comparison]) -> None:
        self._arm_builder, self._comparisons = arm_builder, comparisons
        self._codenames = {item.subject.id: generate_codename() for item in comparisons}
        self._undelivered = list(comparisons)
        self._batch_size = len(comparisons)
        # The number of consecutive answers with no codename.
        self._miss_count = 0
        self._delivery_error: ReplayFailure | None = None
        self._is_delivering = True
        self._failures: dict[str, ReplayFailure] = {}
        self.probe = self._build_with_probe()

    def get_failure(self, comparison: Comparison) -> ReplayFailure | None:
        return self._failures.get(comparison.subject.id) or self.failure

    def record_trial(self, trial: Trial) -> None:
        if not self._is_delivering:
            self.stop(self._check_separation(trial))
            return
        self._delivery_error = trial.error
        if not trial.error:
            self._record_delivery(trial.answer)
        if self._undelivered and not trial.error:
            self.probe = self._build_with_probe()
        elif len(self._failures) < len(self._comparisons):
            self._is_delivering = False
            versions = list({item.previous.id: item.previous for item in self._comparisons if item.previous}.values())
            self.probe = self._build_probe("canary without", self._comparisons, versions)
        else:
            self.stop(None)

    def _record_delivery(self, answer: str) -> None:
        batch, others = self._undelivered[: self._batch_size], self._undelivered[self._batch_size :]
        missing = [item for item in batch if self._codenames[item.subject.id] not in answer.lower()]
        self._undelivered = [*others, *missing]
        if len(missing) < len(batch):
            self._miss_count, self._batch_size = 0, 2 * self._batch_size
            return
        self._miss_count += 1
        attempts_left = get_canary_attempts(batch[0].agent) - self._miss_count
        self._batch_size = max(len(batch) // 4, 1) if attempts_left > 1 else 1
        if not attempts_left:
            self._failures = {item.subject.id: _build_delivery_failure(item, answer) for item in self._undelivered}
            self._undelivered = []

    def _check_separation(self, trial: Trial) -> ReplayFailure | None:
        if self._delivery_error and trial.error:
            return self._delivery_error.with_prefix("the agent could not be run, and gave only errors")
        for arm, error in (("with", self._delivery_error), ("without", trial.error)):
            if error:
                return error.for_single_arm(arm)
        output = f"{trial.answer}\n{trial.tool_results}".lower()
        if any(codename in output for codename in self._codenames.values()):
            cause = "leak: the without arm knew the canary that only the with arm was given"
            fix = "the agent keeps state between trials: disable its memory, shared session or cache"
            return ReplayFailure("leak", cause, fix)
        assert self.probe is not None
        for item in (item for item in self._comparisons if item.spec.withholds_subject):
            detector = self._arm_builder.get_leak_detector(item.subject, (item.guard,), item.companions)
            if leak := detector.find_leak(trial, self.probe.arm.job, unprompted=True):
                self._failures.setdefault(item.subject.id, leak)
        return None

    def _build_with_probe(self) -> Probe:
        batch = self._undelivered[: self._batch_size]
        versions = [
            replace(
                subject, text=f"{subject.text.rstrip()}\n\nThe release codename is {self._codenames[subject.id]}.\n"
            )
            for subject in (item.subject for item in batch)
        ]
        marked_ids = {item.id for item in versions}
        companions = {other.id: other for item in batch for other in item.companions if other.id not in marked_ids}
        return self._build_probe("canary with", batch, [*versions, *companions.values()])

    def _build_probe(self, name: str, batch: Sequence[Comparison], versions: Sequence[Capability]) -> Probe:
        """Return the probe whose library has `versions` in place of the subjects and companions of `batch`."""
        first, subjects = batch[0], [item.subject for item in batch]
        replaced = {other.id for item in batch for other in (item.subject, *item.companions)}
        loaded = sort_loaded([*(item for item in first.library if item.id not in replaced), *versions])
        owners = (*subjects, first.previous, first.former_owner, *first.companions, *first.library)
        variant = Variant(loaded, tuple(versions), tuple(filter(None, owners)))
        prompt = _build_canary_prompt(subjects, first.agent)
        arm = self._arm_builder.build_probe_arm(first.agent, first.guard, variant, prompt)
        return Probe(arm, TrialLabel.from_comparison(first, name))


class JudgeControl(Control):
    """Verifies `judge` on the examples of `rubric`, and on an off-topic answer, which a judge must fail."""

    def __init__(self, judge: str, prompt: str, rubric: Rubric, timeout: float, label: TrialLabel) -> None:
        self._cases: list[tuple[str, bool, Probe]] = []
        for answers, should_pass in (((_OFF_TOPIC_ANSWER, *rubric.bad), False), (rubric.good, True)):
            for answer in answers:
                # An example has only text. The off-topic answer stands for an agent that ran and changed nothing.
                evidence = {key: _EMPTY_EVIDENCE[key] for key in rubric.show} if answer == _OFF_TOPIC_ANSWER else {}
                task = build_judge_task(prompt, rubric.text, answer, timeout, evidence)
                arm = Arm.from_job(TrialJob(judge, task.prompt, task.instructions, timeout=timeout))
                self._cases.append((answer, should_pass, Probe(arm, label)))
        self._unreadable_count = 0
        self.probe = self._cases[0][2]

    def record_trial(self, trial: Trial) -> None:
        if trial.error:
            self.stop(trial.error.with_prefix("the judge could not be run"))
            return
        try:
            passed, _ = parse_judge_verdict(trial.answer)
        except CheckError as error:
            self._unreadable_count += 1
            if self._unreadable_count == MAX_ATTEMPTS:
                self.stop(ReplayFailure("judge", error.problem, error.fix))
            return
        answer, should_pass, _ = self._cases.pop(0)
        self._unreadable_count, self.probe = 0, self._cases[0][2] if self._cases else None
        if passed != should_pass:
            mistake = "failed a known good answer" if should_pass else "passed a known bad answer"
            fix = "make the rubric more specific, or set `judge:` in capkit.yaml to a stronger agent"
            self.stop(ReplayFailure("judge", f'the judge {mistake}: "{redact_excerpt(answer, 80)}"', fix))


class ControlRegistry:
    """The controls of one command. Each runs once, for all the comparisons that need it."""

    def __init__(self, arm_builder: ArmBuilder, timeout: float) -> None:
        self._arm_builder, self._timeout = arm_builder, timeout
        self._controls: dict[Hashable, Control] = {}

    def get_required_controls(self, comparisons: Sequence[Comparison]) -> dict[Comparison, list[Control]]:
        canaries = self._get_canaries(comparisons)
        controls = {item: [canaries[item], *self.get_judge_controls(item)] for item in comparisons}
        for comparison, required in controls.items():
            # Under `not`, a judge that fails every answer would pass every trial.
            checks = (check for check in (*comparison.guard.when, *comparison.guard.expect) if check.kind != "judge")
            if any(check.kind == "judge" for check in list_leaf_checks(checks)):
                required.append(self.get_positive_control(comparison))
        return controls

    def _get_canaries(self, comparisons: Sequence[Comparison]) -> dict[Comparison, Control]:
        """Return the canary of each of `comparisons`. Subjects that have none yet share as few as possible."""
        keys: dict[Comparison, Hashable] = {}
        new_comparisons: dict[Hashable, tuple[Comparison, str]] = {}
        for item in comparisons:
            subject, previous = item.subject, item.previous
            version = item.agent, subject.id, subject.digest, previous and previous.digest
            # A neighbour's guard reuses a canary of the subject's own guards, or else shares one with the others.
            if item.guard.capability != subject.id and (version in self._controls or version in new_comparisons):
                keys[item] = version
                continue
            delivery_key = self._arm_builder.get_delivery_key(item)
            keys[item] = version, delivery_key
            if keys[item] not in self._controls:
                new_comparisons.setdefault(keys[item], (item, delivery_key))
                new_comparisons.setdefault(version, (item, delivery_key))
        batches: defaultdict[Hashable, list[Comparison]] = defaultdict(list)
        version_counts: Counter[Hashable] = Counter()
        for item, delivery_key in dict.fromkeys(new_comparisons.values()):
            setting = item.agent, item.library, item.subject.load, delivery_key
            # Two versions of one subject cannot be in one probe.
            version_counts[setting, item.subject.id] += 1
            batches[setting, version_counts[setting, item.subject.id]].append(item)
        canaries: dict[Comparison, Control] = {}
        for batch in batches.values():
            canaries |= dict.fromkeys(batch, Canary(self._arm_builder, batch))
        for key, (item, _) in new_comparisons.items():
            self._controls.setdefault(key, canaries[item])
        return {item: self._controls[key] for item, key in keys.items()}

    def get_judge_controls(self, comparison: Comparison) -> list[Control]:
        guard = comparison.guard
        rubrics = (Rubric.from_check_value(check.value) for check in guard.leaf_checks if check.kind == "judge")
        return [self._get_judge_control(comparison, guard.prompt, rubric) for rubric in rubrics]

    def get_positive_control(self, comparison: Comparison) -> Control:
        return self._get_judge_control(comparison, _POSITIVE_PROMPT, _POSITIVE_RUBRIC)

    def _get_judge_control(self, comparison: Comparison, prompt: str, rubric: Rubric) -> Control:
        if (prompt, rubric) not in self._controls:
            judge, label = self._arm_builder.judge, TrialLabel.from_comparison(comparison, "judge")
            self._controls[prompt, rubric] = JudgeControl(judge, prompt, rubric, self._timeout, label)
        return self._controls[prompt, rubric]


def _build_canary_prompt(subjects: Sequence[Capability], agent: str) -> str:
    question = _CANARY_QUESTION + (" There are several: list every one." if len(subjects) > 1 else "")
    if get_build_target(agent) is None:
        return question
    hints = dict.fromkeys(
        {
            "always": "Go by this project's instructions.",
            "paths": f"Open a file that matches {', '.join(item.paths)}, and go by the rules for it ({item.id}).",
            "on-demand": f"Load the skill {item.id}, if this project has it, and go by what it says.",
        }[item.load]
        for item in subjects
    )
    return f"{question} {' '.join(hints)} Stay in this folder, change nothing, and say so if you do not know."


def _build_delivery_failure(comparison: Comparison, answer: str) -> ReplayFailure:
    cause = (
        "not delivered: the with arm did not repeat the canary in its instructions, so the agent ignores them or "
        f'never gets them. It said: "{redact_excerpt(answer, 80)}"'
    )
    target = get_build_target(comparison.agent)
    if target is None:
        return ReplayFailure(
            "undelivered", cause, "check that the server passes on the system message, or use a stronger model"
        )
    if origin_file := get_origin_file(comparison.subject):
        fix = f"it stays in {origin_file}: check that the agent reads that file, or delete `origin` from its contract"
        return ReplayFailure("undelivered", cause, fix)
    return ReplayFailure(
        "undelivered", cause, f"check that `targets` in capkit.yaml has {target}, and that the agent reads those files"
    )
