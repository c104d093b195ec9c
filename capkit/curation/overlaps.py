"""Find pairs of capabilities in which one makes the other's guard pass.

Each guard is screened without its owner and with the rest of the library. Most guards fail, which rules out every
capability at once. If a guard passes, bisection finds the responsible capability and a full replay confirms it.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from capkit.admission.change import describe_renewal
from capkit.admission.evaluation import ReplayFunction, check_baseline_results, report_invalid_results
from capkit.admission.maturity import Rediscovery, detect_rediscovery
from capkit.audit.queries import ComparisonRunner, GuardCase, ReplayAbortedError
from capkit.errors import Finding
from capkit.instructions.render import render_with_headings
from capkit.library.capability import Capability, Guard
from capkit.library.graph import sort_topologically
from capkit.replay.comparison import ComparisonResult, meets_expectation
from capkit.replay.guard_lint import find_invalid_checks
from capkit.routing.index import SearchIndex
from capkit.state.snapshot import Snapshot

# Skills can be long, so at most this many on-demand capabilities are loaded at once.
MAX_LOADED_ON_DEMAND = 8


@dataclass(frozen=True, slots=True)
class GuardProbe:
    """Screens guards cheaply against a hypothetical library. Its results are hints that a full replay must confirm."""

    runner: ComparisonRunner
    # A screen runs up to three trials and stops at the first failure. A guard passes with this many passing trials.
    passes: int

    def filter_passing_guards(
        self, owner: Capability, guards: Iterable[Guard], library: Iterable[Capability]
    ) -> list[Guard]:
        """Return the `guards` of `owner` that pass on at least one agent, given `library` without `owner`."""
        cases = [GuardCase(guard, agent) for guard in guards for agent in self.runner.agents]
        results = self.runner.run_question("screen", owner, cases, tuple(library))
        return list(
            dict.fromkeys(result.comparison.guard for result in results if result.without_arm.passes >= self.passes)
        )


def force_always_loaded(capability: Capability) -> Capability:
    """Return `capability` with `load: always`, so that a screen tests its text and not whether the agent opens it."""
    if capability.load == "always":
        return capability
    contract = capability.contract.copy()
    contract.pop("load", None)
    contract.pop("origin", None)
    return replace(capability, contract=contract, text=render_with_headings(capability))


def find_sufficient_subset[Item](items: Sequence[Item], is_sufficient: Callable[[Sequence[Item]], bool]) -> list[Item]:
    """Return a small subset of `items` that satisfies `is_sufficient`, by bisection. All of `items` must satisfy it."""
    required: list[Item] = []
    while items and not (required and is_sufficient(required)):
        last = _find_last_required_index(items, required, is_sufficient)
        required, items = [items[last], *required], items[:last]
    return required


def _find_last_required_index[Item](
    items: Sequence[Item], required: list[Item], is_sufficient: Callable[[Sequence[Item]], bool]
) -> int:
    return bisect.bisect_left(range(1, len(items)), True, key=lambda count: is_sufficient([*items[:count], *required]))


@dataclass(frozen=True, slots=True)
class Overlap:
    capabilities: tuple[str, ...]
    # Each result compares a guard of one capability with and without the other capability.
    results: list[ComparisonResult]
    rediscovery: Rediscovery


@dataclass(frozen=True, slots=True)
class OverlapSearch:
    overlaps: list[Overlap] = field(default_factory=list)
    searched: list[str] = field(default_factory=list)
    # The reason for each capability that was not searched completely.
    not_reached: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def find_overlaps(snapshot: Snapshot, names: Sequence[str], replay: ReplayFunction) -> OverlapSearch:
    """Search for overlaps on the guards of the capabilities `names`, or of all built capabilities."""
    snapshot.require_valid_ledger()
    owners = snapshot.get_capabilities(names) or snapshot.built
    searcher, search = _OverlapSearcher(snapshot, ComparisonRunner(replay, snapshot.config.agents)), OverlapSearch()
    abort_reason = ""
    for owner in owners:
        guards = [guard for guard in owner.get_guards("guard") if not find_invalid_checks(guard)]
        try:
            if gap := (
                abort_reason or searcher.search_guards(owner, guards) if guards else "it has no guard that can be run"
            ):
                search.not_reached[owner.id] = gap
            else:
                search.searched.append(owner.id)
        except ReplayAbortedError as error:
            abort_reason = search.not_reached[owner.id] = f"the search stopped: {error}"
            cap_finding = Finding(
                "",
                1,
                "over-cap",
                abort_reason,
                "search the rest by their ids, or raise the cap in capkit.yaml",
                "undecided",
            )
            search.findings.extend(report_invalid_results(error.results) or [cap_finding])
    for pair, results in searcher.results_by_pair.items():
        rediscovery = detect_rediscovery(snapshot, [snapshot.get_capability(name) for name in pair])
        search.overlaps.append(Overlap(pair, results, rediscovery))
    return search


class _OverlapSearcher:
    def __init__(self, snapshot: Snapshot, runner: ComparisonRunner) -> None:
        self.results_by_pair: dict[tuple[str, ...], list[ComparisonResult]] = {}
        self._runner, self._probe = runner, GuardProbe(runner, passes=1)
        self._built = snapshot.built
        self._capabilities = snapshot.library.capabilities
        self._index = SearchIndex(self._built, snapshot.repo)

    def search_guards(self, owner: Capability, guards: Sequence[Guard]) -> str:
        """Record the overlaps on the `guards` of `owner`. Return a description of what was not covered, if anything."""
        others, unopened = self._select_other_capabilities(owner, guards)
        gaps = [f"{unopened} capabilities that load on demand were not opened beside it"] if unopened else []
        for guard in self._probe.filter_passing_guards(owner, guards, others) if others else ():
            gaps += self._find_covering_capability(owner, guard, others)
        return "; ".join(gaps)

    def _find_covering_capability(self, owner: Capability, guard: Guard, others: list[Capability]) -> Iterator[str]:
        cases = [GuardCase(guard, agent) for agent in self._runner.agents]
        if not self._runner.find_failing_cases(owner, cases, ()):
            yield f"its guard {guard.name} passes with no capability at all; `capkit audit` looks into that"
            return
        *background, covering = find_sufficient_subset(
            others, lambda subset: bool(self._probe.filter_passing_guards(owner, [guard], subset))
        )
        # The replay locates a guard's fixture through its owner. With `authority: evidence`, the owner is in neither
        # arm.
        hidden_owner = replace(owner, contract={**owner.contract, "authority": "evidence"})
        results = self._runner.run_question("gain", covering, cases, (*background, hidden_owner))
        findings = check_baseline_results(describe_renewal(covering), results)
        if not findings:
            pair = tuple(sorted((owner.id, covering.id)))
            self.results_by_pair.setdefault(pair, []).extend(result for result in results if meets_expectation(result))
        elif all(finding.level == "undecided" for finding in findings):
            yield f"whether {covering.id} passes its guard {guard.name} is inconclusive"

    def _select_other_capabilities(self, owner: Capability, guards: Sequence[Guard]) -> tuple[list[Capability], int]:
        """Return the capabilities to screen, most similar first, and the number omitted by `MAX_LOADED_ON_DEMAND`.

        The capabilities that `owner` builds on are excluded.
        """
        query_text = " ".join([owner.goal, owner.text, *(guard.prompt for guard in guards)])
        scores = self._index.compute_scores(self._index.parse_query(query_text))
        excluded_ids = set(sort_topologically(self._capabilities, [owner.id]))
        ranked = [
            self._built[row] for row in (-scores).argsort(kind="stable") if self._built[row].id not in excluded_ids
        ]
        unopened = set(
            [other for other in ranked if other.load != "always" and _requires_opening(other)][MAX_LOADED_ON_DEMAND:]
        )
        return [force_always_loaded(other) for other in ranked if other not in unopened], len(unopened)


def _requires_opening(capability: Capability) -> bool:
    return capability.load == "on-demand" or "origin" in capability.contract
