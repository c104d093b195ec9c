import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.admission.value import LessonFacts, estimate_value
from capkit.library.config import Policy, Rates
from tests.support.inbox import run_observe
from tests.support.rules import OTHER, RULE, set_policy


def record_usage(project, family, directs, capability=""):
    rows = "".join(f"{family},{capability},10,{direct},0,0,0\n" for direct in directs)
    header = "family,capability,baseline,direct,labour,maintenance,recovery\n"
    project.run_capkit("record", "-", stdin=header + rows, status=0)


def show_policy(project, name):
    return project.run_capkit("policy", name, "--json", status=0).json


def test_estimate_value_matches_manual_calculation():
    policy = Policy(rates=Rates(error=Decimal(20), hour=Decimal(120), million_tokens=Decimal(5), run=Decimal("0.1")))

    value = estimate_value(LessonFacts(sightings=3, days=45, request_tokens=100, arms=((8, 8), (0, 8))), policy)

    # 2.5 sightings in 45 days are 5 in 90, and the gain is 9/10 - 1/10.
    assert float(value.inputs["recurrence"].value) == pytest.approx(1 - math.exp(-5))
    assert float(value.benefit) == pytest.approx(5 * 20 * 0.8)
    # Creation, verification, upkeep with one audit, 100 tokens on 18,000 requests, and misleading.
    assert float(value.cost) == pytest.approx(10 + 1.2 + (4 + 1.2) + 9 + 5)
    assert {name for name, item in value.inputs.items() if item.measured} == {"recurrence", "confidence"}


@given(st.integers(0, 500), st.none() | st.floats(0, 5000), st.integers(0, 10_000))
def test_estimate_value_is_monotonic_in_sightings_and_tokens(sightings, days, tokens):
    net = estimate_value(LessonFacts(sightings, days, tokens), Policy()).net

    assert estimate_value(LessonFacts(sightings + 1, days, tokens), Policy()).net > net
    assert estimate_value(LessonFacts(sightings, days, tokens + 1), Policy()).net < net


def test_estimate_value_does_not_mix_units():
    assert estimate_value(LessonFacts(2, 40), Policy(rates=Rates("hours"))).answer == "unknown"


def test_policy_pattern_has_four_answers(project):
    set_policy(project, forms="{correction: procedure}")
    run_observe(project, "Ran pytest", "review 1", "tests")
    lone = show_policy(project, "tests")
    run_observe(project, "Ran tox", "review 2", "tests")
    twice = show_policy(project, "tests")

    keys = ("form", "authority", "lifecycle")
    assert [lone[key]["answer"] for key in keys] == ["episode", "evidence", "waiting"]
    assert [twice[key]["answer"] for key in keys] == ["procedure", "instruction", "cache"]
    assert twice["value"]["answer"] == "worth keeping"
    assert not any(item["measured"] for item in twice["value"]["inputs"].values())
    assert (
        project.run_capkit("policy", "testz", "--json", status=2, rule="unknown-pattern").json["findings"][0]["fix"]
        == 'write "tests"'
    )


@pytest.mark.parametrize(("family", "capability"), [("tests", ""), ("fixing", "tests")])
def test_admit_measured_loss_requires_reason(project, agent, family, capability):
    project.write_rule("tests", RULE, "make check")
    record_usage(project, family, [15, 16, 14, 15, 17], capability)

    assert project.run_capkit("admit", "tests", "--reason", " ", "--json", status=1).rules == {"measured-loss"}
    assert agent.calls == 0
    project.run_capkit("admit", "tests", "--reason", "The auditors ask for it", status=0)

    body = project.snapshot().ledger.entries[-1].body
    assert body["reason"] == "The auditors ask for it"
    assert Decimal(body["prediction"]["net"]) < 0


def test_admit_unmeasured_loss_does_not_block(project):
    set_policy(project, value="{creation_minutes: 6000}")
    record_usage(project, "fixing", [2, 25, 3, 22, 4], "tests")
    record_usage(project, "tests", [15, 16, 14, 15, 17], "another")

    project.admit_rule("tests", RULE, "make check")

    answers = show_policy(project, "tests")
    assert (answers["value"]["answer"], answers["measured_loss"]) == ("not worth keeping", None)


def test_policy_review_reports_misses_without_writing(project):
    project.admit_rule("tests", RULE, "make check")
    project.admit_rule("port", OTHER, "8443")
    assert project.run_capkit("policy", "review", "--json", status=0).json["misses"] == []
    project.run_capkit("retire", "port", "--reason", "No staging server", status=0)
    record_usage(project, "tests", [15, 16, 14, 15, 17])
    for number in (1, 2):
        run_observe(project, "Ran pytest", f"run {number}", "tests")
    run_observe(project, "Used tabs", "review 1", "tabs")
    project.run_capkit("inbox", "drop", "tabs", "--reason", "A slip", status=0)
    run_observe(project, "Used tabs", "review 2", "tabs")
    head = project.run_git("rev-parse", "HEAD")

    item = project.run_capkit("policy", "review", "--json", status=0).json

    assert {(miss["kind"], miss["name"]) for miss in item["misses"]} == {
        ("soon-retired", "port"),
        ("still-recurring", "tests"),
        ("overrated", "tests"),
        ("dropped-then-recurring", "tabs"),
    }
    assert "net value" in item["misses"][0]["predicted"]
    assert len(item["suggestions"]) == 4
    assert (project.run_git("status", "--porcelain"), project.run_git("rev-parse", "HEAD")) == ("", head)
    assert show_policy(project, "tests")["form"]["answer"] == "tool"


def test_admit_damaged_telemetry_store_is_only_noted(project):
    project.write_rule("tests", RULE, "make check")
    store = project.repo.state_directory / "telemetry.sqlite"
    store.parent.mkdir(parents=True, exist_ok=True)
    store.write_bytes(b"not a database" * 100)

    result = project.run_capkit("admit", "tests", "--json", status=0)

    assert [(finding["rule"], finding["level"]) for finding in result.json["notes"]] == [("telemetry-store", "note")]
    assert project.get_states() == {"tests": "active"}
    assert store.read_bytes() == b"not a database" * 100
