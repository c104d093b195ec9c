"""The agent `claude-code[:MODEL]`, which runs Anthropic's `claude` program."""

import json
import re
from decimal import Decimal
from pathlib import Path

from capkit.agents.coding_agent import (
    CodingAgent,
    LaunchOptions,
    ProgramEvent,
    extract_result_text,
    filter_events,
    read_project_settings,
)
from capkit.agents.command import parse_transcript_records
from capkit.agents.endpoint import PLACEHOLDER_KEY
from capkit.agents.process import ProcessResult
from capkit.agents.protocol import Attempt, EmptyAnswerError, Task, ToolCall
from capkit.instructions.discovery import CLAUDE_SETTINGS
from capkit.redaction import redact_excerpt
from capkit.transcripts.events import Usage

_TOOLS = "Bash,Edit,Glob,Grep,NotebookEdit,Read,Skill,Task,Write"
# Claude Code reads these in every directory above the workspace, past the repository's root.
_INHERITED_FILES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/**")
# A background task keeps the process alive, and adds a turn after the answer when it ends.
_NO_BACKGROUND_TASKS = {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}
_TOKEN_FIELDS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")


class ClaudeCodeAgent(CodingAgent):
    program = "claude"
    package = "@anthropic-ai/claude-code"
    provider = "anthropic"
    transcript_glob = ".claude/projects/**/*.jsonl"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
    key_hint = f"{CodingAgent.key_hint}, but `claude setup-token` makes a token from a subscription"
    cloud_variables = (
        *("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY", "CLAUDE_CODE_USE_MANTLE"),
        *("CLAUDE_CODE_USE_ANTHROPIC_AWS", "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD"),
    )

    def prepare_launch(self, task: Task, workspace: Path, home: Path) -> LaunchOptions:
        settings = {
            "claudeMdExcludes": [
                f"{_convert_to_glob(directory)}/{name}" for directory in workspace.parents for name in _INHERITED_FILES
            ],
            # The project's own settings could run a hook with the key, or send the key elsewhere.
            "disableAllHooks": True,
            "apiKeyHelper": "",
            "env": {"ANTHROPIC_BASE_URL": self.endpoint.url or "https://api.anthropic.com", **_NO_BACKGROUND_TASKS},
        }
        (home / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        arguments = [
            *("--print", "--output-format", "stream-json", "--verbose"),
            # Only the session file has the token counts of an attempt that ends early.
            *(() if task.is_decided else ("--no-session-persistence",)),
            *("--setting-sources", "project", "--settings", str(home / "settings.json"), "--strict-mcp-config"),
            *("--tools", _TOOLS, "--allowedTools", _TOOLS, *_get_permission_arguments(task)),
        ]
        variables = {
            "CLAUDE_CONFIG_DIR": str(home / ".claude"),
            **_NO_BACKGROUND_TASKS,
            # Claude Code refuses bypassPermissions as root, which is usual in CI containers, unless this is set.
            "IS_SANDBOX": "1",
            "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # The default of 10 takes three minutes to report a wrong key.
            "CLAUDE_CODE_MAX_RETRIES": "4",
        }
        if not self.endpoint.keys and not self.uses_cloud:
            variables["ANTHROPIC_API_KEY"] = PLACEHOLDER_KEY
        return LaunchOptions(arguments, variables)

    def parse_attempt(self, events: list[ProgramEvent], process: ProcessResult, home: Path) -> Attempt:
        results = filter_events(events, "result")
        if not results:
            raise self.make_crash_error(process)
        result = results[-1]
        self._raise_for_error(result)
        if process.status:
            raise self.make_crash_error(process)
        # Unlike `usage`, this counts subagents.
        models = list((result.get("modelUsage") or {}).values())
        usage = Usage(*(sum(model.get(field, 0) for model in models) for field in _TOKEN_FIELDS)) if models else None
        # Claude Code guesses the price of an unknown model.
        has_price = result.get("total_cost_usd") and all(model.get("costBasis") != "unknown" for model in models)
        cost = Decimal(str(round(result["total_cost_usd"], 9))) if has_price else None
        model = next((message.get("model") for message in reversed(_list_main_messages(events))), None)
        calls, transcript = _extract_tool_calls(events), parse_transcript_records(events)
        return Attempt(_extract_answer(events), process.seconds, calls, usage, cost, model, transcript=transcript)

    def _raise_for_error(self, result: ProgramEvent) -> None:
        """Raise if `result` reports a refusal or an API error. A failed login has the subtype `success`."""
        message = str(result.get("result") or result.get("errors") or result.get("subtype"))
        if result.get("stop_reason") == "refusal":
            raise EmptyAnswerError(f"it refused: {redact_excerpt(message, 200)}")
        if result.get("is_error") or result.get("subtype") != "success":
            raise self.endpoint.make_http_error(result.get("api_error_status"), message)


def _get_permission_arguments(task: Task) -> list[str]:
    """Return arguments that approve the permission prompts, which a trial cannot answer, and keep the `deny` rules."""
    permissions = read_project_settings(task, CLAUDE_SETTINGS).get("permissions")
    permissions = permissions if isinstance(permissions, dict) else {}
    if permissions.get("disableBypassPermissionsMode") == "disable":
        return ["--permission-mode", "acceptEdits"]
    # The project's `ask` rules apply in every mode, unless managed rules replace them.
    managed = {"allowManagedPermissionRulesOnly": True, "permissions": {"deny": permissions.get("deny") or []}}
    return ["--permission-mode", "bypassPermissions", "--managed-settings", json.dumps(managed)]


def _list_main_messages(events: list[ProgramEvent]) -> list[ProgramEvent]:
    """Return the model's messages in the main conversation, without those of subagents and of Claude Code itself."""
    messages = [event["message"] for event in filter_events(events, "assistant") if not event.get("parent_tool_use_id")]
    return [message for message in messages if message.get("model") != "<synthetic>"]


def _extract_answer(events: list[ProgramEvent]) -> str:
    """Join the text after the last tool call. `result` holds only the last part of a reply that hit `max_tokens`."""
    answer = ""
    for message in _list_main_messages(events):
        for block in message["content"]:
            if block["type"] == "tool_use":
                answer = ""
            elif block["type"] == "text":
                answer += block["text"]
    return answer.strip()


def _extract_tool_calls(events: list[ProgramEvent]) -> tuple[ToolCall, ...]:
    contents = [event["message"]["content"] for event in events if event["type"] in ("assistant", "user")]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    results = {
        block["tool_use_id"]: extract_result_text(block.get("content", ""))
        for block in filter_events(blocks, "tool_result")
    }
    return tuple(
        ToolCall(block["name"], json.dumps(block["input"], ensure_ascii=False), results.get(block["id"], ""))
        for block in filter_events(blocks, "tool_use")
    )


def _convert_to_glob(directory: Path) -> str:
    """Return `directory` as a glob. Special characters become `?`, because Claude Code ignores backslash escapes
    here.
    """
    return re.sub(r"[][(){}*!+@|\\]", "?", directory.as_posix().rstrip("/"))
