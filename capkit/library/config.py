"""Parse capkit.yaml: agents, judge, build targets and policy."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from capkit.cache import get_or_compute
from capkit.documents.encoding import decode_text
from capkit.documents.typos import parse_user_document
from capkit.git.tree import Tree
from capkit.library.layout import CONFIG_FILE, matches_any_glob
from capkit.storage import hash_json

CONFIG_FORMAT = 1

# A `#` that is followed by a slash belongs to the name of a directory, such as `C#/`.
_SECTION_ENTRY = re.compile(r"(?P<glob>[^#]+(?:#/[^#]+)*)#(?P<heading>[^/].*)")

_DEFAULT_FORMS = {
    "failed-check": "rule",
    "correction": "rule",
    "rejected-review": "rule",
    "revert": "decision",
    "rediscovery": "fact",
}


@dataclass(frozen=True, slots=True)
class Rates:
    """Prices in the team's cost `unit`. A cost whose rate is None is unknown."""

    unit: str = "USD"
    dollar: Decimal | None = None
    million_tokens: Decimal | None = None
    run: Decimal | None = None
    hour: Decimal | None = None
    intervention: Decimal | None = None
    error: Decimal | None = None


@dataclass(frozen=True, slots=True)
class ValueAssumptions:
    """The defaults for estimating a capability's value when there are no measurements."""

    horizon_days: int = 90
    requests_per_day: Decimal = Decimal(200)
    rule_tokens: int = 25
    confidence: Decimal = Decimal("0.5")
    misleads: Decimal = Decimal("0.05")
    creation_minutes: Decimal = Decimal(5)
    maintenance_minutes: Decimal = Decimal(2)


@dataclass(frozen=True, slots=True)
class AuthorityPolicy:
    """The additional admission requirements of one authority level."""

    receipts: int = 0
    guards: int = 0
    counterexamples: int = 0
    fields: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ScopePolicy:
    """The additional admission requirements of a scope that is wider than the project."""

    counterexamples: int
    failure_modes: int
    signers: int
    redaction: str
    permission_review: bool = True


_DEFAULT_SCOPES = {"organization": ScopePolicy(1, 1, 2, "secrets"), "ecosystem": ScopePolicy(2, 2, 3, "all")}


@dataclass(frozen=True, slots=True)
class Policy:
    receipts: int = 2
    margin: float = 0.3
    trials: int = 60
    timeout: float = 300
    max_runs: int = 5000
    max_cost: Decimal = Decimal(25)
    neighbour_runs: int = 400
    environment: tuple[str, ...] = ()
    # Globs, and sections in the form `GLOB#Heading`.
    unmanaged: tuple[str, ...] = ()
    enforcement: Literal["block", "warn"] = "block"
    second_person: bool = True
    local_retires: bool = False
    evidence_days: int = 90
    rates: Rates = field(default_factory=Rates)
    value: ValueAssumptions = field(default_factory=ValueAssumptions)
    # The form that each kind of receipt suggests.
    forms: Mapping[str, str] = field(default_factory=_DEFAULT_FORMS.copy, hash=False)
    codify_after: int = 2
    ephemeral_days: int = 7
    scopes: Mapping[str, ScopePolicy] = field(default_factory=_DEFAULT_SCOPES.copy, hash=False)
    authority: Mapping[str, AuthorityPolicy] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class WorkspaceConfig:
    # A shell command that installs dependencies, or "" to use those of the checkout.
    setup: str = ""
    setup_timeout: float = 1800


@dataclass(frozen=True, slots=True)
class Config:
    agents: tuple[str, ...] = ("local",)
    judge: str | None = None
    targets: tuple[str, ...] = ("agents-md",)
    policy: Policy = field(default_factory=Policy)
    workspace: WorkspaceConfig = field(default_factory=WorkspaceConfig)
    # A hash of the parsed values, so that changing a comment or the indentation needs no signature.
    digest: str = ""


def list_unmanaged_sections(path: str, unmanaged: Iterable[str]) -> list[str]:
    """Return the headings of the sections of the file `path` that the entries of `unmanaged` name."""
    sections = filter(None, map(_SECTION_ENTRY.fullmatch, unmanaged))
    return [section["heading"] for section in sections if matches_any_glob(path, [section["glob"]])]


def parse_config(data: bytes) -> Config:
    return _build_config(_parse_document(data))


def read_config(tree: Tree) -> Config:
    """Return the configuration in `tree`. On a cache hit, neither the YAML parser nor the validator is imported."""
    key = tree.files[CONFIG_FILE].id
    return _build_config(
        get_or_compute(tree.repo, "config", dict[str, Any], key, lambda: _parse_document(tree.read(CONFIG_FILE)))
    )


def _parse_document(data: bytes) -> dict[str, Any]:
    return dict(parse_user_document(decode_text(data, CONFIG_FILE), "config", CONFIG_FILE).value)


def _build_config(document: Mapping[str, Any]) -> Config:
    settings = _normalize_settings({key: value for key, value in document.items() if key not in ("format", "policy")})
    settings["workspace"] = WorkspaceConfig(**settings.get("workspace", {}))
    policy = _normalize_settings(document.get("policy", {}))
    if "max_cost" in policy:
        policy["max_cost"] = Decimal(str(policy["max_cost"]))
    if "rates" in policy:
        rates = {name: Decimal(str(rate)) for name, rate in policy["rates"].items() if name != "unit"}
        policy["rates"] = Rates(str(policy["rates"].get("unit", "USD")), **rates)
    policy["value"] = _build_value_assumptions(policy.get("value", {}))
    policy["forms"] = _DEFAULT_FORMS | policy.get("forms", {})
    policy["authority"] = {
        name: AuthorityPolicy(**_normalize_settings(requirements))
        for name, requirements in policy.get("authority", {}).items()
    }
    policy["scopes"] = {
        name: replace(defaults, **policy.get("scopes", {}).get(name, {})) for name, defaults in _DEFAULT_SCOPES.items()
    }
    return Config(**settings, policy=Policy(**policy), digest=hash_json(document))


def _build_value_assumptions(settings: dict[str, Any]) -> ValueAssumptions:
    integer_keys = ("horizon_days", "rule_tokens")
    numbers: dict[str, Any] = {
        key: int(value) if key in integer_keys else Decimal(str(value)) for key, value in settings.items()
    }
    return ValueAssumptions(**numbers)


def _normalize_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: _normalize_value(value) for key, value in settings.items()}


def _normalize_value(value: Any) -> Any:
    # JSON Schema accepts 60.0 as an integer, but `range` does not.
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return tuple(value) if isinstance(value, list) else value
