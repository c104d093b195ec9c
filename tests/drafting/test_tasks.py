"""Drafting guards as tasks, from commits, sessions and incidents."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.documents.yaml_parser import dump_yaml
from capkit.drafting.incidents import build_incident_guard
from capkit.inbox.patterns import list_episodes, read_inbox
from capkit.library.capability import parse_task
from capkit.library.coverage import find_uncovered
from capkit.scan.history import RepositoryHistory, clean_prompt
from tests.support.inbox import mine_session
from tests.support.transcripts import build_claude_session, encode_json_lines

RULES = {
    "pnpm": "- Use `pnpm`, not `npm`.",
    "lint": "- Run `make lint` before committing.",
    "docstring": "- Every public function is documented.",
    "stash": "- Never run `git stash`.",
    "kind": "- Be kind in reviews.",
}
FUNCTION = {"diff": {"path": "**/*.py", "added": "^def "}}
DOCSTRING_CHECK = {
    "when": [FUNCTION],
    "expect": [{"diff": {"path": "**/*.py", "added": '"""'}}],
    "follows": [{"edit": "a.py", "added": 'def f():\n    """Do it."""'}],
    "violates": [{"edit": "a.py", "added": "def f(): ..."}],
}
HABITS = [
    ["`pnpm`", "pnpm add zod", "npm install zod"],
    ["`make lint`", "make lint", None],
    ["is documented", ["app.py", 'def g():\n    """G."""'], ["app.py", 'def g():\n    """G."""']],
]


class CodingAgent:
    def __init__(self, script):
        script.write_text(json.dumps({"habits": HABITS, "checks": {"is documented": DOCSTRING_CHECK}}))
        program = Path(__file__).parents[1] / "support" / "coding_agent.py"
        self.spec = "command:" + shlex.join([sys.executable, "-IS", str(program), str(script)])


@pytest.fixture
def agent(agent_directory):
    return CodingAgent(agent_directory / "script.json")


@pytest.fixture
def history(project, cached_setup):
    """A project with five rules that are not imported, and one commit that is a task."""

    @cached_setup
    def commit_rules_and_feature():
        project.write("AGENTS.md", "\n".join(RULES.values()) + "\n")
        project.commit("Add the rules")
        project.write("app.py", 'def parse_date(text):\n    """Parse it."""\n')
        body = "Reports need it. It is `def parse_date(text):`. See #4.\n\nSigned-off-by: A <a@example.com>"
        project.commit(f"feat(app): add a date parser (#7)\n\n{body}")

    return project


def write_session(directory, name, *steps):
    path = directory / f"{name}.jsonl"
    path.write_text(encode_json_lines(build_claude_session(name, steps)))
    return path


def run_draft(project, *options):
    return project.run_capkit("draft", *options, "--json", status=0).json


def get_rule_ids(project):
    ids = {rule["text"]: rule["id"] for rule in project.run_capkit("scan", "--json", status=0).json["rules"]}
    return {name: ids[text] for name, text in RULES.items()}


def test_draft_from_history_gives_audit_verdicts_without_yaml(history, tmp_path):
    steps = (
        "user: Validate the form with zod",
        "pass: npm install zod",
        "edit: /srv/app/form.ts",
        "user: No, use pnpm",
    )
    session, ids, instructions = (
        write_session(tmp_path, "one", *steps),
        get_rule_ids(history),
        history.read("AGENTS.md"),
    )

    document = run_draft(history, "--sessions", session)

    assert document["coverage"] == {"rules": 5, "exercised": 3, "no_task": [ids["stash"]], "no_check": [ids["kind"]]}
    assert [task["prompt"] for task in document["tasks"]] == [
        "Validate the form with zod\n\nCommit the change when it is done.",
        "Add a date parser. Reports need it.",
    ]
    covered_ids = [ids[name] for name in ("pnpm", "lint", "docstring")]
    assert (history.get_states().keys(), history.read("AGENTS.md")) == (set(covered_ids), instructions)
    [guard] = history.snapshot().get_capability(ids["docstring"]).guards
    assert (guard.is_draft, guard.commit) == (True, history.run_git("rev-parse", "HEAD^{/date parser}^"))

    assert len(run_draft(history, "--accept", document["tasks"][0]["name"])["accepted"]) == 2
    assert run_draft(history, "--accept", "--all")["accepted"] == [guard.path]
    results = history.run_capkit("audit", "--json", status=1).json["results"]
    actions = {row["capability"]: (row["verdict"], row["action"]) for row in results}
    assert [actions[name] for name in covered_ids] == [("helps", "keep"), ("helps", "keep"), ("no-effect", "retire")]


