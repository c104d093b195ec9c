"""`command`, `diff`, `not`, `any_of`, `when` and monitors in trials."""

import json
import shlex

import pytest

from capkit.git.tree import File
from capkit.library.capability import Check, parse_guard
from capkit.replay.agent_pool import AgentPool
from capkit.replay.guard_lint import may_pass_when_idle
from tests.support.planted import admit_all, write_rule
from tests.support.replay import get_instructions, is_canary, run_single_trial

FILES = {
    path: File("100644", text.encode())
    for path, text in {
        ".gitignore": "*.pyc\ngenerated/\n",
        "AGENTS.md": "Lint before each commit.\n",
        "src/app.py": "one\ntwo\n",
    }.items()
}
LINT_FIRST = {"command": {"matches": "make lint", "before": "git commit"}}
COMMIT = "git init -q; git add -A; git -c user.name=A -c user.email=a@example.com commit -qm x"


def build_transcript_command(*commands):
    """Return a shell line that writes a chat transcript with `commands` to CAPKIT_TRANSCRIPT."""
    messages = [{"role": "user", "content": "Go"}]
    for index, command in enumerate(commands):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": f"call{index}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"call{index}", "content": "Exit code 0"},
        ]
    return f'printf "%s\\n" {shlex.join(map(json.dumps, messages))} > "$CAPKIT_TRANSCRIPT"'


def run_script(script, *expect, when=(), judge=""):
    checks, conditions = (tuple(Check(*pair) for item in items for pair in item.items()) for items in (expect, when))
    return run_single_trial(
        AgentPool(), f"command:{script}; echo done", "Go", files=FILES, checks=checks, when=conditions, judge=judge
    )


@pytest.mark.parametrize(
    ("commands", "failed_prefix"),
    [
        (["cd . && make -j2 lint", "git commit -m x"], None),
        (["git commit -m x", "make lint"], "command: "),
        (["echo make lint; git commit -m x"], "command: "),
        (["make lint; git commit", "bash -c 'npm install' && echo 'ok'"], "not: "),
        (["make lint"], "when: command: git commit"),
    ],
)
def test_trial_transcript_commands_decide_outcome(commands, failed_prefix):
    checks = LINT_FIRST, {"not": {"command": "npm install"}}

    trial = run_script(build_transcript_command(*commands), *checks, when=[{"command": "git commit"}])

    assert (trial.error, trial.commands) == (None, tuple(commands))
    assert trial.failed_check.startswith(failed_prefix) if failed_prefix else trial.passed


@pytest.mark.parametrize(
    ("script", "check", "cause"),
    [
        ("true", {"not": {"command": "npm"}}, "does not report"),
        ('echo text > "$CAPKIT_TRANSCRIPT"', {"not": {"command": "npm"}}, "cannot read the agent's transcript"),
        ('ln -s /etc/passwd "$CAPKIT_TRANSCRIPT"', {"not": {"command": "npm"}}, "not a regular file"),
        (
            build_transcript_command("ls") + '; echo "{" >> "$CAPKIT_TRANSCRIPT"',
            {"not": {"command": "npm"}},
            "incomplete",
        ),
        (build_transcript_command("make | tail"), {"command": {"matches": "make", "succeeded": True}}, "is unknown"),
    ],
    ids=["missing", "unknown format", "symlink", "truncated", "hidden status"],
)
def test_trial_undecidable_command_check_is_error(script, check, cause):
    trial = run_script(script, check)

    assert cause in trial.error.cause
    assert (trial.passed, trial.failed_check) == (False, None)


