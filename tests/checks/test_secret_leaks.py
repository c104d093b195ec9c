"""Secrets stay out of capabilities, the ledger, commit messages and the output of commands."""

import json
import os
import subprocess
import sys

import pytest

from capkit.agents.process import ProcessResult
from capkit.agents.protocol import AgentError
from capkit.checks import snapshot as secret_check
from capkit.library.capability import Receipt
from capkit.state.queries import redact_receipt
from tests.support.motifs import admit_motif, approve_step, start_motif

PASSWORD = "k8Vq(2mZx!w4"
ASSIGNMENT = f"DB_PASSWORD_PROD={PASSWORD}"


def file_receipt(project, note, source):
    project.run_capkit("observe", note, "--kind", "correction", "--source", source, "--pattern", "tests", status=0)


def read_history(project):
    return project.run_git("log", "--patch", "--text", "--all")


def test_check_secret_in_capability_reports_line_without_value(project):
    project.write_rule("tests", "Run `make check` with $DB_PASSWORD set.", "make check")
    project.run_capkit("check", status=0)
    project.write("capabilities/tests/setup.sh", f"set -e\n\nexport {ASSIGNMENT}\n")

    for command in (["check"], ["admit", "tests"]):
        outcome = project.run_capkit(*command, "--json", status=1)
        [finding] = outcome.json["findings"]
        assert (finding["rule"], finding["path"], finding["line"]) == ("secret", "capabilities/tests/setup.sh", 3)
        assert PASSWORD not in outcome.output

    project.write("capabilities/tests/setup.sh", f"export {ASSIGNMENT}  # capkit:allow-secret\n")
    project.run_capkit("check", status=0)


def test_hook_and_gate_secret_in_capability_are_refused(project):
    project.run_git("switch", "-qc", "change")
    project.write_rule("tests", f"Run `{ASSIGNMENT} make check`.", "make check")
    project.run_git("add", "-A")

    assert "[secret]" in project.run_capkit("hook", "pre-commit", status=1).output
    project.run_git("commit", "-qm", "Add a rule", "--no-verify")
    assert "secret" in project.run_capkit("gate", "--base", "main", "--json", status=1).rules


def test_check_unchanged_capability_is_not_scanned_again(project, monkeypatch):
    project.write_rule("tests", "Run `make check`.", "make check")
    project.run_capkit("check", status=0)
    scanned_paths = []
    monkeypatch.setattr(secret_check, "_scan_file", lambda path, _: scanned_paths.append(path) or [])
    project.write_rule("port", "Use port 8443.", "8443")
    project.run_capkit("check", status=0)

    assert {path.split("/")[1] for path in scanned_paths} == {"port"}


def test_admit_and_retire_show_notes_and_sign_no_secret(project):
    project.write_rule("tests", "Run `make check`.", "make check", receipts=0)
    file_receipt(project, f"It ran {ASSIGNMENT} make", f"curl -u ci:{PASSWORD} ci/1")
    file_receipt(project, f"the password is {PASSWORD}", "run 2")

    outcome = project.run_capkit("admit", "tests", status=0)
    project.run_capkit("retire", "tests", "--reason", f'os.environ["DB_PASSWORD"] = "{PASSWORD}"', status=0)

    assert "  - the password is [secret] (run 2)" in outcome.output
    assert "DB_PASSWORD_PROD=[secret]" in read_history(project)
    assert PASSWORD not in read_history(project)


def test_publish_receipt_stored_unredacted_is_redacted_and_counts_once(project):
    file_receipt(project, "It failed", "run 1")
    [path] = (project.repo.state_directory / "inbox/receipts").glob("*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"note": ASSIGNMENT, "source": ASSIGNMENT}))
    project.run_capkit("inbox", "publish", status=0)
    head = project.run_git("rev-parse", "HEAD")
    project.run_capkit("inbox", "publish", status=0)

    [pattern] = project.run_capkit("inbox", "--all", "--json", status=0).json["patterns"]
    assert (pattern["sightings"], project.run_git("rev-parse", "HEAD")) == (1, head)
    assert PASSWORD not in read_history(project)


def test_redacted_source_ending_in_secret_name_is_stable():
    once = redact_receipt(Receipt("correction", "/home/dev/token", "note", "tests"))

    assert redact_receipt(once) == once


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_publish_declined_at_terminal_signs_nothing(project):
    file_receipt(project, "It skipped the tests", "run 1")
    head = project.run_git("rev-parse", "HEAD")
    controller, terminal = os.openpty()
    os.write(controller, b"n\n")
    command = [sys.executable, "-m", "capkit", "inbox", "publish"]
    result = subprocess.run(
        command, cwd=project.root, stdin=terminal, stdout=terminal, stderr=subprocess.PIPE, timeout=60
    )
    os.close(controller)
    os.close(terminal)

    assert b"It skipped the tests (run 1)" in result.stderr and b"[not-confirmed]" in result.stderr
    assert (result.returncode, project.run_git("rev-parse", "HEAD")) == (1, head)


def test_commands_agent_answer_with_secret_is_redacted(project, agent):
    agent.behave(knows=ASSIGNMENT)
    project.write_rule("tests", "Run `make check`.", "make check")
    commands = [
        "test tests",
        "test tests --json",
        "admit tests",
        "trials",
        "trials --json",
        "trials 3",
        "trials 3 --json",
    ]
    outputs = [project.run_capkit(*command.split(), status=0).output for command in commands]

    assert "DB_PASSWORD_PROD=[secret]" in outputs[1] and "DB_PASSWORD_PROD=[secret]" in outputs[4]
    assert [command for command, output in zip(commands, outputs, strict=True) if PASSWORD[:6] in output] == []


def test_error_output_truncated_after_secret_name_is_redacted():
    finished = ProcessResult(1, "", f"{ASSIGNMENT} {'.' * 388}", 0)

    assert PASSWORD[-6:] not in finished.output_tail
    assert PASSWORD not in AgentError(f"the API answered: {ASSIGNMENT}", "").problem


def test_run_result_with_secret_is_redacted(project):
    admit_motif(project)
    waiting = start_motif(project, {"password": PASSWORD, "charge": "ch_3MxQz8LkdIwHu7ix0snN0B15"})

    assert waiting["question"]["shown"] == {"password": "[secret]", "charge": "ch_3MxQz8LkdIwHu7ix0snN0B15"}
    assert PASSWORD not in json.dumps(approve_step(project, waiting, 0))
