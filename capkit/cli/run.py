"""The `run` and `autonomy` commands, for motifs."""

import json
import sys
from typing import Any, BinaryIO, NoReturn

import click

from capkit.cli.options import CAPABILITY_ID, commit_option, complete_capability_ids, json_option, load_working_snapshot
from capkit.cli.output import (
    can_prompt,
    exit_with_findings,
    print_commit_result,
    print_findings,
    print_line,
    print_result,
    print_table,
    serialize_findings,
    truncate_line,
)
from capkit.errors import ExitCode, Finding
from capkit.redaction import redact_document, redact_excerpt
lazy from capkit.agents.sandbox import load_sandbox
lazy from capkit.git.repository import Repository
lazy from capkit.motif_runtime.autonomy import get_autonomy, lower_autonomy, raise_autonomy
lazy from capkit.motif_runtime.journal import FINAL_STATUSES, MotifRun, OperatorAnswer, OperatorQuestion, read_runs
lazy from capkit.motif_runtime.runner import (
    abandon_run,
    format_trial_command,
    install_motif,
    read_valid_plan,
    require_admitted,
    resume_run,
    review_run,
    start_run,
)
lazy from capkit.motif_runtime.steps import MAX_INPUT_BYTES, parse_run_input
lazy from capkit.state.snapshot import Snapshot

_RESUME_ACTIONS = ("approve", "reject", "done", "accept", "fault", "abandon")
_EXIT_CODE_BY_STATUS = {"done": ExitCode.OK, "abandoned": ExitCode.OK, "failed": ExitCode.REFUSED}


class TerminalOperator:
    """Print a motif run's progress to the terminal, and prompt there for its approvals."""

    def show_progress(self, step: str, text: str) -> None:
        print_line(f"{step:<13} {truncate_line(redact_excerpt(text, 400), 300)}", err=True)

    def prompt_for_answer(self, question: OperatorQuestion) -> OperatorAnswer | None:
        if not can_prompt():
            return None
        _print_question(question)
        choice = click.prompt("Your answer", type=click.Choice(["yes", "no", "later"]), default="later")
        if choice == "no":
            return OperatorAnswer("reject", click.prompt("Why"))
        return OperatorAnswer("approve") if choice == "yes" else None


def _exit_with_run(run: MotifRun) -> NoReturn:
    findings = _list_findings(run)
    details = {
        "output": run.get_last_data("status").get("output"),
        "question": run.question,
        "folder": run.working_directory,
        "steps": [{"step": event.step, "result": event.data["value"]} for event in run.list_events("result")],
    }

    def print_text() -> None:
        _print_run_status(run)
        print_findings(findings)

    print_result(serialize_findings(findings) | _serialize_run(run) | _redact_data(details), print_text)
    sys.exit(_EXIT_CODE_BY_STATUS.get(run.status, ExitCode.UNDECIDED))


def _print_runs(runs: list[MotifRun]) -> None:
    if runs:
        print_table([[run.id, run.capability, run.status, _describe_run(run)] for run in runs])
    else:
        print_line("There are no runs.")


def _serialize_run(run: MotifRun) -> dict[str, Any]:
    return {
        "run": run.id,
        "capability": run.capability,
        "status": run.status,
        "trial": run.is_trial,
        "awaits_review": run.awaits_review,
        "errors": [_redact_data(event.data["problem"]) for event in run.list_events("error")],
    }


def _describe_run(run: MotifRun) -> str:
    details = [
        "trial" if run.is_trial else "",
        f"on {run.question['step']}" if run.question else "",
        "awaits review" if run.awaits_review else "",
        f"error: {truncate_line(_redact_data(run.get_last_data('error')['problem']), 60)}"
        if run.list_events("error")
        else "",
    ]
    return "; ".join(filter(None, details))


def _list_findings(run: MotifRun) -> list[Finding]:
    status_data = _redact_data(run.get_last_data("status"))
    if "problem" not in status_data:
        return []
    if run.status not in FINAL_STATUSES:
        fix = f"fix the cause, then run `capkit run --resume {run.id}`; add --abandon to abort the run"
        return [Finding("", 1, status_data["rule"], status_data["problem"], fix, "undecided")]
    effects = ", ".join(dict.fromkeys(event.step for event in run.list_events("begun")))
    fix = f"check what {effects} changed: nothing is undone" if effects else "no side effect started; start a new run"
    return [Finding("", 1, status_data["rule"], status_data["problem"], fix)]


