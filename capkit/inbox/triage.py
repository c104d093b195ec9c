"""Apply a person's decisions to drafts and patterns, and publish receipts to the ledger.

Each operation acquires the inbox lock and reads the inbox again.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from msgspec.structs import replace

from capkit.errors import InputError, RefusedError
from capkit.inbox.intake import MAX_NOTE_LENGTH, Observation, file_receipts, validate_text
from capkit.inbox.matching import validate_pattern_name
from capkit.inbox.patterns import Inbox, Pattern, read_inbox
from capkit.inbox.store import DraftClassification, Drop, Episode, Filing, ReceiptDraft, get_current_time
from capkit.library.capability import Receipt
from capkit.recording.writer import PendingEntry, check_recording_preconditions, record_decisions
from capkit.redaction import redact
from capkit.state.queries import get_shared_receipts
from capkit.state.snapshot import Snapshot
lazy from capkit.ledger.bodies import ReceiptsBody


@dataclass(frozen=True, slots=True)
class ClosedItems:
    patterns: tuple[str, ...]
    drafts: tuple[str, ...]


def accept_drafts(snapshot: Snapshot, draft_ids: Sequence[str], pattern: str | None = None) -> list[Observation]:
    """File the drafts in `draft_ids` as receipts, under `pattern` if it is not None."""
    with _lock_inbox(snapshot) as inbox:
        drafts = {draft.id: draft for draft in (find_draft(inbox, name) for name in draft_ids)}
        filings = [
            Filing(
                id=draft.id,
                kind=draft.kind,
                source=draft.source,
                note=draft.note,
                pattern=draft.pattern,
                seen=draft.seen,
                filed=get_current_time(),
            )
            for draft in drafts.values()
        ]
        accepted = file_receipts(inbox, filings, pattern)
        for draft in drafts.values():
            inbox.store.write_record(replace(draft, state="accepted"))
        return accepted


def match_pattern(snapshot: Snapshot, name: str, into: str) -> Pattern:
    """Move the receipts of the pattern `name` to the pattern `into`, which may be new."""
    validate_pattern_name(into)
    with _lock_inbox(snapshot) as inbox:
        pattern = inbox.get_pattern(name)
        if name == into or not pattern.sightings:
            problem = f"{name} cannot be matched to itself" if name == into else f"{name} has expired"
            raise InputError("nothing-to-match", problem, "`capkit inbox` shows the patterns")
        if pattern.capabilities:
            problem = f"{name} is the evidence for {pattern.capabilities[0]}"
            raise RefusedError("pattern-promoted", problem, f"match the other way: `capkit inbox match {into} {name}`")
        for filing in _collect_filings(inbox, pattern):
            inbox.store.write_record(replace(filing, pattern=into, earlier=(*filing.earlier, name)))
        return inbox.reload().get_pattern(into)


def unmatch_pattern(snapshot: Snapshot, name: str) -> Pattern:
    """Undo the matches of the pattern `name`, and return it with its receipts restored."""
    with _lock_inbox(snapshot) as inbox:
        moved = [filing for filing in inbox.filings if name in filing.earlier]
        if not moved:
            fix = "pass the first argument of the `capkit inbox match` command to undo"
            raise InputError("not-matched", f'"{name}" was not matched to another pattern in this clone', fix)
        for filing in moved:
            index = filing.earlier.index(name)
            undone_names = (*filing.unmatched, *filing.earlier[index + 1 :], filing.pattern)
            inbox.store.write_record(
                replace(filing, pattern=name, earlier=filing.earlier[:index], unmatched=undone_names)
            )
        return inbox.reload().get_pattern(name)


def drop_items(snapshot: Snapshot, names: Sequence[str], reason: str) -> ClosedItems:
    """Close the patterns and drafts in `names`. A dropped pattern keeps its receipts, and a new sighting reopens it."""
    validate_text("reason", reason, MAX_NOTE_LENGTH, "give a short reason")
    with _lock_inbox(snapshot) as inbox:
        patterns = [name for name in dict.fromkeys(names) if name in inbox.patterns]
        drafts = [find_draft(inbox, name) for name in dict.fromkeys(names) if name not in patterns]
        for name in patterns:
            inbox.store.write_record(
                Drop(id=secrets.token_hex(8), pattern=name, reason=redact(reason), time=get_current_time())
            )
        for draft in drafts:
            _close_draft(inbox, replace(draft, state="dropped", reason=redact(reason)))
        return ClosedItems(tuple(patterns), tuple(draft.id for draft in drafts))


def expire_items(snapshot: Snapshot, days: int) -> ClosedItems:
    """Expire the single-sighting patterns and the drafts that were filed at least `days` days ago."""
    with _lock_inbox(snapshot) as inbox:
        patterns, drafts = find_expired_items(inbox, days)
        for pattern in patterns:
            for filing in _collect_filings(inbox, pattern):
                inbox.store.write_record(replace(filing, expired=get_current_time()))
        for draft in drafts:
            _close_draft(inbox, replace(draft, state="expired"))
        return ClosedItems(tuple(pattern.name for pattern in patterns), tuple(draft.id for draft in drafts))


def find_expired_items(inbox: Inbox, days: int) -> tuple[list[Pattern], list[ReceiptDraft]]:
    cutoff = get_current_time() - timedelta(days=days)
    single_sighting_patterns = (
        pattern for pattern in inbox.patterns.values() if pattern.state == "waiting" and len(pattern.sightings) == 1
    )
    patterns = [
        pattern for pattern in single_sighting_patterns if (filed := pattern.sightings[0].filed) and filed <= cutoff
    ]
    return patterns, [draft for draft in inbox.drafts if draft.filed <= cutoff]


def find_draft(inbox: Inbox, name: str) -> ReceiptDraft:
    """Return the waiting draft whose id starts with `name`, which needs at least four characters."""
    matches = [draft for draft in inbox.drafts if len(name) >= 4 and draft.id.startswith(name)]
    if len(matches) != 1:
        problem = f'more than one draft starts with "{name}"' if matches else f'"{name}" is not waiting in the inbox'
        raise InputError("unknown-draft", problem, "`capkit inbox` shows the names and ids")
    return matches[0]


@contextmanager
def _lock_inbox(snapshot: Snapshot) -> Iterator[Inbox]:
    inbox = read_inbox(snapshot)
    with inbox.store.acquire_lock():
        yield inbox


def _collect_filings(inbox: Inbox, pattern: Pattern) -> list[Filing]:
    """Return the local filings of `pattern`, plus a new one for each receipt that exists only as a shared copy."""
    local_filings = [filing for filing in inbox.filings if filing.pattern == pattern.name and not filing.expired]
    local_receipts = {filing.receipt for filing in local_filings}
    return local_filings + [
        Filing(
            id=secrets.token_hex(8),
            kind=sighting.receipt.kind,
            source=sighting.receipt.source,
            note=sighting.receipt.note,
            pattern=sighting.receipt.pattern,
            seen=sighting.seen or get_current_time(),
            filed=sighting.filed or get_current_time(),
        )
        for sighting in pattern.sightings
        if sighting.receipt not in local_receipts
    ]


def _close_draft(inbox: Inbox, draft: ReceiptDraft) -> None:
    inbox.store.write_record(replace(draft, excerpt=""))
    inbox.store.delete_record(Episode, draft.id)
    inbox.store.delete_record(DraftClassification, draft.id)


@dataclass(frozen=True, slots=True)
class PublishResult:
    receipts: tuple[Receipt, ...]
    withdrawn: tuple[Receipt, ...]
    entry: str | None


def publish_receipts(snapshot: Snapshot, names: Sequence[str] = (), *, commit: bool = True) -> PublishResult:
    """Record the local receipts of the patterns in `names`, or of all undropped patterns, in one ledger entry.

    Drafts and episodes are never published.
    """
    check_recording_preconditions(snapshot, "receipts")
    inbox = read_inbox(snapshot)
    with inbox.store.acquire_lock():
        requested = [inbox.get_pattern(name) for name in dict.fromkeys(names)]
        patterns = requested or [pattern for pattern in inbox.patterns.values() if pattern.state != "dropped"]
        unpublished = [sighting for pattern in patterns for sighting in pattern.sightings if not sighting.shared]
        receipts = tuple(sighting.receipt for sighting in unpublished)
        # Withdraw a receipt from its old pattern only if the ledger will contain it under the new one.
        published = {
            shared.receipt for shared_receipts in get_shared_receipts(snapshot).values() for shared in shared_receipts
        }
        published_after = published.union(receipts)
        withdrawn = tuple(
            old for old, new in inbox.moved_receipts.items() if old in published and new in published_after
        )
        if not receipts and not withdrawn:
            return PublishResult((), (), None)
        body: ReceiptsBody = {
            "operation": "receipts",
            "receipts": [receipt.to_record() for receipt in receipts],
            "seen": [max(int(sighting.seen.timestamp()), 0) for sighting in unpublished if sighting.seen],
            "withdrawn": [receipt.to_record() for receipt in withdrawn],
        }
        recorded = record_decisions(snapshot.repo, [PendingEntry("Publish receipts", body)], commit=commit)
        return PublishResult(receipts, withdrawn, recorded.entries[-1].id)
