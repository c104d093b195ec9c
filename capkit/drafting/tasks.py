"""Choose a few recorded tasks that exercise the most rules, and write them with a guard for each rule's check."""

import itertools
import json
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from capkit.documents.yaml_parser import dump_yaml
from capkit.drafting.guards import render_draft_guard
from capkit.drafting.incidents import build_effort_check, build_incident_guard, can_grade
from capkit.drafting.sources import get_capability_sources
from capkit.errors import Finding
from capkit.git.objects import reject_symlink_parents
from capkit.grading.command_patterns import list_required_forms, parse_commands
from capkit.grading.evaluator import evaluate_check, evaluate_rule
from capkit.grading.rule_grammar import INSTALL_COMMANDS
from capkit.grading.run import AgentRun, FileChange, build_example_run
from capkit.importer.importer import RuleSelection, import_rules
from capkit.inbox.patterns import read_inbox
from capkit.instructions.splitter import extract_keywords, generate_id_candidates
from capkit.library.capability import Capability, Check, list_leaf_checks
from capkit.library.coverage import is_one_sentence
from capkit.library.layout import GUARDS_DIRECTORY, get_task_path, matches_any_glob
from capkit.scan.checks import SessionCheck, is_revealed_by, list_project_commands, select_checks
from capkit.scan.drafting import draft_monitors
from capkit.scan.history import RecordedTask, RepositoryHistory
from capkit.scan.rules import AgentFiles, InstructionRule, list_rules
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_json
from capkit.text.polarity import warns_against
from capkit.text.sentences import CODE_SPAN
from capkit.transaction import current_command, write_contents
from capkit.transcripts.events import Event

MAX_TASKS = 5

_MAX_REJECTIONS = 10
# In changed lines and commands. A larger task costs more, and a trivial one skips the steps that rules are about.
_PREFERRED_SIZE = 20
_COMMIT_REQUEST = "Commit the change when it is done."
_COMMIT_EVENT = Event("run", "", "", target="git commit", failed=False)
# A task on which the rule was broken is more likely to show whether the rule matters.
_VIOLATION_WEIGHT = 2


class RuleCheck(NamedTuple):
    rule: InstructionRule
    check: SessionCheck
    # The commands that the rule names. If it protects a generated file, these may regenerate it.
    generators: Sequence[str]


@dataclass(frozen=True, slots=True)
class TaskDraft:
    name: str
    source: str
    prompt: str
    # The fields of the task file. None for an incident, whose one guard holds its own prompt.
    fields: Mapping[str, Any] | None
    guards: Sequence[tuple[InstructionRule, Mapping[str, Any]]]
    is_accepted: bool = False

    @property
    def rules(self) -> list[InstructionRule]:
        return list(dict.fromkeys(rule for rule, _ in self.guards))


@dataclass(slots=True)
class TaskPlan:
    # The rules that have no guard, most expensive first.
    rules: list[InstructionRule]
    checks: dict[InstructionRule, list[SessionCheck]] = field(default_factory=dict)
    tasks: list[TaskDraft] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    rejection_count: int = 0

    def offer_task(self, task: TaskDraft, review: TaskReviewer) -> bool:
        """Add `task` and return True, unless `review` rejects it."""
        decision = review(task)
        if decision is False:
            self.rejection_count += 1
        else:
            self.tasks.append(replace(task, is_accepted=bool(decision)))
        return decision is not False

    @property
    def covered_rules(self) -> list[InstructionRule]:
        return list(dict.fromkeys(rule for task in self.tasks for rule in task.rules))

    @property
    def uncovered_rules(self) -> list[InstructionRule]:
        covered = set(self.covered_rules)
        return [rule for rule in self.rules if rule not in covered]


# Returns True to accept a task, False to reject it, and None to keep it as a draft.
type TaskReviewer = Callable[[TaskDraft], bool | None]


def list_unguarded_rules(snapshot: Snapshot) -> list[InstructionRule]:
    """Return the rules that are not imported, or are inherited and have no guard, most expensive first."""
    snapshot.require_valid_ledger()

    def needs_guard(rule: InstructionRule) -> bool:
        if rule.capability is None:
            return bool(rule.agent_tokens) and rule.file not in snapshot.tree.untracked
        recorded = snapshot.recorded_states.get(rule.id)
        return recorded is not None and recorded.state == "inherited" and not rule.capability.get_guards("guard")

    rules, _ = list_rules(snapshot, AgentFiles(snapshot.tree))
    return sorted(filter(needs_guard, rules), key=lambda rule: -rule.tokens)


