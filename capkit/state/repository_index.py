"""Look up whether a repository has, or once had, a path or a task of `make`, `just`, `mise` or a package manager,
and what it was renamed to.
"""

import json
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from typing import NamedTuple
lazy import tomllib
lazy from difflib import SequenceMatcher

from capkit.cache import get_or_compute
from capkit.documents.encoding import decode_lenient
from capkit.git.objects import store_tree
from capkit.git.queries import find_deleting_commit, list_commits_matching, list_deleted_files, list_renames
from capkit.git.repository import is_ancestor
from capkit.git.tree import SUBMODULE, SYMLINK, Tree, read_commit_tree, read_tree_object, read_working_tree

# A word such as `never` is not taken for a path, even if a file has that name.
_PATH = re.compile(r"(?!/|[\w.-]+\.(?:com|org|net|io|dev)(?:/|$))(?:\S*[./]\S*|[A-Z][a-z]+file)")
_PACKAGE_ENTRY_POINT = re.compile(r"/(?:__init__|index|mod)\.\w+$")
# Bounds the untracked files that are hashed to detect a rename that is not staged yet.
_MAX_UNTRACKED_FILES = 500
_MIN_RECIPE_SIMILARITY = 0.8


def iter_parent_directories(path: str) -> Iterator[str]:
    """Yield the directories that contain `path`, innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


class PathSet:
    """A set of files and the directories that contain them, searchable by suffix."""

    def __init__(self, files: Iterable[str]) -> None:
        self._paths = set(files)
        for directory in {path.rpartition("/")[0] for path in self._paths} - {""}:
            self._paths.update([directory], iter_parent_directories(directory))
        self._paths_by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self._paths:
            self._paths_by_stem[_get_stem(path)].append(path)

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def list_by_suffix(self, suffix: str) -> list[str]:
        """Return the paths that end with the components of `suffix`, sorted."""
        candidates = self._paths_by_stem.get(_get_stem(suffix), ())
        return sorted(path for path in candidates if f"/{path}".endswith(f"/{suffix}"))

    def has_module(self, specifier: str) -> bool:
        """Return True if `specifier` imports a file. An import omits the extension, or has `.js` for `.ts`."""
        prefix = f"{specifier.removesuffix('.js')}."
        directory = posixpath.dirname(prefix)
        return any(
            posixpath.basename(path).startswith(posixpath.basename(prefix))
            and (not directory or f"/{posixpath.dirname(path)}".endswith(f"/{directory}"))
            for path in self._paths_by_stem.get(_get_stem(specifier), ())
        )


def _get_stem(path: str) -> str:
    return path.rpartition("/")[2].lstrip(".").partition(".")[0]


class PathIndex:
    """The current and former paths of `tree`, which succeeds the commit `revision`. History is read on first use."""

    def __init__(self, tree: Tree, revision: str = "HEAD") -> None:
        self.tree = tree
        self._revision = revision
        self._list_renames = cache(self._read_renames)
        self._find_deleting_commit = cache(partial(find_deleting_commit, tree.repo))

    @cached_property
    def head_commit(self) -> str | None:
        return self.tree.repo.find_commit(self._revision)

    @cached_property
    def head_tree(self) -> Tree:
        repo = self.tree.repo
        return read_tree_object(repo, self.head_commit) if self.head_commit else Tree(repo, {})

    @cached_property
    def current_paths(self) -> PathSet:
        return PathSet([*self.tree.files, *self.tree.excluded_paths])

    @cached_property
    def former_paths(self) -> PathSet:
        return PathSet(self.deleting_commits)

    @cached_property
    def deleting_commits(self) -> dict[str, str | None]:
        """The commit that removed each former file, or None if the removal is not committed."""
        repo = self.tree.repo
        if not (head := self.head_commit):
            return {}
        committed = get_or_compute(repo, "deleted-files", dict[str, str], head, partial(list_deleted_files, repo, head))
        commits = {**committed, **dict.fromkeys(self.head_tree.files)}
        return {path: commit for path, commit in commits.items() if path not in self.tree.files}

    def has_path(self, path: str) -> bool:
        """Return True if `path` may be in `tree`, or is on disk."""
        return path in self.tree.files or os.path.lexists(self.tree.repo.root / path) or self.may_contain(path)

    def may_contain(self, path: str) -> bool:
        """Return True if `path` is in `tree`, or is below a symlink or in a submodule, whose contents are unknown."""
        blobs = filter(None, map(self.tree.files.get, iter_parent_directories(path)))
        return any(blob.mode in (SYMLINK, SUBMODULE) for blob in blobs) or path in self.current_paths

    def find_new_path(self, former_path: str) -> str | None:
        """Return the current path of the file `former_path`, or of most of the files in that directory."""
        path = next((path for path in self.iter_later_paths(former_path) if path in self.current_paths), None)
        is_directory = path and path not in self.tree.files and path not in self.tree.excluded_paths
        return f"{path}/" if is_directory else path

    def iter_later_paths(self, path: str, since: str | None = None) -> Iterator[str]:
        """Yield each path that `path` was renamed to, in order. Renames in the history of `since` are ignored."""
        visited = set()
        while self.head_commit and path not in visited:
            visited.add(path)
            is_pending = path not in self.current_paths and path in self._head_paths
            commit = None if is_pending else self._find_deleting_commit(self.head_commit, path)
            if not (is_pending or commit) or (since and commit and is_ancestor(self.tree.repo, commit, since)):
                return
            if not (path := _map_path(path, self._list_renames(commit))):
                return
            yield path
            if path in self.current_paths:
                return

    def iter_later_directories(self, directory: str, name: str) -> Iterator[str]:
        """Yield each path that the whole of `directory` was renamed to, together with its file `name`, in order."""
        for later_path in self.iter_later_paths(f"{directory}/{name}"):
            commit = self.deleting_commits.get(f"{directory}/{name}")
            # Another directory can have taken the name since.
            is_removed = directory not in self.current_paths or (
                commit and not read_commit_tree(self.tree.repo, commit, directory).files
            )
            directory = _map_path(directory, self._list_renames(commit))
            if not is_removed or later_path != f"{directory}/{name}":
                return
            yield directory

    @cached_property
    def _head_paths(self) -> PathSet:
        return PathSet(self.head_tree.files)

    def _read_renames(self, commit: str | None) -> Mapping[str, str | None]:
        """Return the new path, or None, of each file that `commit` removes. With None, compare `tree` with HEAD."""
        repo, old_files, new_files = self.tree.repo, self.head_tree.files, self.tree.files
        if commit:
            return list_renames(repo, f"{commit}^", commit)
        removed = {path: blob for path, blob in old_files.items() if path not in new_files}
        suffixes = {posixpath.splitext(path)[1] for path in removed}
        untracked = {path for path in self.tree.excluded_paths if posixpath.splitext(path)[1] in suffixes}
        if 0 < len(untracked) <= _MAX_UNTRACKED_FILES:
            new_files = {**read_working_tree(repo, untracked.__contains__).files, **new_files}
        added = {path: blob for path, blob in new_files.items() if path not in old_files}
        return list_renames(repo, store_tree(repo, None, removed), store_tree(repo, None, added))


def _map_path(path: str, renames: Mapping[str, str | None]) -> str:
    """Return the new path of the file `path`, or of most of the files in that directory, or an empty string."""
    if path in renames:
        return renames[path] or ""
    suffixes = {old.removeprefix(path): new or "" for old, new in renames.items() if old.startswith(f"{path}/")}
    directories = Counter(new.removesuffix(suffix) for suffix, new in suffixes.items() if new.endswith(suffix))
    return next((name for name, count in directories.items() if 2 * count > len(suffixes)), "")


def resolve_path(name: str, directories: Sequence[str]) -> list[str]:
    """Return `name` relative to each of `directories` and to the root, unless that leaves the repository."""
    paths = (posixpath.normpath(posixpath.join(directory, name)) for directory in (*directories, ""))
    return [path for path in dict.fromkeys(paths) if not path.startswith("..")]


# Yields a glob for the name of each task, and its recipe.
type _Tasks = Iterator[tuple[str, str]]

_RECIPE = re.compile(r"(?m)^([^\s#][^:#\n]*):(?![:]?=)([^#\n]*).*((?:\n+[ \t].*)*)")
_MAKE_VARIABLE = re.compile(r"\$[({].*[)}]|\$\w|%")
_MISE_TASK_FILE = re.compile(r"(?:^|/)(?:\.?mise-tasks|\.?mise/tasks)/(.+?)(?:/_default)?(?:\.\w+)?$")


def _parse_make_targets(text: str) -> _Tasks:
    # An included file that is generated or outside the repository can define any target.
    if re.search(r"(?m)^[-s]?include\s+(?![\w./*-]+\.mk\s*$|\.env)|\$\(eval |^\.DEFAULT:", text):
        yield "*", ""
    for header, prerequisites, body in _RECIPE.findall(text.replace("\\\n", " ")):
        if "=" not in header:
            yield from ((name, body or prerequisites) for name in _MAKE_VARIABLE.sub("*", header).split())


def _parse_just_recipes(text: str) -> _Tasks:
    for header, prerequisites, body in _RECIPE.findall(text):
        yield header.split()[0].lstrip("@"), body or prerequisites
    for name in re.findall(r"(?m)^(?:alias|mod\??) +([\w-]+)", text):
        yield from ((name, ""), (f"{name}::*", ""))


def _parse_package_scripts(text: str) -> _Tasks:
    yield from json.loads(text).get("scripts", {}).items()


def _parse_mise_tasks(text: str) -> _Tasks:
    settings = tomllib.loads(text)
    if "task_config" in settings:
        yield "*", ""
    for name, task in settings.get("tasks", {}).items():
        aliases, recipe = (task.get("alias", []), task.get("run", "")) if isinstance(task, dict) else ([], task)
        yield name, recipe
        yield from ((alias, "") for alias in ([aliases] if isinstance(aliases, str) else aliases))


class _ManifestFormat(NamedTuple):
    path_pattern: re.Pattern[str]
    parse_tasks: Callable[[str], _Tasks]

    def read_recipes(self, tree: Tree) -> dict[str, dict[str, str]]:
        """Return the recipe of each task, for each manifest in `tree`."""
        recipes = {}
        for path, data in tree.read_many(tree.filter_readable(filter(self.path_pattern.search, tree.files))).items():
            try:
                tasks = self.parse_tasks(decode_lenient(data))
                recipes[path] = {str(name): " ".join(str(recipe).split()) for name, recipe in tasks}
            except ValueError, AttributeError, TypeError:
                # A template or a test fixture that the runner cannot read either.
                continue
        return recipes


_PACKAGE_FORMAT = _ManifestFormat(re.compile(r"(?:^|/)package\.json$"), _parse_package_scripts)
_FORMATS = frozendict(
    make=_ManifestFormat(re.compile(r"(?i)(?:^|/)(?:gnu)?makefile(?:\.\w+)?$|\.mk$"), _parse_make_targets),
    just=_ManifestFormat(re.compile(r"(?i)(?:^|/)\.?justfile$|\.just$"), _parse_just_recipes),
    mise=_ManifestFormat(re.compile(r"(?:^|/)\.?mise(?:/config)?(?:\.\w+)?\.toml$"), _parse_mise_tasks),
)


def is_task_manifest(path: str) -> bool:
    formats = (_PACKAGE_FORMAT, *_FORMATS.values())
    return any(item.path_pattern.search(path) for item in formats) or _MISE_TASK_FILE.search(path) is not None


class TaskIndex:
    """The tasks of all manifests in a tree, since a rule rarely says in which package a command runs."""

    def __init__(self, paths: PathIndex) -> None:
        self._paths = paths
        self._globs_by_format: dict[_ManifestFormat, set[str]] = {}
        self._read_recipes = cache(lambda manifest_format: manifest_format.read_recipes(paths.tree))

    def is_undefined(self, runner: str, task: str) -> bool:
        """Return True if it is certain that no manifest of the program `runner` defines `task`."""
        globs = self._get_task_globs(runner)
        return task not in globs and not any(fnmatchcase(task, glob) for glob in globs if "*" in glob)

    def is_open_ended(self, runner: str) -> bool:
        """Return True if a pattern rule, an included file or a generator can define any task of `runner`."""
        return "*" in self._get_task_globs(runner)

    def list_tasks(self, runner: str) -> list[str]:
        return sorted(glob for glob in self._get_task_globs(runner) if "*" not in glob)

    def is_defined(self, runner: str, task: str, directories: Sequence[str]) -> bool:
        """Return whether the manifest in the first of `directories` or the root that has one defines `task`.

        If none has a manifest, any manifest counts.
        """
        recipes = self._read_recipes(_FORMATS.get(runner, _PACKAGE_FORMAT))
        for directory in (*directories, ""):
            if local := [tasks for path, tasks in recipes.items() if posixpath.dirname(path) == directory]:
                return any(task in tasks for tasks in local)
        return task in self._get_task_globs(runner)

    def iter_later_tasks(self, runner: str, task: str, since: str | None = None) -> Iterator[str]:
        """Yield each name that `task` was renamed to, in order. Renames in the history of `since` are ignored."""
        visited = set()
        while task not in visited:
            visited.add(task)
            versions = self._iter_manifest_changes(_FORMATS.get(runner, _PACKAGE_FORMAT), task, since)
            if not (task := next(filter(None, (_map_task(task, old, new) for old, new in versions)), "")):
                return
            yield task

    def _iter_manifest_changes(
        self, manifest_format: _ManifestFormat, task: str, since: str | None
    ) -> Iterator[tuple[Mapping[str, str], Mapping[str, str]]]:
        """Yield the old and new recipes of each change to a manifest that may have removed `task`, newest first."""
        repo, head = self._paths.tree.repo, self._paths.head_commit
        committed = manifest_format.read_recipes(self._paths.head_tree)
        yield from ((committed.get(path, {}), new) for path, new in self._read_recipes(manifest_format).items())
        if head and committed:
            for commit in list_commits_matching(repo, f"{since}..{head}" if since else head, task, committed):
                trees = (read_commit_tree(repo, revision, *committed) for revision in (f"{commit}^", commit))
                old, new = map(manifest_format.read_recipes, trees)
                yield from ((old.get(path, {}), new[path]) for path in new)

    def _get_task_globs(self, runner: str) -> set[str]:
        manifest_format = _FORMATS.get(runner, _PACKAGE_FORMAT)
        if manifest_format not in self._globs_by_format:
            self._globs_by_format[manifest_format] = set(self._read_task_globs(runner, manifest_format))
        return self._globs_by_format[manifest_format]

    def _read_task_globs(self, runner: str, manifest_format: _ManifestFormat) -> Iterator[str]:
        tree = self._paths.tree
        manifests = list(filter(manifest_format.path_pattern.search, tree.files))
        # Without a manifest, past or present, the command is for another project or a generated manifest.
        if not manifests and not any(map(manifest_format.path_pattern.search, self._paths.deleting_commits)):
            yield "*"
        if runner == "make" and {"CMakeLists.txt", "Makefile.am"} & set(map(posixpath.basename, tree.files)):
            yield "*"
        if runner == "mise":
            yield from (match[1].replace("/", ":") for path in tree.files if (match := _MISE_TASK_FILE.search(path)))
        if any(map(manifest_format.path_pattern.search, tree.excluded_paths)):
            yield "*"
        for tasks in self._read_recipes(manifest_format).values():
            yield from tasks


def _map_task(task: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Return the only task that `new` adds with the recipe that `task` had in `old`, or an empty string."""
    if task in new or not (recipe := old.get(task)):
        return ""
    added = {name: SequenceMatcher(None, recipe, new[name]).ratio() for name in new.keys() - old.keys()}
    threshold = 1 if 1 in added.values() else _MIN_RECIPE_SIMILARITY
    names = [name for name, similarity in added.items() if similarity >= threshold and "*" not in name]
    return names[0] if len(names) == 1 else ""


