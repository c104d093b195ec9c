import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from capkit.agents.endpoint import MAX_RETRIES
from capkit.agents.protocol import (
    MAX_OUTPUT_BYTES,
    SYSTEM_PROMPT,
    AgentError,
    AgentTimeoutError,
    AttemptCancelledError,
    Task,
)
from capkit.agents.registry import create_agent
from capkit.transcripts.events import Usage
from tests.support.api_stub import API_KEY, HttpReply

both_kinds = pytest.mark.parametrize("spec", ["openai:stub", "anthropic:stub"])
TASK = Task("Which command?", "Use make.")
IMMEDIATE_RETRY = {"retry-after-ms": 1}


def capture_error(spec, task=TASK):
    with pytest.raises(AgentError) as caught:
        create_agent(spec).run_attempt(task)
    return caught.value


def build_chat_response(content, finish="stop", **message):
    return {"choices": [{"finish_reason": finish, "message": {"content": content, **message}}]}


def build_message_response(text, stop="end_turn"):
    return {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}], "stop_reason": stop}


@both_kinds
def test_api_agent_unlisted_model_sends_system_message_and_has_no_cost(stub, spec):
    attempt = create_agent(spec).run_attempt(TASK)
    (request,) = stub.requests
    assert (request.system, request.prompt) == (f"{SYSTEM_PROMPT}\n\nUse make.", "Which command?")
    assert set(request.body) <= {"model", "messages", "system", "max_tokens"}
    assert API_KEY in str(request.headers)
    assert (attempt.answer, attempt.usage, attempt.cost) == ("I do not know.", Usage(100, 0, 0, 10), None)


@pytest.mark.parametrize(
    ("spec", "body", "usage", "cost"),
    [
        ("openai:gpt-4o", {"choices": [{"message": {"content": "Yes"}}]}, None, None),
        ("anthropic:claude-sonnet-4-5", {"content": [{"type": "text", "text": "Yes"}]}, None, None),
        (
            "openai:gpt-4o",
            {
                **build_chat_response("Yes"),
                "usage": {
                    "prompt_tokens": 1000,
                    "completion_tokens": 100,
                    "prompt_tokens_details": {"cached_tokens": 400},
                },
            },
            Usage(600, 400, 0, 100),
            Decimal("0.003"),
        ),
        (
            "anthropic:claude-sonnet-4-5",
            {
                **build_message_response("Yes"),
                "usage": {
                    "input_tokens": 100,
                    "output_tokens": 100,
                    "cache_read_input_tokens": 1000,
                    "cache_creation_input_tokens": 400,
                },
            },
            Usage(100, 1000, 400, 100),
            Decimal("0.0036"),
        ),
    ],
)
def test_api_cost_counts_cached_tokens_once(stub, spec, body, usage, cost):
    stub.reply = lambda _: HttpReply(200, body)
    attempt = create_agent(spec).run_attempt(TASK)
    assert (attempt.answer, attempt.usage, attempt.cost) == ("Yes", usage, cost)


@pytest.mark.parametrize(
    ("spec", "body"),
    [
        *(("openai:stub", body) for body in ("", "<html>", '{"choices": [', [], {"choices": []}, {"error": "busy"})),
        *(
            ("openai:stub", build_chat_response(*reply))
            for reply in [(None,), (" ",), (7,), ("Use ma", "length"), ("U", "content_filter")]
        ),
        ("openai:stub", build_chat_response(None, refusal="I cannot help.")),
        *(("anthropic:stub", body) for body in ("<html>", {"content": []}, {"type": "error"})),
        *(("anthropic:stub", build_message_response("Use ma", stop)) for stop in ("max_tokens", "refusal")),
    ],
)
def test_api_agent_incomplete_response_is_error(stub, spec, body):
    stub.reply = lambda _: HttpReply(200, body)
    assert capture_error(spec).retry


