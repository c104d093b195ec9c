"""The built package works from a directory that is not the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def run_program(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(directory):
    run_program(sys.executable, "-m", "build", "--outdir", directory / "dist", CHECKOUT)
    return next((directory / "dist").glob("*.whl"))


def get_git_url(directory):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.heavy
@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_installed_package_admits_and_gates(source, git_repository, agent, tmp_path, monkeypatch):
    environment = tmp_path / "venv"
    run_program(sys.executable, "-m", "venv", "--without-pip", environment)
    run_program(
        sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", source(tmp_path)
    )
    # Borrowing the libraries saves a minute. A path file does not bring the editable capkit along.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    capkit = environment / "bin/capkit"
    assert (packages / "capkit/schemas/guard.schema.json").is_file()
    assert str(packages) in run_program(
        environment / "bin/python", "-c", "import capkit; print(capkit.__file__)", cwd=tmp_path
    )

    run_program(capkit, "init", "--agent", agent.spec, cwd=git_repository.root)
    git_repository.run_git("switch", "-qc", "change")
    for receipt_source in ("CI run 41", "pull request 7"):
        run_program(
            capkit,
            "observe",
            "Ran pytest",
            "--kind",
            "revert",
            "--source",
            receipt_source,
            "--pattern",
            "tests",
            cwd=git_repository.root,
        )
    git_repository.write_rule("tests", "Run the tests with `make check`.", "make check", receipts=0)
    run_program(capkit, "admit", "tests", cwd=git_repository.root)

    monkeypatch.setenv("PATH", f"{environment / 'bin'}:/usr/bin:/bin")
    assert "helps" in git_repository.run_git("capkit", "gate", "--base", "main")
