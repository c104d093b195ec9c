"""Verify the audit retirements and the supersessions that a branch records.

The gate repeats their proof with the guards of the base, so a proven retirement needs no second person, unless its
signer alone vouches for those guards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from capkit.admission.change import CapabilityChange, Supersession, find_declared_supersessions, get_recorded_version
from capkit.admission.evaluation import ReplayFunction, report_invalid_results
from capkit.audit.criteria import ImportAnalyzer, find_retirement_exemption, has_only_gained_guards, was_proven_cheaper
from capkit.audit.measurement import compare_with_masks
from capkit.audit.queries import CapabilitySet, ReplayAbortedError
from capkit.audit.retirement_proof import RetirementProof
from capkit.errors import Finding, UndecidedError
from capkit.gate.diff import MergeContext
from capkit.instructions.inline import LoadAnalyzer
from capkit.ledger.entry import Entry
from capkit.library.capability import Capability
from capkit.library.coverage import find_uncovered, get_coverage_claims
from capkit.library.graph import find_reachable
from capkit.replay.comparison import Comparison, ComparisonResult
from capkit.replay.runner import Replayer
from capkit.state.snapshot import find_version

_VOUCHING_OPERATIONS = ("admit", "amend", "confirm", "approve")


@dataclass(frozen=True, slots=True)
class RetirementClaims:
    # The retirements that need no second person.
    names: set[str] = field(default_factory=set)
    # The versions to replay, and the findings that refuse the other retirements without a replay.
    subjects: list[Capability] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def unreviewed(self) -> list[Capability]:
        """The replayed retirements that still need a second person."""
        return [subject for subject in self.subjects if subject.id not in self.names]


def find_retirement_claims(merge: MergeContext) -> RetirementClaims:
    claims, imports = RetirementClaims(), ImportAnalyzer(merge.result)
    for name in merge.result.recorded_states:
        entry = merge.result.get_deciding_entry(name)
        if entry.body.get("basis") != "audit" or entry not in merge.list_new_entries(name, "retire"):
            continue
        claims.names.add(name)
        try:
            subject = _select_retired_version(merge, name)
        except UndecidedError as error:
            claims.findings.extend(error.findings)
            continue
        if exemption := imports.find_exemption(subject) or find_retirement_exemption(subject, merge.config):
            claims.findings.append(_report_unproven(merge, subject, exemption.reason))
            continue
        claims.subjects.append(subject)
        if not _has_reviewed_guards(merge, subject, entry):
            claims.names.remove(name)
    return claims


def _has_reviewed_guards(merge: MergeContext, subject: Capability, retirement: Entry) -> bool:
    """Return whether someone other than the signer of `retirement` vouched for the guards and `covers` of `subject`.

    No replay can verify that a guard tests the text. An admission needs a second person, but an inherited capability
    gets its guards from one.
    """
    base_version = get_recorded_version(merge.base, subject.id)
    if base_version is None or get_coverage_claims(subject) - get_coverage_claims(base_version):
        return False
    ledger = merge.base.ledger
    if not any(
        entry.body["operation"] == "inherit" and subject.id in entry.body["capabilities"] for entry in ledger.entries
    ):
        return True
    signers = {
        ledger.get_signer_name(entry).casefold()
        for entry in ledger.entries
        if entry.operation in _VOUCHING_OPERATIONS
        and (entry.body.get("capability"), entry.body.get("digest")) == (subject.id, subject.digest)
    }
    return bool(signers - {merge.result.ledger.get_signer_name(retirement).casefold()})


def replay_retirements(
    merge: MergeContext, removals: Sequence[Capability], retained: CapabilitySet, replayer: Replayer
) -> tuple[list[Finding], list[ComparisonResult]]:
    """Check the audit's proof for `removals` on new trials. `retained` is the library after the merge."""
    if not removals:
        return [], []
    load_analyzer = LoadAnalyzer(merge.result.tree, merge.result.config.targets, merge.base.tree)
    library = (*retained, *removals)
    proof = RetirementProof(replayer, load_analyzer, library, library)
    cheaper = [subject for subject in removals if was_proven_cheaper(merge.base, subject.id)]
    try:
        objections = proof.prove_removals(removals, cheaper)
    except ReplayAbortedError as error:
        problem, fix = f"the audit's retirements are not checked yet: {error}", error.results[0].fix
        capped = Finding(removals[0].path, 1, "unproven-retirement", problem, fix, "undecided")
        return report_invalid_results(error.results) or [capped], [*proof.results, *error.results]
    return [_report_unproven(merge, *objection) for objection in objections], proof.results


