"""Reader for Codex rollout files, in either history mode, and for `codex exec --json` output."""

import re
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass, field
from typing import Any

from capkit.transcripts.events import (
    Event,
    FileEdit,
    FormatReader,
    JsonRecord,
    PendingToolCall,
    ResponseUsage,
    SessionStart,
    SessionTotal,
    TranscriptItem,
    Usage,
    decode_embedded_json,
    extract_text,
    format_command_line,
    get_token_count,
    is_failure_code,
    parse_tool_output,
    split_cached_usage,
)

_ROLLOUT_RECORD_TYPES = (
    "session_meta",
    "turn_context",
    "response_item",
    "event_msg",
    "compacted",
    "token_usage_record",
)
_EXEC_EVENT_TYPES = ("thread.started", "turn.started", "turn.completed", "item.started", "item.completed")
_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call")
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
_COMMAND_TYPES = ("exec_command_end", "CommandExecution", "command_execution")
_EDIT_TYPES = ("patch_apply_end", "FileChange", "file_change")
# A JavaScript string literal that is the value of `cmd`, or a patch.
_SCRIPT_LITERAL = re.compile(
    r"""(?:(?P<key>\bcmd["']?\s*:\s*)|(?=.\s*\*\*\* Begin Patch))"""
    r"""(?P<quote>["'`])(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)""",
    re.DOTALL,
)
_ESCAPE_SEQUENCE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED_CHARACTERS = frozendict({"n": "\n", "r": "\r", "t": "\t", "\n": ""})
_PATCH_SECTION = re.compile(r"\*\*\* (\w+) File: ([^\n\\]+)((?:\n(?!\*\*\* \w+ File: ).*)*)")
# The client rejected the call, or could not start it.
_NOT_EXECUTED_PREFIXES = ("exec_command failed", "apply_patch verification failed", "failed to parse function")
_STILL_RUNNING = re.compile(r"^Process running with session ID (\d+)", re.MULTILINE)


@dataclass(slots=True)
class _PendingScript:
    """A call of `exec`, whose JavaScript calls the other tools."""

    source: str
    location: str
    # The kinds of event for which the client has written a record since the script started.
    recorded_kinds: set[str] = field(default_factory=set)


