"""The `gate`, `propose` and `ci` commands."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from capkit.cli.options import CAPABILITY_ID, complete_capability_ids, jobs_option, json_option, load_working_snapshot
from capkit.cli.output import (
    can_prompt,
    exit_with_findings,
    print_findings,
    print_in_text_mode,
    print_line,
    print_raw_line,
    print_result,
    print_table,
    serialize_findings,
    truncate_line,
)
from capkit.errors import CapkitError, Finding, RefusedError, get_exit_code
lazy from capkit.cli.replay_output import open_gate_replay, print_results, print_results_section, serialize_results
lazy from capkit.gate.diff import MergeContext
lazy from capkit.gate.gate import evaluate_merge
lazy from capkit.git.repository import Repository
lazy from capkit.integrations.fork import create_carry_branch, inspect_fork
lazy from capkit.integrations.github_actions import (
    CACHE_KEY_VARIABLE,
    check_source,
    find_hmac_key,
    find_installed_source,
    list_install_commands,
    load_trials,
    read_event_merge,
    render_missing_workflows,
    save_trials,
)
lazy from capkit.integrations.pull_request import PullRequest, PullRequestTarget, propose_capability
lazy from capkit.integrations.workflow_upgrade import upgrade_workflows
lazy from capkit.replay.comparison import ComparisonResult
lazy from capkit.reports.ci import (
    render_annotations,
    render_carry_body,
    render_job_summary,
    render_junit,
    render_proposal_body,
)
lazy from capkit.storage import write_atomically
lazy from capkit.transaction import write_contents

_trials_file_argument = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))


@click.group("ci")
def ci_command() -> None:
    """Generate the CI workflows, or run one of their steps.

    \b
    Example:
      capkit ci workflows
    """


@ci_command.command("workflows")
@click.option(
    "--source", metavar="URL", help="The URL that CI installs capkit from. By default, this install's source."
)
@click.option("--upgrade", is_flag=True, help="Update the existing workflows instead. Your edits are kept.")
@json_option
def workflows_command(source: str | None, upgrade: bool) -> None:
    """Write the GitHub workflows that are missing.

    \b
    Examples:
      capkit ci workflows --source git+https://HOST/PATH@COMMIT
      capkit ci workflows --upgrade
    """
    if upgrade:
        _upgrade_workflows(source)
    snapshot, source = load_working_snapshot(), source or find_installed_source()
    files = render_missing_workflows(snapshot.tree, snapshot.config, source)
    write_contents(snapshot.repo, files)

    def print_text() -> None:
        if files:
            print_workflows(list(files), source)
        else:
            print_line("Nothing was written. To update the existing workflows, run `capkit ci workflows --upgrade`.")

    print_result({"written": list(files), "source": source}, print_text)


@ci_command.command("needs")
@click.option("--base", metavar="REF", help="Use the agents that are configured in REF.")
@click.option("--github", is_flag=True, help="Read the base from the GitHub Actions event.")
def needs_command(base: str | None, github: bool) -> None:
    """Print the commands that install the configured agents.

    \b
    Example:
      capkit ci needs --base origin/main > needs.sh
    """
    repo = Repository.discover()
    merge = read_event_merge(repo, os.environ) if github else MergeContext.from_push(repo, base, "HEAD")
    for line in list_install_commands(merge.config):
        print_line(line)


@ci_command.command("load-trials")
@_trials_file_argument
def load_trials_command(file: Path) -> None:
    """Load the trials that an earlier CI attempt saved.

    \b
    Example:
      capkit ci load-trials /tmp/capkit-trials
    """
    if (secret := find_hmac_key(os.environ)) is None:
        print_line(
            "This job has no secret to authenticate trials with, so a rerun starts new trials. "
            f"Set {CACHE_KEY_VARIABLE} to any random text."
        )
    elif not file.is_file():
        print_line("No earlier attempt left trials.")
    elif load_trials(Repository.discover(), file, secret):
        print_line("Continuing the trials of the last attempt.")
    else:
        print_line("The cached trials were not authenticated with this job's secret, and are ignored.")


@ci_command.command("save-trials")
@_trials_file_argument
def save_trials_command(file: Path) -> None:
    """Save this job's trials, with an HMAC, for the CI cache.

    \b
    Example:
      capkit ci save-trials /tmp/capkit-trials
    """
    if (secret := find_hmac_key(os.environ)) and save_trials(Repository.discover(), file, secret):
        print_line("Saved the trials for a rerun.")


def _upgrade_workflows(requested_source: str | None) -> NoReturn:
    repo, source = load_working_snapshot().repo, requested_source or find_installed_source()
    check_source(source)
    upgrade = upgrade_workflows(repo.root, source, replace_source_url=requested_source is not None)
    write_contents(repo, upgrade.files)
    for path in upgrade.files:
        print_line(f"Upgraded {path}.")
    next_step = "Review and commit the changes. If the repository variable CAPKIT_SOURCE is set, update its commit."
    message = next_step if upgrade.files else "No workflow needs an upgrade."
    exit_with_findings(upgrade.findings, message, written=list(upgrade.files), source=source)


def print_workflows(paths: list[str], source: str | None) -> None:
    print_line(f"Workflows: {', '.join(paths)}.")
    if source is None:
        print_line(
            "They install capkit from the repository variable CAPKIT_SOURCE. Set it to git+https://HOST/PATH@COMMIT."
        )


@click.command("gate")
@click.option("--base", metavar="REF", help="The branch that this one is to be merged into.")
@click.option("--head", metavar="REF", default="HEAD", show_default=True, help="The commit to evaluate.")
@click.option("--pushed", is_flag=True, help="Evaluate a push that replaced the base, instead of a merge into it.")
@click.option("--github", is_flag=True, help="Read --base, --head and --pushed from the GitHub Actions event.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write a JUnit report here.")
@jobs_option
@json_option
def gate_command(base: str | None, head: str, pushed: bool, github: bool, junit: Path | None, jobs: int | None) -> None:
    """Evaluate the merge of this branch, as CI does.

    Uses the base's policy, keys, agents and judge, and replays the changed capabilities. Ignores uncommitted
    changes.

    \b
    Example:
      capkit gate --base origin/main
    """
    if bool(base) == github:
        raise click.UsageError("pass either --base REF or, in GitHub Actions, --github")
    try:
        repo = Repository.discover()
        create_context = MergeContext.from_push if pushed else MergeContext.from_branch
        merge = create_context(repo, base, head) if base else read_event_merge(repo, os.environ)
        with open_gate_replay(jobs) as start_replay:
            gate_result = evaluate_merge(merge, start_replay)
    except CapkitError as error:
        _publish_ci_results(error.findings, [], junit)
        raise
    _publish_ci_results(gate_result.findings, gate_result.results, junit)
    exit_with_findings(
        [*gate_result.findings, *([] if github else merge.report_uncommitted_changes())],
        f"The gate passes {head} into {base or 'its base'}.",
        # The finding `replay-pending` already reports a replay that had no API key.
        print_text=lambda: print_results_section([result for result in gate_result.results if not result.pending]),
        results=serialize_results(gate_result.results),
    )


def _publish_ci_results(findings: Sequence[Finding], results: Sequence[ComparisonResult], junit: Path | None) -> None:
    """Write the JUnit file `junit`, if set, and under GitHub Actions the job summary and annotations."""
    if junit:
        write_atomically(junit, render_junit(findings, results))
    if summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary_path).open("a", encoding="utf-8") as summary_file:
            summary_file.write(render_job_summary(findings, results))
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for line in render_annotations(findings):
            # `print_line` would escape these runner commands. The runner reads both output streams.
            print_raw_line(line)


@click.command("propose")
@click.argument("name", metavar="[ID]", required=False, type=CAPABILITY_ID, shell_complete=complete_capability_ids)
@click.option("--carry", metavar="NUMBER|REPOSITORY#BRANCH", help="Copy a fork's commits to a trusted branch.")
@click.option("--reviewed", metavar="COMMIT", help="With --carry, push without a prompt if the fork is at COMMIT.")
@click.option("--base", metavar="BRANCH", help="The branch to merge into. By default, the default branch.")
@click.option("--replay/--no-replay", default=True, help="With --no-replay, leave the replay to the gate.")
@click.option("--push/--no-push", default=True, help="With --no-push, only create the branch.")
@jobs_option
@json_option
def propose_command(
    name: str | None,
    carry: str | None,
    reviewed: str | None,
    base: str | None,
    replay: bool,
    push: bool,
    jobs: int | None,
) -> None:
    """Open a pull request for one capability.

    Needs no signing key. The commit contains only that capability, with your local receipts inlined.

    \b
    Examples:
      capkit propose run-tests
      capkit propose --carry 12
    """
    if bool(name) == bool(carry) or (reviewed and not carry):
        raise click.UsageError("pass either an ID or --carry; --reviewed needs --carry")
    repo = Repository.discover()
    target = PullRequestTarget.from_repository(repo, base)
    if name:
        _propose_from_working_tree(repo, name, target, jobs, replay=replay, push=push)
    elif carry:
        _propose_from_fork(repo, carry, target, reviewed, push=push)


def _propose_from_working_tree(
    repo: Repository, name: str, target: PullRequestTarget, jobs: int | None, *, replay: bool, push: bool
) -> NoReturn:
    with open_gate_replay(jobs) as start_replay:
        proposal = propose_capability(repo, name, target, start_replay if replay else None)
    findings, results = proposal.gate_result.findings, proposal.gate_result.results
    print_in_text_mode(lambda: print_results(results))
    if proposal.branch is None:
        exit_with_findings(findings, branch=None, results=serialize_results(results))
    print_in_text_mode(lambda: print_findings(findings))
    checkout_state = "and you are on it" if proposal.switched else "and your own branch and files are unchanged"
    print_line(f"{proposal.capability.id} is committed on {proposal.branch}, {checkout_state}.")
    request = PullRequest(repo, target, proposal.branch, proposal.title, render_proposal_body(proposal))
    _submit_pull_request(request, findings, push=push, results=serialize_results(results))


def _propose_from_fork(
    repo: Repository, source: str, target: PullRequestTarget, reviewed: str | None, *, push: bool
) -> NoReturn:
    fork = inspect_fork(repo, source, target)
    # An abbreviated id is not enough: the fork's owner can create another commit with the same prefix.
    if reviewed and reviewed != fork.commit:
        problem = f"the fork is at {fork.commit}, but --reviewed is {reviewed}"
        raise RefusedError("not-reviewed", problem, "review that commit, and pass its full id")
    create_carry_branch(repo, fork)
    print_line(f"{fork.branch} now contains these commits:", bold=True)
    print_table(
        [(commit.id[:12], commit.email, truncate_line(commit.message.partition("\n")[0])) for commit in fork.commits],
        "  ",
    )
    print_table([(change, repr(path)[1:-1]) for path, change in fork.files.items()], "  ")
    print_findings(fork.warnings)
    print_line(f"Once it is pushed, CI runs all of this with the repository's secrets. Read it: git diff {fork.range}")
    if push and not reviewed and can_prompt():
        reviewed = fork.commit if click.confirm("Push it?") else None
    # The pre-push hook would replay the fork's guards on this machine.
    request = PullRequest(repo, target, fork.branch, f"Carry {fork.source}", render_carry_body(fork), hooks=False)
    _submit_pull_request(request, fork.warnings, push=push and bool(reviewed), commit=fork.commit, files=fork.files)


def _submit_pull_request(request: PullRequest, notes: list[Finding], *, push: bool, **fields: object) -> NoReturn:
    """Open `request` if `push` is set, and exit. `notes` and `fields` go only into the JSON document."""
    url = request.push_and_open() if push else None
    body_file = request.save_body()

    def print_text() -> None:
        if url is not None:
            print_line(f"The pull request is open: {url}")
            return
        print_line("Nothing is pushed yet. To open the pull request:")
        for command in request.list_manual_commands():
            print_line(f"  {command}")
        print_line("Without gh, open it in the browser and paste that file in.")

    details = {"branch": request.branch, "title": request.title, "body": request.body, "body_file": body_file}
    print_result(serialize_findings(notes) | {"url": url} | fields | details, print_text)
    sys.exit(get_exit_code(notes))
