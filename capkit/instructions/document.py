"""An instruction file as lines: locate the text of capabilities in it, and cut out, replace or insert that text.

Lines are compared by their letters and digits, so a formatter changes no location. Whether located text still means
the same is for `alignment` to decide. Inserting a text and removing it again restores the file. Every line index in
this module is zero-based.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple
lazy import difflib

from capkit.documents.encoding import BOM, encode_lossless, normalize_newlines
from capkit.instructions.front_matter import split_front_matter
from capkit.instructions.markers import QuotedLines, find_quoted_lines, find_tool_blocks, split_lines
from capkit.instructions.render import Fragment
from capkit.storage import hash_bytes
lazy from capkit.instructions.splitter import Section, split_markdown
lazy from capkit.text.stemming import get_stem_set

LIST_ITEM = re.compile(r" {0,3}(?:[-*+]|\d{1,9}[.)])\s")
_ATX_HEADING = re.compile(r" {0,3}(#{1,6})(?:\s|\Z)")
_SETEXT_UNDERLINE = re.compile(r" {0,3}(?:(=+)|-+)\s*")
_LIST_NUMBER = re.compile(r"(?m)^[ \t>]*\d{1,9}[.)](?=\s)")
_NOT_ALPHANUMERIC = re.compile(r"[^\w\n]+")
_ASCII_PUNCTUATION = bytes(code for code in range(128) if not chr(code).isalnum() and chr(code) != "\n")
# Chinese and Japanese have no spaces, so each character is a token.
_TOKEN_PATTERN = r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+"

# An edited text must have this Dice coefficient of tokens with the original, and an edited heading this ratio.
_MIN_TEXT_SIMILARITY, _MIN_HEADING_SIMILARITY = 0.5, 0.75
_MIN_CONTAINED_TOKENS = 2


class Match(NamedTuple):
    span: range
    # The version that has the same letters and digits. None if the text is only similar.
    version: Fragment | None


def compute_line_keys(text: str) -> list[str]:
    """Return the letters and digits of each line of `text`, without list numbers."""
    text = _LIST_NUMBER.sub("", text.removesuffix("\n"))
    # Deleting bytes is much faster than the substitution, which then has few matches.
    text = text.encode(errors="surrogatepass").translate(None, _ASCII_PUNCTUATION).decode(errors="surrogatepass")
    return (text if text.isascii() else _NOT_ALPHANUMERIC.sub("", text)).split("\n")


class Document:
    def __init__(self, source: str, *, has_front_matter: bool = False, newline: str = "\n") -> None:
        """Parse `source`. Unless `has_front_matter`, a leading `---` block is text, as in AGENTS.md.

        `newline` is the line ending for new lines if the first line does not end in CRLF.
        """
        text = source.removeprefix(BOM)
        self.has_front_matter = has_front_matter
        self._bom = BOM if source.startswith(BOM) else ""
        self._has_final_newline = not text or text.endswith("\n")
        self.newline = "\r\n" if text.partition("\n")[0].endswith("\r") else newline
        # Each line has its own line ending, the last one too.
        self.lines = split_lines(text if self._has_final_newline else text + self.newline)
        self.front_matter = split_front_matter(self.get_text(range(len(self.lines))))[0] if has_front_matter else ""
        self.body_start = self.front_matter.count("\n")
        self._occurrences: dict[str, list[range]] = {}

    def get_text(self, span: range) -> str:
        return normalize_newlines("".join(self.lines[span.start : span.stop]))

    def render(self, lines: Sequence[str]) -> str:
        """Join `lines`, with the byte-order mark and the final newline of this document."""
        text = "".join(lines)
        return self._bom + (text if self._has_final_newline else _remove_final_newline(text))

    def convert_to_lines(self, text: str) -> list[str]:
        return split_lines(text.replace("\n", self.newline))

    def is_blank(self, index: int) -> bool:
        """Return whether the line `index` is blank, or outside the body."""
        return not self.body_start <= index < len(self.lines) or self.lines[index].isspace()

    @cached_property
    def quoted(self) -> QuotedLines:
        return find_quoted_lines(self.lines)

    @cached_property
    def tool_lines(self) -> set[int]:
        """The lines of the blocks that other tools manage."""
        return {index for block in find_tool_blocks(self.lines).values() for index in block}

    @cached_property
    def heading_levels(self) -> dict[int, int]:
        """The level of each heading, by the index of its first line, in file order."""
        levels = {}
        for index, line in enumerate(self.lines):
            if line[0] not in "#=- " or index < self.body_start or index in self.quoted.indexes:
                continue
            if heading := _ATX_HEADING.match(line):
                levels[index] = len(heading[1])
            underline = _SETEXT_UNDERLINE.fullmatch(line) if self.is_blank(index - 2) else None
            if underline and not self.is_blank(index - 1) and self.lines[index - 1][0].isalnum():
                levels[index - 1] = 1 if underline[1] else 2
        return levels

    @cached_property
    def _keys(self) -> list[str]:
        return compute_line_keys("".join(self.lines))

    @cached_property
    def _indexes_by_key(self) -> Mapping[str, list[int]]:
        indexes = defaultdict(list)
        for index, key in enumerate(self._keys):
            indexes[key].append(index)
        return indexes

    @cached_property
    def _joined_keys(self) -> tuple[str, list[int]]:
        """All keys as one string, and the offset in it of each line and of the end."""
        return "".join(self._keys), [0, *accumulate(map(len, self._keys))]

    def find_occurrences(self, text: str) -> list[range]:
        """Return the runs of whole lines of the body that have the letters and digits of `text`, in file order."""
        if text not in self._occurrences:
            spans = self._search_text(text.strip("\n")) if text.strip() else ()
            self._occurrences[text] = [span for span in spans if span.start >= self.body_start]
        return self._occurrences[text]

    def _search_text(self, text: str) -> Iterator[range]:
        keys, lines = compute_line_keys(text), text.split("\n")
        needle = "".join(keys)
        if not needle:
            spans = (range(index, index + len(lines)) for index in self._indexes_by_key.get("", ()))
            yield from (span for span in spans if self.get_text(span).split() == text.split())
            return
        joined, offsets = self._joined_keys
        starts = [offsets[index] for index in self._indexes_by_key.get(next(filter(None, keys)), ())]
        starts = [start for start in starts if joined.startswith(needle, start)]
        # Only a text that was wrapped differently needs the linear search.
        for start in starts or _find_all(joined, needle):
            first, stop = bisect_right(offsets, start) - 1, bisect_left(offsets, start + len(needle))
            if offsets[first] == start and offsets[stop] == start + len(needle):
                yield range(
                    self._extend_over_markup(first, -1, _count_markup_lines(lines, keys)),
                    self._extend_over_markup(stop - 1, 1, _count_markup_lines(lines[::-1], keys[::-1])) + 1,
                )

    def _extend_over_markup(self, index: int, step: int, count: int) -> int:
        """Move `index` by `step` over up to `count` lines that have only punctuation, such as a closing fence."""
        following = index + step
        while count and self.body_start <= following < len(self.lines) and not self._keys[following]:
            if not self.is_blank(following):
                index, count = following, count - 1
            following += step
        return index

    def find_heading(self, text: str, before: int) -> range | None:
        """Return the last occurrence of the heading or lead-in `text` above the line `before`."""
        spans = self.find_occurrences(text)
        count = bisect_left(spans, before, key=lambda span: span.start)
        return next((span for span in reversed(spans[:count]) if span.start not in self.quoted.indexes), None)

    def find_parent_heading(self, text: str, span: range, claimed: Collection[int]) -> range | None:
        """Return the heading or lead-in `text`, or an edited form of it, if `span` is directly under it.

        Headings in the lines `claimed` belong to other capabilities, and are skipped.
        """
        nearest = self._find_nearest_heading(span, claimed)
        while nearest >= 0 and self._precedes_markup(nearest):
            nearest = self._find_nearest_heading(range(nearest - 1, nearest), claimed) if nearest else -1
        heading = self.find_heading(text, span.start)
        if heading and heading.start >= nearest:
            return heading
        key = "".join(compute_line_keys(text))
        for index in reversed(range(max(nearest, self.body_start), span.start)):
            if index not in claimed and difflib.get_close_matches(key, [self._keys[index]], 1, _MIN_HEADING_SIMILARITY):
                return range(index, index + 1)
        return None

    def _find_nearest_heading(self, span: range, claimed: Collection[int]) -> int:
        """Return the first line of the heading that `span` is directly under, or -1."""
        starts = self._heading_starts
        above = (starts[position] for position in reversed(range(bisect_left(starts, span.start))))
        # A text that is itself a heading is not under the headings of its own level.
        level = self.heading_levels.get(span.start, 7)
        outer = (index for index in above if self.heading_levels[index] < level)
        return next((index for index in outer if index not in claimed and index not in self.tool_lines), -1)

    @cached_property
    def _heading_starts(self) -> list[int]:
        return list(self.heading_levels)

    def _precedes_markup(self, index: int) -> bool:
        """Return whether an import or an HTML tag follows the heading `index`. 0.2.0 recorded no such heading."""
        following = next((line for line in range(index + 1, len(self.lines)) if not self.is_blank(line)), index)
        return self.lines[following].startswith(("@", "<"))

    def split_sections(self) -> list[Section]:
        """Return the sections of the body, outside the blocks of other tools."""
        skipped = {*range(self.body_start), *self.tool_lines}
        lines = ("\n" if index in skipped else line for index, line in enumerate(self.lines))
        return split_markdown(normalize_newlines("".join(lines)))

    def list_blocks(self, claimed: Collection[int]) -> list[range]:
        """Return the paragraphs, list items, headings and code blocks that are outside the lines `claimed`."""
        blocks: list[range] = []
        for index in range(self.body_start, len(self.lines)):
            if self.is_blank(index) or index in claimed or index in self.tool_lines:
                continue
            line, is_adjacent = self.lines[index], bool(blocks) and blocks[-1].stop == index
            is_nested = index in self.quoted.indexes or line[0] in " \t"
            is_boundary = LIST_ITEM.match(line) or self.heading_levels.keys() & {index, index - 1}
            gap = range(blocks[-1].stop if blocks else 0, index)
            if blocks and ((is_nested and all(map(self.is_blank, gap))) or (is_adjacent and not is_boundary)):
                blocks[-1] = range(blocks[-1].start, index + 1)
            else:
                blocks.append(range(index, index + 1))
        return blocks


def _remove_final_newline(text: str) -> str:
    return text.removesuffix("\r\n" if text.endswith("\r\n") else "\n")


def _find_all(text: str, needle: str) -> Iterator[int]:
    offset = -1
    while (offset := text.find(needle, offset + 1)) >= 0:
        yield offset


def _count_markup_lines(lines: Sequence[str], keys: Sequence[str]) -> int:
    leading = takewhile(lambda pair: not pair[1], zip(lines, keys, strict=False))
    return 0 if keys[0] else sum(bool(line.strip()) for line, _ in leading)


def locate_versions(document: Document, versions: Mapping[str, Sequence[Fragment]]) -> dict[str, Match]:
    """Assign disjoint lines of `document` to the IDs of `versions`, which lists the texts that each may have there.

    The longest text wins, so a rule that another one quotes is not found inside it.
    """
    if len(versions) == 1:
        # Most files are one skill.
        [(only_name, (first, *_))] = versions.items()
        body = range(document.body_start + first.gap.count("\n"), len(document.lines))
        if first.text and document.get_text(body) == first.text and document.is_blank(body.start - 1):
            return {only_name: Match(body, first)}
    candidates = [
        (name, Match(span, version))
        for name, fragments in versions.items()
        for version in fragments
        for span in document.find_occurrences(version.text)
    ]
    # A capability's own unclosed fence must not hide the capabilities below it.
    covered = {index for _, match in candidates for index in match.span} if document.quoted.indexes else set()
    quoted = find_quoted_lines(document.lines, covered).indexes if covered else set()
    candidates = [(name, match) for name, match in candidates if match.span.start not in quoted]
    uses = Counter(key for name, match in candidates for key in (name, *match.span))
    matches = {name: match for name, match in candidates if all(uses[key] == 1 for key in (name, *match.span))}
    contested = [(name, match) for name, match in candidates if name not in matches]
    claimed: set[int] = set()
    for name, match in sorted(contested, key=lambda candidate: _rank_match(document, candidate[1])):
        if name not in matches and claimed.isdisjoint(match.span):
            matches[name] = match
            claimed.update(match.span)
    for name, fragments in versions.items():
        # A file with only front matter.
        if name not in matches and (empty := next((item for item in fragments if not item.text), None)):
            matches[name] = Match(range(document.body_start, document.body_start), empty)
    return matches


def _rank_match(document: Document, match: Match) -> tuple[int, ...]:
    span, version = match
    assert version is not None
    heading = version.parent_heading
    return (
        -sum(map(len, compute_line_keys(version.text))),
        span.start in document.tool_lines,
        bool(heading) and document.find_parent_heading(heading, span, ()) is None,
        -sum(document.find_heading(text, span.start) is not None for text in version.headings.values()),
        document.get_text(span) != version.text,
        not document.is_blank(span.start - 1) and not LIST_ITEM.match(document.lines[span.start]),
        span.start,
        version.position or 0,
    )


def locate_edited_texts(
    document: Document, texts: Mapping[str, str], claimed: Collection[int], accepts: Callable[[str, range], bool]
) -> dict[str, range]:
    """Assign to each ID of `texts` the most similar run of blocks outside `claimed` that `accepts` allows."""
    blocks = document.list_blocks(claimed) if texts else []
    block_tokens = [_count_tokens(document.get_text(block)) for block in blocks]
    candidates = []
    for name, text in texts.items():
        tokens = _count_tokens(text)
        token_count = tokens.total()
        for first, first_block in enumerate(blocks):
            if tokens.keys().isdisjoint(block_tokens[first]):
                continue
            if first_block.start in document.heading_levels and not text.lstrip().startswith("#"):
                continue
            remaining, shared_count, run_count, stop = tokens.copy(), 0, 0, first_block.start
            for position in range(first, len(blocks)):
                block = blocks[position]
                if run_count > 2 * token_count or not all(map(document.is_blank, range(stop, block.start))):
                    break
                shared = block_tokens[position] & remaining
                remaining.subtract(shared)
                shared_count, run_count = shared_count + shared.total(), run_count + block_tokens[position].total()
                stop, similarity = block.stop, 2 * shared_count / (token_count + run_count)
                # A text that was only extended or only shortened can be far from its original.
                is_contained = shared_count == min(token_count, run_count) >= _MIN_CONTAINED_TOKENS
                if similarity >= _MIN_TEXT_SIMILARITY or is_contained:
                    candidates.append((-similarity, first_block.start, stop, name))
                # A text of one line is one block, or else it would take the short rules beside it.
                if text.count("\n") <= 1:
                    break
    spans: dict[str, range] = {}
    taken: set[int] = set()
    for _, start, stop, name in sorted(candidates):
        if name not in spans and taken.isdisjoint(span := range(start, stop)) and accepts(name, span):
            spans[name] = span
            taken.update(span)
    return spans


def _count_tokens(text: str) -> Counter[str]:
    return Counter(re.findall(_TOKEN_PATTERN, text.casefold()))


_BULLET = re.compile(r"[-*+] ")
_HASH_MODULUS = 2**61 - 1


def rewrite_spans(
    document: Document, replacements: Mapping[range, str], removals: Mapping[range, Iterable[str]]
) -> list[str]:
    """Return the lines of `document` with `replacements` applied and the spans of `removals` cut out.

    `removals` maps a span to the headings above it. Each of those goes too if nothing else remains under it.
    """
    removed = {index for span in removals for index in span}
    headings = {
        heading
        for span, texts in removals.items()
        for text in texts
        if (heading := document.find_heading(text, span.start))
    }
    for heading in sorted(headings, key=lambda heading: -heading.start):
        if _is_empty_section(document, heading, removed):
            removed.update(heading)
    new_texts = {span.start: _fit_replacement(document, span, text) for span, text in replacements.items()}
    replaced = {index for span in replacements for index in span}
    lines = document.lines[: document.body_start]
    # The runs of blank lines since the last retained line. A removal separates two runs.
    gaps: list[list[str]] = [[]]
    for index in range(document.body_start, len(document.lines) + 1):
        is_end = index == len(document.lines)
        if index in removed:
            gaps.append([])
        elif index in new_texts or (not is_end and index not in replaced and not document.is_blank(index)):
            lines += gaps[0] if len(lines) == document.body_start else gaps[0 if len(gaps[0]) >= len(gaps[-1]) else -1]
            lines += document.convert_to_lines(new_texts[index]) if index in new_texts else [document.lines[index]]
            gaps = [[]]
        elif not is_end and index not in replaced:
            gaps[-1].append(document.lines[index])
    return [*lines, *gaps[-1]]


def _is_empty_section(document: Document, heading: range, removed: Collection[int]) -> bool:
    below = (index for index in range(heading.stop, len(document.lines)) if index not in document.tool_lines)
    following = next((index for index in below if index not in removed and not document.is_blank(index)), None)
    if following is None:
        return True
    if level := document.heading_levels.get(heading.start):
        return document.heading_levels.get(following, level + 1) <= level
    return not LIST_ITEM.match(document.lines[following])


def _fit_replacement(document: Document, span: range, text: str) -> str:
    """Return `text` as a list item if it is one line, and replaces a list item that has neighbours."""
    bullet = _BULLET.match(document.lines[span.start]) if span else None
    if not bullet or LIST_ITEM.match(text) or (document.is_blank(span.start - 1) and document.is_blank(span.stop)):
        return text
    if _is_one_line(text):
        return bullet[0] + text
    return ("" if document.is_blank(span.start - 1) else "\n") + text + ("" if document.is_blank(span.stop) else "\n")


def _is_one_line(text: str) -> bool:
    return text.count("\n") == 1 and not text.startswith(("#", "|", "<", ">", "@", " "))


class _Slot(NamedTuple):
    """A position at which a rule can be inserted without separating text that belongs together."""

    # The line below the text that the rule follows.
    line: int
    # The first line of the heading above it, or -1.
    heading: int
    # The bullet of the list of rules above it, if any. None if that list has a lead-in, such as "Never:".
    bullet: str | None = ""
    precedes_list: bool = False
    is_section_end: bool = False


def insert_fragments(
    document: Document, located: Mapping[range, Fragment], fragments: Collection[Fragment], avoided: Container[int] = ()
) -> list[str]:
    """Return the lines of `document` with `fragments` added.

    `located` are the capabilities that it already has. No new rule follows one of the lines `avoided`.
    """
    inserter = _Inserter(document, located)
    imported = [fragment for fragment in fragments if fragment.position is not None]
    inserter.add_imported(sorted(imported, key=lambda fragment: (fragment.position, fragment.id)))
    admitted = [fragment for fragment in fragments if fragment.position is None]
    for fragment in sorted(admitted, key=lambda fragment: _hash_text(fragment.id)):
        inserter.add_admitted(fragment, avoided)
    return list(inserter.render_lines())


def _hash_text(text: str) -> int:
    return int(hash_bytes(encode_lossless(text))[:15], 16)


class _Inserter:
    def __init__(self, document: Document, located: Mapping[range, Fragment]) -> None:
        self._document, self._located = document, located
        # By line index, the texts to insert above that line. Each starts with its own blank lines.
        self._insertions: dict[int, list[str]] = defaultdict(list)
        # Text below a fence that is never closed would be code.
        unclosed = document.quoted.unclosed_index
        is_owned = any(unclosed in span for span in located)
        self._end = self._skip_blank_lines_above(len(document.lines) if unclosed is None or is_owned else unclosed)

    def render_lines(self) -> Iterator[str]:
        document = self._document
        for index in range(len(document.lines) + 1):
            if texts := self._insertions.get(index):
                text = "".join(texts)
                is_tight = document.is_blank(index) or text.endswith("\n\n") or self._joins_list(texts[-1], index)
                yield from document.convert_to_lines(text if is_tight else f"{text}\n")
            yield from document.lines[index : index + 1]

    def _joins_list(self, text: str, index: int) -> bool:
        return bool(LIST_ITEM.match(text.lstrip("\n")) and LIST_ITEM.match(self._document.lines[index]))

    def _skip_blank_lines_above(self, index: int) -> int:
        while index > self._document.body_start and self._document.is_blank(index - 1):
            index -= 1
        return index

    def _get_gap(self, index: int, text: str) -> str:
        """Return the blank line that `text` needs above it at `index`: none at the top, or in a list."""
        document, earlier = self._document, self._insertions.get(index)
        if not earlier and index == document.body_start:
            return ""
        above = earlier[-1].strip("\n") if earlier else document.lines[self._find_block_start(index - 1)]
        is_loose = document.is_blank(index) and LIST_ITEM.match("".join(document.lines[index + 1 : index + 2]))
        return "" if _BULLET.match(text) and _BULLET.match(above) and not is_loose else "\n"

    def _find_block_start(self, index: int) -> int:
        while index > self._document.body_start and self._document.lines[index][0].isspace():
            index -= 1
        return index

    def _find_section_end(self, index: int) -> int:
        """Return the line below the last text between the line `index` and the next heading or block of a tool."""
        document = self._document
        following = range(index, self._end)
        stop = next((line for line in following if line in self._headings or line in document.tool_lines), self._end)
        return max(self._skip_blank_lines_above(stop), index)

    @cached_property
    def _headings(self) -> dict[int, int]:
        """The levels of the headings outside the text of capabilities and other tools, by line index."""
        claimed = {index for span in self._located for index in span[1:]} | self._document.tool_lines
        return {index: level for index, level in self._document.heading_levels.items() if index not in claimed}

    def add_imported(self, fragments: Sequence[Fragment]) -> None:
        """Put each of `fragments`, which are in order, beside its former neighbours and under its headings."""
        neighbours = sorted(
            (fragment.position, span.start, span.stop, fragment)
            for span, fragment in self._located.items()
            if fragment.position is not None
        )
        last: tuple[int, int, Fragment] | None = None
        for fragment in fragments:
            rank = bisect_right(neighbours, fragment.position or 0, key=lambda neighbour: neighbour[0])
            above = neighbours[rank - 1] if rank else None
            below = neighbours[rank] if rank < len(neighbours) else None
            follows_above = above is not None and _has_same_headings(above[3], fragment)
            # The first item of a list precedes the second, and does not follow the paragraph above it.
            is_first_item = below is not None and fragment.gap and not below[3].gap
            if below and _has_same_headings(below[3], fragment) and (not follows_above or is_first_item):
                self._insertions[below[1]].append(fragment.text + below[3].gap)
                continue
            if above and follows_above:
                index, heading_count = above[2], len(fragment.headings)
            elif (
                last
                and last[0] == rank
                and (shared := _count_shared_headings(last[2], fragment)) >= len(self._find_headings(fragment))
            ):
                index, heading_count = last[1], shared
            else:
                index, heading_count = self._find_home(fragment, above and above[2], below and below[3])
            headings = "".join(list(fragment.headings.values())[heading_count:])
            text = headings + fragment.gap + fragment.text
            keeps_gap = follows_above or (last and last[1] == index) or self._end == self._document.body_start
            if not keeps_gap:
                text = text.lstrip("\n")
                text = self._get_gap(index, text) + text
            self._insertions[index].append(text)
            last = rank, index, fragment

    def _find_headings(self, fragment: Fragment) -> list[range]:
        """Return the outer headings of `fragment` that the document has, each inside the section of the one before."""
        spans: list[range] = []
        start, stop = 0, len(self._document.lines)
        for text in fragment.headings.values():
            occurrences = (span for span in self._document.find_occurrences(text) if start <= span.start < stop)
            if span := next((span for span in occurrences if span.start not in self._document.quoted.indexes), None):
                level = self._headings.get(span.start, 7)
                later = (index for index, other in self._headings.items() if index > span.start and other <= level)
                spans, start, stop = [*spans, span], span.stop, next(later, stop)
            else:
                break
        return spans

    def _find_home(self, fragment: Fragment, above_stop: int | None, below: Fragment | None) -> tuple[int, int]:
        """Return where `fragment` goes if no neighbour has its headings, and how many of those are above that line."""
        document, headings = self._document, self._find_headings(fragment)
        start = headings[-1].stop if headings else document.body_start
        if len(headings) == len(fragment.headings):
            if not headings or headings[-1].start in self._headings:
                return self._find_section_end(start), len(headings)
            # The list of a lead-in may have a paragraph below it, so join the list at the top.
            return start, len(headings)
        if above_stop is not None and above_stop >= start:
            return self._find_section_end(above_stop), len(headings)
        return (self._find_section_end(start) if headings or below else self._end), len(headings)

    def add_admitted(self, fragment: Fragment, avoided: Container[int]) -> None:
        """Put `fragment` into the slot that a hash of its ID selects, so that two branches seldom select the same.

        Each slot is hashed with the line above it, so that other changes to the file do not change the selection.
        """
        text = fragment.text
        slots = [slot for slot in self._slots if slot.line - 1 not in avoided and _can_fill_slot(slot, text)]
        heading = self._select_heading(fragment, {slot.heading for slot in slots})
        slots = [slot for slot in slots if heading in (None, slot.heading)]
        id_hash = _hash_text(fragment.id)
        slot = min(slots, key=lambda slot: id_hash * self._slots[slot] % _HASH_MODULUS, default=_Slot(self._end, -1))
        if slot.bullet and _is_one_line(text) and not LIST_ITEM.match(text):
            text = slot.bullet + text
        self._insertions[slot.line].append(self._get_gap(slot.line, text) + text)

    def _select_heading(self, fragment: Fragment, headings: Collection[int]) -> int | None:
        """Return the one of `headings` that `fragment` names as its section, or else that has most of its words."""
        titles = {index: self._document.lines[index] for index in sorted(headings) if index >= 0}
        if fragment.section:
            key = "".join(compute_line_keys(fragment.section)).casefold()
            if named := [index for index, title in titles.items() if compute_line_keys(title)[0].casefold() == key]:
                return named[0]
        stems = get_stem_set(fragment.text) if titles else frozenset()
        scores = {
            index: len(stems & get_stem_set(title)) / len(get_stem_set(title))
            for index, title in titles.items()
            # The title of the file is no topic.
            if index != min(self._headings) and get_stem_set(title)
        }
        best = max(scores, key=scores.__getitem__, default=None)
        return best if best is not None and scores[best] >= 0.5 else None

    @cached_property
    def _slots(self) -> dict[_Slot, int]:
        """Every slot, with a hash of the line above it."""
        document, end = self._document, self._end
        if end == document.body_start:
            return {}
        interior = {index for span in self._located for index in span[1:]}
        starts = {span.start for span in self._located}
        heading_starts = list(self._headings)
        bullets: dict[int, str | None] = {self._skip_blank_lines_above(index): "" for index in (*heading_starts, end)}
        for section in (section for section in document.split_sections() if section.body.number <= end):
            start, body = section.body.number - 1, section.body.text
            has_lead_in = bool(section.headings) and section.headings[-1].number - 1 not in document.heading_levels
            bullet = body[:2] if _BULLET.match(body) and not re.search(r"\n\S", body) else ""
            if not has_lead_in and start not in self._headings:
                bullets.setdefault(self._skip_blank_lines_above(start), "")
            bullets[start + body.count("\n")] = None if has_lead_in else bullet
        slots = {}
        for index, bullet_text in sorted(bullets.items()):
            following = next((line for line in range(index, end) if not document.is_blank(line)), None)
            is_section_end = following is None or following in self._headings
            precedes_list = following is not None and LIST_ITEM.match(document.lines[following]) is not None
            is_in_tool_block = {index - 1, index} <= document.tool_lines
            if index in interior or index > end or is_in_tool_block or (bullet_text is None and not is_section_end):
                continue
            # The first text of a file or a section introduces it, unless it is a rule too.
            is_top = index == document.body_start or index - 1 in self._headings
            if is_top and following is not None and (following not in starts or is_section_end or precedes_list):
                continue
            rank = bisect_right(heading_starts, index - 1)
            heading = heading_starts[rank - 1] if rank else -1
            slot = _Slot(index, heading, bullet_text, precedes_list, is_section_end)
            slots[slot] = _hash_text(document.lines[index - 1].strip())
        return slots


def _can_fill_slot(slot: _Slot, text: str) -> bool:
    if re.search(r"(?m)^#{1,6} ", text):
        return slot.is_section_end
    if _BULLET.match(text):
        return bool(slot.bullet) or (slot.bullet is not None and not slot.precedes_list)
    return not slot.precedes_list or (bool(slot.bullet) and _is_one_line(text) and not LIST_ITEM.match(text))


def _has_same_headings(first: Fragment, second: Fragment) -> bool:
    return len(first.headings) == len(second.headings) == _count_shared_headings(first, second)


def _count_shared_headings(first: Fragment, second: Fragment) -> int:
    pairs = zip(first.headings.values(), second.headings.values(), strict=False)
    differences = (index for index, (ours, theirs) in enumerate(pairs) if ours.strip() != theirs.strip())
    return next(differences, min(len(first.headings), len(second.headings)))
