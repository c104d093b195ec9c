"""Validate and sign decisions as ledger entries, commit them, and complete a commit that was interrupted."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from capkit.documents.schema import validate_document
from capkit.documents.yaml_parser import ParsedDocument
from capkit.errors import CapkitError, ExitCode, InputError, RefusedError, raise_if_blocking
from capkit.git.objects import refresh_index, store_blobs
from capkit.git.repository import Repository
from capkit.git.tree import Blob
from capkit.instructions.writer import check_build
from capkit.ledger.chain import Ledger, make_missing_ledger_error, read_ledger
from capkit.ledger.entry import (
    ENTRY_FORMAT,
    KEY_OPERATIONS,
    MAX_ENTRY_BYTES,
    REQUIRED_ROLES,
    SELF_SIGNED_OPERATIONS,
    Entry,
    decode_entry,
    encode_entry,
)
from capkit.ledger.reader import exceeds_ledger_limit
from capkit.ledger.signer import Signer, find_signer, load_signer, set_default_signer
from capkit.ledger.trust import TrustedKey
from capkit.library.capability import Capability, Receipt
from capkit.library.layout import TASKS_DIRECTORY
from capkit.recording.commit import (
    PendingDecision,
    RepositoryState,
    clear_pending_decision,
    delete_pending_files,
    save_pending_decision,
)
from capkit.redaction import redact
from capkit.state.queries import redact_receipt
from capkit.state.snapshot import REMOVED_STATES, Snapshot
from capkit.transaction import current_command, lock_repository
lazy from capkit.ledger.bodies import EntryBody

_MAX_SUBJECT_LENGTH = 200

# Receives the redacted notes, and raises to cancel the signing. `cli` sets it for the duration of a command.
note_reviewer: ContextVar[Callable[[Sequence[str]], None] | None] = ContextVar("note_reviewer", default=None)


@dataclass(frozen=True, slots=True)
class PendingEntry:
    subject: str
    body: EntryBody
    # The files to commit, as they were evaluated. None deletes a file. List every file of a changed capability.
    files: Mapping[str, Blob | None] = field(default_factory=dict)
    # The working files that `files` were derived from. They are replaced even if uncommitted, and must be unchanged.
    sources: Mapping[str, Blob] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CommitResult:
    entries: tuple[Entry, ...]
    # None if the change was only staged.
    commit_id: str | None


def get_capability_blobs(capability: Capability) -> dict[str, Blob | None]:
    return dict(capability.repository_files)


def get_capability_deletions(capability: Capability) -> dict[str, Blob | None]:
    """Return the deletion of the directory of `capability`. Its shared tasks stay, since others may use them."""
    return dict.fromkeys(f"{capability.directory}/{name}" for name in capability.files)


def check_recording_preconditions(snapshot: Snapshot, operation: str) -> TrustedKey:
    """Raise if an `operation` entry could not be recorded, so that no replay is paid for in vain.

    Checks that a commit is possible, that the ledger of the working-tree `snapshot` verifies, that a build would
    succeed, and that the user's key has the role and can sign. Returns that key. `record_decisions` checks again.
    """
    repo = snapshot.repo
    try:
        signer, key = _check_state(RepositoryState.from_repository(repo, working=snapshot), operation)
    except CapkitError:
        # `snapshot` was read without the lock, so the error may come from another command's write. Read it again.
        with lock_repository(repo):
            signer, key = _check_state(RepositoryState.from_repository(repo), operation)
    signer.check_usable()
    return key


def _check_state(state: RepositoryState, operation: str) -> tuple[Signer, TrustedKey]:
    working = state.working
    raise_if_blocking(working.ledger.findings)
    signer = require_trusted_signer(working, operation)
    # A retirement is what allows the text of a deleted capability to be removed.
    check_build(working, allow_unrecorded=operation == "retire")
    return signer, working.ledger.keys[signer.public.fingerprint]


def require_trusted_signer(snapshot: Snapshot, operation: str) -> Signer:
    """Return the user's signer. Raise `RefusedError` unless its key has the role that `operation` needs."""
    signer = find_signer(snapshot.repo, snapshot.ledger.keys)
    _require_role(signer, snapshot.ledger, operation)
    assert signer is not None
    return signer


