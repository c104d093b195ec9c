"""Find which sentences and bundled files of a capability its guards declare in `covers`."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from capkit.library.capability import Capability, Guard
from capkit.text.sentences import WORD, Sentence, split_sentences

_MAX_TITLE_WORDS = 3
_DIRECTIVE = re.compile(
    r"(?i)\b(?:never|always|must|shall|should|no|not|cannot|\w+n['’]t|avoid|only|forbidden|prohibited|banned)\b"
    r"|^[\W\d_]*(?:use|prefer|keep|ask)\s(?!cases?\b)|[.!]$"
)


def find_uncovered(capability: Capability) -> list[str]:
    """Return the sentences, then the paths of the bundled files, that no guard of `capability` covers."""
    guards = capability.get_guards("guard")
    if any(guard.covers_all for guard in guards):
        return []
    sentences = _list_sentences(capability)
    quotations = {quotation for guard in guards for quotation in guard.covers}
    covered = {sentence for quotation in quotations for sentence in _match_quotation(quotation, capability, sentences)}
    # A guard needs no `covers` for the only sentence.
    if not all(guard.covers_nothing for guard in guards) and len(set(sentences)) == 1:
        covered.update(sentences)
    uncovered_sentences = [sentence for sentence in dict.fromkeys(sentences) if sentence not in covered]
    return [*uncovered_sentences, *sorted(capability.bundled_files.keys() - quotations)]


def find_unmatched_quotations(capability: Capability, guard: Guard) -> list[str]:
    """Return the items of `guard.covers` that identify neither a sentence nor a bundled file of `capability`."""
    quotations = [quotation for quotation in guard.covers if quotation not in capability.bundled_files]
    if not quotations:
        return []
    sentences = [*_list_sentences(capability), *(sentence.text for sentence in split_sentences(capability.text))]
    return [quotation for quotation in quotations if not _match_quotation(quotation, capability, sentences)]


def is_one_sentence(quotation: str, capability: Capability) -> bool:
    """Return whether `quotation` identifies exactly one sentence of `capability`."""
    return len(_match_quotation(quotation, capability, _list_sentences(capability))) == 1


def get_coverage_claims(capability: Capability) -> set[tuple[str, str | None]]:
    """Return a (guard digest, normalized quotation) pair for each item of `covers`. `all` has the quotation None."""
    guards = capability.get_guards("guard")
    claims = {(guard.digest, _normalize_words(quotation)) for guard in guards for quotation in guard.covers}
    return {*claims, *((guard.digest, None) for guard in guards if guard.covers_all)}


def _list_sentences(capability: Capability) -> list[str]:
    """List the sentences that need coverage. An imported heading is deleted with the last capability under it."""
    headings = split_sentences("".join(capability.contract.get("origin", {}).get("headings", {}).values()))
    directives = [heading.text for heading in headings if _DIRECTIVE.search(heading.text)]
    sentences = [sentence for sentence in split_sentences(capability.text) if not _is_title(sentence)]
    return [*directives, *_join_introduced_code(sentences)]


def _is_title(sentence: Sentence) -> bool:
    is_short = len(WORD.findall(sentence.text)) <= _MAX_TITLE_WORDS
    return sentence.is_heading and is_short and not _DIRECTIVE.search(sentence.text)


def _join_introduced_code(sentences: Sequence[Sentence]) -> Iterator[str]:
    """Yield the text of each sentence. One that ends in a colon includes the first line of the code block after it."""
    index = 0
    while index < len(sentences):
        sentence, *following = sentences[index : index + 2]
        introduces_code = sentence.text.endswith(":") and not sentence.is_code and following and following[0].is_code
        yield f"{sentence.text} {following[0].text}" if introduces_code else sentence.text
        index += 2 if introduces_code else 1


def _match_quotation(quotation: str, capability: Capability, sentences: Sequence[str]) -> set[str]:
    """Return the sentences that `quotation` contains in full, or else the only sentence that contains it."""
    if quotation in capability.bundled_files or not WORD.search(quotation):
        return set()
    quoted = _normalize_words(" ".join(sentence.text for sentence in split_sentences(quotation)))
    normalized = {sentence: _normalize_words(sentence) for sentence in sentences}
    if equal := {sentence for sentence, words in normalized.items() if words == quoted}:
        return equal
    if containing := {sentence for sentence, words in normalized.items() if quoted in words}:
        return containing if len(containing) == 1 else set()
    if quoted not in _normalize_words(" ".join(sentences)):
        return set()
    return {sentence for sentence, words in normalized.items() if words in quoted}


def _normalize_words(text: str) -> str:
    """Reduce `text` to case-folded words, padded with spaces so that a substring test matches whole words only."""
    return f" {' '.join(WORD.findall(unicodedata.normalize('NFC', text).casefold()))} "
