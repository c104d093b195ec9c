"""Render the inbox's patterns, receipts and drafts as text and JSON, and run the interactive triage."""

from collections.abc import Mapping, Sequence
from functools import partial
from textwrap import indent
from typing import Any, NoReturn

import click
lazy import msgspec

from capkit.cli.output import exit_with_findings, format_count, print_line, print_table, truncate_line
from capkit.errors import Finding
lazy from capkit.inbox.intake import Observation, format_event
lazy from capkit.inbox.matching import PatternSuggestion, RankedDraft, rank_drafts, suggest_patterns
lazy from capkit.inbox.patterns import OPEN_PATTERN_STATES, Pattern, list_episodes, read_inbox
lazy from capkit.inbox.store import Episode, ReceiptDraft
lazy from capkit.inbox.triage import accept_drafts, drop_items, find_draft, find_expired_items, match_pattern
lazy from capkit.state.snapshot import Snapshot

_DROP_REASONS = {"d": "Not a lesson", "o": "A one-off", "f": "Fixed at its cause"}
_DROP_KEYS_HELP = "drop: [d] not a lesson, [o] one-off, [f] fixed, [r] other reason"


def serialize_observation(observation: Observation) -> dict[str, Any]:
    pattern = observation.pattern
    return {
        "pattern": pattern.name,
        "sightings": len(pattern.sightings),
        "counted": observation.counted,
        "state": pattern.state,
        "flagged": pattern.capabilities if pattern.failures else [],
        "matches": [
            {"pattern": suggestion.pattern, "note": suggestion.note, "score": suggestion.score}
            for suggestion in observation.suggestions
        ],
        "receipt": observation.receipt.to_record(),
    }


def print_observation(observation: Observation) -> None:
    pattern, name = observation.pattern, observation.pattern.name
    total = format_count(len(pattern.sightings), "sighting")
    print_line(
        f"{name}: {total}." if observation.counted else f"{name}: still {total}, because this source was filed before."
    )
    if pattern.state == "flagged":
        for capability in pattern.capabilities:
            print_line(
                f"  {capability} is already active, so it or its trigger failed: `capkit test {capability}`",
                fg="yellow",
            )
    elif pattern.drops and pattern.state != "dropped":
        print_line(f"  It was dropped ({truncate_line(pattern.drops[-1].reason)}), and has come back.")
    if pattern.state == "ready":
        print_line(f"  That is enough for a rule: `capkit new {name}` or `capkit draft {name}`")
    elif pattern.state == "waiting":
        print_line(f"  A rule needs {observation.required_sightings} sightings, each from a different source.")
    for suggestion in observation.suggestions:
        print_line(
            f'  The same as "{truncate_line(suggestion.note, 70)}"? '
            f"If so: `capkit inbox match {name} {suggestion.pattern}`"
        )


def serialize_draft(draft: ReceiptDraft) -> dict[str, Any]:
    return {
        "id": draft.id,
        "kind": draft.kind,
        "source": draft.source,
        "note": draft.note,
        "excerpt": draft.excerpt,
        "seen": draft.seen,
        "state": draft.state,
    }


def print_drafts(drafts: Sequence[ReceiptDraft]) -> None:
    print_table([(draft.id, draft.kind, truncate_line(draft.note, 80)) for draft in drafts], "  ")


def _serialize_ranked_draft(item: RankedDraft) -> dict[str, Any]:
    return serialize_draft(item.draft) | {
        "group": item.group,
        "repeats": item.repeat_count,
        "generalizable": item.is_generalizable,
        "category": item.category,
    }


def _format_draft_labels(item: RankedDraft) -> str:
    """Return the category and the group of `item`, as in `rule, 3 in use-pnpm`."""
    category = item.category or ("rule" if item.is_generalizable else "")
    has_group = item.repeat_count > 1 or item.group != item.draft.id
    return ", ".join(filter(None, (category, f"{item.repeat_count} in {item.group}" if has_group else "")))


def serialize_pattern(pattern: Pattern) -> dict[str, Any]:
    return {
        "pattern": pattern.name,
        "sightings": len(pattern.sightings),
        "state": pattern.state,
        "capabilities": pattern.capabilities,
        "receipts": [
            sighting.receipt.to_record()
            | {"seen": sighting.seen, "shared": sighting.shared, "flagged": sighting in pattern.failures}
            for sighting in pattern.sightings
        ],
        "drops": [{"reason": drop.reason, "time": drop.time} for drop in pattern.drops],
    }


