"""Define a comparison (one guard on one agent, with and without a capability) and its result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal, NamedTuple

from capkit.library.capability import Capability, Guard
lazy from capkit.ledger.bodies import ResultRecord

type Verdict = Literal["helps", "cheaper", "harms", "no-effect", "inconclusive", "invalid"]
# The verdicts that justify a capability.
BENEFICIAL_VERDICTS: tuple[Verdict, ...] = ("helps", "cheaper")

type Question = Literal[
    # Does the with arm gain? `no-effect` shows that it gains less than the margin, and `cheaper` also that it passes
    # no worse at a lower cost.
    "gain",
    # Does the with arm lose? `no-effect` shows that it loses less than the margin.
    "loss",
    # Does it break another capability's guard? False `harms` are limited to 5% over all neighbours of one subject.
    # `no-effect` means that no harm was detected, and `inconclusive` that the budget was exhausted.
    "neighbour",
    # Is it selected as a trigger guard says? With arm only: `helps` if so, `harms` if not.
    "trigger",
    # An A/A run: both arms contain the subject, with separate trials. Any verdict but `no-effect` is a false positive.
    "noise",
    # Does the task pass often enough without the subject? Without arm only. The audit applies its own test to it.
    "confirm",
    # A cheap filter before `confirm`: `no-effect` if the first three ordinary trials of the without arm pass.
    "screen",
]

type FailureKind = Literal[
    # The agent or the judge cannot be run with any prompt.
    "outage",
    # Errors that the guard or the capability may have caused: in one arm only, a timeout, a check error.
    "error",
    # The guard failed its verification without a model.
    "guard",
    # The with arm did not receive the capability's text.
    "undelivered",
    # The without arm had access to the capability's text.
    "leak",
    # The judge misgraded a known answer.
    "judge",
    # The trials for this guard, or the runs for the neighbours, did not decide.
    "budget",
    # The command reached policy.max_runs or policy.max_cost.
    "cap",
]

_QUESTION_BY_GUARD_KIND: Mapping[str, Question] = {"guard": "gain", "counterexample": "loss", "trigger": "trigger"}
_VERDICTS_BY_SEVERITY: tuple[Verdict, ...] = ("invalid", "harms", "inconclusive", "no-effect", "cheaper", "helps")


@dataclass(frozen=True, slots=True)
class QuestionSpec:
    """How one kind of comparison is run and interpreted."""

    arms: tuple[str, ...]
    stopping_rule: Literal["sequential", "neighbour", "trigger", "all-pass"]
    # The effect that is tested for. Only a beneficial verdict satisfies "gain"; `no-effect` satisfies the others too.
    direction: Literal["gain", "loss", "none"]
    # Overrides of the stopping rule's false positive rate and of its maximum trials per arm.
    alpha: float | None = None
    budget: int | None = None
    # Whether other comparisons with the same inputs may use its trials.
    shares_trials: bool = True
    withholds_subject: bool = True


_BOTH_ARMS = ("with", "without")
QUESTION_SPECS: Mapping[Question, QuestionSpec] = frozendict(
    {
        "gain": QuestionSpec(_BOTH_ARMS, "sequential", "gain"),
        "loss": QuestionSpec(_BOTH_ARMS, "sequential", "loss"),
        "neighbour": QuestionSpec(_BOTH_ARMS, "neighbour", "loss"),
        "trigger": QuestionSpec(("with",), "trigger", "gain"),
        "noise": QuestionSpec(
            _BOTH_ARMS, "sequential", "none", alpha=0.005, shares_trials=False, withholds_subject=False
        ),
        "confirm": QuestionSpec(("without",), "all-pass", "none", shares_trials=False),
        "screen": QuestionSpec(("without",), "all-pass", "none", budget=3),
    }
)


@dataclass(frozen=True, slots=True, eq=False)
class Comparison:
    """One guard on one agent, with the capability `subject` and without it."""

    subject: Capability
    guard: Guard
    agent: str
    # The capabilities in both arms. The subject is ignored if it is among them.
    library: tuple[Capability, ...]
    question: Question = "gain"
    # The version that replaces the subject in the without arm.
    previous: Capability | None = None
    # Further capabilities in the with arm only, to test the removal of a group.
    companions: tuple[Capability, ...] = ()
    # Use separate trials, to avoid selection bias when the comparison was selected by its earlier result.
    repeat: bool = False
    # The earlier version of a neighbour that has the guard, if the version in `library` no longer does.
    former_owner: Capability | None = None

    @property
    def name(self) -> str:
        return f"{self.guard.capability}/{self.guard.name}"

    @property
    def spec(self) -> QuestionSpec:
        return QUESTION_SPECS[self.question]

    @property
    def arms(self) -> tuple[str, ...]:
        return self.spec.arms

    def get_series_suffix(self, arm: str) -> str:
        """Return the suffix added to the series key of `arm`, or an empty string if its trials can be shared."""
        if self.repeat:
            return "repeat"
        return "" if self.spec.shares_trials else arm


@dataclass(frozen=True, slots=True)
class ArmStats:
    passes: int = 0
    trials: int = 0
    errors: int = 0
    # An answer with the majority outcome, and the check that it failed, if any.
    sample: str = ""
    failed_check: str | None = None
    # The means over the runs that could not end early. None if there are none, or the agent does not report it.
    tokens: float | None = None
    tool_calls: float | None = None
    seconds: float | None = None
    # The trials that failed because a `when` check did not hold.
    inapplicable_count: int = 0

    @property
    def passed_at_least_half(self) -> bool:
        return passes_at_least_half((self.passes, self.trials))


def passes_at_least_half(counts: Sequence[int] | None) -> bool:
    """Return whether `counts`, which is (passes, trials), has at least one trial and a pass rate of 50% or more."""
    passes, trials = counts or (0, 0)
    return 2 * passes >= trials > 0


type CostMetric = Literal["tokens", "tool_calls", "seconds"]


class Saving(NamedTuple):
    """How much less a passing run costs in the with arm."""

    metric: CostMetric
    # Of the mean cost in the without arm.
    fraction: float
    p_value: float


@dataclass(frozen=True, slots=True)
class ComparisonResult:
    comparison: Comparison
    verdict: Verdict
    # Empty when the verdict is `invalid`.
    with_arm: ArmStats = ArmStats()
    without_arm: ArmStats = ArmStats()
    # The 95% confidence interval of the gain in pass rate, which allows for the stopping rule. None at a cap.
    interval: tuple[float, float] | None = None
    # The agent runs of both arms, including stored trials and excluding controls.
    runs: int = 0
    cost: Decimal | None = None
    model: str | None = None
    # Why it is invalid or inconclusive, and the next step.
    cause: str = ""
    fix: str = ""
    # The estimated number of further runs that would decide an inconclusive result.
    more_runs: int | None = None
    # The number of earlier series for this capability and guard that were replaced or invalidated.
    earlier_attempts: int = 0
    # The agent needs a key that this environment lacks, as on a fork's pull request.
    pending: bool = False
    # How many of the runs this command made. The rest were stored.
    new_runs: int = 0
    failure_kind: FailureKind | None = None
    # The agent has no tools, so the checks read the shell code blocks of its answers as its commands.
    commands_from_answer: bool = False
    # Set with the verdict `cheaper`.
    saving: Saving | None = None
    # The guards that the verdict and the interval cover together, if they were judged as one.
    pooled_guards: tuple[str, ...] = ()
    # The number of capabilities that each run included at random, or 0 if the arms differ only in the subject.
    masked_count: int = 0
    # The (series, number) of each run, which other results may share.
    run_ids: frozenset[tuple[int, int]] = frozenset()

    @property
    def is_outage(self) -> bool:
        return self.failure_kind == "outage"


class SpendingCaps(NamedTuple):
    runs: int
    cost: Decimal
    # Appended to the message if these caps differ from the policy's.
    note: str = ""


@dataclass(frozen=True, slots=True)
class ReplaySettings:
    # Each purpose has separate trials, so the gate never reuses the author's. `test` and `admit` are "author".
    purpose: Literal["author", "gate", "audit", "doctor"] = "author"
    jobs: int | None = None
    # A fixed number of trials per arm. Such a run cannot be used as evidence.
    trials: int | None = None
    fresh: bool = False
    # Test many capabilities on one task with random masks. Such a verdict is no evidence for a decision.
    uses_masks: bool = False


@dataclass(frozen=True, slots=True)
class ReplayFailure:
    """The reason why a replay has no verdict, and the fix."""

    kind: FailureKind
    cause: str
    fix: str
    pending: bool = False

    def with_prefix(self, prefix: str) -> ReplayFailure:
        return replace(self, cause=f"{prefix}: {self.cause}")

    def for_single_arm(self, arm: str) -> ReplayFailure:
        return replace(self.with_prefix(f"errors in the {arm} arm only"), kind="error")


def plan_guard_comparisons(
    subject: Capability, library: Iterable[Capability], agents: Sequence[str]
) -> list[Comparison]:
    """Return a comparison for each guard, counterexample and trigger of `subject` on each of `agents`."""
    capabilities = tuple(library)
    return [
        Comparison(subject, guard, agent, capabilities, _QUESTION_BY_GUARD_KIND[guard.kind])
        for agent in agents
        for guard in subject.guards
    ]


def has_pooled_verdict(capability: Capability) -> bool:
    """Return whether the guards of `capability` are judged together, and not each on its own."""
    return capability.contract.get("verdict") == "pooled"


def meets_expectation(result: ComparisonResult) -> bool:
    """Return whether `result` has the verdict that its question requires: a benefit, or for some questions no harm."""
    if result.comparison.spec.direction == "gain":
        return result.verdict in BENEFICIAL_VERDICTS
    return result.verdict in ("helps", "no-effect")


def combine_verdicts(results: Sequence[ComparisonResult]) -> Verdict:
    """Return one capability's verdict: each guard must benefit on one agent, and none may be harmful or invalid."""
    benefits: dict[str, Verdict] = {item.comparison.name: item.verdict for item in results if item.verdict == "cheaper"}
    benefits |= {item.comparison.name: item.verdict for item in results if item.verdict == "helps"}
    verdicts: set[Verdict] = set()
    for result in results:
        comparison, verdict = result.comparison, result.verdict
        if verdict in ("invalid", "harms"):
            verdicts.add(verdict)
        elif comparison.spec.direction == "gain" and comparison.spec.stopping_rule == "sequential":
            verdicts.add(benefits.get(comparison.name, verdict))
        elif verdict == "inconclusive" and comparison.spec.stopping_rule != "neighbour":
            verdicts.add(verdict)
    return min(verdicts, key=_VERDICTS_BY_SEVERITY.index, default="no-effect")


