import contextlib
import json

import pytest
from click.testing import CliRunner

from capkit.api.prompt_hook import MAX_CONTEXT_LENGTH
from capkit.cli import cli
from capkit.economics.telemetry import read_occurrences


def run_route(project, *arguments):
    document = project.run_capkit("route", *arguments, "--json", status=0).json
    return document["selected"], document["ambiguous"]


def test_route_selects_by_task_path_permission_and_budget(library):
    assert run_route(library, "prepare the release") == (["summary", "release"], [])
    assert run_route(library, "deploy it") == ([], ["blue", "green"])
    assert run_route(library, "bake bread") == ([], [])
    assert run_route(library, "publish") == run_route(library, "add a migration", "--path", "src/a.py") == ([], [])
    assert run_route(library, "publish", "--allow", "network") == (["publish"], [])
    assert run_route(library, "prepare the release", "--budget", "1") == ([], [])


def test_route_path_is_relative_to_working_directory(library):
    library.write("db/1.sql", "")
    for path in ("./db/new.sql", "db\\new.sql", library.root / "db/new.sql", "db"):
        assert run_route(library, "add a migration", "--path", path)[0] == ["migrations"]
    with contextlib.chdir(library.root / "db"):
        assert "migrations  " in CliRunner().invoke(cli, ["route", "migration", "--path", "new.sql"]).stdout
    assert library.run_capkit("route", "x", "--path", "../a", "--json", status=2).rules == {"outside-repository"}


def test_route_unbuilt_capability_is_excluded_and_explained(library):
    library.write_rule("lint", "Use ruff.", "ruff")
    library.run_capkit("quarantine", "blue", "--reason", "In doubt", status=0)
    assert run_route(library, "lint and deploy") == (["green"], [])
    explained = library.run_capkit("route", "lint and deploy", "--explain", "--json").json["explain"]
    reasons = {row["id"]: row["reason"] for row in explained}
    assert reasons.keys() == library.get_states().keys()
    assert (reasons["lint"].split()[-1], reasons["blue"].split()[-1]) == ("candidate", "quarantined")


def test_route_altered_quarantine_entry_is_refused(library):
    library.run_capkit("quarantine", "publish", "--reason", "In doubt", status=0)
    entry = library.snapshot().get_deciding_entry("publish").path
    library.write(entry, library.read(entry).replace("In doubt", "No doubt"))
    assert (
        "selected"
        not in library.run_capkit(
            "route", "publish", "--allow", "network", "--json", status=1, rule="entry-altered"
        ).json
    )


@pytest.mark.parametrize("command", [["route", "x"], ["graph"], ["mcp"]])
def test_routing_commands_uninitialized_repository_suggest_init(git_repository, command):
    assert "capkit init" in git_repository.run_capkit(*command, status=2, rule="not-set-up").stderr


def test_build_for_prints_working_set_without_writing(library):
    output = library.run_capkit("build", "--for", "prepare the release", status=0).stdout
    assert output == "<!-- summary -->\nUse make dist.\n\n<!-- release -->\nUse signed tag.\n"
    output = library.run_capkit("build", "--for", "a migration", "--path", "db/1.sql", status=0)
    assert "Postgres" not in output.stdout
    assert "migrations applies only if: The database is Postgres" in output.stderr
    assert library.run_capkit("build", "--for", "bake bread", status=0).stdout == ""
    assert library.run_git("status", "--porcelain") == ""


def test_graph_with_id_lists_dependents(library):
    document = library.run_capkit("graph", "summary", "--json", status=0).json
    assert document["dependents"] == ["release"]
    assert [node["id"] for node in document["nodes"]] == ["release", "summary"]
    assert "    needed by release (active)" in library.run_capkit("graph", status=0).stdout


def test_graph_json_includes_derived_edges(project):
    project.write_rule("general", "Text.", contract="permissions: [network]\nexpected_cost: {tokens: 10}\n")
    contract = "specializes: [general]\nexpected_cost: {tokens: 90}\ninvalidation_triggers: [{model: any}]\n"
    project.write_rule("special", "Text.", contract=contract)
    assert {tuple(edge.values()) for edge in project.run_capkit("graph", "--json").json["edges"]} == {
        ("special", "specializes", "general"),
        ("general", "generalizes", "special"),
        ("general", "cheaper_than", "special"),
        ("special", "safer_than", "general"),
        ("special", "invalidated_by", "model: any"),
    }


def test_graph_invalid_library_is_rendered_and_escaped(project):
    trigger = json.dumps([{"command": 'x"]) --> y\nclick n0 "<b>`z`"'}])
    project.write_rule("end", "Text.", contract=f"dependencies: [other, gone]\ninvalidation_triggers: {trigger}\n")
    project.write_rule("other", "Text.", contract="dependencies: [end]\n")
    tree = project.run_capkit("graph", status=0).stdout
    assert "gone (missing)" in tree
    assert "end (see above)" in tree
    [line] = [
        line for line in project.run_capkit("graph", "--mermaid", status=0).stdout.splitlines() if "click" in line
    ]
    assert line.count('"') == 2
    assert not set(line[7:-3]) & set("<>`[]")


def run_prompt_hook(project, prompt):
    event = {"session_id": "1", "cwd": str(project.root), "hook_event_name": "UserPromptSubmit", "prompt": prompt}
    output = project.run_capkit("route", "--hook", stdin=json.dumps(event), status=0).stdout
    return json.loads(output)["hookSpecificOutput"]["additionalContext"] if output else ""


def test_prompt_hook_adds_unloaded_text_without_logging_prompt(library):
    context = run_prompt_hook(library, "prepare the release for Kestrel")
    assert "signed tag" in context
    assert "make dist" not in context
    assert "capabilities/blue, capabilities/green" in run_prompt_hook(library, "deploy it")
    assert (
        run_prompt_hook(library, "bake bread")
        == run_prompt_hook(library, "fix the migration in db/1.sql, see /etc/hosts and ../a.b")
        == ""
    )
    logged = [
        (occurrence.family, occurrence.capabilities, occurrence.ambiguity)
        for occurrence in read_occurrences(library.repo)
    ]
    assert logged == [("release", ("summary", "release"), 0), ("blue", (), 2), ("migrations", ("migrations",), 0)]
    assert b"estrel" not in (library.repo.state_directory / "telemetry.sqlite").read_bytes()


def test_prompt_hook_oversized_text_is_referenced_by_path(library):
    contract = "capabilities/release/CAPABILITY.md"
    library.write(contract, library.read(contract) + "Then wait. " * 1000)
    context = run_prompt_hook(library, "prepare the release")
    assert f"Read {contract}" in context
    assert len(context) < MAX_CONTEXT_LENGTH


@pytest.mark.parametrize("event", ["", "[]", "{}", '{"prompt": "x", "cwd": 1}', '{"prompt": "x", "cwd": "\\u0000"}'])
def test_prompt_hook_invalid_event_exits_1(git_repository, event):
    assert "[bad-event]" in git_repository.run_capkit("route", "--hook", stdin=event, status=1).stderr


def test_prompt_hook_outside_capkit_project_prints_nothing(git_repository, tmp_path):
    assert run_prompt_hook(git_repository, "release") == ""
    event = json.dumps({"prompt": "release", "cwd": str(tmp_path)})
    assert git_repository.run_capkit("route", "--hook", stdin=event, status=0).output == ""
