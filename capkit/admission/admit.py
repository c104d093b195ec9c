"""The `admit`, `amend` and `reverify` commands. Each selects its changes; `change_set` lists the steps they share."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from capkit.admission.approvals import needs_second_person
from capkit.admission.change import (
    CapabilityChange,
    ChangeSet,
    describe_change,
    describe_renewal,
    get_recorded_version,
    plan_changes,
)
from capkit.admission.evaluation import Evaluation, ReplayFunction, evaluate_changes
from capkit.admission.invalidation import hash_dependencies, run_command_triggers
from capkit.admission.removal import build_supersede_entry, check_supersessions, evaluate_supersessions
from capkit.admission.requirements import check_requirements, check_scopes
from capkit.admission.value import ValueEstimator
from capkit.checks.snapshot import check_capability, check_config_signed
from capkit.errors import Finding, filter_blocking
from capkit.inbox.store import list_local_receipts
from capkit.instructions.lint import check_size_limits
from capkit.library.capability import Capability, deduplicate_receipts
from capkit.library.graph import check_graph, sort_topologically
from capkit.recording.writer import (
    CommitResult,
    PendingEntry,
    check_recording_preconditions,
    get_capability_blobs,
    record_decisions,
)
from capkit.replay.comparison import ComparisonResult
from capkit.replay.latest_verdicts import save_comparison_verdicts
from capkit.state.snapshot import Snapshot, exclude_removed
from capkit.state.staleness import find_stale_capabilities, get_triggers, has_expired
lazy from capkit.ledger.bodies import AdmitBody, AmendBody, ConfirmBody, ResultRecord

type _DecisionBody = AdmitBody | AmendBody | ConfirmBody
# Returns the entry body for a capability and its serialized results, without the fields that `_decide_changes` adds.
type _BodyBuilder = Callable[[Capability, list[ResultRecord]], _DecisionBody]


@dataclass(frozen=True, slots=True)
class DecisionOutcome:
    findings: list[Finding]
    results: list[ComparisonResult] = field(default_factory=list)
    recorded: CommitResult | None = None


def admit_capabilities(
    snapshot: Snapshot, names: Sequence[str], replay: ReplayFunction, *, commit: bool, reason: str | None = None
) -> DecisionOutcome:
    """Admit all capabilities in `names` or none, since each is evaluated in a library that contains the others.

    `reason` overrides a loss that telemetry has measured.
    """
    signing_key = check_recording_preconditions(snapshot, "admit")
    change_set, findings = _plan_admissions(snapshot, names, reason)
    findings += check_scopes(change_set, signing_key)
    # An estimator reads the trial store on first use, so this one includes the cost of the coming replay.
    estimator = ValueEstimator(snapshot, ignore_damaged_telemetry=True)

    def build_body(subject: Capability, results: list[ResultRecord]) -> AdmitBody:
        body: AdmitBody = {
            "operation": "admit",
            "capability": subject.id,
            "digest": subject.digest,
            "receipts": [receipt.to_record() for receipt in deduplicate_receipts(change_set.get_receipts(subject))],
            "prediction": estimator.build_prediction(subject, results),
            "results": results,
        }
        if reason:
            body["reason"] = reason
        return body

    return _decide_changes(change_set, findings, replay, build_body, commit=commit)


def simulate_admission(
    snapshot: Snapshot, names: Sequence[str], replay: ReplayFunction, *, excused: Collection[str] = ()
) -> DecisionOutcome:
    """Return the outcome of `admit` without a key or an entry. Findings whose rule id is in `excused` become notes."""
    change_set, findings = _plan_admissions(snapshot, names, None)
    findings = [
        replace(finding, level="note") if finding.rule in excused else finding
        for finding in _add_static_findings(change_set, findings)
    ]
    return DecisionOutcome(findings) if filter_blocking(findings) else _run_replay(change_set, findings, replay)[0]


def amend_capabilities(
    snapshot: Snapshot, names: Sequence[str], reason: str, replay: ReplayFunction, *, commit: bool
) -> DecisionOutcome:
    """Record edits of the capabilities in `names` that add no instruction."""
    signing_key = check_recording_preconditions(snapshot, "amend")
    snapshot.require_valid_ledger()
    findings: list[Finding] = []
    changes = []
    for subject in snapshot.get_capabilities(names):
        state = snapshot.states[subject.id]
        if state != "edited" and not (subject.is_corrected and state != "quarantined"):
            fix = "edit it first" if state in ("active", "inherited") else f"run `capkit admit {subject.id}`"
            findings.append(Finding(subject.path, 1, "nothing-to-amend", f"{subject.id} is {state}, not edited", fix))
            continue
        previous = get_recorded_version(snapshot, subject.id)
        change = describe_change(snapshot, subject, previous, active=True, renews=False)
        if change.adds_text:
            findings.append(_report_added_text(change))
            continue
        findings += _note_required_approval(snapshot, change)
        changes.append(change)
    # An amendment signs no receipts, so local receipts do not count: the gate will not see them.
    change_set = plan_changes(snapshot, changes)
    findings += check_scopes(change_set, signing_key)

    def build_body(subject: Capability, results: list[ResultRecord]) -> AmendBody:
        return {
            "operation": "amend",
            "capability": subject.id,
            "digest": subject.file_digest,
            "reason": reason,
            "results": results,
            "previous": snapshot.recorded_states[subject.id].digest,
        }

    return _decide_changes(change_set, findings, replay, build_body, commit=commit)


def reverify_capabilities(
    snapshot: Snapshot, names: Sequence[str], replay: ReplayFunction, *, commit: bool
) -> DecisionOutcome:
    """Replay and confirm the capabilities in `names` and their stale dependencies; with no `names`, all stale ones."""
    snapshot.require_valid_ledger()
    requested = {snapshot.get_capability(name).id for name in names}
    stale = find_stale_capabilities(snapshot, run_command_triggers(snapshot))
    capabilities = snapshot.library.capabilities
    ordered = sort_topologically(capabilities, sorted(requested or stale))
    selected = [name for name in ordered if name in requested or name in stale]
    if selected:
        check_recording_preconditions(snapshot, "confirm")
    findings = [*_check_confirmable(snapshot, capabilities[name]) for name in selected]
    findings += [
        Finding(capabilities[name].path, 1, "stale", f"{name} is stale too", "run `capkit reverify`", "note")
        for name in sorted(stale.keys() - selected)
    ]
    changes = [
        describe_renewal(capabilities[name], returns=snapshot.states[name] == "quarantined") for name in selected
    ]

    def build_body(subject: Capability, results: list[ResultRecord]) -> ConfirmBody:
        return {"operation": "confirm", "capability": subject.id, "digest": subject.digest, "results": results}

    return _decide_changes(plan_changes(snapshot, changes), findings, replay, build_body, commit=commit)


def commit_decisions(
    change_set: ChangeSet,
    bodies: Mapping[str, _DecisionBody],
    results: Sequence[ComparisonResult],
    *,
    commit: bool,
) -> CommitResult:
    """Record one entry for each change, from `bodies` by capability id, and one per supersession."""
    snapshot, entries = change_set.snapshot, []
    for subject in change_set.subjects:
        body = bodies[subject.id]
        title = f"{body['operation'].capitalize()} {subject.id}"
        entries.append(PendingEntry(title, body, get_capability_blobs(subject)))
    entries += [build_supersede_entry(supersession, results) for supersession in change_set.supersessions]
    return record_decisions(snapshot.repo, entries, commit=commit)


def _decide_changes(
    change_set: ChangeSet,
    findings: Sequence[Finding],
    replay: ReplayFunction,
    build_body: _BodyBuilder,
    *,
    commit: bool,
) -> DecisionOutcome:
    """Check, evaluate and commit `change_set`. `findings` are those of the command's own checks."""
    findings = _add_static_findings(change_set, findings)
    if filter_blocking(findings) or not change_set.changes:
        return DecisionOutcome(findings)
    # Hash before the replay: a failing trigger then costs no trial, and a file edited meanwhile counts as changed.
    dependency_hashes = hash_dependencies(change_set.snapshot, change_set.subjects)
    outcome, evaluation = _run_replay(change_set, findings, replay)
    if filter_blocking(outcome.findings):
        return outcome
    snapshot, bodies = change_set.snapshot, {}
    for subject in change_set.subjects:
        body = bodies[subject.id] = build_body(subject, evaluation.serialize_results(subject.id))
        if hashes := dependency_hashes[subject.id]:
            body["relies_on"] = hashes
        if snapshot.states[subject.id] != "candidate":
            body["previous"] = snapshot.recorded_states[subject.id].digest
    return replace(outcome, recorded=commit_decisions(change_set, bodies, outcome.results, commit=commit))


