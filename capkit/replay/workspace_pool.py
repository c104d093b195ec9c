"""Prepare each base workspace once, and give every trial its own view of it."""

import contextlib
import os
import queue
import shutil
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
lazy import tempfile

lazy import psutil

from capkit.agents.environment import get_base_environment, get_registry_variables
from capkit.agents.process import ProcessRegistry, ProcessResult, run_process
from capkit.agents.protocol import AgentTimeoutError, CheckError, OutputLimitError
from capkit.agents.sandbox import Bubblewrap, Mount, Sandbox, can_mount_overlay, find_backend
from capkit.errors import InputError
from capkit.git.export import ExportedRepository, pack_blobs, read_disk_file
from capkit.git.tree import File
from capkit.library.config import WorkspaceConfig
from capkit.library.layout import CONFIG_FILE
from capkit.redaction import redact_secrets
from capkit.replay.workspace import BaseFiles, WorkspaceFiles, write_files
from capkit.replay.workspace_dependencies import (
    PACKAGE_CACHE_DIRECTORY,
    PACKAGE_CACHE_VARIABLES,
    PNPM_HOME_DIRECTORY,
    SetupCacheEntry,
    find_uv_builds,
    link_layer,
    read_dependency_layer,
    relocate_pnpm_store,
    renew_uv_build,
)
from capkit.replay.workspace_layers import (
    Layer,
    ReusableDirectory,
    collect_overlay_changes,
    create_directory,
    find_layer,
    list_overlay_directories,
    read_layer,
    resolve_layered_path,
)
from capkit.storage import write_atomically

# Fewer files than this are reset about as fast as an overlay is mounted, and a directory has none of its limits.
MIN_OVERLAY_ENTRIES = 1000
# Unmounting an overlay flushes the whole file system that holds its changes, so they are kept in memory if possible.
_MEMORY_DIRECTORY = Path("/dev/shm")
_MIN_FREE_MEMORY_BYTES = 4 * 2**30
_MAX_PACK_BYTES_IN_MEMORY = 64 * 2**20
# Each holds a Git index. An audit can have thousands of arms, most of which run once.
_MAX_CACHED_ARMS = 32
_MIN_FREE_BYTES = 64 * 1024
# The mtime of tracked files, so that make and pnpm find installed dependencies newer than their manifests.
_SOURCE_TIMESTAMP = 10**9
_VIRTUALENV_NAMES = (".venv", "venv")


class SetupError(CheckError):
    """A base workspace could not be prepared, so no trial of it can run."""


@dataclass(eq=False)
class _PreparedBase:
    files: BaseFiles
    directory: Path
    repository: ExportedRepository
    layers: tuple[Layer, ...]
    # Where the sandbox mounts a workspace. None if it cannot mount, and a program sees the real directory.
    mount_path: Path | None
    # What the programs among the dependencies need to read outside the workspace.
    readable: tuple[Path, ...] = ()
    uv_builds: Mapping[str, str] = frozendict()
    # The directory under which overlays store their changes. None if trials use copies.
    overlay_root: Path | None = None
    idle_copies: queue.SimpleQueue[ReusableDirectory] = field(default_factory=queue.SimpleQueue)
    copy_seconds: float = 0
    copy_lock: threading.Lock = field(default_factory=threading.Lock)
    arm_layers: dict[str, Layer] = field(default_factory=dict)
    arm_lock: threading.Lock = field(default_factory=threading.Lock)

    def get_arm_layer(self, files: WorkspaceFiles, scratch_directory: Path) -> Layer:
        """Return the layer with the overlay of `files` and its commit. If not cached, it is in `scratch_directory`."""
        with self.arm_lock:
            if files.digest in self.arm_layers:
                return self.arm_layers[files.digest]
            is_cached = len(self.arm_layers) < _MAX_CACHED_ARMS
            directory = create_directory(self.repository.root.parent if is_cached else scratch_directory)
            self.repository.write_changes(files.overlay, directory)
            layer = _read_changes(directory, self.layers, files.overlay)
            if is_cached:
                self.arm_layers[files.digest] = layer
            return layer

    @contextlib.contextmanager
    def acquire_copy(self) -> Iterator[ReusableDirectory]:
        """Yield a copy that no other trial uses. Wait for an idle one as long as creating another would take."""
        with self.copy_lock:
            try:
                copy = self.idle_copies.get(timeout=self.copy_seconds)
            except queue.Empty:
                started, copy = time.monotonic(), ReusableDirectory(create_directory(self.directory) / "work")
                copy.directory.mkdir()
                copy.reset(self.layers, self.mount_path or copy.directory)
                self.copy_seconds = time.monotonic() - started
        try:
            yield copy
        finally:
            self.idle_copies.put(copy)


