"""Recognize the marker lines in an instruction file: code fences, other tools' blocks, and Git conflicts.

capkit writes no markers. Those of releases 0.1.0 and 0.2.0 are recognized so that a build can remove them:

    <!-- capkit:begin generated, do not edit -->
    <!-- capkit run-tests blayh -->
    <!-- capkit:end -->

Every line index in this module is zero-based.
"""

import re
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

from capkit.documents.encoding import BOM

# A bridge file is a CLAUDE.md that only imports AGENTS.md. Its block had this ID.
_BRIDGE_ID = "AGENTS.md"
_CAPKIT_MARKER = re.compile(
    r"<!-- capkit(?:(?P<begin>:begin generated, do not edit)(?: [a-z]{5})?|(?P<end>:end)"
    r"| (?P<id>[a-z0-9-]{1,64}|AGENTS\.md) [a-z]{5}) -->\r?\n?"
)
_QUOTE_START = re.compile(r"[ \t>]*(?:(?:[-*+]|\d+[.)])\s+)*(?:(`{3,})[^`]*|(~{3,}).*|(<!--)(?!.*-->).*)", re.DOTALL)

_COMMENT = re.compile(r"<!--(.*?)-->")
_BLOCK_TAG = re.compile(r"<(/?)(laravel-boost-guidelines|claude-mem-context)>\s*")
_BEGIN_WORDS, _END_WORDS = frozenset(("begin", "start")), frozenset(("end", "stop"))
# These mark a block that people write, or that only configures a linter or formatter.
_HANDWRITTEN_WORDS = frozenset(("capkit", "prettier", "ignore", "markdownlint", "manual", "custom", "user"))

# The `|||||||` section occurs in the diff3 and zdiff3 conflict styles.
CONFLICT_PATTERN = re.compile(
    r"^(?P<size><{7,}) [^\n]*\n(?P<ours>.*?)(?:^\|{7,}[^\n]*\n.*?)?^={7,}\r?\n(?P<theirs>.*?)^>{7,} [^\n]*(?:\n|\Z)",
    re.MULTILINE | re.DOTALL,
)


class QuotedLines(NamedTuple):
    # The lines of code blocks and multi-line HTML comments, without their opening lines.
    indexes: set[int]
    # The first opening line that is never closed.
    unclosed_index: int | None


