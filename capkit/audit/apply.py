"""Apply an audit's advice (`audit --apply`), and serialize audits so that a maintainer can apply one from CI.

The rows may come from an untrusted file, so each row is validated against its evidence here.
"""

import json
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn
lazy import difflib

from capkit.admission.invalidation import hash_dependencies
from capkit.audit.criteria import RetirementEligibility, find_missing_proof
from capkit.audit.queries import exclude_capabilities
from capkit.audit.removal import GuardTransfer, add_transferred_guards, can_accept_guards
from capkit.audit.report import AuditReport, AuditRow
from capkit.checks.snapshot import check_config_signed
from capkit.documents.schema import validate_document
from capkit.documents.yaml_parser import ParsedDocument
from capkit.errors import (
    ExitCode,
    Finding,
    InputError,
    RefusedError,
    filter_blocking,
    raise_if_blocking,
    serialize_finding,
)
from capkit.git.objects import BlobChanges
from capkit.git.tree import Tree, read_head_tree
from capkit.instructions.build import store_build_blobs
from capkit.instructions.inline import estimate_request_tokens
from capkit.library.capability import Capability
from capkit.recording.verification import verify_ledger
from capkit.recording.writer import (
    CommitResult,
    PendingEntry,
    check_recording_preconditions,
    get_capability_blobs,
    get_capability_deletions,
    record_decisions,
)
from capkit.redaction import redact
from capkit.replay.comparison import BENEFICIAL_VERDICTS, passes_at_least_half
from capkit.state.snapshot import DependencyHashes, Snapshot
from capkit.state.staleness import SECONDS_PER_DAY
from capkit.transaction import current_command
lazy from capkit.ledger.bodies import AmendBody, ConfirmBody, ResultRecord, RetireBody

AUDIT_FORMAT = 1
_MAX_FILE_BYTES = 64 * 1024 * 1024
_RERUN_FIX = "run `capkit audit --apply` here, or use the file of a newer audit"


@dataclass(frozen=True, slots=True)
class AuditPlan:
    # Uncommitted guards that justify a retirement. They are committed first, so that Git history keeps them.
    guard_entries: list[PendingEntry]
    pending_entries: list[PendingEntry]
    # The capabilities that are built after the plan is applied.
    retained: tuple[Capability, ...]


def require_verified_ledger(snapshot: Snapshot) -> None:
    raise_if_blocking(
        (finding for finding in verify_ledger(snapshot).findings if finding.level == "error"), ExitCode.REFUSED
    )


def check_apply_preconditions(snapshot: Snapshot) -> None:
    """Raise if the result could not be recorded, before any trial costs money."""
    require_verified_ledger(snapshot)
    raise_if_blocking(check_config_signed(snapshot))
    check_recording_preconditions(snapshot, "retire")


def plan_audit_changes(snapshot: Snapshot, rows: Sequence[AuditRow]) -> AuditPlan:
    """Return the ledger entries that `rows` call for. Raise `RefusedError` if a row's evidence is insufficient."""
    eligibility, built = RetirementEligibility(snapshot), {capability.id: capability for capability in snapshot.built}
    rows_by_subject = {built[row.capability]: row for row in rows}
    removals = {subject: row for subject, row in rows_by_subject.items() if row.action == "retire"}
    transfers: defaultdict[str, list[GuardTransfer]] = defaultdict(list)
    for subject, row in removals.items():
        exemption = eligibility.find_exemption(subject)
        if reason := exemption.reason if exemption else find_missing_proof(subject, row.evidence, snapshot.config):
            _raise_unsupported(subject, f"its retirement: {reason}")
        for guard in (guard for guard in subject.get_guards("guard") if guard.name in row.new_guard_owners):
            transfers[row.new_guard_owners[guard.name]].append(GuardTransfer(subject, guard))
    retained_rows = {
        subject: row
        for subject, row in rows_by_subject.items()
        if subject not in removals and eligibility.matches_ledger(subject)
    }
    for name in transfers.keys() - {subject.id for subject in retained_rows}:
        _raise_unsupported(transfers[name][0].owner, f"transferring its guard to {name}")
    revised = [
        subject
        for subject, row in retained_rows.items()
        if transfers[subject.id]
        or row.activates
        or (row.state == "edited" and row.verdict not in (None, "inconclusive", "invalid"))
        # The measurement of an ignored rule stops without a verdict.
        or (row.state == "edited" and row.diagnosis == "ignored")
    ]
    dependency_hashes = hash_dependencies(
        snapshot, [subject for subject in revised if rows_by_subject[subject].activates]
    )
    decisions = [_build_retirement_entry(subject, row) for subject, row in removals.items()]
    decisions += [
        _build_revision_entry(
            snapshot, subject, rows_by_subject[subject], transfers[subject.id], dependency_hashes.get(subject.id)
        )
        for subject in revised
    ]
    head = read_head_tree(snapshot.repo).files
    uncommitted = [subject for subject in removals if not get_capability_blobs(subject).items() <= head.items()]
    guard_entries = [
        _build_amendment_entry(snapshot, subject, f"Record the guards of {subject.id}", []) for subject in uncommitted
    ]
    return AuditPlan(guard_entries, decisions, exclude_capabilities(snapshot.built, removals))


