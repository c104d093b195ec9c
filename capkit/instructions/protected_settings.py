"""The agent settings that can select a model, run a command, or change the instructions that an agent receives.

Every key of a settings file is protected unless an allow-list names it, so a key that an agent adds later is too.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from capkit.git.tree import EXECUTABLE, Tree
from capkit.instructions.collector import remove_shipped_hook
from capkit.instructions.discovery import SETTINGS_FILE_PATTERN, parse_settings_table
from capkit.instructions.locations import get_file_kind, list_path_aliases, resolve_symlinks
from capkit.library.layout import CAPABILITIES_DIRECTORY
from capkit.storage import hash_bytes, hash_json

_CODING_AGENT_FILES = (
    r"\.(?:claude|codex|gemini)(?:/(?:[^/]+\.(?:jsonc?|toml|ya?ml)|\.env|(?:policies|rules)/[^/]+\.(?:toml|rules)))?"
    r"|\.mcp\.json|\.geminiignore"
)
_OTHER_FILES = (
    r"\.[^/]+/(?:mcp|mcp_config|hooks)\.json|\.github/hooks/[^/]+\.json|\.cursor/cli\.json|\.github/copilot/[^/]+\.json"
    r"|\.(?:qwen|factory|augment|pi)/settings(?:\.local)?\.json|\.?crush\.json|kilo\.jsonc?|\.env"
)
# The settings that Claude Code, Codex and Gemini CLI read when they start at the root of a workspace. This also matches
# their directories, which can be symlinks.
TRIAL_SETTINGS = re.compile(rf"(?i)(?:{_CODING_AGENT_FILES})\Z")
_ALL_SETTINGS = re.compile(rf"(?i)(?:^|/)(?:{_CODING_AGENT_FILES}|{_OTHER_FILES})\Z")

# Patterns of KEY or KEY=VALUE that affect only the display, notifications, updates or local history, by file name.
_HARMLESS_KEYS = {
    r"\.claude/settings(\.local)?\.json": (
        # Claude Code can reject a file for one invalid value, so these patterns include the values.
        r'\$schema="https://json\.schemastore\.org/claude-code-settings\.json"|autoUpdatesChannel="(latest|stable)"'
        r'|cleanupPeriodDays=[1-9]\d{0,5}|editorMode="(normal|vim)"|feedbackSurveyRate=(0|1|0\.\d+)'
        r'|theme="(auto|(dark|light)(-ansi|-daltonized)?)"|(includeCoAuthoredBy|prefersReducedMotion|respectGitignore'
        r"|showTurnDuration|spinnerTipsEnabled|syntaxHighlightingDisabled|terminalProgressBarEnabled|verbose)"
        r"=(true|false)"
    ),
    r"\.codex/config\.toml": (
        r"(analytics|feedback)\.enabled|check_for_update_on_startup|disable_paste_burst|file_opener"
        r"|hide_agent_reasoning|history\.(max_bytes|persistence)|show_raw_agent_reasoning"
        r"|tui\.(alternate_screen|animations|notification_method|notifications|show_tooltips|status_line|theme)"
    ),
    r"\.(gemini|qwen)/settings\.json": (
        r"\$schema|general\.(enableAutoUpdate|enableAutoUpdateNotification|enableNotifications|vimMode)"
        r"|general\.sessionRetention\..+|privacy\.usageStatisticsEnabled|theme|ui\..+"
    ),
    r"opencode\.jsonc?": r"\$schema|autoupdate|keybinds\..+|theme|tui\..+",
    r"\.aider\.conf\.yml": r"(dark|light)-mode|[\w-]+-color|check-update|code-theme|pretty|show-diffs|stream|vim",
    # This file configures an editor. Only the namespaces of its agents are protected.
    r"\.vscode/settings\.json": r"(?!(chat|mcp|github\.copilot|claudeCode|chatgpt|geminicodeassist)(\.|=|\Z)).*",
}
# A .env file configures the application. Gemini CLI reads its own variables from it too.
_GEMINI_VARIABLE = re.compile(rb"(?m)^[ \t]*(?:export[ \t]+)?(?:GOOGLE_)?GEMINI_(?!API_KEY\b).*")
_SHELL_WORD = re.compile(r"""[^\s'"=;&|<>(){}]+""")
_PROJECT_DIRECTORY = re.compile(r"\$\{?\w+\}?[\"']?/")
# Trials start no hook, MCP server or status line, and these often run the project's ordinary source files.
_INTEGRATION_KEY = re.compile(r"(?i)(?:hooks|mcp_?servers|servers|mcp|statusLine|fileSuggestion|notify)(?:\.|\Z)")
# These keys name files without running them.
_PATTERN_KEY = re.compile(r"(?:permissions?|sandbox|worktree|context|read|instructions)(?:\.|\Z)")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".zsh", ".ps1", ".py", ".js", ".cjs", ".mjs", ".ts", ".rb", ".pl")