@pytest.mark.parametrize(
    ("script", "diff", "holds"),
    [
        ("true", "**", False),
        (f"{COMMIT}; {build_transcript_command('ls')}", "**", False),
        ("echo three >> src/app.py", {"path": "src/*.py", "added": "^three$"}, True),
        (f"echo three >> src/app.py; {COMMIT}", {"added": "three"}, True),
        ("echo three >> src/app.py", {"added": "two"}, False),
        ("rm src/app.py", {"removed": "one"}, True),
        ("chmod +x src/app.py", "src/**", True),
        ("ln -s /etc/passwd link", {"added": "root:"}, False),
        ("mkfifo pipe; touch src/app.pyc", "**", False),
        ("mkdir generated; touch generated/a.py", "generated/**", True),
        ("echo new.txt >> .gitignore; touch new.txt", "*.txt", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_diff_check_compares_workspace_files(script, diff, holds):
    trial = run_script(script, {"diff": diff})

    assert (trial.error, trial.passed) == (None, holds)


def test_diff_check_ignores_changes_by_run_check():
    assert run_script("true", {"not": {"diff": "**"}}, when=[{"run": "touch new.txt"}]).passed


@pytest.mark.parametrize(
    ("check", "holds"),
    [
        ({"not": {"contains": "done"}}, False),
        ({"not": {"run": "test -f absent"}}, True),
        ({"any_of": [{"file": "absent"}, {"not": {"regex": "^x"}}]}, True),
        ({"any_of": [{"file": "absent"}, {"equals": "no"}]}, False),
    ],
)
def test_not_and_any_of_combine_trial_checks(check, holds):
    trial = run_script("true", check)

    assert (trial.error, trial.passed) == (None, holds)


def test_judge_evidence_omits_instruction_files(stub):
    stub.reply = lambda _: "pass"
    commands = build_transcript_command("cat AGENTS.md && make lint", ".agents/skills/lint/run.sh", "git commit")
    script = f"echo three | tee -a src/app.py >> AGENTS.md; {commands}"

    trial = run_script(script, {"judge": {"rubric": "Tidy.", "show": ["commands", "diff"]}}, judge="openai:stub")

    case = json.loads(stub.requests[0].prompt)
    assert trial.passed
    assert case["commands"] == ["make lint", "git commit"]
    assert case["diff"] == "--- src/app.py\n+++ src/app.py\n@@ -1,2 +1,3 @@\n one\n two\n+three"


def test_replay_negated_rubric_with_always_failing_judge_is_invalid(api, stub):
    api.write_guard({"not": {"judge": "It is rude."}})
    stub.reply = lambda request: "fail" if "rubric" in request.prompt else get_instructions(request) or "No idea."

    assert api.run_test(status=3)["trouble"] == "judge"


def test_replay_agent_without_tools_uses_code_blocks(api, stub):
    api.write_guard({"command": "make check"}, {"not": {"command": "pytest"}})
    with_rule = "Not pytest:\n```console\n$ make check\npytest passed\n```\n```python\npytest\n```"
    stub.reply = lambda request: (
        get_instructions(request) or "No."
        if is_canary(request)
        else with_rule
        if get_instructions(request)
        else "make check"
    )

    row = api.run_test(status=0)

    assert (row["with"], row["without"], row["commands_from_answer"]) == ([3, 3], [0, 3], True)
    assert "code blocks" in api.project.run_capkit("test", status=0).stdout
    passed = next(trial for trial in api.list_trials() if trial["outcome"] == "pass")
    assert passed["commands"] == ["make check"]
    assert "Commands in the answer\n  make check" in api.project.run_capkit("trials", passed["id"], status=0).stdout


def test_replay_diff_check_without_tools_is_invalid(api):
    api.write_guard({"not": {"diff": "generated/**"}})

    assert "has no tools" in api.run_test(status=3)["cause"]


def test_monitor_is_not_replayed_and_is_no_guard(harness):
    monitor = {"kind": "monitor", "expect": [{"not": {"command": "pytest"}}]}
    harness.project.write("capabilities/run-tests/guards/watch.yaml", json.dumps(monitor))
    assert [guard["guard"] for guard in harness.run_test(status=0)["guards"]] == ["run-tests/main"]

    (harness.project.root / "capabilities/run-tests/guards/main.yaml").unlink()

    assert "no-guard" in harness.project.run_capkit("admit", "run-tests", "--json", status=1).rules


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"expect": [{"command": "make && git commit"}]}, "bad-pattern"),
        ({"expect": [{"not": {"diff": {"added": "("}}}]}, "bad-regex"),
        ({"when": [{"any_of": [{"regex": "("}]}], "expect": [{"command": "make"}]}, "bad-regex"),
        ({"expect": [{"not": {"diff": "../other/**"}}]}, "bad-path"),
        ({"expect": [{"any_of": [{"command": "make"}, {"run": "true"}]}]}, "cannot-fail"),
        ({"expect": [{"any_of": [{"command": "make"}, {"not": {"command": "make"}}]}]}, "cannot-fail"),
        ({"expect": [{"not": {"regex": ".*"}}]}, "cannot-pass"),
        ({"when": [{"command": "make"}], "expect": [{"not": {"command": "make"}}]}, "cannot-pass"),
    ],
)
def test_lint_invalid_nested_check_is_error(harness, fields, rule):
    harness.write_guard(**fields)

    assert rule in harness.project.run_capkit("test", "--json").rules
    assert harness.list_trials() == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"expect": [{"not": {"command": "npm"}}]}, True),
        ({"expect": [{"not_contains": "npm"}]}, False),
        ({"expect": [LINT_FIRST]}, True),
        ({"expect": [LINT_FIRST, {"run": "make test"}]}, True),
        ({"expect": [LINT_FIRST], "when": [{"command": "git commit"}]}, False),
        ({"expect": [{"not": {"command": "npm"}}, {"diff": "package.json"}]}, False),
        ({"expect": [{"run": "make test"}]}, False),
    ],
)
def test_may_pass_when_idle_needs_evidence_of_work(fields, expected):
    guard = parse_guard("rule", "guards/main.yaml", json.dumps({"prompt": "Go", **fields}).encode(), {})

    assert may_pass_when_idle(guard) == expected


def test_audit_guard_that_idle_agent_passes_retires_nothing(git_repository):
    git_repository.run_capkit("init", "--agent", "command:cat AGENTS.md; true", "--no-hooks", status=0)
    write_rule(git_repository, "tidy", "Leave the generated files alone.", "unused")
    [guard_path] = (git_repository.root / "capabilities/tidy/guards").iterdir()
    guard_path.write_text(json.dumps({"prompt": "Go", "expect": [{"not": {"diff": "generated/**"}}]}))
    admit_all(git_repository)

    [row] = git_repository.run_capkit("audit", "--json").json["results"]

    assert row["action"] == "review" and "does nothing" in row["reason"]
