"""docs/formats.md keeps up with the schemas."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def iter_schema_keys(schema):
    for key, part in schema.get("properties", {}).items():
        yield key
        yield from iter_schema_keys(part)
    for part in schema.get("$defs", {}).values():
        yield from iter_schema_keys(part)
    if "items" in schema:
        yield from iter_schema_keys(schema["items"])


@pytest.mark.parametrize("name", ["capability", "config"])
def test_formats_page_lists_every_schema_key(name):
    page = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    keys = set(iter_schema_keys(json.loads((ROOT / f"schemas/{name}.schema.json").read_text(encoding="utf-8"))))

    assert keys
    assert {key for key in keys if f"`{key}`" not in page} == set()
