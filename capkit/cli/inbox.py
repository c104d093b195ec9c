"""The `observe`, `mine` and `inbox` commands."""

import sys
from collections import Counter
from pathlib import Path
from typing import NoReturn

import click

from capkit.cli.inbox_output import print_drafts, serialize_draft
from capkit.cli.options import (
    commit_option,
    complete_ids_and_patterns,
    complete_pattern_names,
    json_option,
    load_working_snapshot,
)
from capkit.cli.output import (
    can_prompt,
    exit_with_findings,
    format_count,
    is_interactive,
    print_findings,
    print_line,
    print_result,
    serialize_findings,
    serialize_usage,
)
from capkit.errors import ExitCode, InputError, filter_blocking, serialize_finding
from capkit.library.capability import RECEIPT_KINDS
lazy from capkit.cli.inbox_output import (
    exit_with_inbox,
    exit_with_inbox_item,
    print_observation,
    run_triage,
    serialize_observation,
    serialize_pattern,
)
lazy from capkit.cli.replay_output import format_cost
lazy from capkit.economics.telemetry import log_sessions
lazy from capkit.git.repository import Repository
lazy from capkit.inbox.classification import ClassificationPlan, classify_drafts, plan_classification
lazy from capkit.inbox.intake import MiningResult, mine_drafts, record_observation
lazy from capkit.inbox.patterns import read_inbox
lazy from capkit.inbox.triage import (
    accept_drafts,
    drop_items,
    expire_items,
    match_pattern,
    publish_receipts,
    unmatch_pattern,
)
lazy from capkit.library.config import Policy

_EXPIRY_DAYS = 90


def _exit_with_mining_result(result: MiningResult) -> NoReturn:
    findings = [*result.refused, *result.notes]

    def print_text() -> None:
        print_findings(findings, err=True)
        if result.transcripts or not result.refused:
            _print_mining_summary(result)

    print_result(_serialize_mining_result(result) | serialize_findings(findings), print_text)
    sys.exit(ExitCode.INPUT_ERROR if filter_blocking(findings) else ExitCode.OK)


def _serialize_mining_result(result: MiningResult) -> dict[str, object]:
    return {
        "receipts": [serialize_draft(draft) | {"new": draft.id in result.added} for draft in result.drafts.values()],
        "added": len(result.added),
        "usage": serialize_usage(result.usage),
        "damaged": sum(transcript.damaged for transcript in result.transcripts),
        "files": [
            {"path": transcript.path, "format": transcript.format, "damaged": transcript.damaged}
            for transcript in result.transcripts
        ],
        "refused": [serialize_finding(finding) for finding in result.refused],
        "sessions": [
            {
                "id": session.id,
                "format": session.format,
                "path": session.path,
                "task": session.task,
                "model": session.model,
                "started": session.started,
                "seconds": session.seconds,
                "cost": session.cost,
                "interventions": session.interventions,
                "errors": session.errors,
                "usage": serialize_usage(session.usage),
            }
            for session in result.sessions
        ],
    }


def _print_mining_summary(result: MiningResult) -> None:
    formats = Counter(transcript.format for transcript in result.transcripts)
    format_counts = ", ".join(f"{number:,} {name}" for name, number in formats.most_common())
    print_line(
        f"Read {format_counts}: {format_count(len(result.sessions), 'session')}."
        if format_counts
        else "Found nothing to read."
    )
    if result.sessions:
        usage = result.usage
        cache = f"{usage.cache_read:,} cache read, {usage.cache_write:,} cache write"
        print_line(f"Tokens: {usage.input:,} input, {cache}, {usage.output:,} output.")
    print_drafts([draft for draft in result.drafts.values() if draft.id in result.added])
    known_count = len(result.drafts) - len(result.added)
    known_text = f" {format_count(known_count, 'incident')} had been mined before." if known_count else ""
    if result.added:
        print_line(
            f"Queued {format_count(len(result.added), 'draft')}.{known_text} Review them with `capkit inbox triage`."
        )
    else:
        print_line(f"Nothing new to queue.{known_text}")
    if not (result.sessions or result.drafts):
        print_line(
            "To read an agent's transcripts, pass their file or directory. `capkit observe` records a receipt manually."
        )


def _serialize_plan(plan: ClassificationPlan) -> dict[str, object]:
    return {
        "agent": plan.agent_spec,
        "drafts": plan.draft_count,
        "requests": len(plan.batches),
        "usage": serialize_usage(plan.usage),
        "cost": plan.cost,
    }


