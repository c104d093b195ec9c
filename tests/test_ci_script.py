"""`.ci/run` fails on a skipped test or a failed install, which `make test` only reports."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.team import write_script

CHECKOUT = Path(__file__).parents[1]
SKIPPED_TESTS = """
import pytest

@pytest.mark.skipif(True, reason="no shell")
def test_marked(): ...

def test_called(): pytest.skip("no browser")

def test_allowed(): pytest.skip("the corpus of real files is not beside this checkout")
"""


def test_skip_policy_fails_each_skip_that_is_not_allowed(tmp_path):
    (tmp_path / "test_functions.py").write_text(SKIPPED_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent_module')\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.skip_policy"]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    process = subprocess.run(
        [*command, "--continue-on-collection-errors"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert process.returncode == 1
    assert "1 failed, 1 skipped, 2 errors" in process.stdout
    assert [text for text in ("'no shell'", "'no browser'", "absent_module") if text not in process.stdout] == []


@pytest.fixture
def run_with_stubs(tmp_path):
    """Runs a command beside copies of the Makefile and `.ci/run`, with stubs in place of installers and test tools."""
    shutil.copytree(CHECKOUT / ".ci", tmp_path / ".ci")
    shutil.copy(CHECKOUT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    for name in ("pip", "pytest", "ruff", "mypy", "lint-imports", "capkit"):
        write_script(tmp_path / ".venv/bin" / name, f'echo "ran {name} $*"')
    for name in ("agents", "llama", "actionlint", "prettier"):
        (tmp_path / ".tools" / name).mkdir(parents=True)
    stub_directory = tmp_path / "bin"
    write_script(stub_directory / "sudo", 'exec "$@"')
    for name in ("bash", "env", "make", "dirname", "touch"):
        (stub_directory / name).symlink_to(shutil.which(name))

    def run_command(*command, failing_installer=None):
        for name in ("apt-get", "npm", "node", "micromamba"):
            write_script(stub_directory / name, f'echo "ran {name} $*" >&2; exit {int(name == failing_installer)}')
        environment = {"PATH": str(stub_directory)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_command


def test_ci_script_installs_packages_and_loads_skip_policy(run_with_stubs):
    process = run_with_stubs(".ci/run")

    assert process.returncode == 0, process.stderr
    assert "git-lfs gnupg" in process.stderr
    assert "-p tests.support.skip_policy" in process.stdout.partition("ran pytest")[2]


@pytest.mark.parametrize("installer", ["apt-get", "npm", "micromamba"])
def test_ci_script_stops_after_failed_install(run_with_stubs, installer):
    process = run_with_stubs(".ci/run", failing_installer=installer)

    assert process.returncode != 0
    assert f"ran {installer}" in process.stderr
    assert "ran pytest" not in process.stdout


def test_make_test_continues_after_failed_install(run_with_stubs):
    process = run_with_stubs("make", "test", failing_installer="micromamba")

    assert process.returncode == 0, process.stderr
    assert "-rfEs" in process.stdout.partition("ran pytest")[2]
