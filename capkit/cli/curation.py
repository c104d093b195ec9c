"""The `merge`, `promote` and `adopt` commands."""

from collections.abc import Sequence
from functools import partial
from typing import NoReturn
lazy import difflib

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    commit_option,
    complete_capability_ids,
    complete_file_names,
    fresh_option,
    jobs_option,
    json_option,
    load_working_snapshot,
    recover_first,
)
from capkit.cli.output import (
    exit_with_findings,
    print_commit_entries,
    print_line,
    print_table,
    serialize_commit_result,
    truncate_line,
)
from capkit.cli.replay_output import exit_with_outcome, open_author_replay
lazy from capkit.admission.admit import DecisionOutcome
lazy from capkit.admission.maturity import Rediscovery
lazy from capkit.cli.replay_output import print_results_section, serialize_results
lazy from capkit.curation.adopt import (
    AdoptionResult,
    UpstreamChange,
    adopt_capability,
    list_upstream_changes,
    take_upstream_change,
)
lazy from capkit.curation.merge import MergeProposal, apply_merge, propose_merge
lazy from capkit.curation.overlaps import Overlap, OverlapSearch, find_overlaps
lazy from capkit.curation.promote import promote_capability
lazy from capkit.errors import Finding
lazy from capkit.library.layout import get_capability_directory
lazy from capkit.replay.comparison import serialize_result


