"""Run the shell steps of a GitHub workflow or action, and simulate the actions between them."""

import fnmatch
import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.project import CommandResult, Project
from tests.support.team import run_command, write_script

CHECKOUT = Path(__file__).parents[2]


def read_jobs(path):
    document = YAML(typ="safe").load(path)
    return document.get("jobs") or {"action": document["runs"]}


def read_steps(path):
    return next(iter(read_jobs(path).values()))["steps"]


class WorkflowRunner:
    """`sudo` and `npm` only print their arguments. capkit is really installed only if `installs` is set."""

    def __init__(self, directory, remote):
        self.directory, self.remote = directory, remote
        self.cache, self.uploads = {}, {}
        self.context = {"github.run_id": "7", "steps.python.outputs.python-path": sys.executable}
        self.env = {}
        self.installs = False
        self.attempt = 0
        for name in ("sudo", "npm"):
            write_script(directory / "bin" / name, f'echo {name} "$@"')

    def borrow_libraries(self):
        """pip then finds capkit's libraries installed, which saves a minute, and still has to install capkit."""
        library_directory = self.directory / "libraries"
        library_directory.mkdir()
        for library in Path(sysconfig.get_path("purelib")).iterdir():
            if "capkit" not in library.name and not library.name.startswith("pip"):
                (library_directory / library.name).symlink_to(library)
        self.env["PYTHONPATH"] = str(library_directory)

    def run(self, steps, name, event, commit):
        self.attempt += 1
        self.temp, self.work = self.directory / f"temp{self.attempt}", Project(self.directory / f"work{self.attempt}")
        self.temp.mkdir()
        self.work.root.mkdir()
        (self.temp / "event.json").write_text(json.dumps(event))
        self.context |= {"runner.temp": str(self.temp), "github.run_attempt": str(self.attempt), "github.sha": commit}
        env = os.environ | {
            "PATH": f"{self.directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_NAME": name,
            "GITHUB_EVENT_PATH": str(self.temp / "event.json"),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary.md"),
            "GITHUB_WORKSPACE": str(self.work.root),
            "GITHUB_ACTION_PATH": str(CHECKOUT),
            "RUNNER_TEMP": str(self.temp),
        }
        job, self.artifacts = CommandResult(0, "", ""), []
        for step in steps:
            if job.status == 0 or step.get("if") == "always()":
                step_result = self._run_action(step) if "uses" in step else self._run_shell_step(step, env | self.env)
                job = CommandResult(
                    job.status or step_result.status, job.stdout + step_result.stdout, job.stderr + step_result.stderr
                )
        return job

    def run_jobs(self, jobs, *event):
        """Each job in turn, and each shard of it. Returns the outcomes by job, without the jobs that were skipped."""
        outcomes = {}
        for name, job in jobs.items():
            is_ready = "needs" not in job or self.context[f"needs.{job['needs']}.result"] == "success"
            result = "skipped"
            if is_ready or job.get("if") == "always()":
                outcomes[name] = list(self._run_matrix(job, *event))
                result = "failure" if any(step_result.status for step_result in outcomes[name]) else "success"
            self.context[f"needs.{name}.result"] = result
        return outcomes

    def _run_matrix(self, job, *event):
        numbers = job["strategy"]["matrix"]["shard"] if "strategy" in job else [1]
        for number in numbers:
            self.context |= {"matrix.shard": str(number), "strategy.job-total": str(len(numbers))}
            self.env |= {name: self._expand_expressions(str(value)) for name, value in job.get("env", {}).items()}
            yield self.run(job["steps"], *event)

    def _run_shell_step(self, step, env):
        assert "${{" not in step["run"]
        if step["name"] == "Install capkit" and not self.installs:
            (self.temp / "capkit").symlink_to(sys.prefix)
            return CommandResult(0, "", "")
        env = env | {name: self._expand_expressions(value) for name, value in step.get("env", {}).items()}
        working_directory = Project(Path(self._expand_expressions(step.get("working-directory", str(self.work.root)))))
        return run_command(
            working_directory, "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"], env=env
        )

    def _run_action(self, step):
        action = step["uses"].partition("@")[0].removeprefix("actions/")
        inputs = {name: self._expand_expressions(str(value)) for name, value in step.get("with", {}).items()}
        path = Path(inputs.get("path", ""))
        if action == "checkout":
            self.work.run_git("clone", "-q", self.remote.root, ".")
            self.work.run_git("switch", "-q", "--detach", self.context["github.sha"])
        elif action == "cache/restore":
            for key in [key for key in self.cache if key.startswith(inputs["restore-keys"])][-1:]:
                path.write_bytes(self.cache[key])
        elif action == "cache/save" and path.exists():
            self.cache.setdefault(inputs["key"], path.read_bytes())
        elif action == "download-artifact":
            path.mkdir()
            for name in fnmatch.filter(self.uploads, inputs["pattern"]):
                shutil.copy(self.uploads[name], path)
        elif action == "upload-artifact" and path.exists():
            self.uploads[inputs["name"]] = path
            self.artifacts += list(path.iterdir()) if path.is_dir() else [Path(shutil.copy(path, self.directory))]
        return CommandResult(0, "", "")

    def _expand_expressions(self, text):
        def evaluate_expression(match):
            terms = (term.strip() for term in match[1].split("||"))
            return next(
                filter(None, (term.strip("'") if term[0] == "'" else self.context.get(term) for term in terms)), ""
            )

        return re.sub(r"\$\{\{(.*?)\}\}", evaluate_expression, text)
