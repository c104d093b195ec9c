"""Grade one attempt for each guard on its task, from its workspace or from the evidence that was stored with it.

A check that cannot be decided gives an error, and never fails the trial.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec import Struct

from capkit.agents.environment import scrub_secrets
from capkit.agents.protocol import MAX_OUTPUT_BYTES, AgentError, Attempt, CheckError, ToolCall
from capkit.documents.encoding import decode_lenient
from capkit.git.tree import File
from capkit.grading.evaluator import CheckResult, RuleResult, evaluate_rule
from capkit.grading.run import AgentRun, FileChange
from capkit.library.capability import Check, Guard, list_leaf_checks
from capkit.replay.agent_pool import AgentPool
from capkit.replay.comparison import ReplayFailure
from capkit.replay.judge import (
    MAX_EVIDENCE_LENGTH,
    Rubric,
    build_judge_task,
    format_blind_diff,
    list_blind_commands,
    parse_judge_verdict,
)
from capkit.replay.text_checks import (
    TEXT_CHECKS,
    compile_schema,
    evaluate_text_check,
    extract_shell_scripts,
    parse_json_answer,
)
from capkit.replay.workspace import WorkspaceFiles
from capkit.replay.workspace_checks import RunCheck, compute_workspace_diff, filter_ignored_globs
from capkit.replay.workspace_pool import Workspace
from capkit.transcripts.events import Event, FileEdit
lazy from capkit.secret_scan import find_secrets

# Checks on reported data come first, so that missing data is always detected. The expensive checks come last.
_EVALUATION_ORDER = frozendict(max_tokens=0, max_tool_calls=0, tool_called=0, run=2, judge=3)


WORKSPACE_CHECKS = ("file", "run")


def needs_workspace(guard: Guard) -> bool:
    return any(check.kind in WORKSPACE_CHECKS for check in guard.leaf_checks)


def needs_commands(checks: Iterable[Check]) -> bool:
    return any(check.kind == "command" or _shows_to_judge(check, "commands") for check in list_leaf_checks(checks))


def needs_diff(checks: Iterable[Check]) -> bool:
    return any(check.kind == "diff" or _shows_to_judge(check, "diff") for check in list_leaf_checks(checks))


@dataclass(frozen=True, slots=True)
class TriggerExpectation:
    """Whether a trigger guard expects the capability to be selected, and the patterns that detect a selection."""

    selected: bool
    answer_pattern: str
    tool_call_pattern: str


@dataclass(frozen=True, eq=False)
class CheckSet:
    """The checks of one guard. Guards with equal checks have the same `key`, and share a grade."""

    key: str
    expect: tuple[Check, ...] = ()
    # The guard's preconditions. A trial in which one does not hold fails.
    when: tuple[Check, ...] = ()
    trigger: TriggerExpectation | None = None
    # Copied into the workspace for the `file` and `run` checks.
    hidden_files: Mapping[str, File] = field(default_factory=dict)

    @cached_property
    def leaf_checks(self) -> list[Check]:
        return list_leaf_checks([*self.when, *self.expect])

    @property
    def judge_call_count(self) -> int:
        return sum(check.kind == "judge" for check in self.leaf_checks)

    @property
    def diff_globs(self) -> list[str]:
        values = [check.value for check in self.leaf_checks if check.kind == "diff"]
        return [value if isinstance(value, str) else value.get("path", "**") for value in values]

    def can_regrade(self, initial_files: WorkspaceFiles | None) -> bool:
        """Return whether `RunEvidence` decides these checks, for a run that started from `initial_files`."""
        reads_workspace = any(check.kind in WORKSPACE_CHECKS for check in self.leaf_checks)
        return not reads_workspace and not filter_ignored_globs(self.diff_globs, initial_files)

    def is_decided_by(self, run: AgentRun) -> bool:
        """Return whether the unfinished `run` has its grade, whatever the agent does next."""
        return bool(self.expect) and evaluate_rule(self.when, self.expect, run).outcome != "unknown"


class Grade(Struct, frozen=True, omit_defaults=True):
    """The outcome of one run for one `CheckSet`."""

    # Required: with a default of None, a stored grade that lost this key would decode as a pass.
    failed_check: str | None
    rejected_by_judge: bool = False
    # False if the failed check is one of `when`.
    is_applicable: bool = True
    # With an error the run neither passed nor failed.
    error: ReplayFailure | None = None
    retry: bool = False
    # Why the run never counts for these checks, though it may for others.
    exclusion_reason: str | None = None


class WorkspaceChanges(Struct, frozen=True):
    files: tuple[FileChange, ...]
    # The unified diff that a judge may see.
    blind_diff: str


class RunEvidence(Struct, frozen=True):
    """What a run is graded on, besides its answer, tool calls and usage."""

    has_tools: bool
    reports_tool_calls: bool
    # The commands and edits, without their output and text. None if the agent does not report them.
    events: tuple[Event, ...] | None
    is_complete: bool
    root_directories: tuple[str, ...]
    # None if there was no workspace, or the diff is unreadable, too large or contains a secret.
    changes: WorkspaceChanges | None = None


def collect_evidence(attempt: Attempt, workspace: Workspace | None, *, has_tools: bool) -> RunEvidence:
    """Return the evidence of `attempt`, except its diff. Without `has_tools`, shell code blocks are the commands."""
    transcript, events = attempt.transcript, None
    if not has_tools:
        # Parsing Markdown is slow, and most answers have no code block.
        scripts = extract_shell_scripts(attempt.answer) if re.search("```|~~~", attempt.answer) else ()
        events = tuple(Event("run", "", "", target=script) for script in scripts)
    elif transcript:
        events = tuple(
            Event(
                event.kind,
                "",
                event.location,
                target=event.target,
                failed=event.failed,
                edits=tuple(FileEdit(edit.path) for edit in event.edits),
            )
            for event in transcript.events
            if event.kind in ("run", "edit")
        )
    roots = (str(workspace.path),) if workspace else ()
    is_complete = transcript is None or transcript.is_complete
    return RunEvidence(has_tools, attempt.tool_calls is not None, events, is_complete, roots)


@dataclass
class Grader:
    agent_pool: AgentPool
    judge: str
    prompt: str
    attempt: Attempt
    evidence: RunEvidence
    # None for a stored run, and where no check needs a workspace.
    workspace: Workspace | None
    timeout: float
    judge_attempts: list[Attempt] = field(default_factory=list, init=False)
    # By the globs whose ignored files they include.
    _changes: dict[frozenset[str], WorkspaceChanges] = field(default_factory=dict, init=False)
    # The state of the check set that is being graded.
    _blind_diff: str = field(default="", init=False)
    _rejected_by_judge: bool = field(default=False, init=False)
    _checked_workspace: Workspace | None = field(default=None, init=False)

    def grade_check_sets(self, check_sets: Sequence[CheckSet]) -> dict[str, Grade]:
        """Grade each of `check_sets` on the workspace as the agent left it, so that no grade depends on another."""
        return {check_set.key: self._grade_check_set(check_set) for check_set in check_sets}

    def get_storable_changes(self) -> WorkspaceChanges | None:
        """Return the diff to store with the run."""
        if not (self.workspace and self.evidence.has_tools):
            return None
        try:
            changes = self._get_changes(frozenset())
        except CheckError:
            return None
        lines = [*(change.path, *(change.added or ()), *(change.removed or ())) for change in changes.files]
        text = "\n".join([*lines, changes.blind_diff])
        if len(text) > 2 * MAX_EVIDENCE_LENGTH or (lines and any(find_secrets(text))):
            return None
        return changes if scrub_secrets(text, os.environ) == text else None

    @property
    def commands(self) -> tuple[str, ...]:
        return tuple(event.target for event in self.evidence.events or () if event.kind == "run")

    def _grade_check_set(self, check_set: CheckSet) -> Grade:
        self._rejected_by_judge = False
        try:
            self._checked_workspace = self.workspace and self.workspace.fork(check_set.hidden_files)
            return (
                Grade(self._find_trigger_failure(check_set.trigger))
                if check_set.trigger
                else self._evaluate_checks(check_set)
            )
        except AgentError as error:
            failure = ReplayFailure(
                "error" if isinstance(error, CheckError) else "outage", error.problem, error.fix, error.no_credentials
            )
            return Grade(None, error=failure, retry=error.retry)

    def _find_trigger_failure(self, expectation: TriggerExpectation) -> str | None:
        calls = self.attempt.tool_calls or ()
        is_loaded = any(re.search(expectation.tool_call_pattern, call.arguments) for call in calls)
        if bool(is_loaded or re.search(expectation.answer_pattern, self.attempt.answer)) == expectation.selected:
            return None
        return "selected: true (it was not selected)" if expectation.selected else "selected: false (it was selected)"

    def _evaluate_checks(self, check_set: CheckSet) -> Grade:
        """Return the grade for the first check of `check_set` that does not hold, or a pass if all hold."""
        when, expect = _sort_by_cost(check_set.when), _sort_by_cost(check_set.expect)
        result = evaluate_rule(when, expect, self._build_run(check_set), self._evaluate_external)
        if result.check is None:
            return Grade(None, self._rejected_by_judge)
        if result.outcome == "unknown":
            fix = "read the commands in `capkit trials`, and change the check to one that they decide"
            raise CheckError(f"the check `{_format_check(result.check)}` is unknown: {result.detail}", fix, retry=True)
        is_applicable = result.outcome != "not_applicable"
        failed_check = ("" if is_applicable else "when: ") + describe_result(result)
        return Grade(failed_check, self._rejected_by_judge, is_applicable)

    def _build_run(self, check_set: CheckSet) -> AgentRun:
        checks, evidence, diff = check_set.leaf_checks, self.evidence, None
        if needs_commands(checks) and evidence.events is None:
            fix = "have the `command:` agent write a transcript to the path in CAPKIT_TRANSCRIPT, or remove the check"
            raise CheckError("the guard checks commands, but this agent does not report them", fix)
        if needs_diff(checks):
            if not evidence.has_tools:
                fix = "use an agent that edits files, such as claude-code or codex, or remove the check"
                raise CheckError("the guard checks the diff, but this agent has no tools", fix)
            if self.workspace or evidence.changes is None:
                changes = self._get_changes(
                    filter_ignored_globs(check_set.diff_globs, self.workspace.files if self.workspace else None)
                )
            else:
                changes = evidence.changes
            diff, self._blind_diff = changes.files, changes.blind_diff
        is_complete = evidence.is_complete or not needs_commands(checks)
        return AgentRun(evidence.events, diff, evidence.root_directories, is_complete)

    def _get_changes(self, ignored_globs: frozenset[str]) -> WorkspaceChanges:
        assert self.workspace is not None
        if ignored_globs not in self._changes:
            run = AgentRun(self.evidence.events, root_directories=self.evidence.root_directories)
            edited_paths = {change.path for change in run.changes}
            diffs = compute_workspace_diff(self.workspace, ignored_globs, edited_paths)
            files = tuple(diff.to_file_change() for diff in diffs)
            self._changes[ignored_globs] = WorkspaceChanges(files, format_blind_diff(diffs))
        return self._changes[ignored_globs]

    def _evaluate_external(self, kind: str, value: Any) -> CheckResult:
        if kind in TEXT_CHECKS:
            return CheckResult(evaluate_text_check(kind, value, self.attempt.answer))
        checkers: Mapping[str, Callable[[Any], str | None]] = {
            "json_schema": self._check_json_schema,
            "file": functools.partial(self._check_workspace, "file"),
            "run": functools.partial(self._check_workspace, "run"),
            "tool_called": self._check_tool_called,
            "max_tool_calls": self._check_max_tool_calls,
            "max_tokens": self._check_max_tokens,
            "judge": self._check_rubric,
        }
        failure = checkers[kind](value)
        return CheckResult(failure is None, failure or "")

    def _check_json_schema(self, schema: Any) -> str | None:
        is_valid = compile_schema(schema)
        try:
            return None if is_valid(parse_json_answer(self.attempt.answer)) else "the JSON does not match the schema"
        except ValueError:
            return "the answer is not JSON"

    def _check_workspace(self, kind: str, value: Any) -> str | None:
        assert self._checked_workspace is not None
        return find_workspace_failure(kind, value, self._checked_workspace, self.timeout)

    def _check_tool_called(self, value: Any) -> str | None:
        options = {"name": value} if isinstance(value, str) else value
        calls = (call for call in self._get_tool_calls("tool_called") if call.name.lower() == options["name"].lower())
        return None if any(_has_argument_text(call, options.get("contains", "")) for call in calls) else "no such call"

    def _check_max_tool_calls(self, limit: Any) -> str | None:
        call_count = sum(not call.is_wrapper for call in self._get_tool_calls("max_tool_calls"))
        return f"it made {call_count}" if call_count > limit else None

    def _check_max_tokens(self, limit: Any) -> str | None:
        if self.attempt.usage is None:
            raise _make_unreported_error("max_tokens", "tokens")
        return f"it used {self.attempt.usage.total}" if self.attempt.usage.total > limit else None

    def _check_rubric(self, value: Any) -> str | None:
        rubric = Rubric.from_check_value(value)
        evidence: dict[str, object] = {}
        if "commands" in rubric.show:
            evidence["commands"] = list_blind_commands(self.commands)
        if "diff" in rubric.show:
            evidence["diff"] = scrub_secrets(self._blind_diff, os.environ)
        task = build_judge_task(self.prompt, rubric.text, self.attempt.answer, self.timeout, evidence)
        try:
            self.judge_attempts.append(self.agent_pool.run_attempt(self.judge, task))
        except AgentError as error:
            self.judge_attempts.extend(filter(None, [error.billed]))
            problem = f"the judge failed: {error.problem}"
            raise AgentError(problem, error.fix, retry=error.retry, no_credentials=error.no_credentials) from error
        passed, reason = parse_judge_verdict(self.judge_attempts[-1].answer)
        self._rejected_by_judge |= not passed
        return None if passed else reason

    def _get_tool_calls(self, check_kind: str) -> tuple[ToolCall, ...]:
        if self.attempt.tool_calls is None:
            raise _make_unreported_error(check_kind, "tool calls")
        return self.attempt.tool_calls


def find_workspace_failure(kind: str, value: Any, workspace: Workspace, timeout: float) -> str | None:
    """Return why the `file` or `run` check `value` fails in `workspace`, or None. A `run` check changes `workspace`."""
    if kind == "run":
        return RunCheck(value, timeout).find_failure(workspace)
    options: Mapping[str, Any] = {"path": value} if isinstance(value, str) else value
    if (path := workspace.resolve_path(options["path"].replace(os.sep, "/"))) is None:
        return "it leads out of the workspace"
    file = workspace.find_entry(path)
    if (file is not None) != options.get("exists", True):
        return "it exists" if file else "it is missing"
    kinds = [kind for kind in TEXT_CHECKS if kind in options]
    if not kinds or not file:
        return None
    if not file.is_file() or file.stat().st_size > MAX_OUTPUT_BYTES:
        return f"it is not a regular file of at most {MAX_OUTPUT_BYTES >> 20} MiB"
    text = decode_lenient(file.read_bytes())
    failed_kinds = (kind for kind in kinds if not evaluate_text_check(kind, options[kind], text))
    return next((f"{kind} does not hold" for kind in failed_kinds), None)


def describe_result(result: RuleResult) -> str:
    """Describe the check that decided `result`, and why."""
    assert result.check is not None
    return _format_check(result.check) + (f" ({result.detail})" if result.detail else "")


def _shows_to_judge(check: Check, evidence: str) -> bool:
    return check.kind == "judge" and evidence in Rubric.from_check_value(check.value).show


def _sort_by_cost(checks: Sequence[Check]) -> list[Check]:
    return sorted(
        checks, key=lambda check: max(_EVALUATION_ORDER.get(leaf.kind, 1) for leaf in list_leaf_checks([check]))
    )


def _format_check(check: Check) -> str:
    value = Rubric.from_check_value(check.value).text if check.kind == "judge" else check.value
    return f"{check.kind}: {value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _has_argument_text(call: ToolCall, text: str) -> bool:
    """Return whether the arguments of `call` contain `text`, literally or escaped as in a JSON string."""
    return any(form in call.arguments for form in (text, json.dumps(text)[1:-1]))


def _make_unreported_error(check_kind: str, data_name: str) -> CheckError:
    fix = "use an agent that reports them, such as claude-code or codex, or remove the check"
    return CheckError(f"the guard checks `{check_kind}`, but this agent does not report {data_name}", fix)
