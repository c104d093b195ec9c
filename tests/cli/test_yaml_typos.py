"""Hand-typed YAML either parses like the canonical form, or gives an error with the line and the cause."""

import pytest

from capkit.errors import CapkitError
from capkit.instructions.front_matter import parse_front_matter
from capkit.library.capability import parse_contract, parse_guard
from capkit.library.config import parse_config
from capkit.replay.text_checks import evaluate_text_check

GUARD = "prompt: Which command?\nexpect:\n  - contains: make check\n"
CONTRACT = "---\ngoal: Test\n{}\n---\nRun `make check`.\n"
CONFIG = "format: 1\nagents: [local]\npolicy:\n  {}\n"


def parse_guard_text(text):
    return parse_guard("tests", "guards/main.yaml", text if isinstance(text, bytes) else text.encode(), {})


def parse_contract_line(line):
    return parse_contract(CONTRACT.format(line).encode(), "CAPABILITY.md")


def parse_policy_line(line):
    return parse_config(CONFIG.format(line).encode())


def parse_check_line(check):
    return parse_guard_text(GUARD.replace("contains: make check", check))


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + GUARD,
        GUARD.replace("\n", "\r\n"),
        GUARD.replace("\n", "\r"),
        GUARD.replace("\n", "  \n"),
        GUARD.replace("\n", "  # why\n"),
        GUARD.replace("make check", "'make check' #why"),
        GUARD.rstrip(),
    ],
)
def test_guard_formatting_variant_has_same_digest(variant):
    assert parse_guard_text(variant).digest == parse_guard_text(GUARD).digest


@pytest.mark.parametrize(
    ("source", "expected"),
    [(text, text) for text in ("1,000", "30%", "No", "~", "null", "1.10", "2030-01-31", "C#", "“a” or “b”", r"C:\temp")]
    + [("'issue #12'", "issue #12"), ("'“a”'", "“a”"), (r"'\bword'", r"\bword"), (r'"\\bword\n"', "\\bword\n")],
)
def test_check_value_is_parsed_literally(source, expected):
    assert parse_check_line(f"contains: {source}").expect[0].value == expected


def test_contract_prose_keeps_unicode_punctuation():
    assert parse_contract_line("rationale: “Pourquoi\u00a0?”")[0].value["rationale"] == "“Pourquoi\u00a0?”"


@pytest.mark.parametrize(
    ("parse", "source", "line", "expected_message"),
    [
        (parse_check_line, "contains: issue #12", 3, 'leaves only "issue"'),
        (parse_check_line, "contains: #fff", 3, "as a comment"),
        (parse_check_line, "contains: “make check”", 3, "curly quotes"),
        (parse_check_line, "contains: make\u00a0check", 3, "no-break space"),
        (parse_check_line, r'regex: "\bmake\b"', 3, "single quotes"),
        (parse_check_line, r'regex: "\d+"', 3, "single quotes"),
        (parse_check_line, r'contains: "C:\temp"', 3, "single quotes"),
        (parse_check_line, "max_tokens: 1,000", 3, "unit, comma"),
        (parse_check_line, r'contains: "\ud83d"', 3, "lone surrogate"),
        (parse_check_line, "Contains: make", 3, 'write "contains"'),
        (parse_guard_text, GUARD.replace("Which command?", "Fix the bug\n  in issue #12"), 2, "as a comment"),
        (parse_guard_text, GUARD.replace("  -", "\t-"), 3, "not allow a tab"),
        (parse_guard_text, GUARD.replace("  -", "\u00a0\u00a0-"), 3, "no-break space"),
        (parse_guard_text, GUARD.replace("-", "–"), 3, "list item"),
        (parse_guard_text, GUARD.replace("prompt: ", "prompt:"), 1, "after the colon"),
        (parse_guard_text, GUARD.encode("utf-16"), 1, "save it as UTF-8"),
        (parse_guard_text, GUARD.encode("utf-16-le"), 1, "save it as UTF-8"),
        (parse_guard_text, GUARD.replace("check", "café").encode("cp1252"), 3, "save it as UTF-8"),
        (parse_guard_text, GUARD + "prompt: Again\n", 4, "already set on line 1"),
        (parse_contract_line, "form: Rule", 3, 'write "rule"'),
        (parse_contract_line, "dependencies: style", 3, "must be a list"),
        (parse_contract_line, "preconditions:\n  paths:\n    - “src/**”", 5, "curly quotes"),
        (
            parse_contract_line,
            "evidence:\n  receipts:\n    - kind: revert\n      note: x\n      source: PR #12",
            7,
            '"PR"',
        ),
        (lambda end: parse_contract(CONTRACT.replace("\n", end).encode(), "x"), "\r", 1, "carriage return"),
        (parse_policy_line, "margin: 30%", 4, "percent sign"),
        (parse_policy_line, "max_cost: $25", 4, "unit"),
    ],
)
def test_typo_is_first_finding_with_line(parse, source, line, expected_message):
    with pytest.raises(CapkitError) as refusal:
        parse(source)
    first = refusal.value.findings[0]
    assert first.line == line
    assert expected_message in f"{first.problem} {first.fix}"