def _print_run_status(run: MotifRun) -> None:
    command = f"capkit run --resume {run.id}"
    if run.question:
        question = OperatorQuestion.from_json(run.question)
        _print_question(question)
        print_line(f"  yes: {command} --approve {question.step}")
        print_line(f"  no:  {command} --reject {question.step} --reason WHY")
        if question.kind == "uncertain":
            print_line(f"  it did happen: {command} --done {question.step} --input RESULT.json")
        return
    if run.status == "done":
        print_line(_format_redacted_json(run.get_last_data("status")["output"]))
    print_line(f"Run {run.id}: {run.status}.", err=True)
    if run.status == "done":
        for error in run.list_events("error"):
            print_line(
                f"An error occurred at {error.step}: {truncate_line(_redact_data(error.data['problem']))}", err=True
            )
    if run.is_trial:
        print_line(f"The trial worked in {run.working_directory}", err=True)
    if review := run.get_last_data("review"):
        print_line("It is accepted." if review["accepted"] else "It is marked as faulty.", err=True)
    if run.awaits_review:
        print_line(f"Review the run, then run `{command} --accept`, or `--fault WHY`.", err=True)


def _print_question(question: OperatorQuestion) -> None:
    print_line()
    if (value := question.display_value) is not None:
        print_line(_redact_data(value) if isinstance(value, str) else _format_redacted_json(value))
    print_line(f"{question.step}: {question.text}", bold=True)


def _format_redacted_json(value: Any) -> str:
    return json.dumps(_redact_data(value), indent=2, ensure_ascii=False)


def _redact_data(value: Any) -> Any:
    """Redact secrets in `value`, except random-looking tokens, which can be the record ids that an approver must
    see.
    """
    return redact_document(value, include_random=False)