class CodexReader(FormatReader):
    name = "codex"

    def __init__(self, session: str) -> None:
        super().__init__(session)
        self.running_calls: dict[str, PendingToolCall] = {}
        self.pending_scripts: dict[str, _PendingScript] = {}
        # The location of the latest script. A command that outlives its script is recorded after the script's output.
        self.script_location = ""
        # In the paginated history mode, the client writes a record for every command and edit.
        self.records_all_actions = False
        self.has_session_id = self.is_subagent = self.has_response_records = False
        self.model = self.last_prompt = self.thread = self.parent_thread = ""
        self.prompt_count = 0
        self.running_total = self.turns_total = Usage()

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        kind = record.get("type")
        is_bare_item = (kind == "message" and "role" in record) or (kind in _CALL_TYPES and "call_id" in record)
        return (kind in _ROLLOUT_RECORD_TYPES and "payload" in record) or kind in _EXEC_EVENT_TYPES or is_bare_item

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        body = record.get("payload", record)
        kind = body.get("type") or record.get("type")
        if kind in ("item_completed", "item.completed"):
            body = body["item"]
            kind = body.get("type")
            self.records_all_actions |= kind in ("UserMessage", "CommandExecution")
        if kind in ("session_meta", "thread.started"):
            yield from self._read_session_start(body)
        elif kind == "turn_context":
            self.model = str(body.get("model", ""))
        elif kind in ("token_count", "token_usage_record", "turn.completed"):
            yield from self._read_usage(kind, body)
        elif kind == "custom_tool_call" and body.get("name") == "exec":
            self.pending_scripts[body.get("call_id", "")] = _PendingScript(extract_text(body.get("input")), location)
            self.script_location = location
        elif kind in _OUTPUT_TYPES and body.get("call_id") in self.pending_scripts:
            self.last_prompt = ""
            yield from self._read_script_output(body, location, record.get("timestamp"))
        elif kind in _CALL_TYPES:
            call = self.pending_calls[body.get("call_id", "")] = self._parse_tool_call(body)
            call.location = call.location or location
        elif event := self._read_message(kind, body, location, record.get("timestamp")):
            yield event
        elif event := self._read_action(kind, body, location, record.get("timestamp")):
            self.last_prompt = ""
            yield event

    def _read_session_start(self, body: JsonRecord) -> Iterator[SessionStart]:
        thread_id = str(body.get("id") or body.get("thread_id") or self.session)
        if not self.has_session_id:
            self.has_session_id = True
            self.is_subagent = "subagent" in str(body.get("source", "")).lower()
            self.thread, self.parent_thread = thread_id, _get_parent_thread(body) if self.is_subagent else ""
            self.directory = str(body.get("cwd") or "")
            self.commit = str(git.get("commit_hash") or "") if isinstance(git := body.get("git"), dict) else ""
            # `session_id` is shared by all threads of one session.
            ancestors = dict.fromkeys(
                (self.parent_thread, str(body.get("session_id") or "")) if self.parent_thread else ()
            )
            yield SessionStart(thread_id, tuple(name for name in ancestors if name not in ("", thread_id)))
        # A fork repeats the records of its ancestors, so event ids are qualified by the ancestor's id.
        self.session = str(body.get("forked_from_id") or thread_id)

    def _read_usage(self, kind: str, body: JsonRecord) -> Iterator[ResponseUsage | SessionTotal]:
        if kind == "turn.completed":
            self.turns_total += _parse_usage(body.get("usage") or {})
            yield SessionTotal(self.turns_total)
        elif kind == "token_usage_record":
            # The following `token_count` record duplicates this one.
            self.has_response_records = True
            yield ResponseUsage(self.qualify_id(body["response_id"]), _parse_usage(body["usage"]), self.model)
        elif info := body.get("info"):
            last_usage = _parse_usage(info.get("last_token_usage") or {})
            total = (
                _parse_usage(info["total_token_usage"])
                if info.get("total_token_usage")
                else self.running_total + last_usage
            )
            # Without its parent's history, a fork's first total is mostly the parent's.
            increment = (
                total.subtract_earlier(self.running_total)
                if self.running_total != Usage() or last_usage == Usage()
                else None
            )
            yield ResponseUsage(
                f"{self.thread if self.parent_thread else self.session}/{total}",
                increment or last_usage,
                self.model,
                position=str(total) if self.parent_thread else "",
                is_duplicate=self.has_response_records,
            )
            self.running_total = total

    def _read_message(self, kind: Any, body: JsonRecord, location: str, time: Any) -> Event | None:
        role = body.get("role") if kind == "message" else None
        if role == "assistant" or kind in ("agent_message", "AgentMessage"):
            self.last_prompt = ""
            return Event("agent", "", location, extract_text(body.get("message") or body), time=time)
        if (role == "user" or kind in ("user_message", "UserMessage")) and not self.is_subagent:
            text = extract_text(body.get("message") or body)
            # Each prompt is written twice: as a model input item and as a client event.
            if text != self.last_prompt:
                self.last_prompt = text
                self.prompt_count += 1
                return Event("user", self.qualify_id(self.prompt_count), location, text, time=time)
        return None

    def _read_action(self, kind: Any, body: JsonRecord, location: str, time: Any) -> Event | None:
        call_id = body.get("call_id") or body.get("id") or location
        event_id = self.qualify_id(call_id)
        if kind in _OUTPUT_TYPES:
            call = self.pending_calls.pop(call_id, None)
            return self._read_tool_output(call, body.get("output"), event_id, location, time) if call else None
        if kind in _COMMAND_TYPES or kind in _EDIT_TYPES:
            event = _read_client_record(kind, body, event_id, location, time)
            return replace(event, call_location=self._match_client_record(call_id, kind))
        if kind == "turn_aborted" and body.get("reason") == "interrupted":
            return Event("interrupt", event_id, location, time=time)
        if kind == "thread_rolled_back" or (kind == "undo_completed" and body.get("success")):
            return Event("undo", event_id, location, time=time)
        return None

    def _match_client_record(self, call_id: str, record_type: str) -> str:
        """Discard the model's record of the call, which has fewer fields than the client's. Return its location."""
        if call := self.pending_calls.pop(call_id, None):
            return call.location
        for script in self.pending_scripts.values():
            script.recorded_kinds.add("edit" if record_type in _EDIT_TYPES else "run")
        if self.pending_scripts or call_id.startswith("exec-"):
            return self.script_location
        return self.pending_calls.popitem()[1].location if len(self.pending_calls) == 1 else ""

    def _read_script_output(self, body: JsonRecord, location: str, time: Any) -> Iterator[Event]:
        """Yield the calls of a script for which the client wrote no record, as read from its string literals."""
        script, event_id = self.pending_scripts.pop(body["call_id"]), self.qualify_id(body["call_id"])
        output = body.get("output")
        text = extract_text(output)
        calls = [] if self.records_all_actions else _parse_script(script)
        parts = (parse_tool_output(extract_text(part)) for part in (output if isinstance(output, list) else [output]))
        results = [result for result in parts if result[1] is not None]
        if text.startswith("Script failed"):
            # Only the commands that printed a result are known to have run.
            calls = [call for call in calls if call.kind == "run"][: len(results)]
        if len(calls) == 1:
            if event := self._read_tool_output(calls[0], output, event_id, location, time):
                yield event
            return
        has_all_results = len(results) == sum(call.kind == "run" for call in calls)
        for index, call in enumerate(calls):
            result, failed = results.pop(0) if call.kind == "run" and has_all_results else ("", None)
            yield call.to_event(f"{event_id}/{index}", location, result, failed, time)
        if not calls and not script.recorded_kinds:
            yield Event("tool", event_id, location, text, "exec", None, time, script.location)

    def _parse_tool_call(self, body: JsonRecord) -> PendingToolCall:
        tool, arguments = body.get("name", "local_shell"), body.get("arguments") or body.get("action")
        if tool == "write_stdin" and isinstance(decoded_arguments := decode_embedded_json(arguments), dict):
            return self.running_calls.pop(str(decoded_arguments.get("session_id")), None) or PendingToolCall(
                "tool", tool
            )
        if "*** Begin Patch" in (patch := extract_text(body.get("input"))):
            return _parse_patch_call(patch)
        return PendingToolCall.from_arguments(tool, arguments)

    def _read_tool_output(
        self, call: PendingToolCall, result: object, event_id: str, location: str, time: Any
    ) -> Event | None:
        # The last part of a list is the result of the script itself.
        output, failed = parse_tool_output(extract_text(result[-1:] if isinstance(result, list) else result))
        if failed is None:
            output = extract_text(result)
        if running_match := _STILL_RUNNING.search(output[:300]):
            self.running_calls[running_match[1]] = call
            return None
        if "rejected by user" in output[:80]:
            return Event("refusal", event_id, location, "", call.target, None, time)
        if output.startswith(_NOT_EXECUTED_PREFIXES):
            return Event("tool", event_id, location, output, call.target, True, time, call.location)
        return call.to_event(event_id, location, output, failed, time)


