"""Reader for Gemini CLI saved sessions (JSON or JSON Lines) and `--output-format stream-json` output."""

import re
from collections.abc import Iterator
from typing import Any

from capkit.transcripts.events import (
    Event,
    FormatReader,
    JsonRecord,
    PendingToolCall,
    ResponseUsage,
    SessionStart,
    SessionTotal,
    TranscriptItem,
    extract_text,
    get_token_count,
    split_cached_usage,
)

# A tool call is saved with other statuses before it has a result.
_FINAL_STATUSES = ("success", "error", "cancelled")
# The end of a shell command's result. It has an exit status only if that is not 0.
_SHELL_TRAILER = re.compile(
    r"(?:\nExit Code: (?P<status>-?\d+))?(?:\nSignal: (?P<signal>\d+))?(?:\nBackground PIDs: .*)?"
    r"\nProcess Group PGID: \d+(?:\n</untrusted_context>)?\Z"
)
# The client rejected the arguments, or a policy denied the call.
_NOT_EXECUTED = re.compile(
    r"(?:<untrusted_context>\n)?(?:Path not in workspace|params|Tool execution denied|Command rejected)"
)


class GeminiReader(FormatReader):
    name = "gemini"

    def __init__(self, session: str) -> None:
        super().__init__(session)
        # A message is written again each time that it grows.
        self.message_id: object = None
        self.completed_call_ids: set[str] = set()
        self.is_subagent = False
        # The index of each message by its id, and the indexes of the replies that are not rewound.
        self.message_indexes: dict[object, int] = {}
        self.reply_indexes: set[int] = set()
        # A stream delivers a reply as a sequence of deltas.
        self.reply_fragments: list[str] = []

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        kind = record.get("type")
        is_message = kind == "gemini" or (kind == "user" and "content" in record)
        is_saved = "sessionId" in record and ("messages" in record or "startTime" in record)
        return is_message or is_saved or "projectHash" in record or (kind == "init" and "session_id" in record)

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        kind, time = record.get("type") or record.get("role"), record.get("timestamp")
        if record.get("delta") and record.get("role") == "assistant":
            self.reply_fragments.append(extract_text(record.get("content")))
            return
        if self.reply_fragments:
            yield Event("agent", "", location, "".join(self.reply_fragments), time=time)
            self.reply_fragments.clear()
        if kind in (None, "init") and (session := record.get("sessionId") or record.get("session_id")):
            self.session, self.is_subagent = str(session), record.get("kind") == "subagent"
            yield SessionStart(self.session)
        for number, message in enumerate(record.get("messages", ()), 1):
            yield from self.read_record(message, f"{location}#{number}")
        event_id, text = self.qualify_id(record.get("id") or location), extract_text(record.get("content"))
        if "id" in record:
            index = self.message_indexes.setdefault(record["id"], len(self.message_indexes))
            if kind == "gemini" and (text or record.get("toolCalls")):
                self.reply_indexes.add(index)
        if "$rewindTo" in record:
            yield from self._rewind_to(record["$rewindTo"], location)
        elif "user" in (kind, record.get("role")) and not self.is_subagent:
            yield Event("user", event_id, location, extract_text(record.get("displayContent")) or text, time=time)
        elif kind == "gemini" or record.get("role") == "assistant":
            yield from self._read_reply(record, event_id, text, location, time)
        elif kind == "info" and text.startswith("Request cancelled"):
            yield Event("interrupt", event_id, location, time=time)
        else:
            yield from self._read_stream_record(kind, record, location, time)

    def _rewind_to(self, message_id: object, location: str) -> Iterator[Event]:
        """Report an undo if replies are removed. After an API error, the client itself removes the last prompt."""
        first_index = self.message_indexes.get(message_id, len(self.message_indexes))
        if removed_indexes := {index for index in self.reply_indexes if index >= first_index}:
            self.reply_indexes -= removed_indexes
            yield Event("undo", self.qualify_id(f"rewind {message_id}"), location)

    def _read_reply(
        self, record: JsonRecord, event_id: str, text: str, location: str, time: Any
    ) -> Iterator[TranscriptItem]:
        if event_id != self.message_id:
            self.message_id, self.completed_call_ids = event_id, set()
            yield Event("agent", event_id, location, text, time=time)
        if counts := record.get("tokens"):
            prompt = get_token_count(counts, "input") + get_token_count(counts, "tool")
            output = get_token_count(counts, "output") + get_token_count(counts, "thoughts")
            yield ResponseUsage(
                event_id,
                split_cached_usage(prompt, get_token_count(counts, "cached"), 0, output),
                str(record.get("model", "")),
            )
        for number, tool_call in enumerate(record.get("toolCalls") or ()):
            call, call_id = (
                PendingToolCall.from_arguments(tool_call.get("name"), tool_call.get("args")),
                f"{event_id}/{tool_call.get('id', number)}",
            )
            if call_id in self.completed_call_ids or tool_call.get("status", "success") not in _FINAL_STATUSES:
                continue
            self.completed_call_ids.add(call_id)
            if tool_call.get("status") == "cancelled":
                yield Event("refusal", call_id, location, "", call.target, None, time)
            else:
                yield _build_saved_event(call, tool_call, call_id, location, time)

    def _read_stream_record(
        self, kind: object, record: JsonRecord, location: str, time: Any
    ) -> Iterator[TranscriptItem]:
        if kind == "tool_use":
            self.pending_calls[record["tool_id"]] = PendingToolCall.from_arguments(
                record.get("tool_name"), record.get("parameters")
            )
        elif kind == "tool_result":
            call, failed = (
                self.pending_calls.pop(record["tool_id"], PendingToolCall()),
                record.get("status") == "error" or None,
            )
            output = extract_text(record.get("output") or (record.get("error") or {}).get("message"))
            yield call.to_event(self.qualify_id(record["tool_id"]), location, output, failed, time)
        elif kind == "result" and (stats := record.get("stats")):
            prompt, cached, output_tokens = (
                get_token_count(stats, key) for key in ("input_tokens", "cached", "output_tokens")
            )
            yield SessionTotal(split_cached_usage(prompt, cached, 0, output_tokens))


def _build_saved_event(call: PendingToolCall, record: JsonRecord, event_id: str, location: str, time: Any) -> Event:
    output, is_error = _extract_tool_output(record), record.get("status") == "error"
    if call.kind == "run" and (trailer := _SHELL_TRAILER.search(output[-200:])):
        return call.to_event(
            event_id, location, output, trailer["status"] not in (None, "0") or bool(trailer["signal"]), time
        )
    if call.kind == "run" and is_error and _NOT_EXECUTED.match(output):
        return Event("tool", event_id, location, output, call.target, True, time)
    return call.to_event(event_id, location, output, is_error or None, time)


def _extract_tool_output(call: JsonRecord) -> str:
    result = call.get("result")
    if not isinstance(result, list):
        return extract_text(result or call.get("resultDisplay"))
    responses = [part.get("functionResponse", {}).get("response", {}) for part in result]
    return extract_text([response.get("output") or response.get("error") for response in responses])
