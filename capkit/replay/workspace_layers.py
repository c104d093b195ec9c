"""Store a workspace as immutable layers, and give a program a writable view of them.

A view is an overlay mount or, where that is unavailable or not worth its cost, a directory that is reused.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
lazy import tempfile

from capkit.agents.sandbox import OPAQUE_ATTRIBUTE
from capkit.instructions.locations import MAX_SYMLINK_DEPTH

# The text files in which package managers record the absolute path of a project.
_LOCATION_FILE = re.compile(
    r"(?:^|/)(?:(?:\.?bin|Scripts)/[^/]+|pyvenv\.cfg|direct_url\.json|_+editable_[^/]+\.py|[^/]+\.(?:pth|egg-link)"
    r"|\.modules\.yaml|\.pnpm-workspace-state[^/]*\.json)\Z"
)


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    directory: Path
    # Whether each path under `directory` that belongs to the layer is a directory. Parents precede their children.
    entries: Mapping[str, bool]
    # Every path of the lower layers that this one deletes.
    removed: frozenset[str] = frozenset()
    # The workspace path that its files refer to, if they were created outside the current trial.
    origin: Path | None = None


def read_layer(directory: Path, lower: Sequence[Layer] = (), deleted: Collection[str] = ()) -> Layer:
    """Return the layer in `directory`, which deletes the paths at and under `deleted` from the `lower` layers."""
    entries = {path: _is_directory(entry) for path, entry in _scan_directory(directory)}
    replaced = [path for path, is_directory in entries.items() if lower and not is_directory]
    prefixes = tuple(f"{path}/" for path in (*deleted, *replaced) if has_directory(lower, path))
    descendants = [path for path in merge_layers(lower) if path.startswith(prefixes)] if prefixes else []
    removed = {*(path for path in deleted if find_layer(lower, path)), *descendants}
    return Layer(directory, entries, frozenset(removed - entries.keys()))


def find_layer(layers: Sequence[Layer], path: str) -> Layer | None:
    """Return the one of `layers`, which are ordered lowest first, that provides `path`."""
    for layer in reversed(layers):
        if path in layer.entries:
            return layer
        if path in layer.removed:
            break
    return None


def merge_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Return the result of `find_layer` for every path."""
    merged: dict[str, Layer] = {}
    for layer in layers:
        for path in layer.removed:
            merged.pop(path, None)
        merged |= dict.fromkeys(layer.entries, layer)
    return merged


def resolve_layered_path(layers: Sequence[Layer], path: str, root: Path) -> str | None:
    """Resolve the symlinks in `path`, for `layers` that appear at `root`. Return None if it leaves them or loops."""
    resolved: list[str] = []
    pending, symlink_count = path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name == ".." and not resolved:
            return None
        if name in ("", ".", ".."):
            resolved = resolved[:-1] if name == ".." else resolved
            continue
        current = "/".join([*resolved, name])
        layer = find_layer(layers, current)
        if not layer or layer.entries[current] or not (layer.directory / current).is_symlink():
            resolved.append(name)
            continue
        target, symlink_count = (layer.directory / current).readlink(), symlink_count + 1
        if symlink_count > MAX_SYMLINK_DEPTH or (target.is_absolute() and not target.is_relative_to(root)):
            return None
        if target.is_absolute():
            resolved, target = [], target.relative_to(root)
        pending += target.parts[::-1]
    return "/".join(resolved)


def has_directory(layers: Sequence[Layer], path: str) -> bool:
    return bool((layer := find_layer(layers, path)) and layer.entries[path])


def create_directory(parent: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=parent))


def list_overlay_directories(layers: Sequence[Layer], scratch_directory: Path) -> Iterator[Path]:
    """Yield the lower directories of an overlay of `layers`. Deletions become whiteouts in `scratch_directory`."""
    for layer in layers:
        if layer.removed:
            whiteouts = create_directory(scratch_directory)
            for path in (path for path in layer.removed if path.rpartition("/")[0] not in layer.removed):
                (whiteouts / path).parent.mkdir(parents=True, exist_ok=True)
                os.mknod(whiteouts / path, stat.S_IFCHR)
            yield whiteouts
        yield layer.directory


def collect_overlay_changes(upper_directory: Path, output_directory: Path) -> list[str]:
    """Move the files of an overlay's `upper_directory` to `output_directory`, and return the paths that it deletes."""
    deleted = []
    for path, entry in _scan_directory(upper_directory):
        if _is_directory(entry):
            if OPAQUE_ATTRIBUTE in os.listxattr(entry):
                os.removexattr(entry, OPAQUE_ATTRIBUTE)
                deleted.append(path)
        elif not _is_file(entry):
            Path(entry).unlink()
            deleted.append(path)
    # The kernel unmounts the overlay in the background, and until then its upper directory cannot be a lower one.
    for child in list(upper_directory.iterdir()):
        child.rename(output_directory / child.name)
    return deleted