def record_decisions(
    repo: Repository,
    decisions: Sequence[PendingEntry],
    *,
    commit: bool,
    signer: Signer | None = None,
    next_signer: Signer | None = None,
) -> CommitResult:
    """Append one entry for each decision, rebuild, and commit. A refusal comes before any file is changed.

    `next_signer` becomes the key of this clone once the entries are written.
    """
    if not decisions:
        return CommitResult((), None)
    bodies = [_prepare_body(decision.body) for decision in decisions]
    subjects = [_format_subject(decision) for decision in decisions]
    _review_notes(bodies)
    with lock_repository(repo):
        state = RepositoryState.from_repository(repo, {path for decision in decisions for path in decision.files})
        ledger = state.working.ledger
        signer = signer or find_signer(repo, ledger.keys)
        _require_recordable(state.working, bodies, signer)
        _require_all_task_users(state, decisions)
        assert signer is not None
        signed = _sign_entries(ledger, subjects, bodies, signer, state.committer)
        blobs = store_blobs(repo, {entry.path: data for entry, data in signed.items()})
        _require_valid_ledger(read_ledger(state.working.tree.with_changes(blobs)), blobs)
        files = {entry: decision.files for entry, decision in zip(signed, decisions, strict=True)}
        sources = {path: blob for decision in decisions for path, blob in decision.sources.items()}
        pending = PendingDecision(
            command=current_command.get(),
            entry_paths=list(blobs),
            paths=[path for decision in decisions for path in decision.files],
            commit_key=signer.source if commit else None,
            next_key=next_signer.source if next_signer else None,
        )
        save_pending_decision(repo, pending)
        commit_id = state.write_and_commit(files, blobs, signer if commit else None, sources)
        if next_signer:
            set_default_signer(repo, next_signer)
        clear_pending_decision(repo)
        return CommitResult(tuple(signed), commit_id)


def complete_decision(repo: Repository, pending: PendingDecision) -> CommitResult | None:
    """Build, stage and commit the entries of `pending`. Return None if none of them is in the working tree."""
    with lock_repository(repo):
        recorded = None
        if any((repo.root / path).exists() for path in pending["entry_paths"]):
            recorded = _commit_entries(repo, pending)
        clear_pending_decision(repo)
        return recorded


def _review_notes(bodies: Sequence[EntryBody]) -> None:
    """Pass the note and source of each receipt in `bodies` to the current reviewer, if there is one."""
    notes = [f"{receipt['note']} ({receipt['source']})" for body in bodies for receipt in body.get("receipts", ())]
    if notes and (reviewer := note_reviewer.get()):
        reviewer(list(dict.fromkeys(notes)))


def _prepare_body(fields: EntryBody) -> EntryBody:
    # The round trip turns tuples into lists and Decimal into numbers, so that what is checked is what is stored.
    text = json.dumps({"format": ENTRY_FORMAT, **fields}, default=float, ensure_ascii=False)
    body: EntryBody = json.loads(text.encode(errors="replace"))
    if len(text) > MAX_ENTRY_BYTES:
        raise _make_size_error()
    raise_if_blocking(validate_document(ParsedDocument(body, {}), "entry", ""), ExitCode.INPUT_ERROR)
    if body["operation"] not in REQUIRED_ROLES:
        raise InputError(
            "bad-value", f'"{body["operation"]}" is not an operation', f"use one of: {', '.join(REQUIRED_ROLES)}"
        )
    # Redact before signing, because an entry can never be edited.
    if "reason" in body:
        body["reason"] = redact(body["reason"])
    for receipt in (*body.get("receipts", ()), *body.get("withdrawn", ())):
        receipt |= redact_receipt(Receipt.from_record(receipt)).to_record()
    for result in body.get("results", ()):
        result["agent"] = redact(result["agent"])
        if model := result.get("model"):
            result["model"] = redact(model)
    return body


def _format_subject(decision: PendingEntry) -> str:
    # A key change names the key's owner, whose address the entry contains anyway.
    text = decision.subject if decision.body["operation"] in KEY_OPERATIONS else redact(decision.subject)
    words = "".join(character if character.isprintable() else " " for character in text).split()
    return " ".join(words)[:_MAX_SUBJECT_LENGTH]


def _require_role(signer: Signer | None, ledger: Ledger, operation: str) -> TrustedKey:
    if not ledger.recorded:
        raise make_missing_ledger_error()
    if signer is None:
        fix = "run `capkit keys new` and ask an admin to add it, or name the key you have: `capkit keys use PATH`"
        raise RefusedError("no-key", "you have no key to sign with", fix)
    key = ledger.keys.get(signer.public.fingerprint)
    if key is None:
        fix = "send the output of `capkit keys show` to an admin, or choose another key: `capkit keys use PATH`"
        raise RefusedError("untrusted-key", f"the ledger does not trust your key, {signer.source}", fix)
    if not key.can_sign(operation):
        holders = sorted({other.name for other in ledger.keys.values() if other.can_sign(operation)})
        fix = f"ask someone who has it: {', '.join(holders)}" if holders else "see `capkit ledger recover --help`"
        raise RefusedError(
            "wrong-role", f"this needs the {REQUIRED_ROLES[operation]} role, which your key does not have", fix
        )
    return key


