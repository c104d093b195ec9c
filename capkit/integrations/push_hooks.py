"""Evaluate pushes. The default branch must pass the full gate; other branches may still lack signatures."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from capkit.admission.requirements import check_requirements
from capkit.errors import Finding, InputError, RefusedError, UndecidedError, filter_blocking
from capkit.gate.diff import MergeContext, plan_merge_changes
from capkit.gate.gate import GateResult, ReplayFactory, evaluate_merge
from capkit.git.repository import (
    Repository,
    find_default_branch,
    find_merge_base,
    format_branch_ref,
    get_current_branch,
    is_ancestor,
    list_default_branch_candidates,
    list_default_refs,
    list_remotes,
    parse_branch_name,
)
from capkit.git.tree import read_commit_tree
from capkit.inbox.store import list_local_receipts
from capkit.library.layout import CONFIG_FILE


@dataclass(frozen=True, slots=True)
class RefUpdate:
    """One ref of a push. A new ref has no `old`, and a deleted one no `new`."""

    ref: str
    old: str | None
    new: str | None

    @classmethod
    def from_object_ids(cls, ref: str, old: str, new: str) -> RefUpdate:
        return cls(ref, old if old.strip("0") else None, new if new.strip("0") else None)


def parse_pre_push_updates(text: str) -> list[RefUpdate]:
    return [RefUpdate.from_object_ids(ref, old, new) for _, new, ref, old in _split_records(text, 4)]


def parse_pre_receive_updates(text: str) -> list[RefUpdate]:
    return [RefUpdate.from_object_ids(ref, old, new) for old, new, ref in _split_records(text, 3)]


def read_pre_commit_update(environment: Mapping[str, str]) -> RefUpdate:
    """Read the update from the pre-commit framework's `environment`, which has one ref and no range on a first push."""
    ref = environment.get("PRE_COMMIT_REMOTE_BRANCH")
    new = environment.get("PRE_COMMIT_TO_REF") or environment.get("PRE_COMMIT_LOCAL_BRANCH") or "HEAD"
    # A manual run has no ref. Evaluate HEAD as a proposal.
    return RefUpdate(ref or format_branch_ref(None, "HEAD"), environment.get("PRE_COMMIT_FROM_REF"), new)


def evaluate_pushed_ref(repo: Repository, remote: str, update: RefUpdate, start_replay: ReplayFactory) -> GateResult:
    default, target_remote = find_default_branch(repo, remote), find_target_remote(repo)
    target_ref = format_branch_ref(target_remote, name) if (name := find_default_branch(repo, target_remote)) else None
    if _is_branch_update(
        update,
        [default]
        if default
        else [*list_default_branch_candidates(repo), *map(parse_branch_name, list_default_refs(repo))],
    ):
        is_mirror = target_remote not in (None, remote) and target_ref and _is_mirror_update(repo, update, target_ref)
        return GateResult([]) if is_mirror else _evaluate_default_branch(repo, update, start_replay)
    if update.new is None or not update.ref.startswith(format_branch_ref(None, "")):
        return GateResult([])
    return evaluate_branch(repo, target_ref or next(iter(list_default_refs(repo)), None), update.new, start_replay)


def find_target_remote(repo: Repository) -> str | None:
    """Return the remote that receives pull requests: `upstream` if it uses capkit, and otherwise the first remote."""
    upstream = find_default_branch(repo, "upstream")
    if upstream and _uses_capkit(repo, [format_branch_ref("upstream", upstream)]):
        return "upstream"
    return next(iter(list_remotes(repo)), None)


def evaluate_received_ref(repo: Repository, update: RefUpdate) -> GateResult:
    """Evaluate `update` on a server. Guards are not replayed, because a server must not run pushed content."""
    head = get_current_branch(repo)
    defaults = (
        [head] if head and repo.find_commit("HEAD") else [*filter(None, [head]), *list_default_branch_candidates(repo)]
    )
    return _evaluate_default_branch(repo, update, None) if _is_branch_update(update, defaults) else GateResult([])


