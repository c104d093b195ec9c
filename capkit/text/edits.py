"""Classify an edit of a text as a correction, a removal or new text.

An edit is new text unless it is provably one of the others. A correction changes only the formatting, replaces a known
misspelling with its one correct spelling, or replaces a path or command with the one that it was renamed to.
"""

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, pairwise
lazy import importlib.metadata
lazy import subprocess
lazy from difflib import SequenceMatcher, get_close_matches

from capkit.documents.encoding import decode_lossless
lazy from capkit.text.canonical import Statement, canonicalize_file, parse_statements

# Returns whether the path or command in the first argument was renamed to that in the second.
type RenamePredicate = Callable[[str, str], bool]

TASK_RUNNER_PATTERN = r"make|just|(?:npm|pnpm|yarn|bun|mise) run|npm|pnpm|yarn"
# A command with its task; a word, path or identifier; or any other character.
_TOKEN = re.compile(
    rf"(?:{TASK_RUNNER_PATTERN}) \w(?:[\w:-]*\w)?(?![\w/]|\.\w)|[\w./-]*[\w/](?:['’](?:t|re|ll|ve)\b)?|.", re.DOTALL
)
# A word in one case or with an initial capital. Anything else is an identifier, a path or a number.
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z'’]+|[A-Z]{4,}")
_ASCII_WORD = re.compile(r"[A-Za-z]+")
_LITERAL_PREFIXES = frozenset("@$#%<{\\=")
_LITERAL_SUFFIXES = frozenset("(=>}")
_MIN_SPELLING_SIMILARITY = 0.5
# Each is compared with every removed word.
_MAX_COMPARED_WORDS = 8


class EditKind(IntEnum):
    """Ordered by the evidence that the edit needs."""

    CORRECTION = 0
    # Whole statements were deleted, and the others are at most corrected.
    REMOVAL = 1
    NEW_TEXT = 2


@dataclass(frozen=True, slots=True)
class Edit:
    kind: EditKind
    # The statements of the new version that the old one lacks, in that position. Not empty for new text.
    added_sentences: tuple[str, ...] = ()


def _reject_renames(old: str, new: str) -> bool:
    return False


def has_new_words(before: str, after: str) -> bool:
    """Return whether `after` gains a word that no correction of `before` explains. False proves nothing.

    This detects most new text without the cost of parsing Markdown.
    """
    old_lines, new_lines = Counter(before.split("\n")), Counter(after.split("\n"))
    old, new = (
        Counter(chunk.rstrip(".,;:!?") for line in lines.elements() for chunk in line.split())
        for lines in (old_lines - new_lines, new_lines - old_lines)
    )
    # `npm test` and `npm run test` are one token each.
    added = [word for word in (new - old).elements() if _ASCII_WORD.fullmatch(word) and word != "run"]
    removed_text = " ".join((old - new).elements())
    # Formatting keeps every word, and a correction replaces one token with one.
    if len(added) > len(re.findall(r"\w+", removed_text)):
        return True
    removed = {*_ASCII_WORD.findall(removed_text), *_PLAIN_WORD.findall(removed_text)}
    reformatted = {word.lower() for word in removed}
    candidates = [word for word in dict.fromkeys(added) if word.lower() not in reformatted]
    return any(
        not get_close_matches(word, removed, 1, _MIN_SPELLING_SIMILARITY) and not _can_be_reference(word, after)
        for word in candidates[:_MAX_COMPARED_WORDS]
    )


def _can_be_reference(word: str, text: str) -> bool:
    """Return whether `word`, which has only letters, may be a file such as Makefile, or a task in `text`."""
    words = _ASCII_WORD.findall(text)
    return word.endswith("file") or any(
        current == word and (previous == "run" or re.fullmatch(TASK_RUNNER_PATTERN, previous))
        for previous, current in pairwise(words)
    )


