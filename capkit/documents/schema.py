"""Validate documents against their JSON Schemas, with findings that name the line and the fix."""

import contextlib
import functools
import json
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast
lazy import difflib

lazy import jsonschema_rs
lazy from jsonschema import Draft202012Validator, ValidationError
lazy from jsonschema.protocols import Validator

from capkit.documents.yaml_parser import ParsedDocument, PlainScalar, parse_yaml
from capkit.errors import CapkitError, ExitCode, Finding
from capkit.storage import get_resource_directory

type Schema = Mapping[str, Any]

_DEFAULT_FIX = "see docs/formats.md"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_POLARITY_MARKERS = (
    re.compile(
        r"(?i)^(?:!|un|no|dis|anti)|not|never|(?:do|does|must|should|can)n?['’]?t|[_-]no[_-]|without|exclud|forbid|absent|missing"
    ),
    re.compile(r"(?i)^min|least"),
)
_TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "`key: value` lines",
    "string": "text",
}


class Violation(NamedTuple):
    finding: Finding
    # The value is empty, or is not the expected list or mapping. A typo in the YAML syntax often causes this.
    is_structural: bool = False


class SchemaError(CapkitError):
    """A document does not match its schema."""

    def __init__(self, violations: list[Violation]) -> None:
        super().__init__((violation.finding for violation in violations), ExitCode.INPUT_ERROR)
        self.violations = violations


def parse_document_with_schema(text: str, schema_name: str, path: str, first_line: int = 1) -> ParsedDocument:
    """Parse the YAML `text` and validate it against `schema_name`. Raise one error with all findings."""
    parsed, schema = parse_yaml(text, path, first_line), load_schema(schema_name)
    document = ParsedDocument(
        _coerce_scalars({} if parsed.value is None else parsed.value, schema, schema), parsed.lines
    )
    if violations := _find_violations(document, schema_name, path):
        raise SchemaError(violations)
    return document


def validate_document(document: ParsedDocument, schema_name: str, path: str) -> list[Finding]:
    return [violation.finding for violation in _find_violations(document, schema_name, path)]


def matches_schema(value: object, schema_name: str) -> bool:
    return _get_fast_validator(schema_name).is_valid(cast(Any, value))


