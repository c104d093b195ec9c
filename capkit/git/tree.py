"""Immutable file trees, read from the working tree, the index or a commit."""

import os
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import IO, NamedTuple
lazy import shutil
lazy import tempfile

from capkit.errors import InputError, RefusedError, UndecidedError
from capkit.git.repository import Repository, get_or_query, get_query_table, run_git, split_nul_records

_LIST_PRESENT_ARGUMENTS = ("rev-list", "--objects", "--missing=allow-any", "--ignore-missing", "--stdin")
_FETCH_ARGUMENTS = (
    "-c",
    "fetch.negotiationAlgorithm=noop",
    "fetch",
    "--no-tags",
    "--no-write-fetch-head",
    "--no-auto-gc",
)
_FETCH_OPTIONS = ("--recurse-submodules=no", "--filter=blob:none", "--stdin")

FILE, EXECUTABLE, SYMLINK, SUBMODULE = "100644", "100755", "120000", "160000"
MAX_FILE_BYTES = 16 * 1024 * 1024


def fetch_missing_blobs(repo: Repository, blob_ids: Collection[str]) -> None:
    """Fetch the `blob_ids` that a partial clone lacks in one batch. Git itself would start one fetch for each.

    A failed fetch is reported when the caller reads the blob.
    """
    if len(blob_ids) < 2 or not any((repo.common_dir / "objects" / "pack").glob("*.promisor")):
        return
    present_ids = repo.run(*_LIST_PRESENT_ARGUMENTS, stdin="\n".join(blob_ids).encode()).decode().split()
    if missing_ids := set(blob_ids).difference(present_ids):
        stdin = "\n".join(sorted(missing_ids)).encode()
        for remote in _list_promisor_remotes(repo):
            if not run_git(
                repo.root, *_FETCH_ARGUMENTS, *_FETCH_OPTIONS, "--", remote, stdin=stdin, check=False
            ).returncode:
                return


def _list_promisor_remotes(repo: Repository) -> list[str]:
    lines = (repo.try_run("config", "--type=bool", "--get-regexp", r"^remote\..*\.promisor$") or "").splitlines()
    return [line.removeprefix("remote.").removesuffix(".promisor true") for line in lines if line.endswith(" true")]


def get_blob_cache(repo: Repository) -> dict[str, bytes]:
    """Return the contents, by object id, of the blobs that the current command has read or stored."""
    return get_query_table(("blobs", repo.common_dir))


class Blob(NamedTuple):
    mode: str
    id: str


class File(NamedTuple):
    """A file in memory. `mode` is a Git mode such as `EXECUTABLE`. A symlink's `content` is its target."""

    mode: str
    content: bytes


