"""Add, remove and rotate the keys that the ledger trusts."""

import re
from dataclasses import replace

from capkit.errors import InputError, RefusedError
from capkit.git.repository import Repository
from capkit.ledger.chain import Ledger
from capkit.ledger.entry import list_implied_roles
from capkit.ledger.signer import Signer, generate_signer, load_signer
from capkit.ledger.sshsig import PublicKey
from capkit.ledger.trust import TrustedKey
from capkit.recording.commit import get_git_identity
from capkit.recording.writer import CommitResult, PendingEntry, check_recording_preconditions, record_decisions
from capkit.state.snapshot import Snapshot
lazy from capkit.ledger.bodies import RemoveKeyBody, RotateKeyBody

# allowed_signers gives these characters a meaning.
_KEY_NAME_PATTERN = re.compile(r'[^\s",*?!#<>]{1,254}')


def get_user_email(repo: Repository) -> str:
    return get_git_identity(repo, "AUTHOR").partition("<")[2].partition(">")[0]


def build_trusted_key(public: PublicKey, name: str, role: str) -> TrustedKey:
    if not (_KEY_NAME_PATTERN.fullmatch(name) and name.isprintable()):
        raise InputError(
            "bad-name", f'"{name}" cannot name a key', "use the e-mail address that the person commits with"
        )
    return TrustedKey(public.fingerprint, name, tuple(list_implied_roles(role)), public.line)


def find_key(ledger: Ledger, query: str) -> TrustedKey:
    """Return the trusted key whose e-mail address or fingerprint prefix is `query`."""
    prefix = f"SHA256:{query.removeprefix('SHA256:')}"
    matches = [key for key in ledger.keys.values() if key.name.casefold() == query.casefold()]
    if not matches and len(prefix) >= len("SHA256:") + 8:
        matches = [key for key in ledger.keys.values() if key.fingerprint.startswith(prefix)]
    if len(matches) != 1:
        problem = f'{"more than one" if matches else "no"} trusted key matches "{query}"'
        raise InputError("unknown-key", problem, "give a fingerprint from `capkit keys list`")
    return matches[0]


def add_key(snapshot: Snapshot, source: str, name: str, role: str, *, commit: bool) -> CommitResult:
    """Trust the key at `source`, or change its role if it is already trusted."""
    key = build_trusted_key(load_signer(snapshot.repo, source).public, name, role)
    existing = snapshot.ledger.keys.get(key.fingerprint)
    if existing and existing.name != name:
        raise RefusedError("key-in-use", f"this key belongs to {existing.name}", "each person needs a key of their own")
    if existing == key:
        raise RefusedError("key-in-use", f"this key already has the {role} role", "choose another with --role")
    subject = f"Trust a key of {name} with the {role} role"
    return record_decisions(
        snapshot.repo, [PendingEntry(subject, {"operation": "add-key", "key": key.to_record()})], commit=commit
    )


def remove_key(snapshot: Snapshot, query: str, reason: str, *, commit: bool) -> CommitResult:
    key = find_key(snapshot.ledger, query)
    body: RemoveKeyBody = {"operation": "remove-key", "fingerprint": key.fingerprint, "reason": reason}
    return record_decisions(snapshot.repo, [PendingEntry(f"Remove a key of {key.name}", body)], commit=commit)


def rotate_key(snapshot: Snapshot, new: str | None, old: str | None, *, commit: bool) -> tuple[CommitResult, Signer]:
    """Transfer the name and roles of the key `old` to the key `new`. They default to the user's key and a generated
    one.
    """
    repo, user_key = snapshot.repo, check_recording_preconditions(snapshot, "rotate-key")
    existing = find_key(snapshot.ledger, old) if old else user_key
    if existing != user_key and new is None:
        raise InputError("no-key", f"{existing.name} has to make the new key", "pass its public key: `keys rotate KEY`")
    signer = load_signer(repo, new) if new else generate_signer(repo)
    if signer.public.fingerprint in snapshot.ledger.known_keys:
        raise RefusedError("key-in-use", "the ledger has seen this key before", "use a new key")
    if existing == user_key:
        # A key that cannot sign would lock its owner out.
        signer.sign(b"capkit is checking that this key can sign\n")
    key = replace(existing, fingerprint=signer.public.fingerprint, public_key=signer.public.line)
    body: RotateKeyBody = {"operation": "rotate-key", "fingerprint": existing.fingerprint, "key": key.to_record()}
    decision = PendingEntry(f"Rotate a key of {key.name}", body)
    return record_decisions(
        repo, [decision], commit=commit, next_signer=signer if existing == user_key else None
    ), signer


def render_allowed_signers(ledger: Ledger, *, current: bool) -> str:
    """Render Git's gpg.ssh.allowedSignersFile. Unless `current`, include the former keys that old entries need."""
    keys = ledger.keys if current else ledger.known_keys
    return "".join(f'{key.name} namespaces="git" {key.public_key}\n' for key in keys.values())
