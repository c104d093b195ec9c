"""What each arm is given."""

from dataclasses import replace

import pytest

from capkit.replay.comparison import Comparison, ReplaySettings
from capkit.replay.runner import Replayer
from tests.support.replay import RULE, get_instructions, is_canary

EVERY_FILE = "find . -type f -exec cat {} +"
TARGETS = ("agents-md", "claude-code", "cursor", "copilot", "gemini", "skills")


def get_answer(bench, arm):
    return next(trial["answer"] for trial in bench.list_trials() if trial["arm"] == arm)


def test_workspace_has_tracked_files_without_library_or_history(harness):
    harness.configure_script_agent(
        'cat AGENTS.md; echo; echo = $(ls -A . | sort) = $(ls -A "$HOME") = $(git log --format=%s); '
        'touch left "$HOME/left"'
    )
    harness.project.commit()
    harness.project.write("untracked.md", "Private notes")

    harness.run_test(status=0)

    listings = {trial["answer"].splitlines()[-1] for trial in harness.list_trials()}
    assert len(listings) == 1
    names, home, history = (part.split() for part in listings.pop().split("=")[1:])
    assert "README.md" in names and history == ["Start"]
    assert not {"capabilities", "ledger", "untracked.md", "left"}.intersection(names + home)


@pytest.mark.parametrize("contract", ["", "load: on-demand\n", "load: paths\npreconditions: {paths: ['src/**']}\n"])
def test_without_arm_lacks_all_exports_of_subject(harness, contract):
    harness.configure_script_agent(EVERY_FILE, targets=TARGETS)
    harness.project.run_capkit("configure", "--reason", "Every target", status=0)
    harness.project.write_rule("run-tests", RULE, contract=contract)
    harness.project.write("capabilities/run-tests/scripts/suite.sh", "make check\n")
    harness.project.run_capkit("admit", "run-tests", status=0)

    assert harness.run_test(status=0)["new_runs"] == 0
    assert "run-tests" not in get_answer(harness, "without")


def test_workspace_fixture_replaces_tracked_files(harness):
    harness.project.write("capabilities/run-tests/fixtures/app/src/main.c", "int main;\n")
    harness.write_guard(
        {"file": {"path": "out", "contains": "make check"}}, {"run": "test -f src/main.c"}, workspace="fixtures/app"
    )
    harness.configure_script_agent("cat AGENTS.md | tee out; ls")

    harness.run_test(status=0)

    assert "src" in get_answer(harness, "with")
    assert "README" not in get_answer(harness, "with")


def test_arm_api_agent_gets_on_demand_text_inline(api, stub):
    api.write_rule(contract="load: on-demand\n")

    api.run_test(status=0)

    assert {get_instructions(request) for request in stub.requests if not is_canary(request)} == {RULE, ""}


def test_neighbour_comparison_has_neighbour_in_both_arms(api, stub):
    api.write_rule("Deploy with `ship it`.", "load: on-demand\n", name="deploy")
    api.write_guard({"contains": "ship it"}, {"not_contains": "make check"}, of="deploy", prompt="How do I deploy?")
    snapshot = api.project.snapshot()
    neighbour = snapshot.get_capability("deploy")
    comparison = Comparison(
        snapshot.get_capability("run-tests"), neighbour.guards[0], "openai:stub", (neighbour,), "neighbour"
    )

    (result,) = Replayer(snapshot.tree, snapshot.config, ReplaySettings()).run_comparisons([comparison])

    assert result.verdict == "harms"
    assert all("ship it" in get_instructions(request) for request in stub.requests[2:])


@pytest.mark.parametrize("kind", ["api", "files"])
@pytest.mark.parametrize(("selected", "verdict"), [(True, "helps"), (False, "harms")])
def test_trigger_detects_skill_selection(api, stub, kind, selected, verdict):
    api.write_rule(contract="load: on-demand\n")
    api.write_guard(name="wanted", kind="trigger", prompt="Run the suite", selected=selected)
    api.write_guard(name="unwanted", kind="trigger", prompt="Write a poem", selected=False)
    stub.reply = lambda request: (
        get_instructions(request) or ("run-tests" if "Run the suite" in request.prompt else "none")
    )
    if kind == "files":
        api.configure_script_agent(f'case "$PROMPT" in *poem*) cat AGENTS.md; echo none;; *) {EVERY_FILE};; esac')

    row = api.run_test()

    assert row["verdict"] == verdict
    assert [(guard["verdict"], guard["runs"]) for guard in row["guards"]] == [("helps", 6), ("helps", 3), (verdict, 3)]


@pytest.mark.parametrize("load", ["always", "on-demand"])
def test_without_arm_lacks_companions(api, load):
    api.write_rule("CI runs `make check`.", f"load: {load}\n", name="twin")
    snapshot = api.project.snapshot()
    subject, duplicate = snapshot.get_capability("run-tests"), snapshot.get_capability("twin")
    group = Comparison(subject, subject.guards[0], "openai:stub", (duplicate,), companions=(duplicate,))
    screen = replace(group, question="screen")

    together, screened = Replayer(snapshot.tree, snapshot.config, ReplaySettings()).run_comparisons([group, screen])

    assert (together.verdict, screened.verdict, screened.without_arm.trials) == ("helps", "inconclusive", 3)
    assert "CI runs" in together.with_arm.sample
    assert sum(trial["arm"] == "without" for trial in api.list_trials()) == 3


def test_arms_exclude_skill_evals(harness):
    harness.configure_script_agent(EVERY_FILE)
    harness.write_rule(contract="load: on-demand\n")
    harness.project.write("capabilities/run-tests/evals/evals.json", '{"expected": "the answer key"}')
    harness.project.write("capabilities/run-tests/notes.txt", "a bundled note")

    harness.run_test(status=0)

    assert "a bundled note" in get_answer(harness, "with")
    assert "the answer key" not in get_answer(harness, "with")
