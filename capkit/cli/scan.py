"""The `scan` command."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from capkit.cli.options import json_option, load_working_snapshot
from capkit.cli.output import exit_with_findings, format_count, print_findings, print_line, print_result, truncate_line
from capkit.errors import InputError, get_exit_code, serialize_finding
lazy from capkit.documents.schema import find_closest_match
lazy from capkit.grading.evaluator import RuleOutcome
lazy from capkit.instructions.locations import get_file_kind
lazy from capkit.redaction import redact
lazy from capkit.reports.render import render_scan_html, render_scan_markdown
lazy from capkit.scan.checks import save_checks
lazy from capkit.scan.drafting import draft_monitors
lazy from capkit.scan.history import RepositoryHistory
lazy from capkit.scan.scanner import OUTCOME_PRECEDENCE, RuleReport, ScanReport, scan_repository
lazy from capkit.state.snapshot import Snapshot
lazy from capkit.storage import write_atomically

# The summary shows this many items in each section, so that it fits one screen.
_SECTION_LENGTH = 3
_LINE_WIDTH = 110


def _validate_output_path(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".html", ".md"):
        raise click.BadParameter("the file name must end in .html or .md")
    return path


@click.command("scan")
@click.argument("paths", metavar="[SESSION_PATH]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--all", "show_all", is_flag=True, help="List every rule, check, violation and finding.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_validate_output_path,
    help="Also write the full report to this .html or .md file.",
)
@click.option("--save", "save_id", metavar="RULE", help="Save a rule's check, or a template, as a file to edit.")
@click.option("--draft", is_flag=True, help="Have the configured agent draft checks for the rules that have none.")
@json_option
def scan_command(
    paths: tuple[Path, ...], show_all: bool, output: Path | None, save_id: str | None, draft: bool
) -> None:
    """Show which rules your agents follow, from recorded sessions.

    Needs no `init`, key or model, and changes nothing in the working tree. With no SESSION_PATH, reads the Claude
    Code, Codex and Gemini sessions of this repository.

    \b
    Examples:
      capkit scan
      capkit scan sessions/ --output scan.html
    """
    snapshot = load_working_snapshot()
    report = scan_repository(snapshot, paths)
    if save_id:
        rule_report = _find_rule(report, save_id)
        saved_paths = save_checks(snapshot.repo, rule_report.rule, rule_report.checks)
        message = "\n".join([*(f"Wrote {path}" for path in saved_paths), "Edit it, then run `capkit scan`."])
        exit_with_findings([], message, written=saved_paths)
    if draft:
        _draft_checks(snapshot, report, paths)
        report = scan_repository(snapshot, paths)
    if output:
        _write_report(snapshot, report, output)
    print_result(_serialize_report(report), lambda: _print_report(report, output, show_all=show_all))
    sys.exit(2 if get_exit_code(report.findings) else 0)


def _find_rule(report: ScanReport, rule_id: str) -> RuleReport:
    """Return the rule whose id or `FILE:LINE` is `rule_id`."""
    for item in report.rules:
        if rule_id in (item.rule.id, f"capabilities/{item.rule.id}", _format_location(item)):
            return item
    closest = find_closest_match(rule_id, (item.rule.id for item in report.rules))
    fix = f'write "{closest}"' if closest else "`capkit scan --all` lists the ids"
    raise InputError("unknown-rule", f'there is no rule "{rule_id}"', fix)


def announce_check_requests(snapshot: Snapshot, rule_count: int, request_count: int) -> None:
    rules, requests = format_count(rule_count, "rule"), format_count(request_count, "request")
    print_line(f"Drafting checks for {rules} in {requests} to {snapshot.config.agents[0]}.", err=True)


def _draft_checks(snapshot: Snapshot, report: ScanReport, paths: Sequence[Path]) -> None:
    rules, history = [item.rule for item in report.rules if not item.checks], RepositoryHistory(snapshot.repo)
    drafted = draft_monitors(snapshot, rules, history, paths, partial(announce_check_requests, snapshot))
    for path in drafted.paths:
        print_line(f"Wrote {path}", err=True)
    if drafted.failure:
        raise drafted.failure
    print_findings(drafted.findings, err=True)


def _write_report(snapshot: Snapshot, report: ScanReport, output: Path) -> None:
    has_rules = any(output.resolve() == snapshot.repo.root / item.rule.file for item in report.rules)
    # A file that only imports another, or is not UTF-8, has no rules.
    if has_rules or any(get_file_kind(path.as_posix()) for path in (output.absolute(), output.resolve())):
        raise InputError("in-the-way", f"{output} is an instruction file", "give `--output` another file name")
    render = render_scan_html if output.suffix.lower() == ".html" else render_scan_markdown
    write_atomically(output, render(report).encode())


def _serialize_report(report: ScanReport) -> dict[str, object]:
    return {
        "rules": [_serialize_rule(item) for item in report.rules],
        "retired": [_serialize_rule(item) for item in report.retired_rules],
        "findings": [serialize_finding(finding) for finding in report.findings],
        "sessions": report.session_count,
        "unchecked": report.unchecked_count,
        "request_tokens": report.request_tokens,
        "drafts": list(report.draft_ids),
    }


def _serialize_rule(item: RuleReport) -> dict[str, object]:
    rule = item.rule
    return {
        "id": rule.id,
        "file": rule.file,
        "line": rule.line,
        "text": redact(rule.text),
        "tokens": rule.tokens,
        "agent_tokens": rule.agent_tokens,
        "load": rule.scope.load,
        "imported": rule.capability is not None,
        "checks": [{"origin": check.origin, **check.redact_checks()} for check in item.checks],
        "written": item.written_time and item.written_time.isoformat(),
        **_serialize_counts(item.counts),
        "baseline": {**_serialize_counts(item.baseline_counts), "observational": True},
        "violations": [
            {
                "session": session_id,
                "started": start_time.isoformat(),
                "source": violation.source,
                "command": violation.command,
                "detail": violation.detail,
            }
            for session_id, start_time, violation in item.violations
        ],
    }


def _serialize_counts(counts: Counter[RuleOutcome]) -> dict[str, int]:
    return {outcome: counts[outcome] for outcome in OUTCOME_PRECEDENCE}


def _print_report(report: ScanReport, output: Path | None, *, show_all: bool) -> None:
    limit = None if show_all else _SECTION_LENGTH
    if violated := report.most_violated:
        _print_heading("Most violated", len(violated), limit)
        for item in violated[:limit]:
            _print_rule_line(f"{item.counts['violated']} of {_count_applicable(item.counts)} sessions", item)
            _print_violations(item, None if show_all else 1)
    if findings := sorted(
        report.findings, key=lambda finding: (finding.level == "note", finding.rule != "dead-reference")
    ):
        _print_heading("To fix", len(findings), limit)
        print_findings(findings[:limit])
    if unused := report.never_applied:
        _print_heading("Never applied, largest first", len(unused), limit)
        for item in unused[:limit]:
            _print_rule_line(f"{item.rule.tokens} tokens", item)
    if compared := [item for item in report.rules if _count_applicable(item.baseline_counts)]:
        _print_heading("Followed before and after the rule was written (observational)", len(compared), limit)
        for item in compared[:limit]:
            before, after = (
                f"{each['followed']} of {_count_applicable(each)}" for each in (item.baseline_counts, item.counts)
            )
            _print_rule_line(f"{before}, then {after}", item)
    if show_all:
        _print_all_rules(report.rules)
    _print_summary(report, output, show_all=show_all)


def _print_heading(title: str, count: int, limit: int | None) -> None:
    print_line(f"{title} ({limit} of {count:,})" if limit and count > limit else title, bold=True)


def _print_rule_line(figure: str, item: RuleReport) -> None:
    text = redact(item.rule.text).removeprefix("- ").removeprefix("* ")
    print_line("  " + truncate_line(f"{_format_location(item)}: {figure}: {text}", _LINE_WIDTH - 2))


def _print_violations(item: RuleReport, limit: int | None) -> None:
    for _, _, violation in item.violations[::-1][:limit]:
        text = f"$ {violation.command}" if violation.command else violation.detail
        print_line(f"    {truncate_line(text, _LINE_WIDTH - 4)}", fg="red")
        print_line(f"      {violation.source}", dim=True)


def _print_all_rules(items: Sequence[RuleReport]) -> None:
    print_line("All rules", bold=True)
    for item in items:
        agents = ", ".join(item.rule.agent_tokens) or "no supported agent"
        print_line(f"  {_format_location(item)}: {item.rule.id}, {item.rule.tokens} tokens ({agents})")
        print_line(f"    {truncate_line(redact(item.rule.text), _LINE_WIDTH - 4)}", dim=True)
        for check in item.checks:
            print_line(f"    {check.origin} check: {check.format_checks()}")
        if item.checks and item.counts:
            print_line(
                "    " + ", ".join(f"{item.counts[name]} {name.replace('_', ' ')}" for name in OUTCOME_PRECEDENCE)
            )


def _print_summary(report: ScanReport, output: Path | None, *, show_all: bool) -> None:
    if not report.rules:
        print_line("No instruction files found. capkit reads AGENTS.md, CLAUDE.md, GEMINI.md, rule files and skills.")
        if output:
            print_line(f"Wrote {output}")
        return
    if report.most_violated or report.findings or report.never_applied or show_all:
        print_line()
    rules, sessions = format_count(len(report.rules), "rule"), format_count(report.session_count, "session")
    print_line(f"{rules} and {sessions}. {format_count(report.unchecked_count, 'rule')} without a check.")
    if tokens := ", ".join(f"{agent} {count:,}" for agent, count in report.request_tokens.items()):
        print_line(f"Tokens on every request: {tokens}.")
    if not report.session_count:
        print_line("No sessions of this repository were found. Name a transcript file or directory to scan it.")
    if undated := sorted({item.rule.file for item in report.most_violated if not item.written_time}):
        print_line(f"{undated[0]} is not committed, so sessions from before its rules were written also count.")
    if report.draft_ids:
        print_line(f"{format_count(len(report.draft_ids), 'violation')} of admitted rules await `capkit inbox triage`.")
    if output:
        print_line(f"Wrote {output}")
    elif not show_all:
        print_line("`--all` lists every rule and check; `--output scan.html` writes a report.", dim=True)


def _count_applicable(counts: Counter[RuleOutcome]) -> int:
    return counts["followed"] + counts["violated"]


def _format_location(item: RuleReport) -> str:
    return f"{item.rule.file}:{item.rule.line}"