def classify_markdown_edit(before: str, after: str, is_renamed: RenamePredicate = _reject_renames) -> Edit:
    """Classify the edit that turns the Markdown text `before` into `after`."""
    if before == after:
        return Edit(EditKind.CORRECTION)
    old, new = parse_statements(before), parse_statements(after)
    matcher = _StatementMatcher(old, is_renamed)
    if len(old) == len(new) and all(
        first.structure == second.structure and matcher.is_correction(first, second)
        for first, second in zip(old, new, strict=True)
    ):
        return Edit(EditKind.CORRECTION)
    added = list(matcher.iter_new(new, lambda _: True))
    is_shorter = sum(len(item.text) for item in new) < sum(len(item.text) for item in old) or len(new) < len(old)
    if not added and is_shorter:
        return Edit(EditKind.REMOVAL)
    # Otherwise only the structure differs, as when a list item moves to another level.
    restructured = (second for first, second in zip(old, new, strict=False) if first.structure != second.structure)
    return Edit(EditKind.NEW_TEXT, tuple(map(_quote_statement, added or list(restructured) or new)))


def classify_file_edit(name: str, before: bytes, after: bytes, is_renamed: RenamePredicate = _reject_renames) -> Edit:
    """Classify an edit of the file `name`, which is Markdown, a script or data."""
    old_text, new_text = decode_lossless(before), decode_lossless(after)
    if name.endswith((".md", ".mdc", ".markdown")):
        return classify_markdown_edit(old_text, new_text, is_renamed)
    if before == after or canonicalize_file(name, before) == canonicalize_file(name, after):
        return Edit(EditKind.CORRECTION)
    # A line that ends with a backslash continues on the next one.
    old, new = (re.split(r"(?<!\\)(?<!\\\r)\n", text) for text in (old_text, new_text))
    if len(new) < len(old) and _is_subsequence(new, old):
        return Edit(EditKind.REMOVAL)
    known_lines = set(old)
    return Edit(EditKind.NEW_TEXT, tuple(line.strip() for line in new if line not in known_lines) or (name,))


def find_new_statements(
    known: Sequence[Statement], statements: Iterable[Statement], is_renamed: RenamePredicate = _reject_renames
) -> Iterator[Statement]:
    """Yield the `statements` that are not corrections of `known` ones under the same headings and lead-ins.

    A known statement may move within its section or to another file, but the steps of a numbered list keep their order.
    """
    return _StatementMatcher(known, is_renamed).iter_new(statements, lambda item: "ordered_list" in item.containers)


def has_only_renames(before: str, after: str, is_renamed: RenamePredicate) -> bool:
    """Return whether the literal text `after` equals `before`, except for renamed paths and commands."""
    replacements = _list_replacements(before, after)
    return replacements is not None and all(is_renamed(item.old, item.new) for item in replacements)


@dataclass(frozen=True, slots=True)
class _Replacement:
    old: str
    new: str
    # The text before the token, and the character after it.
    prefix: str
    suffix: str


def _list_replacements(before: str, after: str) -> list[_Replacement] | None:
    """Return the tokens that differ between the two texts, or None unless each replaces one word or path."""
    old, new = _tokenize(before), _tokenize(after)
    if len(old) != len(new):
        return None
    replacements, offset = [], 0
    for old_token, new_token in zip(old, new, strict=True):
        end = offset + len(old_token)
        if old_token != new_token:
            if len(old_token) == 1 or len(new_token) == 1:
                return None
            replacements.append(_Replacement(old_token, new_token, before[:offset], before[end : end + 1]))
        offset = end
    return replacements


@functools.lru_cache(maxsize=4096)
def _tokenize(text: str) -> Sequence[str]:
    return _TOKEN.findall(text)