def list_settings_files(tree: Tree) -> dict[str, str]:
    """Map the name of each tracked settings file in `tree` to its real path. Fixtures of guards are excluded."""
    return {
        name: path
        for name, path in list_path_aliases(tree).items()
        if not name.endswith((".md", ".commit"))
        and ("/." in f"/{name}" or name.lower().endswith((".json", ".jsonc")))
        and (_ALL_SETTINGS.search(name) or SETTINGS_FILE_PATTERN.search(name))
        and not name.startswith(f"{CAPABILITIES_DIRECTORY}/")
        and tree.untracked.isdisjoint((name, path))
    }


def digest_protected_settings(tree: Tree) -> dict[str, str]:
    """Return a digest by path for each settings file that has a protected key, and for each script that one runs."""
    files = list_settings_files(tree)
    settings = {name: read_protected_settings(tree, name) for name in files}
    digests = {name: hash_json(values) for name, values in settings.items() if values}
    return digests | {path: hash_json(tree.files[path].id) for path in sorted(list_settings_scripts(tree, files))}


def read_protected_settings(tree: Tree, name: str) -> dict[str, str]:
    """Map each protected key of the settings file `name` to its value as JSON.

    A file that has no keys, or cannot be parsed, is protected as a whole, under the empty key.
    """
    path = resolve_symlinks(tree, name)
    if path is None or path not in tree.files:
        return {}
    content, lower_name = tree.read(path), name.lower()
    if f"/{lower_name}".endswith("/.env") and not lower_name.endswith(".gemini/.env"):
        content = b"\n".join(_GEMINI_VARIABLE.findall(content.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")))
    table = parse_settings_table(name, content)
    if table is None:
        return {"": hash_bytes(content.replace(b"\r\n", b"\n"))} if content.strip() else {}
    harmless = next((keys for file, keys in _HARMLESS_KEYS.items() if re.search(rf"(^|/){file}\Z", lower_name)), None)
    settings: dict[str, list[Any]] = {}
    for components, value in _flatten_table(remove_shipped_hook(table)):
        key = ".".join(components)
        if not (harmless and any(re.fullmatch(harmless, text) for text in (key, f"{key}={_encode_json(value)}"))):
            # The components distinguish {"a.b": 1} from {"a": {"b": 1}}.
            settings.setdefault(key, []).append([components, value])
    return {key: _encode_json(values) for key, values in sorted(settings.items())}


def list_settings_scripts(tree: Tree, names: Iterable[str]) -> set[str]:
    """Return the real paths of the tracked scripts that the protected keys of the settings files `names` run.

    For a hook or an MCP server, only a script in a hidden directory, such as .claude/hooks, counts.
    """
    scripts = set()
    for name in names:
        for key, value in read_protected_settings(tree, name).items():
            if _PATTERN_KEY.match(key) or name.lower().endswith(".vscode/settings.json"):
                continue
            command = _PROJECT_DIRECTORY.sub("", value.replace('\\"', ""))
            for word in _SHELL_WORD.findall(command):
                path = resolve_symlinks(tree, word)
                if not path or path not in tree.files or path in tree.untracked or get_file_kind(path):
                    continue
                is_script = path.endswith(_SCRIPT_SUFFIXES) or tree.files[path].mode == EXECUTABLE
                if is_script and (word.removeprefix("./").startswith(".") or not _INTEGRATION_KEY.match(key)):
                    scripts.add(path)
    return scripts


def _encode_json(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def _flatten_table(table: dict[str, Any]) -> Iterator[tuple[list[str], Any]]:
    pending: list[tuple[list[str], Any]] = [([str(key)], value) for key, value in table.items()]
    while pending:
        components, value = pending.pop()
        if isinstance(value, dict) and value:
            pending += [([*components, str(key)], item) for key, item in value.items()]
        # An empty table is significant below the top level, where its key can declare a server or a plugin.
        elif value != {} or len(components) > 1:
            yield components, value
