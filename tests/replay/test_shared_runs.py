"""Guards on one task share runs, grades of stored runs, and a canary."""

import contextlib
import json
import re
import sqlite3

import pytest

from capkit.agents.registry import create_agent
from capkit.replay.store import get_trial_store_path
from capkit.storage import hash_json
from tests.support.api_stub import HttpReply
from tests.support.planted import admit_all
from tests.support.replay import PROMPT, get_instructions, is_canary

RECEIPTS = "evidence:\n  receipts:\n" + "".join(
    f"    - {{kind: correction, source: run {index}, note: Slow}}\n" for index in (1, 2)
)


@pytest.fixture
def signed_api(api):
    """`api`, with its configuration in the ledger so that it can admit."""
    api.project.run_capkit("configure", "--reason", "Use the stub", status=0)
    return api


def add_rules(harness, count, contract=""):
    for index in range(count):
        harness.write_rule(f"Say word{index}.", contract, name=f"rule{index}")
        harness.write_guard({"contains": f"word{index}."}, of=f"rule{index}")


def run_all(harness, status):
    rows = harness.project.run_capkit("test", "--json", status=status).json["results"]
    return {row["capability"]: row["guards"][0] for row in rows}


def test_test_two_guards_on_one_task_count_runs_once(api, stub):
    api.write_guard({"contains": "Run the tests"}, name="second")

    row = api.run_test(status=0)

    assert ([guard["runs"] for guard in row["guards"]], row["runs"], len(stub.requests)) == ([6, 6], 6, 2 + 6)
    assert len(api.list_trials()) == 2 + 6
    assert len(api.list_trials("run-tests", "--failed")) == 6
    details = api.project.run_capkit("trials", 3, "--json", status=0).json
    assert [item["guard"] for item in details["also_graded_for"]] == ["run-tests/second"]


@pytest.mark.usefixtures("signed_api")
def test_test_many_rules_on_one_task_use_masks_and_admit_does_not(api, stub):
    add_rules(api, 9, RECEIPTS)

    guards = run_all(api, 0)

    assert {(guard["verdict"], guard["masked"]) for guard in guards.values()} == {("helps", 10)}
    assert len(stub.requests) == 2 + 24
    [guard] = api.project.run_capkit("admit", "rule0", "--json", status=0).json["results"][0]["guards"]
    assert ("masked" in guard, guard["new_runs"]) == (False, 6)


@pytest.mark.parametrize(
    ("check", "new_runs"),
    [({"regex": "make.check"}, 0), ({"diff": {"path": "notes.txt", "added": "make"}}, 0), ({"file": "made"}, 6)],
)
def test_test_added_check_regrades_stored_runs_where_evidence_decides(harness, check, new_runs):
    harness.configure_script_agent("cat AGENTS.md | tee notes.txt; grep -q make notes.txt && touch made; echo done")
    harness.run_test(status=0)
    harness.write_guard(check)

    row = harness.run_test(status=0)

    assert (row["with"], row["without"], row["new_runs"], row["earlier_attempts"]) == ([3, 3], [0, 3], new_runs, 1)


def test_test_added_judge_check_pays_only_for_judge(api, stub):
    agent = stub.reply
    stub.reply = lambda request: (
        ("pass" if "make check" in json.loads(request.prompt)["answer"] else "fail")
        if request.body["model"] == "judge"
        else agent(request)
    )
    api.configure("openai:stub", judge="openai:judge")
    api.run_test(status=0)
    api.write_guard({"judge": "It names the target."})

    for judge_calls in (1 + 6, 1):
        stub.requests.clear()
        assert api.run_test(status=0)["without"] == [0, 3]
        assert sorted(request.body["model"] for request in stub.requests) == ["judge"] * judge_calls + ["stub"] * 2


