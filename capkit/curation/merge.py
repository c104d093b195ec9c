"""Merge overlapping capabilities into a core and adapters, and admit those in place of the originals.

The core has the shared statements. An adapter specializes the core with the remainder of one original.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from capkit.admission.admit import DecisionOutcome, admit_capabilities, simulate_admission
from capkit.admission.candidate import require_unused_id
from capkit.admission.evaluation import ReplayFunction, report_invalid_results
from capkit.admission.maturity import Rediscovery, detect_rediscovery
from capkit.audit.queries import ComparisonRunner, ReplayAbortedError, exclude_capabilities
from capkit.audit.removal import GuardTransfer, add_transferred_guards, can_accept_guards
from capkit.checks.snapshot import check_has_guard
from capkit.curation.overlaps import GuardProbe
from capkit.curation.partition import CapabilityPartition, Partitioner, join_statements
from capkit.errors import Finding, InputError, RefusedError, filter_blocking, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.tree import Blob, Tree
from capkit.instructions.splitter import get_first_sentence
from capkit.library.capability import Capability, render_contract
from capkit.library.graph import EDGE_KINDS, find_dependents
from capkit.library.layout import CONTRACT_FILE
from capkit.library.loader import read_capability
from capkit.recording.writer import get_capability_blobs
from capkit.replay.comparison import ComparisonResult
from capkit.state.snapshot import Snapshot
from capkit.storage import hash_bytes
from capkit.transaction import write_blobs
lazy from capkit.library.contract import Contract, Evidence, LineageKey

# These keys describe one version's history. New text starts at project scope and must be promoted again.
_NON_INHERITED_KEYS: tuple[LineageKey, ...] = (
    "origin",
    "adopted_from",
    "scope",
    "status",
    "supersedes",
    "derived_from",
    "evidence",
)
# The core takes these keys from every original, because each can invalidate or is required by part of its text.
_UNION_KEYS = ("invalidation_triggers", "dependencies", "conflicts_with", "triggers")
_MAX_ID_LENGTH = 64

# The user resolves these findings between the proposal and its admission.
_DEFERRED_RULES = ("has-dependents", "unbuilt-dependency")


def make_successors(tree: Tree, core: str, partitions: Sequence[CapabilityPartition]) -> list[Capability]:
    """Return the capability `core` followed by its adapters, built from `partitions`."""
    originals = [partition.original for partition in partitions]
    text = join_statements(*(partition.core_statements for partition in partitions))
    files: dict[str, Blob] = {}
    for partition in partitions:
        for name, blob in partition.original.bundled_files.items():
            if (not partition.adapter_guards or name in text) and files.setdefault(name, blob) != blob:
                raise _make_file_conflict_error(
                    partition.original, f"the originals contain different files named {name}"
                )
    guards = [
        GuardTransfer(partition.original, guard)
        for partition in partitions
        for guard in (*partition.original.guards, *partition.original.monitors)
        if guard not in (*partition.adapter_guards, *partition.ineffective_guards)
        and (guard.kind == "guard" or not partition.adapter_guards)
    ]
    contract = _add_lineage(_build_core_contract(partitions, text), originals)
    adapters = [
        _build_adapter(tree, core, partition, originals) for partition in partitions if partition.adapter_guards
    ]
    return [_build_capability(tree, core, contract, text, files, guards), *adapters]


def report_dropped_content(core: Capability, partitions: Sequence[CapabilityPartition]) -> Iterator[Finding]:
    """Yield a note for each guard or contract field of `partitions` that the successors omit."""
    for partition in partitions:
        original = partition.original
        for guard in partition.ineffective_guards:
            problem = f"this guard passes without {original.id}, so it is replayed for the merge and then dropped"
            yield Finding(guard.path, 1, "not-carried", problem, "to keep it, copy it as a counterexample", "note")
        if original.contract.get("origin", {}).get("front_matter"):
            problem = f"the front matter that {original.id} was imported with is not carried over"
            fix = "put what it says into the successors' `goal` and `triggers`"
            yield Finding(original.path, original.get_line("origin"), "not-carried", problem, fix, "note")
        inherited_fields = _get_inherited_fields(original, [other.original for other in partitions])
        differing = [
            key
            for key, value in inherited_fields.items()
            if key != "goal" and not _contains_value(core.contract.get(key), value)
        ]
        if differing and not partition.adapter_guards:
            problem = f"{core.id} differs from {original.id} in {', '.join(differing)}"
            yield Finding(core.path, 1, "not-carried", problem, "edit its contract if that matters", "note")


def _build_adapter(
    tree: Tree, core: str, partition: CapabilityPartition, originals: Sequence[Capability]
) -> Capability:
    original = partition.original
    contract = _add_lineage(_get_inherited_fields(original, originals), [original])
    # The router replaces a core with its adapter, unless the adapter also depends on it.
    contract["specializes"] = [core, *contract.get("specializes", ())]
    contract["dependencies"] = [core, *contract.get("dependencies", ())]
    guards = [guard for guard in original.guards if guard in partition.adapter_guards or guard.kind != "guard"]
    guards += original.monitors
    name = f"{core}-{original.id}"
    if len(name) > _MAX_ID_LENGTH:
        name = f"{name[: _MAX_ID_LENGTH - 7].rstrip('-')}-{hash_bytes(name.encode())[:6]}"
    text = join_statements(partition.adapter_statements)
    return _build_capability(
        tree, name, contract, text, original.bundled_files, [GuardTransfer(original, guard) for guard in guards]
    )


def _build_core_contract(partitions: Sequence[CapabilityPartition], text: str) -> Contract:
    originals = [partition.original for partition in partitions]
    contracts = [_get_inherited_fields(original, originals) for original in originals]
    absorbed = [
        contract for contract, partition in zip(contracts, partitions, strict=True) if not partition.adapter_guards
    ]
    # If the core had an adapter's goal, the router could not distinguish the two.
    core: dict[str, object] = {
        "goal": absorbed[0]["goal"] if absorbed else get_first_sentence(text) or contracts[0]["goal"]
    }
    for key in dict.fromkeys(key for contract in contracts for key in contract):
        values = [contract.get(key) for contract in contracts]
        if values.count(values[0]) == len(values):
            core[key] = values[0]
        elif any(isinstance(value, list) for value in values):
            sources = contracts if key in _UNION_KEYS else absorbed
            items = [*value for contract in sources if isinstance(value := contract.get(key), list)]
            core |= {key: [item for index, item in enumerate(items) if item not in items[:index]]} if items else {}
    if "preconditions" not in core and all(original.paths for original in originals):
        core["preconditions"] = {
            "paths": list(dict.fromkeys(path for capability in originals for path in capability.paths))
        }
    if all(original.is_commitment and "rationale" in original.contract for original in originals):
        core["rationale"] = " ".join(dict.fromkeys(original.contract["rationale"] for original in originals))
    # Each value has the type that its key has in the originals, and `_build_capability` validates the result.
    return cast("Contract", core)


def _get_inherited_fields(original: Capability, originals: Sequence[Capability]) -> Contract:
    contract = remove_edges_to(original.contract, {capability.id for capability in originals})
    for key in _NON_INHERITED_KEYS:
        contract.pop(key, None)
    return contract


def remove_edges_to(contract: Contract, names: set[str]) -> Contract:
    """Return a copy of `contract` without its edges to the capabilities `names`."""
    result = contract.copy()
    for kind in EDGE_KINDS:
        if targets := [name for name in contract.get(kind, ()) if name not in names]:
            result[kind] = targets
        else:
            result.pop(kind, None)
    return result


def _add_lineage(contract: Contract, originals: Sequence[Capability]) -> Contract:
    """Return a copy of `contract` that supersedes `originals` and cites their evidence."""
    evidence: Evidence = {"patterns": list(dict.fromkeys(name for original in originals for name in original.patterns))}
    sources = [original.contract.get("evidence", {}) for original in originals]
    if cases := [case for source in sources for case in source.get("cases", ())]:
        evidence["cases"] = list(dict.fromkeys(cases))
    if tests := [test for source in sources for test in source.get("tests", ())]:
        evidence["tests"] = list(dict.fromkeys(tests))
    return {**contract, "supersedes": [original.id for original in originals], "evidence": evidence}


def _build_capability(
    tree: Tree,
    name: str,
    contract: Contract,
    text: str,
    files: Mapping[str, Blob],
    guards: Sequence[GuardTransfer],
) -> Capability:
    blobs = {**files, **store_blobs(tree.repo, {CONTRACT_FILE: render_contract(contract, text)})}
    unguarded = read_capability(name, blobs, Tree(tree.repo, blobs).read_many(blobs))
    if not can_accept_guards(unguarded, guards):
        raise _make_file_conflict_error(
            guards[0].owner, "the originals contain different fixtures with the same directory name"
        )
    return add_transferred_guards(tree, unguarded, guards)


def _contains_value(carried: object, value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(carried, list) and item in carried for item in value)
    return carried == value


def _make_file_conflict_error(original: Capability, problem: str) -> RefusedError:
    return RefusedError("file-clash", problem, "rename one with `capkit amend`, then merge again", path=original.path)


@dataclass(frozen=True, slots=True)
class MergeProposal:
    findings: list[Finding]
    results: list[ComparisonResult] = field(default_factory=list)
    # The core, then the adapters. Empty if nothing was written.
    written: list[Capability] = field(default_factory=list)
    rediscovery: Rediscovery | None = None


def propose_merge(snapshot: Snapshot, names: Sequence[str], core: str, replay: ReplayFunction) -> MergeProposal:
    """Write candidates that merge `names` into `core`, only if they pass a simulated admission."""
    originals = _get_originals(snapshot, names)
    require_unused_id(snapshot.repo, core)
    probe = GuardProbe(ComparisonRunner(replay, snapshot.config.agents), passes=2)
    try:
        partitions = Partitioner(
            originals, exclude_capabilities(snapshot.built, originals), probe
        ).partition_capabilities()
    except ReplayAbortedError as error:
        cap_finding = Finding(
            "", 1, "over-cap", str(error), "run it again to resume from the stored trials", "undecided"
        )
        return MergeProposal(report_invalid_results(error.results) or [cap_finding])
    if not any(partition.shared_guards for partition in partitions):
        problem = f"none of {', '.join(capability.id for capability in originals)} makes another's guard pass"
        fix = "if they do share a lesson, give one of them a guard for it with `capkit amend`, then merge again"
        raise RefusedError("no-overlap", problem, fix, path=originals[0].path)
    proposal = _simulate_merge(snapshot, core, partitions, replay)
    if any(finding.rule == "no-effect" for finding in proposal.findings) and any(
        partition.adapter_guards for partition in partitions
    ):
        proposal = _simulate_merge(snapshot, core, [partition.without_adapter() for partition in partitions], replay)
    for successor in proposal.written:
        require_unused_id(snapshot.repo, successor.id)
    files = {path: blob for successor in proposal.written for path, blob in get_capability_blobs(successor).items()}
    write_blobs(snapshot.repo, files)
    return proposal


def apply_merge(snapshot: Snapshot, name: str, replay: ReplayFunction, *, commit: bool) -> DecisionOutcome:
    """Admit the core `name` together with its adapters and all edited capabilities that depend on them."""
    core = snapshot.get_capability(name)
    raise_if_blocking(snapshot.library.findings)
    if not core.get_edges("supersedes"):
        fix = f"propose a merge first: `capkit merge ID ID --into CORE`; or run `capkit admit {core.id}`"
        raise RefusedError("nothing-to-merge", f"{core.id} supersedes nothing", fix, path=core.path)
    dependents = find_dependents(snapshot.library.capabilities, core.id)
    pending_ids = [other for other in dependents if snapshot.is_unrecorded(other)]
    return admit_capabilities(snapshot, [core.id, *pending_ids], replay, commit=commit)


def _get_originals(snapshot: Snapshot, names: Sequence[str]) -> list[Capability]:
    snapshot.require_valid_ledger()
    originals = snapshot.get_capabilities(names)
    if len(originals) < 2:
        raise InputError("too-few", "a merge needs two different capabilities", "`capkit merge` finds overlapping ones")
    raise_if_blocking(finding for original in originals for finding in _check_original(snapshot, original, originals))
    return originals


def _check_original(snapshot: Snapshot, original: Capability, originals: Sequence[Capability]) -> Iterator[Finding]:
    state = snapshot.states[original.id] if original.reaches_agents else "evidence"
    if state not in ("active", "inherited"):
        fix = "merge only built, unedited capabilities; `capkit list` shows the states"
        yield Finding(original.path, 1, "not-mergeable", f"{original.id} is {state}, not active or inherited", fix)
    for conflicting_id in (other.id for other in originals if other.id in original.get_edges("conflicts_with")):
        problem = f"{original.id} conflicts with {conflicting_id}"
        yield Finding(original.path, original.get_line("conflicts_with"), "conflict", problem, "keep them apart")
    yield from check_has_guard(original)


def _simulate_merge(
    snapshot: Snapshot, core: str, partitions: Sequence[CapabilityPartition], replay: ReplayFunction
) -> MergeProposal:
    successors = make_successors(snapshot.tree, core, partitions)
    files = {path: blob for successor in successors for path, blob in get_capability_blobs(successor).items()}
    simulated_snapshot = Snapshot(snapshot.tree.with_changes(files))
    outcome = simulate_admission(
        simulated_snapshot, [successor.id for successor in successors], replay, excused=_DEFERRED_RULES
    )
    if filter_blocking(outcome.findings):
        fix = "fix the originals, or write a capability with `supersedes` yourself and run `capkit admit`"
        refusal = Finding("", 1, "not-proposed", f"{core} would not be admitted, so nothing was written", fix, "note")
        return MergeProposal([*outcome.findings, refusal], outcome.results)
    dependency_fix = f"make it depend on {core} or an adapter instead; `--apply` includes that edit"
    findings = [
        replace(finding, fix=dependency_fix) if finding.rule in _DEFERRED_RULES else finding
        for finding in outcome.findings
    ]
    findings += report_dropped_content(successors[0], partitions)
    rediscovery = detect_rediscovery(snapshot, [partition.original for partition in partitions])
    return MergeProposal(findings, outcome.results, successors, rediscovery)
