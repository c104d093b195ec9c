import shutil

from tests.support.ledgers import (
    NOTHING,
    SampleSigner,
    add_entry,
    clone_project,
    list_verify_rules,
    push_main,
    record_admission,
    record_note,
)

REASON = ("--reason", "A mistake")


def test_acknowledge_invalid_entry_passes_with_note(project):
    bad = add_entry(project, SampleSigner("outsider").write(project.snapshot().ledger.heads))
    project.commit()
    assert list_verify_rules(project) == {"unknown-signer"}

    project.run_capkit("ledger", "acknowledge", bad.id[:8], *REASON, status=0)

    assert not list_verify_rules(project, "--base", "HEAD~1")
    assert "acknowledged a fault: A mistake" in project.run_capkit("verify").stdout
    [output] = [entry for entry in project.run_capkit("log", "--json").json["entries"] if entry["id"] == bad.id]
    assert output["withdrawn_by"] and not output["in_force"]


def test_acknowledge_one_of_two_errors_keeps_built_text(project):
    record_admission(project, "tests", "Run make check.")
    first, _ = [add_entry(project, SampleSigner("outsider").write(project.snapshot().ledger.heads)) for _ in range(2)]
    project.commit()
    project.run_capkit("ledger", "acknowledge", first.id, *REASON, status=0)
    assert list_verify_rules(project) == {"unknown-signer"}
    assert "Run make check." in project.read("AGENTS.md")


def test_acknowledge_valid_key_change_is_refused(project):
    root = project.snapshot().ledger.entries[0]
    assert project.run_capkit("ledger", "acknowledge", root.id, *REASON, "--json", status=1).rules == {"sound-entry"}


def test_acknowledge_restored_entry_passes_gate(project):
    entry = record_note(project)
    project.write(entry.path, "Formatted.\n")
    project.commit()
    culprit = project.run_git("rev-parse", "HEAD")
    project.run_git("revert", "--no-edit", "HEAD")
    assert list_verify_rules(project, "--base", culprit) == {"history-changed"}

    project.run_capkit("ledger", "acknowledge", culprit[:12], *REASON, status=0)
    assert not list_verify_rules(project, "--base", culprit)


def test_acknowledge_force_push_applies_to_every_clone(project):
    lost = record_note(project)
    watcher = clone_project(project, source=push_main(project))
    assert not list_verify_rules(project) and not list_verify_rules(watcher)
    project.run_git("reset", "-q", "--hard", "HEAD~1")
    project.run_git("push", "-q", "--force", "origin", "main")
    assert list_verify_rules(project) == {"entry-lost"}

    project.run_capkit("ledger", "acknowledge", lost.id[:12], *REASON, status=0)
    project.run_git("push", "-q", "origin", "main")
    watcher.run_git("fetch", "-q")
    watcher.run_git("reset", "-q", "--hard", "origin/main")
    assert not list_verify_rules(project) and not list_verify_rules(watcher)


def test_undo_restores_previous_version_then_retires(project):
    first, second = (
        record_admission(project, "tests", "Run make check."),
        record_admission(project, "tests", "Run make all."),
    )
    assert project.run_capkit("ledger", "undo", first.id, *REASON, "--json", status=1).rules == {"cannot-undo"}

    project.run_capkit("ledger", "undo", second.id[:10], *REASON, status=0)
    assert project.snapshot().states == {"tests": "active"}
    assert "Run make check." in project.read("AGENTS.md") and "make all" not in project.read("AGENTS.md")

    project.run_capkit("ledger", "undo", "tests", *REASON, status=0)
    assert project.snapshot().states == {"tests": "retired"}
    assert not list_verify_rules(project) and not project.run_git("status", "--porcelain")


def test_undo_retirement_restores_directory(project):
    record_admission(project, "tests")
    project.run_capkit("retire", "tests", *REASON, status=0)
    project.run_capkit("ledger", "undo", "tests", *REASON, status=0)
    assert project.snapshot().states == {"tests": "active"}
    assert not project.run_git("status", "--porcelain")


def test_undo_with_uncommitted_changes_is_refused(project):
    record_admission(project, "tests", "One."), record_admission(project, "tests", "Two.")
    project.write_rule("tests", "Three.", "tests")
    assert project.run_capkit("ledger", "undo", "tests", *REASON, "--json", status=1).rules == {"uncommitted-text"}


def test_rerecord_cherry_picked_entry_keeps_branches_mergeable(project):
    project.run_git("switch", "-qc", "work")
    record_note(project)
    picked = record_admission(project, "tests")
    project.run_git("switch", "-qc", "release", "main")
    project.run_git("cherry-pick", "work")
    assert list_verify_rules(project) == {"missing-parent"}

    project.run_capkit("ledger", "rerecord", status=0)
    assert not list_verify_rules(project, "--base", "main")
    assert project.snapshot().states == {"tests": "active"}

    project.run_git("merge", "-q", "--no-edit", "work")
    assert not list_verify_rules(project)
    admissions = [entry for entry in project.snapshot().ledger.entries if entry.operation == "admit"]
    assert [entry.body["replaces"] for entry in admissions] == [picked.id]


def test_rerecord_untrusted_entry_is_refused(project):
    entry = add_entry(project, SampleSigner("outsider").write(["a" * 64], NOTHING))
    for names in ((), (entry.id,)):
        assert project.run_capkit("ledger", "rerecord", *names, "--json", status=1).rules == {"not-stranded"}


def test_recover_fails_gate_and_leaves_permanent_note(project, home):
    record_admission(project, "tests")
    shutil.rmtree(home / ".config")
    project.run_capkit("retire", "tests", *REASON, status=2, rule="bad-key")

    project.run_capkit("ledger", "recover", "--reason", "The laptop was lost", status=0)
    assert list_verify_rules(project, "--base", "HEAD~1") == {"recovery"}
    project.run_capkit("gate", "--base", "HEAD~1", status=1, rule="recovery")

    project.run_capkit("retire", "tests", *REASON, status=0)
    assert not list_verify_rules(project, "--base", "HEAD~1")
    assert "replaced every trusted key: The laptop was lost" in project.run_capkit("verify", status=0).stdout
    assert "Recover the ledger" in project.run_capkit("log", status=0).stdout
