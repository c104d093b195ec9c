import re
import shutil
import subprocess
from pathlib import Path

import pytest

from capkit.ledger.entry import MAX_ENTRY_BYTES, compute_entry_id
from tests.support.ledgers import (
    SampleSigner,
    add_entry,
    clone_project,
    list_verify_rules,
    push_main,
    record_admission,
    record_note,
)
from tests.support.project import Project


def list_checks_run(project):
    report = project.run_capkit("verify", "--json", status=0).json
    return {check["name"] for check in report["checks"] if check["ran"]}, report["complete"]


def test_verify_lists_checks_that_ran(project):
    record_admission(project, "tests")
    assert list_checks_run(project) == ({"snapshot", "history"}, False)
    assert list_checks_run(project) == ({"snapshot", "history", "witness"}, True)
    assert "fully verified" in project.run_capkit("verify", "--base", "HEAD~1", status=0).stdout


def test_verify_uninitialized_repository_suggests_init(git_repository):
    assert "capkit init" in git_repository.run_capkit("verify", status=2, rule="not-set-up").stderr


def test_verify_shallow_clone_is_incomplete(project):
    record_admission(project, "tests")
    shallow = clone_project(project, "--depth", "1")
    list_checks_run(shallow)
    assert list_checks_run(shallow) == ({"snapshot", "witness"}, False)
    output = shallow.run_capkit("verify", status=0).stdout
    assert "shallow" in output and "fully verified" not in output


def test_verify_autocrlf_clone_passes(project):
    record_admission(project, "tests")
    windows = clone_project(project, "-c", "core.autocrlf=true")
    assert "\r\n" in windows.read("README.md")
    entry = record_admission(windows, "style")
    assert "\r" not in windows.read(entry.path)
    assert not list_verify_rules(windows)
    assert not windows.run_git("status", "--porcelain")


def test_verify_linked_worktree_passes(project, tmp_path):
    project.run_git("worktree", "add", "-q", "-b", "side", tmp_path / "linked")
    linked = Project(tmp_path / "linked")
    entry = record_admission(linked, "tests")
    assert not list_verify_rules(linked)
    assert not (project.root / entry.path).exists()
    assert not linked.run_git("status", "--porcelain") + project.run_git("status", "--porcelain")


def test_verify_ledger_moved_to_sha256_repository_passes(project, tmp_path):
    record_admission(project, "tests")
    project.run_git("archive", "-o", tmp_path / "files.zip", "HEAD")
    shutil.unpack_archive(tmp_path / "files.zip", tmp_path / "other")
    other = Project(tmp_path / "other")
    other.run_git("init", "-q", "--object-format=sha256")
    other.commit()
    other.run_capkit("retire", "tests", "--reason", "Moved", status=0)
    assert not list_verify_rules(other)
    other.run_git("fsck", "--strict")


def test_verify_edited_entry_fails_and_blocks_recording(project):
    first, _ = record_admission(project, "tests"), record_admission(project, "style")
    project.write(first.path, project.read(first.path).replace("Admit tests", "Admit nests"))
    [finding] = project.run_capkit("verify", "--json", status=1).json["findings"]
    assert (finding["rule"], finding["path"]) == ("entry-altered", first.path)
    project.run_capkit("retire", "style", "--reason", "Done", status=1, rule="entry-changed")


def test_verify_edited_and_renamed_entry_fails_signature(project):
    entry = record_note(project, commit=False)
    data = project.read(entry.path).replace("Note", "Vote").encode()
    (project.root / entry.path).unlink()
    project.write(f"ledger/{compute_entry_id(data)}.commit", data)
    assert list_verify_rules(project) == {"bad-entry"}


def test_verify_copied_entry_fails(project):
    project.write(f"ledger/{'0' * 64}.commit", project.read(record_note(project).path))
    assert list_verify_rules(project) == {"entry-altered"}


def test_verify_invalid_ledger_file_fails(project):
    project.write("ledger/notes.txt", "Hello\n")
    project.write(f"ledger/{'1' * 64}.commit", b"x" * (MAX_ENTRY_BYTES + 1))
    (project.root / f"ledger/{'2' * 64}.commit").symlink_to("../README.md")
    (project.root / project.snapshot().ledger.recorded[0].path).chmod(0o755)
    rules = [finding["rule"] for finding in project.run_capkit("verify", "--json", status=1).json["findings"]]
    assert sorted(rules) == ["bad-entry", "stray-file", "stray-file", "stray-file"]


