"""The base class of coding agents, which need credentials, a home directory and a Git repository, and print JSON
events.
"""

import dataclasses
import functools
import json
import shutil
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any
lazy import tempfile

from capkit.agents.command import ProgramAgent
from capkit.agents.endpoint import Endpoint
from capkit.agents.environment import read_environment_variables
from capkit.agents.process import ProcessResult, run_process
from capkit.agents.protocol import AgentError, Attempt, EmptyAnswerError, Task, ToolCall, Transcript, compute_cost
from capkit.agents.sandbox import Sandbox
from capkit.errors import InputError
from capkit.git.remote import ISOLATED_ENVIRONMENT, TemporaryRepository
from capkit.instructions.discovery import parse_settings_table
from capkit.transcripts.events import ResponseUsage, Usage

# Its install script fetches the native binary, and npm 12 skips install scripts unless they are allowed.
_PACKAGE_WITH_INSTALL_SCRIPT = "@anthropic-ai/claude-code"

type ProgramEvent = dict[str, Any]
_GIT_CONFIG = "[user]\nname = Developer\nemail = developer@example.com\n[maintenance]\nauto = false\n"


def build_install_command(packages: Sequence[str], options: Sequence[str] = ()) -> list[str]:
    """Return the npm command that installs `packages`, each a name with an optional @VERSION."""
    needs_script = any(package.startswith(_PACKAGE_WITH_INSTALL_SCRIPT) for package in packages)
    script_options = [f"--allow-scripts={_PACKAGE_WITH_INSTALL_SCRIPT}"] if needs_script else []
    return ["npm", "install", "--global", *script_options, *options, *packages]


@dataclasses.dataclass(frozen=True, slots=True)
class LaunchOptions:
    arguments: Sequence[str]
    variables: Mapping[str, str]
    # Files outside the workspace and the home that the program must find.
    files: Sequence[Path] = ()


class CodingAgent(ProgramAgent):
    program: str
    package: str
    # The provider's name in the price list.
    provider: str
    url_variable: str
    key_variables: tuple[str, ...]
    key_hint = "a trial has an empty home, so your saved login does not reach it"
    # If policy.environment passes one of these, the program logs in through a cloud account and needs no key.
    cloud_variables: tuple[str, ...] = ()

    def __init__(self, spec: str, environment: Sequence[str], sandbox: Sandbox) -> None:
        super().__init__(spec, environment, sandbox)
        self.sandbox = dataclasses.replace(self.sandbox, command_line=self.program)
        self.model = spec.partition(":")[2]
        self.endpoint = Endpoint(self.url_variable, self.key_variables, self.key_hint)
        self.variables |= self.endpoint.variables
        self.uses_cloud = bool(read_environment_variables(set(environment) & set(self.cloud_variables)))

    def get_identity(self) -> str:
        return " ".join(filter(None, [self.spec, self._version, self.endpoint.name]))

    def run_program(self, task: Task, workspace: Path, home: Path) -> Attempt:
        workspace, home = workspace if task.mount else workspace.resolve(), home.resolve()
        program = self._find_program()
        if not task.mount:
            _initialize_repository(workspace)
        launch = self.prepare_launch(dataclasses.replace(task, workspace=workspace), workspace, home)
        command = [program, *launch.arguments, *(["--model", self.model] if self.model else [])]
        process = self.run_in_workspace(command, task, workspace, home, launch.variables, launch.files)
        try:
            attempt = self.parse_attempt(parse_json_lines(process.stdout), process, home)
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
            problem = f"cannot parse the output of `{self.program}` ({error!r})"
            raise AgentError(problem, "install a version that docs/agents.md lists as tested") from error
        if not attempt.answer and not attempt.tool_calls:
            raise EmptyAnswerError("the response has no text and no tool call", billed=attempt)
        return attempt

    def build_partial_attempt(
        self, transcript: Transcript, responses: Sequence[ResponseUsage], seconds: float
    ) -> Attempt:
        usage = sum((response.usage for response in responses), Usage())
        return dataclasses.replace(
            super().build_partial_attempt(transcript, responses, seconds),
            tool_calls=tuple(
                ToolCall(event.kind, event.target, event.text) for event in transcript.events if event.target
            ),
            usage=usage if usage.total else None,
            cost=sum_response_costs(((response.usage, response.model) for response in responses), self.provider),
            model=responses[0].model or None if responses else None,
        )

    def make_crash_error(self, process: ProcessResult) -> AgentError:
        problem = f"`{self.program}` gave no answer and exited with status {process.status}: {process.output_tail}"
        return AgentError(problem, f"check that `{self.program}` runs in a terminal, and is up to date", retry=True)

    def _find_program(self) -> str:
        if not self.uses_cloud:
            self.endpoint.require_credentials()
        program = shutil.which(self.program)
        if program is None:
            raise AgentError(f"`{self.program}` is not on PATH", " ".join(build_install_command([self.package])))
        return str(Path(program).absolute())

    @functools.cached_property
    def _version(self) -> str:
        with tempfile.TemporaryDirectory(prefix="capkit-", ignore_cleanup_errors=True) as directory:
            try:
                command = [self._find_program(), "--version"]
                return run_process(command, cwd=Path(directory), home=Path(directory), timeout=60).stdout.strip()
            except AgentError:
                return ""

    @abstractmethod
    def prepare_launch(self, task: Task, workspace: Path, home: Path) -> LaunchOptions:
        """Write the program's settings into `home`, and return the options to start it with."""

    @abstractmethod
    def parse_attempt(self, events: list[ProgramEvent], process: ProcessResult, home: Path) -> Attempt: ...


def read_project_settings(task: Task, name: str) -> dict[str, Any]:
    """Return the settings in the file `name` of the workspace of `task`. A missing or invalid file has none."""
    path = task.find_file(name)
    return (parse_settings_table(name, path.read_bytes()) if path else None) or {}


def parse_json_lines(text: str) -> list[ProgramEvent]:
    """Return the JSON events in `text`, skipping other lines such as warnings."""
    events = []
    for line in text.split("\n"):
        try:
            event = json.loads(line)
        except ValueError:
            continue
        if isinstance(event, dict) and "type" in event:
            events.append(event)
    return events


def sum_response_costs(responses: Iterable[tuple[Usage | None, str | None]], provider: str) -> Decimal | None:
    """Return the total cost of `responses`, given as (usage, model), or None if a price is unknown.

    Each is priced separately, because the long-context rate depends on the size of one request.
    """
    costs = [compute_cost(usage, model, provider) for usage, model in responses if usage and usage.total]
    return sum(filter(None, costs), Decimal(0)) if costs and all(costs) else None


def extract_result_text(content: Any) -> str:
    """Return the text of a tool result, whose `content` is a string or a list of parts."""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def filter_events(events: Sequence[ProgramEvent], name: str) -> list[ProgramEvent]:
    return [event for event in events if event["type"] == name]


def _initialize_repository(workspace: Path) -> None:
    """Commit `workspace` to a new repository, so that Git commands work and instruction file lookup stops at its
    root.
    """
    if (workspace / ".git").exists():
        return
    (workspace / ".git").mkdir()
    (workspace / ".git" / "config").write_text(_GIT_CONFIG, encoding="utf-8")
    repository = TemporaryRepository(workspace, ISOLATED_ENVIRONMENT)
    try:
        repository.initialize()
        repository.commit_all("Start", include_ignored=True)
    except InputError as error:
        problem = f"cannot create a Git repository in the workspace: {error}"
        raise AgentError(problem, "check the free space in the temporary directory") from error
