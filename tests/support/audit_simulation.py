"""Count an audit's wrong results on a library with known effects, through the real scheduler."""

from collections import Counter
from unittest import mock

from capkit.audit.session import run_audit
from capkit.replay.comparison import ReplaySettings
from capkit.replay.runner import Replayer
from tests.support.planted import PlantedRule, plan_rules
from tests.support.simulation import OutOfOrderExecutor

# The verdict or advice that is wrong for each kind of rule.
WRONG_RESULTS = {
    # It lifts 90% to 100%.
    "marginal": ("retire",),
    "null": ("helps", "harms"),
    # Its gain is exactly the margin.
    "weak": ("no-effect", "retire"),
    # Another rule decides its check.
    "idle": ("helps", "harms"),
    "useful": ("no-effect", "retire"),
    # A harmful rule fails its check too.
    "spoiled": ("retire",),
}


def plan_error_rules():
    return [
        *plan_rules("marginal", 8, 1, 0.9),
        *plan_rules("null", 4, 0.5, 0.5),
        *plan_rules("weak", 4, 0.65, 0.35),
        *plan_rules("useful", 2, 0.95, 0.3),
        *plan_rules("spoiled", 1, 0.95, 0.3),
        *(PlantedRule(f"idle-{number}", f"Be brief {number}.", f"useful{number}", 0.95, 0.3) for number in range(2)),
        *(PlantedRule(f"twin-{side}", f"Twin {side} teaches t.", "t", 0.97, 0.3) for side in "ab"),
        PlantedRule("harmful", "It spoils h.-spoils spoiled0.", "h", 1, 1),
    ]


def count_audit_errors(project, model, seeds):
    """Audit `project` once for each of `seeds`. Return the wrong and total counts by (kind, result)."""
    snapshot, wrong, totals = project.snapshot(), Counter(), Counter()
    for seed in seeds:
        model.random.seed(seed)
        executor = OutOfOrderExecutor()
        with (
            mock.patch("capkit.replay.agent_pool.create_agent", return_value=model),
            mock.patch("capkit.replay.scheduler._wait_for_next", executor.answer_one),
        ):
            settings = ReplaySettings("audit", jobs=16, fresh=True)
            report = run_audit(snapshot, (), Replayer(snapshot.tree, snapshot.config, settings, executor=executor))
        assert executor.max_concurrency > 1 and not report.not_reached
        for row in report.rows:
            kind = row.capability.partition("-")[0]
            for result in WRONG_RESULTS.get(kind, ()):
                wrong[kind, result] += result in (row.verdict, row.action)
                totals[kind, result] += 1
        wrong["twin", "both retired"] += {"twin-a", "twin-b"} <= {row.capability for row in report.retirements}
        totals["twin", "both retired"] += 1
    return wrong, totals
