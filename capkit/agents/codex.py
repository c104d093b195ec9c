"""The agent `codex[:MODEL]`, which runs OpenAI's `codex` program."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from capkit.agents.coding_agent import (
    CodingAgent,
    LaunchOptions,
    ProgramEvent,
    extract_result_text,
    filter_events,
    parse_json_lines,
    read_project_settings,
    sum_response_costs,
)
from capkit.agents.command import merge_transcripts, parse_transcript_records
from capkit.agents.endpoint import PLACEHOLDER_KEY
from capkit.agents.process import ProcessResult
from capkit.agents.protocol import AgentError, Attempt, Task, ToolCall, Transcript
from capkit.agents.sandbox import Seatbelt
from capkit.instructions.discovery import CODEX_SETTINGS
from capkit.transcripts.events import Usage
lazy from capkit.transcripts.events import Event

_CALL_TYPES = ("function_call", "custom_tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
_SANDBOX_FAILURE = re.compile(
    r"\bbwrap: (setting up|No permissions|Creating new namespace|loopback|Can't mount)[^\n\\]*"
)
# Codex ignores the settings of an untrusted project, and trust would also start its hooks and MCP servers.
_INSTRUCTION_KEYS = (
    *("project_doc_max_bytes", "project_doc_fallback_filenames"),
    *("instructions", "developer_instructions", "compact_prompt"),
)
# Values of `codex_error_info` for which Codex prints no HTTP status.
_STATUS_BY_ERROR_CODE = {
    "bad_request": 400,
    "context_window_exceeded": 400,
    "model_not_found": 404,
    "unauthorized": 401,
}
_SETTINGS = """\
# A login shell reads /etc/profile, which replaces PATH on Debian and reorders it on macOS.
allow_login_shell = false
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
web_search = "disabled"
# A trial cannot approve a command that needs the network, such as adding a package.
sandbox_workspace_write.network_access = true
features.unbounded_connection_retries = false
"""
# The built-in provider tries a WebSocket first, which few other servers support.
_CUSTOM_PROVIDER = """\
model_provider = "capkit"

[model_providers.capkit]
name = "capkit"
base_url = {url}
query_params = {{ {query} }}
env_key = "CODEX_API_KEY"
wire_api = "responses"
request_max_retries = 2
stream_max_retries = 2
"""


class CodexAgent(CodingAgent):
    program = "codex"
    package = "@openai/codex"
    provider = "openai"
    transcript_glob = ".codex/sessions/**/*.jsonl"
    url_variable = "OPENAI_BASE_URL"
    key_variables = ("CODEX_API_KEY", "CODEX_ACCESS_TOKEN", "OPENAI_API_KEY")

    def prepare_launch(self, task: Task, workspace: Path, home: Path) -> LaunchOptions:
        query = ", ".join(f"{json.dumps(name)} = {json.dumps(value)}" for name, value in self.endpoint.query.items())
        url = self.endpoint.base_url
        provider = _CUSTOM_PROVIDER.format(url=json.dumps(url), query=query) if url else ""
        (home / ".codex").mkdir(exist_ok=True)
        settings = _format_instruction_settings(task, workspace) + _SETTINGS + provider
        (home / ".codex" / "config.toml").write_text(settings, encoding="utf-8")
        variables = {"CODEX_HOME": str(home / ".codex")}
        keys = self.endpoint.keys
        if self.endpoint.url or not keys.keys() & {"CODEX_API_KEY", "CODEX_ACCESS_TOKEN"}:
            variables["CODEX_API_KEY"] = keys.get("CODEX_API_KEY") or keys.get("OPENAI_API_KEY", PLACEHOLDER_KEY)
        # Seatbelt (macOS sandbox) profiles cannot be nested, so under capkit's profile Codex cannot start its own.
        if isinstance(self.sandbox.require_backend(), Seatbelt):
            return LaunchOptions(["exec", "--json", "--sandbox", "danger-full-access"], variables)
        # Its sandbox would otherwise refuse `git commit`, and every tool that keeps a cache in the home.
        writable = ("--add-dir", str(workspace / ".git"), "--add-dir", str(home))
        return LaunchOptions(["exec", "--json", "--sandbox", "workspace-write", *writable], variables)

    def parse_attempt(self, events: list[ProgramEvent], process: ProcessResult, home: Path) -> Attempt:
        # The event stream omits the model and the changed lines.
        sessions = list(map(parse_json_lines, self.read_transcripts(home)))
        session = [*records for records in sessions]
        if failures := filter_events(events, "turn.failed"):
            raise self._build_error(failures[-1]["error"]["message"], _get_error_code(session))
        turns = filter_events(events, "turn.completed")
        if process.status or not turns:
            raise self.make_crash_error(process)
        transcripts = [parse_transcript_records(records) for records in sessions]
        calls = (
            tuple(*calls for calls in map(_iter_tool_calls, sessions, transcripts, strict=True)) if session else None
        )
        if sandbox_failure := next(filter(None, (_SANDBOX_FAILURE.search(call.result) for call in calls or ())), None):
            fix = "Codex needs user namespaces: allow them in this container or on this machine"
            raise AgentError(
                f"Codex could run no command, because its sandbox did not start: {sandbox_failure[0]}", fix
            )
        contexts = filter_events(session, "turn_context")
        model = contexts[0]["payload"]["model"] if contexts else self.model or None
        usage = _parse_usage(turns[-1]["usage"])
        messages = filter_events([event["item"] for event in filter_events(events, "item.completed")], "agent_message")
        answer = messages[-1]["text"].strip() if messages else ""
        responses = [record["payload"] for record in filter_events(session, "token_usage_record")]
        usages = [(_parse_usage(response["usage"]), response.get("model") or model) for response in responses]
        cost = sum_response_costs(usages or [(usage, model)], self.provider)
        return Attempt(answer, process.seconds, calls, usage, cost, model, transcript=merge_transcripts(transcripts))

    def _build_error(self, message: str, error_code: str) -> AgentError:
        if error_code == "usage_limit_exceeded":
            return self.endpoint.make_http_error(429, f"insufficient_quota: {message}")
        match = re.search(r"status:? (\d{3})\b", message)
        status = int(match[1]) if match else _STATUS_BY_ERROR_CODE.get(error_code)
        # For any other HTTP 400, Codex prints the response body alone.
        if status is None and error_code == "other" and message.lstrip().startswith("{"):
            status = 400
        return self.endpoint.make_http_error(status, message)


def _format_instruction_settings(task: Task, workspace: Path) -> str:
    """Return the project's Codex settings that select or hold instructions, as top-level TOML assignments."""
    project = read_project_settings(task, CODEX_SETTINGS)
    settings = {key: project[key] for key in _INSTRUCTION_KEYS if key in project}
    if isinstance(name := project.get("model_instructions_file"), str):
        path = Path(os.path.normpath((workspace / CODEX_SETTINGS).parent / name))
        if path.is_relative_to(workspace) and task.find_file(path.relative_to(workspace).as_posix()):
            settings["model_instructions_file"] = str(path)
    # JSON strings, integers and arrays are valid TOML, except for an unescaped DEL.
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}\n" for key, value in settings.items())
    return "".join(lines).replace("\x7f", "\\u007f")


