"""Collect the data of the library report once, for all output formats."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from capkit.economics.accounts import Accounts, TeamTotal, compute_team_totals, read_accounts, read_stored_replays
from capkit.economics.metrics import MIN_OCCURRENCES, Entropy, compute_entropy
from capkit.economics.telemetry import format_amount
from capkit.git.repository import read_file_size_history
from capkit.inbox.patterns import Pattern, read_inbox
from capkit.ledger.chain import Ledger
from capkit.ledger.entry import Entry
from capkit.reports.profiles import CapabilityProfile, build_profiles
from capkit.scan.rules import InstructionRule
from capkit.scan.scanner import RuleReport, ScanReport, build_scan_report
from capkit.state.snapshot import BUILT_STATES, RecordedState, Snapshot, iter_state_changes
from capkit.state.staleness import Staleness, find_stale_offline

type Urgency = Literal["now", "soon", "later"]
type TimeSeries = Sequence[tuple[datetime, int]]

# The files that agents load on every request. The size history is that of the largest.
_ALWAYS_LOADED_FILES = ("AGENTS.md", "CLAUDE.md", "GEMINI.md", ".github/copilot-instructions.md")
_BYTES_PER_TOKEN = 4


@dataclass(frozen=True, slots=True)
class ConcernItem:
    name: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Concern:
    """One kind of problem that needs attention, with the `items` that have it."""

    urgency: Urgency
    title: str
    fix: str
    items: Sequence[ConcernItem]


def find_concerns(
    snapshot: Snapshot,
    profiles: Sequence[CapabilityProfile],
    patterns: Sequence[Pattern],
    stale: Mapping[str, Staleness],
    entropy: Entropy,
    accounts: Accounts,
    scan: ScanReport,
) -> list[Concern]:
    """Return the concerns that have at least one item, most urgent first."""

    def list_in_state(state: str) -> list[ConcernItem]:
        return [
            ConcernItem(profile.id) for profile in profiles if profile.state == state and not profile.adverse_verdict
        ]

    def list_adverse(*states: str) -> list[ConcernItem]:
        return [
            ConcernItem(profile.id, f"{verdict} on {datetime.fromtimestamp(profile.latest['time'], UTC):%Y-%m-%d}")
            for verdict in ("harms", "no-effect")
            for profile in profiles
            if profile.latest and profile.state in states and profile.adverse_verdict == verdict
        ]

    def list_pairs(pairs: Mapping[str, str]) -> list[ConcernItem]:
        return [ConcernItem(name, f"with {other}") for name, other in pairs.items()]

    ledger_items = [ConcernItem(finding.path, finding.problem) for finding in snapshot.summary.findings]
    unreadable = [
        ConcernItem(f"{finding.path}:{finding.line}", finding.problem) for finding in snapshot.library.findings
    ]
    recurring = [
        ConcernItem(name, f"{len(pattern.failures)}× since")
        for pattern in patterns
        for name in _get_failed_capabilities(pattern)
    ]
    cited = {name for capability in snapshot.library.capabilities.values() for name in capability.patterns}
    cited.update(snapshot.library.unreadable, snapshot.states)
    unwritten = [pattern for pattern in patterns if pattern.state == "ready" and pattern.name not in cited]
    ready = [ConcernItem(pattern.name, f"{len(pattern.sightings)} sightings") for pattern in unwritten]
    outdated = [ConcernItem(name, stale[name].reason) for name in entropy.staleness]
    deleted = [
        ConcernItem(name)
        for name, recorded in snapshot.recorded_states.items()
        if recorded.state in BUILT_STATES
        and name not in snapshot.library.capabilities
        and name not in snapshot.library.unreadable
    ]
    conflicts = list_pairs(entropy.conflict) + [
        ConcernItem(f"{finding.path}:{finding.line}", finding.problem)
        for finding in scan.findings
        if finding.rule == "contradiction"
    ]
    violated = [
        ConcernItem(report.rule.id, f"in {report.counts['violated']} of {report.counts.total()}")
        for report in scan.most_violated
    ]
    non_compounding = [family for family in accounts.families if family.verdict == "not compounding"]
    failing = [ConcernItem(family.name, f"fails on {', '.join(family.failed)}") for family in non_compounding]
    audit_fix = "run `capkit audit ID`, which says whether to repair or retire it"
    concerns = (
        Concern("now", "The ledger does not verify", "run `capkit verify`; states below may be wrong", ledger_items),
        Concern("now", "The latest replay contradicts the signed verdict", audit_fix, list_adverse("active")),
        Concern("now", "Cannot be read", "run `capkit check`", unreadable),
        Concern(
            "now",
            "Edited since it was proven",
            "run `capkit admit ID` or `capkit amend ID --reason WHY`",
            list_in_state("edited"),
        ),
        Concern(
            "now", "Deleted without a decision", "restore it with Git, or run `capkit retire ID --reason WHY`", deleted
        ),
        Concern("now", "Conflicts with another", "run `capkit retire ID --reason WHY` on one", conflicts),
        Concern("now", "The mistake came back", "repair the text or its guard; see `capkit inbox`", recurring),
        Concern("soon", "Inherited, and does not help", audit_fix, list_adverse("inherited")),
        Concern(
            "soon",
            "Refused by its latest replay",
            "change its text or its guard; `capkit trials ID` shows the answers",
            list_adverse("candidate", "edited"),
        ),
        Concern("soon", "Violated in recorded sessions", "run `capkit scan` to see where", violated),
        Concern("soon", "Stale", "run `capkit reverify ID`", outdated),
        Concern(
            "soon",
            "Quarantined",
            "run `capkit reverify ID` or `capkit retire ID --reason WHY`",
            list_in_state("quarantined"),
        ),
        Concern(
            "soon", "Costs more than it saves", "run `capkit audit`", list(_iter_net_losses(profiles, accounts.unit))
        ),
        Concern("soon", "Not compounding", "see the failed conditions under Costs", failing),
        Concern("soon", "Ready to become a rule", "run `capkit draft ID` or `capkit new ID --text RULE`", ready),
        Concern("later", "Says the same as another", "run `capkit merge`", list_pairs(entropy.overlap)),
        Concern("later", "Easily confused", "sharpen its goal and triggers", list_pairs(entropy.weak_differentiation)),
        Concern("later", "Waiting for admission", "run `capkit admit ID`", list_in_state("candidate")),
        Concern(
            "later",
            "Inherited, and never proven",
            "run `capkit draft`, then `capkit audit`",
            list_in_state("inherited"),
        ),
    )
    return [concern for concern in concerns if concern.items]


def _get_failed_capabilities(pattern: Pattern) -> Sequence[str]:
    """Return the active capabilities that did not prevent `pattern` from recurring."""
    return pattern.capabilities if pattern.state == "flagged" else ()


def _iter_net_losses(profiles: Sequence[CapabilityProfile], unit: str) -> Iterator[ConcernItem]:
    """Yield the built capabilities whose uses cost more than the baseline, so that they can never break even."""
    for profile in profiles:
        payback = profile.payback
        if profile.state in BUILT_STATES and payback and payback.uses >= MIN_OCCURRENCES and (payback.saved or 0) < 0:
            yield ConcernItem(profile.id, f"{format_amount(payback.saved)} {unit} over {payback.uses} uses")


@dataclass(frozen=True, slots=True)
class Growth:
    """The library's size over time."""

    capabilities: TimeSeries
    tasks: TimeSeries
    # The largest file that agents load on every request, and its size in tokens.
    file: str | None
    tokens: TimeSeries
    task_count: int


