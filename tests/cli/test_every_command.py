"""Run every command in unusual environments. Each must give a clear result, no traceback, and valid `--json` output."""

import os
import subprocess
import sys

import pytest

from tests.support.command_list import AGENT
from tests.support.command_sweep import run_every_command
from tests.support.project import Project

CORE_COMMANDS = ("check", "test", "admit", "build", "gate", "audit", "retire", "list", "verify", "observe", "route")


def get_exit_codes(outcomes, *names):
    return {name: outcomes[name].status for name in names or outcomes}


def list_commands_reporting(outcomes, rule):
    return {name for name, outcome in outcomes.items() if rule in outcome.output}


@pytest.fixture
def empty_directory(tmp_path):
    (tmp_path / "empty").mkdir()
    return Project(tmp_path / "empty")


def test_commands_subdirectory_and_detached_head_same_exit_codes(populated_project, tmp_path):
    baseline = run_every_command(populated_project, tmp_path)
    assert set(get_exit_codes(baseline, *CORE_COMMANDS).values()) == {0}

    populated_project.run_git("switch", "-q", "--detach")
    (populated_project.root / "src").mkdir()
    populated_project.write("src/costs.csv", populated_project.read("costs.csv"))
    moved = run_every_command(
        populated_project,
        tmp_path,
        as_json=False,
        run=lambda copy, *arguments: Project(copy.root / "src").run_capkit(*arguments),
    )
    assert get_exit_codes(moved) == get_exit_codes(baseline)


def test_commands_outside_repository_exit_2(empty_directory, tmp_path):
    outcomes = run_every_command(empty_directory, tmp_path)
    assert set(get_exit_codes(outcomes, *CORE_COMMANDS).values()) == {2}
    assert list_commands_reporting(outcomes, "no-repository") >= set(CORE_COMMANDS)


def test_commands_before_init_suggest_init(git_repository, tmp_path):
    outcomes = run_every_command(git_repository, tmp_path, as_json=False)
    assert outcomes["init"].status == 0
    assert list_commands_reporting(outcomes, "capkit init") >= {
        "check",
        "test",
        "admit",
        "build",
        "audit",
        "list",
        "verify",
    }


def test_commands_without_commits_succeed_except_gate(empty_directory, tmp_path):
    empty_directory.run_git("init", "-q", "-b", "main")
    empty_directory.run_capkit("init", "--agent", AGENT, "--no-hooks", "--no-commit", status=0)
    empty_directory.write_rule("tests", "Run `make check`.", "make check")
    assert get_exit_codes(run_every_command(empty_directory, tmp_path), "check", "admit", "gate") == {
        "check": 0,
        "admit": 0,
        "gate": 2,
    }


def test_commands_without_git_identity_refuse_to_commit(populated_project, tmp_path, home):
    populated_project.write(".cursorrules", "Keep each commit small.\n")
    populated_project.commit()
    (home / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    outcomes = run_every_command(populated_project, tmp_path)
    assert list_commands_reporting(outcomes, "no-identity") >= {"retire", "quarantine", "import"}
    assert set(get_exit_codes(outcomes, "check", "test", "list", "observe").values()) == {0}


def test_commands_bare_repository_is_reported(populated_project, tmp_path):
    populated_project.run_git("clone", "-q", "--bare", ".", tmp_path / "bare.git")
    assert list_commands_reporting(run_every_command(Project(tmp_path / "bare.git"), tmp_path), "bare-repository") >= {
        "init",
        "check",
        "list",
    }


def test_commands_truncated_stores_are_reported(populated_project, tmp_path):
    clean = populated_project.run_capkit("list", "--json").json
    for name in ("libraries.json", "runs.sqlite", "readings/tests.json", "hooks.config"):
        populated_project.write(f".git/capkit/{name}", '{"format": 1}')
    for file in filter(lambda path: path.is_file(), (populated_project.root / ".git/capkit").rglob("*")):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])

    outcomes = run_every_command(populated_project, tmp_path)

    assert outcomes["list"].json == clean
    expected_rules = {
        "test": "trial-store",
        "record": "telemetry-store",
        "inbox": "damaged-record",
        "verify": "bad-witness",
    }
    assert [name for name, rule in expected_rules.items() if rule not in outcomes[name].output] == []
    populated_project.run_capkit("test", "tests", status=3, rule="trial-store")
    assert len(list(populated_project.root.glob(".git/capkit/trials/damaged-*.sqlite"))) == 1
    populated_project.run_capkit("test", "tests", status=0)


def run_subprocess(project, *arguments, **options):
    command = [sys.executable, "-m", "capkit", *arguments]
    return subprocess.run(command, cwd=project.root, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    "setting",
    [
        {"LC_ALL": "C"},
        {"PYTHONIOENCODING": "ascii"},
        {"PYTHONIOENCODING": "cp1252"},
        {"LC_ALL": "C", "PYTHONUTF8": "0"},
    ],
)
def test_commands_non_unicode_terminal_succeed(populated_project, setting):
    for arguments in (("show", "tests"), ("admit", "style")):
        process = run_subprocess(populated_project, *arguments, env=os.environ | setting, stdout=subprocess.PIPE)
        assert (process.returncode, b"Traceback" in process.stderr) == (0, False), process.stderr
    assert "→ café" in populated_project.read("AGENTS.md")


def test_observe_non_utf8_argument_has_no_traceback(populated_project):
    process = run_subprocess(
        populated_project, "observe", b"caf\xe9", "--kind", "revert", "--source", b"caf\xe9", stdout=subprocess.PIPE
    )
    assert process.returncode in (0, 2) and b"Traceback" not in process.stderr


@pytest.mark.parametrize("arguments", [("log",), ("list", "--json"), ("retire", "tests", "--reason", "Done")])
def test_commands_closed_pipe_print_no_error(populated_project, arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as closed:
        assert run_subprocess(populated_project, *arguments, stdout=closed).stderr == b""
    populated_project.run_capkit("verify", status=0)
