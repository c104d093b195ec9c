"""Collect each capability's receipts, guard evidence, ledger history and payback for the report."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from capkit.audit.report import get_arm_counts
from capkit.audit.restore import find_retired_version
from capkit.documents.yaml_parser import dump_yaml
from capkit.economics.accounts import Accounts
from capkit.economics.metrics import Payback
from capkit.errors import CapkitError
from capkit.inbox.store import list_local_receipts
from capkit.instructions.inline import estimate_request_tokens
from capkit.ledger.entry import Entry
from capkit.library.capability import Capability, Guard, Receipt, deduplicate_receipts
from capkit.replay.latest_verdicts import LatestVerdict, get_sample_key, load_verdict
from capkit.replay.stopping import compute_wilson_interval
from capkit.scan.scanner import RuleReport, ScanReport
from capkit.state.queries import get_cited_receipts, get_entry_receipts
from capkit.state.snapshot import BUILT_STATES, REMOVED_STATES, Snapshot, State
from capkit.state.staleness import Staleness
lazy from capkit.ledger.bodies import ResultRecord


@dataclass(frozen=True, slots=True)
class ArmSummary:
    passes: int
    trials: int
    # An answer with this arm's majority outcome, or an empty string.
    sample: str

    @property
    def interval(self) -> tuple[float, float]:
        return compute_wilson_interval(self.passes, self.trials)[1:]


@dataclass(frozen=True, slots=True)
class GuardEvidence:
    """The results of one guard on one agent, for the current version. Only `guard` is set if there are none."""

    guard: Guard
    agent: str | None = None
    verdict: str | None = None
    with_arm: ArmSummary | None = None
    without_arm: ArmSummary | None = None
    against: str = "nothing"
    interval: Sequence[float] = ()
    time: int | None = None
    is_signed: bool = False

    @property
    def gain(self) -> float | None:
        if not (self.with_arm and self.without_arm):
            return None
        return self.with_arm.passes / self.with_arm.trials - self.without_arm.passes / self.without_arm.trials


@dataclass(frozen=True, slots=True)
class CapabilityProfile:
    id: str
    state: State
    # For a retired or superseded capability, its last version. None if that cannot be read.
    capability: Capability | None
    receipts: Sequence[Receipt]
    guard_evidence: Sequence[GuardEvidence]
    history: Sequence[Entry]
    payback: Payback | None
    stale_reason: str | None
    # Its location and its counts from recorded sessions. None unless it is in an instruction file.
    scanned: RuleReport | None
    # The latest replay in this clone, unless the ledger has a newer result.
    latest: LatestVerdict | None

    @property
    def adverse_verdict(self) -> str | None:
        """The verdict of the latest replay, if it is `harms` or `no-effect` and the capability still exists."""
        verdict = self.latest["verdict"] if self.latest and self.state not in REMOVED_STATES else None
        return verdict if verdict in ("harms", "no-effect") else None

    @property
    def status(self) -> str:
        return self.adverse_verdict or ("stale" if self.stale_reason else self.state)

    @property
    def tokens(self) -> int:
        """The tokens that the capability adds to every request now."""
        is_loaded = self.capability and self.state in BUILT_STATES and self.capability.reaches_agents
        return estimate_request_tokens(self.capability) if self.capability and is_loaded else 0

    @property
    def gain(self) -> float | None:
        """The minimum, over the guards, of the latest gain against the without arm on the best agent."""
        gains: dict[str, dict[str | None, float]] = defaultdict(dict)
        for evidence in self.guard_evidence:
            if evidence.guard.kind == "guard" and evidence.against == "nothing" and evidence.gain is not None:
                gains[evidence.guard.name].setdefault(evidence.agent, evidence.gain)
        return min((max(by_agent.values()) for by_agent in gains.values()), default=None)

    @property
    def contract(self) -> dict[str, str]:
        """The contract's fields as text, except those that the report shows elsewhere."""
        if self.capability is None:
            return {}
        fields = self.capability.contract
        origin = {"imported from": fields["origin"]["file"]} if "origin" in fields else {}
        return origin | {
            key: value if isinstance(value, str) else dump_yaml(value).removesuffix("...\n").rstrip()
            for key, value in fields.items()
            if key not in ("goal", "origin") and not (key == "evidence" and fields["evidence"].keys() <= {"receipts"})
        }


