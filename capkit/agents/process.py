"""Run a child process for an agent or a `run` check, and terminate it together with all its descendants."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO
lazy import tempfile

lazy import psutil

from capkit.agents.environment import TEMPORARY_DIRECTORY_NAME, build_child_environment, scrub_secrets
from capkit.agents.protocol import (
    MAX_OUTPUT_BYTES,
    AgentError,
    AgentTimeoutError,
    AttemptCancelledError,
    OutputLimitError,
)
from capkit.agents.sandbox import Mount, Sandbox
from capkit.documents.encoding import decode_lenient
from capkit.redaction import redact_secrets

# A daemon leaves its parent and its process group, but keeps its environment.
_TREE_ID_VARIABLE = "CAPKIT_PROCESS_TREE"

_PIPE_TIMEOUT_SECONDS = 10
_MONITOR_INTERVAL_SECONDS = 0.25


class ProcessTree:
    def __init__(self, command: str | Sequence[str], cwd: Path, env: Mapping[str, str], stdin: IO[bytes]) -> None:
        self._id = secrets.token_hex(8)
        self._preexisting_pids = set(psutil.pids())
        self._lock = threading.Lock()
        self._is_terminated = False
        # The reason for an early termination.
        self.error: AgentError | None = None
        self.root = subprocess.Popen(
            command,
            shell=isinstance(command, str),
            cwd=cwd,
            env={**env, _TREE_ID_VARIABLE: self._id},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def terminate(self, error: AgentError | None = None) -> None:
        with self._lock:
            if self._is_terminated:
                return
            self._is_terminated, self.error = True, error
            targets = self._find_descendants()
            if sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.root.pid, signal.SIGKILL)
            self.root.kill()
            # A process can fork just before it is killed, so repeat until no new process is found.
            killed: set[psutil.Process] = set()
            while targets := (targets | self._find_by_environment()) - killed:
                for process in targets:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                killed |= targets

    def _find_descendants(self) -> set[psutil.Process]:
        if self.root.returncode is None:
            with contextlib.suppress(psutil.Error):
                return set(psutil.Process(self.root.pid).children(recursive=True))
        return set()

    def _find_by_environment(self) -> set[psutil.Process]:
        processes = set()
        for pid in set(psutil.pids()) - self._preexisting_pids:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get(_TREE_ID_VARIABLE) == self._id:
                    processes.add(process)
        return processes


class ProcessRegistry:
    """The running processes of one agent, or of one replay's checks."""

    def __init__(self) -> None:
        self._trees: set[ProcessTree] = set()

    @contextlib.contextmanager
    def track_process(self, tree: ProcessTree) -> Iterator[None]:
        self._trees.add(tree)
        try:
            yield
        finally:
            self._trees.discard(tree)
            tree.terminate()

    def cancel(self) -> None:
        for tree in self._trees.copy():
            tree.terminate(AttemptCancelledError())


@dataclass(frozen=True, slots=True)
class ProcessResult:
    status: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def output_tail(self) -> str:
        """The end of the output as one redacted line, for an error message."""
        # Redacted before it is truncated, which could separate a value from its name.
        output = redact_secrets((self.stderr.strip() or self.stdout)[-8000:])
        return " ".join(output[-400:].split()) or "it printed nothing"


def run_process(
    command: str | Sequence[str],
    *,
    cwd: Path,
    home: Path,
    timeout: float,
    stdin: str = "",
    variables: Mapping[str, str | None] | None = None,
    sandbox: Sandbox | None = None,
    readable_files: Sequence[Path] = (),
    registry: ProcessRegistry | None = None,
    mount: Mount | None = None,
    monitor: Callable[[], None] | None = None,
) -> ProcessResult:
    """Run `command`, a shell line or an argument list, then terminate all its descendants.

    Raise AgentError if it cannot start, exceeds `timeout` or the output limit, or is cancelled through
    `registry`. With `mount`, `cwd` is its path. `monitor` is called periodically, and raises to end the process.
    """
    environment = build_child_environment(
        home,
        {**(sandbox.get_variables(cwd) if sandbox else {}), **(mount.variables if mount else {}), **(variables or {})},
    )
    (home / TEMPORARY_DIRECTORY_NAME).mkdir(exist_ok=True)
    if sandbox and sandbox.require_backend():
        arguments = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        command = sandbox.wrap_command(arguments, [home] if mount else [cwd, home], readable_files, mount)
    started = time.monotonic()
    tree = _start_process(command, mount.directory if mount else cwd, environment, stdin)
    timer = threading.Timer(timeout, tree.terminate, [AgentTimeoutError(timeout)])
    try:
        with (registry or ProcessRegistry()).track_process(tree):
            readers = [_PipeReader(pipe, tree) for pipe in (tree.root.stdout, tree.root.stderr) if pipe]
            timer.start()
            while monitor and tree.root.returncode is None:
                try:
                    tree.root.wait(_MONITOR_INTERVAL_SECONDS)
                except subprocess.TimeoutExpired:
                    monitor()
            tree.root.wait()
    finally:
        timer.cancel()
        status = tree.root.wait()
    if isinstance(tree.error, AgentTimeoutError):
        tree.error.output = scrub_secrets("".join(reader.get_text() for reader in readers), environment)
    if tree.error:
        raise tree.error
    seconds = time.monotonic() - started
    stdout, stderr = (scrub_secrets(reader.get_text(), environment) for reader in readers)
    result = ProcessResult(status, stdout, stderr, seconds)
    if status and stderr.startswith(("bwrap: ", "sandbox-exec: ")):
        raise AgentError(f"the sandbox could not start the program: {result.output_tail}", "run `capkit doctor`")
    return result


def _start_process(command: str | Sequence[str], cwd: Path, environment: Mapping[str, str], stdin: str) -> ProcessTree:
    try:
        # A file, unlike a pipe, cannot block on a program that never reads it.
        with tempfile.TemporaryFile() as source:
            source.write(stdin.encode(errors="replace"))
            source.seek(0)
            return ProcessTree(command, cwd, environment, source)
    except (OSError, ValueError) as error:
        fix = "check the command, that it is on PATH, and the free disk space"
        raise AgentError(f"cannot start the program: {error}", fix) from error


class _PipeReader:
    def __init__(self, pipe: IO[bytes], tree: ProcessTree) -> None:
        self._data = bytearray()
        self._thread = threading.Thread(target=self._read_pipe, args=(pipe, tree), daemon=True)
        self._thread.start()

    def _read_pipe(self, pipe: IO[bytes], tree: ProcessTree) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 2**16):
                self._data += chunk
                if len(self._data) > MAX_OUTPUT_BYTES:
                    tree.terminate(OutputLimitError())
                    break

    def get_text(self) -> str:
        # Only a process that escaped its tree can keep the pipe open, so the wait is limited.
        self._thread.join(_PIPE_TIMEOUT_SECONDS)
        if len(self._data) > MAX_OUTPUT_BYTES:
            raise OutputLimitError
        return decode_lenient(self._data)
