"""Propose a capability: commit it to its own branch with its receipts, and open a pull request with `gh`.

The commit is created from Git objects, without using the user's index or working tree.
"""

import io
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

lazy from ruamel.yaml import YAML

from capkit.documents.encoding import decode_text, find_front_matter
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import InputError, RefusedError, UndecidedError, filter_blocking, raise_if_blocking
from capkit.gate.gate import GateResult, ReplayFactory
from capkit.git.objects import BlobChanges, stage_changes, store_blobs, store_commit, store_tree
from capkit.git.queries import find_remote_url
from capkit.git.remote import push_branch, set_branch
from capkit.git.repository import (
    Repository,
    attach_head,
    find_default_branch,
    find_merge_base,
    format_branch_ref,
    get_current_branch,
    is_ancestor,
    list_remotes,
    update_ref,
)
from capkit.git.tree import Tree, read_commit_tree, read_head_tree, read_staged_tree
from capkit.inbox.store import list_local_receipts
from capkit.instructions.build import store_build_blobs
from capkit.integrations.push_hooks import evaluate_branch, find_target_remote
from capkit.library.capability import Capability, Receipt, deduplicate_receipts, parse_contract
from capkit.library.layout import CONFIG_FILE
from capkit.recording.commit import RepositoryState
from capkit.recording.writer import get_capability_blobs
from capkit.state.queries import get_cited_receipts
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_bytes, write_atomically
from capkit.transaction import lock_repository, write_blobs

_GH_TIMEOUT_SECONDS = 120
_REMOTE_URL = re.compile(
    r"(?:(?P<scheme>https?|ssh|git)://)?(?:[^/]*@)?(?P<host>\w[\w.-]+)(?(scheme)(?P<port>:\d+)?/|:/?)"
    r"(?P<name>[\w.-]+/[\w.-]+?)(?:\.git)?/?"
)


@dataclass(frozen=True, slots=True)
class PullRequestTarget:
    # The remote of the base branch, and the remote to push to. They differ in a fork.
    remote: str | None
    push_remote: str | None
    base: str

    @classmethod
    def from_repository(cls, repo: Repository, base: str | None) -> PullRequestTarget:
        remote = find_target_remote(repo)
        push_remote = repo.get_config_value("remote.pushDefault") or next(iter(list_remotes(repo)), None)
        base = base or find_default_branch(repo, remote) or find_default_branch(repo, None) or get_current_branch(repo)
        if base is None:
            raise InputError("no-base", "capkit cannot tell which branch is the default", "give --base BRANCH")
        return cls(remote, push_remote, base.removeprefix(f"{remote}/"))

    def resolve_base_commit(self, repo: Repository) -> str:
        return repo.find_commit(format_branch_ref(self.remote, self.base)) or repo.resolve_commit(
            format_branch_ref(None, self.base)
        )