def test_store_diff_with_secret_is_neither_stored_nor_regraded(harness):
    key = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"
    harness.configure_script_agent(f"grep make AGENTS.md || echo token={key} > notes.txt; cat AGENTS.md; echo done")
    harness.run_test(status=0)
    harness.write_guard({"not": {"diff": {"added": "token=ghp_"}}})

    row = harness.run_test(status=0)

    assert (row["with"], row["without"], row["new_runs"]) == ([3, 3], [0, 3], 3)
    assert not any(
        key.encode() in path.read_bytes() for path in get_trial_store_path(harness.project.repo).parent.iterdir()
    )


def test_test_run_checks_of_one_task_do_not_see_each_other(harness):
    harness.configure_script_agent("cat AGENTS.md > notes.txt; cat AGENTS.md; echo done")
    harness.write_guard({"run": "grep make notes.txt && rm notes.txt"})
    harness.write_guard({"run": "grep check notes.txt && rm notes.txt"}, name="second")

    row = harness.run_test(status=0)

    assert ([guard["with"] for guard in row["guards"]], harness.calls) == ([[3, 3]] * 2, 2 + 6)


def test_test_broken_guard_leaves_other_guards_on_task_valid(api):
    add_rules(api, 1)
    api.write_guard({"max_tool_calls": 1}, {"diff": "a"}, of="rule0")

    for new_runs in (6, 0):
        guards = run_all(api, 3)
        assert guards["rule0"]["verdict"] == "invalid"
        assert (guards["run-tests"]["verdict"], guards["run-tests"]["new_runs"]) == ("helps", new_runs)


def test_canary_undelivered_rule_is_invalid_alone(api, stub):
    add_rules(api, 3)
    stub.reply = lambda request: re.sub(r"Say word1\.\s+The release .*", "", get_instructions(request)) or "No idea."

    guards = run_all(api, 3)

    assert {name: guard["trouble"] for name, guard in guards.items() if guard["verdict"] != "helps"} == {
        "rule1": "undelivered"
    }
    assert sum(map(is_canary, stub.requests)) == 1 + 3 + 1


def test_canary_agent_that_repeats_one_codename_delivers_all(api, stub):
    add_rules(api, 3)
    echo = stub.reply
    stub.reply = lambda request: (
        next(iter(re.findall(r"codename is \w+", request.system)), "No idea.") if is_canary(request) else echo(request)
    )

    assert {guard["verdict"] for guard in run_all(api, 0).values()} == {"helps"}


@pytest.mark.parametrize("trouble", ["undelivered", "leak", "outage"])
def test_masks_broken_harness_is_invalid_for_every_rule(api, stub, trouble):
    rules = [f"Before every push, run the whole of suite {index} with the flag word{index}." for index in range(6)]
    add_rules(api, 6)
    for index, rule in enumerate(rules):
        api.write_rule(rule, name=f"rule{index}")
    echo = stub.reply
    task_reply = "\n".join(rules) if trouble == "leak" else HttpReply(400, {"error": {"message": "no"}})
    stub.reply = lambda request: (
        "No." if trouble == "undelivered" else echo(request) if is_canary(request) else task_reply
    )

    guards = run_all(api, 3)

    assert {(guards[f"rule{index}"]["verdict"], guards[f"rule{index}"]["trouble"]) for index in range(6)} == {
        ("invalid", trouble)
    }


@pytest.mark.usefixtures("signed_api")
def test_admit_and_gate_cheaper_rule_is_accepted(api, stub):
    def reply(request):
        text = get_instructions(request) or "No idea."
        usage = {"prompt_tokens": 100, "completion_tokens": 40 if "make check" in text else 100}
        return HttpReply(200, {"choices": [{"message": {"content": f"{text} Done."}}], "usage": usage})

    stub.reply = reply
    project = api.project
    project.run_git("switch", "-qc", "change")
    api.write_rule(contract=RECEIPTS)
    api.write_guard({"contains": "Done."})

    text = project.run_capkit("admit", "run-tests", status=0).stdout

    assert "run-tests: cheaper" in text and "140 against 200 tokens" in text
    [result] = project.snapshot().ledger.entries[-1].body["results"]
    assert (result["verdict"], result["saving"]) == ("cheaper", {"metric": "tokens", "fraction": 0.5})
    [row] = project.run_capkit("gate", "--base", "main", "--json", status=0).json["results"]
    assert (row["verdict"], row["guards"][0]["per_run"]["without"]["tokens"]) == ("cheaper", 200)


