"""Parse a benchmark's task family file, and create the temporary repository that it runs in."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
lazy import tempfile

lazy from cryptography.hazmat.primitives import serialization
lazy from cryptography.hazmat.primitives.asymmetric import ed25519

from capkit.documents.encoding import decode_text
from capkit.documents.typos import parse_user_document
from capkit.documents.yaml_parser import ParsedDocument, dump_yaml
from capkit.errors import ExitCode, InputError, raise_if_blocking
from capkit.git.remote import TemporaryRepository
from capkit.git.repository import Repository
from capkit.git.tree import MAX_FILE_BYTES
from capkit.instructions.targets import select_default_targets
from capkit.integrations.setup import initialize_repository
from capkit.library.capability import Check, Guard
from capkit.library.config import CONFIG_FORMAT
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY
from capkit.replay.guard_lint import find_invalid_checks
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_json

DEFAULT_FAMILY_FILE = Path(__file__).with_name("project-questions.yaml")
_GIT_CONFIG = {
    "user.name": "capkit bench",
    "user.email": "bench@example.com",
    "commit.gpgSign": "false",
    "core.safecrlf": "false",
}


@dataclass(frozen=True, slots=True, eq=False)
class BenchTask:
    id: str
    rounds: range
    lesson: str
    # The acceptance checks, as a parsed guard and as the fields of a guard file.
    guard: Guard
    fields: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class BenchFamily:
    name: str
    rounds: int
    max_attempts: int
    audit_every: int
    project: Path | None
    tasks: tuple[BenchTask, ...]

    def list_round_tasks(self, number: int) -> list[BenchTask]:
        return [task for task in self.tasks if number in task.rounds]


def read_bench_family(file: Path) -> BenchFamily:
    path = str(file)
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError("too-large", f"the file is larger than {MAX_FILE_BYTES >> 20} MiB", "shorten it", path=path)
    document = parse_user_document(decode_text(file.read_bytes(), path), "bench", path)
    fields = document.value
    project = None
    if "project" in fields:
        project = (file.parent / fields["project"]).resolve()
        if not project.is_dir() or file.parent.resolve() not in project.parents:
            problem = f'"{fields["project"]}" is not a directory next to this file'
            raise InputError(
                "bad-project",
                problem,
                "set `project` to such a directory",
                path=path,
                line=document.get_line("project"),
            )
    tasks = tuple(_parse_tasks(document, path))
    raise_if_blocking((finding for task in tasks for finding in find_invalid_checks(task.guard)), ExitCode.INPUT_ERROR)
    return BenchFamily(
        file.stem, fields["rounds"], fields.get("tries", 3), fields.get("audit_every", 10), project, tasks
    )


def _parse_tasks(document: ParsedDocument, path: str) -> Iterator[BenchTask]:
    round_count = document.value["rounds"]
    used_slots: set[tuple[str, int]] = set()
    for index, task in enumerate(document.value["tasks"]):
        rounds = range(task.get("from", 1), min(task.get("until", round_count), round_count) + 1)
        slots = {(task["id"], number) for number in rounds}
        if not slots or slots & used_slots:
            problem = f"{task['id']} is in one round twice" if slots else f"{task['id']} is in none of the rounds"
            raise InputError(
                "bad-rounds", problem, "fix `from` and `until`", path=path, line=document.get_line("tasks", index)
            )
        used_slots |= slots
        fields = {"prompt": task["prompt"], "expect": task["expect"]}
        checks = tuple(
            Check(kind, value, document.get_line("tasks", index, "expect", position))
            for position, item in enumerate(task["expect"])
            for kind, value in item.items()
        )
        guard = Guard(task["id"], "main", path, hash_json(fields), task["prompt"], checks)
        yield BenchTask(task["id"], rounds, task["lesson"], guard, fields)


@contextlib.contextmanager
def create_temporary_project(
    agent: str, policy: Mapping[str, Any], project_directory: Path | None
) -> Iterator[Snapshot]:
    """Yield a snapshot of a new repository with a copy of `project_directory`, capkit set up, and a temporary
    signing key.
    """
    with (
        _unset_git_variables(),
        tempfile.TemporaryDirectory(prefix="capkit-bench-", ignore_cleanup_errors=True) as directory,
    ):
        root, key = Path(directory, "project"), Path(directory, "key")
        root.mkdir()
        if project_directory:
            _copy_project(project_directory, root)
        config = {
            "format": CONFIG_FORMAT,
            "agents": [agent],
            "targets": list(select_default_targets([agent])),
            "policy": dict(policy),
        }
        (root / CONFIG_FILE).write_text(dump_yaml(config), encoding="utf-8")
        repository = TemporaryRepository(root)
        repository.initialize(_GIT_CONFIG | {"core.hooksPath": str(Path(directory, "no-hooks"))})
        repository.commit_all("Start")
        key_format = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
        key.touch(0o600)
        key.write_bytes(ed25519.Ed25519PrivateKey.generate().private_bytes(*key_format))
        repo = Repository.discover(root)
        initialize_repository(repo, key=str(key), agents=(), hooks=False, commit=True)
        yield Snapshot.from_working_tree(repo)


@contextlib.contextmanager
def _unset_git_variables() -> Iterator[None]:
    """Unset the `GIT_*` variables, which under a hook would direct every Git command to the user's repository."""
    saved = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("GIT_")}
    try:
        yield
    finally:
        os.environ.update(saved)


def _copy_project(source: Path, root: Path) -> None:
    """Copy `source` to `root` without its library. Symlinks are not followed, so no outside file is read."""

    def list_ignored(directory: str, _names: list[str]) -> list[str]:
        return [".git", *((CONFIG_FILE, CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY) if Path(directory) == source else ())]

    shutil.copytree(source, root, symlinks=True, ignore=list_ignored, dirs_exist_ok=True)
