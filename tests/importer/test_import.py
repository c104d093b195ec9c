import json
import shutil

import pytest
import skills_ref

from capkit.errors import RefusedError
from capkit.instructions.render import render_standalone_text
from tests.support.instruction_files import build_tree, create_symlink, read_exported_files, set_targets

AGENTS = """# Shop

A web shop in Python.

## Testing

- Run the tests with `make check`.
- Never skip a failing test.

## Releasing

Cut a release like this:

```sh
# not a heading
make release
```
"""
FILES = {
    "AGENTS.md": AGENTS,
    "api/AGENTS.md": "Größen are in cm.\n",
    "CLAUDE.md": "@AGENTS.md\n@docs/style.md\n\nThink before you edit.\n",
    "docs/style.md": "Indent with tabs.\n",
    "GEMINI.md": "Answer briefly.\n",
    ".cursorrules": "Prefer small functions.\n",
    ".claude/rules/sql.md": "---\npaths:\n  - 'db/**'\n---\nName every column.\n",
    ".cursor/rules/größe.mdc": "---\ndescription: UI\nglobs: *.{ts,tsx},src/**\nowner: web\n---\n\nUse hooks.\n",
    ".github/copilot-instructions.md": "Write British English.\n",
    ".github/instructions/ci.instructions.md": '---\napplyTo: ".github/**"\n---\nPin actions.\n',
    ".claude/skills/deploy/SKILL.md": "---\nname: Deploy\ndescription: Use when: shipping\nmodel: big\n---\nShip it.\n",
    ".claude/skills/deploy/scripts/ship.sh": "echo ship\n",
}
STYLES = {
    "plain": lambda text: text,
    "bom-crlf-unended": lambda text: "\ufeff" + text.removesuffix("\n").replace("\n", "\r\n"),
}


def commit_files(project, files):
    for path, text in files.items():
        project.write(path, text)
    project.commit()


@pytest.mark.parametrize("style", STYLES)
def test_import_every_format_is_lossless_and_idempotent(project, style):
    files = {path: STYLES[style](text) for path, text in FILES.items()}
    commit_files(project, files)

    result = project.run_capkit("import", "--json", status=0).json

    assert {row["file"] for row in result["capabilities"]} == FILES.keys() - {".claude/skills/deploy/scripts/ship.sh"}
    assert [note["rule"] for note in result["notes"]] == ["skill-spec"]
    assert {path: project.read(path) for path in files} == files
    assert set(project.get_states().values()) == {"inherited"}
    project.run_capkit("build", "--check", status=0)
    project.run_capkit("gate", "--base", "HEAD~1", status=0)
    assert project.run_capkit("import", "--json", status=0).json["capabilities"] == []
    assert (project.run_git("rev-parse", "HEAD"), project.run_git("status", "--porcelain")) == (result["commit"], "")


def test_import_derives_ids_headings_and_load_scopes(project):
    commit_files(project, FILES)
    project.run_capkit("import", status=0)
    capabilities = project.snapshot().library.capabilities

    assert (
        render_standalone_text(capabilities["never-skip-failing-test"])
        == "# Shop\n\n## Testing\n\n- Never skip a failing test.\n"
    )
    assert capabilities["releasing"].text == AGENTS.partition("## Releasing\n\n")[2]
    assert {
        name: (capability.load, capability.paths)
        for name, capability in capabilities.items()
        if capability.load != "always"
    } == {
        "ci": ("paths", (".github/**",)),
        "deploy": ("on-demand", ()),
        "grosse": ("paths", ("*.{ts,tsx}", "src/**")),
        "grossen-cm": ("paths", ("api/**",)),
        "sql": ("paths", ("db/**",)),
    }


def test_build_recreates_deleted_imported_files(project):
    commit_files(project, FILES)
    project.run_capkit("import", status=0)
    (project.root / "AGENTS.md").unlink()
    shutil.rmtree(project.root / ".claude")

    project.run_capkit("build", status=0)

    assert project.run_git("status", "--porcelain") == ""


