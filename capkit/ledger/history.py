"""Check that the ledger is append-only: between two trees, in each commit of a branch, and across force-pushes.

A force-push leaves no trace inside the branch. The witness file records the ledger heads that this clone last saw
on the default branch, so that their loss is detected.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from capkit.errors import Finding, InputError
from capkit.git.repository import Repository, iter_file_rewrites, list_default_refs
from capkit.git.tree import FILE, Blob, Tree, read_commit_tree
from capkit.ledger.chain import Ledger, read_ledger
from capkit.ledger.entry import REQUIRED_ROLES, Entry
from capkit.ledger.reader import ENTRY_DIRECTORY, parse_entry_id, read_entries
from capkit.storage import CorruptRecordError, decode_record, write_atomically

_UNDO_FIX = "to reverse a decision, run `capkit ledger undo`"


def check_append_only(base: Tree, base_ledger: Ledger, result: Tree, result_ledger: Ledger) -> list[Finding]:
    """Return the findings for the change from `base` to `result`, without those of `result_ledger` itself."""
    # A file that is not a valid entry in the base may be repaired or removed.
    findings = [
        report_changed_entry(entry.path, result)
        for entry in base_ledger.recorded
        if result.files.get(entry.path) != base.files[entry.path]
    ]
    base_ids = {entry.id for entry in base_ledger.recorded}
    for entry in result_ledger.recorded:
        if entry.id not in base_ids:
            findings += _check_new_entry(entry, base_ledger, result_ledger)
    return findings


def report_changed_entry(path: str, tree: Tree) -> Finding:
    rule, verb = ("entry-changed", "changed") if path in tree.files else ("entry-removed", "removed")
    return Finding(path, 1, rule, f"a past entry was {verb}", f"restore the file; {_UNDO_FIX}")


def check_commits(repo: Repository, base_commit: str, head_commit: str) -> list[Finding]:
    """Report each commit in `base_commit..head_commit` that changes or removes an entry.

    This applies even if a later commit restores it, because a rebase merge would put both on the base branch.
    """
    fix = f"rewrite the branch so that no commit does that (`git rebase -i`); {_UNDO_FIX}"
    return [
        Finding(path, 1, "history-changed", f"commit {commit[:12]} {verb} this entry", fix)
        for commit, verb, path in find_entry_rewrites(repo, f"{base_commit}..{head_commit}")
    ]


def find_entry_rewrites(repo: Repository, *revisions: str) -> Iterator[tuple[str, str, str]]:
    """Yield (commit, "changed" or "removed", path) for each rewrite of a valid entry in `revisions`."""
    changes = [
        (commit, "removed" if is_deletion else "changed", path, Blob(mode, blob_id))
        for commit, path, is_deletion, mode, blob_id in iter_file_rewrites(repo, revisions, ENTRY_DIRECTORY)
        if mode == FILE and parse_entry_id(path)
    ]
    valid = set()
    versions = {(path, blob) for _, _, path, blob in changes}
    # A tree has one version of each path, so several versions need several iterations.
    while versions:
        files = dict(versions)
        valid |= {(entry.path, files[entry.path]) for entry in read_entries(Tree(repo, files))[0].values()}
        versions -= files.items()
    yield from dict.fromkeys((commit, verb, path) for commit, verb, path, blob in changes if (path, blob) in valid)


def _check_new_entry(entry: Entry, base: Ledger, result: Ledger) -> Iterator[Finding]:
    if entry.operation == "recover":
        problem = "this entry replaces every trusted key, which no pull request may do"
        yield Finding(entry.path, 1, "recovery", problem, "the repository's administrator pushes it directly")
    elif not base.recorded:
        return
    elif not entry.parents:
        problem = "this entry starts a second ledger"
        yield Finding(entry.path, 1, "second-root", problem, "drop it, and record the decisions on the base's ledger")
    elif entry.id in result.signers and entry.operation in REQUIRED_ROLES:
        key = base.keys.get(entry.signer)
        if key is None or not key.can_sign(entry.operation):
            role = REQUIRED_ROLES[entry.operation]
            problem = f"the base does not give the key of {result.get_signer_name(entry)} the {role} role"
            fix = "merge the change to the keys first, on its own, or have a trusted key record this"
            yield Finding(entry.path, 1, "not-authorised", problem, fix)


@dataclass(frozen=True, slots=True)
class WitnessResult:
    branch: str
    # The heads that the witness file had for the branch, and those of them that the branch no longer contains.
    recorded_heads: tuple[str, ...]
    missing_heads: tuple[str, ...]


class _WitnessRecord(TypedDict):
    heads: dict[str, list[str]]


def update_witness(repo: Repository, acknowledged: Collection[str] = ()) -> WitnessResult | None:
    """Compare the default branch with the witness file, and update the file. Return None without such a branch.

    Entry ids in `acknowledged` are not reported as missing.
    """
    ref = next(iter(list_default_refs(repo)), None)
    if ref is None:
        return None
    heads_by_ref, ledger = _load_witness(repo), _read_ledger_at(repo, ref)
    recorded_heads = heads_by_ref[ref] if ref in heads_by_ref else _read_previous_heads(repo, ref)
    present_ids = {entry.id for entry in ledger.recorded} | ledger.withdrawn.keys()
    missing = [head for head in recorded_heads if head not in present_ids]
    # The heads of a ledger with findings precede the invalid entries, so they do not replace the recorded heads.
    heads = sorted({*ledger.heads, *(recorded_heads if ledger.findings else missing)})
    if heads != heads_by_ref.get(ref):
        write_atomically(
            get_witness_path(repo),
            json.dumps({"format": 1, "heads": heads_by_ref | {ref: heads}}).encode(),
        )
    return WitnessResult(
        ref.split("/", 2)[2], tuple(recorded_heads), tuple(head for head in missing if head not in acknowledged)
    )


def get_witness_path(repo: Repository) -> Path:
    return repo.state_directory / "witness.json"


def _read_ledger_at(repo: Repository, revision: str) -> Ledger:
    return read_ledger(read_commit_tree(repo, revision, ENTRY_DIRECTORY))


def _read_previous_heads(repo: Repository, ref: str) -> list[str]:
    """Return the ledger heads at the previous reflog entry of `ref`. This is used until the witness records it."""
    earlier = repo.find_commit(f"{ref}@{{1}}") if ref.startswith("refs/remotes/") else None
    return list(_read_ledger_at(repo, earlier).heads) if earlier else []


def _load_witness(repo: Repository) -> dict[str, list[str]]:
    path = get_witness_path(repo)
    if not path.exists():
        return {}
    try:
        return decode_record(path.read_bytes(), _WitnessRecord)["heads"]
    except CorruptRecordError as error:
        fix = "compare `capkit log` with a teammate's, then remove the file to reset the witness"
        raise InputError("bad-witness", "the recorded ledger heads cannot be read", fix, path=str(path)) from error
