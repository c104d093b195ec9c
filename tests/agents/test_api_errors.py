"""Cancellation, rate limits, errors with status 200, usage and request details of the API agents."""

import asyncio
import email.utils
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from capkit.agents.endpoint import RATE_LIMIT_TIMEOUT, parse_retry_after
from capkit.agents.protocol import AgentError, AttemptCancelledError, Task
from capkit.agents.registry import create_agent
from capkit.transcripts.events import Usage
from tests.support.api_stub import HttpReply
from tests.support.clock import VirtualClock

REPLIES = Path(__file__).parent / "replies"
RATE_LIMIT_BODY = (REPLIES / "rate-limit-with-status-200.json").read_text()
TASK = Task("Which port?", "Use 8443.")
for_each_api = pytest.mark.parametrize("spec", ["openai:stub", "anthropic:stub"])


@pytest.fixture
def clock(monkeypatch):
    return VirtualClock(monkeypatch)


def build_completion(content="8443", **fields):
    return HttpReply(200, {"choices": [{"message": {"content": content}}], **fields})


class ObservedLock:
    """A lock that sets `event` when a thread has to wait for it."""

    def __init__(self, event):
        self._event, self._lock = event, threading.Lock()

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self._event.set()
            self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


def test_cancel_between_submission_and_registration_ends_request(stub, monkeypatch):
    request_received, cancel_reached, release = (threading.Event() for _ in range(3))
    stub.reply = lambda _: (request_received.set(), release.wait(30), "Late")[-1]
    agent, submit = create_agent("openai:stub"), asyncio.run_coroutine_threadsafe
    agent._cancel_lock = ObservedLock(cancel_reached)

    def submit_and_stall(coroutine, loop):
        """Model a thread that is descheduled until `cancel` has either returned or blocked."""
        future = submit(coroutine, loop)
        assert cancel_reached.wait(30)
        return future

    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", submit_and_stall)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(agent.run_attempt, TASK)
        assert request_received.wait(30)
        agent.cancel()
        cancel_reached.set()
        try:
            assert isinstance(future.exception(10), AttemptCancelledError)
        finally:
            release.set()


def test_cancel_during_client_setup_sends_no_request(stub, monkeypatch):
    agent = create_agent("openai:stub")
    create_client = agent.create_client
    monkeypatch.setattr(agent, "create_client", lambda: (agent.cancel(), create_client())[-1])
    with pytest.raises(AttemptCancelledError):
        agent.run_attempt(TASK)
    assert stub.requests == []
    assert agent.run_attempt(TASK).answer == "I do not know."


def test_cancel_during_rate_limit_wait_ends_attempt(stub, monkeypatch):
    stub.reply = lambda _: HttpReply(429, {}, {"Retry-After": 100})
    agent = create_agent("openai:stub")
    monkeypatch.setattr("capkit.agents.endpoint.wait_for_event", lambda event, _: (agent.cancel(), event.is_set())[-1])
    with pytest.raises(AttemptCancelledError):
        agent.run_attempt(TASK)
    assert len(stub.requests) == 1


@for_each_api
@pytest.mark.parametrize(
    "response",
    [
        HttpReply(429, {}),
        HttpReply(429, {}, {"Retry-After": 1}),
        HttpReply(429, {}, {"Retry-After": 60}),
        HttpReply(200, RATE_LIMIT_BODY),
        HttpReply(200, {"error": {"code": "429"}}),
        HttpReply(200, {"error": "Rate limit exceeded"}),
        HttpReply(200, {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down"}}),
    ],
)
def test_attempt_rate_limited_for_a_minute_succeeds(stub, clock, caplog, spec, response):
    stub.reply = lambda _: response if clock.monotonic() < 60 else "8443"
    assert create_agent(spec).run_attempt(Task("Which port?", timeout=30)).answer == "8443"
    assert len(stub.requests) < 16
    assert min(clock.delays) >= response.headers.get("Retry-After", 0.3)
    assert f"{spec} is rate limited (HTTP 429); waiting" in caplog.text


def test_attempt_with_permanent_rate_limit_waits_only_once(stub, clock):
    stub.reply = lambda _: HttpReply(429, {})
    agent = create_agent("openai:stub")
    for _ in range(2):
        with pytest.raises(AgentError, match=r"answered 429.*rate limited for 12\d s") as caught:
            agent.run_attempt(TASK)
        assert not caught.value.retry
    assert RATE_LIMIT_TIMEOUT < clock.monotonic() < RATE_LIMIT_TIMEOUT + 10


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (HttpReply(429, {}, {"Retry-After": 3600}), "Retry-After is 3600 s"),
        (HttpReply(429, {"error": {"code": "insufficient_quota"}}), "insufficient_quota"),
        (HttpReply(200, {"error": {"code": 401, "message": "Bad key"}}), "answered 401"),
        (HttpReply(200, {"object": "error", "code": 400, "message": "Too long"}), "answered 400"),
    ],
)
def test_attempt_with_permanent_error_stops_at_once(stub, clock, response, expected):
    stub.reply = lambda _: response
    with pytest.raises(AgentError, match=expected) as caught:
        create_agent("openai:stub").run_attempt(TASK)
    assert (caught.value.retry, len(stub.requests), clock.delays) == (False, 1, [])


