"""Hand-written transcripts with the record types that otherwise occur only in the corpus of third-party files."""

import json

import pytest

from tests.support.inbox import list_notes, run_mine
from tests.support.transcripts import encode_json_lines

CORRECTION = "No, use pnpm here, not npm."
FAILURE_OUTPUT = "FAILED test_cart.py::test_total - AssertionError"
FAILED_CHECK = ("failed-check", f"`pytest` failed: {FAILURE_OUTPUT}")
# One task in three responses: run the tests and fail, edit a file, run the tests and pass.
TASK_USAGE = {"input": 90, "cache_read": 30, "cache_write": 0, "output": 15}
PATCH = "*** Begin Patch\n*** Update File: cart.py\n*** End Patch"


def build_claude_message(role, content, **fields):
    return {"type": role, "sessionId": "task", "message": {"role": role, "content": content}, **fields}


def build_claude_tool_call(index, name, arguments, output, *, is_error=False, output_tokens=5):
    call = build_claude_message(
        "assistant", [{"type": "tool_use", "id": f"call-{index}", "name": name, "input": arguments}]
    )
    usage = {"input_tokens": 30, "cache_read_input_tokens": 10, "output_tokens": output_tokens}
    call["message"] |= {"id": f"response-{index}", "model": "claude-test", "usage": usage}
    result = {"type": "tool_result", "tool_use_id": f"call-{index}", "content": output, "is_error": is_error}
    return [call, build_claude_message("user", [result])]


def build_claude_session(output_tokens=5):
    options = {"output_tokens": output_tokens}
    return [
        *build_claude_tool_call(0, "Bash", {"command": "pytest"}, FAILURE_OUTPUT, is_error=True, **options),
        *build_claude_tool_call(1, "Edit", {"file_path": "cart.py"}, "Updated", **options),
        *build_claude_tool_call(2, "Bash", {"command": "pytest"}, "1 passed", **options),
    ]


def build_claude_stream():
    """A stream's messages have provisional output counts, and its result has the final ones."""
    usage = {"claude-test": {"inputTokens": 90, "cacheReadInputTokens": 30, "outputTokens": 15}}
    result = {"type": "result", "session_id": "task", "modelUsage": usage, "total_cost_usd": 0.25}
    return [{"type": "system", "subtype": "init", "session_id": "task"}, *build_claude_session(1), result]


def build_codex_exec():
    command = {"type": "command_execution", "command": "/bin/bash -lc pytest"}
    items = [
        command | {"id": "0", "aggregated_output": FAILURE_OUTPUT, "exit_code": 1},
        {"id": "1", "type": "file_change", "changes": [{"path": "cart.py"}], "status": "completed"},
        command | {"id": "2", "aggregated_output": "1 passed", "exit_code": 0},
    ]
    return [
        {"type": "thread.started", "thread_id": "task"},
        *({"type": "item.completed", "item": item} for item in items),
        {"type": "turn.completed", "usage": {"input_tokens": 120, "cached_input_tokens": 30, "output_tokens": 15}},
    ]


def wrap_codex_payloads(payloads):
    start = [{"type": "session_meta", "payload": {"id": "task"}}, {"type": "turn_context", "payload": {"model": "gpt"}}]
    return [*start, *({"type": "event_msg", "payload": payload} for payload in payloads)]


def build_codex_rollout():
    run_tests = 'text(await tools.exec_command({"cmd": "pytest"}))'
    command = {"type": "CommandExecution", "command": ["bash", "-lc", "pytest"]}
    steps = [
        (run_tests, command | {"aggregated_output": FAILURE_OUTPUT, "exit_code": 1}),
        (PATCH, {"type": "FileChange", "changes": {"cart.py": {"type": "update"}}, "status": "completed"}),
        (run_tests, command | {"aggregated_output": "1 passed", "exit_code": 0}),
    ]
    usage = {"input_tokens": 40, "cached_input_tokens": 10, "output_tokens": 5}
    payloads = []
    for index, (script, item) in enumerate(steps):
        payloads += [
            {"type": "custom_tool_call", "call_id": f"call-{index}", "name": "exec", "input": script},
            {"type": "token_usage_record", "response_id": f"response-{index}", "usage": usage},
            {"type": "item_completed", "item": item | {"id": f"exec-{index}"}},
            {"type": "custom_tool_call_output", "call_id": f"call-{index}", "output": "Script completed"},
        ]
    return wrap_codex_payloads(payloads)


