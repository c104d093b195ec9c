from collections import Counter
from dataclasses import replace
from decimal import Decimal

import pytest

from capkit.replay.comparison import Comparison, combine_verdicts, count_distinct_runs
from tests.support.simulation import (
    SUBJECT,
    BernoulliAgent,
    LibraryAgent,
    Simulator,
    make_guard,
    make_rule,
    plan_library_comparisons,
    plan_neighbour_comparisons,
)


@pytest.fixture
def simulate(git_repository):
    return Simulator(git_repository.repo)


def build_guards(count, question="gain", owner="subject"):
    return [Comparison(SUBJECT, make_guard(f"g{n}", owner), BernoulliAgent.spec, (), question) for n in range(count)]


@pytest.mark.parametrize(("rates", "wrong"), [((0.5, 0.5), ("helps", "harms")), ((0.65, 0.35), ("no-effect",))])
def test_replay_out_of_order_trials_keep_error_rates(simulate, rates, wrong):
    agent, comparisons = BernoulliAgent(lambda _: rates), build_guards(200)
    # Five guards at a time, so that each has several trials under way.
    batches = (simulate(agent, comparisons[start : start + 5]) for start in range(0, 200, 5))
    verdicts = Counter(result.verdict for results in batches for result in results)

    assert simulate.executor.max_concurrency == 16
    assert simulate.executor.overtakings > 1000
    # 16 of 200 is what a true rate of 5% stays within, 97 times in 100.
    assert all(verdicts[verdict] <= 16 for verdict in wrong), verdicts


@pytest.mark.parametrize("count", [1, 20])
def test_replay_parallel_equals_serial(simulate, count):
    agents = {jobs: BernoulliAgent(lambda _: (0.7, 0.5)) for jobs in (1, 16)}
    one, many = (simulate(agent, build_guards(count), jobs) for jobs, agent in agents.items())

    assert [(r.verdict, r.with_arm, r.without_arm) for r in one] == [
        (r.verdict, r.with_arm, r.without_arm) for r in many
    ]
    assert agents[16].calls == agents[1].calls == 2 + sum(result.runs for result in many)


def test_neighbours_noisy_guards_rarely_report_harm(simulate):
    agent = BernoulliAgent(lambda prompt: (0.5 + len(prompt) % 5 / 10,) * 2)
    rounds = [simulate(agent, build_guards(50, "neighbour", f"round{n}"), neighbour_runs=600) for n in range(20)]

    assert sum(any(result.verdict == "harms" for result in results) for results in rounds) <= 1
    assert all(sum(result.runs for result in results) <= 600 for results in rounds)


@pytest.mark.parametrize("usual", [1, 0.9])
def test_neighbours_single_regression_is_detected(simulate, usual):
    agent = BernoulliAgent(lambda prompt: (0, 1) if prompt.endswith("g49") else (usual, usual))
    *others, broken = simulate(agent, build_guards(50, "neighbour", "other"))

    assert broken.verdict == "harms"
    assert "harms" not in {result.verdict for result in others}
    assert usual < 1 or {(result.verdict, result.runs) for result in others} == {("no-effect", 5)}


@pytest.mark.parametrize(("budget", "screened", "sampled"), [(0, 0, 0), (8, 0, 6), (24, 2, 8)])
def test_neighbours_over_budget_are_inconclusive(simulate, budget, screened, sampled):
    results = simulate(BernoulliAgent(lambda _: (1, 1)), build_guards(10, "neighbour", "other"), neighbour_runs=budget)

    expected = [("no-effect", 5)] * screened + [("inconclusive", 1)] * sampled
    expected += [("inconclusive", 0)] * (10 - len(expected))
    assert [(result.verdict, result.runs) for result in results] == expected


def test_neighbours_exhausted_budget_is_inconclusive(simulate):
    (result,) = simulate(BernoulliAgent(lambda _: (0, 1)), build_guards(1, "neighbour", "other"), neighbour_runs=7)

    assert (result.verdict, result.failure_kind, result.with_arm.trials) == ("inconclusive", "budget", 5)


