"""A command that is killed at any write step loses nothing, and a rerun completes it."""

import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from capkit.ledger.signer import Signer
from capkit.transaction import get_transaction_directory, lock_repository, write_contents
from tests.support.command_list import AGENT
from tests.support.crash_states import capture_crash_states
from tests.support.curation import REVIEWED, create_active_capability, create_reviewed_capability
from tests.support.project import Project
from tests.support.rules import set_policy

RULES = "- Use tabs in Makefiles.\n- Never push to main.\n"
REASON = ("--reason", "Done")


def describe_result(project):
    """Return what a completed command determines, without the ids, times and keys that differ between runs."""
    files = {
        path.relative_to(project.root).as_posix(): path.read_bytes()
        for directory in (project.root, project.root / ".git/capkit/capabilities")
        for path in directory.rglob("*")
        if path.is_file() and path.relative_to(directory).parts[0] not in (".git", "ledger")
    }
    snapshot = project.snapshot()
    return {
        "files": files,
        "subjects": sorted(entry.subject for entry in snapshot.ledger.entries),
        "findings": snapshot.ledger.findings,
        "status": sorted(re.sub(r"ledger/\S+", "ENTRY", project.run_git("status", "--porcelain", "-uall")).split("\n")),
        "commit_count": project.run_git("rev-list", "--count", "HEAD"),
        "temporary_files": list(project.root.rglob("*.capkit-partial")),
    }


def assert_rerun_completes(project, tmp_path, *arguments):
    states = capture_crash_states(project, tmp_path / "states", *arguments)
    expected = describe_result(project)
    assert len(states) >= 2
    for index, state in enumerate(states):
        state.run_capkit(*arguments, status=0)
        assert describe_result(state) == expected, f"killed before write step {index}"
    return states


@pytest.fixture
def library(git_repository, cached_setup):
    """A repository with the active rule `tests` and a hand-written line."""

    @cached_setup
    def create_library():
        git_repository.write("AGENTS.md", RULES)
        git_repository.commit()
        git_repository.run_capkit("init", "--agent", AGENT, "--no-hooks", status=0)
        create_active_capability(git_repository, "tests", "Run `make check`.", "make check")

    return git_repository


def add_candidate(project):
    project.write_rule("style", "Format with `ruff format`.", "ruff format")


def add_guard(project):
    project.write_guard("tests", "second", "make check")


def amend_rule(project):
    add_guard(project)
    project.run_capkit("amend", "tests", *REASON, status=0)


def edit_rule(project):
    project.write_rule("tests", "Run `make check` twice.", contract="load: on-demand\n")
    project.write("capabilities/tests/notes.md", "Notes.\n")


def edit_instructions(project):
    project.write(
        "AGENTS.md", project.read("AGENTS.md").replace("check`.", "check` twice.") + "\nWrite dates in UTC.\n"
    )


def edit_config(project):
    project.write("capkit.yaml", project.read("capkit.yaml") + "  - gemini\n")


def retire_rule(project):
    project.run_capkit("retire", "tests", *REASON, status=0)


def add_redundant_rule(project):
    """The rule `tests` makes its guard pass, and that guard is uncommitted, so the audit commits twice."""
    imported = project.run_capkit("import", "--json", status=0).json["capabilities"]
    project.write_guard(imported[0]["id"], "main", "make check")


def add_personal_rule(project):
    project.write_rule("style", "Format with `ruff format`.", "ruff format", contract="scope: personal\n")
    shutil.move(project.root / "capabilities/style", project.root / ".git/capkit/capabilities/style")


def add_overlapping_rule(project):
    create_active_capability(project, "checks", "Run `make check`.", "make check")


def propose_merge(project):
    add_overlapping_rule(project)
    project.run_capkit("merge", "tests", "checks", "--into", "core", status=0)


