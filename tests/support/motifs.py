"""A small motif whose side effect appends a line to a file, so that a repeated effect is detectable."""

import json
import signal
import subprocess
import sys

SCRIPT = """
import json, os, pathlib, sys, time
data, log, step = json.load(sys.stdin), pathlib.Path("effects.log"), os.environ["CAPKIT_STEP"]
lines = log.read_text().splitlines() if log.exists() else []
if sys.argv[1] == "act":
    log.write_text("".join(f"{line}\\n" for line in [*lines, step]))
    time.sleep(data["input"].get("sleep", 0))
    if data["input"].get("fail"):
        sys.exit("the disk is full")
results = {"look": data["input"], "act": {"lines": len(lines) + 1}, "count": {"lines": len(lines)},
           "probe": {"lines": len(lines)} if step in lines else None, "short": len(lines) < 1}
json.dump(results[sys.argv[1]], sys.stdout)
"""
STATES = {"look": {"next": "act"}, "act": {"effect": True, "next": "end"}}
ACT = {"tool": ["tool.py", "act"], "effect": "Add a line", "permissions": ["write"]}
PROBED = ACT | {"probe": ["tool.py", "probe"]}
STEPS = {"look": {"tool": ["tool.py", "look"]}, "act": ACT}

# The real command, which kills itself just before it writes a given event to the journal.
_SELF_KILLING_CLI = """
import os, signal, sys
from capkit.cli import main
from capkit.motif_runtime.journal import MotifRun
when, write = sys.argv.pop(1), MotifRun.append_event
def append_and_kill(run, kind, step="", /, **data):
    if when == f"before {kind} {step}":
        os.kill(os.getpid(), signal.SIGKILL)
    event = write(run, kind, step, **data)
    if when == f"after {kind} {step}":
        os.kill(os.getpid(), signal.SIGKILL)
    return event
MotifRun.append_event = append_and_kill
main()
"""


def write_motif(project, name="tally", *, contract=None, script=SCRIPT, **motif):
    fields = {"form": "motif", "permissions": ["write"], "side_effects": ["Add a line"]} | (contract or {})
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())
    project.write_rule(name, f"Start `capkit run {name}` now.", f"run {name}", contract=lines)
    parts = {key: value for key, value in ({"states": STATES, "steps": STEPS} | motif).items() if value is not None}
    project.write(f"capabilities/{name}/motif.yaml", json.dumps(parts, indent=1))
    project.write(f"capabilities/{name}/tool.py", script)


def admit_motif(project, name="tally", **options):
    write_motif(project, name, **options)
    project.run_capkit("admit", name, status=0)


def admit_shipped(project, name):
    names = project.run_capkit("run", "--install", name, "--json", status=0).json["installed"]
    for motif_id in names:
        for source in (f"ticket {motif_id} 1", f"ticket {motif_id} 2"):
            project.run_capkit(
                "observe", "Done by hand", "--kind", "rediscovery", "--source", source, "--pattern", motif_id
            )
    project.run_capkit("admit", *names, status=0)
    sample = project.root / "capabilities" / name / "sample"
    for file in filter(lambda path: path.is_file(), sample.rglob("*")):
        project.write(file.relative_to(sample), file.read_bytes())
    project.commit()


def start_motif(project, input_value=None, name="tally", *options, allow="write", status=3):
    arguments = ("run", name, "--allow", allow, "--input", "-", "--json", *options)
    return project.run_capkit(*arguments, stdin=json.dumps(input_value or {}), status=status).json


def resume_motif(project, run, *options, status=None):
    return project.run_capkit("run", "--resume", run["run"], "--json", *options, status=status).json


def approve_step(project, run, status=None):
    return resume_motif(project, run, "--approve", run["question"]["step"], status=status)


def approve_and_kill(project, run, when):
    command = [
        sys.executable,
        "-c",
        _SELF_KILLING_CLI,
        f"{when} {run['question']['step']}",
        "run",
        "--resume",
        run["run"],
    ]
    result = subprocess.run([*command, "--approve", run["question"]["step"]], cwd=project.root, capture_output=True)
    assert result.returncode == -signal.SIGKILL, result.stderr


def list_effects(project):
    return project.read("effects.log").splitlines() if (project.root / "effects.log").exists() else []


def list_run_rules(run):
    return {finding["rule"] for finding in run["findings"]}
