"""Copy a tree out of the repository: as plain files, or as a new repository that has no other object."""

import codecs
import itertools
import os
import re
import stat
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
lazy import tempfile

from capkit.errors import InputError, UndecidedError
from capkit.git.remote import ISOLATED_ENVIRONMENT
from capkit.git.repository import Repository, run_git, split_nul_records
from capkit.git.tree import EXECUTABLE, FILE, SUBMODULE, SYMLINK, File, Tree, fetch_missing_blobs, read_tree_object
from capkit.storage import write_atomically

_LFS_POINTER = re.compile(
    rb"version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:[0-9a-f]{64}\nsize (\d{1,20})\n"
)
# These apply also in a clone that has not run `git lfs install`, or that skips smudging.
_LFS_FILTER_SETTINGS = ("filter.lfs.process=git-lfs filter-process", "filter.lfs.required=true", "lfs.fetchexclude=")
_MAX_LFS_POINTER_BYTES = 1024

_BRANCH = "refs/heads/main"
_AUTHOR_NAME, _AUTHOR_EMAIL = "Developer", "developer@example.com"
# A copy or an overlay changes the inode and ctime of each file, and Git would then read every file again.
_EXPORT_CONFIG = f"""\
[user]
name = {_AUTHOR_NAME}
email = {_AUTHOR_EMAIL}
[core]
checkStat = minimal
trustctime = false
[maintenance]
auto = false
"""
_EXPORT_SETTINGS = (
    *("core.fsync=none", "core.logAllRefUpdates=false", f"core.attributesFile={os.devnull}"),
    "fastimport.unpackLimit=0",
)


def export_tree(
    tree: Tree, output_directory: Path, *, settings: Sequence[str] = (), variables: Mapping[str, str] | None = None
) -> None:
    """Check out `tree` into `output_directory`, with the Git `settings` (NAME=VALUE) and environment `variables`."""
    fetch_missing_blobs(tree.repo, tree.list_blob_ids(tree.files))
    options = [argument for setting in settings for argument in ("-c", setting)]
    listing = "".join(f"{blob.mode} {blob.id}\t{path}\0" for path, blob in tree.files.items())
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        env = {"GIT_INDEX_FILE": str(Path(temporary_directory, "index")), "GIT_WORK_TREE": str(output_directory)}
        tree.repo.run("update-index", "-z", "--index-info", stdin=os.fsencode(listing), env=env)
        tree.repo.run(*options, "checkout-index", "--all", env={**env, **(variables or {})})


def read_lfs_contents(tree: Tree, pointer_ids: Collection[str]) -> dict[str, bytes]:
    """Return, by blob id, what a checkout of `tree` holds for the blobs `pointer_ids`. Download it if needed."""
    pointers = {path: blob for path, blob in tree.files.items() if blob.id in pointer_ids and blob.mode != SYMLINK}
    if not pointers:
        return {}
    attributes = {path: blob for path, blob in tree.files.items() if path.rpartition("/")[2] == ".gitattributes"}
    with tempfile.TemporaryDirectory(prefix="capkit-") as directory:
        try:
            export_tree(
                replace(tree, files=attributes | pointers),
                Path(directory),
                settings=_LFS_FILTER_SETTINGS,
                variables={"GIT_LFS_SKIP_SMUDGE": "0", "GIT_LFS_SKIP_DOWNLOAD_ERRORS": "0"},
            )
        except InputError as error:
            problem = f"cannot read the Git LFS files that a trial's workspace needs: {error}"
            fix = "install git-lfs and run `git lfs fetch`, or give the guard `workspace: empty` or a fixture directory"
            raise UndecidedError("lfs-unavailable", problem, fix) from error
        return {blob.id: Path(directory, path).read_bytes() for path, blob in pointers.items()}


def find_lfs_pointers(tree: Tree, attributes_tree: Tree) -> dict[str, int]:
    """Return the object size for each LFS pointer of `tree`, if a .gitattributes of `attributes_tree` enables LFS."""
    names = [path for path in attributes_tree.files if path.endswith(".gitattributes")]
    if not any(b"filter=lfs" in content for content in attributes_tree.read_many(names).values()):
        return {}
    sizes = tree.get_sizes(path for path, blob in tree.files.items() if blob.mode in (FILE, EXECUTABLE))
    contents = tree.read_many(path for path, size in sizes.items() if size <= _MAX_LFS_POINTER_BYTES)
    return {path: int(match[1]) for path, content in contents.items() if (match := _LFS_POINTER.fullmatch(content))}


