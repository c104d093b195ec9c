"""Splitting Markdown into blocks and sentences. Every source line that contains a word belongs to a block."""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

lazy from markdown_it import MarkdownIt
lazy from markdown_it.token import Token

from capkit.documents.encoding import find_front_matter

# A dataclass evaluates its annotations, which would import markdown-it. An alias is evaluated only on demand.
type _Tokens = Sequence[Token]

CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", re.DOTALL)
# Scripts that are written without spaces are tokenized by character.
WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u9fff]+")

_CONTAINERS = ("bullet_list", "ordered_list", "blockquote")
_SENTENCE_END = re.compile(
    r"""
    (?<!\b[eE]\.g)(?<!\b[iI]\.e)(?<!\bvs)(?<!\bcf)(?!(?<=\betc)\.\s+[a-z])[.!?;…।؟]["'”’)\]*_~]*\s+
    | [。！？；]
    | (?<=[a-z]{2})[.!](?=[A-Z][a-z]+\s)  # The space after the sentence is missing.
    # One unpunctuated instruction on each line, which starts with a capital letter, a bullet, a symbol or an emoji.
    | \n(?=[\s*_]*[A-ZÀ-ÖØ-Þ\u0391-\u03a9\u0400-\u042f·•‣・\u2190-\u2bff\U0001f300-\U0001faff])
    | <br\s*/?> | </(?:li|p)> | (?=<!--) | -->
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Block:
    # `p`, `h1` to `h6`, `tr`, `code` followed by the fence's language, or `raw`.
    kind: str
    # The enclosing lists and quotations, outermost first.
    containers: tuple[str, ...]
    source: str
    inline_tokens: _Tokens = ()
    starts_list_item: bool = False
    # The one-based numbers of its source lines.
    lines: range = range(0)

    @property
    def is_code(self) -> bool:
        return self.kind.startswith("code")


@dataclass(frozen=True, slots=True)
class Sentence:
    text: str
    # The kind and the containers of its block.
    kind: str = "p"
    containers: tuple[str, ...] = ()

    @property
    def is_heading(self) -> bool:
        return self.kind.startswith("h")

    @property
    def is_code(self) -> bool:
        return self.kind.startswith("code")


def split_sentences(markdown: str) -> list[Sentence]:
    """Return the sentences of `markdown` in order. A heading, a table row and a line of code each count as one."""
    return [
        Sentence(" ".join(part.split()), block.kind, block.containers)
        for block in parse_blocks(markdown)
        for part in (block.source.split("\n") if block.is_code else split_prose(block.source))
        if WORD.search(part)
    ]


def parse_blocks(markdown: str) -> list[Block]:
    """Return the leaf blocks of `markdown` in order. Unrendered lines, such as link definitions, are `raw`."""
    source = re.sub(r"\r\n?", "\n", markdown)
    blocks: dict[int, Block] = {}
    if (front_matter := find_front_matter(source)) and front_matter.is_unambiguous:
        block_source = front_matter.source.removesuffix("\n")
        blocks[0] = Block("code front-matter", (), block_source, lines=range(1, block_source.count("\n") + 2))
        source = "\n" * block_source.count("\n") + source.removeprefix(block_source)
    lines = source.split("\n")
    unparsed_lines = dict(enumerate(lines, 1))
    for block in _parse_leaf_blocks(source, lines):
        blocks[block.lines.start] = block
        for number in block.lines:
            unparsed_lines.pop(number, None)
    for number, line in unparsed_lines.items():
        if WORD.search(line):
            blocks[number] = Block("raw", (), line, lines=range(number, number + 1))
    return [blocks[index] for index in sorted(blocks)]


def _parse_leaf_blocks(source: str, lines: Sequence[str]) -> Iterator[Block]:
    containers: tuple[str, ...] = ()
    starts_list_item = False
    tokens = _get_parser().parse(source)
    for index, token in enumerate(tokens):
        name = token.type.rpartition("_")[0]
        if name in _CONTAINERS:
            label = f"{name}{token.attrs.get('start', '')}"
            containers = (*containers, label) if token.nesting > 0 else containers[:-1]
        starts_list_item |= token.type == "list_item_open"
        if token.map is None:
            continue
        children: Sequence[Token] = ()
        if token.type in ("paragraph_open", "heading_open"):
            kind, text, children = token.tag, tokens[index + 1].content, tokens[index + 1].children or ()
        elif token.type in ("fence", "code_block"):
            kind, text = f"code {token.info.strip()}", token.content
        elif token.type == "html_block":
            kind, text = "raw", token.content
        elif token.type == "tr_open":
            kind, text, children = "tr", lines[token.map[0]], _list_row_tokens(tokens, index)
        else:
            continue
        yield Block(kind, containers, text, children, starts_list_item, range(token.map[0] + 1, token.map[1] + 1))
        starts_list_item = False


def _list_row_tokens(tokens: Sequence[Token], row_index: int) -> list[Token]:
    """Return the inline tokens of the table row that opens at `row_index`, with the closing token of each cell."""
    following = (tokens[index] for index in range(row_index, len(tokens)))
    row = takewhile(lambda token: token.type != "tr_close", following)
    return [*([token] if token.nesting < 0 else token.children or ()) for token in row]


def find_section_lines(markdown: str, titles: Collection[str]) -> set[int]:
    """Return the numbers of the lines below each heading in `titles`, up to the next heading of its level or higher.

    Titles are compared by their words, so case, punctuation and the form `project-map` make no difference.
    """
    title_words = [WORD.findall(title.casefold()) for title in titles]
    headings = [block for block in parse_blocks(markdown) if block.kind[0] == "h" and not block.containers]
    lines: set[int] = set()
    for index, heading in enumerate(headings):
        if WORD.findall(heading.source.casefold()) in title_words:
            ends = (other.lines.start for other in headings[index + 1 :] if other.kind <= heading.kind)
            lines.update(range(heading.lines.start, next(ends, markdown.count("\n") + 2)))
    return lines


def split_prose(text: str) -> Iterator[str]:
    """Yield the sentences of the paragraph `text`. Concatenated, they equal it."""
    masked_text = CODE_SPAN.sub(lambda span: "`" * len(span[0]), text)
    start = 0
    for boundary in _SENTENCE_END.finditer(masked_text):
        yield text[start : boundary.end()]
        start = boundary.end()
    yield text[start:]


@functools.cache
def _get_parser() -> MarkdownIt:
    return MarkdownIt("commonmark").enable("table")