def mine_records(project, *files):
    for index, records in enumerate(files):
        project.write(f"logs/{index}.jsonl", encode_json_lines(records))
    return run_mine(project, "logs")


def get_episode_kinds(project):
    [episode_path] = project.root.glob(".git/capkit/inbox/episodes/*")
    return [event["kind"] for event in json.loads(episode_path.read_bytes())["events"]]


@pytest.mark.parametrize(
    "builders",
    [
        [build_claude_session],
        [build_claude_stream],
        [build_claude_session, build_claude_stream],
        [build_codex_exec],
        [build_codex_rollout],
        [build_codex_rollout, build_codex_exec],
    ],
    ids=lambda builders: "+".join(builder.__name__.removeprefix("build_") for builder in builders),
)
def test_mine_reports_same_usage_for_each_recording_of_one_task(git_repository, builders):
    result = mine_records(git_repository, *(builder() for builder in builders))

    assert (result["usage"], result["receipts"]) == (TASK_USAGE, [])


def test_mine_reads_claude_interrupts_and_queued_prompts(git_repository):
    synthetic_reply = build_claude_message("assistant", "API error", isApiErrorMessage=True)
    synthetic_reply["message"]["usage"] = {"input_tokens": 1000}
    records = [
        *build_claude_tool_call(0, "Bash", {"command": "pytest"}, "<tool_use_error>Bad input", is_error=True),
        synthetic_reply,
        build_claude_message("user", "No, the client wrote this.", isMeta=True),
        *build_claude_tool_call(1, "Bash", {"command": "npm install"}, "added"),
        build_claude_message("user", "[Request interrupted by user]"),
        {"type": "attachment", "uuid": "queued", "attachment": {"type": "queued_command", "prompt": CORRECTION}},
    ]

    result = mine_records(git_repository, [{"loglines": records}])

    assert (list_notes(result), result["usage"]["input"]) == ([("correction", CORRECTION)], 60)
    assert get_episode_kinds(git_repository) == ["tool", "run", "interrupt", "user"]