def _print_patterns(patterns: Sequence[Pattern]) -> None:
    rows = [
        (pattern.name, str(len(pattern.sightings)), pattern.state, truncate_line(_describe_pattern(pattern), 70))
        for pattern in patterns
    ]
    print_table([("PATTERN", "SIGHTINGS", "STATE", "NOTE"), *rows])


def _print_pattern(pattern: Pattern) -> None:
    print_line(f"{pattern.name}: {format_count(len(pattern.sightings), 'sighting')}, {pattern.state}", bold=True)
    for sighting in pattern.sightings:
        date = f"{sighting.seen:%Y-%m-%d}" if sighting.seen else "inline"
        source = truncate_line(sighting.receipt.source, 200)
        print_line(f"  {date}  {sighting.receipt.kind}  {source}{'' if sighting.shared else '  (local)'}")
        print_line(f"    {truncate_line(sighting.receipt.note, 400)}")
    for drop in pattern.drops:
        print_line(f"  {drop.time:%Y-%m-%d}  dropped: {truncate_line(drop.reason, 400)}")


def _print_draft(draft: ReceiptDraft) -> None:
    print_line(f"{draft.id}: {draft.kind}, {truncate_line(draft.source, 200)}", bold=True)
    print_line(indent(draft.excerpt, "  | "), dim=True)
    print_line(f"  {truncate_line(draft.note, 400)}")


def _describe_pattern(pattern: Pattern) -> str:
    if pattern.failures:
        return f"seen again in spite of {', '.join(pattern.capabilities)}"
    if pattern.drops:
        return f"{'dropped' if pattern.state == 'dropped' else 'back after a drop'}: {pattern.drops[-1].reason}"
    return (pattern.receipts or pattern.expired)[0].note


def exit_with_inbox(
    snapshot: Snapshot, *, include_closed: bool, expiry_days: int, findings: Sequence[Finding] = (), **fields: object
) -> NoReturn:
    """Print the patterns and the ranked drafts, with the additional `findings` and JSON `fields`."""
    inbox = read_inbox(snapshot)
    patterns, drafts = list(inbox.open_patterns), rank_drafts(inbox)
    if include_closed:
        patterns += [pattern for pattern in inbox.patterns.values() if pattern.state not in OPEN_PATTERN_STATES]

    def print_text() -> None:
        if patterns:
            _print_patterns(patterns)
        if ready_names := [pattern.name for pattern in patterns if pattern.state == "ready"]:
            print_line(_format_next_step(snapshot, ready_names[0]))
        if drafts:
            print_line(f"{format_count(len(drafts), 'draft')} to review with `capkit inbox triage`:")
            rows = [
                (item.draft.id, item.draft.kind, _format_draft_labels(item), truncate_line(item.draft.note, 70))
                for item in drafts
            ]
            print_table(rows, "  ")
        if not patterns and not drafts:
            print_line("The inbox is empty. `capkit mine` and `capkit observe` fill it.")
        expired_patterns, expired_drafts = find_expired_items(inbox, expiry_days)
        if expired_count := len(expired_patterns) + len(expired_drafts):
            print_line(f"{format_count(expired_count, 'item')} waited over {expiry_days} days: `capkit inbox expire`")

    exit_with_findings(
        [*findings, *inbox.store.damaged.values()],
        print_text=print_text,
        patterns=list(map(serialize_pattern, patterns)),
        drafts=list(map(_serialize_ranked_draft, drafts)),
        **fields,
    )


def _format_next_step(snapshot: Snapshot, pattern: str) -> str:
    for capability in snapshot.library.capabilities.values():
        if pattern in capability.patterns and snapshot.states[capability.id] == "candidate":
            return f"Next: `capkit admit {capability.id}`."
    return f"Next: `capkit new {pattern}` or `capkit draft {pattern}`."