@pytest.mark.parametrize("jobs", [1, 16])
def test_run_cap_finishes_earlier_verdicts_first(simulate, jobs):
    agent = BernoulliAgent(lambda _: (1, 1))
    results = simulate(agent, build_guards(5), jobs, max_runs=45)

    assert agent.calls == 45
    assert [(result.verdict, result.cause) for result in results] == [("no-effect", "")] * 2 + [
        ("inconclusive", "the cap of 45 runs was reached")
    ] * 3


def test_cost_cap_applies_after_cheap_canary(simulate):
    agent = BernoulliAgent(lambda _: (1, 1), cost=Decimal(1))
    results = simulate(agent, build_guards(5), max_cost=Decimal("4.5"))

    assert agent.calls == 2 + 4
    assert {result.cause for result in results} == {"the cap of $4.5 was reached"}


def test_replay_fixed_trials_use_all_jobs(simulate):
    (result,) = simulate(BernoulliAgent(lambda _: (0.5, 0.1)), build_guards(1), trials=150)

    assert (result.verdict, result.runs, simulate.executor.max_concurrency) == ("helps", 300, 16)


def test_margin_contract_can_only_lower_it(simulate):
    def runs(margin):
        subject = replace(SUBJECT, contract={"goal": "Be simulated", "margin": margin})
        return simulate(BernoulliAgent(lambda _: (1, 1)), [replace(build_guards(1)[0], subject=subject)])[0].runs

    assert runs(0.9) == runs(0.3) < runs(0.15)


def create_planted_agent(useful, dead, seed=0, *, noise=0):
    def get_rates(_, loaded):
        return {name: 1 - noise if name in loaded else 6 * noise for name in useful} | dict.fromkeys(dead, 1 - noise)

    return LibraryAgent(get_rates, seed=seed)


USEFUL, DEAD = [f"useful{index}" for index in range(6)], [f"dead{index}" for index in range(6)]


@pytest.mark.parametrize(("uses_masks", "max_calls"), [(False, 2 + 10 + 6 * 3 + 6 * 10), (True, 40)])
def test_replay_rules_on_one_task_share_runs_and_canary(simulate, uses_masks, max_calls):
    agent, rules = create_planted_agent(USEFUL, DEAD), [*map(make_rule, USEFUL + DEAD)]

    results = simulate(agent, plan_library_comparisons(rules), uses_masks=uses_masks)

    assert [result.verdict for result in results] == ["helps"] * 6 + ["no-effect"] * 6
    assert {result.masked_count for result in results} == {12 if uses_masks else 0}
    assert 2 + count_distinct_runs(results) <= agent.calls <= max_calls


@pytest.mark.parametrize("uses_masks", [False, True])
@pytest.mark.parametrize("max_runs", [70, 10**6])
def test_replay_shared_runs_parallel_equals_serial(simulate, uses_masks, max_runs):
    comparisons = plan_library_comparisons([*map(make_rule, USEFUL[:3] + DEAD[:3])])

    def list_decided(jobs):
        agent = create_planted_agent(USEFUL, DEAD, noise=0.05)
        results = simulate(agent, comparisons, jobs, uses_masks=uses_masks, max_runs=max_runs)
        return [(item.verdict, item.with_arm, item.without_arm) for item in results if item.failure_kind != "cap"]

    assert list_decided(1) == list_decided(16) != []


def test_masks_interfering_rules_get_verdicts_of_whole_library(simulate):
    def get_rates(_, loaded):
        duplicated = bool({"first", "second"} & loaded)
        return {
            "first": duplicated,
            "second": duplicated,
            "decider": "decider" in loaded,
            "follower": "decider" in loaded,
            "spoiled": "spoiled" in loaded and "decider" not in loaded,
            "plain": "plain" in loaded,
        }

    comparisons = plan_library_comparisons([*map(make_rule, get_rates("", set()))])
    masked, separate = (simulate(LibraryAgent(get_rates), comparisons, uses_masks=flag) for flag in (True, False))

    assert [result.verdict for result in masked] == [result.verdict for result in separate]
    assert [result.comparison.subject.id for result in masked if result.masked_count] == ["decider", "plain"]


