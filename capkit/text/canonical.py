"""Canonical forms of Markdown, YAML, JSON and web languages, which are equal only if texts differ in formatting.

The forms depend on the versions of the parsers, so they are compared and never stored.
"""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
lazy from urllib.parse import unquote

lazy import tree_sitter
lazy import tree_sitter_typescript
lazy import yaml

from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.text.sentences import WORD, Block, parse_blocks, split_prose

_EMPHASIS_MARK = "\0"
# Emphasis inside a word or a path, as in `src/*/gen/*`, is probably a glob, so it stays in the canonical form.
_WORD_BOUNDARY_EMPHASIS = re.compile(r"(?<![\w/.\0])\0++(?![/.]\w)|(?<![/\0])\0++(?![\w/]|\.\w)")
# Markdown parses `__init__` as emphasis.
_DUNDER_NAME = re.compile(r"\0(init|pycache|dirname)\0")
_SPACE_BETWEEN_IDEOGRAPHS = re.compile(r"(?<=[\u3000-\u9fff\uff00-\uffef])\n(?=[\u3000-\u9fff\uff00-\uffef])")
# The backticks around several words say where a command ends, and those around `@file` prevent an import.
_SINGLE_WORD = re.compile(r"(?!@)(?=\S*[^\W_])\S*[^\s.!?;]")
_FINAL_PERIOD = re.compile(r"(?<=[\w`)])\.\Z")
_NAMED_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|nbsp|[mn]dash|[lr]arr|copy|hellip|times|middot);")
_LINK_DEFINITION = re.compile(r"\s*\[([^\]]+)\]:\s*<?([^\s>]+)>?(?:\s+[\"'(](.*)[\"')])?\s*")
_FORWARD_REFERENCE = re.compile(r"(?i)\b(?:following|these|below)\b")
# A sentence that is wrapped, unlike a paragraph with one unpunctuated instruction on each line.
_WRAPPED_SENTENCE = re.compile(
    r"\.\Z|\n[a-z(]|(?i:[,:]|\b(?:an?|the|and|or|not|never|if|unless|except|in|on|to|of|for|with|use|run))\n"
)
_CODE_LINE_BOUNDARY = re.compile(r"(?<!\\)\n")
_MARKDOWN_FENCE = re.compile(r"(?i)(?:```|~~~)[ \t]*(?:md|markdown)")
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*|[\w.+-]+|\S')
_MARKUP_TOKEN = re.compile(r"[\w.#+-]+|[^\s;]")
_YAML_NON_SYNTAX = re.compile(r"""[^\s"'\\\[\]{},:|>-]+""")
# Cursor accepts `globs: **/*.py`, which YAML reads as an alias.
_UNQUOTED_GLOB = re.compile(r"(?m)(?<=^globs: )\*[^'\n]*$")
_JAVASCRIPT_LANGUAGES = frozenset({"js", "mjs", "cjs", "jsx", "javascript", "tsx"})
_TYPESCRIPT_LANGUAGES = frozenset({"ts", "mts", "cts", "typescript"})
# The syntax tree holds the structure that these tokens and nodes express.
_OPTIONAL_TOKENS = frozenset({";", ",", "(", ")"})
_TRANSPARENT_NODES = frozenset(
    {"parenthesized_expression", "parenthesized_type", "formal_parameters", "required_parameter", "union_type"}
    | {"empty_statement"}
)


@dataclass(frozen=True, slots=True, eq=False)
class Statement:
    """A sentence, a heading, a table row, a code block or a block of HTML."""

    # `p`, `h1` to `h6`, `tr`, `code` followed by the language, `raw` or `link`.
    kind: str
    # The canonical form.
    text: str
    line: int
    end_line: int
    # The lines of `text` that can be deleted separately. Empty if it can be deleted only as a whole.
    parts: tuple[str, ...] = ()
    # The words that are in code spans or link targets.
    literals: frozenset[str] = frozenset()
    containers: tuple[str, ...] = ()
    starts_list_item: bool = False
    # Whether it follows another sentence of the same paragraph.
    continues_block: bool = False
    # The heading, list item, lead-in or table header that it is subordinate to. A document's title is none.
    parent: Statement | None = field(default=None, repr=False)

    @property
    def is_prose(self) -> bool:
        return self.kind in ("p", "tr") or self.kind.startswith("h")

    @property
    def structure(self) -> Hashable:
        """Everything but the text that formatting preserves."""
        return self.kind, self.containers, self.starts_list_item, self.parent is None


