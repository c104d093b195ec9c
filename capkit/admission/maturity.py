"""Signals from a capability's history: how stable its text is, and whether several people wrote it independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal, NamedTuple
lazy from difflib import SequenceMatcher

from capkit.errors import UndecidedError
from capkit.git.repository import iter_commits
from capkit.library.capability import Capability, deduplicate_receipts
from capkit.state.queries import get_cited_receipts
from capkit.state.snapshot import Snapshot, find_version
from capkit.state.staleness import SECONDS_PER_DAY

MaturityStage = Literal["new", "rewriting", "settling", "settled", "unknown"]

# A text is rewritten once this fraction of its words has changed, in one edit or over several.
REWRITE_RATIO = 0.2
RECENT_DAYS = 30
STABLE_DAYS = 90


class TextVersion(NamedTuple):
    time: float
    text: str


@dataclass(frozen=True, slots=True)
class Maturity:
    stage: MaturityStage
    reason: str
    edits: int = 0
    rewrites: int = 0


def get_maturity(snapshot: Snapshot, capability: Capability) -> Maturity:
    now = datetime.now(UTC).timestamp()
    try:
        versions = list(_iter_text_versions(snapshot, capability))
    except UndecidedError:
        return Maturity("unknown", "this clone's history lacks an earlier version")
    if not versions:
        return Maturity("new", "it has no ledger entry yet")
    return classify_maturity([*versions, TextVersion(now, capability.text)], now)


def classify_maturity(versions: Sequence[TextVersion], now: float) -> Maturity:
    """Classify the stability of `versions`, which are ordered oldest first, at the timestamp `now`."""
    edits = [new for old, new in pairwise(versions) if new.text.split() != old.text.split()]
    rewrites: list[TextVersion] = []
    for edit in edits:
        words = (rewrites or versions[:1])[-1].text.split()
        if 1 - SequenceMatcher(None, words, edit.text.split()).ratio() >= REWRITE_RATIO:
            rewrites.append(edit)
    unchanged_days = _count_days_since((edits or versions[:1])[-1], now)
    stage: MaturityStage = "settled" if unchanged_days >= STABLE_DAYS else "settling"
    reason = f"its text was {'last changed' if edits else 'recorded'} {_format_age(unchanged_days)}"
    if rewrites and (days := _count_days_since(rewrites[-1], now)) < RECENT_DAYS:
        stage, reason = "rewriting", f"its text was rewritten {_format_age(days)}"
    elif not edits and unchanged_days < RECENT_DAYS:
        stage = "new"
    return Maturity(stage, reason, len(edits), len(rewrites))


def _iter_text_versions(snapshot: Snapshot, capability: Capability) -> Iterator[TextVersion]:
    name, texts = capability.id, {capability.digest: capability.text}
    for entry in snapshot.ledger.entries:
        body = entry.body
        digests = (
            body["capabilities"]
            if body["operation"] == "inherit"
            else {body.get("capability", ""): body.get("digest", "")}
        )
        if entry.operation in ("inherit", "admit", "amend") and (digest := digests.get(name)):
            if digest not in texts:
                texts[digest] = find_version(snapshot.repo, name, digest).text
            yield TextVersion(entry.time, texts[digest])


def _count_days_since(version: TextVersion, now: float) -> int:
    return max(0, int(now - version.time) // SECONDS_PER_DAY)


def _format_age(days: int) -> str:
    return {0: "today", 1: "a day ago"}.get(days, f"{days} days ago")


@dataclass(frozen=True, slots=True)
class LessonOrigin:
    capability: str
    # Who first committed it. None if this clone cannot tell.
    author: str | None
    sources: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Rediscovery:
    independent: bool
    discoveries: tuple[LessonOrigin, ...]


def detect_rediscovery(snapshot: Snapshot, capabilities: Sequence[Capability]) -> Rediscovery:
    receipts = {item: deduplicate_receipts(get_cited_receipts(snapshot, item)) for item in capabilities}
    discoveries = tuple(
        LessonOrigin(item.id, _find_first_author(snapshot, item), tuple(receipt.source for receipt in cited))
        for item, cited in receipts.items()
    )
    all_receipts = [receipt for cited in receipts.values() for receipt in cited]
    has_distinct_sources = all(receipts.values()) and len(deduplicate_receipts(all_receipts)) == len(all_receipts)
    has_distinct_authors = len({item.author for item in discoveries} - {None}) > 1
    return Rediscovery(has_distinct_sources and has_distinct_authors, discoveries)


def _find_first_author(snapshot: Snapshot, capability: Capability) -> str | None:
    """Return the author of the first commit of `capability`, or None for an import or a shallow clone, where the
    committer need not be the author.
    """
    if "origin" in capability.contract or snapshot.repo.is_shallow():
        return None
    history = list(iter_commits(snapshot.repo, "HEAD", capability.directory))
    return history[-1].email.casefold() if history else None
