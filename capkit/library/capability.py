"""The data model of a capability, and the parsers of its files.

A capability is a directory with a contract (the front matter of CAPABILITY.md), the text that agents receive,
guards (its test cases) and bundled files. A receipt records one incident that justifies it.
"""

import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from capkit.documents.encoding import decode_text, find_front_matter
from capkit.documents.schema import find_closest_match
from capkit.documents.typos import parse_user_document
from capkit.documents.yaml_parser import ParsedDocument, dump_yaml
from capkit.errors import InputError
from capkit.git.tree import FILE, Blob, File
from capkit.library.layout import (
    CONTRACT_FILE,
    GUARDS_DIRECTORY,
    get_capability_directory,
    get_task_path,
    is_safe_relative_path,
)
from capkit.storage import hash_json

if TYPE_CHECKING:
    from capkit.library.contract import Contract, EdgeKind, ReceiptRecord
else:
    # msgspec reads `Capability`'s annotations to decode the cache, and would drop and reorder the keys of a TypedDict.
    Contract = Mapping[str, Any]

RECEIPT_KINDS = ("failed-check", "correction", "rejected-review", "revert", "rediscovery")

_COMMIT = re.compile(r"(?=\d*[a-f])[0-9a-f]{7,64}")

DRAFT_MARK_LENGTH = 12

_REPLAY_KEYS = frozenset(("prompt", "workspace", "timeout", "commit", "hidden_files", "solution"))
_TASK_KEYS = ("prompt", "commit", "workspace", "timeout", "when")
# These keys describe a guard, and change none of its trials.
_ANNOTATION_KEYS = ("draft", "covers", "examples")

# In ascending order of authority.
AUTHORITIES = ("evidence", "advice", "instruction", "routing", "constraint")

SCOPES = ("ephemeral", "personal", "project", "organization", "ecosystem")
PRIVATE_SCOPES = SCOPES[:2]


@dataclass(frozen=True, slots=True)
class Receipt:
    kind: str
    source: str
    note: str
    pattern: str

    @classmethod
    def from_record(cls, item: ReceiptRecord) -> Receipt:
        """Build a receipt from its representation in a ledger entry."""
        return cls(item["kind"], item["source"], item["note"], item["pattern"])

    def to_record(self) -> ReceiptRecord:
        return {"kind": self.kind, "source": self.source, "note": self.note, "pattern": self.pattern}

    @property
    def sighting(self) -> str:
        """The normalized `source`, which identifies the incident regardless of case, spacing and URL scheme."""
        source = unicodedata.normalize("NFKC", self.source).casefold()
        visible = "".join(character for character in source if unicodedata.category(character) != "Cf")
        # A space between digits stays, or "run 1 23" would be "run 12 3".
        joined = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(visible.split()))
        source = re.sub(r"^(https?://(www\.)?|\./)", "", joined).rstrip("/.")
        return re.sub(r"^commit:?(?=[0-9a-f]{7,64}$)", "", source)


def deduplicate_receipts(receipts: Iterable[Receipt]) -> tuple[Receipt, ...]:
    """Return the first of `receipts` for each source. Abbreviated and full ids of a commit are one source."""
    keyed_receipts = [(receipt.sighting, receipt) for receipt in receipts]
    full_ids: dict[str, str] = {}
    for source in sorted(
        {source for source, _ in keyed_receipts if _COMMIT.fullmatch(source)}, key=lambda id: (len(id), id)
    ):
        full_ids |= {source[:length]: source for length in range(7, len(source) + 1)}
    unique_receipts: dict[str, Receipt] = {}
    for source, receipt in keyed_receipts:
        unique_receipts.setdefault(full_ids.get(source, source), receipt)
    return tuple(unique_receipts.values())


@dataclass(frozen=True, slots=True)
class Check:
    kind: str
    value: Any
    line: int = 1