def _plan_admissions(snapshot: Snapshot, names: Sequence[str], reason: str | None) -> tuple[ChangeSet, list[Finding]]:
    snapshot.require_valid_ledger()
    estimator = ValueEstimator(snapshot, ignore_damaged_telemetry=True)
    findings: list[Finding] = []
    changes = []
    for subject in snapshot.get_capabilities(names):
        state = snapshot.states[subject.id]
        if state == "active":
            findings.append(Finding(subject.path, 1, "unchanged", f"{subject.id} is already admitted", "", "note"))
            continue
        previous, returns = get_recorded_version(snapshot, subject.id), state == "quarantined"
        changes.append(describe_change(snapshot, subject, previous, active=True, renews=True, returns=returns))
        findings += estimator.check_loss(subject, reason)
    return plan_changes(snapshot, changes, local_receipts=list_local_receipts(snapshot.repo)), findings


def _add_static_findings(change_set: ChangeSet, findings: Sequence[Finding]) -> list[Finding]:
    """Return `findings` and the findings of every check that needs no model, without duplicates."""
    return list(dict.fromkeys([*check_requirements(change_set), *findings, *_check_resulting_library(change_set)]))


def _check_resulting_library(change_set: ChangeSet) -> Iterator[Finding]:
    """Run the snapshot checks on the capabilities concerned only, so an error in another candidate blocks nothing."""
    snapshot = change_set.snapshot
    yield from check_supersessions(change_set)
    yield from check_config_signed(snapshot)
    for subject in change_set.subjects:
        yield from check_capability(snapshot, subject)
    capabilities = snapshot.library.capabilities
    built_ids = [capability.id for capability in change_set.library]
    paths = {capabilities[name].path for name in built_ids} | {subject.path for subject in change_set.subjects}
    findings = check_graph(capabilities, built_ids, removed=snapshot.states, unreadable=snapshot.library.unreadable)
    yield from (finding for finding in findings if finding.path in paths)
    yield from check_size_limits(snapshot, snapshot.tree, snapshot.config, change_set.library)


