"""The rounds after the first, and the caps that all of them share."""

from dataclasses import replace
from decimal import Decimal

import pytest

from capkit.audit.shards import read_shard
from tests.support.planted import SPEC, admit_all, write_guard, write_rule
from tests.support.shards import (
    clone_project,
    get_advice,
    list_combine_rules,
    list_results,
    run_later_rounds,
    run_shard_command,
    run_shards_in_clones,
)


@pytest.fixture
def first_two_rounds(small_library):
    """The files of the first two rounds."""
    first = run_shard_command(clone_project(small_library, "testing"), "1/1")
    return [first, run_shard_command(clone_project(small_library, "removing"), "1/1", "--after", first)]


def fail_calls(model, key, call_numbers):
    """Make the calls of the task `key` with `call_numbers` fail."""
    answer, prompts = model.answer, []

    def answer_or_fail(instructions, prompt):
        prompts.extend([prompt] if prompt.endswith(key) else [])
        return "failed" if prompt.endswith(key) and len(prompts) in call_numbers else answer(instructions, prompt)

    model.answer = answer_or_fail


def run_combine(project, *files):
    return project.run_capkit("audit", "--combine", *files, "--json").json


def test_combine_three_rounds_matches_unsharded_audit(small_library):
    unsharded = clone_project(small_library, "alone").run_capkit("audit", "--json", status=1).json
    files = run_later_rounds(small_library, run_shards_in_clones(small_library, 2), 2)

    report = run_combine(small_library, *files)

    assert list_results(report) == list_results(unsharded) and report["runs"] < 46
    assert [read_shard(file).runs for file in files[-2:]] == [2 + 46] * 2


@pytest.mark.parametrize("rerun", [False, True])
def test_combine_failed_confirmation_is_not_retried(small_library, model, first_two_rounds, rerun):
    machine = clone_project(small_library, "confirming")
    fail_calls(model, "dead", range(20, 26))
    for _ in range(1 + rerun):
        last = run_shard_command(machine, "1/1", "--after", *first_two_rounds)

    rows = {row["capability"]: row for row in run_combine(small_library, *first_two_rounds, last)["results"]}

    assert (rows["dead"]["action"], rows["harmful"]["action"]) == ("review", "retire")
    assert "passed only 19/25 without it" in rows["dead"]["reason"]


def test_combine_fresh_confirmation_counts_earlier_attempt(small_library, model, first_two_rounds):
    machine = clone_project(small_library, "confirming")
    fail_calls(model, "dead", range(20, 26))
    run_shard_command(machine, "1/1", "--after", *first_two_rounds)

    rows = run_combine(
        small_library, *first_two_rounds, run_shard_command(machine, "1/1", "--fresh", "--after", *first_two_rounds)
    )["results"]

    dead = next(row for row in rows if row["capability"] == "dead")
    assert dead["action"] == "retire" and dead["evidence"][-1]["earlier_attempts"] == 1


def test_combine_other_model_confirmation_retires_nothing(small_library, model, first_two_rounds):
    last = run_shard_command(clone_project(small_library, "confirming"), "1/1", "--after", *first_two_rounds)
    model.name, model.rates["dead"] = "model-2", 0.85
    report = run_combine(small_library, *first_two_rounds, last)
    assert get_advice(report)["dead"][1] != "retire"
    assert {record["model"] for row in report["results"] for record in row["evidence"]} == {"model-2"}


