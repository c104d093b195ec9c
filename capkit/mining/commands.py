"""Classify the commands of a shell script, and find from its output which check failed."""

import functools
import re
import shlex
from collections.abc import Sequence
from typing import Literal, NamedTuple

from capkit.grading.shell import ExitStatusLink, SimpleCommand, parse_shell
from capkit.redaction import strip_ansi_codes

# "gate" is a command that a hook or a server can reject. "look" reads or searches. "setup" only prepares the shell.
type CommandPurpose = Literal["test", "lint", "format", "build", "gate", "edit", "undo", "look", "setup", "other"]
# "misuse" means that the project does not support the command. "diagnostic" is a compiler's or a linter's message.
type FailureKind = Literal["misuse", "test", "diagnostic", "generic"]

CHECK_PURPOSES: tuple[CommandPurpose, ...] = ("test", "lint", "format", "build", "gate")

_MAX_SCRIPT_LENGTH = 4000
_OUTPUT_HEAD_LENGTH = 1500
_OUTPUT_TAIL_LENGTH = 2500

# Programs that run a tool or a script in some environment. `parse_shell` unwraps the general ones, such as `env`.
_LAUNCHER = re.compile(
    r"(?:(?:npx|bunx|uvx|(?:uv|poetry|pipenv|hatch|pdm) run|(?:bundle|pnpm|npm) exec|python[\d.]* -m|bash|sh) "
    r"|[\w.~/-]*/(?=[\w.-]+(?: |$)))*"
)
_TASK_RUNNER = (
    r"(?:make|just|task|mise|p?npm|yarn|bun|deno|cargo|go|dotnet|mvnw?|gradlew?|mix|rake|swift|bazel|nx|turbo)"
)
# Both are followed by the name of a task or a tool.
_TASK_PREFIX = rf"{_TASK_RUNNER} (?!install|add|get|remove)(?:\S+ ){{0,4}}?(?:\S*[:_-])?"
_TOOL_PREFIX = r"(?:(?:pnpm|yarn|bun) )?"
# The first match decides.
_PATTERNS_BY_PURPOSE: frozendict[CommandPurpose, str] = frozendict(
    {
        "setup": r"(?:cd|export|source|\.|set|pwd|echo|printf|true|sleep)(?: |$)",
        "look": r"(?:cat|head|tail|less|ls|tree|find|fd|grep|rg|sed|awk|wc|nl|jq|which|open|goto|scroll_\w+|search_\w+"
        r"|find_file)\b|git (?:log|show|diff|status|grep|blame|ls-files)\b|npm run$"
        r"|(?!git commit).* (?:--help|-h|help|--list|--version)$",
        "undo": r"git (?:revert (?!--(?:abort|continue))|reset --hard(?: HEAD\S*)?$|restore (?!--staged)"
        r"|checkout (?:HEAD )?(?:-- |\.$)|stash drop)",
        "gate": r"git (?:commit|push)\b|pre-commit run|gh (?:pr checks|run watch)",
        "format": rf"{_TOOL_PREFIX}(?:black|isort|prettier|gofmt|goimports|rustfmt"
        rf"|(?:ruff|biome|buf|terraform|tofu|dart) (?:fmt|format))\b|{_TASK_PREFIX}(?:fmt|format)\b",
        "lint": rf"{_TOOL_PREFIX}(?:ruff|flake8|biome|golangci-lint|rubocop|shellcheck|\w+lint)\b"
        rf"|(?:helm|buf|terraform|tofu|dart|flutter) (?:lint|validate|analyze)\b|{_TASK_PREFIX}(?:lint|clippy|vet)\b",
        "test": rf"{_TOOL_PREFIX}(?:pytest|py\.test|unittest|tox|nox|jest|vitest|mocha|rspec|phpunit|ctest|cypress run"
        r"|(?:playwright|rails|flutter|dart|sbt|zig|stack|cabal|composer|php artisan) test)\b"
        rf"|(?!go (?:build|run)){_TASK_PREFIX}(?:tests?|check|verify|nextest|e2e)\b|(?:make|just|\w+ run) ci\b"
        r"|(?:python[\d.]* \S*?)?(?:run_?tests?|test|check)[\w-]*\.(?:sh|py)\b|python[\d.]* manage\.py test|node --test"
        r"|(?:verify|check|ci|test)(?:\.sh)?$",
        "build": rf"{_TOOL_PREFIX}(?:tsc|mypy|pyright)\b|make$|{_TASK_PREFIX}(?:build|compile|typecheck|package)\b",
        "edit": r"(?:apply_patch|patch|git apply|edit|create|insert)\b",
    }
)
_PURPOSE_MATCHER = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS_BY_PURPOSE.items()))
_READ_COMMAND = (
    r"(?:cat|cd|echo|grep|head|ls|rg|sed -n|tail|wc|git (?:log|show|diff|status))"
    r"""(?: (?:[^|&;<>\n'"`$]|'[^']*'|"[^"`$]*"|(?<=2)>(?:&1|/dev/null))*+)?"""
)
# About half of all scripts have this form, and matching it is much faster than parsing.
_READ_PIPELINE = re.compile(rf"(?!echo|cd [^&]*$){_READ_COMMAND}(?:(?:\|\|?|&&|;) *{_READ_COMMAND})*+")
_TEMPORARY_PATH = re.compile(r"^(?:/private)?/tmp/|\.(?:log|out)$")
_FILE_ARGUMENTS = re.compile(r"(?<!python)(?<!python3)(?<!sh)(?: [\w./-]+\.[a-z]{1,4}(?:::\S+)?)+$")

