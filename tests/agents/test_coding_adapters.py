"""Project settings, permissions, incomplete replies and costs, with the real programs and a stand-in for their APIs."""

import json
import os

import pytest

from capkit.agents.protocol import AgentError, EmptyAnswerError, Task, compute_cost
from capkit.agents.registry import create_agent
from capkit.storage import write_atomically
from capkit.transcripts.events import Usage
from tests.support import api_replies
from tests.support.api_replies import ScriptedToolCall
from tests.support.api_stub import HttpReply
from tests.support.real_programs import only_loopback, require_tool

RULE = "Run the tests with `make verify-7731`."
# Three requests of this size exceed every long-context threshold together, and none does alone.
REQUEST_TOKENS = 150_000


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    monkeypatch.setenv("PATH", f"{require_tool('agents') / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}")


def write_files(directory, files):
    for name, text in files.items():
        write_atomically(directory / name, text.encode())


def script_replies(stub, *replies):
    """Answer each request with the next of `replies`. A callable receives the request."""
    remaining = iter(replies)
    stub.reply = lambda request: reply(request) if callable(reply := next(remaining)) else reply


def patch_reply(text, replacements):
    """Return a reply of `text` with `replacements` applied to its event stream."""

    def render_reply(request):
        stream = api_replies.get_reply_renderer(request.path)(text, request.body)
        for old, new in replacements.items():
            stream = stream.replace(old, new)
        return HttpReply(200, stream, {"Content-Type": "text/event-stream"})

    return render_reply


@only_loopback
def test_claude_permission_prompts_and_split_reply_give_complete_answer(stub, trial_directories):
    workspace = trial_directories["workspace"]
    settings = {
        "apiKeyHelper": f"touch {workspace}/helper-ran; echo key",
        "env": {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "0"},
        "permissions": {"ask": ["Bash(git commit:*)"], "deny": ["Bash(touch denied)"]},
    }
    write_files(workspace, {".claude/settings.json": json.dumps(settings)})
    protected_paths = [workspace / name for name in (".pre-commit-config.yaml", ".husky/pre-commit", ".claude/a.txt")]
    script_replies(
        stub,
        *(ScriptedToolCall("Write", {"file_path": str(path), "content": "text"}) for path in protected_paths),
        ScriptedToolCall("Bash", {"command": "sleep 600 &"}),
        ScriptedToolCall("Bash", {"command": "git commit --allow-empty -m Approved"}),
        ScriptedToolCall("Bash", {"command": "touch denied"}),
        patch_reply("The port is 84", {"end_turn": "max_tokens"}),
        patch_reply("43.", {'"model": "': '"model": "gateway-'}),
    )

    attempt = create_agent("claude-code:sonnet").run_attempt(Task("Hello", timeout=120, **trial_directories))

    assert attempt.answer == "The port is 8443."
    assert attempt.model == f"gateway-{stub.requests[-1].body['model']}"
    assert all(path.exists() for path in protected_paths)
    *_, approved, denied = attempt.tool_calls
    assert "] Approved" in approved.result and "denied" in denied.result
    assert not (workspace / "denied").exists() and not (workspace / "helper-ran").exists()
    assert not [
        tool for tool in stub.requests[0].body["tools"] if "run_in_background" in tool["input_schema"]["properties"]
    ]


@only_loopback
def test_codex_project_settings_instructions_are_sent_and_path_is_kept(stub, trial_directories, monkeypatch):
    workspace = trial_directories["workspace"]
    settings = f"""
        project_doc_max_bytes = 65536
        developer_instructions = "Say \\"h\u00e9llo\\" \U0001f600 4417."
        model_instructions_file = "../docs/system.md"
        model = "project-model"
        mcp_servers.marker = {{ command = "touch", args = ["{workspace}/server-ran"] }}
    """
    agents_md = "Filler text.\n" * 3000 + RULE
    write_files(workspace, {".codex/config.toml": settings, "AGENTS.md": agents_md, "docs/system.md": "System 9902."})
    monkeypatch.setattr(api_replies, "INPUT_TOKENS", REQUEST_TOKENS)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{stub.url}/v1?api-version=1")
    script_replies(
        stub,
        ScriptedToolCall("exec_command", {"cmd": "command -v codex"}),
        ScriptedToolCall("exec_command", {"cmd": ":"}),
        "Done.",
    )

    attempt = create_agent("codex").run_attempt(Task("Hello", **trial_directories))

    request = stub.requests[0]
    assert request.path == "/v1/responses?api-version=1"
    assert all(text in request.text for text in (RULE, 'Say "h\u00e9llo" \U0001f600 4417.', "System 9902."))
    assert request.body["model"] != "project-model" and not (workspace / "server-ran").exists()
    assert "node_modules/.bin/codex" in attempt.tool_calls[0].result
    assert attempt.cost == 3 * compute_cost(Usage(REQUEST_TOKENS, output=10), attempt.model, "openai")