def split_lines(text: str) -> list[str]:
    """Split `text` after each line feed. Unlike `str.splitlines`, no other character ends a line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def find_quoted_lines(lines: Sequence[str], ignored: Container[int] = ()) -> QuotedLines:
    """Find the closed code fences and HTML comments in `lines`. A line in `ignored` opens none."""
    indexes: set[int] = set()
    unclosed: dict[str, int] = {}
    for start, line in enumerate(lines):
        if ("```" not in line and "~~~" not in line and "<!--" not in line) or start in indexes or start in ignored:
            continue
        if (match := _QUOTE_START.fullmatch(line)) and (opener := match[match.lastindex or 0]) not in unclosed:
            end = next((end for end in range(start + 1, len(lines)) if _closes_quote(lines[end], opener)), None)
            if end is None:
                unclosed[opener] = start
            else:
                indexes.update(range(start + 1, end + 1))
    return QuotedLines(indexes, min(unclosed.values(), default=None))


def _closes_quote(line: str, opener: str) -> bool:
    if opener == "<!--":
        return "-->" in line
    return opener in line and not line.lstrip(" \t>").rstrip().strip(opener[0])


def find_tool_blocks(lines: Sequence[str]) -> dict[str, range]:
    """Return, by name, each block that another tool delimits with comments such as `BEGIN:name` and `END:name`."""
    starts: list[tuple[set[str], int]] = []
    blocks: dict[str, range] = {}
    candidates = [index for index, line in enumerate(lines) if line.startswith("<")]
    quoted = find_quoted_lines(lines).indexes if candidates else set()
    for index in (index for index in candidates if index not in quoted):
        for words in _list_delimiter_words(lines[index]):
            name = [word for word in words if word not in _BEGIN_WORDS | _END_WORDS]
            if not name or not _HANDWRITTEN_WORDS.isdisjoint(words):
                continue
            if not _BEGIN_WORDS.isdisjoint(words):
                starts.append((set(name), index))
            # An opening comment may also have a version or a hash.
            elif not _END_WORDS.isdisjoint(words) and (
                opened := [first for known, first in starts if known >= {*name}]
            ):
                blocks.setdefault("-".join(name), range(opened[-1], index + 1))
    return blocks


def _list_delimiter_words(line: str) -> Iterator[list[str]]:
    if tag := _BLOCK_TAG.fullmatch(line):
        yield ["end" if tag[1] else "begin", *tag[2].split("-")]
    elif line.startswith("<!--"):
        yield from (re.findall(r"[a-z0-9]+", comment.lower()) for comment in _COMMENT.findall(line))


def find_capkit_markers(lines: Sequence[str]) -> dict[int, re.Match[str]]:
    """Return the marker comments of earlier releases by line index. One inside a code block is text."""
    markers = {
        index: marker
        for index, line in enumerate(lines)
        if line.startswith("<!-- capkit") and (marker := _CAPKIT_MARKER.match(line))
        # `echo text >> FILE` appends to the end marker if the file has no final newline.
        if marker["end"] or marker.end() == len(line)
    }
    quoted = find_quoted_lines(lines).indexes if markers else set()
    return {index: marker for index, marker in markers.items() if index not in quoted}


def list_inert_markers(lines: Sequence[str], capability_ids: Collection[str]) -> Iterator[int]:
    """Yield the indexes of the markers that can carry no instruction: delimiters, and one for each of the IDs."""
    unseen_ids = {_BRIDGE_ID, *capability_ids}
    for index, marker in find_capkit_markers(lines).items():
        if marker.end() == len(lines[index]) and (not marker["id"] or marker["id"] in unseen_ids):
            unseen_ids.discard(marker["id"])
            yield index


def remove_markers(text: str) -> str:
    """Return `text` without the marker comments of earlier releases and the blank lines that padded their rules."""
    if "<!-- capkit" not in text:
        return text
    lines = split_lines(text.removeprefix(BOM))
    markers = find_capkit_markers(lines)
    if not markers:
        return text
    newline = "\r\n" if lines[0].endswith("\r\n") else "\n"
    output: list[str] = []
    # The line ranges that follow each marker of the open region.
    region: list[range] = []
    position = 0
    for (index, marker), end in zip(markers.items(), [*list(markers)[1:], len(lines)], strict=True):
        output += lines[position:index]
        if marker["end"]:
            output += _join_region([lines[block.start : block.stop] for block in region], output, newline)
            output += filter(None, [lines[index][marker.end() :]])
            region, position = [], index + 1
        else:
            region.append(range(index + 1, end))
            position = end
    output += [*(lines[index] for block in region for index in block), *lines[position:]]
    unmarked = "".join(output)
    return (BOM if text.startswith(BOM) else "") + (unmarked if text.endswith("\n") else unmarked.removesuffix(newline))


def _join_region(blocks: list[list[str]], preceding: Sequence[str], newline: str) -> list[str]:
    """Concatenate the `blocks` of a region. Admitted rules, which were padded, get one blank line before each."""
    padding = [len(block) - len(split_lines("".join(block).rstrip())) for block in blocks]
    # The text of an imported rule never ends in a blank line.
    if not any(padding):
        return [line for block in blocks for line in block]
    lines: list[str] = []
    for block, blank_count in zip(blocks, padding, strict=True):
        if len(block) > blank_count:
            needs_gap = lines or (preceding and preceding[-1].strip())
            lines += [*([newline] if needs_gap else []), *block[: len(block) - blank_count]]
    return lines


def find_conflicts(text: str) -> list[re.Match[str]]:
    """Return the Git conflicts in `text`, except those that a code block quotes whole."""
    if "<<<<<<< " not in text or ">>>>>>> " not in text:
        return []
    quoted = find_quoted_lines(split_lines(text)).indexes
    return [match for match in CONFLICT_PATTERN.finditer(text) if text.count("\n", 0, match.start()) not in quoted]
