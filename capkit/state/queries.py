"""Read-only queries on a snapshot: current and historical states, and a capability's entries and receipts."""

import functools
import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from capkit.errors import Finding, InputError, UndecidedError
from capkit.ledger.chain import Ledger, make_missing_ledger_error, validate_entries
from capkit.ledger.entry import Entry, is_supported_body
from capkit.library.capability import Capability, Receipt
from capkit.library.layout import parse_capability_id
from capkit.redaction import redact
from capkit.state.personal import PersonalLibrary, read_personal_library
from capkit.state.snapshot import Snapshot, derive_recorded_states, find_version
from capkit.state.staleness import find_stale_offline


@dataclass(frozen=True, slots=True)
class CapabilityDetails:
    id: str
    # For a personal capability, its scope or `unused`.
    state: str
    digest: str
    # None if this clone does not have that version. `findings` then reports it.
    capability: Capability | None
    # Newest first.
    entries: list[Entry]
    findings: tuple[Finding, ...] = ()


def require_ledger(snapshot: Snapshot) -> Ledger:
    if not snapshot.ledger.recorded and not snapshot.summary.findings:
        raise make_missing_ledger_error()
    return snapshot.ledger


def resolve_capability_id(snapshot: Snapshot, reference: str) -> str:
    """Return the id that `reference`, an id or a path, identifies in the ledger or the library."""
    name = parse_capability_id(reference)
    return name if list_capability_entries(snapshot.ledger, name) else snapshot.get_capability(name).id


def get_capability_details(snapshot: Snapshot, name: str, earlier_ledger: Ledger | None = None) -> CapabilityDetails:
    """Return the details of `name`, now or in `earlier_ledger`. An earlier version is read from Git history."""
    ledger = earlier_ledger or snapshot.ledger
    entries, recorded_state = (
        list_capability_entries(ledger, name)[::-1],
        derive_recorded_states(ledger.entries).get(name),
    )
    current = snapshot.library.capabilities.get(name)
    if earlier_ledger is None and (current or recorded_state is None or name in snapshot.library.unreadable):
        capability = snapshot.get_capability(name)
        return CapabilityDetails(name, snapshot.states[name], capability.digest, capability, entries)
    if recorded_state is None:
        fix = f"`capkit log {name}` lists its entries"
        raise InputError("unknown-capability", f"{name} was not in the library at that entry", fix)
    try:
        capability = (
            current
            if current and current.digest == recorded_state.digest
            else find_version(snapshot.repo, name, recorded_state.digest)
        )
    except UndecidedError as error:
        return CapabilityDetails(name, recorded_state.state, recorded_state.digest, None, entries, error.findings)
    return CapabilityDetails(name, recorded_state.state, recorded_state.digest, capability, entries)


def get_personal_details(snapshot: Snapshot, name: str) -> CapabilityDetails | None:
    """Return the details of the personal capability `name`, or None if there is none or the library has that id."""
    if name in snapshot.library.capabilities:
        return None
    personal = read_personal_library(snapshot)
    capability = personal.capabilities.get(name) if name in snapshot.recorded_states else personal.find_capability(name)
    return CapabilityDetails(name, personal.get_state(name), capability.digest, capability, []) if capability else None


def get_ledger_at(ledger: Ledger, last: Entry) -> Ledger:
    """Return the ledger that consists of the entry `last` and its ancestors."""
    ancestor_ids, entries = {last.id}, {}
    for entry in reversed(ledger.recorded):
        if entry.id in ancestor_ids:
            entries[entry.id] = entry
            ancestor_ids.update(entry.parents)
    return validate_entries(entries)


def list_capability_entries(ledger: Ledger, name: str) -> list[Entry]:
    """Return all entries about `name`, and the entries that withdrew any of them, oldest first."""
    related = {entry for entry in ledger.recorded if name in _get_capability_ids(entry)}
    related |= {ledger.withdrawn[entry.id] for entry in related if entry.id in ledger.withdrawn}
    return [entry for entry in ledger.recorded if entry in related]


def _get_capability_ids(entry: Entry) -> Collection[str | None]:
    if not is_supported_body(entry.body):
        return ()
    return (entry.body.get("capability"), *entry.body.get("capabilities", ()), *entry.body.get("by", ()))


@dataclass(frozen=True, slots=True)
class CapabilityRow:
    id: str
    # For a personal capability, its scope or `unused`.
    state: str
    goal: str = ""
    guards: int = 0
    stale: bool = False


