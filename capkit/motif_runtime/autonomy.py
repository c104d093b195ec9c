"""The autonomy level of a motif, and the signed approvals and reviews that it depends on.

Any process can write to the journal, so a row without a valid signature proves nothing.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from capkit.errors import RefusedError
from capkit.ledger import sshsig
from capkit.ledger.entry import Entry
from capkit.ledger.signer import Signer
from capkit.library.motif import MotifPlan
from capkit.motif_runtime.journal import MotifRun, OperatorAnswer, OperatorQuestion, read_runs
from capkit.recording.writer import (
    CommitResult,
    PendingEntry,
    check_recording_preconditions,
    record_decisions,
    require_trusted_signer,
)
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_json
lazy from capkit.ledger.bodies import AutonomyBody

# A key needs the role of this ledger operation.
_OPERATION = "approve"
# No Git object or ledger entry starts with this, so a signature cannot be reused for one.
_PAYLOAD_HEADER = b"capkit motif run 1\n"


def require_approver(snapshot: Snapshot) -> Signer:
    """Return the user's signer. Raise `RefusedError` unless the ledger trusts its key to approve."""
    return require_trusted_signer(snapshot, _OPERATION)


def digest_request(question: OperatorQuestion, arguments: Any) -> str:
    """Return the digest of what is approved: `question`, and the resolved `arguments` of the step."""
    return hash_json([question.to_json(), arguments])


def sign_answer(snapshot: Snapshot, run: MotifRun, step: str, request: str, answer: OperatorAnswer) -> dict[str, Any]:
    """Return the fields of the journal event for `answer`. A rejection permits nothing, so it needs no key."""
    if answer.choice == "reject":
        return answer.to_json()
    fields = answer.to_json() | {"request": request}
    return fields | {"signature": require_approver(snapshot).sign(_encode_answer(run, step, fields)).decode()}


def find_answer(snapshot: Snapshot, run: MotifRun, step: str, request: str) -> OperatorAnswer | None:
    """Return the latest answer to `step` that is a rejection, or that a trusted key signed for `request`."""
    for fields in (event.data for event in reversed(run.list_events("answer", step))):
        if fields["choice"] == "reject" or (
            fields.get("request") == request and _is_signed(snapshot, fields, _encode_answer(run, step, fields))
        ):
            return OperatorAnswer(fields["choice"], fields["reason"], fields["result"])
    return None


def sign_acceptance(snapshot: Snapshot, run: MotifRun) -> dict[str, str]:
    """Return the signature field of the review that accepts `run`."""
    return {"signature": require_approver(snapshot).sign(_encode_outcome(run, "review")).decode()}


def sign_completion(snapshot: Snapshot, run: MotifRun) -> dict[str, str]:
    """Return the signature field of the final status of `run`. Without a usable key it is empty."""
    try:
        return {"signature": require_approver(snapshot).sign(_encode_outcome(run, "status")).decode()}
    except RefusedError:
        return {}


def is_attested(snapshot: Snapshot, run: MotifRun) -> bool:
    """Return whether a trusted key accepted `run`, or signed both its completion and the approval of its effects."""
    if _is_signed(snapshot, run.get_last_data("review"), _encode_outcome(run, "review")):
        return True
    return _is_signed(snapshot, run.get_last_data("status"), _encode_outcome(run, "status")) and (
        not run.list_events("begun")
        or any(
            _is_signed(snapshot, row.data, _encode_answer(run, row.step, row.data)) for row in run.list_events("answer")
        )
    )


def _is_signed(snapshot: Snapshot, fields: Mapping[str, Any], payload: bytes) -> bool:
    if not isinstance(signature := fields.get("signature"), str):
        return False
    try:
        key = snapshot.ledger.keys.get(sshsig.verify_signature(signature.encode(), payload).fingerprint)
    except ValueError:
        return False
    return bool(key and key.can_sign(_OPERATION))


def _encode_answer(run: MotifRun, step: str, fields: Mapping[str, Any]) -> bytes:
    answer = {name: fields.get(name) for name in ("choice", "reason", "result", "request")}
    return _encode_payload(run, {"kind": "answer", "step": step, **answer})


def _encode_outcome(run: MotifRun, kind: str) -> bytes:
    # The position orders the run against errors, which reset the count of clean runs.
    effects = [event.step for event in run.list_events("begun")]
    return _encode_payload(run, {"kind": kind, "position": run.events[0].position, "effects": effects})


def _encode_payload(run: MotifRun, statement: Mapping[str, Any]) -> bytes:
    """`run.start` contains the input, the trial flag and the digest of every capability that the run uses."""
    document = {"run": run.id, "capability": run.capability, "start": run.start, **statement}
    return _PAYLOAD_HEADER + json.dumps(document, sort_keys=True).encode()


AUTONOMY_LEVELS = ("assisted", "confirm", "review", "silent")
# The levels at which an operator approves each side effect, and those at which an operator reviews the finished run.
CONFIRMING_LEVELS = ("assisted", "confirm")
REVIEWING_LEVELS = ("assisted", "review")
# The number of consecutive clean runs required for promotion from each level.
REQUIRED_CLEAN_RUNS = {"assisted": 5, "confirm": 10, "review": 20}


@dataclass(frozen=True, slots=True)
class Autonomy:
    # The effective level, and the level recorded in the ledger.
    level: str
    signed: str
    # Since the entry that set the signed level: the runs with an error, and the clean runs after the last error.
    errors: list[str]
    clean: list[str]

    @property
    def needed(self) -> int | None:
        return REQUIRED_CLEAN_RUNS.get(self.level)

    @property
    def eligible(self) -> bool:
        return self.needed is not None and len(self.clean) >= self.needed