@dataclass(frozen=True, eq=False)
class Tree:
    """An immutable mapping from paths to blobs. Contents are read from `repo` on demand, by object id."""

    repo: Repository
    files: Mapping[str, Blob]
    # Files that Git does not track yet. Only a working tree has any.
    untracked: frozenset[str] = frozenset()
    # The untracked files that `read_working_tree` did not include in `files`.
    excluded_paths: frozenset[str] = frozenset()
    # Memoized by object id, so copies of a tree can share it.
    _contents: dict[str, bytes] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", frozendict(self.files))

    @cached_property
    def symlink_names(self) -> frozenset[str]:
        """The base name of each symlink and submodule."""
        links = (path for path, blob in self.files.items() if blob.mode in (SYMLINK, SUBMODULE))
        return frozenset(path.rpartition("/")[2] for path in links)

    def list_files_under(self, directory: str) -> dict[str, Blob]:
        prefix = f"{directory}/"
        return {path: blob for path, blob in self.files.items() if path.startswith(prefix)}

    def read(self, path: str) -> bytes:
        return self.read_many([path])[path]

    def read_many(self, paths: Iterable[str], limit: int = MAX_FILE_BYTES) -> dict[str, bytes]:
        """Return the contents of `paths`. Raise `InputError` for a file over `limit` bytes, without loading it."""
        blob_ids = {path: self.files[path].id for path in paths}
        cache = get_blob_cache(self.repo)
        for path, blob in blob_ids.items():
            if blob in cache:
                self._contents[blob] = cache[blob]
            _check_size(path, len(self._contents.get(blob, b"")), limit)
        if missing := {blob: path for path, blob in blob_ids.items() if blob not in self._contents}:
            fetch_missing_blobs(self.repo, missing)
            with self.repo.stream_output(
                "cat-file", "--batch", "--buffer", stdin=_format_object_ids(missing)
            ) as output:
                for blob, path in missing.items():
                    self._contents[blob] = cache[blob] = _read_batch_object(output, path, limit)
        return {path: self._contents[blob] for path, blob in blob_ids.items()}

    def get_sizes(self, paths: Iterable[str]) -> dict[str, int]:
        """Return the size in bytes of each of `paths`, without reading the contents."""
        cache = get_blob_cache(self.repo)
        blob_ids = {path: self.files[path].id for path in paths}
        sizes = {path: len(cache[blob_id]) for path, blob_id in blob_ids.items() if blob_id in cache}
        if uncached := [path for path in blob_ids if path not in sizes]:
            fetch_missing_blobs(self.repo, self.list_blob_ids(uncached))
            listing = _format_object_ids(blob_ids[path] for path in uncached)
            headers = self.repo.run("cat-file", "--batch-check", "--buffer", stdin=listing).splitlines()
            sizes |= {path: _parse_object_size(path, header) for path, header in zip(uncached, headers, strict=True)}
        return {path: sizes[path] for path in blob_ids}

    def list_blob_ids(self, paths: Iterable[str]) -> set[str]:
        """Return the object ids of `paths`, without the commits of submodules."""
        return {self.files[path].id for path in paths if self.files[path].mode != SUBMODULE}

    def filter_readable(self, paths: Iterable[str]) -> list[str]:
        """Return the `paths` whose size is at most `MAX_FILE_BYTES`."""
        return [path for path, size in self.get_sizes(paths).items() if size <= MAX_FILE_BYTES]

    def with_changes(self, changes: Mapping[str, Blob | None]) -> Tree:
        """Return a copy with `changes` applied. A value of None removes the path."""
        files = dict(self.files)
        for path, blob in changes.items():
            if blob:
                files[path] = blob
            else:
                files.pop(path, None)
        return replace(self, files=files)

    def list_changed_paths(self, other: Tree) -> list[str]:
        return sorted({path for path, _ in self.files.items() ^ other.files.items()})


def _format_object_ids(blobs: Iterable[str]) -> bytes:
    return "".join(f"{blob}\n" for blob in blobs).encode()


def _check_size(path: str, size: int, limit: int) -> None:
    if size > limit:
        fix = "shorten it, or move most of it into a file that agents do not load"
        raise InputError("too-large", f"the file is larger than {limit >> 20} MiB", fix, path=path)


def _read_batch_object(output: IO[bytes], path: str, limit: int) -> bytes:
    size = _parse_object_size(path, output.readline())
    _check_size(path, size, limit)
    content = output.read(size)
    if output.read(1) != b"\n":
        raise _make_missing_object_error(path)
    return content


def _parse_object_size(path: str, header: bytes) -> int:
    size = header.strip().rpartition(b" ")[2]
    if not size.isdigit():
        raise _make_missing_object_error(path)
    return int(size)


def _make_missing_object_error(path: str) -> UndecidedError:
    return UndecidedError(
        "missing-object", "Git cannot read its copy of this file", "run `git fsck`, or clone again", path=path
    )


def read_commit_tree(repo: Repository, revision: str, *paths: str) -> Tree:
    """Return the files of the commit `revision`, limited to `paths` if any are passed."""
    return read_tree_object(repo, repo.resolve_commit(revision), *paths)


