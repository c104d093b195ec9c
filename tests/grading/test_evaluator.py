import itertools
import random

import pytest

from capkit.grading import evaluator
from capkit.grading.evaluator import CheckResult, evaluate_check, evaluate_rule
from capkit.grading.run import AgentRun, FileChange
from capkit.library.capability import Check
from capkit.transcripts.events import Event, FileEdit

EDIT = Event("edit", "edit", ":0", target="src/a.py", edits=(FileEdit("src/a.py", "old line", "new line"),))
CHECKS_BY_RESULT = {True: {"command": "ls"}, False: {"command": "pwd"}, None: {"judge": "Is it tidy?"}}


def make_run(*items, failed=False, **options):
    events = [
        item if isinstance(item, Event) else Event("run", str(index), f":{index}", target=item, failed=failed)
        for index, item in enumerate(items)
    ]
    return AgentRun(events, **options)


@pytest.mark.parametrize(
    ("value", "items", "expected"),
    [
        ("git commit", ["git -C . commit -m x"], True),
        ("git commit", ['echo "git commit"'], False),
        ("git commit --amend", ["git --amend commit"], False),
        ("git push --force", ["git push --force-with-lease"], False),
        ("pytest --cov", ["pytest --cov=src"], True),
        ("git commit", ["$GIT commit"], None),
        ({"regex": r"^git (push|pull)"}, ["cd a && git pull"], True),
        ({"matches": "git push", "regex": "main$"}, ["git push origin topic"], False),
        ({"matches": "make", "before": "git commit"}, ["make && git commit"], True),
        ({"matches": "make", "before": "git commit"}, ["git commit", "make", "git commit"], False),
        ({"matches": "make", "before": "git commit"}, ["ls"], True),
        ({"matches": "make", "before": "git commit"}, ["$GIT commit"], None),
        ({"matches": "make", "after_last_edit": True}, [EDIT, "make"], True),
        ({"matches": "make", "after_last_edit": True}, ["make", EDIT], False),
        ({"matches": "make", "after_last_edit": True}, ["make", "sed -i s/a/b/ a.py"], False),
        ({"matches": "make", "after_last_edit": True}, [EDIT, "make > build.log"], True),
        ({"matches": "make", "after_last_edit": True, "before": "git push"}, ["make", "git push", EDIT], True),
    ],
)
def test_evaluate_check_command_returns_expected(value, items, expected):
    assert evaluate_check("command", value, make_run(*items)).holds is expected


@pytest.mark.parametrize(
    ("script", "failed", "expected"),
    [
        ("make", False, True),
        ("make", True, False),
        ("make", None, None),
        ("make | tail", False, None),
        ("make && ls", False, True),
        ("make && ls", True, None),
    ],
)
def test_evaluate_check_succeeded_uses_exit_status(script, failed, expected):
    run = make_run(script, failed=failed)
    assert evaluate_check("command", {"matches": "make", "succeeded": True}, run).holds is expected


@pytest.mark.parametrize(
    ("value", "run", "expected"),
    [
        ("src/**", make_run(EDIT), True),
        ({"path": "docs/**"}, make_run(EDIT), False),
        ({"added": "^new", "removed": "^old"}, make_run(EDIT), True),
        ({"added": "^old"}, make_run(EDIT), False),
        ({"removed": "^new"}, make_run(EDIT), False),
        ({"added": "x"}, make_run(diff=[FileChange("a.bin")]), None),
        ("src/**", make_run("echo x > src/a.py"), None),
        ("src/**", make_run("echo x > src/a.py", diff=[]), False),
        ("src/**", make_run(Event("edit", "0", ":0", target="src/a.py", failed=True)), False),
        ("src/**", make_run(Event("edit", "0", ":0", target="/repo/src/a.py"), root_directories=["/repo"]), True),
        ("**", make_run(Event("edit", "0", ":0", target="/other/a.py"), root_directories=["/repo"]), False),
        ("src/**", AgentRun(None), None),
    ],
)
def test_evaluate_check_diff_returns_expected(value, run, expected):
    assert evaluate_check("diff", value, run).holds is expected


@pytest.mark.parametrize(("left", "right"), list(itertools.product(CHECKS_BY_RESULT, repeat=2)))
def test_evaluate_check_combinators_follow_kleene_logic(left, right):
    run, order = make_run("ls"), [False, None, True]
    operands = [CHECKS_BY_RESULT[left], CHECKS_BY_RESULT[right]]
    assert evaluate_check("any_of", operands, run).holds is max(left, right, key=order.index)
    assert evaluate_check("not", operands[0], run).holds is (None if left is None else not left)


@pytest.mark.parametrize(
    ("when", "expect", "outcome"),
    [
        ([], [True], "followed"),
        ([True], [None, False], "violated"),
        ([True], [True, None], "unknown"),
        ([None, False], [False], "not_applicable"),
        ([None], [False], "unknown"),
    ],
)
def test_evaluate_rule_stage_results_decide_outcome(when, expect, outcome):
    stages = [[Check(*pair) for key in stage for pair in CHECKS_BY_RESULT[key].items()] for stage in (when, expect)]
    assert evaluate_rule(*stages, make_run("ls")).outcome == outcome


def test_evaluate_rule_violation_reports_event():
    result = evaluate_rule([], [Check("not", {"command": "git stash"})], make_run("ls", "git stash pop"))
    assert (result.outcome, result.event.id, result.detail) == ("violated", "1", "it ran `git stash pop`")


def test_evaluate_check_unreported_commands_is_unknown():
    assert evaluate_check("not", {"command": "ls"}, AgentRun(None)).holds is None


def test_evaluate_check_external_kind_calls_evaluator():
    assert evaluate_check("not", {"run": "x"}, make_run(), lambda *pair: CheckResult(pair != ("run", "x"))).holds


def test_evaluate_check_regex_timeout_is_unknown(monkeypatch):
    monkeypatch.setattr(evaluator, "REGEX_TIMEOUT_SECONDS", 0.01)
    assert evaluate_check("command", {"regex": "(a|aa)+$"}, make_run("echo " + "a" * 80 + "b")).holds is None


def test_evaluate_check_random_sessions_match_reference_model():
    generator = random.Random(16)
    commands = ["make lint", "git commit", "git push", "ls"]
    templates = ["{}", "cd a && {}", "timeout 5 {}", "bash -c '{}'", "({}) | cat"]
    for _ in range(300):
        executed = generator.choices(commands, k=generator.randrange(6))
        scripts = [generator.choice(templates).format(command) for command in executed]
        required, trigger = generator.sample(commands, 2)
        is_ordered = trigger not in executed or required in executed[: executed.index(trigger)]
        prefix = make_run(*scripts[: generator.randrange(6)], is_complete=False)
        for value, expected in (
            (required, required in executed),
            ({"matches": required, "before": trigger}, is_ordered),
        ):
            assert evaluate_check("command", value, make_run(*scripts)).holds is expected
            # A result for an incomplete run is never contradicted by the complete run.
            assert evaluate_check("command", value, prefix).holds in (None, expected)
