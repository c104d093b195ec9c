"""Install capkit's Git hooks so that they and the user's hooks all run.

Where nothing else uses hooks, or the pre-commit framework does, they are installed directly in the default
directory, because that framework refuses to install while core.hooksPath is set. Otherwise core.hooksPath names an
overlay directory that forwards to the user's hooks. It is set in an included config file, which takes precedence over
a value that husky or the user sets later.

Installation is idempotent, and a rerun completes an interrupted one. It does not take the repository lock,
because hooks start it while capkit's own Git commands hold that lock.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
lazy import importlib.metadata
lazy import shutil

from capkit.errors import Finding, RefusedError
from capkit.git.queries import (
    add_config_value,
    filter_ignored_paths,
    get_hooks_directory,
    has_tracked_files,
    list_hooks_path_settings,
    list_local_config,
    remove_config_section,
    remove_config_value,
    unset_config,
    write_config_file,
)
from capkit.git.repository import Repository
from capkit.storage import TEMPORARY_SUFFIX, get_resource_directory, write_atomically
lazy from capkit.git.tree import read_staged_tree

_LEFTHOOK_NAMES = ("lefthook", ".lefthook", ".config/lefthook")
_LEFTHOOK_LOCAL_CONFIG = ".lefthook-local.yml"
_LEFTHOOK_LOCAL_CONTENT = b"""\
# Written by `capkit hook install`, so that capkit's hooks still run after `lefthook install`.
rc: '"$(git rev-parse --git-common-dir)/capkit/lefthook-rc"'
"""
_RC_SETTING = re.compile(rb"""(?m)(?:^|[{,])\s*["']?rc["']?\s*[:=]""")

_FILTER_NAME = "capkit-hooks"
_MANAGER_PATTERNS = ("**/.husky/*", *(f"/{name}.*" for name in _LEFTHOOK_NAMES))
# A file with one of these names shows that the project has a hooks directory of its own.
_PROJECT_HOOKS = ("pre-commit", "commit-msg", "prepare-commit-msg", "pre-push")
_PROJECT_HOOK_PATTERNS = tuple(f"**/{name}" for name in _PROJECT_HOOKS)
# Set by the filter, because a smudge filter runs before its file exists.
_FILTERED_PATH_VARIABLE = "CAPKIT_FILTERED_PATH"
_FILTER_COMMAND = (
    'capkit=$(git config --get capkit.program); [ -x "$capkit" ] || capkit=capkit; '
    f'{_FILTERED_PATH_VARIABLE}=%f "$capkit" hook install </dev/null >/dev/null; cat'
)


def _is_filtering(patterns: Sequence[str]) -> bool:
    """Return whether the filter started this process, for a file that matches one of `patterns`."""
    path = PurePosixPath(os.environ.get(_FILTERED_PATH_VARIABLE, ""))
    return any(path.full_match(pattern.removeprefix("/")) for pattern in patterns)


def _uses_husky_or_lefthook(repo: Repository) -> bool:
    return _is_filtering(_MANAGER_PATTERNS) or (repo.root / ".husky").exists() or bool(_list_lefthook_configs(repo))


def set_manager_filter(repo: Repository, *, enabled: bool) -> None:
    """Add or remove a pass-through Git filter that reinstalls the hooks when a project's own hooks appear.

    Installing those disables the hooks in the default directory, so no hook there can detect it. Git runs the filter
    when their scripts or their configuration are staged or checked out.
    """
    if enabled:
        for direction in ("clean", "smudge"):
            repo.set_config_value(f"filter.{_FILTER_NAME}.{direction}", _FILTER_COMMAND)
    elif repo.get_config_value(f"filter.{_FILTER_NAME}.clean"):
        remove_config_section(repo, f"filter.{_FILTER_NAME}")
    attributes = [f"{pattern} filter={_FILTER_NAME}" for pattern in (*_MANAGER_PATTERNS, *_PROJECT_HOOK_PATTERNS)]
    _set_lines(repo.common_dir / "info" / "attributes", attributes, is_present=enabled)


def set_lefthook_rc(repo: Repository, *, enabled: bool) -> None:
    """Add or remove an ignored local lefthook configuration whose `rc` script restores overwritten hooks.

    It is not added if it would override the user's own local configuration or `rc` setting.
    """
    path = repo.root / _LEFTHOOK_LOCAL_CONFIG
    is_generated = path.is_file() and path.read_bytes() == _LEFTHOOK_LOCAL_CONTENT
    configs = _list_lefthook_configs(repo)
    has_conflict = any(_RC_SETTING.search(config.read_bytes()) for config in configs) or any(
        config != path or not is_generated for config in _list_lefthook_configs(repo, "-local")
    )
    if enabled and configs:
        script = (get_resource_directory("hooks") / "lefthook-rc").read_text(encoding="utf-8")
        write_atomically(repo.state_directory / "lefthook-rc", script.encode())
        write_atomically(repo.state_directory / "hooks.lefthook-detected", b"")
    if enabled and configs and not has_conflict:
        _set_lines(repo.common_dir / "info" / "exclude", [f"/{_LEFTHOOK_LOCAL_CONFIG}"], is_present=True)
        if not is_generated:
            write_atomically(path, _LEFTHOOK_LOCAL_CONTENT, temporary_directory=repo.state_directory)
    elif is_generated:
        path.unlink()


def create_lfs_safe_path(overlay: Path, user_directory: Path) -> str:
    """Return a value for core.hooksPath that Git resolves to `overlay`, and Git LFS to `user_directory`.

    `git lfs install` fails if it finds a hook that it did not write. It removes `..` from the path lexically, whereas
    a POSIX kernel follows symlinks first. Without that difference, or without symlinks, this returns `overlay`.
    """
    directory = overlay.with_name("lfs")
    if os.name != "posix" or not user_directory.is_dir():
        return overlay.as_posix()
    try:
        _set_symlink(directory / "links" / "overlay", overlay)
        _set_symlink(directory / "capkit" / "hooks", user_directory)
    except OSError:
        return overlay.as_posix()
    # Both resolutions end in `capkit/hooks`, by which the hook scripts recognize the overlay.
    path = f"{directory}/links/overlay/../../capkit/hooks"
    return path if Path(path).resolve() == overlay.resolve() else overlay.as_posix()


def _list_lefthook_configs(repo: Repository, suffix: str = "") -> list[Path]:
    return [path for name in _LEFTHOOK_NAMES for path in repo.root.glob(f"{name}{suffix}.*") if path.is_file()]


def _set_symlink(path: Path, target: Path) -> None:
    """Point `path` to `target` atomically, since a running Git command may be resolving it."""
    if path.resolve() != target.resolve():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".new")
        temporary_path.unlink(missing_ok=True)
        temporary_path.symlink_to(target.resolve().relative_to(path.parent.resolve(), walk_up=True))
        temporary_path.replace(path)


def _set_lines(path: Path, lines: Sequence[str], *, is_present: bool) -> None:
    """Add `lines` to the start of the file at `path`, where the user's lines override them, or remove them."""
    current = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    managed = [f"{line}\n".encode() for line in lines]
    updated = [*(managed if is_present else ()), *(line for line in current if line not in managed)]
    if updated != current:
        write_atomically(path.resolve(), b"".join(updated))


_CLIENT_HOOKS = ("pre-commit", "pre-merge-commit", "pre-push")
_SERVER_HOOKS = ("pre-receive",)
# Forwarded even while they do not exist, since a later commit may add one.
_FORWARDED_HOOKS = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "prepare-commit-msg", "commit-msg", "post-commit"),
    *("pre-rebase", "post-checkout", "post-merge", "post-rewrite", "pre-auto-gc", "sendemail-validate"),
    *("post-index-change", "update", "post-receive", "post-update", *_CLIENT_HOOKS, *_SERVER_HOOKS),
    *("p4-changelist", "p4-prepare-changelist", "p4-post-changelist", "p4-pre-submit"),
)
# Forwarded only while they exist: the first runs on every ref update, and the others replace Git's own behavior.
_OPTIONAL_HOOKS = ("reference-transaction", "push-to-checkout", "proc-receive")
_CAPKIT_MARKER = b"`capkit hook install` replaces this file"
_FRAMEWORK_MARKER = b"File generated by pre-commit"
FRAMEWORK_CONFIG = ".pre-commit-config.yaml"
_ABSOLUTE_CONFIG, _RELATIVE_CONFIG = "capkit/hooks.config", "capkit/hooks-relative.config"
# A POSIX kernel resolves this path only while husky's directory exists, and Git skips an include that does not resolve.
_HUSKY_CONFIG = f"../.husky/_/../../.git/{_RELATIVE_CONFIG}"