def list_leaf_checks(checks: Iterable[Check]) -> list[Check]:
    """Return `checks` with each `not` and `any_of` replaced by the checks inside it, at any depth."""
    return [Check(*leaf, check.line) for check in checks for leaf in iter_leaf_checks(check.kind, check.value)]


def iter_leaf_checks(kind: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the kind and value of the check itself or, for `not` and `any_of`, of each check inside it."""
    if kind not in ("not", "any_of"):
        yield kind, value
        return
    for item in [value] if kind == "not" else value:
        for nested_kind, nested_value in item.items():
            yield from iter_leaf_checks(nested_kind, nested_value)


@dataclass(frozen=True, slots=True)
class SharedTask:
    """A task file that guards refer to by name."""

    blob: Blob
    data: bytes


@dataclass(frozen=True, slots=True, eq=False)
class Guard:
    capability: str
    name: str
    path: str
    # A hash of the guard's values and data files. It excludes the name, comments, formatting and `covers`.
    digest: str
    prompt: str
    expect: tuple[Check, ...]
    kind: Literal["guard", "counterexample", "trigger", "monitor"] = "guard"
    workspace: str = "repo"
    selected: bool = True
    timeout: int | float | None = None
    # A model wrote it, and no person has edited or accepted it.
    is_draft: bool = False
    # Quotations of the sentences, and paths of the bundled files, that it tests.
    covers: tuple[str, ...] = ()
    covers_all: bool = False
    # It has `covers: []`, so it does not cover even the only sentence of its capability.
    covers_nothing: bool = False
    covers_line: int = 1
    # The rule applies to a run only if these checks hold.
    when: tuple[Check, ...] = ()
    # The name of the shared task that supplies its prompt, and how many of the first `when` checks are that task's.
    task: str = ""
    task_check_count: int = 0
    # Recorded actions: the checks must fail those under "mistake", and pass those under "fix".
    examples: Mapping[str, list[dict[str, str]]] = field(default_factory=dict)
    # Equal for fixtures with equal files, wherever they are stored. Empty if there is no fixture.
    fixture_digest: str = ""
    # The revision that the task starts from, or "" for the tree under test.
    commit: str = ""
    # Copied into the workspace after the agent finishes, by path.
    hidden_files: Mapping[str, File] = field(default_factory=dict)
    # A patch that must pass the checks which the untouched workspace fails.
    solution: bytes = b""
    # The files and directories of the capability that hold the fixture, the hidden files and the solution.
    data_paths: tuple[str, ...] = ()

    def has_data_file(self, name: str) -> bool:
        """Return whether `name`, relative to the capability's directory, is at or under one of `data_paths`."""
        return any(f"{name}/".startswith(f"{path}/") for path in self.data_paths)

    @property
    def fixture(self) -> str | None:
        """The fixture directory relative to the capability's directory, or None if the guard has no fixture."""
        return None if self.workspace in ("repo", "empty") else self.workspace

    @property
    def own_when(self) -> tuple[Check, ...]:
        """The checks of `when` that are about the rule, without those of the shared task."""
        return self.when[self.task_check_count :]

    @property
    def leaf_checks(self) -> list[Check]:
        """Every check of `when` and `expect`, including those inside `not` and `any_of`."""
        return list_leaf_checks([*self.when, *self.expect])

    @property
    def runs_task(self) -> bool:
        """Whether the agent performs `prompt` as a task. A trigger guard only tests which skill the agent selects."""
        return self.kind != "trigger"

    @property
    def needs_judge(self) -> bool:
        return any(check.kind == "judge" for check in self.leaf_checks)


def remove_covers(data: bytes, path: str) -> bytes:
    """Return the guard file `data` without `covers`, which is valid only for the capability that declared it."""
    fields = parse_user_document(decode_text(data, path), "guard", path).value
    if "covers" not in fields:
        return data
    return dump_yaml({key: value for key, value in fields.items() if key != "covers"}).encode()


@functools.lru_cache(maxsize=64)
def parse_task(data: bytes, path: str) -> Mapping[str, Any]:
    """Return the fields of the shared task file `data`."""
    document = parse_user_document(decode_text(data, path), "guard", path)
    for key in (key for key in document.value if key not in _TASK_KEYS):
        fix = f"move it to the guard; a task has only {', '.join(_TASK_KEYS)}"
        raise InputError("unknown-key", f'a task takes no "{key}"', fix, path=path, line=document.get_line(key))
    if document.value.get("workspace", "repo") not in ("repo", "empty"):
        problem, fix = "a shared task cannot have a fixture", "write `repo` or `empty`, or move it to the guard"
        raise InputError("bad-fixture", problem, fix, path=path, line=document.get_line("workspace"))
    return frozendict(document.value)


def _resolve_task(document: ParsedDocument, path: str, tasks: Mapping[str, SharedTask]) -> dict[str, Any]:
    """Return the fields of the guard `document`, with its `task` key replaced by the fields of that task."""
    fields = dict(document.value)
    if (name := fields.pop("task", None)) is None:
        return fields
    if name not in tasks:
        suggestion = find_closest_match(name, tasks)
        fix = f'write "{suggestion}"' if suggestion else "add that file, or write the `prompt` here"
        problem = f"there is no task file {get_task_path(name)}"
        raise InputError("unknown-task", problem, fix, path=path, line=document.get_line("task"))
    task = parse_task(tasks[name].data, get_task_path(name))
    for key in sorted(task.keys() & fields.keys() - {"when"}):
        problem, fix = f'the task {name} already sets "{key}"', "remove that key, or remove `task`"
        raise InputError("bad-value", problem, fix, path=path, line=document.get_line(key))
    when = [*task.get("when", ()), *fields.get("when", ())]
    return {**task, **fields, **({"when": when} if when else {})}


def inline_task(guard: Guard, data: bytes, tasks: Mapping[str, SharedTask]) -> bytes:
    """Return the file `data` of `guard` with its task written out, for use outside this library."""
    fields = _resolve_task(parse_user_document(decode_text(data, guard.path), "guard", guard.path), guard.path, tasks)
    return dump_yaml(fields | ({"draft": True} if guard.is_draft else {})).encode()


def compute_draft_mark(fields: Mapping[str, Any], fixture: Mapping[str, str] = frozendict()) -> str:
    """Hash a guard's own `fields`. A shared task is left out, so that editing it accepts none of its drafts."""
    return hash_json([_remove_annotations(fields), dict(fixture)])[:DRAFT_MARK_LENGTH]


def _remove_annotations(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _ANNOTATION_KEYS}


def parse_guard(
    capability_id: str,
    file: str,
    data: bytes,
    file_digests: Mapping[str, str],
    *,
    path: str = "",
    tasks: Mapping[str, SharedTask] = frozendict(),
    files: Mapping[str, File] = frozendict(),
) -> Guard:
    """Parse the guard in `data`. `file` and the keys of `file_digests` are relative to the capability's directory.

    `path` is the location for findings, if the guard is stored outside that directory. `files` are the
    capability's files, which `hidden_files` and `solution` may name.
    """
    path = path or f"{get_capability_directory(capability_id)}/{file}"
    document = parse_user_document(decode_text(data, path), "guard", path)
    definition = _remove_annotations(_resolve_task(document, path, tasks))
    fields = dict(definition)
    if "expect" not in fields and fields.get("kind") != "trigger":
        fix = "add `expect:` with a check below it, such as `- contains: make check`"
        raise InputError("missing-key", '"expect" is missing', fix, path=path)
    if fields.get("kind") == "monitor" and (unused_keys := fields.keys() & _REPLAY_KEYS):
        problem = f'a monitor is never replayed, so it takes no "{min(unused_keys)}"'
        fix = "remove that key, or remove `kind: monitor`"
        raise InputError("bad-value", problem, fix, path=path, line=document.get_line(min(unused_keys)))
    fields.setdefault("prompt", "")
    task_items = fields.get("when", [])[: len(fields.get("when", ())) - len(document.value.get("when", ()))]
    for key in ("when", "expect"):
        fields[key] = tuple(
            Check(kind, value, document.get_line(key, index, kind))
            for index, item in enumerate(document.value.get(key, ()))
            for kind, value in item.items()
        )
    task_checks = [Check(kind, value, document.get_line("task")) for item in task_items for kind, value in item.items()]
    fields |= {"when": (*task_checks, *fields["when"]), "task_check_count": len(task_checks)}
    fields |= {key: document.value[key] for key in ("task", "examples") if key in document.value}
    fields |= _read_data_fields(fields, document, path, file_digests, files)
    data_prefixes = tuple(f"{data_path}/" for data_path in fields["data_paths"])
    fixture = {name: file_digest for name, file_digest in file_digests.items() if f"{name}/".startswith(data_prefixes)}
    if fields.get("workspace", "repo") not in ("repo", "empty"):
        prefix = data_prefixes[0]
        fields["fixture_digest"] = hash_json(
            {name.removeprefix(prefix): fixture[name] for name in fixture if name.startswith(prefix)}
        )
    name = posixpath.splitext(posixpath.basename(file))[0]
    digest = hash_json([definition, fixture])
    mark = str(document.value.get("draft", "")).lower()
    is_draft = bool(mark) and mark in ("true", "yes", compute_draft_mark(document.value, fixture))
    fields["covers_nothing"] = document.value.get("covers") == []
    if covers := document.value.get("covers"):
        quotations = (covers,) if isinstance(covers, str) else tuple(covers)
        fields |= {"covers_all": True} if covers == "all" else {"covers": quotations}
        fields["covers_line"] = document.get_line("covers")
    return Guard(capability_id, name, path, digest, is_draft=is_draft, **fields)


def _read_data_fields(
    fields: Mapping[str, Any], document: ParsedDocument, path: str, names: Collection[str], files: Mapping[str, File]
) -> dict[str, Any]:
    """Return the `Guard` fields that `fields` take from the capability's `files`, whose paths are `names`."""
    workspace = fields.get("workspace", "repo")
    if "commit" in fields and workspace != "repo":
        problem = f'"commit" selects a revision of the repository, but the workspace is "{workspace}"'
        raise InputError("bad-value", problem, "remove one of the keys", path=path, line=document.get_line("commit"))
    if "commit" in fields and (fields["commit"].startswith("^") or not fields["commit"].isprintable()):
        problem, fix = f'"commit" is {fields["commit"]!r}, which is not a revision', "write the full id of a commit"
        raise InputError("bad-value", problem, fix, path=path, line=document.get_line("commit"))
    readers: dict[str, Callable[[Any], tuple[Any, str]]] = {
        "workspace": lambda value: _find_fixture(value, names),
        "hidden_files": lambda value: _read_hidden_files(value, files),
        "solution": lambda value: _read_solution(value, files),
    }
    values: dict[str, Any] = {"data_paths": ()}
    for key in (key for key in readers if key in fields):
        line = document.get_line(key)
        try:
            values[key], data_path = readers[key](fields[key])
        except InputError as error:
            finding = error.findings[0]
            raise InputError(finding.rule, finding.problem, finding.fix, path=path, line=line) from error
        if any(f"{data_path}/".startswith(f"{directory}/") for directory in values["data_paths"]):
            problem = f'"{data_path}" is inside a directory that is copied into the workspace'
            raise InputError("bad-fixture", problem, "move it beside that directory", path=path, line=line)
        values["data_paths"] += (data_path,) if data_path else ()
    return values


def _find_fixture(workspace: str, names: Collection[str]) -> tuple[str, str]:
    """Return the normalized `workspace`, and the directory of `names` that it selects, if it is a fixture."""
    if workspace in ("repo", "empty"):
        return workspace, ""
    directory = posixpath.normpath(workspace.replace("\\", "/"))
    if directory == GUARDS_DIRECTORY or not any(name.startswith(f"{directory}/") for name in names):
        problem = f'workspace "{directory}" is not a fixture directory inside the capability'
        fix = "write `repo`, `empty`, or a directory such as `fixtures/app` with a file that Git does not ignore"
        raise InputError("bad-fixture", problem, fix)
    return directory, directory


def _read_hidden_files(value: str | Mapping[str, str], files: Mapping[str, File]) -> tuple[dict[str, File], str]:
    """Return the files that `value` describes, by workspace path, and the directory of `files` that holds them."""
    if not isinstance(value, str):
        for path in (path for path in value if not is_safe_relative_path(path)):
            fix = "write a path relative to the repository root, outside .git"
            raise InputError("bad-path", f'the hidden file "{path}" is outside the workspace', fix)
        hidden_files = {posixpath.normpath(path): File(FILE, text.encode()) for path, text in value.items()}
        for path in (path for path in hidden_files if any(other.startswith(f"{path}/") for other in hidden_files)):
            raise InputError("bad-path", f'the hidden file "{path}" is also the directory of another', "rename one")
        return hidden_files, ""
    directory = posixpath.normpath(value.replace("\\", "/"))
    prefix = f"{directory}/"
    hidden_files = {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}
    if not hidden_files or directory == GUARDS_DIRECTORY:
        fix = "name a directory such as `hidden`, whose file hidden/tests/test_a.py is copied to tests/test_a.py"
        raise InputError("bad-fixture", f'hidden_files "{directory}" is not a directory inside the capability', fix)
    return hidden_files, directory


def _read_solution(value: str, files: Mapping[str, File]) -> tuple[bytes, str]:
    """Return the patch that `value` is or names, and its name in `files` if it is a file."""
    if "\n" in value.strip():
        return value.removesuffix("\n").encode() + b"\n", ""
    name = posixpath.normpath(value.strip().replace("\\", "/"))
    if name == CONTRACT_FILE or name not in files or not files[name].content.strip():
        fix = "save the output of `git diff` in the capability's directory, or write the patch after `solution: |`"
        raise InputError("bad-solution", f'solution "{name}" is not a patch file inside the capability', fix)
    return files[name].content, name


@dataclass(frozen=True, slots=True, eq=False)
class Capability:
    id: str
    digest: str
    # The validated front matter.
    contract: Contract
    text: str
    # The guards that can be replayed: all but the monitors.
    guards: tuple[Guard, ...] = ()
    # Every file of the capability, by path relative to its directory.
    files: Mapping[str, Blob] = field(default_factory=dict)
    # The line of each top-level key of the contract, and under "" the first line of the text.
    lines: Mapping[str, int] = field(default_factory=dict)
    # The directory of a personal or ephemeral capability, which is outside capabilities/.
    parent_directory: str = ""
    # Evaluated on recorded sessions only. They are no evidence for admission or retirement.
    monitors: tuple[Guard, ...] = ()
    # Whether a blank line, which `text` excludes, follows the front matter.
    has_blank_line: bool = False
    # The hash of its files, if they are a correction of the recorded version. `digest` is then that version's.
    corrected_digest: str = ""

    @property
    def is_corrected(self) -> bool:
        return bool(self.corrected_digest)

    @property
    def file_digest(self) -> str:
        """The hash of its files as they are. Use it, and not `digest`, in a cache key."""
        return self.corrected_digest or self.digest

    # The shared tasks that its guards refer to, by name. They are part of `digest`.
    tasks: Mapping[str, SharedTask] = field(default_factory=dict)

    @property
    def directory(self) -> str:
        return self.parent_directory or get_capability_directory(self.id)

    @property
    def path(self) -> str:
        return f"{self.directory}/{CONTRACT_FILE}"

    @property
    def task_files(self) -> dict[str, Blob]:
        return {get_task_path(name): task.blob for name, task in self.tasks.items()}

    @property
    def repository_files(self) -> dict[str, Blob]:
        """Every file that `digest` covers, by path from the repository root."""
        return {f"{self.directory}/{name}": blob for name, blob in self.files.items()} | self.task_files

    @property
    def goal(self) -> str:
        return self.contract["goal"]

    @property
    def form(self) -> str:
        return self.contract.get("form", "rule")

    @property
    def authority(self) -> str:
        return self.contract.get("authority", "instruction")

    @property
    def scope(self) -> str:
        return self.contract.get("scope", "project")

    @property
    def load(self) -> str:
        return self.contract.get("load", "always")

    @property
    def is_commitment(self) -> bool:
        return self.contract.get("retention") == "commitment"

    @property
    def reaches_agents(self) -> bool:
        return self.authority != "evidence"

    @property
    def has_draft_guard(self) -> bool:
        return any(guard.is_draft for guard in self.guards)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.contract.get("preconditions", {}).get("paths", ()))

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.id, *self.contract.get("evidence", {}).get("patterns", ()))

    @property
    def inline_receipts(self) -> tuple[Receipt, ...]:
        return tuple(Receipt(**item, pattern=self.id) for item in self.contract.get("evidence", {}).get("receipts", ()))

    @property
    def bundled_files(self) -> dict[str, Blob]:
        """The files that agents receive with the text: all except the contract, the guards and their data."""
        excluded_prefixes = (
            f"{GUARDS_DIRECTORY}/",
            *(f"{path}/" for guard in self.guards for path in guard.data_paths),
        )
        return {
            name: blob
            for name, blob in self.files.items()
            if name != CONTRACT_FILE and not f"{name}/".startswith(excluded_prefixes)
        }

    def get_edges(self, kind: EdgeKind) -> tuple[str, ...]:
        return tuple(self.contract.get(kind, ()))

    def get_guards(self, kind: str) -> tuple[Guard, ...]:
        return tuple(guard for guard in self.guards if guard.kind == kind)

    def get_line(self, key: str = "") -> int:
        return self.lines.get(key, 1)


