import csv
import html
import io
import json

import pytest
from markdown_it import MarkdownIt

from tests.support.browser import list_visible_ids, open_page

MARKUP = "</pre></script><img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;{{7*7}} [a](http://x) |"
FIELDS = ("goal", "text", "owner", "prompt", "check", "note", "source", "reason", "inbox", "family", "unit", "answer")
TOKEN = "ghp_" + "a1B2" * 9


def append_markup(field):
    return f"{field}{MARKUP}"


@pytest.fixture
def library(project, agent):
    """A project with markup in every field that a user or a model can write."""
    agent.behave(knows=f"{append_markup('answer')} {TOKEN} /home/someone/notes")
    project.write(
        "capkit.yaml",
        project.read("capkit.yaml") + f"policy: {json.dumps({'rates': {'unit': append_markup('unit')}})}\n",
    )
    project.run_capkit("configure", "--reason", "Name the unit", status=0)
    receipts = [
        {"kind": "revert", "source": f"{append_markup('source')}{n}", "note": append_markup("note")} for n in range(2)
    ]
    contract = {"goal": append_markup("goal"), "owner": append_markup("owner"), "evidence": {"receipts": receipts}}
    project.write(
        "capabilities/marked/CAPABILITY.md", f"---\n{json.dumps(contract)}\n---\nSay zebra. {append_markup('text')}\n"
    )
    guard = {
        "prompt": append_markup("prompt"),
        "expect": [{"contains": "zebra"}, {"not_contains": append_markup("check")}],
    }
    project.write("capabilities/marked/guards/main.yaml", json.dumps(guard))
    project.run_capkit("admit", "marked", status=0)
    project.run_capkit("quarantine", "marked", "--reason", append_markup("reason"), status=0)
    project.write_rule("another", "Use pnpm.", "pnpm", contract="composes_with: [marked]\n", receipts=10)
    project.run_capkit(
        "observe", append_markup("inbox"), "--kind", "revert", "--source", append_markup("source"), status=0
    )
    costs = {"baseline": 9, "direct": 3, "labour": 0, "maintenance": 0, "recovery": 0}
    names = [append_markup("family")] * 6 + ["=HYPERLINK(1);@x", f"\x1b[2J\u202e {TOKEN}"]
    project.run_capkit(
        "record", "-", stdin="\n".join(json.dumps({"family": name, **costs}) for name in names), status=0
    )
    project.run_capkit("record", "--share", status=0)
    project.run_capkit("report", "--output", "out/report.html", status=0)
    return project


def test_html_report_in_chromium_is_escaped_and_interactive(library, browser):
    file = library.root / "out" / "report.html"
    page = open_page(browser, file)

    text = page.locator("body").text_content()
    assert [field for field in FIELDS if append_markup(field) not in text] == []
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert [secret for secret in (TOKEN, "/home/someone", "\x1b", "\u202e") if secret in file.read_text()] == []

    # By keyboard alone: search, open a row, and sort by receipts, where 10 must come before 2.
    page.keyboard.press("/")
    page.keyboard.type("ZEBRA")
    assert list_visible_ids(page) == ["marked"]
    page.locator("#c-marked th a").press("Enter")
    with_arm, without_arm = (page.locator(f"#c-marked .{arm} pre") for arm in ("with", "without"))
    assert ("zebra" in with_arm.inner_text(), "zebra" in without_arm.inner_text()) == (True, False)
    assert with_arm.bounding_box()["y"] == without_arm.bounding_box()["y"]
    page.locator('#graph a[href="#c-another"]').click()
    assert page.locator("#c-another .detail").is_visible()
    for expected in (["another", "marked"], ["marked", "another"]):
        page.get_by_role("button", name="Receipts").press("Enter")
        assert list_visible_ids(page) == expected
    assert page.errors == []

    phone = open_page(browser, file, viewport={"width": 360, "height": 700}, color_scheme="dark")
    phone.locator("#c-marked th a").click()
    assert phone.evaluate("document.documentElement.scrollWidth") <= 360
    assert phone.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 20, 24)"

    unscripted = open_page(browser, file, java_script_enabled=False)
    unscripted.locator("#c-marked th a").click()
    assert unscripted.locator("#c-marked .detail").is_visible()

    # The content security policy blocks a script even if escaping were to fail.
    file.write_text(file.read_text().replace("<main>", "<main><script>document.title = 'ran'</script>"))
    assert open_page(browser, file).title() != "ran"


def test_markdown_csv_and_terminal_escape_markup(library):
    markdown = library.run_capkit("report", "--format", "markdown", status=0).stdout
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert [tag for tag in ("<img", "<script", "<a ") if tag in page] == []
    assert f"<td>{append_markup('goal')}</td>" in html.unescape(page)

    library.run_capkit("report", "--output", "costs.csv", status=0)
    table = library.read("costs.csv")
    names = [row["family"] for row in csv.DictReader(io.StringIO(table.removeprefix("\ufeff")))]
    assert {"'=HYPERLINK(1);'@x", append_markup("family")} < set(names)

    terminal = library.run_capkit("report", status=0).stdout
    assert "\x1b" not in terminal + markdown
    assert TOKEN not in markdown + table + library.run_capkit("report", "--json").stdout


def test_report_empty_project_json_writes_no_file(project):
    report = project.run_capkit("report", "--json", status=0).json
    assert (report["families"], report["attention"], report["output"]) == ([], [], None)
    assert not (project.repo.state_directory / "report.html").exists()

    project.run_capkit("report", status=0)
    assert "Nothing needs attention" in project.read(".git/capkit/report.html")


def test_report_invalid_capability_is_first_concern(project):
    project.admit_rule("edited", "Run make check.", "make check")
    project.admit_rule("broken", "Use pnpm.", "pnpm")
    project.admit_rule("gone", "Target trunk.", "trunk")
    project.run_capkit("retire", "gone", "--reason", "No longer so", status=0)
    project.write_rule("waiting", "Use port 8443.", "8443")
    project.write_rule("edited", "Run make test.", "make test")
    project.write("capabilities/broken/CAPABILITY.md", "no front matter")

    report = project.run_capkit("report", "--json", "--output", "report.html", status=0).json

    first_items = [concern["items"][0]["name"] for concern in report["attention"]]
    assert first_items == ["capabilities/broken/CAPABILITY.md:1", "edited", "waiting"]
    assert "retire: No longer so" in project.read("report.html")
    # The evidence was for the text as it was admitted.
    assert {row["id"]: row["gain"] for row in report["capabilities"]}["edited"] is None


def test_report_previous_version_result_is_not_a_gain(project):
    # This amendment is compared only with the previous version. An admission is also compared with no rule.
    project.admit_rule("amended", "Always run make check.", "make check")
    project.write_rule("amended", "Always run make check.", "make check", contract="owner: platform\n")
    project.admit_rule("readmitted", "Use pnpm. Keep it current.", "pnpm")
    project.write_rule("readmitted", "Use pnpm.", "pnpm")
    project.run_capkit("amend", "amended", "--reason", "Name the owner", status=0)
    project.run_capkit("admit", "readmitted", status=0)

    rows = project.run_capkit("report", "--json", status=0).json["capabilities"]

    assert {row["id"]: row["gain"] for row in rows} == {"amended": None, "readmitted": 1}


def test_report_unknown_lcr_prints_reason(project):
    project.write("tasks.csv", "family,baseline,direct,labour,recovery\n" + "deploy,10,4,1,0\n" * 6)
    project.run_capkit("record", "tasks.csv", status=0)
    assert "deploy: maintenance is unknown for 6 of 6" in project.run_capkit("report", status=0).stdout