def test_build_without_section_removes_its_text_and_last_heading(project):
    commit_files(project, FILES)
    project.run_capkit("import", status=0)
    full = read_exported_files(build_tree(project))

    def build_without(*names):
        files = read_exported_files(build_tree(project, without=names))
        return {path: path in files and files[path] for path in full if files.get(path) != full[path]}

    assert build_without("run-tests-make-check") == {
        "AGENTS.md": AGENTS.replace("- Run the tests with `make check`.\n", "")
    }
    assert "Testing" not in build_without("run-tests-make-check", "never-skip-failing-test")["AGENTS.md"]
    assert build_without("indent-tabs") == {"docs/style.md": ""}
    assert build_without("deploy") == {path: False for path in full if "deploy" in path}


def test_build_keeps_emptied_claude_md(project):
    commit_files(project, {"CLAUDE.md": "Answer briefly.\n", "AGENTS.md": "Use tabs.\n"})
    project.run_capkit("import", status=0)

    assert read_exported_files(build_tree(project, without=["answer-briefly"]))["CLAUDE.md"] == ""


def test_import_later_text_keeps_position(project):
    commit_files(project, {"AGENTS.md": AGENTS})
    project.run_capkit("import", status=0)
    project.write("AGENTS.md", f"# Shop\n\nFirst words.\n{project.read('AGENTS.md')}\n## Testing\n\nLast words.\n")
    before = project.read("AGENTS.md")

    assert len(project.run_capkit("import", "--json", status=0).json["capabilities"]) == 2
    assert project.read("AGENTS.md") == before
    project.run_capkit("build", "--check", status=0)


def test_import_symlinked_paths_are_imported_once(project):
    commit_files(project, FILES)
    create_symlink(project, "CLAUDE.md", "AGENTS.md")
    create_symlink(project, ".agents/skills", "../.claude/skills")
    project.commit()

    rows = project.run_capkit("import", "CLAUDE.md", "AGENTS.md", ".agents/skills", "--json", status=0).json[
        "capabilities"
    ]

    assert [row["file"] for row in rows] == [".claude/skills/deploy/SKILL.md", *["AGENTS.md"] * 4]
    assert (project.root / "CLAUDE.md").is_symlink()
    project.run_capkit("gate", "--base", "HEAD~1", status=0)


