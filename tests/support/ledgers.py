"""Build ledgers entry by entry with real signatures, and clone the repositories that contain them."""

import functools
import itertools
import subprocess

from cryptography.hazmat.primitives.asymmetric import ed25519

from capkit.ledger import sshsig
from capkit.ledger.chain import validate_entries
from capkit.ledger.entry import decode_entry, encode_entry, list_implied_roles
from capkit.recording.writer import PendingEntry, get_capability_blobs, record_decisions
from tests.support.project import Project

DIGEST = "d" * 64
NOTHING = {"operation": "receipts", "receipts": []}
_clock = itertools.count(1_800_000_000)


class SampleSigner:
    def __init__(self, name, private=None):
        self.name = f"{name}@example.com"
        self.private = private or ed25519.Ed25519PrivateKey.generate()
        self.public = sshsig.derive_public_key(self.private)
        self.sign = functools.partial(sshsig.sign_payload, self.private)

    def key(self, role="admin"):
        return {"name": self.name, "public_key": self.public.line, "roles": list_implied_roles(role)}

    def write(self, parents=(), body=NOTHING, time=None):
        author = f"Someone <{self.name}> {time or next(_clock)} +0000"
        return encode_entry(parents, author, "A decision", {"format": 1, **body}, self.sign)


class Chain:
    """A ledger in memory. By default, an entry's parent is the previous entry."""

    def __init__(self, founder):
        self.entries, self.last = {}, None
        self.root = self.add(founder, {"operation": "init", "key": founder.key(), "config": DIGEST}, after=[])

    def add(self, person, body=NOTHING, *, after=None, time=None):
        parents = [self.last] if after is None else after
        self.last = decode_entry(person.write([parent.id for parent in parents], body, time))
        self.entries[self.last.id] = self.last
        return self.last

    def trust(self, admin, person, role="admin", **options):
        return self.add(admin, {"operation": "add-key", "key": person.key(role)}, **options)

    def remove(self, admin, person, **options):
        body = {"operation": "remove-key", "fingerprint": person.public.fingerprint, "reason": "Left"}
        return self.add(admin, body, **options)

    def acknowledge(self, admin, *entries, **options):
        body = {"operation": "acknowledge", "entries": [entry.id for entry in entries], "reason": "A mistake"}
        return self.add(admin, body, **options)

    @property
    def ledger(self):
        return validate_entries(self.entries)

    @property
    def faults(self):
        return {(finding.rule, finding.path) for finding in self.ledger.findings}

    @property
    def trusted(self):
        return {key.name for key in self.ledger.keys.values()}


def add_entry(project, data):
    entry = decode_entry(data)
    project.write(entry.path, data)
    return entry


def record_admission(project, name, text=None, *, commit=True):
    """Admit a rule with no replay, for tests of what happens to the entry afterwards."""
    project.write_rule(name, text or f"Follow the {name} convention.", name)
    snapshot = project.snapshot()
    capability = snapshot.get_capability(name)
    body = {"operation": "admit", "capability": name, "digest": capability.digest, "receipts": [], "results": []}
    decision = PendingEntry(f"Admit {name}", body, get_capability_blobs(capability))
    return record_decisions(project.repo, [decision], commit=commit).entries[0]


def record_note(project, *, commit=True):
    """Append an entry that touches no other file."""
    return record_decisions(project.repo, [PendingEntry(f"Note {next(_clock)}", NOTHING)], commit=commit).entries[0]


def push_main(project):
    remote = project.root.with_name("remote.git")
    project.run_git("clone", "-q", "--bare", ".", remote)
    project.run_git("remote", "add", "origin", remote)
    project.run_git("fetch", "-q", "origin")
    return remote


def clone_project(project, *options, source=None, name="clone"):
    root = project.root.with_name(name)
    project.run_git("clone", "-q", *options, (source or project.root).as_uri(), root)
    return Project(root)


def list_verify_rules(project, *options):
    outcome = project.run_capkit("verify", "--json", *options)
    assert bool(outcome.status) == bool(outcome.rules), outcome.output
    return outcome.rules


def generate_ssh_key(path, *options, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-N", passphrase, "-f", path, *(options or ("-t", "ed25519"))], check=True)
    return path
