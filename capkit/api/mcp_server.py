"""The MCP server. Its tools read capabilities and record observations; none of them changes the library."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from capkit import __version__
from capkit.api import Capkit, Choice, Reading
from capkit.errors import CapkitError, translate_system_error

_INSTRUCTIONS = (
    "This project keeps its tested rules and procedures here. Call route before you start a task, and follow the text"
    " that it returns. When the task ends, call record_outcome. When you are corrected, call queue_observation."
)
_READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_APPEND_ONLY = ToolAnnotations(read_only_hint=False, destructive_hint=False, open_world_hint=False)

_Paths = Annotated[tuple[str, ...], Field(description="Files that the task touches, from the repository's root.")]
_Allow = Annotated[tuple[str, ...], Field(description="Permissions that the user has granted for this task.")]
_Kind = Literal["failed-check", "correction", "rejected-review", "revert", "rediscovery"]


def create_server(kit: Capkit) -> MCPServer:
    server = MCPServer("capkit", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING")

    @server.tool(annotations=_READ_ONLY)
    def route(task: str, paths: _Paths = (), allow: _Allow = (), budget: int | None = None) -> Choice:
        """Get the project's instructions for a task, within a budget of tokens.

        If `ambiguous` lists capabilities, ask the user or describe the task in more detail. Never combine them.
        """
        with _translate_errors():
            return kit.route(task, paths=paths, allow=allow, budget=budget)

    @server.tool(annotations=_READ_ONLY)
    def read_capability(id: str, allow: _Allow = ()) -> Reading:
        """Read one capability's text and contract, such as the ambiguous one that the user chose."""
        with _translate_errors():
            return kit.read(id, allow=allow)

    @server.tool(annotations=_APPEND_ONLY)
    def queue_observation(note: str, kind: _Kind, source: str) -> str:
        """Report a mistake in `note`, with its location in `source`. A person decides whether it counts."""
        with _translate_errors():
            return f"Queued as draft {kit.queue_observation(note, kind=kind, source=source)} for a person to review."

    @server.tool(annotations=_APPEND_ONLY)
    def record_outcome(
        id: str,
        success: bool,
        family: str | None = None,
        interventions: int | None = None,
        seconds: float | None = None,
        tokens: int | None = None,
    ) -> str:
        """Record the outcome of a task, under the `id` that route returned. Omit unknown values.

        `family` names the kind of task. `interventions` counts the times that a person had to intervene.
        """
        with _translate_errors():
            kit.record_outcome(
                id, success=success, family=family, interventions=interventions, seconds=seconds, tokens=tokens
            )
        return "Recorded."

    return server


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert capkit and operating system errors to a `ToolError`, whose message the client shows."""
    try:
        yield
    except Exception as error:
        translated = error if isinstance(error, CapkitError) else translate_system_error(error)
        if translated is None:
            raise
        messages = (
            f"{finding.path and f'{finding.path}: '}{finding.problem}; {finding.fix}" for finding in translated.findings
        )
        raise ToolError("\n".join(messages)) from error
