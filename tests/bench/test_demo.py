import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.golden import KeyRecorder
from tests.support.project import CommandResult, Project


def run_demo(tmp_path, *options):
    command = [sys.executable, "-m", "capkit", "demo", "--json", *options]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    return CommandResult(result.returncode, result.stdout, result.stderr)


@pytest.mark.heavy
def test_demo_local_model_completes(tmp_path, home, model_cache):
    result = run_demo(tmp_path)

    assert result.status == 0, result.output
    printed = "".join(step["text"] for step in result.json["steps"] if step["kind"] == "output")
    for expected in ("staging-port: helps", "[no-effect]", "[no-guard]", "[entry-altered]", "Admit staging-port"):
        assert expected in printed
    demo_project = Project(Path(result.json["repository"]))
    # Retiring the redundant rule takes 29 consecutive passes, which depends on the model.
    assert sorted(demo_project.get_states().values()) in (
        ["active", "active", "retired"],
        ["active", "active", "inherited"],
    )
    demo_project.run_capkit("verify", status=0)
    assert not (home / ".config").exists()
    recorder = KeyRecorder(demo_project)
    recorder.record("capkit demo (exit 0)", result.json)
    recorder.assert_keys_present("demo")


def test_demo_unexpected_exit_code_stops(tmp_path, agent):
    agent.behave(knows="8443")
    result = run_demo(tmp_path, "--agent", agent.spec)
    assert (result.status, result.rules) == (3, {"demo-stopped"})
    assert "staging-port: no-effect" in result.stderr