@dataclass(eq=False)
class Workspace:
    """One state of a trial's files. A workspace and its forks must be used by one thread."""

    # Where a program sees the files. Use the methods to read them, because this path may hold others on the host.
    path: Path
    # What the trial started from.
    files: WorkspaceFiles
    initial_layers: tuple[Layer, ...]
    layers: tuple[Layer, ...]
    sandbox: Sandbox
    _base: _PreparedBase
    _scratch_directory: Path
    _copy: ReusableDirectory | None
    _processes: ProcessRegistry

    def fork_initial(self) -> Workspace:
        """Return an independent workspace in the state that the trial started from."""
        return replace(self, layers=self.initial_layers)

    def fork(self, changes: Mapping[str, File | None] = frozendict()) -> Workspace:
        """Return an independent workspace with `changes` applied. None deletes a file."""
        if not changes:
            return replace(self)
        with _translate_file_errors():
            write_files(directory := create_directory(self._scratch_directory), changes)
            layer = _read_changes(directory, self.layers, changes)
        return replace(self, layers=(*self.layers, layer))

    def resolve_path(self, path: str) -> str | None:
        """Return the relative `path` with its symlinks resolved, or None if it leads out of the workspace."""
        return resolve_layered_path(self.layers, path, self.path)

    def find_entry(self, path: str) -> Path | None:
        """Return where the file, symlink or directory `path` is stored, without resolving symlinks."""
        layer = find_layer(self.layers, path) if path else self.layers[0]
        return layer.directory / path if layer else None

    def find_file(self, path: str) -> Path | None:
        """Return where the file or directory that `path` resolves to is stored."""
        resolved = self.resolve_path(path)
        return None if resolved is None else self.find_entry(resolved)

    def read_file(self, path: str) -> File | None:
        """Return the file or symlink `path`, or None if it is missing or a directory."""
        layer = find_layer(self.layers, path)
        return read_disk_file(layer.directory / path) if layer and not layer.entries[path] else None

    def list_touched_paths(self) -> set[str]:
        """Return the paths outside Git directories that may differ from the initial state."""
        paths = (path for layer in self.layers[len(self.initial_layers) :] for path in (*layer.entries, *layer.removed))
        return {path for path in paths if "/.git/" not in f"/{path}/"}

    def create_scratch_directory(self) -> Path:
        return create_directory(self._scratch_directory)

    @contextlib.contextmanager
    def mount(self) -> Iterator[Mount]:
        """Yield the mount for one program. If the block does not raise, the program's changes become a new layer."""
        with _translate_file_errors():
            mount = self._create_mount()
        for path, project in self._base.uv_builds.items():
            renew_uv_build(path, project, self.layers, self.layers[len(self.initial_layers) :], mount)
        yield mount
        with _translate_file_errors():
            directory = create_directory(self._scratch_directory)
            if self._copy:
                deleted = self._copy.collect_changes(self.layers, directory)
            else:
                deleted = collect_overlay_changes(mount.directory, directory)
            layer = read_layer(directory, self.layers, deleted)
        if layer.entries or layer.removed:
            entries = {path: value for path, value in layer.entries.items() if path not in mount.mount_points}
            self.layers = (*self.layers, replace(layer, entries=entries))

    def run_command(
        self, command: str, timeout: float, variables: Mapping[str, str | None] = frozendict()
    ) -> ProcessResult:
        """Run the shell line `command` in the sandbox, with an empty home and none of the agent's variables."""
        with self.mount() as mount:
            return run_process(
                command,
                cwd=self.path,
                home=self.create_scratch_directory(),
                timeout=timeout,
                variables=variables,
                sandbox=self.sandbox,
                registry=self._processes,
                mount=mount,
            )

    def get_activation_variables(self) -> dict[str, str]:
        """Return the variables that put the programs of the initial virtualenv and node_modules first on PATH.

        A virtualenv that the user activated takes precedence. Agents do not get these, because a rule may be
        what tells them to use `uv run` or `npx`.
        """
        initial, environment = self.fork_initial(), get_base_environment() | self._get_variables()
        variables, directories = {}, ["node_modules/.bin"]
        name = next((name for name in _VIRTUALENV_NAMES if initial.find_file(f"{name}/pyvenv.cfg")), None)
        if name and "VIRTUAL_ENV" not in environment:
            variables["VIRTUAL_ENV"] = str(self.path / name)
            directories.insert(0, f"{name}/{'Scripts' if os.name == 'nt' else 'bin'}")
        entries = [str(self.path / directory) for directory in directories if initial.find_file(directory)]
        return variables | {"PATH": os.pathsep.join([*entries, environment.get("PATH", os.defpath)])}

    def require_free_space(self) -> None:
        """Raise CheckError if the disk is full, in which case a failed check says nothing about the capability."""
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(self._scratch_directory)
            # Some network file systems report no size at all.
            if usage.free < _MIN_FREE_BYTES < usage.total:
                raise CheckError("the disk of the temporary directory is full", "free some space, or set TMPDIR")

    def _create_mount(self) -> Mount:
        scratch = self._scratch_directory
        directory = self._copy.directory if self._copy else create_directory(scratch)
        mount = Mount(
            self.path,
            directory,
            self._find_file_or_symlink,
            readable=self._base.readable,
            variables=self._get_variables(),
        )
        if self._copy:
            self._copy.reset(self.layers, self.path)
            return mount
        lower_directories = tuple(list_overlay_directories(self.layers, scratch))
        return replace(mount, lower_directories=lower_directories, work_directory=create_directory(scratch))

    def _find_file_or_symlink(self, path: str) -> Path | None:
        """Also find a symlink that leads outside, such as a virtualenv's python, so that no other is mounted on it."""
        return self.find_file(path) or self.find_entry(path)

    def _get_variables(self) -> dict[str, str]:
        base, variables = self._base.files, get_registry_variables()
        if base.config.setup or base.dependencies.paths:
            variables["PNPM_HOME"] = str(self.path / PNPM_HOME_DIRECTORY)
        if base.config.setup:
            cache = self.path / PACKAGE_CACHE_DIRECTORY
            variables |= {name: str(cache / directory) for name, directory in PACKAGE_CACHE_VARIABLES.items()}
        if base.checkout and base.checkout != self.path:
            environment = get_base_environment()
            for name in environment.keys() & {"PATH", "VIRTUAL_ENV"}:
                entries = environment[name].split(os.pathsep)
                variables[name] = os.pathsep.join(self._relocate_path(entry, base.checkout) for entry in entries)
        return variables

    def _relocate_path(self, path: str, checkout: Path) -> str:
        """Return the workspace's version of `path` if that is in `checkout` and the workspace has one."""
        if not Path(path).is_relative_to(checkout):
            return path
        relative_path = Path(path).relative_to(checkout)
        return str(self.path / relative_path) if self.find_file(relative_path.as_posix()) else path


