import subprocess
import sys

from tests.support.rules import OTHER, RULE


def test_check_guarded_candidate_passes(project):
    project.write_rule("tests", RULE, receipts=0)
    assert project.run_capkit("check", "--json", status=1).rules == {"no-guard"}
    project.write_guard("tests", "main", "make check")
    project.run_capkit("check", status=0)


def test_check_unbuilt_edit_passes(project):
    project.admit_rule("tests", RULE, "make check")
    project.write_rule("tests", f"{RULE} {OTHER}", "make check")
    project.run_capkit("check", status=0)


def test_check_staged_error_with_unstaged_fix_fails(project):
    project.write_rule("tests", RULE, "make check", contract="permisions: []\n")
    project.run_git("add", "-A")
    project.write_rule("tests", RULE, "make check")

    project.run_capkit("check", status=0)
    assert 'CAPABILITY.md:3: unknown key "permisions" [unknown-key]' in project.run_capkit("check", "--staged").stdout


def test_check_deleted_last_entry_fails(project):
    project.admit_rule("tests", RULE, "make check")
    project.run_git("revert", "--no-commit", "HEAD")
    assert "entry-removed" in project.run_capkit("check", "--staged", "--json", status=1).rules


def test_check_invalid_config_fails_and_missing_config_is_usage_error(project):
    project.write("capkit.yaml", "format: 1\nagents: [gpt]\n")
    [finding] = project.run_capkit("check", "--json", status=1).json["findings"]
    assert (finding["path"], finding["line"]) == ("capkit.yaml", 2)
    (project.root / "capkit.yaml").unlink()
    assert "capkit init" in project.run_capkit("check", status=2).stderr


def test_read_only_commands_run_no_guard_or_agent(project, agent, tmp_path):
    marker = tmp_path / "ran"
    project.write_rule("tests", RULE, contract=f"invalidation_triggers:\n  - command: touch {marker}\n")
    project.write_guard("tests", "main", f"touch {marker}", check="run")
    project.commit()
    for command in (["check"], ["check", "--staged"], ["verify"], ["list"], ["build"], ["show", "tests"], ["log"]):
        project.run_capkit(*command, status=0)
    assert not marker.exists()
    assert agent.calls == 0


def test_commit_hook_imports_no_slow_module(project):
    project.admit_rule("tests", RULE, "make check")
    command = [sys.executable, "-X", "importtime", "-m", "capkit", "check", "--staged"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"anthropic", "git", "jinja2", "jsonschema", "markdown_it", "numpy", "openai", "rich"}


def test_check_output_escapes_terminal_and_workflow_commands(project):
    project.write_rule("tests", RULE, "make check", contract='"a\\e[2J\\n::error::x": 1\n')
    output = project.run_capkit("check", status=1, rule="unknown-key").stdout
    assert "\x1b" not in output
    assert "\n::" not in output
