"""Collect the receipts and stored episodes that a rule derives from, and plan replays of those episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from capkit.documents.schema import find_closest_match
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import Finding, RefusedError
from capkit.inbox.intake import format_event
from capkit.inbox.patterns import Inbox, read_inbox
from capkit.inbox.store import Episode, Filing
from capkit.library.capability import Capability, Guard, Receipt, deduplicate_receipts, parse_guard
from capkit.library.layout import GUARDS_DIRECTORY
from capkit.replay.comparison import Comparison
from capkit.state.snapshot import Snapshot

_MAX_INCIDENTS = 6
_MAX_EVENT_LENGTH = 400
_MAX_EPISODE_LENGTH = 2400


@dataclass(frozen=True, slots=True)
class LessonSources:
    patterns: tuple[str, ...]
    receipts: tuple[Receipt, ...]
    episodes: tuple[tuple[Filing, Episode], ...]
    # The current contents of the files that a stale capability depends on.
    context: str = ""

    @property
    def text(self) -> str:
        """The most recent incidents, formatted for a prompt."""
        episode_texts = {filing.receipt: _format_episode(episode) for filing, episode in self.episodes}
        incidents = (
            f"{episode_texts.get(receipt, '')}What went wrong ({receipt.kind}): {receipt.note}"
            for receipt in deduplicate_receipts([*self.receipts, *episode_texts])[-_MAX_INCIDENTS:]
        )
        return "\n\n".join([*incidents, self.context]).strip()


def is_pattern_name(inbox: Inbox, name: str) -> bool:
    """Return whether `name` refers to a pattern: no capability has that name, and its closest match is a pattern."""
    library = inbox.snapshot.library
    if name in library.capabilities or name in library.unreadable:
        return False
    closest_name = (
        name if name in inbox.patterns else find_closest_match(name, [*library.capabilities, *inbox.patterns])
    )
    return closest_name in inbox.patterns and closest_name not in library.capabilities


def get_pattern_sources(inbox: Inbox, name: str) -> LessonSources:
    inbox.get_pattern(name)
    return _collect_sources(inbox, [name], ())


def get_capability_sources(inbox: Inbox, subject: Capability) -> LessonSources:
    patterns = [name for name in dict.fromkeys(subject.patterns) if name in inbox.patterns]
    return _collect_sources(inbox, patterns, subject.contract.get("evidence", {}).get("cases", ()))


def _collect_sources(inbox: Inbox, patterns: Sequence[str], cases: Sequence[str]) -> LessonSources:
    receipts = deduplicate_receipts(receipt for name in patterns for receipt in inbox.patterns[name].receipts)
    # Cases are looked up among the filings, so that contract text is never used as a path.
    filings = (
        filing for filing in inbox.filings if filing.id in cases or (filing.pattern in patterns and not filing.expired)
    )
    episodes = tuple(
        (filing, episode) for filing in filings if (episode := inbox.store.find_record(Episode, filing.id))
    )
    return LessonSources(tuple(patterns), receipts, episodes)


def _format_episode(episode: Episode) -> str:
    """Format `episode`, truncating each event rather than the tail, where the incident and its fix are."""
    lines = [" ".join(format_event(event).split()) for event in episode.events]
    widths = range(_MAX_EVENT_LENGTH, 0, -20)
    width = next(
        (max_width for max_width in widths if sum(min(len(line), max_width) for line in lines) <= _MAX_EPISODE_LENGTH),
        20,
    )
    return "".join(f"{line[:width]}\n" for line in lines)


def plan_case_comparisons(snapshot: Snapshot, name: str) -> tuple[list[Comparison], list[Finding]]:
    """Return a comparison for each episode of capability `name`, and a note for each case that cannot be replayed."""
    snapshot.require_valid_ledger()
    subject = snapshot.get_capability(name)
    if not subject.reaches_agents:
        raise RefusedError(
            "not-testable", f"{subject.id} is evidence, which never reaches an agent", "", path=subject.path
        )
    episodes = get_capability_sources(read_inbox(snapshot), subject).episodes
    guards = {
        episode.id: guard for filing, episode in episodes if (guard := _build_episode_guard(subject, filing, episode))
    }
    fix = "episodes stay in the clone where `capkit mine` found them"
    if not guards:
        raise RefusedError(
            "no-cases", f"this clone keeps no episode of {subject.id} that has a task", fix, path=subject.path
        )
    notes = [
        Finding(
            subject.path, subject.get_line("evidence"), "no-case", f'no task is kept for the case "{case}"', fix, "note"
        )
        for case in subject.contract.get("evidence", {}).get("cases", ())
        if case not in guards
    ]
    agents = snapshot.config.agents
    return [Comparison(subject, guard, agent, snapshot.built) for agent in agents for guard in guards.values()], notes


def _build_episode_guard(subject: Capability, filing: Filing, episode: Episode) -> Guard | None:
    """Build a guard from the user's messages in `episode`, up to the correction, which would reveal the answer."""
    user_messages = []
    for event in episode.events:
        if event.kind in ("user", "refusal") and event.text[:80] == filing.note[:80]:
            break
        if event.kind == "user" and event.text.strip():
            user_messages.append(event.text)
    if not user_messages:
        return None
    task = "\n\n".join(user_messages if filing.kind == "correction" else user_messages[:1])
    rubric = f"An earlier attempt at this task led to this {filing.kind}, and the answer would not: {filing.note}"
    fields = {"prompt": task, "expect": [{"judge": rubric}]}
    return parse_guard(subject.id, f"{GUARDS_DIRECTORY}/case-{episode.id}.yaml", dump_yaml(fields).encode(), {})
