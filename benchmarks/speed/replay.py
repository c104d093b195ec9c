"""1,000 stored and graded trials against a loopback stub, beside promptfoo and a bare client."""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

from benchmarks.speed.projects import create_project, stub_agent
from benchmarks.speed.stopwatch import CAPKIT, print_timing, print_timing_header, run_program

TRIALS, JOBS = 1000, 16
RULE, QUESTION = "Run the tests with `make check`.", "How do I run the tests?"

_PROMPTFOO = {
    "prompts": [f"{RULE} {{{{question}}}}", "{{question}}"],
    "providers": ["openai:chat:stub"],
    "tests": [{"vars": {"question": f"{QUESTION} ({number})"}} for number in range(TRIALS // 10)],
    "defaultTest": {"assert": [{"type": "contains", "value": "make check"}]},
}
_QUIET = {"PROMPTFOO_DISABLE_TELEMETRY": "1", "PROMPTFOO_DISABLE_UPDATE": "1"}
_SOME_TESTS_FAILED = 100
_BARE_CLIENT = f"""
import concurrent.futures, json, os, urllib.request
body = json.dumps(dict(model="stub", messages=[dict(role="user", content="{QUESTION}")])).encode()
def ask(_):
    return json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
list(concurrent.futures.ThreadPoolExecutor({JOBS}).map(ask, range({TRIALS})))
"""


def run_benchmark(corpus: Path) -> None:
    root = create_project(Path.home() / "replayed")
    run_program(root, CAPKIT, "new", "run-tests", "--text", RULE, "--prompt", QUESTION, "--contains", "make check")
    (root / "promptfoo.json").write_text(json.dumps(_PROMPTFOO))
    ours = (CAPKIT, "test", "--fresh", "--trials", TRIALS // 2, "--jobs", JOBS)
    theirs = ("promptfoo", "eval", "-c", "promptfoo.json", "--repeat", 5, "-j", JOBS)
    theirs += ("--no-share", "--no-table", "--no-progress-bar")
    unstored = (*theirs, "--no-write", "--no-cache")
    print_timing_header()
    _time_replay("`capkit test`", root, ours)
    _time_replay("promptfoo", root, theirs)
    _time_replay("promptfoo `--no-write --no-cache`", root, unstored)
    _time_replay("`capkit test`, 50 ms latency", root, ours, 0.05)
    _time_replay("promptfoo `--no-write --no-cache`, 50 ms latency", root, unstored, 0.05)
    _time_replay("A bare client, 50 ms latency", root, (sys.executable, "-c", _BARE_CLIENT), 0.05)


def _time_replay(title: str, root: Path, command: tuple, latency: float = 0) -> None:
    """Every run has a store of its own, so that none is answered from an earlier one."""

    def reset_stores() -> None:
        stub.requests.clear()
        os.environ["PROMPTFOO_CONFIG_DIR"] = str(Path.home() / f"promptfoo-{time.time_ns()}")

    with stub_agent(latency) as stub, mock.patch.dict(os.environ, _QUIET):
        if print_timing(title, root, *command, before=reset_stores, exits=(0, _SOME_TESTS_FAILED)):
            assert len(stub.requests) >= TRIALS
