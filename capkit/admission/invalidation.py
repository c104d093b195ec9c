"""Hash the files and command outputs that a capability depends on, and detect a change that makes it stale."""

import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from capkit.agents.process import run_process
from capkit.agents.protocol import AgentError
from capkit.agents.sandbox import Sandbox, load_sandbox
from capkit.errors import Finding, UndecidedError
from capkit.git.export import export_tree
from capkit.git.repository import Repository
from capkit.library.capability import Capability
from capkit.library.graph import sort_topologically
from capkit.state.snapshot import BUILT_STATES, Snapshot
from capkit.state.staleness import Staleness, StalenessChecker, format_stale_reason, get_triggers, save_command_outputs
from capkit.storage import hash_json

COMMAND_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class _CommandOutput:
    hash: str
    failure: str = ""


def hash_dependencies(snapshot: Snapshot, capabilities: Collection[Capability]) -> dict[str, dict[str, dict[str, str]]]:
    """Return the `relies_on` field for each of `capabilities`, by id. Runs their command triggers and those of their
    dependencies.
    """
    library = snapshot.library.capabilities
    upstream = sort_topologically(library, (capability.id for capability in capabilities))
    owners = _collect_commands(library[name] for name in upstream)
    outputs = _run_commands(snapshot.repo, snapshot.repo.root, owners)
    for command, output in outputs.items():
        if output.failure:
            owner = owners[command]
            problem = f"{owner.id} relies on `{command}`, which failed: {output.failure}"
            fix = "install the program, or fix the trigger; it runs with an empty home and a read-only checkout"
            raise UndecidedError(
                "trigger-failed", problem, fix, path=owner.path, line=owner.get_line("invalidation_triggers")
            )
    checker = StalenessChecker(snapshot, _save_hashes(snapshot.repo, outputs))
    return {capability.id: checker.hash_dependencies(capability) for capability in capabilities}


def run_command_triggers(snapshot: Snapshot) -> dict[str, str]:
    """Run the command triggers of all built capabilities and return the output hashes. A failure counts as a change."""
    return _save_hashes(
        snapshot.repo, _run_commands(snapshot.repo, snapshot.repo.root, _collect_commands(_list_built(snapshot)))
    )


def check_invalidation_triggers(base: Snapshot, result: Snapshot) -> list[Finding]:
    """Report the capabilities that are stale in `result`, ignoring triggers that had already tripped in `base`."""
    outputs_before, outputs_after = _find_changed_outputs(base, result)
    after = StalenessChecker(result, outputs_after)
    tripped_after = {name: list(triggers) for name, triggers in after.tripped.items()}
    # A trigger still counts if the change that trips it also removes it by an amendment.
    for capability in _list_retained(base, result):
        for trigger in get_triggers(capability):
            # An edge to a removed capability has to be dropped.
            is_removed = trigger.kind == "capability" and result.states.get(trigger.subject) not in BUILT_STATES
            watched = (
                trigger.kind != "expires" and not is_removed and trigger in after.get_recorded_hashes(capability.id)
            )
            if watched and after.has_tripped(capability.id, trigger):
                tripped_after.setdefault(capability.id, []).append(trigger)
    before = StalenessChecker(base, outputs_before).tripped if tripped_after else {}
    tripped = {
        name: new
        for name, triggers in tripped_after.items()
        if (new := [trigger for trigger in triggers if trigger not in before.get(name, ())])
    }
    stale = after.propagate_staleness(tripped)
    # The gate refuses an edited capability for the edit itself.
    return [_report_stale(result, stale, name) for name in stale if result.states[name] != "edited"]


def _report_stale(snapshot: Snapshot, stale: Mapping[str, Staleness], name: str) -> Finding:
    capability = snapshot.library.capabilities[name]
    expired = stale[name].cause.kind == "expires"
    action = (
        "set a later date and run `capkit amend`"
        if expired
        else f"run `capkit reverify {name}` (with no id, it takes all)"
    )
    fix = f"{action}, or run `capkit quarantine {name} --reason WHY`"
    problem = f"{name} is stale: {format_stale_reason(stale, name)}"
    return Finding(
        capability.path, capability.get_line("invalidation_triggers"), "stale", problem, fix, needs_signature=True
    )


def _find_changed_outputs(base: Snapshot, result: Snapshot) -> tuple[dict[str, str], dict[str, str]]:
    """Return the output hashes, before and after, of the commands whose output differs between `base` and `result`.

    Both run here, because this machine's tools may differ from those that produced the recorded hashes.
    """
    commands = _collect_commands(_list_retained(base, result))
    if not commands:
        return {}, {}
    before, after = (_run_on_copy(snapshot, sorted(commands)) for snapshot in (base, result))
    changed = [command for command in commands if before[command].hash != after[command].hash]
    return {command: before[command].hash for command in changed}, {command: after[command].hash for command in changed}


def _list_built(snapshot: Snapshot) -> list[Capability]:
    return [
        capability
        for name, capability in snapshot.library.capabilities.items()
        if snapshot.states[name] in BUILT_STATES
    ]


def _list_retained(base: Snapshot, result: Snapshot) -> list[Capability]:
    """Return the versions in `base` of the capabilities that `result` still builds."""
    return [capability for capability in _list_built(base) if result.states.get(capability.id) in BUILT_STATES]


def _collect_commands(capabilities: Iterable[Capability]) -> dict[str, Capability]:
    return {
        subject: capability
        for capability in capabilities
        for kind, subject in get_triggers(capability)
        if kind == "command"
    }


def _save_hashes(repo: Repository, outputs: Mapping[str, _CommandOutput]) -> dict[str, str]:
    hashes = {command: output.hash for command, output in outputs.items()}
    save_command_outputs(repo, hashes)
    return hashes


def _run_on_copy(snapshot: Snapshot, commands: Iterable[str]) -> dict[str, _CommandOutput]:
    with tempfile.TemporaryDirectory(prefix="capkit-") as directory:
        export_tree(snapshot.tree, Path(directory))
        return _run_commands(snapshot.repo, Path(directory).resolve(), commands)


def _run_commands(repo: Repository, directory: Path, commands: Iterable[str]) -> dict[str, _CommandOutput]:
    if not (commands := list(commands)):
        return {}
    sandbox = replace(load_sandbox(repo), repository_access="read")
    return {command: _run_command(sandbox, directory, command) for command in commands}


def _run_command(sandbox: Sandbox, directory: Path, command: str) -> _CommandOutput:
    with tempfile.TemporaryDirectory(prefix="capkit-") as home:
        try:
            process = run_process(
                command, cwd=directory, home=Path(home), timeout=COMMAND_TIMEOUT_SECONDS, sandbox=sandbox
            )
        except AgentError as error:
            return _CommandOutput("failed", error.problem)
    if process.status:
        return _CommandOutput("failed", f"exit status {process.status}, {process.output_tail}")
    # Some tools print their version on standard error. The checkout path and line endings are ignored.
    output = f"{process.stdout}\n{process.stderr}".replace(str(directory), ".").replace(home, "~")
    return _CommandOutput(hash_json(output.split()))
