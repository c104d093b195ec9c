"""The agents that call an HTTP API: `openai:MODEL` (Chat Completions) and `anthropic:MODEL` (Messages).

Each also works with any compatible server.
"""

import concurrent.futures
import functools
import json
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
lazy import asyncio

lazy import anthropic
lazy import httpx2
lazy import openai

from capkit.agents.endpoint import MAX_RETRIES, PLACEHOLDER_KEY, Backoff, Endpoint, parse_retry_after
from capkit.agents.protocol import (
    MAX_OUTPUT_BYTES,
    SYSTEM_PROMPT,
    AgentError,
    AgentTimeoutError,
    Attempt,
    AttemptCancelledError,
    EmptyAnswerError,
    OutputLimitError,
    Task,
    compute_cost,
)
from capkit.redaction import redact_excerpt
from capkit.transcripts.events import Usage

_BYTES_PER_TOKEN = 3
# The HTTP status that an error object's `type`, `code` or `status` stands for, by a substring of its value.
_ERROR_STATUSES = {
    "rate_limit": 429,
    "too_many_requests": 429,
    "resource_exhausted": 429,
    "insufficient_quota": 429,
    "authentication": 401,
    "invalid_api_key": 401,
    "permission": 403,
    "not_found": 404,
    "invalid_request": 400,
}

_OPENAI_INCOMPLETE_REASONS = {
    "length": "it reached the server's limit on tokens",
    "content_filter": "the provider's filter withheld it",
    "error": "the provider failed midway",
}
# The API requires `max_tokens`, counts thinking toward it, and rejects a value above the model's own limit.
_MAX_TOKENS = 128_000
_MIN_MAX_TOKENS = 1000
_MAX_TOKENS_ERROR = re.compile(r"max_?(?:completion_|output_|new_)?tokens|maximum (?:context|tokens)", re.IGNORECASE)
_ANTHROPIC_INCOMPLETE_REASONS = {
    "max_tokens": "it reached the limit on tokens",
    "model_context_window_exceeded": "it filled the context window",
    "refusal": "it refused",
}


