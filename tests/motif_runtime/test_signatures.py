import contextlib
import json
import shutil
import sqlite3

import pytest

from capkit.ledger.signer import find_signer, generate_signer, set_default_signer
from capkit.motif_runtime.journal import MotifRun, read_run
from capkit.recording.writer import PendingEntry, record_decisions
from tests.support.motifs import (
    ACT,
    STEPS,
    admit_motif,
    approve_step,
    list_effects,
    list_run_rules,
    resume_motif,
    start_motif,
)

APPROVAL = {"choice": "approve", "reason": "", "result": None}


@pytest.fixture
def motif_project(project):
    admit_motif(project)
    return project


def execute_sql(project, statement, *parameters):
    with contextlib.closing(sqlite3.connect(project.repo.state_directory / "runs.sqlite")) as database, database:
        database.execute(statement, parameters)


def get_clean_runs(project):
    return project.run_capkit("autonomy", "tally", "--json", status=0).json["clean"]


def select_new_key(project, role=None):
    signer = generate_signer(project.repo)
    if role:
        project.run_capkit("keys", "add", signer.public.line, "--name", "other@example.com", "--role", role, status=0)
    set_default_signer(project.repo, signer)
    return signer


def test_approve_without_key_is_refused_and_reject_is_not(motif_project):
    run = start_motif(motif_project)
    shutil.rmtree(find_signer(motif_project.repo).source.rpartition("ed25519-")[0])
    motif_project.run_git("config", "capkit.signingKey", "")

    assert list_run_rules(approve_step(motif_project, run, 1)) == {"no-key"}
    assert resume_motif(motif_project, run, status=3)["status"] == "waiting"
    assert list_run_rules(resume_motif(motif_project, run, "--reject", "2-act", "--reason", "No", status=1)) == {
        "rejected"
    }
    assert list_effects(motif_project) == []


@pytest.mark.parametrize(("role", "rule"), [(None, "untrusted-key"), ("receipts", "wrong-role")])
def test_approve_and_accept_with_unauthorized_key_are_refused(motif_project, role, rule):
    finished, waiting = approve_step(motif_project, start_motif(motif_project), 0), start_motif(motif_project, {"n": 2})
    select_new_key(motif_project, role)

    assert list_run_rules(approve_step(motif_project, waiting, 1)) == {rule}
    assert list_run_rules(resume_motif(motif_project, finished, "--accept", status=1)) == {rule}
    assert (len(list_effects(motif_project)), get_clean_runs(motif_project)) == (1, [])


def test_resume_with_unsigned_or_copied_approval_asks_again(motif_project):
    signed = read_run(
        motif_project.repo, approve_step(motif_project, start_motif(motif_project), 0)["run"]
    ).get_last_data("answer")
    run = start_motif(motif_project)
    for fields in (APPROVAL, signed, {**signed, "signature": "-"}, {**signed, "signature": [7]}):
        read_run(motif_project.repo, run["run"]).append_event("answer", "2-act", **fields)
        assert resume_motif(motif_project, run, status=3)["question"]["step"] == "2-act"

    assert len(list_effects(motif_project)) == 1
    assert approve_step(motif_project, run, 0)["status"] == "done"


@pytest.mark.parametrize("is_approval_state", [False, True])
def test_approve_after_arguments_changed_asks_again(project, is_approval_state):
    display_fields = {"shows": "'constant'"}
    states = {"look": {"next": "act"}, "act": {"effect": True, "next": "end", **display_fields}}
    if is_approval_state:
        states |= {"look": {"next": "ask"}, "ask": {"approval": True, "next": "act", **display_fields}}
    admit_motif(project, states=states, steps=STEPS | {"act": ACT})
    run = start_motif(project, {"amount": 1})
    changed = json.dumps({"value": {"amount": 1000}, "seconds": 0.0})
    execute_sql(project, "UPDATE events SET data = ? WHERE kind = 'result'", changed)

    assert (approve_step(project, run, 3)["status"], list_effects(project)) == ("waiting", [])


@pytest.mark.parametrize("change", ["nothing", "arguments", "key"])
def test_resume_with_stored_approval_verifies_arguments_and_key(motif_project, change):
    admin = find_signer(motif_project.repo)
    approver = select_new_key(motif_project, "admit")
    run = approve_step(motif_project, start_motif(motif_project, {"amount": 1}), 0)
    # The journal of a process that was killed right after the approval.
    execute_sql(
        motif_project, "DELETE FROM events WHERE position > (SELECT position FROM events WHERE kind = 'answer')"
    )
    set_default_signer(motif_project.repo, admin)
    if change == "arguments":
        execute_sql(motif_project, "UPDATE events SET data = replace(data, '\": 1}', '\": 9}') WHERE kind = 'result'")
    if change == "key":
        body = {"operation": "remove-key", "fingerprint": approver.public.fingerprint, "reason": "Left"}
        record_decisions(motif_project.repo, [PendingEntry("Remove a key", body)], commit=True)

    assert resume_motif(motif_project, run)["status"] == ("done" if change == "nothing" else "waiting")


def test_approve_waiting_run_from_earlier_release_completes(motif_project):
    run = start_motif(motif_project)
    execute_sql(motif_project, "UPDATE events SET data = json_remove(data, '$.request')")

    assert approve_step(motif_project, run, 0)["status"] == "done"


def test_autonomy_with_forged_rows_counts_only_signed_runs(motif_project):
    accepted = resume_motif(
        motif_project, approve_step(motif_project, start_motif(motif_project), 0), "--accept", status=0
    )
    original = read_run(motif_project.repo, accepted["run"])
    for index in range(5):
        copy = MotifRun(motif_project.repo, f"copy-{index}", "tally")
        for event in original.events:
            copy.append_event(event.kind, event.step, **event.data)
    unreviewed = read_run(motif_project.repo, approve_step(motif_project, start_motif(motif_project), 0)["run"])
    unreviewed.append_event("status", status="done", output=None, review=False)
    unreviewed.append_event("review", accepted=True)

    assert get_clean_runs(motif_project) == [accepted["run"]]
    motif_project.run_capkit("autonomy", "tally", "--raise", "--reason", "Forged", status=1, rule="not-eligible")