def test_attempt_with_error_beside_partial_answer_is_retried(stub, clock):
    choice = {"message": {"content": "The port"}, "error": {"code": 502}}
    responses = iter(
        [build_completion("The", error={"message": "Lost"}), HttpReply(200, {"choices": [choice]}), "8443"]
    )
    stub.reply = lambda _: next(responses)
    assert create_agent("openai:stub").run_attempt(TASK).answer == "8443"
    assert len(clock.delays) == 2


def test_parse_retry_after_reads_each_form():
    date = email.utils.formatdate(time.time() + 3600, usegmt=True)
    assert parse_retry_after({"retry-after": date}) == pytest.approx(3600, abs=60)
    assert parse_retry_after({"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    assert {parse_retry_after({"retry-after": value}) for value in ("", "soon", "-1", "nan")} == {None}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (json.loads((REPLIES / "separate-reasoning-usage.json").read_text()), Usage(50, 0, 0, 905)),
        ({"total_tokens": 955}, Usage(50, 0, 0, 905)),
        ({"completion_tokens_details": {"reasoning_tokens": 900}}, Usage(50, 0, 0, 905)),
        (
            {"completion_tokens": 905, "total_tokens": 955, "completion_tokens_details": {"reasoning_tokens": 900}},
            Usage(50, 0, 0, 905),
        ),
        ({"prompt_tokens_details": {"cached_tokens": 10, "cache_write_tokens": 30}}, Usage(10, 10, 30, 5)),
    ],
)
def test_openai_usage_counts_reasoning_and_cache_writes_once(stub, usage, expected):
    stub.reply = lambda _: build_completion(usage={"prompt_tokens": 50, "completion_tokens": 5} | usage)
    assert create_agent("openai:stub").run_attempt(TASK).usage == expected


def test_openai_reasoning_content_parts_are_not_the_answer(stub):
    stub.reply = lambda _: build_completion([{"type": "reasoning", "text": "8443?"}, {"type": "text", "text": "No."}])
    assert create_agent("openai:stub").run_attempt(TASK).answer == "No."


@pytest.mark.parametrize(("kind", "path"), [("openai", "chat/completions"), ("anthropic", "v1/messages")])
@pytest.mark.parametrize("slash", ["", "/"])
def test_base_url_with_query_puts_path_before_query(stub, monkeypatch, kind, path, slash):
    query = "api-version=2024-10-21&team=a%2Fb"
    monkeypatch.setenv(f"{kind.upper()}_BASE_URL", f"{stub.url}/deployments/team{slash}?{query}")
    create_agent(f"{kind}:stub").run_attempt(TASK)
    assert [request.path for request in stub.requests] == [f"/deployments/team/{path}?{query}"]


def test_anthropic_request_caches_system_prompt_and_allows_long_thinking(stub):
    create_agent("anthropic:stub").run_attempt(TASK)
    (request,) = stub.requests
    assert request.body["max_tokens"] == 128_000
    assert request.body["system"][-1]["cache_control"] == {"type": "ephemeral"}


def test_anthropic_model_with_lower_output_limit_gets_accepted_value(stub):
    rejection = HttpReply(400, {"error": {"message": "max_tokens: 128000 > 32000, which is the maximum allowed"}})
    stub.reply = lambda request: rejection if request.body["max_tokens"] > 32_000 else "8443"
    agent = create_agent("anthropic:stub")
    assert [agent.run_attempt(TASK).answer for _ in range(2)] == ["8443", "8443"]
    assert [request.body["max_tokens"] for request in stub.requests] == [128_000, 64_000, 32_000, 32_000]