def count_distinct_runs(results: Iterable[ComparisonResult]) -> int:
    """Return the number of runs behind `results`. A run that several of them share counts once."""
    return len({*result.run_ids for result in results})


def format_saving(saving: Saving) -> str:
    measure = {"tokens": "lower token cost", "tool_calls": "fewer tool calls", "seconds": "less time"}[saving.metric]
    return f"{saving.fraction:.0%} {measure}"


def serialize_result(result: ComparisonResult) -> ResultRecord:
    """Return `result` in the ledger's format. An invalid result has no counts."""
    comparison = result.comparison
    record: ResultRecord = {
        "guard": comparison.name,
        "agent": comparison.agent,
        "model": result.model,
        "question": comparison.question,
        "against": "previous" if comparison.previous else "nothing",
        "verdict": result.verdict,
    }
    if result.verdict != "invalid":
        record["with"] = [result.with_arm.passes, result.with_arm.trials]
        record["without"] = [result.without_arm.passes, result.without_arm.trials]
        record["interval"] = list(result.interval) if result.interval else None
        if result.saving:
            record["saving"] = {"metric": result.saving.metric, "fraction": round(result.saving.fraction, 3)}
        if result.pooled_guards:
            record["pooled"] = list(result.pooled_guards)
    record["runs"] = result.runs
    record["cost"] = None if result.cost is None else float(result.cost)
    record["earlier_attempts"] = result.earlier_attempts
    return record
