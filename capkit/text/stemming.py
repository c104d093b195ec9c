"""Tokenize and stem English text, to compare tasks, notes and capabilities."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

import Stemmer

# Chinese, Japanese and Thai have no spaces between words, so each pair of characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+")
_CHARACTER_PAIR = re.compile(rf"(?=([{_UNSPACED}]{{2}}))")

_FUNCTION_WORDS = """
    a about above after again against all also always am an and any anything are aren as at be because been before
    being below between both but by can could couldn d did didn do does doesn doing don down during each else even ever
    every few for from had has have having he her here him his how i if in into is isn it its just let ll m may me might
    more most much must my never no nor not now of off on once only or other our out over own please re s same shall
    she should so some something such t than that the their them then there these they this those through to too under
    until up us ve very was we were what when whenever where whether which while who why will with without won would
    you your
"""
# Common in all tasks. Document frequency identifies such words in a large library, but not in a small one.
_COMMON_TASK_WORDS = """
    add ask best better change check code create current file find first fix follow get give go good help keep know
    like look make need new next one project put right rule run say see set show start take tell thing think three time
    try two update use user want way work write
"""

_STOP_WORDS = frozenset(_FUNCTION_WORDS.split())


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`, without stop words."""
    normalized = unicodedata.normalize("NFKC", text).casefold()
    words = (
        _WORD.findall(normalized)
        if normalized.isascii()
        else _WORD.findall(normalized) + _CHARACTER_PAIR.findall(normalized)
    )
    return [word for word in words if word not in _STOP_WORDS]


@lru_cache(maxsize=200_000)
def stem_word(word: str) -> str:
    # A stemmer cannot be shared between threads, and creating one is cheap.
    return str(Stemmer.Stemmer("english", 0).stemWord(word))


COMMON_STEMS = frozenset(map(stem_word, _COMMON_TASK_WORDS.split()))


def stem_text(text: str) -> list[str]:
    return list(map(stem_word, split_words(text)))


@lru_cache(maxsize=4096)
def get_stem_set(text: str) -> frozenset[str]:
    """Return the stems of `text`. The result is cached, because a server compares each goal with many tasks."""
    return frozenset(stem_text(text))


def list_bigrams(sequence: list[str]) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(sequence)]
