"""Build the scan report: date each rule, count its sessions' outcomes, and collect the findings."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from capkit.documents.encoding import decode_lossless
from capkit.errors import CapkitError, Finding
from capkit.git.queries import list_file_revisions
from capkit.git.tree import FILE, Blob, Tree
from capkit.grading.evaluator import RuleOutcome
from capkit.instructions.markers import remove_markers
from capkit.scan.checks import SessionCheck, list_project_commands, select_checks
from capkit.scan.rules import (
    AgentFiles,
    InstructionRule,
    add_ignored_instruction_files,
    list_rules,
    make_capability_rule,
)
from capkit.scan.sessions import SessionResult, Violation, evaluate_sessions
from capkit.state.snapshot import Snapshot
from capkit.static_analysis import RuleText
from capkit.static_analysis.comparison import find_contradictions, find_duplicates
from capkit.static_analysis.references import find_dead_references
from capkit.text.sentences import WORD
lazy from capkit.audit.restore import find_retired_version
lazy from capkit.inbox.intake import queue_draft

# A rule that moves between these files keeps its date.
_ROOT_FILES = ("AGENTS.md", "CLAUDE.md", "GEMINI.md", ".cursorrules", ".github/copilot-instructions.md")


def find_written_times(tree: Tree, files_by_sentence: Mapping[str, str]) -> dict[str, float | None]:
    """Return the Unix time since which the instruction files have contained each sentence without interruption.

    Formatting is ignored. An uncommitted sentence has its file's modification time. The time is None if the file
    was never committed, because nothing then dates its sentences.
    """
    if not files_by_sentence:
        return {}
    revisions = list_file_revisions(tree.repo, {*files_by_sentence.values(), *_ROOT_FILES})
    blob_ids = {blob_id for revision in revisions for blob_id in revision.blob_ids.values() if blob_id}
    sentences_by_blob = _find_sentences(tree, blob_ids, files_by_sentence)
    sentences_by_path: dict[str, set[str]] = {}
    committed_times: dict[str, float] = {}
    for revision in revisions:
        sentences_by_path |= {
            path: sentences_by_blob.get(blob_id, set()) for path, blob_id in revision.blob_ids.items()
        }
        present = set().union(*sentences_by_path.values())
        committed_times = {sentence: committed_times.get(sentence, revision.author_time) for sentence in present}

    def get_written_time(sentence: str, path: str) -> float | None:
        if sentence in committed_times:
            return committed_times[sentence]
        file = tree.repo.root / path
        return file.stat().st_mtime if path in sentences_by_path and file.exists() else None

    return {sentence: get_written_time(sentence, path) for sentence, path in files_by_sentence.items()}


def _find_sentences(tree: Tree, blob_ids: set[str], sentences: Collection[str]) -> dict[str | None, set[str]]:
    normalized = {sentence: _normalize_text(sentence) for sentence in sentences}
    blobs = Tree(tree.repo, {blob_id: Blob(FILE, blob_id) for blob_id in blob_ids})
    matches: dict[str | None, set[str]] = {}
    for blob_id, data in blobs.read_many(blobs.filter_readable(blob_ids)).items():
        text = _normalize_text(remove_markers(decode_lossless(data)))
        matches[blob_id] = {sentence for sentence, words in normalized.items() if words in text}
    return matches


def _normalize_text(text: str) -> str:
    return f" {' '.join(WORD.findall(text.lower()))} "


# A session has the first of these outcomes that any of the rule's checks gives.
OUTCOME_PRECEDENCE: tuple[RuleOutcome, ...] = ("violated", "unknown", "followed", "not_applicable")

_MAX_QUOTED_LENGTH = 200


class SessionViolation(NamedTuple):
    session_id: str
    start_time: datetime
    violation: Violation


@dataclass(slots=True)
class RuleReport:
    rule: InstructionRule
    checks: Sequence[SessionCheck]
    # The Unix time from which each check applies, or None if it applies to all sessions.
    start_times: Sequence[float | None] = ()
    counts: Counter[RuleOutcome] = field(default_factory=Counter)
    # The sessions that started before the rule was written. They are observational, and decide nothing.
    baseline_counts: Counter[RuleOutcome] = field(default_factory=Counter)
    violations: list[SessionViolation] = field(default_factory=list)

    @property
    def written_time(self) -> datetime | None:
        known_times = [time for time in self.start_times if time is not None]
        return datetime.fromtimestamp(min(known_times), UTC) if known_times else None


@dataclass(frozen=True, slots=True)
class ScanReport:
    project: str
    rules: Sequence[RuleReport]
    # The counts of a retired rule are for the sessions since its retirement.
    retired_rules: Sequence[RuleReport]
    session_counts: Mapping[str, int]
    findings: Sequence[Finding]
    # The ids of the inbox drafts for violations of admitted rules.
    draft_ids: Sequence[str] = ()

    @property
    def session_count(self) -> int:
        return sum(self.session_counts.values())

    @property
    def unchecked_count(self) -> int:
        return sum(not report.checks for report in self.rules)

    @property
    def request_tokens(self) -> dict[str, int]:
        """The tokens that each agent loads on every request. A skill adds its description."""
        totals: Counter[str] = Counter()
        for rule in (report.rule for report in self.rules):
            if rule.scope.load == "always" or rule.file.endswith("SKILL.md"):
                totals.update(rule.agent_tokens)
        return dict(sorted(totals.items()))

    @property
    def most_violated(self) -> list[RuleReport]:
        violated = (report for report in self.rules if report.counts["violated"])
        return sorted(violated, key=lambda report: -report.counts["violated"])

    @property
    def never_applied(self) -> list[RuleReport]:
        """The rules whose checks were `not_applicable` in every session since they were written, largest first."""
        unused = (report for report in self.rules if set(report.counts) == {"not_applicable"})
        return sorted(unused, key=lambda report: -report.rule.tokens)


def scan_repository(snapshot: Snapshot, session_paths: Sequence[Path]) -> ScanReport:
    """Build the scan report, and queue an inbox draft for each violation of an admitted rule."""
    report = build_scan_report(snapshot, session_paths)
    return replace(report, draft_ids=list(_queue_violation_drafts(snapshot, report.rules)))


def build_scan_report(snapshot: Snapshot, session_paths: Sequence[Path] = ()) -> ScanReport:
    """Scan the sessions at `session_paths`, or else the repository's. Write only inside the Git directory."""
    snapshot = replace(snapshot, tree=add_ignored_instruction_files(snapshot.tree))
    agent_files, project_commands = AgentFiles(snapshot.tree), list_project_commands(snapshot.tree)
    rules, findings = list_rules(snapshot, agent_files)
    reports = [RuleReport(rule, select_checks(snapshot.repo, rule, project_commands)) for rule in rules]
    retired_reports = list(_list_retired_reports(snapshot, project_commands))
    checks = {check.key: check for report in (*reports, *retired_reports) for check in report.checks}
    sessions, session_findings = evaluate_sessions(snapshot.repo, session_paths, list(checks.values()))

    files_by_sentence = {check.sentence: report.rule.file for report in reports for check in report.checks}
    written_times = find_written_times(snapshot.tree, files_by_sentence if sessions else {})
    for report in reports:
        report.start_times = [written_times.get(check.sentence) for check in report.checks]
    check_indexes = {key: index for index, key in enumerate(checks)}
    for report in (*reports, *retired_reports):
        _count_outcomes(report, sessions, [check_indexes[check.key] for check in report.checks])

    session_counts = Counter(session.format for session in sessions)
    findings += find_static_problems(snapshot, rules, agent_files)
    findings += _report_unloaded_rules(reports, session_counts)
    findings += _report_retired_violations(retired_reports)
    notes = [replace(finding, level="note") for finding in findings]
    return ScanReport(snapshot.repo.root.name, reports, retired_reports, session_counts, [*session_findings, *notes])


