"""The `audit` command."""

import json
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    commit_option,
    complete_capability_ids,
    fresh_option,
    jobs_option,
    json_option,
    load_working_snapshot,
    scheduler_option,
)
from capkit.cli.output import (
    exit_with_findings,
    format_count,
    format_table,
    print_commit_entries,
    print_findings,
    print_in_text_mode,
    print_line,
    print_result,
    print_table,
    truncate_line,
)
from capkit.errors import ExitCode, RefusedError
lazy from capkit.audit.apply import (
    apply_audit_plan,
    check_apply_preconditions,
    plan_audit_changes,
    preview_audit_plan,
    read_audit_report,
    serialize_audit_report,
)
lazy from capkit.audit.budget import AuditEstimate
lazy from capkit.audit.report import NEXT_STEP_BY_DIAGNOSIS, AuditReport, AuditRow
lazy from capkit.audit.restore import audit_retired
lazy from capkit.audit.session import AuditOptions, AuditSession, open_audit_replayer, run_offline_audit
lazy from capkit.audit.shards import MAX_SHARDS, ShardRun, combine_shards, encode_shard, run_shard
lazy from capkit.cli.replay_output import format_cost, open_progress_display, serialize_estimate
lazy from capkit.economics.telemetry import format_amount
lazy from capkit.instructions.locations import get_file_kind
lazy from capkit.recording.writer import CommitResult
lazy from capkit.replay.latest_verdicts import save_verdict
lazy from capkit.reports.ci import render_audit_markdown
lazy from capkit.scan.scanner import OUTCOME_PRECEDENCE, build_scan_report
lazy from capkit.state.snapshot import Snapshot
lazy from capkit.storage import write_atomically

_MAX_UNTESTED_ROWS = 10
_MAX_TEXT_WIDTH, _MAX_REASON_WIDTH = 100, 200
_DIFF_COLOURS = {"+": "green", "-": "red"}
_FILE_TYPE = click.Path(dir_okay=False, path_type=Path)
_CONFLICTING_OPTIONS = {
    "apply": ("offline", "retired"),
    "only_estimate": ("apply", "offline", "retired", "from_file", "outputs", "shard", "combine"),
    "offline": ("retired", "fresh", "scheduler"),
    "from_file": ("names", "offline", "retired", "fresh", "outputs", "scheduler"),
    "combine": ("offline", "retired", "from_file", "shard"),
    "shard": ("apply", "offline", "retired", "from_file"),
}
_NEXT_STEP_BY_ROUND = {
    1: "pass every shard's file to `capkit audit --combine`, or first to `capkit audit --shard 1/1 --after`",
    2: "pass this file and the first round's to each `capkit audit --shard I/N --after`",
    3: "pass the files of all three rounds to `capkit audit --combine`, which advises",
}


