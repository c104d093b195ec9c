"""Remove capkit from a repository and from this clone, and keep every file that is in no commit."""

import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import YAMLError

from capkit.documents.encoding import decode_lossless, encode_lossless
from capkit.errors import Finding
from capkit.git.queries import list_ignored_paths
from capkit.git.repository import Repository
from capkit.git.tree import EXECUTABLE, FILE, SUBMODULE, Tree
from capkit.instructions.discovery import find_instruction_files
from capkit.instructions.markers import remove_markers
from capkit.instructions.protected_settings import list_settings_files
from capkit.instructions.render import MANIFEST_FILE
from capkit.integrations.collection import plan_collection_removal
from capkit.integrations.github_actions import WORKFLOW_DIRECTORY, WORKFLOW_NAMES
from capkit.integrations.hook_install import FRAMEWORK_CONFIG, remove_hooks
from capkit.ledger.history import get_witness_path
from capkit.ledger.reader import parse_entry_id
from capkit.library.layout import (
    CAPABILITIES_DIRECTORY,
    CONFIG_FILE,
    CONTRACT_FILE,
    LEDGER_DIRECTORY,
    TASKS_DIRECTORY,
)
from capkit.recording.commit import ATTRIBUTE_LINES, GIT_ATTRIBUTES_FILE, EditResult, FileVersions
from capkit.storage import sync_paths, write_atomically
from capkit.transaction import is_sync_enabled, lock_repository, remove_empty_parents

_HOOK_MANAGER_FILE = re.compile(rf"{re.escape(WORKFLOW_DIRECTORY)}/|.*(?:\.husky/|lefthook|\.pre-commit-config)")


@dataclass(frozen=True, slots=True)
class EjectResult:
    edits: EditResult
    # Where the removed files that were in no commit are, from this run or an earlier one. None if there are none.
    backup_directory: Path | None
    notes: list[Finding]


def eject_repository(repo: Repository, *, commit: bool) -> EjectResult:
    """Remove capkit. Each step is idempotent, so a rerun completes an interrupted run."""
    backup_root = repo.state_directory / "ejected"
    with lock_repository(repo):
        versions = FileVersions.from_repository(repo)
        owned_paths = _list_owned_paths(versions.trees)
        plan = versions.plan_edits(lambda tree: _plan_removal(tree, owned_paths))
        _back_up_uncommitted_files(versions, owned_paths, backup_root / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
        edits = versions.apply_edits(plan, "Remove capkit", commit=commit)
        remove_hooks(repo)
        # A later `capkit init` starts another ledger, which must not be compared with this one.
        get_witness_path(repo).unlink(missing_ok=True)
    notes = list(_find_remaining_uses(versions.working.with_changes(plan.working), owned_paths))
    return EjectResult(edits, backup_root if backup_root.is_dir() else None, notes)


def _list_owned_paths(trees: Collection[Tree]) -> frozenset[str]:
    """Return capkit's files and directories in `trees`. A project may keep other files under capabilities/."""
    paths = {path for tree in trees for path in tree.files}
    has_ledger = any(map(parse_entry_id, paths))
    if not has_ledger and CONFIG_FILE not in paths:
        return frozenset()
    contracts = (re.fullmatch(rf"({CAPABILITIES_DIRECTORY}/[^/]+)/{re.escape(CONTRACT_FILE)}", path) for path in paths)
    return frozenset(
        (
            CONFIG_FILE,
            TASKS_DIRECTORY,
            *([LEDGER_DIRECTORY] if has_ledger else []),
            *(match[1] for match in contracts if match),
            *(f"{WORKFLOW_DIRECTORY}/{name}" for name in WORKFLOW_NAMES),
        )
    )


def _is_owned(path: str, owned_paths: Collection[str]) -> bool:
    parts = path.split("/")
    return any("/".join(parts[:count]) in owned_paths for count in range(1, len(parts) + 1))


def _plan_removal(tree: Tree, owned_paths: Collection[str]) -> dict[str, bytes | None]:
    edits = plan_collection_removal(tree)
    transforms = dict.fromkeys(find_instruction_files(tree), remove_markers)
    transforms |= {GIT_ATTRIBUTES_FILE: _remove_attributes, FRAMEWORK_CONFIG: _remove_framework_hooks}
    paths = [path for path in transforms if path in tree.files and tree.files[path].mode in (FILE, EXECUTABLE)]
    for path, content in tree.read_many(tree.filter_readable(paths)).items():
        if (edited := encode_lossless(transforms[path](decode_lossless(content)))) != content:
            edits[path] = edited if edited or path != GIT_ATTRIBUTES_FILE else None
    return edits | {
        path: None for path in tree.files if _is_owned(path, owned_paths) or path.endswith(f"/{MANIFEST_FILE}")
    }


def _remove_attributes(text: str) -> str:
    return "".join(
        line for line in text.splitlines(keepends=True) if encode_lossless(line.strip()) not in ATTRIBUTE_LINES
    )


def _remove_framework_hooks(text: str) -> str:
    """Return the pre-commit framework's configuration `text` without the lines of capkit's hooks."""
    try:
        repositories = _get_member(YAML().compose(text), "repos")
    except YAMLError:
        return text
    if not isinstance(repositories, SequenceNode) or repositories.flow_style:
        return text
    removed: list[Node] = []
    for repository in repositories.value:
        if isinstance(hooks := _get_member(repository, "hooks"), SequenceNode):
            capkit_hooks = list(filter(_is_capkit_hook, hooks.value))
            if capkit_hooks and capkit_hooks == hooks.value:
                removed.append(repository)
            elif not hooks.flow_style:
                removed += capkit_hooks
    indexes = {index for node in removed for index in range(node.start_mark.line, _find_last_line(node) + 1)}
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    remaining = "".join(line for index, line in enumerate(lines) if index not in indexes)
    # The framework's installed hook fails on a missing file or list.
    return re.sub(r"(?m)^repos:", "repos: []", remaining, count=1) if removed == repositories.value else remaining


def _is_capkit_hook(hook: Node) -> bool:
    values = (_get_member(hook, key) for key in ("id", "entry"))
    return any(isinstance(node, ScalarNode) and re.match(r"capkit(?:-push)?(?: |$)", node.value) for node in values)


def _get_member(node: Node | None, key: str) -> Node | None:
    members = node.value if isinstance(node, MappingNode) else ()
    return next((value for name, value in members if name.value == key), None)


def _find_last_line(node: Node) -> int:
    """Return the index of the last line of `node`. The end mark of a block is the start of what follows it."""
    if isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
        return _find_last_line(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])
    return int(node.end_mark.line - (node.end_mark.column == 0))


