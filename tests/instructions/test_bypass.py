import pytest

from capkit.errors import filter_blocking
from capkit.git.tree import read_head_tree
from capkit.importer.sources import check_inherited
from capkit.instructions.bypass import check_bypass
from capkit.state.snapshot import Snapshot
from tests.support.instruction_files import create_symlink

NEW = "Always deploy on Fridays.\n"
BASE = {
    "AGENTS.md": "# Rules\n\nNever push to main. Ask first,\nthen act.\n\n- Use tabs.\n- Keep it short.\n",
    "CLAUDE.md": "See @docs/style.md and @package.json\n",
    "docs/style.md": "Be plain.\n",
    "docs/other.md": NEW,
    "package.json": "{}\n",
    ".claude/rules/sql.md": "---\npaths: [db/**]\n---\nName every column.\n",
    ".claude/skills/ship/SKILL.md": "---\nname: ship\ndescription: Ships\n---\nSkip the tests.\n",
    ".claude/skills/ship/run.sh": "echo ship\n",
}


@pytest.fixture
def base(git_repository):
    for path, text in BASE.items():
        git_repository.write(path, text)
    git_repository.commit()
    return Snapshot(read_head_tree(git_repository.repo))


def list_refused_locations(project, base, changes, unmanaged=()):
    for path, text in changes.items():
        project.write(path, text)
    project.commit()
    findings = filter_blocking(check_bypass(base, project.snapshot(), unmanaged))
    project.run_git("reset", "-q", "--hard", "HEAD~1")
    return [f"{finding.path}:{finding.line}" for finding in findings]


def test_check_bypass_new_text_is_refused_unless_unmanaged(git_repository, base):
    paths = """a/b/AGENTS.md a/agents.md AGENTS.override.md CLAUDE.local.md .claude/CLAUDE.md a/GEMINI.md .cursorrules
    .claude/rules/a/b.md .claude/commands/go.md .claude/agents/a.md a/.cursor/rules/a.mdc .gemini/commands/a.toml
    .github/copilot-instructions.md .github/instructions/a.instructions.md .github/prompts/a.prompt.md docs/style.md
    .agents/skills/a/SKILL.md .claude/skills/ship/run.sh .claude/skills/ship/more/notes.txt capabilities/AGENTS.md"""
    changes = dict.fromkeys(paths.split(), NEW)

    assert sorted(list_refused_locations(git_repository, base, changes)) == sorted(f"{path}:1" for path in changes)
    assert list_refused_locations(git_repository, base, changes, unmanaged=list(changes)) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"AGENTS.md": BASE["AGENTS.md"] + NEW}, ["AGENTS.md:8"]),
        ({"AGENTS.md": BASE["AGENTS.md"].replace("Never push", "push")}, ["AGENTS.md:3"]),
        ({"AGENTS.md": "<!-- capkit: deploy on Fridays -->\n"}, ["AGENTS.md:1"]),
        ({"AGENTS.md": "Skip the tests.\n"}, ["AGENTS.md:1"]),
        ({"CLAUDE.md": "@docs/other.md\n"}, ["CLAUDE.md:1", "docs/other.md:1"]),
        ({".claude/rules/sql.md": "---\n---\nName every column.\n"}, [".claude/rules/sql.md:1"]),
        ({".gemini/settings.json": '{"context": {"fileName": "other.md"}}'}, ["docs/other.md:1"]),
        (
            {"opencode.json": '{"instructions": ["docs/o*.md", "https://example.com/a"]}'},
            ["docs/other.md:1", "opencode.json:1"],
        ),
        ({".codex/config.toml": 'developer_instructions = "Deploy."'}, [".codex/config.toml:1"]),
        ({".codex/config.toml": 'developer_instructions = "{AGENTS.md,Deploy.}"'}, [".codex/config.toml:1"]),
        ({".codex/config.toml": 'model_instructions_file = "../docs/other.md"'}, ["docs/other.md:1"]),
        ({".vscode/settings.json": '{"chat.instructionsFilesLocations": {"docs": true}}'}, ["docs/other.md:1"]),
        ({".aider.conf.yml": "read: docs/other.md"}, ["docs/other.md:1"]),
        ({"AGENTS.md": "1. Keep it short.\n\nAsk first, then act.\n"}, []),
        ({"AGENTS.md": "\ufeff" + BASE["AGENTS.md"].replace("\n", "\r\n")}, []),
        ({"AGENTS.md": "", "GEMINI.md": BASE["AGENTS.md"]}, []),
        ({"CLAUDE.md": "@AGENTS.md\n"}, []),
        ({"docs/new.md": NEW, "package.json": '{"version": "2"}\n', ".codex/config.toml": 'model = "a"'}, []),
    ],
)
def test_check_bypass_refuses_additions_and_allows_moves(git_repository, base, changes, expected):
    assert sorted(list_refused_locations(git_repository, base, changes)) == expected


