"""The base class of agents that run as a program, and the agent `command:LINE`, which reads a prompt and prints an
answer.
"""

import contextlib
import dataclasses
import json
import os
import shlex
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
lazy import tempfile

from capkit.agents.environment import PROXY_VARIABLES, read_environment_variables, scrub_secrets
from capkit.agents.process import ProcessRegistry, ProcessResult, run_process
from capkit.agents.protocol import AgentError, Attempt, Task, Transcript
from capkit.agents.sandbox import READ_SETTING, WRITE_SETTING, Sandbox
from capkit.agents.toolchains import is_script
from capkit.errors import InputError
from capkit.storage import hash_bytes
lazy from capkit.transcripts.events import Event, ResponseUsage, parse_timestamp
lazy from capkit.transcripts.reader import TranscriptFile

# The exit statuses of a shell when it cannot find or run the program.
_NOT_STARTED_STATUSES = (126, 127)
# A denied command gets its result at once, so one that has none after this many polls is running.
_RUNNING_POLL_COUNT = 8


class ProgramAgent(ABC):
    opens_files = True
    jobs = 4
    # A glob of the transcripts that the program writes in its home while it runs.
    transcript_glob: str

    def __init__(self, spec: str, environment: Sequence[str], sandbox: Sandbox) -> None:
        self.spec = spec
        self.sandbox = dataclasses.replace(
            sandbox, variable_values=tuple(read_environment_variables(environment).values())
        )
        self.variables = read_environment_variables((*PROXY_VARIABLES, *environment))
        self.processes = ProcessRegistry()

    def run_attempt(self, task: Task) -> Attempt:
        if task.workspace and task.home:
            try:
                return self.run_program(task, task.workspace, task.home)
            except _AttemptDecidedError as decided:
                return decided.attempt
        # A judging or drafting task has no files, so its instructions are prepended to the prompt.
        prompt = f"{task.instructions}\n\n{task.prompt}" if task.instructions else task.prompt
        with tempfile.TemporaryDirectory(prefix="capkit-", ignore_cleanup_errors=True) as root:
            workspace, home = Path(root, "workspace"), Path(root, "home")
            workspace.mkdir()
            home.mkdir()
            return self.run_program(dataclasses.replace(task, prompt=prompt), task.workspace or workspace, home)

    def cancel(self) -> None:
        self.processes.cancel()

    def run_in_workspace(
        self,
        command: str | Sequence[str],
        task: Task,
        workspace: Path,
        home: Path,
        variables: Mapping[str, str],
        readable_files: Sequence[Path] = (),
    ) -> ProcessResult:
        """Run `command` on the prompt of `task`, with `variables` added to the agent's own."""
        return run_process(
            command,
            cwd=workspace,
            home=home,
            timeout=task.timeout,
            stdin=task.prompt,
            variables={**self.variables, **variables},
            sandbox=self.sandbox,
            readable_files=readable_files,
            registry=self.processes,
            mount=task.mount,
            monitor=_TranscriptMonitor(self, home, task.is_decided).poll if task.is_decided else None,
        )

    def read_transcripts(self, home: Path) -> list[str]:
        return [read_transcript_text(file, home, self.variables) for file in sorted(home.glob(self.transcript_glob))]

    def build_partial_attempt(
        self, transcript: Transcript, responses: Sequence[ResponseUsage], seconds: float
    ) -> Attempt:
        """Return the attempt of a program that was terminated after `transcript` and the model's `responses`."""
        return Attempt("", seconds, transcript=transcript, ended_early=True)

    @abstractmethod
    def get_identity(self) -> str: ...

    @abstractmethod
    def run_program(self, task: Task, workspace: Path, home: Path) -> Attempt: ...


class _AttemptDecidedError(Exception):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.attempt = attempt


class _TranscriptMonitor:
    """Reads the transcripts of a running program, and raises once they decide its task."""

    def __init__(self, agent: ProgramAgent, home: Path, is_decided: Callable[[Transcript], bool]) -> None:
        self._agent, self._home, self._is_decided = agent, home, is_decided
        self._started = time.monotonic()
        self._sizes: dict[Path, int] = {}
        self._idle_poll_count = 0

    def poll(self) -> None:
        # A transcript that is being written may not be readable yet. If it stays so, the finished attempt reports it.
        with contextlib.suppress(AgentError, OSError):
            sizes = {file: file.stat().st_size for file in self._home.glob(self._agent.transcript_glob)}
            self._idle_poll_count = self._idle_poll_count + 1 if sizes == self._sizes else 0
            self._sizes = sizes
            if self._idle_poll_count in (0, _RUNNING_POLL_COUNT):
                self._check_transcripts(include_running=bool(self._idle_poll_count))

    def _check_transcripts(self, *, include_running: bool) -> None:
        # The last line may be partly written.
        texts = [text[: text.rfind("\n") + 1] for text in self._agent.read_transcripts(self._home)]
        parsed = [_read_transcript(text, include_running=include_running) for text in texts]
        merged = merge_transcripts([transcript for transcript, _ in parsed])
        if merged and merged.is_complete and self._is_decided(transcript := replace(merged, is_complete=False)):
            responses = {response.id: response for _, items in parsed for response in items}
            seconds = time.monotonic() - self._started
            raise _AttemptDecidedError(self._agent.build_partial_attempt(transcript, list(responses.values()), seconds))


