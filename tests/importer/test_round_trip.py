import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capkit.documents.encoding import normalize_newlines
from capkit.git.tree import Tree
from capkit.importer.importer import SectionConverter, list_unclaimed_sections
from capkit.importer.sources import ImportSource
from capkit.instructions.alignment import AlignedFile, Status
from capkit.instructions.discovery import InstructionFile
from capkit.instructions.front_matter import get_load_scope, split_front_matter
from capkit.instructions.history import get_output_history
from capkit.instructions.locations import get_file_kind
from capkit.instructions.render import FileExport, make_imported_fragment, trim_blank_lines
from capkit.instructions.splitter import is_id_derived_from, split_markdown
from capkit.library.capability import parse_contract, render_contract
from capkit.library.layout import is_valid_id

# The history of a tree with no ledger reads nothing from its repository.
NO_HISTORY = get_output_history(Tree(None, {}))
STYLES = (
    lambda text: text,
    lambda text: f"\ufeff{text}",
    lambda text: normalize_newlines(text).replace("\n", "\r\n"),
    lambda text: text.rstrip("\r\n"),
    lambda text: text.replace(" the ", " größe 日本語 "),
)
LINES = [
    *(
        "",
        "",
        " ",
        "\u00a0",
        "# Title",
        "## Part",
        "## Part",
        "### Deep",
        "Setext",
        "===",
        "---",
        "**Bold**",
        "Do this:",
    ),
    *(
        "- Always run the tests.",
        "- a",
        "  - nested rule that is long",
        "1. Step",
        "Some words.",
        "then more",
        "> Quote",
    ),
    *("```", "~~~", "    code", "| a | b |", "|---|---|", "<!-- note", "-->", "[a]: http://example.com", "@docs/a.md"),
    *("日本語。", "a\rb", "a\u2028b\x85c\x0c", "globs: *.ts", "alwaysApply: true", "'\"\\ #: \t"),
]
NAMES = {"agents-md": "AGENTS.md", "mdc": ".cursor/rules/é.mdc", "skills": "é/SKILL.md"}
NAMES |= {"claude-rules": ".claude/rules/é.md", "copilot-instructions": ".github/instructions/é.instructions.md"}
NAMES |= {"agents-md-history": "CLAUDE.md", "skills-malformed": "é/SKILL.md"}


def assert_round_trip(path, text, *, through_yaml, requires_all=True):
    source = ImportSource(
        InstructionFile(path, path, get_file_kind(path)),
        get_load_scope(path, split_front_matter(normalize_newlines(text))[0]),
        {},
    )
    document = AlignedFile(NO_HISTORY, path, text, FileExport()).document
    sections = list_unclaimed_sections(source, document, ())
    export = FileExport(front_matter=document.front_matter)
    for draft in SectionConverter(source, document.front_matter, set()).convert_all(sections):
        contract, body = draft.contract, draft.text
        if through_yaml:
            parsed, body, _ = parse_contract(render_contract(contract, body), path)
            contract = parsed.value
        origin = contract["origin"]
        assert is_valid_id(draft.id)
        assert is_id_derived_from(draft.id, [path, *origin.get("headings", {}).values(), body])
        export.fragments[draft.id] = make_imported_fragment(draft.id, origin, trim_blank_lines(body))
    file = AlignedFile(NO_HISTORY, path, text, export)
    located = {name: export.fragments[name] for name, status in file.statuses.items() if status is Status.CURRENT}
    assert AlignedFile(NO_HISTORY, path, text, FileExport(located, export.front_matter)).render() == text
    # A text that repeats in a long file may be left hand-written. The corpus has 24 such, and at most 1.2% of a file.
    assert not requires_all or len(export.fragments) - len(located) <= len(located) // 50


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(LINES), max_size=40),
    st.sampled_from(["", "---\nalwaysApply: true\n---\n"]),
    st.sampled_from(STYLES),
    st.sampled_from(list(NAMES.values())),
)
def test_import_random_markdown_round_trips(lines, front_matter, style, path):
    assert_round_trip(
        path, style(front_matter + "".join(f"{line}\n" for line in lines)), through_yaml=True, requires_all=False
    )


