"""Route tasks to capabilities, and explain each decision."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

lazy import numpy as np

from capkit.git.repository import Repository
from capkit.library.capability import Capability
from capkit.library.graph import find_reachable, reverse_edges, sort_topologically
from capkit.routing.eligibility import (
    Explanation,
    RouteRequest,
    RouteResult,
    RoutingCatalog,
    filter_cheapest,
    filter_narrowest,
    find_load_conflict,
)
from capkit.routing.index import Scores, SearchIndex, get_purpose_text
from capkit.state.personal import read_personal_library
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import find_stale_offline
from capkit.text.stemming import COMMON_STEMS, get_stem_set, split_words, stem_text, stem_word

# Ratios to the best score. A competitor either ties with it, or is plausible and matches all the same words.
TIE_SCORE_RATIO = 0.93
PLAUSIBLE_SCORE_RATIO = 0.6
# A task can have several subjects, but each further match is less reliable than the previous one.
MAX_SUBJECTS = 5


@dataclass(frozen=True, slots=True)
class RoutingTables:
    """Lookup tables that are computed once and shared by all requests."""

    catalog: RoutingCatalog
    index: SearchIndex
    names: Sequence[str]
    rows: Mapping[str, int]
    specializations: Mapping[str, list[str]]


class RouteResolver:
    def __init__(self, tables: RoutingTables, request: RouteRequest) -> None:
        self._tables, self._index, self._built = tables, tables.index, tables.catalog.built
        self._request = request
        self.query = self._index.parse_query(request.task)
        self.scores = self._index.compute_scores(self.query)
        self._selected: dict[str, Capability] = {}
        self._chosen: list[str] = []
        self._ambiguous: list[str] = []
        self._blockers: dict[str, str | None] = {}
        self._reasons: dict[str, str] = {}

    def resolve_route(self) -> RouteResult:
        """Resolve the task's best-matching subject, exclude its terms, and repeat up to `MAX_SUBJECTS` times."""
        answered: list[int] = []
        scores = self.scores
        for _ in range(MAX_SUBJECTS):
            ranked = self._rank_matches(scores)
            leader = next(filter(self._is_available, ranked), None)
            if leader is None:
                break
            remaining_scores = self._index.compute_scores(self.query, [*answered, self._get_row(leader)])
            contenders = [leader, *self._find_competitors(leader, ranked, scores, remaining_scores)]
            finalists = self._break_ties(contenders)
            self._resolve_finalists(finalists)
            answered += map(self._get_row, dict.fromkeys([leader, *finalists[:MAX_SUBJECTS]]))
            scores = remaining_scores if finalists == [leader] else self._index.compute_scores(self.query, answered)
        withheld = {name: problem for name, problem in self._blockers.items() if problem}
        selected, ambiguous = tuple(self._selected.values()), tuple(sorted(self._ambiguous))
        return RouteResult(selected, tuple(self._chosen), ambiguous, withheld, self._reasons | withheld)

    def _rank_matches(self, scores: Scores) -> Iterator[str]:
        rows = np.flatnonzero(scores >= self._index.min_score)
        return (self._tables.names[row] for row in rows[np.argsort(-scores[rows], kind="stable")])

    def _is_available(self, name: str) -> bool:
        """Return whether capability `name` is eligible and still undecided."""
        if name not in self._blockers:
            self._blockers[name] = self._tables.catalog.find_request_blocker(name, self._request)
        return name not in self._reasons and not self._blockers[name]

    def _find_competitors(
        self, leader: str, ranked: Iterable[str], scores: Scores, remaining_scores: Scores
    ) -> Iterator[str]:
        """Yield the capabilities in `ranked` that compete with `leader` for the same subject."""
        first = self._get_row(leader)
        distinctive_stems = self._index.filter_matching_stems(first, self.query.stems - COMMON_STEMS)
        heading_stems = distinctive_stems & self._index.headings[first]
        for name in ranked:
            row = self._get_row(name)
            if scores[row] < PLAUSIBLE_SCORE_RATIO * scores[first]:
                return
            if remaining_scores[row] >= max(self._index.min_score, PLAUSIBLE_SCORE_RATIO * scores[row]):
                continue  # It matches another subject of the task.
            has_same_stems = (
                heading_stems <= self._index.headings[row]
                and self._index.filter_matching_stems(row, distinctive_stems) == distinctive_stems
            )
            if (has_same_stems or scores[row] >= TIE_SCORE_RATIO * scores[first]) and self._is_available(name):
                yield name

    def _break_ties(self, contenders: list[str]) -> list[str]:
        """Apply the tie-breakers in order to `contenders`, and return the remaining IDs."""
        steps: list[tuple[Callable[[list[Capability]], list[Capability]], str]] = [
            (lambda candidates: filter_narrowest(candidates, self._request.paths), "has narrower preconditions"),
            (self._filter_exact_goals, "has just the goal that the task names"),
            (self._exclude_dependencies, "builds on it"),
            (self._filter_best_evidenced, "is better evidenced"),
            (filter_cheapest, "is cheaper"),
        ]
        candidates = [self._built[name] for name in self._apply_specializations(contenders)]
        for prefer, reason in steps:
            if len(candidates) == 1 or _are_composable(candidates):
                break
            retained = prefer(candidates) or candidates
            self._reasons |= {
                rejected.id: f"{retained[0].id} {reason}" for rejected in set(candidates).difference(retained)
            }
            candidates = retained
        return [capability.id for capability in candidates]

    def _apply_specializations(self, contenders: list[str]) -> list[str]:
        """Replace each of `contenders` with its specializations that apply to the task."""
        retained = dict.fromkeys(contenders)
        for name in find_reachable(self._tables.specializations, contenders):
            # A specialization that matches the task's paths need not repeat the words of its parent.
            is_match = self._built[name].paths or self.scores[self._get_row(name)] >= self._index.min_score
            if is_match and self._is_available(name):
                retained[name] = None
        # A parent that one specialization has replaced is still compared with the next specialization.
        considered = set(retained)
        for name in sort_topologically(self._built, list(retained), ["specializes"]):
            if name not in retained or not self._built[name].get_edges("specializes"):
                continue
            parent_ids = sort_topologically(self._built, [name], ["specializes"])[:-1]
            if unmatched_parents := [
                other
                for other in parent_ids
                if other in considered and not self._is_specialization_requested(name, other)
            ]:
                self._reasons[name] = f"it specializes {unmatched_parents[-1]} for a case that the task does not name"
                del retained[name]
                continue
            for parent_id in parent_ids:
                self._reasons.setdefault(parent_id, f"{name} specializes it")
                retained.pop(parent_id, None)
        return list(retained)

    def _is_specialization_requested(self, name: str, parent_id: str) -> bool:
        """Return whether the task names the case in which capability `name` specializes `general`."""
        specialization = self._built[name]
        if self._get_row(name) in self._triggered_rows or filter_narrowest(
            [specialization, self._built[parent_id]], self._request.paths
        ) == [specialization]:
            return True
        purpose_stems = get_stem_set(get_purpose_text(specialization)) - COMMON_STEMS
        matched_stems = self._index.filter_matching_stems(self._get_row(name), self.query.stems - COMMON_STEMS)
        shared = self._index.headings[self._get_row(parent_id)] | self._index.filter_matching_stems(
            self._get_row(parent_id), matched_stems - purpose_stems
        )
        return purpose_stems <= shared or not matched_stems <= shared

    def _exclude_dependencies(self, candidates: list[Capability]) -> list[Capability]:
        direct = [name for candidate in candidates for name in candidate.get_edges("dependencies")]
        required = set(sort_topologically(self._built, direct, ["dependencies"]))
        return [candidate for candidate in candidates if candidate.id not in required]

    def _filter_exact_goals(self, candidates: list[Capability]) -> list[Capability]:
        exact_matches = {candidate for candidate in candidates if get_stem_set(candidate.goal) <= self.query.stems}
        return (
            [
                candidate
                for candidate in candidates
                if candidate in exact_matches or self._get_row(candidate.id) in self._triggered_rows
            ]
            if exact_matches
            else candidates
        )

    def _filter_best_evidenced(self, candidates: list[Capability]) -> list[Capability]:
        ranks = self._tables.catalog.evidence_ranks
        best = max(ranks.get(candidate.id, (False, 0)) for candidate in candidates)
        return [candidate for candidate in candidates if ranks.get(candidate.id, (False, 0)) == best]

    def _resolve_finalists(self, finalists: list[str]) -> None:
        if len(finalists) > 1 and not _are_composable([self._built[name] for name in finalists]):
            self._ambiguous += finalists
            for name in finalists:
                other = finalists[1] if name == finalists[0] else finalists[0]
                self._reasons[name] = f"it is ambiguous: the task does not tell it from {other}"
            return
        for name in finalists:
            self._select_capability(name)

    def _select_capability(self, name: str) -> None:
        required = {capability.id: capability for capability in self._tables.catalog.get_working_set(name)}
        combined = self._selected | required
        undecided = required.keys() & set(self._ambiguous)
        problem = f"it needs {min(undecided)}, which is ambiguous" if undecided else None
        self._blockers[name] = problem or find_load_conflict(list(combined.values()), self._request.budget)
        if not self._blockers[name]:
            self._reasons |= dict.fromkeys(required.keys() - self._selected.keys(), f"{name} depends on it")
            self._reasons[name] = "it is the best match"
            self._chosen.append(name)
            self._selected = combined

    def _get_row(self, name: str) -> int:
        return self._tables.rows[name]

    @cached_property
    def _triggered_rows(self) -> set[int]:
        return {phrase.row for phrase in self.query.matched_triggers}


