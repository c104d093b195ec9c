"""Write the built instruction files into the working tree."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from capkit.documents.encoding import decode_lossless
from capkit.errors import Finding, raise_if_blocking
from capkit.git.objects import reject_symlink_parents, store_blobs
from capkit.git.queries import list_ignored_paths
from capkit.git.repository import Repository
from capkit.git.tree import EXECUTABLE, FILE, SYMLINK, Tree
from capkit.instructions.build import BuildPlan, plan_build
from capkit.instructions.history import write_journal
from capkit.instructions.lint import find_unrecorded_text
from capkit.instructions.markers import find_conflicts
from capkit.instructions.targets import EXPORT_PATHS
from capkit.state.snapshot import Snapshot
from capkit.storage import write_atomically
from capkit.transaction import get_transaction_directory


@dataclass(frozen=True, slots=True)
class BuildResult:
    written: list[str]
    removed: list[str]
    notes: list[Finding]
    # The new mode of each file whose executable bit changed.
    modes: dict[str, str]


def write_build(snapshot: Snapshot, *, allow_unrecorded: bool = False) -> list[str]:
    built = build_working_tree(snapshot, allow_unrecorded=allow_unrecorded)
    return sorted([*built.written, *built.removed])


def check_build(snapshot: Snapshot, *, allow_unrecorded: bool = False) -> list[str]:
    """Raise any error that would stop a build of `snapshot`, and return the paths that it would change."""
    return list(_plan_checked_build(snapshot, force=False, allow_unrecorded=allow_unrecorded)[1].changes)


def build_working_tree(snapshot: Snapshot, *, force: bool = False, allow_unrecorded: bool = False) -> BuildResult:
    """Write the instruction files of `snapshot`, which the caller has read under the repository lock.

    All checks run before the first write. With `force`, manual edits are backed up and overwritten.
    With either option, so is the text of a capability that the ledger has not removed.
    """
    repo = snapshot.repo
    tree, plan = _plan_checked_build(snapshot, force=force, allow_unrecorded=force or allow_unrecorded)
    notes = _back_up_files(
        repo, {finding.path for finding in (*plan.overwrites, *find_unrecorded_text(snapshot, tree, plan))}
    )
    temporary_directory = get_transaction_directory(repo)
    written, removed, modes = [], [], {}
    if plan.changes:
        write_journal(snapshot.tree, plan.export, plan.changes.keys())
    for path in sorted(plan.changes):
        file, target = plan.changes[path].file, f"{repo.root}/{path}"
        if file is None:
            Path(target).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs(Path(target).parent)
            removed.append(path)
            continue
        is_old_document = path in tree.files and path in plan.documents
        is_converted = is_old_document and _is_checked_out_with_crlf(tree, path)
        data = file.content.replace(b"\n", b"\r\n") if is_converted else file.content
        is_executable = file.mode == EXECUTABLE
        write_atomically(target, data, executable=is_executable, temporary_directory=temporary_directory)
        written.append(path)
        if is_executable != (path in tree.files and tree.files[path].mode == EXECUTABLE):
            modes[path] = file.mode
        if is_old_document:
            notes += _report_remaining_conflicts(path, file.content)
    write_journal(snapshot.tree, plan.export)
    return BuildResult(written, removed, notes, modes)


def _plan_checked_build(snapshot: Snapshot, *, force: bool, allow_unrecorded: bool) -> tuple[Tree, BuildPlan]:
    snapshot.require_valid_ledger()
    tree, plan = _plan_on_disk(snapshot)
    raise_if_blocking([*plan.blocking_findings, *(() if force else plan.overwrites)])
    raise_if_blocking(() if allow_unrecorded else [*plan.deletions, *find_unrecorded_text(snapshot, tree, plan)])
    reject_symlink_parents(snapshot.repo, dict.fromkeys(plan.changes))
    return tree, plan


def _plan_on_disk(snapshot: Snapshot) -> tuple[Tree, BuildPlan]:
    """Plan the build including ignored files, which `snapshot` lacks but which may be hand-written or earlier
    output.
    """
    repo, tree = snapshot.repo, snapshot.tree
    ignored = list_ignored_paths(repo, *EXPORT_PATHS)
    unread_paths = [path for path in ignored if not path.endswith("/") and path not in tree.files]
    while True:
        tree = _add_disk_files(tree, unread_paths)
        plan = plan_build(tree, snapshot.config, snapshot.built)
        unread_paths = [
            path for path in plan.changes if path not in tree.files and os.path.lexists(f"{repo.root}/{path}")
        ]
        if not unread_paths:
            return tree, plan


def _add_disk_files(tree: Tree, paths: Iterable[str]) -> Tree:
    contents: dict[str, dict[str, bytes]] = {FILE: {}, EXECUTABLE: {}, SYMLINK: {}}
    for path in paths:
        file = tree.repo.root / path
        if file.is_symlink():
            contents[SYMLINK][path] = os.fsencode(file.readlink())
        else:
            contents[EXECUTABLE if file.stat().st_mode & 0o100 else FILE][path] = file.read_bytes()
    for mode, mode_contents in contents.items():
        tree = tree.with_changes(store_blobs(tree.repo, mode_contents, mode)) if mode_contents else tree
    return tree


def _is_checked_out_with_crlf(tree: Tree, path: str) -> bool:
    file = tree.repo.root / path
    return b"\r\n" not in tree.read(path) and file.is_file() and b"\r\n" in file.read_bytes()


def _back_up_files(repo: Repository, paths: set[str]) -> list[Finding]:
    if not paths:
        return []
    (repo.state_directory / "overwritten").mkdir(parents=True, exist_ok=True)
    backup_directory = Path(tempfile.mkdtemp(prefix="", dir=repo.state_directory / "overwritten"))
    for path in paths:
        write_atomically(backup_directory / path, (repo.root / path).read_bytes())
    display_path = (
        backup_directory.relative_to(repo.root) if backup_directory.is_relative_to(repo.root) else backup_directory
    )
    problem = "text that belongs to no capability was overwritten"
    return [
        Finding(path, 1, "overwritten", problem, f"the backup is {display_path / path}", "note")
        for path in sorted(paths)
    ]


def _report_remaining_conflicts(path: str, content: bytes) -> list[Finding]:
    text = decode_lossless(content)
    problem, fix = "a merge conflict in hand-written text remains", "resolve it manually"
    lines = (text.count("\n", 0, conflict.start()) + 1 for conflict in find_conflicts(text))
    return [Finding(path, line, "merge-conflict", problem, fix, "note") for line in lines]
