"""Inspect a workspace after the agent has finished: compute its diff, and evaluate `run` checks in it.

The files are compared directly. The workspace's Git repository is not used, because the agent controls its history
and its configuration. A `run` check distinguishes a failure of the agent's work from a program that is not installed.
"""

import difflib
import itertools
import posixpath
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from capkit.agents.process import ProcessResult
from capkit.agents.protocol import MAX_OUTPUT_BYTES, AgentTimeoutError, CheckError
from capkit.agents.sandbox import READ_SETTING
from capkit.agents.toolchains import split_command_words
from capkit.git.queries import match_ignore_files
from capkit.git.tree import FILE, File
from capkit.grading.run import FileChange
from capkit.library.layout import is_safe_relative_path, matches_any_glob
from capkit.replay.workspace import WorkspaceFiles
from capkit.replay.workspace_pool import Workspace

# Above this many lines, difflib's heuristic for frequent lines is needed to avoid quadratic time.
_MAX_EXACT_LINE_COUNT = 5000


@dataclass(frozen=True, slots=True)
class FileDiff:
    path: str
    # None if the file does not exist.
    old: File | None
    new: File | None
    # The new content exceeds MAX_OUTPUT_BYTES, and was not read.
    is_oversized: bool = False

    def to_file_change(self) -> FileChange:
        if self.is_oversized:
            return FileChange(self.path)
        old_lines, new_lines = _split_lines(self.old), _split_lines(self.new)
        matcher = difflib.SequenceMatcher(None, old_lines, new_lines, len(new_lines) > _MAX_EXACT_LINE_COUNT)
        edits = [opcode for opcode in matcher.get_opcodes() if opcode[0] != "equal"]
        added = [*new_lines[start:end] for *_, start, end in edits]
        return FileChange(self.path, added, [*old_lines[start:end] for _, start, end, *_ in edits])

    def format_unified(self) -> str:
        old_name, new_name = (self.path if file else "/dev/null" for file in (self.old, self.new))
        lines = difflib.unified_diff(_split_lines(self.old), _split_lines(self.new), lineterm="")
        hunks = ["(too large to show)"] if self.is_oversized else list(lines)[2:] or ["(no change of text)"]
        return "\n".join([f"--- {old_name}", f"+++ {new_name}", *hunks])


def filter_ignored_globs(globs: Collection[str], files: WorkspaceFiles | None) -> frozenset[str]:
    """Return the `globs` that themselves name files which are ignored in a workspace that starts from `files`."""
    if not globs or files is None:
        return frozenset()
    examples = {glob: posixpath.normpath(re.sub(r"\*+|\?", "x", glob)).lstrip("/") for glob in globs}
    ignored = _match_ignored_paths(list(examples.values()), files, files.get)
    return frozenset(glob for glob, example in examples.items() if example in ignored)


def _match_ignored_paths(
    paths: Collection[str], files: WorkspaceFiles, read_file: Callable[[str], File | None]
) -> set[str]:
    """Return the `paths` that are dependencies of `files`, or that a .gitignore from `read_file` ignores."""
    directories = {*itertools.accumulate(path.split("/")[:-1], posixpath.join) for path in paths}
    names = (posixpath.join(directory, ".gitignore") for directory in ("", *directories))
    ignore_files = {name: file.content for name in names if is_safe_relative_path(name) and (file := read_file(name))}
    if patterns := files.base.dependencies.ignore_patterns:
        ignore_files[".gitignore"] = ignore_files.get(".gitignore", b"") + b"\n" + patterns
    return match_ignore_files(paths, ignore_files)


def compute_workspace_diff(
    workspace: Workspace, ignored_globs: Collection[str] = (), edited_paths: Collection[str] = ()
) -> list[FileDiff]:
    """Return the differences of `workspace` from its initial state.

    An untracked file that the initial .gitignore files ignore is a by-product, such as a cache, and is omitted. It is
    kept if it is in `edited_paths`, or matches one of `ignored_globs`.
    """
    initial, paths = workspace.fork_initial(), workspace.list_touched_paths()
    try:
        untracked = [path for path in paths if path not in workspace.files]
        ignored = _match_ignored_paths(untracked, workspace.files, initial.read_file)
        omitted = {path for path in ignored if path not in edited_paths and not matches_any_glob(path, ignored_globs)}
        diffs = (_compare_file(path, initial, workspace) for path in sorted(paths - omitted))
        return [diff for diff in diffs if diff.is_oversized or diff.old != diff.new]
    except OSError as error:
        problem = f"cannot read the agent's changes: {error}"
        raise CheckError(problem, "check the permissions that the task leaves on its files", retry=True) from error


