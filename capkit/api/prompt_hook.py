"""Claude Code's UserPromptSubmit hook, which adds the routed capabilities to a prompt."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from capkit.api import (
    MAX_TASK_LENGTH,
    build_route_request,
    build_routing_occurrence,
    get_repository_path,
    log_routing_occurrence,
    render_served_text,
)
from capkit.errors import InputError
from capkit.git.repository import Repository
from capkit.library.layout import CONFIG_FILE, get_capability_directory
from capkit.routing.eligibility import RouteResult
from capkit.routing.router import Router
from capkit.state.snapshot import Snapshot

# Claude Code shows the model only a short preview of anything longer.
MAX_CONTEXT_LENGTH = 10_000
_MAX_AMBIGUOUS_IDS = 8

_PATH = re.compile(r"(?<![\w:/.-])[\w./-]{0,300}[\w-][./][\w/-]{0,100}\w(?![\w/-])")


def handle_prompt_event(
    event: bytes, paths: Sequence[str], allow: Sequence[str], budget: int | None
) -> dict[str, object]:
    """Return the JSON reply to the hook input `event`. It is empty if there is nothing to add."""
    prompt, working_directory = _read_event(event)
    # The hook may be set for all of a user's projects.
    if not any((ancestor / CONFIG_FILE).exists() for ancestor in (working_directory, *working_directory.parents)):
        return {}
    repo = Repository.discover(working_directory)
    request = build_route_request(
        repo, prompt, [*paths, *_extract_paths(repo, prompt, working_directory)], allow, budget
    )
    routing = Router.from_snapshot(Snapshot.from_working_tree(repo)).route(request)
    log_routing_occurrence(repo, build_routing_occurrence(routing, "hook"))
    context = "\n\n".join(_render_context(routing))[:MAX_CONTEXT_LENGTH]
    return (
        {"hookSpecificOutput": {"hookEventName": "UserPromptSubmit", "additionalContext": context}} if context else {}
    )


def _read_event(event: bytes) -> tuple[str, Path]:
    try:
        fields = json.loads(event)
        return str(fields["prompt"])[:MAX_TASK_LENGTH], Path(fields.get("cwd", ".")).resolve()
    except (ValueError, LookupError, TypeError) as error:
        problem = 'standard input is not a JSON object with a "prompt"'
        raise InputError("bad-event", problem, "run this as a UserPromptSubmit hook of Claude Code") from error


def _extract_paths(repo: Repository, prompt: str, working_directory: Path) -> Iterator[str]:
    for word in dict.fromkeys(_PATH.findall(prompt)):
        with contextlib.suppress(InputError):
            yield get_repository_path(repo, word, working_directory)


def _render_context(routing: RouteResult) -> Iterator[str]:
    if routing.ambiguous:
        directories = ", ".join(get_capability_directory(name) for name in routing.ambiguous[:_MAX_AMBIGUOUS_IDS])
        yield f"These project instructions match equally. Ask which applies, and do not combine them: {directories}"
    # An always-loaded capability is already in the agent's context, unless it is personal and therefore not built.
    capabilities = [
        capability for capability in routing.selected if capability.load != "always" or capability.parent_directory
    ]
    if not capabilities:
        return
    yield "Project instructions that apply to this task:"
    references = [f"Read {capability.path} before you start." for capability in capabilities]
    remaining_length = MAX_CONTEXT_LENGTH - 1_000 - sum(map(len, references))
    for capability, reference in zip(capabilities, references, strict=True):
        text = render_served_text(capability)
        entry = text if len(text) <= remaining_length else reference
        remaining_length -= len(entry)
        yield entry
