"""The `record`, `report` and `bench` commands."""

from pathlib import Path
from typing import BinaryIO

import click

from capkit.cli.options import agent_option, commit_option, json_option
from capkit.cli.output import (
    exit_with_findings,
    is_json_requested,
    print_line,
    print_result,
    print_table,
    truncate_line,
)
from capkit.errors import Finding, InputError
lazy from capkit.bench.conditions import Score
lazy from capkit.bench.runner import BenchResult, run_bench
lazy from capkit.bench.scenario import DEFAULT_FAMILY_FILE, read_bench_family
lazy from capkit.economics.accounts import share_summaries
lazy from capkit.economics.csv_import import MAX_IMPORT_BYTES, parse_occurrence_file
lazy from capkit.economics.telemetry import delete_family, format_amount, format_percent, import_occurrences
lazy from capkit.git.repository import Repository
lazy from capkit.reports.model import LibraryReport, build_report
lazy from capkit.reports.render import render_csv, render_html, render_markdown, serialize_report
lazy from capkit.state.snapshot import Snapshot


@click.command("record")
@click.argument("file", type=click.File("rb"), required=False)
@click.option(
    "--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark, if a number such as 1,234 is ambiguous."
)
@click.option(
    "--forget", "family_to_delete", metavar="FAMILY", help="Remove every local occurrence of a family instead."
)
@click.option("--share", is_flag=True, help="Sign a summary of each family into the ledger instead.")
@commit_option
@json_option
def record_command(
    file: BinaryIO | None, decimal: str | None, family_to_delete: str | None, share: bool, commit: bool
) -> None:
    """Record task costs from a CSV or JSON Lines file.

    One row is one occurrence of a task family. The columns are family; the costs baseline, direct, labour,
    maintenance and recovery, all in one unit; and interventions, error, seconds and ambiguity. The columns
    capability, time and id are optional. An empty cell is unknown. Rows are stored in this clone, and rows that
    were already recorded are skipped.

    \b
    Example:
      capkit record tasks.csv
      capkit record --share
    """
    if [file is not None, family_to_delete is not None, share].count(True) != 1:
        raise click.UsageError("pass exactly one of FILE, --forget and --share")
    repo = Repository.discover()
    if file is not None:
        _import_file(repo, file, decimal)
    elif family_to_delete is not None:
        _delete_family(repo, family_to_delete)
    else:
        _share_summaries(repo, commit)


def _import_file(repo: Repository, file: BinaryIO, decimal: str | None) -> None:
    unit = Snapshot.from_working_tree(repo).config.policy.rates.unit
    path = getattr(file, "name", "<stdin>")
    export = parse_occurrence_file(
        file.read(MAX_IMPORT_BYTES + 1), path, "," if decimal == "comma" else "." if decimal else None
    )
    new_count = import_occurrences(repo, export.occurrences)
    notes, families = list(export.notes), export.family_counts
    if export.currency and export.currency != unit:
        problem = f"the costs are in {export.currency}, and the report will show them as {unit}"
        notes.append(Finding(path, 1, "other-unit", problem, "set `policy.rates.unit` in capkit.yaml", "note"))
    known_count = families.total() - new_count
    message = f"Recorded {new_count} of {families.total()} rows ({truncate_line(', '.join(families), 60)})."
    message += f" The other {known_count} were recorded before." if known_count else ""
    rows = [{"family": family, "rows": count} for family, count in families.items()]
    exit_with_findings(
        notes, f"{message} `capkit report` shows the totals.", recorded=new_count, known=known_count, families=rows
    )


def _delete_family(repo: Repository, family: str) -> None:
    removed = delete_family(repo, family)
    if not removed:
        raise InputError(
            "unknown-family", f'nothing is recorded under "{family}"', "`capkit report` lists the families"
        )
    exit_with_findings([], f"Removed the occurrences of {family}: {removed}.", removed=removed)


def _share_summaries(repo: Repository, commit: bool) -> None:
    summaries = share_summaries(Snapshot.from_working_tree(repo), commit=commit)
    names = truncate_line(", ".join(summary["family"] for summary in summaries))
    exit_with_findings(
        [],
        f"Signed summaries of {names}." if summaries else "The ledger has these summaries already.",
        shared=summaries,
    )


_FORMAT_BY_SUFFIX = {".md": "markdown", ".markdown": "markdown", ".csv": "csv"}


@click.command("report")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="The file to write, or - for standard output.  [default: .git/capkit/report.html]",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["html", "markdown", "csv"]),
    help="By default, inferred from the file suffix.",
)
@json_option
def report_command(output: Path | None, output_format: str | None) -> None:
    """Write a report on the library, its evidence and its savings.

    The HTML report is a single file that works offline. Secrets, e-mail addresses and home paths are redacted. With
    --json and no --output, no file is written.

    \b
    Example:
      capkit report --output report.html
      capkit report --format markdown >> "$GITHUB_STEP_SUMMARY"
    """
    to_stdout = str(output) == "-" or (output is None and output_format in ("markdown", "csv"))
    if to_stdout and is_json_requested():
        raise click.UsageError("--json uses standard output; pass a file with --output")
    repo = Repository.discover()
    report = build_report(Snapshot.from_working_tree(repo))
    if to_stdout:
        click.echo(_render_report(report, output_format), nl=False)
        return
    if output is None and not is_json_requested():
        output = repo.state_directory / "report.html"
    if output:
        # Written in place, not atomically, so that `output` can be a pipe or a device.
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(_render_report(report, output_format or _FORMAT_BY_SUFFIX.get(output.suffix.lower())))
    print_result(serialize_report(report) | {"output": output}, lambda: _print_report_summary(report, output))


