"""Readers for OpenAI-style chat logs, SWE-agent and Harbor trajectories, Exo's event log and `opencode run` output.

A chat log record is one message, one conversation, or one request with its response. SWE-agent and mini-swe-agent
trajectories are chat logs in which every "user" message after the task is shell output.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from capkit.storage import hash_json
from capkit.transcripts.events import (
    Event,
    FormatReader,
    JsonRecord,
    PendingToolCall,
    ResponseUsage,
    SessionStart,
    SessionTotal,
    TranscriptItem,
    Usage,
    extract_text,
    get_token_count,
    is_failure_code,
    parse_dollars,
    parse_tool_output,
    split_cached_usage,
)

_FENCED_COMMAND = re.compile(r"```(?:mswea_bash_command|bash|sh)?\n(.*?)\n```", re.DOTALL)


class ChatReader(FormatReader):
    name = "openai-chat"

    def __init__(self, session: str) -> None:
        super().__init__(session)
        # For each message, the hash of the conversation up to it. Messages have no other id.
        self.message_hashes: list[str] = []
        self.last_reply = ""
        self.has_human_user = True

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        messages = _get_messages(record)
        return "choices" in record or "role" in (messages[0] if messages and isinstance(messages[0], dict) else record)

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        response = record.get("response") or record
        replies = [choice["message"] for choice in response.get("choices", ())[:1] if "message" in choice]
        time = record.get("timestamp") or response.get("created")
        if messages := _get_messages(record):
            yield from self.read_conversation([*messages, *replies], location, time)
        else:
            for message in [record] if "role" in record else replies:
                yield from self.read_message(message, location, time)
        if response.get("usage") and "role" not in record:
            yield self._parse_response_usage(response, self.message_hashes[-1] if self.message_hashes else location)

    def read_conversation(
        self, messages: Sequence[JsonRecord], location: str, time: Any = None
    ) -> Iterator[TranscriptItem]:
        """Yield items for the `messages` not read before. Each request repeats the earlier messages."""
        prefix_hash, shared_count = "", 0
        for message, known_hash in zip(messages, self.message_hashes, strict=False):
            if (prefix_hash := self.hash_message_chain(prefix_hash, message)) != known_hash:
                break
            shared_count += 1
        if not any(message.get("role") == "assistant" for message in messages[:shared_count]):
            shared_count = 0
            first_reply_index = next(
                (index for index, message in enumerate(messages) if message.get("role") == "assistant"), 0
            )
            yield SessionStart(hash_json(messages[: first_reply_index + 1])[:16])
        del self.message_hashes[shared_count:]
        for number, message in enumerate(messages[shared_count:], shared_count + 1):
            yield from self.read_message(message, f"{location}#{number}", time)

    def hash_message_chain(self, previous_hash: str, message: JsonRecord) -> str:
        call_ids = [call.get("id") for call in message.get("tool_calls") or ()]
        return hash_json(
            [previous_hash, message.get("role"), _get_message_text(message), call_ids, message.get("timestamp")]
        )[:20]

    def read_message(self, message: JsonRecord, location: str, time: Any = None) -> Iterator[TranscriptItem]:
        event_id = self.hash_message_chain(self.message_hashes[-1] if self.message_hashes else "", message)
        self.message_hashes.append(event_id)
        role, text, extra = message.get("role"), _get_message_text(message), message.get("extra") or {}
        if message.get("is_demo"):
            return
        if role in ("assistant", "model", "gemini"):
            self.last_reply = text
            yield Event("agent", event_id, location, text, time=time)
            self._register_tool_calls(message)
            if (response := extra.get("response") or message).get("usage"):
                yield self._parse_response_usage(response, event_id, extra.get("cost"))
        elif role in ("tool", "function") or (role == "user" and self._is_command_output(text, extra)):
            call_id = message.get("tool_call_id") or next(iter(message.get("tool_call_ids") or self.pending_calls), "")
            output, failed = parse_tool_output(message.get("content"))
            call = self.pending_calls.pop(call_id, None) or self._parse_fenced_call()
            yield call.to_event(event_id, location, output, is_failure_code(extra.get("returncode")) or failed, time)
        elif role == "user":
            yield Event("user", event_id, location, text, time=time)

    def _register_tool_calls(self, message: JsonRecord) -> None:
        self.pending_calls.clear()
        for tool_call in message.get("tool_calls") or ():
            function = tool_call.get("function", tool_call)
            self.pending_calls[tool_call.get("id", "")] = PendingToolCall.from_arguments(
                function.get("name"), function.get("arguments")
            )
        if legacy_call := message.get("function_call"):
            self.pending_calls[""] = PendingToolCall.from_arguments(
                legacy_call.get("name"), legacy_call.get("arguments")
            )
        actions = (message.get("extra") or {}).get("actions") or [{"command": message.get("action")}]
        if not self.pending_calls and actions[0].get("command"):
            self.pending_calls[""] = PendingToolCall("run", extract_text(actions[0]["command"]).strip())

    def _is_command_output(self, text: str, extra: JsonRecord) -> bool:
        """Return True if the user message `text` is the output of a command."""
        return (
            "returncode" in extra
            or text.startswith("<returncode>")
            or bool(self.last_reply and not self.has_human_user)
        )

    def _parse_fenced_call(self) -> PendingToolCall:
        commands = _FENCED_COMMAND.findall(self.last_reply)
        return PendingToolCall("run", commands[-1]) if commands else PendingToolCall()

    def _parse_response_usage(self, response: JsonRecord, fallback_id: str, cost: object = None) -> ResponseUsage:
        response_id = self.qualify_id(response["id"]) if response.get("id") else fallback_id
        return ResponseUsage(
            response_id, _parse_chat_usage(response["usage"]), str(response.get("model", "")), parse_dollars(cost)
        )


def _get_messages(record: JsonRecord) -> list[JsonRecord]:
    request = record.get("request")
    messages = (request if isinstance(request, dict) else record).get("messages") or record.get("history")
    return messages if isinstance(messages, list) else []


def _get_message_text(message: JsonRecord) -> str:
    return extract_text(message.get("content") or message.get("parts") or message.get("message"))


def _parse_chat_usage(counts: JsonRecord) -> Usage:
    details = {**counts, **(counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or {})}
    return split_cached_usage(
        get_token_count(counts, "prompt_tokens", "input_tokens"),
        get_token_count(details, "cached_tokens", "cache_read_input_tokens"),
        get_token_count(details, "cache_write_tokens", "cache_creation_input_tokens"),
        get_token_count(counts, "completion_tokens", "output_tokens"),
    )


class SweAgentReader(ChatReader):
    name = "swe-agent"

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        history = record.get("history")
        is_history = isinstance(history, list) and any(
            isinstance(message, dict) and "agent" in message for message in history
        )
        return is_history or "trajectory" in record or str(record.get("trajectory_format")).startswith("mini-swe")

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        self.has_human_user = False
        self.message_hashes.clear()
        self.last_reply = ""
        messages = (
            record.get("history") or record.get("messages") or list(_convert_steps_to_messages(record["trajectory"]))
        )
        # Runs of one task share their first messages, so the session id hashes all messages.
        yield SessionStart(hash_json(messages)[:16])
        for number, message in enumerate(messages, 1):
            yield from self.read_message(message, f"{location}#{number}")
        stats = (record.get("info") or {}).get("model_stats") or {}
        usage = Usage(input=get_token_count(stats, "tokens_sent"), output=get_token_count(stats, "tokens_received"))
        yield SessionTotal(usage, parse_dollars(stats.get("instance_cost")))


def _convert_steps_to_messages(steps: list[JsonRecord]) -> Iterator[JsonRecord]:
    for step in steps:
        yield {"role": "assistant", "content": step.get("thought"), "action": step.get("action")}
        yield {"role": "tool", "content": step.get("observation")}


_CACHE_WRITE_KEYS = ("cache_creation_input_tokens", "total_cache_creation_input_tokens", "cache_write_input_tokens")


class AtifReader(FormatReader):
    name = "atif"

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        return "steps" in record and (str(record.get("schema_version")).startswith("ATIF") or "agent" in record)

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        # Without a session id, derive one from the content, so that a copy of the file is not counted twice.
        self.session = str(record.get("session_id") or hash_json(record["steps"][:3])[:16])
        yield SessionStart(self.session)
        yield from self._read_trajectory(record, location, has_human_user=True)
        if final_metrics := record.get("final_metrics"):
            prompt, cached, output = (
                get_token_count(final_metrics, f"total_{key}_tokens") for key in ("prompt", "cached", "completion")
            )
            usage = split_cached_usage(
                prompt, cached, get_token_count(final_metrics.get("extra") or {}, *_CACHE_WRITE_KEYS), output
            )
            yield SessionTotal(usage, parse_dollars(final_metrics.get("total_cost_usd")))

    def _read_trajectory(
        self, trajectory: JsonRecord, location: str, *, has_human_user: bool
    ) -> Iterator[TranscriptItem]:
        model = (trajectory.get("agent") or {}).get("model_name") or ""
        for number, step in enumerate(trajectory["steps"], 1):
            if step.get("is_copied_context"):
                continue
            event_id, step_location, time = (
                f"{self.session}/{hash_json(step)[:16]}",
                f"{location}#{number}",
                step.get("timestamp"),
            )
            if step.get("source") == "user" and has_human_user and not (step.get("extra") or {}).get("is_sidechain"):
                yield Event("user", event_id, step_location, extract_text(step.get("message")), time=time)
            elif step.get("source") == "agent":
                yield Event("agent", event_id, step_location, extract_text(step.get("message")), time=time)
                yield from _read_tool_results(step, event_id, step_location)
            if metrics := step.get("metrics"):
                prompt, cached, output = (
                    get_token_count(metrics, f"{key}_tokens") for key in ("prompt", "cached", "completion")
                )
                usage = split_cached_usage(
                    prompt, cached, get_token_count(metrics.get("extra") or {}, *_CACHE_WRITE_KEYS), output
                )
                yield ResponseUsage(
                    event_id, usage, str(step.get("model_name") or model), parse_dollars(metrics.get("cost_usd"))
                )
        for number, subagent_trajectory in enumerate(trajectory.get("subagent_trajectories") or (), 1):
            yield from self._read_trajectory(subagent_trajectory, f"{location}#subagent{number}", has_human_user=False)


def _read_tool_results(step: JsonRecord, event_id: str, location: str) -> Iterator[Event]:
    tool_calls = step.get("tool_calls") or ()
    calls = {
        call.get("tool_call_id"): PendingToolCall.from_arguments(call.get("function_name"), call.get("arguments"))
        for call in tool_calls
    }
    for number, result in enumerate((step.get("observation") or {}).get("results") or ()):
        # A result without `source_call_id` is the terminal output after the last call.
        call = calls.get(result.get("source_call_id")) or next(reversed(calls.values()), PendingToolCall())
        extra = {**(step.get("extra") or {}), **(result.get("extra") or {})}
        failed = bool(extra.get("tool_result_is_error")) or is_failure_code(extra.get("exit_code"))
        yield call.to_event(
            f"{event_id}/{number}", location, extract_text(result.get("content")), failed, step.get("timestamp")
        )


class ExoReader(FormatReader):
    name = "exo"

    def __init__(self, session: str) -> None:
        super().__init__(session)

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        has_thread_id = "thread_id" in record or "conversation_id" in record
        return has_thread_id and isinstance(record.get("data"), dict) and "type" in record["data"]

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        if (thread := str(record.get("thread_id") or record["conversation_id"])) != self.session:
            self.session = thread
            yield SessionStart(thread)
        data, event_id, time = record["data"], self.qualify_id(record["id"]), record.get("created_at")
        if data["type"] == "messages":
            for message in data.get("messages", ()):
                if message.get("role") in ("user", "assistant"):
                    text = extract_text(message.get("content"))
                    yield Event("user" if message["role"] == "user" else "agent", event_id, location, text, time=time)
            if usage := data.get("usage"):
                response_id = self.qualify_id(data["response_id"]) if data.get("response_id") else event_id
                yield ResponseUsage(
                    response_id,
                    _parse_exo_usage(usage),
                    str(usage.get("model", "")),
                    parse_dollars(usage.get("cost_usd")),
                )
        elif data["type"] == "tool_requested":
            request = data["request"]
            self.pending_calls[data["tool_call_id"]] = PendingToolCall.from_arguments(
                request.get("function_name"), request.get("arguments")
            )
        elif data["type"] == "tool_result":
            output, failed = parse_tool_output(data.get("result"))
            yield self.pending_calls.pop(data["tool_call_id"], PendingToolCall()).to_event(
                event_id, location, output, failed, time
            )


def _parse_exo_usage(usage: JsonRecord) -> Usage:
    keys = ("prompt_tokens", "prompt_cached_tokens", "prompt_cache_creation_tokens", "completion_tokens")
    counts = [get_token_count(usage, key) for key in keys]
    # Exo stores each provider's prompt count unchanged, and Anthropic's excludes cached tokens.
    return Usage(*counts) if "claude" in str(usage.get("model")).lower() else split_cached_usage(*counts)


class OpencodeReader(FormatReader):
    name = "opencode"

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        return "sessionID" in record and "type" in record

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        if str(record.get("sessionID", self.session)) != self.session:
            self.session = str(record["sessionID"])
            yield SessionStart(self.session)
        kind, part = record["type"], record.get("part") or {}
        event_id = self.qualify_id(part.get("id") or location)
        time = record["timestamp"] / 1000 if "timestamp" in record else None
        if kind == "text":
            yield Event("agent", event_id, location, extract_text(part), time=time)
        elif kind == "tool_use":
            state = part["state"]
            failed = state.get("status") == "error" or is_failure_code((state.get("metadata") or {}).get("exit"))
            output = extract_text(state.get("output") or state.get("error"))
            yield PendingToolCall.from_arguments(part.get("tool"), state.get("input")).to_event(
                event_id, location, output, failed, time
            )
        elif kind == "step_finish" and (counts := part.get("tokens")):
            cache, output_tokens = (
                counts.get("cache") or {},
                get_token_count(counts, "output") + get_token_count(counts, "reasoning"),
            )
            usage = Usage(
                get_token_count(counts, "input"),
                get_token_count(cache, "read"),
                get_token_count(cache, "write"),
                output_tokens,
            )
            yield ResponseUsage(event_id, usage, cost=parse_dollars(part.get("cost")))
