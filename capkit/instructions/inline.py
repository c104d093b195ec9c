"""Determine which capabilities agents load together, and render instructions for an agent that cannot open files."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.git.tree import Tree
from capkit.instructions.alignment import AlignedFile, resolve_conflicts
from capkit.instructions.discovery import InstructionFile, find_instruction_files
from capkit.instructions.front_matter import get_skill_description
from capkit.instructions.history import get_output_history
from capkit.instructions.locations import (
    exclude_code_mentions,
    find_mentions,
    list_transitive_imports,
    resolve_import_target,
    resolve_symlinks,
)
from capkit.instructions.markers import remove_markers
from capkit.instructions.render import FileExport, LibraryExport, format_path_condition, render_standalone_text
from capkit.instructions.targets import AGENTS_FILE, AGENTS_OVERRIDE_FILE, CLAUDE_FILES, get_output_locations
from capkit.library.capability import Capability
from capkit.library.config import Config
lazy from capkit.routing.eligibility import estimate_text_tokens

_TOOL = re.compile(r"(?:^|[/.])(claude|gemini|cursor|github|(?<=agents\.)override)(?:/|\.md\Z|rules\Z)")
# The files that each tool always loads. All other tools load AGENTS.md.
_ROOT_FILES = {"claude": CLAUDE_FILES, "gemini": ("GEMINI.md",)}


def get_origin_file(capability: Capability) -> str:
    """Return the path that `capability` was imported from, or an empty string."""
    return str(capability.contract.get("origin", {}).get("file", ""))


def list_fragment_imports(tree: Tree, capability: Capability) -> Iterator[str]:
    """Yield the files that the text of the imported `capability` imports with `@`."""
    if origin := get_origin_file(capability):
        mentions = exclude_code_mentions(capability.text, find_mentions(capability.text))
        yield from filter(None, (resolve_import_target(tree, origin, mention.target) for mention in mentions))


class LoadAnalyzer:
    """Determines which tools load a capability. An imported one stays in its file, which only some tools read."""

    def __init__(self, tree: Tree, targets: tuple[str, ...], earlier: Tree | None = None) -> None:
        """Analyze `tree`. `earlier` identifies the readers of files that no agent loads in `tree`."""
        self._tree, self._targets, self._earlier = tree, targets, earlier or tree
        self._is_coloaded = cache(self._compute_is_coloaded)

    def filter_always_coloaded(self, subject: Capability, library: Sequence[Capability]) -> tuple[Capability, ...]:
        """Return the capabilities of `library` that load whenever `subject` does, in every agent that loads it."""
        subject_origin, load_scope = get_origin_file(subject), (subject.load, subject.paths)
        return tuple(
            other
            for other in library
            if (other.load == "always" or (other.load, other.paths) == load_scope)
            and self._is_coloaded(get_origin_file(other), subject_origin)
        )

    def _compute_is_coloaded(self, origin: str, subject_origin: str) -> bool:
        """Return whether every tool that loads the file `subject_origin` also loads the file `origin`."""
        files = {resolve_symlinks(self._tree, name) for name in self._list_output_files(origin)}
        tools = set(map(self._get_tool_name, self._list_output_files(origin)))
        readers = set(map(self._get_tool_name, self._list_output_files(subject_origin))) - tools
        return all(not files.isdisjoint(self._list_always_loaded_files(tool)) for tool in readers)

    def _list_output_files(self, origin: str) -> Sequence[str]:
        return [origin] if origin else self._shared_files

    def _get_tool_name(self, path: str) -> str:
        match = _TOOL.search((self._instruction_files[path].name if path in self._instruction_files else path).lower())
        return match[1] if match else ""

    def _list_always_loaded_files(self, tool: str) -> set[str]:
        # Only Codex reads the override file, which replaces AGENTS.md.
        overridden = tool == "override" and AGENTS_OVERRIDE_FILE in self._tree.files
        roots = (AGENTS_OVERRIDE_FILE,) if overridden else _ROOT_FILES.get(tool, (AGENTS_FILE,))
        return {path for name in roots for path in list_transitive_imports(self._tree, name)}

    @cached_property
    def _shared_files(self) -> Sequence[str]:
        return get_output_locations(self._tree, self._targets).shared

    @cached_property
    def _instruction_files(self) -> Mapping[str, InstructionFile]:
        return {**find_instruction_files(self._earlier), **find_instruction_files(self._tree)}


def render_inline_instructions(
    tree: Tree, config: Config, capabilities: Iterable[Capability], focus: Capability | None
) -> str:
    """Render as one text the built AGENTS.md, the always-loaded text of other files, and `focus` regardless of
    `load`.
    """
    capabilities_by_id = {capability.id: capability for capability in capabilities} | (
        {focus.id: focus} if focus else {}
    )
    loaded = [
        capability
        for capability in capabilities_by_id.values()
        if capability.reaches_agents and (capability is focus or _is_always_inlined(capability))
    ]
    exports = LibraryExport(
        tree, ("agents-md",), [capability for capability in loaded if _is_always_inlined(capability)]
    )
    history, root = get_output_history(tree), resolve_symlinks(tree, AGENTS_FILE) or AGENTS_FILE
    source = normalize_newlines(remove_markers(decode_lossless(tree.read(root)))) if root in tree.files else ""
    source = resolve_conflicts(history, root, source, exports.files[root])
    texts = [AlignedFile(history, root, source, exports.files[root]).render()]
    for path in sorted(exports.files.keys() - {root}):
        fragments = exports.files[path].fragments
        if imported := {name: fragment for name, fragment in fragments.items() if fragment.position is not None}:
            texts.append(AlignedFile(history, path, "", FileExport(imported)).render())
    if focus and focus in loaded and not _is_always_inlined(focus):
        texts.append(
            format_path_condition(focus.paths if focus.load == "paths" else ()) + render_standalone_text(focus)
        )
    texts += [text for capability in loaded for text in _render_bundled_imports(tree, capability)]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(texts)).strip("\n")


def _is_always_inlined(capability: Capability) -> bool:
    """Return whether `capability` is in every prompt. A path rule is, below its condition, unless it was imported."""
    return capability.load == "always" or (capability.load == "paths" and "origin" not in capability.contract)


def _render_bundled_imports(tree: Tree, capability: Capability) -> Iterator[str]:
    bundle = replace(tree, files=capability.bundled_files)
    names = (posixpath.normpath(mention.target) for mention in find_mentions(capability.text))
    imported_paths = (path for name in names for path in list_transitive_imports(bundle, name))
    for path in dict.fromkeys(imported_paths):
        yield f"Contents of {path}:\n{normalize_newlines(bundle.read(path).decode(errors='replace'))}"


def estimate_request_tokens(capability: Capability) -> int:
    """Estimate the tokens that `capability` adds to every request.

    A skill adds only its description, and an imported path rule adds nothing.
    """
    if capability.load == "on-demand":
        return estimate_text_tokens(replace(capability, text=get_skill_description(capability)))
    return 0 if capability.load == "paths" and "origin" in capability.contract else estimate_text_tokens(capability)
