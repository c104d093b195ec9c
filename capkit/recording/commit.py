"""Write signed entries and their files to the working tree, the index and one commit.

The instruction files of each are built from its own content, so the user's other changes are neither committed
nor lost.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypedDict

from capkit.documents.encoding import decode_lossless
from capkit.errors import Finding, InputError, RefusedError, raise_if_blocking
from capkit.git.objects import (
    BlobChanges,
    is_commit_signing_enabled,
    refresh_index,
    reject_symlink_parents,
    stage_changes,
    store_blobs,
    store_commit,
    store_commit_object,
    store_tree,
)
from capkit.git.queries import find_identity
from capkit.git.repository import Repository, update_ref
from capkit.git.tree import (
    EXECUTABLE,
    FILE,
    Blob,
    IndexStatus,
    Tree,
    read_head_tree,
    read_index_status,
    read_tree_object,
    read_working_tree,
    set_hidden_flags,
)
from capkit.instructions.alignment import has_handwritten_text
from capkit.instructions.build import store_build_blobs
from capkit.instructions.locations import get_file_kind
from capkit.instructions.writer import check_build, write_build
from capkit.ledger.entry import Entry, encode_signed_commit
from capkit.ledger.history import report_changed_entry
from capkit.ledger.reader import parse_entry_id
from capkit.ledger.signer import Signer
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONTRACT_FILE, LEDGER_DIRECTORY, is_capkit_path
from capkit.recording.messages import format_commit_message
from capkit.state.snapshot import Snapshot
from capkit.storage import CorruptRecordError, decode_record, write_atomically
from capkit.transaction import is_sync_enabled, lock_repository, write_blobs


class _PendingFiles(TypedDict):
    files: dict[str, Blob | None]


class PendingDecision(TypedDict):
    command: str | None
    entry_paths: list[str]
    # The files that were decided on.
    paths: list[str]
    # The key that signs the commit. None only stages the change.
    commit_key: str | None
    # The key that this clone uses afterwards, if the decision changes it.
    next_key: str | None


def save_pending_decision(repo: Repository, pending: PendingDecision) -> None:
    record = json.dumps({"format": 1, **pending}).encode()
    write_atomically(_get_decision_record_path(repo), record, durable=is_sync_enabled(repo))


def load_pending_decision(repo: Repository) -> PendingDecision | None:
    path = _get_decision_record_path(repo)
    try:
        return decode_record(path.read_bytes(), PendingDecision)
    except FileNotFoundError:
        return None
    except CorruptRecordError as error:
        problem = "the record of an interrupted decision cannot be read"
        fix = "delete this file; the next decision commits the entries that `git status` lists"
        raise InputError("damaged-record", problem, fix, path=str(path)) from error


def clear_pending_decision(repo: Repository) -> None:
    _get_decision_record_path(repo).unlink(missing_ok=True)


def _get_decision_record_path(repo: Repository) -> Path:
    return repo.git_dir / "capkit" / "pending-decision.json"


def save_pending_files(repo: Repository, entry: Entry, files: BlobChanges) -> None:
    record = json.dumps({"format": 1, "files": files}).encode()
    write_atomically(_get_files_record_path(repo, entry), record, durable=is_sync_enabled(repo))


def load_pending_files(repo: Repository, entry: Entry) -> BlobChanges:
    if not _get_files_record_path(repo, entry).exists():
        return {}
    try:
        return decode_record(_get_files_record_path(repo, entry).read_bytes(), _PendingFiles)["files"]
    except CorruptRecordError as error:
        problem = f"the list of the files that go with {entry.path} cannot be read"
        fix = "commit that entry and its files with Git, then delete this file"
        raise InputError("damaged-record", problem, fix, path=str(_get_files_record_path(repo, entry))) from error


def delete_pending_files(repo: Repository, entry: Entry) -> None:
    _get_files_record_path(repo, entry).unlink(missing_ok=True)


def find_interrupted_entries(working: Snapshot) -> list[Entry]:
    """Return the entries that were written but not staged, because their command was interrupted."""
    untracked = (entry for entry in working.ledger.recorded if entry.path in working.tree.untracked)
    return [entry for entry in untracked if _get_files_record_path(working.repo, entry).exists()]


def _get_files_record_path(repo: Repository, entry: Entry) -> Path:
    return repo.state_directory / "uncommitted" / f"{entry.id}.json"


GIT_ATTRIBUTES_FILE = ".gitattributes"
ATTRIBUTE_LINES = (f"/{LEDGER_DIRECTORY}/** -text".encode(), f"/{CAPABILITIES_DIRECTORY}/** text=auto eol=lf".encode())
_IN_PROGRESS_COMMANDS = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}


def get_git_identity(repo: Repository, role: str) -> str:
    """Return Git's identity line for `role`, AUTHOR or COMMITTER. An address derived from the host name is rejected."""
    identity = find_identity(repo, role, config_only=not os.environ.get("EMAIL"))
    if identity is None:
        fix = 'run `git config --global user.name "Your Name"` and `git config --global user.email you@example.com`'
        raise InputError("no-identity", "Git does not know your name and e-mail address", fix)
    return identity


