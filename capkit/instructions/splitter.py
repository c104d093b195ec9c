"""Split Markdown into self-contained sections that are small enough to test, and derive their IDs and goals."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Literal, NamedTuple

lazy from markdown_it import MarkdownIt
lazy from markdown_it.tree import SyntaxTreeNode

from capkit.documents.encoding import find_front_matter
from capkit.library.layout import is_portable_path

# A "text" block starts a section, and a "continuation" joins the previous one. A "structure" block stays hand-written
# because it affects many sections: front matter, a paragraph of only `@path` imports, or an unbalanced HTML tag.
type BlockRole = Literal["heading", "text", "continuation", "structure"]

# The heading level of a lead-in, which is a short line that introduces a list. It ranks below every real heading.
_LEAD_IN_LEVEL = 7
_BOLD_LINE = re.compile(r"\s*(\*\*|__)[^*_]+\1:?\s*")
_CONTINUATION_START = re.compile(
    r"\s*(?:[-*+]\s+)?(?:(?:That|These|Those|It|Then|Otherwise|Instead|However|But|Or|Why|For example)\b"
    r"|This (?!repo|project|file|package|code|directory|folder))"
)
# Directly above a list, a forward reference or a bare label gives the items their meaning.
_FORWARD_REFERENCE = re.compile(r"(?i)\b(?:(?:these|the following)\b[^.\n]{0,80}|below)\.?\s*\Z")
_LABEL = re.compile(r"\s*(?:[^\s.]+ ){0,5}[^\s.。]+\s*")
_TAG = re.compile(r"<(/?)(?!(?:br|hr|img|source|input)\b)[a-z][\w-]*(?:\s[^<>]*)?(?<!/)>", re.IGNORECASE)
_IMPORTS = re.compile(r"(?:\s*@\S+)+\s*")

_FALLBACK_ID = "rule"
# These can be in any ID: the fallback, and what redaction leaves.
_GENERIC_ID_WORDS = (_FALLBACK_ID, "secret", "email")
_MAX_ID_LENGTH = 56
_MAX_GOAL_LENGTH = 120
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a all also an and any are as at be been by can do each for from has have how i if in into is it its must of
        on or our please should so that the their them then there these they this those to us we what when where which
        will with you your""",
    )
)
# An ID that ends in one of these lacks the word that it is about.
_INCOMPLETE_WORDS = frozenset(
    re.findall(
        r"\w+", "after always before but doesnt dont every instead never no not only over run than use via without"
    )
)
# A label that only adds emphasis, or an opening clause that only says when the rule applies.
_PREAMBLE = re.compile(
    r"(?i)^\W*(?:(?:critical|important|note|warning|tip|remember|rule)\W*:"
    r"|(?:when|whenever|if|in addition|also)\b[^,`]{0,60},)"
)
_MARKUP = re.compile(
    r"<!--.*?-->|\]\([^)\n]*\)|^\s*(?:[-*+>]|\d+[.)]|#+)\s+|^(?:```|~~~).*?$|\*\*"
    # The opening bracket of a link. Other brackets are content, as in `#[test]`.
    r"|\[(?=(?:[^][]|\[[^][]*\])*\]\()",
    re.MULTILINE | re.DOTALL,
)


class LineSpan(NamedTuple):
    """Complete source lines, with the preceding blank lines as `gap`. `number` is the 1-based number of the first
    line.
    """

    number: int
    gap: str
    text: str


@dataclass(frozen=True, slots=True)
class Section:
    headings: tuple[LineSpan, ...]
    body: LineSpan


class _Block(NamedTuple):
    role: BlockRole
    start: int
    # The level of a heading, or of a text block that is a heading without a body.
    level: int = 0


