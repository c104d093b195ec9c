import subprocess

import pytest

from capkit.inbox.store import list_local_receipts
from capkit.state.queries import get_cited_receipts
from tests.support.inbox import list_patterns, run_observe


def test_observe_without_key_counts_immediately(git_repository):
    head = git_repository.run_git("rev-parse", "HEAD")
    counts = [
        run_observe(git_repository, "Ran pytest", source, "make-check")["sightings"]
        for source in ("PR 1", "pr 1", "PR 2")
    ]
    assert counts == [1, 1, 2]
    assert (git_repository.run_git("rev-parse", "HEAD"), git_repository.run_git("status", "--porcelain")) == (head, "")


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        (("note", "--source", "PR 1"), "usage"),
        ((" ", "--kind", "revert", "--source", "PR 1"), "empty-note"),
        (("note", "--kind", "revert", "--source", "\u200b"), "empty-source"),
        (("x" * 10_001, "--kind", "revert", "--source", "PR 1"), "long-note"),
        (("note", "--kind", "revert", "--source", "PR 1", "--pattern", "../out"), "bad-pattern-name"),
    ],
    ids=["no kind", "no note", "no source", "long note", "bad name"],
)
def test_observe_invalid_input_stores_nothing(git_repository, arguments, rule):
    git_repository.run_capkit("observe", *arguments, "--json", status=2, rule=rule)
    assert list_local_receipts(git_repository.repo) == []


def test_observe_merges_only_identical_notes(git_repository):
    first = run_observe(git_repository, "Use pnpm, not npm", "PR 1")
    assert run_observe(git_repository, "use `pnpm` not npm.", "PR 2")["sightings"] == 2
    other = run_observe(git_repository, "Ran npm install in a pnpm workspace", "PR 3")
    assert other["sightings"] == 1
    assert [offer["pattern"] for offer in other["matches"]] == [first["pattern"]]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Use pnpm, not npm", "Use npm, not pnpm"),
        ("Use grep -r, not grep -R", "Use grep -R, not grep -r"),
        ("In every service of this big repository, use tabs", "In every service of this big repository, use spaces"),
    ],
)
def test_observe_contradiction_is_not_suggested(git_repository, one, other):
    first, second = run_observe(git_repository, one, "PR 1"), run_observe(git_repository, other, "PR 2")
    assert second["pattern"] != first["pattern"]
    assert second["matches"] == []


def test_observe_significant_case_is_not_merged(git_repository):
    run_observe(git_repository, "Write Json, not JSON", "PR 1")
    assert run_observe(git_repository, "Write JSON, not Json", "PR 2")["sightings"] == 1


def test_observe_concurrent_calls_share_pattern(git_repository):
    command = ["capkit", "observe", "Ran pytest directly", "--kind", "correction", "--source"]
    running = [
        subprocess.Popen([*command, f"PR {n}"], cwd=git_repository.root, stdout=subprocess.DEVNULL) for n in range(20)
    ]
    assert [process.wait() for process in running] == [0] * 20
    assert list_patterns(git_repository) == {"ran-pytest-directly": (20, "ready")}


@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "id": "ab"}', b'{"format": 2, "id": "ab"}', b"\xff\x00"])
def test_inbox_corrupt_record_is_skipped(git_repository, damage):
    run_observe(git_repository, "One", "PR 1", "p")
    [record] = (git_repository.repo.state_directory / "inbox" / "receipts").iterdir()
    run_observe(git_repository, "Two", "PR 2", "p")
    record.write_bytes(damage)
    assert f"{record}:1: note:" in git_repository.run_capkit("inbox", status=0).output
    assert run_observe(git_repository, "Three", "PR 3", "p")["sightings"] == 2
    assert record.read_bytes() == damage


def test_publish_redacts_and_deduplicates_receipts(project, tmp_path):
    run_observe(project, "Mailed dev@example.org", "/home/one/run.log", "rule")
    run_observe(project, "Again", "/home/two/run.log", "rule")
    project.run_capkit("inbox", "publish", status=0)
    assert project.run_capkit("inbox", "publish", "--json").json["entry"] is None
    ledger = "".join(path.read_text() for path in (project.root / "ledger").glob("*.commit"))
    assert "Mailed [email]" in ledger
    assert "/home/" not in ledger

    project.write_rule("rule", "Text.", receipts=0)
    snapshot = project.snapshot()
    assert len(get_cited_receipts(snapshot, snapshot.get_capability("rule"), list_local_receipts(project.repo))) == 2
    project.run_git("clone", "-q", ".", tmp_path / "clone")
    assert run_observe(type(project)(tmp_path / "clone"), "Seen too", "/home/one/run.log", "rule")["sightings"] == 2