def _run_replay(
    change_set: ChangeSet, findings: Sequence[Finding], replay: ReplayFunction
) -> tuple[DecisionOutcome, Evaluation]:
    """Evaluate the changes and, if they pass, the supersessions."""
    evaluation = evaluate_changes(change_set, replay)
    save_comparison_verdicts(change_set.snapshot.repo, evaluation.all_results)
    supersessions = () if filter_blocking(evaluation.all_findings) else change_set.supersessions
    supersession_findings, supersession_results = evaluate_supersessions(supersessions, change_set, replay)
    all_findings = [*findings, *evaluation.all_findings, *supersession_findings]
    return DecisionOutcome(all_findings, [*evaluation.all_results, *supersession_results]), evaluation


def _report_added_text(change: CapabilityChange) -> Finding:
    subject = change.subject
    addition = change.additions[0] if change.additions else None
    description = f'the sentence "{addition.sentence[:120]}"' if addition else "text that no agent had before"
    path = addition.path if addition else subject.path
    problem = f"this edit adds {description}, which is new text; an amendment can only correct or remove text"
    fix = (
        f"add a guard that fails without it, then run `capkit admit {subject.id}`; "
        f"if it only says the same in other words, admit it under a new id with `supersedes: [{subject.id}]`"
    )
    return Finding(path, subject.get_line() if path == subject.path else 1, "adds-text", problem, fix)


def _note_required_approval(snapshot: Snapshot, change: CapabilityChange) -> Iterator[Finding]:
    if change.review_reasons and needs_second_person(snapshot.ledger, snapshot.config):
        name = change.subject.id
        problem = f"the gate requires a second person for this amendment: {', '.join(change.review_reasons)}"
        fix = f"unless someone else wrote the edit, another person with the admit role runs `capkit approve {name}`"
        yield Finding(change.subject.path, 1, "second-person", problem, fix, "note")


def _check_confirmable(snapshot: Snapshot, subject: Capability) -> Iterator[Finding]:
    """Require `subject` to be the recorded version and not expired, so that `reverify` admits no new text."""
    name = subject.id
    recorded = exclude_removed(snapshot.recorded_states.get(name))
    if recorded is None:
        yield Finding(subject.path, 1, "not-admitted", f"{name} was never admitted", f"run `capkit admit {name}`")
    elif recorded.digest != subject.digest:
        command = f"admit {name}" if recorded.state == "quarantined" else f"amend {name} --reason WHY"
        problem = f"{name} has changed since its last entry"
        yield Finding(subject.path, 1, "edited", problem, f"run `capkit {command}` first")
    for trigger in filter(has_expired, get_triggers(subject)):
        problem = f"{name} expired after {trigger.subject}, which no replay can change"
        fix = f"set a later date and run `capkit amend {name} --reason WHY`, or retire it"
        yield Finding(subject.path, subject.get_line("invalidation_triggers"), "expired", problem, fix)