def test_verify_deleted_middle_entry_fails_in_shallow_clone(project):
    lost, _ = record_note(project), record_note(project)
    project.run_git("rm", "-q", lost.path)
    project.commit()
    assert list_verify_rules(clone_project(project, "--depth", "1")) == {"missing-parent"}


def test_verify_uncommitted_entry_deletion_fails(project):
    (project.root / record_note(project).path).unlink()
    assert list_verify_rules(project) == {"entry-removed"}


def test_verify_unrecorded_change_fails_except_candidate(project):
    record_admission(project, "tests"), record_admission(project, "style")
    project.write_rule("draft", "Not admitted yet.", "admitted")
    assert not list_verify_rules(project)
    project.write_rule("tests", "Something else.", "else")
    shutil.rmtree(project.root / "capabilities/style")
    assert list_verify_rules(project) == {"edited", "deleted"}


def test_verify_git_revert_fails_base_and_history(project):
    record_admission(project, "tests")
    project.run_git("switch", "-qc", "work")
    project.run_git("revert", "--no-edit", "HEAD")
    assert list_verify_rules(project) == {"history-changed"}
    assert list_verify_rules(project, "--base", "main") == {"entry-removed", "history-changed"}


def test_verify_replaced_last_entry_fails(project):
    record_note(project)
    project.run_git("switch", "-qc", "work", "HEAD~1")
    record_note(project, commit=False)
    project.run_git("reset", "-q", "--soft", "main")
    project.commit()
    assert project.run_git("diff", "--name-status", "-M30", "main").startswith("R")
    assert list_verify_rules(project, "--base", "main") == {"entry-removed", "history-changed"}


def test_verify_deletion_in_merge_commit_fails(project):
    project.run_git("switch", "-qc", "side")
    project.commit()
    project.run_git("switch", "-q", "main")
    entry = record_note(project)
    project.run_git("merge", "-q", "--no-commit", "side")
    project.run_git("rm", "-q", entry.path)
    project.commit()
    assert list_verify_rules(project) == {"history-changed"}


def test_verify_deletion_behind_second_parent_fails(project):
    project.run_git("branch", "side")
    record_note(project)
    project.run_git("switch", "-q", "side")
    project.run_git("merge", "-q", "--no-ff", "--no-edit", "-s", "ours", "main")
    project.run_git("switch", "-q", "main")
    project.run_git("merge", "-q", "--ff-only", "side")
    assert list_verify_rules(project) == {"history-changed"}


def test_verify_complete_cherry_pick_and_squashes_pass(project):
    project.run_git("switch", "-qc", "lower")
    record_note(project)
    project.run_git("switch", "-qc", "upper")
    record_note(project)
    project.run_git("switch", "-qc", "release", "main")
    project.run_git("cherry-pick", "main..upper")
    assert not list_verify_rules(project, "--base", "main")
    project.run_git("switch", "-q", "main")
    for branch in ("lower", "upper"):
        project.run_git("merge", "-q", "--squash", branch)
        project.commit()
    assert not list_verify_rules(project) and len(project.snapshot().ledger.entries) == 3


def test_verify_attributes_entry_to_signing_key(project):
    impostor = add_entry(project, SampleSigner("maintainer").write(project.snapshot().ledger.heads))
    assert list_verify_rules(project) == {"unknown-signer"}
    assert project.snapshot().ledger.get_signer_name(impostor) == impostor.signer


def test_verify_entry_deleted_within_branch_fails(project):
    project.run_git("switch", "-qc", "work")
    project.run_git("rm", "-q", record_note(project).path)
    project.commit()
    assert list_verify_rules(project, "--base", "main") == {"history-changed"}


def test_verify_branch_behind_base_passes(project):
    project.run_git("branch", "work")
    record_note(project)
    project.run_git("switch", "-q", "work")
    record_note(project)
    assert not list_verify_rules(project, "--base", "main")


