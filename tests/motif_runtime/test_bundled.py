import json
import shlex
import subprocess
import sys

import pytest

from capkit.economics.telemetry import read_occurrences
from tests.support.motifs import (
    admit_shipped,
    approve_and_kill,
    approve_step,
    list_run_rules,
    resume_motif,
    start_motif,
)

INVOICE = {"invoice": "INV-1042", "books": "books"}
# Builds it wrong until it hears an objection, and adds a comment once a person asks for one.
BUILDER = """
import json, pathlib, sys
prompt = sys.stdin.read()
if "Plan the task" in prompt:
    print(json.dumps({"steps": ["Use the name"]}))
elif "Carry out the plan" in prompt:
    body = 'f"Hello, {name}!"' if "the tests fail" in prompt or "Say why" in prompt else '"Hi"'
    comment = "# For the home page.\\n" if "Say why" in prompt else ""
    files = {"greeting.py": f"{comment}def greet(name):\\n    return {body}\\n"}
    print(json.dumps({"message": "Greet $(by) `name`", "files": files}))
else:
    print(pathlib.Path("AGENTS.md").read_text() if pathlib.Path("AGENTS.md").exists() else "No idea")
"""


def start_invoice_run(project, number, *options, status=3):
    input_value = INVOICE | {"invoice": number}
    return start_motif(project, input_value, "invoice-mismatch", *options, allow="write-books", status=status)


@pytest.mark.parametrize("when", ["after begun", "before result"])
def test_invoice_motif_after_kill_credits_once(project, when):
    admit_shipped(project, "invoice-mismatch")
    run = start_invoice_run(project, "INV-1042")
    # Ten toners at 4.00 too much, and five cables at 3.20 that never came.
    assert run["question"]["shown"]["amount"] == "56.00"

    approve_and_kill(project, run, when)
    assert project.read("books/credits.csv").count("INV-1042") == (when == "before result")
    assert list_run_rules(start_invoice_run(project, "INV-1042", status=1)) == {"unfinished-run"}

    assert resume_motif(project, run, status=0)["output"]["outcome"] == "resolved"
    assert project.read("books/credits.csv").splitlines()[1:] == [f"INV-1042,56.00,{run['run']}/6-execute"]
    [logged] = read_occurrences(project.repo)
    assert (logged.family, logged.source, logged.error, logged.interventions) == ("case-resolution", "run", 0, 1)
    assert start_invoice_run(project, "INV-1042", status=0)["output"]["outcome"] == "nothing-found"


def test_deployment_motif_after_two_kills_rolls_back(project):
    admit_shipped(project, "failed-deployment")
    run = start_motif(project, {"service": "shop"}, "failed-deployment", allow="deploy")
    assert run["question"]["shown"]["settings"] == {"tax_percent": 20}

    approve_and_kill(project, run, "after begun")
    run = resume_motif(project, run, status=3)
    assert run["errors"] == ["a test basket came to 1020 cents, not 1200"]
    assert run["question"]["shown"]["to"] == "1.4.0"
    approve_and_kill(project, run, "before result")

    result = resume_motif(project, run, status=0)
    assert result["output"] == {"outcome": "resolved", "remedy": {"action": "roll-back", "live": "1.4.0"}}
    assert [line["release"] for line in json.loads(project.read("shop/history.json"))] == ["1.4.0", "1.5.0", "1.4.0"]


def test_trial_run_modifies_only_sample(project):
    project.run_capkit("run", "--install", "invoice-mismatch", status=0)
    project.run_capkit("check", status=0)
    assert project.get_states() == {"case-resolution": "candidate", "invoice-mismatch": "candidate"}
    assert project.run_capkit("admit", "case-resolution", "--json", status=1).rules == {"too-few-receipts"}
    assert list_run_rules(start_invoice_run(project, "INV-1042", status=1)) == {"not-admitted"}
    before = (
        project.run_git("status", "--porcelain", "-uall"),
        project.read("capabilities/invoice-mismatch/sample/books/credits.csv"),
    )

    assert start_invoice_run(project, "INV-1041", "--try", status=0)["output"]["outcome"] == "nothing-found"
    assert list_run_rules(start_invoice_run(project, "INV-1044", "--try", status=1)) == {"aborted"}
    large = start_invoice_run(project, "INV-1043", "--try")
    assert large["question"]["kind"] == "escalation"
    assert approve_step(project, approve_step(project, large, 3), 0)["output"]["remedy"]["amount"] == "720.00"

    after = (
        project.run_git("status", "--porcelain", "-uall"),
        project.read("capabilities/invoice-mismatch/sample/books/credits.csv"),
    )
    assert after == before
    assert not read_occurrences(project.repo)
    assert project.run_capkit("run", "--install", "invoice-mismatch", "--json", status=1).rules == {"exists"}
    assert project.run_capkit("run", "case-resolution", "--json", status=1).rules == {"unbound-step"}
    assert project.run_capkit("run", "--install", "../schemas", "--json", status=2).rules == {"unknown-motif"}


def test_invoice_motif_preserves_byte_order_mark(project):
    project.run_capkit("run", "--install", "invoice-mismatch", status=0)
    for file in (project.root / "capabilities/invoice-mismatch/sample/books").iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().strip().replace(b"\n", b"\r\n"))

    result = approve_step(project, start_invoice_run(project, "INV-1042", "--try"), 0)

    credits = (project.root / result["folder"] / "books/credits.csv").read_bytes()
    assert credits.startswith(b"\xef\xbb\xbfinvoice,amount,booked_by\nINV-1042,56.00,")


def test_delivery_motif_files_rejections_and_commits(git_repository, tmp_path):
    (tmp_path / "builder.py").write_text(BUILDER)
    spec = "command:" + shlex.join([sys.executable, "-IS", str(tmp_path / "builder.py")])
    git_repository.run_capkit("init", "--agent", spec, "--no-hooks", status=0)
    admit_shipped(git_repository, "delivery")
    head = git_repository.run_git("rev-parse", "HEAD")

    run = start_motif(git_repository, {"task": "Greet by name", "files": ["greeting.py"]}, "delivery", allow="commit")
    assert '+    return f"Hello, {name}!"' in run["question"]["shown"]
    run = resume_motif(
        git_repository, run, "--reject", run["question"]["step"], "--reason", "Say why it exists", status=3
    )
    branch = approve_step(git_repository, run, 0)["output"]["branch"]

    assert git_repository.run_git("show", f"{branch}:greeting.py").startswith("# For the home page.")
    assert git_repository.run_git("log", "-1", "--format=%s by %ae on %P", branch) == (
        f"Greet $(by) `name` by maintainer@example.com on {head}"
    )
    assert (git_repository.run_git("rev-parse", "HEAD"), git_repository.run_git("status", "--porcelain")) == (head, "")
    drafts = git_repository.run_capkit("inbox", "--json").json["drafts"]
    assert sorted((draft["kind"], draft["note"][:14]) for draft in drafts) == [
        ("failed-check", "the tests fail"),
        ("rejected-review", "Say why it exi"),
    ]
    assert subprocess.run(["git", "fsck", "--strict"], cwd=git_repository.root, capture_output=True).returncode == 0