class ApiAgent(ABC):
    """Requests run on one event loop, because a thread that is blocked on a socket cannot be cancelled."""

    opens_files = False
    jobs = 8
    url_variable: str
    key_variables: tuple[str, ...]

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.provider, _, self.model = spec.partition(":")
        self.endpoint = Endpoint(self.url_variable, self.key_variables)
        self._pending_requests: set[concurrent.futures.Future[Any]] = set()
        self._lock = threading.Lock()
        self._client: Any = None
        self._backoff = Backoff(spec)
        # Guards `_pending_requests` and `_cancel_count`. `_lock` is held for seconds while the SDK is imported.
        self._cancel_lock = threading.Lock()
        self._cancel_count = 0

    def get_identity(self) -> str:
        return f"{self.spec} {self.endpoint.name}".strip()

    def run_attempt(self, task: Task) -> Attempt:
        cancel_count = self._cancel_count
        self._initialize_client()
        return self._backoff.call(lambda: self._send_task(task, cancel_count), retries=MAX_RETRIES)

    def cancel(self) -> None:
        with self._cancel_lock:
            self._cancel_count += 1
            for future in self._pending_requests:
                future.cancel()
        self._backoff.cancel()

    def _send_task(self, task: Task, cancel_count: int) -> Attempt:
        started = time.monotonic()
        body = self.build_request(f"{SYSTEM_PROMPT}\n\n{task.instructions}".strip(), task)
        response = self._send_request(body, task.timeout, cancel_count)
        if len(response.content) > MAX_OUTPUT_BYTES:
            raise OutputLimitError
        try:
            document = json.loads(response.content)
            if error_object := self.find_error(document):
                raise self.build_error(_get_error_status(error_object), json.dumps(error_object), response.headers)
            usage, model = self.parse_usage(document), str(document.get("model") or self.model)
            cost = compute_cost(usage, model, self.provider) or compute_cost(usage, self.model, self.provider)
            estimated_usage = None if usage and usage.total else _estimate_usage(body, response.content)
            billed = Attempt("", time.monotonic() - started, (), usage, cost, model, estimated_usage)
            answer = self.parse_answer(document).strip()
        except EmptyAnswerError as error:
            error.billed = billed
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            excerpt = redact_excerpt(self.endpoint.scrub_secrets(response.content.decode(errors="replace")), 200)
            problem = f"the API's response is not a chat answer: {excerpt}"
            raise AgentError(problem, f"check that {self.url_variable} names the right API", retry=True) from error
        if not answer:
            raise EmptyAnswerError("the response is empty", billed=billed)
        return replace(billed, answer=self.endpoint.scrub_secrets(answer))

    def build_error(self, status: int | None, message: str, headers: Mapping[str, str]) -> AgentError:
        return self.endpoint.make_http_error(status, message, parse_retry_after(headers))

    def find_error(self, response: Any) -> Any:
        """Return the error object in `response`, if any. Gateways send errors with status 200."""
        return response if response.get("object") == "error" else response.get("error")

    def _initialize_client(self) -> None:
        with self._lock:
            if self._client is None:
                self.endpoint.require_credentials()
                _get_event_loop()
                try:
                    self._client = self.create_client()
                except (ValueError, ImportError, OSError) as error:
                    problem = f"cannot set up the API client: {self.endpoint.scrub_secrets(str(error))}"
                    raise AgentError(problem, "check the proxy and certificate variables") from error

    def _send_request(self, body: dict[str, Any], timeout: float, cancel_count: int) -> Any:
        # The loop can send the request before this thread runs again, so `cancel` must not run in between.
        with self._cancel_lock:
            if cancel_count != self._cancel_count:
                raise AttemptCancelledError
            future = asyncio.run_coroutine_threadsafe(self.post(self._client, body), _get_event_loop())
            self._pending_requests.add(future)
        try:
            return future.result(timeout)
        except TimeoutError as error:
            raise AgentTimeoutError(timeout) from error
        except concurrent.futures.CancelledError as error:
            raise AttemptCancelledError from error
        finally:
            future.cancel()
            with self._cancel_lock:
                self._pending_requests.discard(future)

    @abstractmethod
    def create_client(self) -> Any: ...

    @abstractmethod
    def build_request(self, system: str, task: Task) -> dict[str, Any]: ...

    @abstractmethod
    async def post(self, client: Any, body: dict[str, Any]) -> Any:
        """Return the raw HTTP response: the SDKs' typed requests and models take longer than the request itself."""

    @abstractmethod
    def parse_answer(self, response: Any) -> str: ...

    @abstractmethod
    def parse_usage(self, response: Any) -> Usage | None: ...


def _get_error_status(error: Any) -> int | None:
    """Return the HTTP status that the error object `error` stands for, or None if it names none."""
    keys = ("code", "status", "status_code", "type")
    values = [str(error.get(key)) for key in keys] if isinstance(error, dict) else [str(error)]
    if status := next((value for value in values if re.fullmatch("[45][0-9][0-9]", value)), None):
        return int(status)
    message = str(error.get("message")) if isinstance(error, dict) else ""
    description = " ".join([*values, message]).lower().replace(" ", "_")
    return next((status for name, status in _ERROR_STATUSES.items() if name in description), None)


def _estimate_usage(request: dict[str, Any], response: bytes) -> Usage:
    return Usage(input=len(json.dumps(request)) // _BYTES_PER_TOKEN, output=len(response) // _BYTES_PER_TOKEN)


@functools.cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="capkit-api", daemon=True).start()
    return loop


