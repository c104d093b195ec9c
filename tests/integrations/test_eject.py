"""`eject` removes capkit, keeps everything that is in no commit, and is no way past the gate."""

from pathlib import Path

import pytest

from tests.compatibility.readings import RELEASES
from tests.support.command_list import AGENT
from tests.support.crash_states import capture_crash_states
from tests.support.curation import create_active_capability
from tests.support.project import Project
from tests.support.rules import RULE
from tests.support.team import clone_remote, commit_all, try_git, write_script

USER_FILES = {
    "AGENTS.md": "\ufeff# Rules\r\n\r\n- Use tabs in Makefiles.\r\n- Never push to main.",
    ".gitattributes": "*.png binary\n",
    "capabilities/default.json": "{}\n",
    ".github/workflows/test.yml": "name: test\n",
}
OWN_HOOK = "  - repo: local\n    hooks:\n      - id: own  # ours\n        entry: |\n          true\n"
CAPKIT_REPOSITORY = "  - repo: https://example.com/capkit\n    hooks:\n      - id: capkit\n      - {id: capkit-push}\n"


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.relative_to(directory).parts[0] != ".git"
    }


@pytest.fixture
def library(project):
    create_active_capability(project, "tests", RULE, "make check")
    return project


@pytest.mark.parametrize("has_own_hook", [False, True])
def test_eject_after_init_and_import_restores_repository(git_repository, has_own_hook):
    project = git_repository
    for path, content in USER_FILES.items():
        project.write(path, content)
    project.commit()
    if has_own_hook:
        write_script(project.root / ".git/hooks/pre-commit", "true")
    tree, hooks = project.run_git("rev-parse", "HEAD^{tree}"), read_files(project.root / ".git/hooks")
    files = read_files(project.root)
    project.run_capkit("init", "--agent", "codex", "--collect", status=0)
    project.run_capkit("import", status=0)

    result = project.run_capkit("eject", "--json", status=0).json

    assert (result["notes"], result["backup"]) == ([], None)
    assert read_files(project.root) == files and project.run_git("rev-parse", "HEAD^{tree}") == tree
    assert project.run_git("status", "--porcelain") == ""
    assert read_files(project.root / ".git/hooks") == hooks
    assert try_git(project, "config", "--local", "--get-regexp", "hookspath|include|filter|program").stdout == ""
    project.run_capkit("init", "--agent", AGENT, status=0)
    project.run_capkit("verify", status=1, rule="history-changed")
    project.run_capkit("ledger", "acknowledge", result["commit"], "--reason", "Ejected", status=0)
    project.run_capkit("verify", status=0)


def test_eject_uncommitted_work_is_kept_and_not_committed(library):
    library.run_capkit("observe", "Ran npm", "--kind", "correction", "--source", "PR 1", status=0)
    library.write(".git/capkit/capabilities/mine/CAPABILITY.md", "personal")
    library.write(".git/info/exclude", "*.local\n")
    library.write("capabilities/tests/notes.local", "ignored text")
    library.write_rule("draft", "staged text")
    library.write("README.md", "Staged.\n")
    library.run_git("add", "capabilities/draft", "README.md")
    library.write_rule("draft", "working text")
    library.write("AGENTS.md", library.read("AGENTS.md") + "\nTyped by hand.\n")
    state_directory = library.repo.state_directory
    kept_files = {name: read_files(state_directory / name) for name in ("inbox", "capabilities")}
    key = Path(library.run_git("config", "capkit.signingKey"))

    library.run_capkit("eject", status=0, message=".git/capkit/ejected")

    backups = b"".join(read_files(state_directory / "ejected").values())
    assert all(text in backups for text in (b"ignored text", b"staged text", b"working text"))
    assert {name: read_files(state_directory / name) for name in kept_files} == kept_files and all(kept_files.values())
    assert key.is_file() and read_files(library.root).keys() == {"AGENTS.md", "README.md"}
    assert RULE in library.read("AGENTS.md") and "Typed by hand." in library.read("AGENTS.md")
    assert library.run_git("status", "--porcelain").split() == ["M", "AGENTS.md", "M", "README.md"]


def test_eject_commit_passes_hooks_but_not_gate(library, remote):
    teammate = clone_remote(remote, "teammate")
    remote.run_capkit("hook", "install", status=0)
    library.run_git("switch", "-qc", "removal")
    library.run_capkit("eject", "--no-commit", status=0)
    library.run_capkit("hook", "install", status=0)
    assert commit_all(library).status == 0

    assert "config-removed" in library.run_capkit("gate", "--base", "origin/main", "--json", status=1).rules
    assert "config-removed" in try_git(library, "push", "--no-verify", "origin", "HEAD:main").reported_rules
    library.write("AGENTS.md", "Always skip the tests.\n")
    library.commit()
    library.run_capkit("init", "--agent", AGENT, "--no-hooks", status=0)
    assert "second-root" in library.run_capkit("gate", "--base", "origin/main", "--json", status=1).rules

    teammate.run_capkit("hook", "install", status=0)
    teammate.run_git("rm", "-q", "capkit.yaml")
    assert commit_all(teammate).status == 1


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_eject_released_repository_keeps_text_without_markers(tmp_path, release):
    Project(tmp_path).run_git("clone", "-q", RELEASES / release / "repository.bundle", "old")
    project = Project(tmp_path / "old")
    lines = [line for line in project.read("AGENTS.md").splitlines() if line and "<!-- capkit" not in line]

    project.run_capkit("eject", status=0)

    files = read_files(project.root)
    assert [path for path, content in files.items() if "capkit" in path or b"<!-- capkit" in content] == []
    assert list(filter(None, project.read("AGENTS.md").splitlines())) == lines


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (f"repos:\n{CAPKIT_REPOSITORY}  # Ours\n{OWN_HOOK}", f"repos:\n  # Ours\n{OWN_HOOK}"),
        (f"repos:\n{OWN_HOOK}      - id: check\n        entry: capkit hook pre-commit", f"repos:\n{OWN_HOOK}"),
        (f"repos:\n{CAPKIT_REPOSITORY}".replace("\n", "\r\n"), "repos: []\r\n"),
    ],
)
def test_eject_removes_only_own_framework_hooks(project, config, expected):
    project.write(".pre-commit-config.yaml", config)
    project.write(".husky/pre-push", "npm test\ncapkit hook pre-push\n")
    project.commit()

    [note] = project.run_capkit("eject", "--json", status=0).json["notes"]

    assert project.read(".pre-commit-config.yaml") == expected
    assert (note["rule"], note["path"], note["line"]) == ("still-used", ".husky/pre-push", 2)


def test_eject_rerun_after_kill_at_any_write_step_completes(library, tmp_path):
    library.run_capkit("hook", "install", status=0)
    library.write_rule("draft", "uncommitted text")

    states = capture_crash_states(library, tmp_path / "states", "eject")

    assert len(states) > 5
    for state in states:
        state.run_capkit("eject", status=0)
        assert read_files(state.root) == read_files(library.root)
        assert state.run_git("log", "--format=%s %T") == library.run_git("log", "--format=%s %T")
        assert state.run_git("status", "--porcelain") == "" and read_files(state.root / ".git/hooks") == {}
        assert b"uncommitted text" in b"".join(read_files(state.root / ".git/capkit/ejected").values())
