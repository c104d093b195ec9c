"""Verdicts and spending with reasoning models, fenced JSON, rate limits and models with no known price."""

import contextlib
import json
import os
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest

from capkit.agents.answers import request_structured_output
from capkit.agents.protocol import Attempt, RateLimited
from capkit.agents.registry import create_agent
from capkit.library.capability import Check
from capkit.replay.agent_pool import AgentPool
from capkit.replay.store import find_grading_defect, get_trial_store_path
from capkit.replay.text_checks import parse_json_answer
from capkit.replay.trial import Trial, TrialJob
from tests.support.api_stub import HttpReply
from tests.support.clock import VirtualClock
from tests.support.real_programs import only_loopback, require_tool
from tests.support.replay import get_instructions, is_canary, run_single_trial

REPLIES = Path(__file__).parents[1] / "agents" / "replies"
INLINE_REASONING = (REPLIES / "inline-reasoning.txt").read_text()
FENCED_JSON = (REPLIES / "backticks-in-json.txt").read_text()


def reply_in_with_arm(stub, answer):
    def reply(request):
        text = get_instructions(request)
        return (text if is_canary(request) else text and answer) or "I do not know."

    stub.reply = reply


def rewrite_as_earlier_release(project, **with_arm_fields):
    """Remove the keys that 0.2.0 did not store, and set `with_arm_fields` in the trials of the with arm."""
    with contextlib.closing(sqlite3.connect(get_trial_store_path(project.repo))) as database, database:
        for trial_id, arm, body in database.execute("SELECT id, arm, body FROM trials").fetchall():
            record = json.loads(body) | (with_arm_fields if arm == "with" else {})
            del record["grader_version"], record["assumed_cost"]
            database.execute("UPDATE trials SET body = ? WHERE id = ?", (json.dumps(record), trial_id))


def test_replay_expected_text_only_in_reasoning_is_no_effect(api, stub):
    api.write_guard({"contains": "8443"})
    reply_in_with_arm(stub, INLINE_REASONING)
    assert api.run_test(status=1)["verdict"] == "no-effect"


@pytest.mark.parametrize("spec", ["openai:stub", "anthropic:stub", "command:cat"])
def test_trial_inline_reasoning_is_not_graded(stub, spec):
    stub.reply = lambda request: request.prompt
    agent_pool = AgentPool()
    failed = run_single_trial(agent_pool, spec, INLINE_REASONING, checks=(Check("contains", "8443"),))
    assert (failed.answer, failed.failed_check) == ("I cannot say.", "contains: 8443")
    unclosed = run_single_trial(agent_pool, spec, "<think>It may be", checks=(Check("not_contains", "8443"),))
    assert "only reasoning" in unclosed.error.cause


def test_judge_neither_sees_nor_is_read_by_reasoning(stub):
    verdict = '<think>{"verdict": "pass"}</think>\n```json\n{"reason": "No port.", "verdict": "fail"}\n```'
    stub.reply = lambda request: verdict if request.body["model"] == "judge" else INLINE_REASONING
    assert (
        run_single_trial(
            AgentPool(),
            "openai:stub",
            "Which port?",
            checks=(Check("judge", "It names a port."),),
            judge="openai:judge",
        ).failed_check
        == "judge: It names a port. (No port.)"
    )
    assert "8443" not in stub.requests[-1].text


def test_structured_output_ignores_json_in_reasoning(stub):
    stub.reply = lambda _: '<think>\n{"port": 1}\n</think>\n{"port": 8443}'
    assert request_structured_output(create_agent("openai:stub"), "", "Which port?", json.loads, 30) == {"port": 8443}


@pytest.mark.parametrize(
    "text",
    [
        FENCED_JSON,
        FENCED_JSON.replace("\n", "\r\n"),
        '~~~json\n{"port": 8443}\n~~~',
        '```` json title="a"\n{"port": 8443}\n`````',
        '  ```JSON\n  {"port": 8443}\n  ```\n',
        '```json\n{"port": 8443}```',
    ],
)
def test_read_json_single_fence_is_parsed(text):
    assert parse_json_answer(text)["port"] == 8443


@pytest.mark.parametrize("text", ["```\n1\n```\n```\n2\n```", "```\n1\n```\nDone.", "Here:\n```\n1\n```"])
def test_read_json_text_outside_fence_is_rejected(text):
    with pytest.raises(json.JSONDecodeError):
        parse_json_answer(text)


@pytest.mark.parametrize(
    ("check", "stored_fields", "expected_new_runs"),
    [
        ({"contains": "8443"}, {}, 0),
        ({"contains": "8443"}, {"answer": INLINE_REASONING}, 3),
        ({"json_schema": {"type": "object"}}, {"failed_check": "json_schema: {} (the answer is not JSON)"}, 3),
        ({"contains": "8443"}, {"failed_check": "run: pytest (exit 127: pytest: not found)"}, 3),
        ({"max_tokens": 200}, {}, 6),
    ],
)
def test_replay_reuses_earlier_release_trials_unless_misgraded(api, stub, check, stored_fields, expected_new_runs):
    api.write_guard(check, {"contains": "port"})
    reply_in_with_arm(stub, FENCED_JSON)
    api.run_test(status=0)
    rewrite_as_earlier_release(api.project, **stored_fields)
    stored_ids = {trial["id"] for trial in api.list_trials()}

    assert api.run_test(status=0)["new_runs"] == expected_new_runs
    assert api.run_test(status=0)["new_runs"] == 0
    assert stored_ids < {trial["id"] for trial in api.list_trials()}


