import json
import subprocess
import sys

import pytest

from tests.support.api_stub import ApiStub
from tests.support.transcripts import build_claude_session, encode_json_lines

TEXT = "Run the tests with `uv run pytest`, not `pytest`."
CONTRACT = "capabilities/tests/CAPABILITY.md"


def run_script(project, *arguments, stdin="", script=".agents/files/tests/check.py"):
    command = [sys.executable, "-I", script, *arguments]
    return subprocess.run(command, cwd=project.root, input=stdin, capture_output=True, text=True)


def test_codify_and_relax_pass_gate(project):
    project.admit_rule("tests", TEXT, "uv run pytest")
    before = project.snapshot().get_capability("tests").digest
    project.run_git("switch", "-q", "-c", "tool")

    project.run_capkit("policy", "codify", "tests", status=0)
    assert project.get_states() == {"tests": "edited"}
    project.run_capkit("admit", "tests", status=0)
    project.run_capkit("gate", "--base", "main", status=0)

    project.write("ci.sh", "uv run pytest\nmypytest\n")
    assert run_script(project).returncode == 0
    project.write("ci.sh", "uv run pytest\npytest -q\n")
    assert run_script(project).stderr == f"ci.sh:2: `pytest` breaks tests: {TEXT}\n"
    project.commit()
    assert (run_script(project).returncode, run_script(project, "--all").returncode) == (0, 1)
    for command, status in (("pytest -q", 2), ("uv run pytest", 0)):
        assert (
            run_script(project, "--hook", stdin=json.dumps({"tool_input": {"command": command}})).returncode == status
        )

    project.run_git("switch", "-q", "-c", "rule")
    project.run_capkit("policy", "relax", "tests", status=0)
    project.run_capkit("amend", "tests", "--reason", "The script was noisy", status=0)
    project.run_capkit("gate", "--base", "tool", status=0)
    assert project.snapshot().get_capability("tests").digest == before


def test_admit_script_that_rejects_nothing_is_refused(project):
    project.admit_rule("tests", TEXT, "uv run pytest")
    project.run_capkit("policy", "codify", "tests", status=0)
    project.write("capabilities/tests/check.py", "pass\n")

    assert project.run_capkit("admit", "tests", "--json", status=1).rules == {"unproven-addition"}


@pytest.mark.parametrize(
    "source",
    [
        f"---\ngoal: Test  # why\n---\n{TEXT}\n",
        f"\ufeff---\r\ngoal: Test\r\n---\r\n{TEXT}\r\n\r\nÜber alles.\r\n",
        f"---\nform: rule  # a rule for now\ngoal: Test\n---\n{TEXT}\n",
    ],
)
def test_codify_and_relax_round_trip_bytes(project, source):
    project.write(CONTRACT, source)
    project.run_capkit("policy", "codify", "tests", status=0)
    assert project.snapshot().get_capability("tests").form == "tool"
    project.write("capabilities/tests/check.py", "# my own work\n")

    backup_directory = project.run_capkit("policy", "relax", "tests", "--json", status=0).json["kept"]

    assert project.read(CONTRACT) == source
    assert project.read(f"{backup_directory}/check.py") == "# my own work\n"


def test_codify_allows_recommended_text_and_relax_keeps_later_lines(project):
    project.write_rule("tests", "Use `pytest -x`, not `pytest`.", "pytest -x")
    project.run_capkit("policy", "codify", "tests", status=0)

    output = run_script(project, "-", stdin="pytest -x\npytest-cov\npytest\n", script="capabilities/tests/check.py")
    assert [line[:3] for line in output.stderr.splitlines()] == ["-:3"]

    project.write(CONTRACT, project.read(CONTRACT).replace("\n\nBefore", "\nBefore") + "Keep them quick.\n")
    project.run_capkit("policy", "relax", "tests", status=0)
    assert project.read(CONTRACT).endswith("not `pytest`.\nKeep them quick.\n")


def test_admit_codified_rule_with_toolless_agent_succeeds(git_repository, monkeypatch):
    with ApiStub(reply=lambda request: request.system or "I do not know.") as stub:
        stub.set_environment(monkeypatch)
        git_repository.run_capkit("init", "--agent", "openai:test", "--no-hooks", status=0)
        git_repository.admit_rule("tests", TEXT, "uv run pytest")
        git_repository.run_capkit("policy", "codify", "tests", status=0)
        git_repository.run_capkit("admit", "tests", status=0)

    assert run_script(git_repository, "-", stdin="pytest").returncode == 1


def test_codify_script_respects_paths_and_matches_literally(project):
    project.write_rule("tests", "Log, and do not print.", "Log", contract="preconditions:\n  paths: ['src/**/*.py']\n")
    assert project.run_capkit("policy", "codify", "tests", "--json", status=1).rules == {"not-checkable"}
    project.run_capkit("policy", "codify", "tests", "--forbid", "print('$x\\", status=0)
    for path in ("src/a/b.py", "docs/b.py"):
        project.write(path, "print('$x\\n')\n")

    output = run_script(project, script="capabilities/tests/check.py").stderr

    assert [line.partition(":")[0] for line in output.splitlines()] == ["src/a/b.py"]


def run_hook(project, tool_name, tool_input, transcript_path=None):
    event = json.dumps({"tool_name": tool_name, "tool_input": tool_input, "transcript_path": transcript_path})
    return run_script(project, "--hook", stdin=event, script="capabilities/tests/check.py").returncode


def test_codify_hook_matches_commands_and_added_lines_not_words(project):
    project.write_rule("tests", "Use `pnpm add`, not `npm install`.", "pnpm add")
    project.run_capkit("policy", "codify", "tests", status=0)

    assert run_hook(project, "Bash", {"command": "cd app && npm --silent install x"}) == 2
    assert run_hook(project, "Bash", {"command": "grep 'npm install' README.md"}) == 0
    assert run_hook(project, "Write", {"file_path": str(project.root / "ci.sh"), "content": "npm install\n"}) == 2


def test_codify_hook_blocks_commit_until_lint_has_run(project, tmp_path):
    project.write_rule("tests", "Run `make lint` before `git commit`.", "make lint")
    project.run_capkit("policy", "codify", "tests", status=0)
    transcript = tmp_path / "session.jsonl"

    for steps, expected in ((["pass: git commit"], 2), (["pass: git commit", "pass: make lint"], 0)):
        transcript.write_text(encode_json_lines(build_claude_session("one", steps)))
        assert run_hook(project, "Bash", {"command": "git commit -m x"}, str(transcript)) == expected