@click.command("merge")
@click.argument("names", metavar="[ID]...", nargs=-1, type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option(
    "--into", "core", metavar="CORE", type=CAPABILITY_ID, help="Propose a shared core with this id, and its adapters."
)
@click.option(
    "--apply", "proposed", metavar="CORE", type=CAPABILITY_ID, help="Admit a proposed core and supersede the originals."
)
@jobs_option
@fresh_option
@commit_option
@json_option
def merge_command(
    names: tuple[str, ...], core: str | None, proposed: str | None, jobs: int | None, fresh: bool, commit: bool
) -> None:
    """Find overlapping capabilities, or merge them into a core.

    Two capabilities overlap if one passes a guard of the other while the other is absent. A search exits 1 if it
    finds an overlap. --into writes candidates to edit: a core with the shared text, and adapters with the rest.
    --apply replays every guard of the originals before it supersedes them.

    \b
    Examples:
      capkit merge
      capkit merge api-tests web-tests --into tests
      capkit merge --apply tests
    """
    if proposed is not None and (names or core is not None):
        raise click.UsageError("--apply cannot be used with an ID or --into")

    snapshot = load_working_snapshot()
    if proposed is not None:
        with open_author_replay(snapshot, jobs, fresh) as replay:
            outcome = apply_merge(snapshot, proposed, replay, commit=commit)
        exit_with_outcome(outcome)
    if core is not None:
        with open_author_replay(snapshot, jobs, fresh) as replay:
            proposal = propose_merge(snapshot, names, core, replay)
        _exit_with_proposal(proposal)
    with open_author_replay(snapshot, jobs, fresh) as replay:
        search = find_overlaps(snapshot, names, replay)
    _exit_with_search(search)


def _exit_with_search(search: OverlapSearch) -> NoReturn:
    findings = list(search.findings)
    for first, second in (overlap.capabilities for overlap in search.overlaps):
        fix = f"run `capkit merge {first} {second} --into CORE`"
        findings.append(Finding(get_capability_directory(first), 1, "overlap", f"{first} and {second} overlap", fix))
    exit_with_findings(
        findings,
        f"No overlap found. Capabilities searched in full: {len(search.searched)}.",
        print_text=lambda: _print_search(search),
        overlaps=[_serialize_overlap(overlap) for overlap in search.overlaps],
        searched=search.searched,
        not_reached=search.not_reached,
    )


def _serialize_overlap(overlap: Overlap) -> dict[str, object]:
    results = [{"passed_by": result.comparison.subject.id} | serialize_result(result) for result in overlap.results]
    return {
        "capabilities": overlap.capabilities,
        "results": results,
        "rediscovery": _serialize_rediscovery(overlap.rediscovery),
    }


def _print_search(search: OverlapSearch) -> None:
    for overlap in search.overlaps:
        print_line(" and ".join(overlap.capabilities), bold=True)
        for result in overlap.results:
            with_count, without_count = (f"{arm.passes}/{arm.trials}" for arm in (result.with_arm, result.without_arm))
            counts = f"{with_count} with it, {without_count} without"
            print_line(f"  {result.comparison.subject.id} passes {result.comparison.name} ({counts})")
        _print_rediscovery(overlap.rediscovery)
        print_line()
    if search.not_reached:
        print_line("Not reached, or not in full:", bold=True)
        print_table(list(search.not_reached.items()), "  ")


def _exit_with_proposal(proposal: MergeProposal) -> NoReturn:
    def print_text() -> None:
        print_results_section(proposal.results)
        for index, successor in enumerate(proposal.written):
            print_line(f"Wrote {successor.directory}/ ({'adapter' if index else 'core'})")
        if proposal.rediscovery:
            _print_rediscovery(proposal.rediscovery)

    names = [successor.id for successor in proposal.written]
    exit_with_findings(
        proposal.findings,
        f"Next: read and edit the text, then run `capkit merge --apply {names[0]}`." if names else "",
        print_text=print_text,
        core=names[0] if names else None,
        adapters=names[1:],
        results=serialize_results(proposal.results),
        rediscovery=_serialize_rediscovery(proposal.rediscovery) if proposal.rediscovery else None,
    )


def _serialize_rediscovery(rediscovery: Rediscovery) -> dict[str, object]:
    origins = [
        {"capability": origin.capability, "author": origin.author, "sources": origin.sources}
        for origin in rediscovery.discoveries
    ]
    return {"independent": rediscovery.independent, "discoveries": origins}


def _print_rediscovery(rediscovery: Rediscovery) -> None:
    independent = "Rediscovered independently, by different authors on different cases:"
    print_line(f"  {independent if rediscovery.independent else 'No independent rediscovery is shown:'}")
    rows = [
        (
            origin.capability,
            origin.author or "author unknown",
            truncate_line("; ".join(origin.sources)) or "no receipts",
        )
        for origin in rediscovery.discoveries
    ]
    print_table(rows, "    ")


@click.command("promote")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--to", type=click.Choice(["personal", "project", "organization", "ecosystem"]), help="The target scope.")
@jobs_option
@fresh_option
@commit_option
@json_option
def promote_command(name: str, to: str | None, jobs: int | None, fresh: bool, commit: bool) -> None:
    """Promote a capability to the next scope.

    The scopes are ephemeral, personal, project, organization and ecosystem, in order of increasing requirements. If
    several signatures are required, each signer runs this command; it exits 1 until the last one has signed.

    \b
    Example:
      capkit promote run-tests --to organization
    """
    snapshot = load_working_snapshot()
    with open_author_replay(snapshot, jobs, fresh) as replay:
        promotion = promote_capability(snapshot, name, to, replay, commit=commit)
    outcome = promotion.outcome

    def print_text() -> None:
        print_results_section(outcome.results)
        if outcome.recorded:
            print_commit_entries(outcome.recorded)

    exit_with_findings(
        outcome.findings,
        f"{promotion.capability} now has {promotion.scope} scope.",
        print_text=print_text,
        capability=promotion.capability,
        scope=promotion.scope,
        promoted=promotion.promoted,
        results=serialize_results(outcome.results),
        **serialize_commit_result(outcome.recorded),
    )


@click.command("adopt")
@click.argument("source", metavar="[URL_OR_PATH]", required=False, shell_complete=complete_file_names)
@click.argument("name", metavar="[ID]", required=False, type=CAPABILITY_ID)
@click.option(
    "--commit", metavar="SHA", help="The full id of the library's commit. With --update, by default its latest."
)
@click.option("--as", "local_name", metavar="ID", type=CAPABILITY_ID, help="The id to use in this repository.")
@click.option("--trust", multiple=True, metavar="ENTRY", help="Full id of the library's first or recovery entry.")
@click.option("--list", "list_changes", is_flag=True, help="List the libraries' updates and retirements.")
@click.option(
    "--update",
    metavar="ID",
    type=CAPABILITY_ID,
    shell_complete=complete_capability_ids,
    help="Replay the library's update or retirement of this capability, then take it.",
)
@jobs_option
@json_option
@recover_first
def adopt_command(
    source: str | None,
    name: str | None,
    commit: str | None,
    local_name: str | None,
    trust: tuple[str, ...],
    list_changes: bool,
    update: str | None,
    jobs: int | None,
) -> None:
    """Copy a capability from a library, or take its updates.

    Verifies that library's ledger and writes a candidate. The candidate is not executed, built or routed until you
    replay and admit it in this repository.

    \b
    Examples:
      capkit adopt ../library run-tests --commit "$(git -C ../library rev-parse main)"
      capkit adopt --list
      capkit adopt --update run-tests
    """
    commit = commit and commit.lower()
    if source and name and commit and not (list_changes or update):
        _exit_with_adoption(adopt_capability(load_working_snapshot(), source, name, commit, local_name or name, trust))
    if list_changes and not (source or commit or local_name or update):
        _exit_with_upstream_changes(*list_upstream_changes(load_working_snapshot(), trust))
    if update and not (source or local_name or list_changes):
        open_replay = partial(open_author_replay, jobs=jobs, fresh=False)
        _exit_with_update(*take_upstream_change(load_working_snapshot(), update, commit, trust, open_replay))
    raise click.UsageError("pass either URL_OR_PATH, ID and --commit, or --list, or --update ID")


def _serialize_upstream_change(change: UpstreamChange) -> dict[str, object]:
    source = change.local.contract["adopted_from"]["source"]
    return {
        "id": change.local.id,
        "status": change.status,
        "reason": change.reason,
        "source": source,
        "upstream_commit": change.commit,
    }


def _print_upstream_change(change: UpstreamChange) -> None:
    reason = f": {truncate_line(change.reason)}" if change.reason else ""
    print_line(f"{change.local.id} is {change.status} at {change.commit[:12]}{reason}")
    if change.version:
        for line in difflib.ndiff(change.local.text.splitlines(), change.version.text.splitlines()):
            if line.startswith(("+", "-")):
                print_line(f"    {line}")


def _exit_with_upstream_changes(changes: Sequence[UpstreamChange], findings: Sequence[Finding]) -> NoReturn:
    def print_text() -> None:
        for change in changes:
            _print_upstream_change(change)
            if change.status in ("updated", "retired"):
                print_line(f"  take it: capkit adopt --update {change.local.id} --commit {change.commit}")

    message = "" if changes else "No capability here is adopted from a library."
    exit_with_findings(findings, message, print_text=print_text, changes=list(map(_serialize_upstream_change, changes)))


def _exit_with_update(change: UpstreamChange, outcome: DecisionOutcome) -> NoReturn:
    def print_text() -> None:
        _print_upstream_change(change)
        print_results_section(outcome.results)
        if outcome.recorded:
            print_commit_entries(outcome.recorded)

    local = change.local
    next_step = (
        f"Wrote {local.directory}/. Next: read it, then run `capkit admit {local.id}`, which reuses these trials."
    )
    exit_with_findings(
        outcome.findings,
        next_step if change.status == "updated" else "",
        print_text=print_text,
        changes=[_serialize_upstream_change(change)],
        results=serialize_results(outcome.results),
        **serialize_commit_result(outcome.recorded),
    )


def _exit_with_adoption(adoption: AdoptionResult) -> NoReturn:
    candidate = adoption.candidate
    provenance = candidate.contract["adopted_from"]

    def print_text() -> None:
        if adoption.first_use:
            print_line(f"First use of this library. Pinned its ledger at {', '.join(provenance['roots'])}")
        print_line(f"Wrote {candidate.directory}/, with {len(candidate.inline_receipts)} receipts from the library")

    exit_with_findings(
        adoption.findings,
        f"Next: read it, then run `capkit admit {candidate.id}` to replay it here.",
        print_text=print_text,
        capability=candidate.id,
        adopted_from=provenance,
        first_use=adoption.first_use,
    )
