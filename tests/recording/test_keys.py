import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.ledgers import (
    SampleSigner,
    clone_project,
    generate_ssh_key,
    list_verify_rules,
    record_admission,
    record_note,
)
from tests.support.waiting import wait_until

needs_openssh = pytest.mark.skipif(
    not shutil.which("ssh-keygen") or not shutil.which("ssh-agent"), reason="needs OpenSSH"
)
KINDS = [("-t", "ed25519"), ("-t", "rsa", "-b", "2048"), ("-t", "ecdsa"), ("-t", "ecdsa", "-b", "521", "-m", "PEM")]


@pytest.fixture
def ssh_agent(monkeypatch):
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as directory:
        socket = Path(directory, "agent")
        with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as process:
            wait_until(lambda: socket.exists() or process.poll() is not None)
            monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
            yield
            process.terminate()


@pytest.fixture
def teammate(project):
    other = clone_project(project)
    other.public_key = other.run_capkit("keys", "new", "--json", status=0).json["public_key"]
    return other


def trust_key(project, teammate, role):
    project.run_capkit("keys", "add", teammate.public_key, "--name", "member@example.com", "--role", role, status=0)
    teammate.run_git("pull", "-q")


def is_head_signature_valid(project):
    signers = project.root.with_name("allowed_signers")
    signers.write_text(project.run_capkit("keys", "export", status=0).stdout)
    return project.run_git("-c", f"gpg.ssh.allowedSignersFile={signers}", "log", "-1", "--format=%G?") == "G"


@needs_openssh
@pytest.mark.parametrize("kind", KINDS, ids=" ".join)
def test_sign_unencrypted_key_needs_no_ssh_keygen(git_repository, tmp_path, kind):
    git_repository.run_git("config", "gpg.ssh.program", "not-installed")
    git_repository.run_capkit("init", "--no-hooks", "--key", generate_ssh_key(tmp_path / "key", *kind), status=0)
    record_note(git_repository)
    git_repository.run_git("config", "--unset", "gpg.ssh.program")
    assert not list_verify_rules(git_repository) and is_head_signature_valid(git_repository)


@needs_openssh
@pytest.mark.parametrize("kind", KINDS[:3], ids=" ".join)
def test_sign_literal_signingkey_uses_ssh_agent(git_repository, tmp_path, ssh_agent, kind):
    key = generate_ssh_key(tmp_path / "key", *kind)
    subprocess.run(["ssh-add", "-q", key], check=True)
    key.unlink()
    git_repository.run_git(
        "config", "--global", "user.signingKey", f"key::{key.with_suffix('.pub').read_text().strip()}"
    )
    assert not git_repository.run_capkit("init", "--no-hooks", "--json", status=0).json["made_key"]
    other = clone_project(git_repository)
    record_note(other)
    assert not list_verify_rules(other) and is_head_signature_valid(other)


@needs_openssh
def test_sign_encrypted_key_without_terminal_does_not_prompt(git_repository, tmp_path):
    key = generate_ssh_key(tmp_path / "key", "-t", "ed25519", "-a", "1", passphrase="a long phrase")
    assert git_repository.run_capkit("init", "--key", key, "--json", status=1).rules == {"cannot-sign"}
    assert not git_repository.run_git("status", "--porcelain")


@needs_openssh
@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_sign_encrypted_key_with_terminal_prompts(git_repository, tmp_path):
    key = generate_ssh_key(tmp_path / "key", "-t", "ed25519", "-a", "1", passphrase="a long phrase")
    key.with_suffix(".pub").unlink()
    keyboard, terminal = os.openpty()
    arguments = ["capkit", "init", "--no-hooks", "--key", key]
    with subprocess.Popen(arguments, cwd=git_repository.root, preexec_fn=lambda: os.login_tty(terminal)) as process:
        os.close(terminal)
        screen = b""
        while b"Set up capkit" not in screen:
            screen += os.read(keyboard, 1024)
            if screen.endswith(b": "):
                os.write(keyboard, b"a long phrase\n")
    os.close(keyboard)
    assert process.returncode == 0 and b"passphrase" in screen
    assert not list_verify_rules(git_repository)


