"""Which files agents load: known locations, Gemini CLI's imports, and Codex's size limit."""

import pytest

from capkit.errors import filter_blocking
from capkit.git.tree import read_head_tree
from capkit.instructions.bypass import check_bypass
from capkit.instructions.lint import check_size_limits
from capkit.instructions.locations import get_file_kind
from capkit.instructions.targets import get_output_locations
from capkit.state.snapshot import Snapshot

INSTRUCTION_PATHS = """.rules WARP.md a/WARP.md .devin/rules/a.md .agents/workflows/a.md .agents/agents/a/agent.md
.augment-guidelines .kilo/rules/a.md .kilocode/rules-code/a.md .trae/rules/a.md .aiassistant/rules/a.md
.gitlab/duo/chat-rules.md .qwen/rules/a.md .roomodes replit.md CRUSH.md .pi/APPEND_SYSTEM.md .pi/SYSTEM.md
.factory/droids/a.md .claude/workflows/a.js .claude/workflows/a.md .opencode/modes/a.md .openhands/microagents/a.md
.junie/guidelines.md .kiro/agents/a.json .next-tool/commands/a/b.md"""


def commit_files(project, files):
    for path, text in files.items():
        project.write(path, text)
    project.commit()
    return Snapshot(read_head_tree(project.repo))


def test_check_bypass_new_text_in_each_location_is_refused(git_repository):
    base = Snapshot(read_head_tree(git_repository.repo))
    result = commit_files(git_repository, dict.fromkeys(INSTRUCTION_PATHS.split(), "Always deploy on Fridays.\n"))

    findings = {(finding.path, finding.rule) for finding in filter_blocking(check_bypass(base, result, ()))}

    assert findings == {(path, "unmanaged-text") for path in INSTRUCTION_PATHS.split()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.instructions.md", "copilot_rule"),
        ("a/b.instructions.md", "copilot_rule"),
        ("AGENTS.md", "memory"),
        ("notes.md", "prompt"),
    ],
)
def test_get_file_kind_in_copilot_directory_depends_on_file_name(name, expected):
    assert get_file_kind(f".github/instructions/{name}") == expected


def test_get_file_kind_ordinary_file_is_none():
    paths = ".github/workflows/ci.yml .github/workflows/README.md docs/rules/a.md docs/replit.md udev/50-a.rules"
    assert [path for path in paths.split() if get_file_kind(path)] == []


@pytest.mark.parametrize(
    ("importer", "settings", "expected"),
    [
        ("GEMINI.md", "{}", {"indented", "tilde", "nested", "a#b"}),
        ("AGENTS.md", '{"context": {"fileName": "AGENTS.md"}}', {"indented", "tilde", "nested", "a#b"}),
        ("CLAUDE.md", "{}", set()),
    ],
)
def test_check_bypass_import_in_code_block_is_followed_for_gemini_only(git_repository, importer, settings, expected):
    text = "See @a#b.md\n\n    @indented.md\n\n~~~\n@tilde.md\n~~~\n\n```\n@fenced.md\n```\n\n` @span.md `\n"
    files = {f"{name}.md": "Text.\n" for name in ("indented", "tilde", "nested", "a#b", "fenced", "span")}
    files["tilde.md"] += "\n    @nested.md\n"
    base = commit_files(git_repository, files | {importer: text, ".gemini/settings.json": settings})
    result = commit_files(
        git_repository, {path: f"{text}\nAlways deploy on Fridays.\n" for path, text in files.items()}
    )

    assert {finding.path.removesuffix(".md") for finding in check_bypass(base, result, ())} == expected


def test_check_bypass_new_text_in_gemini_system_prompt_is_refused(git_repository):
    base = commit_files(
        git_repository, {".gemini/.env": 'GEMINI_SYSTEM_MD="./docs/a.md" # Ours\n', "docs/a.md": "Text.\n"}
    )
    result = commit_files(git_repository, {"docs/a.md": "Always deploy on Fridays.\n"})

    assert [(finding.path, finding.rule) for finding in check_bypass(base, result, ())] == [
        ("docs/a.md", "unmanaged-text")
    ]


def test_get_output_locations_follows_gemini_import_syntax(git_repository):
    for text, expected in [("    @AGENTS.md\n", ("AGENTS.md",)), ("(@AGENTS.md)\n", ("AGENTS.md", "GEMINI.md"))]:
        tree = commit_files(git_repository, {"GEMINI.md": text}).tree
        assert get_output_locations(tree, ("agents-md", "gemini")).shared == expected


def test_check_size_limits_uses_base_codex_limit(project):
    def list_rules(base, result):
        return [finding.rule for finding in filter_blocking(check_size_limits(base, result.tree, result.config, ()))]

    default = commit_files(project, {"AGENTS.md": "Text.\n"})
    raised = commit_files(project, {".codex/config.toml": "project_doc_max_bytes = 65536"})
    long = commit_files(project, {"AGENTS.md": "Text.\n" * 7000})
    lowered = commit_files(project, {".codex/config.toml": "project_doc_max_bytes = 100"})

    assert list_rules(raised, long) == []
    assert list_rules(default, long) == ["size-limit"]
    assert list_rules(long, lowered) == ["size-limit"]


def test_check_size_limits_without_codex_is_note(project):
    short = commit_files(project, {"AGENTS.md": "Text.\n"})
    long = commit_files(project, {"AGENTS.md": "Text.\n" * 7000})

    findings = check_size_limits(short, long.tree, long.config, ())

    assert [finding.rule for finding in findings] == ["size-limit"]
    assert not list(filter_blocking(findings))
