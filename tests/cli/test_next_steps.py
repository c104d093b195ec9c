"""A command that leaves work to do prints the next command, and that command succeeds."""

import re
import shlex

import pytest


def list_suggested_commands(outcome):
    """Return the arguments of each capkit command that the output of `outcome` quotes."""
    return [shlex.split(command) for command in re.findall(r"`capkit ([^`]+)`", outcome.output)]


def test_gate_uncommitted_changes_adds_note(project):
    def list_note_rules(*options):
        document = project.run_capkit("gate", "--base", "main", "--json", *options, status=0).json
        return [note["rule"] for note in document["notes"]]

    project.admit_rule("tests", "Run make check.", "make check")
    project.write("notes.txt", "Nothing that the gate judges.")
    assert list_note_rules() == []

    project.write_rule("unguarded", "Be brief.")
    assert list_note_rules() == ["uncommitted"]
    assert list_note_rules("--head", "HEAD~1") == []


def test_inbox_ready_pattern_suggests_admission_steps(project):
    project.run_capkit("observe", "Used npm", "--kind", "correction", "--source", "PR 1", "--pattern", "pnpm", status=0)
    assert list_suggested_commands(project.run_capkit("inbox", status=0)) == []

    project.run_capkit("observe", "Used npm", "--kind", "correction", "--source", "PR 2", "--pattern", "pnpm", status=0)
    assert list_suggested_commands(project.run_capkit("inbox", status=0)) == [["new", "pnpm"], ["draft", "pnpm"]]
    assert "default branch" in project.run_capkit("inbox", "publish", status=0).stdout

    project.write_rule("pnpm", "Use pnpm.", "pnpm", receipts=0)
    [command] = list_suggested_commands(project.run_capkit("inbox", status=0))
    project.run_capkit(*command, status=0)
    assert project.get_states() == {"pnpm": "active"}


def test_reverify_quarantined_suggests_its_id(project):
    project.admit_rule("tests", "Run make check.", "make check")
    project.run_capkit("quarantine", "tests", "--reason", "In doubt", status=0)

    [command] = list_suggested_commands(project.run_capkit("reverify", status=0))
    project.run_capkit(*command, status=0)

    assert project.get_states() == {"tests": "active"}
    assert "after 1 earlier attempt," in project.run_capkit("log", "tests", status=0).stdout


def test_run_install_suggests_trial_command(project):
    assert list_suggested_commands(project.run_capkit("run", "--install", "case-resolution", status=0)) == [
        ["admit", "case-resolution"]
    ]

    trial, _ = list_suggested_commands(project.run_capkit("run", "--install", "invoice-mismatch", status=0))
    run = project.run_capkit(*trial, "--json", status=3).json["run"]
    project.run_capkit("run", "--resume", run, "--approve", "6-execute", status=0)

    assert "It is accepted." in project.run_capkit("run", "--resume", run, "--accept", status=0).stderr
    assert "marked as faulty" in project.run_capkit("run", "--resume", run, "--fault", "Too much").stderr


@pytest.mark.parametrize("command", ["mine", "import"])
def test_empty_result_suggests_observe(project, command):
    assert ["observe"] in list_suggested_commands(project.run_capkit(command, status=0))


def test_draft_partial_failure_suggests_review(git_repository, tmp_path):
    script = tmp_path / "drafter.sh"
    script.write_text(
        """case "$(cat)" in
        *dbmate*) echo '{"prompt": "Which tool changes the schema?", "contains": "dbmate"}' ;;
        *) echo '{"prompt": "How long should an answer be?"}' ;;
        esac"""
    )
    git_repository.write("AGENTS.md", "Migrate with dbmate.\n\nKeep answers brief.\n")
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", f"command:sh '{script}'", "--no-hooks", status=0)
    git_repository.run_capkit("import", status=0)

    drafted = git_repository.run_capkit("draft", status=1)

    assert ["draft", "--accept", "ID"] in list_suggested_commands(drafted)
    assert 'it has neither "contains" nor "judge"' in drafted.output
    assert list_suggested_commands(git_repository.run_capkit("draft", "--accept", "keep-answers-brief", status=1)) == [
        ["draft", "keep-answers-brief"]
    ]


def test_adopt_existing_id_suggests_as_option(project):
    project.write_rule("tests", "Run make check.", "make check")

    refusal = project.run_capkit("adopt", "../library", "tests", "--commit", "0" * 40, status=1, rule="exists").stderr

    assert "capabilities/tests exists already [exists]" in refusal
    assert "--as ID" in refusal


def test_admit_duplicate_rule_mentions_other_capability(project):
    project.admit_rule("tests", "Run make check.", "make check")
    project.write_rule("duplicate", "Always run make check.", "make check")

    assert "or another capability tells it" in project.run_capkit("admit", "duplicate", status=1).output