def split_markdown(text: str) -> list[Section]:
    """Split `text` into sections. Front matter, imports and tags that enclose several blocks are in none."""
    lines = re.findall(r"[^\n]*\n", text)
    match = find_front_matter(text)
    # With a blank line in it, the text between two `---` lines is more likely to be instructions.
    front_matter = match.source if match and match.is_unambiguous and "\n\n" not in match.source else ""
    # The parser would treat a lone carriage return as a line ending, unlike `lines`.
    body = "\n" * front_matter.count("\n") + text.removeprefix(front_matter).replace("\r", " ")
    root = SyntaxTreeNode(MarkdownIt().enable("table").disable("inline").parse(body))
    blocks = [_Block("structure", 0)] if front_matter else []
    blocks = _merge_continuations(
        blocks + [block for block in _classify_blocks(root.children, lines) if lines[block.start].strip()], lines
    )
    sections: list[Section] = []
    open_headings: list[tuple[int, LineSpan]] = []
    consumed_line_count = 0
    for block, end in zip(blocks, [*(block.start for block in blocks[1:]), len(lines)], strict=False):
        end = next(line for line in range(end, block.start, -1) if lines[line - 1].strip())
        chunk, consumed_line_count = (
            LineSpan(
                block.start + 1, "".join(lines[consumed_line_count : block.start]), "".join(lines[block.start : end])
            ),
            end,
        )
        open_headings = [heading for heading in open_headings if not block.level or heading[0] < block.level]
        if block.role == "heading":
            open_headings.append((block.level, chunk))
        elif block.role == "text":
            sections.append(Section(tuple(heading for _, heading in open_headings), chunk))
    return sections


def _classify_blocks(nodes: list[SyntaxTreeNode], lines: list[str]) -> Iterator[_Block]:
    previous, introduces = "", False
    for node, following in zip(nodes, [*nodes[1:], None], strict=False):
        start, source = _get_start_line(node), _get_source_text(node, lines)
        precedes_list = node.type == "paragraph" and _is_rule_list(following, lines)
        is_label = precedes_list and _LABEL.fullmatch(source) is not None
        refers_forward = _is_introduction(source) or (precedes_list and _FORWARD_REFERENCE.search(source) is not None)
        is_introduced, introduces = introduces, refers_forward or is_label
        is_lead_in = precedes_list and refers_forward and _is_one_sentence(source)
        # A lead-in applies only to the block directly below it.
        level = _LEAD_IN_LEVEL if previous else 0
        previous = source
        if node.type == "heading" or (is_lead_in and not is_introduced):
            yield _Block("heading", start, int(node.tag[1]) if node.type == "heading" else _LEAD_IN_LEVEL)
            previous, introduces = "", False
        elif _is_rule_list(node, lines) and not is_introduced:
            for index, item in enumerate(node.children):
                role: BlockRole = "continuation" if _CONTINUATION_START.match(lines[_get_start_line(item)]) else "text"
                yield _Block(role, _get_start_line(item), 0 if index else level)
        elif _is_structure(node, source):
            yield _Block("structure", start, level)
        else:
            starts_section = (
                node.type == "paragraph" and not is_introduced and (is_label or not source.lstrip()[:1].islower())
            )
            yield _Block(
                "text" if starts_section and not _CONTINUATION_START.match(source) else "continuation", start, level
            )


def _merge_continuations(blocks: list[_Block], lines: list[str]) -> list[_Block]:
    """Merge continuations into the preceding text block. A heading without a body becomes text, as it may be a rule."""
    merged: list[_Block] = []
    first_text = next((number for number, line in enumerate(lines) if line.strip()), None)
    if first_text is not None and (not blocks or blocks[0].start > first_text):
        # Link reference definitions belong to no block.
        merged.append(_Block("text", first_text))
    was_empty = False
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        is_empty = block.role == "heading" and (following is None or 0 < following.level <= block.level)
        after_text = bool(merged) and merged[-1].role == "text"
        if is_empty and was_empty and block.level == merged[-1].level:
            continue
        if block.role != "continuation" or not after_text:
            merged.append(block._replace(role="text") if is_empty or block.role == "continuation" else block)
        was_empty = is_empty
    return merged


