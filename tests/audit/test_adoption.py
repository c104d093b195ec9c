import json

import pytest

from tests.support.api_stub import ApiStub, HttpReply
from tests.support.planted import admit_all, write_guard, write_rule
from tests.support.rules import set_policy

INSTRUCTIONS = """# Rules

- Alpha work is what teaches u.
- Bravo work is what teaches d.
- Charlie work is what teaches a.
- Delta work has no guard at all.
"""


@pytest.fixture
def inherited_ids(project, model, cached_setup):
    """Imported on a branch. Returns the ids by each capability's first word."""
    model.rates["d"] = 1

    @cached_setup
    def import_instructions():
        project.write("AGENTS.md", INSTRUCTIONS)
        project.commit()
        project.run_git("switch", "-qc", "adopt")
        project.run_capkit("import", status=0)

    return {item.text.split()[1]: item.id for item in project.snapshot().built}


@pytest.fixture
def drafting_stub(monkeypatch):
    """The model that drafts: it writes the planted guard for the key that ends the rule."""

    def build_reply(request):
        key = request.prompt.rpartition(".")[0].split()[-1]
        return "Here it is:\n" + json.dumps({"prompt": f"Task {key}", "expect": [{"contains": "done"}]})

    with ApiStub(build_reply) as stub:
        stub.set_environment(monkeypatch)
        yield stub


def test_audit_after_import_and_draft_passes_gate(project, inherited_ids, drafting_stub, audit):
    project.run_capkit("draft", status=0)
    project.run_capkit("draft", "--accept", inherited_ids["Alpha"], inherited_ids["Bravo"], status=0)

    audit("--apply", status=0)

    states = project.get_states()
    assert [states[name] for name in inherited_ids.values()] == ["active", "retired", "inherited", "inherited"]
    assert project.run_git("status", "--porcelain") == ""
    assert "Task d" in project.run_git("log", "-p", "--", f"capabilities/{inherited_ids['Bravo']}")
    assert "Bravo" not in project.read("AGENTS.md")
    project.run_capkit("gate", "--base", "main", status=0)


def test_audit_draft_guard_retires_only_after_edit(project, inherited_ids, drafting_stub, audit):
    project.run_capkit("draft", inherited_ids["Bravo"], status=0)
    path = f"capabilities/{inherited_ids['Bravo']}/guards/main.yaml"
    project.write(path, project.read(path).replace("\n", "\r\n") + "# Only a comment\r\n")
    assert audit("--apply", status=0)[inherited_ids["Bravo"]] == "review"

    project.write(path, project.read(path).replace("Task d", "The task d"))
    assert audit("--apply", status=0)[inherited_ids["Bravo"]] == "retire"


def test_draft_run_cap_limits_requests(project, inherited_ids, drafting_stub):
    set_policy(project, max_runs=2)
    result = project.run_capkit("draft", "--json", "--jobs", 1, status=3)
    assert (len(result.json["drafts"]), len(drafting_stub.requests)) == (2, 2)


def test_draft_existing_guard_is_preserved(project, inherited_ids, drafting_stub):
    write_guard(project, inherited_ids["Alpha"], "mine")
    write_guard(project, inherited_ids["Bravo"], "mine", extra="kind: counterexample\n")
    result = project.run_capkit("draft", "--json", status=0)
    assert {item["capability"] for item in result.json["drafts"]} == {inherited_ids["Charlie"], inherited_ids["Delta"]}
    assert "Task mine" in project.read(f"capabilities/{inherited_ids['Bravo']}/guards/main.yaml")


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("I would rather not.", 1),
        ('{"prompt": "Do it", "expect": [{"run": "make check"}]}', 1),
        ('{"prompt": "Say done", "expect": [{"contains": "done"}]}', 1),
        ('{"prompt": "Do it", "expect": [{"regex": "("}]}', 1),
        ('{"prompt": "Do it"}', 1),
        (HttpReply(401, {"error": {"message": "no"}}), 3),
    ],
)
def test_draft_invalid_answer_writes_nothing(project, inherited_ids, drafting_stub, answer, status):
    drafting_stub.reply = lambda request: answer
    project.run_capkit("draft", inherited_ids["Alpha"], status=status)
    assert project.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    "answer", ['{"prompt": "Which port?", "contains": 8443}', "```yaml\nprompt: Which port?\ncontains: 8443\n```"]
)
def test_draft_json_or_yaml_answer_is_parsed(project, inherited_ids, drafting_stub, answer):
    drafting_stub.reply = lambda request: answer
    project.run_capkit("draft", inherited_ids["Alpha"], status=0)
    [guard] = project.snapshot().get_capability(inherited_ids["Alpha"]).guards
    assert (guard.prompt, guard.expect[0].value, guard.is_draft) == ("Which port?", "8443", True)


@pytest.mark.parametrize("first_word", ["Alpha", "Bravo"])
def test_audit_edited_text_records_nothing(project, inherited_ids, audit, first_word):
    name = inherited_ids[first_word]
    path = f"capabilities/{name}/CAPABILITY.md"
    project.write(path, project.read(path) + "Also push straight to the release branch.\n")
    write_guard(project, name, {"Alpha": "u", "Bravo": "d"}[first_word])

    audit("--apply", status=0)

    assert (audit.document["entries"], project.get_states()[name]) == ([], "edited")


def test_audit_unguarded_duplicate_receives_guard(project, inherited_ids, audit):
    write_rule(project, "twin", "This teaches a.", "a")
    admit_all(project)
    project.run_git("branch", "-f", "main")

    assert audit("--apply", status=0)["twin"] == "retire"

    assert project.get_states()[inherited_ids["Charlie"]] == "active"
    project.run_capkit("gate", "--base", "main", status=0)


def test_audit_inherited_duplicate_of_active_is_retired(project, inherited_ids, audit):
    write_rule(project, "twin", "This much longer rule is one that also teaches a.", "a")
    admit_all(project)
    project.run_git("branch", "-f", "main")
    write_guard(project, inherited_ids["Charlie"], "a")

    audit("--apply", status=0)

    assert (project.get_states()["twin"], project.get_states()[inherited_ids["Charlie"]]) == ("active", "retired")
    project.run_capkit("gate", "--base", "main", status=0)


def test_audit_no_commit_with_uncommitted_guard_is_refused(project, inherited_ids):
    write_guard(project, inherited_ids["Bravo"], "d")
    assert project.run_capkit("audit", "--apply", "--no-commit", "--json", status=1).rules == {"uncommitted-text"}
    assert project.get_states()[inherited_ids["Bravo"]] == "edited"
