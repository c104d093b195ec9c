"""A POSIX-only API may be used only in a function that checks the platform."""

import ast
import re
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest

import capkit
from capkit.library.layout import is_portable_path
from capkit.storage import get_relative_path
from tests.support.posix_only import MODULES, NAMES

PLATFORM_CHECK = re.compile(r"sys\.platform|os\.name|hasattr\(|sandbox_problem\(\)")


def iter_posix_only_names(node):
    if isinstance(node, ast.FunctionDef) and PLATFORM_CHECK.search(ast.unparse(node)):
        return
    if isinstance(node, ast.Import):
        yield from MODULES.intersection(alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from MODULES & {node.module}
        yield from filter(NAMES.fullmatch, (f"{node.module}.{alias.name}" for alias in node.names))
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        yield from filter(NAMES.fullmatch, [f"{node.value.id}.{node.attr}"])
    for child in ast.iter_child_nodes(node):
        yield from iter_posix_only_names(child)


def test_package_has_no_unguarded_posix_api():
    files = Path(capkit.__file__).parent.rglob("*.py")
    assert [(file.name, name) for file in files for name in iter_posix_only_names(ast.parse(file.read_bytes()))] == []


@pytest.mark.parametrize("source", ["import fcntl", "from os import killpg", "def end():\n    signal.SIGKILL"])
def test_posix_scan_detects_unguarded_use(source):
    assert list(iter_posix_only_names(ast.parse(source)))


def test_core_commands_without_posix_apis_succeed(tmp_path):
    command = [sys.executable, "-X", "warn_default_encoding", "-m", "tests.support.like_windows", tmp_path]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_relative_path_other_drive_is_absolute():
    assert get_relative_path(PureWindowsPath("D:/notes.md"), PureWindowsPath("C:/project")).as_posix() == "D:/notes.md"


def test_portable_path_windows_reserved_name_is_false():
    assert not any(map(is_portable_path, ["aux", "a/NUL/b", "guards/com1.yaml", "a:b", "why?.md", "etc./b", "a\\b"]))
    assert all(map(is_portable_path, ["auxiliary", "con-fig/a.md", "com10", "icon.png", ".github/a b.md"]))


def test_reserved_id_is_avoided_by_import_and_noted_by_check(populated_project):
    populated_project.write("CLAUDE.md", "# Aux\n\nBe brief.\n")
    [capability] = populated_project.run_capkit("import", "CLAUDE.md", "--json", status=0).json["capabilities"][-1:]
    assert "aux" in capability["id"] and capability["id"] != "aux"
    populated_project.write_rule("con", "Name the console.", "console")
    notes = populated_project.run_capkit("check", "--json", status=0).json["notes"]
    assert ("capabilities/con/CAPABILITY.md", "not-portable") in [(note["path"], note["rule"]) for note in notes]
