"""Evaluate the checks that need only a text, and extract JSON and shell scripts from an answer."""

import json
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

lazy import jsonschema_rs
lazy import regex
lazy from jsonschema_rs import Validator
lazy from markdown_it import MarkdownIt

from capkit.agents.protocol import CheckError

TEXT_CHECKS = ("contains", "not_contains", "equals", "regex")
REGEX_TIMEOUT_SECONDS = 5

_SHELL_LANGUAGES = frozenset(("", "bash", "console", "sh", "shell", "shell-session", "shellscript", "terminal", "zsh"))
_SHELL_PROMPT = "$ "


def evaluate_text_check(kind: str, expected: str, text: str) -> bool:
    """Return whether the check `kind`, one of TEXT_CHECKS, with the value `expected` holds for `text`."""
    # A YAML block scalar ends in a line break that its author does not intend.
    expected, text = expected.removesuffix("\n"), text.replace("\r\n", "\n")
    if kind == "regex":
        return _search_regex(expected, text.rstrip("\n"))
    # Composed and decomposed accents look the same.
    expected, text = unicodedata.normalize("NFC", expected), unicodedata.normalize("NFC", text)
    if kind == "equals":
        return text.strip() == expected.strip()
    return (expected in text) == (kind == "contains")


def parse_json_answer(text: str) -> Any:
    """Parse `text` as JSON, bare or in one code fence. Raise ValueError if it is anything else."""
    try:
        return json.loads(_remove_fence(text.strip()))
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def extract_shell_scripts(answer: str) -> list[str]:
    """Return the code fences of `answer` that have a shell language or none. After `$ ` prompts, output is omitted."""
    scripts = []
    for token in MarkdownIt("commonmark").parse(answer):
        if token.type == "fence" and token.info.strip().lower().partition(" ")[0] in _SHELL_LANGUAGES:
            lines = token.content.replace("\\\n", " ").splitlines()
            commands = [line.removeprefix(_SHELL_PROMPT) for line in lines if line.startswith(_SHELL_PROMPT)]
            scripts.append("\n".join(commands) or token.content.strip())
    return scripts


def compile_schema(schema: Mapping[str, Any]) -> Callable[[Any], bool]:
    """Return a predicate for `schema`. Raise ValueError if it is invalid, or refers to a file or a URL."""
    return _create_validator(schema).is_valid


def iter_schema_errors(schema: Mapping[str, Any], value: Any) -> Iterator[str]:
    for error in _create_validator(schema).iter_errors(value):
        location = ".".join(map(str, error.instance_path))
        yield f"{location}: {error.message}" if location else error.message


def _remove_fence(text: str) -> str:
    """Return the content of `text` if it is exactly one CommonMark code fence, and otherwise `text`."""
    blocks = MarkdownIt("commonmark").parse(text) if text.startswith(("```", "~~~")) else []
    if [block.type for block in blocks] != ["fence"]:
        return text
    # A model may put the closing fence on the last line of the content.
    return blocks[0].content.rstrip().removesuffix(blocks[0].markup)


def _create_validator(schema: Mapping[str, Any]) -> Validator:
    def reject_reference(url: str) -> Any:
        raise ValueError(f"capkit never fetches {url}")

    try:
        return jsonschema_rs.validator_for(dict(schema), retriever=reject_reference)
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(str(error)) from error


def _search_regex(pattern: str, text: str) -> bool:
    # Unlike `re`, the `regex` module supports a timeout.
    try:
        return regex.search(pattern, text, timeout=REGEX_TIMEOUT_SECONDS, concurrent=True) is not None
    except TimeoutError as error:
        problem = f"the regex {pattern} timed out after {REGEX_TIMEOUT_SECONDS} s"
        raise CheckError(problem, "simplify it: nested repetition can take exponential time") from error
