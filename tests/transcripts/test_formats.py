"""One session in every format: a check fails, the user corrects the agent, and 100 of 140 prompt tokens are cached."""

import json

import pytest

from tests.support.inbox import list_notes, run_mine
from tests.support.transcripts import encode_json_lines

CORRECTION, OUTPUT = "No, use make check.", "FAILED test_a.py"
FAILED_CHECK = ("failed-check", f"`pytest` failed: {OUTPUT}")
EXPECTED_DRAFTS = [FAILED_CHECK, ("correction", CORRECTION)]
USAGE = {"input": 40, "cache_read": 100, "cache_write": 0, "output": 7}

RUN_ARGUMENTS = {"command": "pytest"}
CHAT_USAGE = {"prompt_tokens": 140, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 100}}
CHAT = [
    {"role": "user", "content": "Test it"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "bash", "arguments": json.dumps(RUN_ARGUMENTS)}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": OUTPUT},
    {"role": "user", "content": CORRECTION},
]


def build_codex_rollout(session="s", **meta):
    counts = {"input_tokens": 140, "cached_input_tokens": 100, "output_tokens": 7}
    count = {"type": "token_count", "info": {"total_token_usage": counts, "last_token_usage": counts}}
    payloads = [
        {
            "type": "function_call",
            "name": "shell",
            "call_id": "c",
            "arguments": '{"command": ["bash", "-lc", "pytest"]}',
        },
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": json.dumps({"output": OUTPUT, "metadata": {"exit_code": 1}}),
        },
        count,
        count,
        {"type": "message", "role": "user", "content": [{"text": "# AGENTS.md instructions for /app\nNever push."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": CORRECTION}]},
        {"type": "user_message", "message": CORRECTION},
    ]
    start = {"type": "session_meta", "payload": {"id": session, **meta}}
    return encode_json_lines([start, *({"type": "event_msg", "payload": payload} for payload in payloads)])


def build_gemini_session():
    result = [{"functionResponse": {"response": {"output": f"{OUTPUT}\nExit Code: 1"}}}]
    call = {"id": "c", "name": "run_shell_command", "args": RUN_ARGUMENTS, "status": "success", "result": result}
    reply = {
        "id": "1",
        "type": "gemini",
        "toolCalls": [call],
        "tokens": {"input": 140, "cached": 100, "output": 4, "thoughts": 3},
    }
    return encode_json_lines(
        [{"sessionId": "s", "projectHash": "h"}, reply, reply, {"id": "2", "type": "user", "content": CORRECTION}]
    )


def build_gemini_stream():
    records = [
        {"type": "init", "session_id": "s", "model": "gemini-test"},
        {"type": "message", "role": "user", "content": "Test it"},
        *(
            {"type": "message", "role": "assistant", "content": fragment, "delta": True}
            for fragment in ("Test", "ing.")
        ),
        {"type": "tool_use", "tool_name": "run_shell_command", "tool_id": "c", "parameters": RUN_ARGUMENTS},
        {"type": "tool_result", "tool_id": "c", "status": "error", "error": {"message": OUTPUT}},
        {"type": "result", "stats": {"input_tokens": 140, "cached": 100, "input": 40, "output_tokens": 7}},
    ]
    return encode_json_lines(records)


def build_atif_trajectory():
    step = {
        "source": "agent",
        "tool_calls": [{"tool_call_id": "c", "function_name": "bash", "arguments": RUN_ARGUMENTS}],
        "observation": {"results": [{"source_call_id": "c", "content": OUTPUT}]},
        "metrics": {"prompt_tokens": 140, "cached_tokens": 100, "completion_tokens": 7},
    }
    steps = [
        step,
        {"source": "user", "message": "No, copied.", "is_copied_context": True},
        {"source": "user", "message": CORRECTION},
    ]
    totals = {"total_prompt_tokens": 140, "total_cached_tokens": 100, "total_completion_tokens": 7}
    return json.dumps({"schema_version": "ATIF-v1.7", "steps": steps, "final_metrics": totals}, indent=2)


def build_otel_trace():
    def build_span(name, parent, **fields):
        attributes = [{"key": f"gen_ai.{key}", "value": {"stringValue": str(value)}} for key, value in fields.items()]
        return {"spanId": name, "parentSpanId": parent, "traceId": "t", "attributes": attributes}

    messages = [
        {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "bash", "arguments": RUN_ARGUMENTS}]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": OUTPUT}]},
        {"role": "user", "parts": [{"type": "text", "content": CORRECTION}]},
    ]
    usage = {"usage.input_tokens": 140, "usage.cache_read.input_tokens": 100, "usage.output_tokens": 7}
    spans = [build_span("a", "", **usage), build_span("b", "a", **usage, **{"input.messages": json.dumps(messages)})]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})


