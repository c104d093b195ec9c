"""Find every file of a tree that an agent loads, including files that agents' settings refer to."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
lazy import tomllib

from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.documents.yaml_parser import parse_yaml
from capkit.errors import InputError
from capkit.git.tree import Tree
from capkit.instructions.locations import (
    FileKind,
    filter_possible_importers,
    get_file_kind,
    get_scope_directory,
    list_direct_imports,
    list_gemini_imports,
    list_path_aliases,
    resolve_symlinks,
)
from capkit.library.layout import filter_by_glob

CLAUDE_SETTINGS = ".claude/settings.json"
CODEX_SETTINGS = ".codex/config.toml"
GEMINI_SETTINGS_FILE = ".gemini/settings.json"

SETTINGS_FILE_PATTERN = re.compile(
    r"(?i)(?:^|/)(?:\.gemini/settings\.json|\.codex/config\.toml|opencode\.jsonc?|\.aider\.conf\.yml"
    r"|\.vscode/settings\.json|\.claude/settings(?:\.local)?\.json)\Z"
)
# Keys whose values are, respectively: file names that apply in every directory, paths or globs, and inline text.
_NAME_KEYS = re.compile(r"(?:^|\.)(?:context\.fileName|contextFileName|project_doc_fallback_filenames)\Z")
_PATH_KEYS = re.compile(r"(?i)^(?:read|instructions)\Z|instructions[._]file\Z|^chat\.\w+Locations\.")
_TEXT_KEYS = re.compile(r"(?i)(?:^|\.)(?:(?:developer_)?instructions|(?:compact_)?prompt|outputStyle)(?:\.text)?\Z")
_SYSTEM_PROMPT_VARIABLE = re.compile(r"""\bGEMINI_SYSTEM_MD\s*[=:]\s*(?:["'`]([^"'`\n]+)|([^#\r\n]+))""")
_JSON_EXTRAS = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/|,(?=\s*[}\]])', re.DOTALL)


class InstructionSetting(NamedTuple):
    key: str
    value: str
    # The files that the value refers to. Empty if the value is inline text.
    globs: tuple[str, ...] = ()
    # Whether the value is a file name that the agent looks for in every directory.
    is_name: bool = False


def read_instruction_settings(tree: Tree, name: str) -> list[InstructionSetting] | None:
    """Return the instruction-related settings in the file `name`, or None if it cannot be parsed."""
    path = resolve_symlinks(tree, name)
    if path is None or path not in tree.files:
        return []
    try:
        leaves = list(_list_string_leaves(_parse_settings(name, tree.read(path)), ""))
    except ValueError, RecursionError, InputError:
        return None
    return [setting for key, value in leaves if (setting := _parse_setting(name, key, value))]


def _parse_setting(file: str, key: str, value: str) -> InstructionSetting | None:
    if _NAME_KEYS.search(key):
        return InstructionSetting(key, value, (f"**/{value}",), is_name=True)
    # In Codex's settings, `instructions` is text.
    is_path = _PATH_KEYS.search(key) and not (key == "instructions" and file.lower().endswith(".toml"))
    # opencode expands `{file:PATH}` in any value.
    reference = re.fullmatch(r"\{file:([^{}]+)\}", value) if _TEXT_KEYS.search(key) else None
    if is_path or reference:
        directories = {get_scope_directory(file).removesuffix(".vscode"), posixpath.dirname(file)}
        return InstructionSetting(
            key,
            value,
            tuple(posixpath.join(directory, reference[1] if reference else value) for directory in sorted(directories)),
        )
    return InstructionSetting(key, value) if _TEXT_KEYS.search(key) else None


def list_gemini_system_prompts(tree: Tree) -> Iterator[str]:
    """Yield the real path of each file that GEMINI_SYSTEM_MD names in the .env files that Gemini CLI reads."""
    for name in (".env", ".gemini/.env"):
        if (path := resolve_symlinks(tree, name)) and path in tree.files:
            for quoted, bare in _SYSTEM_PROMPT_VARIABLE.findall(decode_lossless(tree.read(path))):
                if (prompt := resolve_symlinks(tree, quoted or bare.strip())) and prompt in tree.files:
                    yield prompt


def read_gemini_file_names(tree: Tree) -> list[str]:
    settings = read_instruction_settings(tree, GEMINI_SETTINGS_FILE) or ()
    return [setting.value for setting in settings if setting.is_name] or ["GEMINI.md"]


def parse_settings_table(name: str, content: bytes) -> dict[str, Any] | None:
    """Return the top-level mapping of a settings file, or None if `content` is invalid or not a mapping."""
    try:
        settings = _parse_settings(name, content)
    except ValueError, RecursionError, InputError:
        return None
    return settings if isinstance(settings, dict) else None


