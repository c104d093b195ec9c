"""Evaluate the check language with three-valued logic. A check that the run cannot decide is `unknown`."""

import functools
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

lazy import regex

from capkit.grading.run import AgentRun, FileChange, Invocation
from capkit.grading.shell import SimpleCommand, get_program_name, parse_shell
from capkit.library.capability import Check, iter_leaf_checks
from capkit.library.layout import get_literal_prefix, matches_any_glob
from capkit.transcripts.events import Event

REGEX_TIMEOUT_SECONDS = 5

type RuleOutcome = Literal["followed", "violated", "not_applicable", "unknown"]


class CheckResult(NamedTuple):
    # None means unknown.
    holds: bool | None
    detail: str = ""
    # The event that decides the result, if one does, and the command within its script.
    event: Event | None = None
    command: str = ""


class RuleResult(NamedTuple):
    outcome: RuleOutcome
    # The first check that does not hold, or else the first that is unknown.
    check: Check | None = None
    detail: str = ""
    event: Event | None = None
    command: str = ""


# Evaluates a kind of check that needs more than the run, such as `run` or `judge`.
type ExternalEvaluator = Callable[[str, Any], CheckResult]

_GIT_SUBCOMMANDS = frozenset(
    ("add", "branch", "checkout", "clean", "commit", "merge", "pull", "push", "rebase", "reset", "stash", "tag")
)
_GIT_VALUE_OPTIONS = frozenset({"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"})
_TRUE = CheckResult(True)
_UNREPORTED = CheckResult(None, "the agent does not report its commands")
_INCOMPLETE = CheckResult(None, "the record of the run is incomplete")


def _report_unknown(kind: str, _value: Any) -> CheckResult:
    return CheckResult(None, f"a recorded session cannot decide a `{kind}` check")


def evaluate_rule(
    when: Sequence[Check],
    expect: Sequence[Check],
    run: AgentRun,
    evaluate_external: ExternalEvaluator = _report_unknown,
) -> RuleResult:
    """Classify `run` by the `expect` checks, if all `when` checks hold. Evaluation stops at the first false check."""
    stages: tuple[tuple[Sequence[Check], RuleOutcome], ...] = ((when, "not_applicable"), (expect, "violated"))
    for checks, failure_outcome in stages:
        unknown = None
        for check in checks:
            result = evaluate_check(check.kind, check.value, run, evaluate_external)
            if result.holds is False:
                return RuleResult(failure_outcome, check, result.detail, result.event, result.command)
            if result.holds is None:
                unknown = unknown or RuleResult("unknown", check, result.detail, result.event, result.command)
        if unknown:
            return unknown
    return RuleResult("followed")


def evaluate_check(
    kind: str, value: Any, run: AgentRun, evaluate_external: ExternalEvaluator = _report_unknown
) -> CheckResult:
    def evaluate_nested(item: Mapping[str, Any]) -> CheckResult:
        return _require_all(evaluate_check(*pair, run, evaluate_external) for pair in item.items())

    try:
        match kind:
            case "command":
                return _evaluate_command(_expand_short_form(kind, value), run)
            case "diff":
                return _evaluate_diff(_expand_short_form(kind, value), run)
            case "not":
                return _negate_result(evaluate_nested(value))
            case "any_of":
                return _require_any(map(evaluate_nested, value), CheckResult(False, "no alternative holds"))
    except TimeoutError:
        return CheckResult(None, f"a regular expression did not finish in {REGEX_TIMEOUT_SECONDS} s")
    return evaluate_external(kind, value)


def is_event_check(kind: str, value: Any) -> bool:
    """Return True if the check needs only the run's events, so that a recorded session can decide it."""
    return all(leaf_kind in ("command", "diff") for leaf_kind, _ in iter_leaf_checks(kind, value))


