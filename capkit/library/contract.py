"""Static types for a capability's contract, which is the front matter of CAPABILITY.md.

schemas/capability.schema.json defines and describes the fields. A contract is a plain `dict` at run time.
"""

from typing import Any, Literal, NotRequired, Required, TypedDict

type EdgeKind = Literal["dependencies", "specializes", "supersedes", "conflicts_with", "composes_with", "derived_from"]
type InterfaceSide = Literal["inputs", "outputs"]
# The keys that describe the history of one version, and that a copy or a successor may omit.
type LineageKey = Literal["origin", "adopted_from", "scope", "status", "supersedes", "derived_from", "evidence"]


class Preconditions(TypedDict, total=False, closed=True):
    paths: list[str]
    files: list[str]
    tools: list[str]
    facts: list[str]


class Inputs(TypedDict, total=False, closed=True):
    # An arbitrary JSON Schema.
    schema: dict[str, Any]
    required: list[str]


class Outputs(TypedDict, total=False, closed=True):
    schema: dict[str, Any]
    acceptance: list[str] | str


class FailureMode(TypedDict, closed=True):
    when: str
    then: NotRequired[Literal["abort", "escalate"]]


class InvalidationTrigger(TypedDict, total=False, closed=True):
    """Exactly one key is present."""

    file: str
    command: str
    model: str
    expires: str


class InlineReceipt(TypedDict, closed=True):
    kind: str
    source: str
    note: str


class ReceiptRecord(TypedDict):
    """A receipt as a ledger entry stores it. An `InlineReceipt` has no pattern, since its capability implies one."""

    kind: str
    source: str
    note: str
    pattern: str


class Evidence(TypedDict, total=False, closed=True):
    patterns: list[str]
    receipts: list[InlineReceipt]
    cases: list[str]
    tests: list[str]
    confidence: float


class ExpectedCost(TypedDict, total=False, closed=True):
    tokens: float
    tools: float
    time: str


class Origin(TypedDict, total=False, closed=True):
    file: Required[str]
    position: int
    headings: dict[str, str]
    gap: str
    front_matter: str


class Provenance(TypedDict, total=False, closed=True):
    source: Required[str]
    commit: Required[str]
    roots: Required[list[str]]
    capability: str
    digest: str
    scope: str
    entry: str


class Contract(TypedDict, total=False, closed=True):
    goal: Required[str]
    preconditions: Preconditions
    inputs: Inputs
    outputs: Outputs
    side_effects: list[str]
    permissions: list[str]
    invariants: list[str]
    known_failure_modes: list[str | FailureMode]
    counterexamples: list[str]
    invalidation_triggers: list[InvalidationTrigger]
    environment_fingerprint: dict[str, str] | str
    evidence: Evidence
    expected_cost: ExpectedCost
    owner: str
    dependencies: list[str]
    specializes: list[str]
    supersedes: list[str]
    conflicts_with: list[str]
    composes_with: list[str]
    derived_from: list[str]
    form: str
    authority: str
    verdict: Literal["each-guard", "pooled"]
    retention: Literal["cache", "commitment"]
    rationale: str
    scope: str
    status: Literal["conjecture", "observed", "verified"]
    mechanism: str
    triggers: list[str]
    load: str
    margin: float
    section: str
    origin: Origin
    adopted_from: Provenance
