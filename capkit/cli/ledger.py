"""The `keys`, `ledger` and `configure` commands."""

import shlex

import click

from capkit.cli.options import (
    CAPABILITY_ID,
    commit_option,
    complete_file_names,
    complete_recorded_ids,
    json_option,
    load_working_snapshot,
    reason_option,
)
from capkit.cli.output import exit_with_findings, print_commit_result, print_line, print_result, print_table
from capkit.errors import InputError, raise_if_blocking
from capkit.ledger.entry import ROLES
lazy from capkit.admission.approvals import sign_config
lazy from capkit.admission.recovery import acknowledge_entries, recover_ledger, rerecord_entries, undo_decision
lazy from capkit.ledger.signer import (
    SIGNING_KEY_SETTING,
    Signer,
    find_signer,
    generate_signer,
    load_signer,
    set_default_signer,
)
lazy from capkit.recording.keys import add_key, remove_key, render_allowed_signers, rotate_key
lazy from capkit.state.queries import require_ledger
lazy from capkit.state.snapshot import Snapshot


@click.group("keys", invoke_without_command=True)
@json_option
@click.pass_context
def keys_command(context: click.Context) -> None:
    """List and change the keys that may sign the ledger.

    A teammate runs `keys new`, and an admin then runs `keys add`.

    \b
    Examples:
      capkit keys new
      capkit keys add "ssh-ed25519 AAAA..." --name reviewer@example.com --role admit
    """
    if context.invoked_subcommand is None:
        context.invoke(list_command)


@keys_command.command("list")
@json_option
def list_command() -> None:
    """List the trusted keys and their roles.

    \b
    Example:
      capkit keys list
    """
    ledger = _load_snapshot_with_ledger().ledger
    keys = ledger.keys.values()
    exit_with_findings(
        ledger.findings,
        print_text=lambda: print_table([(key.name, ", ".join(key.roles), key.fingerprint) for key in keys]),
        keys=[
            {"fingerprint": key.fingerprint, "name": key.name, "roles": key.roles, "public_key": key.public_key}
            for key in keys
        ],
    )


@keys_command.command()
@click.argument("key", shell_complete=complete_file_names)
@click.option("--name", required=True, metavar="EMAIL", help="The address that the key's owner commits with.")
@click.option(
    "--role", type=click.Choice(ROLES), default=ROLES[0], show_default=True, help="Each includes the preceding roles."
)
@commit_option
@json_option
def add_command(key: str, name: str, role: str, commit: bool) -> None:
    """Trust a key, or change its role.

    KEY is a .pub file or its content.

    \b
    Example:
      capkit keys add reviewer.pub --name reviewer@example.com --role admit
    """
    print_commit_result(
        add_key(_load_snapshot_with_ledger(), key, name, role, commit=commit),
        "The gate accepts the key once this is merged.",
    )


@keys_command.command()
@click.argument("key")
@reason_option
@commit_option
@json_option
def remove_command(key: str, reason: str, commit: bool) -> None:
    """Stop trusting a key. Its past entries stay valid.

    KEY is an e-mail address or a fingerprint.

    \b
    Example:
      capkit keys remove reviewer@example.com --reason "Left the team"
    """
    print_commit_result(remove_key(_load_snapshot_with_ledger(), key, reason, commit=commit))


@keys_command.command()
@click.argument("key", required=False, shell_complete=complete_file_names)
@click.option("--old", metavar="EMAIL", help="Address or fingerprint of the key to replace. By default yours.")
@commit_option
@json_option
def rotate_command(key: str | None, old: str | None, commit: bool) -> None:
    """Replace a key with KEY, or your key with a generated one.

    \b
    Example:
      capkit keys rotate ~/.ssh/id_ed25519
    """
    recorded, signer = rotate_key(_load_snapshot_with_ledger(), key, old, commit=commit)
    print_commit_result(
        recorded, f"The new key is {signer.source}. The gate accepts it once this is merged.", key=signer.source
    )


@keys_command.command()
@click.option("--current", is_flag=True, help="Omit removed keys, which are needed to verify past entries.")
@json_option
def export_command(current: bool) -> None:
    """Print the keys as an allowed_signers file.

    Git and ssh-keygen read this format.

    \b
    Example:
      capkit keys export > ~/allowed_signers
    """
    ledger = _load_snapshot_with_ledger().ledger
    raise_if_blocking(ledger.findings)
    text = render_allowed_signers(ledger, current=current)
    print_result({"allowed_signers": text}, lambda: print_line(text.rstrip("\n")))


@keys_command.command()
@json_option
def new_command() -> None:
    """Generate a key outside the repository, for this clone to use.

    \b
    Example:
      capkit keys new
    """
    snapshot = _load_snapshot_with_ledger()
    if previous_key := snapshot.repo.get_config_value(SIGNING_KEY_SETTING):
        print_line(f"Until now this clone signed with {previous_key}. `capkit keys use` goes back to it.")
    signer = generate_signer(snapshot.repo)
    set_default_signer(snapshot.repo, signer)
    _print_signer(snapshot, signer)


