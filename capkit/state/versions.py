"""Find the recorded versions of capabilities in Git history, and compare the current versions with them."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from capkit.documents.encoding import decode_text
from capkit.documents.typos import parse_user_document
from capkit.git.repository import Repository, iter_commits
from capkit.git.tree import Tree, read_commit_tree, read_staged_tree, read_tree_object
from capkit.library.capability import Capability, parse_task
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONTRACT_FILE, TASKS_DIRECTORY, get_capability_directory
from capkit.library.loader import read_library
from capkit.text.edits import (
    Edit,
    EditKind,
    RenamePredicate,
    classify_file_edit,
    classify_markdown_edit,
    has_new_words,
    has_only_renames,
)
lazy from capkit.state.repository_index import PathIndex, iter_parent_directories

# Above this, one pathspec for each capability is slower than reading the whole library.
_MAX_PATHSPECS = 100
# The keys of a contract or a guard whose values are prose that agents get, or quotations of it.
_PROSE_KEYS = frozenset({"goal", "headings", "front_matter", "covers"})


def find_versions(repo: Repository, digests: Mapping[str, str], revisions: Sequence[str]) -> dict[str, Capability]:
    """Return the version with each of `digests`, by id, that the index or the history of `revisions` has."""
    versions = list_versions(repo, digests, revisions)
    return {name: found[digests[name]] for name, found in versions.items() if digests[name] in found}


def list_versions(
    repo: Repository, digests: Mapping[str, str], revisions: Sequence[str]
) -> dict[str, dict[str, Capability]]:
    """Return, by id and digest, the versions in the index and the history of `revisions`, back to each of `digests`."""
    versions: dict[str, dict[str, Capability]] = {name: {} for name in digests}
    pending = set(digests)
    for tree in _iter_library_trees(repo, digests, revisions) if digests else ():
        for name, version in _read_capabilities(tree, pending).items():
            versions[name][version.digest] = version
        if not (pending := {name for name in pending if digests[name] not in versions[name]}):
            break
    return versions


def read_versions(repo: Repository, names: Iterable[str], commit: str) -> Mapping[str, Capability]:
    """Return the readable capabilities among `names` in `commit`."""
    return _read_capabilities(read_commit_tree(repo, commit, CAPABILITIES_DIRECTORY), names)


def _iter_library_trees(repo: Repository, names: Iterable[str], revisions: Sequence[str]) -> Iterator[Tree]:
    directories = [*map(get_capability_directory, names), TASKS_DIRECTORY]
    directories = directories if len(directories) <= _MAX_PATHSPECS else [CAPABILITIES_DIRECTORY]
    yield read_staged_tree(repo)
    for tip in filter(None, map(repo.find_commit, revisions)):
        # The tip usually has the version and has been read already, whereas `git log` walks the whole history.
        yield read_tree_object(repo, tip)
        for commit in iter_commits(repo, tip, *directories):
            yield read_tree_object(repo, commit.id, *directories)


def _read_capabilities(tree: Tree, names: Iterable[str]) -> Mapping[str, Capability]:
    selected = {*names, posixpath.basename(TASKS_DIRECTORY)}
    files = tree.list_files_under(CAPABILITIES_DIRECTORY)
    files = {path: blob for path, blob in files.items() if path.split("/", 2)[1] in selected}
    return read_library(replace(tree, files=files)).capabilities


def get_reference_directories(capability: Capability) -> tuple[str, ...]:
    """Return the directories, besides the repository root, that a path in the text of `capability` is relative to."""
    return tuple(iter_parent_directories(capability.contract.get("origin", {}).get("file", "")))


def iter_relocated_versions(capability: Capability, paths: PathIndex) -> Iterator[Capability]:
    """Yield `capability` with its origin and globs adjusted to each later name of a directory that holds its origin."""
    origin_file = capability.contract.get("origin", {}).get("file", "")
    # Only a file that applies to its own directory keeps its reach when that directory moves.
    for old in filter(None, iter_parent_directories(origin_file)):
        if capability.paths != (f"{old}/**",):
            continue
        name = origin_file.removeprefix(f"{old}/")
        for new in paths.iter_later_directories(old, name):
            contract = capability.contract.copy()
            contract["origin"] = {**contract["origin"], "file": f"{new}/{name}"}
            contract["preconditions"] = {**contract["preconditions"], "paths": [f"{new}/**"]}
            yield replace(capability, contract=contract)


def follow_relocation(old: Capability, new: Capability, paths: PathIndex) -> Capability:
    """Return `old` with the origin of `new` if a renamed directory explains the difference, and otherwise unchanged."""
    relocated = iter_relocated_versions(old, paths) if old.paths != new.paths else ()
    return next((version for version in relocated if version.paths == new.paths), old)


def classify_version(repo: Repository, old: Capability, new: Capability, is_renamed: RenamePredicate) -> EditKind:
    """Classify all differences between two versions. A changed value in the contract or a guard counts as new text."""
    if has_new_words(old.text, new.text):
        return EditKind.NEW_TEXT
    old_tasks, new_tasks = (
        {name: parse_task(task.data, name) for name, task in version.tasks.items()} for version in (old, new)
    )
    # An imported goal quotes the text, so a renamed reference changes in both.
    contract = {**new.contract, "goal": old.goal} if has_only_renames(old.goal, new.goal, is_renamed) else new.contract
    if old_tasks != new_tasks or not _is_corrected_value(old.contract, contract, None):
        return EditKind.NEW_TEXT
    edits = [classify_markdown_edit(old.text, new.text, is_renamed)]
    edits += classify_bundled_files(repo, old, new, is_renamed).values()
    guard_names = {guard.path.removeprefix(f"{new.directory}/") for guard in (*new.guards, *new.monitors)}
    names = (old.files.keys() | new.files.keys()) - old.bundled_files.keys() - new.bundled_files.keys()
    for name in names - {CONTRACT_FILE}:
        if name not in old.files or name not in new.files or old.files[name].mode != new.files[name].mode:
            return EditKind.NEW_TEXT
        if old.files[name] == new.files[name]:
            continue
        before, after = (Tree(repo, version.files).read(name) for version in (old, new))
        if name in guard_names:
            values = (parse_user_document(decode_text(data, name), "guard", name).value for data in (before, after))
            is_corrected = _is_corrected_value(next(values), next(values), is_renamed)
        else:
            is_corrected = classify_file_edit(name, before, after).kind == EditKind.CORRECTION
        if not is_corrected:
            return EditKind.NEW_TEXT
    return max(edit.kind for edit in edits)


def classify_bundled_files(
    repo: Repository, old: Capability, new: Capability, is_renamed: RenamePredicate
) -> dict[str, Edit]:
    """Classify the edit of each bundled file that differs between two versions, by name."""
    old_files, new_files = old.bundled_files, new.bundled_files
    names = [name for name in old_files | new_files if old_files.get(name) != new_files.get(name)]
    old_contents = Tree(repo, old_files).read_many(old_files.keys() & names)
    new_contents = Tree(repo, new_files).read_many(new_files.keys() & names)
    removed_ids = {blob.id for name, blob in old_files.items() if name not in new_files}
    edits = {}
    for name in names:
        if name not in new_files or (name not in old_files and new_files[name].id in removed_ids):
            # A renamed file has no new text, but what named it no longer finds it.
            edits[name] = Edit(EditKind.REMOVAL)
            continue
        edits[name] = classify_file_edit(name, old_contents.get(name, b""), new_contents[name], is_renamed)
        if edits[name].kind == EditKind.CORRECTION and (
            name not in old_files or old_files[name].mode != new_files[name].mode
        ):
            edits[name] = Edit(EditKind.REMOVAL)
    return edits


def _is_corrected_value(old: Any, new: Any, is_renamed: RenamePredicate | None, *, is_prose: bool = False) -> bool:
    """Return whether the parsed YAML value `new` equals `old`, except for corrected prose and renamed references."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(
            _is_corrected_value(old[key], new[key], is_renamed, is_prose=is_prose or key in _PROSE_KEYS) for key in old
        )
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(
            _is_corrected_value(*pair, is_renamed, is_prose=is_prose) for pair in zip(old, new, strict=True)
        )
    if old == new or not (isinstance(old, str) and isinstance(new, str)):
        return bool(old == new)
    if is_prose and classify_markdown_edit(old, new).kind == EditKind.CORRECTION:
        return True
    # mdformat drops the final newline of a block scalar that ends the front matter.
    return has_only_renames(old, new, is_renamed) if is_renamed else old.rstrip("\n") == new.rstrip("\n")