def read_submodule_trees(tree: Tree) -> dict[str, Tree]:
    """Return the recorded commit of each submodule of `tree`, by path. One that was never cloned is omitted."""
    trees = {}
    for path in (path for path, blob in tree.files.items() if blob.mode == SUBMODULE):
        for location in (tree.repo.root / path / ".git", tree.repo.common_dir / "modules" / path):
            result = run_git(tree.repo.root, "rev-parse", "--resolve-git-dir", str(location), host=False, check=False)
            if result.returncode:
                continue
            git_dir = Path(os.fsdecode(result.stdout.rstrip(b"\n")))
            root = location.parent if location.name == ".git" else git_dir
            repo = Repository(root, git_dir, git_dir, git_dir / "index", bare=False, is_host=False)
            if not repo.find_commit(commit := tree.files[path].id):
                problem = f"the submodule does not have the commit {commit[:12]}, which a trial's workspace needs"
                fix = "run `git submodule update --init --recursive`, or `git fetch` in the submodule"
                raise UndecidedError("submodule-unavailable", problem, fix, path=path)
            trees[path] = read_tree_object(repo, commit)
            break
    return trees


def get_object_format(tree: Tree) -> str:
    """Return the name of the hash function of the object ids in `tree`."""
    return "sha256" if any(len(blob.id) == 64 for blob in itertools.islice(tree.files.values(), 1)) else "sha1"


def pack_blobs(tree: Tree, objects_directory: Path) -> int:
    """Write the blobs of `tree` as a pack in the empty `objects_directory`, and return its size in bytes."""
    if not (blob_ids := tree.list_blob_ids(tree.files)):
        return 0
    fetch_missing_blobs(tree.repo, blob_ids)
    (pack_directory := objects_directory / "pack").mkdir()
    # Git writes a pack in its own object directory first, so the source repository must be the alternate.
    env = {
        "GIT_OBJECT_DIRECTORY": str(objects_directory),
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": _quote_path(str(tree.repo.common_dir / "objects")),
    }
    arguments = (
        "-c",
        "core.fsync=none",
        "pack-objects",
        "--quiet",
        "--window=0",
        "--compression=0",
        "--delta-base-offset",
    )
    tree.repo.run(*arguments, str(pack_directory / "pack"), stdin="\n".join([*blob_ids, ""]).encode(), env=env)
    return sum(file.stat().st_size for file in pack_directory.iterdir())


@dataclass(frozen=True, slots=True)
class ExportedRepository:
    """A repository at `root` with one commit, which is checked out."""

    root: Path
    tree_id: str

    @classmethod
    def create(
        cls, root: Path, objects_directory: Path, tree: Tree | None, files: Mapping[str, File]
    ) -> ExportedRepository:
        """Create the repository in the empty directory `root`, from the blobs of `tree` and from `files`.

        `objects_directory` holds the output of `pack_blobs` for `tree`, and is moved into the repository.
        """
        (root / ".git").mkdir()
        objects_directory.move(root / ".git" / "objects")
        object_format = get_object_format(tree) if tree else "sha1"
        _run_isolated(
            root, "init", "--quiet", "--template=", "--initial-branch=main", f"--object-format={object_format}"
        )
        with (root / ".git" / "config").open("a", encoding="utf-8") as config:
            config.write(_EXPORT_CONFIG)
        blobs = tree.files if tree else {}
        _import_commit(root, [f"M {blob.mode} {blob.id} {_quote_path(path)}\n" for path, blob in blobs.items()], files)
        _run_isolated(root, "read-tree", "--reset", "-u", _BRANCH)
        return cls(root, _run_isolated(root, "rev-parse", f"{_BRANCH}^{{tree}}").decode().strip())

    def refresh_index(self) -> None:
        _run_isolated(self.root, "update-index", "-q", "--refresh")

    def write_changes(self, changes: Mapping[str, File | None], output_directory: Path) -> None:
        """Write the files that, laid over `root`, replace its commit with one that has `changes` and no parent."""
        for name in ("objects", "refs"):
            (output_directory / ".git" / name).mkdir(parents=True)
        for name in ("HEAD", "config", "index"):
            (self.root / ".git" / name).copy_into(output_directory / ".git")
        # A quoted entry of this list may contain the separator.
        env = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": _quote_path(str(self.root / ".git" / "objects"))}
        _import_commit(output_directory, [f'M 040000 {self.tree_id} ""\n'], changes, env)
        _run_isolated(output_directory, "read-tree", "-m", "-u", self.tree_id, _BRANCH, env=env)


