"""Options, parameter types, shell completion and the write lock that several commands share."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click
from click.decorators import FC

from capkit.cli.output import can_prompt, exit_with_findings, print_commit_entries, print_line, serialize_commit_result
from capkit.errors import CapkitError, RefusedError
lazy from capkit.agents.registry import list_agent_kinds
lazy from capkit.git.repository import Repository
lazy from capkit.inbox.patterns import read_inbox
lazy from capkit.library.layout import parse_capability_id
lazy from capkit.recording.commit import load_pending_decision
lazy from capkit.recording.writer import complete_decision, note_reviewer
lazy from capkit.state.snapshot import Snapshot
lazy from capkit.transaction import ReplayedWrite, current_command, lock_repository


def load_working_snapshot() -> Snapshot:
    return Snapshot.from_working_tree(Repository.discover())


# For a value that is often a file name, but is not validated as one.
complete_file_names = click.Path().shell_complete


def complete_agent_kinds(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [name for name in list_agent_kinds() if name.startswith(prefix)]


def complete_capability_ids(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_snapshot(prefix, lambda snapshot: snapshot.library.capabilities)


def complete_recorded_ids(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_snapshot(prefix, lambda snapshot: snapshot.states)


def complete_pattern_names(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_snapshot(prefix, lambda snapshot: read_inbox(snapshot).patterns)


def complete_ids_and_patterns(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    return sorted(
        {*complete_capability_ids(context, parameter, prefix), *complete_pattern_names(context, parameter, prefix)}
    )


def _complete_from_snapshot(prefix: str, list_names: Callable[[Snapshot], Iterable[str]]) -> list[str]:
    try:
        names = list_names(load_working_snapshot())
    except CapkitError, OSError:
        # An error message would corrupt the command line that is being edited.
        return []
    return [name for name in names if name.startswith(prefix)]


class CapabilityIdType(click.types.StringParamType):
    """A capability id, also accepted as the path that the shell completes, such as `capabilities/ID/`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return parse_capability_id(super().convert(value, param, ctx))


CAPABILITY_ID = CapabilityIdType()


def _store_json_flag(context: click.Context, _option: click.Parameter, is_set: bool) -> None:
    context.meta["json"] = is_set or context.meta.get("json", False)


def _require_non_blank(_context: click.Context, _option: click.Parameter, text: str) -> str:
    if not text.strip():
        raise click.BadParameter("the reason must not be blank")
    return text.strip()


def agent_option(help: str, **settings: Any) -> Callable[[FC], FC]:
    return click.option("--agent", metavar="SPEC", shell_complete=complete_agent_kinds, help=help, **settings)


def commit_option[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Add --commit/--no-commit to a command that records decisions, and make it complete an interrupted one first."""
    option = click.option(
        "--commit/--no-commit", default=True, help="With --no-commit, stage the change without committing it."
    )
    return option(recover_first(function))


json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    is_eager=True,
    callback=_store_json_flag,
    help="Print one JSON document.",
)
reason_option = click.option(
    "--reason", required=True, callback=_require_non_blank, help="The reason to record in the ledger."
)
jobs_option = click.option("--jobs", "-j", type=click.IntRange(1, 256), help="Number of trials to run in parallel.")
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Run the trials on this Dask cluster.")
fresh_option = click.option("--fresh", is_flag=True, help="Start new trials instead of continuing the stored ones.")


def _confirm_notes(notes: Sequence[str]) -> None:
    """Print the receipt `notes` that are about to be signed. Raise `RefusedError` if the user declines."""
    print_line("Notes to sign into the ledger, where they are permanent:", err=True)
    for note in notes:
        print_line(f"  - {' '.join(note.split())}", err=True)
    if can_prompt() and not click.confirm("Sign them?", default=True, err=True):
        fix = "correct the receipt under .git/capkit/inbox/receipts/, or in the capability, and run this again"
        raise RefusedError("not-confirmed", "nothing was signed", fix)


# The commands that write only with some options. The others always write.
_WRITE_CONDITIONS: Mapping[str, Callable[[Mapping[str, Any]], object]] = {
    "adopt": lambda options: not options["list_changes"],
    "audit": lambda options: options["apply"],
    "import": lambda options: not options["dry_run"],
    "merge": lambda options: options["proposed"] or options["core"],
    "record": lambda options: options["share"],
}
# These options do not change what a command writes.
_EXECUTION_OPTIONS = ("jobs", "fresh", "scheduler")


def recover_first[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Decorate a command so that it first completes an interrupted one, and exits if that was the same command.

    The lock is then released, since trials and prompts can take minutes. Each write acquires it again.
    """

    @functools.wraps(function)
    def run_command(*arguments: P.args, **options: P.kwargs) -> None:
        context = click.get_current_context()
        name = context.command_path.partition(" ")[2]
        if name in _WRITE_CONDITIONS and not _WRITE_CONDITIONS[name](context.params):
            return function(*arguments, **options)
        parameters = {key: value for key, value in context.params.items() if key not in _EXECUTION_OPTIONS}
        # These are idempotent and still have to change the clone, so a rerun never exits early.
        command = None if name in ("init", "eject") else json.dumps([name, parameters], sort_keys=True, default=str)
        repo = Repository.discover()
        with lock_repository(repo) as replayed:
            _complete_interrupted_command(repo, command, replayed)
        with current_command.set(command), note_reviewer.set(_confirm_notes):
            return function(*arguments, **options)

    return run_command


def _complete_interrupted_command(repo: Repository, command: str | None, replayed: ReplayedWrite | None) -> None:
    pending = load_pending_decision(repo)
    message = "Completed the interrupted run of this command."
    if pending and (result := complete_decision(repo, pending)):
        if command is None or pending["command"] != command:
            subjects = "; ".join(entry.subject for entry in result.entries)
            print_line(f"Completed an interrupted command: {subjects}", err=True)
            return
        print_line(message)
        exit_with_findings(
            [], print_text=lambda: print_commit_entries(result), recovered=True, **serialize_commit_result(result)
        )
    if replayed and command and replayed.command == command:
        exit_with_findings([], message, recovered=True, written=replayed.paths)
