"""Find pairs of rules that apply together and say nearly the same, or the opposite."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from capkit.library.layout import globs_may_overlap
from capkit.static_analysis import RuleText
from capkit.text.stemming import stem_text, stem_word

_MIN_WORD_OVERLAP = 0.6
_MIN_WORDS = 2
# Keeps the time linear if all rules use the same few words.
_MAX_COMPARISONS = 200
_QUALIFIER = re.compile(
    r"(?i)(?:\b(?:not|no|never|avoid|cannot|without|except|unless|instead|than|over|before|after|to|from|off)\b|n['’]t)"
    r"(?=([^.,;:\n]*))"
)
_NEGATION = re.compile(r"(?i)not|no|never|avoid|cannot|n['’]t")
_LITERAL = re.compile(r"`[^`\n]+`|\d+")
_LIST_NUMBER = re.compile(r"(?m)^\s*\d+[.)] ")
_CODE_BLOCK = re.compile(r"(?ms)^[ \t]*(```|~~~).*?(?:^[ \t]*\1|\Z)|<!--.*?-->")
# Reference text, as opposed to an instruction: a link, a title, or a sentence that starts with its subject.
_DESCRIPTION = re.compile(r"\[|(?:An?|The|Another|This|Available|Current|What|[A-Z]\w+[^\Wsu]s)\b")
_MODAL = re.compile(r"(?i)\b(?:must|should|never|always|not|only|required?|needs?|go(?:es)?|lives?|belongs?)\b")
_BOLD_LABEL = re.compile(r"^[-*+] +\*\*([^*]+)\*\* \(")

_SCOPE_TERM = re.compile(
    r"`[^`]+`|\S+/\S*|\b(?:python|(?:java|type)script|go(?:lang)?|rust|java|kotlin|swift|ruby|php|css|html|sql"
    r"|yaml|json"
    r"|markdown|shell|bash|react|vue|front-?end|back-?end|client|server|ios|android|windows|macos|linux|ci|production"
    r"|legacy|docs)\b|^(?:when|if|for|in|on|during|before|after|step|phase|option) .+"
)
_EXAMPLE_HEADING = re.compile(
    r"(?i)\b(?:don['’]?ts?|not|never|avoid|bad|wrong|anti-?patterns?|pitfalls|mistakes|examples?)\b|❌"
)
_CLAUSE_END = re.compile(
    r"[.!;](?:\s+|$)|\s[—–-]\s|\n\s*(?:[-*+]|\d+[.)]) |,? (?:because|since) |,? and (?=never|do not)"
)
_DIRECTIVE = re.compile(
    r"(?:(?:important|note|critical): )?(?:(?:you|we|please) )?"
    r"(?:(?P<negation>(?:must |should )?never|(?:do|must|should) not|don't|avoid)|(?P<modal>always|must|should"
    r"|only))? ?"
    r"(?P<verb>(?:use|using|run|running|prefer) )?(?P<object>.+)"
)
_CONTRAST = re.compile(r",? (?:instead of|rather than|over|(?:and |but )?(?:not|never)(?: use)?) ")
_EXCEPTION = re.compile(r"(?i)\b(?:unless|except\w*|otherwise|overrid\w+|either)\b")
_CONDITION = re.compile(r"\b(?:if|when\w*|only|for|in|on|or)\b")
_TERM = re.compile(r"[\w@.+#/:=-]*[\w+#]")
_FILLER = frozenset({"a", "an", "the", "any", "all", "your", "always", "ever", "please", "instead"})
# A project chooses one term of each group.
_EXCLUSIVE_GROUPS = frozendict(
    {
        stem_word(term): group
        for group in ("tabs spaces", "npm pnpm yarn bun", "single double", "camelcase snake_case kebab-case pascalcase")
        for term in group.split()
    }
)


class RulePair(NamedTuple):
    rule: RuleText
    other: RuleText


def _may_apply_together(first: RuleText, second: RuleText) -> bool:
    if (
        first.globs
        and second.globs
        and not any(globs_may_overlap(*pair) for pair in product(first.globs, second.globs))
    ):
        return False
    if first.is_on_demand and second.is_on_demand and first.file != second.file:
        return False
    return _extract_scope_terms(first.headings) == _extract_scope_terms(second.headings)


@lru_cache(maxsize=4096)
def _extract_scope_terms(headings: tuple[str, ...]) -> frozenset[str]:
    """Return the parts of `headings` that limit the rules below them. A lead-in does so as a whole."""
    return frozenset(
        term
        for heading in map(str.lower, headings)
        if not heading.startswith("# ")
        for term in (_SCOPE_TERM.findall(heading.lstrip("# ")) if heading.startswith("#") else [heading.strip()])
    )


class _TextFeatures(NamedTuple):
    words: frozenset[str]
    # These must match exactly: code spans, numbers, and the words after a negation or another qualifier.
    exact_terms: frozenset[object]


def find_duplicates(subjects: Sequence[RuleText], rules: Sequence[RuleText]) -> Iterator[RulePair]:
    """Yield the pairs of `rules` that include one of `subjects`, and in which `other` has every word of `rule`.

    Copies that no agent loads together, such as those in AGENTS.md and CLAUDE.md, are not duplicates.
    """
    texts = {rule: _LIST_NUMBER.sub("", rule.text) for rule in rules}
    literals = {rule: frozenset(_LITERAL.findall(text)) for rule, text in texts.items()}
    # Stemming is slow, so skip each text whose set of literals is unique.
    literal_counts = Counter(literals.values())
    features_by_rule = {
        rule: _extract_features(texts[rule], literal_set)
        for rule, literal_set in literals.items()
        if literal_counts[literal_set] > 1
    }
    postings: defaultdict[object, list[RuleText]] = defaultdict(list)
    for rule, features in features_by_rule.items():
        for word in features.words:
            postings[word, features.exact_terms].append(rule)
    subject_set, reported = set(subjects), set()
    # Of two equal rules, the later one is reported.
    for rule, features in reversed(features_by_rule.items()):
        if len(features.words) < _MIN_WORDS:
            continue
        rarest = min((postings[word, features.exact_terms] for word in features.words), key=len)
        for other in rarest[:_MAX_COMPARISONS]:
            if other is rule or other in reported or subject_set.isdisjoint((rule, other)):
                continue
            if _is_near_subset(features, features_by_rule[other]) and _is_redundant(rule, other):
                reported.add(rule)
                yield RulePair(rule, other)
                break


def _is_near_subset(features: _TextFeatures, other: _TextFeatures) -> bool:
    return features.words <= other.words and len(features.words) >= _MIN_WORD_OVERLAP * len(other.words)


def _is_redundant(rule: RuleText, other: RuleText) -> bool:
    if rule.agents is not None and other.agents is not None and rule.agents.isdisjoint(other.agents):
        return False
    if rule.text.startswith("<!--") or _BOLD_LABEL.findall(rule.text) != _BOLD_LABEL.findall(other.text):
        return False
    if _DESCRIPTION.match(rule.text) and not _MODAL.search(rule.text):
        return False
    # Steps of procedures, labels and code samples recur for good reasons.
    is_fragment = _LIST_NUMBER.match(rule.text) or rule.text.rstrip("*\n").endswith(":") or _CODE_BLOCK.match(rule.text)
    if rule.headings and (is_fragment or (rule.headings != other.headings and len(rule.text.split()) < 5)):
        return False
    return _may_apply_together(rule, other)


def _extract_features(text: str, literals: frozenset[str]) -> _TextFeatures:
    qualifiers = {
        ("not" if _NEGATION.fullmatch(match[0]) else match[0].lower(), *stem_text(match[1])[:2])
        for match in _QUALIFIER.finditer(text)
    }
    return _TextFeatures(frozenset(stem_text(text)), frozenset({*qualifiers, *literals}))


class _Claim(NamedTuple):
    """A rule asserts `value` for `topic`. Claims with one topic and different values contradict each other."""

    topic: tuple[str, ...]
    value: bool | str


def find_contradictions(rules: Sequence[RuleText]) -> Iterator[RulePair]:
    """Yield each of `rules` that contradicts an earlier one, with that rule as `other`."""
    earlier_rules: defaultdict[tuple[str, ...], defaultdict[bool | str, list[RuleText]]]
    earlier_rules = defaultdict(lambda: defaultdict(list))
    for rule in rules:
        claims = list(_iter_claims(rule))
        opponents = (
            other
            for claim in claims
            for value, others in earlier_rules[claim.topic].items()
            if value != claim.value
            for other in others[:_MAX_COMPARISONS]
        )
        if other := next((other for other in opponents if _may_apply_together(rule, other)), None):
            yield RulePair(rule, other)
        for claim in claims:
            earlier_rules[claim.topic][claim.value].append(rule)


def _iter_claims(rule: RuleText) -> Iterator[_Claim]:
    if _EXCEPTION.search(rule.text) or any(map(_EXAMPLE_HEADING.search, rule.headings)):
        return
    text = re.sub(r"^\s*(?:[-*+]|\d+[.)]) |\*\*", "", _CODE_BLOCK.sub("", rule.text)).replace("’", "'").lower()
    for clause in _CLAUSE_END.split(re.sub(r" \(((?:not|never) [^()]*)\)", r", \1", text)):
        # The rest of the rule depends on this condition or label.
        if re.match(r"(?:if|when|for|in|on)\b", clause) or clause.rstrip().endswith(":"):
            return
        if directive := _DIRECTIVE.fullmatch(" ".join(clause.split())):
            yield from _parse_directive(directive)


def _parse_directive(directive: re.Match[str]) -> Iterator[_Claim]:
    if directive["negation"]:
        yield _Claim(_extract_terms(directive["object"].partition(", use ")[0]), False)
        return
    preferred, *rejected = _CONTRAST.split(directive["object"]) if directive["verb"] else [directive["object"]]
    terms = _extract_terms(preferred)
    if len(terms) < 2 and not directive["verb"]:
        return
    yield _Claim(terms, True)
    if len(rejected) == 1:
        # In `use tabs, not spaces, for indentation`, the purpose belongs to both alternatives.
        alternative, *purpose = re.split(r",? (?=(?:for|in|when|to) )", rejected[0], maxsplit=1)
        if purpose or not _CONDITION.search(preferred):
            yield _Claim(_extract_terms(" ".join([alternative, *purpose])), False)
        terms += _extract_terms(" ".join(purpose))
        yield _Claim(terms, True)
    if directive["verb"] and (command := re.fullmatch(r"(`[^`]+`) (?:before|after) .+", preferred)):
        yield _Claim(_extract_terms(command[1]), True)
    yield from _iter_choice_claims(terms, is_directive=bool(directive["verb"] or directive["modal"]))


def _iter_choice_claims(terms: tuple[str, ...], *, is_directive: bool) -> Iterator[_Claim]:
    """Yield a claim if `terms` choose one of several exclusive options, or set a numeric limit."""
    is_limit = not {"indent", "length", "limit", "maximum", "max", "under"}.isdisjoint(terms)
    if "indent" in terms and len(styles := {"tab", "space"}.intersection(terms)) == 1:
        scope = [term for term in terms if term not in ("indent", "tab", "space", "with", "for") and not term.isdigit()]
        yield _Claim(("<indentation>", *scope), styles.pop())
    for index, term in enumerate(terms):
        group = "<number>" if term.isdigit() and is_limit else _EXCLUSIVE_GROUPS.get(term) if is_directive else None
        if group and len(terms) > 1:
            yield _Claim((*terms[:index], group, *terms[index + 1 :]), term)


def _extract_terms(text: str) -> tuple[str, ...]:
    return tuple(stem_word(term) for term in _TERM.findall(text) if term not in _FILLER)