def evaluate_branch(repo: Repository, base: str | None, head: str, start_replay: ReplayFactory | None) -> GateResult:
    """Run the gate on a future pull request from `head` to `base`. Findings that the author cannot fix become notes."""
    start = find_merge_base(repo, base, head) if base else None
    if not _uses_capkit(repo, (start, head)) or start == repo.resolve_commit(head):
        return GateResult([])
    try:
        merge, notes = MergeContext.from_branch(repo, base or head, head), []
    except (RefusedError, UndecidedError) as error:
        merge = MergeContext.from_push(repo, start, head)
        notes = [replace(finding, level="note") for finding in error.findings]
    result = evaluate_merge(replace(merge, unpublished=tuple(list_local_receipts(repo))), start_replay)
    findings = list(dict.fromkeys([*notes, *map(_downgrade_before_review, result.findings)]))
    return replace(
        result,
        results=[comparison for comparison in result.results if not comparison.pending],
        findings=findings if filter_blocking(findings) else [*findings, *_report_unpublished_receipts(merge, result)],
    )


def _evaluate_default_branch(repo: Repository, update: RefUpdate, start_replay: ReplayFactory | None) -> GateResult:
    if update.old and repo.find_commit(update.old) is None:
        problem = f"{update.ref} has commits that this clone lacks, and the push could drop their entries"
        return GateResult([Finding("", 1, "fetch-first", problem, "run `git fetch`, then push again", "undecided")])
    if not _uses_capkit(repo, (update.old, update.new)):
        return GateResult([])
    if update.new is None:
        problem, fix = f"deleting {update.ref} would drop the ledger", "make another branch the default first"
        return GateResult([Finding("", 1, "ledger-deleted", problem, fix)])
    return evaluate_merge(MergeContext.from_push(repo, update.old, update.new), start_replay)


def _is_mirror_update(repo: Repository, update: RefUpdate, target_ref: str) -> bool:
    """Return whether `update` only fast-forwards a fork or mirror to commits that `target_ref` already has."""
    if update.new is None or not is_ancestor(repo, update.new, target_ref):
        return False
    return update.old is None or is_ancestor(repo, update.old, update.new)


def _downgrade_before_review(finding: Finding) -> Finding:
    if finding.rule == "replay-pending":
        return Finding("", 1, finding.rule, "no API key is set here, so the replay will run in CI", "", "note")
    if finding.needs_signature or finding.level == "undecided":
        return replace(finding, level="note")
    return finding


def _report_unpublished_receipts(merge: MergeContext, result: GateResult) -> Iterator[Finding]:
    """Report the changes that passed in `result` only because of local receipts, which `merge` excludes."""
    for change in result.diff.changes:
        subject = change.subject
        if filter_blocking(check_requirements(plan_merge_changes(merge, [change]))):
            problem = f"the receipts of {subject.id} are only in this clone, so the gate in CI will miss them"
            fix = f"run `capkit propose {subject.id}` or `capkit admit {subject.id}`, which publish them"
            yield Finding(subject.path, subject.get_line("evidence"), "receipts-unpublished", problem, fix, "note")


def _is_branch_update(update: RefUpdate, branches: Collection[str]) -> bool:
    return update.ref in {format_branch_ref(None, branch) for branch in branches}


def _uses_capkit(repo: Repository, revisions: Iterable[str | None]) -> bool:
    return any(read_commit_tree(repo, revision, CONFIG_FILE).files for revision in revisions if revision)


def _split_records(text: str, field_count: int) -> list[list[str]]:
    # Split from the right, because the source of a refspec may contain spaces.
    records = [line.rsplit(" ", field_count - 1) for line in text.split("\n") if line]
    if any(len(record) != field_count for record in records):
        raise InputError("bad-input", "standard input is not what Git gives this hook", "let Git run this command")
    return records