def parse_contract(data: bytes, path: str) -> tuple[ParsedDocument, str, int]:
    """Return the front matter of the CAPABILITY.md in `data`, the text after it, and the first line of that text."""
    source = decode_text(data, path)
    front_matter = find_front_matter(source)
    if front_matter is None and "---\r" in source:
        raise InputError("line-ends", "lines end in a lone carriage return", "save it with LF or CRLF", path=path)
    if front_matter is None:
        fix = "start the file, in UTF-8, with three lines: `---` (three hyphens), `goal: what this is for`, `---`"
        raise InputError("no-front-matter", "the front matter is missing or never closed", fix, path=path)
    contract = parse_user_document(front_matter.yaml, "capability", path, first_line=front_matter.yaml_line)
    # mdformat drops the final line break of a block scalar that ends the front matter.
    origin = contract.value.get("origin", {})
    if "front_matter" in origin:
        origin["front_matter"] = origin["front_matter"].removesuffix("\n") + "\n"
    if "headings" in origin:
        origin["headings"] = {key: text.removesuffix("\n") + "\n" for key, text in origin["headings"].items()}
    text = source.removeprefix(front_matter.source).removeprefix("\n")
    return contract, text, source.count("\n", 0, len(source) - len(text)) + 1


def render_contract(contract: Contract, text: str) -> bytes:
    """Return a CAPABILITY.md. Markdown formatters require the blank line, which `parse_contract` removes."""
    return f"---\n{dump_yaml(dict(contract))}---\n{text and f'\n{text}'}".encode()
