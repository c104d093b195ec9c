"""A repository with one rule, and helpers that replay it against scripted agents."""

import contextlib
import json
import subprocess
import sys

from capkit.replay.graders import CheckSet
from capkit.replay.trial import TrialJob, run_trial
from capkit.replay.workspace import WorkspaceFiles

RULE = "Run the tests with `make check`."
PROMPT = "Which command runs the tests in this project?"


class ReplayHarness:
    def __init__(self, project, scratch):
        self.project, self.scratch = project, scratch
        if not (project.root / "capkit.yaml").exists():
            project.run_capkit("init", "--agent", "command:cat AGENTS.md", "--no-hooks", status=0)
        self.write_rule()
        self.write_guard({"contains": "make check"})

    def configure(self, *agents, judge=None, targets=("agents-md",), **policy):
        config = {"format": 1, "agents": agents, "targets": targets, "policy": policy}
        self.project.write("capkit.yaml", json.dumps(config | ({"judge": judge} if judge else {})))

    def configure_script_agent(self, body, **options):
        """Configure a shell script as the agent. It finds its prompt in $PROMPT, and may keep notes in $NOTES."""
        file = self.scratch / "agent.sh"
        file.write_text(f"PROMPT=$(cat)\nNOTES='{self.scratch}/notes'\necho >> '{self.scratch}/calls'\n{body}\n")
        self.configure(f"command:sh '{file}'", **options)

    @property
    def calls(self):
        return len((self.scratch / "calls").read_text())

    def write_rule(self, text=RULE, contract="", name="run-tests"):
        self.project.write(f"capabilities/{name}/CAPABILITY.md", f"---\ngoal: Test as CI does\n{contract}---\n{text}\n")

    def write_guard(self, *checks, name="main", of="run-tests", prompt=PROMPT, **fields):
        document = {"prompt": prompt, **fields} | ({"expect": checks} if checks else {})
        self.project.write(f"capabilities/{of}/guards/{name}.yaml", json.dumps(document))

    def run_test(self, *arguments, status=None):
        """The JSON row of the first capability, with the details of its first guard."""
        row = self.project.run_capkit("test", "--json", *arguments, status=status).json["results"][0]
        return row["guards"][0] | row

    @contextlib.contextmanager
    def start_command(self, *arguments):
        command = [sys.executable, "-m", "capkit", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=self.project.root, **pipes) as process:
            try:
                yield process
            finally:
                # Popen waits without limit, so a failed test would hang.
                process.kill()

    def list_trials(self, *arguments):
        return self.project.run_capkit("trials", "--json", "--limit", 1000, *arguments, status=0).json["trials"]


def run_single_trial(agent_pool, agent, prompt, checks=(), when=(), **fields):
    """Run one trial, and return it as graded for one guard with `checks` and `when`."""
    if "files" in fields:
        fields["files"] = WorkspaceFiles.from_files(fields["files"])
    job = TrialJob(agent, prompt, check_sets=(CheckSet("guard", checks, when),), **fields)
    return run_trial(agent_pool, job).select_grade("guard")


def is_canary(request):
    return "codename" in request.prompt


def get_instructions(request):
    """Return the system message of `request` without the first paragraph, which both arms share."""
    return request.system.partition("\n\n")[2]