# Output is searched for each kind in this order, so that the most specific line is reported.
_FAILURE_LINES: frozendict[FailureKind, re.Pattern[str]] = frozendict(
    {
        "misuse": re.compile(
            r"command not found|: not found$|is not recognized as|[Mm]issing script|No rule to make target"
            r"|python[\d.]*: No module named|unrecognized arguments|is configured to use"
            r"|externally-managed-environment",
            re.MULTILINE,
        ),
        "test": re.compile(
            r"^[ \t]*(?:FAIL(?:ED)?[ \t]+\S(?!.*\[build failed)|--- FAIL|not ok \d|\[ERROR\] (?:Tests run|Failures)"
            r"|Failed!"
            r"|test result: FAILED"
            r"|(?:=+ |Tests?:? +|Test Files +|\d+ (?:passed|examples), )?[1-9]\d* (?:failed|failing|failures?)\b)",
            re.MULTILINE,
        ),
        "diagnostic": re.compile(
            r"^[ \t]*(?:\S+\.\w+:\d+:\d+: (?!warning|note)|\S+: error\b|\S+ - error TS|error\[\w+\]:|\d+:\d+ +error\b"
            r"|Found [1-9]\d* errors?(?! \(\d+ fixed, 0 remaining)|✖ \d+ problems? \([1-9])",
            re.MULTILINE,
        ),
        "generic": re.compile(
            r"^[ \t]*(?:FAIL(?:ED)?\b|ERROR(?::| \S+\.py| collecting)|error:|npm (?:ERR!|error)"
            r"|\[ERROR\] (?:Failed|COMPIL)"
            r"|make(?:\[\d\])?: \*\*\*|BUILD FAIL|panic:|ELIFECYCLE|\[\S+\] ERROR task failed"
            r"|(?:=+ )?[1-9]\d* errors? in\b"
            r"|\S.*\.{3}Failed$)",
            re.MULTILINE,
        ),
    }
)
_ERROR_WORD = re.compile(r"error|fail", re.IGNORECASE)
_POLICY_REJECTION = re.compile(r"hook|husky|lint|protected|rule violation|\.{3}Failed|\tfail\t", re.IGNORECASE)
_FORMAT_FAILURE = re.compile(r"would reformat|would be reformatted|code style issues|^Diff in ", re.I | re.MULTILINE)


class ClassifiedCommand(NamedTuple):
    purpose: CommandPurpose
    # The command line without wrappers, variable assignments and redirections.
    text: str
    program: str
    # The word that selects the tool or task, such as `ruff` in `uv run ruff check`, and the words after it.
    name: str
    arguments: tuple[str, ...]
    status_link: ExitStatusLink
    writes_files: bool


class CommandFailure(NamedTuple):
    """A failed command. `commands` has several items if the output does not show which of them failed."""

    commands: tuple[ClassifiedCommand, ...]
    kind: FailureKind
    # The output line that shows the failure. It may be empty.
    line: str

    @property
    def description(self) -> str:
        subject = " or ".join(f"`{command.text}`" for command in self.commands)
        return f"{subject} failed: {self.line}".removesuffix(": ")


def is_read_only(script: str) -> bool:
    """Return True if the shell text `script` only reads or searches."""
    if _READ_PIPELINE.fullmatch(script):
        return True
    commands = classify_script(script)
    purposes = {command.purpose for command in commands} - {"setup"}
    return purposes == {"look"} and not any(command.writes_files for command in commands)


@functools.lru_cache(maxsize=1024)
def classify_script(script: str) -> tuple[ClassifiedCommand, ...]:
    """Return the commands of the shell text `script` in execution order, without wrappers such as `timeout 5`."""
    commands = parse_shell(script[:_MAX_SCRIPT_LENGTH]).commands
    classified: list[ClassifiedCommand] = []
    for index, command in enumerate(commands):
        inner_words = commands[index + 1].words if index + 1 < len(commands) else ()
        if not 0 < len(inner_words) < len(command.words) or command.words[-len(inner_words) :] != inner_words:
            classified.append(_classify_command(command))
    return tuple(classified)