def build_request_log():
    first = {
        "request": {"messages": CHAT[:1]},
        "response": {"id": "r", "choices": [{"message": CHAT[1]}], "usage": CHAT_USAGE},
    }
    return encode_json_lines([first, {"request": {"messages": CHAT}}, {"request": {"messages": CHAT}}])


def build_mini_swe_agent_trajectory():
    reply = {
        "role": "assistant",
        "content": "Testing",
        "extra": {"actions": [RUN_ARGUMENTS], "response": {"usage": CHAT_USAGE}},
    }
    messages = [CHAT[0], reply, {"role": "user", "content": OUTPUT, "extra": {"returncode": 1}}, CHAT[3]]
    return json.dumps({"trajectory_format": "mini-swe-agent-1.1", "messages": messages})


def build_opencode_events():
    state = {"input": RUN_ARGUMENTS, "output": OUTPUT, "metadata": {"exit": 1}}
    parts = {
        "tool_use": {"tool": "bash", "state": state},
        "step_finish": {"tokens": {"input": 40, "output": 7, "cache": {"read": 100}}},
    }
    return encode_json_lines({"type": kind, "sessionID": "s", "part": part} for kind, part in parts.items())


@pytest.mark.parametrize(
    ("build_records", "expected"),
    [
        (build_codex_rollout, EXPECTED_DRAFTS),
        (build_gemini_session, EXPECTED_DRAFTS),
        (build_gemini_stream, [FAILED_CHECK]),
        (build_atif_trajectory, EXPECTED_DRAFTS),
        (build_otel_trace, EXPECTED_DRAFTS),
        (build_request_log, EXPECTED_DRAFTS),
        (build_mini_swe_agent_trajectory, [FAILED_CHECK]),
        (build_opencode_events, [FAILED_CHECK]),
    ],
)
def test_mine_file_and_copy_counts_once(git_repository, build_records, expected):
    git_repository.write("logs/one.json", build_records())
    git_repository.write("logs/copy.json", build_records())
    mined = run_mine(git_repository, "logs")
    assert (list_notes(mined), mined["usage"], mined["damaged"]) == (expected, USAGE, 0)


@pytest.mark.parametrize(
    "text",
    [json.dumps(CHAT, indent=1), json.dumps(CHAT), encode_json_lines(CHAT), json.dumps({"messages": CHAT})],
    ids=range(4),
)
def test_mine_chat_log_any_layout_same_drafts(git_repository, text):
    git_repository.write("chat.json", text)
    assert list_notes(run_mine(git_repository, "chat.json")) == EXPECTED_DRAFTS


def test_mine_codex_fork_counts_once(git_repository):
    git_repository.write("logs/parent.jsonl", build_codex_rollout("parent"))
    git_repository.write("logs/fork.jsonl", build_codex_rollout("fork", forked_from_id="parent"))
    assert (list_notes(mined := run_mine(git_repository, "logs")), mined["usage"]) == (EXPECTED_DRAFTS, USAGE)
    git_repository.write("logs/other.jsonl", build_codex_rollout("other"))
    assert (len((mined := run_mine(git_repository, "logs"))["receipts"]), mined["usage"]["output"]) == (4, 14)


