"""Count the model calls of `capkit audit --apply` and `capkit gate` on planted libraries.

Run: python -m benchmarks.audit [SCENARIO...] [--seeds N]. The installed command talks to a scripted model on loopback.
"""

import argparse
import json
import os
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.stopwatch import CAPKIT
from tests.support.api_stub import ApiStub, HttpReply, RecordedRequest
from tests.support.audit_simulation import count_audit_errors, plan_error_rules
from tests.support.planted import (
    PlantedRule,
    SimulatedModel,
    plan_noisy_rules,
    plan_rules,
    plan_sixty_rules,
    plant_rules,
)
from tests.support.project import Project

# At its list price, this many input tokens of this model cost $0.10.
PRICED_MODEL, PRICED_TOKENS = "gpt-4o", 40_000
MAX_COMMANDS = 5


class Scenario(NamedTuple):
    rules: Sequence[PlantedRule]
    task_count: int
    is_imported: bool = False
    is_priced: bool = False


LARGE_LIBRARY = plan_rules("useful", 75, 0.95, 0.3) + plan_rules("dead", 75, 0.97, 0.97)
SCENARIOS = {
    "sixty": Scenario(plan_sixty_rules(), 3),
    "noisy": Scenario(plan_noisy_rules(), 2, is_imported=True),
    "noisy-admitted": Scenario(plan_noisy_rules(), 2),
    "weaker": Scenario(plan_noisy_rules((0.85, 0.45), 0.15, 0.99), 4, is_imported=True),
    "flakier": Scenario(plan_noisy_rules((0.9, 0.1), 0.5, 0.95), 1, is_imported=True),
    "capped": Scenario(LARGE_LIBRARY, 5, is_priced=True),
    "capped-separate": Scenario(LARGE_LIBRARY, 150, is_priced=True),
}


def run_scenario(scenario: Scenario, seed: int, directory: Path) -> None:
    """Audit and gate on a new branch, merge it, and repeat while a cap stops the audit. Print a line for each round."""
    model, lock = SimulatedModel(f"openai:{PRICED_MODEL}", seed), threading.Lock()
    usage = {"prompt_tokens": PRICED_TOKENS if scenario.is_priced else 100, "completion_tokens": 0}

    def build_reply(request: RecordedRequest) -> HttpReply:
        with lock:
            answer = model.answer(request.system, request.prompt) or "I do not know."
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        return HttpReply(200, {"model": PRICED_MODEL, "choices": [choice], "usage": usage})

    def count_calls(*arguments: str) -> tuple[int, subprocess.CompletedProcess[str]]:
        before = len(stub.requests)
        result = subprocess.run(
            [CAPKIT, *arguments], cwd=directory, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert result.returncode in (0, 1, 3) and "Traceback" not in result.stderr, result.stdout + result.stderr
        return len(stub.requests) - before, result

    with ApiStub(build_reply) as stub:
        os.environ.update(stub.variables)
        project = Project.create(directory)
        project.run_capkit("init", "--agent", model.spec, "--no-hooks", status=0)
        rules = plant_rules(project, model, scenario.rules, scenario.task_count, imported=scenario.is_imported)
        for number in range(MAX_COMMANDS):
            project.run_git("switch", "-qc", f"audit-{number}")
            audit_calls, audit = count_calls("audit", "--apply", "--json")
            gate_calls, gate = count_calls("gate", "--base", "main")
            states = project.get_states()
            retired = Counter(rule.name.partition("-")[0] for name, rule in rules.items() if states[name] == "retired")
            print(
                f"  seed {seed}: {audit_calls} + {gate_calls} = {audit_calls + gate_calls} calls,"
                f" gate exit {gate.returncode}, retired {dict(retired)},"
                f" not reached {len(json.loads(audit.stdout)['not_reached'])}",
                flush=True,
            )
            if audit.returncode != 3 or gate.returncode:
                print(gate.stdout[-1000:] if gate.returncode else "", end="")
                return
            project.run_git("branch", "-f", "main")


def print_error_rates(seed_count: int, directory: Path) -> None:
    model, project = SimulatedModel(), Project.create(directory)
    project.run_capkit("init", "--agent", model.spec, "--no-hooks", status=0)
    plant_rules(project, model, plan_error_rules(), 1)
    wrong, totals = count_audit_errors(project, model, range(seed_count))
    for (kind, result), total in totals.items():
        print(f"{kind}, {result}: {wrong[kind, result]} of {total} ({wrong[kind, result] / total:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit", description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--errors", action="store_true", help="measure the error rates instead, in this process")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        Path(home, ".gitconfig").write_text("[user]\nname = Maintainer\nemail = maintainer@example.com\n")
        path = os.environ["PATH"]
        os.environ.clear()
        os.environ.update(HOME=home, PATH=path, LANG="C.UTF-8", GIT_CONFIG_NOSYSTEM="1")
        if options.errors:
            print_error_rates(options.seeds, Path(home, "errors"))
            return
        for name in options.scenarios or SCENARIOS:
            print(name, flush=True)
            for seed in range(options.seeds):
                run_scenario(SCENARIOS[name], seed, Path(home, f"{name}-{seed}"))


if __name__ == "__main__":
    main()
