"""Render capabilities as the fragments that each instruction file must contain and the bundled files to copy."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from capkit.documents.encoding import encode_lossless
from capkit.errors import RefusedError
from capkit.git.tree import Blob, Tree
from capkit.instructions.front_matter import SKILL_FILE, render_skill_front_matter
from capkit.instructions.locations import (
    exclude_code_mentions,
    find_mentions,
    get_file_kind,
    is_writable_path,
    resolve_symlinks,
)
from capkit.instructions.targets import BUNDLE_DIRECTORY, SKILLS_DIRECTORY, OutputLocations, get_output_locations
from capkit.library.capability import Capability
from capkit.library.layout import CONFIG_FILE
from capkit.storage import hash_bytes
lazy from capkit.library.contract import Origin

# Releases 0.1.0 and 0.2.0 listed the copies of a directory in a file of this name, which a build now removes.
MANIFEST_FILE = ".capkit-files"

# The line that precedes a capability's text, by authority level. Other levels have none.
AUTHORITY_PREFACES = {
    "advice": "Advice, which you may set aside for a good reason:",
    "routing": "When you choose how to go about a task:",
    "constraint": "A constraint. If a task conflicts with it, stop and ask:",
}

_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class CopiedFile(NamedTuple):
    """A bundled file of the capability `id`."""

    id: str
    # The name in the capability's directory.
    name: str
    blob: Blob


@dataclass(frozen=True)
class Fragment:
    """The text of one capability in one file. Only an imported fragment has a `position`."""

    id: str
    text: str
    position: int | None = None
    headings: dict[str, str] = field(default_factory=dict)
    gap: str = ""
    # The front matter that the file must have.
    front_matter: str = ""
    # The heading under which it is first inserted.
    section: str = ""

    @property
    def is_generated_file(self) -> bool:
        """Whether it has a file of its own, with front matter that a build derives from its contract."""
        return self.position is None and bool(self.front_matter)

    @property
    def parent_heading(self) -> str:
        """The heading or lead-in directly above it, if it was imported under one."""
        return next(reversed(self.headings.values()), "")

    @cached_property
    def digest(self) -> str:
        return hash_bytes(encode_lossless("\0".join((self.id, self.front_matter, self.parent_heading, self.text))))


@dataclass(slots=True)
class FileExport:
    fragments: dict[str, Fragment] = field(default_factory=dict)
    front_matter: str = ""
    # Whether this file receives every always-loaded rule.
    shared: bool = False


class LibraryExport:
    """The output for `capabilities`, keyed by real path, so that a file with several names is written once."""

    def __init__(self, tree: Tree, targets: tuple[str, ...], capabilities: Iterable[Capability]) -> None:
        self._tree = tree
        self.locations: OutputLocations = get_output_locations(tree, targets)
        self.files: dict[str, FileExport] = defaultdict(FileExport)
        self.copies: dict[str, CopiedFile] = {}
        for name in self.locations.shared:
            self.files[self.resolve_path(name)].shared = True
        for capability in capabilities:
            if not capability.reaches_agents:
                continue
            if self._is_built_into_origin(capability):
                self._add_imported(capability, also_as_skill="skills" in targets)
            elif capability.load == "on-demand" or targets == ("skills",):
                self._add_skill(capability, self.locations.skill_directories)
            else:
                self._add_rule(capability)

    def resolve_path(self, name: str) -> str:
        path = resolve_symlinks(self._tree, name)
        if path is None or not is_writable_path(path):
            problem = "this path resolves outside the repository, or to a file that belongs to Git or capkit"
            raise RefusedError(
                "unsafe-path", problem, "make it a regular file, or a symlink inside the repository", path=name
            )
        return path

    def _is_built_into_origin(self, capability: Capability) -> bool:
        """Return whether `capability` is built into the file that it was imported from.

        In a trial's empty or fixture workspace, nothing would import a file such as docs/style.md.
        """
        origin = capability.contract.get("origin")
        return origin is not None and bool(CONFIG_FILE in self._tree.files or get_file_kind(origin["file"]))

    def _add_imported(self, capability: Capability, *, also_as_skill: bool) -> None:
        origin = capability.contract["origin"]
        name, text = origin["file"], trim_blank_lines(capability.text)
        is_skill = get_file_kind(name) == "skill"
        if is_skill:
            self._add_bundle(capability, posixpath.dirname(name))
        else:
            text = self._render_with_bundle(capability, name)
        self._add_fragment(name, make_imported_fragment(capability.id, origin, text))
        if is_skill and also_as_skill and not self._is_shared_skill(capability.id, name):
            self._add_skill(capability, [SKILLS_DIRECTORY])

    def _is_shared_skill(self, capability_id: str, origin: str) -> bool:
        """Return whether `SKILLS_DIRECTORY` has the skill at `origin`: itself, a symlink, or a copy with another ID."""
        directory = posixpath.basename(posixpath.dirname(origin))
        shared_path = resolve_symlinks(self._tree, f"{SKILLS_DIRECTORY}/{directory}/{posixpath.basename(origin)}")
        return shared_path == self.resolve_path(origin) or (
            directory != capability_id and shared_path in self._tree.files
        )

    def _add_skill(self, capability: Capability, directories: Iterable[str]) -> None:
        fragment, bundled_files = _render_skill(capability), capability.bundled_files
        for directory in directories:
            self._add_fragment(f"{directory}/{capability.id}/{SKILL_FILE}", fragment)
            if bundled_files:
                self._add_bundle(capability, f"{directory}/{capability.id}")

    def _add_rule(self, capability: Capability) -> None:
        globs = capability.paths if capability.load == "paths" else ()
        formats = self.locations.path_rules if globs else self.locations.always_rules
        for rule_format in formats:
            name = rule_format.path.format(capability.id)
            text = self._render_with_bundle(capability, name)
            self._add_fragment(
                name, Fragment(capability.id, text, gap="\n", front_matter=rule_format.front_matter(globs))
            )
        for name in self.locations.pathless if globs else self.locations.shared:
            text = self._render_with_bundle(capability, name)
            # An agent that reads both files would get the text twice.
            if globs and formats:
                text = f"Read and follow `{formats[0].path.format(capability.id)}`.\n"
            section = capability.contract.get("section", "")
            self._add_fragment(name, Fragment(capability.id, format_path_condition(globs) + text, section=section))

    def _render_with_bundle(self, capability: Capability, name: str) -> str:
        """Return the text of `capability` for the file `name`, with imports rewritten to its copied bundled files."""
        text = (
            trim_blank_lines(capability.text)
            if self._is_built_into_origin(capability)
            else render_standalone_text(capability)
        )
        bundled = capability.bundled_files
        if not bundled:
            return text
        directory = f"{BUNDLE_DIRECTORY}/{capability.id}"
        self._add_bundle(capability, directory)
        relative_directory = posixpath.relpath(f"/{directory}", f"/{posixpath.dirname(name)}")
        bundled_mentions = (mention for mention in find_mentions(text) if posixpath.normpath(mention.target) in bundled)
        for mention in reversed(exclude_code_mentions(text, bundled_mentions)):
            text = f"{text[: mention.offset]}{relative_directory}/{text[mention.offset :].removeprefix('./')}"
        return f"{text}The files that this names are in `{directory}/`.\n"

    def _add_fragment(self, name: str, fragment: Fragment) -> None:
        export, front_matter = self.files[self.resolve_path(name)], fragment.front_matter
        if front_matter and fragment.id not in export.fragments and export.front_matter not in ("", front_matter):
            problem = f"{min(export.fragments)} and {fragment.id} both go into this file, with different front matter"
            fix = "rename one of them, or give them the same `origin.front_matter`"
            raise RefusedError("export-clash", problem, fix, path=name)
        export.front_matter = export.front_matter or front_matter
        export.fragments.setdefault(fragment.id, fragment)

    def _add_bundle(self, capability: Capability, directory: str) -> None:
        for name, blob in capability.bundled_files.items():
            self.copies[self.resolve_path(f"{directory}/{name}")] = CopiedFile(capability.id, name, blob)


# The trees that one command compares share most of their `Capability` objects.
@lru_cache(maxsize=1 << 14)
def _render_skill(capability: Capability) -> Fragment:
    text = _get_preface(capability) + trim_blank_lines(capability.text)
    return Fragment(capability.id, text, gap="\n", front_matter=render_skill_front_matter(capability))


def make_imported_fragment(name: str, origin: Origin, text: str) -> Fragment:
    headings, front_matter = dict(origin.get("headings", {})), origin.get("front_matter", "")
    return Fragment(name, text, origin.get("position", 1), headings, origin.get("gap", ""), front_matter)


def trim_blank_lines(text: str) -> str:
    """Return `text` without leading and trailing blank lines, ending in a newline unless it is empty."""
    if not text or text.isspace():
        return ""
    blank = _LEADING_BLANK_LINES.match(text)
    start, end = blank.end() if blank else 0, text.find("\n", len(text.rstrip()))
    # Slicing the entire string does not copy it, and most texts need no trimming.
    return f"{text[start:]}\n" if end < 0 else text[start : end + 1]


def render_standalone_text(capability: Capability) -> str:
    """Return the text of `capability` for use outside the file that it was imported from."""
    return _get_preface(capability) + render_with_headings(capability)


def render_with_headings(capability: Capability) -> str:
    """Return the text of `capability`, preceded by the headings that it was imported under."""
    headings = "".join(capability.contract.get("origin", {}).get("headings", {}).values())
    return (f"{trim_blank_lines(headings)}\n" if headings else "") + trim_blank_lines(capability.text)


def _get_preface(capability: Capability) -> str:
    """Return the authority preface of `capability`. An imported capability has none, so that its file is unchanged."""
    preface = None if "origin" in capability.contract else AUTHORITY_PREFACES.get(capability.authority)
    return f"{preface}\n" if preface else ""


def format_path_condition(globs: tuple[str, ...]) -> str:
    return f"When you work on files that match {', '.join(f'`{glob}`' for glob in globs)}:\n" if globs else ""