def list_capability_rows(snapshot: Snapshot) -> list[CapabilityRow]:
    # A repository that was never set up is an error, not an empty library.
    _ = snapshot.config
    current, stale = snapshot.library.capabilities, find_stale_offline(snapshot)
    return [
        CapabilityRow(name, state, current[name].goal, len(current[name].guards), name in stale)
        if name in current
        else CapabilityRow(name, state)
        for name, state in snapshot.states.items()
    ]


def list_personal_rows(personal: PersonalLibrary) -> list[CapabilityRow]:
    return [
        CapabilityRow(name, personal.get_state(name), capability.goal, len(capability.guards))
        for name, capability in personal.capabilities.items()
    ]


@dataclass(frozen=True, slots=True)
class SharedReceipt:
    """A receipt in the ledger, with the first entry that contains it."""

    receipt: Receipt
    seen: datetime
    entry: Entry


@functools.lru_cache(maxsize=65536)
def redact_receipt(receipt: Receipt) -> Receipt:
    """Redact `receipt` for the ledger. A redacted source gets a tag, so distinct sources stay distinct."""
    source = redact(receipt.source)
    if source != receipt.source:
        # A slow hash makes it expensive to recover the redacted text by brute force.
        tag = hashlib.scrypt(receipt.sighting.encode(errors="replace"), salt=b"capkit", n=2**13, r=8, p=1, dklen=4)
        source = f"{source} ({tag.hex()})"
    return replace(receipt, source=source, note=redact(receipt.note))


@functools.lru_cache(maxsize=4)
def get_shared_receipts(snapshot: Snapshot) -> Mapping[str, tuple[SharedReceipt, ...]]:
    """Return the ledger's receipts by pattern, oldest first, except those that a later entry withdrew."""
    shared_receipts: dict[Receipt, SharedReceipt] = {}
    for entry in snapshot.ledger.entries:
        if entry.operation not in ("admit", "receipts"):
            continue
        for receipt in get_entry_receipts(entry, "withdrawn"):
            shared_receipts.pop(receipt, None)
        times = dict(enumerate(entry.body.get("seen", ())))
        for index, receipt in enumerate(get_entry_receipts(entry)):
            shared_receipts.setdefault(
                receipt, SharedReceipt(receipt, datetime.fromtimestamp(times.get(index, entry.time), UTC), entry)
            )
    patterns: dict[str, list[SharedReceipt]] = {}
    for shared in shared_receipts.values():
        patterns.setdefault(shared.receipt.pattern, []).append(shared)
    return {name: tuple(group) for name, group in patterns.items()}


def get_cited_receipts(
    snapshot: Snapshot, capability: Capability, local: Iterable[Receipt] = ()
) -> tuple[Receipt, ...]:
    """Return the redacted receipts of `capability` from the ledger, its contract and the inbox receipts `local`.

    A receipt that one of these lists twice is returned twice. Copies in several of them are merged.
    """
    names = dict.fromkeys(capability.patterns)
    in_ledger = Counter(shared.receipt for name in names for shared in get_shared_receipts(snapshot).get(name, ()))
    inline = Counter(map(redact_receipt, capability.inline_receipts))
    unpublished = Counter(receipt for receipt in local if receipt.pattern in names)
    return tuple((in_ledger | inline | unpublished).elements())


def find_capabilities_citing(snapshot: Snapshot, sighting: str) -> list[str]:
    """Return the ids of the capabilities that were admitted with a receipt for `sighting`."""
    return list(dict.fromkeys(_index_admissions_by_sighting(snapshot).get(sighting, ())))


@functools.lru_cache(maxsize=4)
def _index_admissions_by_sighting(snapshot: Snapshot) -> Mapping[str, list[str]]:
    admitted: dict[str, list[str]] = {}
    for entry in snapshot.ledger.entries:
        if entry.body["operation"] != "admit":
            continue
        for receipt in get_entry_receipts(entry):
            admitted.setdefault(receipt.sighting, []).append(entry.body["capability"])
    return admitted


def get_entry_receipts(entry: Entry, key: Literal["receipts", "withdrawn"] = "receipts") -> list[Receipt]:
    """Return the receipts under `key`, redacted by the current rules so that they equal their local copies."""
    return [redact_receipt(Receipt.from_record(item)) for item in entry.body.get(key, ())]