def measure_growth(snapshot: Snapshot, accounts: Accounts, now: datetime) -> Growth:
    times = [row.occurrence.time for family in accounts.families for row in family.rows]
    tasks = [(time, count) for count, time in enumerate(sorted(filter(None, times)), start=1)]
    current_sizes = snapshot.tree.get_sizes(path for path in _ALWAYS_LOADED_FILES if path in snapshot.tree.files)
    file = max(current_sizes, key=current_sizes.__getitem__, default=None)
    sizes = [*read_file_size_history(snapshot.repo, file), (now, current_sizes[file])] if file else []
    tokens = [(time, round(size / _BYTES_PER_TOKEN)) for time, size in sizes]
    return Growth(_count_built_over_time(snapshot.ledger.entries), tasks, file, tokens, len(times))


def _count_built_over_time(entries: Sequence[Entry]) -> TimeSeries:
    """Return the number of built capabilities after each of `entries`."""
    recorded_states: dict[str, RecordedState] = {}
    state_counts: Counter[str] = Counter()
    series = []
    for entry in entries:
        for name, recorded in list(iter_state_changes(entry, recorded_states)):
            state_counts.subtract([recorded_states[name].state] if name in recorded_states else [])
            state_counts[recorded.state] += 1
            recorded_states[name] = recorded
        series.append((datetime.fromtimestamp(entry.time, UTC), sum(state_counts[state] for state in BUILT_STATES)))
    return series


