"""Run trials on a Dask cluster. The trial store, the spending caps and the stopping rule stay on the client."""

import contextlib
import importlib.util
import logging
import pickle
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

lazy from distributed import Client, KilledWorker
lazy from distributed.comm.addressing import get_address_host_port
lazy from distributed.versions import VersionMismatchWarning

from capkit.agents.protocol import AttemptCancelledError
from capkit.errors import InputError, UndecidedError
from capkit.git.tree import Tree
from capkit.library.config import Config
from capkit.replay.agent_pool import AgentPool
from capkit.replay.dask_worker import (
    ClusterSession,
    MissingBaseWorkspace,
    TrialRequest,
    WorkerMismatch,
    get_code_version,
)
from capkit.replay.scheduler import POLL_INTERVAL_SECONDS
from capkit.replay.trial import MAX_ATTEMPTS, Trial, TrialExecutor, TrialJob
from capkit.replay.workspace import BaseFiles

CONNECT_TIMEOUT_SECONDS = 10
# Long enough for a worker that died to be started again.
WORKER_TIMEOUT_SECONDS = 60
SAME_SETUP_FIX = "give every worker the same capkit, Dask, Python and agent, and restart it"
_WORKER_POLL_SECONDS = 2

_MAX_JOBS = 256


class ClusterConnection:
    """Calls functions of `dask_worker` on the workers, and converts Dask's errors to UndecidedError."""

    def __init__(self, client: Client, address: str) -> None:
        self.is_stopped = False
        self._client, self._address = client, address
        self._entry_point = _create_entry_point()
        self._last_worker_time = time.monotonic()

    def count_threads(self) -> int:
        """Return the total thread count of all workers. Wait up to WORKER_TIMEOUT_SECONDS for the first to connect."""
        self._last_worker_time = time.monotonic()
        while not (thread_count := self._poll_thread_count()):
            time.sleep(POLL_INTERVAL_SECONDS)
        return thread_count

    def call_on_workers(self, function: str, *arguments: object, worker: str | None = None) -> dict[str, Any]:
        """Call `function` on every worker, or on `worker`. Return the results by address, omitting workers that
        died.
        """
        message = get_code_version(), function, pickle.dumps(arguments)
        with self._translate_connection_errors():
            replies = self._client.run(
                self._entry_point, *message, workers=[worker] if worker else None, on_error="return"
            )
        return {name: _decode_reply(reply, name) for name, reply in replies.items() if not isinstance(reply, OSError)}

    def call_as_task(self, function: str, *arguments: object) -> Any:
        """Call `function` on any worker. Return None if Dask stopped retrying it after workers died."""
        with self._translate_connection_errors():
            task = self._client.submit(
                self._entry_point, get_code_version(), function, pickle.dumps(arguments), pure=False, retries=0
            )
            try:
                return _decode_reply(self._wait_for_task(task) or task.result(), "")
            except KilledWorker:
                return None
            finally:
                task.release()

    def check_versions(self) -> None:
        with self._translate_connection_errors():
            reports: Any = self._client.get_versions()
        client_versions = _format_versions(reports["client"])
        remote_reports = {"the scheduler": reports["scheduler"]}
        remote_reports |= {f"the worker {name}": versions for name, versions in reports["workers"].items()}
        for name, report in remote_reports.items():
            if (remote_versions := _format_versions(report)) != client_versions:
                raise UndecidedError(
                    "cluster-mismatch",
                    f"{name} has {remote_versions}, and this machine {client_versions}",
                    SAME_SETUP_FIX,
                )

    def _wait_for_task(self, task: Any) -> BaseException | None:
        """Wait until `task` finishes, and return its exception, if any."""
        while not self.is_stopped:
            with contextlib.suppress(TimeoutError):
                exception: BaseException | None = task.exception(timeout=POLL_INTERVAL_SECONDS)
                return exception
            if time.monotonic() - self._last_worker_time > _WORKER_POLL_SECONDS:
                self._poll_thread_count()
        raise AttemptCancelledError

    def _poll_thread_count(self) -> int:
        with self._translate_connection_errors():
            thread_count = int(sum(self._client.nthreads().values()))
        if thread_count:
            self._last_worker_time = time.monotonic()
        elif time.monotonic() - self._last_worker_time > WORKER_TIMEOUT_SECONDS:
            problem = f"the scheduler at {self._address} has had no worker for {WORKER_TIMEOUT_SECONDS} s"
            raise UndecidedError(
                "no-workers", problem, f"start one with `dask worker {self._address}`, and run this again"
            )
        return thread_count

    @contextlib.contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        problem = f"the connection to the scheduler at {self._address} was lost"
        connection_error = UndecidedError(
            "no-scheduler", problem, "start it, and run this again to resume from the stored trials"
        )
        if self._client.status != "running":
            raise connection_error
        try:
            yield
        except Exception as error:
            # A closing client raises exceptions of arbitrary types.
            if isinstance(error, OSError | CancelledError) or self._client.status != "running":
                raise connection_error from error
            raise


