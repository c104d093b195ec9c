"""Run `capkit demo`: a sequence of real commands in a temporary repository, with their actual output."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from capkit.errors import UndecidedError
from capkit.git.remote import TemporaryRepository
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, CONTRACT_FILE, GUARDS_DIRECTORY, LEDGER_DIRECTORY

_RULE = "The staging server listens on port 8443."
_RULE_PROMPT = "Which port does the staging server listen on?"
_INEFFECTIVE_RULE = """\
---
goal: Write good code
evidence:
  receipts:
    - {kind: rejected-review, source: sample review 3, note: The code was untidy}
    - {kind: rejected-review, source: sample review 4, note: The code was untidy again}
---
Always write clean, high-quality code.
"""
_GUARD_TEMPLATE = "prompt: {}\nexpect:\n  - contains: {}\n"
_INEFFECTIVE_GUARD = _GUARD_TEMPLATE.format("Which command formats the code in this project?", "make tidy")
_UNGUARDED_RULE = "---\ngoal: Keep answers short\n---\nKeep every answer under ten words.\n"
# Maps each rule to its guard's prompt and expected text.
_OLD_RULES = {
    "The main database is named orders7.": ("What is the main database named?", "orders7"),
    "Treat `.py` files as Python code.": ("Which programming language is the file app.py written in?", "Python"),
}


@dataclass(frozen=True, slots=True)
class DemoStep:
    """One part of the demo's output. `kind` is "heading", "remark", "command" or "output"."""

    kind: str
    text: str
    exit_code: int = 0


type DemoSteps = Iterator[DemoStep]


class Demo:
    def __init__(self, directory: Path, agent: str) -> None:
        self.root = directory / "sample-project"
        self._agent = agent
        # Store the signing key next to the repository, and ignore the user's Git configuration.
        self._environment = {
            "XDG_CONFIG_HOME": str(directory),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
        }

    def run_steps(self) -> DemoSteps:
        self._create_repository()
        sections = {
            "The same mistake happens twice": self._record_receipts,
            "A rule passes its guard and is admitted": self._admit_rule,
            "The gate refuses a useless rule and an unguarded one": self._gate_invalid_rules,
            "Someone edits a past decision": self._tamper_with_ledger,
            "Git records the rule's history": self._show_history,
            "Old instructions are imported, and the audit retires what the model does not need": self._import_and_audit,
        }
        for number, (title, run_section) in enumerate(sections.items(), 1):
            yield DemoStep("heading", f"{number}. {title}")
            yield from run_section()

    def _create_repository(self) -> None:
        self._write_file("README.md", "A sample project, made by `capkit demo`.\n")
        self._repository.initialize({"user.name": "Demo", "user.email": "demo@example.com"})
        self._repository.commit_all("Start")

    def _record_receipts(self) -> DemoSteps:
        yield from self._run_capkit("init", *(["--agent", self._agent] if self._agent != "local" else []))
        for note, kind, source in (
            ("Called staging on port 8080", "failed-check", "sample CI run 1"),
            ("Wrong staging port in the script", "correction", "sample review 2"),
        ):
            yield from self._run_capkit(
                "observe", note, "--kind", kind, "--source", source, "--pattern", "staging-port"
            )

    def _admit_rule(self) -> DemoSteps:
        self._repository.switch_branch("staging-port", create=True)
        yield from self._run_capkit(
            "new", "staging-port", "--text", _RULE, "--prompt", _RULE_PROMPT, "--contains", "8443"
        )
        yield from self._run_capkit("admit", "staging-port")
        yield DemoStep("remark", "On the pull request, the gate ignores the author's results and runs its own replay.")
        yield from self._run_capkit("gate", "--base", "main")
        self._repository.switch_branch("main")
        self._repository.fast_forward("staging-port")

    def _gate_invalid_rules(self) -> DemoSteps:
        self._repository.switch_branch("more-rules", create=True)
        self._write_file("capabilities/clean-code/CAPABILITY.md", _INEFFECTIVE_RULE)
        self._write_file("capabilities/clean-code/guards/main.yaml", _INEFFECTIVE_GUARD)
        self._write_file("capabilities/be-brief/CAPABILITY.md", _UNGUARDED_RULE)
        self._repository.commit_all("Add two rules")
        yield DemoStep("remark", "A branch adds clean-code, with a guard, and be-brief, with none. It skips the hooks.")
        yield from self._run_capkit("gate", "--base", "main", expected_exit_code=1)
        self._repository.switch_branch("main")

    def _tamper_with_ledger(self) -> DemoSteps:
        entry = next(
            file for file in (self.root / LEDGER_DIRECTORY).iterdir() if b"sample review 2" in file.read_bytes()
        )
        original = entry.read_bytes()
        entry.write_bytes(original.replace(b"sample review 2", b"sample review 9"))
        yield DemoStep(
            "remark", 'In the entry that admitted staging-port, "sample review 2" becomes "sample review 9".'
        )
        yield from self._run_capkit("verify", expected_exit_code=1)
        entry.write_bytes(original)

    def _show_history(self) -> DemoSteps:
        command, output = self._repository.show_history("capabilities/staging-port")
        yield DemoStep("command", shlex.join(command))
        yield DemoStep("output", output)

    def _import_and_audit(self) -> DemoSteps:
        self._write_file("AGENTS.md", "\n\n".join([*_OLD_RULES, self._read_file("AGENTS.md")]))
        self._repository.commit_all("Add instructions that were written for an older model")
        yield from self._run_capkit("import")
        for contract_path in (self.root / CAPABILITIES_DIRECTORY).glob(f"*/{CONTRACT_FILE}"):
            for rule, (prompt, answer) in _OLD_RULES.items():
                if rule in self._read_file(contract_path):
                    self._write_file(
                        contract_path.parent / GUARDS_DIRECTORY / "main.yaml", _GUARD_TEMPLATE.format(prompt, answer)
                    )
        self._write_file(CONFIG_FILE, self._read_file(CONFIG_FILE) + "policy:\n  local_retires: true\n")
        yield DemoStep("remark", "Each imported rule gets a guard, and capkit.yaml lets the local model retire rules.")
        yield from self._run_capkit("configure", "--reason", "Only a demo")
        yield from self._run_capkit("audit", "--apply")
        yield from self._run_capkit("list")

    def _run_capkit(self, *arguments: str, expected_exit_code: int = 0) -> DemoSteps:
        yield DemoStep("command", shlex.join(["capkit", *arguments]))
        # Standard error is inherited, so that the download and the trials show their progress.
        process = subprocess.run(
            [sys.executable, "-m", "capkit", *arguments],
            cwd=self.root,
            env={name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        yield DemoStep("output", process.stdout.decode(errors="replace"), process.returncode)
        if process.returncode != expected_exit_code:
            problem = f"`capkit {arguments[0]}` exited with status {process.returncode}, expected {expected_exit_code}"
            fix = f"follow the message above, or retry, since model answers vary. The repository is {self.root}"
            raise UndecidedError("demo-stopped", problem, fix)

    @property
    def _repository(self) -> TemporaryRepository:
        return TemporaryRepository(self.root, self._environment)

    def _read_file(self, path: str | Path) -> str:
        return (self.root / path).read_text(encoding="utf-8")

    def _write_file(self, path: str | Path, text: str) -> None:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text, encoding="utf-8")
