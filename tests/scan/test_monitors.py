import json
import shlex
from pathlib import Path

VAGUE_RULE = "- Keep the changelog current with each feature.\n"


def test_scan_save_writes_editable_monitor(git_repository, commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": "- Never run `git stash`.\n"})
    record_session("listed", "pass: git stash list")
    (path,) = map(Path, scan("--save", "AGENTS.md:1")["written"])
    assert scan()["rules"][0]["violated"] == 1
    edited = path.read_text().replace("command: git stash", "command: git stash drop")
    path.write_text(edited)

    (rule,) = scan()["rules"]

    assert (rule["followed"], rule["checks"][0]["origin"]) == (1, "saved")
    git_repository.run_capkit("scan", "--save", rule["id"], status=1, rule="exists")
    assert path.read_text() == edited


def test_scan_bad_monitor_names_file_and_line(git_repository, commit_at, scan):
    commit_at("2026-01-01", {"AGENTS.md": VAGUE_RULE})
    (path,) = map(Path, scan("--save", "AGENTS.md:1")["written"])
    path.write_text("kind: monitor\nexpect:\n  - command: make lint && make test\n")

    git_repository.run_capkit("scan", status=2, rule="bad-pattern", message=f"{path}:3")


def test_scan_monitor_guard_replaces_derived_check(project, record_session, scan):
    project.admit_rule("no-stash", "Never run `git stash`.", "git stash")
    project.write("capabilities/no-stash/guards/watch.yaml", "kind: monitor\nexpect:\n  - not: {command: git reset}\n")
    record_session("stashed", "pass: git stash", date="2999-01-01")

    (rule,) = scan()["rules"]

    assert (rule["followed"], rule["checks"]) == (
        1,
        [{"origin": "guard", "expect": [{"not": {"command": "git reset"}}]}],
    )


def test_scan_draft_keeps_only_checks_that_classify_both_examples(git_repository, commit_at, record_session, tmp_path):
    texts = [VAGUE_RULE, "- Keep the docs current too.\n", "- Keep the build green always.\n", "- Be kind to all.\n"]
    commit_at("2026-01-01", {"AGENTS.md": "".join(texts)})
    rule_ids = [rule["id"] for rule in git_repository.run_capkit("scan", "--json").json["rules"]]
    examples = {"follows": [{"edit": "CHANGELOG.md"}], "violates": [{"edit": "a.py"}]}
    drafts = [
        {"expect": [{"diff": "CHANGELOG.md"}], **examples},
        {"expect": [{"diff": "**"}], **examples},
        {"expect": [{"run": "touch executed"}], **examples},
        None,
    ]
    (tmp_path / "answer.json").write_text(json.dumps(dict(zip(rule_ids, drafts, strict=True))))
    agent_spec = f"command:cat {shlex.quote(str(tmp_path / 'answer.json'))}"
    git_repository.run_capkit("init", "--agent", agent_spec, "--no-hooks", status=0)
    path = record_session("forgetful", "edit: /srv/app/a.py", "agent: Done")

    result = git_repository.run_capkit("scan", path, "--draft", "--json", status=0)

    assert "4 rules in 1 request" in result.stderr and result.stderr.count("[unusable-answer]") == 2
    assert [[check["origin"] for check in rule["checks"]] for rule in result.json["rules"]] == [["draft"], [], [], []]
    assert result.json["rules"][0]["violated"] == 1
    assert "0 rules in 0 requests" in git_repository.run_capkit("scan", "--draft", status=0).stderr
