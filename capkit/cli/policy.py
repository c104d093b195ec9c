"""The `policy` commands."""

import json
import shlex
import sys
from pathlib import Path

import click

from capkit.cli.draft import choose_interpretation, interpretation_options
from capkit.cli.options import (
    CAPABILITY_ID,
    complete_capability_ids,
    complete_ids_and_patterns,
    fresh_option,
    jobs_option,
    json_option,
    load_working_snapshot,
    recover_first,
)
from capkit.cli.output import (
    exit_with_findings,
    print_findings,
    print_line,
    print_result,
    print_table,
    serialize_findings,
    truncate_line,
)
from capkit.cli.replay_output import open_author_replay
lazy from capkit.admission.selection import get_results_exit_code
lazy from capkit.admission.value import ValueEstimate
lazy from capkit.cli.replay_output import print_results, serialize_results
lazy from capkit.drafting.advice import PolicyAdvice, PolicyAnswer, PolicyReview, get_policy_advice, review_policy
lazy from capkit.drafting.codify import codify_rule, find_blocking_violation, relax_tool
lazy from capkit.drafting.interpretations import rebuild_cache_text
lazy from capkit.drafting.sources import plan_case_comparisons
lazy from capkit.economics.telemetry import format_amount


class DefaultCommandGroup(click.Group):
    """A group that runs `show` if the first argument is not a subcommand."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_name = args and args[0] not in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, ["show", *args] if is_name else args)


@click.group("policy", cls=DefaultCommandGroup)
def policy_command() -> None:
    """Advise whether to keep a capability, and in what form.

    `capkit policy NAME` is short for `capkit policy show NAME`.

    \b
    Example:
      capkit policy run-tests
    """


@policy_command.command("show")
@click.argument("name", type=CAPABILITY_ID, shell_complete=complete_ids_and_patterns)
@json_option
def show_command(name: str) -> None:
    """Show advice on value, form, authority and lifecycle.

    NAME is a pattern or a capability.

    \b
    Example:
      capkit policy run-tests
    """
    advice = get_policy_advice(load_working_snapshot(), name)
    print_result(_serialize_advice(advice), lambda: _print_advice(advice))


@policy_command.command("codify")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--forbid", multiple=True, metavar="TEXT", help="Text to reject. By default, what the rule forbids.")
@json_option
@recover_first
def codify_command(name: str, forbid: tuple[str, ...]) -> None:
    """Convert a rule to a tool, with a script that enforces it.

    \b
    Example:
      capkit policy codify use-pnpm --forbid "npm install"
    """
    tool = codify_rule(load_working_snapshot(), name, forbid)
    script = shlex.quote(tool.script)
    # Without `test`, the missing script of a retired tool would block every tool call.
    hook = f'cd "$CLAUDE_PROJECT_DIR"; test ! -f {script} || python3 {script} --hook'
    lines = [
        *(f"Wrote {path}" for path in tool.files),
        *(f"It refuses `{text}`" for text in tool.forbidden),
        *(f"It allows `{text}`" for text in tool.allowed),
        *(f"Its hook checks {json.dumps(check)}" for check in tool.checks),
        "Once it is built:",
        f"  agents are told to run   python3 {script}",
        f"  CI can run               python3 {script} --all",
        f"  a PreToolUse hook's command is {json.dumps(hook)}",
        f"Next: read it, and run `capkit admit {name}`.",
    ]
    exit_with_findings(
        [],
        "\n".join(lines),
        written=tool.files,
        forbidden=tool.forbidden,
        checks=tool.checks,
        script=tool.script,
        hook=hook,
    )


@policy_command.command("enforce")
@click.argument("checks")
def enforce_command(checks: str) -> None:
    """Test the tool call on standard input against CHECKS.

    A codified rule's `check.py --hook` runs this. Prints the violation and exits 1 if there is one.

    \b
    Example:
      capkit policy enforce '[{"expect": [{"not": {"command": "git stash"}}]}]' < event.json
    """
    if violation := find_blocking_violation(checks, sys.stdin.buffer.read(), Path.cwd()):
        print_line(truncate_line(violation, 300))
        click.get_current_context().exit(1)


@policy_command.command("relax")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@json_option
@recover_first
def relax_command(name: str) -> None:
    """Convert a codified tool back to its rule.

    \b
    Example:
      capkit policy relax use-pnpm
    """
    backup_directory = relax_tool(load_working_snapshot(), name)
    is_edited = load_working_snapshot().states.get(name) == "edited"
    next_step = f"\nNext: `capkit amend {name} --reason WHY`." if is_edited else ""
    exit_with_findings(
        [],
        f"{name} is a rule again. Its script and that guard were moved to {backup_directory}.{next_step}",
        kept=backup_directory,
    )


@policy_command.command("rebuild")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@interpretation_options
@jobs_option
@json_option
@recover_first
def rebuild_command(name: str, should_replay: bool, pick: int | None, fresh: bool, jobs: int | None) -> None:
    """Regenerate a cache capability from its sources with the model.

    \b
    Example:
      capkit policy rebuild run-tests --pick 1
    """
    snapshot = load_working_snapshot()
    choices = rebuild_cache_text(snapshot, name, fresh=fresh, picking=pick is not None)
    choose_interpretation(snapshot, choices, should_replay=should_replay, number=pick, jobs=jobs)


@policy_command.command("cases")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@jobs_option
@fresh_option
@json_option
def cases_command(name: str, jobs: int | None, fresh: bool) -> None:
    """Replay the transcript episodes that a capability came from.

    \b
    Example:
      capkit policy cases run-tests
    """
    snapshot = load_working_snapshot()
    comparisons, notes = plan_case_comparisons(snapshot, name)
    with open_author_replay(snapshot, jobs, fresh) as replay:
        results = replay(comparisons)

    def print_text() -> None:
        print_findings(notes)
        print_results(results)

    print_result({"results": serialize_results(results)} | serialize_findings(notes), print_text)
    sys.exit(get_results_exit_code(results))


@policy_command.command("review")
@json_option
def review_command() -> None:
    """Compare the policy's predictions with the actual outcomes.

    \b
    Example:
      capkit policy review
    """
    review = review_policy(load_working_snapshot())
    print_result(_serialize_review(review), lambda: _print_review(review))


def _serialize_review(review: PolicyReview) -> dict[str, object]:
    return {
        "admissions": review.admissions,
        "dropped": review.dropped,
        "misses": [
            {"kind": miss.kind, "name": miss.name, "predicted": miss.predicted, "happened": miss.happened}
            for miss in review.misses
        ],
        "suggestions": review.suggestions,
    }


def _print_review(review: PolicyReview) -> None:
    print_line(f"Admitted: {review.admissions}. Dropped or expired: {review.dropped}. Misses: {len(review.misses)}.")
    for miss in review.misses:
        print_line(f"\n{miss.name}: {miss.kind}", bold=True)
        print_table([("predicted", miss.predicted), ("happened", miss.happened)], indent="  ")
    if review.suggestions:
        print_line("\nSuggestions. Nothing was changed; sign a change with `capkit configure --reason WHY`.", bold=True)
    for suggestion in review.suggestions:
        print_line(f"  {suggestion}")


def _get_answers(advice: PolicyAdvice) -> dict[str, PolicyAnswer]:
    return {"form": advice.form, "authority": advice.authority, "lifecycle": advice.lifecycle}


def _serialize_advice(advice: PolicyAdvice) -> dict[str, object]:
    return {
        "name": advice.name,
        "kind": advice.kind,
        "state": advice.state,
        "value": _serialize_value(advice.value),
        "measured_loss": advice.measured_loss,
        **{key: {"answer": answer.answer, "reasons": answer.reasons} for key, answer in _get_answers(advice).items()},
    }


def _print_advice(advice: PolicyAdvice) -> None:
    print_line(f"{advice.name}: {advice.kind}, {advice.state}\n")
    _print_value(advice.value, advice.measured_loss)
    for key, answer in _get_answers(advice).items():
        print_line(f"\n{key.capitalize()}: {answer.answer}", bold=True)
        for reason in answer.reasons:
            print_line(f"  {reason}")


def _serialize_value(value: ValueEstimate) -> dict[str, object]:
    return {
        "answer": value.answer,
        "unit": value.unit,
        "horizon_days": value.horizon_days,
        "inputs": {
            name: {"value": value_input.value, "measured": value_input.measured, "reason": value_input.reason}
            for name, value_input in value.inputs.items()
        },
        "benefit": value.benefit,
        "cost": value.cost,
        "net": value.net,
    }


def _print_value(value: ValueEstimate, loss: str | None) -> None:
    print_line(f"Value: {value.answer}", bold=True)
    equation = f"benefit {format_amount(value.benefit)} - cost {format_amount(value.cost)} = {format_amount(value.net)}"
    print_line(f"  {equation} {value.unit} over {value.horizon_days} days")
    rows = [
        (name, format_amount(value_input.value), "measured" if value_input.measured else "assumed", value_input.reason)
        for name, value_input in value.inputs.items()
    ]
    print_table(rows, indent="  ")
    if value.net is None:
        print_line(f"  Set policy.rates.dollar to convert what is assumed into {value.unit}.")
    print_line(f"  A measured loss, so admission needs a reason: {loss}." if loss else "  This only advises.")
