"""Parse and render the front matter of instruction files, including the Agent Skills format.

Parsing is as lenient as in the agents themselves. Rendering follows the specification strictly.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from capkit.documents.encoding import find_front_matter
from capkit.documents.yaml_parser import parse_yaml
from capkit.errors import InputError
from capkit.instructions.locations import get_file_kind, get_scope_directory
from capkit.library.capability import Capability

_ENTRY = re.compile(r"^([\w-]+):(.*(?:\n(?![\w-]+:).*)*)", re.MULTILINE)
# A comma inside braces belongs to its glob.
_GLOB = re.compile(r"(?:\{[^{}]*\}|[^,\n])+")
_GLOB_KEYS = {"claude_rule": "paths", "cursor_rule": "globs", "copilot_rule": "applyTo"}
_MATCH_ALL_GLOBS = ("**", "**/*")
_JSON = json.JSONEncoder(ensure_ascii=False)

SKILL_FILE = "SKILL.md"
MAX_DESCRIPTION_LENGTH = 1024

# The optional keys of a skill, with their maximum lengths.
_OPTIONAL_SKILL_KEYS = {"license": None, "compatibility": 500, "allowed-tools": None}
_SKILL_KEYS = {"name", "description", "metadata", *_OPTIONAL_SKILL_KEYS}


class LoadScope(NamedTuple):
    """When agents load a file: a contract's `load` value, and the globs for `load: paths`."""

    load: str
    paths: tuple[str, ...] = ()


def split_front_matter(text: str) -> tuple[str, str]:
    """Split `text` into its front matter, including the `---` lines, and the remainder."""
    front_matter = find_front_matter(text)
    return (front_matter.source, text.removeprefix(front_matter.source)) if front_matter else ("", text)


def parse_front_matter(front_matter: str) -> dict[str, Any]:
    """Parse each key of `front_matter` separately, keeping a value that is invalid YAML as raw text.

    An unquoted glob or a `: ` in one value would otherwise invalidate the entire document.
    """
    match = find_front_matter(front_matter)
    fields = {}
    for entry in _ENTRY.finditer(match.yaml if match else ""):
        # The space after the colon may be missing, or be a no-break space.
        raw_value = entry[2].removeprefix("\u00a0")
        try:
            fields[entry[1]] = parse_yaml(f"key: {raw_value}\n", "").value["key"]
        except InputError:
            fields[entry[1]] = entry[2].strip()
    return fields


def is_valid_yaml(front_matter: str) -> bool:
    match = find_front_matter(front_matter)
    try:
        return match is not None and isinstance(parse_yaml(match.yaml, "").value, dict)
    except InputError:
        return False


@cache
def get_load_scope(path: str, front_matter: str) -> LoadScope:
    """Return when agents load an instruction file with this `path` and `front_matter`."""
    kind, scope = get_file_kind(path), get_scope_directory(path)
    default_scope = LoadScope("paths", (f"{scope}/**",)) if scope else LoadScope("always")
    if kind == "memory":
        return default_scope
    if kind is None or kind not in _GLOB_KEYS:
        return LoadScope("on-demand")
    fields = parse_front_matter(front_matter)
    globs = _parse_globs(fields.get(_GLOB_KEYS[kind]))
    is_forced = kind == "cursor_rule" and str(fields.get("alwaysApply")).lower() == "true"
    if is_forced or (kind == "claude_rule" and not globs) or any(glob in _MATCH_ALL_GLOBS for glob in globs):
        return default_scope
    return LoadScope("paths", globs) if globs else LoadScope("on-demand")


def quote_yaml_scalar(text: str) -> str:
    """Quote `text` as a one-line YAML scalar. Escape `---`, at which some parsers end the front matter."""
    line = _collapse_whitespace(text)
    line = line if line.isprintable() else "".join(filter(str.isprintable, line))
    return _JSON.encode(line).replace("---", r"-\x2d-")


