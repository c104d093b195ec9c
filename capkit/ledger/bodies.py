"""Static types for the JSON body of a ledger entry: one `TypedDict` per operation, tagged by "operation".

schemas/entry.schema.json defines and describes the fields. A body is a plain `dict` at run time, so it retains fields
that a later release added. `closed=True` only tells the type checker which fields this release can read and write.

Comparing `body["operation"]` with a literal narrows `EntryBody` to the type of that operation.
"""

from collections.abc import Mapping
from typing import Literal, NotRequired, Required, TypedDict

from capkit.library.contract import ReceiptRecord


class KeyRecord(TypedDict):
    name: str
    public_key: str
    roles: list[str]


class SavingRecord(TypedDict):
    metric: str
    fraction: float


# The result of one comparison. "with" is a keyword, so this needs the functional syntax.
ResultRecord = TypedDict(
    "ResultRecord",
    {
        "guard": Required[str],
        "agent": Required[str],
        "verdict": Required[str],
        "model": str | None,
        "question": str,
        "against": str,
        # [passes, trials] of each arm.
        "with": list[int] | None,
        "without": list[int] | None,
        "interval": list[float] | None,
        # With the verdict `cheaper`.
        "saving": SavingRecord,
        # The guards that the verdict covers together.
        "pooled": list[str],
        "runs": int,
        # How many of `runs` an earlier result of the same command also counts.
        "shared_runs": int,
        "cost": float | str | None,
        "earlier_attempts": int,
    },
    total=False,
)


class SummaryRecord(TypedDict):
    """One signer's totals for a task family. Amounts are decimal strings."""

    family: str
    unit: str
    occurrences: int
    baseline: str | None
    cost: str | None
    compounding: bool
    baseline_source: NotRequired[str | None]
    failed: NotRequired[list[str]]


class PredictionRecord(TypedDict):
    """The value that the policy predicted at admission. Amounts are decimal strings."""

    unit: str
    horizon_days: int
    net: str | None
    benefit: NotRequired[str | None]
    cost: NotRequired[str | None]
    assumed: NotRequired[list[str]]


class _Body(TypedDict):
    # Every stored body has a format. `record_decisions` adds it.
    format: NotRequired[int]
    replaces: NotRequired[str]


class _VersionBody(_Body):
    """A decision on one version of a capability."""

    capability: str
    digest: str


class InitBody(_Body, closed=True):
    operation: Literal["init"]
    key: KeyRecord
    config: str
    nonce: NotRequired[str]


class ConfigureBody(_Body, closed=True):
    operation: Literal["configure"]
    config: str
    reason: str
    scripts: NotRequired[dict[str, str]]
    settings: NotRequired[dict[str, str]]


class InheritBody(_Body, closed=True):
    operation: Literal["inherit"]
    capabilities: dict[str, str]


class AdmitBody(_VersionBody, closed=True):
    operation: Literal["admit"]
    receipts: list[ReceiptRecord]
    results: list[ResultRecord]
    previous: NotRequired[str | None]
    relies_on: NotRequired[Mapping[str, Mapping[str, str]]]
    prediction: NotRequired[PredictionRecord]
    reason: NotRequired[str]
    seen: NotRequired[list[int]]


class AmendBody(_VersionBody, closed=True):
    operation: Literal["amend"]
    previous: str | None
    reason: str
    results: list[ResultRecord]
    relies_on: NotRequired[Mapping[str, Mapping[str, str]]]


class ConfirmBody(_VersionBody, closed=True):
    operation: Literal["confirm"]
    results: list[ResultRecord]
    previous: NotRequired[str | None]
    relies_on: NotRequired[Mapping[str, Mapping[str, str]]]


class RetireBody(_VersionBody, closed=True):
    operation: Literal["retire"]
    reason: str
    basis: Literal["decision", "audit"]
    results: NotRequired[list[ResultRecord]]


class SupersedeBody(_VersionBody, closed=True):
    operation: Literal["supersede"]
    by: list[str]
    reason: str
    results: NotRequired[list[ResultRecord]]


class QuarantineBody(_VersionBody, closed=True):
    operation: Literal["quarantine"]
    reason: str


class WaiveBody(_VersionBody, closed=True):
    operation: Literal["waive"]
    expires: str | int
    reason: str


class ApproveBody(_VersionBody, closed=True):
    operation: Literal["approve"]


class AutonomyBody(_VersionBody, closed=True):
    operation: Literal["autonomy"]
    level: str
    uses: dict[str, str]
    reason: str
    runs: NotRequired[list[str]]


class UndoBody(_Body, closed=True):
    operation: Literal["undo"]
    entry: str
    capability: str
    reason: str


class ReceiptsBody(_Body, closed=True):
    operation: Literal["receipts"]
    receipts: list[ReceiptRecord]
    seen: NotRequired[list[int]]
    withdrawn: NotRequired[list[ReceiptRecord]]


class SummarizeBody(_Body, closed=True):
    operation: Literal["summarize"]
    summaries: list[SummaryRecord]


class AddKeyBody(_Body, closed=True):
    operation: Literal["add-key"]
    key: KeyRecord


class RemoveKeyBody(_Body, closed=True):
    operation: Literal["remove-key"]
    fingerprint: str
    reason: str


class RotateKeyBody(_Body, closed=True):
    operation: Literal["rotate-key"]
    fingerprint: str
    key: KeyRecord


class AcknowledgeBody(_Body, closed=True):
    operation: Literal["acknowledge"]
    reason: str
    entries: NotRequired[list[str]]
    commits: NotRequired[list[str]]


class RecoverBody(_Body, closed=True):
    operation: Literal["recover"]
    key: KeyRecord
    reason: str
    entries: NotRequired[list[str]]


type EntryBody = (
    InitBody
    | ConfigureBody
    | InheritBody
    | AdmitBody
    | AmendBody
    | ConfirmBody
    | RetireBody
    | SupersedeBody
    | QuarantineBody
    | WaiveBody
    | ApproveBody
    | AutonomyBody
    | UndoBody
    | ReceiptsBody
    | SummarizeBody
    | AddKeyBody
    | RemoveKeyBody
    | RotateKeyBody
    | AcknowledgeBody
    | RecoverBody
)