def canonicalize_markdown(markdown: str) -> Hashable:
    return tuple((statement.structure, statement.text) for statement in parse_statements(markdown))


def canonicalize_file(name: str, data: bytes) -> Hashable:
    """Return the canonical form of `data` in the language of the file `name`. In an unknown one, every byte counts."""
    extension = posixpath.splitext(name)[1].removeprefix(".")
    return _canonicalize_code(extension, normalize_newlines(decode_lossless(data))) or data


@functools.lru_cache(maxsize=256)
def parse_statements(markdown: str) -> tuple[Statement, ...]:
    """Return the statements of `markdown` in order, followed by its link definitions, which are sorted."""
    blocks = parse_blocks(normalize_newlines(markdown))
    has_title = sum(block.kind == "h1" for block in blocks) == 1
    is_single_item = sum(block.starts_list_item for block in blocks) == len(blocks) == 1
    statements: list[Statement] = []
    definitions = []
    outline = _Outline()
    for block in blocks:
        if block.kind == "raw" and (definition := _LINK_DEFINITION.fullmatch(block.source)):
            text = f"[{definition[1].lower()}]: {definition[2]} {definition[3] or ''}"
            definitions.append(Statement("link", text, block.lines[0], block.lines[-1]))
            continue
        # Formatters renumber lists, but a start such as 2024 is probably text.
        containers = tuple(re.sub(r"(?<!\d)\d{1,3}$", "", name) for name in block.containers)
        starts_list_item, parent = block.starts_list_item, outline.find_parent(block)
        if is_single_item and containers in (("bullet_list",), ("ordered_list",)):
            containers, starts_list_item = (), False
        kind, literals = " ".join(block.kind.split()), frozenset(_iter_literals(block))
        first_index = len(statements)
        for index, (text, parts, lines) in enumerate(_split_block(block)):
            position = (containers, starts_list_item and not index, bool(index))
            statements.append(Statement(kind, text, lines[0], lines[-1], parts, literals, *position, parent))
        is_title = has_title and block.kind == "h1" and all(item.kind != "p" for item in statements)
        if len(statements) > first_index and not is_title:
            outline.add_block(block, statements[-1])
    return (*statements, *sorted(definitions, key=lambda definition: definition.text))


class _Outline:
    """The statements that the next block of a document can be subordinate to."""

    def __init__(self) -> None:
        self._headings: list[Statement] = []
        # By nesting depth, the last statement of the open list item, and the lead-in that is in effect.
        self._items: dict[int, Statement] = {}
        self._lead_ins: dict[int, Statement] = {}
        self._table_header: Statement | None = None
        # The last sentence of the previous block, if that is a paragraph which ends in a colon.
        self._introduction: Statement | None = None

    def find_parent(self, block: Block) -> Statement | None:
        """Close the scopes that end before `block`, and return the innermost statement that remains open."""
        depth = len(block.containers)
        if block.kind != "tr":
            self._table_header = None
        if block.kind.startswith("h") and not depth:
            self._headings = [heading for heading in self._headings if heading.kind < block.kind]
        # A paragraph ends the scope of a lead-in, unless it directly follows it.
        ends_scope = block.starts_list_item or block.kind == "p" or block.kind.startswith("h")
        self._lead_ins = {key: item for key, item in self._lead_ins.items() if key < depth + (not ends_scope)}
        self._items = {key: item for key, item in self._items.items() if key < depth + (not block.starts_list_item)}
        enclosing = self._items | self._lead_ins
        introduction, self._introduction = self._introduction, None
        if introduction and block.kind == "p" and not block.starts_list_item and len(introduction.containers) == depth:
            return introduction
        if self._table_header or enclosing:
            return self._table_header or enclosing[max(enclosing)]
        return self._headings[-1] if self._headings else None

    def add_block(self, block: Block, last_statement: Statement) -> None:
        depth = len(block.containers)
        if block.kind.startswith("h") and not depth:
            self._headings.append(last_statement)
        elif block.kind == "tr":
            self._table_header = self._table_header or last_statement
        elif block.kind == "p":
            is_complete = block.source.rstrip("*_)\"' ").endswith((".", "!", "?", "。"))
            self._introduction = last_statement if last_statement.text.endswith((":", "\uff1a")) else None
            if block.starts_list_item:
                self._items[depth] = last_statement
            elif not is_complete or _FORWARD_REFERENCE.search(last_statement.text):
                self._lead_ins[depth] = last_statement


