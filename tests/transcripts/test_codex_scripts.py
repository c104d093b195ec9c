"""Codex's script mode, in which one `exec` call runs JavaScript that calls the other tools."""

import json

import pytest

from capkit.agents.command import parse_transcript_records

PATCH = "*** Begin Patch\n*** Update File: app.py\n@@\n-old\n+new cmd: 'ls'\n*** End Patch"
SCRIPT = (
    """text(await tools.exec_command({cmd: "make lint\\necho \\"a\\""}));"""
    f"await tools.apply_patch({json.dumps(PATCH)});"
    "text(await tools.exec_command({'cmd': 'git commit'}));"
)
USER_ITEM = {"type": "item_completed", "item": {"type": "UserMessage", "id": "1", "content": []}}


def read_actions(*payloads):
    transcript = parse_transcript_records({"type": "response_item", "payload": payload} for payload in payloads)
    assert transcript.is_complete
    return [event for event in transcript.events if event.kind in ("run", "edit")]


def build_script_call(status, *exit_codes):
    parts = [status, *(json.dumps({"exit_code": code, "output": ""}) for code in exit_codes)]
    output = [{"type": "input_text", "text": part} for part in parts]
    return (
        {"type": "custom_tool_call", "call_id": "call", "name": "exec", "input": SCRIPT},
        {"type": "custom_tool_call_output", "call_id": "call", "output": output},
    )


def test_codex_script_without_client_records_yields_each_literal():
    events = read_actions(*build_script_call("Script completed", 2, 0))

    assert [(event.target, event.failed) for event in events] == [
        ('make lint\necho "a"', True),
        ("app.py", None),
        ("git commit", False),
    ]
    assert (events[1].edits[0].old_text, events[1].edits[0].new_text) == ("old", "new cmd: 'ls'")


@pytest.mark.parametrize("exit_codes", [(), (0,)])
def test_codex_failed_script_yields_only_commands_with_results(exit_codes):
    assert len(read_actions(*build_script_call("Script failed", *exit_codes))) == len(exit_codes)


def test_codex_script_with_client_records_ignores_literals():
    call, output = build_script_call("Script completed")
    item = {"type": "CommandExecution", "id": "exec-1", "command": ["bash", "-c", "make"], "exit_code": 0}

    [event] = read_actions(USER_ITEM, call, {"type": "item_completed", "item": item}, output)

    assert (event.target, event.call_location) == ("make", ":2")
    assert read_actions(USER_ITEM, call, output) == []