def _parse_script(script: _PendingScript) -> list[PendingToolCall]:
    """Return the commands and patches that `script` has as literals, except for its `recorded_kinds`."""
    calls = []
    for match in _SCRIPT_LITERAL.finditer(script.source):
        text = _ESCAPE_SEQUENCE.sub(_decode_escape, match["text"])
        call = PendingToolCall("run", text) if match["key"] else _parse_patch_call(text)
        if call.kind not in script.recorded_kinds:
            calls.append(replace(call, location=script.location))
    return calls


def _decode_escape(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED_CHARACTERS.get(match[1], match[1])


def _parse_patch_call(patch: str) -> PendingToolCall:
    edits = tuple(_parse_patch(*match.groups()) for match in _PATCH_SECTION.finditer(patch))
    return PendingToolCall("edit", " ".join(edit.path for edit in edits), edits)


def _get_parent_thread(session_meta: JsonRecord) -> str:
    """Return the id of the thread that spawned the subagent of `session_meta`, or an empty string."""
    source: Any = session_meta.get("source")
    for key in ("subagent", "thread_spawn", "parent_thread_id"):
        source = source.get(key) if isinstance(source, dict) else None
    return str(source or session_meta.get("parent_thread_id") or session_meta.get("forked_from_id") or "")


def _read_client_record(kind: str, body: JsonRecord, event_id: str, location: str, time: Any) -> Event:
    if kind in _EDIT_TYPES:
        changes = body.get("changes") or {}
        changes = changes if isinstance(changes, dict) else {change["path"]: change for change in changes}
        edits = tuple(_parse_file_change(path, change) for path, change in changes.items())
        failed = body.get("success") is False or body.get("status") in ("failed", "declined")
        return Event("edit", event_id, location, "", " ".join(changes), failed, time, edits=edits)
    command = format_command_line(body.get("command"))
    if body.get("status") == "declined":
        return Event("refusal", event_id, location, "", command, None, time)
    return Event(
        "run",
        event_id,
        location,
        extract_text(body.get("aggregated_output")),
        command,
        is_failure_code(body.get("exit_code")),
        time,
    )


def _parse_patch(action: str, path: str, patch: str) -> FileEdit:
    """Return the removed and added lines of one file's `patch`."""
    if not patch or action == "Delete":
        return FileEdit(path)
    old_text, new_text = ("\n".join(line[1:] for line in patch.split("\n") if line[:1] == sign) for sign in "-+")
    return FileEdit(path, old_text, new_text)


def _parse_file_change(path: str, change: JsonRecord) -> FileEdit:
    if "content" not in change:
        return _parse_patch("Update", path, str(change.get("unified_diff") or ""))
    content = str(change["content"])
    return FileEdit(path, content, "") if change.get("type") == "delete" else FileEdit(path, "", content)


def _parse_usage(counts: JsonRecord) -> Usage:
    keys = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")
    return split_cached_usage(*(get_token_count(counts, key) for key in keys))
