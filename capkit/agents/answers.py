"""Extract a model's answer: remove inline reasoning, and parse JSON or YAML, retrying until it is valid."""

import functools
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from capkit.agents.endpoint import Backoff
from capkit.agents.protocol import Agent, AgentError, Attempt, EmptyAnswerError, Task, get_assumed_cost
from capkit.agents.registry import create_agent, get_agent_kind
from capkit.agents.sandbox import load_sandbox
from capkit.errors import CapkitError, RefusedError, UndecidedError
from capkit.library.config import Policy
from capkit.redaction import redact_secrets
from capkit.state.snapshot import Snapshot

_TAG_NAME = r"(?:\w{1,20}:)?(?:think|thinking|thoughts?|reasoning|reasoning_content|reflection|scratchpad)"
# The opening and the closing delimiter of each spelling, as regular expressions.
_DELIMITERS = (
    (rf"<{_TAG_NAME}(?: [^<>\n]{{0,200}})?(?<!/)>", rf"</{_TAG_NAME} ?>"),
    (r"\[think(?:ing)?\]", r"\[/think(?:ing)?\]"),
    (r"◁think▷", r"◁/think▷"),
    (r"<\|(?:begin_of_thought|start_thinking|think)\|>", r"<\|(?:end_of_thought|end_thinking|/think)\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    # OpenAI Harmony, with its special tokens and without them.
    (
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis",
        r"(?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>",
    ),
    (r"\Aanalysis(?-i:(?=[A-Z][a-z ]))", r"(?-i:assistantfinal)"),
    # `ollama run`.
    (r"\AThinking\.\.\.(?=\r?\n)", r"^\.\.\.done thinking\."),
)
_FLAGS = re.IGNORECASE | re.MULTILINE
_CLOSING_PATTERNS = [re.compile(closing, _FLAGS) for _, closing in _DELIMITERS]
_FENCED_CODE = r"^ *(?P<fence>`{3,}+|~{3,}+).*+\n(?:(?! *(?P=fence)).*+\n)*+ *(?P=fence)[`~]*[ \r]*$"
_INLINE_CODE = r"(?P<ticks>`{1,2})[^`\n]++(?P=ticks)"
_TOKEN_PATTERNS = (
    f"(?P<code>{_FENCED_CODE}|{_INLINE_CODE})",
    *(f"(?P<opening_{index}>{opening})" for index, (opening, _) in enumerate(_DELIMITERS)),
    *(f"(?P<closing_{index}>{closing})" for index, (_, closing) in enumerate(_DELIMITERS)),
)
# The lookahead lists how a token can start, which makes the search over ordinary text several times faster.
_TOKEN = re.compile(rf"(?=[<\[◁`]|^|assistantfinal)(?:{'|'.join(_TOKEN_PATTERNS)})", _FLAGS)
# A delimiter that a sentence names, with NUL in its position: `the <think> tag`, `"</think>"`, `<think>...</think>`.
_MENTION = re.compile(
    r"\b(?:an?|and|as|between|by|in|inside|like|of|on|or|the|to|with) \0(?: [a-z]|[.,;:)])"
    r"|\w \0(?: (?:block|delimiter|marker|tag|token)s?\b|(?:\.\.\.|…)<)"
    r"""|>(?:\.\.\.|…)\0|"\0"|'\0'"""
)
_CONTEXT_LENGTH = 12


def strip_reasoning(text: str) -> str:
    """Return `text` without its inline reasoning. Text that has none is returned unchanged.

    Reasoning is a delimited block, all text after an unclosed opening delimiter, or all text before a lone closing
    one, whose opening delimiter was part of the chat template. Delimiters in code and in JSON are data.
    """
    while (answer := _strip_blocks(text)) != text:
        text = answer.strip()
    return text


def remove_reasoning(attempt: Attempt) -> Attempt:
    """Return `attempt` with only its answer. Raise EmptyAnswerError if it produced nothing but reasoning."""
    answer = strip_reasoning(attempt.answer)
    if answer != attempt.answer and not answer and not attempt.tool_calls:
        raise EmptyAnswerError("the response contains only reasoning", billed=attempt)
    return replace(attempt, answer=answer)


def _strip_blocks(text: str) -> str:
    if not _TOKEN.search(text) or _is_json(text):
        return text
    parts: list[str] = []
    part_start = position = 0
    while token := _TOKEN.search(text, position):
        position = token.end()
        kind, _, index = str(token.lastgroup).partition("_")
        if kind == "code" or _is_mention(token):
            continue
        if kind == "closing":
            parts.clear()
        else:
            parts.append(text[part_start : token.start()])
            closing = _CLOSING_PATTERNS[int(index)].search(text, position)
            position = closing.end() if closing else len(text)
        is_first_block, part_start = not part_start, position
        if is_first_block and _is_json(text[position:]):
            break
    return "".join([*parts, text[part_start:]])


def _is_mention(token: re.Match[str]) -> bool:
    text, (start, end) = token.string, token.span()
    before, after = text[max(start - _CONTEXT_LENGTH, 0) : start], text[end : end + _CONTEXT_LENGTH]
    return _MENTION.search(f"{before}\0{after}") is not None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return False
    return True


_MAX_ATTEMPTS = 3
_MAX_ANSWER_TOKENS = 600
_FENCED_BLOCK = re.compile(r"```[\w-]*\n(.*)```", re.DOTALL)
_JSON_OBJECT = re.compile(r"^\{.*\}", re.DOTALL | re.MULTILINE)


class MeteredAgent(ABC):
    """Wraps `agent`, and passes every billed attempt to `_record_cost`, including failed attempts."""

    def __init__(self, agent: Agent) -> None:
        self.spec, self.opens_files, self.jobs = agent.spec, agent.opens_files, agent.jobs
        self._agent = agent

    def get_identity(self) -> str:
        return self._agent.get_identity()

    def run_attempt(self, task: Task) -> Attempt:
        try:
            attempt = self._agent.run_attempt(task)
        except AgentError as error:
            if error.billed:
                self._record_cost(error.billed)
            raise
        self._record_cost(attempt)
        return attempt

    def cancel(self) -> None:
        self._agent.cancel()

    @abstractmethod
    def _record_cost(self, attempt: Attempt) -> None: ...


class CappedAgent(MeteredAgent):
    """An agent that raises UndecidedError once `policy.max_runs` or `policy.max_cost` is reached."""

    def __init__(self, agent: Agent, policy: Policy) -> None:
        super().__init__(agent)
        self._policy = policy
        self._costs: list[Decimal] = []
        self._run_counter = itertools.count(1)

    def run_attempt(self, task: Task) -> Attempt:
        if next(self._run_counter) > self._policy.max_runs or sum(self._costs) >= self._policy.max_cost:
            raise UndecidedError(
                "over-cap", "policy.max_runs or policy.max_cost was reached", "run this again to resume"
            )
        return super().run_attempt(task)

    def _record_cost(self, attempt: Attempt) -> None:
        self._costs.append(attempt.cost or get_assumed_cost(attempt))


def create_default_agent(snapshot: Snapshot) -> Agent:
    """Return the first configured agent of `snapshot`, with no access to the repository."""
    config = snapshot.config
    return create_agent(config.agents[0], environment=config.policy.environment, sandbox=load_sandbox(snapshot.repo))


def reports_commands(snapshot: Snapshot, spec: str) -> bool:
    """Return whether the agent `spec`, which has tools, reports its commands. A `command:` agent is run once."""
    if get_agent_kind(spec) != "command":
        return True
    policy = snapshot.config.policy
    agent = create_agent(spec, environment=policy.environment, sandbox=load_sandbox(snapshot.repo))
    try:
        return agent.run_attempt(Task("Print the working directory.", timeout=policy.timeout)).transcript is not None
    except AgentError:
        # The audit reports an agent that cannot be run.
        return True
    finally:
        agent.cancel()


def request_structured_output[Value](
    agent: Agent, instructions: str, prompt: str, read: Callable[[str], Value], timeout: float, *, answer_count: int = 1
) -> Value:
    """Return the result of `read` on the JSON or YAML in the answer. If it raises CapkitError, retry with that
    error.

    Raise RefusedError if no answer is valid, and UndecidedError if the agent cannot be run. `answer_count` is the
    number of items that the answer holds, which scales its token limit.
    """
    parse_error, backoff = "", Backoff(agent.spec)
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        full_instructions = (
            f"{instructions}\n\nYour last answer could not be used: {parse_error}" if parse_error else instructions
        )
        task = Task(prompt, full_instructions, timeout=timeout, max_tokens=_MAX_ANSWER_TOKENS * answer_count)
        try:
            answer = remove_reasoning(backoff.call(functools.partial(agent.run_attempt, task))).answer
        except AgentError as error:
            if error.retry and attempts_left:
                continue
            raise UndecidedError("agent-failed", f"the agent could not be run: {error.problem}", error.fix) from error
        try:
            return read(_extract_document(answer))
        except CapkitError as error:
            parse_error = str(error)
    problem = f"the model gave no usable answer in {_MAX_ATTEMPTS} attempts: {redact_secrets(parse_error)}"
    raise RefusedError("unusable-answer", problem, "try again, configure a stronger agent, or write it yourself")


def _extract_document(answer: str) -> str:
    """Return the JSON object or fenced block in `answer`, without the prose around it."""
    if match := _JSON_OBJECT.search(answer.strip()):
        return match[0]
    fenced = _FENCED_BLOCK.search(answer)
    return fenced[1] if fenced else answer
