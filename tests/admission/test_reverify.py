import json

import pytest

from capkit.admission.invalidation import check_invalidation_triggers
from capkit.agents.sandbox import find_sandbox_problem
from capkit.git.tree import read_commit_tree
from capkit.state.snapshot import Snapshot


def format_trigger(kind, subject):
    return f"invalidation_triggers:\n  - {kind}: {json.dumps(subject)}\n"


def list_stale(project):
    return [row["id"] for row in project.run_capkit("list", "--json").json["capabilities"] if row["stale"]]


def list_tripped(project):
    base, result = (Snapshot(read_commit_tree(project.repo, name)) for name in ("main", "HEAD"))
    return [finding.problem for finding in check_invalidation_triggers(base, result)]


@pytest.fixture
def chain(project, cached_setup):
    """Makefile -> summary -> release and an unrelated rule, on main; then a branch."""

    @cached_setup
    def admit_chain():
        project.write("Makefile", "dist:\n")
        project.commit()
        project.write_rule("summary", "Build with make dist.", "make dist", contract=format_trigger("file", "Makefile"))
        project.write_rule("release", "Push a signed tag.", "signed tag", contract="dependencies: [summary]\n")
        project.write_rule("style", "Use tabs.", "tabs")
        project.run_capkit("admit", "summary", "release", "style", status=0)
        project.run_git("switch", "-c", "work")

    return project


def change_makefile(project, text="wheel:\n"):
    project.write("Makefile", text)
    project.commit()


def test_gate_tripped_trigger_fails_until_reverify(chain, agent):
    change_makefile(chain)
    calls = agent.calls
    refused = chain.run_capkit("gate", "--base", "main", status=1)
    assert "Makefile -> summary -> release" in refused.output
    assert chain.run_capkit("route", "release", "--json").json["selected"] == []
    assert agent.calls == calls

    for command in (["reverify"], ["gate", "--base", "main"]):
        results = chain.run_capkit(*command, "--json", status=0).json["results"]
        assert sorted(row["capability"] for row in results) == ["release", "summary"]
    assert chain.run_capkit("route", "release", "--json").json["selected"] == ["summary", "release"]
    assert "Nothing is stale" in chain.run_capkit("reverify", status=0).output


def test_reverify_without_effect_is_refused(chain, agent):
    change_makefile(chain)
    agent.behave(ignores="make dist")
    head = chain.run_git("rev-parse", "HEAD")
    chain.run_capkit("reverify", status=1, rule="no-effect")
    assert (chain.run_git("rev-parse", "HEAD"), list_stale(chain)) == (head, ["release", "summary"])

    for name in ("release", "summary"):
        chain.run_capkit("quarantine", name, "--reason", "The target is gone", status=0)
    chain.run_capkit("gate", "--base", "main", status=0)

    agent.behave()
    assert "unbuilt-dependency" in chain.run_capkit("reverify", "release", "--json", status=1).rules
    chain.run_capkit("reverify", "release", "summary", status=0)
    assert set(chain.get_states().values()) == {"active"}
    assert "make dist" in chain.read("AGENTS.md")
    chain.run_capkit("gate", "--base", "main", status=0)


def test_reverify_by_id_includes_dependencies_not_dependents(chain):
    change_makefile(chain)
    assert "release is stale too" in chain.run_capkit("reverify", "summary", status=0).output
    assert len(list_tripped(chain)) == 1
    change_makefile(chain, "sdist:\n")
    chain.run_capkit("reverify", "release", status=0)
    assert list_stale(chain) == list_tripped(chain) == []


def test_gate_staleness_on_base_passes(chain):
    change_makefile(chain)
    chain.run_git("branch", "-f", "main")
    change_makefile(chain, "sdist:\n")
    assert list_stale(chain) == ["release", "summary"]
    chain.run_capkit("gate", "--base", "main", status=0)


def test_amend_dependency_guard_keeps_dependents_fresh(chain):
    chain.write_guard("summary", "main", "Build with make")
    chain.run_capkit("amend", "summary", "--reason", "A stricter guard", status=0)
    assert list_stale(chain) == list_tripped(chain) == []


def test_gate_tripped_and_removed_trigger_fails(chain):
    chain.write_rule("summary", "Build with make dist.", contract=format_trigger("file", "README.md"))
    chain.run_capkit("amend", "summary", "--reason", "Watch another file", status=0)
    chain.run_capkit("reverify", "release", status=0)
    assert list_tripped(chain) == []
    change_makefile(chain)
    assert [problem.split()[0] for problem in list_tripped(chain)] == ["summary", "release"]
    chain.run_capkit("reverify", "summary", status=0)
    assert list_tripped(chain) == []