NEW = ("new", "style", "--text", "Use ruff.", "--prompt", "Which formatter?", "--contains", "ruff")
SCENARIOS = {
    "import": (None, ("import",)),
    "build": (edit_rule, ("build",)),
    "sync": (edit_instructions, ("sync",)),
    "admit": (add_candidate, ("admit", "style")),
    "amend": (add_guard, ("amend", "tests", *REASON)),
    "retire": (None, ("retire", "tests", *REASON)),
    "restore": (retire_rule, ("restore", "tests")),
    "restore-candidate": (retire_rule, ("restore", "tests", "--candidate")),
    "quarantine": (None, ("quarantine", "tests", *REASON, "--no-commit")),
    "audit": (add_redundant_rule, ("audit", "--apply")),
    "merge-into": (add_overlapping_rule, ("merge", "tests", "checks", "--into", "core")),
    "merge-apply": (propose_merge, ("merge", "--apply", "core")),
    "promote": (add_personal_rule, ("promote", "style")),
    "undo": (amend_rule, ("ledger", "undo", "tests", *REASON)),
    "configure": (edit_config, ("configure", *REASON)),
    "new": (None, NEW),
    "new-ephemeral": (None, (*NEW, "--ephemeral")),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_rerun_after_kill_at_any_write_step_completes_command(library, tmp_path, scenario):
    prepare, arguments = SCENARIOS[scenario]
    if prepare:
        prepare(library)
    assert_rerun_completes(library, tmp_path, *arguments)


def test_adopt_rerun_after_kill_writes_complete_candidate(library, tmp_path):
    upstream = Project.create(tmp_path / "upstream")
    upstream.run_capkit("init", "--agent", AGENT, "--no-hooks", status=0)
    set_policy(upstream, scopes="{organization: {signers: 1}}")
    create_reviewed_capability(upstream, f"{REVIEWED}scope: organization\n")
    commit_id = upstream.run_git("rev-parse", "HEAD")
    assert_rerun_completes(library, tmp_path, "adopt", upstream.root, "tests", "--commit", commit_id, "--as", "shared")


def test_init_rerun_after_kill_commits_and_installs_hooks(git_repository, tmp_path):
    for state in assert_rerun_completes(git_repository, tmp_path, "init", "--agent", AGENT):
        assert Path(state.root, state.run_git("rev-parse", "--git-path", "hooks/pre-commit")).exists()


def test_key_rotation_rerun_after_kill_selects_trusted_key(library, tmp_path):
    for state in assert_rerun_completes(library, tmp_path, "keys", "rotate"):
        (key,) = state.snapshot().ledger.keys.values()
        assert Path(state.run_git("config", "capkit.signingKey") + ".pub").read_text().startswith(key.public_key)


def test_build_after_killed_import_keeps_every_rule_and_later_edits(library, tmp_path):
    for state in capture_crash_states(library, tmp_path / "states", "import"):
        state.write("AGENTS.md", state.read("AGENTS.md") + "\nTyped after the crash.\n")
        state.run_capkit("build", status=0)
        assert {*RULES.splitlines(), "Typed after the crash."} <= set(state.read("AGENTS.md").splitlines())


def get_uncommitted_state(project, tmp_path, *arguments):
    """Return the first crash state of the command in which its entry is on disk."""
    states = capture_crash_states(project, tmp_path / "states", *arguments)
    return next(state for state in states if state.run_git("ls-files", "--others", "ledger/*.commit"))


def test_other_decision_after_kill_and_unrelated_commit_completes_interrupted_one(library, tmp_path):
    state = get_uncommitted_state(library, tmp_path, "import")
    state.write("README.md", "Edited.\n")
    state.run_git("commit", "-qm", "Edit the README", "README.md")

    result = state.run_capkit("retire", "tests", *REASON, status=0)

    assert "Completed an interrupted command: Inherit" in result.stderr
    assert sorted(state.get_states().values()) == ["inherited", "inherited", "retired"]
    assert not state.run_git("status", "--porcelain")
    assert state.run_git("show", "HEAD:README.md") == "Edited."


def test_interrupted_decision_discarded_with_git_stays_discarded(library, tmp_path):
    state = get_uncommitted_state(library, tmp_path, "retire", "tests", *REASON)
    state.run_git("reset", "-q", "--hard")
    state.run_git("clean", "-qfd")

    state.run_capkit(*NEW, status=0)

    assert state.get_states() == {"style": "candidate", "tests": "active"}


def test_build_during_import_waits_for_lock_before_reading(library):
    with lock_repository(library.repo):
        edit_rule(library)
        process = subprocess.Popen(["capkit", "build"], cwd=library.root)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        library.run_capkit("import", status=0)
    assert process.wait(60) == 0
    assert set(RULES.splitlines()) <= set(library.read("AGENTS.md").splitlines())
    library.run_capkit("build", "--check", status=0)


def test_decision_with_file_edited_while_signing_is_refused(library, monkeypatch):
    sign, edited = Signer.sign, threading.Event()

    def edit_and_sign(signer, payload):
        if not edited.is_set():
            edited.set()
            library.write("AGENTS.md", "Typed at the passphrase prompt.\n" + library.read("AGENTS.md"))
        return sign(signer, payload)

    monkeypatch.setattr(Signer, "sign", edit_and_sign)
    assert library.run_capkit("retire", "tests", *REASON, "--json", status=1).rules == {"file-changed"}
    library.run_capkit("retire", "tests", *REASON, status=0)
    assert "Typed at the passphrase prompt." in library.read("AGENTS.md")


def import_without_entry(project):
    """Leave the capability directories of an import, without its ledger entry."""
    project.run_capkit("import", "--no-commit", status=0)
    project.run_git("reset", "-q")
    project.run_git("clean", "-qf", "ledger")


@pytest.mark.parametrize("deleted_directories", [False, True])
def test_build_with_import_missing_from_ledger_keeps_text(library, deleted_directories):
    import_without_entry(library)
    if deleted_directories:
        library.run_git("clean", "-qfd", "capabilities")
    expected = library.read("AGENTS.md")

    library.run_capkit("build", "--force", status=0)

    assert library.read("AGENTS.md") == expected


def test_build_with_deleted_capability_refuses_until_retired(library):
    shutil.rmtree(library.root / "capabilities/tests")
    assert library.run_capkit("build", "--json", status=1).rules == {"unrecorded-text"}
    assert "make check" in library.read("AGENTS.md")
    retire_rule(library)
    assert "make check" not in library.read("AGENTS.md")


@pytest.mark.parametrize("setting", ["committed", "none"])
def test_write_contents_flushes_each_step_before_the_next(git_repository, monkeypatch, setting):
    git_repository.run_git("config", "core.fsync", setting)
    repo, steps = git_repository.repo, []
    journal = get_transaction_directory(repo) / "journal.json"
    target = repo.root / "docs" / "rule.md"
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: steps.append((os.fstat(descriptor).st_ino, journal.exists(), target.exists()))
    )

    write_contents(repo, {"docs/rule.md": b"text"})

    # The content before the journal exists, the journal before the rename, and the rename before the journal is gone.
    expected = {
        (target.stat().st_ino, False, False),
        (journal.parent.stat().st_ino, True, False),
        (target.parent.stat().st_ino, True, True),
    }
    assert steps == [] if setting == "none" else expected <= set(steps)
