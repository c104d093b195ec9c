"""The `approve`, `configure` and `waive` commands, and the gate's checks of their entries."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta

from capkit.agents.registry import validate_agent_spec
from capkit.checks.snapshot import get_settings_changes, has_unsigned_settings
from capkit.errors import Finding, InputError, RefusedError
from capkit.instructions.protected_settings import digest_protected_settings
from capkit.ledger.chain import Ledger
from capkit.library.capability import Capability
from capkit.library.config import Config
from capkit.library.layout import CONFIG_FILE
from capkit.recording.writer import CommitResult, PendingEntry, check_recording_preconditions, record_decisions
from capkit.replay.comparison import ComparisonResult
from capkit.replay.workspace import hash_agent_scripts
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import get_current_date
lazy from capkit.ledger.bodies import ApproveBody, ConfigureBody, WaiveBody

MAX_WAIVER_DAYS = 14


def needs_second_person(ledger: Ledger, config: Config) -> bool:
    admitters = {key.name.casefold() for key in ledger.keys.values() if key.can_sign("admit")}
    return config.policy.second_person and len(admitters) > 1


def approve_decisions(snapshot: Snapshot, names: Sequence[str], *, commit: bool) -> CommitResult:
    """Record an approval of the latest decision on each capability in `names`."""
    key = check_recording_preconditions(snapshot, "approve")
    decisions = []
    for name in dict.fromkeys(names):
        recorded = snapshot.recorded_states.get(name)
        if recorded is None or snapshot.is_unrecorded(name):
            subject = snapshot.get_capability(name)
            # A wider scope needs its signatures before the version can be admitted.
            if subject.scope in snapshot.config.policy.scopes:
                body: ApproveBody = {"operation": "approve", "capability": subject.id, "digest": subject.digest}
                decisions.append(PendingEntry(f"Approve {subject.id} for {subject.scope} scope", body))
                continue
            problem = f"the current version of {name} has no decision to approve"
            raise RefusedError("nothing-to-approve", problem, f"run `capkit admit {name}`", path=subject.path)
        if snapshot.ledger.get_signer_name(snapshot.get_deciding_entry(name)).casefold() == key.name.casefold():
            problem = f"the latest decision about {name} is your own"
            raise RefusedError("own-decision", problem, "ask another person with the admit role to approve it")
        body = {"operation": "approve", "capability": name, "digest": recorded.digest}
        decisions.append(PendingEntry(f"Approve {name} as {recorded.state}", body))
    return record_decisions(snapshot.repo, decisions, commit=commit)


def sign_config(snapshot: Snapshot, reason: str, *, commit: bool) -> CommitResult:
    check_recording_preconditions(snapshot, "configure")
    # The gate takes this signature for the file, so the digest must not come from the cache.
    config = snapshot.without_cache().config
    scripts = hash_agent_scripts(snapshot.tree, config)
    settings = digest_protected_settings(snapshot.tree)
    is_unchanged = snapshot.summary.config_digest == config.digest and scripts == _get_signed_scripts(snapshot.ledger)
    if is_unchanged and not has_unsigned_settings(snapshot):
        fix = "edit it first; a new settings file of an agent needs `git add` before it can be signed"
        raise RefusedError("unchanged", f"{CONFIG_FILE} matches the version in the ledger", fix, path=CONFIG_FILE)
    for spec in (*config.agents, *filter(None, [config.judge])):
        validate_agent_spec(spec)
    body: ConfigureBody = {"operation": "configure", "config": config.digest, "reason": reason}
    files = {path: snapshot.tree.files[path] for path in (CONFIG_FILE, *scripts)}
    if scripts:
        body["scripts"] = scripts
    if settings:
        body["settings"] = settings
    decision = PendingEntry("Change the configuration", body, get_settings_changes(snapshot) | files)
    return record_decisions(snapshot.repo, [decision], commit=commit)


def check_scripts_signed(base: Snapshot, result: Snapshot) -> Iterator[Finding]:
    """Require a signed entry for each changed agent or judge script, since it evaluates every later branch."""
    signed = _get_signed_scripts(result.ledger)
    for path, digest in hash_agent_scripts(result.tree, result.config).items():
        if base.tree.files.get(path) != result.tree.files[path] and signed.get(path) != digest:
            fix = "a key with the admin role runs `capkit configure --reason WHY`"
            yield Finding(
                path,
                1,
                "unsigned-agent",
                "the agent's or judge's script changed with no signed entry",
                fix,
                needs_signature=True,
            )


def _get_signed_scripts(ledger: Ledger) -> dict[str, str]:
    return next(
        (entry.body.get("scripts", {}) for entry in reversed(ledger.entries) if entry.operation == "configure"), {}
    )


def waive_replay(snapshot: Snapshot, name: str, reason: str, days: int, *, commit: bool) -> CommitResult:
    if not 0 <= days <= MAX_WAIVER_DAYS:
        raise InputError("bad-value", f"a waiver cannot last {days} days", f"use 0 to {MAX_WAIVER_DAYS}")
    check_recording_preconditions(snapshot, "waive")
    subject = snapshot.get_capability(name)
    expires = _get_future_date(days)
    body: WaiveBody = {
        "operation": "waive",
        "capability": subject.id,
        "digest": subject.digest,
        "expires": expires,
        "reason": reason,
    }
    decision = PendingEntry(f"Waive the gate's replay of {subject.id} until {expires}", body)
    return record_decisions(snapshot.repo, [decision], commit=commit)


def apply_waiver(
    snapshot: Snapshot, subject: Capability, findings: list[Finding], results: Sequence[ComparisonResult]
) -> list[Finding]:
    """Replace the outage findings among `findings` with a note if `subject` has a waiver. A waiver never overrides a
    verdict or a failed control.
    """
    invalid = [result for result in results if result.verdict == "invalid"]
    if not invalid or not all(result.is_outage and not result.pending for result in invalid):
        return findings
    for entry in snapshot.ledger.entries:
        body = entry.body
        if body["operation"] != "waive" or not _is_valid_waiver(body, subject):
            continue
        signer = snapshot.ledger.get_signer_name(entry)
        problem = f"{subject.id} was not replayed; {signer} waived that until {body['expires']}: {body['reason']}"
        waived = Finding(subject.path, 1, "waived", problem, "run `capkit reverify` once the agent is back", "note")
        return [*(finding for finding in findings if finding.rule != "invalid"), waived]
    fix = f"if the outage lasts, a maintainer can run `capkit waive {subject.id} --reason WHY`"
    return [
        *findings,
        Finding(subject.path, 1, "outage", f"the agent was down, so {subject.id} is unproven", fix, "note"),
    ]


def _is_valid_waiver(body: WaiveBody, subject: Capability) -> bool:
    return (
        (body["capability"], body["digest"]) == (subject.id, subject.digest)
        # The schema also allows an integer, which is no date.
        and isinstance(body["expires"], str)
        and get_current_date() <= body["expires"] <= _get_future_date(MAX_WAIVER_DAYS)
    )


def _get_future_date(days: int) -> str:
    return (date.fromisoformat(get_current_date()) + timedelta(days)).isoformat()
