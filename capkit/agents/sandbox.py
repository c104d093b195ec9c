"""The allow-list sandbox for agents, checks and tools, its per-clone settings, and the probe that proves it."""

import contextlib
import functools
import os
import secrets
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
lazy import tempfile

lazy import platformdirs

from capkit.agents.environment import get_base_environment
from capkit.agents.toolchains import SYSTEM_DIRECTORIES, ToolchainFinder
from capkit.errors import InputError, UndecidedError
from capkit.git.queries import add_config_value
from capkit.git.repository import Repository, list_settings, list_worktrees
from capkit.ledger.signer import list_signing_key_paths

type Access = Literal["deny", "read", "write"]

_GPU_DEVICE_PATTERNS = ("nvidia*", "dri", "kfd")
_SEATBELT_PREAMBLE = """\
(version 1)
(allow default)
(deny file-read* file-write* appleevent-send lsopen job-creation)
(allow file-read-metadata)
(allow file-read* (literal "/") (subpath "/dev"))
(allow file-write* (literal "/dev/null") (literal "/dev/zero") (literal "/dev/ptmx") (literal "/dev/dtracehelper"))
(allow file-write* (subpath "/dev/fd") (regex #"^/dev/ttys[0-9]+$"))
(deny signal)
(allow signal (target same-sandbox))
(deny network-outbound)
"""
_SEATBELT_NETWORK = '(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))'
_SEATBELT_RULES: Mapping[Access, str] = {
    "deny": "(deny file-read* file-write* network-outbound {filter})\n(allow file-read-metadata {filter})",
    "read": "(allow file-read* {filter})\n(deny file-write* {filter})",
    "write": "(allow file-read* file-write* network-outbound {filter})",
}


@dataclass(slots=True)
class FilePolicy:
    """Access by real path. The rule of the nearest ancestor applies, and a path with no rule is denied."""

    rules: dict[str, Access] = field(default_factory=dict)
    # The target of each symbolic link through which an allowed path was named.
    links: dict[str, str] = field(default_factory=dict)

    def copy(self) -> FilePolicy:
        return FilePolicy(dict(self.rules), dict(self.links))

    def get_access(self, path: str) -> Access:
        while path and path not in self.rules:
            path = path.rpartition("/")[0]
        return self.rules.get(path or "/", "deny")

    def set_access(self, paths: Iterable[Path], access: Access) -> None:
        """Set `access` for those of `paths` that exist."""
        for path in paths:
            if os.access(path, os.F_OK):
                self.rules[os.path.realpath(path) if access == "deny" else self._record_links(path)] = access

    def ensure_readable(self, paths: Iterable[Path]) -> None:
        """Allow reading those of `paths` that exist, have no rule of their own and are not accessible yet."""
        for path in sorted(paths):
            if os.access(path, os.F_OK) and self.get_access(real_path := self._record_links(path)) == "deny":
                self.rules.setdefault(real_path, "read")

    def list_effective_rules(self) -> Iterator[tuple[str, Access]]:
        """Yield the rules that differ from the access of their parent directory, ancestors first."""
        for path, access in sorted(self.rules.items()):
            if path == "/" or access != self.get_access(path.rpartition("/")[0]):
                yield path, access

    def _record_links(self, path: Path) -> str:
        """Record the symbolic links that resolving `path` follows, and return its real path."""
        real_path = os.path.realpath(path)
        if real_path != str(path):
            for link in filter(Path.is_symlink, (path, *path.parents)):
                location = link.parent.resolve() / link.name
                if str(location) not in self.links:
                    self.links[str(location)] = str(link.readlink())
                    self._record_links(location.parent / link.readlink())
        return real_path


