import os
import socket
import subprocess
import sys

import pytest

from capkit.agents.sandbox import find_sandbox_problem
from tests.support.motifs import (
    ACT,
    SCRIPT,
    STATES,
    STEPS,
    admit_motif,
    approve_step,
    list_effects,
    list_run_rules,
    resume_motif,
    start_motif,
    write_motif,
)

sandboxed = pytest.mark.skipif(bool(find_sandbox_problem()), reason="bubblewrap cannot start here")


def start_trial(project, input_value=None, status=3):
    return start_motif(project, input_value, "tally", "--try", status=status)


def test_approve_other_step_is_refused(project):
    admit_motif(project)
    text = "$(touch a) `touch b`; touch c \x1b[2J"
    run = start_motif(project, {"text": text})
    assert run["question"]["shown"] == {"text": text}

    assert list_run_rules(resume_motif(project, run, "--approve", "1-look", status=1)) == {"wrong-step"}
    assert list_run_rules(resume_motif(project, run, "--done", "2-act", status=1)) == {"wrong-step"}
    assert "\x1b" not in project.run_capkit("run", "--resume", run["run"], status=3).output
    assert list_effects(project) == []

    assert approve_step(project, run, 0)["output"] == {"lines": 1}
    assert list_run_rules(approve_step(project, run, 1)) == {"wrong-step"}
    assert resume_motif(project, run, status=0)["status"] == "done"
    assert project.run_git("status", "--porcelain") == "?? effects.log"
    assert len(list_effects(project)) == 1
    assert list_run_rules(
        resume_motif(project, start_motif(project), "--reject", "2-act", "--reason", "No", status=1)
    ) == {"rejected"}
    assert len(list_effects(project)) == 1


def test_run_unmet_precondition_starts_nothing(project):
    project.write("Makefile", "all:\n")
    project.commit()
    schema = {"properties": {"n": {"type": "integer"}}}
    contract = {"inputs": {"required": ["n"], "schema": schema}, "invalidation_triggers": [{"file": "Makefile"}]}
    admit_motif(project, contract=contract)

    assert list_run_rules(start_motif(project, {"n": 1}, allow="read", status=1)) == {"not-allowed"}
    assert (
        list_run_rules(start_motif(project, {}, status=2))
        == list_run_rules(start_motif(project, {"n": "1"}, status=2))
        == {"bad-input"}
    )
    assert list_run_rules(start_motif(project, {"n": float("nan")}, status=2)) == {"bad-json"}
    assert list_run_rules(resume_motif(project, {"run": "../x"}, status=2)) == {"unknown-run"}
    project.write("Makefile", "other:\n")
    assert list_run_rules(start_motif(project, {"n": 1}, status=1)) == {"stale"}
    project.write("capabilities/tally/tool.py", SCRIPT + "\n")
    assert list_run_rules(start_motif(project, {"n": 1}, status=1)) == {"not-admitted"}
    assert project.run_capkit("run", "--list", "--json").json == {"runs": []}


def test_resume_changed_motif_is_refused(project):
    write_motif(project)
    run = start_trial(project)
    project.write("capabilities/tally/tool.py", SCRIPT + "\n")

    assert list_run_rules(approve_step(project, run, 1)) == {"changed"}
    assert resume_motif(project, run, "--abandon", status=0)["status"] == "abandoned"


def test_run_enforces_contract_assertions(project):
    contract = {
        "invariants": ["Positive"],
        "outputs": {"acceptance": "Wanted", "schema": {"properties": {"n": {"maximum": 5}}}},
        "known_failure_modes": [
            "Only a remark",
            {"when": "Three", "then": "abort"},
            {"when": "Four", "then": "escalate"},
        ],
    }
    checks = {
        "Positive": "look.n > `0`",
        "Wanted": "output.n != `2`",
        "Three": "look.n == `3`",
        "Four": "look.n == `4`",
    }
    write_motif(
        project, states={"look": {"next": "end"}}, steps={"look": STEPS["look"]}, contract=contract, checks=checks
    )

    assert start_trial(project, {"n": 1}, 0)["output"] == {"n": 1}
    for value, rule in (
        (0, "invariant"),
        (2, "acceptance"),
        (3, "aborted"),
        (6, "bad-output"),
        (None, "bad-expression"),
    ):
        assert list_run_rules(start_trial(project, {"n": value}, 1)) == {rule}
    assert approve_step(project, start_trial(project, {"n": 4}), 0)["output"] == {"n": 4}


def test_run_checks_tool_invariant_after_effect(project):
    write_motif(project, contract={"invariants": ["Empty"]}, checks={"Empty": ["tool.py", "short"]})

    failed = approve_step(project, start_trial(project), 1)

    assert failed["errors"] == ['at 2-act this does not hold: "Empty"']