class RenameIndex:
    """Decides whether Git history proves that one path or command became another."""

    def __init__(self, tree: Tree, revision: str = "HEAD") -> None:
        self.paths = PathIndex(tree, revision)
        self.tasks = TaskIndex(self.paths)

    def is_renamed(
        self, old: str, new: str, directories: Sequence[str] = (), find_since: Callable[[], str | None] = lambda: None
    ) -> bool:
        """Return whether the path or command `old`, in a text in one of `directories`, was renamed to `new`.

        If `old` exists again, only a rename after the commit that `find_since` returns counts.
        """
        if " " in old and " " in new:
            runner, new_runner, task, new_task = old.split()[0], new.split()[0], old.split()[-1], new.split()[-1]
            exists = self.tasks.is_defined(runner, task, directories)
            since = find_since() if exists else None
            if runner != new_runner or (exists and not since):
                return False
            return new_task in self.tasks.iter_later_tasks(runner, task, since)
        # `any-words/../file` would resolve too.
        is_normalized = posixpath.normpath(new) == new.removeprefix("./").removesuffix("/")
        if not (_PATH.fullmatch(old) and _PATH.fullmatch(new) and is_normalized):
            return False
        targets, suffix = resolve_path(new, directories), f"/{posixpath.normpath(new)}"
        later_paths = self._iter_later_paths(old, directories, find_since)
        # A module that became a package is named by its directory.
        names = (*(path, _PACKAGE_ENTRY_POINT.sub("", path)) for path in later_paths)
        return any(name in targets or name.endswith(suffix) for name in names)

    def _iter_later_paths(
        self, name: str, directories: Sequence[str], find_since: Callable[[], str | None]
    ) -> Iterator[str]:
        paths, current = resolve_path(name, directories), self.paths.current_paths
        if existing := next(filter(current.__contains__, paths), None):
            if existing in self.paths.tree.files and (since := find_since()):
                yield from self.paths.iter_later_paths(existing, since)
            return
        for path in paths:
            yield from self.paths.iter_later_paths(path)
        # Rules often give a path relative to a package, or only a file's name.
        if not current.list_by_suffix(suffix := posixpath.normpath(name)):
            for path in self.paths.former_paths.list_by_suffix(suffix):
                yield from self.paths.iter_later_paths(path)
