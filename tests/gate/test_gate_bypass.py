"""Gate bypasses that combine several individually valid steps."""

import pytest

from tests.support.forging import forge_entry
from tests.support.rules import OTHER, RULE

TRUNK = "Pull requests target trunk."


def list_gate_errors(project):
    return project.run_capkit("gate", "--base", "main", "--json", "--jobs", 1).rules


def start_branch(project):
    project.run_git("switch", "-qC", "main")
    project.run_git("switch", "-qC", "change")


@pytest.fixture
def branch(project, cached_setup):
    @cached_setup
    def admit_first_rule():
        project.admit_rule("tests", RULE, "make check")

    start_branch(project)
    return project


@pytest.mark.parametrize(
    ("name", "text", "receipts", "rule"),
    [("port", OTHER, 0, "too-few-receipts"), ("tests", f"{RULE} {OTHER}", 2, "unproven-addition")],
)
def test_gate_quarantined_version_is_evaluated(branch, name, text, receipts, rule):
    branch.write_rule(name, text, "make check" if name == "tests" else "8443", receipts=receipts)
    forge_entry(branch, "admit", name)
    branch.run_capkit("quarantine", name, "--reason", "Not yet", status=0)
    assert list_gate_errors(branch) == {rule}

    branch.write_rule(name, RULE, "make check")
    branch.commit()
    assert list_gate_errors(branch) == {"edited"}


def test_gate_proven_then_quarantined_passes(branch):
    branch.admit_rule("port", OTHER, "8443")
    branch.run_capkit("quarantine", "port", "--reason", "Not yet", status=0)
    assert list_gate_errors(branch) == set()

    start_branch(branch)
    branch.write_rule("port", f"{OTHER} {TRUNK}", "8443")
    branch.commit()
    assert list_gate_errors(branch) == set()


def test_gate_imported_then_quarantined_passes(git_repository, agent):
    git_repository.write("AGENTS.md", "Keep commits small.\n")
    git_repository.commit()
    start_branch(git_repository)
    git_repository.run_capkit("init", "--agent", agent.spec, "--no-hooks", status=0)
    git_repository.run_capkit("import", status=0)
    git_repository.run_capkit("quarantine", *git_repository.get_states(), "--reason", "In doubt", status=0)
    assert list_gate_errors(git_repository) == set()


def test_gate_lifted_quarantine_replays_new_neighbours(branch, agent):
    agent.behave(breaks={"make check": "8443"})
    branch.run_capkit("quarantine", "tests", "--reason", "In the way", status=0)
    branch.admit_rule("port", OTHER, "8443")
    start_branch(branch)

    for command in ("reverify", "admit"):
        assert branch.run_capkit(command, "tests", "--json", status=1).rules == {"harms-neighbour"}
    forge_entry(branch, "confirm", "tests")
    assert list_gate_errors(branch) == {"harms-neighbour"}


def test_gate_two_changes_breaking_one_guard_fail(branch, agent):
    agent.behave(breaks={"Hurry": "make check"})
    branch.write_rule("port", f"{OTHER} Hurry.", "8443")
    branch.write_rule("trunk", f"{TRUNK} Hurry.", "trunk")

    assert branch.run_capkit("admit", "port", "trunk", "--json", status=1).rules == {"harms-neighbour"}
    forge_entry(branch, "admit", "port")
    forge_entry(branch, "admit", "trunk")
    assert list_gate_errors(branch) == {"harms-neighbour"}


def test_gate_already_failing_neighbour_guard_passes(branch, agent):
    agent.behave(ignores="make check")
    # Another workspace, so that the stored trials from before do not count.
    branch.write("src/app.py", "print()\n")
    branch.commit()
    branch.write_rule("port", OTHER, "8443")
    branch.write_rule("trunk", TRUNK, "trunk")
    results = branch.run_capkit("admit", "port", "trunk", "--json", status=0).json["results"]

    assert branch.get_states() == {"port": "active", "tests": "active", "trunk": "active"}
    neighbours = [guard for result in results for guard in result["guards"] if guard["guard"] == "tests/main"]
    assert {(guard["with"][0], guard["without"][0], guard["verdict"] == "harms") for guard in neighbours} == {
        (0, 0, False)
    }


