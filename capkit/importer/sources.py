"""Find the files to import, and verify that an import adds no instructions.

An inherited capability must consist of text that agents already loaded on the base branch, from the same file.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from capkit.errors import Finding, InputError
from capkit.instructions.alignment import is_same_file
from capkit.instructions.bypass import HandwrittenFiles, HandwrittenText
from capkit.instructions.discovery import InstructionFile, find_skill_files
from capkit.instructions.front_matter import LoadScope
from capkit.instructions.locations import (
    get_file_kind,
    is_prose_file,
    is_writable_path,
    list_transitive_imports,
    resolve_symlinks,
)
from capkit.instructions.render import trim_blank_lines
from capkit.instructions.splitter import is_id_derived_from
from capkit.library.capability import Capability
from capkit.library.layout import CONFIG_FILE, CONTRACT_FILE, GUARDS_DIRECTORY, matches_any_glob
from capkit.state.snapshot import Snapshot

# Retiring an imported capability deletes its text from its file, so these files are imported only when named.
_HUMAN_DOCUMENT = re.compile(r"(?i)(?:^|/)(?:readme|contributing|changelog|licen[cs]e|security|code_of_conduct)[^/]*\Z")
_PERSONAL_OR_VENDORED = re.compile(r"(?i)(?:^|/)(?:node_modules/|claude\.local\.md\Z)")
# The names under which agents load a file. At the root, the name of any tool's memory file counts too.
_STANDARD_NAME = re.compile(
    r"(?:^|/)(?:AGENTS(?:\.override)?\.md|CLAUDE(?:\.local)?\.md|GEMINI\.md|\.claude/rules/.+|\.cursor/rules/.+"
    r"|\.(?:agents|claude|codex|cursor|gemini|github|opencode)/skills?/.+)\Z"
    r"|^\.github/(?:copilot-instructions\.md\Z|instructions/)"
)
# The instruction files in these directories are the project's product or test data.
_SAMPLE_DIRECTORY = re.compile(
    r"(?i)(?:^|/)_*(?:examples?|samples?|templates?|fixtures?|testdata|vendor|third[-_]party)_*/(?:.*/)?"
    r"(?:\.[^/]+/|(?:AGENTS|CLAUDE|GEMINI)[^/]*\Z)"
)
_RESERVED_NAME = re.compile(rf"(?i){CONTRACT_FILE}\Z|{GUARDS_DIRECTORY}?/")

_NOT_INHERITED_FIX = "import only what the base branch has; new text needs receipts, a guard and `capkit admit`"


@dataclass(frozen=True, slots=True)
class ImportSource:
    file: InstructionFile
    load_scope: LoadScope
    # The path of each of a skill's other files, by name in the skill's directory.
    bundled_files: Mapping[str, str]


def find_import_sources(snapshot: Snapshot, paths: Sequence[str]) -> tuple[list[ImportSource], list[Finding]]:
    """Return the files to import under `paths` or in the standard locations, and findings for those skipped."""
    files = HandwrittenFiles(snapshot.tree)
    owners = find_skill_files({path: path for name, path in files.names.items() if name == path})
    explicit_paths = {resolve_symlinks(snapshot.tree, path) for path in paths}
    selected_paths = (
        {imported_path for path in paths for imported_path in _list_files_at(files, path)}
        if paths
        else files.instructions.keys()
    )
    selected_paths = {
        path
        for path in selected_paths
        if path in files.files and is_writable_path(path) and (path not in owners or get_file_kind(path) == "skill")
    }
    bundles: dict[str, dict[str, str]] = defaultdict(dict)
    for path, skill in owners.items():
        if path in files.files:
            bundles[skill][path.removeprefix(f"{posixpath.dirname(skill)}/")] = path
    origins = {item.contract.get("origin", {}).get("file") for item in snapshot.library.capabilities.values()}
    sources, findings = [], []
    if not paths and (other_paths := sorted(selected_paths - _list_standard_paths(files))):
        selected_paths.difference_update(other_paths)
        others = f" and {len(other_paths) - 1} more" if other_paths[1:] else ""
        problem = f"not imported: this file{others}, outside the locations from which agents load instructions"
        findings.append(Finding(other_paths[0], 1, "not-imported", problem, "name a path to import it", "note"))
    for path, text in files.read_texts(sorted(selected_paths)).items():
        file = files.files[path]
        is_generated = text.is_front_matter_generated
        lines = (line for number, line in enumerate(text.lines, 1) if number not in text.heading_numbers)
        if not any(map(str.strip, lines)) and (is_generated or not text.front_matter):
            continue
        if file.imported and (not is_prose_file(path) or get_file_kind(file.name) in ("skill", "prompt")):
            continue
        # A split rule file can receive more capabilities. Any other generated file belongs to a single capability.
        is_owned = is_generated and (file.kind == "skill" or path not in origins)
        if reason := next(
            _find_skip_reasons(snapshot, file, bundles[path], is_owned, is_named=path in explicit_paths), None
        ):
            findings.append(
                Finding(
                    path,
                    1,
                    "not-imported",
                    f"not imported: {reason[0]}",
                    reason[1],
                    "error" if path in explicit_paths else "note",
                )
            )
        else:
            sources.append(ImportSource(file, text.load_scope, bundles[path]))
    return sources, findings


def _list_standard_paths(files: HandwrittenFiles) -> set[str]:
    """Return the files that agents load from a standard location, by any name, import or setting."""

    def is_standard(name: str) -> bool:
        kind = get_file_kind(name)
        is_root_file = kind == "memory" and "/" not in name
        return (
            is_root_file or kind == "prompt" or bool(_STANDARD_NAME.search(name) and not _SAMPLE_DIRECTORY.search(name))
        )

    paths = {path for name, path in files.names.items() if get_file_kind(name) and is_standard(name)}
    return paths | {path for path, file in files.instructions.items() if file.imported and is_standard(file.name)}


def _list_files_at(files: HandwrittenFiles, path: str) -> set[str]:
    """Return the instruction files at or under `path`, and their imports."""
    names = [name for name in files.names if path in (".", name) or name.startswith(f"{path}/")]
    instruction_names = [name for name in names if files.names[name] in files.instructions]
    if not instruction_names and names:
        fix = "name a file such as AGENTS.md or a skill's directory; `capkit import` alone finds them all"
        raise InputError("not-instructions", "no agent loads instructions from here", fix, path=path)
    if not instruction_names:
        problem = "this is not a file of the repository: it is missing, Git ignores it, or it links to the outside"
        raise InputError("no-such-file", problem, "check the path; `git add -f` adds an ignored file", path=path)
    return {imported_path for name in instruction_names for imported_path in list_transitive_imports(files.tree, name)}


def _find_skip_reasons(
    snapshot: Snapshot, file: InstructionFile, bundled: Mapping[str, str], is_owned: bool, *, is_named: bool
) -> Iterator[tuple[str, str]]:
    """Yield a (problem, fix) pair for each reason not to import `file`."""
    path = file.path
    if matches_any_glob(path, snapshot.config.policy.unmanaged):
        yield "policy.unmanaged lists it", f"remove it from that list in {CONFIG_FILE} to import it"
    if file.kind == "prompt":
        yield (
            "capkit has no form for commands, subagents and other tools' rules",
            "it stays unchanged, and the gate checks edits to it",
        )
    if not get_file_kind(path) and not is_prose_file(path):
        yield f"{file.name} links to it, and it is not Markdown", "give it a name that ends in .md"
    if not is_named and _PERSONAL_OR_VENDORED.search(path):
        yield "it is personal, or a dependency's", f"run `capkit import {path}` to import it anyway"
    if not is_named and file.imported and _HUMAN_DOCUMENT.search(path):
        fix = f"run `capkit import {path}`, or list it under policy.unmanaged in {CONFIG_FILE} to keep editing it"
        yield f"{file.name} imports it, but it is written for people too", fix
    if is_owned:
        yield "text was added by hand to a file that capkit generates", "run `capkit sync`"
    if reserved := next(filter(_RESERVED_NAME.match, bundled), None):
        yield f"its file {reserved} has a name that is reserved in a capability", "rename that file"


def check_inherited(base: Snapshot, result: Snapshot, ids: Iterable[str]) -> list[Finding]:
    """Report each capability of `ids` in `result` that differs from the hand-written text of `base`."""
    before = HandwrittenFiles(base.tree)
    capabilities = [result.library.capabilities[name] for name in ids if name in result.library.capabilities]
    # The branch may correct what it imported.
    imported = result.find_recorded_versions(capability.id for capability in capabilities if capability.is_corrected)
    capabilities = [imported.get(capability.id, capability) for capability in capabilities]
    origins = {capability.id: capability.contract.get("origin", {}).get("file") for capability in capabilities}
    texts = before.read_texts(
        {path for path in origins.values() if path in before.files and path in before.instructions}
    )
    searchable = {path: _normalize_lines("\n".join(text.lines)) for path, text in texts.items()}
    findings = []
    for capability in capabilities:
        path = origins[capability.id]
        if path in texts:
            problems = [
                *_compare_text(capability, texts[path], searchable[path]),
                *_compare_bundled_files(capability, before, result),
            ]
        else:
            problems = [("origin", f"no agent loaded {path} on the base branch" if path else "it names no origin")]
        findings += [
            Finding(
                capability.path,
                capability.get_line(key),
                "not-inherited",
                f"{capability.id} is not inherited: {problem}",
                _NOT_INHERITED_FIX,
            )
            for key, problem in problems
        ]
    return findings


def _compare_text(capability: Capability, old: HandwrittenText, lines: str) -> Iterator[tuple[str, str]]:
    origin = capability.contract["origin"]
    path, headings = origin["file"], list(origin.get("headings", {}).values())
    if capability.text.strip() and _normalize_lines(capability.text) not in lines:
        yield "", f"the base's {path} does not contain this text"
    if origin.get("gap", "").strip() or any(_normalize_lines(heading) not in lines for heading in headings):
        yield "origin", f"the base's {path} does not contain its headings"
    if trim_blank_lines(origin.get("front_matter", "")) != trim_blank_lines(old.front_matter):
        yield "origin", f"its front matter differs from that of the base's {path}"
    if old.load_scope != (capability.load, capability.paths):
        yield "load", f"it would load at other times than the base's {path} did"
    # The ID can become the name of a skill, which agents read.
    if not is_id_derived_from(capability.id, [path, *headings, capability.text]):
        yield "", "its id has words that its text does not"


def _compare_bundled_files(
    capability: Capability, before: HandwrittenFiles, result: Snapshot
) -> Iterator[tuple[str, str]]:
    origin = capability.contract["origin"]["file"]
    for name, blob in capability.bundled_files.items():
        path = posixpath.join(posixpath.dirname(origin), name)
        old = before.tree.files[path] if path in before.files and get_file_kind(origin) == "skill" else None
        if old and old != blob and old.mode == blob.mode:
            # Git may have converted the line endings of the copy.
            contents = replace(result.tree, files={"old": old, "new": blob}).read_many(["old", "new"])
            old = blob if is_same_file(name, contents["old"], contents["new"]) else old
        if old != blob:
            yield "", f"its file {name} is not the base's {path}"


def _normalize_lines(text: str) -> str:
    """Normalize `text` so that a substring test matches only complete, consecutive lines."""
    return "\n" + "".join(f"{line.rstrip()}\n" for line in text.split("\n") if line.strip())