class WorkspacePool:
    """The prepared bases of one command. They are deleted with this object, or when the process exits."""

    def __init__(self, sandbox: Sandbox, processes: ProcessRegistry) -> None:
        self._sandbox, self._processes = sandbox, processes
        self._bases: dict[str, _PreparedBase | SetupError] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._cleanup = contextlib.ExitStack()
        weakref.finalize(self, self._cleanup.close)

    @contextlib.contextmanager
    def open_workspace(self, files: WorkspaceFiles) -> Iterator[Workspace]:
        """Yield a workspace with `files` as its only commit. Raise SetupError if its base cannot be prepared."""
        with self._open_on_base(self._get_base(files.base), files) as workspace:
            yield workspace

    @contextlib.contextmanager
    def _open_on_base(self, base: _PreparedBase, files: WorkspaceFiles) -> Iterator[Workspace]:
        with contextlib.ExitStack() as cleanup:
            with _translate_file_errors():
                scratch, layers = _enter_temporary_directory(cleanup, base.overlay_root or base.directory), base.layers
                if files.overlay:
                    layers += (base.get_arm_layer(files, scratch),)
                copy = None if base.overlay_root else cleanup.enter_context(base.acquire_copy())
            path = base.mount_path or (copy.directory if copy else scratch)
            yield Workspace(path, files, layers, layers, self._sandbox, base, scratch, copy, self._processes)

    def _get_base(self, files: BaseFiles) -> _PreparedBase:
        with self._locks.setdefault(files.id, threading.Lock()):
            if files.id not in self._bases:
                try:
                    with _translate_file_errors():
                        self._bases[files.id] = self._prepare_base(files)
                except SetupError as error:
                    self._bases[files.id] = error
        if isinstance(base := self._bases[files.id], SetupError):
            raise SetupError(base.problem, base.fix)
        return base

    def _prepare_base(self, files: BaseFiles) -> _PreparedBase:
        directory, backend = _enter_temporary_directory(self._cleanup), find_backend()
        repository = self._export_repository(files, directory)
        checkout = files.checkout if files.checkout and files.checkout.is_dir() else None
        mount_path = checkout or Path(tempfile.gettempdir()).resolve() / "capkit-workspace"
        if files.dependencies.paths or files.config.setup:
            _prepare_for_dependencies(repository, files)
        layers = (read_layer(repository.root),)
        base = _PreparedBase(
            files, directory, repository, layers, mount_path if isinstance(backend, Bubblewrap) else None
        )
        layer = None
        if files.config.setup:
            layer = self._get_setup_layer(base)
        elif files.dependencies.paths:
            layer = self._get_dependency_layer(base, checkout)
        entry_count = len(layers[0].entries) + (len(layer.entries) if layer else 0)
        base.overlay_root = _find_overlay_root(entry_count, (_MEMORY_DIRECTORY, directory.parent))
        if layer is None:
            return base
        base.uv_builds = find_uv_builds(layer)
        if files.config.setup:
            base.layers += (layer,)
        else:
            linked = link_layer(layer, self._create_link_directory(base)) if base.overlay_root else layer
            base.layers += (linked, relocate_pnpm_store(layer, create_directory(directory)))
        return base

    def _get_dependency_layer(self, base: _PreparedBase, checkout: Path | None) -> Layer:
        paths = base.files.dependencies.paths
        if not checkout or not all(os.access(checkout / path, os.F_OK) for path in paths):
            problem = f"this machine lacks the checkout's dependencies ({', '.join(paths)})"
            raise SetupError(problem, f"set workspace.setup in {CONFIG_FILE} to a command that installs them")
        base.readable = self._sandbox.list_toolchain_paths(checkout / path / "bin" for path in paths)
        return read_dependency_layer(checkout, base.files.dependencies)

    def _export_repository(self, files: BaseFiles, directory: Path) -> ExportedRepository:
        """Check out `files` under `directory` or, if they are many and small, in memory, which is much faster."""
        objects_directory = create_directory(directory)
        pack_size = pack_blobs(files.tree, objects_directory) if files.tree else 0
        total_size = pack_size + sum(len(file.content) for file in files.files.values())
        if total_size <= _MAX_PACK_BYTES_IN_MEMORY and _find_overlay_root(len(files.blobs), [_MEMORY_DIRECTORY]):
            directory = _enter_temporary_directory(self._cleanup, _MEMORY_DIRECTORY)
        return ExportedRepository.create(create_directory(directory), objects_directory, files.tree, files.files)

    def _create_link_directory(self, base: _PreparedBase) -> Path:
        """Return an empty directory on the file system of the checkout, if possible, because hard links need that."""
        tree = base.files.tree
        if tree is None or tree.repo.root.stat().st_dev == base.directory.stat().st_dev:
            return create_directory(base.directory)
        tree.repo.state_directory.mkdir(exist_ok=True)
        return _enter_temporary_directory(self._cleanup, tree.repo.state_directory)

    def _get_setup_layer(self, base: _PreparedBase) -> Layer:
        entry = SetupCacheEntry.from_base_id(base.files.id, is_mounted=bool(base.mount_path))
        if layer := entry.read_layer(base.layers):
            return layer
        # Its output can be large, and moves to the cache, so it is not kept in memory.
        base.overlay_root = _find_overlay_root(len(base.layers[0].entries), [base.directory.parent])
        with self._open_on_base(base, WorkspaceFiles(base.files, {}, base.files.id)) as workspace:
            # An activated virtualenv of the checkout would be mounted, read-only, where the command installs.
            workspace.sandbox = replace(workspace.sandbox, has_repository_toolchains=False)
            _run_setup(workspace, base.files.config, entry.log_path)
            has_output = workspace.layers != workspace.initial_layers
            output = workspace.layers[-1].directory if has_output else workspace.create_scratch_directory()
            entry.write_files(output, workspace.path)
        layer = entry.read_layer(base.layers)
        if layer is None:
            raise SetupError(f"the cached output of workspace.setup is damaged: {entry.directory}", "delete it")
        return layer


