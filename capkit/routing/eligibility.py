"""The router's request and result, and the rules that make a capability eligible for a request or preferable to
another.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from capkit.library.capability import Capability
from capkit.library.graph import find_interface_mismatches, sort_topologically
from capkit.library.layout import filter_by_glob, get_literal_prefix, is_glob, matches_any_glob
from capkit.state.staleness import Staleness, format_stale_reason

DEFAULT_TOKEN_BUDGET = 16_000


@dataclass(frozen=True, slots=True)
class RouteRequest:
    task: str
    # The paths that the task touches, relative to the repository root.
    paths: tuple[str, ...] = ()
    # The permissions that the task grants.
    allow: tuple[str, ...] = ()
    # The maximum token count of the selected text.
    budget: int = DEFAULT_TOKEN_BUDGET


@dataclass(frozen=True, slots=True)
class RouteResult:
    # In dependency order.
    selected: tuple[Capability, ...] = ()
    # The selected IDs that match the task directly, best first.
    chosen: tuple[str, ...] = ()
    # IDs of competing capabilities that match the task equally well. None of them is selected.
    ambiguous: tuple[str, ...] = ()
    # The reason for each capability that matches the task but is not eligible.
    withheld: Mapping[str, str] = field(default_factory=dict)
    # The reason for the decision on each capability that the router considered.
    reasons: Mapping[str, str] = field(default_factory=dict)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(capability.id for capability in self.selected)

    @property
    def conditions(self) -> dict[str, list[str]]:
        """The `facts` that each selected capability assumes. They are prose, so the caller must evaluate them."""
        facts = {
            capability.id: capability.contract.get("preconditions", {}).get("facts") for capability in self.selected
        }
        return {name: list(assumed_facts) for name, assumed_facts in facts.items() if assumed_facts}


@dataclass(frozen=True, slots=True)
class Explanation:
    id: str
    selected: bool
    score: float
    # The task's words that occur in the capability, and the capability's trigger phrases that occur in the task.
    words: tuple[str, ...]
    triggers: tuple[str, ...]
    reason: str


# The minimum token difference at which a shorter text counts as cheaper. A few words must not break a tie.
_MIN_TOKEN_SAVING = 200


@dataclass(frozen=True, slots=True)
class RoutingCatalog:
    """The data of a snapshot that the router uses."""

    built: Mapping[str, Capability]
    stale: Mapping[str, Staleness] = field(default_factory=dict)
    # IDs of capabilities with `authority: evidence`. They are never loaded, so a dependency on one is always met.
    evidence: frozenset[str] = frozenset()
    # By ID: whether the current text is proven, and the receipt count at admission.
    evidence_ranks: Mapping[str, tuple[bool, int]] = field(default_factory=dict)
    # The repository's files, sorted.
    files: Sequence[str] = ()

    def get_working_set(self, name: str) -> list[Capability]:
        """Return capability `name` and its transitive dependencies, dependencies first."""
        return [self.built[required_id] for required_id in sort_topologically(self.built, [name], ["dependencies"])]

    def find_access_blocker(self, name: str, allow: Sequence[str]) -> str | None:
        """Return why capability `name` cannot be served to any task with the permissions `allow`, or None."""
        if name not in self.built:
            return "it is not built"
        if name in self.stale:
            return f"it is stale: {format_stale_reason(self.stale, name)}"
        missing = [
            permission for permission in self.built[name].contract.get("permissions", ()) if permission not in allow
        ]
        return f"the task does not allow {', '.join(missing)}" if missing else None

    def find_request_blocker(self, name: str, request: RouteRequest) -> str | None:
        """Return why capability `name` or one of its dependencies cannot be selected for `request`, or None."""
        working_set = self.get_working_set(name)
        for capability in reversed(working_set):
            if problem := self.find_access_blocker(capability.id, request.allow) or next(
                self._find_unmet_preconditions(capability, request), None
            ):
                return problem if capability.id == name else f"it needs {capability.id}, and for that one {problem}"
        return find_load_conflict(working_set, request.budget)

    def _find_unmet_preconditions(self, capability: Capability, request: RouteRequest) -> Iterator[str]:
        if capability.paths and not any(matches_any_glob(path, capability.paths) for path in request.paths):
            yield f"it needs a path that matches {' or '.join(capability.paths)}"
        preconditions = capability.contract.get("preconditions", {})
        yield from (
            f"no file matches {file}" for file in preconditions.get("files", ()) if not filter_by_glob(file, self.files)
        )
        yield from (f"{tool} is not installed" for tool in preconditions.get("tools", ()) if not shutil.which(tool))
        for name in capability.get_edges("dependencies"):
            if name in self.built:
                yield from find_interface_mismatches(self.built[name], capability)
            elif name not in self.evidence:
                yield f"its dependency {name} is not built"


def find_load_conflict(capabilities: Sequence[Capability], budget: int) -> str | None:
    """Return why `capabilities` cannot be loaded together within `budget` tokens, or None."""
    names = {capability.id for capability in capabilities}
    for capability in capabilities:
        if conflicting_ids := names.intersection(capability.get_edges("conflicts_with")):
            return f"{capability.id} conflicts with {min(conflicting_ids)}"
    size = sum(map(estimate_text_tokens, capabilities))
    return f"it would take the text to about {size} tokens, over the budget of {budget}" if size > budget else None


def estimate_text_tokens(capability: Capability) -> int:
    """Estimate the token count of the text of `capability`."""
    return count_tokens(capability.text)


@lru_cache(maxsize=4096)
def count_tokens(text: str) -> int:
    """Estimate the tokens in `text`, at four bytes per token. One request measures each candidate several times."""
    return -(-len(text.encode()) // 4)


def is_cheaper(first: Capability, second: Capability) -> bool:
    """Return whether `first` costs less than `second`, by `expected_cost` if both declare it, else by text size."""
    costs = [capability.contract.get("expected_cost", {}) for capability in (first, second)]
    if compared := [
        (costs[0][key], costs[1][key]) for key in ("tokens", "tools") if key in costs[0] and key in costs[1]
    ]:
        return all(current <= other for current, other in compared) and any(
            current < other for current, other in compared
        )
    return estimate_text_tokens(second) >= max(
        2 * estimate_text_tokens(first), estimate_text_tokens(first) + _MIN_TOKEN_SAVING
    )


def is_safer(first: Capability, second: Capability) -> bool:
    """Return whether the permissions and side effects of `first` are a strict subset of those of `second`."""
    return _get_risks(first) < _get_risks(second)


def filter_cheapest(capabilities: Sequence[Capability]) -> list[Capability]:
    best = capabilities[0]
    for capability in capabilities:
        best = capability if is_cheaper(capability, best) else best
    return [capability for capability in capabilities if not is_cheaper(best, capability)]


def filter_narrowest(capabilities: Sequence[Capability], paths: Sequence[str]) -> list[Capability]:
    """Drop each capability whose requirements for `paths` are a strict subset of another's."""
    requirements = {capability.id: _get_requirements(capability, paths) for capability in capabilities}
    requirement_sets = set(requirements.values())
    max_requirement_count = max(map(len, requirement_sets))
    narrowest = {
        current
        for current in requirement_sets
        if len(current) == max_requirement_count or not any(current < other for other in requirement_sets)
    }
    return [capability for capability in capabilities if requirements[capability.id] in narrowest]


def _get_requirements(capability: Capability, paths: Sequence[str]) -> frozenset[tuple[str, str]]:
    preconditions = capability.contract.get("preconditions", {})
    requirements = {("files", file) for file in preconditions.get("files", ())}
    requirements |= {("tools", tool) for tool in preconditions.get("tools", ())}
    for pattern in capability.paths:
        for path in (path for path in paths if matches_any_glob(path, [pattern])):
            start = get_literal_prefix(pattern).rstrip("/")
            requirements |= {("under", start[:end]) for end in range(len(start) + 1)}
            if not pattern.endswith("*") and (is_glob(pattern) or path == start):
                requirements.add(("named", path))
    return frozenset(requirements)


def _get_risks(capability: Capability) -> set[tuple[str, str]]:
    permissions = {("permissions", name) for name in capability.contract.get("permissions", ())}
    return permissions | {("side_effects", effect) for effect in capability.contract.get("side_effects", ())}
