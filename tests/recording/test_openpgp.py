import shutil
import subprocess
import tempfile

import pytest

from tests.support.ledgers import list_verify_rules, record_admission

pytestmark = pytest.mark.skipif(not shutil.which("gpg"), reason="needs gpg")


@pytest.fixture
def openpgp_fingerprint(monkeypatch):
    """Create an OpenPGP key, in a directory whose path is short enough for gpg-agent's socket."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        monkeypatch.setenv("GNUPGHOME", directory)
        generate = ["--quick-generate-key", "Maintainer <maintainer@example.com>", "ed25519", "sign"]
        status = subprocess.check_output(["gpg", "--batch", "--status-fd=1", "--passphrase=", *generate], text=True)
        yield status.partition("KEY_CREATED")[2].split()[1]
        subprocess.run(["gpgconf", "--homedir", directory, "--kill", "gpg-agent"], check=True)


def test_decision_with_openpgp_signing_enabled_has_openpgp_commit_signature(git_repository, openpgp_fingerprint):
    git_repository.run_git("config", "commit.gpgSign", "true")
    git_repository.run_git("config", "user.signingKey", openpgp_fingerprint)

    git_repository.run_capkit("init", "--no-hooks", status=0)
    record_admission(git_repository, "tests")

    assert git_repository.run_git("log", "-2", "--format=%G? %GF").splitlines() == [f"G {openpgp_fingerprint}"] * 2
    assert not list_verify_rules(git_repository)
    git_repository.run_capkit("verify", status=0)


def test_decision_with_unusable_openpgp_key_is_refused_before_any_write(project, openpgp_fingerprint):
    record_admission(project, "tests")
    project.run_git("config", "commit.gpgSign", "true")
    project.run_git("config", "user.signingKey", "0" * len(openpgp_fingerprint))

    assert project.run_capkit("retire", "tests", "--reason", "Done", "--json", status=1).rules == {"git-failed"}

    assert not project.run_git("status", "--porcelain")
    assert project.get_states() == {"tests": "active"}
