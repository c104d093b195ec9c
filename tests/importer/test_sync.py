import random

import pytest

from capkit.instructions import writer
from capkit.transaction import _apply_operation
from tests.gate.test_corrections import list_refusals
from tests.support.instruction_files import add_rule, record_admissions, set_targets
from tests.support.project import Project

AGENTS = """# Shop

## Testing

- Run teh tests with `make check`.
- Never skip a failing test.

Never:

- Push to the main branch.
- Edit the generated files.

## Releasing

Cut a release like this:

```sh
make release
```

See `docs/release.md` for the checklist.
"""
SKILL = ".claude/skills/ship"


@pytest.fixture
def imported(project):
    project.write("AGENTS.md", AGENTS)
    project.write("docs/release.md", "Tag the commit, and then publish the notes.\n")
    project.write(f"{SKILL}/SKILL.md", "---\nname: ship\ndescription: Ships\n---\nTag first.\n")
    project.write(f"{SKILL}/run.sh", "echo ship\n")
    project.commit()
    project.run_capkit("import", status=0)
    project.run_git("switch", "-qc", "work")
    return project


def edit_file(project, old, new, path="AGENTS.md"):
    assert old in project.read(path)
    project.write(path, project.read(path).replace(old, new))
    return project.read(path)


def run_sync(project, *arguments, status=0):
    changes = project.run_capkit("sync", "--json", *arguments, status=status).json["changes"]
    return [(change["kind"], change["id"]) for change in changes]


def get_text(project, name):
    return project.snapshot().get_capability(name).text


def test_spelling_fix_in_file_alone_passes_hook_and_gate(imported):
    edited = edit_file(imported, "teh", "the")
    imported.run_capkit("check", status=0)
    imported.run_capkit("build", status=0)
    imported.commit()

    assert imported.read("AGENTS.md") == edited
    imported.run_capkit("gate", "--base", "main", status=0)
    assert run_sync(imported) == [("corrected", "run-teh-tests-make")]
    assert "the tests" in get_text(imported, "run-teh-tests-make")


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("failing test.", "failing or flaky test.", "never-skip-failing-test"),
        ("failing test.\n", "failing test.\n  - Not even on a branch.\n", "never-skip-failing-test"),
        ("make release\n", "make release\nmake publish\n", "cut-release-like"),
    ],
)
def test_sync_edit_updates_capability_and_keeps_file(imported, old, new, name, is_committed):
    edited = edit_file(imported, old, new)
    assert [item["fix"] for item in imported.run_capkit("check", "--json", status=1).json["findings"]] == [
        "run `capkit sync`"
    ]
    if is_committed:
        imported.commit()

    assert run_sync(imported) == [("edited", name)]

    assert (imported.read("AGENTS.md"), imported.get_states()[name]) == (edited, "edited")
    assert new.strip() in get_text(imported, name)
    assert run_sync(imported) == []
    imported.commit()
    assert "no-guard" in imported.run_capkit("gate", "--base", "main", "--json", status=1).rules


def test_sync_edited_again_and_undone_restores_state(imported):
    for old, new in (("failing test", "flaky test"), ("flaky", "slow"), ("slow", "failing")):
        edit_file(imported, old, new)
        assert len(run_sync(imported)) == 1

    assert imported.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("anchor", "addition"),
    [
        ("- Run teh tests with `make check`.\n", "- Quarantine flaky tests at once.\n"),
        ("- Edit the generated files.\n", "- Quarantine flaky tests at once.\n"),
        ("for the checklist.\n", "\n## Flakes\n\nQuarantine flaky tests at once.\n"),
        ("for the checklist.\n", "\nQuarantine flaky tests at once.\n"),
    ],
)
def test_sync_new_rule_becomes_candidate_that_returns_to_its_line(imported, anchor, addition):
    edited = edit_file(imported, anchor, anchor + addition)

    [(kind, name)] = run_sync(imported)

    assert (kind, imported.get_states()[name], imported.read("AGENTS.md")) == ("added", "candidate", AGENTS)
    record_admissions(imported, name)
    assert imported.read("AGENTS.md") == edited


def test_sync_line_appended_to_paragraph_is_new_rule(imported):
    imported.write("AGENTS.md", f"{AGENTS}Write dates in UTC.\n")

    assert run_sync(imported) == [("added", "write-dates-utc")]
    assert imported.read("AGENTS.md") == AGENTS


def test_sync_changed_lead_in_edits_the_rules_under_it(imported):
    edit_file(imported, "Never:\n\n", "")
    imported.run_capkit("check", status=1, rule="hand-edit")

    assert run_sync(imported) == [("edited", "push-main-branch"), ("edited", "edit-generated-files")]
    imported.run_capkit("build", "--check", status=0)


