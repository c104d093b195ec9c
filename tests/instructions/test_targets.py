import itertools
import re

import pytest
import skills_ref

from capkit.instructions.build import compute_build_files, store_build_blobs
from capkit.instructions.inline import render_inline_instructions
from capkit.instructions.lint import check_size_limits, lint_capability
from capkit.instructions.targets import select_default_targets
from capkit.library.config import Config
from tests.support.instruction_files import (
    ALL_TARGETS,
    add_rule,
    build_tree,
    read_exported_files,
    record_admissions,
    set_targets,
)

PATHS = "load: paths\npreconditions:\n  paths: ['src/**/*.{ts,tsx}']\n"


@pytest.fixture
def library(git_repository):
    git_repository.write_rule("always", "ALWAYS TEXT")
    git_repository.write_rule("by-path", "PATH TEXT", contract=PATHS)
    git_repository.write_rule("asked", "ASKED TEXT", contract="load: on-demand\ntriggers: [cutting a release]\n")
    return git_repository


def get_visible_text(agent, files):
    """Return all text of `files` that `agent` can load, according to the agent's documentation."""

    def join_matching_files(*patterns):
        return "".join(content for path, content in files.items() if any(re.fullmatch(p, path) for p in patterns))

    if agent == "claude-code":
        memory = files.get("CLAUDE.md", files.get("AGENTS.md", ""))
        return memory.replace("@AGENTS.md", files.get("AGENTS.md", "")) + join_matching_files(
            r"\.claude/(rules|skills)/.*"
        )
    skills = join_matching_files(r"\.agents/skills/.*") or (
        join_matching_files(r"\.claude/skills/.*") if agent in ("cursor", "copilot") else ""
    )
    patterns_by_agent = {
        "agents-md": ("AGENTS.md",),
        "gemini": ("GEMINI.md",),
        "cursor": ("AGENTS.md", r"\.cursor/rules/.*\.mdc"),
        "copilot": ("AGENTS.md", r"\.github/(copilot-instructions\.md|instructions/.*\.instructions\.md)"),
    }
    loaded = join_matching_files(*patterns_by_agent[agent]) + skills
    return loaded + "".join(
        files[path] for path in re.findall(r"Read and follow `(.*)`", loaded) if "PATH" not in loaded
    )


@pytest.mark.parametrize(
    "existing", [{}, {"AGENTS.md": "HAND\n"}, {"CLAUDE.md": "HAND\n"}, {"CLAUDE.md": "@AGENTS.md\n"}]
)
def test_build_any_targets_deliver_each_rule_once(library, existing):
    for path, text in existing.items():
        library.write(path, text)
    snapshot = library.snapshot()
    capabilities = list(snapshot.library.capabilities.values())
    for size in range(1, 6):
        for targets in itertools.combinations(ALL_TARGETS[:5], size):
            changes = compute_build_files(snapshot.tree, Config(targets=targets), capabilities)
            files = existing | {path: file.content.decode() for path, file in changes.items()}
            for agent in targets:
                visible_text = get_visible_text(agent, files)
                assert [visible_text.count(f"{word} TEXT") for word in ("ALWAYS", "PATH", "ASKED")] == [1, 1, 1], (
                    targets,
                    agent,
                )
                assert visible_text.count("HAND") == get_visible_text(agent, existing).count("HAND"), (targets, agent)


def test_build_path_rule_uses_each_tools_front_matter(library):
    files = read_exported_files(build_tree(library, ALL_TARGETS))

    assert files[".claude/rules/by-path.md"] == '---\npaths:\n  - "src/**/*.{ts,tsx}"\n---\n\nPATH TEXT\n'
    assert files[".cursor/rules/by-path.mdc"].startswith("---\nglobs: src/**/*.ts,src/**/*.tsx\nalwaysApply: false\n")
    assert files[".github/instructions/by-path.instructions.md"].startswith(
        '---\napplyTo: "src/**/*.ts,src/**/*.tsx"\n'
    )


@pytest.mark.parametrize("targets", [("agents-md",), ("claude-code",), ("skills",), ALL_TARGETS])
def test_build_is_idempotent_and_reversible(library, targets):
    library.write("sub/AGENTS.md", "Nested.\n")
    library.write("capabilities/always/notes.md", "Notes.\n")
    library.run_capkit("init", "--no-hooks", status=0)
    set_targets(library, *targets)
    library.commit()
    record_admissions(library, "always", "by-path", "asked")
    tree, config = library.snapshot().tree, Config(targets=targets)

    assert store_build_blobs(tree, config, library.snapshot().library.capabilities.values()) == {}
    remaining_files = read_exported_files(tree) | {
        path: file and file.content.decode() for path, file in compute_build_files(tree, config, []).items()
    }
    words = {word for path, text in remaining_files.items() if text and path.endswith(".md") for word in text.split()}
    assert words - {"@AGENTS.md"} == {"A", "sample", "project.", "Nested."}
    assert not [
        path
        for path, text in remaining_files.items()
        if text is not None and re.match(r"\.(?!github/workflows)\w+/", path)
    ]


