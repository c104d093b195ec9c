import pytest

from capkit.grading.derivation import derive_checks
from capkit.grading.shell import parse_shell

TEST_BEFORE_FINISHING = "- Run `make test` before finishing.\n"


@pytest.mark.parametrize("ending", [(), ("agent: Editing", "user: [Request interrupted by user]")])
def test_scan_unfinished_session_without_required_command_is_unknown(commit_at, record_session, scan, ending):
    commit_at("2025-01-01", {"AGENTS.md": TEST_BEFORE_FINISHING + "- Run `make lint` before `git commit`.\n"})
    record_session("one", "edit: src/app.py", "run: git commit -m x", *ending)

    before_finishing, before_commit = scan()["rules"]

    assert (before_finishing["violated"], before_finishing["unknown"]) == (0, 1)
    assert before_commit["violated"] == 1


def test_scan_finished_session_without_required_command_reports_last_event(
    git_repository, commit_at, record_session, scan
):
    commit_at("2025-01-01", {"AGENTS.md": TEST_BEFORE_FINISHING})
    path = record_session("one", "edit: src/app.py", "agent: Done")

    (violation,) = scan()["rules"][0]["violations"]

    assert violation["source"].endswith("one.jsonl:4")
    assert "no command matches `make test`" in git_repository.run_capkit("scan", path, status=0).stdout


def test_scan_ignored_instruction_file_lists_its_rules(git_repository, commit_at, record_session, scan):
    commit_at("2025-01-01", {".gitignore": "CLAUDE.local.md\nvendor/\n"})
    git_repository.write("CLAUDE.local.md", "- Never run `git stash`.\n")
    git_repository.write("vendor/CLAUDE.md", "- Never run `find`.\n")
    record_session("one", "run: git stash")

    (rule,) = scan()["rules"]

    assert (rule["file"], rule["violated"], list(rule["agent_tokens"])) == ("CLAUDE.local.md", 1, ["claude-code"])


def test_scan_output_to_instruction_file_without_rules_is_refused(git_repository, commit_at):
    commit_at("2025-01-01", {"CLAUDE.md": "@AGENTS.md\n", "AGENTS.md": TEST_BEFORE_FINISHING})

    result = git_repository.run_capkit("scan", "--output", "CLAUDE.md", "--json", status=2)

    assert "in-the-way" in result.stdout
    assert (git_repository.root / "CLAUDE.md").read_text() == "@AGENTS.md\n"


def test_scan_secret_in_derived_check_is_redacted(git_repository, commit_at, session_directory, scan):
    token = "ghp_" + "a8Kd93LmQx7Zp2Rt5Vw1Yb4Nc6Hf0Jg3Se9U"
    commit_at("2025-01-01", {"AGENTS.md": f"- Never run `gh auth login {token}`.\n"})

    assert scan()["rules"][0]["checks"][0]["expect"] == [{"not": {"command": "gh auth login [secret]"}}]
    assert token not in git_repository.run_capkit("scan", session_directory, "--all", status=0).stdout


@pytest.mark.parametrize(
    "text",
    [
        "The following commands are banned: `git stash`, `find`.",
        "Never run any of these commands: `git stash`, `find`.",
        "Commands to avoid at all costs:\n- `git stash`\n- `find`",
        "Neither `git stash` nor `find` may be used.",
        "Do NOT, under any circumstances, run `git stash` or `find`.",
        "| Command | Policy |\n|---|---|\n| `git stash` | Never |\n| `find` | Forbidden |\n| `rg` | Allowed |",
        "| Command | Allowed? |\n|---|---|\n| `git stash` | No |\n| `find` | Never |\n| `rg` | Yes |",
    ],
)
def test_derive_checks_list_of_prohibitions_forbids_each_command(text):
    checks = [(check.kind, check.value) for derived in derive_checks(text) for check in derived.expect]

    assert checks == [("not", {"command": "git stash"}), ("not", {"command": "find"})]


@pytest.mark.parametrize(
    "text",
    [
        "Before you run `git commit`, be sure that you have run `make lint`.",
        "| When | What to run |\n|---|---|\n| Before committing | `make lint` |",
    ],
)
def test_derive_checks_ordering_requires_earlier_command(text):
    (derived,) = derive_checks(text)

    assert [check.value for check in derived.expect] == [{"matches": "make lint", "before": "git commit"}]


@pytest.mark.parametrize(
    "text",
    [
        "| Command | Needs approval |\n|---|---|\n| `git stash` | Never |",
        "| Command | Policy | Notes |\n|---|---|---|\n| `git stash` | Forbidden | Unless asked |",
    ],
)
def test_derive_checks_table_without_unconditional_prohibition_returns_nothing(text):
    assert derive_checks(text) == []


@pytest.mark.parametrize("text", ["mise exec -- go test", "mise x go@1.24 -- go test", "env -S 'go test'"])
def test_parse_shell_wrapper_yields_wrapped_command(text):
    assert parse_shell(text).commands[-1].words == ("go", "test")
