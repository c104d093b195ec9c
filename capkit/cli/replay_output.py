"""Run replays for commands, with a progress display, and render their results as text and JSON."""

import contextlib
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NoReturn

lazy from rich.console import Console, Group, RenderableType
lazy from rich.live import Live
lazy from rich.table import Table
lazy from rich.text import Text

from capkit.cli.output import (
    escape_for_terminal,
    print_commit_entries,
    print_findings,
    print_line,
    print_result,
    serialize_commit_result,
    serialize_findings,
    truncate_line,
)
from capkit.errors import get_exit_code
lazy from capkit.admission.admit import DecisionOutcome
lazy from capkit.admission.evaluation import ReplayFunction
lazy from capkit.agents.registry import get_agent_kind
lazy from capkit.gate.gate import ReplayFactory
lazy from capkit.library.capability import Guard
lazy from capkit.replay.comparison import (
    ArmStats,
    ComparisonResult,
    ReplaySettings,
    combine_verdicts,
    count_distinct_runs,
    format_saving,
    meets_expectation,
    serialize_result,
)
lazy from capkit.replay.runner import CostEstimate, ProgressCallback, ProgressSnapshot, Replayer
lazy from capkit.state.snapshot import Snapshot

_VERDICT_COLOURS = {
    "helps": "green",
    "cheaper": "green",
    "harms": "red",
    "no-effect": "red",
    "inconclusive": "yellow",
    "invalid": "yellow",
}

_QUESTION_LABELS = {"gain": "guard", "noise": "A/A run of", "confirm": "confirming run of"}
_BAR_CELLS = 10
_MIN_PRINTED_MEAN = 0.05
_SAMPLE_WIDTH = 64
_MAX_LISTED_NEIGHBOURS = 12


def serialize_results(results: Sequence[ComparisonResult]) -> list[dict[str, Any]]:
    return [
        {
            "capability": name,
            "verdict": combine_verdicts(capability_results),
            "runs": count_distinct_runs(capability_results),
            "guards": [_serialize_guard_result(result) for result in capability_results],
        }
        for name, capability_results in _group_by_capability(results).items()
    ]


def print_results(results: Sequence[ComparisonResult]) -> None:
    for name, capability_results in _group_by_capability(results).items():
        verdict = combine_verdicts(capability_results)
        print_line(f"{name}: {verdict}", fg=_VERDICT_COLOURS[verdict], bold=True)
        neighbours = [result for result in capability_results if result.comparison.question == "neighbour"]
        summarized = {result for result in neighbours if meets_expectation(result) or _is_skipped(result)}
        printed_causes = set()
        for result in capability_results:
            # A harness failure invalidates every guard with the same cause, so print each cause once.
            if result not in summarized and (result.verdict != "invalid" or result.cause not in printed_causes):
                _print_guard_result(result, with_verdict=len(capability_results) > 1)
                printed_causes.add(result.cause)
        _print_pooled_results(capability_results)
        _print_neighbours(neighbours)
    if (run_count := count_distinct_runs(results)) < sum(result.runs for result in results):
        print_line(f"{run_count} runs in all: guards on the same task share them.", dim=True)
    if any(result.masked_count for result in results):
        print_line(
            "A masked run has a random half of the task's rules. `capkit test ID` uses the whole library.", dim=True
        )
    if any(result.verdict != "invalid" for result in results):
        print_line("A verdict covers its guard and its agent.", dim=True)
    if any(get_agent_kind(result.comparison.agent) == "local" for result in results):
        print_line("`local` is a tiny model for trying capkit. For a real library, use your team's agent.", dim=True)


def print_results_section(results: Sequence[ComparisonResult]) -> None:
    """Print `results` and a blank line, or nothing if `results` is empty."""
    if results:
        print_results(results)
        print_line()


def serialize_estimate(estimate: CostEstimate) -> dict[str, object]:
    return {
        "least_runs": estimate.min_runs,
        "most_runs": estimate.max_runs,
        "least_cost": estimate.min_cost,
        "most_cost": estimate.max_cost,
        "cost_cap": estimate.cost_cap,
        "cap_descriptions": estimate.cap_descriptions,
    }


def format_estimate(estimate: CostEstimate) -> str:
    runs = f"{estimate.min_runs} to {estimate.max_runs}" if estimate.min_runs < estimate.max_runs else None
    line = f"Estimate: {runs or estimate.max_runs} runs"
    if estimate.min_cost is None or estimate.max_cost is None:
        caps = "; ".join(estimate.cap_descriptions) or format_cost(estimate.cost_cap)
        return f"{line}, price not known yet (cap {caps})."
    if not estimate.max_cost:
        return f"{line}, free."
    return f"{line}, about {format_cost(estimate.min_cost)} to {format_cost(estimate.max_cost)}."


def format_cost(cost: Decimal | None) -> str:
    if cost is None:
        return "cost unknown"
    return f"${cost:.4f}" if 0 < cost < Decimal("0.01") else f"${cost:.2f}"


def format_pass_bar(passes: int, trials: int) -> str:
    filled = round(_BAR_CELLS * passes / trials) if trials else 0
    return "#" * filled + "." * (_BAR_CELLS - filled)


