"""The `ledger` recovery commands. Each appends an entry, and none deletes one."""

from collections.abc import Collection, Sequence

from capkit.admission.removal import retire_capabilities
from capkit.errors import InputError, RefusedError
from capkit.git.tree import read_head_tree
from capkit.ledger.chain import IRREPLACEABLE_OPERATIONS, Ledger, is_replaceable
from capkit.ledger.entry import ROLES, Entry
from capkit.ledger.history import update_witness
from capkit.ledger.reader import parse_entry_id
from capkit.ledger.signer import Signer, generate_signer, load_signer
from capkit.library.layout import get_capability_directory
from capkit.recording.keys import build_trusted_key, get_user_email
from capkit.recording.verification import find_unacknowledged_rewrites
from capkit.recording.writer import CommitResult, PendingEntry, get_capability_blobs, record_decisions
from capkit.state.snapshot import REMOVED_STATES, Snapshot, derive_recorded_states, find_version
lazy from capkit.ledger.bodies import AcknowledgeBody, EntryBody, RecoverBody, UndoBody


def acknowledge_entries(snapshot: Snapshot, names: Sequence[str], reason: str, *, commit: bool) -> CommitResult:
    """Append an `acknowledge` entry for the entry and commit id prefixes in `names`.

    Acknowledged entries are ignored, and acknowledged commits pass the history check.
    """
    ledger, rewritten = snapshot.ledger, find_unacknowledged_rewrites(snapshot)
    witness = update_witness(snapshot.repo)
    recorded = {entry.id: entry for entry in ledger.recorded}
    known_commits = {commit for commit, _, _ in rewritten}
    known_entries = {*recorded, *(witness.missing_heads if witness else ())} - ledger.withdrawn.keys()
    selected_ids = {_resolve_id_prefix(name, known_commits | known_entries) for name in names}
    for name in selected_ids & ledger.signers.keys():
        if recorded[name].operation in IRREPLACEABLE_OPERATIONS:
            problem = f"entry {name[:12]} is valid, and later entries may depend on it"
            raise RefusedError("sound-entry", problem, "reverse it with a new decision, such as `capkit keys remove`")
    deleted_ids = {
        parse_entry_id(path)
        for commit, _, path in rewritten
        if commit in selected_ids and path not in snapshot.tree.files
    }
    entries = sorted(filter(None, (selected_ids & known_entries) | deleted_ids))
    body: AcknowledgeBody = {
        "operation": "acknowledge",
        "entries": entries,
        "commits": sorted(selected_ids & known_commits),
        "reason": reason,
    }
    subject = f"Acknowledge {', '.join(name[:12] for name in sorted(selected_ids))}"
    return record_decisions(snapshot.repo, [PendingEntry(subject, body)], commit=commit)


def undo_decision(snapshot: Snapshot, target: str, reason: str, *, commit: bool) -> CommitResult:
    """Revert the latest decision on `target`, a capability or entry id, and restore the earlier files."""
    entry = _find_latest_decision(snapshot, target)
    name, repo = entry.body.get("capability", ""), snapshot.repo
    before = derive_recorded_states(other for other in snapshot.ledger.entries if other is not entry).get(name)
    if before is None or before.state in REMOVED_STATES:
        return retire_capabilities(snapshot, [name], reason, commit=commit)
    if snapshot.tree.list_files_under(get_capability_directory(name)) != read_head_tree(repo).list_files_under(
        get_capability_directory(name)
    ):
        problem = f"{name} has uncommitted changes, which undoing would overwrite"
        raise RefusedError(
            "uncommitted-text", problem, "commit or discard them first", path=get_capability_directory(name)
        )
    body: UndoBody = {"operation": "undo", "entry": entry.id, "capability": name, "reason": reason}
    files = get_capability_blobs(find_version(repo, name, before.digest))
    return record_decisions(repo, [PendingEntry(f"Undo: {entry.subject}", body, files)], commit=commit)


