"""Score capabilities against a task with BM25-style weights over two fields, on a scale independent of the library.

Plain BM25 normalizes by the library's own averages. Its scores have no absolute meaning, so it cannot report that
nothing matches, and in a small library it cannot distinguish rare terms from common ones. The index is stored as
flat arrays, which load from the cache without parsing.
"""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capkit.cache import get_or_compute, get_or_compute_many, make_cache_key
from capkit.git.repository import Repository
from capkit.library.capability import Capability
from capkit.text.stemming import COMMON_STEMS, list_bigrams, stem_text

# These constants were tuned on the `tune` split of benchmarks/routing.py.
# The match threshold rises with the library's size, as the best score by chance does.
_BASE_MIN_SCORE = 0.38
_MIN_SCORE_PER_DECADE = 0.04
# In a heading or text of this many words, one occurrence of a term has half of the maximum strength.
_HEADING_WORDS = 20
_TEXT_WORDS = 200
_TEXT_STRENGTH = 0.7
_ID_STRENGTH = 0.5
_BIGRAM_STRENGTH = 0.4
# The score for a task that contains the entire goal, and for one that contains an entire trigger phrase.
_GOAL_SCORE = 0.5
_TRIGGER_SCORE = 0.5
# Inverse document frequency is smoothed as if the library had this many more, unrelated capabilities.
_SMOOTHING_DOCUMENT_COUNT = 50
_MAX_RARITY = 1.2
_COMMON_STEM_WEIGHT = 0.25
_TASK_LENGTH_POWER = 0.7

# Only the words matter, so this also reads front matter that is not valid YAML.
_DESCRIPTION = re.compile(r"^(?:description|when_to_use):(.*(?:\n[ \t].*)*)", re.MULTILINE)


class TermWeights(NamedTuple):
    """The newline-separated terms of one document, and a float64 weight for each."""

    terms: str
    values: bytes

    @classmethod
    def from_mapping(cls, weights: Mapping[str, float]) -> TermWeights:
        return cls("\n".join(weights), np.fromiter(weights.values(), np.float64).tobytes())


class InvertedIndex(NamedTuple):
    """Newline-separated terms, each term's start offset in `rows` and `values`, and the postings' rows and weights."""

    terms: str
    starts: bytes
    rows: bytes
    values: bytes

    @classmethod
    def from_documents(cls, documents: Sequence[TermWeights]) -> InvertedIndex:
        term_ids: dict[str, int] = defaultdict(count().__next__)
        terms = chain.from_iterable(document.terms.splitlines() for document in documents)
        columns = np.fromiter(map(term_ids.__getitem__, terms), np.int32)
        weights = [np.frombuffer(document.values) for document in documents]
        rows = np.arange(len(documents), dtype=np.int32).repeat(np.fromiter(map(len, weights), np.intp))
        order = columns.argsort(kind="stable")
        starts = columns[order].searchsorted(np.arange(len(term_ids) + 1)).astype(np.int64)
        values = np.concatenate([np.empty(0), *weights])
        return cls("\n".join(term_ids), starts.tobytes(), rows[order].tobytes(), values[order].tobytes())


class Postings:
    """Lookups by term in an `InvertedIndex`."""

    def __init__(self, inverted: InvertedIndex) -> None:
        self._term_ids = dict(zip(inverted.terms.splitlines(), count()))
        self._starts = memoryview(inverted.starts).cast("q")
        # A memoryview is several times as fast as a NumPy array for single-element access.
        self._row_list = memoryview(inverted.rows).cast("i")
        self._rows, self._values = np.frombuffer(inverted.rows, np.int32), np.frombuffer(inverted.values)

    def __contains__(self, term: str) -> bool:
        return term in self._term_ids

    def contains_term(self, row: int, term: str) -> bool:
        if term not in self._term_ids:
            return False
        span = self._get_slice(term)
        index = bisect_left(self._row_list, row, span.start, span.stop)
        return index < span.stop and self._row_list[index] == row

    def get_total_weight(self, term: str) -> float:
        return float(self._values[self._get_slice(term)].sum())

    def accumulate_scores(self, scores: NDArray[np.float64], term: str, weight: float) -> None:
        span = self._get_slice(term)
        np.add.at(scores, self._rows[span], weight * self._values[span])

    def _get_slice(self, term: str) -> slice:
        number = self._term_ids[term]
        return slice(self._starts[number], self._starts[number + 1])


