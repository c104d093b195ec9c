import os
from pathlib import Path

import pytest

from capkit.errors import CapkitError
from tests.support.instruction_files import add_rule
from tests.support.ledgers import clone_project, list_verify_rules, record_note
from tests.support.project import Project


def test_init_creates_one_commit_and_external_key(git_repository, home):
    output = git_repository.run_capkit("init", "--no-hooks", status=0).stdout
    key = Path(git_repository.run_git("config", "capkit.signingKey"))

    assert key.is_relative_to(home) and str(key) in output
    assert os.name == "nt" or key.stat().st_mode & 0o077 == 0
    assert "for trying capkit" in output
    assert git_repository.run_git("rev-list", "--count", "HEAD") == "2"
    assert not git_repository.run_git("status", "--porcelain")
    assert git_repository.snapshot().ledger.entries[0].body["config"] == git_repository.snapshot().config.digest


def test_init_rerun_or_clone_commits_nothing(project):
    other, head = clone_project(project), project.run_git("rev-parse", "HEAD")
    for clone in (project, other):
        report = clone.run_capkit("init", "--no-hooks", "--json", status=0).json
        assert (report["created"], report["made_key"], report["roles"]) == (
            False,
            False,
            ["receipts", "admit", "admin"],
        )
        assert (clone.run_git("rev-parse", "HEAD"), clone.run_git("status", "--porcelain")) == (head, "")


def test_init_other_agent_is_refused(project):
    assert project.run_capkit("init", "--agent", "codex", "--json", status=2).rules == {"already-configured"}


def test_init_unborn_branch_preserves_index(tmp_path):
    empty = Project(tmp_path)
    empty.run_git("init", "-q")
    empty.write("first.txt", "Mine.\n")
    empty.run_git("add", "first.txt")
    empty.run_capkit("init", "--no-hooks", status=0)
    assert empty.run_git("status", "--porcelain") == "A  first.txt"
    assert not list_verify_rules(empty)


def test_init_detached_head_in_subdirectory_succeeds(git_repository):
    git_repository.run_git("switch", "-q", "--detach")
    (git_repository.root / "src").mkdir()
    Project(git_repository.root / "src").run_capkit("init", "--no-hooks", status=0)
    assert git_repository.run_git("rev-list", "--count", "main..HEAD") == "1"
    assert not list_verify_rules(git_repository)


def test_init_without_identity_writes_nothing(git_repository, home):
    (home / ".gitconfig").unlink()
    assert "user.email" in git_repository.run_capkit("init", status=2, rule="no-identity").stderr
    assert not git_repository.run_git("status", "--porcelain") and not list(home.iterdir())


def test_init_preserves_existing_and_uncommitted_text(git_repository):
    git_repository.write(".gitattributes", "*.png binary")
    git_repository.write("AGENTS.md", "Be kind.\n")
    git_repository.commit()
    git_repository.write(".gitattributes", "*.png binary\r\n*.zip binary\r\n")

    git_repository.run_capkit("init", "--no-hooks", status=0)

    assert git_repository.run_git("show", "HEAD:.gitattributes").startswith("*.png binary\n/ledger/** -text\n")
    assert git_repository.read(".gitattributes").startswith("*.png binary\r\n*.zip binary\r\n/ledger/** -text\r\n")
    assert "Be kind.\n" in git_repository.read("AGENTS.md")


def test_init_no_commit_is_included_in_next_decision(git_repository):
    git_repository.run_capkit("init", "--no-hooks", "--no-commit", status=0)
    assert git_repository.run_git("rev-list", "--count", "HEAD") == "1"
    record_note(git_repository)
    assert not git_repository.run_git("status", "--porcelain")
    assert not list_verify_rules(clone_project(git_repository))


@pytest.mark.parametrize(
    ("path", "text", "rule"),
    [("ledger/accounts.py", "x = 1\n", "ledger-in-use"), (".gitignore", "ledger/\n", "ignored")],
)
def test_init_unavailable_ledger_path_is_refused(git_repository, path, text, rule):
    git_repository.write(path, text)
    assert git_repository.run_capkit("init", "--json", status=1).rules == {rule}


@pytest.mark.parametrize(
    ("option", "value", "rule"),
    [("--agent", "claud", "bad-agent"), ("--key", "absent", "bad-key"), ("--key", "README.md", "bad-key")],
)
def test_init_invalid_option_writes_nothing(git_repository, option, value, rule):
    git_repository.run_capkit("init", option, value, status=2, rule=rule)
    assert not git_repository.run_git("status", "--porcelain")


def test_init_agent_spec_is_quoted_in_yaml(git_repository):
    spec = "command:run --say 'a: b' # {x}"
    git_repository.run_capkit("init", "--no-hooks", "--agent", spec, status=0)
    assert git_repository.snapshot().config.agents == (spec,)


def test_init_in_home_directory_ignores_key(home):
    dotfiles = Project(home)
    dotfiles.run_git("init", "-q")
    dotfiles.run_capkit("init", "--no-hooks", status=0)
    assert dotfiles.run_git("status", "--porcelain") == "?? .gitconfig"


def test_first_rule_for_ignored_instruction_file_is_refused(git_repository):
    git_repository.write(".gitignore", "CLAUDE.md\n")
    git_repository.commit()
    git_repository.write("CLAUDE.md", "My private notes.\n")

    git_repository.run_capkit("init", "--agent", "claude-code", status=0)

    with pytest.raises(CapkitError) as refusal:
        add_rule(git_repository, "tests", "Run the tests.")

    assert [finding.rule for finding in refusal.value.findings] == ["in-the-way"]
    assert (
        git_repository.run_git("status", "--porcelain", "--untracked-files=no"),
        git_repository.read("CLAUDE.md"),
    ) == (
        "",
        "My private notes.\n",
    )