@dataclass(frozen=True, slots=True)
class PullRequest:
    repo: Repository
    target: PullRequestTarget
    branch: str
    title: str
    body: str
    # False if the pre-push hook would run untrusted guards on this machine.
    hooks: bool = True

    @property
    def _body_path(self) -> Path:
        return self.repo.state_directory / "proposals" / f"{hash_bytes(self.branch.encode(errors='replace'))[:12]}.md"

    def save_body(self) -> Path:
        write_atomically(self._body_path, self.body.encode())
        return self._body_path

    def list_manual_commands(self) -> list[str]:
        """Return the shell commands that are equivalent to `push_and_open`."""
        push = ["git", "push", *([] if self.hooks else ["--no-verify"]), "-u", self.target.push_remote or "origin"]
        return [shlex.join([*push, self.branch]), shlex.join(["gh", *self._build_create_arguments()])]

    def push_and_open(self) -> str | None:
        """Push the branch and return the pull request's URL. Without `gh` or a remote, push nothing and return None."""

        gh, remote = shutil.which("gh"), self.target.push_remote
        if gh is None or remote is None:
            return None
        push_branch(self.repo, remote, self.branch, hooks=self.hooks)
        previous_body = self._body_path.read_text("utf-8", "replace") if self._body_path.exists() else ""
        result = self._run_gh(gh, *self._build_create_arguments())
        url = (result.stderr if result.returncode else result.stdout).strip().rpartition("\n")[2]
        if result.returncode:
            current_body = self._run_gh(gh, "pr", "view", url, "--json", "body", "--jq", ".body").stdout
            body = merge_description(current_body, previous_body, self.body)
            self._run_gh(gh, "pr", "edit", url, "--body-file", "-", stdin=body)
        return url

    def _run_gh(self, gh: str, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Run gh, and raise if it fails for any reason but a pull request that already exists."""
        try:
            result = subprocess.run(
                [gh, *arguments],
                cwd=self.repo.root,
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_GH_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise self._build_open_error(f"timed out after {_GH_TIMEOUT_SECONDS} seconds") from error
        if result.returncode and "already exists" not in result.stderr:
            raise self._build_open_error(result.stderr.strip())
        return result

    def _build_create_arguments(self) -> list[str]:
        options = ["--base", self.target.base, "--head", self._format_head(), "--title", self.title]
        # Without --repo, gh prefers a remote named upstream.
        if repository := find_hosted_repository(self.repo, self.target.remote):
            options += ["--repo", repository]
        return ["pr", "create", *options, "--body-file", str(self.save_body())]

    def _format_head(self) -> str:
        remote = self.target.push_remote
        if remote == self.target.remote:
            return self.branch
        owner = re.search(r"([^/:]+)/[^/]+/?$", self.repo.get_config_value(f"remote.{remote}.url") or "")
        return f"{owner[1]}:{self.branch}" if owner else self.branch

    def _build_open_error(self, reason: str) -> UndecidedError:
        problem = f"{self.branch} is pushed, but gh did not open or update the pull request: {reason}"
        return UndecidedError("not-opened", problem, f"fix the gh error, then run: {self.list_manual_commands()[1]}")


def find_hosted_repository(repo: Repository, remote: str | None) -> str | None:
    """Return HOST/OWNER/NAME for `remote`, without credentials, or None if its URL has another form."""
    urls = (find_remote_url(repo, remote), repo.get_config_value(f"remote.{remote}.url")) if remote else ()
    match = next(filter(None, (_REMOTE_URL.fullmatch(url or "") for url in urls)), None)
    if match is None:
        return None
    is_ssh = match["scheme"] in (None, "ssh")
    host = _resolve_ssh_alias(match["host"]) if is_ssh else match["host"] + (match["port"] or "")
    return f"{host}/{match['name']}"


def _resolve_ssh_alias(host: str) -> str:
    """Return the host name that the SSH configuration gives `host`. No connection is made."""
    if ssh := shutil.which("ssh"):
        output = subprocess.run([ssh, "-G", host], input="", capture_output=True, errors="replace").stdout
        if match := re.search(r"^hostname (\S+)", output, re.MULTILINE):
            host = match[1]
    return "github.com" if host == "ssh.github.com" else host


def merge_description(current: str, previous: str, new: str) -> str:
    """Replace `previous`, the text that capkit last generated, with `new` in `current`, and keep all other text."""
    current, previous, new = (text.replace("\r\n", "\n").strip() for text in (current, previous, new))
    if previous and previous in current:
        return current.replace(previous, new, 1)
    if not current or new in current:
        return current or new
    return f"{new}\n\n<details><summary>Previous description</summary>\n\n{current}\n\n</details>"


def inline_receipts(capability: Capability, data: bytes, receipts: Sequence[Receipt]) -> bytes:
    """Return the contract `data` with `receipts` appended to `evidence`, preserving comments and all other lines."""
    source = decode_text(data, capability.path)
    lines, front_matter = source.split("\n"), find_front_matter(source)
    assert front_matter
    end = front_matter.yaml_line - 1 + front_matter.yaml.count("\n")
    start = capability.get_line("evidence") - 1 if "evidence" in capability.contract else end
    stop = min([end, *(line - 1 for key, line in capability.lines.items() if key and line - 1 > start)])
    items = [{"kind": receipt.kind, "source": receipt.source, "note": receipt.note} for receipt in receipts]
    block = _append_receipts("\n".join([*lines[start:stop], ""]), items)
    spliced = "\n".join([*lines[:start], block.removesuffix("\n"), *lines[stop:]]).encode()
    parse_contract(spliced, capability.path)
    return spliced


def _append_receipts(block: str, items: list[dict[str, str]]) -> str:
    editor, output = YAML(), io.StringIO()
    editor.preserve_quotes, editor.width = True, 1 << 20
    editor.indent(mapping=2, sequence=4, offset=2)
    document = editor.load(block) or {}
    evidence = document.setdefault("evidence", {})
    # dump_yaml quotes arbitrary text so that it round-trips.
    evidence.setdefault("receipts", []).extend(editor.load(dump_yaml(items)))
    editor.dump(document, output)
    return output.getvalue()


@dataclass(frozen=True, slots=True)
class BranchProposal:
    capability: Capability
    title: str
    receipts: tuple[Receipt, ...]
    gate_result: GateResult
    # None if the gate would refuse the proposal, in which case nothing was changed.
    branch: str | None = None
    switched: bool = False


def propose_capability(
    repo: Repository, name: str, destination: PullRequestTarget, start_replay: ReplayFactory | None
) -> BranchProposal:
    with lock_repository(repo):
        working = RepositoryState.from_repository(repo).working
    raise_if_blocking(working.ledger.findings)
    subject, base = working.get_capability(name), destination.resolve_base_commit(repo)
    branch, start = _choose_branch(repo, subject, base)
    before = read_commit_tree(repo, start)
    changes = _collect_changes(working, subject, before)
    result = Snapshot(before.with_changes(changes))
    title = f"Propose {subject.id}"
    commit = start
    if changes:
        commit = store_commit(repo, store_tree(repo, start, changes), start, f"{title}\n\n{subject.goal}")
    if is_ancestor(repo, commit, base):
        problem = f"{destination.base} has this version of {subject.id} already"
        raise RefusedError("nothing-to-propose", problem, "edit it first", path=subject.path)
    gate_result = evaluate_branch(repo, base, commit, start_replay)
    proposed = result.get_capability(subject.id)
    receipts = tuple(deduplicate_receipts(get_cited_receipts(result, proposed)))
    if filter_blocking(gate_result.findings):
        return BranchProposal(proposed, title, receipts, gate_result)
    is_on_head = start == repo.find_commit("HEAD") or (not changes and _is_switch_pending(repo, start))
    switched = is_on_head and _can_switch(working, subject, changes)
    if switched:
        _switch_branch(working, branch, commit, changes)
    else:
        set_branch(repo, branch, commit)
    return BranchProposal(proposed, title, receipts, gate_result, branch, switched)


def _choose_branch(repo: Repository, subject: Capability, base: str) -> tuple[str, str]:
    """Return the branch name and the parent commit for `subject`. An open proposal is continued."""
    head = repo.resolve_commit("HEAD")
    # If the base does not use capkit yet, the pull request must include the setup commit.
    default_start = (
        head if is_ancestor(repo, head, base) or not read_commit_tree(repo, base, CONFIG_FILE).files else base
    )
    name, numbers = f"capkit/{subject.id}", count(2)
    while (tip := repo.find_commit(format_branch_ref(None, name))) and not _is_open_proposal(repo, subject, tip, base):
        name = f"capkit/{subject.id}.{next(numbers)}"
    return name, tip or default_start


def _is_open_proposal(repo: Repository, subject: Capability, tip: str, base: str) -> bool:
    """Return whether `tip` is unmerged. A squash merge is detected by a change to the capability's files on `base`."""
    fork = find_merge_base(repo, tip, base)
    if fork is None or fork == tip:
        return False
    return (
        read_commit_tree(repo, fork, subject.directory).files == read_commit_tree(repo, base, subject.directory).files
    )


def _collect_changes(working: Snapshot, subject: Capability, before: Tree) -> BlobChanges:
    """Return the changes to `before` that add the files, ledger entries and instruction text of `subject`."""
    entries = [entry.path for entry in working.ledger.recorded if entry.body.get("capability") == subject.id]
    files = {
        **dict.fromkeys(before.list_files_under(subject.directory)),
        **get_capability_blobs(subject),
        **{path: working.tree.files[path] for path in entries},
    }
    proposed = Snapshot(before.with_changes(files))
    if proposed.ledger.findings:
        problem = f"the entries of {subject.id} follow other entries that the base lacks"
        raise RefusedError("other-entries", problem, "push this whole branch, and open the pull request from it")
    cited = {receipt.sighting for receipt in get_cited_receipts(proposed, subject)}
    known = deduplicate_receipts(get_cited_receipts(working, subject, list_local_receipts(working.repo)))
    missing = [receipt for receipt in known if receipt.sighting not in cited]
    if missing and proposed.is_unrecorded(subject.id):
        contract = inline_receipts(subject, working.tree.read(subject.path), missing)
        files |= store_blobs(working.repo, {subject.path: contract})
        proposed = Snapshot(before.with_changes(files))
    files |= store_build_blobs(proposed.tree, proposed.config, proposed.built)
    return {path: blob for path, blob in files.items() if before.files.get(path) != blob}


def _can_switch(working: Snapshot, subject: Capability, changes: BlobChanges) -> bool:
    """Return whether `changes` would overwrite neither unrelated work nor an edit made during the replay."""
    repo = working.repo
    current, head, index = Snapshot.from_working_tree(repo).tree, read_head_tree(repo), read_staged_tree(repo)
    subject_paths = {*current.list_files_under(subject.directory), *head.list_files_under(subject.directory)}
    return current.list_files_under(subject.directory) == working.tree.list_files_under(subject.directory) and all(
        tree.files.get(path) in (head.files.get(path), blob)
        for path, blob in changes.items()
        if path not in subject_paths
        for tree in (current, index)
    )


def _is_switch_pending(repo: Repository, tip: str) -> bool:
    """Return whether `tip` is a child of HEAD whose changes are all staged, as after a killed `_switch_branch`."""
    if repo.find_commit(f"{tip}^") != repo.find_commit("HEAD"):
        return False
    tree, index = read_commit_tree(repo, tip), read_staged_tree(repo)
    return all(index.files.get(path) == tree.files.get(path) for path in read_head_tree(repo).list_changed_paths(tree))


def _switch_branch(working: Snapshot, branch: str, commit: str, changes: BlobChanges) -> None:
    """Check out `commit` as `branch`. The refs move last, so that a rerun after a kill finds the same `changes`."""
    repo = working.repo
    on_disk = {path: blob for path, blob in changes.items() if working.tree.files.get(path) != blob}
    write_blobs(repo, on_disk)
    stage_changes(repo, changes)
    if get_current_branch(repo) == branch:
        update_ref(repo, format_branch_ref(None, branch), commit, "capkit: propose")
    else:
        set_branch(repo, branch, commit)
    attach_head(repo, branch)
