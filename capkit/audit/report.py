"""The advice and the report that an audit returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, get_args

from capkit.errors import ExitCode, Finding, filter_blocking
from capkit.replay.comparison import Verdict
from capkit.state.snapshot import REMOVED_STATES

# "restore" and "leave" apply to retired capabilities.
type AuditAction = Literal["keep", "retire", "review", "repair", "guard", "restore", "leave"]
# Why a guard fails with its capability: the agent does not follow the text, or the guard cannot test it.
type Diagnosis = Literal["ignored", "broken-guard"]
# A comparison result in the ledger's format.
if TYPE_CHECKING:
    from capkit.ledger.bodies import ResultRecord as ResultRecord
else:
    # msgspec reads `AuditRow`'s annotations to decode a shard, and must return exactly what the shard's digest covers.
    ResultRecord = dict[str, Any]

NEXT_STEP_BY_DIAGNOSIS: Mapping[Diagnosis, str] = frozendict(
    {
        "ignored": "the agent ignores the text. Reword it (`capkit sync`, then `capkit admit ID`), enforce it with a "
        "hook or a linter, or remove it (`capkit retire ID --reason WHY`).",
        "broken-guard": "the guard cannot test the text. Correct the guard; `capkit trials ID` shows why it fails.",
    }
)


def get_arm_counts(record: ResultRecord, arm: Literal["with", "without"]) -> tuple[int, int]:
    """Return the passes and the trials of `arm` in `record`. An invalid result has none."""
    passes, trials = record.get(arm) or (0, 0)
    return passes, trials


@dataclass(frozen=True, slots=True)
class Advice:
    action: AuditAction
    reason: str
    # None if it was not tested.
    verdict: Verdict | None = None
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True, slots=True)
class AuditRow:
    capability: str
    verdict: Verdict | None
    action: AuditAction
    reason: str
    # The estimated token count that the capability adds to every request.
    tokens: int
    state: str
    digest: str
    evidence: list[ResultRecord] = field(default_factory=list)
    # For a retirement: the id of each transferred guard's new owner, by guard name.
    new_guard_owners: dict[str, str] = field(default_factory=dict)
    # True for an inherited capability that helps on all its guards, and so can become active.
    activates: bool = False
    diagnosis: Diagnosis | None = None
    # The capability's text, and its location in an instruction file.
    text: str = ""
    file: str = ""
    line: int = 1
    # How many recorded sessions had each outcome of `capkit scan`.
    session_counts: dict[str, int] = field(default_factory=dict)

    def format_remarks(self) -> str:
        """Return the diagnosis and the session counts, where there are any, as a suffix for `reason`."""
        followed, violated = (self.session_counts.get(outcome, 0) for outcome in ("followed", "violated"))
        sessions = f"; sessions: {followed} followed, {violated} violated" if followed or violated else ""
        return (f" [{self.diagnosis}]" if self.diagnosis else "") + sessions

    def to_json(self) -> dict[str, Any]:
        return {
            "capability": self.capability,
            "verdict": self.verdict,
            "action": self.action,
            "reason": self.reason,
            "tokens": self.tokens,
            "state": self.state,
            "digest": self.digest,
            "evidence": self.evidence,
            "heirs": self.new_guard_owners,
            "activates": self.activates,
            "diagnosis": self.diagnosis,
            "text": self.text,
            "file": self.file,
            "line": self.line,
            "sessions": self.session_counts,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> AuditRow:
        return cls(
            capability=data["capability"],
            verdict=data["verdict"],
            action=data["action"],
            reason=data["reason"],
            tokens=data["tokens"],
            state=data["state"],
            digest=data["digest"],
            evidence=data["evidence"],
            new_guard_owners=data["heirs"],
            activates=data["activates"],
            diagnosis=data.get("diagnosis"),
        )


@dataclass(frozen=True, slots=True)
class AuditReport:
    # Sorted by token count, descending.
    rows: list[AuditRow]
    findings: list[Finding]
    not_reached: list[str] = field(default_factory=list)
    # The runs and cost of this command, including control runs.
    runs: int = 0
    cost: Decimal = field(default_factory=Decimal)

    @property
    def retirements(self) -> list[AuditRow]:
        return [row for row in self.rows if row.action == "retire"]

    @property
    def summary(self) -> str:
        if not self.rows:
            return "There is nothing to audit."
        actions = Counter(row.action for row in self.rows)
        advice = ", ".join(
            f"{actions[action]} to {action}" for action in get_args(AuditAction.__value__) if actions[action]
        )
        if all(row.state in REMOVED_STATES for row in self.rows):
            return f"{advice}."
        saving = f"; the retirements save {sum(row.tokens for row in self.retirements):,}" if self.retirements else ""
        return f"{advice}. They add about {sum(row.tokens for row in self.rows):,} tokens to every request{saving}."

    @property
    def is_valid(self) -> bool:
        """Whether the advice can be applied. A cap leaves it incomplete, but not wrong."""
        return all(finding.rule == "unfinished" for finding in filter_blocking(self.findings))

    @property
    def exit_code(self) -> ExitCode:
        if filter_blocking(self.findings):
            return ExitCode.UNDECIDED
        return ExitCode.REFUSED if any(row.action in ("retire", "restore") for row in self.rows) else ExitCode.OK
