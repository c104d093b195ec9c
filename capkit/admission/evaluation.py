"""Replay a change set, and convert the results into findings."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from capkit.admission.change import CapabilityChange, ChangeSet
from capkit.errors import Finding, FindingLevel, filter_blocking
from capkit.library.capability import Capability
from capkit.replay.comparison import (
    BENEFICIAL_VERDICTS,
    Comparison,
    ComparisonResult,
    meets_expectation,
    passes_at_least_half,
    plan_guard_comparisons,
    serialize_result,
)
from capkit.replay.guard_lint import requires_work
lazy from capkit.ledger.bodies import ResultRecord

_MAX_LISTED_GUARDS = 8

type ReplayFunction = Callable[[Sequence[Comparison]], list[ComparisonResult]]
type _Planner = Callable[[CapabilityChange], Iterator[Comparison]]
type _ResultChecker = Callable[[CapabilityChange, Sequence[ComparisonResult]], list[Finding]]


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The replay results and findings of a change set, by capability id."""

    results: dict[str, list[ComparisonResult]]
    findings: dict[str, list[Finding]]

    @property
    def all_results(self) -> list[ComparisonResult]:
        return [*results for results in self.results.values()]

    @property
    def all_findings(self) -> list[Finding]:
        return [*findings for findings in self.findings.values()]

    def serialize_results(self, name: str) -> list[ResultRecord]:
        """Return the results of `name` for its entry, except neighbours: there can be hundreds, all unharmed."""
        records: list[ResultRecord] = []
        counted_runs: set[tuple[int, int]] = set()
        for result in (result for result in self.all_results if result.comparison.question != "neighbour"):
            if result.comparison.subject.id == name:
                records.append(serialize_result(result))
                if shared_count := len(result.run_ids & counted_runs):
                    records[-1]["shared_runs"] = shared_count
            counted_runs |= result.run_ids
        return records


def evaluate_changes(change_set: ChangeSet, replay: ReplayFunction) -> Evaluation:
    """Replay `change_set` in four stages. A change with a blocking finding skips the later stages."""
    names = [subject.id for subject in change_set.subjects]
    evaluation = Evaluation({name: [] for name in names}, {name: [] for name in names})
    stages: list[tuple[_Planner, _ResultChecker]] = [
        (partial(_plan_previous_version_comparisons, change_set), check_previous_version_results),
        (partial(_plan_baseline_comparisons, change_set), check_baseline_results),
        (partial(_plan_neighbour_comparisons, change_set), check_neighbour_results),
        (partial(_plan_isolated_comparisons, change_set, evaluation), check_neighbour_results),
    ]
    remaining = [change for change in change_set.changes if change.subject.reaches_agents]
    for plan_comparisons, check_results in stages:
        comparisons = [*plan_comparisons(change) for change in remaining]
        results_by_subject = defaultdict(list)
        for result in replay(comparisons) if comparisons else ():
            results_by_subject[result.comparison.subject].append(result)
        for change in remaining:
            if results := results_by_subject[change.subject]:
                name = change.subject.id
                evaluation.results[name] += results
                evaluation.findings[name] += report_invalid_results(results) or check_results(change, results)
        remaining = [change for change in remaining if not filter_blocking(evaluation.findings[change.subject.id])]
    return evaluation


def _plan_previous_version_comparisons(change_set: ChangeSet, change: CapabilityChange) -> Iterator[Comparison]:
    if change.previous is None or not change.reaches_agents:
        return
    for agent in change_set.config.agents:
        for guard in change.subject.guards:
            if guard.runs_task:
                must_gain = bool(change.additions) and guard.kind == "guard"
                yield Comparison(
                    change.subject, guard, agent, change_set.library, "gain" if must_gain else "loss", change.previous
                )


def _plan_baseline_comparisons(change_set: ChangeSet, change: CapabilityChange) -> Iterator[Comparison]:
    """Yield the comparisons of the library with and without the changed capability."""
    previous_digests = {guard.digest for guard in change.previous.guards} if change.previous else set()
    for comparison in plan_guard_comparisons(change.subject, change_set.library, change_set.config.agents):
        guard = comparison.guard
        if guard.kind == "guard":
            is_required = guard in change.must_help
        else:
            is_required = change.reaches_agents or bool(change.must_help) or guard.digest not in previous_digests
        if is_required:
            yield comparison


def _plan_neighbour_comparisons(change_set: ChangeSet, change: CapabilityChange) -> Iterator[Comparison]:
    """Yield comparisons on the guards of other capabilities, starting with guards that `change_set` drops.

    The most similar capabilities come next, because the budget can end before the last.
    """
    if not change.alters_library:
        return
    subject, library = change.subject, change_set.library
    guards = [
        (guard, other.previous)
        for other in change_set.changes
        if other is not change and other.dropped_guards and other.subject in library
        for guard in other.dropped_guards
    ]
    neighbours = sort_by_similarity(subject, (other for other in library if other.id != subject.id and other.guards))
    guards += [(guard, None) for neighbour in neighbours for guard in neighbour.guards]
    for guard, owner in guards:
        for agent in change_set.config.agents if guard.runs_task else ():
            yield Comparison(subject, guard, agent, library, "neighbour", change.replaced_version, former_owner=owner)


