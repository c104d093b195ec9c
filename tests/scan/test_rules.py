import pytest

RULE = "- Never run `git stash`.\n"


def get_agents(document):
    return {rule["file"]: sorted(rule["agent_tokens"]) for rule in document["rules"]}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"AGENTS.md": RULE}, {"AGENTS.md": ["claude-code", "codex", "copilot", "cursor"]}),
        (
            {"AGENTS.md": RULE, "CLAUDE.md": "See @docs/git.md now.\n", "docs/git.md": RULE},
            {"AGENTS.md": ["codex", "copilot", "cursor"], "CLAUDE.md": ["claude-code"], "docs/git.md": ["claude-code"]},
        ),
        (
            {"AGENTS.md": RULE, "AGENTS.override.md": RULE, "GEMINI.md": "@./AGENTS.md\n"},
            {"AGENTS.md": ["claude-code", "copilot", "cursor", "gemini"], "AGENTS.override.md": ["codex"]},
        ),
        (
            {".claude/skills/a/SKILL.md": "---\ndescription: Deploy\n---\nSteps\n", "product/b/SKILL.md": RULE},
            {".claude/skills/a/SKILL.md": ["claude-code", "copilot", "cursor"]},
        ),
    ],
)
def test_scan_lists_agents_that_load_each_file(commit_at, scan, files, expected):
    commit_at("2026-01-01", files)

    assert get_agents(scan()) == expected


def test_scan_rule_past_codex_limit_has_no_codex_tokens(commit_at, scan):
    commit_at("2026-01-01", {"AGENTS.md": f"{'Filler text here. ' * 2000}\n\n{RULE}"})

    assert ["codex" in rule["agent_tokens"] for rule in scan()["rules"]] == [True, False]


def test_scan_bom_and_crlf_give_same_rules(git_repository, scan):
    text = f"# Git\n\n{RULE}- Keep commits small and focused"
    git_repository.write("AGENTS.md", text)
    expected = scan()["rules"]
    git_repository.write("AGENTS.md", "\ufeff" + text.replace("\n", "\r\n"))

    assert scan()["rules"] == expected and len(expected) == 2


def test_scan_imported_rules_keep_checks_and_dates(project, commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": "# Git\n\nNever:\n\n- run `git stash` here.\n- run `git rebase` here.\n"})
    record_session("stashed", "pass: git stash")
    before = scan()["rules"]
    project.run_capkit("import", status=0)

    after = scan()["rules"]

    assert [rule["violated"] for rule in after] == [rule["violated"] for rule in before] == [1, 0]
    assert {rule["id"] for rule in after} == project.get_states().keys()
    assert all(project.read("AGENTS.md").splitlines()[rule["line"] - 1] == rule["text"] for rule in after)


def test_scan_violation_of_unloaded_rule_reports_not_loaded(commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": RULE, "CLAUDE.md": "Be brief.\n"})
    record_session("stashed", "pass: git stash")

    assert [(finding["rule"], finding["path"]) for finding in scan()["findings"]] == [("not-loaded", "AGENTS.md")]


def test_scan_violation_of_admitted_rule_queues_one_draft(project, record_session, scan):
    project.admit_rule("no-stash", RULE, "git stash")
    record_session("stashed", "pass: git stash", date="2999-01-01")

    draft_ids = scan()["drafts"]

    assert len(draft_ids) == 1 and scan()["drafts"] == draft_ids
    project.run_capkit("inbox", "accept", *draft_ids, status=0)
    patterns = project.run_capkit("inbox", "--json", status=0).json["patterns"]
    assert [(pattern["pattern"], pattern["state"]) for pattern in patterns] == [("no-stash", "flagged")]


def test_scan_violation_after_retirement_advises_restore(project, record_session, scan):
    project.admit_rule("no-stash", RULE, "git stash")
    project.run_capkit("retire", "no-stash", "--reason", "Not needed", status=0)
    record_session("before", "pass: git stash")
    assert scan()["findings"] == []
    record_session("after", "pass: git stash", date="2999-01-01")

    (finding,) = scan()["findings"]

    assert (finding["rule"], finding["fix"]) == ("retired-rule-violated", "run `capkit restore no-stash`")
