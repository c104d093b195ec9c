"""Keeps a repository written by this release: `python -m tests.compatibility.write_fixture`.

Run it once for each release. What an earlier release wrote is never changed.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from capkit import __version__
from capkit.ledger.entry import REQUIRED_ROLES
from capkit.motif_runtime.autonomy import REQUIRED_CLEAN_RUNS
from tests.compatibility.readings import RELEASES, read_all_outputs
from tests.support.command_list import AGENT
from tests.support.motifs import approve_step, resume_motif, start_motif, write_motif
from tests.support.project import Project, use_home
from tests.support.rules import set_policy

REASON = ("--reason", "For the fixture")
# A clone makes these for itself.
REGENERATED_FILES = ("cache", "*lock", "report.html")
SKILL = "---\nname: release\ndescription: Cut a release\n---\nTag it, then run scripts/ship.sh.\n"
TRANSCRIPT = [
    {"role": "user", "content": "Install the packages."},
    {"role": "assistant", "content": "I ran npm install."},
    {"role": "user", "content": "No, that's wrong. Use pnpm instead of npm."},
]


class FixtureProject(Project):
    def run_successfully(self, *arguments, **options):
        return self.run_capkit(*arguments, status=0, **options)


def initialize_project(project):
    project.write("AGENTS.md", "# Notes\n\n- Write café with its accent.\n- Keep commits small.\n")
    project.write(".claude/skills/release/SKILL.md", SKILL)
    project.write(".claude/skills/release/scripts/ship.sh", "echo shipped\n")
    project.commit()
    project.run_successfully("init", "--agent", AGENT, "--no-hooks")
    project.run_successfully("import")
    project.write("capkit.yaml", project.read("capkit.yaml") + "  - cursor\n")
    set_policy(project, second_person="false", max_cost=10)


def record_decisions(project):
    for source in ("CI run 41", "pull request 7"):
        project.run_successfully(
            "observe", "Ran pytest", "--kind", "failed-check", "--source", source, "--pattern", "tests"
        )
    project.run_successfully("inbox", "publish")
    project.admit_rule("tests", "Always run the tests with `make check`.", "make check", receipts=0)
    project.write_rule("tests", "Run the tests with `make check`.", "make check", receipts=0)
    project.run_successfully("amend", "tests", *REASON)
    project.run_successfully("ledger", "undo", "tests", *REASON)
    project.run_successfully("quarantine", "tests", *REASON)
    project.run_successfully("reverify", "tests")
    project.run_successfully("waive", "tests", *REASON)
    for name in ("retired", "quarantined"):
        project.admit_rule(name, f"Say {name}-word.", f"{name}-word")
    project.run_successfully("retire", "retired", *REASON)
    project.run_successfully("quarantine", "quarantined", *REASON)
    project.admit_rule("old-port", "Staging listens on 8443.", "8443")
    project.write_rule("port", "Staging is at localhost:8443.", "8443", contract="supersedes: [old-port]\n")
    project.run_successfully("merge", "--apply", "port")


def run_motif(project):
    write_motif(project)
    project.run_successfully("admit", "tally")
    for _ in range(REQUIRED_CLEAN_RUNS["assisted"]):
        resume_motif(project, approve_step(project, start_motif(project), 0), "--accept", status=0)
    (project.root / "effects.log").unlink()
    project.run_successfully("autonomy", "tally", "--raise", *REASON)


def change_keys(project):
    def generate_key():
        return project.run_successfully("keys", "new", "--json").json

    first = project.run_git("config", "capkit.signingKey")
    reviewer = generate_key()
    project.run_successfully("keys", "use", first)
    project.run_successfully(
        "keys", "add", reviewer["key"] + ".pub", "--name", "reviewer@example.com", "--role", "admit"
    )
    project.run_successfully("keys", "use", reviewer["key"])
    project.run_git("config", "user.email", "reviewer@example.com")
    project.run_successfully("approve", "port")
    project.run_git("config", "--unset", "user.email")
    project.run_successfully("keys", "use", first)
    project.run_successfully("keys", "remove", "reviewer@example.com", *REASON)
    project.run_successfully("keys", "rotate")
    project.run_successfully("ledger", "recover", *REASON)


def acknowledge_lost_entry(project):
    project.run_successfully("waive", "port", *REASON)
    project.run_successfully("verify")
    lost = project.snapshot().ledger.entries[-1]
    project.run_git("reset", "-q", "--hard", "HEAD~1")
    project.run_successfully("ledger", "acknowledge", lost.id[:12], *REASON)


def fill_local_stores(project):
    rows = "".join(f"invoices,10,{direct},0,0,0\n" for direct in (8, 6, 5, 4, 3, 3))
    project.run_successfully("record", "-", stdin=f"family,baseline,direct,labour,maintenance,recovery\n{rows}")
    project.run_successfully("record", "--share")
    project.run_successfully(
        "observe", "Used tabs", "--kind", "correction", "--source", "review 3", "--pattern", "spaces"
    )
    project.write("chat.json", json.dumps(TRANSCRIPT))
    assert project.run_successfully("mine", "chat.json", "--json").json["receipts"]
    (project.root / "chat.json").unlink()
    project.run_successfully(
        "new", "mine", "--ephemeral", "--text", "Be brief.", "--prompt", "How?", "--contains", "brief"
    )
    project.run_successfully(
        "observe", "Wrote an essay", "--kind", "correction", "--source", "review 4", "--pattern", "mine"
    )
    project.run_successfully("promote", "mine", "--to", "personal")
    project.write_rule("candidate", "Format with `ruff format`.", "ruff format")
    project.commit()
    project.run_successfully("verify")


def save_fixture(project, directory):
    unused = REQUIRED_ROLES.keys() - {entry.operation for entry in project.snapshot().ledger.recorded}
    assert not unused, f"add a step that records {unused}"
    history = project.run_git("log", "--patch", "--format=fuller")
    directory.mkdir(parents=True)
    project.run_git("bundle", "create", "-q", directory / "repository.bundle", "HEAD", "main")
    (directory / "readings.json").write_text(json.dumps(read_all_outputs(project), indent=1) + "\n")
    shutil.copytree(
        project.repo.state_directory, directory / "local", ignore=shutil.ignore_patterns(*REGENERATED_FILES)
    )
    content = history.encode() + b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())
    for private in ("PRIVATE KEY", f"{tempfile.gettempdir()}/", str(RELEASES.parents[2])):
        assert private.encode() not in content, private


def main():
    with tempfile.TemporaryDirectory() as temporary_directory, pytest.MonkeyPatch.context() as patch:
        Path(temporary_directory, "home").mkdir()
        use_home(patch, Path(temporary_directory, "home"))
        project = FixtureProject.create(Path(temporary_directory, "project"))
        for step in (
            initialize_project,
            record_decisions,
            run_motif,
            change_keys,
            acknowledge_lost_entry,
            fill_local_stores,
        ):
            step(project)
        save_fixture(project, RELEASES / __version__)


if __name__ == "__main__":
    main()