class CommandAgent(ProgramAgent):
    transcript_glob = "capkit-transcript.jsonl"

    def __init__(self, spec: str, environment: Sequence[str], sandbox: Sandbox) -> None:
        super().__init__(spec, environment, sandbox)
        self.sandbox = replace(self.sandbox, command_line=self.command_line)

    @property
    def command_line(self) -> str:
        return self.spec.partition(":")[2].strip()

    def get_identity(self) -> str:
        """Return the spec and the digests of the scripts that it names. Other named files may be logs, and are
        ignored.
        """
        words: list[str] = []
        with contextlib.suppress(ValueError):
            words = [word.strip('"') for word in shlex.split(self.command_line, posix=os.name != "nt")]
        checkout = next(iter(self.sandbox.repository), Path(os.devnull))
        files = [Path(program) for word in words[:1] if (program := shutil.which(word))]
        scripts = filter(None, map(_read_script, [*files, *(checkout / word for word in words)]))
        return " ".join([self.spec, *dict.fromkeys(hash_bytes(script)[:16] for script in scripts)])

    def run_program(self, task: Task, workspace: Path, home: Path) -> Attempt:
        transcript_path = home / self.transcript_glob
        process = self.run_in_workspace(
            self.command_line, task, workspace, home, {"CAPKIT_TRANSCRIPT": str(transcript_path)}
        )
        if process.status:
            problem = f"the command exited with status {process.status}: {process.output_tail}"
            fix = (
                "run the command in a terminal; it starts in a copy of the tracked files, with an empty home, "
                "receives keys only if policy.environment in capkit.yaml names them, and runs in a sandbox, "
                f"to which `git config --add {READ_SETTING} PATH` (or {WRITE_SETTING}) adds a path"
            )
            raise AgentError(problem, fix, retry=process.status not in _NOT_STARTED_STATUSES)
        transcript = None
        if transcript_path.exists(follow_symlinks=False):
            transcript = parse_transcript(read_transcript_text(transcript_path, home, self.variables))
        return Attempt(process.stdout.strip(), process.seconds, transcript=transcript)


def _read_script(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(2)
                if is_script(path.name, header):
                    return header + file.read()
    return None


MAX_TRANSCRIPT_BYTES = 256 * 2**20


def read_transcript_text(path: Path, home: Path, variables: Mapping[str, str]) -> str:
    """Return the text of the file `path` that an agent wrote in `home`, without the secrets in `variables`."""
    # capkit reads it outside the sandbox, so a symlink must not lead to a file that the agent cannot read.
    if not path.resolve().is_relative_to(home.resolve()) or not path.is_file():
        raise AgentError(f"the transcript {path.name} is not a regular file", "write it as a file, not a symlink")
    if path.stat().st_size > MAX_TRANSCRIPT_BYTES:
        raise AgentError(f"the transcript exceeds {MAX_TRANSCRIPT_BYTES >> 20} MiB", "make the task smaller")
    return scrub_secrets(path.read_text("utf-8", "replace"), variables)


def parse_transcript(text: str) -> Transcript:
    """Return the events of `text`, in any supported format. Raise AgentError if the format is unknown."""
    return _read_transcript(text)[0]


def _read_transcript(text: str, *, include_running: bool = False) -> tuple[Transcript, list[ResponseUsage]]:
    """Return the events and the model's responses in `text`. `include_running` adds a command that has no result."""
    if text.strip() in ("", "[]"):
        return Transcript(()), []
    with tempfile.TemporaryDirectory(prefix="capkit-") as directory:
        file = TranscriptFile(Path(directory, "transcript"))
        file.path.write_text(text, "utf-8", "replace")
        try:
            items = list(file.iter_items())
        except InputError as error:
            problem = f"cannot read the agent's transcript: {error.findings[0].problem}"
            raise AgentError(problem, "write one of the formats that docs/mining.md lists") from error
    if include_running and (call := file.pending_call) and call.kind == "run":
        items.append(call.to_event(f"running {call.target}", call.location, "", time=time.time()))
    events = tuple(item for item in items if isinstance(item, Event))
    responses = [item for item in items if isinstance(item, ResponseUsage) and not item.is_duplicate]
    return Transcript(events, is_complete=not file.damaged), responses


def parse_transcript_records(records: Iterable[Mapping[str, Any]]) -> Transcript:
    """Return the events of `records`. The location of the record at index `i` is `:{i + 1}`."""
    return parse_transcript("\n".join(map(json.dumps, records)))


def merge_transcripts(transcripts: Sequence[Transcript]) -> Transcript | None:
    """Return the events of a session and its subagents in time order, or None if `transcripts` is empty."""
    if len(transcripts) < 2:
        return next(iter(transcripts), None)
    # A subagent's file can repeat events of its parent.
    events = {event.id: event for transcript in reversed(transcripts) for event in transcript.events if event.id}
    ordered = sorted(
        events.values(), key=lambda event: moment.timestamp() if (moment := parse_timestamp(event.time)) else 0
    )
    return Transcript(tuple(ordered), all(transcript.is_complete for transcript in transcripts))