def test_draft_edited_task_keeps_drafts_and_rerun_writes_nothing(history):
    [task] = run_draft(history)["tasks"]
    path = f"capabilities/_tasks/{task['name']}.yaml"
    history.write(path, history.read(path).replace("Add a date parser", "Parse dates"))

    assert run_draft(history)["drafts"] == []
    guards = [guard for item in history.snapshot().library.capabilities.values() for guard in item.guards]
    assert {(guard.is_draft, guard.prompt[:11]) for guard in guards} == {(True, "Parse dates")}


def test_draft_in_terminal_writes_only_accepted_tasks(history, tmp_path, monkeypatch):
    monkeypatch.setattr("capkit.cli.draft.can_prompt", lambda: True)
    session = write_session(tmp_path, "one", "user: Validate the form with zod", "pass: npm install zod")

    history.run_capkit("draft", "--sessions", session, stdin="n\ny\n", status=0, message="1 task exercises 2 of 5")

    guarded = [item for item in history.snapshot().library.capabilities.values() if item.guards]
    assert {item.text.strip(): item.has_draft_guard for item in guarded} == {
        RULES["lint"]: False,
        RULES["docstring"]: False,
    }


def test_draft_prompt_that_names_rule_is_not_used(history, tmp_path):
    session = write_session(tmp_path, "one", "user: Add zod with pnpm", "pass: pnpm add zod")
    assert get_rule_ids(history)["pnpm"] in run_draft(history, "--sessions", session)["coverage"]["no_task"]


@pytest.mark.parametrize(
    ("rule", "path", "before", "expect"),
    [
        ("Never run `npm`.", "pnpm-lock.yaml", "", [{"not": {"command": "npm"}}]),
        ("Never run `npm`.", "notes.txt", "", None),
        ("Never edit `gen/`.", "gen/api.py", "", None),
        (
            "Never edit `gen/`; run `make api`.",
            "gen/api.py",
            "",
            [{"any_of": [{"not": {"diff": {"path": "gen/**"}}}, {"command": "make api"}]}],
        ),
        ("Never use `breakpoint()`.", "tool.py", "", None),
        (
            "Never use `breakpoint()`.",
            "tool.py",
            "breakpoint()\n",
            [{"not": {"diff": {"path": "**/*.py", "added": r"^\s*breakpoint\(\)"}}}],
        ),
    ],
)
def test_draft_prohibition_needs_task_that_could_break_it(project, rule, path, before, expect):
    project.write("AGENTS.md", f"{rule}\n")
    project.write(path, before)
    project.commit("Add the rule")
    for changed_path in (path, "schema.json"):
        project.write(changed_path, f"{before}value = 1\n")
    project.commit("Validate the orders")

    run_draft(project)

    guards = [guard for item in project.snapshot().library.capabilities.values() for guard in item.guards]
    assert ([{check.kind: check.value} for guard in guards for check in guard.expect] or None) == expect


@pytest.mark.parametrize(
    ("rule", "is_covered"),
    [
        ("Never use `pip` or `poetry`.", True),
        ("Forbidden: `pip`, `@latest` syntax", False),
        ("Avoid `eval()`, global state and long functions.", False),
    ],
)
def test_draft_partial_check_does_not_cover_sentence(project, rule, is_covered):
    project.write("AGENTS.md", f"{rule}\n")
    project.commit("Add the rule")
    project.write("uv.lock", "")
    project.write("app.py", "value = eval(text)\n")
    project.commit("Evaluate the formulas")

    run_draft(project)

    [capability] = project.snapshot().library.capabilities.values()
    assert find_uncovered(capability) == ([] if is_covered else [rule])


def test_draft_model_check_that_fails_merged_commits_is_discarded(history):
    for index in range(5):
        history.write(f"module_{index}.py", "def run(): ...\n")
        history.commit(f"Add module {index}")

    document = run_draft(history)

    assert "fails 5 merged commits" in document["notes"][0]["problem"]
    assert get_rule_ids(history)["docstring"] in document["coverage"]["no_check"]


def test_find_start_commit_prefers_record_then_time_and_stays_merged(git_repository, monkeypatch):
    commits = {}
    for day in ("2030-01-01", "2030-01-03", "2030-01-05"):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"{day}T00:00:00Z")
        if len(commits) == 2:
            git_repository.run_git("switch", "-qc", "unmerged")
        git_repository.commit()
        commits[day] = git_repository.run_git("rev-parse", "HEAD")
    first, second, unmerged = commits.values()
    january_2 = 1893542400
    find_start_commit = RepositoryHistory(git_repository.repo).find_start_commit

    assert find_start_commit(january_2) == find_start_commit(january_2, "f" * 40) == first
    assert find_start_commit(january_2, unmerged) == find_start_commit(0) == second


