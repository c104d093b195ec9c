"""Find the files that the programs on PATH and on a command line need in order to run."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

SYSTEM_DIRECTORIES = (
    *("/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/sbin", "/sys", "/usr"),
    *("/gnu/store", "/nix/store", "/run/current-system", "/snap", "/var/lib/ca-certificates"),
    *("/Applications", "/Library", "/System/Cryptexes", "/System/Library", "/System/Volumes/Preboot"),
    *("/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select"),
)
_SYSTEM_PREFIXES = tuple(f"{directory}/" for directory in SYSTEM_DIRECTORIES)
_BINARY_DIRECTORY_NAMES = ("bin", "sbin", "shims", "condabin")
# An installation prefix is never exposed entirely: ~/.cargo, for example, also holds credentials.toml.
_PREFIX_ENTRY_NAMES = frozenset(
    (
        *(*_BINARY_DIRECTORY_NAMES, "include", "lib", "lib64", "libexec", "share"),
        *("pyvenv.cfg", "conda-meta", "ssl", "Cellar", "opt"),
    )
)
# A prefix with one of these entries belongs to a version manager or to Go, Java or Flutter, and has no logins.
_DISTRIBUTION_MARKERS = ("shims", "tools/image", "pkg/tool", "lib/jrt-fs.jar", "bin/cache/dart-sdk")
_PREFIX_VARIABLES = ("PYENV_ROOT", "VIRTUAL_ENV")
_PATH_VARIABLES = (
    *("GOROOT", "JAVA_HOME", "LD_LIBRARY_PATH", "RUSTUP_HOME"),
    *("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"),
)
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".ps1", ".bat", ".cmd")
_MAX_SCRIPT_BYTES = 2**20


def is_script(name: str, start: bytes) -> bool:
    return start.startswith(b"#!") or name.endswith(_SCRIPT_SUFFIXES)


def split_command_words(line: str) -> list[str]:
    """Return the words of `line`, with those inside an argument, as in `sh -c './agent.sh'` and `--script=a.py`."""
    words = re.findall(r"""[^\s'"=;&|<>()]+""", line)
    with contextlib.suppress(ValueError):
        arguments = shlex.split(line)
        words += [*arguments, *(argument.partition("=")[2] for argument in arguments if "=" in argument)]
    return words


class ToolchainFinder:
    """Collect in `paths` what programs need to read, without any of `private_directories` as a whole."""

    def __init__(
        self, private_directories: Collection[Path], repository: Sequence[Path], login_directories: Collection[Path]
    ) -> None:
        self.paths: set[Path] = set()
        # The directories from which a virtualenv imports the checkout's own code, relative to the checkout.
        self.editable_directories: list[Path] = []
        self._private_directories = private_directories
        self._repository = repository
        self._login_directories = login_directories
        self._private_prefixes = tuple(f"{path}/" for path in (*private_directories, *repository))
        self._visited: set[tuple[str, Path]] = set()

    def add_environment(self, environment: Mapping[str, str]) -> None:
        """Add the toolchains that PATH and the toolchain variables in `environment` name."""
        for directory in _split_paths(environment.get("PATH", "")):
            self._add_binary_directory(directory)
        for name in _PREFIX_VARIABLES:
            for prefix in _split_paths(environment.get(name, "")):
                self._add_prefix(prefix)
        self.add_variable_values(environment.get(name, "") for name in _PATH_VARIABLES)

    def add_variable_values(self, values: Iterable[str]) -> None:
        """Add the absolute paths in `values`, each of which may be a list like PATH."""
        for value in values:
            for path in _split_paths(value):
                self._add_path(path)

    def add_command_line(self, line: str) -> None:
        """Add the programs that `line` names, and its data files unless they are hidden, logins or the repository's."""
        for word in dict.fromkeys(split_command_words(line)):
            path = Path(word if "/" in word else shutil.which(word) or "")
            if not path.is_absolute() or not os.path.isfile(path):  # noqa: PTH113
                continue
            real_path = path.resolve()
            if is_script(path.name, _read_start(path, 2)) or (os.access(path, os.X_OK) and _is_binary(path)):
                self._add_program(path)
                self._add_script_dependencies(real_path)
            elif not self._is_user_data(path) and not self._is_user_data(real_path):
                self._add_path(path)

    def _is_user_data(self, file: Path) -> bool:
        is_hidden = any(part.startswith(".") and part != ".." for part in file.parts)
        return is_hidden or any(map(file.is_relative_to, (*self._repository, *self._login_directories)))

    def _mark_visited(self, role: str, path: Path) -> bool:
        """Return whether this is the first visit of `path` in `role`."""
        is_first = (role, path) not in self._visited
        self._visited.add((role, path))
        return is_first

    def _is_too_broad(self, path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        return real_path in self._repository or any(
            private.is_relative_to(real_path) for private in self._private_directories
        )

    def _is_system_path(self, path: str) -> bool:
        return f"{path}/".startswith(_SYSTEM_PREFIXES) and not path.startswith(self._private_prefixes)

    def _add_path(self, path: Path) -> None:
        if path not in self.paths and not self._is_too_broad(path):
            self.paths.add(path)

    def _add_binary_directory(self, directory: Path) -> None:
        if not self._mark_visited("binaries", directory) or self._is_too_broad(directory):
            return
        self._add_path(directory)
        self._add_installation(directory)
        for symlink in self._list_external_links(directory):
            if os.access(symlink, os.X_OK) and symlink.is_file():
                self._add_program(symlink)

    def _list_external_links(self, directory: Path) -> list[Path]:
        """Return the symbolic links in `directory` whose targets are outside the system directories."""
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            symlinks = [entry.path for entry in entries if entry.is_symlink()]
            targets = (os.path.normpath(os.path.join(directory, os.readlink(symlink))) for symlink in symlinks)  # noqa: PTH115, PTH118
            return [
                Path(symlink)
                for symlink, target in zip(symlinks, targets, strict=True)
                if not self._is_system_path(target)
            ]
        return []

    def _add_program(self, program: Path) -> None:
        if not self._mark_visited("program", program):
            return
        self._add_path(program)
        self._add_installation(program.parent)
        if program.is_symlink():
            self._add_program(Path(os.path.normpath(program.parent.resolve() / program.readlink())))
        elif shebang := re.match(rb"#!\s*(/\S+)", _read_start(program, 256)):
            self._add_program(Path(os.fsdecode(shebang[1])))

    def _add_installation(self, directory: Path) -> None:
        """Add the package tree or installation prefix that the programs in `directory` belong to."""
        if not self._mark_visited("installation", directory):
            return
        if "node_modules" in directory.parts:
            self._add_path(Path(*directory.parts[: directory.parts.index("node_modules") + 1]))
        elif directory.name in _BINARY_DIRECTORY_NAMES:
            self._add_prefix(directory.parent)
            self._add_prefix(Path(os.path.realpath(directory)).parent)

    def _add_prefix(self, prefix: Path) -> None:
        if not self._mark_visited("prefix", prefix) or self._is_system_path(os.path.realpath(prefix)):
            return
        if self._is_too_broad(prefix):
            return
        if any(os.access(prefix / marker, os.F_OK) for marker in _DISTRIBUTION_MARKERS):
            self._add_path(prefix)
        with contextlib.suppress(OSError):
            for entry in prefix.iterdir():
                if entry.name in _PREFIX_ENTRY_NAMES:
                    self._add_path(entry)
        for version in self._list_external_links(prefix / "versions"):
            self._add_binary_directory(version / "bin")
        if base := re.search(rb"^home *= *(/.*?)\s*$", _read_start(prefix / "pyvenv.cfg", 4096), re.MULTILINE):
            self._add_binary_directory(Path(os.fsdecode(base[1])))
            self._add_editable_installs(prefix)

    def _add_editable_installs(self, virtualenv: Path) -> None:
        """Add the packages that `virtualenv` imports from source directories, or record those in the checkout."""
        directories: list[Path] = []
        for file in virtualenv.glob("lib/*/site-packages/*.pth"):
            directories += map(Path, re.findall(r"(?m)^/.*\S", os.fsdecode(_read_start(file, _MAX_SCRIPT_BYTES))))
            # setuptools maps each package to its directory in a finder module.
            finder = file.with_name(re.sub(r"[.-]", "_", file.stem) + "_finder.py")
            if mapping := re.search(r"(?m)^MAPPING.*", os.fsdecode(_read_start(finder, _MAX_SCRIPT_BYTES))):
                directories += (Path(package).parent for package in re.findall(r"'(/[^']+)'", mapping[0]))
        for directory in dict.fromkeys(path.resolve() for path in directories):
            if root := next(filter(directory.is_relative_to, self._repository), None):
                self.editable_directories.append(directory.relative_to(root))
            else:
                for module in directory.glob("*/__init__.py"):
                    self._add_path(module.parent)

    def _add_script_dependencies(self, script: Path) -> None:
        """Add the scripts and Python packages beside `script` that it names, and the Node.js packages above it."""
        if not self._mark_visited("script", script) or self._is_system_path(str(script)):
            return
        source = _read_start(script, _MAX_SCRIPT_BYTES)
        if not is_script(script.name, source):
            return
        words = set(re.findall(r"[\w-]+", os.fsdecode(source)))
        with contextlib.suppress(OSError):
            for sibling in (path for path in script.parent.iterdir() if path.stem in words):
                if sibling.name.endswith(_SCRIPT_SUFFIXES) or os.access(sibling / "__init__.py", os.F_OK):
                    self._add_path(sibling)
                    self._add_script_dependencies(sibling)
        if script.suffix in (".js", ".mjs", ".cjs", ".ts"):
            for directory in script.parents:
                self._add_path(directory / "node_modules")
                self._add_path(directory / "package.json")


def _split_paths(value: str) -> list[Path]:
    return [path for path in map(Path, value.split(os.pathsep)) if path.is_absolute()]


def _is_binary(file: Path) -> bool:
    return b"\0" in _read_start(file, 256)


def _read_start(file: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of `file`, or no bytes if it cannot be read."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(byte_count)
    return b""
