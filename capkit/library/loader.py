"""Load all capabilities of a tree."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from capkit.cache import get_or_compute_many, make_cache_key
from capkit.documents.encoding import decode_lenient
from capkit.errors import CapkitError, Finding, raise_if_blocking
from capkit.git.tree import EXECUTABLE, FILE, Blob, File, Tree
from capkit.library.capability import Capability, SharedTask, parse_contract, parse_guard
from capkit.library.layout import (
    CAPABILITIES_DIRECTORY,
    CONTRACT_FILE,
    GUARDS_DIRECTORY,
    MOTIF_FILE,
    TASKS_DIRECTORY,
    get_capability_directory,
    get_task_path,
    is_valid_id,
)
from capkit.storage import hash_bytes, hash_json

MAX_CAPABILITY_BYTES = 16 * 1024 * 1024

_MAX_TASK_BYTES = 1024 * 1024
_GUARD_FILE = re.compile(rf"{GUARDS_DIRECTORY}/[^/]+\.ya?ml")
_MISNAMED_GUARD = re.compile(rf"(?i){GUARDS_DIRECTORY}?/[^/]+\.(ya?ml|json)(\.txt)?")


@dataclass(frozen=True, slots=True)
class Library:
    capabilities: Mapping[str, Capability]
    # The findings of each directory that could not be parsed. Such a capability is never treated as deleted.
    unreadable: Mapping[str, tuple[Finding, ...]]

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.unreadable.values() for finding in findings]

    def is_motif(self, capability: Capability) -> bool:
        """Return whether `capability` is a motif or adapts one. An imported skill may have an unrelated motif.yaml."""
        if capability.form == "motif":
            return True
        parents = filter(None, map(self.capabilities.get, capability.get_edges("specializes")))
        return MOTIF_FILE in capability.files and any(MOTIF_FILE in parent.files for parent in parents)


# A command reads the library of a tree for its snapshot and again for its build, and earlier versions in between.
@lru_cache(maxsize=8)
def read_library(tree: Tree) -> Library:
    directories: dict[str, dict[str, Blob]] = defaultdict(dict)
    for path, blob in tree.list_files_under(CAPABILITIES_DIRECTORY).items():
        name, _, file = path.removeprefix(f"{CAPABILITIES_DIRECTORY}/").partition("/")
        # A regular file directly under capabilities/, such as a README, is not a capability.
        if file or blob.mode not in (FILE, EXECUTABLE):
            directories[name][file] = blob
    tasks_name = posixpath.basename(TASKS_DIRECTORY)
    task_files = directories.pop(tasks_name, {})
    tasks_key = make_cache_key(*task_files, *chain(*task_files.values()))
    keys = {
        name: make_cache_key(name, tasks_key, *directories[name], *chain(*directories[name].values()))
        for name in sorted(directories)
    }
    unreadable: dict[str, tuple[Finding, ...]] = {}
    if task_findings := tuple(_check_task_layout(task_files)):
        unreadable[tasks_name] = task_findings

    def read_uncached(names: list[str]) -> Mapping[str, Capability]:
        library = _read_directories(tree, {name: directories[name] for name in names})
        unreadable.update(library.unreadable)
        return library.capabilities

    capabilities = get_or_compute_many(tree.repo, "capabilities", Capability, keys, read_uncached)
    return Library(frozendict(capabilities), frozendict(unreadable))


def read_tasks(tree: Tree) -> dict[str, SharedTask]:
    """Return the shared tasks of `tree` by name. Each is parsed when a guard refers to it."""
    paths = [
        path
        for path, blob in tree.list_files_under(TASKS_DIRECTORY).items()
        if _is_task_file(path.removeprefix(f"{TASKS_DIRECTORY}/"), blob)
    ]
    return {
        posixpath.basename(path).removesuffix(".yaml"): SharedTask(tree.files[path], data)
        for path, data in tree.read_many(paths, _MAX_TASK_BYTES).items()
    }


def _is_task_file(file: str, blob: Blob) -> bool:
    return blob.mode in (FILE, EXECUTABLE) and file.endswith(".yaml") and is_valid_id(file.removesuffix(".yaml"))


def _check_task_layout(files: Mapping[str, Blob]) -> Iterator[Finding]:
    fix = "make it a regular file NAME.yaml, with lower-case letters, digits and hyphens in NAME, or move it"
    for file in (file for file, blob in files.items() if not _is_task_file(file, blob)):
        yield Finding(f"{TASKS_DIRECTORY}/{file}".rstrip("/"), 1, "misnamed-task", "no guard can refer to this", fix)


def _read_directories(tree: Tree, directories: Mapping[str, Mapping[str, Blob]]) -> Library:
    unreadable = {
        name: findings for name, files in directories.items() if (findings := tuple(_check_layout(name, files)))
    }
    paths = {
        name: [f"{get_capability_directory(name)}/{file}" for file in directories[name]]
        for name in directories
        if name not in unreadable
    }
    sizes = tree.get_sizes(path for file_paths in paths.values() for path in file_paths)
    unreadable |= {
        name: (_report_too_large(name),)
        for name in paths
        if sum(map(sizes.__getitem__, paths[name])) > MAX_CAPABILITY_BYTES
    }
    contents = tree.read_many(path for name in paths if name not in unreadable for path in paths[name])
    capabilities, tasks = {}, read_tasks(tree)
    for name in sorted(directories.keys() - unreadable.keys()):
        data = {file: contents[f"{get_capability_directory(name)}/{file}"] for file in directories[name]}
        try:
            capabilities[name] = read_capability(name, directories[name], data, tasks)
        except CapkitError as error:
            unreadable[name] = error.findings
    return Library(capabilities, unreadable)


def read_capability(
    name: str, files: Mapping[str, Blob], contents: Mapping[str, bytes], tasks: Mapping[str, SharedTask] = frozendict()
) -> Capability:
    """Parse the capability `name` from its `files`, their `contents` and the shared `tasks`.

    Raise one error with all findings.
    """
    # Hashing the content again keeps the digest the same in SHA-1 and SHA-256 repositories.
    digests = {file: f"{blob.mode} {hash_bytes(contents[file])}" for file, blob in files.items()}
    findings: list[Finding] = []
    data_files = {file: File(blob.mode, contents[file]) for file, blob in files.items()}
    guards = []
    for file in sorted(filter(_GUARD_FILE.fullmatch, files)):
        try:
            guards.append(parse_guard(name, file, contents[file], digests, tasks=tasks, files=data_files))
        except CapkitError as error:
            findings += error.findings
    try:
        contract, text, text_line = parse_contract(
            contents[CONTRACT_FILE], f"{get_capability_directory(name)}/{CONTRACT_FILE}"
        )
    except CapkitError as error:
        findings[:0] = error.findings
    raise_if_blocking(findings)
    lines = {"": text_line} | {key: contract.get_line(key) for key in contract.value}
    monitors = tuple(guard for guard in guards if guard.kind == "monitor")
    replayable = tuple(guard for guard in guards if guard.kind != "monitor")
    used_tasks = {guard.task: tasks[guard.task] for guard in guards if guard.task}
    # The leading slash keeps these keys distinct from the capability's own files.
    digests |= {f"/{get_task_path(task_name)}": hash_bytes(task.data) for task_name, task in used_tasks.items()}
    return Capability(
        name,
        hash_json(digests),
        contract.value,
        text,
        replayable,
        dict(files),
        lines,
        monitors=monitors,
        has_blank_line=decode_lenient(contents[CONTRACT_FILE]).endswith(f"\n\n{text}"),
        tasks=used_tasks,
    )


def _check_layout(name: str, files: Mapping[str, Blob]) -> Iterator[Finding]:
    directory = get_capability_directory(name)
    if not is_valid_id(name):
        fix = "rename the directory: at most 64 lower-case letters and digits, joined by single hyphens"
        yield Finding(directory, 1, "bad-id", f'"{name}" cannot be an id', fix)
    if CONTRACT_FILE not in files:
        fix = f"add {CONTRACT_FILE}, with exactly that name, or move the directory out of {CAPABILITIES_DIRECTORY}/"
        yield Finding(directory, 1, "no-contract", f"the directory has no {CONTRACT_FILE}", fix)
    guard_names = Counter(file.rpartition(".")[0] for file in files if _GUARD_FILE.fullmatch(file))
    for file, blob in files.items():
        path = f"{directory}/{file}".rstrip("/")
        if blob.mode not in (FILE, EXECUTABLE):
            yield Finding(
                path, 1, "link", "a capability cannot contain a symlink or a submodule", "replace it with a copy"
            )
        elif not _GUARD_FILE.fullmatch(file):
            if _MISNAMED_GUARD.fullmatch(file):
                yield Finding(
                    path, 1, "misnamed-guard", "this guard would never run", f"name it {GUARDS_DIRECTORY}/NAME.yaml"
                )
        elif guard_names[file.rpartition(".")[0]] > 1:
            yield Finding(path, 1, "misnamed-guard", "two guards have this name", "rename one of them")


def _report_too_large(name: str) -> Finding:
    problem = f"the directory is larger than {MAX_CAPABILITY_BYTES >> 20} MiB"
    return Finding(get_capability_directory(name), 1, "too-large", problem, "keep large files outside the capability")