def apply_audit_plan(snapshot: Snapshot, plan: AuditPlan, *, commit: bool) -> list[CommitResult]:
    """Record `plan`. Raise `RefusedError` if the library changed since `snapshot`, which voids the evidence."""
    current = Snapshot.from_working_tree(snapshot.repo)
    if fingerprint_library(current) != fingerprint_library(snapshot):
        raise RefusedError("library-changed", "the library changed during the audit", "rerun it; trials are reused")
    recorded = []
    if commit and plan.guard_entries:
        with current_command.set(None):
            recorded.append(record_decisions(snapshot.repo, plan.guard_entries, commit=True))
    if plan.pending_entries:
        recorded.append(record_decisions(snapshot.repo, plan.pending_entries, commit=commit))
    return recorded


def fingerprint_library(snapshot: Snapshot) -> dict[str, object]:
    """Return the configuration digest, agents and capability digests that an audit's evidence is valid for."""
    config, digests = snapshot.config, {capability.id: capability.digest for capability in snapshot.built}
    return {"config": config.digest, "agents": list(config.agents), "library": digests}


def preview_audit_plan(snapshot: Snapshot, plan: AuditPlan) -> Iterator[str]:
    """Yield a unified diff of the instruction files and guards that `plan` adds or changes."""
    tree = snapshot.tree
    changes: BlobChanges = {path: blob for item in plan.pending_entries for path, blob in item.files.items() if blob}
    after = tree.with_changes({**changes, **store_build_blobs(tree, snapshot.config, plan.retained)})
    paths = tree.list_changed_paths(after)
    old, new = _read_lines(tree, paths), _read_lines(after, paths)
    for path in paths:
        yield from difflib.unified_diff(
            old.get(path, []), new.get(path, []), f"a/{path}", f"b/{path}", n=1, lineterm=""
        )


def _read_lines(tree: Tree, paths: Sequence[str]) -> dict[str, list[str]]:
    contents = tree.read_many(path for path in paths if path in tree.files)
    return {path: data.decode(errors="replace").splitlines() for path, data in contents.items()}


def _build_retirement_entry(subject: Capability, row: AuditRow) -> PendingEntry:
    harms = any(result["verdict"] == "harms" for result in row.evidence)
    reason = "The audit showed that it does harm" if harms else "The audit showed that its guards pass without it"
    reason += "".join(f"; {name} covers for it" for name in sorted(set(row.new_guard_owners.values())))
    body: RetireBody = {
        "operation": "retire",
        "basis": "audit",
        "reason": reason,
        "capability": subject.id,
        "digest": subject.digest,
        "results": row.evidence,
    }
    return PendingEntry(f"Retire {subject.id}", body, get_capability_deletions(subject))


def _build_revision_entry(
    snapshot: Snapshot,
    subject: Capability,
    row: AuditRow,
    transfers: Sequence[GuardTransfer],
    dependency_hashes: DependencyHashes | None,
) -> PendingEntry:
    """Return the entry for a retained `subject` that receives `transfers`, is activated, or has new guards."""
    guards = [guard for _, guard in transfers] + list(subject.get_guards("guard") if row.activates else ())
    helped_guards = {
        item["guard"]
        for item in row.evidence
        if item["verdict"] in BENEFICIAL_VERDICTS and passes_at_least_half(item.get("with"))
    }
    if not all(f"{guard.capability}/{guard.name}" in helped_guards for guard in guards) or not can_accept_guards(
        subject, transfers
    ):
        _raise_unsupported(subject, "the guards that it is to pass")
    version = add_transferred_guards(snapshot.tree, subject, transfers)
    if not row.activates:
        owners = ", ".join(dict.fromkeys(owner.id for owner, _ in transfers))
        title = f"Give {subject.id} the guards of {owners}" if owners else f"Record the guards of {subject.id}"
        return _build_amendment_entry(snapshot, version, title, row.evidence)
    inherited = snapshot.recorded_states[subject.id].state == "inherited"
    if not (inherited and guards) or subject.has_draft_guard:
        _raise_unsupported(subject, "making it active")
    body: ConfirmBody = {
        "operation": "confirm",
        "capability": version.id,
        "digest": version.digest,
        "results": row.evidence,
    }
    if dependency_hashes:
        body["relies_on"] = dependency_hashes
    return PendingEntry(f"Confirm {subject.id}", body, get_capability_blobs(version))