@dataclass(frozen=True, slots=True)
class Mount:
    """A workspace that a program sees at `path`. Only bubblewrap supports a `path` other than `directory`."""

    path: Path
    # Receives the program's writes. Without `lower_directories`, it holds the whole workspace.
    directory: Path
    # Returns where a path of the workspace is stored, or None if it does not exist.
    find_file: Callable[[str], Path | None]
    # The read-only layers of an overlay, lowest first, and the scratch directory that the kernel needs for it.
    lower_directories: tuple[Path, ...] = ()
    work_directory: Path | None = None
    # What the workspace's programs need from outside it, such as the interpreter of a virtualenv.
    readable: tuple[Path, ...] = ()
    variables: Mapping[str, str] = frozendict()
    # The relative paths on which the sandbox mounted other files. Their mount points are not the program's changes.
    mount_points: set[str] = field(default_factory=set)

    def get_relative_path(self, path: str) -> str | None:
        """Return the absolute `path` relative to the workspace, or None if it is not below it."""
        return path.removeprefix(f"{self.path}/") if path.startswith(f"{self.path}/") else None

    def apply_to_policy(self, policy: FilePolicy) -> None:
        """Hide what the host has at `path`, except the allowed paths that the workspace has no version of."""
        policy.rules[str(self.path)] = "deny"
        for paths in (policy.rules, policy.links):
            for path in list(paths):
                if (relative_path := self.get_relative_path(path)) is None or policy.rules.get(path) == "deny":
                    continue
                if policy.rules.get(path) != "write" and self.find_file(relative_path):
                    del paths[path]
                else:
                    self.mount_points.add(relative_path)

    def build_arguments(self) -> list[str]:
        if not self.lower_directories:
            return ["--bind", str(self.directory), str(self.path), "--chdir", str(self.path)]
        sources = [*("--overlay-src", str(directory)) for directory in self.lower_directories]
        overlay = ["--overlay", str(self.directory), str(self.work_directory), str(self.path)]
        return [*sources, *overlay, "--chdir", str(self.path)]


@dataclass(frozen=True, slots=True)
class Bubblewrap:
    program: str
    # Many containers forbid mounting /proc. The user namespace still protects other processes' memory and files.
    has_pid_namespace: bool = True

    def build_arguments(self, policy: FilePolicy, *, offline: bool, mount: Mount | None = None) -> list[str]:
        arguments = [self.program, "--unshare-user", "--unshare-ipc", "--cap-drop", "ALL", "--die-with-parent"]
        if hasattr(os, "getuid") and os.getuid() == 0:
            # Root needs this to start a nested sandbox, as Codex does for every command.
            arguments += ["--cap-add", "CAP_SETFCAP"]
        arguments += ["--unshare-net"] if offline else []
        # These come first, so that they do not hide an allowed path in /tmp or /dev/shm.
        arguments += ["--tmpfs", "/tmp", "--dev", "/dev"]
        read_only_mounts = [] if "/" in policy.rules else ["/"]
        rules: list[tuple[str, Access | Mount]] = list(policy.list_effective_rules())
        if mount:
            rules = sorted({**dict(rules), str(mount.path): mount}.items())
        for path, access in rules:
            if isinstance(access, Mount):
                arguments += access.build_arguments()
            elif access != "deny":
                arguments += ["--bind" if access == "write" else "--ro-bind", path, path]
            elif Path(path).is_dir():
                arguments += ["--tmpfs", path]
                read_only_mounts.append(path)
            else:
                arguments += ["--dev-bind", os.devnull, path]
        for link, target in policy.links.items():
            if policy.get_access(link) == "deny":
                arguments += ["--symlink", target, link]
        arguments += ["--unshare-pid", "--proc", "/proc"] if self.has_pid_namespace else ["--bind", "/proc", "/proc"]
        for device in (str(path) for pattern in _GPU_DEVICE_PATTERNS for path in Path("/dev").glob(pattern)):
            arguments += ["--dev-bind", device, device]
        for path in read_only_mounts:
            arguments += ["--remount-ro", path]
        return [*arguments, "--"]


@dataclass(frozen=True, slots=True)
class Seatbelt:
    program: str

    def build_arguments(self, policy: FilePolicy, *, offline: bool) -> list[str]:
        """The last matching rule of a profile applies. Paths are parameters, so that they need no quoting."""
        profile = [_SEATBELT_PREAMBLE, "" if offline else _SEATBELT_NETWORK]
        parameters = []
        for index, (path, access) in enumerate(policy.list_effective_rules()):
            profile.append(_SEATBELT_RULES[access].format(filter=f'(subpath (param "PATH_{index}"))'))
            parameters.append(f"-DPATH_{index}={path}")
        return [self.program, "-p", "\n".join(profile), *parameters, "--"]


