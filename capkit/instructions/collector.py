"""The skill and the session-end hook that `init --collect` installs. The gate accepts exactly this text."""

from collections.abc import Iterable
from typing import Any

from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.git.tree import Tree
from capkit.instructions.front_matter import parse_front_matter, split_front_matter
from capkit.instructions.locations import list_path_aliases
lazy from capkit.text.canonical import canonicalize_markdown

# Codex may show the model only the name.
SKILL_FILE = "record-lesson-when-corrected/SKILL.md"
SKILL_TEXT = """\
---
name: record-lesson-when-corrected
description: Use when the user corrects you on how work is done in this repository, to record the lesson.
---

Fix the mistake first. Then, if the correction applies to later tasks too, run this once:

```sh
capkit observe 'LESSON' --kind correction --source "session on $(git branch --show-current), $(date +%F)"
```

- LESSON is one sentence, with what you did and what was expected. Include no secret.
- It writes under `.git`, so ask for approval if your sandbox refuses that.
- If `capkit` is not installed, skip this.
- Do not add the lesson to an instruction file, and do not admit it. A person decides that.
"""

# Claude Code, Codex and Gemini CLI share this format. Gemini CLI expands `$NAME` in settings, so the command has no
# variable. It does nothing for a teammate who has not installed capkit.
HOOK_GROUP = {
    "hooks": [
        {
            "type": "command",
            "command": '"$(git config capkit.program || command -v capkit || echo true)" hook session-end',
        }
    ]
}
HOOK_FILES = frozendict(
    {"claude-code": ".claude/settings.json", "codex": ".codex/hooks.json", "gemini": ".gemini/settings.json"}
)


def list_shipped_skills(tree: Tree, paths: Iterable[str]) -> set[str]:
    """Return the `paths` that hold the unchanged skill, and that agents can open under no other file name."""
    candidates = (path for path in paths if path.endswith(f"/skills/{SKILL_FILE}"))
    shipped = {path for path in candidates if _is_shipped_skill(normalize_newlines(decode_lossless(tree.read(path))))}
    aliases = list_path_aliases(tree).items() if shipped else ()
    return shipped - {path for name, path in aliases if not name.endswith(f"/{SKILL_FILE}")}


def _is_shipped_skill(text: str) -> bool:
    """Return whether `text` is the skill, perhaps with its body reformatted."""
    (front_matter, body), (shipped_front_matter, shipped_body) = map(split_front_matter, (text, SKILL_TEXT))
    return text == SKILL_TEXT or (
        front_matter.split() == shipped_front_matter.split()
        and parse_front_matter(front_matter) == parse_front_matter(shipped_front_matter)
        and canonicalize_markdown(body) == canonicalize_markdown(shipped_body)
    )


def add_shipped_hook(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return `settings` with the session-end hook, or None if its `hooks` have an unknown shape."""
    hooks = settings.get("hooks", {})
    if not isinstance(hooks, dict) or not isinstance(groups := hooks.get("SessionEnd", []), list):
        return None
    return settings if HOOK_GROUP in groups else settings | {"hooks": hooks | {"SessionEnd": [*groups, HOOK_GROUP]}}


def remove_shipped_hook(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without the session-end hook, and without the tables that held only that hook."""
    match settings:
        case {"hooks": {"SessionEnd": list(groups)} as hooks} if HOOK_GROUP in groups:
            remaining = _replace_member(dict(hooks), "SessionEnd", [group for group in groups if group != HOOK_GROUP])
            return _replace_member(settings, "hooks", remaining)
    return settings


def _replace_member(table: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """Return `table` with `value` at `key`, or without `key` if `value` is empty."""
    return table | {key: value} if value else {name: member for name, member in table.items() if name != key}
