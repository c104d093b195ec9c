import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from capkit.git.tree import FILE, Blob
from capkit.integrations.pull_request import inline_receipts
from capkit.library.capability import Receipt
from capkit.library.loader import read_capability
from tests.support.rules import OTHER, RULE, no_effect
from tests.support.team import add_remote, clone_remote, write_script

ADDRESS = "https://example.com/team/project/pull/1"
FILES = ["capabilities/tests/CAPABILITY.md", "capabilities/tests/guards/main.yaml"]


@pytest.fixture(autouse=True)
def gh(tmp_path, monkeypatch):
    """A `gh` that notes its arguments."""
    script = tmp_path / "bin/gh"
    write_script(script, f'printf "%s\\n" "$@" > "$0.arguments"; echo {ADDRESS}')
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    return script


def get_gh_option(gh, option):
    arguments = gh.with_suffix(".arguments").read_text().splitlines()
    return arguments[arguments.index(option) + 1]


def create_candidate(project, note="Ran pytest"):
    project.write_rule("tests", RULE, "make check", receipts=0)
    for source in ("CI run 41", "review 7"):
        project.run_capkit("observe", note, "--kind", "revert", "--source", source, "--pattern", "tests", status=0)


def list_changed_paths(repository, branch):
    return repository.run_git("diff", "--name-only", f"main...{branch}").splitlines()


def test_propose_without_key_opens_complete_pull_request(project, remote, gh):
    contributor, secret = clone_remote(remote, "contributor"), "ghp_" + "a1B2c3D4e5F6" * 3
    contributor.run_capkit("init", status=0)
    create_candidate(contributor, f"Ran pytest with {secret}")
    contributor.write("staged.txt", "Other work\n")
    contributor.run_git("add", "staged.txt")
    contributor.write("README.md", "More work\n")
    contributor.write_rule("port", OTHER, "8443")

    result = contributor.run_capkit("propose", "tests", "--json", status=0).json

    assert (result["branch"], result["url"]) == ("capkit/tests", ADDRESS)
    assert list_changed_paths(remote, "capkit/tests") == FILES
    status = contributor.run_git("status", "--porcelain", "--branch").splitlines()
    assert status == ["## capkit/tests...origin/capkit/tests", " M README.md", "A  staged.txt", "?? capabilities/port/"]
    assert (get_gh_option(gh, "--base"), get_gh_option(gh, "--head")) == ("main", "capkit/tests")
    body = Path(get_gh_option(gh, "--body-file")).read_text()
    assert all(text in body for text in (RULE, "CI run 41", "review 7", "contains: make check", "| helps |"))
    assert secret not in body + remote.run_git("log", "-p", "capkit/tests")

    project.run_git("fetch", "-q")
    project.run_git("switch", "-q", "capkit/tests")
    project.run_capkit("admit", "tests", status=0)
    project.run_capkit("gate", "--base", "main", status=0)


def test_propose_rerun_updates_branch_without_unrelated_commits(project, remote, gh):
    project.run_git("switch", "-qc", "feature")
    project.write("feature.txt", "Unrelated\n")
    project.commit()
    create_candidate(project)
    project.run_capkit("propose", "tests", "--no-replay", status=0)
    project.write_rule("tests", f"Please: {RULE}", "make check", receipts=0)
    write_script(gh, f"printf 'a pull request already exists:\\n{ADDRESS}\\n' >&2; exit 1")

    assert project.run_capkit("propose", "tests", "--no-replay", "--json", status=0).json["url"] == ADDRESS

    assert project.run_git("branch", "--show-current") == "feature"
    assert list_changed_paths(remote, "capkit/tests") == FILES
    contract = remote.run_git("show", f"capkit/tests:{FILES[0]}")
    assert "Please" in contract and contract.count("CI run 41") == 1


def test_propose_admitted_capability_includes_entry(project, remote):
    project.admit_rule("tests", RULE, "make check")
    project.run_capkit("propose", "tests", status=0)
    project.run_capkit("gate", "--base", "origin/main", "--head", "origin/capkit/tests", status=0)

    project.run_git("push", "-q", "origin", "capkit/tests:main")
    assert project.run_capkit("propose", "tests", "--json", status=1).rules == {"nothing-to-propose"}


def test_propose_refused_by_gate_creates_no_branch(project, remote, agent):
    no_effect(project, agent)
    assert project.run_capkit("propose", "tests", "--json", status=1).rules == {"no-effect"}
    assert project.run_git("branch", "--list", "capkit/*") == ""


def test_propose_without_remote_prints_commands(project):
    create_candidate(project)
    result = project.run_capkit("propose", "tests", status=0)
    assert "git push -u origin capkit/tests" in result.stdout and "gh pr create" in result.stdout
    assert list_changed_paths(project, "capkit/tests") == FILES


