import subprocess

import pytest

from capkit.instructions.lint import check_generated_files
from tests.support.instruction_files import add_rule, create_symlink, set_targets

RULE = "Run the tests with `make check`."
SKILL = ".agents/skills/release"


def list_rule_ids(findings):
    return [finding.rule for finding in findings]


def add_skill(project):
    project.write("capabilities/release/scripts/cut.sh", "echo cut\n")
    (project.root / "capabilities/release/scripts/cut.sh").chmod(0o755)
    add_rule(project, "release", "Run scripts/cut.sh.", contract="load: on-demand\n")


def test_build_writes_only_the_rules(project):
    assert not (project.root / "AGENTS.md").exists()

    add_rule(project, "run-tests", RULE)
    add_rule(project, "no-push", "Never push.")

    assert project.read("AGENTS.md") in (f"{RULE}\n\nNever push.\n", f"Never push.\n\n{RULE}\n")


@pytest.mark.parametrize(
    "original",
    [b"# Notes\n\nBe kind.\n", b"\xef\xbb\xbf# Notes\r\nBe kind.\r\n", b"No newline", b"a\r\nb\nc\n", b"caf\xe9\n\n\n"],
)
def test_build_preserves_handwritten_bytes(project, original):
    project.write("AGENTS.md", original)
    project.commit()

    add_rule(project, "run-tests", RULE)
    built = (project.root / "AGENTS.md").read_bytes()

    assert built.startswith(original.rstrip())
    assert (b"\n\r\n" if b"\r\n" in original else b"\n\n") + RULE.encode() in built
    assert project.run_capkit("build", "--json", status=0).json["written"] == []
    project.run_capkit("retire", "run-tests", "--reason", "Done", status=0)
    assert (project.root / "AGENTS.md").read_bytes() == original


def test_build_manual_edit_is_refused_and_force_backs_up(project):
    add_rule(project, "run-tests", RULE)
    clean = project.read("AGENTS.md")
    edited = f"Never push.\n\n{clean.replace('check', 'test')}"
    project.write("AGENTS.md", edited)

    refused = project.run_capkit("build", "--json", status=1).json["findings"]

    assert [(f["path"], f["rule"]) for f in refused] == [("AGENTS.md", "hand-edit")]
    assert edited.split("\n")[refused[0]["line"] - 1] == RULE.replace("check", "test")
    assert project.read("AGENTS.md") == edited
    note = project.run_capkit("build", "--force", "--json", status=0).json["notes"][0]
    assert project.read("AGENTS.md") == f"Never push.\n\n{clean}"
    assert project.read(note["fix"].rpartition(" is ")[2]) == edited


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (f"{RULE} Never push.\n", "hand-edit"),
        (f"~~{RULE}~~\n", "hand-edit"),
        ("Never push.\n", "hand-edit"),
        (f"<!--\n{RULE}\n-->\n", "hand-edit"),
        (f"```\n{RULE}\n```\n", "hand-edit"),
    ],
)
def test_build_changed_or_disabled_rule_is_refused(project, text, rule):
    add_rule(project, "run-tests", RULE)
    project.write("AGENTS.md", text)

    assert project.run_capkit("build", "--json", status=1).rules == {rule}
    assert list_rule_ids(check_generated_files(project.snapshot(), strict=False)) == [rule]
    assert project.read("AGENTS.md") == text
    project.commit()
    assert list_rule_ids(check_generated_files(project.snapshot(), strict=False)) in (["hand-edit"], ["stale-build"])


def test_check_generated_files_edit_may_lag_unless_strict(project):
    add_rule(project, "run-tests", RULE)
    project.write_rule("run-tests", "Run `make test`.", "yes")

    assert check_generated_files(project.snapshot(), strict=False) == []
    assert project.run_capkit("build", "--check", "--json", status=1).rules == {"stale-build"}
    project.run_capkit("build", status=0)
    assert "Run `make test`." in project.read("AGENTS.md")
    project.run_capkit("build", "--check", status=0)


def test_build_replaces_each_earlier_version(project):
    add_rule(project, "run-tests", f"{RULE}\nNever push.")

    # Uncommitted, committed without a build, and reverted.
    for text, is_committed in (("Use tabs.", False), ("Ask first.", False), (RULE, True), ("Be brief.", False)):
        project.write_rule("run-tests", text, "yes")
        if is_committed:
            project.run_git("checkout", "AGENTS.md")
            project.commit()
        project.run_capkit("build", status=0)
        assert project.read("AGENTS.md") == f"{text}\n"


def test_build_force_backs_up_unrecorded_text(project):
    add_rule(project, "run-tests", RULE)
    project.run_git("rm", "-rq", "capabilities/run-tests")

    assert project.run_capkit("build", "--json", status=1).rules == {"unrecorded-text"}
    note = project.run_capkit("build", "--force", "--json", status=0).json["notes"][0]

    assert RULE in project.read(note["fix"].rpartition(" is ")[2])


def test_retire_skill_removes_only_generated_copies(project):
    add_skill(project)

    assert project.run_git("ls-files", "--format=%(objectmode) %(path)", SKILL).split("\n") == [
        f"100644 {SKILL}/SKILL.md",
        f"100755 {SKILL}/scripts/cut.sh",
    ]
    project.write(f"{SKILL}/mine.txt", "Mine.\n")
    project.run_capkit("retire", "release", "--reason", "Done", status=0)
    assert [file.name for file in (project.root / SKILL).rglob("*")] == ["mine.txt"]


