"""Copy a fork's commits to a branch that CI trusts. The commits are read as data, and never checked out or run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from capkit.errors import Finding, InputError, RefusedError
from capkit.gate.diff import MergeContext
from capkit.git.remote import fetch_ref, set_branch
from capkit.git.repository import Commit, Repository, find_merge_base, format_branch_ref, is_ancestor, iter_commits
from capkit.git.tree import FILE
from capkit.integrations.pull_request import PullRequestTarget
from capkit.library.capability import Capability
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY, matches_any_glob

_WORKFLOW_GLOBS = (".github/workflows", ".github/actions", "**/action.{yml,yaml}", "**/CODEOWNERS", ".gitlab-ci.yml")
_HOOK_GLOBS = (".husky", ".githooks", ".pre-commit-config.yaml", "lefthook.yml")
_AGENT_SETTING_GLOBS = (CONFIG_FILE, "**/.mcp.json", "**/.{claude,codex,gemini}/{*.json,*.toml,.env,hooks/**}")
_REVIEW_FIX = "review it before you carry this"


@dataclass(frozen=True, slots=True)
class ForkCommits:
    source: str
    branch: str
    commit: str
    range: str
    commits: list[Commit]
    # By path: added, changed or removed.
    files: dict[str, str]
    warnings: list[Finding]


def inspect_fork(repo: Repository, source: str, destination: PullRequestTarget) -> ForkCommits:
    """Fetch and describe the commits of `source`, which is a pull request number or REPOSITORY#BRANCH."""
    if destination.remote is None:
        raise InputError("no-remote", "there is no remote to carry this to", "add one with `git remote add`")
    repository, ref, name = _parse_source(source, destination.remote)
    base = fetch_ref(repo, destination.remote, format_branch_ref(None, destination.base))
    head = fetch_ref(repo, repository, ref)
    if is_ancestor(repo, head, base):
        raise RefusedError(
            "nothing-to-carry", f"{destination.base} has these commits already", "check the number or branch"
        )
    start = find_merge_base(repo, base, head)
    if start is None:
        raise RefusedError("unrelated", f"this shares no history with {destination.base}", "check the number or branch")
    fork = MergeContext.from_push(repo, start, head)
    before, after = fork.base.tree.files, fork.result.tree.files
    files = {
        path: "added" if path not in before else "changed" if path in after else "removed"
        for path in fork.base.tree.list_changed_paths(fork.result.tree)
    }
    config = MergeContext.from_push(repo, base, head).config
    warnings = list(_iter_warnings(fork, list(files), [*config.agents, config.judge or ""]))
    commit_range = f"{start[:12]}..{head}"
    return ForkCommits(
        name, f"capkit/carry/{name}", head, commit_range, list(iter_commits(repo, f"{base}..{head}")), files, warnings
    )


def create_carry_branch(repo: Repository, fork: ForkCommits) -> None:
    tip = repo.find_commit(format_branch_ref(None, fork.branch))
    if tip and not is_ancestor(repo, tip, fork.commit):
        problem = f"{fork.branch} exists, and has commits that the fork lacks"
        raise RefusedError("branch-differs", problem, f"merge {fork.commit[:12]} into it, or delete it and carry again")
    set_branch(repo, fork.branch, fork.commit)


def _parse_source(source: str, remote: str) -> tuple[str, str, str]:
    """Return the repository, the ref and a short name for `source`."""
    if number := re.fullmatch(r"#?([0-9]+)", source):
        return remote, f"refs/pull/{number[1]}/head", number[1]
    repository, _, branch = source.rpartition("#")
    if not repository or not re.fullmatch(r"\w[\w./-]*", branch):
        problem = "--carry takes a pull request's number, or a repository and a branch"
        raise InputError("bad-source", problem, "write 12, or https://HOST/OWNER/NAME#BRANCH")
    return (
        repository,
        branch if branch.startswith("refs/") else format_branch_ref(None, branch),
        branch.replace("/", "-"),
    )


def _iter_warnings(fork: MergeContext, paths: Sequence[str], agents: Sequence[str]) -> Iterator[Finding]:
    library = fork.result.library
    changed_ids = {path.split("/")[1] for path in paths if path.startswith(f"{CAPABILITIES_DIRECTORY}/")}
    changed_ids |= {name for name, capability in library.capabilities.items() if capability.task_files.keys() & paths}
    for path in paths:
        if risk := _classify_risk(fork, path, agents):
            yield _build_warning(path, 1, *risk)
    for name in sorted(changed_ids & library.capabilities.keys()):
        yield from _iter_command_warnings(library.capabilities[name])
    for name in sorted(changed_ids & library.unreadable.keys()):
        yield _build_warning(
            f"{CAPABILITIES_DIRECTORY}/{name}", 1, "unreadable", "capkit cannot read this, nor tell what it runs"
        )


def _classify_risk(fork: MergeContext, path: str, agents: Sequence[str]) -> tuple[str, str] | None:
    """Return a rule id and a message if the change to `path` could run code, and otherwise None."""
    if matches_any_glob(path, _WORKFLOW_GLOBS):
        return "changes-workflow", "this changes CI, and on a trusted branch it runs with the repository's secrets"
    if matches_any_glob(path, _HOOK_GLOBS):
        return "changes-hook", "this changes a Git hook, which runs for whoever checks the branch out"
    if matches_any_glob(path, _AGENT_SETTING_GLOBS) or any(
        spec.startswith("command:") and path in spec for spec in agents
    ):
        return "changes-agent", "this changes the agent, its settings or the policy"
    blob = fork.result.tree.files.get(path)
    if blob and not path.startswith(f"{LEDGER_DIRECTORY}/"):
        is_text = path.endswith((".md", ".mdc")) or (
            path.startswith(f"{CAPABILITIES_DIRECTORY}/") and path.endswith(".yaml")
        )
        if blob.mode != FILE or not is_text:
            return "changes-code", "a guard, the agent or another workflow may run this file"
    return None


def _iter_command_warnings(capability: Capability) -> Iterator[Finding]:
    for guard in capability.guards:
        for check in (check for check in guard.leaf_checks if check.kind == "run"):
            yield _build_warning(guard.path, check.line, "runs-command", f"this guard runs a command: {check.value}")
    for trigger in capability.contract.get("invalidation_triggers", ()):
        if "command" in trigger:
            line = capability.get_line("invalidation_triggers")
            yield _build_warning(
                capability.path, line, "runs-command", f"this trigger runs a command: {trigger['command']}"
            )


def _build_warning(path: str, line: int, rule: str, problem: str) -> Finding:
    return Finding(path, line, rule, problem, _REVIEW_FIX, "note")