def _format_plan(plan: ClassificationPlan, policy: Policy) -> str:
    if not plan.batches:
        return "No draft needs to be classified."
    cost = "at an unknown price" if plan.cost is None else f"about {format_cost(plan.cost)}"
    return (
        f"Estimate: {format_count(plan.draft_count, 'draft')} in {format_count(len(plan.batches), 'request')} to "
        f"{plan.agent_spec}, about {plan.usage.total:,} tokens, {cost}. "
        f"The cap is {format_cost(policy.max_cost)} or {format_count(policy.max_runs, 'request')}."
    )


@click.command("observe")
@click.argument("note")
@click.option("--kind", required=True, type=click.Choice(RECEIPT_KINDS), help="The type of incident.")
@click.option("--source", required=True, help="A URL, commit or log that shows it. Each source counts once.")
@click.option(
    "--pattern",
    shell_complete=complete_ids_and_patterns,
    help="The pattern that it belongs to. A capability cites the pattern that has its id.",
)
@json_option
def observe_command(note: str, kind: str, source: str, pattern: str | None) -> None:
    """Record a receipt: one observed agent mistake.

    The receipt is stored in this clone, needs no signing key and counts immediately. Secrets, e-mail addresses and
    home paths are redacted.

    \b
    Example:
      capkit observe "Ran pytest, not make check" --kind correction --source "PR 12" --pattern make-check
    """
    observation = record_observation(load_working_snapshot(), note, kind, source, pattern)
    exit_with_findings(
        observation.notes, print_text=lambda: print_observation(observation), **serialize_observation(observation)
    )


@click.command("mine")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False))
@click.option("--family", help="The task family of these sessions, for `capkit report`.  [default: sessions]")
@json_option
def mine_command(paths: tuple[Path, ...], family: str | None) -> None:
    """Draft receipts from transcripts, reports and reverts.

    PATHS are files or directories. With none, reads this repository's history and its agent sessions. Drafts are
    redacted, stay in this clone, and count only after you accept them in `capkit inbox`.

    \b
    Examples:
      capkit mine
      capkit mine session.jsonl reports/junit.xml
    """
    repo = Repository.discover()
    result = mine_drafts(repo, paths)
    log_sessions(repo, result.sessions, family)
    _exit_with_mining_result(result)


@click.group("inbox", invoke_without_command=True)
@click.option("--all", "include_all", is_flag=True, help="Also list promoted, dropped and expired patterns.")
@click.option("--classify", is_flag=True, help="Have the configured agent classify and group the drafts first.")
@click.option("--estimate", "only_estimate", is_flag=True, help="Print the cost of --classify, and call no agent.")
@json_option
@click.pass_context
def inbox_command(context: click.Context, include_all: bool, classify: bool, only_estimate: bool) -> None:
    """List patterns with their counts, and drafts to review.

    Repeated and generalizable drafts come first. --classify prints its cost, then sends the redacted drafts to the
    agent. The answer only labels and sorts them.

    \b
    Examples:
      capkit inbox
      capkit inbox --classify --estimate
      capkit inbox triage
    """
    if context.invoked_subcommand is not None:
        if classify or only_estimate:
            raise click.UsageError("--classify and --estimate cannot be combined with a subcommand")
        return
    snapshot = load_working_snapshot()
    if not (classify or only_estimate):
        exit_with_inbox(snapshot, include_closed=include_all, expiry_days=_EXPIRY_DAYS)
    inbox = read_inbox(snapshot)
    plan = plan_classification(inbox)
    estimate, estimate_text = _serialize_plan(plan), _format_plan(plan, snapshot.config.policy)
    if only_estimate:
        exit_with_findings([], estimate_text, estimate=estimate)
    print_line(estimate_text, err=True)
    if plan.batches and can_prompt():
        click.confirm("Classify them?", default=True, abort=True, err=True)
    findings = classify_drafts(inbox, plan) if plan.batches else []
    exit_with_inbox(
        snapshot, include_closed=include_all, expiry_days=_EXPIRY_DAYS, findings=findings, estimate=estimate
    )


@inbox_command.command("show")
@click.argument("name", shell_complete=complete_pattern_names)
@json_option
def show_item_command(name: str) -> None:
    """Show a pattern's receipts, or a draft's transcript excerpt.

    \b
    Example:
      capkit inbox show make-check
    """
    exit_with_inbox_item(load_working_snapshot(), name)


@inbox_command.command("triage")
def triage_command() -> None:
    """Review the inbox interactively, with one key press per item.

    \b
    Example:
      capkit inbox triage
    """
    if not is_interactive():
        raise InputError("no-terminal", "triage needs a terminal", "use `capkit inbox accept`, `match` and `drop`")
    run_triage(load_working_snapshot())