def get_autonomy(snapshot: Snapshot, plan: MotifPlan) -> Autonomy:
    levels = _select_effective_levels(snapshot.ledger.entries, plan)
    ids = list(levels)
    signed = levels[ids[-1]] if ids else AUTONOMY_LEVELS[0]
    runs = read_runs(snapshot.repo, plan.subject.id)
    runs = [run for run in runs if not run.is_trial and run.start["digests"] == plan.digests]
    # Each event lists the entries that preceded it, because timestamps from different machines are not comparable.
    errors = {
        run.id: error.position
        for run in runs
        for error in run.list_events("error")
        if _is_after_latest_entry(error.data["entries"], ids)
    }
    rank = AUTONOMY_LEVELS.index(signed)
    if errors:
        rank = max(min(rank, AUTONOMY_LEVELS.index("review")) - len(errors), 0)
    last_error_position = max(errors.values(), default=0)
    recent = [
        run
        for run in runs
        if run.events[0].position > last_error_position and _is_after_latest_entry(run.start["entries"], ids)
    ]
    clean = [run.id for run in recent if _is_clean(run, plan) and is_attested(snapshot, run)]
    return Autonomy(AUTONOMY_LEVELS[rank], signed, list(errors), clean)


def list_autonomy_entry_ids(snapshot: Snapshot, name: str) -> list[str]:
    entries = snapshot.ledger.entries
    return [entry.id for entry in entries if entry.body["operation"] == "autonomy" and entry.body["capability"] == name]


def record_error(snapshot: Snapshot, run: MotifRun, step: str, problem: str) -> None:
    run.append_event("error", step, problem=problem, entries=list_autonomy_entry_ids(snapshot, run.capability))


def raise_autonomy(snapshot: Snapshot, plan: MotifPlan, reason: str, *, commit: bool) -> CommitResult:
    check_recording_preconditions(snapshot, "autonomy")
    autonomy, name = get_autonomy(snapshot, plan), plan.subject.id
    if autonomy.needed is None:
        raise RefusedError("not-eligible", f"{name} is {autonomy.level} already", "there is no higher level")
    if not autonomy.eligible:
        progress = f"{len(autonomy.clean)} of the {autonomy.needed}"
        problem = f"{name} has {progress} clean runs in a row that it needs at {autonomy.level}"
        raise RefusedError("not-eligible", problem, "run it more, and accept the runs that `capkit run --list` shows")
    return _record_level(
        snapshot, plan, AUTONOMY_LEVELS[AUTONOMY_LEVELS.index(autonomy.level) + 1], reason, autonomy.clean, commit
    )


def lower_autonomy(snapshot: Snapshot, plan: MotifPlan, reason: str, *, commit: bool) -> CommitResult:
    """Record a lower level for the team: the level that local errors imply, or otherwise the next lower one."""
    check_recording_preconditions(snapshot, "autonomy")
    autonomy = get_autonomy(snapshot, plan)
    if autonomy.signed == AUTONOMY_LEVELS[0]:
        raise RefusedError(
            "unchanged", f"{plan.subject.id} is {autonomy.signed} already", "quarantine it to stop all runs"
        )
    level = autonomy.level if autonomy.errors else AUTONOMY_LEVELS[AUTONOMY_LEVELS.index(autonomy.signed) - 1]
    return _record_level(snapshot, plan, level, reason, autonomy.errors, commit)


def _record_level(
    snapshot: Snapshot, plan: MotifPlan, level: str, reason: str, runs: list[str], commit: bool
) -> CommitResult:
    subject = plan.subject
    body: AutonomyBody = {
        "operation": "autonomy",
        "capability": subject.id,
        "digest": subject.digest,
        "level": level,
        "uses": plan.digests,
        "runs": runs[-max(REQUIRED_CLEAN_RUNS.values()) :],
        "reason": reason,
    }
    decision = PendingEntry(f"Set the autonomy of {subject.id} to {level}", body)
    return record_decisions(snapshot.repo, [decision], commit=commit)


def _select_effective_levels(entries: Sequence[Entry], plan: MotifPlan) -> dict[str, str]:
    """Return the autonomy `entries` of `plan` since its last quarantine or removal, except those that skip a level."""
    levels_by_entry_id: dict[str, str] = {}
    digests = plan.digests
    for entry in entries:
        body = entry.body
        if body["operation"] in ("quarantine", "retire", "supersede") and body["capability"] in digests:
            levels_by_entry_id = {}
        elif body["operation"] == "autonomy" and (body["capability"], body["uses"]) == (plan.subject.id, digests):
            previous_rank = AUTONOMY_LEVELS.index(next(reversed(levels_by_entry_id.values()), AUTONOMY_LEVELS[0]))
            if AUTONOMY_LEVELS.index(body["level"]) <= previous_rank + 1:
                levels_by_entry_id[entry.id] = body["level"]
    return levels_by_entry_id


def _is_after_latest_entry(known_ids: Sequence[str], entries: Sequence[str]) -> bool:
    return not entries or entries[-1] in known_ids


def _is_clean(run: MotifRun, plan: MotifPlan) -> bool:
    """Return whether `run` finished without errors or a pending review. A motif with side effects must have run one."""
    acted = bool(run.list_events("begun")) or not plan.has_effects
    return run.status == "done" and acted and not run.awaits_review and not run.list_events("error")