def _render_report(report: LibraryReport, output_format: str | None) -> bytes:
    render = render_csv if output_format == "csv" else render_markdown if output_format == "markdown" else render_html
    return render(report).encode()


def _print_report_summary(report: LibraryReport, output: Path | None) -> None:
    for concern in report.concerns:
        print_line(f"{concern.title}: {truncate_line(', '.join(item.name for item in concern.items), 70)}")
    rows = [
        (
            truncate_line(family.name, 40),
            str(len(family.rows)),
            format_percent(family.lcr),
            " to ".join(map(format_percent, family.interval or ())),
            family.verdict + (f" ({', '.join(family.failed)})" if family.failed else ""),
        )
        for family in report.accounts.families
    ]
    if rows:
        print_table([("family", "occurrences", "LCR", "95% interval", ""), *rows])
    for family in report.accounts.families:
        for note in family.notes:
            print_line(f"{truncate_line(family.name, 40)}: {note}")
    print_line(f"Wrote {output}")


@click.command("bench")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
@agent_option("The agent that runs the tasks.", default="local", show_default=True)
@click.option(
    "--correction-cost",
    type=click.IntRange(0),
    default=0,
    help="The cost of one human correction, in tokens (in runs if the agent reports no tokens).",
)
@json_option
def bench_command(file: Path | None, agent: str, correction_cost: int) -> None:
    """Compare no memory, appending every lesson, and capkit.

    Repeats the task family in FILE, or the bundled one, under each of the three conditions, in a temporary
    repository. Lessons come from the run's failures, and capkit's replays are included in its cost.

    \b
    Example:
      capkit bench
      capkit bench tasks.yaml --agent claude-code --correction-cost 20000
    """
    family = read_bench_family(file or DEFAULT_FAMILY_FILE)
    result = run_bench(
        family, agent, correction_cost, lambda number: print_line(f"round {number} of {family.rounds}", err=True)
    )

    def print_text() -> None:
        task_count = result.scores[0].tasks
        print_line(f"{family.name}: {task_count} tasks in {family.rounds} rounds on {result.model or agent}\n")
        _print_scores(result, correction_cost)

    document = {
        "family": family.name,
        "agent": agent,
        "model": result.model,
        "rounds": family.rounds,
        "unit": result.unit,
        "correction_cost": correction_cost,
        "conditions": [_serialize_score(score) for score in result.scores],
    }
    print_result(document, print_text)


def _serialize_score(score: Score) -> dict[str, object]:
    return {
        "condition": score.condition,
        "tasks": score.tasks,
        "first_try": score.first_try,
        "accepted": score.accepted,
        "corrections": score.corrections,
        "task_cost": score.task_cost,
        "upkeep_cost": score.upkeep_cost,
        "total_cost": score.total_cost,
        "dollars": score.dollars,
        "lcr": score.lcr,
        "cheaper_above": score.cheaper_above,
        "lessons": score.lessons,
        "events": score.events,
        "corrections_by_round": score.corrections_by_round,
        "task_cost_by_round": score.task_cost_by_round,
    }


def _print_scores(bench: BenchResult, correction_cost: int) -> None:
    scores, unit = bench.scores, bench.unit
    counts = {
        "passed on the first attempt": [score.first_try for score in scores],
        "passed on any attempt": [score.accepted for score in scores],
        "human corrections": [score.corrections for score in scores],
        "lessons kept": [len(score.lessons) for score in scores],
        f"{unit} on tasks": [score.task_cost for score in scores],
        f"{unit} on replays": [score.upkeep_cost for score in scores],
        f"total, at {correction_cost:,} per correction": [score.total_cost for score in scores],
    }
    rows = [[title, *(f"{count:,}" for count in row)] for title, row in counts.items()]
    lcr = ["LCR against none", *(format_percent(score.lcr) for score in scores)]
    print_table([["", *(score.condition for score in scores)], *rows, lcr])
    print_line()
    for other_score in scores[:-1]:
        other, cost = other_score.condition, scores[-1].cheaper_above[other_score.condition]
        if cost is None:
            outcome = "is cheaper here than" if scores[-1].total_cost < other_score.total_cost else "does not beat"
            print_line(f"capkit {outcome} `{other}`, and needed no fewer corrections.")
        elif cost == 0:
            print_line(f"capkit is cheaper than `{other}` even if corrections cost nothing.")
        else:
            print_line(
                f"capkit is cheaper than `{other}` if a correction costs more than {format_amount(cost)} {unit}."
            )
    print_line("\nWhat capkit decided:")
    for event in scores[-1].events or ["nothing"]:
        print_line(f"  {event}")
