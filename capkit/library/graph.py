"""Traverse and validate the graph of typed edges between capabilities."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from capkit.documents.schema import find_closest_match
from capkit.errors import Finding, FindingLevel
from capkit.library.capability import Capability
from capkit.library.layout import globs_may_overlap
lazy from capkit.library.contract import EdgeKind, InterfaceSide

type Capabilities = Mapping[str, Capability]

EDGE_KINDS: tuple[EdgeKind, ...] = (
    "dependencies",
    "specializes",
    "supersedes",
    "conflicts_with",
    "composes_with",
    "derived_from",
)
# A change to the target of such an edge can invalidate its source.
DEPENDENCY_EDGE_KINDS: tuple[EdgeKind, ...] = ("dependencies", "specializes")
_HISTORICAL_EDGE_KINDS = ("supersedes", "derived_from")


def find_interface_mismatches(producer: Capability, consumer: Capability) -> Iterator[str]:
    """Yield a message for each output of `producer` whose type the same-named input of `consumer` rejects."""
    outputs = _get_schema_properties(producer, "outputs")
    for name, input_schema in _get_schema_properties(consumer, "inputs").items():
        output_types, input_types = _get_schema_types(outputs.get(name)), _get_schema_types(input_schema)
        accepted = input_types | {"integer"} if "number" in input_types else input_types
        if input_types and not output_types <= accepted:
            yield (
                f'{producer.id} gives "{name}" as {" or ".join(sorted(output_types))}, '
                f"but {consumer.id} takes it as {' or '.join(sorted(input_types))}"
            )


def _get_schema_properties(capability: Capability, side: InterfaceSide) -> Mapping[str, Any]:
    properties = capability.contract.get(side, {}).get("schema", {}).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _get_schema_types(schema: object) -> set[str]:
    declared = schema.get("type", []) if isinstance(schema, Mapping) else []
    return set(map(str, declared if isinstance(declared, list) else [declared]))


def get_edge_targets(capability: Capability, kinds: Iterable[EdgeKind] = DEPENDENCY_EDGE_KINDS) -> list[str]:
    return list(dict.fromkeys(name for kind in kinds for name in capability.get_edges(kind)))


def reverse_edges(
    capabilities: Capabilities, kinds: Collection[EdgeKind] = DEPENDENCY_EDGE_KINDS
) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for name, capability in capabilities.items():
        for target in get_edge_targets(capability, kinds):
            sources[target].append(name)
    return dict(sources)


def find_reachable(edges: Mapping[str, list[str]], starts: Iterable[str]) -> dict[str, str]:
    """Map each node that `edges` reach from `starts` to its predecessor, in breadth-first order."""
    queue = list(starts)
    visited, predecessors = set(queue), {}
    for name in queue:
        for target in edges.get(name, ()):
            if target not in visited:
                visited.add(target)
                predecessors[target] = name
                queue.append(target)
    return predecessors


def find_dependents(capabilities: Capabilities, name: str) -> list[str]:
    """Return the ids that depend on or specialize `name`, directly or transitively, nearest first."""
    return list(find_reachable(reverse_edges(capabilities), [name]))


def sort_topologically(
    capabilities: Capabilities, names: Iterable[str], kinds: Collection[EdgeKind] = DEPENDENCY_EDGE_KINDS
) -> list[str]:
    """Return `names` and all ids that their edges of `kinds` reach, each after its targets."""
    return _search_depth_first(capabilities, names, kinds)[0]


def check_graph(
    capabilities: Capabilities,
    built_ids: Iterable[str],
    *,
    removed: Container[str] = (),
    unreadable: Container[str] = (),
) -> list[Finding]:
    built = set(built_ids)
    linked = {
        name: candidate
        for name, candidate in capabilities.items()
        if not candidate.contract.keys().isdisjoint(EDGE_KINDS)
    }
    findings = [
        finding
        for capability in linked.values()
        for kind in EDGE_KINDS
        for target in capability.get_edges(kind)
        if target not in unreadable
        for finding in _check_edge(capability, kind, target, capabilities, built, removed)
    ]
    acyclic_groups: list[tuple[EdgeKind, ...]] = [DEPENDENCY_EDGE_KINDS, ("supersedes",), ("derived_from",)]
    for kinds in acyclic_groups:
        findings += _search_depth_first(linked, linked, kinds)[1]
    return findings + list(
        _check_conflicts({name: candidate for name, candidate in capabilities.items() if name in built})
    )


def _search_depth_first(
    capabilities: Capabilities, names: Iterable[str], kinds: Collection[EdgeKind]
) -> tuple[list[str], list[Finding]]:
    """Return the post-order from `names` and a finding for each cycle. It is iterative, since a chain can be long."""
    visited: dict[str, None] = {}
    cycles = []
    path: list[str] = []
    depth: dict[str, int] = {}
    pending = [iter(names)]
    while pending:
        name = next(pending[-1], None)
        if name is None:
            pending.pop()
            if path:
                visited[path.pop()] = None
        elif name in visited or name not in capabilities:
            continue
        elif name in depth:
            start = depth[name]
            steps = path[start:] if len(path) - start <= 8 else [*path[start : start + 6], "...", path[-1]]
            cycles.append(_report_cycle(capabilities[path[-1]], kinds, [*steps, name]))
        else:
            depth[name] = len(path)
            path.append(name)
            pending.append(iter(get_edge_targets(capabilities[name], kinds)))
    return list(visited), cycles


def _report_cycle(capability: Capability, kinds: Iterable[EdgeKind], steps: list[str]) -> Finding:
    kind = next(kind for kind in kinds if steps[-1] in capability.get_edges(kind))
    problem = f"these edges form a cycle: {' -> '.join(steps)}"
    return _make_finding(capability, kind, "cycle", problem, "remove one of them, or merge the capabilities")


def _check_edge(
    capability: Capability, kind: str, target: str, capabilities: Capabilities, built: set[str], removed: Container[str]
) -> Iterator[Finding]:
    if target in capabilities:
        if kind == "dependencies":
            yield from _check_dependency(capability, capabilities[target], built)
        elif kind == "conflicts_with" and target == capability.id:
            yield _make_finding(
                capability, kind, "conflict", f"{target} conflicts with itself", f"remove it from {kind}"
            )
    elif target not in removed:
        suggestion = find_closest_match(target, capabilities)
        fix = f'write "{suggestion}"' if suggestion else f"add that capability, or remove it from {kind}"
        yield _make_finding(capability, kind, "dangling-edge", f'{kind} names "{target}", which does not exist', fix)
    elif kind not in _HISTORICAL_EDGE_KINDS:
        level: FindingLevel = "error" if kind in DEPENDENCY_EDGE_KINDS and capability.id in built else "note"
        fix = f"remove it from {kind}, or run `capkit restore {target}`"
        yield _make_finding(
            capability, kind, "dangling-edge", f'{kind} names "{target}", which was removed', fix, level
        )


def _check_dependency(capability: Capability, dependency: Capability, built: set[str]) -> Iterator[Finding]:
    if capability.id in built and dependency.id not in built and dependency.reaches_agents:
        problem = f"{capability.id} depends on {dependency.id}, which is not built into agents' instructions"
        fix = f"admit or reverify {dependency.id}, or quarantine {capability.id} too"
        yield _make_finding(capability, "dependencies", "unbuilt-dependency", problem, fix)
    for problem in find_interface_mismatches(dependency, capability):
        yield _make_finding(capability, "inputs", "misfit", problem, "make the two schemas agree")


def _check_conflicts(built: Capabilities) -> Iterator[Finding]:
    separate_pairs = []
    pairs = {
        frozenset((name, other)): (capability, built[other])
        for name, capability in built.items()
        for other in capability.get_edges("conflicts_with")
        if other in built and other != name
    }
    for first, second in pairs.values():
        if _can_load_together(first, second):
            problem = f"{first.id} conflicts with {second.id}, and an agent would load both"
            fix = "retire one, give them paths that do not overlap, or set `load: on-demand` on both"
            yield _make_finding(first, "conflicts_with", "conflict", problem, fix)
        else:
            separate_pairs.append((first.id, second.id))
    if separate_pairs:
        yield from _check_transitive_conflicts(built, separate_pairs)


def _can_load_together(first: Capability, second: Capability) -> bool:
    loads = {first.load, second.load}
    if "always" in loads:
        return True
    if loads == {"on-demand"}:
        return False
    return any(globs_may_overlap(*pair) for pair in product(first.paths or ["**"], second.paths or ["**"]))


def _check_transitive_conflicts(built: Capabilities, pairs: list[tuple[str, str]]) -> Iterator[Finding]:
    # Bit n of a capability's two masks is set if loading it also loads the first, or the second, of pair n.
    first_masks: dict[str, int] = defaultdict(int)
    second_masks: dict[str, int] = defaultdict(int)
    for index, (first, second) in enumerate(pairs):
        first_masks[first] |= 1 << index
        second_masks[second] |= 1 << index
    reported = 0
    for name in sort_topologically(built, built, ["dependencies"]):
        for dependency in built[name].get_edges("dependencies"):
            first_masks[name] |= first_masks[dependency]
            second_masks[name] |= second_masks[dependency]
        if conflict_mask := first_masks[name] & second_masks[name] & ~reported:
            reported |= conflict_mask
            first, second = pairs[conflict_mask.bit_length() - 1]
            problem = f"loading {name} loads both {first} and {second}, which conflict"
            yield _make_finding(
                built[name], "dependencies", "conflict", problem, "remove a dependency, or the conflict"
            )


def _make_finding(
    capability: Capability, key: str, rule: str, problem: str, fix: str, level: FindingLevel = "error"
) -> Finding:
    return Finding(capability.path, capability.get_line(key), rule, problem, fix, level)
