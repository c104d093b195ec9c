"""Check that capabilities reach agents as they were written and tested.

The checks cover a capability's text and contract, the sizes above which agents silently drop instructions, and
whether the generated files match the build's output.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, filterfalse
from typing import NamedTuple

from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.errors import CapkitError, Finding
from capkit.git.tree import Tree
from capkit.instructions.build import BuildPlan, FileChange
from capkit.instructions.bypass import get_file_reach
from capkit.instructions.discovery import CODEX_SETTINGS, parse_settings_table
from capkit.instructions.front_matter import (
    MAX_DESCRIPTION_LENGTH,
    SKILL_FILE,
    get_load_scope,
    get_skill_description,
    split_front_matter,
)
from capkit.instructions.locations import (
    ImportMention,
    exclude_code_mentions,
    find_mentions,
    get_file_kind,
    is_prose_file,
    is_writable_path,
    resolve_import_target,
    resolve_symlinks,
)
from capkit.instructions.markers import find_capkit_markers, remove_markers, split_lines
from capkit.instructions.render import MANIFEST_FILE
from capkit.instructions.targets import AGENTS_FILE, AGENTS_OVERRIDE_FILE, CLAUDE_FILE
from capkit.library.capability import Capability
from capkit.library.config import Config
from capkit.library.layout import get_capability_directory, is_editor_artifact, is_portable_path
from capkit.state.snapshot import REMOVED_STATES, Snapshot

# Any other `@` target is a user, package or decorator, unless the repository has a file of that name.
_FILE_LIKE_TARGET = re.compile(r"(?i)^(?:~?/|\.\.?/)[^/]|\.(?:md|mdc|mdx|markdown|txt|rst)\Z")
_MAX_BRACES = 3

CODEX_MAX_BYTES = 32 * 1024
CLAUDE_MAX_BYTES = 4 * 1024 * 1024


def lint_capability(capability: Capability, tree: Tree) -> list[Finding]:
    """Report anything that prevents `capability` from being built into `tree` as written."""
    return [*lint_content(capability), *lint_file_references(capability, tree)]


def lint_content(capability: Capability) -> list[Finding]:
    """Return the findings of `lint_capability` that depend only on the files of `capability`."""
    if not capability.reaches_agents:
        return []
    scope_findings = () if "origin" in capability.contract else _lint_load_scope(capability)
    return [*_lint_text(capability), *_lint_file_names(capability), *scope_findings]


def lint_file_references(capability: Capability, tree: Tree) -> list[Finding]:
    """Return the findings of `lint_capability` that also depend on the other files of `tree`."""
    if not capability.reaches_agents:
        return []
    # The gate checks the imports of an imported capability, because it knows what agents loaded before.
    return list((_lint_origin if "origin" in capability.contract else _lint_imports)(capability, tree))


def _lint_text(capability: Capability) -> Iterator[Finding]:
    if not capability.text.strip() and not capability.contract.get("origin", {}).get("front_matter"):
        fix = "write what the agent should read below the closing `---`"
        yield Finding(capability.path, capability.get_line(), "empty-text", "the capability has no text", fix)
    if "<!-- capkit" in capability.text and (markers := find_capkit_markers(split_lines(capability.text))):
        line, fix = (
            capability.get_line() + min(markers),
            "remove the line, or put it in a code block if it is an example",
        )
        yield Finding(capability.path, line, "marker-in-text", "the text contains one of capkit's marker comments", fix)


def _lint_file_names(capability: Capability) -> Iterator[Finding]:
    for name in capability.bundled_files:
        if (
            name.lower() == SKILL_FILE.lower()
            or posixpath.basename(name) == MANIFEST_FILE
            or not is_writable_path(f"x/{name}")
        ):
            problem = "build cannot copy a file of this name"
            yield Finding(f"{capability.directory}/{name}", 1, "reserved-name", problem, "rename it")
    for name in filter(is_editor_artifact, capability.files):
        problem = "Git tracks this editor or system file, so it is part of the capability"
        yield Finding(f"{capability.directory}/{name}", 1, "clutter", problem, "`git rm` it", "note")
    paths = (f"{capability.directory}/{name}" for name in capability.files)
    if path := next(filterfalse(is_portable_path, paths), None):
        problem = "this name is invalid on Windows, so the repository cannot be checked out there"
        yield Finding(path, 1, "not-portable", problem, "rename the file or its directory", "note")


def _lint_load_scope(capability: Capability) -> Iterator[Finding]:
    if capability.load == "paths" and not capability.paths:
        fix = "list globs under `preconditions:` `paths:`, or write `load: always`"
        yield Finding(capability.path, capability.get_line("load"), "no-paths", "`load: paths` names no paths", fix)
    for glob in capability.paths if capability.load != "always" else ():
        if re.search(r"[\n`]|\d\.\.\d|^/|(^|/)\.\./", glob) or glob.count("{") > _MAX_BRACES:
            fix = f"write one line relative to the repository's root, with at most {_MAX_BRACES} lists in braces"
            problem = f'"{glob}" is not a glob that agents can use'
            yield Finding(capability.path, capability.get_line("preconditions"), "bad-glob", problem, fix)
    if capability.load == "on-demand" and len(get_skill_description(capability)) > MAX_DESCRIPTION_LENGTH:
        problem = f"goal and triggers make a skill description of over {MAX_DESCRIPTION_LENGTH:,} characters"
        yield Finding(capability.path, capability.get_line("goal"), "long-description", problem, "shorten them")


def _lint_imports(capability: Capability, tree: Tree) -> Iterator[Finding]:
    if "@" not in capability.text:
        return
    bundle = replace(tree, files=capability.bundled_files)
    pending, seen = [("", capability.text)], set()
    while pending:
        name, text = pending.pop()
        external_mentions: list[ImportMention] = []
        for mention in find_mentions(text):
            bundled_path = resolve_import_target(bundle, name, mention.target)
            importers = ("", capability.path)
            is_file = _FILE_LIKE_TARGET.search(mention.target) or any(
                resolve_import_target(tree, importer, mention.target) for importer in importers
            )
            if bundled_path is None and is_file:
                external_mentions.append(mention)
            elif bundled_path and bundled_path not in seen:
                seen.add(bundled_path)
                pending.append((bundled_path, normalize_newlines(decode_lossless(bundle.read(bundled_path)))))
        path, first_line = (f"{capability.directory}/{name}", 1) if name else (capability.path, capability.get_line())
        for mention in exclude_code_mentions(text, external_mentions):
            problem = f"@{mention.target} imports a file that is not bundled with the capability, so no guard covers it"
            fix = f"copy the file into {capability.directory}/, or put the path in backticks to only name it"
            yield Finding(path, first_line + mention.line - 1, "outside-import", problem, fix)


def _lint_origin(capability: Capability, tree: Tree) -> Iterator[Finding]:
    origin, line = capability.contract["origin"], capability.get_line("origin")
    name, front_matter = origin["file"], origin.get("front_matter", "")
    fix = "restore the imported `origin`, or delete it to build the capability for the configured targets"
    rendered = [front_matter, *origin.get("headings", {}).values()]
    if not is_writable_path(name) or not (get_file_kind(name) or is_prose_file(name)):
        yield Finding(
            capability.path, line, "bad-origin", f'"{name}" is not an instruction file of this repository', fix
        )
    elif split_front_matter(front_matter)[1] or any("<!-- capkit" in text for text in rendered):
        yield Finding(capability.path, line, "bad-origin", "the front matter or a heading contains other text", fix)
    elif get_file_kind(name) and (load_scope := get_load_scope(name, front_matter)) != (
        capability.load,
        capability.paths,
    ):
        # A symlink or an import can make the file load more widely than its own name does.
        if get_file_reach(tree, name) == (capability.load, capability.paths):
            return
        problem = f"it is built into {name}, which means `load: {load_scope.load}`"
        problem += f" for {', '.join(load_scope.paths)}" if load_scope.paths else " and no paths"
        fix = "restore `load` and `paths`, or delete `origin` to build the capability for the configured targets"
        yield Finding(capability.path, capability.get_line("load"), "bad-origin", problem, fix)


class _FileGroup(NamedTuple):
    """Files that an agent reads under one size limit, by real path."""

    files: Mapping[str, bytes]
    limit: int
    limit_description: str
    is_codex_limit: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))

    @property
    def text_length(self) -> int:
        return sum(len(word) for data in self.files.values() for word in remove_markers(decode_lossless(data)).split())


def check_size_limits(
    before: Snapshot, tree: Tree, config: Config, capabilities: Iterable[Capability]
) -> list[Finding]:
    """Report files that exceed an agent's size limit once `capabilities` are built into `tree`.

    Crossing a limit or adding text above one is an error. An excess that `before` already had is a note,
    and so is an excess over Codex's limit in a project that has no Codex agent and no Codex settings.
    """
    changes = BuildPlan(tree, config, capabilities).changes
    old = dict(_list_file_groups(before.tree, {}, get_codex_limit(before.tree)))
    # Trials in the gate run with the base's settings, so a higher limit applies only after it is merged.
    codex_limit = min(get_codex_limit(before.tree), get_codex_limit(tree))
    uses_codex = _has_codex_agent(config) or any(
        resolve_symlinks(version, CODEX_SETTINGS) in version.files for version in (before.tree, tree)
    )
    findings = []
    for path, group in _list_file_groups(tree, {path: change.content for path, change in changes.items()}, codex_limit):
        if group.size <= group.limit:
            continue
        problem = f"{group.limit_description} {group.limit:,} bytes, and this makes {group.size:,}"
        fix = "shorten or retire rules (`capkit audit`), or give long ones `load: on-demand`"
        is_preexisting = path in old and old[path].size > old[path].limit and group.text_length <= old[path].text_length
        is_note = is_preexisting or (group.is_codex_limit and not uses_codex)
        findings.append(Finding(path, 1, "size-limit", problem, fix, "note" if is_note else "error"))
    return findings


def _has_codex_agent(config: Config) -> bool:
    return any(agent.partition(":")[0] == "codex" for agent in config.agents)


def get_codex_limit(tree: Tree) -> int:
    """Return `project_doc_max_bytes` from the project's Codex settings, or Codex's default."""
    path = resolve_symlinks(tree, CODEX_SETTINGS)
    settings = parse_settings_table(CODEX_SETTINGS, tree.read(path)) if path and path in tree.files else None
    limit = (settings or {}).get("project_doc_max_bytes")
    return limit if type(limit) is int and limit >= 0 else CODEX_MAX_BYTES


def _list_file_groups(
    tree: Tree, changes: Mapping[str, bytes | None], codex_limit: int
) -> Iterator[tuple[str, _FileGroup]]:
    def read_content(name: str) -> dict[str, bytes]:
        path = resolve_symlinks(tree, name) or ""
        data = changes[path] if path in changes else path in tree.files and tree.read(path)
        return {path: data} if data else {}

    for name in sorted(
        name for name in {*tree.files, *changes} if name.endswith((AGENTS_FILE, AGENTS_OVERRIDE_FILE, CLAUDE_FILE))
    ):
        directory, file = posixpath.split(name)
        if file == CLAUDE_FILE and is_writable_path(name):
            yield name, _FileGroup(read_content(name), CLAUDE_MAX_BYTES, "Claude Code skips a file of over")
        elif file in (AGENTS_FILE, AGENTS_OVERRIDE_FILE) and is_writable_path(name):
            # Codex applies one limit to the files of all directories from the root to its working directory.
            chain: dict[str, bytes] = {}
            for ancestor in ["", *accumulate(f"{part}/" for part in directory.split("/") if part)]:
                chain |= read_content(ancestor + AGENTS_OVERRIDE_FILE) or read_content(ancestor + AGENTS_FILE)
            limit_description = f"Codex reads this file{' and those above it' if directory else ''} only up to"
            yield name, _FileGroup(chain, codex_limit, limit_description, is_codex_limit=True)


def check_generated_files(snapshot: Snapshot, *, strict: bool) -> list[Finding]:
    """Report generated files that differ from the build's output.

    Unless `strict`, the output of an edited capability may be outdated, so that unfinished work can be committed.
    """
    config, built = snapshot.config, snapshot.built
    try:
        plan = BuildPlan(snapshot.tree, config, built)
    except CapkitError as error:
        return list(error.findings)
    findings = [*plan.blocking_findings, *plan.overwrites, *plan.deletions]
    findings += find_unrecorded_text(snapshot, snapshot.tree, plan)
    reported = {finding.path for finding in findings}
    exempt_ids = set() if strict else {name for name, state in snapshot.states.items() if state == "edited"}
    for path, change in sorted(plan.changes.items()):
        if path not in reported and not change.is_optional and not change.ids <= exempt_ids:
            findings.append(_report_stale_file(path, change, path in snapshot.tree.files))
    return findings


def find_unrecorded_text(snapshot: Snapshot, tree: Tree, plan: BuildPlan) -> Iterator[Finding]:
    """Report each file of `tree` from which `plan` would remove text that no ledger entry has removed."""
    recorded_ids = {AGENTS_FILE, *(name for name, state in snapshot.states.items() if state != "candidate")}
    recorded_ids.update(
        name for name, recorded_state in snapshot.recorded_states.items() if recorded_state.state in REMOVED_STATES
    )
    for path, change in sorted(plan.changes.items()):
        if path in tree.files and (names := sorted(change.ids - recorded_ids)):
            problem = f"a build would delete the text of {_format_ids(names)}, which the ledger has not retired"
            if names[0] in snapshot.recorded_states:
                command = f"capkit retire {' '.join(names[:3])} --reason WHY"
                fix = f"restore {get_capability_directory(names[0])}, or run `{command}`"
            else:
                fix = "restore its ledger entry; --force on a build deletes the text and keeps a copy"
            yield Finding(path, change.line, "unrecorded-text", problem, fix)


def _format_ids(names: Sequence[str]) -> str:
    return f"{', '.join(names[:3])}{' and others' if names[3:] else ''}"


def _report_stale_file(path: str, change: FileChange, exists: bool) -> Finding:
    names = sorted(change.ids - {AGENTS_FILE})
    id_suffix = f" for {_format_ids(names)}" if names else ""
    if not exists:
        fix = "run `capkit build` and add the file to Git, with `git add -f` if Git ignores it"
        return Finding(path, 1, "stale-build", f"the generated file{id_suffix} is missing", fix)
    problem = f"the generated text{id_suffix} is not what `capkit build` writes"
    return Finding(path, change.line, "stale-build", problem, "run `capkit build` and commit the result")