def _list_retired_reports(snapshot: Snapshot, project_commands: frozenset[str]) -> Iterator[RuleReport]:
    for name in (name for name, state in snapshot.states.items() if state == "retired"):
        try:
            capability = find_retired_version(snapshot, name)
        except CapkitError:
            # A shallow clone lacks the retired text.
            continue
        rule = make_capability_rule(capability)
        if checks := select_checks(snapshot.repo, rule, project_commands):
            yield RuleReport(rule, checks, [snapshot.get_deciding_entry(name).time] * len(checks))


def _count_outcomes(report: RuleReport, sessions: Sequence[SessionResult], check_indexes: Sequence[int]) -> None:
    """Fill the counts and violations of `report`. A rule with no check is `unknown` in every session."""
    if not check_indexes:
        report.counts.update(["unknown"] * len(sessions))
        return
    violating_event_ids: set[str] = set()
    for session in sessions:
        active_indexes = [
            index
            for index, start_time in zip(check_indexes, report.start_times, strict=True)
            if start_time is None or start_time <= session.start_time
        ]
        indexes = active_indexes or check_indexes
        violation = next((session.violations[index] for index in indexes if index in session.violations), None)
        if violation and violation.event_id in violating_event_ids:
            # A resumed or forked session repeats the violation of an earlier one.
            continue
        outcome = min(
            (session.outcomes.get(index, "not_applicable") for index in indexes), key=OUTCOME_PRECEDENCE.index
        )
        (report.counts if active_indexes else report.baseline_counts)[outcome] += 1
        if violation:
            violating_event_ids.update(filter(None, [violation.event_id]))
        if violation and active_indexes:
            start_time = datetime.fromtimestamp(session.start_time, UTC)
            report.violations.append(SessionViolation(session.id, start_time, violation))


