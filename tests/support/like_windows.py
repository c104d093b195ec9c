"""Usage: like_windows.py EMPTY_DIRECTORY. Run a rule's whole lifecycle with Windows simulated for capkit's modules.

Third-party libraries still see the real platform, so this checks only which APIs capkit uses.
"""

import builtins
import os
import shutil
import signal
import socket
import sys
import warnings
from pathlib import Path

from tests.support.posix_only import MODULES, NAMES

GIT_FOR_WINDOWS = {"autocrlf": "true", "fileMode": "false", "symlinks": "false", "ignoreCase": "true"}
_import = builtins.__import__


class WindowsModuleProxy:
    def __init__(self, module, **overrides):
        vars(self).update(overrides, _module=module)

    def __getattr__(self, name):
        if NAMES.fullmatch(f"{self._module.__name__}.{name}"):
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return getattr(self._module, name)


MODULE_PROXIES = {
    os: WindowsModuleProxy(os, name="nt"),
    sys: WindowsModuleProxy(sys, platform="win32"),
    shutil: WindowsModuleProxy(shutil, which=lambda name: None if name == "bwrap" else shutil.which(name)),
    signal: WindowsModuleProxy(signal),
    socket: WindowsModuleProxy(socket),
}


def import_as_on_windows(name, scope=None, *rest, **options):
    if not (scope or {}).get("__name__", "").startswith("capkit"):
        return _import(name, scope, *rest, **options)
    if name in MODULES:
        raise ModuleNotFoundError(f"Windows has no {name}")
    module = _import(name, scope, *rest, **options)
    return MODULE_PROXIES.get(module, module)


def run_lifecycle(project):
    def run_command_line(line, *words):
        project.run_capkit(*line.split(), *words, status=0)

    for name, value in GIT_FOR_WINDOWS.items():
        project.run_git("config", f"core.{name}", value)
    project.run_git("config", "capkit.sandbox.optional", "true")
    project.write("AGENTS.md", "# Café\r\n\r\nKeep this line.\r\n")
    project.write(
        ".claude/skills/ship/SKILL.md", "---\r\nname: ship\r\ndescription: Ship it\r\n---\r\nRun ship.sh.\r\n"
    )
    project.write(".claude/skills/ship/ship.sh", "echo shipped\r\n")
    project.run_git("add", "--chmod=+x", ".claude/skills/ship/ship.sh")
    project.commit()
    run_command_line("init --no-hooks --agent", "command:cat AGENTS.md")
    run_command_line("import")
    project.run_git("switch", "-qc", "rule")
    for source in ("1", "2"):
        run_command_line("observe wrong --kind revert --pattern tests --source", source)
    run_command_line("new tests --prompt Which? --contains make --text", "Run `make check` → café.")
    for line in ("admit tests", "check", "build --check", "gate --base main", "verify", "route tests", "audit"):
        run_command_line(line)
    run_command_line("retire tests --reason Done")
    assert project.run_git("status", "--porcelain") == ""
    project.write("capkit.yaml", project.read("capkit.yaml") + "  - skills\r\n")
    for line in ("build", "build --check", "configure --reason Skills", "hook install"):
        run_command_line(line)
    assert project.run_git("ls-tree", "HEAD", ".agents/skills/ship/ship.sh").startswith("100755")
    assert "Keep this line." in project.read("AGENTS.md")


if __name__ == "__main__":
    warnings.simplefilter("ignore", EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="capkit")
    builtins.__import__ = import_as_on_windows
    from capkit.agents import process
    from tests.support.project import Project

    assert process.sys.platform == "win32" and not hasattr(process.os, "killpg")
    run_lifecycle(Project.create(Path(sys.argv[1], "my project")))
