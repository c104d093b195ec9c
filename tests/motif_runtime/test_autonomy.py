import pytest

from capkit.motif_runtime import autonomy
from capkit.motif_runtime.runner import read_valid_plan
from capkit.recording.writer import PendingEntry, record_decisions
from tests.support.motifs import (
    ACT,
    admit_motif,
    approve_step,
    list_effects,
    list_run_rules,
    resume_motif,
    start_motif,
    write_motif,
)

MOTIF = {"states": {"act": {"next": "end"}}, "steps": {"act": ACT}}


@pytest.fixture
def admitted(project, cached_setup):
    @cached_setup
    def admit_first_motif():
        admit_motif(project, **MOTIF)

    return project


def get_autonomy_json(project):
    return project.run_capkit("autonomy", "tally", "--json", status=0).json


def run_raise(project, status=0):
    return project.run_capkit("autonomy", "tally", "--raise", "--reason", "It works", "--json", status=status)


def record_levels(project, *levels):
    plan = read_valid_plan(project.snapshot(), "tally")
    body = {"operation": "autonomy", "capability": "tally", "digest": plan.subject.digest, "uses": plan.digests}
    decisions = [PendingEntry("Set it", body | {"level": level, "reason": "Test"}) for level in levels]
    record_decisions(project.repo, decisions, commit=True)


def test_autonomy_raise_requires_clean_runs_at_each_level(admitted, monkeypatch):
    monkeypatch.setattr(autonomy, "REQUIRED_CLEAN_RUNS", {"assisted": 2, "confirm": 1, "review": 1})
    approve_step(admitted, start_motif(admitted, {}, "tally", "--try"), 0)
    runs = [approve_step(admitted, start_motif(admitted), 0) for _ in range(2)]
    resume_motif(admitted, runs[0], "--accept", status=0)
    assert run_raise(admitted, 1).rules == {"not-eligible"}
    resume_motif(admitted, runs[1], "--accept", status=0)
    assert (get_autonomy_json(admitted)["level"], get_autonomy_json(admitted)["eligible"]) == ("assisted", True)

    run_raise(admitted)
    run_raise(admitted, 1)
    assert not approve_step(admitted, start_motif(admitted), 0)["awaits_review"]
    run_raise(admitted)
    run = start_motif(admitted, status=0)
    assert run["awaits_review"]
    resume_motif(admitted, run, "--accept", status=0)
    run_raise(admitted)
    quiet = admitted.run_capkit("run", "tally", "--allow", "write", status=0)

    assert ("1-act" in quiet.output, get_autonomy_json(admitted)["level"], len(list_effects(admitted))) == (
        False,
        "silent",
        5,
    )
    assert start_motif(admitted, {}, "tally", "--try")["status"] == "waiting"
    admitted.run_capkit("verify", status=0)
    admitted.run_capkit("gate", "--base", "HEAD~1", status=0)


def test_autonomy_error_lowers_level_immediately(admitted, monkeypatch):
    monkeypatch.setitem(autonomy.REQUIRED_CLEAN_RUNS, "confirm", 1)
    record_levels(admitted, "confirm", "review", "silent")
    earlier = start_motif(admitted, status=0)
    assert list_run_rules(start_motif(admitted, {"fail": True})) == {"step-failed"}
    assert (get_autonomy_json(admitted)["level"], get_autonomy_json(admitted)["signed"]) == ("confirm", "silent")
    run_raise(admitted, 1)

    approve_step(admitted, start_motif(admitted), 0)
    assert get_autonomy_json(admitted)["level"] == "confirm"
    run_raise(admitted)
    assert get_autonomy_json(admitted)["level"] == "review"

    resume_motif(admitted, earlier, "--fault", "It booked the wrong line", status=0)
    assert start_motif(admitted)["status"] == "waiting"
    admitted.run_capkit("autonomy", "tally", "--lower", "--reason", "Wrong line", status=0)
    assert get_autonomy_json(admitted)["signed"] == "confirm"


def test_autonomy_raise_keeps_pending_question(admitted):
    run = start_motif(admitted)
    record_levels(admitted, "confirm", "review")

    assert resume_motif(admitted, run, status=3)["question"] == run["question"]


def test_autonomy_skipped_level_or_new_version_is_assisted(admitted):
    record_levels(admitted, "silent")
    assert get_autonomy_json(admitted)["level"] == "assisted"
    record_levels(admitted, "confirm")
    assert get_autonomy_json(admitted)["level"] == "confirm"

    write_motif(admitted, **MOTIF, loops=1)
    assert get_autonomy_json(admitted)["level"] == "assisted"
    write_motif(admitted, **MOTIF)
    admitted.run_capkit("quarantine", "tally", "--reason", "In doubt", status=0)
    assert get_autonomy_json(admitted)["level"] == "assisted"
