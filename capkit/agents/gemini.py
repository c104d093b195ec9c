"""The agent `gemini[:MODEL]`, which runs Google's `gemini` program."""

import json
import re
from pathlib import Path
from typing import Any

from capkit.agents.coding_agent import (
    CodingAgent,
    LaunchOptions,
    ProgramEvent,
    filter_events,
    read_project_settings,
    sum_response_costs,
)
from capkit.agents.command import merge_transcripts, parse_transcript
from capkit.agents.endpoint import PLACEHOLDER_KEY
from capkit.agents.environment import read_environment_variables
from capkit.agents.process import ProcessResult
from capkit.agents.protocol import Attempt, EmptyAnswerError, Task, ToolCall
from capkit.instructions.discovery import GEMINI_SETTINGS_FILE
from capkit.storage import write_atomically
from capkit.transcripts.events import Usage

# The event stream has neither the finish reason nor the tokens of each response. The local telemetry log has both.
_TELEMETRY_FILE = ".gemini/telemetry.log"


class GeminiAgent(CodingAgent):
    program = "gemini"
    package = "@google/gemini-cli"
    provider = "google"
    transcript_glob = ".gemini/tmp/*/chats/**/*.json*"
    url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_CLOUD_ACCESS_TOKEN")
    cloud_variables = ("GOOGLE_GENAI_USE_VERTEXAI",)

    def prepare_launch(self, task: Task, workspace: Path, home: Path) -> LaunchOptions:
        variables = {"GEMINI_CLI_HOME": str(home), "GEMINI_CLI_NO_RELAUNCH": "true"}
        if self.uses_cloud:
            auth_type = "vertex-ai"
        elif list(self.endpoint.keys) == ["GOOGLE_CLOUD_ACCESS_TOKEN"]:
            auth_type, variables["GOOGLE_GENAI_USE_GCA"] = "oauth-personal", "true"
            variables |= read_environment_variables(("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_PROJECT_ID"))
        else:
            auth_type, variables["GEMINI_API_KEY"] = (
                "gemini-api-key",
                self.endpoint.keys.get("GEMINI_API_KEY", PLACEHOLDER_KEY),
            )
        settings = {
            "security": {"auth": {"selectedType": auth_type}},
            "general": {"enableAutoUpdate": False, "maxAttempts": 3},
            "privacy": {"usageStatisticsEnabled": False},
            "advanced": {"ignoreLocalEnv": True},
            "hooksConfig": {"enabled": False},
            "telemetry": {
                "enabled": True,
                "target": "local",
                "outfile": str(home / _TELEMETRY_FILE),
                # Only the logged response has the API's finish reason. `finish_reasons` maps unknown ones to "stop".
                "logPrompts": True,
            },
            **_get_instruction_settings(task),
        }
        (home / ".gemini").mkdir(exist_ok=True)
        (home / ".gemini" / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        env_files = []
        if workspace.parent == home.parent:
            # Gemini takes variables from the nearest such file above the workspace, whatever its settings say.
            env_files.append(workspace.parent / ".gemini" / ".env")
            write_atomically(env_files[0], b"")
        # No stricter approval mode lets a headless run load a skill.
        arguments = [
            "--output-format",
            "stream-json",
            "--approval-mode",
            "yolo",
            "--skip-trust",
            "--extensions",
            "none",
        ]
        return LaunchOptions(arguments, variables, env_files)

    def parse_attempt(self, events: list[ProgramEvent], process: ProcessResult, home: Path) -> Attempt:
        results = filter_events(events, "result")
        if results and results[-1]["status"] != "success":
            message = "; ".join(event["message"] for event in filter_events(events, "error"))
            message = (results[-1].get("error") or {}).get("message") or message or process.output_tail
            status = re.search(r"(?:code|status)\W{1,5}([45]\d\d)\b", message, re.IGNORECASE)
            raise self.endpoint.make_http_error(int(status[1]) if status else None, message)
        if process.status or not results:
            raise self.make_crash_error(process)
        stats = results[-1]["stats"]
        models = {name: _parse_usage(tokens) for name, tokens in stats.get("models", {}).items()}
        responses = _read_responses(home / _TELEMETRY_FILE)
        usages = [(_get_response_usage(response), response["model"]) for response in responses]
        cost = sum_response_costs(usages or [(usage, name) for name, usage in models.items()], self.provider)
        model = max(models, key=lambda name: models[name].total, default=None)
        usage = _parse_usage(stats)
        # The event stream omits the exit status of commands, and the calls of subagents. The saved sessions have both.
        transcript = merge_transcripts([parse_transcript(text) for text in self.read_transcripts(home)])
        attempt = Attempt(
            _extract_answer(events),
            process.seconds,
            _extract_tool_calls(events),
            usage if usage.total else None,
            cost,
            model,
            transcript=transcript,
        )
        main_responses = [response for response in responses if response.get("role", "main") == "main"]
        finish_reasons = _get_finish_reasons(main_responses[-1]) if main_responses else []
        if abnormal := [reason for reason in finish_reasons if reason.upper() != "STOP"]:
            raise EmptyAnswerError(
                f"the response was cut off or filtered (finish reason: {abnormal[0]})", billed=attempt
            )
        return attempt


def _get_instruction_settings(task: Task) -> dict[str, Any]:
    """Return the project's Gemini settings that name its instruction files.

    `--skip-trust` takes effect after the settings are loaded, and earlier trust would start the project's MCP servers.
    """
    context = read_project_settings(task, GEMINI_SETTINGS_FILE).get("context")
    return {"context": {"fileName": context["fileName"]}} if isinstance(context, dict) and "fileName" in context else {}


def _read_responses(path: Path) -> list[ProgramEvent]:
    """Return the attributes of each `api_response` event in the telemetry log at `path`."""
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    # The log is a sequence of indented JSON objects.
    records = (json.loads(record) for record in re.findall(r"(?ms)^\{$.*?^\}$", text) if "api_response" in record)
    attributes = (record.get("attributes") or {} for record in records)
    return [values for values in attributes if values.get("event.name") == "gemini_cli.api_response"]


def _get_finish_reasons(response: ProgramEvent) -> list[str]:
    chunks = json.loads(response.get("response_text") or "[]")
    candidates = (
        candidate
        for chunk in (chunks if isinstance(chunks, list) else [chunks])
        for candidate in chunk.get("candidates") or ()
    )
    return [*response["finish_reasons"], *(reason for item in candidates if (reason := item.get("finishReason")))]


def _get_response_usage(response: ProgramEvent) -> Usage:
    counts = {f"{name}_tokens": response[f"{name}_token_count"] for name in ("input", "output", "total")}
    return _parse_usage(counts | {"cached": response["cached_content_token_count"]})


def _parse_usage(tokens: ProgramEvent) -> Usage:
    """Return the usage in `tokens`. Thinking is billed as output, but is reported only in the total."""
    output = max(tokens["output_tokens"], tokens["total_tokens"] - tokens["input_tokens"])
    return Usage(tokens["input_tokens"] - tokens["cached"], tokens["cached"], 0, output)


def _extract_answer(events: list[ProgramEvent]) -> str:
    text = ""
    for event in events:
        if event["type"] == "tool_use":
            text = ""
        elif event["type"] == "message" and event["role"] == "assistant":
            text += event["content"]
    return text.strip()


def _extract_tool_calls(events: list[ProgramEvent]) -> tuple[ToolCall, ...]:
    results = {event["tool_id"]: event.get("output") or "" for event in filter_events(events, "tool_result")}
    return tuple(
        ToolCall(
            event["tool_name"], json.dumps(event["parameters"], ensure_ascii=False), results.get(event["tool_id"], "")
        )
        for event in filter_events(events, "tool_use")
    )
