"""Build the capability graph, and render it as a text tree, a Mermaid flowchart or diagram coordinates."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from capkit.library.capability import Capability
from capkit.library.graph import (
    DEPENDENCY_EDGE_KINDS,
    EDGE_KINDS,
    find_dependents,
    find_reachable,
    get_edge_targets,
    sort_topologically,
)
from capkit.routing.eligibility import is_cheaper, is_safer
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import find_stale_offline, format_stale_reason, get_triggers
lazy from capkit.library.contract import EdgeKind

# Capabilities joined by these edges are interchangeable, so their cost and safety are compared.
_ALTERNATIVE_EDGE_KINDS: tuple[EdgeKind, ...] = ("specializes", "supersedes", "conflicts_with")
_MAX_INDENT_DEPTH = 24
# Diagram dimensions, in pixels.
NODE_HEIGHT, COLUMN_GAP = 28, 84
_CHARACTER_WIDTH, _PADDING, _ROW_GAP = 7.3, 20, 14


@dataclass(frozen=True, slots=True)
class GraphNode:
    id: str
    state: str
    stale_reason: str | None


@dataclass(frozen=True, slots=True)
class GraphEdge:
    source: str
    kind: str
    # An id, or for `invalidated_by` a trigger such as "file: Makefile".
    target: str


@dataclass(frozen=True, slots=True)
class CapabilityGraph:
    nodes: Mapping[str, GraphNode]
    edges: list[GraphEdge]


def build_graph(snapshot: Snapshot, focus: str | None = None) -> CapabilityGraph:
    """Return the graph of the library, or of the capability `focus` with its transitive dependencies and dependents."""
    capabilities = snapshot.library.capabilities
    names = (
        {*sort_topologically(capabilities, [focus]), *find_dependents(capabilities, focus)}
        if focus
        else set(capabilities)
    )
    stale = find_stale_offline(snapshot)
    edges = [
        edge
        for capability in capabilities.values()
        for edge in _iter_edges(capability, capabilities)
        if focus in (None, edge.source, edge.target)
        or (edge.source in names and (edge.target in names or edge.kind == "invalidated_by"))
    ]
    names.update(end for edge in edges if edge.kind != "invalidated_by" for end in (edge.source, edge.target))
    states = dict.fromkeys(snapshot.library.unreadable, "unreadable") | dict(snapshot.states)
    nodes = {
        name: GraphNode(name, states.get(name, "missing"), format_stale_reason(stale, name) if name in stale else None)
        for name in sorted(names)
    }
    return CapabilityGraph(nodes, list(dict.fromkeys(edges)))


def render_tree_lines(graph: CapabilityGraph) -> Iterator[str]:
    """Yield each capability with its dependents indented below it. Expand each capability only once."""
    incoming_edges: dict[str, list[GraphEdge]] = {name: [] for name in graph.nodes}
    notes: dict[str, list[str]] = {name: [] for name in graph.nodes}
    for edge in graph.edges:
        if edge.kind in DEPENDENCY_EDGE_KINDS:
            incoming_edges[edge.target].append(edge)
        elif edge.kind != "generalizes":
            notes[edge.source].append(f"{edge.kind.replace('_', ' ')} {edge.target}")
    non_root_ids = {edge.source for edges in incoming_edges.values() for edge in edges}
    # Non-root nodes are popped last, and start a tree only if they are in a cycle that no root reaches.
    stack = [(name, 0, "") for name in sorted(graph.nodes, key=lambda name: (name in non_root_ids, name), reverse=True)]
    visited = set()
    while stack:
        name, depth, relation = stack.pop()
        indent, node = "    " * min(depth, _MAX_INDENT_DEPTH), graph.nodes[name]
        if name not in visited:
            visited.add(name)
            yield f"{indent}{relation}{name} ({node.state}{', stale' if node.stale_reason else ''})"
            yield from (f"{indent}    {' '.join(note.split())}" for note in notes[name])
            for edge in reversed(incoming_edges[name]):
                stack.append(
                    (edge.source, depth + 1, "needed by " if edge.kind == "dependencies" else "specialized by ")
                )
        elif depth:
            yield f"{indent}{relation}{name} (see above)"


def render_mermaid_lines(graph: CapabilityGraph) -> Iterator[str]:
    # Node ids are generated, because a capability id such as `end` can be a Mermaid keyword.
    endpoints = dict.fromkeys([*graph.nodes, *(edge.target for edge in graph.edges)])
    node_ids = {name: f"n{index}" for index, name in enumerate(endpoints)}
    yield "flowchart LR"
    for name, node_id in node_ids.items():
        if node := graph.nodes.get(name):
            yield f'  {node_id}["{name} ({node.state}{", stale" if node.stale_reason else ""})"]'
        else:
            yield f'  {node_id}(["{_escape_mermaid(name)}"])'
    for edge in graph.edges:
        if edge.kind != "generalizes":
            arrow = "-->" if edge.kind in EDGE_KINDS else "-.->"
            label = "depends on" if edge.kind == "dependencies" else edge.kind.replace("_", " ")
            yield f"  {node_ids[edge.source]} {arrow}|{label}| {node_ids[edge.target]}"


def _escape_mermaid(text: str) -> str:
    return re.sub(r"[^\w ./:-]", lambda match: f"#{ord(match[0])};", " ".join(text.split()))


def _iter_edges(capability: Capability, capabilities: Mapping[str, Capability]) -> Iterator[GraphEdge]:
    name = capability.id
    yield from (GraphEdge(name, kind, target) for kind in EDGE_KINDS for target in capability.get_edges(kind))
    yield from (GraphEdge(general, "generalizes", name) for general in capability.get_edges("specializes"))
    for kind, subject in get_triggers(capability):
        if kind != "capability":
            yield GraphEdge(name, "invalidated_by", f"{kind}: {subject}")
    for other in (
        capabilities[target]
        for target in get_edge_targets(capability, _ALTERNATIVE_EDGE_KINDS)
        if target in capabilities
    ):
        for first, second in ((capability, other), (other, capability)):
            if is_cheaper(first, second):
                yield GraphEdge(first.id, "cheaper_than", second.id)
            if is_safer(first, second):
                yield GraphEdge(first.id, "safer_than", second.id)


class DiagramNode(NamedTuple):
    id: str
    x: int
    y: int
    width: int


class DiagramEdge(NamedTuple):
    kind: str
    source: DiagramNode
    target: DiagramNode


@dataclass(frozen=True, slots=True)
class Diagram:
    nodes: Sequence[DiagramNode]
    edges: Sequence[DiagramEdge]
    width: int
    height: int


def lay_out_diagrams(capabilities: Mapping[str, Capability]) -> list[Diagram]:
    """Return one column layout per connected component of `capabilities`, omitting capabilities with no edge."""
    neighbours: dict[str, list[str]] = defaultdict(list)
    for name, capability in capabilities.items():
        for target in get_edge_targets(capability, EDGE_KINDS):
            neighbours[name].append(target)
            neighbours[target].append(name)
    column_by_id: dict[str, int] = {}
    for name in sort_topologically(capabilities, capabilities, EDGE_KINDS):
        if name in capabilities:
            column_by_id[name] = 1 + max(
                (column_by_id.get(target_id, 0) for target_id in get_edge_targets(capabilities[name], EDGE_KINDS)),
                default=-1,
            )
    return [
        _lay_out_component(component, column_by_id, capabilities)
        for component in _iter_connected_components(neighbours)
    ]


def _iter_connected_components(neighbours: Mapping[str, list[str]]) -> Iterator[list[str]]:
    seen: set[str] = set()
    for name in sorted(neighbours):
        if name not in seen:
            component = [name, *find_reachable(neighbours, [name])]
            seen.update(component)
            yield component


def _lay_out_component(
    component: Sequence[str], column_by_id: Mapping[str, int], capabilities: Mapping[str, Capability]
) -> Diagram:
    columns: dict[int, list[str]] = defaultdict(list)
    for name in component:
        columns[column_by_id.get(name, 0)].append(name)
    nodes: dict[str, DiagramNode] = {}
    x = 1
    for _, names in sorted(columns.items()):
        width = round(_CHARACTER_WIDTH * max(map(len, names))) + _PADDING
        nodes |= {
            name: DiagramNode(name, x, 1 + row * (NODE_HEIGHT + _ROW_GAP), width) for row, name in enumerate(names)
        }
        x += width + COLUMN_GAP
    edges = [
        DiagramEdge(kind, nodes[name], nodes[target])
        for name in component
        if name in capabilities
        for kind in EDGE_KINDS
        for target in capabilities[name].get_edges(kind)
    ]
    height = max(node.y for node in nodes.values()) + NODE_HEIGHT + 1
    return Diagram(list(nodes.values()), edges, x - COLUMN_GAP + 1, height)
