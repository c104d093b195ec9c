"""Compute the files of a trial's workspace.

The agent files, a `command` agent's scripts and a coding agent's settings, always come from a trusted tree.
"""

import contextlib
import hashlib
import itertools
import os
import posixpath
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
lazy import tempfile

from capkit.agents.registry import get_agent_kind
from capkit.agents.toolchains import is_script, split_command_words
from capkit.errors import InputError
from capkit.git.export import find_lfs_pointers, get_object_format, read_lfs_contents, read_submodule_trees
from capkit.git.tree import EXECUTABLE, FILE, SUBMODULE, SYMLINK, Blob, File, Tree, read_tree_object
from capkit.instructions.build import compute_build_files
from capkit.instructions.discovery import find_instruction_files, find_skill_files
from capkit.instructions.locations import (
    get_file_kind,
    is_answer_key,
    is_prose_file,
    list_path_aliases,
    resolve_symlinks,
)
from capkit.instructions.protected_settings import TRIAL_SETTINGS, list_settings_scripts
from capkit.library.capability import Capability, Guard
from capkit.library.config import Config, WorkspaceConfig
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY, is_safe_relative_path
from capkit.replay.workspace_dependencies import Dependencies, find_dependencies
from capkit.storage import hash_bytes, hash_json

MAX_WORKSPACE_BYTES = 2**30
_LIBRARY_PREFIXES = (f"{CAPABILITIES_DIRECTORY}/", f"{LEDGER_DIRECTORY}/")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyd", ".so")
_JAVASCRIPT_SUFFIXES = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts")
# Path components that an import statement does not spell out.
_IMPLICIT_COMPONENTS = frozenset(("__init__", "__pycache__", "index"))


class UnknownCommitError(InputError):
    """The repository does not have the `commit` of a guard."""


class TrialDirectories(NamedTuple):
    workspace: Path
    home: Path


@contextlib.contextmanager
def create_trial_directories(files: Mapping[str, File | None]) -> Iterator[TrialDirectories]:
    with tempfile.TemporaryDirectory(prefix="capkit-", ignore_cleanup_errors=True) as root:
        directories = TrialDirectories(Path(root, "work").resolve(), Path(root, "home").resolve())
        for directory in directories:
            directory.mkdir()
        write_files(directories.workspace, files)
        yield directories


def require_temp_outside_checkout(checkout: Path) -> None:
    """Raise InputError if the temporary directory is in `checkout`, whose instruction files agents would then read."""
    if is_inside_directory(Path(tempfile.gettempdir()), checkout):
        problem = f"the temporary directory {tempfile.gettempdir()} is inside the repository"
        raise InputError("temporary-folder", problem, "set TMPDIR to a directory outside it")


