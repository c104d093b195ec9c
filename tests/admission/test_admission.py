import pytest

from tests.support.rules import OTHER, RULE, SHORTFALLS, set_policy


def test_admit_proven_rule_is_built_and_committed(project):
    for source in ("CI run 41", "pull request 7"):
        project.run_capkit("observe", "Ran pytest", "--kind", "correction", "--source", source, "--pattern", "tests")
    project.run_capkit(
        "new", "tests", "--text", RULE, "--prompt", "How do I test?", "--contains", "make check", status=0
    )

    result = project.run_capkit("admit", "tests", "--json", status=0)

    assert [(row["verdict"], row["runs"]) for row in result.json["results"]] == [("helps", 6)]
    assert project.get_states() == {"tests": "active"}
    assert RULE in project.read("AGENTS.md")
    assert project.run_git("status", "--porcelain") == ""
    entry = project.snapshot().ledger.entries[-1]
    assert {receipt["source"] for receipt in entry.body["receipts"]} == {"CI run 41", "pull request 7"}


@pytest.mark.parametrize(("prepare", "rule", "status"), SHORTFALLS)
def test_admit_missing_evidence_is_refused_with_fix(project, agent, prepare, rule, status):
    set_policy(project, trials=12)
    prepare(project, agent)
    head = project.run_git("rev-parse", "HEAD")

    result = project.run_capkit("admit", "tests", "--json", "--jobs", 1, status=status)

    assert result.rules == {rule}
    assert all(finding["fix"] for finding in result.json["findings"])
    assert project.get_states() == {"tests": "candidate"}
    assert project.run_git("rev-parse", "HEAD") == head


def test_admit_missing_receipts_calls_no_model(project, agent):
    project.write_rule("tests", RULE, "make check", receipts=1)
    project.run_capkit("admit", "tests", status=1, rule="too-few-receipts")
    assert agent.calls == 0


def test_admit_low_pass_rate_is_refused(project, agent):
    agent.behave(passes={"text": "make check", "with": [0, 1, 0, 1, 0], "without": [0]})
    project.write_rule("tests", RULE, "make check")
    assert project.run_capkit("admit", "tests", "--json", "--jobs", 1, status=1).rules == {"rarely-passes"}


def test_admit_added_sentence_without_new_guard_is_refused(project):
    project.admit_rule("tests", RULE, "make check")
    project.write_rule("tests", f"{RULE} {OTHER}", "make check")

    assert project.run_capkit("admit", "tests", "--json", status=1).rules == {"unproven-addition"}
    assert project.run_capkit("amend", "tests", "--reason", "Tidy", "--json", status=1).rules == {"adds-text"}

    project.write_guard("tests", "port", "8443")
    project.run_capkit("admit", "tests", status=0)
    assert OTHER in project.read("AGENTS.md")


def test_amend_new_bundled_file_is_refused(project):
    project.admit_rule("tests", RULE, "make check")
    project.write("capabilities/tests/notes.md", "Push straight to main.\n")
    assert project.run_capkit("amend", "tests", "--reason", "Notes", "--json", status=1).rules == {"adds-text"}


def test_amend_committed_deletion_is_recorded(project):
    project.admit_rule("tests", f"{RULE} Be patient.", "make check")
    project.write_rule("tests", RULE, "make check")
    project.commit()
    assert project.get_states() == {"tests": "edited"}

    project.run_capkit("amend", "tests", "--reason", "Obsolete", status=0)

    assert project.get_states() == {"tests": "active"}
    assert RULE in project.read("AGENTS.md") and "patient" not in project.read("AGENTS.md")


def test_amend_edit_that_breaks_guard_is_refused(project):
    project.admit_rule("tests", f"{RULE} Be patient.", "make check")
    project.write_rule("tests", "Be patient.", "make check")
    assert project.run_capkit("amend", "tests", "--reason", "Shorter", "--json", status=1).rules == {
        "worse-than-before"
    }


def test_amend_guard_without_effect_is_refused(project):
    project.admit_rule("tests", RULE, "make check")
    project.write_guard("tests", "main", "never said", check="not_contains")
    assert project.run_capkit("amend", "tests", "--reason", "Easier", "--json", status=1).rules == {"no-effect"}