class _StatementMatcher:
    """Match the statements of a new version with the `known` ones of an old version."""

    def __init__(self, known: Sequence[Statement], is_renamed: RenamePredicate) -> None:
        self._known, self._is_renamed = known, is_renamed
        self._literals = {*statement.literals for statement in known}
        self._indexes_by_text: dict[str, list[int]] = defaultdict(list)
        self._indexes_by_kind: dict[Hashable, list[int]] = defaultdict(list)
        for index, statement in enumerate(known):
            self._indexes_by_text[statement.text].append(index)
            self._indexes_by_kind[_get_kind(statement)].append(index)
        self._has_same_context = functools.cache(self._compare_contexts)

    def iter_new(self, statements: Iterable[Statement], is_ordered: Callable[[Statement], bool]) -> Iterator[Statement]:
        """Yield the `statements` that match no known one. Consecutive `is_ordered` ones must match in order."""
        last_ordered, previous = -1, None
        for statement in statements:
            last_ordered = last_ordered if is_ordered(statement) else -1
            # Most statements are unchanged, so the search for a corrected one is rarely reached.
            candidates = chain(self._indexes_by_text[statement.text], self._indexes_by_kind[_get_kind(statement)])
            matches = (
                index
                for index in candidates
                if index > last_ordered and self._is_match(self._known[index], statement)
                if previous is None or not statement.continues_block or self._can_continue(previous, index)
            )
            if (previous := next(matches, None)) is None:
                yield statement
            elif is_ordered(statement):
                last_ordered = previous

    def _can_continue(self, previous: int, index: int) -> bool:
        """Return whether the known sentence `index` can directly follow `previous` in a paragraph.

        After another sentence, one such as "This is optional" would have another meaning.
        """
        following = self._known[previous + 1 : index + 1]
        is_adjacent = len(following) == 1 and not following[0].starts_list_item
        return is_adjacent or (bool(following) and all(statement.continues_block for statement in following))

    def is_correction(self, old: Statement, new: Statement) -> bool:
        if old.text == new.text:
            return True
        replacements = _list_replacements(old.text, new.text)
        return replacements is not None and all(
            self._is_spelling_fix(old, item) or self._is_reference_fix(old, item) for item in replacements
        )

    def _is_reference_fix(self, statement: Statement, replacement: _Replacement) -> bool:
        # Outside a code span, "make sure" is not a command.
        is_phrase = " " in replacement.old and statement.is_prose and replacement.prefix.count("`") % 2 == 0
        return not is_phrase and self._is_renamed(replacement.old, replacement.new)

    def _is_match(self, old: Statement, new: Statement) -> bool:
        if _get_kind(old) != _get_kind(new) or not self._has_same_context(old.parent, new.parent):
            return False
        return self.is_correction(old, new) or bool(new.parts and _is_subsequence(new.parts, old.parts))

    def _compare_contexts(self, old: Statement | None, new: Statement | None) -> bool:
        return old is new if old is None or new is None else self._is_match(old, new)

    def _is_spelling_fix(self, statement: Statement, replacement: _Replacement) -> bool:
        # A token such as "make suer" was read as a command.
        (old_runner, _, old), (new_runner, _, new) = replacement.old.rpartition(" "), replacement.new.rpartition(" ")
        prefix = replacement.prefix
        # Inside a sentence, an initial capital marks a name.
        is_name = old.istitle() and statement.kind in ("p", "tr") and re.search(r"[\w,] \Z", prefix)
        return bool(
            statement.is_prose
            and old_runner == new_runner
            and _PLAIN_WORD.fullmatch(old)
            and not is_name
            and old not in self._literals
            and prefix[-1:] not in _LITERAL_PREFIXES
            and replacement.suffix not in _LITERAL_SUFFIXES
            and SequenceMatcher(None, old, new).ratio() >= _MIN_SPELLING_SIMILARITY
            and _list_spelling_corrections(old) == [new]
        )


def _get_kind(statement: Statement) -> Hashable:
    """Return the kind of `statement`, without its heading level and list type. A quotation is no instruction."""
    return "h" if statement.kind.startswith("h") else statement.kind, "blockquote" in statement.containers


@functools.cache
def _list_spelling_corrections(word: str) -> list[str]:
    """Return the corrections of `word` in the list of known misspellings of the `typos` program.

    An edit distance to a dictionary word would also "correct" names, such as pydantic to pedantic.
    """
    program = next(file for file in importlib.metadata.files("typos") or () if file.stem == "typos").locate()
    command = [str(program), "--isolated", "--format", "json", "-"]
    output = subprocess.run(command, input=word.encode(), capture_output=True, check=False).stdout
    return [
        *(record["corrections"] or ()) for record in map(json.loads, output.splitlines()) if record.get("typo") == word
    ]


def _quote_statement(statement: Statement) -> str:
    return statement.text if statement.is_prose else " ".join(statement.parts) or statement.text


def _is_subsequence[T](items: Iterable[T], sequence: Iterable[T]) -> bool:
    remaining = iter(sequence)
    return all(item in remaining for item in items)