def build_profiles(
    snapshot: Snapshot, accounts: Accounts, stale: Mapping[str, Staleness], scan: ScanReport
) -> list[CapabilityProfile]:
    histories: dict[str, list[Entry]] = defaultdict(list)
    for entry in snapshot.ledger.entries:
        for name in [entry.body["capability"]] if "capability" in entry.body else entry.body.get("capabilities", ()):
            histories[name].append(entry)
    receipts_by_pattern: dict[str, list[Receipt]] = defaultdict(list)
    for receipt in list_local_receipts(snapshot.repo):
        receipts_by_pattern[receipt.pattern].append(receipt)
    scanned = {report.rule.id: report for report in scan.rules if report.rule.capability}
    profiles = []
    for name, state in snapshot.states.items():
        capability, history = snapshot.library.capabilities.get(name), histories[name]
        if capability:
            pattern_receipts = [*receipts_by_pattern[pattern] for pattern in capability.patterns]
            receipts = get_cited_receipts(snapshot, capability, pattern_receipts)
        else:
            receipts = tuple(*get_entry_receipts(entry) for entry in history)
            # A shallow clone lacks the retired text.
            with contextlib.suppress(CapkitError):
                capability = find_retired_version(snapshot, name)
        digest = capability.digest if capability else ""
        entries = [entry for entry in history if entry.body.get("digest") == digest and entry.body.get("results")]
        stored = load_verdict(snapshot.repo, name, digest)
        is_latest = stored and all(entry.time <= stored["time"] for entry in entries)
        profiles.append(
            CapabilityProfile(
                name,
                state,
                capability,
                deduplicate_receipts(receipts),
                _collect_evidence(capability, entries, stored) if capability else [],
                history,
                accounts.capabilities.get(name),
                stale[name].reason if name in stale and state in BUILT_STATES else None,
                scanned.get(name),
                stored if is_latest else None,
            )
        )
    return profiles


def _collect_evidence(
    capability: Capability, entries: Sequence[Entry], stored: LatestVerdict | None
) -> list[GuardEvidence]:
    """Return for each guard the results of `entries`, and those of `stored` that differ from them, newest first."""
    signed: dict[tuple[str, str], tuple[ResultRecord, int, bool]] = {}
    for entry in entries:
        for result in _filter_two_arm_results(entry.body.get("results", ())):
            # A comparison with the previous version does not measure the capability's gain, so it replaces no result.
            if result.get("against") != "previous" or (result["guard"], result["agent"]) not in signed:
                signed[result["guard"], result["agent"]] = result, entry.time, True
    signed_outcomes = [_get_outcome(result) for result, _, _ in signed.values()]
    unsigned = (
        [
            (result, int(stored["time"]), False)
            for result in _filter_two_arm_results(stored["results"])
            if _get_outcome(result) not in signed_outcomes
        ]
        if stored
        else []
    )
    results = sorted([*unsigned, *signed.values()], key=lambda item: -item[1])
    samples = stored["samples"] if stored else {}
    guard_evidence = []
    for guard in capability.guards:
        guard_evidence += [
            _build_guard_evidence(guard, result, samples.get(get_sample_key(result), ("", "")), time, is_signed)
            for result, time, is_signed in results
            if result["guard"] == f"{capability.id}/{guard.name}"
        ] or [GuardEvidence(guard)]
    return guard_evidence


def _filter_two_arm_results(results: Iterable[ResultRecord]) -> list[ResultRecord]:
    """Return `results` without the confirming runs of a retirement, which have no with arm."""
    return [result for result in results if result.get("question") != "confirm"]


def _get_outcome(result: ResultRecord) -> object:
    return get_sample_key(result), result.get("with"), result.get("without")


def _build_guard_evidence(
    guard: Guard, result: ResultRecord, samples: Sequence[str], time: int, is_signed: bool
) -> GuardEvidence:
    with_arm, without_arm = (
        ArmSummary(min(passes, trials), trials, sample) if trials else None
        for (passes, trials), sample in zip(
            (get_arm_counts(result, "with"), get_arm_counts(result, "without")), samples, strict=True
        )
    )
    against, interval = result.get("against", "nothing"), result.get("interval") or ()
    return GuardEvidence(
        guard, result["agent"], result["verdict"], with_arm, without_arm, against, interval, time, is_signed
    )
