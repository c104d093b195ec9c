"""One audit on one machine, in shards, and on a local Dask cluster.

Run: python -m benchmarks.scaling [SECONDS], where SECONDS is how long the model takes to answer.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.api_stub import ApiStub
from tests.support.cluster import LocalCluster
from tests.support.planted import SimulatedModel, plan_sixty_rules, plant_rules
from tests.support.project import Project

LATENCY, SHARDS, WORKERS = 0.1, 4, 4
JOBS = ("--jobs", 2 * WORKERS)
KILL_AFTER_SECONDS = 15


class Run(NamedTuple):
    runs: int
    seconds: float
    advice: dict


def time_audit(project, label, *arguments):
    """In a clone of its own, so with no stored trials."""
    directory = project.root.parent / label
    project.run_git("clone", "-q", ".", directory)
    started = time.monotonic()
    command = [sys.executable, "-m", "capkit", "audit", "--json", *map(str, arguments)]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    report = json.loads(result.stdout)
    advice = {row["capability"]: (row["verdict"], row.get("action")) for row in report["results"]}
    return Run(report["runs"], time.monotonic() - started, advice)


def print_run(label, run, baseline=None):
    same = "" if baseline is None else f"  same advice: {run.advice == baseline.advice}"
    print(f"{label:<40}{run.runs:>6} runs {run.seconds:>6.1f} s{same}", flush=True)


def time_round(project, number, count, earlier):
    """The shards run one after another here. On machines of their own, the round lasts as long as its slowest."""
    files, runs = [project.root.parent / f"{number}-{index}.json" for index in range(1, count + 1)], []
    after = ("--after", *earlier) if earlier else ()
    for index, file in enumerate(files, 1):
        runs.append(time_audit(project, file.stem, *JOBS, "--shard", f"{index}/{count}", "--output", file, *after))
    print_run(f"round {number}, the slowest of {count}", max(runs, key=lambda run: run.seconds))
    return files, runs


def sum_rounds(rounds, combined):
    runs = combined.runs + sum(run.runs for round_runs in rounds for run in round_runs)
    return Run(
        runs, combined.seconds + sum(max(run.seconds for run in round_runs) for round_runs in rounds), combined.advice
    )


def compare_shards(project, baseline):
    files, rounds = [], []
    for number, count in enumerate((SHARDS, 1, SHARDS), 1):
        written, runs = time_round(project, number, count, files)
        files += written
        rounds.append(runs)
        if count > 1:
            combined = time_audit(project, f"combined {number}", *JOBS, "--combine", *files)
            print_run(f"combining after round {number}", combined)
            print_run(f"in all, with {number} round(s)", sum_rounds(rounds, combined), baseline)


def compare_cluster(project, stub, temporary_directory, baseline):
    cluster = LocalCluster(temporary_directory / "dask")
    try:
        workers = cluster.add_workers(*[stub.variables] * WORKERS)
        print_run("cluster", time_audit(project, "cluster", "--scheduler", cluster.address), baseline)
        threading.Timer(KILL_AFTER_SECONDS, workers[0].kill).start()
        print_run("cluster, one worker killed", time_audit(project, "killed", "--scheduler", cluster.address), baseline)
    finally:
        cluster.close()


def main(latency=LATENCY):
    model = SimulatedModel()

    def build_reply(request):
        time.sleep(latency)
        return model.answer(request.system, request.prompt) or "No idea."

    with tempfile.TemporaryDirectory() as directory, ApiStub(build_reply) as stub:
        temporary_directory = Path(directory)
        (temporary_directory / ".gitconfig").write_text("[user]\nname = Maintainer\nemail = maintainer@example.com\n")
        os.environ |= stub.variables | {"HOME": directory, "XDG_CONFIG_HOME": directory}
        project = Project.create(temporary_directory / "project")
        project.run_capkit("init", "--agent", model.spec, "--no-hooks", status=0)
        plant_rules(project, model, plan_sixty_rules(), SHARDS)
        baseline = time_audit(project, "alone", *JOBS)
        print_run("one machine", baseline)
        compare_shards(project, baseline)
        compare_cluster(project, stub, temporary_directory, baseline)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
