"""Times capkit beside its peers, and prints the tables of docs/speed.md. It needs Linux and bubblewrap."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import peers
from benchmarks.speed.stopwatch import CAPKIT

# Each is `run_benchmark(corpus)` in the module of its name under speed/.
PARTS = (
    "checking",
    "building",
    "ledger",
    "replay",
    "mining",
    "scanning",
    "serving",
    "commands",
    "scaling",
    "report_page",
)

_ONLY_LOOPBACK = ("bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent")
_GIT_CONFIG = "[user]\nname = Maintainer\nemail = maintainer@example.com\n[gc]\nauto = 0\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with skills/, evals/ and transcripts-claude-code/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--runs", type=int, default=5, help="how many runs each median is taken of")
    options = parser.parse_args()
    if "BENCHMARK_RUNS" in os.environ:
        run_benchmarks(options.corpus.resolve(), options.only)
    else:
        peers.install_peers()
        sys.exit(rerun_in_sandbox(options.runs))


def rerun_in_sandbox(runs: int) -> int:
    """With a cleared environment, a temporary home, and no network but loopback."""
    with tempfile.TemporaryDirectory(prefix="capkit-benchmark-") as home:
        Path(home, ".gitconfig").write_text(_GIT_CONFIG)
        path = os.pathsep.join(map(str, (CAPKIT.parent, *peers.PROGRAMS, os.environ["PATH"])))
        environment = {"HOME": home, "PATH": path, "LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}
        command = [*_ONLY_LOOPBACK, sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        return subprocess.run(command, env=environment | {"BENCHMARK_RUNS": str(runs)}).returncode


def run_benchmarks(corpus: Path, parts: list[str]) -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for part in parts:
        print(f"\n## {part} (load {os.getloadavg()[0]:.1f})\n", flush=True)
        importlib.import_module(f"benchmarks.speed.{part}").run_benchmark(corpus)


if __name__ == "__main__":
    main()
