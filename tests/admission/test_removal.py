import shutil

from tests.support.rules import OTHER, RULE


def test_retire_removes_files_and_keeps_history(project):
    project.admit_rule("tests", RULE, "make check")

    project.run_capkit("retire", "tests", "--reason", "The Makefile is gone", status=0)

    assert project.get_states() == {"tests": "retired"}
    assert not (project.root / "capabilities").exists()
    assert "tests" not in project.read("AGENTS.md")
    assert "The Makefile is gone" in project.run_git("log", "-1", "--", "capabilities/tests")


def test_retire_with_uncommitted_text_is_refused(project):
    project.admit_rule("tests", RULE, "make check")
    project.write_rule("tests", f"{RULE} Unsaved thought.", "make check")

    project.run_capkit("retire", "tests", "--reason", "Gone", status=1, rule="uncommitted-text")
    assert "Unsaved thought." in project.read("capabilities/tests/CAPABILITY.md")


def test_retire_with_dependents_is_refused(project):
    project.admit_rule("tests", RULE, "make check")
    project.admit_rule("port", OTHER, "8443", contract="dependencies: [tests]\n")

    for command in ("retire", "quarantine"):
        assert project.run_capkit(command, "tests", "--reason", "Gone", "--json", status=1).rules == {"has-dependents"}
    project.run_capkit("retire", "tests", "port", "--reason", "Gone", status=0)


def test_retire_deleted_directory_is_recorded(project):
    project.admit_rule("tests", RULE, "make check")
    shutil.rmtree(project.root / "capabilities/tests")
    project.commit()
    assert "no-retirement" in project.run_capkit("check", "--json", status=1).rules

    project.run_capkit("retire", "tests", "--reason", "Gone", status=0)

    project.run_capkit("check", status=0)


def test_quarantine_keeps_files_and_skips_build(project):
    project.admit_rule("tests", RULE, "make check")
    project.admit_rule("port", OTHER, "8443")

    project.run_capkit("quarantine", "tests", "--reason", "In doubt", status=0)

    assert project.get_states()["tests"] == "quarantined"
    assert RULE not in project.read("AGENTS.md")
    project.run_capkit("admit", "tests", status=0)
    assert RULE in project.read("AGENTS.md")


def test_retire_candidate_is_refused(project):
    project.write_rule("tests", RULE, "make check")
    assert project.run_capkit("retire", "tests", "--reason", "Gone", "--json", status=1).rules == {"not-admitted"}
