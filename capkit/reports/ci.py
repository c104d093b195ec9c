"""Render gate and audit results for CI systems and pull requests: annotations, Markdown and JUnit XML.

Findings quote text from an untrusted branch, so every value is redacted and escaped.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
lazy from xml.etree import ElementTree

from capkit.audit.report import NEXT_STEP_BY_DIAGNOSIS, AuditReport, AuditRow
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import ExitCode, Finding, filter_blocking, get_exit_code
from capkit.integrations.fork import ForkCommits
from capkit.integrations.pull_request import BranchProposal
from capkit.library.capability import Guard
from capkit.replay.comparison import ComparisonResult, format_saving, meets_expectation
from capkit.reports.render import escape_markdown, sanitize_text

_HEADINGS = {ExitCode.OK: "passed", ExitCode.REFUSED: "refused", ExitCode.UNDECIDED: "could not decide"}
_LEVEL_LABELS = {"error": "refused", "undecided": "undecided", "note": "note"}
_QUESTION_LABELS = {"gain": "guard", "loss": "no worse"}
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})
_INVALID_XML_CHARACTERS = re.compile("[\ufffe\uffff]")
# GitHub drops a step's summary that is larger than 1 MiB.
_SUMMARY_TABLE_BYTES = 400_000
_AUDIT_TEXT_LENGTH = 200
_AUDIT_TABLE_BYTES, _FINDINGS_BYTES, _NOT_REACHED_BYTES = 700_000, 250_000, 50_000
# GitHub limits a pull request body to 65,536 characters, so each section is truncated.
_MAX_SECTION_SIZE = 10_000


def render_annotations(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        location = (
            f"file={_sanitize_for_ci(finding.path).translate(_PROPERTY_ESCAPES)},line={finding.line},"
            if finding.path
            else ""
        )
        level = "notice" if finding.level == "note" else "error"
        yield f"::{level} {location}title=capkit {finding.rule}::{_format_message(finding).translate(_MESSAGE_ESCAPES)}"


def render_job_summary(findings: Sequence[Finding], results: Sequence[ComparisonResult]) -> str:
    rows = (
        (_LEVEL_LABELS[finding.level], _format_location(finding), f"{finding.problem} [{finding.rule}]", finding.fix)
        for finding in sorted(findings, key=lambda finding: finding.level == "note")
    )
    parts = [
        f"## capkit gate: {_HEADINGS[get_exit_code(findings)]}",
        render_markdown_table(("Level", "Where", "Problem", "Fix"), rows, _SUMMARY_TABLE_BYTES),
        render_results_table(results, _SUMMARY_TABLE_BYTES) or "Nothing was replayed.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def render_results_table(results: Sequence[ComparisonResult], max_bytes: int) -> str:
    rows = (
        (
            result.comparison.subject.id,
            _format_test_name(result),
            _format_verdict(result),
            *_format_pass_counts(result),
            str(result.runs),
        )
        for result in sorted(
            results, key=lambda result: result.comparison.question == "neighbour" and meets_expectation(result)
        )
    )
    return render_markdown_table(("Capability", "Test", "Verdict", "With", "Without", "Runs"), rows, max_bytes)


def render_markdown_table(heading: Sequence[str], rows: Iterable[Sequence[str]], max_bytes: int) -> str:
    lines = truncate_lines((f"| {' | '.join(map(format_markdown_cell, row))} |" for row in rows), max_bytes)
    header = [f"| {' | '.join(heading)} |", "|---" * len(heading) + "|"] if lines and lines[0] else []
    return "\n".join([*header, *lines])


def truncate_lines(lines: Iterable[str], max_bytes: int) -> list[str]:
    """Return the first `lines` that fit in `max_bytes`, then a paragraph that counts the omitted lines, if any."""
    kept, omitted_count = [], 0
    for line in lines:
        max_bytes -= len(line.encode(errors="replace")) + 1
        if max_bytes < 0:
            omitted_count += 1
        else:
            kept.append(line)
    return [*kept, "", f"Rows omitted to fit the size limit: {omitted_count}."] if omitted_count else kept


def format_markdown_cell(text: str) -> str:
    return escape_markdown(_sanitize_for_ci(text))


def render_junit(findings: Sequence[Finding], results: Sequence[ComparisonResult]) -> bytes:
    """Return a JUnit report in which only blocking `findings` fail, so that it agrees with the exit status."""
    suite = ElementTree.Element("testsuite", name="capkit gate")
    blocking_findings = filter_blocking(findings)
    for finding in blocking_findings:
        case = _add_test_case(suite, finding.rule, _format_location(finding) or finding.rule)
        tag = "failure" if finding.level == "error" else "error"
        ElementTree.SubElement(
            case, tag, type=finding.rule, message=_sanitize_for_ci(finding.problem)
        ).text = _format_message(finding)
    reported_paths = {finding.path for finding in blocking_findings}
    for result in (result for result in results if result.comparison.guard.path not in reported_paths):
        case = _add_test_case(suite, result.comparison.subject.id, _format_test_name(result))
        if not meets_expectation(result):
            ElementTree.SubElement(case, "skipped", message=result.verdict)
    if not blocking_findings:
        _add_test_case(suite, "gate", "the merge is allowed")
    count_paths = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in count_paths.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _add_test_case(suite: ElementTree.Element, group: str, name: str) -> ElementTree.Element:
    return ElementTree.SubElement(suite, "testcase", classname=f"capkit.{group}", name=_sanitize_for_ci(name))


def _format_test_name(result: ComparisonResult) -> str:
    comparison = result.comparison
    question = _QUESTION_LABELS.get(comparison.question, comparison.question)
    against = ", against the previous version" if comparison.previous else ""
    # A command line can contain a home path.
    agent = "command" if comparison.agent.startswith("command:") else comparison.agent
    return f"{comparison.name} ({question}{against}) on {result.model or agent}"


def _format_verdict(result: ComparisonResult) -> str:
    if result.saving:
        return f"{result.verdict} ({format_saving(result.saving)})"
    if result.pooled_guards:
        return f"{result.verdict} (pooled over {len(result.pooled_guards)} guards)"
    return "no harm" if result.verdict == "no-effect" and result.comparison.question != "gain" else result.verdict


def _format_pass_counts(result: ComparisonResult) -> list[str]:
    return [f"{arm.passes}/{arm.trials}" if arm.trials else "" for arm in (result.with_arm, result.without_arm)]


def _format_location(finding: Finding) -> str:
    return f"{finding.path}:{finding.line}" if finding.path else ""


def _format_message(finding: Finding) -> str:
    return _sanitize_for_ci(finding.problem + (f"\nfix: {finding.fix}" if finding.fix else ""))


def _sanitize_for_ci(text: str) -> str:
    return _INVALID_XML_CHARACTERS.sub("?", sanitize_text(text.encode(errors="replace").decode()))


def render_proposal_body(proposal: BranchProposal) -> str:
    capability, gate_result = proposal.capability, proposal.gate_result
    receipts = ((receipt.kind, receipt.source, receipt.note) for receipt in proposal.receipts)
    guards = dump_yaml({guard.name: _serialize_guard(guard) for guard in capability.guards})
    results = (
        render_results_table(gate_result.results, _MAX_SECTION_SIZE) or "Nothing was replayed on the author's machine."
    )
    return _join_sections(
        format_markdown_cell(capability.goal[:500]),
        {
            "What agents are told": _render_code_block(capability.text, "markdown"),
            "Receipts": render_markdown_table(("Kind", "Source", "Note"), receipts, _MAX_SECTION_SIZE),
            "Guards": _render_code_block(guards, "yaml") if capability.guards else "",
            "Results": f"{results}\n\nThe gate does not rely on this: it runs its own replay.",
            "Still open": _render_findings_table(gate_result.findings),
        },
    )


def render_carry_body(fork: ForkCommits) -> str:
    source = f"#{fork.source}" if fork.source.isdigit() else format_markdown_cell(fork.source)
    files = ((change, path) for path, change in fork.files.items())
    return _join_sections(
        f"Carries {source} at {fork.commit}, unchanged, so that the gate can replay it.\n\n"
        "Merge or rebase this. A squash can make the carrier its author, who then needs a second person to admit it.",
        {
            "Files": render_markdown_table(("Change", "Path"), files, _MAX_SECTION_SIZE),
            "Read with care": _render_findings_table(fork.warnings),
        },
    )


def _join_sections(introduction: str, sections: dict[str, str]) -> str:
    return "\n\n".join([introduction, *(f"## {title}\n\n{text}" for title, text in sections.items() if text)]) + "\n"


def _serialize_guard(guard: Guard) -> dict[str, object]:
    expected = {"selected": guard.selected} if guard.kind == "trigger" else {}
    stages = {"when": guard.when, "expect": guard.expect}
    checks = {key: [{check.kind: check.value} for check in stage] for key, stage in stages.items() if stage}
    return {"kind": guard.kind, "prompt": guard.prompt, **expected, **checks}


def _render_findings_table(findings: Iterable[Finding]) -> str:
    rows = ((finding.path, finding.problem, finding.fix) for finding in findings)
    return render_markdown_table(("Where", "What", "Next"), rows, _MAX_SECTION_SIZE)


def _render_code_block(text: str, language: str) -> str:
    content = sanitize_text(text).strip("\n")
    content = (
        content if len(content) <= _MAX_SECTION_SIZE else f"{content[:_MAX_SECTION_SIZE]}\n... the rest is in the diff"
    )
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content}\n{fence}"


def render_audit_markdown(report: AuditReport, agents: Sequence[str]) -> str:
    """Return `report` as Markdown for a release or a job summary."""
    return "\n".join(_iter_audit_lines(report, agents)) + "\n"


def _iter_audit_lines(report: AuditReport, agents: Sequence[str]) -> Iterator[str]:
    yield from ("# Audit", "", report.summary, "")
    if report.runs:
        yield from (f"{report.runs:,} runs on {format_markdown_cell(', '.join(agents))}.", "")
    yield "| Capability | Advice | Verdict | Tokens on every request | Evidence | Text |"
    yield "|---|---|---|--:|---|---|"
    rows = report.rows
    if sum(len(_format_audit_row(row).encode(errors="replace")) + 1 for row in rows) > _AUDIT_TABLE_BYTES:
        rows = sorted(rows, key=lambda row: row.action == "keep")
    yield from truncate_lines(map(_format_audit_row, rows), _AUDIT_TABLE_BYTES)
    for diagnosis, step in NEXT_STEP_BY_DIAGNOSIS.items():
        if any(row.diagnosis == diagnosis for row in rows):
            yield from ("", f"With `{diagnosis}`, {step}")
    if report.not_reached:
        yield from ("", textwrap.shorten(f"Not reached: {', '.join(report.not_reached)}.", _NOT_REACHED_BYTES))
    if report.findings:
        yield from ("", "## Findings", "")
    yield from truncate_lines(map(_format_finding, report.findings), _FINDINGS_BYTES)


def _format_finding(finding: Finding) -> str:
    text = f"{_format_location(finding)}: {finding.problem}" if finding.path else finding.problem
    return f"- {format_markdown_cell(text)}"


def _format_audit_row(row: AuditRow) -> str:
    reason = format_markdown_cell(row.reason + row.format_remarks())
    text = (
        format_markdown_cell(f"{row.file}:{row.line} {textwrap.shorten(row.text, _AUDIT_TEXT_LENGTH)}")
        if row.file
        else ""
    )
    return f"| {row.capability} | {row.action} | {row.verdict or 'not tested'} | {row.tokens:,} | {reason} | {text} |"