def find_check_errors(kind: str, value: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the rule id, problem and fix for each `command` or `diff` in the check that cannot be evaluated."""
    for leaf_kind, leaf_value in iter_leaf_checks(kind, value):
        if leaf_kind not in ("command", "diff"):
            continue
        options = _expand_short_form(leaf_kind, leaf_value)
        if leaf_kind == "command" and options.keys().isdisjoint({"matches", "regex"}):
            yield (
                "missing-key",
                "the `command` check has neither `matches` nor `regex`",
                "add `matches: PROGRAM ARGUMENT`",
            )
        for pattern in (options[key] for key in ("matches", "before") if key in options):
            if problem := _find_pattern_problem(pattern):
                fix = "write one program and its arguments; use `any_of`, `before` or `regex` for more"
                yield "bad-pattern", f"the command pattern `{pattern}` {problem}", fix
        for pattern in (options[key] for key in ("regex", "added", "removed") if key in options):
            try:
                regex.compile(pattern)
            except (regex.error, RecursionError) as error:
                yield (
                    "bad-regex",
                    f"`{pattern}` is not a regular expression: {error}",
                    "escape literal characters",
                )


def _find_pattern_problem(pattern: str) -> str | None:
    try:
        words = split_pattern(pattern)
    except ValueError as error:
        return f"cannot be split into words: {str(error).lower()}"
    if operators := {"&&", "||", "|", ";", ">", ">>", "<"}.intersection(words):
        return f"contains the shell operator `{min(operators)}`, so it matches no command"
    return "starts with an assignment instead of a program" if "=" in words[0] else None


def _expand_short_form(kind: str, value: Any) -> Mapping[str, Any]:
    return {"matches" if kind == "command" else "path": value} if isinstance(value, str) else value


def _negate_result(result: CheckResult) -> CheckResult:
    return result if result.holds is None else result._replace(holds=not result.holds)


def _require_any(results: Iterable[CheckResult], default: CheckResult) -> CheckResult:
    """Return the first true result, or else the first unknown one, or else the first with an event, or `default`."""
    unknown, located = None, None
    for result in results:
        if result.holds:
            return result
        if result.holds is None:
            unknown = unknown or result
        elif result.event:
            located = located or result
    return unknown or located or default


def _require_all(results: Iterable[CheckResult]) -> CheckResult:
    return _negate_result(_require_any(map(_negate_result, results), CheckResult(False)))


@functools.lru_cache(maxsize=1024)
def split_pattern(pattern: str) -> tuple[str, ...]:
    """Split a command pattern into its program and arguments. Raise ValueError if it is empty or has an open quote."""
    if not (words := tuple(shlex.split(pattern))):
        raise ValueError("the pattern is empty")
    return words


def matches_pattern(command: SimpleCommand, pattern: str) -> bool:
    """Return True if `command` has the pattern's program, and its other words among the arguments, in order."""
    program, *arguments = split_pattern(pattern)
    return command.program == get_program_name(program) and _has_arguments(command, arguments)


def _has_arguments(command: SimpleCommand, expected_arguments: Sequence[str]) -> bool:
    remaining = iter(command.words[1:])
    # `git push` must not match `git stash push`, nor `git stash` match `git log --grep stash`.
    is_git_subcommand = command.program == "git" and not _GIT_SUBCOMMANDS.isdisjoint(expected_arguments[:1])
    if is_git_subcommand and _find_git_subcommand(command) != expected_arguments[0]:
        return False
    return all(any(_is_same_argument(actual, expected) for actual in remaining) for expected in expected_arguments)


def _find_git_subcommand(command: SimpleCommand) -> str | None:
    for previous, word in pairwise(command.words):
        if not word.startswith("-") and previous not in _GIT_VALUE_OPTIONS:
            return word
    return None


def _is_same_argument(actual: str, expected: str) -> bool:
    return actual == expected or (expected.startswith("--") and actual.startswith(f"{expected}="))


class _Match(NamedTuple):
    """An invocation that matches a pattern, or might if `is_certain` is false."""

    invocation: Invocation
    is_certain: bool = True


@functools.lru_cache(maxsize=16)
def _find_pattern_matches(pattern: str, run: AgentRun) -> list[_Match]:
    program, *arguments = split_pattern(pattern)
    name = get_program_name(program)
    matches: list[_Match] = []
    for event_index, event in run.find_shell_events(arguments[0] if arguments else name):
        text = event.target
        if name not in text and "$" not in text:
            continue
        script, match_count = parse_shell(text), len(matches)
        for command_index, command in enumerate(script.commands):
            is_certain = command.program == name
            if (is_certain or (arguments and command.has_dynamic_program)) and _has_arguments(command, arguments):
                matches.append(_Match(Invocation((event_index, command_index), command, event), is_certain))
        if script.has_syntax_error and len(matches) == match_count and {name, *arguments} <= set(text.split()):
            matches.append(_Match(Invocation((event_index, 0), SimpleCommand((name, *arguments)), event), False))
    return matches


def _find_command_matches(options: Mapping[str, Any], run: AgentRun) -> list[_Match]:
    if "matches" in options:
        matches = _find_pattern_matches(options["matches"], run)
    else:
        matches = [_Match(invocation) for invocation in run.iter_invocations()]
    if "regex" in options:
        matches = [
            match for match in matches if _search_regex(options["regex"], " ".join(match.invocation.command.words))
        ]
    return matches


def _evaluate_command(options: Mapping[str, Any], run: AgentRun) -> CheckResult:
    if run.events is None:
        return _UNREPORTED
    description = options.get("matches") or options["regex"]
    if "before" not in options:
        results = _iter_match_results(_find_command_matches(options, run), options, run, None)
        result = _require_any(results, CheckResult(False, f"no command matches `{description}`"))
        # A later edit can still undo `after_last_edit`.
        is_final = result.holds and not options.get("after_last_edit")
        return result if run.is_complete or is_final else _INCOMPLETE
    triggers = _find_pattern_matches(options["before"], run)
    matches = _find_command_matches(options, run) if triggers else []

    def evaluate_trigger(trigger: _Match) -> CheckResult:
        result = _require_any(_iter_match_results(matches, options, run, trigger.invocation), CheckResult(False))
        if result.holds:
            return _TRUE
        text = _format_command(trigger.invocation)
        detail = result.detail or f"`{description}` did not run before `{text}`"
        return CheckResult(result.holds if trigger.is_certain else None, detail, trigger.invocation.event, text)

    result = _require_all(map(evaluate_trigger, triggers))
    return result if run.is_complete or result.holds is False else _INCOMPLETE


def _iter_match_results(
    matches: Sequence[_Match], options: Mapping[str, Any], run: AgentRun, trigger: Invocation | None
) -> Iterator[CheckResult]:
    """Yield, for each match before `trigger`, whether it satisfies `succeeded` and `after_last_edit`."""
    for invocation, is_certain in matches:
        if trigger and invocation.position >= trigger.position:
            return
        text = _format_command(invocation)
        holds, detail = (True, f"it ran `{text}`") if is_certain else (None, f"cannot tell what `{text}` runs")
        if options.get("after_last_edit") and _has_edit_between(run, invocation, trigger):
            holds, detail = False, f"a file was edited after `{text}`"
        elif "succeeded" in options and invocation.succeeded is None:
            holds, detail = None, f"the exit status of `{text}` is not recorded"
        elif "succeeded" in options and invocation.succeeded != options["succeeded"]:
            holds, detail = False, f"`{text}` {'succeeded' if invocation.succeeded else 'failed'}"
        yield CheckResult(holds, detail, invocation.event, text)


def _has_edit_between(run: AgentRun, start: Invocation, end: Invocation | None) -> bool:
    """Count `edit` events and in-place shell edits. A redirect may only save a log, so it counts if the diff has it."""
    changed_paths = {change.path for change in run.changes}
    shell_edits = (
        invocation.position
        for invocation, path in run.shell_writes
        if invocation.command.program in ("sed", "perl") or path in changed_paths
    )
    positions = (*run.edit_positions, *shell_edits)
    return any(start.position < position and (end is None or position < end.position) for position in positions)


def _evaluate_diff(options: Mapping[str, Any], run: AgentRun) -> CheckResult:
    glob = options.get("path", "**")
    results = (_evaluate_change(options, change) for change in run.changes if matches_any_glob(change.path, [glob]))
    result = _require_any(results, CheckResult(False, f"no file under `{glob}` changed"))
    if not run.is_complete:
        # The agent may yet revert a change.
        return _INCOMPLETE
    if result.holds is not False or run.diff is not None:
        return result
    if run.events is None:
        return CheckResult(None, "the agent has no workspace and does not report its edits")
    for invocation, path in run.shell_writes:
        if _may_match_glob(path, glob):
            return CheckResult(None, f"`{_format_command(invocation)}` may have changed {path}", invocation.event)
    return result


def _may_match_glob(path: str, glob: str) -> bool:
    """Return True if `path` matches `glob` from some working directory, or is a directory that contains matches."""
    prefix = get_literal_prefix(glob)
    return matches_any_glob(path, [glob, f"**/{glob}"]) or prefix.startswith(f"{path}/")


def _evaluate_change(options: Mapping[str, Any], change: FileChange) -> CheckResult:
    holds: bool | None = True
    for key, lines in (("added", change.added), ("removed", change.removed)):
        if key in options and lines is None:
            holds = None
        elif key in options and not any(_search_regex(options[key], line) for line in lines or ()):
            return CheckResult(False, f"no {key} line of {change.path} matches `{options[key]}`", change.event)
    detail = f"it changed {change.path}" if holds else f"the changed lines of {change.path} are not recorded"
    return CheckResult(holds, detail, change.event)


def _search_regex(pattern: str, text: str) -> bool:
    return regex.search(pattern, text, timeout=REGEX_TIMEOUT_SECONDS) is not None


def _format_command(invocation: Invocation) -> str:
    return shlex.join(invocation.command.words)