def _build_amendment_entry(
    snapshot: Snapshot, version: Capability, title: str, results: Sequence[ResultRecord]
) -> PendingEntry:
    body: AmendBody = {
        "operation": "amend",
        "previous": snapshot.recorded_states[version.id].digest,
        "reason": f"{title}, in an audit",
        "capability": version.id,
        "digest": version.digest,
        "results": list(results),
    }
    return PendingEntry(title, body, get_capability_blobs(version))


def _raise_unsupported(subject: Capability, operation: str) -> NoReturn:
    problem = f"{subject.id}: the evidence does not support {operation}"
    raise RefusedError("unsupported", problem, "run `capkit audit --apply` to test it here", path=subject.path)


def serialize_audit_report(snapshot: Snapshot, report: AuditReport) -> dict[str, Any]:
    """Return `report` as JSON data. It omits agents' answers and redacts messages, because CI publishes it."""
    findings = [replace(finding, problem=redact(finding.problem)) for finding in report.findings]
    return {
        "format": AUDIT_FORMAT,
        "time": int(time.time()),
        "results": [replace(row, reason=redact(row.reason), text=redact(row.text)).to_json() for row in report.rows],
        "not_reached": report.not_reached,
        "tokens": sum(row.tokens for row in report.rows),
        "tokens_saved": sum(row.tokens for row in report.retirements),
        "runs": report.runs,
        "known_cost": float(report.cost),
        "findings": [serialize_finding(finding) for finding in filter_blocking(findings)],
        "notes": [serialize_finding(finding) for finding in findings if finding.level == "note"],
        "audited": fingerprint_library(snapshot),
    }


def read_audit_report(snapshot: Snapshot, file: Path) -> AuditReport:
    """Parse the audit in `file`, which must match the library and configuration of `snapshot`.

    `plan_audit_changes` validates the evidence of each row.
    """
    require_verified_ledger(snapshot)
    document, path = _load_json(file), str(file)
    raise_if_blocking(validate_document(ParsedDocument(document, {}), "audit", path), ExitCode.INPUT_ERROR)
    for part, value in fingerprint_library(snapshot).items():
        if document["audited"][part] != value:
            raise RefusedError("other-library", f"the {part} changed since this audit", _RERUN_FIX, path=path)
    days = snapshot.config.policy.evidence_days
    if not -SECONDS_PER_DAY <= time.time() - document["time"] <= days * SECONDS_PER_DAY:
        raise RefusedError("expired", f"this audit is not from the last {days} days", _RERUN_FIX, path=path)
    built = {capability.id: capability for capability in snapshot.built}
    guards = {f"{guard.capability}/{guard.name}" for capability in snapshot.built for guard in capability.guards}
    rows = [_parse_row(snapshot, built, guards, item, path) for item in document["results"]]
    if len({row.capability for row in rows}) < len(rows):
        raise InputError("bad-value", "a capability is listed twice", _RERUN_FIX, path=path)
    is_capped = all(isinstance(item, dict) and item.get("rule") == "unfinished" for item in document["findings"])
    rule, problem = (
        ("unfinished", "this audit reached a cap") if is_capped else ("invalid", "this audit could not decide")
    )
    undecided = Finding(path, 1, rule, problem, _RERUN_FIX, "undecided")
    return AuditReport(rows, [undecided] if document["findings"] else [], document.get("not_reached", []))


def _load_json(file: Path) -> Any:
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(
            "too-large", f"the file is larger than {_MAX_FILE_BYTES >> 20} MiB", _RERUN_FIX, path=str(file)
        )
    try:
        return json.loads(file.read_bytes(), parse_constant=_reject_json_constant)
    except (ValueError, RecursionError) as error:
        fix = "pass the file that `capkit audit --output audit.json` wrote"
        raise InputError("bad-json", f"not valid JSON: {error}", fix, path=str(file)) from error


def _reject_json_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _parse_row(
    snapshot: Snapshot, built: Mapping[str, Capability], guards: Container[str], item: dict[str, Any], path: str
) -> AuditRow:
    row = AuditRow.from_json(item)
    subject = built.get(row.capability)
    if subject is None or subject.digest != row.digest or any(record["guard"] not in guards for record in row.evidence):
        raise RefusedError("other-library", f"{row.capability} is not as it was audited", _RERUN_FIX, path=path)
    if any(record["agent"] not in snapshot.config.agents for record in row.evidence):
        raise RefusedError(
            "other-agent", f"{row.capability} was tested on an agent that is not configured", _RERUN_FIX, path=path
        )
    return replace(row, state=snapshot.states[subject.id], tokens=estimate_request_tokens(subject))