@functools.lru_cache(maxsize=4096)
def _classify_command(command: SimpleCommand) -> ClassifiedCommand:
    line = " ".join(command.words).partition("\n")[0]
    launcher = _LAUNCHER.match(line)
    match = _PURPOSE_MATCHER.match(line, launcher.end() if launcher else 0)
    purpose: CommandPurpose = next(
        (name for name in _PATTERNS_BY_PURPOSE if match and match.lastgroup == name), "other"
    )
    writes_files = purpose == "edit" or not all(map(_TEMPORARY_PATH.search, command.written_paths))
    name_index = min(line.count(" ", 0, match.end() - 1), len(command.words) - 1) if match else 0
    return ClassifiedCommand(
        purpose,
        " ".join("…" if "\n" in word else shlex.quote(word) if " " in word else word for word in command.words),
        command.program,
        command.words[name_index].rpartition("/")[2],
        command.words[name_index + 1 :],
        command.status_link,
        writes_files,
    )


def strip_file_arguments(command: ClassifiedCommand) -> str:
    """Return the text of `command`, without the trailing file arguments if it is a check."""
    return _FILE_ARGUMENTS.sub("", command.text) if command.purpose in CHECK_PURPOSES else command.text


def find_failure(commands: Sequence[ClassifiedCommand], output: str, failed: bool | None) -> CommandFailure | None:
    """Return the failure of a check, or the misuse of any program, in one run of `commands`.

    `failed` is the script's exit status, or None if it is unknown. Where a pipe or a later command hides the status of
    a check, only `output` decides.
    """
    unproven = [command for command in commands if failed is not False or not command.status_link.success_implied]
    checks = [command for command in unproven if command.purpose in CHECK_PURPOSES]
    if not checks and not failed:
        return None
    if len(output) > _OUTPUT_HEAD_LENGTH + _OUTPUT_TAIL_LENGTH:
        output = f"{output[:_OUTPUT_HEAD_LENGTH]}\n{output[-_OUTPUT_TAIL_LENGTH:]}"
    output = strip_ansi_codes(output)
    kind, line = _find_failure_line(output)
    if kind == "misuse":
        named = [command for command in unproven if _find_last_mention(command, line) >= 0]
        suspects = [
            command
            for command in named or checks or unproven
            if command in checks or (failed and command.purpose == "other")
        ]
        return CommandFailure(tuple(suspects[:1] if named else suspects), kind, line) if suspects else None
    if not _POLICY_REJECTION.search(output):
        # A commit without changes, or a push that is not a fast-forward, violates no rule of the project.
        checks = [command for command in checks if command.purpose != "gate"]
    if not line:
        # Only the exit status shows a failure, so no command other than a check may be able to cause that status.
        status_sources = [command for command in commands if any(command.status_link) and command.purpose != "setup"]
        if not failed or any(command not in checks for command in status_sources):
            return None
        checks = status_sources
        lines = re.sub(r"\AExit code:? \d+", "", output).strip().split("\n")
        line = next(filter(_ERROR_WORD.search, reversed(lines)), lines[-1]).strip()
    return CommandFailure(_select_failed_checks(checks, kind, output), kind, line) if checks else None


def _find_failure_line(output: str) -> tuple[FailureKind, str]:
    for kind, pattern in _FAILURE_LINES.items():
        if match := pattern.search(output):
            start_index = output.rfind("\n", 0, match.start()) + 1
            return kind, output[start_index:].partition("\n")[0].strip()
    return "generic", ""


def _select_failed_checks(
    checks: Sequence[ClassifiedCommand], kind: FailureKind, output: str
) -> tuple[ClassifiedCommand, ...]:
    """Narrow `checks` down to those that can have printed `output`, which contains a failure line of `kind`."""
    checks = list({command.text: command for command in checks}.values())
    if kind == "test":
        checks = [command for command in checks if command.purpose == "test"] or checks
    elif _FORMAT_FAILURE.search(output):
        checks = [command for command in checks if command.purpose == "format"] or checks
    # A task runner prints the name of each task that it starts, and `&&` starts nothing after a failure.
    mentioned = [command for command in checks if _find_last_mention(command, output) >= 0]
    if mentioned and all(command.program == mentioned[0].program for command in checks):
        return (max(mentioned, key=lambda command: _find_last_mention(command, output)),)
    # A formatter that rewrites files rarely fails, and a test runner rarely prints a linter's diagnostics.
    checks = [command for command in checks if command.purpose != "format" or "check" in command.text] or checks
    if kind == "diagnostic":
        checks = [command for command in checks if command.purpose in ("lint", "build")] or checks
    return tuple(checks)


def _find_last_mention(command: ClassifiedCommand, text: str) -> int:
    """Return the index of the last occurrence of `command.name` as a word in `text`, or -1."""
    matches = re.finditer(rf"(?<![\w./]){re.escape(command.name)}(?![\w./])", text)
    return max((match.start() for match in matches), default=-1)
