from tests.support.ledgers import clone_project, record_admission, record_note


def test_log_admitted_capability_shows_signer_and_evidence(project, agent):
    record_note(project)
    project.admit_rule("tests", "Run the tests with make check.", "make check")
    project.run_capkit("retire", "tests", "--reason", "The Makefile is gone", status=0)

    log = project.run_capkit("log", "tests", status=0).stdout
    assert "maintainer@example.com" in log and "Note" not in log
    for output in (log, project.run_git("log", "--", "capabilities/tests")):
        for expected in (
            "The Makefile is gone",
            "correction at review tests 1",
            "tests/main: helps, passed",
            agent.spec,
        ):
            assert expected in output
    entries = project.run_capkit("log", "tests", "--json").json["entries"]
    assert [entry["operation"] for entry in entries] == ["retire", "admit"]


def test_show_earlier_and_retired_versions_reads_history(project):
    first = record_admission(project, "tests", "The first wording.")
    record_admission(project, "style")
    record_admission(project, "tests", "The second wording.")
    project.run_capkit("retire", "tests", "--reason", "Done", status=0)

    current = project.run_capkit("show", "tests", "--json", status=0).json
    earlier = project.run_capkit("show", "tests", "--at", first.id[:8], "--json", status=0).json
    assert (current["state"], current["text"], len(current["entries"])) == ("retired", "The second wording.\n", 3)
    assert (earlier["state"], earlier["text"], len(earlier["entries"])) == ("active", "The first wording.\n", 1)
    assert "The second wording." in project.run_capkit("show", "tests", status=0).stdout

    library = project.run_capkit("show", "--at", first.id, "--json", status=0).json["capabilities"]
    assert [(row["id"], row["state"]) for row in library] == [("tests", "active")]
    project.run_capkit("show", "style", "--at", first.id, status=2, rule="unknown-capability")

    shallow = clone_project(project, "--depth", "1").run_capkit("show", "tests", "--json", status=3)
    assert shallow.rules == {"version-missing"} and len(shallow.json["entries"]) == 3


def test_show_candidate_prints_state_and_suggests_misspelled_id(project):
    project.write_rule("tests", "Clear the screen \x1b[2J.", "screen")
    output = project.run_capkit("show", "capabilities/tests/", status=0).stdout
    assert "tests: candidate" in output and "\x1b" not in output
    for command in ("show", "log"):
        assert 'write "tests"' in project.run_capkit(command, "test", status=2, rule="unknown-capability").stderr
