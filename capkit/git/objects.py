"""Write blobs, trees, commits and index entries with plumbing commands, one Git process for each batch."""

import functools
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
lazy import tempfile

from capkit.errors import InputError, RefusedError
from capkit.git.repository import Repository, run_git
from capkit.git.tree import EXECUTABLE, FILE, Blob, get_blob_cache

type BlobChanges = Mapping[str, Blob | None]


def store_blobs(repo: Repository, contents: Mapping[str, bytes], mode: str = FILE) -> dict[str, Blob]:
    """Store `contents` without line-ending conversion, and return a blob with `mode` for each path."""
    if not contents:
        return {}
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        files = [Path(temporary_directory, str(index)) for index in range(len(contents))]
        for file, data in zip(files, contents.values(), strict=True):
            file.write_bytes(data)
        listing = os.fsencode("".join(f"{file}\n" for file in files))
        ids = repo.run("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listing).decode().split()
    # `bytes` drops a subclass, which a read from Git would not return.
    get_blob_cache(repo).update(zip(ids, map(bytes, contents.values()), strict=True))
    return {path: Blob(mode, blob) for path, blob in zip(contents, ids, strict=True)}


def stage_changes(repo: Repository, changes: BlobChanges, env: Mapping[str, str] | None = None) -> None:
    """Apply `changes` to the index atomically. None removes a path."""
    if removed := [path for path, blob in changes.items() if blob is None]:
        null_id = "0" * (64 if repo.try_run("rev-parse", "--show-object-format") == "sha256" else 40)
    lines = [f"0 {null_id}\t{path}\0" for path in removed]
    lines += [f"{blob.mode} {blob.id}\t{path}\0" for path, blob in changes.items() if blob]
    repo.run("update-index", "-z", "--index-info", stdin=os.fsencode("".join(lines)), env=env)


def stage_modes(repo: Repository, modes: Mapping[str, str]) -> None:
    """Stage the files in `modes` with their executable bits, if the file system has none, as on Windows."""
    if not modes or repo.get_config_flag("core.fileMode") is not False:
        return
    for mode, option in ((EXECUTABLE, "--chmod=+x"), (FILE, "--chmod=-x")):
        if listing := os.fsencode("\0".join(path for path in modes if modes[path] == mode)):
            # Git fails on an ignored file, but stages the others.
            run_git(
                repo.root, "add", option, "--pathspec-from-file=-", "--pathspec-file-nul", stdin=listing, check=False
            )


def refresh_index(repo: Repository) -> None:
    """Update the index's cached file metadata. Git's failure for files that are really modified is ignored."""
    repo.try_run("update-index", "-q", "--refresh")


def store_tree(repo: Repository, parent: str | None, changes: BlobChanges) -> str:
    """Store the tree of the commit `parent` with `changes` applied, and return its id. Use a temporary index."""
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        env = {"GIT_INDEX_FILE": str(Path(temporary_directory, "index"))}
        repo.run("read-tree", parent or "--empty", env=env)
        stage_changes(repo, changes, env)
        return repo.run("write-tree", env=env).decode().strip()


def reject_symlink_parents(repo: Repository, changes: BlobChanges) -> None:
    """Raise `InputError` if a path in `changes` is under a symlink or outside the repository."""

    @functools.cache
    def resolves_elsewhere(directory: str) -> bool:
        # A directory that does not exist yet resolves as its parent does. Thousands can share one cached parent.
        parent, name = posixpath.split(directory)
        if name not in ("", "..") and not os.path.lexists(f"{repo.root}/{directory}"):
            return resolves_elsewhere(parent)
        return (repo.root / directory).resolve() != repo.root / directory

    for directory in set(map(posixpath.dirname, changes)):
        if resolves_elsewhere(directory):
            problem = "this directory or one of its parents is a symlink, and capkit does not write through symlinks"
            raise InputError("link", problem, "replace the symlink with a directory", path=directory)


def export_blobs(repo: Repository, blobs: Mapping[str, Blob], output_directory: Path) -> None:
    """Write `blobs` under `output_directory`/files, with the line endings that Git would give them."""
    if not blobs:
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    env = {"GIT_INDEX_FILE": str(output_directory / "index")}
    stage_changes(repo, blobs, env)
    repo.run("checkout-index", "--all", f"--prefix={(output_directory / 'files').as_posix()}/", env=env)


def is_commit_signing_enabled(repo: Repository) -> bool:
    return bool(repo.get_config_flag("commit.gpgSign"))


def store_commit(repo: Repository, tree: str, parent: str | None, message: str) -> str:
    """Create a commit of `tree`, signed exactly when and how `git commit` would sign it, and return its id."""
    options = [*(["--gpg-sign"] if is_commit_signing_enabled(repo) else []), *(["-p", parent] if parent else [])]
    data = message.removesuffix("\n").encode(errors="replace") + b"\n"
    result = run_git(repo.root, "commit-tree", *options, tree, stdin=data, check=False)
    if result.returncode:
        problem = f"git commit-tree failed: {result.stderr.decode(errors='replace').strip()}"
        fix = "make `git commit` work here, with its signing key if commit.gpgSign is set; then run this again"
        raise RefusedError("git-failed", problem, fix)
    return result.stdout.decode().strip()


def compute_blob_id(repo: Repository, content: bytes) -> str:
    """Return the blob id of `content` without storing it."""
    return repo.run("hash-object", "--stdin", stdin=content).decode().strip()


def store_commit_object(repo: Repository, data: bytes) -> str:
    """Store the encoded commit `data` and return its id."""
    return repo.run("hash-object", "-t", "commit", "-w", "--stdin", stdin=data).decode().strip()
