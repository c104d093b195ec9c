import pytest

from capkit.admission.invalidation import hash_dependencies
from capkit.recording.writer import PendingEntry, get_capability_blobs, record_decisions


@pytest.fixture
def library(project, cached_setup):
    """`release` needs `summary`, which relies on the Makefile; `blue` and `green` compete for one trigger."""
    rules = {
        "summary": ("make dist", "invalidation_triggers:\n  - file: Makefile\n"),
        "release": ("signed tag", "dependencies: [summary]\nload: on-demand\n"),
        "migrations": ("alembic", "preconditions: {paths: ['db/**'], facts: [The database is Postgres]}\n"),
        "publish": ("twine", "permissions: [network]\n"),
        "blue": ("helm", "triggers: [deploy]\n"),
        "green": ("ansible", "triggers: [deploy]\n"),
    }

    @cached_setup
    def record_library():
        project.write("Makefile", "dist:\n")
        project.commit()
        for name, (tool, contract) in rules.items():
            project.write_rule(name, f"Use {tool}.", tool, contract=contract)
        sign_in(project, *rules)

    return project


def sign_in(project, *names):
    """Record admissions with no replay, which is not what these tests are about."""
    snapshot = project.snapshot()
    decisions = []
    for capability in map(snapshot.get_capability, names):
        body = {
            "operation": "admit",
            "capability": capability.id,
            "digest": capability.digest,
            "receipts": [],
            "results": [],
        }
        body |= {"relies_on": hash_dependencies(snapshot, [capability])[capability.id]}
        decisions.append(PendingEntry("Admit", body, get_capability_blobs(capability)))
    record_decisions(project.repo, decisions, commit=True)