@dataclass(frozen=True, slots=True)
class HookInstallation:
    directory: Path
    names: tuple[str, ...]
    # The directory of the user's existing hooks, or None if there are none.
    previous_directory: Path | None


@dataclass(frozen=True, slots=True)
class _UserHooks:
    """The hooks directory that Git would use without capkit."""

    directory: Path
    # The config scope that sets core.hooksPath, or None if it is unset.
    scope: str | None


def install_hooks(repo: Repository) -> HookInstallation:
    names, user_hooks = _SERVER_HOOKS if repo.bare else _CLIENT_HOOKS, _find_user_hooks(repo)
    if user_hooks.scope == "worktree":
        problem = "core.hooksPath is set in this worktree's config, which takes precedence over capkit's setting"
        raise RefusedError("hooks-path", problem, "have your own hooks call `capkit hook NAME`, or use --no-hooks")
    if (launcher := _find_launcher()) and repo.get_config_value("capkit.program") != launcher.as_posix():
        repo.set_config_value("capkit.program", launcher.as_posix())
    _remove_temporary_files(repo)
    if is_direct := _should_install_directly(repo, user_hooks):
        _move_foreign_files(repo, user_hooks.directory)
        installed = _install_direct_hooks(user_hooks.directory, names)
        # The overlay stays, because a running Git command may still be using it, and husky activates it.
        follows_husky = os.name == "posix" and _has_standard_layout(repo)
        if follows_husky:
            _write_overlay(repo, user_hooks.directory, names)
        _set_includes(repo, {"include.path": _HUSKY_CONFIG} if follows_husky else {})
    else:
        _remove_direct_hooks(repo, user_hooks)
        _move_foreign_files(repo, user_hooks.directory)
        installed = _install_overlay(repo, user_hooks.directory, names)
    if not repo.bare:
        set_manager_filter(repo, enabled=is_direct)
        set_lefthook_rc(repo, enabled=not is_direct)
    if (repo.root / FRAMEWORK_CONFIG).exists():
        write_atomically(f"{_get_overlay_directory(repo)}.pre-commit-detected", b"")
    return installed


