import shutil
import site
import sys
from pathlib import Path

import pytest

import capkit
from capkit.replay.store import get_trial_store_path
from tests.support.project import Project
from tests.support.rules import RULE
from tests.support.team import run_command, try_git

# Builds a wheel that has only the entry point and imports capkit from the tests' environment, so pip needs no index.
BUILD_BACKEND = """
import zipfile

def build_wheel(directory, *_):
    with zipfile.ZipFile(f"{directory}/hook-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hook.py", LAUNCHER)
        wheel.writestr("hook-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: hook\\nVersion: 1\\n")
        wheel.writestr("hook-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("hook-1.dist-info/entry_points.txt", "[console_scripts]\\ncapkit = hook:main\\n")
        wheel.writestr("hook-1.dist-info/RECORD", "")
    return "hook-1-py3-none-any.whl"
"""


@pytest.mark.heavy
def test_pre_push_under_framework_runs_checks_in_user_virtualenv(project, remote, tmp_path, monkeypatch):
    root = Path(capkit.__file__).parents[1]
    import_paths = [str(root), *site.getsitepackages()]
    launcher = f"import runpy, sys\nsys.path += {import_paths!r}\n"
    launcher += "def main(): runpy.run_module('capkit', run_name='__main__')\n"
    source = Project.create(tmp_path / "hooks")
    source.write(".pre-commit-hooks.yaml", (root / ".pre-commit-hooks.yaml").read_bytes())
    source.write("backend.py", f"LAUNCHER = {launcher!r}\n{BUILD_BACKEND}")
    source.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n')
    source.commit()
    revision = source.run_git("rev-parse", "HEAD")
    project.write(
        ".pre-commit-config.yaml", f"repos: [{{repo: {source.root}, rev: {revision}, hooks: [{{id: capkit-push}}]}}]\n"
    )
    project.commit()
    project.run_git("push", "-q", "origin", "main")
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("VIRTUALENV_NO_PERIODIC_UPDATE", "1")
    project.write_rule("tests", RULE)
    check = f"""python -c 'import cfgv' && test "$VIRTUAL_ENV" = {sys.prefix}"""
    project.write(
        "capabilities/tests/guards/main.yaml", f"prompt: How?\nexpect:\n- contains: make check\n- run: {check}\n"
    )
    project.run_capkit("admit", "tests", status=0)
    assert run_command(project, "pre-commit", "install", "--hook-type", "pre-push").status == 0
    shutil.rmtree(get_trial_store_path(project.repo).parent)

    push = try_git(project, "push", "origin", "main")

    assert push.status == 0 and "Passed" in push.output, push.output
    assert project.run_capkit("trials", "--json", status=0).json["trials"]
