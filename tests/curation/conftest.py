import pytest

from capkit.ledger.signer import find_signer, generate_signer, set_default_signer


@pytest.fixture
def switch_user(project):
    """Register a reviewer who can admit but is not an admin, and return a function that sets the current user."""
    signers = {"maintainer": find_signer(project.repo), "reviewer": generate_signer(project.repo)}
    line = signers["reviewer"].public.line
    project.run_capkit("keys", "add", line, "--name", "reviewer@example.com", "--role", "admit", status=0)

    def set_user(person):
        set_default_signer(project.repo, signers[person])
        project.run_git("config", "user.email", f"{person}@example.com")

    return set_user