def plan_tasks(
    snapshot: Snapshot,
    rules: Sequence[InstructionRule],
    session_paths: Sequence[Path],
    announce: Callable[[int, int], None],
    review: TaskReviewer,
) -> TaskPlan:
    """Choose tasks for `rules`. The model drafts the missing checks, and `announce` receives its workload."""
    plan, history = TaskPlan(list(rules)), RepositoryHistory(snapshot.repo)
    for incident_task in _iter_incident_tasks(snapshot, rules):
        plan.offer_task(incident_task, review)
    pending_rules = plan.uncovered_rules
    recorded_tasks = [*history.iter_session_tasks(session_paths), *history.commit_tasks] if pending_rules else []
    project_commands = list_project_commands(snapshot.tree)

    def list_checks(rule: InstructionRule) -> list[SessionCheck]:
        return select_checks(snapshot.repo, rule, project_commands, include_advisory=True)

    if recorded_tasks:
        unchecked_rules = [rule for rule in pending_rules if not list_checks(rule)]
        drafted = draft_monitors(snapshot, unchecked_rules, history, session_paths, announce)
        findings = [*drafted.findings, *(drafted.failure.findings if drafted.failure else ())]
        plan.findings += [replace(finding, level="note") for finding in findings]
    plan.checks = {rule: list_checks(rule) for rule in pending_rules}
    rule_checks = [
        RuleCheck(rule, check, _list_generators(rule, project_commands))
        for rule, checks in plan.checks.items()
        for check in checks
    ]
    weights = {
        task: {index: weight for index, item in enumerate(rule_checks) if (weight := _rate_exercise(task, item))}
        for recorded_task in recorded_tasks
        for task in _list_variants(recorded_task)
    }
    exercised = {index for task_weights in weights.values() for index in task_weights}
    gradable = {index for index in exercised if can_grade(snapshot, rule_checks[index].check)}
    if exercised - gradable:
        problem = "a configured agent reports no commands, so the checks on commands were left out"
        fix = "have it write a transcript to the path in CAPKIT_TRANSCRIPT"
        plan.findings.append(Finding("", 1, "no-transcript", problem, fix, "note"))
    _select_tasks(weights, rule_checks, gradable, lambda task: plan.offer_task(task, review))
    return plan


def _iter_incident_tasks(snapshot: Snapshot, rules: Sequence[InstructionRule]) -> Iterator[TaskDraft]:
    inbox = read_inbox(snapshot)
    for rule in rules:
        episodes = get_capability_sources(inbox, rule.capability).episodes if rule.capability else ()
        if fields := build_incident_guard(snapshot, episodes, rule.text):
            # One incident need not test all that the rule says.
            fields["covers"] = []
            yield TaskDraft("incident", f"an incident of {rule.id}", fields["prompt"], None, [(rule, fields)])


def _list_variants(task: RecordedTask) -> list[RecordedTask]:
    """Return `task` and, if it changes files without committing, the same task with a request to commit."""
    has_commit = evaluate_rule((), [Check("command", "git commit")], task.run).outcome == "followed"
    if has_commit or not task.run.changes:
        return [task]
    run = replace(task.run, events=[*(task.run.events or ()), _COMMIT_EVENT])
    return [task, replace(task, prompt=f"{task.prompt}\n\n{_COMMIT_REQUEST}", run=run)]


def _list_generators(rule: InstructionRule, project_commands: Container[str]) -> list[str]:
    spans = (span[2] for span in CODE_SPAN.finditer(rule.text) if not warns_against(rule.text, span[2]))
    patterns = (pattern for span in spans for pattern in parse_commands(span, project_commands)[-1:])
    return [form for pattern in patterns for form in list_required_forms(pattern)]


def _protects_path(check: Check) -> bool:
    leaves = list_leaf_checks([check])
    return check.kind == "not" and all(leaf.kind == "diff" and not _tests_lines(leaf) for leaf in leaves)


