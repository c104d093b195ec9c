"""The `route`, `build`, `sync` and `mcp` commands."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from capkit.cli.options import commit_option, complete_file_names, json_option, load_working_snapshot
from capkit.cli.output import (
    exit_with_findings,
    print_commit_entries,
    print_findings,
    print_json,
    print_line,
    print_result,
    print_table,
    serialize_commit_result,
    truncate_line,
)
from capkit.errors import CapkitError, InputError
lazy from capkit.api import Capkit, build_route_request, render_working_set
lazy from capkit.api.mcp_server import create_server
lazy from capkit.api.prompt_hook import handle_prompt_event
lazy from capkit.git.objects import stage_modes
lazy from capkit.git.repository import Repository
lazy from capkit.importer.importer import read_import_snapshot
lazy from capkit.importer.sync import SyncChange, apply_sync, plan_sync
lazy from capkit.instructions.lint import check_generated_files
lazy from capkit.instructions.writer import build_working_tree
lazy from capkit.routing.eligibility import Explanation, RouteResult
lazy from capkit.routing.router import Router
lazy from capkit.state.snapshot import Snapshot
lazy from capkit.transaction import lock_repository

_MAX_LISTED_FILES = 20

_path_option = click.option(
    "--path",
    "paths",
    multiple=True,
    shell_complete=complete_file_names,
    help="A file that the task touches. Repeatable.",
)
_allow_option = click.option(
    "--allow", multiple=True, metavar="PERMISSION", help="A permission that the task grants. Repeatable."
)


def _serialize_route_result(routing: RouteResult) -> dict[str, object]:
    return {
        "selected": routing.ids,
        "ambiguous": routing.ambiguous,
        "withheld": routing.withheld,
        "conditions": routing.conditions,
    }


def _print_routing_caveats(routing: RouteResult, *, err: bool = False) -> None:
    for name, facts in routing.conditions.items():
        print_line(f"{name} applies only if: {'; '.join(facts)}", err=err)
    if routing.ambiguous:
        print_line(
            f"Ambiguous: {', '.join(routing.ambiguous)}. Describe the task in more detail.", err=err, fg="yellow"
        )
    for name, reason in routing.withheld.items():
        print_line(f"Withheld {name}: {reason}", err=err)


def _print_working_set(snapshot: Snapshot, task: str, paths: Sequence[str], allow: Sequence[str]) -> None:
    """Print the text of the capabilities routed for `task`. Caveats go to standard error, not into a prompt."""
    request = build_route_request(snapshot.repo, task, paths, allow, start=Path.cwd())
    routing = Router.from_snapshot(snapshot).route(request)
    text = render_working_set(routing.selected)

    def print_text() -> None:
        print_line(text or "Nothing is selected.", err=not text)
        _print_routing_caveats(routing, err=True)

    print_result(_serialize_route_result(routing) | {"text": text}, print_text)


@click.command("route")
@click.argument("task", required=False)
@_path_option
@_allow_option
@click.option(
    "--budget", type=click.IntRange(min=0), metavar="TOKENS", help="Maximum size of the selected text [default: 16000]."
)
@click.option("--explain", is_flag=True, help="Explain why each capability was or was not selected.")
@click.option("--hook", is_flag=True, help="Act as Claude Code's UserPromptSubmit hook, on standard input.")
@json_option
def route_command(
    task: str | None, paths: tuple[str, ...], allow: tuple[str, ...], budget: int | None, explain: bool, hook: bool
) -> None:
    """Select the capabilities that a task needs.

    Stale capabilities are withheld. If conflicting capabilities match the task equally, they are reported as
    ambiguous and none of them is selected.

    \b
    Example:
      capkit route "add a column to the orders table" --path db/schema.sql --explain
    """
    if hook:
        _run_prompt_hook(paths, allow, budget)
        return
    if task is None:
        raise click.UsageError("Missing argument 'TASK'.")
    snapshot = load_working_snapshot()
    request = build_route_request(snapshot.repo, task, paths, allow, budget, Path.cwd())
    router = Router.from_snapshot(snapshot)
    routing = router.route(request)
    explanations = router.explain(request, snapshot.states) if explain else []
    document = _serialize_route_result(routing)
    if explain:
        document["explain"] = [_serialize_explanation(explanation) for explanation in explanations]

    def print_text() -> None:
        _print_routing(routing)
        _print_explanations(explanations)

    print_result(document, print_text)


def _serialize_explanation(explanation: Explanation) -> dict[str, object]:
    return {
        "id": explanation.id,
        "selected": explanation.selected,
        "score": explanation.score,
        "words": explanation.words,
        "triggers": explanation.triggers,
        "reason": explanation.reason,
    }


def _run_prompt_hook(paths: Sequence[str], allow: Sequence[str], budget: int | None) -> None:
    try:
        if reply := handle_prompt_event(sys.stdin.buffer.read(), paths, allow, budget):
            print_json(reply)
    # Claude Code erases the user's prompt on exit status 2, so every failure must exit with status 1.
    except CapkitError as error:
        print_findings(error.findings, err=True)
        sys.exit(1)
    except OSError as error:
        raise click.ClickException(str(error)) from error


def _print_routing(routing: RouteResult) -> None:
    print_table([(capability.id, truncate_line(capability.goal)) for capability in routing.selected])
    if not routing.selected:
        print_line("Nothing is selected.")
    _print_routing_caveats(routing)


def _print_explanations(explanations: Sequence[Explanation]) -> None:
    rows = [
        (
            explanation.id,
            "selected" if explanation.selected else "left out",
            f"{explanation.score:.2f}",
            truncate_line(" ".join([*(f'"{phrase}"' for phrase in explanation.triggers), *explanation.words]), 40),
            explanation.reason,
        )
        for explanation in explanations
    ]
    if rows:
        print_line()
        print_table([("CAPABILITY", "RESULT", "SCORE", "MATCHED", "WHY"), *rows])


@click.command("build")
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if a generated file is out of date.")
@click.option("--force", is_flag=True, help="Discard the edits that `sync` would take, and keep a backup.")
@click.option("--for", "task", metavar="TASK", help="Write nothing; print the text that one task needs.")
@_path_option
@_allow_option
@json_option
def build_command(check: bool, force: bool, task: str | None, paths: tuple[str, ...], allow: tuple[str, ...]) -> None:
    """Generate the instruction files that agents read.

    Hand-written text is preserved. A merge conflict between capabilities is resolved.

    \b
    Examples:
      capkit build
      capkit build --for "add a column to the orders table" --path db/schema.sql
    """
    if check and force:
        raise click.UsageError("--check writes nothing, so it cannot be used with --force")
    if (task is None and (paths or allow)) or (task is not None and (check or force)):
        raise click.UsageError("--path and --allow need --for; --check and --force cannot be used with --for")
    if task is None and not check:
        click.get_current_context().with_resource(lock_repository(Repository.discover()))
    snapshot = load_working_snapshot()
    if task is not None:
        _print_working_set(snapshot, task, paths, allow)
        return
    if check:
        findings = list(snapshot.summary.findings) or check_generated_files(snapshot, strict=True)
        exit_with_findings(findings, "The instruction files are up to date.")
    result = build_working_tree(snapshot, force=force)
    stage_modes(snapshot.repo, result.modes)
    for verb, files in (("Wrote", result.written), ("Removed", result.removed)):
        for path in files if len(files) <= _MAX_LISTED_FILES else [f"{len(files):,} files"]:
            print_line(f"{verb} {path}")
    message = "" if result.written or result.removed else "The instruction files are up to date."
    exit_with_findings(result.notes, message, written=result.written, removed=result.removed)


_SYNC_NEXT_STEPS = {
    "corrected": "commit it",
    "reference": "commit it",
    "shortened": "`capkit amend {id} --reason WHY`",
    "edited": "`capkit draft {id}` writes a guard; then `capkit admit {id}`",
    "added": "moved to capabilities/{id}/ until it has receipts and a guard; then `capkit admit {id}`",
    "deleted": "`capkit restore {id}` admits it again, with a guard",
}


@click.command("sync")
@click.option("--base", metavar="REF", help="The branch whose text is not new. Default: the default branch.")
@click.option("--dry-run", is_flag=True, help="List the changes, and make none.")
@commit_option
@json_option
def sync_command(base: str | None, dry_run: bool, commit: bool) -> None:
    """Take edits of instruction files back into the library.

    An edited rule updates its capability. A new rule moves into a candidate, and returns to its heading when it is
    admitted. A deleted rule is retired if you have the key; only that is committed. A path or command that the branch
    renamed is corrected.

    \b
    Example:
      capkit sync
    """
    repo = Repository.discover()
    if not dry_run:
        click.get_current_context().with_resource(lock_repository(repo))
    snapshot = read_import_snapshot(repo)
    plan = plan_sync(snapshot, base)
    recorded = None if dry_run else apply_sync(snapshot, plan, commit=commit)

    def print_changes() -> None:
        print_table([_format_sync_change(change) for change in plan.changes])
        if recorded:
            print_commit_entries(recorded)

    changes = [{"id": item.id, "file": item.file, "line": item.line, "kind": item.kind} for item in plan.changes]
    message = "" if changes else "The library has every edit of the instruction files."
    exit_with_findings(plan.findings, message, print_changes, changes=changes, **serialize_commit_result(recorded))


def _format_sync_change(change: SyncChange) -> list[str]:
    return [
        f"{change.file}:{change.line}",
        change.kind,
        change.id or "",
        _SYNC_NEXT_STEPS[change.kind].format(id=change.id),
    ]


@click.command("mcp")
@click.option(
    "--repo",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="The repository, for a client that starts servers in another directory.",
)
def mcp_command(repo: Path) -> None:
    """Serve the library to an agent over MCP.

    Uses the stdio transport. The agent can route a task, read a capability, queue an observation and record an
    outcome. It cannot admit a capability.

    \b
    Example:
      claude mcp add capkit -- capkit mcp
    """
    if importlib.util.find_spec("mcp") is None:
        raise InputError("no-mcp", "the MCP SDK is not installed", "in your clone of capkit run `pip install '.[mcp]'`")

    create_server(Capkit(repo)).run("stdio")