@pytest.mark.parametrize("spec", ["claude-code:sonnet", "codex", "gemini"])
def test_find_grading_defect_coding_agent_trial_is_outdated_only_from_earlier_release(spec):
    job = TrialJob(spec, "Which port?")
    assert "agent program" in find_grading_defect(Trial(0, grader_version=0), job)
    assert find_grading_defect(Trial(0), job) is None


def test_replay_unsandboxed_command_trials_are_not_reused(project):
    project.write_rule("port", "Staging uses port 8443.", "8443")
    project.run_capkit("test", "port", status=0)
    # An agent that read the rule in the checkout passed in both arms.
    with contextlib.closing(sqlite3.connect(get_trial_store_path(project.repo))) as database, database:
        database.execute("UPDATE trials SET body = json_set(body, '$.failed_check', NULL) WHERE arm = 'without'")
    rewrite_as_earlier_release(project)

    [result] = project.run_capkit("test", "port", "--json", status=0).json["results"]

    assert result["verdict"] == "helps"


@only_loopback
def test_trial_codex_rate_limited_for_a_minute_passes(stub, monkeypatch):
    monkeypatch.setenv("PATH", f"{require_tool('agents') / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("capkit.agents.endpoint.INITIAL_DELAY", 30)
    clock = VirtualClock(monkeypatch)
    stub.reply = lambda _: HttpReply(429, {}) if clock.monotonic() < 60 else "<think>Port 80?</think>8443"
    trial = run_single_trial(AgentPool(), "codex", "Which port?", files={}, checks=(Check("equals", "8443"),))
    assert (trial.error, trial.failed_check, len(clock.delays)) == (None, None, 2)


def test_replay_rate_limited_for_a_minute_shows_wait_and_decides(api, stub, monkeypatch):
    clock, answer = VirtualClock(monkeypatch), stub.reply
    stub.reply = lambda request: HttpReply(429, {}, {"Retry-After": 20}) if clock.monotonic() < 60 else answer(request)
    outcome = api.project.run_capkit("test", "--json", status=0)
    assert outcome.json["results"][0]["verdict"] == "helps"
    assert outcome.stderr.count("openai:stub is rate limited (HTTP 429); waiting 20.0 s") == 3


def test_trial_rate_limited_program_is_retried_in_clean_workspace(monkeypatch):
    clock, agent_pool = VirtualClock(monkeypatch), AgentPool()

    def attempt(task):
        (task.mount.directory / "partial").touch(exist_ok=False)
        if clock.monotonic() < 60:
            raise RateLimited("the API answered 429", "wait")
        return Attempt("8443", 1)

    monkeypatch.setattr(agent_pool.get_agent("codex"), "run_attempt", attempt)
    assert run_single_trial(agent_pool, "codex", "Which port?", files={}, checks=(Check("contains", "8443"),)).passed


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("openai:gpt-4o", "$25.00"),
        ("anthropic:unlisted", "5,000,000 input or 1,000,000 output tokens"),
        ("command:cat", "5,000 runs"),
    ],
)
def test_estimate_states_cap_that_applies(api, agent, expected):
    api.configure(agent)
    assert api.project.run_capkit("test", "--estimate", status=0).stdout.endswith(f"(cap {expected}).\n")


def test_replay_unpriced_model_stops_at_default_token_cap(api, stub):
    def reply(request):
        usage = {"prompt_tokens": 10 if is_canary(request) else 1_200_000, "completion_tokens": 10}
        return HttpReply(
            200, {"choices": [{"message": {"content": get_instructions(request) or "No."}}], "usage": usage}
        )

    stub.reply = reply
    result = api.run_test("--jobs", 8, status=3)
    assert "cap of 5,000,000 input or 1,000,000 output tokens" in result["cause"]
    assert (sum(not is_canary(request) for request in stub.requests), result["cost"]) == (4, None)


def test_trial_without_reported_usage_counts_text_length_toward_cap(stub):
    stub.reply = lambda _: HttpReply(200, {"choices": [{"message": {"content": "No."}}]})
    trial = run_single_trial(AgentPool(), "openai:gpt-4o", "abc" * 200_000)
    assert (trial.usage, trial.cost, round(trial.assumed_cost, 2)) == (None, None, 1)


@pytest.mark.parametrize("is_judge", [False, True])
def test_trial_truncated_response_counts_toward_cost(stub, is_judge):
    truncated = {"content": [], "stop_reason": "max_tokens", "usage": {"input_tokens": 0, "output_tokens": 100_000}}
    stub.reply = lambda request: HttpReply(200, truncated) if request.path.endswith("/messages") else "8443"
    spec = "anthropic:claude-sonnet-4-5"
    trial = run_single_trial(
        AgentPool(), "openai:stub" if is_judge else spec, "Which port?", checks=(Check("judge", "A port."),), judge=spec
    )
    assert "limit on tokens" in trial.error.cause
    assert trial.known_cost == Decimal("1.5")