def _parse_settings(name: str, content: bytes) -> Any:
    """Parse `content` as TOML, YAML or JSON with comments, by the suffix of `name`."""
    name, text = name.lower(), normalize_newlines(decode_lossless(content))
    if name.endswith(".toml"):
        return tomllib.loads(text)
    if name.endswith(".yml"):
        return parse_yaml(text, name).value
    if not name.endswith((".json", ".jsonc")):
        raise ValueError(f"{name} has no known settings format")
    # Claude Code accepts neither comments nor trailing commas.
    if ".claude/" in name:
        return json.loads(text.strip() or "{}")
    # Two passes, because a comment can separate a trailing comma from its bracket.
    for _ in range(2):
        text = _JSON_EXTRAS.sub(lambda match: match[1] or "", text)
    return json.loads(text.strip() or "{}")


def _list_string_leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            # VS Code lists directories as keys with the value true.
            if key.endswith("Locations") and item is True:
                yield f"{key}.", f"{name}/**"
            else:
                yield from _list_string_leaves(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from _list_string_leaves(item, key)
    elif isinstance(value, str):
        yield key, str(value)


class InstructionFile(NamedTuple):
    path: str
    # The instruction file whose name determines when this one loads: itself, a symlink to it, or its importer.
    name: str
    kind: FileKind | None
    imported: bool = False


# One check queries the trees before and after a change several times each.
@lru_cache(maxsize=2)
def find_instruction_files(tree: Tree) -> Mapping[str, InstructionFile]:
    """Return, by real path, the files that agents load by name or through a setting, and all of their imports."""
    names = list_path_aliases(tree)
    files: dict[str, InstructionFile] = {}
    entry_files = [InstructionFile(path, name, kind) for name, path in names.items() if (kind := get_file_kind(name))]
    entry_files += _find_configured_files(tree, names)
    for entry_file in entry_files:
        if entry_file.path not in files or (entry_file.kind == "memory" and files[entry_file.path].kind != "memory"):
            files[entry_file.path] = entry_file
    # The first importer determines the load scope, and a file nearer to the root loads more widely.
    importers = filter_possible_importers(tree, files)
    pending = [entry_file for entry_file in entry_files if entry_file.path in importers]
    pending.sort(key=lambda entry_file: (entry_file.kind != "memory", entry_file.name.count("/")), reverse=True)
    while pending:
        current = pending.pop()
        for path in list_direct_imports(tree, current.path if current.imported else current.name, current.path):
            if path not in files:
                files[path] = InstructionFile(path, current.name, None, imported=True)
                pending.append(files[path])
    # Qwen Code is a fork of Gemini CLI, with the same import parser.
    gemini_names = tuple(f"/{name.lower()}" for name in ("GEMINI.md", "QWEN.md", *read_gemini_file_names(tree)))
    roots = {entry_file.name if entry_file.kind else entry_file.path for entry_file in entry_files}
    roots = {name for name in roots if f"/{name.lower()}".endswith(gemini_names)}
    tree.read_many(names[name] for name in roots)
    for path, root in list_gemini_imports(tree, sorted(roots, key=lambda name: (name.count("/"), name))).items():
        files.setdefault(path, InstructionFile(path, root if get_file_kind(root) else "AGENTS.md", None, imported=True))
    return files


def find_skill_files(names: Mapping[str, str]) -> dict[str, str]:
    """Map each of `names` in a skill directory to the name of the nearest SKILL.md above it."""
    candidates = (name for name in names if name[-8:].lower() == "skill.md")
    skills = {name.rpartition("/")[0]: name for name in candidates if get_file_kind(name) == "skill"}
    # A SKILL.md at the root does not make every file of the repository part of a skill.
    skills.pop("", None)
    skill_by_name = {}
    prefixes = tuple({directory.partition("/")[0] for directory in skills})
    for name in (name for name in names if name.startswith(prefixes)):
        directory = name
        while directory and directory not in skills:
            directory = directory.rpartition("/")[0]
        if directory and skills[directory] != name:
            skill_by_name[name] = skills[directory]
    return skill_by_name


def _find_configured_files(tree: Tree, names: Mapping[str, str]) -> Iterator[InstructionFile]:
    yield from (InstructionFile(path, "AGENTS.md", None, imported=True) for path in list_gemini_system_prompts(tree))
    files = [
        name for name in names if name.endswith(("json", "jsonc", "toml", "yml")) and SETTINGS_FILE_PATTERN.search(name)
    ]
    globs = {
        glob for name in files for setting in read_instruction_settings(tree, name) or () for glob in setting.globs
    }
    sorted_names = sorted(names) if globs else []
    for glob in sorted(globs):
        yield from (
            InstructionFile(names[name], "AGENTS.md", None, imported=True)
            for name in filter_by_glob(glob, sorted_names)
        )
