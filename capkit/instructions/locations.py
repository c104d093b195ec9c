"""Classify instruction file paths, resolve symlinks in a tree, and follow `@path` imports between files."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple, cast

lazy from markdown_it import MarkdownIt

from capkit.cache import get_or_compute_many
from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.git.tree import SUBMODULE, SYMLINK, Tree
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY

# A memory file is plain text that applies to a directory. A prompt is a slash command, subagent or similar file, which
# `capkit import` does not handle.
type FileKind = Literal["memory", "claude_rule", "cursor_rule", "copilot_rule", "skill", "prompt"]

MAX_SYMLINK_DEPTH = 16

# Case is ignored because the file systems of macOS and Windows ignore it.
_FILE_KIND_PATTERN = re.compile(
    r"(?:^|/)(?:"
    r"(?P<skill>skill\.md)"
    r"|(?P<claude_rule>\.claude/rules/.+\.md)"
    r"|(?P<cursor_rule>[^/]+\.mdc)"
    r"|(?P<copilot_rule>[^/]+\.instructions\.md)"
    r"|(?P<memory>(?:agents?|agents\.(?:override|local)|claude|claude\.local|gemini|qwen|\.github/copilot-instructions"
    r"|(?-i:WARP|CRUSH|IFLOW|CODEBUDDY|QWEN)(?:\.local)?|^(?:warp|crush|replit)(?:\.local)?)\.md"
    r"|\.(?:cursor|windsurf|cline|roo|kilocode|trae)?rules|\.goosehints|\.augment-guidelines)"
    # Most tools use the layout .TOOL/CATEGORY/, so the pattern does not list the tools.
    # The leftmost match wins, so this alternative must exclude the files that a later path component classifies.
    r"|(?P<prompt>(?:(?!\.github/(?:workflows/|instructions/.*(?:\.instructions|(?<=/)(?:agents|claude|gemini))\.md\Z))"
    r"\.[^/]+/(?:rules(?:-[^/]*)?|workflows|commands?|(?:sub|micro|cli-)?agents?"
    r"|prompts|(?:chat)?modes|droids|steering|guidelines|instructions|memories|output-styles|agent-memory(?:-local)?)"
    r"|\.clinerules|\.gitlab/duo)/.+\.(?:mdx?|toml|txt)"
    r"|\.claude/workflows/.+\.[cm]?[jt]s|\.(?:continue|kiro|amazonq|goose)/(?:rules|prompts|(?:cli-)?agents|recipes)/.+"
    r"\.(?:json|ya?ml)|\.(?:roo|kilocode)modes|\.(?:roo|cline)rules-[^/]+|\.roo/system-prompt-[^/]+"
    r"|\.[^/]+/(?:(?:append_)?system|guidelines|rules|instructions)\.md"
    r"|\.gemini/styleguide\.md|\.cursor/bugbot\.md|\.idx/airules\.md|\.github/git-commit-instructions\.md|^context\.md)"
    r")\Z",
    re.IGNORECASE | re.DOTALL,
)
_SPECIAL_COMPONENTS = frozenset(("", ".", ".."))
# These are most of the paths of a large library, and the general patterns are slow.
_SKILL_OUTPUT = re.compile(r"\.(?:agents|claude)/skills/[a-z0-9-]+/SKILL\.md")
_COMMON_FILE_PATTERN = re.compile(rf"(?P<skill>{_SKILL_OUTPUT.pattern})|capabilities/[a-z0-9-]+/CAPABILITY\.md")
_MARKDOWN_SUFFIXES = (".md", ".mdc")
_TOOL_DIRECTORY = re.compile(r"(?:^|/)\.(?:claude|github|cursor|gemini|agents|codex)(?:/.*)?\Z", re.IGNORECASE)
_RESERVED_PATH = re.compile(
    r"(?i)(?:^|/)\.git[. ]*(?:/|\Z)"
    rf"|^(?:{CAPABILITIES_DIRECTORY}|{LEDGER_DIRECTORY}|{CONFIG_FILE})(?:/|\Z)|[\\\0]|^[a-z]:"
)

_MENTION = re.compile(r"@(?<![^\s*_(\[>]@)((?:\\ |[^\s\\`])+)")
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)")
_MAY_BE_CODE = re.compile(r"```|~~~|    |\t")
# These two follow findImports and findCodeRegions in Gemini CLI's memoryImportProcessor.ts.
_GEMINI_IMPORT = re.compile(r"@(?<![^ \t\n\r]@)([./A-Za-z][^ \t\n\r]*)")
_GEMINI_CODE = re.compile(r"(`+).*?\1", re.DOTALL)
_PUNCTUATION = ".,;:!?)]*_\"'"

SKILL_EVALS_PATTERN = r"evals/[^/]*evals?[^/]*\.json"
_ANSWER_KEY = re.compile(rf"(?:^|/)(?:{SKILL_EVALS_PATTERN}|evals/.+/(?:prompt\.md|case\.yaml|graders/[^/]+\.md))\Z")


@lru_cache(maxsize=1 << 18)
def get_file_kind(path: str) -> FileKind | None:
    if common_match := _COMMON_FILE_PATTERN.fullmatch(path):
        return "skill" if common_match["skill"] else None
    match = _FILE_KIND_PATTERN.search(path) if path.lower().endswith(_MARKDOWN_SUFFIXES) or "/." in f"/{path}" else None
    return cast(FileKind, match.lastgroup) if match else None


def is_prose_file(path: str) -> bool:
    """Return whether the suffix of `path` is that of a text format that can contain marker comments."""
    return path.lower().endswith((".md", ".markdown", ".mdx", ".txt"))


def get_scope_directory(path: str) -> str:
    """Return the directory that the instruction file `path` applies to, or an empty string for the repository root."""
    return _TOOL_DIRECTORY.sub("", posixpath.dirname(path))


def is_writable_path(path: str) -> bool:
    """Return whether `path` is a normalized path inside the repository that belongs to neither Git nor capkit."""
    if _SKILL_OUTPUT.fullmatch(path):
        return True
    return not _RESERVED_PATH.search(path) and _SPECIAL_COMPONENTS.isdisjoint(path.split("/"))


def resolve_symlinks(tree: Tree, path: str) -> str | None:
    """Resolve the symlinks of `tree` in `path`, which need not exist. Return None if it leaves the repository or
    loops.
    """
    components = path.split("/")
    if _SPECIAL_COMPONENTS.isdisjoint(components) and tree.symlink_names.isdisjoint(components):
        return path
    if path.startswith("/"):
        return None
    real: list[str] = []
    pending, symlink_count = components[::-1], 0
    while pending:
        name = pending.pop()
        if name == ".." and not real:
            return None
        if name in _SPECIAL_COMPONENTS:
            real = real[:-1] if name == ".." else real
            continue
        current_path = "/".join([*real, name])
        mode = tree.files[current_path].mode if current_path in tree.files else None
        if mode == SYMLINK:
            target, symlink_count = decode_lossless(tree.read(current_path)), symlink_count + 1
            if target.startswith("/") or symlink_count > MAX_SYMLINK_DEPTH:
                return None
            pending += target.split("/")[::-1]
        elif mode == SUBMODULE:
            return None
        else:
            real.append(name)
    return "/".join(real)


@lru_cache(maxsize=2)
def list_path_aliases(tree: Tree) -> Mapping[str, str]:
    """Map every name under which a file of `tree` can be opened to its real path. Real names come first."""
    symlinks = [path for path, blob in tree.files.items() if blob.mode == SYMLINK]
    names = {path: path for path, blob in tree.files.items() if blob.mode not in (SYMLINK, SUBMODULE)}
    tree.read_many(symlinks)
    paths = sorted(tree.files) if symlinks else []
    for symlink in symlinks:
        names.update(_expand_symlink(tree, paths, symlink, (symlink,)))
    return names


def _expand_symlink(tree: Tree, paths: list[str], name: str, symlinks: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield (alias, real path) for each file that is reachable as `name` through the last of `symlinks`."""
    real = resolve_symlinks(tree, symlinks[-1])
    if real is None:
        return
    if real in tree.files:
        yield name, real
        return
    # "0" is the character after "/".
    for path in paths[bisect_left(paths, f"{real}/") : bisect_left(paths, f"{real}0")] if real else paths:
        alias, mode = f"{name}/{path[len(real) :].lstrip('/')}", tree.files[path].mode
        if mode not in (SYMLINK, SUBMODULE):
            yield alias, path
        # No agent directory is more than three symlinks deep, and cyclic symlinks would yield unlimited aliases.
        elif mode == SYMLINK and path not in symlinks and len(symlinks) < 3 and _TOOL_DIRECTORY.search(name):
            yield from _expand_symlink(tree, paths, alias, (*symlinks, path))