@dataclass(frozen=True, slots=True)
class MappedRule:
    """A rule of an instruction file, with the strongest thing that is known of it."""

    rule: InstructionRule
    knowledge: str


def map_instruction_files(scan: ScanReport, profiles: Sequence[CapabilityProfile]) -> dict[str, list[MappedRule]]:
    """Return the rules of each instruction file in line order. Skills, which are one rule each, are left out."""
    profiles_by_id = {profile.id: profile for profile in profiles}
    files: dict[str, list[MappedRule]] = defaultdict(list)
    for report in scan.rules:
        if not report.rule.file.endswith("SKILL.md"):
            profile = profiles_by_id.get(report.rule.id) if report.rule.capability else None
            files[report.rule.file].append(MappedRule(report.rule, _classify_rule(report, profile)))
    return files


def _classify_rule(report: RuleReport, profile: CapabilityProfile | None) -> str:
    if profile and profile.adverse_verdict:
        return profile.adverse_verdict
    if report.counts["violated"]:
        return "violated"
    if profile and profile.status in ("stale", "edited"):
        return profile.status
    if profile and profile.state == "active":
        return "proven"
    return "followed" if report.counts["followed"] else "untested"


@dataclass(frozen=True, slots=True)
class LibraryReport:
    project: str
    commit: str | None
    time: datetime
    ledger: Ledger
    concerns: Sequence[Concern]
    profiles: Sequence[CapabilityProfile]
    inbox: Sequence[Pattern]
    accounts: Accounts
    team: Sequence[TeamTotal]
    entropy: Entropy
    growth: Growth
    # The tokens that each agent loads on every request.
    request_tokens: Mapping[str, int]
    session_count: int
    instruction_files: Mapping[str, Sequence[MappedRule]]

    @property
    def max_request_tokens(self) -> int | None:
        return max(self.request_tokens.values(), default=None)


def build_report(snapshot: Snapshot) -> LibraryReport:
    repo, now = snapshot.repo, datetime.now(UTC)
    accounts = read_accounts(snapshot, read_stored_replays(repo))
    stale, scan = find_stale_offline(snapshot), build_scan_report(snapshot)
    profiles = build_profiles(snapshot, accounts, stale, scan)
    inbox = read_inbox(snapshot)
    patterns = [item for item in inbox.open_patterns if item.state == "flagged" or not inbox.is_decided(item)]
    # Unlike `snapshot.built`, this skips an unreadable capability, which the report lists as a concern.
    built = [profile.capability for profile in profiles if profile.capability and profile.state in BUILT_STATES]
    entropy = compute_entropy([capability for capability in built if capability.reaches_agents], stale)
    return LibraryReport(
        repo.root.name,
        repo.find_commit("HEAD"),
        now,
        snapshot.ledger,
        find_concerns(snapshot, profiles, patterns, stale, entropy, accounts, scan),
        profiles,
        patterns,
        accounts,
        compute_team_totals(snapshot),
        entropy,
        measure_growth(snapshot, accounts, now),
        scan.request_tokens,
        scan.session_count,
        map_instruction_files(scan, profiles),
    )