def remove_hooks(repo: Repository) -> None:
    user_hooks = _find_user_hooks(repo)
    _set_includes(repo, {})
    set_manager_filter(repo, enabled=False)
    set_lefthook_rc(repo, enabled=False)
    unset_config(repo, "capkit.program")
    _remove_direct_hooks(repo, user_hooks)
    _move_foreign_files(repo, user_hooks.directory)
    if not _list_lefthook_configs(repo, "-local"):
        _set_lines(repo.common_dir / "info" / "exclude", [f"/{_LEFTHOOK_LOCAL_CONFIG}"], is_present=False)
    backup_directory = _get_backup_directory(repo.common_dir / "hooks")
    if backup_directory.is_dir() and all(map(_is_sibling_link, backup_directory.iterdir())):
        shutil.rmtree(backup_directory)


def _is_sibling_link(path: Path) -> bool:
    """Return whether `path` is a symlink that `_back_up_hook` created."""
    return path.is_symlink() and path.readlink() == Path("..", "hooks", path.name)


def find_hook_problem(repo: Repository) -> Finding | None:
    """Return an error if installed hooks no longer run, and a note if no commit hook runs capkit."""
    if inactive := find_inactive_hooks(repo):
        return replace(inactive, level="error")
    if _is_hook_active(repo, get_hooks_directory(repo) / "pre-commit"):
        return None
    return Finding("", 1, "hooks", "no commit hook runs capkit", "run `capkit hook install`", "note")


