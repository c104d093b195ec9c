"""Render an answer or a tool call in each API's response format: a JSON document or an event stream."""

import json
from dataclasses import dataclass

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


@dataclass
class ScriptedToolCall:
    name: str
    # A string is the input of a custom tool, such as the script of Codex's `exec`.
    arguments: dict | str


def get_reply_renderer(path):
    renderers = {
        "/chat/completions": _render_chat_completion,
        "/messages": _render_anthropic_message,
        "/responses": _render_openai_response,
        ":generateContent": _render_gemini_content,
        ":streamGenerateContent": lambda reply, body: f"data: {json.dumps(_render_gemini_content(reply, body))}\n\n",
    }
    return next((render for suffix, render in renderers.items() if path.partition("?")[0].endswith(suffix)), None)


def _encode_events(*events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _render_chat_completion(reply, body):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": reply}}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    return {"id": "chat-1", "object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}


def _render_anthropic_message(reply, body):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
    if not body.get("stream"):
        return {**message, "content": [{"type": "text", "text": reply}], "stop_reason": "end_turn"}
    if isinstance(reply, ScriptedToolCall):
        block = {"type": "tool_use", "id": f"toolu_{len(body['messages'])}", "name": reply.name, "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}, "tool_use"
    else:
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}, "end_turn"
    return _encode_events(
        {"type": "message_start", "message": {**message, "id": f"msg_{len(body['messages'])}", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    )


def _render_openai_response(reply, body):
    if isinstance(reply, ScriptedToolCall):
        call = {"call_id": f"call_{len(body['input'])}", "name": reply.name}
        if isinstance(reply.arguments, str):
            item = {"type": "custom_tool_call", "input": reply.arguments, **call}
        else:
            item = {"type": "function_call", "arguments": json.dumps(reply.arguments), **call}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    return _encode_events(
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
    )


def _render_gemini_content(reply, _body):
    part = (
        {"functionCall": {"name": reply.name, "args": reply.arguments}}
        if isinstance(reply, ScriptedToolCall)
        else {"text": reply}
    )
    usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}
    return {"candidates": [candidate], "usageMetadata": {**usage, "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS}}
