import os
import shutil
import subprocess
import sys

import pytest

from capkit.agents.sandbox import load_sandbox
from capkit.git.tree import File
from capkit.library.capability import Check
from capkit.replay.agent_pool import AgentPool
from tests.support.replay import ReplayHarness, run_single_trial

FILES = {
    "ok.sh": File("100755", b"#!/bin/sh\nexit 0\n"),
    "lint.sh": File("100755", b"#!/bin/sh\nabsent-tool .\n"),
    "env.sh": File("100755", b"#!/usr/bin/env absent-tool\n"),
    "interpreter.sh": File("100755", b"#!/absent/interpreter\n"),
    "Makefile": File("100644", b"check:\n\tabsent-tool .\n"),
    "src/package/__init__.py": File("100644", b"VALUE = 'initial'\n"),
}


@pytest.fixture
def run_check(git_repository):
    git_repository.write(".venv/bin/pytest", "")

    def run(command, agent_line="true"):
        return run_single_trial(
            AgentPool(sandbox=load_sandbox(git_repository.repo)),
            f"command:{agent_line}; echo done",
            "Go",
            files=FILES,
            checks=(Check("run", command),),
        )

    return run


@pytest.mark.parametrize(
    "command",
    [
        "absent-tool --check",
        "absent-tool 2>/dev/null",
        "cd src && absent-tool 2>&1",
        "absent-tool | grep -q ok",
        "! absent-tool TODO",
        "bash -c 'absent-tool .'",
        "timeout 5 absent-tool",
        "/absent/bin/tool",
        ".venv/bin/pytest",
        "python -S -m pytest",
        "./lint.sh",
        "./env.sh",
        "./interpreter.sh",
        pytest.param("make check", marks=pytest.mark.skipif(not shutil.which("make"), reason="needs make")),
    ],
)
def test_run_check_missing_program_is_error(run_check, command):
    trial = run_check(command)
    assert "is not installed" in trial.error.cause
    assert (trial.failed_check, trial.retry) == (None, False)


@pytest.mark.parametrize(
    ("agent_line", "command"),
    [
        ("true", "./create-me.sh"),
        ("true", "sh create-me.sh"),
        ("true", "scripts/create-me.sh 2>/dev/null"),
        ("true", "python -S -m create_me"),
        ("true", "PATH=bin:$PATH create-me"),
        ("rm ok.sh", "./ok.sh"),
        ("echo absent-tool > ok.sh", "./ok.sh"),
        ("echo absent-tool > new.sh", "sh new.sh"),
        ("true", "echo 'setting: not found' >&2; exit 127"),
    ],
)
def test_run_check_agent_fault_is_failure(run_check, agent_line, command):
    trial = run_check(command, agent_line)
    assert trial.error is None and trial.failed_check.startswith("run: ")


def test_run_check_fallback_for_missing_program_passes(run_check):
    assert run_check("absent-tool || ./ok.sh").passed


def test_run_check_editable_install_imports_workspace(run_check, git_repository, monkeypatch):
    virtualenv = git_repository.root / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", virtualenv], check=True)
    (next(virtualenv.glob("lib/*/site-packages")) / "package.pth").write_text(f"{git_repository.root / 'src'}\n")
    git_repository.write("src/package/__init__.py", "VALUE = 'checkout'\n")
    monkeypatch.setenv("PATH", f"{virtualenv / 'bin'}{os.pathsep}{os.environ['PATH']}")

    trial = run_check("python -c 'import package; assert package.VALUE == 1'", "echo VALUE=1 > src/package/__init__.py")

    assert trial.passed


def test_test_command_missing_program_is_invalid_at_once(git_repository, tmp_path):
    bench = ReplayHarness(git_repository, tmp_path)
    bench.write_guard({"run": "absent-tool --check"})

    result = bench.run_test("--jobs", 1, status=3)

    assert result["verdict"] == "invalid" and "absent-tool" in result["cause"]
    assert len([trial for trial in bench.list_trials() if trial["outcome"] == "error"]) <= 2