def is_inside_directory(path: Path, directory: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(directory)


def write_files(root: Path, changes: Mapping[str, File | None]) -> None:
    """Write the files of `changes` into the empty directory `root`, except paths and symlinks that lead out of it."""
    files = {path: file for path, file in changes.items() if file and is_safe_relative_path(path)}
    # Symlinks come last, so that nothing is ever written through one.
    for directory in sorted({path.rpartition("/")[0] for path in files}):
        (root / directory).mkdir(parents=True, exist_ok=True)
    symlinks = {root / path: file for path, file in files.items() if file.mode == SYMLINK}
    for path, file in files.items():
        if file.mode != SYMLINK:
            (root / path).write_bytes(file.content)
        if file.mode == EXECUTABLE:
            (root / path).chmod(0o755)
    for symlink, file in symlinks.items():
        # If a directory has this name or the platform has no symlinks, both arms lack the symlink.
        with contextlib.suppress(OSError, ValueError):
            symlink.symlink_to(os.fsdecode(file.content))
    while escaping := [
        symlink for symlink in symlinks if symlink.is_symlink() and not is_inside_directory(symlink, root)
    ]:
        for symlink in escaping:
            symlink.unlink()


@dataclass(frozen=True, eq=False)
class BaseFiles:
    """What every arm of a task starts from. It holds no capability's text, so all arms can share one copy."""

    # Identifies `tree` and `files`. It is the sum of a hash of each file, so that an arm's needs only its overlay.
    hash_sum: int
    # The files that Git copies as they are. None in a pickled copy, which holds all of them in `files`.
    tree: Tree | None
    files: Mapping[str, File]
    # The path at which a trial sees the files. None if they are not the repository's.
    checkout: Path | None = None
    config: WorkspaceConfig = field(default_factory=WorkspaceConfig)
    dependencies: Dependencies = field(default_factory=Dependencies)

    @cached_property
    def id(self) -> str:
        return hash_json([f"{self.hash_sum:x}", str(self.checkout), self.config.setup, self.dependencies.paths])

    @property
    def blobs(self) -> Mapping[str, Blob]:
        return self.tree.files if self.tree else {}

    def read_files(self) -> dict[str, File]:
        return {**(_read_files(self.tree, self.blobs) if self.tree else {}), **self.files}

    def __reduce__(self) -> tuple[object, ...]:
        return BaseFiles, (self.hash_sum, None, self.read_files(), self.checkout, self.config, self.dependencies)


@dataclass(frozen=True, slots=True, eq=False)
class WorkspaceFiles(Mapping[str, File | None]):
    """The files of one arm by path: `base`, which arms share, with the output of the build in `overlay`."""

    base: BaseFiles
    # None marks a file that the build removed.
    overlay: Mapping[str, File | None]
    # Equal for equal files and dependencies, whether a file is in `base` or in `overlay`.
    digest: str

    @classmethod
    def from_files(cls, files: Mapping[str, File]) -> WorkspaceFiles:
        base = BaseFiles(sum(_hash_file(path, file, "sha1") for path, file in files.items()), None, files)
        return cls(base, {}, base.id)

    def read_files(self) -> dict[str, File]:
        """Return every file. Use this and not `values`, which starts one Git process for each file."""
        return {path: file for path, file in {**self.base.read_files(), **self.overlay}.items() if file}

    def __getitem__(self, path: str) -> File | None:
        if path in self.overlay:
            return self.overlay[path]
        if path in self.base.files or self.base.tree is None:
            return self.base.files[path]
        return _read_files(self.base.tree, [path])[path]

    def __contains__(self, path: object) -> bool:
        return path in self.overlay or path in self.base.files or path in self.base.blobs

    def __iter__(self) -> Iterator[str]:
        return iter({**self.base.blobs, **self.base.files, **self.overlay})

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True, eq=False)
class BaseWorkspace:
    """The tree that the arms of a task are built into."""

    tree: Tree
    config: Config
    # The repository's tree, if `tree` is a fixture or empty. Its attributes say which files are in Git LFS.
    source: Tree | None = None

    @classmethod
    def from_tracked_files(cls, tree: Tree, config: Config) -> BaseWorkspace:
        return cls(tree.with_changes(dict.fromkeys(tree.untracked)), config)

    def select_fixture(self, files: Mapping[str, Blob], source: Tree) -> BaseWorkspace:
        """Return a workspace with only `files`, and the agent's scripts and settings, which they cannot replace."""
        return BaseWorkspace(
            pin_agent_files(replace(self.tree, files=files), self.tree, self.config), self.config, source
        )

    def select_commit(self, guard: Guard) -> BaseWorkspace:
        """Return the files of `guard.commit`, with the library, instruction files and agent files of this tree."""
        repo, current = self.tree.repo, self.tree
        if not (commit := repo.find_commit(guard.commit)):
            fix = "fetch it (`git fetch --unshallow` in a shallow clone), or name a commit of the default branch"
            problem = f'the task starts from the commit "{guard.commit}", which this repository does not have'
            raise UnknownCommitError("unknown-commit", problem, fix, path=guard.path)
        pinned = read_tree_object(repo, commit)
        kept = {path: current.files[path] for path in _list_library_paths(current)}
        parents = {path[:index] for path in kept for index, character in enumerate(path) if character == "/"}
        symlinks = tuple(f"{path}/" for path, blob in kept.items() if blob.mode == SYMLINK)
        removed = [
            *_list_library_paths(pinned),
            *parents,
            *(path for path in pinned.files if path.startswith(symlinks)),
        ]
        # An instruction file of the commit that is an ordinary document now, such as README.md, must still exist.
        tree = pinned.with_changes({path: current.files.get(path) for path in removed} | kept)
        return BaseWorkspace(pin_agent_files(tree, current, self.config), self.config)

    def build_files(self, config: Config, capabilities: Iterable[Capability]) -> WorkspaceFiles:
        """Return the base files with the instruction files of `capabilities` built into them."""
        base, changes = self._base_files, self._compute_changes(config, capabilities)
        unchanged = self._cleared_files.keys() - changes.keys()
        original = _read_files(self.tree, [path for path in unchanged if path in self.tree.files])
        overlay = dict.fromkeys(unchanged) | original | changes
        hash_sum = base.hash_sum + sum(
            _hash_file(path, file, self._object_format)
            - _hash_file(path, base.files.get(path) or base.blobs.get(path), self._object_format)
            for path, file in overlay.items()
        )
        return WorkspaceFiles(base, overlay, hash_json([f"{hash_sum:x}", base.config.setup, base.dependencies.paths]))

    def _compute_changes(self, config: Config, capabilities: Iterable[Capability]) -> dict[str, File | None]:
        changes = compute_build_files(self.tree, config, capabilities)
        return {path: changes[path] for path in changes if not _is_withheld(path) and not TRIAL_SETTINGS.match(path)}

    @cached_property
    def _cleared_files(self) -> dict[str, File | None]:
        """The changes that remove every capability from the instruction files."""
        return self._compute_changes(self.config, ())

    @cached_property
    def _object_format(self) -> str:
        return get_object_format(self.source or self.tree)

    @cached_property
    def _base_files(self) -> BaseFiles:
        omitted = [*filter(_is_withheld, self.tree.files), *self._cleared_files]
        tree, files = _resolve_references(self.tree.with_changes(dict.fromkeys(omitted)), self.source or self.tree)
        files |= {path: file for path, file in self._cleared_files.items() if file}
        entries: dict[str, File | Blob] = {**tree.files, **files}
        hash_sum = sum(_hash_file(path, file, self._object_format) for path, file in entries.items())
        if self.source:
            return BaseFiles(hash_sum, tree, files)
        checkout, config = None if tree.repo.bare else tree.repo.root, self.config.workspace
        dependencies = find_dependencies(self.tree) if checkout and not config.setup else Dependencies()
        return BaseFiles(hash_sum, tree, files, checkout, config, dependencies)