def _get_error_code(session: list[ProgramEvent]) -> str:
    """Return the `codex_error_info` of the last turn in `session`, or "" if it has none or it is not a string."""
    turns = filter_events([record["payload"] for record in filter_events(session, "event_msg")], "task_complete")
    code = (turns[-1].get("error") or {}).get("codex_error_info") if turns else None
    return code if isinstance(code, str) else ""


def _parse_usage(tokens: ProgramEvent) -> Usage | None:
    read, written = tokens.get("cached_input_tokens", 0), tokens.get("cache_write_input_tokens", 0)
    usage = Usage(tokens["input_tokens"] - read - written, read, written, tokens["output_tokens"])
    return usage if usage.total else None


def _iter_tool_calls(records: list[ProgramEvent], transcript: Transcript) -> Iterator[ToolCall]:
    """Yield the model's tool calls in `records`, each `exec` script followed by the calls that it made."""
    items = {
        f":{number}": record["payload"] for number, record in enumerate(records, 1) if record["type"] == "response_item"
    }
    results = {
        item["call_id"]: extract_result_text(item["output"]) for item in items.values() if item["type"] in _RESULT_TYPES
    }
    actions: dict[str, list[Event]] = defaultdict(list)
    for event in transcript.events:
        if event.kind in ("run", "edit"):
            actions[event.call_location].append(event)
    for location, item in items.items():
        if item["type"] in _CALL_TYPES:
            inner_calls = list(map(_convert_to_tool_call, actions[location])) if item["name"] == "exec" else []
            arguments = item.get("arguments") or item.get("input", "")
            yield ToolCall(item["name"], arguments, results.get(item["call_id"], ""), is_wrapper=bool(inner_calls))
            yield from inner_calls


def _convert_to_tool_call(event: Event) -> ToolCall:
    """Return `event`, a command or edit made by a script of the `exec` tool, as the equivalent direct tool call."""
    if event.kind == "run":
        return ToolCall("exec_command", json.dumps({"cmd": event.target}, ensure_ascii=False), event.text)
    parts = (part for edit in event.edits for part in (edit.path, edit.old_text, edit.new_text) if part)
    return ToolCall("apply_patch", "\n".join(parts))