def test_find_signer_openpgp_signingkey_is_skipped(git_repository):
    git_repository.run_git("config", "user.signingKey", "3AA5C34371567BD2")
    assert git_repository.run_capkit("init", "--no-hooks", "--json", status=0).json["made_key"]


def test_record_operation_requires_role(project, teammate):
    record_admission(project, "tests")
    teammate.run_git("pull", "-q")
    retire = ("retire", "tests", "--reason", "Done", "--json")
    assert teammate.run_capkit(*retire, status=1).rules == {"untrusted-key"}
    assert teammate.public_key in teammate.run_capkit("keys", "show", status=0).stdout
    trust_key(project, teammate, "receipts")
    assert teammate.run_capkit(*retire, status=1).rules == {"wrong-role"}
    trust_key(project, teammate, "admit")
    teammate.run_capkit(*retire, status=0)
    promotion = ("keys", "add", teammate.public_key, "--name", "member@example.com", "--role", "admin", "--json")
    assert teammate.run_capkit(*promotion, status=1).rules == {"wrong-role"}
    assert not list_verify_rules(teammate, "--base", "origin/main")


def test_gate_key_added_on_branch_cannot_sign(project, teammate):
    project.run_git("branch", "base")
    trust_key(project, teammate, "admit")
    record_admission(teammate, "tests")
    assert not list_verify_rules(teammate)
    assert list_verify_rules(teammate, "--base", "origin/base") == {"not-authorised"}


def test_remove_key_keeps_past_entries_and_invalidates_open_branch(project, teammate):
    trust_key(project, teammate, "admit")
    record_admission(teammate, "tests")
    project.run_git("pull", "-q", teammate.root)
    record_note(teammate)
    project.run_capkit("keys", "remove", "member@example.com", "--reason", "Left", status=0)
    teammate.run_git("fetch", "-q")

    assert not list_verify_rules(project) and project.snapshot().states == {"tests": "active"}
    assert list_verify_rules(teammate, "--base", "origin/main") == {"not-authorised"}
    assert "member@" in project.run_capkit("keys", "export").stdout
    assert "member@" not in project.run_capkit("keys", "export", "--current").stdout


def test_rotate_key_transfers_roles_and_sets_default(project):
    [before] = project.run_capkit("keys", "list", "--json").json["keys"]
    assert "Rotate a key of maintainer@example.com" in project.run_capkit("keys", "rotate", status=0).stdout
    [after] = project.run_capkit("keys", "--json").json["keys"]
    assert (after["name"], after["roles"]) == (before["name"], before["roles"])
    assert (
        record_note(project).signer
        == record_note(clone_project(project)).signer
        == after["fingerprint"]
        != before["fingerprint"]
    )


def test_remove_key_last_admin_is_refused(project):
    user_key = project.run_capkit("keys", "show", "--json").json["public_key"]
    for change in (
        ("remove", "maintainer@example.com", "--reason", "Oops"),
        ("add", user_key, "--name", "maintainer@example.com"),
    ):
        assert project.run_capkit("keys", *change, "--json", status=1).rules == {"last-admin"}
    assert project.run_capkit("keys", "rotate", SampleSigner("lost").public.line, "--json", status=1).rules == {
        "cannot-sign"
    }


@pytest.mark.parametrize("name", ["*", "a@example.com,b@example.com", "a b", "a\nb"])
def test_add_key_name_with_pattern_is_refused(project, name):
    assert project.run_capkit(
        "keys", "add", SampleSigner("x").public.line, "--name", name, "--json", status=2
    ).rules == {"bad-name"}


def test_add_key_windows_encoded_file_is_accepted(project, tmp_path):
    (tmp_path / "key.pub").write_bytes(f"\ufeff{SampleSigner('x').public.line} café laptop\r\n".encode())
    project.run_capkit("keys", "add", tmp_path / "key.pub", "--name", "member@example.com", status=0)
    assert len(project.snapshot().ledger.keys) == 2