def _report_unloaded_rules(reports: Sequence[RuleReport], session_counts: Mapping[str, int]) -> Iterator[Finding]:
    """Yield one finding for each file whose violated rules no agent with recorded sessions loads."""
    agents = sorted({"claude-code", "codex", "gemini"}.intersection(session_counts))
    unloaded_rules = {
        report.rule.file: report.rule
        for report in reversed(reports)
        if agents and report.violations and report.rule.agent_tokens.keys().isdisjoint(agents)
    }
    for rule in unloaded_rules.values():
        problem = f"{rule.id} was violated, but {' and '.join(agents)} never loaded it"
        fix = "move the rule to a file that the agent reads, or import this file from there with `@`"
        yield Finding(rule.file, rule.line, "not-loaded", problem, fix)


def _report_retired_violations(reports: Sequence[RuleReport]) -> Iterator[Finding]:
    for report in reports:
        if report.violations:
            rule, latest = report.rule, report.violations[-1].violation
            problem = (
                f"{rule.id} was violated in {len(report.violations)} of {report.counts.total()} sessions since it was"
                f" retired, most recently at {latest.source}"
            )
            yield Finding(rule.file, 1, "retired-rule-violated", problem, f"run `capkit restore {rule.id}`")


def _queue_violation_drafts(snapshot: Snapshot, reports: Sequence[RuleReport]) -> Iterator[str]:
    """Queue a draft receipt for each violation of an admitted rule, and yield the ids of those that await triage."""
    for report in reports:
        recorded_state = snapshot.recorded_states.get(report.rule.id) if report.rule.capability else None
        if recorded_state is None or recorded_state.state != "active":
            continue
        for _, _, violation in report.violations:
            note = f"Violated {report.rule.id}: {violation.detail}"
            excerpt = violation.command[:_MAX_QUOTED_LENGTH]
            draft = queue_draft(snapshot.repo, note, "failed-check", violation.source, excerpt, pattern=report.rule.id)
            if draft.state == "waiting":
                yield draft.id


def find_static_problems(
    snapshot: Snapshot, rules: Sequence[InstructionRule], agent_files: AgentFiles
) -> list[Finding]:
    """Return the dead references, contradictions, truncated files and near-duplicates among `rules`, as notes."""
    # The text of a skill is only its description.
    texts = [_convert_rule(rule) for rule in rules if posixpath.basename(rule.file) != "SKILL.md"]
    return [
        *_report_dead_references(snapshot.tree, texts),
        *_report_contradictions(texts),
        *_report_truncated_files(snapshot.tree, agent_files),
        *_report_duplicates(texts),
    ]


def _convert_rule(rule: InstructionRule) -> RuleText:
    return RuleText(
        rule.id,
        rule.file,
        rule.line,
        rule.text,
        rule.headings,
        globs=rule.scope.paths,
        directories=(rule.directory, posixpath.dirname(rule.file)),
        bundled_files=rule.capability.bundled_files if rule.capability else (),
        agents=frozenset(rule.agent_tokens),
        is_on_demand=rule.scope.load == "on-demand",
    )


def _report_dead_references(tree: Tree, rules: Sequence[RuleText]) -> Iterator[Finding]:
    for reference in find_dead_references(tree, rules):
        fix = reference.format_fix() + ("" if reference.replacement else ", or remove the rule")
        yield Finding(reference.rule.file, reference.line, "dead-reference", reference.format_problem(), fix, "note")


def _report_contradictions(rules: Sequence[RuleText]) -> Iterator[Finding]:
    for rule, other in find_contradictions(rules):
        problem = f"{rule.id} contradicts {other.id} at {other.file}:{other.line}"
        fix = "remove one of them, or state when each applies"
        yield Finding(rule.file, rule.line, "contradiction", problem, fix, "note")


def _report_duplicates(rules: Sequence[RuleText]) -> Iterator[Finding]:
    for rule, other in reversed(list(find_duplicates(rules, rules))):
        problem = f"{rule.id} says nearly the same as {other.id} at {other.file}:{other.line}"
        yield Finding(rule.file, rule.line, "near-duplicate", problem, "keep only one of them", "note")


def _report_truncated_files(tree: Tree, agent_files: AgentFiles) -> Iterator[Finding]:
    for path, limit in agent_files.codex_byte_limits.items():
        content = tree.read(path) if tree.filter_readable([path]) else b""
        if content[limit:].strip():
            problem = (
                f"Codex reads only the first {limit:,} of {len(content):,} bytes, and ignores the rest from this line"
            )
            fix = "shorten this file or an AGENTS.md above it, or raise `project_doc_max_bytes` in .codex/config.toml"
            yield Finding(path, content.count(b"\n", 0, limit) + 1, "size-limit", problem, fix, "note")