def test_mine_streamed_reply_is_one_event(git_repository):
    git_repository.write("run.jsonl", build_gemini_stream())
    assert (
        run_mine(git_repository, "run.jsonl")["receipts"][0]["excerpt"]
        == f"user: Test it\nagent: Testing.\n$ pytest\n{OUTPUT}"
    )


def test_mine_claude_telemetry_counts_parallel_requests(git_repository):
    def build_request(output):
        fields = {"event.name": "api_request", "session.id": "s", "cost_usd": 0.25, "input_tokens": 20}
        fields |= {"cache_read_tokens": 50, "output_tokens": output}
        attributes = [{"key": key, "value": {"stringValue": str(value)}} for key, value in fields.items()]
        return {"timeUnixNano": "1772359200000000000", "attributes": attributes}

    export = {"resourceLogs": [{"scopeLogs": [{"logRecords": [build_request(3), build_request(4)]}]}]}
    git_repository.write("logs.jsonl", encode_json_lines([export, export]))
    mined = run_mine(git_repository, "logs.jsonl")
    assert (mined["usage"], float(mined["sessions"][0]["cost"])) == (USAGE, 0.5)


def test_mine_swe_agent_drafts_failed_check(git_repository):
    steps, stats = [{"action": "pytest", "observation": OUTPUT}], {"tokens_sent": 140, "tokens_received": 7}
    git_repository.write("run.traj", json.dumps({"trajectory": steps, "info": {"model_stats": stats}}))
    assert (list_notes(mined := run_mine(git_repository, "run.traj")), mined["usage"]["input"]) == ([FAILED_CHECK], 140)


@pytest.mark.parametrize(("model", "prompt"), [("claude-test", 40), ("gpt-test", 140)])
def test_mine_exo_log_reports_usage(git_repository, model, prompt):
    usage = {"model": model, "prompt_tokens": prompt, "prompt_cached_tokens": 100, "completion_tokens": 7}
    events = [
        {
            "type": "tool_requested",
            "tool_call_id": "c",
            "request": {"function_name": "shell", "arguments": RUN_ARGUMENTS},
        },
        {"type": "tool_result", "tool_call_id": "c", "result": {"stdout": OUTPUT, "exit_code": 1}},
        {"type": "messages", "messages": [CHAT[3]], "usage": usage},
    ]
    for number, data in enumerate(events):
        event = json.dumps({"id": str(number), "thread_id": "t", "data": data}, indent=2)
        git_repository.write(f".exo/exoharness/agents/a/conversations/t/events/{number}.json", event)
    assert (list_notes(mined := run_mine(git_repository)), mined["usage"]) == (EXPECTED_DRAFTS, USAGE)


def test_mine_junit_deduplicates_failure_messages(git_repository):
    cases = "".join(f'<testcase name="{name}"><error message="no database"/></testcase>' for name in "ab")
    git_repository.write(
        "junit.xml", f'<testsuite>{cases}<testcase name="c"/><testcase name="d"><skipped/></testcase></testsuite>'
    )
    assert list_notes(run_mine(git_repository, "junit.xml")) == [("failed-check", "a failed: no database")]


def test_mine_review_in_both_exports_counts_once(git_repository):
    url, time = "https://github.com/org/app/pull/1", "2026-03-01T10:00:00Z"
    review = {"state": "CHANGES_REQUESTED", "body": "Add a migration."}
    rest = [
        {**review, "user": {"login": "m"}, "submitted_at": time, "html_url": f"{url}#r1"},
        {"state": "APPROVED", "body": "Fine"},
    ]
    git_repository.write("logs/api.json", json.dumps(rest) + json.dumps([{"diff_hunk": "@@", "body": "Nice!"}]))
    git_repository.write(
        "logs/gh.json", json.dumps({"url": url, "reviews": [{**review, "author": {"login": "m"}, "submittedAt": time}]})
    )
    mined = run_mine(git_repository, "logs")
    assert (list_notes(mined), mined["receipts"][0]["source"]) == (
        [("rejected-review", "Add a migration.")],
        f"{url}#r1",
    )
