"""The Git process launcher, the `Repository` handle, and queries of configuration, branches and history."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple, cast
lazy import tempfile

from capkit.errors import InputError, UndecidedError

_tables: ContextVar[dict[Hashable, dict[Any, Any]] | None] = ContextVar("query_cache", default=None)


@contextlib.contextmanager
def enable_query_cache() -> Iterator[None]:
    with _tables.set({}):
        yield


def get_query_table(name: Hashable) -> dict[Any, Any]:
    """Return the mutable table `name` of the current command, or a new empty table if caching is disabled."""
    tables = _tables.get()
    return {} if tables is None else tables.setdefault(name, {})


def get_or_query[T](table_name: str, key: Hashable, query: Callable[[], T]) -> T:
    """Return the result cached under `key` in the table `table_name`. On a miss, call `query` and cache its result."""
    table = get_query_table(table_name)
    if key not in table:
        table[key] = query()
    return cast(T, table[key])


# Hooks export these for the host repository. Any other repository must not inherit them.
_HOST_VARIABLES = (
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_WORK_TREE",
)
# Replacement refs would let an object id resolve to different content.
_FIXED_VARIABLES = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_LITERAL_PATHSPECS": "1", "GIT_OPTIONAL_LOCKS": "0"}
# These commands can change a repository's location or configuration. `includeIf` can depend on the branch.
_RECONFIGURING_COMMANDS = frozenset({"config", "remote", "init", "clone", "push", "checkout", "switch", "worktree"})
_REF_UPDATING_COMMANDS = frozenset({"update-ref", "symbolic-ref", "commit", "merge", "checkout", "switch", "fetch"})
_CONFIG_QUERY_OPTIONS = frozenset({"--list", "--get", "--get-all", "--get-regexp"})


def run_git(
    directory: Path,
    *arguments: str,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    host: bool = True,
    check: bool = True,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run Git with `arguments` in `directory`. With `check`, raise `InputError` if its exit status is not 0.

    Pass `host=False` for any repository other than the user's, so that it does not inherit GIT_DIR and similar
    variables. `timeout` is in seconds.
    """
    if not _RECONFIGURING_COMMANDS.isdisjoint(arguments) and _CONFIG_QUERY_OPTIONS.isdisjoint(arguments):
        get_query_table("setup").clear()
    if not _REF_UPDATING_COMMANDS.isdisjoint(arguments):
        get_query_table("commits").clear()
    with _start_git(directory, arguments, env or {}, host=host) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired as error:
            fix = "check the connection, then run this again"
            raise UndecidedError("git-timeout", f"Git did not finish in {timeout} seconds", fix) from error
    result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    if check and result.returncode:
        message = (result.stderr or result.stdout).decode(errors="replace").strip()
        fix = "check the free disk space" if "unable to write" in message else "fix the Git error"
        raise InputError("git-failed", f"git {arguments[0]} failed: {message}", f"{fix}, then run this again")
    return result


