"""The paths that capkit uses in a repository, and glob matching.

Globs are relative to the repository root and support `**` and braces. A directory matches every file under it.
"""

import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache

lazy from wcmatch import glob
lazy from wcmatch._wcparse import PatternLimitException

from capkit.errors import InputError

CONFIG_FILE = "capkit.yaml"
CAPABILITIES_DIRECTORY = "capabilities"
LEDGER_DIRECTORY = "ledger"
CONTRACT_FILE = "CAPABILITY.md"
GUARDS_DIRECTORY = "guards"
MOTIF_FILE = "motif.yaml"
# No capability can have this directory's name as its id.
TASKS_DIRECTORY = f"{CAPABILITIES_DIRECTORY}/_tasks"

_AGENT_DIRECTORY = re.compile(r"(^|/)\.(agents|claude|codex|cursor|gemini|github|opencode)/")
_CAPABILITY_REFERENCE = re.compile(
    rf"(?:(?:.*/)?{CAPABILITIES_DIRECTORY}/+)?(?P<id>[^/.]+)(?:/+(?:{re.escape(CONTRACT_FILE)})?)?"
)
_EDITOR_ARTIFACT = re.compile(
    r"(?:^|/)(?:\.DS_Store|Thumbs\.db|desktop\.ini|\.[_#][^/]*|#[^/]*#|\.[^/]*\.sw[a-p])\Z|(?:~|\.bak|\.orig)\Z"
)
_INVALID_ON_WINDOWS = re.compile(
    r'(?i)(?:^|/)(?:aux|con|nul|prn|com[1-9]|lpt[1-9])(?:[./]|\Z)|[<>:"|?*\\]|[. ](?:/|\Z)'
)

_WILDCARD = re.compile(r"[*?\[\]{}]")
_PLAIN_PATH = re.compile(r"\w[\w.-]*+(?:/\w[\w.-]*+)*+")


def get_capability_directory(capability_id: str) -> str:
    return f"{CAPABILITIES_DIRECTORY}/{capability_id}"


def get_task_path(task_name: str) -> str:
    return f"{TASKS_DIRECTORY}/{task_name}.yaml"


def is_safe_relative_path(path: str) -> bool:
    """Return whether `path` stays inside its base directory on every platform, and outside `.git`."""
    if _PLAIN_PATH.fullmatch(path):
        return True
    parts = [part for part in path.replace("\\", "/").lower().split("/") if part not in ("", ".")]
    if not parts or "\0" in path or parts[0].endswith(":") or path[0] in "/\\" or os.path.splitdrive(path)[0]:
        return False
    return not {"..", ".git"}.intersection(parts)


def is_valid_id(name: str) -> bool:
    return len(name) <= 64 and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name) is not None


def parse_capability_id(reference: str) -> str:
    """Return the id in `reference`, which is an id or a path to a capability's directory or CAPABILITY.md."""
    match = _CAPABILITY_REFERENCE.fullmatch(reference.replace("\\", "/"))
    return match["id"] if match else reference


def is_editor_artifact(path: str) -> bool:
    """Return whether `path` is a backup, swap or metadata file of an editor or a file manager."""
    return _EDITOR_ARTIFACT.search(path) is not None


def is_portable_path(path: str) -> bool:
    """Return whether `path` is valid on Windows, where one invalid path prevents the checkout of a commit."""
    return _INVALID_ON_WINDOWS.search(path) is None


def is_capkit_path(path: str) -> bool:
    """Return whether `path` belongs in a working-tree snapshot even if it is untracked."""
    return not is_editor_artifact(path) and (
        path == CONFIG_FILE
        or path.startswith((f"{CAPABILITIES_DIRECTORY}/", f"{LEDGER_DIRECTORY}/"))
        or path.endswith((".md", ".mdc", ".cursorrules", "/.capkit-files"))
        or _AGENT_DIRECTORY.search(path) is not None
    )


def normalize_glob(pattern: str) -> str:
    return posixpath.normpath(pattern.strip().replace("\\", "/").lstrip("/"))


def get_literal_prefix(pattern: str) -> str:
    """Return the prefix that all paths matching `pattern` share."""
    normalized = normalize_glob(pattern)
    return "" if normalized == "." else _WILDCARD.split(normalized)[0]


def is_glob(pattern: str) -> bool:
    return normalize_glob(pattern) == "." or _WILDCARD.search(pattern) is not None


def matches_any_glob(path: str, patterns: Iterable[str]) -> bool:
    return any(_matches_glob(path, normalize_glob(pattern)) for pattern in patterns)


def filter_by_glob(pattern: str, sorted_paths: Sequence[str]) -> list[str]:
    prefix, normalized = get_literal_prefix(pattern), normalize_glob(pattern)
    candidates = sorted_paths[bisect_left(sorted_paths, prefix) : bisect_left(sorted_paths, f"{prefix}\U0010ffff")]
    return [path for path in candidates if _matches_glob(path, normalized)]


def globs_may_overlap(first: str, second: str) -> bool:
    """Return False only if `first` and `second` have incompatible prefixes or different file extensions."""
    prefixes = sorted((get_literal_prefix(first), get_literal_prefix(second)), key=len)
    extensions = [re.search(r"\*[^/]*(\.\w+)$", pattern) for pattern in (first, second)]
    return prefixes[1].startswith(prefixes[0]) and len({extension[1] for extension in extensions if extension}) < 2


def translate_glob_to_regexes(pattern: str) -> list[str]:
    """Return regular expressions equivalent to `pattern`, for a script that runs without capkit."""
    normalized = normalize_glob(pattern)
    literal_regex = "" if normalized == "." else rf"{re.escape(normalized)}(/|\Z)"
    return [literal_regex, *(expression.pattern for expression in _compile_glob(normalized) if is_glob(normalized))]


def _matches_glob(path: str, pattern: str) -> bool:
    # Brackets are also part of real names, such as `pages/[id].tsx`.
    if pattern in (path, ".") or path.startswith(f"{pattern}/"):
        return True
    return is_glob(pattern) and any(expression.match(path) for expression in _compile_glob(pattern))


@cache
def _compile_glob(pattern: str) -> list[re.Pattern[str]]:
    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX
    try:
        return [re.compile(expression) for expression in glob.translate(pattern, flags=flags)[0]]
    except PatternLimitException as error:
        raise InputError(
            "bad-glob", f'the braces in "{pattern}" expand to over 1,000 globs', "use `*` instead"
        ) from error
