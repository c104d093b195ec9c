"""Select the output files for each build target, so that every agent receives each rule exactly once."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

lazy import bracex

from capkit.documents.encoding import decode_lossless, normalize_newlines
from capkit.git.tree import Tree
from capkit.instructions.discovery import read_gemini_file_names
from capkit.instructions.front_matter import quote_yaml_scalar, render_front_matter
from capkit.instructions.locations import (
    is_prose_file,
    is_writable_path,
    list_gemini_imports,
    list_transitive_imports,
    resolve_symlinks,
)
from capkit.instructions.markers import remove_markers

AGENTS_FILE, CLAUDE_FILE, AGENTS_OVERRIDE_FILE = "AGENTS.md", "CLAUDE.md", "AGENTS.override.md"
BRIDGE_TEXT = f"@{AGENTS_FILE}\n"
COPILOT_FILE = ".github/copilot-instructions.md"
CLAUDE_FILES = (CLAUDE_FILE, ".claude/CLAUDE.md")
SKILLS_DIRECTORY, CLAUDE_SKILLS_DIRECTORY = ".agents/skills", ".claude/skills"
# The destination of bundled files for capabilities that are not skills.
BUNDLE_DIRECTORY = ".agents/files"
EXPORT_PATHS = (
    AGENTS_FILE,
    *CLAUDE_FILES,
    "GEMINI.md",
    COPILOT_FILE,
    SKILLS_DIRECTORY,
    CLAUDE_SKILLS_DIRECTORY,
    BUNDLE_DIRECTORY,
    ".claude/rules",
    ".cursor/rules",
    ".github/instructions",
)


@dataclass(frozen=True, slots=True)
class RuleFormat:
    """A tool's format for a file with one rule. A rule without globs always loads."""

    path: str
    front_matter: Callable[[tuple[str, ...]], str]


def _render_claude_front_matter(globs: tuple[str, ...]) -> str:
    return render_front_matter({"paths": "".join(f"\n  - {quote_yaml_scalar(glob)}" for glob in globs)})


def _render_cursor_front_matter(globs: tuple[str, ...]) -> str:
    # Cursor does not parse YAML: it accepts no quotes, and splits on every comma.
    return render_front_matter({"globs": _join_expanded_globs(globs), "alwaysApply": "false" if globs else "true"})


def _render_copilot_front_matter(globs: tuple[str, ...]) -> str:
    return render_front_matter({"applyTo": quote_yaml_scalar(_join_expanded_globs(globs))})


def _join_expanded_globs(globs: tuple[str, ...]) -> str:
    return ",".join(" ".join(expanded.split()) for glob in globs for expanded in bracex.expand(glob, keep_escapes=True))


RULE_FORMATS: Mapping[str, RuleFormat] = {
    "claude-code": RuleFormat(".claude/rules/{}.md", _render_claude_front_matter),
    "cursor": RuleFormat(".cursor/rules/{}.mdc", _render_cursor_front_matter),
    "copilot": RuleFormat(".github/instructions/{}.instructions.md", _render_copilot_front_matter),
}


@dataclass(frozen=True, slots=True)
class OutputLocations:
    # Files that contain every always-loaded rule.
    shared: tuple[str, ...]
    # The shared files whose readers cannot load a rule by path.
    pathless: tuple[str, ...]
    always_rules: tuple[RuleFormat, ...]
    path_rules: tuple[RuleFormat, ...]
    skill_directories: tuple[str, ...]
    # Whether a CLAUDE.md that imports it is added beside each AGENTS.md.
    bridges: bool


def select_default_targets(agent_specs: Iterable[str], paths: Iterable[str] = ()) -> tuple[str, ...]:
    """Return the build targets for `agent_specs` and for the agents whose instruction files are among `paths`."""
    kinds, present = {spec.partition(":")[0] for spec in agent_specs}, set(paths)
    files_by_target = {"claude-code": CLAUDE_FILES, "gemini": ("GEMINI.md",)}
    return (
        "agents-md",
        *(name for name, files in files_by_target.items() if name in kinds or present.intersection(files)),
    )


def get_output_locations(tree: Tree, targets: tuple[str, ...]) -> OutputLocations:
    """Return the output locations of `targets`. They are independent of the capabilities, so both arms share them."""
    has_agents_md = "agents-md" in targets
    # Codex reads the override file instead of AGENTS.md.
    pathless = (
        [AGENTS_FILE, *([AGENTS_OVERRIDE_FILE] if AGENTS_OVERRIDE_FILE in tree.files else [])] if has_agents_md else []
    )
    if "gemini" in targets:
        names = [name for name in read_gemini_file_names(tree) if is_prose_file(name) and is_writable_path(name)]
        expected = {resolve_symlinks(tree, name) for name in pathless}
        loaded = {*(resolve_symlinks(tree, name) for name in names), *list_gemini_imports(tree, names, expected)}
        pathless += names[:1] if expected.isdisjoint(loaded) else []
    shared = list(pathless)
    claude_files = [name for name in CLAUDE_FILES if name in tree.files]
    bridges = "claude-code" in targets and (not claude_files or is_bridge_file(tree, CLAUDE_FILE))
    if "claude-code" in targets and not (bridges and has_agents_md) and not _loads_any_file(tree, claude_files, shared):
        shared.append(claude_files[0] if claude_files else CLAUDE_FILE)
    # Cursor and Copilot read AGENTS.md themselves.
    if "copilot" in targets and not has_agents_md:
        shared.append(COPILOT_FILE)
    always_rules = (RULE_FORMATS["cursor"],) if "cursor" in targets and not has_agents_md else ()
    path_rules = tuple(rule_format for target, rule_format in RULE_FORMATS.items() if target in targets)
    # Claude Code reads only its own skills directory. Cursor and Copilot read both.
    skill_directories = [CLAUDE_SKILLS_DIRECTORY] if "claude-code" in targets else []
    if not skill_directories or {"agents-md", "gemini", "skills"}.intersection(targets):
        skill_directories.append(SKILLS_DIRECTORY)
    return OutputLocations(tuple(shared), tuple(pathless), always_rules, path_rules, tuple(skill_directories), bridges)


def _loads_any_file(tree: Tree, names: Iterable[str], files: Iterable[str]) -> bool:
    """Return whether an agent that opens `names` also loads one of `files`, through a symlink or an import."""
    real_paths = {resolve_symlinks(tree, name) for name in files}
    return any(
        real_paths.intersection([resolve_symlinks(tree, name), *list_transitive_imports(tree, name, real_paths)])
        for name in names
    )


def is_bridge_file(tree: Tree, name: str) -> bool:
    """Return whether the file `name` contains only an import of AGENTS.md."""
    return name in tree.files and normalize_newlines(remove_markers(decode_lossless(tree.read(name)))).split() == [
        BRIDGE_TEXT.strip()
    ]