@dataclass(frozen=True)
class RepositoryState:
    """HEAD, the index and the working tree of a repository in which a commit is possible."""

    head_id: str | None
    head: Tree
    index: Tree
    working: Snapshot
    author: str

    @classmethod
    def from_repository(
        cls, repo: Repository, paths: Collection[str] = (), working: Snapshot | None = None
    ) -> RepositoryState:
        """Read `repo`, including the untracked files among `paths`. Pass `working` to reuse a working-tree snapshot."""
        status, author = read_index_status(repo), get_git_identity(repo, "AUTHOR")
        _require_committable(repo, status)
        head_id = repo.find_commit("HEAD")
        head = read_tree_object(repo, head_id) if head_id else Tree(repo, {})
        if working is None:
            included = {*paths, GIT_ATTRIBUTES_FILE}
            working = Snapshot(read_working_tree(repo, lambda path: is_capkit_path(path) or path in included, status))
        changed_entry_paths = [
            path
            for path, blob in head.list_files_under(LEDGER_DIRECTORY).items()
            if parse_entry_id(path) and working.tree.files.get(path) != blob
        ]
        raise_if_blocking(report_changed_entry(path, working.tree) for path in changed_entry_paths)
        return cls(head_id, head, status.staged, working, author)

    @property
    def repo(self) -> Repository:
        return self.head.repo

    @cached_property
    def committer(self) -> str:
        return get_git_identity(self.repo, "COMMITTER")

    def write_and_commit(
        self,
        decided: Mapping[Entry, BlobChanges],
        entry_blobs: BlobChanges,
        signer: Signer | None,
        sources: Mapping[str, Blob] = frozendict(),
    ) -> str | None:
        """Write, stage and commit `decided` with all uncommitted entries, and return the commit's id.

        Without `signer`, only stage. `sources` are the working files that the decided files were derived from.
        """
        entry_files = {entry: self._add_unlisted_deletions(files) for entry, files in decided.items()}
        raise_if_blocking(self._check_uncommitted_removals(_merge_changes(entry_files.values())))
        # Entries that were only staged, or that a crash left behind, are parents of the new ones and go with them.
        pending = [entry for entry in self.working.ledger.recorded if entry.path not in self.head.files]
        unstaged = [entry for entry in pending if entry.path not in self.index.files]
        new_files = _merge_changes([entry_blobs, *entry_files.values()])
        unwritten_files = _merge_changes(
            [*map(self._get_entry_files, find_interrupted_entries(self.working)), new_files]
        )
        replaceable = {**_merge_changes([load_pending_files(self.repo, entry) for entry in pending]), **sources}
        working_changes = {
            path: blob
            for path, blob in unwritten_files.items()
            if self._can_overwrite(path, blob, replaceable.get(path))
        }
        working_changes |= (
            self._build_attributes_change(self.working.tree) if self._is_not_ignored(GIT_ATTRIBUTES_FILE) else {}
        )
        reject_symlink_parents(self.repo, working_changes)
        working = Snapshot(self.working.tree.with_changes({**self._get_untracked_modes(new_files), **working_changes}))
        # These operations withdraw entries, and with them the record of the text that those admitted.
        is_repair = any(entry.operation in ("acknowledge", "recover") for entry in (*pending, *entry_files))
        built_paths = [] if working.ledger.findings else check_build(working, allow_unrecorded=is_repair)
        staged = self._add_generated_files(
            self.index, _merge_changes([*map(self._get_entry_files, unstaged), new_files])
        )
        raise_if_blocking(self._check_ignored_collisions(staged))
        commit = None
        if signer:
            committed = staged
            if self.index.files != self.head.files:
                committed = self._add_generated_files(
                    self.head, _merge_changes([*map(self._get_entry_files, pending), new_files])
                )
                committed = self._adopt_staged_order(committed, staged)
            commit = self._create_commit(committed, [*pending, *entry_files], signer)

        # Signing can wait for a passphrase, and an edit made meanwhile must not be overwritten.
        status = read_index_status(self.repo)
        expected = {path: self.working.tree.files.get(path) for path in (*working_changes, *built_paths)}
        require_unchanged_files(self.working.tree, expected | dict(sources), status)

        # In this order, a crash at any point leaves a ledger that verifies, and `complete_decision` does the rest.
        for entry, files in entry_files.items():
            save_pending_files(self.repo, entry, files)
        write_blobs(self.repo, working_changes)
        if not working.ledger.findings:
            write_build(working, allow_unrecorded=is_repair)
        # Staging clears the index flags that keep a user's private lines out of `git commit -a`.
        hidden = {path: tag for path, tag in status.hidden.items() if staged.get(path)}
        stage_changes(self.repo, staged)
        set_hidden_flags(self.repo, hidden, hidden=True)
        if commit:
            subject = next(iter(entry_files or pending)).subject
            update_ref(self.repo, "HEAD", commit, f"capkit: {subject}", expected=self.head_id or "")
            for entry in (*pending, *entry_files):
                delete_pending_files(self.repo, entry)
        # Staging by id leaves the files looking modified to plumbing. This fails, harmlessly, where some really are.
        refresh_index(self.repo)
        return commit

    def _get_entry_files(self, entry: Entry) -> BlobChanges:
        return {entry.path: self.working.tree.files[entry.path], **load_pending_files(self.repo, entry)}

    def _add_unlisted_deletions(self, files: BlobChanges) -> BlobChanges:
        """Add to `files` a deletion for each tracked file in their capability directories that they do not list."""
        prefixes = {
            path.removesuffix(CONTRACT_FILE)
            for path in files
            if path == f"{_get_capability_prefix(path)}{CONTRACT_FILE}"
        }
        known_paths = (
            (*self.head.list_files_under(CAPABILITIES_DIRECTORY), *self.index.list_files_under(CAPABILITIES_DIRECTORY))
            if prefixes
            else ()
        )
        return {**{path: None for path in known_paths if _get_capability_prefix(path) in prefixes}, **files}

    def _check_uncommitted_removals(self, files: BlobChanges) -> list[Finding]:
        """Report uncommitted text that `files` would delete. In a retained capability, the author deleted the file."""
        retained_prefixes = {_get_capability_prefix(path) for path, blob in files.items() if blob} - {""}
        problem, fix = "removing this would lose text that is in no commit", "commit or discard the change first"
        return [
            Finding(path, 1, "uncommitted-text", problem, fix)
            for path, blob in files.items()
            if blob is None and _get_capability_prefix(path) not in retained_prefixes
            if {self.working.tree.files.get(path), self.index.files.get(path)} - {None, self.head.files.get(path)}
        ]

    def _check_ignored_collisions(self, staged: BlobChanges) -> list[Finding]:
        """Report ignored, hand-written files that `staged` would start tracking.

        Once such a path is tracked, `git commit -a` publishes its text and `git restore` destroys it.
        """
        problem = "Git ignores this hand-written file, and capkit has to commit one of this name"
        fix = "rename it, for example to CLAUDE.local.md, or share it with `git add -f`"
        return [
            Finding(path, 1, "in-the-way", problem, fix)
            for path, blob in staged.items()
            if blob
            and get_file_kind(path) == "memory"
            and _get_capability_prefix(path) == ""
            and not self._is_not_ignored(path)
            if _is_handwritten(self.working.tree, path)
        ]

    def _can_overwrite(self, path: str, blob: Blob | None, replaceable: Blob | None) -> bool:
        """Return whether to write `blob` to `path`. Content other than HEAD's or `replaceable` is a user's edit, and
        is kept.
        """
        current = self.working.tree.files.get(path)
        return (
            current != blob and current in (None, self.head.files.get(path), replaceable) and self._is_not_ignored(path)
        )

    def _get_untracked_modes(self, files: BlobChanges) -> BlobChanges:
        """Return the untracked `files` with their decided modes, which a file system with no executable bit loses."""
        tree = self.working.tree
        untracked = {path: blob for path, blob in files.items() if blob and path in tree.untracked}
        return {path: blob for path, blob in untracked.items() if blob.id == tree.files[path].id}

    def _is_not_ignored(self, path: str) -> bool:
        """Return False for an ignored file, which is on disk and in no tree."""
        return path in self.working.tree.files or not os.path.lexists(self.repo.root / path)

    def _add_generated_files(self, tree: Tree, changes: BlobChanges) -> BlobChanges:
        changes = {**changes, **self._build_attributes_change(tree)}
        return {**changes, **_build_instruction_blobs(tree.with_changes(changes))}

    def _adopt_staged_order(self, committed: BlobChanges, staged: BlobChanges) -> BlobChanges:
        """Return `committed` with the staged version of each instruction file that has the same words.

        Rules that were staged one at a time can be in other positions than when they are added together.
        """
        commit, index = self.head.with_changes(committed), self.index.with_changes(staged)
        differing = (path for path in commit.list_changed_paths(index) if path in commit.files and path in index.files)
        return dict(committed) | {
            path: index.files[path]
            for path in differing
            if path in committed and get_file_kind(path) == "memory"
            if sorted(commit.read(path).split()) == sorted(index.read(path).split())
        }

    def _build_attributes_change(self, tree: Tree) -> BlobChanges:
        """Return the `.gitattributes` change for the first entry's commit, which stops Git from converting line
        endings.
        """
        current = tree.files.get(GIT_ATTRIBUTES_FILE)
        if self.head.list_files_under(LEDGER_DIRECTORY) or (current and current.mode not in (FILE, EXECUTABLE)):
            return {}
        text = tree.read(GIT_ATTRIBUTES_FILE) if current else b""
        line_ending = b"\r\n" if b"\r\n" in text else b"\n"
        added = b"".join(line + line_ending for line in ATTRIBUTE_LINES if line not in text.splitlines())
        separator = line_ending if text and not text.endswith(b"\n") else b""
        return (
            store_blobs(self.repo, {GIT_ATTRIBUTES_FILE: text + separator + added}, current.mode if current else FILE)
            if added
            else {}
        )

    def _create_commit(self, changes: BlobChanges, entries: list[Entry], signer: Signer) -> str:
        tree, parents = store_tree(self.repo, self.head_id, changes), [self.head_id] if self.head_id else []
        if is_commit_signing_enabled(self.repo):
            # A hosting service knows the key that Git is configured with, which need not be the ledger key.
            return store_commit(self.repo, tree, self.head_id, format_commit_message(entries))
        data = encode_signed_commit(
            tree, parents, self.author, self.committer, format_commit_message(entries), signer.sign
        )
        return store_commit_object(self.repo, data)