class ImportMention(NamedTuple):
    target: str
    line: int
    # The offset of the target in the text.
    offset: int


def find_mentions(text: str) -> Iterator[ImportMention]:
    """Yield every `@path` in `text` without parsing Markdown. This includes mentions in code, which agents ignore."""
    line, position = 1, 0
    for match in _MENTION.finditer(text) if "@" in text else ():
        line, position = line + text.count("\n", position, match.start()), match.start()
        if target := match[1].partition("#")[0].rstrip(_PUNCTUATION).replace("\\ ", " "):
            yield ImportMention(target, line, match.start(1))


def exclude_code_mentions(text: str, mentions: Iterable[ImportMention]) -> list[ImportMention]:
    """Return the `mentions` that are outside the code spans and code blocks of `text`."""
    candidates = list(mentions)
    if not candidates:
        return []
    spans = {offset for span in _CODE_SPAN.finditer(text) for offset in range(*span.span())}
    code_lines = _find_code_lines(text) if _MAY_BE_CODE.search(text, 0, candidates[-1].offset) else set()
    return [mention for mention in candidates if mention.line not in code_lines and mention.offset not in spans]


def _find_code_lines(text: str) -> set[int]:
    tokens = MarkdownIt().disable("inline").parse(text.replace("\r", " "))
    blocks = [token.map for token in tokens if token.type in ("fence", "code_block") and token.map]
    return {line + 1 for start, end in blocks for line in range(start, end)}


