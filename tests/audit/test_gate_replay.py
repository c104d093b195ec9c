import itertools
import re
import subprocess
from dataclasses import replace

import pytest

from capkit.ledger.signer import find_signer, generate_signer, set_default_signer
from capkit.transcripts.events import Usage
from tests.support.planted import admit_all, forge_audit_retirement, write_guard, write_rule


@pytest.fixture
def team(project, model, tmp_path):
    """Two people may admit, so a removal by decision needs both."""
    key = tmp_path / "second"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    project.run_capkit("keys", "add", f"{key}.pub", "--name", "second@example.com", "--role", "admit", status=0)
    model.rates |= {"d": 1, "c": 1}
    write_rule(project, "dead", "This teaches d.", "d")
    write_rule(project, "useful", "This teaches u.", "u")
    write_rule(project, "choice", "We chose c.", "c", contract="retention: commitment\n")
    return project


def admit_and_branch(project):
    admit_all(project)
    project.run_git("switch", "-qc", "change")


def run_gate(project, status):
    return project.run_capkit("gate", "--base", "main", "--json", status=status)


def test_gate_proven_retirement_needs_no_second_person(team, model):
    admit_and_branch(team)
    forge_audit_retirement(team, "dead")
    assert [(row["capability"], row["verdict"]) for row in run_gate(team, 0).json["results"]] == [("dead", "no-effect")]
    assert 19 < model.calls < 40


def test_gate_manual_retirement_needs_second_person(team):
    admit_and_branch(team)
    team.run_capkit("retire", "dead", "--reason", "Old", status=0)
    assert run_gate(team, 1).rules == {"second-person"}


@pytest.mark.parametrize(
    "names", [["useful"], ["choice"], ["flaky"], ["broken"], ["prop"], ["twin-a", "twin-b"], ["unguarded"], ["drafted"]]
)
def test_gate_forged_retirement_is_refused(team, model, names):
    model.rates["f"] = 0.8
    write_rule(team, "flaky", "This is no use.", "f")
    write_rule(team, "broken", "Nor is this.", "never")
    write_rule(team, "prop", "This teaches p.", "d")
    write_rule(team, "propped", "We chose this.", "p")
    write_rule(team, "twin-a", "This teaches t.", "t")
    write_rule(team, "twin-b", "This also teaches t.", "t")
    write_rule(team, "drafted", "Be brief.")
    write_guard(team, "drafted", "d", extra="draft: true\n")
    if names == ["unguarded"]:
        write_rule(team, "unguarded", "Be kind.")
    admit_and_branch(team)
    forge_audit_retirement(team, *names)
    assert run_gate(team, 1).rules == {"unproven-retirement"}


def test_gate_trivial_guard_on_branch_proves_no_retirement(team):
    admit_and_branch(team)
    write_guard(team, "useful", "d")
    team.commit()
    forge_audit_retirement(team, "useful")
    assert run_gate(team, 1).rules == {"unproven-retirement"}


def test_gate_retirement_during_outage_is_undecided(team, model):
    admit_and_branch(team)
    forge_audit_retirement(team, "dead")
    model.down = True
    assert run_gate(team, 3).rules == {"invalid"}


def test_gate_refused_retirement_is_undone_alone(team):
    admit_and_branch(team)
    forge_audit_retirement(team, "dead", "useful")
    [finding] = run_gate(team, 1).json["findings"]
    assert "useful does not hold" in finding["problem"] and "`capkit ledger undo useful " in finding["fix"]

    team.run_capkit("ledger", "undo", "useful", "--reason", "The gate refused it", status=0)

    run_gate(team, 0)
    assert team.get_states() == {"dead": "retired", "useful": "active", "choice": "active"}


def test_gate_refused_retirement_names_recipient_of_its_guard(project, model, audit):
    write_rule(project, "kept", "It teaches a.-teaches b.", "a")
    write_rule(project, "twin", "This one also teaches a.-teaches b.", "b")
    admit_and_branch(project)
    assert audit("--apply", status=0) == {"kept": "keep", "twin": "retire"}
    model.taught_rates["b"] = 0.6
    [fix] = [item["fix"] for item in run_gate(project, 1).json["findings"] if item["rule"] == "unproven-retirement"]

    for name in re.findall(r"ledger undo (\S+)", fix):
        project.run_capkit("ledger", "undo", name, "--reason", "The gate refused it", status=0)

    run_gate(project, 0)
    assert project.get_states() == {"kept": "active", "twin": "active"}


def test_gate_forged_retirement_of_cheaper_rule_is_refused(project, model, monkeypatch):
    model.rates["d"], run_attempt = 1, model.run_attempt

    def run_metered_attempt(task):
        return replace(run_attempt(task), usage=Usage(output=100 if "Be brief." in task.instructions else 300))

    monkeypatch.setattr(model, "run_attempt", run_metered_attempt)
    write_rule(project, "brief", "Be brief.", "d")
    project.run_capkit("admit", "brief", status=0, message="cheaper")
    project.run_git("switch", "-qc", "change")
    forge_audit_retirement(project, "brief")

    assert "runs cost more without it" in run_gate(project, 1).output


def switch_signer(project, signer, email):
    set_default_signer(project.repo, signer)
    project.run_git("config", "user.email", email)


@pytest.mark.parametrize("recorded", ["with import", "with retirement", "earlier", "earlier by other"])
def test_gate_inherited_retirement_on_own_guard_needs_second_person(project, model, audit, recorded):
    author, reviewer = find_signer(project.repo), generate_signer(project.repo)
    project.run_capkit("keys", "add", reviewer.public.line, "--name", "b@example.com", "--role", "admit", status=0)
    project.write("AGENTS.md", "Never push to the release branch.\n")
    project.commit()
    project.run_git("switch", "-qc", "change")
    project.run_capkit("import", status=0)
    [name] = project.get_states()
    if recorded != "with import":
        project.run_git("branch", "-f", "main")
    write_guard(project, name, "d")
    if recorded.startswith("earlier"):
        if recorded == "earlier by other":
            switch_signer(project, reviewer, "b@example.com")
        assert audit("--apply", status=0) == {name: "repair"}
        project.run_git("branch", "-f", "main")
        switch_signer(project, author, "maintainer@example.com")
    model.rates["d"] = 1
    assert audit("--apply", "--fresh", status=0) == {name: "retire"}

    if recorded != "earlier by other":
        assert run_gate(project, 1).rules == {"second-person"}
        switch_signer(project, reviewer, "b@example.com")
        project.run_capkit("approve", name, status=0)
    run_gate(project, 0)


def test_gate_harm_that_gain_test_misses_is_reproduced(project, model):
    write_rule(project, "harmful", "This spoils h.", "h")
    admit_and_branch(project)
    forge_audit_retirement(project, "harmful")
    # The pass rates are 40% and 70%, so the test for a gain ends with `no-effect`.
    outcomes = {has_rule: itertools.cycle(text) for has_rule, text in ((True, "1010001010"), (False, "1101101101"))}
    model.passes = lambda instructions, _: next(outcomes["spoils" in instructions]) == "1"

    assert [row["verdict"] for row in run_gate(project, 0).json["results"]] == ["harms"]
