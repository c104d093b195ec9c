from hypothesis import given
from hypothesis import strategies as st

from capkit.curation.overlaps import find_sufficient_subset
from capkit.curation.partition import join_statements, split_statements
from capkit.recording.writer import PendingEntry, get_capability_deletions, record_decisions
from tests.support.curation import add_to_contract, create_active_capability
from tests.support.rules import OTHER, RULE, set_policy

REWORDED = "Before a push, `make check` has to be green."
WEB = "The web app is served on port 3000."


def run_gate(project):
    return project.run_capkit("gate", "--base", "main", "--json")


def test_merge_search_finds_paraphrase_but_not_contradiction(project, switch_user):
    create_active_capability(project, "api", RULE, "make check")
    create_active_capability(project, "legacy", "Run the tests with `make test`.", "make test")
    switch_user("reviewer")
    create_active_capability(project, "web", REWORDED, "make check")

    report = project.run_capkit("merge", "--json", status=1).json

    [overlap] = report["overlaps"]
    assert overlap["capabilities"] == ["api", "web"]
    assert {(row["passed_by"], row["guard"]) for row in overlap["results"]} == {
        ("web", "api/case-0"),
        ("api", "web/case-0"),
    }
    assert overlap["rediscovery"]["independent"]
    assert report["searched"] == ["api", "legacy", "web"]


def test_merge_search_without_overlap_uses_few_runs(project, agent):
    for number in range(6):
        create_active_capability(project, f"port-{number}", f"Service {number} listens on 80{number}0.", f"80{number}0")

    assert project.run_capkit("merge", "--json", status=0).json["overlaps"] == []
    assert agent.calls <= 6 * 5


def test_merge_search_reports_unsearched_capabilities(project, agent):
    agent.behave(knows="make check")
    create_active_capability(project, "api", RULE, "make check")
    create_active_capability(project, "port", OTHER, "8443")
    report = project.run_capkit("merge", "--json", status=0).json
    assert (report["overlaps"], list(report["not_reached"])) == ([], ["api"])

    set_policy(project, max_runs=1)
    assert list(project.run_capkit("merge", "--json", "--fresh", status=3).json["not_reached"]) == ["api", "port"]


def test_merge_preserves_lines_in_one_commit(project):
    create_active_capability(project, "api", f"{RULE}\n{OTHER}", "make check", "8443")
    create_active_capability(project, "web", f"{REWORDED}\n{WEB}", "make check", "3000")
    create_active_capability(project, "cli", f"{RULE}\nBe brief.", "make check")
    project.run_git("switch", "-qc", "change")

    proposal = project.run_capkit("merge", "api", "web", "cli", "--into", "tests", "--json", status=0).json

    assert proposal["adapters"] == ["tests-api", "tests-web"]
    assert not proposal["rediscovery"]["independent"]
    library = project.snapshot().library.capabilities
    assert library["tests"].text.splitlines() == [RULE, REWORDED, "Be brief."]
    assert (library["tests-api"].text, library["tests-web"].text) == (f"{OTHER}\n", f"{WEB}\n")
    assert library["tests-api"].get_edges("specializes") == ("tests",)
    assert project.get_states()["api"] == "active"
    project.run_capkit("test", "tests-api", status=0)

    project.run_capkit("merge", "--apply", "tests", status=0)

    superseded_states, successor_ids = (
        dict.fromkeys(["api", "cli", "web"], "superseded"),
        ["tests", "tests-api", "tests-web"],
    )
    assert project.get_states() == superseded_states | dict.fromkeys(successor_ids, "active")
    assert project.run_git("rev-list", "--count", "main..") == "1"
    assert project.run_git("status", "--porcelain") == ""
    assert project.run_capkit("gate", "--base", "main", "--json", status=0).json["notes"] == []


def test_merge_core_and_adapter_are_routed_separately(project):
    create_active_capability(project, "api", f"{RULE}\n{OTHER}", "make check", "8443")
    create_active_capability(project, "web", f"{RULE}\n{WEB}", "make check", "3000")
    project.run_capkit("merge", "api", "web", "--into", "tests", status=0)
    project.run_capkit("merge", "--apply", "tests", status=0)

    assert project.run_capkit("route", "run the tests", "--json").json["selected"] == ["tests"]
    assert project.run_capkit("route", "run the api tests", "--json").json["selected"] == ["tests", "tests-api"]


def test_merge_preserves_fixtures_files_and_dependents(project):
    project.write("capabilities/api/notes.md", "More about the tests.\n")
    project.write("capabilities/api/fixture/Makefile", "check:\n")
    project.write(
        "capabilities/api/guards/app.yaml", "prompt: How?\nworkspace: fixture\nexpect: [contains: make check]\n"
    )
    create_active_capability(project, "api", f"{RULE} See @notes.md")
    create_active_capability(project, "web", REWORDED, "green")
    create_active_capability(project, "port", OTHER, "8443", contract="dependencies: [api]\n")
    assert project.run_capkit("merge", "api", "--json", status=1).json["overlaps"][0]["capabilities"] == ["api", "web"]

    project.run_capkit("merge", "api", "web", "--into", "tests", status=0)
    assert "has-dependents" in project.run_capkit("merge", "--apply", "tests", "--json", status=1).rules
    project.write_rule("port", OTHER, contract="dependencies: [tests]\n")
    project.run_capkit("merge", "--apply", "tests", status=0)

    assert {"notes.md", "fixture/Makefile"} < project.snapshot().get_capability("tests").files.keys()
    assert project.get_states() == {"api": "superseded", "port": "active", "tests": "active", "web": "superseded"}


