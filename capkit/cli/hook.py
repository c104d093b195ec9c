"""The `hook` and `check` commands. `hook pre-commit` runs on every commit, so keep this module's imports lazy."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import click

from capkit.cli.options import json_option
from capkit.cli.output import (
    exit_with_findings,
    format_count,
    print_findings,
    print_line,
    print_result,
    serialize_findings,
)
from capkit.errors import get_exit_code
lazy from capkit.checks.snapshot import check_work_in_progress
lazy from capkit.cli.replay_output import open_gate_replay, print_results, serialize_results
lazy from capkit.gate.gate import GateResult
lazy from capkit.git.repository import Repository
lazy from capkit.git.tree import derive_head_tree, read_staged_tree
lazy from capkit.integrations.collection import collect_drafts, start_collection
lazy from capkit.integrations.hook_install import HookInstallation, install_hooks, remove_hooks
lazy from capkit.integrations.push_hooks import (
    evaluate_pushed_ref,
    evaluate_received_ref,
    parse_pre_push_updates,
    parse_pre_receive_updates,
    read_pre_commit_update,
)
lazy from capkit.ledger.reader import parse_entry_id
lazy from capkit.library.layout import CONFIG_FILE
lazy from capkit.state.snapshot import Snapshot
lazy from capkit.storage import get_relative_path


@click.group("hook")
def hook_command() -> None:
    """Install, remove or run the Git hooks.

    \b
    Example:
      capkit hook install
    """


@hook_command.command("install")
@json_option
def install_command() -> None:
    """Install the hooks. A bare repository gets pre-receive.

    \b
    Example:
      capkit hook install
    """
    installation = install_hooks(Repository.discover())
    print_result(
        {"hooks": installation.names, "folder": installation.directory, "earlier": installation.previous_directory},
        lambda: print_hook_installation(installation),
    )


@hook_command.command("uninstall")
def uninstall_command() -> None:
    """Remove the hooks and restore the previous ones.

    \b
    Example:
      capkit hook uninstall
    """
    remove_hooks(Repository.discover())
    print_line("capkit's hooks are removed from this clone.")


@hook_command.command("pre-commit")
@json_option
def pre_commit_command() -> None:
    """Check the staged files. A branch without capkit passes.

    \b
    Example:
      capkit hook pre-commit
    """
    staged = read_staged_tree(Repository.discover())
    head = derive_head_tree(staged)
    # A commit that removes both the configuration and the ledger is an ejection, which only the gate refuses.
    uses_capkit = CONFIG_FILE in staged.files or (CONFIG_FILE in head.files and any(map(parse_entry_id, staged.files)))
    exit_with_findings(check_work_in_progress(Snapshot(staged), head) if uses_capkit else [])


hook_command.add_command(pre_commit_command, "pre-merge-commit")


@hook_command.command("pre-push")
@click.argument("remote", default="origin", envvar="PRE_COMMIT_REMOTE_NAME")
@click.argument("url", required=False, expose_value=False)
@click.option("--from-pre-commit", is_flag=True, help="Read the push from the pre-commit framework's variables.")
@json_option
def pre_push_command(remote: str, from_pre_commit: bool) -> None:
    """Run the gate on each pushed branch.

    \b
    Example:
      capkit hook pre-push origin < updates
    """
    repo = Repository.discover()
    updates = [read_pre_commit_update(os.environ)] if from_pre_commit else parse_pre_push_updates(_read_stdin())
    with open_gate_replay() as start_replay:
        results_by_ref = {update.ref: evaluate_pushed_ref(repo, remote, update, start_replay) for update in updates}
    _exit_with_push_results(results_by_ref)


@hook_command.command("pre-receive")
@json_option
def pre_receive_command() -> None:
    """On a server, check pushes to the default branch.

    \b
    Example:
      capkit hook pre-receive < updates
    """
    repo = Repository.discover()
    _exit_with_push_results(
        {update.ref: evaluate_received_ref(repo, update) for update in parse_pre_receive_updates(_read_stdin())}
    )


@hook_command.command("session-end")
@click.option("--transcript", metavar="FILE", help="Collect from this session now, instead of in the background.")
def session_end_command(transcript: str | None) -> None:
    """Mine and scan a finished agent session in the background.

    Reads the agent's SessionEnd event from standard input. It only queues drafts in the inbox.

    \b
    Example:
      capkit hook session-end < event.json
    """
    repo = Repository.discover()
    if transcript is None:
        start_collection(repo, sys.stdin.buffer.read())
    else:
        print_line(f"Queued {format_count(len(collect_drafts(repo, Path(transcript))), 'draft')}.")


def print_hook_installation(installation: HookInstallation) -> None:
    print_line(f"Hooks in {get_relative_path(installation.directory, Path.cwd())}: {', '.join(installation.names)}.")
    if installation.previous_directory:
        print_line(f"Your own hooks still run, from {installation.previous_directory}.")


def _read_stdin() -> str:
    return os.fsdecode(sys.stdin.buffer.read())


def _exit_with_push_results(results_by_ref: Mapping[str, GateResult]) -> NoReturn:
    def print_text() -> None:
        for ref, result in results_by_ref.items():
            if result.findings or result.results:
                outcome = "is not pushed" if get_exit_code(result.findings) else "may be pushed"
                print_line(f"capkit: {ref.removeprefix('refs/heads/')} {outcome}.", bold=True)
                print_results(result.results)
                print_findings(result.findings)

    findings = [*result.findings for result in results_by_ref.values()]
    rows = [*serialize_results(result.results) for result in results_by_ref.values()]
    print_result(serialize_findings(findings) | {"results": rows}, print_text)
    sys.exit(get_exit_code(findings))


@click.command("check")
@click.option("--staged", is_flag=True, help="Check the staged files instead of the working tree.")
@json_option
def check_command(staged: bool) -> None:
    """Run all checks that need no model.

    A valid candidate or edit with a guard passes, so that work in progress can be committed.

    \b
    Example:
      capkit check --staged
    """
    repo = Repository.discover()
    exit_with_findings(
        check_work_in_progress(Snapshot(read_staged_tree(repo)) if staged else Snapshot.from_working_tree(repo)),
        "No problems found.",
    )
