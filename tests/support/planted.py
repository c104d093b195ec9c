"""A library whose right audit is known, and a simulated model to audit it with.

A guard asks "Task KEY" and expects "done". Whether the model manages depends on the lines in its instructions:
  teaches KEY    it passes        spoils KEY    it fails, whatever else it is told
Otherwise it passes at `rates[KEY]`, which is never unless that is set.

A shared task "Task NAME" attempts every key in `task_keys[NAME]` at once, and answers "did-KEY." for each that passes.
A taught key passes at `taught_rates[KEY]`, or always.
"""

import random
import re
from typing import NamedTuple

from capkit.agents.protocol import AgentError, Attempt
from capkit.recording.writer import PendingEntry, get_capability_blobs, get_capability_deletions, record_decisions

SPEC = "openai:simulated"


class SimulatedModel:
    opens_files, jobs = False, 1

    def __init__(self, spec=SPEC, seed=0):
        self.spec, self.name, self.rates, self.calls = spec, "model-1", {}, 0
        self.task_keys, self.taught_rates = {}, {}
        self.down = self.deaf = False
        self.random = random.Random(seed)

    def answer(self, instructions, prompt):
        self.calls += 1
        if "codename" in prompt:
            return "" if self.deaf else " ".join(re.findall(r"codename is \w+", instructions))
        key = prompt.split()[-1]
        if key in self.task_keys:
            return " ".join(
                ["Report:", *(f"did-{item}." for item in self.task_keys[key] if self.passes(instructions, item))]
            )
        return "done" if self.passes(instructions, key) else "failed"

    def passes(self, instructions, key):
        rate = self.taught_rates.get(key, 1) if f"teaches {key}." in instructions else self.rates.get(key, 0)
        return f"spoils {key}." not in instructions and self.random.random() < rate

    def run_attempt(self, task):
        if self.down:
            raise AgentError("the model is down", "wait", retry=True)
        return Attempt(self.answer(task.instructions, task.prompt), 0, model=self.name)

    def get_identity(self):
        return self.spec

    def cancel(self):
        pass


def write_guard(project, name, key, *, guard="main", extra=""):
    project.write(
        f"capabilities/{name}/guards/{guard}.yaml", f"prompt: Task {key}\nexpect:\n  - contains: done\n{extra}"
    )


def write_rule(project, name, text, *keys, contract="", covers=None):
    project.write_rule(name, text, contract=contract)
    for number, key in enumerate(keys):
        extra = f"covers: {covers}\n" if covers else ""
        write_guard(project, name, key, guard=f"guard-{number}" if number else "main", extra=extra)


def admit_all(project):
    """Record an admission for every candidate, without a replay."""
    snapshot = project.snapshot()
    subjects = [snapshot.get_capability(name) for name, state in snapshot.states.items() if state == "candidate"]
    body = {"operation": "admit", "receipts": [], "results": []}
    decisions = [
        PendingEntry(
            f"Admit {item.id}", body | {"capability": item.id, "digest": item.digest}, get_capability_blobs(item)
        )
        for item in subjects
    ]
    record_decisions(project.repo, decisions, commit=True)


def forge_audit_retirement(project, *names):
    """Record audit retirements of `names` with no results."""
    snapshot = project.snapshot()
    body = {"operation": "retire", "basis": "audit", "reason": "No effect", "results": []}
    subjects = map(snapshot.get_capability, names)
    decisions = [
        PendingEntry("Retire", body | {"capability": item.id, "digest": item.digest}, get_capability_deletions(item))
        for item in subjects
    ]
    record_decisions(project.repo, decisions, commit=True)


def create_sixty_rules(project, model):
    for number in range(20):
        write_rule(project, f"useful-{number}", f"This teaches u{number}.", f"u{number}")
        model.rates[f"u{number}"] = 0.1 * (number % 3)
    for number in range(16):
        write_rule(project, f"dead-{number}", f"This teaches d{number}.", f"d{number}")
        model.rates[f"d{number}"] = 1
    for number in range(6):
        write_rule(project, f"harmful-{number}", f"This spoils h{number}.", f"h{number}")
        write_rule(
            project, f"commitment-{number}", f"We chose c{number}.", f"c{number}", contract="retention: commitment\n"
        )
        model.rates |= {f"h{number}": 1, f"c{number}": 1}
        for variant in "ab":
            text = f"Twin {variant} teaches a{number}. It teaches b{number}."
            write_rule(project, f"twin-{number}-{variant}", text, f"{variant}{number}", covers="all")
    admit_all(project)


class PlantedRule(NamedTuple):
    """A rule with one guard, which checks `key` on a shared task. The first word of `name` is its kind."""

    name: str
    text: str
    key: str
    with_rate: float = 1
    without_rate: float = 0
    contract: str = ""


def plan_rules(kind, count, with_rate, without_rate):
    keys = (f"{kind}{number}" for number in range(count))
    return [PlantedRule(f"{kind}-{key}", f"Rule {key} teaches {key}.", key, with_rate, without_rate) for key in keys]


def plan_sixty_rules():
    rules = plan_rules("useful", 20, 1, 0) + plan_rules("dead", 16, 1, 1)
    for number in range(6):
        rules += [
            PlantedRule(f"harmful-{number}", f"Rule h{number} spoils h{number}.", f"h{number}", 1, 1),
            PlantedRule(f"commitment-{number}", f"We chose c{number}.", f"c{number}", 1, 1, "retention: commitment\n"),
            *(PlantedRule(f"twin-{number}-{side}", f"Twin {side} teaches t{number}.", f"t{number}") for side in "ab"),
        ]
    return rules


def plan_noisy_rules(useful=(0.95, 0.3), ignored=0.3, dead=0.97):
    return (
        plan_rules("useful", 16, *useful)
        + plan_rules("ignored", 8, ignored, ignored)
        + plan_rules("dead", 22, dead, dead)
    )


def plant_rules(project, model, rules, task_count, *, imported=False):
    """Write `rules` with their keys dealt to `task_count` tasks, and admit or import them. Return them by id."""
    if imported:
        project.write("AGENTS.md", "# Rules\n\n" + "".join(f"- {rule.text}\n" for rule in rules))
        project.commit()
        project.run_capkit("import", status=0)
        ids = {capability.text.strip().removeprefix("- "): capability.id for capability in project.snapshot().built}
    else:
        ids = {rule.text: rule.name for rule in rules}
        for rule in rules:
            project.write_rule(rule.name, rule.text, contract=rule.contract)
    tasks = {key: f"shared{index % task_count}" for index, key in enumerate(dict.fromkeys(rule.key for rule in rules))}
    for key, task in tasks.items():
        model.task_keys.setdefault(task, []).append(key)
    for rule in rules:
        model.taught_rates[rule.key], model.rates[rule.key] = rule.with_rate, rule.without_rate
        guard = f"prompt: Task {tasks[rule.key]}\nexpect:\n  - contains: did-{rule.key}.\n"
        project.write(f"capabilities/{ids[rule.text]}/guards/main.yaml", guard)
    if not imported:
        admit_all(project)
    return {ids[rule.text]: rule for rule in rules}
