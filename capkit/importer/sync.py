"""Take the edits that people made in instruction files back into the library.

An edit goes into its capability, a new rule becomes a candidate, and a deleted rule is retired. Whether an edit needs
evidence is for the hook and the gate to decide. Every line index in this module is zero-based.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Literal, cast

from capkit.admission.removal import retire_capabilities
from capkit.checks.references import correct_references
from capkit.documents.encoding import decode_lossless, encode_lossless, normalize_newlines
from capkit.errors import CapkitError, Finding, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.repository import Repository, find_merge_base, list_default_refs
from capkit.git.tree import Blob, Tree, read_commit_tree, read_head_tree
from capkit.importer.importer import (
    SectionConverter,
    format_headings,
    get_section_span,
    make_section,
    require_importable,
    trim_span,
)
from capkit.importer.sources import ImportSource, find_import_sources
from capkit.instructions.alignment import AlignedFile, Status, align_file, is_same_text
from capkit.instructions.build import BuildPlan
from capkit.instructions.bypass import find_moved_rules, find_new_lines
from capkit.instructions.discovery import find_instruction_files
from capkit.instructions.document import LIST_ITEM, rewrite_spans
from capkit.instructions.front_matter import get_load_scope
from capkit.instructions.history import get_output_history, write_journal
from capkit.instructions.inline import get_origin_file
from capkit.instructions.locations import get_file_kind, is_prose_file, resolve_symlinks
from capkit.instructions.markers import remove_markers
from capkit.instructions.render import trim_blank_lines
from capkit.instructions.splitter import LineSpan, Section
from capkit.instructions.writer import build_working_tree
from capkit.library.capability import Capability, render_contract
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, CONTRACT_FILE, get_capability_directory
from capkit.recording.commit import require_unchanged_files
from capkit.recording.writer import CommitResult, require_trusted_signer
from capkit.state.snapshot import Snapshot
from capkit.state.versions import iter_relocated_versions
from capkit.transaction import write_blobs
lazy from capkit.library.contract import Contract

# `corrected` needs no evidence, `shortened` needs an amendment, and `edited` and `added` need a guard.
type ChangeKind = Literal["corrected", "shortened", "edited", "added", "deleted", "reference"]

_SENTENCE_END = re.compile(r"[.!?。][\"')*_`]*\s*\Z")
_BULLET = re.compile(r"[-*+] ")


@dataclass(frozen=True, slots=True)
class SyncChange:
    # None for a reference that was corrected in hand-written text.
    id: str | None
    file: str
    line: int
    kind: ChangeKind


@dataclass(slots=True)
class SyncPlan:
    changes: list[SyncChange] = field(default_factory=list)
    # The files to write, capabilities first. None deletes a file.
    files: dict[str, Blob | None] = field(default_factory=dict)
    # The edits that cannot be taken. They stay in their files.
    findings: list[Finding] = field(default_factory=list)


def plan_sync(snapshot: Snapshot, base_revision: str | None = None) -> SyncPlan:
    """Plan the changes to the working tree `snapshot`. Only unreferenced Git objects are written.

    Text is new if the merge base with `base_revision` lacks it. That defaults to the default branch.
    """
    snapshot.require_valid_ledger()
    raise_if_blocking(snapshot.library.findings)
    planner = _SyncPlanner(snapshot, _read_base_trees(snapshot.repo, base_revision))
    return planner.plan()


def apply_sync(snapshot: Snapshot, plan: SyncPlan, *, commit: bool) -> CommitResult | None:
    """Write `plan`, retire the deleted capabilities and build. Whatever stops the last two is added to its findings."""
    repo, tree = snapshot.repo, snapshot.tree.with_changes(plan.files)
    if plan.files:
        require_unchanged_files(snapshot.tree, {path: snapshot.tree.files.get(path) for path in plan.files})
        write_blobs(repo, plan.files)
        build = BuildPlan(tree, snapshot.config, Snapshot(tree).built)
        write_journal(tree, build.export, build.changes.keys())
    # A build would only repeat these.
    if any(finding.rule != "unmanaged-text" for finding in plan.findings):
        return None
    deleted = {change.id: change.file for change in plan.changes if change.kind == "deleted" and change.id}
    try:
        if deleted:
            reason = f"Deleted from {', '.join(sorted(set(deleted.values()))[:5])}"
            return retire_capabilities(Snapshot.from_working_tree(repo), list(deleted), reason, commit=commit)
        plan.findings += build_working_tree(Snapshot.from_working_tree(repo)).notes
    except CapkitError as error:
        plan.findings += error.findings
        plan.changes = [change for change in plan.changes if change.kind != "deleted"]
    return None


def _read_base_trees(repo: Repository, base_revision: str | None) -> list[Tree]:
    """Return the trees whose text is accepted: the merge bases first, and then the branches that a merge may bring."""
    branches = [repo.resolve_commit(base_revision)] if base_revision else list_default_refs(repo)
    merge_bases = [find_merge_base(repo, branch, "HEAD") for branch in branches] if repo.find_commit("HEAD") else []
    commits = dict.fromkeys([*filter(None, merge_bases), *map(repo.resolve_commit, branches)])
    trees = [read_commit_tree(repo, commit) for commit in commits]
    # The branch that introduces capkit has no rules to keep to before that commit.
    return [tree for tree in trees if CONFIG_FILE in tree.files] or [read_head_tree(repo)]


class _SyncPlanner:
    def __init__(self, snapshot: Snapshot, bases: Sequence[Tree]) -> None:
        self._original, self._bases = snapshot, bases
        self._plan = SyncPlan()
        self._relocate_capabilities()
        unmarked = self._store_texts(self._list_unmarked_texts())
        self._snapshot = Snapshot(snapshot.tree.with_changes({**unmarked, **self._plan.files}))
        self._tree = self._snapshot.tree
        self._history = get_output_history(self._tree)
        self._used_ids = {*snapshot.states, *snapshot.library.unreadable}
        # The new version of each edited capability, and the first edit that made it.
        self._versions: dict[str, tuple[Capability, SyncChange]] = {}
        self._conflicting_ids: set[str] = set()
        self._instruction_changes: dict[str, Blob | None] = {}

    def plan(self) -> SyncPlan:
        relocated_paths = set(self._plan.files)
        paths = sorted({*self._history.fragments, *self._new_lines} & self._tree.files.keys())
        for path in self._tree.read_many(paths):
            try:
                self._sync_file(path)
            except CapkitError as error:
                self._plan.findings += error.findings
        self._sync_copies()
        self._find_deletions()
        for name in sorted(self._versions.keys() - self._conflicting_ids):
            self._store_version(*self._versions[name])
        self._plan.files |= self._instruction_changes
        result = self._correct_references(self._tree.with_changes(self._plan.files))
        self._plan.changes = [self._classify_change(result, change) for change in self._plan.changes]
        self._plan.changes.sort(key=lambda change: (change.file, change.line))
        if not self._plan.findings:
            self._plan.findings += self._report_remaining_text(result)
            remaining = self._find_moved_rules(result) if self._moved_rules else {}
            fix = "undo that; `capkit sync` records only a new heading or lead-in of an imported rule"
            self._plan.findings += (replace(finding, fix=fix) for finding in remaining.values())
        # Markers are removed from a file only together with other changes to it, or by the build.
        self._plan.files = {
            path: blob
            for path, blob in self._plan.files.items()
            if blob != self._tree.files.get(path) or path in relocated_paths
        }
        return self._plan

    def _relocate_capabilities(self) -> None:
        """Update the origin of each capability whose file moved with its directory."""
        snapshot = self._original
        for capability in (item for item in snapshot.built if get_origin_file(item) not in snapshot.tree.files):
            for version in iter_relocated_versions(capability, snapshot.renames.paths):
                if (path := version.contract["origin"]["file"]) in snapshot.tree.files:
                    contract = decode_lossless(render_contract(version.contract, version.text))
                    self._plan.files |= self._store_texts({version.path: contract})
                    line = version.contract["origin"]["position"]
                    self._plan.changes.append(SyncChange(version.id, path, line, "reference"))

    def _list_unmarked_texts(self) -> dict[str, str]:
        tree = self._original.tree
        contents = tree.read_many(get_output_history(tree).fragments.keys() & tree.files.keys())
        return {
            path: remove_markers(decode_lossless(data)) for path, data in contents.items() if b"<!-- capkit" in data
        }

    def _store_texts(self, texts: Mapping[str, str]) -> dict[str, Blob]:
        """Store `texts` as blobs, each with the mode that its path has in the working tree."""
        files = self._original.tree.files
        blobs = store_blobs(self._original.repo, {path: encode_lossless(text) for path, text in texts.items()})
        return {path: blob._replace(mode=files.get(path, blob).mode) for path, blob in blobs.items()}

    @cached_property
    def _new_lines(self) -> dict[str, set[int]]:
        return self._find_new_lines(self._snapshot)

    def _find_new_lines(self, snapshot: Snapshot) -> dict[str, set[int]]:
        """Return, by path, the indexes of the hand-written lines that no base has."""
        first, *others = (
            find_new_lines(Snapshot(base), snapshot, snapshot.config.policy.unmanaged) for base in self._bases
        )
        lines = {path: set(first[path]).intersection(*(other.get(path, ()) for other in others)) for path in first}
        return {path: {number - 1 for number in numbers} for path, numbers in lines.items() if numbers}

    @cached_property
    def _moved_rules(self) -> dict[tuple[str, str], Finding]:
        return self._find_moved_rules(self._snapshot)

    def _find_moved_rules(self, snapshot: Snapshot) -> dict[tuple[str, str], Finding]:
        """Return, by path and ID, the rules that no base has in their present context."""
        first, *others = (find_moved_rules(Snapshot(base), snapshot) for base in self._bases)
        return {key: finding for key, finding in first.items() if all(key in other for other in others)}

    @cached_property
    def _sources(self) -> dict[str, ImportSource]:
        """The files whose new text becomes candidates: those that an import with no path would take.

        A document that only became instructions through a new import or symlink keeps its text.
        """
        base, loaded_paths = self._bases[0], find_instruction_files(self._bases[0]) if self._new_lines else {}
        sources = find_import_sources(self._snapshot, [])[0] if self._new_lines else []
        return {
            path: source
            for source in sources
            if (path := source.file.path) in self._new_lines
            if path in loaded_paths or (get_file_kind(path) and path not in base.files)
        }

    def _sync_file(self, path: str) -> None:
        file, new_indexes = align_file(self._tree, path), self._new_lines.get(path, set())
        if not (file.expected or path in self._sources):
            return
        edited_ids = {name for name in file.spans.keys() & file.expected.keys() if self._is_edited(file, name)}
        moved_ids = {name for moved_path, name in self._moved_rules if moved_path == path}
        if not (edited_ids or moved_ids or new_indexes or file.is_front_matter_edited):
            return
        require_importable(path, self._tree.read(path))
        splitter = _NewTextSplitter(file, new_indexes)
        for name, span in splitter.spans.items():
            headings = splitter.get_headings(span)
            # The first capability under a new heading takes it, and that is enough to evaluate it.
            is_moved = name in moved_ids and new_indexes.isdisjoint(item.number - 1 for item in headings)
            is_moved |= splitter.take_new_headings(headings) if file.expected[name].position else False
            if name in edited_ids or span != file.spans[name] or is_moved or file.is_front_matter_edited:
                self._take_edit(file, name, span, headings, is_moved=is_moved)
        if path in self._sources:
            self._add_candidates(file, self._sources[path], splitter)

    def _is_edited(self, file: AlignedFile, name: str) -> bool:
        """Return whether the text of `name` was edited in `file`. Restoring a version that a build replaced counts."""
        status = file.statuses[name]
        if status is Status.CURRENT:
            # A spelling fix needs no sync, but the capability should have it too. Formatting may stay different.
            return not is_same_text(file.expected[name].text, file.document.get_text(file.spans[name]))
        return status is Status.EDITED or (status is Status.OUTDATED and self._history.is_last_build(file.path, name))

    def _take_edit(
        self, file: AlignedFile, name: str, span: range, headings: tuple[LineSpan, ...], *, is_moved: bool
    ) -> None:
        capability, fragment = self._snapshot.library.capabilities[name], file.expected[name]
        contract, text = cast("Contract", dict(capability.contract)), file.document.get_text(span)
        line = file.find_edited_line(name) if span == file.spans[name] else span.start + 1
        if "origin" in contract and resolve_symlinks(self._tree, contract["origin"]["file"]) == file.path:
            contract["origin"] = origin = contract["origin"].copy()
            if is_moved or not file.is_under_heading(fragment, span):
                origin["headings"] = format_headings(make_section(file.document, span, headings))
            if file.is_front_matter_edited:
                _set_front_matter(contract, file.document.front_matter)
        elif file.is_front_matter_edited:
            fix = f"change the contract in {capability.path}, and undo the edit here"
            self._plan.findings.append(Finding(file.path, 1, "hand-edit", "a build derives this front matter", fix))
            return
        # A build can put lines around the text, and a bullet before it.
        prefix, own_text, suffix = fragment.text.partition(trim_blank_lines(capability.text) or "\0")
        if not LIST_ITEM.match(fragment.text) and "origin" not in contract and text.count("\n") == 1:
            text = _BULLET.sub("", text, count=1) if _BULLET.match(text) else text
        if capability.text.strip() and not (own_text and text.startswith(prefix) and text.endswith(suffix)):
            fix = f"make the change in {capability.path}, and undo it here"
            self._plan.findings.append(Finding(file.path, line, "hand-edit", "a build derives this text", fix))
            return
        text = text.removeprefix(prefix).removesuffix(suffix) if own_text else text
        is_unchanged = text == trim_blank_lines(capability.text)
        version = replace(capability, contract=contract, text=capability.text if is_unchanged else text)
        if (version.contract, version.text) != (capability.contract, capability.text):
            self._add_version(version, SyncChange(name, file.path, line, "edited"))

    def _add_version(self, version: Capability, change: SyncChange) -> None:
        """Take `version`, unless that would overwrite another edit of the same capability."""
        other, first = self._versions.setdefault(version.id, (version, change))
        if (other.contract, other.text) != (version.contract, version.text):
            other_path = first.file
        elif self._has_unbuilt_edit(version.id, change.file):
            other_path = version.path
        else:
            return
        self._conflicting_ids.add(version.id)
        problem = f"{version.id} was edited here, and differently in {other_path}"
        fix = f"make both edits in {version.path}, and run `capkit build --force`"
        self._plan.findings.append(Finding(change.file, change.line, "sync-conflict", problem, fix))

    def _has_unbuilt_edit(self, name: str, path: str) -> bool:
        """Return whether the capability `name` has an edit that no build has written into `path`."""
        history = self._history
        if self._snapshot.states[name] != "edited" or history.is_last_build(path, name):
            return False
        committed = align_file(history.head, path)
        if name not in committed.expected:
            return True
        old, new = committed.expected[name], align_file(self._tree, path).expected[name]
        return committed.statuses.get(name) is not Status.CURRENT or not is_same_text(old.text, new.text)

    def _store_version(self, version: Capability, change: SyncChange) -> None:
        """Write the contract of `version`. Its front matter keeps its comments and layout if no value changes."""
        old = self._snapshot.library.capabilities[version.id]
        if old.text and old.contract == version.contract:
            text = normalize_newlines(decode_lossless(self._tree.read(old.path))).removesuffix(old.text) + version.text
        else:
            text = decode_lossless(render_contract(version.contract, version.text))
        self._plan.files |= self._store_texts({old.path: text})
        self._plan.changes.append(change)

    def _add_candidates(self, file: AlignedFile, source: ImportSource, splitter: _NewTextSplitter) -> None:
        """Move each new rule of `file` into a candidate, which a build puts back once it is admitted."""
        document, path = file.document, file.path
        is_new_file = all(path not in base.files for base in self._bases) and not file.spans
        if source.load_scope.load == "on-demand":
            body = trim_span(document, range(document.body_start, len(document.lines)))
            sections = [make_section(document, body, ())] if is_new_file else []
        else:
            sections = splitter.list_new_sections()
        if not sections:
            return
        converter = SectionConverter(source, document.front_matter, self._used_ids)
        drafts = converter.convert_all(sections) if is_new_file else list(map(converter.convert, sections))
        for draft, section in zip(drafts, sections, strict=True):
            origin = draft.contract["origin"]
            origin["position"] = _get_position_above(file, section.body.number - 1) or origin["position"]
            name = self._find_candidate(path, draft.text) or draft.id
            directory = get_capability_directory(name)
            if name == draft.id:
                contract = decode_lossless(render_contract(draft.contract, draft.text))
                self._plan.files |= self._store_texts({f"{directory}/{CONTRACT_FILE}": contract})
            for bundled_name, bundled_path in source.bundled_files.items():
                self._plan.files[f"{directory}/{bundled_name}"] = self._tree.files[bundled_path]
                self._instruction_changes[bundled_path] = None
            self._plan.changes.append(SyncChange(name, path, section.body.number, "added"))
        removals = {get_section_span(section): splitter.list_new_heading_texts(section) for section in sections}
        lines = rewrite_spans(document, {}, removals)
        if is_new_file and not "".join(lines[document.body_start :]).strip():
            self._instruction_changes[path] = None
        else:
            self._instruction_changes |= self._store_texts({path: document.render(lines)})

    def _find_candidate(self, path: str, text: str) -> str | None:
        """Return the candidate that an earlier sync made from `text` in the file `path`."""
        capabilities = self._snapshot.library.capabilities.values()
        same = (item for item in capabilities if item.text == text and get_origin_file(item) == path)
        return next((item.id for item in same if self._snapshot.states[item.id] == "candidate"), None)

    def _sync_copies(self) -> None:
        """Take the bundled files that were edited, and those that were added to or deleted from a skill."""
        tree, export = self._tree, self._history.export
        if export is None:
            return
        capabilities = self._snapshot.library.capabilities
        overwrites = BuildPlan(tree, self._snapshot.config, self._snapshot.built).overwrites if export.copies else []
        paths = [finding.path for finding in overwrites if finding.path in export.copies]
        paths += [path for path in export.copies if path not in tree.files and path in self._history.head.files]
        targets = {path: (export.copies[path].id, export.copies[path].name) for path in paths}
        for path, file in export.files.items():
            directory = f"{posixpath.dirname(path)}/"
            if get_file_kind(path) != "skill" or not file.fragments:
                continue
            added = (other for other in self._new_lines if other.startswith(directory) and other not in export.files)
            targets |= {other: (min(file.fragments), other.removeprefix(directory)) for other in added}
            if path not in tree.files:
                targets = {other: target for other, target in targets.items() if not other.startswith(directory)}
        for path, (name, bundled_name) in sorted(targets.items()):
            target, blob = f"{capabilities[name].directory}/{bundled_name}", tree.files.get(path)
            is_unbuilt = tree.files.get(target) != self._history.head.files.get(target)
            if self._plan.files.get(target, blob) != blob or (
                is_unbuilt and not self._history.is_last_build(path, name)
            ):
                problem, fix = f"this file was changed here, and differently for {name}", f"merge it into {target}"
                self._plan.findings.append(Finding(path, 1, "sync-conflict", problem, fix))
            else:
                self._plan.files[target] = blob
                self._plan.changes.append(SyncChange(name, path, 1, "edited"))

    def _find_deletions(self) -> None:
        """Find the capabilities that HEAD or the merge base has in a file, and the working tree has not."""
        export, history = self._history.export, self._history
        deletions: dict[str, SyncChange] = {}
        for path, file in export.files.items() if export and not history.incoming_heads else ():
            earlier_trees = [tree for tree in (history.head, self._bases[0]) if path in tree.files]
            if all(tree.files[path] == self._tree.files.get(path) for tree in earlier_trees):
                continue
            # A build only recreates a file that was never the team's own.
            missing = [
                item for item in align_file(self._tree, path).missing if path in self._tree.files or item.position
            ]
            for tree in earlier_trees if missing and file.fragments else ():
                spans = align_file(tree, path).spans
                for name in (item.id for item in missing if item.id in spans):
                    deletions.setdefault(name, SyncChange(name, path, spans[name].start + 1, "deleted"))
        for name, change in deletions.items():
            if problem := self._find_retirement_problem(self._snapshot.library.capabilities[name]):
                fix = f"restore the text with `capkit build --force`, or {problem[1]}"
                finding = Finding(change.file, change.line, "no-retirement", f"{name} was deleted, {problem[0]}", fix)
                self._plan.findings.append(finding)
            else:
                self._plan.changes.append(change)

    def _find_retirement_problem(self, capability: Capability) -> tuple[str, str] | None:
        """Return why a deletion does not retire `capability`, and the next step."""
        command = f"`capkit retire {capability.id} --reason WHY`"
        if capability.is_commitment:
            return "but it is a commitment", f"run {command}"
        if capability.id in self._versions:
            return "and it was edited in another file", f"undo that edit and run {command}"
        try:
            require_trusted_signer(self._original, "retire")
        except CapkitError:
            return "and you have no key that can retire it", f"ask a key holder to run {command}"
        return None

    def _correct_references(self, tree: Tree) -> Snapshot:
        """Replace the references that the branch has renamed, and return the resulting snapshot."""
        for base in (self._bases[0], self._history.head):
            snapshot = Snapshot(tree)
            contents, references = correct_references(base, snapshot)
            blobs = self._store_texts({path: decode_lossless(data) for path, data in contents.items()})
            self._plan.files |= blobs
            for item in (item for item in references if not item.rule.file.startswith(f"{CAPABILITIES_DIRECTORY}/")):
                line = item.rule.get_line(item.offset)
                spans = align_file(tree, item.rule.file).spans
                owner = next((name for name, span in spans.items() if line - 1 in span), None)
                self._plan.changes.append(SyncChange(owner, item.rule.file, line, "reference"))
            tree = tree.with_changes(blobs)
        return Snapshot(tree)

    def _classify_change(self, result: Snapshot, change: SyncChange) -> SyncChange:
        if change.kind != "edited" or change.id is None:
            return change
        if result.states.get(change.id) != "edited":
            return replace(change, kind="corrected")
        return replace(change, kind="shortened") if change.id in result.edit_kinds else change

    def _report_remaining_text(self, result: Snapshot) -> Iterator[Finding]:
        """Report the new text that is neither an edit of a capability nor a rule of its own."""
        for path, indexes in self._find_new_lines(result).items() if self._new_lines else ():
            if get_file_kind(path) or is_prose_file(path):
                problem = "this new text cannot be a rule of its own, and belongs to no capability"
                fix = (
                    f"undo it, run `capkit import {path}` and edit it again; "
                    f"or list the path under policy.unmanaged in {CONFIG_FILE}"
                )
                yield Finding(path, min(indexes) + 1, "unmanaged-text", problem, fix)


def _set_front_matter(contract: Contract, front_matter: str) -> None:
    """Set `origin.front_matter` in `contract`, and the fields that follow from it."""
    origin = contract["origin"]
    old_scope = get_load_scope(origin["file"], origin.pop("front_matter", ""))
    if front_matter:
        origin["front_matter"] = front_matter
    if (scope := get_load_scope(origin["file"], front_matter)) != old_scope:
        contract["load"] = scope.load
        contract["preconditions"] = {**contract.get("preconditions", {}), "paths": list(scope.paths)}


def _get_position_above(file: AlignedFile, index: int) -> int | None:
    """Return the position of the last imported capability above the line `index`, which a new rule then follows."""
    above = [(file.spans[name].start, item.position) for name, item in file.expected.items() if name in file.spans]
    return max(((start, position) for start, position in above if start < index and position), default=(0, None))[1]


class _NewTextSplitter:
    """Divides the new lines of `file` into extensions of capabilities, new headings and new rules."""

    def __init__(self, file: AlignedFile, new_indexes: Collection[int]) -> None:
        self._file, self._document = file, file.document
        self._sections = file.document.split_sections()
        self._section_by_index = {index: item for item in self._sections for index in get_section_span(item)}
        self.new_headings = {index for index in new_indexes if index not in self._section_by_index}
        self._new_indexes = {index for index in new_indexes if index in self._section_by_index} - file.claimed
        # The lines of each capability, with the new lines that continue it.
        spans = sorted(file.spans.items(), key=lambda item: item[1].start)
        self.spans = {name: self._extend_span(span) for name, span in spans if name in file.expected}

    def get_headings(self, span: range) -> tuple[LineSpan, ...]:
        section = self._section_by_index.get(span.start)
        return section.headings if section and get_file_kind(self._file.path) != "skill" else ()

    def take_new_headings(self, headings: Sequence[LineSpan]) -> bool:
        """Return whether one of `headings` is new and has no capability yet. One is enough to evaluate it."""
        taken = self.new_headings.intersection(heading.number - 1 for heading in headings)
        self.new_headings -= taken
        return bool(taken)

    def list_new_heading_texts(self, section: Section) -> list[str]:
        return [heading.text for heading in section.headings if heading.number - 1 in self.new_headings]

    def _extend_span(self, span: range) -> range:
        document = self._document
        if get_file_kind(self._file.path) == "skill" or any(
            item.is_generated_file for item in self._file.expected.values()
        ):
            has_new_text = self._new_indexes or self.new_headings
            self._new_indexes, self.new_headings = set(), set()
            return trim_span(document, range(document.body_start, len(document.lines))) if has_new_text else span
        section, stop = self._section_by_index.get(span.stop - 1), span.stop
        for index in range(span.stop, get_section_span(section).stop if section else 0):
            if document.is_blank(index):
                continue
            if index in self._file.claimed or self._starts_rule(range(span.start, stop), index):
                break
            # A line that the capability already had, such as a closing fence, is not new.
            if index not in self._new_indexes and index not in document.quoted.indexes:
                break
            stop = index + 1
        self._new_indexes.difference_update(range(span.start, stop))
        return range(span.start, stop)

    def _starts_rule(self, above: range, index: int) -> bool:
        """Return whether the line `index` starts a rule, although Markdown joins it to the lines `above`."""
        document = self._document
        line, last = document.lines[index], document.lines[above.stop - 1]
        if index in document.quoted.indexes or last.rstrip().endswith(":"):
            return False
        if _BULLET.match(line):
            return not any(_BULLET.match(document.lines[other]) for other in above[1:])
        is_finished = _SENTENCE_END.search(last) or LIST_ITEM.match(last) or last.startswith(("```", "|"))
        return index == above.stop and bool(is_finished) and line[0].isalpha() and not line[0].islower()

    def list_new_sections(self) -> list[Section]:
        """Return the new rules. One that changes a part of a hand-written section is that whole section."""
        claimed = {*self._file.claimed, *self._document.tool_lines}.union(*self.spans.values())
        return [
            make_section(self._document, span, section.headings)
            for section in self._sections
            for is_claimed, indexes in groupby(get_section_span(section), claimed.__contains__)
            if not is_claimed and self._new_indexes.intersection(run := list(indexes))
            for span in self._split_rules(trim_span(self._document, range(run[0], run[-1] + 1)))
            if not self._new_indexes.isdisjoint(span)
        ]

    def _split_rules(self, span: range) -> Iterator[range]:
        """Split `span` where a new rule starts directly below an old one, or an old one below a new one."""
        start = previous = span.start
        for index in (index for index in span[1:] if not self._document.is_blank(index)):
            is_boundary = (index in self._new_indexes) != (previous in self._new_indexes)
            if is_boundary and self._starts_rule(range(start, previous + 1), index):
                yield range(start, previous + 1)
                start = index
            previous = index
        yield range(start, span.stop)
