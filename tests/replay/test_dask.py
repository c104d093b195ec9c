import contextlib
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import capkit
from capkit.agents.sandbox import find_sandbox_problem
from capkit.replay import dask_client
from capkit.replay.store import get_trial_store_path
from tests.support.api_stub import ApiStub
from tests.support.cluster import LocalCluster, wait_until
from tests.support.planted import SimulatedModel, admit_all, write_rule
from tests.support.replay import ReplayHarness

pytestmark = pytest.mark.heavy

# While the file `hold` is there, a real trial notes its worker and its workspace, and waits.
BLOCKING_AGENT = """
case "$PROMPT" in *codename*) ;; *) while [ -e "$NOTES.hold" ]; do
  ID=$(basename "$(dirname "$PWD")"); echo "$WORKER $PWD" > "$NOTES.$ID"; mv "$NOTES.$ID" "$NOTES.held.$ID"; sleep 0.1
done ;; esac
cat AGENTS.md README.md
"""


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    cluster = LocalCluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(scheduler):
    yield scheduler
    scheduler.stop_workers()


@pytest.fixture
def harness(git_repository, tmp_path):
    harness = ReplayHarness(git_repository, tmp_path)
    harness.configure_script_agent(BLOCKING_AGENT, environment=["WORKER"])
    yield harness
    (tmp_path / "notes.hold").unlink(missing_ok=True)


def block_trials(harness):
    (harness.scratch / "notes.hold").touch()


def list_blocked_trials(harness):
    """Return the worker index and the workspace of each trial that waits."""
    notes = (file.read_text().strip().partition(" ") for file in harness.scratch.glob("notes.held.*"))
    return [(int(worker), workspace) for worker, _, workspace in notes]


def is_running(workspace):
    """Process ids differ inside a PID namespace, so an agent is found by its working directory."""
    return any((process.info["cwd"] or "").startswith(workspace) for process in psutil.process_iter(["cwd"]))


def get_only_finding(harness, address):
    [finding] = harness.project.run_capkit("test", "--scheduler", address, "--json", status=3).json["findings"]
    return finding


def test_cluster_audit_matches_local_and_uses_worker_key(git_repository, cluster, monkeypatch):
    model = SimulatedModel()
    model.rates |= {"dead": 1, "hurt": 1}
    git_repository.run_capkit("init", "--agent", model.spec, "--no-hooks", status=0)
    write_rule(git_repository, "useful", "This teaches use.", "use")
    write_rule(git_repository, "dead", "This teaches dead.", "dead")
    write_rule(git_repository, "harmful", "This spoils hurt.", "hurt")
    for suffix in "ab":
        write_rule(git_repository, f"twin-{suffix}", f"Twin {suffix} teaches a. It teaches b.", suffix, covers="all")
    admit_all(git_repository)
    with ApiStub(lambda request: model.answer(request.system, request.prompt) or "No idea.") as stub:
        stub.set_environment(monkeypatch)
        local_result = git_repository.run_capkit("audit", "--json", status=1).json
        worker_variables = stub.variables | {"OPENAI_API_KEY": "workers-key"}
        cluster.add_workers(worker_variables, worker_variables)
        monkeypatch.delenv("OPENAI_BASE_URL")
        shutil.rmtree(get_trial_store_path(git_repository.repo).parent)
        stub.requests.clear()
        cluster_result = git_repository.run_capkit("audit", "--json", "--scheduler", cluster.address, status=1).json
    assert cluster_result["results"] == local_result["results"]
    assert sum(row["action"] == "retire" for row in cluster_result["results"]) == 3
    assert cluster_result["runs"] == local_result["runs"] == len(stub.requests)
    assert all("workers-key" in str(request.headers) for request in stub.requests)


def extract_counts(result):
    return result["verdict"], result["runs"], result["with"], result["without"]


def run_with_killed_worker(harness, cluster, signal_number):
    workers = cluster.add_workers({"WORKER": "0"}, {"WORKER": "1"})
    block_trials(harness)
    with ThreadPoolExecutor(1) as thread:
        testing = thread.submit(harness.run_test, "--fresh", "--scheduler", cluster.address, status=0)
        try:
            worker_index, _ = wait_until(lambda: list_blocked_trials(harness))[0]
            workers[worker_index].send_signal(signal_number)
            workers[worker_index].wait(60)
        finally:
            (harness.scratch / "notes.hold").unlink()
        return extract_counts(testing.result())


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_cluster_killed_worker_trial_is_retried(harness, cluster, signal_number):
    harness.write_guard({"contains": "make check"}, {"contains": "A sample project."}, {"run": "test -f README.md"})
    local_result = extract_counts(harness.run_test(status=0))
    assert run_with_killed_worker(harness, cluster, signal_number) == local_result
    assert not any(trial["outcome"] == "error" for trial in harness.list_trials())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_cluster_client_signal_terminates_agents(harness, cluster, signal_number):
    cluster.add_workers({"WORKER": "0"})
    block_trials(harness)
    with harness.start_command("test", "--scheduler", cluster.address) as testing:
        wait_until(lambda: list_blocked_trials(harness))
        testing.send_signal(signal_number)
        assert "Traceback" not in testing.communicate(timeout=30)[1]
    assert testing.returncode == (-signal_number if signal_number == signal.SIGKILL else 130)
    wait_until(lambda: not any(is_running(workspace) for _, workspace in list_blocked_trials(harness)), 15)
    (harness.scratch / "notes.hold").unlink()
    assert harness.run_test("--scheduler", cluster.address, status=0)["runs"] == 6