def rerecord_entries(snapshot: Snapshot, names: Sequence[str], *, commit: bool) -> CommitResult:
    """Sign stranded entries again: decisions that arrived without their parent entries, as by a cherry-pick."""
    ledger = snapshot.ledger
    stranded = [entry for entry in ledger.recorded if _is_stranded(ledger, entry)]
    selected = [ledger.find_entry(name) for name in names]
    for entry in selected:
        if entry not in stranded:
            problem = f"entry {entry.id[:12]} is not a stranded decision by a key that this ledger knows"
            raise RefusedError("not-stranded", problem, "make the decision again with its own command", path=entry.path)
    # An entry whose key has lost its role is signed again only if `names` lists it.
    selected = selected or [
        entry for entry in stranded if (key := ledger.keys.get(entry.signer)) and key.can_sign(entry.operation)
    ]
    if not selected:
        raise RefusedError("not-stranded", "no entry needs to be recorded again", "`capkit verify` shows what is wrong")
    decisions = [PendingEntry(entry.subject, _build_replacement_body(entry)) for entry in stranded if entry in selected]
    return record_decisions(snapshot.repo, decisions, commit=commit)


def recover_ledger(
    snapshot: Snapshot, key: str | None, disown: Sequence[str], reason: str, *, commit: bool
) -> tuple[CommitResult, Signer]:
    """Replace all trusted keys with `key`, or a new key, and withdraw the entries in `disown`.

    Any key can sign this entry, so the gate refuses it and it takes a direct push.
    """
    repo, ledger = snapshot.repo, snapshot.ledger
    if not ledger.heads:
        raise InputError("not-set-up", "this repository has no ledger to recover", "restore it, or run `capkit init`")
    entries, name = sorted({ledger.find_entry(prefix).id for prefix in disown}), get_user_email(repo)
    signer = load_signer(repo, key) if key else generate_signer(repo)
    trusted = build_trusted_key(signer.public, name, ROLES[-1]).to_record()
    body: RecoverBody = {"operation": "recover", "key": trusted, "entries": entries, "reason": reason}
    decision = PendingEntry("Recover the ledger: replace every trusted key", body)
    return record_decisions(repo, [decision], commit=commit, signer=signer, next_signer=signer), signer


def _resolve_id_prefix(name: str, known_ids: Collection[str]) -> str:
    matches = [full_id for full_id in known_ids if full_id.startswith(parse_entry_id(name) or name.lower())]
    if len(matches) != 1:
        problem = f'"{name}" names {"more than one" if matches else "no"} entry or commit that can be acknowledged'
        raise InputError("unknown-entry", problem, "`capkit verify` prints the id; delete a file that is not an entry")
    return matches[0]


def _find_latest_decision(snapshot: Snapshot, target: str) -> Entry:
    entry = (
        snapshot.get_deciding_entry(target)
        if target in snapshot.recorded_states
        else snapshot.ledger.find_entry(target)
    )
    name = entry.body.get("capability", "")
    if name not in snapshot.recorded_states:
        problem = f'"{entry.subject}" is not a decision on one capability'
        raise RefusedError("cannot-undo", problem, "reverse it with a new decision, such as `capkit retire`")
    if (latest := snapshot.get_deciding_entry(name)) is not entry:
        problem = f'this is not the latest decision on {name}: "{latest.subject}" is'
        raise RefusedError("cannot-undo", problem, f"undo {latest.id[:12]} first")
    return entry


def _build_replacement_body(entry: Entry) -> EntryBody:
    body = entry.body.copy()
    body["replaces"] = entry.id
    return body


def _is_stranded(ledger: Ledger, entry: Entry) -> bool:
    is_resolved = entry.id in ledger.signers or entry.id in ledger.withdrawn
    return not is_resolved and is_replaceable(entry) and entry.signer in ledger.known_keys
