import os

import pytest

from capkit.checks.snapshot import check_work_in_progress

SKILL = "---\nname: ship\ndescription: Ship a release\n---\nTag it first.\n"
REASON = ("--reason", "Done")


def create_symlink(project, path, target):
    (project.root / path).parent.mkdir(parents=True, exist_ok=True)
    (project.root / path).symlink_to(target)


@pytest.mark.parametrize(
    ("link", "target", "path", "expected"),
    [
        ("CLAUDE.md", "docs/AGENT.md", "docs/AGENT.md", ("always", ())),
        ("GEMINI.md", ".ai/CLAUDE.md", ".ai/CLAUDE.md", ("always", ())),
        (".github/copilot-instructions.md", "../docs/AGENTS.md", "docs/AGENTS.md", ("always", ())),
        (".claude/rules/team.md", "../../docs/AGENTS.md", "docs/AGENTS.md", ("always", ())),
        ("web/CLAUDE.md", "../docs/AGENT.md", "docs/AGENT.md", ("paths", ("docs/**", "web/**"))),
    ],
)
def test_import_of_symlinked_file_loads_wherever_any_name_loads(project, link, target, path, expected):
    project.write(path, "Deploy with `make ship`.\n")
    create_symlink(project, link, target)
    project.commit()

    project.run_capkit("import", status=0)

    (capability,) = project.snapshot().library.capabilities.values()
    assert (capability.load, capability.paths) == expected
    assert (project.root / link).is_symlink()
    assert (
        "make ship" in project.run_capkit("build", "--for", "deploy with make ship", "--path", "src/app.py").stdout
    ) == (expected[0] == "always")


def test_import_of_nested_file_imported_by_root_file_loads_always(project):
    project.write("docs/AGENTS.md", "Deploy with `make ship`.\n")
    project.write("CLAUDE.md", "@docs/AGENTS.md\n")
    project.commit()
    project.run_capkit("import", status=0)
    assert {capability.load for capability in project.snapshot().library.capabilities.values()} == {"always"}


def import_linked_skill(project, directory, links):
    project.write(f"{directory}/SKILL.md", SKILL)
    project.write(f"{directory}/scripts/ship.sh", "echo ship\n")
    for link, target in links.items():
        create_symlink(project, link, target)
    project.commit()
    project.run_capkit("import", status=0)


@pytest.mark.parametrize(
    ("directory", "links"),
    [
        (".agents/skills/ship", {".claude/skills/ship": "../../.agents/skills/ship"}),
        (".claude/skills/ship", {".agents/skills/ship": "../../.claude/skills/ship/"}),
        (".agents/skills/ship", {".claude/skills/ship/SKILL.md": "../../../.agents/skills/ship/SKILL.md"}),
        (
            "skills/ship",
            {".agents/skills/ship": "../../skills/ship", ".claude/skills/ship": "../../.agents/skills/ship"},
        ),
    ],
    ids=["directory", "reversed", "file", "chain"],
)
def test_retire_of_symlinked_skill_removes_symlinks(project, directory, links):
    import_linked_skill(project, directory, links)

    project.run_capkit("retire", "ship", *REASON, status=0)

    assert not [link for link in links if os.path.lexists(project.root / link)]
    assert "ship" not in project.run_git("ls-tree", "-r", "--name-only", "HEAD")
    assert not project.run_git("status", "--porcelain")
    assert not check_work_in_progress(project.snapshot())


def test_retire_after_quarantine_removes_symlink_that_quarantine_kept(project):
    import_linked_skill(project, ".agents/skills/ship", {".claude/skills/ship": "../../.agents/skills/ship"})
    project.run_capkit("quarantine", "ship", *REASON, status=0)
    assert (project.root / ".claude/skills/ship").is_symlink()
    project.run_capkit("retire", "ship", *REASON, status=0)
    assert "ship" not in project.run_git("ls-tree", "-r", "--name-only", "HEAD")
    assert not project.run_git("status", "--porcelain")


def test_retire_of_last_skill_keeps_shared_directory_symlink(project):
    import_linked_skill(project, ".agents/skills/ship", {".claude/skills": "../.agents/skills"})
    project.run_capkit("retire", "ship", *REASON, status=0)
    assert (project.root / ".claude/skills").is_symlink()
