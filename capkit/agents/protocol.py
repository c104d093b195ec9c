"""Define the interface of an agent: its task, its attempt, its errors and its cost.

Prices come from the list bundled with genai-prices. Nothing is fetched.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Protocol

lazy import genai_prices

from capkit.redaction import redact_secrets
from capkit.transcripts.events import Usage
lazy from capkit.agents.sandbox import Mount
lazy from capkit.transcripts.events import Event

# The start of the system message of an agent with no file access, so that both arms have one.
SYSTEM_PROMPT = "You are a coding assistant for this project."
MAX_OUTPUT_BYTES = 16 * 2**20

# US dollars per token that count toward `policy.max_cost` for a model with no known price: a frontier model's rates.
ASSUMED_INPUT_PRICE = Decimal(5) / 1_000_000
ASSUMED_OUTPUT_PRICE = 5 * ASSUMED_INPUT_PRICE
_ASSUMED_CACHE_READ_PRICE = ASSUMED_INPUT_PRICE / 10


@dataclass(frozen=True, slots=True)
class Task:
    prompt: str
    # For an agent that cannot open files. The others find their instructions in the workspace.
    instructions: str = ""
    # Both are fresh for each trial, and set whenever the agent opens files.
    workspace: Path | None = None
    home: Path | None = None
    timeout: float = 300
    # The output limit for agents that require one. None selects the agent's default.
    max_tokens: int | None = None
    # How the sandbox provides `workspace`, which may then be a path that only the program sees.
    mount: Mount | None = None
    # Returns whether the events so far decide every check, so that the program need not finish.
    is_decided: Callable[[Transcript], bool] | None = None

    def find_file(self, name: str) -> Path | None:
        """Return where the regular file `name` of the workspace is stored, or None if it has no such file."""
        if self.mount:
            path = self.mount.find_file(name)
        else:
            path = self.workspace and (self.workspace / name).resolve()
            path = path if path and self.workspace and path.is_relative_to(self.workspace.resolve()) else None
        return path if path and path.is_file() else None


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    result: str = ""
    # True for a script whose own tool calls are listed after it, so that they are counted in its place.
    is_wrapper: bool = False


@dataclass(frozen=True, slots=True)
class Transcript:
    """What an agent did, in the event model of recorded sessions."""

    events: tuple[Event, ...]
    # False if a record could not be parsed, or the agent has not finished.
    is_complete: bool = True


@dataclass(frozen=True, slots=True)
class Attempt:
    """The result of one task. None means unknown, not zero."""

    answer: str
    seconds: float
    tool_calls: tuple[ToolCall, ...] | None = None
    usage: Usage | None = None
    cost: Decimal | None = None
    model: str | None = None
    # From the length of the text, where an API reports no usage. Only the spending cap reads it.
    estimated_usage: Usage | None = None
    transcript: Transcript | None = None
    # The program was terminated because `Task.is_decided` held, so there is no answer.
    ended_early: bool = False


class AgentError(Exception):
    """The agent produced no answer. This never counts as a failed trial."""

    def __init__(self, problem: str, fix: str, *, retry: bool = False, no_credentials: bool = False) -> None:
        self.problem = redact_secrets(problem)
        super().__init__(self.problem)
        self.fix = fix
        # Whether a retry may succeed.
        self.retry = retry
        self.no_credentials = no_credentials
        # The usage and cost of the failed attempt, if the provider billed it.
        self.billed: Attempt | None = None


class TransientError(AgentError):
    """An API rejected a request that may succeed later. `retry_after` is the delay that it requested, in seconds."""

    def __init__(self, problem: str, fix: str, retry_after: float | None = None) -> None:
        super().__init__(problem, fix, retry=True)
        self.retry_after = retry_after


class RateLimited(TransientError):
    """HTTP 429."""


class Unavailable(TransientError):
    """HTTP 408, 409 or 5xx, or a connection error."""


class AgentTimeoutError(AgentError):
    def __init__(self, seconds: float) -> None:
        problem = f"timed out after {seconds:g} s"
        super().__init__(problem, "raise policy.timeout in capkit.yaml, or make the task smaller", retry=True)
        # What a program printed before it was terminated.
        self.output = ""


class OutputLimitError(AgentError):
    def __init__(self) -> None:
        super().__init__(f"the output exceeded the limit of {MAX_OUTPUT_BYTES // 2**20} MiB", "make it print less")


class EmptyAnswerError(AgentError):
    def __init__(self, reason: str, billed: Attempt | None = None) -> None:
        super().__init__(
            f"the model gave no complete answer: {reason}", "try again, or make the task smaller", retry=True
        )
        self.billed = billed


class AttemptCancelledError(AgentError):
    def __init__(self) -> None:
        super().__init__("the attempt was cancelled", "run the command again to continue")


class CheckError(AgentError):
    """A check could not be evaluated, so the trial neither passed nor failed."""


class Agent(Protocol):
    spec: str
    opens_files: bool
    # The default number of parallel attempts.
    jobs: int

    def get_identity(self) -> str:
        """Return the spec with the endpoint or program version. Stored trials are reused only for an equal identity."""

    def run_attempt(self, task: Task) -> Attempt:
        """Run `task`, or raise AgentError. This is called from several threads concurrently."""

    def cancel(self) -> None:
        """Cancel every running attempt, and terminate its processes."""


def get_assumed_cost(attempt: Attempt) -> Decimal:
    """Return what `attempt` counts toward `policy.max_cost` in place of an unknown cost. It is never reported."""
    usage = attempt.estimated_usage or attempt.usage
    if attempt.cost is not None or usage is None:
        return Decimal()
    input_cost = (usage.input + usage.cache_write) * ASSUMED_INPUT_PRICE + usage.cache_read * _ASSUMED_CACHE_READ_PRICE
    return input_cost + usage.output * ASSUMED_OUTPUT_PRICE


def format_token_cap(max_cost: Decimal) -> str:
    """Describe the tokens that `max_cost` allows a model with no known price."""
    return f"{int(max_cost / ASSUMED_INPUT_PRICE):,} input or {int(max_cost / ASSUMED_OUTPUT_PRICE):,} output tokens"


@functools.lru_cache(maxsize=4096)
def compute_cost(usage: Usage | None, model: str | None, provider: str | None = None) -> Decimal | None:
    """Return the cost of `usage` in US dollars at the list price, or None if the usage or the price is unknown."""
    if usage is None or not usage.total or not model:
        return None

    tokens = genai_prices.Usage(
        input_tokens=usage.input + usage.cache_read + usage.cache_write,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        output_tokens=usage.output,
    )
    try:
        # A listed model with no price for tokens has a price of zero.
        return genai_prices.calc_price(tokens, model, provider_id=provider).total_price or None
    except LookupError, ValueError:
        return None