def test_propose_gh_failure_is_reported(project, remote, gh):
    write_script(gh, "echo 'not logged in' >&2; exit 4")
    create_candidate(project)
    assert "not logged in" in project.run_capkit("propose", "tests", "--no-replay", status=3).stderr


def test_propose_body_escapes_markup(project):
    markup = "@team | [a](https://example.com) <img src=x> `b`"
    create_candidate(project, markup)
    project.write_rule("tests", f"{RULE}\n\n```\n{markup}\n```", "make check", receipts=0)

    body = project.run_capkit("propose", "tests", "--no-replay", "--json", status=0).json["body"]

    page = MarkdownIt().enable("table").render(body)
    assert "<img" not in page and "<a " not in page and page.count("<h2>") == 5


def parse_capability(data):
    return read_capability("tests", {"CAPABILITY.md": Blob(FILE, "")}, {"CAPABILITY.md": data})


@settings(max_examples=60)
@given(
    note=st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip) | st.sampled_from(["a\n---\nb\n", "1.0"]),
    evidence=st.sampled_from(
        [
            "",
            "evidence: {patterns: [other]}\n",
            "evidence:\n  # Why\n  receipts:\n  - {kind: revert, source: 007, note: no}\nowner: team\n",
        ]
    ),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_inline_receipts_round_trips_and_preserves_comments(note, evidence, ending):
    data = f"---\ngoal: 'Test' # Why\n{evidence}---\nAbove\n---\nBelow".replace("\n", ending).encode()
    before, receipt = parse_capability(data), Receipt("revert", "CI run 41", note, "tests")

    written = inline_receipts(before, data, [receipt])

    after = parse_capability(written)
    assert after.inline_receipts == (*before.inline_receipts, receipt)
    assert (after.text, after.patterns, written.count(b"# Why")) == (before.text, before.patterns, data.count(b"# Why"))


@pytest.fixture
def fork(project, remote, tmp_path):
    """Pull request 12. Whatever runs any of it leaves a file named `ran`."""
    contributor, touch = clone_remote(remote, "contributor"), f"touch {tmp_path / 'ran'}"
    contributor.write_rule("tests", RULE, contract=f"invalidation_triggers:\n  - command: {touch}\n")
    contributor.write_guard("tests", "main", touch, check="run")
    contributor.write(".github/workflows/more.yml", "on: push\n")
    contributor.write(".claude/settings.json", "{}\n")
    contributor.write("Makefile", f"check:\n\t{touch}\n")
    contributor.commit()
    contributor.run_git("push", "-q", "origin", "HEAD:refs/pull/12/head")
    project.run_capkit("hook", "install", status=0)
    return contributor


def test_carry_without_review_only_warns(project, remote, fork):
    result = project.run_capkit("propose", "--carry", 12, "--json", status=0).json

    assert {(note["path"], note["rule"]) for note in result["notes"]} == {
        (".github/workflows/more.yml", "changes-workflow"),
        (".claude/settings.json", "changes-agent"),
        ("Makefile", "changes-code"),
        (FILES[0], "runs-command"),
        (FILES[1], "runs-command"),
    }
    assert result["url"] is None and remote.run_git("branch", "--list", "capkit/*") == ""


def test_carry_reviewed_commit_is_pushed_without_running(project, remote, fork, agent, tmp_path):
    commit = fork.run_git("rev-parse", "HEAD")

    result = project.run_capkit("propose", "--carry", 12, "--reviewed", commit, status=0)

    assert remote.run_git("rev-parse", "capkit/carry/12") == commit and ADDRESS in result.stdout
    assert agent.calls == 0 and not (tmp_path / "ran").exists()
    assert project.run_git("status", "--porcelain", "--branch") == "## main...origin/main"


def test_carry_changed_fork_is_refused(project, fork):
    reviewed = fork.run_git("rev-parse", "HEAD")
    elsewhere = add_remote(fork, "fork")
    fork.commit("One more")
    fork.run_git("push", "-q", "fork", "HEAD:refs/heads/idea")

    result = project.run_capkit(
        "propose", "--carry", f"{elsewhere.root}#idea", "--reviewed", reviewed, "--json", status=1
    )

    assert result.rules == {"not-reviewed"}


@pytest.mark.parametrize(
    ("source", "rule"), [("99", "git-failed"), ("origin#main", "nothing-to-carry"), ("x", "bad-source")]
)
def test_carry_invalid_source_is_reported(project, remote, source, rule):
    assert project.run_capkit("propose", "--carry", source, "--json").rules == {rule}