@contextlib.contextmanager
def connect_to_scheduler(address: str) -> Iterator[ClusterConnection]:
    _validate_address(address)
    # Dask would log a traceback for each error that this module reports.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", category=VersionMismatchWarning)
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:  # Another service at the address can cause any exception.
        fix = "check the address, that `dask scheduler` runs there, and that its Dask and TLS settings match yours"
        raise UndecidedError("no-scheduler", f"cannot reach a Dask scheduler at {address}: {error}", fix) from error
    try:
        connection = ClusterConnection(client, address)
        connection.check_versions()
        yield connection
    finally:
        with contextlib.suppress(OSError):
            client.close(timeout=CONNECT_TIMEOUT_SECONDS)


def _validate_address(address: str) -> None:
    try:
        get_address_host_port(address)
    except ValueError as error:
        problem = f'"{address}" is not the address of a scheduler'
        raise InputError("bad-address", problem, "write tcp://HOST:PORT or tls://HOST:PORT") from error


def _format_versions(report: dict[str, Any]) -> str:
    packages = report["packages"]
    return f"Dask {packages['distributed']} on Python {'.'.join(packages['python'].split('.')[:2])}"


def _create_entry_point() -> Callable[[str, str, bytes], bytes | str]:
    """Return the function that workers run.

    A nested function is pickled by value, so the scheduler needs no capkit and a worker can report a missing one.
    """

    def run_capkit_function(expected_version: str, function: str, arguments: bytes) -> bytes | str:
        try:
            from capkit.replay import dask_worker
        except ImportError as error:
            return f"cannot load capkit {expected_version}: {error}"
        if dask_worker.get_code_version() != expected_version:
            return f"has capkit {dask_worker.get_code_version()}, and this machine {expected_version}"
        return pickle.dumps(getattr(dask_worker, function)(*pickle.loads(arguments)))

    return run_capkit_function


def _decode_reply(reply: bytes | str | BaseException, name: str) -> Any:
    worker = f"the worker {name}" if name else "a worker"
    if isinstance(reply, KilledWorker):
        raise reply
    if isinstance(reply, BaseException):
        fix = "read that worker's log and check its free disk space, then run this again"
        raise UndecidedError("worker-failed", f"{worker} failed: {type(reply).__name__}: {reply}", fix)
    value = WorkerMismatch(f"{worker} {reply}") if isinstance(reply, str) else pickle.loads(reply)
    if isinstance(value, WorkerMismatch):
        raise UndecidedError("cluster-mismatch", value.problem, SAME_SETUP_FIX)
    return value


