"""The libraries and tasks on which the router is measured. Each task falls in the `tune` or the `test` half."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML, YAMLError

MARKETING = "coreyhaines31+marketingskills"

# Model-written, and unrelated to any skill.
EVERYDAY_TASKS = """
What is the capital of Mongolia?
Write a limerick about a cat who hates Mondays.
How long should I boil an egg for a runny yolk?
Plan a three-day walking trip in the Lake District with a dog.
Explain why the sky is blue to a six-year-old.
Translate "the train is late again" into Portuguese.
My sourdough starter smells of acetone. What should I change?
Who won the football World Cup in 1998?
Suggest a birthday present for a grandmother who likes gardening.
Prove that the square root of two is irrational.
What is the best way to get red wine out of a wool carpet?
Summarize the causes of the First World War in five sentences.
Help me write a toast for my sister's wedding.
Which chords are in the key of E flat major?
How do I fix a dripping kitchen tap?
Give me a stretching routine for a stiff lower back.
Why do leaves change colour in autumn?
Recommend three novels like The Name of the Rose.
Convert 350 degrees Fahrenheit to Celsius.
How often should I water a fiddle leaf fig?
I want to run my first marathon in October. How should I train?
What does the bishop do in chess?
Tell me a joke about penguins.
Make a shopping list for a vegetarian lasagne for six people.
How far away is the Andromeda galaxy?
My toddler will not sleep through the night. Any advice?
What is the difference between a crocodile and an alligator?
Teach me to knit a simple scarf.
Thanks, that looks good.
Carry on.
How do I change a flat bicycle tyre without levers?
Name the moons of Mars and who discovered them.
Write a haiku about the first snow.
Is it safe to freeze cooked rice, and for how long?
What should I pack for a week in Iceland in March?
Describe the plot of Hamlet in one paragraph.
How does a vaccine teach the immune system?
Find a rhyme for orange.
My car makes a grinding noise when I brake. What could it be?
Create a crossword clue for the word lighthouse.
""".strip().splitlines()


class Skill(NamedTuple):
    name: str
    description: str
    text: str
    file: Path


class Case(NamedTuple):
    task: str
    # None where nothing should be selected.
    expected: str | None
    half: str


def read_skills(corpus: Path) -> list[Skill]:
    """Those whose front matter can be read. Of two with one name, the one that has tasks is kept."""
    skills: dict[str, Skill] = {}
    for file in sorted((corpus / "skills").rglob("SKILL.md"), key=lambda file: (MARKETING not in file.parts, file)):
        try:
            _, front, text = file.read_text(encoding="utf-8-sig").split("---", 2)
            description = YAML(typ="safe").load(front)["description"]
        except ValueError, YAMLError, KeyError, TypeError:
            continue
        skills.setdefault(file.parent.name, Skill(file.parent.name, description, text, file))
    return list(skills.values())


def list_skill_cases(corpus: Path) -> list[Case]:
    """Split by skill, so that no skill of the test half had a task tuned on."""
    cases = []
    for file in sorted((corpus / "evals" / MARKETING).rglob("evals.json")):
        name = file.parents[1].name
        cases += [Case(item["prompt"], name, _assign_half(name)) for item in json.loads(file.read_bytes())["evals"]]
    return cases


def list_everyday_cases() -> list[Case]:
    return [Case(task, None, _assign_half(task)) for task in EVERYDAY_TASKS]


def _assign_half(key: str) -> str:
    return "test" if zlib.crc32(key.encode()) % 2 else "tune"