def share_activation_runs(
    merge: MergeContext, changes: Sequence[CapabilityChange], replayer: Replayer
) -> ReplayFunction:
    """Return a replay function that first tests the activations among `changes` as the audit did, on masked runs.

    An activation changes no text that agents get. Any result but a clear gain is decided by the ordinary comparison.
    """
    activated = {
        change.subject
        for change in changes
        if not change.alters_library
        and merge.list_new_entries(change.subject.id, "confirm")
        and ((before := merge.base.recorded_states.get(change.subject.id)) is None or before.state == "inherited")
    }

    def is_activation(comparison: Comparison) -> bool:
        return comparison.subject in activated and comparison.question == "gain" and comparison.previous is None

    def replay_comparisons(comparisons: Sequence[Comparison]) -> list[ComparisonResult]:
        effects = compare_with_masks(replayer, list(filter(is_activation, comparisons)))
        margin = replayer.config.policy.margin
        results = {item.result.comparison: item.result for item in effects if item.has_clear_gain(margin)}
        remaining = [item for item in comparisons if item not in results]
        results.update(zip(remaining, replayer.run_comparisons(remaining), strict=True))
        return [results[item] for item in comparisons]

    return replay_comparisons


def _select_retired_version(merge: MergeContext, name: str) -> Capability:
    """Return the version of `name` to replay: normally the base's.

    Guards that the branch adds count only for a capability that was never proven or is not fully covered.
    """
    before = get_recorded_version(merge.base, name)
    if before and merge.base.recorded_states[name].state != "inherited" and not find_uncovered(before):
        return before
    digest = merge.result.recorded_states[name].digest
    retired = (
        before if before and before.digest == digest else find_version(merge.repo, name, digest, merge.head_commit)
    )
    return retired if before is None or has_only_gained_guards(before, retired) else before


def _report_unproven(merge: MergeContext, subject: Capability, reason: str) -> Finding:
    # A guard that another capability took over passes without that one again, once `subject` is restored.
    digests = {guard.digest for guard in subject.guards}
    recipients = [
        other.id
        for other in merge.result.built
        if merge.list_new_entries(other.id, "amend", "confirm") and any(item.digest in digests for item in other.guards)
    ]
    commands = " and ".join(f"`capkit ledger undo {name} --reason WHY`" for name in (subject.id, *recipients))
    problem = f"the audit's retirement of {subject.id} does not hold: {reason}"
    fix = (
        f"run {commands} on this branch, which keeps its other decisions; "
        f"to remove it anyway, then run `capkit retire {subject.id} --reason WHY`"
    )
    return Finding(subject.path, 1, "unproven-retirement", problem, fix)


def find_recorded_supersessions(merge: MergeContext) -> list[Supersession]:
    """Return the supersessions in the branch's entries, following successors that are superseded in turn."""
    result = merge.result
    successors = {
        name: list(result.get_deciding_entry(name).body.get("by", ()))
        for name, recorded in result.recorded_states.items()
        if recorded.state == "superseded"
    }
    supersessions = []
    for name in successors:
        if old := get_recorded_version(merge.base, name):
            versions = (result.library.capabilities.get(other) for other in find_reachable(successors, [name]))
            supersessions.append(Supersession(old, tuple(filter(None, versions))))
    return supersessions


def find_proposed_supersessions(merge: MergeContext, changes: Sequence[CapabilityChange]) -> list[Supersession]:
    """Return the supersessions that unrecorded `changes` declare, so that a contributor with no key sees what
    `admit` would report.
    """
    unsigned = [change for change in changes if merge.result.is_unrecorded(change.subject.id)]
    return find_declared_supersessions(merge.result, unsigned)


def is_approved_with_successor(
    removed: Capability, claims: Sequence[Supersession], changes: Sequence[CapabilityChange]
) -> bool:
    """Return whether a successor of `removed` adds text. The approval that new text needs also covers `supersedes`."""
    successors = {successor for claim in claims if claim.superseded.id == removed.id for successor in claim.successors}
    return any(
        change.adds_text and change.subject in successors and removed.id in change.subject.get_edges("supersedes")
        for change in changes
    )