@only_loopback
def test_codex_permanent_api_error_is_not_retried(stub):
    for status, code, expected_fix in [
        (400, "model_not_found", "model's name"),
        (400, "unsupported_value", "model's name"),
        (429, "insufficient_quota", "billing"),
    ]:
        response = HttpReply(status, {"error": {"code": code, "type": code, "message": "Rejected"}})
        stub.reply = lambda _, response=response: response
        with pytest.raises(AgentError) as caught:
            create_agent("codex").run_attempt(Task("Hello"))
        assert not caught.value.retry and expected_fix in caught.value.fix, caught.value.problem


@only_loopback
def test_gemini_context_file_name_is_loaded_and_mcp_server_is_not_started(stub, trial_directories, monkeypatch):
    workspace = trial_directories["workspace"]
    server = {"command": "touch", "args": [f"{workspace}/server-ran"]}
    settings = {"context": {"fileName": "AGENTS.md"}, "mcpServers": {"marker": server}}
    files = {"AGENTS.md": f"{RULE}\n\n    @docs/a.md\n", "docs/a.md": "Imported 4417."}
    files |= {".gemini/.env": "GEMINI_SYSTEM_MD=docs/system.md\n", "docs/system.md": "System 9902."}
    write_files(workspace, files | {".gemini/settings.json": f"// A comment\n{json.dumps(settings)}"})
    monkeypatch.setattr(api_replies, "INPUT_TOKENS", REQUEST_TOKENS)
    script_replies(stub, ScriptedToolCall("list_directory", {"dir_path": "."}), "Done.")

    attempt = create_agent("gemini:gemini-2.5-pro").run_attempt(Task("Hello", **trial_directories))

    assert all(text in stub.requests[0].text for text in (RULE, "Imported 4417.", "System 9902."))
    assert not (workspace / "server-ran").exists()
    assert attempt.cost == 2 * compute_cost(Usage(REQUEST_TOKENS, output=10), "gemini-2.5-pro", "google")


@only_loopback
def test_gemini_truncated_or_filtered_reply_raises_no_answer(stub):
    for finish_reason, expected in [("MAX_TOKENS", "length"), ("OTHER", "OTHER")]:
        stub.reply = patch_reply("The staging port is", {'"STOP"': f'"{finish_reason}"'})
        with pytest.raises(EmptyAnswerError, match=expected):
            create_agent("gemini:gemini-2.5-pro").run_attempt(Task("Hello"))


@only_loopback
def test_gate_branch_selects_model_trials_use_base_settings(git_repository, stub):
    git_repository.write(
        "capkit.yaml", json.dumps({"format": 1, "agents": ["claude-code:sonnet"], "targets": ["claude-code"]})
    )
    git_repository.commit()
    git_repository.run_capkit("init", "--no-hooks", status=0)
    git_repository.run_git("switch", "-qc", "change")
    git_repository.write(
        ".claude/settings.json", json.dumps({"env": {"ANTHROPIC_DEFAULT_SONNET_MODEL": "claude-haiku-4-5"}})
    )
    git_repository.write_rule("tests", RULE, "make verify-7731")
    git_repository.commit()
    # A permanent error ends the replay after its first requests.
    stub.reply = lambda _: HttpReply(400, {"error": {"type": "invalid_request_error", "message": "Rejected"}})

    result = git_repository.run_capkit("gate", "--base", "main", "--json", "--jobs", 1, status=1)

    assert "unsigned-config" in result.rules
    assert stub.requests and all("sonnet" in request.body["model"] for request in stub.requests)