@click.command("run")
@click.argument("name", metavar="[ID]", required=False, type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--input", "source", type=click.File("rb"), help="A JSON file, or - for standard input.")
@click.option("--allow", multiple=True, metavar="PERMISSION", help="A permission to grant. Repeatable.")
@click.option("--try", "trial", is_flag=True, help="Run on a copy of its sample directory, even if it is not admitted.")
@click.option("--install", is_flag=True, help="Install the bundled motif ID as a candidate.")
@click.option("--list", "listing", is_flag=True, help="List the runs of ID, or of all motifs.")
@click.option("--resume", metavar="RUN", help="Resume this run. Required by the options below.")
@click.option("--approve", metavar="STEP", help="Approve the step that the run is waiting on.")
@click.option("--reject", metavar="STEP", help="Reject that step. Requires --reason.")
@click.option("--reason", help="The reason for --reject.")
@click.option("--done", metavar="STEP", help="Mark an interrupted side effect as complete; --input is its result.")
@click.option("--accept", is_flag=True, help="Mark the finished run as correct.")
@click.option("--fault", metavar="WHY", help="Mark the finished run as incorrect. This lowers the motif's autonomy.")
@click.option("--abandon", is_flag=True, help="Abort the run. Side effects are not reverted.")
@json_option
def run_command(name: str | None, source: BinaryIO | None, resume: str | None, **options: Any) -> None:
    """Run a motif, with human approval before side effects.

    Exit status: 0 if the run is done, 1 if it failed, 3 if it is waiting or can be resumed. The bundled motifs are
    failed-deployment, invoice-mismatch, case-resolution and delivery.

    \b
    Example:
      capkit run --install invoice-mismatch
      capkit run invoice-mismatch --try --allow write-books
    """
    _check_usage(name, resume, bool(source), options)
    repo = Repository.discover()
    if options["listing"]:
        runs = read_runs(repo, name)
        print_result({"runs": [_serialize_run(run) for run in runs]}, lambda: _print_runs(runs))
        return
    snapshot = Snapshot.from_working_tree(repo)
    if name and options["install"]:
        names = install_motif(snapshot, name)
        trial_command = format_trial_command(name)
        trial_hint = f"`{trial_command}` tries it, and " if trial_command else ""
        next_step = f"Next: {trial_hint}`capkit admit {' '.join(names)}` lets it run."
        exit_with_findings([], f"Copied in {' and '.join(names)}.\n{next_step}", installed=names)
    run_input = None
    if source:
        run_input = parse_run_input(source.read(MAX_INPUT_BYTES + 1), str(getattr(source, "name", "<stdin>")))
    if load_sandbox(repo).require_backend() is None:
        warning = "There is no sandbox here, so a motif's tools can change any file that you can, even in a trial."
        print_line(warning, err=True)
    if name:
        run = start_run(snapshot, name, run_input, options["allow"], TerminalOperator(), trial=options["trial"])
    else:
        run = _continue_run(snapshot, str(resume), run_input, options)
    _exit_with_run(run)


def _continue_run(snapshot: Snapshot, run_id: str, step_result: Any, options: dict[str, Any]) -> MotifRun:
    if options["abandon"]:
        return abandon_run(snapshot.repo, run_id)
    if options["accept"] or options["fault"]:
        return review_run(snapshot, run_id, options["fault"])
    answers = {
        options["approve"]: OperatorAnswer("approve"),
        options["reject"]: OperatorAnswer("reject", options["reason"]),
        options["done"]: OperatorAnswer("done", result={} if step_result is None else step_result),
    }
    return resume_run(snapshot, run_id, TerminalOperator(), next((item for item in answers.items() if item[0]), None))


def _check_usage(name: str | None, resume: str | None, has_input: bool, options: dict[str, Any]) -> None:
    actions = [action for action in _RESUME_ACTIONS if options[action]]
    modes = [resume, options["listing"], options["install"], options["trial"]]
    if sum(map(bool, modes)) > 1 or (name and resume) or not (name or resume or options["listing"]):
        raise click.UsageError("pass an ID, alone or with --try or --install; or --resume RUN; or --list")
    if len(actions) > bool(resume):
        raise click.UsageError(f"--{actions[-1]} needs --resume RUN, and cannot be combined with another answer")
    if bool(options["reject"]) != bool((options["reason"] or "").strip()):
        raise click.UsageError("--reject and --reason must be used together")
    if resume and has_input and not options["done"]:
        raise click.UsageError("--input with --resume needs --done; a run's input cannot change")


@click.command("autonomy")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--raise", "should_raise", is_flag=True, help="Raise the level by one, if its run history allows.")
@click.option("--lower", "should_lower", is_flag=True, help="Lower the level for the entire team.")
@click.option("--reason", default="", help="The reason to record in the ledger.")
@commit_option
@json_option
def autonomy_command(name: str, should_raise: bool, should_lower: bool, reason: str, commit: bool) -> None:
    """Show, raise or lower a motif's autonomy level.

    The level sets how much human approval a run needs. The levels are assisted, confirm, review and silent.

    \b
    Example:
      capkit autonomy invoice-mismatch --raise --reason "Five correct runs"
    """
    if should_raise + should_lower != bool(reason.strip()):
        raise click.UsageError("pass --reason WHY together with one of --raise and --lower")
    snapshot = load_working_snapshot()
    plan = read_valid_plan(snapshot, name)
    if should_raise:
        require_admitted(snapshot, plan)
    if should_raise or should_lower:
        print_commit_result(
            (raise_autonomy if should_raise else lower_autonomy)(snapshot, plan, reason.strip(), commit=commit)
        )
        return
    autonomy = get_autonomy(snapshot, plan)
    lines = [f"{plan.subject.id} runs at the level {autonomy.level}."]
    if autonomy.level != autonomy.signed:
        lines.append(f"The ledger allows {autonomy.signed}; errors lowered it here, in {', '.join(autonomy.errors)}.")
    if autonomy.needed:
        lines.append(f"Clean runs in a row: {len(autonomy.clean)}, of {autonomy.needed} that --raise needs.")
    exit_with_findings(
        [],
        "\n".join(lines),
        capability=plan.subject.id,
        needed=autonomy.needed,
        eligible=autonomy.eligible,
        level=autonomy.level,
        signed=autonomy.signed,
        errors=autonomy.errors,
        clean=autonomy.clean,
    )
