"""The fixed cost of a command, counted in Git processes and build plans. Raise a limit only with a reason."""

import subprocess
from collections import Counter

import pytest

from capkit.instructions.build import BuildPlan
from tests.support.rules import RULE


@pytest.fixture
def count_overhead(project, monkeypatch):
    """Return a function that runs a command, and counts its Git processes and build plans."""

    def run_counted(*arguments):
        counts = Counter()
        start_process, create_plan = subprocess.Popen.__init__, BuildPlan.__init__

        def count_process(process, command, *options, **keywords):
            counts["git"] += command[0] == "git"
            start_process(process, command, *options, **keywords)

        def count_plan(*plan_arguments, **options):
            counts["plans"] += 1
            create_plan(*plan_arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(subprocess.Popen, "__init__", count_process)
            patch.setattr(BuildPlan, "__init__", count_plan)
            project.run_capkit(*arguments, status=0)
        return counts

    return run_counted


def test_admit_one_rule_stays_within_overhead_limits(project, count_overhead):
    project.write_rule("tests", RULE, "make check")

    counts = count_overhead("admit", "tests")

    # 12 of them create the workspace, which later replays reuse: 6 its base, and 2 the layer of each of three arms.
    assert 0 < counts["git"] <= 47
    # The preconditions, the size limits, the base workspace without any rule, three replay arms, and one plan for the
    # working tree, index and commit.
    assert 0 < counts["plans"] <= 7


@pytest.mark.parametrize(("command", "max_git_processes"), [("list", 2), ("check", 4)])
def test_read_only_command_with_warm_cache_stays_within_git_limit(project, count_overhead, command, max_git_processes):
    project.run_capkit(command, status=0)

    assert 0 < count_overhead(command)["git"] <= max_git_processes
