"""Compare the notes in the inbox: suggest and name patterns, and rank drafts."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from capkit.errors import InputError
from capkit.inbox.patterns import Inbox
from capkit.inbox.store import DraftCategory, DraftClassification, ReceiptDraft
from capkit.library.capability import Receipt
from capkit.library.layout import is_valid_id
from capkit.redaction import EMAIL, SECRET, redact
from capkit.text.polarity import NoteAnalysis, analyze_note, normalize_term
lazy from capkit.transcripts.corrections import states_rule

# Chosen on the tuning pairs in benchmarks/labels.
_MIN_SIMILARITY = 0.23
_MIN_SAME_FORM_SIMILARITY = 0.45
_MIN_CONTRADICTION_OVERLAP = 0.5
_MAX_SUGGESTIONS = 3
# These words occur in notes on any subject, so they get a lower weight.
_COMMON_WORDS = """
    add after api app before branch build call change check class code column command commit component config create
    data database directory edit endpoint error fail field file fix function get input keep line list make message
    method module name new old output page project readme request return run script server service set start table test
    type update user value work write
"""
_ANTONYM_PAIRS = ("before after", "enable disable", "add remove", "keep remove", "include exclude", "allow forbid")
_NAME_STOP_WORDS = frozenset(
    ("a", "an", "the", "please", "again", "agent", "you", "i", "we", "is", "was", "it", "of", "to")
)


@dataclass(frozen=True, slots=True)
class PatternSuggestion:
    pattern: str
    note: str
    score: float


def suggest_patterns(note: str, known: Iterable[Receipt]) -> tuple[PatternSuggestion, ...]:
    """Return the patterns in `known` most similar to `note`, except those with a note that contradicts it."""
    best: dict[str, PatternSuggestion] = {}
    contradicted: set[str] = set()
    common_terms = frozenset(map(normalize_term, _COMMON_WORDS.split()))
    for receipt in known:
        first, second = analyze_note(note), analyze_note(receipt.note)
        score = round(_compute_cosine_similarity(set(first.terms), set(second.terms), common_terms), 2)
        # An incident report has more unrelated words than a rule. Two rules, or two reports, need a higher score.
        if score < (
            _MIN_SIMILARITY
            if first.is_report != second.is_report or first.negated_terms or second.negated_terms
            else _MIN_SAME_FORM_SIMILARITY
        ):
            continue
        if is_contradiction(first, second):
            contradicted.add(receipt.pattern)
        elif receipt.pattern not in best or score > best[receipt.pattern].score:
            best[receipt.pattern] = PatternSuggestion(receipt.pattern, receipt.note, score)
    suggestions = (suggestion for suggestion in best.values() if suggestion.pattern not in contradicted)
    return tuple(sorted(suggestions, key=lambda suggestion: -suggestion.score)[:_MAX_SUGGESTIONS])


def is_contradiction(first: NoteAnalysis, second: NoteAnalysis) -> bool:
    """Return True if the notes `first` and `second` state opposite things."""
    if first.is_report != second.is_report:
        return False
    flipped = (first.negated_terms ^ second.negated_terms) & set(first.terms) & set(second.terms)
    if first.negated_terms & second.negated_terms:
        return bool(flipped & first.negated_terms and flipped & second.negated_terms)
    # Two reports of the same mistake can differ in negation: "forgot the tests", "did not run the tests".
    if flipped and first.is_report:
        return bool(first.negated_terms and second.negated_terms)
    if flipped:
        # A note in the present tense may be a rule or a report. A contradicting rule shares most of its terms.
        return (first.is_rule and second.is_rule) or _compute_jaccard_index(
            first.terms, second.terms
        ) >= _MIN_CONTRADICTION_OVERLAP
    return not first.is_report and _has_conflicting_term(first.terms, second.terms)


def _has_conflicting_term(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Return True if the term sequences differ by one substituted term, a swap or an antonym."""
    only_first, only_second = set(first) - set(second), set(second) - set(first)
    for pair in _ANTONYM_PAIRS:
        opposites = set(map(normalize_term, pair.split()))
        if opposites & only_first and opposites & only_second:
            return True
    if len(first) != len(second):
        return False
    changed = [(word, counterpart) for word, counterpart in zip(first, second, strict=True) if word != counterpart]
    swapped = len(changed) == 2 and changed[0] == changed[1][::-1]
    reordered = (
        bool(changed) and not only_first and bool({normalize_term("before"), normalize_term("after")} & set(first))
    )
    return len(changed) == 1 or swapped or reordered


def _compute_jaccard_index(first: tuple[str, ...], second: tuple[str, ...]) -> float:
    return len(set(first) & set(second)) / len({*first, *second})


def _compute_cosine_similarity(first: set[str], second: set[str], common_terms: frozenset[str]) -> float:
    """Return the cosine similarity of two term sets, with a lower weight for `common_terms`."""

    def sum_weights(terms: set[str]) -> float:
        return len(terms) - 0.8 * len(terms & common_terms)

    return sum_weights(first & second) / math.sqrt(sum_weights(first) * sum_weights(second)) if first & second else 0


def validate_pattern_name(name: str) -> None:
    if not is_valid_id(name) or redact(name) != name:
        fix = f'use lower-case letters, digits and single dashes, such as "{generate_pattern_name(redact(name), ())}"'
        raise InputError("bad-pattern-name", f'"{name}" cannot name a pattern', fix)


