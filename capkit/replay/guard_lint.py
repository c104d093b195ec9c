"""Find defects in guards without running a model. A defect that invalidates a verdict is an error; others are notes."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from capkit.agents.registry import get_build_target
from capkit.errors import Finding, FindingLevel
from capkit.library.capability import Capability, Check, Guard
from capkit.library.config import Config
from capkit.library.layout import CONFIG_FILE, is_safe_relative_path
from capkit.replay.boundaries import ERROR_RATE, MIN_TRIALS, get_margin
lazy from capkit.agents.protocol import CheckError
lazy from capkit.grading.evaluator import CheckResult, evaluate_rule, find_check_errors, is_event_check
lazy from capkit.grading.run import AgentRun, build_example_run
lazy from capkit.library.coverage import find_unmatched_quotations
lazy from capkit.replay.text_checks import TEXT_CHECKS, compile_schema, evaluate_text_check

_TOOL_CHECKS = ("tool_called", "max_tool_calls", "file", "run", "diff")
_EVENT_CHECKS = ("command", "diff")
_ALWAYS_TRUE = re.compile(r"(true|:|exit 0|echo [^;&|<>$`\n]*)|.*(\|\||;)\s*(true|:|exit 0)")
_ANY_TEXT = re.compile(r"(\(\?[is]+\))?(\^?\.[*+]\$?|(\.|\\S|\[\\s\\S\])\+?)")
# Without these, a pattern that matches the empty text matches at the start of any other.
_ASSERTION = re.compile(r"\$|\\[ZzBb]|\(\?[=!]")


def lint_guards(capability: Capability, config: Config) -> list[Finding]:
    findings = list(_check_budget(capability, config)) if capability.guards else []
    for guard in (*capability.guards, *capability.monitors):
        findings += find_invalid_checks(guard) or [
            *_find_weak_checks(guard),
            *check_examples(guard),
            *_find_config_mismatches(guard, capability, config),
        ]
        findings += _check_covers(guard, capability)
    return findings


def check_examples(guard: Guard) -> Iterator[Finding]:
    """Report an example that the `command` and `diff` checks of `guard` misclassify."""
    if not guard.examples:
        return
    when, expect = (
        [check for check in checks if is_event_check(check.kind, check.value)]
        for checks in (guard.own_when, guard.expect)
    )
    for key, actions in guard.examples.items():
        expected = "violated" if key == "mistake" else "followed"
        if (outcome := evaluate_rule(when, expect, build_example_run(actions)).outcome) != expected:
            problem = f"the `command` and `diff` checks classify `examples.{key}` as `{outcome}`, not `{expected}`"
            yield Finding(guard.path, 1, "bad-example", problem, "correct the checks, or the example")


def _check_covers(guard: Guard, capability: Capability) -> Iterator[Finding]:
    for quotation in find_unmatched_quotations(capability, guard) if guard.covers else ():
        problem = f'`covers` quotes "{quotation}", which is in no sentence of {capability.id}, or in several'
        fix = f"quote the whole sentence from {capability.path}, or give the relative path of a bundled file"
        yield Finding(guard.path, guard.covers_line, "bad-quotation", problem, fix)
    if guard.kind not in ("guard", "monitor") and (guard.covers or guard.covers_all):
        problem, fix = f"`covers` has no effect on a {guard.kind}", "move it to a guard of `kind: guard`"
        yield Finding(guard.path, guard.covers_line, "unused-check", problem, fix, "note")


def find_invalid_checks(guard: Guard) -> list[Finding]:
    """Return a finding for each check of `guard` that cannot be evaluated."""
    return [
        Finding(guard.path, check.line, *details)
        for check in guard.leaf_checks
        for details in _iter_check_errors(check, is_monitor=guard.kind == "monitor")
    ]


def may_pass_when_idle(guard: Guard) -> bool:
    """Return whether an agent that answers, runs and changes nothing may pass the behavioural `guard`.

    A `run` or `file` check may hold in the untouched workspace, so it does not rule this out for a guard that forbids
    something.
    """
    if find_invalid_checks(guard) or not any(check.kind in _EVENT_CHECKS for check in guard.leaf_checks):
        return False
    idle_run, checks = AgentRun((), diff=()), [*guard.when, *guard.expect]
    if (outcome := evaluate_rule((), checks, idle_run, _evaluate_idle_check).outcome) != "unknown":
        return outcome == "followed"
    constraints = (check for check in checks if check.kind in (*_EVENT_CHECKS, "not", "any_of"))
    return any(
        evaluate_rule((), [check], idle_run, _evaluate_idle_check).outcome == "followed" for check in constraints
    )


def requires_work(guard: Guard) -> bool:
    """Return whether an agent that answers, runs and changes nothing is known to fail `guard`."""
    outcome = evaluate_rule((), [*guard.when, *guard.expect], AgentRun((), diff=()), _evaluate_idle_check).outcome
    # Verification shows that the untouched workspace fails a guard with a solution.
    return outcome == "violated" or (outcome == "unknown" and bool(guard.solution))


def _evaluate_idle_check(kind: str, value: Any) -> CheckResult:
    if kind in TEXT_CHECKS:
        return CheckResult(evaluate_text_check(kind, value, ""))
    if kind in ("run", "file"):
        return CheckResult(_get_constant_value(kind, value))
    return CheckResult(kind in ("max_tokens", "max_tool_calls"))


def _iter_check_errors(check: Check, *, is_monitor: bool) -> Iterator[tuple[str, str, str]]:
    if check.kind in _EVENT_CHECKS:
        yield from find_check_errors(check.kind, check.value)
    elif is_monitor:
        yield (
            "bad-monitor",
            f"a recorded session cannot decide a `{check.kind}` check",
            "use `command` and `diff` checks",
        )
    if check.kind == "diff":
        glob = check.value if isinstance(check.value, str) else check.value.get("path", "**")
        if not is_safe_relative_path(glob):
            yield "bad-path", f'"{glob}" matches no file in the workspace', "write a relative glob with no `..`"
    options = check.value if check.kind == "file" and isinstance(check.value, dict) else {}
    if pattern := check.value if check.kind == "regex" else options.get("regex"):
        try:
            _compile_regex(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            yield "bad-regex", f"the regex does not compile: {error}", "correct it, and put it in single quotes"
    if check.kind == "json_schema":
        try:
            compile_schema(check.value)
        except ValueError as error:
            problem = f"the schema cannot be used: {str(error).splitlines()[0]}"
            yield "bad-schema", problem, "write a JSON Schema that refers to nothing outside itself"
    if check.kind == "file" and not is_safe_relative_path(path := options.get("path", check.value)):
        yield "bad-path", f'"{path}" is not a file in the workspace', "write a relative path with no `..`"


def _find_weak_checks(guard: Guard) -> Iterator[Finding]:
    def create_finding(check: Check, rule: str, problem: str, fix: str, level: FindingLevel = "error") -> Finding:
        return Finding(guard.path, check.line, rule, problem, fix, level)

    checks = [*guard.when, *guard.expect]
    forbidden_texts = [check.value for check in checks if check.kind == "not_contains"]
    negated_checks = [check.value for check in checks if check.kind == "not"]
    # A check that cannot fail is harmless if another check can.
    level: FindingLevel = (
        "error" if all(_get_constant_value(check.kind, check.value) for check in guard.expect) else "note"
    )
    answers = (
        _list_revealed_answers(guard.expect, guard.prompt) if guard.kind == "guard" else [None] * len(guard.expect)
    )
    for check, answer in zip(checks, [None] * len(guard.when) + answers, strict=True):
        constant = _get_constant_value(check.kind, check.value)
        if constant:
            problem, fix = (
                f"this `{check.kind}` check holds for any answer",
                "check for something that a wrong answer lacks",
            )
            yield create_finding(check, "cannot-fail", problem, fix, level)
        elif constant is False:
            yield create_finding(check, "cannot-pass", f"this `{check.kind}` check holds for no answer", "correct it")
        elif check.kind in ("contains", "equals") and any(text in check.value for text in forbidden_texts):
            yield create_finding(check, "cannot-pass", "`not_contains` forbids what this check asks for", "remove one")
        elif {check.kind: check.value} in negated_checks:
            yield create_finding(check, "cannot-pass", "`not` forbids what this check asks for", "remove one")
        elif answer:
            problem = f'the prompt gives away its own answer, "{answer}"'
            fix = "ask without naming it; until then no audit retires this capability"
            yield create_finding(check, "answer-in-prompt", problem, fix, "note")


def _get_constant_value(kind: str, value: Any) -> bool | None:
    """Return True if the check holds for every trial, False if it holds for none, and otherwise None."""
    match kind:
        case "regex":
            matches_empty = not _ASSERTION.search(value) and _compile_regex(value).search("")
            return True if matches_empty or _ANY_TEXT.fullmatch(value) else None
        case "run":
            return True if _ALWAYS_TRUE.fullmatch(value.strip()) else None
        case "not":
            constant = _get_constant_conjunction(value)
            return None if constant is None else not constant
        case "any_of":
            constants = set(map(_get_constant_conjunction, value))
            if True in constants or any({"not": item} in value for item in value):
                return True
            return None if None in constants else False
    return None


def _get_constant_conjunction(checks: Mapping[str, Any]) -> bool | None:
    constants = {_get_constant_value(kind, value) for kind, value in checks.items()}
    return False if False in constants else None if None in constants else True


def _list_revealed_answers(checks: Sequence[Check], prompt: str) -> list[str | None]:
    """Return the answer that `prompt` reveals for each of `checks`, or None.

    A task must name some of what it asks for, so a check on actions counts only if `prompt` answers all `checks`.
    """
    if all(answers := [_find_answer_in_prompt(check, prompt) for check in checks]):
        return answers
    return [_find_answer_in_prompt(check, prompt, (*_TOOL_CHECKS, "command")) for check in checks]


def _find_answer_in_prompt(check: Check, prompt: str, ignored_kinds: Collection[str] = ()) -> str | None:
    """Return the text or pattern that `check` or one of its alternatives expects, if `prompt` already contains it."""
    if check.kind in ignored_kinds:
        return None
    if check.kind == "any_of":
        alternatives = (Check(kind, value) for item in check.value for kind, value in item.items())
        return next(filter(None, (_find_answer_in_prompt(item, prompt, ignored_kinds) for item in alternatives)), None)
    has_options = check.kind in ("file", "tool_called") and isinstance(check.value, dict)
    expected: dict[str, str] = check.value if has_options else {check.kind: check.value}
    if check.kind == "command":
        expected = {"equals": check.value if isinstance(check.value, str) else check.value.get("matches", "")}
    # An agent that echoes the prompt passes `contains` even if the answer is only a part of a word there.
    for kind, template in (("contains", "{}"), ("equals", r"(?<!\w){}(?!\w)")):
        answer = expected.get(kind, "").strip()
        needle = _normalize_text(answer)
        text = _normalize_text(prompt) if needle else ""
        # The substring test spares the commit hook from compiling a regex for each guard.
        if needle and needle in text and re.search(template.format(re.escape(needle)), text, re.ASCII):
            return answer
    if pattern := expected.get("regex"):
        try:
            # A pattern that matches the empty text forbids something, and expects nothing.
            if evaluate_text_check("regex", f"(?i){pattern}", prompt) and not evaluate_text_check("regex", pattern, ""):
                return pattern
        except CheckError:
            return None
    return None


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("`", "").split())


def _find_config_mismatches(guard: Guard, capability: Capability, config: Config) -> Iterator[Finding]:
    if guard.kind == "trigger" and capability.load != "on-demand":
        problem = f"a trigger tests a choice, and with `load: {capability.load}` the agent makes none"
        yield Finding(guard.path, 1, "needless-trigger", problem, "write `load: on-demand`, or drop the guard", "note")
    without_tools = not any(map(get_build_target, config.agents))
    for check in guard.leaf_checks:
        if guard.kind == "trigger":
            problem, fix = "a trigger's checks are never made", "move them to a guard of their own"
            yield Finding(guard.path, check.line, "unused-check", problem, fix, "note")
        elif check.kind in _TOOL_CHECKS and without_tools and guard.kind != "monitor":
            problem = f"no configured agent has tools, so none can change what `{check.kind}` finds"
            fix = f"add an agent such as claude-code or codex to {CONFIG_FILE}"
            yield Finding(guard.path, check.line, "needs-tools", problem, fix, "note")


def _check_budget(capability: Capability, config: Config) -> Iterator[Finding]:
    trials, margin = config.policy.trials, get_margin(capability, config.policy)
    if trials < MIN_TRIALS:
        problem = f"a budget of {trials} trials per arm is too small to decide anything"
        yield Finding(CONFIG_FILE, 1, "small-budget", problem, f"set policy.trials to {MIN_TRIALS} or more")
    # Two arms that always pass need the fewest trials for `no-effect`.
    elif (1 - margin) ** trials > ERROR_RATE:
        problem = f"{trials} trials per arm can never show a gain below the margin of {margin:g}"
        fix = "raise policy.trials, or no audit can retire it"
        yield Finding(capability.path, capability.get_line("margin"), "small-budget", problem, fix, "note")


def _compile_regex(pattern: str) -> re.Pattern[str]:
    with warnings.catch_warnings(action="ignore"):
        return re.compile(pattern)