def _import_commit(
    root: Path, commands: Sequence[str], files: Mapping[str, File | None], env: Mapping[str, str] = frozendict()
) -> None:
    """Create a root commit on the branch from the `git fast-import` file `commands`, followed by `files`."""
    header = f"commit {_BRANCH}\ncommitter {_AUTHOR_NAME} <{_AUTHOR_EMAIL}> now\ndata 6\nStart\n"
    stream = [os.fsencode("".join([header, *commands]))]
    for path, file in files.items():
        if file:
            stream += [
                os.fsencode(f"M {file.mode} inline {_quote_path(path)}\ndata {len(file.content)}\n"),
                file.content,
            ]
        else:
            stream.append(os.fsencode(f"D {_quote_path(path)}\n"))
    _run_isolated(root, "fast-import", "--quiet", "--date-format=now", stdin=b"".join(stream), env=env)


def _quote_path(path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'


def _run_isolated(root: Path, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] = frozendict()) -> bytes:
    """Run Git in `root` without the user's configuration, filters and hooks."""
    variables = {**ISOLATED_ENVIRONMENT, "GIT_CONFIG_COUNT": str(len(_EXPORT_SETTINGS)), **env}
    # A layer replaces the branch by replacing its file.
    variables["GIT_DEFAULT_REF_FORMAT"] = "files"
    for index, setting in enumerate(_EXPORT_SETTINGS):
        variables[f"GIT_CONFIG_KEY_{index}"], variables[f"GIT_CONFIG_VALUE_{index}"] = setting.split("=")
    return run_git(root, *arguments, stdin=stdin, env=variables, host=False).stdout


def read_disk_file(path: Path) -> File:
    """Return the regular file or the symlink at `path`."""
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return File(SYMLINK, os.fsencode(os.readlink(path)))  # noqa: PTH115
    return File(EXECUTABLE if mode & stat.S_IXUSR else FILE, path.read_bytes())


def apply_patch(patch: bytes, read_file: Callable[[str], File | None]) -> dict[str, File | None]:
    """Return the files that `patch` changes, given their contents by `read_file`. Raise `InputError` on a conflict."""
    patch = patch.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n") + b"\n"
    # An editor or a checkout converted the patch itself, and not only the lines of a CRLF file in it.
    if patch.count(b"\r\n") >= patch.count(b"\n") - 1:
        patch = patch.replace(b"\r\n", b"\n")
    with tempfile.TemporaryDirectory(prefix="capkit-") as directory:
        root = Path(directory)
        _run_isolated(root, "init", "--quiet", "--template=")
        # A rename is listed under its new name only, and under its old name in reverse.
        listings = (
            _run_isolated(root, "apply", "--numstat", "-z", *flag, stdin=patch) for flag in ((), ("--reverse",))
        )
        paths = {record.split("\t", 2)[2] for listing in listings for record in split_nul_records(listing)}
        for path in paths:
            if (file := read_file(path)) and file.mode == SYMLINK:
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).symlink_to(os.fsdecode(file.content))
            elif file:
                write_atomically(root / path, file.content, executable=file.mode == EXECUTABLE)
        _run_isolated(root, "apply", "--ignore-whitespace", "--whitespace=nowarn", stdin=patch)
        exists = {path: (root / path).is_symlink() or (root / path).is_file() for path in paths}
        return {path: read_disk_file(root / path) if exists[path] else None for path in paths}