def _run_setup(workspace: Workspace, config: WorkspaceConfig, log_path: Path) -> None:
    """Run the setup command of `config`, and write its output to `log_path`. Raise SetupError if it fails."""
    fix = f"read {log_path}, and correct the command in {CONFIG_FILE}"
    try:
        result = workspace.run_command(config.setup, config.setup_timeout, {"VIRTUAL_ENV": None})
        output = result.stdout + result.stderr
        problem = f"exited with status {result.status}: {result.output_tail}" if result.status else None
    except AgentTimeoutError as error:
        output, problem, fix = error.output, error.problem, f"{fix}, or raise workspace.setup_timeout"
    except OutputLimitError as error:
        output, problem = "", f"failed: {error.problem}"
    write_atomically(log_path, redact_secrets(f"$ {config.setup}\n{output}").encode(errors="replace"))
    if problem:
        raise SetupError(f"workspace.setup {problem}", fix)


def _read_changes(directory: Path, lower: tuple[Layer, ...], changes: Mapping[str, File | None]) -> Layer:
    return read_layer(directory, lower, [path for path, file in changes.items() if file is None])


def _prepare_for_dependencies(repository: ExportedRepository, files: BaseFiles) -> None:
    """Make the tracked files older than any dependency, and have Git ignore the dependencies."""
    for path in (*files.blobs, *files.files):
        if not (file := repository.root / path).is_symlink():
            os.utime(file, (_SOURCE_TIMESTAMP, _SOURCE_TIMESTAMP))
    repository.refresh_index()
    write_atomically(repository.root / ".git" / "info" / "exclude", files.dependencies.ignore_patterns)


