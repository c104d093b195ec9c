"""The `init`, `eject`, `import`, `doctor`, `completion` and `demo` commands."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
lazy import tempfile

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from capkit.cli.gate import print_workflows
from capkit.cli.hook import print_hook_installation
from capkit.cli.options import (
    agent_option,
    commit_option,
    complete_file_names,
    jobs_option,
    json_option,
    load_working_snapshot,
)
from capkit.cli.output import (
    exit_with_findings,
    format_count,
    print_line,
    print_result,
    print_table,
    serialize_findings,
    truncate_line,
)
from capkit.errors import ExitCode, get_exit_code, raise_if_blocking
lazy from capkit.agents.registry import get_agent_kind, validate_agent_spec
lazy from capkit.bench.demo import Demo
lazy from capkit.checks.doctor import Diagnosis, convert_diagnoses, diagnose_agents, diagnose_machine
lazy from capkit.cli.replay_output import open_progress_display
lazy from capkit.git.repository import Repository
lazy from capkit.importer.importer import RuleSelection, plan_import, read_import_snapshot, record_import
lazy from capkit.integrations.eject import eject_repository
lazy from capkit.integrations.github_actions import find_installed_source
lazy from capkit.integrations.hook_install import find_hook_problem
lazy from capkit.integrations.setup import SetupResult, initialize_repository
lazy from capkit.recording.commit import EditResult
lazy from capkit.storage import get_relative_path
lazy from capkit.transaction import lock_repository


@click.command("init")
@click.option(
    "--key",
    metavar="PRIVATE_KEY",
    shell_complete=complete_file_names,
    help="The SSH key to sign with. By default Git's, or a new one.",
)
@agent_option("An agent that your team uses, such as claude-code. Repeatable. By default local.", multiple=True)
@click.option("--hooks/--no-hooks", default=True, help="With --no-hooks, install no Git hooks.")
@click.option(
    "--collect/--no-collect",
    default=None,
    help="Add or remove a skill and a session-end hook, with which the team's agents fill the inbox.",
)
@commit_option
@json_option
def init_command(key: str | None, agent: tuple[str, ...], hooks: bool, collect: bool | None, commit: bool) -> None:
    """Set up capkit in this repository, or in a new clone of it.

    \b
    Example:
      capkit init --agent claude-code
    """
    repo = Repository.discover()
    result = initialize_repository(repo, key=key, agents=agent, hooks=hooks, collect=collect, commit=commit)
    document = {
        "created": result.recorded is not None,
        "entry": result.recorded and result.recorded.entries[0].id,
        "commit": result.recorded and result.recorded.commit_id,
        "agents": result.config.agents,
        "key": result.signer and result.signer.source,
        "made_key": result.generated_key,
        "roles": result.key.roles if result.key else (),
        "hooks": result.hooks.names if result.hooks else (),
        "workflows": result.workflows,
        "collection": result.collection.paths if result.collection else (),
    }
    print_result(document, lambda: _print_init_result(result))


def _print_init_result(result: SetupResult) -> None:
    if result.recorded is None:
        print_line("capkit is already set up in this repository, and this clone is ready.")
    else:
        location = f"commit {result.recorded.commit_id[:7]}" if result.recorded.commit_id else "staged, not committed"
        print_line(f"Set up capkit: capkit.yaml, ledger/ and .gitattributes ({location}).")
    if result.workflows:
        print_workflows(result.workflows, find_installed_source())
    if result.hooks:
        print_hook_installation(result.hooks)
    if result.collection and result.collection.paths:
        print_line(f"Collection: changed {', '.join(result.collection.paths)} ({_format_location(result.collection)}).")
    if result.signer and result.generated_key:
        print_line(f"Generated a signing key at {result.signer.source}. Back it up; it is never committed.")
    elif result.signer and result.key:
        print_line(f"You sign as {result.key.name} with {result.signer.source}.")
    else:
        subcommand = "show" if result.signer else "new"
        print_line(
            f"You have no key that the ledger trusts. Proposing needs none; to sign, run `capkit keys {subcommand}`."
        )
    if result.recorded is None:
        return
    if all(get_agent_kind(spec) == "local" for spec in result.config.agents):
        print_line("The agent is `local`, a small model for trying capkit. Its verdicts say little about other agents.")
        print_line(
            "For a real library, name your team's agent in capkit.yaml, then run `capkit configure --reason ...`."
        )
    print_line("Next: `capkit import` adopts the instructions you have, and `capkit observe` notes a lesson.")


def _format_location(edits: EditResult) -> str:
    return f"commit {edits.commit_id[:7]}" if edits.commit_id else "staged, not committed"


@click.command("eject")
@commit_option
@json_option
def eject_command(commit: bool) -> None:
    """Remove capkit, and keep the instruction files.

    Removes the hooks, workflows, configuration, library and ledger. Keys are kept. The inbox, personal capabilities
    and copies of uncommitted files stay in .git/capkit. After pulling the removal, run it to remove your hooks.

    \b
    Example:
      capkit eject
    """
    repo = Repository.discover()
    result = eject_repository(repo, commit=commit)
    edits, state_directory = result.edits, get_relative_path(repo.state_directory, Path.cwd())

    def print_text() -> None:
        if edits.paths:
            print_line(f"Removed capkit from {format_count(len(edits.paths), 'file')} ({_format_location(edits)}).")
        print_line(
            f"The hooks are removed. Your key is kept. The inbox and personal capabilities stay in {state_directory}."
        )
        if result.backup_directory:
            print_line(f"Uncommitted files were saved in {get_relative_path(result.backup_directory, Path.cwd())}.")

    next_step = (
        "Next: the gate refuses its own removal, so an administrator first turns off the required check or the server's"
        " hook. Each teammate then runs `capkit eject` in their clone."
    )
    exit_with_findings(
        result.notes,
        next_step if edits.paths else "",
        print_text=print_text,
        changed=edits.paths,
        commit=edits.commit_id,
        backup=result.backup_directory,
    )


_MAX_LISTED_ROWS = 40


@click.command("import")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH[:LINE]]...")
@click.option("--dry-run", is_flag=True, help="List the capabilities to import, and change nothing.")
@commit_option
@json_option
def import_command(paths: tuple[Path, ...], dry_run: bool, commit: bool) -> None:
    """Import existing instruction files and skills.

    Each rule becomes a capability, whose state is `inherited` until a guard proves it. No instruction file changes.
    PATH:LINE imports one rule. With no PATH, imports the files in the standard locations from which agents load them.

    \b
    Examples:
      capkit import AGENTS.md:12
      capkit import AGENTS.md .claude/skills
    """
    repo = Repository.discover()
    if not dry_run:
        click.get_current_context().with_resource(lock_repository(repo))
    snapshot = read_import_snapshot(repo)
    # Resolve only the parent directories, so that a symlinked file keeps its name.
    names = [get_relative_path(path.parent.resolve() / path.name, repo.root).as_posix() for path in paths]
    selections = {
        name: None if name in snapshot.tree.files else re.fullmatch(r"(.+):(\d{1,9})", name) for name in names
    }
    rules = [RuleSelection(match[1], int(match[2])) for match in selections.values() if match]
    plan = plan_import(snapshot, [name for name, match in selections.items() if not match], rules)
    if not plan.capabilities:
        raise_if_blocking(plan.findings, ExitCode.INPUT_ERROR)
    recorded = None if dry_run else record_import(snapshot, plan, commit=commit)
    rows = [
        {"id": capability.id, "file": path, "load": capability.load, "guards": len(capability.guards)}
        for path, capabilities in plan.capabilities.items()
        for capability in capabilities
    ]
    if dry_run or len(rows) <= _MAX_LISTED_ROWS:
        print_table([[str(row["id"]), str(row["load"]), str(row["file"])] for row in rows], "  ")
    elif len(plan.capabilities) <= _MAX_LISTED_ROWS:
        print_table([[str(len(capabilities)).rjust(4), path] for path, capabilities in plan.capabilities.items()])
    commit_id = recorded.commit_id if recorded else None
    if rows:
        counts = f"{format_count(len(rows), 'fragment')} of {format_count(len(plan.capabilities), 'file')}"
        location = f"commit {commit_id[:7]}" if commit_id else "staged"
        print_line(f"Would import {counts}." if dry_run else f"Imported {counts} as inherited ({location}).")
    next_step = "" if dry_run else "Next: `capkit audit` shows what each capability costs, and which to guard first."
    empty_message = "There is nothing to import. `capkit list` shows the library, and `capkit observe` notes a lesson."
    exit_with_findings(plan.findings, next_step if rows else empty_message, capabilities=rows, commit=commit_id)


_STATUS_COLOURS = {"ok": "green", "error": "red", "undecided": "red", "note": "yellow", "skipped": None}
_STATUS_LABELS = {"error": "FAILED", "undecided": "FAILED"}


@click.command("doctor")
@agent_option("Check this agent instead of the configured ones.")
@click.option("--offline", is_flag=True, help="Skip the checks that run an agent.")
@jobs_option
@json_option
def doctor_command(agent: str | None, offline: bool, jobs: int | None) -> None:
    """Check the keys, hooks and agents that verdicts depend on.

    Each agent runs a canary, which checks that instructions reach it, and an A/A run, which compares two identical
    arms. That takes about 22 short runs. If guards use a judge, it is tested on their known answers.

    \b
    Example:
      capkit doctor --agent claude-code
    """
    snapshot = load_working_snapshot()
    agents = snapshot.config.agents if agent is None else (agent,)
    for spec in agents:
        validate_agent_spec(spec)
    diagnoses = diagnose_machine(snapshot, agents, find_hook_problem(snapshot.repo))
    if not offline:
        with open_progress_display() as progress:
            diagnoses += diagnose_agents(snapshot, agents, jobs, progress)
    findings = convert_diagnoses(diagnoses)
    checks = [_serialize_diagnosis(diagnosis) for diagnosis in diagnoses]
    print_result({"checks": checks} | serialize_findings(findings), lambda: _print_diagnoses(diagnoses))
    sys.exit(get_exit_code(findings))


def _serialize_diagnosis(diagnosis: Diagnosis) -> dict[str, object]:
    return {
        "check": diagnosis.check,
        "status": diagnosis.status,
        "detail": diagnosis.detail,
        "fix": diagnosis.fix,
        "agent": diagnosis.agent,
    }


def _print_diagnoses(diagnoses: Sequence[Diagnosis]) -> None:
    for agent in dict.fromkeys(diagnosis.agent for diagnosis in diagnoses):
        print_line(truncate_line(agent or "This repository"), bold=True)
        for diagnosis in (diagnosis for diagnosis in diagnoses if diagnosis.agent == agent):
            label = _STATUS_LABELS.get(diagnosis.status, diagnosis.status)
            line = f"  {label:<8}{diagnosis.check:<13}{truncate_line(diagnosis.detail, 600)}"
            print_line(line.rstrip(), fg=_STATUS_COLOURS[diagnosis.status])
            if diagnosis.fix:
                print_line(f"          fix: {diagnosis.fix}")


_COMPLETION_CLASSES = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_COMPLETION_CLASSES)))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print the shell completion script.

    Add the line for your shell to its startup file: ~/.bashrc, ~/.zshrc (after compinit) or
    ~/.config/fish/config.fish.

    \b
    Examples:
      eval "$(capkit completion bash)"
      eval "$(capkit completion zsh)"
      capkit completion fish | source
    """
    click.echo(_COMPLETION_CLASSES[shell](context.find_root().command, {}, "capkit", "_CAPKIT_COMPLETE").source())


_DEMO_STEP_STYLES: dict[str, tuple[str, dict[str, object]]] = {
    "heading": ("\n{}", {"bold": True, "underline": True}),
    "remark": ("\n# {}", {"dim": True}),
    "command": ("\n$ {}", {"fg": "cyan"}),
    "output": ("{}", {}),
}


@click.command("demo")
@agent_option("The agent to run the demo on.", default="local", show_default=True)
@json_option
def demo_command(agent: str) -> None:
    """Run a demo on a real model, in a temporary repository.

    The first run downloads the local model (724 MB). The repository is not deleted, so that you can inspect it.

    \b
    Example:
      capkit demo
    """
    validate_agent_spec(agent)
    demo = Demo(Path(tempfile.mkdtemp(prefix="capkit-demo-")), agent)
    steps = []
    for step in demo.run_steps():
        layout, style = _DEMO_STEP_STYLES[step.kind]
        print_line(layout.format(step.text.rstrip()), err=False, **style)
        steps.append({"kind": step.kind, "text": step.text, "status": step.exit_code})
    exit_with_findings([], f"\nThe demo repository is at {demo.root}", repository=demo.root, steps=steps)