def _compare_file(path: str, initial: Workspace, workspace: Workspace) -> FileDiff:
    old, entry = initial.read_file(path), workspace.find_entry(path)
    if entry and entry.lstat().st_size > max(MAX_OUTPUT_BYTES, len(old.content) if old else 0):
        return FileDiff(path, old, File(FILE, b""), is_oversized=True)
    return FileDiff(path, old, workspace.read_file(path))


def _split_lines(file: File | None) -> list[str]:
    """Return the lines of `file`, or no lines if it is missing or binary."""
    if file is None or b"\0" in file.content[:8000]:
        return []
    return [line.decode(errors="replace") for line in file.content.splitlines()]


_COMMAND_NOT_FOUND_STATUS = 127
# `python -m NAME` with any other missing module is a failure, because the agent may have been asked to create it.
_PYTHON_TOOLS = "black|build|coverage|flake8|isort|mypy|nox|pip|pre_commit|pylint|pyright|pytest|ruff|tox"
_NOT_FOUND_PATTERNS = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"^\S+: (?:line )?\d+: (?:exec: )?(\S+): (?:command not found|not found|cannot execute: required file .*)$",
        r"^\S*sh: (?:line \d+: )?(/\S+|\S+/\.?bin/\S+): No such file or directory$",
        r"^(?:\S*sh|pyenv|rbenv): (\S+): command not found$",
        r"^(?:\S*env:|xargs:|timeout: failed to run command) \W?([\w/.+-]+)\W?: No such file or directory$",
        r"^g?make\S*: (\S+): (?:No such file or directory|Command not found)\n.*Error 127$",
        r"^'(\S+)' is not recognized as an internal or external command",
        rf"^\S*python[\w.]*: No module named ({_PYTHON_TOOLS})$",
    )
)


class CheckTimeoutError(CheckError):
    """The command of a `run` check did not finish."""


@dataclass(frozen=True, slots=True)
class RunCheck:
    command: str
    timeout: float

    def find_failure(self, workspace: Workspace) -> str | None:
        """Return why the command fails in `workspace`, or None. Raise CheckError if it cannot run there."""
        result = self._run_command(self.command, workspace)
        # A command such as `! rg TODO` passes when its program is missing. One with `||` has a fallback.
        if (result.status or "||" not in self.command) and (program := self._find_missing_program(result, workspace)):
            problem = f"the check `run: {self.command}` needs `{program}`, which is not installed or not in the sandbox"
            fix = (
                "put it on PATH, install it with workspace.setup, correct the command, "
                f"or allow it with `git config --add {READ_SETTING} DIRECTORY`"
            )
            raise CheckError(problem, fix)
        return f"exit {result.status}: {result.output_tail}" if result.status else None

    def _find_missing_program(self, result: ProcessResult, workspace: Workspace) -> str | None:
        words = split_command_words(self.command)
        names = _list_not_found(result)
        if not names and result.status == _COMMAND_NOT_FOUND_STATUS and words and "=" not in self.command.split()[0]:
            # The shell's message was redirected or translated.
            names = words[:1] if self._run_command(f"command -v {shlex.quote(words[0])}", workspace).status else []
        for name in names:
            if self._is_agent_output(name, workspace):
                continue
            if name in words and not workspace.find_file(name):
                return name
            # A script started the program. The agent is at fault unless the initial files need the program too.
            if result.status and name in _list_not_found(self._run_command(self.command, workspace.fork_initial())):
                return name
        return None

    def _is_agent_output(self, name: str, workspace: Workspace) -> bool:
        """Return whether `name` is a file that the agent could have created or has deleted."""
        path, initial = PurePosixPath(name), workspace.fork_initial()
        if "/" not in name:
            return bool(re.search(r"\bPATH=|/activate\b", self.command))
        if path.is_absolute():
            return path.is_relative_to(workspace.path)
        if workspace.find_file(name):
            return not initial.find_file(name)
        # The checkout can have an environment that a fixture or workspace.setup does not provide.
        is_installed = len(path.parts) > 2 and path.parent.name in ("bin", ".bin")
        is_in_checkout = any((root / path).exists() for root in workspace.sandbox.repository[:1])
        return not (is_installed and is_in_checkout and not initial.find_file(name))

    def _run_command(self, command: str, workspace: Workspace) -> ProcessResult:
        try:
            return workspace.run_command(command, self.timeout, workspace.get_activation_variables())
        except AgentTimeoutError as error:
            fix = "make the command faster, or raise the guard's `timeout`"
            raise CheckTimeoutError(f"the check `run: {self.command}` {error.problem}", fix) from error


def _list_not_found(result: ProcessResult) -> list[str]:
    """Return the programs that the output of `result` reports as not found."""
    output = f"{result.stderr}\n{result.stdout if result.status else ''}"
    return list(dict.fromkeys(name for pattern in _NOT_FOUND_PATTERNS for name in pattern.findall(output)))
