import itertools
import os
import subprocess
import sys

import pytest

from capkit.motif_runtime.journal import MotifRun
from tests.support.motifs import (
    ACT,
    PROBED,
    STEPS,
    admit_motif,
    approve_and_kill,
    approve_step,
    list_effects,
    list_run_rules,
    resume_motif,
    start_motif,
)
from tests.support.waiting import wait_until


class Crash(BaseException):
    pass


def crash_at(monkeypatch, point):
    """Counts the moments before and after each write to the journal."""
    crash_points, write = itertools.count(), MotifRun.append_event

    def append_or_crash(run, *arguments, **data):
        if next(crash_points) == point:
            raise Crash
        event = write(run, *arguments, **data)
        if next(crash_points) == point:
            raise Crash
        return event

    monkeypatch.setattr(MotifRun, "append_event", append_or_crash)


def test_resume_after_any_crash_runs_effect_once(project):
    admit_motif(project, steps=STEPS | {"act": PROBED})
    for point in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            crash_at(patch, point)
            try:
                approve_step(project, start_motif(project, {"point": point}), 0)
                break
            except Crash:
                pass
        runs = project.run_capkit("run", "--list", "--json").json["runs"]
        if runs:
            run = resume_motif(project, runs[-1])
            assert (approve_step(project, run) if run["question"] else run)["status"] == "done"
        assert [line.partition("/")[0] for line in list_effects(project)] == [run["run"] for run in runs]
    assert point == 16


def test_resume_without_probe_prompts_operator(project):
    admit_motif(project, steps=STEPS | {"act": ACT | {"returns": {"required": ["lines"]}}})
    run = start_motif(project)
    approve_and_kill(project, run, "before result")

    for _ in range(2):
        run = resume_motif(project, run, status=3)
    assert (run["question"]["kind"], len(list_effects(project))) == ("uncertain", 1)
    assert list_run_rules(resume_motif(project, run, "--approve", "2-act", status=1)) == {"wrong-step"}

    run = resume_motif(project, run, "--done", run["question"]["step"], status=3)
    assert "does not fit" in run["question"]["text"]
    project.write("result.json", '{"lines": 1}')
    result = resume_motif(project, run, "--done", run["question"]["step"], "--input", "result.json", status=0)
    assert (result["output"], len(list_effects(project))) == ({"lines": 1}, 1)


def test_resume_failed_effect_requires_new_approval(project):
    admit_motif(project)
    run = approve_step(project, start_motif(project, {"fail": True}), 3)
    assert "the disk is full" in run["findings"][0]["problem"]

    for count in (1, 2):
        run = resume_motif(project, run, status=3)
        assert (run["question"]["step"], len(list_effects(project))) == (f"2-act.again-{count}", count)
        approve_step(project, run, 3)


def test_resume_with_live_process_is_undecided(project):
    admit_motif(project, steps=STEPS | {"act": PROBED})
    run = start_motif(project, {"sleep": 20})
    command = [sys.executable, "-m", "capkit", "run", "--resume", run["run"], "--approve", "2-act"]
    with subprocess.Popen(command, cwd=project.root) as first:
        wait_until(lambda: list_effects(project) or first.poll() is not None)
        busy = resume_motif(project, run)
        first.kill()
    assert list_run_rules(busy) == {"run-busy"}

    # What a system with no sandbox leaves behind.
    marked = {**os.environ, "CAPKIT_STEP": f"{run['run']}/2-act"}
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], env=marked, stdin=subprocess.PIPE):
        assert list_run_rules(resume_motif(project, run, status=3)) == {"step-running"}
    last = wait_until(lambda: list_run_rules(result := resume_motif(project, run)) != {"step-running"} and result)

    assert (last["status"], len(list_effects(project))) == ("done", 1)


@pytest.mark.parametrize("killed", [False, True])
def test_duplicate_run_executes_effect_once(project, killed):
    admit_motif(project)
    first, second, other = start_motif(project), start_motif(project), start_motif(project, {"case": 2})
    if killed:
        approve_and_kill(project, second, "before result")
    else:
        approve_step(project, second, status=0)

    stopped = approve_step(project, first, status=3)

    assert (list_run_rules(stopped), stopped["errors"], len(list_effects(project))) == ({"overtaken"}, [], 1)
    assert list_run_rules(resume_motif(project, first, status=3)) == {"overtaken"}
    approve_step(project, other, status=0)
    resume_motif(project, second, "--abandon", status=0)
    approve_step(project, start_motif(project), status=0)
    assert len(list_effects(project)) == 3