type Scores = NDArray[np.float64]


class _DocumentTerms(NamedTuple):
    heading: frozenset[str]
    strengths: TermWeights
    goal_shares: TermWeights


class _IndexTables(NamedTuple):
    headings: list[frozenset[str]]
    strengths: InvertedIndex
    goal_shares: InvertedIndex


class TriggerPhrase(NamedTuple):
    row: int
    text: str
    stems: frozenset[str]


class SearchQuery(NamedTuple):
    stems: frozenset[str]
    # The weight of each stem and bigram, normalized by the task's length.
    weights: Mapping[str, float]
    matched_triggers: Sequence[TriggerPhrase]


class SearchIndex:
    """A search index. A row is an index into `capabilities`; a heading is a capability's ID, goal and triggers."""

    def __init__(self, capabilities: Sequence[Capability], repo: Repository | None = None) -> None:
        """Index `capabilities`, using the cache of `repo` if it is given."""
        self._size = len(capabilities)
        self.min_score = _BASE_MIN_SCORE + _MIN_SCORE_PER_DECADE * math.log10(max(1, self._size))
        tables = _load_tables(capabilities, repo) if repo else _build_tables(list(map(_extract_terms, capabilities)))
        self.headings = tables.headings
        self._strength_postings, self._goal_postings = Postings(tables.strengths), Postings(tables.goal_shares)
        self._phrases: dict[str, list[TriggerPhrase]] = defaultdict(list)
        for row, capability in enumerate(capabilities):
            for text in capability.contract.get("triggers", ()):
                if stems := frozenset(stem_text(text)):
                    self._phrases[max(sorted(stems), key=self._get_term_weight)].append(TriggerPhrase(row, text, stems))

    def parse_query(self, task: str) -> SearchQuery:
        sequence = stem_text(task)
        stems = frozenset(sequence)
        length = max(1, math.fsum(map(self._get_term_weight, stems))) ** _TASK_LENGTH_POWER
        weights = {term: self._get_term_weight(term) / length for term in sorted(stems.union(list_bigrams(sequence)))}
        matched_triggers = [
            phrase for stem in sorted(stems) for phrase in self._phrases.get(stem, ()) if phrase.stems <= stems
        ]
        return SearchQuery(stems, weights, matched_triggers)

    def compute_scores(self, query: SearchQuery, answered: Collection[int] = ()) -> Scores:
        """Return the score of each row for `query`.

        Terms in the heading of an `answered` row are ignored, and terms elsewhere in its text have half weight.
        """
        answered_stems = frozenset().union(*(self.headings[row] for row in answered))
        mentioned = frozenset().union(*(self.filter_matching_stems(row, query.stems) for row in answered))
        scores = np.zeros(self._size)
        for term, weight in query.weights.items():
            if term in self._strength_postings and answered_stems.isdisjoint(term.split()):
                factor = 1 if mentioned.isdisjoint(term.split()) else 0.5
                self._strength_postings.accumulate_scores(scores, term, factor * weight)
                if term in self._goal_postings:
                    self._goal_postings.accumulate_scores(scores, term, factor * _GOAL_SCORE)
        scores[list({phrase.row for phrase in query.matched_triggers if not phrase.stems <= answered_stems})] += (
            _TRIGGER_SCORE
        )
        return scores

    def filter_matching_stems(self, row: int, stems: Iterable[str]) -> frozenset[str]:
        """Return the `stems` that occur in the heading or text of `row`."""
        return frozenset(stem for stem in stems if self._strength_postings.contains_term(row, stem))

    def _get_term_weight(self, term: str) -> float:
        document_frequency = self._strength_postings.get_total_weight(term) if term in self._strength_postings else 0
        rarity = math.log1p((self._size + _SMOOTHING_DOCUMENT_COUNT) / max(document_frequency, 1)) / math.log1p(
            _SMOOTHING_DOCUMENT_COUNT
        )
        return min(rarity, _MAX_RARITY) * (_COMMON_STEM_WEIGHT if COMMON_STEMS.issuperset(term.split()) else 1)