class PatternNamer:
    def __init__(self, known: Iterable[Receipt], used_names: Iterable[str]) -> None:
        self.used_names = set(used_names)
        self.patterns_by_wording: dict[tuple[str, ...], str] = {}
        for receipt in known:
            self.patterns_by_wording.setdefault(_normalize_wording(receipt.note), receipt.pattern)

    def find_identical_note(self, note: str) -> str | None:
        """Return the pattern of the first note with the same words as `note`, in the same order."""
        # After redaction, "Ask [email], not [email]" is identical to its opposite.
        return (
            None
            if note.count(EMAIL) + note.count(SECRET) > 1
            else self.patterns_by_wording.get(_normalize_wording(note))
        )

    def create_pattern_name(self, note: str) -> str:
        name = generate_pattern_name(note, self.used_names)
        self.used_names.add(name)
        self.patterns_by_wording.setdefault(_normalize_wording(note), name)
        return name


def generate_pattern_name(note: str, used_names: Container[str]) -> str:
    ascii_note = unicodedata.normalize("NFKD", re.sub("['’]", "", note)).encode("ascii", "ignore").decode().lower()
    words = [word for word in re.findall("[a-z0-9]+", ascii_note) if word not in _NAME_STOP_WORDS]
    stem = "-".join(words[:6])[:48].rstrip("-") or "pattern"
    name, number = stem, 1
    while name in used_names:
        number += 1
        name = f"{stem}-{number}"
    return name


def _normalize_wording(note: str) -> tuple[str, ...]:
    words = [
        word.strip("`\"'").rstrip(",.!").strip("`\"'") or word for word in unicodedata.normalize("NFC", note).split()
    ]
    folded = [word.casefold() if word.replace("'", "").isalpha() else word for word in words]
    # Keep the case if it distinguishes words, as in "write Json, not JSON".
    return tuple(folded if len(set(folded)) == len(set(words)) or words[1:] == folded[1:] else words)


# These bound the comparisons per note, which keeps grouping linear in the number of drafts.
_MAX_GROUPS_PER_TERM = 50
_MAX_CANDIDATE_GROUPS = 5
# A wrong group misleads more than a wrong suggestion, which a person confirms, so this is the stricter threshold.
_MIN_GROUP_SIMILARITY = 0.45
_USER_WRITTEN_KINDS = ("correction", "rejected-review")


@dataclass(frozen=True, slots=True)
class RankedDraft:
    draft: ReceiptDraft
    # The agent's name for the group, else an open pattern's name or the id of the group's oldest draft.
    group: str
    # The number of drafts and sightings in the group, including this draft.
    repeat_count: int
    is_generalizable: bool
    # None until `capkit inbox --classify` has classified the draft.
    category: DraftCategory | None


def rank_drafts(inbox: Inbox) -> list[RankedDraft]:
    """Return the waiting drafts: generalizable ones first, then by repeat count, with each group contiguous."""
    classifications = {record.id: record for record in inbox.store.list_records(DraftClassification)}
    receipts = [receipt for pattern in inbox.open_patterns for receipt in pattern.receipts]
    groups = _group_by_wording(inbox.drafts, receipts)
    groups |= {draft_id: classifications[draft_id].group or draft_id for draft_id in groups.keys() & classifications}
    group_sizes = Counter([*groups.values(), *(receipt.pattern for receipt in receipts)])
    ranked = []
    for draft in inbox.drafts:
        category = classifications[draft.id].category if draft.id in classifications else None
        is_rule = category == "rule" if category else draft.kind in _USER_WRITTEN_KINDS and states_rule(draft.note)
        ranked.append(RankedDraft(draft, groups[draft.id], group_sizes[groups[draft.id]], is_rule, category))
    generalizable_groups = {item.group for item in ranked if item.is_generalizable}
    group_indexes = {group: index for index, group in enumerate(dict.fromkeys(item.group for item in ranked))}
    return sorted(
        ranked,
        key=lambda item: (
            item.category == "noise",
            item.group not in generalizable_groups,
            -item.repeat_count,
            group_indexes[item.group],
        ),
    )


def _group_by_wording(drafts: Iterable[ReceiptDraft], receipts: Iterable[Receipt]) -> dict[str, str]:
    """Map each draft's id to the pattern in `receipts`, or the id of the earlier draft, with the most similar note."""
    representatives_by_term: dict[str, list[Receipt]] = defaultdict(list)

    def add_representative(receipt: Receipt) -> None:
        for term in dict.fromkeys(analyze_note(receipt.note).terms):
            representatives_by_term[term].append(receipt)

    for receipt in receipts:
        add_representative(receipt)
    groups, groups_by_note = {}, {}
    for draft in drafts:
        if draft.note not in groups_by_note:
            group = _find_similar_group(draft.note, representatives_by_term)
            groups_by_note[draft.note] = group or draft.id
            if group is None:
                add_representative(Receipt(draft.kind, draft.source, draft.note, draft.id))
        groups[draft.id] = groups_by_note[draft.note]
    return groups


def _find_similar_group(note: str, representatives_by_term: Mapping[str, list[Receipt]]) -> str | None:
    shared_term_counts: Counter[Receipt] = Counter()
    for term in dict.fromkeys(analyze_note(note).terms):
        if len(representatives := representatives_by_term.get(term, [])) <= _MAX_GROUPS_PER_TERM:
            shared_term_counts.update(representatives)
    candidates = (receipt for receipt, _ in shared_term_counts.most_common(_MAX_CANDIDATE_GROUPS))
    suggestions = suggest_patterns(note, candidates)
    return suggestions[0].pattern if suggestions and suggestions[0].score >= _MIN_GROUP_SIMILARITY else None
