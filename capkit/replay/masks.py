"""Test many capabilities on one task with the same runs, each of which includes a random half of them.

A masked verdict averages over the others. It equals the verdict against the whole library only if they do not affect
the guard, so a guard whose runs show that one does is tested in the ordinary way.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from capkit.library.capability import Capability, Guard
from capkit.library.graph import DEPENDENCY_EDGE_KINDS, sort_topologically
from capkit.replay.arms import ArmBuilder, get_task_key
from capkit.replay.boundaries import ERROR_RATE
from capkit.replay.comparison import Comparison, has_pooled_verdict
from capkit.replay.experiment import ArmReader
from capkit.replay.runs import RunRequest, RunResult, RunSource, build_request_sources
from capkit.storage import hash_json

# With fewer capabilities, masks save no runs.
_MIN_SUBJECT_COUNT = 6
# The runs that are examined for interference: the first number if the subject decides each guard, else the second.
MIN_MASKED_RUNS, NOISY_MASKED_RUNS = 24, 48


def draw_mask(capabilities: Sequence[Capability], seed: str, index: int) -> tuple[Capability, ...]:
    """Return a random half of `capabilities` with their dependencies, the same for each `seed` and `index`.

    Masks are independent. With complementary pairs, a guard that another capability decides often gets `helps`.
    """
    drawn_ids = [item.id for item in capabilities if int(hash_json([seed, index, item.id]), 16) % 2]
    included_ids = set(sort_topologically({item.id: item for item in capabilities}, drawn_ids))
    return tuple(item for item in capabilities if item.id in included_ids)


class MaskedTask:
    """The `comparisons` of one agent, task and library."""

    def __init__(self, comparisons: Sequence[Comparison], arm_builder: ArmBuilder) -> None:
        self.comparisons, self._arm_builder = comparisons, arm_builder
        self.subjects = tuple(dict.fromkeys(item.subject for item in comparisons))
        self._requests: dict[int, RunRequest] = {}
        self._sources: dict[int, Mapping[Guard, RunSource]] = {}

    def get_request(self, index: int) -> RunRequest:
        if index not in self._requests:
            first, ids = self.comparisons[0], {item.id for item in self.subjects}
            included = draw_mask(self.subjects, get_task_key(first.guard), index)
            withheld = tuple(item for item in self.subjects if item not in included)
            library = [*(item for item in first.library if item.id not in ids), *included]
            guards = tuple(item.guard for item in self.comparisons)
            self._requests[index] = RunRequest(first.agent, guards, tuple(library), index, "mask", withheld)
        return self._requests[index]

    def get_source(self, guard: Guard, index: int) -> RunSource:
        if index not in self._sources:
            self._sources[index] = build_request_sources(self._arm_builder, self.get_request(index))
        return self._sources[index][guard]

    def list_sources(self, guard: Guard) -> list[RunSource]:
        """Return the sources of `guard` for the runs that were looked up."""
        return [sources[guard] for sources in self._sources.values()]

    def is_noisy(self, results: Sequence[RunResult]) -> bool:
        """Return whether some guard had both outcomes in one arm."""
        arms = [*_split_by_arm(item, results) for item in self.comparisons]
        return any(len({passed for _, passed in runs}) > 1 for runs in arms)

    def has_interference(self, comparison: Comparison, results: Sequence[RunResult]) -> bool:
        """Return whether, within an arm of `comparison`, its outcome correlates with another subject's presence."""
        others = [item for item in self.subjects if item is not comparison.subject]
        # A false alarm costs only runs, so each arm is tested at the full level.
        threshold = statistics.NormalDist().inv_cdf(1 - ERROR_RATE / len(others) / 2)
        for runs in _split_by_arm(comparison, results):
            outcomes = [passed for _, passed in runs]
            for other in others if len(set(outcomes)) > 1 else ():
                absences = [other in request.withheld for request, _ in runs]
                correlation = statistics.correlation(absences, outcomes) if len(set(absences)) > 1 else 0
                if abs(correlation) * len(runs) ** 0.5 >= threshold:
                    return True
        return False


class MaskedReader(ArmReader):
    """Reads the runs of `task` that include the subject of `comparison`, or for the without arm those that do not."""

    def __init__(self, name: str, task: MaskedTask, comparison: Comparison) -> None:
        super().__init__(name, task.get_source(comparison.guard, 0))
        self._task, self._comparison = task, comparison

    def get_source(self, number: int) -> RunSource | None:
        is_withheld = self._comparison.subject in self._task.get_request(number).withheld
        return (
            self._task.get_source(self._comparison.guard, number) if is_withheld == (self.name == "without") else None
        )

    def list_sources(self) -> list[RunSource]:
        return self._task.list_sources(self._comparison.guard)


def group_maskable(comparisons: Iterable[Comparison]) -> list[list[Comparison]]:
    """Return the groups of `comparisons` that are large enough to share masked runs."""
    candidates = list(comparisons)
    capabilities = {
        *(item.subject for item in candidates),
        *(*library for library in {item.library for item in candidates}),
    }
    # A mask must not separate a capability from its dependencies.
    linked_ids = {
        *(item.id, *ids) for item in capabilities for kind in DEPENDENCY_EDGE_KINDS if (ids := item.get_edges(kind))
    }
    groups: defaultdict[Hashable, list[Comparison]] = defaultdict(list)
    for item in candidates:
        subject = item.subject
        is_simple = subject.load == "always" and subject.id not in linked_ids and not has_pooled_verdict(subject)
        # A judge would be paid for every masked run.
        if is_simple and item.question in ("gain", "loss") and not item.guard.needs_judge:
            groups[item.agent, get_task_key(item.guard), item.library].append(item)
    return [group for group in groups.values() if len({item.subject for item in group}) >= _MIN_SUBJECT_COUNT]


def _split_by_arm(comparison: Comparison, results: Sequence[RunResult]) -> list[list[tuple[RunRequest, bool]]]:
    """Return the request and the outcome of each graded run, for the with arm and for the without arm."""
    arms: list[list[tuple[RunRequest, bool]]] = [[], []]
    for result in results:
        if (trial := result.outcomes.get(comparison.guard)) and not trial.error:
            arms[comparison.subject in result.request.withheld].append((result.request, trial.passed))
    return arms
