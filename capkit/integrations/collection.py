"""Automatic collection: install the skill and hook for the team's agents, and mine and scan when a session ends."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
lazy from filelock import FileLock

from capkit.documents.encoding import decode_lossless, encode_lossless
from capkit.errors import InputError, RefusedError
from capkit.git.repository import Repository
from capkit.git.tree import Tree
from capkit.instructions.collector import (
    HOOK_FILES,
    SKILL_FILE,
    SKILL_TEXT,
    add_shipped_hook,
    list_shipped_skills,
    remove_shipped_hook,
)
from capkit.instructions.discovery import parse_settings_table
from capkit.instructions.locations import resolve_symlinks
lazy from capkit.agents.registry import get_agent_kind
lazy from capkit.economics.telemetry import log_sessions
lazy from capkit.git.queries import filter_ignored_paths
lazy from capkit.inbox.intake import mine_drafts
lazy from capkit.instructions.targets import CLAUDE_SKILLS_DIRECTORY, SKILLS_DIRECTORY
lazy from capkit.library.config import Config
lazy from capkit.recording.commit import EditResult, commit_file_edits
lazy from capkit.scan.scanner import scan_repository
lazy from capkit.state.snapshot import Snapshot

type _SettingsEdit = Callable[[dict[str, Any]], dict[str, Any] | None]


class _SessionEndEvent(msgspec.Struct):
    transcript_path: str | None = None


def select_collecting_agents(config: Config) -> list[str]:
    """Return the coding agents that `config` names as agents or build targets. Raise if there is none."""
    kinds = {*map(get_agent_kind, config.agents), *config.targets}
    if agents := [agent for agent in HOOK_FILES if agent in kinds]:
        return agents
    problem = f"--collect needs one of {', '.join(HOOK_FILES)}, and the configuration names none"
    raise InputError("no-collecting-agent", problem, "add yours to `agents`, then run `capkit configure --reason WHY`")


def set_collection(repo: Repository, config: Config, *, enabled: bool, commit: bool) -> EditResult:
    """Add or remove the skill and the session-end hook."""
    if not enabled:
        return commit_file_edits(repo, plan_collection_removal, "Stop collecting lessons", commit=commit)
    agents = select_collecting_agents(config)
    message = "Let agents collect lessons for capkit"
    return commit_file_edits(repo, lambda tree: _plan_installation(tree, agents), message, commit=commit)


def plan_collection_removal(tree: Tree) -> dict[str, bytes | None]:
    edits: dict[str, bytes | None] = dict.fromkeys(list_shipped_skills(tree, tree.files))
    for name in HOOK_FILES.values():
        path = resolve_symlinks(tree, name)
        if path and path in tree.files and b"hook session-end" in tree.read(path):
            edits[path] = _edit_settings(tree, path, remove_shipped_hook)
    return edits


def _plan_installation(tree: Tree, agents: list[str]) -> dict[str, bytes | None]:
    edits: dict[str, bytes | None] = {}
    for agent in agents:
        directory = CLAUDE_SKILLS_DIRECTORY if agent == "claude-code" else SKILLS_DIRECTORY
        skill_path, hook_path = (_resolve_path(tree, name) for name in (f"{directory}/{SKILL_FILE}", HOOK_FILES[agent]))
        if skill_path not in tree.files:
            edits[skill_path] = SKILL_TEXT.encode()
        edits[hook_path] = _edit_settings(tree, hook_path, add_shipped_hook)
    for path in sorted(filter_ignored_paths(tree.repo, edits)):
        fix = "remove the pattern, which `git check-ignore -v` finds, so that the team receives the file"
        raise RefusedError("ignored", "Git ignores this file, and --collect has to commit it", fix, path=path)
    return edits


def _resolve_path(tree: Tree, name: str) -> str:
    if path := resolve_symlinks(tree, name):
        return path
    raise RefusedError("in-the-way", "this path leads outside the repository", "replace the symlink", path=name)


def _edit_settings(tree: Tree, path: str, edit: _SettingsEdit) -> bytes | None:
    """Return the JSON file `path` after `edit`, with its indentation and line endings. None deletes an empty file."""
    source = decode_lossless(tree.read(path)) if path in tree.files else ""
    text = source.removeprefix("\ufeff")
    settings = parse_settings_table(path, encode_lossless(text.strip() or "{}"))
    edited = None if settings is None else edit(settings)
    if edited is not None and edited == settings:
        return encode_lossless(source)
    if edited is None or not _is_plain_json(text.strip() or "{}"):
        fix = "make it plain JSON, with no comments, or edit its `hooks` as docs/receipts.md shows"
        raise InputError("bad-settings", "capkit cannot edit this file without losing some of it", fix, path=path)
    indentation = re.search(r"(?m)^[ \t]+", text)
    output = json.dumps(edited, indent=indentation[0] if indentation else 2, ensure_ascii=False)
    output += "\n" if not text or text.endswith("\n") else ""
    output = source.removesuffix(text) + (output.replace("\n", "\r\n") if "\r\n" in text else output)
    return encode_lossless(output) if edited else None


def _is_plain_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def start_collection(repo: Repository, event_json: bytes) -> None:
    """Collect from the session of a SessionEnd event in a detached process, since agents wait for only a moment."""
    try:
        event = msgspec.json.decode(event_json or b"{}", type=_SessionEndEvent)
    except msgspec.DecodeError as error:
        raise InputError("bad-input", f"cannot read the event: {error}", "let the agent run this command") from error
    # With -P, a `capkit` directory in the repository is not imported.
    command = [
        sys.executable,
        "-P",
        "-m",
        "capkit",
        "hook",
        "session-end",
        f"--transcript={event.transcript_path or ''}",
    ]
    repo.state_directory.mkdir(exist_ok=True)
    with (repo.state_directory / "collection.log").open("wb") as log:
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)


def collect_drafts(repo: Repository, transcript: Path) -> set[str]:
    """Mine `transcript`, or all sessions if it is no file, and scan. Return the ids of the drafts that were queued."""
    repo.state_directory.mkdir(exist_ok=True)
    with FileLock(repo.state_directory / "collection.lock"):
        mined = mine_drafts(repo, [transcript] if transcript.is_file() else [])
        log_sessions(repo, mined.sessions, None)
        # A subagent's actions are in other files, so the scan reads all sessions. Its results are cached.
        return {*mined.added, *scan_repository(Snapshot.from_working_tree(repo), []).draft_ids}