def read_head_tree(repo: Repository, *, cached: bool = False) -> Tree:
    """Return the files of HEAD, or an empty tree before the first commit. `cached` is that of `find_commit`."""
    head = repo.find_commit("HEAD", cached=cached)
    return read_tree_object(repo, head) if head else Tree(repo, {})


def derive_head_tree(staged: Tree) -> Tree:
    """Return the files of HEAD by reverting the differences in `staged`.

    This is faster than `read_head_tree`, which then reuses the result.
    """
    repo, head = staged.repo, staged.repo.find_commit("HEAD")
    options = ("--cached", "--raw", "-z", "--no-abbrev", "--no-renames", "--ignore-submodules=none")
    result = run_git(repo.root, "diff-index", *options, head, "--", check=False) if head else None
    if result is None or result.returncode:
        return read_head_tree(repo)
    records = split_nul_records(result.stdout)
    headers = (header.removeprefix(":").split() for header in records[::2])
    head_blobs = (Blob(mode, blob) if mode.strip("0") else None for mode, _, blob, *_ in headers)
    tree = staged.with_changes(dict(zip(records[1::2], head_blobs, strict=True)))
    get_query_table("trees")[repo.common_dir, head, ()] = tree.files
    return tree


def read_staged_tree(repo: Repository) -> Tree:
    """Return the files of the index. A command lists them again only if the content of the index file has changed."""
    try:
        content = repo.index_file.read_bytes()
    except OSError:
        return Tree(repo, _read_index_files(repo, repo.index_file))
    latest = get_query_table(("index", repo.index_file))
    if latest.get("content") != content:
        latest.update(content=content, files=frozendict(_read_index_files(repo, repo.index_file)))
    return Tree(repo, latest["files"])


@dataclass(frozen=True, slots=True)
class IndexStatus:
    """The index, and how the working tree differs from it."""

    staged: Tree
    modified: frozenset[str]
    untracked: frozenset[str]
    # The `git ls-files -v` tag of each file whose changes Git ignores: `S` is skip-worktree, and lower case is
    # assume-unchanged. Users set these to keep private lines in AGENTS.md.
    hidden: Mapping[str, str]
    has_conflicts: bool


def read_index_status(repo: Repository) -> IndexStatus:
    repo.require_working_tree()
    options = ("-z", "-v", "--stage", "--modified", "--others", "--exclude-standard")
    index_records, modified, untracked, hidden, has_conflicts = [], set(), set(), {}, False
    for record in split_nul_records(repo.run("ls-files", *options)):
        tag, fields = record[0], record[2:]
        if tag == "?":
            # A nested repository is listed as a directory.
            if not fields.endswith("/"):
                untracked.add(fields)
        elif tag in "Cc":
            modified.add(fields.partition("\t")[2])
        else:
            index_records.append(fields)
            if tag in "hsS":
                hidden[fields.partition("\t")[2]] = tag
            elif tag in "Mm":
                has_conflicts = True
    staged = Tree(repo, _parse_index_records(index_records))
    return IndexStatus(staged, frozenset(modified), frozenset(untracked), hidden, has_conflicts)


def read_working_tree(
    repo: Repository, include_untracked: Callable[[str], bool], status: IndexStatus | None = None
) -> Tree:
    """Return the tracked files and those that `include_untracked` accepts, as `git add` would store them.

    Pass `status` if it has just been read.
    """
    status = status or read_index_status(repo)
    all_untracked = status.untracked
    untracked = frozenset(filter(include_untracked, all_untracked))
    # capkit may write these files, so it needs their actual contents. In a sparse checkout, some do not exist.
    hidden = {
        path: tag
        for path, tag in status.hidden.items()
        if include_untracked(path) and os.path.lexists(repo.root / path)
    }
    changed_paths = sorted(untracked.union(hidden, status.modified))
    if not changed_paths:
        return replace(status.staged, excluded_paths=all_untracked)
    # Git shows these as deleted, but refuses to update them.
    deletions = dict.fromkeys(_filter_under_symlinks(repo, changed_paths))
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        index = Path(temporary_directory, "index")
        if repo.index_file.exists():
            shutil.copy2(repo.index_file, index)
        set_hidden_flags(repo, hidden, hidden=False, env={"GIT_INDEX_FILE": str(index)})
        update = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        listing = os.fsencode("".join(f"{path}\0" for path in changed_paths if path not in deletions))
        repo.run("-c", "core.safecrlf=false", *update, stdin=listing, env={"GIT_INDEX_FILE": str(index)})
        return Tree(repo, _read_index_files(repo, index), untracked, all_untracked - untracked).with_changes(deletions)


