import io
import re

import pytest
from rich.console import Console

from capkit.cli.replay_output import render_progress
from capkit.replay.comparison import ReplaySettings, plan_guard_comparisons
from capkit.replay.runner import Replayer
from tests.support.replay import PROMPT, RULE, get_instructions


def test_result_output_has_counts_interval_cost_and_samples(api):
    outcome = api.project.run_capkit("test", "run-tests", status=0)

    assert outcome.stderr == ""
    lines = outcome.stdout.splitlines()
    assert re.fullmatch(r"    per run, with against without: \d+ against \d+ tokens.*", lines.pop(5))
    assert lines[:6] == [
        "Estimate: 6 to 120 runs, price not known yet (cap 5,000,000 input or 1,000,000 output tokens).",
        "run-tests: helps",
        "  guard main on openai:stub",
        f'    with     ##########   3/3  "{RULE}"',
        '    without  ..........   0/3  "I do not know."',
        "    gain +100 points (95% interval +8 to +100), 6 runs, cost unknown",
    ]


@pytest.mark.parametrize(
    ("check", "arguments", "verdict", "runs", "status"),
    [
        ({"not_contains": "make check"}, (), "harms", 6, 1),
        ({"contains": "never said"}, (), "no-effect", 20, 1),
        ({"contains": "make check"}, ("--trials", 2), "inconclusive", 4, 3),
        ({"contains": "make check"}, ("--trials", 7), "helps", 14, 0),
    ],
)
def test_exit_status_matches_verdict(api, check, arguments, verdict, runs, status):
    api.write_guard(check)

    row = api.run_test(*arguments, status=status)

    assert (row["capability"], row["verdict"], row["runs"]) == ("run-tests", verdict, runs)
    assert ("more_runs" in row) == (verdict == "inconclusive")


@pytest.mark.parametrize(("forbidden", "verdict"), [("pytest", "helps"), ("make check", "harms")])
def test_counterexample_regression_is_harm(api, forbidden, verdict):
    api.write_guard({"not_contains": forbidden}, name="other", kind="counterexample")

    assert api.run_test()["verdict"] == verdict


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        ("cat AGENTS.md; echo make check", "helps"),
        ("grep -v make AGENTS.md; grep -q make AGENTS.md || echo make check", "harms"),
        ("false", "invalid"),
    ],
)
def test_verdict_several_agents_needs_one_gain_and_no_harm(api, second, verdict):
    api.configure("openai:stub", f"command:{second}")

    assert api.run_test()["verdict"] == verdict


def test_replay_capability_without_guard_is_reported(api):
    api.write_rule("Be helpful.", name="helpful")

    assert "because they have no guard: helpful" in api.project.run_capkit("test", status=0).stdout
    assert api.project.run_capkit("test", "helpful", "--json", status=1).rules == {"no-guard"}


@pytest.mark.parametrize(
    ("arguments", "rule", "status"),
    [
        (["--agent", "opnai:x"], "bad-agent", 2),
        (["nothing"], "unknown-capability", 2),
        (["--trials", 9999], "over-cap", 1),
    ],
)
def test_replay_invalid_request_runs_no_trial(api, stub, arguments, rule, status):
    assert api.project.run_capkit("test", "--json", *arguments, status=status).rules == {rule}
    assert not stub.requests


def test_estimate_uses_stored_prices_without_running(api, stub):
    api.configure("openai:gpt-4o")
    assert api.project.run_capkit("test", "--estimate", "--json").json["estimate"]["most_cost"] is None
    assert not stub.requests
    cost = api.run_test(status=0)["cost"]

    assert api.project.run_capkit("test", "--estimate", "--json").json["estimate"]["least_cost"] == pytest.approx(cost)


@pytest.mark.parametrize(
    ("judge", "check", "price"),
    [
        (None, {"contains": "make check"}, "free"),
        (None, {"judge": "It names make check."}, "free"),
        ("openai:gpt-4o", {"contains": "make check"}, "free"),
        ("openai:gpt-4o", {"judge": "It names make check."}, "price not known yet (cap $25.00)"),
    ],
)
def test_estimate_local_model_is_free_without_paid_judge(api, judge, check, price):
    api.configure("local", judge=judge)
    api.write_guard(check)

    assert api.project.run_capkit("test", "--estimate", status=0).stdout == f"Estimate: 6 to 120 runs, {price}.\n"


def test_trials_command_shows_one_trial(api):
    api.run_test(status=0)
    failed = api.list_trials("run-tests", "--failed")
    passed = next(trial for trial in api.list_trials() if trial["outcome"] == "pass")

    assert [trial["arm"] for trial in failed] == ["without"] * 3
    assert "Failed check\n  contains: make check" in api.project.run_capkit("trials", failed[0]["id"]).stdout
    opened = api.project.run_capkit("trials", passed["id"], "--json").json
    assert (opened["prompt"], opened["instructions"], opened["answer"]) == (PROMPT, {"system message": RULE}, RULE)
    assert api.project.run_capkit("trials", "9" * 30, "--json", status=2).rules == {"unknown-trial"}


def test_output_escapes_control_characters_in_answer(api, stub):
    stub.reply = lambda request: get_instructions(request) or "\x1b[2J\x1b]0;title\x07"

    output = [api.project.run_capkit(*command).output for command in (["test"], ["trials"], ["trials", 2])]

    assert all("\\x1b[2J" in text and "\x1b" not in text for text in output)


def test_progress_shows_current_counts(api, stub):
    snapshot, runs, frames, honest = api.project.snapshot(), [], io.StringIO(), stub.reply
    stub.reply = lambda request: Console(file=frames, width=100).print(render_progress(runs[-1])) or honest(request)
    comparisons = plan_guard_comparisons(snapshot.get_capability("run-tests"), (), ["openai:stub"])

    Replayer(snapshot.tree, snapshot.config, ReplaySettings(jobs=1), runs.append).run_comparisons(comparisons)

    assert "Checking the harness" in frames.getvalue()
    assert "run-tests/main  with ########## 2/2  without .......... 0/2" in frames.getvalue()


@pytest.mark.parametrize(
    ("script", "statuses", "status"),
    [
        ("cat AGENTS.md", ["ok", "ok", "ok", "ok"], 0),
        ("exit 1", ["undecided", "skipped", "skipped", "skipped"], 3),
        ("echo Hello", ["ok", "undecided", "skipped", "skipped"], 3),
        ('cat AGENTS.md >> "$NOTES"; cat "$NOTES"', ["ok", "ok", "undecided", "skipped"], 3),
        ('case "$PROMPT" in *port*) mkdir "$NOTES" || { rmdir "$NOTES"; exit 0; };; esac; cat AGENTS.md', None, 1),
    ],
)
def test_doctor_names_failed_stage(harness, script, statuses, status):
    harness.configure_script_agent(script)

    checks = harness.project.run_capkit("doctor", "--json", "--jobs", 1, status=status).json["checks"]

    result = {check["check"]: check["status"] for check in checks}
    assert (result["keys"], result["hooks"]) == ("ok", "note")
    stages = [result[name] for name in ("reachable", "delivered", "separated", "a/a")]
    assert stages == (statuses or ["ok", "ok", "ok", "error"])


def test_sample_long_answer_shows_matching_excerpt(api, stub):
    stub.reply = lambda request: "Let me think about that. " * 9 + get_instructions(request)

    assert "`make check`" in api.project.run_capkit("test", status=0).stdout
