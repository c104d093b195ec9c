"""Real agent programs and servers from .tools, run where there is no network but loopback."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from capkit.agents.sandbox import find_sandbox_problem

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
_SANDBOXED_VARIABLE = "TESTS_HAVE_ONLY_LOOPBACK"


def require_tool(tool):
    if not (TOOLS / tool / "installed").exists():
        pytest.skip(f"`make tools` has not installed {tool}; agents needs npm, and llama needs micromamba")
    return TOOLS / tool


def only_loopback(test):
    """Run `test` in a separate pytest process, with a cleared environment and only a loopback interface."""

    @functools.wraps(test)
    def run_sandboxed(*arguments, **fixtures):
        if os.environ.get(_SANDBOXED_VARIABLE):
            return test(*arguments, **fixtures)
        if problem := find_sandbox_problem():
            pytest.skip(problem)
        node = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        sandbox = [shutil.which("bwrap"), "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc"]
        command = [*sandbox, "--die-with-parent", sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", node]
        env = {_SANDBOXED_VARIABLE: "1", "LANG": "C.UTF-8", "PATH": os.environ["PATH"], "HOME": os.environ["HOME"]}
        command += ["--basetemp", str(Path(os.environ["HOME"], "inside"))]
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
        return None

    return pytest.mark.heavy(run_sandboxed)
