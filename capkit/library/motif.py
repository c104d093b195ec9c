"""Parse a motif and its adapters into one state machine, and evaluate its JMESPath expressions.

A motif is a workflow with named states. An adapter is a capability that specializes it and binds states to steps.
JMESPath only reads JSON data, so an expression has no side effects.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

lazy import jmespath

from capkit.documents.encoding import decode_text
from capkit.documents.typos import parse_user_document
from capkit.documents.yaml_parser import ParsedDocument
from capkit.errors import RefusedError
from capkit.git.tree import Tree
from capkit.library.capability import Capability
from capkit.library.layout import MOTIF_FILE

# In these nodes, only the first child is evaluated against the root document.
_CHAINED_NODE_TYPES = (
    "subexpression",
    "index_expression",
    "projection",
    "filter_projection",
    "value_projection",
    "pipe",
)

END_STATE = "end"
# The names that an expression can read in addition to the states' results.
BUILTIN_NAMES = ("input", "previous")
OUTPUT_NAME = "output"

_DEFAULT_LOOPS = 2
_MAX_NESTING_DEPTH = 16


class ExpressionError(Exception):
    """A JMESPath expression is invalid, or cannot be evaluated."""

    pass


def find_referenced_names(expression: str) -> set[str]:
    """Return the top-level field names that `expression` reads."""
    try:
        return _collect_field_names(jmespath.compile(expression).parsed)
    except (ValueError, RecursionError) as error:
        raise ExpressionError(f"`{expression}` is not JMESPath: {str(error).splitlines()[0].rstrip(':')}") from error


def evaluate_expression(expression: str, data: Mapping[str, Any]) -> Any:
    try:
        return jmespath.search(expression, data)
    except (ValueError, TypeError) as error:
        raise ExpressionError(f"`{expression}` cannot be evaluated: {error}") from error


def evaluate_condition(expression: str, data: Mapping[str, Any]) -> bool:
    """Evaluate `expression` on `data` and require a boolean. A misspelled field is null, which is not false."""
    value = evaluate_expression(expression, data)
    if not isinstance(value, bool):
        raise ExpressionError(f"`{expression}` gave {'null' if value is None else 'a value'}, not true or false")
    return value


def _collect_field_names(node: Any) -> set[str]:
    if node["type"] == "field":
        return {node["value"]}
    if node["type"] in ("expref", "slice"):
        return set()
    if node["type"] == "subexpression" and node["children"][0]["type"] == "not_expression":
        raise ExpressionError("in JMESPath `!a.b` negates only `a`; write `!(a.b)`")
    children = node["children"][:1] if node["type"] in _CHAINED_NODE_TYPES else node["children"]
    return {name for child in children for name in _collect_field_names(child)}


@dataclass(frozen=True, slots=True, eq=False)
class MotifLayer:
    """One motif.yaml. schemas/motif.schema.json lists its keys."""

    owner: Capability
    document: ParsedDocument

    @property
    def path(self) -> str:
        return f"{self.owner.directory}/{MOTIF_FILE}"

    def get_section(self, key: str) -> Mapping[str, Any]:
        section: Mapping[str, Any] = self.document.value.get(key, {})
        return section


@dataclass(frozen=True, slots=True)
class MotifStep:
    layer: MotifLayer
    fields: Mapping[str, Any]

    @property
    def effect(self) -> str | None:
        return self.fields.get("effect")


@dataclass(frozen=True, slots=True)
class ContractAssertion:
    """A sentence of a contract that is checked during a run."""

    sentence: str
    kind: Literal["invariant", "acceptance", "abort", "escalate"]
    owner: Capability
    key: str


@dataclass(frozen=True, eq=False)
class MotifPlan:
    # The motif first, then each adapter down to the requested one.
    layers: tuple[MotifLayer, ...]
    # By state: the motif that its step runs, or the capability that the agent follows.
    calls: Mapping[str, MotifPlan | Capability]

    @property
    def subject(self) -> Capability:
        return self.layers[-1].owner

    @property
    def states(self) -> Mapping[str, Mapping[str, Any]]:
        return self.layers[0].get_section("states")

    @cached_property
    def steps(self) -> dict[str, MotifStep]:
        return {
            state: MotifStep(layer, fields)
            for layer in self.layers
            for state, fields in layer.get_section("steps").items()
        }

    @cached_property
    def checks(self) -> dict[str, tuple[MotifLayer, str | list[str]]]:
        """The check for each assertion. An adapter cannot override a check of its motif."""
        return {
            text: (layer, check)
            for layer in reversed(self.layers)
            for text, check in layer.get_section("checks").items()
        }

    @cached_property
    def assertions(self) -> list[ContractAssertion]:
        return [assertion for layer in self.layers for assertion in _iter_assertions(layer.owner)]

    @property
    def loops(self) -> int:
        return int(self._get_setting("loops", _DEFAULT_LOOPS))

    @property
    def output(self) -> str:
        return str(self._get_setting("output", ""))

    @cached_property
    def all_plans(self) -> list[MotifPlan]:
        """This plan and all plans that it runs, transitively."""
        nested = (plan for callee in self.calls.values() if isinstance(callee, MotifPlan) for plan in callee.all_plans)
        return list(dict.fromkeys([self, *nested]))

    @cached_property
    def used_capabilities(self) -> dict[str, Capability]:
        """Every capability that a run can use, by id."""
        owners = [layer.owner for plan in self.all_plans for layer in plan.layers]
        instructions = [
            callee for plan in self.all_plans for callee in plan.calls.values() if isinstance(callee, Capability)
        ]
        return {capability.id: capability for capability in (*owners, *instructions)}

    @property
    def digests(self) -> dict[str, str]:
        return {name: capability.digest for name, capability in sorted(self.used_capabilities.items())}

    @property
    def permissions(self) -> list[str]:
        return sorted(
            {name for used in self.used_capabilities.values() for name in used.contract.get("permissions", ())}
        )

    @property
    def has_effects(self) -> bool:
        return any(step.effect for plan in self.all_plans for step in plan.steps.values())

    def _get_setting(self, key: str, default: object) -> Any:
        values = (layer.document.value for layer in reversed(self.layers))
        return next((value[key] for value in values if key in value), default)


def read_motif_plan(tree: Tree, capabilities: Mapping[str, Capability], subject: Capability) -> MotifPlan:
    return _PlanReader(tree, capabilities, {}).get_plan(subject, ())


@dataclass(frozen=True, slots=True)
class _PlanReader:
    tree: Tree
    capabilities: Mapping[str, Capability]
    plans: dict[str, MotifPlan]

    def get_plan(self, subject: Capability, callers: tuple[str, ...]) -> MotifPlan:
        if subject.id in callers or len(callers) > _MAX_NESTING_DEPTH:
            problem = f"motifs form a cycle, or nest too deeply: {' -> '.join((*callers, subject.id))}"
            raise RefusedError("motif-cycle", problem, "remove one of the references", path=subject.path)
        if subject.id not in self.plans:
            self.plans[subject.id] = self._read_plan(subject, (*callers, subject.id))
        return self.plans[subject.id]

    def _read_plan(self, subject: Capability, callers: tuple[str, ...]) -> MotifPlan:
        path = f"{subject.directory}/{MOTIF_FILE}"
        if MOTIF_FILE not in subject.files:
            fix = "add one, as docs/motifs.md shows; `capkit run --install NAME` installs a bundled motif"
            raise RefusedError(
                "no-motif", f"{subject.id} has no {MOTIF_FILE}", fix, path=subject.path, line=subject.get_line("form")
            )
        layer = MotifLayer(subject, _parse_motif_file(self.tree.read(path), path))
        base = MotifPlan((), {}) if layer.get_section("states") else self.get_plan(self._find_parent(layer), callers)
        calls = {state: callee for state, callee in base.calls.items() if state not in layer.get_section("steps")}
        for state, step in layer.get_section("steps").items():
            if name := step.get("capability"):
                if name not in self.capabilities:
                    problem, line = f'there is no readable capability "{name}"', layer.document.get_line("steps", state)
                    raise RefusedError(
                        "unknown-capability", problem, "`capkit list` shows the ids", path=path, line=line
                    )
                callee = self.capabilities[name]
                calls[state] = self.get_plan(callee, callers) if MOTIF_FILE in callee.files else callee
        return MotifPlan((*base.layers, layer), calls)

    def _find_parent(self, layer: MotifLayer) -> Capability:
        targets = filter(None, map(self.capabilities.get, layer.owner.get_edges("specializes")))
        parents = [parent for parent in targets if MOTIF_FILE in parent.files]
        if len(parents) != 1:
            problem = f"{layer.owner.id} has no `states`, and specializes {len(parents)} readable motifs"
            fix = "add `states:`, or name exactly one motif under `specializes` in the contract"
            raise RefusedError("no-states", problem, fix, path=layer.path)
        return parents[0]


@lru_cache(maxsize=1024)
def _parse_motif_file(data: bytes, path: str) -> ParsedDocument:
    return parse_user_document(decode_text(data, path), "motif", path)


def _iter_assertions(owner: Capability) -> Iterator[ContractAssertion]:
    contract = owner.contract
    yield from (ContractAssertion(text, "invariant", owner, "invariants") for text in contract.get("invariants", ()))
    acceptance = contract.get("outputs", {}).get("acceptance", [])
    for text in [acceptance] if isinstance(acceptance, str) else acceptance:
        yield ContractAssertion(text, "acceptance", owner, "outputs")
    for mode in contract.get("known_failure_modes", ()):
        if isinstance(mode, dict) and "then" in mode:
            yield ContractAssertion(mode["when"], mode["then"], owner, "known_failure_modes")