class OpenAIAgent(ApiAgent):
    url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)

    def create_client(self) -> Any:
        key = self.endpoint.keys.get("OPENAI_API_KEY", PLACEHOLDER_KEY)
        base_url = self.endpoint.base_url or "https://api.openai.com/v1"
        timeout = openai.Timeout(None, connect=10)
        return openai.AsyncOpenAI(
            api_key=key, base_url=base_url, default_query=self.endpoint.query, max_retries=0, timeout=timeout
        )

    def build_request(self, system: str, task: Task) -> dict[str, Any]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": task.prompt}]
        return {"model": self.model, "messages": messages}

    async def post(self, client: Any, body: dict[str, Any]) -> Any:
        try:
            return await client.post("/chat/completions", body=body, cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            raise self.build_error(error.status_code, error.response.text, error.response.headers) from error
        except openai.OpenAIError as error:
            raise self.endpoint.make_http_error(None, f"{error} {error.__cause__ or ''}") from error

    def find_error(self, response: Any) -> Any:
        return super().find_error(response) or (response.get("choices") or [{}])[0].get("error")

    def parse_answer(self, response: Any) -> str:
        choice = response["choices"][0]
        if reason := _OPENAI_INCOMPLETE_REASONS.get(choice.get("finish_reason")):
            raise EmptyAnswerError(reason)
        if refusal := choice["message"].get("refusal"):
            raise EmptyAnswerError(f"it refused: {redact_excerpt(refusal, 200)}")
        content = choice["message"].get("content") or ""
        if isinstance(content, str):
            return content
        return "".join(part.get("text", "") for part in content if _is_answer_part(part))

    def parse_usage(self, response: Any) -> Usage | None:
        usage = response.get("usage") or {}
        if usage.get("prompt_tokens") is None or usage.get("completion_tokens") is None:
            return None
        prompt_tokens, output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        prompt_details = usage.get("prompt_tokens_details") or {}
        cache_read, cache_write = (int(prompt_details.get(key) or 0) for key in ("cached_tokens", "cache_write_tokens"))
        # OpenAI counts reasoning in `completion_tokens`. xAI and Gemini count it only in `total_tokens`.
        output_details = usage.get("completion_tokens_details") or {}
        reasoning_tokens = int(output_details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0)
        if reasoning_tokens > output_tokens:
            output_tokens += reasoning_tokens
        output_tokens = max(output_tokens, int(usage.get("total_tokens") or 0) - prompt_tokens)
        return Usage(max(prompt_tokens - cache_read - cache_write, 0), cache_read, cache_write, output_tokens)


def _is_answer_part(part: Any) -> bool:
    return part.get("type", "text") in ("text", "output_text") and not part.get("thought")


class AnthropicAgent(ApiAgent):
    url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    _max_tokens = _MAX_TOKENS

    def create_client(self) -> Any:
        key = self.endpoint.keys.get("ANTHROPIC_API_KEY")
        token = None if key else self.endpoint.keys.get("ANTHROPIC_AUTH_TOKEN")
        return anthropic.AsyncAnthropic(
            api_key=None if token else key or PLACEHOLDER_KEY,
            auth_token=token,
            base_url=self.endpoint.base_url or "https://api.anthropic.com",
            default_query=self.endpoint.query,
            max_retries=0,
            timeout=anthropic.Timeout(None, connect=10),
        )

    def build_request(self, system: str, task: Task) -> dict[str, Any]:
        # Every trial of an arm has the same system prompt.
        blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
        messages = [{"role": "user", "content": task.prompt}]
        return {"model": self.model, "max_tokens": self._max_tokens, "system": blocks, "messages": messages}

    async def post(self, client: Any, body: dict[str, Any]) -> Any:
        """Send `body`. Halve its `max_tokens` while the server rejects the value, and keep the one that it accepts."""
        try:
            response = await client.post("/v1/messages", body=body, cast_to=httpx2.Response)
        except anthropic.APIStatusError as error:
            is_rejected = error.status_code in (400, 402, 422) and _MAX_TOKENS_ERROR.search(error.response.text)
            if is_rejected and body["max_tokens"] > _MIN_MAX_TOKENS:
                return await self.post(client, body | {"max_tokens": body["max_tokens"] // 2})
            raise self.build_error(error.status_code, error.response.text, error.response.headers) from error
        except anthropic.AnthropicError as error:
            raise self.endpoint.make_http_error(None, f"{error} {error.__cause__ or ''}") from error
        self._max_tokens = min(self._max_tokens, body["max_tokens"])
        return response

    def parse_answer(self, response: Any) -> str:
        if reason := _ANTHROPIC_INCOMPLETE_REASONS.get(response.get("stop_reason")):
            raise EmptyAnswerError(reason)
        return "".join(block["text"] for block in response["content"] if block["type"] == "text")

    def parse_usage(self, response: Any) -> Usage | None:
        usage = response.get("usage") or {}
        if usage.get("input_tokens") is None or usage.get("output_tokens") is None:
            return None
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        return Usage(*(int(usage.get(name) or 0) for name in names))