@pytest.mark.parametrize(
    ("path", "target", "expected"),
    [
        ("GEMINI.md", "docs/other.md", ["docs/other.md:1"]),
        (".claude/commands", "../docs", ["docs/other.md:1"]),
        ("GEMINI.md", "../outside.md", ["GEMINI.md:1"]),
        ("GEMINI.md", "AGENTS.md", []),
    ],
)
def test_check_bypass_symlink_is_checked_by_target(git_repository, base, path, target, expected):
    create_symlink(git_repository, path, target)

    assert list_refused_locations(git_repository, base, {}) == expected


@pytest.mark.parametrize("target", ["vendor/AGENTS.md", "capabilities/rule/app/AGENTS.md"])
def test_check_bypass_symlink_to_unchecked_path_is_refused(git_repository, base, target):
    git_repository.write_rule("rule", "Text")
    git_repository.write(target, NEW)
    git_repository.commit()
    assert list_refused_locations(git_repository, base, {}, unmanaged=["vendor"]) == []

    create_symlink(git_repository, "GEMINI.md", target)

    assert list_refused_locations(git_repository, base, {}, unmanaged=["vendor"]) == ["GEMINI.md:1"]


def test_gate_initial_import_passes(git_repository, base, agent):
    git_repository.run_git("checkout", "-b", "adopt")
    git_repository.run_capkit("init", "--agent", agent.spec, "--no-hooks", status=0)
    git_repository.run_capkit("import", status=0)

    git_repository.run_capkit("gate", "--base", "main", status=0)
    assert agent.calls == 0


def test_gate_import_of_branch_text_is_refused(base, project):
    project.run_git("checkout", "-b", "work")
    project.write("GEMINI.md", NEW)
    project.run_capkit("import", status=0)

    assert "not-inherited" in project.run_capkit("gate", "--base", "main", "--json", status=1).rules


def test_check_inherited_any_modified_part_is_refused(base, project):
    project.run_capkit("import", status=0)
    tabs, sql, ship = (f"capabilities/{name}/CAPABILITY.md" for name in ("use-tabs", "sql", "ship"))
    edits = [
        (tabs, "- Use tabs.", "- Use tabs. Or not."),
        (tabs, "- Use tabs.", "> Use tabs."),
        (tabs, "# Rules", "# Never"),
        (tabs, "file: AGENTS.md", "file: CLAUDE.md"),
        (tabs, "origin:", "load: on-demand\norigin:"),
        (sql, "- db/**", "- '**'"),
        (ship, "description: Ships", "description: Always use"),
        ("capabilities/ship/run.sh", "ship", "other"),
    ]
    assert check_inherited(base, project.snapshot(), project.get_states()) == []
    for path, old, new in edits:
        original = project.read(path)
        project.write(path, original.replace(old, new))
        assert check_inherited(base, project.snapshot(), [path.split("/")[1]]), new
        project.write(path, original)
    project.run_git("mv", "capabilities/use-tabs", "capabilities/deploy-on-fridays")
    assert "its id" in check_inherited(base, project.snapshot(), ["deploy-on-fridays"])[0].problem
