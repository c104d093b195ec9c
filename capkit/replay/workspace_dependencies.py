"""Provide a workspace with dependencies: those that the checkout has, or the cached output of `workspace.setup`."""

import contextlib
import glob
import json
import os
import platform
import posixpath
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
lazy import tempfile

lazy import platformdirs

from capkit.agents.environment import get_base_environment
from capkit.agents.sandbox import Mount
from capkit.git.tree import Tree
from capkit.instructions.locations import get_file_kind, is_prose_file
from capkit.instructions.protected_settings import TRIAL_SETTINGS
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY
from capkit.library.loader import read_library
from capkit.replay.workspace_layers import Layer, find_layer, has_directory, read_layer
from capkit.storage import hash_json, write_atomically

# With `workspace.setup`, package managers keep their caches here, so that each trial gets a copy with its workspace.
PACKAGE_CACHE_DIRECTORY = ".git/packages"
PACKAGE_CACHE_VARIABLES = frozendict(
    XDG_CACHE_HOME="cache",
    XDG_DATA_HOME="data",
    npm_config_cache="npm",
    CARGO_HOME="cargo",
    GOPATH="go",
    GRADLE_USER_HOME="gradle",
)
PNPM_HOME_DIRECTORY = f"{PACKAGE_CACHE_DIRECTORY}/pnpm"
_PNPM_STORE = re.compile(rb"""(\bstoreDir"?: *["']?)/.*(?=/v\d+["',]*$)""", re.MULTILINE)

_UV_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")
_PYTHON_MANIFESTS = (*_UV_MANIFESTS, "requirements.txt", "Pipfile")
# What a package manager installs beside each manifest. A virtualenv can have any name, and is found by its contents.
_INSTALL_PATHS = frozendict(
    {
        "package.json": (
            *("node_modules", ".pnp.cjs", ".pnp.loader.mjs"),
            *(".yarn/cache", ".yarn/unplugged", ".yarn/install-state.gz"),
        ),
        "Gemfile": ("vendor/bundle",),
        "composer.json": ("vendor",),
        "go.mod": ("vendor",),
        "mix.exs": ("deps",),
        "Podfile": ("Pods",),
        **dict.fromkeys(_PYTHON_MANIFESTS, ("__pypackages__", ".pixi/envs")),
    }
)
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# Build caches and nested clones can hold any file of the checkout, in any encoding.
_OMITTED_DIRECTORY = re.compile(r"(?:^|/)(?:\.git|node_modules/\.cache)\Z")
_PACKAGE_PATH = re.compile(
    rf"^{re.escape(PACKAGE_CACHE_DIRECTORY)}(?:/|\Z)|(?:^|/)(?:node_modules|site-packages|vendor)/"
)
_ENV_FILE = re.compile(r"\.env(?:rc|\..+)?")
_AGENT_DIRECTORIES = (".agents", ".claude", ".codex", ".gemini")
_LINE_DECORATION = b" \t\r-*+>#.)0123456789"
_MIN_WITHHELD_LINE_LENGTH = 15

_RUNTIMES = ("python3", "node", "ruby")
_MAX_CACHE_ENTRIES = 8
# An entry that was used this recently may belong to a running command, and is never deleted.
_IN_USE_SECONDS = 6 * 3600


@dataclass(frozen=True, slots=True)
class Dependencies:
    """The untracked files and directories of the checkout that a trial can use."""

    paths: tuple[str, ...] = ()
    # The lines of the library's capabilities. A document under `paths` that has one is omitted.
    withheld_lines: frozenset[bytes] = frozenset()

    @property
    def ignore_patterns(self) -> bytes:
        """The lines of a .gitignore file that ignore `paths`."""
        return os.fsencode("".join(f"/{glob.escape(path)}\n" for path in self.paths))


def find_dependencies(tree: Tree) -> Dependencies:
    """Return the dependencies that the checkout of `tree` has at its root and beside each of its manifests."""
    root = tree.repo.root
    manifests = [posixpath.split(path) for path in tree.files if path.rpartition("/")[2] in _INSTALL_PATHS]
    manifests.append(("", "package.json"))
    candidates = {posixpath.join(directory, path) for directory, name in manifests for path in _INSTALL_PATHS[name]}
    for directory in {directory for directory, _ in manifests}:
        # An editable install keeps its metadata beside the sources.
        patterns = (
            *(f"*/{marker}" for marker in _ENVIRONMENT_MARKERS),
            "*.egg-info/PKG-INFO",
            "src/*.egg-info/PKG-INFO",
        )
        markers = (marker for pattern in patterns for marker in (root / directory).glob(pattern))
        candidates.update(marker.parent.relative_to(root).as_posix() for marker in markers)
    existing = [path for path in sorted(candidates) if os.access(root / path, os.F_OK)]
    paths = tuple(
        path
        for path in existing
        if path not in tree.files
        and not path.startswith((f"{CAPABILITIES_DIRECTORY}/", *(f"{other}/" for other in existing)))
        and not tree.list_files_under(path)
    )
    texts = (capability.text for capability in read_library(tree).capabilities.values()) if paths else ()
    lines = {line for text in texts for line in _normalize_lines(text.encode())}
    return Dependencies(paths, frozenset(line for line in lines if len(line) >= _MIN_WITHHELD_LINE_LENGTH))