@pytest.mark.skipif(bool(find_sandbox_problem()), reason="needs bubblewrap to hide the checkout")
def test_cluster_worker_without_checkout_receives_files_once(harness, cluster, monkeypatch):
    harness.configure("command:cat AGENTS.md README.md", max_runs=7)
    harness.write_guard({"contains": "make check"}, {"contains": "A sample project."})
    cluster.add_workers({}, under=("bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", harness.scratch))
    sent, dumps = [], dask_client.pickle.dumps
    monkeypatch.setenv("OPENAI_API_KEY", "the-clients-own-key")
    monkeypatch.setattr(
        "pickle.dumps", lambda *arguments, **keywords: sent.append(dumps(*arguments, **keywords)) or sent[-1]
    )
    capped = harness.run_test("--scheduler", cluster.address, status=3)
    assert (capped["with"], capped["without"]) == ([2, 2], [0, 2]) and len(harness.list_trials()) == 7
    assert not any(b"the-clients-own-key" in message for message in sent)
    file_messages = [message for message in sent if b"capkit-gate.yml" in message]
    # Dask may pickle that one message again, inside its own.
    assert file_messages and all(file_messages[0] in message for message in file_messages)
    assert file_messages.count(file_messages[0]) == 1


def test_cluster_script_judge_runs_on_worker(harness, cluster):
    script = """grep -q 'make check' && v=pass || v=fail; echo '{"reason": "Read it.", "verdict": "'$v'"}'"""
    harness.project.write("judge.sh", script)
    harness.configure("command:cat AGENTS.md", judge="command:sh judge.sh")
    harness.write_guard({"judge": "It names the right target."})
    harness.project.commit()
    cluster.add_workers({})
    assert extract_counts(harness.run_test("--scheduler", cluster.address, status=0)) == ("helps", 6, [3, 3], [0, 3])


def test_cluster_mismatched_workers_are_undecided(harness, cluster, tmp_path):
    harness.configure("openai:stub")
    with ApiStub() as one, ApiStub() as another:
        cluster.add_workers(one.variables, another.variables)
        assert "agents differ" in get_only_finding(harness, cluster.address)["problem"]
    other = shutil.copytree(Path(capkit.__file__).parent, tmp_path / "other" / "capkit")
    (other / "replay" / "newer.py").write_text("CHANGED = True\n")
    cluster.add_workers({"PYTHONPATH": str(other.parent)})
    assert f"has capkit {capkit.__version__} (build" in get_only_finding(harness, cluster.address)["problem"]
    shutil.rmtree(other / "replay")
    cluster.stop_workers()
    cluster.add_workers({"PYTHONPATH": str(other.parent)})
    assert "cannot load capkit" in get_only_finding(harness, cluster.address)["problem"]
    assert harness.list_trials() == []


def test_cluster_late_worker_with_other_agent_is_mismatch(harness, cluster):
    harness.configure("openai:stub")
    released = threading.Event()
    with ApiStub(lambda _: released.wait(60) and "Late.") as one, ApiStub() as another, ThreadPoolExecutor(1) as thread:
        [first] = cluster.add_workers(one.variables)
        testing = thread.submit(get_only_finding, harness, cluster.address)
        wait_until(lambda: one.requests)
        cluster.add_workers(another.variables)
        first.kill()
        first.wait()
        released.set()
        assert testing.result()["rule"] == "cluster-mismatch" and not another.requests


def test_cluster_other_dask_version_is_undecided(harness, cluster, monkeypatch):
    monkeypatch.setattr("distributed.versions._version_cached", lambda _: "2020.1.0")
    assert "and this machine Dask 2020.1.0" in get_only_finding(harness, cluster.address)["problem"]


def test_cluster_missing_scheduler_or_worker_has_distinct_rule(harness, cluster, monkeypatch):
    monkeypatch.setattr(dask_client, "WORKER_TIMEOUT_SECONDS", 1)
    assert get_only_finding(harness, cluster.address)["rule"] == "no-workers"
    monkeypatch.setattr(dask_client, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        assert get_only_finding(harness, f"tcp://127.0.0.1:{unconnected.getsockname()[1]}")["rule"] == "no-scheduler"


def test_cluster_abandoned_task_is_resubmitted(harness, tmp_path):
    strict = LocalCluster(tmp_path / "cluster", DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES="0")
    with contextlib.closing(strict):
        assert run_with_killed_worker(harness, strict, signal.SIGKILL) == ("helps", 6, [3, 3], [0, 3])


def test_cluster_killed_scheduler_is_undecided(harness, tmp_path):
    cluster = LocalCluster(tmp_path / "cluster")
    try:
        cluster.add_workers({"WORKER": "0"})
        cluster.client.close()
        block_trials(harness)
        with harness.start_command("test", "--scheduler", cluster.address) as testing:
            wait_until(lambda: list_blocked_trials(harness))
            cluster.scheduler.kill()
            output = "".join(testing.communicate(timeout=60))
        assert testing.returncode == 3 and "[no-scheduler]" in output and "Traceback" not in output
        wait_until(lambda: not any(is_running(workspace) for _, workspace in list_blocked_trials(harness)), 15)
    finally:
        cluster.close()


@pytest.mark.parametrize("address", ["", "somewhere", "tcp://127.0.0.1:port", "ftp://127.0.0.1:1"])
def test_cluster_invalid_address_is_input_error(harness, address):
    assert harness.project.run_capkit("test", "--scheduler", address, "--json", status=2).rules == {"bad-address"}


def test_cluster_missing_extra_names_install_command(harness, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "'.[dask]'" in harness.project.run_capkit("test", "--scheduler", "tcp://127.0.0.1:1", status=2).output