class ClusterExecutor:
    """The TrialExecutor that sends jobs to the workers of `connection`."""

    def __init__(self, connection: ClusterConnection, agent_pool: AgentPool) -> None:
        self._connection = connection
        self._session = ClusterSession(secrets.token_hex(8), agent_pool)
        self._identities: dict[str, str] = {}
        self._base_files: dict[str, BaseFiles] = {}
        # The time of the last upload, by (base id, worker address).
        self._upload_times: dict[tuple[str, str], float] = {}
        self._upload_lock = threading.Lock()

    def get_identity(self, spec: str) -> str:
        if spec not in self._identities:
            self._connection.count_threads()
            workers = {identity: name for name, identity in self._query_identities(spec).items()}
            if len(workers) > 1:
                listing = "; ".join(f'{name} has "{identity}"' for identity, name in workers.items())
                raise UndecidedError("cluster-mismatch", f"the workers' agents differ: {listing}", SAME_SETUP_FIX)
            [self._identities[spec]] = workers
        return self._identities[spec]

    def get_default_job_count(self, spec: str) -> int:
        self.get_identity(spec)
        return min(self._connection.count_threads(), _MAX_JOBS)

    def run_job(self, job: TrialJob) -> Trial:
        request, failure_count = self._build_request(job), 0
        while failure_count < MAX_ATTEMPTS:
            # Use the client's clock, because the times of stored trials are compared with it.
            started = time.time()
            reply = self._connection.call_as_task("run_request", request)
            if isinstance(reply, Trial):
                return replace(reply, started=started)
            if isinstance(reply, MissingBaseWorkspace) and request.base_workspace_id:
                failure_count += not self._upload_base_files(request.base_workspace_id, reply.worker, started)
            else:
                failure_count += 1
        fix = "read the workers' logs and check their memory, then run this again to resume from the stored trials"
        problem = f"the trial failed after {MAX_ATTEMPTS} attempts because its worker disconnected each time"
        raise UndecidedError("worker-failed", problem, fix)

    def stop(self) -> None:
        self._connection.is_stopped = True

    def resume(self) -> None:
        self._connection.is_stopped = False

    def close(self) -> None:
        with contextlib.suppress(UndecidedError):
            self._connection.call_on_workers("close_session", self._session)

    def _query_identities(self, spec: str) -> dict[str, str]:
        for _ in range(MAX_ATTEMPTS):
            if identities := self._connection.call_on_workers("get_identity", self._session, spec):
                return identities
            self._connection.count_threads()
        raise UndecidedError("worker-failed", "no worker answers", "read the workers' logs, then run this again")

    def _build_request(self, job: TrialJob) -> TrialRequest:
        identities = {spec: self.get_identity(spec) for spec in (job.agent, job.judge) if spec}
        if job.files is None:
            return TrialRequest(self._session, job, None, identities)
        files = job.files
        self._base_files[files.base.id] = files.base
        job = replace(job, files=replace(files, base=BaseFiles(0, None, {})))
        return TrialRequest(self._session, job, files.base.id, identities)

    def _upload_base_files(self, base_id: str, worker: str, request_time: float) -> bool:
        """Send the base files to `worker` unless they were sent after `request_time`. Return False if the worker
        died.
        """
        with self._upload_lock:
            if self._upload_times.get((base_id, worker), 0) < request_time:
                if not self._connection.call_on_workers(
                    "cache_base_files", self._session, base_id, self._base_files[base_id], worker=worker
                ):
                    return False
                self._upload_times[base_id, worker] = time.time()
        return True


@contextlib.contextmanager
def open_cluster_executor(address: str | None, tree: Tree, config: Config) -> Iterator[TrialExecutor | None]:
    """Yield an executor for the scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    if importlib.util.find_spec("distributed") is None:
        fix = "in your clone of capkit run `pip install '.[dask]'`, here and on the workers"
        raise InputError("no-dask", "--scheduler needs Dask, which is not installed", fix)

    agent_pool = AgentPool.from_config(tree.repo, config, tree)
    with (
        connect_to_scheduler(address) as connection,
        contextlib.closing(ClusterExecutor(connection, agent_pool)) as cluster,
    ):
        yield cluster
