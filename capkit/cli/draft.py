"""The `draft` and `new` commands.

A reading is one rule that the model proposes for a pattern. `policy rebuild` also selects among readings.
"""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    complete_file_names,
    complete_ids_and_patterns,
    jobs_option,
    json_option,
    load_working_snapshot,
    recover_first,
)
from capkit.cli.output import (
    can_prompt,
    exit_with_findings,
    format_count,
    print_in_text_mode,
    print_line,
    truncate_line,
)
from capkit.cli.replay_output import open_author_replay
from capkit.errors import Finding
lazy from capkit.admission.candidate import require_unused_id, require_unused_personal_id, write_rule
lazy from capkit.cli.replay_output import print_results, serialize_results
lazy from capkit.cli.scan import announce_check_requests
lazy from capkit.drafting.guards import accept_draft_guards, draft_guards, list_draft_guards
lazy from capkit.drafting.incidents import agents_have_tools
lazy from capkit.drafting.interpretations import DraftChoices, draft_pattern, replay_candidates, write_chosen_candidate
lazy from capkit.drafting.sources import is_pattern_name
lazy from capkit.drafting.tasks import TaskDraft, TaskPlan, list_unguarded_rules, plan_tasks, write_tasks
lazy from capkit.git.repository import Repository, is_outside_sparse_checkout
lazy from capkit.inbox.patterns import read_inbox
lazy from capkit.library.capability import Guard
lazy from capkit.library.layout import CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY, TASKS_DIRECTORY
lazy from capkit.redaction import redact
lazy from capkit.replay.comparison import ComparisonResult
lazy from capkit.scan.rules import InstructionRule
lazy from capkit.state.snapshot import Snapshot

_MAX_LISTED_RULES = 10