def _require_recordable(snapshot: Snapshot, bodies: Sequence[EntryBody], signer: Signer | None) -> None:
    """Check `bodies` against the current ledger, which another command may have extended since they were decided."""
    for body in bodies:
        if body["operation"] not in (*SELF_SIGNED_OPERATIONS, "acknowledge") and "replaces" not in body:
            raise_if_blocking(snapshot.ledger.findings)
        if body["operation"] not in SELF_SIGNED_OPERATIONS:
            _require_role(signer, snapshot.ledger, body["operation"])
        if _conflicts_with_ledger(snapshot, body):
            problem = "another command recorded a decision on this in the meantime"
            raise RefusedError("stale-decision", problem, "see `capkit log`, then run this again if it is still needed")


def _require_all_task_users(state: RepositoryState, decisions: Sequence[PendingEntry]) -> None:
    """Raise if `decisions` change a committed task, and leave out a recorded capability that uses it."""
    files = {**decision.files for decision in decisions}
    committed_tasks = state.head.list_files_under(TASKS_DIRECTORY)
    for path in (path for path, blob in committed_tasks.items() if files.get(path, blob) != blob):
        after = Snapshot(state.working.tree.with_changes(files))
        users = [capability for capability in after.built if path in capability.task_files]
        if omitted := [user.id for user in users if user.path not in files and after.is_unrecorded(user.id)]:
            problem = f"changing this task also changes the guards of {', '.join(omitted)}"
            fix = f"record them together: `capkit amend {' '.join(user.id for user in users)} --reason WHY`"
            raise RefusedError("shared-task", problem, fix, path=path)


def _conflicts_with_ledger(snapshot: Snapshot, body: EntryBody) -> bool:
    if body["operation"] == "init":
        return bool(snapshot.ledger.recorded)
    recorded = snapshot.recorded_states.get(body.get("capability", ""))
    if recorded is None or "replaces" in body:
        return False
    if body["operation"] in ("retire", "supersede"):
        return recorded.state in REMOVED_STATES
    if body["operation"] == "undo":
        return recorded.entry_id != body["entry"]
    return body["operation"] in ("admit", "amend") and body.get("previous") not in (None, recorded.digest)


def _sign_entries(
    ledger: Ledger, subjects: Sequence[str], bodies: Sequence[EntryBody], signer: Signer, identity: str
) -> dict[Entry, bytes]:
    parents, signed = ledger.heads, {}
    for subject, body in zip(subjects, bodies, strict=True):
        data = encode_entry(parents, identity, subject, body, signer.sign)
        if len(data) > MAX_ENTRY_BYTES:
            raise _make_size_error()
        try:
            entry = decode_entry(data)
        except ValueError as error:
            raise InputError("bad-entry", f"this would not be a valid entry: {error}", "check the clock") from error
        parents, signed[entry] = (entry.id,), data
    return signed


def _require_valid_ledger(ledger: Ledger, paths: Collection[str]) -> None:
    """Validate the new entries at `paths` as every later reader of `ledger` will."""
    if excess := [finding for finding in ledger.findings if exceeds_ledger_limit([finding])]:
        fix = "nothing was recorded; keep this ledger, and start another with `capkit init` in a new repository"
        raise RefusedError(excess[0].rule, f"with this decision, {excess[0].problem}", fix, path=excess[0].path)
    raise_if_blocking(finding for finding in ledger.findings if finding.path in paths)
    if not any(key.can_sign("add-key") for key in ledger.keys.values()):
        fix = "first give another key that role: `capkit keys add KEY --name EMAIL --role admin`"
        raise RefusedError("last-admin", "this would leave no key with the admin role", fix)


def _make_size_error() -> InputError:
    problem = f"an entry cannot be larger than {MAX_ENTRY_BYTES >> 20} MiB"
    return InputError("too-large", problem, "record this in smaller parts")


def _commit_entries(repo: Repository, pending: PendingDecision) -> CommitResult:
    state = RepositoryState.from_repository(repo, pending["paths"])
    ledger = state.working.ledger
    raise_if_blocking(finding for finding in ledger.findings if finding.path in pending["entry_paths"])
    entries = tuple(entry for entry in ledger.recorded if entry.path in pending["entry_paths"])
    commit_id = state.head_id
    if any(entry.path not in state.head.files for entry in entries):
        signer = load_signer(repo, pending["commit_key"]) if pending["commit_key"] else None
        commit_id = state.write_and_commit({}, {}, signer)
    else:
        refresh_index(repo)
        for entry in entries:
            delete_pending_files(repo, entry)
    if pending["next_key"]:
        set_default_signer(repo, load_signer(repo, pending["next_key"]))
    return CommitResult(entries, commit_id)