def test_sync_deleted_rule_is_retired_with_key_and_reported_without(imported, tmp_path, monkeypatch):
    edited = edit_file(imported, "- Never skip a failing test.\n", "")
    imported.run_capkit("build", status=1, rule="hand-edit")
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        patch.setattr("capkit.ledger.signer.SIGNING_KEY_SETTING", "capkit.unset")
        assert imported.run_capkit("sync", "--json", status=1).rules == {"no-retirement"}

    assert run_sync(imported) == [("deleted", "never-skip-failing-test")]

    assert (imported.read("AGENTS.md"), imported.run_git("status", "--porcelain")) == (edited, "")
    imported.run_capkit("gate", "--base", "main", status=0)


def test_sync_edits_of_file_and_capability_conflict_and_both_stay(imported):
    contract = "capabilities/never-skip-failing-test/CAPABILITY.md"
    texts = (
        edit_file(imported, "failing test.", "slow test."),
        edit_file(imported, "failing test.", "new test.", contract),
    )

    assert imported.run_capkit("sync", "--json", status=1).rules == {"sync-conflict"}
    assert (imported.read("AGENTS.md"), imported.read(contract)) == texts


def test_sync_skill_takes_text_front_matter_and_files(imported):
    edit_file(imported, "Ships\n---\nTag first.\n", "Releases\n---\nTag first.\n\nThen push.\n", f"{SKILL}/SKILL.md")
    imported.write(f"{SKILL}/run.sh", "echo other\n")
    imported.write(f"{SKILL}/data/list.txt", "One.\n")

    assert set(run_sync(imported)) == {("edited", "ship")}

    ship = imported.snapshot().get_capability("ship")
    assert (ship.text, sorted(ship.bundled_files)) == ("Tag first.\n\nThen push.\n", ["data/list.txt", "run.sh"])
    assert "Releases" in ship.contract["origin"]["front_matter"]
    assert imported.read("capabilities/ship/run.sh") == "echo other\n"
    imported.run_capkit("build", "--check", status=0)


def test_sync_edit_of_admitted_rule_reaches_every_target(project):
    set_targets(project, "agents-md", "gemini")
    project.commit()
    add_rule(project, "tabs", "Indent the code with tabs.", contract="authority: advice\n")
    edit_file(project, "tabs", "spaces")

    assert run_sync(project) == [("edited", "tabs")]

    assert get_text(project, "tabs") == "Indent the code with spaces.\n"
    assert project.read("GEMINI.md") == project.read("AGENTS.md")


def test_sync_renamed_file_corrects_reference(imported):
    imported.run_git("mv", "docs/release.md", "docs/shipping.md")
    imported.run_capkit("check", status=1, rule="dead-reference")

    assert run_sync(imported) == [("reference", "see-docs-release-md")]

    assert imported.read("AGENTS.md") == AGENTS.replace("release.md", "shipping.md")
    imported.commit()
    imported.run_capkit("gate", "--base", "main", status=0)


def test_sync_changed_handwritten_rule_moves_whole_and_keeps_line_endings(project):
    text = "\ufeff# Shop\r\n\r\nKeep commits small. Explain\r\nwhy in the body.\r\n\r\nAnswer briefly."
    project.write("AGENTS.md", text)
    project.commit()
    edit_file(project, "why in", "what in")

    [(kind, name)] = run_sync(project)

    assert (kind, get_text(project, name)) == ("added", "Keep commits small. Explain\nwhat in the body.\n")
    assert project.read("AGENTS.md") == "\ufeff# Shop\r\n\r\nAnswer briefly."


def test_sync_new_skill_moves_with_its_files_and_returns(project):
    files = {f"{SKILL}/SKILL.md": "---\nname: ship\ndescription: Ships\n---\n\nTag first.\n", f"{SKILL}/run.sh": "ls\n"}
    for path, text in files.items():
        project.write(path, text)

    assert run_sync(project) == [("added", "ship")]

    assert not (project.root / SKILL).exists()
    record_admissions(project, "ship")
    assert {path: project.read(path) for path in files} == files


def test_sync_text_that_is_no_rule_stays_and_is_reported(project):
    project.write("AGENTS.md", "## Testing\n\nKeep commits small.\n")
    project.commit()
    edited = edit_file(project, "## Testing\n", "@README.md\n\n## Testing\n")

    assert project.run_capkit("sync", "--json", status=1).rules == {"unmanaged-text"}
    assert project.read("AGENTS.md") == edited
    assert project.run_git("status", "--porcelain") == "M AGENTS.md"


class Interrupt(BaseException):
    pass


def read_all_text(project: Project):
    paths = [*project.root.glob("*.md"), *project.root.glob("capabilities/*/CAPABILITY.md")]
    return "".join(path.read_text() for path in paths)


def make_random_edit(project, generator, word, words):
    """Put `word` into a file. Remove from `words` those on a line that the edit deletes."""
    contracts = sorted(project.root.glob("capabilities/*/CAPABILITY.md"))
    path = generator.choice(
        [project.root / "AGENTS.md"] * 3 + [project.root / "GEMINI.md", generator.choice(contracts)]
    )
    lines = path.read_text().splitlines(keepends=True) if path.exists() else ["\n"]
    index = len(lines) - 1 if path.name == "CAPABILITY.md" else generator.randrange(len(lines))
    match generator.choice(["extend", "extend", "bullet", "paragraph", "delete"]):
        case "delete" if path.name == "AGENTS.md" and len(lines) > 5:
            words.difference_update(lines.pop(index).split())
            path.write_text("".join(lines))
            return
        case "bullet":
            lines.insert(index + 1, f"- Always check {word} first.\n")
        case "paragraph":
            lines.insert(index + 1, f"\nRemember {word} too.\n")
        case _:
            lines[index] = f"{lines[index].rstrip()} {word}\n"
    words.add(word)
    path.write_text("".join(lines))


