"""Promote a capability to the next wider scope."""

import stat
from dataclasses import dataclass, replace
from pathlib import Path

from capkit.admission.admit import DecisionOutcome, admit_capabilities, amend_capabilities
from capkit.admission.candidate import require_unused_id
from capkit.admission.evaluation import ReplayFunction
from capkit.admission.requirements import check_scope_contents, check_signers, list_version_signers
from capkit.documents.encoding import decode_text
from capkit.errors import Finding, InputError, RefusedError, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.repository import Repository
from capkit.inbox.store import list_local_receipts
from capkit.integrations.pull_request import inline_receipts
from capkit.library.capability import PRIVATE_SCOPES, SCOPES, Capability, deduplicate_receipts, parse_contract
from capkit.library.layout import CONTRACT_FILE, get_capability_directory
from capkit.recording.writer import PendingEntry, check_recording_preconditions, record_decisions
from capkit.state.personal import (
    check_private_scope,
    check_scope_location,
    format_personal_directory,
    get_personal_directory,
    read_personal_library,
)
from capkit.state.queries import get_cited_receipts
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import find_stale_offline, format_stale_reason
from capkit.storage import write_atomically
from capkit.transaction import current_command, hash_file, lock_repository, obsolete_files, write_contents
lazy from capkit.ledger.bodies import ApproveBody


@dataclass(frozen=True, slots=True)
class Promotion:
    capability: str
    scope: str
    # False if the promotion was refused or awaits more signatures.
    promoted: bool
    outcome: DecisionOutcome


def promote_capability(
    snapshot: Snapshot, name: str, to: str | None, replay: ReplayFunction, *, commit: bool
) -> Promotion:
    """Promote capability `name` by one scope. If `to` is given, it must be that scope."""
    snapshot.require_valid_ledger()
    subject = _get_subject(snapshot, name)
    # A capability in the personal directory has at most personal scope, regardless of its contract.
    current_scope = subject.scope if not subject.parent_directory or subject.scope in PRIVATE_SCOPES else "ephemeral"
    if current_scope == "personal" and not subject.inline_receipts and to != "project":
        current_scope = "ephemeral"
    scope = _get_next_scope(subject, current_scope, to)
    if scope == "personal":
        return _promote_to_personal(snapshot, subject)
    if scope == "project":
        return _promote_to_project(snapshot.repo, subject, replay, commit=commit)
    return _promote_beyond_project(snapshot, subject, scope, replay, commit=commit)


def replace_scope(data: bytes, path: str, scope: str) -> bytes:
    """Set `scope` in the contract file `data` by changing one line, which preserves comments."""
    before, text, _ = parse_contract(data, path)
    source = decode_text(data, path)
    lines = source.split("\n")
    if "scope" in before.value:
        line_index = before.get_line("scope") - 1
        lines[line_index] = f"scope: {scope}" + "".join(lines[line_index].partition(" #")[1:])
    else:
        closing_line = source.removesuffix(text).rstrip("\n").count("\n")
        lines.insert(closing_line, f"scope: {scope}")
    changed = "\n".join(lines).encode()
    after, same_text, _ = parse_contract(changed, path)
    if (after.value, same_text) != (before.value | {"scope": scope}, text):
        raise InputError("bad-yaml", "the scope cannot be changed in place", "write one key per line", path=path)
    return changed


def _get_subject(snapshot: Snapshot, name: str) -> Capability:
    if name not in snapshot.library.capabilities and (
        personal_capability := read_personal_library(snapshot).find_capability(name)
    ):
        return personal_capability
    if snapshot.states.get(name) == "candidate" and _has_project_copy(snapshot.repo, name):
        return read_personal_library(snapshot).find_capability(name) or snapshot.get_capability(name)
    subject = snapshot.get_capability(name)
    raise_if_blocking(check_scope_location(snapshot.repo, subject))
    return subject


def _get_next_scope(subject: Capability, current_scope: str, to: str | None) -> str:
    wider = SCOPES[SCOPES.index(current_scope) + 1 :]
    if not wider or (to and to not in wider):
        fix = f"to narrow it, edit `scope` and run `capkit amend {subject.id} --reason WHY`"
        raise RefusedError("not-wider", f"{subject.id} has {current_scope} scope already", fix, path=subject.path)
    if to not in (None, wider[0]):
        problem = f"{subject.id} has {current_scope} scope, and is promoted one step at a time"
        raise RefusedError("one-step", problem, f"run `capkit promote {subject.id} --to {wider[0]}`", path=subject.path)
    return wider[0]


def _promote_to_personal(snapshot: Snapshot, subject: Capability) -> Promotion:
    file = get_personal_directory(snapshot.repo) / subject.id / CONTRACT_FILE
    data = file.read_bytes()
    if not subject.inline_receipts and (
        receipts := get_cited_receipts(snapshot, subject, list_local_receipts(snapshot.repo))
    ):
        data = inline_receipts(subject, data, deduplicate_receipts(receipts))
    data = replace_scope(data, subject.path, "personal")
    raise_if_blocking(check_private_scope(replace(subject, contract=parse_contract(data, subject.path)[0].value)))
    write_atomically(file, data)
    return Promotion(subject.id, "personal", True, DecisionOutcome([]))


