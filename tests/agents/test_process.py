import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.agents.environment import scrub_secrets
from capkit.agents.process import ProcessRegistry, run_process
from capkit.agents.protocol import AgentError, AgentTimeoutError, AttemptCancelledError
from capkit.agents.sandbox import Sandbox, find_sandbox_problem
from tests.support.waiting import wait_until

DAEMON = shlex.join(
    [
        sys.executable,
        "-IS",
        "-c",
        "import os, time; os.setsid(); open('daemon', 'w').write(str(os.getpid())); time.sleep(60)",
    ]
)
# One child drops its environment, and one leaves its parent and its process group.
PROCESS_TREE_SCRIPT = f"env -i sleep 60 & echo $! > child; ({DAEMON} &); until [ -s daemon ]; do sleep 0.01; done"


@pytest.fixture
def run(trial_directories):
    return lambda command, timeout=30, **options: run_process(
        command, cwd=trial_directories["workspace"], home=trial_directories["home"], timeout=timeout, **options
    )


@pytest.fixture(params=["bare", "sandboxed"])
def either_sandbox(request):
    if request.param == "sandboxed" and (problem := find_sandbox_problem()):
        pytest.skip(problem)
    return Sandbox(command_line=shlex.quote(sys.executable)) if request.param == "sandboxed" else None


def is_process_tree_terminated(workspace):
    """Process ids differ inside a PID namespace, so the processes are found by their working directory."""
    return not any(process.info["cwd"] == str(workspace) for process in psutil.process_iter(["cwd"]))


def test_run_process_passes_stdin_output_and_status(run):
    done = run("cat; printf '\\377\\r\\n' > /dev/stdout; echo oops >&2; exit 3", stdin="naïve\n")
    assert (done.status, done.stdout, done.stderr) == (3, "naïve\n\ufffd\n", "oops\n")


def test_run_process_unread_stdin_does_not_block(run):
    assert run("echo done", stdin="x" * 2**22).stdout == "done\n"


def test_run_process_passes_only_listed_variables(run, trial_directories, monkeypatch):
    for name in ("OPENAI_API_KEY", "SSH_AUTH_SOCK", "GIT_DIR", "HTTPS_PROXY", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, "outside")
    lines = run(["env"], variables={"WANTED": "yes"}).stdout.splitlines()
    assert {"WANTED=yes", f"HOME={trial_directories['home']}"} <= set(lines)
    assert not [line for line in lines if line.endswith("=outside")]


def test_run_process_exit_kills_descendants(run, trial_directories, either_sandbox):
    assert run(f"{PROCESS_TREE_SCRIPT}; echo done", sandbox=either_sandbox).stdout == "done\n"
    wait_until(lambda: is_process_tree_terminated(trial_directories["workspace"]))


def test_run_process_timeout_kills_descendants(run, trial_directories, either_sandbox):
    with pytest.raises(AgentTimeoutError):
        run(f"{PROCESS_TREE_SCRIPT}; sleep 60", timeout=2, sandbox=either_sandbox)
    wait_until(lambda: is_process_tree_terminated(trial_directories["workspace"]))


def test_run_process_cancel_kills_descendants(run, trial_directories, either_sandbox):
    registry = ProcessRegistry()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(
            run, f"{PROCESS_TREE_SCRIPT}; touch ready; sleep 60", sandbox=either_sandbox, registry=registry
        )
        wait_until((trial_directories["workspace"] / "ready").exists)
        registry.cancel()
        assert isinstance(future.exception(10), AttemptCancelledError)
    wait_until(lambda: is_process_tree_terminated(trial_directories["workspace"]))


@pytest.mark.parametrize("command", ["yes", "yes >&2"])
def test_run_process_unbounded_output_is_error(run, command):
    with pytest.raises(AgentError, match="limit of 16 MiB"):
        run(command)


def test_run_process_missing_program_is_error(run, either_sandbox):
    with pytest.raises(AgentError, match="start the program"):
        run(["no-such-program"], sandbox=either_sandbox)


@given(st.text(), st.from_regex(r"sk-[A-Za-z0-9_-]{8,40}", fullmatch=True))
def test_scrub_secrets_removes_key(text, key):
    assert key not in scrub_secrets(f"{text}{key}{text}{key}", {"SOME_API_KEY": key, "SHORTER_TOKEN": key[:-1]})


def test_scrub_secrets_removes_proxy_password_only():
    variables = {"DB_PASSWORD": "postgres", "MODEL_NAME": "model-12345", "HTTPS_PROXY": "http://me:p4ssw0rd!@proxy"}
    assert scrub_secrets("postgres model-12345 p4ssw0rd!", variables) == "postgres model-12345 [HTTPS_PROXY]"
