"""Boundaries in the source that import-linter cannot express."""

import ast
import re
from pathlib import Path

import pytest

import capkit

PACKAGE_DIRECTORY = Path(capkit.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE_DIRECTORY).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}
_GIT_CALL = re.compile(
    r"\b(run_git|_start_git|try_run|stream_output|git\.Git)\(|(?i:repo|repository)\.run\(|subprocess\.\w+\(\[.git.,"
)


def list_git_calls(source):
    calls = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [call for call in calls if _GIT_CALL.search(call)]


@pytest.mark.parametrize(
    "source", ["self._repo.run('status')", "repo.try_run(*a)", "run_git(root, 'init')", "subprocess.run(['git', 'gc'])"]
)
def test_list_git_calls_each_call_form_is_detected(source):
    assert list_git_calls(source) == [source]


def test_git_calls_outside_git_package_are_absent():
    calls = {path: list_git_calls(source) for path, source in SOURCES.items() if not path.startswith("git/")}

    assert {path: matches for path, matches in calls.items() if matches} == {}


@pytest.mark.parametrize(
    ("pattern", "expected_paths"),
    [
        (r"sqlite3\.connect\(", ["storage.py"]),
        (r"Stemmer\.Stemmer\(", ["text/stemming.py"]),
        (r'errors="surrogateescape"|utf-8-sig', ["documents/encoding.py"]),
        (r"re\.compile\(r.(\\A|\(|\\s\*)*---", ["documents/encoding.py"]),
        (r"vars\(\w*snapshot\)", []),
    ],
)
def test_shared_primitive_has_one_implementation(pattern, expected_paths):
    assert [path for path, source in SOURCES.items() if re.search(pattern, source)] == expected_paths