def _list_library_paths(tree: Tree) -> set[str]:
    """Return the paths of capkit's own files, of the files that agents load, and of the symlinks that lead to them."""
    names, instruction_files = list_path_aliases(tree), find_instruction_files(tree)
    # An imported file such as package.json is a part of the project.
    loaded_names = [name for name in names if get_file_kind(name)] + list(find_skill_files(names))
    paths = {path for path, file in instruction_files.items() if file.kind or is_prose_file(path)}
    paths |= {names[name] for name in loaded_names}
    for name in (name for name in loaded_names if names[name] != name):
        prefixes = itertools.accumulate(name.split("/"), posixpath.join)
        paths.update(prefix for prefix in prefixes if prefix in tree.files)
    return paths | {path for path in tree.files if path == CONFIG_FILE or path.startswith(_LIBRARY_PREFIXES)}


def _resolve_references(tree: Tree, source: Tree) -> tuple[Tree, dict[str, File]]:
    """Split `tree` into the blobs that a checkout holds as they are, and the contents of LFS files and submodules.

    `source` is the repository's whole tree. Paths and symlinks that lead out of the tree are omitted.
    """
    tree = replace(tree, files={path: blob for path, blob in tree.files.items() if is_safe_relative_path(path)})
    files: dict[str, File] = {}
    for directory, submodule in read_submodule_trees(tree).items():
        blobs, contents = _resolve_references(submodule, submodule)
        contents |= _read_files(blobs, blobs.files)
        files |= {f"{directory}/{path}": file for path, file in contents.items() if not is_answer_key(path)}
    tree = tree.with_changes({path: None for path, blob in tree.files.items() if blob.mode == SUBMODULE})
    symlinks = tree.read_many(path for path, blob in tree.files.items() if blob.mode == SYMLINK)
    escaping = [path for path in symlinks if resolve_symlinks(tree, path) is None]
    lfs_sizes = find_lfs_pointers(tree, source)
    _check_total_size(sum(lfs_sizes.values()))
    lfs_contents = read_lfs_contents(source, tree.list_blob_ids(lfs_sizes))
    lfs_blobs = {path: tree.files[path] for path in lfs_sizes if tree.files[path].id in lfs_contents}
    files |= {path: File(blob.mode, lfs_contents[blob.id]) for path, blob in lfs_blobs.items()}
    return tree.with_changes(dict.fromkeys([*escaping, *lfs_blobs])), files