def _split_block(block: Block) -> Iterator[tuple[str, tuple[str, ...], range]]:
    """Yield the canonical text, the parts and the line numbers of each statement of `block`."""
    if block.is_code or block.kind == "raw":
        lines = (line.rstrip() for line in block.source.split("\n"))
        source = "\n".join(filter(None, lines))
        language = [*block.kind.lower().split(), ""][1]
        text = _canonicalize_code(language, block.source) or source
        yield text, tuple(_CODE_LINE_BOUNDARY.split(source)), block.lines
        return
    text = _render_inline(block)
    # Agents read the source, so the words that the parser decodes or discards count too.
    source_words = WORD.findall(_NAMED_ENTITY.sub(" ", unquote(block.source)).casefold())
    if unrendered_words := Counter(source_words) - Counter(WORD.findall(text.casefold())):
        text += f" `{' '.join(unrendered_words.elements())}`"
    unwrapped, start = text.replace("\n", " "), 0
    for sentence in split_prose(unwrapped) if block.kind == "p" else [unwrapped]:
        wrapped = text[start : start + len(sentence)].rstrip()
        line = block.lines[0] + text.count("\n", 0, start)
        start += len(sentence)
        if wrapped:
            end_line = block.lines[-1] if start == len(text) else line + wrapped.count("\n")
            parts = () if block.containers or _WRAPPED_SENTENCE.search(wrapped) else wrapped.split("\n")
            yield _normalize_sentence(wrapped), tuple(map(_normalize_sentence, parts)), range(line, end_line + 1)


def _normalize_sentence(text: str) -> str:
    return _FINAL_PERIOD.sub("", _SPACE_BETWEEN_IDEOGRAPHS.sub("", text).replace("\n", " ").strip())


def _render_inline(block: Block) -> str:
    """Return the inline content of `block` in one fixed style, with its line breaks."""
    parts, link_targets = [], []
    for token in block.inline_tokens:
        target = " ".join(unquote(str(value)) for key, value in token.attrs.items() if key != "alt")
        if token.type in ("softbreak", "hardbreak"):
            parts.append("\n")
        elif token.tag in ("em", "strong"):
            parts.append(_EMPHASIS_MARK)
        elif token.tag in ("th", "td"):
            parts.append(" | ")
        elif token.type == "code_inline":
            parts.append(token.content if _SINGLE_WORD.fullmatch(token.content) else f"`{token.content}`")
        elif token.type == "link_open":
            link_targets.append(target)
            parts.append("[")
        elif token.type == "link_close":
            parts.append(f"]({link_targets.pop()})")
        elif token.type == "image":
            parts.append(f"![{' '.join(token.content.split())}]({target})")
        else:
            parts.append(re.sub(r"[ \t]+", " ", token.content))
    text = _WORD_BOUNDARY_EMPHASIS.sub("", _DUNDER_NAME.sub(r"__\1__", "".join(parts)))
    return text.replace(_EMPHASIS_MARK, "*")


