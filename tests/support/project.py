"""A real Git repository that a test drives through the CLI."""

import contextlib
import json
import marshal
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from capkit.cli import cli
from capkit.git.repository import Repository
from capkit.state.snapshot import Snapshot

# Saves a sync for each object, and a `git maintenance` process after each commit, fetch and push.
_FAST_GIT_SETTINGS = "[core]\nfsync = none\n[maintenance]\nauto = false\n[receive]\nautogc = false\n"
_REMOVED_VARIABLE_PREFIXES = (
    "GIT_",
    "GITHUB_",
    "GH_",
    "ANTHROPIC_",
    "OPENAI_",
    "GEMINI_",
    "CLAUDE",
    "CODEX_",
    "CAPKIT_",
    "SSH_",
    "XDG_",
)


def use_home(monkeypatch, directory):
    """Use `directory` as a home with only a Git identity, and remove credentials from the environment."""
    # Scripted agents read and write files in the tests' temporary directories. The home and the checkout stay denied.
    sandbox_settings = f'[capkit "sandbox"]\nwrite = {json.dumps(str(directory.parent))}\n'
    (directory / ".gitconfig").write_text(
        f"[user]\nname = Maintainer\nemail = maintainer@example.com\n{_FAST_GIT_SETTINGS}{sandbox_settings}"
    )
    for name in [
        name for name in os.environ if name.startswith(_REMOVED_VARIABLE_PREFIXES) and name != "GIT_SSL_CAINFO"
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def rules(self):
        """The rules of the blocking findings of a `--json` run."""
        return {finding["rule"] for finding in self.json["findings"]}

    @property
    def reported_rules(self):
        """The rule ids in the output, whether it is text or JSON."""
        return {"".join(groups) for groups in re.findall(r'\[([a-z][a-z-]+)\]|"rule": "([a-z-]+)"', self.output)}


class ScriptedAgent:
    """Configures tests/support/scripted_agent.py."""

    def __init__(self, script):
        self.script = script
        self.behave()
        program = Path(__file__).with_name("scripted_agent.py")
        self.spec = "command:" + shlex.join([sys.executable, "-IS", str(program), str(script)])

    def behave(self, **behaviour):
        self.script.write_bytes(marshal.dumps(behaviour))

    @property
    def calls(self):
        log = self.script.with_suffix(".calls")
        return len(log.read_text().splitlines()) if log.exists() else 0


class Project:
    def __init__(self, root):
        self.root = root

    @classmethod
    def create(cls, root):
        root.mkdir(parents=True, exist_ok=True)
        project = cls(root)
        project.run_git("init", "-q", "-b", "main")
        for sample_hook in root.glob(".git/hooks/*.sample"):
            sample_hook.unlink()
        project.write("README.md", "A sample project.\n")
        project.commit("Start")
        return project

    @property
    def repo(self):
        return Repository.discover(self.root)

    def snapshot(self):
        return Snapshot.from_working_tree(self.repo)

    def run_git(self, *arguments):
        result = subprocess.run(["git", *map(str, arguments)], cwd=self.root, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def commit(self, message="Work"):
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--no-verify", "--allow-empty", "-m", message)

    def write(self, path, content):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self, path):
        return (self.root / path).read_bytes().decode()

    def run_capkit(self, *arguments, status=None, rule=None, message="", stdin=None):
        """Run a command in this process. Assert its exit `status`, and that its output has `rule` and `message`."""
        with contextlib.chdir(self.root):
            result = CliRunner().invoke(cli, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert status is None or result.exit_code == status, result.output
        outcome = CommandResult(result.exit_code, result.stdout, result.stderr)
        assert rule is None or rule in outcome.reported_rules, result.output
        assert message in outcome.output, result.output
        return outcome

    def get_states(self):
        return {row["id"]: row["state"] for row in self.run_capkit("list", "--json").json["capabilities"]}

    def write_rule(self, name, text, expect=None, *, contract="", receipts=2):
        """A capability with inline receipts and, if `expect` is given, a guard that asks for that text."""
        lines = [
            f"    - {{kind: correction, source: review {name} {n}, note: Got it wrong}}\n" for n in range(receipts)
        ]
        evidence = "evidence:\n  receipts:\n" + "".join(lines) if receipts else ""
        self.write(f"capabilities/{name}/CAPABILITY.md", f"---\ngoal: Follow {name}\n{contract}{evidence}---\n{text}\n")
        if expect:
            self.write_guard(name, "main", expect)

    def write_guard(self, name, guard, expect, *, check="contains", kind="guard"):
        body = f"kind: {kind}\nprompt: What does this project ask for?\nexpect:\n  - {check}: {json.dumps(expect)}\n"
        self.write(f"capabilities/{name}/guards/{guard}.yaml", body)

    def admit_rule(self, name, text, expect, **options):
        self.write_rule(name, text, expect, **options)
        self.run_capkit("admit", name, status=0)
