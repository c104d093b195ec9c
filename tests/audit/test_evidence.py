import json
import time

import pytest

from tests.support.planted import admit_all, write_rule
from tests.support.rules import set_policy

SECONDS_PER_DAY = 86400


@pytest.fixture
def library(project, model, cached_setup):
    model.rates["d"] = 1

    @cached_setup
    def admit_library():
        write_rule(project, "dead", "This teaches d.", "d")
        write_rule(project, "useful", "This rule is the dearer one, and teaches u.", "u")
        admit_all(project)


pytestmark = pytest.mark.usefixtures("library")


def test_audit_rerun_runs_only_controls(audit):
    audit()
    assert audit(status=1)["dead"] == "retire"
    assert audit.document["runs"] == 2


def test_audit_broken_harness_after_finished_audit_is_invalid(project, model, audit):
    assert audit(status=1)["dead"] == "retire"
    model.deaf = True

    assert audit("--apply", status=3)["dead"] == "review"

    assert {(row["verdict"], row["action"]) for row in audit.rows.values()} == {("invalid", "review")}
    assert set(project.get_states().values()) == {"active"}


def test_audit_estimate_runs_no_trials(project, model):
    estimate = project.run_capkit("audit", "--estimate", "--json", status=0).json["estimate"]

    assert (estimate["least_runs"], estimate["most_runs"], model.calls) == (12, 240, 0)
    assert (estimate["most_tokens_saved"], estimate["price_measured"]) == (15, False)
    assert estimate["costs_more_than_saving"] and estimate["expected_cost"] > estimate["most_saving"]
    output = project.run_capkit("audit", status=1).stdout
    assert output.startswith(f"Estimate: about {estimate['expected_runs']} runs") and "costs more than it" in output
    assert model.calls / 2 < estimate["expected_runs"] < 2 * model.calls
    assert project.run_capkit("audit", "--estimate", "--json", status=0).json["estimate"]["expected_runs"] == 2


def test_audit_small_budget_resumes_in_cost_order(project, audit):
    assert audit("--apply", "--max-runs", 16, status=3) == {"useful": "keep", "dead": "review"}
    assert (audit.document["runs"], audit.document["not_reached"]) == (16, ["dead"])

    for _ in range(6):
        assert project.get_states()["dead"] == "active"
        if audit("--apply", "--max-runs", 16)["dead"] == "retire":
            break
        assert audit.document["not_reached"]
    assert project.get_states()["dead"] == "retired"


@pytest.mark.parametrize("change", ["age", "model", "fresh"])
def test_audit_expired_evidence_is_not_reused(audit, model, monkeypatch, change):
    assert audit()["dead"] == "retire"
    model.rates["d"] = 0
    if change == "age":
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 91 * SECONDS_PER_DAY)
    model.name = "model-2" if change == "model" else model.name
    assert audit(*["--fresh"] * (change == "fresh"), status=0)["dead"] == "keep"


def test_restore_succeeds_only_if_rule_helps(project, model, audit):
    audit("--apply", status=0)
    assert audit("--retired", status=0) == {"dead": "leave"}
    assert project.run_capkit("restore", "dead", "--json", status=1).rules == {"no-effect"}
    assert (project.get_states()["dead"], project.run_git("status", "--porcelain")) == ("retired", "")

    model.name, model.rates["d"] = "model-2", 0
    assert audit("--retired", status=1) == {"dead": "restore"}
    project.run_git("switch", "-qc", "restore")
    project.run_capkit("restore", "dead", status=0)

    assert (project.get_states()["dead"], project.run_git("status", "--porcelain")) == ("active", "")
    assert "This teaches d." in project.read("AGENTS.md")
    project.run_capkit("gate", "--base", "main", status=0)


def test_restore_ignores_retirement_trials(project, model, audit):
    audit("--apply", status=0)
    assert project.get_states()["dead"] == "retired"
    model.rates["d"] = 0
    project.run_capkit("restore", "dead", status=0)
    assert project.get_states()["dead"] == "active"


def test_restore_candidate_requires_retired_state(project, audit):
    audit("--apply", status=0)
    assert project.run_capkit("restore", "useful", "--json", status=2).rules == {"not-retired"}
    project.run_capkit("restore", "dead", "--candidate", status=0)
    assert project.get_states()["dead"] == "candidate"


def test_audit_apply_prints_diff_before_signing(project):
    output = project.run_capkit("audit", "--apply", status=0).stdout
    assert output.index("-This teaches d.") < output.index("Retire dead (entry")


def test_audit_from_file_needs_no_model(project, model, audit, tmp_path):
    actions = audit("--output", tmp_path / "audit.json", "--output", tmp_path / "audit.md", status=1)
    assert actions["dead"] == "retire"
    model.down = True

    audit("--apply", "--from", tmp_path / "audit.json", status=0)

    assert project.get_states() == {"dead": "retired", "useful": "active"}
    assert "| dead | retire | no-effect | 4 |" in (tmp_path / "audit.md").read_text()


def get_row(document, name):
    return next(item for item in document["results"] if item["capability"] == name)


CORRUPTIONS = {
    "no evidence": (lambda document: get_row(document, "useful").update(action="retire"), "unsupported", 1),
    "no confirming run": (lambda document: get_row(document, "dead")["evidence"].pop(), "unsupported", 1),
    "unproven heir": (lambda document: get_row(document, "dead").update(heirs={"main": "useful"}), "unsupported", 1),
    "unknown heir": (lambda document: get_row(document, "dead").update(heirs={"main": "nobody"}), "unsupported", 1),
    "active already": (lambda document: get_row(document, "useful").update(activates=True), "unsupported", 1),
    "other agent": (lambda document: get_row(document, "dead")["evidence"][0].update(agent="local"), "other-agent", 1),
    "other version": (lambda document: get_row(document, "dead").update(digest="0" * 64), "other-library", 1),
    "old": (lambda document: document.update(time=document["time"] - 91 * SECONDS_PER_DAY), "expired", 1),
    "path as id": (lambda document: get_row(document, "dead").update(capability="../x"), "bad-value", 2),
    "twice": (lambda document: document["results"].append(get_row(document, "dead")), "bad-value", 2),
    "newer format": (lambda document: document.update(format=2), "bad-value", 2),
}


def test_audit_from_corrupt_file_is_refused(project, audit, tmp_path):
    file = tmp_path / "audit.json"
    audit("--output", file)
    valid_text = file.read_text()
    for name, (corrupt, rule, status) in CORRUPTIONS.items():
        document = json.loads(valid_text)
        corrupt(document)
        file.write_text(json.dumps(document))
        result = project.run_capkit("audit", "--apply", "--from", file, "--json")
        assert (result.status, result.rules) == (status, {rule}), name
    file.write_text(valid_text[:50])
    assert project.run_capkit("audit", "--apply", "--from", file, "--json", status=2).rules == {"bad-json"}
    file.write_text(valid_text)
    set_policy(project, trials=50)
    assert project.run_capkit("audit", "--apply", "--from", file, "--json", status=1).rules == {"other-library"}
    assert project.get_states()["dead"] == "active"


def test_audit_output_to_instruction_file_is_refused(project):
    instructions = project.read("AGENTS.md")
    project.run_capkit("audit", "--output", "AGENTS.md", status=2, message="name a .json or .md file")
    assert project.read("AGENTS.md") == instructions