def test_run_cap_each_rerun_decides_more_rules(simulate):
    names = [f"dead{index}" for index in range(20)]
    comparisons = plan_library_comparisons([*map(make_rule, names)])

    reruns = [simulate(create_planted_agent((), names), comparisons, fresh=False, max_runs=52) for _ in range(3)]

    assert [sum(result.verdict == "no-effect" for result in results) for results in reruns] == [4, 9, 14]


def test_neighbours_on_one_task_share_their_screen(simulate):
    agent = create_planted_agent(USEFUL, DEAD)

    results = simulate(agent, plan_neighbour_comparisons(make_rule("new"), [*map(make_rule, USEFUL + DEAD)]))

    assert ({result.verdict for result in results}, agent.calls) == ({"no-effect"}, 2 + 5)


def test_neighbours_halved_pass_rate_is_detected(simulate):
    comparisons = plan_neighbour_comparisons(make_rule("new"), [*map(make_rule, DEAD)])

    def get_rates(_, loaded):
        return dict.fromkeys(DEAD, 1) | {DEAD[-1]: 0.5 if "new" in loaded else 1}

    verdicts = [simulate(LibraryAgent(get_rates, seed=seed), comparisons)[-1].verdict for seed in range(20)]

    # The exact rate is 96.3%, which gives at least 17 of 20 for 99% of seeds.
    assert verdicts.count("harms") >= 17


def test_neighbours_beyond_full_screen_total_regression_is_detected(simulate):
    agent = BernoulliAgent(lambda prompt: (0, 1) if prompt.endswith("g24") else (1, 1))

    results = simulate(agent, build_guards(25, "neighbour", "other"), neighbour_runs=60)

    assert results[-1].verdict == "harms"
    assert agent.calls <= 2 + 60


@pytest.mark.parametrize(
    ("with_rate", "without_rate", "with_tokens", "verdict", "min_count"),
    [
        (1, 1, 500, "cheaper", 10),
        (1, 1, 1000, "no-effect", 9),
        (0.75, 1, 500, "no-effect", 6),
        (0, 0, 500, "no-effect", 10),
    ],
)
def test_cheaper_needs_lower_cost_and_no_worse_pass_rate(
    simulate, with_rate, without_rate, with_tokens, verdict, min_count
):
    def create_agent(seed):
        return LibraryAgent(
            lambda _, loaded: {"rule": with_rate if loaded else without_rate},
            lambda loaded: with_tokens if loaded else 1000,
            seed,
        )

    verdicts = Counter(
        simulate(create_agent(seed), plan_library_comparisons([make_rule("rule")]))[0].verdict for seed in range(10)
    )

    assert verdicts[verdict] >= min_count
    assert verdict == "cheaper" or verdicts["cheaper"] <= 1


@pytest.mark.parametrize(
    ("gains", "verdict", "calls"),
    [((1, 1, 1, 1, 1, 1), "helps", 24), ((1, 1, 1, 0, 0, 0), "helps", 36), ((0, 0, 0, 0, 0, 0), "no-effect", 36)],
)
def test_pooled_verdict_covers_all_tasks(simulate, gains, verdict, calls):
    rule = make_rule("rule", [str(index) for index in range(6)], verdict="pooled")
    agent = LibraryAgent(lambda prompt, loaded: {"rule": bool(loaded) or not gains[int(prompt)]})

    results = simulate(agent, plan_library_comparisons([rule]))

    assert (combine_verdicts(results), agent.calls - 2) == (verdict, calls)
    assert {result.pooled_guards for result in results} == {tuple(f"rule/{index}" for index in range(6))}
    assert results[0].interval[0] <= sum(gains) / 6 <= results[0].interval[1]


def test_pooled_verdict_guards_of_different_sentences_are_judged_apart(simulate):
    rule = make_rule("rule", ("useful", "dead"), verdict="pooled")
    rule = replace(rule, guards=tuple(replace(guard, covers=(guard.name,)) for guard in rule.guards))
    agent = LibraryAgent(lambda prompt, loaded: {"rule": bool(loaded) or prompt == "dead"})

    assert [result.verdict for result in simulate(agent, plan_library_comparisons([rule]))] == ["helps", "no-effect"]