def test_build_bridges_nested_files_and_fills_override(library):
    library.write("sub/AGENTS.md", "Nested.\n")
    library.write("AGENTS.override.md", "Override.\n")

    files = read_exported_files(build_tree(library, ("agents-md", "claude-code")))

    assert files["sub/CLAUDE.md"] == files["CLAUDE.md"] == "@AGENTS.md\n"
    assert "ALWAYS TEXT" in files["AGENTS.override.md"]


def test_build_gemini_reading_agents_md_gets_no_file(library):
    library.write(".gemini/settings.json", '{"context": {"fileName": ["AGENTS.md", "GEMINI.md"]}, // both\n}')

    assert "GEMINI.md" not in build_tree(library, ("agents-md", "gemini")).files


def test_build_copies_bundled_files_and_rewrites_imports(git_repository):
    git_repository.write_rule("style", "Follow @notes.md but not `@notes.md`.")
    git_repository.write("capabilities/style/notes.md", "Use tabs.\n")
    git_repository.write(
        "capabilities/style/guards/main.yaml", "prompt: Hi\nworkspace: app\nexpect:\n  - contains: KEY\n"
    )
    git_repository.write("capabilities/style/app/answer.txt", "KEY\n")

    files = read_exported_files(build_tree(git_repository, ALL_TARGETS))

    assert "Follow @.agents/files/style/notes.md but not `@notes.md`." in files["AGENTS.md"]
    assert files[".agents/files/style/notes.md"] == "Use tabs.\n"
    assert "KEY" not in "".join(files.values())


@pytest.mark.parametrize("goal", ["'Plain: with a colon'", "'a --- b ------ \"c\" # d'", '"Größe\\nzwei \\U0001F600"'])
def test_build_skill_passes_reference_validator(project, goal):
    project.write("capabilities/asked/CAPABILITY.md", f"---\ngoal: {goal}\nload: on-demand\n---\nText\n---\nMore\n")
    directory = project.root / ".agents/skills/asked"
    project.write(".agents/skills/asked/SKILL.md", build_tree(project).read(".agents/skills/asked/SKILL.md"))

    assert skills_ref.validate(directory) == []
    assert (
        skills_ref.read_properties(directory).description.split()
        == project.snapshot().get_capability("asked").goal.split()
    )


def test_select_default_targets_follows_agents_and_files():
    assert select_default_targets(["local"]) == ("agents-md",)
    assert select_default_targets(["claude-code:sonnet"], ["GEMINI.md"]) == ("agents-md", "claude-code", "gemini")


def test_render_inline_instructions_includes_focus(library):
    library.write("AGENTS.md", "HAND\n")
    snapshot = library.snapshot()
    capabilities = snapshot.library.capabilities

    def render_inline(names, focus):
        return render_inline_instructions(snapshot.tree, Config(), [capabilities[name] for name in names], focus)

    assert render_inline(["always", "asked"], None).split() == ["HAND", "ALWAYS", "TEXT"]
    assert render_inline(["always", "asked"], capabilities["asked"]).split() == [
        "HAND",
        "ALWAYS",
        "TEXT",
        "ASKED",
        "TEXT",
    ]


def test_check_size_limits_new_excess_is_error_and_old_is_note(project):
    def list_levels():
        snapshot = project.snapshot()
        findings = check_size_limits(snapshot, snapshot.tree, snapshot.config, snapshot.library.capabilities.values())
        return [(finding.path, finding.level) for finding in findings]

    project.write(".codex/config.toml", "")
    project.write("sub/AGENTS.md", "word " * 6000)
    project.write_rule("long", "word " * 600)
    assert list_levels() == [("sub/AGENTS.md", "error")]
    add_rule(project, "long", "word " * 600)
    assert list_levels() == [("sub/AGENTS.md", "note")]
    project.write_rule("more", "One more.")
    assert list_levels() == [("sub/AGENTS.md", "error")]


@pytest.mark.parametrize(
    ("text", "contract", "expected"),
    [
        ("Ask @maintainer about @types/node, or write to a@example.com.", "", []),
        ("See `@README.md`.\n\n```\n@README.md\n```", "", []),
        ("See @README.md.", "", ["outside-import"]),
        ("See @../other/CAPABILITY.md and @~/private", "", ["outside-import"] * 2),
        ("See @guards/main.yaml", "", ["outside-import"]),
        ("See @notes.md", "", ["outside-import"]),
        ("<!-- capkit:end -->", "", ["marker-in-text"]),
        (" ", "", ["empty-text"]),
        ("Text", "load: paths\n", ["no-paths"]),
        ("Text", "load: paths\npreconditions: {paths: ['{1..99999}']}\n", ["bad-glob"]),
        ("Text", "origin: {file: ../AGENTS.md}\n", ["bad-origin"]),
        ("Text", "origin: {file: .git/AGENTS.md}\n", ["bad-origin"]),
        ("Text", "origin: {file: Makefile}\n", ["bad-origin"]),
        ("Text", "load: on-demand\norigin: {file: AGENTS.md}\n", ["bad-origin"]),
    ],
)
def test_lint_capability_reports_expected_rules(git_repository, text, contract, expected):
    git_repository.write_rule("rule", text, "yes", contract=contract)
    git_repository.write("capabilities/rule/notes.md", "And @../../README.md\n")
    snapshot = git_repository.snapshot()

    assert [finding.rule for finding in lint_capability(snapshot.get_capability("rule"), snapshot.tree)] == expected