def test_mine_joins_codex_command_with_its_later_output(git_repository):
    def build_call(call_id, name, arguments, output):
        call = {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": output}]

    payloads = [
        {"type": "patch_apply_end", "call_id": "edit", "changes": {"cart.py": {}}, "success": True},
        *build_call("start", "exec_command", {"cmd": "pytest"}, "Process running with session ID 7\nOutput:\n"),
        *build_call("poll", "write_stdin", {"session_id": 7}, f"Process exited with code 1\nOutput:\n{FAILURE_OUTPUT}"),
        {"type": "turn_aborted", "reason": "interrupted"},
    ]

    assert list_notes(mine_records(git_repository, wrap_codex_payloads(payloads))) == [FAILED_CHECK]


def test_mine_reads_gemini_cancellation_and_displayed_result(git_repository):
    call = {"name": "run_shell_command", "args": {"command": "npm install"}, "resultDisplay": "added 1 package"}
    records = [
        {"sessionId": "task", "projectHash": "hash"},
        {"id": "1", "type": "gemini", "toolCalls": [call]},
        {"id": "2", "type": "info", "content": "Request cancelled."},
        {"id": "3", "type": "user", "content": CORRECTION},
    ]

    assert list_notes(mine_records(git_repository, records)) == [("correction", CORRECTION)]
    assert get_episode_kinds(git_repository)[-3:] == ["run", "interrupt", "user"]


def test_mine_reads_opencode_text(git_repository):
    state = {"input": {"command": "pytest"}, "output": FAILURE_OUTPUT, "metadata": {"exit": 1}}
    parts = [
        ("text", {"text": "Editing."}),
        ("tool_use", {"tool": "edit", "state": {"input": {"filePath": "cart.py"}}}),
    ]
    parts.append(("tool_use", {"tool": "bash", "state": state}))

    result = mine_records(git_repository, [{"type": kind, "sessionID": "task", "part": part} for kind, part in parts])

    assert (list_notes(result), get_episode_kinds(git_repository)) == ([FAILED_CHECK], ["agent", "edit", "run"])


def test_mine_counts_atif_subagent_usage_without_its_prompts(git_repository):
    reply = {"source": "agent", "message": "Ran npm.", "metrics": {"prompt_tokens": 40, "completion_tokens": 5}}
    subagent = {"steps": [reply | {"message": "Searched."}, {"source": "user", "message": CORRECTION}]}

    result = mine_records(
        git_repository, [{"schema_version": "ATIF-v1.7", "steps": [reply], "subagent_trajectories": [subagent]}]
    )

    assert (result["usage"]["input"], result["receipts"]) == (80, [])


SPAN_USAGE = {"gen_ai.usage.input_tokens": 40, "gen_ai.usage.output_tokens": 5}
FLATTENED_MESSAGES = {
    "gen_ai.prompt.0.role": "assistant",
    "gen_ai.prompt.0.content": "I ran npm install.",
    "gen_ai.prompt.1.role": "user",
    "gen_ai.prompt.1.content": CORRECTION,
    "gen_ai.completion.0.role": "assistant",
    "gen_ai.completion.0.tool_calls.0.name": "bash",
    "gen_ai.completion.0.tool_calls.0.arguments": "pnpm install",
}
# Each is a span id, its parent's id and its attributes. The agent span repeats the usage of the model span.
SPANS = [("agent", "", SPAN_USAGE), ("http", "agent", {}), ("model", "http", SPAN_USAGE | FLATTENED_MESSAGES)]


def build_jaeger_export():
    spans = [
        {"spanID": span_id, "traceID": "trace", "startTime": 1, "references": [{"spanID": parent_id}]}
        | {"tags": [{"key": key, "value": value} for key, value in attributes.items()]}
        for span_id, parent_id, attributes in SPANS
    ]
    return {"data": [{"spans": spans}]}


def build_tempo_export():
    array = {"key": "gen_ai.response.finish_reasons", "value": {"arrayValue": {"values": [{"stringValue": "stop"}]}}}
    spans = [
        {"spanId": span_id, "parentSpanId": parent_id, "traceId": "trace"}
        | {"attributes": [array, *({"key": key, "value": {"stringValue": str(attributes[key])}} for key in attributes)]}
        for span_id, parent_id, attributes in SPANS
    ]
    return {"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]}


@pytest.mark.parametrize("build_export", [build_jaeger_export, build_tempo_export])
def test_mine_counts_nested_spans_once(git_repository, build_export):
    result = mine_records(git_repository, [build_export()])

    assert result["usage"] == {"input": 40, "cache_read": 0, "cache_write": 0, "output": 5}
    assert list_notes(result) == [("correction", CORRECTION)]


def test_mine_reads_valid_files_and_names_cause_for_others(git_repository):
    git_repository.write("session.jsonl", encode_json_lines(build_claude_session()))
    git_repository.write("settings.json", '{"theme": "dark"}')
    git_repository.write("notes.json", "Not a transcript.")

    result = run_mine(git_repository, "session.jsonl", "settings.json", "notes.json", status=2)

    assert (len(result["files"]), result["usage"]) == (1, TASK_USAGE)
    assert sorted(finding["rule"] for finding in result["refused"]) == ["not-json", "unknown-format"]