def find_inactive_hooks(repo: Repository) -> Finding | None:
    """Return a note if capkit's hooks were installed in `repo`, and Git no longer runs one of them."""
    # Most commands call this. Searching the file first saves a Git process in a clone without the hooks.
    if (
        repo.bare
        or not _file_contains(repo.common_dir / "config", b"program")
        or not repo.get_config_value("capkit.program")
    ):
        return None
    hooks_path = repo.get_config_value("core.hooksPath")
    directory = repo.common_dir / "hooks" if hooks_path is None else get_hooks_directory(repo)
    names = [name for name in _CLIENT_HOOKS if not _is_hook_active(repo, directory / name)]
    if not names:
        return None
    is_replaced = hooks_path is None or _is_overlay_path(hooks_path)
    cause = "another program replaced or removed the file" if is_replaced else f"core.hooksPath is now {hooks_path!r}"
    problem = f"Git no longer runs capkit's {' or '.join(names)} hook, because {cause}"
    fix = "run `capkit hook install`, which keeps your own hooks, or `capkit hook uninstall`"
    return Finding("", 1, "hooks-inactive", problem, fix, "note")


def _is_hook_active(repo: Repository, hook: Path) -> bool:
    """Return whether the file `hook` runs capkit, itself or through the pre-commit framework."""
    is_framework = _file_contains(hook, _FRAMEWORK_MARKER)
    scripts = [hook.with_suffix(".legacy"), repo.root / FRAMEWORK_CONFIG] if is_framework else [hook]
    return os.access(hook, os.X_OK) and any(_file_contains(script, b"capkit") for script in scripts)


def _is_overlay_path(hooks_path: str) -> bool:
    return Path(hooks_path).parts[-2:] == ("capkit", "hooks")


def _remove_temporary_files(repo: Repository) -> None:
    """Delete the temporary files of a killed installation. A concurrent `write_atomically` retries."""
    overlay = _get_overlay_directory(repo)
    default_directories = (repo.common_dir / "hooks", repo.common_dir / "info")
    for directory in (overlay, _get_backup_directory(overlay), repo.state_directory, *default_directories):
        for path in list(directory.glob(f"*{TEMPORARY_SUFFIX}")):
            path.unlink(missing_ok=True)


def _find_user_hooks(repo: Repository) -> _UserHooks:
    for scope, value in reversed(list_hooks_path_settings(repo)):
        if scope != "command" and value and not _is_overlay_path(value):
            return _UserHooks(Path(os.path.normpath(repo.root / value)), scope)
    return _UserHooks(repo.common_dir / "hooks", None)


def _should_install_directly(repo: Repository, user_hooks: _UserHooks) -> bool:
    if user_hooks.scope or _is_shared(repo, user_hooks):
        return False
    if repo.bare:
        return True
    uses_framework = (repo.root / FRAMEWORK_CONFIG).exists() or any(
        _file_contains(user_hooks.directory / name, _FRAMEWORK_MARKER) for name in _FORWARDED_HOOKS
    )
    return not _uses_husky_or_lefthook(repo) and (uses_framework or not _has_other_hooks(repo, user_hooks.directory))


def _has_other_hooks(repo: Repository, directory: Path) -> bool:
    """Return whether something else has installed hooks in `directory`, or can be expected to install some."""
    paths = [parent / name for parent in (directory, _get_backup_directory(directory)) for name in _FORWARDED_HOOKS]
    return (
        any(path.is_file() and not _file_contains(path, _CAPKIT_MARKER) for path in paths)
        or _file_contains(repo.root / ".gitattributes", b"filter=lfs")
        or _is_filtering(_PROJECT_HOOK_PATTERNS)
        or any(path.rpartition("/")[2] in _PROJECT_HOOKS for path in read_staged_tree(repo).files)
    )