def _iter_literals(block: Block) -> Iterator[str]:
    for token in block.inline_tokens:
        if token.type in ("code_inline", "html_inline", "link_open", "image"):
            yield from WORD.findall(" ".join([token.content, *map(str, token.attrs.values())]))


def _canonicalize_code(language: str, source: str) -> str | None:
    """Return the canonical form of `source`, or None if `language` is unknown or `source` is not valid in it."""
    if language in ("md", "mdc", "markdown"):
        # Unclosed fences could nest without limit.
        statements = () if _MARKDOWN_FENCE.search(source) else parse_statements(source)
        return "\n".join(f"{item.structure} {item.text}" for item in statements) or None
    if language in ("json", "jsonc", "json5"):
        return re.sub(r", (?=[]}])", "", " ".join(_JSON_TOKEN.findall(source)))
    if language in ("css", "scss", "less", "html", "vue"):
        return " ".join(_MARKUP_TOKEN.findall(source.replace("'", '"')))
    if language == "front-matter":
        return _canonicalize_yaml(_UNQUOTED_GLOB.sub(r"'\g<0>'", source.rstrip().removesuffix("\n---")))
    if language in ("yaml", "yml"):
        return _canonicalize_yaml(source)
    if language in _JAVASCRIPT_LANGUAGES | _TYPESCRIPT_LANGUAGES:
        root = _get_script_parser(language in _JAVASCRIPT_LANGUAGES).parse(source.encode(errors="replace")).root_node
        return None if root.has_error else " ".join(_iter_script_tokens(root))
    return None


def _canonicalize_yaml(source: str) -> str | None:
    try:
        events = list(yaml.parse(source, yaml.CSafeLoader))
    except yaml.YAMLError, UnicodeError:
        return None
    resolver, tokens = yaml.resolver.Resolver(), []
    for event in events:
        tokens += [type(event).__name__, getattr(event, "anchor", None), getattr(event, "tag", None)]
        if isinstance(event, yaml.ScalarEvent):
            # The tag distinguishes `true` from `"true"`.
            tokens += [resolver.resolve(yaml.ScalarNode, event.value, event.implicit), repr(event.value)]
    # The words of the source include the comments, which agents read.
    return " ".join([*filter(None, tokens), *_YAML_NON_SYNTAX.findall(source)])


def _iter_script_tokens(root: tree_sitter.Node) -> Iterator[str]:
    """Yield the tokens below `root`, with brackets around each node, so that precedence needs no parentheses."""
    pending: list[tree_sitter.Node | str] = [root]
    comment_words: list[str] = []
    while pending:
        node = pending.pop()
        if isinstance(node, str):
            yield node
            continue
        text = (node.text or b"").decode()
        # A semicolon decides whether a comment is inside a statement or after it.
        if node.type == "comment":
            comment_words += map(repr, text.split())
            continue
        if node.is_named:
            yield from comment_words
            comment_words = []
        if node.type == "string":
            value = re.sub(r"""\\(["'\\])""", lambda match: match[0] if match[1] == "\\" else match[1], text[1:-1])
            is_key = node.parent is not None and node.parent.child_by_field_name("key") == node
            yield value if is_key and value.isidentifier() else f"<{value!r}>"
        elif node.type == "jsx_text":
            yield from map(repr, text.split())
        elif not node.children:
            if node.is_named or text not in _OPTIONAL_TOKENS:
                # Without quotes, the text of a template literal could equal the tokens of other code.
                yield repr(text) if node.is_named and not text.isidentifier() else text
        elif node.type in _TRANSPARENT_NODES:
            pending += (child for child in reversed(node.children) if child.type != "|")
        else:
            pending += [">", *reversed(node.children), f"<{node.type}"]
    yield from comment_words


@functools.cache
def _get_script_parser(has_jsx: bool) -> tree_sitter.Parser:
    grammar = tree_sitter_typescript.language_tsx() if has_jsx else tree_sitter_typescript.language_typescript()
    return tree_sitter.Parser(tree_sitter.Language(grammar))
