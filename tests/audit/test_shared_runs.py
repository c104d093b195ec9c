"""Audits of many rules that share tasks."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import pytest

from capkit.agents.protocol import AgentError
from capkit.audit.criteria import SCREEN_TEST, get_confirmation_test, get_gate_test
from capkit.library.config import Config
from capkit.replay.store import iter_stored_trials
from capkit.transcripts.events import Usage
from tests.support.audit_simulation import count_audit_errors, plan_error_rules
from tests.support.planted import (
    PlantedRule,
    admit_all,
    forge_audit_retirement,
    plan_noisy_rules,
    plan_rules,
    plan_sixty_rules,
    plant_rules,
    write_guard,
    write_rule,
)
from tests.support.simulation import SUBJECT


def count_states(project, rules):
    return Counter((rules[name].name.partition("-")[0], state) for name, state in project.get_states().items())


def compute_acceptance(test, pass_rate):
    """Return the exact probability that `test` accepts, from every path through it."""
    undecided, accepted = {(0, 0): 1.0}, 0.0
    while undecided:
        after = Counter()
        for (passes, trials), probability in undecided.items():
            after[passes + 1, trials + 1] += probability * pass_rate
            after[passes, trials + 1] += probability * (1 - pass_rate)
        accepted += sum(probability for counts, probability in after.items() if test.decide_acceptance(*counts))
        undecided = {counts: value for counts, value in after.items() if test.decide_acceptance(*counts) is None}
    return accepted


def test_confirmation_test_exact_rates_match_manual():
    test = get_confirmation_test(SUBJECT, Config())
    assert compute_acceptance(test, 0.9) <= 0.05
    rates = [round(compute_acceptance(test, rate), 3) for rate in (0.8, 0.9, 0.95, 0.97, 1)]
    assert (test.min_trials, rates) == ((46, 61, 74, 87, 99, 111), [0.0, 0.05, 0.573, 0.902, 1])


def test_confirmation_test_small_margin_raises_required_rate():
    subject = replace(SUBJECT, contract={**SUBJECT.contract, "margin": 0.05})
    assert compute_acceptance(get_confirmation_test(subject, Config()), 0.95) <= 0.05


@pytest.mark.parametrize("guard_count", [1, 22, 500])
def test_gate_test_exact_rates_hold_over_all_guards(guard_count):
    test = get_gate_test(SUBJECT, Config(), guard_count)
    assert compute_acceptance(test, 0.8) <= 0.05
    assert compute_acceptance(test, 0.95) ** guard_count >= 0.98
    assert compute_acceptance(test, 0.97) ** guard_count >= 0.9995


def test_screen_test_exact_rates_separate_noise_from_need():
    assert compute_acceptance(SCREEN_TEST, 0.97) > 0.998 and compute_acceptance(SCREEN_TEST, 0.3) < 0.05


def test_audit_sixty_rules_on_three_tasks_takes_at_most_330_runs(project, model, audit, apply_and_gate):
    rules = plant_rules(project, model, plan_sixty_rules(), 3)

    apply_and_gate()

    assert audit.document["runs"] <= 330
    assert count_states(project, rules) == {
        ("useful", "active"): 20,
        ("commitment", "active"): 6,
        ("twin", "active"): 6,
        ("twin", "retired"): 6,
        ("dead", "retired"): 16,
        ("harmful", "retired"): 6,
    }
    assert (audit.rows["twin-0-a"]["verdict"], audit.rows["twin-0-b"]["heirs"]) == ("helps", {"main": "twin-0-a"})


def test_audit_and_gate_noisy_imported_rules_take_at_most_600_runs(project, model, audit):
    rules = plant_rules(project, model, plan_noisy_rules(), 2, imported=True)
    project.run_git("switch", "-qc", "audit")
    advice = audit(status=1)
    calls = model.calls

    assert audit("--apply", status=0) == advice and model.calls == calls + 2
    project.run_capkit("gate", "--base", "main", status=0)

    states = count_states(project, rules)
    assert model.calls <= 600 and states["dead", "retired"] >= 17 and states["useful", "active"] >= 12
    assert states["useful", "retired"] == states["ignored", "retired"] == 0
    assert Counter(rules[name].name[:7] for name, row in audit.rows.items() if row["diagnosis"] == "ignored") == {
        "ignored": 8
    }


@pytest.mark.parametrize("applies", [True, False])
def test_audit_cost_cap_each_command_settles_rules(project, model, audit, monkeypatch, applies):
    rules = plant_rules(project, model, plan_rules("useful", 12, 1, 0) + plan_rules("dead", 12, 1, 1), 3)
    run_attempt = model.run_attempt
    monkeypatch.setattr(model, "run_attempt", lambda task: replace(run_attempt(task), cost=Decimal("0.25")))
    arguments, unsettled_counts = ["--apply"] * applies, [len(rules)]

    while unsettled_counts[-1]:
        audit(*arguments)
        assert audit.document["known_cost"] <= 25 and len(audit.document["not_reached"]) < unsettled_counts[-1]
        unsettled_counts.append(len(audit.document["not_reached"]))
        assert not applies or count_states(project, rules)["dead", "retired"]

    audit("--apply", status=0)
    assert len(unsettled_counts) > 2 and count_states(project, rules) == {
        ("useful", "active"): 12,
        ("dead", "retired"): 12,
    }
    assert applies or audit.document["runs"] == 2


def test_audit_cap_during_confirmation_applies_confirmed_and_continues_others(project, model, audit):
    rules = plant_rules(project, model, plan_rules("dead", 4, 1, 1), 1)
    passes, failure_calls = model.passes, (60, 62, 64, 66)
    model.passes = lambda text, key: passes(text, key) and not (key == "dead0" and model.calls in failure_calls)

    assert audit("--apply", "--max-runs", 110, status=3)["dead-dead0"] == "review"
    assert (count_states(project, rules)["dead", "retired"], audit.document["not_reached"]) == (3, ["dead-dead0"])

    assert audit("--apply", "--max-runs", 110, status=0) == {"dead-dead0": "retire"}
    assert audit.rows["dead-dead0"]["evidence"][-1]["without"] == [95, 99] and audit.document["runs"] < 60


def test_audit_small_budget_starts_with_most_tokens_per_run(project, model, audit):
    rules = plan_rules("dead", 8, 1, 1)
    rules[1::2] = [rule._replace(text=f"A much longer version of {rule.text}") for rule in rules[1::2]]
    plant_rules(project, model, rules, 2)

    advice = audit("--max-runs", 100, status=3)

    assert {name for name, action in advice.items() if action == "retire"} == {rule.name for rule in rules[1::2]}


@pytest.mark.parametrize("count", [1, 4])
def test_audit_rule_that_lowers_cost_is_kept(project, model, audit, monkeypatch, count):
    plant_rules(project, model, plan_rules("dead", count, 1, 1), 1)
    run_attempt, noise = model.run_attempt, random.Random(0)

    def run_metered_attempt(task):
        tokens = noise.randint(900, 1100) * (1 if "teaches dead0." in task.instructions else 2)
        return replace(run_attempt(task), usage=Usage(input=100, output=tokens))

    monkeypatch.setattr(model, "run_attempt", run_metered_attempt)

    advice = audit()

    assert (advice["dead-dead0"], audit.rows["dead-dead0"]["verdict"]) == ("keep", "cheaper")
    assert ("retire" in advice.values()) == (count > 1)


def test_audit_three_duplicates_on_one_task_keeps_one(project, model, apply_and_gate):
    twins = [PlantedRule(f"twin-{side}", f"Twin {side} teaches t.", "t") for side in "abc"]
    plant_rules(project, model, [*twins, *plan_rules("useful", 3, 1, 0)], 1)

    advice = apply_and_gate()

    assert [advice[rule.name] for rule in twins] == ["keep", "retire", "retire"]


def test_audit_guard_decided_by_other_rule_moves_to_that_rule(project, model, audit, apply_and_gate):
    idle = PlantedRule("idle", "Be brief.", "useful0")
    plant_rules(project, model, [idle, *plan_rules("useful", 3, 1, 0)], 1)

    assert Counter(apply_and_gate().values()) == {"keep": 3, "retire": 1}
    assert audit.rows["idle"]["heirs"] == {"main": "useful-useful0"}


def test_audit_rules_hidden_by_harmful_rule_on_same_task_are_measured_again(project, model, apply_and_gate):
    harmful = PlantedRule("harmful", "It spoils h.-spoils useful0.-spoils dead0.", "h", 1, 1)
    plant_rules(project, model, [harmful, *plan_rules("useful", 2, 1, 0), *plan_rules("dead", 2, 1, 1)], 1)

    advice = apply_and_gate()

    assert {name for name, action in advice.items() if action == "keep"} == {"useful-useful0", "useful-useful1"}
    assert Counter(advice.values()) == {"keep": 2, "retire": 3}


@pytest.mark.parametrize("fault", ["down", "deaf", "errors", "leak"])
def test_audit_broken_harness_on_shared_task_is_invalid(project, model, audit, fault):
    rules = plan_rules("dead", 4, 1, 1)
    rules[0] = rules[0]._replace(text="Whenever a migration touches the billing schema, it teaches dead0.")
    plant_rules(project, model, rules, 1)
    answer = model.answer

    def answer_with_fault(instructions, prompt):
        text = answer(instructions, prompt)
        model.down = fault == "down" or (fault == "errors" and model.calls > 40)
        return f"{text} {rules[0].text}" if fault == "leak" and "codename" not in prompt else text

    model.answer, model.deaf = answer_with_fault, fault == "deaf"

    assert set(audit("--apply", status=3).values()) == {"review"}
    assert {item["rule"] for item in audit.document["findings"]} == {"invalid"}
    assert set(project.get_states().values()) == {"active"}


def test_audit_reruns_do_not_confirm_despite_retried_errors(project, model, audit, monkeypatch):
    plant_rules(project, model, plan_rules("dead", 1, 1, 1), 1)
    run_attempt, calls = model.run_attempt, itertools.count()

    def run_failing_attempt(task):
        if model.calls > 22 and next(calls) % 2:
            raise AgentError("it timed out", "wait", retry=True)
        return run_attempt(task)

    monkeypatch.setattr(model, "run_attempt", run_failing_attempt)

    assert [audit(status=3) for _ in range(3)] == [{"dead-dead0": "review"}] * 3
    stored = [item for item in iter_stored_trials(project.repo) if item.label.question == "confirm"]
    assert len(stored) > 15 and all(item.number is None for item in stored)


def test_audit_out_of_order_answers_keep_error_rates(project, model):
    plant_rules(project, model, plan_error_rules(), 1)

    wrong, totals = count_audit_errors(project, model, range(2))

    # A rate of 5% stays within this bound 97 times in 100. `benchmarks.audit --errors` has enough seeds to measure it.
    assert {key: count for key, count in wrong.items() if count > 1 + totals[key] // 10} == {}
    assert wrong["useful", "retire"] == wrong["spoiled", "retire"] == wrong["twin", "both retired"] == 0


@pytest.mark.parametrize("change", ["agent", "library", "unrelated"])
def test_audit_unfinished_confirmation_keeps_passes_only_for_same_inputs(project, model, audit, change):
    model.rates["easy"] = 1
    write_rule(project, "rule", "This teaches easy.", "easy")
    project.write_rule("note", "Be brief.")
    admit_all(project)
    audit("rule", "--max-runs", 62, status=3, rule="unfinished")
    if change == "agent":
        model.get_identity = lambda: "another version"
    elif change == "library":
        project.run_capkit("retire", "note", "--reason", "Not needed", status=0)
    else:
        write_rule(project, "other", "This teaches other.", "other")
        admit_all(project)

    assert audit("rule", status=1) == {"rule": "retire"}

    series = Counter(item.series for item in iter_stored_trials(project.repo) if item.label.question == "confirm")
    assert series[max(series)] == (6 if change == "unrelated" else 46)


def test_audit_and_gate_harm_from_unmet_when_retires_nothing(project, model, audit):
    project.write_rule("avoid", "Avoid new dependencies, and pin those that you add.")
    write_guard(project, "avoid", "pin", extra="when:\n  - contains: added\n")
    admit_all(project)
    answer, outcomes = model.answer, itertools.cycle(["added, done", "added, done", "added, unpinned"])

    def answer_task(instructions, prompt):
        if "codename" in prompt:
            return answer(instructions, prompt)
        return "used the standard library" if "Avoid" in instructions else next(outcomes)

    model.answer = answer_task

    assert audit(status=0) == {"avoid": "review"} and "`when` does not hold" in audit.rows["avoid"]["reason"]
    project.run_git("switch", "-qc", "forged")
    forge_audit_retirement(project, "avoid")
    assert project.run_capkit("gate", "--base", "main", "--json", status=1).rules == {"unproven-retirement"}


def test_audit_apply_records_guard_of_ignored_rule(project, model, audit):
    plant_rules(project, model, plan_rules("ignored", 3, 0.3, 0.3), 1, imported=True)

    audit("--apply", status=0)

    assert ("inconclusive", "ignored") in {(row["verdict"], row["diagnosis"]) for row in audit.rows.values()}
    assert project.run_git("status", "--porcelain") == ""


def test_audit_estimate_after_cap_omits_measured_tasks(project, model, audit):
    plant_rules(project, model, plan_rules("dead", 4, 1, 1), 1)
    audit("--max-runs", 50, status=3, rule="unfinished")

    estimate = project.run_capkit("audit", "--estimate", "--json", status=0).json["estimate"]

    audit(status=1, message='"action": "retire"')
    assert audit.document["runs"] <= estimate["expected_runs"] <= 75


@pytest.mark.parametrize(("failure_count", "action", "counts"), [(6, "review", [0, 6]), (2, "retire", [72, 74])])
def test_audit_outage_during_confirmation_keeps_its_failures(project, model, audit, failure_count, action, counts):
    plant_rules(project, model, plan_rules("dead", 2, 1, 1), 1)
    passes, first_call = model.passes, 33

    def fail_before_outage(text, key):
        model.down = model.calls >= first_call + 20
        return passes(text, key) and not (key == "dead0" and 0 <= model.calls - first_call - 3 < failure_count)

    model.passes = fail_before_outage
    assert set(audit(status=3).values()) == {"review"}
    model.passes, model.down = passes, False

    assert audit(status=1) == {"dead-dead0": action, "dead-dead1": "retire"}
    assert audit.rows["dead-dead0"]["evidence"][-1]["without"] == counts
