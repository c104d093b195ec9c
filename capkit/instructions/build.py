"""Plan the file changes that build a set of capabilities into a tree, preserving hand-written text.

This module writes no files.
"""

import contextlib
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

from capkit.cache import get_or_compute_many, make_cache_key
from capkit.documents.encoding import BOM, decode_lossless, encode_lossless
from capkit.errors import CapkitError, Finding, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.repository import get_query_table
from capkit.git.tree import EXECUTABLE, FILE, SYMLINK, Blob, File, Tree
from capkit.instructions.alignment import AlignedFile, Status, is_same_file, resolve_conflicts
from capkit.instructions.discovery import find_instruction_files
from capkit.instructions.history import get_output_history
from capkit.instructions.locations import get_file_kind, is_prose_file, is_writable_path, resolve_symlinks
from capkit.instructions.markers import CONFLICT_PATTERN, remove_markers
from capkit.instructions.render import MANIFEST_FILE, CopiedFile, FileExport
from capkit.instructions.targets import (
    AGENTS_FILE,
    AGENTS_OVERRIDE_FILE,
    BRIDGE_TEXT,
    CLAUDE_FILE,
    CLAUDE_FILES,
    EXPORT_PATHS,
    is_bridge_file,
)
from capkit.library.capability import Capability
from capkit.library.config import Config
from capkit.library.layout import CONTRACT_FILE, get_capability_directory, matches_any_glob

SYNC_FIX = "run `capkit sync`"


@dataclass(frozen=True, slots=True)
class FileChange:
    # None removes the file.
    file: File | None
    # The IDs of the capabilities whose text differs.
    ids: frozenset[str]
    line: int = 1
    # Whether agents get the same instructions without the change, which only reformats or removes old markers.
    is_optional: bool = False

    @property
    def content(self) -> bytes | None:
        return self.file.content if self.file else None


def plan_build(tree: Tree, config: Config, capabilities: Iterable[Capability]) -> BuildPlan:
    """Return the plan for these inputs. Within a command, consecutive calls with equal inputs share one plan."""
    library = tuple(capabilities)
    # The digest is not enough: a replay control changes the text of a capability and keeps its digest.
    versions = [(item.id, item.digest, item.text, item.contract, item.files) for item in library]
    inputs = (tree.repo, config.targets, config.policy.unmanaged, versions, tree.files)
    latest = get_query_table("build-plan")
    if latest.get("inputs") != inputs:
        latest.update(inputs=inputs, plan=BuildPlan(tree, config, library))
    return cast(BuildPlan, latest["plan"])


def compute_build_files(tree: Tree, config: Config, capabilities: Iterable[Capability]) -> Mapping[str, File | None]:
    """Return the files of `tree` that change for a trial of `capabilities`, by real path. None deletes a file."""
    return BuildPlan(tree, config, capabilities, is_trial=True).get_files()


def store_build_blobs(tree: Tree, config: Config, capabilities: Iterable[Capability]) -> dict[str, Blob | None]:
    """Store as Git blobs the files of `tree` that change when `capabilities` are built. None deletes a file."""
    files = plan_build(tree, config, capabilities).get_files()
    blobs: dict[str, Blob | None] = dict.fromkeys(files)
    for mode in (FILE, EXECUTABLE):
        contents = {path: file.content for path, file in files.items() if file and file.mode == mode}
        blobs |= store_blobs(tree.repo, contents, mode)
    return blobs


def find_dangling_links(before: Tree, after: Tree, removed_paths: Collection[str]) -> dict[str, list[str]]:
    """Map each symlink of `before` whose target is missing from `after` to the `removed_paths` under that target.

    Symlinks to or from a location that all capabilities share, such as .claude/skills, are excluded.
    """
    symlinks = {}
    for symlink in (path for path, blob in before.files.items() if blob.mode == SYMLINK and is_writable_path(path)):
        target = resolve_symlinks(before, symlink)
        if not target or target in after.files or after.list_files_under(target):
            continue
        is_shared = any(f"{path}/".startswith((f"{symlink}/", f"{target}/")) for path in EXPORT_PATHS)
        if not is_shared and (paths := [path for path in removed_paths if f"{path}/".startswith(f"{target}/")]):
            symlinks[symlink] = paths
    return symlinks


