"""Agents with seeded pass probabilities, run through the real scheduler."""

import random
import re
from collections import Counter
from concurrent.futures import Executor, Future
from dataclasses import replace
from unittest import mock

from capkit.agents.protocol import Attempt
from capkit.git.tree import read_head_tree
from capkit.library.capability import Capability, Check, Guard
from capkit.library.config import Config, Policy
from capkit.replay.comparison import ReplaySettings, plan_guard_comparisons
from capkit.replay.runner import Replayer
from capkit.transcripts.events import Usage

SUBJECT = Capability("subject", "digest", {"goal": "Be simulated"}, "The subject is here.\n")


def make_guard(name, owner="subject"):
    return Guard(owner, name, "", f"{owner}/{name}", f"{owner}/{name}", (Check("contains", "pass"),))


class BernoulliAgent:
    """`rates(prompt)` gives the chance of a pass with the subject and without it."""

    spec, opens_files, jobs = "openai:coins", False, 16

    def __init__(self, rates, cost=None):
        self.rates, self.cost = rates, cost
        self.calls = 0
        self._generators = {}

    def get_identity(self):
        return self.spec

    def run_attempt(self, task):
        self.calls += 1
        if "codename" in task.prompt:
            return Attempt(task.instructions, 0, cost=self.cost and self.cost / 100)
        without = SUBJECT.text.strip() not in task.instructions
        if (task.prompt, without) not in self._generators:
            self._generators[task.prompt, without] = random.Random(f"{task.prompt} {without}")
        passed = self._generators[task.prompt, without].random() < self.rates(task.prompt)[without]
        return Attempt("pass" if passed else "fail", 0, cost=self.cost)

    def cancel(self):
        pass


def make_rule(name, tasks=("task",), **contract):
    """Return a rule with a guard on each of `tasks`, which `LibraryAgent` passes or fails."""
    checks = (Check("contains", f"pass:{name};"),)
    guards = tuple(Guard(name, task, f"{task}.yaml", f"{name}/{task}", task, checks) for task in tasks)
    return Capability(name, name, {"goal": name, **contract}, f"Rule <{name}>.\n", guards)


def plan_library_comparisons(rules):
    return [*plan_guard_comparisons(rule, rules, [LibraryAgent.spec]) for rule in rules]


def plan_neighbour_comparisons(subject, neighbours):
    return [replace(item, subject=subject, question="neighbour") for item in plan_library_comparisons(neighbours)]


class LibraryAgent(BernoulliAgent):
    """`rates(prompt, loaded)` gives each rule's chance of a pass, from the names of the rules that are loaded.

    `tokens(loaded)` gives the median of the output tokens, which are log-normal. An answer depends only on `seed`,
    the input, and how often that input was sent before.
    """

    def __init__(self, rates, tokens=None, seed=0):
        super().__init__(rates)
        self.tokens, self.seed, self._input_counts = tokens, seed, Counter()

    def run_attempt(self, task):
        self.calls += 1
        if "codename" in task.prompt:
            return Attempt(task.instructions, 0)
        names = re.findall(r"Rule <(.+?)>", task.instructions)
        self._input_counts[key := f"{self.seed} {task.prompt} {names}"] += 1
        generator = random.Random(f"{key} {self._input_counts[key]}")
        rates = self.rates(task.prompt, set(names))
        answer = "".join(f"pass:{name};" for name, rate in rates.items() if generator.random() < rate)
        usage = self.tokens and Usage(output=round(self.tokens(set(names)) * generator.lognormvariate(0, 0.3)))
        return Attempt(answer or "fail", 0, usage=usage)


class Simulator:
    """Runs comparisons in `repo` through the real scheduler, with answers out of order."""

    def __init__(self, repo):
        self.executor, self._tree = OutOfOrderExecutor(), read_head_tree(repo)

    def __call__(self, agent, comparisons, jobs=16, trials=None, *, uses_masks=False, fresh=True, **policy):
        config = Config((agent.spec,), policy=Policy(**{"max_runs": 10**6, "max_cost": 10**6} | policy))
        settings = ReplaySettings(jobs=jobs, trials=trials, fresh=fresh, uses_masks=uses_masks)
        with (
            mock.patch("capkit.replay.agent_pool.create_agent", lambda *_, **__: agent),
            mock.patch("capkit.replay.scheduler._wait_for_next", self.executor.answer_one),
        ):
            return Replayer(self._tree, config, settings, executor=self.executor).run_comparisons(comparisons)


class OutOfOrderExecutor(Executor):
    """Completes jobs in random order but passing trials first, so that early results are a biased sample."""

    def __init__(self):
        self.max_concurrency = self.overtakings = 0
        self._pending, self._random = [], random.Random(0)

    def submit(self, run, job):
        self._pending.append((Future(), job, run(job)))
        self.max_concurrency = max(self.max_concurrency, len(self._pending))
        return self._pending[-1][0]

    def answer_one(self, finished):
        passes = [index for index, (*_, trial) in enumerate(self._pending) if trial.answer.startswith("pass")]
        index = self._random.choice(passes or range(len(self._pending)))
        future, job, trial = self._pending.pop(index)
        self.overtakings += any(
            earlier.instructions == job.instructions and earlier.prompt == job.prompt
            for _, earlier, _ in self._pending[:index]
        )
        future.set_result(trial)
        return finished.get()