type FileEditor = Callable[[Tree], Mapping[str, bytes | None]]


class EditPlan(NamedTuple):
    head: BlobChanges
    staged: BlobChanges
    working: BlobChanges


class EditResult(NamedTuple):
    paths: list[str]
    # None if the change was only staged, or HEAD already had it.
    commit_id: str | None


@dataclass(frozen=True, slots=True)
class FileVersions:
    """HEAD, the index and the working tree, for a change that needs no ledger entry.

    Each is edited separately, so the user's uncommitted changes are neither lost nor committed.
    """

    head_id: str | None
    head: Tree
    status: IndexStatus
    working: Tree

    @classmethod
    def from_repository(cls, repo: Repository) -> FileVersions:
        status, head_id = read_index_status(repo), repo.find_commit("HEAD")
        _require_committable(repo, status)
        working = read_working_tree(repo, lambda path: is_capkit_path(path) or path == GIT_ATTRIBUTES_FILE, status)
        return cls(head_id, read_head_tree(repo), status, working)

    @property
    def trees(self) -> tuple[Tree, Tree, Tree]:
        return self.head, self.status.staged, self.working

    def plan_edits(self, edit: FileEditor) -> EditPlan:
        """Return the changes that `edit`, which maps paths to new contents or None, makes to each version."""
        return EditPlan(*(_store_edits(tree, edit(tree)) for tree in self.trees))

    def apply_edits(self, plan: EditPlan, message: str, *, commit: bool) -> EditResult:
        repo, commit_id = self.head.repo, None
        if commit and plan.head:
            commit_id = store_commit(repo, store_tree(repo, self.head_id, plan.head), self.head_id, message)
        write_blobs(repo, plan.working)
        stage_changes(repo, plan.staged)
        set_hidden_flags(
            repo, {path: tag for path, tag in self.status.hidden.items() if plan.staged.get(path)}, hidden=True
        )
        if commit_id:
            update_ref(repo, "HEAD", commit_id, f"capkit: {message}", expected=self.head_id or "")
        refresh_index(repo)
        return EditResult(sorted({*plan.head, *plan.staged, *plan.working}), commit_id)