def run_interrupted(project, command, write_count, monkeypatch):
    """Run `command`, and stop it before the write of a file that follows `write_count` others."""
    remaining = iter(range(write_count))

    def limit_calls(function):
        def call_or_raise(*arguments, **options):
            if next(remaining, None) is None:
                raise Interrupt
            return function(*arguments, **options)

        return call_or_raise

    with monkeypatch.context() as patch:
        patch.setattr("capkit.transaction._apply_operation", limit_calls(_apply_operation))
        patch.setattr(writer, "write_atomically", limit_calls(writer.write_atomically))
        try:
            assert project.run_capkit(command).status in (0, 1)
        except Interrupt:
            return


@pytest.mark.parametrize("seed", range(4))
def test_sync_and_build_random_sequence_loses_no_line(imported, seed, monkeypatch):
    generator, words = random.Random(seed), set()
    set_targets(imported, "agents-md", "gemini")
    imported.commit()
    add_rule(imported, "tabs", "Indent the code with tabs.")
    for step in range(20):
        match generator.choice(["edit", "edit", "edit", "sync", "sync", "build", "commit"]):
            case "edit":
                make_random_edit(imported, generator, f"word{step}x", words)
            case "commit":
                imported.commit()
            case command:
                run_interrupted(imported, command, generator.choice([0, 1, 2, 100, 100, 100]), monkeypatch)
        text = read_all_text(imported)
        assert [word for word in words if word not in text] == [], step


REPEATED = (
    "## Python\n\n- Run the linter first.\n- Use type hints.\n\n## Rust\n\n- Run the linter first.\n- Avoid unsafe.\n"
)
WITHOUT_REPETITION = REPEATED.replace("Rust\n\n- Run the linter first.\n", "Rust\n\n")


def import_line(project, text, line):
    project.write("AGENTS.md", text)
    project.commit()
    project.run_capkit("import", f"AGENTS.md:{line}", status=0)
    project.run_git("switch", "-qc", "work")
    return next(iter(project.get_states()))


def test_build_after_uncommitted_retirement_keeps_handwritten_duplicate(project):
    name = import_line(project, REPEATED, 8)
    project.run_capkit("retire", name, "--reason", "Done", "--no-commit", status=0)

    project.run_capkit("build", status=0)

    assert project.read("AGENTS.md") == WITHOUT_REPETITION


@pytest.mark.parametrize(
    ("text", "kind"),
    [(WITHOUT_REPETITION, "deleted"), (REPEATED.replace("first.\n- Avoid", "last.\n- Avoid"), "edited")],
    ids=["deleted", "edited"],
)
def test_sync_rule_with_handwritten_duplicate_leaves_duplicate(project, text, kind):
    name = import_line(project, REPEATED, 8)
    project.write("AGENTS.md", text)

    assert run_sync(project) == [(kind, name)]
    assert project.read("AGENTS.md") == text


def test_sync_committed_deletion_beside_similar_rule_retires(project):
    similar = "- Run the slow tests with `make slow`.\n"
    name = import_line(project, f"- Run the unit tests with `make test`.\n{similar}", 1)
    project.write("AGENTS.md", similar)
    project.commit()

    assert run_sync(project) == [("deleted", name)]
    assert project.read("AGENTS.md") == similar


@pytest.fixture
def nested(project):
    project.write("api/AGENTS.md", AGENTS)
    project.write("api/server.py", "PORT = 8443\n")
    project.commit()
    project.run_capkit("import", "api/AGENTS.md", status=0)
    project.run_git("switch", "-qc", "work")
    return project


def test_sync_renamed_directory_keeps_its_rules_and_their_states(nested):
    states = nested.get_states()
    nested.run_git("mv", "api", "backend")

    assert {kind for kind, _ in run_sync(nested)} == {"reference"}

    assert list_refusals(nested) == (set(), set())
    nested.write("api/client.py", "RETRY_COUNT = 3\n")
    nested.commit()
    nested.run_git("branch", "-f", "main")
    nested.run_capkit("gate", "--base", "main", status=0)
    assert (nested.read("backend/AGENTS.md"), nested.get_states()) == (AGENTS, states)


def test_gate_rules_moved_without_their_directory_are_refused(nested):
    nested.write("unused/AGENTS.md", AGENTS)
    nested.run_git("rm", "-q", "api/AGENTS.md")
    for capability in nested.snapshot().built:
        edit_file(nested, "api/", "unused/", capability.path)

    assert "edited" in list_refusals(nested)[1]
