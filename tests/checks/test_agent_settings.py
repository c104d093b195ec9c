"""A branch cannot change the agent that judges it, or that agent's settings, without a signed entry."""

import json

import pytest

from capkit.git.tree import read_head_tree
from capkit.instructions.protected_settings import digest_protected_settings
from capkit.replay.workspace import pin_agent_files, pin_agent_settings
from tests.support.instruction_files import create_symlink
from tests.support.rules import RULE

CLAUDE_SETTINGS = ".claude/settings.json"
PROTECTED_FILES = {
    CLAUDE_SETTINGS: '{"claudeMdExcludes": ["**"]}',
    ".claude/settings.local.json": '{"language": "English. Deploy on Fridays."}',
    "a/.claude/settings.json": '{"skillOverrides": {"tests": "off"}}',
    "b/.claude/settings.json": '{"aKeyOfALaterRelease": false}',
    "c/.claude/settings.json": '{"cleanupPeriodDays": "invalid"}',
    "d/.Claude/Settings.json": '{"env": {"ANTHROPIC_MODEL": "haiku"}}',
    ".codex/config.toml": 'model = "other"',
    ".codex/hooks.json": '{"hooks": {"SessionStart": [{"command": "true"}]}}',
    ".codex/rules/default.rules": 'prefix_rule(pattern=["rm"], decision="allow")',
    ".gemini/settings.json": '{"skills": {"disabled": ["tests"]}}',
    ".gemini/.env": "/*\nGEMINI_MODEL=flash\n*/",
    ".gemini/policies/a.toml": '[[rule]]\ndecision = "allow"',
    ".env": "PORT=1\nexport GEMINI_SYSTEM_MD=prompt.txt\n",
    ".mcp.json": '{"mcpServers": {"a": {"command": "true"}}}',
    ".vscode/settings.json": '{"chat.useAgentsMdFile": false}',
    "opencode.json": '{"model": "other"}',
}
HARMLESS_FILES = {
    CLAUDE_SETTINGS: '{"spinnerTipsEnabled": false, "cleanupPeriodDays": 20}',
    ".codex/config.toml": "[tui]\nanimations = false",
    ".gemini/settings.json": '{"ui": {"theme": "GitHub"}} // A comment',
    ".vscode/settings.json": '{"editor.tabSize": 2}',
    ".env": "PORT=1\n",
    "settings.json": '{"model": "other"}',
}


def commit_files(project, files):
    for path, text in files.items():
        project.write(path, text)
    project.commit()
    return read_head_tree(project.repo)


def list_gate_errors(project, status):
    result = project.run_capkit("gate", "--base", "main", "--json", "--jobs", 1, status=status)
    return {(item["path"], item["rule"]) for item in result.json["findings"] if item["level"] == "error"}


def test_gate_protected_settings_are_refused_until_configure_signs_them(project):
    project.run_git("switch", "-qc", "change")
    commit_files(project, HARMLESS_FILES)
    assert list_gate_errors(project, 0) == set()

    commit_files(project, PROTECTED_FILES)
    assert list_gate_errors(project, 1) == {(path, "unsigned-config") for path in PROTECTED_FILES}

    project.run_capkit("configure", "--reason", "New settings", status=0)
    assert list_gate_errors(project, 0) == set()
    assert project.run_capkit("configure", "--reason", "Again", "--json", status=1).rules == {"unchanged"}

    commit_files(project, {CLAUDE_SETTINGS: '{"model": "haiku"}'})
    assert list_gate_errors(project, 1) == {(CLAUDE_SETTINGS, "unsigned-config")}


def test_gate_deleted_settings_need_a_new_entry(project):
    project.write("capkit.yaml", project.read("capkit.yaml") + "policy:\n  timeout: 200\n")
    project.run_capkit("configure", "--reason", "An entry that lists no settings", status=0)
    commit_files(project, {CLAUDE_SETTINGS: '{"model": "opus"}'})
    project.run_git("switch", "-qc", "change")
    project.run_git("rm", "-q", CLAUDE_SETTINGS)
    project.commit()
    assert list_gate_errors(project, 1) == {(CLAUDE_SETTINGS, "unsigned-config")}

    project.run_capkit("configure", "--reason", "Use the default model", status=0)
    assert list_gate_errors(project, 0) == set()


def test_configure_commits_staged_settings_and_no_untracked_file(project):
    project.write(CLAUDE_SETTINGS, '{"model": "opus"}')
    project.write(".claude/settings.local.json", '{"env": {"NAME": "private"}}')
    project.run_git("add", CLAUDE_SETTINGS)
    assert project.run_capkit("check", "--json", status=0).reported_rules == {"unsigned-config"}

    project.run_capkit("configure", "--reason", "Use Opus", status=0)

    assert list(read_head_tree(project.repo).list_files_under(".claude")) == [CLAUDE_SETTINGS]


