"""Findings, exit codes, and the exceptions that end a command. One handler in the CLI prints them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

# "undecided" blocks like "error", but means that the check could not be completed. "note" does not block.
type FindingLevel = Literal["error", "undecided", "note"]


class ExitCode(IntEnum):
    OK = 0
    REFUSED = 1
    INPUT_ERROR = 2
    UNDECIDED = 3


@dataclass(frozen=True, slots=True)
class Finding:
    """One result of a check: its location, its rule id, the `problem` and the `fix`."""

    path: str
    line: int
    rule: str
    problem: str
    fix: str
    level: FindingLevel = "error"
    # True if a signed entry resolves it, which someone else can add after a push. Not part of the JSON output.
    needs_signature: bool = False


def serialize_finding(finding: Finding) -> dict[str, object]:
    return {
        "path": finding.path,
        "line": finding.line,
        "rule": finding.rule,
        "problem": finding.problem,
        "fix": finding.fix,
        "level": finding.level,
    }


def filter_blocking(findings: Iterable[Finding]) -> list[Finding]:
    """Return the `findings` whose level is `error` or `undecided`."""
    return [finding for finding in findings if finding.level != "note"]


def get_exit_code(findings: Iterable[Finding]) -> ExitCode:
    """Return the exit code for the most severe level in `findings`."""
    levels = {finding.level for finding in findings}
    if "error" in levels:
        return ExitCode.REFUSED
    return ExitCode.UNDECIDED if "undecided" in levels else ExitCode.OK


class CapkitError(Exception):
    """An expected failure, reported as `findings` with the exit code `status`."""

    def __init__(self, findings: Iterable[Finding], status: ExitCode) -> None:
        self.findings = tuple(findings)
        self.status = status
        super().__init__("; ".join(finding.problem for finding in self.findings))


class InputError(CapkitError):
    """Invalid usage or unreadable input."""

    def __init__(self, rule: str, problem: str, fix: str, *, path: str = "", line: int = 1) -> None:
        super().__init__([Finding(path, line, rule, problem, fix)], ExitCode.INPUT_ERROR)


class RefusedError(CapkitError):
    """A valid request that a rule forbids."""

    def __init__(self, rule: str, problem: str, fix: str, *, path: str = "", line: int = 1) -> None:
        super().__init__([Finding(path, line, rule, problem, fix)], ExitCode.REFUSED)


class UndecidedError(CapkitError):
    """A check could not be completed. This never counts as a pass."""

    def __init__(self, rule: str, problem: str, fix: str, *, path: str = "", line: int = 1) -> None:
        super().__init__([Finding(path, line, rule, problem, fix, "undecided")], ExitCode.UNDECIDED)


def raise_if_blocking(findings: Iterable[Finding], status: ExitCode | None = None) -> None:
    """Raise `CapkitError` if any of `findings` blocks. `status` overrides the exit code of their level."""
    all_findings = tuple(findings)
    if exit_code := get_exit_code(all_findings):
        raise CapkitError(all_findings, status or exit_code)


def translate_system_error(error: Exception) -> CapkitError | None:
    """Convert a file system, encoding or memory `error` to a `CapkitError`. Return None for other errors."""
    if isinstance(error, OSError):
        path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes) else ""
        fix = "check the path, its permissions and the free disk space, then run this again"
        if isinstance(error, FileExistsError | IsADirectoryError | NotADirectoryError):
            fix = "move the file that is at the path of a directory, or the reverse; then run this again"
        return InputError("file-system", error.strerror or str(error), fix, path=path)
    if isinstance(error, UnicodeEncodeError):
        problem = f"{error.object[error.start : error.end]!a} cannot be written as {error.encoding}"
        return InputError("not-utf-8", problem, "use UTF-8 for arguments, file names and the locale: LC_ALL=C.UTF-8")
    if isinstance(error, MemoryError) or str(error) == "can't start new thread":
        fix = "free some memory, or pass a lower --jobs if the command runs an agent, then run this again"
        return UndecidedError("out-of-memory", "the process ran out of memory", fix)
    return None
