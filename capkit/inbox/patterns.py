"""Group the receipts in the local inbox, the ledger and the library into patterns, and derive their states."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from capkit.documents.schema import find_closest_match
from capkit.errors import InputError
from capkit.inbox.store import Drop, Episode, Filing, InboxStore, ReceiptDraft
from capkit.library.capability import Receipt, deduplicate_receipts
from capkit.library.config import Policy
from capkit.library.layout import CONFIG_FILE
from capkit.state.queries import get_entry_receipts, get_shared_receipts, redact_receipt
from capkit.state.snapshot import BUILT_STATES, Snapshot

type PatternState = Literal["flagged", "ready", "waiting", "promoted", "dropped", "expired"]

OPEN_PATTERN_STATES: tuple[PatternState, ...] = ("flagged", "ready", "waiting")


@dataclass(frozen=True, slots=True)
class Sighting:
    receipt: Receipt
    # When it happened, and when it was filed. One written inline and not yet admitted has neither.
    seen: datetime | None
    filed: datetime | None
    # In the ledger or in a capability's file, where the team can see it.
    shared: bool
    # In an admission, as evidence for the capability.
    admitted: bool = False


@dataclass(frozen=True, slots=True)
class Pattern:
    name: str
    state: PatternState
    # One for each source.
    sightings: tuple[Sighting, ...]
    # The built capabilities that cite it, and the sightings that occurred after their admission.
    capabilities: tuple[str, ...] = ()
    failures: tuple[Sighting, ...] = ()
    drops: tuple[Drop, ...] = ()
    expired: tuple[Filing, ...] = ()

    @property
    def receipts(self) -> tuple[Receipt, ...]:
        return tuple(sighting.receipt for sighting in self.sightings)


@dataclass(frozen=True, eq=False)
class Inbox:
    snapshot: Snapshot
    store: InboxStore

    @cached_property
    def filings(self) -> list[Filing]:
        return sorted(self.store.list_records(Filing), key=lambda filing: filing.filed)

    @cached_property
    def required_sightings(self) -> int:
        """The number of sightings that admission requires. The default policy applies before `capkit init`."""
        return (self.snapshot.config.policy if CONFIG_FILE in self.snapshot.tree.files else Policy()).receipts

    @cached_property
    def drafts(self) -> list[ReceiptDraft]:
        """The drafts that await triage, oldest first."""
        waiting = (draft for draft in self.store.list_records(ReceiptDraft) if draft.state == "waiting")
        return sorted(waiting, key=lambda draft: (draft.seen, draft.filed))

    @cached_property
    def moved_receipts(self) -> Mapping[Receipt, Receipt]:
        """Maps each receipt's value before a match or an unmatch to its current value."""
        current = {filing.receipt for filing in self.filings}
        return {
            old: filing.receipt
            for filing in self.filings
            for name in (*filing.earlier, *filing.unmatched)
            if (old := replace(filing.receipt, pattern=name)) not in current
        }

    @cached_property
    def patterns(self) -> Mapping[str, Pattern]:
        sightings: dict[str, list[Sighting]] = defaultdict(list)
        for sighting in self._iter_sightings():
            sightings[sighting.receipt.pattern].append(sighting)
        drops: dict[str, list[Drop]] = defaultdict(list)
        for drop in sorted(self.store.list_records(Drop), key=lambda drop: drop.time):
            drops[drop.pattern].append(drop)
        expired: dict[str, list[Filing]] = defaultdict(list)
        for filing in self.filings:
            if filing.expired:
                expired[filing.pattern].append(filing)
        return {
            name: self._build_pattern(name, sightings.get(name, []), drops[name], expired.get(name, []))
            for name in sorted({*sightings, *expired})
        }

    @property
    def open_patterns(self) -> list[Pattern]:
        """The patterns that need a decision, sorted by state and then by sighting count, descending."""
        patterns = (pattern for pattern in self.patterns.values() if pattern.state in OPEN_PATTERN_STATES)
        return sorted(patterns, key=lambda pattern: (OPEN_PATTERN_STATES.index(pattern.state), -len(pattern.sightings)))

    @property
    def receipts(self) -> list[Receipt]:
        return [receipt for pattern in self.patterns.values() for receipt in pattern.receipts]

    def get_pattern(self, name: str) -> Pattern:
        if name not in self.patterns:
            similar_name = find_closest_match(name, self.patterns)
            fix = f'write "{similar_name}"' if similar_name else "`capkit inbox --all` shows the names"
            raise InputError("unknown-pattern", f'there is no pattern "{name}"', fix)
        return self.patterns[name]

    def reload(self) -> Inbox:
        return Inbox(self.snapshot, self.store)

    def _iter_sightings(self) -> Iterator[Sighting]:
        """Yield every sighting, shared ones first, so that deduplication drops their local copies."""
        filings_by_receipt = {filing.receipt: filing for filing in reversed(self.filings)}
        expired = {receipt for receipt, filing in filings_by_receipt.items() if filing.expired}
        hidden = expired.union(self.moved_receipts)
        for shared_receipts in get_shared_receipts(self.snapshot).values():
            for shared in shared_receipts:
                if shared.receipt not in hidden:
                    entry_time, local_filing = (
                        datetime.fromtimestamp(shared.entry.time, UTC),
                        filings_by_receipt.get(shared.receipt),
                    )
                    seen, filed = (local_filing.seen, local_filing.filed) if local_filing else (shared.seen, entry_time)
                    yield Sighting(shared.receipt, seen, filed, True, shared.receipt in self._admitted_receipts)
        for capability in self.snapshot.library.capabilities.values():
            yield from (Sighting(redact_receipt(receipt), None, None, True) for receipt in capability.inline_receipts)
        for filing in self.filings:
            if not filing.expired:
                yield Sighting(filing.receipt, filing.seen, filing.filed, False)

    def _build_pattern(self, name: str, filed: list[Sighting], drops: list[Drop], expired: list[Filing]) -> Pattern:
        first_sightings = {sighting.receipt: sighting for sighting in reversed(filed)}
        sightings = tuple(
            first_sightings[receipt] for receipt in deduplicate_receipts(sighting.receipt for sighting in filed)
        )
        since_last_drop = [
            sighting for sighting in sightings if not drops or (sighting.filed and sighting.filed > drops[-1].time)
        ]
        citing = self._citations_by_pattern.get(name, {})
        active_since = max(citing.values(), default=None)
        failures = tuple(
            sighting
            for sighting in since_last_drop
            if active_since and sighting.seen and sighting.seen >= active_since and not sighting.admitted
        )
        state: PatternState = "ready" if len(sightings) >= self.required_sightings else "waiting"
        if citing:
            state = "flagged" if failures else "promoted"
        elif not sightings:
            state = "expired"
        elif not since_last_drop:
            state = "dropped"
        return Pattern(name, state, sightings, tuple(citing), failures, tuple(drops), tuple(expired))

    def is_decided(self, pattern: Pattern) -> bool:
        """Return whether `pattern` became a capability, and has no sighting since the last decision on that."""
        decided = self._decision_times.get(pattern.name)
        return decided is not None and not any(
            sighting.seen and sighting.seen >= decided and not sighting.admitted for sighting in pattern.sightings
        )

    @cached_property
    def _decision_times(self) -> Mapping[str, datetime]:
        """Maps each pattern that an admission cites to the time of the last entry on that capability."""
        patterns: dict[str, set[str]] = defaultdict(set)
        times: dict[str, datetime] = {}
        for entry in self.snapshot.ledger.entries:
            capability = entry.body.get("capability", "")
            if entry.operation == "admit":
                patterns[capability].update(receipt.pattern for receipt in get_entry_receipts(entry))
            times |= dict.fromkeys(patterns[capability], datetime.fromtimestamp(entry.time, UTC))
        return times

    @cached_property
    def _admitted_receipts(self) -> set[Receipt]:
        admissions = (entry for entry in self.snapshot.ledger.entries if entry.operation == "admit")
        return {receipt for entry in admissions for receipt in get_entry_receipts(entry)}

    @cached_property
    def _citations_by_pattern(self) -> Mapping[str, Mapping[str, datetime]]:
        """Maps each pattern to the built capabilities that cite it, with the time of their latest admission."""
        admission_times: dict[str, int] = {}
        for entry in self.snapshot.ledger.entries:
            if entry.body["operation"] == "inherit":
                admission_times |= dict.fromkeys(entry.body["capabilities"], entry.time)
            elif entry.body["operation"] == "admit":
                admission_times[entry.body["capability"]] = entry.time
        citing: dict[str, dict[str, datetime]] = defaultdict(dict)
        for name, capability in self.snapshot.library.capabilities.items():
            if self.snapshot.states[name] in BUILT_STATES:
                for pattern in capability.patterns:
                    citing[pattern][name] = datetime.fromtimestamp(admission_times.get(name, 0), UTC)
        return citing


def read_inbox(snapshot: Snapshot) -> Inbox:
    """Return a view of the inbox that caches its reads. Call `reload` after writing a record."""
    return Inbox(snapshot, InboxStore(snapshot.repo))


def list_episodes(inbox: Inbox, pattern: str) -> list[tuple[Filing, Episode]]:
    """Return the episodes of `pattern`. Only receipts mined and accepted in this clone have one."""
    filings = (filing for filing in inbox.filings if filing.pattern == pattern)
    return [(filing, episode) for filing in filings if (episode := inbox.store.find_record(Episode, filing.id))]
