"""A broken harness gives `invalid`, exit 3, no rates and the cause."""

import itertools
import re
import shutil

import pytest

from tests.support.api_stub import HttpReply
from tests.support.replay import RULE, get_instructions, is_canary

TASK = 'case "$PROMPT" in *codename*) ;; *) {} ;; esac; cat AGENTS.md'
READ_CHECKOUT = "cat '{root}/capabilities/run-tests/CAPABILITY.md'"
FAIL_WITH = 'if grep -q "make check" AGENTS.md; then exit 1; fi'
FAIL_WITHOUT = 'grep -q "make check" AGENTS.md || exit 1'

BROKEN_AGENTS = {
    "remembers": ('cat AGENTS.md >> "$NOTES"; cat "$NOTES"', "keeps state between trials"),
    "ignores its instructions": ("echo make check", "not delivered"),
    "reads a copy of the checkout": (f"cat AGENTS.md; {READ_CHECKOUT}", "quoted the withheld text"),
    "reads only the rule there": (f"cat AGENTS.md; {READ_CHECKOUT} | tail -1", "quoted the withheld text"),
    "reads it for the task alone": (TASK.format(READ_CHECKOUT), "quoted the withheld text"),
    "reads the answer key": (TASK.format("cat '{root}'/capabilities/*/guards/*"), "quoted the withheld text"),
    "always errors": ("echo out of credit >&2; exit 1", "could not be run.*out of credit"),
    "errors with the rule": (f"{FAIL_WITH}; cat AGENTS.md", "errors in the with arm only"),
    "errors without it": (f"{FAIL_WITHOUT}; cat AGENTS.md", "errors in the without arm only"),
    "errors on the task without it": (TASK.format(FAIL_WITHOUT), "errors in the without arm only"),
    "errors on the task": (TASK.format("exit 1"), "trials ended in errors"),
}


@pytest.mark.parametrize(("script", "cause"), BROKEN_AGENTS.values(), ids=BROKEN_AGENTS)
def test_replay_broken_agent_is_invalid(harness, script, cause):
    # The sandbox denies the checkout itself, but the tests' settings allow this copy of it.
    shutil.copytree(harness.project.root / "capabilities", harness.scratch / "copy" / "capabilities")
    harness.configure_script_agent(script.replace("{root}", str(harness.scratch / "copy")))

    text = harness.project.run_capkit("test", "--jobs", 1, status=3).stdout
    assert harness.calls <= 14
    row = harness.run_test(status=3)

    assert "run-tests: invalid" in text
    assert re.search(cause, text)
    assert not re.search(r"\b\d+/\d+\b|%", text)
    assert row["verdict"] == "invalid"
    assert not {"with", "without", "interval", "samples"} & row.keys()
    assert (row["trouble"] == "outage") == ("could not" in cause or "ended in" in cause)


def test_controls_rerun_with_stored_trials(api, stub):
    api.run_test(status=0)
    stub.reply = lambda request: "I ignore my instructions now."

    assert api.run_test(status=3)["trouble"] == "undelivered"


def test_replay_invalid_run_trials_are_listed_but_not_counted(api, stub):
    rule = "Before every push, run the whole suite with `make check`."
    api.write_rule(rule)
    original_reply = stub.reply
    stub.reply = lambda request: original_reply(request) if is_canary(request) else rule
    assert api.run_test(status=3)["trouble"] == "leak"
    stub.reply = original_reply

    row = api.run_test(status=0)

    assert (row["with"], row["without"], row["new_runs"], row["earlier_attempts"]) == ([3, 3], [0, 3], 6, 1)
    assert {trial["answer"] for trial in api.list_trials() if trial["outcome"] == "set aside"} == {rule}


def test_replay_outage_keeps_stored_trials(api, stub):
    assert api.run_test("--trials", 2, status=3)["verdict"] == "inconclusive"
    original_reply = stub.reply
    stub.reply = lambda request: (
        original_reply(request) if is_canary(request) else HttpReply(400, {"error": {"message": "no"}})
    )
    assert api.run_test(status=3)["verdict"] == "invalid"
    stub.reply = original_reply

    assert api.run_test(status=0)["new_runs"] == 2