@pytest.mark.parametrize(("file", "old"), [("scripts/cut.sh", "cut"), ("SKILL.md", "Follow release")])
def test_build_edited_copy_or_front_matter_is_refused(project, file, old):
    add_skill(project)
    project.write(f"{SKILL}/{file}", project.read(f"{SKILL}/{file}").replace(old, "mine"))

    assert project.run_capkit("build", "--json", status=1).rules == {"hand-edit"}


@pytest.mark.parametrize("ignored", [False, True])
def test_build_existing_handwritten_file_is_refused(project, ignored):
    add_skill(project)
    set_targets(project, "agents-md", "claude-code")
    project.write(".gitignore", ".claude/\n" if ignored else "")
    project.write(".claude/skills/release/SKILL.md", "Mine.\n")

    assert project.run_capkit("build", "--json", status=1).rules == {"in-the-way"}
    assert project.read(".claude/skills/release/SKILL.md") == "Mine.\n"
    assert not (project.root / "CLAUDE.md").exists()


def test_build_symlink_outside_repository_is_refused(project, tmp_path):
    add_rule(project, "run-tests", RULE)
    (tmp_path / "outside.md").write_text("Outside.\n")
    create_symlink(project, "AGENTS.md", "../outside.md")

    assert project.run_capkit("build", "--force", "--json", status=1).rules == {"unsafe-path"}
    assert (tmp_path / "outside.md").read_text() == "Outside.\n"


def test_build_symlinked_files_are_written_once(project):
    add_rule(project, "run-tests", RULE)
    add_skill(project)
    create_symlink(project, "CLAUDE.md", "AGENTS.md")
    create_symlink(project, "GEMINI.md", "CLAUDE.md")
    create_symlink(project, ".claude/skills", "../.agents/skills")
    set_targets(project, "agents-md", "claude-code", "gemini")

    assert project.run_capkit("build", "--json", status=0).json["written"] == []
    assert project.read("CLAUDE.md").count(RULE) == 1


def test_build_autocrlf_checkout_keeps_line_endings(project):
    add_rule(project, "run-tests", RULE)
    project.run_git("config", "core.autocrlf", "true")
    (project.root / "AGENTS.md").unlink()
    project.run_git("checkout", "AGENTS.md")

    add_rule(project, "other", "Never push.")

    assert project.read("AGENTS.md").count("\n") == project.read("AGENTS.md").count("\r\n")
    assert project.run_git("status", "--porcelain") == ""


def merge_branch(project, style, branch):
    command = ["git", "-c", f"merge.conflictStyle={style}", "merge", "--no-edit", branch]
    return subprocess.run(command, cwd=project.root, capture_output=True).returncode


@pytest.mark.parametrize("style", ["merge", "diff3", "zdiff3"])
def test_build_resolves_only_generated_conflicts(project, style):
    project.write("AGENTS.md", "Greeting\nOne\nTwo\nThree\nFour\nFive\n")
    project.commit()
    project.run_git("branch", "other")
    for branch in ("main", "other"):
        project.run_git("checkout", branch)
        project.write("AGENTS.md", project.read("AGENTS.md").replace("Greeting", f"Hello from {branch}"))
        project.commit()
        add_rule(project, f"rule-{branch}", f"Rule of {branch}.")
    assert merge_branch(project, style, "main") == 1
    assert project.read("AGENTS.md").count("<<<<<<<") > 1

    notes = project.run_capkit("build", "--json", status=0).json["notes"]

    hand_written, _, generated = project.read("AGENTS.md").partition("Five\n")
    assert [(note["rule"], note["line"]) for note in notes] == [("merge-conflict", 1)]
    assert hand_written.startswith("<<<<<<< HEAD\nHello from other\n")
    assert sorted(filter(None, generated.split("\n"))) == ["Rule of main.", "Rule of other."]


@pytest.mark.parametrize("style", ["merge", "diff3"])
def test_build_resolves_conflicting_skill_edits(project, style):
    add_skill(project)
    project.run_git("branch", "other")
    for branch in ("main", "other"):
        project.run_git("checkout", branch)
        project.write("capabilities/release/scripts/cut.sh", f"echo {branch}\n")
        contract = project.read("capabilities/release/CAPABILITY.md")
        project.write("capabilities/release/CAPABILITY.md", contract.replace("Run", branch).replace("Follow", branch))
        project.run_capkit("build", status=0)
        project.commit()
    assert merge_branch(project, style, "main") == 1
    project.run_git("checkout", "--theirs", "capabilities")

    project.run_capkit("build", status=0)

    assert project.run_git("diff", "main", "--", SKILL) == ""


def test_build_rule_quoting_conflict_is_preserved(project):
    text = "Never commit this:\n```\n<<<<<<< HEAD\na\n=======\nb\n>>>>>>> other\n```"
    add_rule(project, "no-conflicts", text)
    add_rule(project, "run-tests", RULE)

    assert text in project.read("AGENTS.md")
    project.run_capkit("build", "--check", status=0)