def _plan_isolated_comparisons(
    change_set: ChangeSet, evaluation: Evaluation, change: CapabilityChange
) -> Iterator[Comparison]:
    """Repeat each failing neighbour comparison without the changes that follow `change`.

    Two changes that each break a guard make it fail in both arms, which would hide the harm of both.
    """
    later_changes = change_set.changes[change_set.changes.index(change) + 1 :]
    for result in evaluation.results[change.subject.id]:
        comparison, arm = result.comparison, result.with_arm
        if comparison.question != "neighbour" or not arm.trials or 2 * arm.passes > arm.trials:
            continue
        reverted = {other.subject.id: other.replaced_version for other in later_changes if other.alters_library}
        reverted.pop(comparison.guard.capability, None)
        if reverted:
            versions = (reverted.get(capability.id, capability) for capability in comparison.library)
            yield replace(comparison, library=tuple(filter(None, versions)))


def sort_by_similarity(subject: Capability, others: Iterable[Capability]) -> list[Capability]:
    """Sort `others` by whether an edge connects them to `subject`, then by word overlap, descending."""
    subject_words = _extract_words(f"{subject.goal} {subject.text}")
    related_ids = {*subject.get_edges(kind) for kind in ("dependencies", "specializes", "composes_with")}

    def compute_similarity(other: Capability) -> tuple[bool, float]:
        words = _extract_words(" ".join([other.goal, other.text, *(guard.prompt for guard in other.guards)]))
        parent_ids = (*other.get_edges("dependencies"), *other.get_edges("specializes"))
        is_related = other.id in related_ids or subject.id in parent_ids
        return is_related, len(subject_words & words) / (len(subject_words | words) or 1)

    return sorted(others, key=compute_similarity, reverse=True)


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w{3,}", text.casefold()))


def report_invalid_results(results: Sequence[ComparisonResult]) -> list[Finding]:
    """Return one finding for each distinct cause among the invalid `results`."""
    findings = {}
    for result in (result for result in results if result.verdict == "invalid"):
        name = result.comparison.subject.id
        if result.pending:
            problem = f"replay pending for {name}: {result.cause}"
            fix = f"{result.fix}; for a fork's pull request, a maintainer runs `capkit propose --carry`"
            findings[result.cause] = _make_finding(result, "replay-pending", problem, fix, "undecided")
        else:
            problem = f"the replay of {name} is invalid: {result.cause}"
            findings[result.cause] = _make_finding(result, "invalid", problem, result.fix, "undecided")
    return list(findings.values())


def check_previous_version_results(change: CapabilityChange, results: Sequence[ComparisonResult]) -> list[Finding]:
    """Require no harm relative to the previous version and, if `change` adds text, a gain on one guard."""
    if harms := [_report_harm(result) for result in results if result.verdict == "harms"]:
        return harms
    inconclusive = [result for result in results if result.verdict == "inconclusive"]
    gains = [result for result in results if result.comparison.question == "gain"]
    if not gains or any(item.verdict in BENEFICIAL_VERDICTS and not _is_unproven_saving(item) for item in gains):
        return [_report_inconclusive(result) for result in inconclusive if result.comparison.question == "loss"]
    if inconclusive_gains := [result for result in inconclusive if result.comparison.question == "gain"]:
        return [_report_inconclusive(result) for result in inconclusive_gains]
    addition = change.additions[0]
    problem = (
        f'the added sentence "{addition.sentence[:120]}" is unproven: '
        f"no guard of {change.subject.id} has a higher pass rate or a lower cost than with the previous version"
    )
    fix = "add a guard that fails without the new sentence, or remove the sentence"
    line = change.subject.get_line() if addition.path == change.subject.path else 1
    return [Finding(addition.path, line, "unproven-addition", problem, fix)]


def check_baseline_results(change: CapabilityChange, results: Sequence[ComparisonResult]) -> list[Finding]:
    """Require the capability to help on at least one agent and to harm none, relative to its absence."""
    if harms := [_report_harm(result) for result in results if result.verdict == "harms"]:
        return harms
    by_agent: dict[str, list[Finding]] = {result.comparison.agent: [] for result in results}
    inconclusive = []
    for result in results:
        if result.comparison.question == "gain":
            by_agent[result.comparison.agent] += _check_gain(result, results)
        elif not meets_expectation(result):
            inconclusive.append(_report_inconclusive(result))
    # Report only the agent that is closest to passing. An undecided agent ranks before a failed one.
    return inconclusive + min(
        by_agent.values(), key=lambda findings: (any(item.level == "error" for item in findings), len(findings))
    )


