import pytest

from tests.support.planted import SPEC, SimulatedModel, admit_all, write_rule


@pytest.fixture
def models(monkeypatch):
    """The simulated model behind each agent spec."""
    models_by_spec = {SPEC: SimulatedModel()}
    monkeypatch.setattr(
        "capkit.replay.agent_pool.create_agent", lambda spec, **_: models_by_spec.get(spec, models_by_spec[SPEC])
    )
    return models_by_spec


@pytest.fixture
def model(models):
    return models[SPEC]


@pytest.fixture
def project(git_repository, model, cached_setup):
    @cached_setup
    def initialize_capkit():
        git_repository.run_capkit("init", "--agent", SPEC, "--no-hooks", status=0)

    return git_repository


@pytest.fixture
def audit(project):
    """Runs an audit, and returns its advice by capability."""

    def run_audit(*arguments, **expected):
        run_audit.document = project.run_capkit("audit", "--json", *arguments, **expected).json
        run_audit.rows = {row["capability"]: row for row in run_audit.document["results"]}
        return {name: row["action"] for name, row in run_audit.rows.items()}

    return run_audit


@pytest.fixture
def apply_and_gate(project, audit):
    """Applies an audit on a branch, which must then pass the gate."""

    def run_audit_and_gate():
        project.run_git("switch", "-qc", "audit")
        actions = audit("--apply", status=0)
        project.run_capkit("gate", "--base", "main", status=0)
        assert project.run_git("status", "--porcelain") == ""
        return actions

    return run_audit_and_gate


@pytest.fixture
def small_library(project, model, cached_setup):
    model.rates |= {"dead": 1, "hurt": 1}
    write_rule(project, "useful", "This teaches use.", "use")
    write_rule(project, "dead", "This teaches dead.", "dead")
    write_rule(project, "harmful", "This spoils hurt.", "hurt")
    for variant in "ab":
        write_rule(project, f"twin-{variant}", f"Twin {variant} teaches shared.", "shared")

    @cached_setup
    def admit_library():
        admit_all(project)

    return project