def _has_standard_layout(repo: Repository) -> bool:
    return repo.common_dir.name == ".git" and not repo.bare and not repo.get_config_value("core.worktree")


def _is_shared(repo: Repository, user_hooks: _UserHooks) -> bool:
    """Return whether the directory serves other repositories, or is tracked or generated."""
    directory = user_hooks.directory
    if user_hooks.scope in ("global", "system") or directory.is_symlink():
        return True
    if directory.exists() and not directory.is_dir():
        return True
    if directory.is_relative_to(repo.common_dir) or not directory.is_relative_to(repo.root):
        return False
    is_ignored = bool(filter_ignored_paths(repo, [str(directory / "pre-commit")]))
    return is_ignored or has_tracked_files(repo, str(directory))


def _install_direct_hooks(directory: Path, names: tuple[str, ...]) -> HookInstallation:
    for name in names:
        path = _get_hook_path(directory, name)
        if os.path.lexists(path) and not _file_contains(path, _CAPKIT_MARKER):
            _back_up_hook(path, name)
        _write_hook(path, name)
    return HookInstallation(
        directory, names, _get_backup_directory(directory) if _get_backup_directory(directory).is_dir() else None
    )


def _remove_direct_hooks(repo: Repository, user_hooks: _UserHooks) -> None:
    """Delete capkit's hooks from the user's directory and from the default one, and restore those they replaced."""
    candidates = (user_hooks, _UserHooks(repo.common_dir / "hooks", None))
    directories = {hooks.directory for hooks in candidates if not _is_shared(repo, hooks)}
    for directory, name in itertools.product(directories, (*_CLIENT_HOOKS, *_SERVER_HOOKS)):
        original = _get_backup_directory(directory) / name
        # lefthook renames the hook that it replaces, and fails if that name is taken.
        if _file_contains(renamed := directory / f"{name}.old", _CAPKIT_MARKER):
            renamed.unlink()
        for path in (directory / f"{name}.legacy", directory / name):
            if not _file_contains(path, _CAPKIT_MARKER):
                continue
            if os.path.lexists(original):
                original.replace(path)
            else:
                path.unlink()


def _get_hook_path(directory: Path, name: str) -> Path:
    """Return the path for capkit's hook `name`: NAME.legacy if the pre-commit framework owns NAME and will run it."""
    return directory / f"{name}.legacy" if _file_contains(directory / name, _FRAMEWORK_MARKER) else directory / name


def _back_up_hook(hook: Path, name: str) -> None:
    """Move `hook` to the backup directory, preserving its name, directory depth and siblings, which hooks depend on."""
    backup_directory = _get_backup_directory(hook.parent)
    target = backup_directory / name
    if os.path.lexists(target) and not (target.is_file() and _file_contains(hook, target.read_bytes())):
        problem = f"another {name} hook has replaced capkit's, and an earlier one is kept at {target}"
        raise RefusedError("hook-in-the-way", problem, "merge the two or remove one, then run `capkit hook install`")
    backup_directory.mkdir(exist_ok=True)
    for sibling in hook.parent.iterdir():
        if sibling.stem not in (*_CLIENT_HOOKS, *_SERVER_HOOKS) or sibling.suffix not in ("", ".legacy"):
            # The symlink may exist, and Windows may not permit symlinks.
            with contextlib.suppress(OSError):
                (backup_directory / sibling.name).symlink_to(Path("..", hook.parent.name, sibling.name))
    hook.replace(target)


def _write_overlay(repo: Repository, user_directory: Path, names: tuple[str, ...]) -> set[str]:
    """Write the overlay's scripts, and return the names of the hooks that they forward to `user_directory`."""
    overlay = _get_overlay_directory(repo)
    forwarded = {*_FORWARDED_HOOKS, *(name for name in _OPTIONAL_HOOKS if (user_directory / name).exists())}
    for name in forwarded:
        _write_hook((_get_backup_directory(overlay) if name in names else overlay) / name, "forward")
    for name in names:
        _write_hook(overlay / name, name)
    for path in overlay.iterdir():
        if path.name not in forwarded and _file_contains(path, _CAPKIT_MARKER):
            path.unlink(missing_ok=True)
    if _has_standard_layout(repo):
        write_config_file(repo, repo.common_dir / _RELATIVE_CONFIG, "core.hooksPath", ".git/capkit/hooks")
    return forwarded


