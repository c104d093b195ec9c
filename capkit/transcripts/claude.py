"""Reader for Claude Code session files and `--output-format stream-json` output."""

import re
from collections.abc import Iterator
from copy import replace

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
    parse_dollars,
)

_METADATA_RECORD_TYPES = ("summary", "file-history-snapshot", "queue-operation", "attachment", "progress", "cost-state")
# The top-level `usage` fields exclude these entries of `usage.iterations`.
_SEPARATELY_BILLED_ITERATIONS = ("advisor_message", "compaction")
_REFUSAL_PREFIXES = ("The user doesn't want to proceed", "The user doesn't want to take this action")
# The client, a permission rule or a hook blocked the call.
_NOT_EXECUTED_PREFIXES = (
    "<tool_use_error>",
    "Claude requested permissions",
    "Hook PreToolUse",
    "Permission for this",
    "Permission to use",
    "PreToolUse:",
    "This command requires approval",
)
_REFUSAL_REASON = re.compile(
    r"(?:the user said|reason for the rejection):\s*(?!\s|The user wants to clarify)(.*?)"
    r"(?:\s*Note: The user's next message may.*)?\Z",
    re.DOTALL | re.IGNORECASE,
)


class ClaudeCodeReader(FormatReader):
    name = "claude-code"

    def __init__(self, session: str) -> None:
        super().__init__(session)
        self.has_session_id = False
        # A prompt typed while the agent is busy is written when it is queued, and again when it is sent.
        self.queued_prompts: set[str] = set()

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        kind, message = record.get("type"), record.get("message")
        if isinstance(message, dict) and (kind in ("user", "assistant") or "sessionId" in record):
            return True
        has_session_id = "sessionId" in record or "session_id" in record
        return (
            kind in _METADATA_RECORD_TYPES or (has_session_id and kind in ("system", "result")) or "loglines" in record
        )

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        if not self.has_session_id and (session := record.get("sessionId") or record.get("session_id")):
            self.session, self.has_session_id = str(session), True
            yield SessionStart(self.session)
        self.directory = self.directory or str(record.get("cwd") or "")
        kind = record.get("type") or (record.get("message") or {}).get("role")
        if kind == "assistant":
            yield from self._read_assistant_record(record, location)
        elif kind == "user":
            yield from self._read_user_record(record, location)
        elif kind == "attachment" and record["attachment"].get("type") == "queued_command":
            queued = record["attachment"]
            if queued.get("commandMode", "prompt") == "prompt":
                yield from self._read_prompt({**record, **queued}, extract_text(queued.get("prompt")), location)
        elif kind == "queue-operation" and record.get("operation") == "enqueue":
            yield from self._read_prompt(record, extract_text(record.get("content")), location)
        elif kind in ("result", "cost-state"):
            yield _parse_session_total(record)
        for number, line in enumerate(record.get("loglines", ()), 1):
            yield from self.read_record(line, f"{location}#{number}")

    def _read_assistant_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        message = record["message"]
        if message.get("model") == "<synthetic>" or record.get("isApiErrorMessage"):
            return
        if message.get("usage"):
            response_id = str(message.get("id") or self.qualify_id(record.get("uuid") or location))
            yield ResponseUsage(response_id, parse_anthropic_usage(message["usage"]), str(message.get("model", "")))
            for index, iteration in enumerate(message["usage"].get("iterations") or ()):
                if iteration.get("type") in _SEPARATELY_BILLED_ITERATIONS:
                    yield ResponseUsage(f"{response_id}/{index}", parse_anthropic_usage(iteration))
        for block in _get_content_blocks(message):
            if block.get("type") == "tool_use":
                call = PendingToolCall.from_arguments(block["name"], block.get("input"))
                call.location = location
                self.pending_calls[block.get("id", "")] = call
            elif block.get("type") == "text":
                yield Event("agent", "", location, extract_text(block["text"]), time=record.get("timestamp"))

    def _read_user_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        text_blocks = []
        for block in _get_content_blocks(record["message"]):
            if block.get("type") == "tool_result":
                yield self._read_tool_result(block, record, location)
            elif block.get("type") == "text":
                text_blocks.append(block["text"])
        if text_blocks:
            yield from self._read_prompt(record, "\n".join(text_blocks), location)

    def _read_tool_result(self, block: JsonRecord, record: JsonRecord, location: str) -> Event:
        call = self.pending_calls.pop(block.get("tool_use_id", ""), None) or PendingToolCall()
        event_id, time = self.qualify_id(block.get("tool_use_id") or location), record.get("timestamp")
        output, failed = extract_text(block.get("content")), bool(block.get("is_error"))
        if failed and (output.startswith(_REFUSAL_PREFIXES) or record.get("toolDenialKind") == "user-rejected"):
            reason_match = _REFUSAL_REASON.search(output)
            return Event(
                "refusal", event_id, location, reason_match[1] if reason_match else "", call.target, None, time
            )
        if failed and output.startswith("[Request interrupted"):
            return Event("interrupt", event_id, location, time=time)
        if failed and (output.startswith(_NOT_EXECUTED_PREFIXES) or record.get("toolDenialKind")):
            # The call never ran, so it is not reported as a `run` or `edit` event.
            return Event("tool", event_id, location, output, call.target, "Sibling tool call" not in output, time)
        if call.edits and output.startswith("File created successfully"):
            call.edits = (replace(call.edits[0], old_text=""),)
        return call.to_event(event_id, location, output, failed, time)

    def _read_prompt(self, record: JsonRecord, text: str, location: str) -> Iterator[Event]:
        synthetic_flags = ("isMeta", "isCompactSummary", "isSidechain", "isSynthetic", "parent_tool_use_id")
        if (
            any(record.get(key) for key in synthetic_flags)
            or (record.get("origin") or {}).get("kind", "human") != "human"
        ):
            return
        if record.get("type") == "queue-operation":
            self.queued_prompts.add(text)
        elif text in self.queued_prompts:
            self.queued_prompts.remove(text)
            return
        event_id = self.qualify_id(record.get("uuid") or record.get("timestamp") or location)
        if text.startswith("[Request interrupted by user"):
            yield Event("interrupt", event_id, location, time=record.get("timestamp"))
            text = text.partition("]")[2]
        yield Event("user", event_id, location, text, time=record.get("timestamp"))


def parse_anthropic_usage(usage: JsonRecord) -> Usage:
    return Usage(
        get_token_count(usage, "input_tokens", "inputTokens"),
        get_token_count(usage, "cache_read_input_tokens", "cacheReadInputTokens"),
        get_token_count(usage, "cache_creation_input_tokens", "cacheCreationInputTokens"),
        get_token_count(usage, "output_tokens", "outputTokens"),
    )


def _get_content_blocks(message: JsonRecord) -> list[JsonRecord]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parse_session_total(record: JsonRecord) -> SessionTotal:
    # Only `modelUsage` includes the subagents.
    counts = (record.get("modelUsage") or {"": record.get("usage") or {}}).values()
    cost = parse_dollars(record.get("total_cost_usd", record.get("totalCostUSD")))
    return SessionTotal(sum(map(parse_anthropic_usage, counts), Usage()), cost)