@contextlib.contextmanager
def _start_git(
    directory: Path,
    arguments: Sequence[str],
    env: Mapping[str, str],
    *,
    host: bool,
    stdin: int | IO[bytes] = subprocess.PIPE,
    stderr: int = subprocess.PIPE,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start Git and yield its process. Wait for it when the block ends, and kill it first if the block raises."""
    inherited = {name: value for name, value in os.environ.items() if host or name not in _HOST_VARIABLES}
    try:
        process = subprocess.Popen(
            ["git", *arguments],
            cwd=directory,
            env={**inherited, **_FIXED_VARIABLES, **env},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
    except FileNotFoundError as error:
        raise InputError("no-git", f"cannot start Git: {error}", "install Git 2.38 or later") from error
    with process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def split_nul_records(output: bytes) -> list[str]:
    """Split the `output` of a command that was run with `-z`."""
    return os.fsdecode(output).split("\0")[:-1]


@dataclass(frozen=True, slots=True)
class Repository:
    """The paths of a Git repository. The host repository is the user's, as opposed to one that capkit created."""

    root: Path
    git_dir: Path
    common_dir: Path
    index_file: Path
    bare: bool
    trusts_cache: bool = True
    # False for a repository that capkit created, which the user's GIT_DIR and similar variables must not reach.
    is_host: bool = True

    @classmethod
    def discover(cls, directory: Path | None = None) -> Repository:
        """Return the repository that contains `directory`, by default the current directory."""
        start = (directory or Path.cwd()).resolve()
        return get_or_query("setup", ("location", start), lambda: cls._query_location(start))

    @classmethod
    def _query_location(cls, start: Path) -> Repository:
        options = ("--is-bare-repository", "--git-dir", "--git-common-dir", "--git-path", "index", "--show-cdup")
        result = run_git(start, "rev-parse", *options, check=False)
        if result.returncode:
            message = result.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
            raise InputError("no-repository", message, "run capkit inside a Git repository; `git init` creates one")
        bare, *paths = os.fsdecode(result.stdout).split("\n")
        git_dir, common_dir, index_file, root = ((start / path).resolve() for path in paths[:4])
        return cls(root, git_dir, common_dir, index_file, bare == "true")

    @property
    def state_directory(self) -> Path:
        """The directory for capkit's uncommitted data. Linked worktrees share it."""
        return self.common_dir / "capkit"

    @property
    def protected_directories(self) -> tuple[Path, Path, Path]:
        """The directories that an agent or a command must not write to, starting with the root."""
        return self.root, self.git_dir, self.common_dir

    @property
    def _environment(self) -> dict[str, str]:
        """Name the Git directory explicitly, as safe.bareRepository=explicit requires."""
        return {} if self.is_host else {"GIT_DIR": str(self.git_dir)}

    def without_cache(self) -> Repository:
        """Return a handle that ignores the disk cache. Use it for verification: any local program can write the
        cache.
        """
        return replace(self, trusts_cache=False)

    def run(self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
        """Run Git with `arguments` and return its stdout. Raise `InputError` if it fails."""
        return run_git(
            self.root, *arguments, stdin=stdin, env={**self._environment, **(env or {})}, host=self.is_host
        ).stdout

    @contextlib.contextmanager
    def stream_output(self, *arguments: str, stdin: bytes) -> Iterator[IO[bytes]]:
        """Yield Git's stdout as a stream, which the caller may abandon. If Git fails, the stream is truncated."""
        with tempfile.TemporaryFile() as stdin_file:
            stdin_file.write(stdin)
            stdin_file.seek(0)
            with _start_git(
                self.root, arguments, self._environment, host=self.is_host, stdin=stdin_file, stderr=subprocess.DEVNULL
            ) as process:
                assert process.stdout
                yield process.stdout

    def require_working_tree(self) -> None:
        if self.bare:
            raise InputError("bare-repository", "a bare repository has no working tree", "run this in a clone")

    def try_run(self, *arguments: str) -> str | None:
        """Run Git with `arguments` and return its stripped stdout, or None if it fails."""
        result = run_git(self.root, *arguments, env=self._environment, host=self.is_host, check=False)
        return None if result.returncode else os.fsdecode(result.stdout).strip()

    def get_config_value(self, name: str) -> str | None:
        """Return the effective value of the setting `name`, or None if it is not set."""
        values = get_or_query("setup", ("config", self.git_dir), self._read_config)
        # Section and key are case-insensitive, and a subsection is not.
        parts = name.split(".")
        return values.get(".".join([parts[0].lower(), *parts[1:-1], parts[-1].lower()]))

    def get_config_flag(self, name: str) -> bool | None:
        """Return the boolean setting `name` as Git interprets it, or None if it is not set or not a boolean."""
        value = self.get_config_value(name)
        if value not in (None, "true", "false"):
            value = self.try_run("config", "--bool", "--get", name)
        return None if value is None else value == "true"

    def _read_config(self) -> dict[str, str]:
        result = run_git(self.root, "config", "-z", "--list", env=self._environment, host=self.is_host, check=False)
        records = (record.partition("\n") for record in split_nul_records(result.stdout))
        return {name: value.strip() for name, _, value in records}

    def set_config_value(self, name: str, value: str) -> None:
        self.run("config", "--local", name, value)

    def find_commit(self, revision: str, *, cached: bool = False) -> str | None:
        """Return the commit id of `revision`, or None.

        With `cached`, reuse this command's latest answer, which misses an update by another process since then.
        """
        commits, key = get_query_table("commits"), (self.git_dir, revision)
        if cached and key in commits:
            return cast(str | None, commits[key])
        commit = self.try_run("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        commits[key] = commit
        return commit

    def resolve_commit(self, revision: str) -> str:
        commit = self.find_commit(revision)
        if commit is None:
            problem = f'"{revision}" is not a commit in this repository'
            raise InputError("unknown-revision", problem, "check the name, or `git fetch` it first")
        return commit

    def is_shallow(self) -> bool:
        return self.try_run("rev-parse", "--is-shallow-repository") == "true"


class Setting(NamedTuple):
    scope: str
    name: str
    value: str


def list_settings(repo: Repository | None, name_pattern: str) -> list[Setting]:
    """Return the settings that match `name_pattern`. Includes are skipped, because one can name a tracked file."""
    arguments = ("config", *(() if repo else ("--global",)), "--no-includes", "--show-scope", "-z", "--get-regexp")
    directory = repo.root if repo else Path(Path.home().anchor)
    records = split_nul_records(run_git(directory, *arguments, name_pattern, host=bool(repo), check=False).stdout)
    entries = (record.partition("\n") for record in records[1::2])
    return [Setting(scope, name, value) for scope, (name, _, value) in zip(records[::2], entries, strict=True)]


def list_worktrees(repo: Repository) -> list[Path]:
    """Return the root directories of the main worktree and the linked worktrees of `repo`."""
    gitdir_files = repo.common_dir.glob("worktrees/*/gitdir")
    git_paths = [repo.common_dir, *(file.parent / os.fsdecode(file.read_bytes()).strip() for file in gitdir_files)]
    return [path.parent.resolve() for path in git_paths if path.name == ".git"]


def is_outside_sparse_checkout(repo: Repository, paths: Sequence[str]) -> bool:
    """Return whether `git add` refuses any of `paths`, which exist, because of the sparse-checkout patterns."""
    if not repo.get_config_flag("core.sparseCheckout"):
        return False
    without_sparse, with_sparse = (
        run_git(repo.root, "add", "--dry-run", "--force", *options, "--", *paths, check=False).returncode
        for options in ((), ("--sparse",))
    )
    return without_sparse != 0 and with_sparse == 0


def list_default_branch_candidates(repo: Repository) -> list[str]:
    return ["main", "master", *filter(None, [repo.get_config_value("init.defaultBranch")])]


def list_remotes(repo: Repository) -> list[str]:
    return sorted((repo.try_run("remote") or "").split(), key=lambda name: name != "origin")


def find_default_branch(repo: Repository, remote: str | None) -> str | None:
    """Return the name of the default branch of `remote`, or of `repo` if it is None. Read only local refs."""
    prefix = format_branch_ref(remote, "")
    listing = repo.try_run("for-each-ref", "--format=%(refname) %(symref)", prefix) or ""
    targets = {fields[0]: fields[-1] for fields in map(str.split, listing.splitlines())}
    candidates = list_default_branch_candidates(repo)
    matches = [targets[prefix + name] for name in ("HEAD", *candidates) if prefix + name in targets]
    # A remote's only branch is its default, unless this clone has a main branch that was not pushed yet.
    if (
        not matches
        and len(targets) == 1
        and not any(repo.find_commit(format_branch_ref(None, name)) for name in candidates)
    ):
        matches = list(targets)
    return matches[0].removeprefix(prefix) if matches else None


def list_default_refs(repo: Repository) -> list[str]:
    """Return the ref of each remote's default branch, then that of the local default branch."""
    names = {remote: name for remote in list_remotes(repo) if (name := find_default_branch(repo, remote))}
    local = next(iter(names.values()), None) or find_default_branch(repo, None)
    refs = [format_branch_ref(remote, name) for remote, name in names.items()]
    return (
        [*refs, format_branch_ref(None, local)] if local and repo.find_commit(format_branch_ref(None, local)) else refs
    )


def format_branch_ref(remote: str | None, branch: str) -> str:
    return f"refs/remotes/{remote}/{branch}" if remote else f"refs/heads/{branch}"


def parse_branch_name(ref: str) -> str:
    return ref.split("/", 3 if ref.startswith("refs/remotes/") else 2)[-1]


def get_current_branch(repo: Repository) -> str | None:
    ref = repo.try_run("symbolic-ref", "--quiet", "HEAD")
    return parse_branch_name(ref) if ref else None


def is_ancestor(repo: Repository, commit: str, descendant: str) -> bool:
    return repo.try_run("merge-base", "--is-ancestor", commit, descendant) is not None


def find_merge_base(repo: Repository, first: str, second: str) -> str | None:
    """Return the best common ancestor of the commits `first` and `second`, or None if they have none."""
    return repo.try_run("merge-base", first, second)


def update_ref(repo: Repository, ref: str, commit: str, reason: str, *, expected: str | None = None) -> None:
    """Point `ref` at `commit`, with `reason` in the reflog.

    If `expected` is passed, fail unless `ref` has that value. An empty string means that `ref` must not exist.
    """
    repo.run("update-ref", "-m", reason, ref, commit, *([] if expected is None else [expected]))


def attach_head(repo: Repository, branch: str) -> None:
    """Point HEAD at `branch` without changing any file. The reflog message lets `git switch -` return."""
    reason = f"checkout: moving from {get_current_branch(repo) or 'HEAD'} to {branch}"
    repo.run("symbolic-ref", "-m", reason, "HEAD", format_branch_ref(None, branch))


@dataclass(frozen=True, slots=True)
class Commit:
    id: str
    parents: tuple[str, ...]
    author: str
    email: str
    time: datetime
    message: str


def iter_commits(repo: Repository, revisions: str, *paths: str) -> Iterator[Commit]:
    """Yield the commits in the range `revisions` that modify any of `paths`, newest first."""
    options = ("-z", "--no-show-signature", "--no-follow", "--full-history", "--format=%H%n%P%n%an%n%ae%n%aI%n%B")
    for record in split_nul_records(repo.run("log", *options, "--end-of-options", revisions, "--", *paths)):
        commit, parents, author, email, time, message = record.split("\n", 5)
        yield Commit(commit, tuple(parents.split()), author, email, datetime.fromisoformat(time), message)


class FileRewrite(NamedTuple):
    commit: str
    path: str
    is_deletion: bool
    old_mode: str
    old_blob_id: str


def iter_file_rewrites(repo: Repository, revisions: Sequence[str], directory: str) -> Iterator[FileRewrite]:
    """Yield each deletion, modification and type change of a file under `directory` in `revisions`."""
    # Without these, Git hides a deletion that is made in a merge or that looks like a rename.
    filters = ("--diff-merges=separate", "--full-history", "--no-renames", "--no-follow", "--diff-filter=DMT")
    options = ("--raw", "--no-abbrev", "--no-show-signature", "--no-relative", "--no-color", "-z", "--format=%H")
    records = iter(split_nul_records(repo.run("log", *filters, *options, *revisions, "--", directory)))
    commit = ""
    for record in records:
        if record.lstrip().startswith(":"):
            old_mode, _, old_blob_id, _, status = record.lstrip("\n:").split()
            yield FileRewrite(commit, next(records), status == "D", old_mode, old_blob_id)
        else:
            commit = record.strip()


def read_file_size_history(repo: Repository, path: str) -> list[tuple[datetime, int]]:
    """Return the time and the size of `path` for each first-parent commit that changed it, oldest first."""
    if repo.find_commit("HEAD") is None:
        return []
    options = ("--no-show-signature", "--no-follow", "--first-parent", "--reverse", "--format=%H %cI")
    changes = [line.split() for line in repo.run("log", *options, "HEAD", "--", path).decode().splitlines()]
    names = os.fsencode("".join(f"{commit}:{path}\n" for commit, _ in changes))
    sizes = repo.run("cat-file", "--batch-check=%(objectsize)", stdin=names).splitlines()
    return [
        (datetime.fromisoformat(time), int(size) if size.isdigit() else 0)
        for (_, time), size in zip(changes, sizes, strict=True)
    ]
