"""Runs a fixture's setup once per session, and copies its result for each later test."""

import hashlib
import os
import shutil


class TemplateCache:
    """Memoizes setup functions by their name, their default arguments and the files that exist before they run.

    A setup function may change only the directories passed to `apply`. Any value that differs between tests
    must be a default argument.
    """

    def __init__(self, cache_directory):
        self.cache_directory = cache_directory
        self.source_homes = {}

    def apply(self, setup, project, home, agent_directory):
        directories = {"project": project.root, "home": home, "agent": agent_directory}
        template = self.cache_directory / _hash_inputs(setup, directories)
        if template not in self.source_homes:
            setup()
            for name, directory in directories.items():
                shutil.copytree(directory, template / name, symlinks=True, dirs_exist_ok=True)
            self.source_homes[template] = home
            return
        for name, directory in directories.items():
            clear_directory(directory)
            shutil.copytree(template / name, directory, symlinks=True, dirs_exist_ok=True)
        # capkit.signingKey is an absolute path inside the home directory.
        config = project.root / ".git" / "config"
        config.write_bytes(config.read_bytes().replace(bytes(self.source_homes[template]), bytes(home)))
        # The copies have new inodes, which the index must record before `git diff-files` sees them as unchanged.
        project.run_git("update-index", "-q", "--refresh")


def clear_directory(directory):
    for path in directory.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _hash_inputs(setup, directories):
    digest = hashlib.sha256(f"{setup.__module__}.{setup.__qualname__}{setup.__defaults__}".encode())
    for name, directory in directories.items():
        for path in sorted(directory.rglob("*")):
            relative_path = path.relative_to(directory).as_posix()
            if path.is_file() and relative_path != ".git/index":
                content = path.read_bytes().replace(os.fsencode(directories["home"]), b"~")
                digest.update(repr((name, relative_path, content)).encode())
    return digest.hexdigest()