def find_closest_match(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1)), None)


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the fix for a `word` that is not in `choices`. It never names a choice of the opposite polarity."""
    best = find_closest_match(word, choices)
    if best and any(bool(marker.search(word)) != bool(marker.search(best)) for marker in _POLARITY_MARKERS):
        return "remove it, or see docs/formats.md for the supported names; the most similar one means the opposite"
    return f'write "{best}"' if best else f"use one of: {', '.join(choices)}"


@functools.cache
def load_schema(name: str) -> Schema:
    """Return the schema `name` with its references inlined, which also makes validation faster.

    A reference into `#/properties/` may be recursive, so it is kept.
    """
    root = json.loads((get_resource_directory("schemas") / f"{name}.schema.json").read_bytes())
    definitions = root.pop("$defs", {})

    def expand_references(node: Any, pointer: str) -> Any:
        if isinstance(node, list):
            return [expand_references(item, f"{pointer}/{index}") for index, item in enumerate(node)]
        if not isinstance(node, dict) or node.get("$ref", "").startswith("#/properties/"):
            return node
        target = resolve_reference(node["$ref"], pointer) if "$ref" in node else {}
        children = {key: expand_references(value, f"{pointer}/{key}") for key, value in node.items() if key != "$ref"}
        return {**target, **children}

    def resolve_reference(reference: str, pointer: str) -> Any:
        """Return a definition in this schema, or a property of another bundled schema, to inline at `pointer`."""
        target_name, separator, key = reference.partition(".schema.json#/properties/")
        if not separator:
            return expand_references(definitions[target_name.removeprefix("#/$defs/")], pointer)
        # The property's recursive references must point to its new location.
        text = json.dumps(load_schema(target_name)["properties"][key])
        return json.loads(text.replace(f'"$ref": "#/properties/{key}', f'"$ref": "{pointer}'))

    expanded: Schema = expand_references(root, "#")
    return expanded


@functools.cache
def _get_fast_validator(name: str) -> jsonschema_rs.Draft202012Validator:
    """Return the jsonschema-rs validator of `name`. It is forty times as fast as jsonschema."""
    return jsonschema_rs.Draft202012Validator(dict(load_schema(name)))


@functools.cache
def _get_diagnostic_validator(name: str) -> Validator:
    """Return the jsonschema validator of `name`, whose errors have the detail that findings need."""
    return Draft202012Validator(load_schema(name))


def _get_declared_types(schema: Schema) -> list[str]:
    declared = schema.get("type", ["string"] if "enum" in schema else [])
    return [declared] if isinstance(declared, str) else list(declared)


def _coerce_scalars(value: Any, schema: Schema, root: Schema) -> Any:
    """Convert the plain scalars in `value` to the types that `schema` declares, so `8443` and `yes` can be strings."""
    if "$ref" in schema:
        schema = functools.reduce(operator.getitem, schema["$ref"].split("/")[1:], root)
    if isinstance(value, dict):
        properties, additional = schema.get("properties", {}), schema.get("additionalProperties")
        default_schema = additional if isinstance(additional, dict) else {}
        return {key: _coerce_scalars(item, properties.get(key, default_schema), root) for key, item in value.items()}
    if isinstance(value, list):
        return [_coerce_scalars(item, schema.get("items", {}), root) for item in value]
    if not isinstance(value, PlainScalar):
        return value
    types = _get_declared_types(schema)
    if "string" in types:
        return str(value)
    if "boolean" in types or value.lower() in ("true", "false"):
        return _BOOLEANS.get(value.lower(), str(value))
    with contextlib.suppress(ValueError, RecursionError):
        literal = json.loads(f"0{value}" if value.startswith(".") else value)
        if not isinstance(literal, float) or math.isfinite(literal):
            return literal
    return str(value)


def _find_violations(document: ParsedDocument, schema_name: str, path: str) -> list[Violation]:
    if matches_schema(document.value, schema_name):
        return []
    errors = _get_diagnostic_validator(schema_name).iter_errors(document.value)
    violations = [*_describe_error(error, document, path) for error in errors]
    # The validators' regex dialects differ: in Python, `$` also matches before a final newline. jsonschema-rs decides.
    violations = violations or [
        Violation(Finding(path, document.get_line(*error.instance_path), "bad-value", error.message, _DEFAULT_FIX))
        for error in _get_fast_validator(schema_name).iter_errors(document.value)
    ]
    return sorted(dict.fromkeys(violations), key=lambda violation: violation.finding.line)


def _describe_error(error: ValidationError, document: ParsedDocument, path: str) -> Iterator[Violation]:
    schema: Any = error.schema
    value: Any = error.instance
    name = next((f'"{part}"' for part in reversed(error.absolute_path) if isinstance(part, str)), "the file")
    hint = schema.get("description", _DEFAULT_FIX).rstrip(".")
    properties = schema.get("properties", {})

    def make_violation(rule: str, problem: str, fix: str, *key: str, is_structural: bool = False) -> Violation:
        line = document.get_line(*error.absolute_path, *key)
        return Violation(Finding(path, line, rule, problem, fix), is_structural)

    if error.validator == "additionalProperties":
        for key in (key for key in value if key not in properties):
            yield make_violation("unknown-key", f'unknown key "{key}"', format_suggestion(key, properties), key)
    elif error.validator == "required":
        for key in (key for key in schema["required"] if key not in value):
            description = properties.get(key, {}).get("description", "")
            yield make_violation("missing-key", f'"{key}" is missing', f"add `{key}:`. {description}".rstrip(". "))
    elif error.validator == "enum":
        choices = [choice if isinstance(choice, str) else json.dumps(choice) for choice in schema["enum"]]
        yield make_violation("bad-value", f'{name} cannot be "{value}"', format_suggestion(str(value), choices))
    elif error.validator == "type":
        expected_type = _get_declared_types(schema)[0]
        problem = f"{name} is empty" if value is None else f"{name} must be {_TYPE_NAMES[expected_type]}"
        is_structural = value is None or expected_type in ("array", "object")
        yield make_violation("bad-value", problem, _format_type_fix(expected_type, value), is_structural=is_structural)
    elif error.validator == "pattern" and not value.strip():
        yield make_violation("bad-value", f"{name} is empty", "write text", is_structural=True)
    elif error.validator == "pattern":
        yield make_violation("bad-value", f'{name} cannot be "{value}"', hint)
    else:
        yield make_violation("bad-value", f"{name}: {error.message}", hint)


def _format_type_fix(expected_type: str, value: object) -> str:
    if expected_type == "array":
        return "put each item on a line of its own, after `- `"
    if expected_type == "string" and value is not None:
        return "put the value in quotes"
    suffix = ", with no quotes, unit, comma or percent sign" if expected_type in ("integer", "number") else ""
    return f"write {_TYPE_NAMES[expected_type]}{suffix}"