def _read_files(tree: Tree, paths: Collection[str]) -> dict[str, File]:
    if len(paths) > 1:
        _check_total_size(sum(tree.get_sizes(paths).values()))
    return {
        path: File(tree.files[path].mode, data) for path, data in tree.read_many(paths, MAX_WORKSPACE_BYTES).items()
    }


def _check_total_size(total_bytes: int) -> None:
    if total_bytes > MAX_WORKSPACE_BYTES:
        problem = f"the workspace needs more than {MAX_WORKSPACE_BYTES >> 30} GiB of files to be held in memory"
        raise InputError("too-large", problem, "give the guard `workspace: empty` or a fixture directory")


def _is_withheld(path: str) -> bool:
    return path.startswith(_LIBRARY_PREFIXES) or is_answer_key(path)


def _hash_file(path: str, file: File | Blob | None, object_format: str) -> int:
    """Return a hash that is the same for a file in memory and for its blob in a repository of `object_format`."""
    # The configuration file is excluded, so that a run with a larger budget continues the trials of the smaller one.
    if file is None or path == CONFIG_FILE:
        return 0
    if isinstance(file, File):
        file = Blob(file.mode, hashlib.new(object_format, b"blob %d\0" % len(file.content) + file.content).hexdigest())
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{file.mode} {file.id} {path}")).digest())


def find_agent_files(tree: Tree, config: Config) -> dict[str, Blob]:
    """Return the files that the `command` agents of `config` name, their link targets and the modules they import."""
    named = _list_named_files(tree, config)
    return {path: tree.files[path] for path in sorted(named | _list_imported_modules(tree, named))}


def pin_agent_files(tree: Tree, trusted: Tree, config: Config) -> Tree:
    """Return `tree` with the agent scripts and settings of `trusted` in place of its own."""
    trusted_files = find_agent_files(trusted, config)
    tree = pin_agent_settings(tree, trusted).with_changes(trusted_files)
    modules = _list_imported_modules(tree, _list_named_files(tree, config))
    return tree.with_changes({path: trusted.files.get(path) for path in modules})