def get_purpose_text(capability: Capability) -> str:
    """Return the goal and triggers of `capability`, plus the full description if it is an imported skill."""
    description = " ".join(_DESCRIPTION.findall(capability.contract.get("origin", {}).get("front_matter", "")))
    goal = "" if description and set(stem_text(capability.goal)) <= set(stem_text(description)) else capability.goal
    return "\n".join((goal, description, *capability.contract.get("triggers", ())))


def _load_tables(capabilities: Sequence[Capability], repo: Repository) -> _IndexTables:
    """Return the index tables from the cache of `repo`. Only changed capabilities are tokenized again."""
    capabilities_by_id = {capability.id: capability for capability in capabilities}
    keys = {name: f"{name} {capability.file_digest}" for name, capability in capabilities_by_id.items()}

    def compute_tables() -> _IndexTables:
        terms = get_or_compute_many(
            repo,
            "terms",
            _DocumentTerms,
            keys,
            lambda names: {name: _extract_terms(capabilities_by_id[name]) for name in names},
        )
        return _build_tables(list(terms.values()))

    return get_or_compute(repo, "index", _IndexTables, make_cache_key(*keys.values()), compute_tables)


def _build_tables(terms: Sequence[_DocumentTerms]) -> _IndexTables:
    strengths, shares = [document.strengths for document in terms], [document.goal_shares for document in terms]
    return _IndexTables(
        [document.heading for document in terms],
        InvertedIndex.from_documents(strengths),
        InvertedIndex.from_documents(shares),
    )


def _extract_terms(capability: Capability) -> _DocumentTerms:
    heading = frozenset(stem_text(f"{capability.id} {get_purpose_text(capability)}"))
    return _DocumentTerms(
        heading,
        TermWeights.from_mapping(_compute_strengths(capability)),
        TermWeights.from_mapping(_compute_goal_shares(capability)),
    )


def _compute_strengths(capability: Capability) -> dict[str, float]:
    """Return the strength of each term of `capability`. It is near 1 for a word of a short goal."""
    text, purpose_stems, id_stems = (
        Counter(stem_text(capability.text)),
        stem_text(get_purpose_text(capability)),
        set(stem_text(capability.id)),
    )
    half_saturation_count = 0.3 + text.total() / _TEXT_WORDS
    strengths = {stem: _TEXT_STRENGTH * count / (count + half_saturation_count) for stem, count in text.items()}
    for stem, frequency in Counter([*purpose_stems, *id_stems]).items():
        in_heading = frequency / (frequency + len(purpose_stems) / _HEADING_WORDS)
        strengths[stem] = 1 - (1 - in_heading) * (1 - strengths.get(stem, 0))
    for stem in id_stems:
        strengths[stem] += _ID_STRENGTH / len(id_stems)
    return strengths | dict.fromkeys(list_bigrams(purpose_stems), _BIGRAM_STRENGTH)


def _compute_goal_shares(capability: Capability) -> dict[str, float]:
    counts = Counter([*set(stem_text(capability.goal)), *set(stem_text(capability.id))])
    weights = {stem: count * (_COMMON_STEM_WEIGHT if stem in COMMON_STEMS else 1) for stem, count in counts.items()}
    total = max(1, sum(weights.values()))
    return {stem: weight / total for stem, weight in weights.items()}
