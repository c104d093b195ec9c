"""Reader for OpenTelemetry GenAI traces (OTLP, Tempo and Jaeger exports) and Claude Code telemetry logs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from capkit.storage import hash_json
from capkit.transcripts.events import (
    JsonRecord,
    PendingToolCall,
    ResponseUsage,
    SessionStart,
    TranscriptItem,
    Usage,
    decode_embedded_json,
    get_token_count,
    parse_dollars,
    parse_tool_output,
    split_cached_usage,
)
from capkit.transcripts.other_agents import ChatReader

_FLAT_MESSAGE = re.compile(r"gen_ai\.(prompt|completion)\.(\d+)\.(?:tool_calls\.(\d+)\.)?(\w+)")


@dataclass(frozen=True, slots=True)
class Span:
    id: str
    parent: str
    trace: str
    time: float
    attributes: JsonRecord
    failed: bool = False


class OpenTelemetryReader(ChatReader):
    name = "opentelemetry"

    def __init__(self, session: str) -> None:
        super().__init__(session)
        # Spans with a descendant that has usage. A span is exported after its children, so it is listed in time.
        self.usage_ancestor_ids: set[str] = set()
        self.current_session = ""

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        data = record.get("data")
        is_jaeger = isinstance(data, list) and any(isinstance(trace, dict) and "spans" in trace for trace in data)
        return is_jaeger or bool(record.keys() & {"resourceSpans", "batches", "resourceLogs"})

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        spans = sorted([*_iter_otlp_spans(record), *_iter_jaeger_spans(record)], key=lambda span: span.time)
        self._record_usage_ancestors(spans)
        message_call_ids = {
            message.get("tool_call_id") for span in spans for message in _extract_messages(span.attributes)
        }
        for span in spans:
            attributes, span_location = span.attributes, f"{location}#{span.id}"
            messages, usage = _extract_messages(attributes), _parse_usage(attributes)
            is_tool = attributes.get("gen_ai.operation.name") == "execute_tool"
            if not (messages or is_tool or usage != Usage()):
                continue
            self.session = str(attributes.get("gen_ai.conversation.id") or attributes.get("session.id") or span.trace)
            if self.session != self.current_session:
                self.current_session = self.session
                self.message_hashes.clear()
                yield SessionStart(self.session)
            if usage != Usage() and span.id not in self.usage_ancestor_ids:
                model = (
                    attributes.get("gen_ai.response.model")
                    or attributes.get("gen_ai.request.model")
                    or attributes.get("model")
                )
                response_id = self.qualify_id(attributes.get("gen_ai.response.id") or span.id)
                yield ResponseUsage(response_id, usage, str(model or ""), _parse_cost(attributes))
            if messages:
                yield from self._read_new_messages(messages, span_location, span.time)
            elif is_tool and attributes.get("gen_ai.tool.call.id", span.id) not in message_call_ids:
                call = PendingToolCall.from_arguments(
                    attributes.get("gen_ai.tool.name"), attributes.get("gen_ai.tool.call.arguments")
                )
                output, failed = parse_tool_output(attributes.get("gen_ai.tool.call.result"))
                failed = span.failed or "error.type" in attributes or failed
                yield call.to_event(self.qualify_id(span.id), span_location, output, failed, span.time)

    def hash_message_chain(self, previous_hash: str, message: JsonRecord) -> str:
        return super().hash_message_chain(previous_hash or self.session, message)

    def _read_new_messages(self, messages: list[JsonRecord], location: str, time: float) -> Iterator[TranscriptItem]:
        """Yield items for unread `messages`, without `SessionStart`: the trace determines the session."""
        return (item for item in self.read_conversation(messages, location, time) if not isinstance(item, SessionStart))

    def _record_usage_ancestors(self, spans: list[Span]) -> None:
        """Record the ancestors of each span that has usage, because they repeat that usage."""
        parents = {span.id: span.parent for span in spans}
        for span in spans:
            if span.id in self.usage_ancestor_ids or _parse_usage(span.attributes) != Usage():
                ancestor_id = span.parent
                while ancestor_id and ancestor_id not in self.usage_ancestor_ids:
                    self.usage_ancestor_ids.add(ancestor_id)
                    ancestor_id = parents.get(ancestor_id, "")


def _iter_otlp_spans(record: JsonRecord) -> Iterator[Span]:
    for resource in record.get("resourceSpans") or record.get("batches") or ():
        for scope in resource.get("scopeSpans") or resource.get("instrumentationLibrarySpans") or ():
            for span in scope.get("spans", ()):
                span_id, parent, trace = (span.get(key, "").lower() for key in ("spanId", "parentSpanId", "traceId"))
                failed = (span.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR")
                yield Span(
                    span_id,
                    parent,
                    trace,
                    int(span.get("startTimeUnixNano", 0)) / 1e9,
                    _decode_key_values(span),
                    failed,
                )
    for resource in record.get("resourceLogs", ()):
        for scope in resource.get("scopeLogs", ()):
            for log in scope.get("logRecords", ()):
                # A log record has no id, and parallel requests can end in the same millisecond.
                time = int(log.get("timeUnixNano", 0))
                yield Span(hash_json(log)[:16], "", log.get("traceId", ""), time / 1e9, _decode_key_values(log))


def _iter_jaeger_spans(record: JsonRecord) -> Iterator[Span]:
    for trace in record.get("data", ()):
        for span in trace["spans"]:
            tags = {tag["key"]: tag["value"] for tag in span.get("tags", ())}
            parent = next((reference["spanID"] for reference in span.get("references") or ()), "")
            yield Span(
                span["spanID"], parent, span["traceID"], span["startTime"] / 1e6, tags, tags.get("error") is True
            )


def _decode_key_values(container: JsonRecord, key: str = "attributes") -> dict[str, Any]:
    return {pair["key"]: _decode_any_value(pair.get("value") or {}) for pair in container.get(key) or ()}


def _decode_any_value(value: JsonRecord) -> Any:
    if "arrayValue" in value:
        return [_decode_any_value(item) for item in value["arrayValue"].get("values", ())]
    return (
        _decode_key_values(value["kvlistValue"], "values")
        if "kvlistValue" in value
        else next(iter(value.values()), None)
    )


def _parse_cost(attributes: JsonRecord) -> Decimal | None:
    """Return the `cost_usd` attribute, which Claude Code may write as a string."""
    return parse_dollars(float(attributes["cost_usd"])) if "cost_usd" in attributes else None


def _parse_usage(attributes: JsonRecord) -> Usage:
    if str(attributes.get("event.name")).endswith("api_request"):
        return Usage(
            *(
                get_token_count(attributes, f"{key}_tokens")
                for key in ("input", "cache_read", "cache_creation", "output")
            )
        )
    counts = {
        key.removeprefix("gen_ai.usage."): value for key, value in attributes.items() if key.startswith("gen_ai.usage.")
    }
    return split_cached_usage(
        get_token_count(counts, "input_tokens", "prompt_tokens"),
        get_token_count(counts, "cache_read.input_tokens", "cache_read_input_tokens"),
        get_token_count(
            counts, "cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens"
        ),
        get_token_count(counts, "output_tokens", "completion_tokens"),
    )


def _extract_messages(attributes: JsonRecord) -> list[JsonRecord]:
    """Return the messages in a span's `attributes`, in chat log format."""
    message_lists = (decode_embedded_json(attributes.get(f"gen_ai.{side}.messages")) for side in ("input", "output"))
    # A collector may truncate a long attribute, which then fails to decode and stays a string.
    messages = [
        converted
        for side in message_lists
        if isinstance(side, list)
        for message in side
        for converted in _convert_message_parts(message)
    ]
    return messages or _extract_flattened_messages(attributes)


def _convert_message_parts(message: JsonRecord) -> Iterator[JsonRecord]:
    parts = message.get("parts") or ()
    for part in parts:
        if part.get("type") == "tool_call_response":
            yield {"role": "tool", "tool_call_id": part.get("id"), "content": part.get("response", part.get("result"))}
    text_parts = [part for part in parts if part.get("type") == "text"] or message.get("content")
    calls = [part for part in parts if part.get("type") == "tool_call"]
    if text_parts or calls:
        yield {"role": message.get("role"), "content": text_parts, "tool_calls": calls}


def _extract_flattened_messages(attributes: JsonRecord) -> list[JsonRecord]:
    messages: dict[tuple[bool, int], dict[str, Any]] = {}
    for key, value in attributes.items():
        if match := _FLAT_MESSAGE.fullmatch(key):
            side, number, call, name = match.groups()
            message = messages.setdefault((side == "completion", int(number)), {"calls": {}})
            (message if call is None else message["calls"].setdefault(call, {}))[name] = value
    return [{**message, "tool_calls": list(message["calls"].values())} for _, message in sorted(messages.items())]