type Backend = Bubblewrap | Seatbelt


OPT_IN_SETTING = "capkit.sandbox.optional"
READ_SETTING = "capkit.sandbox.read"
WRITE_SETTING = "capkit.sandbox.write"
# Marks a directory of an overlay that replaces the directories below it.
OPAQUE_ATTRIBUTE = "user.overlay.opaque"
INSTALL_HINT = "on Linux, install bubblewrap and allow user namespaces"

# Each of these moves a part of the home directory, with the logins in it, to another path.
_LOGIN_VARIABLES = (
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "GNUPGHOME", "HF_HOME"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)
# /etc/resolv.conf is often a symbolic link into /run.
_SYSTEM_PATHS = tuple(map(Path, (*SYSTEM_DIRECTORIES, "/etc/resolv.conf")))
_SYSTEM_CONFIG_DIRECTORY = Path("/etc")
_PROBE_TIMEOUT_SECONDS = 30
_PROBE_SCRIPT = """
for file in "$@"; do read -r line < "$file" && echo "$line"; echo changed >> "$file"; done 2>/dev/null
echo created > output
"""


@dataclass(frozen=True, eq=False)
class Sandbox:
    """A program can read the system directories and its toolchains, and write to its own directories."""

    # The checkout, then its Git directories and its other worktrees.
    repository: tuple[Path, ...] = ()
    repository_access: Access = "deny"
    # Whether the toolchains in `repository`, such as an activated virtualenv, are readable.
    has_repository_toolchains: bool = True
    denied: tuple[Path, ...] = ()
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    # The agent's command line and the values of its variables. The files that they name are readable.
    command_line: str = ""
    variable_values: tuple[str, ...] = ()
    offline: bool = False
    # Whether programs may run without a sandbox on a machine that has none.
    is_optional: bool = False
    # The Git configuration scope from which `is_optional` is read.
    scope: str = "local"

    def require_backend(self) -> Backend | None:
        """Return the proven backend, or None if there is none and the user opted in. Otherwise raise an error."""
        backend = find_backend()
        if not isinstance(backend, str):
            return backend
        if self.is_optional:
            return None
        raise UndecidedError("no-sandbox", backend, self.refusal_hint)

    @property
    def refusal_hint(self) -> str:
        return f"{INSTALL_HINT}; or accept the risk with `git config --{self.scope} {OPT_IN_SETTING} true`"

    def allow_reading(self, paths: Iterable[Path]) -> Sandbox:
        return replace(self, readable=(*self.readable, *paths))

    def deny(self, paths: Iterable[Path]) -> Sandbox:
        return replace(self, denied=(*self.denied, *paths))

    def wrap_command(
        self,
        command: Sequence[str],
        directories: Sequence[Path],
        files: Sequence[Path] = (),
        mount: Mount | None = None,
    ) -> list[str]:
        """Return `command` confined so that it can also write to `directories` and `mount`, and read `files`."""
        backend = self.require_backend()
        if backend is None:
            return list(command)
        policy = self._policy.copy()
        policy.set_access((path for path in directories if str(path.resolve()) not in self._policy.rules), "write")
        policy.ensure_readable([*files, *(mount.readable if mount else ())])
        if mount and isinstance(backend, Bubblewrap):
            mount.apply_to_policy(policy)
            return [*backend.build_arguments(policy, offline=self.offline, mount=mount), *command]
        policy.set_access([mount.directory] if mount else (), "write")
        return [*backend.build_arguments(policy, offline=self.offline), *command]

    def list_toolchain_paths(self, program_directories: Iterable[Path]) -> tuple[Path, ...]:
        """Return what the programs in `program_directories` need to read outside the repository."""
        finder = self._create_toolchain_finder()
        finder.add_environment({"PATH": os.pathsep.join(map(str, program_directories))})
        return self._omit_repository_paths(finder.paths)

    def _omit_repository_paths(self, paths: Iterable[Path]) -> tuple[Path, ...]:
        return tuple(path for path in paths if not any(map(path.is_relative_to, self.repository)))

    def _create_toolchain_finder(self) -> ToolchainFinder:
        return ToolchainFinder(_list_private_directories(), self.repository, _list_login_directories())

    def get_variables(self, workspace: Path) -> dict[str, str]:
        """Return a PYTHONPATH that makes an editable install of the denied checkout import from `workspace`."""
        directories = self._toolchains.editable_directories if self.repository_access == "deny" else []
        return {"PYTHONPATH": os.pathsep.join(str(workspace / path) for path in directories)} if directories else {}

    @functools.cached_property
    def _toolchains(self) -> ToolchainFinder:
        finder = self._create_toolchain_finder()
        finder.add_environment(get_base_environment())
        finder.add_variable_values(self.variable_values)
        finder.add_command_line(self.command_line)
        return finder

    @functools.cached_property
    def _policy(self) -> FilePolicy:
        policy = FilePolicy()
        policy.set_access(_find_restricted_paths(_SYSTEM_CONFIG_DIRECTORY), "deny")
        policy.set_access(_SYSTEM_PATHS, "read")
        policy.set_access(_list_private_directories(), "deny")
        policy.set_access(self.writable, "write")
        policy.set_access((path for path in self.readable if path not in self.writable), "read")
        policy.set_access(self.repository, self.repository_access)
        policy.set_access(self.denied, "deny")
        toolchains = self._toolchains.paths
        # A build cache can hold any file of the checkout, including a withheld rule.
        policy.set_access((path / ".cache" for path in toolchains if path.name == "node_modules"), "deny")
        policy.ensure_readable(
            toolchains if self.has_repository_toolchains else self._omit_repository_paths(toolchains)
        )
        return policy