def test_import_uncommitted_files_succeeds_after_dry_run(project):
    skill = {"SKILL.md": "---\nname: a\ndescription: A\n---\n", "run.py": "1\n"}
    files = {"AGENTS.md": AGENTS, **{f".claude/skills/a/{name}": text for name, text in skill.items()}}
    for path, text in files.items():
        project.write(path, text)

    assert "releasing" in project.run_capkit("import", "--dry-run", status=0).stdout
    assert not (project.root / "capabilities").exists()
    project.run_capkit("import", status=0)
    assert {path: project.read(path) for path in files} == files
    assert project.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("path", "content", "rule"),
    [
        ("GEMINI.md", "Hello".encode("utf-16"), "not-utf-8"),
        ("GEMINI.md", b"a\n" * 3_000_000, "too-large"),
        ("GEMINI.md", b"<<<<<<< HEAD\na\n=======\nb\n>>>>>>> other\n", "merge-conflict"),
        ("notes.md", b"Notes.\n", "not-instructions"),
        ("../AGENTS.md", b"Outside.\n", "no-such-file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_import_invalid_file_is_unchanged_and_reported(project, path, content, rule):
    project.write(path, content)

    assert project.run_capkit("import", path, "--json", status=2).rules == {rule}
    assert (project.root / path).read_bytes() == content


def test_import_readme_requires_explicit_path(project):
    commit_files(project, {"CLAUDE.md": "@README.md\n"})

    assert [note["path"] for note in project.run_capkit("import", "--json", status=0).json["notes"]] == ["README.md"]
    assert len(project.run_capkit("import", "README.md", "--json", status=0).json["capabilities"]) == 1


def test_build_skills_target_normalizes_imported_skill(project):
    commit_files(project, FILES)
    project.run_capkit("import", ".claude/skills", status=0)
    set_targets(project, "skills")
    project.run_capkit("build", status=0)

    assert skills_ref.validate(project.root / ".agents/skills/deploy") == []
    assert skills_ref.read_properties(project.root / ".agents/skills/deploy").metadata == {"model": "big"}


def test_import_converts_complete_evals_to_guards(project):
    evals = [
        {"id": 1, "prompt": "Ship", "expectations": ["Tags first"], "files": ["evals/files/app.txt"]},
        {"id": 2, "prompt": "Ship", "assertions": ["Asks first"]},
        {"id": 3, "prompt": "Ship", "expected_output": "A tag", "files": ["../../README.md"]},
    ]
    commit_files(
        project,
        {
            "skills/ship/SKILL.md": "---\nname: ship\ndescription: Ships\n---\nTag first.\n",
            "skills/ship/evals/evals.json": json.dumps({"skill_name": "ship", "evals": evals}),
            "skills/ship/evals/trigger-evals.json": '[{"query": "Bake a cake", "should_trigger": false}]',
            "skills/ship/evals/files/app.txt": "v1\n",
            "evals/tags/prompt.md": "---\nruns: 2\n---\nShip it\n",
            "evals/tags/graders/a.md": "---\ntype: regex\npattern: 'git\\s+tag'\nflags: i\n---\n",
            "evals/tags/graders/b.md": "---\ntype: llm\n---\nIs polite\n",
            "evals/tags/graders/c.md": "---\ntype: tool_used\ntool: Skill\n---\n",
            "evals/order/prompt.md": "Ship it\n",
            "evals/order/graders/a.md": "---\ntype: tool_order\nbefore: Read\nafter: Bash\n---\n",
        },
    )

    notes = project.run_capkit("import", "skills", "--json", status=0).json["notes"]

    guards = {guard.name: guard for guard in project.snapshot().get_capability("ship").guards}
    assert {name: [(check.kind, check.value) for check in guard.expect] for name, guard in guards.items()} == {
        "eval-1": [("judge", "Tags first")],
        "eval-2": [("judge", "Asks first")],
        "tags": [("regex", r"(?i)git\s+tag"), ("judge", "Is polite")],
        "tags-trigger": [],
        "trigger-1": [],
    }
    assert project.read(f"capabilities/ship/{guards['eval-1'].fixture}/evals/files/app.txt") == "v1\n"
    assert (guards["trigger-1"].selected, guards["tags-trigger"].selected) == (False, True)
    assert [note["path"] for note in notes] == ["skills/ship/evals/evals.json", "evals/order"]
    project.run_capkit("gate", "--base", "HEAD~1", status=0)


@pytest.mark.parametrize("workspace", ["repo", "empty"])
def test_replay_inherited_capability_with_guard_helps(project, workspace):
    commit_files(project, FILES)
    project.run_capkit("import", status=0)
    guard = f"prompt: How are tests run?\nworkspace: {workspace}\nexpect:\n  - contains: make check\n"
    project.write("capabilities/run-tests-make-check/guards/main.yaml", guard)

    (result,) = project.run_capkit("test", "run-tests-make-check", "--json", status=0).json["results"]

    assert result["verdict"] == "helps"


def test_import_long_rule_file_keeps_imports_and_front_matter(project):
    bullets = "".join(f"- Always follow step {number}.\n" for number in range(31))
    text = f"---\nglobs: *.ts\n---\n@README.md\n\n{bullets}"
    commit_files(project, {".cursor/rules/web.mdc": text})

    rows = project.run_capkit("import", "--json", status=0).json["capabilities"]

    assert (len(rows), project.read(".cursor/rules/web.mdc")) == (31, text)
    assert [note["path"] for note in project.run_capkit("import", "--json", status=0).json["notes"]] == ["README.md"]
    project.run_capkit("gate", "--base", "HEAD~1", status=0)
    remaining_text = read_exported_files(build_tree(project, without=[row["id"] for row in rows]))[
        ".cursor/rules/web.mdc"
    ]
    assert remaining_text == "---\nglobs: *.ts\n---\n@README.md\n"


def test_import_refusal_leaves_files_unchanged(project, monkeypatch):
    def raise_refusal(*_, **__):
        raise RefusedError("git-busy", "another Git command holds the index", "wait")

    project.write("AGENTS.md", AGENTS)
    monkeypatch.setattr("capkit.importer.importer.record_decisions", raise_refusal)

    project.run_capkit("import", status=1, rule="git-busy")

    assert project.read("AGENTS.md") == AGENTS
    assert not (project.root / "capabilities").exists()


@pytest.mark.parametrize(
    ("line", "name", "goal"),
    [
        (
            "Prefer `#[expect()]` over `#[allow()]`.",
            "prefer-expect-over-allow",
            "Prefer `#[expect()]` over `#[allow()]`",
        ),
        ("Read `row[0]` in [the guide](guide.md).", "read-row0-guide", "Read `row[0]` in the guide"),
        ("**NOTE:** When in doubt, ask first.", "doubt-ask-first", "NOTE: When in doubt, ask first"),
        (
            "If it fails, pin the lock before release.",
            "pin-lock-before-release",
            "If it fails, pin the lock before release",
        ),
        ("Use [`#[test]`](tests.md) here.", "use-test-here", "Use `#[test]` here"),
    ],
)
def test_import_goal_drops_link_brackets_and_keeps_code(git_repository, line, name, goal):
    git_repository.write("AGENTS.md", f"{line}\n")
    git_repository.commit()
    git_repository.run_git("switch", "-qc", "adopt")
    git_repository.run_capkit("init", "--no-hooks", status=0)

    git_repository.run_capkit("import", status=0)

    assert {item.id: item.goal for item in git_repository.snapshot().library.capabilities.values()} == {name: goal}
    git_repository.run_capkit("gate", "--base", "main", status=0)


def test_import_line_takes_one_rule_and_commits_no_other_edit(project):
    commit_files(project, {"AGENTS.md": AGENTS})
    project.run_git("switch", "-qc", "adopt")
    project.write("AGENTS.md", AGENTS.replace("A web shop in Python.\n\n", ""))

    rows = project.run_capkit("import", "AGENTS.md:6", "--json", status=0).json["capabilities"]

    assert [row["id"] for row in rows] == ["never-skip-failing-test"]
    assert project.run_git("status", "--porcelain") == "M AGENTS.md"
    project.run_capkit("gate", "--base", "main", status=0)
    assert read_exported_files(build_tree(project, without=[rows[0]["id"]]))["AGENTS.md"] == project.read(
        "AGENTS.md"
    ).replace("- Never skip a failing test.\n", "")
    project.run_capkit("import", "AGENTS.md:6", status=0, message="already the capability")
    project.run_capkit("import", "AGENTS.md:999", status=2, rule="no-rule")
    assert len(project.run_capkit("import", "--json", status=0).json["capabilities"]) == 2
    project.run_capkit("gate", "--base", "main", status=0)


def test_import_without_path_takes_only_standard_locations(project):
    skill = "---\nname: a\ndescription: A\n---\nText.\n"
    others = {"src/AGENT.md": "Design notes.\n", "skills/a/SKILL.md": skill, "templates/app/AGENTS.md": "Sample.\n"}
    commit_files(
        project, {"AGENT.md": "Be brief.\n", "src/AGENTS.md": "Use tabs.\n", "shared/a/SKILL.md": skill, **others}
    )
    create_symlink(project, ".claude/skills/a", "../../shared/a")
    project.commit()

    result = project.run_capkit("import", "--json", status=0).json

    assert {row["file"] for row in result["capabilities"]} == {"AGENT.md", "src/AGENTS.md", "shared/a/SKILL.md"}
    assert [note["rule"] for note in result["notes"]] == ["not-imported"]
    rows = project.run_capkit("import", ".", "--json", status=0).json["capabilities"]
    assert {row["file"] for row in rows} == others.keys()


def test_init_and_import_add_no_file_beside_instructions(git_repository):
    commit_files(git_repository, FILES | {"CLAUDE.md": "@AGENTS.md\n"})

    git_repository.run_capkit("init", "--agent", "claude-code", "--no-hooks", status=0)
    git_repository.run_capkit("import", status=0)
    git_repository.run_capkit("build", status=0)

    changed = git_repository.run_git("diff", "--name-only", "HEAD~2").split("\n")
    assert [path for path in changed if not path.startswith(("cap", "ledger", ".gitattr", ".github/workflows"))] == []
    assert git_repository.run_git("status", "--porcelain") == ""


def test_gate_retired_text_left_in_file_is_refused(project):
    commit_files(project, {"AGENTS.md": AGENTS})
    project.run_capkit("import", status=0)
    project.run_git("switch", "-qc", "work")
    project.run_capkit("retire", "releasing", "--reason", "Done", status=0)
    commit_files(project, {"AGENTS.md": AGENTS})

    assert project.run_capkit("gate", "--base", "main", "--json", status=1).rules == {"unmanaged-text"}