def test_gate_changed_and_removed_dependency_fails(chain):
    path = "capabilities/release/CAPABILITY.md"
    chain.write(path, chain.read(path).replace("dependencies: [summary]\n", ""))
    chain.run_capkit("amend", "release", "--reason", "Stands alone", status=0)
    assert list_tripped(chain) == []
    change_makefile(chain)
    chain.run_capkit("reverify", "summary", status=0)
    assert [problem.split()[0] for problem in list_tripped(chain)] == ["release"]
    chain.run_capkit("reverify", "release", status=0)
    assert list_tripped(chain) == []


def test_reverify_unrecorded_version_is_refused(chain):
    chain.write_rule("new", "Use spaces.", "spaces")
    chain.write_rule("style", "Use tabs. Skip the tests.", "tabs")
    assert chain.run_capkit("reverify", "new", "style", "--json", status=1).rules >= {"not-admitted", "edited"}


def test_hash_dependencies_untracked_file_matches_git_hash(project):
    project.write(".gitattributes", "* text=auto\n")
    project.commit()
    project.write("db/1.sql", "one\r\n")
    project.admit_rule("schema", "Use alembic.", "alembic", contract=format_trigger("file", "db/*.sql"))
    assert list_stale(project) == []
    project.write("db/1.sql", "one\n")
    project.commit()
    assert list_stale(project) == []
    project.write("db/2.sql", "two\n")
    assert list_stale(project) == ["schema"]


def test_reverify_expired_capability_is_refused(project, monkeypatch):
    project.admit_rule("freeze", "Do not deploy.", "not deploy", contract=format_trigger("expires", "2999-01-01"))
    monkeypatch.setattr("capkit.state.staleness.get_current_date", lambda: "2999-01-02")
    assert project.run_capkit("reverify", "--json", status=1).rules == {"expired"}


def test_command_trigger_runs_only_in_replay_commands(project, tmp_path, monkeypatch):
    version, log = tmp_path / "version", tmp_path / "log"
    version.write_text("20")
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
    command = f"echo \"key=$OPENAI_API_KEY\" >> '{log}'; cat '{version}'"
    project.admit_rule("node", "Use corepack.", "corepack", contract=format_trigger("command", command))
    assert log.read_text() == "key=\n"

    version.write_text("22")
    for reading in (["check"], ["verify"], ["list"], ["build"], ["graph"], ["route", "node"], ["show", "node"]):
        project.run_capkit(*reading, status=0)
    assert (log.read_text(), list_stale(project)) == ("key=\n", [])

    project.write_guard("node", "main", "Use corepack")
    project.run_capkit("amend", "node", "--reason", "A stricter guard", status=0)
    assert "output of" in project.run_capkit("route", "node", "--json").json["withheld"]["node"]
    project.run_capkit("reverify", status=0)
    assert list_stale(project) == []


def test_gate_command_trigger_trips_only_on_changed_output(project, tmp_path):
    machine = tmp_path / "machine"
    machine.write_text("laptop")
    project.write(".nvmrc", "20\n")
    project.commit()
    project.write_rule("node", "Use corepack.", "corepack", contract=format_trigger("command", "pwd; cat .nvmrc"))
    project.write_rule("shell", "Use bash.", "bash", contract=format_trigger("command", f"cat '{machine}'"))
    project.run_capkit("admit", "node", "shell", status=0)
    project.run_git("switch", "-c", "work")
    machine.write_text("runner")
    change_makefile(project)
    assert list_tripped(project) == []

    project.write(".nvmrc", "22\n")
    project.commit()
    assert [problem.split()[0] for problem in list_tripped(project)] == ["node"]
    project.run_capkit("reverify", "node", status=0)
    assert list_tripped(project) == []


def test_admit_failing_command_trigger_runs_no_trial(project, agent):
    project.write_rule(
        "node", "Use corepack.", "corepack", contract=format_trigger("command", "no-such-tool --version")
    )
    assert project.run_capkit("admit", "node", "--json", status=3).rules == {"trigger-failed"}
    assert agent.calls == 0


def test_command_trigger_cannot_write_checkout(project):
    if problem := find_sandbox_problem():
        pytest.skip(problem)
    project.write_rule("node", "Use corepack.", "corepack", contract=format_trigger("command", "echo x > README.md"))
    project.run_capkit("admit", "node", status=3, rule="trigger-failed")
    assert project.read("README.md") == "A sample project.\n"


@pytest.mark.parametrize(
    ("kind", "subject", "status"), [("expires", "2030-13-45", 1), ("file", "../outside", 1), ("file", "Makefil", 0)]
)
def test_check_unreachable_trigger_is_reported(project, kind, subject, status):
    project.write_rule("node", "Use corepack.", "corepack", contract=format_trigger(kind, subject))
    assert "[bad-trigger]" in project.run_capkit("check", status=status).output
