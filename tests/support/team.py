"""A bare remote and its clones, driven through Git so that the real hooks run."""

import subprocess

from tests.support.project import CommandResult, Project


def run_command(project, *command, env=None):
    result = subprocess.run(
        list(map(str, command)), cwd=project.root, capture_output=True, text=True, env=env, input=""
    )
    return CommandResult(result.returncode, result.stdout, result.stderr)


def try_git(project, *arguments, env=None):
    """Run Git and return the result. Unlike `Project.run_git`, this does not assert success."""
    return run_command(project, "git", *arguments, env=env)


def commit_all(project):
    project.run_git("add", "-A")
    return try_git(project, "commit", "-m", "Work")


def add_remote(project, name="origin"):
    remote = Project(project.root.parent / f"{name}.git")
    project.run_git("init", "-q", "--bare", "-b", "main", remote.root)
    project.run_git("remote", "add", name, remote.root)
    return remote


def clone_remote(remote, name):
    copy = Project(remote.root.parent / name)
    remote.run_git("clone", "-q", remote.root, copy.root)
    copy.run_git("config", "user.email", f"{name}@example.com")
    return copy


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
