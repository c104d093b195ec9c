"""List the rules in a repository's instruction files, imported or not, and the agents that load each."""

import os
import posixpath
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate

from capkit.cache import get_or_compute
from capkit.documents.encoding import decode_text, normalize_newlines
from capkit.errors import Finding, InputError
from capkit.git.objects import compute_blob_id
from capkit.git.queries import list_ignored_entries
from capkit.git.tree import FILE, Blob, Tree, get_blob_cache
from capkit.instructions.alignment import align_file
from capkit.instructions.discovery import InstructionFile, find_instruction_files, read_gemini_file_names
from capkit.instructions.front_matter import LoadScope, get_load_scope, parse_front_matter, split_front_matter
from capkit.instructions.lint import get_codex_limit
from capkit.instructions.locations import (
    get_file_kind,
    get_scope_directory,
    is_prose_file,
    list_gemini_imports,
    list_path_aliases,
    list_transitive_imports,
)
from capkit.instructions.splitter import extract_keywords, generate_id_candidates, split_markdown
from capkit.library.capability import Capability
from capkit.redaction import redact_excerpt
from capkit.routing.eligibility import count_tokens
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_bytes

_CLAUDE_MEMORY = re.compile(r"(?:^|/)CLAUDE(?:\.local)?\.md\Z")
_FILE_PATTERNS = frozendict(
    {
        "claude-code": re.compile(r"(?:^|/)\.claude/(?:rules/.+\.md|skills/[^/]+/SKILL\.md)\Z"),
        "codex": re.compile(r"(?:^|/)\.(?:agents|codex)/skills/.+/SKILL\.md\Z"),
        "gemini": re.compile(r"^\.(?:agents|gemini)/skills/[^/]+/SKILL\.md\Z"),
        "cursor": re.compile(
            r"(?:^|/)(?:AGENTS\.md|\.cursor/rules/.+\.mdc|\.(?:agents|cursor|claude)/skills/.+/SKILL\.md)\Z"
            r"|^\.cursorrules\Z"
        ),
        "copilot": re.compile(
            r"(?:^|/)AGENTS\.md\Z|^\.(?:agents|github|claude)/skills/[^/]+/SKILL\.md\Z"
            r"|^\.github/(?:copilot-instructions\.md|instructions/.+\.instructions\.md)\Z"
        ),
    }
)


class AgentFiles:
    """The instruction files of `tree` by the agents that load them. All paths are real paths, not symlinks."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._aliases = list_path_aliases(tree)
        self._names = [name for name in self._aliases if get_file_kind(name)]
        self._agents: dict[str, set[str]] = defaultdict(set)
        # For a file that Codex truncates, the number of bytes that it reads.
        self.codex_byte_limits: dict[str, int] = {}
        for agent, path in self._iter_loaded_files():
            self._agents[path].add(agent)

    def list_agents(self, path: str, byte_offset: int = 0) -> list[str]:
        """Return the agents that receive the text at `byte_offset` of `path`."""
        is_truncated = byte_offset >= self.codex_byte_limits.get(path, byte_offset + 1)
        return sorted(agent for agent in self._agents.get(path, ()) if agent != "codex" or not is_truncated)

    def _iter_loaded_files(self) -> Iterator[tuple[str, str]]:
        for agent, pattern in _FILE_PATTERNS.items():
            yield from ((agent, self._aliases[name]) for name in self._names if pattern.search(name))
        for name in self._list_claude_memory_files():
            yield from (("claude-code", path) for path in list_transitive_imports(self._tree, name))
        gemini_file_names = read_gemini_file_names(self._tree)
        gemini_names = [name for name in self._aliases if name.rpartition("/")[2] in gemini_file_names]
        gemini_paths = [*map(self._aliases.__getitem__, gemini_names), *list_gemini_imports(self._tree, gemini_names)]
        yield from (("gemini", path) for path in gemini_paths)
        yield from (("codex", path) for path in self._measure_codex_files().values())

    def _list_claude_memory_files(self) -> list[str]:
        """Claude Code reads AGENTS.md only if no CLAUDE.md is in the same directory or above."""
        claude_names = list(filter(_CLAUDE_MEMORY.search, self._names))
        claude_directories = set(map(get_scope_directory, claude_names))
        return claude_names + [
            name
            for name in self._names
            if posixpath.basename(name) == "AGENTS.md"
            and claude_directories.isdisjoint(_list_ancestors(get_scope_directory(name)))
        ]

    def _measure_codex_files(self) -> Mapping[str, str]:
        """Return Codex's file in each directory, and fill `codex_byte_limits`. One limit covers a whole path."""
        paths = {
            posixpath.dirname(name): self._aliases[name]
            for file_name in ("AGENTS.md", "AGENTS.override.md")
            for name in self._names
            if posixpath.basename(name) == file_name
        }
        sizes, limit = self._tree.get_sizes(paths.values()), get_codex_limit(self._tree)
        for directory, path in paths.items():
            size_above = sum(sizes[paths[parent]] for parent in _list_ancestors(directory)[:-1] if parent in paths)
            if size_above + sizes[path] > limit:
                self.codex_byte_limits[path] = max(limit - size_above, 0)
        return paths


