"""Capturing every state in which a killed command can leave a repository, from a single run of the command."""

import os
import shutil
import subprocess
import threading

import pytest

from tests.support.project import Project

_WRITING_GIT_COMMANDS = {"update-index", "checkout-index", "update-ref", "config", "symbolic-ref"}
_CONFIG_READ_OPTIONS = {"--get", "--get-all", "--get-regexp", "--list"}
# A difference in only these paths does not change what a rerun does.
_IRRELEVANT_PATHS = (".git/objects/", ".git/logs/", ".git/capkit/cache/", ".git/capkit/trials", ".git/index")


def _get_state_key(root):
    """Return a value that is equal for two states of `root` if and only if they need the same recovery."""
    key = set()
    for path in root.rglob("*"):
        name = path.relative_to(root).as_posix()
        if name.startswith(".git/capkit/") and name.endswith(".capkit-partial"):
            continue
        if name.startswith((".git/capkit/transaction", ".git/capkit/uncommitted")) and path.name != "journal.json":
            continue
        if not name.startswith(_IRRELEVANT_PATHS):
            key.add((name, path.read_bytes() if path.is_file() else None))
    index = subprocess.check_output(["git", "ls-files", "--stage"], cwd=root)
    return frozenset(key), index


def capture_crash_states(project, output_directory, *arguments):
    """Run capkit with `arguments`, and return a copy of `project` as it was before each distinct write step."""
    states, is_capturing = {}, False

    def capture_before(function, is_write):
        def call(target, *rest, **options):
            nonlocal is_capturing
            if not is_capturing and threading.current_thread() is threading.main_thread() and is_write(target):
                is_capturing = True
                if (key := _get_state_key(project.root)) not in states:
                    copy = output_directory / str(len(states)) / project.root.name
                    states[key] = Project(shutil.copytree(project.root, copy, symlinks=True))
                is_capturing = False
            return function(target, *rest, **options)

        return call

    def is_project_path(path):
        return str(path).startswith(str(project.root)) and "/.git/capkit/cache/" not in str(path)

    def is_writing_git_command(command):
        return _WRITING_GIT_COMMANDS.intersection(command) and not _CONFIG_READ_OPTIONS.intersection(command)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, capture_before(getattr(os, name), is_project_path))
        patch.setattr(subprocess, "Popen", capture_before(subprocess.Popen, is_writing_git_command))
        project.run_capkit(*arguments, status=0)
    return list(states.values())