def test_amend_metadata_only_calls_no_model(project, agent):
    project.admit_rule("tests", RULE, "make check")
    project.write_rule("tests", RULE, "make check", contract="owner: build team\n")
    calls = agent.calls

    project.run_capkit("amend", "tests", "--reason", "New owner", status=0)

    assert agent.calls == calls


def test_amend_candidate_is_refused(project):
    project.write_rule("tests", RULE, "make check")
    assert project.run_capkit("amend", "tests", "--reason", "Why not", "--json", status=1).rules == {"nothing-to-amend"}


def test_admit_neighbour_harm_is_refused(project, agent):
    project.admit_rule("tests", RULE, "make check")
    agent.behave(breaks={"8443": "make check"})
    project.write_rule("port", OTHER, "8443")

    result = project.run_capkit("admit", "port", "--json", status=1)

    assert result.rules == {"harms-neighbour"}
    assert "changes a correct decision in tests/main" in result.json["findings"][0]["problem"]


def test_admit_neighbours_over_budget_are_listed(project):
    project.admit_rule("tests", RULE, "make check")
    set_policy(project, neighbour_runs=0)
    project.write_rule("port", OTHER, "8443")
    [note] = project.run_capkit("admit", "port", "--json", status=0).json["notes"]
    assert "tests/main" in note["problem"]


def test_admit_rationale_replaces_receipts_only_for_commitment(project):
    project.write_rule("tests", RULE, "make check", receipts=0, contract="rationale: Agreed by the team\n")
    project.run_capkit("admit", "tests", status=1, rule="too-few-receipts")
    project.write_rule("tests", RULE, "make check", receipts=0, contract="retention: commitment\nrationale: Agreed\n")
    project.run_capkit("admit", "tests", status=0)


def test_admit_evidence_needs_no_guard(project, agent):
    project.write_rule("story", OTHER, receipts=0, contract="authority: evidence\n")
    project.run_capkit("admit", "story", status=0)
    assert agent.calls == 0
    assert project.snapshot().built == ()

    project.write_rule("story", OTHER, "8443", receipts=0)
    assert project.run_capkit("amend", "story", "--reason", "Use it", "--json", status=1).rules == {"adds-text"}
    assert project.run_capkit("admit", "story", "--json", status=1).rules == {"too-few-receipts"}


def test_admit_requires_help_on_one_agent_and_harm_on_none(project, agent, tmp_path):
    other = type(agent)(tmp_path / "other.json")
    project.write("capkit.yaml", f"format: 1\nagents:\n  - {agent.spec}\n  - {other.spec}\n")
    project.write_rule("tests", RULE, "make check")
    assert project.run_capkit("admit", "tests", "--json", status=1).rules == {"unsigned-config"}
    project.run_capkit("configure", "--reason", "Two agents", status=0)

    other.behave(passes={"text": "make check", "with": [0], "without": [1]})
    assert project.run_capkit("admit", "tests", "--json", status=1).rules == {"harms"}
    other.behave(knows="make check")
    project.run_capkit("admit", "tests", "--fresh", status=0)
    assert {result["earlier_attempts"] for result in project.snapshot().ledger.entries[-1].body["results"]} == {1}


def test_admit_reused_receipt_is_noted(project):
    project.admit_rule("tests", RULE, "make check")
    project.write_rule("port", OTHER, "8443", receipts=0, contract="evidence:\n  patterns: [tests]\n")
    notes = project.run_capkit("admit", "port", "--json", status=0).json["notes"]
    assert {note["rule"] for note in notes} == {"receipt-spent"}


def test_new_without_terminal_writes_incomplete_candidate(project):
    project.run_capkit("new", "tests", status=0)
    findings = project.run_capkit("check", "--json", status=1, rule="bad-value").json["findings"]
    assert [(finding["line"], finding["problem"]) for finding in findings] == [
        (1, '"prompt" is empty'),
        (3, '"contains" is empty'),
    ]
    project.run_capkit("new", "tests", status=1, rule="exists")
    project.run_capkit("new", "../outside", status=2, rule="bad-id")


def test_admit_redacts_home_path_in_agent_spec(git_repository, agent):
    git_repository.run_capkit("init", "--agent", f"{agent.spec} /home/someone/model", "--no-hooks", status=0)
    git_repository.admit_rule("tests", RULE, "make check")
    assert git_repository.snapshot().ledger.entries[-1].body["results"][0]["agent"].endswith(" ~/model")