@inbox_command.command("accept")
@click.argument("drafts", nargs=-1)
@click.option("--all", "include_all", is_flag=True, help="Accept every waiting draft.")
@click.option("--pattern", shell_complete=complete_pattern_names, help="The pattern that they belong to.")
@json_option
def accept_drafts_command(drafts: tuple[str, ...], include_all: bool, pattern: str | None) -> None:
    """Convert mined drafts to receipts.

    \b
    Example:
      capkit inbox accept 3f9a0c --pattern make-check
    """
    if bool(drafts) == include_all:
        raise click.UsageError("pass either draft ids or --all")
    snapshot = load_working_snapshot()
    observations = accept_drafts(snapshot, drafts or [draft.id for draft in read_inbox(snapshot).drafts], pattern)

    def print_text() -> None:
        for observation in observations:
            print_observation(observation)

    exit_with_findings(
        [],
        "" if observations else "No drafts are waiting.",
        print_text=print_text,
        accepted=list(map(serialize_observation, observations)),
    )


@inbox_command.command("match")
@click.argument("pattern", shell_complete=complete_pattern_names)
@click.argument("into", shell_complete=complete_pattern_names)
@json_option
def match_pattern_command(pattern: str, into: str) -> None:
    """Move PATTERN's receipts to the pattern INTO.

    If INTO does not exist, this renames PATTERN.

    \b
    Example:
      capkit inbox match ran-pytest-directly make-check
    """
    merged_pattern = match_pattern(load_working_snapshot(), pattern, into)
    message = (
        f"{into}: {format_count(len(merged_pattern.sightings), 'sighting')}. To undo: `capkit inbox unmatch {pattern}`"
    )
    exit_with_findings([], message, **serialize_pattern(merged_pattern))


@inbox_command.command("unmatch")
@click.argument("pattern", shell_complete=complete_pattern_names)
@json_option
def unmatch_pattern_command(pattern: str) -> None:
    """Undo a match, and move PATTERN's receipts back to it.

    \b
    Example:
      capkit inbox unmatch ran-pytest-directly
    """
    restored = unmatch_pattern(load_working_snapshot(), pattern)
    advice = "If the match was published, `capkit inbox publish` withdraws it for the team."
    exit_with_findings(
        [], f"{pattern}: {format_count(len(restored.sightings), 'sighting')}. {advice}", **serialize_pattern(restored)
    )


@inbox_command.command("drop")
@click.argument("names", nargs=-1, required=True, shell_complete=complete_pattern_names)
@click.option("--reason", required=True, help="The reason for dropping them.")
@json_option
def drop_items_command(names: tuple[str, ...], reason: str) -> None:
    """Close patterns or drafts that need no capability.

    A new sighting reopens a pattern.

    \b
    Example:
      capkit inbox drop flaky-upload --reason "An outage, not the agent"
    """
    closed = drop_items(load_working_snapshot(), names, reason)
    message = f"Dropped {', '.join((*closed.patterns, *closed.drafts))}."
    exit_with_findings([], message, patterns=closed.patterns, drafts=closed.drafts)


@inbox_command.command("expire")
@click.option(
    "--days", type=click.IntRange(0, 36500), default=_EXPIRY_DAYS, show_default=True, help="Minimum age in days."
)
@json_option
def expire_items_command(days: int) -> None:
    """Close old drafts, and old patterns with one sighting.

    \b
    Example:
      capkit inbox expire --days 30
    """
    closed = expire_items(load_working_snapshot(), days)
    counts = f"{format_count(len(closed.patterns), 'lone sighting')} and {format_count(len(closed.drafts), 'draft')}"
    exit_with_findings([], f"Expired {counts}.", patterns=closed.patterns, drafts=closed.drafts)


@inbox_command.command("publish")
@click.argument("patterns", nargs=-1, shell_complete=complete_pattern_names)
@commit_option
@json_option
def publish_receipts_command(patterns: tuple[str, ...], commit: bool) -> None:
    """Share local receipts with the team, in one signed entry.

    \b
    Example:
      capkit inbox publish
    """
    published = publish_receipts(load_working_snapshot(), patterns, commit=commit)
    message = (
        f"Published {format_count(len(published.receipts), 'receipt')}." if published.entry else "Nothing to publish."
    )
    if published.withdrawn:
        message += f" Withdrew {format_count(len(published.withdrawn), 'receipt')} from an earlier pattern."
    if published.entry:
        message += " The team has them once the entry reaches the default branch."
    exit_with_findings(
        [],
        message,
        receipts=[receipt.to_record() for receipt in published.receipts],
        withdrawn=[receipt.to_record() for receipt in published.withdrawn],
        entry=published.entry,
    )