def _parse_shard(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None

    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if match and 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        return int(match[1]), int(match[2])
    raise click.BadParameter(f"write I/N, such as 2/4, with I from 1 to N, and N at most {MAX_SHARDS}")


def _validate_output_files(
    _context: click.Context, _option: click.Parameter, files: tuple[Path, ...]
) -> tuple[Path, ...]:
    for file in files:
        if file.suffix.lower() not in (".json", ".md") or get_file_kind(file.as_posix()):
            raise click.BadParameter("name a .json or .md file that no agent reads, such as audit.md")
    return files


@click.command("audit")
@click.argument("names", metavar="[ID]...", nargs=-1, type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--apply", is_flag=True, help="Retire as advised, and activate inherited capabilities that help.")
@click.option(
    "--from", "from_file", type=_FILE_TYPE, help="Read the results from an audit's JSON file, and run no trials."
)
@click.option("--retired", is_flag=True, help="Test the retired capabilities, to see which are needed again.")
@click.option("--offline", is_flag=True, help="Use no model: list costs, dead paths and commands, and near-duplicates.")
@click.option(
    "--estimate", "only_estimate", is_flag=True, help="Print the expected cost and saving, and run no trials."
)
@click.option("--max-runs", type=click.IntRange(1), help="Start at most this many runs. Overrides policy.max_runs.")
@click.option(
    "--output",
    "outputs",
    type=_FILE_TYPE,
    multiple=True,
    callback=_validate_output_files,
    help="Also write a .json or .md report.",
)
@click.option(
    "--shard",
    metavar="I/N",
    callback=_parse_shard,
    help="Test part I of N of the library, and write --output FILE.json.",
)
@click.option(
    "--after", is_flag=True, help="With --shard: run the next round. Pass the earlier rounds' files instead of IDs."
)
@click.option("--combine", is_flag=True, help="Finish an audit from its shard files. Pass them instead of IDs.")
@click.option("--share-caps", is_flag=True, help="No effect: --shard and --combine always share the caps.")
@scheduler_option
@jobs_option
@fresh_option
@commit_option
@json_option
def audit_command(
    *,
    names: tuple[str, ...],
    apply: bool,
    from_file: Path | None,
    retired: bool,
    offline: bool,
    only_estimate: bool,
    max_runs: int | None,
    outputs: tuple[Path, ...],
    shard: tuple[int, int] | None,
    after: bool,
    combine: bool,
    share_caps: bool,
    scheduler: str | None,
    jobs: int | None,
    fresh: bool,
    commit: bool,
) -> None:
    """Replay the library and find capabilities to retire.

    Verifies the ledger, replays each capability together with the rest of the library, and advises keep, retire,
    review, repair or guard. Exit status: 1 if a capability should be retired; 3 if the agent could not run, a control
    failed or a cap was reached. At a cap, --apply applies what is confirmed, and a rerun continues.

    \b
    Examples:
      capkit audit --output audit.md
      capkit audit --apply
      capkit audit --shard 1/2 --output shard-1.json
      capkit audit --combine shard-1.json shard-2.json
      capkit audit --shard 1/1 --output removal.json --after shard-1.json shard-2.json
    """
    _check_option_combinations(click.get_current_context())
    snapshot, options = (
        load_working_snapshot(),
        AuditOptions(max_runs=max_runs, scheduler=scheduler, jobs=jobs, fresh=fresh),
    )
    if apply:
        check_apply_preconditions(snapshot)
    if from_file or offline:
        report = read_audit_report(snapshot, from_file) if from_file else run_offline_audit(snapshot, names)
        _exit_with_report(snapshot, report, outputs, apply=apply, commit=commit)
    if only_estimate:
        with open_audit_replayer(snapshot, replace(options, scheduler=None)) as replayer:
            estimate = AuditSession(snapshot, names, replayer).estimate_audit()
        print_result({"estimate": _serialize_estimate(estimate)}, lambda: _print_estimate(estimate))
        return
    with open_progress_display() as progress, open_audit_replayer(snapshot, options, progress) as replayer:
        # With --after and --combine, the positional arguments are files.
        if shard:
            outcome: ShardRun | AuditReport = run_shard(snapshot, replayer, *shard, list(map(Path, names)))
        elif combine:
            outcome = combine_shards(snapshot, replayer, list(map(Path, names)))
        elif retired:
            outcome = audit_retired(snapshot, names, replayer)
        else:
            session = AuditSession(snapshot, names, replayer)
            if session.comparisons:
                print_in_text_mode(lambda: _print_estimate(session.estimate_audit()))
            outcome = session.run_audit()
    if isinstance(outcome, ShardRun):
        _exit_with_shard(outcome, outputs[0])
    _exit_with_report(snapshot, outcome, outputs, apply=apply, commit=commit)


def _add_scan_details(snapshot: Snapshot, report: AuditReport) -> AuditReport:
    """Return `report` with the text, location and session counts of each capability, as `capkit scan` finds them."""
    scanned = {
        item.rule.capability.id: item for item in reversed(build_scan_report(snapshot).rules) if item.rule.capability
    }

    def add_details(row: AuditRow) -> AuditRow:
        subject = snapshot.library.capabilities.get(row.capability)
        if subject is None:
            return row
        item = scanned.get(row.capability)
        file, line = (item.rule.file, item.rule.line) if item else (subject.path, subject.get_line())
        counts: dict[str, int] = {outcome: item.counts[outcome] if item else 0 for outcome in OUTCOME_PRECEDENCE}
        return replace(row, text=subject.text.strip(), file=file, line=line, session_counts=counts)

    return replace(report, rows=list(map(add_details, report.rows)))


def _exit_with_report(
    snapshot: Snapshot, report: AuditReport, outputs: Sequence[Path], *, apply: bool, commit: bool
) -> NoReturn:
    """Print `report` and write it to each of `outputs`. If `apply` is set and the audit is valid, apply it."""
    report = _add_scan_details(snapshot, report)
    for row in report.rows:
        save_verdict(snapshot.repo, row.capability, row.digest, row.verdict, row.evidence)
    document = serialize_audit_report(snapshot, report)
    print_in_text_mode(lambda: _print_report(report))
    for file in outputs:
        _write_report(file, snapshot, report, document)
    if not (apply and report.is_valid):
        print_result(document, lambda: _print_next_step(report))
        sys.exit(report.exit_code)
    commits = _confirm_and_apply(snapshot, report, commit=commit)
    document["entries"] = [entry.id for result in commits for entry in result.entries]
    document["commit"] = commits[-1].commit_id if commits else None
    print_result(document, lambda: _print_commits(commits))
    sys.exit(ExitCode.UNDECIDED if report.exit_code == ExitCode.UNDECIDED else ExitCode.OK)


def _exit_with_shard(shard_run: ShardRun, file: Path) -> NoReturn:
    shard, verdicts = shard_run.shard, shard_run.verdicts
    write_atomically(file, encode_shard(shard))
    rows = [(name, verdict or "-") for name, verdict in verdicts.items()]
    exit_with_findings(
        shard_run.findings,
        f"Wrote shard {shard.name} to {file}, after {shard.runs:,} runs. Next: {_NEXT_STEP_BY_ROUND[shard.round]}.",
        print_text=lambda: print_table([("capability", "verdict"), *rows] if rows else []),
        shard=f"{shard.index}/{shard.count}",
        round=shard.round,
        results=[{"capability": name, "verdict": verdict} for name, verdict in verdicts.items()],
        runs=shard.runs,
    )


def _check_option_combinations(context: click.Context) -> None:
    set_options = {item.name: item.opts[0] for item in context.command.params if context.params.get(item.name or "")}
    for name, others in _CONFLICTING_OPTIONS.items():
        if name in set_options and (other := next((other for other in others if other in set_options), None)):
            raise click.UsageError(
                f"{set_options[name]} cannot be used with {'an ID' if other == 'names' else set_options[other]}"
            )
    for name in set_options.keys() & {"combine", "after"}:
        if "names" not in set_options:
            raise click.UsageError(f"{set_options[name]} needs every shard's file")
    if "after" in set_options and "shard" not in set_options:
        raise click.UsageError("--after needs --shard I/N")
    if "share_caps" in set_options and not set_options.keys() & {"shard", "combine"}:
        raise click.UsageError("--share-caps needs --shard I/N or --combine")
    if "shard" in set_options and "names" in set_options and "after" not in set_options:
        raise click.UsageError("--shard cannot be used with an ID; for the files of earlier rounds, add --after")
    if "shard" in set_options and [file.suffix.lower() for file in context.params["outputs"]] != [".json"]:
        raise click.UsageError("--shard needs one --output FILE.json")


def _confirm_and_apply(snapshot: Snapshot, report: AuditReport, *, commit: bool) -> list[CommitResult]:
    plan = plan_audit_changes(snapshot, report.rows)
    if not plan.pending_entries:
        print_line("Nothing to apply.")
        return []
    print_line()
    for line in preview_audit_plan(snapshot, plan):
        print_line(line, fg=_DIFF_COLOURS.get(line[:1]))
    if sys.stdin.isatty():
        print_line("\n".join(decision.subject for decision in plan.pending_entries), bold=True)
        if not click.confirm("Sign these?", err=True):
            raise RefusedError("declined", "nothing was changed", "")
    return apply_audit_plan(snapshot, plan, commit=commit)


def _write_report(file: Path, snapshot: Snapshot, report: AuditReport, document: dict[str, Any]) -> None:
    is_json = file.suffix.lower() == ".json"
    text = json.dumps(document, indent=2) + "\n" if is_json else render_audit_markdown(report, snapshot.config.agents)
    write_atomically(file, text.encode(errors="replace"))
    print_line(f"Wrote {file}")


def _serialize_estimate(estimate: AuditEstimate) -> dict[str, object]:
    return serialize_estimate(estimate.bounds) | {
        "expected_runs": estimate.runs,
        "expected_cost": estimate.cost,
        "price_measured": estimate.is_price_measured,
        "expected_hours": round(estimate.hours, 3),
        "expected_commands": estimate.command_count,
        "expected_tokens_saved": estimate.expected_tokens_saved,
        "most_tokens_saved": estimate.max_tokens_saved,
        "expected_saving": estimate.expected_saving,
        "most_saving": estimate.max_saving,
        "unit": estimate.unit,
        "horizon_days": estimate.horizon_days,
        "costs_more_than_saving": estimate.costs_more_than_saving,
    }


def _print_estimate(estimate: AuditEstimate) -> None:
    def format_saving(tokens: int, amount: Decimal | None) -> str:
        if amount is None:
            return f"{tokens:,} tokens"
        value = format_cost(amount) if estimate.unit == "USD" else f"{format_amount(amount)} {estimate.unit}"
        return f"{tokens:,} tokens ({value})"

    duration = (
        f"{estimate.hours:.1f} hours" if estimate.hours >= 1 else format_count(math.ceil(60 * estimate.hours), "minute")
    )
    basis = "" if estimate.is_price_measured else " at an assumed price"
    print_line(f"Estimate: about {estimate.runs:,} runs, {format_cost(estimate.cost)}{basis}, {duration}.", dim=True)
    if estimate.command_count > 1:
        print_line(
            f"The caps divide that into about {estimate.command_count} commands; each continues the last.", dim=True
        )
    if estimate.max_tokens_saved:
        expected = format_saving(estimate.expected_tokens_saved, estimate.expected_saving)
        maximum = format_saving(estimate.max_tokens_saved, estimate.max_saving)
        print_line(
            f"Saving per request, over {estimate.horizon_days} days: about {expected}, at most {maximum}.", dim=True
        )
    if estimate.costs_more_than_saving:
        advice = "audit only the largest capabilities by id, or remove one by decision with `capkit retire`"
        print_line(f"The evidence costs more than it can save in tokens: {advice}.", fg="yellow")


def _print_report(report: AuditReport) -> None:
    tested = [row for row in report.rows if _is_tested(row)]
    untested = [row for row in report.rows if not _is_tested(row)]
    if rows := [*tested, *untested[:_MAX_UNTESTED_ROWS]]:
        _print_rows(rows)
    if hidden := untested[_MAX_UNTESTED_ROWS:]:
        print_line(f"and {len(hidden)} more, cheaper and not tested; --json lists them", dim=True)
    print_line()
    print_findings(report.findings)
    _print_diagnosis_steps(report)
    if report.not_reached:
        names = truncate_line(", ".join(report.not_reached), 400)
        print_line(f"Not reached ({len(report.not_reached)}): {names}", fg="yellow")
    cost_text = f", {format_cost(report.cost)}" if report.cost else ""
    print_line(report.summary + (f" {report.runs:,} runs{cost_text}." if report.runs else ""), bold=True)


def _print_rows(rows: Sequence[AuditRow]) -> None:
    """Print a table of `rows`, with the location and text of each capability on a line below its row."""
    header = ("capability", "advice", "verdict", "tokens", "evidence")
    cells = [
        (row.capability, row.action, row.verdict or "-", f"{row.tokens:>6,}", _format_evidence(row)) for row in rows
    ]
    header_line, *lines = format_table([header, *cells])
    print_line(header_line)
    for row, line in zip(rows, lines, strict=True):
        print_line(line)
        if row.file:
            print_line(f"  {row.file}:{row.line}  {truncate_line(row.text, _MAX_TEXT_WIDTH)}", dim=True)


def _format_evidence(row: AuditRow) -> str:
    return truncate_line(row.reason, _MAX_REASON_WIDTH) + row.format_remarks()


def _print_diagnosis_steps(report: AuditReport) -> None:
    for diagnosis, step in NEXT_STEP_BY_DIAGNOSIS.items():
        if names := [row.capability for row in report.rows if row.diagnosis == diagnosis]:
            print_line(f"{truncate_line(', '.join(names), _MAX_REASON_WIDTH)}: {step}")


def _is_tested(row: AuditRow) -> bool:
    return row.verdict is not None or row.action == "repair"


def _print_next_step(report: AuditReport) -> None:
    if any(row.evidence and row.action in ("review", "repair") for row in report.rows):
        print_line("`capkit trials ID` shows the answers behind a result.")
    if report.retirements or any(row.activates for row in report.rows):
        print_line("Next: run this again with --apply, which shows the change, then signs and commits it.")
    elif any(row.action == "guard" for row in report.rows):
        print_line("Next: `capkit draft` has the model write guards, most expensive capability first.")


def _print_commits(commits: Sequence[CommitResult]) -> None:
    for result in commits:
        print_commit_entries(result)
