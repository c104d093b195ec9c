"""Find what is wrong with a capability: dead references, duplicates, a broken guard, or text that agents ignore.

Only `diagnose_failures` runs trials.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from capkit.admission.invalidation import run_command_triggers
from capkit.agents.protocol import CheckError
from capkit.audit.criteria import find_failing_record, find_guard_defects, list_decided_records
from capkit.audit.measurement import Measurement
from capkit.audit.queries import (
    CapabilitySet,
    RunDemand,
    TrialSeries,
    extend_series,
    raise_if_aborted,
    report_series_failure,
)
from capkit.audit.report import Advice, Diagnosis, get_arm_counts
from capkit.checks.snapshot import check_config_signed
from capkit.errors import Finding
from capkit.git.tree import Tree
from capkit.library.capability import Capability, Check, Guard, list_leaf_checks
from capkit.library.layout import get_literal_prefix
from capkit.replay.boundaries import MIN_TRIALS
from capkit.replay.comparison import Comparison
from capkit.replay.runner import Replayer
from capkit.replay.text_checks import TEXT_CHECKS, evaluate_text_check
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import find_stale_capabilities, format_stale_reason, load_command_outputs
from capkit.static_analysis import RuleText, comparison, references


def find_untestable_advice(snapshot: Snapshot, subject: Capability) -> Advice | None:
    if not subject.get_guards("guard"):
        return Advice("guard", "it has no guard")
    if defects := find_guard_defects(subject, snapshot.config):
        return Advice("repair", f"{defects[0].path}:{defects[0].line}: {defects[0].problem}", diagnosis="broken-guard")
    return None


def diagnose_failures(
    replayer: Replayer,
    library: CapabilitySet,
    evidence: Mapping[str, Sequence[Measurement]],
    advice: Mapping[str, Advice],
) -> dict[str, Advice]:
    """Return `advice` with a diagnosis for each capability of `library` whose guard mostly fails even with it.

    The text is ignored if the guard can pass. Where no trial has shown that, a probe repeats the text in the prompt.
    """
    diagnoses: dict[str, Diagnosis | None] = {}
    probes = []
    for subject in (item for item in library if item.id in advice and advice[item.id].action == "repair"):
        records = list_decided_records(evidence[subject.id])
        if advice[subject.id].diagnosis or not (failing := find_failing_record(records)):
            continue
        guard_records = [record for record in records if record["guard"] == failing["guard"]]
        if any(get_arm_counts(item, "with")[0] or get_arm_counts(item, "without")[0] for item in guard_records):
            diagnoses[subject.id] = "ignored"
        else:
            guard = next(guard for guard in subject.guards if f"{subject.id}/{guard.name}" == failing["guard"])
            probes.append(_create_probe(subject, guard, failing["agent"], library))
    while extend_series(replayer, [*_list_probe_demands(probe) for probe in probes]):
        pass
    raise_if_aborted([report_series_failure(item.comparisons[0], item.failure) for item in probes if item.failure])
    diagnoses |= {probe.comparisons[0].subject.id: _diagnose_probe(probe) for probe in probes}
    return {name: replace(advice[name], diagnosis=diagnosis) for name, diagnosis in diagnoses.items()}


def _create_probe(subject: Capability, guard: Guard, agent: str, library: CapabilitySet) -> TrialSeries:
    """Return the task of `guard` with the text of `subject` in its prompt, graded separately for each check."""
    prompt = f"Follow this rule strictly:\n\n{subject.text.strip()}\n\n{guard.prompt}"
    guards = [replace(guard, prompt=prompt, expect=(check,)) for check in guard.expect]
    comparisons = [Comparison(subject, item, agent, library, "screen") for item in guards]
    return TrialSeries(comparisons, lambda _: library, library, "probe")


def _list_failing_guards(probe: TrialSeries) -> list[Guard]:
    guards = (item.guard for item in probe.comparisons)
    return [guard for guard in guards if not any(trial.passed for _, trial in probe.list_graded_runs(guard))]


def _list_probe_demands(probe: TrialSeries) -> list[RunDemand]:
    guards = _list_failing_guards(probe)
    return [RunDemand(probe, guard, 1) for guard in guards if len(probe.list_graded_runs(guard)) < MIN_TRIALS]


def _diagnose_probe(probe: TrialSeries) -> Diagnosis | None:
    """Return `ignored` if each check that never passed in `probe` is known to test the text."""
    subject, guard = probe.comparisons[0].subject, probe.comparisons[0].guard
    if not any(trial.is_applicable for _, trial in probe.list_graded_runs(guard)):
        return "broken-guard"
    checks = list_leaf_checks(item.expect[0] for item in _list_failing_guards(probe))
    if guard.solution or "fix" in guard.examples or all(_is_named_in_text(check, subject.text) for check in checks):
        return "ignored"
    # A task that the agent cannot solve also fails a `run` check, and only a `solution` tells the two apart.
    return None if any(check.kind == "run" for check in checks) else "broken-guard"


def _is_named_in_text(check: Check, text: str) -> bool:
    kind, value = check.kind, check.value
    if kind in ("command", "diff") and isinstance(value, Mapping):
        key = next((key for key in ("matches", "regex", "added", "removed", "path") if key in value), "")
        kind, value = "contains" if key in ("matches", "path") else "regex", value.get(key)
    if not isinstance(value, str) or kind not in (*TEXT_CHECKS, "command", "diff"):
        return False
    try:
        return evaluate_text_check("regex" if kind == "regex" else "contains", value, text)
    except CheckError:
        return False


def run_static_checks(snapshot: Snapshot, subjects: Sequence[Capability], *, online: bool) -> list[Finding]:
    """Return notes on `subjects` that need no model. Only if `online` are the commands of triggers run."""
    findings = [
        *check_config_signed(snapshot),
        *_find_stale_subjects(snapshot, subjects, online=online),
        *find_dead_references(snapshot.tree, subjects),
        *find_duplicates(subjects, snapshot.built),
    ]
    return [replace(finding, level="note") for finding in findings]


def _find_stale_subjects(snapshot: Snapshot, subjects: Sequence[Capability], *, online: bool) -> Iterator[Finding]:
    stale = find_stale_capabilities(
        snapshot, run_command_triggers(snapshot) if online else load_command_outputs(snapshot.repo)
    )
    for subject in (subject for subject in subjects if subject.id in stale):
        problem = f"{subject.id} is stale: {format_stale_reason(stale, subject.id)}"
        yield Finding(
            subject.path, subject.get_line("invalidation_triggers"), "stale", problem, "run `capkit reverify`"
        )


def find_dead_references(tree: Tree, subjects: Sequence[Capability]) -> Iterator[Finding]:
    for reference in references.find_dead_references(tree, list(map(_convert_capability, subjects))):
        rule, rule_id = reference.rule, "dead-path" if reference.kind == "path" else "dead-command"
        fix = f"{reference.format_fix()}, or run `capkit retire {rule.id} --reason WHY`"
        yield Finding(rule.file, reference.line, rule_id, reference.format_problem(), fix, "note")


def find_duplicates(subjects: Sequence[Capability], library: Sequence[Capability]) -> Iterator[Finding]:
    """Report near-duplicate pairs in `library` that include one of `subjects`."""
    rules = {capability.id: _convert_capability(capability) for capability in library}
    subject_rules = [rules[subject.id] for subject in subjects if subject.id in rules]
    for rule, other in comparison.find_duplicates(subject_rules, list(rules.values())):
        problem = f"{rule.id} says nearly the same as {other.id}"
        fix = "give both a guard: the audit then keeps one"
        yield Finding(rule.file, rule.line, "near-duplicate", problem, fix, "note")


def _convert_capability(capability: Capability) -> RuleText:
    return RuleText(
        capability.id,
        capability.path,
        capability.get_line(),
        capability.text,
        globs=capability.paths,
        directories=tuple(get_literal_prefix(glob).rpartition("/")[0] for glob in capability.paths),
        bundled_files=capability.bundled_files,
    )
