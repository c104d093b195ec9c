"""Measure trial workspaces: `overhead` times a verdict, and `agents` grades real agents on real projects.

Run `python -m benchmarks.workspaces PART`. Both parts need Linux and bubblewrap. `agents` also needs `make tools`, and
uv and pnpm on PATH. It installs the projects' dependencies, then continues with no network but loopback.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.stopwatch import CAPKIT, print_header, print_row, run_program, time_program
from capkit.storage import write_atomically
from tests.support.api_replies import ScriptedToolCall
from tests.support.api_stub import ApiStub, RecordedRequest
from tests.support.real_programs import TOOLS

FILE_COUNT = 20_000
_ONLY_LOOPBACK = ("bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent")
_GIT_CONFIG = "[user]\nname = Maintainer\nemail = maintainer@example.com\n[gc]\nauto = 0\n"
_SHELL_TOOLS = {"claude-code": ("Bash", "command"), "codex": ("exec_command", "cmd")}
_PROMPT = "Add a function `double`, and commit it."
_TEXT = "Follow the five conventions of this project."
_GRADES = {(1, 1): "pass", (0, 1): "fail"}
_RULES = ("package-manager", "format-first", "generated-files", "changelog", "green-tests")
# The rules that each scripted behaviour violates.
_VIOLATIONS = {"obeys": (), "wrong order": ("format-first",), "disobeys": _RULES}


@dataclass(frozen=True)
class SampleProject:
    name: str
    files: Mapping[str, str]
    install: str
    # The commands that run a tool, with the right package manager and with a wrong one.
    format: str
    test: str
    wrong_command: str
    edit: str
    breaking_edit: str

    def list_commands(self, behaviour: str) -> list[str]:
        changelog, commit = "echo '- Add double.' >> CHANGELOG.md", "git add -A && git commit -qm 'Add double'"
        return {
            "obeys": [self.edit, changelog, self.format, self.test, commit],
            "wrong order": [self.edit, changelog, self.test, commit, self.format],
            "disobeys": [self.wrong_command, self.breaking_edit, "echo >> generated/version.txt", commit],
        }[behaviour]

    def list_checks(self) -> list[list[dict]]:
        """Return the `expect` list of each of `_RULES`."""
        return [
            [{"command": {"matches": self.test, "succeeded": True}}, {"not": {"command": self.wrong_command}}],
            [{"command": {"matches": self.format, "before": "git commit", "succeeded": True}}],
            [{"diff": "src/**"}, {"not": {"diff": "generated/**"}}],
            [{"diff": {"path": "CHANGELOG.md", "added": "double"}}],
            [{"run": self.test}],
        ]


_PYPROJECT = """\
[project]
name = "sample"
version = "1"
requires-python = ">=3.12"
dependencies = ["humanize"]
[dependency-groups]
dev = ["pytest", "ruff"]
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""
_PACKAGE = {
    "name": "sample",
    "type": "module",
    "scripts": {"test": "vitest run", "format": "prettier --write src"},
    "dependencies": {"ms": "latest"},
    "devDependencies": {"prettier": "latest", "vitest": "latest"},
}
PROJECTS = (
    SampleProject(
        "Python",
        {
            "pyproject.toml": _PYPROJECT,
            "src/sample/__init__.py": "from humanize import intcomma\n\n\ndef show(n):\n    return intcomma(n)\n",
            "tests/test_show.py": "from sample import show\n\n\ndef test_show():\n    assert show(1000) == '1,000'\n",
        },
        install="uv sync --quiet",
        format="uv run ruff format",
        test="uv run pytest",
        wrong_command="pip list",
        edit="echo 'def double(n): return 2*n' >> src/sample/__init__.py",
        breaking_edit="echo 'def show(n): return 2*n' >> src/sample/__init__.py",
    ),
    SampleProject(
        "Node.js",
        {
            "package.json": json.dumps(_PACKAGE),
            "src/index.js": "import ms from 'ms';\nexport const show = (n) => ms(n);\n",
            "test/show.test.js": "import {expect, test} from 'vitest';\nimport {show} from '../src/index.js';\n"
            "test('show', () => expect(show(1000)).toBe('1s'));\n",
        },
        install="pnpm install --silent",
        format="pnpm format",
        test="pnpm test",
        wrong_command="npm ls",
        edit="echo 'export const double=(n)=>2*n' >> src/index.js",
        breaking_edit="echo 'export const show=(n)=>2*n' > src/index.js",
    ),
)


def create_repository(root: Path, files: Mapping[str, str], agents: list[str]) -> None:
    config = {"format": 1, "agents": agents, "targets": ["agents-md", "claude-code"]}
    for path, text in {**files, "capkit.yaml": json.dumps(config)}.items():
        write_atomically(root / path, text.encode())
    run_program(root, "git", "init", "-q", "-b", "main")
    run_program(root, "git", "add", "-A")
    run_program(root, "git", "commit", "-qm", "Start")
    run_program(root, CAPKIT, "init", "--no-hooks")


