"""Verify the ledger with four independent checks: snapshot, base, history and witness."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from capkit.errors import Finding
from capkit.git.repository import find_merge_base
from capkit.git.tree import Tree, read_commit_tree, read_head_tree
from capkit.ledger.chain import Ledger, make_missing_ledger_error, read_ledger
from capkit.ledger.history import (
    check_append_only,
    check_commits,
    find_entry_rewrites,
    report_changed_entry,
    update_witness,
)
from capkit.ledger.reader import exceeds_ledger_limit, get_entry_path, parse_entry_id
from capkit.library.layout import CONFIG_FILE, LEDGER_DIRECTORY, get_capability_directory
from capkit.recording.commit import find_interrupted_entries
from capkit.state.snapshot import REMOVED_STATES, Snapshot
lazy from capkit.state.versions import find_versions


@dataclass(frozen=True, slots=True)
class VerificationCheck:
    name: str
    ran: bool
    # What it covered, or why it did not run.
    detail: str
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, slots=True)
class Verification:
    checks: tuple[VerificationCheck, ...]

    @property
    def findings(self) -> list[Finding]:
        return list(dict.fromkeys(finding for check in self.checks for finding in check.findings))

    @property
    def skipped(self) -> list[VerificationCheck]:
        """The checks that did not run, except the optional base check, which concerns a branch and not the ledger."""
        return [check for check in self.checks if not check.ran and check.name != "base"]

    @property
    def complete(self) -> bool:
        return not self.skipped


def verify_snapshot(snapshot: Snapshot, base: str | None = None) -> Verification:
    """Verify the ledger, and that the capabilities of `snapshot` match it."""
    snapshot = snapshot.without_cache()
    first, *others = verify_ledger(snapshot, base).checks
    # A damaged ledger hides decisions, so a comparison with it would report valid capabilities.
    differences = () if snapshot.summary.findings else tuple(_check_unrecorded_changes(snapshot))
    return Verification((replace(first, findings=first.findings + differences), *others))


def verify_ledger(snapshot: Snapshot, base: str | None = None) -> Verification:
    """Verify the ledger of `snapshot` only. With `base`, also verify a merge into that revision."""
    snapshot = snapshot.without_cache()
    if exceeds_ledger_limit(snapshot.summary.findings):
        others = (VerificationCheck(name, False, "the ledger is too large") for name in ("base", "history", "witness"))
        return Verification((_verify_entries(snapshot), *others))
    checks = (
        _verify_entries(snapshot),
        _verify_against_base(snapshot, base),
        _verify_history(snapshot),
        _verify_witness(snapshot),
    )
    verification = Verification(checks)
    if not snapshot.ledger.recorded and CONFIG_FILE not in snapshot.tree.files and len(verification.findings) == 1:
        raise make_missing_ledger_error()
    return verification


def find_unacknowledged_rewrites(snapshot: Snapshot) -> list[tuple[str, str, str]]:
    """Return the commit, verb and path of each change to an entry file that no `acknowledge` entry covers."""
    ledger = snapshot.ledger
    acknowledged_commits = {
        commit
        for entry in ledger.entries
        if entry.operation == "acknowledge"
        for commit in entry.body.get("commits", ())
    }
    withdrawn_paths = {get_entry_path(name) for name in ledger.withdrawn} - snapshot.tree.files.keys()
    # A merge that is fast-forwarded onto this branch turns the branch's own history into a second parent.
    walks = ("--first-parent", "--merges") if snapshot.repo.find_commit("HEAD") else ()
    rewrites = dict.fromkeys(change for walk in walks for change in find_entry_rewrites(snapshot.repo, walk, "HEAD"))
    return [
        (commit, verb, path)
        for commit, verb, path in rewrites
        if commit not in acknowledged_commits and path not in withdrawn_paths
    ]


def _verify_entries(snapshot: Snapshot) -> VerificationCheck:
    ledger = snapshot.ledger
    findings = [*ledger.findings, *_note_repair_entries(ledger)]
    if not ledger.recorded and not findings:
        findings.append(
            Finding(LEDGER_DIRECTORY, 1, "no-ledger", "the ledger is empty", "restore it, or run `capkit init`")
        )
    count = len(ledger.recorded)
    detail = f"{count:,} {'entry' if count == 1 else 'entries'}: content, signatures, signers and links"
    return VerificationCheck("snapshot", True, detail, tuple(findings))


def _note_repair_entries(ledger: Ledger) -> Iterator[Finding]:
    for entry in ledger.recorded:
        if entry.operation in ("recover", "acknowledge") and entry.id in ledger.signers and "reason" in entry.body:
            action = "replaced every trusted key" if entry.operation == "recover" else "acknowledged a fault"
            problem = f"{ledger.get_signer_name(entry)} {action}: {' '.join(str(entry.body['reason']).split())}"
            yield Finding(entry.path, 1, entry.operation, problem, "", "note")


def _check_unrecorded_changes(snapshot: Snapshot) -> Iterator[Finding]:
    library = snapshot.library
    interrupted = find_interrupted_entries(snapshot)
    for entry in interrupted:
        problem = f'the command that recorded "{entry.subject}" was interrupted'
        yield Finding(
            entry.path, 1, "interrupted", problem, "the next command that records anything finishes it", "note"
        )
    interrupted_ids = {entry.body["capability"] for entry in interrupted if "capability" in entry.body}
    corrected = {name: item.digest for name, item in library.capabilities.items() if item.is_corrected}
    # The version that stands in after a squash merge has no signature.
    unsigned_ids = corrected.keys() - find_versions(snapshot.repo, corrected, ["HEAD"]).keys()
    for name, recorded in snapshot.recorded_states.items():
        if recorded.state in REMOVED_STATES or name in interrupted_ids:
            continue
        if name in library.unreadable:
            yield from library.unreadable[name]
        elif name not in library.capabilities:
            fix = f"restore the directory, then run `capkit retire {name} --reason ...`"
            yield Finding(
                get_capability_directory(name), 1, "deleted", f"{name} was deleted, and no entry retires it", fix
            )
        elif snapshot.states[name] == "edited" or name in unsigned_ids:
            problem = f"{name} has changed since its last entry, {recorded.entry_id[:12]}"
            fix = f"run `capkit amend {name} --reason ...`, or `capkit admit {name}` if it says something new"
            yield Finding(library.capabilities[name].path, 1, "edited", problem, fix)


def _verify_against_base(snapshot: Snapshot, revision: str | None) -> VerificationCheck:
    """Verify the result of a merge into `revision`, so that a branch that is only behind does not appear to remove
    entries.
    """
    if revision is None:
        return VerificationCheck("base", False, "judges a branch; give --base REF")
    repo = snapshot.repo
    commit, head = repo.resolve_commit(revision), repo.find_commit("HEAD")
    base = read_commit_tree(repo, commit, LEDGER_DIRECTORY)
    merge_base = read_commit_tree(repo, find_merge_base(repo, commit, "HEAD") or commit, LEDGER_DIRECTORY)
    branch_ledger = Tree(repo, snapshot.tree.list_files_under(LEDGER_DIRECTORY))
    result = base.with_changes(
        {path: branch_ledger.files.get(path) for path in branch_ledger.list_changed_paths(merge_base)}
    )
    merged = read_ledger(result)
    findings = [*check_append_only(base, read_ledger(base), result, merged), *merged.findings]
    findings += check_commits(repo, commit, head) if head else []
    return VerificationCheck(
        "base", True, f"a merge into {revision} only appends, with keys that it trusts", tuple(findings)
    )


def _verify_history(snapshot: Snapshot) -> VerificationCheck:
    repo, tree = snapshot.repo, snapshot.tree
    committed = read_head_tree(repo).list_files_under(LEDGER_DIRECTORY)
    findings = [
        report_changed_entry(path, tree) for path in committed.keys() - tree.files.keys() if parse_entry_id(path)
    ]
    for commit, verb, path in find_unacknowledged_rewrites(snapshot):
        fix = (
            f"restore the entry if it is not back yet, then run `capkit ledger acknowledge {commit[:12]} --reason ...`"
        )
        findings.append(Finding(path, 1, "history-changed", f"commit {commit[:12]} {verb} this entry", fix))
    if repo.is_shallow():
        return VerificationCheck(
            "history", False, "this clone is shallow; run `git fetch --unshallow`", tuple(findings)
        )
    return VerificationCheck(
        "history", True, "every commit of this branch, for changed or removed entries", tuple(findings)
    )


def _verify_witness(snapshot: Snapshot) -> VerificationCheck:
    witness = update_witness(snapshot.repo, snapshot.ledger.withdrawn)
    if witness is None:
        return VerificationCheck(
            "witness", False, "no default branch is known; run `git remote set-head origin --auto`"
        )
    if not witness.recorded_heads:
        return VerificationCheck("witness", False, f"this clone had not seen a ledger on {witness.branch} before")
    findings = tuple(
        Finding(
            get_entry_path(head),
            1,
            "entry-lost",
            f"{witness.branch} no longer contains this entry, so it was rewound or rewritten",
            f"find its commit with `git reflog {witness.branch}`, or run `capkit ledger acknowledge {head[:12]}`",
        )
        for head in witness.missing_heads
    )
    return VerificationCheck("witness", True, f"{witness.branch}, against what this clone saw there before", findings)
