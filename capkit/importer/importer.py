"""Convert hand-written instructions into inherited capabilities, and record them. No instruction file changes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from capkit.documents.encoding import decode_lossless, decode_text, normalize_newlines
from capkit.errors import CapkitError, ExitCode, Finding, InputError, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.repository import Repository
from capkit.git.tree import Blob, Tree, read_head_tree, read_working_tree
from capkit.importer.evals import convert_evals_to_guards
from capkit.importer.sources import ImportSource, find_import_sources
from capkit.instructions.alignment import AlignedFile, Status, align_file, list_unmanaged_lines
from capkit.instructions.discovery import InstructionFile
from capkit.instructions.document import Document
from capkit.instructions.front_matter import find_skill_spec_violations, parse_front_matter
from capkit.instructions.history import get_output_history
from capkit.instructions.lint import CLAUDE_MAX_BYTES, lint_capability
from capkit.instructions.locations import get_file_kind, get_scope_directory, resolve_symlinks
from capkit.instructions.markers import find_conflicts
from capkit.instructions.render import FileExport, make_imported_fragment
from capkit.instructions.splitter import (
    LineSpan,
    Section,
    extract_keywords,
    generate_id_candidates,
    get_first_sentence,
)
from capkit.library.capability import Capability, render_contract
from capkit.library.layout import CONTRACT_FILE, TASKS_DIRECTORY, get_capability_directory, is_capkit_path
from capkit.library.loader import Library, read_library
from capkit.recording.writer import (
    CommitResult,
    PendingEntry,
    check_recording_preconditions,
    get_capability_blobs,
    record_decisions,
)
from capkit.redaction import redact_secrets
from capkit.state.snapshot import Snapshot
lazy from capkit.ledger.bodies import InheritBody
lazy from capkit.library.contract import Contract, Origin

MAX_SECTIONS = 5000
_MAX_TITLE_SOURCE_LENGTH = 4000
_COMMENTS = re.compile(r"(?:\s*<!--(?:(?!-->).)*-->)+\s*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class CapabilityDraft:
    id: str
    contract: Contract
    text: str


def list_unclaimed_sections(source: ImportSource, document: Document, claimed: Collection[int]) -> list[Section]:
    """Return the sections of `document` without the lines `claimed`. A file that loads on demand is one section."""
    if source.load_scope.load == "on-demand" or not any(not document.is_blank(i) for i in range(len(document.lines))):
        body = trim_span(document, range(document.body_start, len(document.lines)))
        return [make_section(document, body, ())] if not claimed and (body or document.front_matter) else []
    excluded = {*claimed, *document.tool_lines}
    return [
        make_section(document, span, section.headings)
        for section in document.split_sections()
        for is_excluded, indexes in groupby(get_section_span(section), excluded.__contains__)
        if not is_excluded and (run := list(indexes)) and (span := trim_span(document, range(run[0], run[-1] + 1)))
        if not _COMMENTS.fullmatch(document.get_text(span))
    ]


def get_section_span(section: Section) -> range:
    return range(section.body.number - 1, section.body.number - 1 + section.body.text.count("\n"))


def trim_span(document: Document, span: range) -> range:
    """Return `span` without its leading and trailing blank lines."""
    indexes = [index for index in span if not document.is_blank(index)]
    return range(indexes[0], indexes[-1] + 1) if indexes else range(span.start, span.start)


def make_section(document: Document, span: range, headings: Sequence[LineSpan]) -> Section:
    def get_gap(index: int) -> str:
        above = (line for line in reversed(range(document.body_start, index)) if not document.is_blank(line))
        return document.get_text(range(next(above, document.body_start - 1) + 1, index))

    return Section(
        tuple(heading._replace(gap=get_gap(heading.number - 1)) for heading in headings),
        LineSpan(span.start + 1, get_gap(span.start), document.get_text(span)),
    )


def format_headings(section: Section) -> dict[str, str]:
    """Return the value of `origin.headings` for `section`."""
    return {str(number): gap + text for number, gap, text in section.headings}


class SectionConverter:
    """Converts sections of the file `source` into drafts whose IDs are not in `used_ids`, and adds those to it."""

    def __init__(self, source: ImportSource, front_matter: str, used_ids: set[str]) -> None:
        self._file, self._load_scope = source.file, source.load_scope
        self._front_matter, self._used_ids = front_matter, used_ids
        # Resumable ID generators: thousands of sections can share a title, as all without Latin letters do.
        self._id_generators: dict[tuple[str, ...], Iterator[str]] = {}

    def convert_all(self, sections: Sequence[Section]) -> list[CapabilityDraft]:
        """Convert every section of the file. One that is alone in its file or under its heading is named after that."""
        if len(sections) > MAX_SECTIONS:
            problem = f"the file has {len(sections):,} rules, and at most {MAX_SECTIONS:,} can be imported at once"
            raise _make_import_error(self._file.path, "too-large", problem, "import single rules, as FILE:LINE")
        if len(sections) == 1 and self._file.kind not in (None, "memory"):
            description = parse_front_matter(self._front_matter).get("description")
            goal = get_first_sentence(description if isinstance(description, str) else sections[0].body.text)
            return [self.convert(sections[0], title=_get_file_title(self._file), goal=goal)]
        counts = Counter(section.headings[-1] for section in sections if section.headings)
        return [
            self.convert(section, title=_extract_title(section.headings[-1].text) if is_alone else "")
            for section in sections
            for is_alone in [section.headings and counts[section.headings[-1]] == 1]
        ]

    def convert(self, section: Section, *, title: str = "", goal: str = "") -> CapabilityDraft:
        """Convert `section`. Its ID derives from `title`, or else from its first sentence."""
        text, heading = section.body.text, section.headings[-1].text if section.headings else ""
        titles = (title, _extract_title(text))
        contexts = (_extract_title(heading), _get_file_title(self._file), self._file.path.partition("/")[0])
        candidates = self._id_generators.setdefault((*titles, *contexts), generate_id_candidates(titles, contexts))
        name = next(name for name in candidates if name not in self._used_ids)
        self._used_ids.add(name)
        origin: Origin = {"file": self._file.path, "position": section.body.number}
        if section.headings:
            origin["headings"] = format_headings(section)
        if section.body.gap:
            origin["gap"] = section.body.gap
        if self._front_matter:
            origin["front_matter"] = self._front_matter
        goal = goal or ": ".join(filter(None, (get_first_sentence(heading), get_first_sentence(text))))
        contract: Contract = {"goal": goal or name}
        if self._file.kind == "skill":
            contract["form"] = "procedure"
        if self._load_scope.load != "always":
            contract["load"] = self._load_scope.load
        if self._load_scope.paths:
            contract["preconditions"] = {"paths": list(self._load_scope.paths)}
        contract["origin"] = origin
        return CapabilityDraft(name, contract, text)


def _extract_title(text: str) -> str:
    # The ledger records an ID for ever, so it must not contain a secret.
    return extract_keywords(redact_secrets(text[:_MAX_TITLE_SOURCE_LENGTH]))


def _get_file_title(instruction_file: InstructionFile) -> str:
    directory, name = posixpath.split(instruction_file.path)
    if instruction_file.kind == "skill":
        return posixpath.basename(directory)
    scope = posixpath.basename(get_scope_directory(instruction_file.path)) if instruction_file.kind == "memory" else ""
    return scope or name.lstrip(".").partition(".")[0]


def require_importable(path: str, data: bytes) -> None:
    """Raise `InputError` if the content `data` of the file `path` cannot be stored in capabilities."""
    if len(data) > CLAUDE_MAX_BYTES:
        raise _make_import_error(
            path, "too-large", f"the file is over {CLAUDE_MAX_BYTES >> 20} MiB, which agents skip", "shorten it"
        )
    text = decode_text(data, path)
    if "\0" in text:
        raise _make_import_error(path, "not-utf-8", "the file is not UTF-8 text", "save it as UTF-8")
    if "\r\n" in text:
        raise _make_import_error(path, "line-ends", "some lines end in two carriage returns", "save it with LF or CRLF")
    if "\r" in text and "\n" not in text:
        raise _make_import_error(path, "line-ends", "lines end in a lone carriage return", "save it with LF or CRLF")
    if find_conflicts(text):
        raise _make_import_error(path, "merge-conflict", "the file contains a merge conflict", "resolve it first")


def _make_import_error(path: str, rule: str, problem: str, fix: str) -> InputError:
    return InputError(rule, problem, fix, path=path)


@dataclass(frozen=True, slots=True)
class RuleSelection:
    """One rule to import alone: that which includes the one-based `line` of the file `path`."""

    path: str
    line: int
    # The preferred ID, which must consist of words of the rule.
    id: str = ""
    # More files for the capability's directory, such as guards, by name in it.
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ImportPlan:
    # The new capabilities, by source file.
    capabilities: Mapping[str, list[Capability]]
    findings: list[Finding]

    @property
    def all_capabilities(self) -> list[Capability]:
        return [capability for file_capabilities in self.capabilities.values() for capability in file_capabilities]


def read_import_snapshot(repo: Repository) -> Snapshot:
    """Read the working tree, including the untracked files of skills and evals that a snapshot normally excludes."""
    snapshot = Snapshot.from_working_tree(repo)
    directory_prefixes = tuple(
        f"{posixpath.dirname(path)}/" for path in snapshot.tree.files if get_file_kind(path) == "skill"
    )
    extra = {
        path
        for path in snapshot.tree.excluded_paths
        if path.startswith(directory_prefixes) or "evals" in path.split("/")
    }
    return Snapshot(read_working_tree(repo, lambda path: is_capkit_path(path) or path in extra)) if extra else snapshot


def plan_import(snapshot: Snapshot, paths: Sequence[str], rules: Sequence[RuleSelection] = ()) -> ImportPlan:
    """Plan the import of the files under `paths` and of single `rules`, or with neither, of the standard locations.

    Only unreferenced Git objects are written.
    """
    snapshot.require_valid_ledger()
    tree, repo = snapshot.tree, snapshot.repo
    sources, findings = find_import_sources(snapshot, paths) if paths or not rules else ([], [])
    conversions, extra_files = _convert_sources(snapshot, sources, rules, findings)
    drafts = {draft.id: (draft, source) for source, file_drafts in conversions for draft in file_drafts}
    skills = {name: source for name, (_, source) in drafts.items() if source.file.kind == "skill"}
    guards, copied, notes = convert_evals_to_guards(snapshot, skills)
    for name, source in skills.items():
        copied |= {
            f"{get_capability_directory(name)}/{file}": tree.files[path] for file, path in source.bundled_files.items()
        }
        notes += _report_spec_violations(drafts[name][0])
    contracts = {
        f"{get_capability_directory(name)}/{CONTRACT_FILE}": render_contract(draft.contract, draft.text)
        for name, (draft, _) in drafts.items()
    }
    library = read_library(
        Tree(
            repo,
            {**tree.list_files_under(TASKS_DIRECTORY), **copied, **store_blobs(repo, contracts | guards | extra_files)},
        )
    )
    capabilities = {}
    # A file is imported atomically, and only if `capkit check` will accept all of its capabilities.
    for source, file_drafts in conversions:
        path = source.file.path
        if finding := next(
            (finding for draft in file_drafts for finding in validate_draft(library, draft, tree)), None
        ):
            findings.append(Finding(path, 1, finding.rule, f"not imported: {finding.problem}", finding.fix))
        else:
            capabilities[path] = [library.capabilities[draft.id] for draft in file_drafts]
    return ImportPlan(dict(sorted(capabilities.items())), [*findings, *notes])


def import_rules(snapshot: Snapshot, rules: Sequence[RuleSelection], *, commit: bool) -> list[Capability]:
    """Import and record `rules`, and return the new capabilities in file order. Raise unless all can be imported."""
    planned = plan_import(snapshot, (), rules)
    raise_if_blocking(planned.findings, ExitCode.INPUT_ERROR)
    record_import(snapshot, planned, commit=commit)
    return planned.all_capabilities


def _convert_sources(
    snapshot: Snapshot, sources: list[ImportSource], rules: Sequence[RuleSelection], findings: list[Finding]
) -> tuple[list[tuple[ImportSource, list[CapabilityDraft]]], dict[str, bytes]]:
    """Return the drafts of each file, and the files that `rules` add to them. Problems are added to `findings`."""
    tree, used_ids = snapshot.tree, {*snapshot.states, *snapshot.library.unreadable}
    selections: dict[str, list[RuleSelection]] = defaultdict(list)
    for rule in rules:
        selections[resolve_symlinks(tree, rule.path) or rule.path].append(rule)
    selections = {path: items for path, items in selections.items() if all(item.file.path != path for item in sources)}
    partial_sources, partial_findings = find_import_sources(snapshot, list(selections)) if selections else ([], [])
    findings += (finding for finding in partial_findings if finding.path in selections)
    partial = {source.file.path: source for source in partial_sources if source.file.path in selections}
    for path in selections.keys() - partial.keys() - {finding.path for finding in findings}:
        findings += (_report_no_rule(align_file(tree, path), rule) for rule in selections[path])
    conversions = []
    extra_files: dict[str, bytes] = {}
    # Convert skills first, so that each keeps its name as its ID.
    for source in sorted([*sources, *partial.values()], key=lambda source: source.file.kind != "skill"):
        path = source.file.path
        try:
            require_importable(path, tree.read(path))
            file = align_file(tree, path)
            unmanaged = list_unmanaged_lines(path, file.document.lines, snapshot.config.policy.unmanaged)
            sections = list_unclaimed_sections(source, file.document, file.claimed | unmanaged)
            converter = SectionConverter(source, file.document.front_matter, used_ids)
            drafts = [] if path in partial else converter.convert_all(sections)
        except CapkitError as error:
            findings += error.findings
            continue
        converted_lines = set()
        for rule in sorted(selections.get(path, ()), key=lambda rule: rule.line):
            is_single_fragment = source.load_scope.load == "on-demand"
            section = next(
                (item for item in sections if is_single_fragment or rule.line - 1 in get_section_span(item)), None
            )
            if section is None:
                findings.append(_report_no_rule(file, rule))
            elif section.body.number not in converted_lines:
                converted_lines.add(section.body.number)
                drafts += (
                    converter.convert_all([section])
                    if is_single_fragment
                    else [converter.convert(section, title=rule.id)]
                )
                directory = get_capability_directory(drafts[-1].id)
                extra_files |= {f"{directory}/{name}": data for name, data in rule.files.items()}
        if drafts := _exclude_unlocatable(snapshot, file, drafts, findings):
            conversions.append((source, drafts))
    return conversions, extra_files


def _report_no_rule(file: AlignedFile, rule: RuleSelection) -> Finding:
    if owner := next((name for name, span in file.spans.items() if rule.line - 1 in span), None):
        return Finding(file.path, rule.line, "not-imported", f"this rule is already the capability {owner}", "", "note")
    fix = "name a line of a paragraph or list item; `capkit scan` lists them"
    return Finding(file.path, rule.line, "no-rule", "no hand-written rule includes this line", fix)


def _exclude_unlocatable(
    snapshot: Snapshot, file: AlignedFile, drafts: list[CapabilityDraft], findings: list[Finding]
) -> list[CapabilityDraft]:
    """Return the `drafts` that a build would find in `file`. It would add a second copy of any other."""
    fragments = {draft.id: make_imported_fragment(draft.id, draft.contract["origin"], draft.text) for draft in drafts}
    export = FileExport({**file.expected, **fragments}, file.document.front_matter)
    statuses = AlignedFile(get_output_history(snapshot.tree), file.path, file.source, export).statuses
    problem, fix = (
        "not imported: this text cannot be told from the markup around it",
        "check the fences and headings above",
    )
    findings += (
        Finding(file.path, fragment.position or 1, "not-imported", problem, fix, "note")
        for name, fragment in fragments.items()
        if statuses.get(name) is not Status.CURRENT
    )
    return [draft for draft in drafts if statuses.get(draft.id) is Status.CURRENT]


def validate_draft(library: Library, draft: CapabilityDraft, tree: Tree) -> Sequence[Finding]:
    if draft.id in library.unreadable:
        return library.unreadable[draft.id]
    capability = library.capabilities[draft.id]
    if (capability.text, capability.contract["origin"]) != (draft.text, draft.contract["origin"]):
        problem = f"the text at line {draft.contract['origin']['position']} cannot be stored unchanged"
        return [Finding("", 1, "not-lossless", problem, "remove control characters from it and its headings")]
    return lint_capability(capability, tree)


def record_import(snapshot: Snapshot, planned: ImportPlan, *, commit: bool) -> CommitResult:
    capabilities = planned.all_capabilities
    if not capabilities:
        return CommitResult((), None)
    repo = snapshot.repo
    check_recording_preconditions(snapshot, "inherit")
    capability_files = {
        path: blob for capability in capabilities for path, blob in get_capability_blobs(capability).items()
    }
    uncommitted = _get_uncommitted_sources(snapshot, planned)
    paths = list(planned.capabilities)
    sources = paths[0] if len(paths) == 1 else f"{len(paths)} files"
    subject = capabilities[0].id if len(capabilities) == 1 else f"{len(capabilities)} capabilities"
    body: InheritBody = {
        "operation": "inherit",
        "capabilities": {capability.id: capability.digest for capability in capabilities},
    }
    entry = PendingEntry(f"Inherit {subject} from {sources}", body, capability_files | uncommitted, uncommitted)
    return record_decisions(repo, [entry], commit=commit)


def _get_uncommitted_sources(snapshot: Snapshot, planned: ImportPlan) -> dict[str, Blob]:
    """Return the source files that must be committed with the import, because HEAD lacks some of the imported text."""
    head, files = read_head_tree(snapshot.repo), snapshot.tree.files
    changed = [path for path in planned.capabilities if head.files.get(path) != files[path]]
    texts = {
        path: normalize_newlines(decode_lossless(head.read(path))) + "\n" for path in changed if path in head.files
    }
    return {
        path: files[path]
        for path in changed
        if path not in texts or any(item.text not in texts[path] for item in planned.capabilities[path])
    }


def _report_spec_violations(draft: CapabilityDraft) -> Iterator[Finding]:
    path, front_matter = draft.contract["origin"]["file"], draft.contract["origin"].get("front_matter", "")
    if violations := "; ".join(find_skill_spec_violations(front_matter, posixpath.basename(posixpath.dirname(path)))):
        problem = f"imported unchanged, although it violates the Agent Skills specification: {violations}"
        yield Finding(path, 1, "skill-spec", problem, "", "note")