@both_kinds
def test_api_agent_transient_error_is_retried(stub, spec):
    replies = iter([HttpReply(429, {}, IMMEDIATE_RETRY), HttpReply(503, {}, IMMEDIATE_RETRY), "Made it"])
    stub.reply = lambda _: next(replies)
    assert create_agent(spec).run_attempt(TASK).answer == "Made it"


@both_kinds
@pytest.mark.parametrize(("status", "retry"), [(500, True), (401, False), (400, False), (404, False)])
def test_api_agent_permanent_error_reports_status_without_key(stub, spec, status, retry):
    stub.reply = lambda _: HttpReply(status, {"error": {"message": f"No luck with {API_KEY}"}}, IMMEDIATE_RETRY)
    error = capture_error(spec)
    assert f"answered {status}" in error.problem and "No luck" in error.problem and API_KEY not in error.problem
    assert (error.retry, error.no_credentials) == (retry, False)
    assert len(stub.requests) == (MAX_RETRIES + 1 if retry else 1)


@pytest.mark.parametrize("spec", ["openai:m", "anthropic:m", "claude-code", "codex", "gemini"])
def test_api_agent_no_key_sends_no_request(spec, monkeypatch, tmp_path):
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("capkit.agents.http.ApiAgent._send_request", lambda *_: pytest.fail("a request was made"))
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "")
    assert capture_error(spec).no_credentials


@both_kinds
def test_api_agent_custom_url_needs_no_key(stub, spec, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert create_agent(spec).run_attempt(TASK).answer == "I do not know."
    stub.reply = lambda _: HttpReply(401, {})
    assert capture_error(spec).no_credentials


def test_api_key_is_stripped_and_validated(stub, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{API_KEY}\r\n")
    create_agent("openai:stub").run_attempt(TASK)
    assert stub.requests[0].headers["Authorization"] == f"Bearer {API_KEY}"
    monkeypatch.setenv("OPENAI_API_KEY", f"“{API_KEY}”")
    assert "OPENAI_API_KEY contains" in capture_error("openai:stub").problem


def test_api_identity_has_url_without_credentials(stub, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", stub.url.replace("//", "//me:password@") + "/v1/?key=secret")
    assert create_agent("openai:stub").get_identity() == f"openai:stub {stub.url}/v1"
    monkeypatch.setenv("OPENAI_BASE_URL", stub.url.removeprefix("http://"))
    assert "not an HTTP URL" in capture_error("openai:stub").problem


@both_kinds
def test_api_agent_unresponsive_server_times_out_or_cancels(stub, spec):
    arrived, release = threading.Event(), threading.Event()
    stub.reply = lambda _: (arrived.set(), release.wait(30), "Late")[-1]
    agent = create_agent(spec)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(agent.run_attempt, TASK)
        assert arrived.wait(20)
        agent.cancel()
        assert isinstance(future.exception(10), AttemptCancelledError)
    assert isinstance(capture_error(spec, Task("Hello", timeout=0.1)), AgentTimeoutError)
    release.set()


def test_api_agent_oversized_response_is_error(stub):
    stub.reply = lambda _: "x" * MAX_OUTPUT_BYTES
    assert "limit of 16 MiB" in capture_error("openai:stub").problem


def test_api_agent_lone_surrogate_is_accepted(git_repository, stub):
    stub.reply = lambda request: f"{request.system} \ud83d"
    git_repository.run_capkit("init", "--agent", "openai:stub", "--no-hooks", status=0)
    git_repository.write_rule("tests", "Run the tests with `make check`.", "make check")
    assert "helps" in git_repository.run_capkit("test", "tests", status=0).output


def test_api_agent_parallel_attempts_get_matching_answers(stub):
    stub.reply = lambda request: request.prompt
    prompts = [f"Question {number}" for number in range(100)]
    with ThreadPoolExecutor(16) as pool:
        attempts = pool.map(create_agent("openai:stub").run_attempt, map(Task, prompts))
    assert [attempt.answer for attempt in attempts] == prompts
