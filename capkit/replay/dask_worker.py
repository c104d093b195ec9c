"""Run trials on a Dask worker, with that machine's agent programs and API keys. It needs no checkout."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
lazy from distributed import Status, Worker, get_worker

import capkit
from capkit.agents.registry import create_agent
from capkit.agents.sandbox import load_sandbox
from capkit.errors import UndecidedError
from capkit.library.layout import is_editor_artifact
from capkit.replay.agent_pool import AgentPool
from capkit.replay.scheduler import POLL_INTERVAL_SECONDS
from capkit.replay.trial import LocalExecutor, Trial, TrialJob
from capkit.replay.workspace import BaseFiles
from capkit.storage import get_resource_directory, hash_bytes, hash_json

# Inside the package in a wheel, and beside it in a checkout.
_DATA_DIRECTORIES = ("schemas", "hooks", "motifs")


@dataclass(frozen=True, slots=True)
class ClusterSession:
    """The settings of one client command."""

    name: str
    # Contains the names of variables and the paths of keys, never their contents.
    agent_pool: AgentPool


@dataclass(frozen=True, slots=True)
class TrialRequest:
    session: ClusterSession
    # If `base_workspace_id` is set, `job.files` has an empty base in place of that one.
    job: TrialJob
    # Identifies the base files, which each worker receives once.
    base_workspace_id: str | None
    # The expected identities of the agent and the judge, by spec. A worker that joins later must match them too.
    identities: dict[str, str]


@dataclass(frozen=True, slots=True)
class MissingBaseWorkspace:
    """The reply of a worker that has not received the base files of a request."""

    worker: str


@dataclass(frozen=True, slots=True)
class WorkerMismatch:
    """The worker's setup differs from the others', so its trials would not be comparable."""

    problem: str


@functools.cache
def get_code_version() -> str:
    """Return the version and a digest of the installed code, since two installs from Git can share a version."""
    directories = [Path(capkit.__file__).parent, *map(get_resource_directory, _DATA_DIRECTORIES)]
    return f"{capkit.__version__} (build {compute_build_digest(directories)[:8]})"


def compute_build_digest(directories: Iterable[Path]) -> str:
    """Hash the contents of all files under `directories`, whatever their paths and line endings."""
    files = {
        file
        for directory in directories
        for file in directory.rglob("*")
        if file.is_file() and file.parent.name != "__pycache__" and not is_editor_artifact(file.name)
    }
    return hash_json(sorted(hash_bytes(file.read_bytes().replace(b"\r\n", b"\n")) for file in files))


@dataclass(frozen=True, slots=True)
class _SessionState:
    executor: LocalExecutor
    base_files: dict[str, BaseFiles] = field(default_factory=dict)
    identities: dict[str, str] = field(default_factory=dict)


_sessions: dict[str, _SessionState] = {}


def get_identity(session: ClusterSession, spec: str) -> str:
    identities = _get_session_state(session).identities
    if spec not in identities:
        # Created with no checkout, so that the identity does not depend on whether the worker has one.
        identities[spec] = create_agent(spec, environment=session.agent_pool.environment).get_identity()
    return identities[spec]


def cache_base_files(session: ClusterSession, base_id: str, files: BaseFiles) -> None:
    _get_session_state(session).base_files[base_id] = files


def close_session(session: ClusterSession) -> None:
    _sessions.pop(session.name, None)


def run_request(request: TrialRequest) -> Trial | MissingBaseWorkspace | WorkerMismatch | None:
    """Run the job of `request`. Return None if it was cancelled or the worker is shutting down."""
    worker, state, job = get_worker(), _get_session_state(request.session), request.job
    for spec, expected in request.identities.items():
        if (actual := get_identity(request.session, spec)) != expected:
            return WorkerMismatch(f'the worker {worker.address} has the agent "{actual}", and the others "{expected}"')
    if request.base_workspace_id and job.files is not None:
        if request.base_workspace_id not in state.base_files:
            return MissingBaseWorkspace(worker.address)
        job = replace(job, files=replace(job.files, base=state.base_files[request.base_workspace_id]))
    try:
        trial = _run_until_cancelled(state.executor, job, worker)
    except UndecidedError as error:
        return WorkerMismatch(f"on the worker {worker.address}, {error} ({error.findings[0].fix})")
    if trial is None:
        close_session(request.session)
        return None
    prefix = f"on the worker {worker.address}"
    grades = {
        key: msgspec.structs.replace(grade, error=grade.error and grade.error.with_prefix(prefix))
        for key, grade in trial.grades.items()
    }
    return replace(trial, error=trial.error and trial.error.with_prefix(prefix), grades=grades)


def _get_session_state(session: ClusterSession) -> _SessionState:
    if session.name in _sessions:
        return _sessions[session.name]
    # The client's opt-in and allowed paths do not apply to this machine, but its checkout and keys may be mounted here.
    client, local = session.agent_pool.sandbox, load_sandbox(None)
    sandbox = replace(local.deny(client.denied), repository=client.repository)
    agent_pool = AgentPool(session.agent_pool.environment, sandbox, session.agent_pool.agent_files)
    return _sessions.setdefault(session.name, _SessionState(LocalExecutor(agent_pool)))


def _is_shutting_down(worker: Worker) -> bool:
    return worker.status in (Status.closing, Status.closed, Status.failed)


def _run_until_cancelled(executor: LocalExecutor, job: TrialJob, worker: Worker) -> Trial | None:
    """Run `job`, polling for cancellation: Dask only marks a task as cancelled, also when its client has died."""
    task = worker.state.tasks[worker.get_current_task()]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(executor.run_job, job)
        while wait([future], POLL_INTERVAL_SECONDS).not_done:
            if task.state == "cancelled" or _is_shutting_down(worker):
                executor.stop()
    # The signal that stops a worker may have killed a check's command first, which would look like a failed check.
    return None if executor.agent_pool.is_stopped or _is_shutting_down(worker) else future.result()
