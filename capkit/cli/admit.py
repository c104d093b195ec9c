"""The commands that record a decision on a capability, such as `admit`, `amend` and `retire`."""

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    commit_option,
    complete_capability_ids,
    complete_recorded_ids,
    fresh_option,
    jobs_option,
    json_option,
    load_working_snapshot,
    reason_option,
)
from capkit.cli.output import exit_with_findings, print_commit_result, print_line
from capkit.cli.replay_output import exit_with_outcome, open_author_replay
lazy from capkit.admission.admit import admit_capabilities, amend_capabilities, reverify_capabilities
lazy from capkit.admission.approvals import approve_decisions, waive_replay
lazy from capkit.admission.removal import quarantine_capabilities, retire_capabilities
lazy from capkit.audit.restore import add_restored_candidate, restore_candidate, restore_capability
lazy from capkit.cli.replay_output import open_progress_display
lazy from capkit.replay.comparison import ReplaySettings
lazy from capkit.replay.runner import Replayer


@click.command("admit")
@click.argument(
    "names", metavar="ID...", nargs=-1, required=True, type=CAPABILITY_ID, shell_complete=complete_capability_ids
)
@click.option("--reason", help="The reason to admit it despite a measured loss. Recorded in the ledger.")
@jobs_option
@fresh_option
@commit_option
@json_option
def admit_command(names: tuple[str, ...], reason: str | None, jobs: int | None, fresh: bool, commit: bool) -> None:
    """Admit a capability that has receipts and passes its guards.

    Checks the receipts and replays the guards with and without the capability. Then signs a ledger entry, builds
    the instruction files and commits. An edit that adds a sentence must also have a higher pass rate than the
    previous version on a guard.

    \b
    Example:
      capkit admit run-tests
    """
    snapshot = load_working_snapshot()
    with open_author_replay(snapshot, jobs, fresh) as replay:
        outcome = admit_capabilities(snapshot, names, replay, commit=commit, reason=(reason or "").strip())
    exit_with_outcome(outcome)


@click.command("amend")
@click.argument(
    "names", metavar="ID...", nargs=-1, required=True, type=CAPABILITY_ID, shell_complete=complete_capability_ids
)
@reason_option
@jobs_option
@fresh_option
@commit_option
@json_option
def amend_command(names: tuple[str, ...], reason: str, jobs: int | None, fresh: bool, commit: bool) -> None:
    """Record a deletion, or a guard or contract fix.

    Pass rates must not drop, and a new or changed guard must fail without the capability. Any other wording is new
    text and needs `admit`. Formatting, spelling fixes and renamed references need no entry. If two people have the
    admit role, every amendment except one of informational fields needs a second signature.

    \b
    Example:
      capkit amend run-tests --reason "The second sentence is obsolete"
    """
    snapshot = load_working_snapshot()
    with open_author_replay(snapshot, jobs, fresh) as replay:
        outcome = amend_capabilities(snapshot, names, reason, replay, commit=commit)
    exit_with_outcome(outcome)


@click.command("approve")
@click.argument(
    "names", metavar="ID...", nargs=-1, required=True, type=CAPABILITY_ID, shell_complete=complete_capability_ids
)
@commit_option
@json_option
def approve_command(names: tuple[str, ...], commit: bool) -> None:
    """Approve a teammate's admission or retirement.

    If two people have the admit role, the gate requires a signature from someone other than the author.

    \b
    Example:
      capkit approve run-tests
    """
    print_commit_result(approve_decisions(load_working_snapshot(), names, commit=commit))


@click.command("reverify")
@click.argument("names", metavar="[ID]...", nargs=-1, type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@jobs_option
@commit_option
@json_option
def reverify_command(names: tuple[str, ...], jobs: int | None, commit: bool) -> None:
    """Replay the guards of stale or quarantined capabilities.

    With no ID, selects all stale capabilities. Replays their guards against the current files, and signs an entry
    for each if all still help. Pass the ID of a quarantined capability to reactivate it.

    \b
    Example:
      capkit reverify
    """
    snapshot = load_working_snapshot()
    # The key of a stored trial does not cover a changed tool or model, so stored trials must not be reused.
    with open_author_replay(snapshot, jobs, fresh=True) as replay:
        outcome = reverify_capabilities(snapshot, names, replay, commit=commit)
    if not (outcome.findings or outcome.recorded):
        print_line("Nothing is stale.")
        if quarantined_ids := [name for name, state in snapshot.states.items() if state == "quarantined"]:
            print_line(f"To reactivate a quarantined capability, pass its ID: `capkit reverify {quarantined_ids[0]}`")
    exit_with_outcome(outcome)


@click.command("retire")
@click.argument(
    "names", metavar="ID...", nargs=-1, required=True, type=CAPABILITY_ID, shell_complete=complete_capability_ids
)
@reason_option
@commit_option
@json_option
def retire_command(names: tuple[str, ...], reason: str, commit: bool) -> None:
    """Remove a capability without an audit. Git history keeps it.

    \b
    Example:
      capkit retire run-tests --reason "The Makefile is gone"
    """
    print_commit_result(retire_capabilities(load_working_snapshot(), names, reason, commit=commit))


@click.command("quarantine")
@click.argument(
    "names", metavar="ID...", nargs=-1, required=True, type=CAPABILITY_ID, shell_complete=complete_capability_ids
)
@reason_option
@commit_option
@json_option
def quarantine_command(names: tuple[str, ...], reason: str, commit: bool) -> None:
    """Disable a capability until it is verified again.

    It stays in capabilities/, but is not built or routed. `capkit reverify ID` reactivates it.

    \b
    Example:
      capkit quarantine release-steps --reason "The release is being reworked"
    """
    print_commit_result(quarantine_capabilities(load_working_snapshot(), names, reason, commit=commit))


@click.command("restore")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_recorded_ids)
@click.option("--candidate", is_flag=True, help="Only restore its directory, to edit before `capkit admit`.")
@jobs_option
@fresh_option
@commit_option
@json_option
def restore_command(name: str, candidate: bool, jobs: int | None, fresh: bool, commit: bool) -> None:
    """Restore a retired capability, if its guards show a gain.

    Reads its directory from Git history and runs admission on it. If admission is refused, nothing is written.

    \b
    Example:
      capkit restore run-tests
    """
    restored = add_restored_candidate(load_working_snapshot(), name)
    if candidate:
        files = restore_candidate(restored, name)
        exit_with_findings([], f"{name} is a candidate again. Next: `capkit admit {name}`.", files=files)
    with open_progress_display() as progress:
        replayer = Replayer(restored.tree, restored.config, ReplaySettings("audit", jobs, fresh=fresh), progress)
        outcome = restore_capability(restored, name, replayer, commit=commit)
    exit_with_outcome(outcome)


@click.command("waive")
@click.argument("name", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@reason_option
@click.option("--days", type=int, default=3, show_default=True, help="Days until the waiver expires, at most 14.")
@commit_option
@json_option
def waive_command(name: str, reason: str, days: int, commit: bool) -> None:
    """Let one admitted version pass the gate during an outage.

    The waiver covers the capability's current digest, and applies only while the agent is unreachable.

    \b
    Example:
      capkit waive run-tests --reason "The API quota is spent"
    """
    print_commit_result(waive_replay(load_working_snapshot(), name, reason, days, commit=commit))