class ReusableDirectory:
    """A copy of some layers. Changing it to other layers copies only the files that differ."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # The layer directory that each file was copied from, and the signature of the copy.
        self._copies: dict[str, tuple[Path, tuple[int, ...]]] = {}

    def reset(self, layers: Sequence[Layer], root: Path) -> None:
        """Make the directory hold exactly `layers`, for a program that sees it at `root`."""
        missing, stale = merge_layers(layers), []
        _copy_directory_mode(layers[0].directory, self.directory)
        for path, entry in _scan_directory(self.directory):
            if self._is_unchanged(path, entry, missing.get(path)):
                if (layer := missing.pop(path)).entries[path]:
                    _copy_directory_mode(f"{layer.directory}/{path}", entry.path)
            else:
                stale.append(entry)
        for entry in reversed(stale):
            # Windows cannot delete a read-only file.
            if os.name == "nt" and not entry.is_symlink():
                Path(entry).chmod(stat.S_IWRITE)
            (os.rmdir if _is_directory(entry) else os.unlink)(entry)
        for path, layer in sorted(missing.items()):
            target = self.directory / path
            if layer.entries[path]:
                target.mkdir()
                _copy_directory_mode(layer.directory / path, target)
            else:
                _copy_file(layer, path, target, root)
                self._copies[path] = layer.directory, _get_signature(target.lstat())

    def collect_changes(self, layers: Sequence[Layer], output_directory: Path) -> list[str]:
        """Move the files that differ from `layers` to `output_directory`, and return the paths that were deleted."""
        missing = merge_layers(layers)
        for path, entry in _scan_directory(self.directory):
            if not _is_directory(entry) and not _is_file(entry):
                continue
            layer = missing.pop(path, None)
            if (layer and self._is_unchanged(path, entry, layer)) and (
                not layer.entries[path]
                or _read_directory_mode(entry.path) == _read_directory_mode(f"{layer.directory}/{path}")
            ):
                continue
            target = output_directory / path
            (target if _is_directory(entry) else target.parent).mkdir(parents=True, exist_ok=True)
            if not _is_directory(entry):
                Path(entry).rename(target)
        for path, entry in _scan_directory(output_directory):
            if _is_directory(entry):
                _copy_directory_mode(self.directory / path, entry.path)
        return list(missing)

    def _is_unchanged(self, path: str, entry: os.DirEntry[str], layer: Layer | None) -> bool:
        if layer is None or layer.entries[path] != _is_directory(entry):
            return False
        # On Windows, `entry.stat` has no inode number.
        return layer.entries[path] or self._copies.get(path) == (layer.directory, _get_signature(os.lstat(entry)))


def _read_directory_mode(path: Path | str) -> int:
    return stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU  # noqa: PTH116


def _copy_directory_mode(source: Path | str, target: Path | str) -> None:
    if (mode := _read_directory_mode(source)) != _read_directory_mode(target):
        Path(target).chmod(mode)


def _get_signature(status: os.stat_result) -> tuple[int, ...]:
    # A program can restore the mtime of a file that it changed, but not the ctime.
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _copy_file(layer: Layer, path: str, target: Path, root: Path) -> None:
    """Copy `path` of `layer`, as a reflink where possible, and replace references to `layer.origin` with `root`."""
    source, origin = layer.directory / path, layer.origin if layer.origin != root else None
    if origin and source.is_symlink() and (destination := source.readlink()).is_relative_to(origin):
        target.symlink_to(root / destination.relative_to(origin))
        return
    source.copy(target, follow_symlinks=False, preserve_metadata=True)
    if origin and _LOCATION_FILE.search(path) and not target.is_symlink():
        content, old_path = target.read_bytes(), os.fsencode(origin)
        if old_path in content and b"\0" not in content:
            target.chmod(target.stat().st_mode | stat.S_IWUSR)
            target.write_bytes(re.sub(re.escape(old_path) + rb"(?![\w.-])", lambda _: os.fsencode(root), content))


def _scan_directory(directory: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each relative path under `directory`, parents first. Restore the owner's access to each directory."""
    pending = [(os.fspath(directory), "")]
    _restore_access(directory)
    while pending:
        parent, prefix = pending.pop()
        with os.scandir(parent) as iterator:
            entries = list(iterator)
        for entry in entries:
            if _is_directory(entry):
                _restore_access(entry.path)
                pending.append((entry.path, f"{prefix}{entry.name}/"))
            yield prefix + entry.name, entry


def _restore_access(directory: Path | str) -> None:
    if os.lstat(directory).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        Path(directory).chmod(0o755)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and not entry.is_junction()


def _is_file(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a regular file or a symlink, and not a device, a pipe or a socket."""
    return entry.is_symlink() or entry.is_file(follow_symlinks=False)