def _group_by_capability(results: Sequence[ComparisonResult]) -> dict[str, list[ComparisonResult]]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result.comparison.subject.id].append(result)
    return grouped


def _serialize_guard_result(result: ComparisonResult) -> dict[str, Any]:
    samples = {"with": result.with_arm.sample, "without": result.without_arm.sample}
    errors = {"with": result.with_arm.errors, "without": result.without_arm.errors}
    means = {
        name: {"tokens": arm.tokens, "tool_calls": arm.tool_calls, "seconds": arm.seconds}
        for name, arm in (("with", result.with_arm), ("without", result.without_arm))
    }
    details: dict[str, object] = {"masked": result.masked_count}
    details |= {"cause": result.cause, "fix": result.fix, "more_runs": result.more_runs, "pending": result.pending}
    return (
        serialize_result(result)
        | {"new_runs": result.new_runs, "trouble": result.failure_kind}
        | ({"commands_from_answer": True} if result.commands_from_answer else {})
        | ({} if result.verdict == "invalid" else {"samples": samples, "errors": errors, "per_run": means})
        | {name: value for name, value in details.items() if value}
    )


def _print_guard_result(result: ComparisonResult, *, with_verdict: bool) -> None:
    comparison = result.comparison
    name = comparison.guard.name if comparison.guard.capability == comparison.subject.id else comparison.name
    agent = truncate_line(comparison.agent, 60)
    model = f" ({result.model})" if result.model and result.model not in agent else ""
    verdict = "no harm" if comparison.question == "loss" and result.verdict == "no-effect" else result.verdict
    kind = (
        comparison.guard.kind
        if comparison.question == "loss"
        else _QUESTION_LABELS.get(comparison.question, comparison.question)
    )
    print_line(
        f"  {kind} {name} on {agent}{model}" + (f": {verdict}" if with_verdict and not _is_pooled(result) else "")
    )
    if result.verdict != "invalid" and result.runs:
        _print_arm("as asked" if comparison.question == "trigger" else "with", result.with_arm, comparison.guard)
        _print_arm("previous" if comparison.previous else "without", result.without_arm, comparison.guard)
        if result.with_arm.failed_check:
            print_line(f"    the with arm fails {truncate_line(result.with_arm.failed_check, 200)}")
        if costs := _list_cost_comparisons(result):
            saving = f" ({format_saving(result.saving)} in passing runs)" if result.saving else ""
            print_line(f"    per run, with against without: {', '.join(costs)}{saving}")
        print_line(f"    {', '.join(_list_statistics(result))}")
    if result.commands_from_answer:
        print_line("    this agent has no tools, so the shell code blocks of its answers count as its commands")
    if result.cause:
        more = f"; about {result.more_runs} more runs would decide it" if result.more_runs else ""
        print_line(f"    {truncate_line(result.cause, 600)}{more}", fg="yellow")
        print_line(f"    fix: {result.fix}")


def _is_pooled(result: ComparisonResult) -> bool:
    return bool(result.pooled_guards) and result.verdict != "invalid"


def _print_pooled_results(results: Sequence[ComparisonResult]) -> None:
    pools = {
        (item.comparison.agent, item.comparison.previous, item.pooled_guards): item
        for item in filter(_is_pooled, results)
    }
    for result in pools.values():
        names = ", ".join(name.partition("/")[2] for name in result.pooled_guards)
        interval = f" ({_format_interval(result.interval)})" if result.interval else ""
        print_line(f"  pooled over {names} on {truncate_line(result.comparison.agent, 60)}: {result.verdict}{interval}")
        print_line("    this covers the mean gain over those tasks, and no one of them alone", dim=True)


def _list_cost_comparisons(result: ComparisonResult) -> list[str]:
    new, old = result.with_arm, result.without_arm
    means = [(new.tokens, old.tokens, ",.0f", "tokens"), (new.tool_calls, old.tool_calls, ".1f", "tool calls")]
    means.append((new.seconds, old.seconds, ".1f", "s"))
    return [
        f"{first:{style}} against {second:{style}} {unit}"
        for first, second, style, unit in means
        if first is not None and second is not None and max(first, second) >= _MIN_PRINTED_MEAN
    ]


def _format_interval(interval: tuple[float, float]) -> str:
    return f"95% interval {round(100 * interval[0]):+} to {round(100 * interval[1]):+}"


def _print_arm(name: str, stats: ArmStats, guard: Guard) -> None:
    if stats.trials:
        count, excerpt = f"{stats.passes}/{stats.trials}", _get_answer_excerpt(stats.sample, guard)
        print_line(f'    {name:<8} {format_pass_bar(stats.passes, stats.trials)} {count:>5}  "{excerpt}"')


def _get_answer_excerpt(answer: str, guard: Guard) -> str:
    """Return the start of `answer`, or the part that contains the text that `guard` checks for."""
    line = " ".join(answer.split())
    check_texts = [check.value.strip() for check in guard.expect if check.kind in ("contains", "not_contains")]
    end = next((line.index(text) + len(text) for text in check_texts if text in line), 0)
    if end > _SAMPLE_WIDTH - 3 and len(line) > _SAMPLE_WIDTH:
        line = "..." + line[end - _SAMPLE_WIDTH + 12 :].split(" ", 1)[-1]
    return truncate_line(line, _SAMPLE_WIDTH)


