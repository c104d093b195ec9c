"""Find the terms that a note or a rule affirms and negates, by matching common English patterns."""

import functools
import re
from dataclasses import dataclass

from capkit.text.stemming import stem_text, stem_word

_WORD = re.compile(r"(?<!\w)-{1,2}[A-Za-z][\w-]*|\d+(?:\.\d+)*|[\u3040-\u9fff]|[^\W_]+|[,;:!?]|\.(?!\w)")
_NEGATION = re.compile(r"n['’]t\b|\b(?:instead of|rather than|in place of|no longer)\b", re.IGNORECASE)
_PREFERENCE = re.compile(r"\b(prefer|favou?r|choose)(.*?)\b(?:over|to)\b", re.IGNORECASE)
_NEGATION_WORDS = frozenset({"not", "no", "never", "without", "avoid", "stop", "dont", "cannot", "off"})
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """
        a about again agent all also always an and any are as at be because been being but by ca can could did do does
        each every for from get go goes had has have here i if in into is it its just may me must my need needs of on
        only or our out please prefer put putting should so than that the their them then there these they this through
        to up us use used uses using want was we were when where which while will with wo would you your""",
    )
)
# Each word is normalized to the first word of its group.
_SYNONYM_GROUPS = (
    "run ran execute invoke",
    "write wrote written",
    "edit modify change touch",
    "remove delete",
    "dependency package library",
    "directory folder",
    "documentation docs doc docstring document",
    "log logger",
    "lint linter",
    "error exception",
    "config configuration settings",
    "environment env",
    "database db",
    "repository repo",
    "variable var",
    "indent indentation",
    "build built",
    "pr pull",
    "temporary temp tmp",
    "authorization authorisation authentication auth",
    "production prod",
    "development dev",
    "argument arg parameter param",
    "identifier id",
    "colour color",
    "licence license",
    "javascript js",
    "typescript ts",
    "kubernetes k8s",
    "virtualenv venv",
)
_REPORT_PATTERN = re.compile(
    r"^(?:(?:the|this|it|you) (?:(?!is |are )\S+ ){0,3}|hard-)?(?:\w+[^e\W]ed|ran|wrote|made|broke|built|said|took"
    r"|kept|caught)\b"
    r"|\b(?:was|were|did|failed(?! \w+s\b)|forgot|left|went|gave|agent|because|missing|ha[sd]|with no|lacks"
    r"|leaves|again|too|still|blindly)\b|^(?:this|it) |^\w+ \w{2,}[^e\W]ed (?!\w+s\b)",
    re.IGNORECASE,
)
_RULE_PATTERN = re.compile(r"^(?:always|never|use|prefer|avoid|do\W+not)\b|\b(?:should|must)\b", re.IGNORECASE)

# It must directly precede the phrase: "never skip `make check`" does not forbid `make check`.
_PROHIBITION = (
    r"(?i)(?:\b(?:never|not|don['’]t|avoid|stop) (?:use|run|call|write|import|using) "
    r"|, (?:not|never) |\b(?:instead of|rather than|avoid) )"
)
_FORBIDDEN_CODE = re.compile(
    _PROHIBITION + r"`([^`\n]+)`(?! (?:without|unless|before|after|in|on|for|when|if|with|outside|except)\b)"
)
_TOKEN = re.compile(r"[-./]*\w(?:[^\s`]*\w)?|\S")
_MAX_PHRASE_WORDS = 4
_TECHNICAL = re.compile(r"[\d_/.=]|(?<!\w)-")
_LEADING_INTERJECTION = re.compile(r"(?i)^(?:no|nope|wrong)[,.!:]+\s+(\S)")


@dataclass(frozen=True, slots=True)
class NoteAnalysis:
    # The stems of the words that carry meaning, in order.
    terms: tuple[str, ...]
    # The first term after each "not", "never" or "instead of".
    negated_terms: frozenset[str]
    # The note describes an event. Its polarity is the opposite of the rule that was violated.
    is_report: bool
    # The note is an instruction. Many notes are neither a report nor a rule.
    is_rule: bool


@functools.lru_cache(maxsize=50_000)
def analyze_note(note: str) -> NoteAnalysis:
    normalized = _NEGATION.sub(" not ", _PREFERENCE.sub(r"\1\2 not ", note[:1000]))
    terms: list[str] = []
    affirmed: set[str] = set()
    negated_clauses: list[list[str]] = []
    negated = False
    for word in (word if word.startswith("-") else word.lower() for word in _WORD.findall(normalized)):
        if word in _NEGATION_WORDS or word in ",;:!?.":
            negated = word in _NEGATION_WORDS
            if negated:
                negated_clauses.append([])
        elif word not in _STOP_WORDS:
            terms.append(normalize_term(word))
            if negated:
                negated_clauses[-1].append(terms[-1])
            else:
                affirmed.add(terms[-1])
    # In "git pull, not git fetch" the "not" is about fetch.
    negated_terms = (next((term for term in clause if term not in affirmed), "") for clause in negated_clauses)
    is_rule = bool(_RULE_PATTERN.search(normalized))
    is_report = bool(_REPORT_PATTERN.search(note[:1000])) and not is_rule
    return NoteAnalysis(tuple(terms), frozenset(filter(None, negated_terms)), is_report, is_rule)


@functools.lru_cache(maxsize=50_000)
def normalize_term(word: str) -> str:
    root = _stem_unless_flag(word)
    return _load_synonyms().get(root, root)


def _stem_unless_flag(word: str) -> str:
    return word if word.startswith("-") else stem_word(word)


@functools.cache
def _load_synonyms() -> dict[str, str]:
    return {
        _stem_unless_flag(word): _stem_unless_flag(line.split()[0]) for line in _SYNONYM_GROUPS for word in line.split()
    }


def find_forbidden_texts(rule: str) -> list[str]:
    """Return the code spans that `rule` explicitly and unconditionally forbids."""
    return list(dict.fromkeys(text.strip() for text in _FORBIDDEN_CODE.findall(rule) if text.strip()))


def warns_against(rule: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `rule`, and only directly after a prohibition."""
    start = rf"(?<!\w){re.escape(phrase)}"
    return 0 < len(re.findall(start, rule)) == len(re.findall(f"{_PROHIBITION}`?{start}", rule))


def find_common_phrase(note: str, other: str) -> str | None:
    """Return the most specific phrase that both corrections, `note` and `other`, recommend."""
    words, other_tokens = list(_TOKEN.finditer(note)), f" {' '.join(_TOKEN.findall(other))} "
    runs = (words[start : start + length] for start in range(len(words)) for length in range(1, _MAX_PHRASE_WORDS + 1))
    phrases = [
        note[run[0].start() : run[-1].end()]
        for run in runs
        if all(stem_text(word[0]) for word in run)
        and run[0][0].lower() not in ("use", "run")
        and f" {' '.join(word[0] for word in run)} " in other_tokens
    ]
    # One plain word, such as "tests", would be in a wrong answer too.
    recommended = [
        phrase for phrase in phrases if not phrase.isalpha() and not warns_against(f"{note}\n{other}", phrase)
    ]
    # Both notes also name their subject, as any question must. A number, a path or code is more likely the answer.
    return max(recommended, key=lambda phrase: (_is_technical(phrase, note), len(phrase)), default=None)


def _is_technical(phrase: str, note: str) -> bool:
    return bool(_TECHNICAL.search(phrase)) or f"`{phrase}`" in note


def convert_correction_to_rule(correction: str) -> str:
    """Remove a leading interjection such as "No," from `correction`."""
    return _LEADING_INTERJECTION.sub(lambda match: match[1], correction)