@pytest.mark.parametrize(("lines", "status"), [(2, "done"), (3, "failed")])
def test_run_failed_verification_loops_up_to_limit(project, lines, status):
    states = STATES | {"act": {"verify": f"act.lines == `{lines}`", "otherwise": "look", "next": "end"}}
    write_motif(project, states=states, loops=1)

    second = approve_step(project, start_trial(project), 3)

    assert second["question"]["step"] == "4-act"
    assert approve_step(project, second)["status"] == status


def test_run_nested_motif_forwards_questions(project):
    write_motif(project, "inner")
    steps = STEPS | {"act": {"capability": "inner", "with": "{from: look.name}"}}
    write_motif(project, steps=steps, contract={"permissions": []})
    assert project.run_capkit("check", "--json", status=1).rules == {"undeclared-permission"}
    admit_motif(project, steps=steps)
    assert list_run_rules(start_motif(project, status=1)) == {"not-admitted"}
    project.run_capkit("admit", "inner", status=0)

    run = start_motif(project, {"name": "outer"})

    assert (run["question"]["step"], run["question"]["shown"]) == ("2-act/2-act", {"from": "outer"})
    assert approve_step(project, run, 0)["output"] == {"lines": 1}


def test_agent_step_output_is_validated(project, agent):
    project.write_rule("sizing", "Give a size.", "size", contract="outputs: {schema: {required: [size]}}\n")
    write_motif(project, steps=STEPS | {"look": {"capability": "sizing"}})
    agent.behave(fails=True)
    run = start_trial(project)
    assert (list_run_rules(run), run["errors"]) == ({"agent-failed"}, [])
    agent.behave(knows='{"colour": "red"}')
    assert list_run_rules(resume_motif(project, run, status=3)) == {"step-failed"}
    agent.behave(knows='{"size": 2}')

    run = resume_motif(project, run, status=3)
    calls = agent.calls
    approve_step(project, run, 0)

    assert (run["question"]["shown"], agent.calls) == ({"size": 2}, calls)
    assert "Give a size." in agent.script.with_suffix(".calls").read_text()


@sandboxed
def test_tool_sandbox_grants_only_declared_access(project, tmp_path, monkeypatch):
    script = """
import json, os, socket, sys
given = json.load(sys.stdin)["input"]
def works(action):
    try:
        action().close()
    except OSError:
        return False
    return True
writes = [name for name in given["files"] if works(lambda: open(name, "a"))]
online = works(lambda: socket.create_connection(("127.0.0.1", given["port"]), 2))
json.dump([writes, online, os.environ.get("REGION")], sys.stdout)
"""
    monkeypatch.setenv("REGION", "north")
    act = ACT | {"permissions": ["network"], "environment": ["REGION"]}
    admit_motif(project, script=script, steps=STEPS | {"act": act}, contract={"permissions": ["network"]})
    files = ["new.txt", str(tmp_path / "outside.txt"), str(project.root / "capkit.yaml")]
    with socket.create_server(("127.0.0.1", 0)) as server:
        input_value = {"files": files, "port": server.getsockname()[1]}
        tried = approve_step(project, start_motif(project, input_value, "tally", "--try", allow="network"), 0)
        real = approve_step(project, start_motif(project, input_value, allow="network"), 0)

    assert [step["result"] for step in tried["steps"]] == [[[], False, None], [["new.txt"], False, None]]
    assert [step["result"] for step in real["steps"]] == [[[], False, None], [files[:2], True, "north"]]


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_run_on_terminal_prompts(project):
    admit_motif(project)
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"yes\n")

    command = [sys.executable, "-m", "capkit", "run", "tally", "--allow", "write"]
    result = subprocess.run(command, cwd=project.root, stdin=terminal, stdout=terminal, timeout=120)

    assert b"2-act: Add a line?" in os.read(keyboard, 4096)
    assert (result.returncode, len(list_effects(project))) == (0, 1)
    os.close(keyboard)
    os.close(terminal)


def test_admit_changed_script_requires_run_guard(project):
    admit_motif(project, script="print(1)\n")
    project.run_git("branch", "before")
    project.write("capabilities/tally/tool.py", "import math\nprint(math.factorial(3))\n")
    assert project.run_capkit("admit", "tally", "--json", status=1).rules == {"unproven-addition"}

    project.write_guard("tally", "script", "python .agents/files/tally/tool.py | grep 6", check="run")

    project.run_capkit("admit", "tally", status=0)
    project.run_capkit("gate", "--base", "before", status=0)
