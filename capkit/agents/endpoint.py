"""The address and credentials of a model API, its errors, and the retries after a rate limit or a transient error."""

import email.utils
import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import parse_qsl, urlsplit

from capkit.agents.environment import read_environment_variables, scrub_secrets
from capkit.agents.protocol import AgentError, AttemptCancelledError, RateLimited, Unavailable
from capkit.redaction import redact_excerpt

# The client libraries require a key, and servers that need none ignore it.
PLACEHOLDER_KEY = "none"
# OpenAI answers 429 for an account with no credit too, and waiting does not help then.
_QUOTA_EXHAUSTED = re.compile("insufficient_quota|billing_not_active")


class Endpoint:
    def __init__(self, url_variable: str, key_variables: Sequence[str], key_hint: str = "") -> None:
        self._key_hint = key_hint
        self.url_variable = url_variable
        self._key_names = " or ".join(key_variables)
        # CI sets a missing secret to the empty string, and a pasted one often ends in a newline.
        values = {
            name: value.strip() for name, value in read_environment_variables([url_variable, *key_variables]).items()
        }
        self.variables = {name: value for name, value in values.items() if value}
        self.url = self.variables.get(url_variable)
        # Clients append the request path to `base_url`, so they are given the query separately.
        self.base_url, _, query = (self.url or "").partition("#")[0].partition("?")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.keys = {name: value for name, value in self.variables.items() if name != url_variable}

    @property
    def name(self) -> str:
        """The URL without its credentials and query, which may be secret. Empty for the provider's default URL."""
        try:
            parts = urlsplit(self.url or "")
            port = f":{parts.port}" if parts.port else ""
        except ValueError:
            return ""
        return f"{parts.scheme}://{parts.hostname}{port}{parts.path.rstrip('/')}" if parts.hostname else ""

    def require_credentials(self) -> None:
        """Raise AgentError for a missing or malformed key or URL. A custom URL is accepted without a key."""
        if not self.variables:
            raise self._make_credentials_error()
        if self.url and not self.name.startswith(("http://", "https://")):
            raise AgentError(f"{self.url_variable} is not an HTTP URL", "write it as http://HOST:PORT, or unset it")
        for name, key in self.keys.items():
            if not (key.isascii() and key.isprintable()):
                raise AgentError(f"{name} contains a character that is not printable ASCII", "copy the key again")

    def scrub_secrets(self, text: str) -> str:
        return scrub_secrets(text, self.query | self.variables)

    def make_http_error(self, status: int | None, message: str, retry_after: float | None = None) -> AgentError:
        """Return the error for the HTTP `status`, which is None if there was no response or its status is unknown."""
        outcome = f"answered {status}" if status else "call failed"
        problem = f"the API {outcome}: {redact_excerpt(self.scrub_secrets(message), 400)}"
        if status in (401, 403):
            return AgentError(problem, f"check {self._key_names}") if self.keys else self._make_credentials_error()
        if status == 402 or (status == 429 and _QUOTA_EXHAUSTED.search(message)):
            return AgentError(problem, "check the account's quota and billing")
        if status == 429:
            return RateLimited(problem, "check the account's quota, or lower --jobs", retry_after)
        if status is None or status >= 500 or status in (408, 409):
            return Unavailable(problem, f"check that the API is up, and {self.url_variable} if you set it", retry_after)
        return AgentError(problem, f"check the model's name, {self.url_variable}, and that the instructions fit")

    def _make_credentials_error(self) -> AgentError:
        fix = "; ".join(filter(None, [f"set {self._key_names}", self._key_hint]))
        return AgentError("no API key or token is set for this agent", fix, no_credentials=True)


# Rate limits are counted per minute, so this covers two full windows.
RATE_LIMIT_TIMEOUT = 120.0
# Retries of one request after HTTP 5xx or a connection error: about 7 s in all.
MAX_RETRIES = 4
INITIAL_DELAY = 0.5
_MAX_DOUBLINGS = 4

_logger = logging.getLogger(__name__)


class Backoff:
    """The retry state of one agent. Threads share it, so a permanent rate limit is waited for only once."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        # `time.monotonic()` of the first and the last rate limit error since a request succeeded.
        self._first_limited = self._last_limited = -math.inf
        self._logged_until = -math.inf

    def call[Result](self, operation: Callable[[], Result], *, retries: int = 0) -> Result:
        """Call `operation` until it is not rate limited, and at most `retries` more times while it is unavailable."""
        cancelled = self._cancelled
        rate_limit_count = unavailable_count = 0
        while True:
            try:
                result = operation()
            except RateLimited as error:
                delay = self._get_rate_limit_delay(error, rate_limit_count)
                rate_limit_count += 1
            except Unavailable as error:
                if unavailable_count == retries or (error.retry_after or 0) > RATE_LIMIT_TIMEOUT / 2:
                    raise
                delay = error.retry_after or _get_exponential_delay(unavailable_count)
                unavailable_count += 1
            else:
                self._last_limited = -math.inf
                return result
            if wait_for_event(cancelled, delay):
                raise AttemptCancelledError

    def cancel(self) -> None:
        """Make the calls in progress raise AttemptCancelledError instead of waiting."""
        with self._lock:
            self._cancelled.set()
            self._cancelled = threading.Event()

    def _get_rate_limit_delay(self, error: RateLimited, retry_count: int) -> float:
        """Log and return the seconds to wait. Raise AgentError if the limit outlasts RATE_LIMIT_TIMEOUT."""
        with self._lock:
            now = time.monotonic()
            if now - self._last_limited > 2 * RATE_LIMIT_TIMEOUT:
                self._first_limited = now
            self._last_limited = now
            elapsed, retry_after = now - self._first_limited, error.retry_after or 0
            if elapsed + retry_after > RATE_LIMIT_TIMEOUT:
                requested = f", and Retry-After is {retry_after:.0f} s" if retry_after else ""
                problem = f"{error.problem} (rate limited for {elapsed:.0f} s{requested})"
                raise AgentError(problem, error.fix) from error
            delay = max(retry_after, _get_exponential_delay(retry_count))
            if now >= self._logged_until:
                self._logged_until = now + delay
                _logger.warning("%s is rate limited (HTTP 429); waiting %.1f s to retry.", self._spec, delay)
            return delay


def wait_for_event(event: threading.Event, timeout: float) -> bool:
    """Return whether `event` was set within `timeout` seconds."""
    return event.wait(timeout)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `Retry-After-Ms`, or from `Retry-After` as seconds or an HTTP date."""
    value = headers.get("retry-after", "")
    parsers: list[Callable[[], float]] = [
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(value),
        lambda: email.utils.parsedate_to_datetime(value).timestamp() - time.time(),
    ]
    for parse in parsers:
        try:
            seconds = parse()
        except ValueError, OverflowError:
            continue
        if seconds > 0:
            return seconds
    return None


def _get_exponential_delay(retry_count: int) -> float:
    """Return a delay that doubles with `retry_count`. The jitter keeps parallel requests from retrying together."""
    return INITIAL_DELAY * 2.0 ** min(retry_count, _MAX_DOUBLINGS) * random.uniform(0.75, 1)