def _install_overlay(repo: Repository, user_directory: Path, names: tuple[str, ...]) -> HookInstallation:
    overlay, forwarded = _get_overlay_directory(repo), _write_overlay(repo, user_directory, names)
    includes = {}
    # The absolute path applies only while the clone stays where it is. After a move, the relative one takes over.
    if _has_standard_layout(repo):
        includes["includeif.gitdir:**/.git.path"] = _RELATIVE_CONFIG
    hooks_path = create_lfs_safe_path(overlay, user_directory)
    write_config_file(repo, repo.common_dir / _ABSOLUTE_CONFIG, "core.hooksPath", hooks_path)
    pattern = re.sub(r"[\\*?\[]", r"\\\g<0>", repo.common_dir.as_posix())
    includes |= {f"includeif.gitdir:{pattern}{suffix}.path": _ABSOLUTE_CONFIG for suffix in ("", "/worktrees/")}
    _set_includes(repo, includes)
    has_user_hooks = any((user_directory / name).exists() for name in forwarded)
    return HookInstallation(overlay, names, user_directory if has_user_hooks else None)


def _move_foreign_files(repo: Repository, user_directory: Path) -> None:
    """Move what other installers wrote into the overlay to `user_directory`, where they write without capkit."""
    for path in list(_get_overlay_directory(repo).glob("[!.]*")):
        if _file_contains(path, _CAPKIT_MARKER):
            continue
        user_directory.mkdir(parents=True, exist_ok=True)
        target = user_directory / path.name
        if os.path.lexists(target) and not (path.is_file() and _has_content(target, path.read_bytes())):
            backups = (target.with_name(f"{path.name}.replaced-{number}") for number in itertools.count(1))
            target.rename(next(itertools.filterfalse(os.path.lexists, backups)))
        if path.is_symlink():
            target.unlink(missing_ok=True)
            target.symlink_to(path.resolve())
            path.unlink()
        else:
            shutil.move(path, target)


def _set_includes(repo: Repository, includes: dict[str, str]) -> None:
    """Make `includes`, which maps config keys to files, capkit's only includes, and the last of the local config."""
    entries = list_local_config(repo)
    current = [(key, value) for key, value in entries if value in (_ABSOLUTE_CONFIG, _RELATIVE_CONFIG, _HUSKY_CONFIG)]
    if current == list(includes.items()) == entries[len(entries) - len(includes) :]:
        return
    for key, value in dict.fromkeys(current):
        remove_config_value(repo, key, value)
    for key, value in includes.items():
        add_config_value(repo, key, value)


def _write_hook(path: Path, script_name: str) -> None:
    """Write the shipped script `script_name` to `path`, unless it is there with lines that another tool added."""
    script = _read_script(script_name)
    if not (_file_contains(path, script.partition(b"\n")[2]) and os.access(path, os.X_OK)):
        write_atomically(path, script, executable=True)


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _get_overlay_directory(repo: Repository) -> Path:
    return repo.state_directory / "hooks"


def _get_backup_directory(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.before-capkit")


def _file_contains(file: Path, text: bytes) -> bool:
    return file.is_file() and text in file.read_bytes()


def _read_script(name: str) -> bytes:
    return (get_resource_directory("hooks") / name).read_text(encoding="utf-8").encode()


def _find_launcher() -> Path | None:
    """Return the absolute path of this installation's `git-capkit`, because a Git GUI often has a different PATH."""
    files = (
        file
        for distribution in importlib.metadata.distributions(name="git-capkit")
        for file in distribution.files or ()
    )
    return next((Path(file.locate()).resolve() for file in files if file.stem == "git-capkit"), None)
