"""Operations on other repositories: remotes, and the temporary ones that capkit creates for itself.

`open_remote_tree` reads an untrusted commit in a temporary repository, and never checks it out. Branching,
fetching and pushing use GitPython, with the user's settings, credentials and hooks.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
lazy import tempfile

lazy import git

from capkit.errors import InputError, RefusedError, UndecidedError
from capkit.git.repository import Repository, run_git
from capkit.git.tree import Tree, read_commit_tree

FETCH_TIMEOUT_SECONDS = 300

_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]+"
_USER = r"(?:\w[\w.-]*@)?"
_REMOTE_URL = re.compile(
    rf"(?:https://|ssh://{_USER}){_HOST}(?::\d+)?/[^\s?#]+|{_USER}{_HOST}:(?![-:]|//)\S+|file:///.+"
)
_OBJECT_FORMATS = {40: "sha1", 64: "sha256"}


def validate_source_url(source: str) -> str:
    """Return `source` as a URL that is safe to pass to Git, or as the absolute path of a directory."""
    if source and source.isprintable() and not source.startswith("-"):
        if _REMOTE_URL.fullmatch(source):
            return source.rstrip("/")
        if Path(source).is_dir():
            return str(Path(source).resolve())
    fix = "pass a directory, or an HTTPS or SSH URL without a password; use a credential helper for the password"
    raise InputError("bad-source", "the library is neither a directory nor a supported URL", fix)


@contextlib.contextmanager
def open_remote_tree(source: str, commit: str) -> Iterator[Tree]:
    """Fetch `commit` from `source` and yield its tree, which is readable until the block ends."""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit):
        fix = "pass the full id, since a ref can move; `git rev-parse main` in the library prints it"
        raise InputError("bad-commit", f'"{commit}" is not a full commit id', fix)
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        directory = Path(temporary_directory).resolve()
        run_git(
            directory, "init", "--bare", "--template=", f"--object-format={_OBJECT_FORMATS[len(commit)]}", host=False
        )
        repo = Repository(directory, directory, directory, directory / "index", bare=True, is_host=False)
        fetch = ("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--no-auto-gc")
        _query_remote(directory, ("--git-dir=.", "-c", "fetch.fsckObjects=true", *fetch), source, commit)
        if repo.find_commit(commit) != commit:
            raise _make_fetch_error(commit, "it is not a commit")
        yield read_commit_tree(repo, commit)


def resolve_remote_head(source: str) -> str:
    """Return the commit id of the default branch of `source`."""
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        refs = _query_remote(Path(temporary_directory), ("ls-remote",), source, "HEAD")
    if head := re.search(r"(?m)^([0-9a-f]+)\tHEAD$", refs):
        return head[1]
    raise _make_fetch_error("HEAD", "the library has no default branch")


def _query_remote(directory: Path, arguments: Sequence[str], source: str, revision: str) -> str:
    # The protocol allowlist also applies to redirects and `insteadOf` settings.
    env = {"GIT_ALLOW_PROTOCOL": "https:ssh:file", "GIT_TERMINAL_PROMPT": "0"}
    command = (*arguments, "--", validate_source_url(source), revision)
    result = run_git(directory, *command, env=env, host=False, check=False, timeout=FETCH_TIMEOUT_SECONDS)
    if result.returncode:
        raise _make_fetch_error(revision, result.stderr.decode(errors="replace").strip().partition("\n")[0])
    return result.stdout.decode(errors="replace")


def _make_fetch_error(revision: str, reason: str) -> UndecidedError:
    fix = "check the URL and the commit, and that `git fetch` can reach it without a prompt"
    return UndecidedError("fetch-failed", f"cannot fetch {revision[:12]}: {reason}", fix)


def set_branch(repo: Repository, name: str, commit: str) -> None:
    """Point the branch `name` at `commit`. Git refuses an invalid name, and a branch that is checked out."""
    with _open_git_client(repo, "branch") as client:
        client.branch("--force", "--no-track", "--", name, commit)


def fetch_ref(repo: Repository, source: str, ref: str) -> str:
    """Fetch `ref` from the repository `source` and return its commit id, without a checkout."""
    with _open_git_client(repo, "fetch") as client:
        client.fetch("--quiet", "--no-tags", "--no-recurse-submodules", "--", source, ref)
    return repo.resolve_commit("FETCH_HEAD")


def push_branch(repo: Repository, remote: str, branch: str, *, hooks: bool) -> None:
    options = ["--set-upstream", "--no-follow-tags", "--recurse-submodules=no", *([] if hooks else ["--no-verify"])]
    with _open_git_client(repo, "push") as client:
        status, *outputs = client.push(
            *options, "--", remote, f"refs/heads/{branch}", with_extended_output=True, with_exceptions=False
        )
    # A failing hook may print its reason on either stream.
    if status:
        raise _make_git_error("push", "\n".join(outputs))


@contextlib.contextmanager
def _open_git_client(repo: Repository, action: str) -> Iterator[git.Git]:
    try:
        yield git.Git(repo.root)
    except git.GitCommandError as error:
        raise _make_git_error(action, str(error.stderr).strip().removeprefix("stderr: ").strip("'")) from error


def _make_git_error(action: str, output: str) -> RefusedError:
    return RefusedError(
        "git-failed", f"git {action} failed: {output.strip()}", "fix the Git error, then run this again"
    )


# Keeps the user's configuration, with its filters and hooks, away from a Git process.
ISOLATED_ENVIRONMENT = frozendict(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", GIT_CONFIG_PARAMETERS="")


@dataclass(frozen=True, slots=True)
class TemporaryRepository:
    """A working tree at `root`. Git runs with `env` added, and without the user's GIT_DIR and similar variables."""

    root: Path
    env: Mapping[str, str] = frozendict()

    def initialize(self, settings: Mapping[str, str] = frozendict()) -> None:
        """Create the repository on the branch main, without a template, and store the configuration `settings`."""
        self._run_git("init", "--quiet", "--initial-branch=main", "--template=")
        for name, value in settings.items():
            self._run_git("config", name, value)

    def initialize_sample(self) -> None:
        """Create the repository and commit every file as capkit, without hooks or a signature. Store no settings."""
        settings = ("user.name=capkit", "user.email=capkit@example.com", "commit.gpgSign=false", "core.hooksPath=none")
        options = [word for setting in settings for word in ("-c", setting)]
        for command in (("init", "--template="), ("add", "--all"), ("commit", "--allow-empty", "--message=Sample")):
            self._run_git(*options, *command)

    def commit_all(self, message: str, *, include_ignored: bool = False) -> None:
        """Commit every file with `message`, without running the commit hooks."""
        self._run_git("add", "--all", *(["--force"] if include_ignored else []))
        self._run_git("commit", "--quiet", "--no-verify", "--allow-empty", "--message", message)

    def switch_branch(self, name: str, *, create: bool = False) -> None:
        self._run_git("switch", *(["--create"] if create else []), name)

    def fast_forward(self, branch: str) -> None:
        self._run_git("merge", "--ff-only", branch)

    def discard_changes(self) -> None:
        """Restore the files of HEAD, and delete the untracked files."""
        self._run_git("checkout", "--quiet", "HEAD", "--", ".")
        self._run_git("clean", "--quiet", "--force", "-d")

    def show_history(self, path: str) -> tuple[list[str], str]:
        """Return the command that lists the commits of `path`, for display, and its output."""
        arguments = ("log", "--format=%h %B", "--", path)
        return ["git", *arguments], self._run_git(*arguments)

    def _run_git(self, *arguments: str) -> str:
        return run_git(self.root, *arguments, env=self.env, host=False).stdout.decode(errors="replace")