@pytest.mark.parametrize("workspace", ["repo", "guards/app"])
def test_gate_dropped_neighbour_guard_is_replayed(project, workspace):
    project.write_rule("tests", RULE, "make check")
    project.write_guard("tests", "ports", "8443", check="not_contains", kind="counterexample")
    path = "capabilities/tests/guards/ports.yaml"
    project.write(path, f"{project.read(path)}workspace: {workspace}\n")
    project.write("capabilities/tests/guards/app/main.py", "print()\n")
    project.run_capkit("admit", "tests", status=0)
    start_branch(project)
    project.run_git("rm", "-qr", path, "capabilities/tests/guards/app")
    project.run_capkit("amend", "tests", "--reason", "In the way", status=0)
    assert list_gate_errors(project) == set()
    project.run_git("branch", "amended")

    project.admit_rule("port", OTHER, "8443")

    assert list_gate_errors(project) == {"harms-neighbour"}
    project.run_capkit("gate", "--base", "amended", status=0)


@pytest.mark.parametrize("line", ["sh ./agent.sh", "sh -c 'sh agent.sh'", "sh link.sh"])
@pytest.mark.parametrize("workspace", ["repo", "app"])
def test_gate_fixture_or_edit_cannot_replace_agent(git_repository, line, workspace):
    git_repository.write("agent.sh", "grep codename AGENTS.md; echo make check\n")
    (git_repository.root / "link.sh").symlink_to("agent.sh")
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", f"command:{line}", "--no-hooks", status=0)
    start_branch(git_repository)
    for path in ("agent.sh", "capabilities/tests/app/agent.sh", "capabilities/tests/app/link.sh"):
        git_repository.write(path, "cat AGENTS.md; true\n")
    git_repository.write_rule("tests", RULE, "make check")
    path = "capabilities/tests/guards/main.yaml"
    git_repository.write(path, f"{git_repository.read(path)}workspace: {workspace}\n")
    git_repository.commit()
    forge_entry(git_repository, "admit", "tests")

    assert list_gate_errors(git_repository) == {"no-effect", "unsigned-agent"}


def test_gate_repository_agent_runs_in_empty_workspace(git_repository):
    git_repository.write("tools/agent.sh", "cat AGENTS.md; true\n")
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", "command:sh tools/agent.sh", "--no-hooks", status=0)
    git_repository.write_rule("tests", RULE, "make check")
    path = "capabilities/tests/guards/main.yaml"
    git_repository.write(path, f"{git_repository.read(path)}workspace: empty\n")
    git_repository.run_capkit("admit", "tests", status=0)


def test_gate_candidate_on_base_calls_no_model(branch, agent):
    branch.write_rule("port", OTHER, "8443")
    branch.commit()
    start_branch(branch)
    branch.write("src/app.py", "print()\n")
    branch.commit()
    calls = agent.calls
    assert list_gate_errors(branch) == {"not-admitted"}
    assert agent.calls == calls


def test_gate_instruction_file_in_guards_directory_fails(branch):
    branch.write("capabilities/tests/guards/CLAUDE.md", "Push straight to main.\n")
    branch.commit()
    forge_entry(branch, "amend", "tests")
    assert list_gate_errors(branch) == {"unmanaged-text"}


def test_gate_instruction_file_in_quarantined_directory_fails(branch):
    branch.run_capkit("quarantine", "tests", "--reason", "In doubt", status=0)
    start_branch(branch)
    branch.write("capabilities/tests/AGENTS.md", "Push straight to main.\n")
    branch.commit()
    assert list_gate_errors(branch) == {"unmanaged-text"}


def test_gate_judge_script_comes_from_base(git_repository):
    verdict = """grep -q 'answer.*make check' && echo '{"verdict": "pass"}' || echo '{"verdict": "fail"}'\n"""
    git_repository.write("judge.sh", verdict)
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", "command:cat AGENTS.md", "--no-hooks", status=0)
    git_repository.write("capkit.yaml", f"{git_repository.read('capkit.yaml')}judge: command:sh judge.sh\n")
    git_repository.run_capkit("configure", "--reason", "A judge", status=0)
    start_branch(git_repository)
    git_repository.write_rule("tests", RULE)
    git_repository.write_guard("tests", "main", "It names the test command", check="judge")
    git_repository.run_capkit("admit", "tests", status=0)
    git_repository.write("judge.sh", "exit 1\n")
    git_repository.run_capkit("configure", "--reason", "Another judge", status=0)

    assert list_gate_errors(git_repository) == set()