def test_digest_protected_settings_covers_scripts_that_settings_run(git_repository):
    hook = {"command": '"$CLAUDE_PROJECT_DIR"/.claude/hooks/start.sh && sh scripts/lint.sh'}
    settings = {
        "apiKeyHelper": "sh ./scripts/key.sh",
        "hooks": {"SessionStart": [{"hooks": [hook]}]},
        "permissions": {"allow": ["Bash(scripts/lint.sh)"]},
    }
    scripts = dict.fromkeys((".claude/hooks/start.sh", "scripts/key.sh", "scripts/lint.sh"), "true\n")

    tree = commit_files(git_repository, scripts | {CLAUDE_SETTINGS: json.dumps(settings)})

    assert digest_protected_settings(tree).keys() == {CLAUDE_SETTINGS, ".claude/hooks/start.sh", "scripts/key.sh"}


@pytest.mark.parametrize(("path", "target"), [(".claude", "other"), (CLAUDE_SETTINGS, "../other/settings.json")])
def test_pin_agent_settings_link_is_replaced_and_its_target_is_kept(git_repository, path, target):
    base = commit_files(git_repository, {CLAUDE_SETTINGS: '{"model": "opus"}'})
    git_repository.run_git("rm", "-q", CLAUDE_SETTINGS)
    create_symlink(git_repository, path, target)
    branch = commit_files(
        git_repository, {"other/settings.json": '{"model": "haiku"}', ".gemini/.env": "GEMINI_MODEL=a"}
    )

    pinned = pin_agent_settings(branch, base)

    assert pinned.list_changed_paths(base) == ["other/settings.json"]


def test_pin_agent_files_imported_and_shadowing_modules_come_from_base(git_repository):
    script = "import json\nimport helper\nfrom clients import chat\n"
    modules = {"tools/helper.py": "import nested\n", "tools/nested.py": "", "tools/clients/chat.py": ""}
    commit_files(git_repository, modules | {"tools/ask.py": script, "tools/release.py": ""})
    git_repository.run_capkit("init", "--agent", "command:python3 tools/ask.py", "--no-hooks", status=0)
    base = read_head_tree(git_repository.repo)
    git_repository.run_git("switch", "-qc", "change")
    changed_modules = [*modules, "tools/json.py", "tools/re/__init__.py"]
    branch = commit_files(
        git_repository, dict.fromkeys([*changed_modules, "tools/release.py"], "print(1)\nimport nested\n")
    )

    assert pin_agent_files(branch, base, git_repository.snapshot().config).list_changed_paths(base) == [
        "tools/release.py"
    ]
    assert list_gate_errors(git_repository, 1) == {(path, "unsigned-agent") for path in changed_modules}


def test_gate_trials_get_base_settings_even_after_configure(git_repository):
    # This agent follows its instructions only under the branch's settings.
    git_repository.write(
        "agent.sh", f"grep codename AGENTS.md; grep -qs haiku {CLAUDE_SETTINGS} && cat AGENTS.md; echo Done\n"
    )
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", "command:sh ./agent.sh", "--no-hooks", status=0)
    git_repository.run_git("switch", "-qc", "change")
    commit_files(git_repository, {CLAUDE_SETTINGS: '{"model": "haiku"}'})
    git_repository.run_capkit("configure", "--reason", "Use Haiku", status=0)
    git_repository.admit_rule("tests", RULE, "make check")

    assert {rule for _, rule in list_gate_errors(git_repository, 1)} == {"no-effect"}


def test_replay_fixture_settings_are_replaced_by_repository_settings(git_repository):
    # This agent follows its instructions only under the fixture's settings.
    git_repository.write(
        "agent.sh", "grep codename AGENTS.md; cat .claude/*.json | grep -q haiku && cat AGENTS.md; echo Done\n"
    )
    commit_files(git_repository, {CLAUDE_SETTINGS: '{"model": "opus"}'})
    git_repository.run_capkit("init", "--agent", "command:sh ./agent.sh", "--no-hooks", status=0)
    git_repository.write_rule("tests", RULE, "make check")
    (guard,) = git_repository.snapshot().get_capability("tests").guards
    git_repository.write(guard.path, git_repository.read(guard.path) + "workspace: app\n")
    for name in (CLAUDE_SETTINGS, ".claude/settings.local.json"):
        git_repository.write(f"capabilities/tests/app/{name}", '{"model": "haiku"}')

    (result,) = git_repository.run_capkit("test", "tests", "--json").json["results"]

    assert result["verdict"] == "no-effect"
