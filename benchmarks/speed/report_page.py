"""The report's page in a browser, for 1,000 generated capabilities and 10,000 occurrences."""

import random
import shutil
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.speed.stopwatch import CAPKIT, print_header, print_row, run_program

ACTIONS = {
    "search": "search.value = 'word17 word4'; search.dispatchEvent(new Event('input'))",
    "clear the search": "search.value = ''; search.dispatchEvent(new Event('input'))",
    "sort": "document.querySelector('thead button').click()",
    "open a row": "document.querySelector('tbody th a').click()",
}


def generate_library(root: Path, size: int) -> None:
    generator = random.Random(8)
    for number in range(size):
        directory = root / "capabilities" / f"rule-{number}"
        (directory / "guards").mkdir(parents=True)
        text = " ".join(f"word{generator.randrange(2000)}" for _ in range(80))
        edge = f"composes_with: [rule-{number - 1}]\n" if number % 10 == 1 else ""
        (directory / "CAPABILITY.md").write_text(f"---\ngoal: Follow rule {number}\n{edge}---\n{text}\n")
        (directory / "guards" / "main.yaml").write_text(f"prompt: What is rule {number}?\nexpect: [contains: word]\n")
    rows = (
        f"family-{n % 20},100,{generator.randint(20, 80)},0,1,0,0,0,{generator.randint(9, 99)},0,rule-{n % size}\n"
        for n in range(10 * size)
    )
    header = "family,baseline,direct,labour,maintenance,recovery,interventions,error,seconds,ambiguity,capability\n"
    (root / "tasks.csv").write_text(header + "".join(rows))
    (root / "capkit.yaml").write_text("format: 1\nagents: [local]\n")
    run_program(root, "git", "init", "-q")
    run_program(root, "git", "add", "-A")


def time_page(file: Path) -> None:
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        started = time.perf_counter()
        page.goto(file.as_uri())
        print_row(f"load {file.stat().st_size / 1e6:.1f} MB", round(1000 * (time.perf_counter() - started)))
        for name, script in ACTIONS.items():
            # Reading the height makes the browser lay the page out again.
            timed = f"const t = performance.now(); {script}; document.body.offsetHeight; performance.now() - t"
            print_row(name, round(page.evaluate(f"{{ {timed} }}")))


def run_benchmark(corpus: Path) -> None:
    if not shutil.which("chromium"):
        print("Chromium is not installed.")
        return
    root = Path.home() / "reported"
    generate_library(root, 1000)
    run_program(root, CAPKIT, "record", "tasks.csv")
    run_program(root, CAPKIT, "report", "--output", "report.html")
    print_header("In Chromium", "ms")
    time_page(root / "report.html")