def _are_composable(capabilities: Sequence[Capability]) -> bool:
    """Return whether every pair of `capabilities` is declared in `composes_with`, so that they do not compete."""
    return all(
        second.id in first.get_edges("composes_with") or first.id in second.get_edges("composes_with")
        for index, first in enumerate(capabilities)
        for second in capabilities[:index]
    )


class Router:
    def __init__(self, catalog: RoutingCatalog, repo: Repository | None = None) -> None:
        self.catalog = catalog
        built = catalog.built
        index = SearchIndex(list(built.values()), repo)
        rows = {name: row for row, name in enumerate(built)}
        self._tables: RoutingTables = RoutingTables(
            catalog, index, list(built), rows, reverse_edges(built, ["specializes"])
        )

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Router:
        _ = snapshot.config  # Raises if capkit is not initialized.
        snapshot.require_valid_ledger()
        capabilities, receipts = snapshot.library.capabilities, snapshot.summary.receipt_counts
        catalog = RoutingCatalog(
            built={
                **{capability.id: capability for capability in snapshot.built},
                **read_personal_library(snapshot).in_use,
            },
            stale=find_stale_offline(snapshot),
            evidence=frozenset(name for name, capability in capabilities.items() if not capability.reaches_agents),
            evidence_ranks={name: (snapshot.states[name] == "active", receipts.get(name, 0)) for name in capabilities},
            files=sorted([*snapshot.tree.files, *snapshot.tree.excluded_paths]),
        )
        return cls(catalog, snapshot.repo)

    def route(self, request: RouteRequest) -> RouteResult:
        return RouteResolver(self._tables, request).resolve_route()

    def explain(self, request: RouteRequest, states: Mapping[str, str] | None = None) -> list[Explanation]:
        """Return an explanation for each capability, best match first. `states` adds the capabilities that are not
        built.
        """
        resolver = RouteResolver(self._tables, request)
        routing, query = resolver.resolve_route(), resolver.query
        words_by_stem = {stem_word(word): word for word in split_words(request.task)}
        explanations = []
        for name, row in self._tables.rows.items():
            score = float(resolver.scores[row])
            matched_stems = self._tables.index.filter_matching_stems(row, words_by_stem) if score else frozenset()
            phrases = self.catalog.built[name].contract.get("triggers", ())
            matched_triggers = tuple(
                phrase for phrase in phrases if stem_text(phrase) and query.stems.issuperset(stem_text(phrase))
            )
            reason = routing.reasons.get(name) or self._explain_rejection(name, score, request, routing)
            matched = tuple(word for stem, word in words_by_stem.items() if stem in matched_stems)
            explanations.append(
                Explanation(name, name in routing.ids, round(score, 2), matched, matched_triggers, reason)
            )
        explanations.sort(key=lambda explanation: (not explanation.selected, -explanation.score))
        return explanations + [
            Explanation(name, False, 0, (), (), self._explain_unbuilt(name, state))
            for name, state in (states or {}).items()
            if name not in self._tables.rows
        ]

    def _explain_rejection(self, name: str, score: float, request: RouteRequest, routing: RouteResult) -> str:
        min_score = self._tables.index.min_score
        if score >= min_score:
            better_ids = ", ".join((routing.chosen or routing.ambiguous)[:3]) or "another"
            return self.catalog.find_request_blocker(name, request) or f"the same words match {better_ids} better"
        reason = f"it scores under {min_score:.2f}" if score else "it shares no word with the task"
        task = set(stem_text(request.task))
        missing_words = {
            phrase: [word for word in split_words(phrase) if stem_word(word) not in task]
            for phrase in self.catalog.built[name].contract.get("triggers", ())
            if split_words(phrase)
        }
        if not missing_words:
            return reason
        nearest = min(missing_words, key=lambda phrase: len(missing_words[phrase]) / len(split_words(phrase)))
        return f'{reason}; for the trigger "{nearest}" the task lacks: {", ".join(missing_words[nearest])}'

    def _explain_unbuilt(self, name: str, state: str) -> str:
        return "evidence is never loaded" if name in self.catalog.evidence else f"it is not built: its state is {state}"
