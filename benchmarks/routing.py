"""Routing accuracy beside plain BM25.

python benchmarks/routing.py CORPUS [--half tune]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from operator import attrgetter
from pathlib import Path

import bm25s
import numpy as np
import Stemmer
from routing_cases import MARKETING, list_everyday_cases, list_skill_cases, read_skills

from capkit.git.repository import Repository
from capkit.routing.eligibility import RouteRequest, RoutingCatalog
from capkit.routing.router import Router
from capkit.state.snapshot import Snapshot
from capkit.storage import write_atomically


class Bm25:
    """bm25s with its defaults, English stop words and the stemmer that capkit uses."""

    def __init__(self, skills, include_body):
        self.names = [skill.name for skill in skills]
        self.stemmer = Stemmer.Stemmer("english")
        self.index = bm25s.BM25()
        texts = [f"{skill.name} {skill.description} {skill.text if include_body else ''}" for skill in skills]
        self.index.index(self.tokenize_texts(texts), show_progress=False)

    def tokenize_texts(self, texts):
        return bm25s.tokenize(texts, stemmer=self.stemmer, return_ids=False, show_progress=False)

    def find_best(self, task):
        scores = self.index.get_scores(self.tokenize_texts([task])[0])
        return self.names[scores.argmax()], float(scores.max())

    def create_selector(self, threshold):
        return lambda task: [name for name, score in [self.find_best(task)] if score > threshold]


def create_capkit_selector(capabilities):
    router = Router(RoutingCatalog({capability.id: capability for capability in capabilities}))
    return lambda task: list(router.route(RouteRequest(task)).chosen)


def _import_skills(root, skills):
    """The capabilities that `capkit import` makes of the skills."""
    for skill in skills:
        write_atomically(root / ".agents" / "skills" / skill.name / "SKILL.md", skill.file.read_bytes())
    _run_capkit(root, "import")
    return Snapshot.from_working_tree(Repository.discover(root)).built


def measure_accuracy(root, corpus, half):
    skills = read_skills(corpus)
    others = [skill for skill in skills if MARKETING not in skill.file.parts]
    library = _import_skills(root, skills)
    marketing = {skill.name for skill in skills} - {skill.name for skill in others}
    cases = [case for case in list_skill_cases(corpus) if case.half == half]
    everyday = [case.task for case in list_everyday_cases() if case.half == half]
    print(f"{len(skills)} skills; {len(cases)} tasks with a skill and {len(everyday)} unrelated ones, {half} half\n")
    print("| Router | Right | Wrong | None | Further picks | Unrelated: selects | Skill absent: selects |")
    print("|---" * 7 + "|")

    def print_row(title, choose, choose_without):
        picks = [(choose(case.task), case.expected) for case in cases]
        right = sum(chosen[:1] == [expected] for chosen, expected in picks)
        none = sum(not chosen for chosen, _ in picks)
        further = sum(len(chosen) > 1 for chosen, _ in picks)
        shares = [f"{count / len(cases):.0%}" for count in (right, len(cases) - right - none, none, further)]
        unrelated = sum(bool(choose(task)) for task in everyday)
        absent = sum(bool(choose_without(case.task)) for case in cases) / len(cases)
        print(f"| {title} | {' | '.join(shares)} | {unrelated} of {len(everyday)} | {absent:.0%} |")

    print_row(
        "capkit",
        create_capkit_selector(library),
        create_capkit_selector(capability for capability in library if capability.id not in marketing),
    )
    tuning = [case for case in list_skill_cases(corpus) if case.half == "tune"]
    for title, include_body in (("BM25 on name and description", False), ("BM25 on the whole skill", True)):
        full, without = Bm25(skills, include_body), Bm25(others, include_body)
        print_row(title, full.create_selector(0), without.create_selector(0))
        threshold = _compute_threshold(full, tuning)
        print_row(f"{title}, with a threshold", full.create_selector(threshold), without.create_selector(threshold))
    router = Router(RoutingCatalog({capability.id: capability for capability in library}))
    first = sum(max(router.explain(RouteRequest(task)), key=attrgetter("score")).id == name for task, name, _ in cases)
    ambiguous_count = sum(bool(router.route(RouteRequest(case.task)).ambiguous) for case in cases)
    print(f"\ncapkit scores the right skill highest for {first / len(cases):.0%} of the tasks")
    print(f"capkit reports rivals for {ambiguous_count / len(cases):.0%}")


def _compute_threshold(bm25, tuning):
    """The score that 95% of its right answers on the tune half reach."""
    scores = [score for case in tuning for name, score in [bm25.find_best(case.task)] if name == case.expected]
    return float(np.percentile(scores, 5))


def _run_capkit(root, *arguments):
    subprocess.run([sys.executable, "-m", "capkit", *arguments], cwd=root, check=True, stdout=subprocess.DEVNULL)


def _create_project(temporary_directory):
    os.environ |= {
        "HOME": temporary_directory,
        "XDG_CONFIG_HOME": temporary_directory,
        "XDG_DATA_HOME": temporary_directory,
    }
    root = Path(temporary_directory, "project")
    root.mkdir()
    for command in ("init -q", "config user.name Maintainer", "config user.email maintainer@example.com"):
        subprocess.run(["git", *command.split()], cwd=root, check=True)
    _run_capkit(root, "init", "--no-hooks")
    return root


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a directory with skills/ and evals/")
    parser.add_argument("--half", choices=["tune", "test"], default="test")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measure_accuracy(_create_project(directory), arguments.corpus, arguments.half)
