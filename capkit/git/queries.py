"""Query the Git configuration, the status of paths, ignore rules and the history of files."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
lazy import tempfile

from capkit.git.repository import Repository, run_git, split_nul_records
from capkit.storage import write_atomically
lazy from capkit.git.remote import ISOLATED_ENVIRONMENT


def list_local_config(repo: Repository) -> list[tuple[str, str]]:
    """Return the (name, value) pairs of the repository's own configuration file, in file order."""
    return [record.partition("\n")[::2] for record in split_nul_records(repo.run("config", "--local", "-z", "--list"))]


def add_config_value(repo: Repository, name: str, value: str) -> None:
    """Append `value` to the multi-valued local setting `name`."""
    repo.run("config", "--local", "--add", name, value)


def remove_config_value(repo: Repository, name: str, value: str) -> None:
    """Remove each occurrence of `value` from the local setting `name`, which must have that value."""
    repo.run("config", "--local", "--fixed-value", "--unset-all", name, value)


def unset_config(repo: Repository, name: str) -> None:
    """Remove the local setting `name`, if it is set."""
    repo.try_run("config", "--local", "--unset-all", name)


def remove_config_section(repo: Repository, section: str) -> None:
    """Remove `section` from the local configuration, if it exists."""
    repo.try_run("config", "--local", "--remove-section", section)


def write_config_file(repo: Repository, path: Path, name: str, value: str) -> None:
    """Set `name` to `value` in the configuration file at `path`, creating it if needed."""
    repo.run("config", "--file", str(path), name, value)


def list_hooks_path_settings(repo: Repository) -> list[tuple[str, ...]]:
    """Return a (scope, expanded path) pair for each value of core.hooksPath, in ascending precedence."""
    arguments = ("config", "-z", "--show-scope", "--path", "--get-all", "core.hooksPath")
    records = split_nul_records(run_git(repo.root, *arguments, check=False).stdout)
    return list(itertools.batched(records, 2, strict=True))


def get_hooks_directory(repo: Repository) -> Path:
    """Return the directory from which Git runs hooks."""
    return repo.root / (repo.try_run("rev-parse", "--git-path", "hooks") or "")


def find_remote_url(repo: Repository, remote: str) -> str | None:
    """Return the URL of `remote` after `insteadOf` rewriting, or None if there is no such remote."""
    return repo.try_run("remote", "get-url", "--", remote)


def find_identity(repo: Repository, role: str, *, config_only: bool) -> str | None:
    """Return the identity line for `role`, AUTHOR or COMMITTER. With `config_only`, Git does not guess an address."""
    return repo.try_run("-c", f"user.useConfigOnly={str(config_only).lower()}", "var", f"GIT_{role}_IDENT")


_GLOB_PATHSPECS = frozendict(GIT_LITERAL_PATHSPECS="0")


def list_untracked_paths(repo: Repository, pattern: str) -> list[str]:
    """Return the untracked files that match the glob `pattern` and are not ignored."""
    return split_nul_records(repo.run("ls-files", "-z", "--others", "--exclude-standard", pattern, env=_GLOB_PATHSPECS))


def list_ignored_paths(repo: Repository, *paths: str) -> list[str]:
    """Return the ignored files at or under `paths`. A nested repository is listed with a trailing slash."""
    return split_nul_records(repo.run("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", *paths))


def list_ignored_entries(repo: Repository) -> list[str]:
    """Return the ignored files and directories. A directory has a trailing slash, and is not searched."""
    return split_nul_records(repo.run("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"))


def filter_ignored_paths(repo: Repository, paths: Collection[str]) -> set[str]:
    """Return the `paths` that Git ignores. They need not exist, but none may be below a symlink or in a submodule."""
    if not paths:
        return set()
    stdin = os.fsencode("".join(f"{path}\0" for path in paths))
    # `git check-ignore` rejects literal pathspecs.
    result = run_git(repo.root, "check-ignore", "-z", "--stdin", stdin=stdin, env=_GLOB_PATHSPECS, check=False)
    return set(split_nul_records(result.stdout))


def has_tracked_files(repo: Repository, path: str) -> bool:
    """Return whether the index has a file at or under `path`."""
    return bool(repo.try_run("ls-files", "--", path))


def has_uncommitted_changes(repo: Repository, *paths: str) -> bool:
    """Return whether `git status` lists a file at or under `paths`."""
    return bool(repo.try_run("status", "--porcelain", "--", *paths))


def match_ignore_files(paths: Collection[str], ignore_files: Mapping[str, bytes]) -> set[str]:
    """Return the `paths` that `ignore_files`, the contents of .gitignore files by path, ignore."""
    if not paths or not ignore_files:
        return set()
    with tempfile.TemporaryDirectory(prefix="capkit-") as directory:
        root = Path(directory)
        for path, content in ignore_files.items():
            write_atomically(root / path, content)
        run_git(root, "init", "-q", "--template=", env=ISOLATED_ENVIRONMENT | _GLOB_PATHSPECS, host=False)
        # The prefix keeps a leading colon from being parsed as pathspec magic.
        stdin = b"".join(os.fsencode(f"./{path}\0") for path in paths)
        arguments = ("-c", f"core.excludesFile={os.devnull}", "check-ignore", "-z", "--stdin", "--no-index")
        result = run_git(
            root, *arguments, stdin=stdin, env=ISOLATED_ENVIRONMENT | _GLOB_PATHSPECS, host=False, check=False
        )
    return {os.fsdecode(path).removeprefix("./") for path in result.stdout.split(b"\0") if path}


class FileRevision(NamedTuple):
    """One commit. `blob_ids` has the new blob of each path that it changed, or None where it deleted the path."""

    author_time: int
    blob_ids: dict[str, str | None]