def _is_structure(node: SyntaxTreeNode, source: str) -> bool:
    if node.type == "html_block" and not source.lstrip().startswith("<!"):
        slashes = _TAG.findall(source)
        return slashes.count("/") != slashes.count("")
    return node.type == "paragraph" and _IMPORTS.fullmatch(source) is not None


def _is_introduction(source: str) -> bool:
    return source.rstrip("*_ \n").endswith((":", "\uff1a")) or _BOLD_LINE.fullmatch(source) is not None


def _is_one_sentence(source: str) -> bool:
    return source.count("\n") == 1 and ". " not in source and "@" not in source


def _is_rule_list(node: SyntaxTreeNode | None, lines: list[str]) -> bool:
    """Return whether `node` is a list of independent rules, rather than of steps or names."""
    if node is None or node.type != "bullet_list":
        return False
    items = [_get_source_text(item, lines).split()[1:] for item in node.children]
    return 2 * sum(len(words) >= 4 or "".join(words[-1:]).endswith((".", "!", "。")) for words in items) >= len(items)


def _get_start_line(node: SyntaxTreeNode) -> int:
    return node.map[0] if node.map else 0


def _get_source_text(node: SyntaxTreeNode, lines: list[str]) -> str:
    return "".join(lines[slice(*node.map)]) if node.map else ""


def split_title_words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKD", text).casefold()
    return re.findall(r"[a-z0-9]+", re.sub(r"['’\u0300-\u036f]", "", folded))


def get_first_sentence(text: str) -> str:
    opening = _MARKUP.sub("", text[:2000]).strip().partition("\n\n")[0]
    line = "".join(character for character in " ".join(opening.split()) if character.isprintable())
    sentence = re.split(r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?]) ", line)[0].rstrip(".:")
    return sentence if len(sentence) <= _MAX_GOAL_LENGTH else f"{sentence[:_MAX_GOAL_LENGTH].rsplit(' ', 1)[0]}..."


def extract_keywords(text: str, limit: int = 4) -> str:
    """Return the first `limit` content words of the main clause of `text`, and more if those end mid-phrase."""
    sentence = get_first_sentence(text).replace("[", "")
    main_clause = _PREAMBLE.sub("", sentence)
    words = [word for word in split_title_words(main_clause) if word not in _STOP_WORDS]
    words = words if len(words) > 1 else [word for word in split_title_words(sentence) if word not in _STOP_WORDS]
    while limit < len(words) and words[limit - 1] in _INCOMPLETE_WORDS:
        limit += 1
    return " ".join(words[:limit])


def is_id_derived_from(name: str, texts: Iterable[str]) -> bool:
    known = {word[:_MAX_ID_LENGTH] for text in texts for word in (*split_title_words(text), *_get_opening_words(text))}
    return all(word.isdigit() or word in _GENERIC_ID_WORDS or word in known for word in name.split("-"))


def generate_id_candidates(titles: Sequence[str], contexts: Sequence[str] = ()) -> Iterator[str]:
    """Yield IDs: the first non-empty of `titles`, then that prefixed by each of `contexts`, then with numeric
    suffixes.
    """
    title = next((words for text in (*titles, *contexts) if (words := split_title_words(text))), [_FALLBACK_ID])
    prefixed_titles = (
        [*(word for word in split_title_words(context)[:2] if word not in title), *title] for context in contexts
    )
    yield from filter(is_portable_path, map(_join_id_words, chain([title], prefixed_titles)))
    yield from (f"{_join_id_words(title)}-{number}" for number in count(2))


def _get_opening_words(text: str) -> list[str]:
    """Return the words of the first sentence. `[` separates no words, so `row[0]` keeps the ID of earlier imports."""
    return split_title_words(get_first_sentence(text).replace("[", ""))


def _join_id_words(words: list[str]) -> str:
    name = words[0][:_MAX_ID_LENGTH]
    for word in words[1:]:
        if len(name) + len(word) >= _MAX_ID_LENGTH:
            break
        name += f"-{word}"
    return name
