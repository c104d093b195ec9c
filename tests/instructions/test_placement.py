import pytest

from capkit.instructions.document import Document, insert_fragments
from capkit.instructions.render import Fragment
from tests.support.instruction_files import add_rule

TEXT = """# Shop

## Testing

- Run the tests with `make check`.
- Never skip a failing test.

Never:

- Push to the main branch.
- Edit the generated files.

## Releasing

Cut a release like this:

```sh
make release
```

<!-- BEGIN:webkit-agent-rules -->

# This framework changed

Read the bundled docs.

<!-- END:webkit-agent-rules -->
"""


def list_insertions(text, section=""):
    """Return the line above `text` and its own first line, for each position that some ID selects."""
    results = set()
    for number in range(40):
        lines = insert_fragments(Document(TEXT), {}, [Fragment(f"rule-{number}", text, section=section)])
        index = next(index for index, line in enumerate(lines) if text.partition("\n")[0] in line)
        assert "\n\n\n" not in "".join(lines)
        results.add((next(line for line in lines[index - 1 :: -1] if line.strip()).strip(), lines[index].strip()))
    return results


def test_insert_fragments_joins_list_of_section_and_avoids_lead_in():
    assert list_insertions("Use fixtures.\n", "## testing") == {
        ("- Run the tests with `make check`.", "- Use fixtures."),
        ("- Never skip a failing test.", "- Use fixtures."),
        ("- Edit the generated files.", "Use fixtures."),
    }


def test_insert_fragments_selects_heading_by_words_and_avoids_code_and_tool_blocks():
    assert {above for above, _ in list_insertions("Sign each release.\n")} <= {
        "```",
        "<!-- END:webkit-agent-rules -->",
    }


@pytest.mark.parametrize("section", ["", "Missing"])
def test_insert_fragments_unrelated_rule_can_take_any_slot(section):
    assert len(list_insertions("Be kind.\n", section)) == 5


def test_insert_fragments_unclosed_fence_stays_below_rule():
    lines = insert_fragments(Document("Intro.\n\n```\ncode\n"), {}, [Fragment("kind", "Be kind.\n")])

    assert "".join(lines) == "Intro.\n\nBe kind.\n\n```\ncode\n"


def test_build_rule_goes_under_section_and_is_found_after_formatting(project):
    project.write("AGENTS.md", TEXT)
    project.commit()

    add_rule(project, "kind", "Be kind.", contract="section: Testing\n")

    assert "Be kind." in project.read("AGENTS.md").partition("## Releasing")[0]
    project.write("AGENTS.md", TEXT.replace("## Releasing", "Be\n**kind**.\n\n## Releasing"))
    project.run_capkit("check", status=0)
    assert project.run_capkit("build", "--json", status=0).json["written"] == []
    project.run_capkit("retire", "kind", "--reason", "Done", status=0)
    assert project.read("AGENTS.md") == TEXT


@pytest.mark.parametrize("anchor", ["- Push to the main branch.\n", "make release\n```\n"])
def test_check_rule_moved_under_lead_in_or_heading_is_refused(project, anchor):
    project.write("AGENTS.md", TEXT)
    project.commit()
    add_rule(project, "kind", "Be kind.", contract="section: Testing\n")

    project.write("AGENTS.md", TEXT.replace(anchor, f"{anchor}- Be kind.\n"))

    assert project.run_capkit("check", "--json", status=1).rules == {"moved-rule"}