SAMPLE_BODY = """\
# Billing service

Run the tests with `make check` before the review.

## Internationalization responsibilities notwithstanding characteristically uncommunicative subcontractors

- Keep the migrations reversible.
  1. Write the downgrade step.
  2. Test it:

     ```sh
     # not a heading
     make downgrade
     ```

| Port | Use |
|---|---|
| 8443 | the staging server |

<details><summary>History</summary>

See [the notes][notes].

</details>

[notes]: docs/notes.md
"""
SAMPLE_FRONT_MATTER = {
    "none": "",
    "glob list": '---\nglobs: ["src/**", "db/*.sql"]\npaths:\n  - "src/**"\napplyTo: "src/**"\n---\n',
    "bare glob": "---\nglobs: *.ts, *.tsx\npaths: *ts\nalwaysApply: false\n---\n",
    "colon in value": "---\nname: billing\ndescription: Use when: an invoice is wrong\n---\n",
    "unclosed": "---\nname: billing\n",
}


@pytest.mark.parametrize("front_matter", SAMPLE_FRONT_MATTER.values(), ids=SAMPLE_FRONT_MATTER)
def test_import_preserves_sample_file_in_each_style(front_matter):
    for name in sorted(set(NAMES.values())):
        for style in STYLES:
            assert_round_trip(name, style(front_matter + SAMPLE_BODY), through_yaml=True)


def apply_all_styles(text):
    return functools.reduce(lambda styled, style: style(styled), reversed(STYLES), text)


@pytest.mark.parametrize(
    ("stride", "styles"), [pytest.param(1, (STYLES[0], apply_all_styles), marks=pytest.mark.heavy), (23, STYLES)]
)
def test_import_corpus_files_round_trip(corpus, stride, styles):
    files = [(name, file) for kind, name in NAMES.items() for file in sorted((corpus / kind).rglob("*.md*"))]
    assert len(files) > 700
    for name, file in files[::stride]:
        for style in styles:
            assert_round_trip(name, style(file.read_bytes().decode()), through_yaml=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- Use tabs.\n- Never push.\n  - Not even tags.\n", ["- Use tabs.\n", "- Never push.\n  - Not even tags.\n"]),
        ("We use:\n- Python\n- Go\n", ["We use:\n- Python\n- Go\n"]),
        ("1. Build it first.\n2. Ship it next.\n", ["1. Build it first.\n2. Ship it next.\n"]),
        ("Ports.\n\n| a |\n|---|\n| 1 |\n\nNext.\n", ["Ports.\n\n| a |\n|---|\n| 1 |\n", "Next.\n"]),
        ("Pin it.\n\nOtherwise it breaks.\n", ["Pin it.\n\nOtherwise it breaks.\n"]),
        ("Stay below 50 lines.\n- Use tabs.\n", ["Stay below 50 lines.\n", "- Use tabs.\n"]),
        ("<b>Pin it.</b>\n\n<div>Always.<br></div>\n", ["<b>Pin it.</b>\n\n<div>Always.<br></div>\n"]),
        ("# Always use pnpm\n", ["# Always use pnpm\n"]),
    ],
)
def test_split_markdown_keeps_related_blocks_together(text, expected):
    assert [part.body.text for part in split_markdown(text)] == expected


def test_split_markdown_lead_in_applies_only_to_list():
    parts = split_markdown("# A\nNever:\n- Push to main.\n- Skip tests.\n\nBe kind.\n")

    assert [[heading.text for heading in part.headings] for part in parts] == [
        ["# A\n", "Never:\n"],
        ["# A\n", "Never:\n"],
        ["# A\n"],
    ]


@pytest.mark.parametrize(
    "line", ["These are forbidden.", "Do none of the following.", "以下は禁止\uff1a", "Things to avoid"]
)
def test_split_markdown_list_keeps_negating_lead_in(line):
    parts = split_markdown(f"Be kind.\n\n{line}\n\n- Push to main.\n- Skip the tests.\n")

    first, *others = ("".join(lines.text for lines in (*part.headings, part.body)) for part in parts)
    assert first == "Be kind.\n"
    assert {text.partition("\n")[0] for text in others} == {line}


def test_split_markdown_excludes_front_matter_and_enclosing_tags():
    head, opening = "---\ntitle: Rules\n---\n", "\n<details>\n<summary>Out of date</summary>\n"
    parts = split_markdown(f"{head}Be kind.\n{opening}\nUse npm.\n\nUse yarn.\n\n</details>\n")

    assert [part.body.text for part in parts] == [
        "Be kind.\n",
        "Use npm.\n",
        "Use yarn.\n",
    ]
