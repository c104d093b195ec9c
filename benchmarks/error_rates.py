"""Measure the rates of verdicts on seeded agents, through the real scheduler and with answers out of order.

python -m benchmarks.error_rates [--seeds N]
"""

import argparse
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from capkit.bench.scenario import create_temporary_project
from capkit.replay.comparison import Comparison
from tests.support.simulation import (
    LibraryAgent,
    Simulator,
    make_rule,
    plan_library_comparisons,
    plan_neighbour_comparisons,
)

_VERDICTS = ("helps", "cheaper", "harms", "no-effect", "inconclusive")
_NAMES = [f"rule{index}" for index in range(8)]


class Scenario(NamedTuple):
    title: str
    comparisons: Sequence[Comparison]
    rates: Callable[[str, set[str]], Mapping[str, float]]
    # The verdicts of this many comparisons, from the first, are counted.
    counted: int = 1
    tokens: Callable[[set[str]], float] | None = None
    uses_masks: bool = False


def list_scenarios(seed: int) -> list[Scenario]:
    # The prompt seeds the masks.
    rules = [make_rule(name, [f"task {seed}"]) for name in _NAMES]
    shared, single = plan_library_comparisons(rules), plan_library_comparisons(rules[:1])
    pooled = plan_library_comparisons([make_rule("rule0", "abcd", verdict="pooled")])
    neighbours = plan_neighbour_comparisons(make_rule("new"), rules)

    def compute_halved_tokens(loaded: set[str]) -> float:
        return 500 if loaded else 1000

    def create_masked(title: str, counted: int, get_rate: Callable[[str, set[str]], float]) -> Scenario:
        return Scenario(
            title, shared, lambda _, loaded: {name: get_rate(name, loaded) for name in _NAMES}, counted, uses_masks=True
        )

    return [
        create_masked("Masks, 8 rules: 95%, 30%", 8, lambda name, loaded: 0.95 if name in loaded else 0.3),
        create_masked("Masks: 50%, 50%", 8, lambda *_: 0.5),
        create_masked(
            "Masks: another rule decides the check", 7, lambda _, loaded: 0.95 if "rule7" in loaded else 0.05
        ),
        create_masked(
            "Masks: the rule has a duplicate", 2, lambda _, loaded: 0.95 if {"rule0", "rule1"} & loaded else 0.05
        ),
        Scenario("95%, 95%, half the tokens", single, lambda *_: {"rule0": 0.95}, tokens=compute_halved_tokens),
        Scenario("95%, 95%, the same tokens", single, lambda *_: {"rule0": 0.95}, tokens=lambda _: 1000),
        Scenario(
            "80%, 100%, half the tokens",
            single,
            lambda _, loaded: {"rule0": 0.8 if loaded else 1},
            tokens=compute_halved_tokens,
        ),
        Scenario("Pooled, 4 tasks: 65%, 35%", pooled, lambda _, loaded: {"rule0": 0.65 if loaded else 0.35}),
        Scenario(
            "Pooled: no gain, at 20% to 80%", pooled, lambda prompt, _: {"rule0": 0.2 + 0.2 * "abcd".index(prompt)}
        ),
        Scenario(
            "One of 8 neighbours: 47.5%, 95%",
            neighbours,
            lambda _, loaded: dict.fromkeys(_NAMES, 0.95) | {"rule0": 0.475 if "new" in loaded else 0.95},
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.error_rates", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seed_count = parser.parse_args().seeds
    print(f"| Case: pass rates with, without | {' | '.join(_VERDICTS)} | Mean calls |")
    print(f"|---{'|--:' * (len(_VERDICTS) + 1)}|")
    with create_temporary_project(LibraryAgent.spec, {}, None) as snapshot:
        simulate = Simulator(snapshot.repo)
        for scenarios in zip(*map(list_scenarios, range(seed_count)), strict=True):
            verdicts, call_count = Counter[str](), 0
            for seed, scenario in enumerate(scenarios):
                agent = LibraryAgent(scenario.rates, scenario.tokens, seed)
                results = simulate(agent, scenario.comparisons, uses_masks=scenario.uses_masks)
                verdicts.update(result.verdict for result in results[: scenario.counted])
                call_count += agent.calls
            shares = " | ".join(f"{verdicts[verdict] / verdicts.total():.1%}" for verdict in _VERDICTS)
            print(f"| {scenarios[0].title} | {shares} | {call_count / seed_count:.0f} |", flush=True)


if __name__ == "__main__":
    main()