def test_combine_invalid_later_round_is_undecided(small_library, model, first_two_rounds, tmp_path):
    first, second = (
        run_shard_command(clone_project(small_library, f"machine {index}"), f"{index}/2", "--after", *first_two_rounds)
        for index in (1, 2)
    )
    capped = run_shard_command(
        clone_project(small_library, "capped"), "2/2", "--max-runs", 9, "--after", *first_two_rounds, status=3
    )
    other = run_shard_command(clone_project(small_library, "other"), "1/1", "--after", first_two_rounds[0])

    for files in (
        first_two_rounds,
        [*first_two_rounds, first],
        [first_two_rounds[0], first, second],
        [first_two_rounds[1], first, second],
    ):
        assert list_combine_rules(small_library, model, *files) == {"shard-missing"}
    assert list_combine_rules(small_library, model, *first_two_rounds, first, capped) == {"shard-unfinished"}
    assert list_combine_rules(small_library, model, first_two_rounds[0], other, first, second) == {"shard-mismatch"}
    for shard_name, files in (("1/2", first_two_rounds[:1]), ("1/1", [*first_two_rounds, first, second])):
        arguments = "--shard", shard_name, "--output", tmp_path / "next.json", "--after", *files
        assert small_library.run_capkit("audit", *arguments, "--json", status=2).rules == {"no-round"}
    model.deaf = True
    small_library.run_capkit("audit", "--combine", *first_two_rounds, first, second, status=3, rule="invalid")


def test_confirmation_round_without_removals_runs_nothing(project, model):
    write_rule(project, "useful", "This teaches use.", "use")
    admit_all(project)
    files = run_later_rounds(project, run_shards_in_clones(project, 1), 1)
    assert run_shard_command.last_output["runs"] == 0 and get_advice(run_combine(project, *files)) == {
        "useful": ("helps", "keep", {})
    }


CAPS = pytest.mark.parametrize("policy", ["max_runs: 130", "max_cost: 1.3"])


@pytest.fixture
def capped(small_library, model, monkeypatch, policy):
    """The whole audit takes more than the caps, and each of its commands less."""
    attempt = model.run_attempt
    monkeypatch.setattr(model, "run_attempt", lambda task: replace(attempt(task), cost=Decimal("0.01")))
    small_library.write("capkit.yaml", f"format: 1\nagents: [{SPEC}]\npolicy: {{{policy}}}\n")
    small_library.commit()
    return small_library


def run_round(project, name, count, *after, status=0):
    arguments = ("--after", *after) if after else ()
    shard_names = {f"{name} {index}": f"{index}/{count}" for index in range(1, count + 1)}
    return [
        run_shard_command(clone_project(project, machine), shard_name, *arguments, status=status)
        for machine, shard_name in shard_names.items()
    ]


@CAPS
@pytest.mark.parametrize("rounds", [1, 3])
def test_shard_caps_limit_total_spending(capped, model, rounds):
    files = run_round(capped, "testing", 2)
    if rounds == 3:
        files += run_round(capped, "removing", 1, *files)
        files += run_round(capped, "confirming", 2, *files, status=3)

    result = capped.run_capkit("audit", "--combine", *files, status=3)

    assert 120 < model.calls <= 130 and "part of the whole audit's" in result.output


def test_confirmation_round_budget_covers_activation(project, model):
    model.rates["k0"] = 1
    project.write("AGENTS.md", "".join(f"# Part {number}\n\nThis teaches k{number}.\n\n" for number in range(9)))
    project.run_capkit("import", status=0)
    for capability in project.snapshot().built:
        write_guard(project, capability.id, capability.text.split()[-1].rstrip("."))
    project.commit()
    unsharded = clone_project(project, "alone").run_capkit("audit", "--json", status=1).json
    project.write("capkit.yaml", f"format: 1\nagents: [{SPEC}]\npolicy: {{max_runs: {unsharded['runs'] * 5 // 4}}}\n")
    project.commit()

    files = run_round(project, "testing", 1)
    files += run_round(project, "removing", 1, *files)
    files += run_round(project, "confirming", 2, *files)

    assert run_combine(project, *files, "--share-caps")["results"] == unsharded["results"]


def test_shard_max_runs_option_is_divided(small_library):
    run_shard_command(small_library, "1/2", "--max-runs", 20, status=3, rule="unfinished")
    assert run_shard_command.last_output["runs"] == 11