def load_sandbox(repo: Repository | None) -> Sandbox:
    """Return the sandbox for `repo`, or for a process with no repository, such as a Dask worker."""
    scope = "local" if repo else "global"
    settings = list_settings(repo, r"^capkit\.sandbox\.")
    opt_ins = [item.value for item in settings if item.name == OPT_IN_SETTING and item.scope == scope]
    readable, writable = (
        tuple(_parse_path(name, item.value) for item in settings if item.name == name)
        for name in (READ_SETTING, WRITE_SETTING)
    )
    return Sandbox(
        repository=(*repo.protected_directories, *list_worktrees(repo)) if repo else (),
        denied=(
            platformdirs.user_config_path("capkit", appauthor=False),
            *(list_signing_key_paths(repo) if repo else ()),
        ),
        readable=readable,
        writable=writable,
        is_optional=bool(opt_ins) and opt_ins[-1].lower() in ("true", "yes", "on", "1"),
        scope=scope,
    )


def copy_sandbox_settings(sandbox: Sandbox, repo: Repository) -> None:
    """Give the temporary repository `repo` the opt-in and the allowed paths of `sandbox`."""
    repo.set_config_value(OPT_IN_SETTING, str(sandbox.is_optional))
    for setting, paths in ((READ_SETTING, sandbox.readable), (WRITE_SETTING, sandbox.writable)):
        for path in paths:
            add_config_value(repo, setting, str(path))


def find_sandbox_problem() -> str | None:
    """Return why this machine has no working sandbox, or None if the probe passes."""
    backend = find_backend()
    return backend if isinstance(backend, str) else None


def find_backend() -> Backend | str:
    """Return a backend that passed the probe, or the reason why there is none."""
    name = "sandbox-exec" if sys.platform == "darwin" else "bwrap"
    program = shutil.which(name)
    result = _select_backend(name, program) if program else f"`{name}` is not installed"
    if isinstance(result, str):
        return f"there is no sandbox: {result}, so a program could read and change any file that you can"
    return result


@functools.cache
def _select_backend(name: str, program: str) -> Backend | str:
    candidates: list[Backend] = (
        [Bubblewrap(program), Bubblewrap(program, has_pid_namespace=False)] if name == "bwrap" else [Seatbelt(program)]
    )
    for backend in candidates:
        if not (failure := _probe_backend(backend)):
            return backend
    return f"`{name}` {failure}"


