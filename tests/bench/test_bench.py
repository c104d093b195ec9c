import pytest

from capkit.bench.scenario import DEFAULT_FAMILY_FILE, read_bench_family
from tests.support.api_stub import ApiStub

FAMILY = """\
rounds: 8
audit_every: 8
tasks:
  - {id: port, until: 4, prompt: "Which port?", expect: [contains: 8443], lesson: The port is 8443.}
  - {id: port, from: 5, prompt: "Which port?", expect: [contains: 9120, not_contains: 8443], lesson: The port is 9120.}
  - {id: room, from: 2, until: 2, prompt: "Which room?", expect: [contains: Orion], lesson: The room is Orion.}
  - {id: known, prompt: "Which extension?", expect: [contains: .py], lesson: The extension is .py.}
"""


@pytest.fixture
def stub(monkeypatch):
    """A model that repeats a correction if it is given one, and otherwise its instructions."""

    def build_reply(request):
        corrected = request.prompt.startswith("The ")
        return request.prompt if corrected else f"{request.system} .py {server.knows}"

    with ApiStub(reply=build_reply) as server:
        server.knows = ""
        server.set_environment(monkeypatch)
        yield server


def run_bench_command(repository, family, *options, agent="openai:stub", status=0):
    repository.write("family.yaml", family)
    return repository.run_capkit("bench", "family.yaml", "--agent", agent, "--json", *options, status=status)


def test_bench_conditions_learn_independently(git_repository, stub, home):
    result = run_bench_command(git_repository, FAMILY, "--correction-cost", 1000).json
    none, append, capkit = result["conditions"]

    assert none["corrections_by_round"] == [1, 2, 1, 1, 1, 1, 1, 1]
    # Appending learns at once, and then never removes the old port.
    assert append["corrections_by_round"] == [1, 1, 0, 0, 1, 1, 1, 1]
    assert append["lessons"] == ["The port is 8443.", "The room is Orion.", "The port is 9120."]
    # capkit waits for a second receipt, so the single-round lesson is never admitted, and the changed rule is replaced.
    assert capkit["corrections_by_round"][:5] == [1, 2, 0, 0, 1]
    assert capkit["corrections_by_round"][6:] == [0, 0]
    assert capkit["lessons"] == ["The port is 9120."]
    assert [condition["accepted"] for condition in result["conditions"]] == [17] * 3

    assert (none["upkeep_cost"], append["upkeep_cost"], result["unit"]) == (0, 0, "tokens")
    assert capkit["total_cost"] == capkit["task_cost"] + capkit["upkeep_cost"] + 1000 * capkit["corrections"]
    assert capkit["lcr"] == pytest.approx(1 - capkit["total_cost"] / none["total_cost"])
    assert git_repository.run_git("status", "--porcelain") == "?? family.yaml"
    assert not (home / ".config" / "capkit").exists()


def test_bench_model_upgrade_retires_lesson(git_repository, stub, monkeypatch):
    task = "{id: port, prompt: Which port, expect: [contains: 8443], lesson: The port is 8443.}"
    family = f"rounds: 3\naudit_every: 3\ntasks: [{task}]"

    def upgrade_in_the_last_round(text, **_):
        stub.knows = "8443" if text == "round 3 of 3" else ""

    monkeypatch.setattr("capkit.cli.report.print_line", upgrade_in_the_last_round)

    _, append, capkit = run_bench_command(git_repository, family).json["conditions"]

    assert capkit["events"][1:] == ["round 2: port admitted", "round 3: audit says retire port"]
    assert (append["lessons"], capkit["lessons"]) == (["The port is 8443."], [])


def test_bench_command_agent_counts_every_run(git_repository, agent):
    git_repository.write("app/AGENTS.md", "The editor is vim.\n")
    family = """\
rounds: 3
tries: 1
project: app
tasks:
  - {id: port, prompt: "Which port?", expect: [contains: 8443], lesson: The port is 8443.}
  - {id: editor, until: 1, prompt: "Which editor?", expect: [contains: vim], lesson: Use vim.}
"""
    result = run_bench_command(git_repository, family, agent=agent.spec).json

    assert [condition["first_try"] for condition in result["conditions"]] == [1, 3, 2]
    assert (result["unit"], sum(condition["total_cost"] for condition in result["conditions"])) == ("runs", agent.calls)
    capkit = result["conditions"][2]
    assert capkit["cheaper_above"] == {"none": capkit["upkeep_cost"], "append": None}
    assert (
        "capkit does not beat `append`"
        in git_repository.run_capkit("bench", "family.yaml", "--agent", agent.spec).stdout
    )


def test_bench_git_variables_leave_user_repository_unchanged(git_repository, stub, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(git_repository.root / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(git_repository.root))
    git_repository.write("README.md", "Unsaved work.\n")

    run_bench_command(git_repository, FAMILY.replace("rounds: 8", "rounds: 5"))

    assert (git_repository.read("README.md"), git_repository.run_git("log", "--format=%s")) == (
        "Unsaved work.\n",
        "Start",
    )


def test_bench_agent_failure_is_undecided(git_repository, agent):
    agent.behave(fails=True)
    assert run_bench_command(git_repository, FAMILY, agent=agent.spec, status=3).rules == {"agent-failed"}


@pytest.mark.parametrize(
    ("old", "new", "rule", "line"),
    [
        ("from: 5", "from: 4", "bad-rounds", 5),
        ("from: 2", "from: 9", "bad-rounds", 6),
        ("contains: Orion", "contians: Orion", "unknown-key", 6),
        ("audit_every: 8", "project: ..", "bad-project", 2),
    ],
)
def test_bench_invalid_family_is_rejected_before_running(git_repository, agent, old, new, rule, line):
    finding = run_bench_command(git_repository, FAMILY.replace(old, new), agent=agent.spec, status=2).json["findings"][
        0
    ]
    assert (finding["rule"], finding["line"], agent.calls) == (rule, line, 0)


def test_default_family_has_single_round_and_changed_tasks():
    tasks = read_bench_family(DEFAULT_FAMILY_FILE).tasks
    assert sum(len(task.rounds) == 1 for task in tasks) == 8
    assert len({task.id for task in tasks}) == len(tasks) - 1


def test_bench_autocrlf_setting_succeeds(git_repository, stub, home):
    (home / ".gitconfig").write_text("[core]\nautocrlf = true\nsafecrlf = true\n")
    family = "rounds: 3\ntasks: [{id: port, prompt: Which port, expect: [contains: 8443], lesson: The port is 8443.}]"
    assert run_bench_command(git_repository, family).json["conditions"][-1]["lessons"] == ["The port is 8443."]