def _collapse_whitespace(text: str) -> str:
    # The space is the only printable whitespace, and most texts need no splitting.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def render_front_matter(fields: Mapping[str, str]) -> str:
    """Render `fields`, whose values are already YAML, as front matter."""
    lines = (f"{key}:{'' if value[:1] in ('', '\n') else ' '}{value}\n" for key, value in fields.items())
    return f"---\n{''.join(lines)}---\n"


def _parse_globs(value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(item.strip() for item in value if isinstance(item, str) and item.strip())
    text = value if isinstance(value, str) else ""
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return tuple(glob for item in _GLOB.findall(text) if (glob := item.strip().removeprefix("- ").strip("\"' ")))


def get_skill_description(capability: Capability) -> str:
    """Return the skill description of `capability`, which is all that an agent sees before it opens the skill."""
    conditions = [*capability.contract.get("triggers", ()), *(f"working on {glob}" for glob in capability.paths)]
    goal = _collapse_whitespace(capability.goal)
    return f"{goal.rstrip('.')}. Use when: {'; '.join(conditions)}." if conditions else goal


def render_skill_front_matter(capability: Capability) -> str:
    """Render front matter that the reference validator accepts. An imported skill's other keys go under `metadata`."""
    origin = capability.contract.get("origin")
    imported_fields = parse_front_matter(origin.get("front_matter", "")) if origin else {}
    description = (
        _flatten_value(imported_fields.get("description")) or capability.id
        if origin
        else get_skill_description(capability)
    )
    fields = {
        "name": quote_yaml_scalar(capability.id),
        "description": quote_yaml_scalar(description[:MAX_DESCRIPTION_LENGTH]),
    }
    fields |= {
        key: quote_yaml_scalar(_flatten_value(imported_fields[key])[:limit])
        for key, limit in _OPTIONAL_SKILL_KEYS.items()
        if imported_fields.get(key)
    }
    metadata = imported_fields["metadata"] if isinstance(imported_fields.get("metadata"), dict) else {}
    if extra := metadata | {key: value for key, value in imported_fields.items() if key not in _SKILL_KEYS}:
        fields["metadata"] = "".join(
            f"\n  {quote_yaml_scalar(key)}: {quote_yaml_scalar(_flatten_value(value))}" for key, value in extra.items()
        )
    return render_front_matter(fields)


def find_skill_spec_violations(front_matter: str, directory_name: str) -> Iterator[str]:
    if not is_valid_yaml(front_matter):
        yield "its front matter is not valid YAML" if front_matter else "it has no front matter"
    fields = parse_front_matter(front_matter)
    name, description = _flatten_value(fields.get("name")), _flatten_value(fields.get("description"))
    if name != directory_name:
        yield f'its name "{name}" differs from its directory name' if name else "it has no name"
    elif name != name.lower() or not re.fullmatch(r"[^\W_]+(-[^\W_]+)*", name):
        yield f'its name "{name}" is not lower-case words joined by hyphens'
    if not 0 < len(description) <= MAX_DESCRIPTION_LENGTH:
        yield (
            f"its description is over {MAX_DESCRIPTION_LENGTH:,} characters" if description else "it has no description"
        )
    if unknown := sorted(fields.keys() - _SKILL_KEYS):
        yield f"it has keys outside the specification ({', '.join(unknown)})"


def _flatten_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_flatten_value(item)}" for key, item in value.items())
    return " ".join(map(_flatten_value, value)) if isinstance(value, list) else " ".join(str(value or "").split())


def get_agent_visible_fields(capability: Capability) -> dict[str, str]:
    """Return the contract text that the build shows to agents, by field. The body and bundled files are excluded."""
    if origin := capability.contract.get("origin"):
        heading_text = "".join(origin.get("headings", {}).values()) + origin.get("gap", "")
        return {"origin.front_matter": origin.get("front_matter", ""), "origin.headings": heading_text}
    if capability.load == "on-demand":
        return {"description": get_skill_description(capability)}
    return {"preconditions.paths": " ".join(capability.paths)} if capability.load == "paths" else {}
