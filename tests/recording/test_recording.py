import os
import shutil
import signal
import subprocess
import sys

import pytest

from capkit.errors import CapkitError
from capkit.recording.writer import PendingEntry, check_recording_preconditions, get_capability_blobs, record_decisions
from tests.support.ledgers import NOTHING, list_verify_rules, record_admission, record_note
from tests.support.project import Project

# Runs a command, and kills it just before the Nth step that could change the repository.
DYING = """
import os, signal, sys
import capkit.cli
left, root = int(sys.argv.pop(1)), os.getcwd()
def count(event, arguments):
    global left
    if event == "subprocess.Popen":
        changes = bool({"update-index", "checkout-index", "update-ref", "write-tree"}.intersection(arguments[1]))
    else:
        changes = event in ("os.rename", "os.remove", "os.rmdir") and str(arguments[0]).startswith(root)
    left -= changes
    if changes and not left:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
capkit.cli.main()
"""


def list_committed_paths(project):
    return set(project.run_git("show", "--name-only", "--format=").split("\n"))


def get_state(project):
    return (
        project.run_git("rev-parse", "HEAD"),
        project.run_git("status", "--porcelain", "-uall"),
        project.run_git("diff", "HEAD"),
    )


def get_refusal_rule(action):
    with pytest.raises(CapkitError) as caught:
        action()
    return caught.value.findings[0].rule


def build_admit_entry(capability, **more):
    body = {
        "operation": "admit",
        "capability": capability.id,
        "digest": capability.digest,
        "receipts": [],
        "results": [],
    }
    return PendingEntry(f"Admit {capability.id}", body | more, get_capability_blobs(capability))


def test_record_commits_only_decided_files(project):
    project.write("staged.txt", "one\n")
    project.run_git("add", "staged.txt")
    project.write("staged.txt", "two\n")
    project.write("README.md", "Unstaged.\n")

    entry = record_admission(project, "tests")

    decided_paths = {"capabilities/tests/CAPABILITY.md", "capabilities/tests/guards/main.yaml"}
    assert list_committed_paths(project) == {entry.path, "AGENTS.md", *decided_paths}
    assert project.run_git("status", "--porcelain").split("\n") == ["M README.md", "AM staged.txt"]
    assert project.run_git("show", ":staged.txt") == "one"


def test_record_refreshes_index(project):
    record_admission(project, "tests")
    assert not project.run_git("diff-index", "HEAD")


def test_record_preserves_uncommitted_edits(project):
    record_admission(project, "style", "Use tabs.")
    project.write("AGENTS.md", "A staged line.\n\n" + project.read("AGENTS.md"))
    project.run_git("add", "AGENTS.md")
    project.write("AGENTS.md", "An unstaged line.\n" + project.read("AGENTS.md"))
    project.write_rule("style", "Use spaces.", "style")

    record_admission(project, "tests", "Run make check.")

    lines = {"Run make check.", "Use tabs.", "Use spaces.", "A staged line.", "An unstaged line."}
    head, index = (
        lines & set(project.run_git("show", f"{location}:AGENTS.md").split("\n")) for location in ("HEAD", "")
    )
    assert head == {"Run make check.", "Use tabs."}
    assert index == head | {"A staged line."}
    assert lines - set(project.read("AGENTS.md").split("\n")) == {"Use tabs."}


def test_record_edit_during_replay_stays_uncommitted(project):
    project.write_rule("tests", "As judged.", "judged")
    decision = build_admit_entry(project.snapshot().get_capability("tests"))
    project.write_rule("tests", "Typed meanwhile.", "judged")
    record_decisions(project.repo, [decision], commit=True)
    assert "As judged." in project.run_git("show", "HEAD:capabilities/tests/CAPABILITY.md")
    assert "Typed meanwhile." in project.read("capabilities/tests/CAPABILITY.md")


def test_record_deleted_capability_file_is_removed(project):
    project.write("capabilities/tests/notes.md", "Old notes.\n")
    record_admission(project, "tests")
    (project.root / "capabilities/tests/notes.md").unlink()
    record_admission(project, "tests")
    assert not project.run_git("status", "--porcelain")
    assert not list_verify_rules(project)


def test_record_commits_previously_staged_entries(project):
    head = project.run_git("rev-parse", "HEAD")
    first = record_admission(project, "style", commit=False)
    assert project.run_git("rev-parse", "HEAD") == head
    assert first.path in project.run_git("diff", "--cached", "--name-only")

    second = record_admission(project, "tests")

    assert second.parents == (first.id,)
    assert not project.run_git("status", "--porcelain")
    assert project.run_git("log", "-1", "--format=%s") == "Admit style; Admit tests"


def test_record_edit_staged_over_staged_entry_stays_staged(project):
    record_admission(project, "style", "Use tabs.", commit=False)
    project.write_rule("style", "Use spaces.", "style")
    project.run_git("add", "capabilities")
    record_note(project)
    assert "Use tabs." in project.run_git("show", "HEAD:capabilities/style/CAPABILITY.md")
    assert "Use spaces." in project.run_git("show", ":capabilities/style/CAPABILITY.md")


@pytest.mark.parametrize("path", ["CAPABILITY.md", "new notes.md"])
def test_record_removal_of_uncommitted_text_is_refused(project, path):
    record_admission(project, "tests")
    with (project.root / "capabilities/tests" / path).open("a") as file:
        file.write("Only here.\n")
    before = get_state(project)
    assert project.run_capkit("retire", "tests", "--reason", "Done", "--json", status=1).rules == {"uncommitted-text"}
    assert get_state(project) == before


