"""The read-only commands `list`, `show`, `log`, `graph` and `verify`."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NoReturn

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    complete_capability_ids,
    complete_recorded_ids,
    json_option,
    load_working_snapshot,
)
from capkit.cli.output import (
    exit_with_findings,
    print_findings,
    print_line,
    print_result,
    print_table,
    serialize_findings,
    truncate_line,
)
from capkit.errors import Finding, filter_blocking
lazy from capkit.admission.maturity import Maturity, get_maturity
lazy from capkit.documents.yaml_parser import dump_yaml
lazy from capkit.ledger.chain import Ledger
lazy from capkit.ledger.entry import Entry
lazy from capkit.library.graph import find_dependents
lazy from capkit.recording.messages import format_entry_details
lazy from capkit.recording.verification import verify_snapshot
lazy from capkit.reports.graph import build_graph, render_mermaid_lines, render_tree_lines
lazy from capkit.state.personal import read_personal_library
lazy from capkit.state.queries import (
    CapabilityDetails,
    CapabilityRow,
    get_capability_details,
    get_ledger_at,
    get_personal_details,
    list_capability_entries,
    list_capability_rows,
    list_personal_rows,
    require_ledger,
    resolve_capability_id,
)
lazy from capkit.state.snapshot import derive_recorded_states


@click.command("list")
@json_option
def list_command() -> None:
    """List the capabilities and their states.

    \b
    Example:
      capkit list
    """
    snapshot = load_working_snapshot()
    personal = read_personal_library(snapshot)
    rows = [*list_capability_rows(snapshot), *list_personal_rows(personal)]
    project_findings = [*snapshot.summary.findings, *snapshot.library.findings]
    findings = [*project_findings, *personal.findings]

    def print_text() -> None:
        if rows:
            _print_capability_rows(rows)
        elif not project_findings:
            print_line("There are no capabilities yet. `capkit import` adopts yours, and `capkit new` starts one.")
        print_findings(findings, err=True)

    capabilities = [
        {"id": row.id, "state": row.state, "goal": row.goal, "guards": row.guards, "stale": row.stale} for row in rows
    ]
    print_result({"capabilities": capabilities} | serialize_findings(findings), print_text)
    sys.exit(1 if project_findings else 0)


def _print_capability_rows(rows: Sequence[CapabilityRow]) -> None:
    cells = [
        (row.id, row.state + ", stale" * row.stale, str(row.guards or "-"), truncate_line(row.goal, 70)) for row in rows
    ]
    print_table([("ID", "STATE", "GUARDS", "GOAL"), *cells])
    if inherited_count := sum(row.state == "inherited" for row in rows):
        next_step = "`capkit draft` writes guards, and `capkit audit` runs them."
        print_line(f"\n{inherited_count} inherited and not yet proven. {next_step}")


@click.command("show")
@click.argument("name", metavar="[ID]", required=False, type=CAPABILITY_ID, shell_complete=complete_recorded_ids)
@click.option("--at", metavar="ENTRY", help="Show the state at this ledger entry; with no ID, of the entire library.")
@json_option
def show_command(name: str | None, at: str | None) -> None:
    """Show a capability's contract, text and evidence.

    \b
    Examples:
      capkit show run-tests
      capkit show run-tests --at 3f9a61c2
      capkit show --at 3f9a61c2
    """
    if name is None and at is None:
        raise click.UsageError("pass an ID or --at ENTRY; `capkit list` shows the current library")
    snapshot = load_working_snapshot()
    ledger = require_ledger(snapshot)
    past_ledger = get_ledger_at(ledger, ledger.find_entry(at)) if at else None
    if name is None:
        _exit_with_library(past_ledger or ledger, ledger.findings)
    personal_details = None if past_ledger else get_personal_details(snapshot, name)
    details = personal_details or get_capability_details(snapshot, resolve_capability_id(snapshot, name), past_ledger)
    capability = None if past_ledger else snapshot.library.capabilities.get(details.id)
    maturity = get_maturity(snapshot, capability) if capability else None
    _exit_with_capability(details, maturity, past_ledger or ledger, ledger.findings)


def _exit_with_library(ledger: Ledger, findings: Sequence[Finding]) -> NoReturn:
    rows = [
        {"id": name, "state": recorded.state, "digest": recorded.digest, "entry": recorded.entry_id}
        for name, recorded in sorted(derive_recorded_states(ledger.entries).items())
    ]
    exit_with_findings(
        findings,
        "" if rows else "The library was empty.",
        print_text=lambda: print_table([(row["id"], row["state"], f"since {row['entry'][:12]}") for row in rows]),
        capabilities=rows,
    )


def _exit_with_capability(
    details: CapabilityDetails, maturity: Maturity | None, ledger: Ledger, ledger_findings: Sequence[Finding]
) -> NoReturn:
    capability = details.capability
    guards = (*capability.guards, *capability.monitors) if capability else ()

    def print_text() -> None:
        print_line(f"{details.id}: {details.state}", bold=True)
        if maturity:
            counts = f"edits: {maturity.edits}, rewrites: {maturity.rewrites}"
            print_line(f"Maturity: {maturity.stage}; {maturity.reason} ({counts})")
        if capability:
            _print_section("Contract", dump_yaml(dict(capability.contract)))
            _print_section("Text", capability.text)
            guard_lines = (f"{guard.name} ({guard.kind}): {guard.prompt}".strip() for guard in guards)
            _print_section("Guards", "\n".join(guard_lines) or "None.")
        print_line()
        _print_entries(ledger, details.entries)

    exit_with_findings(
        [*ledger_findings, *details.findings],
        "" if details.entries else "The ledger has no entry about it yet.",
        print_text=print_text,
        id=details.id,
        state=details.state,
        digest=details.digest,
        contract=capability and capability.contract,
        text=capability and capability.text,
        guards=[{"name": guard.name, "kind": guard.kind, "prompt": guard.prompt} for guard in guards],
        maturity=_serialize_maturity(maturity) if maturity else None,
        entries=_serialize_entries(ledger, details.entries),
    )


def _serialize_maturity(maturity: Maturity) -> dict[str, object]:
    return {"stage": maturity.stage, "reason": maturity.reason, "edits": maturity.edits, "rewrites": maturity.rewrites}


def _print_section(title: str, text: str) -> None:
    print_line(f"\n{title}", bold=True)
    print_line("\n".join(f"  {line}".rstrip() for line in text.strip("\n").split("\n")))


@click.command("log")
@click.argument("name", metavar="[ID]", required=False, type=CAPABILITY_ID, shell_complete=complete_recorded_ids)
@click.option("--limit", "-n", type=click.IntRange(1), help="Show only this many entries.")
@json_option
def log_command(name: str | None, limit: int | None) -> None:
    """Show the ledger's decisions and evidence, newest first.

    \b
    Examples:
      capkit log -n 10
      capkit log run-tests
    """
    snapshot = load_working_snapshot()
    ledger = require_ledger(snapshot)
    history = list_capability_entries(ledger, resolve_capability_id(snapshot, name)) if name else ledger.recorded
    entries = history[::-1][:limit]
    exit_with_findings(
        ledger.findings,
        print_text=lambda: _print_entries(ledger, entries) if entries else print_line("No entry yet."),
        entries=_serialize_entries(ledger, entries),
    )


def _print_entries(ledger: Ledger, entries: Sequence[Entry]) -> None:
    effective_entries = set(ledger.entries)
    for index, entry in enumerate(entries):
        if index:
            print_line()
        print_line(f"{entry.id[:12]}  {entry.subject}", bold=True)
        signature_line = f"Signed by {ledger.get_signer_name(entry)} on {_get_entry_time(entry):%Y-%m-%d %H:%M} UTC"
        print_line("\n".join(f"  {line}" for line in (signature_line, *format_entry_details(entry))))
        if withdrawal := ledger.withdrawn.get(entry.id):
            print_line(f"  No longer in force: see {withdrawal.id[:12]}", fg="yellow")
        elif entry not in effective_entries:
            print_line("  Not in force: run `capkit verify` for the reason", fg="red")


def _serialize_entries(ledger: Ledger, entries: Sequence[Entry]) -> list[dict[str, object]]:
    effective_entries = set(ledger.entries)
    return [
        {
            **entry.body,
            "id": entry.id,
            "parents": entry.parents,
            "subject": entry.subject,
            "signer": ledger.get_signer_name(entry),
            "signing_key": entry.signer,
            "time": _get_entry_time(entry).isoformat(),
            "in_force": entry in effective_entries,
            "withdrawn_by": withdrawal.id if (withdrawal := ledger.withdrawn.get(entry.id)) else None,
        }
        for entry in entries
    ]


def _get_entry_time(entry: Entry) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(seconds=entry.time)


@click.command("graph")
@click.argument("name", metavar="[ID]", required=False, type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
@json_option
def graph_command(name: str | None, mermaid: bool) -> None:
    """Show the edges between capabilities, or one's dependents.

    \b
    Examples:
      capkit graph
      capkit graph build-summary
      capkit graph --mermaid > graph.mmd
    """
    snapshot = load_working_snapshot()
    _ = snapshot.config  # Raises if capkit is not set up.
    focus = snapshot.get_capability(name).id if name else None
    graph = build_graph(snapshot, focus)
    dependents = find_dependents(snapshot.library.capabilities, focus) if focus else []
    print_findings(snapshot.library.findings, err=True)

    def print_text() -> None:
        if mermaid:
            print_line("\n".join(render_mermaid_lines(graph)))
            return
        print_line("\n".join(render_tree_lines(graph)) or "The library is empty.")
        if focus:
            print_line(f"\nWhat depends on {focus}: {', '.join(dependents) or 'nothing'}")

    document = {
        "nodes": [{"id": node.id, "state": node.state, "stale": node.stale_reason} for node in graph.nodes.values()],
        "edges": [{"source": edge.source, "kind": edge.kind, "target": edge.target} for edge in graph.edges],
    }
    print_result(document | ({"dependents": dependents} if focus else {}), print_text)


@click.command("verify")
@click.option("--base", metavar="REF", help="Also check that a merge into REF would only append to its ledger.")
@json_option
def verify_command(base: str | None) -> None:
    """Verify the ledger's chain, signatures and library digests.

    \b
    Examples:
      capkit verify
      capkit verify --base origin/main
    """
    verification = verify_snapshot(load_working_snapshot(), base)
    outcomes = [
        (check, "failed" if filter_blocking(check.findings) else "passed" if check.ran else "not run")
        for check in verification.checks
    ]

    def print_text() -> None:
        print_table([(check.name, outcome, check.detail) for check, outcome in outcomes])
        print_line()

    skipped_names = " and the ".join(check.name for check in verification.skipped)
    partial_message = f"No fault found, but that is a partial result: the {skipped_names} check did not run."
    exit_with_findings(
        verification.findings,
        partial_message if skipped_names else "The ledger is fully verified.",
        print_text=print_text,
        checks=[
            {"name": check.name, "ran": check.ran, "outcome": outcome, "detail": check.detail}
            for check, outcome in outcomes
        ],
        complete=verification.complete,
    )