class BuildPlan:
    """The changes that make the instruction files of `tree` contain exactly `capabilities`."""

    def __init__(
        self, tree: Tree, config: Config, capabilities: Iterable[Capability], *, is_trial: bool = False
    ) -> None:
        self._tree, self._history, self._is_trial = tree, get_output_history(tree), is_trial
        self.changes: dict[str, FileChange] = {}
        # Manual edits that the changes would destroy.
        self.overwrites: list[Finding] = []
        # Manual deletions that the changes would undo.
        self.deletions: list[Finding] = []
        # Files that cannot be built at all.
        self.blocking_findings: list[Finding] = []
        self.export = export = self._history.reuse_export(config.targets, capabilities)
        self._instruction_files = find_instruction_files(tree)
        # `copies` are entirely generated. `documents` can also have hand-written text.
        self.copies = self._plan_copies()
        self.documents = export.files.keys() | (self._history.fragments.keys() & tree.files.keys())
        self.documents |= {
            path
            for path, data in tree.read_many(self._instruction_files.keys() - self.copies - self.documents).items()
            if b"<!-- capkit" in data and is_writable_path(path) and not matches_any_glob(path, config.policy.unmanaged)
        }
        # Bridge files depend on which AGENTS.md files remain, so they are planned last.
        claude_paths = {path for path in self.documents if path.rpartition("/")[2] == CLAUDE_FILE}
        other_paths = sorted(self.documents - claude_paths)
        self._plan_documents([path for path in other_paths if path not in tree.files])
        keys = {path: self._make_cache_key(path) for path in other_paths if path in tree.files}
        get_or_compute_many(tree.repo, "settled-files", bool, keys, self._plan_documents)
        sources = self._plan_bridges() if "claude-code" in config.targets else {}
        for path in sorted(claude_paths | sources.keys()):
            self._plan_document(path, sources.get(path))
        self.documents |= sources.keys()
        self._remove_dangling_links()

    def get_files(self) -> dict[str, File | None]:
        """Return the new content of each changed file. Raise if the changes would destroy a manual edit."""
        raise_if_blocking([*self.blocking_findings, *self.overwrites])
        return {path: change.file for path, change in self.changes.items()}

    def _remove_dangling_links(self) -> None:
        """Remove each symlink whose target disappears with a capability that has left the library.

        A quarantined capability keeps its links, since it can return.
        """
        tree = self._tree
        removed = {path: change.ids for path, change in self.changes.items() if change.file is None}
        if not removed or not tree.symlink_names:
            return
        after = tree.with_changes({path: None if path in removed else Blob(FILE, "") for path in self.changes})
        for symlink, paths in find_dangling_links(tree, after, removed).items():
            ids = frozenset().union(*(removed[path] for path in paths))
            if not any(f"{get_capability_directory(name)}/{CONTRACT_FILE}" in tree.files for name in ids):
                self.changes[symlink] = FileChange(None, ids)

    def _read_text(self, path: str) -> str:
        return decode_lossless(self._tree.read(path)) if path in self._tree.files else ""

    def _exists_after_build(self, path: str) -> bool:
        return self.changes[path].file is not None if path in self.changes else path in self._tree.files

    def _plan_bridges(self) -> dict[str, str]:
        """Return the text to start from for each bridge file to add, and an empty one for each to remove.

        A bridge file is a CLAUDE.md that imports the AGENTS.md beside it, because any CLAUDE.md makes Claude Code
        ignore every AGENTS.md in or below its directory. An import alone adds none. Both arms of a trial get them.
        """
        fragments = (fragment for file in self.export.files.values() for fragment in file.fragments.values())
        adds_bridges = self.export.locations.bridges and (
            self._is_trial or any(fragment.position is None and not fragment.front_matter for fragment in fragments)
        )
        names = {path for path in [*self._tree.files, *self.changes] if path.rpartition("/")[2] == AGENTS_FILE}
        sources: dict[str, str] = {}
        for name in filter(is_writable_path, names - self.copies):
            bridge, inner = (name.removesuffix(AGENTS_FILE) + claude for claude in CLAUDE_FILES)
            if not self._exists_after_build(name):
                sources |= {bridge: ""} if is_bridge_file(self._tree, bridge) else {}
            elif adds_bridges and not self._tree.files.keys() & {bridge, inner}:
                sources[bridge] = BRIDGE_TEXT
        return sources

    def _make_cache_key(self, path: str) -> str:
        """Return a cache key of all inputs that determine whether `path` is up to date."""
        expected = self.export.files[path].fragments.values() if path in self.export.files else ()
        states = self._history.snapshot.recorded_states
        known = (version for versions in self._history.fragments.get(path, {}).values() for version in versions)
        return make_cache_key(
            path,
            *self._tree.files[path],
            [(fragment.digest, states.get(fragment.id, ())[1:2]) for fragment in expected],
            [version.digest for version in known],
        )

    def _plan_documents(self, paths: list[str]) -> dict[str, bool]:
        """Plan each of `paths`, and return those that are up to date and have no finding."""
        self._tree.read_many(path for path in paths if path in self._tree.files)
        for path in paths:
            self._plan_document(path)
        failed_paths = {finding.path for finding in (*self.blocking_findings, *self.overwrites)}
        return {path: True for path in paths if path not in self.changes and path not in failed_paths}

    def _plan_document(self, path: str, initial_text: str | None = None) -> None:
        """Plan the file `path`, starting from `initial_text` if that is not None, and else from its content."""
        export, source = self.export.files.get(path, FileExport()), self._read_text(path)
        if "\0" in source:
            self.blocking_findings.append(
                Finding(path, 1, "not-utf-8", "the file is not UTF-8 text", "save it as UTF-8")
            )
            return
        unmarked = remove_markers(source)
        try:
            text = resolve_conflicts(self._history, path, unmarked, export) if initial_text is None else initial_text
        except CapkitError as error:
            self.blocking_findings += error.findings
            return
        file = AlignedFile(self._history, path, text, export)
        if file.missing and (blocker := self._find_blocker(file, export)):
            self.blocking_findings.append(blocker)
            return
        if file.is_foreign:
            problem = f"building {min(export.fragments)} would overwrite this hand-written file"
            fix = "rename one of the two; `capkit build --force` overwrites it and keeps a backup"
            self.overwrites.append(Finding(path, 1, "in-the-way", problem, fix))
            file = AlignedFile(self._history, path, "", export)
        self.overwrites += _report_manual_edits(file)
        self.deletions += (
            Finding(path, line, "hand-edit", f"the text of {name} was deleted here, and is not retired", SYNC_FIX)
            for name, line in (file.find_deleted_lines() if text == unmarked else {}).items()
        )
        built = file.render()
        # Both arms of a trial have the shared files, even empty.
        is_required = bool(export.fragments) or (export.shared and (self._is_trial or bool(file.spans)))
        if built == source and (path in self._tree.files or not is_required):
            return
        is_removed = not is_required and not built.removeprefix(BOM).strip() and self._can_remove(path)
        changed = file.changed_lines
        is_optional = not changed and (
            (text == unmarked) if initial_text is None else (path != CLAUDE_FILE or unmarked != source)
        )
        ids = frozenset(changed or ([] if is_optional else [AGENTS_FILE]))
        new_file = None if is_removed else File(self._get_current_mode(path), encode_lossless(built))
        self.changes[path] = FileChange(new_file, ids, min(changed.values(), default=1), is_optional)

    def _find_blocker(self, file: AlignedFile, export: FileExport) -> Finding | None:
        """Return why the missing fragments cannot be added to `file`, if they cannot."""
        path, imported_ids = file.path, [item.id for item in file.missing if item.position is not None]
        if imported_ids and not (get_file_kind(path) or export.shared or path in self._instruction_files):
            problem = f"{min(imported_ids)} gives this file as its origin, and no agent loads it"
            return Finding(path, 1, "bad-origin", problem, "restore the file, or delete `origin` from the contract")
        if not get_file_kind(path) and not is_prose_file(path) and path in self._tree.files:
            problem = "an instruction file is a symlink to this file, which is not Markdown"
            return Finding(path, 1, "unsafe-path", problem, "point the symlink at a Markdown file")
        return None

    def _can_remove(self, path: str) -> bool:
        """Return whether the emptied file `path` can be deleted.

        It must remain if a sibling is a symlink to it, or if deleting it would make an agent read a sibling
        instead.
        """
        directory, name = posixpath.split(path)
        shadowed_names = {CLAUDE_FILE: (AGENTS_FILE,), AGENTS_OVERRIDE_FILE: (AGENTS_FILE,)}.get(name, ())
        if path == CLAUDE_FILES[1]:
            directory = ""
        if not is_bridge_file(self._tree, path) and any(
            posixpath.join(directory, shadowed_name) in self._tree.files for shadowed_name in shadowed_names
        ):
            return False
        siblings = (
            posixpath.join(directory, sibling) for sibling in (AGENTS_FILE, CLAUDE_FILE, "GEMINI.md") if sibling != name
        )
        return bool(get_file_kind(path)) and all(resolve_symlinks(self._tree, sibling) != path for sibling in siblings)

    def _get_current_mode(self, path: str) -> str:
        return EXECUTABLE if path in self._tree.files and self._tree.files[path].mode == EXECUTABLE else FILE

    def _plan_copies(self) -> set[str]:
        tree, expected, known = self._tree, self.export.copies, self._history.copies
        current = {
            path: blob
            for path in expected.keys() | known.keys()
            if (blob := tree.files.get(path)) and blob.mode in (FILE, EXECUTABLE) and (path in expected or known[path])
        }
        differing = [
            path
            for path in current.keys() | expected.keys()
            if path not in expected or expected[path].blob != current.get(path)
        ]
        # Read by blob ID, because a replay also builds versions that are not in the tree.
        blobs = {path: expected[path].blob for path in differing if path in expected}
        new_contents = replace(tree, files=blobs).read_many(blobs)
        old_contents = tree.read_many(path for path in differing if path in current)
        for path in sorted(differing):
            copy, old = expected.get(path) or known[path][0], old_contents.get(path)
            mode = EXECUTABLE if copy.blob.mode == EXECUTABLE else FILE
            if old is not None and path in expected and is_same_file(path, old, new_contents[path]):
                if mode == current[path].mode:
                    continue
            elif old is not None and not self._is_earlier_copy(path, old, known.get(path, ())):
                problem = f"this file of {copy.id} was edited here, and not in its capability"
                self.overwrites.append(Finding(path, 1, "hand-edit", problem, SYNC_FIX))
            new_file = File(mode, new_contents[path]) if path in expected else None
            self.changes[path] = FileChange(new_file, frozenset([copy.id]))
        copies = current.keys() | expected.keys()
        for path in list_manifests(tree, copies):
            self.changes[path] = FileChange(None, frozenset(), is_optional=True)
        return copies

    def _is_earlier_copy(self, path: str, data: bytes, versions: Collection[CopiedFile]) -> bool:
        """Return whether `data`, or each side of a merge conflict in it, is one of the `versions` of `path`."""
        if any(version.blob.id == self._tree.files[path].id for version in versions):
            return True
        contents = []
        for version in versions:
            # Git prunes a blob that only the journal refers to.
            with contextlib.suppress(CapkitError):
                contents.append(replace(self._tree, files={path: version.blob}).read(path))
        text = decode_lossless(data)
        sides = {encode_lossless(CONFLICT_PATTERN.sub(rf"\g<{side}>", text)) for side in ("ours", "theirs")}
        return all(any(is_same_file(path, side, content) for content in contents) for side in sides)


def list_manifests(tree: Tree, copies: Collection[str]) -> list[str]:
    """Return the manifests of earlier releases that are in a directory with one of `copies`."""
    manifests = (path for path in tree.files if path.endswith(f"/{MANIFEST_FILE}") and is_writable_path(path))
    return [path for path in manifests if any(copy.startswith(path.removesuffix(MANIFEST_FILE)) for copy in copies)]


def _report_manual_edits(file: AlignedFile) -> list[Finding]:
    problems = {
        file.find_edited_line(name): f"the text of {name} was edited here, and not in its capability"
        for name, status in file.statuses.items()
        if status is Status.EDITED
    }
    if file.is_front_matter_edited:
        problems[1] = f"the front matter of {min(file.spans)} was edited here, and not in its capability"
    return [Finding(file.path, line, "hand-edit", problem, SYNC_FIX) for line, problem in sorted(problems.items())]
