"""Upgrading the workflows that an earlier capkit generated, by editing only the lines that must change."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from capkit.documents.encoding import decode_lossless, encode_lossless
from capkit.errors import CapkitError, Finding, InputError
from capkit.integrations.github_actions import (
    ACTIONS,
    CACHE_KEY_VARIABLE,
    NODE_VERSION,
    PULL_REQUEST_TYPES,
    PYTHON_VERSION,
    SETUP_CACHE_PATH,
    SETUP_STEPS,
    WORKFLOW_DIRECTORY,
)

_INSTALL_MARKER = "git-capkit @"
# A pin that is not listed here was chosen by the user, and is kept.
_OUTDATED_PINS = {
    "de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2": "checkout",
    "a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0": "setup-python",
    "27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5": "cache",
    "043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1": "upload-artifact",
    "3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1": "download-artifact",
}
# Only these are added, so a secret that the user removed stays removed.
_ADDED_SECRETS = ("ANTHROPIC_AUTH_TOKEN", "CODEX_ACCESS_TOKEN", "GOOGLE_CLOUD_ACCESS_TOKEN")
_NODE_STEP = f"""\
- uses: actions/setup-node@{ACTIONS["setup-node"]}
  with:
    node-version: "{NODE_VERSION}"
    package-manager-cache: false"""
_SOURCE_EXPRESSION = re.compile(r"\$\{\{ vars\.CAPKIT_SOURCE (?:\|\| '(?P<url>[^']+)@[0-9a-f]{40}' )?\}\}")


@dataclass(slots=True)
class Upgrade:
    # The new content of each workflow that changes, by path.
    files: dict[str, bytes] = field(default_factory=dict)
    # The edits that the user must make by hand.
    findings: list[Finding] = field(default_factory=list)


def upgrade_workflows(root: Path, source: str | None, *, replace_source_url: bool) -> Upgrade:
    """Upgrade every workflow under `root` that installs capkit.

    The pinned commit becomes that of `source` if their URLs are equal, or if `replace_source_url` is set.
    """
    upgrade = Upgrade()
    for file in sorted((root / WORKFLOW_DIRECTORY).glob("*.y*ml")):
        if file.resolve() != file or not file.is_file():
            continue
        text = decode_lossless(file.read_bytes())
        if _INSTALL_MARKER not in text:
            continue
        path = f"{WORKFLOW_DIRECTORY}/{file.name}"
        try:
            editor = _WorkflowEditor(path, text)
            upgraded = editor.upgrade_text()
        except CapkitError as error:
            upgrade.findings += error.findings
            continue
        upgrade.findings += editor.findings
        for pin, action in _OUTDATED_PINS.items():
            upgraded = upgraded.replace(pin, ACTIONS[action])
        if source:
            upgraded = _replace_source(upgraded, source, replace_source_url)
        if upgraded != text:
            upgrade.files[path] = encode_lossless(upgraded)
    return upgrade


def _replace_source(text: str, source: str, replace_url: bool) -> str:
    def replace_expression(match: re.Match[str]) -> str:
        if replace_url or match["url"] == source.rpartition("@")[0]:
            return "${{ vars.CAPKIT_SOURCE || '" + source + "' }}"
        return match[0]

    return _SOURCE_EXPRESSION.sub(replace_expression, text)


class _WorkflowEditor:
    """Edits lines at the positions that the YAML parser reports, so that comments and formatting are kept."""

    def __init__(self, path: str, text: str) -> None:
        self.findings: list[Finding] = []
        self._path = path
        self._lines = re.findall(r"[^\n]*\n|[^\n]+", text)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        # Kept apart from the lines, so that the parser's line indexes stay valid.
        self._insertions: dict[int, str] = {}
        self._workflow = self._parse_yaml(text)

    def upgrade_text(self) -> str:
        jobs = _get_mapping(self._workflow, "jobs")
        for steps in (_get_mapping(jobs, name).get("steps") for name in jobs):
            if isinstance(steps, list) and all(isinstance(step, Mapping) for step in steps):
                self._upgrade_steps(steps)
        self._upgrade_pull_request_types()
        text = "".join(self._insertions.get(index, "") + line for index, line in enumerate(self._lines))
        self._parse_yaml(text)
        return text

    def _parse_yaml(self, text: str) -> Any:
        try:
            return YAML().load(text)
        except (YAMLError, RecursionError) as error:
            line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
            problem = f"cannot upgrade this workflow: {getattr(error, 'problem', None) or 'it is not valid YAML'}"
            fix = "correct the YAML, or delete the file and run `capkit ci workflows`"
            raise InputError("bad-workflow", problem, fix, path=self._path, line=line) from error

    def _upgrade_steps(self, steps: list[Any]) -> None:
        install_index = next((i for i, step in enumerate(steps) if _INSTALL_MARKER in str(step.get("run"))), None)
        if install_index is None:
            return
        # An earlier or later setup-python step provides the project's own Python.
        setup_steps = list(_find_action_steps(steps[:install_index], "setup-python"))
        if setup_steps:
            self._upgrade_python(setup_steps[-1])
        else:
            self._report_manual_edit(steps[install_index].lc.line, f"run this step with Python {PYTHON_VERSION}")
        if not any(_find_action_steps(steps, "setup-node")):
            next_step = [*setup_steps[-1:], steps[install_index]][0]
            self._add_steps(next_step, _NODE_STEP, f"add a step that installs Node.js {NODE_VERSION}")
        if SETUP_CACHE_PATH not in str(steps):
            self._add_setup_steps(steps)
        for environment in (_get_mapping(step, "env") for step in steps):
            if CACHE_KEY_VARIABLE in environment and (
                names := [name for name in _ADDED_SECRETS if name not in environment]
            ):
                self._add_entries(environment, [f"{name}: ${{{{ secrets.{name} }}}}" for name in names])

    def _upgrade_python(self, step: Any) -> None:
        inputs = _get_mapping(step, "with")
        version = re.fullmatch(r"3\.(\d+)(\.\w+)?", str(inputs.get("python-version")))
        if version is None or "python-version" not in (inputs.lc.data or {}):
            self._report_manual_edit(step.lc.line, f'set python-version to "{PYTHON_VERSION}"')
        elif int(version[1]) < int(PYTHON_VERSION.partition(".")[2]):
            index, column = inputs.lc.value("python-version")
            line = self._lines[index]
            self._lines[index] = line[:column] + re.sub(r"3\.\d+(\.\w+)?", PYTHON_VERSION, line[column:], count=1)

    def _add_setup_steps(self, steps: list[Any]) -> None:
        for action, text in SETUP_STEPS.items():
            cache_steps = (step for step in _find_action_steps(steps, action) if "capkit-trials" in str(step))
            if next_step := next(cache_steps, None):
                self._add_steps(next_step, text, f"add the step actions/{action} for {SETUP_CACHE_PATH}")
        for checkout in _find_action_steps(steps, "checkout"):
            if (inputs := _get_mapping(checkout, "with")) and "lfs" not in inputs:
                self._add_entries(inputs, ["lfs: true"])

    def _add_steps(self, next_step: Any, text: str, manual_fix: str) -> None:
        """Insert the list items in `text` before `next_step`, or report `manual_fix`."""
        index = next_step.lc.line
        prefix = re.match(r"( *)- +", self._lines[index])
        if prefix is None:
            self._report_manual_edit(index, manual_fix)
            return
        while self._lines[index - 1].lstrip().startswith("#"):
            index -= 1
        self._insert_lines(index, [*textwrap.indent(text, prefix[1]).split("\n"), ""])

    def _upgrade_pull_request_types(self) -> None:
        events = self._workflow.get("on") if isinstance(self._workflow, Mapping) else None
        if "pull_request" not in (events if isinstance(events, Mapping | list) else [events]):
            return
        entry, options = f"types: [{', '.join(PULL_REQUEST_TYPES)}]", _get_mapping(events, "pull_request")
        if "edited" in str(options.get("types")):
            return
        if isinstance(types := options.get("types"), list) and types:
            index, column = types.lc.item(0)  # type: ignore[attr-defined]
            line = self._lines[index]
            if types.fa.flow_style():  # type: ignore[attr-defined]
                self._lines[index] = f"{line[:column]}edited, {line[column:]}"
            else:
                self._insert_lines(index, [f"{line[:column]}edited"])
        elif options and "types" not in options:
            self._add_entries(options, [entry])
        elif key := self._find_empty_key(events, "pull_request"):
            self._insert_lines(key[0] + 1, [" " * (key[1] + 2) + entry])
        else:
            self._report_manual_edit(self._workflow.lc.key("on")[0], f"give the pull_request event `{entry}`")

    def _find_empty_key(self, mapping: Any, key: str) -> tuple[int, int] | None:
        """Return the line index and column of `key`, if its line has no value."""
        if not isinstance(mapping, Mapping) or mapping[key] is not None:
            return None
        index, column = mapping.lc.key(key)  # type: ignore[attr-defined]
        return (index, column) if re.fullmatch(rf" *{key}:\s*(#.*\s*)?", self._lines[index]) else None

    def _add_entries(self, mapping: Any, entries: list[str]) -> None:
        index, column = min(position[:2] for position in (mapping.lc.data or {"": [mapping.lc.line, 0]}).values())
        if mapping.fa.flow_style() or not column:
            self._report_manual_edit(index, f"add {', '.join(entries)}")
        else:
            self._insert_lines(index, [" " * column + entry for entry in entries])

    def _insert_lines(self, index: int, lines: list[str]) -> None:
        """Insert `lines` before the line at `index`. A node that YAML aliases share is edited once."""
        self._insertions[index] = "".join(line + self._newline for line in lines)

    def _report_manual_edit(self, index: int, fix: str) -> None:
        problem = "capkit cannot upgrade this part of the workflow automatically"
        self.findings.append(Finding(self._path, index + 1, "manual-upgrade", problem, fix))


def _get_mapping(node: object, key: str) -> Any:
    value = node.get(key) if isinstance(node, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _find_action_steps(steps: list[Any], action: str) -> Iterator[Any]:
    return (step for step in steps if str(step.get("uses")).startswith(f"actions/{action}@"))
