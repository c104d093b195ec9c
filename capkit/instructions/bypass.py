"""Detect new instruction text that reaches agents without admission.

Hand-written text that was only corrected, moved or shortened by whole sentences does not count as new.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import NamedTuple

from capkit.documents.encoding import decode_lossless, encode_lossless, normalize_newlines
from capkit.errors import Finding
from capkit.git.tree import SUBMODULE, SYMLINK, Tree
from capkit.instructions.alignment import AlignedFile, Status, align_file, list_unmanaged_lines
from capkit.instructions.build import SYNC_FIX, list_manifests
from capkit.instructions.collector import list_shipped_skills
from capkit.instructions.discovery import (
    SETTINGS_FILE_PATTERN,
    InstructionFile,
    InstructionSetting,
    find_instruction_files,
    find_skill_files,
    read_instruction_settings,
)
from capkit.instructions.front_matter import LoadScope, get_load_scope, split_front_matter
from capkit.instructions.history import get_output_history
from capkit.instructions.locations import (
    filter_possible_importers,
    get_file_kind,
    is_writable_path,
    list_path_aliases,
    list_transitive_imports,
    resolve_import_target,
    resolve_symlinks,
)
from capkit.instructions.markers import find_conflicts, find_tool_blocks
from capkit.library.layout import (
    CAPABILITIES_DIRECTORY,
    CONFIG_FILE,
    LEDGER_DIRECTORY,
    get_capability_directory,
    matches_any_glob,
)
from capkit.state.snapshot import Snapshot
lazy from capkit.state.repository_index import iter_parent_directories
lazy from capkit.text.canonical import Statement, canonicalize_markdown, parse_statements
lazy from capkit.text.edits import (
    EditKind,
    RenamePredicate,
    classify_file_edit,
    classify_markdown_edit,
    find_new_statements,
)
lazy from capkit.text.sentences import WORD

_PROSE_PATH = re.compile(r"(?i)(?:\.(?:md|mdc|mdx|markdown|txt|text|rst|adoc|org)|(?:^|/)\.?[^./]+)\Z")
_AGENT_DIRECTORY = re.compile(
    r"(?i)(?:^|/)\.(?:agents|claude|codex|cursor|gemini|github|opencode)(?:/(?:skills|rules|commands|agents|instructions)(?:/[^/]+)?)?\Z"
)
_MEMORY_IMPORT = re.compile(r"(?i)@(?:\.\.?/)*(?:agents|claude|gemini)\.md")
_BYPASS_FIX = f"make it a capability with `capkit new`, or list the path under policy.unmanaged in {CONFIG_FILE}"


class HandwrittenText(NamedTuple):
    front_matter: str
    # Every line of the file, with the front matter, capabilities' text and other tools' blocks blanked.
    lines: list[str]
    load_scope: LoadScope
    # The same lines, with the text of capabilities.
    all_lines: list[str]
    is_front_matter_generated: bool = False
    # The numbers of the `lines` that are headings of capabilities, and so are evaluated with those.
    heading_numbers: frozenset[int] = frozenset()
    # The first line number and the text of each block that another tool manages, by name.
    tool_blocks: Mapping[str, tuple[int, str]] = frozendict()


@dataclass(frozen=True, eq=False)
class HandwrittenFiles:
    """The instruction text of `tree` that capkit did not generate."""

    tree: Tree

    @cached_property
    def names(self) -> Mapping[str, str]:
        return list_path_aliases(self.tree)

    @cached_property
    def instructions(self) -> Mapping[str, InstructionFile]:
        return find_instruction_files(self.tree)

    @cached_property
    def loaded_files(self) -> dict[str, InstructionFile]:
        """The files that agents load or that belong to a skill, by real path."""
        bundled = {
            self.names[name]: InstructionFile(self.names[name], skill, None)
            for name, skill in find_skill_files(self.names).items()
        }
        return {**bundled, **self.instructions}

    @cached_property
    def files(self) -> dict[str, InstructionFile]:
        """The `loaded_files` that are not generated copies."""
        copies = set(get_output_history(self.tree).copies)
        copies |= set(list_manifests(self.tree, copies))
        copies |= list_shipped_skills(self.tree, self.instructions)
        return {path: file for path, file in self.loaded_files.items() if path not in copies}

    def read_texts(self, paths: Iterable[str]) -> dict[str, HandwrittenText]:
        return {
            path: self._parse_text(self.files[path], decode_lossless(data))
            for path, data in self.tree.read_many(paths).items()
        }

    def _parse_text(self, file: InstructionFile, source: str) -> HandwrittenText:
        front_matter = split_front_matter(normalize_newlines(source))[0] if file.kind not in (None, "memory") else ""
        lines, scope = normalize_newlines(source).split("\n"), self._get_combined_scope(file, front_matter)
        text = HandwrittenText(front_matter, lines, scope, lines)
        blanked, generated = set(range(front_matter.count("\n"))), set[int]()
        # Only in these files does the build verify the text of capabilities.
        if file.path in self.instructions and is_writable_path(file.path):
            aligned, blocks = align_file(self.tree, file.path), find_tool_blocks(lines)
            # The build reports an edit, unless it reads the file differently to resolve conflicts or remove markers.
            reports_edits = "<!-- capkit" not in source and not find_conflicts(source)
            spans = (
                span
                for name, span in aligned.spans.items()
                if reports_edits or aligned.statuses[name] is not Status.EDITED
            )
            generated.update(*spans)
            blanked.update(*blocks.values())
            # An aligned file has blank lines in place of the markers of earlier releases.
            blanked.update(index for index, line in enumerate(aligned.document.lines) if line == "\n")
            text = text._replace(
                is_front_matter_generated=aligned.has_generated_front_matter,
                heading_numbers=frozenset(index + 1 for index in aligned.list_heading_lines()),
                tool_blocks={
                    name: (block.start + 1, "\n".join(lines[block.start : block.stop]))
                    for name, block in blocks.items()
                },
            )
        return text._replace(lines=_blank_lines(lines, blanked | generated), all_lines=_blank_lines(lines, blanked))

    @cached_property
    def _loaders(self) -> Mapping[str, list[InstructionFile]]:
        """By real path, each symlink to the file and each instruction file that imports it."""
        loaders = defaultdict(list)
        importers = filter_possible_importers(self.tree, self.instructions)
        for name, path in self.names.items():
            kind = get_file_kind(name)
            if kind in (None, "skill", "prompt"):
                continue
            if name != path:
                loaders[path].append(InstructionFile(path, name, kind))
            for imported_path in list_transitive_imports(self.tree, name) if path in importers else ():
                if imported_path != path:
                    loaders[imported_path].append(InstructionFile(imported_path, name, None, imported=True))
        return loaders

    def _get_combined_scope(self, file: InstructionFile, front_matter: str) -> LoadScope:
        """Return the union of the load scopes of all names of `file`."""
        file_scope = self._get_loader_scope(file, front_matter)
        if get_file_kind(file.name) == "skill" or file_scope.load == "always":
            return file_scope
        loaders = self._loaders.get(file.path, [])
        if file.name != file.path and (kind := get_file_kind(file.path)):
            loaders = [*loaders, InstructionFile(file.path, file.path, kind)]
        if loaders and file.kind == "memory":
            front_matter = split_front_matter(normalize_newlines(decode_lossless(self.tree.read(file.path))))[0]
        scopes = [file_scope, *(self._get_loader_scope(loader, front_matter) for loader in loaders)]
        if LoadScope("always") in scopes:
            return LoadScope("always")
        globs = tuple(dict.fromkeys(glob for scope in scopes for glob in scope.paths))
        return LoadScope("paths", globs) if globs else file_scope

    def _get_loader_scope(self, file: InstructionFile, front_matter: str) -> LoadScope:
        if file.imported and get_file_kind(file.name) != "memory":
            front_matter = split_front_matter(
                normalize_newlines(decode_lossless(self.tree.read(self.names[file.name])))
            )[0]
        return get_load_scope(file.name, front_matter)


@lru_cache(maxsize=16)
def get_file_reach(tree: Tree, path: str) -> LoadScope | None:
    """Return the load scope of `path` in `tree` over all of its names, or None if no agent loads it."""
    files = HandwrittenFiles(tree)
    return files.read_texts([path])[path].load_scope if path in files.files else None


def _blank_lines(lines: Iterable[str], indexes: Container[int]) -> list[str]:
    return ["" if index in indexes else line for index, line in enumerate(lines)]


class _KnownText:
    """The hand-written text of `files`. Each file is read on first use, and passed through `filter_text`."""

    def __init__(
        self,
        files: HandwrittenFiles,
        is_excluded: Callable[[str], bool],
        filter_text: Callable[[str, HandwrittenText], HandwrittenText],
    ) -> None:
        self._files, self._is_excluded, self._filter_text = files, is_excluded, filter_text
        self._texts: dict[str, HandwrittenText] = {}

    def _get_texts(self, paths: Iterable[str]) -> dict[str, HandwrittenText]:
        """Return the text of each of `paths` that is one of the known files."""
        paths = [path for path in paths if path in self._files.files and not self._is_excluded(path)]
        unread_paths = self._files.tree.filter_readable(path for path in paths if path not in self._texts)
        self._texts |= {
            path: self._filter_text(path, text) for path, text in self._files.read_texts(unread_paths).items()
        }
        return {path: self._texts[path] for path in paths if path in self._texts}

    def list_new_lines(self, path: str, text: HandwrittenText, is_renamed: RenamePredicate) -> list[int]:
        """Return the numbers of the lines of `text` that have a statement which is no correction of a known one."""
        numbers: set[int] = set()
        if text.front_matter and not text.is_front_matter_generated:
            numbers.update(filter(None, [self._find_new_front_matter_line(path, text)]))
        written = {number for number, line in enumerate(text.lines, 1) if line.strip()} - text.heading_numbers
        old = self._list_sources(text, [path]).get(path) if written else None
        if not written or (old and old.lines == text.lines):
            return sorted(numbers)
        is_prose = _PROSE_PATH.search(path) is not None
        if is_prose:
            new = _find_new_prose_lines([old] if old else [], text, written, is_renamed)
        else:
            new = set(_list_new_code_lines(path, old.lines if old else [], text.lines))
        # Reading and parsing are slow, so other files are searched only for what this one lacked.
        sources = self._list_sources(text, self._files.files).values() if new else ()
        if any(source.lines == text.lines for source in sources):
            return sorted(numbers)
        if new and is_prose:
            word_sets = [set(WORD.findall(text.lines[number - 1])) for number in new]
            similar = [item for item in sources if item is old or _has_most_words(item, word_sets)]
            new &= _find_new_prose_lines(similar, text, written, is_renamed) if similar != [old] else new
        return sorted(numbers | new)

    def _list_sources(self, text: HandwrittenText, paths: Iterable[str]) -> dict[str, HandwrittenText]:
        """Return those of `paths` whose text may move into `text`. That of an on-demand file must stay on demand."""
        texts = self._get_texts(paths).items()
        return {
            path: source
            for path, source in texts
            if text.load_scope.load == "on-demand" or source.load_scope.load != "on-demand"
        }

    def get_tool_blocks(self, path: str) -> Mapping[str, tuple[int, str]]:
        text = self._get_texts([path]).get(path)
        return text.tool_blocks if text else {}

    def _find_new_front_matter_line(self, path: str, text: HandwrittenText) -> int | None:
        """Return the number of the first new front matter line of `text`, or None.

        Lines are compared only within `path`, because a line from another file could change when this one loads.
        """
        old = self._get_texts([path]).get(path)
        if old is None:
            others = self._get_texts(self._files.files).values()
            return None if any(text.front_matter == other.front_matter for other in others) else 1
        is_same = old.front_matter == text.front_matter
        if not is_same and canonicalize_markdown(old.front_matter) == canonicalize_markdown(text.front_matter):
            text = text._replace(front_matter=old.front_matter)
        old_lines = {"", *(line.strip() for line in old.front_matter.split("\n"))}
        lines = enumerate(text.front_matter.split("\n"), 1)
        is_wider = text.load_scope.load == "always" and old.load_scope.load != "always"
        return next((number for number, line in lines if line.strip() not in old_lines), 1 if is_wider else None)


def _find_new_prose_lines(
    sources: Sequence[HandwrittenText], text: HandwrittenText, written: set[int], is_renamed: RenamePredicate
) -> set[int]:
    """Return those of the line numbers `written` of `text` whose statements none of `sources` has.

    An import or a build can add or remove a capability above a statement, so it is read with and without them.
    """
    new = written
    for get_lines in (attrgetter("all_lines"), attrgetter("lines")):
        if new:
            known = [*_list_written_statements(source, get_lines(source)) for source in sources]
            statements = find_new_statements(known, _list_written_statements(text, get_lines(text)), is_renamed)
            new = new & {*range(item.line, item.end_line + 1) for item in statements}
    return new


def _list_written_statements(text: HandwrittenText, lines: Sequence[str]) -> list[Statement]:
    """Return the statements in `lines` that are on a hand-written line of `text`."""
    # The parser also takes a lone carriage return for a line ending.
    statements = parse_statements("\n".join(line.replace("\r", " ") for line in lines))
    return [item for item in statements if any(map(str.strip, text.lines[item.line - 1 : item.end_line]))]


def _find_moved_lines(old: AlignedFile, new: AlignedFile, names: Set[str], is_renamed: RenamePredicate) -> set[int]:
    """Return the indexes of the lines of the capabilities `names` in `new` that `old` lacks in the same context.

    Another capability can be added, edited or removed above them, so the files are read without and with the others.
    """
    moved = {index for name in names for index in new.spans[name]}
    excluded = _list_other_lines(old, new, names), _list_other_lines(new, old, names)
    for old_excluded, new_excluded in (excluded, ((), ())):
        before, after = _join_lines(old, old_excluded), _join_lines(new, new_excluded)
        if not moved or [*filter(None, before.split("\n"))] == [*filter(None, after.split("\n"))]:
            return set()
        statements = find_new_statements(parse_statements(before), parse_statements(after), is_renamed)
        moved &= {*range(item.line - 1, item.end_line) for item in statements}
    return moved


def _list_other_lines(file: AlignedFile, counterpart: AlignedFile, names: Set[str]) -> set[int]:
    """Return the lines of the capabilities outside `names`, with those of their headings that `counterpart` lacks."""
    indexes: set[int] = set()
    for name in file.spans.keys() - names:
        indexes.update(span := file.spans[name])
        for text in file.expected[name].headings.values() if name in file.expected else ():
            if not counterpart.document.find_occurrences(text):
                indexes.update(file.document.find_heading(text, span.start) or ())
    return indexes


def _join_lines(file: AlignedFile, excluded: Iterable[int]) -> str:
    """Return the body of `file` with the lines `excluded` and the blocks of other tools blanked."""
    document = file.document
    lines = (line.rstrip().replace("\r", " ") for line in document.lines)
    return "\n".join(_blank_lines(lines, {*excluded, *document.tool_lines, *range(document.body_start)}))


def _has_most_words(text: HandwrittenText, word_sets: Iterable[set[str]]) -> bool:
    words = set(WORD.findall("\n".join(text.lines)))
    return any(4 * len(word_set - words) <= len(word_set) for word_set in word_sets)


def _list_new_code_lines(path: str, old: Sequence[str], new: Sequence[str]) -> list[int]:
    before, after = (encode_lossless("\n".join(lines)) for lines in (old, new))
    if classify_file_edit(path, before, after).kind != EditKind.NEW_TEXT:
        return []
    known = {"", *old}
    return [number for number, line in enumerate(new, 1) if line not in known] or [1]


def check_bypass(base: Snapshot, result: Snapshot, unmanaged: Sequence[str]) -> list[Finding]:
    """Report hand-written instructions that `result` adds to `base`, outside the globs `unmanaged`.

    Correcting, removing or moving text is allowed. `check_generated_files` verifies the text of capabilities.
    """
    detector = _BypassDetector(base, result, unmanaged)
    return [
        *detector.find_new_text(),
        *detector.find_changed_tool_blocks(),
        # New text can itself be the other context.
        *(finding for finding in detector.moved_rules.values() if finding.path not in detector.new_lines),
        *detector.find_new_symlinks(),
        *detector.find_new_settings(),
    ]


def find_new_lines(base: Snapshot, result: Snapshot, unmanaged: Sequence[str]) -> dict[str, list[int]]:
    """Return, by path, the numbers of all the lines for which `check_bypass` refuses an instruction file."""
    return _BypassDetector(base, result, unmanaged).new_lines


def find_moved_rules(base: Snapshot, result: Snapshot) -> dict[tuple[str, str], Finding]:
    """Return, by path and ID, the `moved-rule` findings of `check_bypass`."""
    return _BypassDetector(base, result, result.config.policy.unmanaged).moved_rules


class _BypassDetector:
    def __init__(self, base: Snapshot, result: Snapshot, unmanaged: Sequence[str]) -> None:
        self._before, self._after = HandwrittenFiles(base.tree), HandwrittenFiles(result.tree)
        self._result = result
        self._unmanaged = unmanaged
        self._changed = set(base.tree.list_changed_paths(result.tree))

    @cached_property
    def _known(self) -> _KnownText:
        return _KnownText(self._before, self._is_unchecked, self._blank_exempt_lines)

    def _blank_exempt_lines(self, path: str, text: HandwrittenText) -> HandwrittenText:
        """Return `text` without its unmanaged sections and its imports of files that are checked separately."""
        indexes = {index for index, line in enumerate(text.lines) if self._is_memory_import(path, line.strip())}
        for name in {path, (self._after.files.get(path) or self._before.files[path]).name}:
            indexes |= list_unmanaged_lines(name, text.all_lines, self._unmanaged)
        return text._replace(lines=_blank_lines(text.lines, indexes), all_lines=_blank_lines(text.all_lines, indexes))

    @cached_property
    def _changed_texts(self) -> dict[str, HandwrittenText]:
        before, after = self._before, self._after
        paths = [
            path
            for path, file in after.loaded_files.items()
            if path in self._changed or before.loaded_files.get(path) != file or path in self._released_paths
        ]
        return after.read_texts(
            path for path in paths if path in after.files and not self._is_exempt(after.files[path])
        )

    @cached_property
    def _released_paths(self) -> set[str]:
        """The files whose expected output changed. What remains there of the earlier output is hand-written."""
        if not any(path.startswith((CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY, CONFIG_FILE)) for path in self._changed):
            return set()
        old, new = (get_output_history(files.tree).export for files in (self._before, self._after))
        if old is None:
            return set()
        copies, files = (new.copies, new.files) if new else ({}, {})
        changed = (
            path for path, file in old.files.items() if path not in files or file.fragments != files[path].fragments
        )
        return {*changed, *old.copies.keys() - copies.keys()}

    @cached_property
    def new_lines(self) -> dict[str, list[int]]:
        lines = {
            path: self._known.list_new_lines(
                path, self._blank_exempt_lines(path, text), partial(self._is_renamed, path)
            )
            for path, text in self._changed_texts.items()
        }
        return {path: numbers for path, numbers in lines.items() if numbers}

    def _is_renamed(self, path: str, old: str, new: str) -> bool:
        return self._result.renames.is_renamed(old, new, tuple(iter_parent_directories(path)))

    def find_new_text(self) -> Iterator[Finding]:
        for path, numbers in self.new_lines.items():
            file = self._after.files[path]
            is_prose = _PROSE_PATH.search(path) is not None
            # Code and data files that were already imported, such as package.json, must remain editable.
            is_data = file.imported and path in self._before.files and not is_prose
            problem = f"new instruction text bypasses capkit{_describe_loader(file)}"
            fix = _BYPASS_FIX if file.kind == "prompt" or (file.imported and not is_prose) else SYNC_FIX
            yield Finding(path, numbers[0], "unmanaged-text", problem, fix, "note" if is_data else "error")

    def find_changed_tool_blocks(self) -> Iterator[Finding]:
        """Report the blocks of other tools. A tool may rewrite its block, but a new one could hold any text."""
        for path, text in self._changed_texts.items():
            for name, (line, block) in text.tool_blocks.items():
                if (old := self._known.get_tool_blocks(path).get(name)) is None:
                    problem = f'the new block "{name}" gives agents instructions that bypass capkit'
                    fix = f"list the file under policy.unmanaged in {CONFIG_FILE} until this change is merged"
                    yield Finding(path, line, "unmanaged-text", problem, fix)
                elif old[1].split() != block.split():
                    problem = f'the block "{name}", which another tool manages, changed with no evidence'
                    yield Finding(path, line, "tool-block", problem, "check that the tool wrote it", "note")

    @cached_property
    def moved_rules(self) -> dict[tuple[str, str], Finding]:
        """By path and ID, each rule that is under other headings, lead-ins or list items than on the base."""
        findings = {}
        for path in sorted(self._changed_texts.keys() & self._changed):
            if not get_output_history(self._after.tree).fragments.get(path) or path not in self._before.files:
                continue
            old, new = (align_file(files.tree, path) for files in (self._before, self._after))
            names = {name for name in new.spans.keys() & new.expected.keys() if self._is_unevaluated(name, old, new)}
            numbers = _find_moved_lines(old, new, names, partial(self._is_renamed, path))
            for name in sorted(name for name in names if not numbers.isdisjoint(new.spans[name])):
                problem = f"the rule {name} is under another heading, lead-in or list item than before"
                fix = f"undo that, or name the heading as `section` in {get_capability_directory(name)}"
                fix = fix if new.expected[name].position is None else f"undo that, or {SYNC_FIX}"
                findings[path, name] = Finding(path, new.spans[name].start + 1, "moved-rule", problem, fix)
        return findings

    def _is_unevaluated(self, name: str, old: AlignedFile, new: AlignedFile) -> bool:
        """Return whether the text of `name` in `new` is accepted only because agents already had it in `old`."""
        fragment, earlier = new.expected[name], old.expected.get(name)
        if new.statuses[name] is Status.EDITED:
            return False
        if earlier is None:
            return fragment.position is not None and self._result.states.get(name) == "inherited"
        texts = ("".join([*item.headings.values(), "\n", item.text]) for item in (earlier, fragment))
        is_same_position = (earlier.section, earlier.headings.keys()) == (fragment.section, fragment.headings.keys())
        edit = classify_markdown_edit(next(texts), next(texts), partial(self._is_renamed, new.path))
        return name in old.spans and is_same_position and edit.kind != EditKind.NEW_TEXT

    def find_new_symlinks(self) -> Iterator[Finding]:
        """Report new symlinks whose targets `find_new_text` does not check."""
        tree = self._after.tree
        targets = {
            path: "outside the repository"
            for path in self._changed & tree.files.keys()
            if tree.files[path].mode in (SYMLINK, SUBMODULE) and resolve_symlinks(tree, path) is None
            if get_file_kind(path) or _AGENT_DIRECTORY.search(path)
        }
        targets |= {
            name: path
            for name, path in self._after.names.items()
            if name != path
            and self._before.names.get(name) != path
            and get_file_kind(name)
            and self._is_unchecked(path)
        }
        for name in sorted(name for name in targets if not matches_any_glob(name, self._unmanaged)):
            yield Finding(
                name, 1, "unmanaged-text", f"this symlink gives agents instructions from {targets[name]}", _BYPASS_FIX
            )

    def find_new_settings(self) -> Iterator[Finding]:
        for name, path in self._after.names.items():
            if (
                self._changed.isdisjoint((name, path))
                or not SETTINGS_FILE_PATTERN.search(name)
                or matches_any_glob(name, self._unmanaged)
            ):
                continue
            old, new = (read_instruction_settings(files.tree, name) for files in (self._before, self._after))
            if new is None:
                problem = "this settings file cannot be parsed, so the instructions that it loads are unknown"
                yield Finding(name, 1, "unmanaged-text", problem, "fix the file's syntax")
            for setting in sorted(set(new or ()) - set(old or ())):
                if not self._refers_to_checked_files(setting):
                    problem = f'the setting "{setting.key}" gives agents new instructions'
                    yield Finding(name, 1, "unmanaged-text", problem, _BYPASS_FIX)

    def _refers_to_checked_files(self, setting: InstructionSetting) -> bool:
        """Return whether `setting` refers only to checked files, and not to inline text, a URL or a missing path."""
        matched_paths = [path for name, path in self._after.names.items() if matches_any_glob(name, setting.globs)]
        return setting.is_name or (bool(matched_paths) and not any(map(_is_in_library, matched_paths)))

    def _is_memory_import(self, path: str, line: str) -> bool:
        """Return whether `line`, such as `@AGENTS.md`, only imports a file that is checked separately."""
        target = resolve_import_target(self._after.tree, path, line[1:]) if _MEMORY_IMPORT.fullmatch(line) else None
        return target is not None and get_file_kind(target) == "memory" and not self._is_unchecked(target)

    def _is_unchecked(self, path: str) -> bool:
        return _is_in_library(path) or matches_any_glob(path, self._unmanaged)

    def _is_exempt(self, file: InstructionFile) -> bool:
        if matches_any_glob(file.path, self._unmanaged) or (file.kind and matches_any_glob(file.name, self._unmanaged)):
            return True
        if not _is_in_library(file.path) or not _is_in_library(file.name):
            return False
        # Admission covers a fixture or bundled file that has the name of an instruction file.
        capability = self._result.library.capabilities.get(file.path.split("/")[1])
        if capability is None or not capability.reaches_agents:
            return False
        recorded_state = self._result.recorded_states.get(capability.id)
        if recorded_state and recorded_state.state == "quarantined" and recorded_state.digest != capability.digest:
            return False
        name = file.path.removeprefix(f"{capability.directory}/")
        is_guard_data = any(guard.has_data_file(name) for guard in capability.guards)
        return file.kind is None or name in capability.bundled_files or is_guard_data


def _describe_loader(file: InstructionFile) -> str:
    if file.imported:
        return ": another instruction file or a setting imports this file"
    if file.kind is None:
        return f": this file is bundled with {file.name}"
    return f": agents load this file as {file.name}" if file.name != file.path else ""


def _is_in_library(path: str) -> bool:
    return path.startswith(f"{CAPABILITIES_DIRECTORY}/")