def resolve_import_target(tree: Tree, importer: str, target: str, expected: Collection[str | None] = ()) -> str | None:
    """Return the real path that `target` refers to in the file `importer`, or None.

    Targets are relative to `importer`; Cursor also resolves them from the root. `expected` contains paths that
    the build will create.
    """
    directories = [posixpath.dirname(importer), *([""] if get_file_kind(importer) == "cursor_rule" else [])]
    candidates = (resolve_symlinks(tree, posixpath.join(directory, target)) for directory in directories)
    return next((path for path in candidates if path in tree.files or path in expected), None)


def filter_possible_importers(tree: Tree, paths: Iterable[str]) -> set[str]:
    """Return the `paths` that contain an `@path` whose basename exists in `tree`. This is a fast prefilter."""

    def read_mention_basenames(unread: list[str]) -> dict[str, set[str]]:
        return {
            path: {
                posixpath.basename(mention.target)
                for mention in find_mentions(normalize_newlines(decode_lossless(data)))
            }
            for path, data in tree.read_many(unread).items()
        }

    basenames_by_path = get_or_compute_many(
        tree.repo, "mentions", set[str], {path: tree.files[path].id for path in paths}, read_mention_basenames
    )
    present = {"", ".", "..", *(path.rpartition("/")[2] for path in tree.files)}
    importers = {path for path, parts in basenames_by_path.items() if not parts.isdisjoint(present)}
    tree.read_many(importers)
    return importers


def list_direct_imports(tree: Tree, name: str, path: str, expected: Collection[str | None] = ()) -> list[str]:
    """Return the files imported by the file at the real path `path`, which the agent opens as `name`."""
    text = normalize_newlines(decode_lossless(tree.read(path)))
    targets = {
        mention: [
            resolved
            for start in {name, path}
            if (resolved := resolve_import_target(tree, start, mention.target, expected))
        ]
        for mention in find_mentions(text)
    }
    active_mentions = exclude_code_mentions(text, (mention for mention, resolved in targets.items() if resolved))
    return sorted({resolved for mention in active_mentions for resolved in targets[mention]})


def list_gemini_imports(tree: Tree, names: Iterable[str], expected: Collection[str | None] = ()) -> dict[str, str]:
    """Map the real path of each file that Gemini CLI imports, directly or not, to the entry of `names` that imports it.

    Gemini CLI does not parse Markdown: only backticks delimit code, and a target ends at the next whitespace.
    `expected` contains paths that the build will create.
    """
    importers: dict[str, str] = {}
    for root in names:
        pending = [root]
        while pending:
            name = pending.pop()
            path = resolve_symlinks(tree, name)
            if path is None or path not in tree.files:
                continue
            text = decode_lossless(tree.read(path))
            for target, start in product(_find_gemini_targets(text), {name, path}):
                if (imported := resolve_import_target(tree, start, target, expected)) and imported not in importers:
                    importers[imported] = root
                    pending.append(imported)
    return importers


def _find_gemini_targets(text: str) -> list[str]:
    imports = list(_GEMINI_IMPORT.finditer(text))
    code = {offset for span in _GEMINI_CODE.finditer(text) for offset in range(*span.span())} if imports else set()
    return [match[1] for match in imports if match.start() not in code]


def list_transitive_imports(tree: Tree, name: str, expected: Collection[str | None] = ()) -> list[str]:
    """Return the real paths of the file `name` and of all its imports. `expected` contains paths the build will
    create.
    """
    path = resolve_symlinks(tree, name)
    if path is None or path not in tree.files:
        return []
    reached = [path]
    for current in reached:
        direct_imports = (
            list_direct_imports(tree, name if current == path else current, current, expected)
            if current in tree.files
            else []
        )
        reached += [target for target in direct_imports if target not in reached]
    return reached


def is_answer_key(path: str) -> bool:
    """Return whether `path` contains an eval's grading criteria, which trials must not be able to read."""
    return "evals/" in path and _ANSWER_KEY.search(path) is not None