def test_merge_without_overlap_is_refused(project):
    create_active_capability(project, "api", RULE, "make check")
    create_active_capability(project, "port", OTHER, "8443")

    assert project.run_capkit("merge", "api", "port", "--into", "both", "--json", status=1).rules == {"no-overlap"}
    assert project.run_git("status", "--porcelain") == ""


def test_merge_breaking_guard_is_not_proposed(project, agent):
    agent.behave(breaks={"3000": "8443"})
    create_active_capability(project, "api", f"{RULE}\n{OTHER}", "make check", "8443")
    create_active_capability(project, "web", f"{RULE}\n{WEB}", "make check", "3000")

    assert (
        project.run_capkit("merge", "api", "web", "--into", "tests", "--json", status=1, rule="no-effect").json["core"]
        is None
    )
    assert project.run_git("status", "--porcelain") == ""


def test_admit_supersession_requires_covering_guards(project):
    create_active_capability(project, "api", f"{RULE}\n{OTHER}", "make check", "8443")
    project.write_rule("tests", RULE, "make check", contract="supersedes: [api]\n")

    assert project.run_capkit("admit", "tests", "--json", status=1).rules == {"unproven-supersession"}
    assert project.get_states() == {"api": "active", "tests": "candidate"}

    project.write_rule("tests", f"{RULE} {OTHER}", "make check", contract="supersedes: [api]\n")
    project.run_capkit("admit", "tests", status=0)
    assert project.get_states() == {"api": "superseded", "tests": "active"}


def test_admit_supersession_of_edited_or_required_capability_is_refused(project):
    create_active_capability(project, "api", RULE, "make check")
    create_active_capability(project, "port", OTHER, "8443", contract="dependencies: [api]\n")
    add_to_contract(project, "api", "owner: platform")
    project.write_rule("tests", RULE, "make check", contract="supersedes: [api]\n")

    assert {"edited", "has-dependents"} <= project.run_capkit("admit", "tests", "--json", status=1).rules


def test_amend_supersession_requires_second_person(project, switch_user):
    create_active_capability(project, "api", RULE, "make check")
    create_active_capability(project, "web", REWORDED, "make check")
    project.run_git("switch", "-qc", "change")
    add_to_contract(project, "api", "supersedes: [web]")
    project.run_capkit("amend", "api", "--reason", "It covers web", status=0)
    assert run_gate(project).rules == {"second-person"}

    switch_user("reviewer")
    project.run_capkit("approve", "web", status=0)
    assert run_gate(project).status == 0


def test_gate_unproven_supersession_is_refused(project):
    create_active_capability(project, "api", RULE, "make check")
    create_active_capability(project, "port", OTHER, "8443")
    for successor in ("port", "nobody"):
        project.run_git("switch", "-qc", successor, "main")
        old = project.snapshot().get_capability("api")
        body = {
            "operation": "supersede",
            "capability": "api",
            "digest": old.digest,
            "by": [successor],
            "reason": "Same",
        }
        record_decisions(
            project.repo, [PendingEntry("Supersede api", body, get_capability_deletions(old))], commit=True
        )

        assert run_gate(project).rules == {"unproven-supersession"}


def test_gate_unsigned_successor_reports_only_not_admitted(project):
    create_active_capability(project, "api", RULE, "make check")
    project.run_git("switch", "-qc", "change")
    project.write_rule("tests", REWORDED, "make check", contract="supersedes: [api]\n")
    project.commit()

    assert run_gate(project).rules == {"not-admitted"}


@given(st.lists(st.sampled_from(["", "# Title", "- item", "  more", "Do it.", "wrapped", "Like so:", "```", "\x0c"])))
def test_split_statements_concatenation_equals_text(lines):
    text = "\n".join(["Start.", *lines, "End.\n"])
    assert "".join(split_statements(text)) == text


def test_join_statements_keeps_repeats_within_text():
    first, second = ["Wait.\n", "Push.\n"], ["Wait.\n", "Pull.\n", "Wait.\n"]
    assert join_statements(first, second) == "Wait.\nPush.\nPull.\nWait.\n"


def test_split_statements_keeps_code_and_wrapped_lines():
    statements = ["Run it\nlike so:\n\n```\none.\n\ntwo.\n```\n\n", "# Ports\n- 80\n  or 81\n", "- 443\n"]
    assert split_statements("".join(statements)) == statements


@given(st.sets(st.integers(0, 49), min_size=1, max_size=4))
def test_find_sufficient_subset_returns_required_items(required):
    assert find_sufficient_subset(list(range(50)), required.issubset) == sorted(required)
