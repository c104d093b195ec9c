"""The real `claude` program, against a stub of its API, with the settings that docs/routing.md gives."""

import json
import os
import subprocess

from tests.support.api_replies import ScriptedToolCall
from tests.support.api_stub import ApiStub
from tests.support.real_programs import only_loopback, require_tool


def run_claude(project, monkeypatch, reply, *arguments):
    program = require_tool("agents") / "node_modules" / ".bin" / "claude"
    with ApiStub(reply) as stub:
        stub.set_environment(monkeypatch)
        env = os.environ | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        command = [program, "--print", *arguments]
        process = subprocess.run(
            command, cwd=project.root, env=env, input=b"prepare the release", capture_output=True, timeout=120
        )
    assert process.returncode == 0, process.stdout + process.stderr
    return stub.requests


@only_loopback
def test_prompt_hook_delivers_capability_to_model(library, monkeypatch):
    assert not any("signed tag" in request.text for request in run_claude(library, monkeypatch, lambda _: "Done."))
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "capkit route --hook"}]}]}
    library.write(".claude/settings.json", json.dumps({"hooks": hooks}))
    assert any("signed tag" in request.text for request in run_claude(library, monkeypatch, lambda _: "Done."))


@only_loopback
def test_mcp_route_tool_delivers_capability_to_model(library, monkeypatch):
    def build_reply(request):
        return (
            "Done."
            if "tool_result" in json.dumps(request.body)
            else ScriptedToolCall("mcp__capkit__route", {"task": "release"})
        )

    library.write(".mcp.json", json.dumps({"mcpServers": {"capkit": {"command": "capkit", "args": ["mcp"]}}}))
    arguments = ("--mcp-config", ".mcp.json", "--allowedTools", "mcp__capkit__route")
    assert "signed tag" in json.dumps(run_claude(library, monkeypatch, build_reply, *arguments)[-1].body)