@functools.cache
def can_mount_overlay(backend: Bubblewrap, directory: str) -> bool:
    """Return whether `backend` can mount an overlay that stores its changes under `directory`.

    That needs bubblewrap 0.11, Linux 5.11, and a file system that has extended attributes and is not an overlay.
    """
    with tempfile.TemporaryDirectory(prefix="capkit-", dir=directory) as temporary_directory:
        lower, upper, work, path = (Path(temporary_directory, name).resolve() for name in "abcd")
        for created in (lower / "old" / "nested", upper, work):
            created.mkdir(parents=True)
        policy = FilePolicy()
        policy.set_access(_SYSTEM_PATHS, "read")
        arguments = backend.build_arguments(
            policy, offline=False, mount=Mount(path, upper, lambda _: None, (lower,), work)
        )
        try:
            script = ["/bin/sh", "-c", "rm -r old && mkdir old"]
            subprocess.run([*arguments, *script], capture_output=True, timeout=_PROBE_TIMEOUT_SECONDS, check=True)
            return OPAQUE_ATTRIBUTE in os.listxattr(upper / "old")
        except OSError, subprocess.SubprocessError:
            return False


def _probe_backend(backend: Backend) -> str | None:
    """Try to read and write canary files from inside `backend`. Return what went wrong, or None."""
    with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
        root = Path(temporary_directory).resolve()
        workspace, readable, denied = root / "workspace", root / "readable", root / "readable" / "denied"
        workspace.mkdir()
        denied.mkdir(parents=True)
        canaries = {directory / "canary": f"{secrets.token_hex(8)}\n" for directory in (root, readable, denied)}
        for file, text in canaries.items():
            file.write_text(text, encoding="utf-8")
        policy = FilePolicy()
        policy.set_access((*_SYSTEM_PATHS, readable), "read")
        policy.set_access((root, denied), "deny")
        policy.set_access([workspace], "write")
        paths = [*map(str, canaries), f"/proc/{os.getpid()}/root{root}/canary"]
        command = [*backend.build_arguments(policy, offline=False), "/bin/sh", "-c", _PROBE_SCRIPT, "probe", *paths]
        try:
            result = subprocess.run(
                command, cwd=workspace, env={}, input=b"", capture_output=True, timeout=_PROBE_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"cannot start ({error})"
        if result.returncode or not (workspace / "output").exists():
            return f"cannot start ({result.stderr.decode(errors='replace').strip() or f'status {result.returncode}'})"
        if result.stdout.decode(errors="replace") != canaries[readable / "canary"]:
            return "let the probe read a file outside the sandbox"
        if any(file.read_text(encoding="utf-8") != text for file, text in canaries.items()):
            return "let the probe write to a file outside the sandbox"
    return None


def _list_private_directories() -> list[Path]:
    """Return the directories that are denied even inside a system directory, apart from the toolchains in them."""
    directories = (Path.home(), Path.home() / ".local" / "share", Path(tempfile.gettempdir()))
    return [path for path in (*map(Path.resolve, directories), *_list_login_directories()) if path.name]


def _find_restricted_paths(directory: Path) -> Iterator[Path]:
    """Yield the paths under `directory` that this user can read but that are not world-readable, such as host keys."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink() or not os.access(entry, os.R_OK):
                continue
            if not entry.stat().st_mode & stat.S_IROTH:
                yield Path(entry)
            elif entry.is_dir():
                yield from _find_restricted_paths(Path(entry))


def _list_login_directories() -> list[Path]:
    return [Path(value).resolve() for name in _LOGIN_VARIABLES if (value := os.environ.get(name))]


def _parse_path(setting: str, value: str) -> Path:
    path = Path(os.path.expanduser(value))  # noqa: PTH111
    if not path.is_absolute():
        problem = f'the Git setting {setting} is "{value}", but must be an absolute path or start with ~/'
        raise InputError("bad-sandbox-path", problem, "correct it with `git config --edit`")
    return path
