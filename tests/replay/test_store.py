import contextlib
import sqlite3
import threading

import psutil
import pytest

from capkit.replay.store import get_trial_store_path
from tests.support.replay import is_canary
from tests.support.waiting import has_exited, wait_until


def test_rerun_runs_controls_only(api, stub):
    first = api.run_test(status=0)
    stub.requests.clear()

    assert api.run_test(status=0) == first | {"new_runs": 0, "guards": [first["guards"][0] | {"new_runs": 0}]}
    assert [is_canary(request) for request in stub.requests] == [True, True]


def test_new_series_counts_as_earlier_attempt(api):
    def attempt(*arguments):
        row = api.run_test(*arguments, status=0)
        return row["new_runs"], row["earlier_attempts"]

    assert attempt() == (6, 0)
    assert attempt("--fresh") == (6, 1)
    assert attempt() == (0, 1)
    api.write_rule("Run the tests with `make check`!")
    assert attempt() == (3, 2)
    api.write_guard({"contains": "make check"}, prompt="How are the tests run?")
    assert attempt() == (6, 3)
    api.project.run_git("add", "capabilities")
    api.project.run_git("mv", "capabilities/run-tests/guards/main.yaml", "capabilities/run-tests/guards/other.yaml")
    assert attempt("--fresh")[1] > 0


def test_series_key_ignores_files_for_api_agent(api):
    agents = ("openai:stub", "command:cat AGENTS.md")
    for agent in agents:
        api.run_test("--agent", agent, status=0)
    api.project.write("README.md", "Changed")

    assert [api.run_test("--agent", agent)["new_runs"] for agent in agents] == [0, 6]


def test_rerun_larger_cap_continues_series(harness):
    harness.configure_script_agent("cat AGENTS.md", max_runs=6)
    assert harness.run_test(status=3)["trouble"] == "cap"
    harness.configure_script_agent("cat AGENTS.md")

    assert harness.run_test(status=0)["new_runs"] == 2


def test_rerun_after_kill_resumes(api, stub):
    honest, reached, killed = stub.reply, threading.Event(), threading.Event()

    def stall(request):
        if len(stub.requests) == 2 + 5:
            reached.set()
            killed.wait(60)
        return honest(request)

    stub.reply = stall
    with api.start_command("test", "--jobs", 1) as process:
        assert reached.wait(60)
        process.kill()
    killed.set()

    assert api.run_test(status=0)["new_runs"] == 2


def test_store_concurrent_commands_share_series(harness):
    harness.configure_script_agent("cat AGENTS.md")
    with contextlib.ExitStack() as running:
        processes = [running.enter_context(harness.start_command("test", "--trials", 8)) for _ in range(3)]
        assert all("8/8" in process.communicate()[0] for process in processes)
    assert sum(trial["outcome"] in ("pass", "fail") for trial in harness.list_trials()) == 16


@pytest.mark.parametrize("damage", ["file", "row"])
def test_store_corrupt_file_is_moved_to_backup(api, damage):
    api.run_test(status=0)
    path = get_trial_store_path(api.project.repo)
    if damage == "file":
        path.write_bytes(b"not a database" * 100)
    else:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("UPDATE trials SET body = '{'")

    assert "was moved to" in api.project.run_capkit("test", status=3, rule="trial-store").stderr
    assert api.run_test(status=0)["new_runs"] == 6


@pytest.mark.parametrize("name", ["test", "draft"])
def test_replay_sigterm_terminates_agents(harness, name):
    harness.project.write("AGENTS.md", "Use tabs for indenting.\n")
    harness.project.run_capkit("import", status=0)
    harness.configure_script_agent('(while :; do echo >> "$NOTES"; sleep 0.02; done) & wait')
    notes = harness.scratch / "notes"
    with harness.start_command(name) as process:
        wait_until(lambda: notes.exists() or process.poll() is not None)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        process.communicate(timeout=60)

    assert process.returncode == 130 and descendants
    wait_until(lambda: all(map(has_exited, descendants)))
