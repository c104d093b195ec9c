"""Compare the model calls and verdicts of separate, shared and masked trials, on twelve rules and two tasks.

python -m benchmarks.shared_trials [--agent SPEC] [--trials N] [--designs DESIGN...]
"""

import argparse
import time
from collections.abc import Sequence

from capkit.bench.scenario import create_temporary_project
from capkit.library.capability import Capability, Check, Guard
from capkit.replay.comparison import ComparisonResult, ReplaySettings, plan_guard_comparisons
from capkit.replay.runner import Replayer
from capkit.state.snapshot import Snapshot

_DESIGNS = ("separate", "shared", "masked")
# By prompt, each rule's id, text and regular expression.
_TASKS = {
    "Give the shell commands that install the JavaScript package lodash, commit the change and push it.": (
        ("pnpm", "Install JavaScript packages with `pnpm add`.", r"\bpnpm\b"),
        ("upstream", "Push with `git push upstream trunk`.", r"upstream trunk"),
        ("format", "Run `make fmt` before you commit.", r"make fmt"),
        ("ticket", "Start each commit message with `PAY: `.", r"PAY:"),
        ("commit", "Commit with `git commit`.", r"git commit"),
        ("package", "Name the package that you install.", r"lodash"),
    ),
    "How do I run the tests of this Python project, and on which host and port is its staging server?": (
        ("tests", "Tests are run with `make check`.", r"make check"),
        ("port", "The staging server listens on port 8443.", r"\b8443\b"),
        ("host", "The staging server is the host `walrus`.", r"walrus"),
        ("environment", "Run `source env.sh` before the tests.", r"env\.sh"),
        ("topic", "Say how to run the tests when you are asked.", r"(?i)test|check"),
        ("polite", "Never apologize.", r"(?is)^(?!.*(sorry|apolog))"),
    ),
}


def create_rules() -> list[Capability]:
    return [
        Capability(
            name,
            name,
            {"goal": name},
            f"{text}\n",
            (Guard(name, "main", name, name, prompt, (Check("regex", pattern),)),),
        )
        for prompt, rules in _TASKS.items()
        for name, text, pattern in rules
    ]


def run_design(design: str, snapshot: Snapshot, rules: Sequence[Capability]) -> tuple[list[ComparisonResult], int]:
    """Return the result of each of `rules` and the number of model calls, including the controls."""
    results, call_count = [], 0
    for subjects in [[rule] for rule in rules] if design == "separate" else [rules]:
        replayer = Replayer(snapshot.tree, snapshot.config, ReplaySettings(fresh=True, uses_masks=design == "masked"))
        results += replayer.run_comparisons(
            [*plan_guard_comparisons(item, rules, snapshot.config.agents) for item in subjects]
        )
        call_count += replayer.budget.runs
    return results, call_count


def format_result(result: ComparisonResult) -> str:
    counts = ", ".join(f"{arm.passes}/{arm.trials}" for arm in (result.with_arm, result.without_arm))
    return f"{result.verdict} ({counts})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shared_trials", description=__doc__)
    parser.add_argument("--agent", default="local:HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--trials", type=int, default=60, help="policy.trials")
    parser.add_argument("--max-runs", type=int, default=5000, help="policy.max_runs")
    parser.add_argument("--designs", nargs="+", choices=_DESIGNS, default=_DESIGNS)
    options = parser.parse_args()
    rules, columns = create_rules(), []
    with create_temporary_project(
        options.agent, {"trials": options.trials, "max_runs": options.max_runs}, None
    ) as snapshot:
        for design in options.designs:
            started = time.process_time()
            results, call_count = run_design(design, snapshot, rules)
            columns.append(
                [design, "---", *map(format_result, results), str(call_count), f"{time.process_time() - started:.0f}"]
            )
    names = ["Rule", "---", *(rule.id for rule in rules), "Model calls", "CPU seconds"]
    for row in zip(names, *columns, strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