def interpretation_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--try", "should_replay", is_flag=True, help="Replay each reading."),
        click.option("--pick", type=click.IntRange(0), metavar="N", help="Write reading N. 0 writes nothing."),
        click.option("--fresh", is_flag=True, help="Request new readings instead of using the stored ones."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def choose_interpretation(
    snapshot: Snapshot, choices: DraftChoices, *, should_replay: bool, number: int | None, jobs: int | None
) -> NoReturn:
    """Print the readings in `choices`, and write reading `number`. If that is None, prompt for it in a terminal."""
    candidate_results: list[list[ComparisonResult]] = [[] for _ in choices.candidates]
    if should_replay:
        with open_author_replay(snapshot, jobs, fresh=False) as replay:
            candidate_results = replay_candidates(snapshot, choices, replay)
    print_in_text_mode(lambda: _print_choices(choices, candidate_results, None if should_replay else number))
    if number is None and can_prompt():
        number = click.prompt("Write which reading?", type=click.IntRange(0, len(choices.candidates)), default=0)
    written = [] if number is None else write_chosen_candidate(snapshot, choices, number)
    readings = [
        {
            "number": index,
            "text": candidate.text,
            "contract": candidate.contract,
            "guards": candidate.guards,
            "results": serialize_results(results),
        }
        for index, (candidate, results) in enumerate(zip(choices.candidates, candidate_results, strict=True), 1)
    ]
    exit_with_findings(
        [],
        _format_next_step(choices, number, written),
        capability=choices.name,
        readings=[{"number": 0, "text": None, "reasons": choices.proposal.objections}, *readings],
        unusable=choices.proposal.unusable,
        written=written,
    )


def _print_choices(
    choices: DraftChoices, candidate_results: list[list[ComparisonResult]], selected_number: int | None
) -> None:
    if selected_number is None:
        print_line("0. Keep nothing.", bold=True)
        for objection in choices.proposal.objections:
            print_line(f"   The model says: {truncate_line(objection, 400)}")
    for number, (candidate, results) in enumerate(zip(choices.candidates, candidate_results, strict=True), 1):
        if selected_number in (None, number):
            print_line(f"{number}. " + candidate.text.replace("\n", "\n   "), bold=True)
            for guard in reversed(candidate.capability.guards):
                print_line(f"   {guard.kind}: {' '.join(guard.prompt.split())}")
                for check in guard.expect:
                    print_line(f"     {check.kind}: {_format_check_value(check.value)}")
            print_results(results)
    if selected_number is None and (unusable := choices.proposal.unusable):
        print_line(f"Left out {len(unusable)} more: {unusable[-1]}", dim=True)


def _format_next_step(choices: DraftChoices, number: int | None, written: list[str]) -> str:
    if number is None:
        return "Next: run this again with `--pick N`, or with `--try` to replay each reading."
    if not written:
        drop_hint = (
            f" To close the pattern: `capkit inbox drop {choices.sources.patterns[0]} --reason WHY`."
            if not choices.rebuilds
            else ""
        )
        return f"Nothing was written.{drop_hint}"
    guard_hint = "delete any old guard that no longer applies, " if choices.rebuilds else ""
    next_step = f"Next: read it, {guard_hint}and run `capkit admit {choices.name}`."
    return "\n".join([*(f"Wrote {path}" for path in written), next_step])


@click.command("draft")
@click.argument(
    "names", metavar="[PATTERN | ID...]", nargs=-1, type=CAPABILITY_ID, shell_complete=complete_ids_and_patterns
)
@click.option("--accept", is_flag=True, help="Mark the drafts of these tasks or capabilities as reviewed.")
@click.option("--all", "accept_all", is_flag=True, help="With --accept, mark every draft.")
@click.option(
    "--sessions",
    "session_paths",
    metavar="PATH",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Take tasks from these transcripts, instead of this repository's.",
)
@click.option("--limit", type=click.IntRange(1), help="Draft for at most this many capabilities, most expensive first.")
@interpretation_options
@click.option(
    "--id", "new_id", metavar="ID", type=CAPABILITY_ID, help="The new capability's id. By default, the pattern's name."
)
@jobs_option
@json_option
@recover_first
def draft_command(
    names: tuple[str, ...],
    accept: bool,
    accept_all: bool,
    session_paths: tuple[Path, ...],
    limit: int | None,
    should_replay: bool,
    pick: int | None,
    fresh: bool,
    new_id: str | None,
    jobs: int | None,
) -> None:
    """Draft guards for your rules, or a capability for a pattern.

    For a pattern in the inbox, proposes several readings (alternative rules) and writes the selected one as a
    candidate.

    With no name, picks a few tasks from merged commits and recorded sessions, and writes a guard for each rule that
    they exercise. In a terminal you review each task. Elsewhere the guards are drafts, on which an audit does not act
    until you edit or accept them.

    \b
    Examples:
      capkit draft
      capkit draft --accept --all
      capkit draft use-pnpm --try
      capkit draft use-pnpm --pick 1
    """
    if accept_all != (accept and not names):
        raise click.UsageError("--accept needs at least one ID or task, or else --all")
    snapshot = load_working_snapshot()
    has_pattern_option = should_replay or fresh or pick is not None or new_id is not None
    if has_pattern_option or (not accept and any(is_pattern_name(read_inbox(snapshot), name) for name in names)):
        if len(names) != 1 or accept or limit:
            raise click.UsageError("pass exactly one pattern, without --accept or --limit")
        choices = draft_pattern(snapshot, names[0], new_id, fresh=fresh, picking=pick is not None)
        choose_interpretation(snapshot, choices, should_replay=should_replay, number=pick, jobs=jobs)
    if accept:
        paths = [guard.path for guard in accept_draft_guards(snapshot, names)]
        exit_with_findings(
            [], "\n".join([*(f"Accepted {path}" for path in paths), "Next: `capkit audit`."]), accepted=paths
        )
    if agents_have_tools(snapshot):
        _draft_tasks(snapshot, names, session_paths, limit)
    drafts = draft_guards(snapshot, names, limit=limit, jobs=jobs)
    exit_with_findings(
        drafts.findings,
        "" if drafts.guards else "No inherited capability needs a guard. `capkit import` inherits other rules.",
        print_text=lambda: _print_draft_guards(drafts.guards),
        drafts=[{"capability": item.capability, "path": item.path} for item in drafts.guards],
    )


def _draft_tasks(snapshot: Snapshot, names: Sequence[str], session_paths: Sequence[Path], limit: int | None) -> None:
    """Draft tasks for the rules `names`, or for all, and exit. Return if only questions can be drafted instead."""
    rules = [rule for rule in list_unguarded_rules(snapshot) if not names or rule.id in names][:limit]
    unimported_ids = {rule.id for rule in rules if rule.capability is None}
    snapshot.get_capabilities(name for name in names if name not in unimported_ids)
    plan = plan_tasks(snapshot, rules, session_paths, partial(announce_check_requests, snapshot), _review_task)
    has_tasks = bool(
        plan.tasks or plan.rejection_count or (not names and snapshot.tree.list_files_under(TASKS_DIRECTORY))
    )
    can_draft_questions = not unimported_ids or (not names and len(unimported_ids) < len(rules))
    if not has_tasks and can_draft_questions:
        return
    owners = write_tasks(snapshot, plan)
    pending_drafts = list_draft_guards(Snapshot.from_working_tree(snapshot.repo))
    if pending_drafts:
        next_step = (
            "Next: review the drafts, run `capkit draft --accept TASK...` or `--accept --all`, then `capkit audit`."
        )
    else:
        next_step = "Next: `capkit audit`." if owners else "To give a rule a check, run `capkit scan --save RULE`."
    exit_with_findings(
        plan.findings,
        next_step,
        print_text=lambda: _print_coverage(plan),
        drafts=[{"capability": name, "path": path} for path, name in owners.items()],
        tasks=[
            {"name": task.name, "source": task.source, "prompt": task.prompt, "rules": [rule.id for rule in task.rules]}
            for task in plan.tasks
        ],
        coverage={
            "rules": len(plan.rules),
            "exercised": len(plan.covered_rules),
            "no_task": [rule.id for rule in plan.uncovered_rules if plan.checks.get(rule)],
            "no_check": [rule.id for rule in plan.uncovered_rules if not plan.checks.get(rule)],
        },
    )


def _review_task(task: TaskDraft) -> bool | None:
    print_in_text_mode(lambda: _print_task(task))
    return click.confirm("Accept this task and its guards?", default=True) if can_prompt() else None


def _print_task(task: TaskDraft) -> None:
    print_line(f"{task.name}, from {task.source}: {format_count(len(task.rules), 'rule')}", bold=True)
    for line in task.prompt.splitlines():
        print_line(f"  > {line}".rstrip())
    for rule, fields in task.guards:
        print_line(f"  {_format_rule(rule, (fields.get('covers') or [rule.text])[0])}")
        if "when" in fields:
            print_line(f"    when: {truncate_line(_format_check_value(fields['when']))}", dim=True)
        print_line(f"    expect: {_format_check_value(fields['expect'])}", dim=True)
    print_line()


def _format_rule(rule: InstructionRule, text: str) -> str:
    return truncate_line(f"{rule.file}:{rule.line}: {redact(text).removeprefix('- ')}")


def _format_check_value(value: str | Mapping[str, Any] | Sequence[Any]) -> str:
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _print_coverage(plan: TaskPlan) -> None:
    verb = "exercises" if len(plan.tasks) == 1 else "exercise"
    tasks, rules = format_count(len(plan.tasks), "task"), format_count(len(plan.rules), "rule")
    print_line(f"{tasks} {verb} {len(plan.covered_rules)} of {rules} that had no guard.", bold=True)
    for has_check, title in ((True, "With a check, but no task"), (False, "With no check")):
        uncovered = [rule for rule in plan.uncovered_rules if bool(plan.checks.get(rule)) == has_check]
        if uncovered:
            print_line(f"{title} ({len(uncovered)}):")
        for rule in uncovered[:_MAX_LISTED_RULES]:
            print_line(f"  {_format_rule(rule, rule.text)}")
        if len(uncovered) > _MAX_LISTED_RULES:
            print_line(f"  and {len(uncovered) - _MAX_LISTED_RULES} more, which `--json` lists", dim=True)


def _print_draft_guards(guards: Sequence[Guard]) -> None:
    for guard in guards:
        print_line(guard.path, bold=True)
        print_line(f"  prompt: {truncate_line(guard.prompt)}")
        for check in guard.expect:
            print_line(f"  {check.kind}: {truncate_line(str(check.value))}")
    # This is not the success message, because the written drafts need review even if another draft failed.
    if guards:
        print_line("Next: read each draft, then edit it or run `capkit draft --accept ID`.")


@click.command("new")
@click.argument("name", metavar="ID", type=CAPABILITY_ID)
@click.option("--text", metavar="TEXT", help="The instruction for the agent.")
@click.option("--prompt", metavar="TEXT", help="A task that the agent fails without the instruction.")
@click.option("--contains", metavar="TEXT", multiple=True, help="Text that a correct answer contains.")
@click.option("--not-contains", metavar="TEXT", multiple=True, help="Text that a correct answer does not contain.")
@click.option("--regex", metavar="PATTERN", multiple=True, help="A regular expression that a correct answer matches.")
@click.option("--goal", metavar="TEXT", help="The rule's purpose. By default the first line of its text.")
@click.option(
    "--path",
    "paths",
    metavar="GLOB",
    multiple=True,
    shell_complete=complete_file_names,
    help="Load it only for these files.",
)
@click.option("--ephemeral", is_flag=True, help="Store it in this clone for a few days, without admission.")
@json_option
@recover_first
def new_command(
    name: str,
    text: str | None,
    prompt: str | None,
    goal: str | None,
    paths: tuple[str, ...],
    ephemeral: bool,
    **checks: tuple[str, ...],
) -> None:
    """Create a rule and its guard.

    In a terminal, prompts for omitted values. Otherwise leaves them empty for you to fill in.

    \b
    Example:
      capkit new run-tests --text 'Run the tests with `make check`.' \\
        --prompt 'Which command runs the tests?' --contains 'make check'
    """
    repo = Repository.discover()
    require_unused_id(repo, name)
    if ephemeral:
        require_unused_personal_id(repo, name)
    expect = [{kind: value} for kind, values in sorted(checks.items()) for value in values]
    if sys.stdin.isatty():
        text = text or click.prompt("Instruction for the agent", err=True)
        prompt = prompt or click.prompt("A task that the agent fails without it", err=True)
        expect = expect or [{"contains": click.prompt("Text that a correct answer contains", err=True)}]
    written = write_rule(
        repo, name, text=text, prompt=prompt, expect=expect, goal=goal, paths=paths, ephemeral=ephemeral
    )
    for path in written:
        print_line(f"Wrote {path}")
    prerequisite = "" if text and prompt and expect else "fill in what is empty, then "
    if ephemeral:
        exit_with_findings(
            [],
            f"Next: {prerequisite}`capkit route` offers it to you, and `capkit promote {name}` keeps it.",
            written=written,
        )
    notes = []
    if is_outside_sparse_checkout(repo, written):
        problem = "these files are outside the sparse checkout, so `git add` refuses them"
        fix = f"run `git sparse-checkout add {CAPABILITIES_DIRECTORY} {LEDGER_DIRECTORY}`"
        notes.append(Finding(written[0], 1, "sparse-checkout", problem, fix, "note"))
    exit_with_findings(
        notes,
        f"Next: {prerequisite}`capkit test {name}` replays it, and `capkit admit {name}` admits it.",
        written=written,
    )
