import os
import subprocess

import pytest

from capkit.inbox.patterns import list_episodes, read_inbox
from capkit.inbox.store import list_local_receipts
from tests.support.inbox import list_patterns, mine_session, run_mine, run_observe
from tests.support.project import Project


def mine_correction(project, session, text="No, use pnpm, not npm."):
    steps = ("user: Add a package", "pass: npm install --prefix /home/dev/app left-pad", f"user: {text}")
    return mine_session(project, session, *steps)["receipts"][0]["id"]


def test_accept_counts_draft_and_keeps_episode(git_repository):
    drafts = [mine_correction(git_repository, "one"), mine_correction(git_repository, "two")]
    assert list_patterns(git_repository) == {}
    (git_repository.root / "logs/one.jsonl").unlink()
    git_repository.run_capkit("inbox", "accept", *drafts, "--pattern", "pnpm", status=0)
    assert list_patterns(git_repository) == {"pnpm": (2, "ready")}
    filing, episode = list_episodes(read_inbox(git_repository.snapshot()), "pnpm")[0]
    assert filing.seen.isoformat() == "2026-03-01T10:00:02+00:00"
    assert [event.target or event.text for event in episode.events] == [
        "Add a package",
        "npm install --prefix ~/app left-pad",
        "No, use pnpm, not npm.",
    ]
    assert "$ npm install" in git_repository.run_capkit("inbox", "show", "pnpm", status=0).output


def test_mine_dropped_draft_is_not_requeued(git_repository):
    git_repository.run_capkit(
        "inbox", "drop", mine_correction(git_repository, "one")[:6], "--reason", "A one-off", status=0
    )
    assert run_mine(git_repository, "logs")["added"] == 0
    assert "empty" in git_repository.run_capkit("inbox").output


def test_accept_unknown_draft_accepts_none(git_repository):
    git_repository.run_capkit(
        "inbox", "accept", mine_correction(git_repository, "one"), "ffffff", status=2, rule="unknown-draft"
    )
    assert list_local_receipts(git_repository.repo) == []


def test_unmatch_after_publish_reaches_clone(project, tmp_path):
    def get_clone_patterns(name):
        project.run_capkit("inbox", "publish", status=0)
        project.run_git("clone", "-q", ".", tmp_path / name)
        return list_patterns(Project(tmp_path / name))

    run_observe(project, "One", "PR 1", "a")
    run_observe(project, "Two", "PR 2", "b")
    apart = get_clone_patterns("before")
    project.run_capkit("inbox", "match", "a", "b", status=0)
    assert list_patterns(project) == get_clone_patterns("matched") == {"b": (2, "ready")}
    project.run_capkit("inbox", "unmatch", "a", status=0)
    assert list_patterns(project) == get_clone_patterns("after") == apart == {"a": (1, "waiting"), "b": (1, "waiting")}
    project.run_capkit("inbox", "unmatch", "a", status=2, rule="not-matched")


def test_observe_dropped_pattern_reopens(git_repository):
    run_observe(git_repository, "One", "PR 1", "p")
    git_repository.run_capkit("inbox", "drop", "p", "--reason", "An outage", status=0)
    run_observe(git_repository, "One again", "PR 1", "p")
    assert (list_patterns(git_repository), list_patterns(git_repository, "--all")) == ({}, {"p": (1, "dropped")})
    run_observe(git_repository, "Two", "PR 2", "p")
    pattern = read_inbox(git_repository.snapshot()).get_pattern("p")
    assert pattern.state == "ready"
    assert pattern.sightings[0].seen < pattern.drops[0].time < pattern.sightings[1].seen


def test_expire_closes_only_old_single_sightings(git_repository):
    for source, name in (("PR 1", "lone"), ("PR 2", "pair"), ("PR 3", "pair")):
        run_observe(git_repository, "Note", source, name)
    assert git_repository.run_capkit("inbox", "expire", "--json").json["patterns"] == []
    git_repository.run_capkit("inbox", "expire", "--days", "0", status=0)
    assert list_patterns(git_repository, "--all") == {"pair": (2, "ready"), "lone": (0, "expired")}
    assert run_observe(git_repository, "Note", "PR 4", "lone")["sightings"] == 1


def test_observe_after_admission_flags_pattern(project):
    run_observe(project, "One", "PR 1", "make-check")
    run_observe(project, "Two", "PR 2", "make-check")
    project.admit_rule("make-check", "Run the tests with make check.", "make check", receipts=0)
    assert list_patterns(project, "--all") == {"make-check": (2, "promoted")}
    assert run_observe(project, "Three", "PR 3", "make-check")["flagged"] == ["make-check"]
    assert list_patterns(project) == {"make-check": (3, "flagged")}


def test_triage_without_terminal_is_refused(git_repository):
    assert "needs a terminal" in git_repository.run_capkit("inbox", "triage", status=2, rule="no-terminal").output


def test_triage_reads_one_key_per_item(git_repository):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    run_observe(git_repository, "Use pnpm, not npm", "PR 1", "pnpm")
    for session, text in enumerate(("No, we use pnpm, not npm.", "Don't add emoji.", "Never push on Fridays.")):
        mine_correction(git_repository, f"s{session}", text)
    keyboard, terminal = pty.openpty()
    process = subprocess.Popen(["capkit", "inbox", "triage"], cwd=git_repository.root, stdin=terminal, stdout=terminal)
    try:
        for key in b"1aoq":
            output = b""
            while b"other reason" not in output:
                output += os.read(keyboard, 4096)
            # Entering raw mode discards pending input.
            while termios.tcgetattr(terminal)[3] & termios.ICANON:
                assert process.poll() is None
            os.write(keyboard, bytes([key]))
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(keyboard)
        os.close(terminal)
    assert list_patterns(git_repository) == {"pnpm": (2, "ready"), "dont-add-emoji": (1, "waiting")}
    assert git_repository.run_capkit("inbox", "--json").json["drafts"] == []


@pytest.mark.parametrize(
    ("rule", "note", "offered"),
    [
        ("Use structured logging", "Log lines are built with f-strings instead of structured fields", True),
        ("Avoid global state in tests", "Tests share a global and depend on order", True),
        ("Tests must clean up temporary files", "Test left temp files behind", True),
        ("Retry failed payments automatically", "Failed payments shouldn't be retried automatically", False),
        ("Every endpoint checks authorisation", "The health endpoint was slow", False),
    ],
)
def test_observe_suggests_only_related_rule(git_repository, rule, note, offered):
    run_observe(git_repository, rule, "PR 1", "rule")
    observed = run_observe(git_repository, note, "PR 2")
    assert (observed["sightings"], bool(observed["matches"])) == (1, offered)