def pin_agent_settings(tree: Tree, trusted: Tree) -> Tree:
    """Return `tree` with the coding agents' settings of `trusted`, and the scripts that those run, and no others."""
    # An untrusted link could resolve to a file that build writes later.
    tree = tree.with_changes(
        {
            path: None
            for path, blob in tree.files.items()
            if TRIAL_SETTINGS.match(path) and blob != trusted.files.get(path)
        }
    )
    trusted_names = list_path_aliases(trusted)
    expected = {name: path for name, path in trusted_names.items() if TRIAL_SETTINGS.match(name)}
    expected |= {path: path for path in list_settings_scripts(trusted, expected)}
    actual = {name: path for name, path in list_path_aliases(tree).items() if TRIAL_SETTINGS.match(name)}
    changes: dict[str, Blob | None] = {}
    for name in sorted(expected.keys() | actual.keys()):
        blob = trusted.files[expected[name]] if name in expected else None
        directory = resolve_symlinks(tree, posixpath.dirname(name))
        if directory is None or (name in actual and tree.files[actual[name]] == blob):
            continue
        # Replace a link itself, not its target, which may be an instruction file.
        path = posixpath.join(directory, posixpath.basename(name))
        changes |= dict.fromkeys([*tree.list_files_under(path), directory]) | {path: blob}
    return tree.with_changes(changes)


def _list_named_files(tree: Tree, config: Config) -> set[str]:
    """Instruction files are the agent's input and not part of it, so they are excluded."""
    lines = [
        spec.partition(":")[2] for spec in (*config.agents, config.judge or "") if get_agent_kind(spec) == "command"
    ]
    named = {posixpath.normpath(word) for line in lines for word in split_command_words(line)}
    paths = {path for name in named if not get_file_kind(name) for path in (name, resolve_symlinks(tree, name)) if path}
    return {path for path in paths if path in tree.files and tree.files[path].mode != SUBMODULE}


def _list_imported_modules(tree: Tree, paths: set[str]) -> set[str]:
    """Return the modules that the scripts in `paths` can import, directly or not.

    A module is a file of the script's language below the script's directory. It counts as imported if each component
    of its relative path is a word in the source, or if it shadows a module of Python's standard library.
    """
    modules: set[str] = set()
    for script, content in tree.read_many(paths, MAX_WORKSPACE_BYTES).items():
        if tree.files[script].mode == SYMLINK or not is_script(script, content):
            continue
        is_python = script.endswith(".py") or b"python" in content.partition(b"\n")[0]
        is_javascript = script.endswith(_JAVASCRIPT_SUFFIXES)
        script_suffix = posixpath.splitext(script)[1] or ".sh"
        suffixes = _PYTHON_SUFFIXES if is_python else _JAVASCRIPT_SUFFIXES if is_javascript else (script_suffix,)
        prefix = script.removesuffix(posixpath.basename(script))
        candidates = {
            path: {part.partition(".")[0] for part in path.removeprefix(prefix).split("/")} - _IMPLICIT_COMPONENTS
            for path, blob in tree.files.items()
            if path.startswith(prefix)
            and path.endswith(suffixes)
            and blob.mode != SUBMODULE
            and not get_file_kind(path)
        }
        words = set(sys.stdlib_module_names) if is_python else set()
        sources = [content]
        while sources:
            words.update(word for source in sources for word in re.findall(r"[\w-]+", source.decode(errors="replace")))
            imported = [path for path, components in candidates.items() if components <= words]
            candidates = {path: candidates[path] for path in candidates.keys() - imported}
            targets = {target for path in imported if (target := resolve_symlinks(tree, path)) and target in tree.files}
            modules |= {*imported, *targets}
            sources = list(tree.read_many(targets, MAX_WORKSPACE_BYTES).values())
    return modules - paths


def read_agent_files(tree: Tree, config: Config) -> dict[str, File]:
    return _read_files(tree, find_agent_files(tree, config))


def hash_agent_scripts(tree: Tree, config: Config) -> dict[str, str]:
    """Return the digests of the agent files that are programs or symlinks. Data, such as a Makefile, is omitted."""
    named = _list_named_files(tree, config)
    return {
        path: hash_bytes(file.content)
        for path, file in read_agent_files(tree, config).items()
        if path not in named or file.mode != FILE or is_script(path, file.content)
    }