@pytest.mark.usefixtures("signed_api")
def test_admit_rule_that_skips_task_is_refused(api, stub):
    def reply(request):
        text = get_instructions(request) or "No idea."
        usage = {"prompt_tokens": 100, "completion_tokens": 1 if "make check" in text else 100}
        return HttpReply(200, {"choices": [{"message": {"content": text}}], "usage": usage})

    stub.reply = reply
    api.write_rule(contract=RECEIPTS)
    api.write_guard({"not_contains": "pytest"})

    assert api.project.run_capkit("admit", "run-tests", "--json", status=1).rules == {"unproven-saving"}


@pytest.mark.usefixtures("signed_api")
def test_admit_pooled_rule_records_what_verdict_covers(api):
    api.write_rule(contract=f"verdict: pooled\n{RECEIPTS}")
    api.write_guard({"contains": "make check"}, name="push", prompt="What comes before a push?")
    api.write_guard({"not_contains": "pytest"}, name="easy", prompt="Say hello.")

    text = api.project.run_capkit("admit", "run-tests", status=0).stdout

    assert "pooled over easy, main, push on openai:stub: helps (95% interval" in text
    results = api.project.snapshot().ledger.entries[-1].body["results"]
    assert [result["pooled"] for result in results] == [["run-tests/easy", "run-tests/main", "run-tests/push"]] * 3


@pytest.mark.usefixtures("signed_api")
def test_admit_neighbours_on_candidates_task_reuse_its_runs(api, stub):
    add_rules(api, 8)
    admit_all(api.project)
    api.write_rule("Say newword.", RECEIPTS, name="new")
    api.write_guard({"contains": "newword"}, of="new")

    api.project.run_capkit("admit", "new", status=0)

    # Two more runs with the candidate complete the screen of all nine neighbours.
    assert len(stub.requests) == 2 + 6 + 2


def test_store_series_of_earlier_release_is_continued(api):
    api.run_test(status=0)
    digest = api.project.snapshot().get_capability("run-tests").guards[0].digest
    with contextlib.closing(sqlite3.connect(get_trial_store_path(api.project.repo))) as database, database:
        identity = create_agent("openai:stub").get_identity()
        query = "SELECT series.id, text FROM series JOIN texts ON instr(given, digest) WHERE prompt = ?"
        for series_id, text in database.execute(query, [json.dumps(PROMPT)]).fetchall():
            key = hash_json(["author", hash_json([[identity], digest, PROMPT, json.loads(text), None, None]), ""])
            database.execute("UPDATE series SET key = ? WHERE id = ?", (key, series_id))
        database.executescript(
            "UPDATE trials SET body = json_remove(body, '$.grades', '$.evidence', '$.grader_version');"
            f"UPDATE attempts SET series = replace(series, ' {digest}', ''); DROP TABLE labels; PRAGMA user_version = 1"
        )

    row = api.run_test(status=0)

    assert (row["with"], row["without"], row["new_runs"], row["earlier_attempts"]) == ([3, 3], [0, 3], 0, 0)


def test_admit_cap_before_failing_neighbour_has_verdict_is_undecided(api):
    api.write_guard({"contains": "make check"}, {"not_contains": "newword"})
    api.configure("openai:stub", max_runs=11)
    api.project.run_capkit("configure", "--reason", "Lower the cap", status=0)
    admit_all(api.project)
    api.write_rule("Say newword.", RECEIPTS, name="new")
    api.write_guard({"contains": "newword"}, of="new", prompt="Say a word.")

    api.project.run_capkit("admit", "new", status=3, rule="inconclusive")
    api.project.run_capkit("admit", "new", status=1, rule="harms-neighbour")