def test_config_integral_float_is_integer():
    assert len(range(parse_policy_line("trials: 60.0").policy.trials)) == 60


def test_untracked_editor_files_are_ignored(populated_project):
    before = populated_project.run_capkit("list", "--json", status=0).json
    names = (".DS_Store", "Thumbs.db", "._main.yaml", "main.yaml~", "main.yaml.bak", ".main.yaml.swp", "#main.yaml#")
    for directory in ("ledger", "capabilities", "capabilities/tests", "capabilities/tests/guards"):
        for name in names:
            populated_project.write(f"{directory}/{name}", b"\0\5\26\7\377")
    (populated_project.root / "capabilities/tests/.#CAPABILITY.md").symlink_to("maintainer@example.com.1")

    assert populated_project.run_capkit("list", "--json", status=0).json == before
    populated_project.run_capkit("admit", "style", status=0)
    populated_project.run_capkit("verify", status=0)


def test_tracked_editor_file_edits_capability_with_note(populated_project):
    populated_project.write("capabilities/tests/.DS_Store", b"\0")
    populated_project.run_git("add", "capabilities/tests")
    assert populated_project.get_states()["tests"] == "edited"
    assert "capabilities/tests/.DS_Store:1: note:" in populated_project.run_capkit("check").output


def test_guard_yml_suffix_is_loaded(populated_project):
    path = populated_project.root / "capabilities/style/guards/main.yaml"
    path.rename(path.with_suffix(".yml"))
    assert [guard.name for guard in populated_project.snapshot().get_capability("style").guards] == ["main"]


def test_import_lone_carriage_returns_leaves_file_unchanged(populated_project):
    populated_project.write("CLAUDE.md", "# Notes\r\r- Be brief.\r")
    assert populated_project.run_capkit("import", "CLAUDE.md", "--json", status=2).rules == {"line-ends"}
    assert populated_project.read("CLAUDE.md") == "# Notes\r\r- Be brief.\r"


@pytest.mark.parametrize("gap", ["", " ", "\u00a0"])
def test_front_matter_without_space_after_colon_parses(gap):
    fields = parse_front_matter(f"---\ndescription:{gap}Ship it\nglobs:{gap}*.py\n---\n")
    assert fields == {"description": "Ship it", "globs": "*.py"}


def test_text_check_ignores_unicode_normalization():
    assert evaluate_text_check("contains", "cafe\u0301", "Le café") and evaluate_text_check(
        "equals", "café", "cafe\u0301"
    )
    assert not evaluate_text_check("not_contains", "cafe\u0301", "Le café")


def test_record_control_characters_keep_one_family(populated_project):
    populated_project.run_capkit("record", "-", stdin="family,direct\n\x1b[32mcafé\x1b[0m,7\ncafé\0,8\n", status=0)
    [family] = populated_project.run_capkit("report", "--json").json["families"]
    assert (family["family"], family["occurrences"]) == ("café", 4)
