"""The `TypedDict` types of ledger entries and contracts match schemas/, and have no effect at run time."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import msgspec
import pytest

from capkit.ledger.bodies import EntryBody
from capkit.ledger.entry import REQUIRED_ROLES, Entry
from capkit.library.capability import Capability
from capkit.library.contract import Contract, EdgeKind
from capkit.library.graph import EDGE_KINDS

SCHEMA_DIRECTORY = Path(__file__).parents[1] / "schemas"
ENTRY_SCHEMA = json.loads((SCHEMA_DIRECTORY / "entry.schema.json").read_bytes())
CONTRACT_SCHEMA = json.loads((SCHEMA_DIRECTORY / "capability.schema.json").read_bytes())
BODY_TYPES = {get_args(get_type_hints(body)["operation"])[0]: body for body in get_args(EntryBody.__value__)}
JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    list: "array",
    dict: "object",
    Mapping: "object",
}


def assert_type_matches(annotation, schema, root, path):
    """Assert that `annotation` has the JSON types, keys and required keys of `schema`, recursively."""
    if schema.get("$ref") == "#/$defs/text":
        # The parser reads an unquoted number or boolean as the string that was typed.
        schema = {"type": "string"}
    elif "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "enum" in schema:
        assert annotation is str or set(get_args(annotation)) == set(schema["enum"]), path
        return
    members = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    json_types = {"object" if is_typeddict(member) else JSON_TYPES[get_origin(member) or member] for member in members}
    assert json_types == ({schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])), path
    for member in members:
        if is_typeddict(member):
            fields = get_type_hints(member)
            assert fields.keys() == schema["properties"].keys(), path
            assert member.__required_keys__ == set(schema.get("required", ())), path
            for key, field_type in fields.items():
                assert_type_matches(field_type, schema["properties"][key], root, f"{path}.{key}")
        elif get_origin(member) is list:
            assert_type_matches(get_args(member)[0], schema["items"], root, f"{path}[]")
        elif get_origin(member) in (dict, Mapping) and "additionalProperties" in schema:
            assert_type_matches(get_args(member)[1], schema["additionalProperties"], root, f"{path}.*")


def test_contract_type_matches_schema():
    assert_type_matches(Contract, CONTRACT_SCHEMA, CONTRACT_SCHEMA, "contract")
    assert set(get_args(EdgeKind.__value__)) == set(EDGE_KINDS)


@pytest.mark.parametrize("rule", ENTRY_SCHEMA["allOf"], ids=lambda rule: rule["if"]["properties"]["operation"]["const"])
def test_entry_body_type_matches_schema(rule):
    operation = rule["if"]["properties"]["operation"]["const"]
    fields = get_type_hints(BODY_TYPES[operation])

    assert fields.pop("operation") == Literal[operation]
    assert BODY_TYPES[operation].__required_keys__ == {"operation", *rule["then"]["required"]}
    for key, field_type in fields.items():
        assert_type_matches(field_type, ENTRY_SCHEMA["properties"][key], ENTRY_SCHEMA, f"{operation}.{key}")


def test_entry_body_union_covers_every_operation_and_field():
    assert BODY_TYPES.keys() == REQUIRED_ROLES.keys()
    assert len(BODY_TYPES) == len(ENTRY_SCHEMA["allOf"])
    assert {key for body in BODY_TYPES.values() for key in get_type_hints(body)} == ENTRY_SCHEMA["properties"].keys()


@pytest.mark.parametrize(("attribute", "schema"), [("entry.body", ENTRY_SCHEMA), ("contract", CONTRACT_SCHEMA)])
def test_source_gets_only_keys_in_schema(attribute, schema):
    """mypy accepts `get` with any key on a closed TypedDict, and infers None for a misspelled one."""
    source = "".join(path.read_text() for path in (SCHEMA_DIRECTORY.parent / "capkit").rglob("*.py"))
    keys = set(re.findall(rf'\b{re.escape(attribute)}\.get\(\s*"(\w+)"', source))

    assert keys
    assert keys <= schema["properties"].keys()


def test_cached_entry_retains_unknown_fields():
    body = {"format": 2, "operation": "future", "extra": 1, "results": [{"extra": [2]}]}
    entry = Entry("id", (), "signer", 0, "Subject", body, "future")

    assert msgspec.msgpack.decode(msgspec.msgpack.encode(entry), type=Entry).body == body


def test_cached_capability_retains_unknown_fields_and_key_order():
    contract = {"extra": 1, "origin": {"extra": 2, "file": "AGENTS.md"}, "goal": "Goal"}
    encoded = msgspec.msgpack.encode(Capability("id", "digest", contract, "Text"))

    assert repr(msgspec.msgpack.decode(encoded, type=Capability).contract) == repr(contract)


def test_snapshot_loading_does_not_import_type_modules(project):
    project.write_rule("tests", "Run `make check`.", "make check")
    script = (
        "import sys, pathlib; from capkit.git.repository import Repository; from capkit.state.snapshot import Snapshot;"
        "print(*Snapshot.from_working_tree(Repository.discover(pathlib.Path.cwd())).states);"
        "print(sys.modules.keys() & {'capkit.ledger.bodies', 'capkit.library.contract'})"
    )

    output = subprocess.check_output([sys.executable, "-c", script], cwd=project.root, text=True)

    assert output.splitlines() == ["tests", "set()"]