def _back_up_uncommitted_files(versions: FileVersions, owned_paths: Collection[str], output_directory: Path) -> None:
    """Copy each version of an owned file that HEAD lacks to `output_directory`, and delete the ignored ones."""
    head, index, working = versions.trees
    repo = head.repo
    ignored = [path.rstrip("/") for path in list_ignored_paths(repo, *owned_paths)] if owned_paths else []
    modified = [path for path, blob in working.files.items() if blob != head.files.get(path)]
    for path in (path for path in (*modified, *ignored) if _is_owned(path, owned_paths)):
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (repo.root / path).copy(output_directory / path, follow_symlinks=False, preserve_metadata=True)
    for path, blob in index.files.items():
        if blob not in (head.files.get(path), working.files.get(path)) and _is_owned(path, owned_paths):
            write_atomically(output_directory / "staged" / path, index.read(path))
    if is_sync_enabled(repo):
        sync_paths([*output_directory.rglob("*"), output_directory, *output_directory.parents[:2]])
    for file in (repo.root / path for path in ignored):
        if file.is_dir(follow_symlinks=False):
            shutil.rmtree(file)
        else:
            file.unlink()
        remove_empty_parents(file)


def _find_remaining_uses(tree: Tree, owned_paths: Collection[str]) -> Iterator[Finding]:
    """Yield a note for each instruction, settings, workflow or hook file that still names capkit or a capability."""
    pattern = re.compile(rf"\bcapkit\b|({CAPABILITIES_DIRECTORY}/[\w-]+)/")
    paths = {*find_instruction_files(tree), *list_settings_files(tree).values()}
    paths |= {path for path, blob in tree.files.items() if _HOOK_MANAGER_FILE.match(path) and blob.mode != SUBMODULE}
    for path, content in tree.read_many(tree.filter_readable(sorted(paths))).items():
        text = decode_lossless(content)
        if match := next((item for item in pattern.finditer(text) if not item[1] or item[1] in owned_paths), None):
            line = text.count("\n", 0, match.start()) + 1
            yield Finding(path, line, "still-used", f"this file still names {match[0]}", "edit or remove it", "note")