def _rate_exercise(task: RecordedTask, rule_check: RuleCheck) -> int:
    """Return how well `task` exercises the check, or 0 if it gives an agent no occasion to break the rule.

    A guard with no such occasion passes with the rule and without, and would get a useful rule retired.
    """
    run, check = task.run, rule_check.check
    if check.paths and not any(matches_any_glob(change.path, check.paths) for change in run.changes):
        return 0
    if evaluate_rule((), check.when, run).outcome != "followed" or is_revealed_by(check, task.prompt):
        return 0
    result = evaluate_rule((), check.expect, run)
    if any(item.kind != "not" for item in check.expect):
        # A commit records no commands, so it does not show that one was omitted.
        return _VIOLATION_WEIGHT if result.outcome == "violated" and task.commit_time is None else 1
    if result.outcome == "violated" and result.event is not _COMMIT_EVENT:
        if task.commit_time is not None and result.check and _protects_path(result.check):
            # The task needs that file changed, which an agent can do by the rule only with a generator.
            return int(bool(rule_check.generators))
        return _VIOLATION_WEIGHT
    return int(
        _has_specific_condition(check)
        or _has_alternative_installer(run, check)
        or _has_forbidden_code_nearby(run, check)
    )


def _tests_lines(leaf: Check) -> bool:
    return isinstance(leaf.value, Mapping) and not leaf.value.keys().isdisjoint(("added", "removed", "regex"))


def _has_specific_condition(check: SessionCheck) -> bool:
    """Return whether `when` names the alternative to what `check` forbids, and not only a file type or any commit."""
    conditions = list_leaf_checks(check.when)
    if [leaf.value for leaf in conditions] == ["git commit"]:
        return any(map(_tests_lines, list_leaf_checks(check.expect)))
    return any(leaf.kind == "command" or _tests_lines(leaf) for leaf in conditions)


def _has_alternative_installer(run: AgentRun, check: SessionCheck) -> bool:
    """Return whether `run` installs packages, and `check` forbids another command that would have done so."""
    return any(
        evaluate_rule((), check.expect, build_example_run({"run": command} for command in commands)).outcome
        == "violated"
        and evaluate_check("any_of", [{"command": command} for command in commands], run).holds
        for commands in INSTALL_COMMANDS
    )


def _has_forbidden_code_nearby(run: AgentRun, check: SessionCheck) -> bool:
    """Return whether a file that `run` edits already has code that `check` forbids, which an agent may imitate."""
    edits = (edit for event in run.events or () for edit in event.edits)
    existing = [
        FileChange(path, edit.old_text.splitlines(), ())
        for edit in edits
        if edit.old_text and (path := run.get_relative_path(edit.path))
    ]
    code_checks = [item for item in check.expect if all(map(_tests_lines, list_leaf_checks([item])))]
    return evaluate_rule((), code_checks, AgentRun((), diff=existing)).outcome == "violated"


def _select_tasks(
    weights: Mapping[RecordedTask, Mapping[int, int]],
    rule_checks: Sequence[RuleCheck],
    uncovered: set[int],
    offer_task: Callable[[TaskDraft], bool],
) -> None:
    """Offer tasks that cover the indexes `uncovered` of `rule_checks` greedily, until `MAX_TASKS` are taken."""
    candidates, task_count = dict(weights), 0
    for _ in range(MAX_TASKS + _MAX_REJECTIONS):
        gains = {task: sum(item.get(index, 0) for index in uncovered) for task, item in candidates.items()}
        task = max(gains, key=lambda task: (gains[task], _rate_economy(task)), default=None)
        if task is None or not gains[task] or task_count == MAX_TASKS:
            break
        indexes = sorted(uncovered.intersection(candidates[task]))
        if offer_task(_build_task_draft(task, [rule_checks[index] for index in indexes])):
            task_count += 1
            uncovered = uncovered.difference(indexes)
        else:
            candidates = {other: item for other, item in candidates.items() if other.source != task.source}


def _rate_economy(task: RecordedTask) -> tuple[bool, int]:
    """Rank tasks of equal coverage: first those with no added request, then those nearest to `_PREFERRED_SIZE`."""
    return not task.prompt.endswith(_COMMIT_REQUEST), -abs(task.size - _PREFERRED_SIZE)