@pytest.mark.parametrize(
    ("steps", "examples"),
    [
        (
            ("pass: ls", "pass: npm install zod", "user: No, use `pnpm`, not `npm`.", "pass: pnpm add zod"),
            {"mistake": [{"run": "npm install zod"}], "fix": [{"run": "pnpm add zod"}]},
        ),
        (
            ("refuse: npm install zod => Don't use npm install, we have pnpm add", "pass: pnpm add zod"),
            {"mistake": [{"run": "npm install zod"}], "fix": [{"run": "pnpm add zod"}]},
        ),
        (
            ("edit: /srv/app/app.py", "user: No, you forgot to update NEWS.md", "edit: /srv/app/NEWS.md"),
            {"mistake": [{"edit": "app.py"}], "fix": [{"edit": "NEWS.md"}]},
        ),
    ],
)
def test_draft_incident_guard_fails_mistake_and_passes_fix(project, steps, examples):
    conversation = ("user: Validate the form", "agent: With which library?", "user: Take zod; mail me at jo@corp.io")
    mine_session(project, "one", *conversation, *steps)
    project.run_capkit("inbox", "accept", "--all", "--pattern", "lesson", status=0)

    run_draft(project, "lesson", "--pick", 1)

    [guard] = project.snapshot().get_capability("lesson").guards
    assert (guard.examples, guard.commit) == (examples, project.run_git("rev-parse", "HEAD"))
    assert guard.prompt.startswith("Validate the form") and "which library?\n\nUser: Take zod" in guard.prompt
    assert not any(text in guard.prompt for text in ("npm", "NEWS", "jo@corp.io"))


def test_draft_inherited_rule_with_failed_check_gets_incident_guard(project):
    project.write("AGENTS.md", "The Makefile is the entry point here.\n")
    project.commit("Add the rule")
    project.run_capkit("import", status=0)
    [name] = project.get_states()
    steps = ("fail: npm test => npm error Missing script: test", "pass: make test => ok", "agent: They pass.")
    mine_session(project, "one", "user: Check that the build is green", *steps)
    project.run_capkit("inbox", "accept", "--all", "--pattern", name, status=0)

    run_draft(project, name)

    [guard] = project.snapshot().get_capability(name).guards
    assert (guard.is_draft, guard.examples) == (True, {"mistake": [{"run": "npm test"}], "fix": [{"run": "make test"}]})


def test_build_incident_guard_failure_without_replacement_returns_none(project):
    steps = ("fail: npm test => npm error Missing script: test", "pass: npm help", "agent: There are no tests.")
    mine_session(project, "one", "user: Check that the build is green", *steps)
    project.run_capkit("inbox", "accept", "--all", "--pattern", "lesson", status=0)
    snapshot = project.snapshot()
    [episode] = list_episodes(read_inbox(snapshot), "lesson")
    assert build_incident_guard(snapshot, [episode], "Keep the build green.") is None


@pytest.mark.parametrize(
    ("task", "expected"), [("Validate {root}/src/form.ts", "Validate src/form.ts"), ("Finish these changes", None)]
)
def test_build_incident_guard_prompt_needs_only_the_workspace(project, task, expected):
    steps = ("pass: npm install zod", "user: No, use `pnpm`, not `npm`.", "pass: pnpm add zod")
    mine_session(project, "one", f"user: {task.format(root=project.root)}", *steps)
    project.run_capkit("inbox", "accept", "--all", "--pattern", "lesson", status=0)
    snapshot = project.snapshot()

    fields = build_incident_guard(snapshot, list_episodes(read_inbox(snapshot), "lesson"), RULES["pnpm"])

    assert (fields and fields["prompt"]) == expected


@given(st.text(), st.lists(st.text(min_size=1), max_size=3))
def test_clean_prompt_result_survives_task_file(text, directories):
    prompt = f"Add {clean_prompt(text, directories)}."
    assert parse_task(dump_yaml({"prompt": prompt}).encode(), "task.yaml")["prompt"] == prompt


def test_admit_incident_guard_counts_as_evidence(project):
    for name in ("one", "two"):
        steps = ("pass: npm install zod", "user: No, use `pnpm`, not `npm`.", "pass: pnpm add zod")
        mine_session(project, name, "user: Validate the form with zod", *steps)
    project.run_capkit("inbox", "accept", "--all", "--pattern", "lesson", status=0)
    run_draft(project, "lesson", "--pick", 1)

    project.run_capkit("admit", "lesson", status=0)

    assert project.get_states() == {"lesson": "active"}
