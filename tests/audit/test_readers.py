"""The simulated model is given every file's rules at once. Real agents each read their own files."""

import pytest

from tests.support.planted import admit_all, forge_audit_retirement, write_guard, write_rule

ORIGINAL, COPY = "The long original teaches t.\n", "Copy teaches t.\n"


def import_with_guards(project, files, guarded):
    """Gives each piece of the guarded files a guard. Returns the ids by file."""
    for path, text in files.items():
        project.write(path, text)
    project.commit()
    project.run_capkit("import", status=0)
    ids = {item.contract["origin"]["file"]: item.id for item in project.snapshot().built}
    for path in guarded:
        write_guard(project, ids[path], "t")
    return ids


def get_gate_problems(project, *names):
    """Why the gate refuses to take these as retired by an audit."""
    project.commit()
    project.run_git("switch", "-qc", "change")
    forge_audit_retirement(project, *names)
    result = project.run_capkit("gate", "--base", "main", "--json")
    assert (result.status, result.rules) in ((0, set()), (1, {"unproven-retirement"})), result.output
    return " ".join(finding["problem"] for finding in result.json["findings"])


COPIES = pytest.mark.parametrize(
    ("other", "text", "is_retired"),
    [
        ("CLAUDE.md", COPY, False),
        ("GEMINI.md", COPY, False),
        ("CLAUDE.md", f"@AGENTS.md\n\n{COPY}", True),
        ("AGENTS.override.md", COPY, False),
        (".cursorrules", COPY, True),
        (".github/copilot-instructions.md", COPY, True),
    ],
)


@COPIES
def test_audit_duplicate_is_retired_only_if_coloaded(project, audit, other, text, is_retired):
    files = {"AGENTS.md": ORIGINAL, other: text}
    import_with_guards(project, files, files)

    audit("--apply", status=0)

    assert ORIGINAL in project.read("AGENTS.md")
    assert any(item.text == COPY for item in project.snapshot().built) != is_retired


@COPIES
def test_gate_duplicate_retirement_requires_coloading(project, other, text, is_retired):
    files = {"AGENTS.md": ORIGINAL, other: text}
    problems = get_gate_problems(project, import_with_guards(project, files, [other])[other])
    assert problems == "" if is_retired else "loaded by other agents" in problems


def test_gate_retired_import_uses_base_readers(project, model):
    model.rates["d"] = 1
    files = {"AGENTS.md": ORIGINAL, "CLAUDE.md": "See @docs/style.md for the style.\n", "docs/style.md": COPY}
    ids = import_with_guards(project, files, ["docs/style.md"])
    write_guard(project, ids["CLAUDE.md"], "d")

    problems = get_gate_problems(project, ids["CLAUDE.md"], ids["docs/style.md"])

    assert "loaded by other agents" in problems and "pulls in" not in problems


def test_audit_other_agents_duplicates_advise_review(project, audit):
    copies = dict.fromkeys(["CLAUDE.md", ".cursorrules", "AGENTS.override.md"], COPY)
    ids = import_with_guards(project, {"AGENTS.md": ORIGINAL, **copies}, ["AGENTS.md"])

    assert audit(status=0)[ids["AGENTS.md"]] == "review"
    assert "other agents" in audit.rows[ids["AGENTS.md"]]["reason"]


def test_audit_path_scoped_duplicate_keeps_global_rule(project, audit):
    write_rule(project, "wide", ORIGINAL, "t")
    write_rule(project, "narrow", COPY, "t", contract="load: paths\npreconditions:\n  paths: [src/**]\n")
    admit_all(project)

    assert audit(status=1) == {"wide": "keep", "narrow": "retire"}
    assert "at other times" in get_gate_problems(project, "wide")


def test_audit_importer_of_inherited_rules_is_kept(project, audit):
    ids = import_with_guards(
        project, {"CLAUDE.md": "See @docs/style.md for the style.\n", "docs/style.md": COPY}, ["CLAUDE.md"]
    )

    assert audit(status=0)[ids["CLAUDE.md"]] == "keep"
    assert "docs/style.md" in audit.rows[ids["CLAUDE.md"]]["reason"]
    assert "pulls in the rules of docs/style.md" in get_gate_problems(project, ids["CLAUDE.md"])


def test_audit_importer_of_admitted_rules_is_kept(project, audit):
    write_rule(project, "admitted", ORIGINAL, "t")
    admit_all(project)
    project.write("GEMINI.md", "Follow @AGENTS.md too.\n")
    project.commit()
    project.run_capkit("import", status=0)
    [inherited_id] = project.get_states().keys() - {"admitted"}
    write_guard(project, inherited_id, "t")

    assert audit(status=0)[inherited_id] == "keep"
