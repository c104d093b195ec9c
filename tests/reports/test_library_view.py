"""What the report says of each rule, and how its table behaves in Chromium."""

import re

import pytest

from tests.support.browser import list_visible_ids, open_page
from tests.support.transcripts import build_claude_session, encode_json_lines

LONG_TEXT = "Explain each step of the release. " * 200 + "Finish with a wombat."


def get_concerns(project):
    attention = project.run_capkit("report", "--json", status=0).json["attention"]
    return {concern["title"]: [item["name"] for item in concern["items"]] for concern in attention}


def open_report(project, browser, **options):
    project.run_capkit("report", "--output", "out/report.html", status=0)
    return open_page(browser, project.root / "out" / "report.html", **options)


def write_session(project, home, name, steps):
    directory = home / ".claude" / "projects" / re.sub(r"[^A-Za-z0-9]", "-", str(project.root))
    directory.mkdir(parents=True, exist_ok=True)
    records = build_claude_session(name, ["user: Add a dependency.", *steps, "agent: Done."], str(project.root))
    (directory / f"{name}.jsonl").write_text(encode_json_lines(records))


@pytest.fixture
def candidates(project):
    for index in range(12):
        project.write_rule(f"about-{index:02}", f"Run the lint step {index}.")
    project.write_rule("lint", "Check the style.")
    project.write_rule("lint-docs", "Check the manual.")
    project.write_rule("release", LONG_TEXT, contract="composes_with: [lint]\nderived_from: [lint-docs]\n")
    return project


def test_table_search_and_history_in_chromium(candidates, browser):
    page = open_report(candidates, browser)

    page.fill("#search", "wombat")
    assert list_visible_ids(page) == ["release"]
    page.fill("#search", "lint")
    assert list_visible_ids(page)[:3] == ["lint", "lint-docs", "about-00"]
    page.fill("#search", "")
    assert list_visible_ids(page) == sorted(list_visible_ids(page))

    page.click("#c-lint th a")
    page.click("#c-release th a")
    assert page.url.endswith("#c-release")
    page.reload()
    assert page.locator("#c-release .text").inner_text() == LONG_TEXT
    page.go_back()
    page.wait_for_selector("#c-lint.open")
    page.go_back()
    page.wait_for_selector("#capabilities .open", state="detached")
    assert page.locator("#graph .legend li").all_inner_texts() == [" composes with", " derived from"]
    assert page.errors == []


def test_table_long_goals_on_phone_take_two_lines(candidates, browser):
    contract = "capabilities/lint/CAPABILITY.md"
    candidates.write(contract, candidates.read(contract).replace("Follow lint", "Keep the style consistent " * 7))

    page = open_report(candidates, browser, viewport={"width": 360, "height": 700})

    assert page.locator("#c-lint").bounding_box()["height"] < 70
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_report_tokens_and_sessions_match_scan(project, home, browser, monkeypatch):
    project.write("AGENTS.md", "Be brief.\n")
    project.write("CLAUDE.md", f"- Never run `npm install`.\n- Never run `git push`.\n- {LONG_TEXT}\n")
    monkeypatch.setenv("GIT_AUTHOR_DATE", "2026-01-01T00:00:00Z")
    project.commit()
    project.run_capkit("import", status=0)
    for index in range(2):
        write_session(project, home, f"session-{index}", ["pass: npm install => added 1 package"])

    report = project.run_capkit("report", "--json", status=0).json

    assert not list(project.repo.state_directory.glob("inbox/*/*"))
    agent_tokens = report["library"]["agent_tokens"]
    assert agent_tokens["codex"] == 3 and report["library"]["tokens"] == agent_tokens["claude-code"] > 1600
    rules = {rule["id"]: rule for rule in project.run_capkit("scan", "--json", status=0).json["rules"]}
    for row in report["capabilities"]:
        assert row["violated"] == rules[row["id"]]["violated"]
        assert row["tokens"] == pytest.approx(rules[row["id"]]["tokens"], abs=1)
    [violated_id] = get_concerns(project)["Violated in recorded sessions"]

    page = open_report(project, browser)
    lines = page.locator(".file", has_text="CLAUDE.md").locator(".lines li")
    assert lines.evaluate_all("lines => lines.map(line => line.className)") == ["violated", "followed", "untested"]
    page.get_by_role("button", name="Violated").click()
    assert list_visible_ids(page)[0] == violated_id
    assert "gap" not in page.locator("#capabilities").text_content()


def test_report_retired_rule_keeps_text_and_is_not_ready_again(project, browser):
    for source in ("review 1", "review 2"):
        project.run_capkit("observe", "Wrong port", "--kind", "revert", "--source", source, "--pattern", "wrong-port")
    assert get_concerns(project) == {"Ready to become a rule": ["wrong-port"]}
    project.write_rule("port", "Use port 8443.", "8443", receipts=0, contract="evidence:\n  patterns: [wrong-port]\n")
    project.run_capkit("admit", "port", status=0)

    project.run_git("rm", "-rq", "capabilities/port")
    assert get_concerns(project) == {"Deleted without a decision": ["port"]}
    project.run_git("reset", "-q", "--hard")
    project.run_capkit("retire", "port", "--reason", "The server is gone", status=0)

    assert get_concerns(project) == {}
    page = open_report(project, browser)
    page.click("#c-port th a")
    assert page.locator("#c-port .text").inner_text() == "Use port 8443."
    assert page.locator("#c-port .proof .tag").inner_text() == "helps"


def test_report_stale_and_conflicting_rules_are_marked(project, browser):
    project.write("Makefile", "check:\n")
    project.write("AGENTS.md", "Always use `yarn`.\n\nNever use `yarn`.\n")
    project.commit()
    project.admit_rule(
        "tests", "Run make check.", "make check", contract="invalidation_triggers:\n  - file: Makefile\n"
    )
    project.write("Makefile", "test:\n")

    concerns = get_concerns(project)

    assert (concerns["Stale"], len(concerns["Conflicts with another"])) == (["tests"], 1)
    page = open_report(project, browser)
    assert page.locator("#c-tests > tr > td .tag").first.inner_text() == "stale"
    commands = page.locator("#attention code").all_inner_texts()
    assert "capkit retire ID --reason WHY" in commands and "capkit retire ID" not in commands


def test_report_audit_that_contradicts_signed_verdict_comes_first(project, agent, browser):
    project.admit_rule("tests", "Run make check.", "make check")
    project.write_rule("tests", "Run make check, as an abandoned edit.", "make check")
    project.run_capkit("test", "tests", status=0)
    project.run_git("checkout", "capabilities")
    project.write_rule("useless", "Be helpful.", "make tidy")
    project.run_capkit("admit", "useless", status=1, rule="no-effect")
    agent.behave(knows="make check", breaks={"Run make check": "make check"})
    assert project.run_capkit("audit", "--json").json["results"][0]["verdict"] == "harms"

    concerns = get_concerns(project)

    assert list(concerns.items()) == [
        ("The latest replay contradicts the signed verdict", ["tests"]),
        ("Refused by its latest replay", ["useless"]),
    ]
    page = open_report(project, browser)
    page.click("#c-tests th a")
    assert page.locator("#c-tests .tag").all_inner_texts() == ["harms", "harms", "helps"]
    assert "-100" in page.locator("#c-tests > tr").first.inner_text()
    signed_sample = page.locator("#c-tests .proof", has_text="signed 20").locator(".with pre").inner_text()
    assert "Run make check." in signed_sample and "abandoned" not in page.content()