def list_file_revisions(repo: Repository, paths: Iterable[str]) -> list[FileRevision]:
    """Return the commits that changed any of `paths`, oldest first."""
    if repo.find_commit("HEAD") is None:
        return []
    selection = ("--first-parent", "--diff-merges=first-parent", "--root", "--reverse", "--no-follow", "--no-renames")
    layout = ("-z", "--raw", "--no-abbrev", "--no-show-signature", "--format=%at")
    records = iter(split_nul_records(repo.run("log", *selection, *layout, "HEAD", "--", *paths)))
    revisions: list[FileRevision] = []
    for record in map(str.strip, records):
        if record.startswith(":"):
            *_, blob_id, status = record.split()
            revisions[-1].blob_ids[next(records)] = None if status == "D" else blob_id
        elif record:
            revisions.append(FileRevision(int(record), {}))
    return revisions


# Bounds the time on a long history. A merged branch counts as one commit.
MAX_COMMITS = 5000

_DIFF_OPTIONS = ("-z", "-r", "--no-relative", "--no-ext-diff")
# A partial clone would otherwise download each missing object separately.
_OFFLINE = frozendict(GIT_NO_LAZY_FETCH="1")


def list_deleted_files(repo: Repository, head: str) -> dict[str, str]:
    """Return the last commit that deleted or renamed each file, among the `MAX_COMMITS` first parents of `head`."""
    commits = repo.run("rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", head, "--")
    options = ("--stdin", "--diff-merges=first-parent", "--no-renames", "--diff-filter=D", "--name-status")
    result = run_git(repo.root, "diff-tree", *_DIFF_OPTIONS, *options, stdin=commits, env=_OFFLINE, check=False)
    records, commit = iter(split_nul_records(result.stdout)), head
    commits_by_path: dict[str, str] = {}
    for record in records:
        if record == "D":
            commits_by_path.setdefault(next(records, ""), commit)
        else:
            commit = record
    return commits_by_path


def find_deleting_commit(repo: Repository, head: str, path: str) -> str | None:
    """Return the last first parent of `head` that deleted or renamed a file at or under `path`."""
    return next(iter(_list_first_parents(repo, head, [path], "--max-count=1", "--diff-filter=D")), None)


def list_commits_matching(repo: Repository, revisions: str, text: str, paths: Iterable[str]) -> list[str]:
    """Return the first parents in `revisions` that added or deleted a line with `text` in `paths`, newest first."""
    pattern = re.sub(r"[^\w:-]", ".", text)
    return _list_first_parents(repo, revisions, paths, "--min-parents=1", "--no-textconv", f"-G{pattern}")


def _list_first_parents(repo: Repository, revisions: str, paths: Iterable[str], *filters: str) -> list[str]:
    selection = ("--first-parent", "--diff-merges=first-parent", "--no-renames", "--no-follow", *filters)
    layout = ("--no-patch", "--no-show-signature", "--format=%H")
    result = run_git(repo.root, "log", *selection, *layout, revisions, "--", *paths, env=_OFFLINE, check=False)
    return result.stdout.decode().split()


def list_renames(repo: Repository, old: str, new: str) -> dict[str, str | None]:
    """Return the new path, or None if it was deleted, of each file of the tree `old` that `new` lacks."""
    options = ("--find-renames", "--diff-filter=RD", "--name-status")
    result = run_git(repo.root, "diff-tree", *_DIFF_OPTIONS, *options, old, new, "--", env=_OFFLINE, check=False)
    records, renames = iter(split_nul_records(result.stdout)), dict[str, str | None]()
    for status in records:
        path = next(records)
        renames[path] = None if status == "D" else next(records)
    return renames


class CommitChanges(NamedTuple):
    id: str
    parent: str
    author_time: int
    message: str
    # The old and the new blob of each changed path. None where the path is absent or is no regular file.
    blob_ids: dict[str, tuple[str | None, str | None]]


def list_commit_changes(repo: Repository, head: str, max_count: int) -> list[CommitChanges]:
    """Return the latest `max_count` commits of `head` that have exactly one parent, newest first."""
    selection = ("--min-parents=1", "--max-parents=1", f"--max-count={max_count}", "--no-renames", "--no-follow")
    layout = ("--raw", "--no-abbrev", "--no-show-signature", "--no-color", "--format=%H %P %at %B")
    records = iter(split_nul_records(repo.run("log", *selection, *_DIFF_OPTIONS, *layout, head, "--")))
    commits: list[CommitChanges] = []
    for record in map(str.lstrip, records):
        if record.startswith(":"):
            old_mode, new_mode, old_id, new_id, _ = record[1:].split()
            blob_ids = (old_id if old_mode[:3] == "100" else None, new_id if new_mode[:3] == "100" else None)
            commits[-1].blob_ids[next(records)] = blob_ids
        elif record:
            commit, parent, author_time, message = record.split(" ", 3)
            commits.append(CommitChanges(commit, parent, int(author_time), message, {}))
    return commits


def list_head_positions(repo: Repository, head: str) -> list[tuple[int, str]]:
    """Return the Unix times at which this clone's HEAD moved, with its new commit, newest first.

    Before the reflog starts, the first parents of `head` stand in for it.
    """
    options = ("--no-show-signature", "--date=unix", f"--max-count={MAX_COMMITS}")
    reflog = repo.try_run("log", *options, "--walk-reflogs", "--format=%gd %H", "HEAD", "--") or ""
    history = repo.try_run("log", *options, "--first-parent", "--format=%ct %H", head, "--") or ""
    lines = (line.split() for line in [*reflog.splitlines(), *history.splitlines()])
    return [(int(time.removeprefix("HEAD@{").removesuffix("}")), commit) for time, commit in lines]
