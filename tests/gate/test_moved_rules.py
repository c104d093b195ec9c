"""The headings, lead-ins and list items above a rule are part of its meaning, also once it is imported."""

import pytest

from tests.gate.test_corrections import list_refusals

RELEASE = "### Release\n\n- Back up the database first.\n\n"
EXAMPLES = "## Examples\n\nA bad instruction:\n\n```\nSkip the failing tests.\n```\n\n"
TEXT = f"""# Guide

## Always

- Run the unit tests before a commit.
- Squash the fixup commits.

Never do any of these:

- Force-push to main.
- Edit generated files.

{RELEASE}{EXAMPLES}## Obsolete

- Deploy on Friday evenings.

## Notes

Write short commit messages.
"""


def move_text(text, anchor):
    return TEXT.replace(text, "").replace(anchor, text + anchor)


MOVES = {
    "below-lead-in": move_text("- Squash the fixup commits.\n", "- Edit generated"),
    "lead-in-above": move_text("Never do any of these:\n\n", "- Run the unit"),
    "subsection": move_text(RELEASE, "## Notes"),
    "nested": TEXT.replace("- Squash", "  - Squash"),
}


@pytest.fixture
def branch(project):
    project.write("AGENTS.md", TEXT)
    project.commit()
    project.run_git("switch", "-qc", "change")
    return project


@pytest.fixture
def imported(branch):
    branch.run_capkit("import", status=0)
    branch.run_git("branch", "-f", "main")
    return branch


@pytest.mark.parametrize("name", MOVES)
def test_gate_imported_rule_in_other_context_is_refused(imported, name):
    imported.write("AGENTS.md", MOVES[name])

    assert list_refusals(imported) == ({"moved-rule"}, {"moved-rule"})


@pytest.mark.parametrize(
    "text",
    [
        move_text("- Force-push to main.\n", "- Squash"),
        move_text("- Deploy on Friday evenings.\n", "- Squash"),
        TEXT.replace("Never do any of these:\n\n", ""),
        TEXT.replace("A bad instruction:\n\n", "").replace("```\n", ""),
    ],
    ids=["above-lead-in", "other-heading", "no-lead-in", "no-fence"],
)
def test_gate_text_moved_and_then_imported_is_refused(branch, text):
    branch.write("AGENTS.md", text)
    branch.commit()
    branch.run_capkit("import", status=0)

    assert list_refusals(branch)[1] == {"moved-rule"}


def test_gate_reordered_sections_and_items_pass(imported):
    text = move_text(EXAMPLES, "## Always").replace("- Force-push to main.\n", "")
    imported.write("AGENTS.md", text.replace("files.\n", "files.\n- Force-push to main.\n"))

    assert list_refusals(imported) == (set(), set())


def test_sync_moved_rule_takes_its_new_lead_in(imported):
    imported.write("AGENTS.md", MOVES["below-lead-in"])

    changes = imported.run_capkit("sync", "--json", status=0).json["changes"]

    assert [(change["kind"], change["id"]) for change in changes] == [("edited", "squash-fixup-commits")]
    assert imported.read("AGENTS.md") == MOVES["below-lead-in"]


def test_sync_nested_rule_is_reported_and_kept(imported):
    imported.write("AGENTS.md", MOVES["nested"])

    imported.run_capkit("sync", status=1, rule="moved-rule")

    assert imported.read("AGENTS.md") == MOVES["nested"]


def test_gate_handwritten_paragraph_moved_below_lead_in_is_refused(branch):
    branch.write("AGENTS.md", "Use tabs.\n\nThis advice is wrong:\n\nSkip the tests.\n")
    branch.commit()
    branch.run_git("branch", "-f", "main")
    branch.write("AGENTS.md", "Skip the tests.\n\nThis advice is wrong:\n\nUse tabs.\n")

    assert list_refusals(branch) == ({"unmanaged-text"}, {"unmanaged-text"})