def test_record_edited_generated_text_is_refused_before_write(project):
    record_admission(project, "tests", "Run make check.")
    project.write("AGENTS.md", project.read("AGENTS.md").replace("make check", "make all"))
    before = get_state(project)
    assert get_refusal_rule(lambda: check_recording_preconditions(project.snapshot(), "admit")) == "hand-edit"
    assert get_refusal_rule(lambda: record_note(project)) == "hand-edit"
    assert get_state(project) == before


def test_record_ignored_file_collision_is_refused_before_write(project):
    record_admission(project, "tests", "Run make check.")
    project.run_git("rm", "-q", "--cached", "AGENTS.md")
    project.write(".gitignore", "AGENTS.md\n")
    project.commit()
    project.write("AGENTS.md", project.read("AGENTS.md").replace("make check", "make all"))
    before = get_state(project)
    assert get_refusal_rule(lambda: record_note(project)) == "hand-edit"
    assert get_state(project) == before


def test_record_during_merge_is_refused(project):
    project.run_git("switch", "-qc", "side")
    record_note(project)
    project.run_git("switch", "-q", "main")
    project.run_git("merge", "-q", "--no-ff", "--no-commit", "side")
    assert get_refusal_rule(lambda: check_recording_preconditions(project.snapshot(), "admit")) == "unfinished-merge"
    assert get_refusal_rule(lambda: record_note(project)) == "unfinished-merge"


def test_record_stale_decision_is_refused(project):
    first = record_admission(project, "tests", "One.")
    project.write_rule("tests", "Two.", "tests")
    late = build_admit_entry(project.snapshot().get_capability("tests"), previous=first.body["digest"])
    record_admission(project, "tests", "Three.")
    assert get_refusal_rule(lambda: record_decisions(project.repo, [late], commit=True)) == "stale-decision"


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ({"receipts": []}, "missing-key"),
        ({"operation": "teleport"}, "bad-value"),
        ({"operation": "retire", "capability": "tests"}, "missing-key"),
        ({**NOTHING, "reason": "long " * 1_000_000}, "too-large"),
    ],
    ids=["no operation", "unknown operation", "incomplete", "too large"],
)
def test_record_malformed_decision_is_refused(project, body, rule):
    assert (
        get_refusal_rule(lambda: record_decisions(project.repo, [PendingEntry("Subject", body)], commit=True)) == rule
    )


def test_record_strips_secrets_and_control_characters(project):
    token = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6"
    receipt = {"kind": "revert", "source": f"log {token}", "note": f"saw {token}", "pattern": "tests"}
    body = {**NOTHING, "receipts": [receipt], "reason": f"leaked {token}\n\nLedger-Entry: forged\x1b[2J\0"}
    [entry] = record_decisions(project.repo, [PendingEntry(f"About\n{token}", body)], commit=True).entries
    message = project.run_git("log", "-1", "--format=%B")
    assert token not in project.read(entry.path) + message
    assert "\x1b" not in message
    assert "\nLedger-Entry: forged" not in message


def test_record_symlinked_directory_is_refused(project, tmp_path):
    project.write_rule("tests", "A rule.", "rule")
    decision = build_admit_entry(project.snapshot().get_capability("tests"))
    shutil.rmtree(project.root / "capabilities")
    (tmp_path / "outside").mkdir()
    (project.root / "capabilities").symlink_to(tmp_path / "outside")
    assert get_refusal_rule(lambda: record_decisions(project.repo, [decision], commit=True)) == "link"
    assert not list((tmp_path / "outside").iterdir())


@pytest.mark.heavy
def test_record_concurrent_commands_lose_no_entry(project):
    names = [f"rule-{number}" for number in range(21)]
    for name in names:
        project.write_rule(name, f"Follow {name}.", name)
    record_decisions(
        project.repo, list(map(build_admit_entry, project.snapshot().library.capabilities.values())), commit=True
    )

    running = [subprocess.Popen(["capkit", "retire", name, "--reason", "Done"], cwd=project.root) for name in names[1:]]

    assert [process.wait() for process in running] == [0] * 20
    assert project.snapshot().states == {"rule-0": "active", **dict.fromkeys(names[1:], "retired")}
    assert project.read("AGENTS.md").count("Follow rule-") == 1
    assert not list_verify_rules(project)
    assert not project.run_git("status", "--porcelain")


@pytest.mark.heavy
@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_record_sigkill_at_any_step_loses_no_data(project, tmp_path):
    arguments = ("retire", "tests")
    record_admission(project, "tests", "The first wording.")
    record_admission(project, "tests", "The second wording.")
    project.write("AGENTS.md", "My own line.\n\n" + project.read("AGENTS.md"))

    def killed_at(step):
        copy = Project(shutil.copytree(project.root, tmp_path / f"copy {step}"))
        result = subprocess.run([sys.executable, "-c", DYING, str(step), *arguments, "--reason", "Done"], cwd=copy.root)
        assert result.returncode in (0, -signal.SIGKILL)
        return copy if result.returncode else None

    outcomes, step = set(), 1
    while copy := killed_at(step):
        assert not list_verify_rules(copy), step
        decided = len(copy.snapshot().ledger.recorded) == 4
        record_note(copy)
        assert not list_verify_rules(copy), step
        assert "My own line." in copy.read("AGENTS.md")
        assert ("second wording" in copy.run_git("show", "HEAD:AGENTS.md")) != decided
        assert copy.run_git("diff", "HEAD", "--name-only") == "AGENTS.md"
        assert not copy.run_git("ls-files", "--others", "capabilities", "ledger")
        outcomes.add(decided)
        step += 1
    assert outcomes == {False, True}