def check_neighbour_results(change: CapabilityChange, results: Sequence[ComparisonResult]) -> list[Finding]:
    findings = [_report_harm(result) for result in results if result.verdict == "harms"]
    undecided = [result for result in results if result.verdict == "inconclusive"]
    capped = [result for result in undecided if result.failure_kind == "cap"]
    # A rerun continues after a cap, so a guard that has failed is not waived.
    failing = [result for result in capped if result.with_arm.passes < result.with_arm.trials]
    findings += map(_report_inconclusive, failing)
    if guard_names := list(dict.fromkeys(result.comparison.name for result in undecided if result not in failing)):
        suffix = f" and {len(guard_names) - _MAX_LISTED_GUARDS} more" if len(guard_names) > _MAX_LISTED_GUARDS else ""
        listed = ", ".join(guard_names[:_MAX_LISTED_GUARDS])
        problem = f"the budget ended before these neighbours' guards had a verdict: {listed}{suffix}"
        limit = "policy.max_runs or policy.max_cost" if capped else "policy.neighbour_runs"
        fix = f"raise {limit} to reach them; --json lists them all"
        findings.append(Finding(change.subject.path, 1, "neighbours-left-out", problem, fix, "note"))
    return findings


def _check_gain(result: ComparisonResult, results: Sequence[ComparisonResult]) -> list[Finding]:
    """Require a benefit in `result`, which may be pooled with others among `results`."""
    name, agent = result.comparison.subject.id, result.comparison.agent
    pooled = [
        item for item in results if item.comparison.agent == agent and item.comparison.name in result.pooled_guards
    ]
    arms = [item.with_arm for item in pooled or [result]]
    passes_enough = passes_at_least_half((sum(arm.passes for arm in arms), sum(arm.trials for arm in arms)))
    if result.verdict == "inconclusive":
        return [_report_inconclusive(result)]
    if _is_unproven_saving(result):
        problem = f"{name} lowers the cost, but an agent that skips the task may also pass this guard"
        fix = "add a check that the task was done (`contains`, `command` or `diff`), or a `solution`"
        return [_make_finding(result, "unproven-saving", problem, fix)]
    if result.verdict in BENEFICIAL_VERDICTS and passes_enough:
        return []
    if result.verdict == "helps":
        problem = f"{name} helps, but the guard still fails more often than not {_format_pass_counts(result)}"
        return [
            _make_finding(result, "rarely-passes", problem, f"make the text clearer; `capkit trials {name}` shows why")
        ]
    if result.without_arm.passed_at_least_half:
        fix = "the agent knows this, or another capability tells it: drop this one, or write a guard that it fails"
    else:
        fix = f"the guard fails either way: fix the text or the guard; `capkit trials {name}` shows the answers"
    return [
        _make_finding(result, "no-effect", f"{name} has no effect on this guard {_format_pass_counts(result)}", fix)
    ]


def _is_unproven_saving(result: ComparisonResult) -> bool:
    return result.verdict == "cheaper" and not requires_work(result.comparison.guard)


def _report_harm(result: ComparisonResult) -> Finding:
    comparison = result.comparison
    name, hint = comparison.subject.id, f"`capkit trials {comparison.subject.id}` shows the answers"
    if comparison.question == "trigger":
        problem = f"this prompt {'does not select' if comparison.guard.selected else 'selects'} {name}"
        return _make_finding(result, "wrong-trigger", problem, "make the goal and the triggers say when it applies")
    if comparison.question == "neighbour":
        passed_before = result.without_arm.passed_at_least_half
        effect = "changes a correct decision" if passed_before else "widens a failure"
        problem = f"{name} {effect} in {comparison.name} {_format_pass_counts(result)}"
        fix = f"narrow {name}, or resolve its conflict with {comparison.guard.capability}; {hint}"
        if comparison.former_owner:
            fix = f"narrow {name}; if that guard was wrong, merge its amendment first, on its own"
        return _make_finding(result, "harms-neighbour", problem, fix)
    if comparison.previous:
        problem = f"this version of {name} passes less often than the previous one {_format_pass_counts(result)}"
        return _make_finding(result, "worse-than-before", problem, f"restore the text that the guard needs; {hint}")
    problem = f"{name} makes this {comparison.guard.kind} pass less often {_format_pass_counts(result)}"
    return _make_finding(result, "harms", problem, f"narrow or drop the capability; {hint}")


def _report_inconclusive(result: ComparisonResult) -> Finding:
    problem = (
        f"the replay of {result.comparison.subject.id} is inconclusive {_format_pass_counts(result)}: {result.cause}"
    )
    return _make_finding(result, "inconclusive", problem, result.fix, "undecided")


def _format_pass_counts(result: ComparisonResult) -> str:
    new, old = result.with_arm, result.without_arm
    labels = ("now", "before") if result.comparison.previous else ("with", "without")
    pooled = f"; the verdict is pooled over {len(result.pooled_guards)} guards" if result.pooled_guards else ""
    return f"({new.passes}/{new.trials} {labels[0]}, {old.passes}/{old.trials} {labels[1]}{pooled})"


def _make_finding(
    result: ComparisonResult, rule: str, problem: str, fix: str, level: FindingLevel = "error"
) -> Finding:
    return Finding(result.comparison.guard.path, 1, rule, problem, fix, level)
