"""Render a command's result as text or JSON.

A command builds its JSON document from explicit mappings and passes it, with a function that prints the text form,
to `print_result` or `exit_with_findings`. All text is escaped here, so that
user-supplied text cannot send control sequences to a terminal or commands to a CI runner.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn
lazy import json
lazy from datetime import date
lazy from decimal import Decimal
lazy from pathlib import PurePath

import click

from capkit.errors import CapkitError, Finding, filter_blocking, get_exit_code, serialize_finding
lazy from capkit.recording.writer import CommitResult
lazy from capkit.redaction import escape_controls
lazy from capkit.transcripts.events import Usage

type JsonDocument = Mapping[str, object]
type TextPrinter = Callable[[], object]

# A GitHub Actions runner executes a log line that starts with `::` or contains `##[`.
_RUNNER_COMMAND = re.compile(r"^([^\S\n]*:)(?=:)|(#)(?=#\[)", re.MULTILINE)
_LEVEL_COLOURS = frozendict({"error": "red", "undecided": "yellow", "note": None})


def print_result(document: JsonDocument, print_text: TextPrinter) -> None:
    """Print `document` if `--json` is set, and otherwise call `print_text`."""
    if is_json_requested():
        print_json(document)
    else:
        print_text()


def print_in_text_mode(print_text: TextPrinter) -> None:
    """Call `print_text` unless `--json` is set. Use this for output that precedes slow work or a prompt."""
    if not is_json_requested():
        print_text()


def exit_with_findings(
    findings: Sequence[Finding], success_message: str = "", /, print_text: TextPrinter | None = None, **fields: object
) -> NoReturn:
    """Print a result that has `findings`, and exit with their exit code.

    The JSON form is the findings and `fields`. The text form is the output of `print_text`, the findings, and then
    `success_message` if no finding blocks.
    """
    exit_code = get_exit_code(findings)

    def print_text_and_findings() -> None:
        if print_text:
            print_text()
        print_findings(findings)
        if success_message and not exit_code:
            print_line(success_message)

    print_result(serialize_findings(findings) | fields, print_text_and_findings)
    sys.exit(exit_code)


def exit_with_error(error: CapkitError) -> NoReturn:
    print_result(serialize_findings(error.findings), lambda: print_findings(error.findings, err=True))
    sys.exit(error.status)


def print_usage_error(error: click.UsageError) -> None:
    """Print `error` as a JSON document with one `usage` finding."""
    command = error.ctx.command_path if error.ctx else "capkit"
    print_json(serialize_findings([Finding("", 1, "usage", error.format_message(), f"see `{command} --help`")]))


def print_commit_result(result: CommitResult, *messages: str, **fields: object) -> None:
    """Print the result of a command that only records entries, with `messages` in text and `fields` in JSON."""
    print_result(serialize_commit_result(result) | fields, lambda: print_commit_entries(result, *messages))


def is_json_requested() -> bool:
    context = click.get_current_context(silent=True)
    return bool(context and context.meta.get("json"))


def is_interactive() -> bool:
    """Return True if standard input and standard output are both terminals."""
    return sys.stdin.isatty() and sys.stdout.isatty()


def can_prompt() -> bool:
    """Return True if the session is interactive and standard output is not reserved for JSON."""
    return is_interactive() and not is_json_requested()


def print_json(document: JsonDocument) -> None:
    click.echo(json.dumps(document, indent=2, default=_encode_json_value))


def _encode_json_value(value: object) -> object:
    """Convert the value types that `json` lacks. Reject other objects, so that no field name becomes a JSON key."""
    match value:
        case Mapping():
            return dict(value)
        case Decimal():
            return float(value)
        case PurePath() | date():
            return str(value)
    raise TypeError(f"{type(value).__name__} needs an explicit JSON mapping")


def serialize_findings(findings: Sequence[Finding]) -> dict[str, object]:
    return {
        "findings": [serialize_finding(finding) for finding in filter_blocking(findings)],
        "notes": [serialize_finding(finding) for finding in findings if finding.level == "note"],
    }


def serialize_commit_result(result: CommitResult | None) -> dict[str, Any]:
    if result is None:
        return {"entries": [], "commit": None}
    return {"entries": [entry.id for entry in result.entries], "commit": result.commit_id}


def serialize_usage(usage: Usage) -> dict[str, int]:
    return {
        "input": usage.input,
        "cache_read": usage.cache_read,
        "cache_write": usage.cache_write,
        "output": usage.output,
    }


def print_line(text: str = "", *, err: bool = False, **style: Any) -> None:
    """Print `text`, escaped, with the `click.style` arguments in `style`."""
    escaped_text = escape_for_terminal(text)
    print_raw_line(click.style(escaped_text, **style) if style else escaped_text, err=err)


def print_raw_line(text: str, *, err: bool = False) -> None:
    """Print `text` unescaped. With `--json` it goes to standard error, so standard output stays one document."""
    click.echo(text, err=err or is_json_requested())


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    for line in format_table(rows):
        print_line(indent + line)


def print_findings(findings: Iterable[Finding], *, err: bool = False) -> None:
    for finding in findings:
        location = f"{finding.path}:{finding.line}: " if finding.path else ""
        label = "note: " if finding.level == "note" else ""
        print_line(f"{location}{label}{finding.problem} [{finding.rule}]", err=err, fg=_LEVEL_COLOURS[finding.level])
        if finding.fix:
            print_line(f"  fix: {finding.fix}", err=err)


def print_commit_entries(result: CommitResult, *messages: str) -> None:
    location = f"commit {result.commit_id[:7]}" if result.commit_id else "staged"
    for entry in result.entries:
        print_line(f"{entry.subject} (entry {entry.id[:12]}, {location})")
    for message in messages:
        print_line(message)


def escape_for_terminal(text: str) -> str:
    escaped_text = escape_controls(text.replace("\r\n", "\n"))
    return _RUNNER_COMMAND.sub(r"\g<0> ", escaped_text)


def truncate_line(text: str, width: int = 100) -> str:
    """Collapse the whitespace in `text`, and truncate it to `width` characters."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