@pytest.mark.parametrize("how", ["merge", "squash", "rebase"])
def test_verify_merged_concurrent_branches_pass(project, how):
    entries = []
    for branch in ("one", "two"):
        project.run_git("switch", "-qc", branch, "main")
        entries.append([record_note(project), record_note(project)][-1])
    for branch in ("one", "two"):
        if how == "rebase":
            project.run_git("rebase", "-q", "main", branch)
        project.run_git("switch", "-q", "main")
        project.run_git("merge", "-q", {"merge": "--no-ff", "squash": "--squash", "rebase": "--ff-only"}[how], branch)
        project.commit()
    assert not list_verify_rules(project)
    assert set(record_note(project).parents) == {entry.id for entry in entries}


def test_verify_merged_unrecorded_text_fails(project):
    lines = [f"Line {number}." for number in range(12)]
    record_admission(project, "tests", "\n".join(lines))
    project.run_git("switch", "-qc", "other")
    record_admission(project, "tests", "\n".join(["First.", *lines[1:]]))
    project.run_git("switch", "-q", "main")
    record_admission(project, "tests", "\n".join([*lines[:-1], "Last."]))
    project.run_git("merge", "-q", "-X", "ours", "other")
    assert list_verify_rules(project) == {"edited"}


def test_verify_force_push_fails_only_with_witness(project):
    record_note(project)
    remote = push_main(project)
    watcher = clone_project(project, source=remote)
    assert not list_verify_rules(watcher)
    project.run_git("push", "-q", "--force", "origin", "HEAD~1:main")
    watcher.run_git("fetch", "-q")
    watcher.run_git("reset", "-q", "--hard", "origin/main")

    assert list_verify_rules(watcher) == list_verify_rules(watcher) == {"entry-lost"}
    assert not list_verify_rules(clone_project(project, source=remote, name="fresh"))


def test_verify_force_push_in_last_fetch_fails(project):
    record_note(project)
    watcher = clone_project(project, source=push_main(project))
    project.run_git("push", "-q", "--force", "origin", "HEAD~1:main")
    watcher.run_git("fetch", "-q")
    assert list_verify_rules(watcher) == {"entry-lost"}


@pytest.mark.parametrize("has_remote", [True, False])
def test_verify_branch_switch_or_deletion_passes(project, has_remote):
    record_note(project)
    if has_remote:
        push_main(project)
    project.run_git("switch", "-qc", "work")
    record_note(project)
    assert not list_verify_rules(project)
    project.run_git("switch", "-q", "--detach", "main~1")
    project.run_git("branch", "-D", "work")
    assert not list_verify_rules(project)


def test_verify_without_remote_witnesses_local_branch(project):
    record_note(project)
    assert not list_verify_rules(project)
    project.run_git("reset", "-q", "--hard", "HEAD~1")
    assert list_verify_rules(project) == {"entry-lost"}


def test_verify_replaced_ledger_fails_base(project):
    project.run_git("switch", "-qc", "work")
    project.run_git("rm", "-qr", "ledger")
    project.commit()
    project.write("capkit.yaml", "format: 1\nagents: [local]\n")
    project.run_capkit("init", "--no-hooks", status=0)
    assert list_verify_rules(project, "--base", "main") >= {"entry-removed", "second-root"}


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH")
def test_verify_documented_manual_procedure_passes(project, tmp_path):
    page = (Path(__file__).parents[2] / "docs/ledger.md").read_text()
    script = re.search(r"## Checking without capkit.*?```sh\n(.*?)```", page, re.DOTALL)[1]

    def run():
        prefix = f"SIGNERS='{tmp_path}/signers'\n"
        return subprocess.run(["sh", "-c", prefix + script], cwd=project.root, capture_output=True, text=True)

    middle = record_admission(project, "tests")
    project.run_capkit("keys", "rotate", status=0)
    last = record_note(project)
    (tmp_path / "signers").write_text(project.run_capkit("keys", "export", status=0).stdout)
    assert run().returncode == 0
    assert "G maintainer@example.com Admit tests" in run().stdout

    project.write(middle.path, project.read(middle.path).replace("Admit", "Admin"))
    assert "altered" in run().stderr and run().returncode
    (project.root / middle.path).unlink()
    assert run().returncode
    project.run_git("restore", ".")
    assert run().returncode == 0
    add_entry(project, SampleSigner("outsider").write([last.id]))
    assert run().returncode