def list_installed_packages(tree: Tree) -> list[str]:
    """Return the names, without versions, of the packages in the checkout of `tree` and in the active virtualenv."""
    directories = [tree.repo.root / path for path in find_dependencies(tree).paths]
    if virtualenv := get_base_environment().get("VIRTUAL_ENV"):
        directories.append(Path(virtualenv))
    names: set[str] = set()
    for directory in directories:
        if directory.name == "node_modules":
            packages = (*directory.glob("[!.@]*"), *directory.glob("@*/*"))
            names.update(path.relative_to(directory.parent).as_posix() for path in packages)
        for pattern in ("lib/*/site-packages/*.dist-info", "Lib/site-packages/*.dist-info"):
            names.update(path.name.partition("-")[0] for path in directory.glob(pattern))
    return sorted(names)


def _normalize_lines(content: bytes) -> Iterator[bytes]:
    return (line.strip(_LINE_DECORATION) for line in content.split(b"\n"))


def read_dependency_layer(checkout: Path, dependencies: Dependencies) -> Layer:
    """Return `dependencies` as a layer that reads from `checkout`, without copies of the library or its text."""
    entries: dict[str, bool] = {}
    for path in dependencies.paths:
        entries |= {parent.as_posix(): True for parent in Path(path).parents[-2::-1]}
        entries[path] = (checkout / path).is_dir()
        pending = [path] if entries[path] else []
        while pending:
            directory = pending.pop()
            for entry in _list_dependency_entries(checkout, directory):
                child, is_directory = f"{directory}/{entry.name}", entry.is_dir(follow_symlinks=False)
                if is_directory and not _OMITTED_DIRECTORY.search(child):
                    entries[child] = True
                    pending.append(child)
                elif entry.is_symlink() or (entry.is_file() and not _has_withheld_text(entry, child, dependencies)):
                    entries[child] = False
    return Layer(checkout, entries, origin=checkout)


def _list_dependency_entries(checkout: Path, directory: str) -> list[os.DirEntry[str]]:
    with os.scandir(f"{checkout}/{directory}") as iterator:
        entries = {entry.name: entry for entry in iterator}
    # A package manager can install a copy of the whole project.
    omitted = (CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY) if CONFIG_FILE in entries else ()
    return [entry for name, entry in entries.items() if name not in omitted and not _ENV_FILE.fullmatch(name)]


def _has_withheld_text(entry: os.DirEntry[str], path: str, dependencies: Dependencies) -> bool:
    if not is_prose_file(path) and not get_file_kind(path):
        return False
    return not dependencies.withheld_lines.isdisjoint(_normalize_lines(Path(entry).read_bytes()))


def relocate_pnpm_store(layer: Layer, output_directory: Path) -> Layer:
    """Return a layer in which the pnpm installs of `layer` name the store in PNPM_HOME_DIRECTORY.

    A trial has no access to the user's store, and `pnpm add` refuses to work with another than the recorded one.
    """
    store = os.fsencode(layer.directory / PNPM_HOME_DIRECTORY / "store")
    for path in (path for path in layer.entries if path.endswith("node_modules/.modules.yaml")):
        content = _PNPM_STORE.sub(lambda match: match[1] + store, (layer.directory / path).read_bytes())
        write_atomically(output_directory / path, content)
    return replace(read_layer(output_directory), origin=layer.origin)


def link_layer(layer: Layer, output_directory: Path) -> Layer:
    """Return `layer` as hard links in `output_directory`. Only an overlay, which never writes to them, may use it."""
    for path, is_directory in layer.entries.items():
        source, target = f"{layer.directory}/{path}", f"{output_directory}/{path}"
        if is_directory:
            os.mkdir(target)  # noqa: PTH102
            continue
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:
            # It is on another file system, or belongs to another user.
            Path(source).copy(target, follow_symlinks=False, preserve_metadata=True)
    return replace(layer, directory=output_directory)


