"""Lint a motif or an adapter without running it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from capkit.documents.schema import format_suggestion
from capkit.errors import CapkitError, Finding
from capkit.git.tree import EXECUTABLE
from capkit.library.capability import Capability
from capkit.library.motif import (
    BUILTIN_NAMES,
    END_STATE,
    OUTPUT_NAME,
    ExpressionError,
    MotifLayer,
    MotifPlan,
    find_referenced_names,
    read_motif_plan,
)
from capkit.replay.text_checks import compile_schema
from capkit.state.snapshot import Snapshot
lazy from capkit.library.contract import InterfaceSide

# The key path in the document, the rule id, the problem and the fix.
type _Violation = tuple[tuple[str, ...], str, str, str]

_STEP_KINDS = ("tool", "agent", "capability")


def lint_motif(snapshot: Snapshot, capability: Capability) -> list[Finding]:
    try:
        plan = read_motif_plan(snapshot.tree, snapshot.library.capabilities, capability)
    except CapkitError as error:
        return list(error.findings)
    layer = plan.layers[-1]
    violations = [*_lint_states(layer), *_lint_steps(plan, layer), *_lint_checks(plan, layer)]
    findings = [
        Finding(layer.path, layer.document.get_line(*key_path), rule, problem, fix)
        for key_path, rule, problem, fix in violations
    ]
    findings += _lint_contract(plan)
    # A motif with no steps at all leaves them to its adapters.
    if plan.steps or len(plan.layers) > 1:
        findings += check_unbound_steps(plan)
    for state, called in plan.calls.items():
        if isinstance(called, MotifPlan) and not called.steps:
            problem, line = f"{called.subject.id} binds no steps", layer.document.get_line("steps", state)
            findings.append(Finding(layer.path, line, "unbound-step", problem, "call one of its adapters"))
    return findings


def check_unbound_steps(plan: MotifPlan) -> Iterator[Finding]:
    layer = plan.layers[-1]
    for name, state in plan.states.items():
        if name not in plan.steps and not state.get("approval"):
            fix = f"add `{name}:` under `steps`, with a `tool`, `agent` or `capability`"
            yield Finding(
                layer.path, layer.document.get_line("steps"), "unbound-step", f'nothing runs in "{name}"', fix
            )
    for assertion in plan.assertions:
        if assertion.sentence not in plan.checks:
            problem = f'nothing checks "{assertion.sentence}"'
            fix = f"under `checks` in {layer.path}, give that sentence an expression or a tool"
            yield Finding(
                assertion.owner.path, assertion.owner.get_line(assertion.key), "unchecked-promise", problem, fix
            )


def _lint_contract(plan: MotifPlan) -> Iterator[Finding]:
    subject = plan.subject
    sides: tuple[InterfaceSide, ...] = ("inputs", "outputs")
    for side in sides:
        for _, rule, problem, fix in _lint_schema((), subject.contract.get(side, {}).get("schema")):
            yield Finding(subject.path, subject.get_line(side), rule, problem, fix)
    required = {
        *plan.permissions,
        *(name for step in plan.steps.values() for name in step.fields.get("permissions", ())),
    }
    for name in sorted(required.difference(subject.contract.get("permissions", ()))):
        problem = f'a step needs the permission "{name}", which {subject.id} does not declare'
        fix = "add it under `permissions`"
        yield Finding(subject.path, subject.get_line("permissions"), "undeclared-permission", problem, fix)


def _lint_states(layer: MotifLayer) -> Iterator[_Violation]:
    states = layer.get_section("states")
    for name, state in states.items():
        key_path = ("states", name)
        if name in (END_STATE, OUTPUT_NAME, *BUILTIN_NAMES):
            yield key_path, "reserved-name", f'a state cannot be called "{name}"', "rename it"
        for target in _list_transitions(state):
            if target not in states and (target != END_STATE or target == state.get("otherwise")):
                yield (
                    key_path,
                    "unknown-state",
                    f'there is no state "{target}" to go to',
                    format_suggestion(target, states),
                )
        if not (state.get("approval") or "verify" in state) and state.keys() & {"otherwise", "receipt"}:
            yield key_path, "unused-key", f'nothing in "{name}" can fail or be rejected', "add `verify` or `approval`"
        conditions = [branch["if"] for branch in state.get("branches", ())]
        for expression in filter(None, [state.get("verify"), state.get("shows"), *conditions]):
            yield from _lint_expression(key_path, expression, states)
        yield from _lint_schema(key_path, state.get("returns"))
    reached = _find_reachable_states(list(states)[:1], states)
    for name in states:
        if name not in reached:
            yield ("states", name), "unreachable-state", f'no path leads to "{name}"', "lead to it, or remove it"
        elif END_STATE not in _find_reachable_states([name], states):
            yield ("states", name), "no-end", f'no path leads from "{name}" to the end', "write `next: end` somewhere"


def _lint_steps(plan: MotifPlan, layer: MotifLayer) -> Iterator[_Violation]:
    declared = [effect for plan_layer in plan.layers for effect in plan_layer.owner.contract.get("side_effects", ())]
    for name, step in layer.get_section("steps").items():
        key_path, state = ("steps", name), plan.states.get(name)
        if state is None:
            yield key_path, "unknown-state", f'there is no state "{name}"', format_suggestion(name, plan.states)
            continue
        for problem, fix in _lint_step_binding(state, step):
            yield key_path, "bad-step", f'"{name}" {problem}', fix
        if "effect" in step and step["effect"] not in declared:
            fix = "add it under `side_effects` in the contract, in the same words"
            yield key_path, "undeclared-effect", f'the effect "{step["effect"]}" is not declared', fix
        for command in filter(None, [step.get("tool"), step.get("probe")]):
            yield from _lint_tool(key_path, command, layer.owner)
        if "with" in step:
            yield from _lint_expression(key_path, step["with"], plan.states)
        yield from _lint_schema(key_path, step.get("returns"))
    if "output" in layer.document.value:
        yield from _lint_expression(("output",), plan.output, plan.states)


def _lint_step_binding(state: Mapping[str, Any], step: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if state.get("approval"):
        yield "is for a person to decide", "remove the step"
    if sum(kind in step for kind in _STEP_KINDS) != 1:
        yield "needs exactly one of `tool`, `agent` and `capability`", "keep one"
    if "tool" not in step and step.keys() & {"effect", "environment"}:
        yield "is no tool, so it cannot have an `effect` or an `environment`", "let a tool act on its result"
    if state.get("effect") and "effect" not in step and "capability" not in step:
        yield "changes something, and its step does not say what", "bind a tool with an `effect`"
    if "probe" in step and "effect" not in step:
        yield "has a `probe` and no `effect`", "add the effect, or remove the probe"


def _lint_checks(plan: MotifPlan, layer: MotifLayer) -> Iterator[_Violation]:
    sentences = [assertion.sentence for assertion in plan.assertions]
    for sentence, check in layer.get_section("checks").items():
        key_path = ("checks", sentence)
        if sentence not in sentences:
            problem = f'"{sentence}" is no invariant, acceptance or failure mode with `then` in the contract'
            yield key_path, "unused-check", problem, "use the contract's exact words"
        elif plan.checks[sentence][0] is not layer:
            yield key_path, "unused-check", f'the motif checks "{sentence}" itself', "remove this check"
        if isinstance(check, str):
            yield from _lint_expression(key_path, check, [*plan.states, OUTPUT_NAME])
        else:
            yield from _lint_tool(key_path, check, layer.owner)


def _lint_tool(key_path: tuple[str, ...], command: Sequence[str], owner: Capability) -> Iterator[_Violation]:
    script = command[0]
    if script not in owner.files:
        yield (
            key_path,
            "bad-tool",
            f'"{script}" is not a file of {owner.directory}',
            format_suggestion(script, owner.files),
        )
    elif not script.endswith(".py") and owner.files[script].mode != EXECUTABLE:
        yield key_path, "bad-tool", f'"{script}" is neither a .py file nor executable', "run `chmod +x` on it"


def _lint_expression(key_path: tuple[str, ...], expression: str, results: Iterable[str]) -> Iterator[_Violation]:
    known_names = [*BUILTIN_NAMES, *results]
    try:
        for name in sorted(find_referenced_names(expression).difference(known_names)):
            fix = f"{format_suggestion(name, known_names)}; a literal is written 'text', `3` or `true`"
            yield key_path, "bad-expression", f'`{expression}` reads "{name}", which is no state', fix
    except ExpressionError as error:
        yield key_path, "bad-expression", str(error), "fix the expression; docs/motifs.md has examples"


def _lint_schema(key_path: tuple[str, ...], schema: Mapping[str, Any] | None) -> Iterator[_Violation]:
    try:
        compile_schema(schema or {})
    except ValueError as error:
        problem = f"the schema cannot be used: {str(error).splitlines()[0]}"
        yield key_path, "bad-schema", problem, "write a JSON Schema that refers to nothing outside itself"


def _list_transitions(state: Mapping[str, Any]) -> list[str]:
    branches = (branch["next"] for branch in state.get("branches", ()))
    return list(filter(None, [state.get("next"), state.get("otherwise"), *branches]))


def _find_reachable_states(pending: list[str], states: Mapping[str, Any]) -> set[str]:
    reached = set(pending)
    while pending:
        new = set(_list_transitions(states.get(pending.pop(), {}))) - reached
        reached |= new
        pending += new
    return reached