def _filter_under_symlinks(repo: Repository, paths: Iterable[str]) -> list[str]:
    """Return the `paths` that have a symlink among their parent directories."""

    @cache
    def get_file_type(directory: str) -> int:
        """Return the file type of `directory`, or of its outermost ancestor that is not a directory."""
        parent_type = get_file_type(directory.rpartition("/")[0]) if directory else stat.S_IFDIR
        if not directory or parent_type != stat.S_IFDIR:
            return parent_type
        try:
            return stat.S_IFMT(os.lstat(f"{repo.root}/{directory}").st_mode)
        except OSError:
            return 0

    return [path for path in paths if get_file_type(path.rpartition("/")[0]) == stat.S_IFLNK]


def compute_merge_tree(repo: Repository, base: str, head: str) -> Tree:
    """Return the result of merging the commit `head` into `base`, without changing any file or ref."""
    result = run_git(
        repo.root, "merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", base, head, check=False
    )
    if not result.stdout:
        problem = f"cannot compute the merge: {result.stderr.decode(errors='replace').strip()}"
        raise UndecidedError("no-merge", problem, "use Git 2.38 or later, and fetch history: `git fetch --unshallow`")
    tree, *conflicts = split_nul_records(result.stdout)
    if result.returncode:
        fix = "merge the base into this branch; `capkit build` resolves a conflict between capabilities"
        problem = f"the merge has conflicts in {', '.join(conflicts)}"
        raise RefusedError("merge-conflict", problem, fix, path=conflicts[0] if conflicts else "")
    return read_tree_object(repo, tree)


def read_tree_object(repo: Repository, object_id: str, *paths: str) -> Tree:
    """Return the files of the tree or commit `object_id`, which must be a full id and not a ref."""

    def list_files() -> Mapping[str, Blob]:
        files = {}
        for record in split_nul_records(repo.run("ls-tree", "-r", "-z", "--full-tree", object_id, "--", *paths)):
            header, _, path = record.partition("\t")
            files[path] = Blob(header[:6], header.rpartition(" ")[2])
        return frozendict(files)

    return Tree(repo, get_or_query("trees", (repo.common_dir, object_id, paths), list_files))


def _read_index_files(repo: Repository, index: Path) -> dict[str, Blob]:
    return _parse_index_records(
        split_nul_records(repo.run("ls-files", "--stage", "-z", env={"GIT_INDEX_FILE": str(index)}))
    )


def _parse_index_records(records: Iterable[str]) -> dict[str, Blob]:
    files = {}
    for record in records:
        header, _, path = record.partition("\t")
        # During a conflict, stage 2 is this branch's side.
        if header[-1] in "02":
            files[path] = Blob(header[:6], header[7:-2])
    return files


def set_hidden_flags(
    repo: Repository, files: Mapping[str, str], *, hidden: bool, env: Mapping[str, str] | None = None
) -> None:
    """Set the index flags that the tags in `files` represent, or clear them if `hidden` is false."""
    for flag, tags in (("assume-unchanged", "hs"), ("skip-worktree", "sS")):
        if listing := "".join(f"{path}\0" for path, tag in files.items() if tag in tags):
            option = f"--{flag}" if hidden else f"--no-{flag}"
            repo.run("update-index", option, "-z", "--stdin", stdin=os.fsencode(listing), env=env)