def find_uv_builds(layer: Layer) -> dict[str, str]:
    """Map each file in which uv recorded the build of an editable install to that project's relative directory."""
    builds = {}
    for path in (path for path in layer.entries if path.endswith(".dist-info/uv_cache.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            source = json.loads((layer.directory / path).with_name("direct_url.json").read_bytes())
            if layer.origin and source["dir_info"]["editable"]:
                builds[path] = Path.from_uri(source["url"]).relative_to(layer.origin).as_posix()
    return builds


def renew_uv_build(path: str, project: str, layers: Sequence[Layer], changes: Sequence[Layer], mount: Mount) -> None:
    """Write the times of the files in `mount` to the build record `path`, if `changes` edit no manifest of `project`.

    uv compares them with each manifest's ctime and the birth time of `src`, which no copy preserves. It would then
    download the build backend and build the project again, in every trial and check.
    """
    source, *manifests = (posixpath.normpath(f"{project}/{name}") for name in ("src", *_UV_MANIFESTS))
    is_edited = any(name in layer.entries or name in layer.removed for layer in changes for name in manifests)
    # No entry of a layer is below a symlink, so the writes stay inside the workspace.
    layer = find_layer(layers, path)
    if is_edited or layer is None or (layer.directory / path).is_symlink():
        return
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = json.loads((layer.directory / path).read_bytes())
        files = (mount.find_file(name) if mount.lower_directories else mount.directory / name for name in manifests)
        record["timestamp"] = _format_uv_time(max(file.stat().st_ctime_ns for file in files if file and file.exists()))
        if "src" in record.get("directories", ()) and has_directory(layers, source):
            # An overlay reports the birth time of the upper directory once there is one.
            (mount.directory / source).mkdir(parents=True, exist_ok=True)
            record["directories"]["src"] = _format_uv_time(_read_birth_time(mount.directory / source))
        write_atomically(mount.directory / path, json.dumps(record).encode())


def _format_uv_time(nanoseconds: int) -> dict[str, int]:
    return dict(zip(("secs_since_epoch", "nanos_since_epoch"), divmod(nanoseconds, 10**9), strict=True))


def _read_birth_time(path: Path) -> int:
    """Return the birth time of `path` in nanoseconds. `os.stat` has none on Linux, and only a float on macOS."""
    options = ("-f", "%.9FB") if sys.platform == "darwin" else ("-c", "%.9W")
    output = subprocess.run(["stat", *options, path], capture_output=True, text=True).stdout
    return int(re.sub(r"\D", "", output))


def get_setup_cache_directory() -> Path:
    return platformdirs.user_cache_path("capkit", appauthor=False) / "setup"


@dataclass(frozen=True, slots=True)
class SetupCacheEntry:
    """The files that `workspace.setup` added to one base, and its log."""

    directory: Path

    @classmethod
    def from_base_id(cls, base_id: str, *, is_mounted: bool) -> SetupCacheEntry:
        """Return the entry for `base_id` and this machine's runtimes, which installed packages depend on."""
        runtimes = [os.path.realpath(program) for name in _RUNTIMES if (program := shutil.which(name))]
        key = hash_json([base_id, is_mounted, tempfile.gettempdir(), platform.system(), platform.machine(), runtimes])
        return cls(get_setup_cache_directory() / key[:32])

    @property
    def log_path(self) -> Path:
        return self.directory.with_suffix(".log")

    def read_layer(self, lower: Sequence[Layer]) -> Layer | None:
        """Return the stored layer, or None. What would change a file of `lower` or instruct an agent is deleted."""
        files, origin = self.directory / "files", self.directory / "origin"
        if not origin.is_file() or any(path.is_symlink() for path in (self.directory, files, origin)):
            return None
        os.utime(self.directory)
        entries: dict[str, bool] = {}
        for path, is_directory in read_layer(files).entries.items():
            if "/" in path and path.rpartition("/")[0] not in entries:
                continue
            if _is_setup_output(path, lower, is_directory=is_directory):
                entries[path] = is_directory
            else:
                (shutil.rmtree if is_directory else os.unlink)(files / path)
        return Layer(files, entries, origin=Path(os.fsdecode(origin.read_bytes())))

    def write_files(self, directory: Path, origin: Path) -> None:
        """Move `directory`, whose files were created at `origin`, into the cache."""
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.directory.parent) as temporary_directory:
            (entry := Path(temporary_directory, "entry")).mkdir()
            directory.move(entry / "files")
            (entry / "origin").write_bytes(os.fsencode(origin))
            try:
                entry.rename(self.directory)
            except OSError:
                # Another process stored the same entry first.
                if not self.directory.is_dir():
                    raise
        _prune_cache(self.directory.parent)


def _is_setup_output(path: str, lower: Sequence[Layer], *, is_directory: bool) -> bool:
    if layer := find_layer(lower, path):
        return is_directory and layer.entries[path]
    top_directory = path.partition("/")[0].lower()
    if top_directory in _AGENT_DIRECTORIES or TRIAL_SETTINGS.match(path):
        return False
    return bool(_PACKAGE_PATH.search(path)) or (top_directory != ".git" and not get_file_kind(path))


def _prune_cache(directory: Path) -> None:
    # Another process may delete an entry at the same time.
    with contextlib.suppress(OSError):
        use_times = {path: path.stat().st_mtime for path in directory.iterdir() if path.is_dir()}
        for path in sorted(use_times, key=use_times.__getitem__)[:-_MAX_CACHE_ENTRIES]:
            if time.time() - use_times[path] > _IN_USE_SECONDS:
                path.with_suffix(".log").unlink(missing_ok=True)
                # It is renamed first, so that an interruption leaves no incomplete entry.
                shutil.rmtree(path.rename(path.with_suffix(".deleted")))
