from pathlib import Path

import pytest

from capkit.instructions.markers import find_tool_blocks, remove_markers
from tests.support.project import Project

RELEASES = Path(__file__).parents[1] / "compatibility" / "releases"
BEGIN, END = "<!-- capkit:begin generated, do not edit -->\n", "<!-- capkit:end -->\n"
QUOTED = (
    f"# Shop\n\nLeave generated text alone.\n\nIt looks like this:\n\n```\n{BEGIN}text\n{END}```\n\nRun the tests.\n"
)
BLOCK = "<!-- BEGIN:webkit-agent-rules -->\n\n# Changed\n\nRead the docs.\n\n<!-- END:webkit-agent-rules -->\n"


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_build_released_repository_removes_markers_and_keeps_states(release, tmp_path):
    Project(tmp_path).run_git("clone", "-q", RELEASES / release / "repository.bundle", "kept")
    project = Project(tmp_path / "kept")
    # A candidate on the base fails every gate.
    project.run_git("rm", "-rq", "capabilities/candidate")
    project.commit()
    base, before = project.run_git("rev-parse", "HEAD"), project.snapshot()
    lines = [line for line in project.read("AGENTS.md").split("\n") if line and not line.startswith("<!-- capkit")]

    project.run_capkit("build", status=0)

    after = project.snapshot()
    assert (after.states, after.recorded_states) == (before.states, before.recorded_states)
    assert project.run_git("status", "--porcelain", "capabilities", "ledger") == ""
    assert list(filter(None, project.read("AGENTS.md").split("\n"))) == lines
    assert "\n\n\n" not in project.read("AGENTS.md")
    assert [
        path for path in after.tree.files if "capkit-files" in path or b"<!-- capkit" in after.tree.read(path)
    ] == []
    project.run_git("add", "-A")
    project.run_capkit("hook", "pre-commit", status=0)
    project.commit()
    project.run_capkit("gate", "--base", base, status=0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Mine.\n{BEGIN}\n<!-- capkit a abcde -->\nA.\n<!-- capkit b abcde -->\nB.\n\n\n{END}", "Mine.\n\nA.\n\nB.\n"),
        (f"{BEGIN}<!-- capkit a abcde -->\n- A.\n<!-- capkit b abcde -->\n- B.\n{END}\n", "- A.\n- B.\n\n"),
        (f"{BEGIN}<!-- capkit a abcde -->\nA.\n{END.strip()}Appended.\n", "A.\nAppended.\n"),
        (f"{BEGIN}<!-- capkit a abcde -->\nNever closed.\n", "Never closed.\n"),
        (QUOTED, QUOTED),
    ],
)
def test_remove_markers_keeps_text_in_each_style(text, expected):
    def restyle(plain):
        return "\ufeff" + plain.removesuffix("\n").replace("\n", "\r\n")

    assert remove_markers(text) == expected
    assert remove_markers(restyle(text)).rstrip() == restyle(expected).rstrip()


def test_init_and_import_quoted_markers_are_text(git_repository):
    git_repository.write("AGENTS.md", QUOTED)
    git_repository.commit()

    for command in (("init", "--no-hooks"), ("import",), ("build",), ("check",)):
        git_repository.run_capkit(*command, status=0)

    assert git_repository.read("AGENTS.md") == QUOTED


def test_check_new_marker_line_is_refused(project):
    project.write("AGENTS.md", f"{BEGIN}<!-- capkit deploy-on-fridays abcde -->\n{END}")

    project.run_capkit("check", status=1, rule="unmanaged-text")


def test_tool_block_is_not_imported_and_may_be_rewritten(project):
    project.write("AGENTS.md", f"# Shop\n\nRun the tests with make check.\n\n{BLOCK}")
    project.commit()
    [row] = project.run_capkit("import", "--json", status=0).json["capabilities"]
    project.run_git("switch", "-qc", "upgrade")
    rewritten = BLOCK.replace("Read the docs.", "Read the new docs.\n\nUse the router.")
    project.write("AGENTS.md", project.read("AGENTS.md").replace(BLOCK, rewritten))
    project.commit()

    project.run_capkit("gate", "--base", "main", status=0, rule="tool-block")
    project.run_capkit("retire", row["id"], "--reason", "Done", status=0)
    assert project.read("AGENTS.md") == rewritten


@pytest.mark.parametrize("added", [BLOCK.replace("webkit", "other"), BLOCK, "Read the docs.\n"])
def test_check_new_tool_block_or_its_text_is_refused(project, added):
    project.write("AGENTS.md", BLOCK)
    project.commit()
    project.write("AGENTS.md", f"{BLOCK}\n{added}")

    project.run_capkit("check", status=1, rule="unmanaged-text")


@pytest.mark.parametrize(
    ("first", "last", "is_block"),
    [
        ("<!-- nx configuration start-->", "<!-- nx configuration end-->", True),
        ("<!-- BEGIN BEADS INTEGRATION v:1 hash:ab12 -->", "<!-- END BEADS INTEGRATION -->", True),
        ("<laravel-boost-guidelines>", "</laravel-boost-guidelines>", True),
        ("<!-- MANUAL ADDITIONS START -->", "<!-- MANUAL ADDITIONS END -->", False),
        ("<!-- prettier-ignore-start -->", "<!-- prettier-ignore-end -->", False),
        ("<!-- BEGIN:one -->", "<!-- END:two -->", False),
    ],
)
def test_find_tool_blocks_pairs_delimiters(first, last, is_block):
    assert list(find_tool_blocks(["Mine.", first, "Text.", last]).values()) == ([range(1, 4)] if is_block else [])
