"""The `test` and `trials` commands."""

import itertools
import sys
import textwrap
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    agent_option,
    complete_capability_ids,
    complete_recorded_ids,
    fresh_option,
    jobs_option,
    json_option,
    load_working_snapshot,
    scheduler_option,
)
from capkit.cli.output import (
    print_findings,
    print_in_text_mode,
    print_line,
    print_result,
    print_table,
    serialize_findings,
    serialize_usage,
    truncate_line,
)
from capkit.errors import InputError
from capkit.redaction import redact_document, redact_secrets
lazy from capkit.admission.selection import get_results_exit_code, select_comparisons
lazy from capkit.cli.replay_output import (
    format_cost,
    format_estimate,
    open_progress_display,
    print_results,
    serialize_estimate,
    serialize_results,
)
lazy from capkit.git.repository import Repository
lazy from capkit.replay.comparison import ReplaySettings
lazy from capkit.replay.dask_client import open_cluster_executor
lazy from capkit.replay.latest_verdicts import save_comparison_verdicts
lazy from capkit.replay.runner import Replayer
lazy from capkit.replay.store import TrialRecord, TrialStore, open_trial_store

_GRADE_KEYS = ("capability", "guard", "arm", "outcome", "failed_check")


@click.command("test")
@click.argument("ids", nargs=-1, metavar="[ID]...", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@agent_option("Use this agent instead of the configured ones.")
@jobs_option
@scheduler_option
@click.option("--trials", type=click.IntRange(1), help="Run exactly this many trials per arm.")
@fresh_option
@click.option("--estimate", "only_estimate", is_flag=True, help="Print the estimated cost, and run no trials.")
@json_option
def test_command(
    ids: tuple[str, ...],
    agent: str | None,
    jobs: int | None,
    scheduler: str | None,
    trials: int | None,
    fresh: bool,
    only_estimate: bool,
) -> None:
    """Replay guards with and without their capability.

    With no ID, every capability that has a guard is tested. Exit status: 0 if all help or are cheaper, 3 if any
    result is inconclusive or invalid, and otherwise 1.

    \b
    Example:
      capkit test run-tests --agent claude-code
    """
    snapshot = load_working_snapshot()
    comparisons, notes = select_comparisons(snapshot, ids, agent)
    settings = ReplaySettings(jobs=jobs, trials=trials, fresh=fresh, uses_masks=True)
    estimate = Replayer(snapshot.tree, snapshot.config, settings).estimate_cost(comparisons)

    def print_estimate() -> None:
        print_findings(notes)
        print_line(format_estimate(estimate) if comparisons else "No capability has a guard to test yet.", dim=True)

    print_in_text_mode(print_estimate)
    results = []
    if not only_estimate:
        with (
            open_progress_display() as progress,
            open_cluster_executor(scheduler, snapshot.tree, snapshot.config) as executor,
        ):
            replayer = Replayer(snapshot.tree, snapshot.config, settings, progress, trial_executor=executor)
            results = replayer.run_comparisons(comparisons)
        if agent is None and trials is None:
            save_comparison_verdicts(snapshot.repo, results)
    document = {"results": serialize_results(results), "estimate": serialize_estimate(estimate)}
    print_result(document | serialize_findings(notes), lambda: print_results(results))
    sys.exit(get_results_exit_code(results))


@click.command("trials")
@click.argument(
    "selector", required=False, metavar="[ID|NUMBER]", type=CAPABILITY_ID, shell_complete=complete_recorded_ids
)
@click.option("--failed", is_flag=True, help="List only failures and errors.")
@click.option(
    "--limit", type=click.IntRange(1, 10**9), default=40, show_default=True, help="Number of recent trials to list."
)
@json_option
def trials_command(selector: str | None, failed: bool, limit: int) -> None:
    """List stored trials, or show one by its number.

    For one trial, shows the agent's instructions, prompt, tool calls, commands and answer, and the failed check.

    \b
    Examples:
      capkit trials run-tests --failed
      capkit trials 12
    """
    with open_trial_store(Repository.discover()) as store:
        if selector and selector.isdecimal():
            _show_trial(store, int(selector))
            return
        stored = store.iter_trials(capability=selector, include_shared=bool(selector or failed))
        matches = (record for record in stored if not (failed and record.trial.passed))
        records = list(itertools.islice(matches, limit))[::-1]
    print_result({"trials": [_serialize_trial(record) for record in records]}, lambda: _print_trials(records))


def _print_trials(records: list[TrialRecord]) -> None:
    if not records:
        print_line("No such trials are stored. `capkit test` runs some.")
        return
    rows = [
        (
            str(record.id),
            record.label.guard,
            record.label.arm,
            _get_outcome(record),
            truncate_line(_get_answer_or_error(record), 60),
        )
        for record in records
    ]
    print_table([("trial", "guard", "arm", "outcome", "answer"), *rows])


def _show_trial(store: TrialStore, number: int) -> None:
    if not (records := store.list_trial_uses(number)):
        raise InputError("unknown-trial", f"there is no trial {number}", "`capkit trials` lists them")
    record, *shared = records
    prompt, instructions = store.get_trial_inputs(number)
    tool_calls = [
        {"name": call.name, "arguments": call.arguments, "result": call.result} for call in record.trial.tool_calls
    ]
    details = redact_document({"prompt": prompt, "instructions": instructions, "tool_calls": tool_calls})
    details["also_graded_for"] = [
        {key: value for key, value in _serialize_trial(item).items() if key in _GRADE_KEYS} for item in shared
    ]
    print_result(_serialize_trial(record) | details, lambda: _print_trial(record, shared, prompt, instructions))


def _print_trial(
    record: TrialRecord, shared: Sequence[TrialRecord], prompt: str, instructions: Mapping[str, str]
) -> None:
    trial = record.trial
    tokens = f"{trial.usage.total} tokens" if trial.usage else "tokens unknown"
    print_line(f"Trial {record.id}: {record.label.guard}, {record.label.arm}: {_get_outcome(record)}", bold=True)
    agent = truncate_line(redact_secrets(record.agent))
    print_line(f"{agent}, {_format_start_time(record)}, {trial.seconds:.1f} s, {tokens}, {format_cost(trial.cost)}")
    sections = [
        *((f"Instructions: {name}", text) for name, text in instructions.items()),
        ("Prompt", prompt),
        *((f"Tool call: {call.name}", f"{call.arguments}\n{call.result}") for call in trial.tool_calls),
        ("Commands in the answer" if trial.commands_from_answer else "Commands", "\n".join(trial.commands)),
        ("Answer", "None: the agent was stopped once every check was decided." if trial.ended_early else trial.answer),
        ("Failed check", trial.failed_check or ""),
        ("Error", trial.error.cause if trial.error else ""),
        ("Excluded", record.exclusion_reason or ""),
        (
            "Also graded for",
            "\n".join(f"{item.label.guard}, {item.label.arm}: {_get_outcome(item)}" for item in shared),
        ),
    ]
    for title, text in sections:
        if text.strip():
            print_line(f"\n{title}", bold=True)
            print_line(textwrap.indent(redact_secrets(text).strip("\n"), "  "))


def _serialize_trial(record: TrialRecord) -> dict[str, Any]:
    trial, label = record.trial, record.label
    return {
        "id": record.id,
        "capability": label.capability,
        "guard": label.guard,
        "arm": label.arm,
        "agent": redact_secrets(record.agent),
        "model": trial.model,
        "purpose": record.purpose,
        "outcome": _get_outcome(record),
        "answer": redact_secrets(trial.answer),
        "commands": [redact_secrets(command) for command in trial.commands],
        "commands_from_answer": trial.commands_from_answer,
        "failed_check": redact_document(trial.failed_check),
        "error": trial.error and redact_secrets(trial.error.cause),
        "set_aside": record.exclusion_reason,
        "started": _format_start_time(record),
        "seconds": trial.seconds,
        "usage": serialize_usage(trial.usage) if trial.usage else None,
        "cost": trial.cost,
    }


def _get_outcome(record: TrialRecord) -> str:
    if record.trial.error:
        return "error"
    if record.number is None:
        return "set aside" if record.exclusion_reason else "control"
    return "pass" if record.trial.passed else "fail"


def _get_answer_or_error(record: TrialRecord) -> str:
    return redact_secrets(record.trial.error.cause if record.trial.error else record.trial.answer)


def _format_start_time(record: TrialRecord) -> str:
    return datetime.fromtimestamp(record.trial.started, UTC).isoformat(timespec="seconds")