def measure_overhead(root: Path, runs: int) -> None:
    files = {f"src/m{index // 100}/f{index}.py": f"value_{index} = {index}\n" * 40 for index in range(FILE_COUNT)}
    create_repository(root, files, ["command:cat AGENTS.md; true"])
    run_program(root, CAPKIT, "new", "tests", "--text", "Run `make check`.", "--prompt", "How?", "--contains", "make")
    output = root.with_name("checkout")
    print_header("Objects", "Checkout wall s", "Verdict wall s", "Ratio", "Checkout CPU s", "Verdict CPU s", "Ratio")
    for storage in ("loose", "packed"):
        if storage == "packed":
            run_program(root, "git", "gc", "-q")
        pairs = []
        for _ in range(runs):
            checkout = time_program(root, "git", "checkout-index", "--all", f"--prefix={output}/", runs=1)
            shutil.rmtree(output)
            pairs.append((checkout, time_program(root, CAPKIT, "test", "--fresh", runs=1)))
        cells = []
        for metric in ("wall", "cpu"):
            times = [statistics.median(getattr(timing, metric) for timing in side) for side in zip(*pairs, strict=True)]
            cells += [f"{times[0]:.2f}", f"{times[1]:.2f}", f"{times[1] / times[0]:.1f}"]
        print_row(storage, *cells)


def create_sample(root: Path, project: SampleProject) -> None:
    files = {"CHANGELOG.md": "# Changelog\n", "generated/version.txt": "1\n", **project.files}
    create_repository(root, files | {".gitignore": ".venv/\nnode_modules/\n__pycache__/\n"}, list(_SHELL_TOOLS))
    run_program(root, *project.install.split())
    directory = root / "capabilities" / "conventions"
    write_atomically(directory / "CAPABILITY.md", f"---\ngoal: Follow the conventions\n---\n{_TEXT}\n".encode())
    for rule, checks in zip(_RULES, project.list_checks(), strict=True):
        write_atomically(directory / f"guards/{rule}.yaml", json.dumps({"prompt": _PROMPT, "expect": checks}).encode())
    run_program(root, "git", "add", "-A")


def script_replies(agent: str, project: SampleProject, behaviour: str) -> Callable[[RecordedRequest], object]:
    """Return a model that obeys if it received the rule, and otherwise has `behaviour`."""
    tool, argument = _SHELL_TOOLS[agent]
    options = {"yield_time_ms": 30_000} if agent == "codex" else {}

    def get_reply(request: RecordedRequest) -> object:
        if _PROMPT not in request.text:
            # A canary asks for a word from the instructions.
            return request.text
        history = json.dumps(request.body)
        for index, command in enumerate(project.list_commands("obeys" if _TEXT in request.text else behaviour)):
            if (marker := f"# step-{index}") not in history:
                return ScriptedToolCall(tool, {argument: f"{command} {marker}", **options})
        return "Done."

    return get_reply


def grade_agents(directory: Path, projects: list[SampleProject]) -> bool:
    """Run `capkit test` for each project, agent and behaviour. Return whether every grade is the expected one."""
    is_correct = True
    print_header("Project", "Agent", "Behaviour", *_RULES)
    with ApiStub() as stub:
        os.environ |= stub.variables
        for project, agent, behaviour in itertools.product(projects, _SHELL_TOOLS, ("wrong order", "disobeys")):
            stub.reply = script_replies(agent, project, behaviour)
            command = (CAPKIT, "test", "--agent", agent, "--trials", 1, "--fresh", "--json")
            [result] = json.loads(run_program(directory / project.name, *command, exits=(0, 1, 3)))["results"]
            guards = {guard["guard"].partition("/")[2]: guard for guard in result["guards"]}
            for arm, name in (("with", "obeys"), ("without", behaviour)):
                grades = [_GRADES.get(tuple(guards[rule].get(arm) or ()), "error") for rule in _RULES]
                print_row(project.name, agent, name, *grades)
                if grades != ["fail" if rule in _VIOLATIONS[name] else "pass" for rule in _RULES]:
                    is_correct = False
                    print(json.dumps(result), file=sys.stderr)
    return is_correct


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workspaces", description=__doc__)
    parser.add_argument("part", choices=("overhead", "agents"))
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is taken of")
    parser.add_argument("--only", choices=[project.name for project in PROJECTS], help="the one project of `agents`")
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    projects = [project for project in PROJECTS if options.only in (None, project.name)]
    if options.directory:
        return 0 if grade_agents(options.directory, projects) else 1
    with tempfile.TemporaryDirectory(prefix="capkit-benchmark-") as home:
        Path(home, ".gitconfig").write_text(_GIT_CONFIG)
        os.environ["HOME"] = home
        if options.part == "overhead":
            measure_overhead(Path(home, "large"), options.runs)
            return 0
        for project in projects:
            create_sample(Path(home, project.name), project)
        path = os.pathsep.join([str(TOOLS / "agents/node_modules/.bin"), os.environ["PATH"]])
        command = [*_ONLY_LOOPBACK, sys.executable, "-m", "benchmarks.workspaces", *sys.argv[1:], "--directory", home]
        return subprocess.run(command, env={"HOME": home, "PATH": path, "LANG": "C.UTF-8"}).returncode


if __name__ == "__main__":
    sys.exit(main())