def _promote_to_project(repo: Repository, subject: Capability, replay: ReplayFunction, *, commit: bool) -> Promotion:
    """Submit a copy of the personal `subject` for admission. The original remains until the copy is admitted."""
    private, shared = get_personal_directory(repo) / subject.id, repo.root / get_capability_directory(subject.id)
    expected = _read_promoted_contents(private, subject.path)
    digests = {str(private / file): hash_file(private / file) for file in expected}
    if not _has_project_copy(repo, subject.id):
        require_unused_id(repo, subject.id)
        executable_paths = {str(shared / file) for file in expected if (private / file).stat().st_mode & stat.S_IXUSR}
        with current_command.set(None):
            write_contents(repo, {str(shared / file): data for file, data in expected.items()}, executable_paths)
    admitted = False
    try:
        with obsolete_files.set(digests):
            outcome = admit_capabilities(Snapshot.from_working_tree(repo), [subject.id], replay, commit=commit)
        admitted = outcome.recorded is not None
    finally:
        if not admitted:
            _remove_rejected_copy(repo, subject.id, expected)
    findings = (
        [_relocate_finding(finding, subject) for finding in outcome.findings] if not admitted else outcome.findings
    )
    return Promotion(subject.id, "project", admitted, replace(outcome, findings=findings))


def _remove_rejected_copy(repo: Repository, name: str, expected: dict[str, bytes]) -> None:
    """Delete capability `name` from the library, unless it has an entry or its files differ from `expected`."""
    directory = repo.root / get_capability_directory(name)
    with lock_repository(repo), current_command.set(None):
        if (
            Snapshot.from_working_tree(repo).states.get(name) not in ("active", "edited")
            and _read_directory(directory) == expected
        ):
            write_contents(repo, {str(directory / file): None for file in expected})


def _read_promoted_contents(private_directory: Path, contract_path: str) -> dict[str, bytes]:
    contents = _read_directory(private_directory)
    return contents | {CONTRACT_FILE: replace_scope(contents[CONTRACT_FILE], contract_path, "project")}


def _has_project_copy(repo: Repository, name: str) -> bool:
    """Return whether an interrupted promotion left an exact copy of personal capability `name` in the library."""
    private, shared = get_personal_directory(repo) / name, repo.root / get_capability_directory(name)
    if not (private / CONTRACT_FILE).is_file():
        return False
    return _read_directory(shared) == _read_promoted_contents(
        private, f"{format_personal_directory(repo, name)}/{CONTRACT_FILE}"
    )


def _promote_beyond_project(
    snapshot: Snapshot, subject: Capability, scope: str, replay: ReplayFunction, *, commit: bool
) -> Promotion:
    """Sign the version of `subject` that has `scope`. The last required signature records the promotion."""
    key, name = check_recording_preconditions(snapshot, "amend"), subject.id
    _require_active_and_fresh(snapshot, subject)
    files = store_blobs(
        snapshot.repo, {subject.path: replace_scope(snapshot.tree.read(subject.path), subject.path, scope)}
    )
    after = Snapshot(snapshot.tree.with_changes(files))
    promoted, requirements = after.get_capability(name), snapshot.config.policy.scopes[scope]
    fix_suffix = f", then run `capkit amend {name} --reason WHY`"
    raise_if_blocking(
        replace(finding, fix=finding.fix + fix_suffix)
        for finding in check_scope_contents(after, promoted, requirements)
    )
    signers = list_version_signers(snapshot.ledger, promoted)
    if signer_findings := list(check_signers(promoted, [*signers, key], requirements, "promote")):
        body: ApproveBody = {"operation": "approve", "capability": name, "digest": promoted.digest}
        decisions = [] if key in signers else [PendingEntry(f"Approve {name} for {scope} scope", body)]
        # A rerun still has to report the missing signatures.
        with current_command.set(None):
            return Promotion(
                name,
                scope,
                False,
                DecisionOutcome(signer_findings, [], record_decisions(snapshot.repo, decisions, commit=commit)),
            )
    outcome = amend_capabilities(after, [name], f"Promoted to {scope} scope", replay, commit=commit)
    return Promotion(name, scope, outcome.recorded is not None, outcome)


def _require_active_and_fresh(snapshot: Snapshot, subject: Capability) -> None:
    name, state = subject.id, snapshot.states[subject.id]
    if state != "active":
        command = f"amend {name} --reason WHY" if state == "edited" else f"admit {name}"
        raise RefusedError(
            "not-active", f"{name} is {state}, not active", f"run `capkit {command}` first", path=subject.path
        )
    if name in (stale := find_stale_offline(snapshot)):
        problem = f"{name} is stale: {format_stale_reason(stale, name)}"
        raise RefusedError("stale", problem, f"run `capkit reverify {name}` first", path=subject.path)


def _read_directory(directory: Path) -> dict[str, bytes]:
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def _relocate_finding(finding: Finding, subject: Capability) -> Finding:
    """Rewrite the path of `finding` from the removed project copy to the personal directory of `subject`."""
    shared = f"{get_capability_directory(subject.id)}/"
    is_in_copy = finding.path.startswith(shared)
    return replace(finding, path=f"{subject.directory}/{finding.path.removeprefix(shared)}") if is_in_copy else finding