def exit_with_inbox_item(snapshot: Snapshot, name: str) -> NoReturn:
    """Print the pattern `name`, or the draft whose id starts with `name`, with its episodes."""
    inbox = read_inbox(snapshot)
    if name in inbox.patterns or not any(draft.id.startswith(name) for draft in inbox.drafts):
        pattern = inbox.get_pattern(name)
        document, print_item = serialize_pattern(pattern), partial(_print_pattern, pattern)
        episodes = [episode for _, episode in list_episodes(inbox, name)]
    else:
        draft = find_draft(inbox, name)
        document, print_item = serialize_draft(draft), partial(_print_draft, draft)
        episodes = list(filter(None, [inbox.store.find_record(Episode, draft.id)]))

    def print_text() -> None:
        print_item()
        for episode in episodes:
            print_line(f"\nEpisode {episode.id}", bold=True)
            print_line(indent("\n".join(map(format_event, episode.events)), "  | "))

    # An episode is printed in its stored format, which `Episode` declares.
    exit_with_findings(
        list(inbox.store.damaged.values()), print_text=print_text, **document, episodes=msgspec.to_builtins(episodes)
    )


def run_triage(snapshot: Snapshot) -> None:
    inbox = read_inbox(snapshot)
    drafts, names = rank_drafts(inbox), [pattern.name for pattern in inbox.open_patterns]
    try:
        for draft in drafts:
            _triage_draft(snapshot, draft)
        for name in names:
            if pattern := read_inbox(snapshot).patterns.get(name):
                _triage_pattern(snapshot, pattern)
    except EOFError:
        print_line()
    remaining = read_inbox(snapshot)
    draft_count, pattern_count = len(remaining.drafts), len(remaining.open_patterns)
    print_line(f"Left in the inbox: {format_count(draft_count, 'draft')}, {format_count(pattern_count, 'pattern')}.")


def _triage_draft(snapshot: Snapshot, item: RankedDraft) -> None:
    draft = item.draft
    _print_draft(draft)
    if labels := _format_draft_labels(item):
        print_line(f"  ({labels})", dim=True)
    suggestions = _print_suggestions(suggest_patterns(draft.note, read_inbox(snapshot).receipts))
    key = _read_key("[a] accept, [s] skip", ("a", *suggestions))
    if key == "a" or key in suggestions:
        print_observation(accept_drafts(snapshot, [draft.id], suggestions.get(key))[0])
    elif key != "s":
        _drop_item(snapshot, draft.id, key)
    print_line()


def _triage_pattern(snapshot: Snapshot, pattern: Pattern) -> None:
    _print_pattern(pattern)
    others = [receipt for receipt in read_inbox(snapshot).receipts if receipt.pattern != pattern.name]
    suggestions = _print_suggestions(() if pattern.capabilities else suggest_patterns(pattern.receipts[0].note, others))
    key = _read_key("[s] keep waiting", tuple(suggestions))
    if key in suggestions:
        merged_pattern = match_pattern(snapshot, pattern.name, suggestions[key])
        print_line(f"{merged_pattern.name}: {format_count(len(merged_pattern.sightings), 'sighting')}.")
    elif key != "s":
        _drop_item(snapshot, pattern.name, key)
    print_line()


def _print_suggestions(suggestions: Sequence[PatternSuggestion]) -> Mapping[str, str]:
    """Print `suggestions` as a numbered list, and return the pattern name for each number key."""
    for number, suggestion in enumerate(suggestions, 1):
        print_line(f'  [{number}] the same as {suggestion.pattern}: "{truncate_line(suggestion.note, 70)}"')
    return {str(number): suggestion.pattern for number, suggestion in enumerate(suggestions, 1)}


def _read_key(prompt: str, extra_keys: Sequence[str]) -> str:
    """Print `prompt`, and block until a drop key, `s` or one of `extra_keys` is pressed. Raise `EOFError` on `q` or
    Ctrl-D.
    """
    print_line(f"  {prompt}, [q] quit; {_DROP_KEYS_HELP}", fg="cyan")
    while (key := click.getchar().lower()) not in (*extra_keys, *_DROP_REASONS, "r", "s"):
        if key in ("q", ""):
            raise EOFError
    return key


def _drop_item(snapshot: Snapshot, name: str, key: str) -> None:
    reason = _DROP_REASONS.get(key, "")
    while not reason:
        reason = click.prompt("  Reason").strip()
    drop_items(snapshot, [name], reason)
    print_line(f"Dropped: {reason}")