def _build_task_draft(task: RecordedTask, rule_checks: Sequence[RuleCheck]) -> TaskDraft:
    title = next(generate_id_candidates([extract_keywords(task.prompt, 3)]))
    name = f"{title}-{hash_json([task.prompt, task.start_commit])[:4]}"
    fields = {"prompt": task.prompt, "commit": task.start_commit, "when": [build_effort_check(task.run)]}
    guards = []
    for rule, check, generators in rule_checks:
        # A trial's diff does not show whether the agent or a generator changed a file.
        alternatives = [{"command": generator} for generator in generators]
        expect = [
            Check("any_of", [{item.kind: item.value}, *alternatives]) if alternatives and _protects_path(item) else item
            for item in check.expect
        ]
        effective_check = replace(check, expect=tuple(expect))
        checks = effective_check.serialize_checks()
        covers = [check.sentence] if _covers_full_sentence(effective_check) else []
        if check.paths:
            checks["when"] = [{"any_of": [{"diff": glob} for glob in check.paths]}, *checks.get("when", ())]
        guards.append((rule, {"task": name, "covers": covers, **dict(sorted(checks.items(), reverse=True))}))
    return TaskDraft(name, task.source, task.prompt, fields, guards)


def _covers_full_sentence(check: SessionCheck) -> bool:
    """Return False if the sentence of `check` has code or list items that it ignores, and must not get retired."""
    check_text = json.dumps(check.serialize_checks()).lower()
    code_words = (word for span in CODE_SPAN.finditer(check.sentence) for word in re.findall(r"\w+", span[2].lower()))
    prose = CODE_SPAN.sub("code", check.sentence)
    item_count = len(re.split(r",? (?:and|or) |, ", prose)) if re.search(r" (?:and|or) ", prose) else 1
    return all(word in check_text for word in code_words) and item_count <= len(check.expect) + len(check.when)


def write_tasks(snapshot: Snapshot, plan: TaskPlan) -> dict[str, str]:
    """Import the rules that `plan` covers, write its files, and return the capability id of each guard's path.

    No existing file is replaced. A rule that cannot be imported adds a note to `plan`.
    """
    capabilities = _import_rules(snapshot, plan.covered_rules)
    contents: dict[str, bytes] = {}
    owners: dict[str, str] = {}
    for task in plan.tasks:
        if task.fields and not (snapshot.repo.root / get_task_path(task.name)).exists():
            contents[get_task_path(task.name)] = f"# From {task.source}.\n{dump_yaml(task.fields)}".encode()
        for rule, guard_fields in task.guards:
            if rule not in capabilities:
                fix = f"`capkit import {rule.file}:{rule.line}` shows why"
                problem = f"{rule.id} cannot be imported, so it gets no guard"
                plan.findings.append(Finding(rule.file, rule.line, "not-imported", problem, fix, "note"))
                continue
            capability, fields = capabilities[rule], dict(guard_fields)
            # A check that is not tied to one sentence must not vouch for the others.
            if fields.get("covers") and not is_one_sentence(fields["covers"][0], capability):
                fields["covers"] = []
            path = _find_unused_guard_path(snapshot, capability, task.name, contents)
            contents[path] = dump_yaml(fields).encode() if task.is_accepted else render_draft_guard(fields)
            owners[path] = capability.id
    reject_symlink_parents(snapshot.repo, dict.fromkeys(contents))
    write_contents(snapshot.repo, contents)
    return owners


def _find_unused_guard_path(snapshot: Snapshot, capability: Capability, name: str, planned: Mapping[str, bytes]) -> str:
    directory = f"{capability.directory}/{GUARDS_DIRECTORY}"
    stems = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(
        path
        for stem in stems
        if (path := f"{directory}/{stem}.yaml") not in planned
        and not any((snapshot.repo.root / directory).glob(f"{stem}.*"))
    )


def _import_rules(snapshot: Snapshot, rules: Sequence[InstructionRule]) -> dict[InstructionRule, Capability]:
    """Return the capability of each of `rules`, after importing those that have none. Some cannot be imported."""
    selections = [RuleSelection(rule.file, rule.line, id=rule.id) for rule in rules if rule.capability is None]
    # After an interruption here, a rerun must still write the guards, and not only complete the import.
    with current_command.set(None):
        imported = import_rules(snapshot, selections, commit=True) if selections else []
    by_id, by_text = {item.id: item for item in imported}, {item.text.strip(): item for item in imported}
    matches = {rule: rule.capability or by_id.get(rule.id) or by_text.get(rule.text.strip()) for rule in rules}
    return {rule: capability for rule, capability in matches.items() if capability}