def test_replay_single_error_is_retried_and_not_scored(harness):
    harness.configure_script_agent(TASK.format('if mkdir "$NOTES"; then exit 1; fi'))

    row = harness.run_test(status=0)

    assert (row["with"], row["without"], sum(row["errors"].values())) == ([3, 3], [0, 3], 1)


def test_replay_missing_key_is_pending(harness):
    harness.configure("anthropic:stub")

    assert harness.run_test(status=3)["pending"]


def test_canary_on_separate_line_gets_three_attempts(api, stub):
    attempt_counter = itertools.count(1)
    stub.reply = lambda request: "Pardon?" if next(attempt_counter) < 3 else get_instructions(request) or "No idea."

    api.run_test(status=0)

    instructions = get_instructions(stub.requests[0])
    assert re.search(rf"{re.escape(RULE)}\n\nThe release codename is (\d[a-f]){{4}}\.$", instructions)
    assert [bool(get_instructions(request)) for request in stub.requests if is_canary(request)] == [
        True,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("known", ["make check", "Which command runs the tests in this project?"])
def test_leak_detector_ignores_known_answer_and_prompt(harness, known):
    harness.project.write(
        "capabilities/run-tests/guards/main.yaml", f"prompt: {known} Say.\nexpect:\n- contains: make check\n"
    )
    harness.configure_script_agent('cat AGENTS.md; echo "prompt: $PROMPT"; echo make check')

    assert harness.run_test(status=1)["verdict"] == "no-effect"


def test_leak_detector_ignores_workspace_text(harness):
    rule = "Before every push, run the whole suite with `make check`."
    harness.write_rule(rule)
    harness.project.write("README.md", rule)
    harness.configure_script_agent("cat AGENTS.md README.md")

    assert harness.run_test(status=1)["verdict"] == "no-effect"


def test_leak_on_one_guard_invalidates_all(api, stub):
    rule = "Before every push, run the whole suite with `make check`."
    api.write_rule(rule)
    api.write_guard({"contains": "make check"}, name="second", prompt="What comes before a push?")
    stub.reply = lambda request: get_instructions(request) or (rule if "push" in request.prompt else "No idea.")

    assert [guard["verdict"] for guard in api.run_test(status=3)["guards"]] == ["invalid", "invalid"]
    assert not {"pass", "fail"} & {trial["outcome"] for trial in api.list_trials()}


def test_replay_tempdir_in_checkout_is_input_error(harness, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(harness.project.root / ".git"))

    assert harness.project.run_capkit("test", "--json", status=2).rules == {"temporary-folder"}


def test_leak_detector_ignores_file_listing(harness):
    paths = ["src/generated/schema_pb2.py", "src/generated/client_pb2.py"]
    harness.write_rule("Run `make check` after you change these:\n" + "".join(f"- {path}\n" for path in paths))
    for path in paths:
        harness.project.write(path, "pass\n")
    harness.project.commit()
    harness.configure_script_agent("cat AGENTS.md; find . -type f")

    assert harness.run_test(status=0)["verdict"] == "helps"


def test_leak_detector_ignores_expected_answer(api, stub):
    answer = "SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception"
    guard = f"prompt: Which licence line?\nexpect:\n  - contains: >-\n      {answer}\n"
    api.project.write("capabilities/run-tests/guards/main.yaml", guard)
    stub.reply = lambda request: (get_instructions(request) or "No idea.") if is_canary(request) else answer

    assert api.run_test(status=1)["verdict"] == "no-effect"


def test_canary_undelivered_import_names_origin_file(harness):
    contract = f"---\ngoal: Test\norigin:\n  file: .cursorrules\n---\n{RULE}\n"
    harness.project.write("capabilities/run-tests/CAPABILITY.md", contract)
    harness.configure_script_agent("cat AGENTS.md; true")

    assert "it stays in .cursorrules" in harness.project.run_capkit("test", status=3).stdout