def _list_ancestors(directory: str) -> list[str]:
    """Return the directories from the root, which is the empty string, down to `directory`."""
    parts = directory.split("/") if directory else []
    return ["/".join(parts[:count]) for count in range(len(parts) + 1)]


MAX_FILE_BYTES = 4 * 2**20
_MAX_ID_SOURCE_LENGTH = 300

_HTML_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)


@dataclass(frozen=True, slots=True)
class TextFragment:
    """A paragraph or list item, with the headings and lead-ins above it."""

    line: int
    text: str
    headings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class InstructionRule:
    id: str
    file: str
    line: int
    text: str
    headings: tuple[str, ...] = ()
    scope: LoadScope = field(default_factory=lambda: LoadScope("always"))
    # The directory that relative paths in `text` start from. Empty for the repository root.
    directory: str = ""
    # The estimated size for each agent that loads the rule.
    agent_tokens: Mapping[str, int] = frozendict()
    capability: Capability | None = None

    @property
    def tokens(self) -> int:
        return count_tokens(self.text)


def make_capability_rule(capability: Capability) -> InstructionRule:
    """Return `capability` as a rule that is located in its own file, whether or not it is built."""
    origin = capability.contract.get("origin")
    headings = tuple(origin.get("headings", {}).values()) if origin else ()
    directory = get_scope_directory(origin["file"]) if origin else ""
    scope, text = LoadScope(capability.load, capability.paths), capability.text.strip()
    return InstructionRule(capability.id, capability.path, 1, text, headings, scope, directory, capability=capability)


def split_fragments(text: str) -> list[TextFragment]:
    return [
        TextFragment(part.body.number, part.body.text.rstrip(), tuple(heading.text for heading in part.headings))
        for part in split_markdown(text.removesuffix("\n") + "\n")
    ]


def add_ignored_instruction_files(tree: Tree) -> Tree:
    """Return `tree` with the instruction files that Git ignores, such as CLAUDE.local.md. Agents still load them.

    Ignored directories are not searched, and the contents are not written to the object database.
    """
    repo = tree.repo
    blobs: dict[str, Blob | None] = {}
    for path in filter(get_file_kind, list_ignored_entries(repo)):
        file = repo.root / path
        if file.is_file(follow_symlinks=False) and os.access(file, os.R_OK) and file.stat().st_size <= MAX_FILE_BYTES:
            content = file.read_bytes()
            blob_id = compute_blob_id(repo, content)
            get_blob_cache(repo)[blob_id] = content
            blobs[path] = Blob(FILE, blob_id)
    return tree.with_changes(blobs) if blobs else tree


def list_rules(snapshot: Snapshot, agent_files: AgentFiles) -> tuple[list[InstructionRule], list[Finding]]:
    """Return the rules in file order, and a finding for each file that cannot be read. A skill is one rule."""
    tree, capabilities = snapshot.tree, snapshot.library.capabilities
    files = [file for file in find_instruction_files(tree).values() if _contains_rules(file, agent_files)]
    files.sort(key=lambda file: (file.path.count("/"), file.path))
    sizes = tree.get_sizes(file.path for file in files)
    tree.read_many(path for path, size in sizes.items() if size <= MAX_FILE_BYTES)
    rules: dict[str, InstructionRule] = {}
    findings: list[Finding] = []
    id_candidates: dict[str, Iterator[str]] = {}
    for file in files:
        try:
            file_rules = list(_read_file_rules(tree, file, sizes[file.path], capabilities, agent_files))
        except InputError as error:
            findings += error.findings
            continue
        for rule in file_rules:
            if rule.capability is None:
                candidates = id_candidates.setdefault(rule.id, generate_id_candidates([rule.id]))
                rule_id = next(name for name in candidates if name not in rules and name not in snapshot.states)
                rules[rule_id] = replace(rule, id=rule_id)
            else:
                # A capability that is built for several targets is one rule.
                first = rules.get(rule.id, rule)
                rules[rule.id] = replace(first, agent_tokens={**first.agent_tokens, **rule.agent_tokens})
    return list(rules.values()), findings