def _list_statistics(result: ComparisonResult) -> list[str]:
    statistics = []
    if result.interval and not result.pooled_guards:
        gain = result.with_arm.passes / result.with_arm.trials - result.without_arm.passes / result.without_arm.trials
        statistics.append(f"gain {round(100 * gain):+} points ({_format_interval(result.interval)})")
    stored_count = result.runs - result.new_runs
    statistics += [
        f"{result.runs} {'masked ' if result.masked_count else ''}runs"
        + (f" ({stored_count} stored)" if stored_count else ""),
        format_cost(result.cost),
    ]
    if errors := result.with_arm.errors + result.without_arm.errors:
        statistics.append(f"{errors} retried after an error")
    if result.earlier_attempts:
        statistics.append(f"attempt {result.earlier_attempts + 1}")
    return statistics


def _is_skipped(result: ComparisonResult) -> bool:
    """Return True if the budget ended before `result` had a verdict or a failed run."""
    return result.verdict == "inconclusive" and result.with_arm.passes == result.runs


def _print_neighbours(neighbours: Sequence[ComparisonResult]) -> None:
    if unharmed := [result for result in neighbours if meets_expectation(result)]:
        runs = count_distinct_runs(unharmed)
        print_line(f"  neighbours: no harm detected on {len(unharmed)} of {len(neighbours)} guards, {runs} runs")
        if helped := [result.comparison.name for result in unharmed if result.verdict == "helps"]:
            print_line(f"    it also helps {', '.join(helped)}")
    if skipped := [result.comparison.name for result in neighbours if _is_skipped(result)]:
        unlisted_count = len(skipped) - _MAX_LISTED_NEIGHBOURS
        more = f" and {unlisted_count} more (--json names them)" if unlisted_count > 0 else ""
        print_line(
            f"  neighbours skipped for lack of budget: {', '.join(skipped[:_MAX_LISTED_NEIGHBOURS])}{more}", fg="yellow"
        )


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage(), err=True, fg="yellow")


@contextlib.contextmanager
def open_progress_display() -> Iterator[ProgressCallback | None]:
    """Print logged warnings to standard error. Yield a progress callback if that is a terminal, and otherwise None."""
    logger, handler = logging.getLogger("capkit"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with _open_live_display() if sys.stderr.isatty() else contextlib.nullcontext() as progress:
            yield progress
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def _open_live_display() -> Iterator[ProgressCallback]:
    snapshots: list[ProgressSnapshot] = []
    live = Live(
        console=Console(stderr=True),
        get_renderable=lambda: render_progress(snapshots[-1]) if snapshots else "",
        transient=True,
        redirect_stdout=False,
    )
    with live:
        yield snapshots.append


def render_progress(progress: ProgressSnapshot) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for comparison, (trials, with_passes, without_passes) in progress.rows:
        passes = {"with": with_passes, "without": without_passes}
        cells = [f"{arm} {format_pass_bar(passes[arm], trials)} {passes[arm]}/{trials}" for arm in comparison.arms]
        table.add_row(*map(Text, [escape_for_terminal(comparison.name), *cells]))
    stage = "Checking the harness" if progress.is_checking else "Running"
    if progress.experiment_count:
        stage = f"{progress.decided_count} of {progress.experiment_count} decided"
    cost_text = f", {format_cost(progress.cost)}" if progress.cost else ""
    status = Text(f"{stage}: {progress.started_runs} runs started{cost_text}", "bold")
    return Group(*([Text(format_estimate(progress.estimate), "dim")] if progress.estimate else []), status, table)


@contextlib.contextmanager
def open_author_replay(snapshot: Snapshot, jobs: int | None, fresh: bool) -> Iterator[ReplayFunction]:
    """Yield the function that replays comparisons for a command that a capability's author runs."""
    with open_progress_display() as progress:
        yield Replayer(snapshot.tree, snapshot.config, ReplaySettings(jobs=jobs, fresh=fresh), progress).run_comparisons


def exit_with_outcome(outcome: DecisionOutcome) -> NoReturn:
    """Print the replay results, findings and ledger entries of `outcome`, and exit with the findings' exit code."""

    def print_text() -> None:
        print_results_section(outcome.results)
        print_findings(outcome.findings)
        if outcome.recorded:
            print_commit_entries(outcome.recorded)

    document = serialize_findings(outcome.findings) | {"results": serialize_results(outcome.results)}
    print_result(document | serialize_commit_result(outcome.recorded), print_text)
    sys.exit(get_exit_code(outcome.findings))


@contextlib.contextmanager
def open_gate_replay(jobs: int | None = None) -> Iterator[ReplayFactory]:
    """Yield a factory for the gate's replayer, which depends on the merged tree and the base's configuration."""
    with open_progress_display() as progress:
        yield lambda tree, config: Replayer(tree, config, ReplaySettings("gate", jobs), progress)
