"""The commands and hooks, on libraries of 10 and 1,000, with the cache as the command before left it."""

import json
import shlex
import shutil
from pathlib import Path

from benchmarks.speed.projects import create_library, stub_agent, write_skills
from benchmarks.speed.stopwatch import CAPKIT, Timing, print_header, print_row, run_program, time_program

SIZES = (10, 1000)
TASK = "write a welcome email sequence for new users"

_READ_ONLY_COMMANDS = (
    *("--help", "completion bash", "check", "hook pre-commit", "build --check", "verify", "list", "show skill-5"),
    *("log", "graph", "inbox", "route TASK", "policy skill-5", "policy review", "reverify", "trials", "keys list"),
    *("report --output ../report.html", "ci needs"),
)
# These exit with a non-zero status when they report findings.
_COMMANDS_WITH_FINDINGS = ("merge skill-5", "audit --offline", "doctor")
_EASY_SCOPE = "{counterexamples: 0, failure_modes: 0, signers: 1, permission_review: false}"
_DRAFT_ANSWER = {
    "text": "Test with `make check`.",
    "prompt": "How do I test?",
    "contains": "make check",
    "other_prompt": "What is two and two, in words?",
    "other_contains": "two",
}


def run_benchmark(corpus: Path) -> None:
    print_header("Command", *(f"{size:,}: {clock} s" for size in SIZES for clock in ("wall", "CPU")))
    with stub_agent() as stub:
        columns = [_CommandTimer(corpus, size, stub).time_all() for size in SIZES]
    for title in columns[0]:
        cells = (f"{seconds:.2f}" for column in columns for seconds in (column[title].wall, column[title].cpu))
        print_row(f"`{title}`", *cells)


class _CommandTimer:
    """Every command in one copy of a library. Those that write run once, and each prepares the next."""

    def __init__(self, corpus: Path, size: int, stub) -> None:
        self.corpus, self.size, self.stub = corpus, size, stub
        self.source = create_library(corpus, size, 3 * size)
        self.root = shutil.copytree(self.source, Path.home() / f"used-{size}")
        self.timings: dict[str, Timing] = {}

    def time_all(self) -> dict[str, Timing]:
        self.run_git("update-index --refresh")
        for stage in (
            self.time_read_only,
            self.time_admission,
            self.time_maintenance,
            self.time_sharing,
            self.time_motif,
            self.time_setup,
        ):
            stage()
        return self.timings

    def time_command(self, line: str, *, title: str = "", runs: int | None = 1, **options) -> None:
        words = shlex.split(line)
        title = title or " ".join(words[:2] if runs is None or words[0] in ("hook", "keys", "ledger") else words[:1])
        arguments = [TASK if word == "TASK" else word for word in words]
        self.timings[title] = time_program(self.root, CAPKIT, *arguments, runs=runs, **options)

    def run_capkit(self, line: str) -> str:
        return run_program(self.root, CAPKIT, *shlex.split(line))

    def run_git(self, line: str) -> str:
        return run_program(self.root, "git", *shlex.split(line))

    def edit_file(self, path: str, old: str, new: str) -> None:
        (self.root / path).write_text((self.root / path).read_text().replace(old, new, 1))

    def time_read_only(self) -> None:
        self.run_capkit(f"route '{TASK}'")
        for line in _READ_ONLY_COMMANDS:
            self.time_command(line, runs=None)
        self.time_command("route --hook", runs=None, stdin=json.dumps({"prompt": TASK}))
        for line in _COMMANDS_WITH_FINDINGS:
            self.time_command(line, runs=None, exits=(0, 1, 3))

    def time_admission(self) -> None:
        self.run_git("switch -qc lesson")
        self.run_capkit(
            "observe 'Ran pytest, not make check' --kind correction --source 'review 1' --pattern run-tests"
        )
        self.time_command("observe 'Ran tox, not make check' --kind correction --source 'review 2' --pattern run-tests")
        usual, self.stub.reply = self.stub.reply, lambda _: json.dumps(_DRAFT_ANSWER)
        self.time_command("draft run-tests")
        self.stub.reply = usual
        self.time_command(
            "new run-tests --text 'Test with `make check`.' --prompt 'How do I test?' --contains 'make check'"
        )
        self.time_command("test run-tests")
        self.time_command("test run-tests --agent 'command:cat AGENTS.md'", title="test --agent command:")
        self.time_command("propose run-tests --no-push")
        self.time_command("admit run-tests")
        self.time_command("gate --base main")
        head, base = self.run_git("rev-parse HEAD main").split()
        self.time_command("hook pre-push", stdin=f"refs/heads/lesson {head} refs/heads/main {base}\n")
        self.run_git("switch -qC main")
        self.time_command("hook pre-receive", stdin=f"{base} {head} refs/heads/main\n")

    def time_maintenance(self) -> None:
        self.time_command("audit run-tests", title="audit ID", exits=(0, 1, 3))
        self.edit_file("capabilities/run-tests/CAPABILITY.md", "\nTest with", "\nUse")
        self.time_command("amend run-tests --reason Shorter")
        self.time_command("waive run-tests --reason Outage")
        self.time_command("quarantine run-tests --reason Reworked")
        self.time_command("reverify run-tests", title="reverify ID")
        self.time_command("retire run-tests --reason Gone")
        self.time_command("restore run-tests")
        (self.root.parent / "tasks.csv").write_text("family,baseline,direct\n" + "migration,100,60\n" * self.size)
        self.time_command("record ../tasks.csv")
        self.edit_file(
            "capkit.yaml", "format: 1\n", f"format: 1\npolicy: {{scopes: {{organization: {_EASY_SCOPE}}}}}\n"
        )
        self.time_command("configure --reason Easier")
        self.time_command("keys rotate")

    def time_sharing(self) -> None:
        self.edit_file("capabilities/run-tests/CAPABILITY.md", "\nUse", "\nRun")
        self.run_capkit("amend run-tests --reason Plainer")
        self.time_command("ledger undo run-tests --reason Worse")
        self.time_command("promote run-tests --to organization")
        library_root, commit = self.root, self.run_git("rev-parse HEAD").strip()
        self.root = shutil.copytree(self.source, self.root.with_name(f"adopting-{self.size}"))
        self.run_git("update-index --refresh")
        self.time_command(f"adopt {library_root} run-tests --commit {commit}")
        key = self.root.with_name(f"reviewer-{self.size}")
        run_program(self.root, "ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key)
        self.run_capkit(f"keys add {key}.pub --name reviewer@example.com --role admit")
        self.run_capkit(f"keys use {key}")
        self.time_command("approve skill-5")

    def time_motif(self) -> None:
        self.run_capkit("run --install invoice-mismatch")
        # It stops to ask a person.
        self.time_command("run invoice-mismatch --try --allow write-books", exits=(3,))

    def time_setup(self) -> None:
        self.root = self.root.with_name(f"new-{self.size}")
        write_skills(self.corpus, self.root / ".claude" / "skills", self.size)
        for line in ("init -qb main", "add -A", "commit -qm Start"):
            self.run_git(line)
        self.time_command("init --agent openai:stub")
        self.time_command("import")