def _find_overlay_root(entry_count: int, candidates: Iterable[Path]) -> Path | None:
    """Return the first of `candidates` that can hold the changes of an overlay, if `entry_count` files warrant one."""
    backend = find_backend()
    if not isinstance(backend, Bubblewrap) or entry_count < MIN_OVERLAY_ENTRIES:
        return None
    for directory in candidates:
        with contextlib.suppress(OSError):
            has_space = directory != _MEMORY_DIRECTORY or _get_free_memory() >= _MIN_FREE_MEMORY_BYTES
            if has_space and can_mount_overlay(backend, str(directory)):
                return directory
    return None


def _get_free_memory() -> int:
    return min(shutil.disk_usage(_MEMORY_DIRECTORY).free, psutil.virtual_memory().available)


def _enter_temporary_directory(cleanup: contextlib.ExitStack, parent: Path | None = None) -> Path:
    directory = tempfile.TemporaryDirectory(prefix="capkit-", dir=parent, ignore_cleanup_errors=True)
    return Path(cleanup.enter_context(directory)).resolve()


@contextlib.contextmanager
def _translate_file_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        fix = "check the free space in the temporary directory, and the permissions that the task leaves on its files"
        raise CheckError(f"cannot read or write the workspace: {error}", fix, retry=True) from error