def _contains_rules(file: InstructionFile, agent_files: AgentFiles) -> bool:
    if file.kind == "skill":
        return bool(agent_files.list_agents(file.path))
    if file.imported:
        return is_prose_file(file.path) and get_file_kind(file.name) not in ("skill", "prompt")
    return file.kind != "prompt" and "node_modules" not in file.path.split("/")


def _read_file_rules(
    tree: Tree, file: InstructionFile, size: int, capabilities: Mapping[str, Capability], agent_files: AgentFiles
) -> Iterator[InstructionRule]:
    """Yield the rules of `file`. The `id` of one that is no capability is only the words to make an id from."""
    if size > MAX_FILE_BYTES:
        problem = f"the file has {size:,} bytes, and agents skip one over {MAX_FILE_BYTES:,}"
        raise InputError("too-large", problem, "shorten it", path=file.path)
    source = decode_text(tree.read(file.path), file.path)
    front_matter = split_front_matter(source)[0]
    importer_front_matter = split_front_matter(source if file.name == file.path else _read_alias(tree, file))[0]
    scope = get_load_scope(file.name, importer_front_matter) if get_file_kind(file.name) else LoadScope("always")
    line_offsets = [0, *accumulate(len(line) + 1 for line in tree.read(file.path).split(b"\n"))]

    def make_rule(name: str, fragment: TextFragment, capability: Capability | None = None) -> InstructionRule:
        agents = agent_files.list_agents(file.path, line_offsets[min(fragment.line, len(line_offsets)) - 1])
        # Claude Code removes HTML comments.
        visible_texts = {"claude-code": _HTML_COMMENT.sub("", fragment.text).strip()}
        agent_tokens = {agent: count_tokens(visible_texts.get(agent, fragment.text)) for agent in agents}
        rule_scope = LoadScope(capability.load, capability.paths) if capability else scope
        directory = get_scope_directory(file.name)
        rule = InstructionRule(name, file.path, fragment.line, fragment.text, fragment.headings, rule_scope, directory)
        return replace(rule, agent_tokens=agent_tokens, capability=capability)

    aligned = align_file(tree, file.path)
    spans = {name: span for name, span in aligned.spans.items() if name in capabilities}
    if file.kind == "skill":
        capability = next((capabilities[name] for name in spans), None)
        description = str(parse_front_matter(front_matter).get("description") or "")
        name = capability.id if capability else file.path.split("/")[-2]
        yield make_rule(name, TextFragment(1, description), capability)
        return
    text = "\n" * front_matter.count("\n") + split_front_matter(normalize_newlines(aligned.source))[1]
    key, claimed = hash_bytes(text.encode(errors="replace")), {index for span in spans.values() for index in span}
    fragments = get_or_compute(tree.repo, "fragments", list[TextFragment], key, lambda: split_fragments(text))
    rules, starts = [], [fragment.line for fragment in fragments]
    for fragment in fragments:
        # Markdown can join a hand-written line and the text of a capability into one paragraph.
        lines = [
            (index, line)
            for index, line in enumerate(fragment.text.split("\n"), fragment.line - 1)
            if index not in claimed
        ]
        if first_index := next((index + 1 for index, line in lines if line.strip()), 0):
            remainder = replace(fragment, line=first_index, text="\n".join(line for _, line in lines).strip("\n"))
            rules.append(make_rule(extract_keywords(redact_excerpt(remainder.text, _MAX_ID_SOURCE_LENGTH)), remainder))
    for name, span in spans.items():
        rank = bisect_right(starts, span.start + 1)
        headings = fragments[rank - 1].headings if rank else ()
        fragment = TextFragment(span.start + 1, capabilities[name].text.strip("\n"), headings)
        rules.append(make_rule(name, fragment, capabilities[name]))
    yield from sorted(rules, key=lambda rule: rule.line)


def _read_alias(tree: Tree, file: InstructionFile) -> str:
    """Return the text of the file that imports `file`, or of `file` itself if `file.name` is a symlink."""
    path = file.name if file.imported and file.name in tree.files else file.path
    return decode_text(tree.read(path), path)