@keys_command.command()
@click.argument("key", shell_complete=complete_file_names)
@json_option
def use_command(key: str) -> None:
    """Set the signing key of this clone.

    KEY is a file, or a public key whose private key is in ssh-agent.

    \b
    Example:
      capkit keys use ~/.ssh/id_ed25519
    """
    snapshot = _load_snapshot_with_ledger()
    signer = load_signer(snapshot.repo, key)
    set_default_signer(snapshot.repo, signer)
    _print_signer(snapshot, signer)


@keys_command.command()
@json_option
def show_command() -> None:
    """Show your signing key and its roles.

    \b
    Example:
      capkit keys show
    """
    snapshot = _load_snapshot_with_ledger()
    signer = find_signer(snapshot.repo, snapshot.ledger.keys)
    if signer is None:
        raise InputError("no-key", "you have no key to sign with", "run `capkit keys new`, or `capkit keys use PATH`")
    _print_signer(snapshot, signer)


def _load_snapshot_with_ledger() -> Snapshot:
    snapshot = load_working_snapshot()
    require_ledger(snapshot)
    return snapshot


def _print_signer(snapshot: Snapshot, signer: Signer) -> None:
    public_key, trusted_key = signer.public, snapshot.ledger.keys.get(signer.public.fingerprint)

    def print_text() -> None:
        print_line(f"You sign with {signer.source} ({public_key.fingerprint}).")
        if trusted_key:
            print_line(f"The ledger trusts it as {trusted_key.name}, for: {', '.join(trusted_key.roles)}.")
        else:
            name = snapshot.repo.get_config_value("user.email") or "EMAIL"
            print_line("The ledger does not trust it yet. Ask an admin to run:")
            print_line(f"  {shlex.join(['capkit', 'keys', 'add', public_key.line, '--name', name, '--role', 'admit'])}")

    document = {
        "key": signer.source,
        "public_key": public_key.line,
        "fingerprint": public_key.fingerprint,
        "roles": trusted_key.roles if trusted_key else (),
    }
    print_result(document, print_text)


@click.group("ledger")
def ledger_command() -> None:
    """Correct the ledger by appending an entry. Nothing is erased.

    \b
    Example:
      capkit ledger undo run-tests --reason "The new wording was worse"
    """


@ledger_command.command()
@click.argument(
    "names", metavar="ID...", nargs=-1, required=True, type=CAPABILITY_ID, shell_complete=complete_recorded_ids
)
@reason_option
@commit_option
@json_option
def acknowledge_command(names: tuple[str, ...], reason: str, commit: bool) -> None:
    """Acknowledge an invalid or missing entry, or a ledger edit.

    ID is the entry, or the commit that changed it. The problem no longer fails `capkit verify`, and stays in the
    log. Requires the admin role.

    \b
    Example:
      capkit ledger acknowledge 3f9a61c2 --reason "Pushed past the gate by mistake"
    """
    print_commit_result(acknowledge_entries(load_working_snapshot(), names, reason, commit=commit))


@ledger_command.command()
@click.argument("target", metavar="ID", type=CAPABILITY_ID, shell_complete=complete_recorded_ids)
@reason_option
@commit_option
@json_option
def undo_command(target: str, reason: str, commit: bool) -> None:
    """Revert the latest decision on a capability.

    ID is the capability or the entry. Restores the previous version; if there is none, retires the capability.

    \b
    Example:
      capkit ledger undo run-tests --reason "The new wording was worse"
    """
    print_commit_result(undo_decision(load_working_snapshot(), target, reason, commit=commit))


@ledger_command.command()
@click.argument("names", metavar="[ENTRY]...", nargs=-1)
@commit_option
@json_option
def rerecord_command(names: tuple[str, ...], commit: bool) -> None:
    """Sign cherry-picked entries again if their parents are missing.

    \b
    Example:
      git cherry-pick 1c0ffee && capkit ledger rerecord
    """
    print_commit_result(rerecord_entries(load_working_snapshot(), names, commit=commit))


@ledger_command.command()
@click.option(
    "--key",
    metavar="PRIVATE_KEY",
    shell_complete=complete_file_names,
    help="The only key to trust from now on. By default a generated one.",
)
@click.option("--disown", metavar="ENTRY", multiple=True, help="An entry to void, such as one from a stolen key.")
@reason_option
@commit_option
@json_option
def recover_command(key: str | None, disown: tuple[str, ...], reason: str, commit: bool) -> None:
    """Replace every trusted key, when no admin key is left.

    The gate always refuses this entry, so the repository's administrator has to push it directly. `capkit verify`
    and `capkit log` report it permanently.

    \b
    Example:
      capkit ledger recover --reason "The only admin key was lost"
    """
    recorded, signer = recover_ledger(load_working_snapshot(), key, disown, reason, commit=commit)
    push_hint = "The gate refuses this entry: the repository's administrator has to push it directly."
    print_commit_result(recorded, f"The only trusted key is now {signer.source}.", push_hint, key=signer.source)


@click.command("configure")
@reason_option
@commit_option
@json_option
def configure_command(reason: str, commit: bool) -> None:
    """Sign a change to capkit.yaml or an agent's settings.

    \b
    Example:
      capkit configure --reason "The team moved to Codex"
    """
    print_commit_result(sign_config(load_working_snapshot(), reason, commit=commit))