def commit_file_edits(repo: Repository, edit: FileEditor, message: str, *, commit: bool) -> EditResult:
    with lock_repository(repo):
        versions = FileVersions.from_repository(repo)
        return versions.apply_edits(versions.plan_edits(edit), message, commit=commit)


def _store_edits(tree: Tree, edits: Mapping[str, bytes | None]) -> BlobChanges:
    blobs = store_blobs(tree.repo, {path: content for path, content in edits.items() if content is not None})
    changes: dict[str, Blob | None] = dict.fromkeys(edits)
    changes |= {path: Blob(tree.files.get(path, blob).mode, blob.id) for path, blob in blobs.items()}
    return {path: blob for path, blob in changes.items() if blob != tree.files.get(path)}


def require_unchanged_files(working: Tree, expected: BlobChanges, status: IndexStatus | None = None) -> None:
    """Raise unless the files on disk are still those in `expected`, which were read as part of `working`."""
    current = read_working_tree(
        working.repo, lambda path: path in expected and (path in working.files or is_capkit_path(path)), status
    )
    problem, fix = "this file changed while the command was running", "run the command again; trials are kept"
    changed = (path for path, blob in expected.items() if current.files.get(path) != blob)
    raise_if_blocking(Finding(path, 1, "file-changed", problem, fix) for path in changed)


