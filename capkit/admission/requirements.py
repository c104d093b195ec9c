"""The evidence that a change needs before any replay: a guard, receipts, and what its authority and scope require."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from capkit.admission.change import CapabilityChange, ChangeSet
from capkit.checks.snapshot import check_has_guard
from capkit.errors import Finding
from capkit.ledger.chain import Ledger
from capkit.ledger.trust import TrustedKey
from capkit.library.capability import Capability, Receipt, deduplicate_receipts
from capkit.library.config import AuthorityPolicy, Policy, ScopePolicy
from capkit.library.layout import GUARDS_DIRECTORY
from capkit.redaction import redact_personal_data
from capkit.secret_scan import find_secrets
from capkit.secret_scan.values import is_example
from capkit.state.queries import find_capabilities_citing
from capkit.state.snapshot import Snapshot

_APPROVING_OPERATIONS = ("admit", "amend", "approve", "confirm")


def check_requirements(change_set: ChangeSet) -> Iterator[Finding]:
    """Report each change in `change_set` that lacks a guard, receipts, or the evidence for its authority level."""
    policy = change_set.config.policy
    for change in change_set.changes:
        subject, receipts = change.subject, change_set.get_receipts(change.subject)
        if change.requires_guard:
            yield from check_has_guard(subject)
        yield from check_authority(change, receipts, policy)
        if change.adds_text:
            yield from check_receipts(subject, receipts, policy)
            yield from check_reused_receipts(change_set.snapshot, subject, receipts)


def check_receipts(capability: Capability, receipts: Sequence[Receipt], policy: Policy) -> Iterator[Finding]:
    """Report `capability` if `receipts` have fewer distinct sources than `policy` requires."""
    sightings, required = deduplicate_receipts(receipts), policy.receipts
    if len(sightings) >= required or (capability.is_commitment and "rationale" in capability.contract):
        return
    observe_command = f"`capkit observe NOTE --kind KIND --source SOURCE --pattern {capability.id}`"
    line = capability.get_line("evidence")
    if len(receipts) > len(sightings):
        [(repeated, _)] = (Counter(receipts) - Counter(sightings)).most_common(1)
        problem = (
            f'the source "{repeated.source}" is filed more than once and counts once; {required} sources are needed'
        )
        yield Finding(
            capability.path, line, "same-source", problem, f"file a receipt from another source: {observe_command}"
        )
        return
    sighting = {0: "no sighting", 1: "one sighting"}.get(len(sightings), f"{len(sightings)} sightings")
    fix = f"when it happens{' again' if sightings else ''}, file a receipt: {observe_command}"
    if capability.is_commitment:
        fix = f"add a `rationale`, or {fix}"
    yield Finding(
        capability.path, line, "too-few-receipts", f"{capability.id} has {sighting}; it needs {required}", fix
    )


def check_reused_receipts(snapshot: Snapshot, capability: Capability, receipts: Sequence[Receipt]) -> Iterator[Finding]:
    """Note each of `receipts` that another capability cites. One incident can justify two capabilities, so this does
    not block.
    """
    cited = {receipt.sighting: receipt.source for receipt in receipts}
    # A successor, and the adapters of one core, reuse the receipts of what they replace.
    replaced = set(capability.get_edges("supersedes"))
    others = snapshot.library.capabilities.values() if replaced else ()
    related_ids = {
        capability.id,
        *replaced,
        *(other.id for other in others if replaced.intersection(other.get_edges("supersedes"))),
    }
    reused = [
        (source, other)
        for sighting, source in cited.items()
        for other in find_capabilities_citing(snapshot, sighting)
        if other not in related_ids
    ]
    for source, other in reused:
        problem = f'the receipt "{source}" is already cited by {other}'
        fix = f"make sure that it shows the need for {capability.id} too"
        yield Finding(capability.path, capability.get_line("evidence"), "receipt-spent", problem, fix, "note")


def check_authority(change: CapabilityChange, receipts: Sequence[Receipt], policy: Policy) -> Iterator[Finding]:
    """Check the evidence for the authority level. New text or a new level must meet every requirement; any other
    edit only has to meet those that the previous version met.
    """
    subject, previous = change.subject, change.previous
    if change.raises_authority and not change.adds_text:
        yield from check_has_guard(subject)
        yield from check_receipts(subject, receipts, policy)
    unmet = find_unmet_requirements(subject, receipts, policy)
    if previous and previous.authority == subject.authority and not change.adds_text:
        excused = {"receipts", *find_unmet_requirements(previous, receipts, policy)}
        unmet = {requirement: shortfall for requirement, shortfall in unmet.items() if requirement not in excused}
    for requirement, shortfall in unmet.items():
        problem = f"policy requires more for `authority: {subject.authority}`: {shortfall}"
        fix = f"file more and run `capkit admit {subject.id}`" if requirement == "receipts" else "add what is missing"
        fix += ", or choose a lower `authority`"
        yield Finding(subject.path, subject.get_line("authority"), "weak-authority", problem, fix)


def find_unmet_requirements(subject: Capability, receipts: Sequence[Receipt], policy: Policy) -> dict[str, str]:
    """Return a description of each authority requirement that `subject` does not meet, by requirement name."""
    level = policy.authority.get(subject.authority, AuthorityPolicy())
    counts = {
        "receipts": (len(deduplicate_receipts(receipts)), level.receipts),
        "guards": (_count_distinct_guards(subject, "guard"), level.guards),
        "counterexamples": (_count_distinct_guards(subject, "counterexample"), level.counterexamples),
    }
    if subject.is_commitment and "rationale" in subject.contract:
        del counts["receipts"]
    unmet = {
        requirement: f"{requirement}: {actual} of {required}"
        for requirement, (actual, required) in counts.items()
        if actual < required
    }
    return unmet | {name: f"`{name}` is missing" for name in level.fields if not subject.contract.get(name)}


def format_authority_requirements(authority: str, policy: Policy) -> str:
    level, minimum = policy.authority.get(authority, AuthorityPolicy()), int(authority != "evidence")
    counts = {
        "receipt": max(level.receipts, policy.receipts * minimum),
        "guard": max(level.guards, minimum),
        "counterexample": level.counterexamples,
    }
    requirements = [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
    return ", ".join([*requirements, *(f"`{name}`" for name in level.fields)]) or "nothing"


def _count_distinct_guards(subject: Capability, kind: str) -> int:
    """Count the guards of `kind` by digest, so that a copy adds no evidence."""
    return len({guard.digest for guard in subject.get_guards(kind)})


def check_scopes(change_set: ChangeSet, signing_key: TrustedKey | None = None) -> list[Finding]:
    """Apply `check_scope` to every change in `change_set`."""
    snapshot, policy = change_set.snapshot, change_set.config.policy
    return [*check_scope(snapshot, subject, policy, signing_key) for subject in change_set.subjects]


def check_scope(
    snapshot: Snapshot, subject: Capability, policy: Policy, signing_key: TrustedKey | None = None
) -> list[Finding]:
    """Check the content and the signatures that the scope of `subject` requires. `signing_key` is about to sign it."""
    scope_policy = policy.scopes.get(subject.scope)
    if scope_policy is None:
        return []
    findings = list(check_scope_contents(snapshot, subject, scope_policy))
    # A signature covers one version, so it is required only once the content passes.
    return findings or list(
        check_signers(subject, [*list_version_signers(snapshot.ledger, subject), signing_key], scope_policy)
    )


def check_scope_contents(snapshot: Snapshot, subject: Capability, scope_policy: ScopePolicy) -> Iterator[Finding]:
    counterexample_count = len({guard.digest for guard in subject.get_guards("counterexample")})
    if subject.reaches_agents and counterexample_count < scope_policy.counterexamples:
        directory = f"{subject.directory}/{GUARDS_DIRECTORY}/"
        fix = f"add a guard with `kind: counterexample` to {directory}: a task that it must not make worse"
        shortfall = f"needs {scope_policy.counterexamples} and has {counterexample_count}"
        yield _report_scope_violation(
            subject, "too-few-counterexamples", f"has too few counterexamples: it {shortfall}", fix
        )
    failure_mode_count = len(set(map(str, subject.contract.get("known_failure_modes", ()))))
    if failure_mode_count < scope_policy.failure_modes:
        shortfall = f"needs {scope_policy.failure_modes} and has {failure_mode_count}"
        fix = "list under `known_failure_modes` how it can go wrong"
        yield _report_scope_violation(
            subject, "too-few-failure-modes", f"has too few failure modes: it {shortfall}", fix
        )
    if scope_policy.permission_review and (
        missing_keys := [key for key in ("permissions", "side_effects") if key not in subject.contract]
    ):
        fix = "list them in the contract, or write `[]` for none"
        yield _report_scope_violation(subject, "permission-review", f"must state its {' and '.join(missing_keys)}", fix)
    if scope_policy.redaction != "none":
        for path, data in snapshot.tree.read_many(subject.repository_files).items():
            yield from _check_redacted(subject, path, data.decode(errors="replace"), scope_policy)


def list_version_signers(ledger: Ledger, subject: Capability) -> list[TrustedKey]:
    """Return the keys that signed this exact version of `subject`, excluding approvals of its removal."""
    keys, removed = [], False
    for entry in ledger.entries:
        if (entry.body.get("capability"), entry.body.get("digest")) == (subject.id, subject.digest):
            if entry.operation in ("admit", "confirm", "quarantine", "retire", "supersede"):
                removed = entry.operation not in _APPROVING_OPERATIONS
            if entry.operation in _APPROVING_OPERATIONS and not removed:
                keys.append(ledger.signers[entry.id])
    return keys


def check_signers(
    subject: Capability, signers: Sequence[TrustedKey | None], scope_policy: ScopePolicy, command: str = "approve"
) -> Iterator[Finding]:
    keys = [key for key in signers if key]
    people = {key.name.casefold() for key in keys}
    has_admin = any("admin" in key.roles for key in keys)
    action = f"runs `capkit {command} {subject.id}` on this version"
    if len(people) < scope_policy.signers:
        rule, fix = "too-few-signers", f"another person with the admit role {action}"
        problem = f"needs the signatures of {scope_policy.signers} people and has {len(people)}"
    elif scope_policy.permission_review and _has_permissions_or_effects(subject) and not has_admin:
        rule, fix = "needs-admin", f"a person with the admin role {action}"
        problem = "has permissions or side effects, which an admin must review"
    else:
        return
    yield replace(_report_scope_violation(subject, rule, problem, fix), needs_signature=True)


def _has_permissions_or_effects(subject: Capability) -> bool:
    return bool(subject.contract.get("permissions") or subject.contract.get("side_effects"))


def _check_redacted(subject: Capability, path: str, text: str, scope_policy: ScopePolicy) -> Iterator[Finding]:
    """Report the first line of `text` with a secret or personal data, without quoting it."""
    secret_start = min(
        (span.start for span in find_secrets(text) if not is_example(text[span.start : span.end])), default=None
    )
    secret_line = None if secret_start is None else text.count("\n", 0, secret_start) + 1
    for line_number, line in enumerate(text.split("\n"), 1):
        is_secret = line_number == secret_line
        if is_secret or (scope_policy.redaction == "all" and redact_personal_data(line) != line):
            description = "a secret" if is_secret else "an e-mail address or a home path"
            problem = f"at {subject.scope} scope, {subject.id} must not contain {description}"
            yield Finding(path, line_number, "not-redacted", problem, "remove it" + ", and revoke it" * is_secret)
            return


def _report_scope_violation(subject: Capability, rule: str, problem: str, fix: str) -> Finding:
    return Finding(
        subject.path, subject.get_line("scope"), rule, f"at {subject.scope} scope, {subject.id} {problem}", fix
    )