def _require_committable(repo: Repository, status: IndexStatus) -> None:
    for marker, command in _IN_PROGRESS_COMMANDS.items():
        if (repo.git_dir / marker).exists():
            fix = f"finish it with `git {command} --continue`, or end it with `git {command} --abort`"
            raise RefusedError("unfinished-merge", f"a {command} is in progress", fix)
    if status.has_conflicts:
        raise RefusedError(
            "unfinished-merge", "some files have merge conflicts", "resolve them; `git status` lists them"
        )
    if (lock := Path(f"{repo.index_file}.lock")).exists():
        raise RefusedError(
            "git-busy", "another Git command holds the index", f"wait; if none is running, remove {lock}"
        )


def _is_handwritten(tree: Tree, path: str) -> bool:
    file = tree.repo.root / path
    return file.is_symlink() or has_handwritten_text(tree, path, decode_lossless(file.read_bytes()))


def _get_capability_prefix(path: str) -> str:
    """Return the capability directory that contains `path`, with a trailing slash, or an empty string."""
    parts = path.split("/", 2)
    return f"{parts[0]}/{parts[1]}/" if len(parts) == 3 and parts[0] == CAPABILITIES_DIRECTORY else ""


def _merge_changes(change_sets: Collection[BlobChanges]) -> BlobChanges:
    return {**changes for changes in change_sets}


def _build_instruction_blobs(tree: Tree) -> BlobChanges:
    snapshot = Snapshot(tree)
    # A damaged ledger hides decisions, and building from it would drop their text.
    return {} if snapshot.summary.findings else store_build_blobs(tree, snapshot.config, snapshot.built)
